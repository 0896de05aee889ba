//! Delays status writes until there is a gap in higher-priority writes, for at most `MAX_WAIT`.

use parking_lot::Mutex;
use std::time::Duration;
use tokio::time::{Instant, sleep_until};

const WRITE_GAP: Duration = Duration::from_millis(100);
const MAX_WAIT: Duration = Duration::from_secs(10);
/// Divides the status controllers' worker counts while member writes are in progress.
const STATUS_WORKER_DIVISOR: usize = 8;

/// The classes of writes that have priority over other status writes, the most urgent first.
#[derive(Default)]
pub struct WritePriority {
    /// Writes to members, and the writes of bindings that precede them.
    pub delivery: LastWriteTime,
    /// Writes of templates' statuses.
    pub aggregation: LastWriteTime,
}

impl WritePriority {
    pub fn get_status_worker_count(&self, default_count: usize) -> usize {
        if self.delivery.is_within(WRITE_GAP) { default_count.div_ceil(STATUS_WORKER_DIVISOR) } else { default_count }
    }
}

/// The time at which a write of some class last completed. A request that hangs does not update it, so it delays
/// nothing.
#[derive(Default)]
pub struct LastWriteTime(Mutex<Option<Instant>>);

impl LastWriteTime {
    pub fn record_write(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    pub fn is_within(&self, duration: Duration) -> bool {
        self.0.lock().is_some_and(|last| last.elapsed() < duration)
    }
}

/// Waits until none of `urgent_writes` has been updated for `WRITE_GAP`, or until `MAX_WAIT` after `due`.
pub async fn wait_for_write_gap(urgent_writes: &[&LastWriteTime], due: Instant) {
    loop {
        let resume_at = urgent_writes
            .iter()
            .filter_map(|last_write| *last_write.0.lock())
            .max()
            .map(|last| (last + WRITE_GAP).min(due + MAX_WAIT));
        match resume_at.filter(|resume_at| *resume_at > Instant::now()) {
            Some(resume_at) => sleep_until(resume_at).await,
            None => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn status_write_waits_for_a_gap_but_is_never_starved() {
        for (write_duration, expected) in
            [(Duration::from_secs(1), Duration::from_millis(1050)), (Duration::from_secs(99), MAX_WAIT)]
        {
            let last_write = LastWriteTime::default();
            let start = Instant::now();
            let writer = async {
                while start.elapsed() < write_duration {
                    last_write.record_write();
                    tokio::time::sleep(WRITE_GAP / 2).await;
                }
            };
            let waiter = async {
                wait_for_write_gap(&[&last_write], start).await;
                start.elapsed()
            };
            assert_eq!(tokio::join!(biased; writer, waiter).1, expected);
        }
    }
}
