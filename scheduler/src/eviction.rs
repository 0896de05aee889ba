//! Plans evictions for `NoExecute` taints and application failures. Every timeout is measured from a timestamp stored
//! on the hub, so a restart resets none.

use crate::{ClusterState, Request, cluster_snapshot::ClusterSnapshot};
use jiff::{SignedDuration, Timestamp};
use jsonpath_rust::JsonPath;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use regatta_crds::{
    Labels, add_seconds,
    binding::{AggregatedStatusItem, Health},
    cluster::Cluster,
    failover::{ClusterPurgeMode, EvictionTask, PurgeMode, StatePreservation, StateRule},
    names,
    retention::is_data_kind,
    split_api_version,
    taint::{Taint, TaintEffect},
    well_known,
};
use serde_json::Value;

/// Why an eviction that is due does not start.
#[derive(Debug, thiserror::Error)]
enum EvictionDeferred {
    #[error("eviction is paused: {reason}")]
    Paused { reason: String },
    #[error("its status has nothing at {json_path} to preserve")]
    MissingState { json_path: String },
    #[error("what its status has at {json_path} is not a valid label value")]
    InvalidState { json_path: String },
}

/// Clusters that become unreachable within this duration count as one outage.
const MASS_OUTAGE_WINDOW: SignedDuration = SignedDuration::from_mins(2);

pub const MASS_OUTAGE_MESSAGE: &str =
    "more than half the fleet became unreachable together, so the fault may be the hub's own";

/// Returns true if more than half of `cluster_count` clusters became unreachable within two minutes.
/// `unreachable_since` has one timestamp per unreachable cluster.
pub fn is_mass_outage(mut unreachable_since: Vec<Timestamp>, cluster_count: usize) -> bool {
    unreachable_since.sort_unstable();
    unreachable_since
        .windows(cluster_count / 2 + 1)
        .any(|window| window[window.len() - 1].duration_since(window[0]) <= MASS_OUTAGE_WINDOW)
}

/// Returns the earliest time at which a `NoExecute` taint of `cluster` is no longer tolerated, and that taint.
pub(crate) fn find_eviction_deadline<'a>(cluster: &'a Cluster, request: &Request) -> Option<(Timestamp, &'a Taint)> {
    let get_deadline = |taint: &'a Taint| {
        let mut tolerations =
            request.placement.cluster_tolerations.iter().filter(|toleration| toleration.tolerates(taint)).peekable();
        if tolerations.peek().is_none() {
            return Some((Timestamp::MIN, taint));
        }
        let seconds = tolerations.filter_map(|toleration| toleration.toleration_seconds).min()?;
        let time_added = taint.time_added.as_ref().map_or(request.now, |time| time.0);
        Some((add_seconds(time_added, seconds), taint))
    };
    let evicting_taints = cluster.spec.taints.iter().filter(|taint| taint.effect == TaintEffect::NoExecute);
    evicting_taints.filter_map(get_deadline).min_by_key(|(deadline, _)| *deadline)
}

/// Returns true if objects of `kind` are never evicted, because deleting one destroys its data or contents.
pub fn is_eviction_exempt(api_version: &str, kind: &str) -> bool {
    let (group, _) = split_api_version(api_version);
    is_data_kind(group, kind) || matches!((group, kind), ("", "Namespace") | ("apiextensions.k8s.io", _))
}

#[derive(Default)]
pub(crate) struct EvictionPlan {
    /// The binding's existing tasks that still apply.
    pub pending: Vec<EvictionTask>,
    /// New tasks that proceed if the placement is satisfiable without their clusters.
    pub required: Vec<EvictionTask>,
    /// New tasks that proceed only if another cluster replaces theirs.
    pub optional: Vec<EvictionTask>,
    /// The index and schedulable replica count of each cluster that cannot run all of its assigned replicas.
    pub replica_limits: Vec<(usize, i64)>,
    pub deferred_moves: Vec<String>,
    pub requeue_at: Option<Timestamp>,
}

