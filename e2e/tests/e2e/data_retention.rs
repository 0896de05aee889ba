//! Data is deleted only with its own template.

use crate::harness::*;

const BAD_IMAGE: &str = "registry.invalid/web:2";

/// Returns a claim, after creating a volume that is reserved for it in each member.
fn prepare_claim(sandbox: &Sandbox, namespace: &str, name: &str) -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": ""});
    let source = json!({
        "capacity": {"storage": "1Gi"},
        "hostPath": {"path": "/data"},
        "claimRef": {"namespace": namespace, "name": name},
    });
    let volume_spec = merge_json(spec.clone(), source);
    let volume =
        build_object("v1", "PersistentVolume", "", &format!("{namespace}-{name}"), json!({"spec": volume_spec}));
    for member in &sandbox.members {
        member.create(&[&volume]);
    }
    let claim_spec = merge_json(spec, json!({"resources": {"requests": {"storage": "1Gi"}}}));
    build_object("v1", "PersistentVolumeClaim", namespace, name, json!({"spec": claim_spec}))
}

/// Builds a merge patch that adds volumes for `claim_name` and the ConfigMap `settings` to a Deployment.
fn mount_claim(claim_name: &str) -> Value {
    let volumes = json!([
        {"name": "data", "persistentVolumeClaim": {"claimName": claim_name}},
        {"name": "settings", "configMap": {"name": "settings"}},
    ]);
    json!({"spec": {"template": {"spec": {"volumes": volumes}}}})
}

struct Application {
    policy: Value,
    web: Value,
    claim: Value,
    settings: Value,
    /// The UID of the claim's copy in member1.
    claim_uid: String,
}

/// Creates a Deployment with a claim and a ConfigMap, and waits until member1 has them. `patch` changes the policy.
fn deploy_application(sandbox: &Sandbox, namespace: &'static str, patch: Value) -> Application {
    sandbox.create_namespace(namespace);
    let claim = prepare_claim(sandbox, namespace, "data");
    let settings = build_config_map(namespace, "settings");
    let web = merge_json(build_deployment(namespace, "web"), mount_claim("data"));
    let base = with_spec(build_policy_by_name(namespace, "web", &web, &["member1"]), json!({"propagateDeps": true}));
    let policy = merge_json(base, patch);
    sandbox.hub.create(&[&policy, &claim, &settings, &web]);
    sandbox.hub.wait_for_condition(&build_binding_ref(&web), "Ready", "True");
    let claim_uid = get_uid(&sandbox.members[0].wait_for_field(&claim, "/status/phase", "Bound")).to_owned();
    Application { policy, web, claim, settings, claim_uid }
}

#[track_caller]
fn wait_until_retained(hub: &Server, template: &Value, cluster: &str, reason: &str) {
    hub.wait_for_field(&build_binding_ref(template), "/spec/retained", json!([{"name": cluster, "reason": reason}]));
}

#[track_caller]
fn assert_managed(member: &Server, template: &Value, expected_uid: &str) {
    let copy = member.get(template);
    assert_eq!(copy["metadata"]["uid"], expected_uid);
    assert!(copy["metadata"]["deletionTimestamp"].is_null() && !is_released(&copy), "{copy}");
}

#[test]
fn a_claim_survives_the_recreation_of_its_workload_and_is_deleted_with_its_own_template() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let Application { web, claim, claim_uid, .. } = deploy_application(&sandbox, "claim-replace", json!({}));
    hub.try_kubectl("replace --force -f -", &web.to_string()).unwrap();
    hub.wait_for_field(&web, "/status/readyReplicas", 2);
    assert_managed(member1, &claim, &claim_uid);

    hub.delete(&web);
    wait_until_retained(hub, &claim, "member1", "HoldsData");
    let status = sandbox.run_regatta("status -n claim-replace").unwrap();
    assert_contains(&status, "persistentvolumeclaim/data   member1   it holds data");
    assert_contains(&status, "Nothing is wrong");

    // `spec.retained` survives the deletion of the binding.
    let binding_uid = get_uid(&hub.get(&build_binding_ref(&claim))).to_owned();
    hub.delete(&build_binding_ref(&claim));
    hub.wait_for_object(&build_binding_ref(&claim), |binding| !binding.is_null() && get_uid(binding) != binding_uid);
    wait_until_retained(hub, &claim, "member1", "HoldsData");

    hub.create(&[&web]);
    hub.wait_for_field(&web, "/status/readyReplicas", 2);
    hub.wait_for_field(&build_binding_ref(&claim), "/spec/retained", Value::Null);
    assert_managed(member1, &claim, &claim_uid);

    hub.delete(&web);
    wait_until_retained(hub, &claim, "member1", "HoldsData");
    hub.delete(&claim);
    member1.wait_for_absent(&claim);
    hub.wait_for_absent(&build_binding_ref(&claim));
}

