//! OverridePolicy and ClusterOverridePolicy: per-cluster modifications of member objects.

use crate::{Labels, placement::ClusterAffinity, policy::ResourceSelector, schema::build_any_value_schema};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// An OverridePolicy, or a ClusterOverridePolicy if it has no namespace.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Override {
    pub metadata: ObjectMeta,
    pub spec: OverrideSpec,
}

/// The templates to modify, the clusters in which to modify them, and the modifications.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "policy.karmada.io",
    version = "v1alpha1",
    kind = "OverridePolicy",
    namespaced,
    shortname = "op",
    category = "karmada-io",
    doc = "Modifies, per cluster, the member objects of templates in its namespace."
)]
pub struct OverrideSpec {
    /// The templates to modify. Omit it to select all templates in the policy's scope.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resource_selectors: Vec<ResourceSelector>,
    /// The override rules. Every rule that matches a cluster is applied for that cluster, in this order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub override_rules: Vec<OverrideRule>,
    /// The clusters of a single rule. Mutually exclusive with `overrideRules`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_cluster: Option<ClusterAffinity>,
    /// The overriders of a single rule. Mutually exclusive with `overrideRules`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overriders: Option<Overriders>,
    /// The error from parsing the stored policy. Its rules then have no overriders, and fail in the clusters that they
    /// match. The field is not part of the API, but is stored in revisions.
    #[schemars(skip)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read_error: Option<String>,
}

impl OverrideSpec {
    /// Iterates over the cluster selector and the overriders of each rule.
    pub fn iter_rules(&self) -> impl Iterator<Item = (Option<&ClusterAffinity>, &Overriders)> {
        let listed = self.override_rules.iter().map(|rule| (rule.target_cluster.as_ref(), &rule.overriders));
        listed.chain(self.overriders.iter().map(|single| (self.target_cluster.as_ref(), single)))
    }

    /// Like [`Self::iter_rules`], preceded by each rule's field path in the policy.
    pub fn iter_rules_with_paths(&self) -> impl Iterator<Item = (String, Option<&ClusterAffinity>, &Overriders)> {
        let paths = (0..self.override_rules.len()).map(|index| format!("spec.overrideRules[{index}]"));
        paths
            .chain(["spec".into()])
            .zip(self.iter_rules())
            .map(|(path, (clusters, overriders))| (path, clusters, overriders))
    }
}

/// Overriders for a set of clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OverrideRule {
    /// The clusters that the rule applies to. Omit it to select all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_cluster: Option<ClusterAffinity>,
    /// The modifications to apply.
    pub overriders: Overriders,
}

/// Modifications of a member object, applied in this order: image, command, args, env, labels, annotations, field,
/// plaintext.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Overriders {
    /// Modifies one component of container image references.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub image_overrider: Vec<ImageOverrider>,
    /// Modifies a container's `command`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub command_overrider: Vec<CommandArgsOverrider>,
    /// Modifies a container's `args`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args_overrider: Vec<CommandArgsOverrider>,
    /// Modifies containers' environment variables by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env_overrider: Vec<EnvOverrider>,
    /// Modifies the object's `metadata.labels`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels_overrider: Vec<MetadataOverrider>,
    /// Modifies the object's `metadata.annotations`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub annotations_overrider: Vec<MetadataOverrider>,
    /// Modifies a JSON or YAML document that is embedded in a string, as in a ConfigMap.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub field_overrider: Vec<FieldOverrider>,
    /// Modifies any field, with JSON patch semantics.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub plaintext: Vec<PlaintextOverrider>,
    /// If true, `${cluster.name}`, `${cluster.region}`, `${cluster.provider}` and `${cluster.labels.KEY}` in every
    /// `value` of these overriders are replaced with the target cluster's values.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub substitute_cluster_values: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Operator {
    Add,
    Remove,
    Replace,
}

/// A modification of one component of container image references.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImageOverrider {
    /// The component to modify. `Tag` also applies to a digest.
    pub component: ImageComponent,
    /// `add` appends `value` to the component, `replace` replaces the component with it, `remove` removes the
    /// component.
    pub operator: Operator,
    /// The value to append or substitute.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// Selects a single image, in an object of any kind. If omitted, the containers of the built-in workload kinds are
    /// modified.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub predicate: Option<ImagePredicate>,
    /// If true, init containers are also modified. Admission defaults it to true for a new `Registry` overrider, and to
    /// the stored value for an unchanged one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub all_containers: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ImageComponent {
    Registry,
    Repository,
    Tag,
}

/// The location of an image reference.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImagePredicate {
    /// A JSON pointer to the image reference, such as `/spec/image`.
    pub path: String,
}

/// A modification of a container's `command` or `args`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandArgsOverrider {
    /// The container's name. An object without this container is not modified.
    pub container_name: String,
    /// `add` appends the items of `value`; `remove` removes every item that equals one of them.
    pub operator: CommandArgsOperator,
    /// The items to add or remove.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub value: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CommandArgsOperator {
    Add,
    Remove,
}

