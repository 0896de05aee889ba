//! Forwards a request to a member or to the hub, impersonating its caller. Bodies are streamed in both directions.

pub mod fan_out;
mod list_reader;
mod merge;

use crate::{MAX_OBJECT_BYTES, Server, member_clients::ConnectError, request::ApiRequest, response::StatusError};
use axum::{
    body::{Body, Bytes},
    response::Response,
};
use futures::{Stream, TryStreamExt};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, header};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::authentication::v1::UserInfo;
use multicluster::{client::Transport, error::format_error, rest::percent_encode};
use regatta_crds::cluster::Cluster;
use regatta_members::impersonation::MAX_WATCH_LAG;
use std::{fmt::Display, io, time::Duration};
use tokio::time::{sleep, timeout};
use tokio_util::{
    codec::{FramedRead, LinesCodec, LinesCodecError},
    io::StreamReader,
};
use tower::ServiceExt;

/// Slightly above an API server's request timeout. A streaming response sends its headers immediately.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(65);
/// The maximum size of a response that is buffered in memory to be rewritten.
const MAX_BUFFERED_RESPONSE_BYTES: usize = 256 << 20;

/// The only request headers that are forwarded. None of them carries credentials or an identity.
const FORWARDED_HEADERS: [&str; 22] = [
    "accept",
    "accept-encoding",
    "accept-language",
    "audit-id",
    "cache-control",
    "content-encoding",
    "content-length",
    "content-type",
    "if-match",
    "if-modified-since",
    "if-none-match",
    "kubectl-command",
    "kubectl-session",
    "origin",
    "range",
    "sec-websocket-extensions",
    "sec-websocket-key",
    "sec-websocket-version",
    "traceparent",
    "upgrade",
    "user-agent",
    "x-stream-protocol-version",
];

/// An API server, with the headers that impersonate the caller on it.
#[derive(Clone)]
pub struct ProxyTarget {
    /// The server's name in error messages, such as "cluster a".
    display_name: String,
    transport: Transport,
    impersonation_headers: HeaderMap,
}

fn filter_forwarded_headers(incoming: &HeaderMap) -> HeaderMap {
    let forwarded = incoming.iter().filter(|(name, _)| FORWARDED_HEADERS.contains(&name.as_str()));
    let mut headers: HeaderMap = forwarded.map(|(name, value)| (name.clone(), value.clone())).collect();
    // A browser sends its bearer token as a WebSocket subprotocol.
    let protocols = incoming.get_all(header::SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|list| list.to_str().ok());
    let protocols: Vec<_> = protocols
        .flat_map(|list| list.split(','))
        .map(str::trim)
        .filter(|protocol| !protocol.contains("authorization.k8s.io"))
        .collect();
    if let Ok(value) = HeaderValue::try_from(protocols.join(", "))
        && !value.is_empty()
    {
        headers.insert(header::SEC_WEBSOCKET_PROTOCOL, value);
    }
    if headers.contains_key(header::UPGRADE) {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    }
    headers
}

fn build_impersonation_headers<'a>(
    user: &'a UserInfo,
    attributes: impl Iterator<Item = (String, &'a String)>,
) -> Result<HeaderMap, StatusError> {
    // Without `Impersonate-User`, the request would run with the permissions of the transport's own account.
    let name = user
        .username
        .as_ref()
        .filter(|name| !name.trim().is_empty())
        .ok_or_else(|| StatusError::bad_request("the caller has no name"))?;
    let build_header = |(field, value): (String, &String)| {
        let name = HeaderName::try_from(format!("impersonate-{field}")).map_err(StatusError::bad_request)?;
        Ok((name, HeaderValue::from_bytes(value.as_bytes()).map_err(StatusError::bad_request)?))
    };
    [("user".to_owned(), name)].into_iter().chain(attributes).map(build_header).collect()
}

impl ProxyTarget {
    pub fn for_hub(server: &Server, user: &UserInfo) -> Result<Self, StatusError> {
        let groups = user.groups.iter().flatten().map(|group| ("group".into(), group));
        let extra = user.extra.iter().flatten().flat_map(|(key, values)| {
            values.iter().map(move |value| (format!("extra-{}", percent_encode(key)), value))
        });
        let uid = user.uid.iter().map(|uid| ("uid".into(), uid));
        let impersonation_headers = build_impersonation_headers(user, groups.chain(extra).chain(uid))?;
        Ok(Self { display_name: "the hub".into(), transport: server.hub_transport.clone(), impersonation_headers })
    }

    pub async fn for_member(server: &Server, cluster: &Cluster, user: &UserInfo) -> Result<Self, StatusError> {
        let to_unavailable = |cause: &dyn Display| {
            StatusError::unavailable(format!("cannot reach cluster {}: {cause}", cluster.get_name()))
        };
        if cluster.is_terminating() {
            return Err(to_unavailable(&ConnectError::Terminating));
        }
        let clients = server.members.get_clients(cluster).await.map_err(|error| to_unavailable(&error))?;
        let transport = clients.impersonator.clone().map_err(|error| to_unavailable(&error))?;
        let role = server.impersonation.ensure_impersonation(&server.members, cluster, &clients, user).await?;
        let impersonation_headers = build_impersonation_headers(
            user,
            role.subjects.list_impersonated_groups(user).map(|group| ("group".into(), group)),
        )?;
        let proxy_target =
            Self { display_name: format!("cluster {}", cluster.get_name()), transport, impersonation_headers };
        // The member's authorizer observes a role shortly after it is written, so poll until it does.
        while role.changed_at.elapsed() < MAX_WATCH_LAG
            && proxy_target.get("/version", "*/*").await?.status() == StatusCode::FORBIDDEN
        {
            sleep(Duration::from_millis(20)).await;
        }
        Ok(proxy_target)
    }

