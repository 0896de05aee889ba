//! A client of one API server. Methods identify an object by a manifest's type, namespace and name.

use super::{RUNTIME, Value, collect_output, format_condition, get_items, get_str, json, wait_until};
use multicluster::{
    client,
    discovery::DiscoveryCache,
    kubeconfig,
    rest::{ApiType, ObjectName, RestClient},
};
use parking_lot::Mutex;
use regatta_e2e::writes::{self, WriteCounts};
use std::{
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

pub struct Server {
    pub name: String,
    pub config: kube::Config,
    pub rest: RestClient,
    directory: PathBuf,
    discovery_cache: Mutex<DiscoveryCache>,
}

/// Formats an object as JSON, without the large fields that do not help to diagnose a failure.
struct CompactDebug(Value);

impl std::fmt::Debug for CompactDebug {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let omitted_fields = json!({
            "metadata": {"managedFields": null},
            "spec": {"resourceModels": null},
            "status": {"apiEnablements": null},
        });
        if self.0.is_null() {
            return write!(f, "{}", Value::Null);
        }
        write!(f, "{}", super::merge_json(self.0.clone(), omitted_fields))
    }
}

impl Server {
    pub fn new(directory: &Path, name: &str) -> Self {
        let (config, rest) = RUNTIME.block_on(async {
            let config = kubeconfig::from_files(Some(&directory.join("kubeconfig")), Some(name)).await.unwrap().config;
            (config.clone(), RestClient::connect(&config, client::Options::default()).unwrap())
        });
        Self { name: name.into(), config, rest, directory: directory.into(), discovery_cache: Mutex::default() }
    }

    /// Sends a GET for `path` to `url`, without credentials and without verifying the server's certificate.
    pub fn get_anonymously(url: &str, path: &str) -> kube::Result<String> {
        let mut config = kube::Config::new(url.parse().unwrap());
        config.accept_invalid_certs = true;
        RUNTIME.block_on(async { RestClient::connect(&config, client::Options::default())?.get(path).await })
    }

    pub fn get_port(&self) -> u16 {
        self.config.cluster_url.port_u16().unwrap()
    }

