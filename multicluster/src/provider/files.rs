//! The provider for kubeconfig files.

use super::{DiscoveredCluster, Provider, ProviderContext};
use crate::{
    kubeconfig::{self, ConnectionConfig},
    panics::{self, RecoveredPanic},
};
use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

/// Why no cluster can be read from a file.
#[derive(Debug, thiserror::Error)]
enum FileError {
    #[error(transparent)]
    Kubeconfig(#[from] kubeconfig::Error),
    #[error("{} is empty", .file.display())]
    Empty { file: PathBuf },
    #[error("{}: {panic}", .file.display())]
    Panic { file: PathBuf, panic: RecoveredPanic },
}

/// Discovers a cluster for each context in a set of kubeconfig files, which are polled every second.
///
/// A cluster is named after its context. If a file in a directory has only one context, the cluster is named after the
/// file, without the extension. In a directory, hidden files and backups (`~`, `.bak`) are skipped. If a file cannot be
/// read, for example while it is being written, its previous clusters are retained.
#[derive(Clone, Debug)]
pub struct Files(Vec<PathBuf>);

impl Files {
    /// `paths` are files or directories, which need not exist yet.
    pub fn new(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self(paths.into_iter().map(Into::into).collect())
    }
}

/// The files that kubectl reads: those of `$KUBECONFIG`, or else `~/.kube/config`.
impl Default for Files {
    fn default() -> Self {
        Self(kubeconfig::get_default_files())
    }
}

fn try_read_clusters(file: &Path, is_in_directory: bool) -> Result<Vec<DiscoveredCluster>, FileError> {
    panics::catch_sync(|| read_clusters(file, is_in_directory))
        .map_err(|panic| FileError::Panic { file: file.into(), panic })?
}

fn read_clusters(file: &Path, is_in_directory: bool) -> Result<Vec<DiscoveredCluster>, FileError> {
    let config = kubeconfig::read_file(file)?;
    if fs::metadata(file).is_ok_and(|file| file.len() == 0) {
        return Err(FileError::Empty { file: file.into() });
    }
    let file_name = file.file_name().unwrap_or_default().to_string_lossy();
    let stem = [".yaml", ".yml", ".json", ".kubeconfig", ".conf", ".config"]
        .iter()
        .fold(&*file_name, |name, extension| name.trim_end_matches(extension));
    let to_cluster = |context: &str| {
        let name = if is_in_directory && config.contexts.len() == 1 { stem } else { context };
        DiscoveredCluster::new(
            name,
            format!("file {}", file.display()),
            ConnectionConfig::from_context(&config, context).map_err(|error| error.to_string()),
        )
    };
    Ok(config.contexts.iter().map(|context| to_cluster(&context.name)).collect())
}

/// An entry whose metadata cannot be read counts as an unreadable file, not a deleted one, so its clusters are
/// retained.
fn may_be_file(path: &Path) -> bool {
    match fs::metadata(path) {
        Ok(metadata) => metadata.is_file(),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    }
}

/// Returns each file with a flag that is true if it was found in a directory.
fn list_files(paths: &[PathBuf]) -> io::Result<Vec<(PathBuf, bool)>> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            let entries = fs::read_dir(path)?
                .map(|entry| entry.map(|entry| (entry.path(), true)))
                .collect::<io::Result<Vec<_>>>()?;
            let is_included = |name: &str| !name.starts_with('.') && !name.ends_with('~') && !name.ends_with(".bak");
            files.extend(entries.into_iter().filter(|(file, _)| {
                may_be_file(file) && file.file_name().is_some_and(|name| is_included(&name.to_string_lossy()))
            }));
        } else if path.try_exists()? {
            files.push((path.clone(), false));
        }
    }
    Ok(files)
}

impl Provider for Files {
    async fn run(&self, context: ProviderContext) {
        // The last clusters and the last error of each file.
        let mut file_states = BTreeMap::<PathBuf, (Vec<DiscoveredCluster>, Option<String>)>::new();
        loop {
            let paths = self.0.clone();
            let read_all = move || {
                io::Result::Ok(
                    list_files(&paths)?
                        .into_iter()
                        .map(|(file, is_in_directory)| (try_read_clusters(&file, is_in_directory), file))
                        .collect::<Vec<_>>(),
                )
            };
            match tokio::task::spawn_blocking(read_all).await.unwrap_or_else(|error| Err(error.into())) {
                Ok(results) => {
                    let mut previous_states = std::mem::take(&mut file_states);
                    for (result, file) in results {
                        let (previous_clusters, previous_error) = previous_states.remove(&file).unwrap_or_default();
                        let error = result.as_ref().err().map(ToString::to_string);
                        if let Some(cause) = &error
                            && error != previous_error
                        {
                            tracing::warn!(cause, "skipping a kubeconfig");
                        }
                        file_states.insert(file, (result.unwrap_or(previous_clusters), error));
                    }
                    context.set_clusters(file_states.values().flat_map(|(clusters, _)| clusters.clone()).collect());
                }
                Err(error) => tracing::warn!(%error, "cannot list the kubeconfigs"),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn an_entry_with_unreadable_metadata_is_listed_and_a_dangling_link_is_not() {
        let directory = tempfile::tempdir().unwrap();
        let looping = directory.path().join("looping");
        symlink(&looping, &looping).unwrap();
        symlink("missing", directory.path().join("dangling")).unwrap();
        assert_eq!(list_files(&[directory.path().into()]).unwrap(), [(looping, true)]);
    }
}
