//! The pair of caches for a kind that has a namespaced and a cluster-scoped form.

use multicluster::{
    cache::{ObjectChange, ParseFnPointer, SharedCache},
    connection::Connection,
    rest::{ApiType, ObjectName},
};
use std::sync::Arc;

/// The caches of a namespaced kind and its cluster-scoped counterpart. An empty namespace selects the latter.
pub struct ScopedCachePair<T> {
    namespaced: SharedCache<T>,
    cluster_scoped: SharedCache<T>,
}

impl<T: 'static> ScopedCachePair<T> {
    pub fn new(namespaced: ApiType, parse: ParseFnPointer<T>) -> Self {
        Self {
            cluster_scoped: SharedCache::new(namespaced.to_cluster_scoped(), parse),
            namespaced: SharedCache::new(namespaced, parse),
        }
    }

    pub fn subscribe<S: Send + Sync + 'static>(
        &self,
        subscriber: &Arc<S>,
        handle: impl Fn(&S, &ObjectChange<T>) + Copy + Send + Sync + 'static,
    ) {
        self.namespaced.subscribe(subscriber, handle);
        self.cluster_scoped.subscribe(subscriber, handle);
    }

    pub fn get_api(&self, namespace: &str) -> &ApiType {
        self.get_cache(namespace).get_api()
    }

    pub(crate) fn get_cache(&self, namespace: &str) -> &SharedCache<T> {
        if namespace.is_empty() { &self.cluster_scoped } else { &self.namespaced }
    }

    pub fn get(&self, name: &ObjectName) -> Option<Arc<T>> {
        self.get_cache(&name.namespace).get(name)
    }

    pub fn get_path(&self, name: &ObjectName) -> String {
        self.get_api(&name.namespace).object_path(name)
    }

    /// Caches the `response` to a write of the object `name`.
    pub fn insert_write_response(&self, name: &ObjectName, response: &str) {
        self.get_cache(&name.namespace).insert_write_response(response);
    }

    /// Returns the objects in `namespace`, or the cluster-scoped ones if it is empty.
    pub fn list_in_namespace(&self, namespace: &str) -> Vec<Arc<T>> {
        self.get_cache(namespace).filter_map(namespace, |_, object| Some(object.clone()))
    }

    pub fn list_all(&self) -> impl Iterator<Item = Arc<T>> {
        self.namespaced.list().into_iter().chain(self.cluster_scoped.list())
    }

    pub async fn run_watch(&self, hub: &Connection) {
        tokio::join!(self.namespaced.run_watch(hub), self.cluster_scoped.run_watch(hub));
    }

    pub async fn wait_until_synced(&self) {
        tokio::join!(self.namespaced.wait_until_synced(), self.cluster_scoped.wait_until_synced());
    }
}
