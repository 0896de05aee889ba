//! Parses kubeconfigs: the user's local files, which are trusted, and stored ones, which are untrusted data.
//!
//! Errors never quote the input, because it contains credentials.

use crate::{client, connection_pool::ConnectionPool, error::RequestFailure, rest::RestClient};
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{
    Config,
    config::{AuthInfo, Cluster, KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use std::{
    env,
    net::IpAddr,
    path::{Path, PathBuf},
};

/// The maximum size of a stored kubeconfig.
pub const MAX_KUBECONFIG_BYTES: usize = 256 * 1024;

/// An error from loading or validating a kubeconfig.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kubeconfig exceeds [`MAX_KUBECONFIG_BYTES`].
    #[error("the kubeconfig is larger than {MAX_KUBECONFIG_BYTES} bytes")]
    TooLarge,
    /// The kubeconfig cannot be parsed. The value is a message suffix with the line number, or empty.
    #[error("the kubeconfig is not valid YAML of the expected shape{0}")]
    Malformed(String),
    /// The named section or field is missing.
    #[error("the kubeconfig has no {0}")]
    Missing(&'static str),
    /// The requested context does not exist.
    #[error("the kubeconfig has no context {requested:?}; it has: {available}")]
    NoSuchContext {
        /// The name of the requested context.
        requested: String,
        /// The comma-separated names of the existing contexts.
        available: String,
    },
    /// A stored kubeconfig sets the named field, which would run a command or read a file.
    #[error(
        "the kubeconfig sets {0}, but a stored one may run no command and read no file; embed a token or certificate"
    )]
    ForbiddenField(&'static str),
    /// `exec` matches no entry of the allow-list; see [`crate::exec_credentials`].
    #[error("the kubeconfig sets exec, and the operator's allow-list does not have that command for that server")]
    CommandNotAllowed,
    /// The named value cannot be decoded.
    #[error("{0} is not valid")]
    Invalid(&'static str),
    /// There is no token, client certificate or `exec` command.
    #[error("there is no token and no client certificate")]
    NoCredentials,
    /// A file cannot be read.
    #[error("cannot read {}: {cause}", file.display())]
    Unreadable {
        /// The file's path.
        file: PathBuf,
        /// The I/O or parse error.
        cause: String,
    },
    /// Neither `$KUBECONFIG` nor `~/.kube/config` names an existing file.
    #[error("found no kubeconfig; pass --kubeconfig or set KUBECONFIG")]
    NotFound,
    /// The in-cluster service account configuration is not available.
    #[error("this process is not in a pod; pass --kubeconfig")]
    NotInCluster,
    /// kube rejected the kubeconfig.
    #[error(transparent)]
    Kube(KubeconfigError),
    /// No client can be built from the settings, such as a key that does not match its certificate.
    #[error(transparent)]
    Transport(RequestFailure),
}

/// A cluster's endpoint and credentials, from untrusted storage. The other fields override `kubeconfig`.
#[derive(Clone, Default, PartialEq)]
pub struct ConnectionConfig {
    /// A kubeconfig as YAML or JSON. Its current context is used or, if none is set, its only context.
    pub kubeconfig: Option<Vec<u8>>,
    /// A bearer token.
    pub token: Option<Vec<u8>>,
    /// The trusted CA certificates, as PEM.
    pub ca_bundle: Option<Vec<u8>>,
    /// The server's URL.
    pub endpoint: Option<String>,
    /// An `http`, `https` or `socks5` proxy.
    pub proxy_url: Option<String>,
    /// Headers for an `http` or `https` proxy. Multiple values of a header are separated by commas.
    pub proxy_headers: crate::Labels,
    /// Skips verification of the server's certificate.
    pub insecure: bool,
    /// The `exec` commands that the kubeconfig may run.
    pub allowed_commands: crate::exec_credentials::AllowList,
}

/// Builds a kubeconfig with a single context from the JSON sections `cluster` and `user`.
pub(crate) fn build_kubeconfig(cluster: &serde_json::Value, user: &serde_json::Value) -> Vec<u8> {
    let kubeconfig = serde_json::json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "only",
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        "clusters": [{"name": "only", "cluster": cluster}],
        "users": [{"name": "only", "user": user}],
    });
    kubeconfig.to_string().into()
}

