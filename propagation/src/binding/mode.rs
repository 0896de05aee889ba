//! Decides which kind of binding an existing template gets, given the policy that claims it.

use crate::{
    binding::spec,
    policy::claim::{CachedPolicy, ClaimMetadata},
    template::{Template, eligibility},
};
use regatta_crds::binding::Binding;

/// Each variant except `Unbound` contains the binding with which the reconcile continues.
pub enum BindingMode {
    /// The template is scheduled by its own policy, or is an automatically propagated Namespace.
    Independent(Binding),
    /// The template is propagated only to the clusters of its dependents.
    Attached(Binding),
    /// The policy that the binding was created for no longer applies to the template.
    Unclaimed(Binding),
    /// The template is not propagated. An existing binding belongs to a previous template of the same name.
    Unbound,
}

impl BindingMode {
    /// Returns the mode, and the claim metadata to write to `template`.
    pub fn from_claim(
        template: &Template,
        policy: Option<&CachedPolicy>,
        existing_binding: Option<Binding>,
        has_dependents: bool,
    ) -> (Self, ClaimMetadata) {
        let is_auto_propagated = eligibility::is_auto_propagated(template);
        let policy_ref = policy.map(|policy| &policy.policy_ref);
        let has_template_uid = |binding: &Binding| binding.spec.resource.uid.as_ref() == Some(&template.uid);
        let mut activated = existing_binding.clone().unwrap_or_default();
        spec::sync_from_policy(&mut activated, policy, is_auto_propagated);
        let is_policy_applied = || {
            existing_binding
                .as_ref()
                .is_some_and(|binding| has_template_uid(binding) && spec::is_equivalent_binding(binding, &activated))
        };
        let mut lazy_activation_token = policy.and_then(|policy| policy.get_lazy_activation_token(template));
        if lazy_activation_token.is_some() && (is_auto_propagated || is_policy_applied()) {
            lazy_activation_token = None;
        }
        let mode = match existing_binding {
            Some(binding) if has_template_uid(&binding) && policy.is_some_and(|policy| policy.is_unreadable) => {
                Self::Independent(binding)
            }
            _ if is_auto_propagated || (policy_ref.is_some() && lazy_activation_token.is_none()) => {
                Self::Independent(activated)
            }
            Some(binding) if has_template_uid(&binding) => {
                match ClaimMetadata::from_metadata(&binding.metadata).get_policy_ref() {
                    // An update of a Lazy policy is not active yet, so the binding keeps the previous settings.
                    Some(bound_policy_ref) if Some(&bound_policy_ref) == policy_ref => Self::Independent(binding),
                    _ if spec::is_attached(&binding.spec) => Self::Attached(binding),
                    _ => Self::Unclaimed(binding),
                }
            }
            previous_binding if has_dependents => {
                let mut binding = previous_binding.unwrap_or_default();
                spec::convert_to_attached(&mut binding);
                Self::Attached(binding)
            }
            _ => Self::Unbound,
        };
        (mode, ClaimMetadata::new(policy_ref, lazy_activation_token))
    }
}
