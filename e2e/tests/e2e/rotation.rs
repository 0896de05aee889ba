//! `regatta rotate`, and members behind a proxy.

use crate::harness::*;
use base64::{Engine, prelude::BASE64_STANDARD};
use std::net::TcpListener;

#[test]
fn a_token_ca_address_and_proxy_are_replaced_without_downtime() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("rotating");
    let map = build_config_map(ns, "map");
    let cluster = build_cluster("member1");
    let credentials = build_secret("karmada-cluster", "member1");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&map], &[]), &map]);
    let list_tokens = || {
        let secrets = member1.list(&build_secret("karmada-cluster", "any"));
        secrets
            .iter()
            .map(|secret| {
                String::from_utf8(BASE64_STANDARD.decode(get_str(&secret["data"]["token"])).unwrap()).unwrap()
            })
            .collect::<Vec<_>>()
    };
    let first_tokens = list_tokens();
    let conditions = hub.get(&cluster)["status"]["conditions"].take();

    let closed_address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let before = hub.get(&credentials);
    let proxy = start_forward_proxy(member1.get_port(), "x-pass: open\r\nx-pass: sesame");
    for (flags, expected_error) in [
        (format!("--token --endpoint https://{closed_address}"), "connection refused"),
        ("--ca-file pki/hub/ca.crt".into(), "not signed by the expected CA"),
        ("--ca-file pki/member1/admin.key".into(), "no PEM certificate"),
        ("--tls-server-name wrong".into(), "not for wrong"),
        (format!("--proxy-url http://{proxy}"), "proxy authorization required"),
        (format!("--proxy-url socks5://{proxy} --proxy-header a=b"), "it needs a proxyURL that starts with http"),
        (format!("--proxy-url http://{proxy} --proxy-header 'a b=c'"), "not an HTTP header's name"),
        ("--cluster-context hub".into(), "points to another cluster"),
        ("--as nobody".into(), "forbidden"),
    ] {
        assert_contains(sandbox.run_regatta(&format!("rotate member1 {flags}")).unwrap_err(), expected_error);
    }
    assert_contains(sandbox.run_regatta("rotate member1 --dry-run").unwrap(), "dry run");
    assert_eq!((hub.get(&credentials), &list_tokens(), hub.list(&credentials).len()), (before, &first_tokens, 2));

    let bundle = ["pki/hub/ca.crt", "pki/member1/ca.crt"].map(|file| sandbox.read_file(file)).concat();
    std::fs::write(sandbox.directory.join("both.crt"), format!("\u{feff}{}", bundle.replace('\n', "\r\n"))).unwrap();
    for (step, flags) in [
        String::new(),
        "--cluster-context member1".into(),
        "--ca-file both.crt".into(),
        // These settings work only together, and are split between the Cluster and its Secret.
        format!(
            "--endpoint https://member.invalid --tls-server-name kubernetes --proxy-url http://{proxy} \
            --proxy-header X-Pass=open,sesame"
        ),
        format!("--token --endpoint https://localhost:{} --tls-server-name '' --proxy-url ''", member1.get_port()),
    ]
    .iter()
    .enumerate()
    {
        assert_contains(sandbox.run_regatta(&format!("rotate member1 {flags}")).unwrap(), "rotated");
        hub.patch(&map, build_value_patch(&step.to_string()));
        member1.wait_for_field(&map, "/data/value", step.to_string());
        assert_contains(sandbox.run_regatta("get configmaps -n rotating").unwrap(), "map");
    }
    assert_eq!(hub.get(&cluster)["status"]["conditions"], conditions);
    assert!(!sandbox.read_controller_log().contains(r#""ready":false"#));
    assert_eq!(
        sandbox.sum_metric(r#"regatta_member_writes_total{cluster="member1",action="update",result="error""#),
        0
    );

    // A repeated join restores no revoked token.
    sandbox.run_regatta("join member1").unwrap();
    assert!(list_tokens().len() == 2 && list_tokens().iter().all(|token| !first_tokens.contains(token)));
    sandbox.run_regatta("unjoin member1 --cluster-context member1").unwrap();
    member1.wait_for_absent(&build_namespace("karmada-cluster"));
}
