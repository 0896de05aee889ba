//! Cluster `v1alpha1` through the aggregator, and authorization of Cluster requests.

use crate::harness::*;
use multicluster::{client, error::get_status_code, rest::RestClient};
use std::io::{BufRead, BufReader};

const ALPHA_API_VERSION: &str = "cluster.karmada.io/v1alpha1";
const ALPHA_RESOURCE: &str = "clusters.v1alpha1.cluster.karmada.io";

#[test]
fn v1alpha1_supports_every_verb_with_the_callers_permissions() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub] = sandbox.get_servers();
    let mut watch = hub
        .build_kubectl_command(&format!(
            "get {ALPHA_RESOURCE} --watch --request-timeout 90s -o custom-columns=V:.apiVersion,N:.metadata.name"
        ))
        .spawn()
        .unwrap();
    let manual =
        build_object(ALPHA_API_VERSION, "Cluster", "", "manual", json!({"spec": {"syncMode": "Push", "zone": "z1"}}));
    hub.kubectl_apply(&manual);
    hub.kubectl_apply(&with_spec(manual.clone(), json!({"region": "eu"})));
    hub.try_kubectl(
        "apply --server-side --force-conflicts -f -",
        &with_spec(manual.clone(), json!({"provider": "metal", "region": "eu"})).to_string(),
    )
    .unwrap();
    let event_line =
        BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap).find(|line| line.contains("manual"));
    assert_contains(event_line.unwrap(), ALPHA_API_VERSION);
    watch.kill().and_then(|()| watch.wait()).unwrap();

    let stored = hub.get(&manual);
    let spec = &stored["spec"];
    assert_eq!(
        json!([stored["apiVersion"], spec["zones"], spec["region"], spec["provider"]]),
        json!([ALPHA_API_VERSION, ["z1"], "eu", "metal"])
    );
    assert_eq!(get_items(&spec["resourceModels"]).len(), 9);
    let versions = ["clusters", "cluster"]
        .map(|resource| hub.run_kubectl(&format!("get {resource} manual -o jsonpath={{.apiVersion}}")));
    assert_eq!(versions, ["cluster.karmada.io/v1beta1", ALPHA_API_VERSION]);
    assert_contains(hub.run_kubectl(&format!("get {ALPHA_RESOURCE}")), "VERSION");
    hub.wait_for_condition(&manual, "Ready", "spec.secretRef is not set");
    let patch_as_user = |user: &str, spec: Value| {
        hub.try_kubectl(&format!("patch {ALPHA_RESOURCE} member1 --as {user} -p '{}'", json!({"spec": spec})), "")
    };
    assert_contains(
        hub.try_kubectl("apply -f -", &with_spec(manual.clone(), json!({"syncMode": "Pull"})).to_string()).unwrap_err(),
        "not supported yet",
    );

    // Permission to patch Clusters is not enough to redirect a member's token to another endpoint.
    assert_contains(patch_as_user("editor", json!({"region": "eu"})).unwrap_err(), "Forbidden");
    hub.run_kubectl("create clusterrole editor --verb get,patch --resource clusters.cluster.karmada.io");
    hub.run_kubectl("create clusterrolebinding editor --clusterrole editor --user editor");
    wait_until(|| patch_as_user("editor", json!({"region": "eu"})), Result::is_ok).unwrap();
    let other_url = format!("https://localhost:{}", sandbox.members[0].get_port());
    for spec in [
        json!({"apiEndpoint": other_url}),
        json!({"insecureSkipTLSVerification": true}),
        json!({"proxyURL": other_url}),
    ] {
        assert_contains(
            patch_as_user("editor", spec).unwrap_err(),
            "needs permission to get Secret karmada-cluster/member1",
        );
    }

    hub.run_kubectl(&format!("delete {ALPHA_RESOURCE} manual --timeout 90s"));
    assert!(hub.get(&manual).is_null());
}

#[test]
fn user_headers_are_trusted_only_from_the_aggregator() {
    let sandbox = get_shared_sandbox();
    for with_admin_certificate in [false, true] {
        let mut config = sandbox.hub.config.clone();
        config.cluster_url = format!("https://127.0.0.1:{}", sandbox.read_port("apiserverPort")).parse().unwrap();
        config.headers = [("x-remote-user", "admin"), ("x-remote-group", "system:masters")]
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .into();
        if !with_admin_certificate {
            config.auth_info = Default::default();
        }
        let result = RUNTIME.block_on(async {
            RestClient::connect(&config, client::Options::default())?
                .get(&format!("/apis/{ALPHA_API_VERSION}/clusters"))
                .await
        });
        assert_eq!(get_status_code(&result.unwrap_err()), Some(401));
    }
}
