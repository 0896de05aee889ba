//! Checks that each validation error names the invalid field.
#![cfg(test)]

use regatta_crds::{
    cluster::Cluster,
    defaults::{default_cluster, default_policy},
    policy::Policy,
    validation::{
        FieldError, validate_cluster, validate_customization, validate_override, validate_policy, validate_webhooks,
    },
    well_known,
};
use serde_json::{Value, json};

fn merge_fields(mut base: Value, extra: &Value) -> Value {
    for (key, value) in extra.as_object().into_iter().flatten() {
        base[key] = value.clone();
    }
    base
}

fn build_policy(extra: &Value) -> Policy {
    let spec = merge_fields(json!({"resourceSelectors": [{"apiVersion": "apps/v1", "kind": "Deployment"}]}), extra);
    let mut policy = json!({"metadata": {"name": "p", "namespace": "shop"}, "spec": spec});
    default_policy(&mut policy, "shop", None, "id");
    serde_json::from_value(policy).unwrap()
}

fn build_cluster(name: &str, extra: &Value) -> Cluster {
    let mut cluster = json!({"metadata": {"name": name}, "spec": merge_fields(json!({"syncMode": "Push"}), extra)});
    default_cluster(&mut cluster, None, jiff::Timestamp::UNIX_EPOCH);
    serde_json::from_value(cluster).unwrap()
}

fn check_policy(policy: &Policy, old: Option<&Policy>) -> Vec<FieldError> {
    validate_policy(policy, old, |_| true)
}

fn collect_error_fields(errors: Vec<FieldError>, is_unsupported: bool) -> Vec<String> {
    let matching = errors.into_iter().filter(|error| error.detail.starts_with("not supported yet") == is_unsupported);
    matching.map(|error| error.field).collect()
}

#[test]
fn policy_with_every_supported_field_is_accepted() {
    let spec = json!({
        "priority": 3,
        "activationPreference": "Lazy",
        "conflictResolution": "Overwrite",
        "preserveResourcesOnDeletion": true,
        "propagateDeps": false,
        "suspension": {"dispatchingOnClusters": {"clusterNames": ["a"]}},
        "placement": {
            "clusterAffinity": {
                "clusterNames": ["a"],
                "exclude": ["b"],
                "labelSelector": {"matchLabels": {"env": "prod"}},
                "fieldSelector": {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["z"]}]},
            },
            "clusterTolerations": [{"operator": "Exists"}],
            "replicaScheduling": {"replicaSchedulingType": "Duplicated"},
            "whenNoClusterFits": "Remove",
        },
    });
    assert_eq!(check_policy(&build_policy(&spec), None), []);
}

#[test]
fn invalid_policy_errors_name_the_field() {
    let build_selector =
        |extra| json!({"resourceSelectors": [merge_fields(json!({"apiVersion": "v1", "kind": "Secret"}), &extra)]});
    let build_failover = |application| {
        let application = merge_fields(json!({"decisionConditions": {}}), &application);
        json!({"propagateDeps": true, "failover": {"application": application}})
    };
    let state = json!({"statePreservation": {"rules": [{"aliasLabelName": "a b", "jsonPath": "{.a}"}]}});
    for (spec, field) in [
        (json!({"resourceSelectors": []}), "resourceSelectors"),
        (build_selector(json!({"namespace": "other"})), "resourceSelectors[0].namespace"),
        (build_selector(json!({"apiVersion": "apps/"})), "resourceSelectors[0].apiVersion"),
        (build_selector(json!({"kind": "Deploy*"})), "resourceSelectors[0].kind"),
        (build_selector(json!({"exclude": [{}]})), "resourceSelectors[0].exclude[0]"),
        (json!({"association": true}), "association"),
        (
            build_selector(json!({"labelSelector": {"matchLabels": {"a b": "c"}}})),
            "resourceSelectors[0].labelSelector.matchLabels",
        ),
        (
            build_selector(json!({"labelSelector": {"matchExpressions": [{"key": "a", "operator": "In"}]}})),
            "resourceSelectors[0].labelSelector.matchExpressions[0].values",
        ),
        (json!({"preemption": "Always"}), "resourceSelectors[0].name"),
        (json!({"suspension": {"dispatching": true, "dispatchingOnClusters": {"clusterNames": ["a"]}}}), "suspension"),
        (json!({"failover": {"application": {"decisionConditions": {}}}}), "propagateDeps"),
        (
            build_failover(json!({"decisionConditions": {"tolerationSeconds": -1}})),
            "failover.application.decisionConditions.tolerationSeconds",
        ),
        (build_failover(json!({"gracePeriodSeconds": 0})), "failover.application.gracePeriodSeconds"),
        (
            build_failover(json!({"gracePeriodSeconds": 5, "purgeMode": "Never"})),
            "failover.application.gracePeriodSeconds",
        ),
        (json!({"failover": {"cluster": state}}), "failover.cluster.statePreservation.rules[0].aliasLabelName"),
    ] {
        assert_eq!(
            collect_error_fields(check_policy(&build_policy(&spec), None), false),
            [format!("spec.{field}")],
            "{spec}"
        );
    }
}

