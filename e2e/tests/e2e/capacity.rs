//! Scheduling by the members' available capacity.

use crate::harness::*;

fn count_scheduled_and_unschedulable(hub: &Server, object: &Value) -> (usize, usize) {
    let bindings = hub.list(&build_binding_ref(object));
    let count_with_prefix =
        |prefix| bindings.iter().filter(|binding| format_condition(binding, "Scheduled").starts_with(prefix)).count();
    (count_with_prefix("True"), count_with_prefix("False Unschedulable"))
}

#[test]
fn a_burst_stays_within_the_quotas_and_the_remainder_is_scheduled_when_they_increase() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("burst");
    let deployments: Vec<_> =
        (0..10).map(|number| build_deployment_with_cpu(ns, &format!("web-{number}"), 1, "100m")).collect();
    member1.set_quota(ns, "requests.cpu", "200m");
    member2.set_quota(ns, "requests.cpu", "400m");
    hub.create(&deployments.iter().collect::<Vec<_>>());
    let policy = with_placement(
        build_policy_by_kind(ns, "p", &[&deployments[0]], &["member1", "member2"]),
        build_dynamic_placement(),
    );
    hub.create(&[&policy]);
    wait_until(|| count_scheduled_and_unschedulable(hub, &deployments[0]), |counts| *counts == (6, 4));
    hub.wait_for_field(&policy, "/status/healthy", 6);
    assert_eq!([member1, member2].map(|member| member.list(&deployments[0]).len()), [2, 4]);

    member1.set_quota(ns, "requests.cpu", "600m");
    hub.wait_for_field(&policy, "/status/healthy", 10);
    assert_eq!([member1, member2].map(|member| member.list(&deployments[0]).len()), [6, 4]);
}

#[test]
fn capacity_is_assigned_to_the_higher_priority_first() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("schedule-priority");
    let priority_class = build_object("scheduling.k8s.io/v1", "PriorityClass", "", "urgent", json!({"value": 1000}));
    let [low, later, high] = ["low", "later", "high"].map(|name| build_deployment(ns, name));
    let build_policy =
        |name, web| with_placement(build_policy_by_name(ns, name, web, &["member1"]), build_dynamic_placement());
    let priority =
        json!({"schedulePriority": {"priorityClassSource": "KubePriorityClass", "priorityClassName": "urgent"}});
    member1.set_quota(ns, "pods", "0");
    hub.create(&[
        &build_policy("low", &low),
        &build_policy("later", &later),
        &with_spec(build_policy("high", &high), priority),
        &low,
        &later,
        &high,
    ]);
    hub.wait_for_event(ns, "ApplyPolicyFailed", "PriorityClass urgent");
    assert!(hub.get(&build_binding_ref(&high)).is_null());
    hub.create(&[&priority_class]);
    wait_until(|| count_scheduled_and_unschedulable(hub, &low), |counts| *counts == (0, 3));

    member1.set_quota(ns, "pods", "2");
    sandbox.wait_for_running(&high, "a2");
    assert_eq!(member1.list(&low).len(), 1);
}

