//! Supplies the scheduler with the live state of the members, and writes its decision to the binding.

use super::{BindingController, ClaimedTemplate, capacity_reservations::CapacitySnapshot, priority::BATCH_WINDOW};
use crate::{
    members::CapacityState,
    state::{work_status::SyncStatus, works::VersionedWork},
};
use jiff::Timestamp;
use multicluster::{cache::State, rest::ObjectName};
use parking_lot::MutexGuard;
use regatta_crds::{
    binding::{Binding, BindingPriority, Health, TargetCluster},
    cluster::Cluster,
    condition::{self, ConditionUpdate},
    placement::Placement,
};
use regatta_informers::metadata::to_object_name;
use regatta_planner::claim::find_missing_priority_class;
use regatta_propagation::{
    object_key::ObjectKey,
    status::{binding_status::has_observed, observed::ObservedStatus},
};
use regatta_scheduler::{
    AffinityPeers, ClusterState, Exclusion, JobInfo, Outcome, Reason, Request, RunState, capacity::ReplicaRequests,
    eviction::MASS_OUTAGE_MESSAGE, webster,
};
use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    sync::Arc,
    time::Duration,
};

/// Capacity becomes known without any event, so a decision that waits for it is retried this often.
const UNKNOWN_CAPACITY_RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// The results of scheduling other than the targets.
pub struct SchedulingResult {
    pub condition_update: Option<ConditionUpdate>,
    pub requeue_after: Option<Duration>,
    pub is_failover_exhausted: bool,
}

struct LiveClusterState<'a, 'controller> {
    controller: &'controller BindingController,
    claimed: &'a ClaimedTemplate,
    binding: &'a Binding,
    previous: Option<&'a VersionedWork>,
    /// The work of the CRD that defines the template's kind.
    crd_work: Option<Arc<VersionedWork>>,
    /// Locked from the first capacity query until the decision has reserved its replicas.
    snapshot: &'a RefCell<Option<(MutexGuard<'controller, CapacitySnapshot>, Arc<ReplicaRequests>)>>,
    is_capacity_loading: Cell<bool>,
    /// The clusters that count as full because their capacity is unknown, each with the error message.
    unknown_capacity: RefCell<BTreeMap<String, String>>,
}

impl LiveClusterState<'_, '_> {
    fn get_current_status(&self, cluster: &str) -> Option<ObservedStatus> {
        self.controller
            .members
            .get_observed_status(cluster, self.previous?)
            .filter(|observed_status| observed_status.get_current_object().is_some())
    }
}

impl ClusterState for LiveClusterState<'_, '_> {
    fn available_replicas(&self, cluster: &Cluster) -> i64 {
        let template = &self.claimed.template;
        let mut guard = self.snapshot.borrow_mut();
        let (snapshot, requests) = guard.get_or_insert_with(|| {
            (
                self.controller.capacity_reservations.lock_snapshot(),
                Arc::new(ReplicaRequests::from_binding(&self.binding.spec, || template.get_pod_requirements())),
            )
        });
        let available_replicas = snapshot.get_available_replicas(
            &self.controller.works,
            &self.controller.members,
            cluster.get_name(),
            &template.key.namespace,
            requests,
        );
        self.is_capacity_loading.set(self.is_capacity_loading.get() || available_replicas.is_none());
        if available_replicas == Some(0)
            && let Some(member) =
                self.controller.members.get_member(cluster.get_name()).filter(|member| member.is_ready())
            && let CapacityState::Unknown(message) = member.get_capacity_state()
        {
            self.unknown_capacity.borrow_mut().insert(member.name.clone(), message);
        }
        available_replicas.unwrap_or(0)
    }

    fn is_crd_pending(&self, cluster: &Cluster) -> bool {
        self.crd_work
            .as_ref()
            .is_some_and(|work| work.get_template().is_some() && work.binding.spec.has_target(cluster.get_name()))
    }

    fn get_schedulable_replicas(&self, cluster: &str) -> Option<i32> {
        let (_, unschedulable_count) = self
            .controller
            .members
            .get_member(cluster)?
            .capacity
            .list_unschedulable_workloads(
                self.controller.options.unschedulable_threshold,
                Some(&self.claimed.template.key),
            )
            .pop()?;
        let ObservedStatus { status, replicas, .. } = self.get_current_status(cluster)?;
        let pod_count = status["replicas"].as_i64().or(replicas.map(i64::from))?;
        (pod_count - unschedulable_count).max(status["readyReplicas"].as_i64().unwrap_or(0)).try_into().ok()
    }

    fn is_unhealthy(&self, cluster: &str) -> bool {
        self.get_current_status(cluster)
            .and_then(|observed_status| observed_status.member_object)
            .is_some_and(|member_object| member_object.health == Health::Unhealthy)
    }

