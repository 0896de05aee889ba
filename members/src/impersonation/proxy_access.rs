//! The caches of the hub's ClusterRoles and ClusterRoleBindings, reduced to what decides access to a member's proxy.

use super::subjects::{Subjects, grants_proxy_access};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, Subject};
use multicluster::{
    cache::SharedCache,
    connection::Connection,
    rest::{ApiType, ObjectName},
    subscribers::Subscribers,
};
use std::sync::Arc;

#[derive(PartialEq)]
struct RoleBinding {
    role: ObjectName,
    subjects: Vec<Subject>,
}

pub struct ProxyAccessInformer {
    /// For each ClusterRole, only the rules that grant access to a proxy.
    roles: SharedCache<Vec<PolicyRule>>,
    bindings: SharedCache<RoleBinding>,
    /// Notified when the authorized subjects of some cluster may have changed.
    pub changes: Subscribers<()>,
}

fn parse_role(json: &str, _: Option<&Vec<PolicyRule>>) -> serde_json::Result<Vec<PolicyRule>> {
    let rules = serde_json::from_str::<ClusterRole>(json)?.rules.into_iter().flatten();
    Ok(rules.filter(|rule| grants_proxy_access(rule, None)).collect())
}

fn parse_binding(json: &str, _: Option<&RoleBinding>) -> serde_json::Result<RoleBinding> {
    let ClusterRoleBinding { role_ref, subjects, .. } = serde_json::from_str(json)?;
    Ok(RoleBinding { role: ObjectName::new("", role_ref.name), subjects: subjects.unwrap_or_default() })
}

impl ProxyAccessInformer {
    pub fn new() -> Arc<Self> {
        let informer = Arc::new(Self {
            roles: SharedCache::new(ApiType::of::<ClusterRole>(), parse_role),
            bindings: SharedCache::new(ApiType::of::<ClusterRoleBinding>(), parse_binding),
            changes: Subscribers::default(),
        });
        informer.roles.subscribe(&informer, |informer, change| {
            if change.old != change.new && change.iter_versions().any(|rules| !rules.is_empty()) {
                informer.changes.notify(&());
            }
        });
        informer.bindings.subscribe(&informer, |informer, change| {
            let grants_access = |role: &ObjectName| informer.roles.get(role).is_some_and(|rules| !rules.is_empty());
            if change.old != change.new && change.iter_versions().any(|binding| grants_access(&binding.role)) {
                informer.changes.notify(&());
            }
        });
        informer
    }

    pub async fn run_watch(&self, hub: &Connection) {
        tokio::join!(self.roles.run_watch(hub), self.bindings.run_watch(hub));
    }

    pub async fn wait_until_synced(&self) {
        tokio::join!(self.roles.wait_until_synced(), self.bindings.wait_until_synced());
    }

    pub fn list_authorized_subjects(&self, cluster: &str) -> Subjects {
        let grants_access = |rules: &[PolicyRule]| rules.iter().any(|rule| grants_proxy_access(rule, Some(cluster)));
        let roles = self.roles.filter_map("", |name, rules| grants_access(rules).then(|| name.clone()));
        let bindings =
            self.bindings.filter_map("", |_, binding| roles.contains(&binding.role).then(|| binding.clone()));
        let mut subjects = Subjects::default();
        for subject in bindings.iter().flat_map(|binding| &binding.subjects) {
            subjects.add(subject);
        }
        subjects
    }
}
