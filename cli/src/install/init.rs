//! `regatta init`: installs or upgrades Regatta's API objects. It writes only those that differ, so it is idempotent.

use super::{
    manifests::{self, AGGREGATED_GROUPS, ApiserverEndpoint, InstallManifest},
    preflight, webhook_policy,
};
use crate::{hub_options::HubOptions, lease, manifests::read_text, pki, poll};
use anyhow::{Context, bail, ensure};
use clap::Args;
use k8s_openapi::{
    api::core::v1::{Namespace, Service},
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use kube::ResourceExt;

use multicluster::{
    discovery::DiscoveryCache,
    error::{RequestFailure, format_error, ignore_status_codes},
    rest::{RestClient, build_path},
};
use regatta_crds::{names, well_known};
use serde_json::{Value, json};
use std::{path::PathBuf, time::Duration};

const FIELD_MANAGER: &str = "regatta-install";

#[derive(Args)]
pub struct InitOptions {
    #[command(flatten)]
    hub: HubOptions,
    #[command(flatten)]
    apiserver: ApiserverOptions,
    /// Install this version's objects even if a newer version is installed
    #[arg(long)]
    allow_downgrade: bool,
    /// Timeout for each of the hub, regatta-apiserver and the controller manager to be ready; 0s does not wait
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = humantime::parse_duration)]
    wait: Duration,
}

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct ApiserverOptions {
    /// The URL at which the hub reaches regatta-apiserver, as https://HOST:PORT [default: as installed]
    #[arg(long, value_name = "URL", value_parser = parse_address, requires = "apiserver_ca_file")]
    apiserver_url: Option<(String, u16)>,
    /// The CA that signed regatta-apiserver's certificate, as PEM [default: as installed]
    #[arg(long, value_name = "FILE", requires = "apiserver_url")]
    apiserver_ca_file: Option<PathBuf>,
}

fn parse_address(value: &str) -> anyhow::Result<(String, u16)> {
    let url = value.parse::<http::Uri>().ok().filter(|url| url.scheme_str() == Some("https") && url.path() == "/");
    let address = url.and_then(|url| Some((url.host()?.to_lowercase(), url.port_u16().unwrap_or(443))));
    address
        .filter(|(host, _)| names::is_dns_subdomain(host))
        .context("write https://HOST:PORT, with a name or an IPv4 address")
}

impl ApiserverOptions {
    pub fn load(&self) -> anyhow::Result<Option<ApiserverEndpoint>> {
        let Some(((host, port), file)) = self.apiserver_url.clone().zip(self.apiserver_ca_file.as_ref()) else {
            return Ok(None);
        };
        let ca_bundle = pki::extract_certificates(&read_text(file)?).context("--apiserver-ca-file")?;
        Ok(Some(ApiserverEndpoint { host, port, ca_bundle }))
    }
}

/// Returns the regatta-apiserver endpoint that is registered on the hub.
pub async fn get_installed_apiserver(hub: &RestClient) -> kube::Result<Option<ApiserverEndpoint>> {
    let service: Option<Service> =
        hub.get_opt(&build_path::<Service>(names::SYSTEM_NAMESPACE, manifests::SERVICE_NAME)).await?;
    let Some(host) = service.and_then(|service| service.spec?.external_name) else { return Ok(None) };
    for (group, _) in AGGREGATED_GROUPS {
        let api_service: Option<APIService> =
            hub.get_opt(&build_path::<APIService>("", &format!("v1alpha1.{group}"))).await?;
        let port_and_ca = api_service.and_then(|api_service| api_service.spec).and_then(|spec| {
            let port = spec.service.filter(|service| service.name.as_deref() == Some(manifests::SERVICE_NAME))?.port?;
            Some((port.try_into().ok()?, String::from_utf8(spec.ca_bundle?.0).ok()?))
        });
        if let Some((port, ca_bundle)) = port_and_ca {
            return Ok(Some(ApiserverEndpoint { host, port, ca_bundle }));
        }
    }
    Ok(None)
}

/// Returns the version of Regatta that last installed the hub's objects.
pub async fn get_installed_version(hub: &RestClient) -> kube::Result<Option<String>> {
    let namespace: Option<Namespace> = hub.get_opt(&build_path::<Namespace>("", names::SYSTEM_NAMESPACE)).await?;
    Ok(namespace.and_then(|namespace| namespace.annotations().get(well_known::VERSION).cloned()))
}

