//! ResourceBinding and ClusterResourceBinding: the record of the clusters that one template is propagated to.

mod status;

pub use status::{AggregatedStatusItem, AppliedReason, BindingStatus, Health, Totals, is_finished};

use crate::{
    Labels,
    failover::{EvictionTask, Failover},
    placement::Placement,
    policy::{ANY, ConflictResolution, DEFAULT_SCHEDULER, ReplicaStatus, Suspension},
    quantity::ResourceList,
    retention::{DataReclaimPolicy, RetainedCopy},
    schema::build_any_object_schema,
    taint::Toleration,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

/// A ResourceBinding, or a ClusterResourceBinding if it has no namespace.
///
/// Bindings account for most of a hub's memory, so their large optional fields are boxed.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Binding {
    pub metadata: ObjectMeta,
    pub spec: BindingSpec,
    #[serde(default)]
    pub status: BindingStatus,
}

impl Binding {
    pub fn get_annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// Returns true if this Job or Pod has finished in a cluster that the status no longer reports on.
    pub fn has_recorded_finish(&self) -> bool {
        self.get_annotation(crate::well_known::FINISHED_UID)
            .is_some_and(|uid| Some(uid) == self.spec.resource.uid.as_deref())
    }

    /// Sets the annotation `key` to `value`, or removes it if `value` is `None`.
    pub fn set_annotation(&mut self, key: &str, value: Option<String>) {
        let annotations = self.metadata.annotations.get_or_insert_default();
        match value {
            Some(value) => annotations.insert(key.into(), value),
            None => annotations.remove(key),
        };
    }
}

/// The template, the settings copied from its policy, and every cluster that may have a member object.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "work.karmada.io",
    version = "v1alpha2",
    kind = "ResourceBinding",
    namespaced,
    shortname = "rb",
    category = "karmada-io",
    status = "BindingStatus",
    doc = "Records the clusters that a namespaced template is propagated to. Regatta writes it.",
    printcolumn(
        name = "Scheduled",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Scheduled\")].status"
    ),
    printcolumn(
        name = "FullyApplied",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"FullyApplied\")].status"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct BindingSpec {
    /// The template. It must be in the binding's namespace.
    pub resource: TemplateReference,
    /// The target clusters that the template's own policy selects. `requiredBy` may add others.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clusters: Vec<TargetCluster>,
    /// Pending removals from clusters. An entry remains until its member object is confirmed deleted or released.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retiring: Vec<PendingRemoval>,
    /// Clusters that are no longer targets, and retain their member object because of its data. The object is reused if
    /// the cluster becomes a target again, and is deleted with the template.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retained: Vec<RetainedCopy>,
    /// The policy's reclaim setting for member objects that contain data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data_reclaim_policy: Option<DataReclaimPolicy>,
    /// Pending scale-downs of clusters whose replicas move to other clusters. Each retains its previous replica count
    /// until those clusters are healthy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub yielding: Vec<PendingScaleDown>,
    /// The clusters that a `replacedBy` of `["*"]` refers to. Used when a separate list per entry would be too large.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replacements: Vec<String>,
    /// The template's replica count, for kinds that have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// The policy's placement. Unset for a dependency that has no policy of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Box<Placement>>,
    /// The action to take if a member cluster already has an object with the same name.
    #[serde(default)]
    pub conflict_resolution: ConflictResolution,
    /// If true, member objects are released instead of deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preserve_resources_on_deletion: Option<bool>,
    /// Clusters in which a released workload depends on the template. The template's member objects there are also
    /// released.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub preserved_in: Vec<String>,
    /// The policy's setting for how replica counts are aggregated into the template's status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica_status: Option<ReplicaStatus>,
    /// The operations that are suspended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspension: Option<Box<BindingSuspension>>,
    /// The scheduler that selects `clusters`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduler_name: Option<String>,
    /// The scheduling requirements of one replica.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica_requirements: Option<Box<ReplicaRequirements>>,
    /// The components of a workload that has several pod templates.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<Component>,
    /// If true, the template's dependencies are propagated to its clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub propagate_deps: Option<bool>,
    /// The bindings that depend on this template. It is propagated to all of their clusters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub required_by: Vec<DependentBinding>,
    /// The policy's failover settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failover: Option<Box<Failover>>,
    /// The evictions in progress. Their clusters are excluded from scheduling until they complete.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub graceful_eviction_tasks: Vec<EvictionTask>,
    /// The clusters from which application failover has evicted this version of the template. They are excluded until
    /// the workload is healthy elsewhere, the template or placement is edited, or it is rebalanced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_clusters: Vec<String>,
    /// By cluster, the labels that a member object has inherited from the failed one that it replaces.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub inherited_labels: BTreeMap<String, Labels>,
    /// The time of the latest rebalance request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reschedule_triggered_at: Option<Time>,
    /// The binding's priority when several bindings wait for capacity.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule_priority: Option<BindingPriority>,
    /// The affinity and anti-affinity groups that the template belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload_affinity_groups: Option<Box<WorkloadAffinityGroups>>,
    /// The policy's rollout strategy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout_strategy: Option<Box<crate::rollout::RolloutStrategy>>,
    /// The revisions of a staged rollout, and the revision of each cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Box<crate::rollout::Rollout>>,
    /// The policy's drift settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drift_policy: Option<Box<crate::drift::DriftPolicy>>,
}

/// Uses binary search, since Regatta sorts its cluster lists by name. Falls back to a scan, since other writers may
/// not.
fn find_by_name<'a, T>(list: &'a [T], name: &str, get_name: fn(&T) -> &str) -> Option<&'a T> {
    match list.binary_search_by(|item| get_name(item).cmp(name)) {
        Ok(index) => Some(&list[index]),
        Err(_) => list.iter().find(|item| get_name(item) == name),
    }
}

