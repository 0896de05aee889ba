//! Wildcard resource selectors.

use crate::harness::*;

#[test]
fn a_wildcard_selects_a_namespace_except_for_excluded_and_system_objects() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("wildcard");
    let with_labels = |object, labels: Value| merge_json(object, json!({"metadata": {"labels": labels}}));
    let propagated = [
        build_config_map(ns, "map"),
        build_secret(ns, "secret"),
        build_deployment(ns, "web"),
        build_kite("wildcard.test.example", ns, "kite"),
    ];
    let excluded = [
        with_labels(build_secret(ns, "sh.helm.release.v1.web.v1"), json!({"owner": "helm"})),
        with_labels(build_config_map(ns, "local"), json!({"hub-only": "true"})),
        build_object("coordination.k8s.io/v1", "Lease", ns, "lease", json!({})),
        build_workload("ReplicaSet", ns, "set"),
    ];
    let exclude = json!([{"kind": "ReplicaSet"}, {"labelSelector": {"matchLabels": {"hub-only": "true"}}}]);
    let policy = with_spec(
        build_policy_by_kind(ns, "p", &[], &["member1"]),
        json!({"resourceSelectors": [merge_json(build_wildcard_selector(), json!({"exclude": exclude}))]}),
    );
    hub.create(&[
        &policy,
        &build_config_map(ns, "kube-root-ca.crt"),
        &build_object("v1", "ServiceAccount", ns, "default", json!({})),
    ]);
    hub.create(&excluded.iter().chain(&propagated[..3]).collect::<Vec<_>>());
    sandbox.install_crd(&build_crd("wildcard.test.example"));
    hub.create(&[&propagated[3]]);
    for object in &propagated {
        member1.wait_for_present(object);
    }
    hub.wait_for_field(&policy, "/status/healthy", propagated.len());
    assert_eq!(hub.list(&build_binding_ref(&propagated[0])).len(), propagated.len());
    assert!(excluded.iter().all(|object| member1.get(object).is_null()));
    assert_contains(format_condition(&hub.get(&policy), "Selectable"), "True");
}

#[test]
fn a_skipped_match_gives_a_warning() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("skipped");
    let policy = build_policy_by_kind(
        ns,
        "p",
        &[&build_wildcard_selector(), &json!({"apiVersion": "v1", "kind": "Event"})],
        &[],
    );
    assert_contains(
        hub.try_kubectl("apply -f -", &policy.to_string()).unwrap(),
        "Warning: spec.resourceSelectors[1] propagates nothing",
    );
    hub.create(&[&merge_json(
        build_secret(ns, "credential"),
        json!({"metadata": {"labels": {well_known::SYSTEM: "true"}}}),
    )]);
    hub.wait_for_event(ns, "MatchSkipped", "Secret skipped/credential: it holds a member's credentials");
}
