//! The flags that configure the hub's connection to a member.

use crate::commands::plan::LAST_APPLIED_ANNOTATION;
use anyhow::{Context, bail};
use clap::Args;
use kube::ResourceExt;
use regatta_crds::{
    cluster::{Cluster, ClusterSpec},
    validation::validate_cluster,
};
use regatta_members::Proxy;
use serde_json::{Value, json};

#[derive(Args, Default, PartialEq)]
#[command(about = None, long_about = None)]
pub struct EndpointOptions {
    /// The URL at which the hub reaches the cluster
    #[arg(long, value_name = "URL")]
    pub endpoint: Option<String>,
    /// The server name to verify the cluster's certificate against, if it differs from the endpoint's host
    #[arg(long, value_name = "NAME")]
    pub tls_server_name: Option<String>,
    /// An http, https or socks5 proxy through which the hub reaches the cluster; empty for none
    #[arg(long, value_name = "URL")]
    pub proxy_url: Option<String>,
    /// A header for that proxy; may be repeated. Headers, and a password in the URL, are stored in the cluster's Secret
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_header, requires = "proxy_url")]
    pub proxy_header: Vec<(String, String)>,
}

fn parse_header(argument: &str) -> anyhow::Result<(String, String)> {
    argument.split_once('=').map(|(name, value)| (name.into(), value.into())).context("write it as NAME=VALUE")
}

/// Returns true if the manifest that `kubectl apply` recorded on `cluster` has a proxy's credentials.
pub fn has_last_applied_proxy_credentials(cluster: &Cluster) -> bool {
    let manifest =
        cluster.annotations().get(LAST_APPLIED_ANNOTATION).and_then(|json| serde_json::from_str::<Value>(json).ok());
    manifest.is_some_and(|manifest| {
        let spec = &manifest["spec"];
        spec["proxyURL"].as_str().is_some_and(|url| url.contains('@'))
            || spec["proxyHeader"].as_object().is_some_and(|headers| !headers.is_empty())
    })
}

impl EndpointOptions {
    /// Returns the proxy to use from now on. A proxy that the flags name never gets the credentials of `current`.
    pub fn select_proxy(&self, name: &str, current: Proxy) -> anyhow::Result<Proxy> {
        let proxy = match &self.proxy_url {
            Some(url) => Proxy { url: url.clone(), headers: self.proxy_header.iter().cloned().collect() },
            None => current,
        };
        // The hub's admission does not see the values that are stored in the Secret.
        let spec = ClusterSpec {
            sync_mode: "Push".into(),
            proxy_url: Some(proxy.url.clone()),
            proxy_header: proxy.headers.clone(),
            ..ClusterSpec::default()
        };
        if let Some(error) = validate_cluster(&Cluster::new(name, spec), None).first() {
            bail!("{error}");
        }
        Ok(proxy)
    }

    /// Returns a merge patch for a Cluster that sets its endpoint and `proxy`, and leaves no credentials in it.
    pub fn build_cluster_patch(&self, proxy: &Proxy, existing: Option<&Cluster>) -> Value {
        let mut patch = json!({"spec": proxy.build_spec_patch()});
        if let Some(endpoint) = &self.endpoint {
            patch["spec"]["apiEndpoint"] = json!(endpoint);
        }
        if existing.is_some_and(has_last_applied_proxy_credentials) {
            patch["metadata"]["annotations"][LAST_APPLIED_ANNOTATION] = Value::Null;
        }
        patch
    }
}
