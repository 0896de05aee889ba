//! Eviction, failover and deferred removals.

use super::*;
use regatta_scheduler::eviction::is_mass_outage;

const NO_EXECUTE: Option<&str> = Some("NoExecute");

fn get_eviction_tasks(fixture: &Fixture) -> &Value {
    &fixture.binding["spec"]["gracefulEvictionTasks"]
}

#[test]
fn taint_evicts_when_its_toleration_expires() {
    let tolerations = json!({
        "clusterTolerations": [{"operator": "Exists"}, {"key": "k", "operator": "Exists", "tolerationSeconds": 60}],
    });
    let mut fixture = Fixture::new(&[0; 2], merge_json(build_weighted(&[]), tolerations), 4);
    assert_eq!(
        (fixture.set_targets("a2 b2").set_taint("a", NO_EXECUTE).run_scheduler(), fixture.requeue_at),
        ("a2 b2".into(), Some(1060))
    );
    fixture.now = 1060;
    assert_eq!(fixture.run_scheduler(), "b4");
    assert_eq!(
        json!([
            get_eviction_tasks(&fixture)[0]["fromCluster"],
            get_eviction_tasks(&fixture)[0]["replicas"],
            get_eviction_tasks(&fixture)[0]["reason"]
        ]),
        json!(["a", 2, "TaintUntolerated"])
    );
    assert_eq!(fixture.patch_spec(json!({"gracefulEvictionTasks": null})).trigger_rebalance().run_scheduler(), "b4");
    assert_eq!(fixture.set_taint("a", None).run_scheduler(), "b4");
    assert_eq!(fixture.trigger_rebalance().run_scheduler(), "a2 b2");
}

#[test]
fn last_target_is_not_evicted_without_a_replacement() {
    for placement in [
        build_name_affinity(&["a"]),
        merge_json(build_name_affinity(&["a"]), json!({"whenNoClusterFits": "Remove"})),
        build_dynamic(),
    ] {
        let mut fixture = Fixture::new(&[5, 1], placement, 4);
        assert_eq!(fixture.set_targets("a4").set_taint("a", NO_EXECUTE).run_scheduler(), "a4");
        assert!(
            !fixture.condition.as_ref().unwrap().status
                && fixture.format_condition().contains("a has the untolerated taint k:NoExecute")
                && get_eviction_tasks(&fixture).is_null()
        );
        assert_eq!(fixture.set_replicas(3).run_scheduler(), "a3");
    }
}

#[test]
fn affinity_terms_are_retried_in_order_only_if_the_current_one_fails() {
    let groups = ["a", "b"].map(|name| json!({"affinityName": name, "clusterNames": [name]}));
    let mut fixture = Fixture::new(&[0; 2], json!({"clusterAffinities": groups}), 1);
    assert_eq!(fixture.run_scheduler(), "a1");
    assert_eq!(fixture.set_taint("a", NO_EXECUTE).run_scheduler(), "b1");
    assert_eq!(fixture.set_taint("a", None).run_scheduler(), "b1");
    assert_eq!(fixture.set_taint("b", NO_EXECUTE).run_scheduler(), "a1");
    assert_eq!(fixture.set_taint("a", NO_EXECUTE).set_taint("b", None).run_scheduler(), "b1");
    assert_eq!(fixture.set_taint("a", None).trigger_rebalance().run_scheduler(), "a1");
}

#[test]
fn eviction_skips_useless_moves_data_kinds_and_finished_jobs() {
    let mut non_workload = Fixture::new(&[0; 2], json!({}), 0);
    non_workload.patch_spec(json!({"replicas": null})).run_scheduler();
    assert_eq!(
        non_workload.patch_cluster("a", build_ready_status("False")).set_taint("a", NO_EXECUTE).run_scheduler(),
        "a b"
    );
    let mut claim = non_workload.clone();
    assert_eq!(non_workload.patch_cluster("a", build_ready_status("True")).run_scheduler(), "b");
    assert_eq!(
        claim
            .patch_cluster("a", build_ready_status("True"))
            .patch_spec(json!({"resource": {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}}))
            .run_scheduler(),
        "a b"
    );
    let mut finished_job = Fixture {
        job: Some(JobInfo { is_finished: true, ..JobInfo::default() }),
        ..Fixture::new(&[0; 2], json!({}), 1)
    };
    assert_eq!(finished_job.set_targets("a1 b1").set_taint("a", NO_EXECUTE).run_scheduler(), "a1 b1");
}

