//! HTTPS webhook servers on loopback.

use super::{RUNTIME, Value, build_object, json, merge_json};
use axum::{Json, Router, routing::post};
use base64::{Engine, prelude::BASE64_STANDARD};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use rustls::ServerConfig;
use std::sync::Arc;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// Serves a webhook that maps each review's `request` to its `response` with `respond`. Returns its `clientConfig`.
pub fn serve_webhook(respond: impl Fn(&Value) -> Value + Clone + Send + Sync + 'static) -> Value {
    let handler = async move |Json(review): Json<Value>| {
        let response = merge_json(json!({"uid": review["request"]["uid"]}), respond(&review["request"]));
        Json(json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}))
    };
    let (port, certificate) = serve_https(Router::new().route("/", post(handler)));
    json!({"url": format!("https://127.0.0.1:{port}/"), "caBundle": BASE64_STANDARD.encode(certificate)})
}

/// Serves `routes` with a self-signed certificate. Returns the port and the certificate as PEM.
pub fn serve_https(routes: Router) -> (u16, String) {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = identity.signing_key.serialize_der().try_into().unwrap();
    #[allow(deprecated, reason = "ring is the provider that kube uses")]
    let config = ServerConfig::builder().with_no_client_auth().with_single_cert(vec![identity.cert.der().clone()], key);
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let service = TowerToHyperService::new(routes);
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let port = listener.local_addr().unwrap().port();
    RUNTIME.spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let acceptor = acceptor.clone();
            let service = service.clone();
            tokio::spawn(async move {
                let stream = TokioIo::new(acceptor.accept(socket).await?);
                auto::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await
            });
        }
    });
    (port, identity.cert.pem())
}

/// Builds the fields of a review response that carry `json_patch`.
pub fn build_patch_response(json_patch: &Value) -> Value {
    json!({"patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(json_patch.to_string())})
}

/// Serves a webhook that applies `json_patch` to ConfigMaps in `namespace`. Returns its MutatingWebhookConfiguration.
pub fn serve_mutating_webhook(namespace: &str, json_patch: Value) -> Value {
    let webhook = json!({
        "name": "rewrite.test.example",
        "clientConfig": serve_webhook(move |_| merge_json(build_patch_response(&json_patch), json!({"allowed": true}))),
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "rules": [{
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "resources": ["configmaps"],
            "operations": ["CREATE", "UPDATE"],
        }],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    });
    build_object(
        "admissionregistration.k8s.io/v1",
        "MutatingWebhookConfiguration",
        "",
        &format!("rewrite-{namespace}"),
        json!({"webhooks": [webhook]}),
    )
}
