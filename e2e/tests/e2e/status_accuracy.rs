//! The hub reports what the members have: no invented replicas, stale totals or missing conditions.

use crate::harness::*;

const REPLICAS: &str = "/spec/replicas";
const TOTAL_READY_REPLICAS: &str = "/status/totals/readyReplicas";
const HEALTH: &str = "/status/aggregatedStatus/0/health";

fn build_label_patch(value: &str) -> Value {
    json!({"metadata": {"labels": {"edit": value}}})
}

fn build_conditions(types: &[&str], status: &str) -> Value {
    let conditions: Vec<_> =
        types.iter().map(|type_| json!({"type": type_, "status": status, "message": "m"})).collect();
    json!({"conditions": conditions})
}

#[test]
fn the_template_decides_the_count_where_an_autoscaler_is_inactive() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("from-zero");
    let helm_label = json!({"metadata": {"labels": {"app.kubernetes.io/managed-by": "Helm"}}});
    let web = merge_json(merge_json(build_deployment(ns, "web"), build_replicas_patch(0)), helm_label);
    member1.create(&[&build_autoscaler(&web)]);
    hub.create(&[&build_policy_by_kind(ns, "p", &[&web], &["member1"]), &web]);
    sandbox.wait_for_applied(&web);

    hub.patch(&web, build_replicas_patch(2));
    sandbox.wait_for_running(&web, "a2");
    hub.wait_for_field(&build_binding_ref(&web), TOTAL_READY_REPLICAS, 2);
    member1.run_kubectl(&format!("scale deployment/web -n {ns} --replicas 0"));
    member1.wait_for_field(&web, REPLICAS, 2);

    // Above zero the count is the autoscaler's, and the hub shows no more replicas than exist.
    member1.run_kubectl(&format!("scale deployment/web -n {ns} --replicas 1"));
    hub.wait_for_condition(&web, "Progressing", "leave 1 of the template's 2 replicas");
    hub.wait_for_field(&web, "/status/readyReplicas", 1);

    hub.patch(&web, build_replicas_patch(0));
    member1.wait_for_field(&web, REPLICAS, 0);
    hub.wait_for_field(&build_binding_ref(&web), TOTAL_READY_REPLICAS, 0);
    hub.run_kubectl(&format!("rollout status deployment/web -n {ns} --timeout 90s"));
}

#[test]
fn a_count_that_keda_set_to_zero_stays() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("keda");
    let web = build_deployment(ns, "web");
    let owner = json!({"apiVersion": "keda.sh/v1alpha1", "kind": "ScaledObject", "name": "web", "uid": "1"});
    member1.create(&[&merge_json(build_autoscaler(&web), json!({"metadata": {"ownerReferences": [owner]}}))]);
    hub.create(&[&build_policy_by_kind(ns, "p", &[&web], &["member1"]), &web]);
    hub.wait_for_field(&web, "/status/readyReplicas", 2);
    member1.run_kubectl(&format!("scale deployment/web -n {ns} --replicas 0"));
    hub.patch(&web, build_label_patch("1"));
    assert_eq!(member1.wait_for_field(&web, "/metadata/labels/edit", "1")["spec"]["replicas"], 0);
    hub.wait_for_field(&web, "/status/readyReplicas", Value::Null);
}

