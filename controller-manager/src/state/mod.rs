//! In-memory stores that several controllers share. Each has one writer, and the others subscribe. A new leader
//! rebuilds them.

pub mod aggregations;
pub mod claims;
pub mod generated_objects;
pub mod restore;
pub mod work_status;
pub mod works;