fn find_target<'a>(targets: &'a [TargetCluster], cluster: &str) -> Option<&'a TargetCluster> {
    find_by_name(targets, cluster, |target| &target.name)
}

impl BindingSpec {
    /// Returns `replaced_by`, or `self.replacements` if it is the wildcard.
    pub fn resolve_replacements<'a>(&'a self, replaced_by: &'a [String]) -> &'a [String] {
        if replaced_by == [ANY] { &self.replacements } else { replaced_by }
    }

    pub fn get_pending_removal(&self, cluster: &str) -> Option<&PendingRemoval> {
        find_by_name(&self.retiring, cluster, |entry| &entry.name)
    }

    pub fn get_retained(&self, cluster: &str) -> Option<&RetainedCopy> {
        find_by_name(&self.retained, cluster, |entry| &entry.name)
    }

    /// Returns true if a policy or `regatta prune` has allowed deleting the data of the member object in `cluster`.
    pub fn may_delete_data(&self, cluster: &str) -> bool {
        self.get_pending_removal(cluster).is_some_and(|entry| entry.delete_data == Some(true))
            || self.get_retained(cluster).is_some_and(|entry| entry.prune == Some(true))
    }

    /// Returns true if the template's own policy suspends dispatching to `cluster`.
    pub fn is_suspended_in(&self, cluster: &str) -> bool {
        self.suspension.as_ref().is_some_and(|suspension| suspension.dispatch.includes_cluster(cluster))
    }

    /// Returns true if `cluster` is a target only for dependents, and none of them accepts writes there.
    pub fn has_only_inactive_dependents(&self, cluster: &str) -> bool {
        let is_direct_target = find_target(&self.clusters, cluster).is_some();
        !is_direct_target && self.is_required_in(cluster) && !self.has_active_dependent(cluster)
    }

    pub fn has_active_dependent(&self, cluster: &str) -> bool {
        self.required_by.iter().any(|dependent| {
            dependent.includes_cluster(cluster) && !dependent.inactive_in.iter().any(|name| name == cluster)
        })
    }

    /// Returns true if `cluster` is in [`Self::iter_recorded_clusters`].
    pub fn is_recorded_cluster(&self, cluster: &str) -> bool {
        self.has_target(cluster) || self.get_pending_removal(cluster).is_some() || self.get_retained(cluster).is_some()
    }

    /// Approximates the number of recorded clusters without building their set.
    pub fn estimate_cluster_count(&self) -> usize {
        let required_count = self.required_by.iter().map(|dependent| dependent.clusters.len()).max();
        self.clusters.len().max(required_count.unwrap_or(0)) + self.retiring.len() + self.retained.len()
    }

    /// Returns the target clusters of the template's own policy and of all dependents.
    pub fn collect_target_names(&self) -> BTreeSet<&str> {
        self.clusters.iter().chain(self.iter_required_clusters()).map(|target| target.name.as_str()).collect()
    }

