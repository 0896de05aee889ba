//! Joining, credentials and unjoining.

use crate::harness::*;
use base64::{Engine, prelude::BASE64_STANDARD};
use std::net::TcpListener;

#[test]
fn a_join_reports_why_it_is_not_ready_and_can_be_repeated() {
    let sandbox = start_sandbox("--no-pods --members 2 --no-join");
    let [hub, member1, member2] = sandbox.get_servers();
    let join = |flags: &str| sandbox.run_regatta(&format!("join first --cluster-context member1 {flags}"));
    assert_contains(join("--dry-run").unwrap(), "dry run");
    assert!(member1.get(&build_namespace("karmada-cluster")).is_null());

    // Without its controller manager the member issues no token, so the join hangs until it is interrupted.
    sandbox.kill_process("member1-kube-controller-manager");
    let mut interrupted = sandbox.build_regatta_command("join first --cluster-context member1").spawn().unwrap();
    member1.wait_for_present(&build_secret("karmada-cluster", "karmada-first"));
    interrupted.kill().and_then(|()| interrupted.wait()).unwrap();
    sandbox.restart_stopped_processes();

    let unresponsive_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let closed_address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let endpoint_fix = "--endpoint URL";
    for (flags, expected_error, expected_fix) in [
        (format!("--endpoint https://{closed_address}"), "connection refused", endpoint_fix),
        (format!("--endpoint https://{}", unresponsive_listener.local_addr().unwrap()), "timed out", endpoint_fix),
        (
            "--tls-server-name wrong".into(),
            "valid for 127.0.0.1, localhost, kubernetes, kubernetes.default.svc, 10.96.0.1, not for wrong",
            "--tls-server-name NAME",
        ),
        (
            format!("--endpoint https://127.0.0.1:{}", member2.get_port()),
            "not signed by the expected CA",
            "--ca-file FILE",
        ),
    ] {
        join(&format!("{flags} --wait 0s")).unwrap_err();
        hub.wait_for_condition(&build_cluster("first"), "Ready", expected_error);
        let output = join(&format!("{flags} --wait 0s")).unwrap_err();
        assert_contains(&output, expected_error);
        assert_contains(&output, expected_fix);
    }
    assert_eq!(hub.get(&build_cluster("first"))["spec"]["taints"][0]["key"], well_known::NOT_READY_TAINT);
    assert_contains(
        join("--tls-server-name kubernetes --cluster-region eu --cluster-zones a,b").unwrap(),
        "cluster first joined",
    );
    let joined = hub.get(&build_cluster("first"));
    assert_eq!(
        json!([joined["spec"]["id"], joined["spec"]["zones"], joined["spec"]["taints"]]),
        json!([get_uid(&member1.get(&build_namespace("kube-system"))), ["a", "b"], null])
    );
    for name in ["first", "first-impersonator"] {
        assert_eq!(
            hub.get(&build_secret("karmada-cluster", name))["metadata"]["ownerReferences"][0]["uid"],
            get_uid(&joined)
        );
    }

    for (arguments, expected_error) in [
        ("second --cluster-context member1", "already joined as first"),
        ("first --cluster-context member2", "another cluster is already joined as first"),
        ("first-impersonator --cluster-context member2", "uses a Secret"),
        ("second --cluster-context hub", "the hub itself"),
        ("Second --cluster-context member2", "not a valid cluster name"),
        ("second --cluster-context nowhere", "it has: hub, member1, member2"),
        ("second --cluster-context member2 --endpoint host:1", "spec.apiEndpoint: write a URL"),
        ("second --cluster-context member2 --karmada-context member1", "not a Regatta hub"),
        ("second --cluster-context member2 --karmada-as nobody", "forbidden"),
    ] {
        assert_contains(sandbox.run_regatta(&format!("join {arguments}")).unwrap_err(), expected_error);
    }
    assert_eq!(hub.list(&build_cluster("any")).len(), 1);
    assert!(
        member1.get(&build_secret("karmada-cluster", "karmada-second")).is_null()
            && member2.get(&build_namespace("karmada-cluster")).is_null()
    );
    assert_contains(format_condition(&hub.get(&build_cluster("first")), "Ready"), "True");
}

