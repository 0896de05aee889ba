//! Parses YAML like kubectl: as version 1.1, in which `0644` is octal and `yes` is true.

use crate::limits::{MAX_BYTES, MAX_VALUES};
use serde_json::Value;
use serde_saphyr::{Error, SerializerOptions, Spanned, budget::BudgetBreach};
use std::fmt;

/// Why YAML cannot be parsed. The parser's own error is dropped, because it may quote a Secret.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ParseError {
    #[error("nested more than {depth_limit} deep {position}")]
    TooDeep { depth_limit: usize, position: Position },
    #[error("too many documents, values or aliases {position}")]
    TooLarge { position: Position },
    #[error("not valid YAML {position}")]
    Syntax { position: Position },
}

/// The line and column of an error. An encoding error has none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position(Option<(u64, u64)>);

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some((line, column)) => write!(f, "at line {line}, column {column}"),
            None => f.write_str("in UTF-8"),
        }
    }
}

/// The maximum size of the input.
pub const MAX_INPUT_BYTES: usize = 64 << 20;

/// Returns the non-empty documents in `yaml`, each with its starting line number. An error contains the location but no
/// input, which may be secret. The stack must be large enough for `depth_limit` levels of nesting.
pub fn parse_documents_with_lines(yaml: &[u8], depth_limit: usize) -> Result<Vec<(u64, Value)>, ParseError> {
    parse_bounded(yaml, depth_limit, 10_000_000, MAX_INPUT_BYTES)
}

/// `max_nodes` counts keys and values, and `max_bytes` the text of scalars, both after aliases are expanded.
fn parse_bounded(
    yaml: &[u8],
    depth_limit: usize,
    max_nodes: usize,
    max_bytes: usize,
) -> Result<Vec<(u64, Value)>, ParseError> {
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! {
            max_depth: depth_limit, max_documents: 100_000, max_nodes: max_nodes, max_events: 2 * max_nodes,
            max_total_scalar_bytes: max_bytes,
            max_merge_keys: 50_000, enforce_alias_anchor_ratio: false,
        },
    };
    let to_parse_error = |error: Error| {
        let position = Position(error.location().map(|location| (location.line(), location.column())));
        match error {
            Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => ParseError::TooDeep { depth_limit, position },
            Error::Budget { .. } => ParseError::TooLarge { position },
            _ => ParseError::Syntax { position },
        }
    };
    let documents: Vec<Spanned<Value>> =
        serde_saphyr::from_slice_multiple_with_options(yaml, options).map_err(to_parse_error)?;
    let non_empty = documents.into_iter().filter(|document| !document.value.is_null());
    Ok(non_empty.map(|document| (document.referenced.line(), document.value)).collect())
}

/// Returns the non-empty documents in `yaml`, within the size limits of one object and a depth that fits the stack of
/// any thread.
pub fn parse_documents(yaml: &[u8]) -> Result<Vec<Value>, ParseError> {
    Ok(parse_bounded(yaml, 48, 2 * MAX_VALUES, MAX_BYTES)?.into_iter().map(|(_, document)| document).collect())
}

/// Serializes `value` with sorted keys and without line folding.
pub fn serialize_value(value: &Value) -> Result<String, serde_saphyr::ser::Error> {
    serde_saphyr::to_string_with_options(value, get_serializer_options())
}

pub(crate) fn get_serializer_options() -> SerializerOptions {
    serde_saphyr::ser_options! { prefer_block_scalars: false, compact_list_indent: true }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn values_round_trip() {
        let document = &parse_documents(
            b"mode: 0644\nflag: yes\ntext: ['yes', '0644', '1.10', '', '~', '1_000', \"a\\nb\\n\"]\n---\n",
        )
        .unwrap();
        let expected = json!({"mode": 420, "flag": true, "text": ["yes", "0644", "1.10", "", "~", "1_000", "a\nb\n"]});
        assert_eq!(document, std::slice::from_ref(&expected));
        assert_eq!(&parse_documents(serialize_value(&expected).unwrap().as_bytes()).unwrap(), document);
    }

    #[test]
    fn deep_nesting_is_rejected_without_stack_overflow() {
        for (open, close) in [("[", "]"), ("{a: ", "}")] {
            let parse_nested = |depth| parse_documents((open.repeat(depth) + &close.repeat(depth)).as_bytes());
            assert!(
                parse_nested(48).is_ok()
                    && parse_nested(49).unwrap_err().to_string().starts_with("nested more than 48 deep")
            );
            assert!(parse_nested(100_000).is_err());
        }
    }

    #[test]
    fn aliases_count_at_their_expanded_size() {
        let yaml = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), ["*a"; 500].join(","));
        assert!(parse_documents(yaml.as_bytes()).is_err());
    }

    #[test]
    fn error_omits_input_content() {
        assert!(
            parse_documents(b"password: [hunter2").unwrap_err().to_string().starts_with("not valid YAML at line 1")
        );
    }
}