#[test]
fn a_move_is_planned_without_the_data_and_prune_deletes_what_it_has_shown() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let Application { policy, web, claim, settings, claim_uid } = deploy_application(&sandbox, "claim-move", json!({}));
    sandbox.write_manifests("claim-move.yaml", &[&merge_json(policy.clone(), build_clusters_patch(&["member2"]))]);
    let plan = sandbox.run_regatta("plan -f claim-move.yaml").unwrap_err();
    assert_contains(&plan, "retain in member1: it holds data\n");
    assert_contains(&plan, "create in member2: it starts without its data");

    hub.patch(&policy, build_clusters_patch(&["member2"]));
    wait_until_retained(hub, &claim, "member1", "HoldsData");
    member1.wait_for_absent(&web);
    member1.wait_for_absent(&settings);
    assert_contains(
        sandbox.run_regatta("prune -n claim-move --dry-run").unwrap(),
        "persistentvolumeclaim/data   member1",
    );
    assert_contains(sandbox.run_regatta("prune -n claim-move").unwrap_err(), "pass --yes");
    assert_contains(
        sandbox.run_regatta("prune pvc/data -n claim-move -C member2 --yes").unwrap_err(),
        "no retained copy",
    );
    assert_managed(member1, &claim, &claim_uid);

    assert_contains(sandbox.run_regatta("prune -n claim-move --yes").unwrap(), "Deleted 1 of 1");
    assert!(member1.get(&claim).is_null());
    assert!(!member2.get(&claim).is_null());
}

#[test]
fn a_claim_that_is_no_longer_mounted_is_retained_until_the_member_deletes_it() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let Application { web, claim, claim_uid, .. } = deploy_application(&sandbox, "claim-renamed", json!({}));
    hub.create(&[&prepare_claim(&sandbox, "claim-renamed", "other")]);
    hub.patch(&web, mount_claim("other"));
    wait_until_retained(hub, &claim, "member1", "HoldsData");
    assert_managed(member1, &claim, &claim_uid);

    member1.delete(&claim);
    hub.wait_for_absent(&build_binding_ref(&claim));
    assert!(member1.get(&claim).is_null());
}

#[test]
fn a_policy_can_opt_in_but_the_protection_label_wins() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let opt_in = json!({"spec": {"dataReclaimPolicy": "Delete"}});
    let Application { policy, claim, settings, .. } = deploy_application(&sandbox, "claim-opt-in", opt_in);
    hub.patch(&settings, json!({"metadata": {"labels": {well_known::DELETION_PROTECTED: "Always"}}}));
    hub.patch(&policy, build_clusters_patch(&["member2"]));
    member1.wait_for_absent(&claim);
    wait_until_retained(hub, &settings, "member1", "DeletionProtected");
    assert_contains(
        sandbox.run_regatta("prune -n claim-opt-in --yes").unwrap_err(),
        "remove the deletion-protection label",
    );
    assert!(!member1.get(&settings).is_null());
    hub.patch(&settings, json!({"metadata": {"labels": {well_known::DELETION_PROTECTED: null}}}));
}

#[test]
fn a_claim_with_its_own_policy_is_retained_in_a_dropped_cluster() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("claim-own-policy");
    let claim = prepare_claim(&sandbox, namespace, "data");
    let policy = build_policy_by_kind(namespace, "claims", &[&claim], &["member1", "member2"]);
    hub.create(&[&policy, &claim]);
    hub.wait_for_condition(&build_binding_ref(&claim), "Ready", "True");
    let claim_uids = sandbox.get_member_uids(&claim);
    hub.patch(&policy, build_clusters_patch(&["member1"]));
    wait_until_retained(hub, &claim, "member2", "HoldsData");
    hub.wait_for_condition(&policy, "Ready", "True");

    // An opt-in does not apply to what is retained already.
    hub.patch(&policy, json!({"spec": {"dataReclaimPolicy": "Delete"}}));
    hub.wait_for_field(&build_binding_ref(&claim), "/spec/dataReclaimPolicy", "Delete");
    hub.patch(&policy, build_clusters_patch(&["member1", "member2"]));
    hub.wait_for_field(&build_binding_ref(&claim), "/spec/retained", Value::Null);
    assert_managed(member1, &claim, &claim_uids[0]);
    assert_managed(member2, &claim, &claim_uids[1]);
}

