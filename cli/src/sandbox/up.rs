//! `regatta up`: starts the sandbox's processes that are not running, in dependency order.

use super::{
    DirectoryOptions, binaries,
    directory::{ControlPlane, HUB, SandboxConfig, SandboxDirectory, quote_path},
    egress, nodes, pki,
    process_args::{ProcessSpec, ProcessSpecBuilder},
    processes::{self, ProcessLauncher},
    volumes,
};
use crate::{
    commands::join::{self, JoinOptions},
    hub_options::HubOptions,
    install::{init, manifests::ApiserverEndpoint},
    membership::ClusterArgs,
    poll,
};
use anyhow::{Context, ensure};
use clap::Args;
use multicluster::{
    client, kubeconfig,
    rest::{RestClient, build_path},
};
use regatta_crds::{cluster::Cluster, names};
use std::time::Duration;
use tokio::time::Instant;

/// Timeout for each startup step, long enough for a slow and loaded machine.
const STARTUP_TIMEOUT: Duration = Duration::from_mins(3);

#[derive(Args)]
pub struct UpOptions {
    #[command(flatten)]
    directory: DirectoryOptions,
    /// The number of members; it can be increased for an existing sandbox [default: 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=32))]
    members: Option<u8>,
    /// The Kubernetes version of the members that this run adds, such as 1.29.4 [default: the hub's]
    #[arg(long, value_name = "VERSION", value_parser = binaries::parse_version)]
    member_version: Option<String>,
    /// Run no workload controllers or scheduler in members, so that no pods are created
    #[arg(long)]
    no_pods: bool,
    /// Do not join the members to the hub
    #[arg(long)]
    no_join: bool,
    /// Run only Kubernetes, without installing Regatta on the hub
    #[arg(long)]
    no_control_plane: bool,
}

/// Returns the existing or a new configuration, with any additional members. The original flags need not be repeated.
fn resolve_config(directory: &SandboxDirectory, options: &UpOptions) -> anyhow::Result<SandboxConfig> {
    let existing = directory.read_config()?;
    let member_count =
        options.members.map(usize::from).or(existing.as_ref().map(|config| config.members.len())).unwrap_or(3);
    let mut config = match existing {
        Some(config) => config,
        None => SandboxConfig::new(!options.no_pods, !options.no_join, !options.no_control_plane)?,
    };
    let root = directory.root().display();
    let hint = "choose another --dir, or run `regatta down` and delete the directory";
    ensure!(
        member_count >= config.members.len(),
        "the sandbox in {root} has {} members and cannot shrink; {hint}",
        config.members.len()
    );
    ensure!(!(options.no_pods && config.pods), "the sandbox in {root} was made with pods; {hint}");
    ensure!(
        !(options.no_control_plane && config.control_plane),
        "the sandbox in {root} was made with a control plane; {hint}"
    );
    config.join &= !options.no_join;
    let is_version_applicable = member_count > config.members.len()
        || options.member_version.is_none()
        || config.members.last().is_some_and(|last| last.version == options.member_version);
    ensure!(is_version_applicable, "--member-version is for members that are being added; raise --members");
    config.add_members_up_to(member_count, options.member_version.as_deref())?;
    Ok(config)
}

