//! Complete applications, on a fleet in which one member runs Kubernetes 1.29.

use crate::harness::*;
use std::time::{Duration, Instant};

const OLD_KUBERNETES: &str = "1.29.4";

#[test]
fn a_chart_is_installed_upgraded_rolled_back_and_uninstalled() {
    let sandbox = start_sandbox("--members 1");
    let old_member = sandbox.add_member(OLD_KUBERNETES);
    let [hub, new_member] = sandbox.get_servers();
    let ns = sandbox.create_namespace("shop");
    hub.wait_for_field(&build_cluster("member2"), "/status/kubernetesVersion", format!("v{OLD_KUBERNETES}"));
    hub.run_kubectl(concat!("apply -f '", env!("CARGO_MANIFEST_DIR"), "/charts/shop-policy.yaml'"));
    let web = build_deployment(ns, "shop");
    let database = build_workload("StatefulSet", ns, "shop-db");
    let migration = build_job(ns, "shop-migrate");
    let mut migrations = Vec::new();
    for (command, version) in
        [("install shop ./shop", "1"), ("upgrade shop ./shop --set version=2", "2"), ("rollback shop 1", "1")]
    {
        sandbox.run_helm(&format!("{command} -n shop --wait --timeout 120s")).unwrap();
        for member in [new_member, &old_member] {
            for workload in [member.get(&web), member.get(&database)] {
                assert_eq!(workload.pointer(IMAGE_POINTER).unwrap(), &json!(format!("shop:{version}")), "{command}");
                let status = &workload["status"];
                assert!(
                    status["updatedReplicas"] == 2 && status["replicas"] == 2 && status["readyReplicas"] == 2,
                    "{command}: {status}"
                );
            }
            assert_eq!(member.get(&build_config_map(ns, "shop"))["data"]["version"], version);
            assert_contains(format_condition(&member.get(&migration), "Complete"), "True");
            migrations.push(get_uid(&member.get(&migration)).to_owned());
        }
        sandbox.run_regatta("wait cpp/shop --for applied").unwrap();
    }
    // The hook ran for the installation and for the upgrade, in each member.
    assert_eq!(migrations.iter().collect::<std::collections::HashSet<_>>().len(), 4);
    assert_eq!(
        old_member.get(&build_object("shop.test.example/v1", "Till", ns, "shop", json!({})))["spec"]["version"],
        "1"
    );

    let manifest = sandbox.run_helm("get manifest shop -n shop").unwrap();
    std::fs::write(sandbox.directory.join("release.yaml"), &manifest).unwrap();
    sandbox.run_helm("uninstall shop -n shop --wait --timeout 120s").unwrap();
    sandbox.run_regatta("wait --for delete -n shop -f release.yaml").unwrap();
    for member in [new_member, &old_member] {
        assert_eq!(member.try_kubectl("get -f - -n shop --ignore-not-found", &manifest).unwrap(), "");
    }
}

#[test]
fn an_idle_fleet_with_every_kind_makes_no_writes_for_a_minute() {
    let sandbox = start_sandbox("--members 1");
    let old_member = sandbox.add_member(OLD_KUBERNETES);
    let [hub, new_member] = sandbox.get_servers();
    let ns = sandbox.create_namespace("zoo");
    new_member
        .create(&[&serve_mutating_webhook(ns, json!([{"op": "replace", "path": "/data/value", "value": "mutated"}]))]);
    wait_until(
        || new_member.try_kubectl("create configmap trial -n zoo --from-literal value=1 --dry-run=server -o json", ""),
        |response| format!("{response:?}").contains("mutated"),
    )
    .unwrap();
    sandbox.install_crd(&build_scalable_crd("zoo.test.example"));
    hub.create(&[&build_kite("zoo.test.example", ns, "zoo")]);
    hub.run_kubectl(concat!("apply -n zoo -f '", env!("CARGO_MANIFEST_DIR"), "/charts/every-kind.yaml'"));
    sandbox.run_regatta("wait -n zoo pp/zoo cpp/zoo --for applied --timeout 90s").unwrap();
    assert_eq!(new_member.get(&build_config_map(ns, "zoo"))["data"]["value"], "mutated");

    // Unlike a hub default, a field that the user set causes an error in a member that lacks it.
    let service = build_object(
        "v1",
        "Service",
        ns,
        "newer",
        json!({"spec": {"ports": [{"port": 80}], "trafficDistribution": "PreferClose"}}),
    );
    hub.create(&[&service]);
    hub.wait_for_condition(
        &build_binding_ref(&service),
        "Ready",
        "in member2: the cluster's API is older than the hub's (.spec.trafficDistribution",
    );
    let remove = json!({"plaintext": [{"operator": "remove", "path": "/spec/trafficDistribution"}]});
    let override_policy = build_override_policy(
        ns,
        "older",
        json!({"targetCluster": {"clusterNames": ["member2"]}, "overriders": remove}),
    );
    hub.create(&[&with_spec(
        override_policy,
        json!({"resourceSelectors": [{"apiVersion": "v1", "kind": "Service", "name": "newer"}]}),
    )]);
    old_member.wait_for_present(&service);

    for kind in ["deployment", "statefulset", "daemonset"] {
        hub.run_kubectl(&format!("rollout status {kind}/zoo -n zoo --timeout 90s"));
    }
    hub.wait_for_condition(&build_job(ns, "zoo"), "Complete", "True");
    hub.wait_for_field(&build_object("v1", "PersistentVolumeClaim", ns, "zoo", json!({})), "/status/phase", "Bound");
    hub.wait_for_field(
        &build_object("autoscaling/v2", "HorizontalPodAutoscaler", ns, "zoo", json!({})),
        "/status/currentReplicas",
        2,
    );
    // The members' controllers take time to converge. A write loop would prevent 60 s without writes.
    let started = Instant::now();
    let mut last_change = Instant::now();
    let mut last_counts = None;
    while last_change.elapsed() < Duration::from_secs(60) {
        let counts = Some((hub.count_writes(), sandbox.sum_metric("regatta_member_writes")));
        assert!(
            counts == last_counts || started.elapsed() < Duration::from_secs(90),
            "still writing: {:?}, then {counts:?}",
            last_counts
        );
        if counts != last_counts {
            last_change = Instant::now();
            last_counts = counts;
        }
        std::thread::sleep(Duration::from_secs(1));
    }
    assert_eq!(sandbox.sum_metric(r#"regatta_member_writes_total{cluster="member1",action="repair""#), 0);
    assert_eq!(
        format_condition(&hub.get(&build_policy_by_kind(ns, "zoo", &[], &[])), "Stalled").matches("fails").count(),
        0
    );
}
