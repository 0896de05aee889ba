//! A member or regatta-apiserver that hangs or crashes.

use crate::harness::*;
use rustix::process::Signal;

#[test]
fn a_frozen_member_delays_no_other_and_catches_up() {
    let sandbox = acquire_exclusive_fleet("--no-pods --members 2");
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("frozen");
    let maps: Vec<_> = (0..40).map(|number| build_config_map(ns, &format!("map-{number}"))).collect();
    let policy = build_policy_by_kind(ns, "p", &[&maps[0]], &["member1", "member2"]);
    hub.create(&[&policy, &maps[0]]);
    sandbox.wait_for_applied(&maps[0]);

    let count_errors =
        || sandbox.sum_metric(r#"regatta_member_writes_total{cluster="member2",action="create",result="error""#);
    let errors_before = count_errors();
    sandbox.set_member_frozen("member2", true);
    hub.create(&maps[1..].iter().collect::<Vec<_>>());
    wait_until(|| member1.list(&maps[0]).len(), |count| *count == maps.len());
    // member1 received every copy before any request to member2 had timed out.
    assert_eq!(count_errors(), errors_before);
    hub.wait_for_condition(&build_binding_ref(&maps[1]), "FullyApplied", "is applied in 1 of 2 clusters; member2: ");

    sandbox.set_member_frozen("member2", false);
    wait_until(|| member2.list(&maps[0]).len(), |count| *count == maps.len());
    hub.wait_for_field(&policy, "/status/applied", maps.len());
}

#[test]
fn a_stopped_member_adds_no_replicas_blocks_nothing_and_is_cleaned_up_when_it_recovers() {
    let sandbox = start_sandbox("--no-pods --members 2");
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("stays");
    let deleted_ns = sandbox.create_namespace("doomed");
    let web = build_deployment(ns, "web");
    let recreated = build_deployment(ns, "reborn");
    let map = build_config_map(deleted_ns, "map");
    let toleration_spec = json!({"placement": {"clusterTolerations": [{"operator": "Exists"}]}});
    hub.create(&[
        &with_spec(build_policy_by_kind(ns, "p", &[&web], &[]), toleration_spec),
        &build_policy_by_kind(deleted_ns, "p", &[&map], &[]),
        &web,
        &recreated,
        &map,
    ]);
    for template in [&web, &recreated, &map] {
        sandbox.wait_for_applied(template);
    }
    let ready_status = json!({
        "status": {
            "observedGeneration": 1,
            "replicas": 2,
            "updatedReplicas": 2,
            "readyReplicas": 2,
            "availableReplicas": 2,
        },
    });
    for member in [member1, member2] {
        member.patch(&web, ready_status.clone());
    }
    hub.wait_for_field(&web, "/status/readyReplicas", 4);
    let uids = [sandbox.get_member_uids(&web), sandbox.get_member_uids(&recreated)];

    sandbox.kill_process("member1-kube-apiserver");
    hub.wait_for_condition(&build_cluster("member1"), "Ready", "False ClusterNotReachable");
    hub.wait_for_field(&web, "/status/readyReplicas", 2);
    hub.wait_for_condition(&build_binding_ref(&web), "FullyApplied", "member1: the cluster is not Ready");
    assert_eq!(hub.get(&build_binding_ref(&web))["status"]["aggregatedStatus"][0]["health"], "Unknown");

    hub.run_kubectl("delete namespace doomed --timeout 90s");
    hub.delete(&recreated);
    for binding in &[build_binding_ref(&build_namespace(deleted_ns)), build_binding_ref(&recreated)] {
        hub.wait_for_absent(binding);
    }
    assert_eq!(sandbox.sum_metric("regatta_tombstones"), 3);
    hub.create(&[&merge_json(recreated.clone(), build_image_patch("web:2"))]);
    hub.wait_for_present(&build_binding_ref(&recreated));

    sandbox.kill_process("regatta-controller-manager");
    sandbox.restart_stopped_processes();
    member1.wait_for_object(&build_namespace(deleted_ns), |current| current["status"]["phase"] != "Active");
    assert!(member1.get(&map).is_null());
    member1.wait_for_field(&recreated, IMAGE_POINTER, "web:2");
    hub.wait_for_field(&web, "/status/readyReplicas", 4);
    wait_until(|| sandbox.sum_metric("regatta_tombstones"), |count| *count == 0);
    assert_eq!((&sandbox.get_member_uids(&web), &sandbox.get_member_uids(&recreated)[0]), (&uids[0], &uids[1][0]));

    sandbox.kill_process("member1-kube-apiserver");
    hub.wait_for_condition(&build_cluster("member1"), "Ready", "False");
    assert_contains(sandbox.run_regatta("unjoin member1 --purge").unwrap_err(), "not Ready");
    assert_contains(sandbox.run_regatta("unjoin member1").unwrap(), "its copies stay as they are");
    hub.wait_for_event("default", "CopyLeftBehind", "Deployment stays/web is left as it is in member1");
}

#[test]
fn a_namespace_is_retained_while_its_member_cannot_list_all_its_contents() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("unknown");
    let spec = json!({
        "group": "broken.test.example", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1,
        "service": {"namespace": "default", "name": "missing"},
    });
    let broken_api_service =
        build_object("apiregistration.k8s.io/v1", "APIService", "", "v1.broken.test.example", json!({"spec": spec}));
    member1.create(&[&broken_api_service]);
    hub.wait_for_condition(&build_cluster("member1"), "CompleteAPIEnablements", "False Partial");

    hub.delete(&build_namespace(ns));
    hub.wait_for_condition(
        &build_binding_ref(&build_namespace(ns)),
        "FullyApplied",
        "cannot list broken.test.example/v1, so its content is unknown",
    );
    assert_eq!(member1.get(&build_namespace(ns))["status"]["phase"], "Active");
    member1.delete(&broken_api_service);
    member1.wait_for_absent(&build_namespace(ns));
}

#[test]
fn propagation_continues_without_the_apiserver_and_after_the_hub_restarts() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("carry-on");
    let kept = build_config_map(ns, "kept");
    let deleted = build_config_map(ns, "deleted");
    let policy = build_policy_by_kind(ns, "p", &[&kept], &[]);
    hub.create(&[&policy]);
    sandbox.stop_process("regatta-apiserver", Signal::TERM);
    hub.create(&[&kept, &deleted]);
    hub.wait_for_field(&policy, "/status/applied", 2);
    hub.delete(&deleted);
    member1.wait_for_absent(&deleted);
    let uids = sandbox.get_member_uids(&kept);
    let controller_pid = sandbox.read_pid("regatta-controller-manager");

    sandbox.kill_process("hub-kube-apiserver");
    sandbox.kill_process("hub-etcd");
    wait_until(|| sandbox.sum_metric("regatta_leader"), |leading| *leading == 0);
    sandbox.restart_stopped_processes();
    hub.patch(&kept, build_value_patch("2"));
    member1.wait_for_field(&kept, "/data/value", "2");
    assert_eq!(
        (sandbox.get_member_uids(&kept), sandbox.read_pid("regatta-controller-manager")),
        (uids, controller_pid)
    );
}
