use super::*;
use crate::{
    fixtures::{build_deployment, build_template, merge_json},
    json::nest_objects,
    yaml,
};
use serde_json::json;

fn build_override_policy(namespace: &str, name: &str, spec: Value) -> Arc<Override> {
    Arc::new(serde_json::from_value(json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec})).unwrap())
}

fn render_with_policies(template: &Template, policies: &[Arc<Override>]) -> Result<Value, String> {
    let cluster = json!({"metadata": {"name": "a", "labels": {"x.io/tier": "gold"}}, "spec": {"syncMode": "Push", "region": "eu"}});
    let cluster = serde_json::from_value(cluster).unwrap();
    let mut index = OverrideIndex::default();
    for policy in policies {
        index.insert(policy);
    }
    let mut object = template.to_object();
    index
        .apply_policies(&index.select_policies(template), template, &cluster, &mut object)
        .map_err(|error| error.to_string())?;
    Ok(object)
}

fn render_with_overriders(template: &Template, overriders: Value) -> Result<Value, String> {
    render_with_policies(
        template,
        &[build_override_policy("shop", "p", json!({"overrideRules": [{"overriders": overriders}]}))],
    )
}

fn build_pod_spec() -> Value {
    let env = json!([{"name": "A", "valueFrom": {}}, {"name": "B", "value": "$(A)"}]);
    json!({"containers": [{"name": "app", "image": "web:1", "args": ["x", "y", "x"], "env": env}], "initContainers": [{"name": "init", "image": "setup"}]})
}

#[test]
fn container_overriders_change_only_selected_containers() {
    let build_registry_overriders = |all: bool| json!({"imageOverrider": [{"component": "Registry", "operator": "replace", "value": "m.io", "allContainers": all}]});
    let build_args_overriders =
        |field: &str, name, operator| json!({field: [{"containerName": name, "operator": operator, "value": ["x"]}]});
    let build_env_overriders = |operator, name, container: Value| json!({"envOverrider": [{"operator": operator, "name": name, "value": "1", "containerName": container}]});
    let (a, b) = (&build_pod_spec()["containers"][0]["env"][0], &build_pod_spec()["containers"][0]["env"][1]);
    for (kind, overriders, pointer, expected) in [
        ("Job", build_registry_overriders(false), "/containers/0/image", json!("m.io/web:1")),
        ("Job", build_registry_overriders(false), "/initContainers/0/image", json!("setup")),
        ("Job", build_registry_overriders(true), "/initContainers/0/image", json!("m.io/setup")),
        ("CronJob", build_registry_overriders(false), "/containers/0/image", json!("m.io/web:1")),
        ("CronJob", build_registry_overriders(true), "/initContainers/0/image", json!("m.io/setup")),
        (
            "Job",
            build_args_overriders("argsOverrider", "app", "add"),
            "/containers/0/args",
            json!(["x", "y", "x", "x"]),
        ),
        ("Job", build_args_overriders("argsOverrider", "app", "remove"), "/containers/0/args", json!(["y"])),
        ("Job", build_args_overriders("commandOverrider", "app", "add"), "/containers/0/command", json!(["x"])),
        ("Job", build_args_overriders("commandOverrider", "other", "add"), "", build_pod_spec()),
        ("CronJob", build_args_overriders("argsOverrider", "app", "remove"), "/containers/0/args", json!(["y"])),
        (
            "CronJob",
            build_env_overriders("add", "A", Value::Null),
            "/containers/0/env",
            json!([{"name": "A", "value": "1"}, b]),
        ),
        (
            "Job",
            build_env_overriders("add", "C", Value::Null),
            "/containers/0/env",
            json!([a, b, {"name": "C", "value": "1"}]),
        ),
        (
            "Job",
            build_env_overriders("add", "C", Value::Null),
            "/initContainers",
            build_pod_spec()["initContainers"].clone(),
        ),
        (
            "Job",
            build_env_overriders("add", "C", "init".into()),
            "/initContainers/0/env",
            json!([{"name": "C", "value": "1"}]),
        ),
        ("Job", build_env_overriders("replace", "C", Value::Null), "", build_pod_spec()),
        ("Job", build_env_overriders("remove", "B", Value::Null), "/containers/0/env", json!([a])),
    ] {
        let spec_pointer =
            crate::kinds::pod_spec::get_pod_spec_pointer(&crate::object_key::GroupKind::new("batch", kind)).unwrap();
        let mut manifest = json!({});
        crate::json::set_field(&mut manifest, spec_pointer, build_pod_spec());
        let object = render_with_overriders(&build_template("batch/v1", kind, manifest), overriders.clone()).unwrap();
        assert_eq!(object.pointer(&format!("{spec_pointer}{pointer}")), Some(&expected), "{kind} {overriders}");
    }
}

