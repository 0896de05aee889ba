//! An informer cache that stores only the parsed form of each object that its owner needs.
//!
//! kube's reflector `Store` is not used, because it reports no deletions after a relist, and a `DynamicObject` is
//! several times larger than its JSON.
//!
//! [`Cache::insert_write_response`] gives the owner read-your-writes consistency. It relies on the `resourceVersion`s
//! of a kind being increasing integers, as they are in kube-apiserver.

mod aggregate;
mod informer;
mod list_watch;
mod shared;

pub use aggregate::{AggregateCache, Aggregator};
pub use informer::Informer;
pub use list_watch::Source;
pub use shared::{ObjectChange, ParseFnPointer, SharedCache};

use crate::{connection::Connection, error::RequestFailure, panics, rest::ObjectName};
use list_watch::WatchSink;
use parking_lot::{Mutex, RwLock};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

/// The synchronization state of a cache.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum State {
    /// No list has completed on the current connection.
    #[default]
    Loading,
    /// The last list succeeded, and the cache applies watch events.
    Synced,
    /// The last list failed with this message. The entries may be stale.
    Failing(RequestFailure),
}

/// A notification to a cache's owner. Notifications are serialized, and are sent after the cache is updated.
pub enum Change<'a, T> {
    /// An object was added, updated or removed.
    Object {
        /// The object's namespace and name.
        name: &'a ObjectName,
        /// The previous value; `None` if the object was added.
        old: Option<&'a Arc<T>>,
        /// The current value; `None` if the object was removed.
        new: Option<&'a Arc<T>>,
        /// True if a `DELETED` watch event caused the removal (the object was deleted or no longer matches the
        /// selector). False if the object was only missing from a relist.
        from_delete_event: bool,
    },
    /// [`Cache::state`] has changed.
    State,
}

type ParseFn<T> = dyn Fn(&str, Option<&T>) -> serde_json::Result<T> + Send + Sync;
type NotifyFn<T> = dyn Fn(Change<'_, T>) + Send + Sync;

/// The objects of a [`Source`], each parsed into a `T`.
///
/// ```
/// use multicluster::{Source, cache::Cache, connection::Connection, k8s_openapi::api::core::v1::Namespace};
/// # #[tokio::main] async fn main() {
/// # let fake = multicluster::Fake::new();
/// # let server = fake.cluster("a").rest().clone();
///
/// let connection = Connection::new(server);
/// let sizes = Cache::new(|json, _| Ok(json.len()), |_| {}).spawn(&connection, Source::of::<Namespace>());
/// sizes.wait_until_synced().await;
/// assert!(sizes.get(&"kube-system".into()).is_some());
/// # }
/// ```
pub struct Cache<T> {
    entries: RwLock<BTreeMap<ObjectName, Entry<T>>>,
    /// The objects whose latest version the parser rejected.
    unreadable: RwLock<BTreeSet<ObjectName>>,
    state: tokio::sync::watch::Sender<State>,
    last_deletion_version: AtomicU64,
    /// Held across each change and its notification.
    progress: Mutex<WatchProgress>,
    parse: Box<ParseFn<T>>,
    notify: Box<NotifyFn<T>>,
}

struct Entry<T> {
    value: Arc<T>,
    version: u64,
    /// True if the value came from a write response and the watch has not reached its version.
    is_ahead_of_watch: bool,
}

#[derive(Default)]
struct WatchProgress {
    max_watched_version: u64,
    listed_names: HashSet<ObjectName>,
}

/// An object's name and `resourceVersion`.
#[derive(Clone, Debug, Default)]
struct ObjectVersion {
    name: ObjectName,
    resource_version: String,
}

impl ObjectVersion {
    fn from_json(json: &str) -> serde_json::Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Metadata {
            namespace: String,
            name: String,
            resource_version: String,
        }
        #[derive(Deserialize)]
        struct Object {
            metadata: Metadata,
        }
        let Metadata { namespace, name, resource_version } = serde_json::from_str::<Object>(json)?.metadata;
        Ok(Self { name: ObjectName { namespace, name }, resource_version })
    }

    /// Returns 0 if the `resourceVersion` is not an integer. Such objects are cached from lists and watches only.
    fn numeric_version(&self) -> u64 {
        self.resource_version.parse().unwrap_or(0)
    }
}