/// Reads the trusted kubeconfig `file`, and makes the paths in it absolute.
pub(crate) fn read_file(file: &Path) -> Result<Kubeconfig, Error> {
    Kubeconfig::read_from(file).map_err(|error| {
        let cause = match error {
            KubeconfigError::ReadConfig(cause, _) => cause.to_string(),
            KubeconfigError::Parse(cause) => build_malformed_error(cause.location().map(|at| at.line())).to_string(),
            _ => build_malformed_error(None).to_string(),
        };
        Error::Unreadable { file: file.into(), cause }
    })
}

/// Returns the files that kubectl would read: those in `$KUBECONFIG`, or else `~/.kube/config`.
pub(crate) fn get_default_files() -> Vec<PathBuf> {
    match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
    }
}

impl From<Vec<u8>> for ConnectionConfig {
    fn from(kubeconfig: Vec<u8>) -> Self {
        Self { kubeconfig: Some(kubeconfig), ..Self::default() }
    }
}

impl ConnectionConfig {
    /// Extracts the context `name` from a trusted `kubeconfig`, and embeds the certificate, key and token files that it
    /// references.
    pub fn from_context(kubeconfig: &Kubeconfig, name: &str) -> Result<Self, Error> {
        let context = kubeconfig
            .contexts
            .iter()
            .find(|entry| entry.name == name)
            .and_then(|entry| entry.context.as_ref())
            .ok_or(Error::Missing("such context"))?;
        let cluster = kubeconfig
            .clusters
            .iter()
            .find(|entry| entry.name == context.cluster)
            .and_then(|entry| entry.cluster.as_ref());
        let user = kubeconfig
            .auth_infos
            .iter()
            .find(|entry| Some(&entry.name) == context.user.as_ref())
            .and_then(|entry| entry.auth_info.clone());
        let mut sections =
            serde_json::json!([cluster.ok_or(Error::Missing("cluster for that context"))?, user.unwrap_or_default()]);
        for (index, path_field, data_field) in [
            (0, "certificate-authority", "certificate-authority-data"),
            (1, "client-certificate", "client-certificate-data"),
            (1, "client-key", "client-key-data"),
            (1, "tokenFile", "token"),
        ] {
            if let Some(serde_json::Value::String(path)) =
                sections[index].as_object_mut().and_then(|fields| fields.remove(path_field))
            {
                let content = std::fs::read(&path)
                    .map_err(|error| Error::Unreadable { file: path.into(), cause: error.to_string() })?;
                sections[index][data_field] = if data_field == "token" {
                    String::from_utf8_lossy(&content).trim().into()
                } else {
                    BASE64_STANDARD.encode(content).into()
                };
            }
        }
        Ok(build_kubeconfig(&sections[0], &sections[1]).into())
    }

    /// Builds a client, or returns an error message. Must be called inside a tokio runtime.
    ///
    /// If the server supports HTTP/2, up to 64 requests and watches share a connection.
    pub fn connect(&self, options: client::Options) -> Result<RestClient, Error> {
        let build_transport = self.build_transport_factory(client::HttpVersion::Http2)?;
        let pool = ConnectionPool::new(build_transport()?, move || build_transport().ok());
        Ok(RestClient::from_client(client::build_client(pool, "default", options)))
    }

    /// Builds an HTTP/1.1 transport; see [`client::build_transport`].
    pub fn build_transport(&self) -> Result<client::Transport, Error> {
        self.build_transport_factory(client::HttpVersion::Http1)?()
    }

