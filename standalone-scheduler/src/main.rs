//! `regatta-scheduler`: the same scheduler in a process of its own, for the policies that name it in `schedulerName`.
//!
//! It connects only to the hub, so it reads each member's capacity from the Cluster's status. The controller manager
//! applies its decisions to the members.

use anyhow::ensure;
use clap::Parser;
use jiff::Timestamp;
use multicluster::{
    Manager, client,
    connection::Connection,
    panics, process,
    queue::{Next, Priority, Queue},
    reconciler::{Reconciler, run_reconciler},
    rest::{ObjectName, RestClient, build_path},
};
use regatta_crds::{
    binding::Binding,
    cluster::Cluster,
    condition::{self, Condition},
    names::{self, SYSTEM_NAMESPACE},
    policy::DEFAULT_SCHEDULER,
};
use regatta_informers::{bindings::BindingInformer, metadata::get_object_name};
use regatta_members::clusters::{ClusterInformer, affects_placement};
use regatta_planner::compute_binding::record_targets;
use regatta_propagation::object_key::ObjectKey;
use regatta_scheduler::{
    AffinityPeers, ClusterState, JobInfo, Outcome, Request,
    capacity::{ClusterCapacity, ReplicaRequests},
    eviction::{MASS_OUTAGE_MESSAGE, is_mass_outage},
};
use serde_json::{Value, json};
use std::{cell::Cell, path::PathBuf, sync::Arc, time::Duration};
use tokio::time::Instant;

/// `.cargo/config.toml` has the reason for this allocator, and its settings.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// The controller manager counts a member's pods only from the first probe after some policy needs them.
const POD_USAGE_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Schedules the bindings of the policies whose schedulerName equals --scheduler-name
#[derive(Parser)]
#[command(name = "regatta-scheduler", version)]
struct Options {
    /// The hub's kubeconfig [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The schedulerName to serve
    #[arg(long, value_name = "NAME")]
    scheduler_name: String,
    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", env = "REGATTA_LOG_LEVEL", default_value = "info")]
    log_level: tracing::Level,
}

struct Scheduler {
    name: String,
    hub: RestClient,
    bindings: Arc<BindingInformer>,
    clusters: ClusterInformer,
    queue: Queue<ObjectName>,
}

/// The state of the members according to the hub's Clusters and bindings, for scheduling one binding.
struct ReportedClusterState<'a> {
    requests: ReplicaRequests,
    bindings: &'a [Arc<Binding>],
    clusters: &'a [Arc<Cluster>],
    /// Set if the decision has used a summary that does not count the cluster's pods yet.
    lacks_pod_usage: Cell<bool>,
}

impl ClusterState for ReportedClusterState<'_> {
    fn available_replicas(&self, cluster: &Cluster) -> i64 {
        let summary = cluster.status.as_ref().and_then(|status| status.resource_summary.as_ref());
        if summary.is_some_and(|summary| summary.allocated.is_empty()) {
            self.lacks_pod_usage.set(self.lacks_pod_usage.get() || cluster.is_ready());
            return 0;
        }
        let mut capacity = ClusterCapacity::from_summary(cluster);
        for Binding { spec, status, .. } in self.bindings.iter().map(Arc::as_ref) {
            let report = status.get_cluster_status(cluster.get_name());
            let pod_count = report.and_then(|report| report.parse_status()["replicas"].as_i64()).unwrap_or(0);
            if let Some(pending_replicas) = spec
                .get_replicas_in(cluster.get_name())
                .map(|assigned_replicas| i64::from(assigned_replicas) - pod_count)
                .filter(|pending_replicas| *pending_replicas > 0)
            {
                ReplicaRequests::from_binding(spec, || None).reserve_in(&mut capacity, "", pending_replicas);
            }
        }
        capacity.count_available_replicas("", &self.requests)
    }

    fn get_eviction_pause_reason(&self, _: &str) -> Option<&'static str> {
        let not_ready = self.clusters.iter().filter(|cluster| !cluster.is_ready());
        let since = not_ready
            .filter_map(|cluster| condition::find_by_type(cluster.get_conditions(), condition::READY))
            .map(|ready| ready.last_transition_time.0);
        let is_eviction_paused =
            |cluster: &Arc<Cluster>| condition::is_true(cluster.get_conditions(), condition::EVICTION_PAUSED);
        (self.clusters.iter().any(is_eviction_paused) || is_mass_outage(since.collect(), self.clusters.len()))
            .then_some(MASS_OUTAGE_MESSAGE)
    }
}

impl Scheduler {
    fn new(name: String, hub: RestClient) -> Arc<Self> {
        let bindings = BindingInformer::new(hub.clone());
        let scheduler =
            Arc::new(Self { name, hub, bindings, clusters: ClusterInformer::default(), queue: Queue::default() });
        scheduler
            .bindings
            .subscribe(&scheduler, |scheduler, change| scheduler.queue.add(change.name.clone(), Priority::High));
        scheduler.clusters.subscribe(&scheduler, |scheduler, change| {
            if change.old.as_ref().zip(change.new.as_ref()).is_none_or(|(old, new)| affects_placement(old, new)) {
                for binding in scheduler.bindings.list_all() {
                    scheduler.queue.add(get_object_name(&binding.metadata), Priority::Low);
                }
            }
        });
        scheduler
    }

