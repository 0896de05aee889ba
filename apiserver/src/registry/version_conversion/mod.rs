//! Cluster and ResourceRegistry `v1alpha1`, the version that Karmada's clients use.
//!
//! A request is forwarded to the storage version, `v1beta1`, impersonating its caller, so the hub's RBAC, admission and
//! audit log see the real user. The two versions differ only in `apiVersion`.

mod convert;

use crate::{
    Server,
    proxy::{self, ProxyTarget},
    request::{ApiRequest, RequestInfo},
    response::StatusError,
};
use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use futures::TryStreamExt;
use http::{HeaderValue, header};

const STORAGE_VERSION: &str = "v1beta1";

pub async fn serve(server: &Server, mut request: ApiRequest, target: &RequestInfo) -> Result<Response, StatusError> {
    let served_version = target.api_version();
    let storage_version = format!("{}/{STORAGE_VERSION}", target.group);
    let is_watch = request.get_verb(target) == "watch";
    let body = request.read_body().await?;
    let headers = &mut request.head.headers;
    let content_type =
        headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or("application/json");
    let (content_type, body) = convert::convert_request(content_type, body, &served_version, &storage_version);
    headers.insert(header::CONTENT_TYPE, HeaderValue::try_from(content_type).map_err(StatusError::bad_request)?);
    headers.remove(header::ACCEPT_ENCODING);
    request.path.splice(2..3, [STORAGE_VERSION.into()]);
    *request.body.get_mut() = body.into();

    let (mut head, body) = ProxyTarget::for_hub(server, &request.user)?.forward(request).await?.into_parts();
    head.headers.remove(header::CONTENT_LENGTH);
    let body = if is_watch && head.status.is_success() {
        Body::from_stream(
            proxy::read_lines(body)
                .map_ok(move |event| convert::convert_response(event.into(), &storage_version, &served_version)),
        )
    } else {
        convert::convert_response(proxy::read_body(body).await?, &storage_version, &served_version).into()
    };
    Ok((head, body).into_response())
}
