//! Scheduling priority. A workload may reserve capacity only after every pending workload of higher priority has had a
//! scheduling attempt. Running workloads are never preempted.

use multicluster::queue::{Priority, Queue};
use parking_lot::Mutex;
use regatta_propagation::object_key::ObjectKey;
use std::{collections::HashMap, time::Duration};
use tokio::time::Instant;

/// How long a workload waits for the other workloads of the same `kubectl apply`.
pub const BATCH_WINDOW: Duration = Duration::from_millis(200);
/// A workload with no scheduling attempt for this long is taken to be deleted, or to need no more capacity.
const PENDING_WORKLOAD_TTL: Duration = Duration::from_secs(30);

struct PendingWorkload {
    priority: i32,
    last_attempt_at: Instant,
    /// The time since which there has been enough capacity for the workload.
    fits_since: Option<Instant>,
}

#[derive(Default)]
pub struct PriorityAdmission {
    pending_workloads: Mutex<HashMap<ObjectKey, PendingWorkload>>,
}

impl PriorityAdmission {
    pub fn remove_pending(&self, key: &ObjectKey) {
        self.pending_workloads.lock().remove(key);
    }

    /// Records a scheduling attempt of a workload that needs more capacity. Returns true if it may reserve it now.
    /// The workloads that have precedence are added to `queue`.
    pub fn try_admit(&self, queue: &Queue<ObjectKey>, key: &ObjectKey, priority: i32, fits: bool) -> bool {
        let mut pending_workloads = self.pending_workloads.lock();
        let now = Instant::now();
        let fits_since = fits.then(|| pending_workloads.get(key).and_then(|entry| entry.fits_since).unwrap_or(now));
        pending_workloads.insert(key.clone(), PendingWorkload { priority, last_attempt_at: now, fits_since });
        let Some(since) = fits_since else { return false };
        pending_workloads.retain(|_, other| now - other.last_attempt_at < PENDING_WORKLOAD_TTL);
        let has_precedence = |(_, other): &(&ObjectKey, &PendingWorkload)| {
            other.priority > priority && (other.fits_since.is_some() || other.last_attempt_at < since)
        };
        let preceding: Vec<_> = pending_workloads.iter().filter(has_precedence).map(|(key, _)| key.clone()).collect();
        let is_admitted = preceding.is_empty() && now - since >= BATCH_WINDOW;
        for preceding_key in preceding {
            queue.add_after(preceding_key, Priority::High, BATCH_WINDOW / 4);
        }
        if is_admitted {
            pending_workloads.remove(key);
        }
        is_admitted
    }
}
