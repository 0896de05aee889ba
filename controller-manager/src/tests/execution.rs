//! Writes to members: Jobs that must run exactly once, drift, and failing members.

use super::{api_server::Fault, fixtures::*, harness::Harness};
use serde_json::json;
use std::time::Duration;

/// Moves an unfinished Job from `a` to `b`. The write that would remove `a` from the binding keeps failing.
async fn move_job_without_confirming_removal(harness: &Harness) {
    harness.hub.inject_fault("patch resourcebindings", Fault::Status(503));
    harness.take_writes();
    harness.move_templates(&["b"]).await;
    assert_eq!(harness.take_member_writes(), ["a delete jobs", "b apply jobs"]);
    assert_eq!(harness.list_binding_clusters(JOB_BINDING, "retiring").await, ["a"]);
}

async fn start_with_job_in_a() -> Harness {
    let harness = Harness::start().await;
    harness.propagate_template(JOB, build_job(), &["a"]).await;
    assert_eq!(harness.take_member_writes(), ["a apply jobs"]);
    harness
}

#[tokio::test(start_paused = true)]
async fn aborted_job_is_recreated_if_it_returns_before_its_removal_is_recorded() {
    let harness = start_with_job_in_a().await;
    move_job_without_confirming_removal(&harness).await;

    harness.move_templates(&["a"]).await;
    assert_eq!(harness.take_member_writes(), ["a apply jobs", "b delete jobs"]);
}

#[tokio::test(start_paused = true)]
async fn aborted_job_is_recreated_after_a_late_watch_event() {
    for is_event_before_return in [true, false] {
        let harness = start_with_job_in_a().await;
        harness.a.pause_watches("");
        harness.a.set_status(JOB, json!({"active": 1})).await;
        move_job_without_confirming_removal(&harness).await;

        if is_event_before_return {
            harness.a.resume_watches();
            harness.run_controllers().await;
        }
        harness.move_templates(&["a"]).await;
        harness.a.resume_watches();
        harness.run_controllers().await;
        let writes = harness.take_member_writes();
        assert_eq!(writes, ["a apply jobs", "b delete jobs"], "is_event_before_return: {is_event_before_return}");
    }
}

#[tokio::test(start_paused = true)]
async fn aborted_job_is_recreated_after_a_restart() {
    let mut harness = start_with_job_in_a().await;
    move_job_without_confirming_removal(&harness).await;

    harness.restart_controllers().await;
    harness.move_templates(&["a"]).await;
    assert_eq!(harness.take_member_writes(), ["a apply jobs", "b delete jobs"]);
}

#[tokio::test(start_paused = true)]
async fn aborted_job_is_recreated_if_a_restart_precedes_the_watch_event_of_its_deletion() {
    let mut harness = start_with_job_in_a().await;
    harness.a.pause_watches("");
    move_job_without_confirming_removal(&harness).await;
    harness.move_templates(&["a"]).await;

    harness.restart_controllers().await;
    harness.a.resume_watches();
    harness.run_controllers().await;
    assert!(harness.a.has_object(JOB).await);
}

#[tokio::test(start_paused = true)]
async fn job_deleted_in_the_member_is_not_recreated() {
    let mut harness = start_with_job_in_a().await;
    harness.a.delete(JOB).await;
    harness.run_controllers().await;
    harness.restart_controllers().await;
    harness.run_controllers().await;

    assert_eq!(harness.take_member_writes(), [""; 0]);
    assert_eq!(harness.get_condition(JOB_BINDING, "Ready").await, "False Stalled");
}

#[tokio::test(start_paused = true)]
async fn finished_job_is_not_started_again_in_any_member() {
    let mut harness = start_with_job_in_a().await;
    let status = json!({"succeeded": 1, "conditions": [{"type": "Complete", "status": "True"}]});
    harness.a.set_status(JOB, status).await;
    harness.run_controllers().await;
    harness.a.delete(JOB).await;

    harness.move_templates(&["b"]).await;
    harness.restart_controllers().await;
    harness.move_templates(&["a"]).await;
    assert_eq!(harness.take_member_writes(), [""; 0]);
    assert_eq!(harness.hub.get(JOB).await["status"]["succeeded"], 1);
}

