//! Builds all HTTP clients.
//!
//! kube's default client supports only HTTP/1.1, so it needs a socket per watch. It has no read timeout or TCP
//! keepalive, and it retries 503 and 504 even for a POST. Here every request has a timeout, is retried only after a 429
//! (which the server has not acted on), and can be blocked by a [`Fence`].

use crate::{
    connection_pool::ConnectionPool, egress, error::ClientError, lease_history::LeaseHistory, reload::Reloading,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt, Either, Full, combinators::UnsyncBoxBody};
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector};
use hyper_util::{
    client::legacy::{
        self,
        connect::{
            Connection, HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;
use secrecy::ExposeSecret;
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The highest HTTP version that a transport offers. With HTTP/2, its requests and watches share one connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HttpVersion {
    Http1,
    Http2,
}

/// Blocks requests after a deadline, so that a former leader cannot write. It is initially closed.
#[derive(Clone, Default)]
pub struct Fence(Arc<Mutex<Option<Instant>>>, Arc<Mutex<Arc<LeaseHistory>>>);

impl Fence {
    /// Allows requests to start until `deadline`.
    pub fn open_until(&self, deadline: Instant) {
        *self.0.lock() = Some(deadline);
    }

    /// Returns the Lease's history as of this process's last renewal.
    pub fn lease_history(&self) -> Arc<LeaseHistory> {
        self.1.lock().clone()
    }

    pub(crate) fn set_lease_history(&self, lease_history: LeaseHistory) {
        *self.1.lock() = Arc::new(lease_history);
    }

    /// Blocks all new requests.
    pub fn close(&self) {
        *self.0.lock() = None;
    }

    /// Returns true if a request may start now.
    pub fn is_open(&self) -> bool {
        self.0.lock().is_some_and(|deadline| Instant::now() < deadline)
    }
}

/// The limits on a client's requests.
#[derive(Clone)]
pub struct Options {
    /// The timeout of a whole request. For a watch, it covers only the response headers.
    pub timeout: Duration,
    /// No request starts while this fence is closed.
    pub fence: Option<Fence>,
}

impl Default for Options {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(30), fence: None }
    }
}

/// The reason why the client aborted a request.
#[derive(Debug, thiserror::Error)]
pub enum RequestAborted {
    /// The response did not complete within this timeout.
    #[error("timed out after {} s", .0.as_secs())]
    Timeout(Duration),
    /// The [`Fence`] was closed.
    #[error("not sent, because this process is no longer the leader")]
    Fenced,
    /// The cluster was removed, or the manager is headless and the kind is not a view.
    #[error("not sent, because there is no API server")]
    NoServer,
}

/// Builds an HTTP/1.1 client. Must be called inside a tokio runtime.
pub fn connect(config: &Config, options: Options) -> kube::Result<Client> {
    let pool = ConnectionPool::new(build_transport(config)?, || None);
    Ok(build_client(pool, &config.default_namespace, options))
}

/// Like [`connect`], for an untrusted server. A response larger than `max_body_bytes` fails, unless it is a watch.
pub fn connect_with_body_limit(config: &Config, options: Options, max_body_bytes: usize) -> kube::Result<Client> {
    let pool = ConnectionPool::new(build_transport(config)?, || None);
    Ok(build_client_with_body_limit(pool, &config.default_namespace, options, max_body_bytes))
}

pub(crate) fn build_client(pool: ConnectionPool, namespace: &str, options: Options) -> Client {
    build_client_with_body_limit(pool, namespace, options, usize::MAX)
}

fn build_client_with_body_limit(
    pool: ConnectionPool,
    namespace: &str,
    options: Options,
    max_body_bytes: usize,
) -> Client {
    let service = tower::service_fn(move |request| {
        let transport = pool.acquire();
        let options = options.clone();
        async move {
            let pending_response = send_request(&transport, request, options.fence, max_body_bytes);
            let response = timeout(options.timeout, pending_response)
                .await
                .map_err(|_| RequestAborted::Timeout(options.timeout))??;
            // The request counts against its connection's stream limit until the body is dropped.
            let retain_transport = move |frame| {
                let _retained_until_body_drop = &transport;
                frame
            };
            Ok::<_, BoxError>(response.map(|body| body.map_frame(retain_transport)))
        }
    });
    Client::new(service, namespace)
}

/// Builds an HTTP/1.1 transport. It streams in both directions and supports upgrades. The caller must apply timeouts.
///
/// If the client certificate is in a file, requests use new connections once that file has changed.
pub fn build_transport(config: &Config) -> kube::Result<Transport> {
    let auth = &config.auth_info;
    let files: Vec<_> = auth.client_certificate.iter().chain(&auth.client_key).map(Into::into).collect();
    if files.is_empty() {
        return build_transport_with_proxy_headers(config, HeaderMap::new(), HttpVersion::Http1);
    }
    let config = config.clone();
    let reloading = Arc::new(Reloading::new(files, move || {
        build_transport_with_proxy_headers(&config, HeaderMap::new(), HttpVersion::Http1)
    })?);
    Ok(Transport::new(tower::service_fn(move |request| reloading.get_current().oneshot(request))))
}

/// `headers` are sent only to an HTTP proxy, in the CONNECT request.
pub(crate) fn build_transport_with_proxy_headers(
    config: &Config,
    headers: HeaderMap,
    http_version: HttpVersion,
) -> kube::Result<Transport> {
    if let Some(exec) = config.auth_info.exec.clone().filter(|exec| exec.drop_env.is_some()) {
        let mut config_without_exec = config.clone();
        config_without_exec.auth_info.exec = None;
        return build_transport_with_proxy_headers(&config_without_exec, headers, http_version)
            .map(|transport| crate::exec_credentials::with_exec_auth(transport, exec));
    }
    let first_hop = config.proxy_url.as_ref().unwrap_or(&config.cluster_url);
    egress::check_host(first_hop.host().unwrap_or_default()).map_err(|error| kube::Error::Service(error.into()))?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    // Keepalive detects a watch whose peer disappeared without closing the connection.
    tcp.set_keepalive(Some(Duration::from_secs(15)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(5)));
    tcp.set_keepalive_retries(Some(3));

    let Some(proxy) = config.proxy_url.clone() else {
        return build_transport_from_connector(tcp, config, http_version);
    };
    let user_info = proxy.authority().and_then(|authority| authority.as_str().rsplit_once('@'));
    let user_info = user_info.map(|(user_info, _)| percent_decode_str(user_info).decode_utf8_lossy().into_owned());
    if proxy.scheme_str() == Some("socks5") {
        let socks = SocksV5::new(proxy, tcp);
        return match user_info.as_deref().and_then(|user_info| user_info.split_once(':')) {
            Some((user, password)) => {
                build_transport_from_connector(socks.with_auth(user.into(), password.into()), config, http_version)
            }
            None => build_transport_from_connector(socks, config, http_version),
        };
    }
    let mut proxy_config = config.clone();
    proxy_config.tls_server_name = None;
    let tunnel = Tunnel::new(proxy, proxy_config.rustls_https_connector_with_connector(tcp)?).with_headers(headers);
    match user_info
        .and_then(|user_info| HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(user_info))).ok())
    {
        Some(basic) => build_transport_from_connector(tunnel.with_auth(basic), config, http_version),
        None => build_transport_from_connector(tunnel, config, http_version),
    }
}

