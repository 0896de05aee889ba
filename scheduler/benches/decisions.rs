//! Measures single-core scheduling decisions per second, by strategy, cluster count and replica count.

use jiff::Timestamp;
use regatta_crds::{binding::Binding, cluster::Cluster};
use regatta_scheduler::{
    ClusterState, Outcome, Request,
    capacity::{ClusterCapacity, Node, NodeAttributes, ReplicaRequests, ResourceVector},
    schedule_binding,
};
use serde_json::{Value, from_value, json};
use std::{collections::HashMap, error::Error, hint::black_box, sync::Arc, time::Instant};

const NODE_COUNT: usize = 10;

struct StaticCapacities {
    by_cluster: HashMap<String, ClusterCapacity>,
    requests: ReplicaRequests,
}

impl ClusterState for StaticCapacities {
    fn available_replicas(&self, cluster: &Cluster) -> i64 {
        let capacity = self.by_cluster.get(cluster.get_name());
        capacity.map_or(0, |capacity| capacity.count_available_replicas("shop", &self.requests))
    }
}

fn build_cluster(cluster_index: usize) -> serde_json::Result<(Cluster, ClusterCapacity)> {
    let build_api_group = |name: &str, kind: &str| {
        json!({
            "groupVersion": name,
            "resources": [{"name": "others", "kind": "Other"}, {"name": "things", "kind": kind}],
        })
    };
    let mut apis: Vec<_> = (0..20).map(|index| build_api_group(&format!("group{index}.k8s.io/v1"), "Thing")).collect();
    apis.insert(3, build_api_group("apps/v1", "Deployment"));
    let ready = json!({
        "type": "Ready", "status": "True", "reason": "R", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z",
    });
    let cluster = json!({
        "metadata": {"name": format!("cluster-{cluster_index:04}"), "labels": {"env": "prod"}},
        "spec": {
            "syncMode": "Push",
            "region": format!("region-{}", cluster_index % 7),
            "zones": [format!("zone-{}", cluster_index % 21)],
        },
        "status": {"conditions": [ready], "apiEnablements": apis},
    });
    let free = ResourceVector::new(&from_value(
        json!({"cpu": 1000 + cluster_index * 37 % 900, "memory": "4Ti", "pods": 100_000}),
    )?);
    let nodes = vec![Node { attributes: Some(Arc::new(NodeAttributes::default())), free }; NODE_COUNT];
    Ok((from_value(cluster)?, ClusterCapacity { nodes, ..ClusterCapacity::default() }))
}

fn build_placements(clusters: &[Cluster]) -> Vec<(&'static str, Value)> {
    let build_division = |preference, weights| {
        json!({
            "replicaSchedulingType": "Divided",
            "replicaDivisionPreference": preference,
            "weightPreference": weights,
        })
    };
    let rules: Value = clusters
        .iter()
        .zip((1..9).cycle())
        .map(|(cluster, weight)| json!({"targetCluster": {"clusterNames": [cluster.get_name()]}, "weight": weight}))
        .collect();
    let dynamic = build_division("Weighted", json!({"dynamicWeight": "AvailableReplicas"}));
    let spread = json!([
        {"spreadByField": "region", "minGroups": 3, "maxGroups": 5},
        {"spreadByField": "cluster", "minGroups": 3, "maxGroups": 20},
    ]);
    vec![
        ("Duplicated", json!({})),
        (
            "static weights",
            json!({"replicaScheduling": build_division("Weighted", json!({"staticWeightList": rules}))}),
        ),
        ("dynamic weights", json!({"replicaScheduling": dynamic})),
        ("Aggregated", json!({"replicaScheduling": build_division("Aggregated", Value::Null)})),
        ("spread, dynamic", json!({"replicaScheduling": dynamic, "spreadConstraints": spread})),
    ]
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("{:16} {:>8} {:>9} {:>12}", "strategy", "clusters", "replicas", "per second");
    for cluster_count in [100, 1000] {
        let (clusters, cluster_capacities): (Vec<_>, Vec<_>) =
            (0..cluster_count).map(build_cluster).collect::<Result<Vec<_>, _>>()?.into_iter().unzip();
        let by_cluster = clusters.iter().map(|cluster| cluster.get_name().to_owned()).zip(cluster_capacities).collect();
        let mut capacities = StaticCapacities { by_cluster, requests: ReplicaRequests::default() };
        for (name, mut placement) in build_placements(&clusters) {
            placement["clusterAffinity"] = json!({"labelSelector": {"matchLabels": {"env": "prod"}}});
            for replicas in [10, 1_000_000] {
                let resource = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
                let requirements = json!({"resourceRequest": {"cpu": "100m", "memory": "64Mi"}});
                let spec = json!({
                    "resource": resource,
                    "replicas": replicas,
                    "replicaRequirements": requirements,
                    "placement": placement,
                });
                let binding: Binding = from_value(json!({"metadata": {}, "spec": spec}))?;
                capacities.requests = ReplicaRequests::from_binding(&binding.spec, || None);
                let started = Instant::now();
                let mut iterations = 0_u32;
                while started.elapsed().as_millis() < 500 {
                    let decision =
                        schedule_binding(&Request::new(&binding, Timestamp::UNIX_EPOCH), &clusters, &capacities);
                    if decision.outcome != Outcome::Scheduled {
                        return Err(format!("{name}: {:?}", decision.outcome).into());
                    }
                    black_box(decision.to_condition(None));
                    iterations += 1;
                }
                println!(
                    "{name:16} {cluster_count:8} {replicas:9} {:12.0}",
                    f64::from(iterations) / started.elapsed().as_secs_f64()
                );
            }
        }
    }
    Ok(())
}
