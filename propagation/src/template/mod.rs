//! Parses a hub object into a [`Template`]: its sanitized content and the metadata that propagation needs.

pub(crate) mod duplicate_entries;
pub mod eligibility;
pub mod hub_deactivation;
pub mod last_modified;
pub(crate) mod sanitize;

use crate::{
    binding::dependencies,
    hub_identity::HubIdentity,
    json,
    kinds::{crd::Subresources, pod_spec, replicas},
    limits::{self, LimitExceeded, Size},
    object_key::{GroupKind, ObjectKey},
    policy::claim::ClaimMetadata,
    status::{
        aggregation::autoscaler_v1::{CONDITIONS_ANNOTATION, add_annotated_conditions},
        observed::SyncError,
    },
    template::{eligibility::Origin, last_modified::LastModified},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use regatta_crds::{
    Labels,
    binding::{PodRequirements, TemplateReference},
    policy::ConflictResolution,
    well_known,
};
use serde::Deserialize;
use serde_json::{
    Map, Value, json,
    value::{RawValue, to_raw_value},
};

/// The reason why a template's content is unusable. Its key, UID and labels are still valid.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ParseDefect {
    Limit(LimitExceeded),
    InvalidManagedFields,
}

/// Does not implement `Debug`, because it may contain a Secret.
#[derive(Clone)]
pub struct Template {
    pub key: ObjectKey,
    pub api_version: String,
    pub uid: String,
    pub generation: i64,
    pub resource_version: Box<str>,
    pub origin: Origin,
    pub labels: Labels,
    /// The current claim labels and annotations of the hub object.
    pub claim_metadata: ClaimMetadata,
    /// The value of the conflict resolution annotation, which overrides the policy's setting.
    pub conflict_resolution: Option<ConflictResolution>,
    /// The value of [`well_known::PROMOTED_UIDS`].
    promoted_uids: Option<Box<str>>,
    /// The replica count of a built-in kind.
    pub replicas: Option<i32>,
    /// The core objects that the template refers to, if it has a built-in kind.
    pub references: Box<[ObjectKey]>,
    /// A Service's `(port, nodePort)` pairs on the hub, including the node ports that are not propagated.
    pub(crate) node_ports: Box<[(i64, i64)]>,
    /// The object has a webhook or admission policy that is not deactivated on the hub.
    pub has_active_hooks: bool,
    pub terminating: bool,
    /// The object is being deleted with `--cascade=orphan`.
    pub orphaning: bool,
    defect: Option<ParseDefect>,
    /// Admission on the hub set fields of the object, which `content` omits.
    pub(crate) has_admission_defaults: bool,
    status: Option<Box<RawValue>>,
    /// Another controller on the hub writes the object's status.
    pub(crate) has_hub_managed_status: bool,
    /// The keyed hash of the user's content, excluding labels and annotations in Karmada's domains.
    pub hash: String,
    /// The time of the last change of `hash`.
    pub last_modified: LastModified,
    /// The sanitized object, as compact JSON.
    pub(crate) content: Box<str>,
    /// Like `hash`, but including the labels and annotations in Karmada's domains.
    pub(crate) content_hash: String,
}

impl Template {
    /// Returns the UIDs of the member objects that `regatta promote` made this template from.
    pub fn list_promoted_uids(&self) -> impl Iterator<Item = &str> {
        self.promoted_uids.iter().flat_map(|uids| uids.split(',')).filter(|uid| !uid.is_empty())
    }

