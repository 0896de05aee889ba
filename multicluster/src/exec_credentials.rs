//! Exec credential plugins, such as those of EKS, GKE and AKS.
//!
//! The author of a stored kubeconfig must not be able to run arbitrary commands, or to have the operator's cloud token
//! sent to an arbitrary server. Its `exec` therefore runs only if the [`AllowList`] has that command for that server.

use crate::client::{RequestBody, Transport};
use http::{HeaderValue, Request, StatusCode, header};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::config::{Cluster, ExecAuthCluster, ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{collections::HashMap, ffi::OsStr, path::Path, process::Stdio, sync::Arc, time::Duration};
use tokio::{
    process::Command,
    sync::Mutex,
    time::{Instant, timeout},
};
use tower::{BoxError, ServiceExt};

/// Why an [`AllowList`] cannot be loaded.
#[derive(Debug, thiserror::Error)]
pub enum AllowListError {
    /// The file cannot be read.
    #[error("{0}")]
    Read(std::io::Error),
    /// The text is not YAML of the expected shape.
    #[error("{0}")]
    Syntax(Box<serde_saphyr::Error>),
    /// A provider has no command or no servers.
    #[error("provider {name} needs execConfig.command and servers")]
    IncompleteProvider {
        /// The provider's name.
        name: String,
    },
}

/// Why a command has no usable output. It never holds the standard output, which contains credentials.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum CommandError {
    #[error("{command} did not end in {} s", COMMAND_TIMEOUT.as_secs())]
    Timeout { command: String },
    #[error("cannot run {command}: {cause}")]
    Spawn { command: String, cause: String },
    #[error("{command} failed: {last_stderr_line}")]
    Failed { command: String, last_stderr_line: String },
    #[error("{command} printed no ExecCredential with a token")]
    NoToken { command: String },
    #[error("{command} printed no list of clusters")]
    NoClusterList { command: String },
}

const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a failure is cached, and the minimum time for which a token is cached.
const MIN_CACHE_DURATION: Duration = Duration::from_secs(2);

/// The commands that stored kubeconfigs may run. The default allows none.
///
/// In `servers`, `args` and the values of `env`, `*` matches letters, digits and `-_.:@`, and in the last two also `/`.
/// A leading `*` does not match a leading `-`.
///
/// ```
/// let list: multicluster::exec_credentials::AllowList = r#"
/// providers:
///   - name: eks
///     servers: ["https://*.eks.amazonaws.com"]
///     execConfig:
///       command: aws
///       args: [--region, "*", eks, get-token, --cluster-name, "*", --output, json]
/// "#.parse().unwrap();
/// assert_ne!(list, Default::default());
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AllowList {
    providers: Arc<[AllowListEntry]>,
}

/// Two lists are equal if one is a clone of the other, or if both are empty.
impl PartialEq for AllowList {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.providers, &other.providers) || (self.providers.is_empty() && other.providers.is_empty())
    }
}

/// An entry of a ClusterProfile consumer's provider file, with `servers` added.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct AllowListEntry {
    name: String,
    servers: Vec<String>,
    exec_config: ExecConfig,
    #[serde(default, rename = "profileSourcedCLIArgsPolicy")]
    extra_args_policy: ProfileSourcePolicy,
    #[serde(default, rename = "profileSourcedEnvVarsPolicy")]
    extra_env_policy: ProfileSourcePolicy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
enum ProfileSourcePolicy {
    #[default]
    Ignore,
    #[serde(alias = "AppendIfNotExists")]
    Append,
    Replace,
}

fn matches_pattern(pattern: &str, text: &str, extra_characters: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == text };
    let Some(text) = text.strip_prefix(prefix).filter(|text| !(prefix.is_empty() && text.starts_with('-'))) else {
        return false;
    };
    let max_match_length = text
        .find(|c: char| !c.is_ascii_alphanumeric() && !"-_.:@".contains(c) && !extra_characters.contains(c))
        .unwrap_or(text.len());
    max_match_length <= 512
        && (1..=max_match_length).any(|length| matches_pattern(rest, &text[length..], extra_characters))
}

