//! The observed state of a template in one target cluster.

use crate::{
    json,
    kinds::health,
    member_object::{MemberObject, Owner},
    work::{DesiredWork, SkipReason},
};
pub use regatta_crds::binding::is_finished;
use regatta_crds::binding::{AggregatedStatusItem, AppliedReason, Health};
use serde_json::{Value, value::to_raw_value};
use std::sync::Arc;

/// The error of the last attempt to sync a member object.
#[derive(Clone, Debug, PartialEq)]
pub struct SyncError {
    pub reason: AppliedReason,
    pub message: String,
    /// A retry cannot succeed until an input changes.
    pub permanent: bool,
}

impl std::fmt::Display for SyncError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for SyncError {}

impl SyncError {
    pub fn permanent(message: impl Into<String>) -> Self {
        Self { reason: AppliedReason::Failed, message: message.into(), permanent: true }
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Self { reason: AppliedReason::Failed, message: message.into(), permanent: false }
    }

    pub fn with_reason(self, reason: AppliedReason) -> Self {
        Self { reason, ..self }
    }
}

pub struct ObservedStatus {
    pub cluster: String,
    pub cluster_ready: bool,
    /// The managed object, if it exists and the cluster is Ready. For a deleted Job, it is reconstructed from the last
    /// observed status.
    pub member_object: Option<Arc<MemberObject>>,
    /// The status of `member_object`, or null.
    pub status: Value,
    /// The expected replica count of the member object.
    pub replicas: Option<i32>,
    pub error: Option<SyncError>,
    /// The reason why writes to the cluster are skipped.
    pub skip_reason: Option<SkipReason>,
    /// The template is a Job that has been started in the cluster, or a Pod that has finished there.
    pub started: bool,
    /// The drift that the execution controller detected.
    pub drift: Option<regatta_crds::drift::Drift>,
    has_desired_content: bool,
    /// The cluster is pinned to a previous revision, and the rollout of the latest has failed.
    is_rollout_failed: bool,
}

impl DesiredWork {
    /// Returns the binding's status entry for `cluster`, if its `startedFor` is the UID of this run-to-completion
    /// template.
    pub(crate) fn find_recorded_start(&self, cluster: &str) -> Option<&AggregatedStatusItem> {
        if !self.key.kind.runs_to_completion() {
            return None;
        }
        let uid = &self.get_template()?.uid;
        self.binding.status.get_cluster_status(cluster).filter(|entry| entry.started_for.as_ref() == Some(uid))
    }

    /// Reconstructs the member object of this run-to-completion template in `cluster` from the binding's status.
    pub fn get_recorded_run(&self, cluster: &str) -> Option<MemberObject> {
        Some(self.reconstruct_member_object(cluster, self.find_recorded_start(cluster)?.parse_status()))
    }

    /// Returns true if `member_object` is a Job or a finished Pod that this hub created for the current template UID.
    pub fn is_run_of_template(&self, member_object: &MemberObject) -> bool {
        member_object.is_run_once(&self.key.kind)
            && member_object.owner == Owner::ThisHub
            && member_object.template_uid == self.get_template().map(|template| template.uid.as_str().into())
    }

    /// Builds a substitute for a Job or Pod that is no longer observed, from its last `status`.
    fn reconstruct_member_object(&self, cluster: &str, mut status: Value) -> MemberObject {
        let mut assessment = health::assess_health(&self.key.kind, 0, None, &status);
        if !is_finished(&status) {
            json::remove_fields(&mut status, "", &["active", "ready"]);
            assessment.healthy = false;
            assessment.stall_reason =
                Some("the Job was deleted there before it was seen to finish, and is not started again".into());
        }
        MemberObject {
            uid: "".into(),
            resource_version: "".into(),
            generation: 0,
            owner: Owner::ThisHub,
            terminating: false,
            adopted: false,
            has_managed_label: true,
            has_retained_fields: false,
            deletion_protected: false,
            health: if assessment.healthy { Health::Healthy } else { Health::Unhealthy },
            stall_reason: assessment.stall_reason.map(Into::into),
            replicas: None,
            has_only_outdated_pods: false,
            stamp: self.compute_stamp(cluster).into(),
            template_uid: self.get_template().map(|template| template.uid.as_str().into()),
            provenance: None,
            managed_fields: None,
            status: if status.is_object() { to_raw_value(&status).ok() } else { None },
        }
    }
}

/// The state of a member's informer cache for one kind.
#[derive(Clone, Copy, PartialEq)]
pub enum CacheState {
    NotReady,
    /// The member is Ready, but the initial list of the kind has not completed.
    Loading,
    Synced,
}

