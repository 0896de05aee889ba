//! Aggregates the status of a Job. The hub rejects any status that the Job controller could not have written:
//! `succeeded` and `failed` never decrease, `startTime` never changes, a terminal condition requires `FailureTarget` or
//! `SuccessCriteriaMet`, and a terminal status is immutable.

use super::{AggregationInputs, conditions::replace_condition};
use crate::{
    json::{self, get_count},
    status::observed::{ObservedStatus, is_finished},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

pub fn aggregate_job_status(inputs: &AggregationInputs, status: &mut Value) {
    if is_finished(status) {
        return;
    }
    // Ignores member objects of a previous template with the same name, for which `started` is false.
    let iter_started = || inputs.observed_statuses.iter().filter(|observed| observed.started);
    let sum_field =
        |field| inputs.sum_by(|observed| if observed.started { get_count(&observed.status, field) } else { 0 });
    let iter_timestamps =
        |field: &'static str| iter_started().filter_map(move |observed| observed.status[field].as_str());
    status["active"] = sum_field("active").into();
    status["ready"] = sum_field("ready").min(sum_field("active")).into();
    for field in ["succeeded", "failed"] {
        status[field] = sum_field(field).max(get_count(status, field)).into();
    }
    // Argo CD treats `Suspended=False` as finished, so the condition is either True or absent.
    if inputs
        .all_clusters_satisfy(|observed| observed.started && json::is_condition_true(&observed.status, "Suspended"))
    {
        inputs.set_condition(status, "Suspended", true, "JobSuspended", "suspended in every cluster");
    } else {
        replace_condition(status, "Suspended", None);
    }
    let failed = iter_started().find_map(|observed| {
        Some((
            &observed.cluster,
            json::find_condition(&observed.status, "Failed").filter(|condition| condition["status"] == "True")?,
        ))
    });
    let is_complete = inputs.all_clusters_satisfy(|observed: &ObservedStatus| {
        observed.started && json::is_condition_true(&observed.status, "Complete")
    });
    let is_terminal = failed.is_some() || is_complete;
    // kstatus treats a Job with a `startTime` as current, so it is set only when all members have started,
    // or when the Job is terminal.
    if status["startTime"].is_null()
        && (is_terminal
            || inputs.all_clusters_satisfy(|observed| observed.started && observed.status["startTime"].is_string()))
    {
        status["startTime"] = iter_timestamps("startTime").min().map_or_else(|| json!(Time(inputs.now)), Value::from);
    }
    if !is_terminal {
        return;
    }
    status["active"] = 0.into();
    status["ready"] = 0.into();
    if let Some((cluster, condition)) = failed {
        let message = format!(
            "failed in {cluster}: {} {}",
            json::get_str(&condition["reason"]),
            json::get_str(&condition["message"])
        );
        for type_ in ["FailureTarget", "Failed"] {
            inputs.set_condition(status, type_, true, "JobFailed", message.trim_end());
        }
    } else {
        // `completionTime` must not precede `startTime`, even with clock skew between members.
        status["completionTime"] = iter_timestamps("completionTime").chain(status["startTime"].as_str()).max().into();
        for type_ in ["SuccessCriteriaMet", "Complete"] {
            inputs.set_condition(status, type_, true, "Completed", "completed in every cluster");
        }
    }
}
