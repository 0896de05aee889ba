//! Caches the credential Secrets of Clusters. A namespace's informer starts when a Cluster first references it.

use crate::proxy::{self, Proxy};
use k8s_openapi::api::core::v1::Secret;
use multicluster::{
    cache::{Cache, Change, Informer, Source},
    connection::Connection,
    exec_credentials::AllowList,
    kubeconfig::ConnectionConfig,
    rest::{ApiType, ObjectName},
};
use parking_lot::Mutex;
use regatta_crds::cluster::{ClusterSpec, SecretReference};
use std::{collections::HashMap, sync::Arc};

/// Why a Cluster has no credentials.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CredentialError {
    #[error("spec.secretRef is not set")]
    NoSecretRef,
    #[error("Secret {name} does not exist")]
    SecretNotFound { name: ObjectName },
    #[error("Secret {name} has neither a kubeconfig nor a token key")]
    NoCredentialKey { name: ObjectName },
}

type NotifyFn = dyn Fn(Change<'_, Credential>) + Send + Sync;

/// The parsed contents of one credential Secret.
pub struct Credential {
    pub config: ConnectionConfig,
    /// The credentials for a proxy, with the URL that they are for.
    proxy: Proxy,
    /// The Secret's `resourceVersion`.
    pub version: String,
}

impl From<Secret> for Credential {
    fn from(secret: Secret) -> Self {
        let mut data = secret.data.unwrap_or_default();
        let mut take_value = |key: &str| data.remove(key).map(|value| value.0).filter(|value| !value.is_empty());
        let kubeconfig = take_value("kubeconfig");
        let token = take_value("token");
        let ca_bundle = take_value("caBundle");
        let proxy_url = take_value(proxy::URL_KEY);
        let proxy_headers = take_value(proxy::HEADERS_KEY);
        Self {
            proxy: Proxy::from_secret_values(&proxy_url.unwrap_or_default(), &proxy_headers.unwrap_or_default()),
            config: ConnectionConfig { kubeconfig, token, ca_bundle, ..ConnectionConfig::default() },
            version: secret.metadata.resource_version.unwrap_or_default(),
        }
    }
}

impl Credential {
    /// Returns the proxy that `spec` names, with the credentials that this Secret has for it.
    pub fn get_proxy(&self, spec: &ClusterSpec) -> Proxy {
        Proxy::from_spec(spec).with_credentials_of(&self.proxy)
    }

    /// Combines this credential with the endpoint, proxy and TLS settings of `spec`.
    pub fn build_config(&self, spec: &ClusterSpec, allowed_commands: &AllowList) -> ConnectionConfig {
        let non_empty = |field: &Option<String>| field.clone().filter(|value| !value.is_empty());
        let proxy = self.get_proxy(spec);
        ConnectionConfig {
            endpoint: non_empty(&spec.api_endpoint),
            proxy_url: Some(proxy.url).filter(|url| !url.is_empty()),
            proxy_headers: proxy.headers,
            insecure: spec.insecure_skip_tls_verification == Some(true),
            allowed_commands: allowed_commands.clone(),
            ..self.config.clone()
        }
    }
}

pub struct Credentials {
    by_namespace: Mutex<HashMap<String, Arc<Informer<Credential>>>>,
    notify: Arc<NotifyFn>,
    pub allowed_commands: AllowList,
}

fn parse_credential(json: &str, _: Option<&Credential>) -> serde_json::Result<Credential> {
    serde_json::from_str::<Secret>(json).map(Credential::from)
}

impl Credentials {
    pub fn new(allowed_commands: AllowList, notify: impl Fn(Change<'_, Credential>) + Send + Sync + 'static) -> Self {
        Self { by_namespace: Mutex::default(), notify: Arc::new(notify), allowed_commands }
    }

    /// Returns the credential in `secret`, after its namespace's informer has synced.
    pub async fn get_credential(
        &self,
        hub: &Connection,
        secret: &SecretReference,
    ) -> Result<Arc<Credential>, CredentialError> {
        let start_informer = || {
            let notify = self.notify.clone();
            let source = Source { namespace: secret.namespace.clone(), ..ApiType::of::<Secret>().into() };
            Arc::new(Cache::new(parse_credential, move |change| notify(change)).spawn(hub, source))
        };
        let cache = self.by_namespace.lock().entry(secret.namespace.clone()).or_insert_with(start_informer).clone();
        cache.wait_until_synced().await;
        let name = ObjectName::new(&secret.namespace, &secret.name);
        let credential = cache.get(&name).ok_or_else(|| CredentialError::SecretNotFound { name: name.clone() })?;
        if credential.config.kubeconfig.is_none() && credential.config.token.is_none() {
            return Err(CredentialError::NoCredentialKey { name });
        }
        Ok(credential)
    }
}
