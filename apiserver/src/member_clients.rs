//! The cache of the hub's Clusters, and lazily created clients for each member.

use crate::{impersonation::RoleCache, response::StatusError};
use http::StatusCode;
use k8s_openapi::api::core::v1::Secret;
use multicluster::{
    cache::{Cache, Change, Informer, Source},
    client::{self, Transport},
    connection::Connection,
    exec_credentials::AllowList,
    kubeconfig::{self, ConnectionConfig},
    rest::{ApiType, ObjectName, RestClient, build_path},
};
use parking_lot::Mutex;
use regatta_crds::{
    cluster::{Cluster, ClusterSpec},
    names::SYSTEM_NAMESPACE,
};
use regatta_informers::identity;
use regatta_members::{
    ClusterRegistry, Credential, CredentialError,
    clusters::{ClusterInformer, affects_placement},
    probe::probe_cluster,
};
use regatta_propagation::hub_identity::HubIdentity;
use std::{sync::Arc, time::Duration};
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

/// Why there is no client for a member. `message` is that of its `Ready` condition.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("it is not Ready")]
    NotReady,
    #[error("it is being unjoined")]
    Terminating,
    #[error("{message}")]
    IdMismatch { message: String },
    #[error("its Secrets are not listed yet")]
    SecretSyncTimeout,
    #[error("its Secret does not exist")]
    SecretNotFound,
    #[error(transparent)]
    Impersonator(#[from] ImpersonatorError),
    #[error(transparent)]
    Credential(#[from] CredentialError),
    #[error("{0}")]
    Kubeconfig(Arc<kubeconfig::Error>),
    #[error("{message}")]
    ProbeFailed { reason: &'static str, message: String },
}

/// Why a member has no impersonator credentials.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ImpersonatorError {
    #[error("spec.impersonatorSecretRef is not set")]
    NoSecretRef,
    #[error("its impersonator Secret has no token")]
    NoToken,
    #[error(transparent)]
    Credential(#[from] CredentialError),
}

impl From<kubeconfig::Error> for ConnectError {
    fn from(error: kubeconfig::Error) -> Self {
        Self::Kubeconfig(Arc::new(error))
    }
}

/// How long a request waits for this server's caches to sync after startup.
pub const CACHE_SYNC_TIMEOUT: Duration = Duration::from_secs(10);

pub struct MemberRegistry {
    pub hub: Connection,
    /// Signalled when a Cluster, a credential or any cache with a [`create_notifier`] handler on it changes.
    pub changed: Arc<watch::Sender<()>>,
    pub clusters: Arc<ClusterInformer>,
    identity: Informer<Option<Arc<HubIdentity>>>,
    /// A member has no clients until a request needs them.
    registry: Arc<ClusterRegistry<Mutex<Option<Arc<MemberClients>>>>>,
}

pub struct MemberClients {
    /// Uses the credential that the cluster was joined with. Callers' requests are never forwarded through it.
    pub controller_client: RestClient,
    /// Uses the ServiceAccount that may only impersonate. `Err` has the reason why it is unavailable.
    pub impersonator: Result<Transport, ConnectError>,
    pub role_cache: RoleCache,
    configs: (ConnectionConfig, Result<ConnectionConfig, ImpersonatorError>),
}

/// Returns a cache event handler that signals `changed` on every event.
pub fn create_notifier<T>(changed: &watch::Sender<()>) -> impl Fn(Change<'_, T>) + Send + Sync + use<T> {
    let changed = changed.clone();
    move |_| changed.send_replace(())
}

impl MemberRegistry {
    pub fn new(hub: &Connection, commands: AllowList) -> Self {
        let changed = Arc::new(watch::Sender::new(()));
        let registry =
            ClusterRegistry::new(hub, Arc::default(), commands, CancellationToken::new(), |_, _| Arc::default());
        registry.clusters.subscribe(&changed, |changed, change| {
            if change.old.as_ref().zip(change.new.as_ref()).is_none_or(|(old, new)| affects_placement(old, new)) {
                changed.send_replace(());
            }
        });
        registry.settings_changes.subscribe(&changed, |changed, _| changed.send_replace(()));
        let identity =
            Cache::new(|json, _| Ok(identity::parse_identity(json)?.map(Arc::new)), create_notifier(&changed));
        Self {
            hub: hub.clone(),
            clusters: registry.clusters.clone(),
            identity: identity
                .spawn(hub, Source::single_object(ApiType::of::<Secret>(), SYSTEM_NAMESPACE, identity::SECRET_NAME)),
            registry,
            changed,
        }
    }

    pub fn get_hub_identity(&self) -> Result<Arc<HubIdentity>, StatusError> {
        let cached = self.identity.get(&ObjectName::new(SYSTEM_NAMESPACE, identity::SECRET_NAME));
        cached
            .and_then(|cached| Option::clone(&cached))
            .ok_or_else(|| StatusError::unavailable("the controller manager has not run yet"))
    }

    pub async fn wait_for_sync(&self) -> Result<(), StatusError> {
        let sync = timeout(CACHE_SYNC_TIMEOUT, async {
            tokio::join!(self.clusters.wait_until_synced(), self.identity.wait_until_synced())
        });
        sync.await.map(drop).map_err(|_| StatusError::unavailable("the hub's Clusters are not listed yet"))
    }

    pub async fn get_cluster(&self, name: &str) -> Result<Arc<Cluster>, StatusError> {
        self.wait_for_sync().await?;
        self.clusters
            .get(&ObjectName::new("", name))
            .ok_or_else(|| StatusError(StatusCode::NOT_FOUND, format!("clusters {name:?} not found")))
    }

    pub async fn get_clients(&self, cluster: &Cluster) -> Result<Arc<MemberClients>, ConnectError> {
        if let Some(message) = cluster.get_id_mismatch_message() {
            return Err(ConnectError::IdMismatch { message: message.into() });
        }
        let stored_clients = self.registry.get_member(cluster.get_name()).ok_or(ConnectError::NotReady)?;
        let cached = stored_clients.lock().clone();
        let configs = match (timeout(CACHE_SYNC_TIMEOUT, self.load_configs(cluster)).await, cached) {
            (Ok(Ok(configs)), Some(cached)) if cached.configs == configs => return Ok(cached),
            // A terminating cluster's Secrets may be deleted before the Cluster is.
            (_, Some(cached)) if cluster.is_terminating() => return Ok(cached),
            (configs, _) => configs.map_err(|_| ConnectError::SecretSyncTimeout)??,
        };
        let clients = Arc::new(MemberClients {
            controller_client: configs.0.connect(client::Options { timeout: Duration::from_secs(10), fence: None })?,
            impersonator: configs
                .1
                .clone()
                .map_err(ConnectError::from)
                .and_then(|config| Ok(config.build_transport()?)),
            role_cache: RoleCache::default(),
            configs,
        });
        let mut stored_clients = stored_clients.lock();
        let equivalent = stored_clients.take().filter(|other| other.configs == clients.configs);
        Ok(stored_clients.insert(equivalent.unwrap_or(clients)).clone())
    }

    /// Probes a member with a `spec` that is not stored yet. Reads its Secret from the hub, since the cache may lag.
    pub async fn test_connection(
        &self,
        hub: &RestClient,
        spec: &ClusterSpec,
    ) -> kube::Result<Result<(), ConnectError>> {
        let Some(secret) = &spec.secret_ref else { return Ok(Err(CredentialError::NoSecretRef.into())) };
        let live_secret = hub.get_opt::<Secret>(&build_path::<Secret>(&secret.namespace, &secret.name)).await?;
        let connection_test = async {
            let config = Credential::from(live_secret.ok_or(ConnectError::SecretNotFound)?)
                .build_config(spec, self.registry.get_allowed_commands());
            let client = config.connect(client::Options::default())?;
            let endpoint = spec.api_endpoint.as_deref().unwrap_or("the member");
            let probe_result = probe_cluster(&client, endpoint, spec.id.as_deref(), &Default::default()).await;
            probe_result.map(drop).map_err(|failure| ConnectError::ProbeFailed {
                reason: failure.ready.reason,
                message: failure.ready.message,
            })
        };
        Ok(connection_test.await)
    }

    async fn load_configs(
        &self,
        cluster: &Cluster,
    ) -> Result<(ConnectionConfig, Result<ConnectionConfig, ImpersonatorError>), ConnectError> {
        let (controller_config, _) = self.registry.load_config(cluster).await?;
        let impersonator = async {
            let secret = cluster.spec.impersonator_secret_ref.as_ref().ok_or(ImpersonatorError::NoSecretRef)?;
            let credential = self.registry.load_credential(secret).await?;
            // A token takes precedence over the kubeconfig's authentication method.
            let token = credential.config.token.clone().ok_or(ImpersonatorError::NoToken)?;
            Ok(ConnectionConfig { token: Some(token), ..controller_config.clone() })
        };
        let impersonator = impersonator.await;
        Ok((controller_config, impersonator))
    }
}
