//! Discovery for servers without the aggregated form, such as kcp's virtual workspaces and Kubernetes before 1.27. It
//! takes one request per group version.

use super::{Group, Resource, ResponseKind, STALE, Version};
use crate::{
    error::ignore_status_codes,
    rest::{ObjectName, RestClient, parse_response, percent_encode},
};
use futures::{StreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResource, APIResourceList};

const MAX_CONCURRENT_REQUESTS: usize = 16;

/// Fetches the resources of the core group's `versions`.
pub async fn fetch_core_group(server: &RestClient, versions: Vec<String>) -> Vec<Group> {
    fetch_versions(server, versions.into_iter().map(|version| (String::new(), version)).collect()).await
}

/// Fetches the resources of `groups`, with the preferred version of each first.
pub async fn fetch_named_groups(server: &RestClient, mut groups: Vec<APIGroup>) -> Vec<Group> {
    // kcp's order varies between responses.
    groups.sort_by(|left, right| left.name.cmp(&right.name));
    let mut group_versions = Vec::new();
    for APIGroup { name, mut versions, preferred_version, .. } in groups {
        versions.sort_by_key(|version| Some(version) != preferred_version.as_ref());
        group_versions.extend(versions.into_iter().map(|version| (name.clone(), version.version)));
    }
    fetch_versions(server, group_versions).await
}

/// Returns one entry per group and version. A version whose request fails is marked as stale.
async fn fetch_versions(server: &RestClient, group_versions: Vec<(String, String)>) -> Vec<Group> {
    let fetch_version = async |(group, version): (String, String)| {
        let version = match fetch_resources(server, &group, &version).await {
            Ok(resources) => Version { version, resources, ..Version::default() },
            Err(_) => Version { version, freshness: STALE.into(), ..Version::default() },
        };
        Group { metadata: ObjectName::new("", group), versions: vec![version] }
    };
    stream::iter(group_versions).map(fetch_version).buffered(MAX_CONCURRENT_REQUESTS).collect().await
}

async fn fetch_resources(server: &RestClient, group: &str, version: &str) -> kube::Result<Vec<Resource>> {
    let path = match group {
        "" => format!("/api/{}", percent_encode(version)),
        group => format!("/apis/{}/{}", percent_encode(group), percent_encode(version)),
    };
    // kcp lists the core group even if it serves none of its kinds.
    let Some(response) = ignore_status_codes(server.get(&path).await, &[404])? else { return Ok(Vec::new()) };
    let mut resources = parse_response::<APIResourceList>(&response)?.resources;
    resources.retain(|resource| !resource.name.contains('/'));
    resources.sort_by(|left, right| left.name.cmp(&right.name));
    let convert_resource = |resource: APIResource| Resource {
        resource: resource.name,
        response_kind: Some(ResponseKind { kind: resource.kind }),
        scope: if resource.namespaced { "Namespaced" } else { "Cluster" }.into(),
        verbs: Some(resource.verbs),
        short_names: resource.short_names.unwrap_or_default(),
    };
    Ok(resources.into_iter().map(convert_resource).collect())
}
