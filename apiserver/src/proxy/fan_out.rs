//! `clusters/*/proxy`: sends one request to every member concurrently and merges the responses.

use super::{
    ProxyTarget, REQUEST_TIMEOUT,
    list_reader::JsonReader,
    merge::{self, MemberResponse, Merger},
    read_body, read_lines,
};
use crate::{
    Server,
    discovery::AGGREGATED_MEDIA_TYPE,
    request::{ApiRequest, RequestInfo, decode_segment},
    response::{StatusError, build_watch_response},
    warnings::{self, reject_partial_result},
};
use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, future::join_all, stream};
use http::{Method, StatusCode, header};
use k8s_openapi::api::authentication::v1::UserInfo;
use multicluster::rest::percent_encode;
use regatta_crds::{cluster::Cluster, condition::join_truncated};
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, timeout};

/// The path prefix `each/NAMES/` restricts a request to the comma-separated members (`*` for all), and makes a get of a
/// named object return it from every member that has it.
pub const EACH_SEGMENT: &str = "each";

/// The path prefix `partial/`, before any `each/`, accepts a list or watch that lacks the members that failed. It is
/// not a query parameter, because kubectl accepts only a path in its server URL.
const PARTIAL_SEGMENT: &str = "partial";

/// How long a member may take to send its response headers.
const RESPONSE_HEADER_TIMEOUT: Duration = Duration::from_secs(10);

/// The total bytes that a list prefetches from all members before it responds. A member that fails during the prefetch
/// is reported as missing; a later failure aborts the response.
const PREFETCH_BYTES: usize = 16 << 20;
/// The age after which an incomplete response that waits to be merged is requested again. An API server aborts a list
/// after 60 s.
const MAX_RESPONSE_AGE: Duration = Duration::from_secs(20);

struct FanOutRequest {
    user: UserInfo,
    accept: String,
    allows_partial: bool,
}

struct FanOutResponse<T> {
    cluster: String,
    proxy_target: ProxyTarget,
    content: T,
}

struct FanOutResponses<T> {
    succeeded: Vec<FanOutResponse<T>>,
    /// The clusters whose request failed, except those that returned 404.
    failed: Vec<(String, StatusError)>,
}

async fn require_success(response: Response) -> Result<Body, StatusError> {
    let (head, body) = response.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let status: Value = serde_json::from_slice(&read_body(body).await?).unwrap_or_default();
    Err(StatusError(
        head.status,
        status["message"].as_str().map_or_else(|| format!("it responded with {}", head.status), str::to_owned),
    ))
}

/// Sends a GET for `build_uri(cluster)` to each of `clusters`, and passes each successful body to `read_body`.
async fn fan_out<T, F: Future<Output = Result<T, StatusError>>>(
    server: &Server,
    clusters: &[Arc<Cluster>],
    request: &FanOutRequest,
    build_uri: impl Fn(&str) -> String,
    read_body: impl Fn(Body) -> F,
) -> FanOutResponses<T> {
    let build_uri = &build_uri;
    let read_body = &read_body;
    let query_cluster = |cluster: Arc<Cluster>| async move {
        if !cluster.is_ready() {
            return Err(StatusError::unavailable("it is not Ready"));
        }
        let send_request = async {
            let proxy_target = ProxyTarget::for_member(server, &cluster, &request.user).await?;
            let response = proxy_target.get(&build_uri(cluster.get_name()), &request.accept).await?;
            Ok::<_, StatusError>((proxy_target, response))
        };
        let to_timeout_error =
            |_| StatusError::unavailable(format!("it did not respond in {} s", RESPONSE_HEADER_TIMEOUT.as_secs()));
        let (proxy_target, response) =
            timeout(RESPONSE_HEADER_TIMEOUT, send_request).await.map_err(to_timeout_error)??;
        let content = read_body(require_success(response).await?).await?;
        Ok(FanOutResponse { cluster: cluster.get_name().into(), proxy_target, content })
    };
    let mut responses = FanOutResponses { succeeded: Vec::new(), failed: Vec::new() };
    for (cluster, result) in clusters.iter().zip(join_all(clusters.iter().cloned().map(query_cluster)).await) {
        match result {
            Ok(response) => responses.succeeded.push(response),
            Err(StatusError(StatusCode::NOT_FOUND, _)) => {}
            Err(error) => responses.failed.push((cluster.get_name().into(), error)),
        }
    }
    responses
}

