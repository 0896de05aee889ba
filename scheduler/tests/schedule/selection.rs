//! Cluster filtering and spread constraints.

use super::*;

fn build_mixed_fixture(placement: Value) -> Fixture {
    let mut fixture = Fixture::new(&[9; 6], placement, 1);
    fixture.patch_cluster(
        "a",
        json!({"metadata": {"labels": {"env": "prod"}}, "spec": {"region": "eu", "zones": ["z1", "z2"]}}),
    );
    fixture.patch_cluster("b", json!({"spec": {"provider": "metal"}})).patch_cluster("c", build_ready_status("False"));
    fixture.patch_cluster("d", json!({"metadata": {"deletionTimestamp": format_time(0)}}));
    fixture.patch_cluster("e", json!({"status": {"apiEnablements": []}})).set_taint("f", Some("NoSchedule"));
    fixture
}

#[test]
fn each_filter_excludes_clusters() {
    let build_field_selector = |key, operator, value| {
        let requirement = json!({"key": key, "operator": operator, "values": [value]});
        json!({"clusterAffinity": {"fieldSelector": {"matchExpressions": [requirement]}}})
    };
    for (placement, current, expected) in [
        (json!({}), "", "a1 b1"),
        (build_name_affinity(&["b", "nowhere"]), "a1", "b1"),
        (json!({"clusterAffinity": {"clusterNames": ["a", "b"], "exclude": ["a"]}}), "", "b1"),
        (json!({"clusterAffinity": {"labelSelector": {"matchLabels": {"env": "prod"}}}}), "", "a1"),
        (build_field_selector("region", "In", "eu"), "", "a1"),
        (build_field_selector("provider", "NotIn", "metal"), "", "a1"),
        (build_field_selector("zone", "In", "z2"), "", "a1"),
        (build_field_selector("zone", "NotIn", "z2"), "", "b1"),
        (json!({"clusterTolerations": [{"key": "k", "operator": "Exists"}]}), "", "a1 b1 f1"),
        (json!({"clusterTolerations": [{"operator": "Exists"}]}), "", "a1 b1 c1 f1"),
        (json!({}), "c9 d9 e9 f9 z9", "a1 b1 c1 e1 f1"),
    ] {
        assert_eq!(
            build_mixed_fixture(placement.clone()).set_targets(current).run_scheduler(),
            expected,
            "{placement}"
        );
    }
}

#[test]
fn unknown_cluster_name_retains_targets_unless_removal_is_configured() {
    let mut fixture = build_mixed_fixture(build_name_affinity(&["aa"]));
    assert_eq!(fixture.set_targets("a5").run_scheduler(), "a1");
    assert!(
        fixture
            .format_condition()
            .starts_with("NoClusterFit: 0/6 clusters are available: aa is in clusterNames, but no cluster"),
        "{}",
        fixture.format_condition()
    );
    assert!(fixture.format_condition().ends_with("The copies in a are kept"));
    assert_eq!(fixture.patch_placement(json!({"whenNoClusterFits": "Remove"})).run_scheduler(), "");
}

#[test]
fn condition_lists_exclusions_and_assignments() {
    let mut fixture =
        build_mixed_fixture(merge_json(build_weighted(&[1, 2, 1, 1, 1]), build_name_affinity(&["a", "b", "e"])));
    fixture.set_replicas(3).run_scheduler();
    assert_eq!(
        fixture.format_condition(),
        "Success: placed on a, b; e does not serve apps/v1 Deployment; a gets 1 by weight 1; b gets 2 by weight 2"
    );
}

#[test]
fn suspended_and_externally_scheduled_bindings_retain_targets() {
    assert_eq!(
        build_mixed_fixture(json!({}))
            .set_targets("b1 d1")
            .patch_spec(json!({"suspension": {"scheduling": true}}))
            .run_scheduler(),
        "b1"
    );
    let mut external = build_mixed_fixture(json!({}));
    assert_eq!(
        (
            external.set_targets("b1 d1").patch_spec(json!({"schedulerName": "other"})).run_scheduler(),
            external.condition
        ),
        ("b1".into(), None)
    );
}

fn build_spread(constraints: &[(&str, i64, i64)]) -> Value {
    let build_constraint = |(topology_key, min, max): &(&str, i64, i64)| {
        let field = if *topology_key == "tier" { "spreadByLabel" } else { "spreadByField" };
        json!({field: topology_key, "minGroups": min, "maxGroups": (*max > 0).then_some(max)})
    };
    json!({"spreadConstraints": constraints.iter().map(build_constraint).collect::<Value>()})
}

