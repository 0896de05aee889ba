//! The contents of `/readyz` and `/metrics`.

use crate::{
    metrics::{Labels, Metrics, descriptors, to_gauge_value},
    resources::SharedResources,
};
use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::ConstCounter,
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};
use std::sync::{Arc, Weak};

pub struct HealthState {
    /// The client configuration for the hub, whose credential expiry is reported.
    hub_config: kube::Config,
    leader_resources: Mutex<Weak<SharedResources>>,
    pub metrics: Arc<Metrics>,
}

impl HealthState {
    pub fn new(hub_config: kube::Config) -> Self {
        Self { hub_config, leader_resources: Mutex::default(), metrics: Arc::default() }
    }

    pub fn set_leader_resources(&self, resources: &Arc<SharedResources>) {
        *self.leader_resources.lock() = Arc::downgrade(resources);
    }

    fn get_leader_resources(&self) -> Option<Arc<SharedResources>> {
        self.leader_resources.lock().upgrade().filter(|resources| !resources.runner.cancellation.is_cancelled())
    }

    /// Returns true if this process is the leader, its caches have synced, and it has probed every member.
    pub fn is_ready(&self) -> bool {
        self.get_leader_resources().is_some_and(|resources| {
            resources.startup.is_complete() && resources.members.list_members().iter().all(|member| member.is_probed())
        })
    }

    pub fn render_metrics(&self) -> Result<String, std::fmt::Error> {
        let mut registry = Registry::with_prefix("regatta");
        register_leader_metrics(&mut registry, self.get_leader_resources().as_deref());
        self.metrics.register_all(&mut registry);
        let hub_expiries = Family::<Labels<1>, Gauge>::default();
        for (component, expires_at) in regatta_members::expiry::list_expiries(&self.hub_config) {
            hub_expiries.get_or_create(&[("part", component.into())]).set(expires_at.as_second());
        }
        descriptors::HUB_CREDENTIAL_EXPIRY.register(&mut registry, hub_expiries);
        let task_count = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        descriptors::TASKS.register(&mut registry, ConstGauge::new(to_gauge_value(task_count)));
        let recovered_panics = ConstCounter::new(multicluster::panics::get_recovered_count());
        descriptors::RECOVERED_PANICS.register(&mut registry, recovered_panics);
        let mut body = String::new();
        encode(&mut body, &registry).map(|()| body)
    }
}

/// Adds the metrics that are read from the leader's `resources`. On a standby they are 0 or empty.
fn register_leader_metrics(registry: &mut Registry, resources: Option<&SharedResources>) {
    let mut register_count = |descriptor: descriptors::Descriptor, get_count: fn(&SharedResources) -> usize| {
        descriptor.register(registry, ConstGauge::new(to_gauge_value(resources.map_or(0, get_count))));
    };
    register_count(descriptors::LEADER, |_| 1);
    register_count(descriptors::BINDINGS, |resources| resources.works.len());
    register_count(descriptors::TOMBSTONES, |resources| resources.informers.tombstones.list_all().len());
    register_count(descriptors::EVICTION_PAUSED, |resources| resources.members.is_mass_outage_suspected().into());
    let ready = Family::<Labels<1>, Gauge>::default();
    let expiries = Family::<Labels<2>, Gauge>::default();
    for member in resources.iter().flat_map(|resources| resources.members.list_members()) {
        ready.get_or_create(&[("cluster", member.name.clone())]).set(member.is_ready().into());
        for (component, expires_at) in member.credential_expiries.lock().iter() {
            let labels = [("cluster", member.name.clone()), ("part", (*component).into())];
            expiries.get_or_create(&labels).set(expires_at.as_second());
        }
    }
    descriptors::CLUSTER_READY.register(registry, ready);
    descriptors::CLUSTER_CREDENTIAL_EXPIRY.register(registry, expiries);
}
