//! Compares a live member object with the desired one, by field ownership or by value.

use crate::{json, member_object::managed_fields, object_key::GroupKind};
use regatta_crds::drift::Drift;
use serde_json::{Value, json};
use std::collections::BTreeSet;

const MAX_DRIFT_PATHS: usize = 20;

/// Returns the item of `live_list` that corresponds to `desired_item`: the one at `index` if their names are equal, and
/// otherwise the first with that name.
pub fn find_matching_item<'a>(desired_item: &Value, index: usize, live_list: &'a Value) -> Option<&'a Value> {
    let item_at_index = live_list.get(index).filter(|item| item["name"] == desired_item["name"]);
    item_at_index.or_else(|| {
        json::get_items(live_list)
            .iter()
            .find(|item| desired_item["name"].is_string() && item["name"] == desired_item["name"])
    })
}

/// Returns `live` restricted to the fields that `desired` has, so that a comparison ignores defaults and added fields.
pub fn project_desired_fields(desired: &Value, live: &Value) -> Value {
    match (desired, live) {
        (Value::Object(desired_fields), Value::Object(live_fields)) => {
            let project_field = |(name, desired_value): (&String, &Value)| match live_fields.get(name) {
                Some(live_value) => Some((name.clone(), project_desired_fields(desired_value, live_value))),
                None => managed_fields::is_empty_value(desired_value).then(|| (name.clone(), desired_value.clone())),
            };
            desired_fields.iter().filter_map(project_field).collect()
        }
        (Value::Array(desired_items), Value::Array(live_items))
            if desired_items.len() == live_items.len() || desired_items.iter().all(|item| item["name"].is_string()) =>
        {
            let project_item = |(index, item): (usize, &Value)| {
                let live_item = match find_matching_item(item, index, live) {
                    Some(live_item) => live_item,
                    None if desired_items.len() == live_items.len() => live_items.get(index)?,
                    None => return None,
                };
                Some(project_desired_fields(item, live_item))
            };
            desired_items.iter().enumerate().filter_map(project_item).collect()
        }
        _ => live.clone(),
    }
}

/// Returns the fields of `rendered` that Regatta no longer owns in `live`, with their current managers, or `None` if
/// there are none.
pub fn detect_drift(live: &Value, rendered: Value) -> Option<Drift> {
    let (regatta_entries, other_entries): (Vec<_>, Vec<_>) = json::get_items(&live["metadata"]["managedFields"])
        .iter()
        .partition(|entry| managed_fields::is_regatta_apply(entry));
    let other_managers: Vec<_> =
        other_entries.into_iter().map(|entry| (json::get_str(&entry["manager"]), &entry["fieldsV1"])).collect();
    let mut paths = Vec::new();
    let mut managers = BTreeSet::new();
    managed_fields::for_each_unowned_field(
        regatta_entries.first().map(|entry| &entry["fieldsV1"]),
        rendered,
        &other_managers,
        &mut |path, owners| {
            paths.push(path.to_owned());
            managers.extend(owners.iter().map(|(manager, _)| (*manager).to_owned()));
        },
    );
    if paths.is_empty() {
        return None;
    }
    paths.truncate(MAX_DRIFT_PATHS);
    Some(Drift { paths, managers: managers.into_iter().take(MAX_DRIFT_PATHS).collect(), reverted: false })
}

/// Returns the fields of `live` that adoption would change, or `None` if there are none. `dry_run_result` is the
/// response to a dry-run apply of `applied`.
pub fn compute_adoption_drift(
    kind: &GroupKind,
    live: &Value,
    applied: &Value,
    dry_run_result: &Value,
) -> Option<Drift> {
    let extract_content = |object: &Value| {
        let mut content = object.clone();
        json::remove_fields(&mut content, "", &["status"]);
        json::set_field(
            &mut content,
            "/metadata",
            json!({"labels": object["metadata"]["labels"], "annotations": object["metadata"]["annotations"]}),
        );
        content
    };
    let mut paths: BTreeSet<_> = json_patch::diff(&extract_content(live), &extract_content(dry_run_result))
        .iter()
        .map(|operation| operation.path().to_string())
        .collect();
    paths.extend(managed_fields::list_fields_removed_by_adoption(kind, live, applied, dry_run_result));
    if paths.is_empty() {
        return None;
    }
    Some(Drift { paths: paths.into_iter().take(MAX_DRIFT_PATHS).collect(), ..Drift::default() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kinds::retain::RetainRule;

    #[test]
    fn drift_reports_the_path_and_its_new_manager() {
        let build_field_set = |fields| json!({"f:spec": {"f:list": {"k:{\"name\":\"b\"}": fields}}});
        let mut field_set = build_field_set(json!({".": {}, "f:name": {}}));
        field_set["f:spec"]["f:kept"] = json!({});
        let entries = json!([
            {"manager": "regatta", "operation": "Apply", "fieldsV1": field_set},
            {"manager": "kubectl-edit", "fieldsV1": build_field_set(json!({"f:image": {}}))},
            {"manager": "bystander", "fieldsV1": {"f:spec": {"f:other": {}}}},
        ]);
        let rendered = json!({"kind": "X", "spec": {"kept": 1, "a/b": 2, "list": [{"name": "b", "image": "1"}]}});
        let drift = detect_drift(&json!({"metadata": {"managedFields": entries}}), rendered).unwrap();
        assert_eq!(drift.to_string(), "drift at /spec/a~1b, /spec/list/0/image, by kubectl-edit");
    }

    #[test]
    fn list_items_are_matched_by_name_despite_injected_items() {
        let desired = json!({"list": [{"name": "app", "image": "1", "args": ["a"], "none": {}}], "gone": 1});
        let live = json!({"list": [{"name": "sidecar", "image": "s"}, {"name": "app", "image": "2", "args": ["a", "b"], "default": 1}]});
        assert_eq!(
            project_desired_fields(&desired, &live),
            json!({"list": [{"name": "app", "image": "2", "args": ["a", "b"], "none": {}}]})
        );
        let mut rendered = desired.clone();
        for pointer in ["/list/0/image", "/gone", "/list/7/image"] {
            RetainRule::Ignored(pointer).merge_live_values(&mut rendered, &live);
        }
        assert_eq!(rendered, json!({"list": [{"name": "app", "image": "2", "args": ["a"], "none": {}}]}));
    }
}
