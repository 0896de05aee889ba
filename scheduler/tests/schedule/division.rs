//! Replica assignment.

use super::*;

#[test]
fn assignments_match_karmada() {
    for (placement, available_replicas, current, replicas, expected) in [
        (build_weighted(&[1, 2]), vec![0, 0], "", 10, "a3 b7"),
        (build_weighted(&[1, 1, 1]), vec![0; 3], "", 7, "a3 b2 c2"),
        (build_weighted(&[3, 1]), vec![0; 3], "", 6, "a4 b2"),
        (build_weighted(&[7, 1, 1]), vec![0; 3], "", 3, "a3"),
        (build_weighted(&[]), vec![0; 2], "", 4, "a2 b2"),
        (build_dynamic(), vec![20, 10, 5], "", 8, "a5 b2 c1"),
        (build_dynamic(), vec![2, 10, 8], "a4 b2", 10, "a4 b4 c2"),
        (build_dynamic(), vec![0; 3], "a6 b3 c1", 5, "a3 b1 c1"),
        (build_aggregated(), vec![10, 6, 4], "", 12, "a7 b5"),
        (build_aggregated(), vec![3, 1, 4], "a7 b5", 6, "a6"),
        (build_aggregated(), vec![9, 2], "b1", 3, "b3"),
    ] {
        assert_eq!(
            Fixture::new(&available_replicas, placement.clone(), replicas).set_targets(current).run_scheduler(),
            expected,
            "{placement}"
        );
    }
    assert_eq!(
        Fixture::new(&[4, 20], build_dynamic(), 6).set_targets("a6").trigger_rebalance().run_scheduler(),
        "a2 b4"
    );
}

#[test]
fn overflow_tiers_scale_up_in_order_and_down_in_reverse() {
    let term = json!({
        "affinityName": "own",
        "clusterNames": ["a"],
        "overflowAffinities": [{"affinityName": "rented", "clusterNames": ["b"]}],
    });
    let mut fixture = Fixture::new(&[5, 10], merge_json(build_dynamic(), json!({"clusterAffinities": [term]})), 8);
    assert_eq!(fixture.run_scheduler(), "a5 b3");
    assert_eq!(fixture.set_replicas(4).run_scheduler(), "a4");
    fixture.available_replicas.insert("a".into(), 1);
    assert_eq!(fixture.set_replicas(16).run_scheduler(), "a4");
    assert!(
        fixture
            .format_condition()
            .starts_with("Unschedulable: the eligible clusters have free capacity for 15 of 16 replicas; a can run 5"),
        "{}",
        fixture.format_condition()
    );
    assert!(fixture.requeue_at.is_some());
}

#[test]
fn assignment_is_monotonic_in_total_replicas() {
    let (mut fixture, mut before) = (Fixture::new(&[0; 3], build_weighted(&[17, 11, 6]), 0), BTreeMap::new());
    for total in 1..=30 {
        fixture.set_replicas(total).run_scheduler();
        assert!(before.iter().all(|(name, replicas)| fixture.get_assignment()[name] >= *replicas));
        before = fixture.get_assignment();
    }
    assert_eq!(fixture.run_scheduler(), "a15 b10 c5");
}

#[test]
fn tie_break_is_balanced_across_uids_and_stable_per_uid() {
    let with_two_in_a = (0..50).filter(|number| {
        let mut fixture = Fixture::new(&[0; 2], build_weighted(&[1, 1]), 3);
        let first = fixture.patch_spec(json!({"resource": {"uid": format!("5f0c-{}", number * 7919)}})).run_scheduler();
        assert_eq!(fixture.trigger_rebalance().run_scheduler(), first);
        first == "a2 b1"
    });
    assert!((18..=32).contains(&with_two_in_a.count()));
}

