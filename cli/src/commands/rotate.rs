//! `regatta rotate`: replaces a member's token, CA or endpoint. The hub tests the new settings before they are stored,
//! and the old token stays valid until the hub reports that it uses the new one. An interrupted run can be repeated.

use crate::{
    manifests,
    membership::{
        ClusterArgs, build_owner_references,
        endpoint_options::EndpointOptions,
        service_accounts::{self, MemberServiceAccount, create_or_merge},
    },
    poll,
};
use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use clap::Args;
use k8s_openapi::{
    api::core::v1::{Secret, ServiceAccount},
    jiff::Timestamp,
};
use kube::ResourceExt;
use multicluster::{
    client,
    kubeconfig::ConnectionConfig,
    rest::{RestClient, build_path, parse_response},
};
use regatta_crds::{
    cluster::{Cluster, SecretReference},
    well_known,
};
use regatta_members::{Credential, Proxy};
use serde_json::{Value, json};
use std::{path::PathBuf, time::Duration};

#[derive(Args)]
pub struct RotateOptions {
    #[command(flatten)]
    cluster_args: ClusterArgs,
    /// Issue new tokens for the hub, and revoke the old ones [default: true if no other setting changes]
    #[arg(long)]
    token: bool,
    /// The CA certificates to trust, as PEM. During a CA rotation, include both the old and the new one
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    #[command(flatten)]
    endpoint_options: EndpointOptions,
    /// Timeout for the hub to start using the new settings
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    wait: Duration,
}

/// The values to replace in the Cluster's Secret.
#[derive(Default)]
struct SecretChange<'a> {
    token: Option<&'a str>,
    ca_bundle: Option<&'a str>,
    server_name: Option<&'a str>,
}

/// Returns the Secret's data after `change`. The layout is preserved, so a Secret from karmadactl keeps its keys.
fn build_secret_data(current: &ConnectionConfig, change: &SecretChange) -> anyhow::Result<Value> {
    let uses_separate_keys = current.kubeconfig.is_none();
    let mut updated = current.clone();
    let mut patch = json!({"cluster": {}, "user": {}});
    match change.token {
        Some(token) if uses_separate_keys => updated.token = Some(token.into()),
        Some(token) => {
            patch["user"] =
                json!({"token": token, "exec": null, "client-certificate-data": null, "client-key-data": null});
            updated.token = updated.token.and(Some(token.into()));
        }
        None => {}
    }
    match change.ca_bundle {
        Some(pem) if uses_separate_keys || current.ca_bundle.is_some() => updated.ca_bundle = Some(pem.into()),
        Some(pem) => {
            patch["cluster"] =
                json!({"certificate-authority-data": BASE64_STANDARD.encode(pem), "insecure-skip-tls-verify": null});
        }
        None => {}
    }
    if let Some(name) = change.server_name {
        patch["cluster"]["tls-server-name"] = json!((!name.is_empty()).then_some(name));
    }
    if !uses_separate_keys || change.server_name.is_some() {
        updated.kubeconfig = Some(current.patch_kubeconfig(&patch)?);
    }
    let encode = |value: Option<Vec<u8>>| value.map(|value| BASE64_STANDARD.encode(value));
    Ok(
        json!({"kubeconfig": encode(updated.kubeconfig), "token": encode(updated.token), "caBundle": encode(updated.ca_bundle)}),
    )
}

/// The ServiceAccounts that get new tokens, the hub's account first, each with the name of its new token Secret.
struct TokenRenewal<'a>(Vec<(MemberServiceAccount<'a>, String)>);

impl TokenRenewal<'_> {
    async fn issue_tokens(&self) -> anyhow::Result<Vec<String>> {
        let mut tokens = Vec::new();
        for (account, secret) in &self.0 {
            let path = build_path::<ServiceAccount>(account.namespace, &account.name);
            account.member.get(&path).await.context("only the tokens that a join made can be replaced")?;
            tokens.push(account.ensure_token_secret(secret).await?.token);
        }
        Ok(tokens)
    }

    async fn delete_new_tokens(&self) {
        for (account, secret) in &self.0 {
            // If this fails, the next rotation revokes it.
            service_accounts::delete_if_managed(account.member, build_path::<Secret>(account.namespace, secret))
                .await
                .ok();
        }
    }

    /// The hub's account comes last, since this connection may authenticate with its old token.
    async fn revoke_previous_tokens(&self) -> kube::Result<()> {
        for (account, secret) in self.0.iter().rev() {
            service_accounts::revoke_tokens(account, secret).await?;
        }
        Ok(())
    }
}

struct Rotation<'a> {
    options: &'a RotateOptions,
    hub: RestClient,
    cluster: Cluster,
    secret: SecretReference,
    credential: Credential,
    ca_bundle: Option<String>,
    proxy: Proxy,
}

