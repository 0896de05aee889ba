//! The failover settings of a policy, and the eviction tasks of a binding.

use crate::Labels;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The triggers and behaviour of failover to other clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Failover {
    /// Evicts a workload that remains unhealthy in a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub application: Option<ApplicationFailover>,
    /// Configures eviction from a cluster with a `NoExecute` taint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterFailover>,
}

/// Failover based on a workload's health.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApplicationFailover {
    /// The criteria by which a workload counts as failed.
    pub decision_conditions: DecisionConditions,
    /// When the failed member object is deleted: `Gracefully` after its replacement is healthy, `Directly` before that,
    /// or `Never`.
    #[serde(default)]
    pub purge_mode: PurgeMode,
    /// With `Gracefully`: the number of seconds for which a member object without a ready pod waits for a healthy
    /// replacement. Defaults to 600.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grace_period_seconds: Option<i32>,
    /// The status values to pass to the replacement.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_preservation: Option<StatePreservation>,
}

/// The criteria by which a workload counts as failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DecisionConditions {
    /// The number of seconds for which the workload may remain unhealthy.
    #[serde(default = "default_toleration_seconds")]
    pub toleration_seconds: i32,
}

fn default_toleration_seconds() -> i32 {
    300
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PurgeMode {
    Directly,
    #[default]
    Gracefully,
    Never,
    Immediately,
    Graciously,
}

impl PurgeMode {
    pub fn is_graceful(self) -> bool {
        matches!(self, Self::Gracefully | Self::Graciously)
    }
}

/// Failover based on a cluster's taints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterFailover {
    /// When the evicted member object is deleted: `Gracefully` after its replacement is healthy, or `Directly` before
    /// that.
    #[serde(default)]
    pub purge_mode: ClusterPurgeMode,
    /// The status values to pass to the replacement.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_preservation: Option<StatePreservation>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ClusterPurgeMode {
    Directly,
    #[default]
    Gracefully,
}

/// The status values that are preserved across a failover.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StatePreservation {
    /// One rule for each value.
    pub rules: Vec<StateRule>,
}

/// Copies a status value of the evicted member object to a label on its replacement.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StateRule {
    /// The label's key.
    pub alias_label_name: String,
    /// The JSONPath of the value in the evicted object's status, such as `{.checkpoint.id}`.
    pub json_path: String,
}

impl EvictionTask {
    pub const REASON_TAINT: &str = "TaintUntolerated";
    pub const REASON_APPLICATION_FAILURE: &str = "ApplicationFailure";

    /// Returns true if the evicted member object is deleted before its replacement is created.
    pub fn is_direct(&self) -> bool {
        matches!(self.purge_mode, Some(PurgeMode::Directly | PurgeMode::Immediately))
    }

    /// Returns true if only the replacement's health and the grace period determine when the evicted object is deleted.
    pub fn is_graceful(&self) -> bool {
        !self.is_direct() && self.suppress_deletion.is_none()
    }

    /// Returns the end of the grace period.
    pub fn get_deadline(&self) -> Timestamp {
        let start = self.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0);
        crate::add_seconds(start, self.grace_period_seconds.unwrap_or(600).into())
    }
}

/// An eviction of a workload from a cluster that is in progress.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EvictionTask {
    /// The cluster from which the workload is evicted.
    pub from_cluster: String,
    /// The replica count that the cluster had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// A machine-readable reason for the eviction, as a single word.
    #[schemars(length(min = 1, max = 32))]
    pub reason: String,
    /// A human-readable explanation of the eviction.
    #[schemars(length(max = 1024))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The controller that started the eviction.
    pub producer: String,
    /// When the evicted member object is deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub purge_mode: Option<PurgeMode>,
    /// The maximum number of seconds to wait for a healthy replacement.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grace_period_seconds: Option<i32>,
    /// `true` retains the evicted member object; `false` allows its immediate deletion.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suppress_deletion: Option<bool>,
    /// The time at which the eviction started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub creation_timestamp: Option<Time>,
    /// Labels for the replacement, read from the evicted object's status.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub preserved_label_state: Labels,
    /// The target clusters at the time the eviction started.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clusters_before_failover: Vec<String>,
}
