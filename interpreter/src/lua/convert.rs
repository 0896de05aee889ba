//! Converts between JSON and Lua values. Lua 5.1 has a single table type and a single number type, so the conversion to
//! JSON uses the script's inputs as type hints.

use mlua::{Lua, Table, Value as LuaValue};
use serde_json::{Value, json};
use std::{collections::HashMap, ffi::c_void};

/// Why a Lua value has no JSON form. It displays as a description of that value.
#[derive(Debug, thiserror::Error)]
pub enum ConversionError {
    #[error("more than {} MiB", MAX_JSON_BYTES >> 20)]
    TooLarge,
    #[error("tables that nest more than {MAX_DEPTH} deep, or contain themselves")]
    TooDeep,
    #[error("a number that is not finite")]
    NonFiniteNumber,
    #[error("a string that is not UTF-8")]
    InvalidUtf8,
    #[error("a table that is neither a list nor an object")]
    MixedKeys,
    #[error("a {type_name}")]
    UnsupportedType { type_name: &'static str },
    #[error("{0}")]
    Iteration(mlua::Error),
}

const MAX_DEPTH: usize = regatta_propagation::limits::MAX_DEPTH;
/// Tables can reference the same subtable many times, so a small Lua value can expand to a very large JSON value.
const MAX_JSON_BYTES: usize = 8 << 20;

/// An empty table that was passed to a script, and the empty JSON object or array that it represents.
pub type EmptyTable = (Table, Value);

pub fn to_lua(lua: &Lua, json: &Value, empty_tables: &mut Vec<EmptyTable>) -> mlua::Result<LuaValue> {
    let table = match json {
        Value::Null => return Ok(LuaValue::Nil),
        Value::Bool(flag) => return Ok(LuaValue::Boolean(*flag)),
        Value::Number(number) => return Ok(LuaValue::Number(number.as_f64().unwrap_or_default())),
        Value::String(string) => return lua.create_string(string).map(LuaValue::String),
        Value::Array(items) => {
            let list = lua.create_table()?;
            for item in items {
                list.raw_push(to_lua(lua, item, empty_tables)?)?;
            }
            list
        }
        Value::Object(fields) => {
            let object = lua.create_table()?;
            for (name, field) in fields {
                object.raw_set(name.as_str(), to_lua(lua, field, empty_tables)?)?;
            }
            object
        }
    };
    // The number of table references that Rust can hold is limited. Further empty tables rely on the type hints.
    if table.is_empty() && empty_tables.len() < 1000 {
        empty_tables.push((table.clone(), if json.is_array() { json!([]) } else { json!({}) }));
    }
    Ok(LuaValue::Table(table))
}

pub struct JsonConverter<'a> {
    empty_tables: HashMap<*const c_void, &'a Value>,
    byte_count: usize,
}

impl<'a> JsonConverter<'a> {
    pub fn new(empty_tables: &'a [EmptyTable]) -> Self {
        Self {
            empty_tables: empty_tables.iter().map(|(table, json)| (table.to_pointer(), json)).collect(),
            byte_count: 0,
        }
    }

    /// Converts `value` to JSON. A nested empty table is omitted, unless it came from an input or one of `inputs` has
    /// an object or array at the same path. An error describes the value that has no JSON representation.
    pub fn convert_result(&mut self, value: &LuaValue, inputs: &[&Value]) -> Result<Value, ConversionError> {
        let json = self.convert_value(value, inputs, 0)?;
        Ok(if json.is_null() && value.is_table() { json!({}) } else { json })
    }

    fn convert_value(&mut self, value: &LuaValue, hints: &[&Value], depth: usize) -> Result<Value, ConversionError> {
        self.byte_count += 32 + value.as_string().map_or(0, |string| string.as_bytes().len());
        if self.byte_count > MAX_JSON_BYTES {
            return Err(ConversionError::TooLarge);
        }
        let find_exact_number =
            |number: f64| hints.iter().find(|hint| hint.as_f64() == Some(number)).map(|hint| Value::clone(hint));
        Ok(match value {
            LuaValue::Nil => Value::Null,
            LuaValue::Boolean(flag) => json!(flag),
            LuaValue::Integer(number) => find_exact_number(*number as f64).unwrap_or(json!(number)),
            LuaValue::Number(number) if number.is_finite() => find_exact_number(*number).unwrap_or(json!(number)),
            LuaValue::Number(_) => return Err(ConversionError::NonFiniteNumber),
            LuaValue::String(string) => json!(*string.to_str().map_err(|_| ConversionError::InvalidUtf8)?),
            LuaValue::Table(_) if depth >= MAX_DEPTH => {
                return Err(ConversionError::TooDeep);
            }
            LuaValue::Table(table) => self.convert_table(table, hints, depth)?,
            other => return Err(ConversionError::UnsupportedType { type_name: other.type_name() }),
        })
    }