#[tokio::test(start_paused = true)]
async fn config_map_deleted_in_the_member_is_recreated() {
    let harness = Harness::start().await;
    harness.propagate_template(CONFIG_MAP, build_config_map("1"), &["a", "b"]).await;
    harness.take_writes();

    harness.a.delete(CONFIG_MAP).await;
    harness.run_controllers().await;
    assert_eq!(harness.take_member_writes(), ["a apply configmaps"]);
}

#[tokio::test(start_paused = true)]
async fn unmanaged_object_is_neither_overwritten_nor_deleted() {
    let harness = Harness::start().await;
    harness.a.apply(CONFIG_MAP, build_config_map("unmanaged")).await;
    harness.propagate_template(CONFIG_MAP, build_config_map("1"), &["a", "b"]).await;
    assert_eq!(harness.get_condition(CONFIG_MAP_BINDING, "Ready").await, "False Stalled");

    harness.hub.delete(CONFIG_MAP).await;
    harness.wait_until(async || !harness.hub.has_object(CONFIG_MAP_BINDING).await).await;
    assert_eq!(harness.take_member_writes(), ["b apply configmaps", "b delete configmaps"]);
}

#[tokio::test(start_paused = true)]
async fn failing_or_hanging_member_delays_no_other() {
    for fault in [Fault::Status(503), Fault::Hang] {
        let harness = Harness::start().await;
        harness.a.inject_fault("apply configmaps", fault);
        harness.propagate_template(CONFIG_MAP, build_config_map("1"), &["a", "b"]).await;

        harness.hub.apply(CONFIG_MAP, build_config_map("2")).await;
        let latency = harness.wait_until(async || harness.b.get(CONFIG_MAP).await["data"]["key"] == "2").await;
        assert!(latency < Duration::from_millis(100), "the latency was {latency:?}");
        assert_eq!(harness.take_member_writes(), ["b apply configmaps"; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn deletion_in_a_not_ready_member_completes_after_a_restart() {
    let mut harness = Harness::start().await;
    harness.propagate_template(CONFIG_MAP, build_config_map("1"), &["a", "b"]).await;
    harness.set_member_ready(&harness.a, false).await;
    harness.take_writes();

    harness.hub.delete(CONFIG_MAP).await;
    harness.wait_until(async || !harness.hub.has_object(CONFIG_MAP_BINDING).await).await;
    assert_eq!(harness.take_member_writes(), ["b delete configmaps"]);

    harness.restart_controllers().await;
    harness.run_controllers().await;
    assert_eq!(harness.take_member_writes(), ["a delete configmaps"]);
}

#[tokio::test(start_paused = true)]
async fn job_whose_abort_failed_is_not_recreated_after_a_deletion_in_the_member() {
    let harness = start_with_job_in_a().await;
    harness.a.inject_fault("delete jobs", Fault::Status(503));
    harness.move_templates(&["b"]).await;
    harness.move_templates(&["a"]).await;
    harness.take_writes();

    harness.a.delete(JOB).await;
    harness.run_controllers().await;
    assert_eq!(harness.take_member_writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn cluster_that_replaces_a_ready_member_during_a_short_outage_gets_no_write() {
    let harness = Harness::start().await;
    for member in [&harness.a, &harness.b] {
        member.inject_fault("list configmaps", Fault::Status(503));
    }
    harness.propagate_template(CONFIG_MAP, build_config_map("1"), &["a", "b"]).await;
    harness.hub.apply(CONFIG_MAP, build_config_map("2")).await;
    harness.run_controllers().await;
    harness.take_writes();

    let kube_system = "/api/v1/namespaces/kube-system";
    harness.a.delete(CONFIG_MAP).await;
    harness.a.delete(kube_system).await;
    harness.a.apply(kube_system, json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {}})).await;
    for member in [&harness.a, &harness.b] {
        member.clear_faults();
    }
    harness.run_controllers().await;
    assert_eq!(harness.take_member_writes(), ["b apply configmaps"]);
}
