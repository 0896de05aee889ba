//! The providers that watch objects in the local cluster: Secrets, Cluster API Clusters and ClusterProfiles.

use super::{DiscoveredCluster, Provider, ProviderContext};
use crate::{
    cache::{Cache, Informer, Source, State},
    discovery::DiscoveryCache,
    events,
    kubeconfig::{self, ConnectionConfig},
    rest::{ApiType, ObjectName},
};
use k8s_openapi::api::core::v1::Secret;
use kube::{ResourceExt, core::DynamicObject};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};
use tokio::sync::Notify;

/// Why an object provides no connection settings.
#[derive(Debug, thiserror::Error)]
enum ConfigError {
    #[error("Secret {secret} has nothing under the key {key}")]
    MissingKey { secret: String, key: String },
    #[error("there is no Secret {cluster}-kubeconfig with the label {}", ClusterApi::LABEL)]
    MissingClusterApiSecret { cluster: String },
    #[error("its control plane is not healthy")]
    UnhealthyControlPlane,
    #[error("none of its access providers is on the allow-list, and it has no Secret for the consumer {consumer}")]
    NoProfileCredentials { consumer: String },
    #[error("it has several Secrets for the consumer {consumer}")]
    AmbiguousProfileSecret { consumer: String },
}

/// Starts a provider's informers in `namespace`, or in all namespaces if it is empty.
struct ProviderInformers<'a> {
    context: &'a ProviderContext,
    namespace: &'a str,
    changed: Arc<Notify>,
}

impl<'a> ProviderInformers<'a> {
    fn new(context: &'a ProviderContext, namespace: &'a str) -> Self {
        Self { context, namespace, changed: Arc::default() }
    }

