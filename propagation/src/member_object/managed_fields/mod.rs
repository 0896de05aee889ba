//! Field ownership, read from `managedFields`.
//!
//! Drift is a rendered field that Regatta no longer owns: changing or removing a value removes it from Regatta's field
//! set. A mutating webhook changes values without changing their ownership, so it never causes drift.

mod adoption;
mod conflicts;
mod list_index;

pub use adoption::build_adoption_patch;
pub(crate) use adoption::list_fields_removed_by_adoption;
pub use conflicts::{build_takeover_patch, find_conflicting_fields};

use crate::json;
use list_index::ListIndex;
use regatta_crds::well_known;
use serde_json::{Value, json};

/// Returns true if `entry` is the `managedFields` entry of Regatta's server-side applies.
pub(crate) fn is_regatta_apply(entry: &Value) -> bool {
    entry["manager"] == well_known::FIELD_MANAGER && entry["operation"] == "Apply"
}

/// The names of other managers, each with the subtree of its field set for the current value.
type Owners<'a> = [(&'a str, &'a Value)];

fn escape_pointer_segment(name: &str) -> String {
    name.replace('~', "~0").replace('/', "~1")
}

pub(crate) fn unescape_pointer_segment(segment: &str) -> String {
    segment.replace("~1", "/").replace("~0", "~")
}

fn visit_unowned_fields<'a>(
    field_set: Option<&Value>,
    value: &Value,
    path: &str,
    other_managers: &Owners<'a>,
    visit: &mut dyn FnMut(&str, &Owners<'a>),
) {
    let is_leaf = |field_set: &Value| field_set.as_object().is_some_and(serde_json::Map::is_empty);
    match (field_set, value) {
        // Regatta owns the whole value, such as a scalar or an atomic list.
        (Some(field_set), _) if is_leaf(field_set) => {}
        (None, _) if is_empty_value(value) => {}
        (None, _) if other_managers.is_empty() || other_managers.iter().any(|(_, other_set)| is_leaf(other_set)) => {
            visit(path, other_managers)
        }
        (_, Value::Object(fields)) => {
            for (name, field) in fields {
                let entry_name = format!("f:{name}");
                let child_managers: Vec<_> = other_managers
                    .iter()
                    .filter_map(|(manager, other_set)| Some((*manager, other_set.get(&entry_name)?)))
                    .collect();
                let child_set = field_set.and_then(|field_set| field_set.get(&entry_name));
                visit_unowned_fields(
                    child_set,
                    field,
                    &format!("{path}/{}", escape_pointer_segment(name)),
                    &child_managers,
                    visit,
                );
            }
        }
        (_, Value::Array(items)) => {
            let managed_index = field_set.map(ListIndex::new);
            let other_indexes: Vec<_> =
                other_managers.iter().map(|(manager, other_set)| (*manager, ListIndex::new(other_set))).collect();
            for (item_index, item) in items.iter().enumerate() {
                let child_managers: Vec<_> = other_indexes
                    .iter()
                    .filter_map(|(manager, index)| Some((*manager, index.find_entry(item)?.1)))
                    .collect();
                let child_set =
                    managed_index.as_ref().and_then(|index| index.find_entry(item)).map(|(_, fields)| fields);
                visit_unowned_fields(child_set, item, &format!("{path}/{item_index}"), &child_managers, visit);
            }
        }
        (None, _) => visit(path, other_managers),
        _ => {}
    }
}

/// Calls `visit` for each field of `rendered` that `managed_set` lacks, with its JSON pointer and those of
/// `other_managers` that own it.
pub(crate) fn for_each_unowned_field<'a>(
    managed_set: Option<&Value>,
    mut rendered: Value,
    other_managers: &Owners<'a>,
    visit: &mut dyn FnMut(&str, &Owners<'a>),
) {
    json::remove_fields(&mut rendered, "", &["apiVersion", "kind"]);
    json::remove_fields(&mut rendered, "/metadata", &["name", "namespace"]);
    // `{}` would be a leaf, which denotes ownership of the whole object.
    let empty_set = json!({".": {}});
    let root_set = managed_set.filter(|field_set| **field_set != json!({})).unwrap_or(&empty_set);
    visit_unowned_fields(Some(root_set), &rendered, "", other_managers, visit);
}

