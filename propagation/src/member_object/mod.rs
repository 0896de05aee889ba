//! The state of an object in a member cluster, and the rules for adopting, repairing and deleting it.
//!
//! [`MemberObject`] has only the metadata and status that propagation needs, never the object's content.

pub mod cascade;
pub mod data_retention;
pub mod drift;
pub mod managed_fields;
pub mod provenance;

use crate::{
    hub_identity::HubIdentity,
    interner::intern_str,
    json,
    kinds::health,
    member_object::provenance::Provenance,
    object_key::GroupKind,
    status::aggregation::autoscaler_v1::{CONDITIONS_ANNOTATION, add_annotated_conditions},
};
use regatta_crds::{
    binding::{Health, is_finished},
    well_known,
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, value::RawValue};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    ThisHub,
    AnotherHub,
    /// The object has the managed label but no hub ID or stamp, like those that Karmada creates.
    Karmada,
    Member,
}

#[derive(Clone, Debug)]
pub struct MemberObject {
    pub uid: Box<str>,
    pub resource_version: Box<str>,
    pub generation: i64,
    pub owner: Owner,
    pub terminating: bool,
    pub adopted: bool,
    /// The object has the label that the member informers select on.
    pub has_managed_label: bool,
    /// The last apply retained a live value, because of an autoscaler or a retention script.
    pub has_retained_fields: bool,
    /// The object has the deletion-protection label.
    pub deletion_protected: bool,
    pub health: Health,
    /// The reason why the object will not become healthy without intervention.
    pub stall_reason: Option<Box<str>>,
    /// `spec.replicas`, for a built-in kind.
    pub replicas: Option<i32>,
    /// True if the object has pods, and none of them has its current pod template.
    pub has_only_outdated_pods: bool,
    /// The hash annotation written by the last apply; see [`crate::work::DesiredWork::compute_stamp`].
    pub stamp: Arc<str>,
    pub template_uid: Option<Arc<str>>,
    pub provenance: Option<Provenance>,
    /// The serialized field set of Regatta's entry in `managedFields`.
    pub managed_fields: Option<Arc<str>>,
    pub status: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct RawObject<'a> {
    #[serde(borrow)]
    metadata: Metadata<'a>,
    spec: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<'a> {
    uid: Box<str>,
    resource_version: Box<str>,
    generation: i64,
    deletion_timestamp: Option<IgnoredAny>,
    labels: Labels,
    annotations: std::collections::HashMap<String, Option<Box<str>>>,
    #[serde(borrow)]
    managed_fields: Vec<ManagedFieldsEntry<'a>>,
}

#[derive(Default, Deserialize)]
struct Labels {
    #[serde(rename = "karmada.io/managed")]
    managed: Option<String>,
    #[serde(rename = "resourcetemplate.karmada.io/deletion-protected")]
    deletion_protected: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ManagedFieldsEntry<'a> {
    manager: String,
    operation: String,
    #[serde(borrow)]
    fields_v1: Option<&'a RawValue>,
}

