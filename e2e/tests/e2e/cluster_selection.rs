//! Placements that select a subset of the feasible clusters.

use crate::harness::*;

#[test]
fn workload_groups_stay_together_or_apart() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    for (ns, rule, cluster_count) in [("together", "affinity", 1), ("apart", "antiAffinity", 3)] {
        sandbox.create_namespace(ns);
        let group = ["one", "two", "three"]
            .map(|name| merge_json(build_deployment(ns, name), json!({"metadata": {"labels": {"team": "x"}}})));
        let grouped = json!({"workloadAffinity": {rule: {"groupByLabelKey": "team"}}});
        hub.create(&group.each_ref());
        hub.create(&[&with_placement(
            build_policy_by_kind(ns, "p", &[&group[0]], &[]),
            merge_json(build_single_cluster_placement(), grouped),
        )]);
        for web in &group {
            sandbox.wait_for_applied(web);
        }
        let assignments: std::collections::BTreeSet<_> =
            group.iter().map(|web| format_assignments(&hub.get(&build_binding_ref(web)))).collect();
        assert_eq!(assignments.len(), cluster_count, "{assignments:?}");
    }
    let fourth = merge_json(build_deployment("apart", "four"), json!({"metadata": {"labels": {"team": "x"}}}));
    hub.create(&[&fourth]);
    hub.wait_for_condition(
        &build_binding_ref(&fourth),
        "Scheduled",
        "member1 has a workload of its anti-affinity group",
    );
    hub.delete(&build_deployment("apart", "one"));
    sandbox.wait_for_applied(&fourth);
}

#[test]
fn overflow_gets_the_replicas_beyond_the_first_groups_capacity_and_scales_down_first() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("overflow");
    let web = merge_json(build_deployment(ns, "web"), build_replicas_patch(8));
    let cloud = json!([{"affinityName": "cloud", "clusterNames": ["member2"]}]);
    let groups = json!({
        "clusterAffinity": null,
        "clusterAffinities": [{"affinityName": "own", "clusterNames": ["member1"], "overflowAffinities": cloud}],
    });
    member1.set_quota(ns, "pods", "5");
    member2.set_quota(ns, "pods", "10");
    hub.create(&[
        &with_placement(with_placement(build_policy_by_kind(ns, "p", &[&web], &[]), build_dynamic_placement()), groups),
        &web,
    ]);
    sandbox.wait_for_running(&web, "a5 b3");
    hub.patch(&web, build_replicas_patch(4));
    sandbox.wait_for_running(&web, "a4");
    hub.patch(&web, build_replicas_patch(16));
    hub.wait_for_condition(
        &build_binding_ref(&web),
        "Scheduled",
        "False Unschedulable: the eligible clusters have free capacity for 15 of 16",
    );
    sandbox.wait_for_running(&web, "a4");
    assert_eq!(hub.get(&build_binding_ref(&web))["status"]["schedulerObservingAffinityName"], "own");
}

#[test]
fn components_are_scheduled_to_one_cluster_with_capacity_for_all() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let ns = sandbox.create_namespace("components");
    let group = "components.test.example";
    let script = "local function part(name, n) return {name = name, replicas = n, replicaRequirements = \
        {resourceRequest = {cpu = '1'}}} end
        function GetComponents(o) return {part('head', 1), part('tail', o.spec.size)} end";
    hub.create(&[&build_customization(group, &[("componentResource", script)])]);
    sandbox.install_crd(&build_crd(group));
    for (member, cpu) in [(member1, "2"), (member2, "3"), (member3, "1")] {
        member.set_quota(ns, "cpu", cpu);
    }
    let kite = build_kite(group, ns, "kite");
    hub.create(&[
        &with_placement(build_policy_by_kind(ns, "p", &[&kite], &[]), build_single_cluster_placement()),
        &kite,
    ]);
    member2.wait_for_field(&kite, "/spec/size", 2);
    hub.wait_for_condition(
        &build_binding_ref(&kite),
        "Scheduled",
        "placed on member2; member1 has no free capacity; member3 has no free capacity",
    );
}

#[test]
fn another_scheduler_schedules_the_policies_that_name_it() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("second-scheduler");
    let web = merge_json(build_deployment(ns, "web"), build_replicas_patch(3));
    let policy = with_spec(
        with_placement(build_policy_by_kind(ns, "p", &[&web], &[]), build_weighted_placement(&[1, 2])),
        json!({"schedulerName": "second"}),
    );
    hub.create(&[&policy, &web]);
    hub.wait_for_condition(&policy, "Ready", "scheduler second");
    assert_eq!(sandbox.get_member_uids(&web), ["", "", ""]);

    let _scheduler = sandbox.spawn_server("regatta-scheduler", &["--scheduler-name", "second"]);
    sandbox.wait_for_running(&web, "a1 b2");
    hub.wait_for_condition(&build_binding_ref(&web), "Scheduled", "member2 gets 2 by weight 2");
    hub.patch(&web, build_replicas_patch(6));
    sandbox.wait_for_running(&web, "a2 b4");
    let aggregated_placement = json!({
        "clusterAffinity": {"clusterNames": ["member3"]},
        "replicaScheduling": {"replicaDivisionPreference": "Aggregated", "weightPreference": null},
    });
    hub.patch(&policy, with_placement(json!({}), aggregated_placement));
    sandbox.wait_for_running(&web, "c6");
    hub.wait_for_condition(&policy, "Ready", "True");
}

#[test]
fn spread_follows_regions_zones_and_labels() {
    let sandbox = start_sandbox("--no-pods");
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("spread");
    for (name, region, zone, rack) in
        [("member1", "east", "1", "x"), ("member2", "east", "2", "x"), ("member3", "west", "1", "y")]
    {
        hub.patch(
            &build_cluster(name),
            json!({"metadata": {"labels": {"rack": rack}}, "spec": {"region": region, "zones": [zone]}}),
        );
    }
    let two_clusters = json!({"spreadByField": "cluster", "minGroups": 2, "maxGroups": 2});
    for (name, constraint, expected) in [
        ("regions", json!({"spreadByField": "region", "minGroups": 2}), "a c"),
        ("region", json!({"spreadByField": "region", "maxGroups": 1}), "a b"),
        ("zone", json!({"spreadByField": "zone", "maxGroups": 1}), "a c"),
        ("racks", json!({"spreadByLabel": "rack", "minGroups": 2}), "a c"),
    ] {
        let map = build_config_map(ns, name);
        let spread = json!({"spreadConstraints": [constraint, two_clusters]});
        hub.create(&[&with_placement(build_policy_by_name(ns, name, &map, &[]), spread), &map]);
        hub.wait_for_assignments(&map, expected);
    }
    let map = build_config_map(ns, "regions");
    sandbox.wait_for_applied(&map);
    let uids = sandbox.get_member_uids(&map);
    hub.patch(&build_cluster("member3"), json!({"spec": {"region": "east"}}));
    assert_contains(hub.wait_for_condition(&build_binding_ref(&map), "Scheduled", "False SchedulerError"), "region");
    assert_eq!(sandbox.get_member_uids(&map), uids);
}
