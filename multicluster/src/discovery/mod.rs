//! A client for API discovery, in its aggregated form where the server has that.
//!
//! kube's `Discovery` is not used: it fails if one group is broken, and ignores `Stale`. Here a version that the server
//! marks stale is not treated as removed, and its last known kinds are retained.

mod unaggregated;

use crate::rest::{ApiType, RestClient, parse_response};
use http::{Request, StatusCode, header};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use parking_lot::Mutex;
use serde::Deserialize;
use std::{
    collections::HashSet,
    sync::{Arc, Weak},
};

const DISCOVERY_ACCEPT: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
                          application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList,application/json";
const STALE: &str = "Stale";

/// An API resource and the verbs that it supports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiscoveredResource {
    /// The resource type.
    pub api: ApiType,
    /// The short names that kubectl accepts, such as `deploy`.
    pub short_names: Vec<String>,
    /// True if it supports `list` and `delete`, which implies that the server stores it.
    pub is_stored: bool,
    /// True if it supports `list` and `watch`.
    pub is_watchable: bool,
}

/// The API resources of one server. Within a group, the preferred version comes first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DiscoveryCache {
    /// The documents of `/api` and `/apis`.
    documents: [Arc<ParsedDocument>; 2],
}

/// `Eq` lets `Arc` compare by pointer first.
#[derive(Debug, Default, PartialEq, Eq)]
struct ParsedDocument {
    etag: String,
    kinds: Vec<DiscoveredResource>,
    stale_versions: Vec<(String, String)>,
}

impl DiscoveryCache {
    /// Returns the server's current resources. The requests are conditional on the ETags of `self`, so if nothing
    /// changed, aggregated discovery costs two empty responses.
    pub async fn fetch_updated(&self, server: &RestClient) -> kube::Result<Self> {
        let (core, named_groups) = tokio::try_join!(
            fetch_document(server, "/api", &self.documents[0]),
            fetch_document(server, "/apis", &self.documents[1])
        )?;
        Ok(Self { documents: [core, named_groups] })
    }

    /// Returns every version of every kind.
    pub fn kinds(&self) -> impl Iterator<Item = &DiscoveredResource> {
        self.documents.iter().flat_map(|parsed| &parsed.kinds)
    }

    /// Returns every version of `kind` in `group`.
    pub fn versions<'a>(&'a self, group: &str, kind: &str) -> impl Iterator<Item = &'a DiscoveredResource> {
        self.kinds().filter(move |resource| resource.api.kind == kind && resource.api.group == group)
    }

    /// Resolves a `resource_name` such as `deploy`, `Deployment` or `deployments.apps`, as kubectl does.
    pub fn resolve_name(&self, resource_name: &str) -> Option<&ApiType> {
        let (name, group) =
            resource_name.split_once('.').map_or((resource_name, None), |(name, group)| (name, Some(group)));
        let matches_name = |DiscoveredResource { api, short_names, .. }: &&DiscoveredResource| {
            [&api.kind, &api.plural].into_iter().chain(short_names).any(|alias| alias.eq_ignore_ascii_case(name))
                && group.is_none_or(|group| group == api.group || group == format!("{}.{}", api.version, api.group))
        };
        self.kinds().find(matches_name).map(|resource| &resource.api)
    }

    /// Returns the preferred version of each kind that the server stores.
    pub fn stored_kinds(&self) -> impl Iterator<Item = &ApiType> {
        let mut seen = HashSet::new();
        let stored_kinds = self.kinds().filter(|resource| resource.is_stored).map(|resource| &resource.api);
        stored_kinds.filter(move |api| seen.insert((&api.group, &api.kind)))
    }

    /// Returns the `(group, version)` pairs that the server marks stale.
    pub fn stale_versions(&self) -> impl Iterator<Item = &(String, String)> {
        self.documents.iter().flat_map(|parsed| &parsed.stale_versions)
    }

    /// Returns true if discovery has succeeded, `group` is not stale, and no version of it has `kind`.
    pub fn is_known_absent(&self, group: &str, kind: &str) -> bool {
        self.kinds().next().is_some()
            && self.versions(group, kind).next().is_none()
            && self.stale_versions().all(|(stale_group, _)| stale_group != group)
    }
}

