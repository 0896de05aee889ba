//! Admission validation. Each error names the invalid field and says how to correct it.

mod cluster;
mod interpreter;
mod overrides;
mod placement;
mod policy;
mod rollout;
mod selector;

pub use cluster::{validate_cluster, validate_cluster_name, validate_registry, validate_taint_policy};
pub use interpreter::{validate_customization, validate_webhooks};
pub use overrides::validate_override;
pub use policy::validate_policy;

use crate::{names, selector::LabelSelector};
use std::fmt::{self, Display};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldError {
    /// The field's path, such as `spec.resourceSelectors[0].name`.
    pub field: String,
    pub detail: String,
}

impl Display for FieldError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.field, self.detail)
    }
}

fn has_no_credentials_query_or_fragment(url: &url::Url) -> bool {
    url.username().is_empty() && url.password().is_none() && url.query().is_none() && url.fragment().is_none()
}

#[derive(Default)]
struct FieldErrors(Vec<FieldError>);

impl FieldErrors {
    fn reject_if(&mut self, is_invalid: bool, field: impl Display, detail: impl Display) {
        if is_invalid {
            self.0.push(FieldError { field: field.to_string(), detail: detail.to_string() });
        }
    }

    /// Rejects a field that would otherwise be accepted and have no effect.
    fn reject_unsupported_if(&mut self, is_set: bool, field: impl Display, alternative: &str) {
        self.reject_if(is_set, field, format_args!("not supported yet; {alternative}"));
    }

    fn validate_label_key(&mut self, field: impl Display, key: &str) {
        let detail = "use up to 63 letters, digits, '-', '_' or '.', with an optional 'domain/' in front";
        self.reject_if(!names::is_label_key(key), field, format_args!("{key:?} is not a valid label key; {detail}"));
    }

    fn validate_label_value(&mut self, field: impl Display, value: &str) {
        let detail = "use up to 63 letters, digits, '-', '_' or '.', starting and ending with a letter or digit";
        self.reject_if(
            !names::is_label_value(value),
            field,
            format_args!("{value:?} is not a valid label value; {detail}"),
        );
    }

    fn validate_label_selector(&mut self, path: &str, selector: &LabelSelector) {
        for (key, value) in &selector.match_labels {
            self.validate_label_key(format_args!("{path}.matchLabels"), key);
            self.validate_label_value(format_args!("{path}.matchLabels[{key}]"), value);
        }
        for (index, requirement) in selector.match_expressions.iter().enumerate() {
            let path = format!("{path}.matchExpressions[{index}]");
            self.validate_label_key(format_args!("{path}.key"), &requirement.key);
            for value in &requirement.values {
                self.validate_label_value(format_args!("{path}.values"), value);
            }
            let (is_invalid, field, detail) = match requirement.operator.as_str() {
                "In" | "NotIn" => (requirement.values.is_empty(), "values", "give at least one value for In and NotIn"),
                "Exists" | "DoesNotExist" => {
                    (!requirement.values.is_empty(), "values", "remove the values, or use In or NotIn")
                }
                _ => (true, "operator", "use In, NotIn, Exists or DoesNotExist"),
            };
            self.reject_if(is_invalid, format_args!("{path}.{field}"), detail);
        }
    }
}
