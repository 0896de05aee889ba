//! Failed lists, denied writes and deleted bookkeeping objects.

use crate::harness::*;

const CONTROLLER_MANAGER: &str = "regatta-controller-manager";
const ADMISSION: &str = "admissionregistration.k8s.io/v1";
const LEASE_HISTORY_ANNOTATION: &str = "multicluster.regatta.io/chronicle";

fn build_lease() -> Value {
    build_object("coordination.k8s.io/v1", "Lease", "karmada-system", CONTROLLER_MANAGER, json!({}))
}

/// Calls `action` repeatedly until the leader has renewed its Lease `count` times.
fn repeat_during_renewals(hub: &Server, count: usize, mut action: impl FnMut()) {
    for _ in 0..count {
        let before = hub.wait_for_present(&build_lease())["spec"]["renewTime"].take();
        let get_renew_time = || {
            action();
            hub.get(&build_lease())["spec"]["renewTime"].take()
        };
        wait_until(get_renew_time, |renew_time| *renew_time != before);
    }
}

/// Gives the hub every permission in member1, except on the resources in `forbidden`.
fn forbid_resources(member: &Server, forbidden: &[&str]) {
    let names = member.run_kubectl("api-resources --output name");
    let allowed = names.lines().filter(|name| !forbidden.contains(name));
    let build_rule = |name: &str| {
        let (resource, group) = name.split_once('.').unwrap_or((name, ""));
        json!({"apiGroups": [group], "resources": [resource], "verbs": ["*"]})
    };
    let rules: Value = allowed.map(build_rule).chain([json!({"nonResourceURLs": ["*"], "verbs": ["*"]})]).collect();
    let role_name = "karmada-controller-manager:karmada-member1";
    let role = build_object("rbac.authorization.k8s.io/v1", "ClusterRole", "", role_name, json!({}));
    member.patch(&role, json!({"rules": rules}));
}

/// No policy has needed the members' pods before, so the Clusters' summaries do not count them at first.
fn check_standalone_scheduler_waits_for_pod_usage(sandbox: &Sandbox) {
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("standalone");
    let _scheduler = sandbox.spawn_server("regatta-scheduler", &["--scheduler-name", "second"]);
    member1.create(&[&build_object("v1", "ServiceAccount", ns, "default", json!({}))]);
    for node in ["node1", "node2"] {
        let container = json!({"name": "app", "image": "web:1", "resources": {"requests": {"cpu": "64"}}});
        member1.create(&[&build_object(
            "v1",
            "Pod",
            ns,
            node,
            json!({"spec": {"nodeName": node, "containers": [container]}}),
        )]);
    }
    let template = build_deployment_with_cpu(ns, "web", 2, "1");
    let policy = with_spec(
        with_placement(build_policy_by_kind(ns, "p", &[&template], &[]), build_dynamic_placement()),
        json!({"schedulerName": "second"}),
    );
    hub.create(&[&template, &policy]);
    hub.wait_for_assignments(&template, "b2");
}

#[test]
fn failed_lists_make_capacity_and_unknown_copies_unknown() {
    let sandbox = start_sandbox("--no-pods --members 2");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("capacity");
    let cluster = build_cluster("member1");
    check_standalone_scheduler_waits_for_pod_usage(&sandbox);
    let existing = build_deployment(ns, "existing");
    let managed_metadata =
        json!({"labels": {well_known::MANAGED: "true"}, "annotations": {well_known::HUB_ID: "another-hub"}});
    member1.create(&[&merge_json(build_config_map(ns, "unknown"), json!({"metadata": managed_metadata}))]);
    hub.create(&[
        &with_placement(build_policy_by_kind(ns, "p", &[&existing], &[]), build_dynamic_placement()),
        &existing,
    ]);
    hub.wait_for_assignments(&existing, "a1 b1");

    for resource in ["resourcequotas", "nodes", "pods"] {
        sandbox.kill_process(CONTROLLER_MANAGER);
        forbid_resources(member1, &[resource, "configmaps"]);
        sandbox.restart_stopped_processes();
        let added = build_deployment(ns, resource);
        hub.create(&[&added]);
        hub.wait_for_assignments(&added, "b2");
        hub.wait_for_condition(&cluster, "CapacityUnknown", &format!("True ListFailed: cannot list {resource}: "));
        hub.wait_for_assignments(&existing, "a1 b1");
    }
    assert_eq!(hub.get(&cluster)["status"]["resourceSummary"], Value::Null);
    hub.wait_for_condition(
        &cluster,
        "UnknownCopies",
        "Unknown ScanFailed: cannot scan for unknown copies of configmaps",
    );

    forbid_resources(member1, &[]);
    hub.wait_for_object(&cluster, |current| format_condition(current, "CapacityUnknown").is_empty());
    hub.wait_for_condition(&cluster, "UnknownCopies", "True OfAnotherHub: hub another-hub has 1 there");
    let added = build_deployment(ns, "recovered");
    hub.create(&[&added]);
    hub.wait_for_assignments(&added, "a1 b1");
}