pub(crate) fn is_empty_value(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_empty_value),
        Value::Array(items) => items.is_empty(),
        other => other.is_null(),
    }
}

/// Returns true if the serialized field set `managed_fields` contains every field of `rendered`.
pub fn owns_all_fields(managed_fields: &str, rendered: Value) -> bool {
    let mut owns_all = true;
    for_each_unowned_field(serde_json::from_str(managed_fields).ok().as_ref(), rendered, &[], &mut |_, _| {
        owns_all = false
    });
    owns_all
}

/// Removes from `rendered` the fields that `managed_fields` lacks, except the managed labels and annotations, so that
/// applying it reverts no drift. Returns true if `rendered` changed.
pub fn remove_unowned_fields(managed_fields: Option<&str>, rendered: &mut Value) -> bool {
    let original = rendered.clone();
    let mut pointers = Vec::new();
    let managed_set = managed_fields.and_then(|field_set| serde_json::from_str(field_set).ok());
    for_each_unowned_field(managed_set.as_ref(), original.clone(), &[], &mut |pointer, _| {
        pointers.push(pointer.to_owned())
    });
    // In reverse order, so that removing a list item shifts no index that is still needed.
    for (parent, name) in pointers.iter().rev().filter_map(|pointer| pointer.rsplit_once('/')) {
        match (rendered.pointer_mut(parent), name.parse::<usize>()) {
            (Some(Value::Array(items)), Ok(index)) if index < items.len() => {
                items.remove(index);
            }
            (Some(Value::Object(fields)), _) => {
                fields.remove(&unescape_pointer_segment(name));
            }
            _ => {}
        }
    }
    let mut metadata = original["metadata"].clone();
    for (pointer, managed_keys) in [
        ("/labels", &well_known::MEMBER_OBJECT_LABELS[..]),
        ("/annotations", &well_known::MEMBER_OBJECT_ANNOTATIONS[..]),
    ] {
        if let Some(map) = json::get_object_mut(&mut metadata, pointer) {
            // Keys in Karmada's domains are kept too, because the content hash excludes them.
            map.retain(|key, _| managed_keys.contains(&key.as_str()) || key.contains(".karmada.io"));
        }
    }
    json_patch::merge(rendered, &json!({"metadata": metadata}));
    *rendered != original
}

/// Builds the merge patch that adds `extra_fields` to Regatta's field set in `live`, and moves into it each field for
/// which `should_move(entry, path)` is true. Also returns whether any field was moved.
fn build_ownership_patch(
    live: &Value,
    extra_fields: &Value,
    should_move: impl Fn(&Value, &[&str]) -> bool,
) -> (Value, bool) {
    let metadata = &live["metadata"];
    let mut entries = Vec::new();
    let mut managed_set = extra_fields.clone();
    let mut has_moved_fields = false;
    for entry in json::get_items(&metadata["managedFields"]) {
        if is_regatta_apply(entry) {
            merge_field_sets(&mut managed_set, &entry["fieldsV1"]);
            continue;
        }
        let (moved, remaining) =
            partition_field_set(&entry["fieldsV1"], &mut Vec::new(), &mut |path| should_move(entry, path));
        has_moved_fields |= moved.is_some();
        merge_field_sets(&mut managed_set, &moved.unwrap_or_default());
        if let Some(remaining) = remaining {
            let mut entry = entry.clone();
            entry["fieldsV1"] = remaining;
            entries.push(entry);
        }
    }
    let api_version = &live["apiVersion"];
    entries.push(json!({"manager": well_known::FIELD_MANAGER, "operation": "Apply", "apiVersion": api_version, "fieldsType": "FieldsV1", "fieldsV1": managed_set}));
    let patch = json!({"metadata": {"uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"], "managedFields": entries}});
    (patch, has_moved_fields)
}

