//! Staged rollouts.

use crate::harness::*;
use std::{thread, time::Duration};

const BAD_IMAGE: &str = "registry.invalid/web:2";

fn build_stage(name: &str, member: &str, fields: Value) -> Value {
    merge_json(json!({"name": name, "clusterSelector": {"clusterNames": [member]}}), fields)
}

fn with_stages(policy: Value, strategy: Value) -> Value {
    with_spec(policy, json!({"propagateDeps": true, "rolloutStrategy": {"type": "Staged", "staged": strategy}}))
}

/// Builds a Deployment that uses the ConfigMap `settings`.
fn build_configured_deployment(namespace: &str, name: &str) -> Value {
    let mut web = build_deployment(namespace, name);
    web["spec"]["template"]["spec"]["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "settings"}}]);
    web
}

fn build_configured_image_patch(image: &str) -> Value {
    json!({
        "spec": {
            "template": {
                "spec": {
                    "containers": [{
                        "name": "app",
                        "image": image,
                        "envFrom": [{"configMapRef": {"name": "settings"}}],
                    }],
                },
            },
        },
    })
}

/// Formats the value at `pointer` in each member's copy of `object`, or `-` if it is absent.
fn format_member_fields(sandbox: &Sandbox, object: &Value, pointer: &str) -> String {
    sandbox
        .members
        .iter()
        .map(|member| {
            member.get(object).pointer(pointer).map_or("-".into(), |value| value.to_string().replace('"', ""))
        })
        .collect::<Vec<_>>()
        .join(" ")
}

#[track_caller]
fn wait_for_member_fields(sandbox: &Sandbox, object: &Value, pointer: &str, expected: &str) {
    wait_until(|| format_member_fields(sandbox, object, pointer), |seen| seen == expected);
}

#[track_caller]
fn wait_for_rollout_message(sandbox: &Sandbox, template: &Value, part: &str) {
    sandbox.hub.wait_for_condition(&build_binding_ref(template), "RolledOut", part);
}

/// `inject_faults` is called before each wait, with a predicate that returns true once the wait would end.
fn roll_out_broken_and_good_images(sandbox: &Sandbox, ns: &str, inject_faults: impl Fn(&dyn Fn() -> bool)) {
    let [hub, member1, b, c] = sandbox.get_servers();
    let web = build_configured_deployment(ns, "web");
    let map = build_config_map(ns, "settings");
    let stages = [
        build_stage("canary", "member2", json!({})),
        build_stage("staging", "member1", json!({"minSuccessTime": "1s"})),
        build_stage("prod", "member3", json!({"approval": true})),
    ];
    hub.create(&[
        &with_stages(
            build_policy_by_kind(ns, "web", &[&web], &[]),
            json!({"stages": stages, "onFailure": {"action": "Rollback"}}),
        ),
        &map,
        &web,
    ]);
    sandbox.wait_for_running(&web, "a2 b2 c2");
    let get_generations = || [member1, c].map(|member| member.get(&web)["metadata"]["generation"].clone());
    let before = get_generations();
    let has_rollout_message =
        |part: &str| format_condition(&hub.get(&build_binding_ref(&web)), "RolledOut").contains(part);

    hub.patch(
        &web,
        merge_json(build_configured_image_patch(BAD_IMAGE), json!({"spec": {"progressDeadlineSeconds": 3}})),
    );
    inject_faults(&|| has_rollout_message("RolledBack"));
    wait_for_rollout_message(
        sandbox,
        &web,
        "False RolledBack: revision 2 is rolled back to revision 1: it failed at stage canary in member2: \
         ProgressDeadlineExceeded",
    );
    wait_for_member_fields(sandbox, &web, IMAGE_POINTER, "web:1 web:1 web:1");
    let has_replica_set = |member: &Server, image: &str| {
        member
            .list(&build_workload("ReplicaSet", ns, "any"))
            .iter()
            .any(|replica_set| replica_set.pointer(IMAGE_POINTER).unwrap() == image)
    };
    assert_eq!(
        ([member1, b, c].map(|member| has_replica_set(member, BAD_IMAGE)), get_generations()),
        ([false, true, false], before)
    );
    assert_eq!(hub.get(&web).pointer(IMAGE_POINTER).unwrap(), BAD_IMAGE);
    assert_contains(sandbox.run_regatta(&format!("rollout status deploy/web -n {ns}")).unwrap_err(), "rolled back");
    assert_contains(
        hub.try_kubectl(&format!("rollout status deploy/web -n {ns} --timeout 90s"), "").unwrap_err(),
        "exceeded its progress deadline",
    );
    hub.wait_for_condition(&build_policy_by_kind(ns, "web", &[], &[]), "Ready", "rolled back");

    hub.patch(
        &web,
        merge_json(build_configured_image_patch("web:3"), json!({"spec": {"progressDeadlineSeconds": 600}})),
    );
    inject_faults(&|| has_rollout_message("waits for approval"));
    wait_for_rollout_message(sandbox, &web, "revision 3 waits for approval of stage prod");
    assert_eq!(
        (format_member_fields(sandbox, &web, IMAGE_POINTER).as_str(), has_replica_set(c, "web:3")),
        ("web:3 web:3 web:1", false)
    );
    hub.wait_for_condition(&build_binding_ref(&web), "FullyApplied", "member3: a rollout holds it at revision 1");
    assert_contains(
        sandbox.run_regatta(&format!("rollout approve deploy/web -n {ns} --revision 2")).unwrap_err(),
        "is 3",
    );
    sandbox.run_regatta(&format!("rollout approve deploy/web -n {ns}")).unwrap();
    inject_faults(&|| has_rollout_message("True"));
    assert_contains(
        sandbox.run_regatta(&format!("rollout status deploy/web -n {ns} --timeout 90s")).unwrap(),
        "revision 3 is in all clusters",
    );
    assert_eq!(format_member_fields(sandbox, &web, IMAGE_POINTER), "web:3 web:3 web:3");
    hub.run_kubectl(&format!("rollout status deploy/web -n {ns} --timeout 90s"));
}

#[test]
fn a_broken_image_stops_at_the_first_stage_and_a_good_one_waits_for_approval() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("staged");
    roll_out_broken_and_good_images(&sandbox, ns, |_| {});
    let history = sandbox.run_regatta(&format!("rollout history deploy web -n {ns}")).unwrap();
    assert!(
        history.lines().count() == 4 && history.contains("3 (last good)") && history.contains("RolledBack"),
        "{history}"
    );
    assert_contains(
        sandbox.run_regatta(&format!("rollout undo deploy/web -n {ns}")).unwrap(),
        "rolled back to revision 1: it was undone",
    );
    wait_for_member_fields(&sandbox, &build_deployment(ns, "web"), IMAGE_POINTER, "web:1 web:1 web:1");

    let revisions =
        get_items(&hub.get(&build_binding_ref(&build_deployment(ns, "web")))["spec"]["rollout"]["revisions"]).to_vec();
    let revision_secrets: Vec<_> = revisions
        .iter()
        .map(|revision| build_secret("karmada-system", &format!("revision-{}", get_str(&revision["content"]))))
        .collect();
    assert!(revision_secrets.iter().all(|secret| !hub.get(secret).is_null()));
    hub.delete(&build_deployment(ns, "web"));
    for secret in &revision_secrets {
        hub.wait_for_absent(secret);
    }
}

