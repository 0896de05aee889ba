//! Members and kinds that are replaced, broken or removed, and hubs that share a member.

use crate::harness::*;

fn build_broken_api_service(group: &str) -> Value {
    let spec = json!({
        "group": group,
        "version": "v1",
        "groupPriorityMinimum": 1,
        "versionPriority": 1,
        "service": {"namespace": "default", "name": "missing"},
    });
    build_object("apiregistration.k8s.io/v1", "APIService", "", &format!("v1.{group}"), json!({"spec": spec}))
}

#[test]
fn a_removed_or_broken_kind_recovers_automatically_and_blocks_no_other() {
    let sandbox = start_sandbox("--no-pods --members 2");
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("kinds");
    let group = "faults.example";
    let crd = build_crd(group);
    let kite = build_kite(group, ns, "kite");
    let map = build_config_map(ns, "map");
    for server in [hub, member1, member2] {
        server.create(&[&crd]);
        server.wait_for_condition(&crd, "Established", "True");
    }
    let policy = build_policy_by_kind(ns, "p", &[&kite, &map], &[]);
    hub.create(&[&policy, &kite, &map]);
    hub.wait_for_field(&build_binding_ref(&kite), "/status/totals/applied", 2);
    let mut edit_numbers = 1..;
    let mut assert_other_kinds_propagate = || {
        let value = format!("edit {}", edit_numbers.next().unwrap());
        hub.patch(&map, build_value_patch(&value));
        for member in [member1, member2] {
            member.wait_for_field(&map, "/data/value", value.as_str());
        }
    };

    member1.delete(&crd);
    hub.wait_for_condition(
        &build_binding_ref(&kite),
        "FullyApplied",
        "member1: the cluster does not serve faults.example/v1 Kite",
    );
    assert_other_kinds_propagate();
    member1.create(&[&crd]);
    member1.wait_for_present(&kite);
    let uids = sandbox.get_member_uids(&kite);

    // The kind's APIService breaks in member1, and an unrelated one on the hub. Then everything is rescheduled.
    let member_api_service = build_broken_api_service(group);
    let hub_api_service = build_broken_api_service("other.example");

    member1.patch(&member_api_service, json!({"metadata": {"labels": null}, "spec": member_api_service["spec"]}));
    hub.create(&[&hub_api_service]);
    hub.wait_for_condition(&build_cluster("member1"), "CompleteAPIEnablements", "False Partial");
    assert_contains(hub.get(&build_cluster("member1"))["status"]["apiEnablements"].to_string(), "faults.example/v1\"");
    sandbox.kill_process("regatta-controller-manager");
    sandbox.restart_stopped_processes();
    hub.patch(&policy, build_clusters_patch(&["member1", "member2"]));
    hub.patch(&kite, json!({"spec": {"size": 3}}));
    member2.wait_for_field(&kite, "/spec/size", 3);
    assert_other_kinds_propagate();
    assert_eq!(format_assignments(&hub.get(&build_binding_ref(&kite))), "a b");
    hub.wait_for_condition(
        &build_binding_ref(&kite),
        "FullyApplied",
        "member1: the cluster's API for faults.example/v1 does not respond",
    );
    // An API server serves the CRD's version again only after a restart.
    member1.delete(&member_api_service);
    sandbox.stop_member("member1");
    sandbox.restart_stopped_processes();
    hub.wait_for_field(&build_binding_ref(&kite), "/status/totals/applied", 2);
    assert_eq!((&sandbox.get_member_uids(&kite), &member1.get(&kite)["spec"]["size"]), (&uids, &json!(3)));

    hub.delete(&hub_api_service);
    hub.delete(&crd);
    hub.wait_for_absent(&crd);
    for member in [member1, member2] {
        member.wait_for_object(&kite, is_released);
    }
    assert_other_kinds_propagate();
    hub.create(&[&crd]);
    hub.patch(&policy, json!({"spec": {"conflictResolution": "Overwrite"}}));
    wait_until(|| hub.try_create(&kite), Result::is_ok).unwrap();
    member1.wait_for_field(&kite, "/spec/size", 2);
    assert_eq!(sandbox.get_member_uids(&kite), uids);
}

