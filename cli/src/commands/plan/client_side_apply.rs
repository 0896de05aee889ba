//! Computes the patch of a client-side `kubectl apply` for simple cases, because running kubectl is slow.

use regatta_crds::well_known;
use serde_json::{Value, json};

pub const LAST_APPLIED_ANNOTATION: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Appends a `replace` operation for each scalar that differs between `last_applied` and `new`. Returns `None` if their
/// structure differs, or if the scalar may be a list's merge key or a union's discriminator.
fn diff_values(
    path: &str,
    last_applied: &Value,
    new: &Value,
    existing: &Value,
    operations: &mut Vec<Value>,
) -> Option<()> {
    let is_empty = |value: &Value| value.is_null() || value.as_object().is_some_and(serde_json::Map::is_empty);
    match (last_applied, new) {
        (Value::Object(old_fields), Value::Object(fields)) => {
            if !old_fields.iter().all(|(name, old)| fields.contains_key(name) || is_empty(old)) {
                return None;
            }
            let build_child_path = |name: &str| format!("{path}/{}", name.replace('~', "~0").replace('/', "~1"));
            fields.iter().try_for_each(|(name, new)| {
                diff_values(&build_child_path(name), &last_applied[name], new, &existing[name], operations)
            })
        }
        (Value::Array(old_items), Value::Array(items))
            if old_items.len() == items.len()
                && existing.as_array().is_some_and(|existing_items| existing_items.len() == items.len()) =>
        {
            items.iter().enumerate().try_for_each(|(index, new)| {
                diff_values(&format!("{path}/{index}"), &last_applied[index], new, &existing[index], operations)
            })
        }
        _ if last_applied != existing => None,
        _ if last_applied == new => Some(()),
        (Value::String(_), Value::String(_))
        | (Value::Number(_), Value::Number(_))
        | (Value::Bool(_), Value::Bool(_)) => {
            let field = path.rsplit('/').next()?.to_lowercase();
            let is_merge_key =
                ["name", "type", "port", "path", "ip", "key"].iter().any(|suffix| field.ends_with(suffix));
            if is_merge_key {
                return None;
            }
            operations.push(json!({"op": "replace", "path": path, "value": new}));
            Some(())
        }
        _ => None,
    }
}

/// Returns a JSON patch if `manifest` differs from the last applied configuration only in scalar values, and no other
/// field manager has modified `existing`.
pub fn build_json_patch(manifest: &Value, existing: &Value) -> Option<Vec<Value>> {
    let metadata = &existing["metadata"];
    let mut operations = Vec::new();
    let is_expected_manager = |entry: &Value| {
        entry["subresource"] == "status"
            || ["kubectl-client-side-apply", well_known::FIELD_MANAGER]
                .iter()
                .any(|manager| entry["manager"] == *manager)
    };
    if !metadata["managedFields"].as_array()?.iter().all(is_expected_manager) {
        return None;
    }
    let last_applied = serde_json::from_str(metadata["annotations"][LAST_APPLIED_ANNOTATION].as_str()?).ok()?;
    diff_values("", &last_applied, manifest, existing, &mut operations)?;
    Some(operations)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn build_json_patch_handles_only_changed_values() {
        let last_applied =
            json!({"metadata": {"annotations": {}}, "spec": {"a/b": 1, "list": [{"name": "x", "image": "1"}]}});
        let build_existing = |manager| {
            let metadata = json!({"annotations": {LAST_APPLIED_ANNOTATION: last_applied.to_string()}, "managedFields": [{"manager": manager}]});
            json!({"metadata": metadata, "spec": {"a/b": 1, "default": 2, "list": [{"name": "x", "image": "1", "default": 3}]}})
        };
        let list_patched_paths = |spec: Value, manager| {
            Some(
                build_json_patch(&json!({"metadata": {}, "spec": spec}), &build_existing(manager))?
                    .iter()
                    .map(|operation| operation["path"].clone())
                    .collect::<Value>(),
            )
        };
        for (spec, expected) in [
            (last_applied["spec"].clone(), Some(json!([]))),
            (
                json!({"a/b": 2, "list": [{"name": "x", "image": "2"}]}),
                Some(json!(["/spec/a~1b", "/spec/list/0/image"])),
            ),
            (json!({"a/b": 1, "list": [{"name": "y", "image": "1"}]}), None),
            (json!({"a/b": 1, "list": []}), None),
            (json!({"list": last_applied["spec"]["list"]}), None),
            (json!({"a/b": 1, "new": 1, "list": last_applied["spec"]["list"]}), None),
            (json!({"a/b": 1, "default": null, "list": last_applied["spec"]["list"]}), None),
        ] {
            assert_eq!(list_patched_paths(spec.clone(), "kubectl-client-side-apply"), expected, "{spec}");
        }
        assert_eq!(list_patched_paths(last_applied["spec"].clone(), "kubectl-edit"), None);
    }
}