#[test]
fn a_rollout_survives_controller_manager_kills_at_random_points() {
    let sandbox = start_sandbox("");
    let random = std::cell::RefCell::new(fastrand::Rng::with_seed(7));
    roll_out_broken_and_good_images(&sandbox, sandbox.create_namespace("killed"), |is_done| {
        for _ in (0..4).take_while(|_| !is_done()) {
            // The sleep randomizes the time of the kill; it does not wait for a condition.
            thread::sleep(Duration::from_millis(random.borrow_mut().u64(..600)));
            sandbox.kill_process("regatta-controller-manager");
            sandbox.restart_stopped_processes();
        }
    });
}

#[test]
fn a_waiting_cluster_is_repaired_and_scaled_and_a_new_cluster_gets_the_last_good_revision() {
    let sandbox = get_shared_fleet();
    let [hub, _, b] = sandbox.get_servers();
    let ns = sandbox.create_namespace("pinned");
    let web = build_deployment(ns, "web");
    let run_rollout = |verb: &str| sandbox.run_regatta(&format!("rollout {verb} deploy/web -n {ns}"));
    let stages = [
        json!({"name": "first", "clusterSelector": {"clusterNames": ["member1", "member3"]}}),
        build_stage("second", "member2", json!({"approval": true})),
    ];
    let policy =
        with_stages(build_policy_by_kind(ns, "web", &[&web], &["member1", "member2"]), json!({"stages": stages}));
    let build_tag_override = |value| {
        build_override_policy(
            ns,
            "tag",
            json!({"overriders": {"imageOverrider": [{"component": "Tag", "operator": "replace", "value": value}]}}),
        )
    };
    let overlapping = with_spec(
        policy.clone(),
        json!({"rolloutStrategy": {"staged": {"stages": [stages[0], build_stage("again", "member1", json!({}))]}}}),
    );
    assert_contains(hub.try_create(&overlapping).unwrap_err(), "overlaps stage first");
    hub.create(&[&policy, &web]);
    sandbox.wait_for_running(&web, "a2 b2");

    hub.create(&[&build_tag_override("2")]);
    wait_for_rollout_message(&sandbox, &web, "revision 2 waits for approval");
    b.patch(&web, build_image_patch("edited"));
    hub.patch(&web, build_replicas_patch(3));
    hub.patch(&policy, build_clusters_patch(&["member1", "member2", "member3"]));
    sandbox.wait_for_running(&web, "a3 b3 c3");
    wait_for_member_fields(&sandbox, &web, IMAGE_POINTER, "web:2 web:1 web:1");
    assert_contains(
        sandbox.run_regatta(&format!("explain deploy/web -n {ns}")).unwrap(),
        "`regatta rollout approve deployment/web -n pinned`",
    );
    assert_contains(
        run_rollout("status --watch=false").unwrap().split_whitespace().collect::<Vec<_>>().join(" "),
        "second member2 1 Waiting (late) member3 1 Waiting",
    );

    // An approval requires its own permission, and applies to one revision.
    hub.grant_permission(
        "rollout-reader",
        "releaser",
        json!({"apiGroups": ["work.karmada.io"], "resources": ["resourcebindings"], "verbs": ["get"]}),
    );
    wait_until(|| run_rollout("approve --as releaser").unwrap_err(), |error| error.contains("cannot approve"));
    assert_contains(run_rollout("pause").unwrap(), "revision 2 is paused");
    hub.grant_permission(
        "rollout-approver",
        "releaser",
        json!({"apiGroups": ["rollout.regatta.io"], "resources": ["rolloutapprovals"], "verbs": ["create"]}),
    );
    wait_until(|| run_rollout("approve --as releaser --stage second"), Result::is_ok).unwrap();
    hub.patch(&build_tag_override(""), build_tag_override("3"));
    wait_for_rollout_message(&sandbox, &web, "revision 3 is paused");
    assert_eq!(format_member_fields(&sandbox, &web, IMAGE_POINTER), "web:2 web:1 web:1");
    run_rollout("resume").unwrap();
    wait_for_rollout_message(&sandbox, &web, "revision 3 waits for approval");
    assert_eq!(format_member_fields(&sandbox, &web, IMAGE_POINTER), "web:3 web:1 web:3");
    assert_contains(run_rollout("history").unwrap(), "Superseded");
}

