//! The ClusterRole and ClusterRoleBinding that let a member's impersonator ServiceAccount impersonate the subjects that
//! the hub's RBAC authorizes for that member's proxy.
//!
//! The controller manager syncs them when the hub's RBAC changes. The API server does so before it proxies a request,
//! because only then are the members of an authorized group known.

mod proxy_access;
mod role;
mod subjects;

pub use proxy_access::ProxyAccessInformer;
pub use role::{SyncedRole, delete_role, sync_role};
pub use subjects::Subjects;

/// The assumed maximum lag between a write of RBAC objects and its effect on a watch or an authorizer.
pub const MAX_WATCH_LAG: std::time::Duration = std::time::Duration::from_secs(2);