impl<T> Cache<T> {
    /// `parse` receives an object's JSON and its previous cached value. If it fails, it is retried without
    /// `managedFields`; see also [`Self::is_unreadable`]. `notify` must not block.
    pub fn new(
        parse: impl Fn(&str, Option<&T>) -> serde_json::Result<T> + Send + Sync + 'static,
        notify: impl Fn(Change<'_, T>) + Send + Sync + 'static,
    ) -> Self {
        Self {
            entries: RwLock::default(),
            unreadable: RwLock::default(),
            state: tokio::sync::watch::Sender::default(),
            last_deletion_version: AtomicU64::new(0),
            progress: Mutex::default(),
            parse: Box::new(parse),
            notify: Box::new(notify),
        }
    }

    /// Returns the cached value of the object `name`.
    pub fn get(&self, name: &ObjectName) -> Option<Arc<T>> {
        self.entries.read().get(name).map(|entry| entry.value.clone())
    }

    /// Returns true if the object exists, but the parser rejected its latest version. [`Self::get`] then returns the
    /// last accepted version or `None`, neither of which is current.
    pub fn is_unreadable(&self, name: &ObjectName) -> bool {
        self.unreadable.read().contains(name)
    }

    /// Returns the `resourceVersion` of the latest deletion event, or 0. Within `notify`, it is that of the change
    /// reported.
    pub fn get_last_deletion_version(&self) -> u64 {
        self.last_deletion_version.load(Ordering::Relaxed)
    }

    /// Collects the `Some` results of `map` over the objects in `namespace`, or over all objects if it is empty, sorted
    /// by name.
    pub fn filter_map<R>(&self, namespace: &str, mut map: impl FnMut(&ObjectName, &Arc<T>) -> Option<R>) -> Vec<R> {
        let entries = self.entries.read();
        let scope = entries.range(ObjectName::new(namespace, "")..);
        let scope = scope.take_while(|(name, _)| namespace.is_empty() || name.namespace == namespace);
        scope.filter_map(|(name, entry)| map(name, &entry.value)).collect()
    }

    /// Returns all objects, sorted by namespace and name.
    pub fn list(&self) -> Vec<Arc<T>> {
        self.filter_map("", |_, value| Some(value.clone()))
    }

    /// Returns the synchronization state.
    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    /// Waits, without a timeout, until the state is [`State::Synced`].
    pub async fn wait_until_synced(&self) {
        // The sender lives as long as `self`.
        let _ = self.state.subscribe().wait_for(|state| *state == State::Synced).await;
    }

    /// Caches the write response `json`, unless the cache or the watch has already reached its `resourceVersion`.
    pub fn insert_write_response(&self, json: &str) {
        let Ok(object_version) = ObjectVersion::from_json(json) else { return };
        let progress = self.progress.lock();
        let cached_version = self.entries.read().get(&object_version.name).map_or(0, |entry| entry.version);
        if object_version.numeric_version() > progress.max_watched_version.max(cached_version) {
            self.upsert(&object_version, json, true);
        }
    }

    /// Lists and watches `source` until the future is dropped.
    pub async fn run_watch(&self, connection: &Connection, source: &Source) {
        list_watch::run_watch(self, connection, source).await;
    }

    fn remove(&self, name: &ObjectName, from_delete_event: bool) {
        let old = self.entries.write().remove(name);
        self.unreadable.write().remove(name);
        if let Some(old) = old {
            (self.notify)(Change::Object { name, old: Some(&old.value), new: None, from_delete_event });
        }
    }

    fn upsert(&self, object_version: &ObjectVersion, json: &str, is_ahead_of_watch: bool) {
        let name = &object_version.name;
        let old = self.get(name);
        // A panic for one object must not end the watch, and with it the process.
        let parse = |json: &str| {
            panics::catch_sync(|| (self.parse)(json, old.as_deref()))
                .unwrap_or_else(|panic| Err(serde::de::Error::custom(panic)))
        };
        match parse(json).or_else(|error| parse(&remove_managed_fields(json)?).map_err(|_| error)).map(Arc::new) {
            Ok(new) => {
                self.entries.write().insert(
                    name.clone(),
                    Entry { value: new.clone(), version: object_version.numeric_version(), is_ahead_of_watch },
                );
                self.unreadable.write().remove(name);
                (self.notify)(Change::Object { name, old: old.as_ref(), new: Some(&new), from_delete_event: false });
            }
            // The error message is not logged, because it could quote the object.
            Err(error) => {
                self.unreadable.write().insert(name.clone());
                tracing::warn!(object = %name, column = error.column(), "cannot parse the latest version of an object");
            }
        }
    }
}

/// Any client that may write an object can put a timestamp into its `managedFields` that typed parsers reject.
fn remove_managed_fields(json: &str) -> serde_json::Result<String> {
    type Fields<'a> = BTreeMap<String, &'a RawValue>;
    let mut object: Fields = serde_json::from_str(json)?;
    let mut metadata: Fields = serde_json::from_str(object.get("metadata").map_or("{}", |raw| raw.get()))?;
    metadata.remove("managedFields");
    let metadata = to_raw_value(&metadata)?;
    object.insert("metadata".into(), &metadata);
    serde_json::to_string(&object)
}

impl<T> WatchSink for Cache<T> {
    fn set_state(&self, state: State) -> bool {
        let _progress = self.progress.lock();
        let has_changed = self.state.send_replace(state.clone()) != state;
        if has_changed {
            (self.notify)(Change::State);
        }
        has_changed
    }

