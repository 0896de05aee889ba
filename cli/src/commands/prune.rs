//! `regatta prune`: lists the retained member objects, and deletes them with their data after confirmation.

use crate::{
    binding_watch::{self, BindingWatch},
    hub_options::HubOptions,
    output::{self, Row, StyledOutput, plain_cell},
    poll,
    resource_args::parse_object_argument,
};
use anyhow::{Context, bail, ensure};
use clap::Args;
use multicluster::{
    discovery::DiscoveryCache,
    rest::{ObjectName, RestClient},
};
use regatta_crds::{
    binding::Binding,
    condition::{self, join_truncated},
    retention::RetentionReason,
};
use regatta_propagation::object_key::ObjectKey;
use serde_json::json;
use std::{
    collections::{BTreeSet, HashMap},
    io::{IsTerminal, stdin},
    sync::Arc,
    time::Duration,
};

#[derive(Args)]
pub struct PruneOptions {
    /// Templates such as pvc/data [default: all in the namespace]
    #[arg(value_name = "TYPE/NAME", conflicts_with = "all_namespaces")]
    objects: Vec<String>,
    /// The namespace of the templates [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Include every namespace, and cluster-scoped templates
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Prune only in these clusters
    #[arg(short = 'C', long, visible_alias = "cluster", value_name = "NAMES", value_delimiter = ',')]
    clusters: Vec<String>,
    /// Only list the retained objects
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Delete without a confirmation prompt
    #[arg(short, long)]
    yes: bool,
    /// Timeout for the members to delete the objects
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    hub: HubOptions,
}

pub const RETAINED_COLUMNS: [&str; 4] = ["NAMESPACE", "RETAINED", "CLUSTER", "REASON"];

pub fn format_retained_row(template: &ObjectKey, cluster: &str, reason: RetentionReason) -> Row {
    let name = format!("{}/{}", template.kind.kind.to_lowercase(), template.name);
    vec![plain_cell(&template.namespace), plain_cell(name), plain_cell(cluster), plain_cell(reason.get_description())]
}

/// A binding as it was displayed, with the indexes of the selected entries of `spec.retained`.
struct Selection {
    binding: Arc<Binding>,
    indexes: Vec<usize>,
}

fn confirm_deletion(object_count: usize) -> anyhow::Result<()> {
    ensure!(stdin().is_terminal(), "nothing was deleted: standard input is not a terminal, so pass --yes to confirm");
    eprint!("Delete these copies ({object_count}) and their data? This cannot be undone. Type yes: ");
    let mut input = String::new();
    stdin().read_line(&mut input)?;
    ensure!(input.trim() == "yes", "nothing was deleted");
    Ok(())
}

/// Sets `prune` on the selected entries. Fails if the binding's spec has changed since it was displayed.
async fn request_deletion(hub: &RestClient, Selection { binding, indexes }: &Selection) -> anyhow::Result<()> {
    let mut operations = vec![
        json!({"op": "test", "path": "/metadata/uid", "value": binding.metadata.uid}),
        json!({"op": "test", "path": "/metadata/generation", "value": binding.metadata.generation}),
    ];
    for index in indexes {
        operations.push(json!({"op": "add", "path": format!("/spec/retained/{index}/prune"), "value": true}));
    }
    let template = ObjectKey::from_binding(binding);
    let name = ObjectName::new(&template.namespace, binding.metadata.name.as_deref().unwrap_or_default());
    let response = hub
        .json_patch(&binding_watch::get_binding_api(!template.namespace.is_empty()).object_path(&name), &operations)
        .await;
    response
        .map(drop)
        .with_context(|| format!("cannot prune {template}, whose binding may have changed since it was shown"))
}

