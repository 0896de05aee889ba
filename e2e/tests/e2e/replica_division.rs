//! Division of replicas among members.

use crate::harness::*;

#[test]
fn weights_divide_the_replicas_and_the_hub_shows_their_sum() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("weights");
    let web = merge_json(build_deployment(ns, "web"), build_replicas_patch(10));
    hub.create(&[
        &with_placement(build_policy_by_kind(ns, "p", &[&web], &[]), build_weighted_placement(&[1, 2])),
        &web,
    ]);
    hub.run_kubectl("rollout status deployment/web -n weights --timeout 90s");
    assert_eq!(hub.get(&web)["status"]["readyReplicas"], 10);
    sandbox.wait_for_running(&web, "a3 b7");
    hub.wait_for_condition(
        &build_binding_ref(&web),
        "Scheduled",
        "member3 has no weight; member1 gets 3 by weight 1; member2 gets 7 by weight 2",
    );

    let uids = sandbox.get_member_uids(&web);
    for (total, assignments) in [(12, "a4 b8"), (0, "a0 b0"), (3, "a1 b2")] {
        hub.run_kubectl(&format!("scale deployment/web -n weights --replicas {total}"));
        sandbox.wait_for_running(&web, assignments);
    }
    assert_eq!(sandbox.get_member_uids(&web), uids);
}

#[test]
fn a_cluster_scales_down_only_when_the_one_that_scales_up_is_healthy() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("yield");
    let web = merge_json(build_deployment(ns, "web"), build_replicas_patch(4));
    let policy = with_placement(build_policy_by_kind(ns, "p", &[&web], &[]), build_weighted_placement(&[3, 1]));
    member2.set_quota(ns, "pods", "1");
    hub.create(&[&policy, &web]);
    sandbox.wait_for_running(&web, "a3 b1");
    hub.wait_for_field(&policy, "/status/healthy", 1);

    hub.patch(&policy, with_placement(json!({}), build_weighted_placement(&[1, 3])));
    member2.wait_for_field(&web, "/spec/replicas", 3);
    hub.wait_for_condition(
        &build_binding_ref(&web),
        "FullyApplied",
        "member1 keeps 3 replicas until the copy in member2 is healthy",
    );
    assert_eq!(member1.get(&web)["metadata"]["generation"], 1);

    member2.set_quota(ns, "pods", "9");
    member1.wait_for_field(&web, "/spec/replicas", 1);
    assert_eq!(member2.get(&web)["status"]["readyReplicas"], 3);
    hub.wait_for_field(&build_binding_ref(&web), "/spec/yielding", Value::Null);
}

#[test]
fn a_single_cluster_spread_constraint_takes_precedence_over_the_weights() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("one-cluster");
    let web = merge_json(build_deployment(ns, "web"), build_replicas_patch(10));
    hub.create(&[
        &with_placement(
            build_policy_by_kind(ns, "p", &[&web], &[]),
            merge_json(build_weighted_placement(&[2, 8]), build_single_cluster_placement()),
        ),
        &web,
    ]);
    sandbox.wait_for_running(&web, "b10");
}

#[test]
fn a_cluster_removed_during_a_scale_down_keeps_no_replicas() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("leaves");
    let web = merge_json(build_deployment(ns, "web"), build_replicas_patch(6));
    let policy = with_placement(build_policy_by_kind(ns, "p", &[&web], &[]), build_dynamic_placement());
    for member in &sandbox.members {
        member.set_quota(ns, "pods", "4");
    }
    hub.create(&[&policy, &web]);
    sandbox.wait_for_running(&web, "a2 b2 c2");
    hub.patch(&web, build_replicas_patch(4));
    hub.patch(&policy, build_clusters_patch(&["member1", "member2"]));
    // The assignment depends on whether one reconcile observes both edits.
    let binding = hub.wait_for_object(&build_binding_ref(&web), |binding| {
        ["a2 b2", "a3 b1", "a1 b3"].contains(&format_assignments(binding).as_str())
    });
    sandbox.wait_for_running(&web, &format_assignments(&binding));
}

