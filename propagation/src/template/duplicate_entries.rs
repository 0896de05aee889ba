//! Removes redundant duplicate list entries from pod specs. Kubernetes accepts duplicate keys in these lists, but
//! server-side apply does not. A duplicate whose removal would change the pod is kept, so the member rejects it.

use crate::{json, kinds::pod_spec, object_key::GroupKind};
use serde_json::Value;
use std::collections::HashSet;

pub fn remove_redundant_entries(kind: &GroupKind, object: &mut Value) {
    let Some(spec) = pod_spec::get_pod_spec_pointer(kind).and_then(|pointer| object.pointer_mut(pointer)) else {
        return;
    };
    remove_redundant_items(spec, "imagePullSecrets", find_duplicate_items);
    remove_redundant_items(spec, "hostAliases", find_duplicate_items);
    for list in ["containers", "initContainers"] {
        for container in json::iter_items_mut(spec, list) {
            remove_redundant_items(container, "ports", find_duplicate_items);
            remove_redundant_items(container, "env", find_shadowed_variables);
        }
    }
}

/// `find_redundant` returns the indices to remove. It must take linear time, since a list can have 100,000 items.
fn remove_redundant_items(parent: &mut Value, list: &str, find_redundant: fn(&[Value]) -> HashSet<usize>) {
    let Some(items) = parent.get_mut(list).and_then(Value::as_array_mut).filter(|items| items.len() > 1) else {
        return;
    };
    let redundant = find_redundant(items);
    let mut indices = 0..;
    items.retain(|_| indices.next().is_some_and(|index| !redundant.contains(&index)));
}

fn find_duplicate_items(items: &[Value]) -> HashSet<usize> {
    let mut later_items = HashSet::new();
    (0..items.len()).rev().filter(|index| !later_items.insert(&items[*index])).collect()
}

/// Returns the indices of the definitions that have no effect. The last definition of a variable takes precedence, but
/// a value can refer to an earlier one as `$(NAME)`.
fn find_shadowed_variables(variables: &[Value]) -> HashSet<usize> {
    let mut shadowed = HashSet::new();
    // The names that are defined again before their next use.
    let mut redefined = HashSet::new();
    for (index, variable) in variables.iter().enumerate().rev() {
        if !redefined.insert(json::get_str(&variable["name"])) {
            shadowed.insert(index);
            continue;
        }
        for segment in json::get_str(&variable["value"]).split_inclusive(')').filter_map(|text| text.strip_suffix(')'))
        {
            for (_, name) in [segment.split_once("$("), segment.rsplit_once("$(")].into_iter().flatten() {
                redefined.remove(name);
            }
        }
    }
    shadowed
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn only_redundant_entries_are_removed() {
        let build_pod = |variables: &str, ports: Value| {
            let pairs = variables.split(' ').filter_map(|variable| variable.split_once('='));
            let env: Vec<_> = pairs.map(|(name, value)| json!({"name": name, "value": value})).collect();
            json!({"spec": {"containers": [{"env": env, "ports": ports}]}})
        };
        for (input, expected) in [
            ("A=1 B=2 A=3 A=4", "B=2 A=4"),
            ("A=1 A=2 B=$(A)", "A=2 B=$(A)"),
            ("A=1 B=$(A) A=2", "A=1 B=$(A) A=2"),
            ("A=1 A=$(A):2", "A=1 A=$(A):2"),
        ] {
            let unnamed_port = json!({"containerPort": 80});
            let named_port = json!({"containerPort": 80, "name": "web"});
            let mut object = build_pod(input, json!([unnamed_port, unnamed_port, named_port]));
            remove_redundant_entries(&GroupKind::new("", "Pod"), &mut object);
            assert_eq!(object, build_pod(expected, json!([unnamed_port, named_port])), "{input}");
        }
    }
}
