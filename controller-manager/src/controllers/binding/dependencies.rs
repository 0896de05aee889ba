//! Finds the bindings that depend on a template.

use super::BindingController;
use crate::state::claims::get_policy_name;
use multicluster::rest::ObjectName;
use regatta_crds::binding::{Binding, RemovalAction};
use regatta_informers::templates::Lookup;
use regatta_planner::compute_binding::Dependent;
use regatta_propagation::{
    binding::dependencies::{self, BindingDependencies},
    object_key::ObjectKey,
    policy::claim::{CachedPolicy, ClaimMetadata},
    template::Template,
    work::TemplateState,
};
use std::{collections::BTreeMap, sync::Arc};

impl BindingController {
    /// Returns the bindings that depend on `template`, each with whether its member objects are to be released.
    pub fn list_dependents(&self, template: &Template) -> Vec<Dependent> {
        let with_release_flag = |dependent: Arc<BindingDependencies>| {
            let work = self.works.get(&ObjectKey::from_binding(&dependent.binding));
            let is_released = dependent.is_preserved()
                || work
                    .is_some_and(|work| matches!(work.template_state, TemplateState::Deleted(RemovalAction::Release)));
            (dependent, is_released)
        };
        self.bindings.list_dependents(template).into_iter().map(with_release_flag).collect()
    }

    /// Returns the current version of the policy whose claim is recorded in `binding`.
    pub fn find_claiming_policy(&self, binding: &Binding) -> Option<Arc<CachedPolicy>> {
        self.policies.get(&get_policy_name(&ClaimMetadata::from_metadata(&binding.metadata).get_policy_ref()?))
    }

    /// Returns true if the template `key` exists and is not terminating, or has not been listed yet.
    pub fn may_be_live(&self, key: &ObjectKey) -> bool {
        match self.templates.lookup_template(key) {
            Lookup::Found(_, template) => !template.terminating,
            Lookup::Pending => true,
            Lookup::Missing(_) | Lookup::Unwatched => false,
        }
    }

    /// Returns the clusters in which an earlier version of a live workload may use the deleted template of `binding`: a
    /// revision in use, or pods that a rolling update has yet to replace. Each has the name of that workload.
    pub fn find_clusters_in_use(&self, key: &ObjectKey, binding: &Binding) -> BTreeMap<String, String> {
        let mut users: Vec<Arc<Binding>> =
            self.revisions.list_users(key).iter().flat_map(|user| self.bindings.list_by_template(user)).collect();
        users.retain(|user| {
            self.may_be_live(&ObjectKey::from_binding(user))
                && self.revisions.list_dependencies_in_use(user).contains(key)
        });
        let dependents = binding.spec.required_by.iter().filter(|_| dependencies::may_be_referenced(&key.kind));
        for user in
            dependents.filter_map(|dependent| self.bindings.get(&ObjectName::new(&key.namespace, &dependent.name)))
        {
            let user_key = ObjectKey::from_binding(&user);
            let has_dropped_reference = match self.templates.lookup_template(&user_key) {
                Lookup::Found(_, template) => !template.terminating && !template.references.contains(key),
                Lookup::Pending => true,
                Lookup::Missing(_) | Lookup::Unwatched => false,
            };
            if has_dropped_reference
                && dependencies::has_built_in_references(&user_key.kind)
                && self.templates.resolve_dependencies(&user).contains(key)
            {
                users.push(user);
            }
        }
        let mut clusters = BTreeMap::new();
        for user in users {
            for cluster in
                binding.spec.iter_recorded_clusters().filter(|cluster| user.spec.is_recorded_cluster(cluster))
            {
                clusters.insert(cluster.to_owned(), ObjectKey::from_binding(&user).to_string());
            }
        }
        clusters
    }
}
