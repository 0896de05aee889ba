//! ClusterTaintPolicy: adds and removes taints based on a cluster's conditions.

use crate::{
    cluster::Cluster,
    condition::{self, Condition, ConditionStatus},
    placement::ClusterAffinity,
    taint::{Taint, TaintEffect},
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The taints, the clusters that they apply to, and the conditions that add and remove them.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "policy.karmada.io",
    version = "v1alpha1",
    kind = "ClusterTaintPolicy",
    doc = "Taints clusters based on their conditions, such as for failover. Deleting it does not remove its taints."
)]
pub struct TaintPolicySpec {
    /// The clusters that the policy applies to. Omit it to select all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_clusters: Option<ClusterAffinity>,
    /// The taints are added when all of these requirements are met. An empty list is never met.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub add_on_conditions: Vec<ConditionRequirement>,
    /// The taints are removed when all of these requirements are met. An empty list is never met.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub remove_on_conditions: Vec<ConditionRequirement>,
    /// The taints to add or remove. An existing taint with the same key and effect retains its value.
    #[schemars(length(min = 1))]
    pub taints: Vec<PolicyTaint>,
}

/// A requirement on one of a cluster's conditions. It is not met if the cluster lacks the condition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConditionRequirement {
    /// The condition type, such as `Ready`.
    pub condition_type: String,
    /// `In` or `NotIn`: whether the condition's status must be in `statusValues`.
    pub operator: ConditionOperator,
    /// One or more of `True`, `False` and `Unknown`.
    #[schemars(length(min = 1))]
    pub status_values: Vec<ConditionStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionOperator {
    In,
    NotIn,
}

/// A taint to add or remove.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PolicyTaint {
    /// The taint's key.
    pub key: String,
    /// The taint's value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// `NoSchedule` or `NoExecute`.
    pub effect: TaintEffect,
}

impl PolicyTaint {
    pub fn to_taint(&self, now: Timestamp) -> Taint {
        Taint { key: self.key.clone(), value: self.value.clone(), effect: self.effect, time_added: Some(Time(now)) }
    }
}

/// Returns the taints of `cluster` after applying `policies`, oldest first, for the given `conditions`.
pub fn apply_taint_policies<'a>(
    policies: impl IntoIterator<Item = &'a ClusterTaintPolicy>,
    cluster: &Cluster,
    conditions: &[Condition],
    now: Timestamp,
) -> Vec<Taint> {
    let is_met = |requirement: &ConditionRequirement| {
        condition::find_by_type(conditions, &requirement.condition_type).is_some_and(|condition| {
            requirement.status_values.contains(&condition.status) == (requirement.operator == ConditionOperator::In)
        })
    };
    let are_all_met =
        |requirements: &[ConditionRequirement]| !requirements.is_empty() && requirements.iter().all(is_met);
    let mut policies: Vec<_> = policies
        .into_iter()
        .filter(|policy| policy.spec.target_clusters.as_ref().is_none_or(|affinity| affinity.matches_cluster(cluster)))
        .collect();
    policies.sort_by_key(|policy| (&policy.metadata.creation_timestamp, &policy.metadata.name));
    let mut taints = cluster.spec.taints.clone();
    for ClusterTaintPolicy { spec, .. } in policies {
        for taint in spec.taints.iter().map(|taint| taint.to_taint(now)) {
            if are_all_met(&spec.remove_on_conditions) {
                taints.retain(|other| !other.has_same_key_and_effect(&taint));
            } else if are_all_met(&spec.add_on_conditions)
                && !taints.iter().any(|other| other.has_same_key_and_effect(&taint))
            {
                // A taint that an earlier policy just removed retains its `timeAdded`. Otherwise its toleration would
                // never expire.
                let existing = cluster.spec.taints.iter().find(|existing| existing.has_same_key_and_effect(&taint));
                taints.push(existing.cloned().unwrap_or(taint));
            }
        }
    }
    taints.sort_by_key(|taint| cluster.spec.taints.iter().position(|existing| existing == taint).unwrap_or(usize::MAX));
    taints
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{from_value, json};

    #[test]
    fn applying_policies_follows_conditions_and_is_idempotent() {
        let build_policy = |name: &str, field: &str, condition: &str, operator: &str| -> ClusterTaintPolicy {
            let requirements = json!([{"conditionType": condition, "operator": operator, "statusValues": ["True"]}]);
            let spec = json!({field: requirements, "taints": [{"key": "down", "effect": "NoExecute"}]});
            from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
        };
        let add = "addOnConditions";
        let remove = "removeOnConditions";
        let mut conditions = Vec::new();
        condition::apply_update(
            &mut conditions,
            "Ready",
            &condition::ConditionUpdate::new_false("R", ""),
            Timestamp::UNIX_EPOCH,
        );
        for (policies, expected) in [
            (vec![build_policy("a", add, "Ready", "NotIn")], 1),
            (vec![build_policy("a", add, "Ready", "In")], 0),
            (vec![build_policy("a", add, "Absent", "NotIn")], 0),
            (vec![build_policy("b", remove, "Ready", "NotIn"), build_policy("a", add, "Ready", "NotIn")], 0),
            (vec![build_policy("a", remove, "Ready", "NotIn"), build_policy("b", add, "Ready", "NotIn")], 1),
        ] {
            let mut cluster = Cluster::default();
            cluster.spec.taints = apply_taint_policies(&policies, &cluster, &conditions, Timestamp::UNIX_EPOCH);
            assert_eq!(cluster.spec.taints.len(), expected);
            assert_eq!(apply_taint_policies(&policies, &cluster, &conditions, Timestamp::MAX), cluster.spec.taints);
        }
    }
}
