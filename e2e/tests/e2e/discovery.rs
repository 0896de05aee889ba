//! `--discover`: automatically joined clusters, and the ClusterProfiles that the hub publishes.

use crate::harness::*;
use rustix::process::Signal;
use std::fs;

#[test]
fn discovered_clusters_join_and_a_removed_source_deletes_nothing() {
    let sandbox = start_sandbox("--no-pods --no-join");
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let credential = json!({"status": {"token": sandbox.create_admin_token(2, "cloud")}});
    let command = sandbox.write_script("cloud", &format!("echo '{credential}'"));
    let allow_list = json!({
        "providers": [{
            "name": "cloud",
            "servers": ["https://127.0.0.1:*"],
            "execConfig": {"command": command, "args": ["token", "*"]},
        }],
    });
    fs::write(sandbox.directory.join("commands.json"), allow_list.to_string()).unwrap();
    let restart_servers = || {
        for process in ["regatta-controller-manager", "regatta-apiserver"] {
            sandbox.stop_process(process, Signal::TERM);
        }
        let mut up = sandbox.build_regatta_command("up");
        up.env("REGATTA_DISCOVER", "secrets=fleet,cluster-api=fleet")
            .env("REGATTA_CREDENTIAL_COMMANDS", sandbox.directory.join("commands.json"));
        collect_output(up.output().unwrap()).unwrap();
    };
    let cluster_api_version = "cluster.x-k8s.io/v1beta2";
    let map = build_config_map("default", "settings");
    let profile_crd = build_third_party_crd("multicluster.x-k8s.io/v1alpha1", "ClusterProfile", "Namespaced");
    let prod_policy = with_placement(
        build_policy_by_kind("default", "all", &[&map], &[]),
        json!({"clusterAffinity": {"labelSelector": {"matchLabels": {"env": "prod"}}}}),
    );
    hub.create(&[
        &build_namespace("fleet"),
        &build_third_party_crd(cluster_api_version, "Cluster", "Namespaced"),
        &prod_policy,
        &map,
        &build_policy_by_kind("fleet", "leaky", &[&build_wildcard_selector()], &[]),
    ]);
    restart_servers();

    let prod_labels = json!({"metadata": {"labels": {"env": "prod"}}});
    let paris =
        merge_json(build_kubeconfig_secret("fleet", "paris", &sandbox.get_kubeconfig("member1")), prod_labels.clone());
    let build_exec_kubeconfig = |arguments| {
        with_kubeconfig_user(
            sandbox.get_kubeconfig("member2"),
            json!({"exec": {"command": "cloud", "args": arguments}}),
        )
    };
    let secret_fields = json!({
        "metadata": {"labels": {"cluster.x-k8s.io/cluster-name": "rome"}},
        "stringData": {"value": build_exec_kubeconfig(json!(["token", "rome"])).to_string()},
    });
    let rome = build_object(cluster_api_version, "Cluster", "fleet", "rome", prod_labels);
    let rome_secret = merge_json(build_secret("fleet", "rome-kubeconfig"), secret_fields);
    hub.create(&[
        &paris,
        &rome,
        &rome_secret,
        &build_kubeconfig_secret("default", "unlisted", &sandbox.get_kubeconfig("member3")),
    ]);
    hub.patch(&rome, json!({"status": {"initialization": {"controlPlaneInitialized": true}}}));
    for member in [member1, member2] {
        member.wait_for_present(&map);
    }
    hub.wait_for_condition(&build_cluster("rome"), "Discovered", "True Found: Cluster fleet/rome");
    let get_config_maps = || sandbox.run_regatta("get configmap settings");
    wait_until(get_config_maps, |output| {
        output.as_ref().is_ok_and(|output| output.lines().count() == 3 && !output.contains("Warning"))
    })
    .unwrap();

    for (name, kubeconfig, reason, expected_error) in [
        ("not.a.name", sandbox.get_kubeconfig("member3"), "InvalidName", "not a valid cluster name"),
        ("rome", sandbox.get_kubeconfig("member3"), "NameTaken", "comes from Cluster fleet/rome"),
        ("twin", sandbox.get_kubeconfig("member1"), "AlreadyJoined", "as paris"),
        ("itself", sandbox.get_kubeconfig("hub"), "SourceUnusable", "the hub itself"),
        ("runs", build_exec_kubeconfig(json!(["token", "--other"])), "SourceUnusable", "allow-list"),
    ] {
        hub.create(&[&build_kubeconfig_secret("fleet", name, &kubeconfig)]);
        hub.wait_for_event("fleet", reason, expected_error);
    }
    assert_eq!((hub.list(&build_cluster("any")).len(), sandbox.sum_metric("regatta_discovery_problems")), (2, 5));
    assert!(
        member3.get(&build_namespace("fleet")).is_null()
            && member1.get(&paris).is_null()
            && member1.get(&rome_secret).is_null()
    );
    hub.run_kubectl("delete secrets -n fleet not.a.name rome twin itself runs");

    // Labels and credentials are synced from the source. Labels set by others are kept.
    hub.patch(&build_cluster("paris"), json!({"metadata": {"labels": {"own": "yes"}}}));
    hub.patch(&paris, json!({"metadata": {"labels": {"tier": "1"}}}));
    hub.wait_for_field(&build_cluster("paris"), "/metadata/labels/tier", "1");
    let rotated = with_kubeconfig_user(
        sandbox.get_kubeconfig("member1"),
        json!({"token": sandbox.create_admin_token(1, "rotated")}),
    );
    hub.patch(
        &paris,
        json!({"metadata": {"labels": {"tier": null}}, "stringData": {"kubeconfig": rotated.to_string()}}),
    );
    assert_eq!(
        hub.wait_for_field(&build_cluster("paris"), "/metadata/labels/tier", Value::Null)["metadata"]["labels"]["own"],
        "yes"
    );
    assert_eq!(hub.get(&build_secret("karmada-cluster", "paris.discovered"))["data"], hub.get(&paris)["data"]);
    hub.patch(&paris, build_kubeconfig_secret("fleet", "paris", &sandbox.get_kubeconfig("member3")));
    hub.wait_for_condition(&build_cluster("paris"), "Discovered", "points to another cluster now");

    hub.create(&[&profile_crd]);
    let build_profile =
        |name| build_object("multicluster.x-k8s.io/v1alpha1", "ClusterProfile", "karmada-system", name, json!({}));
    hub.wait_for_condition(&build_profile("paris"), "ControlPlaneHealthy", "True");
    let published = hub.wait_for_field(
        &build_profile("rome"),
        "/status/properties/0/value",
        get_uid(&member2.get(&build_namespace("kube-system"))),
    );
    assert_eq!(
        (&published["metadata"]["labels"]["env"], &published["spec"]["clusterManager"]["name"]),
        (&json!("prod"), &json!("regatta"))
    );
    let member_id = &published["metadata"]["labels"]["multicluster.x-k8s.io/inventory-member-id"];
    assert_eq!(*member_id, published["status"]["properties"][0]["value"]);

    let uids = sandbox.get_member_uids(&map);
    hub.delete(&paris);
    restart_servers();
    hub.wait_for_condition(&build_cluster("paris"), "Discovered", "False SourceGone");
    hub.patch(&map, build_value_patch("2"));
    member1.wait_for_field(&map, "/data/value", "2");
    sandbox.run_regatta("unjoin paris").unwrap();
    hub.wait_for_absent(&build_profile("paris"));
    hub.wait_for_absent(&build_secret("karmada-cluster", "paris.discovered"));
    assert_eq!(sandbox.get_member_uids(&map), uids);
    assert_contains(format_condition(&hub.get(&build_cluster("rome")), "Discovered"), "True");
}
