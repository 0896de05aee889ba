//! Lists the subjects that the hub's RBAC allows to read the members' credentials.

use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding};
use kube::ResourceExt;
use multicluster::rest::{ApiType, RestClient};
use regatta_crds::{cluster::SecretReference, names, well_known::RBAC_GROUP};
use serde::Serialize;
use std::collections::{BTreeSet, HashMap};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct CredentialReader {
    pub who: String,
    pub how: &'static str,
    pub through: String,
}

fn rule_allows(rule: &PolicyRule, group: &str, resources: &[&str], verbs: &[&str]) -> bool {
    let matches_any =
        |list: &[String], values: &[&str]| list.iter().any(|entry| entry == "*" || values.contains(&entry.as_str()));
    matches_any(rule.api_groups.as_deref().unwrap_or_default(), &[group])
        && matches_any(rule.resources.as_deref().unwrap_or_default(), resources)
        && matches_any(&rule.verbs, verbs)
}

/// Returns the most direct method by which `rules`, bound in `namespace` or cluster-wide, expose one of `secrets`.
fn find_access_method(
    rules: &[PolicyRule],
    namespace: Option<&str>,
    secrets: &[SecretReference],
) -> Option<&'static str> {
    let secrets_in_scope: Vec<_> = secrets
        .iter()
        .filter(|secret| namespace.is_none_or(|bound_namespace| bound_namespace == secret.namespace))
        .collect();
    // `patch` counts as a read, because its response contains the whole Secret.
    let can_read = |rule: &PolicyRule| {
        let names = rule.resource_names.as_deref().unwrap_or_default();
        rule_allows(rule, "", &["secrets"], &["get", "list", "watch", "patch"])
            && secrets_in_scope.iter().any(|secret| names.is_empty() || names.contains(&secret.name))
    };
    let can_impersonate = |rule: &PolicyRule| {
        rule_allows(rule, "", &["users", "groups", "serviceaccounts"], &["impersonate"])
            || rule_allows(rule, "", &["serviceaccounts/token"], &["create"])
    };
    let can_escalate =
        |rule: &PolicyRule| rule_allows(rule, RBAC_GROUP, &["roles", "clusterroles"], &["bind", "escalate"]);
    if secrets_in_scope.is_empty() {
        None
    } else if rules.iter().any(can_read) {
        Some("directly")
    } else if rules.iter().any(can_impersonate) {
        Some("by impersonation")
    } else {
        rules.iter().any(can_escalate).then_some("by granting itself the permission")
    }
}

async fn list_objects<T: serde::de::DeserializeOwned>(
    hub: &RestClient,
    api: ApiType,
    namespace: &str,
) -> kube::Result<Vec<T>> {
    hub.list_all(&api.collection_path(namespace)).await
}

pub async fn list_readers(hub: &RestClient, secrets: &[SecretReference]) -> kube::Result<Vec<CredentialReader>> {
    let placeholder = [SecretReference { namespace: names::CLUSTER_NAMESPACE.into(), name: String::new() }];
    let secrets = if secrets.is_empty() { &placeholder } else { secrets };
    let mut rules = HashMap::new();
    let mut bindings = Vec::new();
    for role in list_objects::<ClusterRole>(hub, ApiType::of::<ClusterRole>(), "").await? {
        rules.insert((None, role.name_any()), role.rules.unwrap_or_default());
    }
    for binding in list_objects::<ClusterRoleBinding>(hub, ApiType::of::<ClusterRoleBinding>(), "").await? {
        bindings.push((None, format!("ClusterRoleBinding {}", binding.name_any()), binding.role_ref, binding.subjects));
    }
    for namespace in secrets.iter().map(|secret| secret.namespace.as_str()).collect::<BTreeSet<_>>() {
        for role in list_objects::<Role>(hub, ApiType::of::<Role>(), namespace).await? {
            rules.insert((Some(namespace), role.name_any()), role.rules.unwrap_or_default());
        }
        for binding in list_objects::<RoleBinding>(hub, ApiType::of::<RoleBinding>(), namespace).await? {
            bindings.push((
                Some(namespace),
                format!("RoleBinding {namespace}/{}", binding.name_any()),
                binding.role_ref,
                binding.subjects,
            ));
        }
    }
    let mut readers = BTreeSet::new();
    for (namespace, through, role, subjects) in bindings {
        let role_namespace = if role.kind == "Role" { namespace } else { None };
        let role_rules = rules.get(&(role_namespace, role.name));
        let Some(how) = role_rules.and_then(|rules| find_access_method(rules, namespace, secrets)) else { continue };
        for subject in subjects.into_iter().flatten() {
            let who = match subject.namespace.as_deref().or(namespace) {
                Some(account_namespace) if subject.kind == "ServiceAccount" => {
                    format!("{} {account_namespace}/{}", subject.kind, subject.name)
                }
                _ => format!("{} {}", subject.kind, subject.name),
            };
            readers.insert(CredentialReader { who, how, through: through.clone() });
        }
    }
    Ok(readers.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn find_access_method_detects_only_rules_that_expose_a_secret() {
        let secrets = [SecretReference { namespace: "keys".into(), name: "paris".into() }];
        for (group, resource, verb, names, namespace, expected) in [
            ("", "secrets", "list", vec![], None, Some("directly")),
            ("*", "*", "*", vec![], Some("keys"), Some("directly")),
            ("", "secrets", "patch", vec!["paris"], Some("keys"), Some("directly")),
            ("", "secrets", "get", vec!["rome"], None, None),
            ("", "secrets", "get", vec![], Some("shop"), None),
            ("apps", "*", "*", vec![], None, None),
            ("", "groups", "impersonate", vec![], None, Some("by impersonation")),
            (RBAC_GROUP, "clusterroles", "bind", vec![], None, Some("by granting itself the permission")),
        ] {
            let rule = json!({"apiGroups": [group], "resources": [resource], "verbs": [verb], "resourceNames": names});
            assert_eq!(
                find_access_method(&[serde_json::from_value(rule.clone()).unwrap()], namespace, &secrets),
                expected,
                "{rule}"
            );
        }
    }
}
