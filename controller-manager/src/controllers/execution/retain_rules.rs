//! The fields of a member object whose live values an apply keeps.

use regatta_propagation::{kinds::retain::RetainRule, member_object::MemberObject};
use serde_json::Value;
use std::hash::{DefaultHasher, Hash, Hasher};

/// The rules that select the fields of a member object whose live values are retained.
#[derive(Clone, Copy)]
pub struct RetainRules<'a> {
    /// The policy's `ignoredPaths`.
    pub ignored_paths: &'a [String],
    /// True if a script or webhook implements Retain, which replaces the kind's built-in rule.
    pub is_scripted: bool,
    pub by_kind: Option<RetainRule<'a>>,
    pub by_autoscaler: Option<RetainRule<'a>>,
    /// For a custom kind: the pointer to the actual replica count within its status.
    pub status_replicas_pointer: Option<&'a str>,
}

impl<'a> RetainRules<'a> {
    pub fn iter(self) -> impl Iterator<Item = RetainRule<'a>> {
        self.by_kind
            .into_iter()
            .chain(self.by_autoscaler)
            .chain(self.ignored_paths.iter().map(|pointer| RetainRule::Ignored(pointer)))
    }

    /// Removes the retained fields from `rendered`. An autoscaler is inactive at 0 replicas, so if exactly one of the
    /// rendered and live counts is 0, the count stays and the result is true. `is_zero` returns whether the live count
    /// at a JSON pointer is 0.
    pub fn remove_retained_fields(self, rendered: &mut Value, is_zero: impl FnOnce(&str) -> Option<bool>) -> bool {
        let other_rules = Self { by_autoscaler: None, ..self };
        for rule in other_rules.iter() {
            rule.remove_retained_field(rendered);
        }
        if let Some(RetainRule::Autoscaled(pointer)) = self.by_autoscaler
            && let Some(count) = rendered.pointer(pointer)
            && is_zero(pointer) == Some(*count != 0)
        {
            return true;
        }
        if let Some(rule) = self.by_autoscaler {
            rule.remove_retained_field(rendered);
        }
        false
    }

    /// Returns whether an autoscaled `member_object` has 0 replicas. The cache omits a custom resource's spec, so its
    /// status is used instead.
    pub fn is_scaled_to_zero(self, member_object: &MemberObject) -> Option<bool> {
        self.by_autoscaler?;
        match self.status_replicas_pointer {
            Some(pointer) => member_object
                .status
                .as_ref()
                .map(|_| member_object.get_status().pointer(pointer).is_none_or(|count| *count == 0)),
            None => member_object.replicas.map(|count| count == 0),
        }
    }

    /// Returns true if a rule depends on an interpreter or an autoscaler. The member object must then be applied again
    /// when that is removed.
    pub fn can_expire(self) -> bool {
        self.is_scripted || self.by_autoscaler.is_some()
    }
}

/// Hashes all that decides whether `member_object` has lost a field since it was last verified.
pub fn compute_fingerprint(member_object: &MemberObject, retain_rules: RetainRules) -> u64 {
    let mut hasher = DefaultHasher::new();
    (
        &member_object.stamp,
        retain_rules.is_scripted,
        retain_rules.by_autoscaler.is_some(),
        &member_object.managed_fields,
    )
        .hash(&mut hasher);
    retain_rules.is_scaled_to_zero(member_object).hash(&mut hasher);
    hasher.finish()
}
