//! A hub that is restored from a backup, or has lost all its data.

use crate::harness::*;
use rustix::process::Signal;
use std::{fs, path::PathBuf, process::Command, time::Instant};

const CONTROLLER_MANAGER: &str = "regatta-controller-manager";

/// Deletes the hub's etcd data directory, calls `prepare` with its path, and restarts all processes.
fn replace_hub_data(sandbox: &Sandbox, prepare: impl FnOnce(&std::path::Path)) {
    for process in [CONTROLLER_MANAGER, "regatta-apiserver"] {
        sandbox.kill_process(process);
    }
    let data_directory = sandbox.stop_control_plane("hub");
    fs::remove_dir_all(&data_directory).unwrap();
    prepare(&data_directory);
    sandbox.restart_stopped_processes();
}

/// Copies the data of the hub's etcd, and returns the directory of the copy.
fn take_snapshot(sandbox: &Sandbox) -> PathBuf {
    let snapshot = sandbox.directory.join("snapshot");
    sandbox.send_signal("hub-etcd", Signal::STOP);
    assert!(
        Command::new("cp").arg("-a").arg(sandbox.directory.join("data/hub")).arg(&snapshot).status().unwrap().success()
    );
    sandbox.send_signal("hub-etcd", Signal::CONT);
    snapshot
}

#[test]
fn a_missing_copy_is_held_after_a_restore_but_not_after_a_restart() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("missing");
    let [deleted, edited, kept, overridden] =
        ["deleted", "edited", "kept", "overridden"].map(|name| build_config_map(ns, name));
    let task = build_job(ns, "task");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&kept, &task], &[]), &deleted, &edited, &kept, &overridden, &task]);
    for template in [&deleted, &edited, &kept, &overridden, &task] {
        sandbox.wait_for_applied(template);
    }
    let pending = build_job(ns, "pending");
    let suspended =
        with_spec(build_policy_by_name(ns, "suspended", &pending, &[]), json!({"suspension": {"dispatching": true}}));
    let end_suspension = || hub.patch(&suspended, json!({"spec": {"suspension": null}}));
    hub.create(&[&suspended]);
    hub.wait_for_field(&suspended, "/status/matched", 0);
    hub.create(&[&pending]);
    hub.wait_for_condition(&build_binding_ref(&pending), "FullyApplied", "dispatching is suspended");
    // The override most likely follows the snapshot within one renewal period, where the copy's time proves nothing.
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"namespace": "karmada-system", "name": CONTROLLER_MANAGER},
    });
    let get_renew_time = || hub.get(&lease)["spec"]["renewTime"].clone();
    let previous_renew_time = get_renew_time();
    wait_until(get_renew_time, |renew_time| *renew_time != previous_renew_time);
    let snapshot = take_snapshot(&sandbox);
    let label = json!({"overriders": {"labelsOverrider": [{"operator": "add", "value": {"new": "yes"}}]}});
    let selector = json!({"resourceSelectors": [{"apiVersion": "v1", "kind": "ConfigMap", "name": "overridden"}]});
    hub.create(&[&with_spec(build_override_policy(ns, "new", label), selector)]);
    member1.wait_for_field(&overridden, "/metadata/labels/new", "yes");
    end_suspension();
    member1.wait_for_present(&pending);
    for template in [&deleted, &edited, &task, &pending] {
        hub.delete(template);
        member1.wait_for_absent(template);
    }

    replace_hub_data(&sandbox, |data_directory| fs::rename(&snapshot, data_directory).unwrap());
    end_suspension();
    let assert_held = || {
        for template in [&deleted, &edited, &pending] {
            hub.wait_for_condition(&build_binding_ref(template), "FullyApplied", "member1: held: the copy is missing");
        }
        hub.wait_for_condition(&build_binding_ref(&overridden), "FullyApplied", "member1: held: the copy is newer");
        sandbox.wait_for_idle();
        assert_eq!(member1.get(&overridden)["metadata"]["labels"]["new"], "yes");
        for template in [&deleted, &edited, &task, &pending] {
            assert_eq!(member1.get(template), Value::Null);
        }
    };
    assert_held();

    // A restart that leaves a gap in the lease's renewals neither ends a hold nor starts one.
    sandbox.kill_process(CONTROLLER_MANAGER);
    let killed_at = Instant::now();
    member1.delete(&kept);
    wait_until(|| killed_at.elapsed(), |downtime| downtime.as_secs() > 5);
    sandbox.restart_stopped_processes();
    member1.wait_for_present(&kept);
    assert_held();

    hub.patch(&edited, build_value_patch("2"));
    member1.wait_for_field(&edited, "/data/value", "2");
    sandbox.run_regatta("resume member1").unwrap();
    member1.wait_for_present(&deleted);
    member1.wait_for_field(&overridden, "/metadata/labels/new", Value::Null);
}