#[test]
fn an_object_that_owns_a_claim_is_retained_unless_its_policy_opts_in() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("claim-owner");
    let group = "owner.test.example";
    sandbox.install_crd(&build_crd(group));
    let [database, stateless] = ["database", "stateless"].map(|name| build_kite(group, namespace, name));
    let policy = build_policy_by_kind(namespace, "kites", &[&database], &["member1", "member2"]);
    hub.create(&[&policy, &database, &stateless]);

    // As an operator would, each member has a claim that the resource owns by way of another object.
    let set_owner = |object: &Value, owner: &Value| {
        let reference = json!({
            "apiVersion": owner["apiVersion"],
            "kind": owner["kind"],
            "name": owner["metadata"]["name"],
            "uid": get_uid(owner),
        });
        merge_json(object.clone(), json!({"metadata": {"ownerReferences": [reference]}}))
    };
    let claim = prepare_claim(&sandbox, namespace, "data");
    for member in [member1, member2] {
        let shard = set_owner(&build_config_map(namespace, "shard"), &member.wait_for_present(&database));
        member.create(&[&set_owner(&claim, &member.try_create(&shard).unwrap())]);
    }
    hub.patch(&policy, build_clusters_patch(&["member2", "member3"]));
    wait_until_retained(hub, &database, "member1", "OwnsData");
    member1.wait_for_absent(&stateless);

    hub.patch(
        &policy,
        merge_json(build_clusters_patch(&["member3"]), json!({"spec": {"dataReclaimPolicy": "Delete"}})),
    );
    member2.wait_for_absent(&database);
    assert!(!member1.get(&database).is_null() && !member1.get(&claim).is_null());
}

#[test]
fn a_stateful_set_that_deletes_its_claims_is_neither_scaled_down_nor_deleted_by_a_move() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("claim-templates");
    let claims =
        ["data-db-0", "data-db-1", "data-db-2", "data-db-3"].map(|name| prepare_claim(&sandbox, namespace, name));
    let storage = json!({
        "replicas": 4,
        "podManagementPolicy": "Parallel",
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claims[0]["spec"]}],
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete", "whenScaled": "Delete"},
    });
    let database = with_spec(build_workload("StatefulSet", namespace, "db"), storage);
    let policy =
        with_placement(build_policy_by_kind(namespace, "db", &[&database], &[]), build_weighted_placement(&[1, 1]));
    hub.create(&[&policy, &database]);
    sandbox.wait_for_running(&database, "a2 b2");
    let claim_uid =
        get_uid(&member1.wait_for_field(&claims[1], "/metadata/ownerReferences/0/kind", "StatefulSet")).to_owned();

    hub.patch(&policy, with_placement(json!({}), build_weighted_placement(&[1, 3])));
    hub.wait_for_field(&database, "/status/readyReplicas", 5);
    hub.wait_for_condition(&build_binding_ref(&database), "Ready", "True");
    hub.wait_for_condition(&build_binding_ref(&database), "FullyApplied", "member1 keeps 2 replicas, since whenScaled");

    hub.patch(&policy, build_clusters_patch(&["member2"]));
    wait_until_retained(hub, &database, "member1", "OwnsData");
    assert_eq!(member1.get(&database)["spec"]["replicas"], 2);
    assert_eq!(get_uid(&member1.get(&claims[1])), claim_uid);
}

#[test]
fn application_failover_keeps_the_claim_and_stops_after_the_last_candidate() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let Application { policy, web, claim, claim_uid, .. } = deploy_application(&sandbox, "claim-failover", json!({}));
    let failover = json!({"application": {"decisionConditions": {"tolerationSeconds": 1}, "purgeMode": "Directly"}});
    hub.patch(&web, build_image_patch(BAD_IMAGE));
    let placement = with_placement(build_clusters_patch(&["member1", "member2"]), build_single_cluster_placement());
    hub.patch(&policy, with_spec(placement, json!({"failover": failover})));
    let ready = hub.wait_for_condition(&build_binding_ref(&web), "Ready", "application failover has stopped");
    assert_contains(ready, "Stalled");
    let binding = hub.wait_for_assignments(&web, "b2");
    assert_eq!(binding["spec"]["failedClusters"], json!(["member1"]));
    wait_until_retained(hub, &claim, "member1", "HoldsData");
    assert_managed(member1, &claim, &claim_uid);

    hub.patch(&policy, json!({"spec": {"failover": null}}));
    hub.patch(&web, build_image_patch("web:3"));
    hub.wait_for_condition(&build_binding_ref(&web), "Ready", "True");
    hub.wait_for_field(&build_binding_ref(&web), "/spec/failedClusters", Value::Null);
}

