//! Drift modes, `regatta diff`, and adoption of what is identical.

use crate::harness::*;

const DRIFT_POINTER: &str = "/status/aggregatedStatus/0/drift";

fn build_drift_mode_patch(mode: &str) -> Value {
    json!({"spec": {"driftPolicy": {"mode": mode}}})
}

#[test]
fn drift_is_reverted_and_recorded_or_held_and_shown() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("drifting");
    let web = build_deployment(ns, "web");
    let secret = merge_json(build_secret(ns, "key"), json!({"stringData": {"key": "hush1"}}));
    let policy = build_policy_by_kind(ns, "all", &[&web, &secret], &["member1"]);
    let binding = build_binding_ref(&web);
    let run_diff = || sandbox.run_regatta(&format!("diff -n {ns}"));
    hub.create(&[&policy, &web, &secret]);
    sandbox.wait_for_running(&web, "a2");
    let edit_image = || member1.run_kubectl(&format!("set image deploy/web app=edited -n {ns}"));
    edit_image();
    hub.wait_for_field(
        &binding,
        DRIFT_POINTER,
        json!({"paths": [IMAGE_POINTER], "managers": ["kubectl-set"], "reverted": true}),
    );
    hub.wait_for_event(ns, "DriftReverted", "by kubectl-set");
    assert_eq!(member1.get(&web).pointer(IMAGE_POINTER).unwrap(), "web:1");
    wait_until(run_diff, |output| output.as_deref() == Ok("No copy differs.\n")).unwrap();

    hub.patch(&policy, build_drift_mode_patch("Hold"));
    sandbox.run_regatta(&format!("wait pp/all -n {ns}")).unwrap();
    edit_image();
    member1.patch(&secret, json!({"stringData": {"key": "hush2"}}));
    hub.wait_for_field(
        &binding,
        DRIFT_POINTER,
        json!({"paths": [IMAGE_POINTER], "managers": ["kubectl-set"], "reverted": false}),
    );
    hub.wait_for_field(&build_binding_ref(&secret), &format!("{DRIFT_POINTER}/paths"), json!(["/data/key"]));
    let output = run_diff().unwrap_err();
    for substring in ["Deployment drifting/web in member1: drift at", "- image: web:1", "- image: edited", "(after)"] {
        assert_contains(&output, substring);
    }
    assert!(
        !output.contains("hush")
            && !output.contains("aHVzaD")
            && member1.get(&web).pointer(IMAGE_POINTER).unwrap() == "edited",
        "{output}"
    );
    assert_contains(sandbox.run_regatta(&format!("status -n {ns}")).unwrap(), "Drifted");

    hub.patch(&web, build_image_patch("web:2"));
    member1.wait_for_field(&web, IMAGE_POINTER, "web:2");
    hub.wait_for_field(&binding, DRIFT_POINTER, Value::Null);
    assert_ne!(member1.get(&secret)["data"], hub.get(&secret)["data"]);
    hub.patch(&policy, build_drift_mode_patch("Revert"));
    member1.wait_for_field(&secret, "/data", hub.get(&secret)["data"].clone());
}

#[test]
fn ignored_paths_are_not_reverted_until_they_are_no_longer_ignored() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("ignoring");
    let web = build_deployment(ns, "web");
    let policy = with_spec(
        build_policy_by_kind(ns, "all", &[&web], &["member1"]),
        json!({"driftPolicy": {"ignoredPaths": [IMAGE_POINTER]}}),
    );
    hub.create(&[&policy, &web]);
    sandbox.wait_for_running(&web, "a2");
    member1.run_kubectl(&format!("set image deploy/web app=own -n {ns}"));
    member1.patch(&web, build_replicas_patch(5));
    hub.wait_for_field(&build_binding_ref(&web), &format!("{DRIFT_POINTER}/paths"), json!(["/spec/replicas"]));
    hub.patch(&web, build_replicas_patch(3));
    assert_eq!(member1.wait_for_field(&web, "/spec/replicas", 3).pointer(IMAGE_POINTER).unwrap(), "own");
    hub.patch(&policy, json!({"spec": {"driftPolicy": null}}));
    member1.wait_for_field(&web, IMAGE_POINTER, "web:1");
}

#[test]
fn report_only_writes_nothing_and_only_an_identical_object_is_adopted() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let ns = sandbox.create_namespace("auditing");
    let web = build_deployment(ns, "web");
    let absent = build_deployment(ns, "absent");
    member1.kubectl_apply(&web);
    member2.kubectl_apply(&merge_json(web.clone(), build_image_patch("web:old")));
    member3.kubectl_apply(&with_spec(web.clone(), json!({"minReadySeconds": 1})));
    let policy = merge_json(
        with_spec(build_policy_by_kind(ns, "all", &[&web], &[]), json!({"conflictResolution": "AdoptIfIdentical"})),
        build_drift_mode_patch("ReportOnly"),
    );
    let uids = sandbox.get_member_uids(&web);
    let specs = get_member_specs(&sandbox, &web);
    hub.create(&[&policy, &web, &absent]);
    let get_drift_paths = |binding: &Value| {
        get_items(&binding["status"]["aggregatedStatus"])
            .iter()
            .map(|report| report["drift"]["paths"].clone())
            .collect::<Value>()
    };
    hub.wait_for_object(&build_binding_ref(&web), |binding| {
        get_drift_paths(binding) == json!([null, [IMAGE_POINTER], ["/spec/minReadySeconds"]])
    });
    hub.wait_for_condition(&build_binding_ref(&absent), "FullyApplied", "member3: driftPolicy.mode is ReportOnly");
    assert_contains(sandbox.run_regatta(&format!("diff deploy/web -n {ns} -C member2")).unwrap_err(), "image: web:old");
    assert!(sandbox.members.iter().all(|member| is_released(&member.get(&web)) && member.get(&absent).is_null()));

    hub.patch(&policy, build_drift_mode_patch("Revert"));
    hub.wait_for_condition(
        &build_binding_ref(&web),
        "FullyApplied",
        "member3: conflict: the cluster's own object of that name differs at /spec/minReadySeconds",
    );
    member1.wait_for_object(&web, |copy| !is_released(copy));
    assert!(is_released(&member2.get(&web)) && is_released(&member3.get(&web)));
    assert_eq!((sandbox.get_member_uids(&web), get_member_specs(&sandbox, &web)), (uids, specs));
    member2.kubectl_apply(&web);
    member2.wait_for_object(&web, |copy| !is_released(copy));
}

fn get_member_specs(sandbox: &Sandbox, object: &Value) -> Vec<Value> {
    sandbox.members.iter().map(|member| member.get(object)["spec"].clone()).collect()
}
