//! Selects the target clusters of a binding and assigns its replicas to them.
//!
//! Scheduling is a pure function: equal requests, clusters and [`ClusterState`] results produce an equal [`Decision`].
//!
//! | Module | Responsibility |
//! |---|---|
//! | `request` | the inputs, and detection of placement changes and rebalance requests |
//! | [`eviction`] | evictions for taints and application failures |
//! | `cluster_snapshot`, `filter` | the indexed clusters, and the predicates that exclude some |
//! | [`capacity`] | available replicas per cluster |
//! | `spread` | cluster selection under spread constraints |
//! | `replica_assignment`, [`webster`] | replica counts per cluster |
//! | `cycle` | one pass through filtering, selection and replica assignment |
//! | `decision` | the result, and its `Scheduled` condition |
//! | `completion`, `unknown_names` | restrictions on the result, for finished Jobs and unknown cluster names |

pub mod capacity;
mod cluster_snapshot;
mod completion;
mod cycle;
mod decision;
pub mod eviction;
mod filter;
mod replica_assignment;
mod request;
mod spread;
mod unknown_names;
pub mod webster;

pub use decision::{Decision, Exclusion, Outcome, Reason};
pub use request::{AffinityPeers, ClusterState, JobInfo, Request, RunState};

use cluster_snapshot::ClusterSnapshot;
use cycle::{Assignment, SchedulingCycle};
use regatta_crds::{
    binding::TargetCluster,
    cluster::Cluster,
    failover::EvictionTask,
    placement::{Placement, WhenNoClusterFits},
};

/// Schedules the binding of `request` onto `clusters`, which must contain every cluster of the hub.
///
/// A terminating or deleted cluster is never a target. If the placement is unsatisfiable, the previous targets are
/// retained.
pub fn schedule_binding<'a>(
    request: &Request<'a>,
    clusters: impl IntoIterator<Item = &'a Cluster>,
    cluster_state: &dyn ClusterState,
) -> Decision<'a> {
    let spec = request.spec;
    let snapshot = ClusterSnapshot::new(clusters, spec);
    let mut decision = Decision::new_unchanged(request, &snapshot);
    if let Some(other) = spec.get_external_scheduler()
        && other != request.scheduler
    {
        return Decision { outcome: Outcome::OtherScheduler(other.to_owned()), ..decision };
    }
    if spec.is_scheduling_suspended() {
        return Decision { outcome: Outcome::Suspended, ..decision };
    }
    let mut plan = eviction::plan_evictions(request, &snapshot, cluster_state);
    decision.tasks = std::mem::take(&mut plan.pending);
    decision.requeue_at = plan.requeue_at;
    decision.deferred_moves = std::mem::take(&mut plan.deferred_moves);
    let cycle = SchedulingCycle::new(request, &snapshot, cluster_state, &decision.tasks, &[]);
    if request.needs_full_reschedule() {
        decision.failed_clusters.clear();
    }

    // Try with the optional moves first. They are dropped if capacity is insufficient or they gain no cluster.
    let iter_new_tasks = || plan.required.iter().chain(&plan.optional);
    let mut improved_assignment = None;
    if !plan.optional.is_empty() || !plan.replica_limits.is_empty() {
        let is_improvement = |assignment: &Assignment| {
            let new_cluster_count = assignment.targets.iter().filter(|target| !spec.has_target(&target.name)).count();
            spec.get_divided_replicas().is_some()
                || new_cluster_count >= iter_new_tasks().count().min(assignment.targets.len())
        };
        let result =
            SchedulingCycle::new(request, &snapshot, cluster_state, &decision.tasks, &decision.failed_clusters)
                .assign_clusters(iter_new_tasks(), &plan.replica_limits);
        improved_assignment = result.ok().filter(is_improvement);
        if improved_assignment.is_none() {
            let evicted_names = plan.optional.iter().map(|task| task.from_cluster.as_str());
            let limited_names = plan.replica_limits.iter().map(|(index, _)| snapshot.get_name(*index));
            let names = evicted_names.chain(limited_names);
            decision.deferred_moves.extend(names.map(|name| format!("no other cluster can take over from {name}")));
            decision.requeue_for_retry(request);
            let is_unhealthy = plan.optional.iter().any(|task| task.reason == EvictionTask::REASON_APPLICATION_FAILURE);
            decision.is_failover_exhausted = is_unhealthy && !decision.failed_clusters.is_empty();
        }
    }
    let (result, new_tasks) = match improved_assignment {
        Some(assignment) => (Ok(assignment), iter_new_tasks().cloned().collect()),
        None => (cycle.assign_clusters(&plan.required, &[]), plan.required.clone()),
    };
    match result {
        Ok(assignment) => decision.apply_assignment(request, assignment, new_tasks),
        Err(failure) => {
            // Without a replacement the evicted clusters remain targets, and still track `spec.replicas`.
            let is_eviction = !new_tasks.is_empty();
            let fallback = if is_eviction { cycle.assign_clusters([], &[]).ok() } else { None };
            let should_remove = !is_eviction
                && failure.outcome == Outcome::NoClusterFits
                && request.placement.when_no_cluster_fits == Some(WhenNoClusterFits::Remove);
            decision.targets = match fallback {
                _ if should_remove => Vec::new(),
                Some(assignment)
                    if assignment.targets.iter().all(|target| spec.has_target(&target.name))
                        && assignment.targets.len() == decision.targets.len() =>
                {
                    assignment.targets
                }
                _ => retain_previous_targets(request, decision.targets),
            };
            decision.outcome = failure.outcome;
            decision.reasons = failure.reasons;
            if decision.outcome != Outcome::NoClusterFits || request.peers.is_some() {
                decision.requeue_for_retry(request);
            }
        }
    }
    unknown_names::defer_removals(&mut decision, request, &snapshot);
    completion::restrict_finished_work(&mut decision, request, &snapshot, cluster_state);
    decision
}

/// Adjusts the replica counts of `previous` to `spec.replicas`, under the applied placement. No target is dropped, and
/// divided replicas are only scaled down.
fn retain_previous_targets(request: &Request, mut previous: Vec<TargetCluster>) -> Vec<TargetCluster> {
    let was_divided = request.applied_placement.as_deref().and_then(Placement::get_division).is_some();
    let assigned: Vec<i64> = previous.iter().map(|target| target.replicas.unwrap_or(0).into()).collect();
    if !was_divided {
        for target in &mut previous {
            target.replicas = request.spec.replicas;
        }
    } else if let Some(total) = request.spec.replicas
        && i64::from(total) < assigned.iter().sum()
    {
        let scaled_down = webster::apportion_replicas(total.into(), &assigned, request.break_ties_to_last);
        for (target, replicas) in previous.iter_mut().zip(scaled_down) {
            target.replicas = replicas.try_into().ok();
        }
    }
    previous
}
