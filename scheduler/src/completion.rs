//! Prevents a Job or Pod that has finished in one cluster from starting in another.

use crate::{ClusterState, Decision, Outcome, Request, RunState, cluster_snapshot::ClusterSnapshot};
use regatta_crds::{
    add_seconds,
    binding::{PendingRemoval, TargetCluster, runs_to_completion},
    condition::join_truncated,
    split_api_version,
};

/// Once the Job or Pod has finished in any cluster, restricts `decision` so that it adds no cluster and drops none in
/// which it finished. While the run state is unknown, a decision that adds a cluster is deferred.
pub(crate) fn restrict_finished_work<'a>(
    decision: &mut Decision<'a>,
    request: &Request<'a>,
    snapshot: &ClusterSnapshot<'a>,
    cluster_state: &dyn ClusterState,
) {
    let spec = request.spec;
    let (group, _) = split_api_version(&spec.resource.api_version);
    if request.job.is_none() && !runs_to_completion(group, &spec.resource.kind) {
        return;
    }
    let get_run_state = |cluster: &str| match request.status.get_cluster_status(cluster) {
        Some(item) if item.has_finished(&spec.resource) => RunState::Finished,
        _ => cluster_state.get_run_state(cluster),
    };
    let find_clusters = |state: RunState| -> Vec<&str> {
        spec.iter_recorded_clusters().filter(|cluster| get_run_state(cluster) == state).collect()
    };
    let finished_clusters = find_clusters(RunState::Finished);
    let is_placement_final = request.has_recorded_finish || request.job.is_some_and(|job| job.is_finished);
    if finished_clusters.is_empty() && !is_placement_final {
        let adds_cluster = decision.targets.iter().any(|target| !spec.has_target(&target.name));
        let unknown_clusters = if adds_cluster { find_clusters(RunState::Unknown) } else { Vec::new() };
        if !unknown_clusters.is_empty() {
            *decision = Decision::new_unchanged(request, snapshot);
            decision.outcome = Outcome::RunStateUnknown(join_truncated(unknown_clusters, ", "));
            decision.requeue_at = Some(add_seconds(request.now, 1));
        }
        return;
    }

    let mut targets: Vec<TargetCluster> = snapshot.iter_targets().map(|(_, target)| target.clone()).collect();
    for entry in spec.retiring.iter().filter(|entry| finished_clusters.contains(&entry.name.as_str())) {
        let is_joined =
            snapshot.find_index(&entry.name).is_some_and(|index| !snapshot.0[index].cluster.is_terminating());
        let mut replacements = spec.resolve_replacements(&entry.replaced_by).iter();
        if is_joined && replacements.all(|cluster| get_run_state(cluster) == RunState::NotStarted) {
            cancel_move(&mut targets, entry, request);
        }
    }
    // A target of divided work cannot be dropped, since no other cluster may take over its replicas.
    if spec.get_divided_replicas().is_none() && !is_placement_final {
        targets.retain(|target| {
            finished_clusters.contains(&target.name.as_str())
                || decision.targets.iter().any(|scheduled| scheduled.name == target.name)
        });
    }
    let get_name = |target: &TargetCluster| target.name.clone();
    if targets.iter().map(get_name).eq(decision.targets.iter().map(get_name)) {
        return;
    }
    decision.tasks.retain(|task| targets.iter().all(|target| target.name != task.from_cluster));
    decision.targets = targets;
    decision.reasons.clear();
    // `Scheduled` would record the placement as applied, which ends the deferral of its removals.
    if !matches!(decision.outcome, Outcome::UnknownCluster(_)) {
        decision.outcome = Outcome::Scheduled;
    }
    decision.requeue_at = None;
    decision.deferred_moves = vec!["it has finished, so it is neither moved nor started in another cluster".into()];
}

/// Replaces the replacement clusters of `entry` in `targets` with its own cluster, which receives their replicas.
fn cancel_move(targets: &mut Vec<TargetCluster>, entry: &PendingRemoval, request: &Request) {
    let spec = request.spec;
    let replacement_names = spec.resolve_replacements(&entry.replaced_by);
    let replacements: Vec<_> = targets.extract_if(.., |target| replacement_names.contains(&target.name)).collect();
    if replacements.is_empty() {
        return;
    }
    let mut restored = TargetCluster { name: entry.name.clone(), replicas: spec.replicas, completions: None };
    if spec.get_divided_replicas().is_some() {
        restored.replicas = replacements.iter().filter_map(|target| target.replicas).reduce(i32::saturating_add);
        restored.completions = replacements.iter().filter_map(|target| target.completions).reduce(i32::saturating_add);
    }
    targets.push(restored);
    targets.sort_by(|left, right| left.name.cmp(&right.name));
}
