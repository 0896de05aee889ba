//! Derives readiness from probe results with hysteresis, so that a brief failure or success does not change it.

use crate::options::ProbeOptions;
use tokio::time::Instant;

#[derive(Default)]
pub struct Readiness {
    ready: Option<bool>,
    /// The time since which every probe result has contradicted `ready`.
    transition_started_at: Option<Instant>,
}

impl Readiness {
    /// Records a probe result and returns the readiness. The first result applies immediately.
    pub fn record_probe(&mut self, passed: bool, now: Instant, probe_options: &ProbeOptions) -> bool {
        let threshold = if passed { probe_options.success_threshold } else { probe_options.failure_threshold };
        if self.ready == Some(!passed) && now - *self.transition_started_at.get_or_insert(now) < threshold {
            return !passed;
        }
        *self = Self { ready: Some(passed), transition_started_at: None };
        passed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn only_consecutive_probe_results_change_readiness() {
        let seconds = Duration::from_secs;
        let probe_options =
            ProbeOptions { interval: seconds(10), failure_threshold: seconds(30), success_threshold: seconds(20) };
        for (probes, expected) in [("+----", "++++-"), ("+---+---", "++++++++"), ("-+++", "---+"), ("-++-++", "------")]
        {
            let mut readiness = Readiness::default();
            let start = Instant::now();
            let observe = |(index, probe): (u64, char)| {
                readiness.record_probe(probe == '+', start + seconds(10 * index), &probe_options)
            };
            let actual: String =
                (0..).zip(probes.chars()).map(observe).map(|ready| if ready { '+' } else { '-' }).collect();
            assert_eq!(actual, expected, "{probes}");
        }
    }
}
