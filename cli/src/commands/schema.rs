//! `regatta schema`: compares the CRD schemas of the members with those of the hub.

use crate::{
    hub_options::{HubOptions, build_proxy_path},
    manifests::FileOptions,
    output::{FAILURE, Format, HEADING, PLAIN, SUCCESS, StyledOutput, WARNING, plain_cell},
    snapshot_loader::SnapshotLoader,
};
use anyhow::{Context, ensure};
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use multicluster::{
    error::format_error,
    rest::{RestClient, percent_encode},
    schema,
};
use regatta_crds::{cluster::Cluster, well_known};
use regatta_planner::diff;
use serde::Serialize;
use serde_json::{Value, json};
use std::{collections::BTreeMap, process::ExitCode};

const CRDS_PATH: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

#[derive(Args)]
#[command(
    after_help = "Exit code: 0 if no member's schema differs, 1 if one does, 2 on an error or if a member cannot be asked."
)]
pub struct SchemaOptions {
    /// CRDs such as kites.example.com, whose diffs are then printed [default: all CRDs on the hub]
    #[arg(value_name = "CRD")]
    names: Vec<String>,
    /// Compare only these members. With --export, the member to export from instead of the hub
    #[arg(short = 'C', long, visible_alias = "cluster", value_name = "NAMES", value_delimiter = ',')]
    clusters: Vec<String>,
    /// Print the CRDs as kcp APIResourceSchemas
    #[arg(long)]
    export: bool,
    #[command(flatten)]
    files: FileOptions,
    /// Machine-readable output format
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    hub: HubOptions,
}

#[derive(Serialize)]
struct ClusterSchema {
    crd: String,
    /// Empty for the hub.
    cluster: String,
    state: &'static str,
    /// The schema's name, which is derived from its content.
    schema: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    diff: Option<String>,
}

/// Reads the CRDs `names` from the API server at `path_prefix`, or all except Regatta's if `names` is empty.
async fn read_crds(hub: &RestClient, path_prefix: &str, names: &[String]) -> kube::Result<BTreeMap<String, Value>> {
    let mut crds = Vec::<Value>::new();
    for name in names {
        crds.extend(hub.get_opt::<Value>(&format!("{path_prefix}{CRDS_PATH}/{}", percent_encode(name))).await?);
    }
    if names.is_empty() {
        crds = hub.list_all(&format!("{path_prefix}{CRDS_PATH}")).await?;
        crds.retain(|crd| crd["metadata"]["annotations"][well_known::INSTALLED].is_null());
    }
    Ok(crds.into_iter().map(|crd| (crd["metadata"]["name"].as_str().unwrap_or_default().to_owned(), crd)).collect())
}

async fn read_required_crds(
    hub: &RestClient,
    cluster: Option<&String>,
    names: &[String],
) -> anyhow::Result<BTreeMap<String, Value>> {
    let location = cluster.map_or("the hub", String::as_str);
    let path_prefix = cluster.map(|name| build_proxy_path(name)).unwrap_or_default();
    let crds = read_crds(hub, &path_prefix, names).await.with_context(|| format!("cannot read CRDs in {location}"))?;
    for name in names {
        ensure!(crds.contains_key(name), "{location} has no CRD {name:?}; write it as PLURAL.GROUP");
    }
    Ok(crds)
}

async fn export_schemas(options: &SchemaOptions) -> anyhow::Result<()> {
    ensure!(options.clusters.len() < 2, "--export takes one cluster");
    let crds: Vec<_> = if options.files.paths.is_empty() {
        let hub = options.hub.connect().await?;
        read_required_crds(&hub, options.clusters.first(), &options.names).await?.into_iter().collect()
    } else {
        let mut manifests = options.files.read_manifests()?;
        manifests.retain(|manifest| manifest.kind().is_crd());
        manifests.into_iter().map(|manifest| (manifest.location, manifest.object)).collect()
    };
    ensure!(!crds.is_empty(), "there is no CRD to export");
    let schemas = crds
        .iter()
        .map(|(location, crd)| schema::to_api_resource_schema(crd).context(location.clone()))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let content = if let [single_schema] = &schemas[..] {
        single_schema.clone()
    } else {
        json!({"apiVersion": "v1", "kind": "List", "items": schemas})
    };
    options.output.unwrap_or(Format::Yaml).print(&content)
}