#[test]
fn turning_off_propagate_deps_deletes_nothing_that_a_copy_uses() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    for (namespace, suspension) in [("deps-off", Value::Null), ("deps-off-suspended", json!({"dispatching": true}))] {
        let Application { policy, web, claim, settings, claim_uid } =
            deploy_application(&sandbox, namespace, json!({}));
        let settings_uid = get_uid(&member1.get(&settings)).to_owned();
        let mut turned_off = with_spec(policy.clone(), json!({"propagateDeps": false, "suspension": suspension}));
        sandbox.write_manifests(&format!("{namespace}.yaml"), &[&turned_off]);
        let plan = sandbox.run_regatta(&format!("plan -f {namespace}.yaml")).unwrap_or_else(|output| output);
        assert!(!plan.contains("DELETE") && !plan.contains("retain"), "{plan}");

        turned_off = merge_json(turned_off, build_clusters_patch(&["member1", "member2"]));
        hub.patch(&policy, json!({"spec": turned_off["spec"]}));
        for dependency in [&claim, &settings] {
            hub.wait_for_field(&build_binding_ref(dependency), "/spec/requiredBy/0/inactiveIn", json!(["member1"]));
        }
        assert_managed(member1, &claim, &claim_uid);
        assert_managed(member1, &settings, &settings_uid);
        assert!(member2.get(&settings).is_null());

        hub.delete(&web);
        member1.wait_for_absent(&settings);
        wait_until_retained(hub, &claim, "member1", "HoldsData");
    }
}

#[test]
fn an_opt_in_that_is_withdrawn_while_the_controller_manager_is_down_deletes_nothing() {
    let sandbox = start_sandbox("--members 1");
    let [hub, member1] = sandbox.get_servers();
    let opt_in = json!({"spec": {"dataReclaimPolicy": "Delete"}});
    let Application { policy, web, claim, claim_uid, .. } = deploy_application(&sandbox, "claim-withdrawn", opt_in);
    sandbox.stop_process("regatta-controller-manager", rustix::process::Signal::TERM);
    hub.patch(&policy, json!({"spec": {"dataReclaimPolicy": "Retain"}}));
    hub.delete(&web);
    sandbox.restart_stopped_processes();
    wait_until_retained(hub, &claim, "member1", "HoldsData");
    assert_managed(member1, &claim, &claim_uid);
}

#[test]
fn a_drain_a_rebalance_a_relabel_a_restart_and_a_purge_keep_the_claim() {
    let sandbox = start_sandbox("--members 2");
    let [hub, member1, member2] = sandbox.get_servers();
    let groups = ["member1", "member2"].map(|name| json!({"affinityName": name, "clusterNames": [name]}));
    let in_groups = json!({"spec": {"placement": {"clusterAffinity": null, "clusterAffinities": groups}}});
    let Application { policy, web, claim, claim_uid, .. } = deploy_application(&sandbox, "claim-drain", in_groups);

    let dry_run = sandbox.run_regatta("drain member1 --dry-run").unwrap();
    assert_contains(dry_run, "PersistentVolumeClaim claim-drain/data would be retained");
    let drained = sandbox.run_regatta("drain member1").unwrap();
    assert_contains(&drained, "Deployment claim-drain/web leaves member1; elsewhere it starts without its data");
    assert_contains(&drained, "PersistentVolumeClaim claim-drain/data stays: it holds data");
    assert_managed(member1, &claim, &claim_uid);

    let _controller_manager = sandbox.replace_controller_manager();
    sandbox.run_regatta("uncordon member1").unwrap();
    let rebalanced = sandbox.run_regatta("rebalance deploy/web -n claim-drain").unwrap();
    assert_contains(rebalanced, "PersistentVolumeClaim data in member2 does not follow");
    wait_until_retained(hub, &claim, "member2", "HoldsData");
    sandbox.wait_for_running(&web, "a2");

    let set_label =
        |name: &str, value: Value| hub.patch(&build_cluster(name), json!({"metadata": {"labels": {"active": value}}}));
    set_label("member1", "true".into());
    let by_label =
        json!({"clusterAffinities": null, "clusterAffinity": {"labelSelector": {"matchLabels": {"active": "true"}}}});
    hub.patch(&policy, json!({"spec": {"placement": by_label}}));
    set_label("member2", "true".into());
    set_label("member1", Value::Null);
    wait_until_retained(hub, &claim, "member1", "HoldsData");
    assert_managed(member1, &claim, &claim_uid);

    for (name, member) in [("member1", member1), ("member2", member2)] {
        sandbox.run_regatta(&format!("unjoin {name} --purge")).unwrap();
        member.wait_for_absent(&web);
        assert!(is_released(&member.get(&claim)));
    }
}
