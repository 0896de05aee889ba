//! `regatta unjoin`: deletes a Cluster, waits for the controller manager to finalize it, and removes the hub's
//! ServiceAccounts from the member.

use crate::{
    membership::{ClusterArgs, service_accounts},
    poll,
};
use anyhow::{Context, bail, ensure};
use clap::Args;
use futures::TryFutureExt;
use k8s_openapi::api::core::v1::Event;
use multicluster::{
    error::{format_error, ignore_status_codes},
    rest::{ApiType, RestClient, build_path, percent_encode},
};
use regatta_crds::{cluster::Cluster, condition::join_truncated, well_known};
use serde_json::json;
use std::time::Duration;

#[derive(Args)]
pub struct UnjoinOptions {
    #[command(flatten)]
    cluster_args: ClusterArgs,
    /// Delete the propagated objects in the cluster instead of leaving them running
    #[arg(long)]
    purge: bool,
    /// Timeout for the hub to finalize the Cluster
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    wait: Duration,
    /// After the timeout, remove the Cluster's finalizers; also continue if the cluster is unreachable
    #[arg(long)]
    force: bool,
}

pub async fn run(options: &UnjoinOptions) -> anyhow::Result<()> {
    let cluster_args = &options.cluster_args;
    let name = &options.cluster_args.name;
    let hub = cluster_args.connect_to_hub().await?;
    let cluster: Option<Cluster> =
        hub.get_opt(&build_path::<Cluster>("", name)).await.context("cannot query the hub")?;
    let mut member = if cluster_args.has_member_kubeconfig() {
        ignore_error_if_forced(cluster_args.connect_to_member().await, options.force)?
    } else {
        None
    };
    // An interrupted unjoin may have deleted the Cluster but not yet the ServiceAccount.
    ensure!(cluster.is_some() || member.is_some(), "the hub has no cluster {name}");
    if let Some(cluster) = &cluster {
        member = member.map(|member| member.verify_id(cluster)).transpose()?;
        let can_purge = !options.purge || cluster.is_ready() || options.force;
        ensure!(
            can_purge,
            "cluster {name} is not Ready, so its copies cannot be deleted; fix that, or unjoin without --purge"
        );
    }
    let expected_outcome = match &cluster {
        None => "the hub had already released it",
        Some(cluster) if !cluster.is_ready() => {
            "it is not Ready, so its copies stay as they are, still marked as this hub's"
        }
        Some(_) if options.purge => "its copies are deleted",
        Some(_) => "its copies keep running, no longer managed",
    };
    if cluster_args.dry_run {
        println!("cluster {name} would be unjoined: {expected_outcome} (dry run)");
        return Ok(());
    }
    let is_finalized = match &cluster {
        Some(cluster) => remove_cluster(&hub, cluster, options).await.context("on the hub")?,
        None => true,
    };
    let left_behind = match &cluster {
        Some(cluster) if is_finalized && cluster.is_ready() => list_objects_left_behind(&hub, cluster).await,
        _ => Vec::new(),
    };
    let outcome = if !is_finalized {
        "it was forcibly removed, so its copies stay as they are".to_owned()
    } else if !left_behind.is_empty() {
        format!("some copies stay as they are:\n  {}", join_truncated(&left_behind, "\n  "))
    } else {
        expected_outcome.to_owned()
    };
    println!("cluster {name} unjoined: {outcome}");
    let namespace = cluster
        .and_then(|cluster| cluster.spec.secret_ref)
        .map_or(cluster_args.cluster_namespace.clone(), |secret| secret.namespace);
    match member {
        Some(member) => {
            let hub_id = crate::membership::find_hub_id(&hub).await?;
            let accounts = service_accounts::build_accounts(&member.client, &namespace, name, hub_id.as_deref());
            let remove_result = service_accounts::claim_tokens(&accounts)
                .and_then(|()| service_accounts::remove_accounts(&accounts, name))
                .await;
            ignore_error_if_forced(
                remove_result.with_context(|| format!("cannot remove the hub's account from cluster {name}")),
                options.force,
            )?;
        }
        None => println!(
            "The hub's account stays in the cluster. To remove it, run: regatta unjoin {name} --cluster-kubeconfig FILE"
        ),
    }
    let is_purge_incomplete = options.purge && !left_behind.is_empty();
    ensure!(
        !is_purge_incomplete || options.force,
        "the purge of cluster {name} is incomplete; delete those copies there"
    );
    Ok(())
}

/// Returns the Event message for each member object that the hub could neither delete nor release, for example because
/// the member failed during the unjoin. Prints a warning if the Events cannot be listed.
async fn list_objects_left_behind(hub: &RestClient, cluster: &Cluster) -> Vec<String> {
    let selector =
        format!("reason=CopyLeftBehind,involvedObject.uid={}", cluster.metadata.uid.as_deref().unwrap_or_default());
    let path =
        format!("{}?fieldSelector={}", ApiType::of::<Event>().collection_path("default"), percent_encode(&selector));
    match hub.list_all::<Event>(&path).await {
        Ok(events) => events.into_iter().filter_map(|event| event.message).collect(),
        Err(error) => {
            eprintln!("warning: cannot check for copies that were left behind: {}", format_error(&error));
            Vec::new()
        }
    }
}

fn ignore_error_if_forced<T>(result: anyhow::Result<T>, force: bool) -> anyhow::Result<Option<T>> {
    match result {
        Err(error) if force => {
            eprintln!("warning: {}", crate::format_error_chain(&error));
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Deletes `cluster`. Returns true if the controller manager finalized it, and false if `--force` removed it.
async fn remove_cluster(hub: &RestClient, cluster: &Cluster, options: &UnjoinOptions) -> anyhow::Result<bool> {
    let name = &options.cluster_args.name;
    let uid = cluster.metadata.uid.as_deref().unwrap_or_default();
    let path = build_path::<Cluster>("", name);
    if cluster.is_purge_requested() != options.purge {
        hub.patch(
            &path,
            &json!({"metadata": {"uid": uid, "annotations": {well_known::PURGE: options.purge.then_some("true")}}}),
        )
        .await?;
    }
    ignore_status_codes(hub.delete(&path, uid, None).await, &[404])?;
    let check_deleted = async || {
        let current = hub.get_opt::<Cluster>(&path).await?;
        let is_deleted = current.is_none_or(|current| current.metadata.uid.as_deref() != Some(uid));
        Ok(is_deleted.then_some(()))
    };
    if poll::wait_until(options.wait, check_deleted).await?.is_some() {
        return Ok(true);
    }
    if !options.force {
        bail!(
            "cluster {name} is still being unjoined; check that regatta-controller-manager runs, and run this again, or add --force"
        );
    }
    ignore_status_codes(hub.patch(&path, &json!({"metadata": {"uid": uid, "finalizers": null}})).await, &[404])?;
    Ok(false)
}
