//! `regatta plan`: shows how applying manifests would change the member objects in each cluster.

mod client_side_apply;
mod conflicts;
mod live;
mod offline;
mod report;

pub use client_side_apply::LAST_APPLIED_ANNOTATION;

use crate::{
    hub_options::HubOptions,
    manifests::{FileOptions, Manifest},
    output::Format,
};
use anyhow::{Context, ensure};
use clap::Args;

use regatta_planner::{changes, dry_run::DryRunResult, indexed_snapshot::IndexedSnapshot, snapshot::Snapshot};
use regatta_propagation::binding::spec::derive_uuid;
use serde_json::{Value, json};
use std::{path::PathBuf, process::ExitCode};

#[derive(Args)]
#[command(mut_arg("paths", |paths| paths.required(true)))]
#[command(after_help = "Exit code: 0 if nothing would change, 1 if something would, 2 on an error.")]
pub struct PlanOptions {
    #[command(flatten)]
    files: FileOptions,
    /// The namespace for objects that do not specify one [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Contact no server, and use only the files and --base. They must include the Clusters
    #[arg(long)]
    offline: bool,
    /// With --offline: a file or directory of the hub's current objects; may be repeated
    #[arg(long, value_name = "FILE", requires = "offline")]
    base: Vec<PathBuf>,
    /// Plan for `kubectl apply --server-side`
    #[arg(long, conflicts_with = "offline")]
    server_side: bool,
    /// Machine-readable output format
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    hub: HubOptions,
}

pub struct PlanResult {
    pub before: IndexedSnapshot,
    pub after: IndexedSnapshot,
    pub dry_run: DryRunResult,
}

/// Runs the hub's admission locally, for use offline or when the hub lacks the object's namespace or kind.
pub fn simulate_admission(manifest: &Manifest, previous: Option<&Value>) -> anyhow::Result<Value> {
    let key = manifest.key();
    let mut object = manifest.object.clone();
    let errors = regatta_apiserver::admit_without_hub(&key.kind, &key.namespace, &mut object, previous);
    let format_errors = || errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ");
    ensure!(errors.is_empty(), "{}: {key} is invalid: {}", manifest.location, format_errors());
    let uid = previous.unwrap_or(&object)["metadata"]["uid"]
        .as_str()
        .map_or_else(|| derive_uuid(&key.to_string()), str::to_owned);
    object["metadata"]["uid"] = uid.into();
    Ok(object)
}

/// Inserts `objects` into `snapshot` as if they were written in this order, after all existing objects.
pub fn simulate_writes<'a>(
    snapshot: &mut Snapshot,
    objects: impl IntoIterator<Item = (&'a Manifest, Value)>,
) -> anyhow::Result<()> {
    for (manifest, mut object) in objects {
        let metadata = &mut object["metadata"];
        metadata["creationTimestamp"] = json!("9000-01-01T00:00:00Z");
        metadata["resourceVersion"] = json!(snapshot.allocate_resource_version());
        insert_object(snapshot, manifest, &object)?;
    }
    Ok(())
}

fn insert_object(snapshot: &mut Snapshot, manifest: &Manifest, object: &Value) -> anyhow::Result<()> {
    // serde's error is discarded, because it could quote Secret data.
    let inserted = snapshot.insert(manifest.api_version(), &manifest.kind().kind, &object.to_string()).ok();
    inserted.with_context(|| {
        format!("{}: {} lacks a field, or has one of the wrong type", manifest.location, manifest.key())
    })
}

pub async fn run(options: &PlanOptions) -> anyhow::Result<ExitCode> {
    let (mut plan_result, loader) = if options.offline {
        (offline::compute_plan(options).await?, None)
    } else {
        let (plan_result, loader) = live::compute_plan(options, options.files.read_manifests()?).await?;
        (plan_result, Some(loader))
    };
    let mut changes = changes::compute_changes(&plan_result.before, &plan_result.after, &plan_result.dry_run).await;
    if let Some(loader) = loader {
        changes = conflicts::resolve_conflicts(&loader, &mut plan_result, changes).await?;
    }
    let report = report::Report::new(&plan_result.dry_run, &changes);
    match options.output {
        Some(format) => format.print(&report)?,
        None => report.format().print()?,
    }
    Ok(ExitCode::from(u8::from(!report.is_empty())))
}
