//! Distributes objects to every cluster.
//!
//! ```
//! use multicluster::{federator::{Federator, FleetFederator}, k8s_openapi::api::core::v1::ConfigMap, rest::ApiType};
//! # #[tokio::main] async fn main() -> Result<(), multicluster::federator::Error> {
//! # let fake = multicluster::Fake::new();
//! # let manager = fake.manager();
//!
//! let federator = FleetFederator::start(manager, "settings");
//! let object = serde_json::json!({"metadata": {"namespace": "default", "name": "limits"}, "data": {"max": "3"}});
//! federator.distribute(&ApiType::of::<ConfigMap>(), &object)?;
//! // A cluster that is added later also receives the object.
//! fake.wait_until(|| fake.get::<ConfigMap>("late", "default/limits")["data"]["max"] == "3").await;
//! # Ok(()) }
//! ```

use crate::{
    Cluster, Manager, ObjectName,
    error::{ClientError, format_error, ignore_status_codes},
    queue::{Next, Priority, Queue},
    rest::ApiType,
    store::Listeners,
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

/// The default label for the ID of an object's origin cluster.
pub const ORIGIN_LABEL: &str = "submariner-io/clusterID";
/// The annotation that names the federator that manages an object.
pub const OWNER_ANNOTATION: &str = "multicluster.regatta.io/federator";
/// The maximum number of deletions that are retained for clusters that are added later.
const MAX_DELETIONS: usize = 10_000;

/// The reason why a federator rejected an object.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The name is empty, or the namespace does not match the kind's scope.
    #[error("the object has no name, or lacks the namespace that its kind needs")]
    Unnamed,
    /// An object with the same name is already distributed from this other origin.
    #[error("an object of that name comes from {0:?}")]
    OriginConflict(Option<String>),
}

/// Distributes objects to all clusters. `Ok` means that the request was accepted; the writes are asynchronous.
pub trait Federator: Send + Sync {
    /// Creates or updates `object` in every cluster. Its `status` is omitted, as is all metadata except the name,
    /// namespace, labels and annotations.
    fn distribute(&self, api: &ApiType, object: &Value) -> Result<(), Error>;
    /// Deletes the distributed object `name` from every cluster.
    fn delete(&self, api: &ApiType, name: &ObjectName) -> Result<(), Error>;
}

/// Accepts every request and does nothing, for a program that runs without other clusters.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoopFederator;

impl Federator for NoopFederator {
    fn distribute(&self, _: &ApiType, _: &Value) -> Result<(), Error> {
        Ok(())
    }

    fn delete(&self, _: &ApiType, _: &ObjectName) -> Result<(), Error> {
        Ok(())
    }
}

type Key = (ApiType, ObjectName);

/// The origin label's key, and the cluster ID that is its value.
type Origin = Option<(String, String)>;

#[derive(Clone, PartialEq)]
struct DesiredObject {
    /// `None` for a deletion.
    object: Option<Arc<Value>>,
    origin: Origin,
}

#[derive(Default)]
struct DesiredState {
    objects: HashMap<Key, DesiredObject>,
    deletions: VecDeque<Key>,
}

struct ClusterWorker {
    cluster: Cluster,
    queue: Queue<Key>,
    errors: Mutex<HashMap<Key, String>>,
}

struct FederatorState {
    name: String,
    desired_state: Mutex<DesiredState>,
    workers: Listeners<ClusterWorker>,
}

/// Writes to the provider's clusters with server-side apply while the manager is the leader. Each cluster is retried
/// independently.
///
/// It updates and deletes only objects whose [`OWNER_ANNOTATION`] is its own name. The desired state is in memory only,
/// so the caller must repeat its requests after a restart, as a controller does. It does not watch the distributed
/// objects.
#[derive(Clone)]
pub struct FleetFederator {
    shared: Arc<FederatorState>,
    origin_label: String,
    origin: Option<String>,
}

impl FleetFederator {
    /// Starts a federator. `name` is the field manager and the value of [`OWNER_ANNOTATION`].
    pub fn start(manager: &Manager, name: &str) -> Self {
        let shared = Arc::new(FederatorState {
            name: name.into(),
            desired_state: Mutex::default(),
            workers: Listeners::default(),
        });
        let manager_clone = manager.clone();
        let task_shared = shared.clone();
        manager.while_leading(move || {
            let manager = manager_clone.clone();
            let shared = task_shared.clone();
            async move { manager.for_each_cluster(move |cluster| shared.clone().run_worker(cluster)).await }
        });
        Self { shared, origin_label: ORIGIN_LABEL.into(), origin: None }
    }

    /// Sets the label that [`Self::from_cluster`] uses instead of [`ORIGIN_LABEL`].
    pub fn with_origin_label(self, label: &str) -> Self {
        Self { origin_label: label.into(), ..self }
    }

    /// Returns a handle to this federator for objects that originate in the cluster with the [ID](Cluster::id) `id`.
    ///
    /// Distributed objects get `id` as their origin label, and are not written to that cluster. An object whose origin
    /// label names another cluster is ignored, as is its deletion. A controller can therefore distribute every object
    /// that it observes in any cluster without causing a loop.
    pub fn from_cluster(&self, id: &str) -> Self {
        Self { origin: Some(id.into()), ..self.clone() }
    }

    /// Returns the clusters in which the object `name` is not synced yet, each with its last error, if any.
    pub fn pending(&self, api: &ApiType, name: &ObjectName) -> BTreeMap<String, Option<String>> {
        let key = (api.clone(), name.clone());
        let get_pending_entry = |worker: &Arc<ClusterWorker>| {
            let error = worker.errors.lock().get(&key).cloned();
            (error.is_some() || worker.queue.is_due_or_running(&key)).then(|| (worker.cluster.name().to_owned(), error))
        };
        self.shared.workers.list().iter().filter_map(get_pending_entry).collect()
    }