/// A modification of one environment variable, in any built-in kind that has a pod spec.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EnvOverrider {
    /// The name of a container or init container. Omit it to select all containers except init containers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container_name: Option<String>,
    /// `add` sets the variable, `replace` sets it only where it already exists, `remove` removes it.
    pub operator: Operator,
    /// The variable's name.
    pub name: String,
    /// The variable's value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// The source of the variable's value, in the same format as in a pod. Mutually exclusive with `value`.
    #[schemars(schema_with = "crate::schema::build_any_object_schema")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value_from: Option<Value>,
}

/// A modification of labels or annotations.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MetadataOverrider {
    /// `add` sets each key, `replace` sets only existing keys, `remove` removes the keys regardless of their values.
    pub operator: Operator,
    /// The keys and their values.
    pub value: Labels,
}

/// Patches for a document that is embedded in a string.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FieldOverrider {
    /// A JSON pointer to the string, such as `/data/config.yaml`.
    pub field_path: String,
    /// The patches for a JSON document.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub json: Vec<DocumentPatch>,
    /// The patches for a YAML document. Its comments are dropped, and its keys are sorted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub yaml: Vec<DocumentPatch>,
}

/// One patch operation on an embedded document.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DocumentPatch {
    /// A JSON pointer into the document.
    pub sub_path: String,
    /// The JSON patch operation.
    pub operator: Operator,
    /// The value for `add` and `replace`.
    #[schemars(schema_with = "build_any_value_schema")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<Value>,
}

/// One patch operation on the object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlaintextOverrider {
    /// A JSON pointer, such as `/spec/replicas`. In a list, `-` is the position after the last item, and `-1` is the
    /// last item.
    pub path: String,
    /// The JSON patch operation.
    pub operator: Operator,
    /// The value for `add` and `replace`.
    #[schemars(schema_with = "build_any_value_schema")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<Value>,
}

/// Why the `${cluster.…}` placeholders of a rule cannot be replaced.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SubstitutionError {
    #[error("a ${{cluster. has no closing brace")]
    UnclosedPlaceholder,
    #[error("${{cluster.{name}}} is unknown; use name, region, provider or labels.KEY")]
    UnknownPlaceholder { name: String },
    #[error("the cluster has no value for ${{cluster.{name}}}")]
    MissingValue { name: String },
    #[error("{cause}")]
    Deserialization { cause: String },
}

/// The cluster attribute that a `${cluster.…}` placeholder refers to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClusterValue<'a> {
    Name,
    Region,
    Provider,
    Label(&'a str),
}

impl Overriders {
    /// Returns a clone with each placeholder replaced through `resolve_value`, or `None` unless
    /// `substituteClusterValues` is true. An error names the invalid placeholder.
    pub fn substitute_placeholders(
        &self,
        resolve_value: impl Fn(ClusterValue) -> Option<String>,
    ) -> Result<Option<Self>, SubstitutionError> {
        if self.substitute_cluster_values != Some(true) {
            return Ok(None);
        }
        let mut json = serde_json::json!(self);
        substitute_in_json(&mut json, false, &resolve_value)?;
        serde_json::from_value(json).map_err(|error| SubstitutionError::Deserialization { cause: error.to_string() })
    }
}

type ValueResolver<'a> = &'a dyn Fn(ClusterValue) -> Option<String>;

fn substitute_in_json(json: &mut Value, is_value: bool, resolve_value: ValueResolver) -> Result<(), SubstitutionError> {
    match json {
        Value::String(string) if is_value => *string = substitute_in_string(string, resolve_value)?,
        Value::Array(items) => {
            for item in items {
                substitute_in_json(item, is_value, resolve_value)?;
            }
        }
        Value::Object(fields) => {
            for (name, field) in fields {
                substitute_in_json(field, is_value || name == "value" || name == "valueFrom", resolve_value)?;
            }
        }
        _ => {}
    }
    Ok(())
}

fn substitute_in_string(input: &str, resolve_value: ValueResolver) -> Result<String, SubstitutionError> {
    let mut segments = input.split("${cluster.");
    let mut result = segments.next().unwrap_or_default().to_owned();
    for segment in segments {
        let (name, rest) = segment.split_once('}').ok_or(SubstitutionError::UnclosedPlaceholder)?;
        let placeholder = match (name, name.strip_prefix("labels.")) {
            ("name", _) => ClusterValue::Name,
            ("region", _) => ClusterValue::Region,
            ("provider", _) => ClusterValue::Provider,
            (_, Some(key)) => ClusterValue::Label(key),
            _ => return Err(SubstitutionError::UnknownPlaceholder { name: name.into() }),
        };
        result += &resolve_value(placeholder).ok_or_else(|| SubstitutionError::MissingValue { name: name.into() })?;
        result += rest;
    }
    Ok(result)
}
