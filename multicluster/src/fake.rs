//! A manager with in-memory clusters, for tests.

use crate::{Builder, Cluster, Kind, Manager, ObjectName, provider::Combined, rest::ApiType, view::InMemoryServer};
use k8s_openapi::api::core::v1::{Event, Namespace};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use std::{collections::HashMap, time::Duration};
use tokio::task::JoinHandle;

/// A running manager whose clusters, including the local one, are in memory. A cluster is created on first use.
///
/// The clusters store any kind, and support `resourceVersion` conflicts, watches, selectors and finalizers. They have
/// no schemas, defaults, discovery or garbage collection, and treat apply and strategic merge patches as merge patches.
/// See the [crate](crate)'s first example.
pub struct Fake {
    manager: Manager,
    servers: Mutex<HashMap<String, InMemoryServer>>,
    manager_task: JoinHandle<()>,
}

impl Default for Fake {
    fn default() -> Self {
        Self::new()
    }
}

impl Fake {
    /// Starts a manager with the default settings. Must be called inside a tokio runtime.
    pub fn new() -> Self {
        Self::from_builder(Manager::builder())
    }

    /// Starts a manager with the name and views of `builder`. Its provider is ignored.
    ///
    /// # Panics
    /// If the builder fails.
    #[allow(clippy::expect_used, reason = "it is for tests")]
    pub fn from_builder(builder: Builder) -> Self {
        let manager = builder.provider(Combined::default()).build().expect("the fake manager's settings are not valid");
        let manager_clone = manager.clone();
        let fake = Self {
            manager,
            servers: Mutex::default(),
            manager_task: tokio::spawn(async move { manager_clone.run(std::future::pending()).await }),
        };
        fake.get_or_create_server("");
        fake
    }

    /// Returns the manager to start controllers on.
    pub fn manager(&self) -> &Manager {
        &self.manager
    }

    fn get_or_create_server(&self, cluster: &str) -> InMemoryServer {
        if let Some(existing) = self.servers.lock().get(cluster) {
            return existing.clone();
        }
        let server = InMemoryServer::default();
        server.upsert(
            &ApiType::of::<Namespace>(),
            &json!({"metadata": {"name": "kube-system", "uid": format!("id-of-{cluster}")}}),
        );
        self.servers.lock().insert(cluster.into(), server.clone());
        match cluster {
            "" => self.manager.local().connection().set_server(Some(server.connect())),
            name => {
                self.manager.registry().upsert(name, None, Some(server.connect()));
            }
        }
        server
    }

    /// Returns the cluster `name`, whose ID is `id-of-NAME`. The empty name selects the local cluster.
    pub fn cluster(&self, name: &str) -> Cluster {
        self.get_or_create_server(name);
        self.manager.cluster(name).unwrap_or_else(|| self.manager.local().clone())
    }

    /// Removes `cluster` and discards its objects.
    pub fn remove(&self, cluster: &str) {
        self.servers.lock().remove(cluster);
        self.manager.registry().remove(cluster);
    }

    /// Adds or replaces `object`, which may be typed or JSON, in `cluster`.
    pub fn seed<K: Kind>(&self, cluster: &str, object: impl Serialize) {
        self.get_or_create_server(cluster).upsert(&ApiType::of::<K>(), &json!(object));
    }

    /// Returns the object `name` as JSON, or null if it does not exist.
    pub fn get<K: Kind>(&self, cluster: &str, name: impl Into<ObjectName>) -> Value {
        let ObjectName { namespace, name } = name.into();
        self.get_or_create_server(cluster).get(&ApiType::of::<K>(), &namespace, &name).unwrap_or_default()
    }

    /// Returns the sorted reasons of the Events in `cluster`.
    pub fn list_event_reasons(&self, cluster: &str) -> Vec<String> {
        let mut reasons: Vec<_> = self
            .get_or_create_server(cluster)
            .list(&ApiType::of::<Event>())
            .iter()
            .filter_map(|event| Some(event["reason"].as_str()?.to_owned()))
            .collect();
        reasons.sort();
        reasons
    }

    /// Polls `condition` until it returns true, while the controllers run.
    ///
    /// # Panics
    /// After a timeout of one minute.
    pub async fn wait_until(&self, condition: impl Fn() -> bool) {
        let started = tokio::time::Instant::now();
        while !condition() {
            assert!(started.elapsed() < Duration::from_secs(60), "the condition never held");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        self.manager_task.abort();
    }
}
