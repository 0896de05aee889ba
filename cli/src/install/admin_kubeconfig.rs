//! Builds the admin kubeconfig for a hub that the Helm chart installed.

use super::{
    renew_certificates::decode_secret_data,
    secrets::{COMPONENT_LABEL, SERVER_NAME_KEY},
};
use crate::{
    hub_options::HubOptions,
    output,
    pki::{self, CertificateKeyPair},
};
use anyhow::{Context, bail};
use clap::Args;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use multicluster::{
    client,
    error::{CertificateFailure, find_certificate_failure, format_error},
    kubeconfig::ConnectionConfig,
    rest::ApiType,
};
use std::time::Duration;

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct AdminOptions {
    /// Print the admin's kubeconfig for the hub that the chart installed in this context's cluster
    #[arg(long = "hub", id = "for_hub", requires = "server", conflicts_with = "name")]
    pub for_hub: bool,
    /// With --hub: the hub's URL, as reachable from this machine
    #[arg(long, value_name = "URL", requires = "for_hub")]
    server: Option<String>,
    /// With --hub: the release's namespace [default: any]
    #[arg(short, long, value_name = "NAME", requires = "for_hub")]
    namespace: Option<String>,
    /// With --hub: the release's name [default: any]
    #[arg(long, value_name = "NAME", requires = "for_hub")]
    release: Option<String>,
}

async fn find_admin_secret(options: &AdminOptions, host: &HubOptions) -> anyhow::Result<Secret> {
    let collection = ApiType::of::<Secret>().collection_path(options.namespace.as_deref().unwrap_or_default());
    let list_result =
        host.connect().await?.list_all(&format!("{collection}?labelSelector={COMPONENT_LABEL}%3Dadmin")).await;
    let mut secrets: Vec<Secret> = list_result.context("cannot look up the release")?;
    let get_release_name = |secret: &Secret| secret.name_any().strip_suffix("-admin").unwrap_or_default().to_owned();
    secrets.retain(|secret| options.release.as_ref().is_none_or(|release| *release == get_release_name(secret)));
    if secrets.len() > 1 {
        let releases: Vec<_> = secrets
            .iter()
            .map(|secret| format!("{} in {}", get_release_name(secret), secret.namespace().unwrap_or_default()))
            .collect();
        bail!("there are several releases; choose one with --namespace or --release: {}", releases.join(", "));
    }
    secrets
        .pop()
        .context("found no such release of the chart; --context must point to the cluster that it is installed in")
}

/// Prints the admin kubeconfig, after verifying that it can connect to the hub.
pub async fn print_kubeconfig(options: &AdminOptions, host: &HubOptions) -> anyhow::Result<()> {
    let server = options.server.as_deref().unwrap_or_default().trim_end_matches('/');
    anyhow::ensure!(server.starts_with("https://"), "write --server as https://HOST:PORT");
    let mut data = decode_secret_data(&find_admin_secret(options, host).await?);
    let mut take_entry = |name: &str| data.remove(name).with_context(|| format!("the admin's Secret lacks {name}"));
    let client = CertificateKeyPair { certificate: take_entry("client.crt")?, key: take_entry("client.key")? };
    let (mut cluster, user) = pki::build_kubeconfig_entries(server, &take_entry("ca.crt")?, &client);
    let try_connect = async |cluster: &serde_json::Value| {
        let kubeconfig = pki::build_kubeconfig(&[("hub", cluster.clone(), user.clone())])?;
        let client_options = client::Options { timeout: Duration::from_secs(10), fence: None };
        let config = ConnectionConfig::from(kubeconfig.clone().into_bytes());
        let hub = config.connect(client_options).map_err(anyhow::Error::msg)?;
        anyhow::Ok(hub.get("/api").await.map(|_| kubeconfig))
    };
    let mut result = try_connect(&cluster).await?;
    // The certificate is still verified, against a server name that it contains.
    if result.as_ref().is_err_and(|error| find_certificate_failure(error) == Some(CertificateFailure::NameMismatch)) {
        cluster["tls-server-name"] = take_entry(SERVER_NAME_KEY)?.into();
        result = try_connect(&cluster).await?;
    }
    match result {
        Ok(kubeconfig) => output::print(&kubeconfig),
        Err(error) => anyhow::bail!("cannot reach the hub at {server}: {}", format_error(&error)),
    }
}