    fn iter_required_clusters(&self) -> impl Iterator<Item = &TargetCluster> {
        self.required_by.iter().flat_map(|dependent| &dependent.clusters)
    }

    pub fn is_required_in(&self, cluster: &str) -> bool {
        self.required_by.iter().any(|dependent| dependent.includes_cluster(cluster))
    }

    /// Iterates over every cluster that may have a member object: targets, pending removals and retained objects.
    pub fn iter_recorded_clusters(&self) -> impl Iterator<Item = &str> {
        let retiring = self.retiring.iter().map(|entry| entry.name.as_str());
        let retained = self.retained.iter().map(|entry| entry.name.as_str());
        self.collect_target_names().into_iter().chain(retiring).chain(retained)
    }

    /// Returns the replicas to run in `cluster` now, allowing for a pending scale-down. `None` unless the template's
    /// own policy assigns it a replica count.
    pub fn get_replicas_in(&self, cluster: &str) -> Option<i32> {
        let assigned = find_target(&self.clusters, cluster)?.replicas?;
        let scale_down = self.yielding.iter().find(|entry| entry.name == cluster);
        Some(scale_down.map_or(assigned, |entry| entry.replicas.max(assigned)))
    }

    /// Returns the total replica count if replicas are divided. A workload with several components is never divided.
    pub fn get_divided_replicas(&self) -> Option<i32> {
        let replicas = self.replicas?;
        let is_divided = self.placement.as_ref().is_some_and(|placement| placement.get_division().is_some());
        if is_divided && self.components.len() <= 1 { Some(replicas) } else { None }
    }

    /// Returns true if replicas are divided, and some are assigned to no cluster.
    pub fn has_unassigned_replicas(&self) -> bool {
        let assigned: i64 = self.clusters.iter().filter_map(|target| target.replicas).map(i64::from).sum();
        self.get_divided_replicas().is_some_and(|desired| assigned < desired.into())
    }

    pub fn get_drift_mode(&self) -> crate::drift::DriftMode {
        self.drift_policy.as_ref().map(|policy| policy.mode).unwrap_or_default()
    }

    pub fn get_ignored_paths(&self) -> &[String] {
        self.drift_policy.as_ref().map_or(&[], |policy| &policy.ignored_paths)
    }

    pub fn is_workload(&self) -> bool {
        self.replicas.is_some() || !self.components.is_empty()
    }

    pub fn get_eviction_task(&self, cluster: &str) -> Option<&EvictionTask> {
        self.graceful_eviction_tasks.iter().find(|task| task.from_cluster == cluster)
    }

    /// Returns true if the member object in `cluster` is released instead of deleted.
    pub fn is_preserved_in(&self, cluster: &str) -> bool {
        // A flag that is inherited from dependents applies only to the clusters of those dependents.
        let is_flag_from_policy = self.placement.is_some() || self.required_by.is_empty();
        (is_flag_from_policy && self.preserve_resources_on_deletion == Some(true))
            || self.preserved_in.iter().any(|name| name == cluster)
            || self.required_by.iter().any(|dependent| dependent.is_preserved_in(cluster))
    }

    /// Returns `schedulerName`, unless it is empty or names the built-in scheduler.
    pub fn get_external_scheduler(&self) -> Option<&str> {
        self.scheduler_name.as_deref().filter(|name| !["", DEFAULT_SCHEDULER].contains(name))
    }

    pub fn is_scheduling_suspended(&self) -> bool {
        self.suspension.as_ref().is_some_and(|suspension| suspension.scheduling == Some(true))
    }

    pub fn has_target(&self, cluster: &str) -> bool {
        find_target(&self.clusters, cluster).is_some() || self.is_required_in(cluster)
    }
}

/// A reference to a template on the hub.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateReference {
    /// The API version in which member objects are written.
    pub api_version: String,
    /// The template's kind.
    pub kind: String,
    /// The template's namespace, if the kind is namespaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The template's name.
    pub name: String,
    /// The template's UID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// Left empty, so that editing the template does not require a write to the binding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource_version: Option<String>,
}

/// Returns true for Jobs and Pods, which must not run again once they have finished.
pub fn runs_to_completion(group: &str, kind: &str) -> bool {
    matches!((group, kind), ("batch", "Job") | ("", "Pod"))
}

