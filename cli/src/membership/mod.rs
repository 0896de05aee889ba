//! Code shared by `regatta join`, `rotate` and `unjoin`, which use karmadactl's flags and object names.

pub mod endpoint_options;
pub mod service_accounts;

pub use endpoint_options::has_last_applied_proxy_credentials;

use crate::hub_options::{HubOptions, connect};
use anyhow::Context;
use clap::Args;
use kube::Config;
use multicluster::{error::ignore_status_codes, kubeconfig, rest::RestClient};
use regatta_crds::cluster::ConnectionFailure;
use regatta_crds::{cluster::Cluster, condition::Condition, names, validation::validate_cluster_name};
use std::path::PathBuf;

#[derive(Args, Default)]
#[command(about = None, long_about = None)]
pub struct ClusterArgs {
    /// The cluster's name on the hub
    pub name: String,
    #[command(flatten)]
    pub hub: HubOptions,
    /// The cluster's kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub cluster_kubeconfig: Option<PathBuf>,
    /// The cluster's context in its kubeconfig [default: NAME, or else the current context of --cluster-kubeconfig]
    #[arg(long, value_name = "NAME")]
    pub cluster_context: Option<String>,
    /// The namespace for the credentials, on the hub and in the cluster
    #[arg(long, value_name = "NAME", default_value = names::CLUSTER_NAMESPACE)]
    pub cluster_namespace: String,
    /// Validate and print what would be done, without changing anything
    #[arg(long)]
    pub dry_run: bool,
}

/// A client for a member whose ID has been read.
pub struct ConnectedCluster {
    pub client: RestClient,
    pub config: Config,
    pub kubeconfig_proxy: Option<String>,
    /// The UID of its `kube-system` namespace.
    pub id: String,
}

impl ConnectedCluster {
    pub fn verify_id(self, cluster: &Cluster) -> anyhow::Result<Self> {
        let is_same_cluster = cluster.spec.id.as_ref().is_none_or(|id| self.id == *id);
        anyhow::ensure!(
            is_same_cluster,
            "the given kubeconfig points to another cluster than {}; check --cluster-context",
            cluster.get_name()
        );
        Ok(self)
    }
}

/// Returns the `ownerReferences` for a Secret of `cluster`.
pub fn build_owner_references(cluster: &Cluster) -> serde_json::Value {
    serde_json::json!([{"apiVersion": "cluster.karmada.io/v1beta1", "kind": "Cluster", "name": cluster.get_name(), "uid": cluster.metadata.uid}])
}

pub async fn get_cluster_id(client: &RestClient) -> kube::Result<String> {
    multicluster::identity::cluster_id(client, None).await
}

/// Returns `None` if the user may not read the hub's `kube-system` namespace. Any other failure is an error, since the
/// ID decides which tokens in a member are this hub's.
pub async fn find_hub_id(hub: &RestClient) -> anyhow::Result<Option<String>> {
    ignore_status_codes(get_cluster_id(hub).await, &[403]).context("cannot read the hub's ID")
}

impl ClusterArgs {
    pub async fn connect_to_hub(&self) -> anyhow::Result<RestClient> {
        validate_cluster_name(&self.name).map_err(|error| anyhow::anyhow!(error.detail))?;
        anyhow::ensure!(
            names::is_dns_label(&self.cluster_namespace),
            "--cluster-namespace is not a valid namespace name"
        );
        self.hub.connect().await
    }

    pub fn has_member_kubeconfig(&self) -> bool {
        self.cluster_kubeconfig.is_some() || self.cluster_context.is_some()
    }

    pub async fn connect_to_member(&self) -> anyhow::Result<ConnectedCluster> {
        let file = self.cluster_kubeconfig.as_deref();
        let config = match kubeconfig::from_files(file, Some(self.cluster_context.as_ref().unwrap_or(&self.name))).await
        {
            Err(kubeconfig::Error::NoSuchContext { .. }) if self.cluster_context.is_none() && file.is_some() => {
                kubeconfig::from_files(file, None).await
            }
            loaded => loaded,
        };
        let kubeconfig::LoadedConfig { config, explicit_proxy_url } =
            config.with_context(|| format!("cluster {}", self.name))?;
        let client = connect(&config).with_context(|| format!("the kubeconfig of cluster {}", self.name))?;
        let id = get_cluster_id(&client)
            .await
            .with_context(|| format!("cannot reach cluster {} at {}", self.name, get_endpoint(&config)))?;
        Ok(ConnectedCluster { client, config, kubeconfig_proxy: explicit_proxy_url, id })
    }
}

pub fn get_endpoint(config: &Config) -> String {
    config.cluster_url.to_string().trim_end_matches('/').to_owned()
}

/// Returns a suggested fix for `cluster`, whose condition `ready` is false.
pub fn suggest_remediation(cluster: &Cluster, ready: &Condition) -> String {
    let name = cluster.get_name();
    let connection_failure = cluster.status.as_ref().and_then(|status| status.connection_failure);
    match (ready.reason.as_str(), connection_failure) {
        ("ClusterNotReady", _) => "check the health of the cluster's own control plane".into(),
        ("StatusCollectionFailed", _) => {
            format!("run `regatta join {name}` again, which repairs its Secret and its account")
        }
        ("ClusterIDMismatch", _) => format!(
            "correct the address with `regatta rotate {name} --endpoint URL`; if the cluster was rebuilt, unjoin it and join it again"
        ),
        (_, Some(ConnectionFailure::CertificateNameMismatch)) => {
            format!("run `regatta rotate {name} --tls-server-name NAME` with one of those names")
        }
        (_, Some(ConnectionFailure::UnknownCertificateAuthority)) => format!(
            "check that the endpoint points to this cluster; if its CA is new, run `regatta rotate {name} --ca-file FILE`"
        ),
        (_, Some(ConnectionFailure::CertificateExpired)) => "renew the certificate of the cluster's API server".into(),
        (_, Some(ConnectionFailure::CredentialsRejected)) => format!(
            "check that the endpoint points to this cluster, and run `regatta rotate {name} --cluster-kubeconfig FILE`"
        ),
        (_, None) => format!(
            "if the cluster is up, and the hub reaches it at another address, run `regatta rotate {name} --endpoint URL`"
        ),
    }
}
