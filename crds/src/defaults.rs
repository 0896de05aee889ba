//! The defaults that a CRD schema cannot express.
//!
//! Defaulting precedes schema validation, so it operates on untyped JSON and skips fields of the wrong type.

use crate::{quantity::Quantity, well_known};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use std::collections::HashMap;

fn is_unset(value: &Value) -> bool {
    value.is_null() || *value == "" || value.as_array().is_some_and(Vec::is_empty)
}

fn set_default(object: &mut Value, field: &str, default: impl Into<Value>) {
    if let Some(object) = object.as_object_mut()
        && object.get(field).is_none_or(is_unset)
    {
        object.insert(field.into(), default.into());
    }
}

fn iter_objects_mut<'a>(object: &'a mut Value, pointer: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    object.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten().filter(|item| item.is_object())
}

/// Defaults a PropagationPolicy or ClusterPropagationPolicy. `old` is the existing object on an update. A new policy
/// receives `new_id` as its permanent ID.
pub fn default_policy(policy: &mut Value, namespace: &str, old: Option<&Value>, new_id: &str) {
    default_policy_metadata(policy, namespace, old, new_id);
    default_selectors(policy, namespace);
    let imports_service = |selector: &mut Value| {
        selector["kind"] == "ServiceImport" && selector["apiVersion"] == "multicluster.x-k8s.io/v1alpha1"
    };
    if iter_objects_mut(policy, "/spec/resourceSelectors").any(imports_service) {
        policy["spec"]["propagateDeps"] = true.into();
    }
    for constraint in iter_objects_mut(policy, "/spec/placement/spreadConstraints") {
        if is_unset(&constraint["spreadByLabel"]) {
            set_default(constraint, "spreadByField", "cluster");
        }
        if constraint["minGroups"].is_null() || constraint["minGroups"] == 0 {
            constraint["minGroups"] = 1.into();
        }
    }
    if let Some(scheduling) = policy.pointer_mut("/spec/placement/replicaScheduling")
        && scheduling["replicaSchedulingType"] != "Duplicated"
    {
        set_default(scheduling, "replicaDivisionPreference", "Weighted");
    }
    if let Some(failover) = policy.pointer_mut("/spec/failover/application")
        && matches!(failover["purgeMode"].as_str(), None | Some("Gracefully" | "Graciously"))
    {
        set_default(failover, "gracePeriodSeconds", 600);
    }
}

/// Defaults an OverridePolicy or ClusterOverridePolicy. `old` is the existing object on an update.
///
/// A new `Registry` overrider includes init containers. An unchanged one keeps its stored `allContainers`, even if that
/// is unset: reapplying a manifest, or an update by a client that drops the field, must not restart pods.
pub fn default_override(policy: &mut Value, namespace: &str, old: Option<&Value>) {
    default_selectors(policy, namespace);
    let old_overriders: Vec<_> = old.into_iter().flat_map(list_registry_overriders).collect();
    let get_key =
        |overrider: &Value| ["operator", "value"].map(|field| overrider[field].as_str().unwrap_or_default().to_owned());
    // The first of several equal overriders provides the value, unless one is at the same pointer.
    let by_key: HashMap<_, _> = old_overriders.iter().rev().map(|(_, stored)| (get_key(stored), *stored)).collect();
    let by_pointer: HashMap<_, _> = old_overriders.into_iter().collect();
    let mut defaults = Vec::new();
    for (pointer, overrider) in list_registry_overriders(policy) {
        let key = get_key(overrider);
        let stored = by_pointer.get(&pointer).filter(|stored| get_key(stored) == key).or(by_key.get(&key));
        if let Some(default) = stored.map_or(Some(true), |stored| stored["allContainers"].as_bool()) {
            defaults.push((pointer, default));
        }
    }
    for (pointer, default) in defaults {
        if let Some(overrider) = policy.pointer_mut(&pointer) {
            set_default(overrider, "allContainers", default);
        }
    }
}

/// Returns the JSON pointer and the value of each `Registry` image overrider of `policy` that has no predicate.
fn list_registry_overriders(policy: &Value) -> Vec<(String, &Value)> {
    let iter_items = |pointer: String| {
        let items = policy.pointer(&pointer).and_then(Value::as_array).into_iter().flatten();
        items.enumerate().map(move |(index, item)| (format!("{pointer}/{index}"), item))
    };
    iter_items("/spec/overrideRules".into())
        .map(|(pointer, _)| pointer)
        .chain(["/spec".into()])
        .flat_map(|rule_pointer| iter_items(format!("{rule_pointer}/overriders/imageOverrider")))
        .filter(|(_, overrider)| overrider["component"] == "Registry" && overrider["predicate"].is_null())
        .collect()
}

