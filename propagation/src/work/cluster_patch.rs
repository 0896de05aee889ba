//! The difference between a template and the object rendered for one cluster, and the fields that must not differ.

mod patch;

pub use patch::{PatchError, apply_bounded_patch};

use crate::{
    hub_identity::HubIdentity,
    json,
    limits::{LimitExceeded, Size},
    template::Template,
};
use k8s_openapi::ByteString;
use regatta_crds::well_known;
use serde_json::{Value, json};

/// Why the result of an override, a script or a webhook cannot be sent to a member.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum InvalidObject {
    #[error("{pointer} may not be changed")]
    IdentityChanged { pointer: &'static str },
    #[error("{pointer} must map names to strings")]
    NotStringMap { pointer: String },
    #[error("the result {0}")]
    Limit(LimitExceeded),
}

/// A JSON patch against the template, which avoids storing the full object for each cluster. Does not implement
/// `Debug`, because it may contain a Secret.
#[derive(Clone, PartialEq)]
pub struct ClusterPatch {
    patch: std::sync::Arc<str>,
    /// The hash of the patched content, used in place of [`Template::hash`].
    pub(crate) hash: std::sync::Arc<str>,
    /// The content comes from a rollout revision, so template changes do not affect it.
    pub(crate) is_pinned: bool,
}

impl ClusterPatch {
    /// Returns `None` if `rendered` equals the content of `template`.
    pub fn from_diff(template: &Template, rendered: &Value, hub: &HubIdentity) -> Option<Self> {
        let patch = patch::compute_bounded_diff(&template.to_object(), rendered);
        if patch.is_empty() {
            return None;
        }
        let patch = json!(patch).to_string();
        Some(Self {
            hash: hub.compute_hash(&format!("{}{patch}", template.hash)).into(),
            patch: patch.into(),
            is_pinned: false,
        })
    }

    /// Returns a patch that produces `content`. Its hash is independent of `template`.
    pub fn from_pinned_content(template: &Template, content: &Value, hub: &HubIdentity) -> Self {
        let patch = json!(patch::compute_bounded_diff(&template.to_object(), content)).to_string();
        Self { hash: hub.compute_hash(&content.to_string()).into(), patch: patch.into(), is_pinned: true }
    }

    /// Two patches of one template with equal hashes produce equal objects.
    pub fn get_hash(&self) -> &str {
        &self.hash
    }

    pub fn get_patch_length(&self) -> usize {
        self.patch.len()
    }

    pub fn apply_to(&self, object: &mut Value) -> Option<()> {
        json_patch::patch(object, &serde_json::from_str::<json_patch::Patch>(&self.patch).ok()?).ok()
    }
}

/// Validates `object`, the result of an override or interpreter for `template`, and removes the fields that only
/// Regatta or the member may set. An error contains the invalid field or the exceeded limit.
pub fn validate_and_sanitize(template: &Template, object: &mut Value) -> Result<(), InvalidObject> {
    validate_and_sanitize_metadata(template, object)?;
    merge_string_data(template, object)?;
    Size::from_value(object).check_limits().map_err(InvalidObject::Limit)
}

/// Moves a Secret's `stringData` into `data`. The member would do so too, but would record no owner for the keys in
/// `data`, so that no later apply could remove them and no drift in them would be found.
pub(crate) fn merge_string_data(template: &Template, object: &mut Value) -> Result<(), InvalidObject> {
    if !template.key.kind.is_secret() {
        return Ok(());
    }
    let entries = match object.as_object_mut().and_then(|fields| fields.remove("stringData")) {
        None | Some(Value::Null) => return Ok(()),
        Some(Value::Object(entries)) => entries,
        Some(_) => return Err(InvalidObject::NotStringMap { pointer: "/stringData".into() }),
    };
    for (key, value) in entries {
        let Value::String(text) = value else {
            return Err(InvalidObject::NotStringMap { pointer: "/stringData".into() });
        };
        let data = &mut object["data"];
        if !data.is_null() && !data.is_object() {
            return Err(InvalidObject::NotStringMap { pointer: "/data".into() });
        }
        data[key] = json!(ByteString(text.into_bytes()));
    }
    Ok(())
}

/// The step of [`validate_and_sanitize`] that also runs after each override rule.
pub(crate) fn validate_and_sanitize_metadata(template: &Template, object: &mut Value) -> Result<(), InvalidObject> {
    let key = &template.key;
    let identity = [
        ("/apiVersion", &template.api_version),
        ("/kind", &key.kind.kind),
        ("/metadata/namespace", &key.namespace),
        ("/metadata/name", &key.name),
    ];
    for (pointer, expected) in identity {
        if object.pointer(pointer).map_or("", json::get_str) != expected {
            return Err(InvalidObject::IdentityChanged { pointer });
        }
    }
    json::remove_fields(object, "", &["status"]);
    let Some(metadata) = json::get_object_mut(object, "/metadata") else { return Ok(()) };
    metadata.retain(|field, _| ["name", "namespace", "labels", "annotations"].contains(&field.as_str()));
    for (field, managed_keys) in
        [("labels", &well_known::MEMBER_OBJECT_LABELS[..]), ("annotations", &well_known::MEMBER_OBJECT_ANNOTATIONS[..])]
    {
        let map = metadata.entry(field).or_insert(Value::Null);
        if map.is_null() {
            *map = json!({});
        }
        let Some(map) = map.as_object_mut().filter(|map| map.values().all(Value::is_string)) else {
            return Err(InvalidObject::NotStringMap { pointer: format!("/metadata/{field}") });
        };
        map.retain(|key, _| !managed_keys.contains(&key.as_str()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{build_deployment, merge_json};

    #[test]
    fn identity_and_managed_metadata_cannot_be_changed() {
        let template = build_deployment(json!({}));
        for (change, is_rejected) in [
            (json!({"kind": "Secret"}), true),
            (json!({"apiVersion": "apps/v2"}), true),
            (json!({"metadata": {"namespace": "kube-system"}}), true),
            (json!({"metadata": {"name": 1}}), true),
            (json!({"metadata": "x"}), true),
            (json!({"metadata": {"labels": {"a": 1}}}), true),
            (json!({"metadata": {"labels": null, "uid": "u", "finalizers": ["f"]}, "status": {}}), false),
            (json!({"metadata": {"annotations": {well_known::HUB_ID: "other", well_known::ADOPTED: "true"}}}), false),
        ] {
            let mut object = merge_json(template.to_object(), change.clone());
            assert_eq!(validate_and_sanitize(&template, &mut object).is_err(), is_rejected, "{change}");
            assert!(is_rejected || object == template.to_object(), "{object}");
        }
    }
}
