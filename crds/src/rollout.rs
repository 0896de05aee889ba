//! Staged rollouts: the strategy in a policy, the rollout state in a binding, and approvals.

use crate::placement::ClusterAffinity;
use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::{
    apis::meta::v1::{MicroTime, ObjectMeta},
    util::intstr::IntOrString,
};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a change to a template, its overrides, or its ConfigMaps and Secrets is rolled out to the clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutStrategy {
    /// `AllAtOnce` or `Staged`. Defaults to `Staged` if `staged` is set.
    #[serde(rename = "type", default, skip_serializing_if = "Option::is_none")]
    pub type_: Option<RolloutType>,
    /// The settings for `Staged`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub staged: Option<StagedStrategy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RolloutType {
    AllAtOnce,
    Staged,
}

impl RolloutStrategy {
    /// Returns `None` if changes are applied to all clusters at once.
    pub fn get_staged_strategy(&self) -> Option<StagedStrategy> {
        match self.type_ {
            Some(RolloutType::AllAtOnce) => None,
            Some(RolloutType::Staged) => Some(self.staged.clone().unwrap_or_default()),
            None => self.staged.clone(),
        }
    }
}

/// The order in which clusters are updated, and the gate that each must pass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StagedStrategy {
    /// Ordered groups of clusters. A cluster belongs to the first stage that matches it. Clusters that match none are
    /// updated last, one at a time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub stages: Vec<Stage>,
    /// The criteria that a cluster must meet to pass.
    #[serde(default)]
    pub gate: Gate,
    /// The time that a cluster has to meet the gate, such as `90s` or `1h30m`. Defaults to `10m`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<String>,
    /// The action to take if a stage exceeds its `maxFailures`.
    #[serde(default)]
    pub on_failure: OnFailure,
    /// The number of revisions to retain, in addition to those that clusters still run. Defaults to 5.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 20))]
    pub revision_history_limit: Option<i32>,
}

/// A group of clusters that are updated together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Stage {
    /// The stage's name, used in status and approvals.
    pub name: String,
    /// The stage's clusters. Omit it in the last stage to select all remaining clusters.
    #[serde(default)]
    pub cluster_selector: ClusterAffinity,
    /// The number of clusters updated concurrently: an integer, or a percentage that is rounded down but is at least 1.
    /// Defaults to 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_concurrency: Option<IntOrString>,
    /// The number of clusters that may fail: an integer, or a percentage that is rounded down. Defaults to 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_failures: Option<IntOrString>,
    /// Overrides the gate's `minSuccessTime`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_success_time: Option<String>,
    /// Overrides the strategy's `timeout`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<String>,
    /// If true, the stage starts only once a RolloutApproval exists for the stage and the revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<bool>,
}

/// The criteria that a member object must meet at the new revision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gate {
    /// If true, the member object must be healthy as well as applied. Defaults to true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub require_healthy: Option<bool>,
    /// Conditions that the member object's status must contain.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub required_conditions: Vec<RequiredCondition>,
    /// The duration for which the member object must continuously meet the gate, such as `5m`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_success_time: Option<String>,
}

/// A condition that a member object's status must contain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RequiredCondition {
    /// The condition type.
    #[serde(rename = "type")]
    pub type_: String,
    /// The required status of the condition.
    pub status: crate::condition::ConditionStatus,
}

/// The handling of a failed stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OnFailure {
    /// `Pause` updates no further cluster. `Continue` proceeds with the rollout. `Rollback` returns every cluster to
    /// the last good revision.
    #[serde(default)]
    pub action: FailureAction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FailureAction {
    #[default]
    Pause,
    Continue,
    Rollback,
}

/// Parses `input` as a duration between zero and 365 days.
pub fn parse_duration(input: &str) -> Option<SignedDuration> {
    let duration = input.parse().ok()?;
    let valid_range = SignedDuration::ZERO..=SignedDuration::from_hours(24 * 365);
    valid_range.contains(&duration).then_some(duration)
}

/// Resolves `value`, a non-negative integer or a percentage of `total`, rounding down.
pub fn resolve_count(value: &IntOrString, total: usize) -> Option<usize> {
    match value {
        IntOrString::Int(number) => usize::try_from(*number).ok(),
        IntOrString::String(input) => {
            let percent: usize = input.strip_suffix('%')?.parse().ok()?;
            if percent <= 100 { Some(percent * total / 100) } else { None }
        }
    }
}

/// The revision history, and the revision of each cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// The revision history. The last entry is the current template.
    pub revisions: Vec<Revision>,
    /// The revision number of every cluster, unless `clusters` specifies another.
    pub last_good: i64,
    /// The per-cluster state of the rollout that is in progress or has failed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clusters: Vec<ClusterStep>,
    /// The name of the stage that is waiting for approval.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub awaits_approval: Option<String>,
    /// If true, no further cluster is updated, for this revision or later ones. `regatta rollout pause` sets it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused: Option<bool>,
    /// A pending request from `regatta rollout`. It is removed once it has been executed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<RolloutRequest>,
}