    fn convert_table(&mut self, table: &Table, hints: &[&Value], depth: usize) -> Result<Value, ConversionError> {
        let mut items = Vec::new();
        let mut fields = serde_json::Map::new();
        let mut entry_count = 0;
        for pair in table.pairs::<LuaValue, LuaValue>() {
            let (key, value) = pair.map_err(ConversionError::Iteration)?;
            entry_count += 1;
            match self.convert_value(&key, &[], depth + 1)? {
                Value::String(name) => {
                    let hints: Vec<_> = hints.iter().filter_map(|hint| hint.get(&name)).collect();
                    let field = self.convert_value(&value, &hints, depth + 1)?;
                    if !field.is_null() {
                        fields.insert(name, field);
                    }
                }
                key => {
                    let index = key
                        .as_u64()
                        .and_then(|position| usize::try_from(position).ok()?.checked_sub(1))
                        .ok_or(ConversionError::MixedKeys)?;
                    let hints: Vec<_> = hints.iter().filter_map(|hint| hint.get(index)).collect();
                    items.push((index, self.convert_value(&value, &hints, depth + 1)?));
                }
            }
        }
        items.sort_by_key(|(index, _)| *index);
        match items.last() {
            Some((last, _)) if last + 1 == entry_count && items.len() == entry_count => {
                Ok(items.into_iter().map(|(_, item)| item).filter(|item| !item.is_null()).collect())
            }
            Some(_) => Err(ConversionError::MixedKeys),
            None if entry_count > 0 => Ok(fields.into()),
            None => {
                let original = self.empty_tables.get(&table.to_pointer());
                let hint = hints.iter().find(|hint| hint.is_object() || hint.is_array());
                Ok(match original.or(hint) {
                    Some(Value::Array(_)) => json!([]),
                    Some(_) => json!({}),
                    None => Value::Null,
                })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn json_without_nulls() -> impl Strategy<Value = Value> {
        let floats = any::<f64>().prop_filter("JSON has it", |number| number.is_finite());
        let leaf = prop_oneof![
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            floats.prop_map(Value::from),
            "(?s).{0,4}".prop_map(Value::from)
        ];
        leaf.prop_recursive(4, 30, 4, |inner| {
            let fields = prop::collection::vec(("[1a\\x00é]{0,2}", inner.clone()), 0..4);
            prop_oneof![prop::collection::vec(inner, 0..4).prop_map(Value::from), fields.prop_map(Value::from_iter)]
        })
    }

    fn lua_expression() -> impl Strategy<Value = String> {
        let leaf =
            "nil|true|-?[0-3]|1\\.5|0/0|1/0|2\\^(53|63|64)|'(a|1|\\\\255|)'|print|loop|\\{\\}".prop_map(String::from);
        leaf.prop_recursive(3, 20, 4, |inner| {
            let entry = prop_oneof![
                inner.clone(),
                (inner.clone(), inner).prop_map(|(key, value)| format!("[{key}] = {value}"))
            ];
            prop::collection::vec(entry, 0..4).prop_map(|entries| format!("{{{}}}", entries.join(", ")))
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn fuzz_json_round_trips_through_lua(json in json_without_nulls()) {
            let lua = Lua::new();
            let mut empty_tables = Vec::new();
            let value = to_lua(&lua, &json, &mut empty_tables).unwrap();
            prop_assert_eq!(JsonConverter::new(&empty_tables).convert_result(&value, &[&json]).unwrap(), json);
        }

        #[test]
        fn fuzz_lua_values_round_trip_through_json(expression in lua_expression()) {
            let lua = Lua::new();
            let evaluated = lua.load(format!("local loop = {{}} loop[1] = loop return {expression}")).eval();
            let converted = evaluated.ok().and_then(|value| JsonConverter::new(&[]).convert_result(&value, &[]).ok());
            if let Some(json) = converted {
                let mut empty_tables = Vec::new();
                let round_tripped = to_lua(&lua, &json, &mut empty_tables).unwrap();
                prop_assert_eq!(JsonConverter::new(&empty_tables).convert_result(&round_tripped, &[&json]).unwrap(), json);
            }
        }
    }
}