    fn build_transport_factory(
        &self,
        http_version: client::HttpVersion,
    ) -> Result<impl Fn() -> Result<client::Transport, Error> + use<>, Error> {
        let config = self.to_kube_config()?;
        let values = self
            .proxy_headers
            .iter()
            .flat_map(|(name, joined_values)| joined_values.split(',').map(move |value| (name, value)));
        let headers = values.map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)));
        let headers: Option<Vec<(http::HeaderName, _)>> = headers.collect();
        let headers = http::HeaderMap::from_iter(headers.ok_or(Error::Invalid("a proxy header"))?);
        Ok(move || {
            client::build_transport_with_proxy_headers(&config, headers.clone(), http_version)
                .map_err(|error| Error::Transport(error.into()))
        })
    }

    /// Returns a kubeconfig with only the current context, after applying the merge patch `patch` to its `cluster` and
    /// `user` sections.
    pub fn patch_kubeconfig(&self, patch: &serde_json::Value) -> Result<Vec<u8>, Error> {
        let (cluster, user) = self.kubeconfig.as_deref().map(parse_current_context).transpose()?.unwrap_or_default();
        let mut sections = serde_json::json!({"cluster": cluster, "user": user});
        json_patch::merge(&mut sections, patch);
        Ok(build_kubeconfig(&sections["cluster"], &sections["user"]))
    }

    /// Builds a kube configuration from the fields that are plain data, and from `exec` if it is allowed.
    pub fn to_kube_config(&self) -> Result<Config, Error> {
        let (cluster, user) = self.kubeconfig.as_deref().map(parse_current_context).transpose()?.unwrap_or_default();
        let server = self.endpoint.clone().or(cluster.server.clone()).ok_or(Error::Missing("server"))?;
        let effective_cluster = Cluster {
            server: Some(server.clone()),
            proxy_url: self.proxy_url.clone().or(cluster.proxy_url.clone()),
            ..cluster.clone()
        };
        let exec = user.exec.as_ref().map(|requested| {
            self.allowed_commands.authorize_exec(requested, &effective_cluster).ok_or(Error::CommandNotAllowed)
        });
        let parse_url = |text: &str| text.parse::<http::Uri>().ok().filter(|url| url.scheme().is_some());
        let mut config = Config::new(parse_url(&server).ok_or(Error::Invalid("the server's URL"))?);
        let proxy = self.proxy_url.as_ref().or(cluster.proxy_url.as_ref());
        config.proxy_url = proxy.map(|proxy| parse_url(proxy).ok_or(Error::Invalid("the proxy's URL"))).transpose()?;
        config.tls_server_name = cluster.tls_server_name;
        config.accept_invalid_certs = self.insecure || cluster.insecure_skip_tls_verify == Some(true);

        let embedded_ca =
            cluster.certificate_authority_data.map(|data| BASE64_STANDARD.decode(data.replace(['\r', '\n'], "")));
        let ca_pem = match &self.ca_bundle {
            Some(bundle) => Some(bundle.clone()),
            None => embedded_ca.transpose().map_err(|_| Error::Invalid("certificate-authority-data"))?,
        };
        config.root_cert = ca_pem.as_deref().map(parse_certificates).transpose()?;

        config.auth_info = match &self.token {
            Some(token) => {
                let token = str::from_utf8(token).map_err(|_| Error::Invalid("the token"))?;
                AuthInfo { token: Some(token.trim().into()), ..AuthInfo::default() }
            }
            None => AuthInfo {
                exec: exec.transpose()?,
                token: user.token,
                client_certificate_data: user.client_certificate_data,
                client_key_data: user.client_key_data,
                ..AuthInfo::default()
            },
        };
        if config.auth_info.token.is_none()
            && config.auth_info.exec.is_none()
            && config.auth_info.client_certificate_data.is_none()
        {
            return Err(Error::NoCredentials);
        }
        Ok(config)
    }
}

fn parse_certificates(pem: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
    let parsed: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(pem).map(|der| der.map(|der| der.to_vec())).collect();
    parsed.ok().filter(|certificates| !certificates.is_empty()).ok_or(Error::Invalid("the certificate authority's PEM"))
}

fn build_malformed_error(line: Option<u64>) -> Error {
    Error::Malformed(line.map(|line| format!(" (line {line})")).unwrap_or_default())
}

