//! The builder of a manager.

use super::{Inner, Manager, Role, endpoints::Endpoints};
use crate::{
    Cluster, Provider, Source,
    client::{self, Fence},
    cluster::SharedConfig,
    cluster_registry::ClusterRegistry,
    error::ClientError,
    exec_credentials::AllowList,
    leader_election::LeaderElector,
    provider::{AnyProvider, ProviderContext},
    rest::{ApiType, ObjectName, RestClient},
    server::tls,
    view::InMemoryServer,
};
use futures::FutureExt;
use parking_lot::Mutex;
use std::{path::PathBuf, sync::Arc, time::Duration};
use tokio::{net::TcpListener, sync::watch};
use tokio_util::sync::CancellationToken;

/// The settings of a [`Manager`]. All are optional.
#[derive(Default)]
pub struct Builder {
    name: Option<String>,
    local: Option<kube::Config>,
    provider: Option<AnyProvider>,
    allowed_commands: AllowList,
    lease: Option<(ObjectName, Option<String>)>,
    view_kinds: Vec<ApiType>,
    probes: Option<TcpListener>,
    webhooks: Option<(TcpListener, PathBuf, PathBuf)>,
}

impl Builder {
    /// Sets the source component of recorded Events. The default is `multicluster`.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Sets the local cluster, which stores the Lease and the objects that most providers watch.
    pub fn local(self, config: kube::Config) -> Self {
        Self { local: Some(config), ..self }
    }

    /// Sets the cluster provider. To use several, see [`Combined`](crate::provider::Combined).
    pub fn provider(self, provider: impl Provider) -> Self {
        Self { provider: Some(AnyProvider::new(provider)), ..self }
    }

    /// Sets the `exec` commands that the clusters' kubeconfigs may run.
    pub fn allowed_commands(self, allowed_commands: AllowList) -> Self {
        Self { allowed_commands, ..self }
    }

    /// Runs controllers only while this process holds `lease` (`namespace/name`) in the local cluster. `identity` must
    /// be unique among running processes; the default is random.
    pub fn leader_election(self, lease: impl Into<ObjectName>, identity: Option<String>) -> Self {
        Self { lease: Some((lease.into(), identity)), ..self }
    }

    /// Stores the objects of `kind` in this process's memory. They need no CRD, are shared by the clients of all
    /// clusters, and are lost on restart.
    ///
    /// ```
    /// use multicluster::{Controller, Manager, Next, Request, rest::ApiType};
    /// use serde_json::{Value, json};
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    ///
    /// let totals = ApiType::cluster_scoped("views.example.com/v1", "Total", "totals");
    /// let manager = Manager::builder().view(totals.clone()).build()?;
    /// let total = json!({"metadata": {"name": "pods"}, "count": 7});
    /// manager.local().rest().create(&totals.collection_path(""), &total).await?;
    ///
    /// let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
    /// Controller::for_source::<Value>(totals).start(&manager, move |request: Request<Value>| {
    ///     let sender = sender.clone();
    ///     async move { sender.send(request.object).await.map(|()| Next::Done) }
    /// });
    /// manager.run(async { assert_eq!(receiver.recv().await.flatten().unwrap()["count"], 7) }).await;
    /// # Ok(()) }
    /// ```
    pub fn view(mut self, kind: impl Into<Source>) -> Self {
        self.view_kinds.push(kind.into().api);
        self
    }

    /// Serves `/healthz`, `/readyz` and any [`Manager::page`] over HTTP.
    pub fn probes(self, listener: TcpListener) -> Self {
        Self { probes: Some(listener), ..self }
    }

    /// Serves each [`Manager::webhook`] over HTTPS, with a certificate chain and key from PEM files.
    pub fn webhooks(self, listener: TcpListener, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { webhooks: Some((listener, certificate.into(), key.into())), ..self }
    }

    /// Builds the manager without sending any request. Must be called inside a tokio runtime.
    pub fn build(self) -> kube::Result<Manager> {
        crate::panics::install_hook();
        let connect = |timeout| {
            self.local
                .as_ref()
                .map(|config| RestClient::connect(config, client::Options { timeout, fence: None }))
                .transpose()
        };
        let shared = Arc::new(SharedConfig {
            name: self.name.unwrap_or_else(|| "multicluster".into()),
            view_kinds: self.view_kinds,
            views: InMemoryServer::default().connect(),
            fence: self.lease.as_ref().map(|_| Fence::default()),
            stop: CancellationToken::new(),
        });
        let elector = match self.lease.zip(shared.fence.clone()) {
            Some(((lease, identity), fence)) => {
                let server = connect(Duration::from_secs(4))?.ok_or(ClientError::NoLocalCluster)?;
                let identity = identity.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
                Some(LeaderElector::new(server, lease, identity, fence))
            }
            None => None,
        };
        let local = Cluster::new("", &shared, connect(client::Options::default().timeout)?);
        let registry = Arc::new(ClusterRegistry::new(&shared));
        let role = watch::Sender::new(Role::Starting);
        let endpoints = Arc::new(Endpoints::new(role.subscribe()));
        let has_provider = self.provider.is_some();
        let mut tasks = Vec::new();
        if let Some(provider) = self.provider {
            let provider_registry = registry.clone();
            let context = ProviderContext::new(local.connection().clone(), self.allowed_commands, move |clusters| {
                provider_registry.sync_clusters(clusters)
            });
            tasks.push(async move { provider.run(context).await }.boxed());
        }
        if let Some(listener) = self.probes {
            tasks.push(endpoints.clone().serve_probes(listener).boxed());
        }
        if let Some((listener, certificate, key)) = self.webhooks {
            let acceptor =
                tls::load_acceptor(&certificate, &key).map_err(|error| kube::Error::Service(error.into()))?;
            tasks.push(
                tls::serve(listener, acceptor, endpoints.clone().build_webhook_routes(), shared.stop.clone()).boxed(),
            );
        }
        Ok(Manager(Arc::new(Inner {
            shared,
            local,
            has_provider,
            registry,
            role,
            endpoints,
            pending_tasks: Mutex::new(Some((elector, tasks))),
        })))
    }
}
