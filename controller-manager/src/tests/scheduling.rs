//! Bindings, and moves between members.

use super::{
    api_server::{ApiServer, Fault},
    fixtures::*,
    harness::Harness,
};
use serde_json::json;

#[tokio::test(start_paused = true)]
async fn no_member_is_written_before_the_binding_records_it() {
    let harness = Harness::start().await;
    harness.hub.inject_fault("create resourcebindings", Fault::Status(503));
    harness.hub.inject_fault("update resourcebindings", Fault::Status(503));
    harness.propagate_template(CONFIG_MAP, build_config_map("1"), &["a"]).await;
    assert_eq!(harness.take_member_writes(), [""; 0]);

    harness.hub.clear_faults();
    harness.wait_until(async || harness.a.has_object(CONFIG_MAP).await).await;
    harness.hub.inject_fault("update resourcebindings", Fault::Status(503));
    harness.move_templates(&["b"]).await;
    assert_eq!(harness.take_member_writes(), ["a apply configmaps"]);
    assert_eq!(harness.list_binding_clusters(CONFIG_MAP_BINDING, "clusters").await, ["a"]);
}

#[tokio::test(start_paused = true)]
async fn moved_deployment_stays_until_its_replacement_is_healthy_despite_a_restart() {
    let mut harness = Harness::start().await;
    harness.propagate_template(DEPLOYMENT, build_deployment(2), &["a"]).await;
    mark_deployment_available(&harness.a).await;
    harness.take_writes();

    harness.move_templates(&["b"]).await;
    harness.restart_controllers().await;
    harness.run_controllers().await;
    assert_eq!(harness.take_member_writes(), ["b apply deployments"]);
    assert_eq!(harness.list_binding_clusters(DEPLOYMENT_BINDING, "retiring").await, ["a"]);

    mark_deployment_available(&harness.b).await;
    harness.run_controllers().await;
    assert_eq!(harness.take_member_writes(), ["a delete deployments"]);
    assert_eq!(harness.list_binding_clusters(DEPLOYMENT_BINDING, "retiring").await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn divided_replicas_leave_a_member_only_when_their_replacements_are_healthy() {
    let harness = Harness::start().await;
    let divided = json!({"placement": {"replicaScheduling": {"replicaSchedulingType": "Divided"}}});
    harness.apply_policy(&["a"], divided.clone()).await;
    harness.hub.apply(DEPLOYMENT, build_deployment(4)).await;
    harness.run_controllers().await;
    mark_deployment_available(&harness.a).await;
    let get_replica_counts = async || {
        [harness.a.get(DEPLOYMENT).await, harness.b.get(DEPLOYMENT).await].map(|copy| copy["spec"]["replicas"].clone())
    };

    harness.apply_policy(&["a", "b"], divided).await;
    harness.run_controllers().await;
    assert_eq!(get_replica_counts().await, [4, 2]);

    mark_deployment_available(&harness.b).await;
    harness.run_controllers().await;
    assert_eq!(get_replica_counts().await, [2, 2]);
}

#[tokio::test(start_paused = true)]
async fn moved_pvc_is_retained_until_its_template_is_deleted() {
    let harness = Harness::start().await;
    harness.propagate_template(PVC, build_pvc(), &["a"]).await;
    harness.take_writes();

    harness.move_templates(&["b"]).await;
    assert_eq!(harness.take_member_writes(), ["b apply persistentvolumeclaims"]);
    assert_eq!(harness.list_binding_clusters(PVC_BINDING, "retained").await, ["a"]);

    harness.move_templates(&["a"]).await;
    assert_eq!(harness.take_member_writes(), [""; 0]);
    assert_eq!(harness.list_binding_clusters(PVC_BINDING, "retained").await, ["b"]);

    harness.hub.delete(PVC).await;
    harness.run_controllers().await;
    assert_eq!([harness.a.has_object(PVC).await, harness.b.has_object(PVC).await], [false, false]);
}

#[tokio::test(start_paused = true)]
async fn move_waits_for_the_end_of_a_suspension() {
    let harness = Harness::start().await;
    harness.propagate_template(CONFIG_MAP, build_config_map("1"), &["a"]).await;
    harness.take_writes();

    harness.apply_policy(&["b"], json!({"suspension": {"dispatching": true}})).await;
    harness.run_controllers().await;
    assert_eq!(harness.take_member_writes(), [""; 0]);

    harness.apply_policy(&["b"], json!({"suspension": {"dispatching": false}})).await;
    harness.run_controllers().await;
    assert_eq!(harness.take_member_writes(), ["a delete configmaps", "b apply configmaps"]);
}

#[tokio::test(start_paused = true)]
async fn deleted_binding_is_rebuilt_without_member_writes() {
    let harness = Harness::start().await;
    harness.propagate_template(CONFIG_MAP, build_config_map("1"), &["a", "b"]).await;
    let old_uid = harness.hub.get(CONFIG_MAP_BINDING).await["metadata"]["uid"].take();
    harness.take_writes();

    harness.hub.delete(CONFIG_MAP_BINDING).await;
    harness.run_controllers().await;
    assert_ne!(harness.hub.get(CONFIG_MAP_BINDING).await["metadata"]["uid"], old_uid);
    assert_eq!(harness.list_binding_clusters(CONFIG_MAP_BINDING, "clusters").await, ["a", "b"]);
    assert_eq!(harness.take_member_writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn edit_does_not_overtake_a_suspension_whose_watch_event_is_late() {
    let harness = Harness::start().await;
    harness.propagate_template(CONFIG_MAP, build_config_map("1"), &["a", "b"]).await;
    harness.take_writes();

    harness.hub.pause_watches("propagationpolicies");
    harness.apply_policy(&["a", "b"], json!({"suspension": {"dispatchingOnClusters": {"clusterNames": ["a"]}}})).await;
    harness.hub.apply(CONFIG_MAP, build_config_map("2")).await;
    harness.run_controllers().await;
    assert_eq!(harness.take_member_writes(), [""; 0]);

    harness.hub.resume_watches();
    harness.run_controllers().await;
    assert_eq!(harness.take_member_writes(), ["b apply configmaps"]);
}

#[tokio::test(start_paused = true)]
async fn edit_of_a_dependency_does_not_overtake_the_suspension_of_its_workload() {
    let delay_policy_event = |hub: &ApiServer| hub.pause_watches("propagationpolicies");
    let reject_binding_write = |hub: &ApiServer| hub.inject_fault("update resourcebindings", Fault::Status(409));
    let delay_binding_write = |hub: &ApiServer| hub.inject_fault("update resourcebindings", Fault::Hang);
    let cases =
        [(delay_policy_event as fn(&ApiServer), false), (reject_binding_write, false), (delay_binding_write, true)];
    for (delay_suspension, should_restart) in cases {
        let mut harness = Harness::start().await;
        let mut policy_spec =
            json!({"resourceSelectors": [{"apiVersion": "apps/v1", "kind": "Deployment"}], "propagateDeps": true});
        let mut deployment = build_deployment(1);
        deployment["spec"]["template"]["spec"]["volumes"] =
            json!([{"name": "main", "configMap": {"name": "settings"}}]);
        harness.apply_policy(&["a"], policy_spec.clone()).await;
        harness.hub.apply(CONFIG_MAP, build_config_map("1")).await;
        harness.hub.apply(DEPLOYMENT, deployment).await;
        harness.run_controllers().await;
        assert_eq!(harness.take_member_writes(), ["a apply configmaps", "a apply deployments"]);

        delay_suspension(&harness.hub);
        policy_spec["suspension"] = json!({"dispatching": true});
        harness.apply_policy(&["a"], policy_spec.clone()).await;
        harness.run_controllers().await;
        harness.hub.apply(CONFIG_MAP, build_config_map("2")).await;
        if should_restart {
            harness.restart_controllers().await;
        }
        harness.run_controllers().await;
        harness.hub.resume_watches();
        harness.hub.clear_faults();
        if should_restart {
            // This ends the request that hangs.
            harness.restart_controllers().await;
        }
        harness.wait_until(async || !harness.hub.get(DEPLOYMENT_BINDING).await["spec"]["suspension"].is_null()).await;
        harness.run_controllers().await;
        assert_eq!(harness.take_member_writes(), [""; 0]);

        policy_spec["suspension"] = json!({"dispatching": false});
        harness.apply_policy(&["a"], policy_spec).await;
        harness.run_controllers().await;
        assert_eq!(harness.a.get(CONFIG_MAP).await["data"]["key"], "2");
    }
}
