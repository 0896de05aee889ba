//! Which members get a copy, and the effect of placement changes.

use crate::harness::*;

#[test]
fn a_misspelt_cluster_name_keeps_the_copy_unless_removal_is_requested() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("typo");
    let web = build_deployment(ns, "web");
    let policy = build_policy_by_kind(ns, "p", &[&web], &["member1"]);
    hub.create(&[&policy, &web]);
    let before = member1.wait_for_present(&web);

    hub.patch(&policy, build_clusters_patch(&["membr1"]));
    assert_contains(
        hub.wait_for_condition(&build_binding_ref(&web), "Scheduled", "False NoClusterFit"),
        "membr1 is in clusterNames, but no cluster",
    );
    hub.wait_for_condition(&policy, "Ready", "membr1");
    hub.wait_for_event(ns, "ScheduleBindingFailed", "membr1");
    hub.patch(&web, build_image_patch("web:2"));
    assert_eq!(get_uid(&member1.wait_for_field(&web, IMAGE_POINTER, "web:2")), get_uid(&before));

    hub.patch(&policy, json!({"spec": {"placement": {"whenNoClusterFits": "Remove"}}}));
    member1.wait_for_absent(&web);
    hub.wait_for_field(&build_binding_ref(&web), "/spec/retiring", Value::Null);
}

#[test]
fn scaling_to_zero_keeps_the_copies() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("zero");
    let mut web = build_deployment(ns, "web");
    web["spec"]["template"]["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "10m"}});
    hub.create(&[&build_policy_by_kind(ns, "p", &[&web], &["member1"]), &web]);
    let before = member1.wait_for_present(&web);
    hub.run_kubectl("scale deployment/web -n zero --replicas 0");
    assert_eq!(get_uid(&member1.wait_for_field(&web, "/spec/replicas", 0)), get_uid(&before));
    hub.run_kubectl("rollout status deployment/web -n zero --timeout 90s");
    assert_eq!(hub.get(&build_binding_ref(&web))["spec"]["clusters"], json!([{"name": "member1", "replicas": 0}]));
}

#[test]
fn a_moved_workload_is_deleted_only_after_its_replacement_is_healthy() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("move");
    let web = build_deployment(ns, "web");
    let quota = build_object("v1", "ResourceQuota", ns, "full", json!({"spec": {"hard": {"pods": "0"}}}));
    let policy = build_policy_by_kind(ns, "p", &[&web], &["member1"]);
    member2.create(&[&quota]);
    member2.wait_for_field(&quota, "/status/hard/pods", "0");
    hub.create(&[&policy, &web]);
    hub.wait_for_field(&policy, "/status/healthy", 1);

    hub.patch(&policy, build_clusters_patch(&["member2"]));
    hub.wait_for_condition(&build_binding_ref(&web), "FullyApplied", "it stays until the copy in member2 is healthy");
    assert_eq!(
        hub.get(&build_binding_ref(&web))["spec"]["retiring"],
        json!([{"name": "member1", "action": "Delete", "replacedBy": ["member2"]}])
    );
    assert_eq!(member1.get(&web)["status"]["readyReplicas"], 2);

    member2.delete(&quota);
    member1.wait_for_absent(&web);
    assert_eq!(member2.get(&web)["status"]["readyReplicas"], 2);
    hub.wait_for_field(&build_binding_ref(&web), "/spec/retiring", Value::Null);
}

#[test]
fn a_suspended_member_gets_no_writes_but_the_templates_deletion() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("suspended");
    let map = build_config_map(ns, "map");
    let policy = build_policy_by_kind(ns, "p", &[&map], &["member1", "member2"]);
    hub.create(&[&policy, &map]);
    sandbox.wait_for_applied(&map);

    hub.patch(&policy, json!({"spec": {"suspension": {"dispatchingOnClusters": {"clusterNames": ["member2"]}}}}));
    hub.wait_for_condition(&build_binding_ref(&map), "FullyApplied", "member2: dispatching is suspended");
    member2.patch(&map, build_value_patch("drifted"));
    hub.patch(&map, build_value_patch("2"));
    member1.wait_for_field(&map, "/data/value", "2");
    hub.patch(&policy, build_clusters_patch(&["member1"]));
    let moved = hub.wait_for_field(&build_binding_ref(&map), "/spec/retiring/0/name", "member2");
    hub.run_kubectl("wait rb/map-configmap -n suspended --for condition=FullyApplied --timeout 90s");
    assert_eq!(
        hub.get(&build_binding_ref(&map))["status"]["schedulerObservedGeneration"],
        moved["metadata"]["generation"]
    );
    hub.wait_for_condition(
        &build_binding_ref(&map),
        "FullyApplied",
        "the copy in member2 is not removed yet: dispatching is suspended",
    );
    assert_eq!(member2.get(&map)["data"]["value"], "drifted");

    hub.delete(&map);
    for member in [member1, member2] {
        member.wait_for_absent(&map);
    }
}