impl From<TemplateReference> for k8s_openapi::api::core::v1::ObjectReference {
    fn from(TemplateReference { api_version, kind, namespace, name, uid, .. }: TemplateReference) -> Self {
        Self { api_version: Some(api_version), kind: Some(kind), namespace, name: Some(name), uid, ..Self::default() }
    }
}

/// A cluster that the template is propagated to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TargetCluster {
    /// The cluster's name.
    pub name: String,
    /// The replica count in this cluster, for kinds that have replicas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// The completions assigned to this cluster, for a divided Job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub completions: Option<i32>,
}

/// A reduction of a cluster's replica count that is not yet applied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PendingScaleDown {
    /// The cluster's name.
    pub name: String,
    /// The replica count to run until the scale-down.
    pub replicas: i32,
    /// The clusters that receive the replicas.
    pub replaced_by: Vec<String>,
    /// If true, the replicas are retained even after those clusters are healthy, because scaling down would delete
    /// their volume claims.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retain_data: Option<bool>,
}

/// A removal from a cluster that is decided but not yet confirmed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PendingRemoval {
    /// The cluster's name.
    pub name: String,
    /// `Delete` deletes the member object. `Release` leaves it running, without Regatta's labels and annotations.
    pub action: RemovalAction,
    /// True if every policy that placed the member object there has `dataReclaimPolicy: Delete`. Otherwise an object
    /// that contains data moves to `retained`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delete_data: Option<bool>,
    /// The replacement clusters. A healthy member object remains until it is healthy in these clusters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced_by: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RemovalAction {
    Delete,
    Release,
}

/// The operations that are suspended for one template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BindingSuspension {
    #[serde(flatten)]
    pub dispatch: Suspension,
    /// If true, `clusters` is not rescheduled. Set this on the binding; policy edits do not change it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduling: Option<bool>,
}

/// The scheduling requirements of one replica.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaRequirements {
    #[serde(flatten)]
    pub pod: PodRequirements,
    /// The namespace whose ResourceQuotas apply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

/// The scheduling requirements of one pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodRequirements {
    /// The pod's constraints on nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_claim: Option<NodeClaim>,
    /// The pod's resource requests.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub resource_request: ResourceList,
    /// The name of the pod's PriorityClass.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,
}

/// A pod's constraints on nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeClaim {
    /// The pod's required node affinity.
    #[schemars(schema_with = "build_any_object_schema")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hard_node_affinity: Option<Value>,
    /// The pod's node selector.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: Labels,
    /// The pod's tolerations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
}

/// One pod template of a workload.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Component {
    /// The component's name.
    #[schemars(length(max = 32))]
    pub name: String,
    /// The component's pod count.
    pub replicas: i32,
    /// The scheduling requirements of each pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica_requirements: Option<PodRequirements>,
}

/// A binding that depends on this template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DependentBinding {
    /// The dependent binding's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The dependent binding's name.
    pub name: String,
    /// The dependent binding's clusters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clusters: Vec<TargetCluster>,
    /// True if the dependent's member objects are released instead of deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preserved: Option<bool>,
    /// The clusters in which the dependent retains the dependency but requests no writes to it: the dependent is
    /// suspended, frozen or retained there, or its policy no longer has `propagateDeps`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inactive_in: Vec<String>,
    /// True if the dependent's policy has `dataReclaimPolicy: Delete`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delete_data: Option<bool>,
}

impl DependentBinding {
    pub fn includes_cluster(&self, cluster: &str) -> bool {
        find_target(&self.clusters, cluster).is_some()
    }

    pub fn is_preserved_in(&self, cluster: &str) -> bool {
        self.preserved == Some(true) && self.includes_cluster(cluster)
    }
}

/// A binding's scheduling priority.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BindingPriority {
    /// Bindings with a higher value are scheduled first.
    #[serde(default)]
    pub priority: i32,
}

/// The affinity and anti-affinity groups that a workload belongs to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadAffinityGroups {
    /// The group whose workloads are scheduled to the same clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub affinity_group: Option<String>,
    /// The group whose workloads are scheduled to different clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub anti_affinity_group: Option<String>,
}

impl WorkloadAffinityGroups {
    /// Returns true if `self` and `other` are in the same affinity group or the same anti-affinity group.
    pub fn shares_group_with(&self, other: &Self) -> bool {
        (self.affinity_group.is_some() && self.affinity_group == other.affinity_group)
            || (self.anti_affinity_group.is_some() && self.anti_affinity_group == other.anti_affinity_group)
    }
}
