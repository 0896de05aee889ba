//! Starts and stops a sandbox's processes.
//!
//! A PID file may outlive its process, and the PID may be reused. A process therefore belongs to the sandbox only while
//! its arguments contain the sandbox's directory.

use super::{directory::SandboxDirectory, process_args::ProcessSpec};
use crate::poll;
use anyhow::{Context, bail};
use multicluster::egress::ALLOWED_HOSTS_VARIABLE;
use rustix::process::{Pid, Signal, kill_process};
use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    time::Duration,
};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};

/// Time between SIGTERM and SIGKILL. kube-apiserver would wait a minute for its watchers, and has no state to flush.
const TERMINATION_GRACE_PERIOD: Duration = Duration::from_secs(3);

/// Returns a `System` with the data of process `id`, or `None` on a platform that sysinfo does not support.
fn query_process(id: sysinfo::Pid, refresh_kind: ProcessRefreshKind) -> Option<System> {
    let mut system = System::new().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), true, refresh_kind);
    Some(system)
}

pub fn find_pid(directory: &SandboxDirectory, name: &str) -> Option<Pid> {
    find_process(directory, name).map(|(pid, _)| pid)
}

/// Returns true if `expected` is running, but with other arguments.
pub fn has_outdated_arguments(directory: &SandboxDirectory, expected: &ProcessSpec) -> bool {
    find_process(directory, &expected.name)
        .is_some_and(|(_, command_line)| !command_line.ends_with(&expected.arguments))
}

/// Returns the ID and command line of the sandbox's process `name`, if it is running.
fn find_process(directory: &SandboxDirectory, name: &str) -> Option<(Pid, Vec<String>)> {
    let pid: u32 = directory.read_file(&format!("pids/{name}")).ok()?.trim().parse().ok()?;
    let id = sysinfo::Pid::from_u32(pid);
    let system = query_process(id, ProcessRefreshKind::nothing().with_cmd(UpdateKind::Always))?;
    let path_argument = format!("={}/", directory.root().display());
    let command_line: Vec<_> =
        system.process(id)?.cmd().iter().map(|argument| argument.to_string_lossy().into_owned()).collect();
    if !command_line.iter().any(|argument| argument.contains(&path_argument)) {
        return None;
    }
    Some((Pid::from_raw(pid.try_into().ok()?)?, command_line))
}

/// Returns true once all threads of `pid` have exited. A process loses its arguments when it starts to exit, but keeps
/// its ports and locks until then.
fn has_exited(pid: Pid) -> bool {
    let id = sysinfo::Pid::from_u32(pid.as_raw_nonzero().get().unsigned_abs());
    let system = query_process(id, ProcessRefreshKind::nothing().with_tasks());
    system.as_ref().and_then(|system| system.process(id)).is_none_or(|process| {
        process.status() == ProcessStatus::Zombie && process.tasks().into_iter().flatten().all(|task| *task == id)
    })
}

/// Returns the names of the processes that have a PID file.
pub fn list_pid_files(directory: &SandboxDirectory) -> anyhow::Result<Vec<String>> {
    fs::read_dir(directory.path("pids"))?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// Stops the running processes among `names`, clients before their servers. Returns how many were running.
pub async fn stop_processes(directory: &SandboxDirectory, names: &[String]) -> anyhow::Result<usize> {
    let get_stop_stage =
        |name: &String| u8::from(name.ends_with("-kube-apiserver")) + 2 * u8::from(name.ends_with("-etcd"));
    let running_count = names.iter().filter(|name| find_pid(directory, name).is_some()).count();
    for stage in 0..3 {
        let list_running =
            || names.iter().filter(|name| get_stop_stage(name) == stage).filter_map(|name| find_pid(directory, name));
        let stopping: Vec<_> = list_running().collect();
        // A stopped process needs SIGCONT in order to handle SIGTERM.
        for (signals, timeout) in [
            (&[Signal::TERM, Signal::CONT][..], TERMINATION_GRACE_PERIOD),
            (&[Signal::KILL], 10 * TERMINATION_GRACE_PERIOD),
        ] {
            for pid in list_running() {
                for signal in signals {
                    // The process may have exited in the meantime.
                    kill_process(pid, *signal).ok();
                }
            }
            poll::wait_until(timeout, async || Ok(stopping.iter().copied().all(has_exited).then_some(()))).await?;
        }
        if let Some(pid) = list_running().next() {
            bail!("process {} does not stop", pid.as_raw_nonzero());
        }
    }
    for name in names {
        fs::remove_file(directory.path("pids").join(name))?;
    }
    Ok(running_count)
}

/// Starts processes, and tracks those that this invocation has started.
pub struct ProcessLauncher<'a> {
    directory: &'a SandboxDirectory,
    children: Vec<(String, Child)>,
}

impl<'a> ProcessLauncher<'a> {
    pub fn new(directory: &'a SandboxDirectory) -> Self {
        Self { directory, children: Vec::new() }
    }

    pub fn list_started(&self) -> Vec<String> {
        self.children.iter().map(|(name, _)| name.clone()).collect()
    }

    /// Starts the process unless it is running. It has its own process group, so it outlives `regatta` and Ctrl-C.
    pub fn ensure_running(&mut self, ProcessSpec { name, binary, arguments }: ProcessSpec) -> anyhow::Result<()> {
        if find_pid(self.directory, &name).is_some() {
            return Ok(());
        }
        let log = File::options().create(true).append(true).open(self.directory.path(format!("logs/{name}.log")))?;
        let mut command = Command::new(&binary);
        command.args(arguments).current_dir(self.directory.path("data")).process_group(0);
        // etcd fails to start if an `ETCD_*` environment variable duplicates a flag.
        for (variable, _) in std::env::vars_os().filter(|(variable, _)| variable.to_string_lossy().starts_with("ETCD_"))
        {
            command.env_remove(variable);
        }
        command
            .env("NO_PROXY", "*")
            // An empty list allows only loopback.
            .env(ALLOWED_HOSTS_VARIABLE, std::env::var_os(ALLOWED_HOSTS_VARIABLE).unwrap_or_default())
            .env("ETCD_UNSUPPORTED_ARCH", "arm64")
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        let child = command.spawn().with_context(|| format!("cannot run {}", binary.display()))?;
        self.directory.write_file(&format!("pids/{name}"), &child.id().to_string())?;
        self.children.push((name, child));
        Ok(())
    }

    /// Fails if a started process has exited. The error includes the last lines of its log.
    pub fn check_running(&mut self) -> anyhow::Result<()> {
        for (name, child) in &mut self.children {
            if let Some(status) = child.try_wait()? {
                let log = format!("logs/{name}.log");
                let content = self.directory.read_file(&log).unwrap_or_default();
                let lines: Vec<_> = content.lines().collect();
                let tail = lines[lines.len().saturating_sub(5)..].join("\n");
                bail!("{name} ended ({status}). The end of {}:\n{tail}", self.directory.path(log).display());
            }
        }
        Ok(())
    }
}
