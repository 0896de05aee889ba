//! Limits on templates, rendered objects and embedded documents, and the accounting that enforces them.
//!
//! Code that grows an object calls [`Budget::reserve_size`] before it allocates, and code whose cost depends on its
//! input calls [`Budget::charge_work`]. Work is counted, not timed, so every process reaches the same result for the
//! same input.

use serde_json::Value;
use std::fmt;

/// serde_json rejects 128 levels. The margin is for `managedFields`, JSON patches and revisions, which wrap an object.
pub const MAX_DEPTH: usize = 120;
/// Above the 3 MiB that kube-apiserver accepts in a request.
pub const MAX_BYTES: usize = 4 << 20;
/// A parsed value takes 32 to 700 bytes however short its text is, so values are limited apart from bytes.
pub const MAX_VALUES: usize = 300_000;

/// Work units for rendering the object for one cluster. Processing one byte costs one unit.
const MAX_OBJECT_WORK: usize = 250_000_000;
/// Work units for rendering one template for all clusters.
const MAX_TEMPLATE_WORK: usize = 2_000_000_000;
/// Bytes of memory for all cluster patches of one template.
const MAX_TEMPLATE_MEMORY: usize = 128 << 20;
/// Work units for allocating, parsing or serializing one value.
pub const WORK_PER_VALUE: usize = 64;

/// The limit that an input exceeds. It displays as a predicate, to follow the name of that input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LimitExceeded {
    Depth,
    Bytes,
    Values,
    ObjectWork,
    TemplateWork,
    TemplateMemory,
}

impl fmt::Display for LimitExceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("exceeds the limit of ")?;
        match self {
            Self::Depth => write!(f, "{MAX_DEPTH} nesting levels"),
            Self::Bytes => write!(f, "{} MiB", MAX_BYTES >> 20),
            Self::Values => write!(f, "{MAX_VALUES} values"),
            Self::ObjectWork => write!(f, "{MAX_OBJECT_WORK} work units per copy"),
            Self::TemplateWork => write!(f, "{MAX_TEMPLATE_WORK} work units per template"),
            Self::TemplateMemory => write!(f, "{} MiB for all copies of a template", MAX_TEMPLATE_MEMORY >> 20),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    /// The total length of all keys and strings.
    pub bytes: usize,
    /// The number of scalars, lists and objects.
    pub values: usize,
    /// The nesting of lists and objects; 0 for a scalar.
    pub depth: usize,
}

impl Size {
    pub const EMPTY_COLLECTION: Self = Self { bytes: 0, values: 1, depth: 1 };

    pub fn from_scalar_length(bytes: usize) -> Self {
        Self { bytes, values: 1, depth: 0 }
    }

    /// Recurses, so the depth of `value` must be bounded already, as it is by a parser or by [`Budget::reserve_size`].
    pub fn from_value(value: &Value) -> Self {
        let mut size = Self::EMPTY_COLLECTION;
        match value {
            Value::Array(items) => {
                for item in items {
                    size.add_child("", Self::from_value(item));
                }
            }
            Value::Object(fields) => {
                for (key, field) in fields {
                    size.add_child(key, Self::from_value(field));
                }
            }
            Value::String(text) => return Self::from_scalar_length(text.len()),
            _ => return Self::from_scalar_length(0),
        }
        size
    }

    /// Measures valid JSON of any depth without allocating. An escape sequence counts at the length of its text.
    pub fn from_json(json: &str) -> Self {
        let mut size = Self::from_scalar_length(0);
        let mut depth = 0_usize;
        let mut expects_first_child = false;
        let mut bytes = json.bytes();
        while let Some(byte) = bytes.next() {
            if byte.is_ascii_whitespace() {
                continue;
            }
            if expects_first_child && !matches!(byte, b']' | b'}') {
                size.values += 1;
            }
            expects_first_child = matches!(byte, b'[' | b'{');
            match byte {
                b'[' | b'{' => {
                    depth += 1;
                    size.depth = size.depth.max(depth);
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' => size.values += 1,
                b'"' => size.bytes += skip_string(&mut bytes),
                _ => {}
            }
        }
        size
    }

    /// Adds an element to the size of a collection. `key` is empty in a list.
    pub fn add_child(&mut self, key: &str, child: Self) {
        self.bytes += key.len() + child.bytes;
        self.values += child.values;
        self.depth = self.depth.max(child.depth + 1);
    }

    /// Adds a value that is inserted inside `parent_count` collections, and checks the total.
    pub fn grow(&mut self, added: Self, parent_count: usize) -> Result<(), LimitExceeded> {
        self.bytes += added.bytes;
        self.values += added.values;
        self.depth = self.depth.max(parent_count + added.depth);
        self.check_limits()
    }

    pub fn check_limits(self) -> Result<(), LimitExceeded> {
        if self.depth > MAX_DEPTH {
            Err(LimitExceeded::Depth)
        } else if self.bytes > MAX_BYTES {
            Err(LimitExceeded::Bytes)
        } else if self.values > MAX_VALUES {
            Err(LimitExceeded::Values)
        } else {
            Ok(())
        }
    }

    /// The work units for parsing, cloning or serializing a value of this size. It also estimates its memory in bytes.
    pub fn to_work(self) -> usize {
        self.bytes + WORK_PER_VALUE * self.values
    }
}

/// Consumes a JSON string through its closing quote, and returns the length of its content.
fn skip_string(bytes: &mut impl Iterator<Item = u8>) -> usize {
    let mut length = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => break,
            b'\\' => length += 1 + usize::from(bytes.next().is_some()),
            _ => length += 1,
        }
    }
    length
}

