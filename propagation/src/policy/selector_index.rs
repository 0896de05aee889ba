//! An index that finds the resource selectors matching an object without scanning all selectors.

use crate::object_key::{GroupKind, ObjectKey};
use regatta_crds::{
    Labels,
    policy::{ANY, ResourceSelector},
    split_api_version,
};
use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

/// An object that selects templates: a policy, or a binding with dependencies.
pub trait HasResourceSelectors {
    /// Returns the namespace and name. A non-empty namespace restricts all selectors to that namespace.
    fn get_namespaced_name(&self) -> (&str, &str);
    fn get_selectors(&self) -> &[ResourceSelector];

    /// Yields the scope of each selector, as a key pattern. An empty namespace or name matches any value, and so does
    /// `*` as the group or kind.
    fn iter_scopes(&self) -> impl Iterator<Item = ObjectKey> {
        let owner_namespace = self.get_namespaced_name().0;
        self.get_selectors().iter().map(move |selector| {
            let group = if selector.api_version == ANY { ANY } else { split_api_version(&selector.api_version).0 };
            let namespace =
                if owner_namespace.is_empty() { selector.get_namespace().unwrap_or("") } else { owner_namespace };
            ObjectKey::new(GroupKind::new(group, &selector.kind), namespace, selector.get_name().unwrap_or(""))
        })
    }
}

/// The selector at `selector_index` in the selectors of `owner`.
#[derive(Debug)]
pub struct SelectorMatch<T> {
    pub owner: Arc<T>,
    pub selector_index: usize,
}

impl<T> Clone for SelectorMatch<T> {
    fn clone(&self) -> Self {
        Self { owner: self.owner.clone(), selector_index: self.selector_index }
    }
}

impl<T: HasResourceSelectors> SelectorMatch<T> {
    pub fn get_selector(&self) -> &ResourceSelector {
        &self.owner.get_selectors()[self.selector_index]
    }
}

/// A required label key, with its required value or `None` for any value. The outer `None` requires no label.
type Requirement = Option<Box<(String, Option<String>)>>;

fn build_requirement(label: &str, value: Option<&String>) -> Requirement {
    Some(Box::new((label.into(), value.cloned())))
}

/// Selectors, indexed by scope and then by one required label.
pub struct SelectorIndex<T>(HashMap<ObjectKey, HashMap<Requirement, Vec<SelectorMatch<T>>>>);

impl<T> Default for SelectorIndex<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

/// Returns the alternative sets of index keys for `selector`. A matching object satisfies exactly one requirement of
/// each set.
fn list_index_key_sets(selector: &ResourceSelector) -> Vec<Vec<Requirement>> {
    let mut key_sets = Vec::new();
    // A selector with a name ignores its label selector.
    if selector.get_name().is_none()
        && let Some(label_selector) = &selector.label_selector
    {
        for (key, value) in &label_selector.match_labels {
            key_sets.push(vec![build_requirement(key, Some(value))]);
        }
        for expression in &label_selector.match_expressions {
            match expression.operator.as_str() {
                "In" => {
                    let values: BTreeSet<_> = expression.values.iter().collect();
                    let key_set = values.into_iter().map(|value| build_requirement(&expression.key, Some(value)));
                    key_sets.push(key_set.collect());
                }
                "Exists" => key_sets.push(vec![build_requirement(&expression.key, None)]),
                _ => {}
            }
        }
    }
    if key_sets.is_empty() { vec![vec![None]] } else { key_sets }
}

impl<T: HasResourceSelectors> SelectorIndex<T> {
    pub fn insert(&mut self, owner: &Arc<T>) {
        for (selector_index, (scope, selector)) in owner.iter_scopes().zip(owner.get_selectors()).enumerate() {
            let by_requirement = self.0.entry(scope.into_interned()).or_default();
            // Uses the key set with the fewest entries, because many selectors may share one label.
            let count_entries = |key_set: &Vec<Requirement>| {
                key_set.iter().filter_map(|requirement| by_requirement.get(requirement)).map(Vec::len).sum::<usize>()
            };
            for requirement in list_index_key_sets(selector).into_iter().min_by_key(count_entries).unwrap_or_default() {
                let entries = by_requirement.entry(requirement).or_insert_with(|| Vec::with_capacity(1));
                entries.push(SelectorMatch { owner: owner.clone(), selector_index });
            }
        }
    }

    pub fn remove(&mut self, owner: &T) {
        for (scope, selector) in owner.iter_scopes().zip(owner.get_selectors()) {
            let Some(by_requirement) = self.0.get_mut(&scope) else { continue };
            for requirement in list_index_key_sets(selector).concat() {
                let Some(entries) = by_requirement.get_mut(&requirement) else { continue };
                entries.retain(|entry| entry.owner.get_namespaced_name() != owner.get_namespaced_name());
                if entries.is_empty() {
                    by_requirement.remove(&requirement);
                }
            }
            if by_requirement.is_empty() {
                self.0.remove(&scope);
            }
        }
    }

