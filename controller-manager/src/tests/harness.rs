//! Runs the controllers against a hub and the members `a` and `b`, all in memory.
//!
//! The harness takes the place of `cluster_status` and `cluster_registration`, which need sockets. Only tokio's clock is
//! paused, so a timeout that is measured from a stored timestamp does not elapse.

use super::{
    api_server::{ApiServer, WriteLog},
    fixtures::POLICY,
};
use crate::{
    Options, controllers,
    members::{MemberCluster, ProbeStatus},
    resources::SharedResources,
};
use clap::Parser;
use multicluster::{Fake, client::Fence, rest::build_path};
use regatta_crds::{cluster::Cluster, condition::ConditionUpdate, defaults};
use regatta_propagation::hub_identity::HubIdentity;
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::{Mutex, MutexGuard},
    time::{Instant, sleep},
};

/// Longer than the controllers' delays for coalescing, polling and reconnecting.
const RECONCILE_PERIOD: Duration = Duration::from_secs(15);
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// All caches in a process share one limit on concurrent lists. A test that waited for another test's permit would be
/// idle, so its paused clock would advance past its timeouts.
static HARNESS_LOCK: Mutex<()> = Mutex::const_new(());

pub struct Harness {
    pub hub: Arc<ApiServer>,
    pub a: Arc<ApiServer>,
    pub b: Arc<ApiServer>,
    pub resources: Arc<SharedResources>,
    write_log: WriteLog,
    _fake: Fake,
    _guard: MutexGuard<'static, ()>,
}

