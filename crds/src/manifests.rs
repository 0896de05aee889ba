//! Builds the CustomResourceDefinitions. `crds/manifests/` contains their generated YAML.

use crate::{
    binding::ResourceBinding,
    cluster::Cluster,
    interpreter::{ResourceInterpreterCustomization, WebhookConfiguration},
    overrides::OverridePolicy,
    policy::PropagationPolicy,
    rebalancer::WorkloadRebalancer,
    taint_policy::ClusterTaintPolicy,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON, JSONSchemaProps,
};
use kube::CustomResourceExt;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};
use std::sync::LazyLock;

pub fn build_crds() -> Vec<CustomResourceDefinition> {
    vec![
        Cluster::crd(),
        build_propagation_policy_crd(),
        to_cluster_scoped(
            build_propagation_policy_crd(),
            "Propagates objects in any namespace, and cluster-scoped objects, to member clusters.",
        ),
        ResourceBinding::crd(),
        to_cluster_scoped(
            ResourceBinding::crd(),
            "Records the clusters that a cluster-scoped template is propagated to. Regatta writes it.",
        ),
        OverridePolicy::crd(),
        to_cluster_scoped(
            OverridePolicy::crd(),
            "Modifies, per cluster, the member objects of cluster-scoped templates and of templates in any namespace.",
        ),
        ResourceInterpreterCustomization::crd(),
        build_webhook_configuration_crd(),
        ClusterTaintPolicy::crd(),
        WorkloadRebalancer::crd(),
        crate::search::ResourceRegistry::crd(),
        crate::rollout::RolloutApproval::crd(),
        to_cluster_scoped(
            crate::rollout::RolloutApproval::crd(),
            "Approves one revision of a cluster-scoped template for one rollout stage.",
        ),
    ]
}

/// Returns the path of the first field of `object` that its CRD does not define. Returns `None` for a kind that this
/// crate does not define.
pub fn find_unknown_field(object: &Value) -> Option<String> {
    static CRD_SPECS: LazyLock<Vec<Value>> = LazyLock::new(|| build_crds().iter().map(|crd| json!(crd.spec)).collect());
    fn find_unknown_path(schema: &Value, value: &Value) -> Option<String> {
        match value {
            Value::Array(items) => items
                .iter()
                .enumerate()
                .find_map(|(index, item)| Some(format!("[{index}]{}", find_unknown_path(&schema["items"], item)?))),
            Value::Object(fields) if schema["properties"].is_object() => fields.iter().find_map(|(name, field)| {
                let subpath = match schema["properties"].get(name) {
                    Some(field_schema) => find_unknown_path(field_schema, field)?,
                    None => String::new(),
                };
                Some(format!(".{name}{subpath}"))
            }),
            _ => None,
        }
    }
    let group = crate::split_api_version(object["apiVersion"].as_str()?).0;
    let crd = CRD_SPECS.iter().find(|crd| crd["group"] == group && crd["names"]["kind"] == object["kind"])?;
    let mut content = object.as_object()?.clone();
    content.retain(|name, _| !["apiVersion", "kind", "metadata", "status"].contains(&name.as_str()));
    find_unknown_path(&crd["versions"][0]["schema"]["openAPIV3Schema"], &content.into()).map(|path| path[1..].into())
}

fn iter_schemas_mut(crd: &mut CustomResourceDefinition) -> impl Iterator<Item = &mut JSONSchemaProps> {
    crd.spec.versions.iter_mut().filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut())
}

/// Adds a default status, because tools that use kstatus treat a policy without a status as reconciled.
fn build_propagation_policy_crd() -> CustomResourceDefinition {
    let mut crd = PropagationPolicy::crd();
    for status in iter_schemas_mut(&mut crd).filter_map(|schema| schema.properties.as_mut()?.get_mut("status")) {
        status.default = Some(JSON(json!({"observedGeneration": -1})));
    }
    crd
}

/// kube-derive requires a `spec` field, which this kind lacks, so its CRD is adapted from the customization CRD.
fn build_webhook_configuration_crd() -> CustomResourceDefinition {
    let mut crd = ResourceInterpreterCustomization::crd();
    let names = &mut crd.spec.names;
    names.kind = WebhookConfiguration::KIND.into();
    names.singular = Some(WebhookConfiguration::KIND.to_lowercase());
    names.short_names = None;
    names.plural = WebhookConfiguration::PLURAL.into();
    crd.metadata.name = Some(format!("{}.{}", names.plural, crd.spec.group));
    for version in &mut crd.spec.versions {
        version.additional_printer_columns = None;
    }
    let mut settings = SchemaSettings::openapi3();
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    let root_schema = json!(settings.into_generator().into_root_schema_for::<WebhookConfiguration>());
    for schema in iter_schemas_mut(&mut crd) {
        *schema = serde_json::from_value(root_schema.clone()).unwrap_or_default();
    }
    crd
}

/// Converts a namespaced `crd` to its cluster-scoped counterpart: the same fields, with `Cluster` prefixed to its
/// names.
fn to_cluster_scoped(mut crd: CustomResourceDefinition, description: &str) -> CustomResourceDefinition {
    let names = &mut crd.spec.names;
    names.kind.insert_str(0, "Cluster");
    for name in [&mut names.plural].into_iter().chain(&mut names.singular).chain(&mut crd.metadata.name) {
        name.insert_str(0, "cluster");
    }
    for short_name in names.short_names.iter_mut().flatten() {
        short_name.insert(0, 'c');
    }
    crd.spec.scope = "Cluster".into();
    let kind = names.kind.clone();
    for schema in iter_schemas_mut(&mut crd) {
        schema.description = Some(description.into());
        schema.title = Some(kind.clone());
    }
    crd
}
