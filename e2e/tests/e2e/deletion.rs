//! When copies are deleted, released or retained.

use crate::harness::*;

#[test]
fn a_members_namespace_is_deleted_only_if_the_hub_created_it_and_it_has_no_unmanaged_objects() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let ns = "shared-room";
    member3.create(&[&build_namespace(ns)]);
    let overwriting_namespace = merge_json(
        build_namespace(ns),
        json!({"metadata": {"annotations": {well_known::CONFLICT_RESOLUTION: "overwrite"}}}),
    );
    let web = build_deployment(ns, "web");
    let service = build_object(
        "v1",
        "Service",
        ns,
        "web",
        json!({"spec": {"selector": {"app": "web"}, "ports": [{"port": 80}]}}),
    );
    hub.create(&[&overwriting_namespace, &build_policy_by_kind(ns, "p", &[&web, &service], &[]), &web, &service]);
    hub.wait_for_field(&web, "/status/readyReplicas", 6);
    sandbox.wait_for_applied(&build_namespace(ns));
    member1.create(&[&build_secret(ns, "theirs")]);

    hub.run_kubectl(&format!("delete namespace {ns} --timeout 90s"));
    member2.wait_for_absent(&build_namespace(ns));
    hub.wait_for_absent(&build_binding_ref(&build_namespace(ns)));
    for member in [member1, member3] {
        let current = member.get(&build_namespace(ns));
        assert!(
            is_released(&current) && current["status"]["phase"] == "Active" && member.get(&web).is_null(),
            "{current}"
        );
    }
    assert!(!member1.get(&build_secret(ns, "theirs")).is_null());
    hub.wait_for_event("default", "DeletionRefused", "stays in member1, no longer managed: it holds Secret theirs");
}

#[test]
fn an_unmanaged_namespace_is_a_conflict_but_receives_copies() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = "theirs-first";
    member1.create(&[&build_namespace(ns)]);
    let before = member1.get(&build_namespace(ns));
    let map = build_config_map(ns, "map");
    hub.create(&[&build_namespace(ns), &build_policy_by_kind(ns, "p", &[&map], &["member1"]), &map]);
    member1.wait_for_present(&map);
    hub.wait_for_condition(&build_binding_ref(&build_namespace(ns)), "FullyApplied", "member1: conflict");
    hub.delete(&build_namespace(ns));
    hub.wait_for_absent(&build_binding_ref(&build_namespace(ns)));
    member1.wait_for_absent(&map);
    assert_eq!(member1.get(&build_namespace(ns)), before);
}

#[test]
fn each_cascade_mode_deletes_or_releases_the_copies() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("cascades");
    let [background, foreground, orphan] =
        ["background", "foreground", "orphan"].map(|name| build_deployment(ns, name));
    let policy = build_policy_by_kind(ns, "p", &[&orphan], &["member1"]);
    hub.create(&[&policy, &background, &foreground, &orphan]);
    hub.wait_for_field(&policy, "/status/applied", 3);
    let before = member1.get(&orphan);

    for template in [&background, &foreground, &orphan] {
        let cascade = get_str(&template["metadata"]["name"]);
        hub.run_kubectl(&format!("delete deployment {cascade} -n {ns} --cascade={cascade} --timeout 90s"));
        hub.wait_for_absent(&build_binding_ref(template));
    }
    assert!(member1.get(&background).is_null() && member1.get(&foreground).is_null());
    let after = member1.get(&orphan);
    assert!(is_released(&after) && (get_uid(&after), &after["spec"]) == (get_uid(&before), &before["spec"]), "{after}");
}

#[test]
fn preserved_copies_are_released_wherever_they_would_be_deleted() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("preserved");
    let map = build_config_map(ns, "map");
    let policy = with_spec(
        build_policy_by_kind(ns, "p", &[&map], &["member1", "member2"]),
        json!({"preserveResourcesOnDeletion": true}),
    );
    hub.create(&[&policy, &map]);
    sandbox.wait_for_applied(&map);

    hub.patch(&policy, build_clusters_patch(&["member1"]));
    member2.wait_for_object(&map, is_released);
    hub.delete(&build_namespace(ns));
    hub.wait_for_absent(&build_binding_ref(&build_namespace(ns)));
    for member in [member1, member2] {
        assert!(is_released(&member.get(&map)) && member.get(&map)["data"]["value"] == "1");
        assert_eq!(member.get(&build_namespace(ns))["status"]["phase"], "Active");
    }
}

