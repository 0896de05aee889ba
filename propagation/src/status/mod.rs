//! Computes the statuses on the hub from the statuses in the members.
//!
//! [`observed`] is the state of a template in one cluster. [`binding_status`] summarizes those states in the binding's
//! status, and [`aggregation`] merges them into the template's status.

pub mod aggregation;
pub mod binding_status;
pub mod observed;
