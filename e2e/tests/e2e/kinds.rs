//! Propagation of unusual names, custom kinds and cluster-specific field values.

use crate::harness::*;

const RBAC_API: &str = "rbac.authorization.k8s.io/v1";

#[test]
fn every_name_that_the_hub_accepts_propagates() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("names");
    let roles = ["team::reader", "Reader", "reader", "a:b", "a.b", "two words?#&é", "-"]
        .map(|name| build_object(RBAC_API, "Role", ns, name, json!({})));
    let templates: Vec<_> = roles.into_iter().chain([build_config_map(ns, &"a".repeat(253))]).collect();
    let policy = build_policy_by_kind(ns, "p", &[&templates[0], &templates[7]], &["member1"]);
    hub.create(&[&policy]);
    hub.create(&templates.iter().collect::<Vec<_>>());
    hub.wait_for_field(&policy, "/status/applied", templates.len());
    assert_eq!(hub.list(&build_binding_ref(&templates[2])).len(), templates.len());

    for template in &templates {
        assert_eq!(
            member1.get(template)["metadata"]["annotations"][well_known::TEMPLATE_UID],
            get_uid(&hub.get(template))
        );
        hub.delete(template);
        member1.wait_for_absent(template);
    }
    wait_until(|| hub.list(&build_binding_ref(&templates[2])), Vec::is_empty);
}

#[test]
fn a_cluster_scoped_role_propagates_without_the_hubs_aggregated_rules() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let rule = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]);
    let source_role = build_object(
        RBAC_API,
        "ClusterRole",
        "",
        "hub-only-part",
        json!({"metadata": {"labels": {"part-of": "whole"}}, "rules": rule}),
    );
    let aggregated_role = build_object(
        RBAC_API,
        "ClusterRole",
        "",
        "whole",
        json!({"aggregationRule": {"clusterRoleSelectors": [{"matchLabels": {"part-of": "whole"}}]}}),
    );
    hub.create(&[&source_role, &aggregated_role]);
    hub.wait_for_field(&aggregated_role, "/rules", rule);
    hub.create(&[&build_policy_by_name("", "whole", &aggregated_role, &["member1"])]);
    assert!(member1.wait_for_present(&aggregated_role)["rules"].is_null());
    hub.wait_for_field(&aggregated_role, "/metadata/annotations/clusterpropagationpolicy.karmada.io~1name", "whole");
}

#[test]
fn a_kind_installed_later_propagates_and_deleting_its_crd_deletes_no_instance() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("custom");
    let crd = build_crd("later.test.example");
    let build_beta_kite = |name| {
        build_object(
            "later.test.example/v1beta1",
            "Kite",
            ns,
            name,
            json!({"spec": {"tails": [{"colour": "red"}], "size": 1}}),
        )
    };
    let policy = build_policy_by_kind(ns, "p", &[&build_beta_kite("any")], &["member1"]);
    hub.create(&[&policy]);
    hub.wait_for_condition(&policy, "Selectable", "the hub does not serve");
    hub.create(&[&crd]);
    hub.wait_for_condition(&crd, "Established", "True");
    hub.create(&[&build_beta_kite("kept"), &build_beta_kite("deleted")]);
    hub.wait_for_condition(
        &build_binding_ref(&build_beta_kite("kept")),
        "Scheduled",
        "member1 does not serve later.test.example/v1beta1 Kite",
    );

    hub.create(&[&build_policy_by_name("", ns, &crd, &["member1", "member2"])]);
    hub.wait_for_field(&policy, "/status/applied", 2);
    member1.patch(&build_beta_kite("kept"), json!({"spec": {"size": 2}}));
    member1.wait_for_field(&build_beta_kite("kept"), "/spec/size", 1);
    hub.delete(&build_beta_kite("deleted"));
    member1.wait_for_absent(&build_beta_kite("deleted"));

    sandbox.wait_for_applied(&crd);
    hub.delete(&crd);
    member2.wait_for_absent(&crd);
    hub.wait_for_absent(&build_binding_ref(&crd));
    hub.wait_for_absent(&build_binding_ref(&build_beta_kite("kept")));
    assert!(is_released(&member1.get(&build_beta_kite("kept"))) && is_released(&member1.get(&crd)));
    assert!(member1.get(&crd)["metadata"]["deletionTimestamp"].is_null());
}

#[test]
fn each_member_allocates_its_own_addresses_and_ports() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("services");
    let build_service = |name, ports: Value| {
        build_object("v1", "Service", ns, name, json!({"spec": {"type": "NodePort", "ports": ports}}))
    };
    let build_ports =
        |node_port: u16| json!([{"name": "any", "port": 80}, {"name": "named", "port": 81, "nodePort": node_port}]);
    let web = build_service("web", build_ports(30_001));
    let allocated = hub.try_create(&web).unwrap()["spec"].take();
    let conflicting_service =
        build_service("squatter", json!([{"port": 80, "nodePort": allocated["ports"][0]["nodePort"]}]));
    member1.create(&[&with_spec(conflicting_service, json!({"clusterIP": allocated["clusterIP"]}))]);
    hub.create(&[&build_policy_by_kind(ns, "p", &[&web], &["member1"])]);
    let first = member1.wait_for_field(&web, "/spec/ports/1/nodePort", 30_001);

    hub.patch(&web, json!({"spec": {"ports": build_ports(30_002)}}));
    let second = member1.wait_for_field(&web, "/spec/ports/1/nodePort", 30_002);
    assert_eq!(
        (&second["spec"]["clusterIP"], &second["spec"]["ports"][0]),
        (&first["spec"]["clusterIP"], &first["spec"]["ports"][0])
    );
}

