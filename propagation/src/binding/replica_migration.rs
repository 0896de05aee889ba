//! Make-before-break for replicas that move between clusters: defers scale-downs in `spec.yielding`, and completes them
//! and eviction tasks when the replacements are healthy.

use crate::{json, status::observed::ObservedStatus};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use regatta_crds::{
    binding::{AggregatedStatusItem, BindingSpec, Health, PendingScaleDown, TargetCluster},
    policy::ANY,
};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// The maximum total length of all `replacedBy` lists. A migration from 500 clusters to 500 others would need 250,000.
const MAX_INLINE_REPLACEMENTS: usize = 2000;

fn iter_replacement_lists(spec: &mut BindingSpec) -> impl Iterator<Item = &mut Vec<String>> {
    let pending_removals = spec.retiring.iter_mut().map(|entry| &mut entry.replaced_by);
    pending_removals.chain(spec.yielding.iter_mut().map(|entry| &mut entry.replaced_by)).filter(|list| !list.is_empty())
}

/// Above [`MAX_INLINE_REPLACEMENTS`], replaces each `replacedBy` list by `*` and stores their union in
/// `spec.replacements`. An entry may then wait for more clusters than before, never for fewer.
pub(crate) fn compact_replacements(spec: &mut BindingSpec) {
    if iter_replacement_lists(spec).map(|list| list.len()).sum::<usize>() > MAX_INLINE_REPLACEMENTS {
        let replacements: BTreeSet<_> =
            iter_replacement_lists(spec).flat_map(|list| std::mem::replace(list, vec![ANY.into()])).collect();
        spec.replacements = replacements.into_iter().collect();
    }
}

/// Reverses [`compact_replacements`].
pub(crate) fn expand_replacements(spec: &mut BindingSpec) {
    let shared = std::mem::take(&mut spec.replacements);
    for list in iter_replacement_lists(spec) {
        if *list == [ANY] {
            list.clone_from(&shared);
        }
    }
}

/// Returns the replica increase of each cluster in `spec.clusters` since `previous_targets`. The result is empty unless
/// replicas are divided.
pub(crate) fn compute_replica_increases(
    spec: &BindingSpec,
    previous_targets: &[TargetCluster],
) -> BTreeMap<String, i32> {
    let mut increases = BTreeMap::new();
    if spec.get_divided_replicas().is_none() {
        return increases;
    }
    let previous_replicas: BTreeMap<_, _> =
        previous_targets.iter().map(|target| (&target.name, target.replicas.unwrap_or(0))).collect();
    for target in &spec.clusters {
        let previous = previous_replicas.get(&target.name).copied().unwrap_or(0);
        let increase = target.replicas.unwrap_or(0).saturating_sub(previous);
        if increase > 0 {
            increases.insert(target.name.clone(), increase);
        }
    }
    increases
}

/// Records a pending scale-down for each cluster whose assigned replicas decreased since `previous_targets`. A new
/// entry defers at most as many replicas as the other clusters gained.
pub(crate) fn defer_scale_downs(spec: &mut BindingSpec, previous_targets: &[TargetCluster]) {
    let increases = compute_replica_increases(spec, previous_targets);
    let previous_scale_downs = std::mem::take(&mut spec.yielding);
    let Some(total_replicas) = spec.get_divided_replicas() else { return };
    if increases.is_empty() && previous_scale_downs.is_empty() {
        return;
    }
    let assigned_by_cluster: BTreeMap<_, _> =
        spec.clusters.iter().map(|target| (&target.name, target.replicas.unwrap_or(0))).collect();
    let build_scale_down = |previous_target: &TargetCluster| {
        let assigned_replicas = *assigned_by_cluster.get(&previous_target.name)?;
        let pending = previous_scale_downs.iter().find(|entry| entry.name == previous_target.name);
        let pending_replacements = pending
            .into_iter()
            .flat_map(|entry| &entry.replaced_by)
            .filter(|name| assigned_by_cluster.contains_key(name));
        let mut replaced_by: Vec<_> = pending_replacements
            .chain(increases.keys())
            .filter(|name| **name != previous_target.name)
            .cloned()
            .collect();
        replaced_by.sort();
        replaced_by.dedup();
        let moved_replicas = increases.values().fold(0, |sum: i32, increase| sum.saturating_add(*increase));
        let running_replicas = pending.map(|entry| entry.replicas).or(previous_target.replicas)?;
        let max_replicas =
            if pending.is_some() { total_replicas } else { assigned_replicas.saturating_add(moved_replicas) };
        let replicas = running_replicas.min(max_replicas);
        if replicas <= assigned_replicas || replaced_by.is_empty() {
            return None;
        }
        Some(PendingScaleDown {
            name: previous_target.name.clone(),
            replicas,
            replaced_by,
            retain_data: pending.and_then(|entry| entry.retain_data),
        })
    };
    spec.yielding = previous_targets.iter().filter_map(build_scale_down).collect();
}