#[test]
fn a_shared_config_map_changes_in_a_cluster_with_the_last_workload_that_uses_it() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("configured");
    let web = build_configured_deployment(ns, "web");
    let cart = build_configured_deployment(ns, "cart");
    let map = build_config_map(ns, "settings");
    let value_pointer = "/data/value";
    let build_stages_with_approval = |member| {
        json!({
            "stages": [
                {"name": "first", "clusterSelector": {"exclude": [member]}},
                build_stage("last", member, json!({"approval": true})),
            ],
        })
    };
    // One workload propagates the ConfigMap as a dependency, and the other's policy selects it directly.
    let wildcard_policy = with_spec(
        with_stages(
            build_policy_by_kind(ns, "all", &[&build_wildcard_selector()], &[]),
            build_stages_with_approval("member3"),
        ),
        json!({"propagateDeps": false}),
    );
    hub.create(&[
        &with_stages(build_policy_by_name(ns, "cart", &cart, &[]), build_stages_with_approval("member2")),
        &wildcard_policy,
    ]);
    hub.wait_for_field(&wildcard_policy, "/status/observedGeneration", 1);
    hub.create(&[&web, &cart, &map]);
    sandbox.run_regatta(&format!("wait deploy/web deploy/cart configmap/settings -n {ns}")).unwrap();
    hub.wait_for_object(&build_binding_ref(&map), |binding| binding["spec"]["rollout"].is_null());

    hub.patch(&map, build_value_patch("2"));
    for workload in [&web, &cart] {
        wait_for_rollout_message(&sandbox, workload, "revision 2 waits for approval");
    }
    wait_for_member_fields(&sandbox, &map, value_pointer, "2 1 1");
    hub.wait_for_condition(
        &build_binding_ref(&map),
        "FullyApplied",
        "member2: a rollout holds it with revision 1 of Deployment configured/cart",
    );
    sandbox.run_regatta(&format!("rollout approve deploy/web -n {ns}")).unwrap();
    wait_for_rollout_message(&sandbox, &web, "True");
    assert_eq!(format_member_fields(&sandbox, &map, value_pointer), "2 1 2");
    sandbox.run_regatta(&format!("rollout undo deploy/cart -n {ns}")).unwrap();
    wait_for_member_fields(&sandbox, &map, value_pointer, "1 1 1");
}

