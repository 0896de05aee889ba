//! Benchmarks a hub through its API, and compares it with the floor: the time that the same client takes to write the
//! same objects directly to the hub and every member.
//! `headline` and most others use only Karmada's API, so they measure any hub that has it.

mod baseline;
mod chart;
mod churn;
mod commands;
mod fleet;
mod large_inputs;
mod maintenance;
mod many_members;
mod many_templates;
mod memory;
mod moves;
mod network_latency;
mod objects;
mod proxy;
mod resource_usage;
mod rollout_latency;
mod watches;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use fleet::Fleet;
use serde_json::{Value, json};
use std::{
    fs,
    path::{Path, PathBuf},
};

#[derive(Parser)]
#[command(bin_name = "hack/bench.sh")]
struct Options {
    scenario: Scenario,
    /// A kubeconfig with the contexts hub and member1 to member3. The sibling directory pids/ holds the servers' PIDs
    #[arg(long, value_name = "FILE", env = "REGATTA_BENCH_KUBECONFIG")]
    kubeconfig: PathBuf,
    /// The kubeconfig of a second control plane, which is measured afterwards
    #[arg(long, value_name = "FILE")]
    peer: Option<PathBuf>,
    /// Write the `headline` results of both control planes to this SVG file
    #[arg(long, value_name = "FILE", requires = "peer")]
    chart: Option<PathBuf>,
    /// The number of objects [default: the number in the scenario's description, or 500]
    #[arg(long)]
    objects: Option<usize>,
    /// For `members`: the number of simulated members
    #[arg(long, default_value_t = 1000)]
    members: usize,
    /// For `churn`: the duration in minutes
    #[arg(long, default_value_t = 60)]
    minutes: u64,
    /// For `applications`: the number of additional override policies that match nothing
    #[arg(long, default_value_t = 0)]
    idle_overrides: usize,
    /// Ignored; `cargo bench` passes this flag
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    /// Deployments are created, edited, reported ready and deleted in three members; then single ones are created
    Headline,
    /// 5,000 Deployments, each with its own policy and a ConfigMap; then restarts, and urgent edits during a burst
    Policies,
    /// A tenth of 50,000 ConfigMaps, and then the remainder
    Templates,
    /// 100 Deployments on simulated members; then a tenth of the members stop responding
    Members,
    /// Deployments are propagated to members with a round-trip time of 100 ms
    Distance,
    /// Templates, policies, namespaces and clusters are continuously created and deleted
    Churn,
    /// Deployments, each with a ConfigMap as its dependency and an image override
    Applications,
    /// 50 ConfigMaps of 1 MB
    Large,
    /// Custom resources whose replicas, health and status come from Lua
    Scripts,
    /// Each Deployment has a policy and an override policy that select it by label
    Selectors,
    /// 300 CRDs, and an object of each
    Kinds,
    /// One policy edit moves every Deployment and its ConfigMap to another member
    Move,
    /// A member joins a hub that has Deployments for it
    Join,
    /// Deployments fail over to another member, timed from when their member is tainted
    Failover,
    /// Reads through the hub's proxy: a small object, a 100 MB list, and a list from every member
    Proxy,
    /// The commands of `regatta`, kubectl on bindings, Works and search, and the dashboard's requests
    Commands,
    /// The commands that change the fleet: apply, promote, rebalance, rotate, drain and unjoin
    Upkeep,
    /// A controller on the multicluster crate, while --objects clusters are discovered sequentially
    Library,
    /// The controller manager's memory before and after it watches --objects Pods in a member
    Pods,
    /// Repeated rollouts of one of --objects staged Deployments
    Gates,
    /// Copies among --objects Deployments are modified in a member, timed until the hub reports the drift as reverted
    Drift,
}

async fn run_scenario(options: &Options, kubeconfig: &Path) -> Result<Value> {
    let default_object_count = match options.scenario {
        Scenario::Policies => 5000,
        Scenario::Templates => 50_000,
        Scenario::Members => 100,
        Scenario::Large => 50,
        Scenario::Kinds => 300,
        _ => 500,
    };
    let fleet = Fleet::connect(kubeconfig, options.objects.unwrap_or(default_object_count)).await?;
    match options.scenario {
        Scenario::Headline => fleet.bench_baseline().await,
        Scenario::Policies => fleet.bench_policies().await,
        Scenario::Templates => fleet.bench_templates().await,
        Scenario::Members => fleet.bench_many_members(options.members).await,
        Scenario::Distance => fleet.bench_network_latency().await,
        Scenario::Churn => fleet.bench_churn(options.minutes).await,
        Scenario::Applications => fleet.bench_applications(options.idle_overrides).await,
        Scenario::Large => fleet.bench_large_objects().await,
        Scenario::Scripts => fleet.bench_scripts().await,
        Scenario::Selectors => fleet.bench_selectors().await,
        Scenario::Kinds => fleet.bench_kinds().await,
        Scenario::Move => fleet.bench_move().await,
        Scenario::Join => fleet.bench_join().await,
        Scenario::Failover => fleet.bench_failover().await,
        Scenario::Proxy => fleet.bench_proxy().await,
        Scenario::Commands => fleet.bench_commands().await,
        Scenario::Upkeep => fleet.bench_maintenance().await,
        Scenario::Library => fleet.bench_library().await,
        Scenario::Pods => fleet.bench_pods().await,
        Scenario::Gates => fleet.bench_rollout_gates().await,
        Scenario::Drift => fleet.bench_drift().await,
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let mut result = run_scenario(&options, &options.kubeconfig).await?;
    if let Some(peer) = &options.peer {
        result = json!([result, run_scenario(&options, peer).await?]);
    }
    println!("{result}");
    if let Some(file) = &options.chart {
        fs::write(file, chart::render_svg(&result)?)?;
    }
    Ok(())
}