/// Removes the completed entries from `spec.yielding` and `spec.gracefulEvictionTasks`.
///
/// `observed_statuses` are the statuses of the current desired work, or `None` if they are unknown. `is_current` is
/// true if that work has the same target clusters as `spec`.
pub fn complete_migrations(
    spec: &mut BindingSpec,
    observed_statuses: Option<&[ObservedStatus]>,
    is_current: bool,
    is_ready: impl Fn(&str) -> bool,
    now: Timestamp,
) {
    let observed_by_cluster: HashMap<_, _> =
        observed_statuses.into_iter().flatten().map(|observed| (observed.cluster.as_str(), observed)).collect();
    let get_observed_status = |cluster: &str| observed_by_cluster.get(cluster).copied();
    let is_healthy = |cluster: &str| is_current && get_observed_status(cluster).is_some_and(ObservedStatus::is_healthy);
    let may_have_excess_replicas = |target: &TargetCluster| {
        get_observed_status(&target.name).is_none_or(|observed| {
            !observed.cluster_ready
                || observed.is_healthy()
                || json::get_count(&observed.status, "readyReplicas") > target.replicas.unwrap_or(0).into()
        })
    };
    let clusters = &spec.clusters;
    let mut pending_scale_downs = std::mem::take(&mut spec.yielding);
    pending_scale_downs.retain(|entry| {
        if entry.retain_data == Some(true) {
            return true;
        }
        !spec.resolve_replacements(&entry.replaced_by).iter().all(|name| is_healthy(name))
            && clusters.iter().any(|target| target.name == entry.name && may_have_excess_replicas(target))
    });
    spec.yielding = pending_scale_downs;
    let all_are_healthy = clusters.iter().all(|target| is_healthy(&target.name));
    let pending_removals = &spec.retiring;
    spec.graceful_eviction_tasks.retain(|task| {
        let has_ended = if pending_removals.iter().any(|entry| entry.name == task.from_cluster) {
            // Without its task, a Ready cluster would be schedulable again before its member object is deleted.
            task.is_graceful() && (task.get_deadline() <= now || (all_are_healthy && !is_ready(&task.from_cluster)))
        } else {
            task.suppress_deletion == Some(false) || all_are_healthy || task.get_deadline() <= now
        };
        !has_ended
    });
    if all_are_healthy {
        spec.failed_clusters.clear();
    }
}

/// Returns true if `spec` has an entry that [`complete_migrations`] can remove.
pub fn has_pending_migration(spec: &BindingSpec) -> bool {
    !spec.yielding.is_empty() || !spec.graceful_eviction_tasks.is_empty() || !spec.failed_clusters.is_empty()
}