#[test]
fn labels_fields_and_taints_select_the_clusters() {
    let sandbox = start_sandbox("--no-pods --members 2");
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("affinity");
    hub.run_kubectl("label cluster member1 env=prod");
    hub.patch(
        &build_cluster("member2"),
        json!({"spec": {"zone": "z2", "taints": [{"key": "gpu", "effect": "NoSchedule"}]}}),
    );
    let map = build_config_map(ns, "map");
    let binding = build_binding_ref(&build_config_map(ns, "map"));
    let policy = with_spec(
        build_policy_by_kind(ns, "p", &[&map], &[]),
        json!({"placement": {"clusterAffinity": {"labelSelector": {"matchLabels": {"env": "prod"}}}}}),
    );
    hub.create(&[&policy, &map]);
    let first = member1.wait_for_present(&map);

    hub.run_kubectl("label cluster member1 env-");
    assert_contains(
        hub.wait_for_condition(&binding, "Scheduled", "member1 does not match the labelSelector"),
        "False NoClusterFit",
    );
    let in_zone = json!({
        "labelSelector": null,
        "fieldSelector": {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["z2"]}]},
    });
    hub.patch(&policy, json!({"spec": {"placement": {"clusterAffinity": in_zone}}}));
    hub.wait_for_condition(&binding, "Scheduled", "member2 has the untolerated taint gpu:NoSchedule");
    assert_eq!(sandbox.get_member_uids(&map), [get_uid(&first), ""]);
    // A Namespace ignores taints.
    sandbox.create_namespace("everywhere");

    hub.patch(&policy, json!({"spec": {"placement": {"clusterTolerations": [{"key": "gpu", "operator": "Exists"}]}}}));
    let second = member2.wait_for_present(&map);
    member1.wait_for_absent(&map);

    // A NoSchedule taint blocks new templates, and evicts no existing copy.
    hub.patch(&policy, json!({"spec": {"placement": {"clusterTolerations": null, "clusterAffinity": null}}}));
    hub.wait_for_condition(&binding, "Scheduled", "placed on member1, member2");
    assert_eq!(get_uid(&member2.get(&map)), get_uid(&second));
    hub.patch(&policy, json!({"spec": {"placement": {"clusterAffinity": {"exclude": ["member2"]}}}}));
    member2.wait_for_absent(&map);
}

#[test]
fn a_namespace_that_opts_out_is_propagated_only_by_a_policy_and_its_content_follows() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = "opted-out";
    let opted_out =
        merge_json(build_namespace(ns), json!({"metadata": {"labels": {well_known::SKIP_AUTO_PROPAGATION: "true"}}}));
    let map = build_config_map(ns, "map");
    hub.create(&[&opted_out, &build_policy_by_kind(ns, "p", &[&map], &["member1"]), &map]);
    hub.wait_for_condition(&build_binding_ref(&map), "FullyApplied", r#"member1: namespaces "opted-out" not found"#);
    hub.create(&[&build_policy_by_name("", ns, &opted_out, &["member1"])]);
    member1.wait_for_present(&map);
    assert_eq!(sandbox.get_member_uids(&opted_out)[1..], ["", ""]);
}

#[test]
fn a_binding_with_scheduling_paused_keeps_its_clusters() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("paused");
    let map = build_config_map(ns, "map");
    let binding = build_binding_ref(&build_config_map(ns, "map"));
    let policy = build_policy_by_kind(ns, "p", &[&map], &["member1"]);
    hub.create(&[&policy, &map]);
    member1.wait_for_present(&map);
    hub.patch(&binding, json!({"spec": {"suspension": {"scheduling": true}}}));
    hub.wait_for_condition(&binding, "Scheduled", "False SchedulingSuspended");
    hub.patch(&policy, build_clusters_patch(&["member2"]));
    let paused = hub.wait_for_field(&binding, "/spec/placement/clusterAffinity/clusterNames/0", "member2");
    assert_eq!(paused["spec"]["clusters"], json!([{"name": "member1"}]));
    hub.patch(&binding, json!({"spec": {"suspension": null}}));
    member2.wait_for_present(&map);
}
