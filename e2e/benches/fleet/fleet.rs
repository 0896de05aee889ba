//! The servers under test, and the client that writes to them.

use crate::{
    objects::{get_api_resource, get_object_path},
    resource_usage::Processes,
    watches::wait_until,
};
use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use multicluster::{client, kubeconfig, rest::RestClient};
use serde_json::{Value, json};
use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};
use tokio::process::Command;

pub struct Fleet {
    pub kubeconfig: PathBuf,
    pub hub: RestClient,
    pub members: Vec<RestClient>,
    /// The processes of the control plane under test.
    pub control_plane: Processes,
    pub object_count: usize,
}

/// Runs `action` for each of `items`, with a concurrency of 16.
pub async fn run_concurrently<T, R>(
    items: impl IntoIterator<Item = T>,
    action: impl AsyncFn(T) -> kube::Result<R>,
) -> Result<()> {
    Ok(stream::iter(items).map(async |item| action(item).await.map(drop)).buffer_unordered(16).try_collect().await?)
}

/// Creates each of `objects` in each of `servers`.
pub async fn create_objects(
    servers: &[&RestClient],
    namespace: &str,
    objects: impl IntoIterator<Item = Value>,
) -> Result<()> {
    let writes = objects.into_iter().flat_map(|object| servers.iter().map(move |server| (server, object.clone())));
    run_concurrently(writes, async |(server, object)| {
        server.create(&get_api_resource(&object).collection_path(namespace), &object).await
    })
    .await
}

pub async fn delete_object(server: &RestClient, namespace: &str, object: &Value) -> kube::Result<String> {
    let request = http::Request::delete(get_object_path(namespace, object)).body(Vec::new());
    server.client().request_text(request.map_err(kube::Error::HttpError)?).await
}

/// Returns the stdout of `command`. A nonzero exit status with empty stderr, which reports differences, is no error.
pub async fn run_command(command: &mut Command) -> Result<String> {
    let output = command.output().await?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    // `plan` and `diff` report differences with a nonzero exit code and no error message.
    let has_exit_code = output.status.code().is_some();
    ensure!(
        output.status.success() || (has_exit_code && stderr.is_empty()),
        "{command:?}: {}: {stderr}",
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

impl Fleet {
    pub async fn connect(file: &Path, object_count: usize) -> Result<Self> {
        let kubeconfig = std::path::absolute(file)?;
        let mut servers = Vec::new();
        for context in ["hub", "member1", "member2", "member3"] {
            let config = kubeconfig::from_files(Some(file), Some(context)).await?.config;
            let options = client::Options { timeout: Duration::from_mins(2), fence: None };
            servers.push(RestClient::connect(&config, options)?);
        }
        let control_plane = Processes::from_kubeconfig(&kubeconfig, &["regatta-", "karmada-"]);
        Ok(Self { hub: servers.remove(0), members: servers, control_plane, kubeconfig, object_count })
    }

    /// Returns the hub and the first `member_count` members, which are the servers that a floor measurement writes to.
    pub fn get_servers(&self, member_count: usize) -> Vec<&RestClient> {
        [&self.hub].into_iter().chain(&self.members[..member_count]).collect()
    }

    /// Creates a namespace on the hub, waits until every member has it, and returns its name.
    pub async fn create_namespace(&self) -> Result<String> {
        let name = format!("bench-{}", SystemTime::UNIX_EPOCH.elapsed()?.as_micros());
        self.hub.create("/api/v1/namespaces", &json!({"metadata": {"name": name}})).await?;
        for member in &self.members {
            wait_until(async || member.get(&format!("/api/v1/namespaces/{name}")).await.is_ok()).await?;
        }
        Ok(name)
    }

    /// Builds a command from `line`, split at spaces. `regatta` resolves to the executable of the current build.
    pub fn build_command(&self, line: &str) -> Result<Command> {
        let (executable, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = match executable {
            "regatta" => Command::new(regatta_e2e::find_regatta_executable()?),
            other => Command::new(other),
        };
        command.args(arguments.split(' ')).env("KUBECONFIG", &self.kubeconfig).kill_on_drop(true);
        Ok(command)
    }
}