#[test]
fn documents_and_metadata_are_patched() {
    let data = json!({"a.json": r#"{"b": 1, "a": [1]}"#, "a.yaml": "# note\nz: 1\nlog:\n  level: info\n"});
    let template =
        build_template("v1", "ConfigMap", json!({"metadata": {"labels": {"old": "1", "gone": "1"}}, "data": data}));
    let overriders = json!({
        "substituteClusterValues": true,
        "labelsOverrider": [
            {"operator": "add", "value": {"at": "${cluster.name}-${cluster.region}"}},
            {"operator": "replace", "value": {"old": "2", "absent": "2"}},
            {"operator": "remove", "value": {"gone": "other", "absent": ""}},
        ],
        "fieldOverrider": [
            {"fieldPath": "/data/a.json", "json": [{"subPath": "/a/-", "operator": "add", "value": {"tier": "${cluster.labels.x.io/tier}"}}]},
            {"fieldPath": "/data/a.yaml", "yaml": [{"subPath": "/log/level", "operator": "replace", "value": "${HOME}"}]},
        ],
    });
    let object = render_with_overriders(&template, overriders).unwrap();
    assert_eq!(object["metadata"]["labels"], json!({"at": "a-eu", "old": "2"}));
    assert_eq!(object["data"]["a.json"], r#"{"a":[1,{"tier":"gold"}],"b":1}"#);
    let rewritten = yaml::parse_documents(crate::json::get_str(&object["data"]["a.yaml"]).as_bytes()).unwrap();
    assert_eq!(rewritten, [json!({"log": {"level": "${HOME}"}, "z": 1})]);
}

#[test]
fn error_names_policy_rule_and_path() {
    let template = build_template("v1", "ConfigMap", json!({"data": {"two": "a: 1\n---\nb: 2", "text": "hunter2: ["}}));
    let build_plaintext_overriders = |operator, path| json!({"substituteClusterValues": true, "plaintext": [{"operator": operator, "path": path, "value": "x"}]});
    let build_field_overriders = |path, format: &str| json!({"fieldOverrider": [{"fieldPath": path, format: [{"subPath": "/a", "operator": "remove"}]}]});
    for (overriders, expected_message) in [
        (build_plaintext_overriders("replace", "/spec/replicas"), "plaintext[0]: /spec/replicas does not exist"),
        (build_plaintext_overriders("replace", "/metadata"), "/metadata/namespace may not be changed"),
        (
            build_plaintext_overriders("add", "/metadata/annotations/regatta.io~1hub-id"),
            "regatta.io/hub-id is reserved for Regatta",
        ),
        (build_field_overriders("/data", "json"), "fieldOverrider[0]: /data is not a string"),
        (
            build_field_overriders("/data/text", "json"),
            "fieldOverrider[0]: in /data/text: not valid JSON at line 1, column 1",
        ),
        (
            build_field_overriders("/data/two", "yaml"),
            "fieldOverrider[0]: in /data/two: contains several YAML documents, and only one can be changed",
        ),
        (
            json!({"imageOverrider": [{"component": "Tag", "operator": "remove", "predicate": {"path": "/data/text"}}]}),
            "imageOverrider[0]: /data/text is not a valid image reference",
        ),
        (
            merge_json(
                build_plaintext_overriders("add", ""),
                json!({"plaintext": [{"operator": "add", "path": "/a", "value": "${cluster.provider}"}]}),
            ),
            "the cluster has no value for ${cluster.provider}",
        ),
    ] {
        assert_eq!(
            render_with_overriders(&template, overriders).unwrap_err(),
            format!("OverridePolicy p fails at spec.overrideRules[0]: {expected_message}")
        );
    }
}

#[test]
fn sanitized_field_can_be_replaced() {
    let service = build_template("v1", "Service", json!({"spec": {"ports": [{"port": 80, "nodePort": 31000}]}}));
    let build_patch =
        |operator| json!({"plaintext": [{"operator": operator, "path": "/spec/ports/0/nodePort", "value": 30080}]});
    assert_eq!(
        render_with_overriders(&service, build_patch("replace")).unwrap()["spec"]["ports"][0]["nodePort"],
        30080
    );
    assert_eq!(render_with_overriders(&service, build_patch("remove")).unwrap(), service.to_object());
}

/// Builds a policy that appends its `name` to the list at `/trail`.
fn build_tracing_policy(
    namespace: &str,
    name: &str,
    selectors: &[Value],
    kind: &str,
    extra_spec: Value,
) -> Arc<Override> {
    let api_version = if kind == "Deployment" { "apps/v1" } else { "rbac.authorization.k8s.io/v1" };
    let selectors: Vec<_> = selectors
        .iter()
        .map(|selector| merge_json(json!({"apiVersion": api_version, "kind": kind}), selector.clone()))
        .collect();
    let overriders = json!({"plaintext": [{"operator": "add", "path": "/trail/-", "value": name}]});
    build_override_policy(
        namespace,
        name,
        merge_json(json!({"resourceSelectors": selectors, "overriders": overriders}), extra_spec),
    )
}

#[test]
fn policies_apply_in_order_of_increasing_specificity() {
    let build_policy = |namespace, name, selectors: &[Value], extra_spec| {
        build_tracing_policy(namespace, name, selectors, "Deployment", extra_spec)
    };
    let (by_name, by_label) = (json!({"name": "web"}), json!({"labelSelector": {"matchLabels": {"added": "yes"}}}));
    let label_overriders = json!({"overriders": {"labelsOverrider": [{"operator": "add", "value": {"added": "yes"}}]}});
    let policies = [
        build_policy("shop", "a-name", &[json!({}), by_name.clone()], json!({})),
        build_policy("shop", "b-label", &[by_label], json!({})),
        build_policy("shop", "d-all", &[], json!({})),
        build_policy("shop", "c-kind", &[json!({})], json!({})),
        build_policy("", "z-cluster", &[by_name], label_overriders),
        build_policy("other", "other-namespace", &[], json!({})),
        build_policy("shop", "other-cluster", &[], json!({"targetCluster": {"clusterNames": ["b"]}})),
    ];
    let object = render_with_policies(&build_deployment(json!({"trail": []})), &policies).unwrap();
    assert_eq!(object["trail"], json!(["z-cluster", "c-kind", "d-all", "b-label", "a-name"]));
}

#[test]
fn only_cluster_policies_apply_to_rbac_and_cluster_scoped_objects() {
    let build_policy = |namespace, name, selectors: &[Value]| {
        build_tracing_policy(namespace, name, selectors, "ClusterRole", json!({}))
    };
    let policies = [
        build_policy("shop", "own", &[]),
        build_policy("", "b-all", &[]),
        build_policy("", "a-name", &[json!({"name": "web"})]),
        build_policy("", "c-kind", &[json!({})]),
    ];
    let build_rbac_template = |kind, namespace| {
        build_template("rbac.authorization.k8s.io/v1", kind, json!({"metadata": {"namespace": namespace}, "trail": []}))
    };
    assert_eq!(
        render_with_policies(&build_rbac_template("Role", "shop"), &policies).unwrap()["trail"],
        json!(["b-all"])
    );
    assert_eq!(
        render_with_policies(&build_rbac_template("ClusterRole", ""), &policies).unwrap()["trail"],
        json!(["b-all", "c-kind", "a-name"])
    );
}

#[test]
fn every_overrider_stops_at_a_limit() {
    let text = "x".repeat(100_000);
    let containers = vec![json!({"name": "app", "image": "web"}); 100];
    let template =
        build_deployment(json!({"spec": {"template": {"spec": {"containers": containers}}}, "list": vec![0; 100_000]}));
    let add_nested =
        |index: usize| json!({"operator": "add", "path": "/a".repeat(100 * index + 1), "value": nest_objects(100)});
    let add_item = json!({"operator": "add", "path": "/list/-", "value": 1});
    let args_overriders = json!([{"containerName": "app", "operator": "add", "value": [text]}]);
    for (overriders, limit) in [
        (json!({"envOverrider": [{"operator": "add", "name": "A", "value": text}]}), "4 MiB"),
        (json!({"argsOverrider": args_overriders}), "4 MiB"),
        (json!({"commandOverrider": args_overriders}), "4 MiB"),
        (json!({"imageOverrider": [{"component": "Repository", "operator": "add", "value": text}]}), "4 MiB"),
        (json!({"plaintext": (0..50).map(add_nested).collect::<Value>()}), "120 nesting levels"),
        (json!({"plaintext": [{"operator": "add", "path": "/a", "value": vec![0; 250_000]}]}), "300000 values"),
        (json!({"plaintext": vec![add_item; 3000]}), "250000000 work units per copy"),
    ] {
        let error = render_with_overriders(&template, overriders).err().unwrap();
        assert!(error.ends_with(&format!("the result exceeds the limit of {limit}")), "{error}");
    }
}

#[test]
fn growth_accumulates_over_policies() {
    let build_policy = |index: usize| {
        let patch = json!({"operator": "add", "path": format!("/{index}"), "value": "x".repeat(1 << 20)});
        build_override_policy("shop", &format!("p{index}"), json!({"overriders": {"plaintext": [patch]}}))
    };
    let error = render_with_policies(&build_deployment(json!({})), &(0..9).map(build_policy).collect::<Vec<_>>())
        .err()
        .unwrap();
    assert_eq!(error, "OverridePolicy p3 fails at spec: the result exceeds the limit of 4 MiB");
}

#[test]
fn substitution_stops_at_the_size_limit() {
    let cluster = json!({"metadata": {"name": "a"}, "spec": {"syncMode": "Push", "region": "r".repeat(10_000)}});
    let patch = json!({"operator": "add", "path": "/a", "value": "${cluster.region}".repeat(10_000)});
    let overriders = serde_json::from_value(json!({"substituteClusterValues": true, "plaintext": [patch]})).unwrap();
    let result =
        substitute_cluster_values(&overriders, &serde_json::from_value(cluster).unwrap(), &mut Budget::default());
    assert_eq!(result.err().unwrap().to_string(), "substituteClusterValues: the result exceeds the limit of 4 MiB");
}

#[test]
fn string_data_is_merged_into_data_after_the_last_rule() {
    let template = build_template("v1", "Secret", json!({"data": {"a": "b2xk", "kept": "b2xk"}}));
    let build_rule =
        |path, value: Value| json!({"overriders": {"plaintext": [{"operator": "add", "path": path, "value": value}]}});
    let render = |rules: &[Value]| {
        render_with_policies(&template, &[build_override_policy("shop", "p", json!({"overrideRules": rules}))])
    };
    let object =
        render(&[build_rule("/stringData", json!({"a": "new"})), build_rule("/stringData/b", json!("é"))]).unwrap();
    assert_eq!(object["data"], json!({"a": "bmV3", "b": "w6k=", "kept": "b2xk"}));
    assert_eq!(object.get("stringData"), None);
    let error = render(&[build_rule("/stringData", json!({"pin": 1234}))]).unwrap_err();
    assert_eq!(error, "after the overrides: /stringData must map names to strings");
}

#[test]
fn unreadable_policy_fails_only_where_it_applies() {
    let overriders = json!({"plaintext": [{"operator": "add", "path": "/a", "value": nest_objects(200)}]});
    let too_deep = Some("OverridePolicy p exceeds the limit of 120 nesting levels");
    let build_selectors = |kind| json!([{"apiVersion": "apps/v1", "kind": kind}]);
    for (spec, expected) in [
        (json!({"overriders": overriders}), too_deep),
        (
            json!({"resourceSelectors": build_selectors("Deployment"), "overrideRules": [{"overriders": overriders}]}),
            too_deep,
        ),
        (json!({"resourceSelectors": build_selectors("DaemonSet"), "overriders": overriders}), None),
        (json!({"overrideRules": [{"targetCluster": {"clusterNames": ["b"]}, "overriders": overriders}]}), None),
        (json!({"resourceSelectors": 1}), Some("OverridePolicy p cannot be parsed")),
    ] {
        let manifest = json!({"metadata": {"namespace": "shop", "name": "p"}, "spec": spec});
        let parsed = parse_policy(&manifest.to_string()).unwrap();
        // A revision stores the spec, and must fail in the same way.
        let restored = build_override_policy("shop", "p", json!(parsed.spec));
        for policy in [Arc::new(parsed), restored] {
            assert_eq!(render_with_policies(&build_deployment(json!({})), &[policy]).err().as_deref(), expected);
        }
    }
}
