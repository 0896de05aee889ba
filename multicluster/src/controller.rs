//! A controller that runs one reconciler in every cluster.

use crate::{
    Cluster, Handle, Kind, Manager, Object, Source, panics,
    queue::{Next, Priority, Queue},
    reconciler::{ReconcileError, Reconciler, run_reconciler},
    rest::{ApiType, ObjectName},
    store::{Listener, RawObject, Store},
};
use kube::core::{NamespaceResourceScope, PartialObjectMeta};
use std::{fmt::Display, marker::PhantomData, sync::Arc};
use tokio::time::Instant;

/// A request to reconcile one object.
#[derive(Debug)]
pub struct Request<K> {
    /// The object's cluster.
    pub cluster: Cluster,
    /// The object's namespace and name.
    pub name: ObjectName,
    /// The cached object. `None` if it was deleted, or does not match the controller's source.
    pub object: Option<K>,
}

impl<K: Kind<Scope = NamespaceResourceScope>> Request<K> {
    /// Returns an API for this kind in the object's cluster and namespace.
    pub fn api(&self) -> kube::Api<K> {
        kube::Api::namespaced(self.cluster.client(), &self.name.namespace)
    }
}

/// The clusters in which a controller runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clusters {
    /// The provider's clusters. This is the default if the manager has a provider.
    Provided,
    /// The local cluster only.
    Local,
    /// The provider's clusters and the local cluster.
    All,
}

type Mapper = dyn Fn(&Cluster, &ObjectName, &RawObject) -> Vec<ObjectName> + Send + Sync;

struct Watch {
    source: Source,
    is_local: bool,
    map: Arc<Mapper>,
}

/// Configures the watches that trigger a reconciler.
///
/// Each cluster has its own work queue. An object is never reconciled concurrently; changes during a reconcile are
/// coalesced into one more. An error or a panic is retried after 10 ms, doubling up to 30 s.
///
/// ```
/// use multicluster::{Controller, Next, ObjectName, Request, Source};
/// use multicluster::k8s_openapi::api::{apps::v1::Deployment, core::v1::{ConfigMap, Service}};
/// # #[tokio::main] async fn main() {
/// # let fake = multicluster::Fake::new();
/// # let manager = fake.manager();
///
/// let controller = Controller::for_kind::<Deployment>()
///     .owns(Source::of::<Service>())
///     .watches(Source::of::<ConfigMap>().with_labels("app"), |_, map: ConfigMap| {
///         let app = map.metadata.labels.and_then(|mut labels| labels.remove("app"));
///         Vec::from_iter(map.metadata.namespace.zip(app).map(|(namespace, app)| ObjectName::new(namespace, app)))
///     })
///     .start(manager, async |request: Request<Deployment>| {
///         println!("{} in {}", request.name, request.cluster.name());
///         Ok::<_, String>(Next::Done)
///     });
/// controller.stop();
/// # }
/// ```
#[must_use = "a controller does nothing until it is started"]
pub struct Controller<K = ()> {
    source: Source,
    watches: Vec<Watch>,
    clusters: Option<Clusters>,
    concurrency: usize,
    kind: PhantomData<fn() -> K>,
}

impl Controller {
    /// Creates a controller for all objects of kind `K`.
    pub fn for_kind<K: Kind>() -> Controller<K> {
        Self::for_source(Source::of::<K>())
    }

    /// Creates a controller for the objects of `source`. For a kind that is known only at run time, pass an
    /// [`ApiType`].
    pub fn for_source<K: Object>(source: impl Into<Source>) -> Controller<K> {
        let source = source.into();
        let primary_watch =
            Watch { source: source.clone(), is_local: false, map: Arc::new(|_, name, _| vec![name.clone()]) };
        Controller { source, watches: vec![primary_watch], clusters: None, concurrency: 4, kind: PhantomData }
    }
}

impl<K: Object> Controller<K> {
    fn add_watch<W: Object>(
        mut self,
        source: Source,
        is_local: bool,
        map: impl Fn(&Cluster, W) -> Vec<ObjectName> + Send + Sync + 'static,
    ) -> Self {
        let map = Arc::new(move |cluster: &Cluster, _: &ObjectName, raw_object: &RawObject| {
            raw_object.parse().map(|object| map(cluster, object)).unwrap_or_default()
        });
        self.watches.push(Watch { source, is_local, map });
        self
    }

    /// Watches `source`, and reconciles the controller owner of each changed object.
    pub fn owns(self, source: impl Into<Source>) -> Self {
        let ApiType { group, kind, namespaced, .. } = self.source.api.clone();
        self.add_watch(source.into(), false, move |_, PartialObjectMeta { metadata, .. }: PartialObjectMeta| {
            let namespace = metadata.namespace.filter(|_| namespaced).unwrap_or_default();
            let owners = metadata.owner_references.into_iter().flatten().filter(|owner| {
                owner.controller == Some(true)
                    && owner.kind == kind
                    && owner.api_version.rsplit_once('/').map_or("", |(group, _)| group) == group
            });
            owners.map(|owner| ObjectName::new(&namespace, owner.name)).collect()
        })
    }

    /// Watches `source` in the same cluster, and reconciles the objects that `map` returns for each changed object.
    /// `map` is called for the old and the new version, and must not block.
    pub fn watches<W: Object>(
        self,
        source: impl Into<Source>,
        map: impl Fn(&Cluster, W) -> Vec<ObjectName> + Send + Sync + 'static,
    ) -> Self {
        self.add_watch(source.into(), false, map)
    }