/// Returns a message for each selected member object that still exists, and whether any deletion is still pending.
fn list_remaining(selections: &[Selection], current: &[Arc<Binding>]) -> (Vec<String>, bool) {
    let current_by_uid: HashMap<_, _> = current.iter().map(|binding| (&binding.metadata.uid, binding)).collect();
    let mut messages = Vec::new();
    let mut is_pending = false;
    for Selection { binding: displayed, indexes } in selections {
        let Some(binding) = current_by_uid.get(&displayed.metadata.uid) else { continue };
        let template = ObjectKey::from_binding(binding);
        for cluster in indexes.iter().map(|index| &displayed.spec.retained[*index].name) {
            let reason = match binding.spec.get_retained(cluster) {
                None if binding.spec.is_recorded_cluster(cluster) => "it is in use again".to_owned(),
                None => continue,
                Some(entry)
                    if entry.prune == Some(true) || binding.metadata.generation == displayed.metadata.generation =>
                {
                    is_pending = true;
                    let applied = condition::find_by_type(&binding.status.conditions, condition::FULLY_APPLIED);
                    format!(
                        "it is deleted when the member can ({})",
                        applied.map_or("no status", |condition| &condition.message)
                    )
                }
                Some(entry) if entry.reason == RetentionReason::DeletionProtected => {
                    "remove the deletion-protection label from the template and the copy first".to_owned()
                }
                Some(_) => "a workload there still uses it".to_owned(),
            };
            messages.push(format!("{template} in {cluster}: {reason}"));
        }
    }
    (messages, is_pending)
}

pub async fn run(options: &PruneOptions) -> anyhow::Result<()> {
    let hub = options.hub.connect().await?;
    let discovery = DiscoveryCache::default().fetch_updated(&hub).await.context("cannot reach the hub")?;
    let namespace = options.namespace.clone().unwrap_or_else(|| hub.client().default_namespace().to_owned());
    let mut named_templates = Vec::new();
    for argument in &options.objects {
        named_templates.push(parse_object_argument(&discovery, argument, &namespace)?);
    }
    let mut namespaces: BTreeSet<_> = named_templates.iter().map(|key| &key.namespace).collect();
    if namespaces.is_empty() {
        namespaces.insert(&namespace);
    }
    let bindings = BindingWatch::watch_namespaces(&hub, (!options.all_namespaces).then_some(namespaces));

    let mut selections = Vec::new();
    let mut rows = Vec::new();
    for binding in bindings.list().await? {
        let template = ObjectKey::from_binding(&binding);
        if !named_templates.is_empty() && !named_templates.contains(&template) {
            continue;
        }
        let mut indexes = Vec::new();
        for (index, entry) in binding.spec.retained.iter().enumerate() {
            if options.clusters.is_empty() || options.clusters.contains(&entry.name) {
                indexes.push(index);
                rows.push(format_retained_row(&template, &entry.name, entry.reason));
            }
        }
        if !indexes.is_empty() {
            selections.push(Selection { binding, indexes });
        }
    }
    for template in &named_templates {
        let is_selected = selections.iter().any(|selection| ObjectKey::from_binding(&selection.binding) == *template);
        ensure!(is_selected, "{template} has no retained copy in the selected clusters; nothing was deleted");
    }
    let object_count = rows.len();
    if object_count == 0 {
        let scope = if options.all_namespaces { "any namespace".into() } else { format!("namespace {namespace}") };
        return output::print(&format!("No retained copy matches in {scope}.\n"));
    }
    let mut table = StyledOutput::default();
    table.write_table(&RETAINED_COLUMNS, rows);
    table.print()?;
    if options.dry_run {
        return Ok(());
    }
    if !options.yes {
        confirm_deletion(object_count)?;
    }
    for selection in &selections {
        request_deletion(&hub, selection).await?;
    }
    let mut remaining = Vec::new();
    let check_finished = async || {
        let (messages, is_pending) = list_remaining(&selections, &bindings.list().await?);
        remaining = messages;
        Ok((!is_pending).then_some(()))
    };
    poll::wait_until(options.timeout, check_finished).await?;
    output::print(&format!("Deleted {} of {object_count} retained copies.\n", object_count - remaining.len()))?;
    if !remaining.is_empty() {
        bail!("not deleted:\n  {}", join_truncated(remaining, "\n  "));
    }
    Ok(())
}
