//! Leader election on a Lease.
//!
//! kube has no leader election, and kube-lease-manager compares the holder's timestamps with the local clock. Here
//! clocks are never compared between machines: a candidate takes over only after it has observed the Lease unchanged
//! for the whole lease duration, and the leader's [`Fence`] closes well before that. A deleted Lease counts as
//! unchanged, so deleting it neither ends a term nor shortens the wait.

use crate::{
    client::Fence,
    error::{format_error, ignore_status_codes},
    lease_history::LeaseHistory,
    rest::{ApiType, ObjectName, RestClient},
};
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout, timeout_at};

const LEASE_SECONDS: u16 = 15;
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const ACQUIRE_INTERVAL: Duration = Duration::from_secs(1);
const CONFLICT_RETRY_DELAY: Duration = Duration::from_millis(50);

enum AcquireResult {
    Acquired,
    HeldByOther,
    /// The Lease was written or deleted between the read and the write, not necessarily by another candidate.
    Conflict,
}

/// One candidate in a leader election. A [`Manager`](crate::Manager) runs it for you.
pub struct LeaderElector {
    server: RestClient,
    lease: ObjectName,
    identity: String,
    fence: Fence,
    /// The Lease's spec as last read or written. Edits of its metadata do not count as renewals.
    observed_spec: LeaseSpec,
    /// When `observed_spec` last changed.
    observed_at: Instant,
    /// The history as last read or written. It is used if the Lease's annotation is missing or invalid.
    history: LeaseHistory,
    leading_until: Instant,
}

impl LeaderElector {
    /// `server` must not be subject to `fence`. `identity` must be unique among running processes.
    pub fn new(server: RestClient, lease: ObjectName, identity: String, fence: Fence) -> Self {
        Self {
            server,
            lease,
            identity,
            fence,
            observed_spec: LeaseSpec::default(),
            observed_at: Instant::now(),
            history: LeaseHistory::default(),
            leading_until: Instant::now(),
        }
    }

    /// Retries until this process holds the Lease. After each failed attempt, `on_standby` receives true if the Lease
    /// is held or contended, and false if the request failed.
    pub async fn acquire_lease(&mut self, on_standby: impl Fn(bool)) {
        loop {
            match self.try_acquire_or_renew().await {
                Ok(AcquireResult::Acquired) => return,
                Ok(AcquireResult::HeldByOther | AcquireResult::Conflict) => on_standby(true),
                Err(error) => {
                    tracing::warn!(cause = format_error(&error), "cannot acquire the lease");
                    on_standby(false);
                }
            }
            sleep(ACQUIRE_INTERVAL).await;
        }
    }

    /// Renews the Lease until the renew deadline passes or another candidate holds it. Then closes the fence.
    pub async fn renew_until_lost(&mut self) {
        let mut delay = RENEW_INTERVAL;
        loop {
            let deadline = self.leading_until;
            let renewal = async {
                sleep(delay).await;
                self.try_acquire_or_renew().await
            };
            delay = match timeout_at(deadline, renewal).await {
                _ if Instant::now() >= deadline => break,
                Ok(Ok(AcquireResult::Acquired)) => RENEW_INTERVAL,
                Ok(Ok(AcquireResult::Conflict)) => CONFLICT_RETRY_DELAY,
                Ok(Err(error)) => {
                    tracing::warn!(cause = format_error(&error), "cannot renew the lease");
                    RENEW_INTERVAL
                }
                Ok(Ok(AcquireResult::HeldByOther)) | Err(_) => break,
            };
        }
        self.fence.close();
    }

    /// Closes the fence and clears the Lease's holder, so that another candidate need not wait for it to expire.
    pub async fn release_lease(&mut self) {
        self.fence.close();
        let path = ApiType::of::<Lease>().object_path(&self.lease);
        let release = async {
            let Some(mut lease) = self.server.get_opt::<Lease>(&path).await? else { return Ok(()) };
            if lease.spec.get_or_insert_default().holder_identity.take().as_ref() == Some(&self.identity) {
                self.server.replace(&path, &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        if !matches!(timeout(Duration::from_secs(2), release).await, Ok(Ok(()))) {
            tracing::warn!("cannot release the lease; it will expire");
        }
    }

    fn observe_lease(&mut self, lease: &Lease) {
        let spec = lease.spec.clone().unwrap_or_default();
        if spec != self.observed_spec {
            self.observed_spec = spec;
            self.observed_at = Instant::now();
        }
        // The stored history takes precedence even if it is older, because that is how a restore is detected.
        let annotation =
            lease.metadata.annotations.as_ref().and_then(|annotations| annotations.get(LeaseHistory::ANNOTATION));
        match annotation.map(|json| serde_json::from_str(json)) {
            Some(Ok(history)) => self.history = history,
            Some(Err(error)) => tracing::warn!(%error, "ignoring the invalid annotation {}", LeaseHistory::ANNOTATION),
            None => {}
        }
    }

    async fn try_acquire_or_renew(&mut self) -> kube::Result<AcquireResult> {
        let api = ApiType::of::<Lease>();
        let started = Instant::now();
        let existing: Option<Lease> = self.server.get_opt(&api.object_path(&self.lease)).await?;
        if let Some(existing) = &existing {
            self.observe_lease(existing);
        }

        let mut spec = self.observed_spec.clone();
        let now = MicroTime(Timestamp::now());
        let holder = spec.holder_identity.replace(self.identity.clone()).unwrap_or_default();
        if holder != self.identity {
            let duration = Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
            if !holder.is_empty() && self.observed_at.elapsed() < duration {
                return Ok(AcquireResult::HeldByOther);
            }
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        let history = self.history.with_renewal(now.0.as_millisecond());
        spec.renew_time = Some(now);
        spec.lease_duration_seconds = Some(LEASE_SECONDS.into());

        let exists = existing.is_some();
        let mut metadata = match existing {
            Some(existing) => existing.metadata,
            None => ObjectMeta { name: Some(self.lease.name.clone()), ..ObjectMeta::default() },
        };
        let annotation = serde_json::json!(history).to_string();
        metadata.annotations.get_or_insert_default().insert(LeaseHistory::ANNOTATION.into(), annotation);
        let lease = Lease { metadata, spec: Some(spec) };
        let response = if exists {
            ignore_status_codes(self.server.replace(&api.object_path(&self.lease), &lease).await, &[404, 409])?
        } else {
            ignore_status_codes(self.server.create(&api.collection_path(&self.lease.namespace), &lease).await, &[409])?
        };
        if response.is_none() {
            return Ok(AcquireResult::Conflict);
        }
        self.observe_lease(&lease);
        self.leading_until = started + RENEW_DEADLINE;
        self.fence.set_lease_history(history);
        self.fence.open_until(self.leading_until);
        Ok(AcquireResult::Acquired)
    }
}
