//! The subset of OpenAPI v3 that `kubectl explain` needs, and that makes kubectl use server-side field validation.

use crate::discovery::{GROUPS, VERSION};
use kube::CustomResourceExt;
use regatta_crds::{cluster::Cluster, names, search::ResourceRegistry, work::Work};
use serde_json::{Value, json};

pub fn build_index() -> Value {
    let build_entry = |group: &str| {
        let hash = names::hash_fnv1a(json!(build_document(group)).to_string().as_bytes());
        let path = format!("apis/{group}/{VERSION}");
        (path.clone(), json!({"serverRelativeURL": format!("/openapi/v3/{path}?hash={hash:X}")}))
    };
    json!({"paths": GROUPS.into_iter().map(build_entry).collect::<Value>()})
}

pub fn build_document(group: &str) -> Option<Value> {
    let crd_builders = [Cluster::crd, ResourceRegistry::crd, Work::crd];
    let spec = crd_builders.into_iter().map(|build_crd| build_crd().spec).find(|spec| spec.group == group)?;
    let kind = json!({"group": group, "version": VERSION, "kind": spec.names.kind});
    let name = format!("{}.{VERSION}.{}", group.rsplit('.').collect::<Vec<_>>().join("."), spec.names.kind);
    let mut schema = json!(spec.versions.first()?.schema.as_ref()?.open_api_v3_schema);
    schema["x-kubernetes-group-version-kind"] = json!([kind]);
    schema["properties"]["apiVersion"] = json!({"type": "string", "description": "The API group and version."});
    schema["properties"]["kind"] = json!({"type": "string", "description": "The kind."});
    schema["properties"]["metadata"] =
        json!({"type": "object", "description": "The usual metadata.", "x-kubernetes-preserve-unknown-fields": true});

    let content = json!({"schema": {"$ref": format!("#/components/schemas/{name}")}});
    let get = json!({
        "x-kubernetes-group-version-kind": kind,
        "responses": {"200": {"description": "OK", "content": {"application/json": content}}},
    });
    let mut patch = get.clone();
    patch["parameters"] = json!(
        ["dryRun", "fieldValidation"].map(|name| json!({"name": name, "in": "query", "schema": {"type": "string"}}))
    );
    patch["requestBody"] =
        json!({"content": {"application/merge-patch+json": content, "application/apply-patch+yaml": content}});
    let (scope, operations) = match spec.scope.as_str() {
        "Namespaced" => ("namespaces/{namespace}/", json!({"get": get})),
        _ => ("", json!({"get": get, "patch": patch})),
    };
    Some(json!({
        "openapi": "3.0.0",
        "info": {"title": "Regatta", "version": env!("CARGO_PKG_VERSION")},
        "paths": {format!("/apis/{group}/{VERSION}/{scope}{}/{{name}}", spec.names.plural): operations},
        "components": {"schemas": {name: schema}},
    }))
}
