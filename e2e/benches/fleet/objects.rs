//! The manifests that the scenarios write. They omit the namespace, which comes from the request path.

use multicluster::rest::{ApiType, ObjectName};
use serde_json::{Value, json};

pub const CLUSTERS_PATH: &str = "/apis/cluster.karmada.io/v1alpha1/clusters";

pub fn get_api_resource(object: &Value) -> ApiType {
    let kind = object["kind"].as_str().unwrap_or_default();
    let plural = format!("{}s", kind.to_lowercase()).replace("ys", "ies");
    ApiType::namespaced(object["apiVersion"].as_str().unwrap_or_default(), kind, &plural)
}

pub fn get_object_path(namespace: &str, object: &Value) -> String {
    get_api_resource(object)
        .object_path(&ObjectName::new(namespace, object["metadata"]["name"].as_str().unwrap_or_default()))
}

pub fn build_object(api_version: &str, kind: &str, name: &str, field: &str, content: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, field: content})
}

/// Builds a resource selector for every object of `kind`.
pub fn build_kind_selector(api_version: &str, kind: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind})
}

pub fn select_deployments() -> Value {
    build_kind_selector("apps/v1", "Deployment")
}

pub fn select_config_maps() -> Value {
    build_kind_selector("v1", "ConfigMap")
}

pub fn select_bindings() -> Value {
    build_kind_selector("work.karmada.io/v1alpha2", "ResourceBinding")
}

/// Builds a label selector for Deployment `number`.
pub fn select_by_label(number: usize) -> Value {
    let mut selector = select_deployments();
    selector["labelSelector"] = json!({"matchLabels": {"app": format!("app-{number}")}});
    selector
}

pub fn build_policy(kind: &str, name: &str, selector: Value, mut spec: Value) -> Value {
    spec["resourceSelectors"] = json!([selector]);
    build_object("policy.karmada.io/v1alpha1", kind, name, "spec", spec)
}

/// Builds a policy that propagates the objects of `selector` and their dependencies to the numbered `members`.
pub fn build_propagation_policy(name: &str, selector: Value, members: impl IntoIterator<Item = usize>) -> Value {
    let names: Vec<_> = members.into_iter().map(|number| format!("member{number}")).collect();
    let spec = json!({"propagateDeps": true, "placement": {"clusterAffinity": {"clusterNames": names}}});
    build_policy("PropagationPolicy", name, selector, spec)
}

/// Builds an override policy that replaces the registry of images with `registry`.
pub fn build_registry_override(name: &str, selector: Value, registry: &str) -> Value {
    let overriders = json!({"imageOverrider": [{"component": "Registry", "operator": "replace", "value": registry}]});
    build_policy("OverridePolicy", name, selector, json!({"overrideRules": [{"overriders": overriders}]}))
}

/// Builds a Deployment without dependencies.
pub fn build_workload(number: usize, registry: &str) -> Value {
    let name = format!("app-{number}");
    let requests = json!({"requests": {"cpu": "10m", "memory": "16Mi"}});
    let env: Value = (0..8).map(|n| json!({"name": format!("SETTING_{n}"), "value": format!("value-{n}")})).collect();
    let container = json!({
        "name": "app",
        "image": format!("{registry}/shop/web:1"),
        "ports": [{"containerPort": 8080}],
        "env": env,
        "resources": requests,
    });
    let pod_template = json!({"metadata": {"labels": {"app": name}}, "spec": {"containers": [container]}});
    let spec = json!({"replicas": 2, "selector": {"matchLabels": {"app": name}}, "template": pod_template});
    let mut deployment = build_object("apps/v1", "Deployment", &name, "spec", spec);
    deployment["metadata"]["labels"] = json!({"app": name});
    deployment
}

pub fn build_config_map(number: usize, size: usize) -> Value {
    build_object("v1", "ConfigMap", &format!("app-{number}"), "data", json!({"SETTING": "x".repeat(size)}))
}

/// Builds a ConfigMap and the Deployment that uses it.
pub fn build_application(number: usize, registry: &str) -> [Value; 2] {
    let mut deployment = build_workload(number, registry);
    deployment["spec"]["template"]["spec"]["containers"][0]["envFrom"] =
        json!([{"configMapRef": {"name": format!("app-{number}")}}]);
    [build_config_map(number, 200), deployment]
}

/// Builds a JSON patch that sets a Deployment's image to one from `registry`.
pub fn build_image_patch(registry: &str) -> [Value; 1] {
    let image = format!("{registry}/shop/web:1");
    [json!({"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": image})]
}

/// Builds a merge patch for the status of a Deployment with `replica_count` ready pods.
pub fn build_ready_status(generation: impl Into<Value>, replica_count: usize) -> Value {
    let generation = generation.into();
    json!({
        "status": {
            "observedGeneration": generation,
            "replicas": replica_count,
            "updatedReplicas": replica_count,
            "readyReplicas": replica_count,
            "availableReplicas": replica_count,
        },
    })
}
