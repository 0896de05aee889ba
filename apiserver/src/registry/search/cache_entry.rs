//! A member's object in the search cache, and the encoding of its `resourceVersion`.

use crate::view::{Item, ViewFormat, decode_token, encode_token};
use kube::core::PartialObjectMeta;
use regatta_crds::{Labels, well_known};
use serde_json::{Value, json};
use std::{collections::BTreeMap, sync::Arc};

/// The key of the cache's version in a `resourceVersion` token, from which a watch on the cache resumes. The token's
/// other key is a cluster name, and this is not a valid one.
const CACHE_VERSION_KEY: &str = "regatta.io/position";

/// Identifies the informer for one kind in one member.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct InformerKey {
    pub api_version: String,
    pub plural: String,
    pub kind: String,
    pub cluster: String,
    /// Empty for all namespaces.
    pub namespace: String,
}

pub struct CacheEntry {
    informer_key: Arc<InformerKey>,
    labels: Labels,
    json: Box<str>,
}

impl CacheEntry {
    pub fn parse(json: &str, informer_key: &Arc<InformerKey>) -> serde_json::Result<Self> {
        let labels = serde_json::from_str::<PartialObjectMeta>(json)?.metadata.labels.unwrap_or_default();
        Ok(Self { informer_key: informer_key.clone(), labels, json: json.into() })
    }
}

impl Item for CacheEntry {
    fn labels(&self) -> Labels {
        self.labels.clone()
    }

    fn build_object(&self, version: u64) -> Value {
        let mut object = serde_json::from_str(&self.json).unwrap_or_else(|_| json!({}));
        let InformerKey { api_version, kind, cluster, .. } = &*self.informer_key;
        let versions = encode_token(
            &json!({cluster: object["metadata"]["resourceVersion"], CACHE_VERSION_KEY: version.to_string()}),
        );
        let metadata = json!({"resourceVersion": versions, "annotations": {well_known::CACHED_FROM: cluster}});
        json_patch::merge(&mut object, &json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}));
        object
    }
}

pub fn create_view_format(api_version: String, kind: String, always_lists: bool) -> ViewFormat {
    ViewFormat {
        api_version,
        kind,
        columns: &[("Cluster", "/metadata/annotations/resource.karmada.io~1cached-from-cluster")],
        format_version: |version| encode_token(&json!({CACHE_VERSION_KEY: version.to_string()})),
        parse_version: |token| decode_token::<BTreeMap<String, String>>(token)?.get(CACHE_VERSION_KEY)?.parse().ok(),
        always_lists,
    }
}