#[test]
fn invalid_placement_errors_name_the_field() {
    let build_field_selector = |key, operator| {
        let requirement = json!({"key": key, "operator": operator, "values": ["a"]});
        json!({"clusterAffinity": {"fieldSelector": {"matchExpressions": [requirement]}}})
    };
    let build_overflow = |names: Value, tier, preference| {
        json!({
            "clusterAffinities": [
                {"affinityName": "a", "clusterNames": names, "overflowAffinities": [{"affinityName": tier}]},
            ],
            "replicaScheduling": {"replicaDivisionPreference": preference},
        })
    };
    let group = json!({"groupByLabelKey": "app"});
    for (placement, field) in [
        (json!({"clusterAffinity": {}, "clusterAffinities": [{"affinityName": "a"}]}), "clusterAffinities"),
        (
            json!({"clusterAffinities": [{"affinityName": "a"}, {"affinityName": "a"}]}),
            "clusterAffinities[1].affinityName",
        ),
        (json!({"clusterAffinities": [{"affinityName": "a".repeat(33)}]}), "clusterAffinities[0].affinityName"),
        (json!({"clusterAffinities": [{"affinityName": "a b"}]}), "clusterAffinities[0].affinityName"),
        (build_field_selector("city", "In"), "clusterAffinity.fieldSelector.matchExpressions[0].key"),
        (build_field_selector("zone", "Exists"), "clusterAffinity.fieldSelector.matchExpressions[0].operator"),
        (build_overflow(json!(["x"]), "b", "Weighted"), "clusterAffinities[0].overflowAffinities"),
        (build_overflow(json!([]), "b", "Aggregated"), "clusterAffinities[0].overflowAffinities"),
        (build_overflow(json!(["x"]), "a", "Aggregated"), "clusterAffinities[0].overflowAffinities[0].affinityName"),
        (json!({"spreadConstraints": [{"spreadByField": "cluster", "spreadByLabel": "a"}]}), "spreadConstraints[0]"),
        (json!({"spreadConstraints": [{"minGroups": -1}]}), "spreadConstraints[0].minGroups"),
        (json!({"spreadConstraints": [{"minGroups": 3, "maxGroups": 2}]}), "spreadConstraints[0].maxGroups"),
        (json!({"spreadConstraints": [{}, {}]}), "spreadConstraints[1].spreadByField"),
        (json!({"spreadConstraints": [{"spreadByField": "region"}]}), "spreadConstraints"),
        (
            json!({"replicaScheduling": {
                "weightPreference": {"staticWeightList": [{"targetCluster": {}, "weight": 0}]},
            }}),
            "replicaScheduling.weightPreference.staticWeightList[0].weight",
        ),
        (json!({"clusterTolerations": [{"key": "a", "operator": "Gt"}]}), "clusterTolerations[0].operator"),
        (json!({"clusterTolerations": [{"key": "a", "effect": "Noschedule"}]}), "clusterTolerations[0].effect"),
        (json!({"workloadAffinity": {"affinity": group, "antiAffinity": group}}), "workloadAffinity"),
    ] {
        let errors = check_policy(&build_policy(&json!({"placement": placement})), None);
        assert_eq!(collect_error_fields(errors, false), [format!("spec.placement.{field}")], "{placement}");
    }
}

