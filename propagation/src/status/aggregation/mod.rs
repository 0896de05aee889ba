//! Aggregates the statuses of the member objects into the template's status, so that kubectl, Helm and Flux report
//! completion only after the last member has completed.

pub mod autoscaler_v1;
mod conditions;
mod custom;
mod job;
mod other_kinds;
mod workloads;

use crate::{
    json,
    kinds::{crd::Subresources, health::get_observed_generation},
    object_key::GroupKind,
    status::observed::ObservedStatus,
    template::Template,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use regatta_crds::policy::ReplicaStatus;
use serde_json::{Value, json};

/// The inputs of [`aggregate_status`].
pub struct AggregationInputs<'a> {
    pub template: &'a Template,
    pub observed_statuses: &'a [ObservedStatus],
    /// `Some` for a custom kind.
    pub subresources: Option<&'a Subresources>,
    /// The policy's `replicaStatus`.
    pub replica_status: Option<ReplicaStatus>,
    /// Some replicas of the template are assigned to no cluster.
    pub has_unscheduled_replicas: bool,
    pub now: Timestamp,
}

/// Updates the template's status in place.
type Aggregator = fn(&AggregationInputs, &mut Value);

fn get_aggregator(kind: &GroupKind, subresources: Option<&Subresources>) -> Option<Aggregator> {
    Some(match kind.as_pair() {
        ("apps", "Deployment") => workloads::aggregate_deployment_status,
        ("apps", "StatefulSet") => workloads::aggregate_stateful_set_status,
        ("apps", "ReplicaSet") | ("", "ReplicationController") => workloads::aggregate_replica_set_status,
        ("apps", "DaemonSet") => workloads::aggregate_daemon_set_status,
        ("batch", "Job") => job::aggregate_job_status,
        ("batch", "CronJob") => other_kinds::aggregate_cron_job_status,
        ("", "Service") | ("networking.k8s.io", "Ingress") => other_kinds::aggregate_load_balancer_status,
        ("", "Pod") => other_kinds::aggregate_pod_status,
        ("", "PersistentVolumeClaim") => other_kinds::aggregate_claim_status,
        ("", "PersistentVolume") => other_kinds::aggregate_volume_status,
        ("policy", "PodDisruptionBudget") => other_kinds::aggregate_disruption_budget_status,
        ("autoscaling", "HorizontalPodAutoscaler") => other_kinds::aggregate_autoscaler_status,
        _ if subresources?.has_status => custom::aggregate_custom_status,
        _ => return None,
    })
}

pub fn has_aggregator(kind: &GroupKind, subresources: Option<&Subresources>) -> bool {
    get_aggregator(kind, subresources).is_some()
}

/// Returns the merge patch for the template's status, or `None` if its kind has no aggregator or the status is up to
/// date.
pub fn aggregate_status(inputs: &AggregationInputs) -> Option<Value> {
    let old_status = inputs.template.get_status();
    let mut new_status = if old_status.is_object() { old_status.clone() } else { json!({}) };
    get_aggregator(&inputs.template.key.kind, inputs.subresources)?(inputs, &mut new_status);
    new_status.as_object_mut()?.retain(|_, value| !value.is_null());
    let is_same = if inputs.subresources.is_some() {
        new_status == old_status || (old_status.is_null() && new_status == json!({}))
    } else {
        remove_zero_values(&new_status) == remove_zero_values(&old_status)
    };
    (!is_same).then(|| json::create_merge_patch(&old_status, &new_status))
}

/// Returns the merge patch that sets the status of `template` to `status`, an interpreter's result. Returns `None` if
/// it is unchanged or not an object.
pub fn build_status_patch(template: &Template, status: &Value) -> Option<Value> {
    let old_status = template.get_status();
    (status.is_object() && *status != old_status).then(|| json::create_merge_patch(&old_status, status))
}

/// Normalizes a status for comparison, because built-in kinds omit some zero values and default others.
fn remove_zero_values(value: &Value) -> Value {
    let pruned = match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(name, field)| (name.as_str(), remove_zero_values(field)))
            .filter(|(_, field)| !field.is_null())
            .collect(),
        Value::Array(items) => items.iter().map(remove_zero_values).collect(),
        other => other.clone(),
    };
    if [json!({}), json!([]), json!(0), json!(""), json!(false)].contains(&pruned) { Value::Null } else { pruned }
}

impl AggregationInputs<'_> {
    fn iter_statuses(&self) -> impl Iterator<Item = &Value> {
        self.observed_statuses.iter().map(|observed| &observed.status)
    }

    /// Sums `count` over all clusters, saturating at `i32::MAX`, the maximum of a count in a status.
    fn sum_by(&self, count: impl Fn(&ObservedStatus) -> i64) -> i64 {
        self.observed_statuses
            .iter()
            .map(|observed| count(observed).clamp(0, i32::MAX.into()))
            .sum::<i64>()
            .min(i32::MAX.into())
    }

    fn sum_field(&self, field: &str) -> i64 {
        self.sum_by(|observed| json::get_count(&observed.status, field))
    }

    fn set_sums(&self, status: &mut Value, fields: &[&str]) {
        for field in fields {
            status[field] = self.sum_field(field).into();
        }
    }

    /// Returns true if `predicate` is true for every cluster, there is at least one, and all replicas are scheduled.
    fn all_clusters_satisfy(&self, predicate: impl Fn(&ObservedStatus) -> bool) -> bool {
        !self.observed_statuses.is_empty()
            && !self.has_unscheduled_replicas
            && self.observed_statuses.iter().all(predicate)
    }

    /// Sets the condition `type_`. Its `lastTransitionTime` changes only when its status does.
    fn set_condition(&self, status: &mut Value, type_: &str, is_true: bool, reason: &str, message: &str) {
        let condition_status = if is_true { "True" } else { "False" };
        let transition_time = json::find_condition(status, type_)
            .filter(|old_condition| old_condition["status"] == condition_status)
            .map(|old_condition| old_condition["lastTransitionTime"].clone());
        let new_condition = json!({"type": type_, "status": condition_status, "reason": reason, "message": message, "lastTransitionTime": transition_time.unwrap_or_else(|| json!(Time(self.now)))});
        conditions::replace_condition(status, type_, Some(new_condition));
    }
}

/// Returns true if the member object has the desired content and its controller has observed its generation.
fn is_observed(observed: &ObservedStatus) -> bool {
    observed
        .get_current_object()
        .is_some_and(|member_object| get_observed_generation(&observed.status).unwrap_or(0) >= member_object.generation)
}

#[cfg(test)]
mod tests;
