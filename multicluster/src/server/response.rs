//! Error and watch responses in the format that Kubernetes clients expect.

use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use futures::{Stream, StreamExt};
use http::{StatusCode, header};
use serde_json::{Value, json};
use std::{convert::Infallible, time::Duration};

/// A status code and a message, which are sent as a `Status`.
#[derive(Clone, Debug)]
pub struct StatusError(pub StatusCode, pub String);

impl StatusError {
    /// Returns 409, for an object name that exists in several `clusters`.
    pub fn ambiguous<'a>(info: &super::request::RequestInfo, clusters: impl IntoIterator<Item = &'a String>) -> Self {
        let super::request::RequestInfo { resource, name, .. } = info;
        let cluster_names: Vec<_> = clusters.into_iter().take(8).cloned().collect();
        Self(
            StatusCode::CONFLICT,
            format!("{resource} {name:?} is in several clusters; choose one of {}", cluster_names.join(", ")),
        )
    }

    /// Returns 404, for a path that is not served.
    pub fn not_found() -> Self {
        Self(StatusCode::NOT_FOUND, "the server could not find the requested resource".into())
    }

    /// Returns 400 with `cause` as the message.
    pub fn bad_request(cause: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, cause.to_string())
    }

    /// Returns 503 with `cause` as the message.
    pub fn unavailable(cause: impl ToString) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, cause.to_string())
    }

    /// Returns 405.
    pub fn method_not_allowed(message: &str) -> Self {
        Self(StatusCode::METHOD_NOT_ALLOWED, message.into())
    }

    /// Returns 410, for a `resourceVersion` or continue token that requires a relist.
    pub fn expired() -> Self {
        Self(StatusCode::GONE, "that resource version is too old or not of this list; list again".into())
    }

    /// Converts the error to a `Status` object.
    pub fn to_status(&self) -> Value {
        let Self(code, message) = self;
        let reason = match *code {
            StatusCode::GONE => "Expired".into(),
            _ => code.canonical_reason().unwrap_or_default().replace(' ', ""),
        };
        json!({
            "apiVersion": "v1",
            "kind": "Status",
            "status": "Failure",
            "code": code.as_u16(),
            "reason": reason,
            "message": message,
        })
    }
}

impl From<kube::Error> for StatusError {
    fn from(error: kube::Error) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, format!("cannot query the hub: {}", crate::error::format_error(&error)))
    }
}

impl IntoResponse for StatusError {
    fn into_response(self) -> Response {
        (self.0, Json(self.to_status())).into_response()
    }
}

/// Streams `events` as one JSON object per line, until `timeout` has elapsed.
pub fn build_watch_response(events: impl Stream<Item = Value> + Send + 'static, timeout: Duration) -> Response {
    let lines = events.map(|event| Ok::<_, Infallible>(format!("{event}\n"))).take_until(tokio::time::sleep(timeout));
    ([(header::CONTENT_TYPE, "application/json")], Body::from_stream(lines)).into_response()
}
