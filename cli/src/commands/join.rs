//! `regatta join`: registers a member cluster. Every step is idempotent, so an interrupted join can be run again.

use crate::{
    membership::{
        ClusterArgs, ConnectedCluster, build_owner_references,
        endpoint_options::EndpointOptions,
        find_hub_id, get_endpoint,
        service_accounts::{self, Token, create_or_merge},
    },
    poll,
};
use anyhow::{Context, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use clap::Args;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::{
    ResourceExt,
    core::{ObjectList, PartialObjectMeta},
};
use multicluster::rest::{ApiType, RestClient, build_path, parse_response};
use regatta_crds::{
    cluster::{Cluster, SecretReference},
    condition::{self, READY},
    validation::validate_cluster,
    well_known,
};
use regatta_members::{Credential, Proxy};
use serde_json::{Value, json};
use std::time::Duration;
use tokio::time::Instant;

/// Time after which the hub has completed a probe with the new settings, even a probe that times out.
const PROBE_RESULT_DELAY: Duration = Duration::from_secs(7);

#[derive(Args, Default)]
pub struct JoinOptions {
    #[command(flatten)]
    pub cluster_args: ClusterArgs,
    #[command(flatten)]
    pub endpoint_options: EndpointOptions,
    /// The cluster's provider, for field selectors
    #[arg(long, value_name = "NAME")]
    pub cluster_provider: Option<String>,
    /// The cluster's region, for field selectors
    #[arg(long, value_name = "NAME")]
    pub cluster_region: Option<String>,
    /// The cluster's zones, separated by commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub cluster_zones: Vec<String>,
    /// Timeout for the cluster to become Ready
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    pub wait: Duration,
}

pub async fn run(options: &JoinOptions) -> anyhow::Result<()> {
    join_cluster(options).await?;
    println!(
        "cluster {} {}",
        options.cluster_args.name,
        if options.cluster_args.dry_run { "would be joined (dry run)" } else { "joined" }
    );
    Ok(())
}

pub async fn join_cluster(options: &JoinOptions) -> anyhow::Result<()> {
    let ClusterArgs { name, cluster_namespace: namespace, .. } = &options.cluster_args;
    let hub = options.cluster_args.connect_to_hub().await?;
    let member = options.cluster_args.connect_to_member().await?;
    let mut desired = json!({"metadata": {"name": name}});
    json_patch::merge(&mut desired, &build_cluster_patch(options, &member, &Proxy::default(), None));
    let desired: Cluster = serde_json::from_value(desired)?;
    if let Some(error) = validate_cluster(&desired, None).first() {
        bail!("{error}");
    }
    let existing = check_conflicts(&hub, &desired).await?;
    let proxy = select_proxy(&hub, options, &member, existing.as_ref()).await?;
    let endpoint = desired.spec.api_endpoint.as_deref().unwrap_or_default();
    if options.cluster_args.dry_run {
        return Ok(());
    }

    let hub_id = find_hub_id(&hub).await?;
    let accounts = service_accounts::build_accounts(&member.client, namespace, name, hub_id.as_deref());
    let create_accounts = async {
        if existing.is_some() {
            service_accounts::claim_tokens(&accounts).await?;
        }
        service_accounts::create_accounts(&accounts, name).await
    };
    let (token, impersonator) = create_accounts.await.with_context(|| format!("in cluster {name}"))?;
    let kubeconfig = build_member_kubeconfig(options, &member, endpoint, &token)?;
    // `token` and `caBundle` are removed, because they would take precedence over the kubeconfig.
    let mut secrets = [
        json!({"kubeconfig": BASE64_STANDARD.encode(kubeconfig), "token": null, "caBundle": null}),
        json!({"token": BASE64_STANDARD.encode(impersonator.token)}),
    ];
    for (key, value) in proxy.build_secret_patch().as_object().into_iter().flatten() {
        secrets[0][key] = value.clone();
    }
    let store_secrets = async |owner: Option<&Cluster>| {
        let owners = owner.map(build_owner_references);
        for (secret, data) in desired.spec.iter_secret_refs().zip(&secrets) {
            create_or_merge::<Secret>(
                &hub,
                namespace,
                &secret.name,
                json!({"metadata": {"ownerReferences": owners}, "data": data}),
            )
            .await?;
        }
        anyhow::Ok(())
    };
    let register = async {
        create_or_merge::<Namespace>(&hub, "", namespace, json!({})).await?;
        store_secrets(existing.as_ref()).await?;
        let fields = build_cluster_patch(options, &member, &proxy, existing.as_ref());
        store_secrets(Some(&parse_response(&create_or_merge::<Cluster>(&hub, "", name, fields).await?)?)).await
    };
    register.await.context("on the hub")?;
    wait_until_ready(&hub, name, options.wait).await
}

/// Returns the first proxy that is configured by the flags, the member's kubeconfig or the `existing` Cluster.
async fn select_proxy(
    hub: &RestClient,
    options: &JoinOptions,
    member: &ConnectedCluster,
    existing: Option<&Cluster>,
) -> anyhow::Result<Proxy> {
    let mut current = existing.map(|cluster| Proxy::from_spec(&cluster.spec)).unwrap_or_default();
    if !current.url.is_empty()
        && let Some(Cluster { spec, .. }) = existing
        && let Some(SecretReference { namespace, name }) = &spec.secret_ref
        && let Some(secret) =
            hub.get_opt::<Secret>(&build_path::<Secret>(namespace, name)).await.context("on the hub")?
    {
        current = Credential::from(secret).get_proxy(spec);
    }
    if let Some(url) = member.kubeconfig_proxy.clone() {
        current = Proxy { url, ..Proxy::default() }.with_credentials_of(&current);
    }
    options.endpoint_options.select_proxy(&options.cluster_args.name, current)
}

/// Builds a merge patch for the Cluster, so that a repeated join preserves the fields that its flags do not set.
fn build_cluster_patch(
    options: &JoinOptions,
    member: &ConnectedCluster,
    proxy: &Proxy,
    existing: Option<&Cluster>,
) -> Value {
    let ClusterArgs { name, cluster_namespace: namespace, .. } = &options.cluster_args;
    let mut spec = json!({
        "id": member.id,
        "syncMode": "Push",
        "apiEndpoint": get_endpoint(&member.config),
        "secretRef": {"namespace": namespace, "name": name},
        "impersonatorSecretRef": {"namespace": namespace, "name": format!("{name}-impersonator")},
        "insecureSkipTLSVerification": member.config.accept_invalid_certs.then_some(true),
    });
    for (field, value) in [
        ("provider", json!(options.cluster_provider)),
        ("region", json!(options.cluster_region)),
        ("zones", json!(Some(&options.cluster_zones).filter(|zones| !zones.is_empty()))),
    ] {
        if !value.is_null() {
            spec[field] = value;
        }
    }
    let mut patch = options.endpoint_options.build_cluster_patch(proxy, existing);
    for (field, value) in patch["spec"].as_object().into_iter().flatten() {
        spec[field] = value.clone();
    }
    patch["spec"] = spec;
    patch["metadata"]["labels"][well_known::SYSTEM] = Value::Null;
    patch
}

/// Fails if `desired` conflicts with the hub, another Cluster or a Secret. Returns the Cluster of a previous join.
async fn check_conflicts(hub: &RestClient, desired: &Cluster) -> anyhow::Result<Option<Cluster>> {
    let name = desired.name_any();
    ensure!(
        service_accounts::format_account_name(&name) != service_accounts::IMPERSONATOR,
        "the name {name} is reserved; choose another"
    );
    let clusters = hub
        .get_opt::<ObjectList<Cluster>>(&ApiType::of::<Cluster>().collection_path(""))
        .await
        .context("cannot list the hub's clusters")?;
    let clusters =
        clusters.context("this is not a Regatta hub: it has no Cluster API; check --kubeconfig and --context")?;
    // A user who may join a cluster may lack permission to read the hub's `kube-system` namespace.
    ensure!(
        find_hub_id(hub).await? != desired.spec.id,
        "that is the hub itself; name the member with --cluster-context"
    );
    let (same_name, others): (Vec<_>, Vec<_>) = clusters.into_iter().partition(|cluster| cluster.name_any() == name);
    for other in &others {
        ensure!(
            other.spec.id != desired.spec.id,
            "this cluster is already joined as {}; unjoin that first",
            other.name_any()
        );
        let shares_a_secret = other
            .spec
            .iter_secret_refs()
            .any(|secret| desired.spec.iter_secret_refs().any(|desired_secret| desired_secret == secret));
        ensure!(
            !shares_a_secret,
            "cluster {} uses a Secret that {name} would need; choose another name",
            other.name_any()
        );
    }
    if let Some(existing) = same_name.into_iter().next() {
        ensure!(!existing.is_terminating(), "cluster {name} is still being unjoined; retry when it is deleted");
        let is_same_cluster = existing.spec.id.is_none() || existing.spec.id == desired.spec.id;
        ensure!(
            is_same_cluster,
            "another cluster is already joined as {name}; choose another name, or unjoin that first"
        );
        return Ok(Some(existing));
    }
    for SecretReference { namespace, name } in desired.spec.iter_secret_refs() {
        let existing_secret =
            hub.get_opt::<PartialObjectMeta>(&build_path::<Secret>(namespace, name)).await.context("on the hub")?;
        let is_available = existing_secret.is_none_or(|secret| secret.labels().contains_key(well_known::SYSTEM));
        ensure!(
            is_available,
            "the hub has an unrelated Secret {namespace}/{name}; choose another name or --cluster-namespace"
        );
    }
    Ok(None)
}

/// Builds the kubeconfig to store on the hub. It contains the ServiceAccount's `token`, and no user credentials.
fn build_member_kubeconfig(
    options: &JoinOptions,
    member: &ConnectedCluster,
    endpoint: &str,
    token: &Token,
) -> anyhow::Result<String> {
    let name = &options.cluster_args.name;
    let mut ca_bundle: String =
        member.config.root_cert.iter().flatten().map(|der| crate::pki::encode_pem(der)).collect();
    // The user's endpoint may be a gateway with another CA, while `--endpoint` leads directly to the API server.
    let member_ca = String::from_utf8_lossy(&token.ca_bundle);
    if options.endpoint_options.endpoint.is_some() && !ca_bundle.contains(member_ca.trim()) {
        ca_bundle.push_str(&member_ca);
    }
    let mut cluster = json!({"server": endpoint});
    let ca_data =
        (!ca_bundle.is_empty() && !member.config.accept_invalid_certs).then(|| BASE64_STANDARD.encode(ca_bundle));
    let server_name = options.endpoint_options.tls_server_name.as_ref().or(member.config.tls_server_name.as_ref());
    json_patch::merge(&mut cluster, &json!({"certificate-authority-data": ca_data, "tls-server-name": server_name}));
    crate::pki::build_kubeconfig(&[(name, cluster, json!({"token": token.token}))])
}

pub async fn wait_until_ready(hub: &RestClient, name: &str, timeout: Duration) -> anyhow::Result<()> {
    let start_time = Instant::now();
    let mut last_observed = None;
    let check_ready = async || {
        let cluster: Cluster = parse_response(&hub.get(&build_path::<Cluster>("", name)).await?)?;
        let ready = condition::find_by_type(cluster.get_conditions(), READY);
        last_observed = ready.map(|ready| (cluster.clone(), ready.clone()));
        // `ClusterNotReady` means that the member is reachable but unhealthy, which may resolve within `timeout`.
        let has_failed =
            ready.is_some_and(|ready| ready.reason != "ClusterNotReady") && start_time.elapsed() > PROBE_RESULT_DELAY;
        Ok((cluster.is_ready() || has_failed).then_some(cluster.is_ready()))
    };
    if poll::wait_until(timeout, check_ready).await? == Some(true) {
        return Ok(());
    }
    let Some((cluster, ready_condition)) = last_observed else {
        bail!("cluster {name} is registered, but the hub has not probed it; is regatta-controller-manager running?")
    };
    let message = &ready_condition.message;
    let fix = crate::membership::suggest_remediation(&cluster, &ready_condition);
    bail!("cluster {name} is registered, but not Ready: {message}\nFix: {fix}. To cancel, run: regatta unjoin {name}")
}
