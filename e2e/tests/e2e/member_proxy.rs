//! `clusters/NAME/proxy`: authorization and impersonation.

use crate::harness::*;

fn build_proxy_rule(clusters: &[&str]) -> Value {
    json!({
        "apiGroups": ["cluster.karmada.io"],
        "resources": ["clusters/proxy"],
        "resourceNames": clusters,
        "verbs": ["*"],
    })
}

#[test]
fn every_verb_and_a_watch_reach_the_member() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("proxy-verbs");
    let maps_path = format!("{}/api/v1/namespaces/{ns}/configmaps", get_proxy_path("member1"));
    let map = build_config_map(ns, "direct");
    // A watch without a `resourceVersion` must start even if the latest write is to another kind.
    member1.wait_for_present(&build_config_map(ns, "kube-root-ca.crt"));
    member1.run_kubectl(&format!("create serviceaccount newer -n {ns}"));
    let watch = hub.start_watch(&format!("{maps_path}?watch=true"));
    watch.wait_for_line(&["kube-root-ca.crt"]);
    for (request, body, code, event) in [
        (format!("POST {maps_path}"), map.clone(), 201, ["ADDED", r#""value":"1""#]),
        (
            format!("PUT {maps_path}/direct"),
            merge_json(map.clone(), build_value_patch("2")),
            200,
            ["MODIFIED", r#""value":"2""#],
        ),
        (format!("PATCH {maps_path}/direct"), build_value_patch("3"), 200, ["MODIFIED", r#""value":"3""#]),
    ] {
        assert_eq!(hub.send_request(&request, &[], &body).code, code, "{request}");
        watch.wait_for_line(&event);
    }
    assert_eq!(
        (member1.get(&map)["data"]["value"].clone(), member2.get(&map), hub.get(&map)),
        (json!("3"), Value::Null, Value::Null)
    );
    assert_eq!(
        hub.send_request(&format!("HEAD {}/version", get_proxy_path("member1")), &[], &Value::Null).code,
        member1.send_request("HEAD /version", &[], &Value::Null).code
    );
    assert_eq!(hub.send_request(&format!("DELETE {maps_path}/direct"), &[], &Value::Null).code, 200);
    watch.wait_for_line(&["DELETED"]);
    assert_eq!(hub.send_get(&format!("{maps_path}/direct")).code, 404);
    assert_contains(
        get_str(&hub.send_get(&format!("{}/version", get_proxy_path("nowhere"))).body["message"]),
        "\"nowhere\" not found",
    );

    let kubeconfig = sandbox.run_regatta("kubeconfig member2").unwrap();
    std::fs::write(sandbox.directory.join("through-the-hub"), &kubeconfig).unwrap();
    let proxy_flags = format!("--kubeconfig '{}/through-the-hub' --context member2", sandbox.directory.display());
    hub.try_kubectl(&format!("{proxy_flags} apply -f -"), &map.to_string()).unwrap();
    assert!(!member2.get(&map).is_null() && !kubeconfig.contains(&member2.get_port().to_string()));
    assert_contains(sandbox.run_regatta("kubeconfig nowhere").unwrap_err(), "not found");
}

#[test]
fn both_the_hub_and_the_member_authorize_the_caller() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let send_via_proxy = |headers: &[(&str, &str)], method: &str, cluster: &str, path: &str, body: &Value| {
        hub.send_request(&format!("{method} {}{path}", get_proxy_path(cluster)), headers, body)
    };
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let review_subject = |headers: &[(&str, &str)], cluster| {
        send_via_proxy(headers, "POST", cluster, "/apis/authentication.k8s.io/v1/selfsubjectreviews", &review)
    };
    let tenant_headers = [("impersonate-user", "tenant"), ("impersonate-group", "unrelated")];
    let maps_path = "/api/v1/namespaces/default/configmaps";
    assert_eq!(
        review_subject(&[], "member1").body["status"]["userInfo"],
        json!({"username": "admin", "groups": ["system:masters", "system:authenticated"]})
    );
    assert_eq!(review_subject(&tenant_headers, "member1").code, 403);

    hub.grant_permission("tenant-proxy", "tenant", build_proxy_rule(&["member1"]));
    let admitted = wait_until(|| review_subject(&tenant_headers, "member1"), |response| response.code == 201);
    assert_eq!(admitted.body["status"]["userInfo"], json!({"username": "tenant", "groups": ["system:authenticated"]}));
    assert_contains(
        get_str(&send_via_proxy(&tenant_headers, "GET", "member1", maps_path, &Value::Null).body["message"]),
        "User \"tenant\" cannot list",
    );
    member1.grant_permission(
        "tenant-reads",
        "tenant",
        json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list"]}),
    );
    wait_until(
        || sandbox.run_regatta("get configmaps -C member1 --as tenant"),
        |output| output.as_ref().is_ok_and(|output| output.contains("member1")),
    )
    .unwrap();
    for cluster in ["member2", "*"] {
        assert_eq!(send_via_proxy(&tenant_headers, "GET", cluster, "/version", &Value::Null).code, 403);
    }
    for path in [
        "/each/member2",
        "/each/member1,member2",
        "/../../member2/proxy",
        "/%2e%2e/%2E%2E/member2/proxy",
        "/..%2f..%2fmember2/proxy",
        "/%252e%252e",
    ] {
        let response = send_via_proxy(&tenant_headers, "GET", "member1", &format!("{path}{maps_path}"), &Value::Null);
        assert!([301, 400, 403].contains(&response.code), "{path}: {response:?}");
    }
    let fan_out_response =
        send_via_proxy(&tenant_headers, "GET", "member1", &format!("/each/*{maps_path}"), &Value::Null);
    assert_eq!(list_names_with_cluster(&fan_out_response.body), ["kube-root-ca.crt@member1"]);

    let forged_headers = [
        ("x-remote-user", "admin"),
        ("x-remote-group", "system:masters"),
        ("authorization", "Bearer other"),
        ("x-remote-extra-a", "b"),
    ];
    assert_eq!(
        review_subject(&[&tenant_headers[..], &forged_headers].concat(), "member1").body["status"],
        admitted.body["status"]
    );

    hub.grant_permission("team-proxy", "group:team", build_proxy_rule(&["member1"]));
    let teammate = wait_until(
        || review_subject(&[("impersonate-user", "teammate"), ("impersonate-group", "team")], "member1"),
        |response| response.code == 201,
    );
    assert_eq!(teammate.body["status"]["userInfo"]["groups"], json!(["team", "system:authenticated"]));

    // The ServiceAccount may only impersonate the subjects that the hub authorizes for that cluster.
    let role = build_object("rbac.authorization.k8s.io/v1", "ClusterRole", "", "karmada-impersonator", json!({}));
    hub.wait_for_event("default", "SyncImpersonationConfigSucceed", "");
    let rules = member1.get(&role)["rules"].clone();
    assert!(
        get_items(&rules)
            .iter()
            .all(|rule| rule["verbs"] == json!(["impersonate"]) && !get_items(&rule["resourceNames"]).is_empty()),
        "{rules}"
    );
    assert!(rules.to_string().contains("teammate") && !member2.wait_for_present(&role).to_string().contains("tenant"));
    hub.run_kubectl("delete clusterrolebinding tenant-proxy team-proxy");
    member1
        .wait_for_object(&role, |role| ["tenant", "team"].iter().all(|name| !role["rules"].to_string().contains(name)));
    wait_until(|| review_subject(&tenant_headers, "member1").code, |code| *code == 403);
}
