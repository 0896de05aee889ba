//! Tests of `schedule_binding` with a few clusters.
#![cfg(test)]

mod division;
mod failover;
mod properties;
mod selection;

use jiff::Timestamp;
use regatta_crds::{binding::Binding, cluster::Cluster, condition::ConditionUpdate};
use regatta_scheduler::{AffinityPeers, ClusterState, JobInfo, Request, RunState, schedule_binding};
use serde_json::{Value, from_value, json};
use std::collections::BTreeMap;

fn merge_json(mut base: Value, extra: Value) -> Value {
    json_patch::merge(&mut base, &extra);
    base
}

fn format_time(second: i64) -> Value {
    Timestamp::from_second(second).unwrap().to_string().into()
}

fn build_ready_status(status: &str) -> Value {
    let condition =
        json!({"type": "Ready", "status": status, "reason": "R", "message": "", "lastTransitionTime": format_time(0)});
    json!({"status": {"conditions": [condition]}})
}

fn build_divided(preference: &str, weights: Value) -> Value {
    json!({"replicaScheduling": {
        "replicaSchedulingType": "Divided",
        "replicaDivisionPreference": preference,
        "weightPreference": weights,
    }})
}

/// Returns a placement with the static `weights` for clusters a, b and so on.
fn build_weighted(weights: &[i64]) -> Value {
    let build_rule =
        |(name, weight): (char, &i64)| json!({"targetCluster": {"clusterNames": [name]}, "weight": weight});
    build_divided("Weighted", json!({"staticWeightList": ('a'..).zip(weights).map(build_rule).collect::<Value>()}))
}

fn build_dynamic() -> Value {
    build_divided("Weighted", json!({"dynamicWeight": "AvailableReplicas"}))
}

fn build_aggregated() -> Value {
    build_divided("Aggregated", Value::Null)
}

fn build_name_affinity(names: &[&str]) -> Value {
    json!({"clusterAffinity": {"clusterNames": names}})
}

/// A binding and its clusters. Each scheduling decision is written back to the binding.
#[derive(Clone, Debug)]
struct Fixture {
    clusters: BTreeMap<String, Value>,
    binding: Value,
    /// Keyed by cluster name.
    available_replicas: BTreeMap<String, i64>,
    schedulable_replicas: BTreeMap<&'static str, i32>,
    job: Option<JobInfo>,
    run_states: BTreeMap<&'static str, RunState>,
    other_specs: Vec<Value>,
    is_paused: bool,
    now: i64,
    condition: Option<ConditionUpdate>,
    requeue_at: Option<i64>,
}

impl ClusterState for Fixture {
    fn available_replicas(&self, cluster: &Cluster) -> i64 {
        self.available_replicas[cluster.get_name()]
    }

    fn get_schedulable_replicas(&self, cluster: &str) -> Option<i32> {
        self.schedulable_replicas.get(cluster).copied()
    }

    fn get_run_state(&self, cluster: &str) -> RunState {
        self.run_states.get(cluster).copied().unwrap_or(RunState::Running)
    }

    fn get_eviction_pause_reason(&self, _: &str) -> Option<&'static str> {
        self.is_paused.then_some("in doubt")
    }
}

impl Fixture {
    /// Creates clusters a, b and so on, one for each entry of `available_replicas`.
    fn new(available_replicas: &[i64], placement: Value, replicas: i32) -> Self {
        let available_replicas: BTreeMap<_, _> =
            ('a'..).zip(available_replicas).map(|(name, count)| (name.to_string(), *count)).collect();
        let apis = json!([{"groupVersion": "apps/v1", "resources": [{"name": "deployments", "kind": "Deployment"}]}]);
        let build_cluster = |name: &String| {
            merge_json(
                json!({"metadata": {"name": name}, "spec": {"syncMode": "Push"}, "status": {"apiEnablements": apis}}),
                build_ready_status("True"),
            )
        };
        let resource = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
        Self {
            clusters: available_replicas.keys().map(|name| (name.clone(), build_cluster(name))).collect(),
            binding: merge_json(
                json!({}),
                json!({"metadata": {}, "spec": {"resource": resource, "replicas": replicas, "placement": placement}}),
            ),
            available_replicas,
            schedulable_replicas: BTreeMap::new(),
            job: None,
            run_states: BTreeMap::new(),
            other_specs: Vec::new(),
            is_paused: false,
            now: 1000,
            condition: None,
            requeue_at: None,
        }
    }