    fn get_run_state(&self, cluster: &str) -> RunState {
        let Some(member) = self.controller.members.get_member(cluster) else { return RunState::NotStarted };
        let is_reachable = member.is_ready() || !member.is_probed();
        let Some(work) = self.previous else {
            return if is_reachable { RunState::Unknown } else { RunState::Running };
        };
        if work.binding.spec.resource.uid.as_ref() != Some(&self.claimed.template.uid) {
            return RunState::NotStarted;
        }
        if member.work_status.has_finished(work, cluster) {
            return RunState::Finished;
        }
        let object_cache = member.get_started_cache(work);
        let is_listed = object_cache.as_ref().is_some_and(|object_cache| object_cache.state() == State::Synced);
        if is_reachable && !is_listed && member.work_status.get_sync_status(work) != Some(SyncStatus::Removed) {
            return RunState::Unknown;
        }
        let has_member_object =
            object_cache.is_some_and(|object_cache| object_cache.get(&to_object_name(&work.key)).is_some());
        if member.work_status.get_last_run(work, cluster).is_some() || has_member_object {
            RunState::Running
        } else {
            RunState::NotStarted
        }
    }

    fn get_eviction_pause_reason(&self, cluster: &str) -> Option<&'static str> {
        match self.controller.members.get_member(cluster)? {
            member if member.is_ready() => Some("the cluster responds again"),
            _ if self.controller.members.list_members().iter().any(|member| !member.is_probed()) => {
                Some("not every cluster has been probed yet")
            }
            _ => self.controller.members.is_mass_outage_suspected().then_some(MASS_OUTAGE_MESSAGE),
        }
    }
}

/// Returns true if the weights assign part of the new replica count to a cluster that is not a target yet.
fn adds_cluster(binding: &Binding, clusters: &[Arc<Cluster>]) -> bool {
    struct ZeroCapacity;
    impl ClusterState for ZeroCapacity {
        fn available_replicas(&self, _: &Cluster) -> i64 {
            0
        }
    }
    let spec = &binding.spec;
    let request = Request::new(binding, Timestamp::now());
    !spec.placement.as_deref().is_some_and(Placement::depends_on_capacity)
        && regatta_scheduler::schedule_binding(&request, clusters.iter().map(Arc::as_ref), &ZeroCapacity)
            .targets
            .iter()
            .any(|target| !spec.has_target(&target.name))
}

/// Returns the message of the Scheduled condition, if it refers to the current `spec.clusters`.
fn get_previous_message<'a>(binding: &'a Binding, previous: Option<&'a VersionedWork>) -> Option<&'a str> {
    match previous {
        Some(work) => work
            .details
            .scheduled
            .as_ref()
            .filter(|condition_update| condition_update.status && work.binding.spec.clusters == binding.spec.clusters)
            .map(|condition_update| &*condition_update.message),
        None => condition::find_by_type(&binding.status.conditions, condition::SCHEDULED)
            .filter(|existing| {
                existing.reason == "Success" && existing.observed_generation == binding.metadata.generation
            })
            .map(|existing| &*existing.message),
    }
}

impl BindingController {
    /// Divides a total that autoscalers have set by their per-cluster counts, so that syncing the total drops no cluster.
    fn sync_autoscaled_targets(
        &self,
        previous: Option<&VersionedWork>,
        binding: &mut Binding,
        clusters: &[Arc<Cluster>],
    ) {
        let spec = &binding.spec;
        let total = spec
            .get_divided_replicas()
            .map(i64::from)
            .filter(|total| usize::try_from(*total).is_ok_and(|total| total >= spec.clusters.len()));
        let observed = previous
            .filter(|work| work.binding.spec.clusters == spec.clusters && work.binding.spec.replicas != spec.replicas)
            .and_then(|work| self.members.get_autoscaled_replicas(work));
        if let (Some(total), Some(observed)) = (total, observed)
            && !adds_cluster(binding, clusters)
        {
            let replica_counts = webster::apportion_from(&vec![1; observed.len()], total, &observed, false);
            for (target, assigned_replicas) in binding.spec.clusters.iter_mut().zip(replica_counts) {
                target.replicas = assigned_replicas.try_into().ok();
            }
        }
    }

    /// Returns an error message if the policy names a PriorityClass that is missing, which blocks the first scheduling.
    pub fn check_priority_class(&self, claimed: &ClaimedTemplate) -> Option<String> {
        let class = find_missing_priority_class(self, claimed.cached_policy.as_ref()?)?;
        Some(format!("PriorityClass {class}, which the policy names in schedulePriority, is not on the hub"))
    }

    /// Sets `spec.schedulePriority` from the policy's PriorityClass. While that is missing, the field is left unchanged.
    fn sync_priority(&self, claimed: &ClaimedTemplate, binding: &mut Binding) {
        let source = claimed
            .cached_policy
            .as_ref()
            .and_then(|cached_policy| cached_policy.policy.spec.schedule_priority.as_ref());
        match source.map(|source| self.priority_classes.get(&ObjectName::new("", &source.priority_class_name))) {
            Some(None) => {}
            priority_class => {
                binding.spec.schedule_priority =
                    priority_class.flatten().map(|value| BindingPriority { priority: *value })
            }
        }
    }