#[test]
fn an_unlisted_autoscaler_keeps_its_count_and_a_stopped_member_has_no_replicas() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("unlisted");
    let web = build_deployment(ns, "web");
    member1.create(&[&build_autoscaler(&web)]);
    hub.create(&[&build_policy_by_kind(ns, "p", &[&web], &[]), &web]);
    sandbox.wait_for_applied(&web);
    member1.run_kubectl(&format!("scale deployment/web -n {ns} --replicas 5"));

    let role_name = "karmada-controller-manager:karmada-member1";
    let role = build_object("rbac.authorization.k8s.io/v1", "ClusterRole", "", role_name, json!({}));
    let all_rules = member1.get(&role)["rules"].take();
    let mut limited_rules = all_rules.clone();
    limited_rules[0]["apiGroups"] = json!(["", "apps", "rbac.authorization.k8s.io"]);
    member1.patch(&role, json!({"rules": limited_rules}));
    sandbox.stop_process("regatta-controller-manager", rustix::process::Signal::TERM);
    sandbox.restart_stopped_processes();
    hub.wait_for_condition(&build_binding_ref(&web), "FullyApplied", "member1: cannot list horizontalpodautoscalers");
    hub.patch(&web, build_image_patch("web:2"));
    assert_eq!(member1.wait_for_field(&web, IMAGE_POINTER, "web:2")["spec"]["replicas"], 5);
    member1.patch(&role, json!({"rules": all_rules}));
    sandbox.wait_for_applied(&web);
    assert_eq!(member1.get(&web)["spec"]["replicas"], 5);

    member1.patch(&web, json!({"status": {"replicas": 5, "readyReplicas": 5}}));
    hub.wait_for_field(&build_binding_ref(&web), TOTAL_READY_REPLICAS, 5);
    sandbox.stop_member("member1");
    hub.wait_for_field(&build_binding_ref(&web), TOTAL_READY_REPLICAS, 0);
    hub.wait_for_field(&web, "/status/readyReplicas", Value::Null);
}

#[test]
fn a_string_observed_generation_is_compared_and_totals_are_removed_with_their_source() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("string-generation");
    sandbox.install_crd(&build_scalable_crd("strings.test.example"));
    let kite = build_kite("strings.test.example", ns, "kite");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&kite], &["member1"]), &kite]);
    member1.wait_for_present(&kite);
    member1.patch(&kite, json!({"status": {"observedGeneration": "1", "replicas": 2, "readyReplicas": 2}}));
    hub.wait_for_field(&kite, "/status/observedGeneration", "1");
    hub.wait_for_field(&build_binding_ref(&kite), TOTAL_READY_REPLICAS, 2);

    hub.patch(&kite, json!({"spec": {"color": "red"}}));
    hub.wait_for_field(&build_binding_ref(&kite), HEALTH, "Unhealthy");
    assert_eq!(hub.get(&kite)["status"]["observedGeneration"], "1");
    member1.patch(&kite, json!({"status": {"observedGeneration": "2", "replicas": null, "readyReplicas": null}}));
    hub.wait_for_field(&kite, "/status/observedGeneration", "2");
    let binding = hub.wait_for_field(&build_binding_ref(&kite), HEALTH, "Healthy");
    assert_eq!(binding.pointer(TOTAL_READY_REPLICAS), None);
}

#[test]
fn gateway_api_conditions_decide_health_and_reach_the_hub() {
    const API_VERSION: &str = "gateway.networking.k8s.io/v1";
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("gateways");
    let gateway = build_object(API_VERSION, "Gateway", ns, "edge", json!({"spec": {"gatewayClassName": "test"}}));
    let route = build_object(API_VERSION, "HTTPRoute", ns, "web", json!({"spec": {"parentRefs": [{"name": "edge"}]}}));
    for kind in ["Gateway", "HTTPRoute"] {
        sandbox.install_crd(&build_third_party_crd(API_VERSION, kind, "Namespaced"));
    }
    hub.create(&[&build_policy_by_kind(ns, "p", &[&gateway, &route], &["member1"]), &gateway, &route]);
    member1.wait_for_present(&gateway);
    member1.wait_for_present(&route);
    for (status, expected_health) in [("True", "Healthy"), ("False", "Unhealthy")] {
        member1.patch(&gateway, json!({"status": build_conditions(&["Accepted", "Programmed"], status)}));
        let parent = merge_json(json!({"parentRef": {"name": "edge"}}), build_conditions(&["Accepted"], status));
        member1.patch(&route, json!({"status": {"parents": [parent]}}));
        hub.wait_for_condition(&gateway, "Programmed", status);
        hub.wait_for_field(&route, "/status/parents/0/conditions/0/status", status);
        hub.wait_for_field(&build_binding_ref(&gateway), HEALTH, expected_health);
        hub.wait_for_field(&build_binding_ref(&route), HEALTH, expected_health);
    }
}

