//! Which policy claims a template, and the behavior of unclaimed templates.

use crate::harness::*;

const POLICY_NAME_POINTER: &str = "/metadata/annotations/propagationpolicy.karmada.io~1name";

#[test]
fn a_claim_persists_until_it_is_preempted_or_its_policy_is_deleted() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let ns = sandbox.create_namespace("priority");
    let map = build_config_map(ns, "map");
    let build_prioritized_policy = |name, cluster, priority| {
        with_spec(build_policy_by_name(ns, name, &map, &[cluster]), json!({"priority": priority}))
    };
    let low = build_prioritized_policy("low", "member1", 1);
    let high = build_prioritized_policy("high", "member2", 2);
    let highest = build_prioritized_policy("highest", "member3", 3);
    hub.create(&[&low, &high]);
    hub.wait_for_field(&high, "/status/matched", 0);
    hub.create(&[&map]);
    hub.wait_for_field(&map, POLICY_NAME_POINTER, "high");
    member2.wait_for_field(&map, POLICY_NAME_POINTER, "high");

    hub.create(&[&highest]);
    hub.wait_for_field(&highest, "/status/matched", 0);
    hub.patch(&highest, json!({"spec": {"preemption": "Always"}}));
    member3.wait_for_field(&map, POLICY_NAME_POINTER, "highest");
    hub.wait_for_event(ns, "PreemptPolicySucceed", "highest took over from");
    member2.wait_for_absent(&map);
    hub.wait_for_field(&high, "/status/matched", 0);

    hub.delete(&high);
    hub.wait_for_absent(&high);
    hub.delete(&highest);
    member1.wait_for_field(&map, POLICY_NAME_POINTER, "low");
    member3.wait_for_absent(&map);
}

#[test]
fn a_namespaced_policy_takes_precedence_over_a_cluster_policy() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("scopes");
    let map = build_config_map(ns, "map");
    let namespaced_policy = build_policy_by_kind(ns, "p", &[&map], &["member1"]);
    let cluster_policy = with_spec(build_policy_by_name("", ns, &map, &["member2"]), json!({"priority": 9}));
    hub.create(&[&namespaced_policy, &cluster_policy]);
    hub.wait_for_field(&namespaced_policy, "/status/matched", 0);
    hub.create(&[&map]);
    member1.wait_for_present(&map);
    hub.delete(&namespaced_policy);
    member2.wait_for_present(&map);
    let claimed = hub.wait_for_field(&map, "/metadata/annotations/clusterpropagationpolicy.karmada.io~1name", ns);
    assert!(claimed["metadata"]["labels"][well_known::POLICY_ID].is_null());
}

#[test]
fn copies_without_a_policy_are_frozen_and_still_deleted_with_the_template() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("frozen");
    let build_labelled_map =
        |name| merge_json(build_config_map(ns, name), json!({"metadata": {"labels": {"send": "yes"}}}));
    let relabelled = build_labelled_map("relabelled");
    let unclaimed = build_labelled_map("left");
    let mut policy = build_policy_by_kind(ns, "p", &[&unclaimed], &["member1"]);
    policy["spec"]["resourceSelectors"][0]["labelSelector"] = json!({"matchLabels": {"send": "yes"}});
    hub.create(&[&policy, &relabelled, &unclaimed]);
    hub.wait_for_field(&policy, "/status/applied", 2);

    hub.patch(&relabelled, merge_json(build_value_patch("2"), json!({"metadata": {"labels": {"send": "no"}}})));
    hub.wait_for_field(&policy, "/status/matched", 1);
    hub.run_kubectl("delete pp p -n frozen --timeout 90s");
    hub.patch(&unclaimed, build_value_patch("2"));
    for map in [&relabelled, &unclaimed] {
        assert_contains(
            hub.wait_for_condition(&build_binding_ref(map), "FullyApplied", "False"),
            "member1: frozen: no policy covers the template",
        );
        assert!(is_released(&hub.get(map)));
        assert_eq!(member1.get(map)["data"]["value"], "1");
    }

    hub.delete(&unclaimed);
    member1.wait_for_absent(&unclaimed);
    hub.create(&[&build_policy_by_name(ns, "again", &relabelled, &["member1"])]);
    member1.wait_for_field(&relabelled, "/data/value", "2");
}

