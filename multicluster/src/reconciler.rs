//! The loop that every controller shares: it takes keys from a work queue, and gives each reconcile a tracing span,
//! recovery from panics, a log record for its error, and a retry with backoff.

use crate::{
    error::{RequestFailure, is_race_error},
    queue::{Next, Queue},
};
use std::{fmt::Display, hash::Hash, sync::Arc, time::Duration};
use tokio::time::Instant;
use tracing::Instrument;

/// A controller with a work queue. [`Controller`](crate::Controller) implements it for the common case of one watched
/// kind. Implement it directly if keys come from other sources.
pub trait Reconciler: Send + Sync + 'static {
    /// Identifies what one reconcile works on.
    type Key: Clone + Eq + Hash + Display + Send + Sync + 'static;
    /// An error is logged, and its key is retried.
    type Error: Into<ReconcileError>;

    /// Returns the name in the `controller` field of spans.
    fn get_name(&self) -> &str;

    /// Returns the queue of keys to reconcile.
    fn get_queue(&self) -> &Queue<Self::Key>;

    /// Returns the maximum number of concurrent reconciles. It may change at any time.
    fn get_worker_count(&self) -> usize;

    /// Reconciles `key`, which has been due since `due`. The future must be safe to drop at any point.
    fn reconcile(
        self: Arc<Self>,
        key: Self::Key,
        due: Instant,
    ) -> impl Future<Output = Result<Next, Self::Error>> + Send + 'static;
}

/// The failure of a reconcile, as it is logged.
#[derive(Debug)]
pub struct ReconcileError {
    failure: RequestFailure,
    /// A race is expected, so it is logged at debug level.
    is_race: bool,
}

impl ReconcileError {
    /// Creates an error that is logged as a warning with the text of `error`.
    pub fn new(error: impl Display) -> Self {
        Self { failure: RequestFailure { code: None, message: error.to_string() }, is_race: false }
    }

    fn log(&self) {
        let RequestFailure { code, message } = &self.failure;
        if self.is_race {
            tracing::debug!(code, cause = message, "a reconcile conflicted; will retry");
        } else {
            tracing::warn!(code, cause = message, "a reconcile failed; will retry");
        }
    }
}

impl From<kube::Error> for ReconcileError {
    fn from(error: kube::Error) -> Self {
        Self { failure: RequestFailure::from(&error), is_race: is_race_error(&error) }
    }
}

/// The measurements of one reconcile that has returned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReconcileSample {
    /// The time from the key's due time to the start of the reconcile.
    pub queue_latency: Duration,
    /// The time that the reconcile took.
    pub duration: Duration,
    /// False if it returned an error.
    pub succeeded: bool,
}

/// Reconciles the keys of `reconciler` until the future is dropped, and calls `observe` after each reconcile.
pub async fn run_reconciler<R: Reconciler>(
    reconciler: Arc<R>,
    observe: impl Fn(ReconcileSample) + Send + Sync + 'static,
) {
    let observe = Arc::new(observe);
    let handle = |key: R::Key, due: Instant| {
        let span = tracing::error_span!("reconcile", controller = reconciler.get_name(), %key);
        let started_at = Instant::now();
        let observe = observe.clone();
        let finish = move |result: Result<Next, R::Error>| {
            observe(ReconcileSample {
                queue_latency: started_at - due,
                duration: started_at.elapsed(),
                succeeded: result.is_ok(),
            });
            result.unwrap_or_else(|error| {
                error.into().log();
                Next::Retry
            })
        };
        // An async block would double the size of the future.
        futures::FutureExt::map(reconciler.clone().reconcile(key, due), finish).instrument(span)
    };
    reconciler.get_queue().run(|| reconciler.get_worker_count(), handle).await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::Priority;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    #[derive(Default)]
    struct FailsOnce {
        queue: Queue<&'static str>,
        call_count: AtomicUsize,
    }

    impl Reconciler for FailsOnce {
        type Key = &'static str;
        type Error = ReconcileError;

        fn get_name(&self) -> &str {
            "test"
        }

        fn get_queue(&self) -> &Queue<Self::Key> {
            &self.queue
        }

        fn get_worker_count(&self) -> usize {
            1
        }

        async fn reconcile(self: Arc<Self>, _: Self::Key, _: Instant) -> Result<Next, ReconcileError> {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if self.call_count.fetch_add(1, Relaxed) == 0 { Err(ReconcileError::new("failed")) } else { Ok(Next::Done) }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn failed_key_is_retried_and_each_reconcile_is_measured() {
        let reconciler = Arc::new(FailsOnce::default());
        reconciler.queue.add("first", Priority::High);
        reconciler.queue.add("second", Priority::High);
        let (sender, receiver) = std::sync::mpsc::sync_channel(10);
        let run = run_reconciler(reconciler.clone(), move |sample| sender.send(sample).unwrap());
        tokio::time::timeout(Duration::from_secs(60), run).await.unwrap_err();
        let actual: Vec<_> = receiver
            .try_iter()
            .map(|sample| (sample.queue_latency.as_secs(), sample.duration.as_secs(), sample.succeeded))
            .collect();
        assert_eq!(actual, [(0, 1, false), (1, 1, true), (0, 1, true)]);
        assert_eq!(reconciler.queue.depth(), 0);
    }
}