/// Splits `field_set` into the leaves for which `should_move` is true, and the others. An empty part is `None`.
fn partition_field_set<'a>(
    field_set: &'a Value,
    path: &mut Vec<&'a str>,
    should_move: &mut impl FnMut(&[&str]) -> bool,
) -> (Option<Value>, Option<Value>) {
    let Some(children) = field_set.as_object().filter(|children| !children.is_empty()) else {
        return if should_move(path) { (Some(json!({})), None) } else { (None, Some(json!({}))) };
    };
    let mut moved = None;
    let mut remaining = None;
    for (name, child) in children {
        path.push(name);
        let (child_moved, child_remaining) = partition_field_set(child, path, should_move);
        path.pop();
        for (parent_set, child_set) in [(&mut moved, child_moved), (&mut remaining, child_remaining)] {
            if let Some(child_set) = child_set {
                parent_set.get_or_insert_with(|| json!({}))[name] = child_set;
            }
        }
    }
    (moved, remaining)
}

fn merge_field_sets(field_set: &mut Value, other: &Value) {
    let (Some(field_set), Some(other)) = (field_set.as_object_mut(), other.as_object()) else { return };
    for (name, child) in other {
        merge_field_sets(field_set.entry(name).or_insert_with(|| json!({})), child);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unowned_field_is_drift() {
        let rendered = json!({
            "kind": "Pod",
            "metadata": {"name": "web", "labels": {"a": "b"}},
            "spec": {"containers": [{"name": "c", "image": "i", "args": ["x"], "resources": {}}], "set": [1], "unset": null},
        });
        let managed_set = json!({
            "f:metadata": {"f:labels": {"f:a": {}, "f:other": {}}},
            "f:spec": {"f:containers": {r#"k:{"name":"c"}"#: {".": {}, "f:name": {}, "f:image": {}, "f:args": {}}}, "f:set": {"v:1": {}, "v:2": {}}},
        });
        assert!(owns_all_fields(&managed_set.to_string(), rendered.clone()));
        for (pointer, unowned_field) in [
            ("/f:metadata/f:labels", "f:a"),
            (r#"/f:spec/f:containers/k:{"name":"c"}"#, "f:image"),
            (r#"/f:spec/f:containers/k:{"name":"c"}"#, "f:args"),
            ("/f:spec/f:set", "v:1"),
            ("/f:spec", "f:containers"),
        ] {
            let mut field_set = managed_set.clone();
            json::remove_fields(&mut field_set, pointer, &[unowned_field]);
            assert!(!owns_all_fields(&field_set.to_string(), rendered.clone()), "{unowned_field}");
        }
        assert!(!owns_all_fields("{}", rendered));
    }

    #[test]
    fn unowned_fields_are_removed_except_managed_metadata() {
        let managed_set = json!({"f:spec": {"f:kept": {}, "f:list": {r#"k:{"name":"b"}"#: {".": {}, "f:name": {}}}}});
        let mut rendered = json!({
            "metadata": {"name": "web", "labels": {"a/b": "1", well_known::MANAGED: "true"}},
            "spec": {"kept": 1, "lost": 1, "list": [{"name": "a"}, {"name": "b", "image": "1"}, {"name": "c"}]},
        });
        assert!(remove_unowned_fields(Some(&managed_set.to_string()), &mut rendered));
        let metadata = json!({"name": "web", "labels": {well_known::MANAGED: "true"}});
        assert_eq!(rendered, json!({"metadata": metadata, "spec": {"kept": 1, "list": [{"name": "b"}]}}));
        assert!(!remove_unowned_fields(Some(&managed_set.to_string()), &mut rendered));
    }
}