pub async fn run_up(options: &UpOptions) -> anyhow::Result<()> {
    let bin_directory = binaries::ensure_binaries(None)?;
    let directory = SandboxDirectory::open_or_create(&options.directory.get_path()?)?;
    let mut config = resolve_config(&directory, options)?;
    let versions = config.members.iter().filter_map(|member| member.version.as_deref());
    let bin_directories_by_version = versions
        .map(|version| Ok((version.to_owned(), binaries::ensure_binaries(Some(version))?)))
        .collect::<anyhow::Result<_>>()?;
    directory.write_config(&config)?;
    for control_plane in config.control_planes() {
        pki::ensure_credentials(&directory, control_plane)?;
    }
    pki::write_user_kubeconfig(&directory, &config)?;
    directory.write_shell_setup(&bin_directory.join("kubectl"))?;

    let specs = ProcessSpecBuilder {
        directory: &directory,
        config: &config,
        bin_directory: &bin_directory,
        bin_directories_by_version,
        regatta_binary: std::env::current_exe()?,
        has_beta_mutating_policies: binaries::has_beta_mutating_policies(&bin_directory)?,
    };
    let mut startup = Startup { specs, launcher: ProcessLauncher::new(&directory), start_time: Instant::now() };
    if let Err(error) = startup.run().await {
        processes::stop_processes(&directory, &startup.launcher.list_started()).await?;
        return Err(error);
    }
    let has_joined_members = config.join && config.control_plane;
    for member in &mut config.members {
        member.joined |= has_joined_members;
    }
    directory.write_config(&config)?;

    let contexts: Vec<_> = config.control_planes().map(|control_plane| control_plane.name.as_str()).collect();
    println!(
        "\nThe sandbox is running in {}, with the contexts {}.\n",
        directory.root().display(),
        contexts.join(", ")
    );
    println!("  source {}", quote_path(&directory.path("env")));
    match config.members.iter().find(|member| !member.joined) {
        _ if !config.control_plane => println!("  kubectl get namespaces"),
        Some(ControlPlane { name, .. }) => println!("  regatta join {name} --cluster-context {name}"),
        None => println!("  kubectl get clusters"),
    }
    println!("  regatta down");
    Ok(())
}

struct Startup<'a> {
    specs: ProcessSpecBuilder<'a>,
    launcher: ProcessLauncher<'a>,
    start_time: Instant,
}

