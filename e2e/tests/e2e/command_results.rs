//! Commands and lists report what really happens: no false success, partial result or unintended adoption.

use crate::{harness::*, plan::list_predicted_changes};
use std::{fs, process::Command};

#[test]
fn promotion_adopts_only_the_promoted_objects() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("promoted-once");
    let mut web = build_deployment(ns, "web");
    let map = build_config_map(ns, "settings");
    let shared = build_config_map(ns, "shared");
    web["spec"]["template"]["spec"]["containers"][0]["envFrom"] =
        json!([{"configMapRef": {"name": "settings"}}, {"configMapRef": {"name": "shared"}}]);
    member1.create(&[&map, &shared, &web]);
    member2.create(&[
        &merge_json(map.clone(), build_value_patch("own")),
        &shared,
        &merge_json(web.clone(), build_image_patch("own:1")),
    ]);
    hub.create(&[&shared]);

    let output = sandbox.run_regatta(&format!("promote deploy/web -n {ns} -C member1 --policy-name promoted")).unwrap();
    assert_contains(output, "ConfigMap promoted-once/shared annotated on the hub");
    hub.patch(&build_policy_by_kind(ns, "promoted", &[], &[]), build_clusters_patch(&["member1", "member2"]));
    for template in [&web, &map, &shared] {
        hub.wait_for_condition(&build_binding_ref(template), "FullyApplied", "member2: conflict");
        let copy = member1.get(template);
        assert!(!is_released(&copy) && !copy.to_string().contains(well_known::PROMOTED_UIDS), "{copy}");
        assert!(is_released(&member2.get(template)));
    }
    assert_eq!(member2.get(&web).pointer(IMAGE_POINTER).unwrap(), "own:1");

    // The printed objects are all that a promotion writes, so no later step has to revoke a permission.
    let printed = build_config_map(ns, "printed");
    member1.create(&[&printed]);
    member2.create(&[&printed]);
    let list =
        sandbox.run_regatta(&format!("promote cm/printed -n {ns} -C member1 --policy-name printed -o json")).unwrap();
    hub.try_kubectl("create -f -", &list).unwrap();
    hub.patch(&build_policy_by_kind(ns, "printed", &[], &[]), build_clusters_patch(&["member1", "member2"]));
    hub.wait_for_condition(&build_binding_ref(&printed), "FullyApplied", "member2: conflict");
    member1.wait_for_object(&printed, |copy| !is_released(copy));
}

#[test]
fn status_fails_if_a_list_of_bindings_is_forbidden() {
    let sandbox = get_shared_fleet();
    let hub = &sandbox.hub;
    let ns = sandbox.create_namespace("partial-status");
    let map = build_config_map(ns, "settings");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&map], &["member1"]), &map]);
    sandbox.wait_for_applied(&map);
    let resources = "resourcebindings.work.karmada.io,clusters.cluster.karmada.io";
    hub.run_kubectl(&format!("create clusterrole partial-status --verb list --resource {resources}"));
    hub.run_kubectl("create clusterrolebinding partial-status --clusterrole partial-status --user partial-status");

    wait_until(|| sandbox.run_regatta(&format!("status -n {ns} --as partial-status")), Result::is_ok).unwrap();
    assert_contains(sandbox.run_regatta("status -A --as partial-status").unwrap_err(), "clusterresourcebindings");
}