#[test]
fn a_deleted_binding_is_recreated_and_its_copies_are_unchanged() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("rebuilt");
    let map = build_config_map(ns, "map");
    let binding = build_binding_ref(&build_config_map(ns, "map"));
    let policy = build_policy_by_kind(ns, "p", &[&map], &["member1"]);
    hub.create(&[&policy, &map]);
    sandbox.wait_for_applied(&map);
    let copy = member1.get(&map);

    // For a frozen template, the binding is the only record of which clusters have copies.
    for state in ["True", "frozen"] {
        let old = hub.get(&binding);
        hub.delete(&binding);
        hub.wait_for_object(&binding, |new| {
            !new.is_null() && get_uid(new) != get_uid(&old) && format_condition(new, "FullyApplied").contains(state)
        });
        let bindings = wait_until(|| hub.list(&binding), |bindings| bindings.len() == 1);
        assert_eq!((&bindings[0]["spec"], &member1.get(&map)), (&old["spec"], &copy));
        if state == "True" {
            hub.run_kubectl(&format!("delete pp p -n {ns} --timeout 90s"));
        }
    }
    hub.delete(&map);
    member1.wait_for_absent(&map);
}

#[test]
fn an_immediately_recreated_template_is_propagated() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("again");
    let map = build_config_map(ns, "map");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&map], &["member1", "member2"]), &map]);
    for round in 0..15 {
        if round % 3 == 0 {
            member1.wait_for_field(&map, "/data", hub.get(&map)["data"].take());
        }
        hub.delete(&map);
        hub.create(&[&merge_json(map.clone(), build_value_patch(&format!("round {round}")))]);
    }
    let final_template = hub.get(&map);
    let is_single_current_binding = |bindings: &Vec<Value>| {
        bindings.len() == 1
            && bindings[0]["metadata"]["name"] == "map-configmap"
            && bindings[0]["spec"]["resource"]["uid"] == get_uid(&final_template)
    };
    wait_until(|| hub.list(&build_binding_ref(&map)), is_single_current_binding);
    for member in [member1, member2] {
        member.wait_for_field(&map, "/data/value", "round 14");
    }

    hub.delete(&map);
    wait_until(|| hub.list(&build_binding_ref(&map)), Vec::is_empty);
    assert_eq!(sandbox.get_member_uids(&map), ["", "", ""]);
}

#[test]
fn a_terminating_copy_stays_in_the_binding_with_the_reason() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("slow-to-go");
    let map = build_config_map(ns, "map");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&map], &["member1"]), &map]);
    member1.wait_for_present(&map);
    member1.patch(&map, json!({"metadata": {"finalizers": ["test.example/hold"]}}));
    hub.delete(&map);
    hub.wait_for_condition(&build_binding_ref(&map), "FullyApplied", "member1: the cluster is still deleting it");
    member1.patch(&map, json!({"metadata": {"finalizers": null}}));
    hub.wait_for_absent(&build_binding_ref(&map));
}

#[test]
fn a_cluster_policy_claims_nothing_in_a_terminating_namespace() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("last-orders");
    let map = build_config_map(ns, "map");
    let namespaced_policy =
        with_spec(build_policy_by_kind(ns, "p", &[&map], &["member1"]), json!({"preserveResourcesOnDeletion": true}));
    hub.create(&[&namespaced_policy, &map]);
    sandbox.wait_for_applied(&map);
    hub.create(&[&build_policy_by_name("", ns, &map, &["member2"])]);

    hub.delete(&build_namespace(ns));
    member2.wait_for_object(&build_namespace(ns), |current| current["status"]["phase"] != "Active");
    hub.run_kubectl(&format!("delete pp p -n {ns} --ignore-not-found --timeout 90s"));
    hub.wait_for_absent(&build_binding_ref(&build_namespace(ns)));
    assert!(is_released(&member1.get(&map)) && member2.get(&map).is_null());
}
