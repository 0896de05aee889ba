//! Makes the hub's Clusters the clusters of a [`multicluster::Manager`].

use crate::ClusterRegistry;
use multicluster::{
    Provider, events,
    exec_credentials::AllowList,
    provider::{DiscoveredCluster, ProviderContext},
    rest::ApiType,
};
use regatta_crds::cluster::Cluster;
use std::sync::Arc;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

/// Provides the Clusters, with their labels, of the hub that is the manager's local cluster. It needs permission to
/// read their Secrets.
///
/// A member is retained while it is not Ready, but is removed while the cluster at its endpoint has a different ID.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let mut hub = multicluster::kube::Config::new("https://127.0.0.1:6443".parse()?);
/// # hub.accept_invalid_certs = true;
/// let manager = multicluster::Manager::builder().local(hub).provider(regatta_members::Members).build()?;
/// # assert!(manager.clusters().is_empty());
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Members;

impl Provider for Members {
    async fn run(&self, context: ProviderContext) {
        let hub = context.local();
        let registry =
            ClusterRegistry::new(hub, Arc::default(), AllowList::default(), CancellationToken::new(), |_, _| {
                Arc::new(())
            });
        let changed = Arc::new(Notify::new());
        registry.clusters.subscribe(&changed, |changed, _| changed.notify_one());
        registry.settings_changes.subscribe(&changed, |changed, _| changed.notify_one());
        let publish_changes = async {
            loop {
                registry.clusters.wait_until_synced().await;
                context.set_clusters(list_discovered(&registry).await);
                changed.notified().await;
            }
        };
        tokio::select! {
            () = registry.clusters.run_watch(hub) => {}
            () = publish_changes => {}
        }
    }
}

async fn list_discovered(registry: &ClusterRegistry<()>) -> Vec<DiscoveredCluster> {
    let mut discovered = Vec::new();
    for cluster in registry.clusters.list().iter().filter(|cluster| !cluster.is_terminating()) {
        let config = match cluster.get_id_mismatch_message() {
            Some(message) => Err(message.into()),
            None => registry.load_config(cluster).await.map(|(config, _)| config).map_err(|error| error.to_string()),
        };
        discovered.push(DiscoveredCluster {
            labels: cluster.metadata.labels.clone().unwrap_or_default(),
            source: Some(events::build_object_reference(&ApiType::of::<Cluster>(), &cluster.metadata)),
            id: cluster.spec.id.clone().filter(|id| !id.is_empty()),
            ..DiscoveredCluster::new(cluster.get_name(), format!("Cluster {}", cluster.get_name()), config)
        });
    }
    discovered
}
