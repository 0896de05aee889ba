//! The reasons for which a member object receives no writes.

use regatta_crds::binding::AppliedReason;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SkipReason {
    /// The template is deleted, but an earlier revision of a workload in the cluster uses the member object.
    StillUsed,
    ClusterTerminating,
    Retained,
    Unclaimed,
    Suspended,
    InactiveDependents,
    ReportOnly,
    DeletionSuppressed,
    /// An eviction with `purgeMode: Directly` has not deleted the previous member object yet.
    EvictionPending,
}

impl SkipReason {
    pub fn get_message(self) -> &'static str {
        match self {
            Self::StillUsed => "an earlier version of a workload that may still run there uses it",
            Self::ClusterTerminating => "the cluster is being unjoined",
            Self::Retained => "retained for its data; `regatta prune` deletes it",
            Self::Unclaimed => "frozen: no policy covers the template",
            Self::Suspended => "dispatching is suspended",
            Self::InactiveDependents => {
                "each workload that uses it there is suspended, frozen or retained, or has no propagateDeps"
            }
            Self::ReportOnly => "driftPolicy.mode is ReportOnly, so nothing is written",
            Self::DeletionSuppressed => "its eviction task has suppressDeletion",
            Self::EvictionPending => "purgeMode is Directly, and the old copy's deletion is not confirmed yet",
        }
    }

    pub fn to_applied_reason(self) -> AppliedReason {
        match self {
            Self::StillUsed => AppliedReason::StillUsed,
            Self::Unclaimed => AppliedReason::Unclaimed,
            Self::Suspended => AppliedReason::Suspended,
            Self::ReportOnly => AppliedReason::ReportOnly,
            Self::ClusterTerminating
            | Self::Retained
            | Self::InactiveDependents
            | Self::DeletionSuppressed
            | Self::EvictionPending => AppliedReason::Waiting,
        }
    }
}
