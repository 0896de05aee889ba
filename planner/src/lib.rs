//! Computes the desired member objects from a hub's objects. Its only I/O is calling interpreter scripts and webhooks.
//! The controllers, the Work view, `plan` and `explain` share this code so that their results agree.
//!
//! | Module | Responsibility |
//! |---|---|
//! | [`claim`] | the policy that claims a template |
//! | [`compute_binding`] | a template's binding, from its claim to its recorded targets |
//! | [`workload_info`] | a template's replica count, resource requirements and dependencies |
//! | [`render`] | each cluster's patch over the template |
//! | [`revision`] | stored revisions of a template, and their rendering |
//! | [`snapshot`], [`indexed_snapshot`] | a point-in-time set of a hub's objects, and indexes over it |
//! | [`dry_run`], `estimate` | the bindings that the controllers would compute after a change |
//! | [`changes`], [`diff`] | the resulting changes to member objects |
//! | [`explanation`], [`selector_diagnostics`], `remediation` | placement reasons, selector mismatches and fixes |

pub mod changes;
pub mod claim;
pub mod compute_binding;
pub mod diff;
pub mod dry_run;
mod estimate;
pub mod explanation;
pub mod indexed_snapshot;
mod remediation;
pub mod render;
pub mod revision;
pub mod selector_diagnostics;
pub mod snapshot;
pub mod workload_info;
