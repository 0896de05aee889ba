//! The subjects that the hub's RBAC authorizes for a member's proxy, and the rules that allow impersonating only those.

use k8s_openapi::api::{
    authentication::v1::UserInfo,
    rbac::v1::{PolicyRule, Subject},
};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

/// The member's API server adds these groups to an impersonated user itself.
const IMPLIED_GROUPS: [&str; 2] = ["system:authenticated", "system:unauthenticated"];
const MAX_GROUP_MEMBERS: usize = 1000;

/// Returns true if `rule` covers the proxy of `cluster` (of any cluster if `None`) or `proxying`, with any verb.
pub fn grants_proxy_access(rule: &PolicyRule, cluster: Option<&str>) -> bool {
    let contains_any = |list: &Option<Vec<String>>, candidates: &[&str]| {
        list.iter().flatten().any(|entry| entry == "*" || candidates.contains(&entry.as_str()))
    };
    let covers_name = |resource_name: Option<&str>| {
        rule.resource_names.as_ref().is_none_or(Vec::is_empty)
            || resource_name.is_none_or(|resource_name| contains_any(&rule.resource_names, &[resource_name]))
    };
    let covers_cluster_proxy = contains_any(&rule.api_groups, &["cluster.karmada.io"])
        && contains_any(&rule.resources, &["clusters/proxy", "*/proxy"])
        && covers_name(cluster);
    if covers_cluster_proxy {
        return true;
    }
    contains_any(&rule.api_groups, &["search.karmada.io"])
        && contains_any(&rule.resources, &["proxying/proxy", "*/proxy"])
        && covers_name(Some("karmada"))
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subjects {
    users: BTreeSet<String>,
    groups: BTreeSet<String>,
    /// Namespace and name. A ClusterRole rule can express only the name.
    service_accounts: BTreeSet<(String, String)>,
    /// Maps each user who has made a request as a member of one of `groups` to that group. Kubernetes cannot
    /// impersonate a group without a user.
    pub group_members: BTreeMap<String, String>,
}

fn parse_service_account(user: &str) -> Option<(&str, &str)> {
    user.strip_prefix("system:serviceaccount:")?.split_once(':')
}

fn get_username(user: &UserInfo) -> &str {
    user.username.as_deref().unwrap_or_default()
}

impl Subjects {
    pub fn add(&mut self, Subject { kind, name, namespace, .. }: &Subject) {
        match kind.as_str() {
            "User" => self.users.insert(name.clone()),
            "Group" => self.groups.insert(name.clone()),
            _ => self.service_accounts.insert((namespace.clone().unwrap_or_default(), name.clone())),
        };
    }

    pub fn contains_user(&self, user: &UserInfo) -> bool {
        let name = get_username(user);
        self.users.contains(name)
            || self.group_members.contains_key(name)
            || parse_service_account(name)
                .is_some_and(|(namespace, name)| self.service_accounts.contains(&(namespace.into(), name.into())))
    }

    fn list_authorized_groups<'a>(&self, user: &'a UserInfo) -> impl Iterator<Item = &'a String> {
        user.groups.iter().flatten().filter(|group| self.groups.contains(*group))
    }

    pub fn is_authorized(&self, user: &UserInfo) -> bool {
        self.contains_user(user) || self.list_authorized_groups(user).next().is_some()
    }

    /// Returns the groups of `user` to send in `Impersonate-Group` headers. The member would reject any other group.
    pub fn list_impersonated_groups<'a>(&self, user: &'a UserInfo) -> impl Iterator<Item = &'a String> {
        self.list_authorized_groups(user).filter(|group| !IMPLIED_GROUPS.contains(&group.as_str()))
    }

    /// Sets `group_members` to the entries of `previous` whose group is still authorized, plus `caller`.
    pub fn with_group_members(mut self, previous: BTreeMap<String, String>, caller: Option<&UserInfo>) -> Self {
        let caller = caller.filter(|user| !self.contains_user(user) && !get_username(user).is_empty());
        let caller = caller
            .and_then(|user| Some((get_username(user).to_owned(), self.list_authorized_groups(user).next()?.clone())));
        let retained = previous.into_iter().filter(|(_, group)| self.groups.contains(group));
        self.group_members = retained.take(MAX_GROUP_MEMBERS - usize::from(caller.is_some())).chain(caller).collect();
        self
    }

    /// Returns true if both have the same subjects from the hub's bindings, ignoring `group_members`.
    pub fn has_same_bindings(&self, other: &Self) -> bool {
        (&self.users, &self.groups, &self.service_accounts) == (&other.users, &other.groups, &other.service_accounts)
    }

    pub fn to_policy_rules(&self) -> Value {
        let mut users = BTreeSet::new();
        let mut service_accounts: BTreeSet<_> = self.service_accounts.iter().map(|(_, name)| name.as_str()).collect();
        for name in self.users.iter().chain(self.group_members.keys()) {
            match parse_service_account(name) {
                Some((_, account_name)) => service_accounts.insert(account_name),
                None => users.insert(name.as_str()),
            };
        }
        let groups = self.groups.iter().map(String::as_str).filter(|group| !IMPLIED_GROUPS.contains(group)).collect();
        let mut rules = Vec::new();
        for (resource, names) in [("users", users), ("groups", groups), ("serviceaccounts", service_accounts)] {
            // A rule with empty `resourceNames` would match every name.
            if names.is_empty() {
                continue;
            }
            rules.push(json!({
                "apiGroups": [""],
                "resources": [resource],
                "resourceNames": names,
                "verbs": ["impersonate"],
            }));
        }
        Value::Array(rules)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::from_value;

    #[test]
    fn rule_grants_proxy_access_to_matching_clusters() {
        for (group, resource, names, expected) in [
            ("cluster.karmada.io", "clusters/proxy", json!(null), true),
            ("cluster.karmada.io", "clusters/proxy", json!(["a"]), true),
            ("cluster.karmada.io", "clusters/proxy", json!(["*"]), true),
            ("cluster.karmada.io", "clusters/proxy", json!(["b"]), false),
            ("cluster.karmada.io", "clusters", json!(null), false),
            ("", "*", json!(null), false),
            ("*", "*", json!(null), true),
            ("search.karmada.io", "proxying/proxy", json!(["karmada"]), true),
        ] {
            let rule = json!({"apiGroups": [group], "resources": [resource], "resourceNames": names, "verbs": ["get"]});
            assert_eq!(grants_proxy_access(&from_value(rule.clone()).unwrap(), Some("a")), expected, "{rule}");
        }
    }

    #[test]
    fn role_contains_only_currently_authorized_subjects() {
        let mut subjects = Subjects::default();
        assert_eq!(subjects.to_policy_rules(), json!([]));
        subjects.add(&from_value(json!({"kind": "Group", "name": "ops"})).unwrap());
        subjects.add(&from_value(json!({"kind": "ServiceAccount", "namespace": "ci", "name": "bot"})).unwrap());
        let user =
            |name: &str, groups: &[&str]| from_value::<UserInfo>(json!({"username": name, "groups": groups})).unwrap();
        assert!(subjects.is_authorized(&user("system:serviceaccount:ci:bot", &[])));
        assert!(!subjects.is_authorized(&user("system:serviceaccount:other:bot", &["dev"])));

        let caller = user("caller", &["dev", "ops", "system:authenticated"]);
        assert_eq!(subjects.list_impersonated_groups(&caller).collect::<Vec<_>>(), ["ops"]);
        let previous = from_value(json!({"kept": "ops", "dropped": "dev"})).unwrap();
        let rules = subjects.with_group_members(previous, Some(&caller)).to_policy_rules();
        assert_eq!(
            json!([0, 1, 2].map(|index| &rules[index]["resourceNames"])),
            json!([["caller", "kept"], ["ops"], ["bot"]])
        );
    }
}
