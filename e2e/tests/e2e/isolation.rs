//! Redaction of Secret data, and isolation between namespaces.

use crate::harness::*;
use base64::{Engine, prelude::BASE64_STANDARD};

#[test]
fn a_member_error_that_quotes_a_secret_is_redacted() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("quoting");
    let api_version = "admissionregistration.k8s.io/v1";
    let constraints = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns}},
        "resourceRules": [{
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "resources": ["secrets"],
            "operations": ["CREATE"],
        }],
    });
    let validations =
        json!([{"expression": "false", "messageExpression": "'refused ' + string(object.data.password)"}]);
    member1.create(&[
        &build_object(
            api_version,
            "ValidatingAdmissionPolicy",
            "",
            ns,
            json!({"spec": {"matchConstraints": constraints, "validations": validations}}),
        ),
        &build_object(
            api_version,
            "ValidatingAdmissionPolicyBinding",
            "",
            ns,
            json!({"spec": {"policyName": ns, "validationActions": ["Deny"]}}),
        ),
    ]);
    let password = "correct-horse";
    let encoded = BASE64_STANDARD.encode("correct-horse");
    let build_password_secret =
        |name: &str| merge_json(build_secret(ns, name), json!({"stringData": {"password": password}}));
    let quotes_password = |result: &Result<String, String>| {
        result.as_ref().is_err_and(|error| error.contains(&encoded) || error.contains(password))
    };
    // The harness's own client would redact the message.
    let probe = build_password_secret("probe").to_string();
    wait_until(|| member1.try_kubectl("create --dry-run=server -f -", &probe), quotes_password).unwrap_err();

    let template = build_password_secret("login");
    let policy = build_policy_by_kind(ns, "p", &[&build_secret(ns, "any")], &["member1", "member2"]);
    hub.create(&[&policy]);
    hub.kubectl_apply(&template);
    hub.wait_for_condition(&policy, "Ready", "member1: the server returned 422");
    hub.wait_for_event(ns, "SyncWorkFailed", "withheld");
    let copy = sandbox.members[1].wait_for_field(&template, "/data/password", encoded.as_str());
    let outputs = [
        hub.run_kubectl("get pp,rb,events -n quoting -o json"),
        sandbox.read_controller_log(),
        copy["metadata"].to_string(),
    ];
    assert!(outputs.iter().all(|output| !output.contains(password) && !output.contains(&encoded)));
}

#[test]
fn a_forged_binding_affects_nothing_outside_its_namespace() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let victim = sandbox.create_namespace("victim");
    let tenant = sandbox.create_namespace("tenant");
    let login = build_secret(victim, "login");
    hub.create(&[&build_policy_by_kind(victim, "p", &[&login], &["member1"]), &login]);
    let before = [member1.wait_for_present(&login), member1.get(&build_namespace(victim))];

    let owner = build_config_map(tenant, "owner");
    let owner = hub.try_create(&owner).unwrap();
    let forge_binding = |name: &str, kind: &str, namespace: &str, target: &str| {
        let owners = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": get_uid(&owner)}]);
        let resource =
            json!({"apiVersion": "v1", "kind": kind, "namespace": namespace, "name": target, "uid": get_uid(&owner)});
        let metadata = json!({"ownerReferences": owners, "finalizers": ["karmada.io/binding-controller"]});
        let spec = json!({"resource": resource, "clusters": [{"name": "member1"}, {"name": "member2"}]});
        build_object(
            "work.karmada.io/v1alpha2",
            "ResourceBinding",
            tenant,
            name,
            json!({"metadata": metadata, "spec": spec}),
        )
    };
    for forged in [
        forge_binding("other", "Secret", victim, "login"),
        forge_binding("scope", "Namespace", tenant, victim),
        forge_binding("path", "Secret", tenant, "../../victim/secrets/login"),
    ] {
        hub.create(&[&forged]);
        hub.wait_for_condition(&forged, "Scheduled", "False InvalidBinding");
        hub.delete(&forged);
        hub.wait_for_absent(&forged);
    }
    assert_eq!([member1.get(&login), member1.get(&build_namespace(victim))], before);
    assert!(member2.get(&login).is_null());
}

#[test]
fn credentials_never_propagate_and_kube_system_needs_an_explicit_cluster_policy() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let credentials_policy =
        build_policy_by_name("", "credentials", &build_secret("karmada-cluster", "member2"), &["member1"]);
    let map = build_config_map("kube-system", "deliberate");
    let namespaced_policy = build_policy_by_name("kube-system", "casual", &map, &["member1"]);
    hub.create(&[&credentials_policy, &namespaced_policy, &map]);
    hub.wait_for_condition(
        &credentials_policy,
        "Selectable",
        "Secret karmada-cluster/member2: its namespace is the control plane's own",
    );
    hub.wait_for_condition(&namespaced_policy, "Selectable", "kube-* namespaces need a ClusterPropagationPolicy");
    assert!(member1.get(&build_secret("karmada-cluster", "member2")).is_null() && member1.get(&map).is_null());

    hub.create(&[&build_policy_by_name("", "deliberate", &map, &["member1"])]);
    member1.wait_for_present(&map);
    assert!(is_released(&member1.get(&build_namespace("kube-system"))));
}

