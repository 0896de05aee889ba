//! A controller manager that is killed, paused or replaced.

use crate::harness::*;
use rustix::process::Signal;
use std::{net::TcpListener, process::Stdio};

const CONTROLLER_MANAGER: &str = "regatta-controller-manager";

#[test]
fn changes_made_during_downtime_have_the_same_result() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("meanwhile");
    let [deleted, orphaned, recreated, unbound, preserved] =
        ["deleted", "orphaned", "reborn", "unbound", "preserved"].map(|name| build_config_map(ns, name));
    let pod = build_object("v1", "Pod", ns, "pod", json!({"spec": build_pod_spec("web:1")}));
    member1.create(&[&build_object("v1", "ServiceAccount", ns, "default", json!({}))]);
    let policy = build_policy_by_kind(ns, "p", &[&deleted, &pod], &[]);
    let preserving_policy = build_policy_by_name(ns, "careful", &preserved, &[]);
    hub.create(&[&policy, &preserving_policy]);
    hub.wait_for_field(&preserving_policy, "/status/matched", 0);
    hub.create(&[&deleted, &orphaned, &recreated, &unbound, &preserved, &pod]);
    hub.wait_for_field(&policy, "/status/applied", 5);
    sandbox.wait_for_applied(&preserved);
    let before = [&recreated, &unbound, &pod].map(|template| sandbox.get_member_uids(template));

    sandbox.kill_process(CONTROLLER_MANAGER);
    hub.patch(&preserving_policy, json!({"spec": {"preserveResourcesOnDeletion": true}}));
    for object in [&deleted, &recreated, &pod, &preserved, &build_binding_ref(&unbound)] {
        hub.delete(object);
    }
    hub.run_kubectl("delete configmap orphaned -n meanwhile --cascade=orphan --timeout 90s");
    hub.create(&[&merge_json(recreated.clone(), build_value_patch("2")), &pod]);
    sandbox.restart_stopped_processes();

    member1.wait_for_absent(&deleted);
    member1.wait_for_object(&orphaned, is_released);
    member1.wait_for_object(&preserved, is_released);
    member1.wait_for_field(&recreated, "/data/value", "2");
    member1.wait_for_object(&pod, |current| !current.is_null() && get_uid(current) != before[2][0]);
    sandbox.wait_for_idle();
    assert_eq!([sandbox.get_member_uids(&recreated), sandbox.get_member_uids(&unbound)], before[..2]);
    let list_binding_names = || {
        hub.list(&build_binding_ref(&pod))
            .iter()
            .map(|binding| get_str(&binding["metadata"]["name"]).to_owned())
            .collect::<Vec<_>>()
    };
    wait_until(list_binding_names, |names| *names == ["pod-pod", "reborn-configmap", "unbound-configmap"]);
}

#[test]
fn a_kill_in_the_middle_of_a_burst_orphans_nothing() {
    let sandbox = start_sandbox("--no-pods --members 2");
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("burst");
    let maps: Vec<_> = (0..60).map(|number| build_config_map(ns, &format!("map-{number}"))).collect();
    let policy = build_policy_by_kind(ns, "p", &[&maps[0]], &["member1"]);
    hub.create(&[&policy]);
    for (round, batch) in maps.chunks(20).enumerate() {
        hub.create(&batch.iter().collect::<Vec<_>>());
        hub.patch(&policy, build_clusters_patch(&[["member2", "member1"][round % 2]]));
        wait_until(|| member1.list(&maps[0]).len() + member2.list(&maps[0]).len(), |copies| *copies > 20 * round);
        sandbox.kill_process(CONTROLLER_MANAGER);
        let bindings = hub.list(&build_binding_ref(&maps[0]));
        for member in [member1, member2] {
            for copy in member.list(&maps[0]) {
                let binding = bindings
                    .iter()
                    .find(|binding| binding["spec"]["resource"]["name"] == copy["metadata"]["name"])
                    .unwrap();
                let mut recorded =
                    get_items(&binding["spec"]["clusters"]).iter().chain(get_items(&binding["spec"]["retiring"]));
                assert!(recorded.any(|entry| entry["name"] == member.name), "{binding}");
            }
        }
        if round == 2 {
            for map in &maps {
                hub.delete(map);
            }
        }
        sandbox.restart_stopped_processes();
    }
    wait_until(|| hub.list(&build_binding_ref(&maps[0])), Vec::is_empty);
    assert_eq!((member1.list(&maps[0]), member2.list(&maps[0])), (vec![], vec![]));
}

#[test]
fn a_standby_takes_over_and_a_paused_leader_writes_nothing_when_it_resumes() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("leaders");
    let map = build_config_map(ns, "map");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&map], &[]), &map]);
    sandbox.wait_for_applied(&map);
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let arguments = format!(
        "controller-manager --kubeconfig pki/hub/regatta-controller-manager.kubeconfig --listen 127.0.0.1:{port}"
    );
    let mut standby = KillOnDrop(sandbox.build_regatta_command(&arguments).stderr(Stdio::null()).spawn().unwrap());
    let get_role = |port: u64| Sandbox::fetch_probe(port, "/readyz");
    wait_until(|| get_role(port.into()), |role| role == "standing by\n");

    let before = member1.count_writes();
    sandbox.send_signal(CONTROLLER_MANAGER, Signal::STOP);
    member1.patch(&map, build_value_patch("drifted"));
    hub.patch(&map, build_value_patch("2"));
    member1.wait_for_field(&map, "/data/value", "2");
    sandbox.send_signal(CONTROLLER_MANAGER, Signal::CONT);
    wait_until(|| get_role(sandbox.read_port("controllerManagerPort")), |role| role == "standing by\n");
    // The two writes are the drift and the standby's update.
    assert_eq!(
        (member1.count_writes_since(&before)["configmaps"], &member1.get(&map)["data"]["value"]),
        (2, &json!("2"))
    );

    let lease = build_object("coordination.k8s.io/v1", "Lease", "karmada-system", CONTROLLER_MANAGER, json!({}));
    let holder = hub.get(&lease)["spec"]["holderIdentity"].take();
    rustix::process::kill_process(rustix::process::Pid::from_child(&standby.0), Signal::TERM).unwrap();
    assert!(standby.0.wait().unwrap().success());
    assert_ne!(hub.get(&lease)["spec"]["holderIdentity"], holder);
    hub.patch(&map, build_value_patch("3"));
    member1.wait_for_field(&map, "/data/value", "3");
}

#[test]
fn copies_belong_to_the_hub_id() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("identity");
    let map = build_config_map(ns, "map");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&map], &[]), &map]);
    let copy = member1.wait_for_present(&map);
    let id = get_uid(&hub.get(&build_namespace("kube-system"))).to_owned();
    assert_eq!(copy["metadata"]["annotations"][well_known::HUB_ID], id);
    for (id, expected) in [("rebuilt", "another hub manages"), (&id, "True")] {
        sandbox.kill_process(CONTROLLER_MANAGER);
        collect_output(sandbox.build_regatta_command("up").env("REGATTA_HUB_ID", id).output().unwrap()).unwrap();
        hub.wait_for_condition(&build_binding_ref(&map), "FullyApplied", expected);
        assert_eq!(member1.get(&map), copy);
    }
}

/// A child process that is killed on drop.
struct KillOnDrop(std::process::Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
