//! The hub modifies only the objects and fields that it manages.

use crate::harness::*;

#[test]
fn an_unmanaged_object_and_another_hubs_copy_are_never_modified() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let ns = sandbox.create_namespace("conflict");
    let map = build_config_map(ns, "map");
    let other_hub_metadata =
        json!({"metadata": {"labels": {well_known::MANAGED: "true"}, "annotations": {well_known::HUB_ID: "another"}}});
    let unmanaged = [
        member1.try_create(&merge_json(map.clone(), build_value_patch("own"))).unwrap(),
        member3.try_create(&merge_json(map.clone(), other_hub_metadata)).unwrap(),
    ];
    hub.create(&[&build_policy_by_kind(ns, "p", &[&map], &[]), &map]);

    hub.wait_for_condition(
        &build_binding_ref(&map),
        "FullyApplied",
        "member1: conflict: the cluster already has its own object",
    );
    hub.wait_for_condition(&build_binding_ref(&map), "FullyApplied", "member3: conflict: another hub manages");
    hub.wait_for_event(ns, "SyncWorkFailed", "conflict");
    member2.wait_for_present(&map);
    hub.delete(&map);
    hub.wait_for_absent(&build_binding_ref(&map));
    assert_eq!([member1.get(&map), member3.get(&map)], unmanaged);
    assert!(member2.get(&map).is_null());
}

#[test]
fn a_conflict_ends_when_the_members_object_is_deleted() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("conflict-ends");
    let map = build_config_map(ns, "map");
    member1.create(&[&merge_json(map.clone(), build_value_patch("own"))]);
    hub.create(&[&build_policy_by_kind(ns, "p", &[&map], &["member1"]), &map]);
    hub.wait_for_condition(&build_binding_ref(&map), "FullyApplied", "conflict");
    member1.delete(&map);
    member1.wait_for_field(&map, "/data/value", "1");
}

#[test]
fn overwrite_adopts_kubectls_fields_and_leaves_a_controllers() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("adopt");
    let web = build_deployment(ns, "web");
    let mut unmanaged =
        merge_json(web.clone(), json!({"metadata": {"labels": {"team": "theirs"}}, "spec": {"minReadySeconds": 1}}));
    unmanaged["spec"]["template"]["spec"]["containers"][0]["env"] = json!([{"name": "OLD", "value": "1"}]);
    member1.kubectl_apply(&unmanaged);
    member1.patch(&web, json!({"spec": {"template": {"metadata": {"annotations": {"mesh": "injected"}}}}}));
    let before = member1.get(&web);

    hub.create(&[
        &with_spec(build_policy_by_kind(ns, "p", &[&web], &["member1"]), json!({"conflictResolution": "Overwrite"})),
        &web,
    ]);
    sandbox.wait_for_applied(&web);
    let after = member1.get(&web);
    assert_eq!((get_uid(&after), &after["metadata"]["labels"]["team"]), (get_uid(&before), &json!("theirs")));
    assert_eq!(
        after["spec"],
        merge_json(
            hub.get(&web)["spec"].take(),
            json!({"template": {"metadata": {"annotations": {"mesh": "injected"}}}})
        )
    );
}

#[test]
fn fields_removed_on_the_hub_are_removed_and_fields_added_in_a_member_are_kept() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("fields");
    let web = merge_json(build_deployment(ns, "web"), json!({"metadata": {"labels": {"from": "hub"}}}));
    hub.create(&[&build_policy_by_kind(ns, "p", &[&web], &["member1"]), &web]);
    member1.wait_for_present(&web);
    member1.run_kubectl("label deployment web -n fields added=here");
    member1.run_kubectl(r#"patch deployment web -n fields -p '{"spec": {"template": {"spec": {"containers": [{"name": "sidecar", "image": "proxy"}]}}}}'"#);

    hub.run_kubectl("label deployment web -n fields from-");
    let copy = member1.wait_for_field(&web, "/metadata/labels/from", Value::Null);
    assert_eq!(copy["metadata"]["labels"]["added"], "here");
    assert_eq!(get_items(&copy["spec"]["template"]["spec"]["containers"]).len(), 2);
}