fn get_env_variables(exec: &ExecConfig) -> HashMap<&str, &str> {
    exec.env
        .iter()
        .flatten()
        .filter_map(|entry| Some((entry.get("name")?.as_str(), entry.get("value")?.as_str())))
        .collect()
}

fn to_env_entries(variables: HashMap<&str, &str>) -> Vec<HashMap<String, String>> {
    let mut sorted = Vec::from_iter(variables);
    sorted.sort_unstable();
    sorted
        .into_iter()
        .map(|(name, value)| [("name".into(), name.into()), ("value".into(), value.into())].into())
        .collect()
}

impl AllowListEntry {
    /// Returns the command to run if this entry allows `requested` for `cluster`.
    fn authorize_exec(&self, requested: &ExecConfig, cluster: &Cluster) -> Option<ExecConfig> {
        let allowed = &self.exec_config;
        let server = cluster.server.as_deref()?.trim_end_matches('/');
        // A proxy could impersonate the server, so only the pattern `*` matches a proxied cluster.
        let matches_server = |pattern: &String| {
            pattern == "*"
                || (cluster.proxy_url.is_none() && !server.contains('@') && matches_pattern(pattern, server, ""))
        };
        let matches_command = requested.command == allowed.command
            || requested.command.as_deref().map(OsStr::new) == Path::new(allowed.command.as_ref()?).file_name();
        let patterns = allowed.args.as_deref().unwrap_or_default();
        let arguments = requested.args.as_deref().unwrap_or_default();
        let matches_argument_count = arguments.len() == patterns.len()
            || (arguments.len() > patterns.len() && self.extra_args_policy != ProfileSourcePolicy::Ignore);
        let is_allowed = self.servers.iter().any(matches_server)
            && matches_command
            && matches_argument_count
            && patterns.iter().zip(arguments).all(|(pattern, argument)| matches_pattern(pattern, argument, "/"));
        if !is_allowed {
            return None;
        }

        let patterns = get_env_variables(allowed);
        let mut environment = get_env_variables(allowed);
        environment.retain(|_, value| !value.contains('*'));
        for (name, value) in get_env_variables(requested) {
            match (patterns.get(name), self.extra_env_policy) {
                (Some(pattern), _) if matches_pattern(pattern, value, "/") => {}
                (None, ProfileSourcePolicy::Append) | (_, ProfileSourcePolicy::Replace) => {}
                _ => return None,
            }
            environment.insert(name, value);
        }
        Some(ExecConfig {
            api_version: allowed.api_version.clone().or(requested.api_version.clone()),
            args: requested.args.clone(),
            env: Some(to_env_entries(environment)),
            interactive_mode: Some(ExecInteractiveMode::Never),
            // A kubeconfig cannot set this field, so it marks the commands that `with_exec_auth` runs instead of kube.
            drop_env: Some(Vec::new()),
            cluster: ExecAuthCluster::try_from(cluster)
                .ok()
                .filter(|_| allowed.provide_cluster_info || requested.provide_cluster_info),
            ..allowed.clone()
        })
    }
}

impl std::str::FromStr for AllowList {
    type Err = AllowListError;

    fn from_str(text: &str) -> Result<Self, AllowListError> {
        let list: Self = serde_saphyr::from_str_with_options(text, serde_saphyr::options! { with_snippet: false })
            .map_err(|error| AllowListError::Syntax(Box::new(error)))?;
        let incomplete =
            list.providers.iter().find(|entry| entry.exec_config.command.is_none() || entry.servers.is_empty());
        if let Some(entry) = incomplete {
            return Err(AllowListError::IncompleteProvider { name: entry.name.clone() });
        }
        Ok(list)
    }
}

impl AllowList {
    /// Reads a YAML or JSON file.
    pub fn from_file(file: impl AsRef<Path>) -> Result<Self, AllowListError> {
        std::fs::read_to_string(file).map_err(AllowListError::Read)?.parse()
    }

    pub(crate) fn authorize_exec(&self, requested: &ExecConfig, cluster: &Cluster) -> Option<ExecConfig> {
        self.providers.iter().find_map(|entry| entry.authorize_exec(requested, cluster))
    }

