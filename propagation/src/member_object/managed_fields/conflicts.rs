//! Finds live values that are mutually exclusive with rendered ones, such as a live `valueFrom` and a rendered `value`.
//!
//! An apply merges with the fields of other managers, so the result can be invalid although the template is valid. The
//! member's error response lists the invalid fields. Once Regatta owns the conflicting values, the same apply removes
//! them.

use super::{ListIndex, adoption::is_retained, build_ownership_patch, merge_field_sets};
use crate::{json, member_object::drift::project_desired_fields, object_key::GroupKind};
use serde_json::{Value, json};

/// The `FieldsV1` names that lead to a field or a list item.
pub type FieldPath = Vec<String>;

#[derive(Clone, Copy, PartialEq)]
enum Segment<'a> {
    Field(&'a str),
    /// Any item of a list. An index in a rejection refers to the merged list, which is not known.
    Item,
}

/// Parses a path like `spec.ports[1].name`. It ends before a map key, as in `data[key]`.
fn parse_segments(field: &str) -> Vec<Segment<'_>> {
    let mut segments = Vec::new();
    for component in field.split('.') {
        let (name, subscript) = component.split_once('[').unwrap_or((component, ""));
        segments.push(Segment::Field(name));
        if subscript.trim_end_matches(']').parse::<usize>().is_ok() {
            segments.push(Segment::Item);
        } else if !subscript.is_empty() {
            break;
        }
    }
    segments
}

/// A map or list that both the live and the rendered object have.
struct Node<'a> {
    path: FieldPath,
    live: &'a Value,
    rendered: &'a Value,
    /// The union of all managers' field sets at `path`. It has no children if the value is atomic.
    owned: &'a Value,
}

impl<'a> Node<'a> {
    fn join_path(&self, name: &str) -> FieldPath {
        self.path.iter().cloned().chain([name.to_owned()]).collect()
    }

    fn get_child(&self, field: &str) -> Option<Self> {
        let name = format!("f:{field}");
        let live = self.live.get(field)?;
        let rendered = self.rendered.get(field)?;
        let owned = self.owned.get(&name)?;
        Some(Self { path: self.join_path(&name), live, rendered, owned })
    }

    /// Lists the live items. `rendered` is null for an item that the rendered list lacks.
    fn list_items(&self) -> Vec<Self> {
        let index = ListIndex::new(self.owned);
        let live_items = index.match_items(json::get_items(self.live));
        let rendered_items = index.match_items(json::get_items(self.rendered));
        let pair_item = |(name, owned): (&String, &'a Value)| {
            let live = *live_items.get(name.as_str())?;
            let rendered = rendered_items.get(name.as_str()).copied().unwrap_or(&Value::Null);
            Some(Self { path: self.join_path(name), live, rendered, owned })
        };
        self.owned.as_object().into_iter().flatten().filter_map(pair_item).collect()
    }

    /// Lists the nodes at `segments` that the apply changes. The others are valid, since the member has stored them.
    fn find_changed(&self, segments: &[Segment]) -> Vec<Self> {
        let Some((first, rest)) = segments.split_first() else {
            let is_changed =
                !self.rendered.is_null() && project_desired_fields(self.rendered, self.live) != *self.rendered;
            return if is_changed { vec![Self { path: self.path.clone(), ..*self }] } else { Vec::new() };
        };
        let children = match first {
            Segment::Field(field) => self.get_child(field).into_iter().collect(),
            Segment::Item => self.list_items(),
        };
        children.iter().flat_map(|child| child.find_changed(rest)).collect()
    }

    /// Lists the fields that only the member has and that pass `predicate`, down to `depth` levels of maps.
    fn find_foreign_fields(&self, depth: usize, predicate: &dyn Fn(&str, &Value) -> bool) -> Vec<FieldPath> {
        let mut paths = Vec::new();
        if self.owned.as_object().is_none_or(serde_json::Map::is_empty) {
            return paths;
        }
        for (field, value) in self.live.as_object().into_iter().flatten() {
            if self.path.is_empty() && matches!(field.as_str(), "metadata" | "status") {
                continue;
            }
            if self.rendered[field].is_null() {
                if predicate(field, value) {
                    paths.push(self.join_path(&format!("f:{field}")));
                }
            } else if depth > 1
                && let Some(child) = self.get_child(field)
            {
                paths.extend(child.find_foreign_fields(depth - 1, predicate));
            }
        }
        paths
    }

    /// Lists the items that only the live list has, and that conflict with a rendered item in `field`.
    fn find_duplicate_items(&self, field: &str) -> Vec<FieldPath> {
        let is_incompatible = |live_item: &Value, rendered_item: &Value| match rendered_item[field].is_null() {
            // A port without a name must be the only one.
            true => field == "name",
            false => rendered_item[field] == live_item[field],
        };
        let mut items = self.list_items();
        items.retain(|item| {
            item.rendered.is_null()
                && json::get_items(self.rendered).iter().any(|rendered_item| is_incompatible(item.live, rendered_item))
        });
        items.into_iter().map(|item| item.path).collect()
    }
}

