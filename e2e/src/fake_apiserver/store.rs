//! The object store of a fake member. It supports create, apply by a single field manager, merge patch and delete.

use super::fields;
use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{StatusCode, header};
use multicluster::{
    Labels,
    k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp},
    rest::{ApiType, ObjectName},
    server::{
        request::{ApiRequest, RequestInfo},
        response::StatusError,
    },
    view::{self, Id, Item, View, ViewFormat},
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

struct StoredObject {
    labels: Labels,
    json: String,
}

impl Item for StoredObject {
    fn labels(&self) -> Labels {
        self.labels.clone()
    }

    fn build_object(&self, version: u64) -> Value {
        let mut object: Value = serde_json::from_str(&self.json).unwrap_or_default();
        object["metadata"]["resourceVersion"] = version.to_string().into();
        object
    }
}

#[derive(Default)]
struct Collection {
    view: Arc<View>,
    objects: BTreeMap<ObjectName, (u64, Arc<StoredObject>)>,
}

impl Collection {
    fn get(&self, name: &ObjectName) -> Option<Value> {
        self.objects.get(name).map(|(version, stored)| stored.build_object(*version))
    }

    /// Stores `object` and sets its new `resourceVersion`, or removes `name` if `object` is `None`.
    fn set(&mut self, name: &ObjectName, object: Option<&mut Value>) {
        let id = Id { namespace: name.namespace.clone(), name: name.name.clone(), cluster: String::new() };
        let Some(object) = object else {
            self.objects.remove(name);
            self.view.set(id, None);
            return;
        };
        let labels = Labels::deserialize(&object["metadata"]["labels"]).unwrap_or_default();
        let stored = Arc::new(StoredObject { labels, json: object.to_string() });
        let version = self.view.set(id, Some(stored.clone()));
        object["metadata"]["resourceVersion"] = version.to_string().into();
        self.objects.insert(name.clone(), (version, stored));
    }
}

pub struct Store {
    /// Keyed by plural resource name.
    collections: Mutex<HashMap<String, Collection>>,
    write_count: AtomicUsize,
}

fn check_preconditions(expected: &Value, old: &Value, uid_mismatch_code: StatusCode) -> Result<(), StatusError> {
    for (field, code) in [("uid", uid_mismatch_code), ("resourceVersion", StatusCode::CONFLICT)] {
        if !expected[field].is_null() && expected[field] != old["metadata"][field] {
            return Err(StatusError(code, format!("the precondition on {field} failed")));
        }
    }
    Ok(())
}

fn initialize_metadata(mut new: Value) -> Value {
    new["metadata"]["uid"] = uuid::Uuid::new_v4().to_string().into();
    new["metadata"]["creationTimestamp"] = json!(Time(Timestamp::now()));
    new
}

fn apply_object(manager: &str, old: Option<&Value>, mut new: Value) -> Result<Value, StatusError> {
    new["metadata"]["managedFields"] = json!([fields::build_managed_fields_entry(manager, &new)]);
    let Some(old) = old else {
        if !new["metadata"]["uid"].is_null() {
            return Err(StatusError(StatusCode::CONFLICT, "there is no object with that uid".into()));
        }
        return Ok(initialize_metadata(new));
    };
    check_preconditions(&new["metadata"], old, StatusCode::UNPROCESSABLE_ENTITY)?;
    for field in ["uid", "creationTimestamp", "resourceVersion"] {
        new["metadata"][field] = old["metadata"][field].clone();
    }
    if let Some(status) = old.get("status") {
        new["status"] = status.clone();
    }
    Ok(new)
}

/// Sets a Deployment's generation, which increases when its spec or its annotations change.
fn update_generation(old: Option<&Value>, new: &mut Value) {
    let is_same = old.is_some_and(|old| {
        old["spec"] == new["spec"] && old["metadata"]["annotations"] == new["metadata"]["annotations"]
    });
    let old_generation = old.and_then(|old| old["metadata"]["generation"].as_i64()).unwrap_or(0);
    new["metadata"]["generation"] = (old_generation + i64::from(!is_same)).into();
}

