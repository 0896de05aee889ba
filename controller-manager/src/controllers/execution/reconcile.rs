//! The parts of a reconcile that apply and delete share: reads, writes, error classification and backoff.

use super::{ExecutionController, error::ExecutionError};
use crate::{
    members::MemberCluster,
    state::{
        work_status::{SyncState, SyncStatus},
        works::VersionedWork,
    },
};
use multicluster::{
    cache::State,
    error::{get_status_code, ignore_status_codes},
    queue::{Next, compute_backoff},
    rest::{ApiType, RestClient},
};
use regatta_crds::well_known;
use regatta_informers::metadata::to_object_name;
use regatta_propagation::{member_object::MemberObject, object_key::ObjectKey, status::observed::SyncError};
use serde_json::value::RawValue;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// The maximum poll interval for a wait that is expected to end soon.
const MAX_FAST_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The retry delay for an object that the member rejects as invalid, unless the work or the member object changes.
const INVALID_OBJECT_BACKOFF: Duration = Duration::from_mins(10);
/// Repairs this far apart are not a write loop with a controller in the member, so the backoff is reset.
const BACKOFF_RESET_PERIOD: Duration = Duration::from_secs(20);
/// How long a synced object is still reported as synced while its list fails. A member that is down becomes not Ready
/// before that.
const LIST_FAILURE_GRACE_PERIOD: Duration = Duration::from_secs(45);

/// The maximum number of writes for one object in one reconcile.
const MAX_ROUNDS: u32 = 6;

/// The result of a reconcile in which no request failed.
pub enum SyncResult {
    /// No requeue is needed until something changes.
    Done(SyncStatus),
    /// Poll, since no watch covers unmanaged objects. A `Waiting` status caps the interval at `MAX_FAST_POLL_INTERVAL`.
    PollFast(SyncStatus),
    /// Poll without that cap, for a state that may persist.
    PollWithBackoff(SyncStatus),
    /// The sync status is unchanged.
    Requeue(Next),
}

pub struct ObjectReconcile<'a> {
    pub controller: &'a ExecutionController,
    pub member: &'a MemberCluster,
    pub client: &'a RestClient,
    pub key: &'a ObjectKey,
    pub state: SyncState,
    /// The last known object with the template's name in the member.
    pub existing: Option<Arc<MemberObject>>,
    /// The JSON of `existing`, if this reconcile has just read it.
    pub live_json: Option<String>,
}

impl<'a> ObjectReconcile<'a> {
    pub fn new(controller: &'a ExecutionController, client: &'a RestClient, key: &'a ObjectKey, revision: u64) -> Self {
        let member = &*controller.member;
        let mut state = member.work_status.get_state(key);
        if state.revision != revision {
            state = SyncState {
                revision,
                verified_fingerprint: state.verified_fingerprint,
                was_present: state.was_present,
                has_unconfirmed_write: state.has_unconfirmed_write,
                interpreted: state.interpreted,
                drift: state.drift,
                ..SyncState::default()
            };
        }
        Self { controller, member, client, key, state, existing: None, live_json: None }
    }

    pub fn get_object_path(&self, api: &ApiType) -> String {
        api.object_path(&to_object_name(self.key))
    }

    pub fn parse_member_object(&self, json: &str) -> kube::Result<Arc<MemberObject>> {
        MemberObject::parse(json, &self.key.kind, &self.controller.hub_identity)
            .map(Arc::new)
            .map_err(kube::Error::SerdeError)
    }

    /// Reads the object from the member into `existing` and `live_json`, whether it is managed or not.
    pub async fn fetch_live_object(&mut self, api: &ApiType) -> kube::Result<()> {
        self.live_json = ignore_status_codes(self.client.get(&self.get_object_path(api)).await, &[404])?;
        self.existing = self.live_json.as_deref().map(|json| self.parse_member_object(json)).transpose()?;
        Ok(())
    }

    /// Awaits `request`, which is one write to the member, and records its latency and result.
    pub async fn execute_write(
        &mut self,
        action: &str,
        request: impl Future<Output = kube::Result<String>>,
    ) -> kube::Result<String> {
        let started_at = Instant::now();
        let result = request.await;
        self.controller.concurrency_limit.record_latency(started_at.elapsed());
        self.controller.metrics.count_write(&self.member.name, action, result.is_ok());
        match &result {
            Ok(_) => self.controller.write_priority.delivery.record_write(),
            Err(error) => self.state.has_unconfirmed_write |= get_status_code(error).is_none_or(|code| code >= 500),
        }
        tracing::debug!(cluster = self.member.name, template = %self.key, action, succeeded = result.is_ok(), "wrote");
        result
    }

