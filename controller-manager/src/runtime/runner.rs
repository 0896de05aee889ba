//! Runs a controller from the hub's cache sync until its leader term ends or its member leaves.
//!
//! A panic in a reconcile fails only its key. Any other panic is fatal to the process; see [`multicluster::panics`].

use super::startup::Startup;
use crate::metrics::Metrics;
use multicluster::reconciler::{ReconcileSample, Reconciler, run_reconciler};
use regatta_informers::tasks::spawn_until;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

pub struct Runner {
    pub cancellation: CancellationToken,
    startup: Arc<Startup>,
    metrics: Arc<Metrics>,
}

/// Records the iterations of a loop as reconciles.
pub struct IterationTimer(Box<dyn Fn(ReconcileSample) + Send + Sync>);

impl IterationTimer {
    pub async fn measure<T>(&self, iteration: impl Future<Output = T>, is_success: fn(&T) -> bool) -> T {
        let started_at = Instant::now();
        let result = iteration.await;
        let duration = started_at.elapsed();
        self.0(ReconcileSample { queue_latency: Duration::ZERO, duration, succeeded: is_success(&result) });
        result
    }
}

impl Runner {
    pub fn new(startup: Arc<Startup>, metrics: Arc<Metrics>) -> Self {
        Self { cancellation: CancellationToken::new(), startup, metrics }
    }

    /// Returns a runner whose tasks end with `cancellation`, which must be a descendant of this runner's token.
    pub fn with_cancellation(&self, cancellation: &CancellationToken) -> Self {
        Self { cancellation: cancellation.clone(), startup: self.startup.clone(), metrics: self.metrics.clone() }
    }

    /// Reconciles the keys of `controller`, with work queue metrics under its name.
    pub fn start_controller(&self, controller: Arc<impl Reconciler>) {
        let observe = self.metrics.build_reconcile_observer(controller.get_name());
        self.metrics.register_controller(&controller);
        self.start_task(run_reconciler(controller, observe));
    }

    /// Runs a controller of one `cluster` that has no work queue, with a span and metrics under its `name`.
    pub fn start_loop<F>(&self, name: &str, cluster: &str, run: impl FnOnce(IterationTimer) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let timer = IterationTimer(Box::new(self.metrics.build_reconcile_observer(name)));
        self.start_task(run(timer).instrument(tracing::error_span!("reconcile", controller = name, key = cluster)));
    }

    /// Runs a background task that is no controller.
    pub fn start_task(&self, task: impl Future<Output = ()> + Send + 'static) {
        let startup = self.startup.clone();
        // Without the box, the async block would allocate space for `task` twice.
        let task = Box::pin(task);
        spawn_until(&self.cancellation, async move {
            startup.wait_until_complete().await;
            task.await;
        });
    }
}