/// Copies the state that failover needs from `previous_reports` to `reports`: `unhealthySince`, and the last status of
/// a member object that is no longer observed.
pub fn carry_over_failover_state(
    spec: &BindingSpec,
    reports: &mut [AggregatedStatusItem],
    previous_reports: &[AggregatedStatusItem],
    now: Timestamp,
) {
    let Some(failover) = &spec.failover else { return };
    for report in reports {
        let previous = previous_reports.iter().find(|previous| previous.cluster_name == report.cluster_name);
        if failover.application.is_some() && report.health == Some(Health::Unhealthy) {
            report.unhealthy_since = previous.and_then(|previous| previous.unhealthy_since.clone()).or(Some(Time(now)));
        }
        if failover.cluster.as_ref().is_some_and(|cluster| cluster.state_preservation.is_some())
            && report.status.is_none()
        {
            report.status = previous.and_then(|previous| previous.status.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        binding::spec::{ClusterPhase, set_targets},
        fixtures::{build_deployment, build_member_object, build_running_status, build_work},
        status::observed::CacheState,
    };
    use serde_json::{Value, from_value, json};
    use std::sync::Arc;

    /// Sets the targets of `spec` from an `assignment` such as `a4 b2`: 4 replicas in cluster a, and 2 in cluster b.
    fn assign_replicas(spec: &mut BindingSpec, assignment: &str) {
        let parse_target = |entry: &str| TargetCluster {
            name: entry[..1].into(),
            replicas: entry[1..].parse().ok(),
            completions: None,
        };
        let targets: Vec<_> = assignment.split_whitespace().map(parse_target).collect();
        spec.replicas = Some(targets.iter().filter_map(|target| target.replicas).sum());
        spec.placement = from_value(json!({"replicaScheduling": {}})).unwrap();
        set_targets(spec, targets, vec![], |_| ClusterPhase::Active);
    }

    fn build_observed_status(cluster: &str, ready: i32) -> ObservedStatus {
        let work = build_work(build_deployment(json!({})), json!({}));
        ObservedStatus::new(
            &work,
            cluster,
            CacheState::Synced,
            Some(Arc::new(build_member_object(&work, build_running_status(ready)))),
            None,
        )
    }

    #[test]
    fn scale_down_is_deferred_by_the_increase_in_other_clusters() {
        let build_scale_downs = |name, replicas, replaced_by: &[&str]| json!([{"name": name, "replicas": replicas, "replacedBy": replaced_by}]);
        for (steps, expected) in [
            (vec!["a4 b2", "a1 b5"], build_scale_downs("a", 4, &["b"])),
            (vec!["a9", "a2 b1"], build_scale_downs("a", 3, &["b"])),
            (vec!["a4 b2", "a2 b1"], json!([])),
            (vec!["a4 b2", "a5 b9"], json!([])),
            (vec!["a4", "a1 b3", "a1 b3"], build_scale_downs("a", 4, &["b"])),
            (vec!["a4", "a1 b3", "a1 c3"], build_scale_downs("a", 4, &["c"])),
            (vec!["a4", "a1 b3", "a1 b1"], build_scale_downs("a", 2, &["b"])),
            (vec!["a4", "a1 b3", "a0 b0"], json!([])),
            (vec!["a4", "a1 b3", "a4"], json!([])),
        ] {
            let mut spec = BindingSpec::default();
            for assignment in &steps {
                assign_replicas(&mut spec, assignment);
            }
            assert_eq!(json!(spec.yielding), expected, "{steps:?}");
        }
    }

    #[test]
    fn removed_cluster_waits_for_clusters_that_scale_up() {
        for steps in [vec!["a2 b2 c2", "b4 c2"], vec!["a3 b1 c2", "a1 b3 c2", "b3 c2"]] {
            let mut spec = BindingSpec::default();
            for assignment in &steps {
                assign_replicas(&mut spec, assignment);
            }
            assert_eq!(spec.retiring[0].replaced_by, ["b"], "{steps:?}");
        }
    }

    #[test]
    fn large_migration_is_compact_and_keeps_all_replacements() {
        let build_targets = |numbers: std::ops::Range<usize>, replicas| {
            Vec::from_iter(numbers.map(|n| TargetCluster {
                name: format!("cluster-{n:04}"),
                replicas,
                completions: None,
            }))
        };
        let mut spec = BindingSpec::default();
        assign_replicas(&mut spec, "");
        spec.replicas = Some(2000);
        // 250 clusters are removed, 250 are scaled down by half, and 500 are added.
        let new = build_targets(500..1000, Some(3));
        let halved = build_targets(250..500, Some(2));
        for step in [build_targets(0..500, Some(4)), [&halved[..], &new].concat()] {
            set_targets(&mut spec, step, vec![], |_| ClusterPhase::Active);
        }
        let expected_spec = spec.clone();
        set_targets(&mut spec, expected_spec.clusters.clone(), vec![], |_| ClusterPhase::Active);
        assert!(spec == expected_spec && json!(spec).to_string().len() < 100_000);
        let names: Vec<_> = new.into_iter().map(|target| target.name).collect();
        assert_eq!((spec.retiring.len(), spec.yielding.len()), (250, 250));
        assert_eq!(
            [&spec.retiring[7].replaced_by, &spec.yielding[7].replaced_by].map(|list| spec.resolve_replacements(list)),
            [&names; 2]
        );

        let pending_work = build_work(build_deployment(json!({})), json!(spec));
        assert_eq!(
            pending_work.find_blocking_cluster(&spec.retiring[0], |name| name != "cluster-0999"),
            Some("cluster-0999")
        );
        spec.retiring.truncate(1);
        spec.yielding.clear();
        set_targets(&mut spec, expected_spec.clusters, vec![], |_| ClusterPhase::Active);
        assert_eq!((&spec.retiring[0].replaced_by, spec.replacements.len()), (&names, 0));
    }

    #[test]
    fn scale_down_proceeds_with_healthy_replacement_or_no_excess_replicas() {
        for (a, b, is_current, expected) in [(2, 0, true, 1), (2, 2, true, 0), (2, 2, false, 1), (1, 0, false, 0)] {
            let mut spec = BindingSpec::default();
            assign_replicas(&mut spec, "a2");
            assign_replicas(&mut spec, "a1 b1");
            complete_migrations(
                &mut spec,
                Some(&[build_observed_status("a", a), build_observed_status("b", b)]),
                is_current,
                |_| true,
                Timestamp::UNIX_EPOCH,
            );
            assert_eq!(spec.yielding.len(), expected, "{a} {b} {is_current}");
        }
    }

    #[test]
    fn eviction_completes_according_to_purge_mode() {
        let (early, late) = (Timestamp::UNIX_EPOCH, Timestamp::MAX);
        for (task, has_member_object, old_is_ready, replacement, now, expected_complete) in [
            (json!({}), true, true, 2, early, false),
            (json!({}), true, false, 2, early, true),
            (json!({}), true, true, 0, late, true),
            (json!({}), false, true, 0, early, false),
            (json!({}), false, true, 2, early, true),
            (json!({"purgeMode": "Directly"}), true, false, 2, late, false),
            (json!({"suppressDeletion": true}), true, false, 2, late, false),
            (json!({"suppressDeletion": false}), false, true, 0, early, true),
        ] {
            let mut spec = BindingSpec::default();
            if has_member_object {
                assign_replicas(&mut spec, "a2");
            }
            assign_replicas(&mut spec, "b2");
            let task: Value =
                crate::fixtures::merge_json(json!({"fromCluster": "a", "reason": "r", "producer": "p"}), task);
            spec.graceful_eviction_tasks = vec![from_value(task.clone()).unwrap()];
            complete_migrations(
                &mut spec,
                Some(&[build_observed_status("b", replacement)]),
                true,
                |_| old_is_ready,
                now,
            );
            assert_eq!(
                spec.graceful_eviction_tasks.is_empty(),
                expected_complete,
                "{task} {has_member_object} {old_is_ready} {replacement}"
            );
        }
    }
}
