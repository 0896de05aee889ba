//! Decides which policy claims a template, for the binding controller and for a snapshot alike.

use multicluster::rest::ObjectName;
use regatta_crds::policy::ResourceSelector;
use regatta_propagation::{
    object_key::ObjectKey,
    policy::claim::{self, CachedPolicy, PolicyMatch, PolicyRef},
    template::{
        Template,
        eligibility::{self, Eligibility},
    },
};

/// The facts about a hub's other objects that a claim depends on.
pub trait HubView {
    fn is_namespace_terminating(&self, namespace: &str) -> bool;

    /// Returns false if the hub does not serve the kind of `template` in the API version that `selector` names.
    fn is_version_served(&self, template: &Template, selector: &ResourceSelector) -> bool;

    /// Returns true if a Cluster refers to the Secret `key`.
    fn is_cluster_secret(&self, key: &ObjectKey) -> bool;

    /// An empty namespace selects a ClusterOverridePolicy.
    fn has_override(&self, name: &ObjectName) -> bool;

    fn has_priority_class(&self, name: &str) -> bool;
}

pub struct Claim {
    pub eligibility: Eligibility,
    /// The matches that are not ignored; see [`find_ignore_reason`].
    pub candidates: Vec<PolicyMatch>,
    pub winner: Option<PolicyMatch>,
}

pub fn get_eligibility(hub: &impl HubView, template: &Template) -> Eligibility {
    eligibility::get_eligibility(template, template.key.kind.is_secret() && hub.is_cluster_secret(&template.key))
}

/// Returns why a selector that matches `template` is ignored, if it is.
pub fn find_ignore_reason(hub: &impl HubView, template: &Template, policy_match: &PolicyMatch) -> Option<String> {
    let key = &template.key;
    let selector = policy_match.get_selector();
    if !hub.is_version_served(template, selector) {
        return Some(format!("it selects {} in {}, which the hub does not serve", key.kind.kind, selector.api_version));
    }
    // A namespace's policies may be deleted before its templates. A cluster policy must not then claim and move them.
    if hub.is_namespace_terminating(&key.namespace) {
        return Some(format!("namespace {} is being deleted", key.namespace));
    }
    None
}

/// Returns the first of the policy's `dependentOverrides` that does not exist.
pub fn find_missing_override(
    cached_policy: &CachedPolicy,
    has_override: impl Fn(&ObjectName) -> bool,
) -> Option<&String> {
    let namespace = &cached_policy.policy_ref.namespace;
    cached_policy.policy.spec.dependent_overrides.iter().find(|name| !has_override(&ObjectName::new(namespace, *name)))
}

/// Returns why `cached_policy` may not propagate anything: its spec cannot be parsed, or one of its
/// `dependentOverrides` does not exist.
pub fn get_blocked_message(cached_policy: &CachedPolicy, has_override: impl Fn(&ObjectName) -> bool) -> Option<String> {
    let policy_ref = &cached_policy.policy_ref;
    if cached_policy.is_unreadable {
        return Some(format!("the spec of {policy_ref} cannot be parsed"));
    }
    let missing = find_missing_override(cached_policy, has_override)?;
    let scope = if policy_ref.namespace.is_empty() { "Cluster" } else { "" };
    Some(format!("{scope}OverridePolicy {missing}, which {policy_ref} names in dependentOverrides, does not exist"))
}

/// Returns the PriorityClass that the policy names in `schedulePriority`, if that does not exist.
pub fn find_missing_priority_class<'a>(hub: &impl HubView, cached_policy: &'a CachedPolicy) -> Option<&'a String> {
    let name = &cached_policy.policy.spec.schedule_priority.as_ref()?.priority_class_name;
    if hub.has_priority_class(name) { None } else { Some(name) }
}

/// Selects one of `matches`. `bound_claim` is the policy in the template's binding, and `current_claim` the one that
/// has last claimed the template. A blocked policy keeps the templates that it has bound, and claims no others.
pub fn select_claim(
    hub: &impl HubView,
    template: &Template,
    mut matches: Vec<PolicyMatch>,
    current_claim: Option<&PolicyRef>,
    bound_claim: Option<&PolicyRef>,
) -> Claim {
    matches.retain(|policy_match| find_ignore_reason(hub, template, policy_match).is_none());
    let eligibility = get_eligibility(hub, template);
    let may_claim = |winner: &&PolicyMatch| {
        bound_claim == Some(&winner.owner.policy_ref)
            || get_blocked_message(&winner.owner, |name| hub.has_override(name)).is_none()
    };
    let winner = claim::select_policy(&matches, eligibility, current_claim).filter(may_claim).cloned();
    Claim { eligibility, candidates: matches, winner }
}
