//! The handlers of the resources that this server serves.

pub mod search;
pub mod version_conversion;
pub mod work;
