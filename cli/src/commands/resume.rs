//! `regatta resume`: after a hub restore, allows the hub to overwrite member objects that are newer than their
//! templates.

use crate::hub_options::HubOptions;
use anyhow::Context;
use clap::Args;
use k8s_openapi::jiff::Timestamp;
use multicluster::rest::{ApiType, build_path};
use regatta_crds::{cluster::Cluster, well_known};
use serde_json::json;

#[derive(Args)]
pub struct ResumeOptions {
    /// The clusters whose held objects are to be rolled back to the hub's templates
    #[arg(value_name = "CLUSTER", required_unless_present = "all", conflicts_with = "all")]
    names: Vec<String>,
    /// Resume every cluster
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    hub: HubOptions,
}

pub async fn run(options: &ResumeOptions) -> anyhow::Result<()> {
    let hub = options.hub.connect().await?;
    let clusters =
        hub.list_metadata(&ApiType::of::<Cluster>().collection_path("")).await.context("cannot list the clusters")?;
    let cluster_names: Vec<_> = clusters.into_iter().filter_map(|metadata| metadata.name).collect();
    if let Some(name) = options.names.iter().find(|name| !cluster_names.contains(name)) {
        anyhow::bail!("there is no cluster {name}");
    }
    for name in cluster_names.iter().filter(|name| options.all || options.names.contains(name)) {
        hub.patch(
            &build_path::<Cluster>("", name),
            &json!({"metadata": {"annotations": {well_known::RESUMED_AT: Timestamp::now()}}}),
        )
        .await?;
        println!("cluster {name} resumed");
    }
    Ok(())
}
