//! Reconciles a member's objects on the hub: its Cluster's finalizer, taints and status, and its execution namespace.

mod execution_namespace;
mod reconcile;

use crate::{
    members::{MemberChange, MemberEvent, MemberRegistry},
    resources::SharedResources,
    state::works::WorkStore,
};
use execution_namespace::ExecutionNamespace;
use multicluster::{
    cache::SharedCache,
    events::Recorder,
    queue::{Next, Priority, Queue},
    reconciler::Reconciler,
    rest::RestClient,
};
use parking_lot::Mutex;
use reconcile::ClusterReconcile;
use regatta_crds::{cluster::Cluster, taint_policy::ClusterTaintPolicy};
use regatta_informers::{bindings::BindingInformer, templates::TemplateInformers, tombstones::TombstoneStore};
use regatta_members::clusters::ClusterInformer;
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};
use tokio::time::Instant;

/// While a Cluster's updates fail, a probe that leaves its readiness unchanged causes a retry only after this delay.
const FAILED_UPDATE_DELAY: Duration = Duration::from_secs(10);

struct ClusterController {
    hub: RestClient,
    events: Arc<Recorder>,
    templates: Arc<TemplateInformers>,
    bindings: Arc<BindingInformer>,
    tombstones: Arc<TombstoneStore>,
    clusters: Arc<ClusterInformer>,
    taint_policies: Arc<SharedCache<ClusterTaintPolicy>>,
    members: Arc<MemberRegistry>,
    works: Arc<WorkStore>,
    queue: Queue<String>,
    /// Keyed by the Cluster's name. A reconcile removes its entry while it uses it.
    execution_namespaces: Mutex<HashMap<String, ExecutionNamespace>>,
    /// The names of the Clusters whose last reconcile failed.
    failing_clusters: Mutex<HashSet<String>>,
}

pub fn start_controller(resources: &SharedResources) {
    let controller = Arc::new(ClusterController {
        hub: resources.hub.clone(),
        events: resources.events.clone(),
        templates: resources.informers.templates.clone(),
        bindings: resources.informers.bindings.clone(),
        tombstones: resources.informers.tombstones.clone(),
        clusters: resources.clusters.clone(),
        taint_policies: resources.informers.taint_policies.clone(),
        members: resources.members.clone(),
        works: resources.works.clone(),
        queue: Queue::default(),
        execution_namespaces: Mutex::default(),
        failing_clusters: Mutex::default(),
    });
    controller.clusters.subscribe(&controller, |controller, change| {
        // Setting the deletion timestamp also increments the generation.
        let get_inputs = |cluster: &Cluster| {
            let metadata = &cluster.metadata;
            (metadata.uid.clone(), metadata.generation, metadata.labels.clone(), cluster.get_conditions().to_vec())
        };
        if change.affects(get_inputs) {
            controller.queue.add(change.name.name.clone(), Priority::High);
        }
    });
    controller.taint_policies.subscribe(&controller, |controller, _| {
        for member in controller.members.list_members() {
            controller.queue.add(member.name.clone(), Priority::High);
        }
    });
    controller.members.subscribe(&controller, ClusterController::handle_member_event);
    resources.runner.start_controller(controller);
}

impl Reconciler for ClusterController {
    type Key = String;
    type Error = kube::Error;

    fn get_name(&self) -> &str {
        "cluster"
    }

    fn get_queue(&self) -> &Queue<String> {
        &self.queue
    }

    fn get_worker_count(&self) -> usize {
        // Not every member may open a connection to the hub at once.
        32
    }

    async fn reconcile(self: Arc<Self>, name: String, _: Instant) -> kube::Result<Next> {
        let result = self.reconcile_cluster(&name).await;
        if result.is_err() {
            self.failing_clusters.lock().insert(name);
        } else {
            self.failing_clusters.lock().remove(&name);
        }
        result
    }
}

impl ClusterController {
    fn handle_member_event(&self, MemberEvent { member, change }: &MemberEvent) {
        let (priority, delay) = match change {
            MemberChange::ProbeStatus { has_new_readiness: true } => (Priority::High, Duration::ZERO),
            MemberChange::ProbeStatus { .. } if self.failing_clusters.lock().contains(&member.name) => {
                (Priority::Low, FAILED_UPDATE_DELAY)
            }
            MemberChange::ProbeStatus { .. } | MemberChange::ScanResult => (Priority::Low, Duration::ZERO),
            _ => return,
        };
        self.queue.add_after(member.name.clone(), priority, delay);
    }

    async fn reconcile_cluster(&self, name: &str) -> kube::Result<Next> {
        let (Some(cluster), Some(member)) = (self.clusters.get_cluster(name), self.members.get_member(name)) else {
            self.execution_namespaces.lock().remove(name);
            return Ok(Next::Done);
        };
        // The end of the first probe enqueues the Cluster.
        let Some(probe_status) = member.get_probe_status() else { return Ok(Next::Done) };
        if member.object_reference.uid != cluster.metadata.uid {
            return Ok(Next::Done);
        }
        ClusterReconcile { controller: self, member: &member, probe_status }.update_cluster(cluster).await
    }
}
