//! Records which policy has claimed or skipped each template. The claim metadata on the hub is written from this later.
//!
//! The binding controller writes the claim states, and the binding status controller their progress.

use multicluster::{rest::ObjectName, subscribers::Subscribers};
use parking_lot::Mutex;
use regatta_crds::condition::ConditionUpdate;
use regatta_propagation::{
    object_key::ObjectKey,
    policy::claim::{ClaimMetadata, PolicyRef},
};
use std::collections::{BTreeSet, HashMap};

#[derive(Clone, PartialEq)]
pub struct ClaimState {
    pub template_uid: String,
    /// The desired claim metadata of the template.
    pub claim_metadata: ClaimMetadata,
    /// The claiming policy's generation when it was last applied to the template.
    pub policy_generation: i64,
    /// Why the binding does not reflect the policy yet.
    pub unrecorded_reason: Option<String>,
    /// Policies that select the template but may not claim it.
    pub skipped_by: Vec<(ObjectName, &'static str)>,
}

/// The propagation progress of a claimed template.
#[derive(Clone, PartialEq)]
pub struct TemplateProgress {
    pub applied: bool,
    /// Its binding's Ready condition.
    pub ready: ConditionUpdate,
}

impl TemplateProgress {
    pub fn not_applied(reason: String) -> Self {
        Self { applied: false, ready: ConditionUpdate::new_false("NotApplied", reason) }
    }
}

#[derive(Default)]
pub struct ClaimStore {
    index: Mutex<ClaimIndex>,
    /// Receives a template each time that its claim state is set, even to the same value.
    pub template_updates: Subscribers<ObjectKey>,
    /// Receives each policy whose claims, or their progress, have changed. Handlers must not read this store.
    pub policy_changes: Subscribers<ObjectName>,
}

#[derive(Default)]
struct ClaimIndex {
    by_template: HashMap<ObjectKey, (ClaimState, Option<TemplateProgress>)>,
    by_policy: HashMap<ObjectName, BTreeSet<ObjectKey>>,
}

pub fn get_policy_name(claim: &PolicyRef) -> ObjectName {
    ObjectName::new(&claim.namespace, &claim.name)
}

impl ClaimState {
    fn list_policies(&self) -> impl Iterator<Item = ObjectName> {
        self.claim_metadata
            .get_policy_ref()
            .as_ref()
            .map(get_policy_name)
            .into_iter()
            .chain(self.skipped_by.iter().map(|(name, _)| name.clone()))
    }
}

impl ClaimStore {
    pub fn get_claim_state(&self, key: &ObjectKey) -> Option<ClaimState> {
        self.index.lock().by_template.get(key).map(|(claim_state, _)| claim_state.clone())
    }

    pub fn set_claim_state(&self, key: &ObjectKey, claim_state: ClaimState) {
        self.replace_claim_state(key, Some(claim_state));
        self.template_updates.notify(key);
    }

    pub fn remove_claim_state(&self, key: &ObjectKey) {
        self.replace_claim_state(key, None);
    }

    fn replace_claim_state(&self, key: &ObjectKey, claim_state: Option<ClaimState>) {
        let ClaimIndex { by_template, by_policy } = &mut *self.index.lock();
        if by_template.get(key).map(|(old, _)| old) == claim_state.as_ref() {
            return;
        }
        for policy in by_template.remove(key).iter().flat_map(|(old, _)| old.list_policies()) {
            if by_policy.get_mut(&policy).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                by_policy.remove(&policy);
            }
            self.policy_changes.notify(&policy);
        }
        let Some(claim_state) = claim_state else { return };
        for policy in claim_state.list_policies() {
            by_policy.entry(policy.clone()).or_default().insert(key.clone());
            self.policy_changes.notify(&policy);
        }
        by_template.insert(key.clone(), (claim_state, None));
    }

    /// Stores the `progress` that was computed under `claim_state`, unless the claim state has changed meanwhile.
    pub fn set_progress(&self, key: &ObjectKey, claim_state: &ClaimState, progress: TemplateProgress) {
        if let Some((current, stored_progress)) = self.index.lock().by_template.get_mut(key)
            && current == claim_state
            && stored_progress.replace(progress) != *stored_progress
        {
            for policy in claim_state.list_policies() {
                self.policy_changes.notify(&policy);
            }
        }
    }

    /// Calls `visit` for each template that `policy` has claimed or skipped, in key order.
    pub fn visit_claims(
        &self,
        policy: &ObjectName,
        mut visit: impl FnMut(&ObjectKey, &ClaimState, Option<&TemplateProgress>),
    ) {
        let entries = self.index.lock();
        for key in entries.by_policy.get(policy).into_iter().flatten() {
            if let Some((claim_state, progress)) = entries.by_template.get(key) {
                visit(key, claim_state, progress.as_ref());
            }
        }
    }
}
