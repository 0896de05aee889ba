//! Templates that would configure the hub's own API server, and are therefore deactivated on the hub.

use crate::harness::*;

const ADMISSION_API: &str = "admissionregistration.k8s.io/v1";

fn build_service(ns: &str) -> Value {
    build_object(
        "v1",
        "Service",
        ns,
        "backend",
        json!({"spec": {"selector": {"app": "backend"}, "ports": [{"port": 443}]}}),
    )
}

fn build_namespace_selector(ns: &str) -> Value {
    json!({"matchLabels": {"kubernetes.io/metadata.name": ns}})
}

fn build_secret_rules() -> Value {
    json!([{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": ["CREATE"]}])
}

fn build_webhook_configuration(ns: &str, names: &[&str]) -> Value {
    let build_webhook = |name: &&str| {
        let client = json!({"service": {"namespace": ns, "name": "backend"}});
        json!({
            "name": name,
            "clientConfig": client,
            "namespaceSelector": build_namespace_selector(ns),
            "rules": build_secret_rules(),
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
            "timeoutSeconds": 1,
        })
    };
    build_object(
        ADMISSION_API,
        "ValidatingWebhookConfiguration",
        "",
        ns,
        json!({"webhooks": names.iter().map(build_webhook).collect::<Value>()}),
    )
}

fn accepts_secrets(server: &Server, ns: &str) -> bool {
    server.try_kubectl(&format!("create secret generic trial -n {ns} --dry-run=server"), "").is_ok()
}

#[test]
fn a_fail_closed_webhook_acts_in_members_only_and_can_be_upgraded() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("inert-webhook");
    let apply = |names: &[&str]| {
        hub.try_kubectl("apply --server-side -f -", &build_webhook_configuration(ns, names).to_string()).unwrap()
    };
    hub.create(&[&build_service(ns)]);
    apply(&["one.test.example"]);
    let configuration = build_webhook_configuration(ns, &[]);
    hub.wait_for_field(&configuration, "/webhooks/0/matchConditions/0/name", well_known::INERT_CONDITION);

    hub.create(&[&build_policy_by_name("", ns, &configuration, &["member1"])]);
    apply(&["two.test.example"]);
    assert!(
        member1.wait_for_field(&configuration, "/webhooks/0/name", "two.test.example")["webhooks"][0]["matchConditions"]
            .is_null()
    );
    assert_eq!(
        get_items(&hub.wait_for_field(&configuration, "/webhooks/0/matchConditions/0/expression", "false")["webhooks"])
            .len(),
        1
    );
    wait_until(|| (accepts_secrets(hub, ns), accepts_secrets(member1, ns)), |accepted| *accepted == (true, false));
}

#[test]
fn an_admission_policy_stays_active_on_the_hub_until_it_is_propagated() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("inert-policy");
    let spec = json!({
        "matchConstraints": {"namespaceSelector": build_namespace_selector(ns), "resourceRules": build_secret_rules()},
        "validations": [{"expression": "false"}],
    });
    let admission_policy = build_object(ADMISSION_API, "ValidatingAdmissionPolicy", "", ns, json!({"spec": spec}));
    let binding = build_object(
        ADMISSION_API,
        "ValidatingAdmissionPolicyBinding",
        "",
        ns,
        json!({"spec": {"policyName": ns, "validationActions": ["Deny"]}}),
    );
    hub.create(&[&admission_policy, &binding]);
    wait_until(|| accepts_secrets(hub, ns), |accepted| !accepted);
    hub.create(&[
        &build_policy_by_name("", ns, &admission_policy, &["member1"]),
        &build_policy_by_name("", "inert-binding", &binding, &["member1"]),
    ]);
    wait_until(|| (accepts_secrets(hub, ns), accepts_secrets(member1, ns)), |accepted| *accepted == (true, false));
}

/// Needs its own sandbox: these objects break discovery in the member, which other tests rely on.
#[test]
fn an_api_service_and_a_conversion_webhook_leave_the_hub_working() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("extensions");
    let backend = json!({"namespace": ns, "name": "backend", "port": 443});
    let spec = json!({
        "group": "metrics.k8s.io",
        "version": "v1beta1",
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
        "insecureSkipTLSVerify": true,
        "service": backend,
    });
    let api_service =
        build_object("apiregistration.k8s.io/v1", "APIService", "", "v1beta1.metrics.k8s.io", json!({"spec": spec}));
    let conversion = json!({
        "strategy": "Webhook",
        "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": {"service": backend}},
    });
    let group = "converted.test.example";
    let webhook_configuration = build_webhook_configuration(ns, &["one.test.example"]);
    let crd = with_spec(build_crd(group), json!({"conversion": conversion}));
    // Selectors without a name also match the hub's own APIServices, CRDs and webhooks.
    let policy = build_policy_by_kind(
        "",
        "all",
        &[&api_service, &crd, &webhook_configuration, &build_kite(group, ns, "any")],
        &[],
    );
    hub.create(&[&build_service(ns), &policy]);
    for _ in 0..2 {
        assert_contains(
            hub.try_kubectl("apply -f -", &api_service.to_string()).unwrap(),
            "Warning: APIService v1beta1.metrics.k8s.io: no pod backs it",
        );
        assert_contains(
            hub.try_kubectl("apply --server-side -f -", &crd.to_string()).unwrap(),
            r#"write its objects there as "v1""#,
        );
    }
    hub.wait_for_condition(&api_service, "Available", "True");
    wait_until(|| hub.try_kubectl("api-resources", ""), Result::is_ok).unwrap();
    hub.create(&[&build_kite(group, ns, "kite")]);
    hub.wait_for_field(&policy, "/status/applied", 3);
    assert_eq!(hub.get(&policy)["status"]["matched"], 3);
    assert_eq!(member1.get(&api_service)["spec"], spec);
    assert_eq!(
        (&member1.get(&crd)["spec"]["conversion"], &member1.get(&crd)["spec"]["versions"]),
        (&conversion, &crd["spec"]["versions"])
    );

    let mut changed_crd = crd.clone();
    changed_crd["spec"]["versions"][0]["storage"] = false.into();
    changed_crd["spec"]["versions"][1]["storage"] = true.into();
    assert_contains(
        hub.try_kubectl("apply --server-side -f -", &changed_crd.to_string()).unwrap_err(),
        "Delete the CRD on the hub",
    );
    hub.delete(&build_namespace(ns));
    hub.wait_for_absent(&build_namespace(ns));
}