/// One version of a template with its overrides, ConfigMaps and Secrets, but without its replica count.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    /// The revision's increasing sequence number.
    pub number: i64,
    /// The name by which an approval refers to the revision.
    pub name: String,
    /// A keyed hash of the revision's content, which is stored in Secret `karmada-system/revision-HASH`.
    pub content: String,
    /// The time at which the revision was first observed.
    pub created: MicroTime,
    /// The current or final phase of the revision's rollout.
    pub phase: RevisionPhase,
    /// A human-readable explanation of `phase`.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RevisionPhase {
    Progressing,
    Paused,
    Succeeded,
    Failed,
    RolledBack,
    Superseded,
}

impl RevisionPhase {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Progressing => "Progressing",
            Self::Paused => "Paused",
            Self::Succeeded => "Succeeded",
            Self::Failed => "Failed",
            Self::RolledBack => "RolledBack",
            Self::Superseded => "Superseded",
        }
    }
}

/// The state of one cluster in a rollout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterStep {
    /// The cluster's name.
    pub name: String,
    /// The cluster's stage: `(others)` if it matches none, and `(late)` if it was added after its stage started.
    pub stage: String,
    /// The revision number that the cluster runs.
    pub revision: i64,
    /// The cluster's progress with the latest revision.
    pub state: StepState,
    /// The time at which the cluster was assigned that revision.
    /// It is unset while the cluster waits for its first updated pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started: Option<MicroTime>,
    /// The time since which the cluster has continuously met the gate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub healthy_since: Option<MicroTime>,
    /// True if the cluster passed without a pod of the revision, which does not validate the revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unproven: Option<bool>,
    /// The reason why the cluster failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum StepState {
    Waiting,
    Updating,
    Soaking,
    Passed,
    Failed,
    Excused,
}

/// An operation to perform on the rollout of one revision.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutRequest {
    /// `Resume` ignores the failures so far, or retries after a rollback. `Undo` rolls back.
    pub action: RequestAction,
    /// The number of the latest revision. The request is discarded if a newer revision exists.
    pub revision: i64,
    /// For `Undo`: the revision number to roll back to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RequestAction {
    Resume,
    Undo,
}

impl Rollout {
    pub fn get_latest_revision(&self) -> Option<&Revision> {
        self.revisions.last()
    }

    pub fn get_revision(&self, number: i64) -> Option<&Revision> {
        self.revisions.iter().find(|revision| revision.number == number)
    }

    /// Returns the revision number that `cluster` should currently run.
    pub fn get_pinned_revision(&self, cluster: &str) -> i64 {
        self.clusters
            .binary_search_by(|step| step.name.as_str().cmp(cluster))
            .map_or(self.last_good, |index| self.clusters[index].revision)
    }

    /// Iterates over the revisions that are pinned for some cluster, and the latest one.
    pub fn iter_revisions_in_use(&self) -> impl Iterator<Item = &Revision> {
        let is_pinned = |number| number == self.last_good || self.clusters.iter().any(|step| step.revision == number);
        self.revisions
            .iter()
            .filter(move |revision| is_pinned(revision.number) || Some(*revision) == self.get_latest_revision())
    }

    /// Returns the revision that `regatta rollout undo` rolls back to by default.
    pub fn get_rollback_target(&self) -> Option<&Revision> {
        let latest = self.get_latest_revision()?;
        if latest.number != self.last_good && latest.phase != RevisionPhase::RolledBack {
            return self.get_revision(self.last_good);
        }
        let mut revisions = self.revisions.iter();
        revisions.rfind(|revision| revision.number < self.last_good && revision.phase == RevisionPhase::Succeeded)
    }
}

/// A RolloutApproval, or a ClusterRolloutApproval if it has no namespace.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Approval {
    pub metadata: ObjectMeta,
    pub spec: ApprovalSpec,
}

/// The template, revision and stage that are approved.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "rollout.regatta.io",
    version = "v1alpha1",
    kind = "RolloutApproval",
    namespaced,
    doc = "Approves one revision of a template in its namespace for one stage. `regatta rollout approve` creates one.",
    printcolumn(name = "Kind", type_ = "string", json_path = ".spec.kind"),
    printcolumn(name = "Template", type_ = "string", json_path = ".spec.name"),
    printcolumn(name = "Revision", type_ = "string", json_path = ".spec.revision"),
    printcolumn(name = "Stage", type_ = "string", json_path = ".spec.stage"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct ApprovalSpec {
    /// The template's API version.
    pub api_version: String,
    /// The template's kind.
    pub kind: String,
    /// The template's name.
    pub name: String,
    /// The revision's `name`, from the binding's `spec.rollout`.
    pub revision: String,
    /// The stage's name.
    pub stage: String,
}
