//! Merges the members' conditions. Each result is a member's own condition, so that it fits the kind's schema.

use super::AggregationInputs;
use crate::{json, kinds::health::is_current_generation, status::observed::ObservedStatus};
use regatta_crds::condition::truncate_message;
use serde_json::Value;
use std::collections::BTreeSet;

/// Conditions whose aggregate is True if they are True in any member. All others must be True in every member.
const ANY_MEMBER_CONDITIONS: [&str; 10] = [
    "Stalled",
    "Reconciling",
    "Failed",
    "Degraded",
    "Conflicted",
    "PartiallyInvalid",
    "ReplicaFailure",
    "ScalingLimited",
    "Resizing",
    "FileSystemResizePending",
];

/// Conditions that tools wait for. If no member reports one any more, it becomes Unknown instead of being removed.
const AWAITED_CONDITIONS: [&str; 6] =
    ["Ready", "Available", "Accepted", "Programmed", "AbleToScale", "DisruptionAllowed"];

/// Finds the object that has the `conditions` in a status.
type Locator<'a> = &'a dyn Fn(&Value) -> Option<&Value>;

/// Sets the `observedGeneration` of `report`, as a string if that is the type of `example`.
pub fn set_observed_generation(report: &mut Value, generation: i64, example: &Value) {
    report["observedGeneration"] = if example.is_string() { generation.to_string().into() } else { generation.into() };
}

/// Returns the member's condition, if it is about the current template.
fn find_current_condition<'a>(observed: &'a ObservedStatus, locate: Locator, type_: &str) -> Option<&'a Value> {
    let generation = observed.get_current_object()?.generation;
    json::find_condition(locate(&observed.status)?, type_).filter(|condition| {
        is_current_generation(condition, generation) && is_current_generation(&observed.status, generation)
    })
}

fn merge_condition(inputs: &AggregationInputs, old_status: &Value, locate: Locator, type_: &str) -> Option<Value> {
    let reports: Vec<_> = inputs
        .observed_statuses
        .iter()
        .map(|observed| (&observed.cluster, find_current_condition(observed, locate, type_)))
        .collect();
    let find_first = |predicate: &dyn Fn(&Value) -> bool| {
        reports
            .iter()
            .find_map(|(cluster, condition)| Some((*cluster, condition.filter(|condition| predicate(condition))?)))
    };
    let needs_any_member = ANY_MEMBER_CONDITIONS.contains(&type_);
    let decisive = if needs_any_member {
        find_first(&|condition| condition["status"] == "True")
    } else {
        find_first(&|condition| condition["status"] == "False")
            .or(find_first(&|condition| condition["status"] != "True"))
    };
    let unreported = if needs_any_member {
        None
    } else if reports.is_empty() {
        Some("any cluster")
    } else {
        reports.iter().find(|(_, condition)| condition.is_none()).map(|(cluster, _)| cluster.as_str())
    };
    let (mut condition, message) = match (decisive, unreported) {
        (Some((cluster, condition)), _) => (
            condition.clone(),
            Some(format!("{cluster}: {}", truncate_message(json::get_str(&condition["message"]), 4096))),
        ),
        (None, None) => (find_first(&|_| true)?.1.clone(), None),
        (None, Some(cluster)) => {
            let awaited = AWAITED_CONDITIONS.contains(&type_).then_some(old_status);
            let mut statuses = inputs.iter_statuses().chain(awaited);
            let mut unknown = statuses.find_map(|status| json::find_condition(locate(status)?, type_))?.clone();
            unknown["status"] = "Unknown".into();
            if let Some(reason) = unknown.get_mut("reason") {
                *reason = "NotReported".into();
            }
            (unknown, Some(format!("not reported yet by {cluster}")))
        }
    };
    if let Some((field, message)) = condition.get_mut("message").zip(message) {
        *field = message.into();
    }
    if let Some(example) = condition.get("observedGeneration").cloned() {
        set_observed_generation(&mut condition, inputs.template.generation, &example);
    }
    Some(condition)
}

/// Merges every type of condition that a member or `old_status` has. Returns `None` if there is no such type.
pub fn merge_all_conditions(inputs: &AggregationInputs, old_status: &Value, locate: Locator) -> Option<Value> {
    let reports = inputs.iter_statuses().chain([old_status]).filter_map(locate);
    let conditions = reports.flat_map(|report| json::get_items(&report["conditions"]));
    let types: BTreeSet<_> = conditions.filter_map(|condition| condition["type"].as_str()).collect();
    if types.is_empty() {
        return None;
    }
    Some(types.into_iter().filter_map(|type_| merge_condition(inputs, old_status, locate, type_)).collect())
}

/// Merges the conditions of these `types` into `status`, and leaves the others as they are.
pub fn merge_conditions(inputs: &AggregationInputs, status: &mut Value, types: &[&str]) {
    for type_ in types {
        let merged = merge_condition(inputs, status, &|status| Some(status), type_);
        replace_condition(status, type_, merged);
    }
}

/// Replaces, appends or, for `None`, removes the condition of type `type_`.
pub fn replace_condition(status: &mut Value, type_: &str, condition: Option<Value>) {
    let mut conditions = json::get_items(&status["conditions"]).to_vec();
    match (conditions.iter().position(|old| old["type"] == type_), condition) {
        (Some(index), Some(condition)) => conditions[index] = condition,
        (Some(index), None) => {
            conditions.remove(index);
        }
        (None, Some(condition)) => conditions.push(condition),
        (None, None) => return,
    }
    status["conditions"] = conditions.into();
}
