//! Aggregates the status of Services, Ingresses, CronJobs, Pods, volumes and their claims, PodDisruptionBudgets and
//! HorizontalPodAutoscalers.

use super::{
    AggregationInputs,
    conditions::{merge_conditions, replace_condition},
    is_observed,
};
use crate::{json, status::observed::ObservedStatus};
use serde_json::{Value, json};

pub fn aggregate_load_balancer_status(inputs: &AggregationInputs, status: &mut Value) {
    let mut addresses: Vec<_> = inputs
        .iter_statuses()
        .flat_map(|reported| json::get_items(&reported["loadBalancer"]["ingress"]))
        .cloned()
        .collect();
    if inputs.template.key.kind.kind == "Service" {
        // The hub rejects addresses for any other Service type, and defaults the `ipMode` that older members omit.
        if !addresses.is_empty() && inputs.template.to_object()["spec"]["type"] != "LoadBalancer" {
            addresses.clear();
        }
        for address in addresses.iter_mut().filter(|address| address["ip"].is_string() && address["ipMode"].is_null()) {
            address["ipMode"] = "VIP".into();
        }
    }
    addresses.sort_by_key(|address| {
        (json::get_str(&address["hostname"]).to_owned(), json::get_str(&address["ip"]).to_owned(), address.to_string())
    });
    addresses.dedup();
    status["loadBalancer"] = json!({"ingress": addresses});
}

pub fn aggregate_cron_job_status(inputs: &AggregationInputs, status: &mut Value) {
    status["active"] =
        inputs.iter_statuses().flat_map(|reported| json::get_items(&reported["active"])).cloned().collect();
    for field in ["lastScheduleTime", "lastSuccessfulTime"] {
        status[field] = inputs.iter_statuses().filter_map(|reported| reported[field].as_str()).max().into();
    }
}

/// Returns the first of `phases` that any member object is in. A missing phase counts as Pending.
fn select_phase<'a>(inputs: &AggregationInputs, phases: &[&'a str]) -> &'a str {
    let is_reported = |phase: &&&str| {
        inputs.iter_statuses().any(|reported| reported["phase"].as_str().unwrap_or("Pending") == **phase)
    };
    phases.iter().find(is_reported).unwrap_or(&"Pending")
}

pub fn aggregate_pod_status(inputs: &AggregationInputs, status: &mut Value) {
    status["phase"] = select_phase(inputs, &["Failed", "Pending", "Running", "Succeeded"]).into();
    for list in ["containerStatuses", "initContainerStatuses"] {
        let mut container_statuses = Vec::new();
        for ObservedStatus { cluster, status: reported, .. } in inputs.observed_statuses {
            for container in json::get_items(&reported[list]) {
                let name = format!("{cluster}/{}", json::get_str(&container["name"]));
                // The hub rejects a direct transition out of `terminated`, which occurs when a member's Pod is
                // recreated, so the container is omitted for one update.
                let was_terminated = json::get_items(&status[list])
                    .iter()
                    .any(|old| old["name"] == name && old["state"]["terminated"].is_object());
                if !was_terminated || container["state"]["terminated"].is_object() {
                    container_statuses
                        .push(json!({"name": name, "ready": container["ready"], "state": container["state"]}));
                }
            }
        }
        status[list] = container_statuses.into();
    }
    if !status["conditions"].is_null()
        || inputs.iter_statuses().any(|reported| json::find_condition(reported, "Ready").is_some())
    {
        let ready = inputs.all_clusters_satisfy(|observed| {
            observed.get_current_object().is_some() && json::is_condition_true(&observed.status, "Ready")
        });
        inputs.set_condition(status, "Ready", ready, "", "");
    }
    merge_conditions(inputs, status, &["PodScheduled", "Initialized", "ContainersReady"]);
}

pub fn aggregate_claim_status(inputs: &AggregationInputs, status: &mut Value) {
    status["phase"] = select_phase(inputs, &["Lost", "Pending", "Bound"]).into();
    merge_conditions(inputs, status, &["Resizing", "FileSystemResizePending"]);
}

pub fn aggregate_volume_status(inputs: &AggregationInputs, status: &mut Value) {
    status["phase"] = select_phase(inputs, &["Failed", "Pending", "Available", "Bound", "Released"]).into();
}

pub fn aggregate_disruption_budget_status(inputs: &AggregationInputs, status: &mut Value) {
    inputs.set_sums(status, &["currentHealthy", "desiredHealthy", "expectedPods", "disruptionsAllowed"]);
    let disrupted = inputs.observed_statuses.iter().flat_map(|ObservedStatus { cluster, status, .. }| {
        status["disruptedPods"]
            .as_object()
            .into_iter()
            .flatten()
            .map(move |(pod, time)| (format!("{cluster}/{pod}"), time.clone()))
    });
    status["disruptedPods"] = disrupted.collect();
    merge_conditions(inputs, status, &["DisruptionAllowed"]);
    if inputs.all_clusters_satisfy(is_observed) {
        status["observedGeneration"] = inputs.template.generation.into();
    }
}

pub fn aggregate_autoscaler_status(inputs: &AggregationInputs, status: &mut Value) {
    inputs.set_sums(status, &["currentReplicas", "desiredReplicas"]);
    merge_conditions(inputs, status, &["AbleToScale", "ScalingActive", "ScalingLimited"]);
    // Argo CD treats `ScalingLimited=True` alone as healthy, which must not happen before the last member reports.
    if !json::is_condition_true(status, "AbleToScale") {
        replace_condition(status, "ScalingLimited", None);
    }
}
