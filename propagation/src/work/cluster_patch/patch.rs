//! Computes and applies JSON patches in bounded memory and time.

use crate::limits::{Budget, LimitExceeded, MAX_BYTES, Size};
use json_patch::{CopyOperation, MoveOperation, Patch, PatchErrorKind, PatchOperation, ReplaceOperation};
use serde_json::Value;

/// Why a JSON patch cannot be applied.
#[derive(Debug, thiserror::Error)]
pub enum PatchError {
    #[error("operation {index} at {path} fails: {kind}")]
    OperationFailed { index: usize, path: String, kind: PatchErrorKind },
    #[error("the result {0}")]
    Limit(LimitExceeded),
}

impl From<LimitExceeded> for PatchError {
    fn from(exceeded: LimitExceeded) -> Self {
        Self::Limit(exceeded)
    }
}

/// The length of a serialized operation, less its path and value.
const OPERATION_BYTES: usize = 40;

/// Like [`json_patch::diff`], but replaces the whole document if the operations would cost more than that. Each
/// operation repeats its path, so a diff can be quadratic in the size of its inputs.
pub fn compute_bounded_diff(old: &Value, new: &Value) -> Patch {
    if estimate_diff_cost(old, new, OPERATION_BYTES) <= MAX_BYTES {
        return json_patch::diff(old, new);
    }
    Patch(vec![PatchOperation::Replace(ReplaceOperation { path: Default::default(), value: new.clone() })])
}

/// Returns the bytes of the diff apart from its values, plus the list items that applying it shifts.
/// `operation_cost` is the cost of one operation at the path of `old` and `new`.
fn estimate_diff_cost(old: &Value, new: &Value, operation_cost: usize) -> usize {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            let changed = new.iter().map(|(key, new_field)| match old.get(key) {
                Some(old_field) => estimate_diff_cost(old_field, new_field, operation_cost + key.len() + 1),
                None => operation_cost + key.len(),
            });
            let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| operation_cost + key.len());
            changed.chain(removed).fold(0, usize::saturating_add)
        }
        (Value::Array(old), Value::Array(new)) => {
            let removed_count = old.len().saturating_sub(new.len());
            let resize_cost = old.len().abs_diff(new.len()).saturating_mul(operation_cost + removed_count);
            let changed = old.iter().zip(new).map(|(old, new)| estimate_diff_cost(old, new, operation_cost + 2));
            changed.fold(resize_cost, usize::saturating_add)
        }
        _ if old == new => 0,
        _ => operation_cost,
    }
}

/// Applies a webhook's patch, checking the limits before each operation: each `copy` can double the size of `object`,
/// and each `move` its depth. After an error, `object` is partly patched.
pub fn apply_bounded_patch(object: &mut Value, patch: &Patch) -> Result<(), PatchError> {
    let mut budget = Budget::default();
    for (index, operation) in patch.iter().enumerate() {
        let (added, source) = match operation {
            PatchOperation::Add(add) => (Some(&add.value), None),
            PatchOperation::Replace(replace) => (Some(&replace.value), None),
            PatchOperation::Copy(CopyOperation { from, .. }) | PatchOperation::Move(MoveOperation { from, .. }) => {
                (object.pointer(from.as_str()), Some(from.as_str()))
            }
            PatchOperation::Remove(_) | PatchOperation::Test(_) => (None, None),
        };
        let path = operation.path();
        budget.reserve_size(added.map(Size::from_value).unwrap_or_default(), path.count())?;
        for edited in source.into_iter().chain([path.as_str()]) {
            let parent = edited.rsplit_once('/').and_then(|(parent, _)| object.pointer(parent));
            // The items after the index are shifted.
            budget.charge_work(parent.and_then(Value::as_array).map_or(0, Vec::len))?;
        }
        json_patch::patch_unsafe(object, std::slice::from_ref(operation))
            .map_err(|error| PatchError::OperationFailed { index, path: path.to_string(), kind: error.kind })?;
    }
    Ok(budget.check_object(object)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::nest_objects;
    use serde_json::json;

    #[test]
    fn diff_size_is_at_most_proportional_to_its_result() {
        let long_key = "k".repeat(100_000);
        for (old, new, operation_count) in [
            (json!({"a": [1, 2], "b": 1}), json!({"a": [3], "c": 1}), 4),
            (json!({&long_key: vec![0; 10_000]}), json!({&long_key: vec![1; 10_000]}), 1),
            (json!({"a": vec![0; 50_000]}), json!({"a": []}), 1),
        ] {
            let patch = compute_bounded_diff(&old, &new);
            let mut patched = old;
            assert_eq!(patch.len(), operation_count);
            let reparsed: Patch = serde_json::from_str(&json!(patch).to_string()).unwrap();
            json_patch::patch(&mut patched, &reparsed).unwrap();
            assert!(patched == new);
        }
    }

    #[test]
    fn patch_fails_at_a_limit() {
        let copy_root = |index: usize| json!({"op": "copy", "from": "", "path": format!("/{index}")});
        let add_nested =
            |index: usize| json!({"op": "add", "path": "/a".repeat(100 * index + 1), "value": nest_objects(100)});
        for (operations, limit) in [
            ((0..64).map(copy_root).collect::<Value>(), "4 MiB"),
            ((0..50).map(add_nested).collect(), "120 nesting levels"),
        ] {
            let mut object = json!({"text": "x".repeat(1000)});
            let error = apply_bounded_patch(&mut object, &serde_json::from_value(operations).unwrap()).unwrap_err();
            assert_eq!(error.to_string(), format!("the result exceeds the limit of {limit}"));
        }
    }
}
