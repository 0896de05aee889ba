//! The aggregated resource requests of a member's pods.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use multicluster::cache::Aggregator;
use regatta_propagation::{
    kinds::pod_spec::PodResources,
    object_key::{GroupKind, ObjectKey},
};
use regatta_scheduler::capacity::ResourceVector;
use serde::Deserialize;
use std::{collections::HashMap, sync::Arc};

#[derive(Default)]
pub struct PodUsage {
    /// The total requests and the pod count of each node.
    pub by_node: HashMap<Arc<str>, (ResourceVector, usize)>,
    /// Interns each distinct set of requests, with its pod count and the number of those pods that are pending.
    pub by_requests: HashMap<Arc<ResourceVector>, (usize, i64)>,
    /// The total requests of the pods that have no node.
    pub pending_requests: ResourceVector,
    /// For each workload, the time at which each of its unschedulable pods became unschedulable.
    pub unschedulable_since: HashMap<ObjectKey, Vec<Timestamp>>,
}

pub struct PodEntry {
    requests: Arc<ResourceVector>,
    placement: PodPlacement,
}

enum PodPlacement {
    Node(Arc<str>),
    Pending,
    Unschedulable(Box<(ObjectKey, Timestamp)>),
}

#[derive(Deserialize)]
struct Pod<'a> {
    metadata: Metadata,
    #[serde(borrow)]
    spec: &'a serde_json::value::RawValue,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    owner_references: Vec<OwnerReference>,
    labels: Labels,
}

#[derive(Default, Deserialize)]
struct Labels {
    #[serde(rename = "pod-template-hash")]
    template_hash: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    reason: String,
    last_transition_time: Option<Time>,
}

impl Metadata {
    /// Returns the key of the template that the pod may belong to. A ReplicaSet's name starts with its Deployment's.
    fn get_workload_key(&self) -> ObjectKey {
        let Some(owner) = self.owner_references.iter().find(|owner| owner.controller == Some(true)) else {
            return ObjectKey::new(GroupKind::new("", "Pod"), &self.namespace, &self.name);
        };
        let hash = self.labels.template_hash.as_ref().filter(|_| owner.kind == "ReplicaSet");
        match hash.and_then(|hash| owner.name.strip_suffix(hash)?.strip_suffix('-')) {
            Some(deployment) => ObjectKey::new(GroupKind::new("apps", "Deployment"), &self.namespace, deployment),
            None => ObjectKey::new(
                GroupKind::from_api_version(&owner.api_version, &owner.kind),
                &self.namespace,
                &owner.name,
            ),
        }
    }
}

impl Aggregator for PodUsage {
    type Contribution = PodEntry;

    fn add(&mut self, json: &str) -> Option<PodEntry> {
        let Pod { metadata, spec, status } = serde_json::from_str(json).ok()?;
        let resources: PodResources = serde_json::from_str(spec.get()).ok()?;
        let Spec { node_name } = serde_json::from_str(spec.get()).ok()?;
        let requests_entry =
            self.by_requests.entry(Arc::new(ResourceVector::from_pod_requests(&resources.compute_requests())));
        let requests = requests_entry.key().clone();
        let (pod_count, pending_count) = requests_entry.or_default();
        *pod_count += 1;
        if !node_name.is_empty() {
            let node = self.by_node.entry(node_name.into());
            let placement = PodPlacement::Node(node.key().clone());
            let (requested, count) = node.or_default();
            requested.add_scaled(&requests, 1);
            *count += 1;
            return Some(PodEntry { requests, placement });
        }
        self.pending_requests.add_scaled(&requests, 1);
        let unschedulable = status.conditions.into_iter().find(|condition| condition.reason == "Unschedulable");
        let placement = match unschedulable.and_then(|condition| condition.last_transition_time) {
            Some(Time(since)) => {
                self.unschedulable_since.entry(metadata.get_workload_key()).or_default().push(since);
                PodPlacement::Unschedulable(Box::new((metadata.get_workload_key(), since)))
            }
            None => {
                *pending_count += 1;
                PodPlacement::Pending
            }
        };
        Some(PodEntry { requests, placement })
    }

    fn remove(&mut self, PodEntry { requests, placement }: PodEntry) {
        if let Some((pod_count, pending_count)) = self.by_requests.get_mut(&requests) {
            *pod_count -= 1;
            if matches!(placement, PodPlacement::Pending) {
                *pending_count -= 1;
            }
            if *pod_count == 0 {
                self.by_requests.remove(&requests);
            }
        }
        match placement {
            PodPlacement::Node(name) => {
                let Some((requested, count)) = self.by_node.get_mut(&name) else { return };
                requested.add_scaled(&requests, -1);
                *count -= 1;
                if *count == 0 {
                    self.by_node.remove(&name);
                }
            }
            PodPlacement::Pending => self.pending_requests.add_scaled(&requests, -1),
            PodPlacement::Unschedulable(unschedulable) => {
                self.pending_requests.add_scaled(&requests, -1);
                let Some(times) = self.unschedulable_since.get_mut(&unschedulable.0) else { return };
                if let Some(index) = times.iter().position(|since| *since == unschedulable.1) {
                    times.swap_remove(index);
                }
                if times.is_empty() {
                    self.unschedulable_since.remove(&unschedulable.0);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn pods_are_counted_by_placement_and_removal_clears_entries() {
        let owner = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-1-abc", "uid": "u", "controller": true}]);
        let pod = |node: &str, reason: &str| {
            let metadata =
                json!({"namespace": "shop", "ownerReferences": owner, "labels": {"pod-template-hash": "abc"}});
            let conditions = json!([{"reason": reason, "lastTransitionTime": "2020-01-01T00:00:00Z"}]);
            let containers = json!([{"resources": {"requests": {"cpu": "1"}}}]);
            json!({"metadata": metadata, "spec": {"nodeName": node, "containers": containers}, "status": {"conditions": conditions}}).to_string()
        };
        let mut pods = PodUsage::default();
        let entries =
            [pod("n", ""), pod("n", ""), pod("", ""), pod("", "Unschedulable")].map(|json| pods.add(&json).unwrap());
        assert_eq!(
            json!([pods.by_node["n"].0.to_list(), pods.pending_requests.to_list()]),
            json!([{"cpu": "2", "pods": "2"}, {"cpu": "2", "pods": "2"}])
        );
        assert_eq!(pods.by_requests.values().collect::<Vec<_>>(), [&(4, 1)]);
        assert_eq!(
            pods.unschedulable_since.keys().map(ObjectKey::to_string).collect::<Vec<_>>(),
            ["Deployment shop/web-1"]
        );
        for entry in entries {
            pods.remove(entry);
        }
        assert!(pods.by_node.is_empty() && pods.by_requests.is_empty() && pods.unschedulable_since.is_empty());
    }
}
