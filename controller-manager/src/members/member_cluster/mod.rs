//! One member cluster: its connection, API discovery, informers and the results of syncing works to it.

mod events;
mod identity_check;
mod informers;
mod observed_status;

pub use events::{MemberChange, MemberEvent};

use super::capacity::{Capacity, CapacityState};
use crate::state::work_status::WorkStatusStore;
use identity_check::IdentityCheck;
use informers::MemberInformers;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use multicluster::{
    connection::Connection,
    discovery::DiscoveryCache,
    rest::{ApiType, RestClient},
    subscribers::Subscribers,
};
use parking_lot::{Mutex, RwLock};
use regatta_crds::{
    cluster::{Cluster, ConnectionFailure},
    condition::ConditionUpdate,
    split_api_version,
};
use regatta_informers::{
    bindings::BindingInformer, interpreters::InterpreterInformer, tasks::spawn_watch, tombstones::TombstoneStore,
};
use regatta_members::clusters::ClusterInformer;
use regatta_propagation::{
    hub_identity::HubIdentity,
    object_key::{GroupKind, ObjectKey},
};
use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

/// What all members share.
pub(super) struct MemberEnvironment {
    pub hub_identity: Arc<HubIdentity>,
    pub clusters: Arc<ClusterInformer>,
    pub bindings: Arc<BindingInformer>,
    pub tombstones: Arc<TombstoneStore>,
    pub interpreters: Arc<InterpreterInformer>,
    /// The subscribers to the events of every member.
    pub subscribers: Subscribers<MemberEvent>,
}

/// What the probes have established about a member.
#[derive(Clone)]
pub struct ProbeStatus {
    /// The Ready condition. Its status is true exactly if the member was given a connection.
    pub ready: ConditionUpdate,
    pub connection_failure: Option<ConnectionFailure>,
    pub kubernetes_version: Option<String>,
    /// The resourceVersion of the Secret that the member's connection was built from.
    pub secret_version: Option<String>,
}

/// The result of a scan for managed objects that no binding records.
#[derive(Clone, PartialEq)]
pub enum ScanResult {
    /// Every kind was listed, and has no orphan.
    Clean,
    Found(ConditionUpdate),
    /// No orphan was found, but some kinds could not be listed. The value is the error message.
    Incomplete(String),
}

pub struct MemberCluster {
    pub name: String,
    pub object_reference: ObjectReference,
    /// Has no client while the member is not Ready, so that nothing is written to it.
    pub connection: Connection,
    pub work_status: WorkStatusStore,
    pub capacity: Capacity,
    /// The time since which probes have got no response, even if the member is still Ready.
    pub unreachable_since: Mutex<Option<Timestamp>>,
    /// The expiry time of each component of the member's credential.
    pub credential_expiries: Mutex<Vec<(&'static str, Timestamp)>>,
    connected_at: Mutex<Instant>,
    /// Cancelled when the member leaves or the leader term ends.
    pub cancellation: CancellationToken,
    /// Requests an immediate probe, as after a CRD is applied.
    pub probe_requested: Notify,
    pub orphan_scan_requested: Notify,
    /// Set during an unjoin, once the deletion of the impersonation role has succeeded or failed.
    pub is_role_deletion_attempted: AtomicBool,
    /// Notified when the Cluster's spec or its credential Secret has changed.
    pub settings_changed: Notify,
    /// They receive each event before the subscribers of the registry do.
    pub subscribers: Subscribers<MemberEvent>,
    probe_status: Mutex<Option<ProbeStatus>>,
    scan_result: Mutex<Option<ScanResult>>,
    discovery: RwLock<DiscoveryCache>,
    informers: MemberInformers,
    identity_check: IdentityCheck,
    has_been_probed: AtomicBool,
    environment: Arc<MemberEnvironment>,
    weak_self: Weak<Self>,
}

impl MemberCluster {
    pub(super) fn new(
        cluster: &Cluster,
        environment: Arc<MemberEnvironment>,
        cancellation: CancellationToken,
    ) -> Arc<Self> {
        let member = Arc::new_cyclic(|weak_self| Self {
            name: cluster.metadata.name.clone().unwrap_or_default(),
            object_reference: multicluster::events::build_object_reference(
                &ApiType::of::<Cluster>(),
                &cluster.metadata,
            ),
            connection: Connection::default(),
            work_status: WorkStatusStore::default(),
            capacity: Capacity::default(),
            unreachable_since: Mutex::default(),
            credential_expiries: Mutex::default(),
            connected_at: Mutex::new(Instant::now()),
            cancellation,
            probe_requested: Notify::new(),
            orphan_scan_requested: Notify::new(),
            is_role_deletion_attempted: AtomicBool::new(false),
            settings_changed: Notify::new(),
            subscribers: Subscribers::default(),
            probe_status: Mutex::default(),
            scan_result: Mutex::default(),
            discovery: RwLock::default(),
            informers: MemberInformers::default(),
            identity_check: IdentityCheck::default(),
            has_been_probed: AtomicBool::new(false),
            environment,
            weak_self: weak_self.clone(),
        });
        spawn_watch(&member.cancellation, &member, &member.connection, |member, connection| async move {
            member.capacity.run_watch(&connection).await
        });
        member
    }

