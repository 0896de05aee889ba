//! Retention of member objects that contain data, after their cluster stops being a target.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DataReclaimPolicy {
    Retain,
    Delete,
}

/// A member object that is retained in a cluster which is no longer a target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RetainedCopy {
    /// The cluster's name.
    pub name: String,
    /// `HoldsData` for a volume claim, volume or snapshot; `OwnsData` for an object whose deletion would
    /// garbage-collect one; `DeletionProtected` for an object with the deletion-protection label.
    pub reason: RetentionReason,
    /// If true, the member object and its data are deleted. `regatta prune` sets it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prune: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RetentionReason {
    HoldsData,
    OwnsData,
    DeletionProtected,
}

impl RetentionReason {
    pub fn get_description(self) -> &'static str {
        match self {
            Self::HoldsData => "it holds data",
            Self::OwnsData => "deleting it would garbage-collect a volume claim or snapshot that it owns",
            Self::DeletionProtected => "it has the deletion-protection label",
        }
    }
}

/// Returns true for the kinds whose deletion destroys stored data.
pub fn is_data_kind(group: &str, kind: &str) -> bool {
    match group {
        "" => matches!(kind, "PersistentVolumeClaim" | "PersistentVolume"),
        SNAPSHOT_GROUP => matches!(kind, "VolumeSnapshot" | "VolumeSnapshotContent"),
        GROUP_SNAPSHOT_GROUP => matches!(kind, "VolumeGroupSnapshot" | "VolumeGroupSnapshotContent"),
        _ => false,
    }
}

const SNAPSHOT_GROUP: &str = "snapshot.storage.k8s.io";
const GROUP_SNAPSHOT_GROUP: &str = "groupsnapshot.storage.k8s.io";

/// The API groups of the kinds that [`is_data_kind`] accepts.
pub const DATA_GROUPS: [&str; 3] = ["", SNAPSHOT_GROUP, GROUP_SNAPSHOT_GROUP];
