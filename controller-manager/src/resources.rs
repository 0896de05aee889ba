//! The clients, caches and stores of one leader term. A controller's constructor clones the ones that it depends on;
//! no controller keeps a reference to the whole.

use crate::{
    members::{MemberCluster, MemberRegistry, StatusTriggers},
    metrics::Metrics,
    options::{ControllerOptions, Options},
    runtime::{runner::Runner, startup::Startup, write_priority::WritePriority},
    state::{
        aggregations::AggregationStore, claims::ClaimStore, generated_objects::GeneratedObjectStore,
        restore::RestoreDetector, works::WorkStore,
    },
};
use jiff::Timestamp;
use multicluster::{client::Fence, connection::Connection, events::Recorder, rest::RestClient};
use regatta_crds::well_known;
use regatta_informers::{HubInformers, tasks::spawn_watch};
use regatta_members::clusters::ClusterInformer;
use regatta_propagation::hub_identity::HubIdentity;
use std::sync::Arc;

pub struct SharedResources {
    pub hub: RestClient,
    pub hub_connection: Connection,
    pub fence: Fence,
    pub hub_identity: Arc<HubIdentity>,
    pub options: ControllerOptions,
    pub metrics: Arc<Metrics>,
    pub startup: Arc<Startup>,
    pub events: Arc<Recorder>,
    pub clusters: Arc<ClusterInformer>,
    pub members: Arc<MemberRegistry>,
    pub status_triggers: Arc<StatusTriggers>,
    pub works: Arc<WorkStore>,
    pub generated_objects: Arc<GeneratedObjectStore>,
    pub claims: Arc<ClaimStore>,
    pub aggregations: Arc<AggregationStore>,
    pub restore: Arc<RestoreDetector>,
    pub write_priority: Arc<WritePriority>,
    pub informers: HubInformers,
    pub runner: Runner,
}

impl SharedResources {
    /// `suspected_restore` is the result of [`crate::state::restore::detect_restore`].
    pub fn new(
        hub: RestClient,
        fence: Fence,
        hub_identity: HubIdentity,
        suspected_restore: Option<Timestamp>,
        options: &Options,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        let hub_identity = Arc::new(hub_identity);
        let informers = HubInformers::new(&hub, hub_identity.clone());
        let startup = Arc::<Startup>::default();
        let runner = Runner::new(startup.clone(), metrics.clone());
        let works = Arc::<WorkStore>::default();
        let claims = Arc::<ClaimStore>::default();
        let hub_connection = Connection::new(hub.clone());
        let members =
            MemberRegistry::new(&hub_connection, &informers, &works, &hub_identity, options, &runner.cancellation);
        let clusters = members.cluster_registry.clusters.clone();
        Arc::new(Self {
            hub_connection,
            hub,
            fence,
            hub_identity,
            options: options.controllers,
            metrics,
            startup,
            events: Arc::new(Recorder::rate_limited()),
            status_triggers: StatusTriggers::new(&members, &works, &claims, &informers.bindings),
            members,
            works,
            claims,
            aggregations: Arc::default(),
            restore: Arc::new(RestoreDetector::new(suspected_restore, clusters.clone())),
            clusters,
            generated_objects: Arc::default(),
            write_priority: Arc::default(),
            informers,
            runner,
        })
    }

    /// Calls `start` for each member that joins, with a runner whose tasks end when the member leaves.
    pub fn for_each_member(
        self: &Arc<Self>,
        start: impl Fn(&Self, &Arc<MemberCluster>, Runner) + Send + Sync + 'static,
    ) {
        self.members.cluster_registry.additions.subscribe(self, move |resources, member| {
            start(resources, member, resources.runner.with_cancellation(&member.cancellation));
        });
    }

    /// Starts the hub's watches, and releases the workers once the caches have synced. Every controller must have
    /// subscribed before.
    pub async fn sync_and_start(&self) {
        let events = self.events.clone();
        let hub = self.hub.clone();
        self.metrics.register_queue("events", &events, Recorder::depth);
        self.runner.start_task(async move { events.run(&hub, well_known::FIELD_MANAGER).await });
        self.informers.start_watches(&self.hub_connection, &self.runner.cancellation);
        spawn_watch(&self.runner.cancellation, &self.clusters, &self.hub_connection, |clusters, hub| async move {
            clusters.run_watch(&hub).await
        });
        tokio::join!(self.informers.wait_until_synced(), self.clusters.wait_until_synced());
        self.startup.complete();
    }
}
