//! Combines a member's caches and sync results into the observed status of a work.

use super::MemberCluster;
use crate::state::{work_status::SyncStatus, works::VersionedWork};
use multicluster::cache::State;
use regatta_crds::binding::Health;
use regatta_informers::metadata::to_object_name;
use regatta_propagation::{
    member_object::MemberObject,
    status::observed::{CacheState, ObservedStatus},
    work::ClusterAction,
};
use std::{sync::Arc, time::Duration};

/// How long status updates wait for a member that makes no progress, so that one write can cover all members.
const STATUS_GRACE_PERIOD: Duration = Duration::from_secs(2);

impl MemberCluster {
    /// Returns `member_object` as last interpreted, or with the default health if it has no interpreter. Until this version of
    /// its spec has been interpreted, its health is Unknown and it has no status.
    pub fn get_interpreted_object(&self, work: &VersionedWork, member_object: Arc<MemberObject>) -> Arc<MemberObject> {
        let resource = &work.binding.spec.resource;
        if !self
            .environment
            .interpreters
            .get_registry()
            .get_interpreter(&resource.api_version, &resource.kind)
            .interprets_status()
        {
            return work.apply_default_health(member_object);
        }
        let cached = self.work_status.get_interpreted_object(&work.key);
        let is_same = |cached: &Arc<MemberObject>| {
            (&cached.uid, &cached.stamp, cached.generation, cached.terminating)
                == (&member_object.uid, &member_object.stamp, member_object.generation, member_object.terminating)
        };
        cached.filter(is_same).unwrap_or_else(|| {
            Arc::new(MemberObject {
                health: Health::Unknown,
                stall_reason: None,
                status: None,
                ..MemberObject::clone(&member_object)
            })
        })
    }

    /// Returns true if the member is Ready, has not reconciled `work`, and is still listing the objects of its kind.
    pub fn is_loading(&self, work: &VersionedWork) -> bool {
        self.is_ready()
            && self.work_status.get_sync_status(work).is_none()
            && self.get_started_cache(work).is_none_or(|cache| cache.state() == State::Loading)
    }

    /// Returns true if the execution controller has not reported on `work` yet, and is expected to soon.
    pub fn is_sync_pending(&self, work: &VersionedWork) -> bool {
        // After a start, the stored status is most likely correct, so it is kept until the cache has synced.
        let is_loading = || {
            work.binding.status.get_cluster_status(&self.name).is_some()
                && self.get_started_cache(work).is_none_or(|cache| cache.state() == State::Loading)
        };
        match self.work_status.get_sync_status(work) {
            _ if !self.is_probed() => true,
            _ if !self.is_ready() => false,
            None => {
                work.created_at.elapsed() < STATUS_GRACE_PERIOD || self.work_status.is_making_progress() || is_loading()
            }
            Some(sync_status) => sync_status == SyncStatus::Synced && is_loading(),
        }
    }

    pub fn get_observed_status(&self, work: &VersionedWork) -> ObservedStatus {
        let object_cache = self.get_started_cache(work);
        let cache_state = match object_cache.as_ref().map(|cache| cache.state()) {
            _ if !self.is_ready() => CacheState::NotReady,
            Some(State::Synced) => CacheState::Synced,
            _ => CacheState::Loading,
        };
        let is_stale = object_cache.as_ref().is_some_and(|cache| matches!(cache.state(), State::Failing(_)));
        let member_object = object_cache
            .and_then(|cache| cache.get(&to_object_name(&work.key)))
            .map(|cached_object| self.get_interpreted_object(work, cached_object));
        let mut observed_status = ObservedStatus::new(
            work,
            &self.name,
            cache_state,
            member_object,
            self.work_status.get_last_run(work, &self.name).as_deref(),
        );
        if is_stale && !observed_status.started {
            // The cache holds what was listed before the failure, so its replicas may no longer exist.
            observed_status.status = serde_json::Value::Null;
        }
        match (
            work.get_cluster_action(&self.name, self.environment.clusters.get_cluster_phase(&self.name)),
            self.work_status.get_sync_status(work),
        ) {
            (Some(ClusterAction::Skip(_)), Some(SyncStatus::Failed(failure))) if is_stale => {
                observed_status.error = Some(failure)
            }
            (Some(ClusterAction::Skip(reason)), _) => observed_status.skip_reason = Some(reason),
            (Some(ClusterAction::Fail(failure)), _) => observed_status.error = Some(failure.clone()),
            _ if cache_state == CacheState::NotReady => {}
            (_, Some(SyncStatus::Failed(error) | SyncStatus::Waiting(error))) => observed_status.error = Some(error),
            _ => {}
        }
        observed_status.drift = self.work_status.get_drift(work, &self.name);
        observed_status
    }
}
