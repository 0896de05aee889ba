//! Matches the items of a list with the entries of its field set, in time linear in the list's length.

use serde_json::{Map, Value};
use std::collections::HashMap;

/// An entry of a list's field set: its `k:` or `v:` name, and the fields below it.
pub type Entry<'a> = (&'a str, &'a Value);

pub struct ListIndex<'a> {
    /// The entries of a list of maps, by their key fields. Those are the same for all items of a list.
    by_key: HashMap<Map<String, Value>, Entry<'a>>,
    /// The entries of a list of scalars.
    by_value: HashMap<Value, Entry<'a>>,
    key_fields: Vec<String>,
}

impl<'a> ListIndex<'a> {
    pub fn new(field_set: &'a Value) -> Self {
        let mut index = Self { by_key: HashMap::new(), by_value: HashMap::new(), key_fields: Vec::new() };
        for (name, fields) in field_set.as_object().into_iter().flatten() {
            match name.split_at_checked(2).map(|(prefix, json)| (prefix, serde_json::from_str::<Value>(json))) {
                Some(("k:", Ok(Value::Object(key)))) => {
                    if key.len() > index.key_fields.len() {
                        index.key_fields = key.keys().cloned().collect();
                    }
                    index.by_key.insert(key, (name, fields));
                }
                Some(("v:", Ok(value))) => {
                    index.by_value.insert(value, (name, fields));
                }
                _ => {}
            }
        }
        index
    }

    pub fn find_entry(&self, item: &Value) -> Option<Entry<'a>> {
        if self.by_key.is_empty() {
            return self.by_value.get(item).copied();
        }
        let key: Map<_, _> =
            self.key_fields.iter().filter_map(|field| Some((field.clone(), item.get(field)?.clone()))).collect();
        if let Some(entry) = self.by_key.get(&key) {
            return Some(*entry);
        }
        if key.len() == self.key_fields.len() {
            return None;
        }
        // The server has defaulted a key field that `item` omits.
        let has_same_fields =
            |entry_key: &Map<String, Value>| key.iter().all(|(field, value)| entry_key.get(field) == Some(value));
        let candidates = self.by_key.iter().filter(|(entry_key, _)| has_same_fields(entry_key));
        candidates.map(|(_, entry)| *entry).min_by_key(|(name, _)| *name)
    }

    /// Returns, by entry name, the first of `items` that has that entry.
    pub fn match_items<'i>(&self, items: &'i [Value]) -> HashMap<&'a str, &'i Value> {
        items.iter().rev().filter_map(|item| Some((self.find_entry(item)?.0, item))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn item_is_found_by_key_or_value() {
        let tcp = r#"k:{"port":80,"protocol":"TCP"}"#;
        let udp = r#"k:{"port":80,"protocol":"UDP"}"#;
        let escaped = r#"k:{"name":"\u003ca"}"#;
        let ports = json!({".": {}, tcp: {}, udp: {}});
        for (field_set, item, expected) in [
            (&ports, json!({"port": 80, "protocol": "UDP", "name": "dns"}), Some(udp)),
            (&ports, json!({"port": 80}), Some(tcp)),
            (&ports, json!({"port": 81, "protocol": "TCP"}), None),
            (&json!({escaped: {}}), json!({"name": "<a"}), Some(escaped)),
            (&json!({"v:1": {}}), json!(1), Some("v:1")),
            (&json!({"v:1": {}}), json!(2), None),
        ] {
            assert_eq!(ListIndex::new(field_set).find_entry(&item).map(|(name, _)| name), expected, "{item}");
        }
    }
}