fn parse_current_context(yaml: &[u8]) -> Result<(Cluster, AuthInfo), Error> {
    if yaml.len() > MAX_KUBECONFIG_BYTES {
        return Err(Error::TooLarge);
    }
    let kubeconfig: Kubeconfig =
        serde_saphyr::from_slice(yaml).map_err(|error| build_malformed_error(error.location().map(|at| at.line())))?;
    let context = match (kubeconfig.current_context.as_deref(), kubeconfig.contexts.as_slice()) {
        (None | Some(""), [only]) => Some(only),
        (current, contexts) => contexts.iter().find(|context| Some(context.name.as_str()) == current),
    };
    let context = context.and_then(|entry| entry.context.as_ref()).ok_or(Error::Missing("current context"))?;
    let cluster =
        kubeconfig.clusters.into_iter().find(|entry| entry.name == context.cluster).and_then(|entry| entry.cluster);
    let cluster = cluster.ok_or(Error::Missing("cluster for its current context"))?;
    let user = kubeconfig.auth_infos.into_iter().find(|entry| Some(&entry.name) == context.user.as_ref());
    let user = user.and_then(|entry| entry.auth_info).unwrap_or_default();
    let forbidden_fields = [
        ("auth-provider", user.auth_provider.is_some()),
        ("tokenFile", user.token_file.is_some()),
        ("client-certificate", user.client_certificate.is_some()),
        ("client-key", user.client_key.is_some()),
        ("certificate-authority", cluster.certificate_authority.is_some()),
    ];
    match forbidden_fields.into_iter().find(|(_, is_set)| *is_set) {
        Some((field, _)) => Err(Error::ForbiddenField(field)),
        None => Ok((cluster, user)),
    }
}

/// One context of the user's local kubeconfig.
pub struct LoadedConfig {
    /// The client configuration.
    pub config: Config,
    /// The `proxy-url` that the kubeconfig sets. `config.proxy_url` may instead come from `HTTPS_PROXY`.
    pub explicit_proxy_url: Option<String>,
}

/// Reads the user's kubeconfig as kubectl does: `file` if given, else the existing files in `$KUBECONFIG`, else
/// `~/.kube/config`. `context` overrides the current context. Fails if the selected context does not exist.
pub fn read_merged(file: Option<&Path>, context: Option<&str>) -> Result<Kubeconfig, Error> {
    let files: Vec<PathBuf> = match file {
        Some(file) => vec![file.into()],
        None => get_default_files().into_iter().filter(|file| file.exists()).collect(),
    };
    if files.is_empty() {
        return Err(Error::NotFound);
    }
    let mut merged = Kubeconfig::default();
    for file in files {
        merged = merged.merge(read_file(&file)?).map_err(Error::Kube)?;
    }
    let context_name =
        context.map(str::to_owned).or(merged.current_context.clone()).ok_or(Error::Missing("current context"))?;
    let context_names: Vec<_> = merged.contexts.iter().map(|context| context.name.as_str()).collect();
    if !context_names.contains(&context_name.as_str()) {
        return Err(Error::NoSuchContext { requested: context_name, available: context_names.join(", ") });
    }
    merged.current_context = Some(context_name);
    Ok(merged)
}

