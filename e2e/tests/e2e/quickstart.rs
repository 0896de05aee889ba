//! The quickstart workflow, with the commands that a new user types.

use crate::harness::*;
use base64::{Engine, prelude::BASE64_STANDARD};

#[test]
fn a_deployment_runs_in_the_members_that_its_policy_names() {
    let sandbox = start_sandbox("--no-join");
    let [hub, member1, member2, member3] = sandbox.get_servers();
    for member in [member1, member2] {
        let name = &member.name;
        sandbox
            .run_regatta(&format!(
                "join {name} --cluster-kubeconfig kubeconfig --cluster-context {name} --kubeconfig kubeconfig"
            ))
            .unwrap();

        let stored = hub.get(&build_secret("karmada-cluster", name));
        let kubeconfig =
            String::from_utf8(BASE64_STANDARD.decode(get_str(&stored["data"]["kubeconfig"])).unwrap()).unwrap();
        assert!(kubeconfig.contains("token:") && !kubeconfig.contains("client-key"));
        hub.patch(&stored, json!({"stringData": {"kubeconfig": kubeconfig.replace("127.0.0.1", "localhost")}}));
        hub.run_kubectl(&format!(
            r#"patch cluster {name} --type merge -p '{{"spec": {{"apiEndpoint": "https://localhost:{}"}}}}'"#,
            member.get_port()
        ));
    }
    let table = hub.run_kubectl("get clusters");
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!((&rows[0][..], rows.len()), (&["NAME", "VERSION", "MODE", "READY", "AGE"][..], 3));
    for (row, member) in rows[1..].iter().zip([member1, member2]) {
        assert!(row[1].starts_with("v1.") && [row[0], row[2], row[3]] == [&member.name, "Push", "True"], "{table}");
    }

    hub.run_kubectl("create namespace test");
    let nginx = build_deployment("test", "nginx");
    hub.kubectl_apply(&build_policy_by_kind("test", "nginx", &[&nginx], &["member1", "member2"]));
    hub.run_kubectl("create deployment nginx --image=nginx -n test");
    assert_contains(
        hub.run_kubectl("rollout status deployment/nginx -n test --timeout 90s"),
        "successfully rolled out",
    );
    for member in [member1, member2] {
        assert_contains(member.run_kubectl("get pods -n test"), "Running");
    }
    assert_contains(member3.run_kubectl("get pods -A"), "No resources found");

    let get_policy_table =
        || hub.run_kubectl("get pp -n test").split_whitespace().map(str::to_owned).collect::<Vec<_>>();
    let counts =
        wait_until(get_policy_table, |words| words.get(10..13).is_some_and(|counts| counts == ["1", "1", "1"]));
    assert_eq!(counts[..7], ["NAME", "CONFLICT-RESOLUTION", "PRIORITY", "MATCHED", "APPLIED", "HEALTHY", "AGE"]);
    let status =
        &hub.wait_for_field(&build_cluster("member1"), "/status/resourceSummary/allocatable/pods", "10000")["status"];
    assert_eq!(
        (&status["nodeSummary"]["readyNum"], &status["resourceSummary"]["allocatable"]["cpu"]),
        (&json!(2), &json!("128"))
    );

    hub.run_kubectl("delete namespace test --timeout 90s");
    for member in [member1, member2] {
        member.wait_for_absent(&build_namespace("test"));
        assert_contains(member.run_kubectl("get pods -A"), "No resources found");
    }
}

#[test]
fn the_example_rolls_out() {
    let sandbox = get_shared_fleet();
    sandbox.hub.run_kubectl(&format!("apply -f '{}/../examples/hello.yaml'", env!("CARGO_MANIFEST_DIR")));
    sandbox.hub.run_kubectl("rollout status deployment/web -n hello --timeout 90s");
    assert_eq!(
        sandbox.get_member_uids(&build_deployment("hello", "web")).iter().map(String::is_empty).collect::<Vec<_>>(),
        [false, false, true]
    );
}

#[test]
fn rollout_status_returns_after_the_last_member() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("rollout");
    let web = build_deployment(ns, "web");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&web], &["member1", "member2"]), &web]);
    hub.run_kubectl("rollout status deployment/web -n rollout --timeout 90s");

    // member2 receives the new image, but a quota prevents its pods from starting.
    let quota = build_object("v1", "ResourceQuota", ns, "full", json!({"spec": {"hard": {"pods": "0"}}}));
    member2.create(&[&quota]);
    member2.wait_for_field(&quota, "/status/hard/pods", "0");
    hub.patch(&web, build_image_patch("web:2"));
    let mut status_command =
        hub.build_kubectl_command("rollout status deployment/web -n rollout --timeout 150s").spawn().unwrap();
    member1.wait_for_field(&web, IMAGE_POINTER, "web:2");
    member1.run_kubectl("rollout status deployment/web -n rollout --timeout 90s");
    hub.wait_for_object(&web, |web| {
        web["status"]["updatedReplicas"] == 2 && web["status"]["observedGeneration"] == web["metadata"]["generation"]
    });
    assert_contains(hub.run_kubectl("rollout status deployment/web -n rollout --watch=false"), "Waiting for");
    assert_eq!(status_command.try_wait().unwrap(), None);

    member2.delete(&quota);
    assert!(status_command.wait().unwrap().success());
    assert_eq!(member2.get(&web)["status"]["updatedReplicas"], 2);
}