    fn set_desired(&self, key: Key, object: Option<Value>) -> Result<(), Error> {
        if key.1.name.is_empty() || key.0.namespaced == key.1.namespace.is_empty() {
            return Err(Error::Unnamed);
        }
        let desired = DesiredObject {
            object: object.map(Arc::new),
            origin: self.origin.clone().map(|id| (self.origin_label.clone(), id)),
        };
        let DesiredState { objects, deletions } = &mut *self.shared.desired_state.lock();
        match objects.get(&key) {
            Some(DesiredObject { object: Some(_), origin }) if *origin != desired.origin => {
                if desired.object.is_none() {
                    return Ok(());
                }
                return Err(Error::OriginConflict(origin.clone().map(|(_, id)| id)));
            }
            // A deletion observed in a target cluster must not replace the origin's deletion that caused it.
            Some(DesiredObject { object: None, origin }) if desired.object.is_none() && *origin != desired.origin => {
                return Ok(());
            }
            _ => {}
        }
        let is_deletion = desired.object.is_none();
        if objects.insert(key.clone(), desired).is_none_or(|previous| previous.object.is_some()) && is_deletion {
            deletions.push_back(key.clone());
        }
        if deletions.len() > MAX_DELETIONS
            && let Some(oldest) = deletions.pop_front()
            && objects.get(&oldest).is_some_and(|desired| desired.object.is_none())
        {
            objects.remove(&oldest);
        }
        for worker in &self.shared.workers.list() {
            worker.queue.add(key.clone(), Priority::High);
        }
        Ok(())
    }
}

impl Federator for FleetFederator {
    fn distribute(&self, api: &ApiType, object: &Value) -> Result<(), Error> {
        let metadata = &object["metadata"];
        let name = ObjectName::deserialize(metadata).map_err(|_| Error::Unnamed)?;
        if let Some(origin_id) = &self.origin
            && let Some(label_value) = metadata["labels"][&self.origin_label].as_str()
            && label_value != origin_id
        {
            return Ok(());
        }
        let mut desired_object = object.clone();
        desired_object["metadata"] = json!({});
        let retained_metadata = json!({
            "name": name.name,
            "namespace": metadata["namespace"],
            "labels": metadata["labels"],
            "annotations": metadata["annotations"],
        });
        json_patch::merge(
            &mut desired_object,
            &json!({"apiVersion": api.api_version(), "kind": api.kind, "metadata": retained_metadata, "status": null}),
        );
        json_patch::merge(
            &mut desired_object["metadata"],
            &json!({"annotations": {OWNER_ANNOTATION: self.shared.name}}),
        );
        if let Some(id) = &self.origin {
            json_patch::merge(&mut desired_object["metadata"], &json!({"labels": {&self.origin_label: id}}));
        }
        self.set_desired((api.clone(), name), Some(desired_object))
    }

    fn delete(&self, api: &ApiType, name: &ObjectName) -> Result<(), Error> {
        self.set_desired((api.clone(), name.clone()), None)
    }
}

impl FederatorState {
    async fn run_worker(self: Arc<Self>, cluster: Cluster) {
        let worker = Arc::new(ClusterWorker { cluster, queue: Queue::default(), errors: Mutex::default() });
        self.workers.add(&worker);
        for key in self.desired_state.lock().objects.keys() {
            worker.queue.add(key.clone(), Priority::Low);
        }
        let handle = |key: Key, _| {
            let shared = self.clone();
            let worker = worker.clone();
            async move {
                let Err(cause) = shared.sync_object(&worker.cluster, &key).await.map_err(|error| format_error(&error))
                else {
                    worker.errors.lock().remove(&key);
                    return Next::Done;
                };
                tracing::warn!(
                    cluster = worker.cluster.name(),
                    kind = key.0.kind,
                    object = %key.1,
                    "cannot federate an object; will retry"
                );
                worker.errors.lock().insert(key, cause);
                Next::Retry
            }
        };
        worker.queue.run(|| 8, handle).await;
    }

    async fn sync_object(&self, cluster: &Cluster, key: &Key) -> kube::Result<()> {
        let Some(DesiredObject { object, origin }) = self.desired_state.lock().objects.get(key).cloned() else {
            return Ok(());
        };
        if let Some((_, id)) = &origin
            && *id == cluster.id().await?
        {
            return Ok(());
        }
        let server = cluster.rest();
        let path = key.0.object_path(&key.1);
        let existing = server.get_opt::<Value>(&path).await?.map(|mut existing| existing["metadata"].take());
        let is_managed = |existing: &Value| {
            existing["annotations"][OWNER_ANNOTATION] == self.name
                && origin.iter().all(|(label, id)| existing["labels"][label] == *id)
        };
        match (object, existing) {
            (Some(_), Some(existing)) if !is_managed(&existing) => Err(ClientError::UnmanagedObject.into()),
            (Some(object), existing) => {
                // No object has `resourceVersion` 1, so that value makes the apply create-only. In both cases, a
                // concurrent write is not overwritten.
                let mut object = Value::clone(&object);
                object["metadata"]["resourceVersion"] =
                    existing.map_or(json!("1"), |existing| existing["resourceVersion"].clone());
                server.apply(&path, &self.name, &object).await.map(drop)
            }
            (None, Some(existing)) if is_managed(&existing) => {
                let uid = existing["uid"].as_str().unwrap_or_default();
                ignore_status_codes(server.delete(&path, uid, None).await, &[404]).map(drop)
            }
            (None, _) => Ok(()),
        }
    }
}