fn count_pod_watches(member: &Server) -> u64 {
    let is_watch = |line: &&str| {
        line.starts_with("apiserver_longrunning_requests{")
            && line.contains(r#"resource="pods""#)
            && line.contains("WATCH")
    };
    member
        .get_raw("/metrics")
        .lines()
        .filter(is_watch)
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

#[test]
fn replicas_are_fitted_node_by_node_and_move_if_they_stay_unschedulable() {
    let sandbox = start_sandbox("--members 2");
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("nodes");
    let initial_watch_count = count_pod_watches(member1);
    let allocated_pointer = "/status/resourceSummary/allocated/pods";
    let policy =
        with_placement(build_policy_by_kind(ns, "p", &[&build_deployment(ns, "any")], &[]), build_dynamic_placement());
    hub.create(&[&policy]);
    wait_until(|| count_pod_watches(member1), |count| *count == initial_watch_count + 1);

    // Each member has 128 CPUs, split across two nodes.
    let large = build_deployment_with_cpu(ns, "large", 5, "40");
    hub.create(&[&large]);
    hub.wait_for_condition(
        &build_binding_ref(&large),
        "Scheduled",
        "free capacity for 4 of 5 replicas; member1 can run 2; member2 can run 2",
    );
    member1.run_kubectl("taint node node1 reserved:NoSchedule");
    hub.wait_for_condition(&build_binding_ref(&large), "Scheduled", "member1 can run 1");
    hub.patch(&large, build_replicas_patch(3));
    sandbox.wait_for_running(&large, "a1 b2");
    hub.wait_for_field(&build_cluster("member2"), allocated_pointer, "2");

    member2.run_kubectl("label node node2 disk=fast");
    let build_with_pod_spec = |name, count, spec| {
        merge_json(build_deployment_with_cpu(ns, name, count, "10m"), json!({"spec": {"template": {"spec": spec}}}))
    };
    let with_node_selector = build_with_pod_spec("picky", 4, json!({"nodeSelector": {"disk": "fast"}}));
    hub.create(&[&with_node_selector]);
    sandbox.wait_for_running(&with_node_selector, "b4");

    // Only the member's kube-scheduler evaluates the anti-affinity that requires one node per pod.
    let anti_affinity_terms =
        json!([{"labelSelector": {"matchLabels": {"app": "aloof"}}, "topologyKey": "kubernetes.io/hostname"}]);
    let with_anti_affinity = build_with_pod_spec(
        "aloof",
        3,
        json!({
            "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": anti_affinity_terms}},
        }),
    );
    hub.patch(
        &policy,
        with_placement(
            json!({}),
            json!({"replicaScheduling": {"replicaDivisionPreference": "Aggregated", "weightPreference": null}}),
        ),
    );
    hub.create(&[&with_anti_affinity]);
    sandbox.wait_for_running(&with_anti_affinity, "a1 b2");

    // Heartbeats and resource summary updates in a Cluster's status trigger no scheduling decision.
    hub.wait_for_field(&policy, "/status/healthy", 3);
    hub.wait_for_field(&build_cluster("member2"), allocated_pointer, "8");
    sandbox.wait_for_idle();
    let decisions = sandbox.sum_metric("regatta_decisions_total");
    member2.create(&[&build_deployment("default", "local")]);
    hub.wait_for_field(&build_cluster("member2"), allocated_pointer, "10");
    sandbox.wait_for_idle();
    assert_eq!(sandbox.sum_metric("regatta_decisions_total"), decisions);

    hub.delete(&policy);
    wait_until(|| count_pod_watches(member1), |count| *count == initial_watch_count);
    hub.wait_for_field(&build_cluster("member2"), allocated_pointer, Value::Null);
}

#[test]
fn the_total_that_autoscalers_choose_is_written_back_to_a_divided_template() {
    let sandbox = start_sandbox("--members 2");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("autoscaled");
    let web = merge_json(build_deployment(ns, "web"), build_replicas_patch(4));
    let scaler = build_autoscaler(&web);
    hub.create(&[
        &with_placement(build_policy_by_kind(ns, "p", &[&web, &scaler], &[]), build_weighted_placement(&[1, 1])),
        &scaler,
        &web,
    ]);
    sandbox.wait_for_running(&web, "a2 b2");
    sandbox.wait_for_applied(&scaler);
    for (count, assignments) in [(7, "a7 b2"), (1, "a1 b2")] {
        member1.run_kubectl(&format!("scale deployment/web -n autoscaled --replicas {count}"));
        hub.wait_for_field(&web, "/spec/replicas", count + 2);
        sandbox.wait_for_running(&web, assignments);
        hub.run_kubectl("rollout status deployment/web -n autoscaled --timeout 90s");
    }

    // After a scale-up, replicas are also assigned to clusters that had none.
    let small = merge_json(build_deployment(ns, "small"), build_replicas_patch(1));
    hub.create(&[&merge_json(small.clone(), json!({"metadata": {"labels": {well_known::RETAIN_REPLICAS: "true"}}}))]);
    let assignment =
        format_assignments(&hub.wait_for_object(&build_binding_ref(&small), |binding| {
            format_condition(binding, "Ready").starts_with("True")
        }));
    sandbox.members[usize::from(assignment == "b1")].patch(&small, build_replicas_patch(2));
    hub.wait_for_object(&build_binding_ref(&small), |binding| get_items(&binding["spec"]["clusters"]).len() == 2);
}
