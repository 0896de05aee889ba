//! Matches propagation policies with templates.
//!
//! [`selector_index`] finds the resource selectors that match an object. [`claim`] ranks the matching policies and
//! records the selected one in labels and annotations.

pub mod claim;
pub mod selector_index;