#[test]
fn a_restored_or_empty_hub_deletes_nothing_rolls_nothing_back_and_reports_it() {
    let sandbox = start_sandbox("--no-pods --members 2");
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("restored");
    let [edited_first, edited, overridden, untouched, later, recreated] =
        ["at-once", "edited", "overridden", "untouched", "later", "reborn"].map(|name| build_config_map(ns, name));
    let task = build_job(ns, "task");
    let moving = build_secret(ns, "moving");
    let move_policy = build_policy_by_kind(ns, "move", &[&moving], &["member1"]);
    hub.create(&[
        &build_policy_by_kind(ns, "p", &[&edited, &task], &[]),
        &move_policy,
        &edited_first,
        &edited,
        &overridden,
        &untouched,
        &recreated,
        &task,
        &moving,
    ]);
    for template in [&edited_first, &edited, &overridden, &untouched, &recreated, &task, &moving] {
        sandbox.wait_for_applied(template);
    }

    // In the snapshot, a move from member1 is in progress, and the deletion of `recreated` from member2 is pending.
    sandbox.stop_member("member2");
    hub.wait_for_condition(&build_cluster("member2"), "Ready", "False");
    hub.patch(
        &move_policy,
        with_placement(build_clusters_patch(&["member2"]), json!({"clusterTolerations": [{"operator": "Exists"}]})),
    );
    hub.wait_for_field(&build_binding_ref(&moving), "/spec/retiring/0/name", "member1");
    hub.delete(&recreated);
    hub.wait_for_absent(&build_binding_ref(&recreated));
    let snapshot = take_snapshot(&sandbox);

    hub.patch(&edited_first, build_value_patch("2"));
    hub.patch(&move_policy, build_clusters_patch(&["member1", "member2"]));
    hub.create(&[&later, &recreated]);
    sandbox.restart_stopped_processes();
    let label = json!({"overriders": {"labelsOverrider": [{"operator": "add", "value": {"new": "yes"}}]}});
    let selector = json!({"resourceSelectors": [{"apiVersion": "v1", "kind": "ConfigMap", "name": "overridden"}]});
    hub.create(&[&with_spec(build_override_policy(ns, "new", label), selector)]);
    hub.patch(&edited, build_value_patch("2"));
    hub.patch(&moving, json!({"stringData": {"new": "yes"}}));
    hub.delete(&task);
    hub.wait_for_absent(&task);
    let second_task_uid = get_uid(&hub.try_create(&task).unwrap()).to_owned();
    for member in [member1, member2] {
        for map in [&edited_first, &edited] {
            member.wait_for_field(map, "/data/value", "2");
        }
        for map in [&later, &recreated] {
            member.wait_for_present(map);
        }
        member.wait_for_field(&overridden, "/metadata/labels/new", "yes");
        member.wait_for_field(&moving, "/data/new", "eWVz");
        member.wait_for_object(&task, |copy| {
            copy["metadata"]["annotations"][well_known::TEMPLATE_UID] == second_task_uid
        });
    }
    sandbox.wait_for_idle();
    let list_copies = || [member1, member2].map(|member| [&edited, &moving, &task].map(|object| member.list(object)));
    let before = list_copies();

    replace_hub_data(&sandbox, |data_directory| fs::rename(&snapshot, data_directory).unwrap());
    let wait_until_held = || {
        for template in [&edited_first, &edited, &overridden, &task, &moving] {
            hub.wait_for_condition(
                &build_binding_ref(template),
                "FullyApplied",
                "member2: held: the copy is newer than this hub",
            );
        }
        hub.wait_for_condition(&build_binding_ref(&moving), "FullyApplied", "member1 is not removed yet: held");
        for name in ["member1", "member2"] {
            hub.wait_for_condition(
                &build_cluster(name),
                "UnknownCopies",
                "ConfigMap restored/later, ConfigMap restored/reborn",
            );
        }
        sandbox.wait_for_idle();
        assert_eq!(list_copies(), before);
    };
    wait_until_held();
    sandbox.wait_for_applied(&untouched);
    assert_contains(sandbox.run_regatta("doctor").unwrap(), "has no record of 2 of its copies");
    sandbox.kill_process(CONTROLLER_MANAGER);
    sandbox.restart_stopped_processes();
    wait_until_held();

    // An edit ends the hold of one template, and `regatta resume` that of one cluster.
    for map in [&edited, &untouched] {
        hub.patch(map, build_value_patch("3"));
    }
    for map in [&edited, &untouched] {
        member1.wait_for_field(map, "/data/value", "3");
    }
    assert_contains(sandbox.run_regatta("resume member9").unwrap_err(), "no cluster member9");
    sandbox.run_regatta("resume member2").unwrap();
    member2.wait_for_field(&edited_first, "/data/value", "1");
    member2.wait_for_field(&overridden, "/metadata/labels/new", Value::Null);
    sandbox.wait_for_idle();
    assert_eq!(member1.get(&edited_first)["data"]["value"], "2");

    let id = get_uid(&hub.get(&build_namespace("kube-system"))).to_owned();
    let before = list_copies();
    replace_hub_data(&sandbox, |_| {});
    for name in ["member1", "member2"] {
        sandbox.run_regatta(&format!("join {name}")).unwrap();
    }
    hub.wait_for_condition(&build_cluster("member1"), "UnknownCopies", &format!("OfAnotherHub: hub {id} has"));
    sandbox.kill_process(CONTROLLER_MANAGER);
    collect_output(sandbox.build_regatta_command("up").env("REGATTA_HUB_ID", &id).output().unwrap()).unwrap();
    hub.wait_for_condition(
        &build_cluster("member1"),
        "UnknownCopies",
        "Forgotten: this hub has no record of 9 of its copies",
    );
    sandbox.wait_for_idle();
    assert_eq!(list_copies(), before);
    let uids = sandbox.get_member_uids(&edited);
    hub.create(&[&build_namespace(ns), &build_policy_by_kind(ns, "p", &[&edited], &[]), &edited]);
    member1.wait_for_field(&edited, "/data/value", "1");
    assert_eq!(sandbox.get_member_uids(&edited), uids);
}