impl<T> FanOutResponses<T> {
    fn list_failures(&self) -> Vec<(String, String)> {
        self.failed.iter().map(|(cluster, error)| (cluster.clone(), error.1.clone())).collect()
    }

    /// Fails if any cluster failed, unless `request` allows a partial result.
    fn require_complete(&self, request: &FanOutRequest) -> Result<(), StatusError> {
        if request.allows_partial {
            return Ok(());
        }
        reject_partial_result(&self.list_failures(), "the path prefix clusters/*/proxy/partial")
    }

    /// Fails if no cluster succeeded: with the first failure's status code, or `not_found_error` if none failed.
    fn require_any_success(self, not_found_error: StatusError) -> Result<Self, StatusError> {
        let join_failures = || {
            join_truncated(self.list_failures().iter().map(|(cluster, message)| format!("{cluster}: {message}")), "; ")
        };
        match (self.succeeded.is_empty(), self.failed.first()) {
            (true, Some((_, first))) => Err(StatusError(first.0, join_failures())),
            (true, None) => Err(not_found_error),
            (false, _) => Ok(self),
        }
    }
}

/// `authorized_cluster` is the only cluster that `request` was authorized for, or `None` if it was authorized for all.
pub async fn serve(
    server: &Server,
    mut request: ApiRequest,
    authorized_cluster: Option<Arc<Cluster>>,
) -> Result<Response, StatusError> {
    server.members.wait_for_sync().await?;
    let mut clusters = authorized_cluster.map_or_else(|| server.members.clusters.list(), |cluster| vec![cluster]);
    let allows_partial = request.path.first().is_some_and(|segment| segment == PARTIAL_SEGMENT);
    request = request.skip_segments(allows_partial.into());
    let names = match &request.path[..] {
        [first, names, ..] if first == EACH_SEGMENT => Some(decode_segment(names)),
        _ => None,
    };
    request = request.skip_segments(if names.is_some() { 2 } else { 0 });
    if let Some(names) = names.as_ref().filter(|names| *names != "*") {
        clusters.retain(|cluster| names.split(',').any(|name| name == cluster.get_name()));
        let unknown = names.split(',').find(|name| clusters.iter().all(|cluster| cluster.get_name() != *name));
        // Only resource requests fail, since kubectl does not print the reason for a failed discovery request.
        if let Some(unknown) = unknown
            && RequestInfo::from_path(&request.path).is_some()
        {
            return Err(StatusError::bad_request(format!("there is no cluster {unknown:?}")));
        }
    }
    let mut fan_out_request =
        FanOutRequest { user: request.user.clone(), accept: request.get_accepted_json_types(), allows_partial };
    let Some(target) = RequestInfo::from_path(&request.path) else {
        if matches!(&request.path[..], [root] if root == "api" || root == "apis")
            && fan_out_request.accept.contains(AGGREGATED_MEDIA_TYPE)
        {
            fan_out_request.accept = AGGREGATED_MEDIA_TYPE.into();
            return serve_discovery(server, &clusters, &fan_out_request, &request.uri()).await;
        }
        return ProxyTarget::for_hub(server, &request.user)?.forward(request).await;
    };
    let reads_all = names.is_some() && request.head.method == Method::GET && target.subresource.is_empty();
    match request.get_verb(&target) {
        "watch" => {
            let versions = merge::parse_resource_versions(request.get_parameter("resourceVersion"))
                .ok_or_else(StatusError::expired)?;
            if request.has_flag("sendInitialEvents") {
                return Err(StatusError::bad_request(
                    "sendInitialEvents is not supported across clusters; list, then watch",
                ));
            }
            let uri =
                request.build_uri_with(&[("resourceVersion", ""), ("allowWatchBookmarks", ""), ("timeoutSeconds", "")]);
            let get_start_version = |cluster: &str| versions.get(cluster).cloned().unwrap_or_default();
            let build_uri = |cluster: &str| append_resource_version(&uri, &get_start_version(cluster));
            let responses = fan_out(server, &clusters, &fan_out_request, build_uri, async |body| Ok(body)).await;
            let responses = responses.require_any_success(StatusError::not_found())?;
            responses.require_complete(&fan_out_request)?;
            let failures = responses.list_failures();
            let watches = responses.succeeded.into_iter().map(|response| {
                let version = get_start_version(&response.cluster);
                watch_member(version, response, uri.clone(), fan_out_request.accept.clone()).boxed()
            });
            let response = build_watch_response(stream::select_all(watches), request.get_watch_timeout());
            Ok(warnings::add_missing_cluster_warnings(response, &failures))
        }
        verb if verb == "list" || reads_all => {
            let uri = request.build_uri_with(&[
                ("resourceVersion", ""),
                ("resourceVersionMatch", ""),
                ("limit", ""),
                ("continue", ""),
            ]);
            let not_found_error = if verb == "list" { StatusError::not_found() } else { target.not_found_error() };
            read_merged(server, &clusters, &fan_out_request, &uri, verb != "list").await?.ok_or(not_found_error)
        }
        _ if target.name.is_empty() => {
            Err(StatusError::method_not_allowed("across clusters a collection can only be listed or watched"))
        }
        _ => {
            let object = request.path[..request.path.len().min(get_name_index(&target) + 1)].join("/");
            fan_out_request.accept =
                "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json".into();
            let responses = fan_out(server, &clusters, &fan_out_request, |_| format!("/{object}"), async |_| Ok(()))
                .await
                .require_any_success(target.not_found_error())?;
            // A member that failed may have the object too, and a write must not go to the wrong member.
            let is_read = matches!(request.head.method, Method::GET | Method::HEAD)
                && !request.head.headers.contains_key(header::UPGRADE);
            match (&responses.succeeded[..], responses.list_failures().first()) {
                ([_], Some((cluster, message))) if !is_read => Err(StatusError::unavailable(format!(
                    "name one cluster, since {cluster} may have it too: {message}"
                ))),
                ([response], _) => Ok(warnings::add_missing_cluster_warnings(
                    response.proxy_target.forward(request).await?,
                    &responses.list_failures(),
                )),
                (duplicates, _) => {
                    Err(StatusError::ambiguous(&target, duplicates.iter().map(|response| &response.cluster)))
                }
            }
        }
    }
}

