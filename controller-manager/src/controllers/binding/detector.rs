//! Finds the policy that claims a template, and the API version in which to propagate it.

use super::BindingController;
use crate::state::claims::{ClaimState, get_policy_name};
use multicluster::rest::ObjectName;
use regatta_crds::{binding::Binding, policy::ResourceSelector};
use regatta_informers::templates::{InformerState, Lookup, TemplateInformer};
use regatta_planner::{
    claim::{Claim, HubView, select_claim},
    compute_binding::Dependent,
};
use regatta_propagation::{
    object_key::ObjectKey,
    policy::claim::{CachedPolicy, ClaimMetadata},
    template::{Template, eligibility::Eligibility},
};
use std::sync::Arc;

/// A live template, in the API version that its policy names.
pub struct ClaimedTemplate {
    pub informer: Arc<TemplateInformer>,
    pub template: Arc<Template>,
    pub cached_policy: Option<Arc<CachedPolicy>>,
    pub claim_state: ClaimState,
    pub dependents: Vec<Dependent>,
    /// True if neither this process nor a previous leader has scheduled this version of the template.
    pub is_new_version: bool,
}

impl HubView for BindingController {
    fn is_namespace_terminating(&self, namespace: &str) -> bool {
        let lookup = self.templates.lookup_template(&ObjectKey::from_namespace_name(namespace));
        matches!(lookup, Lookup::Found(_, namespace) if namespace.terminating)
    }

    fn is_version_served(&self, template: &Template, selector: &ResourceSelector) -> bool {
        !matches!(self.get_informer_state(template, selector), InformerState::Unsupported(_))
    }

    fn is_cluster_secret(&self, key: &ObjectKey) -> bool {
        !self.clusters.list_secret_users(&key.namespace, &key.name).is_empty()
    }

    fn has_override(&self, name: &ObjectName) -> bool {
        self.overrides.exists(name)
    }

    fn has_priority_class(&self, name: &str) -> bool {
        self.priority_classes.get(&ObjectName::new("", name)).is_some()
    }
}

impl BindingController {
    /// Returns the state of the kind of `template`, in the API version that `selector` names.
    fn get_informer_state(&self, template: &Template, selector: &ResourceSelector) -> InformerState {
        self.templates.list_informer_states(selector, Some(&template.key.kind)).pop().unwrap_or(InformerState::Unknown)
    }

    /// Finds the policy that claims `template`. Returns `None` while the API version to use is still being listed.
    pub fn resolve_claim(
        &self,
        informer: Arc<TemplateInformer>,
        template: Arc<Template>,
        binding: Option<&Binding>,
    ) -> Option<ClaimedTemplate> {
        let key = &template.key.clone();
        let bound_claim = binding.and_then(|binding| ClaimMetadata::from_metadata(&binding.metadata).get_policy_ref());
        let current_claim =
            match self.claims.get_claim_state(key).filter(|claim_state| claim_state.template_uid == template.uid) {
                Some(claim_state) => claim_state.claim_metadata.get_policy_ref(),
                None => bound_claim.clone().or_else(|| template.claim_metadata.get_policy_ref()),
            };
        let matches = self.policies.list_matching(&template);
        let Claim { eligibility, candidates, winner } =
            select_claim(self, &template, matches, current_claim.as_ref(), bound_claim.as_ref());
        let winner = winner.as_ref();
        let mut skipped_by = Vec::new();
        if candidates.iter().all(|candidate| candidate.get_ineligibility_reason(eligibility).is_some()) {
            for candidate in &candidates {
                if let Some(reason) = candidate.get_ineligibility_reason(eligibility) {
                    skipped_by.push((get_policy_name(&candidate.owner.policy_ref), reason));
                }
            }
        }
        let claim_state = ClaimState {
            template_uid: template.uid.clone(),
            claim_metadata: ClaimMetadata::default(),
            unrecorded_reason: None,
            policy_generation: winner.map_or(0, |winner| winner.owner.generation),
            skipped_by,
        };
        let desired_version =
            winner.map(|winner| self.get_informer_state(&template, winner.get_selector())).or_else(|| {
                binding.map(|binding| {
                    self.templates.get_informer_state(&binding.spec.resource.api_version, &binding.spec.resource.kind)
                })
            });
        let (informer, template) = match desired_version.map(|version| version.lookup_template(key)) {
            None | Some(Lookup::Unwatched) => (informer, template),
            Some(Lookup::Found(informer, same_template)) if same_template.uid == template.uid => {
                (informer, same_template)
            }
            Some(_) => return None,
        };
        // Recorded here, since a short-lived claim may never be written to the claim metadata.
        if let (Some(preempted), Some(winner)) = (&current_claim, winner.map(|winner| &winner.owner.policy_ref))
            && preempted != winner
            && candidates.iter().any(|policy_match| policy_match.owner.policy_ref == *preempted)
        {
            self.events.normal_unthrottled(
                template.to_reference().into(),
                "PreemptPolicySucceed",
                &format!("{winner} took over from {preempted}"),
            );
        }
        let is_new_version = match self.works.get(key) {
            Some(work) => work.get_template().is_none_or(|work_template| work_template.hash != template.hash),
            None => binding.is_none(),
        };
        let dependents =
            if matches!(eligibility, Eligibility::Never(_)) { Vec::new() } else { self.list_dependents(&template) };
        Some(ClaimedTemplate {
            informer,
            template,
            cached_policy: winner.map(|winner| winner.owner.clone()),
            claim_state,
            dependents,
            is_new_version,
        })
    }
}
