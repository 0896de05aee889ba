//! Manifest builders and accessors for JSON objects.

use super::{Value, json, well_known};

pub fn merge_json(mut base: Value, patch: Value) -> Value {
    json_patch::merge(&mut base, &patch);
    base
}

/// Builds a manifest and merges `fields` into it. It is cluster-scoped if `namespace` is empty.
pub fn build_object(api_version: &str, kind: &str, namespace: &str, name: &str, fields: Value) -> Value {
    let metadata = json!({"name": name, "namespace": (!namespace.is_empty()).then_some(namespace)});
    let type_meta = json!({"apiVersion": api_version, "kind": kind});
    let object = merge_json(type_meta, json!({"metadata": metadata}));
    merge_json(object, fields)
}

pub fn build_namespace(name: &str) -> Value {
    build_object("v1", "Namespace", "", name, json!({}))
}

pub fn build_cluster(name: &str) -> Value {
    build_object("cluster.karmada.io/v1beta1", "Cluster", "", name, json!({}))
}

pub fn build_config_map(namespace: &str, name: &str) -> Value {
    build_object("v1", "ConfigMap", namespace, name, json!({"data": {"value": "1"}}))
}

pub fn build_secret(namespace: &str, name: &str) -> Value {
    build_object("v1", "Secret", namespace, name, json!({}))
}

pub fn build_pod_spec(image: &str) -> Value {
    json!({"containers": [{"name": "app", "image": image}]})
}

pub fn build_deployment(namespace: &str, name: &str) -> Value {
    let pod_template = json!({"metadata": {"labels": {"app": name}}, "spec": build_pod_spec("web:1")});
    build_object(
        "apps/v1",
        "Deployment",
        namespace,
        name,
        json!({"spec": {"replicas": 2, "selector": {"matchLabels": {"app": name}}, "template": pod_template}}),
    )
}

/// Builds an `apps/v1` workload of `kind`, with the spec of [`build_deployment`].
pub fn build_workload(kind: &str, namespace: &str, name: &str) -> Value {
    let spec = if kind == "DaemonSet" { json!({"replicas": null}) } else { json!({}) };
    merge_json(build_deployment(namespace, name), json!({"kind": kind, "spec": spec}))
}

pub fn build_job(namespace: &str, name: &str) -> Value {
    let pod_spec = merge_json(build_pod_spec("task"), json!({"restartPolicy": "Never"}));
    build_object("batch/v1", "Job", namespace, name, json!({"spec": {"template": {"spec": pod_spec}}}))
}

/// Builds the CRD of the test kind Kite in `group`. Its schema accepts any fields.
pub fn build_crd(group: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let versions =
        ["v1", "v1beta1"].map(|name| json!({"name": name, "served": true, "storage": name == "v1", "schema": schema}));
    let spec = json!({
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": "Kite", "plural": "kites"},
        "versions": versions,
    });
    build_object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        "",
        &format!("kites.{group}"),
        json!({"spec": spec}),
    )
}

/// Builds the CRD of [`build_crd`] with the status and scale subresources. The replica count is the field `size`.
pub fn build_scalable_crd(group: &str) -> Value {
    let mut crd = build_crd(group);
    crd["spec"]["versions"][0]["subresources"] =
        json!({"status": {}, "scale": {"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"}});
    crd
}

pub fn build_kite(group: &str, namespace: &str, name: &str) -> Value {
    build_object(&format!("{group}/v1"), "Kite", namespace, name, json!({"spec": {"size": 2}}))
}

pub fn build_autoscaler(target: &Value) -> Value {
    let metadata = &target["metadata"];
    let kind = get_str(&target["kind"]);
    let spec = json!({
        "scaleTargetRef": {"apiVersion": target["apiVersion"], "kind": kind, "name": metadata["name"]},
        "maxReplicas": 9,
    });
    build_object(
        "autoscaling/v2",
        "HorizontalPodAutoscaler",
        get_str(&metadata["namespace"]),
        &kind.to_lowercase(),
        json!({"spec": spec}),
    )
}

/// Builds an OverridePolicy with one `rule` and no selectors, or a ClusterOverridePolicy if `namespace` is empty.
pub fn build_override_policy(namespace: &str, name: &str, rule: Value) -> Value {
    let kind = if namespace.is_empty() { "ClusterOverridePolicy" } else { "OverridePolicy" };
    build_object("policy.karmada.io/v1alpha1", kind, namespace, name, json!({"spec": {"overrideRules": [rule]}}))
}

/// Builds the entry of `templates` that makes [`build_policy_by_kind`] select every namespaced kind.
pub fn build_wildcard_selector() -> Value {
    json!({"apiVersion": "*", "kind": "*"})
}

/// Builds a merge patch that sets a Deployment's image.
pub fn build_image_patch(image: &str) -> Value {
    json!({"spec": {"template": {"spec": build_pod_spec(image)}}})
}

pub const IMAGE_POINTER: &str = "/spec/template/spec/containers/0/image";

/// Builds a merge patch that sets a ConfigMap's `data.value`.
pub fn build_value_patch(value: &str) -> Value {
    json!({"data": {"value": value}})
}

/// Builds a merge patch that sets a policy's `clusterAffinity.clusterNames`.
pub fn build_clusters_patch(names: &[&str]) -> Value {
    json!({"spec": {"placement": {"clusterAffinity": {"clusterNames": names}}}})
}

