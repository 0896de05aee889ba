//! Locates the Kubernetes and etcd binaries, or downloads them into the user's cache directory.

use anyhow::{Context, bail, ensure};
use ring::digest;
use std::{
    env,
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

const KUBERNETES_VERSION: &str = "1.34.3";
/// conda-forge has only the 3.4 series.
const CONDA_ETCD_VERSION: &str = "3.4.16";
const OFFICIAL_ETCD_VERSION: &str = "3.6.5";
const KUBERNETES_BINARIES: [&str; 4] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"];

fn list_missing_binaries(directory: &Path) -> Vec<&'static str> {
    KUBERNETES_BINARIES.into_iter().chain(["etcd"]).filter(|name| !directory.join(name).is_file()).collect()
}

pub fn parse_version(value: &str) -> anyhow::Result<String> {
    let version = value.trim_start_matches('v');
    let is_exact =
        version.split('.').map(|number| number.parse::<u16>().is_ok() && !number.starts_with('+')).eq([true; 3]);
    anyhow::ensure!(is_exact, "write three numbers, such as 1.29.4");
    Ok(version.to_owned())
}

/// Returns the kubectl that [`ensure_binaries`] would find without downloading anything.
pub fn find_installed_kubectl() -> Option<PathBuf> {
    let cached = dirs::cache_dir().map(|cache| cache.join(format!("regatta/kubernetes-{KUBERNETES_VERSION}/bin")));
    let directories = env::var_os("KUBEBUILDER_ASSETS")
        .filter(|directory| !directory.is_empty())
        .map(PathBuf::from)
        .into_iter()
        .chain(cached);
    directories.map(|directory| directory.join("kubectl")).find(|binary| binary.is_file())
}

/// Returns the directory of the binaries for `other_version` or [`KUBERNETES_VERSION`], downloading them if necessary.
pub fn ensure_binaries(other_version: Option<&str>) -> anyhow::Result<PathBuf> {
    let version = other_version.unwrap_or(KUBERNETES_VERSION);
    if let Some(assets_path) =
        env::var_os("KUBEBUILDER_ASSETS").filter(|directory| !directory.is_empty() && other_version.is_none())
    {
        let directory = std::path::absolute(&assets_path)?;
        let missing = list_missing_binaries(Path::new(&assets_path)).join(", ");
        ensure!(
            missing.is_empty(),
            "KUBEBUILDER_ASSETS ({}) lacks {missing}; add them, or unset it to have them fetched",
            directory.display()
        );
        return Ok(directory);
    }
    let cache = dirs::cache_dir().context("there is no cache directory; set KUBEBUILDER_ASSETS")?.join("regatta");
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let lock = File::open(&cache)?;
    lock.lock()?;
    let prefix = cache.join(format!("kubernetes-{version}"));
    let bin_directory = prefix.join("bin");
    let completion_marker = prefix.join("complete");
    if !completion_marker.exists() || !list_missing_binaries(&bin_directory).is_empty() {
        eprintln!("Fetching Kubernetes {version} and etcd into {}", prefix.display());
        fs::remove_dir_all(&prefix).ok();
        match ["micromamba", "mamba", "conda"].into_iter().find_map(|name| which::which(name).ok()) {
            Some(installer) => install_from_conda_forge(&installer, version, &prefix)?,
            None => download_binaries(&ReleaseUrls::official(version), &bin_directory)?,
        }
        ensure!(
            list_missing_binaries(&bin_directory).is_empty(),
            "the installation lacks {}",
            list_missing_binaries(&bin_directory).join(", ")
        );
        File::create(completion_marker)?;
    }
    Ok(bin_directory)
}

/// Returns true if MutatingAdmissionPolicy is beta, and so disabled by default, in `bin_directory`'s kube-apiserver.
pub fn has_beta_mutating_policies(bin_directory: &Path) -> anyhow::Result<bool> {
    let version = run_command(Command::new(bin_directory.join("kube-apiserver")).arg("--version"))?;
    Ok(["v1.34.", "v1.35."].iter().any(|prefix| version.contains(prefix)))
}

fn run_command(command: &mut Command) -> anyhow::Result<String> {
    let binary = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {binary}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{binary} failed: {}", format!("{stdout}{stderr}").trim());
    Ok(stdout.into_owned())
}

fn install_from_conda_forge(installer: &Path, version: &str, prefix: &Path) -> anyhow::Result<()> {
    let packages = [
        format!("kubernetes-server={version}"),
        format!("kubernetes-client={version}"),
        format!("etcd={CONDA_ETCD_VERSION}"),
    ];
    let mut command = Command::new(installer);
    command
        .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .args(packages);
    run_command(&mut command)
        .map(drop)
        .context("cannot install from conda-forge; to use your own programs, set KUBEBUILDER_ASSETS")
}

