//! A REST client for objects of any kind, as raw JSON.
//!
//! Names are percent-encoded, because RBAC names may contain `?`, `#` or spaces. Responses are returned unparsed, so
//! the caller can deserialize only the fields that it needs. Errors never quote a Secret's data; see [`redaction`].

use crate::{
    client,
    error::{ignore_status_codes, redaction},
};
use http::{Method, Request, header};
use kube::{
    Client, Config, Result,
    core::{ListMeta, ObjectMeta, PartialObjectMeta},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};
use std::{fmt, sync::Arc};

pub(crate) const JSON: &str = "application/json";
pub(crate) const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1, application/json";
pub(crate) const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1, application/json";
const APPLY: &str = "application/apply-patch+yaml";

/// The `limit` of a list's first page. Later pages are sized to about [`TARGET_PAGE_BYTES`].
const FIRST_PAGE_LIMIT: usize = 8;
const TARGET_PAGE_BYTES: usize = 2 << 20;

/// The group, version, kind and scope of an API resource.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ApiType {
    /// The API group; empty for the core group.
    pub group: String,
    /// The version, such as `v1`.
    pub version: String,
    /// The kind, such as `Deployment`.
    pub kind: String,
    /// The plural resource name, such as `deployments`.
    pub plural: String,
    /// True for a namespaced resource.
    pub namespaced: bool,
}

/// An object's namespace and name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize)]
#[serde(default)]
pub struct ObjectName {
    /// The namespace; empty for a cluster-scoped object.
    pub namespace: String,
    /// The name.
    pub name: String,
}

impl ObjectName {
    /// Creates a name. `namespace` is empty for a cluster-scoped object.
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

/// Parses `namespace/name` or `name`.
impl From<&str> for ObjectName {
    fn from(text: &str) -> Self {
        match text.split_once('/') {
            Some((namespace, name)) => Self::new(namespace, name),
            None => Self::new("", text),
        }
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() { f.write_str(&self.name) } else { write!(f, "{}/{}", self.namespace, self.name) }
    }
}

/// Percent-encodes `text` as a single path segment or query value.
pub fn percent_encode(text: &str) -> impl fmt::Display {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
    utf8_percent_encode(text, RESERVED)
}

impl ApiType {
    /// Returns the type of `K`, which is known at compile time.
    pub fn of<K: kube::Resource<DynamicType = (), Scope: 'static>>() -> Self {
        Self {
            group: K::group(&()).into(),
            version: K::version(&()).into(),
            kind: K::kind(&()).into(),
            plural: K::plural(&()).into(),
            namespaced: std::any::TypeId::of::<K::Scope>()
                == std::any::TypeId::of::<kube::core::NamespaceResourceScope>(),
        }
    }

    /// Creates the type of a namespaced kind that is known only at run time.
    ///
    /// ```
    /// # use multicluster::rest::ApiType;
    /// let kites = ApiType::namespaced("example.com/v1", "Kite", "kites");
    /// assert_eq!(kites.collection_path("sky"), "/apis/example.com/v1/namespaces/sky/kites");
    /// ```
    pub fn namespaced(api_version: &str, kind: &str, plural: &str) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        Self {
            group: group.into(),
            version: version.into(),
            kind: kind.into(),
            plural: plural.into(),
            namespaced: true,
        }
    }

    /// Creates the type of a cluster-scoped kind that is known only at run time.
    pub fn cluster_scoped(api_version: &str, kind: &str, plural: &str) -> Self {
        Self { namespaced: false, ..Self::namespaced(api_version, kind, plural) }
    }

    /// Returns the cluster-scoped counterpart of this kind, whose names have the prefix `Cluster` by convention.
    pub fn to_cluster_scoped(&self) -> Self {
        Self {
            kind: format!("Cluster{}", self.kind),
            plural: format!("cluster{}", self.plural),
            namespaced: false,
            ..self.clone()
        }
    }

    /// Returns the `apiVersion`, such as `apps/v1`.
    pub fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.clone() } else { format!("{}/{}", self.group, self.version) }
    }

    /// Returns the URL path of the collection in `namespace`, or across all namespaces if it is empty.
    pub fn collection_path(&self, namespace: &str) -> String {
        let root = if self.group.is_empty() { "api" } else { "apis" };
        let scope =
            if namespace.is_empty() { String::new() } else { format!("/namespaces/{}", percent_encode(namespace)) };
        format!("/{root}/{}{scope}/{}", self.api_version(), self.plural)
    }

    /// Returns the URL path of `object`.
    pub fn object_path(&self, object: &ObjectName) -> String {
        format!("{}/{}", self.collection_path(&object.namespace), percent_encode(&object.name))
    }
}