#[test]
fn credentials_can_change_and_invalid_ones_affect_no_copy() {
    let sandbox = start_sandbox("--no-pods --members 2");
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("credentials");
    let web = build_deployment(ns, "web");
    let credentials = build_secret("karmada-cluster", "member1");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&web], &[]), &web]);
    sandbox.wait_for_applied(&web);
    let uids = sandbox.get_member_uids(&web);
    let original = hub.get(&credentials)["data"]["kubeconfig"].take();
    let kubeconfig = String::from_utf8(BASE64_STANDARD.decode(get_str(&original)).unwrap()).unwrap();
    let with_user = |user: Value| {
        let mut parsed: Value = serde_saphyr::from_str(&kubeconfig).unwrap();
        parsed["users"][0]["user"] = user;
        parsed.to_string()
    };
    let marker_file = sandbox.directory.join("ran");
    let command =
        json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [marker_file]}});
    for (broken, expected_error) in [
        ("users: [hunter2".to_owned(), "Secret karmada-cluster/member1: the kubeconfig is not valid YAML"),
        (with_user(command), "the kubeconfig sets exec"),
        (with_user(json!({"token": "hunter2"})), "credentials rejected"),
        (String::new(), "neither a kubeconfig nor a token"),
    ] {
        hub.patch(&credentials, json!({"stringData": {"kubeconfig": broken}}));
        assert!(hub.wait_for_condition(&build_cluster("member1"), "Ready", expected_error).starts_with("False"));
        assert_contains(format_condition(&hub.get(&build_cluster("member2")), "Ready"), "True");
    }
    assert!(!marker_file.exists() && !sandbox.read_file("logs/regatta-controller-manager.log").contains("hunter2"));

    // Valid credentials of another cluster.
    hub.patch(&credentials, json!({"data": hub.get(&build_secret("karmada-cluster", "member2"))["data"]}));
    hub.patch(&build_cluster("member1"), json!({"spec": {"apiEndpoint": null}}));
    hub.wait_for_condition(&build_cluster("member1"), "Ready", "False ClusterIDMismatch");
    hub.patch(&web, build_image_patch("web:2"));
    member2.wait_for_field(&web, IMAGE_POINTER, "web:2");

    // A new token, in the form that karmadactl writes, and the old one revoked.
    let token = member1.run_kubectl("create token karmada-member1 -n karmada-cluster");
    hub.patch(
        &credentials,
        json!({
            "data": {"kubeconfig": null},
            "stringData": {"token": token, "caBundle": sandbox.read_file("pki/member1/ca.crt")},
        }),
    );
    hub.patch(
        &build_cluster("member1"),
        json!({"spec": {"apiEndpoint": format!("https://localhost:{}", member1.get_port())}}),
    );
    member1.delete(&build_secret("karmada-cluster", "karmada-member1"));
    member1.wait_for_field(&web, IMAGE_POINTER, "web:2");
    member1.patch(&web, json!({"status": {"replicas": 2, "readyReplicas": 1}}));
    hub.wait_for_field(&web, "/status/readyReplicas", 1);
    assert_eq!(sandbox.get_member_uids(&web), uids);

    // A Secret that a Cluster references is never propagated, whatever its namespace.
    let moved = merge_json(build_secret(ns, "moved"), json!({"data": hub.get(&credentials)["data"]}));
    hub.patch(&build_cluster("member1"), json!({"spec": {"secretRef": {"namespace": ns, "name": "moved"}}}));
    hub.wait_for_condition(&build_cluster("member1"), "Ready", "Secret credentials/moved does not exist");
    let secrets = build_policy_by_kind(ns, "secrets", &[&moved], &[]);
    hub.create(&[&secrets, &moved]);
    hub.wait_for_condition(&secrets, "Selectable", "it holds a member's credentials");
    hub.wait_for_condition(&build_cluster("member1"), "Ready", "True");
    assert_eq!(sandbox.get_member_uids(&moved), ["", ""]);
}