/// Converts `json_path` from kubectl's syntax to standard JSONPath.
fn normalize_json_path(json_path: &str) -> String {
    let path = json_path.trim().trim_start_matches('{').trim_end_matches('}').trim().trim_start_matches('$');
    format!("${}{path}", if path.starts_with(['.', '[']) { "" } else { "." })
}

pub fn is_valid_json_path(json_path: &str) -> bool {
    Value::Null.query(&normalize_json_path(json_path)).is_ok()
}

fn extract_preserved_labels(
    preservation: Option<&StatePreservation>,
    status_item: Option<&AggregatedStatusItem>,
) -> Result<Labels, EvictionDeferred> {
    let status = status_item.map(AggregatedStatusItem::parse_status).unwrap_or_default();
    let extract_label = |StateRule { alias_label_name, json_path }: &StateRule| {
        let matches = status.query(&normalize_json_path(json_path)).unwrap_or_default();
        let value = matches
            .first()
            .filter(|value| !value.is_null())
            .ok_or_else(|| EvictionDeferred::MissingState { json_path: json_path.clone() })?;
        let label_value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        if !names::is_label_value(&label_value) {
            return Err(EvictionDeferred::InvalidState { json_path: json_path.clone() });
        }
        Ok((alias_label_name.clone(), label_value))
    };
    preservation.into_iter().flat_map(|preservation| &preservation.rules).map(extract_label).collect()
}

impl EvictionPlan {
    fn schedule_requeue(&mut self, time: Timestamp) {
        self.requeue_at = Some(self.requeue_at.map_or(time, |requeue_at| requeue_at.min(time)));
    }

    /// Returns an eviction task if a taint of `cluster` is past its deadline. An error says why it is deferred.
    fn evaluate_taints(
        &mut self,
        request: &Request,
        cluster: &Cluster,
        cluster_state: &dyn ClusterState,
    ) -> Result<Option<EvictionTask>, EvictionDeferred> {
        let Some((deadline, taint)) = find_eviction_deadline(cluster, request) else { return Ok(None) };
        if deadline > request.now {
            self.schedule_requeue(deadline);
            return Ok(None);
        }
        // A failing cluster's taints are written before its conditions, which identify the type of failure.
        if cluster.is_ready()
            && cluster.spec.taints.iter().any(|taint| taint.has_same_key_and_effect(&Taint::new_not_ready()))
        {
            self.schedule_requeue(add_seconds(request.now, 2));
            return Ok(None);
        }
        let is_drained = cluster.spec.taints.iter().any(|taint| taint.key == well_known::DRAIN_TAINT);
        if !cluster.is_ready()
            && !is_drained
            && let Some(reason) = cluster_state.get_eviction_pause_reason(cluster.get_name())
        {
            self.schedule_requeue(add_seconds(request.now, 2));
            return Err(EvictionDeferred::Paused { reason: reason.into() });
        }
        let failover = request.spec.failover.as_ref().and_then(|failover| failover.cluster.as_ref());
        let is_direct = failover.is_some_and(|failover| failover.purge_mode == ClusterPurgeMode::Directly);
        Ok(Some(EvictionTask {
            reason: EvictionTask::REASON_TAINT.into(),
            message: Some(format!("the cluster has the taint {taint}")),
            producer: "TaintManager".into(),
            purge_mode: Some(if is_direct { PurgeMode::Directly } else { PurgeMode::Gracefully }),
            preserved_label_state: extract_preserved_labels(
                failover.and_then(|failover| failover.state_preservation.as_ref()),
                request.status.get_cluster_status(cluster.get_name()),
            )?,
            ..EvictionTask::default()
        }))
    }

