//! `regatta diff`: compares the live objects in members with their desired state on the hub.

use crate::{
    hub_options::{HubOptions, build_proxy_path},
    output::{Format, HEADING, SUCCESS, StyledOutput, WARNING},
    resource_args::parse_object_argument,
    snapshot_loader::SnapshotLoader,
};
use anyhow::{Context, bail, ensure};
use clap::Args;
use futures::{StreamExt, stream};
use multicluster::{
    discovery::DiscoveryCache,
    error::RequestFailure,
    rest::{ObjectName, RestClient},
};
use regatta_crds::{
    binding::{AggregatedStatusItem, Binding},
    drift::Drift,
};
use regatta_planner::{diff, indexed_snapshot::IndexedSnapshot};
use regatta_propagation::{kinds::retain::RetainRule, member_object::drift, object_key::ObjectKey};
use serde::Serialize;
use serde_json::Value;
use std::process::ExitCode;

#[derive(Args)]
#[command(after_help = "Exit code: 0 if nothing differs, 1 if something does, 2 on an error.")]
pub struct DiffOptions {
    /// Templates such as deployment/web [default: all in the namespace]
    #[arg(value_name = "TYPE/NAME")]
    objects: Vec<String>,
    /// The namespace of the templates [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Include every namespace, and cluster-scoped templates
    #[arg(short = 'A', long, conflicts_with = "objects")]
    all_namespaces: bool,
    /// Compare only these members
    #[arg(short = 'C', long, visible_alias = "cluster", value_name = "NAMES", value_delimiter = ',')]
    clusters: Vec<String>,
    /// Machine-readable output format
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    hub: HubOptions,
}

#[derive(Serialize)]
pub struct Difference {
    template: ObjectKey,
    cluster: String,
    /// The drift that the binding's status reports.
    drift: Option<Drift>,
    /// The diff from the desired object to the live object.
    diff: Option<String>,
    /// The reason why `diff` is `None`.
    note: Option<String>,
}

/// Returns true if `item` reports unreverted drift, or is neither applied nor pinned by a rollout. Only the hub can
/// distinguish drift from changes by a webhook or an autoscaler, so its status selects what to compare.
fn may_differ(item: &AggregatedStatusItem) -> bool {
    let is_pinned = item.get_pinned_message().is_some();
    item.drift.as_ref().is_some_and(|drift| !drift.reverted) || (item.applied != Some(true) && !is_pinned)
}

/// Returns the status items of the clusters to compare. This includes targets without an item, unless the status was
/// truncated, which omits healthy clusters.
fn list_items_to_compare(binding: &Binding) -> Vec<AggregatedStatusItem> {
    let Binding { spec, status, .. } = binding;
    let mut items: Vec<_> = status.aggregated_status.iter().filter(|item| may_differ(item)).cloned().collect();
    let is_truncated =
        status.totals.as_ref().is_some_and(|totals| totals.clusters > status.aggregated_status.len() as i64);
    if !is_truncated {
        for cluster in spec.collect_target_names() {
            if status.get_cluster_status(cluster).is_none() {
                items.push(AggregatedStatusItem { cluster_name: cluster.into(), ..AggregatedStatusItem::default() });
            }
        }
    }
    items
}