    /// `previous` is the result of the last call for the same key. `api_version` and `kind` are parameters because the
    /// items of a list response omit them. Unreadable content is not an error here: [`Self::get_read_error`] reports
    /// it.
    pub fn parse(
        json: &str,
        api_version: &str,
        kind: &str,
        hub: &HubIdentity,
        previous: Option<&Self>,
    ) -> serde_json::Result<Self> {
        let (mut object, mut metadata, defect) = parse_object(json)?;
        let group_kind = GroupKind::from_api_version(api_version, kind);
        let [namespace, name] = [&metadata.namespace, &metadata.name].map(|part| part.as_deref().unwrap_or(""));
        let key = ObjectKey::new(group_kind.clone(), namespace, name).into_interned();
        let status = object.get("status").map(to_raw_value).transpose()?;
        let conditions = object["metadata"]["annotations"][CONDITIONS_ANNOTATION].as_str();
        let status = add_annotated_conditions(&group_kind, status.as_deref(), conditions).or(status);
        let replicas = replicas::get_replica_count(&group_kind, None, &object);
        let references = dependencies::list_references(&key, &object);
        let node_ports = if group_kind.as_pair() == ("", "Service") {
            let ports = json::get_items(&object["spec"]["ports"]);
            ports.iter().filter_map(|port| port["port"].as_i64().zip(port["nodePort"].as_i64())).collect()
        } else {
            Box::default()
        };
        let has_active_hooks = !hub_deactivation::list_active_hooks(&group_kind, &mut object).is_empty();
        hub_deactivation::restore_original(&group_kind, &mut object);

        object["apiVersion"] = api_version.into();
        object["kind"] = kind.into();
        sanitize::sanitize_object(&group_kind, &mut object, &metadata);
        duplicate_entries::remove_redundant_entries(&group_kind, &mut object);
        let defect = defect.or(Size::from_value(&object).check_limits().err().map(ParseDefect::Limit));
        let mut content = serde_json::to_string(&object)?;
        // The hashes include admission defaults. They are stored in stamps and Lazy activation tokens, and so must not
        // depend on which defaults are removed.
        let content_hash = hub.compute_hash(&content);
        let without_defaults = sanitize::remove_admission_defaults(&group_kind, &object, &metadata);
        if let Some(without_defaults) = &without_defaults {
            content = serde_json::to_string(without_defaults)?;
        }
        let hash =
            if remove_karmada_keys(&mut object) { hub.compute_hash(&object.to_string()) } else { content_hash.clone() };

        let uid = metadata.uid.take().unwrap_or_default();
        let previous_version = previous.filter(|previous| previous.uid == uid);
        let last_modified = match previous_version {
            Some(previous_version) if previous_version.hash == hash => previous_version.last_modified,
            _ => LastModified::from_metadata(&metadata, previous.is_some()),
        };
        let annotation =
            metadata.annotations.as_ref().and_then(|annotations| annotations.get(well_known::CONFLICT_RESOLUTION));
        Ok(Self {
            key,
            api_version: api_version.into(),
            resource_version: metadata.resource_version.as_deref().unwrap_or_default().into(),
            origin: Origin::from_metadata(&group_kind, &metadata),
            has_hub_managed_status: metadata.managed_fields.iter().flatten().any(|entry| {
                let is_control_plane =
                    matches!(entry.manager.as_deref(), Some(well_known::FIELD_MANAGER | "karmada-controller-manager"));
                entry.subresource.as_deref() == Some("status") && !is_control_plane
            }),
            references: references.into_iter().map(ObjectKey::into_interned).collect(),
            node_ports,
            has_active_hooks,
            defect,
            has_admission_defaults: without_defaults.is_some(),
            generation: metadata.generation.unwrap_or(0),
            claim_metadata: ClaimMetadata::from_metadata(&metadata),
            conflict_resolution: match annotation.map(String::as_str) {
                Some("overwrite") => Some(ConflictResolution::Overwrite),
                Some("abort") => Some(ConflictResolution::Abort),
                _ => None,
            },
            promoted_uids: metadata
                .annotations
                .as_ref()
                .and_then(|annotations| Some(annotations.get(well_known::PROMOTED_UIDS)?.as_str().into())),
            terminating: metadata.deletion_timestamp.is_some(),
            orphaning: previous_version.is_some_and(|previous_version| previous_version.orphaning)
                || (metadata.deletion_timestamp.is_some()
                    && metadata.finalizers.iter().flatten().any(|name| name == "orphan")),
            last_modified,
            labels: metadata.labels.unwrap_or_default(),
            content: content.as_str().into(),
            uid,
            replicas,
            status,
            hash,
            content_hash,
        })
    }

