//! Computes the bindings that the controllers would write if the hub's objects changed from one snapshot to another.

use crate::{
    claim,
    compute_binding::{BindingInputs, ComputedBinding, compute_binding, record_targets},
    estimate::{CapacityEstimate, EstimatedFleet},
    indexed_snapshot::{IndexedSnapshot, get_priority_class_kind},
    snapshot::{Snapshot, list_differing},
};
use regatta_crds::binding::Binding;
use regatta_propagation::{
    binding::{dependencies::BindingDependencies, mode::BindingMode, spec},
    object_key::{GroupKind, ObjectKey},
    policy::{
        claim::{CachedPolicy, ClaimMetadata, PolicyMatch},
        selector_index::{HasResourceSelectors, SelectorIndex},
    },
    template::{
        Template,
        eligibility::{self, Eligibility},
    },
};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

#[derive(Default)]
pub struct DryRunResult {
    /// The new binding of each template that the change may affect.
    pub bindings: BTreeMap<ObjectKey, Arc<Binding>>,
    /// Messages for the user, by template, in addition to the changes to member objects.
    pub notes: Vec<(ObjectKey, String)>,
    /// The kinds and namespaces of those templates' dependencies.
    pub dependency_kinds: BTreeSet<(GroupKind, String)>,
}

/// Returns the kinds and namespaces (empty for all) whose templates a dry run from `before` to `after` needs.
pub fn list_required_scopes(before: &IndexedSnapshot, after: &IndexedSnapshot) -> BTreeSet<(GroupKind, String)> {
    let old = &before.snapshot;
    let new = &after.snapshot;
    let policies = list_differing(&old.policies, &new.policies).chain(list_unblocked_policies(before, after));
    let mut scopes: Vec<ObjectKey> = policies.flat_map(|policy| policy.iter_scopes()).collect();
    let mut overrides = SelectorIndex::default();
    for policy in list_differing(&old.overrides, &new.overrides) {
        overrides.insert(policy);
    }
    let affects_all = affects_all_templates(old, new);
    let has_override_change = list_differing(&old.overrides, &new.overrides).next().is_some();
    let kinds: BTreeSet<_> = list_differing(&old.crds, &new.crds).map(|crd| &crd.kind).collect();
    let is_affected = |key: &&ObjectKey| {
        affects_all
            || kinds.contains(&key.kind)
            || (has_override_change && key.namespace.is_empty())
            || overrides.may_match(key)
    };
    scopes.extend(old.bindings.keys().filter(is_affected).cloned());
    if new.policies.values().any(|cached_policy| cached_policy.policy.spec.schedule_priority.is_some()) {
        scopes.push(ObjectKey::new(get_priority_class_kind(), "", ""));
    }
    scopes.into_iter().map(|scope| (scope.kind.clone(), scope.namespace.clone())).collect()
}

fn affects_all_templates(old: &Snapshot, new: &Snapshot) -> bool {
    list_differing(&old.clusters, &new.clusters).next().is_some()
        || list_differing(&old.customizations, &new.customizations).next().is_some()
        || list_differing(&old.webhooks, &new.webhooks).next().is_some()
}

/// Returns the policies whose missing dependent override or PriorityClass differs between `before` and `after`.
fn list_unblocked_policies<'a>(
    before: &IndexedSnapshot,
    after: &'a IndexedSnapshot,
) -> impl Iterator<Item = &'a Arc<CachedPolicy>> {
    after.snapshot.policies.values().filter(|cached_policy| {
        before.find_missing_override(cached_policy) != after.find_missing_override(cached_policy)
            || claim::find_missing_priority_class(before, cached_policy)
                != claim::find_missing_priority_class(after, cached_policy)
    })
}

/// Returns why each of `matches` does not claim `template`, where the cause is in the policy or the namespace.
fn explain_unclaimed(indexed: &IndexedSnapshot, template: &Template, matches: &[PolicyMatch]) -> BTreeSet<String> {
    let mut notes = BTreeSet::new();
    for selector_match in matches {
        if selector_match.get_ineligibility_reason(indexed.get_eligibility(template)).is_some() {
            continue;
        }
        let missing_override = indexed.find_missing_override(&selector_match.owner);
        let reason = claim::find_ignore_reason(indexed, template, selector_match).or_else(|| {
            missing_override
                .map(|name| format!("override policy {name}, one of its dependentOverrides, does not exist"))
        });
        if let Some(reason) = reason {
            notes.insert(format!("{} does not claim it: {reason}", selector_match.owner.policy_ref));
        }
    }
    notes
}