#[test]
fn a_rebuilt_member_gets_no_write_until_it_is_joined_and_a_stopped_one_blocks_no_deletion() {
    let sandbox = start_sandbox("--no-pods --members 2");
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("rebuilt");
    let kept = build_config_map(ns, "kept");
    let deleted = build_config_map(ns, "deleted");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&kept], &[]), &kept, &deleted]);
    for map in [&kept, &deleted] {
        sandbox.wait_for_applied(map);
    }

    // Use the admin certificate, which the rebuilt cluster at the same address also accepts.
    let admin_kubeconfig = sandbox.get_kubeconfig("member1").to_string();
    hub.patch(&build_secret("karmada-cluster", "member1"), json!({"stringData": {"kubeconfig": admin_kubeconfig}}));
    std::fs::remove_dir_all(sandbox.stop_control_plane("member1")).unwrap();
    sandbox.restart_stopped_processes();
    hub.wait_for_condition(&build_cluster("member1"), "Ready", "False ClusterIDMismatch");
    member1.create(&[&build_namespace(ns), &deleted]);
    let unmanaged = member1.get(&deleted);
    hub.delete(&deleted);
    hub.patch(&kept, build_value_patch("2"));
    member2.wait_for_field(&kept, "/data/value", "2");
    hub.wait_for_absent(&build_binding_ref(&deleted));
    assert_contains(sandbox.run_regatta("join member1").unwrap_err(), "another cluster is already joined as member1");
    assert_contains(sandbox.run_regatta("get configmaps -n rebuilt -C member1").unwrap_err(), "not Ready");
    assert!(member1.get(&kept).is_null());
    sandbox.run_regatta("unjoin member1").unwrap();
    sandbox.run_regatta("join member1").unwrap();
    member1.wait_for_field(&kept, "/data/value", "2");
    assert_eq!(member1.get(&deleted), unmanaged);

    // The deletions start before the hub has detected the outage.
    sandbox.stop_control_plane("member2");
    hub.run_kubectl("delete namespace rebuilt --timeout 90s");
    hub.run_kubectl("delete cluster member2 --timeout 90s");
    hub.wait_for_absent(&build_namespace("karmada-es-member2"));
    for orphan in ["ConfigMap rebuilt/kept", "Namespace rebuilt"] {
        hub.wait_for_event("default", "CopyLeftBehind", orphan);
    }
}

#[test]
fn two_hubs_share_a_member_and_neither_modifies_the_others_objects() {
    let first_sandbox = start_sandbox("--no-pods --members 1");
    let second_sandbox = start_unseeded_sandbox("--members 0");
    let member = &first_sandbox.members[0];
    let ns = first_sandbox.create_namespace("shared");
    let flags = format!("member1 --cluster-kubeconfig '{}'", first_sandbox.directory.join("kubeconfig").display());
    let list_token_uids = || {
        member
            .list(&build_secret("karmada-cluster", "any"))
            .iter()
            .map(|secret| get_uid(secret).to_owned())
            .collect::<Vec<_>>()
    };
    let first_tokens = list_token_uids();
    second_sandbox.run_regatta(&format!("join {flags}")).unwrap();
    let [both, first, second] = ["both", "first", "second"].map(|name| build_config_map(ns, name));
    let policy = build_policy_by_kind(ns, "p", &[&both], &[]);
    first_sandbox.hub.create(&[&policy, &both, &first]);
    for map in [&both, &first] {
        first_sandbox.wait_for_applied(map);
    }
    let before = member.get(&both);
    second_sandbox.hub.create(&[
        &build_namespace(ns),
        &policy,
        &merge_json(both.clone(), build_value_patch("other")),
        &second,
    ]);
    second_sandbox.hub.wait_for_condition(&build_binding_ref(&both), "FullyApplied", "another hub manages");
    second_sandbox.wait_for_applied(&second);

    // Even with the same cluster name, neither a rotation nor a purge removes the other hub's ServiceAccount.
    let mut edit_numbers = 1..;
    let mut assert_first_hub_works = || {
        first_sandbox.run_regatta("rotate member1 --dry-run").unwrap();
        assert_contains(first_sandbox.run_regatta("get configmaps -n shared").unwrap(), "first");
        let value = format!("edit {}", edit_numbers.next().unwrap());
        first_sandbox.hub.patch(&first, build_value_patch(&value));
        member.wait_for_field(&first, "/data/value", value);
    };

    second_sandbox.run_regatta("rotate member1").unwrap();
    assert!(first_tokens.iter().all(|token| list_token_uids().contains(token)));
    assert_first_hub_works();
    second_sandbox.run_regatta(&format!("unjoin {flags} --purge")).unwrap();
    assert!(member.get(&second).is_null() && member.get(&both) == before && list_token_uids() == first_tokens);
    assert_eq!(member.get(&build_namespace(ns))["status"]["phase"], "Active");
    assert_first_hub_works();
    first_sandbox.run_regatta("unjoin member1 --cluster-context member1").unwrap();
    member.wait_for_absent(&build_namespace("karmada-cluster"));
}
