//! Removes the fields that must not be propagated from a hub object: hub-specific metadata, and values that the hub
//! allocated.

mod admission;

pub use admission::remove_admission_defaults;

use crate::{json, object_key::GroupKind};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use regatta_crds::{Labels, well_known};
use serde_json::{Value, json};
use std::collections::HashSet;

/// Labels and annotations by which deployment tools track their objects. The same tool running in a member would prune
/// an object that has them.
const TRACKING_KEYS: [&str; 8] = [
    "kubectl.kubernetes.io/last-applied-configuration",
    "applyset.kubernetes.io/part-of",
    "argocd.argoproj.io/instance",
    "argocd.argoproj.io/tracking-id",
    "kustomize.toolkit.fluxcd.io/name",
    "kustomize.toolkit.fluxcd.io/namespace",
    "helm.toolkit.fluxcd.io/name",
    "helm.toolkit.fluxcd.io/namespace",
];

/// Sanitizes `object` in place. It must be a JSON object, and `metadata` must be its parsed metadata.
pub fn sanitize_object(kind: &GroupKind, object: &mut Value, metadata: &ObjectMeta) {
    object["metadata"] = json!({
        "name": metadata.name,
        "labels": remove_managed_keys(&metadata.labels, &well_known::MEMBER_OBJECT_LABELS),
        "annotations": remove_managed_keys(&metadata.annotations, &well_known::MEMBER_OBJECT_ANNOTATIONS),
    });
    if let Some(namespace) = metadata.namespace.as_deref().filter(|namespace| !namespace.is_empty()) {
        object["metadata"]["namespace"] = namespace.into();
    }
    json::remove_fields(object, "", &["status"]);
    let annotations = "/metadata/annotations";
    match kind.as_pair() {
        ("apps", "Deployment") => {
            json::remove_fields(
                object,
                annotations,
                &["deployment.kubernetes.io/revision", "deployment.kubernetes.io/revision-history"],
            );
        }
        ("apps", "DaemonSet") => {
            json::remove_fields(object, annotations, &["deprecated.daemonset.template.generation"])
        }
        ("autoscaling", "HorizontalPodAutoscaler") => json::remove_fields(
            object,
            annotations,
            &[crate::status::aggregation::autoscaler_v1::CONDITIONS_ANNOTATION],
        ),
        ("batch", "Job") => sanitize_job(object),
        ("", "Service") => sanitize_service(object, metadata),
        ("", "ServiceAccount") => sanitize_service_account(object, metadata.name.as_deref().unwrap_or_default()),
        ("", "Secret") if object["type"] == "kubernetes.io/service-account-token" => {
            json::remove_fields(object, "", &["data"]);
            json::remove_fields(object, annotations, &["kubernetes.io/service-account.uid"]);
            json::remove_fields(object, "/metadata/labels", &["kubernetes.io/legacy-token-last-used"]);
        }
        ("", "PersistentVolumeClaim") => {
            json::remove_fields(object, annotations, &["volume.kubernetes.io/selected-node"])
        }
        ("", "Namespace") => json::remove_fields(object, "", &["spec"]),
        ("rbac.authorization.k8s.io", "ClusterRole") if object["aggregationRule"].is_object() => {
            json::remove_fields(object, "", &["rules"])
        }
        _ => {}
    }
}

/// Returns true if sanitizing may remove the value at `pointer` from an object of `kind`.
pub fn may_remove_field(kind: &GroupKind, pointer: &str) -> bool {
    let segments: Vec<_> = pointer.split('/').skip(1).collect();
    matches!(
        (kind.as_pair(), &segments[..]),
        (
            ("", "Service"),
            ["spec", "ports", _, "nodePort"]
                | ["spec", "clusterIP" | "clusterIPs" | "healthCheckNodePort" | "ipFamilies" | "ipFamilyPolicy"]
        ) | (("batch", "Job"), ["spec", "ttlSecondsAfterFinished"])
    ) || admission::may_set_field(kind, &segments)
}

fn remove_managed_keys(map: &Option<Labels>, managed_keys: &[&str]) -> Value {
    let is_propagated = |key: &str| {
        !managed_keys.contains(&key)
            && !TRACKING_KEYS.contains(&key)
            && ![well_known::AWAITING_CHANGE, well_known::INTACT, well_known::PROMOTED_UIDS].contains(&key)
    };
    map.iter()
        .flatten()
        .filter(|(key, _)| is_propagated(key))
        .map(|(key, value)| (key.as_str(), value.as_str()))
        .collect()
}

fn sanitize_job(object: &mut Value) {
    json::remove_fields(object, "/spec", &["ttlSecondsAfterFinished"]);
    if object["spec"]["manualSelector"] == true {
        return;
    }
    let generated_labels =
        ["controller-uid", "batch.kubernetes.io/controller-uid", "job-name", "batch.kubernetes.io/job-name"];
    json::remove_fields(object, "/spec", &["selector"]);
    json::remove_fields(object, "/spec/template/metadata/labels", &generated_labels);
    // The API server defaults the labels of a Job to those of its pod template.
    json::remove_fields(object, "/metadata/labels", &generated_labels);
}

