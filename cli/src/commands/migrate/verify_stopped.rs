//! Verifies that Karmada's controllers have stopped. A running one could react to the deletion of the Works by deleting
//! the member objects.

use crate::{lease, poll};
use anyhow::{Context, ensure};
use futures::future::try_join_all;
use multicluster::rest::{ApiType, RestClient, build_path, parse_response};
use regatta_crds::{names::SYSTEM_NAMESPACE, rebalancer::WorkloadRebalancer};
use serde_json::{Value, json};
use std::time::Duration;

/// Karmada renews its Leases every 2 s.
const ACTIVITY_TIMEOUT: Duration = Duration::from_secs(5);
const KARMADA_COMPONENTS: [&str; 3] = ["karmada-controller-manager", "karmada-scheduler", "karmada-descheduler"];

/// Detects a controller manager that runs without leader election. It creates a WorkloadRebalancer for a nonexistent
/// workload, which has no effect except that the controller writes its status.
async fn is_rebalancer_reconciled(hub: &RestClient) -> anyhow::Result<bool> {
    let api = ApiType::of::<WorkloadRebalancer>();
    let name = "regatta-migration-check";
    let workload = json!({"apiVersion": "v1", "kind": "ConfigMap", "namespace": SYSTEM_NAMESPACE, "name": name});
    let rebalancer = json!({"apiVersion": api.api_version(), "kind": api.kind, "metadata": {"name": name}, "spec": {"workloads": [workload]}});
    let path = build_path::<WorkloadRebalancer>("", name);
    let delete_rebalancer = || super::delete_object(hub, &path);
    delete_rebalancer().await?;
    hub.create(&api.collection_path(""), &rebalancer).await.context("cannot determine whether Karmada still runs")?;
    let check_status = async || Ok(parse_response::<Value>(&hub.get(&path).await?)?.get("status").map(drop));
    let poll_result = poll::wait_until(ACTIVITY_TIMEOUT, check_status).await;
    delete_rebalancer().await?;
    Ok(poll_result?.is_some())
}

pub async fn verify_karmada_stopped(hub: &RestClient) -> anyhow::Result<()> {
    let find_leader = async |component| {
        let is_renewed = lease::is_lease_renewed(hub, SYSTEM_NAMESPACE, component, ACTIVITY_TIMEOUT)
            .await
            .with_context(|| format!("cannot determine whether {component} still runs"))?;
        anyhow::Ok(is_renewed.then_some(component))
    };
    let (leaders, is_reconciled) =
        tokio::join!(try_join_all(KARMADA_COMPONENTS.map(find_leader)), is_rebalancer_reconciled(hub));
    let leaders = leaders?;
    let running = if is_reconciled? { Some(KARMADA_COMPONENTS[0]) } else { leaders.into_iter().flatten().next() };
    ensure!(
        running.is_none(),
        "{} still runs; stop Karmada's controller manager, scheduler and descheduler, and run this again",
        running.unwrap_or_default()
    );
    Ok(())
}