    async fn schedule_binding(&self, name: &ObjectName) -> kube::Result<Next> {
        let is_assigned = |binding: &Arc<Binding>| {
            binding.spec.get_external_scheduler() == Some(&self.name) && binding.metadata.deletion_timestamp.is_none()
        };
        let Some(existing) = self.bindings.get(name).filter(is_assigned) else { return Ok(Next::Done) };
        let key = ObjectKey::from_binding(&existing);
        let path = self.bindings.get_path(name);
        let job: Option<Value> = if key.kind.is_job() {
            self.hub.get_opt(&build_path::<k8s_openapi::api::batch::v1::Job>(&key.namespace, &key.name)).await?
        } else {
            None
        };
        let mut bindings: Vec<_> = self.bindings.list_all().collect();
        let clusters = self.clusters.list();
        let now = Timestamp::now();
        bindings.retain(|binding| binding.spec.is_workload() || binding.spec.workload_affinity_groups.is_some());
        let mut request = Request::new(&existing, now);
        let peers = bindings.iter().filter(|other| {
            other.metadata.namespace == existing.metadata.namespace && other.metadata.name != existing.metadata.name
        });
        request.scheduler = &self.name;
        request.job = job.as_ref().map(JobInfo::from_job);
        request.peers = AffinityPeers::from_bindings(&existing.spec, peers.map(|other| &other.spec));
        let decision = {
            let requests = ReplicaRequests::from_binding(&existing.spec, || None);
            let cluster_state = ReportedClusterState {
                requests,
                bindings: &bindings,
                clusters: &clusters,
                lacks_pod_usage: Cell::default(),
            };
            let decision =
                regatta_scheduler::schedule_binding(&request, clusters.iter().map(Arc::as_ref), &cluster_state);
            if cluster_state.lacks_pod_usage.get()
                && (decision.targets != existing.spec.clusters || decision.outcome != Outcome::Scheduled)
            {
                tracing::debug!(binding = %name, "waiting for the Clusters' resourceSummary.allocated");
                return Ok(Next::After(POD_USAGE_POLL_INTERVAL));
            }
            decision
        };

        let mut binding = Binding::clone(&existing);
        decision.to_binding_update()(&mut binding);
        record_targets(&mut binding, decision.targets.clone(), None, |name| self.clusters.get_cluster_phase(name));
        if binding != *existing {
            binding = Arc::unwrap_or_clone(self.bindings.create_or_replace(&binding).await?);
        }
        let mut status = binding.status.clone();
        let previous = condition::find_by_type(&existing.status.conditions, condition::SCHEDULED)
            .filter(|previous: &&Condition| previous.reason == "Success");
        if let Some(condition_update) = decision.to_condition(previous.map(|previous| previous.message.as_str())) {
            status.record_scheduling(&condition_update, &binding, now);
        }
        if status != binding.status {
            // The controller manager writes the same list of conditions, so the patch must not overwrite a newer one.
            let patch = json!({"metadata": {"resourceVersion": binding.metadata.resource_version}, "status": status});
            self.bindings.insert_write_response(name, &self.hub.patch(&format!("{path}/status"), &patch).await?);
        }
        Ok(decision
            .requeue_at
            .map_or(Next::Done, |time| Next::After(time.duration_since(now).try_into().unwrap_or_default())))
    }

    async fn run_workers(self: Arc<Self>) {
        let hub = Connection::new(self.hub.clone());
        let process_queue = async {
            tokio::join!(self.bindings.wait_until_synced(), self.clusters.wait_until_synced());
            run_reconciler(self.clone(), |_| {}).await;
        };
        tokio::join!(self.bindings.run_watch(&hub), self.clusters.run_watch(&hub), process_queue);
    }
}

impl Reconciler for Scheduler {
    type Key = ObjectName;
    type Error = kube::Error;

    fn get_name(&self) -> &str {
        "scheduler"
    }

    fn get_queue(&self) -> &Queue<ObjectName> {
        &self.queue
    }

    fn get_worker_count(&self) -> usize {
        // Each decision must see the replicas that the previous one has assigned.
        1
    }

    async fn reconcile(self: Arc<Self>, name: ObjectName, _: Instant) -> kube::Result<Next> {
        self.schedule_binding(&name).await
    }
}

/// Runs until SIGTERM or SIGINT. Fails if a background task panics.
#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let name = options.scheduler_name;
    ensure!(
        !["", DEFAULT_SCHEDULER].contains(&name.as_str()),
        "the controller manager serves {DEFAULT_SCHEDULER}; choose another --scheduler-name"
    );
    process::init_logs(options.log_level);
    let shutdown = process::terminated()?;
    let config = process::load_local_config(options.kubeconfig.as_deref()).await?;
    let lease = ObjectName::new(SYSTEM_NAMESPACE, names::format_hashed_name("", "scheduler", &name, 0));
    let manager = Manager::builder().local(config.clone()).leader_election(lease, None).build()?;
    let hub = RestClient::connect(&config, client::Options { fence: manager.fence(), ..Default::default() })?;
    manager.while_leading(move || Scheduler::new(name.clone(), hub.clone()).run_workers());
    manager.run(shutdown).await;
    Ok(panics::check_tasks()?)
}