#[test]
fn unjoin_releases_the_copies_unless_a_purge_is_requested() {
    let sandbox = start_sandbox("--no-pods");
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let ns = sandbox.create_namespace("leaving");
    let web = build_deployment(ns, "web");
    let frozen = build_config_map(ns, "frozen");
    hub.create(&[
        &build_policy_by_kind(ns, "p", &[&web], &[]),
        &build_policy_by_kind(ns, "short-lived", &[&frozen], &[]),
        &web,
        &frozen,
    ]);
    for template in [&web, &frozen] {
        sandbox.wait_for_applied(template);
    }
    hub.run_kubectl("delete pp short-lived -n leaving --timeout 90s");
    let uids = sandbox.get_member_uids(&web);

    hub.run_kubectl("delete cluster member1 --cascade=foreground --timeout 90s");
    assert_contains(
        sandbox.run_regatta("unjoin member2 --cluster-context member3").unwrap_err(),
        "points to another cluster",
    );
    assert_contains(sandbox.run_regatta("unjoin member2 --cluster-kubeconfig kubeconfig").unwrap(), "keep running");
    for member in [member1, member2] {
        assert!([&web, &frozen, &build_namespace(ns)].iter().all(|object| is_released(&member.get(object))));
        hub.wait_for_absent(&build_secret("karmada-cluster", &member.name));
        hub.wait_for_absent(&build_namespace(&format!("karmada-es-{}", member.name)));
    }
    assert_eq!(sandbox.get_member_uids(&web), uids);
    assert_eq!(hub.get(&build_binding_ref(&web))["spec"]["clusters"], json!([{"name": "member3", "replicas": 2}]));
    member2.wait_for_absent(&build_namespace("karmada-cluster"));
    assert!(!member2.run_kubectl("get clusterroles,clusterrolebindings").contains("karmada"));

    sandbox.run_regatta("unjoin member3 --purge").unwrap();
    assert!([&web, &frozen, &build_namespace(ns)].iter().all(|object| member3.get(object).is_null()));
    assert_contains(sandbox.run_regatta("unjoin member3").unwrap_err(), "the hub has no cluster member3");

    sandbox.run_regatta("join member3").unwrap();
    member3.wait_for_present(&web);
}

#[test]
fn a_member_is_reached_through_a_proxy_or_without_tls_verification_and_can_be_force_unjoined() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let cluster = build_cluster("member1");
    let proxy = start_forward_proxy(member1.get_port(), "");
    let closed_address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for scheme in ["http", "socks5"] {
        hub.patch(&cluster, json!({"spec": {"apiEndpoint": format!("https://{closed_address}"), "proxyURL": null}}));
        hub.wait_for_condition(&cluster, "Ready", "connection refused");
        hub.patch(&cluster, json!({"spec": {"proxyURL": format!("{scheme}://{proxy}")}}));
        hub.wait_for_condition(&cluster, "Ready", "True");
    }
    hub.patch(
        &build_secret("karmada-cluster", "member1"),
        json!({"stringData": {"caBundle": sandbox.read_file("pki/hub/ca.crt")}}),
    );
    hub.wait_for_condition(&cluster, "Ready", "not signed by the expected CA");
    hub.patch(&cluster, json!({"spec": {"insecureSkipTLSVerification": true}}));
    let ns = sandbox.create_namespace("proxied");
    hub.wait_for_condition(&cluster, "Ready", "True");

    sandbox.kill_process("regatta-controller-manager");
    assert_contains(sandbox.run_regatta("unjoin member1 --wait 0s").unwrap_err(), "still being unjoined");
    assert_contains(sandbox.run_regatta("unjoin member1 --wait 0s --force").unwrap(), "forcibly removed");
    sandbox.restart_stopped_processes();
    hub.wait_for_field(&build_binding_ref(&build_namespace(ns)), "/spec/clusters", Value::Null);
    assert_eq!(member1.get(&build_namespace(ns))["status"]["phase"], "Active");
}