#[test]
fn wait_ends_only_when_a_job_is_complete() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("awaited-jobs");
    let stuck = merge_json(build_job(ns, "stuck"), build_image_patch("registry.invalid/task"));
    let finishing = build_job(ns, "finishing");
    hub.create(&[&build_policy_by_kind(ns, "jobs", &[&stuck], &["member1"]), &stuck, &finishing]);
    let run_wait = |arguments: &str| sandbox.run_regatta(&format!("wait -n {ns} {arguments}"));

    run_wait("job/finishing --timeout 90s").unwrap();
    assert!(format_condition(&member1.get(&finishing), "Complete").starts_with("True"));
    run_wait("pp/jobs --for applied --timeout 90s").unwrap();
    for subject in ["job/stuck", "pp/jobs"] {
        let result = wait_until(
            || run_wait(&format!("{subject} --timeout 0s")),
            |result| result.as_ref().err().is_none_or(|error| error.contains("has not completed")),
        );
        assert_contains(result.unwrap_err(), "Job awaited-jobs/stuck has not completed");
    }

    let rule = json!({
        "apiGroups": ["policy.karmada.io", "work.karmada.io"],
        "resources": ["*"],
        "verbs": ["get", "list", "watch"],
    });
    hub.grant_permission("policy-waiter", "policy-waiter", rule);
    wait_until(
        || run_wait("pp/jobs --timeout 0s --as policy-waiter").unwrap_err(),
        |error| error.contains("cannot list the jobs"),
    );
}

#[test]
fn plan_predicts_no_write_that_the_controller_withholds() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("plan-agreement");
    let plan_and_apply = |objects: &[&Value]| {
        sandbox.write_manifests("agreement.yaml", objects);
        let output = sandbox.run_regatta("plan -f agreement.yaml -o json").unwrap_or_else(|output| output);
        let plan: Value = serde_json::from_str(&output).expect(&output);
        hub.try_kubectl("apply -f -", &sandbox.read_file("agreement.yaml")).unwrap();
        (Vec::from_iter(list_predicted_changes(&plan)).join(", "), plan["notes"].to_string())
    };

    let web = build_deployment(ns, "web");
    let unserved = build_policy_by_kind(
        ns,
        "unserved",
        &[&merge_json(web.clone(), json!({"apiVersion": "apps/v1beta1"}))],
        &["member1"],
    );
    let (changes, notes) = plan_and_apply(&[&unserved, &web]);
    assert_eq!(changes, "");
    assert_contains(notes, "did you mean Deployment in apps/v1?");
    hub.wait_for_condition(&unserved, "Selectable", "does not serve");
    assert!(hub.get(&build_binding_ref(&web)).is_null());

    let map = build_config_map(ns, "map");
    let build_policy = |clusters: &[&str]| {
        with_spec(build_policy_by_name(ns, "map", &map, clusters), json!({"dependentOverrides": ["labels"]}))
    };
    let labels = build_override_policy(
        ns,
        "labels",
        json!({"overriders": {"labelsOverrider": [{"operator": "add", "value": {"a": "b"}}]}}),
    );
    let (changes, notes) = plan_and_apply(&[&build_policy(&["member1"]), &map]);
    assert_eq!(changes, "");
    assert_contains(notes, "dependentOverrides");
    assert_eq!(plan_and_apply(&[&labels]).0, "Create ConfigMap/map@member1");
    sandbox.wait_for_applied(&map);
    hub.delete(&labels);
    hub.wait_for_condition(&build_binding_ref(&map), "Scheduled", "OverrideMissing");
    let (changes, notes) =
        plan_and_apply(&[&build_policy(&["member2"]), &merge_json(map.clone(), build_value_patch("2"))]);
    assert_eq!(changes, "");
    assert_contains(notes, "no copy is written or moved");
    hub.wait_for_object(&build_policy(&[]), |stored| {
        stored["status"]["observedGeneration"] == stored["metadata"]["generation"]
    });
    assert_eq!((&member1.get(&map)["data"]["value"], &member2.get(&map)), (&json!("1"), &Value::Null));

    let urgent = build_config_map(ns, "urgent");
    let priority = json!({"schedulePriority": {"priorityClassSource": "KubePriorityClass", "priorityClassName": ns}});
    let (changes, notes) =
        plan_and_apply(&[&with_spec(build_policy_by_name(ns, "urgent", &urgent, &["member1"]), priority), &urgent]);
    assert_eq!(changes, "");
    assert_contains(notes, "PriorityClass plan-agreement");
    hub.wait_for_event(ns, "ApplyPolicyFailed", "PriorityClass");
    let class = build_object("scheduling.k8s.io/v1", "PriorityClass", "", ns, json!({"value": 10}));
    assert_eq!(plan_and_apply(&[&class]).0, "Create ConfigMap/urgent@member1");
    member1.wait_for_present(&urgent);
}

