//! The periods in which a Lease had a leader. They are stored on the Lease, so they are backed up and restored with it.
//!
//! If a leader records [`LeaseHistory::last_renewal_ms`] in its writes to other clusters, a later leader can detect
//! writes from a period that the server lost in a restore.

use serde::{Deserialize, Serialize};

/// Longer than the renewal interval, and shorter than any backup and restore.
const MIN_GAP_MS: i64 = 5000;
const MAX_GAPS: usize = 32;

/// A Lease's renewal history. Timestamps are Unix milliseconds from the leaders' clocks, adjusted to be monotonic.
///
/// ```
/// # use multicluster::lease_history::LeaseHistory;
/// let backup = LeaseHistory::default().with_renewal(1_000_000).with_renewal(1_002_000);
/// let lost = backup.with_renewal(1_004_000);
/// let restored = backup.with_renewal(2_000_000);
/// assert!(restored.is_outside_history(lost.last_renewal_ms()));
/// assert!(!restored.is_outside_history(backup.last_renewal_ms()));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LeaseHistory {
    /// The time of the last renewal. The field names are JSON keys in [`Self::ANNOTATION`].
    now: i64,
    /// The times of the renewals before and after each gap.
    gaps: Vec<(i64, i64)>,
}

impl LeaseHistory {
    /// The Lease annotation that stores the history.
    pub const ANNOTATION: &str = "multicluster.regatta.io/chronicle";

    /// Returns the time of the last renewal.
    pub fn last_renewal_ms(&self) -> i64 {
        self.now
    }

    /// Returns the history after a renewal at `clock_ms`. Beyond 32 gaps, the shortest is dropped, but never the
    /// newest.
    ///
    /// The first renewal records no gap, because a deleted Lease is no evidence of a restore.
    pub fn with_renewal(&self, clock_ms: i64) -> Self {
        let now = clock_ms.max(self.now.saturating_add(1));
        let mut gaps = self.gaps.clone();
        if self.now != 0 && now.saturating_sub(self.now) > MIN_GAP_MS {
            if gaps.len() >= MAX_GAPS {
                gaps.sort_by_key(|(from, to)| from.saturating_sub(*to));
                gaps.truncate(MAX_GAPS - 1);
            }
            gaps.push((self.now, now));
        }
        Self { now, gaps }
    }

    /// Returns the times of the last two renewals if there is a gap between them. The first renewal follows no gap.
    pub fn get_latest_gap(&self) -> Option<(i64, i64)> {
        self.gaps.last().copied().filter(|(from, to)| *from > 0 && *to == self.now)
    }

    /// Returns true if `timestamp_ms` is after the last renewal, or inside a gap between renewals.
    pub fn is_outside_history(&self, timestamp_ms: i64) -> bool {
        timestamp_ms > self.now || self.gaps.iter().any(|(from, to)| *from < timestamp_ms && timestamp_ms < *to)
    }

    /// Returns true if a gap starts at `timestamp_ms`. A write with that timestamp may be from just before or just
    /// after a backup.
    pub fn has_gap_after(&self, timestamp_ms: i64) -> bool {
        self.gaps.iter().any(|(from, _)| *from == timestamp_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_history_contains_all_earlier_timestamps() {
        let history = LeaseHistory::default().with_renewal(1_000_000);
        assert!(!history.is_outside_history(500_000) && history.is_outside_history(1_000_001));
    }

    #[test]
    fn renewal_times_stay_in_the_history_and_a_long_gap_is_retained_through_a_crash_loop() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut clock_ms = 9_000_000;
        let mut history = LeaseHistory::default().with_renewal(1_000_000).with_renewal(clock_ms);
        let mut timestamps = Vec::new();
        for _ in 0..2000 {
            // Clock skew between leaders can be positive or negative.
            clock_ms += random.i64(-20_000..30_000);
            history = history.with_renewal(clock_ms);
            timestamps.push(history.last_renewal_ms());
        }
        assert!(
            timestamps.iter().all(|timestamp_ms| !history.is_outside_history(*timestamp_ms))
                && history.gaps.len() == MAX_GAPS
        );
        assert!(history.is_outside_history(5_000_000) && history.has_gap_after(1_000_000));
    }
}
