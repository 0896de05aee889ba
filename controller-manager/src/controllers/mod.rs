//! The controllers. None imports another: they communicate through `state`, `members` and the hub.

mod binding;
mod binding_status;
mod cluster;
pub mod cluster_profile;
mod cluster_registration;
mod cluster_status;
mod execution;
mod hub_webhook;
mod impersonation_rbac;
mod orphan_detector;
mod policy_status;
mod template_status;
mod workload_rebalancer;

use crate::{options::Options, resources::SharedResources};
use std::sync::Arc;

/// Constructs each controller and subscribes it to its events. Its workers start when the hub's caches have synced.
pub fn start_controllers(resources: &Arc<SharedResources>) {
    binding::start_controller(resources);
    binding_status::start_controller(resources);
    cluster::start_controller(resources);
    execution::start_controllers(resources);
    hub_webhook::start_controller(resources);
    impersonation_rbac::start_controller(resources);
    orphan_detector::start_controllers(resources);
    policy_status::start_controller(resources);
    template_status::start_controller(resources);
    workload_rebalancer::start_controller(resources);
}

/// Like [`start_controllers`], for the controllers that open connections to members.
pub fn start_connection_controllers(resources: &Arc<SharedResources>, options: &Options) {
    cluster_registration::start_controller(resources, options);
    cluster_status::start_controllers(resources);
}