    /// Returns a kubeconfig's `cluster` and `exec` sections for the first entry whose name is in `access_providers`.
    pub(crate) fn build_profile_config(&self, access_providers: &[Value]) -> Option<(Value, Value)> {
        let (entry, access_provider) = self.providers.iter().find_map(|entry| {
            Some((entry, access_providers.iter().find(|access_provider| access_provider["name"] == entry.name)?))
        })?;
        let find_extension = |name: &str, policy| {
            let name = format!("clusterprofiles.multicluster.x-k8s.io/exec/additional-{name}");
            let extensions = access_provider["cluster"]["extensions"].as_array()?;
            let extension = extensions.iter().find(|extension| extension["name"] == name)?;
            (policy != ProfileSourcePolicy::Ignore).then_some(&extension["extension"])
        };
        let allowed = &entry.exec_config;
        let mut environment = get_env_variables(allowed);
        let extra_arguments = find_extension("args", entry.extra_args_policy)
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .filter_map(Value::as_str);
        let arguments: Vec<_> = allowed.args.iter().flatten().map(String::as_str).chain(extra_arguments).collect();
        let extra_variables = find_extension("envs", entry.extra_env_policy).and_then(Value::as_object);
        for (name, value) in extra_variables.into_iter().flatten() {
            if entry.extra_env_policy == ProfileSourcePolicy::Replace || !environment.contains_key(name.as_str()) {
                environment.insert(name, value.as_str().unwrap_or_default());
            }
        }
        let environment: Vec<_> = to_env_entries(environment)
            .iter()
            .map(|entry| json!({"name": entry.get("name"), "value": entry.get("value")}))
            .collect();
        let exec = json!({
            "apiVersion": allowed.api_version,
            "command": allowed.command,
            "args": arguments,
            "env": environment,
        });
        Some((access_provider["cluster"].clone(), exec))
    }
}

/// Runs `command` for at most [`COMMAND_TIMEOUT`], and returns its stdout. If it fails, the error includes the last
/// line of its stderr.
pub(crate) async fn run_command(command: &mut Command) -> Result<Vec<u8>, CommandError> {
    let command_name = command.as_std().get_program().display().to_string();
    let result = timeout(COMMAND_TIMEOUT, command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
    let output = result
        .map_err(|_| CommandError::Timeout { command: command_name.clone() })?
        .map_err(|error| CommandError::Spawn { command: command_name.clone(), cause: error.to_string() })?;
    let last_stderr_line = String::from_utf8_lossy(&output.stderr)
        .lines()
        .rfind(|line| !line.trim().is_empty())
        .unwrap_or_default()
        .chars()
        .take(200)
        .collect::<String>();
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(CommandError::Failed { command: command_name, last_stderr_line })
    }
}

/// Runs `exec`, and returns the `Authorization` header and the token's remaining lifetime.
async fn fetch_token(exec: &ExecConfig) -> Result<(HeaderValue, Duration), CommandError> {
    let api_version = exec.api_version.as_deref().unwrap_or("client.authentication.k8s.io/v1");
    let exec_info = json!({
        "apiVersion": api_version,
        "kind": "ExecCredential",
        "spec": {"interactive": false, "cluster": exec.cluster},
    });
    let command_name = exec.command.as_deref().unwrap_or_default();
    let mut command = Command::new(command_name);
    command
        .args(exec.args.iter().flatten())
        .envs(get_env_variables(exec))
        .env("KUBERNETES_EXEC_INFO", exec_info.to_string());
    let credential: Value = serde_json::from_slice(&run_command(&mut command).await?).unwrap_or_default();
    let header =
        credential["status"]["token"].as_str().and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
    let mut header = header.ok_or_else(|| CommandError::NoToken { command: command_name.into() })?;
    header.set_sensitive(true);
    let lifetime = Time::deserialize(&credential["status"]["expirationTimestamp"])
        .map(|expiry| expiry.0.duration_since(Timestamp::now()).try_into().unwrap_or_default());
    Ok((header, lifetime.unwrap_or(Duration::MAX).min(Duration::from_secs(86_400))))
}

struct CachedToken {
    header: Result<HeaderValue, CommandError>,
    fetched_at: Instant,
    refresh_at: Instant,
}

