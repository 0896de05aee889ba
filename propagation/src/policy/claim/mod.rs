//! Selects the policy that claims a template.

mod claim_metadata;
mod index;

pub use claim_metadata::{ClaimMetadata, PolicyRef};
pub use index::PolicyIndex;

use crate::{
    policy::selector_index::SelectorMatch,
    template::{
        Template,
        eligibility::{self, Eligibility},
        last_modified::LastModified,
    },
};
use regatta_crds::{
    policy::{Policy, Preemption},
    well_known,
};
use std::cmp::Reverse;

/// A parsed policy, with the derived fields that claiming needs.
#[derive(Debug)]
pub struct CachedPolicy {
    pub policy: Policy,
    pub policy_ref: PolicyRef,
    pub generation: i64,
    /// The stored spec cannot be parsed. `policy` has only its selectors and priority, and must not be written to a
    /// binding.
    pub is_unreadable: bool,
    last_modified: LastModified,
}

impl CachedPolicy {
    /// `previous` is the result of the last call for the same namespace and name.
    pub fn parse(json: &str, previous: Option<&Self>) -> serde_json::Result<Self> {
        let mut policy: Policy = serde_json::from_str(json)?;
        let metadata = &mut policy.metadata;
        let namespace = metadata.namespace.clone().unwrap_or_default();
        let id =
            metadata.labels.as_ref().and_then(|labels| labels.get(well_known::get_scope_keys(&namespace).policy_id));
        let id = id.or(metadata.uid.as_ref()).cloned().unwrap_or_default();
        let policy_ref = PolicyRef { namespace, name: metadata.name.clone().unwrap_or_default(), id };
        let generation = metadata.generation.unwrap_or(0);
        let unchanged =
            previous.filter(|previous| previous.policy_ref == policy_ref && previous.generation == generation);
        let last_modified = match unchanged {
            Some(unchanged) => unchanged.last_modified,
            None => LastModified::from_metadata(metadata, previous.is_some()),
        };
        metadata.managed_fields = None;
        metadata.annotations = None;
        metadata.labels = None;
        // A clone has no spare capacity, unlike the deserialized value.
        Ok(Self { policy: policy.clone(), policy_ref, generation, is_unreadable: false, last_modified })
    }

    /// Returns the reason for the condition that reports why the policy blocks propagation.
    pub fn get_blocked_reason(&self) -> &'static str {
        if self.is_unreadable { "PolicyUnreadable" } else { "OverrideMissing" }
    }

    pub fn is_terminating(&self) -> bool {
        self.policy.metadata.deletion_timestamp.is_some()
    }

    fn is_namespaced(&self) -> bool {
        !self.policy_ref.namespace.is_empty()
    }

    fn can_preempt(&self, current_policy: &Self) -> bool {
        let get_precedence = |cached_policy: &Self| (cached_policy.is_namespaced(), cached_policy.policy.spec.priority);
        self.policy.spec.preemption == Preemption::Always && get_precedence(self) > get_precedence(current_policy)
    }

    /// If this policy is Lazy and `template` has not changed since the policy did, returns the annotation value that
    /// records the deferred activation: `<policy ID>/<generation>/<template hash>`.
    pub fn get_lazy_activation_token(&self, template: &Template) -> Option<String> {
        self.policy.spec.activation_preference?;
        let token_prefix = format!("{}/{}/", self.policy_ref.id, self.generation);
        let recorded_token = template.claim_metadata.get_lazy_activation_token();
        let is_unchanged = match recorded_token.and_then(|token| token.strip_prefix(&token_prefix)) {
            Some(hash) => hash == template.hash,
            None => template.last_modified.is_before(self.last_modified),
        };
        is_unchanged.then(|| token_prefix + &template.hash)
    }
}

/// A policy with a selector that matches the template.
pub type PolicyMatch = SelectorMatch<CachedPolicy>;

impl PolicyMatch {
    /// Returns the sort key of this match. The greatest key wins.
    fn get_rank(&self) -> impl Ord {
        let cached_policy = &self.owner;
        let selector = self.get_selector();
        (
            cached_policy.is_namespaced(),
            cached_policy.policy.spec.priority,
            !selector.is_wildcard(),
            selector.get_specificity(),
            Reverse(&cached_policy.policy_ref.name),
            Reverse(self.selector_index),
        )
    }

