//! ResourceInterpreterCustomization and ResourceInterpreterWebhookConfiguration: user-defined interpreters for a kind.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

/// An interpreter operation. The variant names are the names used in webhook rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operation {
    InterpretReplica,
    InterpretComponent,
    ReviseReplica,
    Retain,
    InterpretStatus,
    AggregateStatus,
    InterpretHealth,
    InterpretDependency,
}

impl Operation {
    pub const ALL: [Self; 8] = [
        Self::InterpretReplica,
        Self::InterpretComponent,
        Self::ReviseReplica,
        Self::Retain,
        Self::InterpretStatus,
        Self::AggregateStatus,
        Self::InterpretHealth,
        Self::InterpretDependency,
    ];

    /// Returns the operation's field name in a customization, and the name of the Lua function that its script defines.
    pub fn get_script_names(self) -> (&'static str, &'static str) {
        match self {
            Self::InterpretReplica => ("replicaResource", "GetReplicas"),
            Self::InterpretComponent => ("componentResource", "GetComponents"),
            Self::ReviseReplica => ("replicaRevision", "ReviseReplica"),
            Self::Retain => ("retention", "Retain"),
            Self::InterpretStatus => ("statusReflection", "ReflectStatus"),
            Self::AggregateStatus => ("statusAggregation", "AggregateStatus"),
            Self::InterpretHealth => ("healthInterpretation", "InterpretHealth"),
            Self::InterpretDependency => ("dependencyInterpretation", "GetDependencies"),
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The input names no [`Operation`].
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("use one of {}", Operation::ALL.map(|operation| operation.to_string()).join(", "))]
pub struct ParseOperationError;

/// Accepts the operation name, field name or Lua function name, case-insensitively.
impl FromStr for Operation {
    type Err = ParseOperationError;
    fn from_str(input: &str) -> Result<Self, ParseOperationError> {
        let is_named = |operation: &Self| {
            let (field, function) = operation.get_script_names();
            [&operation.to_string(), field, function].iter().any(|name| name.eq_ignore_ascii_case(input))
        };
        Self::ALL.into_iter().find(is_named).ok_or(ParseOperationError)
    }
}

/// A kind, and the scripts that interpret it.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "config.karmada.io",
    version = "v1alpha1",
    kind = "ResourceInterpreterCustomization",
    shortname = "ric",
    category = "karmada-io",
    doc = "Lua scripts that interpret one kind. They take precedence over webhooks and the built-in interpreters.",
    printcolumn(name = "Target-API-Version", type_ = "string", json_path = ".spec.target.apiVersion"),
    printcolumn(name = "Target-Kind", type_ = "string", json_path = ".spec.target.kind"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct CustomizationSpec {
    /// The kind that the scripts apply to.
    pub target: Target,
    /// The scripts. Each is optional.
    pub customizations: Scripts,
}

/// A kind in one API version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    /// The kind's API version, such as `example.com/v1`.
    pub api_version: String,
    /// The kind's name, such as `Widget`.
    pub kind: String,
}

/// One script for each interpreter operation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Scripts {
    /// `GetReplicas(template)` returns the replica count and, optionally, the requirements of one replica.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica_resource: Option<Script>,
    /// `GetComponents(template)` returns the components of a workload that has several pod templates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub component_resource: Option<Script>,
    /// `ReviseReplica(template, count)` returns the object with that replica count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica_revision: Option<Script>,
    /// `Retain(desired, observed)` returns `desired` with the values to retain from the member object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention: Option<Script>,
    /// `ReflectStatus(observed)` returns the part of a member object's status to record in the binding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status_reflection: Option<Script>,
    /// `AggregateStatus(template, items)` returns the template with its aggregated status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status_aggregation: Option<Script>,
    /// `InterpretHealth(observed)` returns true if a member object is healthy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health_interpretation: Option<Script>,
    /// `GetDependencies(template)` returns the objects that `propagateDeps` propagates with the template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dependency_interpretation: Option<Script>,
}

impl Scripts {
    pub fn iter(&self) -> impl Iterator<Item = (Operation, &str)> {
        let scripts = [
            &self.replica_resource,
            &self.component_resource,
            &self.replica_revision,
            &self.retention,
            &self.status_reflection,
            &self.status_aggregation,
            &self.health_interpretation,
            &self.dependency_interpretation,
        ];
        let pairs = Operation::ALL.into_iter().zip(scripts);
        pairs.filter_map(|(operation, script)| Some((operation, script.as_ref()?.lua_script.as_str())))
    }
}

/// A Lua script.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Script {
    /// The script's source code, in Lua 5.1.
    pub lua_script: String,
}

/// HTTPS webhooks that interpret objects of the matching kinds. They take precedence over the built-in interpreters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WebhookConfiguration {
    #[schemars(skip)]
    #[serde(default)]
    pub metadata: ObjectMeta,
    /// The webhooks. Of all that match, the first by configuration name and then by webhook name is called.
    pub webhooks: Vec<Webhook>,
}

impl WebhookConfiguration {
    pub const KIND: &str = "ResourceInterpreterWebhookConfiguration";
    pub const PLURAL: &str = "resourceinterpreterwebhookconfigurations";
}

/// One interpreter webhook.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    /// The webhook's name, used in messages.
    pub name: String,
    /// The connection settings.
    pub client_config: WebhookClient,
    /// The operations and kinds for which the webhook is called. It is called if any rule matches.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<WebhookRule>,
    /// The request timeout in seconds, from 1 to 30. Defaults to 10.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<i32>,
    /// The request versions that the webhook supports. Must include `v1alpha1`.
    pub interpreter_context_versions: Vec<String>,
}

/// A webhook's connection settings. Set exactly one of `url` and `service`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WebhookClient {
    /// An `https://` URL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// A Service, addressed as `NAME.NAMESPACE.svc`, or by its external name if it is an ExternalName Service on the
    /// hub.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<WebhookService>,
    /// The base64-encoded PEM bundle of the CAs that verify the webhook's certificate. Defaults to the system's CAs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<String>,
}

/// A reference to a Service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WebhookService {
    /// The Service's namespace.
    pub namespace: String,
    /// The Service's name.
    pub name: String,
    /// The URL path of the POST request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The Service's port. Defaults to 443.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<i32>,
}

/// A set of operations and kinds. In each list, `*` matches all values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WebhookRule {
    /// The interpreter operations, such as `InterpretHealth`.
    pub operations: Vec<String>,
    /// The API groups; the core group is the empty string.
    pub api_groups: Vec<String>,
    /// The API versions, without the group.
    pub api_versions: Vec<String>,
    /// The kinds.
    pub kinds: Vec<String>,
}

impl WebhookRule {
    pub fn matches_operation(&self, target: &Target, operation: Operation) -> bool {
        let is_listed = |list: &[String], value: &str| list.iter().any(|entry| entry == "*" || entry == value);
        let (group, version) = crate::split_api_version(&target.api_version);
        is_listed(&self.kinds, &target.kind)
            && is_listed(&self.api_groups, group)
            && is_listed(&self.api_versions, version)
            && is_listed(&self.operations, &operation.to_string())
    }
}
