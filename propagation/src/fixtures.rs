//! Fixtures for the unit tests of this crate.

use crate::{
    binding::spec,
    hub_identity::HubIdentity,
    member_object::MemberObject,
    policy::claim::CachedPolicy,
    template::Template,
    work::{DesiredWork, TemplateState},
};
use regatta_crds::{binding::Binding, well_known};
use serde_json::{Value, json};
use std::sync::Arc;

pub fn build_hub_identity() -> HubIdentity {
    HubIdentity::new("this-hub".into(), b"key")
}

/// Merges `extra` into `base` recursively. Unlike in a merge patch, a null in `extra` is kept.
pub fn merge_json(mut base: Value, extra: Value) -> Value {
    match extra {
        Value::Object(fields) if base.is_object() => {
            for (key, value) in fields {
                base[&key] = merge_json(base[&key].take(), value);
            }
            base
        }
        other => other,
    }
}

pub fn build_template(api_version: &str, kind: &str, extra: Value) -> Template {
    let metadata = json!({"namespace": "shop", "name": "web", "uid": "t1", "generation": 1, "resourceVersion": "10"});
    Template::parse(
        &merge_json(json!({"metadata": metadata}), extra).to_string(),
        api_version,
        kind,
        &build_hub_identity(),
        None,
    )
    .unwrap()
}

pub fn build_deployment(extra: Value) -> Template {
    build_template("apps/v1", "Deployment", merge_json(json!({"spec": {"replicas": 2}}), extra))
}

pub fn build_policy_json(namespace: &str, name: &str, spec: Value) -> Value {
    let labels = json!({well_known::get_scope_keys(namespace).policy_id: format!("id-{name}")});
    let metadata =
        json!({"namespace": namespace, "name": name, "labels": labels, "generation": 1, "resourceVersion": "5"});
    json!({"metadata": metadata, "spec": merge_json(json!({"resourceSelectors": [{"apiVersion": "apps/v1", "kind": "Deployment"}]}), spec)})
}

pub fn build_cached_policy(namespace: &str, name: &str, spec: Value) -> Arc<CachedPolicy> {
    Arc::new(CachedPolicy::parse(&build_policy_json(namespace, name, spec).to_string(), None).unwrap())
}

/// Builds the binding of `template` under policy `shop/p`, with `spec` merged into its spec.
pub fn build_binding(template: &Template, spec: Value) -> Binding {
    let mut binding = Binding::default();
    binding.metadata.name = Some("web-deployment".into());
    spec::sync_from_template(&mut binding, template, None);
    spec::sync_from_policy(&mut binding, Some(&build_cached_policy("shop", "p", json!({}))), false);
    binding.spec = serde_json::from_value(merge_json(json!(binding.spec), spec)).unwrap();
    binding
}

pub fn build_work(template: Template, spec: Value) -> DesiredWork {
    DesiredWork::new(
        template.key.clone(),
        Arc::new(build_binding(&template, spec)),
        TemplateState::Active(Arc::new(template)),
        &build_hub_identity(),
    )
}

/// Builds the member object that results from applying `work` in cluster `a`, with `extra` merged in.
pub fn build_member_object(work: &DesiredWork, extra: Value) -> MemberObject {
    let applied = merge_json(
        work.render_object("a", false, &build_hub_identity()).unwrap(),
        json!({"metadata": {"uid": "c1", "generation": 1}}),
    );
    MemberObject::parse(&merge_json(applied, extra).to_string(), &work.key.kind, &build_hub_identity()).unwrap()
}

pub fn build_running_status(replicas: i32) -> Value {
    let counts = ["replicas", "updatedReplicas", "readyReplicas", "availableReplicas"]
        .map(|count| (count.to_owned(), json!(replicas)));
    json!({"status": merge_json(Value::Object(counts.into_iter().collect()), json!({"observedGeneration": 1}))})
}
