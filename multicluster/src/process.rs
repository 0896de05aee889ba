//! Process-wide setup: logging, the open-file limit, listeners, shutdown signals and the local cluster's configuration.

use crate::panics;
use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

/// Logs JSON lines to standard error, panics included.
///
/// `level` applies to this project's crates only. Libraries are not logged, because kube logs whole bodies, including
/// Secrets.
pub fn init_logs(level: Level) {
    let targets = Targets::new().with_target("regatta", level).with_target("multicluster", level);
    let json_layer =
        tracing_subscriber::fmt::layer().json().flatten_event(true).with_span_list(false).with_writer(io::stderr);
    tracing_subscriber::registry().with(json_layer.with_filter(targets)).init();
    panics::install_logging_hook();
}

/// Raises the soft limit on open files to the hard limit. Each cluster and each HTTP/1.1 watch takes a socket, and the
/// soft limit is often 1,024. A failure is only logged, since a small fleet works without it.
pub fn raise_open_file_limit() {
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(cause = %error, "cannot raise the limit on open files");
    }
}

/// Listens on `address`. `[::]` means every address, so it falls back to `0.0.0.0` on a kernel without IPv6.
pub async fn bind_listener(address: SocketAddr) -> io::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error) if address.ip() == Ipv6Addr::UNSPECIFIED && error.kind() != io::ErrorKind::AddrInUse => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        result => result,
    }
}

/// Returns a token that SIGTERM, SIGINT or a fatal panic cancels. After shutdown, [`panics::check_tasks`] determines
/// the exit status.
pub fn shutdown_signal() -> io::Result<CancellationToken> {
    panics::install_hook();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let token = CancellationToken::new();
    let cancel = token.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            () = panics::wait_for_fatal_panic() => {}
        }
        cancel.cancel();
    });
    Ok(token)
}

/// Returns a future that completes on [`shutdown_signal`], for [`Manager::run`](crate::Manager::run).
pub fn terminated() -> io::Result<impl Future<Output = ()>> {
    shutdown_signal().map(CancellationToken::cancelled_owned)
}

/// Loads the local cluster's configuration from the file `kubeconfig`, or the in-cluster configuration if it is `None`.
pub async fn load_local_config(kubeconfig: Option<&Path>) -> Result<kube::Config, crate::kubeconfig::Error> {
    match kubeconfig {
        Some(file) => crate::kubeconfig::from_files(Some(file), None).await.map(|loaded| loaded.config),
        None => kube::Config::incluster().map_err(|_| crate::kubeconfig::Error::NotInCluster),
    }
}