/// Removes the values that the hub allocated. Unlike user-specified values, they have no owner in `managedFields`.
fn sanitize_service(object: &mut Value, metadata: &ObjectMeta) {
    if object["spec"]["clusterIP"] != "None" {
        json::remove_fields(object, "/spec", &["clusterIP", "clusterIPs"]);
    }
    let owned_specs = list_owned_spec_fields(metadata);
    for field in ["healthCheckNodePort", "ipFamilies", "ipFamilyPolicy"] {
        if owned_specs.iter().all(|spec| spec[format!("f:{field}")].is_null()) {
            json::remove_fields(object, "/spec", &[field]);
        }
    }
    let identify_port = |port: &Value| (port["port"].as_i64(), port["protocol"].as_str().unwrap_or("TCP").to_owned());
    let mut owned_ports = HashSet::new();
    for (key, fields) in owned_specs.iter().filter_map(|spec| spec["f:ports"].as_object()).flatten() {
        if let Some(key) = key.strip_prefix("k:")
            && fields.get("f:nodePort").is_some()
        {
            owned_ports.extend(serde_json::from_str::<Value>(key).as_ref().map(identify_port));
        }
    }
    for port in object.pointer_mut("/spec/ports").and_then(Value::as_array_mut).into_iter().flatten() {
        if !owned_ports.contains(&identify_port(port)) {
            json::remove_fields(port, "", &["nodePort"]);
        }
    }
}

/// Returns the `f:spec` field set of each manager that has one.
fn list_owned_spec_fields(metadata: &ObjectMeta) -> Vec<&Value> {
    metadata.managed_fields.iter().flatten().filter_map(|entry| entry.fields_v1.as_ref()?.0.get("f:spec")).collect()
}

fn sanitize_service_account(object: &mut Value, name: &str) {
    let token_prefix = format!("{name}-token-");
    if let Some(secrets) = object.get_mut("secrets").and_then(Value::as_array_mut) {
        secrets.retain(|secret| !json::get_str(&secret["name"]).starts_with(&token_prefix));
        if secrets.is_empty() {
            json::remove_fields(object, "", &["secrets"]);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::fixtures::{build_template, merge_json};
    use regatta_crds::well_known;
    use serde_json::{Value, json};

    #[test]
    fn hub_specific_fields_are_removed() {
        let build_port = |port: u16, node_port: u16| json!({"port": port, "protocol": "TCP", "nodePort": node_port});
        let owned_port_fields =
            json!({"f:spec": {"f:ports": {r#"k:{"port":80,"protocol":"TCP"}"#: {"f:nodePort": {}}}}});
        let hub_metadata = json!({
            "finalizers": ["a/b"],
            "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "o", "uid": "u"}],
            "labels": {"app": "web", well_known::MANAGED: "false", "kustomize.toolkit.fluxcd.io/name": "x"},
            "annotations": {well_known::HUB_ID: "forged", "deployment.kubernetes.io/revision": "3", "argocd.argoproj.io/tracking-id": "x"},
        });
        let token = "kubernetes.io/service-account-token";
        for (api_version, kind, manifest, expected_content) in [
            (
                "apps/v1",
                "Deployment",
                json!({"metadata": hub_metadata, "status": {}}),
                json!({"metadata": {"labels": {"app": "web"}}}),
            ),
            (
                "v1",
                "Service",
                json!({
                    "metadata": {"managedFields": [{"fieldsV1": owned_port_fields}]},
                    "spec": {"clusterIP": "10.0.0.1", "ipFamilies": ["IPv4"], "healthCheckNodePort": 1, "ports": [build_port(80, 30080), build_port(81, 31999)]},
                }),
                json!({"spec": {"ports": [build_port(80, 30080), {"port": 81, "protocol": "TCP"}]}}),
            ),
            ("v1", "Service", json!({"spec": {"clusterIP": "None"}}), json!({"spec": {"clusterIP": "None"}})),
            ("v1", "Secret", json!({"type": token, "data": {"token": "dA=="}}), json!({"type": token})),
            ("v1", "Secret", json!({"data": {"a": "dA=="}}), json!({"data": {"a": "dA=="}})),
            (
                "v1",
                "ServiceAccount",
                json!({"secrets": [{"name": "web-token-x"}, {"name": "own"}]}),
                json!({"secrets": [{"name": "own"}]}),
            ),
            (
                "v1",
                "PersistentVolumeClaim",
                json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": "n"}}}),
                json!({}),
            ),
            (
                "rbac.authorization.k8s.io/v1",
                "ClusterRole",
                json!({"aggregationRule": {}, "rules": [{}]}),
                json!({"aggregationRule": {}}),
            ),
            (
                "batch/v1",
                "Job",
                json!({"spec": {"ttlSecondsAfterFinished": 1, "selector": {}, "template": {"metadata": {"labels": {"job-name": "web", "a": "b"}}}}}),
                json!({"spec": {"template": {"metadata": {"labels": {"a": "b"}}}}}),
            ),
        ] {
            let metadata = json!({"namespace": "shop", "name": "web", "labels": {}, "annotations": {}});
            let expected =
                merge_json(json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}), expected_content);
            assert_eq!(
                serde_json::from_str::<Value>(&build_template(api_version, kind, manifest).content).unwrap(),
                expected
            );
        }
    }
}
