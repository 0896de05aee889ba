//! Cluster providers, which discover the clusters of a manager.
//!
//! | Provider | Discovers | Cluster name |
//! |---|---|---|
//! | [`Secrets`] | labelled kubeconfig Secrets | the Secret's |
//! | [`Files`] | kubeconfig files and directories | the context's, or the file's |
//! | [`Tool`] | the clusters of kind or k3d | the cluster's |
//! | [`ClusterApi`] | Cluster API's clusters | the Cluster's |
//! | [`ClusterProfiles`] | a cluster inventory | the ClusterProfile's |
//! | [`Kcp`] | the workspaces behind an APIExportEndpointSlice | the logical cluster's |
//! | [`Combined`] | the clusters of several providers | the inner provider's, with an optional prefix |
//!
//! ```
//! use multicluster::{Manager, Provider, provider::{Combined, Files, Tool}};
//! # #[tokio::main] async fn main() {
//! let provider = Combined::default()
//!     .with(Files::new(["fleet/"]))
//!     .with_prefix("dev#", Tool::Kind.starting_with("fleet-"));
//! let manager = Manager::builder().provider(provider).build().unwrap();
//! # assert!(manager.clusters().is_empty());
//! # }
//! ```

mod files;
mod kcp;
mod kind_k3d;
mod objects;

pub use files::Files;
pub use kcp::Kcp;
pub use kind_k3d::Tool;
pub use objects::{ClusterApi, ClusterProfiles, Secrets};

use crate::{Labels, connection::Connection, exec_credentials::AllowList, kubeconfig::ConnectionConfig};
use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use k8s_openapi::api::core::v1::ObjectReference;
use parking_lot::Mutex;
use std::sync::Arc;

/// A cluster that a provider has discovered.
#[derive(Clone, PartialEq)]
pub struct DiscoveredCluster {
    /// The cluster's name. Must not be empty.
    pub name: String,
    /// A human-readable description of where it was discovered. Distinguishes clusters with the same `name`.
    pub origin: String,
    /// The connection configuration. With an error, the cluster is not added, but its name stays reserved.
    pub config: Result<ConnectionConfig, String>,
    /// The labels of the object that represents the cluster.
    pub labels: Labels,
    /// A reference to that object, if it is in the local cluster.
    pub source: Option<ObjectReference>,
    /// The cluster's [ID](crate::identity), if the provider knows it without querying the cluster.
    pub id: Option<String>,
}

impl DiscoveredCluster {
    /// Creates a cluster without `labels`, `source` or `id`.
    pub fn new(name: &str, origin: String, config: Result<ConnectionConfig, String>) -> Self {
        Self { name: name.into(), origin, config, labels: Labels::new(), source: None, id: None }
    }
}

/// A provider's inputs, and the callback that receives its clusters.
#[derive(Clone)]
pub struct ProviderContext {
    local: Connection,
    allowed_commands: AllowList,
    prefix: String,
    report: Arc<dyn Fn(Vec<DiscoveredCluster>) + Send + Sync>,
}

impl ProviderContext {
    /// Creates a context for running a provider without a manager. `report` must not block.
    pub fn new(
        local: Connection,
        allowed_commands: AllowList,
        report: impl Fn(Vec<DiscoveredCluster>) + Send + Sync + 'static,
    ) -> Self {
        Self { local, allowed_commands, prefix: String::new(), report: Arc::new(report) }
    }

    /// Returns the connection to the local cluster. In a headless manager it never has a server.
    pub fn local(&self) -> &Connection {
        &self.local
    }

    /// Returns true if `name` passes the prefix filter. A provider can skip the work for other clusters.
    pub fn accepts_name(&self, name: &str) -> bool {
        name.starts_with(&self.prefix)
    }

    /// Replaces the complete list of clusters. Do not call it while the list is unknown; the previous list stays in
    /// effect.
    pub fn set_clusters(&self, mut clusters: Vec<DiscoveredCluster>) {
        clusters.retain(|cluster| self.accepts_name(&cluster.name));
        for cluster in &mut clusters {
            if let Ok(config) = &mut cluster.config {
                config.allowed_commands = self.allowed_commands.clone();
            }
        }
        (self.report)(clusters);
    }
}