    fn begin_list(&self) {
        // The reset lets the cache accept lower `resourceVersion`s after the server is restored from a backup.
        let mut progress = self.progress.lock();
        *progress = WatchProgress::default();
        for entry in self.entries.write().values_mut() {
            entry.is_ahead_of_watch = false;
        }
    }

    fn observe(&self, object_version: &ObjectVersion, json: &str, is_from_list: bool) {
        let mut progress = self.progress.lock();
        progress.max_watched_version = progress.max_watched_version.max(object_version.numeric_version());
        if is_from_list {
            progress.listed_names.insert(object_version.name.clone());
        }
        if let Some(entry) = self.entries.write().get_mut(&object_version.name).filter(|entry| entry.is_ahead_of_watch)
            && entry.version >= object_version.numeric_version()
        {
            entry.is_ahead_of_watch = entry.version > object_version.numeric_version();
            return;
        }
        self.upsert(object_version, json, false);
    }

    fn observe_deletion(&self, object_version: &ObjectVersion) {
        let mut progress = self.progress.lock();
        let version = object_version.numeric_version();
        progress.max_watched_version = progress.max_watched_version.max(version);
        let has_newer_write = self
            .entries
            .read()
            .get(&object_version.name)
            .is_some_and(|entry| entry.is_ahead_of_watch && entry.version > version);
        if !has_newer_write {
            self.last_deletion_version.store(version, Ordering::Relaxed);
            self.remove(&object_version.name, true);
        }
    }

