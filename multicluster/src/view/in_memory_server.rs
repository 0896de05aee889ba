//! An in-memory API server for views and fake clusters. It has no schemas, defaults, discovery or garbage collection.

use super::{Id, Item, View, ViewFormat};
use crate::{
    Labels,
    rest::{ApiType, RestClient},
    server::{
        request::{ApiRequest, RequestInfo},
        response::StatusError,
    },
};
use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use http::{Request, StatusCode, header};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use std::{collections::HashMap, convert::Infallible, sync::Arc};

/// An API group and a plural resource name.
type GroupResource = (String, String);

/// The mutex also makes each write atomic.
#[derive(Clone, Default)]
pub struct InMemoryServer(Arc<Mutex<HashMap<GroupResource, Arc<View>>>>);

struct StoredObject(Value);

impl Item for StoredObject {
    fn labels(&self) -> Labels {
        Labels::deserialize(&self.0["metadata"]["labels"]).unwrap_or_default()
    }

    fn build_object(&self, version: u64) -> Value {
        let mut object = self.0.clone();
        object["metadata"]["resourceVersion"] = version.to_string().into();
        object
    }
}

fn build_conflict_error(message: &str) -> StatusError {
    StatusError(StatusCode::CONFLICT, message.into())
}

/// Fails with 409 if `preconditions` has a `uid` or `resourceVersion` that differs from that of `old`.
fn check_preconditions(preconditions: &Value, old: &Value) -> Result<(), StatusError> {
    let matches_field = |field: &str| {
        preconditions[field].as_str().is_none_or(|expected| expected.is_empty() || old["metadata"][field] == expected)
    };
    if !matches_field("uid") || !matches_field("resourceVersion") {
        return Err(build_conflict_error("the object has been modified"));
    }
    Ok(())
}

/// Returns the object that results from applying a create, update or patch `body` to `old`.
fn apply_write(
    verb: &str,
    content_type: &str,
    info: &RequestInfo,
    old: Option<&Value>,
    body: Value,
) -> Result<Value, StatusError> {
    let mut new = match (verb, old) {
        ("create", Some(_)) => return Err(build_conflict_error("an object of that name already exists")),
        ("create", None) | ("update", Some(_)) => body,
        ("patch", None) if content_type.contains("apply-patch") && info.subresource.is_empty() => body,
        (_, None) => return Err(info.not_found_error()),
        (_, Some(old)) => {
            let mut new = old.clone();
            if content_type.contains("json-patch") {
                let patch = json_patch::Patch::deserialize(&body).map_err(StatusError::bad_request)?;
                json_patch::patch(&mut new, &patch).map_err(StatusError::bad_request)?;
            } else {
                json_patch::merge(&mut new, &body);
            }
            new
        }
    };
    if !new["metadata"].is_object() {
        return Err(StatusError::bad_request("the object has no metadata"));
    }
    if let Some(old) = old {
        check_preconditions(&new["metadata"], old)?;
        if info.subresource == "status" {
            let status = new["status"].take();
            new.clone_from(old);
            new["status"] = status;
        }
    }
    Ok(new)
}

/// Sets the server-managed metadata of `new`.
fn set_server_fields(new: &mut Value, old: Option<&Value>, id: &Id) {
    let get_spec_fields = |object: &Value| {
        let mut fields = object.as_object()?.clone();
        fields.remove("metadata");
        fields.remove("status");
        Some(fields)
    };
    let is_changed = old.is_none_or(|old| get_spec_fields(old) != get_spec_fields(new));
    let initial =
        json!({"metadata": {"uid": uuid::Uuid::new_v4().to_string(), "creationTimestamp": Time(Timestamp::now())}});
    let previous = &old.unwrap_or(&initial)["metadata"];
    let server_fields = json!({
        "name": id.name, "namespace": (!id.namespace.is_empty()).then_some(&id.namespace),
        "generation": previous["generation"].as_i64().unwrap_or(0) + i64::from(is_changed),
        "uid": previous["uid"], "creationTimestamp": previous["creationTimestamp"],
        "resourceVersion": previous["resourceVersion"], "deletionTimestamp": previous["deletionTimestamp"],
    });
    json_patch::merge(&mut new["metadata"], &server_fields);
}

fn read_object(view: &View, id: &Id) -> Option<Value> {
    view.get_by_name(&id.namespace, &id.name).first().map(|entry| entry.item.build_object(entry.version))
}

fn build_id(namespace: &str, name: &str) -> Id {
    Id { namespace: namespace.into(), name: name.into(), cluster: String::new() }
}

impl InMemoryServer {
    fn get_view(&self, group: &str, plural: &str) -> Arc<View> {
        self.0.lock().entry((group.into(), plural.into())).or_default().clone()
    }

    pub fn get(&self, api: &ApiType, namespace: &str, name: &str) -> Option<Value> {
        read_object(&self.get_view(&api.group, &api.plural), &build_id(namespace, name))
    }

    pub fn list(&self, api: &ApiType) -> Vec<Value> {
        let (_, entries) = self.get_view(&api.group, &api.plural).list_range(std::ops::Bound::Unbounded, |_| true);
        entries.iter().map(|entry| entry.item.build_object(entry.version)).collect()
    }

    /// Adds or replaces an object. If `provided` has a UID, it is preserved.
    pub fn upsert(&self, api: &ApiType, provided: &Value) {
        let [namespace, name] =
            ["namespace", "name"].map(|field| provided["metadata"][field].as_str().unwrap_or_default());
        let id = build_id(namespace, name);
        let view = self.get_view(&api.group, &api.plural);
        let mut object = json!({"apiVersion": api.api_version(), "kind": api.kind, "metadata": {}});
        set_server_fields(&mut object, read_object(&view, &id).as_ref(), &id);
        json_patch::merge(&mut object, provided);
        view.set(id, Some(Arc::new(StoredObject(object))));
    }

