//! The command-line flags.

mod providers;

use clap::{Args, Parser};
use multicluster::exec_credentials::AllowList;
use std::{net::SocketAddr, path::PathBuf, time::Duration};

/// Propagates templates to member clusters, keeps them in sync and aggregates their status
#[derive(Parser)]
#[command(name = "regatta-controller-manager", version)]
pub struct Options {
    /// The hub's kubeconfig [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The address on which to serve /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:10357")]
    pub listen: SocketAddr,
    /// The ID on this hub's member objects. Give a rebuilt hub its previous ID to adopt them [default: the stored ID]
    #[arg(long, value_name = "ID", env = "REGATTA_HUB_ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub hub_id: Option<String>,
    /// This process's name in leader election. No two running processes may share one [default: random]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub leader_identity: Option<String>,
    /// Join the clusters that this provider finds; may be repeated. One of secrets=NAMESPACE, cluster-api=NAMESPACE,
    /// cluster-profiles=NAMESPACE, files=PATH, kind=PREFIX, k3d=PREFIX and kcp=SLICE@KUBECONFIG
    #[arg(long, value_name = "WHERE", env = "REGATTA_DISCOVER", value_delimiter = ',', value_parser = providers::parse_provider)]
    pub discover: Vec<multicluster::provider::AnyProvider>,
    /// The credential commands that members' kubeconfigs may run [default: none]
    #[arg(long, value_name = "FILE", env = "REGATTA_CREDENTIAL_COMMANDS", value_parser = |file: &str| AllowList::from_file(file))]
    pub credential_commands: Option<AllowList>,
    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", env = "REGATTA_LOG_LEVEL", default_value = "info")]
    pub log_level: tracing::Level,
    #[command(flatten)]
    pub controllers: ControllerOptions,
}

/// The flags that configure the controllers.
#[derive(Args, Clone, Copy)]
#[command(about = None, long_about = None)]
pub struct ControllerOptions {
    /// When autoscalers own a Divided workload's count in all its clusters, write the total back to the template
    #[arg(long, env = "REGATTA_SYNC_AUTOSCALED_REPLICAS")]
    pub sync_autoscaled_replicas: bool,
    /// How long replicas that are divided by available capacity may stay unschedulable before they are rescheduled
    #[arg(long, value_name = "TIME", env = "REGATTA_UNSCHEDULABLE_THRESHOLD")]
    #[arg(default_value = "5m", value_parser = humantime::parse_duration)]
    pub unschedulable_threshold: Duration,
    #[command(flatten)]
    pub probing: ProbeOptions,
}

/// The flags that configure the readiness probes of members.
#[derive(Args, Clone, Copy)]
#[command(about = None, long_about = None)]
pub struct ProbeOptions {
    /// How often each member is probed
    #[arg(long = "cluster-probe-interval", value_name = "TIME", env = "REGATTA_CLUSTER_PROBE_INTERVAL")]
    #[arg(default_value = "10s", value_parser = humantime::parse_duration)]
    pub interval: Duration,
    /// How long probes must fail before a member stops being Ready
    #[arg(long = "cluster-failure-threshold", value_name = "TIME", env = "REGATTA_CLUSTER_FAILURE_THRESHOLD")]
    #[arg(default_value = "30s", value_parser = humantime::parse_duration)]
    pub failure_threshold: Duration,
    /// How long probes must pass before a member is Ready again
    #[arg(long = "cluster-success-threshold", value_name = "TIME", env = "REGATTA_CLUSTER_SUCCESS_THRESHOLD")]
    #[arg(default_value = "30s", value_parser = humantime::parse_duration)]
    pub success_threshold: Duration,
}