/// Loads a context of the kubeconfig that [`read_merged`] returns. It is trusted, so it may run commands and reference
/// files.
pub async fn from_files(file: Option<&Path>, context: Option<&str>) -> Result<LoadedConfig, Error> {
    let merged = read_merged(file, context)?;
    let context_name = merged.current_context.clone().unwrap_or_default();
    let cluster =
        merged.contexts.iter().find(|entry| entry.name == context_name).and_then(|entry| entry.context.as_ref());
    let cluster = cluster.and_then(|context| merged.clusters.iter().find(|entry| entry.name == context.cluster));
    let explicit_proxy_url =
        cluster.and_then(|entry| entry.cluster.as_ref()?.proxy_url.clone()).filter(|url| !url.is_empty());
    let options = KubeConfigOptions { context: Some(context_name), ..KubeConfigOptions::default() };
    let mut config = Config::from_custom_kubeconfig(merged, &options).await.map_err(Error::Kube)?;
    // Like kubectl, and unlike kube, bypass the environment's proxy for loopback hosts.
    let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
    if explicit_proxy_url.is_none()
        && (host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()))
    {
        config.proxy_url = None;
    }
    Ok(LoadedConfig { config, explicit_proxy_url })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_config(cluster: &str, user: &str) -> ConnectionConfig {
        let yaml = format!(
            "clusters:\n- name: c\n  cluster: {{server: 'https://stored:6443', {cluster}}}\n\
             users:\n- name: u\n  user: {{{user}}}\ncontexts:\n- name: x\n  context: {{cluster: c, user: u}}\n"
        );
        ConnectionConfig { kubeconfig: Some(yaml.into_bytes()), ..ConnectionConfig::default() }
    }

    #[test]
    fn fields_that_run_a_command_or_read_a_file_are_rejected_by_name() {
        for (cluster, user, field) in [
            ("", "auth-provider: {name: gcp, config: {cmd-path: touch}}", "auth-provider"),
            ("", "tokenFile: /t", "tokenFile"),
            ("", "client-certificate: /c", "client-certificate"),
            ("", "client-key: /k", "client-key"),
            ("certificate-authority: /ca", "token: t", "certificate-authority"),
        ] {
            let result = build_config(cluster, user).to_kube_config();
            assert!(matches!(result, Err(Error::ForbiddenField(name)) if name == field), "{field}");
        }
    }

    #[test]
    fn separate_fields_override_the_kubeconfig() {
        let ca_certificate = rcgen::generate_simple_self_signed(["ca".to_owned()]).unwrap().cert;
        let config = ConnectionConfig {
            token: Some(b"separate\n".to_vec()),
            ca_bundle: Some(ca_certificate.pem().into_bytes()),
            endpoint: Some("https://other:1".into()),
            ..build_config("certificate-authority-data: '!', tls-server-name: api", "client-certificate-data: AA==")
        };
        let config = config.to_kube_config().unwrap();
        assert_eq!(config.cluster_url, "https://other:1");
        assert_eq!(config.root_cert, Some(vec![ca_certificate.der().to_vec()]));
        assert_eq!(config.tls_server_name.as_deref(), Some("api"));
        assert_eq!(serde_json::to_value(&config.auth_info).unwrap(), serde_json::json!({"token": "separate"}));
    }

    #[test]
    fn a_byte_order_mark_and_crlf_are_accepted() {
        let unix_yaml = String::from_utf8(build_config("", "token: t").kubeconfig.unwrap()).unwrap();
        let windows_config = ConnectionConfig {
            kubeconfig: Some(format!("\u{feff}{}", unix_yaml.replace('\n', "\r\n")).into()),
            ..ConnectionConfig::default()
        };
        assert_eq!(windows_config.to_kube_config().unwrap().cluster_url, "https://stored:6443");
    }

    #[test]
    fn errors_name_the_cause_and_do_not_quote_the_input() {
        let from_yaml =
            |yaml: &[u8]| ConnectionConfig { kubeconfig: Some(yaml.to_vec()), ..ConnectionConfig::default() };
        for (input, cause) in [
            (from_yaml(b"kind: Config\nusers: hunter2"), "line 2"),
            (from_yaml(b"hunter2: [\n"), "not valid YAML"),
            (from_yaml(b"\xff\xfehunter2"), "not valid YAML"),
            (from_yaml(b"kind: Config"), "no current context"),
            (from_yaml(&[b'#'; MAX_KUBECONFIG_BYTES + 1]), "larger than"),
            (build_config("", "exec: {command: hunter2}"), "sets exec"),
            (build_config("", ""), "no token and no client certificate"),
            (build_config("certificate-authority-data: hunter2!", "token: t"), "certificate-authority-data"),
            (build_config("proxy-url: hunter2", "token: t"), "proxy"),
        ] {
            let message = input.to_kube_config().unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]
        #[test]
        fn fuzz_stored_kubeconfigs(
            edits in proptest::collection::vec((0..400_usize, 0..9_usize, proptest::string::bytes_regex(concat!(
                "(?s-u)([\\x00-\\xff]|[\\n ,:{}\\[\\]'\"#|>-]|&a |\\*a|<<: |!!binary |---\\n|null",
                "|tokenFile: /t, |exec: \\{command: c\\}, |client-key: /k, |certificate-authority: /c, ){0,3}",
            )).unwrap()), 0..4),
        ) {
            let mut yaml = build_config("tls-server-name: a", "token: hunter2").kubeconfig.unwrap();
            for (offset, removed_length, inserted) in edits {
                let offset = offset % (yaml.len() + 1);
                yaml.splice(offset..yaml.len().min(offset + removed_length), inserted);
            }
            match ConnectionConfig::from(yaml).to_kube_config() {
                Err(error) => proptest::prop_assert!(!error.to_string().contains("hunter")),
                Ok(Config { auth_info: auth, root_cert_file, .. }) => {
                    let files = [auth.token_file, auth.client_key, auth.client_certificate];
                    proptest::prop_assert!(auth.exec.is_none() && auth.auth_provider.is_none());
                    proptest::prop_assert!(files == [None, None, None] && root_cert_file.is_none());
                }
            }
        }
    }
}
