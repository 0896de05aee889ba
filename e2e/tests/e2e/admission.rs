//! Defaulting and validation of policies at admission.

use crate::harness::*;

#[test]
fn a_policy_gets_its_defaults_and_can_be_applied_again() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("defaults");
    let mut policy = build_policy_by_kind(ns, "p", &[&build_config_map(ns, "any")], &[]);
    policy["spec"] = json!({"resourceSelectors": policy["spec"]["resourceSelectors"]});
    hub.kubectl_apply(&policy);
    let stored = hub.get(&policy);
    let expected = json!({
        "resourceSelectors": [{"apiVersion": "v1", "kind": "ConfigMap", "namespace": ns}],
        "placement": {},
        "priority": 0,
        "preemption": "Never",
        "conflictResolution": "Abort",
        "schedulerName": "default-scheduler",
    });
    assert_eq!(
        (&stored["spec"], &stored["metadata"]["finalizers"]),
        (&expected, &json!(["karmada.io/propagation-policy-controller"]))
    );
    assert_eq!(get_str(&stored["metadata"]["labels"][well_known::POLICY_ID]).len(), 36);

    hub.wait_for_field(&policy, "/status/matched", 0);
    for command in ["apply -f -", "apply --server-side --force-conflicts -f -", "replace -f -"] {
        hub.try_kubectl(command, &policy.to_string()).unwrap();
        let reapplied = hub.get(&policy);
        assert_eq!(
            (&reapplied["metadata"]["generation"], &reapplied["metadata"]["labels"]),
            (&json!(1), &stored["metadata"]["labels"]),
            "{command}"
        );
    }
    assert_contains(hub.run_kubectl("explain pp.spec.placement.whenNoClusterFits"), "when no cluster qualifies");
}

#[test]
fn an_invalid_edit_is_rejected_with_the_field_and_the_fix_and_changes_nothing() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("refusals");
    let map = build_config_map(ns, "map");
    let valid_policy = build_policy_by_kind(ns, "p", &[&map], &["member1"]);
    hub.kubectl_apply(&valid_policy);
    hub.create(&[&map]);
    let copy = member1.wait_for_present(&map);
    let by_city = json!({"fieldSelector": {"matchExpressions": [{"key": "city", "operator": "In", "values": ["a"]}]}});
    for (spec, expected_error) in [
        (json!({"resourceSelectors": []}), "spec.resourceSelectors in body should have at least 1 items"),
        (
            json!({"resourceSelectors": [{"apiVersion": "v1", "kind": "Secret", "namespace": "other"}]}),
            "spec.resourceSelectors[0].namespace: this policy selects only in its own",
        ),
        (
            json!({"preemption": "Always"}),
            "spec.resourceSelectors[0].name: is required with preemption: Always; name the object",
        ),
        (json!({"placement": {"clusterAffinity": by_city}}), "matchExpressions[0].key: use provider, region or zone"),
        (
            json!({"placement": {"clusterAffinity": {"clusterName": ["a"]}}}),
            r#"unknown field "spec.placement.clusterAffinity.clusterName""#,
        ),
        (
            json!({"placement": {"spreadConstraints": [{"minGroups": 2, "maxGroups": 1}]}}),
            "spec.placement.spreadConstraints[0].maxGroups: use minGroups or more",
        ),
        (json!({"schedulerName": "other"}), "spec.schedulerName: cannot be changed"),
        (json!({"conflictResolution": "overwrite"}), r#"supported values: "Abort", "AdoptIfIdentical", "Overwrite""#),
        (json!({"priority": "high"}), "spec.priority in body must be of type integer"),
        (json!({"priority": 3_000_000_000_u32}), "spec.priority"),
    ] {
        assert_contains(
            hub.try_kubectl("apply -f -", &with_spec(valid_policy.clone(), spec).to_string()).unwrap_err(),
            expected_error,
        );
    }
    assert_eq!((&hub.get(&valid_policy)["metadata"]["generation"], member1.get(&map)), (&json!(1), copy));
}
