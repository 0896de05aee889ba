//! The propagation logic, as pure functions. The controllers fetch the inputs and write the results.
//!
//! | Module | Responsibility |
//! |---|---|
//! | [`template`] | Parses and sanitizes a hub object, checks its eligibility, and deactivates its effects on the hub |
//! | [`kinds`] | Kind-specific rules: pod specs, replica counts, health, retained fields, CRD subresources |
//! | [`policy`] | Indexes resource selectors, and selects the policy that claims a template |
//! | [`binding`] | Computes a binding's metadata and spec: targets, pending removals, dependencies |
//! | [`overrides`] | Selects and applies override policies |
//! | [`rollout`] | Advances a staged rollout, which assigns a revision to each cluster |
//! | [`work`] | Decides the action for each cluster, and renders the object to apply |
//! | [`member_object`] | The state of an object in a member: field ownership, drift, provenance, deletion rules |
//! | [`status`] | Aggregates the members' statuses into the binding's status and the template's status |
//! | [`limits`] | Bounds the size of objects and the cost of rendering |
//! | [`object_key`], [`hub_identity`] | Identify a template and a hub |
//! | [`json`], [`yaml`] | Parsing and accessor utilities |

pub mod binding;
#[cfg(test)]
mod fixtures;
pub mod hub_identity;
mod interner;
pub mod json;
pub mod kinds;
pub mod limits;
pub mod member_object;
pub mod object_key;
pub mod overrides;
pub mod policy;
pub mod rollout;
pub mod status;
pub mod template;
pub mod work;
pub mod yaml;
