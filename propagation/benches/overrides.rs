//! Measures the time to render one Deployment for three clusters as the number of non-matching override policies grows.

use regatta_crds::cluster::Cluster;
use regatta_propagation::{
    hub_identity::HubIdentity, overrides::OverrideIndex, template::Template, work::cluster_patch::ClusterPatch,
};
use serde_json::{Value, from_value, json};
use std::{error::Error, hint::black_box, sync::Arc, time::Instant};

const ITERATIONS: u32 = 5000;

/// Only the policy with `policy_index` 0 matches the template. All have the template's namespace and select its kind.
fn build_policy(policy_index: usize) -> Value {
    let mut selector = json!({"apiVersion": "apps/v1", "kind": "Deployment"});
    match policy_index % 2 {
        0 => {
            selector["labelSelector"] = json!({"matchLabels": {"app": format!("web-{policy_index}"), "tier": "front"}})
        }
        _ => selector["name"] = format!("web-{policy_index}").into(),
    }
    let overriders =
        json!({"imageOverrider": [{"component": "Registry", "operator": "replace", "value": "mirror.example"}]});
    json!({"metadata": {"namespace": "shop", "name": policy_index.to_string()}, "spec": {"resourceSelectors": [selector], "overriders": overriders}})
}

fn main() -> Result<(), Box<dyn Error>> {
    let hub = HubIdentity::new("hub".into(), b"key");
    let labels = json!({"app": "web-0", "tier": "front"});
    let pod_template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "app", "image": "registry.example/web:1"}]}});
    let manifest = json!({"metadata": {"namespace": "shop", "name": "web-0", "labels": labels}, "spec": {"replicas": 2, "template": pod_template}});
    let template = Template::parse(&manifest.to_string(), "apps/v1", "Deployment", &hub, None)?;
    let clusters: Vec<Cluster> = from_value(
        ["a", "b", "c"].iter().map(|name| json!({"metadata": {"name": name}, "spec": {"syncMode": "Push"}})).collect(),
    )?;
    println!("policies  microseconds");
    for policy_count in [1, 10, 1000, 100_000] {
        let mut index = OverrideIndex::default();
        for policy_index in 0..policy_count {
            index.insert(&Arc::new(from_value(build_policy(policy_index))?));
        }
        let start_time = Instant::now();
        for _ in 0..ITERATIONS {
            let selection = index.select_policies(&template);
            for cluster in &clusters {
                let mut object = template.to_object();
                index.apply_policies(&selection, &template, cluster, &mut object)?;
                black_box(ClusterPatch::from_diff(&template, &object, &hub).ok_or("the override did nothing")?);
            }
        }
        println!("{policy_count:8}  {:12.1}", (start_time.elapsed() / ITERATIONS).as_secs_f64() * 1e6);
    }
    Ok(())
}
