//! Renders the object that is applied in a member from a template.

use crate::{
    binding::spec::derive_work_uid, hub_identity::HubIdentity, json, policy::claim::ClaimMetadata, template::Template,
    work::DesiredWork,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use regatta_crds::{Labels, binding::Binding, names, policy::ConflictResolution, well_known};
use serde_json::{Map, Value, json};

pub(crate) fn get_conflict_resolution(template: &Template, binding: &Binding) -> ConflictResolution {
    template.conflict_resolution.unwrap_or(binding.spec.conflict_resolution)
}

/// Returns the managed labels and annotations that are common to all member objects of `template`.
fn build_managed_metadata(template: &Template, binding: &Binding, hub: &HubIdentity) -> (Labels, Labels) {
    let key = &template.key;
    let binding_metadata = &binding.metadata;
    let scope = well_known::get_scope_keys(&key.namespace);
    let mut claim_metadata = ObjectMeta::default();
    ClaimMetadata::from_metadata(binding_metadata).write_to(&mut claim_metadata);
    let mut labels = claim_metadata.labels.unwrap_or_default();
    let mut annotations = claim_metadata.annotations.unwrap_or_default();

    let binding_id =
        binding_metadata.labels.as_ref().and_then(|labels| labels.get(scope.binding_id)).cloned().unwrap_or_default();
    labels.extend([(well_known::MANAGED.into(), "true".into()), (scope.binding_id.into(), binding_id)]);
    let canonical_name =
        binding_metadata.annotations.as_ref().and_then(|annotations| annotations.get(well_known::STAND_IN));
    let resolution = match get_conflict_resolution(template, binding) {
        ConflictResolution::Abort | ConflictResolution::AdoptIfIdentical => "abort",
        ConflictResolution::Overwrite => "overwrite",
    };
    let values = [
        (well_known::HUB_ID, hub.id.as_str()),
        (well_known::TEMPLATE_UID, &template.uid),
        (well_known::CONFLICT_RESOLUTION, resolution),
        (well_known::WORK_NAME, &names::format_work_name(&key.kind.kind, &key.namespace, &key.name)),
        (scope.binding_name, canonical_name.or(binding_metadata.name.as_ref()).map_or("", String::as_str)),
        (well_known::BINDING_NAMESPACE, &key.namespace),
    ];
    annotations.extend(
        values.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| (key.into(), value.into())),
    );
    (labels, annotations)
}

/// Returns the second part of the stamp, for the template's content and for a pinned revision.
pub(crate) fn compute_metadata_hashes(template: &Template, binding: &Binding, hub: &HubIdentity) -> [String; 2] {
    let serialized_metadata =
        json!([build_managed_metadata(template, binding, hub), binding.spec.get_ignored_paths()]).to_string();
    [
        hub.compute_hash(&format!("{}{serialized_metadata}", template.content_hash)),
        hub.compute_hash(&serialized_metadata),
    ]
}

impl DesiredWork {
    /// Returns the object for `cluster` without managed metadata, or `None` if the template is deleted or cannot be
    /// rendered.
    pub fn render_content(&self, cluster: &str) -> Option<Value> {
        let template = self.get_template()?;
        if template.get_read_error().is_some() {
            return None;
        }
        let mut object = template.to_object();
        if let Some(cluster_patch) = self.cluster_patches.get(cluster) {
            cluster_patch.as_ref().ok()?.apply_to(&mut object)?;
        }
        Some(object)
    }

    /// Returns the object to apply in `cluster`. `adopted` is true if the object existed there before Regatta managed
    /// it.
    pub fn render_object(&self, cluster: &str, adopted: bool, hub: &HubIdentity) -> Option<Value> {
        self.add_managed_metadata(self.render_content(cluster)?, cluster, adopted, hub)
    }

