//! `clusters/*/proxy`, `regatta get`, and behavior while a member or the aggregated API is down.

use crate::harness::*;
use rustix::process::Signal;

#[test]
fn reads_span_the_members_and_report_each_objects_cluster() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let ns = sandbox.create_namespace("fleet-reads");
    let build_labelled_map =
        |name| merge_json(build_config_map(ns, name), json!({"metadata": {"labels": {"seen": "yes"}}}));
    member1.create(&[&build_labelled_map("both"), &build_labelled_map("single")]);
    member2.create(&[&build_labelled_map("both")]);
    let maps_path = format!("{}/api/v1/namespaces/{ns}/configmaps", get_proxy_path("*"));
    let list = hub.send_get(&format!("{maps_path}?labelSelector=seen"));
    assert_eq!(
        (list_names_with_cluster(&list.body), list.warnings),
        (["both@member1", "single@member1", "both@member2"].map(String::from).into(), vec![])
    );
    assert_eq!(
        ["single", "both", "none"].map(|name| hub.send_get(&format!("{maps_path}/{name}")).code),
        [200, 409, 404]
    );
    assert_eq!(hub.send_request(&format!("POST {maps_path}"), &[], &build_labelled_map("new")).code, 405);
    assert_eq!(hub.send_request(&format!("DELETE {maps_path}"), &[], &Value::Null).code, 405);
    assert_eq!(hub.send_request(&format!("DELETE {maps_path}/both"), &[], &Value::Null).code, 409);

    let run_get = |arguments: &str| {
        sandbox
            .run_regatta(&format!("get -n {ns} {arguments}"))
            .map(|output| output.split_whitespace().collect::<Vec<_>>().join(" "))
    };
    assert!(run_get("cm -l seen").unwrap().starts_with("NAME CLUSTER DATA AGE both member1 1 "));
    assert_contains(run_get("cm both").unwrap(), "both member2 1");
    assert_eq!(run_get("cm both -o name").unwrap(), "configmap/both configmap/both");
    assert_eq!(run_get("cm -l seen -C member2,member3 -o jsonpath={.items[*].data.value}").unwrap(), "1");
    assert_eq!(run_get("cm single -o jsonpath={.kind}").unwrap(), "ConfigMap");
    assert_contains(run_get("cm none").unwrap_err(), "NotFound");
    assert_contains(run_get("cm -C member1,nowhere").unwrap_err(), "there is no cluster \"nowhere\"");
    assert_contains(sandbox.run_regatta(&format!("describe -n {ns} cm single")).unwrap(), "seen=yes");
    assert_contains(
        sandbox.run_regatta(&format!("describe -n {ns} cm both")).unwrap_err(),
        "choose one of member1, member2",
    );
    assert_contains(sandbox.run_regatta(&format!("describe -n {ns} cm both -C member2")).unwrap(), "seen=yes");

    let watches = ["cm -l seen", "cm both"]
        .map(|selector| RunningCommand::start(sandbox.build_regatta_command(&format!("get -n {ns} {selector} -w"))));
    for watch in &watches {
        watch.wait_for_line(&["both", "member2"]);
    }
    member3.create(&[&build_labelled_map("both")]);
    for watch in &watches {
        watch.wait_for_line(&["both", "member3"]);
    }

    // A kind that is installed only in a member.
    let crd = build_crd("only-there.example.com");
    let member_kite = build_kite("only-there.example.com", ns, "own");
    member3.create(&[&crd, &member_kite]);
    wait_until(
        || run_get("kites.only-there.example.com"),
        |output| output.as_ref().is_ok_and(|output| output.contains("own member3")),
    )
    .unwrap();
}

