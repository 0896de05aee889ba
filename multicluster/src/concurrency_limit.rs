//! An adaptive limit on the concurrent requests to one server. It rises while latency is low, and falls when latency is
//! high or many servers are active.

use parking_lot::Mutex;
use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

const MIN_LIMIT: usize = 2;
const MAX_LIMIT: usize = 32;
/// The minimum retry delay after a 429 reaches this threshold, so a throttled request counts as slow.
const SLOW_REQUEST_THRESHOLD: Duration = Duration::from_secs(1);

/// The number of concurrent requests that all active servers share. Each request holds its object in memory.
const TOTAL_BUDGET: usize = 1024;

/// A budget of concurrent requests that is divided among the active servers.
#[derive(Default)]
pub struct SharedConcurrencyBudget(Arc<()>);

/// Counts its server as active until it is dropped.
pub struct ActiveGuard {
    _budget: Arc<()>,
}

/// A concurrency limit between 2 and 32, initially 8.
pub struct AdaptiveLimit(AtomicUsize, Mutex<Weak<ActiveGuard>>);

impl Default for AdaptiveLimit {
    fn default() -> Self {
        Self(AtomicUsize::new(8), Mutex::default())
    }
}

impl AdaptiveLimit {
    /// Returns the current limit.
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Returns the limit, capped at an equal share of `budget`. An unresponsive server takes one share, regardless of
    /// its number of in-flight requests.
    pub fn get_fair_share(&self, budget: &SharedConcurrencyBudget) -> usize {
        self.get().min(TOTAL_BUDGET / Arc::strong_count(&budget.0)).max(MIN_LIMIT)
    }

    /// Counts this server as active in `budget`. Hold the returned guard during each request.
    pub fn mark_active(&self, budget: &SharedConcurrencyBudget) -> Arc<ActiveGuard> {
        let mut current_guard = self.1.lock();
        let guard = current_guard.upgrade().unwrap_or_else(|| Arc::new(ActiveGuard { _budget: budget.0.clone() }));
        *current_guard = Arc::downgrade(&guard);
        guard
    }

    /// Adjusts the limit for one completed request: up by 1 if `latency` is under 1 s, otherwise down by a quarter.
    pub fn record_latency(&self, latency: Duration) {
        let next = |limit: usize| if latency < SLOW_REQUEST_THRESHOLD { limit + 1 } else { limit * 3 / 4 };
        self.0.update(Relaxed, Relaxed, |limit| next(limit).clamp(MIN_LIMIT, MAX_LIMIT));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn active_servers_share_the_budget() {
        let budget = SharedConcurrencyBudget::default();
        let limits: Vec<_> = (0..1000).map(|_| AdaptiveLimit::default()).collect();
        let mut guards: Vec<_> =
            limits.iter().flat_map(|limit| [limit.mark_active(&budget), limit.mark_active(&budget)]).collect();
        assert_eq!(limits[0].get_fair_share(&budget), MIN_LIMIT);
        guards.truncate(200);
        assert_eq!(limits[0].get_fair_share(&budget), 8);
    }

    #[test]
    fn the_limit_adapts_to_latency_within_bounds() {
        let limit = AdaptiveLimit::default();
        for _ in 0..100 {
            limit.record_latency(Duration::from_millis(100));
        }
        assert_eq!(limit.get(), MAX_LIMIT);
        for _ in 0..10 {
            limit.record_latency(SLOW_REQUEST_THRESHOLD);
        }
        assert_eq!(limit.get(), MIN_LIMIT);
    }
}