    /// Turns the `error` of applying `body` into a 400 if the body is its cause.
    ///
    /// kube-apiserver returns a 500 without a reason both for a body that does not fit the schema and for a storage
    /// failure. The body is at fault if a dry run fails in the same way while the object can be read.
    pub async fn diagnose_apply_error(&self, path: &str, body: &RawValue, mut error: kube::Error) -> kube::Error {
        if is_500_without_reason(&error)
            && self
                .client
                .dry_run_apply(path, well_known::FIELD_MANAGER, &body)
                .await
                .is_err_and(|dry_run_error| is_500_without_reason(&dry_run_error))
            && ignore_status_codes(self.client.get(path).await, &[404]).is_ok()
            && let kube::Error::Api(status) = &mut error
        {
            status.code = 400;
        }
        error
    }

    /// Returns a requeue if the next write must still wait for its backoff.
    pub fn check_backoff(&self) -> Option<SyncResult> {
        let (deadline, uid) = self.state.backoff.as_deref()?;
        let is_same_object = uid.as_ref() == self.existing.as_ref().map(|member_object| &member_object.uid);
        let remaining = deadline.saturating_duration_since(Instant::now());
        if !is_same_object || remaining.is_zero() {
            return None;
        }
        Some(SyncResult::Requeue(Next::After(remaining)))
    }

    /// Increments the retry count for the current work, and returns the resulting backoff.
    pub fn next_backoff(&mut self) -> Duration {
        let should_reset =
            self.state.backoff.as_deref().is_some_and(|(deadline, _)| deadline.elapsed() > BACKOFF_RESET_PERIOD);
        self.state.retry_count = if should_reset { 1 } else { self.state.retry_count.saturating_add(1) };
        compute_backoff(self.state.retry_count)
    }

    pub fn set_backoff(&mut self, delay: Duration) {
        self.state.backoff = Some(Box::new((
            Instant::now() + delay,
            self.existing.as_ref().map(|member_object| member_object.uid.clone()),
        )));
    }

    /// Ensures that the member object's status is watched, and makes no write.
    pub fn watch_without_writing(&mut self, work: &VersionedWork) -> Result<SyncResult, ExecutionError> {
        let Some(api) = self.member.find_api(self.key, Some(&work.binding.spec.resource.api_version)) else {
            return Ok(SyncResult::Done(SyncStatus::Suspended));
        };
        let object_cache = self.member.get_or_start_cache(&api);
        self.state.was_present |= object_cache.get(&to_object_name(self.key)).is_some();
        Ok(match object_cache.state() {
            State::Loading => SyncResult::Requeue(Next::Done),
            State::Failing(failure) => self.report_list_failure(&api, &failure.message),
            State::Synced => SyncResult::Done(SyncStatus::Suspended),
        })
    }

    /// Returns the result for a kind that cannot be listed. An object that needed no write is reported as failed only
    /// after `LIST_FAILURE_GRACE_PERIOD`.
    pub fn report_list_failure(&self, api: &ApiType, message: &str) -> SyncResult {
        let remaining = LIST_FAILURE_GRACE_PERIOD.saturating_sub(self.member.measure_list_failure(&self.key.kind));
        match &self.state.status {
            Some(SyncStatus::Synced | SyncStatus::Suspended) if !remaining.is_zero() => {
                SyncResult::Requeue(Next::After(remaining))
            }
            _ => SyncResult::Done(SyncStatus::Failed(SyncError::transient(format!(
                "cannot list {}: {message}",
                api.plural
            )))),
        }
    }

    pub fn finish_reconcile(mut self, result: Result<SyncResult, ExecutionError>) -> (SyncState, Next) {
        let (sync_status, next) = match result {
            Ok(SyncResult::Requeue(next)) => return (self.state, next),
            Ok(SyncResult::Done(sync_status)) => (sync_status, Next::Done),
            Ok(SyncResult::PollFast(sync_status @ SyncStatus::Waiting(_))) => {
                (sync_status, Next::After(self.next_backoff().min(MAX_FAST_POLL_INTERVAL)))
            }
            Ok(SyncResult::PollFast(sync_status) | SyncResult::PollWithBackoff(sync_status)) => {
                (sync_status, Next::After(self.next_backoff()))
            }
            Err(error) => {
                let delay = if error.needs_new_input() { INVALID_OBJECT_BACKOFF } else { self.next_backoff() };
                self.set_backoff(delay);
                (SyncStatus::Failed(error.to_sync_error()), Next::After(delay))
            }
        };
        if let SyncStatus::Failed(SyncError { message, .. }) = &sync_status
            && self.state.status.as_ref() != Some(&sync_status)
        {
            tracing::warn!(cluster = self.member.name, template = %self.key, cause = message, "member sync failed");
        }
        self.state.status = Some(sync_status);
        (self.state, next)
    }
}

/// Returns true for a 500 from the API server itself that has no `reason`.
fn is_500_without_reason(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    status.code == 500 && status.reason.is_empty() && !status.message.is_empty()
}

/// Increments `round_count`, and fails if one reconcile takes more than `MAX_ROUNDS`.
pub fn count_round(round_count: &mut u32) -> Result<(), ExecutionError> {
    *round_count += 1;
    if *round_count > MAX_ROUNDS { Err(ExecutionError::ConcurrentWrites) } else { Ok(()) }
}
