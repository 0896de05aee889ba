//! Posts a ResourceInterpreterContext to a webhook, and converts the response to the results that a script returns.

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::{ByteString, api::core::v1::Service};
use multicluster::{
    client,
    error::RequestFailure,
    rest::{ApiType, RestClient, build_path},
};
use parking_lot::Mutex;
use regatta_crds::{
    interpreter::{Operation, ResourceInterpreterCustomization, Target, Webhook, WebhookConfiguration},
    split_api_version,
};
use regatta_propagation::{
    limits::{LimitExceeded, MAX_BYTES, Size},
    work::cluster_patch::{PatchError, apply_bounded_patch},
};
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::Duration;
use url::{Position, Url};

/// Why a call fails. It displays as a predicate, to follow the webhook's name, and may quote the request's object.
#[derive(Debug, thiserror::Error)]
pub enum WebhookError {
    #[error("cannot be called: {0}")]
    Request(RequestFailure),
    #[error("cannot be called: its address is not an https URL")]
    NotHttps,
    #[error("cannot be called: its address is not valid")]
    InvalidAddress,
    #[error("cannot be called: its caBundle is not PEM in base64")]
    InvalidCaBundle,
    #[error("sends a response that {0}")]
    ResponseLimit(LimitExceeded),
    #[error("gives no valid response: {0}")]
    InvalidResponse(serde_json::Error),
    #[error("must repeat the request's uid")]
    UidMismatch,
    #[error("refuses: {}", .message.as_deref().unwrap_or("it gives no reason"))]
    Refused { message: Option<String> },
    #[error("sends a patch that {0}")]
    PatchLimit(LimitExceeded),
    #[error("must send its patch as a JSON patch, with patchType: JSONPatch")]
    NotJsonPatch,
    #[error("sends a patch that cannot be applied: {0}")]
    PatchFailed(PatchError),
}

/// Large enough for a base64-encoded patch of [`MAX_BYTES`].
const MAX_RESPONSE_BYTES: usize = 2 * MAX_BYTES;

pub struct Endpoint {
    webhook: Webhook,
    hub: Option<RestClient>,
    /// The cached client and URL path. They are discarded after a failure, since the Service may have changed.
    connection: Mutex<Option<(RestClient, String)>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Response {
    uid: String,
    successful: bool,
    status: Value,
    patch: Option<ByteString>,
    patch_type: Option<String>,
    replicas: Value,
    replica_requirements: Value,
    components: Value,
    dependencies: Value,
    raw_status: Option<Value>,
    healthy: Value,
}

/// Returns the API type of ResourceInterpreterWebhookConfiguration.
pub fn get_webhook_configuration_api() -> ApiType {
    ApiType {
        kind: WebhookConfiguration::KIND.into(),
        plural: WebhookConfiguration::PLURAL.into(),
        ..ApiType::of::<ResourceInterpreterCustomization>()
    }
}

impl Endpoint {
    pub fn new(webhook: Webhook, hub: Option<RestClient>) -> Self {
        Self { webhook, hub, connection: Mutex::default() }
    }

    pub fn matches_operation(&self, target: &Target, operation: Operation) -> bool {
        self.webhook.rules.iter().any(|rule| rule.matches_operation(target, operation))
    }

    async fn connect(&self) -> Result<(RestClient, String), WebhookError> {
        let client_config = &self.webhook.client_config;
        let mut server_name = None;
        let mut url = client_config.url.clone().unwrap_or_default();
        if let Some(service) = &client_config.service {
            let existing: Option<Service> = match &self.hub {
                Some(hub) => hub
                    .get_opt(&build_path::<Service>(&service.namespace, &service.name))
                    .await
                    .map_err(|error| WebhookError::Request(error.into()))?,
                None => None,
            };
            let name = server_name.insert(format!("{}.{}.svc", service.name, service.namespace));
            let host = existing.and_then(|existing| existing.spec?.external_name).unwrap_or_else(|| name.clone());
            url = format!(
                "https://{host}:{}{}",
                service.port.unwrap_or(443),
                service.path.as_deref().unwrap_or_default()
            );
        }
        let url = Url::parse(&url).ok().filter(|url| url.scheme() == "https").ok_or(WebhookError::NotHttps)?;
        let mut config =
            kube::Config::new(url[..Position::BeforePath].parse().map_err(|_| WebhookError::InvalidAddress)?);
        config.tls_server_name = server_name;
        if let Some(bundle) = client_config.ca_bundle.as_ref().filter(|bundle| !bundle.is_empty()) {
            let ca_certificates = BASE64_STANDARD
                .decode(bundle)
                .ok()
                .and_then(|pem_bytes| pem::parse_many(pem_bytes).ok())
                .filter(|certificates| !certificates.is_empty())
                .ok_or(WebhookError::InvalidCaBundle)?;
            config.root_cert = Some(ca_certificates.into_iter().map(pem::Pem::into_contents).collect());
        }
        let request_timeout =
            Duration::from_secs(self.webhook.timeout_seconds.unwrap_or(10).clamp(1, 30).unsigned_abs().into());
        let options = client::Options { timeout: request_timeout, fence: None };
        let client = client::connect_with_body_limit(&config, options, MAX_RESPONSE_BYTES)
            .map_err(|error| WebhookError::Request(error.into()))?;
        Ok((RestClient::from_client(client), url.path().to_owned()))
    }