    /// Returns an eviction task if the member object in `cluster` has been unhealthy for more than `tolerationSeconds`.
    /// An error says why it is deferred.
    fn evaluate_health(
        &mut self,
        request: &Request,
        cluster: &str,
        cluster_state: &dyn ClusterState,
    ) -> Result<Option<EvictionTask>, EvictionDeferred> {
        let Some(failover) = request.spec.failover.as_ref().and_then(|failover| failover.application.as_ref()) else {
            return Ok(None);
        };
        let status_item =
            request.status.get_cluster_status(cluster).filter(|item| item.health == Some(Health::Unhealthy));
        let Some(since) = status_item.and_then(|item| item.unhealthy_since.as_ref()) else {
            return Ok(None);
        };
        let seconds = failover.decision_conditions.toleration_seconds;
        // `unhealthySince` is truncated to whole seconds.
        let deadline = add_seconds(since.0, i64::from(seconds) + 1);
        if deadline > request.now || !cluster_state.is_unhealthy(cluster) {
            self.schedule_requeue(deadline.max(add_seconds(request.now, 1)));
            return Ok(None);
        }
        Ok(Some(EvictionTask {
            reason: EvictionTask::REASON_APPLICATION_FAILURE.into(),
            message: Some(format!("the copy has been unhealthy for more than {seconds} s")),
            producer: "ApplicationFailover".into(),
            purge_mode: Some(failover.purge_mode),
            grace_period_seconds: failover.grace_period_seconds,
            suppress_deletion: (failover.purge_mode == PurgeMode::Never).then_some(true),
            preserved_label_state: extract_preserved_labels(failover.state_preservation.as_ref(), status_item)?,
            ..EvictionTask::default()
        }))
    }
}

pub(crate) fn plan_evictions(
    request: &Request,
    snapshot: &ClusterSnapshot,
    cluster_state: &dyn ClusterState,
) -> EvictionPlan {
    let spec = request.spec;
    let is_still_pending = |task: &&EvictionTask| {
        let Some(cluster) = snapshot.find_index(&task.from_cluster).map(|index| snapshot.0[index].cluster) else {
            return false;
        };
        let is_taint_resolved = task.reason == EvictionTask::REASON_TAINT
            && find_eviction_deadline(cluster, request).is_none_or(|(time, _)| time > request.now);
        !(task.is_graceful() && (is_taint_resolved || request.needs_full_reschedule()))
    };
    let mut plan = EvictionPlan {
        pending: spec.graceful_eviction_tasks.iter().filter(is_still_pending).cloned().collect(),
        ..EvictionPlan::default()
    };
    // Evicting a finished Job would run it again.
    if request.job.is_some_and(|job| job.is_finished)
        || is_eviction_exempt(&spec.resource.api_version, &spec.resource.kind)
    {
        return plan;
    }
    let checks_unschedulable_pods = spec.get_divided_replicas().is_some() && request.placement.divides_by_capacity();
    for (index, target) in snapshot.iter_targets() {
        let cluster = snapshot.0[index].cluster;
        let name = &target.name;
        let task = match plan.evaluate_taints(request, cluster, cluster_state) {
            Ok(None) => plan.evaluate_health(request, name, cluster_state),
            other => other,
        };
        match task {
            Ok(Some(mut task)) => {
                task.from_cluster = name.clone();
                task.replicas = target.replicas;
                task.creation_timestamp = Some(Time(request.now));
                task.clusters_before_failover = spec.clusters.iter().map(|target| target.name.clone()).collect();
                // Evicting a non-workload from a cluster that is not Ready is optional: the member object stays there
                // either way, and would be propagated again when the cluster recovers.
                let is_required =
                    task.reason == EvictionTask::REASON_TAINT && (spec.is_workload() || cluster.is_ready());
                if is_required {
                    plan.required.push(task);
                } else {
                    plan.optional.push(task);
                }
            }
            Ok(None) if checks_unschedulable_pods => {
                if let Some(schedulable) = cluster_state.get_schedulable_replicas(name)
                    && target.replicas.is_some_and(|assigned| schedulable < assigned)
                {
                    plan.replica_limits.push((index, schedulable.max(0).into()));
                }
            }
            Ok(None) => {}
            Err(reason) => plan.deferred_moves.push(format!("the copy in {name} is not evicted: {reason}")),
        }
    }
    plan
}
