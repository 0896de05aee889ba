//! The registry of a manager's current clusters.

use crate::{
    Cluster, client, cluster::SharedConfig, kubeconfig::ConnectionConfig, provider::DiscoveredCluster,
    rest::RestClient, store::Listeners,
};
use parking_lot::{Mutex, ReentrantMutex};
use std::{collections::BTreeMap, sync::Arc};

/// The event that a [`Manager::on_cluster`](crate::Manager::on_cluster) handler receives.
#[derive(Clone, Debug)]
pub enum ClusterEvent {
    /// The cluster was discovered. It may not be reachable yet.
    Added(Cluster),
    /// The cluster's connection configuration or labels changed.
    Updated(Cluster),
    /// The cluster was removed, and its tasks are cancelled.
    Removed(Cluster),
}

pub type Handler = dyn Fn(&ClusterEvent) + Send + Sync;

/// The provider's record (`None` for a fake cluster), and the cluster (`None` if its configuration is invalid).
type RegistryEntry = (Option<DiscoveredCluster>, Option<Cluster>);

pub struct ClusterRegistry {
    shared: Arc<SharedConfig>,
    entries: Mutex<BTreeMap<String, RegistryEntry>>,
    /// The clusters that the last sync rejected for an empty or duplicate name, so that each is logged once.
    rejected: Mutex<Vec<String>>,
    handlers: Listeners<Handler>,
    /// Held across each change and its events, so that all handlers see the same order. It is reentrant because a
    /// handler may add another handler.
    update_lock: ReentrantMutex<()>,
}

impl ClusterRegistry {
    pub fn new(shared: &Arc<SharedConfig>) -> Self {
        Self {
            shared: shared.clone(),
            entries: Mutex::default(),
            rejected: Mutex::default(),
            handlers: Listeners::default(),
            update_lock: ReentrantMutex::new(()),
        }
    }

    pub fn get(&self, name: &str) -> Option<Cluster> {
        self.entries.lock().get(name)?.1.clone()
    }

    pub fn list(&self) -> Vec<Cluster> {
        self.entries.lock().values().filter_map(|(_, cluster)| cluster.clone()).collect()
    }

    pub fn add_handler(&self, handler: &Arc<Handler>) {
        let _guard = self.update_lock.lock();
        self.handlers.add(handler);
        for cluster in self.list() {
            handler(&ClusterEvent::Added(cluster));
        }
    }

    fn notify_handlers(&self, event: &ClusterEvent) {
        for handler in &self.handlers.list() {
            handler(event);
        }
    }

    pub fn remove(&self, name: &str) {
        let _guard = self.update_lock.lock();
        let removed = self.entries.lock().remove(name);
        if let Some((_, Some(cluster))) = removed {
            tracing::info!(cluster = name, "a cluster has left");
            cluster.shut_down();
            self.notify_handlers(&ClusterEvent::Removed(cluster));
        }
    }

    /// Adds or updates the cluster `name`. If `server` is `None`, the cluster keeps its current server.
    pub fn upsert(&self, name: &str, discovered: Option<DiscoveredCluster>, server: Option<RestClient>) -> Cluster {
        let _guard = self.update_lock.lock();
        let existing = self.get(name);
        let cluster = existing.clone().unwrap_or_else(|| Cluster::new(name, &self.shared, None));
        if let Some(discovered) = &discovered {
            cluster.set_metadata(discovered.labels.clone(), discovered.id.clone());
        }
        if let Some(server) = server {
            cluster.connection().set_server(Some(server));
        }
        self.entries.lock().insert(name.into(), (discovered, Some(cluster.clone())));
        tracing::info!(cluster = name, "a cluster {}", if existing.is_some() { "has changed" } else { "was found" });
        let event = match existing {
            Some(_) => ClusterEvent::Updated(cluster.clone()),
            None => ClusterEvent::Added(cluster.clone()),
        };
        self.notify_handlers(&event);
        cluster
    }

    /// Adds, updates and removes clusters to match `discovered_clusters`. On a name conflict, the `origin` that already
    /// has the name keeps it.
    pub fn sync_clusters(&self, discovered_clusters: Vec<DiscoveredCluster>) {
        let _guard = self.update_lock.lock();
        let mut desired = BTreeMap::<String, DiscoveredCluster>::new();
        let mut rejected = Vec::new();
        for discovered in discovered_clusters {
            let owns_name = self.entries.lock().get(&discovered.name).is_some_and(|(current, _)| {
                current.as_ref().is_some_and(|current| current.origin == discovered.origin)
            });
            let duplicate = if discovered.name.is_empty() || (desired.contains_key(&discovered.name) && !owns_name) {
                Some(discovered)
            } else {
                desired.insert(discovered.name.clone(), discovered)
            };
            rejected.extend(duplicate.map(|duplicate| format!("{:?} of {}", duplicate.name, duplicate.origin)));
        }
        let previously_rejected = std::mem::replace(&mut *self.rejected.lock(), rejected.clone());
        for source in rejected.iter().filter(|source| !previously_rejected.contains(source)) {
            tracing::warn!(source, "a cluster's name is empty or already in use");
        }
        let removed_names: Vec<_> =
            self.entries.lock().keys().filter(|name| !desired.contains_key(*name)).cloned().collect();
        for name in &removed_names {
            self.remove(name);
        }
        for discovered in desired.into_values() {
            self.sync_cluster(discovered);
        }
    }

    fn sync_cluster(&self, discovered: DiscoveredCluster) {
        let previous = match self.entries.lock().get(&discovered.name) {
            Some((Some(previous), _)) if *previous == discovered => return,
            Some((previous, Some(_))) => previous.clone(),
            _ => None,
        };
        let name = discovered.name.clone();
        let server = match previous {
            Some(previous) if previous.origin == discovered.origin && previous.config == discovered.config => Ok(None),
            previous => {
                if previous.is_some_and(|previous| previous.origin != discovered.origin) {
                    self.remove(&name);
                }
                let connect = |config: ConnectionConfig| {
                    config.connect(client::Options::default()).map_err(|error| error.to_string())
                };
                discovered.config.clone().and_then(connect).map(Some)
            }
        };
        match server {
            Ok(server) => {
                self.upsert(&name, Some(discovered), server);
            }
            Err(cause) => {
                tracing::warn!(cluster = name, source = discovered.origin, cause, "a cluster cannot be used");
                self.remove(&name);
                self.entries.lock().insert(name, (Some(discovered), None));
            }
        }
    }
}
