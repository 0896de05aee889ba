//! The egress proxy, which restricts the sandbox's API servers to loopback.
//!
//! kube-apiserver dials whatever address an object names: a webhook's URL, a Service's cluster IP, a pod, a kubelet. In
//! a sandbox those addresses belong to other hosts on the user's network. Its egress selector sends every such
//! connection here as an HTTP CONNECT request, with the host name unresolved. The proxy applies the same rule as
//! Regatta's own clients, that of [`multicluster::egress`].

use anyhow::Context;
use multicluster::{egress, process};
use serde_json::{Value, json};
use std::{io, path::Path, time::Duration};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional_with_sizes},
    net::{TcpStream, UnixListener, UnixStream},
    time::{sleep, timeout},
};

pub const PROCESS_NAME: &str = "egress-proxy";
/// Relative to `data/`, the working directory of every process. An absolute path could exceed the limit for sockets.
pub const SOCKET_FILE: &str = "egress-proxy.sock";
/// Relative to the sandbox's directory.
pub const SELECTOR_FILE: &str = "data/egress-selector.json";

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_HEADER_BYTES: u64 = 4096;
const RELAY_BUFFER_BYTES: usize = 64 * 1024;

/// Returns the content of kube-apiserver's `--egress-selector-config-file`.
pub fn build_selector_configuration() -> Value {
    let connection = json!({"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": SOCKET_FILE}}});
    json!({
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [
            // Services, pods and nodes.
            {"name": "cluster", "connection": connection},
            // Webhooks that are given by URL.
            {"name": "controlplane", "connection": connection},
        ],
    })
}

/// Serves [`SOCKET_FILE`] in `data_directory` until SIGTERM or SIGINT.
pub async fn run_egress_proxy(data_directory: &Path) -> anyhow::Result<()> {
    process::init_logs(tracing::Level::INFO);
    let shutdown = process::shutdown_signal()?;
    std::env::set_current_dir(data_directory).with_context(|| format!("cannot enter {}", data_directory.display()))?;
    let listener = UnixListener::bind(SOCKET_FILE).with_context(|| format!("cannot listen on {SOCKET_FILE}"))?;
    while let Some(accepted) = shutdown.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((client, _)) => {
                tokio::spawn(relay_connection(client));
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
    Ok(())
}

async fn relay_connection(client: UnixStream) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let target = timeout(HANDSHAKE_TIMEOUT, read_connect_target(&mut client)).await??;
    let (host, _port) = target.rsplit_once(':').ok_or(io::ErrorKind::InvalidData)?;
    // kube-apiserver quotes the status line in its own error, so the reason phrase is what the user reads.
    if let Err(error) = egress::check_host(host) {
        tracing::info!(%error, "refused a connection");
        return client.write_all(format!("HTTP/1.1 403 Sandbox: {error}\r\n\r\n").as_bytes()).await;
    }
    let mut server = match timeout(HANDSHAKE_TIMEOUT, TcpStream::connect(&target)).await? {
        Ok(server) => server,
        Err(error) => return client.write_all(format!("HTTP/1.1 502 {}\r\n\r\n", error.kind()).as_bytes()).await,
    };
    server.set_nodelay(true)?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    copy_bidirectional_with_sizes(&mut client, &mut server, RELAY_BUFFER_BYTES, RELAY_BUFFER_BYTES).await?;
    Ok(())
}

/// Consumes the header of a CONNECT request, and returns its `host:port`.
async fn read_connect_target(client: impl AsyncBufRead + Unpin) -> io::Result<String> {
    let mut reader = client.take(MAX_HEADER_BYTES);
    let mut header = String::new();
    while !header.ends_with("\r\n\r\n") {
        if reader.read_line(&mut header).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    match header.strip_prefix("CONNECT ").and_then(|rest| rest.split_once(' ')) {
        Some((target, _)) => Ok(target.to_owned()),
        None => Err(io::ErrorKind::InvalidData.into()),
    }
}
