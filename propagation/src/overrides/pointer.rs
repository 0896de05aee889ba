//! The `add`, `replace` and `remove` operations of JSON Patch. A negative index counts from the end of a list.

use super::EditError;
use crate::limits::{Budget, Size};
use regatta_crds::overrides::Operator;
use serde_json::Value;

/// A JSON-like tree that a pointer can address.
pub(super) trait Tree: Sized {
    fn from_json(value: &Value) -> Self;
    fn as_list_mut(&mut self) -> Option<&mut Vec<Self>>;
    fn get_field_mut(&mut self, key: &str) -> Option<&mut Self>;
    /// Returns `None` if `self` is not an object.
    fn insert_field(&mut self, key: String, value: Self) -> Option<()>;
    fn remove_field(&mut self, key: &str) -> Option<Self>;
}

impl Tree for Value {
    fn from_json(value: &Value) -> Self {
        value.clone()
    }

    fn as_list_mut(&mut self) -> Option<&mut Vec<Self>> {
        self.as_array_mut()
    }

    fn get_field_mut(&mut self, key: &str) -> Option<&mut Self> {
        self.get_mut(key)
    }

    fn insert_field(&mut self, key: String, value: Self) -> Option<()> {
        self.as_object_mut()?.insert(key, value);
        Some(())
    }

    fn remove_field(&mut self, key: &str) -> Option<Self> {
        self.as_object_mut()?.remove(key)
    }
}

pub(super) fn count_segments(path: &str) -> usize {
    path.matches('/').count()
}

fn parse_segments(path: &str) -> impl Iterator<Item = String> {
    path.split('/').skip(1).map(|segment| segment.replace("~1", "/").replace("~0", "~"))
}

/// Parses `segment` as an index into a list of `length` items. Returns `None` if it is out of range.
fn resolve_index(segment: &str, length: usize) -> Option<usize> {
    let index: isize = segment.parse().ok()?;
    if index < 0 {
        length.checked_add_signed(index)
    } else {
        Some(index.unsigned_abs()).filter(|index| *index < length)
    }
}

fn find_node_mut<'a, T: Tree>(document: &'a mut T, path: &str) -> Option<&'a mut T> {
    parse_segments(path).try_fold(document, |parent, segment| match parent.as_list_mut().map(|items| items.len()) {
        Some(length) => parent.as_list_mut()?.get_mut(resolve_index(&segment, length)?),
        None => parent.get_field_mut(&segment),
    })
}

pub(super) fn get_string_mut<'a>(document: &'a mut Value, path: &str) -> Result<&'a mut String, EditError> {
    match find_node_mut(document, path) {
        Some(Value::String(text)) => Ok(text),
        Some(_) => Err(EditError::NotString { path: path.into() }),
        None => Err(EditError::PathNotFound { path: path.into() }),
    }
}

/// Applies `operator` with `value` at `path` in `document`. An error contains the path or the exceeded limit.
pub(super) fn apply_edit<T: Tree>(
    document: &mut T,
    operator: Operator,
    path: &str,
    value: Option<&Value>,
    budget: &mut Budget,
) -> Result<(), EditError> {
    let value = value.unwrap_or(&Value::Null);
    let mut size = Size::from_value(value);
    size.bytes += path.len();
    budget.reserve_size(size, count_segments(path))?;
    let value = T::from_json(value);
    let build_not_found_error = || EditError::PathNotFound { path: path.into() };
    if operator == Operator::Replace {
        *find_node_mut(document, path).ok_or_else(build_not_found_error)? = value;
        return Ok(());
    }
    let (Some((parent_path, _)), Some(last_segment)) = (path.rsplit_once('/'), parse_segments(path).last()) else {
        if operator != Operator::Add {
            return Err(EditError::RootRemoval);
        }
        *document = value;
        return Ok(());
    };
    let mut parent = find_node_mut(document, parent_path);
    if let Some(items) = parent.as_mut().and_then(|parent| parent.as_list_mut()) {
        // The items after the index are shifted.
        budget.charge_work(items.len())?;
        if operator == Operator::Remove {
            let index = resolve_index(&last_segment, items.len()).ok_or_else(build_not_found_error)?;
            items.remove(index);
            return Ok(());
        }
        let index = if last_segment == "-" { Some(items.len()) } else { resolve_index(&last_segment, items.len() + 1) };
        let index = index.ok_or_else(|| EditError::InvalidIndex { path: path.into() })?;
        items.insert(index, value);
        return Ok(());
    }
    if operator == Operator::Remove {
        parent.and_then(|parent| parent.remove_field(&last_segment)).ok_or_else(build_not_found_error)?;
        return Ok(());
    }
    parent
        .and_then(|parent| parent.insert_field(last_segment, value))
        .ok_or_else(|| EditError::ParentNotFound { path: path.into(), parent_path: parent_path.into() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use Operator::{Add, Remove, Replace};
    use serde_json::json;

    #[test]
    fn edits_follow_json_patch() {
        for (operator, path, expected) in [
            (Add, "/l/-", Some(json!({"l": [1, 2, 0], "a/~": 3}))),
            (Add, "/l/0", Some(json!({"l": [0, 1, 2], "a/~": 3}))),
            (Add, "/l/2", Some(json!({"l": [1, 2, 0], "a/~": 3}))),
            (Add, "/l/-1", Some(json!({"l": [1, 2, 0], "a/~": 3}))),
            (Add, "/l", Some(json!({"l": 0, "a/~": 3}))),
            (Add, "/l/3", None),
            (Add, "/x/y", None),
            (Replace, "/l/-1", Some(json!({"l": [1, 0], "a/~": 3}))),
            (Replace, "/a~1~0", Some(json!({"l": [1, 2], "a/~": 0}))),
            (Replace, "/l/-", None),
            (Replace, "/x", None),
            (Remove, "/l/-2", Some(json!({"l": [2], "a/~": 3}))),
            (Remove, "/l/-3", None),
            (Remove, "/x", None),
            (Remove, "", None),
        ] {
            let mut document = json!({"l": [1, 2], "a/~": 3});
            let result = apply_edit(&mut document, operator, path, Some(&json!(0)), &mut Budget::default());
            assert_eq!(result.ok().map(|()| document), expected, "{operator:?} {path}");
        }
    }
}