impl ObservedStatus {
    /// `cached` is the object in the member's informer cache. `last_deleted` is the last observed state of a deleted
    /// one.
    pub fn new(
        work: &DesiredWork,
        cluster: &str,
        cache_state: CacheState,
        cached: Option<Arc<MemberObject>>,
        last_deleted: Option<&MemberObject>,
    ) -> Self {
        let ready = cache_state != CacheState::NotReady;
        let cached = cached.filter(|member_object| member_object.is_managed(work.binding.spec.resource.uid.as_deref()));
        let is_run = |member_object: &&MemberObject| work.is_run_of_template(member_object);
        let recorded_status = work.find_recorded_start(cluster).map(AggregatedStatusItem::parse_status);
        let last_status = cached
            .as_deref()
            .filter(is_run)
            .or(last_deleted.filter(is_run))
            .map(MemberObject::get_status)
            .or(recorded_status);
        let started = last_status.is_some();
        let cached = cached.filter(|member_object| ready && !(started && member_object.terminating));
        let member_object = match (cached, last_status) {
            (None, Some(status)) if cache_state == CacheState::Synced || is_finished(&status) => {
                Some(Arc::new(work.reconstruct_member_object(cluster, status)))
            }
            (cached, _) => cached,
        };
        let assigned_replicas = work.binding.spec.get_replicas_in(cluster).or(work.binding.spec.replicas);
        let has_desired_content =
            member_object.as_ref().is_some_and(|member_object| work.is_satisfied_by(cluster, member_object));
        Self {
            cluster: cluster.into(),
            cluster_ready: ready || member_object.is_some(),
            status: member_object.as_deref().map(MemberObject::get_status).unwrap_or_default(),
            replicas: match &member_object {
                Some(member_object) if has_desired_content => member_object.replicas.or(assigned_replicas),
                _ => assigned_replicas,
            },
            error: None,
            skip_reason: None,
            drift: None,
            is_rollout_failed: false,
            has_desired_content,
            started,
            member_object,
        }
    }

    /// Marks a member object at a previous revision as outdated, for aggregating the template's status.
    pub fn mark_outdated_revision(&mut self, work: &DesiredWork) {
        self.has_desired_content &= !work.outdated_clusters.contains_key(&self.cluster);
        self.is_rollout_failed = work.outdated_clusters.contains_key(&self.cluster)
            && work.binding.spec.rollout.as_deref().and_then(crate::rollout::get_failure_message).is_some();
    }

    /// Returns the member object if it has the desired content and the last sync had no error.
    pub fn get_current_object(&self) -> Option<&MemberObject> {
        if self.has_desired_content && self.error.is_none() { self.member_object.as_deref() } else { None }
    }

    pub fn is_healthy(&self) -> bool {
        self.get_current_object().is_some_and(MemberObject::is_healthy)
    }

    /// Returns the reason why the member object will not become healthy without intervention.
    pub fn get_stall_reason(&self) -> Option<&str> {
        let error = self.error.as_ref().filter(|error| error.permanent).map(|error| error.message.as_str());
        error.or_else(|| self.get_current_object()?.stall_reason.as_deref())
    }

    /// Returns true if the rollout has failed or the member object itself reports a stall. An interpreter error, which
    /// leaves the health Unknown, does not count.
    pub(crate) fn has_terminal_failure(&self) -> bool {
        self.is_rollout_failed
            || self.get_current_object().is_some_and(|member_object| {
                member_object.stall_reason.is_some() && member_object.health == Health::Unhealthy
            })
    }

    /// Returns true if pods of a previous version of the template may still be running in the cluster.
    pub fn may_run_older_pods(&self) -> bool {
        self.get_current_object().is_none_or(|member_object| !member_object.is_healthy() && member_object.is_serving())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{build_member_object, build_template, build_work};
    use serde_json::json;

    #[test]
    fn deleted_job_is_reconstructed_only_for_the_same_template_uid() {
        let complete = json!({"conditions": [{"type": "Complete", "status": "True"}]});
        let running = json!({"active": 1});
        for (uid, status, cache_state, expected) in [
            ("t1", &complete, CacheState::Synced, (true, true, false)),
            ("t1", &complete, CacheState::NotReady, (true, true, false)),
            ("t1", &running, CacheState::Synced, (true, false, true)),
            ("t1", &running, CacheState::Loading, (true, false, false)),
            ("t1", &running, CacheState::NotReady, (true, false, false)),
            ("t0", &complete, CacheState::Synced, (false, false, false)),
        ] {
            let mut job = build_work(build_template("batch/v1", "Job", json!({})), json!({}));
            let entry = json!({"clusterName": "a", "startedFor": uid, "status": status});
            Arc::make_mut(&mut job.binding).status.aggregated_status = vec![serde_json::from_value(entry).unwrap()];
            let observed = ObservedStatus::new(&job, "a", cache_state, None, None);
            assert_eq!(
                (observed.started, observed.is_healthy(), observed.get_stall_reason().is_some()),
                expected,
                "{uid} {status}"
            );
        }
        let job = build_work(build_template("batch/v1", "Job", json!({})), json!({}));
        let last_deleted = build_member_object(&job, json!({"status": complete}));
        assert_eq!(ObservedStatus::new(&job, "a", CacheState::Synced, None, Some(&last_deleted)).status, complete);
    }
}