#[test]
fn a_service_account_keeps_the_members_token_and_pull_secrets() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("accounts");
    let build_pull_secrets =
        |names: &[&str]| json!({"imagePullSecrets": names.iter().map(|name| json!({"name": name})).collect::<Value>()});
    let account = build_object("v1", "ServiceAccount", ns, "app", build_pull_secrets(&["old"]));
    let token_fields = json!({
        "type": "kubernetes.io/service-account-token",
        "metadata": {"annotations": {"kubernetes.io/service-account.name": "app"}},
    });
    let token = merge_json(build_secret(ns, "app-token"), token_fields);
    hub.create(&[&build_policy_by_kind(ns, "p", &[&account, &token], &["member1"]), &account]);
    member1.wait_for_present(&account);
    hub.create(&[&token]);
    let [hub_data, member_data] = [hub, member1]
        .map(|server| server.wait_for_object(&token, |secret| secret["data"]["token"].is_string())["data"].take());
    assert!(hub_data["token"] != member_data["token"] && hub_data["ca.crt"] != member_data["ca.crt"]);

    member1.patch(&account, build_pull_secrets(&["old", "own"]));
    hub.patch(&account, build_pull_secrets(&["new"]));
    member1.wait_for_field(
        &account,
        "/imagePullSecrets",
        build_pull_secrets(&["new", "own"])["imagePullSecrets"].take(),
    );
}

#[test]
fn a_pod_is_updated_in_place_and_a_job_runs() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("pods");
    let pod = build_object("v1", "Pod", ns, "pod", json!({"spec": build_pod_spec("registry.invalid/web:1")}));
    let pod_spec = merge_json(build_pod_spec("task"), json!({"restartPolicy": "Never"}));
    let job = build_object("batch/v1", "Job", ns, "job", json!({"spec": {"template": {"spec": pod_spec}}}));
    let policy = build_policy_by_kind(ns, "p", &[&pod, &job], &["member1"]);
    hub.create(&[&policy, &pod, &job]);
    member1.wait_for_condition(&job, "Complete", "True");
    let first = member1.wait_for_field(&pod, "/status/containerStatuses/0/state/waiting/reason", "ImagePullBackOff");
    hub.wait_for_condition(&policy, "Ready", "Pod pods/pod is not healthy in member1");

    for image in ["web:2", "web:3"] {
        hub.patch(&pod, json!({"spec": build_pod_spec(image)}));
        assert_eq!(get_uid(&member1.wait_for_field(&pod, "/status/containerStatuses/0/image", image)), get_uid(&first));
    }
    hub.patch(&job, json!({"metadata": {"labels": {"new": "label"}}}));
    member1.wait_for_field(&job, "/metadata/labels/new", "label");
    hub.wait_for_field(&policy, "/status/healthy", 2);
}

#[test]
fn retained_replicas_keep_the_members_value() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("retained");
    let web =
        merge_json(build_deployment(ns, "web"), json!({"metadata": {"labels": {well_known::RETAIN_REPLICAS: "true"}}}));
    hub.create(&[&build_policy_by_kind(ns, "p", &[&web], &["member1"]), &web]);
    member1.wait_for_field(&web, "/spec/replicas", 2);
    member1.run_kubectl("scale deployment/web -n retained --replicas 3");
    hub.patch(&web, build_image_patch("web:2"));
    assert_eq!(member1.wait_for_field(&web, IMAGE_POINTER, "web:2")["spec"]["replicas"], 3);
}

#[test]
fn content_that_a_plain_apply_would_reject_is_propagated_intact() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("awkward");
    let every_character: String =
        ('\0'..='\u{2100}').chain(['\u{feff}', '\u{fffe}', '\u{ffff}', '\u{1f600}']).collect();
    let data = json!({"all": every_character, "spaced": "a \u{2028} b \u{85} c", "large": "x".repeat(900_000)});
    let map = merge_json(build_config_map(ns, "map"), json!({"data": data}));
    let mut web = build_deployment(ns, "web");
    web["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "A", "value": "1"}, {"name": "A", "value": "2"}]);
    hub.create(&[&build_policy_by_kind(ns, "p", &[&map, &web], &["member1"]), &map, &web]);
    assert!(member1.wait_for_present(&map)["data"] == map["data"]);
    member1.wait_for_field(&web, "/spec/template/spec/containers/0/env", json!([{"name": "A", "value": "2"}]));
}

#[test]
fn an_object_rejected_by_a_members_older_schema_is_applied_after_the_crd_update() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("schemas");
    let lenient = build_crd("schemas.test.example");
    let mut strict = build_crd("schemas.test.example");
    strict["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["required"] = json!(["missing"]);
    member1.create(&[&strict]);
    hub.create(&[&lenient]);
    hub.wait_for_condition(&lenient, "Established", "True");
    let kite = build_object("schemas.test.example/v1", "Kite", ns, "kite", json!({}));
    hub.create(&[&build_policy_by_kind(ns, "p", &[&kite], &["member1"]), &kite]);
    hub.wait_for_condition(&build_binding_ref(&kite), "FullyApplied", "missing: Required value");

    hub.create(&[&with_spec(
        build_policy_by_name("", ns, &lenient, &["member1"]),
        json!({"conflictResolution": "Overwrite"}),
    )]);
    member1.wait_for_present(&kite);
}
