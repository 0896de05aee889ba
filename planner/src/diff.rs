//! A human-readable diff of two versions of an object.

use regatta_propagation::yaml;
use serde_json::{Map, Value};
use similar::TextDiff;
use std::time::Duration;

/// Replaces a Secret's values with placeholders that show only whether each has changed. Annotations are redacted too,
/// since kubectl and other tools copy the data into them.
fn redact_values(old: &mut Value, new: &mut Value) {
    for pointer in ["/data", "/stringData", "/metadata/annotations"] {
        let originals = [&*old, &*new].map(|object| object.pointer(pointer).cloned().unwrap_or_default());
        for (object, other, placeholder) in
            [(&mut *old, &originals[1], "*** (before)"), (&mut *new, &originals[0], "*** (after)")]
        {
            match object.pointer_mut(pointer) {
                Some(Value::Object(values)) => {
                    for (key, value) in values {
                        let is_changed = other.get(key).is_some_and(|other| other != value);
                        *value = if is_changed { placeholder } else { "***" }.into();
                    }
                }
                Some(malformed) => *malformed = "***".into(),
                None => {}
            }
        }
    }
}

/// Removes the fields that are equal in `old` and `new`, except `name` fields, which identify the remaining ones.
/// Splits multi-line strings into lists of lines.
fn prune_common_fields(old: &mut Value, new: &mut Value) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            let is_common = |name: &String, other: &Map<String, Value>, value: &Value| {
                name != "name" && other.get(name) == Some(value)
            };
            old.retain(|name, value| !(is_common(name, new, value) && new.remove(name).is_some()));
            for (name, old) in old {
                if let Some(new) = new.get_mut(name) {
                    prune_common_fields(old, new);
                }
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            for (old, new) in old.iter_mut().zip(new) {
                if old["name"] == new["name"] {
                    prune_common_fields(old, new);
                }
            }
        }
        (old, new)
            if [&old, &new].iter().all(|value| value.as_str().is_some_and(|value| value.trim_end().contains('\n'))) =>
        {
            for value in [old, new] {
                *value = value.as_str().unwrap_or_default().split('\n').collect();
            }
        }
        _ => {}
    }
}

/// Returns the lines of a unified diff of `old` and `new` as YAML, with Secret values redacted.
pub fn diff_objects(mut old: Value, mut new: Value) -> String {
    if [&old, &new].iter().any(|object| object["kind"] == "Secret" && object["apiVersion"] == "v1") {
        redact_values(&mut old, &mut new);
    }
    prune_common_fields(&mut old, &mut new);
    // An object that cannot be serialized as YAML falls back to JSON, since an empty string would hide the difference.
    let [old, new] =
        [old, new].map(|object| yaml::serialize_value(&object).unwrap_or_else(|_| format!("{object:#}\n")));
    let diff = TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(&old, &new);
    let format_hunk = |group: &Vec<_>| {
        let lines = group.iter().flat_map(|operation| diff.iter_changes(operation));
        lines.map(|line| format!("{} {line}", line.tag())).collect::<String>()
    };
    diff.grouped_ops(8).iter().map(format_hunk).collect::<Vec<_>>().join("  ...\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn diff_contains_only_paths_to_changed_fields() {
        let build_pod =
            |image| json!({"kind": "Pod", "spec": {"containers": [{"name": "app", "image": image, "args": ["x"]}]}});
        assert_eq!(
            diff_objects(build_pod("a"), build_pod("b")),
            "  spec:\n    containers:\n-   - image: a\n+   - image: b\n      name: app\n"
        );
        let build_config = |content| json!({"data": {"file": content}});
        assert_contains(
            &diff_objects(build_config("one\ntwo\n"), build_config("one\nthree\n")),
            "    - one\n-   - two\n+   - three\n",
        );
    }

    fn assert_contains(actual: &str, expected: &str) {
        assert!(actual.contains(expected), "{actual}");
    }

    #[test]
    fn secret_values_are_redacted() {
        let secret = |data: Value| {
            let metadata =
                json!({"annotations": {"kubectl.kubernetes.io/last-applied-configuration": data.to_string()}});
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data, "stringData": data})
        };
        for new in [json!({"same": "hush1", "changed": "hush3", "added": "hush4"}), json!("hush5"), json!(null)] {
            let diff = diff_objects(secret(json!({"same": "hush1", "changed": "hush2", "gone": "hush6"})), secret(new));
            assert!(!diff.contains("hush") && diff.contains("changed") && diff.contains("gone"), "{diff}");
        }
    }
}