impl MemberObject {
    pub fn parse(json: &str, kind: &GroupKind, hub: &HubIdentity) -> serde_json::Result<Self> {
        let RawObject { mut metadata, spec, status } = serde_json::from_str(json)?;
        let mut take_annotation = |key: &str| metadata.annotations.remove(key).flatten();
        let status_with_conditions =
            add_annotated_conditions(kind, status, take_annotation(CONDITIONS_ANNOTATION).as_deref());
        let status = status_with_conditions.as_deref().or(status);
        let is_regatta_apply =
            |entry: &&ManagedFieldsEntry| entry.manager == well_known::FIELD_MANAGER && entry.operation == "Apply";
        let parsed_status = status.map(|status| serde_json::from_str::<Value>(status.get())).transpose();
        let is_status_readable = parsed_status.is_ok();
        let mut assessment =
            health::assess_health(kind, metadata.generation, spec, &parsed_status.ok().flatten().unwrap_or_default());
        let mut health = if assessment.healthy { Health::Healthy } else { Health::Unhealthy };
        if !is_status_readable {
            health = Health::Unknown;
            assessment.stall_reason = Some("its status is nested too deeply to be read".into());
        }
        let has_managed_label = metadata.labels.managed.as_deref() == Some("true");
        let stamp = take_annotation(well_known::STAMP);
        Ok(Self {
            owner: match take_annotation(well_known::HUB_ID) {
                Some(id) if *id == hub.id => Owner::ThisHub,
                Some(_) => Owner::AnotherHub,
                None if has_managed_label && stamp.is_none() => Owner::Karmada,
                None => Owner::Member,
            },
            adopted: take_annotation(well_known::ADOPTED).is_some(),
            has_managed_label,
            stamp: intern_str(&stamp.unwrap_or_default()),
            provenance: take_annotation(well_known::PROVENANCE).as_deref().and_then(Provenance::parse),
            template_uid: take_annotation(well_known::TEMPLATE_UID).as_deref().map(intern_str),
            managed_fields: metadata
                .managed_fields
                .iter()
                .find(is_regatta_apply)
                .and_then(|entry| entry.fields_v1)
                .map(|fields| intern_str(fields.get())),
            has_retained_fields: take_annotation(well_known::RETAINED).is_some(),
            deletion_protected: metadata.labels.deletion_protected.as_deref() == Some("Always"),
            health,
            stall_reason: assessment.stall_reason.map(Into::into),
            replicas: assessment.replicas,
            has_only_outdated_pods: assessment.has_only_outdated_pods,
            status: if is_status_readable { status.map(ToOwned::to_owned) } else { None },
            terminating: metadata.deletion_timestamp.is_some(),
            generation: metadata.generation,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
        })
    }

    /// Returns the reason why writing the object requires `conflictResolution: Overwrite`, or `None` if this hub owns
    /// it.
    pub fn get_conflict_message(&self) -> Option<&'static str> {
        match self.owner {
            Owner::ThisHub => None,
            Owner::AnotherHub | Owner::Karmada => Some(
                "conflict: another hub manages an object of that name there; conflictResolution: Overwrite takes it over",
            ),
            Owner::Member => Some(
                "conflict: the cluster already has its own object of that name; conflictResolution: Overwrite adopts it",
            ),
        }
    }

    /// Returns true if this hub owns the object, or Karmada created it from the template with `template_uid`.
    pub fn is_managed(&self, template_uid: Option<&str>) -> bool {
        self.owner == Owner::ThisHub
            || (self.owner == Owner::Karmada && template_uid.is_some() && self.template_uid.as_deref() == template_uid)
    }

    /// Returns true if this object of `kind` must never be recreated for the same template: a Job, or a finished Pod.
    pub fn is_run_once(&self, kind: &GroupKind) -> bool {
        kind.is_job() || (kind.runs_to_completion() && is_finished(&self.get_status()))
    }

    pub fn is_healthy(&self) -> bool {
        self.health == Health::Healthy
    }

    /// Parses the status. Returns null if there is none.
    pub fn get_status(&self) -> Value {
        json::parse_raw(self.status.as_deref())
    }

    pub(crate) fn has_status_fields(&self) -> bool {
        self.get_status().as_object().is_some_and(|status| !status.is_empty())
    }

    /// Returns true if the object may be serving traffic: its health is not Unhealthy, or it has at least one ready
    /// pod.
    pub fn is_serving(&self) -> bool {
        let has_ready_pods =
            |status: Value| ["readyReplicas", "numberReady"].iter().any(|field| json::get_count(&status, field) > 0);
        self.health != Health::Unhealthy || has_ready_pods(self.get_status())
    }

    /// Returns true if this object can replace `previous`. An object without a status is only presumed healthy, which
    /// is insufficient if `previous` has conditions.
    pub fn can_replace(&self, previous: &Self) -> bool {
        let has_conditions =
            |member_object: &Self| !json::get_items(&member_object.get_status()["conditions"]).is_empty();
        self.is_healthy() && (self.has_status_fields() || !has_conditions(previous))
    }
}