#[test]
fn an_unreachable_member_is_reported_and_propagation_continues_without_the_aggregated_api() {
    let sandbox = start_sandbox("--no-pods --members 2");
    let [hub, member1, _] = sandbox.get_servers();
    let ns = sandbox.create_namespace("outage");
    let map = build_config_map(ns, "settings");
    let member_only = build_config_map(ns, "only");
    hub.create(&[&build_policy_by_kind(ns, "all", &[&map], &[]), &map]);
    member1.create(&[&member_only]);
    sandbox.wait_for_applied(&map);
    let maps_path = format!("{}/api/v1/namespaces/{ns}/configmaps", get_proxy_path("*"));
    sandbox.kill_process("member2-kube-apiserver");
    let each_path = maps_path.replace("/proxy/", "/proxy/each/*/");
    for path in [
        maps_path.clone(),
        format!("{maps_path}?limit=500"),
        format!("{maps_path}?watch=true"),
        format!("{each_path}/only"),
    ] {
        let response = hub.send_get(&path);
        assert_eq!(response.code, 503, "{path}");
        assert_contains(get_str(&response.body["message"]), "cluster member2 is missing");
    }
    let list = hub.send_get(&maps_path.replace("/proxy/", "/proxy/partial/"));
    assert_eq!(list_names_with_cluster(&list.body), ["only@member1", "settings@member1"]);
    assert_contains(list.warnings.concat(), "cluster member2 is missing");
    for arguments in ["cm", "cm only", "cm -o yaml", "cm -C member1,member2"] {
        let output = sandbox.build_regatta_command(&format!("get -n {ns} {arguments}")).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{arguments}");
        assert_contains(String::from_utf8_lossy(&output.stdout), "only");
        assert_contains(String::from_utf8_lossy(&output.stderr), "Warning: cluster member2 is missing");
    }
    assert_contains(sandbox.run_regatta(&format!("get cm -n {ns} -C member1")).unwrap(), "only");
    RunningCommand::start(sandbox.build_regatta_command(&format!("get cm -n {ns} -w")))
        .wait_for_line(&["only", "member1"]);
    assert_contains(
        get_str(&hub.send_request(&format!("DELETE {maps_path}/only"), &[], &Value::Null).body["message"]),
        "member2 may have it too",
    );
    assert_eq!(hub.send_get(&format!("{}/version", get_proxy_path("member2"))).code, 503);
    hub.wait_for_condition(&build_cluster("member2"), "Ready", "False");
    assert_contains(sandbox.run_regatta("status").unwrap().lines().nth(1).unwrap(), "Cluster member2: not Ready");
    sandbox.restart_stopped_processes();

    let deleted_namespace = build_namespace(sandbox.create_namespace("doomed"));
    let protected = build_config_map(ns, "guarded");
    hub.create(&[&merge_json(
        protected.clone(),
        json!({"metadata": {"labels": {well_known::DELETION_PROTECTED: "Always"}}}),
    )]);
    sandbox.stop_process("regatta-apiserver", Signal::KILL);
    let later = build_config_map(ns, "later");
    hub.create(&[&later]);
    hub.patch(&map, build_value_patch("2"));
    member1.wait_for_field(&map, "/data/value", "2");
    sandbox.wait_for_applied(&later);
    hub.delete(&later);
    member1.wait_for_absent(&later);
    assert_eq!(
        hub.send_request(&format!("DELETE /api/v1/namespaces/{ns}/configmaps/guarded"), &[], &Value::Null).code,
        403
    );
    hub.delete(&deleted_namespace);
    sandbox.restart_stopped_processes();
    hub.wait_for_absent(&deleted_namespace);
}

#[test]
fn a_label_protects_from_deletion() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("protected");
    hub.create(&[&build_config_map(ns, "precious")]);
    for object in [format!("configmap precious -n {ns}"), format!("namespace {ns}")] {
        hub.run_kubectl(&format!("label {object} {}=Always", well_known::DELETION_PROTECTED));
        assert_contains(hub.try_kubectl(&format!("delete {object}"), "").unwrap_err(), "This resource is protected");
        hub.run_kubectl(&format!("label {object} {}-", well_known::DELETION_PROTECTED));
        hub.run_kubectl(&format!("delete {object} --wait=false"));
    }
}

#[test]
fn kubectl_explains_the_aggregated_kinds() {
    let sandbox = get_shared_fleet();
    for (group, field, substring) in [
        ("work", "works.spec", "suspendDispatching"),
        ("cluster", "clusters.spec", "apiEndpoint"),
        ("search", "resourceregistries.spec", "targetCluster"),
    ] {
        let explain =
            || sandbox.hub.try_kubectl(&format!("explain {field} --api-version {group}.karmada.io/v1alpha1"), "");
        assert_contains(wait_until(explain, Result::is_ok).unwrap(), substring);
    }
}

#[test]
fn completion_lists_the_commands_that_users_have() {
    for shell in ["bash", "zsh", "fish"] {
        let script = collect_output(
            std::process::Command::new(get_regatta_executable()).args(["completion", shell]).output().unwrap(),
        )
        .unwrap();
        assert!(script.contains("promote") && script.contains("offline") && !script.contains("simulate-nodes"));
    }
}
