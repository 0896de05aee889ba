//! PropagationPolicy and ClusterPropagationPolicy: select templates and the clusters that they are propagated to.

use crate::{
    Labels, condition::Condition, failover::Failover, placement::Placement, selector::LabelSelector, split_api_version,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const DEFAULT_SCHEDULER: &str = "default-scheduler";

/// The wildcard for a selector's `apiVersion` or `kind`.
pub const ANY: &str = "*";

/// A PropagationPolicy, or a ClusterPropagationPolicy if it has no namespace.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Policy {
    pub metadata: ObjectMeta,
    pub spec: PolicySpec,
    #[serde(default)]
    pub status: PolicyStatus,
}

/// The templates that the policy claims, their placement, and their propagation settings.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "policy.karmada.io",
    version = "v1alpha1",
    kind = "PropagationPolicy",
    namespaced,
    shortname = "pp",
    category = "karmada-io",
    status = "PolicyStatus",
    doc = "Propagates objects in its namespace to member clusters.",
    printcolumn(name = "Conflict-Resolution", type_ = "string", json_path = ".spec.conflictResolution"),
    printcolumn(name = "Priority", type_ = "string", json_path = ".spec.priority"),
    printcolumn(name = "Matched", type_ = "integer", json_path = ".status.matched"),
    printcolumn(name = "Applied", type_ = "integer", json_path = ".status.applied"),
    printcolumn(name = "Healthy", type_ = "integer", json_path = ".status.healthy"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct PolicySpec {
    /// The templates to claim. A template is selected if any selector matches.
    #[schemars(length(min = 1))]
    pub resource_selectors: Vec<ResourceSelector>,
    /// The rules that select target clusters. Omit it to select all.
    #[serde(default)]
    pub placement: Placement,
    /// Of the policies that match an unclaimed template, the one with the highest priority claims it.
    #[serde(default)]
    pub priority: i32,
    /// `Always` preempts templates from policies with a lower priority. Every selector then requires a `name`.
    #[serde(default)]
    pub preemption: Preemption,
    /// `Lazy` defers the effect of creating or editing this policy, for each template, until that template next
    /// changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub activation_preference: Option<ActivationPreference>,
    /// The action to take if a member cluster already has an object with the same name: `Abort` does not modify it,
    /// `Overwrite` adopts it, and `AdoptIfIdentical` adopts it only if no field would change.
    #[serde(default)]
    pub conflict_resolution: ConflictResolution,
    /// If true, member objects are released instead of deleted: they keep running, and are no longer managed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preserve_resources_on_deletion: Option<bool>,
    /// The action on a volume claim, volume or snapshot, or an object that owns one, in a cluster where it is no longer
    /// needed: `Retain` (the default) retains it until its template is deleted; `Delete` deletes it with its data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data_reclaim_policy: Option<crate::retention::DataReclaimPolicy>,
    /// Suspends writes to member clusters. Deleting the template still deletes its member objects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspension: Option<Suspension>,
    /// The scheduler that selects the clusters. Immutable.
    #[serde(default = "default_scheduler")]
    pub scheduler_name: String,
    /// If true, the ConfigMaps, Secrets, ServiceAccounts and volume claims that a template uses are also propagated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub propagate_deps: Option<bool>,
    /// Has no effect. Use `propagateDeps`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub association: Option<bool>,
    /// How replica counts are aggregated into a template's status: `Summed` over its clusters, or `Scaled` to the
    /// template's own count. By default, the counts of templates managed by Helm or Flux are scaled down but never up,
    /// and all others are `Summed`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica_status: Option<ReplicaStatus>,
    /// The names of override policies, in this policy's scope, that must exist before anything is propagated.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dependent_overrides: Vec<String>,
    /// The triggers and behaviour of failover to other clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failover: Option<Box<Failover>>,
    /// The scheduling priority, which orders workloads that wait for capacity.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule_priority: Option<SchedulePriority>,
    /// Rolls out changes to the clusters in stages, instead of to all at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout_strategy: Option<Box<crate::rollout::RolloutStrategy>>,
    /// How changes that are made to a member object in its cluster are handled. By default they are reverted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drift_policy: Option<Box<crate::drift::DriftPolicy>>,
}

fn default_scheduler() -> String {
    DEFAULT_SCHEDULER.into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ReplicaStatus {
    Summed,
    Scaled,
}

/// A selector for templates.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceSelector {
    /// The API version, such as `apps/v1`, in which member objects are written. `*` matches the preferred version of
    /// every group.
    pub api_version: String,
    /// The kind, such as `Deployment`. `*` matches every namespaced kind, except objects that each cluster generates
    /// itself.
    pub kind: String,
    /// Restricts the selector to this namespace. In a namespaced policy it is always the policy's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Restricts the selector to the object with this name. `labelSelector` is then ignored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Restricts the selector to objects with matching labels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label_selector: Option<LabelSelector>,
    /// Objects to exclude from this selector. An object is excluded if any entry matches.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<SelectorExclusion>,
}

/// A selector for objects to exclude. An object must match every field that is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SelectorExclusion {
    /// Matches objects in the API group of this API version, such as `apps/v1`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_version: Option<String>,
    /// Matches objects of this kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// Matches objects in this namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Matches objects with this name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Matches objects with these labels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label_selector: Option<LabelSelector>,
}

