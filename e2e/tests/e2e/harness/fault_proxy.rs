//! A plain HTTP reverse proxy for an API server, with fault injection.

use super::RUNTIME;
use axum::body::Body;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use multicluster::client::{self, Transport};
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tower::{BoxError, ServiceExt};

/// The fault that is injected into a random half of the requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultMode {
    None,
    Delay,
    Throttle,
    ServerError,
    /// Forwards a write, then closes its connection without a response.
    DropResponse,
}

struct State {
    mode: FaultMode,
    random: fastrand::Rng,
    disconnect_token: CancellationToken,
}

pub struct FaultProxy {
    pub url: String,
    state: Arc<Mutex<State>>,
}

async fn forward_request(
    upstream: Transport,
    state: Arc<Mutex<State>>,
    request: Request<Body>,
) -> Result<Response<Body>, BoxError> {
    let (mode, delay_ms) = {
        let mut state = state.lock();
        let mode = if state.random.bool() { state.mode } else { FaultMode::None };
        let delay_ms = state.random.u64(..1500);
        (mode, delay_ms)
    };
    let reject = |code| Ok(Response::builder().status(code).header(header::RETRY_AFTER, "1").body(Body::empty())?);
    match mode {
        FaultMode::Throttle => return reject(StatusCode::TOO_MANY_REQUESTS),
        FaultMode::ServerError => return reject(StatusCode::INTERNAL_SERVER_ERROR),
        FaultMode::Delay => tokio::time::sleep(Duration::from_millis(delay_ms)).await,
        _ => {}
    }
    let drops_response = mode == FaultMode::DropResponse && request.method() != Method::GET;
    let response = upstream.oneshot(request.map(|body| body.map_err(std::io::Error::other).boxed_unsync())).await?;
    if drops_response { Err("injected fault: the response is dropped".into()) } else { Ok(response.map(Body::new)) }
}

impl FaultProxy {
    /// Starts a proxy to the server of `config`. A request is forwarded with its own token and with any credential in
    /// `config`. `seed` determines which requests get the fault.
    pub fn start(config: &kube::Config, seed: u64) -> Self {
        let _runtime_guard = RUNTIME.enter();
        let upstream = client::build_transport(config).unwrap();
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let state = State {
            mode: FaultMode::None,
            random: fastrand::Rng::with_seed(seed),
            disconnect_token: CancellationToken::new(),
        };
        let proxy =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), state: Arc::new(Mutex::new(state)) };
        let state = proxy.state.clone();
        RUNTIME.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).ok();
                let upstream = upstream.clone();
                let state = state.clone();
                let disconnect_token = state.lock().disconnect_token.clone();
                let service = tower::service_fn(move |request: Request<_>| {
                    forward_request(upstream.clone(), state.clone(), request.map(Body::new))
                });
                tokio::spawn(disconnect_token.run_until_cancelled_owned(async move {
                    auto::Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(socket), TowerToHyperService::new(service))
                        .await
                }));
            }
        });
        proxy
    }

    pub fn set_mode(&self, mode: FaultMode) {
        self.state.lock().mode = mode;
    }

    /// Closes every open connection, including watches.
    pub fn close_connections(&self) {
        std::mem::take(&mut self.state.lock().disconnect_token).cancel();
    }
}