async fn fetch_document(
    server: &RestClient,
    path: &str,
    previous: &Arc<ParsedDocument>,
) -> kube::Result<Arc<ParsedDocument>> {
    let request =
        Request::get(path).header(header::ACCEPT, DISCOVERY_ACCEPT).header(header::IF_NONE_MATCH, &previous.etag);
    let response =
        server.client().send(request.body(kube::client::Body::empty()).map_err(kube::Error::HttpError)?).await?;
    if response.status() == StatusCode::NOT_MODIFIED {
        return Ok(previous.clone());
    }
    if !response.status().is_success() {
        let message = format!("discovery at {path} returned {}", response.status());
        return Err(kube::Error::Api(
            kube::core::Status::failure(&message, "").with_code(response.status().as_u16()).boxed(),
        ));
    }
    let etag = response.headers().get(header::ETAG).and_then(|etag| etag.to_str().ok()).unwrap_or_default().to_owned();
    let document = parse_response(&String::from_utf8_lossy(&response.into_body().collect_bytes().await?))?;
    // The ETag of an unaggregated document does not cover its resources.
    let (groups, etag) = match document {
        Document { items: Some(groups), .. } => (groups, etag),
        Document { versions: Some(versions), .. } => {
            (unaggregated::fetch_core_group(server, versions).await, String::new())
        }
        Document { groups: Some(groups), .. } => {
            (unaggregated::fetch_named_groups(server, groups).await, String::new())
        }
        _ => return Err(kube::Error::SerdeError(serde::de::Error::missing_field("items"))),
    };
    Ok(intern_document(convert_groups(groups, etag, previous)))
}

/// Deduplicates equal documents, because most clusters serve the same kinds.
fn intern_document(parsed: ParsedDocument) -> Arc<ParsedDocument> {
    static INTERNED: Mutex<Vec<Weak<ParsedDocument>>> = Mutex::new(Vec::new());
    let mut interned = INTERNED.lock();
    interned.retain(|other| other.strong_count() > 0);
    let existing = interned.iter().filter_map(Weak::upgrade).find(|other| **other == parsed);
    existing.unwrap_or_else(|| {
        let new = Arc::new(parsed);
        interned.push(Arc::downgrade(&new));
        new
    })
}

/// The response for `/api` or `/apis`, which has one of these fields.
#[derive(Deserialize)]
struct Document {
    /// The aggregated form.
    items: Option<Vec<Group>>,
    /// The unaggregated form of `/api`.
    versions: Option<Vec<String>>,
    /// The unaggregated form of `/apis`.
    groups: Option<Vec<APIGroup>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Group {
    metadata: crate::rest::ObjectName,
    versions: Vec<Version>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Version {
    version: String,
    resources: Vec<Resource>,
    freshness: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Resource {
    resource: String,
    response_kind: Option<ResponseKind>,
    scope: String,
    verbs: Option<Vec<String>>,
    short_names: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseKind {
    kind: String,
}

fn convert_groups(groups: Vec<Group>, etag: String, previous: &ParsedDocument) -> ParsedDocument {
    let mut parsed = ParsedDocument { etag, ..ParsedDocument::default() };
    for Group { metadata, versions } in groups {
        let group = metadata.name;
        for Version { version, resources, freshness } in versions {
            if freshness == STALE {
                let previous_kinds = previous
                    .kinds
                    .iter()
                    .filter(|resource| resource.api.group == group && resource.api.version == version);
                parsed.kinds.extend(previous_kinds.cloned());
                parsed.stale_versions.push((group.clone(), version));
                continue;
            }
            for Resource { resource, response_kind, scope, verbs, short_names } in resources {
                let Some(ResponseKind { kind }) = response_kind.filter(|response| !response.kind.is_empty()) else {
                    continue;
                };
                let supports_verb = |verb: &str| verbs.iter().flatten().any(|allowed| allowed == verb);
                let api = ApiType {
                    group: group.clone(),
                    version: version.clone(),
                    kind,
                    plural: resource,
                    namespaced: scope == "Namespaced",
                };
                parsed.kinds.push(DiscoveredResource {
                    api,
                    short_names,
                    is_stored: supports_verb("list") && supports_verb("delete"),
                    is_watchable: supports_verb("list") && supports_verb("watch"),
                });
            }
        }
    }
    parsed
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn apply_versions(previous: &DiscoveryCache, versions: Value) -> DiscoveryCache {
        let groups = serde_json::from_value(json!([{"metadata": {"name": "toys"}, "versions": versions}])).unwrap();
        DiscoveryCache {
            documents: [Arc::default(), Arc::new(convert_groups(groups, String::new(), &previous.documents[1]))],
        }
    }

    #[test]
    fn a_stale_version_is_not_treated_as_removed() {
        let build_versions =
            |kind| json!([{"version": "v1", "resources": [{"resource": "things", "responseKind": {"kind": kind}}]}]);
        assert!(!DiscoveryCache::default().is_known_absent("toys", "Kite"));

        let fresh = apply_versions(&DiscoveryCache::default(), build_versions("Kite"));
        let stale = apply_versions(&fresh, json!([{"version": "v1", "freshness": "Stale"}]));
        assert_eq!(stale.versions("toys", "Kite").count(), 1);
        assert!(!stale.is_known_absent("toys", "Ball"));
        assert!(apply_versions(&stale, build_versions("Ball")).is_known_absent("toys", "Kite"));
    }
}