impl Startup<'_> {
    fn print_progress(&self, step: &str) {
        eprintln!("[{:4.1} s] {step}", self.start_time.elapsed().as_secs_f32());
    }

    /// Polls `predicate` until it is true. Fails early if a process that this invocation started has exited.
    async fn wait_until(&mut self, description: &str, predicate: impl AsyncFn() -> bool) -> anyhow::Result<()> {
        let check = async || {
            self.launcher.check_running()?;
            Ok(predicate().await.then_some(()))
        };
        let logs = self.specs.directory.path("logs");
        poll::wait_until(STARTUP_TIMEOUT, check)
            .await?
            .with_context(|| format!("timed out waiting for {description}; see {}", logs.display()))
    }

    async fn connect_as_admin(&self, control_plane: &ControlPlane) -> anyhow::Result<RestClient> {
        let loaded =
            kubeconfig::from_files(Some(&self.specs.directory.path("kubeconfig")), Some(&control_plane.name)).await?;
        Ok(RestClient::connect(&loaded.config, client::Options::default())?)
    }

    /// Starts `process`, which listens on `socket_file` in `data/`, unless it is running.
    fn start_socket_server(&mut self, process: ProcessSpec, socket_file: &str) -> anyhow::Result<()> {
        // A killed process leaves its socket file behind, which prevents the next one from binding.
        if processes::find_pid(self.specs.directory, &process.name).is_none() {
            std::fs::remove_file(self.specs.directory.path("data").join(socket_file)).ok();
        }
        self.launcher.ensure_running(process)
    }

    async fn wait_for_socket(&mut self, process_name: &str, socket_file: &str) -> anyhow::Result<()> {
        let socket = self.specs.directory.path("data").join(socket_file);
        self.wait_until(process_name, async || socket.exists()).await
    }

    async fn run(&mut self) -> anyhow::Result<()> {
        let config = self.specs.config;
        self.print_progress(&format!(
            "Starting etcd and kube-apiserver for the hub and {} members",
            config.members.len()
        ));
        let directory = self.specs.directory;
        directory.write_file(egress::SELECTOR_FILE, &egress::build_selector_configuration().to_string())?;
        self.start_socket_server(self.specs.build_egress_proxy(), egress::SOCKET_FILE)?;
        for control_plane in config.control_planes() {
            self.start_socket_server(self.specs.build_etcd(control_plane), &control_plane.etcd_socket())?;
        }
        self.wait_for_socket(egress::PROCESS_NAME, egress::SOCKET_FILE).await?;
        for control_plane in config.control_planes() {
            self.wait_for_socket(&format!("{}-etcd", control_plane.name), &control_plane.etcd_socket()).await?;
            let apiserver = self.specs.build_kube_apiserver(control_plane);
            // An API server that another Regatta version started may lack the egress selector.
            if processes::has_outdated_arguments(directory, &apiserver) {
                processes::stop_processes(directory, std::slice::from_ref(&apiserver.name)).await?;
            }
            self.launcher.ensure_running(apiserver)?;
        }
        for control_plane in config.members.iter().chain([&config.hub]) {
            let client = self.connect_as_admin(control_plane).await?;
            self.wait_until(&format!("{}-kube-apiserver", control_plane.name), async || {
                client.get("/readyz").await.is_ok()
            })
            .await?;
            if control_plane.name != HUB {
                self.print_progress(&format!("Starting the controllers of {}", control_plane.name));
                nodes::register_nodes(&client)
                    .await
                    .with_context(|| format!("cannot add nodes to {}", control_plane.name))?;
                if config.pods {
                    volumes::create_default_class(&client)
                        .await
                        .with_context(|| format!("cannot add a StorageClass to {}", control_plane.name))?;
                }
                self.launcher.ensure_running(self.specs.build_kube_controller_manager(control_plane))?;
                for process in self.specs.build_pod_processes(control_plane) {
                    self.launcher.ensure_running(process)?;
                }
            }
        }
        let hub = self.connect_as_admin(&config.hub).await?;
        if config.control_plane {
            self.start_control_plane(&hub).await?;
            self.join_members(&hub).await?;
        } else {
            self.launcher.ensure_running(self.specs.build_kube_controller_manager(&config.hub))?;
        }
        self.launcher.check_running()?;
        self.print_progress("Ready");
        Ok(())
    }

    async fn start_control_plane(&mut self, hub: &RestClient) -> anyhow::Result<()> {
        let directory = self.specs.directory;
        let config = self.specs.config;
        self.print_progress("Starting Regatta on the hub");
        init::install_prerequisites(hub, true).await?;
        self.launcher.ensure_running(self.specs.build_regatta_apiserver())?;
        self.launcher.ensure_running(self.specs.build_regatta_controller_manager())?;

        let ca_certificate = directory.read_file(&pki::get_file_path(HUB, "ca.crt"))?;
        let connect_to = |url: String| {
            let mut config = kube::Config::new(url.parse()?);
            config.root_cert = Some(vec![pem::parse(&ca_certificate)?.into_contents()]);
            anyhow::Ok(RestClient::connect(&config, client::Options::default())?)
        };
        let apiserver = connect_to(format!("https://127.0.0.1:{}", config.apiserver_port))?;
        self.wait_until("regatta-apiserver", async || apiserver.get("/readyz").await.is_ok()).await?;
        let endpoint = ApiserverEndpoint {
            host: "127.0.0.1".into(),
            port: config.apiserver_port,
            ca_bundle: ca_certificate.clone(),
        };
        init::register_apiserver(hub, &endpoint, STARTUP_TIMEOUT).await?;
        // Started after the APIs are registered, since its garbage collector discovers new kinds only every 30 s.
        self.launcher.ensure_running(self.specs.build_kube_controller_manager(&config.hub))?;
        let controller_manager = connect_to(format!("http://127.0.0.1:{}", config.controller_manager_port))?;
        self.wait_until("regatta-controller-manager", async || controller_manager.get("/readyz").await.is_ok()).await
    }

    async fn join_members(&mut self, hub: &RestClient) -> anyhow::Result<()> {
        let config = self.specs.config;
        let kubeconfig = self.specs.directory.path("kubeconfig");
        for ControlPlane { name, joined, .. } in &config.members {
            if config.join && !joined {
                self.print_progress(&format!("Joining {name}"));
                let cluster_args = ClusterArgs {
                    name: name.clone(),
                    hub: HubOptions { kubeconfig: Some(kubeconfig.clone()), ..HubOptions::default() },
                    cluster_kubeconfig: Some(kubeconfig.clone()),
                    cluster_namespace: names::CLUSTER_NAMESPACE.into(),
                    ..ClusterArgs::default()
                };
                join::join_cluster(&JoinOptions { cluster_args, wait: STARTUP_TIMEOUT, ..JoinOptions::default() })
                    .await?;
            } else if hub.get_opt::<Cluster>(&build_path::<Cluster>("", name)).await?.is_some()
                // Only a warning, because the user may have broken the member on purpose.
                && let Err(error) = join::wait_until_ready(hub, name, Duration::from_secs(60)).await
            {
                eprintln!("warning: {}", crate::format_error_chain(&error));
            }
        }
        Ok(())
    }
}