fn get_name_index(target: &RequestInfo) -> usize {
    3 + usize::from(!target.group.is_empty()) + 2 * usize::from(!target.namespace.is_empty())
}

fn append_resource_version(uri: &str, version: &str) -> String {
    format!("{uri}&resourceVersion={}", percent_encode(version))
}

/// Streams the merged responses of `clusters` to a GET of `uri`. Returns `None` if every member returned 404.
async fn read_merged(
    server: &Server,
    clusters: &[Arc<Cluster>],
    fan_out_request: &FanOutRequest,
    uri: &str,
    is_named: bool,
) -> Result<Option<Response>, StatusError> {
    let prefetch_bytes = PREFETCH_BYTES / clusters.len().max(1);
    let requested_at = Instant::now();
    let prefetch = |body: Body| async move {
        let mut reader = JsonReader::new(body);
        let filled = timeout(REQUEST_TIMEOUT, reader.fill_buffer(prefetch_bytes)).await;
        filled.map_err(|_| StatusError::unavailable("its response timed out"))?.map_err(StatusError::unavailable)?;
        Ok(reader)
    };
    let responses = fan_out(server, clusters, fan_out_request, |_| uri.into(), prefetch).await;
    if responses.succeeded.is_empty() && responses.failed.is_empty() {
        return Ok(None);
    }
    let responses = responses.require_any_success(StatusError::not_found())?;
    responses.require_complete(fan_out_request)?;
    let failures = responses.list_failures();
    let deferred_responses = responses
        .succeeded
        .into_iter()
        .map(|response| defer_response(response, requested_at, uri, &fan_out_request.accept));
    let mut merger = Merger::new(deferred_responses.collect(), is_named);
    // Until the first chunk is sent, a failure can still be reported with an error status code.
    let first_chunk =
        merger.read_chunk().await.map_err(|error| StatusError(StatusCode::BAD_GATEWAY, error.to_string()))?;
    let later_chunks = stream::try_unfold(merger, |mut merger| async move {
        let chunk = merger.read_chunk().await?;
        Ok::<_, merge::MergeError>(chunk.map(|chunk| (chunk, merger)))
    });
    let later_chunks =
        later_chunks.inspect_err(|error| tracing::warn!(cause = error.to_string(), "aborted a list across clusters"));
    let body = Body::from_stream(stream::iter(first_chunk.map(Ok)).chain(later_chunks));
    let response = ([(header::CONTENT_TYPE, "application/json")], body).into_response();
    Ok(Some(warnings::add_missing_cluster_warnings(response, &failures)))
}