/// Defaults the `namespace` of each resource selector in a namespaced propagation or override policy.
fn default_selectors(policy: &mut Value, namespace: &str) {
    if namespace.is_empty() {
        return;
    }
    for selector in iter_objects_mut(policy, "/spec/resourceSelectors") {
        set_default(selector, "namespace", namespace);
    }
}

fn default_policy_metadata(policy: &mut Value, namespace: &str, old: Option<&Value>, new_id: &str) {
    let scope = well_known::get_scope_keys(namespace);
    let Some(metadata) = policy.get_mut("metadata").filter(|metadata| metadata.is_object()) else { return };
    set_default(metadata, "labels", json!({}));
    if let Some(old) = old {
        // `kubectl replace` sends the user's manifest, which lacks the ID label.
        set_default(
            &mut metadata["labels"],
            scope.policy_id,
            old["metadata"]["labels"][scope.policy_id].as_str().unwrap_or(new_id),
        );
        return;
    }
    if let Some(labels) = metadata["labels"].as_object_mut() {
        labels.insert(scope.policy_id.into(), new_id.into());
    }
    set_default(metadata, "finalizers", json!([]));
    if let Some(finalizers) = metadata["finalizers"].as_array_mut()
        && !finalizers.contains(&scope.policy_finalizer.into())
    {
        finalizers.push(scope.policy_finalizer.into());
    }
}

/// Defaults a Cluster. `old` is the existing object on an update.
pub fn default_cluster(cluster: &mut Value, old: Option<&Value>, now: Timestamp) {
    let old_taints = old.and_then(|old| old["spec"]["taints"].as_array());
    for taint in iter_objects_mut(cluster, "/spec/taints").filter(|taint| taint["effect"] == "NoExecute") {
        let old_taint =
            old_taints.into_iter().flatten().find(|old| old["key"] == taint["key"] && old["effect"] == "NoExecute");
        let time_added = match old_taint {
            Some(old_taint) => old_taint["timeAdded"].clone(),
            None => json!(Time(now)),
        };
        set_default(taint, "timeAdded", time_added);
    }
    let Some(spec) = cluster.get_mut("spec") else { return };
    // Reapplying a manifest with `zone` merges it with the `zones` that the previous admission derived from it.
    let zones_are_inherited = old.is_some_and(|old| old["spec"]["zones"] == spec["zones"]);
    if !is_unset(&spec["zone"])
        && (is_unset(&spec["zones"]) || zones_are_inherited)
        && let Some(zone) = spec.as_object_mut().and_then(|spec| spec.remove("zone"))
    {
        spec["zones"] = json!([zone]);
    }
    set_default(spec, "resourceModels", build_default_resource_models());
}

