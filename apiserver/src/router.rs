//! Authenticates and authorizes a request, and dispatches it to its handler.

use crate::{
    Server,
    admission::hub_deactivation,
    authorization::Action,
    discovery::{self, CLUSTER_GROUP, SEARCH_GROUP, VERSION, WORK_GROUP},
    openapi, proxy,
    registry::{search, version_conversion, work},
    request::{ApiRequest, RequestInfo},
    response::StatusError,
    tls::ClientChain,
};
use axum::{
    Extension, Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use http::{Method, StatusCode, header};
use std::sync::Arc;

pub async fn serve(
    State(server): State<Arc<Server>>,
    Extension(chain): Extension<ClientChain>,
    http_request: Request,
) -> Result<Response, StatusError> {
    let (head, body) = http_request.into_parts();
    let unauthorized =
        || StatusError(StatusCode::UNAUTHORIZED, "this server takes requests only through the hub".into());
    let user = server.front_proxy.authenticate(&chain, &head.headers).ok_or_else(unauthorized)?;
    let api_request = ApiRequest::new(user, head, body)?;
    let target = RequestInfo::from_path(&api_request.path);
    let action = match &target {
        Some(target) => Action::OnResource(Box::new(api_request.to_resource_attributes(target))),
        None if api_request.head.method == Method::GET => Action::GetPath(api_request.head.uri.path().into()),
        None => return Err(StatusError::not_found()),
    };
    if !server.authorizer.authorize(&server.hub, &api_request.user, action).await? {
        let name = api_request.user.username.unwrap_or_default();
        let head = api_request.head;
        return Err(StatusError(
            StatusCode::FORBIDDEN,
            format!("user {name:?} may not {} {}", head.method, head.uri.path()),
        ));
    }
    let Some(target) = target else { return serve_discovery(&server, &api_request.path).await };
    let RequestInfo { group, version, namespace, resource, name, subresource } = &target;
    match (&**group, &**version, namespace.is_empty(), &**resource, &**name, &**subresource) {
        (WORK_GROUP, VERSION, _, "works", _, "" | "status") => work::serve(&server, &api_request, &target).await,
        (CLUSTER_GROUP, VERSION, true, "clusters", "*", "proxy") => {
            proxy::fan_out::serve(&server, api_request.skip_segments(6), None).await
        }
        (CLUSTER_GROUP, VERSION, true, "clusters", _, "proxy") => {
            proxy::serve(&server, api_request.skip_segments(6), name).await
        }
        (CLUSTER_GROUP, VERSION, true, "clusters", _, "" | "status")
        | (SEARCH_GROUP, VERSION, true, "resourceregistries", _, "" | "status") => {
            version_conversion::serve(&server, api_request, &target).await
        }
        (SEARCH_GROUP, VERSION, true, "search", "cache", _) => {
            search::serve_cache(&server, &api_request.skip_segments(5)).await
        }
        (SEARCH_GROUP, VERSION, true, "proxying", "karmada", "proxy") => {
            search::serve_proxying(&server, api_request.skip_segments(6)).await
        }
        _ => Err(StatusError::not_found()),
    }
}

async fn serve_discovery(server: &Server, path: &[String]) -> Result<Response, StatusError> {
    let segments: Vec<_> = path.iter().map(String::as_str).filter(|segment| !segment.is_empty()).collect();
    let document = match segments[..] {
        ["apis"] => {
            let document = discovery::build_aggregated_document(&hub_deactivation::list_stub_apis(server).await?);
            return Ok(
                ([(header::CONTENT_TYPE, discovery::AGGREGATED_MEDIA_TYPE)], document.to_string()).into_response()
            );
        }
        ["apis", group] => discovery::build_api_group(group),
        ["apis", group, version] => Some(discovery::build_resource_list(group, version)),
        ["openapi", "v3"] => Some(openapi::build_index()),
        ["openapi", "v3", "apis", group, VERSION] => openapi::build_document(group),
        _ => None,
    };
    Ok(Json(document.ok_or_else(StatusError::not_found)?).into_response())
}
