//! The interpreter operations on a kind. Each returns `None` if no script or webhook implements it.

use crate::registry::Registry;
use regatta_crds::{
    binding::{AggregatedStatusItem, Component, ReplicaRequirements},
    condition::truncate_message,
    interpreter::{Operation, Target},
    policy::ResourceSelector,
};
use regatta_propagation::{
    binding::dependencies::MAX_DEPENDENCIES,
    limits::{LimitExceeded, Size},
    status::observed::SyncError,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

/// Why the result of a script or webhook is rejected. `WrongType` may quote a Secret, so [`Interpreter::call_sources`]
/// is the only consumer.
#[derive(Debug, thiserror::Error)]
enum InvalidResult {
    #[error("must return {expected}; {cause}")]
    WrongType { expected: &'static str, cause: serde_path_to_error::Error<serde_json::Error> },
    #[error("returns a value that {0}")]
    Limit(LimitExceeded),
    #[error("returns too many replicas")]
    TooManyReplicas,
    #[error("must give each component a name of up to 32 characters, and 0 or more replicas")]
    InvalidComponent,
    #[error("returns more than {MAX_DEPENDENCIES} dependencies")]
    TooManyDependencies,
    #[error("must give each dependency an apiVersion, a kind, and a name or labelSelector")]
    IncompleteDependency,
    #[error("must return an object whose status is a table")]
    StatusNotObject,
}

pub struct Interpreter<'a> {
    pub(crate) registry: &'a Registry,
    pub(crate) target: Target,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Replicas {
    pub replicas: i32,
    pub requirements: Option<ReplicaRequirements>,
}

type OperationResult<T> = Result<Option<T>, SyncError>;

/// Deserializes `results[index]`, or null if it is absent. `expected` describes the type in the error message.
fn parse_result<T: DeserializeOwned>(
    results: &[Value],
    index: usize,
    expected: &'static str,
) -> Result<T, InvalidResult> {
    serde_path_to_error::deserialize(results.get(index).unwrap_or(&Value::Null))
        .map_err(|cause| InvalidResult::WrongType { expected, cause })
}

/// Deserializes the first result as a list. Accepts `{}`, since Lua does not distinguish it from an empty list.
fn parse_list<T: DeserializeOwned>(results: &[Value], expected: &'static str) -> Result<Vec<T>, InvalidResult> {
    if results.first() == Some(&json!({})) {
        Ok(Vec::new())
    } else {
        parse_result(results, 0, expected).map(Option::unwrap_or_default)
    }
}

fn parse_object(results: &[Value]) -> Result<Value, InvalidResult> {
    parse_result::<Map<String, Value>>(results, 0, "a table").map(Value::Object)
}

fn check_limits(results: &[Value]) -> Result<(), InvalidResult> {
    results.iter().try_for_each(|result| Size::from_value(result).check_limits()).map_err(InvalidResult::Limit)
}

/// Returns true if `value` is a Secret or embeds the manifest of one, as wrapper kinds do.
fn contains_secret(value: &Value) -> bool {
    match value {
        Value::Object(fields) => {
            let has_data = fields.contains_key("data") || fields.contains_key("stringData");
            (has_data && value["kind"] == "Secret") || fields.values().any(contains_secret)
        }
        Value::Array(items) => items.iter().any(contains_secret),
        _ => false,
    }
}

impl Interpreter<'_> {
    pub fn supports_operation(&self, operation: Operation) -> bool {
        !self.registry.find_sources(&self.target, operation).is_empty()
    }

    /// Returns true if a script or webhook determines the health or the status of member objects.
    pub fn interprets_status(&self) -> bool {
        self.supports_operation(Operation::InterpretHealth) || self.supports_operation(Operation::InterpretStatus)
    }

    /// Calls each source of `operation` in order. An error names the source, and its message is redacted if the
    /// arguments contain a Secret: a script or webhook can encode the data in any way, so no filter could detect it.
    async fn call_sources<T>(
        &self,
        operation: Operation,
        build_arguments: impl Fn() -> Vec<Value>,
        parse: impl Fn(&[Value]) -> Result<T, InvalidResult>,
    ) -> Result<Vec<T>, SyncError> {
        let mut outputs = Vec::new();
        for source in self.registry.find_sources(&self.target, operation) {
            let output = source.call_backend(operation, build_arguments()).await.and_then(|results| {
                check_limits(&results)
                    .and_then(|()| parse(&results))
                    .map_err(|error| SyncError::permanent(error.to_string()))
            });
            match output {
                Ok(output) => outputs.push(output),
                Err(SyncError { reason, message, permanent }) => {
                    let is_secret = (self.target.api_version == "v1" && self.target.kind == "Secret")
                        || build_arguments().iter().any(contains_secret);
                    let message =
                        if is_secret { "fails; the cause is withheld, as it may quote the Secret" } else { &message };
                    let message = format!("{} {}", source.name, truncate_message(message, 500));
                    return Err(SyncError { reason, message, permanent });
                }
            }
        }
        Ok(outputs)
    }

    pub async fn interpret_replicas(&self, template: impl Fn() -> Value) -> OperationResult<Replicas> {
        let parse = |results: &[Value]| {
            let replicas = i32::try_from(parse_result::<u32>(results, 0, "a replica count")?)
                .map_err(|_| InvalidResult::TooManyReplicas)?;
            let requirements: Option<ReplicaRequirements> =
                parse_result(results, 1, "what a replica needs, or nil, after the count")?;
            Ok(Replicas {
                replicas,
                requirements: requirements.filter(|requirements| *requirements != ReplicaRequirements::default()),
            })
        };
        Ok(self.call_sources(Operation::InterpretReplica, || vec![template()], parse).await?.pop())
    }

    pub async fn interpret_components(&self, template: impl Fn() -> Value) -> OperationResult<Vec<Component>> {
        let parse = |results: &[Value]| {
            let components: Vec<Component> = parse_list(results, "a list of components")?;
            let is_valid = |component: &Component| (1..=32).contains(&component.name.len()) && component.replicas >= 0;
            if !components.iter().all(is_valid) {
                return Err(InvalidResult::InvalidComponent);
            }
            Ok(components)
        };
        Ok(self.call_sources(Operation::InterpretComponent, || vec![template()], parse).await?.pop())
    }

    pub async fn interpret_dependencies(&self, template: impl Fn() -> Value) -> OperationResult<Vec<ResourceSelector>> {
        let parse = |results: &[Value]| match parse_list::<ResourceSelector>(results, "a list of dependencies")? {
            selectors if selectors.len() > MAX_DEPENDENCIES => Err(InvalidResult::TooManyDependencies),
            selectors if selectors.iter().any(|selector| selector.get_specificity() == 0 || selector.is_wildcard()) => {
                Err(InvalidResult::IncompleteDependency)
            }
            selectors => Ok(selectors),
        };
        let lists = self.call_sources(Operation::InterpretDependency, || vec![template()], parse).await?;
        let mut merged = lists.concat();
        merged.sort_by_cached_key(|dependency| json!(dependency).to_string());
        merged.dedup();
        Ok((!lists.is_empty()).then_some(merged))
    }

    pub async fn revise_replicas(&self, template: &Value, replicas: i32) -> OperationResult<Value> {
        let build_arguments = || vec![template.clone(), replicas.into()];
        Ok(self.call_sources(Operation::ReviseReplica, build_arguments, parse_object).await?.pop())
    }

    pub async fn retain_fields(&self, desired: &Value, observed: &Value) -> OperationResult<Value> {
        Ok(self.call_sources(Operation::Retain, || vec![desired.clone(), observed.clone()], parse_object).await?.pop())
    }

    pub async fn reflect_status(&self, observed: &Value) -> OperationResult<Value> {
        Ok(self.call_sources(Operation::InterpretStatus, || vec![observed.clone()], parse_object).await?.pop())
    }

    pub async fn is_healthy(&self, observed: &Value) -> OperationResult<bool> {
        let parse = |results: &[Value]| parse_result(results, 0, "true or false");
        Ok(self.call_sources(Operation::InterpretHealth, || vec![observed.clone()], parse).await?.pop())
    }

    /// Returns the status of `template`, aggregated from the clusters' `items`.
    pub async fn aggregate_status(&self, template: &Value, items: &[AggregatedStatusItem]) -> OperationResult<Value> {
        let build_arguments = || vec![template.clone(), json!((!items.is_empty()).then_some(items))];
        let parse = |results: &[Value]| match parse_object(results)?["status"].take() {
            Value::Null => Ok(json!({})),
            status if status.is_object() => Ok(status),
            _ => Err(InvalidResult::StatusNotObject),
        };
        Ok(self.call_sources(Operation::AggregateStatus, build_arguments, parse).await?.pop())
    }
}
