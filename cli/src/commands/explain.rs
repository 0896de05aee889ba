//! `regatta explain`: prints the policy claim, scheduling decision and problems of one template.

use super::status::get_state_style;
use crate::{
    hub_options::HubOptions,
    output::{FAILURE, Format, HEADING, PLAIN, SUCCESS, StyledOutput, WARNING, plain_cell},
    resource_args::{KnownKinds, parse_object_argument},
    snapshot_loader::SnapshotLoader,
};
use anyhow::{Context, ensure};
use clap::Args;
use regatta_planner::{
    explanation::{ClusterExplanation, Explanation, RejectedPolicy},
    indexed_snapshot::IndexedSnapshot,
};
use regatta_propagation::{object_key::ObjectKey, template::eligibility};

#[derive(Args)]
pub struct ExplainOptions {
    /// An object on the hub, as deployment/web or deployment web
    #[arg(value_name = "TYPE/NAME", required = true, num_args = 1..=2)]
    object: Vec<String>,
    /// The namespace of the object [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Machine-readable output format
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    hub: HubOptions,
}

fn format_explanation(explanation: &Explanation) -> StyledOutput {
    let mut output = StyledOutput::default();
    output.write_line(HEADING, explanation.template.to_string());
    output.write_line(PLAIN, format!("{}.", explanation.claim));
    for problem in &explanation.problems {
        output.write_separator();
        let prefix = match &problem.cluster {
            Some(cluster) => format!("Stuck in {cluster}: "),
            None => "Stuck: ".to_owned(),
        };
        output.write_line(FAILURE, format!("{prefix}{}", problem.cause));
        output.write_line(PLAIN, format!("  {}.", problem.advice));
    }
    let format_row = |ClusterExplanation { name, chosen, reason, overrides, state }: &ClusterExplanation| {
        let chosen = if *chosen { (SUCCESS, "yes".into()) } else { plain_cell("no") };
        let state = state.unwrap_or("-");
        let overrides = if overrides.is_empty() { "-".into() } else { overrides.join(", ") };
        vec![
            plain_cell(name),
            chosen,
            (get_state_style(state), state.into()),
            plain_cell(overrides),
            plain_cell(reason),
        ]
    };
    output.write_table(
        &["CLUSTER", "CHOSEN", "STATE", "OVERRIDES", "WHY"],
        explanation.clusters.iter().map(format_row).collect(),
    );
    let format_rows = |rejected_policies: &[RejectedPolicy]| {
        rejected_policies
            .iter()
            .map(|rejected| vec![(WARNING, rejected.policy.clone()), plain_cell(&rejected.reason)])
            .collect()
    };
    output.write_table(&["LOST THE CLAIM", "WHY"], format_rows(&explanation.lost));
    output.write_table(&["NEAR MISS", "WHY"], format_rows(&explanation.near_misses));
    output
}

/// Loads the template `key` and all objects that affect it. For a cluster-scoped template, `namespace` is the user's
/// default namespace.
pub async fn load_template_context(
    loader: &mut SnapshotLoader,
    key: &ObjectKey,
    namespace: String,
) -> anyhow::Result<IndexedSnapshot> {
    ensure!(
        !eligibility::is_hub_only(&key.kind),
        "{key}: {}; `kubectl describe` shows its status",
        eligibility::HUB_ONLY_KIND_MESSAGE
    );
    loader.snapshot.served_versions = KnownKinds::from_discovery(&loader.discovery, &[]).list_served_versions().into();
    loader.load_bindings_by_name(std::slice::from_ref(key)).await?;
    loader.load_propagation_inputs(&[namespace].into()).await?;
    ensure!(loader.load_template(key).await?, "{key} does not exist on the hub");
    if !loader.snapshot.bindings.contains_key(key) {
        // A policy in another namespace can be a near miss too. Errors from this optional list are ignored.
        let error_count = loader.list_errors.len();
        loader.load_regatta_kinds(&["policy/PropagationPolicy"], &[String::new()].into()).await?;
        loader.list_errors.truncate(error_count);
    }
    Ok(IndexedSnapshot::new(loader.snapshot.clone(), Some(&loader.hub)))
}

pub async fn run(options: &ExplainOptions) -> anyhow::Result<()> {
    let mut loader = SnapshotLoader::open(&options.hub).await?;
    let namespace = loader.get_default_namespace(options.namespace.as_ref()).name;
    let key = parse_object_argument(&loader.discovery, &options.object.join("/"), &namespace)?;
    let indexed_snapshot = load_template_context(&mut loader, &key, namespace).await?;
    for error in &loader.list_errors {
        eprintln!("warning: the explanation may be incomplete: {error}");
    }
    let template = indexed_snapshot.snapshot.templates.get(&key).context("the hub sent another object")?;
    let explanation = Explanation::new(&indexed_snapshot, template).await;
    match options.output {
        Some(format) => format.print(&explanation),
        None => format_explanation(&explanation).print(),
    }
}
