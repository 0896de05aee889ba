//! `regatta cordon`, `taint`, `drain` and `rebalance`.

use crate::harness::*;

#[test]
fn a_cluster_is_cordoned_tainted_drained_and_restored() {
    let sandbox = start_sandbox("--members 2");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("upkeep");
    let web = merge_json(build_deployment(ns, "web"), build_replicas_patch(4));
    let pinned = build_deployment(ns, "only-here");
    let late = build_config_map(ns, "late");
    let pinning_policy = build_policy_by_name(ns, "only-here", &pinned, &["member1"]);
    hub.create(&[
        &with_placement(build_policy_by_kind(ns, "p", &[&web, &late], &[]), build_weighted_placement(&[1, 1])),
        &pinning_policy,
        &web,
        &pinned,
    ]);
    sandbox.wait_for_running(&web, "a2 b2");
    sandbox.wait_for_running(&pinned, "a2");
    let uids = sandbox.get_member_uids(&pinned);

    assert_eq!(sandbox.run_regatta("cordon member1").unwrap(), "cluster/member1 cordoned\n");
    assert_eq!(sandbox.run_regatta("cordon member1").unwrap(), "cluster/member1 already cordoned\n");
    assert_contains(sandbox.run_regatta("cordon member9").unwrap_err(), "there is no cluster member9");
    hub.create(&[&late]);
    hub.wait_for_condition(
        &build_binding_ref(&late),
        "Scheduled",
        "member1 has the untolerated taint cluster.karmada.io/unschedulable",
    );
    sandbox.run_regatta("uncordon member1").unwrap();
    member1.wait_for_present(&late);

    // A copy is kept despite a NoExecute taint if no other cluster is feasible.
    assert_contains(sandbox.run_regatta("taint member1 'bad key:NoExecute'").unwrap_err(), "spec.taints[0].key");
    sandbox.run_regatta("taint member1 repair=disk:NoExecute").unwrap();
    sandbox.wait_for_running(&web, "b4");
    assert_contains(
        hub.wait_for_condition(&build_binding_ref(&pinned), "Scheduled", "False"),
        "repair=disk:NoExecute; member2 is not in clusterNames. The copies in member1 are kept",
    );
    sandbox.run_regatta("taint member1 repair-").unwrap();
    hub.wait_for_condition(&build_binding_ref(&pinned), "Scheduled", "True");
    assert_eq!(sandbox.get_member_uids(&pinned), uids);

    assert_eq!(
        sandbox.run_regatta("rebalance deployment/web -n upkeep").unwrap(),
        "Deployment upkeep/web: member2=4 -> member1=2 member2=2\n"
    );
    sandbox.wait_for_running(&web, "a2 b2");
    assert_contains(
        sandbox.run_regatta("rebalance deployment/nothing -n upkeep").unwrap_err(),
        "not placed by any policy",
    );

    assert_contains(sandbox.run_regatta("drain member1 --dry-run").unwrap(), "Deployment upkeep/web would be evicted");
    assert!(hub.get(&build_cluster("member1"))["spec"]["taints"].is_null());
    let drain_error = sandbox.run_regatta("drain member1").unwrap_err();
    assert_contains(&drain_error, "Deployment upkeep/web has left");
    assert_contains(&drain_error, "Deployment upkeep/only-here: 0/2 clusters are available");
    hub.patch(&pinning_policy, build_clusters_patch(&[]));
    assert_contains(sandbox.run_regatta("drain member1").unwrap(), "cluster/member1 drained");
    assert!(
        member1.list(&web).is_empty() && member1.get(&late).is_null() && !member1.get(&build_namespace(ns)).is_null()
    );

    sandbox.run_regatta("uncordon member1").unwrap();
    assert_contains(sandbox.run_regatta("rebalance -A").unwrap(), "member2=4 -> member1=2 member2=2");
    sandbox.wait_for_running(&pinned, "a2 b2");
}
