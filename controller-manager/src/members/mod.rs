//! The registry of member clusters, with each member's connection, informers, capacity and observed status.

mod capacity;
mod member_cluster;
mod pod_usage;
mod registry;
mod status_triggers;

pub use capacity::CapacityState;
pub use member_cluster::{MemberChange, MemberCluster, MemberEvent, ProbeStatus, ScanResult};
pub use registry::MemberRegistry;
pub use status_triggers::{PENDING_STATUS_REQUEUE, STATUS_COALESCE_DELAY, StatusTriggers};
