//! `regatta status`: prints the problems, the clusters, and the state of each workload in each cluster.

use super::prune::{RETAINED_COLUMNS, format_retained_row};
use crate::{
    hub_options::HubOptions,
    output::{FAILURE, Format, HEADING, PLAIN, Row, SUCCESS, StyledOutput, WARNING, plain_cell},
    snapshot_loader::SnapshotLoader,
};
use anstyle::Style;
use anyhow::ensure;
use clap::Args;
use regatta_crds::{
    binding::{AggregatedStatusItem, Binding},
    cluster::{Cluster, ResourceSummary},
    condition::{self, join_truncated},
    quantity::ResourceList,
    retention::RetentionReason,
};
use regatta_planner::{
    explanation::{self, Problem},
    snapshot::Snapshot,
};
use regatta_propagation::{kinds::pod_spec, object_key::ObjectKey};
use serde::Serialize;
use std::collections::BTreeMap;

/// The number of cluster columns that fit a terminal.
const MAX_COLUMNS: usize = 8;
const MAX_PROBLEMS: usize = 20;

#[derive(Args)]
pub struct StatusOptions {
    /// Show only this namespace [default: all]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Show every namespace, which is the default
    #[arg(short = 'A', long, hide = true)]
    all_namespaces: bool,
    /// Show only these clusters
    #[arg(short = 'C', long, visible_alias = "cluster", value_name = "NAMES", value_delimiter = ',')]
    clusters: Vec<String>,
    /// Show every template, not only workloads and those with a problem
    #[arg(long)]
    all: bool,
    /// Output format. `wide` shows all clusters and all problems
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json", "yaml", "wide"])]
    output: Option<String>,
    #[command(flatten)]
    hub: HubOptions,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ClusterSummary<'a> {
    name: &'a str,
    ready: bool,
    version: Option<&'a str>,
    nodes: Option<i32>,
    ready_nodes: Option<i32>,
    /// In cores and bytes, if the member has nodes. `allocated` is known only while a policy needs capacity data.
    allocatable: BTreeMap<&'a str, f64>,
    allocated: BTreeMap<&'a str, f64>,
    copies: usize,
    taints: Vec<String>,
    problems: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PlacementStatus {
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    replicas: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ready_replicas: Option<i64>,
}

#[derive(Serialize)]
struct TemplateSummary<'a> {
    template: &'a ObjectKey,
    workload: bool,
    clusters: BTreeMap<&'a str, PlacementStatus>,
    problems: Vec<Problem>,
    /// The state of the latest rollout, unless it has succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    rollout: Option<String>,
}

#[derive(Serialize)]
pub struct StatusReport<'a> {
    clusters: Vec<ClusterSummary<'a>>,
    /// Sorted so that templates with problems come first.
    templates: Vec<TemplateSummary<'a>>,
    retained: Vec<RetainedObject<'a>>,
}

#[derive(Serialize)]
struct RetainedObject<'a> {
    template: &'a ObjectKey,
    cluster: &'a str,
    reason: RetentionReason,
}

pub fn get_state_style(state: &str) -> Style {
    match state {
        "Healthy" => SUCCESS,
        "Unhealthy" | "NotApplied" => FAILURE,
        "-" => PLAIN,
        _ => WARNING,
    }
}

fn summarize_cluster(cluster: &Cluster, object_count: usize) -> ClusterSummary<'_> {
    let status = cluster.status.as_ref();
    let find_condition = |type_| condition::find_by_type(cluster.get_conditions(), type_);
    let get_quantities = |select_list: fn(&ResourceSummary) -> &ResourceList| {
        let list = status.and_then(|status| status.resource_summary.as_ref()).map(select_list);
        ["cpu", "memory"].into_iter().filter_map(|name| Some((name, list?.get(name)?.as_f64()))).collect()
    };
    let nodes = status.and_then(|status| status.node_summary.as_ref());
    let not_ready_message = (!cluster.is_ready()).then(|| {
        format!(
            "not Ready: {}",
            find_condition(condition::READY).map_or("it has no status yet", |ready| &ready.message)
        )
    });
    let paused = find_condition(condition::EVICTION_PAUSED)
        .filter(|_| condition::is_true(cluster.get_conditions(), condition::EVICTION_PAUSED));
    let problems = [
        not_ready_message,
        paused.map(|paused| paused.message.clone()),
        cluster.is_terminating().then(|| "it is being unjoined".into()),
    ];
    ClusterSummary {
        name: cluster.get_name(),
        ready: cluster.is_ready(),
        version: status.and_then(|status| status.kubernetes_version.as_deref()),
        nodes: nodes.and_then(|nodes| nodes.total_num),
        ready_nodes: nodes.and_then(|nodes| nodes.ready_num),
        allocatable: get_quantities(|summary| &summary.allocatable),
        allocated: get_quantities(|summary| &summary.allocated),
        copies: object_count,
        taints: cluster.spec.taints.iter().map(ToString::to_string).collect(),
        problems: problems.into_iter().flatten().collect(),
    }
}