    /// Returns a clone with `object` as its content, which must already be sanitized. The hashes are unchanged.
    pub fn with_content(&self, object: &Value) -> Self {
        let labels = Labels::deserialize(&object["metadata"]["labels"]).unwrap_or_default();
        Self {
            content: object.to_string().into(),
            api_version: json::get_str(&object["apiVersion"]).into(),
            labels,
            ..self.clone()
        }
    }

    /// Returns the reason why this template cannot be rendered, if any. [`Self::to_object`] is then incomplete.
    pub fn get_read_error(&self) -> Option<SyncError> {
        Some(SyncError::permanent(match self.defect? {
            ParseDefect::Limit(exceeded) => format!("the template {exceeded}"),
            ParseDefect::InvalidManagedFields => "the template's metadata.managedFields cannot be parsed".into(),
        }))
    }

    /// Estimates the work units that [`Self::to_object`] costs.
    pub fn estimate_work(&self) -> usize {
        Size::from_json(&self.content).to_work()
    }

    /// Parses the sanitized content.
    pub fn to_object(&self) -> Value {
        // `content` was serialized from a value within the parser's depth limit.
        serde_json::from_str(&self.content).unwrap_or_default()
    }

    /// Returns the sanitized content with its UID, generation and status, as passed to interpreters.
    pub fn to_hub_object(&self) -> Value {
        let mut object = self.to_object();
        json::set_field(&mut object, "/metadata/uid", self.uid.as_str().into());
        json::set_field(&mut object, "/metadata/generation", self.generation.into());
        if self.status.is_some() {
            json::set_field(&mut object, "/status", self.get_status());
        }
        object
    }

    pub fn is_same_content(&self, other: &Self) -> bool {
        self.uid == other.uid && self.content_hash == other.content_hash
    }

    pub fn get_status(&self) -> Value {
        json::parse_raw(self.status.as_deref())
    }

    /// Returns the desired replica count. `subresources` is `Some` for a custom kind.
    pub fn get_replica_count(&self, subresources: Option<&Subresources>) -> Option<i32> {
        match subresources {
            Some(Subresources { scale_pointers: Some(_), .. }) => {
                replicas::get_replica_count(&self.key.kind, subresources, &self.to_object())
            }
            _ => self.replicas,
        }
    }

    /// Returns the scheduling requirements of one pod, if the template has a built-in kind.
    pub fn get_pod_requirements(&self) -> Option<PodRequirements> {
        let object = self.to_object();
        let spec = object.pointer(pod_spec::get_pod_spec_pointer(&self.key.kind)?)?;
        pod_spec::parse_pod_requirements(spec).ok()?
    }

    /// Returns true if the labels show that Helm or Flux applied the object to the hub.
    pub(crate) fn is_managed_by_helm_or_flux(&self) -> bool {
        self.labels.get("app.kubernetes.io/managed-by").is_some_and(|tool| tool == "Helm")
            || self.labels.keys().any(|key| key.ends_with(".toolkit.fluxcd.io/name"))
    }

    pub fn to_reference(&self) -> TemplateReference {
        TemplateReference {
            api_version: self.api_version.clone(),
            kind: self.key.kind.kind.clone(),
            namespace: Some(self.key.namespace.clone()).filter(|namespace| !namespace.is_empty()),
            name: self.key.name.clone(),
            uid: Some(self.uid.clone()),
            resource_version: None,
        }
    }

    pub(crate) fn has_true_label(&self, key: &str) -> bool {
        self.labels.get(key).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }
}

