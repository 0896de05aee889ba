//! Label and field selectors.

use crate::Labels;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A label selector. All requirements must match, so an empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LabelSelector {
    /// Labels that must be present with exactly these values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub match_labels: Labels,
    /// Additional requirements, each on one label.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<Requirement>,
}

/// A selector on a cluster's `provider`, `region` or `zone`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FieldSelector {
    /// Requirements that must all match. Only the operators `In` and `NotIn` are allowed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<Requirement>,
}

/// A requirement on one label or field.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Requirement {
    /// The label key or field name.
    pub key: String,
    /// `In` or `NotIn`; for labels also `Exists` or `DoesNotExist`.
    pub operator: String,
    /// The operands of `In` and `NotIn`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

impl Requirement {
    /// Returns true if a key with the values `actual` meets the requirement. An unknown operator never matches.
    pub fn matches_values<'a>(&self, actual: impl IntoIterator<Item = &'a String>) -> bool {
        let mut actual = actual.into_iter();
        match self.operator.as_str() {
            "In" => actual.any(|value| self.values.contains(value)),
            "NotIn" => !actual.any(|value| self.values.contains(value)),
            "Exists" => actual.next().is_some(),
            "DoesNotExist" => actual.next().is_none(),
            // These operators are valid only in node selector terms.
            "Gt" | "Lt" => {
                let (Some(value), Some(bound)) = (actual.next(), self.values.first()) else { return false };
                let (Ok(value), Ok(bound)) = (value.parse::<i64>(), bound.parse::<i64>()) else { return false };
                if self.operator == "Gt" { value > bound } else { value < bound }
            }
            _ => false,
        }
    }
}

/// Uses the syntax of the `labelSelector` query parameter.
impl std::fmt::Display for Requirement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.key, self.operator.as_str(), &self.values[..]) {
            (key, "Exists", _) => write!(f, "{key}"),
            (key, "DoesNotExist", _) => write!(f, "!{key}"),
            (key, "In", [value]) => write!(f, "{key}={value}"),
            (key, operator, values) => write!(f, "{key} {} ({})", operator.to_lowercase(), values.join(",")),
        }
    }
}

/// Uses the syntax of the `labelSelector` query parameter.
impl std::fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let labels = self.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
        let expressions = self.match_expressions.iter().map(ToString::to_string);
        f.write_str(&labels.chain(expressions).collect::<Vec<_>>().join(","))
    }
}

impl LabelSelector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|requirement| requirement.matches_values(labels.get(&requirement.key)))
    }

    /// Returns true if the selector does not match an object without labels, and so cannot match one unintentionally.
    pub fn requires_label(&self) -> bool {
        !self.matches(&Labels::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{from_value, json};

    #[test]
    fn selector_displays_as_query_parameter() {
        let requirements =
            json!([{"key": "c", "operator": "NotIn", "values": ["x", "y"]}, {"key": "d", "operator": "DoesNotExist"}]);
        let selector: LabelSelector =
            from_value(json!({"matchLabels": {"a": "b"}, "matchExpressions": requirements})).unwrap();
        assert_eq!(selector.to_string(), "a=b,c notin (x,y),!d");
    }

    #[test]
    fn operator_semantics_match_kubernetes() {
        let labels = Labels::from([("env".into(), "prod".into())]);
        for (key, operator, values, expected) in [
            ("env", "In", vec!["prod", "dev"], true),
            ("env", "In", vec!["dev"], false),
            ("tier", "In", vec!["web"], false),
            ("env", "NotIn", vec!["prod"], false),
            ("tier", "NotIn", vec!["web"], true),
            ("env", "Exists", vec![], true),
            ("tier", "Exists", vec![], false),
            ("env", "DoesNotExist", vec![], false),
            ("env", "Like", vec!["prod"], false),
        ] {
            let selector: LabelSelector =
                from_value(json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]}))
                    .unwrap();
            assert_eq!(selector.matches(&labels), expected, "{key} {operator} {values:?}");
        }
    }
}