fn defer_response(
    response: FanOutResponse<JsonReader>,
    requested_at: Instant,
    uri: &str,
    accept: &str,
) -> MemberResponse {
    let FanOutResponse { cluster, proxy_target, content: reader } = response;
    let uri = uri.to_owned();
    let accept = accept.to_owned();
    let response = async move {
        if reader.is_received() || requested_at.elapsed() < MAX_RESPONSE_AGE {
            return Ok(reader);
        }
        drop(reader);
        let response = proxy_target.get(&uri, &accept).await?;
        require_success(response).await.map(JsonReader::new)
    };
    (cluster, response.boxed())
}

/// Serves the hub's aggregated discovery document, extended with the resources that only members serve.
async fn serve_discovery(
    server: &Server,
    clusters: &[Arc<Cluster>],
    fan_out_request: &FanOutRequest,
    uri: &str,
) -> Result<Response, StatusError> {
    let parse =
        async |body: Body| serde_json::from_slice::<Value>(&read_body(body).await?).map_err(StatusError::unavailable);
    let hub_response = ProxyTarget::for_hub(server, &fan_out_request.user)?.get(uri, AGGREGATED_MEDIA_TYPE).await?;
    let hub_document = parse(require_success(hub_response).await?).await?;
    let merged = parking_lot::Mutex::new(hub_document);
    let merge_body = |body| {
        let merged = &merged;
        async move {
            let member_document = parse(body).await?;
            merge::merge_discovery(&mut merged.lock(), &member_document);
            Ok::<_, StatusError>(())
        }
    };
    // A slow member is skipped here. The response to the client's next request reports it as missing.
    timeout(RESPONSE_HEADER_TIMEOUT / 5, fan_out(server, clusters, fan_out_request, |_| uri.into(), merge_body))
        .await
        .ok();
    Ok(([(header::CONTENT_TYPE, AGGREGATED_MEDIA_TYPE)], merged.into_inner().to_string()).into_response())
}

/// Streams one member's watch events. An interrupted watch resumes from the last `resourceVersion`, until the member
/// sends an ERROR event or returns 403 or 410.
fn watch_member(
    version: String,
    response: FanOutResponse<Body>,
    uri: String,
    accept: String,
) -> impl Stream<Item = Value> + Send {
    let FanOutResponse { cluster, proxy_target, content } = response;
    let watch_request = Arc::new((uri, accept));
    stream::unfold(Some((read_lines(content).boxed(), version)), move |state| {
        let cluster = cluster.clone();
        let proxy_target = proxy_target.clone();
        let watch_request = watch_request.clone();
        async move {
            let (mut events, version) = state?;
            loop {
                let line = events.next().await.and_then(Result::ok);
                if let Some(mut event) = line
                    .and_then(|line| serde_json::from_str::<Value>(&line).ok())
                    .filter(|event| event["object"].is_object())
                {
                    let event_version = event["object"]["metadata"]["resourceVersion"].as_str().map(str::to_owned);
                    if event["type"] == "ERROR" {
                        return Some((event, None));
                    }
                    merge::annotate_event_object(&mut event["object"], &cluster);
                    return Some((event, Some((events, event_version.unwrap_or(version)))));
                }
                sleep(Duration::from_secs(1)).await;
                let response = async {
                    let (uri, accept) = &*watch_request;
                    let response = proxy_target.get(&append_resource_version(uri, &version), accept).await?;
                    require_success(response).await
                };
                events = match response.await {
                    Ok(body) => read_lines(body).boxed(),
                    Err(error) if matches!(error.0, StatusCode::GONE | StatusCode::FORBIDDEN) => {
                        return Some((json!({"type": "ERROR", "object": error.to_status()}), None));
                    }
                    Err(_) => stream::empty().boxed(),
                };
            }
        }
    })
}