fn check_lease_edits_do_not_end_the_term(sandbox: &Sandbox) {
    let hub = &sandbox.hub;
    let lease = build_lease();
    let _standby = sandbox.spawn_server(CONTROLLER_MANAGER, &["--listen", "127.0.0.1:0"]);
    let acquire_time = hub.get(&lease)["spec"]["acquireTime"].take();
    let mut edit_count = 0;
    repeat_during_renewals(hub, 3, || {
        for _ in 0..20 {
            edit_count += 1;
            let annotations =
                json!({"example.test/count": edit_count.to_string(), LEASE_HISTORY_ANNOTATION: "invalid"});
            hub.patch(&lease, json!({"metadata": {"annotations": annotations}}));
        }
    });
    for _ in 0..2 {
        hub.delete(&lease);
        let spec = hub.wait_for_present(&lease)["spec"].take();
        assert_eq!((&spec["holderIdentity"], &spec["acquireTime"]), (&json!("sandbox"), &acquire_time));
    }
    assert!(!sandbox.read_controller_log().contains("lost the lease"));
}

#[test]
fn the_lease_can_be_edited_or_deleted_and_a_chart_with_webhooks_installed() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("lease");
    let template = build_config_map(ns, "settings");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&template], &[]), &template]);
    sandbox.wait_for_applied(&template);
    check_lease_edits_do_not_end_the_term(&sandbox);

    // The next leader has neither the Lease nor a cached copy of it, and does not observe the override's creation.
    sandbox.kill_process(CONTROLLER_MANAGER);
    hub.delete(&build_lease());
    let rule = json!({"overriders": {"labelsOverrider": [{"operator": "add", "value": {"overridden": "yes"}}]}});
    hub.create(&[&build_override_policy(ns, "label", rule)]);

    // With no controller manager, the interval between storing a webhook and examining it is unbounded.
    for command in ["install", "upgrade"] {
        sandbox.run_helm(&format!("{command} webhook ./webhook --namespace {ns}")).unwrap();
    }
    sandbox.restart_stopped_processes();
    member1.wait_for_field(&template, "/metadata/labels/overridden", "yes");
    for kind in ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"] {
        let configuration = build_object(ADMISSION, kind, "", "webhook", json!({}));
        hub.wait_for_field(&configuration, "/webhooks/0/matchConditions/0/expression", "false");
    }
    sandbox.run_helm(&format!("upgrade webhook ./webhook --namespace {ns}")).unwrap();
}

#[test]
fn a_webhook_of_the_hub_is_activated_once_its_service_exists_and_stays_active_through_updates() {
    let sandbox = get_shared_fleet();
    let hub = &sandbox.hub;
    let ns = sandbox.create_namespace("hub-webhook");
    let build_configuration = |timeout_seconds: i64| {
        let webhook = json!({
            "name": "own.test.example",
            "clientConfig": {"service": {"namespace": ns, "name": "own"}},
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
            "timeoutSeconds": timeout_seconds,
        });
        build_object(ADMISSION, "ValidatingWebhookConfiguration", "", ns, json!({"webhooks": [webhook]}))
    };
    let configuration = build_configuration(1);
    let created = hub.try_create(&configuration).unwrap();
    assert_eq!(created["webhooks"][0]["matchConditions"][0]["name"], well_known::INERT_CONDITION);

    let spec = json!({"type": "ExternalName", "externalName": "localhost"});
    hub.create(&[&build_object("v1", "Service", ns, "own", json!({"spec": spec}))]);
    hub.wait_for_field(&configuration, "/webhooks/0/matchConditions", Value::Null);
    let replaced = hub.try_kubectl("replace --output json -f -", &build_configuration(2).to_string()).unwrap();
    assert_eq!(serde_json::from_str::<Value>(&replaced).unwrap()["webhooks"][0]["matchConditions"], Value::Null);
}