    /// Explains why `winner` was selected instead of this match. `is_winner_current` is true if `winner` already had
    /// the claim.
    pub fn explain_lower_rank(&self, winner: &Self, is_winner_current: bool) -> String {
        let loser_policy = &self.owner;
        let winner_policy = &winner.owner;
        let priority = loser_policy.policy.spec.priority;
        let winner_priority = winner_policy.policy.spec.priority;
        let get_specificity = |policy_match: &Self| {
            (!policy_match.get_selector().is_wildcard(), policy_match.get_selector().get_specificity())
        };
        if is_winner_current && self.get_rank() > winner.get_rank() {
            "it ranks higher, but a claim is preempted only with preemption: Always and a higher priority".into()
        } else if loser_policy.is_namespaced() != winner_policy.is_namespaced() {
            "a PropagationPolicy takes precedence over a ClusterPropagationPolicy".into()
        } else if priority != winner_priority {
            format!("its priority is {priority}, against {winner_priority}")
        } else if get_specificity(self) != get_specificity(winner) {
            "its selector is less specific".into()
        } else {
            "its name sorts later".into()
        }
    }

    /// Returns the reason why this match may not claim a template with `eligibility`, or `None` if it may.
    pub fn get_ineligibility_reason(&self, eligibility: Eligibility) -> Option<&'static str> {
        match eligibility {
            Eligibility::AnyPolicy => None,
            Eligibility::ExplicitSelectorOnly => {
                let is_explicit =
                    eligibility::is_explicit_selector(self.get_selector(), &self.owner.policy_ref.namespace);
                if is_explicit { None } else { Some(eligibility::EXPLICIT_SELECTOR_MESSAGE) }
            }
            Eligibility::Never(reason) => Some(reason),
        }
    }
}