fn build_default_resource_models() -> Value {
    let build_range = |name: &str, bounds: [i64; 9], unit: i64, grade: usize| {
        let get_bound =
            |grade: usize| bounds.get(grade).map_or(Quantity::MAX, |bound| Quantity::from_units(bound * unit));
        json!({"name": name, "min": get_bound(grade), "max": get_bound(grade + 1)})
    };
    let build_model = |grade| {
        let cpu = build_range("cpu", [0, 1, 2, 4, 8, 16, 32, 64, 128], 1, grade);
        let memory = build_range("memory", [0, 4, 16, 32, 64, 128, 256, 512, 1024], 1 << 30, grade);
        json!({"grade": grade, "ranges": [cpu, memory]})
    };
    (0..9).map(build_model).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_policy_is_defaulted() {
        let mut policy = json!({
            "metadata": {"labels": {well_known::POLICY_ID: "forged"}},
            "spec": {
                "resourceSelectors": [{"apiVersion": "multicluster.x-k8s.io/v1alpha1", "kind": "ServiceImport"}],
                "placement": {
                    "replicaScheduling": {},
                    "spreadConstraints": [{}, {"spreadByLabel": "a", "minGroups": 2}],
                },
                "failover": {"application": {}},
            },
        });
        default_policy(&mut policy, "shop", None, "fresh");
        let expected = json!({
            "metadata": {
                "labels": {well_known::POLICY_ID: "fresh"},
                "finalizers": ["karmada.io/propagation-policy-controller"],
            },
            "spec": {
                "resourceSelectors": [
                    {"apiVersion": "multicluster.x-k8s.io/v1alpha1", "kind": "ServiceImport", "namespace": "shop"},
                ],
                "propagateDeps": true,
                "placement": {
                    "replicaScheduling": {"replicaDivisionPreference": "Weighted"},
                    "spreadConstraints": [
                        {"spreadByField": "cluster", "minGroups": 1},
                        {"spreadByLabel": "a", "minGroups": 2},
                    ],
                },
                "failover": {"application": {"gracePeriodSeconds": 600}},
            },
        });
        assert_eq!(policy, expected);
    }

    #[test]
    fn only_a_new_registry_overrider_defaults_to_all_containers() {
        let build_overrider = |value: &str, all_containers: Option<bool>| json!({"component": "Registry", "operator": "replace", "value": value, "allContainers": all_containers});
        let [unset, enabled, disabled] = [None, Some(true), Some(false)].map(|all| build_overrider("a.io", all));
        let tag = json!({"component": "Tag", "operator": "replace", "value": "2"});
        let with_predicate = json!({"component": "Registry", "operator": "remove", "predicate": {"path": "/a"}});
        for (stored, submitted, expected) in [
            (None, json!([unset, disabled]), json!([enabled, disabled])),
            (None, json!([tag, with_predicate, 1]), json!([tag, with_predicate, 1])),
            (Some(json!([unset])), json!([tag, unset]), json!([tag, unset])),
            (Some(json!([enabled, disabled])), json!([unset, unset]), json!([enabled, disabled])),
            (Some(json!([disabled])), json!([enabled]), json!([enabled])),
            (Some(json!([build_overrider("b.io", None)])), json!([unset]), json!([enabled])),
        ] {
            for has_rules in [true, false] {
                let build_policy = |overriders: &Value| {
                    let rule = json!({"overriders": {"imageOverrider": overriders}});
                    json!({"spec": if has_rules { json!({"overrideRules": [rule]}) } else { rule }})
                };
                let mut policy = build_policy(&submitted);
                default_override(&mut policy, "", stored.as_ref().map(build_policy).as_ref());
                assert_eq!(policy, build_policy(&expected), "{stored:?}");
            }
        }
    }

    #[test]
    fn replaced_policy_retains_its_id() {
        let mut policy = json!({"metadata": {}});
        default_policy(
            &mut policy,
            "",
            Some(&json!({"metadata": {"labels": {well_known::CLUSTER_POLICY_ID: "old"}}})),
            "fresh",
        );
        assert_eq!(policy, json!({"metadata": {"labels": {well_known::CLUSTER_POLICY_ID: "old"}}}));
    }

    #[test]
    fn mistyped_fields_are_left_to_schema_validation() {
        for spec in [
            json!(3),
            json!({"resourceSelectors": [1, "a"], "placement": {"replicaScheduling": [], "spreadConstraints": [[]]}}),
            json!({"resourceSelectors": {}, "failover": {"application": "x"}}),
        ] {
            let mut policy = json!({"metadata": 1, "spec": spec});
            default_policy(&mut policy, "shop", None, "fresh");
            assert_eq!(policy["spec"], spec);
        }
        let mut cluster = json!({"spec": [1]});
        default_cluster(&mut cluster, None, Timestamp::UNIX_EPOCH);
        assert_eq!(cluster, json!({"spec": [1]}));
    }

    #[test]
    fn cluster_defaulting_is_idempotent_on_reapply() {
        let manifest = json!({"spec": {"zone": "a", "taints": [{"key": "k", "effect": "NoExecute"}]}});
        let mut first = manifest.clone();
        default_cluster(&mut first, None, Timestamp::UNIX_EPOCH);
        assert_eq!(first["spec"]["zones"], json!(["a"]));
        assert_eq!(first["spec"]["taints"][0]["timeAdded"], "1970-01-01T00:00:00Z");
        assert_eq!(
            first["spec"]["resourceModels"][2]["ranges"][1],
            json!({"name": "memory", "min": "16Gi", "max": "32Gi"})
        );

        let mut second = manifest;
        second["spec"]["zones"] = json!(["a"]);
        default_cluster(&mut second, Some(&first), Timestamp::MAX);
        assert_eq!(second, first);
    }
}
