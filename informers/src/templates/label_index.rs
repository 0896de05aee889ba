//! An index of one kind's templates by label, so that a label selector needs no scan of all templates.

use parking_lot::RwLock;
use regatta_crds::{Labels, selector::LabelSelector, well_known};
use regatta_propagation::object_key::{GroupKind, ObjectKey};
use std::{
    collections::BTreeSet,
    hash::{BuildHasher, RandomState},
};

/// Bounds the count when labels are compared: all with more templates than this are taken as equally selective.
const MAX_COUNTED_CANDIDATES: usize = 64;

#[derive(Default)]
pub struct LabelIndex {
    hasher: RandomState,
    /// One entry per label of a template: the hash of the label's key and value, and the template's key.
    entries: RwLock<BTreeSet<(u64, ObjectKey)>>,
}

/// Returns false for the claim labels, which nearly every template has and selectors rarely use.
fn is_indexed(label: &str) -> bool {
    !well_known::CLAIM_LABELS.contains(&label)
}

impl LabelIndex {
    pub fn update_labels(&self, key: &ObjectKey, old: Option<&Labels>, new: Option<&Labels>) {
        if old == new {
            return;
        }
        let [old, new] = [old, new].map(|labels| {
            let indexed = labels.into_iter().flatten().filter(|(label, _)| is_indexed(label));
            indexed.map(|label| (self.hasher.hash_one(label), key.clone()))
        });
        let mut entries = self.entries.write();
        for entry in old {
            entries.remove(&entry);
        }
        entries.extend(new);
    }

    /// Returns the templates in `namespace`, or in any if it is empty, that may match `selector`. Returns `None` if
    /// `selector` requires no value of an indexed label.
    pub fn find_candidates(&self, namespace: &str, selector: &LabelSelector) -> Option<Vec<ObjectKey>> {
        let entries = self.entries.read();
        let find_by_label = |label: &String, value: &String| {
            let hash = self.hasher.hash_one((label, value));
            let range = entries.range((hash, ObjectKey::new(GroupKind::new("", ""), namespace, ""))..);
            range.take_while(move |(entry_hash, key)| {
                *entry_hash == hash && (namespace.is_empty() || key.namespace == namespace)
            })
        };
        let find_by_any_value = |(label, values): (&String, &[String])| {
            values.iter().map(|value| find_by_label(label, value)).collect::<Vec<_>>().into_iter().flatten()
        };
        let exact = selector.match_labels.iter().map(|(label, value)| (label, std::slice::from_ref(value)));
        let in_expressions = selector.match_expressions.iter().filter(|expression| expression.operator == "In");
        let requirements = exact
            .chain(in_expressions.map(|expression| (&expression.key, &expression.values[..])))
            .filter(|(label, _)| is_indexed(label));
        let most_selective = requirements
            .min_by_key(|requirement| find_by_any_value(*requirement).take(MAX_COUNTED_CANDIDATES).count())?;
        Some(find_by_any_value(most_selective).map(|(_, key)| key.clone()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn candidates_come_from_the_most_selective_label() {
        let index = LabelIndex::default();
        let key = |namespace, name| ObjectKey::new(GroupKind::new("", "A"), namespace, name);
        let labels = |app: &str| Labels::from([("team".into(), "shop".into()), ("app".into(), app.into())]);
        for (namespace, name) in [("x", "a"), ("x", "b"), ("x", "c"), ("y", "a")] {
            index.update_labels(&key(namespace, name), None, Some(&labels(name)));
        }
        index.update_labels(&key("x", "b"), Some(&labels("b")), Some(&labels("d")));
        index.update_labels(&key("x", "c"), Some(&labels("c")), None);
        let any_of = |values| json!({"matchExpressions": [{"key": "app", "operator": "In", "values": values}]});
        for (namespace, selector, expected) in [
            ("x", json!({"matchLabels": {"team": "shop", "app": "a"}}), Some("x/a")),
            ("", json!({"matchLabels": {"app": "a"}}), Some("x/a y/a")),
            ("x", any_of(json!(["b", "c", "d"])), Some("x/b")),
            ("x", json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["a"]}]}), None),
            ("x", json!({"matchLabels": {well_known::CLAIM_LABELS[0]: "id"}}), None),
        ] {
            let candidates = index.find_candidates(namespace, &serde_json::from_value(selector).unwrap());
            let names =
                candidates.map(|keys| Vec::from_iter(keys.iter().map(|key| format!("{}/{}", key.namespace, key.name))));
            assert_eq!(names.map(|names| names.join(" ")).as_deref(), expected);
        }
    }
}
