//! Cluster failover and application failover.

use crate::harness::*;

const DOWN_TAINT: &str = "failover.example/down";

fn apply_example(hub: &Server) {
    hub.run_kubectl(concat!("apply -f '", env!("CARGO_MANIFEST_DIR"), "/../examples/failover.yaml'"));
}

fn build_toleration(seconds: impl Into<Value>) -> Value {
    json!({
        "clusterTolerations": [{
            "key": DOWN_TAINT,
            "operator": "Exists",
            "effect": "NoExecute",
            "tolerationSeconds": seconds.into(),
        }],
    })
}

#[test]
fn replicas_are_evicted_from_a_stopped_member_which_is_cleaned_up_when_it_recovers() {
    let sandbox = acquire_exclusive_fleet("");
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let ns = "failover";
    apply_example(hub);
    let web = build_deployment(ns, "web");
    let settings = build_config_map(ns, "web");
    let pinned = build_config_map(ns, "pinned");
    let grouped = build_deployment(ns, "grouped");
    let tolerant = merge_json(build_deployment(ns, "steady"), build_replicas_patch(5));
    let groups = ["member1", "member2"].map(|name| json!({"affinityName": name, "clusterNames": [name]}));
    let aggregated = json!({"replicaScheduling": {"replicaDivisionPreference": "Aggregated"}});
    let tolerant_policy = with_placement(
        with_placement(build_policy_by_name(ns, "steady", &tolerant, &["member1"]), aggregated),
        build_toleration(Value::Null),
    );
    hub.patch(&build_policy_by_kind(ns, "web", &[], &[]), with_placement(json!({}), build_toleration(5)));
    hub.create(&[
        &with_placement(
            build_policy_by_name(ns, "grouped", &grouped, &[]),
            json!({"clusterAffinity": null, "clusterAffinities": groups}),
        ),
        &build_policy_by_name(ns, "pinned", &pinned, &["member1"]),
        &tolerant_policy,
        &grouped,
        &pinned,
        &tolerant,
    ]);
    for (template, assignments) in [(&web, "a2 b2 c2"), (&grouped, "a2"), (&tolerant, "a5")] {
        sandbox.wait_for_running(template, assignments);
    }
    hub.patch(&tolerant_policy, build_clusters_patch(&["member1", "member2"]));
    let pinned_uid = get_uid(&member1.wait_for_present(&pinned)).to_owned();

    sandbox.stop_member("member1");
    hub.wait_for_assignments(&grouped, "b2");
    hub.wait_for_event(ns, "EvictWorkloadFromClusterSucceed", "Deployment failover/grouped leaves member1");
    // The toleration period starts at the taint's timestamp, so it survives a controller manager restart.
    let replacement = sandbox.replace_controller_manager();
    hub.wait_for_assignments(&web, "b3 c3");
    for member in [member2, member3] {
        member.wait_for_field(&web, "/status/readyReplicas", 3);
    }
    hub.wait_for_field(&web, "/status/readyReplicas", 6);

    hub.wait_for_condition(&build_binding_ref(&pinned), "Scheduled", "no other cluster can take over from member1");
    hub.patch(&tolerant, build_replicas_patch(10));
    hub.wait_for_assignments(&tolerant, "a5 b5");

    drop(replacement);
    sandbox.restart_stopped_processes();
    hub.wait_for_field(&build_cluster("member1"), "/spec/taints", Value::Null);
    for (template, assignments) in [(&web, "b3 c3"), (&grouped, "b2"), (&tolerant, "a5 b5")] {
        sandbox.wait_for_running(template, assignments);
    }
    member1.wait_for_absent(&settings);
    assert_eq!(get_uid(&member1.get(&pinned)), pinned_uid);
    hub.wait_for_object(&build_binding_ref(&web), |binding| {
        binding["spec"]["retiring"].is_null() && binding["spec"]["gracefulEvictionTasks"].is_null()
    });

    sandbox.stop_member("member2");
    member1.wait_for_field(&grouped, "/status/readyReplicas", 2);
}

#[test]
fn nothing_is_evicted_while_most_of_the_fleet_is_unreachable() {
    let sandbox = acquire_exclusive_fleet("--no-pods");
    let [hub] = sandbox.get_servers();
    let web = build_deployment("failover", "web");
    apply_example(hub);
    hub.patch(&build_policy_by_kind("failover", "web", &[], &[]), with_placement(json!({}), build_toleration(0)));
    hub.wait_for_assignments(&web, "a2 b2 c2");
    sandbox.wait_for_applied(&web);

    for name in ["member1", "member2"] {
        sandbox.stop_member(name);
    }
    for name in ["member1", "member2"] {
        hub.wait_for_condition(&build_cluster(name), "EvictionPaused", "True MassOutage");
        hub.wait_for_condition(
            &build_binding_ref(&web),
            "Scheduled",
            &format!("the copy in {name} is not evicted: eviction is paused"),
        );
    }
    assert_eq!(
        (sandbox.sum_metric("regatta_eviction_paused"), format_assignments(&hub.get(&build_binding_ref(&web)))),
        (1, "a2 b2 c2".into())
    );

    let replacement = sandbox.replace_controller_manager();
    hub.patch(&web, build_replicas_patch(7));
    hub.wait_for_assignments(&web, "a2 b2 c3");
    drop(replacement);
    sandbox.restart_stopped_processes();
    hub.wait_for_object(&build_binding_ref(&web), |binding| !format_condition(binding, "Scheduled").contains("paused"));
    hub.wait_for_field(&build_cluster("member2"), "/spec/taints", Value::Null);
    assert_eq!(format_assignments(&hub.get(&build_binding_ref(&web))), "a2 b2 c3");
}