    /// Like [`Self::watches`], but watches the local cluster. `map` is called once for each cluster that the controller
    /// runs in.
    pub fn watches_local<W: Object>(
        self,
        source: impl Into<Source>,
        map: impl Fn(&Cluster, W) -> Vec<ObjectName> + Send + Sync + 'static,
    ) -> Self {
        self.add_watch(source.into(), true, map)
    }

    /// Sets the clusters in which the controller runs.
    pub fn clusters(self, clusters: Clusters) -> Self {
        Self { clusters: Some(clusters), ..self }
    }

    /// Sets the maximum number of concurrent reconciles per cluster. The default is 4.
    pub fn concurrency(self, limit: usize) -> Self {
        Self { concurrency: limit.max(1), ..self }
    }

    /// Runs `reconcile` in all current and future clusters while the manager is the leader. When a cluster is removed
    /// or the controller is stopped, its running reconciles are cancelled and its unshared watches stop.
    pub fn start<F, E>(self, manager: &Manager, reconcile: impl Fn(Request<K>) -> F + Send + Sync + 'static) -> Handle
    where
        F: Future<Output = Result<Next, E>> + Send + 'static,
        E: Display + 'static,
    {
        let clusters =
            self.clusters.unwrap_or(if manager.has_provider() { Clusters::Provided } else { Clusters::Local });
        let controller = Arc::new(self);
        let reconcile = Arc::new(reconcile);
        let local = manager.local().clone();
        let run_in_cluster =
            move |cluster: Cluster| controller.clone().run_in_cluster(local.clone(), cluster, reconcile.clone());
        let manager_clone = manager.clone();
        manager.while_leading(move || {
            let manager = manager_clone.clone();
            let run_in_cluster = run_in_cluster.clone();
            async move {
                match clusters {
                    Clusters::Local => run_in_cluster(manager.local().clone()).await,
                    Clusters::Provided => manager.for_each_cluster(run_in_cluster).await,
                    Clusters::All => {
                        tokio::join!(run_in_cluster(manager.local().clone()), manager.for_each_cluster(run_in_cluster));
                    }
                }
            }
        })
    }

    async fn run_in_cluster<F, E>(
        self: Arc<Self>,
        local: Cluster,
        cluster: Cluster,
        reconcile: Arc<impl Fn(Request<K>) -> F + Send + Sync + 'static>,
    ) where
        F: Future<Output = Result<Next, E>> + Send + 'static,
        E: Display + 'static,
    {
        let queue = Arc::new(Queue::<ObjectName>::default());
        let register_listener = |Watch { source, is_local, map }: &Watch| {
            let watched_cluster = if *is_local { &local } else { &cluster };
            let store = watched_cluster.get_or_start_store(source);
            let queue = queue.clone();
            let cluster = cluster.clone();
            let map = map.clone();
            let listener: Arc<Listener> = Arc::new(move |name, raw_object| {
                // The watch is shared, so a panic for one object must not end it. The panic hook has reported it.
                if let Ok(names) = panics::catch_sync(|| map(&cluster, name, raw_object)) {
                    for name in names {
                        queue.add(name, Priority::High);
                    }
                }
            });
            store.add_listener(&listener);
            (store, listener)
        };
        let _listeners: Vec<_> = self.watches.iter().map(register_listener).collect();
        let primary_store = cluster.get_or_start_store(&self.source);
        // Before the initial sync, an object that is not cached yet would appear deleted.
        primary_store.cache.wait_until_synced().await;
        let name = format!("{}/{}", self.source.api.kind, cluster.name());
        let reconciler = ClusterReconciler { name, controller: self.clone(), cluster, primary_store, queue, reconcile };
        run_reconciler(Arc::new(reconciler), |_| {}).await;
    }
}

/// A [`Controller`] in one cluster.
struct ClusterReconciler<K, R> {
    /// `KIND/CLUSTER`
    name: String,
    controller: Arc<Controller<K>>,
    cluster: Cluster,
    primary_store: Arc<Store>,
    queue: Arc<Queue<ObjectName>>,
    reconcile: Arc<R>,
}

impl<K: Object, R, F, E> Reconciler for ClusterReconciler<K, R>
where
    R: Fn(Request<K>) -> F + Send + Sync + 'static,
    F: Future<Output = Result<Next, E>> + Send + 'static,
    E: Display + 'static,
{
    type Key = ObjectName;
    type Error = ReconcileError;

    fn get_name(&self) -> &str {
        &self.name
    }

    fn get_queue(&self) -> &Queue<ObjectName> {
        &self.queue
    }

    fn get_worker_count(&self) -> usize {
        self.controller.concurrency
    }

    async fn reconcile(self: Arc<Self>, name: ObjectName, _: Instant) -> Result<Next, ReconcileError> {
        let object = match self.primary_store.cache.get(&name).map(|raw_object| raw_object.parse()) {
            // An object that cannot be deserialized must not appear deleted.
            Some(None) => return Ok(Next::Done),
            object => object.flatten(),
        };
        (self.reconcile)(Request { cluster: self.cluster.clone(), name, object }).await.map_err(ReconcileError::new)
    }
}