#[test]
fn policy_id_and_scheduler_name_are_immutable() {
    let old = build_policy(&json!({}));
    let mut new = build_policy(&json!({"schedulerName": "other"}));
    new.metadata.labels.get_or_insert_default().insert(well_known::POLICY_ID.into(), "changed".into());
    let expected = [format!("metadata.labels[{}]", well_known::POLICY_ID), "spec.schedulerName".into()];
    assert_eq!(collect_error_fields(check_policy(&new, Some(&old)), false), expected);
}

#[test]
fn unchanged_spec_is_not_revalidated() {
    let existing = build_policy(&json!({"association": true}));
    assert_eq!(check_policy(&existing, Some(&existing)), []);
}

#[test]
fn invalid_cluster_errors_name_the_field() {
    assert_eq!(
        validate_cluster(&build_cluster("a", &json!({"apiEndpoint": "https://[::1]:6443/k8s", "zone": "z"})), None),
        []
    );
    assert_eq!(
        collect_error_fields(validate_cluster(&build_cluster(&"a".repeat(49), &json!({})), None), false),
        ["metadata.name"]
    );
    assert_eq!(
        collect_error_fields(validate_cluster(&build_cluster("a", &json!({"syncMode": "Pull"})), None), true),
        ["spec.syncMode"]
    );
    let taint = json!({"key": "a", "effect": "NoSchedule"});
    let build_model =
        |min, max| json!({"resourceModels": [{"grade": 0, "ranges": [{"name": "cpu", "min": min, "max": max}]}]});
    for (spec, field) in [
        (json!({"syncMode": "push"}), "syncMode"),
        (json!({"apiEndpoint": "host:6443"}), "apiEndpoint"),
        (json!({"apiEndpoint": "https://user:secret@host"}), "apiEndpoint"),
        (json!({"apiEndpoint": "https://host?a=b"}), "apiEndpoint"),
        (json!({"proxyURL": "ftp://host"}), "proxyURL"),
        (json!({"secretRef": {"namespace": "", "name": "a"}}), "secretRef"),
        (json!({"region": "a b"}), "region"),
        (json!({"zone": "a", "zones": ["b"]}), "zone"),
        (json!({"taints": [{"key": "a", "effect": "PreferNoSchedule"}]}), "taints[0].effect"),
        (json!({"taints": [taint, taint]}), "taints[1]"),
        (build_model("1", "9223372036854775807"), "resourceModels[0].ranges[0].min"),
        (build_model("0", "8"), "resourceModels[0].ranges[0].max"),
    ] {
        assert_eq!(
            collect_error_fields(validate_cluster(&build_cluster("a", &spec), None), false),
            [format!("spec.{field}")],
            "{spec}"
        );
    }
}