/// Discovers clusters. A `Vec` of [`DiscoveredCluster`] is the simplest provider.
///
/// ```
/// use multicluster::{Provider, kubeconfig::ConnectionConfig, provider::{DiscoveredCluster, ProviderContext}};
///
/// struct Inventory;
///
/// impl Provider for Inventory {
///     async fn run(&self, context: ProviderContext) {
///         let config = ConnectionConfig {
///             endpoint: Some("https://127.0.0.1:6443".into()),
///             token: Some(b"...".into()),
///             ..ConnectionConfig::default()
///         };
///         context.set_clusters(vec![DiscoveredCluster::new("paris", "the inventory".into(), Ok(config))]);
///     }
/// }
/// # #[tokio::main] async fn main() {
/// # let manager = multicluster::Manager::builder().provider(Inventory).build().unwrap();
/// # manager.run(async { while manager.cluster("paris").is_none() { tokio::task::yield_now().await } }).await;
/// # }
/// ```
pub trait Provider: Send + Sync + 'static {
    /// Reports clusters to `context` until the future is dropped. If it returns, the last list stays in effect.
    fn run(&self, context: ProviderContext) -> impl Future<Output = ()> + Send;

    /// Filters this provider to the clusters whose names start with `prefix`.
    fn starting_with(self, prefix: &str) -> impl Provider + use<Self>
    where
        Self: Sized,
    {
        PrefixFilter(self, prefix.to_owned())
    }
}

impl Provider for Vec<DiscoveredCluster> {
    async fn run(&self, context: ProviderContext) {
        context.set_clusters(self.clone());
    }
}

struct PrefixFilter<P>(P, String);

impl<P: Provider> Provider for PrefixFilter<P> {
    async fn run(&self, context: ProviderContext) {
        let report = Arc::new({
            let outer = context.clone();
            move |clusters| outer.set_clusters(clusters)
        });
        self.0.run(ProviderContext { prefix: self.1.clone(), report, ..context }).await;
    }
}

/// A type-erased provider.
#[derive(Clone)]
pub struct AnyProvider(Arc<dyn Fn(ProviderContext) -> BoxFuture<'static, ()> + Send + Sync>);

impl AnyProvider {
    /// Erases the type of `provider`.
    pub fn new(provider: impl Provider) -> Self {
        let provider = Arc::new(provider);
        Self(Arc::new(move |context| {
            let provider = provider.clone();
            async move { provider.run(context).await }.boxed()
        }))
    }
}

impl Provider for AnyProvider {
    fn run(&self, context: ProviderContext) -> impl Future<Output = ()> + Send {
        self.0(context)
    }
}

/// Runs several providers concurrently and merges their clusters. If two clusters have the same name, the one
/// discovered first is used.
#[derive(Default)]
pub struct Combined(Vec<(String, AnyProvider)>);

impl Combined {
    /// Adds the clusters of `provider` under their own names.
    pub fn with(self, provider: impl Provider) -> Self {
        self.with_prefix("", provider)
    }

    /// Adds the clusters of `provider` with `prefix` prepended to each name.
    pub fn with_prefix(mut self, prefix: &str, provider: impl Provider) -> Self {
        self.0.push((prefix.into(), AnyProvider::new(provider)));
        self
    }
}

impl Provider for Combined {
    async fn run(&self, context: ProviderContext) {
        let lists = Arc::new(Mutex::new(vec![Vec::new(); self.0.len()]));
        let run_provider = |(index, (prefix, provider)): (usize, &(String, AnyProvider))| {
            let lists = lists.clone();
            let outer = context.clone();
            let prefix = prefix.clone();
            let inner_prefix = context.prefix.strip_prefix(&prefix).unwrap_or_default().to_owned();
            let report = move |mut clusters: Vec<DiscoveredCluster>| {
                for cluster in &mut clusters {
                    cluster.name.insert_str(0, &prefix);
                }
                let mut lists = lists.lock();
                lists[index] = clusters;
                outer.set_clusters(lists.concat());
            };
            provider.0(ProviderContext { prefix: inner_prefix, report: Arc::new(report), ..context.clone() })
        };
        join_all(self.0.iter().enumerate().map(run_provider)).await;
    }
}
