//! ResourceRegistry: selects the member cluster objects that the hub caches for search.

use crate::{cluster::SecretReference, condition::Condition, placement::ClusterAffinity};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The kinds to cache, and the clusters to cache them from.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "search.karmada.io",
    version = "v1beta1",
    kind = "ResourceRegistry",
    status = "RegistryStatus",
    doc = "Caches kinds from member clusters on the hub, readable by every user authorized for search or proxying."
)]
pub struct RegistrySpec {
    /// The clusters to cache from. An empty selector matches all clusters.
    pub target_cluster: ClusterAffinity,
    /// The kinds to cache.
    pub resource_selectors: Vec<CachedKind>,
    /// Not supported: the cache is in memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend_store: Option<BackendStore>,
}

/// A kind to cache.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CachedKind {
    /// The kind's API version.
    pub api_version: String,
    /// The kind's name.
    pub kind: String,
    /// Restricts the cache to objects in this namespace.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
}

/// An external store.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackendStore {
    /// An OpenSearch cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub open_search: Option<OpenSearch>,
}

/// An OpenSearch cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OpenSearch {
    /// The URLs of the OpenSearch cluster.
    pub addresses: Vec<String>,
    /// The Secret with its credentials.
    pub secret_ref: SecretReference,
}

/// Reserved for other controllers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RegistryStatus {
    /// Regatta sets no conditions. A response from the cache has a warning for each cluster that the cache lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}
