//! A cache that any number of controllers can subscribe to.

use super::{Cache, Change, Source};
use crate::{
    connection::Connection,
    rest::{ApiType, ObjectName},
    subscribers::Subscribers,
};
use std::{ops::Deref, sync::Arc};

/// Parses an object's JSON, given its previous cached value.
pub type ParseFnPointer<T> = fn(&str, Option<&T>) -> serde_json::Result<T>;

/// A change that the cache has already applied.
pub struct ObjectChange<T> {
    /// The object's namespace and name.
    pub name: ObjectName,
    /// `None` if the object was added.
    pub old: Option<Arc<T>>,
    /// `None` if the object was removed.
    pub new: Option<Arc<T>>,
}

impl<T> ObjectChange<T> {
    /// Iterates over the old and the new version, where they exist.
    pub fn iter_versions(&self) -> impl Iterator<Item = &Arc<T>> {
        self.old.iter().chain(&self.new)
    }

    /// Returns true if the object was added or removed, or if `get_value` differs between its versions.
    pub fn affects<V: PartialEq>(&self, get_value: impl Fn(&T) -> V) -> bool {
        self.old.as_deref().map(&get_value) != self.new.as_deref().map(&get_value)
    }
}

/// A [`Cache`] with its source, whose changes go to any number of subscribers.
pub struct SharedCache<T> {
    source: Source,
    cache: Cache<T>,
    changes: Arc<Subscribers<ObjectChange<T>>>,
}

impl<T> Deref for SharedCache<T> {
    type Target = Cache<T>;
    fn deref(&self) -> &Cache<T> {
        &self.cache
    }
}

impl<T: 'static> SharedCache<T> {
    /// Creates an empty cache. [`Self::run_watch`] fills it.
    pub fn new(source: impl Into<Source>, parse: ParseFnPointer<T>) -> Self {
        let changes = Arc::<Subscribers<ObjectChange<T>>>::default();
        let subscribers = changes.clone();
        let notify = move |change: Change<'_, T>| {
            if let Change::Object { name, old, new, .. } = change {
                subscribers.notify(&ObjectChange { name: name.clone(), old: old.cloned(), new: new.cloned() });
            }
        };
        Self { source: source.into(), cache: Cache::new(parse, notify), changes }
    }

    /// See [`Subscribers::subscribe`]. Objects that are already cached are not replayed.
    pub fn subscribe<S: Send + Sync + 'static>(
        &self,
        subscriber: &Arc<S>,
        handle: impl Fn(&S, &ObjectChange<T>) + Send + Sync + 'static,
    ) {
        self.changes.subscribe(subscriber, handle);
    }

    /// Returns the type of the cached objects.
    pub fn get_api(&self) -> &ApiType {
        &self.source.api
    }

    /// Lists and watches the source until the future is dropped.
    pub async fn run_watch(&self, connection: &Connection) {
        self.cache.run_watch(connection, &self.source).await;
    }
}