/// Returns the templates that the differences between `before` and `after` may affect, CRDs first.
fn list_affected_templates<'a>(before: &IndexedSnapshot, after: &'a IndexedSnapshot) -> Vec<&'a Arc<Template>> {
    let old = &before.snapshot;
    let new = &after.snapshot;
    let affects_all = affects_all_templates(old, new);
    let kinds: BTreeSet<_> = list_differing(&old.crds, &new.crds).map(|crd| &crd.kind).collect();
    let mut policies = SelectorIndex::default();
    for policy in list_differing(&old.policies, &new.policies).chain(list_unblocked_policies(before, after)) {
        policies.insert(policy);
    }
    let mut overrides = SelectorIndex::default();
    for policy in list_differing(&old.overrides, &new.overrides) {
        overrides.insert(policy);
    }
    let has_override_change = list_differing(&old.overrides, &new.overrides).next().is_some();
    let is_affected = |template: &&Arc<Template>| {
        let key = &template.key;
        affects_all
            || old.templates.get(key).is_none_or(|old| !Arc::ptr_eq(old, template))
            || kinds.contains(&key.kind)
            || !policies.find_matches(key, &template.labels).is_empty()
            || (has_override_change && (key.namespace.is_empty() || overrides.may_match(key)))
    };
    let mut affected: Vec<_> =
        new.templates.values().filter(|template| !template.terminating).filter(is_affected).collect();
    affected.sort_by_key(|template| !template.key.kind.is_crd());
    affected
}

/// Returns a note if the clusters of `binding` are at different revisions.
fn describe_rollout(binding: &Binding) -> Option<&'static str> {
    if binding.spec.rollout.as_ref()?.iter_revisions_in_use().count() <= 1 {
        return None;
    }
    let is_staged =
        binding.spec.rollout_strategy.as_ref().is_some_and(|strategy| strategy.get_staged_strategy().is_some());
    Some(if is_staged {
        "some clusters are at an earlier revision now, and the changes shown are from the template"
    } else {
        "its rollout ends, and every cluster gets the template as it is now"
    })
}

impl DryRunResult {
    pub async fn new(before: &IndexedSnapshot, after: &IndexedSnapshot) -> Self {
        let mut result = Self::default();
        let mut estimate = CapacityEstimate::from_clusters(&after.clusters);
        let affected = list_affected_templates(before, after);
        for template in &affected {
            let is_new = !before.snapshot.templates.contains_key(&template.key);
            let notes = result.add_binding(after, &mut estimate, template, is_new).await;
            result.notes.extend(notes.into_iter().map(|note| (template.key.clone(), note)));
        }
        result.compute_attached_bindings(after, &affected);
        for template in affected.iter().filter(|template| !before.snapshot.templates.contains_key(&template.key)) {
            let key = &template.key;
            if !result.bindings.contains_key(key)
                && !key.kind.is_namespace()
                && after.policies.find_matches(template).is_empty()
            {
                result.notes.push((key.clone(), "no policy selects it, so it stays on the hub".into()));
            }
        }
        result
    }