/// The resources that rendering one template has used.
pub struct Budget {
    max_work: usize,
    template_work: usize,
    object_work: usize,
    /// The size of the values inserted since the last [`Self::check_object`].
    growth: Size,
    retained_bytes: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self::with_max_work(MAX_TEMPLATE_WORK)
    }
}

impl Budget {
    /// A budget for a trial run, whose result must be discarded if it [`is_exhausted`](Self::is_exhausted).
    pub fn with_max_work(max_work: usize) -> Self {
        Self { max_work, template_work: 0, object_work: 0, growth: Size::default(), retained_bytes: 0 }
    }

    pub fn is_exhausted(&self) -> bool {
        self.template_work > self.max_work
    }

    pub fn start_object(&mut self) {
        self.object_work = 0;
        self.growth = Size::default();
    }

    pub fn charge_work(&mut self, work: usize) -> Result<(), LimitExceeded> {
        self.object_work = self.object_work.saturating_add(work);
        self.template_work = self.template_work.saturating_add(work);
        if self.object_work > MAX_OBJECT_WORK {
            Err(LimitExceeded::ObjectWork)
        } else if self.is_exhausted() {
            Err(LimitExceeded::TemplateWork)
        } else {
            Ok(())
        }
    }

    /// Accounts for a value that is about to be inserted inside `parent_count` collections. Between two calls of
    /// [`Self::check_object`], an object can thus reach at most twice the size limits, and never exceeds the depth
    /// limit.
    pub fn reserve_size(&mut self, added: Size, parent_count: usize) -> Result<(), LimitExceeded> {
        self.growth.grow(added, parent_count)?;
        self.charge_work(added.to_work())
    }

    /// Measures the whole object after a series of edits.
    pub fn check_object(&mut self, object: &Value) -> Result<(), LimitExceeded> {
        let size = Size::from_value(object);
        size.check_limits()?;
        self.growth = Size::default();
        // Measuring neither allocates nor reads strings.
        self.charge_work(size.values * WORK_PER_VALUE / 8)
    }

    /// Accounts for `bytes` that stay allocated after an object is rendered.
    pub fn retain_bytes(&mut self, bytes: usize) -> Result<(), LimitExceeded> {
        self.retained_bytes = self.retained_bytes.saturating_add(bytes);
        if self.retained_bytes > MAX_TEMPLATE_MEMORY { Err(LimitExceeded::TemplateMemory) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::nest_objects;

    #[test]
    fn json_and_parsed_value_have_the_same_size() {
        for (json, bytes, values, depth) in [
            ("1", 0, 1, 0),
            ("[ ]", 0, 1, 1),
            (r#"{"ab": [1, "c,[", {}], "d": {"e": [[null]]}}"#, 7, 9, 4),
            (r#"["é"]"#, 2, 2, 1),
        ] {
            let expected = Size { bytes, values, depth };
            assert_eq!(Size::from_json(json), expected, "{json}");
            assert_eq!(Size::from_value(&serde_json::from_str(json).unwrap()), expected, "{json}");
        }
        assert_eq!(Size::from_json(r#"["\"[\\", 1]"#), Size { bytes: 5, values: 3, depth: 1 });
        assert_eq!(Size::from_json(&"[".repeat(1_000_000)).check_limits(), Err(LimitExceeded::Depth));
    }

    #[test]
    fn each_size_limit_is_inclusive() {
        for (excess, is_accepted) in [(0, true), (1, false)] {
            let values = [
                nest_objects(MAX_DEPTH + excess),
                "x".repeat(MAX_BYTES + excess).into(),
                vec![0; MAX_VALUES - 1 + excess].into(),
            ];
            for value in values {
                assert_eq!(Size::from_value(&value).check_limits().is_ok(), is_accepted);
            }
        }
    }

    #[test]
    fn work_is_limited_per_object_and_per_template() {
        let mut budget = Budget::default();
        for _ in 0..MAX_TEMPLATE_WORK / MAX_OBJECT_WORK {
            budget.start_object();
            assert_eq!(budget.charge_work(MAX_OBJECT_WORK), Ok(()));
        }
        assert_eq!(budget.charge_work(1), Err(LimitExceeded::ObjectWork));
        budget.start_object();
        assert_eq!(budget.charge_work(1), Err(LimitExceeded::TemplateWork));
    }
}