#[test]
fn drift_is_repaired() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("drift");
    let web = build_deployment(ns, "web");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&web], &["member1"]), &web]);
    let first = member1.wait_for_present(&web);
    for (command, pointer) in [
        ("set image deployment/web app=other", IMAGE_POINTER),
        ("scale deployment/web --replicas 5", "/spec/replicas"),
        (
            r#"patch deployment web -p '{"spec": {"strategy": {"type": "Recreate", "rollingUpdate": null}}}'"#,
            "/spec/strategy",
        ),
        ("label deployment web karmada.io/managed-", "/metadata/labels"),
        ("annotate deployment web regatta.io/stamp-", "/metadata/annotations/regatta.io~1stamp"),
    ] {
        member1.run_kubectl(&format!("{command} -n drift"));
        assert_eq!(
            get_uid(&member1.wait_for_field(&web, pointer, first.pointer(pointer).unwrap().clone())),
            get_uid(&first),
            "{command}"
        );
    }
    member1.delete(&web);
    assert_ne!(get_uid(&member1.wait_for_present(&web)), get_uid(&first));
}

#[test]
fn a_namespace_deleted_in_a_member_is_recreated_with_its_copies() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("comes-back");
    let map = build_config_map(ns, "map");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&map], &["member1"]), &map]);
    let first = member1.wait_for_present(&map);
    member1.delete(&build_namespace(ns));
    member1.wait_for_object(&map, |copy| !copy.is_null() && get_uid(copy) != get_uid(&first));
}

#[test]
fn a_mutating_webhook_and_a_rejected_write_cause_no_write_loop() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("mutated");
    let rewrite = json!([
        {"op": "add", "path": "/data/value", "value": "rewritten"},
        {"op": "add", "path": "/data/extra", "value": "x"},
    ]);
    member1.create(&[&serve_mutating_webhook(ns, rewrite)]);
    let mut attempts = 0..;
    wait_until(
        || member1.try_create(&build_config_map(ns, &format!("try-{}", attempts.next().unwrap()))).unwrap(),
        |created| created["data"]["extra"] == "x",
    );

    let map = build_config_map(ns, "map");
    let web = build_deployment(ns, "web");
    let mut other_selector = web.clone();
    other_selector["spec"]["selector"]["matchLabels"]["app"] = "other".into();
    other_selector["spec"]["template"]["metadata"]["labels"]["app"] = "other".into();
    member1.create(&[&other_selector]);
    let before = member1.count_writes();
    hub.create(&[
        &with_spec(build_policy_by_kind(ns, "p", &[&map, &web], &[]), json!({"conflictResolution": "Overwrite"})),
        &map,
        &web,
    ]);
    sandbox.wait_for_applied(&map);
    assert_contains(
        hub.wait_for_condition(&build_binding_ref(&web), "FullyApplied", "field is immutable"),
        "spec.selector",
    );

    // A watch event for either object triggers another reconcile of it.
    for object in [&map, &web] {
        member1.patch(object, json!({"metadata": {"labels": {"poke": "1"}}}));
    }
    let marker = build_secret(ns, "marker");
    hub.create(&[&build_policy_by_kind(ns, "marker", &[&marker], &[]), &marker]);
    sandbox.wait_for_applied(&marker);
    assert_eq!(member1.get(&map)["data"]["value"], "rewritten");
    let writes = member1.count_writes_since(&before);
    // One write to each resource is the label patch above. The Deployment also had a create that failed because it
    // existed, and the patch that transferred its fields to Regatta's field manager.
    assert_eq!((writes["configmaps"], writes["deployments"]), (2, 4));
}
