//! Holds back the removals of a placement edit that also adds the name of no cluster, which is probably a typo.

use crate::{
    Decision, Exclusion, Outcome, Reason, Request, cluster_snapshot::ClusterSnapshot, retain_previous_targets,
};
use regatta_crds::{
    binding::TargetCluster,
    condition::join_truncated,
    placement::{AffinityMismatch, Placement},
};
use std::collections::BTreeSet;

/// Returns every name in the `clusterNames` of the placement's affinities and weights.
fn collect_cluster_names(placement: &Placement) -> BTreeSet<&str> {
    let mut affinities = Vec::from_iter(&placement.cluster_affinity);
    for term in &placement.cluster_affinities {
        affinities.push(&term.primary.affinity);
        affinities.extend(term.overflow_affinities.iter().map(|tier| &tier.affinity));
    }
    if let Some(weights) = placement.get_division().and_then(|division| division.weight_preference.as_ref()) {
        affinities.extend(weights.static_weight_list.iter().map(|rule| &rule.target_cluster));
    }
    affinities.into_iter().flat_map(|affinity| &affinity.cluster_names).map(String::as_str).collect()
}

/// The outcome is then not `Scheduled`, so the placement is not recorded as applied and the name stays new.
pub(crate) fn defer_removals<'a>(decision: &mut Decision<'a>, request: &Request<'a>, snapshot: &ClusterSnapshot<'a>) {
    if decision.outcome != Outcome::Scheduled || !request.needs_full_reschedule() {
        return;
    }
    let is_dropped_by_name = |cluster: &str| {
        let reason = snapshot.find_index(cluster).and_then(|index| decision.reasons.get(index));
        matches!(
            reason,
            Some((_, Reason::Excluded(Exclusion::Affinity(AffinityMismatch::NotNamed) | Exclusion::NoWeight)))
        ) && decision.tasks.iter().all(|task| task.from_cluster != cluster)
    };
    let iter_previous_targets = || snapshot.iter_targets().map(|(_, target)| target.clone());
    let dropped: Vec<TargetCluster> =
        iter_previous_targets().filter(|target| is_dropped_by_name(&target.name)).collect();
    if dropped.is_empty() {
        return;
    }
    let applied_names = request.applied_placement.as_deref().map(collect_cluster_names).unwrap_or_default();
    let mut unknown_names = collect_cluster_names(request.placement);
    unknown_names.retain(|name| snapshot.find_index(name).is_none() && !applied_names.contains(name));
    if unknown_names.is_empty() {
        return;
    }
    let message = format!(
        "the removal from {} waits, because the same edit adds {} to clusterNames and no cluster of that name has joined",
        join_truncated(dropped.iter().map(|target| &target.name), ", "),
        join_truncated(unknown_names, ", ")
    );
    // Shares are kept for as long as the placement equals the applied one. A cluster that is added to a divided workload
    // here would therefore stay after the edit is reverted.
    let was_divided = request.applied_placement.as_deref().and_then(Placement::get_division).is_some();
    if !was_divided && request.spec.get_divided_replicas().is_none() {
        decision.targets.extend(retain_previous_targets(request, dropped));
        decision.targets.sort_by(|left, right| left.name.cmp(&right.name));
    } else if decision.tasks.iter().all(|task| !request.spec.has_target(&task.from_cluster)) {
        decision.targets = retain_previous_targets(request, iter_previous_targets().collect());
    } else {
        // An eviction must divide the replicas again, and is not delayed.
        return;
    }
    decision.outcome = Outcome::UnknownCluster(message);
}
