//! Custom resources without an interpreter script.

use crate::harness::*;

#[test]
fn replicas_health_and_status_come_from_the_conventions() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("conventions");
    let group = "conventions.test.example";
    sandbox.install_crd(&build_scalable_crd(group));
    let kite = build_kite(group, ns, "kite");
    let policy = build_policy_by_kind(ns, "p", &[&kite], &["member1", "member2"]);
    hub.create(&[&policy, &kite]);
    hub.wait_for_field(&build_binding_ref(&kite), "/spec/clusters/1/replicas", 2);
    let report_status = |member: &Server, generation: i64, type_: &str, status: &str| {
        member.wait_for_field(&kite, "/metadata/generation", generation);
        let conditions = json!([{"type": type_, "status": status, "reason": "Wind", "message": "as it blows"}]);
        member.patch(&kite, json!({"status": {"observedGeneration": generation, "size": 2, "conditions": conditions}}));
    };
    report_status(member1, 1, "Ready", "True");
    hub.wait_for_condition(&kite, "Ready", "Unknown NotReported: not reported yet by member2");
    report_status(member2, 1, "Stalled", "True");
    hub.wait_for_condition(&policy, "Stalled", "fails in member2: Wind: as it blows");
    report_status(member2, 1, "Ready", "True");
    hub.run_kubectl(&format!("wait kite.{group}/kite -n conventions --for=condition=Ready --timeout 90s"));
    hub.wait_for_field(&kite, "/status/size", 4);

    hub.patch(&kite, json!({"spec": {"colour": "red"}}));
    report_status(member1, 2, "Ready", "True");
    hub.wait_for_condition(&policy, "Ready", "is not healthy in member2");
    assert_eq!(hub.get(&kite)["status"]["observedGeneration"], 1);
    report_status(member2, 2, "Ready", "True");
    hub.wait_for_field(&kite, "/status/observedGeneration", 2);
}

#[test]
fn a_workload_is_not_healthy_before_its_controller_writes_a_status() {
    const HEALTH: &str = "/status/aggregatedStatus/0/health";
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("missing-status");
    let group = "unreported.test.example";
    sandbox.install_crd(&build_scalable_crd(group));
    let kite = build_kite(group, ns, "kite");
    let binding = build_binding_ref(&kite);
    let policy = build_policy_by_kind(ns, "p", &[&kite], &["member1"]);
    hub.create(&[&policy, &kite]);
    sandbox.wait_for_applied(&kite);
    assert_eq!(hub.get(&binding).pointer(HEALTH).unwrap(), "Unknown");
    member1.patch(&kite, json!({"status": {"size": 2}}));
    hub.wait_for_field(&binding, HEALTH, "Healthy");

    hub.patch(&policy, build_clusters_patch(&["member2"]));
    member2.wait_for_present(&kite);
    hub.wait_for_condition(&binding, "Ready", "is not healthy in member2");
    assert!(!member1.get(&kite).is_null());

    // A health script takes precedence.
    hub.create(&[&build_customization(
        group,
        &[("healthInterpretation", "function InterpretHealth(o) return true end")],
    )]);
    member1.wait_for_absent(&kite);
}
