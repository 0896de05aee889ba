//! The content of a generated object, as a template with a patch per cluster.

use crate::{
    hub_identity::HubIdentity,
    json,
    status::observed::SyncError,
    template::Template,
    work::cluster_patch::{self, ClusterPatch},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};
use std::{collections::BTreeMap, sync::Arc};

pub struct GeneratedContent {
    /// Has only the object's identity, with the UID and the generation of its owner.
    pub template: Arc<Template>,
    /// By target cluster. `None` if the manifest has nothing but the object's identity.
    pub cluster_patches: BTreeMap<String, Option<Result<ClusterPatch, SyncError>>>,
}

impl GeneratedContent {
    /// `identity` has the object's `apiVersion`, `kind`, namespace and name. Each of `manifests` is a cluster and its
    /// whole object. A manifest with another identity, or beyond the size limits, fails only its cluster.
    pub fn new(
        identity: &Value,
        owner: &ObjectMeta,
        manifests: impl IntoIterator<Item = (String, Value)>,
        hub: &HubIdentity,
    ) -> serde_json::Result<Self> {
        let metadata = json!({
            "namespace": identity["metadata"]["namespace"],
            "name": identity["metadata"]["name"],
            "uid": owner.uid,
            "generation": owner.generation,
        });
        let api_version = json::get_str(&identity["apiVersion"]);
        let kind = json::get_str(&identity["kind"]);
        let template = Template::parse(&json!({"metadata": metadata}).to_string(), api_version, kind, hub, None)?;
        let mut cluster_patches = BTreeMap::new();
        for (cluster, mut manifest) in manifests {
            let patch = match cluster_patch::validate_and_sanitize(&template, &mut manifest) {
                Ok(()) => ClusterPatch::from_diff(&template, &manifest, hub).map(Ok),
                Err(error) => Some(Err(SyncError::permanent(format!("the generated object is invalid: {error}")))),
            };
            cluster_patches.insert(cluster, patch);
        }
        Ok(Self { template: Arc::new(template), cluster_patches })
    }
}