    pub fn notify(&self, change: MemberChange) {
        let Some(member) = self.weak_self.upgrade() else { return };
        let event = MemberEvent { member, change };
        self.subscribers.notify(&event);
        self.environment.subscribers.notify(&event);
    }

    pub fn is_probed(&self) -> bool {
        self.has_been_probed.load(Ordering::Acquire)
    }

    pub fn is_ready(&self) -> bool {
        self.connection.current_server().is_some()
    }

    /// Returns the time since the connection was last set or cleared.
    pub fn get_connection_age(&self) -> Duration {
        self.connected_at.lock().elapsed()
    }

    pub fn set_connection(&self, client: Option<RestClient>) {
        *self.connected_at.lock() = Instant::now();
        self.connection.set_server(client);
        self.has_been_probed.store(true, Ordering::Release);
        self.notify(MemberChange::Connection(self.list_recorded_keys()));
    }

    /// Returns `None` before the first probe has ended.
    pub fn get_probe_status(&self) -> Option<ProbeStatus> {
        self.probe_status.lock().clone()
    }

    pub fn set_probe_status(&self, status: ProbeStatus) {
        let is_ready = status.ready.status;
        let previous = self.probe_status.lock().replace(status);
        let has_new_readiness = previous.is_none_or(|previous| previous.ready.status != is_ready);
        self.notify(MemberChange::ProbeStatus { has_new_readiness });
    }

    /// Returns `None` before the first scan for orphans has ended.
    pub fn get_scan_result(&self) -> Option<ScanResult> {
        self.scan_result.lock().clone()
    }

    /// Returns true if `result` differs from the previous one.
    pub fn set_scan_result(&self, result: ScanResult) -> bool {
        let previous = self.scan_result.lock().replace(result.clone());
        let has_changed = previous.as_ref() != Some(&result);
        if has_changed {
            self.notify(MemberChange::ScanResult);
        }
        has_changed
    }

    /// Returns the keys that a binding or a tombstone records for this member.
    fn list_recorded_keys(&self) -> Vec<ObjectKey> {
        let mut keys = self.environment.bindings.list_templates_in_cluster(&self.name, None);
        keys.extend(self.environment.tombstones.list_keys(&self.name));
        keys
    }

    /// Requests a sync, without backoff, of the recorded keys that satisfy `predicate`.
    pub fn request_resync(&self, predicate: impl Fn(&ObjectKey) -> bool) {
        let mut keys = self.list_recorded_keys();
        keys.retain(predicate);
        self.notify(MemberChange::ResyncRequested(keys));
    }

    pub fn get_capacity_state(&self) -> CapacityState {
        self.capacity.get_state(self.get_connection_age())
    }

    /// Starts or stops the watches of the member's pods and quotas.
    pub fn watch_usage(&self, is_needed: bool) {
        self.capacity.watch_usage(is_needed, &self.connection, &self.cancellation);
    }

    pub fn get_discovery(&self) -> DiscoveryCache {
        self.discovery.read().clone()
    }

    pub fn set_discovery(&self, discovery: DiscoveryCache) {
        let previous = std::mem::replace(&mut *self.discovery.write(), discovery.clone());
        if previous != discovery {
            self.informers.retain_served(&discovery);
            let has_changed = |GroupKind { group, kind }: &GroupKind| {
                !previous.versions(group, kind).eq(discovery.versions(group, kind))
            };
            self.request_resync(|key| has_changed(&key.kind));
        }
    }

    /// Returns the kind of `key` as this member serves it, in `api_version`, or in any version if that is `None`.
    pub fn find_api(&self, key: &ObjectKey, api_version: Option<&str>) -> Option<ApiType> {
        let discovery = self.discovery.read();
        let mut versions = discovery.versions(&key.kind.group, &key.kind.kind).map(|resource| &resource.api);
        let is_requested_version =
            |api: &&ApiType| api_version.is_none_or(|requested| split_api_version(requested).1 == api.version);
        versions.find(is_requested_version).filter(|api| api.namespaced != key.namespace.is_empty()).cloned()
    }
}
