//! `regatta ui`: serves a read-only web page on loopback. Its assets are in `cli/ui/`.
//!
//! The printed URL contains a one-time token. The page exchanges it for a session key, which it stores per tab and
//! sends in a header. A cookie would also be sent to every other server on this host.

use super::{diff, explain, status::StatusReport};
use crate::{format_error_chain, hub_options::HubOptions, output, snapshot_loader::SnapshotLoader};
use anyhow::Context;
use axum::{
    Json, Router,
    extract::{Request, State},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use clap::Args;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use multicluster::{
    cache::{self, Cache, Informer, Source},
    connection::Connection,
    process,
    rest::ApiType,
};
use parking_lot::Mutex;
use regatta_crds::{
    binding::{Binding, ResourceBinding},
    cluster::Cluster,
};
use regatta_planner::{explanation::Explanation, snapshot::Snapshot};
use regatta_propagation::object_key::{GroupKind, ObjectKey};
use ring::{digest, rand::SystemRandom};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{net::Ipv4Addr, sync::Arc, time::Duration};
use tokio::{net::TcpListener, sync::watch, time::timeout};

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    frame-ancestors 'none'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'";

#[derive(Args)]
pub struct UiOptions {
    /// The port to listen on at 127.0.0.1 [default: any free port]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// Show only this namespace [default: all]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    #[command(flatten)]
    hub: HubOptions,
}

struct UiState {
    loader: SnapshotLoader,
    clusters: Informer<Cluster>,
    bindings: Vec<Informer<Binding>>,
    version: watch::Sender<u64>,
    one_time_token: Mutex<Option<String>>,
    session_key: String,
}

fn generate_secret() -> anyhow::Result<String> {
    Ok(hex::encode(
        ring::rand::generate::<[u8; 24]>(&SystemRandom::new())
            .ok()
            .context("the system's random number generator failed")?
            .expose(),
    ))
}

/// Compares digests, so that the timing of the comparison does not leak `secret`.
fn has_bearer_token(headers: &HeaderMap, secret: &str) -> bool {
    let provided = headers
        .get(header::AUTHORIZATION)
        .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "))
        .unwrap_or_default();
    digest::digest(&digest::SHA256, provided).as_ref() == digest::digest(&digest::SHA256, secret.as_bytes()).as_ref()
}

async fn authorize_request(State(state): State<Arc<UiState>>, request: Request, next: Next) -> Response {
    // The Host check prevents DNS rebinding.
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok()?.split(':').next());
    let mut response = match request.uri().path() {
        _ if !matches!(host, Some("127.0.0.1" | "localhost")) => StatusCode::MISDIRECTED_REQUEST.into_response(),
        path if path.starts_with("/api/") && !has_bearer_token(request.headers(), &state.session_key) => {
            StatusCode::UNAUTHORIZED.into_response()
        }
        _ => next.run(request).await,
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn exchange_token(State(state): State<Arc<UiState>>, headers: HeaderMap) -> Result<Json<String>, StatusCode> {
    state
        .one_time_token
        .lock()
        .take_if(|token| has_bearer_token(&headers, token))
        .map(|_| Json(state.session_key.clone()))
        .ok_or(StatusCode::UNAUTHORIZED)
}

/// Long poll: responds when the version differs from `observed_version`, or after 25 s.
async fn get_fleet_status(State(state): State<Arc<UiState>>, Json(observed_version): Json<Option<u64>>) -> Response {
    let mut versions = state.version.subscribe();
    timeout(Duration::from_secs(25), async {
        versions.wait_for(|version| Some(*version) != observed_version).await.is_ok()
    })
    .await
    .ok();
    let version = *state.version.borrow();
    let mut snapshot = Snapshot::default();
    snapshot.clusters = state.clusters.list().into_iter().map(|cluster| (cluster.get_name().into(), cluster)).collect();
    let active_bindings = state
        .bindings
        .iter()
        .flat_map(|cache| cache.list())
        .filter(|binding| binding.metadata.deletion_timestamp.is_none());
    snapshot.bindings = active_bindings.map(|binding| (ObjectKey::from_binding(&binding), binding)).collect();
    let format_warning = |cache_state| match cache_state {
        cache::State::Synced => None,
        cache::State::Loading => Some("Loading...".to_owned()),
        cache::State::Failing(failure) => Some(format!("This may be out of date: {failure}")),
    };
    let warning =
        state.bindings.iter().map(|cache| cache.state()).chain([state.clusters.state()]).find_map(format_warning);
    Json((version, warning, StatusReport::new(&snapshot, &[], true))).into_response()
}

#[derive(Deserialize)]
struct TemplateRequest {
    group: String,
    kind: String,
    namespace: String,
    name: String,
}

async fn load_template_details(state: &UiState, key: ObjectKey) -> anyhow::Result<Value> {
    let mut loader = state.loader.reopen().await?;
    let namespace =
        if key.namespace.is_empty() { loader.get_default_namespace(None).name } else { key.namespace.clone() };
    let indexed_snapshot = explain::load_template_context(&mut loader, &key, namespace).await?;
    let template = indexed_snapshot.snapshot.templates.get(&key).context("the hub sent another object")?;
    let spec = indexed_snapshot.snapshot.bindings.get(&key).map(|binding| &binding.spec);
    let stages = spec.and_then(|spec| spec.rollout_strategy.as_ref()?.staged.as_ref()).map(|staged| &staged.stages);
    Ok(json!({
        "explanation": Explanation::new(&indexed_snapshot, template).await,
        "differences": diff::compute_differences(&loader.hub, &loader.discovery, &indexed_snapshot, &key, &[]).await,
        "rollout": spec.and_then(|spec| spec.rollout.as_ref()),
        "stages": stages.into_iter().flatten().map(|stage| &stage.name).collect::<Vec<_>>(),
        "unseen": loader.list_errors.iter().map(ToString::to_string).collect::<Vec<_>>(),
    }))
}

async fn get_template_details(
    State(state): State<Arc<UiState>>,
    Json(request): Json<TemplateRequest>,
) -> Result<Json<Value>, (StatusCode, String)> {
    let key = ObjectKey::new(GroupKind::new(&request.group, &request.kind), &request.namespace, &request.name);
    // Runs on a blocking thread, because the compiler cannot prove that the future's closures are `Send`.
    let runtime = tokio::runtime::Handle::current();
    let result = tokio::task::spawn_blocking(move || runtime.block_on(load_template_details(&state, key)))
        .await
        .unwrap_or_else(|error| Err(error.into()));
    result.map(Json).map_err(|error| (StatusCode::BAD_GATEWAY, format_error_chain(&error)))
}

pub async fn run(options: UiOptions) -> anyhow::Result<()> {
    let loader = SnapshotLoader::open(&options.hub).await?;
    let version = watch::Sender::new(0);
    let token = generate_secret()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port))
        .await
        .with_context(|| format!("cannot listen on port {}", options.port))?;
    let hub = Connection::new(loader.hub.clone());
    let api = ApiType::of::<ResourceBinding>();
    let increment_version = |version: &watch::Sender<u64>| version.send_modify(|count| *count += 1);
    let cluster_scoped_source = options.namespace.is_none().then(|| api.to_cluster_scoped().into());
    let spawn_informer = |source: Source| {
        let version = version.clone();
        Cache::new(regatta_informers::bindings::parse_binding, move |_| increment_version(&version)).spawn(&hub, source)
    };
    let bindings = [Source::from(api).in_namespace(options.namespace.as_deref().unwrap_or_default())]
        .into_iter()
        .chain(cluster_scoped_source)
        .map(spawn_informer)
        .collect();
    let cluster_version = version.clone();
    let clusters = Cache::typed(move |_| increment_version(&cluster_version)).spawn(&hub, Source::of::<Cluster>());
    let state = Arc::new(UiState {
        loader,
        clusters,
        bindings,
        version,
        one_time_token: Mutex::new(Some(token.clone())),
        session_key: generate_secret()?,
    });

    let serve_file = |media_type: &'static str, content: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, format!("{media_type}; charset=utf-8"))], content))
    };
    let routes = Router::new()
        .route("/", serve_file("text/html", include_str!("../../ui/index.html")))
        .route("/app.js", serve_file("text/javascript", include_str!("../../ui/app.js")))
        .route("/style.css", serve_file("text/css", include_str!("../../ui/style.css")))
        .route("/open", post(exchange_token))
        .route("/api/fleet", post(get_fleet_status))
        .route("/api/template", post(get_template_details))
        .layer(middleware::from_fn_with_state(state.clone(), authorize_request))
        .with_state(state);
    let shutdown = process::terminated()?;
    output::print(&format!(
        "Open http://{}/#{token}\nThe link works once. Ctrl-C stops the server.\n",
        listener.local_addr()?
    ))?;
    tokio::select! {
        result = axum::serve(listener, routes).into_future() => Ok(result?),
        () = shutdown => Ok(()),
    }
}