impl Rotation<'_> {
    fn get_cluster_path(&self) -> String {
        build_path::<Cluster>("", self.cluster.get_name())
    }

    async fn connect_to_member(&self) -> anyhow::Result<RestClient> {
        let cluster_args = &self.options.cluster_args;
        let spec = &self.cluster.spec;
        if cluster_args.has_member_kubeconfig() {
            return Ok(cluster_args.connect_to_member().await?.verify_id(&self.cluster)?.client);
        }
        let member = self.credential.build_config(spec, &Default::default()).connect(client::Options::default());
        let member = member.map_err(anyhow::Error::msg)?;
        let id = crate::membership::get_cluster_id(&member).await;
        let id = id.context("the stored credential does not work from here; pass --cluster-kubeconfig")?;
        ensure!(
            spec.id.as_ref().is_none_or(|expected_id| *expected_id == id),
            "another cluster responds at its address from here; pass --cluster-kubeconfig"
        );
        Ok(member)
    }

    async fn prepare_renewal<'a>(
        &'a self,
        member: &'a RestClient,
        hub_id: Option<&'a str>,
    ) -> anyhow::Result<TokenRenewal<'a>> {
        let accounts =
            service_accounts::build_accounts(member, &self.secret.namespace, self.cluster.get_name(), hub_id);
        if hub_id.is_none() {
            let (unmarked, marked) = accounts[0].list_token_secrets().await?;
            ensure!(
                !unmarked.is_empty() || marked.is_empty(),
                "finding the token to revoke needs permission to get namespace kube-system on the hub"
            );
        }
        if !self.options.cluster_args.dry_run {
            service_accounts::claim_tokens(&accounts).await?;
        }
        let mut renewals = Vec::new();
        for account in accounts.into_iter().take(self.cluster.spec.iter_secret_refs().count()) {
            let secret_name = account.generate_secret_name();
            renewals.push((account, secret_name));
        }
        Ok(TokenRenewal(renewals))
    }

    fn build_cluster_patch(&self) -> Value {
        let mut patch = self.options.endpoint_options.build_cluster_patch(&self.proxy, Some(&self.cluster));
        patch["metadata"]["uid"] = json!(self.cluster.uid());
        if self.ca_bundle.is_some() {
            patch["spec"]["insecureSkipTLSVerification"] = Value::Null;
        }
        patch
    }

    /// Makes the hub test a connection with the new settings, and returns the new Secret data if it succeeds.
    async fn test_connection(&self, token: Option<&String>) -> anyhow::Result<Value> {
        let change = SecretChange {
            token: token.map(String::as_str),
            ca_bundle: self.ca_bundle.as_deref(),
            server_name: self.options.endpoint_options.tls_server_name.as_deref(),
        };
        let mut data = build_secret_data(&self.credential.config, &change)?;
        let namespace = &self.secret.namespace;
        for (key, value) in self.proxy.build_secret_patch().as_object().into_iter().flatten() {
            data[key] = value.clone();
        }
        let name = format!("{}.trial", self.secret.name);
        // No Cluster references this Secret, so only its label prevents a policy from propagating it.
        let metadata = json!({"ownerReferences": build_owner_references(&self.cluster), "labels": {well_known::CLAIMED_BY: "regatta-rotate"}});
        create_or_merge::<Secret>(&self.hub, namespace, &name, json!({"metadata": metadata, "data": data})).await?;
        let mut patch = self.build_cluster_patch();
        patch["metadata"]["annotations"][well_known::TRY_CONNECTION] = "true".into();
        patch["spec"]["secretRef"] = json!({"name": name});
        let dry_run_result = self.hub.patch(&format!("{}?dryRun=All", self.get_cluster_path()), &patch).await;
        service_accounts::delete_if_managed(&self.hub, build_path::<Secret>(namespace, &name)).await?;
        dry_run_result.map(|_| data).context("nothing was changed")
    }

    async fn apply_settings(&self, data: Value, impersonator: Option<&String>) -> anyhow::Result<()> {
        let get_secret_path = |secret: &SecretReference| build_path::<Secret>(&secret.namespace, &secret.name);
        if let Some((secret, token)) = self.cluster.spec.impersonator_secret_ref.as_ref().zip(impersonator) {
            self.hub.patch(&get_secret_path(secret), &json!({"stringData": {"token": token}})).await?;
        }
        // Credentials that move from the spec to the Secret are stored there first, so that an interruption loses none.
        let is_moving_credentials =
            self.options.endpoint_options.proxy_url.is_none() && Proxy::from_spec(&self.cluster.spec).has_credentials();
        if !is_moving_credentials {
            self.hub.patch(&self.get_cluster_path(), &self.build_cluster_patch()).await?;
        }
        // The resourceVersion precondition prevents concurrent rotations from revoking each other's tokens.
        let metadata = json!({"resourceVersion": self.credential.version, "annotations": {well_known::ROTATED_AT: Timestamp::now()}});
        let updated_secret: Secret = parse_response(
            &self.hub.patch(&get_secret_path(&self.secret), &json!({"metadata": metadata, "data": data})).await?,
        )?;
        if is_moving_credentials {
            self.hub.patch(&self.get_cluster_path(), &self.build_cluster_patch()).await?;
        }
        let check_in_use = async || {
            let cluster: Cluster = parse_response(&self.hub.get(&self.get_cluster_path()).await?)?;
            let version = cluster.status.as_ref().and_then(|status| status.secret_version.clone());
            Ok((cluster.is_ready() && version == updated_secret.resource_version()).then_some(()))
        };
        poll::wait_until(self.options.wait, check_in_use).await?.context(
            "the new settings are stored, but the hub does not use them yet, so no token was revoked; see `regatta doctor`, and run this again",
        )
    }
}

