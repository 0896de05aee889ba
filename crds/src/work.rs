//! Work: one template in one member cluster. The apiserver computes it as a view, so it has no CRD on the hub.

use crate::{binding::Health, condition::Condition, schema::build_any_object_schema};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The desired state in the member cluster.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "work.karmada.io",
    version = "v1alpha1",
    kind = "Work",
    namespaced,
    status = "WorkStatus",
    doc = "A read-only view of one template's member object in one cluster, in namespace karmada-es-CLUSTER."
)]
pub struct WorkSpec {
    /// The member object.
    pub workload: Workload,
    /// True if the policy suspends writes to this member cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspend_dispatching: Option<bool>,
    /// True if the member object is released instead of deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preserve_resources_on_deletion: Option<bool>,
}

/// The objects of a Work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    /// The single object, with overrides applied. Omitted if the member object is frozen, is being removed or cannot be
    /// rendered.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub manifests: Vec<Manifest>,
}

/// An object of any kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Manifest(#[schemars(schema_with = "build_any_object_schema")] pub Value);

/// The member object's status, as recorded in the binding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkStatus {
    /// `Applied`, and `Dispatching`, which is False while writes to the member cluster are stopped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// A single entry, once the member object exists.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub manifest_statuses: Vec<ManifestStatus>,
}

/// The state of one object in the member cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ManifestStatus {
    /// The identity of the object.
    pub identifier: ResourceIdentifier,
    /// `Healthy`, `Unhealthy` or `Unknown`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    /// The object's `status` field.
    #[schemars(schema_with = "build_any_object_schema")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<Value>,
}

/// The identity of an object in the member cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceIdentifier {
    /// The object's index in `manifests`.
    pub ordinal: i64,
    /// The object's API group.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub group: String,
    /// The object's API version, without the group.
    pub version: String,
    /// The object's kind.
    pub kind: String,
    /// The plural resource name of the kind.
    pub resource: String,
    /// The object's namespace.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The object's name.
    pub name: String,
}

/// The two messages of a Work's `WorkDispatching` Event. Karmada's clients match on them.
pub const DISPATCHING: &str = "Work is being dispatched to member clusters.";
pub const DISPATCH_SUSPENDED: &str = "Work dispatching is in a suspended state.";