#[test]
fn pause_defers_evictions_from_unreachable_clusters_unless_drained() {
    let mut fixture = Fixture { is_paused: true, ..Fixture::new(&[0; 3], build_weighted(&[]), 3) };
    assert_eq!(
        fixture
            .set_targets("a1 b1 c1")
            .patch_cluster("a", build_ready_status("False"))
            .set_taint("a", NO_EXECUTE)
            .set_taint("b", NO_EXECUTE)
            .run_scheduler(),
        "a1 c2"
    );
    assert!(fixture.format_condition().contains("the copy in a is not evicted: eviction is paused: in doubt"));
    assert_eq!(
        fixture
            .patch_cluster(
                "a",
                json!({"spec": {"taints": [{"key": regatta_crds::well_known::DRAIN_TAINT, "effect": "NoExecute"}]}})
            )
            .run_scheduler(),
        "c3"
    );

    for (unreachable_since, cluster_count, expected) in
        [(vec![0, 100], 3, true), (vec![0, 9000], 3, false), (vec![0], 2, false), (vec![0, 9000, 9001, 9050], 5, true)]
    {
        assert_eq!(
            is_mass_outage(
                unreachable_since.iter().map(|second| Timestamp::from_second(*second).unwrap()).collect(),
                cluster_count
            ),
            expected
        );
    }
}

#[test]
fn application_failover_preserves_state() {
    let rules = json!({"rules": [{"aliasLabelName": "x.io/mark", "jsonPath": "{ .marks[?(@.kind==\"last\")].id }"}]});
    let failover = json!({"application": {
        "decisionConditions": {"tolerationSeconds": 30},
        "purgeMode": "Never",
        "statePreservation": rules,
    }});
    let mut fixture =
        Fixture::new(&[9, 9], json!({"spreadConstraints": [{"spreadByField": "cluster", "maxGroups": 1}]}), 2);
    fixture.binding["status"] =
        json!({"aggregatedStatus": [{"clusterName": "a", "health": "Unhealthy", "unhealthySince": format_time(990)}]});
    assert_eq!(
        (fixture.set_targets("a2").patch_spec(json!({"failover": failover})).run_scheduler(), fixture.requeue_at),
        ("a2".into(), Some(1021))
    );
    fixture.now = 1021;
    assert_eq!(fixture.run_scheduler(), "a2");
    assert!(fixture.format_condition().contains("its status has nothing at"));

    fixture.binding["status"]["aggregatedStatus"][0]["status"] =
        json!({"marks": [{"kind": "first", "id": 1}, {"kind": "last", "id": 7}]});
    assert_eq!(
        fixture.clone().patch_placement(json!({"spreadConstraints": null})).set_targets("a2 b2").run_scheduler(),
        "a2 b2"
    );
    assert_eq!(fixture.run_scheduler(), "b2");
    assert_eq!(
        json!([
            get_eviction_tasks(&fixture)[0]["preservedLabelState"],
            get_eviction_tasks(&fixture)[0]["suppressDeletion"]
        ]),
        json!([{"x.io/mark": "7"}, true])
    );
}

#[test]
fn taint_does_not_evict_before_the_ready_condition_is_written() {
    let mut fixture = Fixture { is_paused: true, ..Fixture::new(&[0; 2], build_weighted(&[]), 2) };
    let taints = json!([{"key": "down", "effect": NO_EXECUTE}, regatta_crds::taint::Taint::new_not_ready()]);
    assert_eq!(
        fixture.set_targets("a1 b1").patch_cluster("a", json!({"spec": {"taints": taints}})).run_scheduler(),
        "a1 b1"
    );
    fixture.is_paused = false;
    assert_eq!(fixture.patch_cluster("a", build_ready_status("False")).run_scheduler(), "b2");
}

#[test]
fn application_failover_does_not_return_to_a_cluster_where_it_failed() {
    let failover = json!({"application": {"decisionConditions": {"tolerationSeconds": 1}}});
    let mut fixture =
        Fixture::new(&[9; 3], json!({"spreadConstraints": [{"spreadByField": "cluster", "maxGroups": 1}]}), 2);
    let status_items = ["a", "b", "c"]
        .map(|name| json!({"clusterName": name, "health": "Unhealthy", "unhealthySince": format_time(0)}));
    fixture.binding["status"] = json!({"aggregatedStatus": status_items});
    fixture.set_targets("a2").patch_spec(json!({"failover": failover}));
    for expected in ["b2", "c2", "c2"] {
        assert_eq!(fixture.patch_spec(json!({"gracefulEvictionTasks": null})).run_scheduler(), expected);
    }
    assert_eq!(fixture.binding["spec"]["failedClusters"], json!(["a", "b"]));
    assert_eq!(fixture.trigger_rebalance().run_scheduler(), "a2");
}