    /// Yields the index entries of each scope that contains `key`.
    fn iter_scope_entries<'a>(
        &'a self,
        key: &ObjectKey,
    ) -> impl Iterator<Item = &'a HashMap<Requirement, Vec<SelectorMatch<T>>>> {
        let (group, kind) = key.kind.as_pair();
        // Wildcards match only namespaced kinds.
        let (kind_count, namespace_count) = if self.0.is_empty() {
            (0, 0)
        } else if key.namespace.is_empty() {
            (1, 1)
        } else {
            (4, 2)
        };
        let scopes = [(group, kind), (group, ANY), (ANY, kind), (ANY, ANY)].into_iter().take(kind_count).flat_map(
            move |(group, kind)| {
                let build_scopes = move |namespace| {
                    ["", &key.name].map(|name| ObjectKey::new(GroupKind::new(group, kind), namespace, name))
                };
                ["", &key.namespace].into_iter().take(namespace_count).flat_map(build_scopes)
            },
        );
        scopes.filter_map(|scope| self.0.get(&scope))
    }

    /// Returns true if the scope of any selector contains `key`. Labels are not checked.
    pub fn may_match(&self, key: &ObjectKey) -> bool {
        self.iter_scope_entries(key).next().is_some()
    }

    /// Returns all selectors that match `key` and `labels`. API versions are ignored, because they represent the same
    /// object.
    pub fn find_matches(&self, key: &ObjectKey, labels: &Labels) -> Vec<SelectorMatch<T>> {
        let (group, kind) = key.kind.as_pair();
        let mut matches = Vec::new();
        let is_match = |entry: &&SelectorMatch<T>| {
            let selector = entry.get_selector();
            (selector.get_name().is_some()
                || selector.label_selector.as_ref().is_none_or(|label_selector| label_selector.matches(labels)))
                && !selector
                    .exclude
                    .iter()
                    .any(|exclusion| exclusion.matches_object([group, kind, &key.namespace, &key.name], labels))
        };
        for by_requirement in self.iter_scope_entries(key) {
            let satisfied_requirements =
                labels.iter().flat_map(|(key, value)| [Some(value), None].map(|value| build_requirement(key, value)));
            let candidates = [None]
                .into_iter()
                .chain(satisfied_requirements)
                .filter_map(|requirement| by_requirement.get(&requirement));
            matches.extend(candidates.flatten().filter(is_match).cloned());
        }
        matches
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    struct SelectorOwner(String, Vec<ResourceSelector>);

    impl HasResourceSelectors for SelectorOwner {
        fn get_namespaced_name(&self) -> (&str, &str) {
            ("", &self.0)
        }

        fn get_selectors(&self) -> &[ResourceSelector] {
            &self.1
        }
    }

    /// Returns selectors, each with whether it matches Deployment shop/web with the labels app=web and tier=front.
    fn list_cases() -> Vec<(Value, bool)> {
        let build_selector = |extra: Value| crate::fixtures::merge_json(json!({"apiVersion": "*", "kind": "*"}), extra);
        let build_expression_selector = |key, operator, values: &[&str]| {
            build_selector(
                json!({"labelSelector": {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}}),
            )
        };
        vec![
            (build_selector(json!({})), true),
            (build_selector(json!({"apiVersion": "apps/v2"})), true),
            (build_selector(json!({"apiVersion": "v1"})), false),
            (build_selector(json!({"kind": "Deployment"})), true),
            (build_selector(json!({"kind": "Secret"})), false),
            (build_selector(json!({"namespace": "other"})), false),
            (build_selector(json!({"name": "web", "labelSelector": {"matchLabels": {"a": "b"}}})), true),
            (build_selector(json!({"labelSelector": {"matchLabels": {"app": "web", "tier": "front"}}})), true),
            (build_selector(json!({"labelSelector": {"matchLabels": {"app": "db", "tier": "front"}}})), false),
            (build_expression_selector("app", "In", &["db", "web", "web"]), true),
            (build_expression_selector("app", "In", &["db"]), false),
            (build_expression_selector("app", "Exists", &[]), true),
            (build_expression_selector("zone", "Exists", &[]), false),
            (build_expression_selector("zone", "NotIn", &["a"]), true),
            (build_selector(json!({"exclude": [{"kind": "Deployment"}]})), false),
            (build_selector(json!({"exclude": [{"kind": "Deployment", "name": "db"}, {"apiVersion": "v1"}]})), true),
            (
                build_selector(
                    json!({"exclude": [{"namespace": "shop", "labelSelector": {"matchLabels": {"app": "web"}}}]}),
                ),
                false,
            ),
        ]
    }

    fn build_owner(case_index: usize) -> Arc<SelectorOwner> {
        Arc::new(SelectorOwner(
            case_index.to_string(),
            vec![serde_json::from_value(list_cases()[case_index].0.clone()).unwrap()],
        ))
    }

    #[test]
    fn wildcard_does_not_match_cluster_scoped_objects() {
        let mut index = SelectorIndex::default();
        index.insert(&build_owner(0));
        assert!(index.find_matches(&ObjectKey::from_namespace_name("shop"), &Labels::new()).is_empty());
    }

    proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
            #[test]
            fn each_matching_selector_is_found_once(removed in prop::sample::subsequence((0..17).collect::<Vec<usize>>(), 0..=17)) {
                let mut index = SelectorIndex::default();
                for case_index in 0..list_cases().len() {
                    index.insert(&build_owner(case_index));
                }
                for case_index in &removed {
                    index.remove(&build_owner(*case_index));
                }
                let labels = Labels::from([("app".into(), "web".into()), ("tier".into(), "front".into())]);
                let matches = index.find_matches(&ObjectKey::new(GroupKind::new("apps", "Deployment"), "shop", "web"), &labels);
                let mut matches: Vec<usize> = matches.iter().map(|entry| entry.owner.0.parse().unwrap()).collect();
                matches.sort_unstable();
                let expected: Vec<_> = (0..list_cases().len()).filter(|case_index| list_cases()[*case_index].1 && !removed.contains(case_index)).collect();
                prop_assert_eq!(matches, expected);
            }
        }
}