impl SelectorExclusion {
    pub fn matches_object(&self, [group, kind, namespace, name]: [&str; 4], labels: &Labels) -> bool {
        let matches_field =
            |expected: Option<&str>, actual| expected.is_none_or(|expected| expected == ANY || expected == actual);
        let expected_api_version = self.api_version.as_deref().filter(|version| *version != ANY);
        matches_field(expected_api_version.map(|version| split_api_version(version).0), group)
            && matches_field(self.kind.as_deref(), kind)
            && matches_field(self.namespace.as_deref(), namespace)
            && matches_field(self.name.as_deref(), name)
            && self.label_selector.as_ref().is_none_or(|selector| selector.matches(labels))
    }
}

impl ResourceSelector {
    pub fn is_wildcard(&self) -> bool {
        self.api_version == ANY || self.kind == ANY
    }

    /// Returns 2 for a selector by name, 1 for a selector by label, and 0 for a selector by kind only.
    pub fn get_specificity(&self) -> u8 {
        if self.get_name().is_some() { 2 } else { self.label_selector.is_some().into() }
    }

    pub fn get_name(&self) -> Option<&str> {
        self.name.as_deref().filter(|name| !name.is_empty())
    }

    pub fn get_namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|namespace| !namespace.is_empty())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Preemption {
    Always,
    #[default]
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ActivationPreference {
    Lazy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum ConflictResolution {
    #[default]
    Abort,
    AdoptIfIdentical,
    Overwrite,
}

/// The clusters to which writes are suspended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Suspension {
    /// If true, writes to all clusters are suspended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dispatching: Option<bool>,
    /// Suspends writes to the listed clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dispatching_on_clusters: Option<SuspendedClusters>,
}

/// The clusters that receive no writes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SuspendedClusters {
    /// The names of the clusters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_names: Vec<String>,
}

impl Suspension {
    pub fn includes_cluster(&self, cluster: &str) -> bool {
        self.dispatching == Some(true)
            || self
                .dispatching_on_clusters
                .iter()
                .flat_map(|clusters| &clusters.cluster_names)
                .any(|name| name == cluster)
    }
}

/// The source of a workload's scheduling priority.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SchedulePriority {
    /// The kind of object that defines the priority.
    pub priority_class_source: PriorityClassSource,
    /// The name of that object.
    pub priority_class_name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PriorityClassSource {
    KubePriorityClass,
}

/// The propagation progress of the policy's templates.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PolicyStatus {
    /// The policy's generation that these counts reflect.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The number of templates that this policy has claimed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub matched: Option<i64>,
    /// The number of claimed templates whose current content is applied in all of their clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applied: Option<i64>,
    /// The number of applied templates that are healthy in all of their clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub healthy: Option<i64>,
    /// `Ready` is True if every claimed template is healthy; otherwise its message names the blockers. `Stalled` is
    /// True if they will not resolve without intervention.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}
