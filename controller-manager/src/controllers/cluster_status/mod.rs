//! Runs one loop per Cluster that connects with its current settings, probes it, and publishes the result on the
//! member. It is a loop and not a work queue, since new settings must interrupt a probe that hangs.

mod readiness;

use crate::{
    members::{MemberCluster, ProbeStatus},
    options::ControllerOptions,
    resources::SharedResources,
    runtime::runner::IterationTimer,
    state::work_status::SyncStatus,
};
use multicluster::{
    client::{self, Fence},
    kubeconfig::{self, ConnectionConfig},
    panics,
    rest::RestClient,
};
use readiness::Readiness;
use regatta_crds::{cluster::Cluster, condition::ConditionUpdate};
use regatta_informers::policies::PolicyInformer;
use regatta_members::{
    ClusterRegistry, CredentialError, expiry,
    probe::{self, ClusterProbeResult, ProbeFailure},
};
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, sleep_until};

/// Why there is no client for a member. `secret` is the kind and name of its credential Secret.
#[derive(Clone, Debug, thiserror::Error)]
enum ConnectError {
    #[error("its credentials are not loaded yet")]
    NotConfigured,
    #[error(transparent)]
    Credential(CredentialError),
    #[error("{secret}: {cause}")]
    Kubeconfig { secret: String, cause: Arc<kubeconfig::Error> },
    #[error("{secret}: {panic}")]
    Panic { secret: String, panic: panics::RecoveredPanic },
}

/// The probe interval while a member is not Ready, or its last probe has failed.
const FAST_PROBE_INTERVAL: Duration = Duration::from_secs(2);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(200);
/// How long a working connection is kept after new settings fail. A Cluster and its Secret cannot change atomically.
const SETTINGS_CHANGE_GRACE_PERIOD: Duration = Duration::from_secs(3);

struct ClusterStatusController {
    fence: Fence,
    options: ControllerOptions,
    policies: Arc<PolicyInformer>,
    registry: Arc<ClusterRegistry<MemberCluster>>,
    member: Arc<MemberCluster>,
    /// The credentials and cluster ID in use.
    settings: Option<(Result<ConnectionConfig, CredentialError>, Option<String>)>,
    settings_changed_at: Instant,
    secret_version: Option<String>,
    /// The client that was built from `settings`, with the server's address.
    client: Result<(RestClient, String), ConnectError>,
    readiness: Readiness,
    /// True if the member's connection is still to be set from `client`.
    needs_reconnect: bool,
    last_probe_passed: bool,
    /// `None` before the first probe has ended.
    status: Option<ProbeStatus>,
}

pub fn start_controllers(resources: &Arc<SharedResources>) {
    resources.for_each_member(|resources, member, runner| {
        let controller = ClusterStatusController {
            fence: resources.fence.clone(),
            options: resources.options,
            policies: resources.informers.policies.clone(),
            registry: resources.members.cluster_registry.clone(),
            member: member.clone(),
            settings: None,
            settings_changed_at: Instant::now(),
            secret_version: None,
            client: Err(ConnectError::NotConfigured),
            readiness: Readiness::default(),
            needs_reconnect: true,
            last_probe_passed: true,
            status: None,
        };
        runner.start_loop("cluster_status", &member.name, |timer| controller.run_probes(timer));
    });
}

/// Returns a future that borrows nothing from `controller`, so that its settings can be checked meanwhile.
fn start_probe(
    controller: &ClusterStatusController,
) -> impl Future<Output = Result<ClusterProbeResult, ProbeFailure>> + use<> {
    let client = controller.client.clone();
    let discovery = controller.member.get_discovery();
    let cluster_id = controller.settings.as_ref().and_then(|(_, id)| id.clone());
    async move {
        let build_failure = |message: String| ProbeFailure::new("StatusCollectionFailed", message);
        let (client, address) = client.map_err(|error| build_failure(error.to_string()))?;
        let result = panics::catch(probe::probe_cluster(&client, &address, cluster_id.as_deref(), &discovery)).await;
        result.map_err(|panic| build_failure(panic.to_string()))?
    }
}

impl ClusterStatusController {
    async fn run_probes(mut self, timer: IterationTimer) {
        let member = self.member.clone();
        let mut next_probe = Instant::now();
        while let Some(cluster) = self.registry.clusters.get_cluster(&member.name) {
            if self.sync_settings(&cluster).await || Instant::now() >= next_probe {
                // The future is boxed so that an idle member's task reserves no memory for it.
                let result = timer.measure(Box::pin(self.probe_current_settings(&cluster)), Result::is_ok).await;
                next_probe = Instant::now() + self.record_probe(result);
            }
            if let Some(status) = &mut self.status {
                if !self.needs_reconnect {
                    status.secret_version.clone_from(&self.secret_version);
                }
                member.set_probe_status(status.clone());
            }
            tokio::select! {
                () = sleep_until(next_probe) => {}
                () = member.settings_changed.notified() => {}
                () = member.probe_requested.notified() => {
                    // Discovery lists a CRD shortly after it is established.
                    sleep(MIN_RETRY_DELAY).await;
                    next_probe = Instant::now();
                    // An object that the old schema rejected may be valid under the new one.
                    member.request_resync(|key| {
                        matches!(member.work_status.get_last_sync_status(key), Some(SyncStatus::Failed(_)))
                    });
                }
            }
        }
    }