fn is_newer(version: &str, other: &str) -> bool {
    let parse_numbers =
        |value: &str| value.split(['.', '-', '+']).take(3).map(|number| number.parse::<u64>().ok()).collect::<Vec<_>>();
    parse_numbers(version) > parse_numbers(other)
}

async fn check_target(hub: &RestClient, allow_downgrade: bool) -> anyhow::Result<()> {
    ensure!(!preflight::is_karmada_hub(hub).await?, "this is a Karmada hub; take it over with `regatta migrate`");
    if let Some(version) = get_installed_version(hub).await? {
        ensure!(
            allow_downgrade || !is_newer(&version, env!("CARGO_PKG_VERSION")),
            "Regatta {version} is installed, and this is an older one; use that version, or add --allow-downgrade"
        );
        return Ok(());
    }
    if let Some(reason) = preflight::find_incompatibility(hub).await? {
        bail!(reason);
    }
    Ok(())
}

/// Applies each of `install_manifests` that is missing or differs. Returns the number of objects written.
pub async fn apply_manifests(hub: &RestClient, install_manifests: &[InstallManifest]) -> anyhow::Result<usize> {
    let mut write_count = 0;
    for manifest in install_manifests {
        let existing: Option<Value> =
            hub.get_opt(&manifest.path).await.with_context(|| format!("cannot read {manifest}"))?;
        if !existing.is_some_and(|existing| manifest.matches(&existing)) {
            hub.apply(&manifest.path, FIELD_MANAGER, &manifest.object)
                .await
                .with_context(|| format!("cannot apply {manifest}"))?;
            write_count += 1;
        }
    }
    Ok(write_count)
}

/// Installs the objects that Regatta's two servers need to start. Returns the number of objects written.
pub async fn install_prerequisites(hub: &RestClient, allow_downgrade: bool) -> anyhow::Result<usize> {
    check_target(hub, allow_downgrade).await?;
    let crds = manifests::build_crds();
    let webhook_policy =
        webhook_policy::get_manifests(hub).await.context("cannot discover the hub's admission APIs")?;
    let write_count = apply_manifests(hub, &crds).await?
        + apply_manifests(hub, &manifests::build_base_manifests()).await?
        + apply_manifests(hub, &webhook_policy).await?;
    for manifest in &crds {
        let is_established = async || match get_condition(hub, &manifest.path, "Established").await {
            Ok(condition) if condition["status"] == "True" => Ok(()),
            Ok(condition) => bail!("{}", condition["message"]),
            Err(error) => bail!(RequestFailure::from(error)),
        };
        poll::wait_until_ok(Duration::from_secs(60), is_established)
            .await
            .with_context(|| format!("{manifest} is not established"))?;
    }
    Ok(write_count)
}

async fn get_condition(hub: &RestClient, path: &str, type_: &str) -> kube::Result<Value> {
    let object: Value = hub.get_opt(path).await?.unwrap_or_default();
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    Ok(conditions.find(|condition| condition["type"] == type_).cloned().unwrap_or_default())
}

/// Registers `apiserver` for admission and aggregation, and waits up to `timeout` for new registrations to work.
/// Returns the number of objects written.
pub async fn register_apiserver(
    hub: &RestClient,
    apiserver: &ApiserverEndpoint,
    timeout: Duration,
) -> anyhow::Result<usize> {
    // The webhooks come first to verify that the server responds, since failed discovery is retried only after a
    // minute.
    let webhook_write_count = apply_manifests(hub, &manifests::build_webhook_manifests(apiserver)).await?;
    if webhook_write_count > 0 && !timeout.is_zero() {
        wait_for_admission(hub, timeout).await?;
    }
    let write_count =
        webhook_write_count + apply_manifests(hub, &manifests::build_aggregation_manifests(apiserver)).await?;
    if !timeout.is_zero() {
        poll::wait_until_ok(timeout, async || check_aggregation(hub).await)
            .await
            .context("the aggregated API does not work")?;
    }
    Ok(write_count)
}

async fn wait_for_admission(hub: &RestClient, timeout: Duration) -> anyhow::Result<()> {
    poll::wait_until_ok(timeout, async || check_admission(hub).await)
        .await
        .context("the admission webhooks do not work")
}

