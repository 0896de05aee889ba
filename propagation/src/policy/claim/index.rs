//! An index of propagation policies by their resource selectors.

use super::{CachedPolicy, PolicyMatch};
use crate::{
    policy::selector_index::{HasResourceSelectors, SelectorIndex},
    template::{Template, eligibility::Origin},
};
use regatta_crds::policy::ResourceSelector;
use std::sync::Arc;

#[derive(Default)]
pub struct PolicyIndex(SelectorIndex<CachedPolicy>);

impl HasResourceSelectors for CachedPolicy {
    fn get_namespaced_name(&self) -> (&str, &str) {
        (&self.policy_ref.namespace, &self.policy_ref.name)
    }

    fn get_selectors(&self) -> &[ResourceSelector] {
        &self.policy.spec.resource_selectors
    }
}

impl PolicyIndex {
    /// Indexes `policy`, unless it is terminating.
    pub fn insert(&mut self, policy: &Arc<CachedPolicy>) {
        if !policy.is_terminating() {
            self.0.insert(policy);
        }
    }

    pub fn remove(&mut self, policy: &CachedPolicy) {
        self.0.remove(policy);
    }

    /// Returns the selectors that match `template` and are specific enough for its [`Origin`].
    pub fn find_matches(&self, template: &Template) -> Vec<PolicyMatch> {
        let mut matches = self.0.find_matches(&template.key, &template.labels);
        matches.retain(|selector_match| {
            selector_match.get_selector().get_name().is_some()
                || match template.origin {
                    Origin::User => true,
                    Origin::Tool => !selector_match.get_selector().is_wildcard(),
                    Origin::Bootstrap | Origin::ControlPlane => false,
                }
        });
        matches
    }
}