    /// Adds the binding of a claimed or previously claimed `template`, and returns its notes.
    async fn add_binding(
        &mut self,
        indexed: &IndexedSnapshot,
        estimate: &mut CapacityEstimate,
        template: &Template,
        is_new: bool,
    ) -> Vec<String> {
        let key = &template.key;
        let matches = indexed.policies.find_matches(template);
        let cached_policy = indexed.find_winning_match(template, &matches).map(|winner| &*winner.owner);
        let existing = indexed.snapshot.get_binding(template).map(|existing| Binding::clone(existing));
        let (mode, claim_metadata) = BindingMode::from_claim(template, cached_policy, existing, false);
        let mut notes = Vec::new();
        if claim_metadata.get_lazy_activation_token().is_some() {
            notes.push("it waits for its next change, as its policy is Lazy".to_owned());
        }
        if cached_policy.is_none() {
            notes.extend(explain_unclaimed(indexed, template, &matches));
        }
        let is_first_placement =
            !indexed.snapshot.bindings.contains_key(key) && !eligibility::is_auto_propagated(template);
        let missing_class =
            cached_policy.and_then(|cached_policy| claim::find_missing_priority_class(indexed, cached_policy));
        match &mode {
            BindingMode::Independent(_) if is_first_placement && let Some(class) = missing_class => {
                notes.push(format!(
                    "it is not placed: PriorityClass {class}, which its policy names in schedulePriority, \
                     does not exist"
                ));
                return notes;
            }
            BindingMode::Independent(_) => {}
            BindingMode::Unclaimed(binding) => {
                if ClaimMetadata::from_metadata(&binding.metadata).get_policy_ref().is_some() {
                    notes.push("no policy covers it any more, so its copies are frozen".into());
                }
            }
            // Dependents are known only once all claimed templates have their bindings.
            BindingMode::Attached(_) | BindingMode::Unbound => return notes,
        }
        let inputs = BindingInputs {
            template,
            cached_policy,
            crd_uid: None,
            subresources: indexed.get_subresources(template),
            registry: &indexed.registry,
            workload_info: None,
            dependents: None,
        };
        let mut fleet =
            EstimatedFleet { indexed, estimate, updated_bindings: &self.bindings, template, is_new, notes: &mut notes };
        let Ok(Some(ComputedBinding { mut binding, workload_info, blocker, dependencies, .. })) =
            compute_binding(mode, &inputs, indexed, &mut fleet).await
        else {
            return notes;
        };
        if let Some(blocker) = blocker {
            notes.push(format!("no copy is written or moved: {}", blocker.error));
        }
        if workload_info.is_some_and(|workload_info| workload_info.get_error().is_some()) {
            return notes;
        }
        if dependencies.is_some() {
            // The dry run shows the final state, in which only the replicas that hold data remain.
            binding.spec.yielding.retain(|entry| entry.retain_data == Some(true));
            for entry in &binding.spec.yielding {
                notes.push(format!("{} keeps {} replicas for their volume claims", entry.name, entry.replicas));
            }
            notes.extend(describe_rollout(&binding).map(String::from));
        }
        binding.metadata.name = binding.metadata.name.or_else(|| spec::iter_candidate_names(key).next());
        self.bindings.insert(key.clone(), Arc::new(binding));
        notes
    }

    fn compute_attached_bindings(&mut self, indexed: &IndexedSnapshot, affected: &[&Arc<Template>]) {
        let stored_bindings = &indexed.snapshot.bindings;
        let mut all_dependencies = SelectorIndex::default();
        let mut changed_dependencies = SelectorIndex::default();
        for (key, binding) in
            self.bindings.iter().chain(stored_bindings.iter().filter(|(key, _)| !self.bindings.contains_key(key)))
        {
            let Some(mut binding_dependencies) = BindingDependencies::from_binding(binding) else { continue };
            // The dry run shows the final state, in which pending removals are complete and need no dependencies,
            // unless the workload is preserved in the member.
            if !binding.spec.retiring.is_empty() {
                Arc::make_mut(&mut binding_dependencies.binding).spec.retiring.clear();
            }
            let binding_dependencies = Arc::new(binding_dependencies);
            all_dependencies.insert(&binding_dependencies);
            if self.bindings.contains_key(key) {
                changed_dependencies.insert(&binding_dependencies);
                self.dependency_kinds.extend(
                    binding_dependencies.iter_scopes().map(|scope| (scope.kind.clone(), scope.namespace.clone())),
                );
            }
        }
        for binding_dependencies in self
            .bindings
            .keys()
            .filter_map(|key| BindingDependencies::from_binding(stored_bindings.get(key)?))
            .map(Arc::new)
        {
            changed_dependencies.insert(&binding_dependencies);
            self.dependency_kinds
                .extend(binding_dependencies.iter_scopes().map(|scope| (scope.kind.clone(), scope.namespace.clone())));
        }
        let affected: BTreeSet<_> = affected.iter().map(|template| &template.key).collect();
        for (key, template) in indexed.snapshot.templates.iter().filter(|(_, template)| !template.terminating) {
            if !affected.contains(key) && changed_dependencies.find_matches(key, &template.labels).is_empty() {
                continue;
            }
            let is_eligible = !matches!(indexed.get_eligibility(template), Eligibility::Never(_));
            let dependents = all_dependencies.find_dependents(template).into_iter().filter(|_| is_eligible);
            let dependents: Vec<_> = dependents
                .map(|dependent| {
                    let is_preserved = dependent.is_preserved();
                    (dependent, is_preserved)
                })
                .collect();
            let existing = self.bindings.get(key).or(indexed.snapshot.get_binding(template));
            if dependents.is_empty() && existing.is_none_or(|binding| binding.spec.required_by.is_empty()) {
                continue;
            }
            let mut binding = existing.map(|binding| Binding::clone(binding)).unwrap_or_default();
            spec::sync_from_template(&mut binding, template, None);
            let targets = binding.spec.clusters.clone();
            record_targets(&mut binding, targets, Some(&dependents), |name| indexed.get_cluster_phase(name));
            self.bindings.insert(key.clone(), Arc::new(binding));
        }
    }
}
