//! Removes the data of the Secrets in a view that the caller may not get on the hub.

use super::{Action, is_allowed};
use crate::{request::ApiRequest, response::StatusError, view::Transform};
use futures::FutureExt;
use http::StatusCode;
use k8s_openapi::api::{authentication::v1::UserInfo, authorization::v1::ResourceAttributes};
use multicluster::{
    error::format_error,
    rest::{ObjectName, RestClient},
};
use parking_lot::Mutex;
use regatta_crds::well_known;
use serde_json::Value;
use std::{collections::HashMap, sync::Arc, time::Duration};
use tokio::time::Instant;

/// How long a decision is reused within one request. It bounds the delay of a revocation in an open watch.
const DECISION_TTL: Duration = Duration::from_secs(5);
const MAX_CACHED_DECISIONS: usize = 4096;

/// The fields that a selector can test without revealing a Secret's content.
const PUBLIC_FIELDS: [&str; 3] = ["metadata.name", "metadata.namespace", "type"];

/// One request's access to Secrets. No SubjectAccessReview is created until a decision is needed.
struct SecretAccess {
    hub: RestClient,
    user: UserInfo,
    /// Keyed by scope, in which an empty namespace or name is a wildcard.
    decisions: Mutex<HashMap<ObjectName, (Instant, bool)>>,
}

impl SecretAccess {
    async fn check_scope(&self, scope: ObjectName) -> kube::Result<bool> {
        let cached = self.decisions.lock().get(&scope).copied();
        if let Some((_, decision)) = cached.filter(|(decided_at, _)| decided_at.elapsed() < DECISION_TTL) {
            return Ok(decision);
        }
        let attributes = ResourceAttributes {
            verb: Some("get".into()),
            version: Some("v1".into()),
            resource: Some("secrets".into()),
            namespace: Some(scope.namespace.clone()),
            name: Some(scope.name.clone()),
            ..ResourceAttributes::default()
        };
        let decision = is_allowed(&self.hub, &self.user, Action::OnResource(Box::new(attributes))).await?;
        let mut decisions = self.decisions.lock();
        if decisions.len() >= MAX_CACHED_DECISIONS {
            decisions.clear();
        }
        decisions.insert(scope, (Instant::now(), decision));
        Ok(decision)
    }

    /// Checks the wider scopes first, since one decision about them covers many Secrets.
    async fn check_secret(&self, namespace: &str, name: &str) -> kube::Result<bool> {
        for scope in [ObjectName::default(), ObjectName::new(namespace, ""), ObjectName::new(namespace, name)] {
            if self.check_scope(scope).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn redact_unless_allowed(&self, object: &mut Value) {
        if object["kind"] != "Secret" || object["apiVersion"] != "v1" {
            return;
        }
        let [namespace, name] =
            ["namespace", "name"].map(|field| object["metadata"][field].as_str().unwrap_or_default());
        let decision = self.check_secret(namespace, name).await;
        match decision {
            Ok(true) => {}
            Ok(false) => redact_secret(object, "Forbidden"),
            Err(error) => {
                tracing::warn!(
                    cause = format_error(&error),
                    "cannot check access to a Secret, so its data is redacted"
                );
                redact_secret(object, "AuthorizationFailed");
            }
        }
    }
}

/// Removes the data, and every annotation but Regatta's own: kubectl and other tools copy the data into theirs.
fn redact_secret(secret: &mut Value, reason: &str) {
    let Some(fields) = secret.as_object_mut() else { return };
    fields.retain(|name, _| matches!(name.as_str(), "apiVersion" | "kind" | "metadata" | "type" | "immutable"));
    let Some(metadata) = fields.get_mut("metadata").and_then(Value::as_object_mut) else { return };
    let mut annotations = match metadata.remove("annotations") {
        Some(Value::Object(annotations)) => annotations,
        _ => Default::default(),
    };
    annotations.retain(|key, _| {
        key == well_known::CACHED_FROM || well_known::MEMBER_OBJECT_ANNOTATIONS.contains(&key.as_str())
    });
    annotations.insert(well_known::REDACTED.into(), reason.into());
    metadata.insert("annotations".into(), annotations.into());
}

/// Returns the transform for a request of Secrets or Works. Fails if its field selector could be used to guess the data
/// of a Secret that the caller may not get.
pub async fn create_redactor(hub: &RestClient, request: &ApiRequest) -> Result<Transform, StatusError> {
    let access = Arc::new(SecretAccess { hub: hub.clone(), user: request.user.clone(), decisions: Mutex::default() });
    for requirement in request.get_parameter("fieldSelector").split(',').filter(|requirement| !requirement.is_empty()) {
        let field = requirement.split('=').next().unwrap_or_default().trim_end_matches('!').trim();
        if !PUBLIC_FIELDS.contains(&field) && !access.check_scope(ObjectName::default()).await? {
            let message = format!("a field selector on {field:?} needs permission to get Secrets in all namespaces");
            return Err(StatusError(StatusCode::FORBIDDEN, message));
        }
    }
    Ok(Box::new(move |mut object: Value| {
        let access = access.clone();
        async move {
            access.redact_unless_allowed(&mut object).await;
            if let Some(Value::Array(manifests)) = object.pointer_mut("/spec/workload/manifests") {
                for manifest in manifests {
                    access.redact_unless_allowed(manifest).await;
                }
            }
            object
        }
        .boxed()
    }))
}
