//! Reads and writes embedded YAML. Aliases and merge keys are expanded; tags and unquoted scalars are preserved.

use super::{EditError, Entry, Node};
use crate::{
    limits::{Budget, LimitExceeded, MAX_BYTES, Size},
    yaml::get_serializer_options,
};
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::Value;
use serde_saphyr::{
    Tagged,
    granit_parser::{Event, Parser, ScalarStyle, Tag, options},
    quote_scalar,
};
use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    fmt,
};

const MERGE_KEY: &str = "<<";

/// Parses an empty `text` as an empty mapping.
pub fn parse_document(text: &str, budget: &mut Budget) -> Result<Node, EditError> {
    let mut builder =
        Builder { budget, size: Size::default(), open_collections: Vec::new(), anchors: HashMap::new(), root: None };
    for event in Parser::new_from_str_with_options(text, options! { emit_comments: false }) {
        // The parser's message may quote the document.
        let (event, _) = event.map_err(|error| EditError::InvalidYaml {
            line: error.marker().line(),
            column: error.marker().col() + 1,
        })?;
        builder.handle_event(event)?;
    }
    Ok(builder.root.unwrap_or(Node::Map(BTreeMap::new())))
}

/// A sequence or mapping whose end has not been read yet.
struct OpenCollection {
    anchor_id: usize,
    tag: Option<String>,
    /// For a mapping, keys and values alternate.
    children: Vec<Node>,
}

/// Builds a tree from parser events without recursion, and checks the limits before it adds or clones a node.
struct Builder<'a> {
    budget: &'a mut Budget,
    /// All nodes so far, including the clones in `anchors`.
    size: Size,
    /// The stack of unclosed collections. The flag is true for a mapping.
    open_collections: Vec<(OpenCollection, bool)>,
    anchors: HashMap<usize, (Node, Size)>,
    root: Option<Node>,
}

impl Builder<'_> {
    fn handle_event(&mut self, event: Event<'_>) -> Result<(), EditError> {
        let is_mapping = matches!(event, Event::MappingStart { .. });
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let is_key = self
                    .open_collections
                    .last()
                    .is_some_and(|(parent, is_mapping)| *is_mapping && parent.children.len() % 2 == 0);
                let node = parse_scalar(value.into_owned(), style, tag.as_deref(), is_key);
                self.reserve_size(Size { values: usize::from(!is_key), ..node.measure_size() })?;
                self.add_node(node, anchor_id)
            }
            Event::Alias { anchor_id, .. } => {
                let size = self.anchors.get(&anchor_id).ok_or(EditError::RecursiveAlias)?.1;
                self.reserve_size(size)?;
                let node = self.anchors.get(&anchor_id).ok_or(EditError::RecursiveAlias)?.0.clone();
                self.add_node(node, 0)
            }
            Event::SequenceStart { anchor_id, tag, .. } | Event::MappingStart { anchor_id, tag, .. } => {
                let is_implied = |tag: &&Tag| matches!(tag.core_suffix(), Some("map" | "seq"));
                let tag = tag.as_deref().filter(|tag| !is_implied(tag)).map(Tag::to_string);
                self.reserve_size(Size { bytes: tag.as_ref().map_or(0, String::len), ..Size::EMPTY_COLLECTION })?;
                self.open_collections.push((OpenCollection { anchor_id, tag, children: Vec::new() }, is_mapping));
                Ok(())
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let (collection, is_mapping) = self.open_collections.pop().ok_or(EditError::UnbalancedCollection)?;
                let mut node =
                    if is_mapping { build_map(collection.children)? } else { Node::List(collection.children) };
                if let Some(tag) = collection.tag {
                    node = Node::Tagged(tag, Box::new(node));
                }
                self.add_node(node, collection.anchor_id)
            }
            _ => Ok(()),
        }
    }

    fn reserve_size(&mut self, added: Size) -> Result<(), EditError> {
        self.size.grow(added, self.open_collections.len()).map_err(EditError::DocumentLimit)?;
        Ok(self.budget.charge_work(added.to_work())?)
    }

    /// `anchor_id` is 0 for a node without an anchor.
    fn add_node(&mut self, node: Node, anchor_id: usize) -> Result<(), EditError> {
        if anchor_id != 0 {
            let size = node.measure_size();
            self.reserve_size(size)?;
            self.anchors.insert(anchor_id, (node.clone(), size));
        }
        match self.open_collections.last_mut() {
            Some((parent, _)) => parent.children.push(node),
            None if matches!(node, Node::Scalar(Value::Null)) => {}
            None if self.root.is_some() => {
                return Err(EditError::MultipleDocuments);
            }
            None => self.root = Some(node),
        }
        Ok(())
    }
}

fn parse_scalar(text: String, style: ScalarStyle, tag: Option<&Tag>, is_key: bool) -> Node {
    let is_string_tag = |tag: &Tag| tag.core_suffix() == Some("str") || tag.to_string() == "!";
    let node = if !matches!(style, ScalarStyle::Plain { .. }) || tag.is_some_and(is_string_tag) {
        Node::Scalar(text.into())
    } else if !is_key && tag.is_none() && matches!(text.as_str(), "" | "~" | "null" | "Null" | "NULL") {
        Node::Scalar(Value::Null)
    } else if may_be_non_string(&text) {
        Node::Verbatim(text)
    } else {
        Node::Scalar(text.into())
    };
    match tag.filter(|tag| !is_string_tag(tag)) {
        Some(tag) => Node::Tagged(tag.to_string(), Box::new(node)),
        None => node,
    }
}