    fn end_list(&self) {
        let mut progress = self.progress.lock();
        let listed_names = std::mem::take(&mut progress.listed_names);
        let missing_names: Vec<_> = self
            .entries
            .read()
            .iter()
            .filter(|(name, entry)| !entry.is_ahead_of_watch && !listed_names.contains(*name))
            .map(|(name, _)| name.clone())
            .collect();
        for name in &missing_names {
            self.remove(name, false);
        }
        self.unreadable.write().retain(|name| listed_names.contains(name));
        drop(progress);
        self.set_state(State::Synced);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Fixture {
        cache: Cache<u64>,
        removals: Arc<Mutex<Vec<bool>>>,
    }

    fn build_object(version: u64) -> (ObjectVersion, String) {
        let json = format!(r#"{{"metadata": {{"name": "a", "resourceVersion": "{version}"}}}}"#);
        (ObjectVersion::from_json(&json).unwrap(), json)
    }

    impl Fixture {
        fn new() -> Self {
            let removals = Arc::new(Mutex::new(Vec::new()));
            let log = removals.clone();
            let notify = move |change: Change<'_, u64>| {
                if let Change::Object { new: None, from_delete_event, .. } = change {
                    log.lock().push(from_delete_event);
                }
            };
            Self {
                cache: Cache::new(|json, _| Ok(ObjectVersion::from_json(json)?.numeric_version()), notify),
                removals,
            }
        }

        fn observe_version(&self, version: u64, is_from_list: bool) {
            let (object_version, json) = build_object(version);
            self.cache.observe(&object_version, &json, is_from_list);
        }

        fn get_cached_version(&self) -> Option<u64> {
            self.cache.get(&ObjectName::new("", "a")).as_deref().copied()
        }
    }

    #[test]
    fn an_object_is_unreadable_until_it_is_corrected_or_deleted() {
        let cache = Cache::<k8s_openapi::api::core::v1::ConfigMap>::typed(|_| {});
        let name = ObjectName::new("", "a");
        let observe = |metadata: &str, data: &str| {
            let json = format!(r#"{{"metadata": {{"name": "a" {metadata}}}, "data": {data}}}"#);
            cache.observe(&ObjectVersion::from_json(&json).unwrap(), &json, false);
            (cache.get(&name).is_some(), cache.is_unreadable(&name))
        };
        assert_eq!(observe("", "1"), (false, true));
        assert_eq!(observe(r#", "managedFields": [{"time": "9999-12-31T23:59:59Z"}]"#, "{}"), (true, false));
        assert_eq!(observe("", "1"), (true, true));
        cache.observe_deletion(&build_object(9).0);
        assert!(!cache.is_unreadable(&name));
    }

    #[test]
    fn a_lagging_watch_does_not_undo_a_write() {
        let fixture = Fixture::new();
        fixture.cache.insert_write_response(&build_object(5).1);
        fixture.observe_version(3, false);
        fixture.cache.observe_deletion(&build_object(4).0);
        assert_eq!(fixture.get_cached_version(), Some(5));
        fixture.observe_version(6, false);
        assert_eq!(fixture.get_cached_version(), Some(6));
    }

    #[test]
    fn a_late_write_response_does_not_restore_a_deleted_object() {
        let fixture = Fixture::new();
        fixture.observe_version(5, false);
        fixture.cache.observe_deletion(&build_object(6).0);
        fixture.cache.insert_write_response(&build_object(5).1);
        assert_eq!((fixture.get_cached_version(), fixture.removals.lock().clone()), (None, vec![true]));
    }

    #[test]
    fn a_relist_retains_a_concurrent_write_and_removes_missing_objects_without_a_delete_event() {
        let fixture = Fixture::new();
        fixture.cache.begin_list();
        fixture.cache.insert_write_response(&build_object(5).1);
        fixture.cache.end_list();
        assert_eq!(fixture.get_cached_version(), Some(5));
        fixture.cache.begin_list();
        fixture.cache.end_list();
        assert_eq!((fixture.get_cached_version(), fixture.removals.lock().clone()), (None, vec![false]));
    }

    #[test]
    fn a_relist_accepts_lower_versions_after_a_restore() {
        let fixture = Fixture::new();
        fixture.cache.insert_write_response(&build_object(900).1);
        fixture.cache.begin_list();
        fixture.observe_version(7, true);
        fixture.cache.end_list();
        fixture.cache.insert_write_response(&build_object(8).1);
        assert_eq!(fixture.get_cached_version(), Some(8));
    }
}
