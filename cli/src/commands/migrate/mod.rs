//! `regatta migrate`: converts a Karmada hub to a Regatta hub in place.
//!
//! It writes only to the hub. The controller manager then adopts each member object that has its template's UID.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `unsupported` | finds features in use that Regatta does not support |
//! | `work_diff` | compares Regatta's rendered objects with Karmada's Works |
//! | `verify_stopped` | verifies that Karmada's controllers have stopped |
//! | `aggregated_objects` | backs up and recreates the objects of Karmada's aggregated APIs |
//! | `steps` | runs the migration steps in order |

mod aggregated_objects;
mod steps;
mod unsupported;
mod verify_stopped;
mod work_diff;

use crate::{
    hub_options::HubOptions,
    install::{init, preflight},
    output::{self, StyledOutput},
    snapshot_loader::SnapshotLoader,
};
use anyhow::{Context, ensure};
use clap::Args;
use multicluster::rest::RestClient;
use regatta_propagation::json::get_str;
use serde_json::Value;
use std::time::Duration;

#[derive(Args)]
pub struct MigrateOptions {
    #[command(flatten)]
    hub: HubOptions,
    #[command(flatten)]
    apiserver: init::ApiserverOptions,
    /// Only print the report. Karmada may keep running
    #[arg(long)]
    dry_run: bool,
    /// Proceed even if the report shows that Regatta would change or delete member objects
    #[arg(long)]
    accept_changes: bool,
    /// Timeout for each of Regatta's servers to become ready; 0s does not wait
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = humantime::parse_duration)]
    wait: Duration,
}

/// Lists `collection`. Returns an empty list if the hub does not serve it.
async fn list_objects(hub: &RestClient, collection: &str) -> anyhow::Result<Vec<Value>> {
    let list_result = multicluster::error::ignore_status_codes(hub.list_all(collection).await, &[404]);
    Ok(list_result.with_context(|| format!("cannot list {collection}"))?.unwrap_or_default())
}

async fn delete_object(hub: &RestClient, path: &str) -> kube::Result<()> {
    let Some(existing) = hub.get_opt::<Value>(path).await? else { return Ok(()) };
    multicluster::error::ignore_status_codes(
        hub.delete(path, get_str(&existing["metadata"]["uid"]), None).await,
        &[404, 409],
    )
    .map(drop)
}

/// Prints the report, and fails if there are blockers or changes that the user has not accepted.
async fn report_and_validate(options: &MigrateOptions) -> anyhow::Result<()> {
    let mut loader = SnapshotLoader::open(&options.hub).await?;
    let mut blockers = unsupported::list_blockers(&loader.hub, &loader.discovery).await?;
    let report = work_diff::compute_report(&mut loader).await?;
    blockers.extend(
        unsupported::list_missing_interpreters(&loader.snapshot).into_iter().chain(report.blockers.iter().cloned()),
    );

    let mut text = StyledOutput::default();
    let snapshot = &loader.snapshot;
    let cluster_count = snapshot.clusters.len();
    let policy_count = snapshot.policies.len() + snapshot.overrides.len();
    let binding_count = snapshot.bindings.len();
    text.write_line(output::HEADING, "On the hub");
    text.write_line(output::PLAIN, format!("  {policy_count} policies and {binding_count} bindings stay"));
    text.write_line(output::PLAIN, format!("  {cluster_count} Clusters are recreated, with their existing Secrets"));
    text.write_line(
        output::PLAIN,
        format!("  {} stored Works are deleted, as are Karmada's webhooks and its unused CRDs", report.work_count),
    );
    text.write_separator();
    text.write_line(output::HEADING, "In the members");
    text.write_line(output::PLAIN, format!("  {} copies are adopted as they are", report.unchanged_count));
    for change in &report.changes {
        text.write_line(
            if change.is_harmless { output::PLAIN } else { output::WARNING },
            format!("  {}", change.summary),
        );
        text.write_diff(&change.diff);
    }
    if !blockers.is_empty() {
        text.write_separator();
        text.write_line(output::HEADING, "Blockers");
        for blocker in &blockers {
            text.write_line(output::FAILURE, format!("  {blocker}"));
        }
    }
    text.print()?;
    ensure!(blockers.is_empty(), "nothing was changed, because of the blockers");
    let is_accepted = options.accept_changes || report.changes.iter().all(|change| change.is_harmless);
    ensure!(
        is_accepted,
        "nothing was changed: some copies would be changed or deleted. Adjust their policies, or add --accept-changes"
    );
    Ok(())
}

pub async fn run(options: &MigrateOptions) -> anyhow::Result<()> {
    let apiserver = options.apiserver.load()?;
    let hub = options.hub.connect().await?;
    let is_in_progress = preflight::is_being_migrated(&hub).await.context("cannot reach the hub")?;
    let has_works = preflight::is_karmada_hub(&hub).await?;
    if !is_in_progress && !has_works {
        ensure!(init::get_installed_version(&hub).await?.is_some(), "this is not a Karmada hub; check --context");
        println!("the hub is Regatta's already");
        return Ok(());
    }
    if is_in_progress {
        println!("an earlier takeover is unfinished");
    } else {
        report_and_validate(options).await?;
    }
    if options.dry_run {
        return Ok(());
    }
    let apiserver = apiserver.context("to continue, add --apiserver-url and --apiserver-ca-file")?;
    if has_works {
        verify_stopped::verify_karmada_stopped(&hub).await?;
    }
    steps::run_steps(&hub, &apiserver, options.wait).await?;
    println!(
        "the hub is Regatta's now. Stop what is left of Karmada, apart from the hub's etcd and its two Kubernetes servers"
    );
    Ok(())
}
