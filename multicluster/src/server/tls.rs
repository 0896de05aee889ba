//! Accepts HTTPS connections.
//!
//! The handshake only proves that a client has the private key of its certificate. The certificate is verified for each
//! request, so the hub's CA can be rotated, and an untrusted client gets a 401 instead of a closed connection.

use crate::{panics, reload::Reloading};
use axum::{Extension, Router};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::conn::auto,
    service::TowerToHyperService,
};
use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use std::{path::Path, pin::pin, sync::Arc, time::Duration};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tower::Layer;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long shutdown waits for in-flight requests. It is bounded because watches do not complete.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// The client's certificate chain, leaf first. It has not been verified.
#[derive(Clone)]
pub struct ClientChain(pub Arc<[CertificateDer<'static>]>);

#[derive(Debug)]
struct DeferredVerifier(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for DeferredVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

/// Returns the ring crypto provider, which kube also uses.
#[allow(deprecated, reason = "ring is the provider that kube uses, and one is enough")]
pub fn build_crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

/// A TLS acceptor that reloads its certificate.
pub struct Acceptor(Reloading<TlsAcceptor>);

/// Loads the PEM files `certificate` and `key`, and reloads them when they change. The acceptor offers HTTP/2 and
/// HTTP/1.1.
pub fn load_acceptor(certificate: &Path, key: &Path) -> std::io::Result<Acceptor> {
    let certificate = certificate.to_owned();
    let key = key.to_owned();
    Reloading::new(vec![certificate.clone(), key.clone()], move || read_tls_acceptor(&certificate, &key)).map(Acceptor)
}

fn read_tls_acceptor(certificate: &Path, key: &Path) -> std::io::Result<TlsAcceptor> {
    let build_error = |description: &str, file: &Path, error| {
        std::io::Error::other(format!("cannot read {description} from {}: {error}", file.display()))
    };
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.map_err(|error| build_error("certificates", certificate, error))?;
    let key = PrivateKeyDer::from_pem_file(key).map_err(|error| build_error("a private key", key, error))?;
    let verifier = DeferredVerifier(build_crypto_provider().signature_verification_algorithms);
    let mut config = ServerConfig::builder_with_provider(build_crypto_provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_client_cert_verifier(Arc::new(verifier)).with_single_cert(chain, key))
        .map_err(std::io::Error::other)?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

/// Runs HTTP/2 streams, so that a panic resets only its own stream.
#[derive(Clone)]
struct RecoveringExecutor;

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for RecoveringExecutor {
    fn execute(&self, stream: F) {
        tokio::spawn(panics::catch(stream));
    }
}

/// Serves `routes` until `shutdown`. Each request has a [`ClientChain`] among its extensions. A panic fails only its
/// own request.
pub async fn serve(listener: TcpListener, acceptor: Acceptor, routes: Router, shutdown: CancellationToken) {
    let connections = TaskTracker::new();
    while let Some(accepted) = shutdown.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((socket, _)) => {
                let connection = serve_connection(socket, acceptor.0.get_current(), routes.clone(), shutdown.clone());
                connections.spawn(panics::catch(connection));
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    connections.close();
    timeout(DRAIN_TIMEOUT, connections.wait()).await.ok();
}

async fn serve_connection(
    socket: TcpStream,
    acceptor: TlsAcceptor,
    routes: Router,
    shutdown: CancellationToken,
) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await.ok()?.ok()?;
    let chain = ClientChain(stream.get_ref().1.peer_certificates().unwrap_or_default().into());
    let mut http = auto::Builder::new(RecoveringExecutor);
    http.http1().timer(TokioTimer::new()).header_read_timeout(Duration::from_mins(2));
    http.http2().timer(TokioTimer::new()).keep_alive_interval(Duration::from_secs(30));
    let mut connection = pin!(http.serve_connection_with_upgrades(
        TokioIo::new(stream),
        TowerToHyperService::new(Extension(chain).layer(routes))
    ));
    if shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        connection.await.ok()?;
    }
    Some(())
}