/// Parses as much of a hub object as the limits allow. It fails only if the metadata cannot be read.
fn parse_object(json: &str) -> serde_json::Result<(Value, ObjectMeta, Option<ParseDefect>)> {
    // Each value takes at least two bytes of text.
    let has_too_many_values = json.len() > 2 * limits::MAX_VALUES && Size::from_json(json).values > limits::MAX_VALUES;
    if !has_too_many_values && let Ok(fields) = serde_json::from_str::<Map<String, Value>>(json) {
        let object = Value::Object(fields);
        return match ObjectMeta::deserialize(&object["metadata"]) {
            Ok(metadata) => Ok((object, metadata, None)),
            Err(error) => {
                let metadata = json::parse_metadata(json).map_err(|_| error)?;
                Ok((object, metadata, Some(ParseDefect::InvalidManagedFields)))
            }
        };
    }
    // The excess may be in the status or in `managedFields` alone, which do not propagate.
    let metadata = json::parse_metadata(json)?;
    let mut fields: json::RawFields = serde_json::from_str(json)?;
    fields.remove("metadata");
    fields.remove("status");
    let content = serde_json::to_string(&fields)?;
    let defect = Size::from_json(&content).check_limits().err().map(ParseDefect::Limit);
    let mut object = if defect.is_some() { json!({}) } else { serde_json::from_str(&content)? };
    object["metadata"] = serde_json::to_value(&metadata)?;
    Ok((object, metadata, defect))
}

/// Removes the labels and annotations in Karmada's domains, except [`well_known::SKIP_AUTO_PROPAGATION`]. Returns true
/// if it removed any.
fn remove_karmada_keys(object: &mut Value) -> bool {
    let mut has_removed = false;
    for pointer in ["/metadata/labels", "/metadata/annotations"] {
        let Some(map) = json::get_object_mut(object, pointer) else { continue };
        let previous_length = map.len();
        map.retain(|key, _| !key.contains(".karmada.io") || key == well_known::SKIP_AUTO_PROPAGATION);
        has_removed |= map.len() < previous_length;
    }
    has_removed
}

#[cfg(test)]
mod tests {
    use crate::{
        fixtures::{build_deployment, build_template},
        json::nest_objects,
        limits::{MAX_DEPTH, MAX_VALUES},
    };
    use regatta_crds::well_known;
    use serde_json::json;

    #[test]
    fn unreadable_template_keeps_its_identity_and_reports_the_error() {
        let too_deep = Some("the template exceeds the limit of 120 nesting levels");
        for (manifest, expected) in [
            (json!({"spec": nest_objects(MAX_DEPTH - 1)}), None),
            (json!({"spec": nest_objects(MAX_DEPTH)}), too_deep),
            (json!({"spec": nest_objects(200)}), too_deep),
            (json!({"spec": {"size": 1}, "status": nest_objects(200)}), None),
            (json!({"spec": vec![0; MAX_VALUES]}), Some("the template exceeds the limit of 300000 values")),
            (
                json!({"metadata": {"managedFields": [{"time": "9999-12-31T23:59:59Z"}]}}),
                Some("the template's metadata.managedFields cannot be parsed"),
            ),
        ] {
            let template = build_template("example.com/v1", "Kite", manifest.clone());
            assert_eq!(template.get_read_error().map(|error| error.message).as_deref(), expected);
            assert_eq!((template.uid.as_str(), template.key.name.as_str()), ("t1", "web"));
            assert!(expected.is_some() || template.to_object()["spec"] == manifest["spec"]);
        }
    }

    #[test]
    fn only_user_content_changes_the_hash() {
        let baseline = build_deployment(json!({}));
        let claimed = build_deployment(json!({
            "metadata": {"generation": 2, "labels": {well_known::POLICY_ID: "id"}, "annotations": {well_known::POLICY_NAME: "p"}},
            "status": {"replicas": 2},
        }));
        assert_eq!((&claimed.hash, &claimed.content_hash), (&baseline.hash, &baseline.content_hash));

        let karmada_labeled = build_deployment(json!({"metadata": {"labels": {"note.karmada.io/a": "b"}}}));
        assert!(karmada_labeled.hash == baseline.hash && karmada_labeled.content_hash != baseline.content_hash);
        assert_ne!(build_deployment(json!({"metadata": {"labels": {"a": "b"}}})).hash, baseline.hash);
    }
}