/// Verifies that the hub proxies the aggregated APIs and lists them in discovery, which namespace deletion requires.
pub async fn check_aggregation(hub: &RestClient) -> anyhow::Result<()> {
    let discovery = DiscoveryCache::default().fetch_updated(hub).await.map_err(RequestFailure::from)?;
    for (group, kind) in AGGREGATED_GROUPS {
        if let Err(error) = hub.get(&format!("/apis/{group}/v1alpha1")).await {
            let available =
                get_condition(hub, &build_path::<APIService>("", &format!("v1alpha1.{group}")), "Available").await;
            let unavailable = available.ok().filter(|condition| condition["status"] == "False");
            let message = unavailable.and_then(|condition| condition["message"].as_str().map(str::to_owned));
            bail!("{group}/v1alpha1: {}", message.unwrap_or_else(|| format_error(&error)));
        }
        if !discovery.versions(group, kind).any(|served| served.api.version == "v1alpha1")
            || discovery.stale_versions().any(|(stale, _)| stale == group)
        {
            bail!("discovery does not list {group}/v1alpha1");
        }
    }
    Ok(())
}

#[derive(Debug, thiserror::Error)]
pub enum AdmissionCheckError {
    #[error("{}", format_error(.0))]
    Request(#[from] kube::Error),
    #[error("a policy got no defaults")]
    NotDefaulted,
    #[error("an invalid policy was accepted")]
    NotValidated,
}

/// Verifies that the mutating and validating webhooks are active. The hub loads a new configuration asynchronously.
pub async fn check_admission(hub: &RestClient) -> Result<(), AdmissionCheckError> {
    let dry_run_policy = async |kind: &str| {
        let spec = json!({"resourceSelectors": [{"apiVersion": "v1", "kind": kind}]});
        let policy = json!({"apiVersion": "policy.karmada.io/v1alpha1", "kind": "ClusterPropagationPolicy", "metadata": {"generateName": "check-"}, "spec": spec});
        hub.create("/apis/policy.karmada.io/v1alpha1/clusterpropagationpolicies?dryRun=All", &policy).await
    };
    if !dry_run_policy("ConfigMap").await?.contains(well_known::CLUSTER_POLICY_ID) {
        return Err(AdmissionCheckError::NotDefaulted);
    }
    // Any other status, such as that of an unreachable webhook, does not show that validation works.
    match ignore_status_codes(dry_run_policy("not a kind").await, &[422])? {
        Some(_) => Err(AdmissionCheckError::NotValidated),
        None => Ok(()),
    }
}

/// Waits for the admission webhooks and the controller manager. Returns immediately if `timeout` is zero.
pub async fn wait_for_servers(hub: &RestClient, timeout: Duration) -> anyhow::Result<()> {
    if timeout.is_zero() {
        return Ok(());
    }
    wait_for_admission(hub, timeout).await?;
    lease::wait_for_renewal(hub, names::SYSTEM_NAMESPACE, regatta_controller_manager::LEASE, timeout)
        .await
        .context("regatta-controller-manager does not run")
}

pub async fn run(options: &InitOptions) -> anyhow::Result<()> {
    let provided_apiserver = options.apiserver.load()?;
    let hub = options.hub.connect().await?;
    let timeout = options.wait;
    let check_ready = async || hub.get("/readyz").await.map(drop).map_err(RequestFailure::from);
    poll::wait_until_ok(timeout, check_ready).await.context("the hub is not ready")?;
    ensure!(
        !preflight::is_being_migrated(&hub).await?,
        "a takeover from Karmada is unfinished; run `regatta migrate` again"
    );
    let Some(apiserver) = provided_apiserver.or(get_installed_apiserver(&hub).await?) else {
        check_target(&hub, options.allow_downgrade).await?;
        bail!("a new hub needs --apiserver-url and --apiserver-ca-file");
    };
    let write_count = install_prerequisites(&hub, options.allow_downgrade).await?
        + register_apiserver(&hub, &apiserver, timeout).await?;
    wait_for_servers(&hub, timeout).await?;
    let state = if timeout.is_zero() { "" } else { ", and the hub works" };
    println!("Regatta {} is installed{state}; {write_count} objects were written", env!("CARGO_PKG_VERSION"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_newer_compares_versions_numerically() {
        assert!(is_newer("0.10.0", "0.9.3") && is_newer("1.0.0-rc.1", "0.9.0"));
        assert!(!is_newer("0.1.0", "0.1.0") && !is_newer("0.1.0", "0.2.0") && !is_newer("junk", "0.1.0"));
    }
}