fn get_placement_status(binding: &Binding, cluster: &str) -> Option<PlacementStatus> {
    let state = explanation::get_cluster_state(binding, cluster)?;
    let status = binding.status.get_cluster_status(cluster).map(AggregatedStatusItem::parse_status).unwrap_or_default();
    let get_count = |fields: [&str; 2]| fields.iter().find_map(|field| status[field].as_i64());
    let has_replica_counts =
        matches!(state, "Healthy" | "Unhealthy") && !ObjectKey::from_binding(binding).kind.is_job();
    let replicas = get_count(["desiredNumberScheduled", "replicas"])
        .max(binding.spec.get_replicas_in(cluster).map(i64::from).filter(|_| state != "Healthy"));
    let replicas = replicas.filter(|_| has_replica_counts);
    Some(PlacementStatus {
        state,
        replicas,
        ready_replicas: replicas.map(|_| get_count(["numberReady", "readyReplicas"]).unwrap_or(0)),
    })
}

impl<'a> StatusReport<'a> {
    /// Builds the report for `selected_clusters`, or for all clusters if it is empty.
    pub fn new(snapshot: &'a Snapshot, selected_clusters: &[String], show_all: bool) -> Self {
        let is_selected =
            |name: &str| selected_clusters.is_empty() || selected_clusters.iter().any(|selected| selected == name);
        let mut object_counts = BTreeMap::<&str, usize>::new();
        let mut templates = Vec::new();
        let mut retained = Vec::new();
        for (template, binding) in &snapshot.bindings {
            for entry in binding.spec.retained.iter().filter(|entry| is_selected(&entry.name)) {
                retained.push(RetainedObject { template, cluster: &entry.name, reason: entry.reason });
            }
            let recorded = binding.spec.iter_recorded_clusters().filter(|name| is_selected(name));
            let clusters: BTreeMap<_, _> =
                recorded.filter_map(|name| Some((name, get_placement_status(binding, name)?))).collect();
            for name in clusters.keys() {
                *object_counts.entry(name).or_default() += 1;
            }
            // A cluster that is not Ready is reported once, not for each of its objects.
            let is_ready = |name: &String| snapshot.clusters.get(name).is_none_or(|cluster| cluster.is_ready());
            let mut problems = explanation::list_problems(binding);
            problems.retain(|problem| problem.cluster.as_ref().is_none_or(|name| is_selected(name) && is_ready(name)));
            let is_workload = binding.spec.is_workload() || pod_spec::get_pod_spec_pointer(&template.kind).is_some();
            if !problems.is_empty() || ((show_all || is_workload) && !clusters.is_empty()) {
                let latest = binding
                    .spec
                    .rollout
                    .as_ref()
                    .and_then(|rollout| rollout.get_latest_revision())
                    .filter(|latest| latest.phase != regatta_crds::rollout::RevisionPhase::Succeeded);
                templates.push(TemplateSummary {
                    template,
                    workload: is_workload,
                    clusters,
                    problems,
                    rollout: latest.map(regatta_propagation::rollout::format_revision),
                });
            }
        }
        templates.sort_by_key(|summary| {
            (summary.problems.is_empty(), summary.clusters.values().all(|placement| placement.state == "Healthy"))
        });
        let selected = snapshot.clusters.values().filter(|cluster| is_selected(cluster.get_name()));
        Self {
            clusters: selected
                .map(|cluster| summarize_cluster(cluster, object_counts.get(cluster.get_name()).copied().unwrap_or(0)))
                .collect(),
            templates,
            retained,
        }
    }

    fn write_problems(&self, output: &mut StyledOutput, max_count: usize) {
        let cluster_problems = self
            .clusters
            .iter()
            .flat_map(|cluster| cluster.problems.iter().map(|problem| format!("Cluster {}: {problem}", cluster.name)));
        let template_problems = self.templates.iter().flat_map(|summary| {
            let mut clusters_by_cause = BTreeMap::<&str, Vec<_>>::new();
            for problem in &summary.problems {
                clusters_by_cause.entry(&problem.cause).or_default().extend(&problem.cluster);
            }
            let format_clusters = |clusters: Vec<_>| {
                if clusters.is_empty() { String::new() } else { format!(" in {}", join_truncated(clusters, ", ")) }
            };
            clusters_by_cause
                .into_iter()
                .map(move |(cause, clusters)| format!("{}{}: {cause}", summary.template, format_clusters(clusters)))
        });
        let problems: Vec<_> = cluster_problems.chain(template_problems).collect();
        if problems.is_empty() {
            return output.write_line(
                SUCCESS,
                if self.clusters.is_empty() && self.templates.is_empty() {
                    "There are no clusters; `regatta join` adds one."
                } else {
                    "Nothing is wrong."
                },
            );
        }
        output.write_line(HEADING, "Problems (`regatta explain TYPE/NAME` says what to do):");
        for problem in problems.iter().take(max_count) {
            output.write_line(FAILURE, format!("  {problem}"));
        }
        if problems.len() > max_count {
            output.write_line(PLAIN, format!("  and {} more; -o wide shows all", problems.len() - max_count));
        }
    }

