//! Reads and writes embedded JSON. Numbers keep their source text.

use super::{EditError, Node};
use crate::{
    json::RawFields,
    limits::{Budget, Size, WORK_PER_VALUE},
};
use serde::{Serialize, Serializer, ser::Error};
use serde_json::value::RawValue;

pub fn parse_document(text: &str, budget: &mut Budget) -> Result<Node, EditError> {
    let root: &RawValue = serde_json::from_str(text)
        .map_err(|error| EditError::InvalidJson { line: error.line(), column: error.column() })?;
    Size::from_json(text).check_limits().map_err(EditError::DocumentLimit)?;
    parse_node(root, budget)
}

fn parse_node(raw: &RawValue, budget: &mut Budget) -> Result<Node, EditError> {
    let text = raw.get();
    // Each level scans its text again.
    budget.charge_work(WORK_PER_VALUE + text.len())?;
    // The syntax has been checked, but not the content of escape sequences.
    let to_edit_error = |_| EditError::UnpairedSurrogate;
    Ok(match text.as_bytes().first() {
        Some(b'{') => {
            let fields: RawFields = serde_json::from_str(text).map_err(to_edit_error)?;
            let entries = fields.into_iter().map(|(key, field)| Ok((key, parse_node(field, budget)?.into())));
            Node::Map(entries.collect::<Result<_, EditError>>()?)
        }
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(text).map_err(to_edit_error)?;
            Node::List(items.into_iter().map(|item| parse_node(item, budget)).collect::<Result<_, _>>()?)
        }
        Some(b'"') => Node::Scalar(serde_json::from_str(text).map_err(to_edit_error)?),
        _ => Node::Verbatim(text.to_owned()),
    })
}

/// Writes compact JSON with sorted keys.
pub fn write_document(document: &Node) -> Result<String, EditError> {
    serde_json::to_string(&AsJson(document)).map_err(|_| EditError::JsonSerialization)
}

struct AsJson<'a>(&'a Node);

impl Serialize for AsJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Node::Scalar(value) => value.serialize(serializer),
            Node::Verbatim(text) => {
                serde_json::from_str::<&RawValue>(text).map_err(S::Error::custom)?.serialize(serializer)
            }
            Node::List(items) => serializer.collect_seq(items.iter().map(AsJson)),
            Node::Map(entries) => {
                serializer.collect_map(entries.iter().map(|(key, entry)| (key, AsJson(&entry.value))))
            }
            Node::Tagged(_, node) => AsJson(node).serialize(serializer),
        }
    }
}