/// Compares the template `key` in `indexed_snapshot` with its live objects in `clusters` (all if empty).
pub async fn compute_differences(
    hub: &RestClient,
    discovery: &DiscoveryCache,
    indexed_snapshot: &IndexedSnapshot,
    key: &ObjectKey,
    clusters: &[String],
) -> Vec<Difference> {
    let Some(template) = indexed_snapshot.snapshot.templates.get(key) else { return Vec::new() };
    let Some(binding) = indexed_snapshot.snapshot.get_binding(template) else { return Vec::new() };
    let work = indexed_snapshot.build_desired_work(template, binding).await;
    let mut differences = Vec::new();
    let items = list_items_to_compare(binding);
    for item in items.iter().filter(|item| clusters.is_empty() || clusters.contains(&item.cluster_name)) {
        let cluster = &item.cluster_name;
        let compare = async {
            if let Some(hold_message) = item.get_pinned_message() {
                bail!("{hold_message}, which cannot be shown");
            }
            let mut desired = work.render_content(cluster).with_context(|| {
                item.applied_message.clone().unwrap_or_else(|| "its copy cannot be rendered".into())
            })?;
            let api = crate::resource_args::find_api(discovery, &key.kind, &template.api_version)
                .context("the hub no longer has its kind")?;
            let path = build_proxy_path(cluster) + &api.object_path(&ObjectName::new(&key.namespace, &key.name));
            let live = hub.get_opt::<Value>(&path).await;
            let live = live.map_err(RequestFailure::from)?.context("it does not exist there")?;
            for pointer in binding.spec.get_ignored_paths().iter() {
                RetainRule::Ignored(pointer).remove_retained_field(&mut desired);
            }
            let comparable_live = drift::project_desired_fields(&desired, &live);
            Ok(diff::diff_objects(desired, comparable_live))
        };
        let result: anyhow::Result<String> = compare.await;
        let drift = item.drift.clone().filter(|drift| !drift.reverted);
        if drift.is_some() || !result.as_ref().is_ok_and(String::is_empty) {
            differences.push(Difference {
                template: key.clone(),
                cluster: cluster.clone(),
                drift: drift.map(|drift| *drift),
                note: result.as_ref().err().map(ToString::to_string),
                diff: result.ok(),
            });
        }
    }
    differences
}

fn format_differences(differences: &[Difference]) -> StyledOutput {
    let mut output = StyledOutput::default();
    for Difference { template, cluster, drift, diff, note } in differences {
        output.write_separator();
        output.write_line(
            HEADING,
            format!("{template} in {cluster}{}", drift.as_ref().map(|drift| format!(": {drift}")).unwrap_or_default()),
        );
        if let Some(note) = note {
            output.write_line(WARNING, format!("    {note}"));
        }
        output.write_diff(diff.as_deref().unwrap_or_default());
    }
    if differences.is_empty() {
        output.write_line(SUCCESS, "No copy differs.");
    }
    output
}

pub async fn run(options: &DiffOptions) -> anyhow::Result<ExitCode> {
    let mut loader = SnapshotLoader::open(&options.hub).await?;
    let namespace = if options.all_namespaces {
        String::new()
    } else {
        loader.get_default_namespace(options.namespace.as_ref()).name
    };
    let mut keys = options
        .objects
        .iter()
        .map(|argument| parse_object_argument(&loader.discovery, argument, &namespace))
        .collect::<anyhow::Result<Vec<_>>>()?;
    loader.load_bindings_by_name(&keys).await?;
    loader.load_propagation_inputs(&[namespace.clone()].into()).await?;
    loader.ensure_complete()?;
    for name in &options.clusters {
        ensure!(loader.snapshot.clusters.contains_key(name), "there is no cluster {name:?}");
    }
    for key in &keys {
        ensure!(loader.snapshot.bindings.contains_key(key), "{key} has no binding; `regatta explain` shows the reason");
    }
    if keys.is_empty() {
        let candidates =
            loader.snapshot.bindings.iter().filter(|(_, binding)| !list_items_to_compare(binding).is_empty());
        keys.extend(
            candidates.map(|(key, _)| key.clone()).filter(|key| options.all_namespaces || key.namespace == namespace),
        );
    }
    for key in &keys {
        loader.load_template(key).await?;
    }
    let indexed_snapshot = IndexedSnapshot::new(loader.snapshot, Some(&loader.hub));
    let differences = stream::iter(&keys)
        .map(|key| compute_differences(&loader.hub, &loader.discovery, &indexed_snapshot, key, &options.clusters))
        .buffered(16)
        .concat()
        .await;
    match options.output {
        Some(format) => format.print(&differences)?,
        None => format_differences(&differences).print()?,
    }
    Ok(ExitCode::from(u8::from(!differences.is_empty())))
}
