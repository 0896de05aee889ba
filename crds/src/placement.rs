//! Placement: the part of a policy that selects target clusters and assigns replicas.

use crate::{
    cluster::Cluster,
    selector::{FieldSelector, LabelSelector},
    taint::Toleration,
};
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The rules that select target clusters. An empty placement selects all clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    /// The clusters to select. Omit it to select all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_affinity: Option<ClusterAffinity>,
    /// Groups of clusters to try in order. Mutually exclusive with `clusterAffinity`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_affinities: Vec<AffinityTerm>,
    /// Tolerations for cluster taints.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_tolerations: Vec<Toleration>,
    /// Bounds on the number of clusters, regions, zones or providers that are selected.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spread_constraints: Vec<SpreadConstraint>,
    /// Whether replicas are duplicated in each cluster or divided among them. Omit it to duplicate them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica_scheduling: Option<ReplicaScheduling>,
    /// Affinity and anti-affinity between workloads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload_affinity: Option<WorkloadAffinity>,
    /// The action on existing member objects when no cluster qualifies: `Keep` (the default) or `Remove`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub when_no_cluster_fits: Option<WhenNoClusterFits>,
}

impl Placement {
    /// Returns `replicaScheduling` if its type is `Divided`.
    pub fn get_division(&self) -> Option<&ReplicaScheduling> {
        self.replica_scheduling
            .as_ref()
            .filter(|scheduling| scheduling.replica_scheduling_type == ReplicaSchedulingType::Divided)
    }

    /// Returns true if the replica counts depend on each cluster's available replicas.
    pub fn divides_by_capacity(&self) -> bool {
        self.get_division().is_some_and(|division| {
            division.replica_division_preference == Some(DivisionPreference::Aggregated)
                || division.weight_preference.as_ref().is_some_and(|weights| weights.dynamic_weight.is_some())
        })
    }

    /// Returns true if available replicas affect the replica counts or the selection of clusters.
    pub fn depends_on_capacity(&self) -> bool {
        self.divides_by_capacity() || !self.spread_constraints.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum WhenNoClusterFits {
    Keep,
    Remove,
}

/// A cluster selector. A cluster must match every field that is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterAffinity {
    /// Restricts the selection to these clusters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_names: Vec<String>,
    /// Excludes these clusters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<String>,
    /// Restricts the selection to clusters with matching labels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label_selector: Option<LabelSelector>,
    /// Restricts the selection to clusters with a matching provider, region or zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub field_selector: Option<FieldSelector>,
}

/// The part of a [`ClusterAffinity`] that a cluster does not match.
#[derive(Clone, Debug, PartialEq)]
pub enum AffinityMismatch {
    Excluded,
    NotNamed,
    Labels,
    Field(String),
}

impl ClusterAffinity {
    pub fn matches_cluster(&self, cluster: &Cluster) -> bool {
        self.check_cluster(cluster).is_ok()
    }

    pub fn check_cluster(&self, cluster: &Cluster) -> Result<(), AffinityMismatch> {
        let is_listed = |names: &[String]| cluster.metadata.name.as_ref().is_some_and(|name| names.contains(name));
        if is_listed(&self.exclude) {
            return Err(AffinityMismatch::Excluded);
        }
        if !self.cluster_names.is_empty() && !is_listed(&self.cluster_names) {
            return Err(AffinityMismatch::NotNamed);
        }
        self.check_attributes(cluster)
    }

    /// Like [`Self::check_cluster`], but evaluates only the label and field selectors.
    pub fn check_attributes(&self, cluster: &Cluster) -> Result<(), AffinityMismatch> {
        if self.label_selector.as_ref().is_some_and(|selector| !selector.matches(cluster.labels())) {
            return Err(AffinityMismatch::Labels);
        }
        for requirement in self.field_selector.iter().flat_map(|selector| &selector.match_expressions) {
            let is_match = match requirement.key.as_str() {
                "provider" => requirement.matches_values(&cluster.spec.provider),
                "region" => requirement.matches_values(&cluster.spec.region),
                "zone" => requirement.matches_values(&cluster.spec.zones),
                _ => false,
            };
            if !is_match {
                return Err(AffinityMismatch::Field(requirement.key.clone()));
            }
        }
        Ok(())
    }
}

/// A named cluster selector.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NamedAffinity {
    /// The selector's name in status and messages.
    #[schemars(length(min = 1, max = 32))]
    pub affinity_name: String,
    #[serde(flatten)]
    pub affinity: ClusterAffinity,
}

/// One group of clusters to try.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AffinityTerm {
    #[serde(flatten)]
    pub primary: NamedAffinity,
    /// Selectors for the clusters that receive, in order, the replicas that exceed this group's capacity.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overflow_affinities: Vec<NamedAffinity>,
}

/// Bounds on the number of groups that a template is spread over.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SpreadConstraint {
    /// The cluster field to group by. Defaults to `cluster` unless `spreadByLabel` is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spread_by_field: Option<SpreadField>,
    /// The key of the cluster label whose value to group by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spread_by_label: Option<String>,
    /// The minimum number of groups. Defaults to 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_groups: Option<i64>,
    /// The maximum number of groups. Omit it for no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_groups: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SpreadField {
    Cluster,
    Region,
    Zone,
    Provider,
}

/// How a workload's replicas are assigned to its clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaScheduling {
    /// `Duplicated` runs all replicas in each cluster. `Divided` divides them among the clusters.
    #[serde(default)]
    pub replica_scheduling_type: ReplicaSchedulingType,
    /// For `Divided`: `Weighted` (the default) divides by weight; `Aggregated` packs the replicas into few clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica_division_preference: Option<DivisionPreference>,
    /// For `Weighted`: the source of the weights. Omit it for equal weights.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight_preference: Option<WeightPreference>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ReplicaSchedulingType {
    Duplicated,
    #[default]
    Divided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DivisionPreference {
    Aggregated,
    Weighted,
}

/// The weights of clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WeightPreference {
    /// Static weights. A cluster that no entry matches receives no replicas.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub static_weight_list: Vec<StaticWeight>,
    /// `AvailableReplicas` weights each cluster by its available replicas. Takes precedence over static weights.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dynamic_weight: Option<DynamicWeight>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DynamicWeight {
    AvailableReplicas,
}

/// A static weight for a set of clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StaticWeight {
    /// The clusters that each have this weight.
    pub target_cluster: ClusterAffinity,
    /// The weight, at least 1.
    #[schemars(range(min = 1))]
    pub weight: i64,
}

/// Affinity rules between workloads in the same namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadAffinity {
    /// Workloads in the same group are scheduled to the same clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub affinity: Option<WorkloadGroup>,
    /// Workloads in the same group are scheduled to different clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub anti_affinity: Option<WorkloadGroup>,
}

/// The definition of workload groups.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadGroup {
    /// A label key. Workloads with the same value for this label form a group.
    pub group_by_label_key: String,
}
