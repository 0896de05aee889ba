//! Override policies.

use crate::harness::*;

fn build_registry_overrider(value: &str) -> Value {
    json!({"imageOverrider": [{"component": "Registry", "operator": "replace", "value": value}]})
}

#[test]
fn copies_follow_template_policy_and_cluster() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("overrides");
    let format_image = |host: &str, tag: &str| format!("{host}/team/web:{tag}@sha256:{}", "a".repeat(64));
    let web = merge_json(build_deployment(ns, "web"), build_image_patch(&format_image("old.example", "1")));
    let build_rule =
        |host| json!({"targetCluster": {"clusterNames": ["member1"]}, "overriders": build_registry_overrider(host)});
    let mirror = build_override_policy(ns, "mirror", build_rule("one.example"));
    hub.create(&[&mirror, &build_policy_by_kind(ns, "p", &[&web], &["member1", "member2"]), &web]);
    assert_eq!(
        member1.wait_for_field(&web, IMAGE_POINTER, format_image("one.example", "1"))["metadata"]["generation"],
        1
    );
    member2.wait_for_field(&web, IMAGE_POINTER, format_image("old.example", "1"));

    hub.patch(&web, build_image_patch(&format_image("old.example", "2")));
    member1.wait_for_field(&web, IMAGE_POINTER, format_image("one.example", "2"));
    hub.patch(&mirror, json!({"spec": {"overrideRules": [build_rule("two.example")]}}));
    member1.wait_for_field(&web, IMAGE_POINTER, format_image("two.example", "2"));

    let env_overrider = json!({
        "envOverrider": [{"name": "AT", "operator": "add", "value": "${cluster.name}/${cluster.labels.overrides}"}],
        "substituteClusterValues": true,
    });
    let cluster_selector = json!({"labelSelector": {"matchExpressions": [{"key": "overrides", "operator": "Exists"}]}});
    let cluster_override =
        build_override_policy("", ns, json!({"targetCluster": cluster_selector, "overriders": env_overrider}));
    hub.create(&[&with_spec(
        cluster_override,
        json!({"resourceSelectors": [merge_json(build_wildcard_selector(), json!({"namespace": ns}))]}),
    )]);
    for (label, expected) in
        [(json!("x"), json!("member2/x")), (json!("y"), json!("member2/y")), (Value::Null, Value::Null)]
    {
        hub.patch(&build_cluster("member2"), json!({"metadata": {"labels": {"overrides": label}}}));
        member2.wait_for_field(&web, "/spec/template/spec/containers/0/env/0/value", expected);
    }
    hub.delete(&mirror);
    member1.wait_for_field(&web, IMAGE_POINTER, format_image("old.example", "2"));
}

#[test]
fn an_override_that_fails_for_one_kind_keeps_its_last_good_copy_and_applies_to_the_other() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("failing-override");
    let web = build_deployment(ns, "web");
    let map = build_config_map(ns, "map");
    let policy = build_policy_by_kind(ns, "p", &[&web, &map], &["member1"]);
    hub.create(&[&policy, &web, &map]);
    member1.wait_for_present(&map);
    let replicas_override = build_override_policy(
        ns,
        "fewer",
        json!({"overriders": {"plaintext": [{"path": "/spec/replicas", "operator": "replace", "value": 1}]}}),
    );
    hub.create(&[&replicas_override]);
    member1.wait_for_field(&web, "/spec/replicas", 1);
    // kubectl waits for the template's 2 replicas, which the hub reports only with `replicaStatus: Scaled`.
    hub.wait_for_field(&web, "/status/readyReplicas", 1);
    hub.patch(&policy, json!({"spec": {"replicaStatus": "Scaled"}}));
    hub.run_kubectl("rollout status deployment/web -n failing-override --timeout 90s");

    let expected_error =
        "OverridePolicy fewer fails at spec.overrideRules[0]: plaintext[0]: /spec/replicas does not exist";
    hub.wait_for_condition(&build_binding_ref(&map), "FullyApplied", expected_error);
    hub.wait_for_condition(&policy, "Stalled", expected_error);
    hub.wait_for_event(ns, "ApplyOverridePolicyFailed", expected_error);
    hub.patch(&map, build_value_patch("2"));
    assert_contains(sandbox.run_regatta("wait -n failing-override configmap/map").unwrap_err(), expected_error);
    assert_eq!(member1.get(&map)["data"]["value"], "1");

    hub.patch(
        &replicas_override,
        json!({"spec": {"resourceSelectors": [{"apiVersion": "apps/v1", "kind": "Deployment"}]}}),
    );
    member1.wait_for_field(&map, "/data/value", "2");
    hub.wait_for_condition(&policy, "Stalled", "False");
}