    async fn post_context(&self, context: &Value) -> Result<String, WebhookError> {
        let cached = self.connection.lock().clone();
        let (client, path) = match cached {
            Some(cached) => cached,
            None => self.connect().await?,
        };
        let result = client.create(&path, context).await;
        *self.connection.lock() = result.is_ok().then_some((client, path));
        result.map_err(|error| WebhookError::Request(error.into()))
    }

    pub async fn call_operation(
        &self,
        operation: Operation,
        arguments: Vec<Value>,
    ) -> Result<Vec<Value>, WebhookError> {
        let mut arguments = arguments.into_iter();
        let mut object = arguments.next().unwrap_or_default();
        let second_argument = arguments.next().unwrap_or_default();
        let uid = uuid::Uuid::new_v4().to_string();
        let (group, version) = split_api_version(object["apiVersion"].as_str().unwrap_or_default());
        let mut request = json!({
            "uid": uid,
            "kind": {"group": group, "version": version, "kind": object["kind"]},
            "name": object["metadata"]["name"],
            "namespace": object["metadata"]["namespace"],
            "operation": operation,
            "object": object,
        });
        match operation {
            Operation::ReviseReplica => request["replicas"] = second_argument,
            Operation::Retain => request["observedObject"] = second_argument,
            Operation::AggregateStatus => request["aggregatedStatus"] = second_argument,
            _ => {}
        }
        let context = json!({
            "apiVersion": "config.karmada.io/v1alpha1",
            "kind": "ResourceInterpreterContext",
            "request": request,
        });
        let body = self.post_context(&context).await?;
        // The client already enforces `MAX_RESPONSE_BYTES`, which allows for a base64-encoded patch.
        Size { bytes: 0, ..Size::from_json(&body) }.check_limits().map_err(WebhookError::ResponseLimit)?;

        #[derive(Deserialize)]
        struct ResponseEnvelope {
            response: Response,
        }
        let ResponseEnvelope { response } = serde_json::from_str(&body).map_err(WebhookError::InvalidResponse)?;
        if response.uid != uid {
            return Err(WebhookError::UidMismatch);
        }
        if !response.successful {
            return Err(WebhookError::Refused { message: response.status["message"].as_str().map(str::to_owned) });
        }
        Ok(match operation {
            Operation::InterpretReplica => vec![response.replicas, response.replica_requirements],
            Operation::InterpretComponent => vec![response.components],
            Operation::InterpretDependency => vec![response.dependencies],
            Operation::InterpretStatus => vec![response.raw_status.unwrap_or_else(|| json!({}))],
            Operation::InterpretHealth => vec![response.healthy],
            Operation::ReviseReplica | Operation::Retain | Operation::AggregateStatus => {
                if let Some(ByteString(patch)) = response.patch.filter(|patch| !patch.0.is_empty()) {
                    Size::from_json(&String::from_utf8_lossy(&patch))
                        .check_limits()
                        .map_err(WebhookError::PatchLimit)?;
                    let patch = match serde_json::from_slice::<json_patch::Patch>(&patch) {
                        Ok(patch) if response.patch_type.as_deref() == Some("JSONPatch") => patch,
                        _ => return Err(WebhookError::NotJsonPatch),
                    };
                    apply_bounded_patch(&mut object, &patch).map_err(WebhookError::PatchFailed)?;
                }
                vec![object]
            }
        })
    }
}