impl Store {
    pub(super) fn new() -> Self {
        let mut namespaces = Collection::default();
        let name = ObjectName::from("kube-system");
        let manifest = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name.name}});
        namespaces.set(&name, Some(&mut initialize_metadata(manifest)));
        Self { collections: Mutex::new([("namespaces".into(), namespaces)].into()), write_count: AtomicUsize::new(0) }
    }

    /// Returns the number of write requests received.
    pub fn get_write_count(&self) -> usize {
        self.write_count.load(Relaxed)
    }

    /// Counts the objects of resource `plural` whose JSON contains `substring`.
    pub fn count_objects(&self, plural: &str, substring: &str) -> usize {
        let collections = self.collections.lock();
        let objects = collections.get(plural).into_iter().flat_map(|collection| collection.objects.values());
        objects.filter(|(_, stored)| stored.json.contains(substring)).count()
    }

    /// Sets each Deployment's status to what its controller would write once all pods are ready.
    pub fn mark_deployments_ready(&self) {
        let mut collections = self.collections.lock();
        let collection = collections.entry("deployments".into()).or_default();
        let now = Time(Timestamp::now());
        let build_condition = |type_: &str, reason: &str, message: &str| {
            json!({
                "type": type_,
                "status": "True",
                "reason": reason,
                "message": message,
                "lastUpdateTime": now,
                "lastTransitionTime": now,
            })
        };
        for (name, (version, stored)) in collection.objects.clone() {
            let mut object = stored.build_object(version);
            let replica_count = &object["spec"]["replicas"];
            let progress_message = format!("The newest ReplicaSet of {name} is available.");
            object["status"] = json!({
                "observedGeneration": object["metadata"]["generation"],
                "replicas": replica_count,
                "updatedReplicas": replica_count,
                "readyReplicas": replica_count,
                "availableReplicas": replica_count,
                "conditions": [
                    build_condition("Available", "MinimumReplicasAvailable", "It has as many replicas as it must."),
                    build_condition("Progressing", "NewReplicaSetAvailable", &progress_message),
                ],
            });
            collection.set(&name, Some(&mut object));
        }
    }

    fn handle_write(
        &self,
        api: &ApiType,
        request: &ApiRequest,
        request_info: &RequestInfo,
        body: Value,
    ) -> Result<Value, StatusError> {
        self.write_count.fetch_add(1, Relaxed);
        let object_name = body["metadata"]["name"].as_str().unwrap_or(&request_info.name);
        let mut collections = self.collections.lock();
        let name = ObjectName::new(&request_info.namespace, object_name);
        let has_namespace = |collection: &Collection| collection.objects.contains_key(&name.namespace.as_str().into());
        if api.namespaced && !collections.get("namespaces").is_some_and(has_namespace) {
            return Err(StatusError(StatusCode::NOT_FOUND, format!("namespaces {:?} not found", name.namespace)));
        }
        let collection = collections.entry(api.plural.clone()).or_default();
        let content_type =
            request.head.headers.get(header::CONTENT_TYPE).and_then(|content_type| content_type.to_str().ok());
        let old = collection.get(&name);
        let mut new = match (request.get_verb(request_info), content_type, &old) {
            ("patch", Some("application/apply-patch+yaml"), _) => {
                apply_object(request.get_parameter("fieldManager"), old.as_ref(), body)?
            }
            ("create", _, None) => initialize_metadata(body),
            ("create", _, Some(_)) => return Err(StatusError(StatusCode::CONFLICT, "it already exists".into())),
            ("patch" | "delete", _, None) => return Err(request_info.not_found_error()),
            ("patch", Some("application/merge-patch+json"), Some(old)) => {
                check_preconditions(&body["metadata"], old, StatusCode::UNPROCESSABLE_ENTITY)?;
                let mut new = old.clone();
                json_patch::merge(&mut new, &body);
                new
            }
            ("delete", _, Some(old)) => {
                check_preconditions(&body["preconditions"], old, StatusCode::CONFLICT)?;
                collection.set(&name, None);
                return Ok(json!({"apiVersion": "v1", "kind": "Status", "status": "Success"}));
            }
            _ => {
                return Err(StatusError::method_not_allowed(
                    "a fake API server supports only create, apply, merge patch and delete",
                ));
            }
        };
        if api.kind == "Deployment" {
            update_generation(old.as_ref(), &mut new);
        }
        if old.as_ref() != Some(&new) {
            collection.set(&name, Some(&mut new));
        }
        Ok(new)
    }

    pub(super) async fn handle_request(
        &self,
        api: &ApiType,
        mut request: ApiRequest,
        request_info: &RequestInfo,
    ) -> Result<Response, StatusError> {
        if request.head.method != http::Method::GET {
            let body = serde_json::from_slice(&request.read_body().await?).map_err(StatusError::bad_request)?;
            return self.handle_write(api, &request, request_info, body).map(|object| Json(object).into_response());
        }
        let view = self.collections.lock().entry(api.plural.clone()).or_default().view.clone();
        view::serve_view(&view, &request, request_info, ViewFormat::new(api.api_version(), &api.kind))
    }
}