/// Returns the URL path of the object `namespace/name` of kind `K`.
pub fn build_path<K: kube::Resource<DynamicType = (), Scope: 'static>>(namespace: &str, name: &str) -> String {
    ApiType::of::<K>().object_path(&ObjectName::new(namespace, name))
}

/// Deserializes a response body, and redacts Secret data from the error.
pub fn parse_response<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| kube::Error::SerdeError(redaction::redact_json_error(error, json)))
}

/// The server parses an apply patch as YAML, which rejects some characters that JSON allows and folds others into
/// spaces.
fn escape_for_yaml(json: String) -> String {
    let is_unsafe =
        |c: char| matches!(c, '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}');
    if !json.contains(is_unsafe) {
        return json;
    }
    let mut escaped = String::new();
    for c in json.chars() {
        if is_unsafe(c) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// A client for one API server. Clones share their connections.
#[derive(Clone)]
pub struct RestClient(Arc<Client>);

impl RestClient {
    /// Builds a client from `config`. Must be called inside a tokio runtime.
    pub fn connect(config: &Config, options: client::Options) -> Result<Self> {
        client::connect(config, options).map(Arc::new).map(Self)
    }

    /// Wraps `client`, without adding timeouts.
    pub fn from_client(client: Client) -> Self {
        Self(Arc::new(client))
    }

    /// Returns true if `other` is a clone of `self`.
    pub(crate) fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Returns the underlying client, for `kube::Api`.
    pub fn client(&self) -> &Client {
        &self.0
    }

    async fn send_get(&self, path: &str, accept: &str) -> Result<String> {
        let request = Request::get(path).header(header::ACCEPT, accept).body(Vec::new());
        let result = self.0.request_text(request.map_err(kube::Error::HttpError)?).await;
        result.map_err(|error| redaction::redact_request_error(error, &Method::GET, path))
    }

    async fn send_with_body(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: &impl Serialize,
    ) -> Result<String> {
        let json = serde_json::to_string(body).map_err(kube::Error::SerdeError)?;
        let body = if content_type == APPLY { escape_for_yaml(json) } else { json }.into_bytes();
        let request =
            Request::builder().method(&method).uri(path).header(header::CONTENT_TYPE, content_type).body(body);
        let result = self.0.request_text(request.map_err(kube::Error::HttpError)?).await;
        result.map_err(|error| redaction::redact_request_error(error, &method, path))
    }

    /// Sends a GET request to `path`, and returns the response body.
    pub async fn get(&self, path: &str) -> Result<String> {
        self.send_get(path, "application/json, */*").await
    }

    /// Gets and deserializes the object at `path`. Returns `None` on 404.
    pub async fn get_opt<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        ignore_status_codes(self.get(path).await, &[404])?.as_deref().map(parse_response).transpose()
    }

    /// Calls `on_item` with the JSON of each object in `collection`, and returns the list's `resourceVersion`.
    pub(crate) async fn list_pages(
        &self,
        collection: &str,
        accept: &str,
        mut on_item: impl FnMut(&str) -> Result<()>,
    ) -> Result<String> {
        #[derive(Deserialize)]
        struct Page<'a> {
            metadata: ListMeta,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        let separator = if collection.contains('?') { '&' } else { '?' };
        let mut continue_token = String::new();
        let mut limit = FIRST_PAGE_LIMIT;
        loop {
            let path = format!("{collection}{separator}limit={limit}&continue={}", percent_encode(&continue_token));
            let json = self.send_get(&path, accept).await?;
            let Page { metadata, items } = serde_json::from_str(&json)
                .map_err(|error| kube::Error::SerdeError(redaction::redact_json_error(error, &json)))?;
            let items = items.unwrap_or_default();
            // Capped, because later objects may be larger than this page's.
            limit = (items.len() * TARGET_PAGE_BYTES / json.len()).clamp(5, 1000);
            for item in items {
                on_item(item.get())?;
                tokio::task::coop::consume_budget().await;
            }
            continue_token = metadata.continue_.unwrap_or_default();
            if continue_token.is_empty() {
                return Ok(metadata.resource_version.unwrap_or_default());
            }
        }
    }

    /// Calls `on_item` with the JSON of each object at the path `collection`.
    pub async fn list(&self, collection: &str, on_item: impl FnMut(&str) -> Result<()>) -> Result<()> {
        self.list_pages(collection, JSON, on_item).await.map(drop)
    }

    /// Lists and deserializes all objects at the path `collection`.
    pub async fn list_all<T: DeserializeOwned>(&self, collection: &str) -> Result<Vec<T>> {
        let mut items = Vec::new();
        self.list(collection, |json| parse_response(json).map(|object| items.push(object))).await.map(|()| items)
    }

    /// Returns the JSON of each object at the path `collection`.
    pub async fn list_json(&self, collection: &str) -> Result<Vec<String>> {
        let mut items = Vec::new();
        let on_item = |json: &str| {
            items.push(json.to_owned());
            Ok(())
        };
        self.list(collection, on_item).await.map(|()| items)
    }

    /// Lists the metadata of all objects at the path `collection`, without `managedFields`.
    pub async fn list_metadata(&self, collection: &str) -> Result<Vec<ObjectMeta>> {
        self.filter_map_metadata(collection, Some).await
    }

    /// Like [`Self::list_metadata`], but collects only the `Some` results of `map`.
    pub async fn filter_map_metadata<T>(
        &self,
        collection: &str,
        map: impl Fn(ObjectMeta) -> Option<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        let mut push_item =
            |item: PartialObjectMeta| items.extend(map(ObjectMeta { managed_fields: None, ..item.metadata }));
        self.list_pages(collection, METADATA_LIST, |json| parse_response(json).map(&mut push_item)).await.map(|_| items)
    }

    /// Creates `object`, and returns the stored object's JSON.
    pub async fn create(&self, collection: &str, object: &impl Serialize) -> Result<String> {
        self.send_with_body(Method::POST, collection, JSON, object).await
    }

    /// Replaces the object at `path`. The `resourceVersion` of `object` is a precondition.
    pub async fn replace(&self, path: &str, object: &impl Serialize) -> Result<String> {
        self.send_with_body(Method::PUT, path, JSON, object).await
    }

    /// Sends a JSON merge patch. `metadata.uid` and `metadata.resourceVersion` in `patch` are preconditions.
    pub async fn patch(&self, path: &str, patch: &Value) -> Result<String> {
        self.send_with_body(Method::PATCH, path, "application/merge-patch+json", patch).await
    }

    /// Sends a JSON patch (RFC 6902).
    pub async fn json_patch(&self, path: &str, operations: &[Value]) -> Result<String> {
        self.send_with_body(Method::PATCH, path, "application/json-patch+json", &operations).await
    }

    /// Sends a server-side apply with `force=true`, which takes ownership of conflicting fields.
    pub async fn apply(&self, path: &str, field_manager: &str, object: &impl Serialize) -> Result<String> {
        let path = format!("{path}?fieldManager={}&force=true", percent_encode(field_manager));
        self.send_with_body(Method::PATCH, &path, APPLY, object).await
    }

    /// Like [`Self::apply`], with `dryRun=All`.
    pub async fn dry_run_apply(&self, path: &str, field_manager: &str, object: &impl Serialize) -> Result<String> {
        let path = format!("{path}?fieldManager={}&force=true&dryRun=All", percent_encode(field_manager));
        self.send_with_body(Method::PATCH, &path, APPLY, object).await
    }

    /// Deletes the object at `path` with background propagation. `uid` and `resource_version` are preconditions.
    pub async fn delete(&self, path: &str, uid: &str, resource_version: Option<&str>) -> Result<String> {
        let options = serde_json::json!({
            "propagationPolicy": "Background",
            "preconditions": {"uid": uid, "resourceVersion": resource_version},
        });
        self.send_with_body(Method::DELETE, path, JSON, &options).await
    }

    /// Deletes the object at `path` with a grace period of 0. `uid` is a precondition.
    pub async fn delete_immediately(&self, path: &str, uid: &str) -> Result<String> {
        let options = serde_json::json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
        self.send_with_body(Method::DELETE, path, JSON, &options).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use k8s_openapi::api::{core::v1::Namespace, rbac::v1::Role};

    #[test]
    fn a_name_is_encoded_as_one_path_segment() {
        assert_eq!(
            build_path::<Role>("shop", "a b?c#d/../é"),
            "/apis/rbac.authorization.k8s.io/v1/namespaces/shop/roles/a%20b%3Fc%23d%2F..%2F%C3%A9"
        );
        assert_eq!(build_path::<Namespace>("", "shop"), "/api/v1/namespaces/shop");
        assert!(ApiType::of::<Role>().namespaced && !ApiType::of::<Namespace>().namespaced);
    }
}
