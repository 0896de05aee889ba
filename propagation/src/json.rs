//! Accessors for JSON values. On a value of an unexpected type, reads return a default and edits have no effect.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Map, Value, value::RawValue};
use std::collections::BTreeMap;

/// The unparsed top-level fields of a JSON object. They are not subject to the parser's depth limit.
pub type RawFields<'a> = BTreeMap<String, &'a RawValue>;

/// Parses only the top-level field `name` of the object `json`. A missing field is parsed as null.
pub fn parse_field<'a, T: Deserialize<'a>>(json: &'a str, name: &str) -> serde_json::Result<T> {
    let mut fields: RawFields<'a> = serde_json::from_str(json)?;
    serde_json::from_str(fields.remove(name).map_or("null", RawValue::get))
}

/// Reads the metadata of an object that cannot be parsed as a whole. It omits `managedFields`, which nest as deep as
/// the object, and whose timestamps a client can set out of range.
pub fn parse_metadata(json: &str) -> serde_json::Result<ObjectMeta> {
    let mut metadata: RawFields = parse_field(json, "metadata")?;
    metadata.remove("managedFields");
    serde_json::from_str(&serde_json::to_string(&metadata)?)
}

/// Returns `depth` nested objects.
#[cfg(test)]
pub(crate) fn nest_objects(depth: usize) -> Value {
    (0..depth).fold(Value::from(1), |inner, _| Value::from_iter([("a", inner)]))
}

/// Returns null if `raw` is `None` or exceeds the parser's depth limit.
pub fn parse_raw(raw: Option<&RawValue>) -> Value {
    raw.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}

/// Removes `fields` from the object at `pointer`.
pub fn remove_fields(value: &mut Value, pointer: &str, fields: &[&str]) {
    if let Some(object) = get_object_mut(value, pointer) {
        for field in fields {
            object.remove(*field);
        }
    }
}

pub fn get_object_mut<'a>(value: &'a mut Value, pointer: &str) -> Option<&'a mut Map<String, Value>> {
    value.pointer_mut(pointer)?.as_object_mut()
}

/// Returns the items of `value`, or an empty slice if it is not an array.
pub fn get_items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Returns `value` as a string, or `""` if it has another type.
pub fn get_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Yields the items of the array `parent[list]` that are objects.
pub fn iter_items_mut<'a>(parent: &'a mut Value, list: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    parent.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten().filter(|item| item.is_object())
}

/// Sets the field at `pointer` to `new_value`, creating missing parent objects.
pub fn set_field(value: &mut Value, pointer: &str, new_value: Value) {
    let mut target = value;
    for segment in pointer.split('/').skip(1) {
        if !target.is_object() && !target.is_null() {
            return;
        }
        target = &mut target[segment];
    }
    *target = new_value;
}

/// Returns the entry of `status.conditions` with type `type_`.
pub fn find_condition<'a>(status: &'a Value, type_: &str) -> Option<&'a Value> {
    get_items(&status["conditions"]).iter().find(|condition| condition["type"] == type_)
}

pub fn is_condition_true(status: &Value, type_: &str) -> bool {
    find_condition(status, type_).is_some_and(|condition| condition["status"] == "True")
}

/// Returns the integer `status[field]`, or 0 if it is missing: Kubernetes omits zero counts.
pub fn get_count(status: &Value, field: &str) -> i64 {
    status[field].as_i64().unwrap_or(0)
}

/// Returns the JSON merge patch that transforms `old` into `new`.
pub fn create_merge_patch(old: &Value, new: &Value) -> Value {
    let (Some(old), Some(new)) = (old.as_object(), new.as_object()) else { return new.clone() };
    let removed = old.keys().filter(|name| !new.contains_key(*name)).map(|name| (name.as_str(), Value::Null));
    let changed = new.iter().filter(|(name, value)| old.get(*name) != Some(value));
    let changed =
        changed.map(|(name, value)| (name.as_str(), create_merge_patch(old.get(name).unwrap_or(&Value::Null), value)));
    removed.chain(changed).collect()
}