#[test]
fn nothing_is_propagated_without_the_overrides_that_the_policy_depends_on() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("dependent-overrides");
    let web = build_deployment(ns, "web");
    let policy =
        with_spec(build_policy_by_kind(ns, "p", &[&web], &["member1"]), json!({"dependentOverrides": ["mirror"]}));
    hub.create(&[&policy, &web]);
    hub.wait_for_condition(&policy, "Ready", "False OverrideMissing: OverridePolicy mirror");
    assert!(hub.get(&build_binding_ref(&web)).is_null());

    let mirror = build_override_policy(ns, "mirror", json!({"overriders": build_registry_overrider("mirror.example")}));
    hub.create(&[&mirror]);
    assert_eq!(member1.wait_for_present(&web).pointer(IMAGE_POINTER).unwrap(), "mirror.example/web:1");
    hub.delete(&mirror);
    hub.wait_for_condition(
        &build_binding_ref(&web),
        "FullyApplied",
        "OverridePolicy mirror, which PropagationPolicy p names",
    );
    assert_eq!(member1.get(&web).pointer(IMAGE_POINTER).unwrap(), "mirror.example/web:1");
}

#[test]
fn a_namespaced_override_can_neither_grant_permissions_nor_change_the_namespace() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("override-bounds");
    let role = build_object("rbac.authorization.k8s.io/v1", "Role", ns, "role", json!({}));
    let map = build_config_map(ns, "map");
    let build_add_rule =
        |path, value: Value| json!({"overriders": {"plaintext": [{"path": path, "operator": "add", "value": value}]}});
    let escape = build_override_policy(
        ns,
        "escape",
        build_add_rule("/metadata", json!({"name": "map", "namespace": "default"})),
    );
    hub.create(&[&escape, &build_policy_by_kind(ns, "p", &[&role, &map], &["member1"]), &role, &map]);
    member1.wait_for_present(&role);
    hub.wait_for_condition(&build_binding_ref(&map), "FullyApplied", "/metadata/namespace may not be changed");
    assert!(member1.get(&map).is_null() && member1.get(&build_config_map("default", "map")).is_null());

    let grant = with_spec(
        build_override_policy(ns, "grant", build_add_rule("/rules", json!([]))),
        json!({"resourceSelectors": [{"apiVersion": role["apiVersion"], "kind": "Role"}]}),
    );
    assert_contains(hub.try_create(&grant).unwrap_err(), "use a ClusterOverridePolicy");
}

#[test]
fn a_registry_overrider_covers_init_containers_cron_jobs_and_replication_controllers() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("override-coverage");
    let pod_spec = merge_json(build_pod_spec("web:1"), json!({"initContainers": [{"name": "init", "image": "setup"}]}));
    let pod_template = json!({"metadata": {"labels": {"app": "web"}}, "spec": pod_spec});
    let job_spec = json!({"template": with_spec(pod_template.clone(), json!({"restartPolicy": "Never"}))});
    let cron_spec = json!({"schedule": "@yearly", "suspend": true, "jobTemplate": {"spec": job_spec}});
    let cron_job = build_object("batch/v1", "CronJob", ns, "web", json!({"spec": cron_spec}));
    let controller =
        build_object("v1", "ReplicationController", ns, "web", json!({"spec": {"template": pod_template}}));
    let rule = json!({"overriders": build_registry_overrider("mirror.example")});
    let mirror = build_override_policy(ns, "mirror", rule.clone());
    let policy = build_policy_by_kind(ns, "p", &[&cron_job, &controller], &["member1"]);
    hub.create(&[&mirror, &policy, &cron_job, &controller]);
    for (template, pointer) in
        [(&cron_job, "/spec/jobTemplate/spec/template/spec"), (&controller, "/spec/template/spec")]
    {
        member1.wait_for_field(template, &format!("{pointer}/containers/0/image"), "mirror.example/web:1");
        member1.wait_for_field(template, &format!("{pointer}/initContainers/0/image"), "mirror.example/setup");
    }

    // An update that omits `allContainers`, as Karmada's typed clients do, keeps the stored value.
    const ALL_CONTAINERS: &str = "/spec/overrideRules/0/overriders/imageOverrider/0/allContainers";
    let mut disabled = hub.get(&mirror);
    *disabled.pointer_mut(ALL_CONTAINERS).unwrap() = false.into();
    hub.patch(&mirror, json!({"spec": disabled["spec"]}));
    member1.wait_for_field(&controller, "/spec/template/spec/initContainers/0/image", "setup");
    hub.patch(&mirror, json!({"spec": mirror["spec"]}));
    assert_eq!(hub.get(&mirror).pointer(ALL_CONTAINERS).unwrap(), false);

    let selectors = json!({"resourceSelectors": [{"apiVersion": "v1", "kind": "Pod", "namespace": ns}]});
    let cluster_mirror = hub.try_create(&with_spec(build_override_policy("", ns, rule), selectors)).unwrap();
    assert_eq!(cluster_mirror.pointer(ALL_CONTAINERS), Some(&json!(true)));
}
