//! A member's capacity. Its nodes are always watched; its pods and quotas only while some policy needs them.

use super::pod_usage::PodUsage;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use multicluster::{
    cache::{AggregateCache, Cache, Change, Source, State},
    connection::Connection,
    rest::ApiType,
};
use parking_lot::Mutex;
use regatta_crds::{
    cluster::{GradeCount, NodeSummary, ResourceModel, ResourceSummary},
    quantity::Quantity,
};
use regatta_informers::tasks::spawn_until;
use regatta_propagation::object_key::ObjectKey;
use regatta_scheduler::capacity::{self, ClusterCapacity, NodeAttributes, Pod, Quota, ResourceVector};
use serde::Deserialize;
use serde_json::Value;
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

/// How long scheduling waits for a member's nodes, pods and quotas to be listed, before its capacity counts as unknown.
const LIST_TIMEOUT: Duration = Duration::from_secs(20);

/// The combined state of a member's node, pod and quota caches.
pub enum CapacityState {
    Synced,
    /// A list is in progress, and has not timed out.
    Loading,
    /// A list failed or timed out, with this message.
    Unknown(String),
}

#[derive(PartialEq)]
struct Node {
    attributes: Arc<NodeAttributes>,
    ready: bool,
    cordoned: bool,
    allocatable: ResourceVector,
}

/// The caches of the pods and quotas that reduce a member's free capacity.
struct Usage {
    pods: AggregateCache<PodUsage>,
    quotas: Cache<Quota>,
    started_at: Instant,
}

pub struct Capacity {
    nodes: Cache<Node>,
    usage: Mutex<Option<(Arc<Usage>, DropGuard)>>,
    /// Incremented when a node or the hard limit of a quota changes.
    version: Arc<AtomicU64>,
}

impl Default for Capacity {
    fn default() -> Self {
        let version = Arc::<AtomicU64>::default();
        let version_clone = version.clone();
        let on_node_change = move |change: Change<'_, Node>| {
            version_clone
                .fetch_add(u64::from(!matches!(change, Change::Object { old, new, .. } if old == new)), Relaxed);
        };
        Self { nodes: Cache::new(|json, _| parse_node(json), on_node_change), usage: Mutex::default(), version }
    }
}

fn parse_node(json: &str) -> serde_json::Result<Node> {
    fn deserialize_or_default<T: Default + serde::de::DeserializeOwned>(value: &Value) -> serde_json::Result<T> {
        Option::deserialize(value).map(Option::unwrap_or_default)
    }
    let node: Value = serde_json::from_str(json)?;
    let metadata = &node["metadata"];
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    Ok(Node {
        attributes: Arc::new(NodeAttributes {
            name: deserialize_or_default(&metadata["name"])?,
            labels: deserialize_or_default(&metadata["labels"])?,
            taints: deserialize_or_default(&node["spec"]["taints"])?,
        }),
        ready: conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True"),
        cordoned: node["spec"]["unschedulable"] == true,
        allocatable: ResourceVector::new(&deserialize_or_default(&node["status"]["allocatable"])?),
    })
}

impl Node {
    fn get_free_resources(&self, pods: &PodUsage) -> ResourceVector {
        let mut free = self.allocatable.clone();
        if let Some((requested, _)) = pods.by_node.get(self.attributes.name.as_str()) {
            free.add_scaled(requested, -1);
        }
        free
    }
}

fn combine_states(states: Vec<(&str, State)>, list_duration: Duration) -> CapacityState {
    let mut failures = Vec::new();
    let mut is_loading = false;
    for (resource, state) in states {
        match state {
            State::Synced => {}
            State::Loading if list_duration < LIST_TIMEOUT => is_loading = true,
            State::Loading => failures.push(format!("{resource} were not listed within {} s", LIST_TIMEOUT.as_secs())),
            State::Failing(failure) => failures.push(format!("cannot list {resource}: {failure}")),
        }
    }
    match (failures.is_empty(), is_loading) {
        (false, _) => CapacityState::Unknown(failures.join("; ")),
        (true, true) => CapacityState::Loading,
        (true, false) => CapacityState::Synced,
    }
}

impl Capacity {
    /// Returns the combined state of the caches. Pods and quotas are included only while they are watched.
    pub fn get_state(&self, connection_age: Duration) -> CapacityState {
        let mut states = vec![("nodes", self.nodes.state())];
        // Each new connection starts new lists.
        let mut list_duration = connection_age;
        if let Some(usage) = self.get_usage() {
            states.extend([("pods", usage.pods.state()), ("resourcequotas", usage.quotas.state())]);
            list_duration = list_duration.min(usage.started_at.elapsed());
        }
        combine_states(states, list_duration)
    }

