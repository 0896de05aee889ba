//! A memory-efficient representation of JSON that is cached but rarely read.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use std::sync::Arc;

/// A JSON value serialized without whitespace and with sorted keys, so that equal values have equal text. A [`Value`]
/// uses several times more memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CompactJson(Arc<str>);

impl CompactJson {
    pub fn to_value(&self) -> Value {
        serde_json::from_str(&self.0).unwrap_or_default()
    }
}

impl From<&Value> for CompactJson {
    fn from(value: &Value) -> Self {
        Self(serde_json::to_string(value).unwrap_or_default().into())
    }
}

impl Serialize for CompactJson {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_value().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for CompactJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::deserialize(deserializer).map(|value| Self::from(&value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_order_whitespace_and_escapes_are_normalized() {
        let parse_json = |json| serde_json::from_str::<CompactJson>(json).unwrap();
        assert_eq!(parse_json(r#"{"b": "\u003c", "a": [1]}"#), parse_json(r#"{"a":[1],"b":"<"}"#));
        assert_eq!(serde_json::to_string(&parse_json(r#"{"b": 1, "a": {}}"#)).unwrap(), r#"{"a":{},"b":1}"#);
    }
}
