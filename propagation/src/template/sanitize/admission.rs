//! Removes the values that the hub's built-in admission plugins computed, so that each member computes its own.
//!
//! kube-apiserver records `managedFields` before it runs admission, so a field that a plugin added has no owner.

use super::list_owned_spec_fields;
use crate::{json, object_key::GroupKind};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};
use std::collections::HashSet;

/// Derived from the PriorityClass and RuntimeClass. Admission rejects any other value, so the user never chooses them.
const DERIVED_POD_FIELDS: [&str; 3] = ["priority", "preemptionPolicy", "overhead"];
/// The DefaultTolerationSeconds plugin appends a toleration for each of these taints.
const DEFAULT_TOLERATION_KEYS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// Returns the field of `spec` that admission sets to the cluster's default class.
fn get_class_field(kind: &GroupKind) -> Option<&'static str> {
    match kind.as_pair() {
        ("", "Pod") => Some("priorityClassName"),
        ("", "PersistentVolumeClaim") => Some("storageClassName"),
        ("networking.k8s.io", "Ingress") => Some("ingressClassName"),
        _ => None,
    }
}

/// Returns true if [`remove_admission_defaults`] may remove the field at `segments`.
pub fn may_set_field(kind: &GroupKind, segments: &[&str]) -> bool {
    let is_pod = kind.as_pair() == ("", "Pod");
    match segments {
        ["spec", field] if get_class_field(kind) == Some(*field) => true,
        ["spec", "serviceAccountName" | "serviceAccount"]
        | ["spec", "nodeSelector", _]
        | ["spec", "containers" | "initContainers", _, "resources", "limits" | "requests", _] => is_pod,
        ["spec", field] => is_pod && DERIVED_POD_FIELDS.contains(field),
        _ => false,
    }
}

/// Returns `object` without admission defaults, or `None` if it has none. Emptied lists and maps are kept, so that an
/// override can add to them.
pub fn remove_admission_defaults(kind: &GroupKind, object: &Value, metadata: &ObjectMeta) -> Option<Value> {
    let class_field = get_class_field(kind)?;
    let owners = list_owned_spec_fields(metadata);
    let mut result = object.clone();
    let is_pod = kind.as_pair() == ("", "Pod");
    if is_pod {
        json::remove_fields(&mut result, "/spec", &DERIVED_POD_FIELDS);
    }
    // Without `managedFields`, as in a manifest, every field is the user's.
    if !owners.is_empty() {
        if !is_owned(&owners, class_field) {
            json::remove_fields(&mut result, "/spec", &[class_field]);
        }
        if is_pod {
            json::remove_fields(&mut result, "/metadata/annotations", &["kubernetes.io/limit-ranger"]);
            let spec = result.get_mut("spec")?;
            remove_scheduling_defaults(spec, &owners);
            remove_resource_defaults(spec, &owners);
            remove_service_account_defaults(spec, &owners);
        }
    }
    (result != *object).then_some(result)
}

fn select_field<'a>(owners: &[&'a Value], field: &str) -> Vec<&'a Value> {
    let key = format!("f:{field}");
    owners.iter().filter_map(|set| set.get(&key)).collect()
}

/// Returns the field sets of `item` in a list that is keyed by name.
fn select_item<'a>(owners: &[&'a Value], item: &Value) -> Vec<&'a Value> {
    let key = format!("k:{}", json!({"name": item["name"]}));
    owners.iter().filter_map(|set| set.get(&key)).collect()
}

fn is_owned(owners: &[&Value], field: &str) -> bool {
    !select_field(owners, field).is_empty()
}

fn retain_items(parent: &mut Value, list: &str, predicate: impl FnMut(&Value) -> bool) {
    if let Some(items) = parent.get_mut(list).and_then(Value::as_array_mut) {
        items.retain(predicate);
    }
}

/// Undoes DefaultTolerationSeconds and RuntimeClass. Both fields are atomic, so ownership says nothing of their items.
fn remove_scheduling_defaults(spec: &mut Value, owners: &[&Value]) {
    if !is_owned(owners, "nodeSelector")
        && let Some(selector) = json::get_object_mut(spec, "/nodeSelector")
    {
        selector.clear();
    }
    let has_user_tolerations = is_owned(owners, "tolerations");
    let defaults = DEFAULT_TOLERATION_KEYS
        .map(|key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}));
    retain_items(spec, "tolerations", |toleration| has_user_tolerations && !defaults.contains(toleration));
}

