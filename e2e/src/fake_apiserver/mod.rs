//! In-process fake API servers, for fleets with more members than a machine can run real API servers for.
//!
//! All share one port, and a member's bearer token is its name. Discovery and the version are copied from a real
//! member. Objects are neither defaulted nor validated. `tests/e2e/fake_apiserver.rs` compares the remaining behavior
//! with a real server's.

mod fields;
mod store;

use anyhow::{Context, Result};
use axum::{
    Router,
    body::{Body, Bytes},
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, TryStreamExt, stream};
use http::{StatusCode, header};
use multicluster::{
    discovery::DiscoveryCache,
    rest::{ApiType, RestClient},
    server::{
        request::{ApiRequest, RequestInfo},
        response::StatusError,
        tls,
    },
};
use serde_json::{Value, json};
use std::{collections::HashMap, fs, net::SocketAddr, sync::Arc};
use store::Store;
use tokio::{net::TcpListener, sync::watch};
use tokio_util::sync::{CancellationToken, DropGuard};

/// The label on the Cluster of each fake member.
pub const SIMULATED_LABEL: &str = "simulated";
const DISCOVERY_MEDIA_TYPE: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
const ETAG: &str = "\"1\"";
const CREDENTIALS_NAMESPACE: &str = "karmada-cluster";

pub struct FakeMember {
    pub name: String,
    pub store: Store,
    /// While true, all responses and watch events are delayed.
    pub block_requests: watch::Sender<bool>,
    /// While true, lists of Deployments and ConfigMaps are delayed, which simulates very large collections.
    pub block_lists: watch::Sender<bool>,
}

struct ServerState {
    members: HashMap<String, Arc<FakeMember>>,
    discovery_documents: HashMap<&'static str, Bytes>,
    /// Keyed by API group and plural resource name.
    kinds: HashMap<(String, String), ApiType>,
}

/// A set of fake members, which are served until this value is dropped.
pub struct FakeApiServers {
    pub members: Vec<Arc<FakeMember>>,
    pub address: SocketAddr,
    certificate: String,
    _guards: (DropGuard, tempfile::TempDir),
}

impl FakeMember {
    async fn wait_until_unblocked(&self) {
        self.block_requests.subscribe().wait_for(|is_blocked| !is_blocked).await.ok();
    }
}

async fn handle_request(State(state): State<Arc<ServerState>>, request: Request) -> Result<Response, StatusError> {
    let (head, body) = request.into_parts();
    let token = head.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let member = token.and_then(|token| state.members.get(token));
    let member = member.ok_or_else(|| StatusError(StatusCode::UNAUTHORIZED, "Unauthorized".into()))?.clone();
    member.wait_until_unblocked().await;
    if let Some(document) = state.discovery_documents.get(head.uri.path()) {
        return Ok(match head.headers.get(header::IF_NONE_MATCH) {
            Some(etag) if etag == ETAG => StatusCode::NOT_MODIFIED.into_response(),
            _ => ([(header::ETAG, ETAG)], document.clone()).into_response(),
        });
    }
    let api_request = ApiRequest::new(Default::default(), head, body)?;
    let request_info = RequestInfo::from_path(&api_request.path).ok_or_else(StatusError::not_found)?;
    let api = state
        .kinds
        .get(&(request_info.group.clone(), request_info.resource.clone()))
        .ok_or_else(StatusError::not_found)?;
    if api_request.get_verb(&request_info) == "list" && ["deployments", "configmaps"].contains(&api.plural.as_str()) {
        member.block_lists.subscribe().wait_for(|is_blocked| !is_blocked).await.ok();
    }
    let is_watch = api_request.get_verb(&request_info) == "watch";
    let response = member.store.handle_request(api, api_request, &request_info).await?;
    let delay_event = move |event| {
        let member = member.clone();
        async move {
            member.wait_until_unblocked().await;
            event
        }
    };
    Ok(if is_watch {
        response.map(|events| Body::from_stream(events.into_data_stream().then(delay_event)))
    } else {
        response
    })
}

impl FakeApiServers {
    /// Starts `count` members that serve the same kinds as `real_server`.
    pub async fn start(real_server: &RestClient, count: usize) -> Result<Self> {
        let mut discovery_documents = HashMap::new();
        for path in ["/api", "/apis", "/version", "/readyz"] {
            let request = http::Request::get(path)
                .header(header::ACCEPT, format!("{DISCOVERY_MEDIA_TYPE},*/*"))
                .body(Vec::new())?;
            discovery_documents.insert(path, real_server.client().request_text(request).await?.into());
        }
        let discovery = DiscoveryCache::default().fetch_updated(real_server).await?;
        let kinds =
            discovery.stored_kinds().map(|api| ((api.group.clone(), api.plural.clone()), api.clone())).collect();
        let build_member = |number| {
            Arc::new(FakeMember {
                name: format!("sim-{number:04}"),
                store: Store::new(),
                block_requests: Default::default(),
                block_lists: Default::default(),
            })
        };
        let members: Vec<_> = (0..count).map(build_member).collect();
        let by_name = members.iter().map(|member| (member.name.clone(), member.clone())).collect();
        let routes = Router::new().fallback(handle_request).with_state(Arc::new(ServerState {
            members: by_name,
            discovery_documents,
            kinds,
        }));

        let directory = tempfile::tempdir()?;
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        let certificate = identity.cert.pem();
        let file = directory.path().join("server.pem");
        fs::write(&file, format!("{certificate}{}", identity.signing_key.serialize_pem()))?;
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let listener: TcpListener = socket.listen(4096)?;
        let shutdown = CancellationToken::new();
        let address = listener.local_addr()?;
        tokio::spawn(tls::serve(listener, tls::load_acceptor(&file, &file)?, routes, shutdown.clone()));
        Ok(Self { members, address, certificate, _guards: (shutdown.drop_guard(), directory) })
    }

    /// Returns a client of `member`.
    pub fn connect(&self, member: &FakeMember) -> Result<RestClient> {
        let config = multicluster::kubeconfig::ConnectionConfig {
            endpoint: Some(format!("https://{}", self.address)),
            token: Some(member.name.clone().into()),
            ca_bundle: Some(self.certificate.clone().into()),
            ..Default::default()
        };
        config.connect(Default::default()).map_err(anyhow::Error::msg)
    }

    /// Registers a member with `hub` by creating the Cluster and Secret that `karmadactl` would create.
    pub async fn join(&self, hub: &RestClient, FakeMember { name, .. }: &FakeMember) -> Result<()> {
        let secret_data = json!({"token": name, "caBundle": self.certificate});
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": secret_data});
        hub.apply(&format!("/api/v1/namespaces/{CREDENTIALS_NAMESPACE}/secrets/{name}"), SIMULATED_LABEL, &secret)
            .await?;
        let secret_ref = json!({"namespace": CREDENTIALS_NAMESPACE, "name": name});
        let cluster: Value = json!({
            "apiVersion": "cluster.karmada.io/v1alpha1", "kind": "Cluster",
            "metadata": {"name": name, "labels": {SIMULATED_LABEL: "true"}},
            "spec": {
                "syncMode": "Push",
                "apiEndpoint": format!("https://{}", self.address),
                "secretRef": secret_ref,
                "impersonatorSecretRef": secret_ref,
            },
        });
        hub.create("/apis/cluster.karmada.io/v1alpha1/clusters", &cluster).await.context("cannot join")?;
        Ok(())
    }

    pub async fn join_all(&self, hub: &RestClient) -> Result<()> {
        stream::iter(&self.members).map(|member| self.join(hub, member)).buffer_unordered(16).try_collect().await
    }
}
