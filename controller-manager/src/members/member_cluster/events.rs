//! The events that concern one member.

use super::MemberCluster;
use multicluster::queue::Priority;
use regatta_propagation::{member_object::MemberObject, object_key::ObjectKey};
use std::sync::Arc;

pub struct MemberEvent {
    pub member: Arc<MemberCluster>,
    pub change: MemberChange,
}

pub enum MemberChange {
    /// A probe or a check of the settings has ended; see [`MemberCluster::get_probe_status`].
    ProbeStatus {
        has_new_readiness: bool,
    },
    /// The connection was set or cleared. The keys are those that are recorded for the member.
    Connection(Vec<ObjectKey>),
    /// Something other than their works has changed that may affect the sync of these keys, or fix its failure.
    ResyncRequested(Vec<ObjectKey>),
    /// The work or the tombstone of this key has changed, or something that its sync waits for.
    SyncRequested(ObjectKey, Priority),
    /// A managed object was added, updated, or removed (`None`).
    Object(ObjectKey, Option<Arc<MemberObject>>),
    /// An autoscaler of this key was added, changed or removed.
    Autoscaler(ObjectKey),
    NamespaceCreated(ObjectKey),
    /// The entry of `key` in [`MemberCluster::work_status`] has changed.
    SyncStatus {
        key: ObjectKey,
        is_or_was_failed: bool,
    },
    /// The result of the scan for orphans has changed.
    ScanResult,
}
