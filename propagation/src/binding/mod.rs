//! Computes the metadata and spec of a (Cluster)ResourceBinding from its template, policy and dependents.
//!
//! [`mode`] decides which kind of binding a template gets, and [`spec`] updates its fields. [`replica_migration`]
//! defers scale-downs until their replacements are healthy. [`dependencies`] maintains `spec.requiredBy`.

pub mod dependencies;
pub mod mode;
pub mod replica_migration;
pub mod spec;