    /// Starts or stops the watches of the member's pods and quotas.
    pub fn watch_usage(&self, is_needed: bool, connection: &Connection, parent_cancellation: &CancellationToken) {
        let start_watch = || {
            let version = self.version.clone();
            let on_quota_change = move |change: Change<'_, Quota>| {
                let is_same =
                    matches!(change, Change::Object { old: Some(old), new: Some(new), .. } if old.hard == new.hard);
                version.fetch_add(u64::from(!is_same), Relaxed);
            };
            let usage = Arc::new(Usage {
                pods: AggregateCache::default(),
                quotas: Cache::new(|json, _| Quota::parse(json), on_quota_change),
                started_at: Instant::now(),
            });
            let cancellation = parent_cancellation.child_token();
            let usage_clone = usage.clone();
            let connection = connection.clone();
            let unfinished_pods = Source {
                fields: Some("status.phase!=Succeeded,status.phase!=Failed".into()),
                ..ApiType::of::<core::Pod>().into()
            };
            let quotas = ApiType::of::<core::ResourceQuota>().into();
            spawn_until(&cancellation, async move {
                tokio::join!(
                    usage_clone.pods.run_watch(&connection, &unfinished_pods),
                    usage_clone.quotas.run_watch(&connection, &quotas)
                );
            });
            (usage, cancellation.drop_guard())
        };
        let mut usage = self.usage.lock();
        if !is_needed {
            *usage = None;
        } else if usage.is_none() {
            *usage = Some(start_watch());
        }
    }

    pub async fn run_watch(&self, connection: &Connection) {
        self.nodes.run_watch(connection, &ApiType::of::<core::Node>().into()).await;
    }

    pub async fn wait_until_synced(&self) {
        self.nodes.wait_until_synced().await;
    }

    pub fn get_version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    fn get_usage(&self) -> Option<Arc<Usage>> {
        self.usage.lock().as_ref().map(|(usage, _)| usage.clone())
    }

    /// Returns the capacity that existing pods leave free, or `None` unless nodes, pods and quotas are all synced.
    pub fn get_cluster_capacity(&self) -> Option<ClusterCapacity> {
        let usage = self.get_usage()?;
        if [self.nodes.state(), usage.pods.state(), usage.quotas.state()].iter().any(|state| *state != State::Synced) {
            return None;
        }
        let pods = usage.pods.lock_aggregate();
        let mut cluster_capacity = ClusterCapacity::default();
        let to_schedulable_node = |node: &Arc<Node>| {
            (node.ready && !node.cordoned).then(|| capacity::Node {
                attributes: Some(node.attributes.clone()),
                free: node.get_free_resources(&pods),
            })
        };
        cluster_capacity.nodes = self.nodes.filter_map("", |_, node| to_schedulable_node(node));
        for (requests, (_, pending_count)) in
            pods.by_requests.iter().filter(|(_, (_, pending_count))| *pending_count > 0)
        {
            cluster_capacity.reserve_pods("", &Pod::from_requests(ResourceVector::clone(requests)), *pending_count);
        }
        for (namespace, quota) in
            usage.quotas.filter_map("", |name, quota| Some((name.namespace.clone(), Quota::clone(quota))))
        {
            cluster_capacity.quotas.entry(namespace).or_default().push(quota);
        }
        Some(cluster_capacity)
    }

    /// Returns each workload with pods that have been unschedulable for `threshold`, with the number of those pods.
    pub fn list_unschedulable_workloads(
        &self,
        threshold: Duration,
        key_filter: Option<&ObjectKey>,
    ) -> Vec<(ObjectKey, i64)> {
        let (Some(usage), Ok(cutoff)) = (self.get_usage(), Timestamp::now().checked_sub(threshold)) else {
            return Vec::new();
        };
        // Pods that were unschedulable before a failed list may be running by now.
        if usage.pods.state() != State::Synced {
            return Vec::new();
        }
        let count_overdue = |(key, times): (&ObjectKey, &Vec<Timestamp>)| {
            let count: i64 = times.iter().map(|since| i64::from(*since <= cutoff)).sum();
            (count > 0).then(|| (key.clone(), count))
        };
        let pods = usage.pods.lock_aggregate();
        pods.unschedulable_since
            .iter()
            .filter(|(key, _)| key_filter.is_none_or(|key_filter| key_filter == *key))
            .filter_map(count_overdue)
            .collect()
    }

    /// Returns the summaries for the Cluster's status, or `None` unless their caches are synced. Pod requests are
    /// included only while pods are watched.
    pub fn get_summaries(&self, models: &[ResourceModel]) -> Option<(NodeSummary, ResourceSummary)> {
        if self.nodes.state() != State::Synced {
            return None;
        }
        match self.get_usage() {
            None => Some(summarize_nodes(&self.nodes.list(), None, models)),
            Some(usage) => (usage.pods.state() == State::Synced)
                .then(|| summarize_nodes(&self.nodes.list(), Some(&usage.pods.lock_aggregate()), models)),
        }
    }
}

