//! The result of syncing each work to one member. That member's execution controller writes it.

use super::works::VersionedWork;
use crate::runtime::write_priority::LastWriteTime;
use parking_lot::Mutex;
use regatta_crds::{
    binding::{AppliedReason, is_finished},
    drift::Drift,
    retention::RetentionReason,
};
use regatta_propagation::{member_object::MemberObject, object_key::ObjectKey, status::observed::SyncError};
use std::{collections::HashMap, sync::Arc, time::Duration};
use tokio::time::Instant;

/// The result of reconciling a work in this member.
#[derive(Clone, Debug, PartialEq)]
pub enum SyncStatus {
    Synced,
    /// The work requests no write.
    Suspended,
    /// The member has no managed object of this name.
    Removed,
    /// The object is retained for its data, although the cluster is no longer a target.
    Retained(RetentionReason),
    Waiting(SyncError),
    Failed(SyncError),
}

impl SyncStatus {
    pub fn new_waiting(reason: AppliedReason, message: impl Into<String>) -> Self {
        Self::Waiting(SyncError::transient(message).with_reason(reason))
    }
}

/// The state of one template in one member. Rarely used fields are boxed, since there is one state per member object.
#[derive(Clone, Default)]
pub struct SyncState {
    /// The revision of the work that `status` refers to, or 0 for a tombstone.
    pub revision: u64,
    pub status: Option<SyncStatus>,
    /// A hash of the stamp and managed fields with which the member object was last verified to be up to date.
    pub verified_fingerprint: u64,
    /// True if the object has been observed in the member during this leader term, other than held as newer.
    pub was_present: bool,
    /// True if a write got no response or a 5xx, so it may still take effect.
    pub has_unconfirmed_write: bool,
    /// The number of retries for the same work, which determines the backoff.
    pub retry_count: u32,
    /// The earliest time of the next write, and the member object's UID. A new work or UID cancels the backoff.
    pub backoff: Option<Box<(Instant, Option<Box<str>>)>>,
    /// The start of the wait for prerequisites, and the number of checks so far.
    pub prerequisite_wait: Option<Box<(Instant, u32)>>,
    pub interpreted: Option<Box<InterpretedObject>>,
    /// The last detected drift, with the fingerprint of the object in which it was detected.
    pub drift: Option<(Box<Drift>, u64)>,
}

/// A member object with the health and status that an interpreter has given it.
#[derive(Clone)]
pub struct InterpretedObject {
    pub member_object: Arc<MemberObject>,
    /// The registry revision and the template generation of the interpreter call. `None` after a transient error.
    pub input_versions: Option<(u64, i64)>,
}

/// The last observed version of a Job or a finished Pod, which is kept after its deletion.
struct RunRecord {
    member_object: Arc<MemberObject>,
    /// True if Regatta has deleted it unfinished, so that it may start in this member again.
    is_aborted: bool,
}

#[derive(Default)]
pub struct WorkStatusStore {
    states: Mutex<HashMap<ObjectKey, SyncState>>,
    runs: Mutex<HashMap<ObjectKey, RunRecord>>,
    last_progress: LastWriteTime,
}

impl WorkStatusStore {
    pub fn get_state(&self, key: &ObjectKey) -> SyncState {
        self.states.lock().get(key).cloned().unwrap_or_default()
    }

    /// Returns the status for this revision of `work`, or `None` if it has not been reconciled yet.
    pub fn get_sync_status(&self, work: &VersionedWork) -> Option<SyncStatus> {
        self.states.lock().get(&work.key).filter(|state| state.revision == work.revision)?.status.clone()
    }

    /// Returns the drift that this process has detected, or else the reverted drift in the binding's status.
    pub fn get_drift(&self, work: &VersionedWork, cluster: &str) -> Option<Drift> {
        let get_recorded = || work.binding.status.get_cluster_status(cluster)?.drift.as_deref().cloned();
        let observed = self.states.lock().get(&work.key).and_then(|state| Some(Drift::clone(&state.drift.as_ref()?.0)));
        observed.or_else(|| get_recorded().filter(|drift| drift.reverted))
    }

    pub fn get_last_sync_status(&self, key: &ObjectKey) -> Option<SyncStatus> {
        self.states.lock().get(key)?.status.clone()
    }

    /// Returns true if the sync state of some template has changed in the last 2 seconds.
    pub fn is_making_progress(&self) -> bool {
        self.last_progress.is_within(Duration::from_secs(2))
    }

    /// Returns true if the member object of `key` has been observed during this leader term.
    pub fn was_present(&self, key: &ObjectKey) -> bool {
        self.states.lock().get(key).is_some_and(|state| state.was_present)
    }

    pub fn get_interpreted_object(&self, key: &ObjectKey) -> Option<Arc<MemberObject>> {
        Some(self.states.lock().get(key)?.interpreted.as_ref()?.member_object.clone())
    }

    pub fn clear_backoff(&self, key: &ObjectKey) {
        if let Some(state) = self.states.lock().get_mut(key) {
            state.backoff = None;
        }
    }

    pub fn mark_unconfirmed_write(&self, key: ObjectKey) {
        self.states.lock().entry(key).or_default().has_unconfirmed_write = true;
    }

    /// Records an observed version of a Job or finished Pod. A late watch event does not undo [`Self::set_run_aborted`],
    /// unless it shows that the run has finished.
    pub fn record_run(&self, key: &ObjectKey, member_object: Arc<MemberObject>) {
        let mut runs = self.runs.lock();
        let is_aborted = runs.get(key).is_some_and(|run| run.is_aborted && run.member_object.uid == member_object.uid)
            && !is_finished(&member_object.get_status());
        runs.insert(key.clone(), RunRecord { member_object, is_aborted });
    }

