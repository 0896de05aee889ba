//! The provider for local kind and k3d clusters.

use super::{DiscoveredCluster, Provider, ProviderContext};
use crate::{
    exec_credentials::{CommandError, run_command},
    rest::ObjectName,
};
use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};
use tokio::{
    process::Command,
    task::{AbortHandle, JoinSet},
    time::{MissedTickBehavior, interval, sleep},
};

const LIST_INTERVAL: Duration = Duration::from_secs(2);
const REFRESH_INTERVAL: Duration = Duration::from_secs(30);

/// Discovers the clusters that a CLI on the `PATH` lists. It polls the list every 2 s, and each kubeconfig every 30 s.
/// [`Provider::starting_with`] filters them by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    /// `kind get clusters`
    Kind,
    /// `k3d cluster list`
    K3d,
}

impl Tool {
    fn command_name(self) -> &'static str {
        if self == Self::Kind { "kind" } else { "k3d" }
    }

    async fn list_cluster_names(self) -> Result<Vec<String>, CommandError> {
        let mut command = Command::new(self.command_name());
        if self == Self::Kind {
            let stdout = run_command(command.args(["get", "clusters"])).await?;
            return Ok(String::from_utf8_lossy(&stdout).split_whitespace().map(str::to_owned).collect());
        }
        let stdout = run_command(command.args(["cluster", "list", "--output", "json"])).await?;
        let clusters: Option<Vec<ObjectName>> = serde_json::from_slice(&stdout)
            .map_err(|_| CommandError::NoClusterList { command: self.command_name().into() })?;
        Ok(clusters.into_iter().flatten().map(|cluster| cluster.name).collect())
    }

    async fn fetch_cluster(self, name: String, delay: Duration) -> DiscoveredCluster {
        sleep(delay).await;
        let arguments = if self == Self::Kind {
            ["get", "kubeconfig", "--name", &name]
        } else {
            ["kubeconfig", "get", "--", &name]
        };
        let config = run_command(Command::new(self.command_name()).args(arguments)).await;
        let config = config.map(Into::into).map_err(|error| error.to_string());
        DiscoveredCluster::new(&name, format!("{} cluster {name}", self.command_name()), config)
    }
}

impl Provider for Tool {
    async fn run(&self, context: ProviderContext) {
        let mut clusters = BTreeMap::<String, DiscoveredCluster>::new();
        let mut fetch_handles = HashMap::<String, AbortHandle>::new();
        let mut fetches = JoinSet::new();
        let mut last_error = None;
        let mut ticks = interval(LIST_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = ticks.tick() => match self.list_cluster_names().await {
                    Ok(names) => {
                        for (_, fetch) in fetch_handles.extract_if(|name, _| !names.contains(name)) {
                            fetch.abort();
                        }
                        clusters.retain(|name, _| names.contains(name));
                        for name in names.into_iter().filter(|name| context.accepts_name(name)) {
                            fetch_handles
                                .entry(name.clone())
                                .or_insert_with(|| fetches.spawn(self.fetch_cluster(name, Duration::ZERO)));
                        }
                    }
                    Err(cause) => {
                        if last_error.replace(cause.clone()).as_ref() != Some(&cause) {
                            tracing::warn!(cause = cause.to_string(), "cannot list clusters");
                        }
                        continue;
                    }
                },
                Some(Ok(cluster)) = fetches.join_next() => {
                    let Some(fetch) = fetch_handles.get_mut(&cluster.name) else { continue };
                    let delay = if cluster.config.is_ok() { REFRESH_INTERVAL } else { LIST_INTERVAL };
                    *fetch = fetches.spawn(self.fetch_cluster(cluster.name.clone(), delay));
                    if cluster.config.is_ok() || clusters.get(&cluster.name).is_none_or(|last| last.config.is_err()) {
                        clusters.insert(cluster.name.clone(), cluster);
                    }
                }
            }
            context.set_clusters(clusters.values().cloned().collect());
        }
    }
}