async fn compare_schemas(
    hub: &RestClient,
    cluster: &Cluster,
    options: &SchemaOptions,
    hub_schemas: &BTreeMap<String, (String, Value)>,
) -> anyhow::Result<Vec<ClusterSchema>> {
    let member_crds = if cluster.is_ready() {
        read_crds(hub, &build_proxy_path(cluster.get_name()), &options.names)
            .await
            .map_err(|error| format_error(&error))
    } else {
        Err("it is not Ready".into())
    };
    let compare_crd = |(name, (hub_schema_name, hub_crd)): (&String, &(String, Value))| {
        let member_crd = member_crds.as_ref().ok().and_then(|crds| crds.get(name));
        let schema_name = member_crd.map(schema::compute_name).transpose()?;
        let state = match (&member_crds, &schema_name) {
            (Err(_), _) => "Unknown",
            (_, None) => "Missing",
            (_, Some(schema_name)) if schema_name == hub_schema_name => "Same",
            _ => "Differs",
        };
        let diff = match member_crd {
            Some(member_crd) if state == "Differs" && !options.names.is_empty() => {
                Some(diff::diff_objects(schema::normalize_spec(hub_crd)?, schema::normalize_spec(member_crd)?))
            }
            _ => None,
        };
        Ok(ClusterSchema {
            crd: name.clone(),
            cluster: cluster.get_name().into(),
            state,
            schema: schema_name,
            cause: member_crds.as_ref().err().cloned(),
            diff,
        })
    };
    hub_schemas.iter().map(compare_crd).collect()
}

fn format_schemas(cluster_schemas: &[ClusterSchema], show_all: bool) -> StyledOutput {
    let needs_attention = |entry: &&ClusterSchema| ["Differs", "Unknown"].contains(&entry.state);
    let is_shown = |entry: &&ClusterSchema| {
        show_all
            || needs_attention(entry)
            || (entry.cluster.is_empty()
                && cluster_schemas.iter().filter(needs_attention).any(|other| other.crd == entry.crd))
    };
    let format_row = |entry: &ClusterSchema| {
        let style = match entry.state {
            "Same" => SUCCESS,
            "Differs" => FAILURE,
            "Unknown" => WARNING,
            _ => PLAIN,
        };
        let hash =
            entry.schema.as_ref().and_then(|name| name.split('.').next()).or(entry.cause.as_deref()).unwrap_or("-");
        vec![
            plain_cell(&entry.crd),
            plain_cell(if entry.cluster.is_empty() { "(hub)" } else { &entry.cluster }),
            (style, entry.state.into()),
            plain_cell(hash),
        ]
    };
    let mut output = StyledOutput::default();
    let mut diffs = BTreeMap::<_, Vec<&str>>::new();
    output.write_table(
        &["CRD", "CLUSTER", "STATE", "SCHEMA"],
        cluster_schemas.iter().filter(is_shown).map(format_row).collect(),
    );
    for entry in cluster_schemas {
        if let Some(diff) = &entry.diff {
            diffs.entry((&entry.crd, diff)).or_default().push(&entry.cluster);
        }
    }
    for ((crd, diff), clusters) in diffs {
        output.write_separator();
        output.write_line(HEADING, format!("{crd}, from the hub's to that in {}", clusters.join(", ")));
        output.write_diff(diff);
    }
    if !cluster_schemas.iter().any(|entry| needs_attention(&entry)) {
        output.write_separator();
        output.write_line(SUCCESS, "No member's schema differs from the hub's.");
    }
    output
}

pub async fn run(options: &SchemaOptions) -> anyhow::Result<ExitCode> {
    if options.export {
        return export_schemas(options).await.map(|()| ExitCode::SUCCESS);
    }
    ensure!(options.files.paths.is_empty(), "files are read only for --export");
    let mut loader = SnapshotLoader::open(&options.hub).await?;
    loader.load_regatta_kinds(&["cluster/Cluster"], &[String::new()].into()).await?;
    loader.ensure_complete()?;
    let hub = &loader.hub;
    let clusters = &loader.snapshot.clusters;
    for name in &options.clusters {
        ensure!(clusters.contains_key(name), "there is no cluster {name:?}");
    }
    let mut hub_schemas = BTreeMap::new();
    for (name, crd) in read_required_crds(hub, None, &options.names).await? {
        hub_schemas.insert(name, (schema::compute_name(&crd)?, crd));
    }
    let selected_clusters =
        clusters.iter().filter(|(name, _)| options.clusters.is_empty() || options.clusters.contains(name));
    let mut cluster_schemas: Vec<_> = stream::iter(selected_clusters)
        .map(|(_, cluster)| compare_schemas(hub, cluster, options, &hub_schemas))
        .buffer_unordered(32)
        .try_concat()
        .await?;
    cluster_schemas.extend(hub_schemas.iter().map(|(crd, (name, _))| ClusterSchema {
        crd: crd.clone(),
        cluster: String::new(),
        state: "-",
        schema: Some(name.clone()),
        cause: None,
        diff: None,
    }));
    cluster_schemas.sort_by(|a, b| (&a.crd, &a.cluster).cmp(&(&b.crd, &b.cluster)));
    match options.output {
        Some(format) => format.print(&cluster_schemas)?,
        None => format_schemas(&cluster_schemas, !options.names.is_empty()).print()?,
    }
    let has_state = |state| cluster_schemas.iter().any(|entry| entry.state == state);
    Ok(ExitCode::from(if has_state("Unknown") { 2 } else { u8::from(has_state("Differs")) }))
}