#[test]
fn a_tenant_reads_and_writes_nothing_outside_its_namespace() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let victim = sandbox.create_namespace("bank");
    let ns = sandbox.create_namespace("lodger");
    let group = "lodger.example";
    let staged =
        json!({"rolloutStrategy": {"type": "Staged", "staged": {"stages": [{"name": "all", "approval": true}]}}});
    let victim_map = merge_json(build_config_map(victim, "vault"), build_value_patch("the-banks-own"));
    hub.create(&[
        &with_spec(build_policy_by_kind(victim, "p", &[&victim_map], &["member1"]), staged.clone()),
        &victim_map,
    ]);
    let before = member1.wait_for_present(&victim_map);
    let role_fields = json!({"rules": [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]});
    hub.create(&[&build_object("rbac.authorization.k8s.io/v1", "Role", ns, "all", role_fields)]);
    hub.run_kubectl(&format!("create rolebinding all -n {ns} --role all --user lodger"));
    let apply_as_tenant =
        |object: &Value| hub.try_kubectl("apply --as lodger --server-side --force-conflicts -f -", &object.to_string());

    let map = build_config_map(ns, "vault");
    let cross_namespace_policy = build_policy_by_name(ns, "reach", &victim_map, &["member2"]);
    wait_until(|| apply_as_tenant(&map), Result::is_ok).unwrap();
    assert_contains(apply_as_tenant(&cross_namespace_policy).unwrap_err(), "spec.resourceSelectors[0].namespace");
    let namespace_rule =
        json!({"overriders": {"plaintext": [{"operator": "replace", "path": "/metadata/namespace", "value": victim}]}});
    let selectors = json!({"resourceSelectors": cross_namespace_policy["spec"]["resourceSelectors"]});
    for forbidden_object in [
        with_spec(build_override_policy(ns, "reach", json!({"overriders": {}})), selectors),
        build_override_policy(ns, "move", namespace_rule),
        build_policy_by_name("", "reach", &victim_map, &["member2"]),
        build_customization(group, &[("retention", "function Retain(desired) return desired end")]),
    ] {
        assert!(apply_as_tenant(&forbidden_object).is_err(), "{forbidden_object}");
    }
    for path in [
        "/apis/work.karmada.io/v1alpha1/works",
        "/apis/cluster.karmada.io/v1alpha1/clusters/member1/proxy/api",
        "/apis/search.karmada.io/v1alpha1/search/cache/api/v1/configmaps",
    ] {
        assert_contains(hub.try_kubectl(&format!("get --as lodger --raw {path}"), "").unwrap_err(), "orbidden");
    }

    // An admin's script returns a dependency in whichever namespace the tenant's object specifies.
    let lua = "function GetDependencies(o) return {{apiVersion = 'v1', kind = 'ConfigMap', namespace = o.spec.from, \
        name = 'vault'}} end";
    sandbox.install_crd(&build_crd(group));
    hub.create(&[&build_customization(group, &[("dependencyInterpretation", lua)])]);
    let kite = with_spec(build_kite(group, ns, "kite"), json!({"from": victim}));
    let dependency_spec = json!({"propagateDeps": true});
    apply_as_tenant(&with_spec(build_policy_by_kind(ns, "kites", &[&kite], &["member2"]), dependency_spec)).unwrap();
    apply_as_tenant(&kite).unwrap();
    hub.wait_for_event(ns, "GetDependenciesFailed", "must be in its template's namespace");

    // The tenant edits its own binding to reference the victim's revision, and the victim's object as a dependency.
    apply_as_tenant(&with_spec(build_policy_by_kind(ns, "maps", &[&map], &["member2"]), staged)).unwrap();
    sandbox.wait_for_applied(&map);
    hub.patch(&map, build_value_patch("2"));
    hub.wait_for_field(&build_binding_ref(&map), "/spec/rollout/revisions/1/number", 2);
    let victim_revision = hub.get(&build_binding_ref(&victim_map))["spec"]["rollout"]["revisions"][0]["content"].take();
    let dependencies =
        json!([{"apiVersion": "v1", "kind": "ConfigMap", "namespace": victim, "name": "vault"}]).to_string();
    let patch = json!([
        {"op": "replace", "path": "/spec/rollout/revisions/0/content", "value": victim_revision},
        {"op": "add", "path": "/spec/propagateDeps", "value": true},
        {"op": "add", "path": "/metadata/annotations/resourcebinding.karmada.io~1dependencies", "value": dependencies},
    ]);
    hub.run_kubectl(&format!("patch rb vault-configmap -n {ns} --as lodger --type json -p '{patch}'"));
    hub.wait_for_condition(&build_binding_ref(&map), "FullyApplied", "revision 1");
    wait_until(|| format_condition(&hub.get(&build_binding_ref(&map)), "Ready"), |ready| ready.contains("Stalled"));

    let visible =
        format!("{}{}", hub.run_kubectl(&format!("get rb,pp,cm,events -n {ns} -o json")), json!(member2.list(&map)));
    assert!(
        !visible.contains("the-banks-own") && member2.get(&victim_map).is_null() && member1.get(&victim_map) == before
    );
}
