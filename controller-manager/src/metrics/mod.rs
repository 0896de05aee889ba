//! The metrics that the controllers update. They outlive a leader term.

pub mod descriptors;

use multicluster::{
    reconciler::{ReconcileSample, Reconciler},
    subscribers::Subscribers,
};
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use std::sync::Arc;

pub type Labels<const N: usize> = [(&'static str, String); N];

/// The gauges of one scrape, which the owners of the queues fill in.
#[derive(Default)]
struct QueueGauges {
    hub_queues: Family<Labels<1>, Gauge>,
    member_queues: Family<Labels<1>, Gauge>,
    due_keys: Family<Labels<1>, Gauge>,
}

pub struct Metrics {
    member_writes: Family<Labels<3>, Counter>,
    reconcile_errors: Family<Labels<1>, Counter>,
    reconcile_seconds: Family<Labels<1>, Histogram>,
    queue_latency_seconds: Family<Labels<1>, Histogram>,
    scrapes: Subscribers<QueueGauges>,
    pub delivery_seconds: Histogram,
    pub decisions: Counter,
    pub discovery_problems: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        let new_histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 4.0, 9));
        Self {
            member_writes: Family::default(),
            reconcile_errors: Family::default(),
            reconcile_seconds: Family::new_with_constructor(new_histogram),
            queue_latency_seconds: Family::new_with_constructor(new_histogram),
            scrapes: Subscribers::default(),
            delivery_seconds: Histogram::new(exponential_buckets(0.005, 2.0, 14)),
            decisions: Counter::default(),
            discovery_problems: Gauge::default(),
        }
    }
}

pub fn to_gauge_value(count: usize) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}

impl Metrics {
    pub fn count_write(&self, cluster: &str, action: &str, succeeded: bool) {
        let result = if succeeded { "success" } else { "error" };
        self.member_writes
            .get_or_create(&[("cluster", cluster.into()), ("action", action.into()), ("result", result.into())])
            .inc();
    }

    /// Returns the function that records the reconciles of the controller `name`.
    pub fn build_reconcile_observer(&self, name: &str) -> impl Fn(ReconcileSample) + Send + Sync + use<> {
        let labels = [("controller", name.to_owned())];
        let errors = self.reconcile_errors.get_or_create_owned(&labels);
        let durations = self.reconcile_seconds.get_or_create_owned(&labels);
        let queue_latencies = self.queue_latency_seconds.get_or_create_owned(&labels);
        move |sample| {
            errors.inc_by((!sample.succeeded).into());
            durations.observe(sample.duration.as_secs_f64());
            queue_latencies.observe(sample.queue_latency.as_secs_f64());
        }
    }

    /// Exports the depth of a queue of the hub as `queue_depth{queue="NAME"}`, for as long as `owner` lives.
    pub fn register_queue<T: Send + Sync + 'static>(&self, name: &str, owner: &Arc<T>, get_depth: fn(&T) -> usize) {
        let labels = [("queue", name.to_owned())];
        self.scrapes.subscribe(owner, move |owner, gauges| {
            gauges.hub_queues.get_or_create(&labels).set(to_gauge_value(get_depth(owner)));
        });
    }

    /// Exports the depth of the queue of the member `cluster`, for as long as `owner` lives.
    pub fn register_member_queue<T: Send + Sync + 'static>(
        &self,
        cluster: &str,
        owner: &Arc<T>,
        get_depth: fn(&T) -> usize,
    ) {
        let labels = [("cluster", cluster.to_owned())];
        self.scrapes.subscribe(owner, move |owner, gauges| {
            gauges.member_queues.get_or_create(&labels).set(to_gauge_value(get_depth(owner)));
        });
    }

    /// Adds the due keys of `controller` to `due_keys`, for as long as it lives.
    pub fn register_controller(&self, controller: &Arc<impl Reconciler>) {
        self.scrapes.subscribe(controller, |controller, gauges| {
            let count = to_gauge_value(controller.get_queue().count_due_or_running());
            gauges.due_keys.get_or_create(&[("controller", controller.get_name().to_owned())]).inc_by(count);
        });
    }

    /// Adds these metrics to the `registry` of one scrape.
    pub fn register_all(&self, registry: &mut Registry) {
        let gauges = QueueGauges::default();
        self.scrapes.notify(&gauges);
        descriptors::QUEUE_DEPTH.register(registry, gauges.hub_queues);
        descriptors::EXECUTION_QUEUE_DEPTH.register(registry, gauges.member_queues);
        descriptors::DUE_KEYS.register(registry, gauges.due_keys);
        descriptors::QUEUE_LATENCY_SECONDS.register(registry, self.queue_latency_seconds.clone());
        descriptors::RECONCILE_SECONDS.register(registry, self.reconcile_seconds.clone());
        descriptors::RECONCILE_ERRORS.register(registry, self.reconcile_errors.clone());
        descriptors::DISCOVERY_PROBLEMS.register(registry, self.discovery_problems.clone());
        descriptors::DECISIONS.register(registry, self.decisions.clone());
        descriptors::MEMBER_WRITES.register(registry, self.member_writes.clone());
        descriptors::DELIVERY_SECONDS.register(registry, self.delivery_seconds.clone());
    }
}