/// Undoes LimitRanger.
fn remove_resource_defaults(spec: &mut Value, owners: &[&Value]) {
    for list in ["containers", "initContainers"] {
        let list_owners = select_field(owners, list);
        for container in json::iter_items_mut(spec, list) {
            let container_owners = select_item(&list_owners, container);
            // A container that a webhook injected has no owner at all.
            if container_owners.is_empty() {
                continue;
            }
            for field in ["limits", "requests"] {
                let amount_owners = select_field(&select_field(&container_owners, "resources"), field);
                if let Some(amounts) = json::get_object_mut(container, &format!("/resources/{field}")) {
                    amounts.retain(|resource, _| is_owned(&amount_owners, resource));
                }
            }
        }
    }
}

/// Undoes the ServiceAccount plugin.
fn remove_service_account_defaults(spec: &mut Value, owners: &[&Value]) {
    let account_fields = ["serviceAccountName", "serviceAccount"];
    if !account_fields.iter().any(|field| is_owned(owners, field)) {
        json::remove_fields(spec, "", &account_fields);
    }
    let secret_owners = select_field(owners, "imagePullSecrets");
    retain_items(spec, "imagePullSecrets", |secret| !select_item(&secret_owners, secret).is_empty());

    let volume_owners = select_field(owners, "volumes");
    let mut token_volumes = HashSet::new();
    retain_items(spec, "volumes", |volume| {
        let name = json::get_str(&volume["name"]);
        let is_token = name.starts_with("kube-api-access-") && select_item(&volume_owners, volume).is_empty();
        if is_token {
            token_volumes.insert(name.to_owned());
        }
        !is_token
    });
    for list in ["containers", "initContainers"] {
        for container in json::iter_items_mut(spec, list) {
            retain_items(container, "volumeMounts", |mount| !token_volumes.contains(json::get_str(&mount["name"])));
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::fixtures::build_template;
    use serde_json::{Value, json};

    #[test]
    fn only_fields_that_admission_set_are_removed_and_the_hashes_stay() {
        let build_toleration = |key: &str, seconds: u32| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
        let user_toleration = build_toleration("node.kubernetes.io/not-ready", 10);
        let pod = json!({
            "priority": 0, "preemptionPolicy": "Never", "priorityClassName": "default", "overhead": {"cpu": "1"},
            "nodeSelector": {"runtime": "kata"},
            "serviceAccountName": "default", "serviceAccount": "default", "imagePullSecrets": [{"name": "own"}, {"name": "added"}],
            "tolerations": [user_toleration, build_toleration("node.kubernetes.io/unreachable", 300)],
            "volumes": [{"name": "kube-api-access-x"}],
            "containers": [{"name": "app", "resources": {"limits": {"cpu": "1", "memory": "1Gi"}}, "volumeMounts": [{"name": "kube-api-access-x"}]}],
        });
        let pod_owner = json!({
            "f:tolerations": {},
            "f:imagePullSecrets": {r#"k:{"name":"own"}"#: {}},
            "f:containers": {r#"k:{"name":"app"}"#: {"f:resources": {"f:limits": {"f:cpu": {}}}}},
        });
        let expected_pod = json!({
            "nodeSelector": {}, "imagePullSecrets": [{"name": "own"}], "tolerations": [user_toleration], "volumes": [],
            "containers": [{"name": "app", "resources": {"limits": {"cpu": "1"}}, "volumeMounts": []}],
        });
        let claim = json!({"storageClassName": "fast"});
        for (api_version, kind, spec, owner, expected) in [
            ("v1", "Pod", pod, pod_owner, expected_pod),
            ("v1", "PersistentVolumeClaim", claim.clone(), json!({"f:resources": {}}), json!({})),
            ("v1", "PersistentVolumeClaim", claim.clone(), json!({"f:storageClassName": {}}), claim.clone()),
            ("v1", "PersistentVolumeClaim", claim.clone(), Value::Null, claim),
            ("networking.k8s.io/v1", "Ingress", json!({"ingressClassName": "a"}), json!({"f:rules": {}}), json!({})),
        ] {
            let managers = json!((!owner.is_null()).then(|| [json!({"fieldsV1": {"f:spec": owner}})]));
            let template =
                build_template(api_version, kind, json!({"metadata": {"managedFields": managers}, "spec": spec}));
            assert_eq!(template.to_object()["spec"], expected);
            assert_eq!(template.has_admission_defaults, spec != expected);
            assert_eq!(template.hash, build_template(api_version, kind, json!({"spec": spec})).hash);
        }
    }
}
