//! The sandbox's directory, and its configuration file `sandbox.json`.

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File},
    io::Write,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
};

const FORMAT_VERSION: u32 = 1;
const CONFIG_FILE: &str = "sandbox.json";
const SUBDIRECTORIES: [&str; 5] = ["bin", "data", "logs", "pids", "pki"];
pub const HUB: &str = "hub";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxConfig {
    format: u32,
    pub pods: bool,
    pub join: bool,
    pub control_plane: bool,
    pub apiserver_port: u16,
    pub controller_manager_port: u16,
    pub hub: ControlPlane,
    pub members: Vec<ControlPlane>,
}

/// One Kubernetes control plane.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ControlPlane {
    pub name: String,
    pub port: u16,
    /// Whether the member has ever been joined. `regatta up` does not rejoin a member that the user has unjoined.
    pub joined: bool,
    /// The Kubernetes version, if it is not the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
}

impl ControlPlane {
    fn new(name: String, used_ports: &mut Vec<u16>) -> anyhow::Result<Self> {
        Ok(Self { name, port: allocate_port(used_ports)?, joined: false, version: None })
    }

    /// Returns etcd's Unix socket, relative to the working directory `data/`. Unlike a port, it excludes other users
    /// without the cost of TLS, and a relative path cannot exceed the length limit. etcd requires the form `host:port`.
    pub fn etcd_socket(&self) -> String {
        format!("{}-etcd:2379", self.name)
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }
}

/// Picks a free port below the ephemeral range, so that no outgoing connection occupies it at the next start.
fn allocate_port(used_ports: &mut Vec<u16>) -> anyhow::Result<u16> {
    let mut candidates = std::iter::repeat_with(|| fastrand::u16(12_000..30_000)).take(1000);
    let port =
        candidates.find(|port| !used_ports.contains(port) && TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok());
    let port = port.context("found no free port on 127.0.0.1")?;
    used_ports.push(port);
    Ok(port)
}

impl SandboxConfig {
    pub fn new(pods: bool, join: bool, control_plane: bool) -> anyhow::Result<Self> {
        let used_ports = &mut Vec::new();
        let apiserver_port = allocate_port(used_ports)?;
        let controller_manager_port = allocate_port(used_ports)?;
        let hub = ControlPlane::new(HUB.into(), used_ports)?;
        Ok(Self {
            format: FORMAT_VERSION,
            pods,
            join,
            control_plane,
            apiserver_port,
            controller_manager_port,
            hub,
            members: Vec::new(),
        })
    }

    pub fn control_planes(&self) -> impl Iterator<Item = &ControlPlane> {
        [&self.hub].into_iter().chain(&self.members)
    }

    pub fn add_members_up_to(&mut self, member_count: usize, version: Option<&str>) -> anyhow::Result<()> {
        let ports = self.control_planes().map(|control_plane| control_plane.port);
        let mut used_ports = ports.chain([self.apiserver_port, self.controller_manager_port]).collect();
        for number in self.members.len() + 1..=member_count {
            self.members.push(ControlPlane {
                version: version.map(str::to_owned),
                ..ControlPlane::new(format!("member{number}"), &mut used_ports)?
            });
        }
        Ok(())
    }
}

/// An open sandbox directory, locked against other `regatta` processes.
pub struct SandboxDirectory {
    root: PathBuf,
    _lock: File,
}

impl SandboxDirectory {
    pub fn open_existing(path: &Path) -> anyhow::Result<Self> {
        ensure!(path.join(CONFIG_FILE).exists(), "there is no sandbox in {}", path.display());
        Self::lock(path)
    }

    pub fn open_or_create(path: &Path) -> anyhow::Result<Self> {
        // All files created from here on, including by child processes, are accessible only to this user.
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
        if !path.join(CONFIG_FILE).exists()
            && let Some(name) = SUBDIRECTORIES
                .into_iter()
                .chain(["kubeconfig", "env"])
                .find(|name| path.join(name).symlink_metadata().is_ok())
        {
            bail!("{} is not a sandbox, and its {name} would be overwritten; choose another --dir", path.display());
        }
        fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))?;
        Self::lock(path)
    }

    fn lock(path: &Path) -> anyhow::Result<Self> {
        let root = path.canonicalize()?;
        ensure!(root.to_str().is_some(), "the sandbox's path must be valid UTF-8");
        let lock = File::open(&root)?;
        lock.try_lock().ok().with_context(|| format!("another regatta command is working on {}", root.display()))?;
        Ok(Self { root, _lock: lock })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    pub fn read_file(&self, relative: &str) -> anyhow::Result<String> {
        fs::read_to_string(self.path(relative))
            .with_context(|| format!("cannot read {}", self.path(relative).display()))
    }

    /// Replaces the file `relative` atomically, so that an interruption leaves no partial file.
    pub fn write_file(&self, relative: &str, content: &str) -> anyhow::Result<()> {
        let write_atomically = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.root)?;
            file.write_all(content.as_bytes())?;
            file.persist(self.path(relative))?;
            anyhow::Ok(())
        };
        write_atomically().with_context(|| format!("cannot write {}", self.path(relative).display()))
    }

    pub fn read_config(&self) -> anyhow::Result<Option<SandboxConfig>> {
        if !self.path(CONFIG_FILE).exists() {
            return Ok(None);
        }
        let format_parse_error = || format!("{} is corrupt", self.path(CONFIG_FILE).display());
        let json: serde_json::Value =
            serde_json::from_str(&self.read_file(CONFIG_FILE)?).with_context(format_parse_error)?;
        ensure!(
            json["format"].as_u64() <= Some(FORMAT_VERSION.into()),
            "a newer regatta made this sandbox; upgrade, or choose another --dir"
        );
        serde_json::from_value(json).with_context(format_parse_error)
    }

    pub fn write_config(&self, config: &SandboxConfig) -> anyhow::Result<()> {
        self.write_file(CONFIG_FILE, &serde_json::to_string_pretty(config)?)?;
        for name in SUBDIRECTORIES {
            fs::create_dir_all(self.path(name))?;
        }
        Ok(())
    }

    /// Writes `env`, which configures a shell for the sandbox, and the symbolic links in `bin/` that it adds to the
    /// PATH.
    pub fn write_shell_setup(&self, kubectl: &Path) -> anyhow::Result<()> {
        let regatta = std::env::current_exe()?;
        for (name, binary) in [("kubectl", kubectl), ("regatta", &regatta), ("kubectl-regatta", &regatta)] {
            let link = self.path("bin").join(name);
            let binary = binary.canonicalize()?;
            fs::remove_file(&link).ok();
            std::os::unix::fs::symlink(binary, link)?;
        }
        let root = quote_path(&self.root);
        let kubeconfig = quote_path(&self.path("kubeconfig"));
        let bin = quote_path(&self.path("bin"));
        self.write_file(
            "env",
            &format!("export REGATTA_DIR={root}\nexport KUBECONFIG={kubeconfig}\nexport PATH={bin}:\"$PATH\"\n"),
        )
    }
}

/// Quotes `path` as one shell word.
pub fn quote_path(path: &Path) -> String {
    // The only thing that cannot be quoted is a NUL, which no path has.
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
}
