//! ServiceAccounts for the hub, and their tokens.

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::ResourceExt;
use multicluster::{
    error::ignore_status_codes,
    queue::compute_backoff,
    rest::{ApiType, ObjectName, RestClient, build_path},
};
use regatta_crds::well_known;
use serde_json::{Value, json};
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// The ServiceAccount that may only impersonate. Its role and role binding have the same name, unless another owner
/// already uses it.
pub const IMPERSONATOR: &str = "karmada-impersonator";

/// Merge-patches `fields` into the object `namespace/name`, or creates it with the system label if it does not exist. A
/// null removes a field.
pub async fn create_or_merge<K: multicluster::Kind>(
    server: &RestClient,
    namespace: &str,
    name: &str,
    fields: Value,
) -> anyhow::Result<String> {
    let api = ApiType::of::<K>();
    let mut object = json!({
        "apiVersion": api.api_version(),
        "kind": api.kind,
        "metadata": {"name": name, "labels": {well_known::SYSTEM: "true"}},
    });
    json_patch::merge(&mut object, &fields);
    let path = api.object_path(&ObjectName::new(namespace, name));
    let result = match ignore_status_codes(server.patch(&path, &fields).await, &[404]) {
        Ok(None) => server.create(&api.collection_path(namespace), &object).await,
        patched => patched.map(Option::unwrap_or_default),
    };
    result.with_context(|| format!("cannot write {} {name}", api.kind))
}

/// A ServiceAccount token, and the CA bundle from the same Secret.
pub struct Token {
    pub token: String,
    pub ca_bundle: Vec<u8>,
}

const TOKEN_TYPE: &str = "kubernetes.io/service-account-token";
const ACCOUNT_NAME_ANNOTATION: &str = "kubernetes.io/service-account.name";

/// A hub's ServiceAccount in a member. Several hubs may share the account, but each has its own tokens.
pub struct MemberServiceAccount<'a> {
    pub member: &'a RestClient,
    pub namespace: &'a str,
    pub name: String,
    /// The UID of the hub's `kube-system` namespace, or `None` if the user may not read it.
    pub hub_id: Option<&'a str>,
}

impl MemberServiceAccount<'_> {
    /// Returns the token Secrets of this hub, and all the account's other token Secrets, each oldest first.
    pub async fn list_token_secrets(&self) -> kube::Result<(Vec<Secret>, Vec<Secret>)> {
        let path =
            format!("{}?fieldSelector=type={TOKEN_TYPE}", ApiType::of::<Secret>().collection_path(self.namespace));
        let mut secrets: Vec<Secret> = self.member.list_all(&path).await?;
        secrets.retain(|secret| {
            secret.annotations().get(ACCOUNT_NAME_ANNOTATION) == Some(&self.name)
                && secret.labels().contains_key(well_known::SYSTEM)
        });
        secrets.sort_by_key(|secret| secret.creation_timestamp());
        Ok(secrets
            .into_iter()
            .partition(|secret| secret.annotations().get(well_known::TOKEN_FOR).map(String::as_str) == self.hub_id))
    }

    /// For an already joined member: if no token is annotated with `hub_id`, claims the unannotated ones, which
    /// karmadactl created.
    pub async fn claim_unannotated_tokens(&self) -> kube::Result<()> {
        let (owned, others) = self.list_token_secrets().await?;
        if !owned.is_empty() {
            return Ok(());
        }
        for secret in others.iter().filter(|secret| !secret.annotations().contains_key(well_known::TOKEN_FOR)) {
            let patch = json!({"metadata": {"annotations": {well_known::TOKEN_FOR: self.hub_id}}});
            self.member.patch(&build_path::<Secret>(self.namespace, &secret.name_any()), &patch).await?;
        }
        Ok(())
    }

    /// Returns a random name. A token is a signature over its Secret's name, so reusing a name could revive a revoked
    /// token.
    pub fn generate_secret_name(&self) -> String {
        format!("{}-{:012x}", self.name, fastrand::u64(..1 << 48))
    }

    /// Creates the ServiceAccount and this hub's token Secret if they are missing, and returns the newest token.
    pub async fn ensure_token(&self) -> anyhow::Result<Token> {
        let path = build_path::<ServiceAccount>(self.namespace, &self.name);
        let is_new = self.member.get_opt::<ServiceAccount>(&path).await?.is_none();
        create_or_merge::<ServiceAccount>(self.member, self.namespace, &self.name, json!({})).await?;
        let newest = self.list_token_secrets().await?.0.pop().map(|secret| secret.name_any());
        let secret_name = match newest {
            Some(name) => name,
            None if is_new => self.name.clone(),
            None => self.generate_secret_name(),
        };
        self.ensure_token_secret(&secret_name).await
    }

    /// Creates the Secret `secret_name` if it is missing, and waits up to 30 s for its token.
    pub async fn ensure_token_secret(&self, secret_name: &str) -> anyhow::Result<Token> {
        let Self { member, namespace, name: account, hub_id } = self;
        let request = json!({
            "type": TOKEN_TYPE,
            "metadata": {"annotations": {ACCOUNT_NAME_ANNOTATION: account, well_known::TOKEN_FOR: hub_id}},
        });
        let started = Instant::now();
        for attempt in (1..).take_while(|_| started.elapsed() < Duration::from_secs(30)) {
            let secret = member.get_opt::<Secret>(&build_path::<Secret>(namespace, secret_name)).await?;
            match secret.map(|secret| secret.data.unwrap_or_default()) {
                // The cluster deletes the Secret of a previous account with this name, so it may need to be recreated.
                None => {
                    create_or_merge::<Secret>(member, namespace, secret_name, request.clone()).await?;
                }
                Some(mut data) if data.contains_key("token") => {
                    let [token, ca_bundle] = ["token", "ca.crt"].map(|key| data.remove(key).unwrap_or_default().0);
                    return Ok(Token { token: String::from_utf8_lossy(&token).into_owned(), ca_bundle });
                }
                Some(_) => {}
            }
            sleep(compute_backoff(attempt.min(5))).await;
        }
        bail!(
            "the cluster issued no token for ServiceAccount {namespace}/{account} in 30 s; \
             is its controller manager running?"
        )
    }
}
