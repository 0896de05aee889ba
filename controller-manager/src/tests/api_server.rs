//! Wraps a [`multicluster::Fake`] cluster with discovery, apply preconditions, a write log and fault injection.
//!
//! There is no defaulting, admission or garbage collection, and an apply does not remove the fields that it omits.

use futures::StreamExt;
use http::{Method, Request, Response, header, request::Parts};
use http_body_util::{BodyStream, StreamBody};
use kube::client::Body;
use multicluster::{rest::RestClient, server::request::RequestInfo};
use parking_lot::Mutex;
use regatta_crds::well_known;
use serde_json::{Value, json};
use std::{collections::HashMap, sync::Arc};
use tokio::sync::watch;

/// The resources in discovery, as `(group, version, kind, plural, scope)`.
const SERVED_RESOURCES: [(&str, &str, &str, &str, &str); 6] = [
    ("", "v1", "Namespace", "namespaces", "Cluster"),
    ("", "v1", "ConfigMap", "configmaps", "Namespaced"),
    ("", "v1", "PersistentVolumeClaim", "persistentvolumeclaims", "Namespaced"),
    ("apps", "v1", "Deployment", "deployments", "Namespaced"),
    ("batch", "v1", "Job", "jobs", "Namespaced"),
    ("autoscaling", "v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers", "Namespaced"),
];

/// The controllers' successful writes to all servers except those of Events, in order, as `SERVER VERB RESOURCE`.
pub type WriteLog = Arc<Mutex<Vec<String>>>;

#[derive(Clone, Copy)]
pub enum Fault {
    /// The request fails with this status code.
    Status(u16),
    /// The request gets no response.
    Hang,
}

/// One API server. The methods that take a `path` act as a user does: they bypass the faults and the write log.
pub struct ApiServer {
    pub name: &'static str,
    backend: RestClient,
    write_log: WriteLog,
    faults: Mutex<HashMap<String, Fault>>,
    /// The watches whose paths end with this suffix are paused.
    paused_watches: watch::Sender<Option<&'static str>>,
}

impl ApiServer {
    pub fn new(name: &'static str, backend: RestClient, write_log: WriteLog) -> Arc<Self> {
        Arc::new(Self { name, backend, write_log, faults: Mutex::default(), paused_watches: Default::default() })
    }

    /// Returns the object at `path`, or null if it does not exist.
    pub async fn get(&self, path: &str) -> Value {
        self.backend.get_opt(path).await.unwrap().unwrap_or_default()
    }

    pub async fn has_object(&self, path: &str) -> bool {
        !self.get(path).await.is_null()
    }

    /// Creates the object at `path`, or merges `object` into it.
    pub async fn apply(&self, path: &str, object: Value) {
        self.backend.apply(path, "test", &object).await.unwrap();
    }

    /// Merges `status` into the status of the object at `path`.
    pub async fn set_status(&self, path: &str, status: Value) {
        self.backend.patch(&format!("{path}/status"), &json!({"status": status})).await.unwrap();
    }

    pub async fn delete(&self, path: &str) {
        self.backend.delete(path, "", None).await.unwrap();
    }

    /// Applies `fault` to each later request that matches `operation`, such as `patch resourcebindings/status`.
    pub fn inject_fault(&self, operation: &str, fault: Fault) {
        self.faults.lock().insert(operation.into(), fault);
    }

    pub fn clear_faults(&self) {
        self.faults.lock().clear();
    }

    /// Buffers the watch events of `resource`, or of all resources if it is empty.
    pub fn pause_watches(&self, resource: &'static str) {
        self.paused_watches.send_replace(Some(resource));
    }

    /// Delivers the buffered watch events in order.
    pub fn resume_watches(&self) {
        self.paused_watches.send_replace(None);
    }

    /// Returns a client for the controllers.
    pub fn connect(self: &Arc<Self>) -> RestClient {
        let server = self.clone();
        let service = tower::service_fn(move |request: Request<Body>| {
            let server = server.clone();
            async move {
                let uri = request.uri().clone();
                let response = server.handle_request(request).await?;
                let delay_frame = move |frame| {
                    let mut paused_watches = server.paused_watches.subscribe();
                    let uri = uri.clone();
                    async move {
                        let is_match = |resource: &str| is_watch_request(&uri) && uri.path().ends_with(resource);
                        paused_watches.wait_for(|resource| !resource.is_some_and(is_match)).await.ok();
                        frame
                    }
                };
                Ok::<_, kube::Error>(response.map(|body| StreamBody::new(BodyStream::new(body).then(delay_frame))))
            }
        });
        RestClient::from_client(kube::Client::new(service, "default"))
    }