/// Returns the match that claims the template. The policy of `current_claim` keeps the claim while it matches, unless
/// another policy preempts it.
pub fn select_policy<'a>(
    matches: &'a [PolicyMatch],
    eligibility: Eligibility,
    current_claim: Option<&PolicyRef>,
) -> Option<&'a PolicyMatch> {
    let find_best = |predicate: &dyn Fn(&CachedPolicy) -> bool| {
        let eligible = matches.iter().filter(|policy_match| {
            policy_match.get_ineligibility_reason(eligibility).is_none() && predicate(&policy_match.owner)
        });
        eligible.max_by(|a, b| a.get_rank().cmp(&b.get_rank()))
    };
    match find_best(&|cached_policy| Some(&cached_policy.policy_ref) == current_claim) {
        Some(current_match) => {
            find_best(&|cached_policy| cached_policy.can_preempt(&current_match.owner)).or(Some(current_match))
        }
        None => find_best(&|_| true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{build_cached_policy, build_deployment, build_policy_json, merge_json};
    use proptest::prelude::*;
    use serde_json::{Value, json};
    use std::sync::Arc;

    fn build_policy_spec(selector: Value, priority: i32, preemption: &str) -> Value {
        let selector = merge_json(json!({"apiVersion": "apps/v1", "kind": "Deployment"}), selector);
        json!({"resourceSelectors": [selector], "priority": priority, "preemption": preemption})
    }

    /// Returns seven policies that match Deployment shop/web, by increasing rank, followed by five that do not match.
    fn build_ranked_policies() -> Vec<Arc<CachedPolicy>> {
        let build_name_selector = || json!({"name": "web", "labelSelector": {"matchLabels": {"ignored": "yes"}}});
        vec![
            build_cached_policy("", "cluster-low", build_policy_spec(json!({}), 0, "Never")),
            build_cached_policy("", "cluster-preempting", build_policy_spec(build_name_selector(), 9, "Always")),
            build_cached_policy("shop", "kind", build_policy_spec(json!({}), 0, "Never")),
            build_cached_policy("shop", "label", build_policy_spec(json!({"labelSelector": {}}), 0, "Never")),
            build_cached_policy("shop", "name-b-preempting", build_policy_spec(build_name_selector(), 0, "Always")),
            build_cached_policy("shop", "name-a", build_policy_spec(build_name_selector(), 0, "Never")),
            build_cached_policy("shop", "priority", build_policy_spec(json!({}), 1, "Never")),
            build_cached_policy(
                "other",
                "other-namespace",
                build_policy_spec(json!({"namespace": "shop"}), 9, "Never"),
            ),
            build_cached_policy(
                "",
                "other-selected-namespace",
                build_policy_spec(json!({"namespace": "other"}), 99, "Always"),
            ),
            build_cached_policy("shop", "other-name", build_policy_spec(json!({"name": "db"}), 9, "Never")),
            build_cached_policy(
                "shop",
                "other-label",
                build_policy_spec(json!({"labelSelector": {"matchLabels": {"a": "b"}}}), 9, "Never"),
            ),
            build_cached_policy(
                "shop",
                "other-group",
                build_policy_spec(json!({"apiVersion": "kruise/v1"}), 9, "Never"),
            ),
        ]
    }

    fn select_policy_name(
        policies: &[Arc<CachedPolicy>],
        eligibility: Eligibility,
        current_claim: Option<&str>,
    ) -> Option<String> {
        let mut index = PolicyIndex::default();
        for policy in policies {
            index.insert(policy);
        }
        let current_claim = policies
            .iter()
            .map(|policy| &policy.policy_ref)
            .find(|policy_ref| Some(policy_ref.name.as_str()) == current_claim);
        select_policy(&index.find_matches(&build_deployment(json!({}))), eligibility, current_claim)
            .map(|policy_match| policy_match.owner.policy_ref.name.clone())
    }

    #[test]
    fn claim_is_kept_unless_preempted() {
        for (current_claim, expected) in [
            ("kind", "kind"),
            ("cluster-low", "name-b-preempting"),
            ("cluster-preempting", "name-b-preempting"),
            ("other-label", "priority"),
        ] {
            assert_eq!(
                select_policy_name(&build_ranked_policies(), Eligibility::AnyPolicy, Some(current_claim)).unwrap(),
                expected,
                "{current_claim}"
            );
        }
        assert_eq!(
            select_policy_name(&build_ranked_policies()[..3], Eligibility::AnyPolicy, Some("cluster-low")).unwrap(),
            "cluster-preempting"
        );
        assert_eq!(
            select_policy_name(&build_ranked_policies()[..3], Eligibility::AnyPolicy, Some("kind")).unwrap(),
            "kind"
        );
    }

    #[test]
    fn system_namespaces_require_an_explicit_cluster_policy() {
        assert_eq!(
            select_policy_name(&build_ranked_policies(), Eligibility::ExplicitSelectorOnly, None).unwrap(),
            "cluster-preempting"
        );
        assert_eq!(select_policy_name(&build_ranked_policies()[..1], Eligibility::ExplicitSelectorOnly, None), None);
        assert_eq!(select_policy_name(&build_ranked_policies(), Eligibility::Never("no"), Some("kind")), None);
    }

    #[test]
    fn explicit_kind_ranks_above_wildcard() {
        let wildcard =
            build_cached_policy("shop", "a", build_policy_spec(json!({"kind": "*", "name": "web"}), 0, "Never"));
        assert_eq!(
            select_policy_name(&[wildcard, build_ranked_policies()[2].clone()], Eligibility::AnyPolicy, None).unwrap(),
            "kind"
        );
    }

    #[test]
    fn removed_policy_matches_nothing() {
        let mut index = PolicyIndex::default();
        for policy in build_ranked_policies() {
            index.insert(&policy);
        }
        for policy in build_ranked_policies() {
            index.remove(&policy);
        }
        assert!(index.find_matches(&build_deployment(json!({}))).is_empty());
    }

    #[test]
    fn lazy_policy_is_inactive_until_template_content_changes() {
        let manifest = build_policy_json("shop", "p", json!({"activationPreference": "Lazy"}));
        let lazy = CachedPolicy::parse(&manifest.to_string(), None).unwrap();
        assert_eq!(lazy.get_lazy_activation_token(&build_deployment(json!({}))), None);

        let token =
            lazy.get_lazy_activation_token(&build_deployment(json!({"metadata": {"resourceVersion": "1"}}))).unwrap();
        let annotated = json!({"metadata": {"annotations": {well_known::AWAITING_CHANGE: token}}});
        assert_eq!(lazy.get_lazy_activation_token(&build_deployment(annotated.clone())), Some(token));
        assert_eq!(
            lazy.get_lazy_activation_token(&build_deployment(merge_json(annotated, json!({"spec": {"replicas": 3}})))),
            None
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn best_match_is_independent_of_insertion_order(indexes in prop::sample::subsequence((0..12).collect::<Vec<usize>>(), 0..=12).prop_shuffle()) {
            let ranked_policies = build_ranked_policies();
            let policies: Vec<_> = indexes.iter().map(|index| ranked_policies[*index].clone()).collect();
            let expected = indexes.iter().filter(|index| **index < 7).max().map(|index| ranked_policies[*index].policy_ref.name.clone());
            prop_assert_eq!(select_policy_name(&policies, Eligibility::AnyPolicy, None), expected);
        }
    }
}
