//! Runs a hub and members as local processes on loopback, without Docker or root.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `directory` | the sandbox's files and configuration |
//! | `binaries` | locates or downloads Kubernetes and etcd |
//! | `pki` | certificates and kubeconfigs |
//! | `process_args`, `processes` | the command lines, and starting and stopping the processes |
//! | `egress` | the proxy that restricts the API servers to loopback |
//! | `nodes`, `volumes` | simulated nodes, and a simulated volume provisioner |
//! | `up` | the startup sequence |

mod binaries;
mod directory;
mod egress;
mod nodes;
mod pki;
mod process_args;
mod processes;
mod up;
mod volumes;

pub use binaries::find_installed_kubectl;
pub use egress::run_egress_proxy;
pub use nodes::simulate_nodes;
pub use up::{UpOptions, run_up};

use anyhow::Context;
use clap::Args;
use directory::SandboxDirectory;
use std::path::PathBuf;

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct DirectoryOptions {
    /// The sandbox's directory [default: ~/.regatta/sandbox]
    #[arg(long, value_name = "DIR", env = "REGATTA_DIR")]
    dir: Option<PathBuf>,
}

impl DirectoryOptions {
    fn get_path(&self) -> anyhow::Result<PathBuf> {
        let default_path = || Some(std::env::home_dir()?.join(".regatta/sandbox"));
        self.dir.clone().or_else(default_path).context("there is no home directory; pass --dir")
    }
}

pub async fn run_down(options: &DirectoryOptions) -> anyhow::Result<()> {
    let directory = SandboxDirectory::open_existing(&options.get_path()?)?;
    let stopped_count = processes::stop_processes(&directory, &processes::list_pid_files(&directory)?).await?;
    println!("stopped {stopped_count} processes; the data stays in {}", directory.root().display());
    Ok(())
}