/// Adds the token from `exec` to each request. kube would run the command without a timeout, blocking a thread.
pub(crate) fn with_exec_auth(transport: Transport, exec: ExecConfig) -> Transport {
    let shared = Arc::new((exec, Mutex::new(None::<CachedToken>)));
    Transport::new(tower::service_fn(move |mut request: Request<RequestBody>| {
        let transport = transport.clone();
        let shared = shared.clone();
        let task_shared = shared.clone();
        // A separate task, so that a request that times out does not kill the command.
        let header = tokio::spawn(async move {
            let (exec, cache) = &*task_shared;
            let mut cache = cache.lock().await;
            if let Some(cached) = cache.as_ref().filter(|cached| Instant::now() < cached.refresh_at) {
                return cached.header.clone();
            }
            let result = fetch_token(exec).await;
            let fetched_at = Instant::now();
            let cache_duration = match &result {
                Ok((_, lifetime)) => lifetime.mul_f32(0.8).max(MIN_CACHE_DURATION),
                Err(_) => MIN_CACHE_DURATION,
            };
            let header = result.map(|(header, _)| header);
            let cached = cache.insert(CachedToken { header, fetched_at, refresh_at: fetched_at + cache_duration });
            cached.header.clone()
        });
        async move {
            let header = header.await.map_err(std::io::Error::other)?.map_err(std::io::Error::other)?;
            request.headers_mut().insert(header::AUTHORIZATION, header);
            let response = transport.oneshot(request).await?;
            if response.status() == StatusCode::UNAUTHORIZED
                && let Some(cached) = shared.1.lock().await.as_mut()
            {
                cached.refresh_at = cached.refresh_at.min(cached.fetched_at + MIN_CACHE_DURATION);
            }
            Ok::<_, BoxError>(response)
        }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_listed_command_runs_and_only_for_the_listed_servers() {
        let list = "providers: [{name: eks, servers: ['https://*.eks.example'], \
                    execConfig: {command: /opt/aws, args: [token, '*'], \
                    env: [{name: PROFILE, value: 'team-*'}, {name: FIXED, value: '1'}]}}]";
        let list: AllowList = list.parse().unwrap();
        let variable = |name, value| json!({"env": [{"name": name, "value": value}]});
        for (exec, cluster, is_allowed) in [
            (json!({}), json!({}), true),
            (json!({"command": "/opt/aws", "args": ["token", "arn:aws:eks:1/a"]}), json!({}), true),
            (variable("PROFILE", "team-a"), json!({}), true),
            (json!({"command": "/tmp/aws"}), json!({}), false),
            (json!({"args": ["token", "--debug"]}), json!({}), false),
            (json!({"args": ["token", "a b"]}), json!({}), false),
            (json!({"args": ["token", "a", "more"]}), json!({}), false),
            (json!({"args": ["token"]}), json!({}), false),
            (variable("PROFILE", "admin"), json!({}), false),
            (variable("FIXED", "2"), json!({}), false),
            (variable("LD_PRELOAD", "x"), json!({}), false),
            (json!({}), json!({"server": "https://other.example"}), false),
            (json!({}), json!({"server": "https://other.example/.eks.example"}), false),
            (json!({}), json!({"server": "https://a.eks.example.other.example"}), false),
            (json!({}), json!({"proxy-url": "http://other.example"}), false),
        ] {
            let mut fixture = json!({
                "exec": {"command": "aws", "args": ["token", "a"]},
                "cluster": {"server": "https://a.b.eks.example/"},
            });
            json_patch::merge(&mut fixture, &json!({"exec": exec, "cluster": cluster}));
            let authorized = list.authorize_exec(
                &ExecConfig::deserialize(&fixture["exec"]).unwrap(),
                &Cluster::deserialize(&fixture["cluster"]).unwrap(),
            );
            assert_eq!(authorized.is_some(), is_allowed, "{fixture}");
            assert!(
                authorized
                    .iter()
                    .all(|exec| exec.command.as_deref() == Some("/opt/aws") && get_env_variables(exec)["FIXED"] == "1")
            );
        }
        assert!(
            "providers: [{name: x, execConfig: {command: x}}]"
                .parse::<AllowList>()
                .unwrap_err()
                .to_string()
                .contains("servers")
        );
    }
}