    /// Builds a kubectl command for this server. `arguments` is split by shell quoting rules.
    pub fn build_kubectl_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.directory.join("bin/kubectl"));
        command
            .env("KUBECONFIG", self.directory.join("kubeconfig"))
            .env("KUBECACHEDIR", self.directory.join("kubectl-cache"));
        command.args(["--context", &self.name]).args(shlex::split(arguments).unwrap());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn try_kubectl(&self, arguments: &str, input: &str) -> Result<String, String> {
        let mut child = self.build_kubectl_command(arguments).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        collect_output(child.wait_with_output().unwrap())
    }

    #[track_caller]
    pub fn run_kubectl(&self, arguments: &str) -> String {
        self.try_kubectl(arguments, "").unwrap()
    }

    #[track_caller]
    pub fn kubectl_apply(&self, manifest: &Value) {
        self.try_kubectl("apply -f -", &manifest.to_string()).unwrap();
    }

    fn resolve_api(&self, object: &Value) -> Option<ApiType> {
        let find = |discovery_cache: &DiscoveryCache| {
            discovery_cache
                .kinds()
                .map(|resource| &resource.api)
                .find(|api| object["kind"] == api.kind && object["apiVersion"] == api.api_version())
                .cloned()
        };
        let mut discovery_cache = self.discovery_cache.lock();
        if find(&discovery_cache).is_none() {
            *discovery_cache = RUNTIME.block_on(discovery_cache.fetch_updated(&self.rest)).unwrap();
        }
        find(&discovery_cache)
    }

    #[track_caller]
    pub fn get_path(&self, object: &Value) -> String {
        let name = ObjectName::new(get_str(&object["metadata"]["namespace"]), get_str(&object["metadata"]["name"]));
        wait_until(|| self.resolve_api(object), Option::is_some).unwrap().object_path(&name)
    }

    pub fn get_raw(&self, path: &str) -> String {
        RUNTIME.block_on(self.rest.get(path)).unwrap()
    }

    /// Returns the current state of `object`, or null if it or its kind does not exist.
    pub fn get(&self, object: &Value) -> Value {
        if self.resolve_api(object).is_none() {
            return Value::Null;
        }
        let path = self.get_path(object);
        let existing: Option<Value> = RUNTIME.block_on(self.rest.get_opt(&path)).unwrap();
        existing.unwrap_or_default()
    }

    /// Lists the objects with the kind and namespace of `object`.
    pub fn list(&self, object: &Value) -> Vec<Value> {
        let path = self.get_path(object);
        let (collection_path, _) = path.rsplit_once('/').unwrap();
        let list: Value = serde_json::from_str(&self.get_raw(collection_path)).unwrap();
        get_items(&list["items"]).to_vec()
    }

    pub fn try_create(&self, object: &Value) -> Result<Value, String> {
        let path = self.get_path(object);
        let (collection_path, _) = path.rsplit_once('/').unwrap();
        let response = RUNTIME.block_on(self.rest.create(&format!("{collection_path}?fieldManager=user"), object));
        response.map(|response| serde_json::from_str(&response).unwrap()).map_err(|error| error.to_string())
    }

    #[track_caller]
    pub fn create(&self, objects: &[&Value]) {
        for object in objects {
            self.try_create(object).unwrap();
        }
    }

    #[track_caller]
    pub fn patch(&self, object: &Value, patch: Value) {
        let subresource = if patch["status"].is_null() { "" } else { "/status" };
        let path = format!("{}{subresource}?fieldManager=user", self.get_path(object));
        RUNTIME.block_on(self.rest.patch(&path, &patch)).unwrap();
    }

    #[track_caller]
    pub fn delete(&self, object: &Value) {
        let path = self.get_path(object);
        let existing = self.get(object);
        RUNTIME.block_on(self.rest.delete(&path, super::get_uid(&existing), None)).unwrap();
    }

    #[track_caller]
    pub fn wait_for_object(&self, object: &Value, predicate: impl Fn(&Value) -> bool) -> Value {
        wait_until(|| CompactDebug(self.get(object)), |current| predicate(&current.0)).0
    }

    #[track_caller]
    pub fn wait_for_present(&self, object: &Value) -> Value {
        self.wait_for_object(object, |current| !current.is_null())
    }

    #[track_caller]
    pub fn wait_for_absent(&self, object: &Value) {
        self.wait_for_object(object, Value::is_null);
    }

    #[track_caller]
    pub fn wait_for_field(&self, object: &Value, pointer: &str, expected: impl Into<Value>) -> Value {
        let expected = expected.into();
        self.wait_for_object(object, |current| {
            !current.is_null() && *current.pointer(pointer).unwrap_or(&Value::Null) == expected
        })
    }

    /// Waits until the condition `type_`, formatted as `Status Reason: message`, contains `substring`, and returns it.
    #[track_caller]
    pub fn wait_for_condition(&self, object: &Value, type_: &str, substring: &str) -> String {
        let current = self.wait_for_object(object, |current| format_condition(current, type_).contains(substring));
        format_condition(&current, type_)
    }

    /// Waits until [`format_assignments`](super::format_assignments) of the binding of `template` equals `expected`.
    #[track_caller]
    pub fn wait_for_assignments(&self, template: &Value, expected: &str) -> Value {
        self.wait_for_object(&super::build_binding_ref(template), |binding| {
            super::format_assignments(binding) == expected
        })
    }

    /// Sets the quota of `resource` in `namespace` to `amount`, and waits until the quota's status has it.
    #[track_caller]
    pub fn set_quota(&self, namespace: &str, resource: &str, amount: &str) {
        let quota = super::build_object(
            "v1",
            "ResourceQuota",
            namespace,
            "limit",
            json!({"spec": {"hard": {resource: amount}}}),
        );
        if self.try_create(&quota).is_err() {
            self.patch(&quota, quota.clone());
        }
        self.wait_for_field(&quota, &format!("/status/hard/{}", resource.replace('/', "~1")), amount);
    }

    /// Waits for an Event in `namespace` that has `reason` and whose message contains `substring`.
    #[track_caller]
    pub fn wait_for_event(&self, namespace: &str, reason: &str, substring: &str) {
        let object = super::build_object("v1", "Event", namespace, "any", json!({}));
        wait_until(
            || self.list(&object),
            |events| {
                events.iter().any(|event| event["reason"] == reason && get_str(&event["message"]).contains(substring))
            },
        );
    }

    /// Returns the server's write request counts, excluding Leases and reviews.
    pub fn count_writes(&self) -> WriteCounts {
        RUNTIME.block_on(writes::fetch_counts(&self.rest)).unwrap()
    }

    pub fn count_writes_since(&self, before: &WriteCounts) -> WriteCounts {
        writes::subtract_counts(before, self.count_writes())
    }
}
