//! Drift policies, and the drift that is detected in member objects.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How changes that are made to a member object in its cluster are handled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DriftPolicy {
    /// `Revert` restores the hub's values. `Hold` leaves the changes until the next change on the hub. `ReportOnly`
    /// never writes a member object.
    #[serde(default)]
    pub mode: DriftMode,
    /// JSON pointers to fields that are set on creation, and are managed by the member cluster afterwards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub ignored_paths: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DriftMode {
    #[default]
    Revert,
    Hold,
    ReportOnly,
}

/// The current or most recent difference between a member object and its desired state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Drift {
    /// JSON pointers to the first 20 fields that differ.
    pub paths: Vec<String>,
    /// The field managers that changed these fields. Kubernetes does not record the manager that removes a field.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub managers: Vec<String>,
    /// True if the hub's values have been restored.
    pub reverted: bool,
}

impl std::fmt::Display for Drift {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "drift at {}", crate::condition::join_truncated(&self.paths, ", "))?;
        if self.managers.is_empty() { Ok(()) } else { write!(f, ", by {}", self.managers.join(", ")) }
    }
}
