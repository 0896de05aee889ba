//! Limits the concurrent calls to one script or webhook. Its callers share a few queue workers with all other
//! templates, so while it is slow only one call runs at a time, and the others fail immediately instead of waiting.

use regatta_propagation::status::observed::SyncError;
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

const SLOW_CALL_THRESHOLD: Duration = Duration::from_secs(1);

pub struct ConcurrencyLimiter {
    permits: Semaphore,
    max_concurrency: usize,
    is_slow: AtomicBool,
}

impl ConcurrencyLimiter {
    pub fn new(max_concurrency: usize) -> Self {
        Self { permits: Semaphore::new(max_concurrency), max_concurrency, is_slow: AtomicBool::new(false) }
    }

    pub async fn run_call<T>(&self, call: impl Future<Output = Result<T, SyncError>>) -> Result<T, SyncError> {
        let permit = if self.is_slow.load(Relaxed) {
            // The permit is kept only if no other call is in progress.
            self.permits.try_acquire().ok().filter(|_| self.permits.available_permits() + 1 == self.max_concurrency)
        } else {
            timeout(SLOW_CALL_THRESHOLD, self.permits.acquire()).await.ok().and_then(Result::ok)
        };
        let Some(_permit) = permit else {
            self.is_slow.store(true, Relaxed);
            return Err(SyncError::transient("is slow to respond, so this object is queued"));
        };
        let started = Instant::now();
        let result = call.await;
        self.is_slow.store(started.elapsed() >= SLOW_CALL_THRESHOLD, Relaxed);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn calls_fail_fast_after_slow_call_until_fast_call_completes() {
        let limiter = ConcurrencyLimiter::new(1);
        let run_timed = async |seconds: f32| {
            let started = Instant::now();
            let call = async {
                tokio::time::sleep(Duration::from_secs_f32(seconds)).await;
                Ok(())
            };
            (limiter.run_call(call).await.is_ok(), started.elapsed().as_secs())
        };
        assert_eq!(tokio::join!(biased; run_timed(9.0), run_timed(0.0)), ((true, 9), (false, 1)));
        assert_eq!(tokio::join!(biased; run_timed(0.1), run_timed(0.0)), ((true, 0), (false, 0)));
        assert_eq!(tokio::join!(biased; run_timed(0.1), run_timed(0.0)), ((true, 0), (true, 0)));
    }
}