#[test]
fn spread_selects_feasible_clusters_with_most_capacity() {
    for (constraints, division, replicas, expected) in [
        (vec![("cluster", 1, 0)], json!({}), 1, "a1 b1 c1 d1 e1"),
        (vec![("cluster", 1, 2)], json!({}), 1, "a1 b1"),
        (vec![("cluster", 2, 2), ("region", 2, 2)], json!({}), 1, "a1 c1"),
        (vec![("cluster", 1, 0), ("region", 1, 2)], json!({}), 1, "a1 b1"),
        (vec![("cluster", 3, 0), ("region", 1, 2)], json!({}), 1, "a1 b1 c1 d1"),
        (vec![("cluster", 1, 2), ("zone", 3, 3)], json!({}), 1, "a1 d1"),
        (vec![("tier", 1, 1)], json!({}), 1, "b1"),
        (vec![("cluster", 1, 1)], build_weighted(&[2, 8]), 10, "b10"),
        (vec![("cluster", 3, 3)], build_aggregated(), 5, "a3 b1 c1"),
        (vec![("cluster", 3, 3)], build_aggregated(), 2, "a1 b1"),
        (vec![("cluster", 1, 0), ("region", 2, 0)], build_weighted(&[50, 50, 1]), 4, "a2 b1 c1"),
        (
            vec![("cluster", 6, 0)],
            json!({}),
            1,
            "SchedulerError: the spread by cluster needs 6, and the eligible clusters have 5",
        ),
        (vec![("cluster", 1, 1), ("region", 2, 2)], json!({}), 1, "SchedulerError: no set of eligible clusters"),
        (
            vec![("cluster", 1, 1)],
            build_dynamic(),
            10,
            "Unschedulable: no set of clusters that meets the spread constraints has free capacity for 10",
        ),
    ] {
        let mut fixture = Fixture::new(&[9, 8, 7, 6, 5], merge_json(build_spread(&constraints), division), replicas);
        for (name, region, zones) in
            [("a", "r1", vec!["1"]), ("b", "r1", vec!["1"]), ("c", "r2", vec!["2"]), ("d", "r2", vec!["2", "3"])]
        {
            fixture.patch_cluster(name, json!({"spec": {"region": region, "zones": zones}}));
        }
        fixture
            .patch_cluster("b", json!({"metadata": {"labels": {"tier": "x"}}}))
            .patch_cluster("c", json!({"metadata": {"labels": {"tier": "y"}}}));
        let targets = fixture.run_scheduler();
        assert!(
            targets == expected || (targets.is_empty() && fixture.format_condition().starts_with(expected)),
            "{constraints:?}: {targets} {}",
            fixture.format_condition()
        );
    }
}

#[test]
fn single_cluster_workload_moves_only_if_capacity_is_insufficient() {
    let mut fixture = Fixture::new(&[2, 9], merge_json(build_spread(&[("cluster", 1, 1)]), build_dynamic()), 5);
    assert_eq!(fixture.set_targets("a3").run_scheduler(), "a5");
    assert_eq!(fixture.set_replicas(8).run_scheduler(), "b8");
}

#[test]
fn components_are_scheduled_together_to_a_cluster_with_capacity() {
    let components =
        json!({"replicas": null, "components": [{"name": "x", "replicas": 1}, {"name": "y", "replicas": 4}]});
    let mut fixture = Fixture::new(&[0, 1], merge_json(build_spread(&[("cluster", 1, 1)]), build_dynamic()), 0);
    assert_eq!(fixture.patch_spec(components.clone()).run_scheduler(), "b");
    fixture.available_replicas.insert("b".into(), 0);
    assert_eq!(fixture.run_scheduler(), "b");
    assert_eq!(fixture.patch_spec(json!({"clusters": null})).run_scheduler(), "");
    assert!(fixture.format_condition().starts_with("Unschedulable"));
}

#[test]
fn workload_affinity_and_anti_affinity_filter_clusters() {
    let build_peer = |groups: &Value, names: &[&str]| {
        let clusters: Value = names.iter().map(|name| json!({"name": name})).collect();
        json!({"workloadAffinityGroups": groups, "clusters": clusters})
    };
    let (affinity, anti_affinity) = (json!({"affinityGroup": "g"}), json!({"antiAffinityGroup": "g"}));
    for (groups, other_specs, current, expected) in [
        (&affinity, vec![build_peer(&affinity, &[])], "", "a1 b1 c1"),
        (&affinity, vec![build_peer(&affinity, &["a", "b"]), build_peer(&affinity, &["b", "c"])], "", "b1"),
        (&affinity, vec![build_peer(&json!({"affinityGroup": "other"}), &["a"])], "", "a1 b1 c1"),
        (&anti_affinity, vec![build_peer(&anti_affinity, &["a"]), build_peer(&anti_affinity, &["b"])], "", "c1"),
        (&anti_affinity, vec![build_peer(&anti_affinity, &["a", "b"])], "a1", "a1 c1"),
    ] {
        let mut fixture = Fixture { other_specs, ..Fixture::new(&[9; 3], json!({}), 1) };
        assert_eq!(
            fixture.set_targets(current).patch_spec(json!({"workloadAffinityGroups": groups})).run_scheduler(),
            expected
        );
    }
}
