//! Aggregates the status of a custom kind without an interpreter: the conditions, `observedGeneration`, and the replica
//! count of its scale subresource.

use super::{
    AggregationInputs,
    conditions::{merge_all_conditions, set_observed_generation},
};
use crate::{
    json,
    kinds::health::{CONDITION_LISTS, get_observed_generation},
    status::observed::ObservedStatus,
};
use serde_json::Value;

/// Merges the items of a status list that have conditions of their own, such as a route's `parents`.
fn merge_condition_list(inputs: &AggregationInputs, old_status: &Value, list: &str, key_field: &str) -> Option<Value> {
    let has_conditions = |item: &&Value| !item[key_field].is_null() && item["conditions"].is_array();
    let mut merged: Vec<Value> = Vec::new();
    for item in inputs.iter_statuses().flat_map(|status| json::get_items(&status[list])).filter(has_conditions) {
        let key = &item[key_field];
        if merged.iter().any(|existing| existing[key_field] == *key) {
            continue;
        }
        let conditions = merge_all_conditions(inputs, old_status, &|status| {
            json::get_items(&status[list]).iter().find(|candidate| candidate[key_field] == *key)
        });
        let mut item = item.clone();
        item["conditions"] = conditions.unwrap_or_else(|| Value::Array(Vec::new()));
        merged.push(item);
    }
    let was_merged = json::get_items(&old_status[list]).iter().any(|item| has_conditions(&item));
    (was_merged || !merged.is_empty()).then(|| merged.into())
}

pub fn aggregate_custom_status(inputs: &AggregationInputs, status: &mut Value) {
    if inputs.template.has_hub_managed_status {
        return;
    }
    let old_status = status.clone();
    if let Some(conditions) = merge_all_conditions(inputs, &old_status, &|status| Some(status)) {
        status["conditions"] = conditions;
    }
    for (list, key_field) in CONDITION_LISTS {
        if let Some(items) = merge_condition_list(inputs, &old_status, list, key_field) {
            status[list] = items;
        }
    }
    if let Some(example) =
        inputs.iter_statuses().map(|reported| &reported["observedGeneration"]).find(|value| !value.is_null())
    {
        let mut generation = inputs.template.generation;
        if !inputs.all_clusters_satisfy(super::is_observed)
            && !inputs.observed_statuses.iter().any(ObservedStatus::has_terminal_failure)
        {
            generation = get_observed_generation(&old_status).unwrap_or(0).min(generation - 1);
        }
        set_observed_generation(status, generation, example);
    }
    if let Some(subresources) = inputs.subresources
        && let Some((_, status_pointer)) = &subresources.scale_pointers
        && let Some(pointer) = status_pointer.strip_prefix("/status")
        && inputs.iter_statuses().chain([&old_status]).any(|reported| reported.pointer(pointer).is_some())
    {
        let replicas = inputs.sum_by(|observed| observed.status.pointer(pointer).and_then(Value::as_i64).unwrap_or(0));
        json::set_field(status, pointer, replicas.into());
    }
}
