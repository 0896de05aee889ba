//! The status of a binding: the scheduling result, and the state of each member object.

use super::{Binding, TemplateReference, find_by_name};
use crate::{
    compact_json::CompactJson,
    condition::{self, Condition, ConditionUpdate},
    schema::build_any_object_schema,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The scheduling result, and the state of the template's member object in each cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BindingStatus {
    /// `Scheduled`: clusters were selected. `FullyApplied`: all of them have the current content. `Ready`: the member
    /// object is healthy in all of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// One entry per cluster, sorted by name. If the list is truncated for size, entries with problems are kept first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aggregated_status: Vec<AggregatedStatusItem>,
    /// The clusters of `spec.retiring` from which the member object is not deleted, because a workload there uses it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub still_used_in: Vec<String>,
    /// Counts over all clusters, exact even if `aggregatedStatus` is truncated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub totals: Option<Box<Totals>>,
    /// Identifies the versions of the template and its overrides that this status reflects. `regatta wait` reads it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_inputs: Option<String>,
    /// The binding's generation that was last scheduled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduler_observed_generation: Option<i64>,
    /// The entry of `clusterAffinities` in use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduler_observing_affinity_name: Option<String>,
    /// The time at which clusters were last selected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_scheduled_time: Option<Time>,
}

impl BindingStatus {
    pub fn get_cluster_status(&self, cluster: &str) -> Option<&AggregatedStatusItem> {
        find_by_name(&self.aggregated_status, cluster, |item| &item.cluster_name)
    }

    /// Records `update` as the `Scheduled` condition for the generation of `binding`. Returns true if the condition
    /// changed.
    pub fn record_scheduling(&mut self, update: &ConditionUpdate, binding: &Binding, now: Timestamp) -> bool {
        let changed = condition::apply_update(&mut self.conditions, condition::SCHEDULED, update, now);
        let generation = binding.metadata.generation;
        condition::set_observed_generation(&mut self.conditions, condition::SCHEDULED, generation);
        if update.status && (self.scheduler_observed_generation != generation || self.last_scheduled_time.is_none()) {
            self.last_scheduled_time = Some(Time(now));
        }
        self.scheduler_observed_generation = generation;
        self.scheduler_observing_affinity_name =
            binding.get_annotation(crate::well_known::AFFINITY_NAME).map(str::to_owned);
        changed
    }
}

/// The state of the member object in one cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AggregatedStatusItem {
    /// The cluster's name.
    pub cluster_name: String,
    /// True if the member object has the template's current content.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applied: Option<bool>,
    /// The reason why the member object is not applied, or receives no writes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applied_message: Option<String>,
    /// The category of `appliedMessage`. Programs must read this field instead of the message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applied_reason: Option<AppliedReason>,
    /// The member object's health. `Unknown` until it is applied, and while its cluster is not Ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    /// The member object's `status` field.
    #[schemars(schema_with = "build_any_object_schema")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<CompactJson>,
    /// With application failover: the time since which the member object has been continuously unhealthy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unhealthy_since: Option<Time>,
    /// The time at which the hub resumed after a possible restore, if the member object was applied before then and has
    /// not been observed since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unconfirmed_since: Option<Time>,
    /// For a Job or a finished Pod: the UID of the template that has run in this cluster, and is therefore never
    /// started again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_for: Option<String>,
    /// The current or most recent difference between the member object and its desired state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drift: Option<Box<crate::drift::Drift>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AppliedReason {
    ClusterNotReady,
    // The write is queued or in progress.
    Pending,
    // The write waits for another object or cluster.
    Waiting,
    // The deletion waits for a workload that uses the member object.
    StillUsed,
    // A staged rollout keeps the cluster at an earlier revision.
    RevisionPinned,
    // No policy claims the template.
    Unclaimed,
    Suspended,
    ReportOnly,
    // The member has an object of that name that this hub does not manage.
    Conflict,
    OverrideFailed,
    ImmutableField,
    // Any other failure, or a reason that a later version added.
    #[serde(other)]
    Failed,
}

impl AppliedReason {
    /// Returns true if rendering or writing the member object failed, or if the member object reports a failure.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Conflict | Self::OverrideFailed | Self::ImmutableField | Self::Failed)
    }
}

impl AggregatedStatusItem {
    /// Returns `appliedMessage` if a staged rollout keeps the cluster at an earlier revision.
    pub fn get_pinned_message(&self) -> Option<&str> {
        match self.applied_reason {
            Some(AppliedReason::RevisionPinned) => self.applied_message.as_deref(),
            _ => None,
        }
    }

    /// Returns true if this entry records that `template`, a Job or Pod, has finished.
    pub fn has_finished(&self, template: &TemplateReference) -> bool {
        self.started_for.is_some() && self.started_for == template.uid && is_finished(&self.parse_status())
    }

    /// Returns `Value::Null` if there is no status.
    pub fn parse_status(&self) -> Value {
        self.status.as_ref().map(CompactJson::to_value).unwrap_or_default()
    }
}

/// Returns true if `status` is that of a Job or Pod that has completed or failed.
pub fn is_finished(status: &Value) -> bool {
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    matches!(status["phase"].as_str(), Some("Succeeded" | "Failed"))
        || conditions.any(|condition| {
            matches!(condition["type"].as_str(), Some("Complete" | "Failed")) && condition["status"] == "True"
        })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Health {
    Healthy,
    Unhealthy,
    Unknown,
}

/// Counts over all clusters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    /// The number of target clusters.
    pub clusters: i64,
    /// The number of target clusters that have the current content.
    pub applied: i64,
    /// The number of target clusters in which the member object is healthy.
    pub healthy: i64,
    /// The total pod count, for kinds that report one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i64>,
    /// The total count of ready pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready_replicas: Option<i64>,
}
