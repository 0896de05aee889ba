//! Regatta's controllers. Each reads caches, calls the crates that have no I/O, and writes the difference.
//!
//! A change of a template passes through four controllers, each with a work queue keyed by the template:
//!
//! | Controller | Reads | Writes |
//! |---|---|---|
//! | `binding` | template, policies, overrides, dependents, Clusters | the binding, then the work in `state::works` |
//! | `execution`, one per member | the work, the member object | the member object |
//! | `template_status` | the member objects | the template's status |
//! | `binding_status` | the members' sync statuses | claim metadata, the binding's status, confirmed removals |
//!
//! | Module | Contains |
//! |---|---|
//! | `controllers` | these four and the other controllers; none imports another |
//! | `resources` | what a controller's constructor may take its dependencies from |
//! | `members` | each member's connection, informers, capacity and observed status |
//! | `state` | the in-memory stores that the controllers share |
//! | `runtime` | the runner, and the priority of member writes over status writes |
//! | `metrics`, `health` | the contents of `/metrics` and `/readyz` |
//!
//! Each module imports only those below it, apart from `health`. The hub's caches are in `regatta_informers`. All state
//! lives as long as this process is the leader.

mod controllers;
mod health;
mod members;
mod metrics;
mod options;
mod resources;
mod runtime;
mod state;
#[cfg(test)]
mod tests;

pub use options::Options;

use anyhow::Context as _;
use controllers::cluster_profile;
use health::HealthState;
use k8s_openapi::api::core::v1::Secret;
use kube::core::PartialObjectMeta;
use multicluster::{
    Manager, Probe, Role,
    client::{self, Fence},
    error::format_error,
    panics, process,
    rest::{ApiType, ObjectName, RestClient, build_path},
};
use regatta_crds::{
    cluster::Cluster,
    names::{MIGRATION_SECRET, SYSTEM_NAMESPACE},
    well_known,
};
use regatta_informers::identity;
use resources::SharedResources;
use std::{sync::Arc, time::Duration};

/// The user name with which the controller manager authenticates to the hub. Admission does not validate its writes.
pub const USER: &str = "system:regatta-controller-manager";
pub const LEASE: &str = "regatta-controller-manager";

/// Runs until SIGTERM or SIGINT. Fails if a background task panics.
pub async fn run(options: Options) -> anyhow::Result<()> {
    process::init_logs(options.log_level);
    process::raise_open_file_limit();
    let shutdown = process::terminated()?;
    let config = process::load_local_config(options.kubeconfig.as_deref()).await?;
    let listener =
        process::bind_listener(options.listen).await.with_context(|| format!("cannot listen on {}", options.listen))?;
    let builder = Manager::builder().name(well_known::FIELD_MANAGER).local(config.clone()).probes(listener);
    let manager =
        builder.leader_election(ObjectName::new(SYSTEM_NAMESPACE, LEASE), options.leader_identity.clone()).build()?;
    let health = Arc::new(HealthState::new(config.clone()));
    let fence = manager.fence().unwrap_or_default();
    let hub = RestClient::connect(&config, client::Options { fence: Some(fence.clone()), ..Default::default() })?;

    let manager_clone = manager.clone();
    let probe_health = health.clone();
    let metrics_health = health.clone();
    manager.check(Probe::Readiness, move || {
        if manager_clone.role() == Role::Standby || probe_health.is_ready() {
            Ok(())
        } else {
            Err("waiting for the hub".into())
        }
    });
    manager.page("/metrics", "application/openmetrics-text; version=1.0.0; charset=utf-8", move || {
        metrics_health.render_metrics().unwrap_or_default()
    });
    cluster_profile::start_profile_controller(&manager);
    let shared = Arc::new((hub, fence, options, health));
    manager.while_leading(move || {
        let shared = shared.clone();
        async move { run_as_leader(&shared.0, &shared.1, &shared.2, &shared.3).await }
    });
    manager.run(shutdown).await;
    panics::check_tasks()?;
    tracing::info!("stopped");
    Ok(())
}

#[derive(Debug, thiserror::Error)]
enum NotInstalled {
    #[error("cannot list Clusters: {}", format_error(.0))]
    Clusters(kube::Error),
    #[error("cannot read Secret {MIGRATION_SECRET}: {}", format_error(.0))]
    MigrationSecret(kube::Error),
    #[error("`regatta migrate` has not finished")]
    MigrationInProgress,
}

/// A migration creates its Secret before the Cluster CRD, so the two requests must be made in this order.
async fn check_installed(hub: &RestClient) -> Result<(), NotInstalled> {
    let clusters_path = format!("{}?limit=1", ApiType::of::<Cluster>().collection_path(""));
    hub.get(&clusters_path).await.map_err(NotInstalled::Clusters)?;
    let secret_path = build_path::<Secret>(SYSTEM_NAMESPACE, MIGRATION_SECRET);
    match hub.get_opt::<PartialObjectMeta>(&secret_path).await.map_err(NotInstalled::MigrationSecret)? {
        None => Ok(()),
        Some(_) => Err(NotInstalled::MigrationInProgress),
    }
}

/// Runs the controllers until dropped. Every reconcile is safe to cancel at any point, so no queue is drained.
async fn run_as_leader(hub: &RestClient, fence: &Fence, options: &Options, health: &HealthState) {
    let gap = fence.lease_history().get_latest_gap();
    while let Err(error) = check_installed(hub).await {
        tracing::info!(cause = %error, "waiting for the hub");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let hub_identity = loop {
        match identity::load_or_create_identity(hub, options.hub_id.as_deref()).await {
            Ok(hub_identity) => break hub_identity,
            Err(error) => tracing::error!(cause = %error, "cannot read the hub's identity"),
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    };
    let suspected_restore = state::restore::detect_restore(hub, gap).await;
    let metrics = health.metrics.clone();
    let resources = SharedResources::new(hub.clone(), fence.clone(), hub_identity, suspected_restore, options, metrics);
    let _cancel_on_drop = resources.runner.cancellation.clone().drop_guard();
    health.set_leader_resources(&resources);
    controllers::start_controllers(&resources);
    controllers::start_connection_controllers(&resources, options);
    resources.sync_and_start().await;
    std::future::pending().await
}