/// kube's own connector offers HTTP/1.1 only.
fn with_tls<C>(connector: C, config: &Config, http_version: HttpVersion) -> kube::Result<HttpsConnector<C>> {
    let mut tls = config.rustls_client_config()?;
    // The default session cache is sized for 32 servers, and takes 15 kB even when empty.
    tls.resumption = rustls::client::Resumption::in_memory_sessions(16);
    if http_version == HttpVersion::Http2 {
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    }
    let Some(name) = config.tls_server_name.clone() else { return Ok((connector, tls).into()) };
    let name = ServerName::try_from(name).map_err(|error| kube::Error::Service(error.into()))?;
    Ok(HttpsConnector::new(connector, tls, false, Arc::new(FixedServerNameResolver::new(name))))
}

fn build_transport_from_connector<C>(
    connector: C,
    config: &Config,
    http_version: HttpVersion,
) -> kube::Result<Transport>
where
    C: Service<Uri, Future: Send, Error: Into<BoxError>> + Clone + Send + Sync + 'static,
    C::Response: Connection + hyper::rt::Read + hyper::rt::Write + Send + Unpin,
{
    check_token(config)?;
    let client = legacy::Client::builder(TokioExecutor::new())
        // Pings close an unresponsive HTTP/2 connection before its member would be marked not Ready.
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(Duration::from_secs(12))
        .http2_keep_alive_timeout(Duration::from_secs(8))
        // Each idle connection retains its largest buffer.
        .http1_max_buf_size(128 << 10)
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(Duration::from_secs(20))
        .build::<_, RequestBody>(with_tls(connector, config, http_version)?);
    let authenticated = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(client);
    Ok(Transport::new(authenticated))
}

