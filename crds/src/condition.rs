//! Status conditions.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const READY: &str = "Ready";
pub const COMPLETE_API_ENABLEMENTS: &str = "CompleteAPIEnablements";
pub const UNKNOWN_COPIES: &str = "UnknownCopies";
pub const EVICTION_PAUSED: &str = "EvictionPaused";
pub const STALLED: &str = "Stalled";
pub const ROLLED_OUT: &str = "RolledOut";
pub const SCHEDULED: &str = "Scheduled";
pub const FULLY_APPLIED: &str = "FullyApplied";

/// One aspect of an object's state, with its reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The condition type, such as `Ready`.
    #[serde(rename = "type")]
    #[schemars(length(max = 316))]
    pub type_: String,
    /// `True`, `False` or `Unknown`.
    pub status: ConditionStatus,
    /// A machine-readable reason for `status`, as a single word.
    #[schemars(length(max = 1024))]
    pub reason: String,
    /// A human-readable explanation of `status`.
    #[schemars(length(max = 32768))]
    pub message: String,
    /// The time at which `status` last changed.
    pub last_transition_time: Time,
    /// The `metadata.generation` for which the condition was computed.
    #[schemars(range(min = 0))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

/// The desired status, reason and message of a condition. [`apply_update`] adds the type and the transition time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConditionUpdate {
    pub status: bool,
    pub reason: &'static str,
    pub message: String,
}

impl ConditionUpdate {
    pub fn new_true(reason: &'static str, message: impl Into<String>) -> Self {
        Self { status: true, reason, message: message.into() }
    }

    pub fn new_false(reason: &'static str, message: impl Into<String>) -> Self {
        Self { status: false, reason, message: message.into() }
    }
}

pub fn find_by_type<'a>(conditions: &'a [Condition], type_: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == type_)
}

pub fn is_true(conditions: &[Condition], type_: &str) -> bool {
    find_by_type(conditions, type_).is_some_and(|condition| condition.status == ConditionStatus::True)
}

/// Sets the condition `type_` from `update`, and returns true if it changed. Other conditions are unaffected, and
/// `lastTransitionTime` changes only with the status.
pub fn apply_update(conditions: &mut Vec<Condition>, type_: &str, update: &ConditionUpdate, now: Timestamp) -> bool {
    let status = if update.status { ConditionStatus::True } else { ConditionStatus::False };
    let old = find_by_type(conditions, type_);
    let transition_time = old.filter(|old| old.status == status).map(|old| old.last_transition_time.clone());
    let new = Condition {
        type_: type_.into(),
        status,
        reason: update.reason.into(),
        message: truncate_message(&update.message, 4096),
        last_transition_time: transition_time.unwrap_or(Time(now)),
        observed_generation: old.and_then(|old| old.observed_generation),
    };
    match conditions.iter_mut().find(|old| old.type_ == type_) {
        Some(old) => {
            let changed = *old != new;
            *old = new;
            changed
        }
        None => {
            conditions.push(new);
            true
        }
    }
}

/// Sets `observedGeneration` of the condition `type_` to `generation`.
pub fn set_observed_generation(conditions: &mut [Condition], type_: &str, generation: Option<i64>) {
    for condition in conditions {
        if condition.type_ == type_ {
            condition.observed_generation = generation;
        }
    }
}

/// Truncates `message` to at most `max_bytes` at a character boundary, and appends `...` if it was longer.
pub fn truncate_message(message: &str, max_bytes: usize) -> String {
    if message.len() <= max_bytes {
        message.to_owned()
    } else {
        format!("{}...", &message[..message.floor_char_boundary(max_bytes)])
    }
}

/// The first 8 items of a list and a count of the rest, which bounds a message's length for any number of clusters.
#[derive(Default)]
pub struct TruncatedList {
    items: Vec<String>,
    omitted_count: usize,
}

impl<T: std::fmt::Display> Extend<T> for TruncatedList {
    fn extend<I: IntoIterator<Item = T>>(&mut self, new_items: I) {
        let mut new_items = new_items.into_iter();
        self.items.extend(new_items.by_ref().take(8 - self.items.len()).map(|item| item.to_string()));
        self.omitted_count += new_items.count();
    }
}

impl TruncatedList {
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn join(&self, separator: &str) -> String {
        match (self.items.join(separator), self.omitted_count) {
            (joined, 0) => joined,
            (joined, omitted_count) => format!("{joined}{separator}and {omitted_count} more"),
        }
    }
}

/// Joins `items` with `separator`, truncated as in [`TruncatedList`].
pub fn join_truncated(items: impl IntoIterator<Item = impl std::fmt::Display>, separator: &str) -> String {
    let mut list = TruncatedList::default();
    list.extend(items);
    list.join(separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transition_time_changes_only_with_status() {
        let to_timestamp = |second| Timestamp::from_second(second).unwrap();
        let mut conditions = Vec::new();
        assert!(apply_update(&mut conditions, READY, &ConditionUpdate::new_false("A", "a"), to_timestamp(1)));
        assert!(!apply_update(&mut conditions, READY, &ConditionUpdate::new_false("A", "a"), to_timestamp(2)));
        assert!(apply_update(&mut conditions, READY, &ConditionUpdate::new_false("B", "b"), to_timestamp(3)));
        assert_eq!(conditions[0].last_transition_time.0, to_timestamp(1));
        assert!(apply_update(&mut conditions, READY, &ConditionUpdate::new_true("C", "c"), to_timestamp(4)));
        assert_eq!((conditions.len(), conditions[0].last_transition_time.0), (1, to_timestamp(4)));
    }

    #[test]
    fn truncation_respects_char_boundaries_and_item_limit() {
        assert_eq!(truncate_message("añb", 2), "a...");
        assert_eq!(join_truncated((0..10).map(|n| n.to_string()), ","), "0,1,2,3,4,5,6,7,and 2 more");
    }
}
