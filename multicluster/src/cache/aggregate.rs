//! A cache that stores only an aggregate, and each object's contribution so that it can be subtracted.

use super::{
    ObjectVersion, Source, State,
    list_watch::{self, WatchSink},
};
use crate::connection::Connection;
use parking_lot::{Mutex, MutexGuard};
use std::{collections::HashMap, hash::BuildHasher};

/// An aggregate that supports adding and subtracting objects.
pub trait Aggregator: Default {
    /// One object's contribution to the aggregate.
    type Contribution;
    /// Adds the object `json`. Returns `None` if it contributes nothing.
    fn add(&mut self, json: &str) -> Option<Self::Contribution>;
    /// Subtracts a `contribution` that [`Self::add`] returned.
    fn remove(&mut self, contribution: Self::Contribution);
}

struct AggregateState<S: Aggregator> {
    aggregate: S,
    /// Keyed by a hash of the object's name. The flag is true if the current list has returned the object.
    contributions: HashMap<u64, (S::Contribution, bool)>,
}

/// An aggregate over the objects of a [`Source`].
pub struct AggregateCache<S: Aggregator> {
    content: Mutex<AggregateState<S>>,
    state: Mutex<State>,
}

impl<S: Aggregator> Default for AggregateCache<S> {
    fn default() -> Self {
        Self {
            content: Mutex::new(AggregateState { aggregate: S::default(), contributions: HashMap::new() }),
            state: Mutex::default(),
        }
    }
}

impl<S: Aggregator> AggregateCache<S> {
    /// Lists and watches `source` until the future is dropped.
    pub async fn run_watch(&self, connection: &Connection, source: &Source) {
        list_watch::run_watch(self, connection, source).await;
    }

    /// Returns the synchronization state.
    pub fn state(&self) -> State {
        self.state.lock().clone()
    }

    /// Locks the aggregate. The watch is blocked until the guard is dropped.
    pub fn lock_aggregate(&self) -> impl std::ops::Deref<Target = S> {
        MutexGuard::map(self.content.lock(), |content| &mut content.aggregate)
    }

    fn replace_contribution(&self, object_version: &ObjectVersion, json: Option<&str>) {
        let AggregateState { aggregate, contributions } = &mut *self.content.lock();
        let key = contributions.hasher().hash_one(&object_version.name);
        let old = match json.and_then(|json| aggregate.add(json)) {
            Some(contribution) => contributions.insert(key, (contribution, true)),
            None => contributions.remove(&key),
        };
        if let Some((contribution, _)) = old {
            aggregate.remove(contribution);
        }
    }
}

impl<S: Aggregator> WatchSink for AggregateCache<S> {
    fn set_state(&self, state: State) -> bool {
        std::mem::replace(&mut *self.state.lock(), state.clone()) != state
    }

    fn begin_list(&self) {
        for (_, is_listed) in self.content.lock().contributions.values_mut() {
            *is_listed = false;
        }
    }

    fn observe(&self, object_version: &ObjectVersion, json: &str, _: bool) {
        self.replace_contribution(object_version, Some(json));
    }

    fn observe_deletion(&self, object_version: &ObjectVersion) {
        self.replace_contribution(object_version, None);
    }

    fn end_list(&self) {
        let AggregateState { aggregate, contributions } = &mut *self.content.lock();
        for (_, (contribution, _)) in contributions.extract_if(|_, (_, is_listed)| !*is_listed) {
            aggregate.remove(contribution);
        }
        self.set_state(State::Synced);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Length(usize);

    impl Aggregator for Length {
        type Contribution = usize;
        fn add(&mut self, json: &str) -> Option<usize> {
            self.0 += json.len();
            Some(json.len())
        }

        fn remove(&mut self, contribution: usize) {
            self.0 -= contribution;
        }
    }

    #[test]
    fn updates_deletions_and_relists_subtract_old_contributions() {
        let cache = AggregateCache::<Length>::default();
        let build_version =
            |name: &str| ObjectVersion { name: crate::rest::ObjectName::new("", name), ..ObjectVersion::default() };
        for (name, json) in [("a", "1"), ("b", "22"), ("c", "333"), ("a", "4444")] {
            cache.observe(&build_version(name), json, false);
        }
        cache.observe_deletion(&build_version("b"));
        assert_eq!(cache.lock_aggregate().0, 7);
        cache.begin_list();
        cache.observe(&build_version("c"), "333", true);
        cache.end_list();
        assert_eq!((cache.lock_aggregate().0, cache.state()), (3, State::Synced));
    }
}
