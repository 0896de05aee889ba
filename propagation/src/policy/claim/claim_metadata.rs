//! The labels and annotations that record a claim on templates, bindings and member objects.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use regatta_crds::well_known;
use serde_json::{Map, Value, json};
use std::fmt;

/// A policy's identity. The namespace is empty for a ClusterPropagationPolicy.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PolicyRef {
    pub namespace: String,
    pub name: String,
    pub id: String,
}

impl fmt::Display for PolicyRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", well_known::get_scope_keys(&self.namespace).policy_kind, self.name)
    }
}

/// The values of [`well_known::CLAIM_LABELS`] and [`well_known::CLAIM_ANNOTATIONS`], in the order of those arrays.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClaimMetadata {
    labels: [Option<String>; 2],
    annotations: [Option<String>; 4],
}

impl ClaimMetadata {
    pub fn from_metadata(metadata: &ObjectMeta) -> Self {
        Self {
            labels: well_known::CLAIM_LABELS.map(|key| metadata.labels.as_ref()?.get(key).cloned()),
            annotations: well_known::CLAIM_ANNOTATIONS.map(|key| metadata.annotations.as_ref()?.get(key).cloned()),
        }
    }

    pub fn new(policy_ref: Option<&PolicyRef>, lazy_activation_token: Option<String>) -> Self {
        let Some(PolicyRef { namespace, name, id }) = policy_ref.cloned() else { return Self::default() };
        if namespace.is_empty() {
            Self { labels: [None, Some(id)], annotations: [None, None, Some(name), lazy_activation_token] }
        } else {
            Self { labels: [Some(id), None], annotations: [Some(name), Some(namespace), None, lazy_activation_token] }
        }
    }

    /// Returns the namespace, name and ID of the claiming policy.
    fn get_policy_identity(&self) -> Option<[&str; 3]> {
        match (&self.labels, &self.annotations) {
            ([Some(id), _], [Some(name), Some(namespace), ..]) => Some([namespace, name, id]),
            ([_, Some(id)], [_, _, Some(name), _]) => Some(["", name, id]),
            _ => None,
        }
    }

    pub fn get_policy_ref(&self) -> Option<PolicyRef> {
        self.get_policy_identity().map(|[namespace, name, id]| PolicyRef {
            namespace: namespace.into(),
            name: name.into(),
            id: id.into(),
        })
    }

    pub fn refers_to(&self, PolicyRef { namespace, name, id }: &PolicyRef) -> bool {
        self.get_policy_identity() == Some([namespace, name, id])
    }

    pub fn get_lazy_activation_token(&self) -> Option<&str> {
        self.annotations[3].as_deref()
    }

    /// Replaces all claim labels and annotations in `metadata`.
    pub fn write_to(&self, metadata: &mut ObjectMeta) {
        for (map, keys, values) in [
            (&mut metadata.labels, &well_known::CLAIM_LABELS[..], &self.labels[..]),
            (&mut metadata.annotations, &well_known::CLAIM_ANNOTATIONS[..], &self.annotations[..]),
        ] {
            let map = map.get_or_insert_default();
            for (key, value) in keys.iter().zip(values) {
                match value {
                    Some(value) => map.insert((*key).into(), value.clone()),
                    None => map.remove(*key),
                };
            }
        }
    }

    /// Builds the merge patch equivalent to [`Self::write_to`], with `uid` as a precondition.
    pub fn build_patch(&self, uid: &str) -> Value {
        let build_map = |keys: &[&str], values: &[Option<String>]| -> Map<String, Value> {
            keys.iter().zip(values).map(|(key, value)| ((*key).into(), json!(value))).collect()
        };
        let labels = build_map(&well_known::CLAIM_LABELS, &self.labels);
        let annotations = build_map(&well_known::CLAIM_ANNOTATIONS, &self.annotations);
        json!({"metadata": {"uid": uid, "labels": labels, "annotations": annotations}})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_claim_replaces_all_previous_claim_metadata() {
        let build_policy_ref =
            |namespace: &str| PolicyRef { namespace: namespace.into(), name: "p".into(), id: "id".into() };
        let mut metadata = ObjectMeta::default();
        ClaimMetadata::new(Some(&build_policy_ref("shop")), Some("wait".into())).write_to(&mut metadata);
        assert_eq!(ClaimMetadata::from_metadata(&metadata).get_policy_ref(), Some(build_policy_ref("shop")));
        assert_eq!(metadata.annotations.as_ref().unwrap()[well_known::AWAITING_CHANGE], "wait");

        ClaimMetadata::new(Some(&build_policy_ref("")), None).write_to(&mut metadata);
        assert_eq!(ClaimMetadata::from_metadata(&metadata).get_policy_ref(), Some(build_policy_ref("")));
        assert_eq!(
            json!(metadata),
            json!({"labels": {well_known::CLUSTER_POLICY_ID: "id"}, "annotations": {well_known::CLUSTER_POLICY_NAME: "p"}})
        );
    }
}
