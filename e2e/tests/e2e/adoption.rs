//! `regatta promote` and `regatta apply`.

use crate::harness::*;

#[test]
fn promote_adopts_a_running_workload_with_its_dependencies_and_restarts_no_pod() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = "promoted";
    let mut web = build_deployment(ns, "web");
    let map = build_config_map(ns, "settings");
    let secret = merge_json(build_secret(ns, "key"), json!({"stringData": {"key": "hush"}}));
    let account = build_object("v1", "ServiceAccount", ns, "web", json!({}));
    let pod_spec = &mut web["spec"]["template"]["spec"];
    pod_spec["containers"][0]["envFrom"] = json!([
        {"configMapRef": {"name": "settings"}},
        {"secretRef": {"name": "key"}},
        {"secretRef": {"name": "absent", "optional": true}},
    ]);
    pod_spec["serviceAccountName"] = "web".into();
    for object in [&build_namespace(ns), &map, &secret, &account, &web] {
        member1.kubectl_apply(object);
    }
    member1.run_kubectl(&format!("rollout restart deploy/web -n {ns}"));
    member1.run_kubectl(&format!("rollout status deploy/web -n {ns} --timeout 90s"));
    let get_pod_uids_and_spec = || {
        (
            member1
                .list(&build_object("v1", "Pod", ns, "any", json!({})))
                .iter()
                .map(|pod| get_uid(pod).to_owned())
                .collect::<Vec<_>>(),
            member1.get(&web)["spec"].clone(),
        )
    };
    let before = wait_until(get_pod_uids_and_spec, |(pods, _)| pods.len() == 2);

    let promote = |arguments: &str| sandbox.run_regatta(&format!("promote -n {ns} -C member1 {arguments}"));
    let dry_run_output = promote("deploy web --dry-run").unwrap();
    assert!(
        dry_run_output.contains("Secret promoted/key would be created") && hub.get(&build_namespace(ns)).is_null(),
        "{dry_run_output}"
    );
    assert!(!promote("deploy web --dry-run --dependencies=false").unwrap().contains("Secret"));
    assert_contains(promote("deploy/absent").unwrap_err(), "does not exist in member1");
    let replica_set = member1.list(&build_workload("ReplicaSet", ns, "any"))[0].clone();
    assert_contains(
        promote(&format!("rs/{}", get_str(&replica_set["metadata"]["name"]))).unwrap_err(),
        "belongs to Deployment web",
    );

    // Promotion must fail if a hub policy would modify the workload, and must not send its Secret to other members.
    let tag_override = build_override_policy(
        ns,
        "tag",
        json!({"overriders": {"imageOverrider": [{"component": "Tag", "operator": "replace", "value": "9"}]}}),
    );
    let wildcard_policy = build_policy_by_kind(ns, "broad", &[&build_wildcard_selector()], &[]);
    hub.create(&[&build_namespace(ns), &tag_override, &wildcard_policy]);
    assert_contains(
        promote("deploy/web").unwrap_err(),
        "an override policy on the hub would change Deployment promoted/web",
    );
    hub.delete(&tag_override);
    hub.create(&[&merge_json(
        with_spec(map.clone(), Value::Null),
        json!({"metadata": {"labels": {well_known::CLAIMED_BY: "x"}}}),
    )]);
    assert_contains(promote("deploy/web").unwrap_err(), "the hub has another ConfigMap promoted/settings");
    hub.delete(&map);

    assert!(!promote("deploy/web").unwrap().contains("hush"));
    for object in [&web, &map, &secret, &account] {
        assert!(!is_released(&member1.get(object)) && member2.get(object).is_null(), "{object}");
    }
    member1.wait_for_object(&web, |copy| copy["status"]["observedGeneration"] == copy["metadata"]["generation"]);
    assert_eq!(get_pod_uids_and_spec(), before);
    assert_contains(promote("deploy/web").unwrap_err(), "is on the hub already");
    hub.patch(&map, build_value_patch("2"));
    member1.wait_for_field(&map, "/data/value", "2");
    hub.delete(&web);
    member1.wait_for_object(&web, is_released);
    assert_eq!(get_pod_uids_and_spec(), before);
}

#[test]
fn apply_propagates_a_files_objects_to_the_named_clusters() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let ns = "applied";
    let web = build_deployment(ns, "web");
    let role = build_object("rbac.authorization.k8s.io/v1", "ClusterRole", "", "applied:role", json!({}));
    sandbox.write_manifests("app.yaml", &[&build_deployment("", "web"), &role, &build_namespace(ns)]);
    let apply = |arguments: &str| sandbox.run_regatta(&format!("apply -f app.yaml -n {ns} {arguments}"));
    assert_contains(apply("--cluster member1,nowhere").unwrap_err(), "there is no cluster \"nowhere\"");
    assert_contains(apply("--cluster member1 --dry-run -o yaml").unwrap(), "kind: ClusterPropagationPolicy");
    assert!(hub.get(&build_namespace(ns)).is_null());

    assert_contains(apply("--cluster member1,member2").unwrap(), "deployment.apps/web created");
    sandbox.wait_for_running(&web, "a2 b2");
    member2.wait_for_present(&role);
    apply("--cluster member3").unwrap();
    sandbox.wait_for_running(&web, "c2");
    member1.wait_for_absent(&role);
    apply("--all-clusters").unwrap();
    sandbox.wait_for_running(&web, "a2 b2 c2");
    member3.wait_for_present(&role);

    let map = build_config_map(ns, "claimed");
    hub.create(&[&with_spec(build_policy_by_kind(ns, "own", &[&map], &["member1"]), json!({"priority": 1}))]);
    sandbox.write_manifests("claimed.yaml", &[&map]);
    assert_contains(
        sandbox.run_regatta("apply -f claimed.yaml -C member2").unwrap_err(),
        "PropagationPolicy own decides where",
    );
    assert!(hub.get(&map).is_null());
}
