//! The ServiceAccounts that a join creates in a member: one for the hub, and one that may only impersonate.

use k8s_openapi::api::{
    core::v1::{Namespace, Secret, ServiceAccount},
    rbac::v1::{ClusterRole, ClusterRoleBinding},
};
use kube::{ResourceExt, core::PartialObjectMeta};
use multicluster::{
    discovery::DiscoveryCache,
    error::ignore_status_codes,
    rest::{ApiType, RestClient, build_path},
};
use regatta_crds::well_known;
use regatta_members::contents::{self, Contents};
pub use regatta_members::service_account::{IMPERSONATOR, MemberServiceAccount, Token, create_or_merge};

use regatta_propagation::object_key::ObjectKey;
use serde_json::json;

pub fn format_account_name(cluster: &str) -> String {
    format!("karmada-{cluster}")
}

fn format_role_name(cluster: &str) -> String {
    format!("karmada-controller-manager:{}", format_account_name(cluster))
}

/// Returns the hub's ServiceAccount in `member`, and the impersonator.
pub fn build_accounts<'a>(
    member: &'a RestClient,
    namespace: &'a str,
    cluster: &str,
    hub_id: Option<&'a str>,
) -> [MemberServiceAccount<'a>; 2] {
    [format_account_name(cluster), IMPERSONATOR.into()].map(|name| MemberServiceAccount {
        member,
        namespace,
        name,
        hub_id,
    })
}

/// Annotates the tokens of an earlier join with this hub's ID. The impersonator's are skipped if another hub has joined
/// the member under another name, since that hub may use them too.
pub async fn claim_tokens([hub_account, impersonator]: &[MemberServiceAccount<'_>; 2]) -> kube::Result<()> {
    hub_account.claim_unannotated_tokens().await?;
    if has_other_account(hub_account).await? { Ok(()) } else { impersonator.claim_unannotated_tokens().await }
}

/// Creates any missing ServiceAccounts and RBAC objects. Returns the hub's token and the impersonator's.
pub async fn create_accounts(
    [hub_account, impersonator]: &[MemberServiceAccount<'_>; 2],
    cluster: &str,
) -> anyhow::Result<(Token, Token)> {
    let MemberServiceAccount { member, namespace, name: account, .. } = hub_account;
    let role = format_role_name(cluster);
    create_or_merge::<Namespace>(member, "", namespace, json!({})).await?;
    let rules =
        json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}, {"nonResourceURLs": ["*"], "verbs": ["get"]}]);
    create_or_merge::<ClusterRole>(member, "", &role, json!({"rules": rules})).await?;
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": account}],
    });
    create_or_merge::<ClusterRoleBinding>(member, "", &role, binding).await?;
    tokio::try_join!(hub_account.ensure_token(), impersonator.ensure_token())
}

/// Returns the metadata of the object at `path`, if it has the label that a join sets.
async fn find_managed_metadata(member: &RestClient, path: &str) -> kube::Result<Option<kube::core::ObjectMeta>> {
    let metadata = member.get_opt::<PartialObjectMeta>(path).await?.map(|object| object.metadata);
    Ok(metadata
        .filter(|metadata| metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(well_known::SYSTEM))))
}

/// Deletes the object at `path`, if it has the label that a join sets.
pub async fn delete_if_managed(member: &RestClient, path: String) -> kube::Result<()> {
    if let Some(uid) = find_managed_metadata(member, &path).await?.and_then(|metadata| metadata.uid) {
        ignore_status_codes(member.delete(&path, &uid, None).await, &[404])?;
    }
    Ok(())
}

async fn has_other_account(hub_account: &MemberServiceAccount<'_>) -> kube::Result<bool> {
    let accounts = hub_account
        .member
        .list_metadata(&ApiType::of::<ServiceAccount>().collection_path(hub_account.namespace))
        .await?;
    let mut names = accounts.iter().filter_map(|account| account.name.as_deref());
    Ok(names.any(|name| name.starts_with("karmada-") && name != IMPERSONATOR && name != hub_account.name))
}

/// Deletes this hub's token Secrets of `account`, except `retained_secret`. Returns true if another hub has a token.
pub async fn revoke_tokens(account: &MemberServiceAccount<'_>, retained_secret: &str) -> kube::Result<bool> {
    let (hub_secrets, other_secrets) = account.list_token_secrets().await?;
    for secret in hub_secrets.iter().filter(|secret| secret.name_any() != retained_secret) {
        delete_if_managed(account.member, build_path::<Secret>(account.namespace, &secret.name_any())).await?;
    }
    Ok(!other_secrets.is_empty())
}

/// Deletes the hub's tokens and ServiceAccount. Objects that another hub shares, and foreign objects in the namespace,
/// are preserved.
pub async fn remove_accounts(
    [hub_account, impersonator]: &[MemberServiceAccount<'_>; 2],
    cluster: &str,
) -> kube::Result<()> {
    let &MemberServiceAccount { member, namespace, .. } = hub_account;
    revoke_tokens(impersonator, "").await?;
    if revoke_tokens(hub_account, "").await? {
        eprintln!("note: another hub has a token of ServiceAccount {namespace}/{}, so that stays", hub_account.name);
        return Ok(());
    }
    delete_if_managed(member, build_path::<ClusterRoleBinding>("", &format_role_name(cluster))).await?;
    delete_if_managed(member, build_path::<ClusterRole>("", &format_role_name(cluster))).await?;
    delete_if_managed(member, build_path::<ServiceAccount>(namespace, &hub_account.name)).await?;
    if has_other_account(hub_account).await? {
        return Ok(());
    }
    let mut bindings = Vec::new();
    let collect_binding = |json: &str| {
        multicluster::rest::parse_response::<ClusterRoleBinding>(json).map(|binding| bindings.push(binding))
    };
    let path =
        format!("{}?labelSelector={}", ApiType::of::<ClusterRoleBinding>().collection_path(""), well_known::SYSTEM);
    member.list(&path, collect_binding).await?;
    for ClusterRoleBinding { role_ref, subjects, .. } in bindings {
        let binds_impersonator = subjects
            .iter()
            .flatten()
            .any(|subject| subject.name == IMPERSONATOR && subject.namespace.as_deref() == Some(namespace));
        if binds_impersonator && role_ref.name.starts_with(IMPERSONATOR) {
            delete_if_managed(member, build_path::<ClusterRoleBinding>("", &role_ref.name)).await?;
            delete_if_managed(member, build_path::<ClusterRole>("", &role_ref.name)).await?;
        }
    }
    for secret in impersonator.list_token_secrets().await?.1 {
        delete_if_managed(member, build_path::<Secret>(namespace, &secret.name_any())).await?;
    }
    delete_if_managed(member, build_path::<ServiceAccount>(namespace, IMPERSONATOR)).await?;
    let discovery = DiscoveryCache::default().fetch_updated(member).await?;
    match contents::inspect_contents(member, &discovery, &ObjectKey::from_namespace_name(namespace)).await? {
        Contents::Empty => delete_if_managed(member, build_path::<Namespace>("", namespace)).await,
        _ => Ok(()),
    }
}
