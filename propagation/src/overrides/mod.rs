//! Selects the override policies for a template, orders them, and applies them to the object for one cluster.

mod containers;
mod document;
mod error;
mod image;
mod parse;
mod pointer;

pub use error::{EditError, OverrideError, RuleError};
pub use image::is_tag_or_digest;
pub use parse::parse_policy;

use crate::{
    json,
    limits::{Budget, MAX_BYTES, Size, WORK_PER_VALUE},
    object_key::ObjectKey,
    policy::selector_index::{HasResourceSelectors, SelectorIndex},
    template::{Template, sanitize},
    work::cluster_patch,
};
use regatta_crds::{
    Labels,
    cluster::Cluster,
    overrides::{ClusterValue, MetadataOverrider, Operator, Override, Overriders, PlaintextOverrider},
    policy::{ANY, ResourceSelector},
    well_known,
};
use serde::Deserialize;
use serde_json::Value;
use std::{
    cell::Cell,
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

impl HasResourceSelectors for Override {
    fn get_namespaced_name(&self) -> (&str, &str) {
        (self.metadata.namespace.as_deref().unwrap_or_default(), self.metadata.name.as_deref().unwrap_or_default())
    }

    fn get_selectors(&self) -> &[ResourceSelector] {
        static WILDCARD_SELECTORS: LazyLock<[ResourceSelector; 1]> = LazyLock::new(|| {
            [ResourceSelector { api_version: ANY.into(), kind: ANY.into(), ..ResourceSelector::default() }]
        });
        if self.spec.resource_selectors.is_empty() { &*WILDCARD_SELECTORS } else { &self.spec.resource_selectors }
    }
}

pub fn format_policy_name(policy: &Override) -> String {
    let (namespace, name) = policy.get_namespaced_name();
    format!("{}OverridePolicy {name}", if namespace.is_empty() { "Cluster" } else { "" })
}

#[derive(Default)]
pub struct OverrideIndex {
    cluster_wide: SelectorIndex<Override>,
    namespaced: SelectorIndex<Override>,
    /// The ClusterOverridePolicies without selectors, by name. Unlike a wildcard, they also match cluster-scoped
    /// objects.
    without_selectors: BTreeMap<String, Arc<Override>>,
}

/// The policies that select a template, in the order in which they are applied.
#[derive(Default)]
pub struct SelectedOverrides {
    cluster_wide: Vec<Arc<Override>>,
    namespaced: Vec<Arc<Override>>,
}

impl SelectedOverrides {
    pub fn iter_policies(&self) -> impl Iterator<Item = &Arc<Override>> {
        self.cluster_wide.iter().chain(&self.namespaced)
    }

    pub fn is_empty(&self) -> bool {
        self.iter_policies().next().is_none()
    }

    /// Returns true if a ClusterOverridePolicy may change labels, so that policies outside this selection may apply.
    pub fn may_select_more_policies(&self) -> bool {
        self.cluster_wide.iter().any(|policy| may_policy_change_labels(policy))
    }

    /// Returns one flag per rule, which is true if the rule matches `cluster`. Clusters with equal masks get equal
    /// changes. Returns `None` if a matching rule substitutes cluster values, or may change labels and thereby select
    /// other policies.
    pub fn compute_rule_mask(&self, cluster: &Cluster) -> Option<Vec<bool>> {
        let mut rule_mask = Vec::new();
        for (policy_index, policy) in self.iter_policies().enumerate() {
            for (clusters, overriders) in policy.spec.iter_rules() {
                let matches_cluster = clusters.is_none_or(|clusters| clusters.matches_cluster(cluster));

                let is_cluster_wide = policy_index < self.cluster_wide.len();
                if matches_cluster
                    && (overriders.substitute_cluster_values == Some(true)
                        || (is_cluster_wide && may_change_labels(overriders)))
                {
                    return None;
                }
                rule_mask.push(matches_cluster);
            }
        }
        Some(rule_mask)
    }
}

fn may_change_labels(overriders: &Overriders) -> bool {
    let paths = overriders.plaintext.iter().map(|patch| &patch.path);
    let mut paths = paths.chain(overriders.field_overrider.iter().map(|field| &field.field_path));
    !overriders.labels_overrider.is_empty() || paths.any(|path| path.is_empty() || path.starts_with("/metadata"))
}

/// Returns true if a rule of `policy` may change the labels of the rendered object.
pub fn may_policy_change_labels(policy: &Override) -> bool {
    policy.spec.iter_rules().any(|(_, overriders)| may_change_labels(overriders))
}

/// Returns the matching policies, sorted by increasing selector specificity and then by name. Later policies take
/// precedence.
fn find_ordered_policies(index: &SelectorIndex<Override>, key: &ObjectKey, labels: &Labels) -> Vec<Arc<Override>> {
    let mut matches = index.find_matches(key, labels);
    matches.sort_by(|a, b| {
        (a.owner.get_namespaced_name(), b.get_selector().get_specificity())
            .cmp(&(b.owner.get_namespaced_name(), a.get_selector().get_specificity()))
    });
    matches.dedup_by(|a, b| Arc::ptr_eq(&a.owner, &b.owner));
    matches.sort_by_key(|entry| entry.get_selector().get_specificity());
    matches.into_iter().map(|entry| entry.owner).collect()
}

impl OverrideIndex {
    /// Indexes `policy`, unless it is terminating.
    pub fn insert(&mut self, policy: &Arc<Override>) {
        if policy.metadata.deletion_timestamp.is_some() {
            return;
        }
        let (namespace, name) = policy.get_namespaced_name();
        if !namespace.is_empty() {
            self.namespaced.insert(policy);
            return;
        }
        self.cluster_wide.insert(policy);
        if policy.spec.resource_selectors.is_empty() {
            self.without_selectors.insert(name.to_owned(), policy.clone());
        }
    }

    pub fn remove(&mut self, policy: &Override) {
        match policy.get_namespaced_name() {
            ("", name) => {
                self.cluster_wide.remove(policy);
                self.without_selectors.remove(name);
            }
            _ => self.namespaced.remove(policy),
        }
    }

    /// Returns no policy for RBAC kinds: overriding a Role would bypass the hub's privilege escalation check.
    fn find_namespaced_policies(&self, key: &ObjectKey, labels: &Labels) -> Vec<Arc<Override>> {
        if key.kind.group == well_known::RBAC_GROUP {
            Vec::new()
        } else {
            find_ordered_policies(&self.namespaced, key, labels)
        }
    }

    pub fn select_policies(&self, template: &Template) -> SelectedOverrides {
        let key = &template.key;
        let labels = &template.labels;
        let mut cluster_wide = find_ordered_policies(&self.cluster_wide, key, labels);
        if key.namespace.is_empty() && !self.without_selectors.is_empty() {
            let is_kind_wide = |policy: &Arc<Override>| {
                let matches = self.cluster_wide.find_matches(key, labels);
                matches
                    .iter()
                    .filter(|entry| Arc::ptr_eq(&entry.owner, policy))
                    .all(|entry| entry.get_selector().get_specificity() == 0)
            };
            let specific_policies = cluster_wide.split_off(cluster_wide.partition_point(is_kind_wide));
            cluster_wide.extend(self.without_selectors.values().cloned());
            cluster_wide.sort_by(|a, b| a.get_namespaced_name().cmp(&b.get_namespaced_name()));
            cluster_wide.extend(specific_policies);
        }
        SelectedOverrides { cluster_wide, namespaced: self.find_namespaced_policies(key, labels) }
    }

    /// Applies `selection` for `cluster` to `object`, the content of `template`, and returns the policies that had a
    /// matching rule. An error contains the policy, the rule and the path, but no value.
    pub fn apply_policies(
        &self,
        selection: &SelectedOverrides,
        template: &Template,
        cluster: &Cluster,
        object: &mut Value,
    ) -> Result<Vec<Arc<Override>>, OverrideError> {
        self.apply_policies_with_budget(selection, template, cluster, object, &mut Budget::default())
    }

    /// Like [`Self::apply_policies`], with a `budget` that is shared by all clusters of `template`.
    pub fn apply_policies_with_budget(
        &self,
        selection: &SelectedOverrides,
        template: &Template,
        cluster: &Cluster,
        object: &mut Value,
        budget: &mut Budget,
    ) -> Result<Vec<Arc<Override>>, OverrideError> {
        let mut applied = Vec::new();
        let mut apply_all = |policies: &[Arc<Override>], object: &mut Value| {
            for policy in policies {
                if apply_policy(policy, template, cluster, object, budget)? {
                    applied.push(policy.clone());
                }
            }
            Ok::<_, OverrideError>(())
        };
        let labels_before = object["metadata"]["labels"].clone();
        apply_all(&selection.cluster_wide, object)?;
        if object["metadata"]["labels"] == labels_before {
            apply_all(&selection.namespaced, object)?;
        } else {
            let labels =
                Labels::deserialize(&object["metadata"]["labels"]).map_err(|_| OverrideError::InvalidLabels)?;
            apply_all(&self.find_namespaced_policies(&template.key, &labels), object)?;
        }
        // This runs last, because a later rule may edit the `stringData` that an earlier rule added.
        cluster_patch::merge_string_data(template, object).map_err(OverrideError::InvalidResult)?;
        Ok(applied)
    }
}

fn apply_policy(
    policy: &Override,
    template: &Template,
    cluster: &Cluster,
    object: &mut Value,
    budget: &mut Budget,
) -> Result<bool, OverrideError> {
    let mut applied = false;
    for (rule, clusters, overriders) in policy.spec.iter_rules_with_paths() {
        let describe_failure = |cause: RuleError| OverrideError::RuleFailed {
            policy: format_policy_name(policy),
            rule: rule.to_string(),
            cause: Box::new(cause),
        };
        budget.charge_work(WORK_PER_VALUE).map_err(|exceeded| describe_failure(exceeded.into()))?;
        if clusters.is_some_and(|clusters| !clusters.matches_cluster(cluster)) {
            continue;
        }
        if let Some(error) = &policy.spec.read_error {
            return Err(OverrideError::UnreadablePolicy {
                policy: format_policy_name(policy),
                read_error: error.clone(),
            });
        }
        if *overriders == Overriders::default() {
            continue;
        }
        let mut run_rule = || {
            let substituted = substitute_cluster_values(overriders, cluster, budget)?;
            apply_rule(substituted.as_ref().unwrap_or(overriders), template, object, budget)?;
            budget.check_object(object)?;
            let managed_keys = [
                ("labels", &well_known::MEMBER_OBJECT_LABELS[..]),
                ("annotations", &well_known::MEMBER_OBJECT_ANNOTATIONS[..]),
            ];
            for (field, keys) in managed_keys {
                if let Some(key) = keys.iter().find(|key| object["metadata"][field].get(**key).is_some()) {
                    return Err(RuleError::ManagedKey { key });
                }
            }
            Ok(cluster_patch::validate_and_sanitize_metadata(template, object)?)
        };
        run_rule().map_err(describe_failure)?;
        applied = true;
    }
    Ok(applied)
}

/// Returns `overriders` with the values of `cluster` substituted, or `None` if `substituteClusterValues` is not true.
fn substitute_cluster_values(
    overriders: &Overriders,
    cluster: &Cluster,
    budget: &mut Budget,
) -> Result<Option<Overriders>, RuleError> {
    if overriders.substitute_cluster_values != Some(true) {
        return Ok(None);
    }
    let serialized =
        serde_json::to_string(overriders).map_err(|error| RuleError::Serialization { cause: error.to_string() })?;
    budget.charge_work(Size::from_json(&serialized).to_work())?;
    let inserted_bytes = Cell::new(0);
    let get_value = |placeholder: ClusterValue| {
        let value = match placeholder {
            ClusterValue::Name => cluster.metadata.name.as_ref(),
            ClusterValue::Region => cluster.spec.region.as_ref().filter(|region| !region.is_empty()),
            ClusterValue::Provider => cluster.spec.provider.as_ref().filter(|provider| !provider.is_empty()),
            ClusterValue::Label(key) => cluster.metadata.labels.as_ref()?.get(key),
        }?;
        inserted_bytes.set(inserted_bytes.get() + value.len());
        // `None` stops the substitution.
        (inserted_bytes.get() <= MAX_BYTES).then(|| value.clone())
    };
    let result = overriders.substitute_placeholders(get_value);
    if inserted_bytes.get() > MAX_BYTES {
        return Err(RuleError::SubstitutionTooLarge);
    }
    budget.charge_work(inserted_bytes.get())?;
    Ok(result?)
}

fn apply_each<T>(
    field: &'static str,
    list: &[T],
    mut apply: impl FnMut(&T) -> Result<(), EditError>,
) -> Result<(), RuleError> {
    for (index, overrider) in list.iter().enumerate() {
        apply(overrider).map_err(|cause| RuleError::Overrider { field, index, cause })?;
    }
    Ok(())
}

fn apply_rule(
    overriders: &Overriders,
    template: &Template,
    object: &mut Value,
    budget: &mut Budget,
) -> Result<(), RuleError> {
    let kind = &template.key.kind;
    apply_each("imageOverrider", &overriders.image_overrider, |overrider| {
        containers::apply_image_overrider(overrider, kind, object, budget)
    })?;
    apply_each("commandOverrider", &overriders.command_overrider, |overrider| {
        containers::apply_command_args_overrider(overrider, "command", kind, object, budget)
    })?;
    apply_each("argsOverrider", &overriders.args_overrider, |overrider| {
        containers::apply_command_args_overrider(overrider, "args", kind, object, budget)
    })?;
    apply_each("envOverrider", &overriders.env_overrider, |overrider| {
        containers::apply_env_overrider(overrider, kind, object, budget)
    })?;
    apply_each("labelsOverrider", &overriders.labels_overrider, |overrider| {
        apply_metadata_overrider(overrider, "/metadata/labels", object, budget)
    })?;
    apply_each("annotationsOverrider", &overriders.annotations_overrider, |overrider| {
        apply_metadata_overrider(overrider, "/metadata/annotations", object, budget)
    })?;
    apply_each("fieldOverrider", &overriders.field_overrider, |overrider| {
        document::apply_overrider(overrider, object, budget)
    })?;
    apply_each("plaintext", &overriders.plaintext, |PlaintextOverrider { path, operator, value }| {
        // A field that sanitizing removed is visible on the hub, so `replace` and `remove` must accept its path.
        let is_withheld = sanitize::may_remove_field(kind, path) && object.pointer(path).is_none();
        match operator {
            Operator::Remove if is_withheld => Ok(()),
            Operator::Replace if is_withheld => {
                pointer::apply_edit(object, Operator::Add, path, value.as_ref(), budget)
            }
            _ => pointer::apply_edit(object, *operator, path, value.as_ref(), budget),
        }
    })
}

fn apply_metadata_overrider(
    overrider: &MetadataOverrider,
    pointer: &str,
    object: &mut Value,
    budget: &mut Budget,
) -> Result<(), EditError> {
    budget.charge_work(WORK_PER_VALUE)?;
    let Some(map) = json::get_object_mut(object, pointer) else { return Ok(()) };
    for (key, value) in &overrider.value {
        budget.reserve_size(Size::from_scalar_length(key.len() + value.len()), pointer::count_segments(pointer) + 1)?;
        match overrider.operator {
            Operator::Remove => {
                map.remove(key);
            }
            Operator::Replace if !map.contains_key(key) => {}
            _ => {
                map.insert(key.clone(), value.as_str().into());
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