    /// Runs the scheduler for `binding`. An `Err` is the delay before the next attempt. After an `Ok`, the caller must call
    /// `CapacityReservations::complete_reservation`.
    pub fn schedule_binding(
        &self,
        claimed: &ClaimedTemplate,
        binding: &mut Binding,
        clusters: &[Arc<Cluster>],
        previous: Option<&VersionedWork>,
        crd_name: Option<&str>,
    ) -> Result<(Vec<TargetCluster>, SchedulingResult), Duration> {
        let template = &claimed.template;
        let key = &template.key;
        let now = Timestamp::now();
        self.sync_autoscaled_targets(previous, binding, clusters);
        self.sync_priority(claimed, binding);
        // The edited template may work where the previous version failed.
        if !binding.spec.failed_clusters.is_empty() && !has_observed(binding, template) {
            binding.spec.failed_clusters.clear();
        }
        if let Some(message) = self.check_priority_class(claimed)
            && binding.spec.clusters.is_empty()
        {
            return Ok((
                Vec::new(),
                SchedulingResult {
                    condition_update: Some(ConditionUpdate::new_false("SchedulerError", message)),
                    requeue_after: None,
                    is_failover_exhausted: false,
                },
            ));
        }
        let spec = &binding.spec;
        let mut request = Request::new(binding, now);
        request.job = key.kind.is_job().then(|| JobInfo::from_job(&template.to_hub_object()));
        let peers = spec
            .workload_affinity_groups
            .as_ref()
            .map(|groups| self.bindings.list_peer_bindings(key, groups))
            .unwrap_or_default();
        request.peers = AffinityPeers::from_bindings(spec, peers.iter().map(|peer| &peer.spec));
        let crd_work = crd_name.and_then(|name| self.works.get(&ObjectKey::from_crd_name(name)));
        let snapshot = RefCell::default();
        let cluster_state = LiveClusterState {
            controller: self,
            claimed,
            binding,
            previous,
            crd_work,
            snapshot: &snapshot,
            is_capacity_loading: Cell::default(),
            unknown_capacity: RefCell::default(),
        };
        let mut decision =
            regatta_scheduler::schedule_binding(&request, clusters.iter().map(Arc::as_ref), &cluster_state);

        self.metrics.decisions.inc();
        let is_moving = decision.targets != spec.clusters;
        let lacks_capacity = matches!(decision.outcome, Outcome::Unschedulable(_));
        if cluster_state.is_capacity_loading.get() && (is_moving || decision.outcome != Outcome::Scheduled) {
            return Err(Duration::from_millis(100));
        }
        let grows = |target: &TargetCluster| {
            !spec.has_target(&target.name) || target.replicas > spec.get_replicas_in(&target.name)
        };
        for (cluster, message) in cluster_state.unknown_capacity.take() {
            let note = format!("the capacity of {cluster} is unknown: {message}");
            let assigned_replicas =
                decision.targets.iter().find(|target| target.name == cluster).map(|target| target.replicas);
            let shrinks = spec.has_target(&cluster)
                && assigned_replicas.is_none_or(|assigned_replicas| assigned_replicas < spec.get_replicas_in(&cluster));
            // Unknown capacity is no reason to move running replicas elsewhere.
            if shrinks && decision.targets.iter().any(grows) {
                self.priority_admission.remove_pending(key);
                let condition_update = Some(ConditionUpdate::new_false("SchedulerError", note));
                return Ok((
                    spec.clusters.clone(),
                    SchedulingResult {
                        condition_update,
                        requeue_after: Some(UNKNOWN_CAPACITY_RETRY_INTERVAL),
                        is_failover_exhausted: false,
                    },
                ));
            }
            decision.deferred_moves.push(note);
        }
        match snapshot.take().filter(|_| is_moving || lacks_capacity) {
            Some((mut snapshot, requests)) => {
                let priority = spec.schedule_priority.as_ref().map_or(0, |binding_priority| binding_priority.priority);
                let needs_admission =
                    self.policies.has_schedule_priorities() && (lacks_capacity || decision.targets.iter().any(grows));
                if needs_admission
                    && !self.priority_admission.try_admit(&self.queue, key, priority, !lacks_capacity)
                    && !lacks_capacity
                {
                    return Err(BATCH_WINDOW / 2);
                }
                snapshot.reserve_replicas(key, requests, spec, &decision.targets);
            }
            None => self.priority_admission.remove_pending(key),
        }
        for (name, reason) in decision.reasons.iter() {
            if matches!(reason, Reason::Excluded(Exclusion::MissingApi(_)))
                && let Some(member) = self.members.get_member(name)
            {
                member.watch_crds();
            }
        }
        let requeue_after = decision.requeue_at.map(|time| time.duration_since(now).try_into().unwrap_or_default());
        let condition_update = decision.to_condition(get_previous_message(binding, previous));
        let apply_decision = decision.to_binding_update();
        let is_failover_exhausted = decision.is_failover_exhausted;
        let targets = decision.targets;
        apply_decision(binding);
        Ok((targets, SchedulingResult { condition_update, requeue_after, is_failover_exhausted }))
    }
}
