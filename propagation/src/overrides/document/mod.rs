//! `fieldOverrider`: edits a JSON or YAML document inside a string, and leaves its other values as they are.

mod json;
mod yaml;

use super::{
    EditError,
    pointer::{self, Tree},
};
use crate::limits::{Budget, Size};
use regatta_crds::overrides::FieldOverrider;
use serde_json::Value;
use std::collections::BTreeMap;

/// Unlike [`Value`], it can hold a scalar whose meaning depends on the program that reads the document.
#[derive(Clone)]
enum Node {
    /// A string, a null, or a scalar from a patch.
    Scalar(Value),
    /// The source text of a scalar such as `1e3`, `0644` or `yes`.
    Verbatim(String),
    List(Vec<Node>),
    Map(BTreeMap<String, Entry>),
    /// A node with a YAML tag.
    Tagged(String, Box<Node>),
}

#[derive(Clone)]
struct Entry {
    /// The key is a YAML scalar such as `404` or `on`, which quotes would turn into a string.
    is_key_verbatim: bool,
    value: Node,
}

impl From<Node> for Entry {
    fn from(value: Node) -> Self {
        Self { is_key_verbatim: false, value }
    }
}

impl Node {
    fn measure_size(&self) -> Size {
        let mut size = Size::EMPTY_COLLECTION;
        match self {
            Self::Scalar(value) => size = Size::from_value(value),
            Self::Verbatim(text) => size = Size::from_scalar_length(text.len()),
            Self::List(items) => {
                for item in items {
                    size.add_child("", item.measure_size());
                }
            }
            Self::Map(entries) => {
                for (key, entry) in entries {
                    size.add_child(key, entry.value.measure_size());
                }
            }
            Self::Tagged(tag, node) => {
                size = node.measure_size();
                size.bytes += tag.len();
            }
        }
        size
    }

    fn as_map_mut(&mut self) -> Option<&mut BTreeMap<String, Entry>> {
        match self {
            Self::Map(entries) => Some(entries),
            Self::Tagged(_, node) => node.as_map_mut(),
            _ => None,
        }
    }
}

impl Tree for Node {
    fn from_json(value: &Value) -> Self {
        match value {
            Value::Array(items) => Self::List(items.iter().map(Self::from_json).collect()),
            Value::Object(fields) => {
                Self::Map(fields.iter().map(|(key, field)| (key.clone(), Self::from_json(field).into())).collect())
            }
            scalar => Self::Scalar(scalar.clone()),
        }
    }

    fn as_list_mut(&mut self) -> Option<&mut Vec<Self>> {
        match self {
            Self::List(items) => Some(items),
            Self::Tagged(_, node) => node.as_list_mut(),
            _ => None,
        }
    }

    fn get_field_mut(&mut self, key: &str) -> Option<&mut Self> {
        Some(&mut self.as_map_mut()?.get_mut(key)?.value)
    }

    fn insert_field(&mut self, key: String, value: Self) -> Option<()> {
        match self.get_field_mut(&key) {
            Some(existing) => *existing = value,
            None => {
                self.as_map_mut()?.insert(key, value.into());
            }
        }
        Some(())
    }

    fn remove_field(&mut self, key: &str) -> Option<Self> {
        Some(self.as_map_mut()?.remove(key)?.value)
    }
}

/// Applies `overrider` to the document in `object`. An error contains the path, but no content of the document.
pub fn apply_overrider(overrider: &FieldOverrider, object: &mut Value, budget: &mut Budget) -> Result<(), EditError> {
    let path = &overrider.field_path;
    let text = pointer::get_string_mut(object, path)?;
    *text = rewrite_document(overrider, text, budget)
        .map_err(|cause| EditError::InDocument { path: path.clone(), cause: Box::new(cause) })?;
    Ok(())
}

fn rewrite_document(overrider: &FieldOverrider, text: &str, budget: &mut Budget) -> Result<String, EditError> {
    let is_json = !overrider.json.is_empty();
    let source = text.strip_prefix('\u{feff}').unwrap_or(text);
    budget.charge_work(overrider.field_path.len() + source.len())?;
    let mut document =
        if is_json { json::parse_document(source, budget)? } else { yaml::parse_document(source, budget)? };
    for patch in overrider.json.iter().chain(&overrider.yaml) {
        pointer::apply_edit(&mut document, patch.operator, &patch.sub_path, patch.value.as_ref(), budget)?;
    }
    let size = document.measure_size();
    size.check_limits()?;
    let max_indentation_bytes = if is_json { 0 } else { 2 * size.depth * size.values };
    budget.charge_work(size.to_work() + max_indentation_bytes)?;
    let output = if is_json { json::write_document(&document)? } else { yaml::write_document(&document)? };
    budget.reserve_size(Size::from_scalar_length(output.len().saturating_sub(text.len())), 0)?;
    Ok(output)
}

#[cfg(test)]
mod tests;
