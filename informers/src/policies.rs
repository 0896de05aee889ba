//! The cache of PropagationPolicies and ClusterPropagationPolicies, indexed by their resource selectors.

use crate::scoped_caches::ScopedCachePair;
use multicluster::{
    cache::ObjectChange,
    rest::{ApiType, ObjectName},
};
use parking_lot::RwLock;
use regatta_crds::policy::{PolicyStatus, PropagationPolicy, ResourceSelector};
use regatta_propagation::{
    json,
    policy::claim::{CachedPolicy, PolicyIndex, PolicyMatch},
    template::Template,
};
use serde_json::{Value, json};
use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

pub struct PolicyInformer {
    caches: ScopedCachePair<CachedPolicy>,
    index: RwLock<PolicyIndex>,
    /// The number of policies that depend on member capacity.
    capacity_policy_count: AtomicUsize,
    /// The number of policies that set `schedulePriority`.
    priority_policy_count: AtomicUsize,
}

impl Deref for PolicyInformer {
    type Target = ScopedCachePair<CachedPolicy>;
    fn deref(&self) -> &Self::Target {
        &self.caches
    }
}

/// Parses a stored policy. One whose spec cannot be parsed still claims what it selects, so that no other policy claims
/// and moves those templates; [`CachedPolicy::is_unreadable`] then blocks their propagation.
fn parse_policy(policy_json: &str, previous: Option<&CachedPolicy>) -> serde_json::Result<CachedPolicy> {
    if let Ok(cached_policy) = CachedPolicy::parse(policy_json, previous) {
        return Ok(cached_policy);
    }
    // The error may be in the status or in `managedFields`, which do not affect propagation.
    let metadata = json::parse_metadata(policy_json)?;
    let status: PolicyStatus = json::parse_field(policy_json, "status").unwrap_or_default();
    let parse_with_spec = |spec: Value| {
        CachedPolicy::parse(&json!({"metadata": metadata, "spec": spec, "status": status}).to_string(), previous)
    };
    if let Ok(cached_policy) = json::parse_field(policy_json, "spec").and_then(parse_with_spec) {
        return Ok(cached_policy);
    }
    let spec = json::parse_field::<&serde_json::value::RawValue>(policy_json, "spec")?.get();
    let any_kind = json!([{"apiVersion": "*", "kind": "*"}]);
    let selectors = json::parse_field::<Vec<ResourceSelector>>(spec, "resourceSelectors")
        .map_or(any_kind, |selectors| json!(selectors));
    let priority = json::parse_field::<Option<i32>>(spec, "priority").map_or(i32::MAX, Option::unwrap_or_default);
    let mut cached_policy = parse_with_spec(json!({"resourceSelectors": selectors, "priority": priority}))?;
    cached_policy.is_unreadable = true;
    Ok(cached_policy)
}

impl PolicyInformer {
    pub fn new() -> Arc<Self> {
        let informer = Arc::new(Self {
            caches: ScopedCachePair::new(ApiType::of::<PropagationPolicy>(), parse_policy),
            index: RwLock::default(),
            capacity_policy_count: AtomicUsize::default(),
            priority_policy_count: AtomicUsize::default(),
        });
        informer.subscribe(&informer, Self::update_indexes);
        informer
    }

    fn update_indexes(&self, change: &ObjectChange<CachedPolicy>) {
        {
            let mut index = self.index.write();
            if let Some(old) = &change.old {
                index.remove(old);
            }
            if let Some(new) = &change.new {
                index.insert(new);
            }
        }
        let update_count = |count: &AtomicUsize, is_counted: fn(&CachedPolicy) -> bool| {
            count.fetch_add(change.new.as_deref().is_some_and(is_counted).into(), Relaxed);
            count.fetch_sub(change.old.as_deref().is_some_and(is_counted).into(), Relaxed);
        };
        update_count(&self.capacity_policy_count, |cached| cached.policy.spec.placement.depends_on_capacity());
        update_count(&self.priority_policy_count, |cached| cached.policy.spec.schedule_priority.is_some());
    }

    pub fn needs_capacity(&self) -> bool {
        self.capacity_policy_count.load(Relaxed) > 0
    }

    pub fn has_schedule_priorities(&self) -> bool {
        self.priority_policy_count.load(Relaxed) > 0
    }

    /// Returns the policies that list the override policy `name` in `dependentOverrides`.
    pub fn list_by_dependent_override(&self, name: &ObjectName) -> Vec<Arc<CachedPolicy>> {
        self.get_cache(&name.namespace).filter_map(&name.namespace, |_, cached_policy| {
            cached_policy.policy.spec.dependent_overrides.contains(&name.name).then(|| cached_policy.clone())
        })
    }

    pub fn list_matching(&self, template: &Template) -> Vec<PolicyMatch> {
        self.index.read().find_matches(template)
    }
}

/// Returns false if `change` affects only the policy's status, or metadata that claims ignore.
pub fn affects_claims(change: &ObjectChange<CachedPolicy>) -> bool {
    change.affects(|policy| (policy.policy_ref.clone(), policy.generation, policy.is_terminating()))
}