    async fn send(&self, mut request: Request<Body>) -> Result<Response, StatusError> {
        request.headers_mut().extend(self.impersonation_headers.clone());
        let request = request.map(|body| BodyExt::map_err(body, io::Error::other).boxed_unsync());
        let to_unavailable =
            |message: &str| StatusError::unavailable(format!("cannot reach {}: {message}", self.display_name));
        let response = timeout(REQUEST_TIMEOUT, self.transport.clone().oneshot(request))
            .await
            .map_err(|_| to_unavailable("timed out"))?;
        let response = response.map_err(|error| to_unavailable(&format_error(&kube::Error::Service(error))))?;
        // The 401 is about the impersonator's token, not the caller's credentials, so it is not passed through.
        if response.status() == StatusCode::UNAUTHORIZED {
            return Err(to_unavailable("it rejects the impersonator's token; join it again"));
        }
        Ok(response.map(Body::new))
    }

    pub async fn get(&self, uri: &str, accept: &str) -> Result<Response, StatusError> {
        let request =
            Request::get(uri).header(header::ACCEPT, accept).body(Body::empty()).map_err(StatusError::bad_request)?;
        self.send(request).await
    }

    pub async fn forward(&self, mut incoming: ApiRequest) -> Result<Response, StatusError> {
        let client_upgrade = incoming.head.extensions.remove::<OnUpgrade>();
        let uri = incoming.uri();
        let mut request = Request::builder()
            .method(incoming.head.method)
            .uri(uri)
            .body(incoming.body.into_inner())
            .map_err(StatusError::bad_request)?;
        *request.headers_mut() = filter_forwarded_headers(&incoming.head.headers);
        let mut response = self.send(request).await?;
        response.headers_mut().remove(header::SET_COOKIE);
        if let Some(client_upgrade) = client_upgrade
            && response.status() == StatusCode::SWITCHING_PROTOCOLS
        {
            tokio::spawn(copy_upgraded(client_upgrade, hyper::upgrade::on(&mut response)));
        } else {
            for name in ["connection", "keep-alive", "transfer-encoding", "upgrade"] {
                response.headers_mut().remove(name);
            }
        }
        Ok(response)
    }
}

/// Copies bytes in both directions once both connections are upgraded to WebSocket or SPDY.
async fn copy_upgraded(client: OnUpgrade, server: OnUpgrade) -> Option<()> {
    let (client, server) = timeout(REQUEST_TIMEOUT, async { tokio::try_join!(client, server) }).await.ok()?.ok()?;
    tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await.ok().map(drop)
}

/// Splits the body of a watch response into lines, each of which is one event.
pub fn read_lines(body: Body) -> impl Stream<Item = Result<String, LinesCodecError>> + Send + Unpin {
    FramedRead::new(
        StreamReader::new(TryStreamExt::map_err(body.into_data_stream(), io::Error::other)),
        LinesCodec::new_with_max_length(2 * MAX_OBJECT_BYTES),
    )
}

pub async fn read_body(body: Body) -> Result<Bytes, StatusError> {
    let create_error = || {
        StatusError::unavailable(format!(
            "the response was interrupted, or is larger than {} MiB",
            MAX_BUFFERED_RESPONSE_BYTES >> 20
        ))
    };
    timeout(REQUEST_TIMEOUT, axum::body::to_bytes(body, MAX_BUFFERED_RESPONSE_BYTES))
        .await
        .ok()
        .and_then(Result::ok)
        .ok_or_else(create_error)
}

/// Serves `clusters/NAME/proxy` for the cluster `name`.
pub async fn serve(server: &Server, request: ApiRequest, name: &str) -> Result<Response, StatusError> {
    let cluster = server.members.get_cluster(name).await?;
    if request.path.first().is_some_and(|first| first == fan_out::EACH_SEGMENT) {
        return fan_out::serve(server, request, Some(cluster)).await;
    }
    ProxyTarget::for_member(server, &cluster, &request.user).await?.forward(request).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credential_and_identity_headers_are_not_forwarded() {
        let incoming = [
            ("authorization", "Bearer secret"),
            ("proxy-authorization", "Basic secret"),
            ("cookie", "secret"),
            ("impersonate-user", "secret"),
            ("impersonate-extra-scope", "secret"),
            ("x-remote-group", "secret"),
            ("sec-websocket-protocol", "base64url.bearer.authorization.k8s.io.secret, v5.channel.k8s.io"),
            ("upgrade", "websocket"),
        ];
        let forwarded = filter_forwarded_headers(
            &incoming.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect(),
        );
        assert_eq!(
            format!("{forwarded:?}"),
            r#"{"upgrade": "websocket", "sec-websocket-protocol": "v5.channel.k8s.io", "connection": "Upgrade"}"#
        );
    }
}
