//! Secret data and proxy credentials reach only those who may read the Secret.

use crate::harness::*;
use base64::{Engine, prelude::BASE64_STANDARD};

const PASSWORD: &str = "correct-horse-battery";

fn build_password_secret(namespace: &str, name: &str, password: &str) -> Value {
    merge_json(build_secret(namespace, name), json!({"stringData": {"password": password}}))
}

fn contains_password(text: &str) -> bool {
    text.contains(PASSWORD) || text.contains(&BASE64_STANDARD.encode(PASSWORD))
}

#[track_caller]
fn assert_redacted(text: &str, expected_parts: &[&str]) {
    assert!(!contains_password(text), "{text}");
    for substring in expected_parts {
        assert_contains(text, substring);
    }
}

/// Registers a webhook for the Secrets that `selectors` match. It quotes the old and the new object: in a warning if
/// the new one has the label `allow`, and otherwise in a denial.
fn register_quoting_webhook(server: &Server, name: &str, selectors: Value) -> Value {
    let client_config = serve_webhook(|request| {
        let quote = format!("{} {}", request["oldObject"]["data"], request["object"]["data"]);
        if request["object"]["metadata"]["labels"]["allow"].is_string() {
            return json!({"allowed": true, "warnings": [quote]});
        }
        json!({"allowed": false, "status": {"code": 403, "message": format!("first line\n{quote}")}})
    });
    let webhook = json!({
        "name": "quote.test.example",
        "clientConfig": client_config,
        "rules": [{
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "resources": ["secrets"],
            "operations": ["CREATE", "UPDATE"],
        }],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    });
    // The label hides it from other tests' policies, which would make it inert on the hub.
    let content =
        json!({"metadata": {"labels": {well_known::CLAIMED_BY: "test"}}, "webhooks": [merge_json(webhook, selectors)]});
    let configuration =
        build_object("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "", name, content);
    server.create(&[&configuration]);
    configuration
}

#[test]
fn plan_and_apply_report_the_error_without_quoting_a_secret() {
    let sandbox = get_shared_sandbox();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("redacted-commands");
    let run_command = |command: &str, objects: &[&Value]| {
        sandbox.write_manifests("redacted.yaml", objects);
        sandbox.run_regatta(&format!("{command} -f redacted.yaml"))
    };
    hub.kubectl_apply(&build_password_secret(ns, "stored", PASSWORD));
    for name in ["stored", "new"] {
        let unquoted = merge_json(build_password_secret(ns, name, PASSWORD), json!({"stringData": {"pin": 735_194}}));
        for command in ["plan", "plan --offline", "plan --server-side", "apply"] {
            let output = run_command(command, &[&unquoted]).unwrap_err();
            assert_redacted(&output, &["redacted.yaml, line 2", "stringData.pin is not a string"]);
            assert!(!output.contains("735194"), "{output}");
        }
        // The API server quotes the patch, or the whole object, when it cannot decode another field.
        let mistyped = merge_json(build_password_secret(ns, name, PASSWORD), json!({"immutable": "yes"}));
        for command in ["plan", "apply"] {
            assert_redacted(&run_command(command, &[&mistyped]).unwrap_err(), &["redacted.yaml, line 2", "withheld"]);
        }
    }

    let selector = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns}}});
    let configuration = register_quoting_webhook(hub, ns, selector);
    let probe = build_password_secret(ns, "probe", PASSWORD).to_string();
    let create_probe = || hub.try_kubectl("create --dry-run=server -f -", &probe);
    wait_until(create_probe, |result| result.as_ref().is_err_and(|error| contains_password(error))).unwrap_err();
    let denial = r#"admission webhook "quote.test.example" denied the request"#;
    // For `stored`, the password is only in the old object, which is in none of the files.
    for denied in [build_password_secret(ns, "new", PASSWORD), build_password_secret(ns, "stored", "other")] {
        for command in ["plan", "plan --server-side", "apply", "apply --dry-run=server"] {
            assert_redacted(&run_command(command, &[&denied]).unwrap_err(), &["redacted.yaml, line 2", denial]);
        }
    }
    let invalid = merge_json(build_config_map(ns, "invalid"), json!({"data": {"bad key": "1"}}));
    let output = run_command("apply", &[&invalid, &build_password_secret(ns, "new", PASSWORD)]).unwrap_err();
    assert_redacted(&output, &[r#"Invalid value: "bad key""#, r#"Secret "new""#, denial]);
    let allowed =
        merge_json(build_password_secret(ns, "allowed", PASSWORD), json!({"metadata": {"labels": {"allow": "true"}}}));
    assert_redacted(&run_command("apply", &[&allowed]).unwrap(), &["secret/allowed created", "warnings are withheld"]);
    hub.delete(&configuration);
}

#[test]
fn works_and_search_show_secret_data_only_to_a_caller_who_may_get_the_secret() {
    let sandbox = get_shared_sandbox();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("redacted-views");
    let hidden = build_password_secret(ns, "hidden", PASSWORD);
    let visible = build_password_secret(ns, "visible", "shown");
    let rule = json!({"overriders": {"annotationsOverrider": [{"operator": "add", "value": {"copy": PASSWORD}}]}});
    let selectors = json!({"resourceSelectors": [{"apiVersion": "v1", "kind": "Secret", "name": "hidden"}]});
    hub.create(&[
        &with_spec(build_override_policy(ns, "o", rule), selectors),
        &build_policy_by_kind(ns, "p", &[&hidden], &["member3"]),
    ]);
    for template in [&hidden, &visible] {
        hub.kubectl_apply(template);
        sandbox.wait_for_applied(template);
    }
    // Its last-applied annotation has the password too.
    member1.kubectl_apply(&build_password_secret(ns, "own", PASSWORD));
    let selectors = json!([{"apiVersion": "v1", "kind": "Secret", "namespace": ns}]);
    let spec = json!({"targetCluster": {"clusterNames": ["member1", "member3"]}, "resourceSelectors": selectors});
    let registry = build_object("search.karmada.io/v1alpha1", "ResourceRegistry", "", ns, json!({"spec": spec}));
    hub.create(&[&registry]);

    let user = "view-reader";
    hub.grant_permission(
        user,
        user,
        json!({"apiGroups": ["work.karmada.io", "search.karmada.io"], "resources": ["*"], "verbs": ["*"]}),
    );
    let rule = json!({"apiGroups": [""], "resources": ["secrets"], "resourceNames": ["visible"], "verbs": ["get"]});
    hub.grant_permission("visible-secret-reader", user, rule);
    let get_as_user = |path: &str, accept: &str| {
        hub.send_request(&format!("GET {path}"), &[("impersonate-user", user), ("accept", accept)], &Value::Null)
    };
    let works = "/apis/work.karmada.io/v1alpha1/namespaces/karmada-es-member3/works";
    let work_name =
        get_str(&sandbox.members[2].get(&hidden)["metadata"]["annotations"][well_known::WORK_NAME]).to_owned();
    let [cache, proxying] = ["search/cache", "proxying/karmada/proxy"]
        .map(|root| format!("/apis/search.karmada.io/v1alpha1/{root}/api/v1/namespaces/{ns}/secrets"));
    let table = "application/json;as=Table;g=meta.k8s.io;v=v1";
    let metadata = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
    let visible_data = BASE64_STANDARD.encode("shown");
    for (collection, name) in [(works, work_name.as_str()), (&cache, "hidden"), (&proxying, "own")] {
        let object_path = format!("{collection}/{name}");
        wait_until(|| hub.send_get(&object_path).body.to_string(), |body| contains_password(body));
        let list = wait_until(
            || get_as_user(collection, "application/json").body.to_string(),
            |body| body.contains(&visible_data),
        );
        assert_redacted(&list, &[well_known::REDACTED, name]);
        for (path, accept) in [
            (object_path.clone(), "application/json"),
            (format!("{object_path}?includeObject=Object"), table),
            (format!("{collection}?includeObject=Object"), table),
            (collection.to_owned(), table),
            (collection.to_owned(), metadata),
        ] {
            let response = get_as_user(&path, accept);
            assert_eq!(response.code, 200, "{path}");
            assert_redacted(&response.body.to_string(), &[name]);
        }
        let guess = format!("{collection}?fieldSelector=data.password%3Dguess");
        assert_eq!((get_as_user(&guess, "application/json").code, hub.send_get(&guess).code), (403, 200));
        let watch = format!("get --as {user} --raw '{collection}?watch=true&fieldSelector=metadata.name%3D{name}'");
        assert_redacted(
            &RunningCommand::start(hub.build_kubectl_command(&watch)).wait_for_line(&["ADDED"]),
            &[well_known::REDACTED],
        );
    }
    let redacted = get_as_user(&format!("{proxying}/own"), "application/json").body;
    let response = hub.send_request(&format!("PUT {proxying}/own"), &[], &redacted);
    assert_contains(get_str(&response.body["message"]), "cannot be written back");
    hub.delete(&registry);
}

#[test]
fn proxy_credentials_are_stored_in_the_secret_and_a_denied_revision_is_not_logged() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("proxied");
    let cluster = build_cluster("member1");
    let map = build_config_map(ns, "map");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&map], &[]), &map]);
    let address = start_forward_proxy(member1.get_port(), "x-pass: correct-horse-battery");
    let basic = format!("basic {}", BASE64_STANDARD.encode(format!("user:{PASSWORD}")).to_lowercase());
    let login_address = start_forward_proxy(member1.get_port(), basic.leak());
    let assert_connected = |step: &str, address: std::net::SocketAddr| {
        let stored = hub.get(&cluster);
        assert_redacted(&stored.to_string(), &[]);
        assert_eq!(stored["spec"]["proxyURL"], format!("http://{address}"));
        hub.patch(&map, build_value_patch(step));
        member1.wait_for_field(&map, "/data/value", step);
        wait_until(|| hub.send_get(&format!("{}/version", get_proxy_path("member1"))).code, |code| *code == 200);
    };
    let run_doctor = || sandbox.run_regatta("doctor").unwrap_or_else(|output| output);

    sandbox
        .run_regatta(&format!("join member1 --proxy-url http://{address} --proxy-header X-Pass={PASSWORD}"))
        .unwrap();
    assert_connected("joined", address);
    sandbox.run_regatta("join member1").unwrap();
    // A rotation succeeds only after a new connection through the proxy.
    sandbox.run_regatta("rotate member1").unwrap();
    assert_connected("joined again", address);
    sandbox.run_regatta(&format!("rotate member1 --proxy-url http://user:{PASSWORD}@{login_address}")).unwrap();
    assert_connected("rotated", login_address);
    assert!(!run_doctor().contains("proxy credentials"));

    let spec = json!({"proxyURL": format!("http://user:{PASSWORD}@{address}"), "proxyHeader": {"X-Pass": PASSWORD}});
    let last_applied = json!({"kubectl.kubernetes.io/last-applied-configuration": json!({"spec": spec}).to_string()});
    hub.patch(&cluster, json!({"metadata": {"annotations": last_applied}, "spec": spec}));
    assert_redacted(&run_doctor(), &["proxy credentials", "regatta rotate member1"]);
    sandbox.run_regatta("rotate member1").unwrap();
    assert_connected("moved", address);
    assert!(!run_doctor().contains("proxy credentials"));

    // The revision of a staged Deployment is stored in a Secret, with the Secrets that it uses.
    let selector =
        json!({"objectSelector": {"matchExpressions": [{"key": well_known::REVISION, "operator": "Exists"}]}});
    register_quoting_webhook(hub, "revisions", selector);
    let probe = merge_json(build_secret(ns, "probe"), json!({"metadata": {"labels": {well_known::REVISION: "true"}}}))
        .to_string();
    wait_until(|| hub.try_kubectl("create --dry-run=server -f -", &probe), Result::is_err).unwrap_err();
    let web = build_deployment(ns, "web");
    let strategy = json!({"rolloutStrategy": {"type": "Staged", "staged": {"stages": [{"name": "all"}]}}});
    let staged = with_spec(build_policy_by_kind(ns, "staged", &[&web], &[]), strategy);
    hub.create(&[&staged, &web]);
    let log = wait_until(|| sandbox.read_controller_log(), |log| log.contains("quote.test.example"));
    let reports = [log, hub.run_kubectl("get pp,rb,events -n proxied -o json")].concat();
    assert!(reports.contains("withheld") && !reports.contains("first line"), "{reports}");
}
