//! Member objects that a controller generates.

use super::{api_server::Fault, fixtures::*, harness::Harness};
use crate::state::generated_objects::GeneratedObject;
use k8s_openapi::api::core::v1::Namespace;
use multicluster::rest::ApiType;
use regatta_propagation::{
    object_key::{GroupKind, ObjectKey},
    work::generated::GeneratedContent,
};
use serde_json::{Value, json};

fn build_manifest(name: &str, value: &str) -> Value {
    let mut manifest = build_config_map(value);
    manifest["metadata"] = json!({"namespace": "default", "name": name});
    manifest
}

/// Generates [`CONFIG_MAP`], owned by its Namespace, with one manifest per cluster, and runs the controllers.
async fn generate_config_map(harness: &Harness, manifests: &[(&str, Value)]) {
    let owner = serde_json::from_value(harness.hub.get("/api/v1/namespaces/default").await["metadata"].take()).unwrap();
    let manifests = manifests.iter().map(|(cluster, manifest)| (cluster.to_string(), manifest.clone()));
    let identity = build_manifest("settings", "");
    harness.resources.generated_objects.publish_object(GeneratedObject {
        generator: "test",
        owner: (ApiType::of::<Namespace>(), ObjectKey::from_namespace_name("default")),
        content: GeneratedContent::new(&identity, &owner, manifests, &harness.resources.hub_identity).unwrap(),
    });
    harness.run_controllers().await;
}

async fn withdraw_config_map(harness: &Harness) {
    let key = ObjectKey::new(GroupKind::new("", "ConfigMap"), "default", "settings");
    harness.resources.generated_objects.withdraw_object(&key);
    harness.run_controllers().await;
}

async fn get_values(harness: &Harness) -> Value {
    json!([harness.a.get(CONFIG_MAP).await["data"]["key"], harness.b.get(CONFIG_MAP).await["data"]["key"]])
}

#[tokio::test(start_paused = true)]
async fn generated_object_is_recorded_then_applied_repaired_and_deleted() {
    let harness = Harness::start().await;
    let manifests = [("a", build_manifest("settings", "1")), ("b", build_manifest("settings", "2"))];
    harness.hub.inject_fault("create resourcebindings", Fault::Status(503));
    generate_config_map(&harness, &manifests).await;
    assert_eq!(harness.take_member_writes(), [""; 0]);

    harness.hub.clear_faults();
    harness.wait_until(async || get_values(&harness).await == json!(["1", "2"])).await;
    harness.a.delete(CONFIG_MAP).await;
    harness.run_controllers().await;
    assert_eq!(get_values(&harness).await, json!(["1", "2"]));
    assert_eq!(harness.get_condition(CONFIG_MAP_BINDING, "FullyApplied").await, "True FullyAppliedSuccess");
    assert_eq!(harness.hub.get(CONFIG_MAP_BINDING).await["metadata"]["ownerReferences"][0]["kind"], "Namespace");

    generate_config_map(&harness, &[("b", build_manifest("settings", "3"))]).await;
    assert_eq!(get_values(&harness).await, json!([null, "3"]));

    withdraw_config_map(&harness).await;
    assert_eq!(get_values(&harness).await, json!([null, null]));
    assert!(!harness.hub.has_object(CONFIG_MAP_BINDING).await);
}

#[tokio::test(start_paused = true)]
async fn restart_leaves_a_generated_object_unchanged_until_its_generator_has_run() {
    let mut harness = Harness::start().await;
    let manifests = [("a", build_manifest("settings", "1"))];
    generate_config_map(&harness, &manifests).await;
    harness.take_writes();

    harness.restart_controllers().await;
    harness.run_controllers().await;
    generate_config_map(&harness, &manifests).await;
    assert_eq!(harness.take_member_writes(), [""; 0]);

    harness.restart_controllers().await;
    withdraw_config_map(&harness).await;
    assert_eq!(harness.take_member_writes(), ["a delete configmaps"]);
}

#[tokio::test(start_paused = true)]
async fn generated_object_changes_neither_an_unmanaged_object_nor_its_own_name() {
    let harness = Harness::start().await;
    harness.a.apply(CONFIG_MAP, build_config_map("unmanaged")).await;
    generate_config_map(&harness, &[("a", build_manifest("settings", "1")), ("b", build_manifest("other", "2"))]).await;
    withdraw_config_map(&harness).await;
    assert_eq!(get_values(&harness).await, json!(["unmanaged", null]));
    assert!(!harness.b.has_object("/api/v1/namespaces/default/configmaps/other").await);
}

#[tokio::test(start_paused = true)]
async fn template_keeps_its_member_objects_despite_a_generator_and_a_forged_annotation() {
    let harness = Harness::start().await;
    harness.propagate_template(CONFIG_MAP, build_config_map("template"), &["a"]).await;
    let annotation = json!({"metadata": {"annotations": {regatta_crds::well_known::GENERATED_BY: "test"}}});
    harness.hub.apply(CONFIG_MAP_BINDING, annotation).await;
    generate_config_map(&harness, &[("a", build_manifest("settings", "1"))]).await;
    withdraw_config_map(&harness).await;
    assert_eq!(get_values(&harness).await, json!(["template", null]));

    harness.hub.delete(CONFIG_MAP).await;
    harness.run_controllers().await;
    assert_eq!(get_values(&harness).await, json!([null, null]));
}