fn summarize_nodes(
    nodes: &[Arc<Node>],
    pods: Option<&PodUsage>,
    models: &[ResourceModel],
) -> (NodeSummary, ResourceSummary) {
    let sum = |items: &mut dyn Iterator<Item = &ResourceVector>| {
        let mut total = ResourceVector::default();
        for resources in items {
            total.add_scaled(resources, 1);
        }
        total.to_list()
    };
    let mut summary = ResourceSummary {
        allocatable: sum(&mut nodes.iter().map(|node| &node.allocatable)),
        ..ResourceSummary::default()
    };
    if let Some(pods) = pods {
        summary.allocated = sum(&mut pods.by_node.values().map(|(requested, _)| requested));
        summary.allocating = pods.pending_requests.to_list();
        // An empty `allocated` means that pods are not watched.
        summary.allocated.entry("pods".into()).or_insert(Quantity::ZERO);
        summary.allocating.retain(|_, amount| *amount > Quantity::ZERO);
        summary.allocatable_modelings =
            models.iter().map(|model| GradeCount { grade: model.grade, count: 0 }).collect();
        for free in nodes.iter().map(|node| node.get_free_resources(pods).to_list()) {
            let get_free = |resource: &str| free.get(resource).copied().unwrap_or_default().max(Quantity::ZERO);
            let matching_grades = models.iter().zip(&mut summary.allocatable_modelings);
            let matching_grades = matching_grades
                .filter(|(model, _)| model.ranges.iter().all(|range| get_free(&range.name) >= range.min));
            if let Some((_, grade)) = matching_grades.max_by_key(|(model, _)| model.grade)
                && get_free("pods") > Quantity::ZERO
            {
                grade.count += 1;
            }
        }
    }
    let ready_count = nodes.iter().filter(|node| node.ready).count();
    (NodeSummary { total_num: nodes.len().try_into().ok(), ready_num: ready_count.try_into().ok() }, summary)
}

#[cfg(test)]
mod tests {
    use super::*;
    use multicluster::cache::Aggregator;
    use serde_json::json;

    #[test]
    fn failed_or_timed_out_list_makes_capacity_unknown() {
        let forbidden =
            || State::Failing(multicluster::error::RequestFailure { code: Some(403), message: "forbidden".into() });
        for (nodes, pods, listing_seconds, expected) in [
            (State::Synced, State::Synced, 60, "synced"),
            (State::Synced, State::Loading, 19, "loading"),
            (State::Synced, State::Loading, 20, "pods were not listed within 20 s"),
            (State::Loading, forbidden(), 0, "cannot list pods: forbidden"),
            (forbidden(), State::Synced, 0, "cannot list nodes: forbidden"),
        ] {
            let actual =
                match combine_states(vec![("nodes", nodes), ("pods", pods)], Duration::from_secs(listing_seconds)) {
                    CapacityState::Synced => "synced".into(),
                    CapacityState::Loading => "loading".into(),
                    CapacityState::Unknown(message) => message,
                };
            assert_eq!(actual, expected);
        }
    }

    #[test]
    fn nodes_are_graded_by_free_resources() {
        let node = |name: &str, ready: &str| {
            let status =
                json!({"allocatable": {"cpu": "4", "pods": "10"}, "conditions": [{"type": "Ready", "status": ready}]});
            Arc::new(parse_node(&json!({"metadata": {"name": name}, "status": status}).to_string()).unwrap())
        };
        let grade = |grade, min, max| json!({"grade": grade, "ranges": [{"name": "cpu", "min": min, "max": max}]});
        let models: Vec<_> = serde_json::from_value(json!([grade(0, "0", "2"), grade(1, "2", "99")])).unwrap();
        let mut pods = PodUsage::default();
        for (node, cpu) in [("a", "3"), ("", "1")] {
            let containers = json!([{"resources": {"requests": {"cpu": cpu}}}]);
            pods.add(&json!({"metadata": {}, "spec": {"nodeName": node, "containers": containers}}).to_string());
        }
        let expected = json!([
            {"totalNum": 2, "readyNum": 1},
            {
                "allocatable": {"cpu": "8", "pods": "20"},
                "allocated": {"cpu": "3", "pods": "1"},
                "allocating": {"cpu": "1", "pods": "1"},
                "allocatableModelings": [{"grade": 0, "count": 1}, {"grade": 1, "count": 1}],
            },
        ]);
        assert_eq!(json!(summarize_nodes(&[node("a", "True"), node("b", "False")], Some(&pods), &models)), expected);
    }
}