/// Builds a PropagationPolicy that selects every object of the kinds of `templates`, or a ClusterPropagationPolicy if
/// `namespace` is empty.
pub fn build_policy_by_kind(namespace: &str, name: &str, templates: &[&Value], clusters: &[&str]) -> Value {
    let selectors: Vec<_> = templates
        .iter()
        .map(|template| json!({"apiVersion": template["apiVersion"], "kind": template["kind"]}))
        .collect();
    let spec = merge_json(json!({"spec": {"resourceSelectors": selectors}}), build_clusters_patch(clusters));
    build_object("policy.karmada.io/v1alpha1", well_known::get_scope_keys(namespace).policy_kind, namespace, name, spec)
}

/// Builds a policy that selects only `template`.
pub fn build_policy_by_name(namespace: &str, name: &str, template: &Value, clusters: &[&str]) -> Value {
    let mut policy = build_policy_by_kind(namespace, name, &[template], clusters);
    let metadata = &template["metadata"];
    let selector = &mut policy["spec"]["resourceSelectors"][0];
    *selector = merge_json(selector.take(), json!({"name": metadata["name"], "namespace": metadata["namespace"]}));
    policy
}

pub fn with_placement(policy: Value, placement: Value) -> Value {
    with_spec(policy, json!({"placement": placement}))
}

/// Builds a placement that divides replicas by static `weights`. The first weight is member1's.
pub fn build_weighted_placement(weights: &[i64]) -> Value {
    let build_rule = |(number, weight): (i32, &i64)| {
        json!({
            "targetCluster": {"clusterNames": [format!("member{number}")]},
            "weight": weight,
        })
    };
    let rules: Vec<_> = (1..).zip(weights).map(build_rule).collect();
    json!({"replicaScheduling": {"replicaSchedulingType": "Divided", "weightPreference": {"staticWeightList": rules}}})
}

/// Builds a placement that divides replicas by each cluster's available replicas.
pub fn build_dynamic_placement() -> Value {
    json!({
        "replicaScheduling": {
            "replicaSchedulingType": "Divided",
            "weightPreference": {"dynamicWeight": "AvailableReplicas"},
        },
    })
}

pub fn build_single_cluster_placement() -> Value {
    json!({"spreadConstraints": [{"spreadByField": "cluster", "maxGroups": 1}]})
}

pub fn build_replicas_patch(replica_count: i64) -> Value {
    json!({"spec": {"replicas": replica_count}})
}

/// Builds a Deployment of `replica_count` pods that each request `cpu`.
pub fn build_deployment_with_cpu(namespace: &str, name: &str, replica_count: i64, cpu: &str) -> Value {
    let mut deployment = merge_json(build_deployment(namespace, name), build_replicas_patch(replica_count));
    deployment["spec"]["template"]["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": cpu}});
    deployment
}

/// Builds a ResourceInterpreterCustomization for the Kites of `group`. `scripts` holds pairs of a field of
/// `spec.customizations` and its Lua source.
pub fn build_customization(group: &str, scripts: &[(&str, &str)]) -> Value {
    let scripts: Value = scripts.iter().map(|(field, script)| (*field, json!({"luaScript": script}))).collect();
    let spec = json!({"target": {"apiVersion": format!("{group}/v1"), "kind": "Kite"}, "customizations": scripts});
    build_object("config.karmada.io/v1alpha1", "ResourceInterpreterCustomization", "", group, json!({"spec": spec}))
}

/// Formats a binding's `spec.clusters` as a letter and a replica count each: `a3 b7` means 3 replicas in member1 and 7
/// in member2.
pub fn format_assignments(binding: &Value) -> String {
    let format_target = |target: &Value| {
        let number: u8 = get_str(&target["name"]).trim_start_matches("member").parse().unwrap();
        let letter = char::from(b'a' + number - 1);
        match target["replicas"].as_i64() {
            Some(replica_count) => format!("{letter}{replica_count}"),
            None => letter.to_string(),
        }
    };
    get_items(&binding["spec"]["clusters"]).iter().map(format_target).collect::<Vec<_>>().join(" ")
}

pub fn with_spec(object: Value, spec: Value) -> Value {
    merge_json(object, json!({"spec": spec}))
}

/// Builds a manifest that identifies the binding of `template`, assuming the default binding name.
pub fn build_binding_ref(template: &Value) -> Value {
    let namespace = get_str(&template["metadata"]["namespace"]);
    let name = format!("{}-{}", get_str(&template["metadata"]["name"]), get_str(&template["kind"])).to_lowercase();
    build_object(
        "work.karmada.io/v1alpha2",
        well_known::get_scope_keys(namespace).binding_kind,
        namespace,
        &name,
        json!({}),
    )
}

pub fn get_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn get_items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn get_uid(object: &Value) -> &str {
    object["metadata"]["uid"].as_str().unwrap()
}

/// Formats the condition `type_` as `Status Reason: message`. Returns an empty string if `object` lacks it.
pub fn format_condition(object: &Value, type_: &str) -> String {
    let conditions = get_items(&object["status"]["conditions"]);
    let Some(condition) = conditions.iter().find(|condition| condition["type"] == type_) else {
        return String::new();
    };
    format!("{} {}: {}", get_str(&condition["status"]), get_str(&condition["reason"]), get_str(&condition["message"]))
}

/// Returns true if `object` exists and has no `karmada.io` or `regatta.io` label or annotation.
pub fn is_released(object: &Value) -> bool {
    let metadata_json = format!("{}{}", object["metadata"]["labels"], object["metadata"]["annotations"]);
    !object.is_null() && !metadata_json.contains("karmada.io") && !metadata_json.contains("regatta.io")
}
