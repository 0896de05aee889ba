//! Estimates a cluster's available replicas from the free resources of each node and the namespace's ResourceQuotas.

use regatta_crds::{
    Labels,
    binding::{BindingSpec, PodRequirements},
    cluster::Cluster,
    quantity::{Quantity, ResourceList},
    selector::Requirement,
    taint::{Taint, TaintEffect, Toleration},
};
use serde::Deserialize;
use serde_json::Value;
use std::{collections::HashMap, sync::Arc};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Resource {
    Cpu,
    Memory,
    Pods,
    Other(Box<str>),
}

impl Resource {
    fn from_name(name: &str) -> Self {
        [Self::Cpu, Self::Memory, Self::Pods]
            .into_iter()
            .find(|resource| resource.as_str() == name)
            .unwrap_or_else(|| Self::Other(name.into()))
    }

    fn as_str(&self) -> &str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Pods => "pods",
            Self::Other(name) => name,
        }
    }
}

/// Resource amounts, in milli-units.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ResourceVector(Vec<(Resource, i64)>);

impl ResourceVector {
    pub fn new(list: &ResourceList) -> Self {
        Self(list.iter().map(|(name, amount)| (Resource::from_name(name), amount.to_milli_units())).collect())
    }

    /// Returns the positive amounts in `requests`, plus one unit of the `pods` resource.
    pub fn from_pod_requests(requests: &ResourceList) -> Self {
        let mut amounts = Self::new(requests);
        amounts.0.retain(|(resource, amount)| *amount > 0 && *resource != Resource::Pods);
        amounts.0.push((Resource::Pods, 1000));
        amounts
    }

    pub fn to_list(&self) -> ResourceList {
        self.0
            .iter()
            .map(|(resource, amount)| (resource.as_str().into(), Quantity::from_milli_units((*amount).into())))
            .collect()
    }

    fn get_amount(&self, key: &Resource) -> Option<i64> {
        self.0.iter().find(|(resource, _)| resource == key).map(|(_, amount)| *amount)
    }

    /// Adds `other` multiplied by `factor`, which may be negative.
    pub fn add_scaled(&mut self, other: &Self, factor: i64) {
        for (resource, amount) in &other.0 {
            match self.0.iter_mut().find(|(existing, _)| existing == resource) {
                Some((_, existing)) => *existing = existing.saturating_add(amount.saturating_mul(factor)),
                None => self.0.push((resource.clone(), amount.saturating_mul(factor))),
            }
        }
    }

