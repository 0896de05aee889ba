//! The `regatta` command. It also embeds both servers, so that the sandbox needs no other Regatta binary.

mod binding_watch;
mod commands;
mod hub_options;
mod install;
mod kubectl;
mod lease;
mod manifests;
mod membership;
mod output;
mod pki;
mod poll;
#[cfg(test)]
mod reference;
mod resource_args;
mod sandbox;
mod snapshot_loader;
mod volume_claims;

use clap::{CommandFactory, Parser, Subcommand};
use commands::{
    apply, diff, doctor, drain, explain, interpret, join, kubeconfig, kubectl_proxy, migrate, plan, promote, prune,
    rebalance, resume, rollout, rotate, schema, status, taint, ui, unjoin, wait,
};
use std::{path::PathBuf, process::ExitCode};

/// `.cargo/config.toml` has the reason for this allocator, and its settings.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Run one set of manifests across many Kubernetes clusters
#[derive(Parser)]
#[command(name = "regatta", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a sandbox: a hub and members as local processes. Run it again to restart processes that have exited
    Up(sandbox::UpOptions),
    /// Stop a sandbox, keeping its data
    Down(sandbox::DirectoryOptions),
    /// Install or upgrade Regatta's API objects on a hub. The Helm chart and the sandbox do this for you
    Init(install::init::InitOptions),
    /// Migrate a Karmada hub to Regatta in place, without deleting or recreating any member object
    Migrate(migrate::MigrateOptions),
    /// Check the health of the hub and its members, and suggest fixes
    Doctor(doctor::DoctorOptions),
    /// Register a member cluster with the hub
    Join(join::JoinOptions),
    /// Replace the token, CA or endpoint that the hub uses for a cluster, without interrupting propagation
    Rotate(rotate::RotateOptions),
    /// Unregister a member cluster. Its workloads keep running
    Unjoin(unjoin::UnjoinOptions),
    /// Show problems, clusters, and the state of each workload in each cluster
    Status(status::StatusOptions),
    /// Serve a live, read-only dashboard of the fleet on localhost
    Ui(ui::UiOptions),
    /// Explain an object's policy and placement, and how to fix it if it is blocked
    Explain(explain::ExplainOptions),
    /// Show what applying files would create, change, move or delete in each cluster
    Plan(plan::PlanOptions),
    /// Watch, approve, pause, resume or undo a staged rollout
    #[command(subcommand)]
    Rollout(rollout::RolloutCommand),
    /// Show how live objects in members differ from their desired state on the hub
    Diff(diff::DiffOptions),
    /// Apply files to the hub, and propagate their objects to the specified clusters
    Apply(apply::ApplyOptions),
    /// Create templates from a member's live object and its dependencies, without restarting pods
    Promote(promote::PromoteOptions),
    /// List or watch objects in all members, or in those given with -C
    Get(kubectl_proxy::KubectlOptions),
    /// Describe objects in a member
    Describe(kubectl_proxy::KubectlOptions),
    /// Print the logs of a container in a member
    Logs(kubectl_proxy::KubectlOptions),
    /// Run a command in a container in a member
    Exec(kubectl_proxy::KubectlOptions),
    /// Attach to a container in a member
    Attach(kubectl_proxy::KubectlOptions),
    /// Forward local ports to a pod in a member
    PortForward(kubectl_proxy::KubectlOptions),
    /// Print a kubeconfig for a member through the hub's proxy, or with --hub the hub's admin kubeconfig
    Kubeconfig(kubeconfig::KubeconfigOptions),
    /// Show which members have a different CRD schema than the hub, or export a schema for kcp
    Schema(schema::SchemaOptions),
    /// Mark a cluster as unschedulable. Existing workloads stay
    Cordon(taint::ClusterOptions),
    /// Undo cordon and drain. Divided workloads return only when they are rebalanced
    Uncordon(taint::ClusterOptions),
    /// Add or remove a cluster's taints
    Taint(taint::TaintOptions),
    /// Cordon a cluster and evict its workloads to other clusters
    Drain(drain::DrainOptions),
    /// Reschedule workloads, ignoring their current placement
    Rebalance(rebalance::RebalanceOptions),
    /// List and delete the volume claims and other member objects that are retained for their data
    Prune(prune::PruneOptions),
    /// After a hub restore, allow overwriting the member objects that are newer than their templates
    Resume(resume::ResumeOptions),
    /// Wait until objects, or all objects that a policy selects, are ready in all their clusters
    Wait(wait::WaitOptions),
    /// Validate or run the Lua scripts of a ResourceInterpreterCustomization, without a hub
    Interpret(interpret::InterpretOptions),
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
    #[command(hide = true)]
    Apiserver(regatta_apiserver::Options),
    #[command(hide = true)]
    ControllerManager(regatta_controller_manager::Options),
    #[command(hide = true)]
    RenewCertificates(install::renew_certificates::ReleaseOptions),
    #[command(hide = true)]
    AwaitPort { address: String },
    #[command(hide = true)]
    EgressProxy {
        #[arg(long)]
        data_directory: PathBuf,
    },
    #[command(hide = true)]
    SimulateNodes {
        #[arg(long)]
        kubeconfig: PathBuf,
        #[arg(long, env = "REGATTA_UNPULLABLE_IMAGES", value_delimiter = ',')]
        unpullable_images: Vec<String>,
    },
}