#[test]
fn a_missed_deadline_pauses_the_rollout_until_it_is_resumed() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("overdue");
    let web = build_deployment(ns, "web");
    let strategy = json!({
        "timeout": "2s",
        "gate": {"requireHealthy": false, "requiredConditions": [{"type": "Verified", "status": "True"}]},
    });
    hub.create(&[&with_stages(build_policy_by_kind(ns, "web", &[&web], &["member1", "member2"]), strategy), &web]);
    sandbox.wait_for_running(&web, "a2 b2");
    hub.patch(&web, build_image_patch("web:2"));
    wait_for_rollout_message(&sandbox, &web, "False Failed: revision 2 is stopped: it failed in member1");
    wait_for_member_fields(&sandbox, &web, IMAGE_POINTER, "web:2 web:1 -");
    sandbox.run_regatta(&format!("rollout resume deploy/web -n {ns}")).unwrap();
    wait_for_rollout_message(&sandbox, &web, "it failed in member2");
    wait_for_member_fields(&sandbox, &web, IMAGE_POINTER, "web:2 web:2 -");
    hub.patch(&web, build_image_patch("web:1"));
    wait_for_rollout_message(&sandbox, &web, "True Succeeded: revision 3 was applied to all clusters at once");
    wait_for_member_fields(&sandbox, &web, IMAGE_POINTER, "web:1 web:1 -");
}

#[test]
fn a_revision_that_no_pod_has_does_not_pass_the_canary_stage() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("outdated-pods");
    for (name, kind, strategy) in [
        ("partition", "StatefulSet", json!({"rollingUpdate": {"partition": 2}})),
        ("on-delete", "StatefulSet", json!({"type": "OnDelete"})),
        ("daemon", "DaemonSet", json!({"type": "OnDelete"})),
    ] {
        let workload = with_spec(build_workload(kind, ns, name), json!({"updateStrategy": strategy}));
        let binding = build_binding_ref(&workload);
        let policy = build_policy_by_name(ns, name, &workload, &["member1", "member2"]);
        let stages = json!({"stages": [build_stage("canary", "member1", json!({}))]});
        hub.create(&[&with_stages(policy, stages), &workload]);
        hub.wait_for_condition(&binding, "Ready", "True");

        hub.patch(&workload, build_image_patch("web:2"));
        wait_for_rollout_message(&sandbox, &workload, "waits for an updated pod in member1, at stage canary");
        assert_eq!(hub.get(&binding)["spec"]["rollout"]["lastGood"], 1, "{name}");
        assert_eq!(member2.get(&workload).pointer(IMAGE_POINTER).unwrap(), "web:1", "{name}");

        if name == "partition" {
            hub.patch(&workload, json!({"spec": {"updateStrategy": {"rollingUpdate": {"partition": 1}}}}));
        } else {
            member1.run_kubectl(&format!("delete pods -n {ns} -l app={name} --wait=false"));
        }
        hub.wait_for_object(&binding, |binding| binding["spec"]["rollout"]["lastGood"].as_i64() > Some(1));
        member2.wait_for_field(&workload, IMAGE_POINTER, "web:2");
    }
}