    /// Returns how many times `requests` fits in `self`. A resource that `self` lacks allows `unlisted_limit` times.
    fn count_fitting(&self, requests: &Self, unlisted_limit: i64) -> i64 {
        let counts = requests.0.iter().map(|(resource, amount)| {
            self.get_amount(resource).map_or(unlisted_limit, |available| available.max(0) / amount)
        });
        counts.min().unwrap_or(unlisted_limit)
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelectorTerm {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

/// A pod's scheduling requirements, parsed once for matching against many nodes.
#[derive(Debug, PartialEq)]
pub struct Pod {
    requests: ResourceVector,
    node_selector: Labels,
    /// If non-empty, a node must match at least one term.
    terms: Vec<NodeSelectorTerm>,
    tolerations: Vec<Toleration>,
    priority_class: Option<String>,
}

impl Pod {
    pub fn new(requirements: &PodRequirements) -> Self {
        let claim = requirements.node_claim.clone().unwrap_or_default();
        let terms = claim.hard_node_affinity.and_then(|affinity| Vec::deserialize(&affinity["nodeSelectorTerms"]).ok());
        Self {
            requests: ResourceVector::from_pod_requests(&requirements.resource_request),
            node_selector: claim.node_selector,
            terms: terms.unwrap_or_default(),
            tolerations: claim.tolerations,
            priority_class: requirements.priority_class_name.clone(),
        }
    }

    /// Returns a pod with `requests` that has no node constraints and tolerates every taint.
    pub fn from_requests(requests: ResourceVector) -> Self {
        let tolerate_all = Toleration { operator: Some("Exists".into()), ..Toleration::default() };
        Self {
            requests,
            node_selector: Labels::new(),
            terms: Vec::new(),
            tolerations: vec![tolerate_all],
            priority_class: None,
        }
    }

    fn can_run_on(&self, node: &NodeAttributes) -> bool {
        let matches_term = |term: &NodeSelectorTerm| {
            *term != NodeSelectorTerm::default()
                && term
                    .match_expressions
                    .iter()
                    .all(|requirement| requirement.matches_values(node.labels.get(&requirement.key)))
                && term.match_fields.iter().all(|requirement| requirement.matches_values([&node.name]))
        };
        let is_tolerated = |taint: &Taint| {
            taint.effect == TaintEffect::PreferNoSchedule
                || self.tolerations.iter().any(|toleration| toleration.tolerates(taint))
        };
        node.taints.iter().all(is_tolerated)
            && self.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && (self.terms.is_empty() || self.terms.iter().any(matches_term))
    }
}

/// The pods of one replica, or of one complete set of components, each with its count.
#[derive(Debug, Default, PartialEq)]
pub struct ReplicaRequests(pub Vec<(Pod, i64)>);

impl ReplicaRequests {
    /// Reserves the resources of `count` replicas in `capacity`.
    pub fn reserve_in(&self, capacity: &mut ClusterCapacity, namespace: &str, count: i64) {
        for (pod, pod_count) in &self.0 {
            capacity.reserve_pods(namespace, pod, pod_count * count);
        }
    }

    /// Calls `get_default_requirements` if `spec` has neither components nor `replicaRequirements`.
    pub fn from_binding(
        spec: &BindingSpec,
        get_default_requirements: impl FnOnce() -> Option<PodRequirements>,
    ) -> Self {
        let build_pod =
            |requirements: Option<&PodRequirements>| Pod::new(requirements.unwrap_or(&PodRequirements::default()));
        Self(match (&spec.components[..], spec.replicas) {
            ([], _) => {
                let declared = spec.replica_requirements.as_ref().map(|requirements| requirements.pod.clone());
                let requirements = declared.or_else(get_default_requirements);
                vec![(build_pod(requirements.as_ref()), 1)]
            }
            ([component], Some(_)) => vec![(build_pod(component.replica_requirements.as_ref()), 1)],
            (components, _) => components
                .iter()
                .filter(|component| component.replicas > 0)
                .map(|component| (build_pod(component.replica_requirements.as_ref()), component.replicas.into()))
                .collect(),
        })
    }
}

/// The node fields that a pod's node selector, node affinity and tolerations are matched against.
#[derive(Debug, Default, PartialEq)]
pub struct NodeAttributes {
    pub name: String,
    pub labels: Labels,
    pub taints: Vec<Taint>,
}

/// A schedulable node.
#[derive(Clone)]
pub struct Node {
    /// `None` if unknown; every pod then matches the node.
    pub attributes: Option<Arc<NodeAttributes>>,
    pub free: ResourceVector,
}

impl Node {
    fn count_fitting_pods(&self, pod: &Pod) -> i64 {
        if self.attributes.as_ref().is_none_or(|attributes| pod.can_run_on(attributes)) {
            self.free.count_fitting(&pod.requests, 0)
        } else {
            0
        }
    }
}

/// The limits and remaining amounts of a ResourceQuota.
#[derive(Clone, Debug, PartialEq)]
pub struct Quota {
    pub hard: ResourceList,
    remaining: ResourceVector,
    scopes: Vec<Requirement>,
}

impl Quota {
    pub fn parse(json: &str) -> serde_json::Result<Self> {
        let quota: Value = serde_json::from_str(json)?;
        let parse_list = |value: &Value| Option::<ResourceList>::deserialize(value).map(Option::unwrap_or_default);
        let used = parse_list(&quota["status"]["used"])?;
        let mut remaining_by_resource = ResourceList::new();
        let hard = parse_list(&quota["spec"]["hard"])?;
        for (name, hard) in hard.clone() {
            // A limit is at least the request, so a quota on limits bounds the requests too.
            let resource =
                ["requests.", "limits.", "count/"].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(&name);
            let remaining = hard - used.get(&name).copied().unwrap_or_default();
            let entry = remaining_by_resource.entry(resource.into());
            entry.and_modify(|other| *other = remaining.min(*other)).or_insert(remaining);
        }
        let to_items = |list: &Value| list.as_array().cloned().unwrap_or_default();
        let parse_scope = |name: &Value, operator: &Value, values: &Value| {
            Ok(Requirement {
                key: String::deserialize(name)?,
                operator: String::deserialize(operator)?,
                values: Option::deserialize(values)?.unwrap_or_default(),
            })
        };
        let plain = to_items(&quota["spec"]["scopes"])
            .into_iter()
            .map(|name| parse_scope(&name, &"Exists".into(), &Value::Null));
        let selected = to_items(&quota["spec"]["scopeSelector"]["matchExpressions"]).into_iter().map(|requirement| {
            parse_scope(&requirement["scopeName"], &requirement["operator"], &requirement["values"])
        });
        Ok(Self {
            hard,
            remaining: ResourceVector::new(&remaining_by_resource),
            scopes: plain.chain(selected).collect::<serde_json::Result<_>>()?,
        })
    }

    fn applies_to(&self, pod: &Pod) -> bool {
        let is_best_effort =
            [Resource::Cpu, Resource::Memory].iter().all(|resource| pod.requests.get_amount(resource).is_none());
        self.scopes.iter().all(|scope| match scope.key.as_str() {
            "PriorityClass" => scope.matches_values(&pod.priority_class),
            "BestEffort" => is_best_effort,
            "NotBestEffort" => !is_best_effort,
            other => other == "NotTerminating",
        })
    }
}

/// The free resources and quotas of one cluster.
#[derive(Clone, Default)]
pub struct ClusterCapacity {
    pub nodes: Vec<Node>,
    /// Keyed by namespace.
    pub quotas: HashMap<String, Vec<Quota>>,
}

impl ClusterCapacity {
    /// Approximates `cluster` as a single node with the free resources of its `status.resourceSummary`.
    pub fn from_summary(cluster: &Cluster) -> Self {
        let node = cluster.status.as_ref().and_then(|status| status.resource_summary.as_ref()).map(|summary| {
            let mut free = ResourceVector::new(&summary.allocatable);
            for used in [&summary.allocated, &summary.allocating] {
                free.add_scaled(&ResourceVector::new(used), -1);
            }
            Node { attributes: None, free }
        });
        Self { nodes: node.into_iter().collect(), quotas: HashMap::new() }
    }

    fn count_allowed_by_quota(&self, namespace: &str, pod: &Pod) -> i64 {
        let quotas = self.quotas.get(namespace).into_iter().flatten().filter(|quota| quota.applies_to(pod));
        quotas.map(|quota| quota.remaining.count_fitting(&pod.requests, i64::MAX)).min().unwrap_or(i64::MAX)
    }

    /// Reserves resources for `count` pods that are not yet bound to a node. Returns true if all of them fit.
    pub fn reserve_pods(&mut self, namespace: &str, pod: &Pod, count: i64) -> bool {
        let is_allowed = self.count_allowed_by_quota(namespace, pod) >= count;
        for quota in self.quotas.get_mut(namespace).into_iter().flatten().filter(|quota| quota.applies_to(pod)) {
            for (resource, amount) in &mut quota.remaining.0 {
                let requested = pod.requests.get_amount(resource).unwrap_or(0).saturating_mul(count);
                *amount = amount.saturating_sub(requested);
            }
        }
        let mut remaining = count;
        for node in &mut self.nodes {
            if remaining == 0 {
                break;
            }
            let reserved = node.count_fitting_pods(pod).min(remaining);
            node.free.add_scaled(&pod.requests, -reserved);
            remaining -= reserved;
        }
        is_allowed && remaining == 0
    }

    /// Returns the number of additional replicas with `requests` that fit. For several components this is an upper
    /// bound: only the first set is packed onto the nodes.
    pub fn count_available_replicas(&self, namespace: &str, requests: &ReplicaRequests) -> i64 {
        let count_on_nodes =
            |pod: &Pod| self.nodes.iter().fold(0_i64, |sum, node| sum.saturating_add(node.count_fitting_pods(pod)));
        let upper_bound = requests
            .0
            .iter()
            .map(|(pod, count)| count_on_nodes(pod).min(self.count_allowed_by_quota(namespace, pod)) / count)
            .min()
            .unwrap_or(i64::MAX);
        if requests.0.len() > 1 && upper_bound > 0 {
            let mut simulation = self.clone();
            let mut components: Vec<_> = requests.0.iter().collect();
            // Pack the most constrained components first.
            components.sort_by_cached_key(|(pod, _)| count_on_nodes(pod));
            for (pod, count) in components {
                if !simulation.reserve_pods(namespace, pod, *count) {
                    return 0;
                }
            }
        }
        upper_bound
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{from_value, json};

    /// Nodes a and b with 3 CPUs each; b is tainted and has a GPU.
    fn build_capacity(quota: Value) -> ClusterCapacity {
        let build_node = |name: &str, labels: Value, taints: Value, gpus: i32| Node {
            attributes: Some(Arc::new(NodeAttributes {
                name: name.into(),
                labels: from_value(labels).unwrap(),
                taints: from_value(taints).unwrap(),
            })),
            free: ResourceVector::new(&from_value(json!({"cpu": "3", "pods": "10", "x.io/gpu": gpus})).unwrap()),
        };
        let nodes = vec![
            build_node("a", json!({"size": "2"}), json!([]), 0),
            build_node("b", json!({"size": "8"}), json!([{"key": "gpu", "effect": "NoSchedule"}]), 1),
        ];
        ClusterCapacity { nodes, quotas: [("shop".into(), vec![Quota::parse(&quota.to_string()).unwrap()])].into() }
    }

    fn build_pod(requests: Value, mut claim: Value) -> Pod {
        claim["tolerations"] = claim.get("tolerations").cloned().unwrap_or(json!([{"operator": "Exists"}]));
        Pod::new(
            &from_value(json!({"resourceRequest": requests, "nodeClaim": claim, "priorityClassName": "low"})).unwrap(),
        )
    }

    #[test]
    fn available_replicas_are_counted_per_node() {
        let build_term = |field: &str, key, operator, value| {
            let requirement = json!({"key": key, "operator": operator, "values": [value]});
            json!({"hardNodeAffinity": {"nodeSelectorTerms": [{field: [requirement]}]}})
        };
        for (requests, claim, expected) in [
            (json!({}), json!({}), 20),
            (json!({"cpu": "2"}), json!({}), 2),
            (json!({"cpu": "4"}), json!({}), 0),
            (json!({"x.io/gpu": 1}), json!({}), 1),
            (json!({"memory": "1"}), json!({}), 0),
            (json!({"cpu": "1", "memory": "0"}), json!({"tolerations": []}), 3),
            (json!({"cpu": "1"}), json!({"nodeSelector": {"size": "4"}}), 0),
            (json!({"cpu": "1"}), build_term("matchExpressions", "size", "Gt", "4"), 3),
            (json!({"cpu": "1"}), build_term("matchFields", "metadata.name", "In", "a"), 3),
        ] {
            assert_eq!(
                build_capacity(json!({})).count_available_replicas(
                    "shop",
                    &ReplicaRequests(vec![(build_pod(requests.clone(), claim.clone()), 1)])
                ),
                expected,
                "{requests} {claim}"
            );
        }
    }

    #[test]
    fn quotas_and_reservations_count_as_used() {
        let build_scope_selector =
            |name| json!({"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": [name]}]});
        for (quota, expected) in [
            (
                json!({
                    "spec": {"hard": {"requests.cpu": "5", "limits.cpu": "9"}},
                    "status": {"used": {"requests.cpu": "1"}},
                }),
                4,
            ),
            (json!({"spec": {"hard": {"count/pods": "3", "secrets": "0"}}}), 3),
            (json!({"spec": {"hard": {"pods": "2"}, "scopeSelector": build_scope_selector("low")}}), 2),
            (json!({"spec": {"hard": {"pods": "2"}, "scopeSelector": build_scope_selector("high")}}), 6),
            (json!({"spec": {"hard": {"pods": "2"}, "scopes": ["BestEffort"]}}), 6),
        ] {
            let (mut capacity, requests) =
                (build_capacity(quota.clone()), ReplicaRequests(vec![(build_pod(json!({"cpu": "1"}), json!({})), 1)]));
            assert_eq!(
                [
                    capacity.count_available_replicas("shop", &requests),
                    capacity.count_available_replicas("other", &requests)
                ],
                [expected, 6],
                "{quota}"
            );
            assert!(capacity.reserve_pods("shop", &requests.0[0].0, 2));
            assert_eq!(
                [
                    capacity.count_available_replicas("shop", &requests),
                    capacity.count_available_replicas("other", &requests)
                ],
                [expected - 2, 4],
                "{quota}"
            );
        }
    }

    #[test]
    fn components_must_fit_together() {
        let build_requests = |small_pod_count| {
            ReplicaRequests(vec![
                (build_pod(json!({"cpu": "1"}), json!({})), small_pod_count),
                (build_pod(json!({"cpu": "2"}), json!({})), 2),
            ])
        };
        assert_eq!(
            [2, 3].map(|small_pod_count| build_capacity(json!({}))
                .count_available_replicas("shop", &build_requests(small_pod_count))),
            [1, 0]
        );
    }
}