#[test]
fn an_override_that_breaks_the_schema_is_a_permanent_failure() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("wrong-type");
    let propagation = build_policy_by_kind(ns, "p", &[&build_deployment(ns, "any")], &["member1"]);
    hub.create(&[&propagation]);
    let duplicate_variables = json!([{"name": "A", "value": "1"}, {"name": "A", "value": "2"}]);
    for (name, path, value) in [
        ("string", "/spec/minReadySeconds", json!("three")),
        ("quantity", "/spec/template/spec/containers/0/resources", json!({"limits": {"cpu": "much"}})),
        ("duplicate", "/spec/template/spec/containers/0/env", duplicate_variables),
    ] {
        let web = build_deployment(ns, name);
        let rule = json!({"overriders": {"plaintext": [{"operator": "add", "path": path, "value": value}]}});
        let selectors = json!({"resourceSelectors": [{"apiVersion": "apps/v1", "kind": "Deployment", "name": name}]});
        let broken = with_spec(build_override_policy(ns, name, rule), selectors);
        hub.create(&[&broken]);
        hub.create(&[&web]);
        hub.wait_for_condition(&build_binding_ref(&web), "Ready", "False Stalled");
        hub.wait_for_condition(&propagation, "Stalled", &format!("{ns}/{name} fails in member1"));
        hub.delete(&broken);
        member1.wait_for_present(&web);
    }
    hub.wait_for_condition(&propagation, "Stalled", "False");
}

#[test]
fn built_in_kinds_have_their_conditions_on_the_hub() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("built-in-conditions");
    let web = build_deployment(ns, "web");
    let scaler = build_autoscaler(&web);
    let budget_spec = json!({"spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}}});
    let budget = build_object("policy/v1", "PodDisruptionBudget", ns, "web", budget_spec);
    let task = with_spec(build_job(ns, "task"), json!({"suspend": true}));
    let pod = build_object("v1", "Pod", ns, "pod", json!({"spec": build_pod_spec("web:1")}));
    let mut blocked = build_workload("ReplicaSet", ns, "blocked");
    blocked["spec"]["template"]["spec"]["serviceAccountName"] = "absent".into();
    let templates = [&web, &scaler, &budget, &task, &pod, &blocked];
    hub.create(&[&build_policy_by_kind(ns, "p", &templates, &["member1", "member2"])]);
    hub.create(&templates);
    // A policy can select an autoscaler in `autoscaling/v1`, which has its conditions in an annotation.
    let old_scaler =
        build_autoscaler(&build_workload("StatefulSet", sandbox.create_namespace("autoscaling-v1"), "absent"));
    let old_version = json!({"apiVersion": "autoscaling/v1", "kind": "HorizontalPodAutoscaler"});
    hub.create(&[&build_policy_by_kind("autoscaling-v1", "p", &[&old_version], &["member1"]), &old_scaler]);
    for (template, type_) in [
        (&budget, "DisruptionAllowed"),
        (&task, "Suspended"),
        (&pod, "ContainersReady"),
        (&blocked, "ReplicaFailure"),
        (&scaler, "AbleToScale"),
    ] {
        hub.wait_for_condition(template, type_, "True");
    }
    hub.wait_for_condition(&old_scaler, "AbleToScale", "False FailedGetScale: member1");
    sandbox.wait_for_applied(&old_scaler);
    hub.patch(&task, json!({"spec": {"suspend": false}}));
    hub.wait_for_condition(&task, "Complete", "True");
    assert_eq!(format_condition(&hub.get(&task), "Suspended"), "");
}