/// kube panics on a token that cannot be a header value.
fn check_token(config: &Config) -> kube::Result<()> {
    match &config.auth_info.token {
        Some(token) if HeaderValue::from_str(token.expose_secret()).is_err() => Err(ClientError::InvalidToken.into()),
        _ => Ok(()),
    }
}

/// An HTTP service that adds the server's base URL and credentials to each request.
pub type Transport = BoxCloneSyncService<Request<RequestBody>, Response<Incoming>, BoxError>;
/// A request's body.
pub type RequestBody = UnsyncBoxBody<Bytes, std::io::Error>;

async fn send_request(
    service: &Transport,
    request: Request<Body>,
    fence: Option<Fence>,
    max_body_bytes: usize,
) -> Result<Response<Either<Incoming, Full<Bytes>>>, BoxError> {
    let (mut head, body) = request.into_parts();
    head.headers
        .entry(header::USER_AGENT)
        .or_insert(HeaderValue::from_static(concat!("regatta/", env!("CARGO_PKG_VERSION"))));
    let body = body.collect_bytes().await?;
    let is_watch =
        head.uri.query().is_some_and(|query| query.split('&').any(|pair| matches!(pair, "watch=true" | "watch=1")));
    loop {
        if fence.as_ref().is_some_and(|fence| !fence.is_open()) {
            return Err(RequestAborted::Fenced.into());
        }
        let request_body = Full::new(body.clone()).map_err(std::io::Error::other).boxed_unsync();
        let response = service.clone().oneshot(Request::from_parts(head.clone(), request_body)).await?;
        if response.status() == StatusCode::TOO_MANY_REQUESTS {
            let seconds =
                response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse::<u16>().ok());
            sleep(Duration::from_secs(seconds.unwrap_or(1).max(1).into())).await;
        } else if is_watch && response.status().is_success() {
            return Ok(response.map(Either::Left));
        } else {
            let (head, body) = response.into_parts();
            let body = match http_body_util::Limited::new(body, max_body_bytes).collect().await {
                Err(error) if error.is::<http_body_util::LengthLimitError>() => {
                    return Err(format!("the response exceeds the limit of {max_body_bytes} bytes").into());
                }
                collected => collected?,
            };
            return Ok(Response::from_parts(head, Either::Right(Full::new(body.to_bytes()))));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{error::format_error, rest::RestClient};
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    /// Starts a server that sends one of `responses` per connection, and then hangs.
    async fn start_scripted_server(responses: &'static [&'static str], options: Options) -> RestClient {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        tokio::spawn(async move {
            let mut open_sockets = Vec::new();
            for response in responses {
                let (mut socket, _) = listener.accept().await.unwrap();
                assert!(socket.read(&mut [0; 4096]).await.unwrap() > 0);
                socket.write_all(response.as_bytes()).await.unwrap();
                open_sockets.push(socket);
            }
            std::future::pending::<()>().await;
        });
        RestClient::connect(&config, options).unwrap()
    }

    const OK: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\nok";

    #[tokio::test]
    async fn a_throttled_request_is_retried() {
        let responses = &["HTTP/1.1 429 Slow\r\nretry-after: 1\r\ncontent-length: 0\r\nconnection: close\r\n\r\n", OK];
        assert_eq!(start_scripted_server(responses, Options::default()).await.get("/").await.unwrap(), "ok");
    }

    #[tokio::test]
    async fn a_stalled_response_body_times_out() {
        let options = Options { timeout: Duration::from_millis(50), fence: None };
        let rest = start_scripted_server(&["HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf"], options).await;
        assert!(format_error(&rest.get("/").await.unwrap_err()).starts_with("timed out"));
    }

    #[tokio::test]
    async fn no_request_starts_after_the_fence_closes() {
        let fence = Fence::default();
        let rest = start_scripted_server(&[OK, OK], Options { fence: Some(fence.clone()), ..Options::default() }).await;
        fence.open_until(Instant::now() + Duration::from_hours(1));
        assert_eq!(rest.create("/", &1).await.unwrap(), "ok");
        fence.open_until(Instant::now());
        assert!(format_error(&rest.create("/", &1).await.unwrap_err()).contains("no longer the leader"));
    }

    #[tokio::test]
    async fn a_token_with_a_line_break_is_an_error() {
        let mut config = Config::new("http://127.0.0.1:1".parse().unwrap());
        config.auth_info.token = Some("two\nlines".into());
        assert!(connect(&config, Options::default()).is_err_and(|error| format_error(&error).contains("line break")));
    }
}