    async fn handle_request(&self, request: Request<Body>) -> kube::Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        if ["/api", "/apis"].contains(&path) {
            return Ok(build_response(200, &build_discovery_document(path == "/api")));
        }
        let segments: Vec<_> = path.split('/').skip(1).map(str::to_owned).collect();
        let Some(info) = RequestInfo::from_path(&segments) else { return Ok(build_error_response(404)) };
        let verb = get_verb(&head, &info);
        let operation = match info.subresource.as_str() {
            "" => format!("{verb} {}", info.resource),
            subresource => format!("{verb} {}/{subresource}", info.resource),
        };
        let fault = self.faults.lock().get(&operation).copied();
        match fault {
            Some(Fault::Status(code)) => return Ok(build_error_response(code)),
            Some(Fault::Hang) => return std::future::pending().await,
            None => {}
        }
        if head.method == Method::GET {
            return self.backend.client().send(Request::from_parts(head, body)).await;
        }

        let mut object: Value = serde_json::from_slice(&body.collect_bytes().await?).unwrap();
        if verb == "apply" {
            if let Err(code) = prepare_apply(&mut object, &self.get(path).await) {
                return Ok(build_error_response(code));
            }
        } else if verb == "update" && info.subresource.is_empty() {
            // Only the status subresource changes the status.
            object["status"] = self.get(path).await["status"].take();
            object.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        }
        let request = Request::from_parts(head, Body::from(object.to_string().into_bytes()));
        let response = self.backend.client().send(request).await?;
        if response.status().is_success() && info.resource != "events" {
            self.write_log.lock().push(format!("{} {operation}", self.name));
        }
        Ok(response)
    }
}

fn is_watch_request(uri: &http::Uri) -> bool {
    uri.query().is_some_and(|query| query.contains("watch=true"))
}

fn get_verb(head: &Parts, info: &RequestInfo) -> &'static str {
    match head.method {
        Method::GET if is_watch_request(&head.uri) => "watch",
        Method::GET if info.name.is_empty() => "list",
        Method::GET => "get",
        Method::POST => "create",
        Method::PUT => "update",
        Method::DELETE => "delete",
        _ if head.headers[header::CONTENT_TYPE] == "application/apply-patch+yaml" => "apply",
        _ => "patch",
    }
}

/// Adds `managedFields` to `manifest`. Fails with kube-apiserver's status code if `metadata.uid` in `manifest` is not
/// that of `existing`. The backend checks `metadata.resourceVersion`.
fn prepare_apply(manifest: &mut Value, existing: &Value) -> Result<(), u16> {
    let uid = &manifest["metadata"]["uid"];
    if !uid.is_null() && *uid != existing["metadata"]["uid"] {
        return Err(if existing.is_null() { 409 } else { 422 });
    }
    let fields = build_field_set(manifest);
    manifest["metadata"]["managedFields"] =
        json!([{"manager": well_known::FIELD_MANAGER, "operation": "Apply", "fieldsV1": fields}]);
    Ok(())
}

/// Returns the `fieldsV1` of `value`, in which every list is atomic.
fn build_field_set(value: &Value) -> Value {
    let fields = value.as_object().into_iter().flatten();
    Value::Object(fields.map(|(name, child)| (format!("f:{name}"), build_field_set(child))).collect())
}

fn build_discovery_document(is_core_group: bool) -> Value {
    let mut groups = Vec::new();
    for (group, version, kind, plural, scope) in SERVED_RESOURCES {
        if group.is_empty() == is_core_group {
            let verbs = ["get", "list", "watch", "create", "update", "patch", "delete"];
            let resource = json!({"resource": plural, "responseKind": {"kind": kind}, "scope": scope, "verbs": verbs});
            groups.push(
                json!({"metadata": {"name": group}, "versions": [{"version": version, "resources": [resource]}]}),
            );
        }
    }
    json!({"items": groups})
}

fn build_response(code: u16, body: &Value) -> Response<Body> {
    Response::builder().status(code).body(Body::from(body.to_string().into_bytes())).unwrap()
}

fn build_error_response(code: u16) -> Response<Body> {
    build_response(code, &json!({"kind": "Status", "status": "Failure", "code": code, "message": "test error"}))
}
