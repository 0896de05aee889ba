//! Whether the hub may have been restored from a backup, and which member objects that leaves unconfirmed.

use super::works::VersionedWork;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use multicluster::{error::format_error, rest::RestClient};
use regatta_crds::{binding::AggregatedStatusItem, well_known};
use regatta_members::clusters::ClusterInformer;
use regatta_propagation::member_object::provenance::is_edited_after;
use std::sync::Arc;

/// Reads `process_start_time_seconds` from metrics in Prometheus' text format.
fn parse_start_time(metrics: &str) -> Option<Timestamp> {
    let seconds = metrics.lines().find_map(|line| line.strip_prefix("process_start_time_seconds "))?;
    Timestamp::from_duration(SignedDuration::try_from_secs_f64(seconds.parse().ok()?).ok()?).ok()
}

/// Returns the time at which the hub restarted, if it may have been restored between the two lease renewals of `gap`,
/// in Unix milliseconds.
///
/// A deletion leaves no trace in a member, and the hub's data looks the same after a restore as after an outage. So
/// only an API server that has been running since before the gap rules a restore out.
pub async fn detect_restore(hub: &RestClient, gap: Option<(i64, i64)>) -> Option<Timestamp> {
    let (gap_start_ms, gap_end_ms) = gap?;
    let start_time = match hub.get("/metrics/slis").await {
        Ok(metrics) => parse_start_time(&metrics),
        Err(error) => {
            tracing::warn!(cause = format_error(&error), "cannot read the start time of the hub's API server");
            None
        }
    };
    let start_time_ms = start_time.map_or(gap_end_ms, Timestamp::as_millisecond);
    if start_time_ms <= gap_start_ms {
        return None;
    }
    tracing::info!("the hub was down and may have been restored; missing copies that it had applied are held");
    Timestamp::from_second(start_time_ms / 1000).ok()
}

pub struct RestoreDetector {
    /// The time at which the hub restarted, if the bindings at the start of this leader term may be from a backup.
    suspected_restore: Option<Timestamp>,
    clusters: Arc<ClusterInformer>,
}

impl RestoreDetector {
    pub fn new(suspected_restore: Option<Timestamp>, clusters: Arc<ClusterInformer>) -> Self {
        Self { suspected_restore, clusters }
    }

    /// Returns the time of the last `regatta resume` for `cluster`.
    pub fn get_resume_time(&self, cluster: &str) -> Option<Timestamp> {
        self.clusters.get_cluster(cluster)?.annotations().get(well_known::RESUMED_AT)?.parse().ok()
    }

    /// Returns the time of a possible restore that `existing` predates, unless an edit or `regatta resume` followed it.
    pub fn get_unresolved_restore(&self, work: &VersionedWork, existing: &AggregatedStatusItem) -> Option<Timestamp> {
        let time = match &existing.unconfirmed_since {
            Some(Time(time)) => *time,
            None => {
                let time = self.suspected_restore?;
                // A Job or Pod that was pending in the backup may have run, and been deleted, after it.
                let was_pending = work.key.kind.runs_to_completion()
                    && work.binding.metadata.creation_timestamp.as_ref().is_some_and(|created| created.0 <= time);
                (existing.applied == Some(true) || was_pending).then_some(time)?
            }
        };
        let is_resumed = self.get_resume_time(&existing.cluster_name).is_some_and(|resumed| resumed >= time);
        (!is_resumed && !is_edited_after(work.get_template()?, time.as_second())).then_some(time)
    }
}