/// Returns true if a YAML 1.1 or 1.2 reader may resolve the unquoted `text` to something other than a string.
fn may_be_non_string(text: &str) -> bool {
    let is_word = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphabetic());
    // With two dots it is a version or an IP address.
    let is_number_or_timestamp = text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c))
        && text.contains(|c: char| c.is_ascii_alphanumeric())
        && !text.starts_with("--")
        && text.matches('.').count() < 2
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-._: ".contains(c));
    // The serializer quotes a string of these shapes only if its type would be ambiguous.
    matches!(text, "~" | MERGE_KEY) || ((is_word || is_number_or_timestamp) && quote_scalar(text) != text)
}

/// `children` alternates between keys and values. The last of two equal keys wins, and any key wins over a merged one.
fn build_map(children: Vec<Node>) -> Result<Node, EditError> {
    let mut entries = BTreeMap::new();
    let mut merged = Vec::new();
    let mut children = children.into_iter();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        match (key, value) {
            (Node::Verbatim(key), Node::List(sources)) if key == MERGE_KEY => merged.extend(sources),
            (Node::Verbatim(key), source) if key == MERGE_KEY => merged.push(source),
            (Node::Verbatim(key), value) => {
                entries.insert(key, Entry { is_key_verbatim: true, value });
            }
            (Node::Scalar(Value::String(key)), value) => {
                entries.insert(key, value.into());
            }
            _ => return Err(EditError::UnsupportedKey),
        }
    }
    for source in merged {
        match source {
            Node::Map(source) => {
                for (key, entry) in source {
                    entries.entry(key).or_insert(entry);
                }
            }
            Node::Scalar(Value::Null) => {}
            _ => return Err(EditError::InvalidMergeKey),
        }
    }
    Ok(Node::Map(entries))
}

/// Writes block style with sorted keys.
///
/// The serializer cannot emit a scalar verbatim, so it is given a placeholder for each, which is replaced afterwards.
pub fn write_document(document: &Node) -> Result<String, EditError> {
    // Random, so that no document can contain it.
    let delimiter = format!("x{:016x}", uuid::Uuid::new_v4().as_u64_pair().1);
    let placeholders = Placeholders { delimiter, texts: RefCell::default() };
    let mut output = BoundedWriter { text: String::new(), placeholders: &placeholders, is_full: false };
    let root = AsYaml { node: document, placeholders: &placeholders };
    match serde_saphyr::to_fmt_writer_with_options(&mut output, &root, get_serializer_options()) {
        Ok(()) => {}
        Err(_) if output.is_full => return Err(LimitExceeded::Bytes.into()),
        Err(_) => return Err(EditError::YamlSerialization),
    }
    let texts = placeholders.texts.borrow();
    let mut result = String::new();
    for (piece_index, piece) in output.text.split(placeholders.delimiter.as_str()).enumerate() {
        if piece_index % 2 == 0 {
            result.push_str(piece);
        } else {
            let text = piece.parse().ok().and_then(|index: usize| texts.get(index));
            result.push_str(text.ok_or(EditError::YamlSerialization)?);
        }
    }
    Ok(result)
}

/// A placeholder is an index into `texts` between two delimiters.
struct Placeholders<'a> {
    delimiter: String,
    texts: RefCell<Vec<&'a str>>,
}

impl<'a> Placeholders<'a> {
    /// Two delimiters and an index.
    const MAX_LENGTH: usize = 2 * 17 + 7;

    fn create_placeholder(&self, text: &'a str) -> String {
        let mut texts = self.texts.borrow_mut();
        texts.push(text);
        format!("{0}{1}{0}", self.delimiter, texts.len() - 1)
    }
}

/// Fails at the size limit. Indentation can make the text a hundred times as long as the document's scalars.
struct BoundedWriter<'p, 'a> {
    text: String,
    placeholders: &'p Placeholders<'a>,
    is_full: bool,
}

impl fmt::Write for BoundedWriter<'_, '_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let max_length = MAX_BYTES + self.placeholders.texts.borrow().len() * Placeholders::MAX_LENGTH;
        if self.text.len() + text.len() > max_length {
            self.is_full = true;
            return Err(fmt::Error);
        }
        self.text.push_str(text);
        Ok(())
    }
}

struct AsYaml<'p, 'a> {
    node: &'a Node,
    placeholders: &'p Placeholders<'a>,
}

impl Serialize for AsYaml<'_, '_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { node, placeholders } = *self;
        match node {
            Node::Scalar(value) => value.serialize(serializer),
            Node::Verbatim(text) => serializer.serialize_str(&placeholders.create_placeholder(text)),
            Node::List(items) => serializer.collect_seq(items.iter().map(|node| AsYaml { node, placeholders })),
            Node::Tagged(tag, node) => Tagged(AsYaml { node, placeholders }, Some(tag.clone())).serialize(serializer),
            Node::Map(entries) => {
                let mut map = serializer.serialize_map(Some(entries.len()))?;
                for (key, Entry { is_key_verbatim, value }) in entries {
                    let placeholder = is_key_verbatim.then(|| placeholders.create_placeholder(key));
                    map.serialize_entry(placeholder.as_ref().unwrap_or(key), &AsYaml { node: value, placeholders })?;
                }
                map.end()
            }
        }
    }
}
