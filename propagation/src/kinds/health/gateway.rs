//! Gateway API's status conventions, which implementations also use for their own policy kinds.

use super::is_current_generation;
use crate::{json, object_key::GroupKind};
use serde_json::{Value, value::RawValue};

/// Condition types that must be True wherever they are reported.
const REQUIRED_CONDITIONS: [&str; 3] = ["Accepted", "Programmed", "ResolvedRefs"];

/// The status lists whose items have conditions of their own, each with the field that identifies an item.
pub const CONDITION_LISTS: [(&str, &str); 3] =
    [("parents", "parentRef"), ("ancestors", "ancestorRef"), ("listeners", "name")];

/// Returns false if a required condition of `report` is not True, or is about an earlier generation.
fn has_passing_conditions(report: &Value, generation: i64) -> bool {
    json::get_items(&report["conditions"])
        .iter()
        .filter(|condition| REQUIRED_CONDITIONS.contains(&json::get_str(&condition["type"])))
        .all(|condition| condition["status"] == "True" && is_current_generation(condition, generation))
}

/// Controllers may fill in the defaults of a reference, so a field is compared only if both sides have it.
fn is_same_parent(declared: &Value, reported: &Value) -> bool {
    ["group", "kind", "namespace", "name", "sectionName", "port"]
        .iter()
        .all(|field| declared[field].is_null() || reported[field].is_null() || declared[field] == reported[field])
}

/// Returns true if every parent in `spec.parentRefs` has accepted the route. Entries of former parents are ignored.
fn is_route_accepted(generation: i64, spec: Option<&RawValue>, status: &Value) -> bool {
    json::get_items(&json::parse_raw(spec)["parentRefs"]).iter().all(|declared| {
        let reports: Vec<_> = json::get_items(&status["parents"])
            .iter()
            .filter(|report| is_same_parent(declared, &report["parentRef"]))
            .collect();
        !reports.is_empty()
            && reports
                .iter()
                .all(|report| json::is_condition_true(report, "Accepted") && has_passing_conditions(report, generation))
    })
}

/// Returns true unless the status reports a Gateway API problem, or lacks a condition that `kind` must have.
pub fn is_accepted(kind: &GroupKind, generation: i64, spec: Option<&RawValue>, status: &Value) -> bool {
    let has_required_status = match kind.as_pair() {
        ("gateway.networking.k8s.io", "Gateway" | "ListenerSet") => json::is_condition_true(status, "Programmed"),
        ("gateway.networking.k8s.io", "GatewayClass") => json::is_condition_true(status, "Accepted"),
        ("gateway.networking.k8s.io", name) if name.ends_with("Route") => {
            return is_route_accepted(generation, spec, status);
        }
        _ => true,
    };
    let mut items = CONDITION_LISTS.iter().flat_map(|(list, _)| json::get_items(&status[list]));
    has_required_status
        && has_passing_conditions(status, generation)
        && items.all(|item| has_passing_conditions(item, generation))
}
