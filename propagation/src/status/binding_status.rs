//! Computes the per-cluster entries, totals and conditions of a binding's status.

use crate::{
    json, overrides::SelectedOverrides, status::observed::ObservedStatus, template::Template, work::DesiredWork,
};
use regatta_crds::{
    binding::{AggregatedStatusItem, AppliedReason, Binding, Health, Totals},
    condition::{ConditionUpdate, STALLED, join_truncated, truncate_message},
};
use ring::digest;
use serde_json::json;

/// The maximum size of the per-cluster entries of one binding, to stay within etcd's limit of 1.5 MiB.
const MAX_CLUSTER_ENTRIES_BYTES: usize = 600_000;
/// Entries beyond this count omit the member's status, because each change of one rewrites the whole binding.
const MAX_STATUS_COUNT: usize = 200;
/// A member object's status is omitted above this size.
const MAX_STATUS_BYTES: usize = 64_000;

/// Returns the value of `status.observedInputs`: `<template hash>.<overrides hash>`. A client can recompute it from the
/// same objects. For a Secret, the `resourceVersion` is hashed instead of the content, because guesses could be tested
/// against an unkeyed content hash.
pub fn compute_observed_inputs(template: &Template, overrides: &SelectedOverrides) -> String {
    let versions: Vec<_> =
        overrides.iter_policies().map(|policy| (&policy.metadata.uid, policy.metadata.generation)).collect();
    format!("{}.{}", hash_template(template), compute_short_hash(&json!(versions).to_string()))
}

/// Returns true if the status of `binding` was computed for this version of `template`.
pub fn has_observed(binding: &Binding, template: &Template) -> bool {
    binding.status.observed_inputs.as_ref().is_some_and(|inputs| inputs.starts_with(&hash_template(template)))
}

fn hash_template(template: &Template) -> String {
    let content = if template.key.kind.is_secret() { &template.resource_version } else { &template.content };
    compute_short_hash(&format!("{}{content}", template.uid))
}

fn compute_short_hash(input: &str) -> String {
    hex::encode(&digest::digest(&digest::SHA256, input.as_bytes()).as_ref()[..10])
}

impl ObservedStatus {
    /// Returns the cause that most directly keeps the member object from being applied or from receiving writes.
    fn find_applied_reason<'a>(&'a self, work: &'a DesiredWork) -> Option<(AppliedReason, &'a str)> {
        if !self.cluster_ready {
            return Some((AppliedReason::ClusterNotReady, "the cluster is not Ready"));
        }
        if let Some(skip_reason) = self.skip_reason {
            return Some((skip_reason.to_applied_reason(), skip_reason.get_message()));
        }
        if let Some(error) = &self.error {
            return Some((error.reason, &error.message));
        }
        if let Some(message) = self.get_stall_reason() {
            return Some((AppliedReason::Failed, message));
        }
        if let Some(message) = work.outdated_clusters.get(&self.cluster) {
            return Some((AppliedReason::RevisionPinned, message));
        }
        self.get_current_object().is_none().then_some((AppliedReason::Pending, "not propagated yet"))
    }

    pub fn to_status_item(&self, work: &DesiredWork) -> AggregatedStatusItem {
        let current = self.get_current_object();
        let (applied_reason, message) = self.find_applied_reason(work).unzip();
        let is_status_within_limit = self
            .member_object
            .as_ref()
            .and_then(|member_object| member_object.status.as_ref())
            .is_some_and(|status| status.get().len() <= MAX_STATUS_BYTES);
        let recorded_status = work.find_recorded_start(&self.cluster).and_then(|entry| entry.status.clone());
        AggregatedStatusItem {
            cluster_name: self.cluster.clone(),
            applied: Some(current.is_some() && !work.outdated_clusters.contains_key(&self.cluster)),
            applied_reason,
            drift: self.drift.clone().map(Box::new),
            applied_message: message.map(|message| truncate_message(message, 1024)),
            health: Some(current.map_or(Health::Unknown, |member_object| member_object.health)),
            status: if is_status_within_limit && self.status.is_object() {
                Some((&self.status).into())
            } else {
                recorded_status
            },
            unhealthy_since: None,
            unconfirmed_since: None,
            started_for: if self.started { work.binding.spec.resource.uid.clone() } else { None },
        }
    }
}

/// Removes the status of `item`, except the terminal condition or phase of a started Job or Pod. Without that record,
/// it would run again.
fn truncate_to_terminal_status(item: &mut AggregatedStatusItem) {
    let status = if item.started_for.is_some() { item.parse_status() } else { serde_json::Value::Null };
    let terminal_condition = ["Complete", "Failed"].into_iter().find(|type_| json::is_condition_true(&status, type_));
    item.status = match terminal_condition {
        Some(type_) => Some((&json!({"conditions": [{"type": type_, "status": "True"}]})).into()),
        None => status.get("phase").map(|phase| (&json!({"phase": phase})).into()),
    };
}