pub async fn run(options: &RotateOptions) -> anyhow::Result<()> {
    let name = &options.cluster_args.name;
    let hub = options.cluster_args.connect_to_hub().await?;
    let ca_bundle = options.ca_file.as_deref().map(manifests::read_text).transpose()?;
    let ca_bundle = ca_bundle.map(|pem| crate::pki::extract_certificates(&pem)).transpose().context("--ca-file")?;
    let cluster: Option<Cluster> =
        hub.get_opt(&build_path::<Cluster>("", name)).await.context("cannot query the hub")?;
    let cluster = cluster.with_context(|| format!("the hub has no cluster {name}"))?;
    if let Some(source) = cluster.annotations().get(well_known::DISCOVERED_FROM) {
        anyhow::bail!("cluster {name} takes its settings from {source}; change them there");
    }
    let secret = cluster.spec.secret_ref.clone().context("its spec.secretRef is not set; run `regatta join`")?;
    let secret_json =
        hub.get(&build_path::<Secret>(&secret.namespace, &secret.name)).await.context("cannot read its Secret")?;
    let credential = Credential::from(parse_response::<Secret>(&secret_json)?);
    let proxy = options.endpoint_options.select_proxy(name, credential.get_proxy(&cluster.spec))?;
    let rotation = Rotation { options, hub, cluster, secret, credential, ca_bundle, proxy };

    let rotates_token =
        options.token || (options.ca_file.is_none() && options.endpoint_options == EndpointOptions::default());
    let member = if rotates_token { Some(rotation.connect_to_member().await?) } else { None };
    let hub_id = crate::membership::find_hub_id(&rotation.hub).await?;
    let renewal = match &member {
        Some(member) => Some(rotation.prepare_renewal(member, hub_id.as_deref()).await?),
        None => None,
    };
    let prepare = async {
        let tokens = match &renewal {
            Some(renewal) if !options.cluster_args.dry_run => renewal.issue_tokens().await?,
            _ => Vec::new(),
        };
        anyhow::Ok((rotation.test_connection(tokens.first()).await?, tokens))
    };
    let prepared = prepare.await;
    if let (Err(_), Some(renewal)) = (&prepared, &renewal) {
        renewal.delete_new_tokens().await;
    }
    let (data, tokens) = prepared?;
    if options.cluster_args.dry_run {
        println!("cluster {name} would be rotated: the hub can connect with these settings (dry run)");
        return Ok(());
    }
    rotation.apply_settings(data, tokens.get(1)).await?;
    match renewal {
        Some(renewal) => {
            renewal
                .revoke_previous_tokens()
                .await
                .context("the hub uses the new token, but the old one could not be revoked")?;
            println!("cluster {name} rotated: the hub uses a new token, and the old one is revoked");
        }
        None => println!("cluster {name} rotated: the hub uses the new settings"),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use secrecy::ExposeSecret;

    #[test]
    fn build_secret_data_preserves_the_format_and_replaces_the_token() {
        let file = br#"{"clusters": [{"name": "c", "cluster": {"server": "https://a"}}], "users": [{"name": "u", "user": {"token": "old"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}]}"#;
        for (kubeconfig, token) in
            [(Some(file.to_vec()), None), (None, Some("old")), (Some(file.to_vec()), Some("old"))]
        {
            let stored = ConnectionConfig { kubeconfig, token: token.map(Into::into), ..ConnectionConfig::default() };
            let apply_change = |change| {
                let mut secret = json!({});
                json_patch::merge(&mut secret, &json!({"data": build_secret_data(&stored, &change).unwrap()}));
                Credential::from(serde_json::from_value::<Secret>(secret).unwrap()).config
            };
            let renewed = apply_change(SecretChange { token: Some("new"), ..SecretChange::default() });
            assert_eq!(
                (renewed.kubeconfig.is_some(), renewed.token.is_some()),
                (stored.kubeconfig.is_some(), token.is_some())
            );
            assert!(!String::from_utf8(renewed.kubeconfig.clone().unwrap_or_default()).unwrap().contains("old"));

            let renamed = apply_change(SecretChange { server_name: Some("api"), ..SecretChange::default() });
            for (updated, token, name) in [(renewed, "new", None), (renamed, "old", Some("api"))] {
                let config =
                    ConnectionConfig { endpoint: Some("https://b".into()), ..updated }.to_kube_config().unwrap();
                assert_eq!(
                    (config.auth_info.token.unwrap().expose_secret(), config.tls_server_name.as_deref()),
                    (token, name)
                );
            }
        }
    }
}