#[test]
fn a_lazy_policy_waits_for_each_template_to_change_even_across_a_restart() {
    let sandbox = start_sandbox("--no-pods --members 2");
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("lazy");
    let older = build_deployment(ns, "older");
    let newer = build_deployment(ns, "newer");
    let lazy =
        with_spec(build_policy_by_kind(ns, "p", &[&older], &["member1"]), json!({"activationPreference": "Lazy"}));
    hub.create(&[&older, &lazy, &newer]);
    member1.wait_for_present(&newer);
    hub.wait_for_field(&older, POLICY_NAME_POINTER, "p");
    hub.wait_for_condition(&lazy, "Ready", "older waits for its next change");

    hub.patch(&lazy, build_clusters_patch(&["member2"]));
    hub.wait_for_condition(&lazy, "Ready", "newer waits for its next change");
    hub.patch(&older, json!({"metadata": {"annotations": {"note.karmada.io/a": "b"}}}));
    sandbox.wait_for_idle();
    sandbox.kill_process("regatta-controller-manager");
    sandbox.restart_stopped_processes();
    sandbox.wait_for_idle();
    assert!(hub.get(&build_binding_ref(&older)).is_null() && member2.get(&newer).is_null());

    for web in [&older, &newer] {
        hub.patch(web, build_image_patch("web:2"));
        member2.wait_for_field(web, IMAGE_POINTER, "web:2");
        member1.wait_for_absent(web);
    }
}

#[test]
fn a_policy_reports_the_kinds_that_it_cannot_select() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("unselectable");
    let kinds = [("apps/v1", "Deploymnt"), ("v1", "Event"), ("rbac.authorization.k8s.io/v1", "ClusterRole")];
    let kinds = kinds.map(|(api_version, kind)| json!({"apiVersion": api_version, "kind": kind}));
    let policy = build_policy_by_kind(ns, "p", &kinds.each_ref(), &[]);
    hub.create(&[&policy]);
    let message = hub.wait_for_condition(&policy, "Selectable", "ClusterRole: this kind has no namespace");
    assert_contains(&message, "apps/v1 Deploymnt: the hub does not serve");
    assert_contains(&message, "v1 Event: this kind is never propagated");
}

#[test]
fn a_failed_binding_write_is_reported_on_the_policy_and_nothing_is_propagated() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("unrecorded");
    let map = build_config_map(ns, "map");
    let hard = json!({"count/resourcebindings.work.karmada.io": "0"});
    let quota = build_object("v1", "ResourceQuota", ns, "none", json!({"spec": {"hard": hard}}));
    hub.create(&[&quota]);
    hub.patch(&quota, json!({"status": {"hard": hard, "used": hard}}));
    let resource = json!({"apiVersion": "v1", "kind": "ConfigMap", "namespace": ns, "name": "none"});
    let probe_binding = with_spec(build_binding_ref(&map), json!({"resource": resource}));
    wait_until(|| hub.try_kubectl("create --dry-run=server -f -", &probe_binding.to_string()), Result::is_err)
        .unwrap_err();

    let policy = build_policy_by_kind(ns, "p", &[&map], &["member1"]);
    hub.create(&[&policy, &map]);
    assert_contains(
        hub.wait_for_condition(&policy, "Ready", "the binding of ConfigMap unrecorded/map cannot be written"),
        "exceeded quota",
    );
    assert!(member1.get(&map).is_null());
    hub.delete(&quota);
    member1.wait_for_present(&map);
}

#[test]
fn another_schedulers_decision_is_propagated() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("other-scheduler");
    let map = build_config_map(ns, "map");
    hub.create(&[&with_spec(build_policy_by_kind(ns, "p", &[&map], &[]), json!({"schedulerName": "other"})), &map]);
    hub.wait_for_condition(&build_binding_ref(&map), "FullyApplied", "for scheduler other to choose");
    for member in [member1, member2] {
        hub.patch(&build_binding_ref(&map), json!({"spec": {"clusters": [{"name": member.name}]}}));
        member.wait_for_present(&map);
    }
    member1.wait_for_absent(&map);
}
