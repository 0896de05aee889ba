//! In-memory objects, with the versions and event history that list and watch requests need.
//!
//! For kinds that controllers read and write, see [`Builder::view`](crate::Builder::view). To serve computed objects,
//! pass a [`View`] to [`serve_view`].

mod in_memory_server;
mod selector;
mod serve;

pub(crate) use in_memory_server::InMemoryServer;
pub use serve::{Transform, ViewFormat, serve_transformed, serve_view};

use crate::Labels;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    sync::Arc,
    time::Duration,
};
use tokio::{sync::watch, time::Instant};

/// The number of events by which a watch may lag before it must relist.
const MAX_HISTORY_LENGTH: usize = 4096;
/// The time by which a watch may lag. Events retain their objects, so with only a length limit, infrequent changes
/// would accumulate in memory.
const MAX_HISTORY_AGE: Duration = Duration::from_secs(75);

/// Encodes `content` as an opaque token for a `resourceVersion` or `continue` parameter.
pub fn encode_token(content: &impl Serialize) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(content).unwrap_or_default())
}

/// Decodes a token from [`encode_token`].
pub fn decode_token<T: DeserializeOwned>(token: &str) -> Option<T> {
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()
}

/// An object that is built lazily, when it is read.
pub trait Item: Send + Sync {
    /// Returns the labels that selectors are matched against.
    fn labels(&self) -> Labels;
    /// Builds the object. [`ViewFormat::parse_version`] must return `version` for its `resourceVersion`.
    fn build_object(&self, version: u64) -> Value;
}

/// An object's key in a view.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id {
    /// The object's namespace.
    pub namespace: String,
    /// The object's name.
    pub name: String,
    /// The object's cluster, which distinguishes objects with the same namespace and name.
    pub cluster: String,
}

/// An object at one version.
#[derive(Clone)]
pub struct Entry {
    /// The object's key.
    pub id: Arc<Id>,
    version: u64,
    item: Arc<dyn Item>,
}

#[derive(Clone)]
struct Event {
    version: u64,
    old: Option<Entry>,
    new: Option<Entry>,
}

#[derive(Default)]
struct ViewState {
    entries: BTreeMap<Arc<Id>, Entry>,
    /// The events have consecutive versions, and the last has the view's current version.
    history: VecDeque<(Instant, Event)>,
}

/// The objects of one kind. A watch may lag by up to 4,096 events or 75 s.
pub struct View {
    state: Mutex<ViewState>,
    version: watch::Sender<u64>,
}

impl Default for View {
    /// The initial version is the current time, so that versions from an earlier view or another process are rejected.
    fn default() -> Self {
        let now = k8s_openapi::jiff::Timestamp::now().as_nanosecond();
        Self { state: Mutex::default(), version: watch::Sender::new(now.try_into().unwrap_or(1)) }
    }
}

impl View {
    /// Inserts or replaces the object `id`, or removes it if `item` is `None`. Returns the view's resulting version.
    pub fn set(&self, id: Id, item: Option<Arc<dyn Item>>) -> u64 {
        let mut state = self.state.lock();
        let id = Arc::new(id);
        let version = *self.version.borrow() + 1;
        let new = item.map(|item| Entry { id: id.clone(), version, item });
        let old = match new.clone() {
            Some(new) => state.entries.insert(id, new),
            None => state.entries.remove(&id),
        };
        if old.is_some() || new.is_some() {
            let expired_count = state.history.partition_point(|(time, _)| time.elapsed() > MAX_HISTORY_AGE);
            let excess_count = usize::from(state.history.len() == MAX_HISTORY_LENGTH);
            state.history.drain(..expired_count.max(excess_count));
            state.history.push_back((Instant::now(), Event { version, old, new }));
            self.version.send_replace(version);
        }
        *self.version.borrow()
    }

    /// Removes the objects for which `should_remove` returns true.
    pub fn remove_matching(&self, should_remove: impl Fn(&Id) -> bool) {
        let (_, entries) = self.list_range(Bound::Unbounded, |_| true);
        for entry in entries {
            if should_remove(&entry.id) {
                self.set(Id::clone(&entry.id), None);
            }
        }
    }

    /// Removes the objects for which `should_evict` returns true, when their state is no longer known. Watches end with
    /// 410 and must list again, so that none reports those objects as deleted.
    pub fn evict_matching(&self, should_evict: impl Fn(&Id) -> bool) {
        let mut state = self.state.lock();
        state.entries.retain(|id, _| !should_evict(id));
        state.history.clear();
        self.version.send_modify(|version| *version += 1);
    }

    /// Returns the view's version, and the entries from `start` while `is_in_range` returns true.
    fn list_range(&self, start: Bound<&Id>, is_in_range: impl Fn(&Id) -> bool) -> (u64, Vec<Entry>) {
        let state = self.state.lock();
        let entries = state.entries.range::<Id, _>((start, Bound::Unbounded)).take_while(|(id, _)| is_in_range(id));
        (*self.version.borrow(), entries.map(|(_, entry)| entry.clone()).collect())
    }

    /// Returns the entries for `namespace/name`, one per cluster.
    pub fn get_by_name(&self, namespace: &str, name: &str) -> Vec<Entry> {
        let first = Id { namespace: namespace.into(), name: name.into(), cluster: String::new() };
        self.list_range(Bound::Included(&first), |id| id.namespace == namespace && id.name == name).1
    }

    /// Returns the events after `version`, or `None` if the history does not contain all of them.
    fn get_events_after(&self, version: u64) -> Option<Vec<Event>> {
        let state = self.state.lock();
        let count = usize::try_from(self.version.borrow().checked_sub(version)?).ok()?;
        Some(state.history.range(state.history.len().checked_sub(count)?..).map(|(_, event)| event.clone()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Item for Labels {
        fn labels(&self) -> Labels {
            self.clone()
        }

        fn build_object(&self, _: u64) -> Value {
            serde_json::json!({"metadata": {"labels": self}})
        }
    }

    #[tokio::test(start_paused = true)]
    async fn expired_events_are_dropped_but_an_up_to_date_watch_continues() {
        let view = View::default();
        let item = Arc::new(Labels::new());
        let first = view.set(Id::default(), Some(item.clone()));
        let second = view.set(Id::default(), None);
        tokio::time::advance(2 * MAX_HISTORY_AGE).await;
        view.set(Id::default(), Some(Arc::new(Labels::new())));
        assert_eq!(Arc::strong_count(&item), 1);
        assert_eq!(
            [first, second].map(|version| view.get_events_after(version).map(|events| events.len())),
            [None, Some(1)]
        );
    }

    #[test]
    fn events_are_returned_only_if_the_history_is_complete() {
        let view = View::default();
        let start = *view.version.borrow();
        view.set(Id::default(), None);
        assert_eq!(view.get_events_after(start).map(|events| events.len()), Some(0));
        for _ in 0..=MAX_HISTORY_LENGTH {
            view.set(Id::default(), Some(Arc::new(Labels::new())));
        }
        let end = start + 1 + MAX_HISTORY_LENGTH as u64;
        for (version, expected) in
            [(start, None), (start + 1, Some(MAX_HISTORY_LENGTH)), (end, Some(0)), (end + 1, None), (0, None)]
        {
            assert_eq!(view.get_events_after(version).map(|events| events.len()), expected);
        }
    }
}
