//! `autoscaling/v1` has no `status.conditions`. It shows a HorizontalPodAutoscaler's conditions in an annotation.

use crate::object_key::GroupKind;
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

pub(crate) const CONDITIONS_ANNOTATION: &str = "autoscaling.alpha.kubernetes.io/conditions";

/// Returns `status` with the conditions in `annotation`, the value of [`CONDITIONS_ANNOTATION`], as `autoscaling/v2`
/// has them. Returns `None` for any other kind, or without valid conditions.
pub(crate) fn add_annotated_conditions(
    kind: &GroupKind,
    status: Option<&RawValue>,
    annotation: Option<&str>,
) -> Option<Box<RawValue>> {
    if kind.as_pair() != ("autoscaling", "HorizontalPodAutoscaler") {
        return None;
    }
    let annotation = annotation?;
    let mut status: serde_json::Map<String, Value> = serde_json::from_str(status?.get()).ok()?;
    status.insert("conditions".into(), serde_json::from_str(annotation).ok()?);
    to_raw_value(&status).ok()
}

/// Returns the API version in which a template's status must be written, if that is not its own `version`.
pub fn get_status_version(kind: &GroupKind, version: &str) -> Option<&'static str> {
    (kind.as_pair() == ("autoscaling", "HorizontalPodAutoscaler") && version == "v1").then_some("v2")
}