/// Deploys a Deployment to member1 with `failover` as its application failover, and makes it unhealthy there.
fn deploy_failing_workload(sandbox: &Sandbox, ns: &'static str, failover: Value) -> Value {
    let [hub] = sandbox.get_servers();
    let web = build_deployment(sandbox.create_namespace(ns), "web");
    let failover = merge_json(json!({"decisionConditions": {"tolerationSeconds": 3600}}), failover);
    let policy = with_placement(build_policy_by_kind(ns, "p", &[&web], &["member1"]), build_single_cluster_placement());
    hub.create(&[
        &with_spec(policy.clone(), json!({"propagateDeps": true, "failover": {"application": failover}})),
        &web,
    ]);
    sandbox.wait_for_running(&web, "a2");
    hub.patch(&policy, build_clusters_patch(&["member1", "member2"]));
    hub.wait_for_field(&build_binding_ref(&web), "/spec/placement/clusterAffinity/clusterNames/1", "member2");
    let image_overrider = json!([{"component": "Registry", "operator": "replace", "value": "registry.invalid"}]);
    hub.create(&[&build_override_policy(
        ns,
        "broken",
        json!({"targetCluster": {"clusterNames": ["member1"]}, "overriders": {"imageOverrider": image_overrider}}),
    )]);
    hub.wait_for_object(&build_binding_ref(&web), |binding| {
        binding["status"]["aggregatedStatus"][0]["unhealthySince"].is_string()
    });
    web
}

fn end_toleration(hub: &Server, ns: &str) {
    hub.patch(
        &build_policy_by_kind(ns, "p", &[], &[]),
        json!({"spec": {"failover": {"application": {"decisionConditions": {"tolerationSeconds": 1}}}}}),
    );
}

#[test]
fn a_failing_workload_is_evicted_once_its_replacement_is_healthy() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = "fails-gracefully";
    let web = deploy_failing_workload(&sandbox, ns, json!({}));
    member2.set_quota(ns, "count/replicasets.apps", "0");
    end_toleration(hub, ns);
    hub.wait_for_condition(&build_binding_ref(&web), "FullyApplied", "it stays until the copy in member2 is healthy");
    assert_eq!(hub.get(&build_binding_ref(&web))["spec"]["gracefulEvictionTasks"][0]["reason"], "ApplicationFailure");
    assert!(!member1.get(&web).is_null());
    hub.patch(
        &build_policy_by_kind(ns, "p", &[], &[]),
        json!({"spec": {"failover": {"application": {"decisionConditions": {"tolerationSeconds": 3600}}}}}),
    );
    member2.set_quota(ns, "count/replicasets.apps", "9");
    sandbox.wait_for_running(&web, "b2");
    hub.wait_for_field(&build_binding_ref(&web), "/spec/gracefulEvictionTasks", Value::Null);
}

#[test]
fn purging_directly_deletes_first_and_preserves_state() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = "fails-directly";
    let rules = json!([{"aliasLabelName": "example.com/was-ready", "jsonPath": "{.readyReplicas}"}]);
    let web =
        deploy_failing_workload(&sandbox, ns, json!({"purgeMode": "Directly", "statePreservation": {"rules": rules}}));
    member1.patch(&web, json!({"metadata": {"finalizers": ["example.com/slow"]}}));
    end_toleration(hub, ns);
    member1.wait_for_object(&web, |copy| copy["metadata"]["deletionTimestamp"].is_string());
    hub.wait_for_condition(&build_binding_ref(&web), "FullyApplied", "member2: ");
    assert!(member2.get(&web).is_null());
    member1.patch(&web, json!({"metadata": {"finalizers": null}}));
    member2.wait_for_field(&web, "/metadata/labels/example.com~1was-ready", "2");
    hub.wait_for_field(&build_binding_ref(&web), "/spec/gracefulEvictionTasks", Value::Null);
    assert_eq!(member2.get(&web)["metadata"]["labels"]["example.com/was-ready"], "2");
}

#[test]
fn a_copy_that_is_never_purged_waits_for_a_user() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = "fails-for-ever";
    let web = deploy_failing_workload(&sandbox, ns, json!({"purgeMode": "Never"}));
    end_toleration(hub, ns);
    member2.wait_for_field(&web, "/status/readyReplicas", 2);
    hub.wait_for_condition(&build_binding_ref(&web), "FullyApplied", "suppressDeletion");
    assert!(!member1.get(&web).is_null());
    let patch = r#"[{"op": "replace", "path": "/spec/gracefulEvictionTasks/0/suppressDeletion", "value": false}]"#;
    hub.run_kubectl(&format!("patch rb web-deployment -n {ns} --type json -p '{patch}'"));
    sandbox.wait_for_running(&web, "b2");
}
