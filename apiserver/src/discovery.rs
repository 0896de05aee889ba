//! The aggregated and legacy discovery documents for the resources that this server serves.

use serde_json::{Value, json};
use std::collections::BTreeMap;

pub const CLUSTER_GROUP: &str = "cluster.karmada.io";
pub const SEARCH_GROUP: &str = "search.karmada.io";
pub const WORK_GROUP: &str = "work.karmada.io";
pub const GROUPS: [&str; 3] = [CLUSTER_GROUP, SEARCH_GROUP, WORK_GROUP];
pub const VERSION: &str = "v1alpha1";

pub const AGGREGATED_MEDIA_TYPE: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

type Verbs = &'static [&'static str];

const CRUD_VERBS: Verbs = &["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"];
const STATUS_SUBRESOURCE: (&str, Verbs) = ("status", &["get", "patch", "update"]);
const PROXY_SUBRESOURCE: (&str, Verbs) = ("proxy", &["create", "delete", "get", "patch", "update"]);

struct Resource {
    group: &'static str,
    kind: &'static str,
    plural: &'static str,
    verbs: Verbs,
    subresources: &'static [(&'static str, Verbs)],
}

/// Works cannot be deleted, which also keeps the hub's garbage collector from watching them.
const RESOURCES: [Resource; 5] = [
    Resource {
        group: CLUSTER_GROUP,
        kind: "Cluster",
        plural: "clusters",
        verbs: CRUD_VERBS,
        subresources: &[PROXY_SUBRESOURCE, STATUS_SUBRESOURCE],
    },
    Resource {
        group: SEARCH_GROUP,
        kind: "ResourceRegistry",
        plural: "resourceregistries",
        verbs: CRUD_VERBS,
        subresources: &[STATUS_SUBRESOURCE],
    },
    Resource { group: SEARCH_GROUP, kind: "Search", plural: "search", verbs: &[], subresources: &[] },
    Resource {
        group: SEARCH_GROUP,
        kind: "Proxying",
        plural: "proxying",
        verbs: &[],
        subresources: &[PROXY_SUBRESOURCE],
    },
    Resource { group: WORK_GROUP, kind: "Work", plural: "works", verbs: &["get", "list", "watch"], subresources: &[] },
];

impl Resource {
    fn short_names(&self) -> Verbs {
        if self.group == WORK_GROUP { &["wk"] } else { &[] }
    }
}

/// Builds the aggregated discovery document. The hub's aggregator needs it: its fallback to the legacy documents
/// authenticates as a user without permissions. Each group and version in `stub_apis` is listed without resources.
pub fn build_aggregated_document(stub_apis: &[(String, String)]) -> Value {
    let build_entry = |resource: &Resource| {
        let kind = json!({"group": resource.group, "version": VERSION, "kind": resource.kind});
        let build_subresource =
            |(name, verbs): &(&str, Verbs)| json!({"subresource": name, "responseKind": kind, "verbs": verbs});
        json!({
            "resource": resource.plural,
            "singularResource": resource.kind.to_lowercase(),
            "scope": if resource.group == WORK_GROUP { "Namespaced" } else { "Cluster" },
            "responseKind": kind,
            "verbs": resource.verbs,
            "shortNames": resource.short_names(),
            "subresources": resource.subresources.iter().map(build_subresource).collect::<Value>(),
        })
    };
    let build_group = |group| {
        let resources: Value = RESOURCES.iter().filter(|resource| resource.group == group).map(build_entry).collect();
        (group, vec![json!({"version": VERSION, "resources": resources})])
    };
    let mut groups = BTreeMap::from(GROUPS.map(build_group));
    for (group, version) in stub_apis {
        groups.entry(group).or_default().push(json!({"version": version}));
    }
    let groups: Vec<_> =
        groups.into_iter().map(|(name, versions)| json!({"metadata": {"name": name}, "versions": versions})).collect();
    json!({"apiVersion": "apidiscovery.k8s.io/v2", "kind": "APIGroupDiscoveryList", "items": groups})
}

pub fn build_api_group(name: &str) -> Option<Value> {
    if !GROUPS.contains(&name) {
        return None;
    }
    let version = json!({"groupVersion": format!("{name}/{VERSION}"), "version": VERSION});
    Some(json!({
        "apiVersion": "v1",
        "kind": "APIGroup",
        "name": name,
        "versions": [version],
        "preferredVersion": version,
    }))
}

/// Returns an empty list for an unknown `group` or `version`: the hub routes those here only for a stub API.
pub fn build_resource_list(group: &str, version: &str) -> Value {
    let mut entries = Vec::new();
    for resource in RESOURCES.iter().filter(|resource| resource.group == group && version == VERSION) {
        let Resource { kind, plural, verbs, .. } = resource;
        let namespaced = group == WORK_GROUP;
        entries.push(json!({
            "name": plural,
            "singularName": kind.to_lowercase(),
            "shortNames": resource.short_names(),
            "namespaced": namespaced,
            "kind": kind,
            "verbs": verbs,
        }));
        for (name, verbs) in resource.subresources {
            entries.push(json!({
                "name": format!("{plural}/{name}"),
                "singularName": "",
                "namespaced": namespaced,
                "kind": kind,
                "verbs": verbs,
            }));
        }
    }
    json!({
        "apiVersion": "v1",
        "kind": "APIResourceList",
        "groupVersion": format!("{group}/{version}"),
        "resources": entries,
    })
}