impl Harness {
    /// Returns once both members are Ready. The write log is empty.
    pub async fn start() -> Self {
        let guard = HARNESS_LOCK.lock().await;
        let fake = Fake::new();
        let write_log = WriteLog::default();
        let [hub, a, b] =
            ["hub", "a", "b"].map(|name| ApiServer::new(name, fake.cluster(name).rest().clone(), write_log.clone()));
        hub.apply("/api/v1/namespaces/default", json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {}})).await;
        for name in [a.name, b.name] {
            let cluster = json!({
                "apiVersion": "cluster.karmada.io/v1beta1", "kind": "Cluster", "metadata": {},
                "spec": {"id": format!("id-of-{name}"), "syncMode": "Push"},
            });
            hub.apply(&build_path::<Cluster>("", name), cluster).await;
        }
        let resources = start_controllers(&hub, [&a, &b]).await;
        let harness = Self { hub, a, b, resources, write_log, _fake: fake, _guard: guard };
        harness.run_controllers().await;
        harness.take_writes();
        harness
    }

    /// Replaces the controllers with new ones that have no in-memory state. Both members become Ready.
    pub async fn restart_controllers(&mut self) {
        self.resources.runner.cancellation.cancel();
        self.resources = start_controllers(&self.hub, [&self.a, &self.b]).await;
    }

    /// Advances the paused clock by `RECONCILE_PERIOD`, in which the controllers react to every earlier change.
    pub async fn run_controllers(&self) {
        sleep(RECONCILE_PERIOD).await;
    }

    /// Polls `condition` until it returns true, and returns the elapsed time. Panics after `WAIT_TIMEOUT`.
    pub async fn wait_until(&self, condition: impl AsyncFn() -> bool) -> Duration {
        let started_at = Instant::now();
        while !condition().await {
            assert!(started_at.elapsed() < WAIT_TIMEOUT, "timeout; the writes were {:?}", self.take_writes());
            sleep(Duration::from_millis(50)).await;
        }
        started_at.elapsed()
    }

    /// Creates the template at `path` and a policy that propagates it to `clusters`, and runs the controllers.
    pub async fn propagate_template(&self, path: &str, template: Value, clusters: &[&str]) {
        self.apply_policy(clusters, json!({})).await;
        self.hub.apply(path, template).await;
        self.run_controllers().await;
    }

    /// Creates or updates the policy that selects every template. `extra_spec` is merged into its spec.
    pub async fn apply_policy(&self, clusters: &[&str], extra_spec: Value) {
        let mut spec = json!({
            "resourceSelectors": [
                {"apiVersion": "apps/v1", "kind": "Deployment"},
                {"apiVersion": "batch/v1", "kind": "Job"},
                {"apiVersion": "v1", "kind": "ConfigMap"},
                {"apiVersion": "v1", "kind": "PersistentVolumeClaim"},
            ],
            "placement": {"clusterAffinity": {"clusterNames": clusters}},
        });
        json_patch::merge(&mut spec, &extra_spec);
        let mut policy = json!({
            "apiVersion": "policy.karmada.io/v1alpha1", "kind": "PropagationPolicy", "metadata": {}, "spec": spec,
        });
        defaults::default_policy(&mut policy, "default", None, "policy-id");
        self.hub.apply(POLICY, policy).await;
    }

    /// Changes the policy's clusters to `clusters`, and runs the controllers.
    pub async fn move_templates(&self, clusters: &[&str]) {
        self.apply_policy(clusters, json!({})).await;
        self.run_controllers().await;
    }

    /// Publishes a probe result for the member that `server` serves.
    pub async fn set_member_ready(&self, server: &Arc<ApiServer>, is_ready: bool) {
        publish_probe(&self.resources.members.get_member(server.name).unwrap(), server, is_ready).await;
    }

    /// Returns the write log, and clears it.
    pub fn take_writes(&self) -> Vec<String> {
        std::mem::take(&mut self.write_log.lock())
    }

    /// Returns the writes to `a` and then those to `b`, each in order, and clears the whole write log.
    pub fn take_member_writes(&self) -> Vec<String> {
        let mut writes = self.take_writes();
        writes.retain(|write| !write.starts_with("hub "));
        writes.sort_by_key(|write| write.starts_with("b "));
        writes
    }

    /// Returns the cluster names in the list `field` of the spec of the binding at `path`.
    pub async fn list_binding_clusters(&self, path: &str, field: &str) -> Vec<String> {
        let binding = self.hub.get(path).await;
        let entries = binding["spec"][field].as_array().into_iter().flatten();
        entries.map(|entry| entry["name"].as_str().unwrap().to_owned()).collect()
    }

    /// Returns the condition `condition_type` of the hub's object at `path`, as `STATUS REASON`.
    pub async fn get_condition(&self, path: &str, condition_type: &str) -> String {
        let object = self.hub.get(path).await;
        let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
        let condition = conditions.find(|condition| condition["type"] == condition_type).unwrap();
        format!("{} {}", condition["status"].as_str().unwrap(), condition["reason"].as_str().unwrap())
    }
}

async fn start_controllers(hub: &Arc<ApiServer>, members: [&Arc<ApiServer>; 2]) -> Arc<SharedResources> {
    let options = Options::parse_from(["regatta-controller-manager"]);
    let hub_identity = HubIdentity::new("hub-id".into(), b"hash-key");
    let resources = SharedResources::new(hub.connect(), Fence::default(), hub_identity, None, &options, Arc::default());
    controllers::start_controllers(&resources);
    resources.sync_and_start().await;
    for server in members {
        publish_probe(&resources.members.get_member(server.name).unwrap(), server, true).await;
    }
    resources
}

/// Updates `member` in the same order as the `cluster_status` controller does.
async fn publish_probe(member: &MemberCluster, server: &Arc<ApiServer>, is_ready: bool) {
    let ready = if is_ready {
        let client = server.connect();
        member.set_discovery(member.get_discovery().fetch_updated(&client).await.unwrap());
        member.set_connection(Some(client));
        ConditionUpdate::new_true("ClusterReady", "the probe passed")
    } else {
        member.set_connection(None);
        ConditionUpdate::new_false("ClusterNotReady", "the probe failed")
    };
    member.set_probe_status(ProbeStatus {
        ready,
        connection_failure: None,
        kubernetes_version: Some("v1.34.3".into()),
        secret_version: None,
    });
}