    /// Probes the member. New connection settings restart the probe, so that they need not wait for its timeout. They
    /// do so only once, and other edits never, or frequent edits would keep a hanging member Ready.
    async fn probe_current_settings(&mut self, cluster: &Cluster) -> Result<ClusterProbeResult, ProbeFailure> {
        let member = self.member.clone();
        let mut probe = pin!(start_probe(self));
        loop {
            tokio::select! {
                result = &mut probe => return result,
                () = member.settings_changed.notified() => {}
            }
            let edited = self.registry.clusters.get_cluster(&member.name);
            if self.sync_settings(edited.as_deref().unwrap_or(cluster)).await {
                return start_probe(self).await;
            }
        }
    }

    /// Rebuilds the client if the credentials or the cluster ID have changed, and returns true in that case.
    async fn sync_settings(&mut self, cluster: &Cluster) -> bool {
        let credentials = self.registry.load_config(cluster).await;
        // A foreground deletion deletes the Secret first, while the member objects are still to be released.
        if credentials.is_err() && cluster.is_terminating() && self.client.is_ok() {
            return false;
        }
        self.secret_version = credentials.as_ref().ok().map(|(_, version)| version.clone());
        let settings = (credentials.map(|(connection_config, _)| connection_config), cluster.spec.id.clone());
        if self.settings.as_ref() == Some(&settings) {
            return false;
        }
        let secret = cluster
            .spec
            .secret_ref
            .as_ref()
            .map(|secret| format!("Secret {}/{}", secret.namespace, secret.name))
            .unwrap_or_default();
        self.member.credential_expiries.lock().clear();
        self.client = settings.0.clone().map_err(ConnectError::Credential).and_then(|connection_config| {
            let to_connect_error = |cause| ConnectError::Kubeconfig { secret: secret.clone(), cause: Arc::new(cause) };
            let config = connection_config.to_kube_config().map_err(to_connect_error)?;
            let options = client::Options { fence: Some(self.fence.clone()), ..client::Options::default() };
            let client = panics::catch_sync(|| connection_config.connect(options))
                .map_err(|panic| ConnectError::Panic { secret: secret.clone(), panic })?
                .map_err(to_connect_error)?;
            *self.member.credential_expiries.lock() = expiry::list_expiries(&config);
            // The address omits any user name and password.
            let address = config.cluster_url.authority().and_then(|authority| authority.as_str().rsplit('@').next());
            Ok((client, address.unwrap_or_default().to_owned()))
        });
        self.settings = Some(settings);
        self.readiness = Readiness::default();
        self.needs_reconnect = true;
        self.settings_changed_at = Instant::now();
        true
    }

    /// Returns the time until the next probe.
    fn record_probe(&mut self, result: Result<ClusterProbeResult, ProbeFailure>) -> Duration {
        let member = &self.member;
        if result.is_err() {
            member.record_interruption();
        }
        if result.is_err()
            && self.needs_reconnect
            && member.is_ready()
            && self.settings_changed_at.elapsed() < SETTINGS_CHANGE_GRACE_PERIOD
        {
            return MIN_RETRY_DELAY;
        }
        if result.as_ref().is_err_and(|failure| failure.ready.reason == probe::WRONG_CLUSTER) {
            self.readiness = Readiness::default();
        }
        let passed = result.is_ok();
        let is_unreachable = result.as_ref().is_err_and(|failure| failure.ready.reason == probe::UNREACHABLE);
        let previous_unreachable_since = *member.unreachable_since.lock();
        *member.unreachable_since.lock() =
            is_unreachable.then(|| previous_unreachable_since.unwrap_or_else(jiff::Timestamp::now));
        member.watch_usage(self.policies.needs_capacity());
        let ready = self.readiness.record_probe(passed, Instant::now(), &self.options.probing);
        let mut kubernetes_version = self.status.as_ref().and_then(|status| status.kubernetes_version.clone());
        let mut connection_failure = None;
        let ready_condition = match result {
            Ok(ClusterProbeResult { version, discovery }) if ready => {
                member.set_discovery(discovery);
                kubernetes_version = Some(version);
                Some(ConditionUpdate::new_true("ClusterReady", "the member responds and is healthy"))
            }
            Ok(_) => Some(ConditionUpdate::new_false(
                "ClusterNotReady",
                "the member responds again, but the success threshold has not elapsed",
            )),
            Err(failure) if !ready => {
                connection_failure = failure.connection_failure;
                Some(failure.ready)
            }
            Err(failure) => {
                tracing::warn!(cluster = member.name, cause = failure.ready.message, "a probe failed");
                None
            }
        };
        if let Some(ready) = ready_condition {
            let secret_version = self.secret_version.clone();
            self.status = Some(ProbeStatus { ready, connection_failure, kubernetes_version, secret_version });
        }
        if std::mem::take(&mut self.needs_reconnect) || ready != member.is_ready() {
            tracing::info!(
                cluster = member.name,
                ready,
                cause = self.status.as_ref().map(|status| &status.ready.message),
                "readiness"
            );
            let client = match &self.client {
                Ok((client, _)) if ready => Some(client.clone()),
                _ => None,
            };
            member.set_connection(client);
        } else if ready && passed && !self.last_probe_passed {
            member.request_resync(|_| true);
        }
        self.last_probe_passed = passed;
        self.options.probing.interval.min(if ready && passed { Duration::MAX } else { FAST_PROBE_INTERVAL })
    }
}
