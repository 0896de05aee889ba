//! Regatta's aggregated API server and admission webhooks, on one HTTPS port. It has no storage of its own.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `authentication`, `authorization` | front-proxy authentication and delegated authorization |
//! | `router` | dispatches a request to its handler |
//! | `discovery`, `openapi` | the discovery and OpenAPI documents |
//! | `registry::version_conversion` | serves Cluster and ResourceRegistry `v1alpha1` from the stored `v1beta1` |
//! | `registry::work`, `registry::search` | the computed Work view and the search cache |
//! | `member_clients`, `impersonation` | member clients, and a caller's entry in a member's impersonation role |
//! | `proxy` | forwards requests to one member, or to all |
//! | `admission` | defaulting, validation, and deactivation of APIServices and conversion webhooks on the hub |
//! | `warnings` | `Warning` response headers |

mod admission;
mod authentication;
mod authorization;
mod discovery;
mod impersonation;
mod member_clients;
mod openapi;
mod proxy;
mod registry;
mod router;
mod warnings;

pub use admission::admit_without_hub;

use anyhow::Context;
use authentication::FrontProxy;
use axum::{
    Router,
    extract::{DefaultBodyLimit, State},
    routing::{get, post},
};
use clap::Parser;
use http::StatusCode;
use multicluster::{
    client,
    connection::Connection,
    exec_credentials::AllowList,
    panics, process,
    rest::RestClient,
    server::{MAX_OBJECT_BYTES, request, response, tls},
    view,
};
use registry::{search::SearchCache, work::WorkRegistry};
use std::{net::SocketAddr, path::PathBuf, sync::Arc};

/// The username with which this server authenticates to the hub.
pub const USER: &str = "system:regatta-apiserver";

/// Serves Regatta's aggregated API and admission webhooks
#[derive(Parser)]
#[command(name = "regatta-apiserver", version)]
pub struct Options {
    /// The hub's kubeconfig [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The address on which to serve HTTPS
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8443")]
    pub listen: SocketAddr,
    /// The serving certificate chain, as PEM
    #[arg(long, value_name = "FILE")]
    pub tls_cert_file: PathBuf,
    /// The private key of the serving certificate, as PEM
    #[arg(long, value_name = "FILE")]
    pub tls_private_key_file: PathBuf,
    /// The credential commands that members' kubeconfigs may run, as for the controller manager [default: none]
    #[arg(
        long,
        value_name = "FILE",
        env = "REGATTA_CREDENTIAL_COMMANDS",
        value_parser = |file: &str| AllowList::from_file(file)
    )]
    pub credential_commands: Option<AllowList>,
    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", env = "REGATTA_LOG_LEVEL", default_value = "info")]
    pub log_level: tracing::Level,
}

struct Server {
    hub: RestClient,
    /// Forwards requests to the hub, impersonating their caller.
    hub_transport: client::Transport,
    front_proxy: FrontProxy,
    authorizer: authorization::Authorizer,
    members: member_clients::MemberRegistry,
    impersonation: impersonation::ProxyAuthorizer,
    search: SearchCache,
    works: WorkRegistry,
}

/// Runs until SIGTERM or SIGINT. Fails if a background task panics.
pub async fn run(options: Options) -> anyhow::Result<()> {
    process::init_logs(options.log_level);
    process::raise_open_file_limit();
    let shutdown = process::shutdown_signal()?;
    let config = process::load_local_config(options.kubeconfig.as_deref()).await?;
    let hub = RestClient::connect(&config, client::Options::default())?;
    let acceptor = tls::load_acceptor(&options.tls_cert_file, &options.tls_private_key_file)?;
    let listener =
        process::bind_listener(options.listen).await.with_context(|| format!("cannot listen on {}", options.listen))?;
    let connection = Connection::new(hub.clone());
    let members = member_clients::MemberRegistry::new(&connection, options.credential_commands.unwrap_or_default());
    let server = Arc::new(Server {
        hub_transport: client::build_transport(&config)?,
        front_proxy: FrontProxy::default(),
        authorizer: authorization::Authorizer::default(),
        impersonation: impersonation::ProxyAuthorizer::default(),
        search: SearchCache::new(&members),
        works: WorkRegistry::default(),
        members,
        hub,
    });

    let readiness = async |State(server): State<Arc<Server>>| match server.front_proxy.has_client_ca() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "waiting for the hub's front-proxy settings\n"),
    };
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/admission/default", post(admission::apply_defaults))
        .route("/admission/validate", post(admission::validate))
        .route("/admission/inert", post(admission::deactivate_on_hub))
        .fallback(router::serve)
        // An AdmissionReview contains both the old and the new object.
        .layer(DefaultBodyLimit::max(3 * MAX_OBJECT_BYTES))
        .with_state(server.clone());

    tracing::info!(address = %options.listen, "serving");

    tokio::select! {
        () = server.front_proxy.run_watch(&connection) => {}
        () = server.members.clusters.run_watch(&connection) => {}
        () = server.search.run(&server.members) => {}
        () = tls::serve(listener, acceptor, routes, shutdown) => {}
    }
    panics::check_tasks()?;
    tracing::info!("stopped");
    Ok(())
}
