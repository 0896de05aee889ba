//! Kind-specific rules that need no interpreter: pod specs, replica counts, health, retained fields and CRD
//! subresources.

pub mod crd;
pub(crate) mod health;
pub mod missing_status;
pub mod pod_spec;
pub mod replicas;
pub mod retain;
