//! Computes the field set that a server-side apply owns. Supports Namespaces, ConfigMaps and Deployments.

use serde_json::{Map, Value, json};

fn get_merge_key(list_name: &str, item: &Value) -> Option<Value> {
    match list_name {
        "containers" | "initContainers" | "env" | "volumes" => Some(json!({"name": item["name"]})),
        "ports" => Some(
            json!({"containerPort": item["containerPort"], "protocol": item["protocol"].as_str().unwrap_or("TCP")}),
        ),
        _ => None,
    }
}

fn build_field_set(name: &str, value: &Value) -> Map<String, Value> {
    let build_item_entry = |item: &Value| {
        let mut set = build_field_set("", item);
        set.insert(".".into(), json!({}));
        Some((format!("k:{}", get_merge_key(name, item)?), set.into()))
    };
    match value {
        Value::Object(fields) if name != "selector" => {
            fields.iter().map(|(name, field)| (format!("f:{name}"), build_field_set(name, field).into())).collect()
        }
        Value::Array(items) => items.iter().filter_map(build_item_entry).collect(),
        _ => Map::new(),
    }
}

/// Builds the `managedFields` entry that results when `manager` applies `applied`.
pub fn build_managed_fields_entry(manager: &str, applied: &Value) -> Value {
    let mut set = Value::from(build_field_set("", applied));
    let identity = json!({"f:name": null, "f:namespace": null, "f:uid": null, "f:resourceVersion": null});
    json_patch::merge(&mut set, &json!({"f:apiVersion": null, "f:kind": null, "f:metadata": identity}));
    if let Some(set) = set.as_object_mut() {
        set.retain(|name, fields| name != "f:metadata" || *fields != json!({}));
    }
    json!({
        "manager": manager,
        "operation": "Apply",
        "apiVersion": applied["apiVersion"],
        "fieldsType": "FieldsV1",
        "fieldsV1": set,
    })
}