#[test]
fn a_jobs_completions_are_divided_once() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("divided-job");
    let job = with_spec(build_job(ns, "task"), json!({"parallelism": 3, "completions": 6, "suspend": true}));
    let policy = with_placement(build_policy_by_kind(ns, "p", &[&job], &[]), build_weighted_placement(&[1, 2]));
    hub.create(&[&policy, &job]);
    for (member, expected) in [(member1, [1, 2]), (member2, [2, 4])] {
        let spec = &member.wait_for_present(&job)["spec"];
        assert_eq!([&spec["parallelism"], &spec["completions"]], expected.map(Value::from).each_ref());
    }
    let uids = sandbox.get_member_uids(&job);
    hub.patch(&policy, build_clusters_patch(&["member2"]));
    hub.wait_for_condition(
        &build_binding_ref(&job),
        "Scheduled",
        "False JobNotDivisible: the Job's completions are already divided",
    );

    hub.patch(&job, json!({"spec": {"suspend": false}}));
    hub.run_kubectl("wait job/task -n divided-job --for condition=Complete --timeout 90s");
    assert_eq!((hub.get(&job)["status"]["succeeded"].take(), sandbox.get_member_uids(&job)), (json!(6), uids));
}

#[test]
fn custom_kinds_are_divided_by_their_scale_subresource_or_a_script() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("divided-kites");
    let scripts = [
        ("replicaResource", "function GetReplicas(o) return o.spec.strings, nil end"),
        ("replicaRevision", "function ReviseReplica(o, n) o.spec.strings = n return o end"),
    ];
    hub.create(&[&build_customization("revised.test.example", &scripts)]);
    for (group, field) in [("scaled.test.example", "size"), ("revised.test.example", "strings")] {
        sandbox.install_crd(&build_scalable_crd(group));
        let kite = with_spec(build_kite(group, ns, field), json!({field: 9}));
        hub.create(&[
            &with_placement(build_policy_by_kind(ns, field, &[&kite], &[]), build_weighted_placement(&[1, 2])),
            &kite,
        ]);
        member1.wait_for_field(&kite, &format!("/spec/{field}"), 3);
        member2.wait_for_field(&kite, &format!("/spec/{field}"), 6);
    }
}

#[test]
fn a_rebalancer_reschedules_once_and_is_deleted_after_its_ttl() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("rebalance");
    let web = merge_json(build_deployment(ns, "web"), build_replicas_patch(4));
    member1.set_quota(ns, "pods", "4");
    member2.set_quota(ns, "pods", "0");
    hub.create(&[
        &with_placement(build_policy_by_kind(ns, "p", &[&web], &["member1", "member2"]), build_dynamic_placement()),
        &web,
    ]);
    sandbox.wait_for_running(&web, "a4");
    member2.set_quota(ns, "pods", "6");
    let new_workload = build_deployment(ns, "newcomer");
    hub.create(&[&new_workload]);
    sandbox.wait_for_running(&new_workload, "b2");

    let workloads = ["missing", "web"]
        .map(|name| json!({"apiVersion": "apps/v1", "kind": "Deployment", "namespace": ns, "name": name}));
    let rebalancer = build_object(
        "apps.karmada.io/v1alpha1",
        "WorkloadRebalancer",
        "",
        ns,
        json!({"spec": {"workloads": workloads}}),
    );
    hub.create(&[&rebalancer]);
    sandbox.wait_for_running(&web, "a2 b2");
    assert_eq!(
        hub.wait_for_field(&rebalancer, "/status/observedGeneration", 1)["status"]["observedWorkloads"],
        json!([
            {"workload": workloads[0], "result": "Failed", "reason": "ReferencedBindingNotFound"},
            {"workload": workloads[1], "result": "Successful"},
        ])
    );
    hub.patch(&rebalancer, json!({"spec": {"ttlSecondsAfterFinished": 0}}));
    hub.wait_for_absent(&rebalancer);
}
