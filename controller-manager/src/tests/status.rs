//! Aggregated status, and the number of writes that each change costs.

use super::{api_server::Fault, fixtures::*, harness::Harness};
use serde_json::json;
use std::time::Duration;
use tokio::time::advance;

async fn start_with_available_deployment() -> Harness {
    let harness = Harness::start().await;
    harness.propagate_template(DEPLOYMENT, build_deployment(2), &["a", "b"]).await;
    mark_deployment_available(&harness.a).await;
    mark_deployment_available(&harness.b).await;
    harness.run_controllers().await;
    assert_eq!(harness.hub.get(DEPLOYMENT).await["status"]["readyReplicas"], 4);
    harness.take_writes();
    harness
}

/// Returns the health of each cluster in the status of the Deployment's binding, as `CLUSTER HEALTH`.
async fn list_cluster_health(harness: &Harness) -> Vec<String> {
    let binding = harness.hub.get(DEPLOYMENT_BINDING).await;
    let entries = binding["status"]["aggregatedStatus"].as_array().unwrap().iter();
    entries
        .map(|entry| format!("{} {}", entry["clusterName"].as_str().unwrap(), entry["health"].as_str().unwrap()))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn create_edit_and_delete_stay_within_the_write_budget() {
    let harness = Harness::start().await;
    harness.move_templates(&["a"]).await;
    harness.take_writes();

    harness.hub.apply(CONFIG_MAP, build_config_map("1")).await;
    harness.run_controllers().await;
    let expected = [
        "hub create resourcebindings",
        "a apply configmaps",
        "hub patch configmaps",
        "hub patch resourcebindings/status",
        "hub patch propagationpolicies/status",
    ];
    assert_eq!(harness.take_writes(), expected);

    harness.hub.apply(CONFIG_MAP, build_config_map("2")).await;
    harness.run_controllers().await;
    assert_eq!(harness.take_writes(), ["a apply configmaps", "hub patch resourcebindings/status"]);

    harness.hub.delete(CONFIG_MAP).await;
    harness.run_controllers().await;
    let mut writes = harness.take_writes();
    writes.sort();
    let expected = [
        "a delete configmaps",
        "hub delete resourcebindings",
        "hub patch propagationpolicies/status",
        "hub patch resourcebindings",
    ];
    assert_eq!(writes, expected);
}

#[tokio::test(start_paused = true)]
async fn status_changes_of_several_members_are_coalesced() {
    let harness = start_with_available_deployment().await;
    for member in [&harness.a, &harness.b] {
        member.set_status(DEPLOYMENT, json!({"readyReplicas": 1, "availableReplicas": 1})).await;
        advance(Duration::from_millis(300)).await;
    }
    harness.run_controllers().await;

    let expected =
        ["hub patch deployments/status", "hub patch propagationpolicies/status", "hub patch resourcebindings/status"];
    let mut writes = harness.take_writes();
    writes.sort();
    assert_eq!(writes, expected);
    assert_eq!(harness.hub.get(DEPLOYMENT).await["status"]["readyReplicas"], 2);
}

#[tokio::test(start_paused = true)]
async fn replicas_of_a_not_ready_member_are_not_counted() {
    let harness = start_with_available_deployment().await;
    harness.set_member_ready(&harness.a, false).await;
    harness.run_controllers().await;
    assert_eq!(harness.hub.get(DEPLOYMENT).await["status"]["readyReplicas"], 2);
    assert_eq!(list_cluster_health(&harness).await, ["a Unknown", "b Healthy"]);

    harness.set_member_ready(&harness.a, true).await;
    harness.run_controllers().await;
    assert_eq!(harness.hub.get(DEPLOYMENT).await["status"]["readyReplicas"], 4);
    assert_eq!(harness.take_member_writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn member_whose_list_fails_is_not_reported_healthy() {
    let mut harness = start_with_available_deployment().await;
    harness.a.inject_fault("list deployments", Fault::Status(403));
    harness.restart_controllers().await;
    harness.run_controllers().await;
    assert_eq!(list_cluster_health(&harness).await, ["a Unknown", "b Healthy"]);
    assert_eq!(harness.get_condition(DEPLOYMENT_BINDING, "Ready").await, "False NotApplied");

    harness.a.clear_faults();
    harness.run_controllers().await;
    assert_eq!(list_cluster_health(&harness).await, ["a Healthy", "b Healthy"]);
    assert_eq!(harness.take_member_writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn restart_writes_nothing() {
    let mut harness = start_with_available_deployment().await;
    harness.propagate_template(JOB, build_job(), &["a", "b"]).await;
    harness.take_writes();

    harness.restart_controllers().await;
    harness.run_controllers().await;
    assert_eq!(harness.take_writes(), [""; 0]);
}