async fn run(command: Command) -> anyhow::Result<ExitCode> {
    let result = match command {
        Command::Status(options) => status::run(&options).await,
        Command::Explain(options) => explain::run(&options).await,
        Command::Plan(options) => return plan::run(&options).await,
        Command::Apply(options) => return apply::run(&options).await,
        Command::Schema(options) => return schema::run(&options).await,
        Command::Rollout(command) => rollout::run(&command).await,
        Command::Diff(options) => return diff::run(&options).await,
        Command::Ui(options) => ui::run(options).await,
        Command::Promote(options) => promote::run(&options).await,
        Command::Get(options) => kubectl_proxy::run("get", &options),
        Command::Describe(options) => kubectl_proxy::run("describe", &options),
        Command::Logs(options) => kubectl_proxy::run("logs", &options),
        Command::Exec(options) => kubectl_proxy::run("exec", &options),
        Command::Attach(options) => kubectl_proxy::run("attach", &options),
        Command::PortForward(options) => kubectl_proxy::run("port-forward", &options),
        Command::Kubeconfig(options) => kubeconfig::run(&options).await,
        Command::Completion { shell } => print_completion(shell),
        Command::Up(options) => sandbox::run_up(&options).await,
        Command::Down(options) => sandbox::run_down(&options).await,
        Command::Join(options) => join::run(&options).await,
        Command::Rotate(options) => rotate::run(&options).await,
        Command::Init(options) => install::init::run(&options).await,
        Command::Doctor(options) => return doctor::run(&options).await,
        Command::RenewCertificates(release) => install::renew_certificates::run(&release).await,
        Command::AwaitPort { address } => poll::wait_for_port(&address).await,
        Command::Unjoin(options) => unjoin::run(&options).await,
        Command::Cordon(options) => taint::run_cordon(&options).await,
        Command::Uncordon(options) => taint::run_uncordon(&options).await,
        Command::Taint(options) => taint::run_taint(&options).await,
        Command::Drain(options) => drain::run(&options).await,
        Command::Rebalance(options) => rebalance::run(&options).await,
        Command::Prune(options) => prune::run(&options).await,
        Command::Resume(options) => resume::run(&options).await,
        Command::Migrate(options) => migrate::run(&options).await,
        Command::Wait(options) => wait::run(&options).await,
        Command::Interpret(options) => interpret::run(&options).await,
        Command::Apiserver(options) => regatta_apiserver::run(options).await,
        Command::ControllerManager(options) => regatta_controller_manager::run(options).await,
        Command::EgressProxy { data_directory } => sandbox::run_egress_proxy(&data_directory).await,
        Command::SimulateNodes { kubeconfig, unpullable_images } => {
            sandbox::simulate_nodes(&kubeconfig, unpullable_images).await
        }
    };
    result.map(|()| ExitCode::SUCCESS)
}

fn print_completion(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let full_command = Cli::command();
    let mut visible_command = clap::Command::new("regatta")
        .subcommands(full_command.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut visible_command, "regatta", &mut script);
    output::print(str::from_utf8(&script)?)
}

/// Joins the causes of `error`, ending at the first `kube::Error`, which `format_error` formats with its own causes.
fn format_error_chain(error: &anyhow::Error) -> String {
    let mut messages = Vec::new();
    for cause in error.chain() {
        match cause.downcast_ref::<kube::Error>() {
            Some(kube_error) => {
                messages.push(multicluster::error::format_error(kube_error));
                break;
            }
            None => messages.push(cause.to_string()),
        }
    }
    messages.join(": ")
}

/// Formats `value` as YAML without line folding, so that `sed` and `grep` work on it.
fn format_yaml(value: &serde_json::Value) -> anyhow::Result<String> {
    Ok(regatta_propagation::yaml::serialize_value(value)?)
}

fn main() -> ExitCode {
    let report_error = |error: anyhow::Error, code: u8| {
        eprintln!("error: {}", format_error_chain(&error));
        ExitCode::from(code)
    };
    if regatta_interpreter::is_worker() {
        return match regatta_interpreter::serve_as_worker() {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => report_error(error.into(), 1),
        };
    }
    let command = Cli::parse().command;
    // As with `kubectl diff`, these commands exit with 1 for differences, so errors use 2.
    let error_code = if matches!(command, Command::Plan(_) | Command::Diff(_) | Command::Schema(_)) { 2 } else { 1 };
    let run_in_runtime = || tokio::runtime::Runtime::new()?.block_on(run(command));
    run_in_runtime().unwrap_or_else(|error| report_error(error, error_code))
}