/// Lists the groups of the member's fields that could make `invalid_field` invalid, from the narrowest to the widest.
fn list_candidate_groups(root: &Node, invalid_field: &str) -> [Vec<FieldPath>; 5] {
    let segments = parse_segments(invalid_field);
    let find_fields = |segments: &[Segment], depth, predicate: &dyn Fn(&str, &Value) -> bool| -> Vec<FieldPath> {
        root.find_changed(segments).iter().flat_map(|node| node.find_foreign_fields(depth, predicate)).collect()
    };
    let nested = find_fields(&segments, 2, &|_, _| true);
    let Some((Segment::Field(name), parent)) = segments.split_last() else {
        return [nested, Vec::new(), Vec::new(), Vec::new(), Vec::new()];
    };
    let duplicates = match parent.split_last() {
        Some((Segment::Item, list)) => {
            root.find_changed(list).iter().flat_map(|node| node.find_duplicate_items(name)).collect()
        }
        _ => Vec::new(),
    };
    [
        // Some validation messages capitalize the field's name.
        find_fields(parent, 1, &|field, _| field.eq_ignore_ascii_case(name)),
        duplicates,
        nested,
        // The alternatives of a union are mostly objects, such as a probe's handlers beside its numeric settings.
        find_fields(parent, 1, &|_, value| value.is_object()),
        find_fields(parent, 2, &|_, _| true),
    ]
}

/// Returns the fields of `live` to remove next so that `rendered` can be applied. `invalid_fields` are the paths in the
/// member's rejection, and `removed` the fields whose removal did not suffice.
pub fn find_conflicting_fields(
    kind: &GroupKind,
    live: &Value,
    rendered: &Value,
    invalid_fields: &[&str],
    removed: &[FieldPath],
) -> Vec<FieldPath> {
    let mut owned = json!({});
    for entry in json::get_items(&live["metadata"]["managedFields"]) {
        merge_field_sets(&mut owned, &entry["fieldsV1"]);
    }
    let root = Node { path: Vec::new(), live, rendered, owned: &owned };
    let is_removable = |path: &FieldPath| {
        let names: Vec<_> = path.iter().map(String::as_str).collect();
        !removed.contains(path) && !is_retained(kind, &live["metadata"], &names)
    };
    let mut paths = Vec::new();
    for invalid_field in invalid_fields {
        let mut groups = list_candidate_groups(&root, invalid_field).into_iter();
        let narrowest = groups.find(|group| group.iter().any(is_removable));
        paths.extend(narrowest.into_iter().flatten().filter(is_removable));
    }
    paths.sort();
    paths.dedup();
    paths
}

/// Returns the merge patch that makes Regatta the sole owner of `paths` in `live`.
pub fn build_takeover_patch(live: &Value, paths: &[FieldPath]) -> Value {
    // A defaulted value has no owner to take it from.
    let mut takeover_fields = json!({});
    for path in paths {
        let field_set = path.iter().rev().fold(json!({".": {}}), |child_set, name| json!({name: child_set}));
        merge_field_sets(&mut takeover_fields, &field_set);
    }
    let should_move = |_: &Value, field: &[&str]| {
        paths.iter().any(|path| {
            path.len() <= field.len() && path.iter().zip(field).all(|(expected, actual)| expected == actual)
        })
    };
    build_ownership_patch(live, &takeover_fields, should_move).0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn candidates_widen_from_the_invalid_field_to_its_siblings() {
        let (rendered_key, live_key) = (r#"k:{"port":80}"#, r#"k:{"port":81}"#);
        let owned = json!({"f:spec": {
            "f:probe": {"f:exec": {}, "f:delay": {}},
            "f:unchanged": {"f:ours": {}, "f:theirs": {}},
            "f:ports": {rendered_key: {}, live_key: {}, r#"k:{"port":9}"#: {}},
        }});
        let live = json!({"metadata": {"managedFields": [{"fieldsV1": owned}]}, "spec": {
            "probe": {"exec": {"command": ["x"]}, "delay": 5},
            "unchanged": {"ours": 1, "theirs": 1},
            "ports": [{"name": "http", "port": 81}, {"name": "metrics", "port": 9}],
        }});
        let rendered = json!({"spec": {
            "probe": {"httpGet": {"port": 80}}, "unchanged": {"ours": 1}, "ports": [{"name": "http", "port": 80}],
        }});
        for (invalid_field, expected) in [
            ("spec.probe.httpGet", vec!["f:exec", "f:delay"]),
            ("spec.probe.Delay", vec!["f:delay", "f:exec"]),
            ("spec.ports[2].name", vec![live_key]),
            ("spec.unchanged.theirs", vec![]),
            ("metadata.labels[a.b/c]", vec![]),
        ] {
            let mut removed = Vec::new();
            for _ in 0..5 {
                let kind = GroupKind::new("toys", "Kite");
                removed.extend(find_conflicting_fields(&kind, &live, &rendered, &[invalid_field], &removed));
            }
            let names: Vec<_> = removed.iter().map(|path| path.last().unwrap().as_str()).collect();
            assert_eq!(names, expected, "{invalid_field}");
        }
    }
}
