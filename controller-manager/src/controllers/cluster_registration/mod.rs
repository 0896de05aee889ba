//! Implements `--discover`: creates a Cluster for each cluster that a provider finds. It never deletes a Cluster.

mod register;

use crate::{metrics::Metrics, options::Options, resources::SharedResources};
use multicluster::{
    Provider,
    client::Fence,
    events::Recorder,
    provider::{DiscoveredCluster, ProviderContext},
    queue::{Next, Priority, Queue},
    reconciler::Reconciler,
    rest::RestClient,
};
use parking_lot::Mutex;
use regatta_members::clusters::ClusterInformer;
use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};
use tokio::time::Instant;

type ClustersByName = BTreeMap<String, Vec<DiscoveredCluster>>;

struct ClusterRegistrationController {
    hub: RestClient,
    fence: Fence,
    metrics: Arc<Metrics>,
    events: Arc<Recorder>,
    clusters: Arc<ClusterInformer>,
    /// Each provider's clusters. `None` until its first report.
    lists: Mutex<Vec<Option<ClustersByName>>>,
    queue: Queue<String>,
    /// The problems that were last reported for each cluster name.
    problems: Mutex<HashMap<String, Vec<String>>>,
    /// The time since which each registered cluster has had no source.
    missing_since: Mutex<HashMap<String, Instant>>,
    /// Held from the uniqueness check of a cluster ID until its Cluster is created.
    admission_lock: tokio::sync::Mutex<()>,
}

pub fn start_controller(resources: &SharedResources, options: &Options) {
    resources.metrics.discovery_problems.set(0);
    if options.discover.is_empty() {
        return;
    }
    let controller = Arc::new(ClusterRegistrationController {
        hub: resources.hub.clone(),
        fence: resources.fence.clone(),
        metrics: resources.metrics.clone(),
        events: resources.events.clone(),
        clusters: resources.clusters.clone(),
        lists: Mutex::new(vec![None; options.discover.len()]),
        queue: Queue::default(),
        problems: Mutex::default(),
        missing_since: Mutex::default(),
        admission_lock: Default::default(),
    });
    controller.clusters.subscribe(&controller, |controller, change| {
        if change.affects(|cluster| cluster.metadata.uid.clone()) {
            controller.queue.add(change.name.name.clone(), Priority::High);
        }
    });
    for (index, provider) in options.discover.iter().cloned().enumerate() {
        let controller = controller.clone();
        let report = move |discovered| controller.update_provider_clusters(index, discovered);
        let allowed_commands = options.credential_commands.clone().unwrap_or_default();
        let provider_context = ProviderContext::new(resources.hub_connection.clone(), allowed_commands, report);
        resources.runner.start_task(async move { provider.run(provider_context).await });
    }
    resources.runner.start_controller(controller);
}

impl Reconciler for ClusterRegistrationController {
    type Key = String;
    type Error = kube::Error;

    fn get_name(&self) -> &str {
        "cluster_registration"
    }

    fn get_queue(&self) -> &Queue<String> {
        &self.queue
    }

    fn get_worker_count(&self) -> usize {
        // There are enough workers that unreachable clusters delay no other.
        256
    }

    async fn reconcile(self: Arc<Self>, name: String, _: Instant) -> kube::Result<Next> {
        self.reconcile_registration(&name).await
    }
}

impl ClusterRegistrationController {
    /// Returns the discovered clusters called `name`, and whether every provider has reported.
    fn get_sources(&self, name: &str) -> (Vec<DiscoveredCluster>, bool) {
        let lists = self.lists.lock();
        (
            lists.iter().flatten().filter_map(|list| list.get(name)).flatten().cloned().collect(),
            lists.iter().all(Option::is_some),
        )
    }

    fn update_provider_clusters(&self, provider_index: usize, discovered: Vec<DiscoveredCluster>) {
        let mut new = ClustersByName::new();
        for cluster in discovered {
            new.entry(cluster.name.clone()).or_default().push(cluster);
        }
        let mut lists = self.lists.lock();
        let old = lists[provider_index].take().unwrap_or_default();
        for name in old.keys().chain(new.keys()) {
            if old.get(name) != new.get(name) {
                self.queue.add(name.clone(), Priority::High);
            }
        }
        lists[provider_index] = Some(new);
    }
}