    /// Adds the managed labels and annotations to `object`, a result of [`Self::render_content`].
    pub fn add_managed_metadata(
        &self,
        mut object: Value,
        cluster: &str,
        adopted: bool,
        hub: &HubIdentity,
    ) -> Option<Value> {
        let template = self.get_template()?;
        let (mut labels, mut annotations) = build_managed_metadata(template, &self.binding, hub);
        labels.insert(well_known::WORK_ID.into(), derive_work_uid(&template.uid, cluster));
        annotations.insert(well_known::WORK_NAMESPACE.into(), names::format_execution_namespace(cluster));
        annotations.insert(well_known::STAMP.into(), self.compute_stamp(cluster));
        if adopted {
            annotations.insert(well_known::ADOPTED.into(), "true".into());
        }
        if self.key.kind.as_pair() == ("", "ServiceAccount") {
            let secrets: Vec<_> = json::get_items(&object["imagePullSecrets"])
                .iter()
                .map(|secret| json::get_str(&secret["name"]))
                .collect();
            annotations.insert(well_known::PULL_SECRETS.into(), secrets.join(","));
        }

        let join_keys = |map: &Map<String, Value>| map.keys().map(String::as_str).collect::<Vec<_>>().join(",");
        let all_labels = json::get_object_mut(&mut object, "/metadata/labels")?;
        all_labels.extend(labels.into_iter().map(|(key, value)| (key, value.into())));
        annotations.extend([
            (well_known::MANAGED_LABELS.into(), join_keys(all_labels)),
            (well_known::MANAGED_ANNOTATIONS.into(), String::new()),
        ]);
        let all_annotations = json::get_object_mut(&mut object, "/metadata/annotations")?;
        all_annotations.extend(annotations.into_iter().map(|(key, value)| (key, value.into())));
        all_annotations.insert(well_known::MANAGED_ANNOTATIONS.into(), join_keys(all_annotations).into());
        Some(object)
    }
}

/// Builds the merge patch that removes all managed labels and annotations, with `uid` and `resource_version` as
/// preconditions. A server-side apply would also remove the object's content.
pub fn build_release_patch(uid: &str, resource_version: &str) -> Value {
    let build_null_map = |keys: &[&str]| keys.iter().map(|key| (*key, Value::Null)).collect::<Value>();
    let labels = build_null_map(&well_known::MEMBER_OBJECT_LABELS);
    let annotations = build_null_map(&well_known::MEMBER_OBJECT_ANNOTATIONS);
    json!({"metadata": {"uid": uid, "resourceVersion": resource_version, "labels": labels, "annotations": annotations}})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{build_deployment, build_hub_identity, build_template, build_work};

    #[test]
    fn rendered_object_has_managed_metadata() {
        let work = build_work(build_deployment(json!({"metadata": {"labels": {"app": "web"}}})), json!({}));
        let metadata = &work.render_object("a", false, &build_hub_identity()).unwrap()["metadata"];
        assert_eq!(metadata["labels"][well_known::POLICY_ID], "id-p");
        for (key, value) in [
            (well_known::HUB_ID, "this-hub"),
            (well_known::TEMPLATE_UID, "t1"),
            (well_known::POLICY_NAME, "p"),
            (well_known::BINDING_NAME, "web-deployment"),
            (well_known::WORK_NAMESPACE, "karmada-es-a"),
            (
                well_known::MANAGED_LABELS,
                &["app", well_known::MANAGED, well_known::POLICY_ID, well_known::BINDING_ID, well_known::WORK_ID]
                    .join(","),
            ),
        ] {
            assert_eq!(metadata["annotations"][key], value);
        }
    }

    #[test]
    fn release_patch_removes_all_managed_metadata() {
        let rendered = build_work(build_template("v1", "ServiceAccount", json!({})), json!({}))
            .render_object("a", true, &build_hub_identity())
            .unwrap();
        let patch = build_release_patch("c1", "1");
        for map in ["labels", "annotations"] {
            for key in rendered["metadata"][map].as_object().unwrap().keys() {
                assert_eq!(patch["metadata"][map].get(key), Some(&Value::Null), "{key}");
            }
        }
    }

    #[test]
    fn stamp_depends_on_content_but_not_on_placement() {
        let compute_stamp = |template, spec| build_work(build_deployment(template), spec).compute_stamp("a");
        let baseline = compute_stamp(json!({}), json!({}));
        assert_eq!(
            compute_stamp(json!({"metadata": {"generation": 7}}), json!({"clusters": [{"name": "b"}]})),
            baseline
        );
        assert_ne!(compute_stamp(json!({"spec": {"replicas": 0}}), json!({})), baseline);
        assert_ne!(compute_stamp(json!({"metadata": {"uid": "t2"}}), json!({})), baseline);
        assert_ne!(compute_stamp(json!({}), json!({"conflictResolution": "Overwrite"})), baseline);
    }
}
