//! The handle through which a reconciler accesses one cluster.

use crate::{
    Cached, Labels, Object,
    cache::Source,
    client::{Fence, RequestAborted},
    connection::Connection,
    error::ClientError,
    events::Recorder,
    identity,
    rest::{ApiType, RestClient},
    server::request::RequestInfo,
    store::Store,
};
use http::{Method, Request};
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    marker::PhantomData,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};
use tokio_util::sync::CancellationToken;

/// The configuration that all clusters of a manager share.
pub struct SharedConfig {
    /// The component name in Events.
    pub name: String,
    pub view_kinds: Vec<ApiType>,
    pub views: RestClient,
    pub fence: Option<Fence>,
    pub stop: CancellationToken,
}

impl SharedConfig {
    fn is_view(&self, group: &str, plural: &str) -> bool {
        self.view_kinds.iter().any(|api| api.group == group && api.plural == plural)
    }
}

/// A cluster's client, caches and Event recorder. Clones share them, and they remain valid when the credentials change.
///
/// ```
/// use multicluster::{Source, k8s_openapi::api::core::v1::Secret, kube::Api};
/// # #[tokio::main] async fn main() -> multicluster::kube::Result<()> {
/// # let fake = multicluster::Fake::new();
/// # fake.seed::<Secret>("a", serde_json::json!({"metadata": {"namespace": "shop", "name": "key"}}));
/// # let cluster = fake.cluster("a");
///
/// let live = Api::<Secret>::namespaced(cluster.client(), "shop").get("key").await?;
/// let watched = cluster.cache::<Secret>(Source::of::<Secret>().in_namespace("shop")).await?;
/// assert_eq!(watched.get("shop/key"), Some(live));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Cluster(Arc<Inner>);

struct Inner {
    name: String,
    shared: Arc<SharedConfig>,
    connection: Connection,
    /// The labels, and the cached ID.
    metadata: Mutex<(Labels, Option<String>)>,
    rest: OnceLock<RestClient>,
    events: OnceLock<Arc<Recorder>>,
    stores: Mutex<HashMap<Source, Weak<Store>>>,
    /// The stores requested through `Cluster::cache`, which are retained until the cluster is removed.
    pinned_stores: Mutex<HashMap<Source, Arc<Store>>>,
    stop: CancellationToken,
}

impl Cluster {
    pub(crate) fn new(name: &str, shared: &Arc<SharedConfig>, server: Option<RestClient>) -> Self {
        Self(Arc::new(Inner {
            name: name.into(),
            connection: server.map(Connection::new).unwrap_or_default(),
            stop: shared.stop.child_token(),
            shared: shared.clone(),
            metadata: Mutex::default(),
            rest: OnceLock::new(),
            events: OnceLock::new(),
            stores: Mutex::default(),
            pinned_stores: Mutex::default(),
        }))
    }

    /// Returns the name that the provider assigned. The local cluster's name is empty.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Returns the labels of the object that represents this cluster to its provider.
    pub fn labels(&self) -> Labels {
        self.0.metadata.lock().0.clone()
    }

    /// Returns the cluster's ID, which is cached after the first request; see [`identity::cluster_id`].
    pub async fn id(&self) -> kube::Result<String> {
        if let Some(cached_id) = self.0.metadata.lock().1.clone() {
            return Ok(cached_id);
        }
        let id = identity::cluster_id(self.rest(), None).await?;
        Ok(self.0.metadata.lock().1.insert(id).clone())
    }

    /// Returns a client for `kube::Api`. It serves both the cluster's objects and the manager's views. Each request has
    /// a timeout of 30 s, and only watch responses are streamed.
    pub fn client(&self) -> kube::Client {
        self.rest().client().clone()
    }

    /// Returns the same client as [`Self::client`], for raw JSON.
    pub fn rest(&self) -> &RestClient {
        self.0.rest.get_or_init(|| {
            let shared = self.0.shared.clone();
            let connection = self.0.connection.clone();
            let service = tower::service_fn(move |request: Request<kube::client::Body>| {
                let path: Vec<_> = request.uri().path().split('/').skip(1).map(str::to_owned).collect();
                let info = RequestInfo::from_path(&path);
                let is_write = request.method() != Method::GET;
                let server = if info.is_some_and(|info| shared.is_view(&info.group, &info.resource)) {
                    Ok(shared.views.clone())
                } else if is_write && shared.fence.as_ref().is_some_and(|fence| !fence.is_open()) {
                    Err(RequestAborted::Fenced)
                } else {
                    connection.current_server().ok_or(RequestAborted::NoServer)
                };
                async move {
                    let server = server.map_err(|aborted| kube::Error::Service(aborted.into()))?;
                    server.client().send(request).await
                }
            });
            RestClient::from_client(kube::Client::new(service, "default"))
        })
    }

    /// Returns the Event recorder for this cluster.
    pub fn events(&self) -> &Recorder {
        self.0.events.get_or_init(|| {
            let recorder = Arc::<Recorder>::default();
            let server = self.rest().clone();
            let name = self.0.shared.name.clone();
            let sender = recorder.clone();
            tokio::spawn(
                self.0.stop.clone().run_until_cancelled_owned(async move { sender.run(&server, &name).await }),
            );
            recorder
        })
    }

    /// Returns a cache of `source` after its initial list. Controllers with the same source share the watch, which runs
    /// until the cluster is removed.
    pub async fn cache<K: Object>(&self, source: impl Into<Source>) -> kube::Result<Cached<K>> {
        let source = source.into();
        let store = self.get_or_start_store(&source);
        self.0.pinned_stores.lock().insert(source, store.clone());
        let sync_result = tokio::time::timeout(Duration::from_secs(30), store.cache.wait_until_loaded()).await;
        sync_result
            .map_err(|_| ClientError::CacheSyncTimeout)?
            .map_err(|failure| kube::Error::Service(failure.into()))?;
        Ok(Cached(store, PhantomData))
    }

    /// Waits until the cluster is removed or the manager stops.
    pub async fn wait_for_removal(&self) {
        self.0.stop.cancelled().await;
    }

    pub(crate) fn get_or_start_store(&self, source: &Source) -> Arc<Store> {
        let mut stores = self.0.stores.lock();
        let shared = &self.0.shared;
        stores.retain(|_, store| store.strong_count() > 0);
        stores.get(source).and_then(Weak::upgrade).unwrap_or_else(|| {
            let views =
                shared.is_view(&source.api.group, &source.api.plural).then(|| Connection::new(shared.views.clone()));
            let store = Arc::new(Store::start(views.as_ref().unwrap_or(&self.0.connection), source));
            stores.insert(source.clone(), Arc::downgrade(&store));
            store
        })
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.0.connection
    }

    /// Also overwrites the cached ID, because a new configuration may address a different cluster.
    pub(crate) fn set_metadata(&self, labels: Labels, id: Option<String>) {
        *self.0.metadata.lock() = (labels, id);
    }

    pub(crate) fn shut_down(&self) {
        self.0.stop.cancel();
        self.0.connection.set_server(None);
        self.0.pinned_stores.lock().clear();
    }
}

impl std::fmt::Debug for Cluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Cluster").field(&self.name()).finish()
    }
}