fn check_denied_status_writes_back_off(sandbox: &Sandbox) {
    const MESSAGE: &str = "status writes are denied";
    let [hub, member1] = sandbox.get_servers();
    let rule = json!({
        "apiGroups": ["cluster.karmada.io"],
        "apiVersions": ["*"],
        "resources": ["clusters/status"],
        "operations": ["UPDATE"],
    });
    let validation = json!({"expression": "false", "message": MESSAGE});
    let policy_spec = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]});
    let binding_spec = json!({"policyName": "deny", "validationActions": ["Deny"]});
    let binding =
        build_object(ADMISSION, "ValidatingAdmissionPolicyBinding", "", "deny", json!({"spec": binding_spec}));
    hub.create(&[
        &build_object(ADMISSION, "ValidatingAdmissionPolicy", "", "deny", json!({"spec": policy_spec})),
        &binding,
    ]);
    let patch = r#"patch cluster member1 --subresource status --type merge --dry-run=server -p {\"status\":{}}"#;
    wait_until(|| hub.try_kubectl(patch, ""), |result| result.as_ref().is_err_and(|error| error.contains(MESSAGE)))
        .unwrap_err();

    member1.create(&[&build_object("v1", "Node", "", "node3", json!({}))]);
    let count_denials = || sandbox.read_controller_log().matches(MESSAGE).count();
    wait_until(count_denials, |count| *count > 0);
    // These span at least 6 s, in which retries at 5 Hz would be 30. With backoff, 15 take more than a minute.
    repeat_during_renewals(hub, 4, || {});
    assert!(count_denials() < 15, "{} writes were denied", count_denials());
    hub.delete(&binding);
    hub.wait_for_field(&build_cluster("member1"), "/status/nodeSummary/totalNum", 3);
}

#[test]
fn a_cluster_survives_denied_writes_frequent_edits_and_the_deletion_of_its_execution_namespace() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("registration");
    let cluster = build_cluster("member1");
    let [deleted_before, deleted_after] = ["before", "after"].map(|name| build_config_map(ns, name));
    hub.create(&[&build_policy_by_kind(ns, "p", &[&deleted_before], &[]), &deleted_before, &deleted_after]);
    for template in [&deleted_before, &deleted_after] {
        sandbox.wait_for_applied(template);
    }
    check_denied_status_writes_back_off(&sandbox);

    sandbox.set_member_frozen("member1", true);
    let mut edit_count = 0;
    let relabel_and_get_ready = || {
        edit_count += 1;
        hub.patch(&cluster, json!({"metadata": {"labels": {"count": edit_count.to_string()}}}));
        format_condition(&hub.get(&cluster), "Ready")
    };
    wait_until(relabel_and_get_ready, |ready| ready.starts_with("False ClusterNotReachable"));

    hub.delete(&deleted_before);
    hub.wait_for_absent(&build_binding_ref(&deleted_before));
    let execution_namespace = build_namespace("karmada-es-member1");
    let old_uid = get_uid(&hub.get(&execution_namespace)).to_owned();
    hub.delete(&execution_namespace);
    hub.delete(&deleted_after);
    hub.wait_for_object(&execution_namespace, |current| !current.is_null() && get_uid(current) != old_uid);
    hub.wait_for_absent(&build_binding_ref(&deleted_after));
    wait_until(|| hub.list(&build_config_map("karmada-es-member1", "any")).len(), |count| *count == 2);

    sandbox.set_member_frozen("member1", false);
    for template in [&deleted_before, &deleted_after] {
        member1.wait_for_absent(template);
    }
}
