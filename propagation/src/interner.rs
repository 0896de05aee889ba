//! Interning: equal values share one allocation.

use std::{
    collections::HashSet,
    hash::Hash,
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

pub(crate) struct Interner<T: ?Sized>(LazyLock<Mutex<InternerState<T>>>);

struct InternerState<T: ?Sized> {
    values: HashSet<Arc<T>>,
    /// The length of `values` at which entries without other references are removed.
    sweep_threshold: usize,
}

impl<T: ?Sized + Eq + Hash> Interner<T> {
    pub const fn new() -> Self {
        Self(LazyLock::new(|| Mutex::new(InternerState { values: HashSet::new(), sweep_threshold: 0 })))
    }

    /// Returns the interned value equal to `value`. If there is none, interns the result of `allocate`.
    pub fn intern(&self, value: &T, allocate: impl FnOnce() -> Arc<T>) -> Arc<T> {
        let state = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(existing) = state.values.get(value) {
            return existing.clone();
        }
        if state.values.len() >= state.sweep_threshold {
            state.values.retain(|value| Arc::strong_count(value) > 1);
            state.sweep_threshold = 16 + state.values.len() * 5 / 4;
        }
        let allocated = allocate();
        state.values.insert(allocated.clone());
        allocated
    }
}

pub fn intern_str(value: &str) -> Arc<str> {
    static STRINGS: Interner<str> = Interner::new();
    STRINGS.intern(value, || value.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_strings_are_shared_and_unused_strings_are_dropped() {
        let interner = Interner::<str>::new();
        let intern = |value: &str| interner.intern(value, || value.into());
        let retained = intern("kept");
        for number in 0..1000 {
            intern(&number.to_string());
        }
        assert!(Arc::ptr_eq(&retained, &intern("kept")) && interner.0.lock().unwrap().values.len() < 20);
    }
}