    fn patch_spec(&mut self, patch: Value) -> &mut Self {
        json_patch::merge(&mut self.binding["spec"], &patch);
        self
    }

    fn patch_placement(&mut self, patch: Value) -> &mut Self {
        self.patch_spec(json!({"placement": patch}))
    }

    fn set_replicas(&mut self, replicas: i32) -> &mut Self {
        self.patch_spec(json!({"replicas": replicas}))
    }

    fn trigger_rebalance(&mut self) -> &mut Self {
        self.now += 1;
        self.patch_spec(json!({"rescheduleTriggeredAt": format_time(self.now)}))
    }

    /// Sets `spec.clusters` from `targets`, such as `a4 b2`, and marks the current placement as applied.
    fn set_targets(&mut self, targets: &str) -> &mut Self {
        let parse_target = |entry: &str| json!({"name": entry[..1], "replicas": entry[1..].parse::<i32>().unwrap()});
        self.binding["metadata"]["annotations"] =
            json!({regatta_crds::well_known::APPLIED_PLACEMENT: self.binding["spec"]["placement"].to_string()});
        self.patch_spec(json!({"clusters": targets.split_whitespace().map(parse_target).collect::<Value>()}))
    }

    fn patch_cluster(&mut self, name: &str, patch: Value) -> &mut Self {
        json_patch::merge(self.clusters.get_mut(name).unwrap(), &patch);
        self
    }

    fn set_taint(&mut self, name: &str, effect: Option<&str>) -> &mut Self {
        let taints = effect.map(|effect| json!([{"key": "k", "effect": effect, "timeAdded": format_time(self.now)}]));
        self.patch_cluster(name, json!({"spec": {"taints": taints}}))
    }

    fn build_clusters(&self) -> Vec<Cluster> {
        self.clusters.values().map(|cluster| from_value(cluster.clone()).unwrap()).collect()
    }

    /// Schedules the binding, and returns its targets in the format `a4 b2`.
    fn run_scheduler(&mut self) -> String {
        let mut binding: Binding = from_value(self.binding.clone()).unwrap();
        let clusters = self.build_clusters();
        let other_specs: Vec<_> = self
            .other_specs
            .iter()
            .map(|spec| from_value(merge_json(self.binding["spec"].clone(), spec.clone())).unwrap())
            .collect();
        let mut request = Request::new(&binding, Timestamp::from_second(self.now).unwrap());
        request.job = self.job;
        request.peers = AffinityPeers::from_bindings(&binding.spec, &other_specs);
        let decision = schedule_binding(&request, &clusters, self);
        assert_eq!(schedule_binding(&request, clusters.iter().rev(), self), decision);
        self.condition = decision.to_condition(None);
        self.requeue_at = decision.requeue_at.map(|time| time.as_second());
        let targets = decision.targets.clone();
        let update_binding = decision.to_binding_update();
        update_binding(&mut binding);
        binding.spec.clusters = targets;
        self.binding["metadata"] = json!(binding.metadata);
        self.binding["spec"] = json!(binding.spec);
        let entries = binding.spec.clusters.iter().map(|target| {
            format!("{}{}", target.name, target.replicas.map(|count| count.to_string()).unwrap_or_default())
        });
        entries.collect::<Vec<_>>().join(" ")
    }

    /// Formats the `Scheduled` condition as `Reason: message`.
    fn format_condition(&self) -> String {
        self.condition
            .as_ref()
            .map(|condition| format!("{}: {}", condition.reason, condition.message))
            .unwrap_or_default()
    }

    fn get_assignment(&self) -> BTreeMap<String, i64> {
        let targets = self.binding["spec"]["clusters"].as_array().into_iter().flatten();
        targets
            .map(|target| (target["name"].as_str().unwrap().to_owned(), target["replicas"].as_i64().unwrap()))
            .collect()
    }
}