    fn spawn_informer<T: DeserializeOwned + Send + Sync + 'static>(&self, source: Source) -> Informer<T> {
        let changed = self.changed.clone();
        Cache::typed(move |_| changed.notify_one()).spawn(self.context.local(), source.in_namespace(self.namespace))
    }

    /// Waits until discovery lists `kind` in `group`, and returns its preferred version.
    async fn wait_for_kind(&self, group: &str, kind: &str) -> ApiType {
        let mut discovery = DiscoveryCache::default();
        let mut logged_cause = None;
        loop {
            let cause = match discovery.fetch_updated(&self.context.local().wait_for_server().await).await {
                Ok(updated) => {
                    discovery = updated;
                    "the kind is not served".to_owned()
                }
                Err(error) => format!("discovery failed: {}", crate::error::format_error(&error)),
            };
            if let Some(resource) = discovery.versions(group, kind).next() {
                return resource.api.clone();
            }
            if logged_cause.as_ref() != Some(&cause) {
                tracing::warn!(group, kind, cause, "waiting for the local cluster to have this kind");
                logged_cause = Some(cause);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Builds the cluster that `object` represents. Returns `None` if `object` is terminating.
    fn build_cluster(
        &self,
        api: &ApiType,
        object: &impl ResourceExt,
        config: Result<ConnectionConfig, ConfigError>,
    ) -> Option<DiscoveredCluster> {
        let object_name = ObjectName::new(object.namespace().unwrap_or_default(), object.name_any());
        let name = if self.namespace.is_empty() { object_name.to_string() } else { object_name.name.clone() };
        let config = config.map_err(|error| error.to_string());
        let cluster = DiscoveredCluster::new(&name, format!("{} {object_name}", api.kind), config);
        let cluster = DiscoveredCluster {
            labels: object.labels().clone(),
            source: Some(events::build_object_reference(api, object.meta())),
            ..cluster
        };
        object.meta().deletion_timestamp.is_none().then_some(cluster)
    }

    /// Reports the result of `list` after each change, provided that all `states` are synced.
    async fn report_changes(&self, states: impl Fn() -> Vec<State>, list: impl Fn() -> Vec<DiscoveredCluster>) {
        loop {
            if states().iter().all(|state| *state == State::Synced) {
                self.context.set_clusters(list());
            }
            self.changed.notified().await;
        }
    }
}

fn read_kubeconfig(secret: &Secret, key: &str) -> Result<ConnectionConfig, ConfigError> {
    let value = secret.data.as_ref().and_then(|data| data.get(key)).filter(|value| !value.0.is_empty());
    value
        .map(|value| value.0.clone().into())
        .ok_or_else(|| ConfigError::MissingKey { secret: secret.name_any(), key: key.into() })
}

/// Discovers a cluster for each Secret with the label [`Self::LABEL`]` = "true"` and the key `kubeconfig`. The cluster
/// is removed when the Secret, the label or the key is removed.
#[derive(Clone, Debug)]
pub struct Secrets {
    namespace: String,
    selector: String,
    key: String,
}

impl Secrets {
    /// The label that multicluster-runtime also uses.
    pub const LABEL: &str = "sigs.k8s.io/multicluster-runtime-kubeconfig";

    /// Watches `namespace`. With `""`, it watches all namespaces and names clusters `namespace/name`.
    pub fn new(namespace: &str) -> Self {
        Self { namespace: namespace.into(), selector: format!("{}=true", Self::LABEL), key: "kubeconfig".into() }
    }

    /// Replaces the default label selector with `selector`.
    pub fn with_labels(self, selector: &str) -> Self {
        Self { selector: selector.into(), ..self }
    }

    /// Reads the kubeconfig from `key` instead of `kubeconfig`.
    pub fn with_key(self, key: &str) -> Self {
        Self { key: key.into(), ..self }
    }
}

impl Provider for Secrets {
    async fn run(&self, context: ProviderContext) {
        let informers = ProviderInformers::new(&context, &self.namespace);
        let api = ApiType::of::<Secret>();
        let secrets = informers.spawn_informer::<Secret>(Source::of::<Secret>().with_labels(&self.selector));
        let list = || {
            secrets.filter_map("", |_, secret| {
                informers.build_cluster(&api, &**secret, read_kubeconfig(secret, &self.key))
            })
        };
        informers.report_changes(|| vec![secrets.state()], list).await;
    }
}

fn is_condition_true(object: &DynamicObject, condition_type: &str) -> bool {
    object.data["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|entry| entry["type"] == condition_type && entry["status"] == "True")
}

/// Discovers Cluster API Clusters (`v1beta2` or `v1beta1`) whose control plane is initialized. The kubeconfig is read
/// from the Secret `NAME-kubeconfig`, which Cluster API maintains.
#[derive(Clone, Debug)]
pub struct ClusterApi(String);

impl ClusterApi {
    /// The label on a cluster's Secrets.
    pub const LABEL: &str = "cluster.x-k8s.io/cluster-name";

    /// Watches `namespace`. With `""`, it watches all namespaces and names clusters `namespace/name`.
    pub fn new(namespace: &str) -> Self {
        Self(namespace.into())
    }
}

impl Provider for ClusterApi {
    async fn run(&self, context: ProviderContext) {
        let informers = ProviderInformers::new(&context, &self.0);
        let api = informers.wait_for_kind("cluster.x-k8s.io", "Cluster").await;
        let clusters = informers.spawn_informer::<DynamicObject>(api.clone().into());
        let secrets = informers.spawn_informer::<Secret>(Source::of::<Secret>().with_labels(Self::LABEL));
        let to_cluster = |name: &ObjectName, cluster: &Arc<DynamicObject>| {
            let is_initialized = cluster.data["status"]["initialization"]["controlPlaneInitialized"] == true
                || is_condition_true(cluster, "ControlPlaneInitialized");
            let secret = secrets.get(&ObjectName::new(&name.namespace, format!("{}-kubeconfig", name.name)));
            let config = match secret {
                Some(secret) => read_kubeconfig(&secret, "value"),
                None => Err(ConfigError::MissingClusterApiSecret { cluster: name.name.clone() }),
            };
            let discovered = informers.build_cluster(&api, &**cluster, config);
            if is_initialized { discovered } else { None }
        };
        informers
            .report_changes(|| vec![clusters.state(), secrets.state()], || clusters.filter_map("", to_cluster))
            .await;
    }
}

/// Discovers the ClusterProfiles that have `ControlPlaneHealthy=True`.
///
/// Credentials come from the first [allow-list](crate::exec_credentials) entry whose name is in the profile's
/// `accessProviders`. Otherwise they come from the key `Config` of the single Secret in the profile's namespace that
/// has the labels [`Self::CONSUMER_LABEL`] and `x-k8s.io/cluster-profile`.
#[derive(Clone, Debug)]
pub struct ClusterProfiles {
    namespace: String,
    consumer: String,
}

impl ClusterProfiles {
    /// The label that names the consumer of a Secret.
    pub const CONSUMER_LABEL: &str = "x-k8s.io/cluster-inventory-consumer";

    /// Watches `namespace`. With `""`, it watches all namespaces and names clusters `namespace/name`. `consumer` is
    /// your program's name; profiles with that name in `spec.clusterManager` are skipped.
    pub fn new(namespace: &str, consumer: &str) -> Self {
        Self { namespace: namespace.into(), consumer: consumer.into() }
    }

    fn get_config(
        &self,
        context: &ProviderContext,
        name: &ObjectName,
        profile: &DynamicObject,
        secrets: &Cache<Secret>,
    ) -> Result<ConnectionConfig, ConfigError> {
        if !is_condition_true(profile, "ControlPlaneHealthy") {
            return Err(ConfigError::UnhealthyControlPlane);
        }
        let access_providers: Vec<Value> = ["accessProviders", "credentialProviders"]
            .iter()
            .filter_map(|field| profile.data["status"][field].as_array())
            .flatten()
            .cloned()
            .collect();
        if let Some((cluster, exec)) = context.allowed_commands.build_profile_config(&access_providers) {
            return Ok(kubeconfig::build_kubeconfig(&cluster, &json!({"exec": exec})).into());
        }
        let profile_secrets = secrets.filter_map(&name.namespace, |_, secret| {
            (secret.labels().get("x-k8s.io/cluster-profile") == Some(&name.name)).then(|| secret.clone())
        });
        match profile_secrets.as_slice() {
            [secret] => read_kubeconfig(secret, "Config"),
            [] => Err(ConfigError::NoProfileCredentials { consumer: self.consumer.clone() }),
            _ => Err(ConfigError::AmbiguousProfileSecret { consumer: self.consumer.clone() }),
        }
    }
}

impl Provider for ClusterProfiles {
    async fn run(&self, context: ProviderContext) {
        let informers = ProviderInformers::new(&context, &self.namespace);
        let api = informers.wait_for_kind("multicluster.x-k8s.io", "ClusterProfile").await;
        let profiles = informers.spawn_informer::<DynamicObject>(api.clone().into());
        let selector = format!("{}={}", Self::CONSUMER_LABEL, self.consumer);
        let secrets = informers.spawn_informer::<Secret>(Source::of::<Secret>().with_labels(&selector));
        let to_cluster = |name: &ObjectName, profile: &Arc<DynamicObject>| {
            let is_managed_by_consumer = profile.data["spec"]["clusterManager"]["name"] == self.consumer;
            let config = self.get_config(&context, name, profile, &secrets);
            let discovered = informers.build_cluster(&api, &**profile, config);
            if is_managed_by_consumer { None } else { discovered }
        };
        informers
            .report_changes(|| vec![profiles.state(), secrets.state()], || profiles.filter_map("", to_cluster))
            .await;
    }
}