#[test]
fn invalid_override_errors_name_the_field() {
    let build_rule = |overriders: Value| json!({"overrideRules": [{"overriders": overriders}]});
    let build_patch = |operator, value: Value| json!([{"subPath": "/a", "operator": operator, "value": value}]);
    let build_labels = |value: Value| json!({"labelsOverrider": [{"operator": "add", "value": value}]});
    let build_substitution = |value: &str| {
        build_rule(merge_fields(build_labels(json!({"a": value})), &json!({"substituteClusterValues": true})))
    };
    for (spec, field) in [
        (merge_fields(build_rule(json!({})), &json!({"overriders": {}})), None),
        (build_substitution("${cluster.labels.x.io/tier}"), None),
        (build_substitution("${cluster.nome}"), Some(".overriders")),
        (merge_fields(build_rule(json!({})), &json!({"targetCluster": {}})), Some("spec.overrideRules")),
        (
            json!({"resourceSelectors": [{"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role"}]}),
            Some("resourceSelectors[0]"),
        ),
        (json!({"resourceSelectors": [{"apiVersion": "v1", "kind": "Pod", "namespace": "other"}]}), Some(".namespace")),
        (build_rule(build_labels(json!({"a": "${cluster.name}"}))), Some("labelsOverrider[0].value[a]")),
        (build_rule(build_labels(json!({well_known::MANAGED: "false"}))), Some("labelsOverrider[0].value")),
        (build_rule(json!({"plaintext": [{"path": "spec", "operator": "remove"}]})), Some("plaintext[0].path")),
        (build_rule(json!({"plaintext": [{"path": "/a~b", "operator": "remove"}]})), Some("plaintext[0].path")),
        (
            build_rule(json!({"plaintext": [{"path": "/metadata/namespace", "operator": "remove"}]})),
            Some("plaintext[0].path"),
        ),
        (build_rule(json!({"envOverrider": [{"name": "A", "operator": "add"}]})), Some("envOverrider[0]")),
        (build_rule(json!({"fieldOverrider": [{"fieldPath": "/a"}]})), Some("fieldOverrider[0]")),
        (
            build_rule(json!({"fieldOverrider": [{"fieldPath": "/a", "json": build_patch("add", Value::Null)}]})),
            Some("json[0].value"),
        ),
        (
            build_rule(json!({"fieldOverrider": [{"fieldPath": "/a", "yaml": build_patch("remove", json!(1))}]})),
            Some("yaml[0].value"),
        ),
    ] {
        let policy = serde_json::from_value(json!({"metadata": {"namespace": "shop"}, "spec": spec})).unwrap();
        let error_fields = collect_error_fields(validate_override(&policy, None), false);
        assert!(
            error_fields.len() == field.iter().len()
                && error_fields.iter().zip(field).all(|(error_field, suffix)| error_field.ends_with(suffix)),
            "{spec}: {error_fields:?}"
        );
    }
}

#[test]
fn only_dependency_scripts_may_share_a_kind() {
    let build_customization = |name: &str, field: &str| {
        let spec = json!({
            "target": {"apiVersion": "toys.io/v1", "kind": "Kite"},
            "customizations": {field: {"luaScript": ""}},
        });
        serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
    };
    for (other, field, error_count) in
        [("b", "retention", 1), ("a", "retention", 0), ("b", "dependencyInterpretation", 0)]
    {
        assert_eq!(
            validate_customization(&build_customization("a", field), &[build_customization(other, field)], |_| Ok::<
                _,
                std::convert::Infallible,
            >(
                ()
            ))
            .len(),
            error_count
        );
    }
}

#[test]
fn invalid_webhook_errors_name_the_field() {
    let rule = json!({"operations": ["Guess"], "apiGroups": ["*"], "apiVersions": ["*"], "kinds": ["*"]});
    for (change, field) in [
        (json!({"clientConfig": {"url": "http://plain"}}), "clientConfig.url"),
        (json!({"clientConfig": {}}), "clientConfig"),
        (json!({"timeoutSeconds": 31}), "timeoutSeconds"),
        (json!({"interpreterContextVersions": ["v2"]}), "interpreterContextVersions"),
        (json!({"rules": [rule]}), "rules[0].operations"),
    ] {
        let webhook = json!({
            "name": "a.b.c",
            "clientConfig": {"url": "https://host/x"},
            "interpreterContextVersions": ["v1alpha1"],
        });
        let configuration = serde_json::from_value(json!({"webhooks": [merge_fields(webhook, &change)]})).unwrap();
        assert_eq!(collect_error_fields(validate_webhooks(&configuration), false), [format!("webhooks[0].{field}")]);
    }
}