#[test]
fn a_purge_fails_if_the_member_stops_before_its_copies_are_deleted() {
    let sandbox = start_sandbox("--no-pods --members 1");
    sandbox.wait_for_applied(&build_namespace(sandbox.create_namespace("unpurged")));
    // The member stays Ready until its probes have failed for the threshold, so the purge starts.
    sandbox.stop_member("member1");
    let output = sandbox.run_regatta("unjoin member1 --purge").unwrap_err();
    assert!(output.contains("is not Ready") && !output.contains("its copies are deleted"), "{output}");
}

/// Returns the exit code and the output of an offline plan.
fn run_offline_plan(base: &[&Value], changed: &[&Value]) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    for (file, objects) in [("base.json", base), ("new.json", changed)] {
        let content: String = objects.iter().map(|object| format!("{object}\n")).collect();
        fs::write(directory.path().join(file), content).unwrap();
    }
    let mut command = Command::new(get_regatta_executable());
    command.args(["plan", "--offline", "--base", "base.json", "-f", "new.json"]).current_dir(directory.path());
    let output = command.output().unwrap();
    (output.status.code().unwrap(), collect_output(output).unwrap_or_else(|output| output))
}

#[test]
fn an_offline_plan_rejects_a_misspelled_kind() {
    let member = build_cluster("a");
    let web = build_deployment("default", "web");
    let correct_policy = build_policy_by_kind("default", "all", &[&web], &[]);
    for typo in [json!({"kind": "deployment"}), json!({"apiVersion": "apps/v1beta2"})] {
        let wrong_object = merge_json(web.clone(), typo);
        let wrong_policy = build_policy_by_kind("default", "all", &[&wrong_object], &[]);
        let expected_error = format!(
            "the hub has no kind {} in {}; did you mean Deployment in apps/v1?",
            get_str(&wrong_object["kind"]),
            get_str(&wrong_object["apiVersion"])
        );
        for (wrong, correction, other) in
            [(&wrong_object, &web, &correct_policy), (&wrong_policy, &correct_policy, &web)]
        {
            for (base, changed, location) in [(other, wrong, "new.json, line 1"), (wrong, other, "base.json, line 2")] {
                let (code, output) = run_offline_plan(&[&member, base], &[changed]);
                assert!(code == 2 && output.contains(&expected_error) && output.contains(location), "{output}");
            }
            let (code, output) = run_offline_plan(&[&member, other, wrong], &[correction]);
            assert!(code == 1 && output.contains("create in a"), "{output}");
        }
    }
}

#[test]
fn a_list_across_members_is_complete_beyond_its_buffer() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("large-list");
    // Each member's list is larger than its third of the 16 MiB that are read before the response starts.
    let value = "x".repeat(1_000_000);
    let mut expected = Vec::new();
    let build_map = |index: usize| {
        merge_json(
            build_config_map(ns, &format!("map-{index}")),
            json!({"metadata": {"labels": {"large": "true"}}, "data": {"value": value}}),
        )
    };
    for member in &sandbox.members {
        for index in 0..7 {
            member.create(&[&build_map(index)]);
            expected.push(format!("map-{index}@{}", member.name));
        }
    }
    let response =
        hub.send_get(&format!("{}/api/v1/namespaces/{ns}/configmaps?labelSelector=large", get_proxy_path("*")));
    assert_eq!(
        (response.code, list_names_with_cluster(&response.body), response.warnings),
        (200, expected, Vec::new())
    );
    assert!(get_items(&response.body["items"]).iter().all(|item| item["data"]["value"] == value));
    assert_eq!(response.body["kind"], "ConfigMapList");
    for member in &sandbox.members {
        member.run_kubectl(&format!("delete configmaps -n {ns} -l large --wait=false"));
    }
}