    /// Returns up to `max_count` clusters for the table's columns, preferring those with the most unhealthy objects.
    fn select_columns(&self, max_count: usize) -> Vec<&'a str> {
        let mut unhealthy_counts = BTreeMap::<&str, usize>::new();
        for (name, placement) in self.templates.iter().flat_map(|summary| &summary.clusters) {
            *unhealthy_counts.entry(name).or_default() += usize::from(placement.state != "Healthy");
        }
        let mut names: Vec<_> = unhealthy_counts.keys().copied().collect();
        names.sort_by_key(|name| std::cmp::Reverse(unhealthy_counts.get(name)));
        names.truncate(max_count);
        names.sort_unstable();
        names
    }

    fn format(&self, is_wide: bool) -> StyledOutput {
        let mut output = StyledOutput::default();
        self.write_problems(&mut output, if is_wide { usize::MAX } else { MAX_PROBLEMS });
        let format_cluster_row = |cluster: &ClusterSummary| -> Row {
            let ready = if cluster.ready { (SUCCESS, "True".into()) } else { (FAILURE, "False".into()) };
            let nodes = format!("{}/{}", cluster.ready_nodes.unwrap_or(0), cluster.nodes.unwrap_or(0));
            vec![
                plain_cell(cluster.name),
                ready,
                plain_cell(cluster.version.unwrap_or("-")),
                plain_cell(nodes),
                plain_cell(cluster.copies),
                plain_cell(cluster.taints.join(",")),
            ]
        };
        output.write_table(
            &["CLUSTER", "READY", "VERSION", "NODES", "COPIES", "TAINTS"],
            self.clusters.iter().map(format_cluster_row).collect(),
        );

        let all_columns = self.select_columns(usize::MAX);
        let columns = self.select_columns(if is_wide { usize::MAX } else { MAX_COLUMNS });
        let format_template_row = |TemplateSummary { template, clusters, .. }: &TemplateSummary| -> Row {
            let healthy_count = clusters.values().filter(|placement| placement.state == "Healthy").count();
            let expected_count = clusters.values().filter(|placement| placement.state != "Retained").count();
            let style = if healthy_count == expected_count && healthy_count > 0 { SUCCESS } else { FAILURE };
            let cells = columns.iter().map(|name| match clusters.get(name) {
                Some(PlacementStatus { state, replicas: Some(total), ready_replicas: Some(ready) }) => (
                    get_state_style(state),
                    format!("{ready}/{total}{}", if *state == "Healthy" { "" } else { " Unhealthy" }),
                ),
                Some(PlacementStatus { state, .. }) => (get_state_style(state), (*state).into()),
                None => plain_cell("-"),
            });
            let name = format!("{}/{}", template.kind.kind.to_lowercase(), template.name);
            [plain_cell(&template.namespace), plain_cell(name), (style, format!("{healthy_count}/{expected_count}"))]
                .into_iter()
                .chain(cells)
                .collect()
        };
        output.write_table(
            &[&["NAMESPACE", "NAME", "HEALTHY"], &columns[..]].concat(),
            self.templates.iter().map(format_template_row).collect(),
        );
        if all_columns.len() > columns.len() {
            output.write_line(
                PLAIN,
                format!(
                    "{} more clusters are counted in HEALTHY; -C or -o wide shows them.",
                    all_columns.len() - columns.len()
                ),
            );
        }
        let retained_rows =
            self.retained.iter().map(|summary| format_retained_row(summary.template, summary.cluster, summary.reason));
        output.write_table(&RETAINED_COLUMNS, retained_rows.collect());
        if !self.retained.is_empty() {
            output.write_line(
                PLAIN,
                "A retained copy is used again if its cluster becomes a target. `regatta prune` deletes it.",
            );
        }
        output
    }
}

pub async fn run(options: &StatusOptions) -> anyhow::Result<()> {
    let mut loader = SnapshotLoader::open(&options.hub).await?;
    let namespace = if options.all_namespaces { None } else { options.namespace.clone() };
    let mut kinds = vec!["cluster/Cluster", "work/ResourceBinding"];
    if namespace.is_none() {
        kinds.push("work/ClusterResourceBinding");
    }
    loader.load_regatta_kinds(&kinds, &[namespace.unwrap_or_default()].into()).await?;
    // A tenant may have permission to list the bindings of a namespace, but not the Clusters.
    match &loader.list_errors[..] {
        [error] if loader.is_complete_except_clusters() && !loader.snapshot.bindings.is_empty() => {
            eprintln!("warning: {error}")
        }
        _ => loader.ensure_complete()?,
    }
    for name in &options.clusters {
        ensure!(
            loader.snapshot.clusters.contains_key(name) || !loader.list_errors.is_empty(),
            "there is no cluster {name:?}"
        );
    }
    let report = StatusReport::new(&loader.snapshot, &options.clusters, options.all);
    match options.output.as_deref() {
        Some("json") => Format::Json.print(&report),
        Some("yaml") => Format::Yaml.print(&report),
        wide => report.format(wide.is_some()).print(),
    }
}