/// The base URLs of the upstream releases, which publish a SHA-256 checksum for each file.
struct ReleaseUrls {
    kubernetes: String,
    etcd: String,
}

impl ReleaseUrls {
    fn official(version: &str) -> Self {
        Self {
            kubernetes: format!("https://dl.k8s.io/release/v{version}"),
            etcd: format!("https://github.com/etcd-io/etcd/releases/download/v{OFFICIAL_ETCD_VERSION}"),
        }
    }
}

fn get_architecture() -> anyhow::Result<&'static str> {
    match (env::consts::OS, env::consts::ARCH) {
        ("linux", "x86_64") => Ok("amd64"),
        ("linux", "aarch64") => Ok("arm64"),
        (os, arch) => {
            bail!("Kubernetes publishes no servers for {os} on {arch}; install micromamba, or set KUBEBUILDER_ASSETS")
        }
    }
}

fn build_curl_command(url: &str) -> Command {
    let mut command = Command::new("curl");
    command.args([
        "--fail",
        "--silent",
        "--show-error",
        "--location",
        "--retry",
        "3",
        "--connect-timeout",
        "20",
        "--max-time",
        "1800",
        url,
    ]);
    command
}

fn download_verified(url: &str, sha256: &str, file: &Path) -> anyhow::Result<()> {
    run_command(build_curl_command(url).arg("--output").arg(file)).with_context(|| format!("cannot download {url}"))?;
    if hex::encode(digest::digest(&digest::SHA256, &fs::read(file)?)) != sha256 {
        fs::remove_file(file)?;
        bail!("{url} does not match its published checksum");
    }
    Ok(())
}

fn download_binaries(urls: &ReleaseUrls, bin_directory: &Path) -> anyhow::Result<()> {
    let architecture = get_architecture()?;
    let download_text =
        |url: String| run_command(&mut build_curl_command(&url)).with_context(|| format!("cannot download {url}"));
    fs::create_dir_all(bin_directory)?;
    for name in KUBERNETES_BINARIES {
        let url = format!("{}/bin/linux/{architecture}/{name}", urls.kubernetes);
        download_verified(&url, download_text(format!("{url}.sha256"))?.trim(), &bin_directory.join(name))?;
        fs::set_permissions(bin_directory.join(name), fs::Permissions::from_mode(0o700))?;
    }
    let release = format!("etcd-v{OFFICIAL_ETCD_VERSION}-linux-{architecture}");
    let name = format!("{release}.tar.gz");
    let checksums = download_text(format!("{}/SHA256SUMS", urls.etcd))?;
    let checksum = checksums.lines().find(|line| line.ends_with(&name)).and_then(|line| line.split_whitespace().next());
    let archive = bin_directory.join(&name);
    download_verified(
        &format!("{}/{name}", urls.etcd),
        checksum.with_context(|| format!("no checksum is published for {name}"))?,
        &archive,
    )?;
    run_command(
        Command::new("tar")
            .args(["-xzf", &name, "--strip-components=1", &format!("{release}/etcd"), &format!("{release}/etcdctl")])
            .current_dir(bin_directory),
    )?;
    Ok(fs::remove_file(archive)?)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn download_binaries_verifies_checksums() {
        let mirror = tempfile::tempdir().unwrap();
        let architecture = get_architecture().unwrap();
        let release = format!("etcd-v{OFFICIAL_ETCD_VERSION}-linux-{architecture}");
        let publish_script = format!(
            "mkdir -p {release} bin/linux/{architecture} && touch {release}/etcd {release}/etcdctl && tar -czf {release}.tar.gz {release} \
             && sha256sum *.tar.gz > SHA256SUMS && cd bin/linux/{architecture} \
             && for name in {}; do echo $name > $name; sha256sum $name | cut -d' ' -f1 > $name.sha256; done",
            KUBERNETES_BINARIES.join(" ")
        );
        run_command(Command::new("sh").args(["-c", &publish_script]).current_dir(mirror.path())).unwrap();
        let url = format!("file://{}", mirror.path().display());
        let urls = ReleaseUrls { kubernetes: url.clone(), etcd: url };

        download_binaries(&urls, &mirror.path().join("good")).unwrap();
        assert_eq!(list_missing_binaries(&mirror.path().join("good")), [""; 0]);

        fs::write(mirror.path().join(format!("bin/linux/{architecture}/kubectl")), "tampered").unwrap();
        let error = download_binaries(&urls, &mirror.path().join("bad")).unwrap_err();
        assert!(error.to_string().ends_with("kubectl does not match its published checksum"), "{error}");
        assert!(list_missing_binaries(&mirror.path().join("bad")).contains(&"kubectl"));
    }
}