pub struct BindingStatusSummary {
    /// Sorted by cluster name.
    pub clusters: Vec<AggregatedStatusItem>,
    pub totals: Totals,
    pub fully_applied: ConditionUpdate,
    /// True if the template is healthy in all clusters. The reason is [`STALLED`] if recovery requires intervention.
    pub ready: ConditionUpdate,
}

/// `observed_statuses` has one entry per target cluster. `removal_messages` describe the pending removals.
pub fn build_binding_status(
    work: &DesiredWork,
    observed_statuses: &[ObservedStatus],
    removal_messages: Vec<String>,
) -> BindingStatusSummary {
    let key = &work.key;
    let mut clusters: Vec<_> = observed_statuses.iter().map(|observed| observed.to_status_item(work)).collect();
    let is_applied = |item: &AggregatedStatusItem| item.applied == Some(true);
    let is_healthy = |item: &AggregatedStatusItem| item.health == Some(Health::Healthy);
    let count_items = |predicate: &dyn Fn(&AggregatedStatusItem) -> bool| {
        clusters.iter().map(|item| i64::from(predicate(item))).sum()
    };
    let has_replicas = crate::kinds::replicas::get_scale_pointer(&key.kind, None).is_some()
        || observed_statuses.iter().any(|observed| observed.status["replicas"].is_i64());
    let sum_replicas = |field| {
        has_replicas.then(|| {
            observed_statuses
                .iter()
                .fold(0_i64, |sum, observed| sum.saturating_add(json::get_count(&observed.status, field)))
        })
    };
    let totals = Totals {
        clusters: count_items(&|_| true),
        applied: count_items(&is_applied),
        healthy: count_items(&is_healthy),
        replicas: sum_replicas("replicas"),
        ready_replicas: sum_replicas("readyReplicas"),
    };

    clusters.sort_by_key(|item| (is_healthy(item), is_applied(item)));
    let cluster_messages =
        clusters.iter().filter_map(|item| Some(format!("{}: {}", item.cluster_name, item.applied_message.as_ref()?)));
    let summary = format!("{key} is applied in {} of {} clusters", totals.applied, totals.clusters);
    let message = join_truncated([summary].into_iter().chain(cluster_messages).chain(removal_messages), "; ");
    // An attached binding whose dependents have no target cluster is fully applied with 0 clusters.
    let is_fully_applied =
        totals.applied == totals.clusters && (totals.clusters > 0 || work.binding.spec.placement.is_none());
    let stall_messages: Vec<_> = observed_statuses
        .iter()
        .filter_map(|observed| {
            Some(format!("in {}: {}", observed.cluster, truncate_message(observed.get_stall_reason()?, 1024)))
        })
        .collect();
    let ready = if !stall_messages.is_empty() {
        ConditionUpdate::new_false(STALLED, format!("{key} fails {}", join_truncated(stall_messages, "; ")))
    } else if !is_fully_applied {
        ConditionUpdate::new_false("NotApplied", &message)
    } else if totals.healthy < totals.clusters {
        let unhealthy = clusters.iter().filter(|item| !is_healthy(item)).map(|item| item.cluster_name.clone());
        ConditionUpdate::new_false("NotHealthy", format!("{key} is not healthy in {}", join_truncated(unhealthy, ", ")))
    } else {
        ConditionUpdate::new_true("Healthy", format!("{key} is healthy in all its clusters"))
    };
    let fully_applied = if is_fully_applied {
        ConditionUpdate::new_true("FullyAppliedSuccess", message)
    } else {
        ConditionUpdate::new_false("FullyAppliedFailed", message)
    };

    // Failover may need the last status of any cluster.
    let max_status_count = if work.binding.spec.failover.is_some() { usize::MAX } else { MAX_STATUS_COUNT };
    let mut total_bytes = 0;
    let mut item_count = 0;
    clusters.retain_mut(|item| {
        item_count += 1;
        if item_count > max_status_count {
            truncate_to_terminal_status(item);
        }
        total_bytes += serde_json::to_vec(item).map_or(0, |json| json.len());
        if total_bytes > MAX_CLUSTER_ENTRIES_BYTES {
            truncate_to_terminal_status(item);
            item.applied_message = None;
        }
        total_bytes <= MAX_CLUSTER_ENTRIES_BYTES || item.started_for.is_some()
    });
    clusters.sort_by(|a, b| a.cluster_name.cmp(&b.cluster_name));
    BindingStatusSummary { clusters, totals, fully_applied, ready }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{build_deployment, build_member_object, build_running_status, build_work, merge_json},
        status::observed::{CacheState, SyncError},
    };
    use serde_json::Value;
    use std::sync::Arc;

    fn build_default_work() -> DesiredWork {
        build_work(build_deployment(json!({})), json!({}))
    }

    fn build_observed_status(cluster: &str, member_object: Option<Value>) -> ObservedStatus {
        ObservedStatus::new(
            &build_default_work(),
            cluster,
            CacheState::Synced,
            member_object.map(|extra| Arc::new(build_member_object(&build_default_work(), extra))),
            None,
        )
    }

    fn build_failed_status(cluster: &str, permanent: bool) -> ObservedStatus {
        let mut observed = build_observed_status(cluster, Some(build_running_status(2)));
        observed.error = Some(SyncError { permanent, ..SyncError::transient("quota") });
        observed
    }

    #[test]
    fn each_unapplied_cluster_has_a_message() {
        let not_ready = ObservedStatus::new(&build_default_work(), "d", CacheState::NotReady, None, None);
        let observed_statuses = [
            build_observed_status("a", Some(build_running_status(2))),
            build_observed_status("b", Some(build_running_status(1))),
            build_failed_status("c", false),
            not_ready,
            build_observed_status("e", None),
        ];
        let binding_status = build_binding_status(&build_default_work(), &observed_statuses, vec![]);
        let health: Vec<_> = binding_status.clusters.iter().filter_map(|cluster| cluster.health).collect();
        assert_eq!(health, [Health::Healthy, Health::Unhealthy, Health::Unknown, Health::Unknown, Health::Unknown]);
        let reasons: Vec<_> = binding_status.clusters.iter().filter_map(|cluster| cluster.applied_reason).collect();
        assert_eq!(reasons, [AppliedReason::Failed, AppliedReason::ClusterNotReady, AppliedReason::Pending]);
        let expected = "Deployment shop/web is applied in 2 of 5 clusters; c: quota; d: the cluster is not Ready; e: \
             not propagated yet";
        assert_eq!(binding_status.fully_applied, ConditionUpdate::new_false("FullyAppliedFailed", expected));
        assert_eq!((binding_status.ready.reason, binding_status.totals.ready_replicas), ("NotApplied", Some(5)));
    }

    #[test]
    fn only_a_permanent_error_is_a_stall() {
        let binding_status = build_binding_status(
            &build_default_work(),
            &[build_failed_status("a", false), build_failed_status("b", true)],
            vec![],
        );
        assert_eq!(binding_status.ready, ConditionUpdate::new_false(STALLED, "Deployment shop/web fails in b: quota"));
    }

    #[test]
    fn member_object_with_outdated_content_is_not_applied() {
        let edited = build_work(build_deployment(json!({"spec": {"paused": true}})), json!({}));
        let observed = ObservedStatus::new(
            &edited,
            "a",
            CacheState::Synced,
            Some(Arc::new(build_member_object(&build_default_work(), build_running_status(2)))),
            None,
        );
        let Totals { clusters, applied, healthy, .. } = build_binding_status(&edited, &[observed], vec![]).totals;
        assert_eq!((clusters, applied, healthy), (1, 0, 0));
    }

    #[test]
    fn status_count_limit_keeps_all_entries_and_unhealthy_statuses() {
        let observed_statuses: Vec<_> = (0..1000)
            .map(|n| build_observed_status(&format!("c{n:03}"), Some(build_running_status(2 - n / 999))))
            .collect();
        let clusters = build_binding_status(&build_default_work(), &observed_statuses, vec![]).clusters;
        let with_status = clusters.iter().filter(|item| item.status.is_some()).count();
        assert_eq!(
            (clusters.len(), with_status, &clusters[999].parse_status()["replicas"]),
            (1000, MAX_STATUS_COUNT, &json!(1))
        );
    }

    #[test]
    fn size_limit_keeps_unhealthy_entries_and_exact_totals() {
        let build_large_status = |replicas| {
            Some(merge_json(build_running_status(replicas), json!({"status": {"note": "x".repeat(10_000)}})))
        };
        let observed_statuses: Vec<_> = (0..200)
            .map(|n| build_observed_status(&format!("c{n:03}"), build_large_status(if n == 199 { 0 } else { 2 })))
            .collect();
        let binding_status = build_binding_status(&build_default_work(), &observed_statuses, vec![]);
        assert_eq!(
            (binding_status.totals.clusters, binding_status.totals.applied, binding_status.totals.healthy),
            (200, 200, 199)
        );
        assert!(json!(binding_status.clusters).to_string().len() < MAX_CLUSTER_ENTRIES_BYTES + 1000);
        assert_eq!(binding_status.clusters.last().unwrap().cluster_name, "c199");
    }
}