    /// Sets whether Regatta has deleted the unfinished run `member_object`, and returns the previous value.
    pub fn set_run_aborted(&self, key: &ObjectKey, member_object: &Arc<MemberObject>, is_aborted: bool) -> bool {
        let mut runs = self.runs.lock();
        match runs.get_mut(key).filter(|run| run.member_object.uid == member_object.uid) {
            Some(run) => {
                let is_aborted = is_aborted && !is_finished(&run.member_object.get_status());
                std::mem::replace(&mut run.is_aborted, is_aborted)
            }
            None => {
                runs.insert(key.clone(), RunRecord { member_object: member_object.clone(), is_aborted });
                false
            }
        }
    }

    /// Returns true if Regatta has requested the deletion of the unfinished run `member_object`.
    pub fn is_run_aborted(&self, key: &ObjectKey, member_object: &MemberObject) -> bool {
        self.runs.lock().get(key).is_some_and(|run| run.is_aborted && run.member_object.uid == member_object.uid)
    }

    /// Returns the last known state of the work's Job or Pod, if it has started in this member and Regatta has not
    /// aborted it. A state that comes from the binding's status is cached too, since a rebuilt binding has no status.
    pub fn get_last_run(&self, work: &VersionedWork, cluster: &str) -> Option<Arc<MemberObject>> {
        if !work.key.kind.runs_to_completion() {
            return None;
        }
        if let Some(run) = self.runs.lock().get(&work.key).filter(|run| work.is_run_of_template(&run.member_object)) {
            return (!run.is_aborted).then(|| run.member_object.clone());
        }
        let recorded = Arc::new(work.get_recorded_run(cluster)?);
        self.record_run(&work.key, recorded.clone());
        Some(recorded)
    }

    /// Returns true if the work's Job or Pod is known to have finished in this member.
    pub fn has_finished(&self, work: &VersionedWork, cluster: &str) -> bool {
        self.get_last_run(work, cluster).is_some_and(|run| is_finished(&run.get_status()))
    }

    /// Stores `state`, and returns true if a field that the status controllers read has changed.
    pub fn store_state(&self, key: &ObjectKey, state: SyncState) -> bool {
        let summarize = |state: &SyncState| {
            (
                state.revision,
                state.status.clone(),
                state.interpreted.as_ref().map(|interpreted| Arc::as_ptr(&interpreted.member_object)),
                state.drift.as_ref().map(|(drift, _)| drift.clone()),
            )
        };
        let new_summary = summarize(&state);
        let has_changed =
            self.states.lock().insert(key.clone(), state).as_ref().map(summarize).as_ref() != Some(&new_summary);
        if has_changed {
            self.last_progress.record_write();
        }
        has_changed
    }

    /// Returns true if `key` had a state.
    pub fn remove_state(&self, key: &ObjectKey) -> bool {
        self.states.lock().remove(key).is_some()
    }

    /// Removes the run of `key`. While `is_cached`, an aborted run stays, since watch events for it may still follow.
    pub fn remove_run(&self, key: &ObjectKey, is_cached: impl FnOnce() -> bool) {
        let is_aborted = self.runs.lock().get(key).is_some_and(|run| run.is_aborted);
        if !is_aborted || !is_cached() {
            self.runs.lock().remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use regatta_propagation::{hub_identity::HubIdentity, object_key::GroupKind};
    use serde_json::json;

    fn build_key() -> ObjectKey {
        ObjectKey::new(GroupKind::new("batch", "Job"), "default", "report")
    }

    fn build_job(uid: &str, has_finished: bool) -> Arc<MemberObject> {
        let condition = json!({"type": "Complete", "status": if has_finished { "True" } else { "False" }});
        let job = json!({"metadata": {"uid": uid}, "status": {"conditions": [condition]}});
        let hub_identity = HubIdentity::new("hub-id".into(), b"hash-key");
        Arc::new(MemberObject::parse(&job.to_string(), &build_key().kind, &hub_identity).unwrap())
    }

    /// Returns `None` if `store` has no run.
    fn is_aborted(store: &WorkStatusStore) -> Option<bool> {
        store.runs.lock().get(&build_key()).map(|run| run.is_aborted)
    }

    #[test]
    fn run_stays_aborted_unless_it_has_finished_or_is_replaced() {
        for (uid, has_finished, expected) in [("1", false, true), ("1", true, false), ("2", false, false)] {
            let store = WorkStatusStore::default();
            store.set_run_aborted(&build_key(), &build_job("1", false), true);
            store.record_run(&build_key(), build_job(uid, has_finished));
            assert_eq!(is_aborted(&store), Some(expected), "uid: {uid}, has_finished: {has_finished}");
        }
    }

    #[test]
    fn only_an_unfinished_run_can_be_aborted() {
        for (has_finished, expected) in [(false, true), (true, false)] {
            let store = WorkStatusStore::default();
            store.record_run(&build_key(), build_job("1", has_finished));
            assert!(!store.set_run_aborted(&build_key(), &build_job("1", false), true));
            assert_eq!(store.set_run_aborted(&build_key(), &build_job("1", false), false), expected);
            assert_eq!(is_aborted(&store), Some(false));
        }
    }

    #[test]
    fn aborted_run_is_not_removed_while_it_is_cached() {
        for (was_aborted, is_cached, expected) in [(true, true, Some(true)), (true, false, None), (false, true, None)] {
            let store = WorkStatusStore::default();
            store.set_run_aborted(&build_key(), &build_job("1", false), was_aborted);
            store.remove_run(&build_key(), || is_cached);
            assert_eq!(is_aborted(&store), expected, "was_aborted: {was_aborted}, is_cached: {is_cached}");
        }
    }
}
