//! Regatta's API types, with their defaulting and validation. This crate performs no I/O.
//!
//! The doc comments of the API types are the CRD descriptions that `kubectl explain` prints.
//!
//! | Module | Contents |
//! |---|---|
//! | [`policy`], [`placement`], [`failover`], [`rollout`], [`drift`], [`retention`] | policies and their settings |
//! | [`binding`], [`work`] | the record and the per-cluster view of a propagated template |
//! | [`cluster`], [`overrides`], [`interpreter`], [`taint_policy`], [`rebalancer`], [`search`] | the other kinds |
//! | [`selector`], [`taint`], [`condition`], [`quantity`], [`compact_json`] | value types that several kinds share |
//! | [`well_known`], [`names`] | well-known labels, annotations, finalizers and object names |
//! | [`defaults`], [`validation`] | admission defaulting and validation |
//! | [`manifests`] | the CustomResourceDefinitions |

#![allow(clippy::duplicated_attributes, reason = "printer columns repeat their types")]

pub mod binding;
pub mod cluster;
pub mod compact_json;
pub mod condition;
pub mod defaults;
pub mod drift;
pub mod failover;
pub mod interpreter;
pub mod manifests;
pub mod names;
pub mod overrides;
pub mod placement;
pub mod policy;
pub mod quantity;
pub mod rebalancer;
pub mod retention;
pub mod rollout;
mod schema;
pub mod search;
pub mod selector;
pub mod taint;
pub mod taint_policy;
pub mod validation;
pub mod well_known;
pub mod work;

/// Labels or annotations.
pub type Labels = std::collections::BTreeMap<String, String>;

/// Splits `apps/v1` into `("apps", "v1")` and `v1` into `("", "v1")`.
pub fn split_api_version(api_version: &str) -> (&str, &str) {
    api_version.split_once('/').unwrap_or(("", api_version))
}

/// Adds `seconds` to `start`, saturating at `Timestamp::MAX`. A negative value counts as 0.
pub fn add_seconds(start: jiff::Timestamp, seconds: i64) -> jiff::Timestamp {
    start.checked_add(jiff::SignedDuration::from_secs(seconds.max(0))).unwrap_or(jiff::Timestamp::MAX)
}