#[test]
fn finished_work_starts_nowhere_else_and_an_unknown_state_defers_the_move() {
    use RunState::{Finished, NotStarted, Running, Unknown};
    let retiring = json!({"retiring": [{"name": "a", "action": "Delete", "replacedBy": ["c"]}]});
    for (targets, spec, run_states, expected) in [
        ("a1 b1", json!({}), vec![("a", Running)], "c1"),
        ("a1 b1", json!({}), vec![("a", Finished)], "a1"),
        ("a1 b1", json!({}), vec![("a", Unknown)], "a1 b1"),
        ("c1", retiring.clone(), vec![("a", Finished), ("c", NotStarted)], "a1"),
        ("c1", retiring, vec![("a", Finished), ("c", Running)], "c1"),
    ] {
        let mut fixture = Fixture::new(&[0; 3], json!({}), 1);
        fixture.job = Some(JobInfo::default());
        fixture.run_states = run_states.into_iter().collect();
        assert_eq!(
            fixture.set_targets(targets).patch_spec(spec).patch_placement(build_name_affinity(&["c"])).run_scheduler(),
            expected,
            "{:?}",
            fixture.run_states
        );
    }
}

#[test]
fn new_unknown_cluster_name_defers_removals_of_the_same_edit() {
    let mut duplicated = Fixture::new(&[0; 3], build_name_affinity(&["a", "b"]), 1);
    duplicated.run_scheduler();
    assert_eq!(duplicated.patch_placement(build_name_affinity(&["a", "c", "typo"])).run_scheduler(), "a1 b1 c1");
    assert_eq!(duplicated.run_scheduler(), "a1 b1 c1");
    assert!(duplicated.format_condition().starts_with("UnknownCluster"));
    assert_eq!(duplicated.patch_placement(build_name_affinity(&["a", "b", "later"])).run_scheduler(), "a1 b1 c1");
    assert_eq!(duplicated.patch_placement(build_name_affinity(&["a", "b"])).run_scheduler(), "a1 b1");
    duplicated.patch_placement(build_name_affinity(&["a", "b", "later"])).run_scheduler();
    assert_eq!(duplicated.patch_placement(build_name_affinity(&["a", "later"])).run_scheduler(), "a1");

    let mut divided = Fixture::new(&[0; 2], build_weighted(&[1, 1]), 4);
    divided.run_scheduler();
    let mut misspelt = build_weighted(&[1, 1]);
    misspelt["replicaScheduling"]["weightPreference"]["staticWeightList"][1]["targetCluster"]["clusterNames"] =
        json!(["bb"]);
    assert_eq!(divided.patch_placement(misspelt).run_scheduler(), "a2 b2");
}

#[test]
fn unknown_cluster_name_defers_the_removal_of_a_job_that_has_finished_elsewhere() {
    let mut fixture = Fixture::new(&[0; 3], build_name_affinity(&["b", "c"]), 1);
    fixture.job = Some(JobInfo::default());
    assert_eq!(fixture.run_scheduler(), "b1 c1");
    fixture.run_states = [("b", RunState::Running), ("c", RunState::Finished)].into_iter().collect();
    fixture.patch_placement(build_name_affinity(&["a", "typo"]));
    for _ in 0..2 {
        assert_eq!(fixture.run_scheduler(), "b1 c1");
        assert!(fixture.format_condition().starts_with("UnknownCluster"), "{}", fixture.format_condition());
    }
    assert_eq!(fixture.patch_placement(build_name_affinity(&["a"])).run_scheduler(), "c1");
}

#[test]
fn reverting_an_edit_with_an_unknown_name_restores_the_division() {
    let mut fixture = Fixture::new(&[0; 2], build_weighted(&[1]), 4);
    assert_eq!(fixture.run_scheduler(), "a4");
    let divided_placement = fixture.binding["spec"]["placement"].clone();
    fixture.binding["spec"]["placement"] = build_name_affinity(&["b", "typo"]);
    assert_eq!(fixture.run_scheduler(), "a4");
    assert!(fixture.format_condition().starts_with("UnknownCluster"));
    fixture.binding["spec"]["placement"] = divided_placement;
    assert_eq!(fixture.run_scheduler(), "a4");
}

#[test]
fn work_that_finished_in_a_cluster_that_it_has_left_gains_no_cluster() {
    for (finished_uid, expected) in [("this", "a1"), ("earlier", "b1")] {
        let mut fixture = Fixture::new(&[0; 2], json!({}), 1);
        fixture.job = Some(JobInfo::default());
        fixture
            .set_targets("a1")
            .patch_spec(json!({"resource": {"uid": "this"}}))
            .patch_placement(build_name_affinity(&["b"]));
        fixture.binding["metadata"]["annotations"][regatta_crds::well_known::FINISHED_UID] = finished_uid.into();
        assert_eq!(fixture.run_scheduler(), expected);
    }
}