    fn handle_write(&self, api_request: &ApiRequest, info: &RequestInfo, body: Value) -> Result<Value, StatusError> {
        let verb = api_request.get_verb(info);
        let view = self.get_view(&info.group, &info.resource);
        let generate_name =
            || Some(format!("{}{:05x}", body["metadata"]["generateName"].as_str()?, fastrand::u32(..1 << 20)));
        let name = Some(info.name.as_str())
            .filter(|name| !name.is_empty())
            .or(body["metadata"]["name"].as_str())
            .map(str::to_owned);
        let id = build_id(
            &info.namespace,
            &name.or_else(generate_name).ok_or_else(|| StatusError::bad_request("the object has no name"))?,
        );
        let _guard = self.0.lock();
        let old = read_object(&view, &id);
        let mut new;
        if verb == "delete" {
            new = old.clone().ok_or_else(|| info.not_found_error())?;
            check_preconditions(&body["preconditions"], &new)?;
            if new["metadata"]["deletionTimestamp"].is_null() {
                new["metadata"]["deletionTimestamp"] = json!(Time(Timestamp::now()));
            }
        } else {
            let content_type = api_request
                .head
                .headers
                .get(header::CONTENT_TYPE)
                .and_then(|content_type| content_type.to_str().ok())
                .unwrap_or_default();
            new = apply_write(verb, content_type, info, old.as_ref(), body)?;
            set_server_fields(&mut new, old.as_ref(), &id);
        }
        if api_request.has_flag("dryRun") || old.as_ref() == Some(&new) {
            return Ok(new);
        }
        let is_removed = !new["metadata"]["deletionTimestamp"].is_null()
            && new["metadata"]["finalizers"].as_array().is_none_or(Vec::is_empty);
        view.set(id.clone(), (!is_removed).then(|| Arc::new(StoredObject(new.clone())) as Arc<dyn Item>));
        Ok(read_object(&view, &id).unwrap_or(new))
    }

    async fn handle_request(&self, request: Request<Body>) -> Result<Response, StatusError> {
        let (head, body) = request.into_parts();
        let mut api_request = ApiRequest::new(Default::default(), head, body)?;
        let info = RequestInfo::from_path(&api_request.path)
            .filter(|info| ["", "status"].contains(&info.subresource.as_str()))
            .ok_or_else(StatusError::not_found)?;
        match api_request.get_verb(&info) {
            "get" | "list" | "watch" => {
                let format = ViewFormat::new(info.api_version(), "");
                super::serve_view(&self.get_view(&info.group, &info.resource), &api_request, &info, format)
            }
            "create" | "update" | "patch" | "delete" => {
                let bytes = api_request.read_body().await?;
                let body = if bytes.is_empty() {
                    Value::Null
                } else {
                    serde_json::from_slice(&bytes).map_err(StatusError::bad_request)?
                };
                self.handle_write(&api_request, &info, body).map(|object| Json(object).into_response())
            }
            _ => Err(StatusError::method_not_allowed("objects in memory are deleted one by one")),
        }
    }

    /// Returns a client for this server. Must be called inside a tokio runtime.
    pub fn connect(&self) -> RestClient {
        let server = self.clone();
        let service = tower::service_fn(move |request: Request<kube::client::Body>| {
            let server = server.clone();
            async move { Ok::<_, Infallible>(server.handle_request(request.map(Body::new)).await.into_response()) }
        });
        RestClient::from_client(kube::Client::new(service, "default"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::get_status_code;

    #[tokio::test]
    async fn writes_follow_kubernetes_on_versions_status_and_finalizers() {
        let server = InMemoryServer::default().connect();
        let collection = "/apis/a.example/v1/namespaces/n/things";
        let path = format!("{collection}/x");
        let get_code = |result: kube::Result<String>| get_status_code(&result.unwrap_err());
        let read = async || server.get_opt::<Value>(&path).await.unwrap().unwrap_or_default();
        let object = json!({"metadata": {"name": "x", "finalizers": ["a"]}, "spec": 1});
        server.create(&format!("{collection}?dryRun=All"), &object).await.unwrap();
        assert_eq!(get_code(server.patch(&path, &object).await), Some(404));
        server.create(collection, &object).await.unwrap();
        assert_eq!(get_code(server.create(collection, &object).await), Some(409));
        let first = read().await;
        server.apply(&path, "m", &object).await.unwrap();
        assert_eq!(read().await, first);
        server.patch(&format!("{path}/status"), &json!({"spec": 2, "status": 3})).await.unwrap();
        assert_eq!(get_code(server.replace(&path, &first).await), Some(409));
        server.patch(&path, &json!({"other": 4})).await.unwrap();
        let current = read().await;
        assert_eq!(json!([current["spec"], current["status"], current["metadata"]["generation"]]), json!([1, 3, 2]));
        assert_eq!(get_code(server.patch(&path, &json!({"metadata": 5})).await), Some(400));
        assert_eq!(get_code(server.delete(&path, "another", None).await), Some(409));
        server.delete(&path, first["metadata"]["uid"].as_str().unwrap(), None).await.unwrap();
        assert!(read().await["metadata"]["deletionTimestamp"].is_string());
        server.patch(&path, &json!({"metadata": {"finalizers": null}})).await.unwrap();
        assert!(read().await.is_null());
    }
}