#[test]
fn not_ready_cluster_retains_its_replicas_on_scale_up() {
    for (placement, expected) in
        [(build_dynamic(), "a5 b5"), (build_aggregated(), "a5 b5"), (build_weighted(&[9, 1]), "a5 b5")]
    {
        assert_eq!(
            Fixture::new(&[99, 99], placement, 10)
                .set_targets("a5")
                .patch_cluster("a", build_ready_status("False"))
                .run_scheduler(),
            expected
        );
    }
}

#[test]
fn complete_assignment_changes_only_on_a_trigger() {
    let mut fixture = Fixture::new(
        &[9; 3],
        merge_json(
            build_dynamic(),
            json!({"clusterAffinity": {
                "labelSelector": {"matchExpressions": [{"key": "off", "operator": "DoesNotExist"}]},
            }}),
        ),
        9,
    );
    assert_eq!(fixture.run_scheduler(), "a3 b3 c3");
    assert_eq!(fixture.patch_cluster("c", json!({"metadata": {"labels": {"off": ""}}})).run_scheduler(), "a3 b3 c3");
    assert_eq!(fixture.set_replicas(7).run_scheduler(), "a4 b3");
    assert_eq!(fixture.set_replicas(0).run_scheduler(), "a0 b0");
    assert_eq!(fixture.patch_placement(build_name_affinity(&["a", "b"])).run_scheduler(), "a0 b0");
}

#[test]
fn unsatisfiable_placement_retains_the_previous_assignment() {
    let mut duplicated = Fixture::new(&[0; 2], json!({}), 4);
    duplicated.run_scheduler();
    assert_eq!(
        duplicated.patch_placement(merge_json(build_dynamic(), build_name_affinity(&["typo"]))).run_scheduler(),
        "a4 b4"
    );
    let mut divided = Fixture::new(&[0; 2], build_weighted(&[1, 1]), 4);
    divided.run_scheduler();
    assert_eq!(
        divided.patch_placement(merge_json(build_name_affinity(&["typo"]), json!({}))).set_replicas(9).run_scheduler(),
        "a2 b2"
    );
    assert_eq!(divided.set_replicas(1).run_scheduler(), "a1 b0");
}

#[test]
fn unschedulable_replicas_move_if_capacity_is_available() {
    let mut fixture = Fixture { schedulable_replicas: [("a", 2)].into(), ..Fixture::new(&[9, 2], build_dynamic(), 6) };
    assert_eq!(fixture.set_targets("a5 b1").run_scheduler(), "a5 b1");
    assert!(fixture.format_condition().contains("no other cluster can take over from a"));
    fixture.available_replicas.insert("b".into(), 3);
    assert_eq!(fixture.run_scheduler(), "a2 b4");
}

#[test]
fn job_completions_are_divided_once() {
    let job = JobInfo { completions: Some(10), ..JobInfo::default() };
    let mut fixture = Fixture { job: Some(job), ..Fixture::new(&[0; 2], build_weighted(&[1, 2]), 3) };
    let get_completions =
        |fixture: &Fixture| [0, 1].map(|index| fixture.binding["spec"]["clusters"][index]["completions"].clone());
    assert_eq!((fixture.run_scheduler(), get_completions(&fixture)), ("a1 b2".into(), [json!(3), json!(7)]));
    assert_eq!(
        (fixture.set_replicas(4).run_scheduler(), get_completions(&fixture)),
        ("a1 b3".into(), [json!(3), json!(7)])
    );
    assert_eq!(fixture.patch_placement(build_name_affinity(&["b"])).run_scheduler(), "a1 b3");
    assert!(fixture.format_condition().starts_with("JobNotDivisible: the Job's completions are already divided"));

    let mut indexed =
        Fixture { job: Some(JobInfo { is_indexed: true, ..job }), ..Fixture::new(&[0; 2], build_weighted(&[1, 2]), 3) };
    assert_eq!(indexed.run_scheduler(), "");
    assert_eq!(indexed.patch_placement(build_name_affinity(&["b"])).run_scheduler(), "b3");
}
