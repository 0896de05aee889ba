//! Deletes or releases one member object. Both writes are conditional on the UID and resourceVersion of an object that
//! was observed to be managed by this hub.

use super::{
    deletion_guard::{DeletionDecision, DeletionPermit},
    error::ExecutionError,
    reconcile::{ObjectReconcile, SyncResult, count_round},
};
use crate::state::{work_status::SyncStatus, works::VersionedWork};
use k8s_openapi::api::core::v1::ObjectReference;
use multicluster::{
    cache::State,
    error::{get_status_code, ignore_status_codes},
    queue::Next,
    rest::{ApiType, parse_response},
};
use regatta_crds::{
    binding::{AppliedReason, Binding, PendingRemoval, RemovalAction, is_finished},
    retention::{RetainedCopy, RetentionReason},
};
use regatta_informers::{metadata::to_object_name, tombstones::Tombstone};
use regatta_propagation::{
    binding::{dependencies, spec::ClusterPhase},
    member_object::{
        MemberObject,
        data_retention::{DeletionCause, DeletionRule},
        provenance::NEWER_THAN_HUB_MESSAGE,
    },
    object_key::ObjectKey,
    status::observed::SyncError,
    work::render::build_release_patch,
};
use serde_json::Value;
use std::{sync::Arc, time::Duration};

/// How long a write without a response may take effect, before a missing object is reported as removed.
const UNCONFIRMED_WRITE_DELAY: Duration = Duration::from_secs(2);

/// Delays removals from a cluster that has just reconnected, since it may be about to become a target again.
const RECONNECT_GRACE_PERIOD: Duration = Duration::from_secs(3);

/// The source of a removal request.
#[derive(Clone, Copy)]
pub enum RemovalTrigger<'a> {
    Work(&'a VersionedWork),
    Tombstone(&'a Tombstone),
}

fn is_unfinished_run(work: &VersionedWork, member_object: &MemberObject) -> bool {
    work.is_run_of_template(member_object) && !is_finished(&member_object.get_status())
}

impl ObjectReconcile<'_> {
    pub async fn delete_gracefully(
        &mut self,
        work: &VersionedWork,
        entry: &PendingRemoval,
    ) -> Result<SyncResult, ExecutionError> {
        // Starts the watch that reports the old member object's health.
        self.watch_without_writing(work)?;
        let remaining = RECONNECT_GRACE_PERIOD.saturating_sub(self.member.get_connection_age());
        if !remaining.is_zero() {
            return Ok(SyncResult::Requeue(Next::After(remaining)));
        }
        // An object that is certain to be retained need not wait for its users.
        let cause = self.get_deletion_cause(Some(work));
        let old = self.member.get_observed_status(work).member_object;
        let is_retained = old
            .as_ref()
            .is_some_and(|old| matches!(self.get_deletion_rule(old, Some(work), cause), DeletionRule::Retain(_)));
        if let Some(user) = self.find_user()
            && !is_retained
        {
            return Ok(SyncResult::PollFast(SyncStatus::new_waiting(
                AppliedReason::StillUsed,
                format!("{user} still uses it there"),
            )));
        }
        let can_replace = |new: &MemberObject| old.as_ref().map_or(new.is_healthy(), |old| new.can_replace(old));
        let is_healthy = |cluster: &str| {
            self.controller
                .members
                .get_observed_status(cluster, work)
                .is_some_and(|observed_status| observed_status.get_current_object().is_some_and(can_replace))
        };
        self.remove_member_object(
            RemovalTrigger::Work(work),
            RemovalAction::Delete,
            work.find_blocking_cluster(entry, is_healthy),
        )
        .await
    }

    /// Returns a managed object in this member that refers to this one, under any policy.
    fn find_user(&self) -> Option<ObjectKey> {
        let controller = self.controller;
        let cluster = &self.member.name;
        if self.state.status == Some(SyncStatus::Removed) || !dependencies::may_be_referenced(&self.key.kind) {
            return None;
        }
        let mut users = controller.works.list_users(self.key);
        users.extend(controller.revisions.list_users(self.key).into_iter().filter(|user| {
            controller
                .bindings
                .list_by_template(user)
                .iter()
                .any(|binding| controller.revisions.list_dependencies_in_use(binding).contains(self.key))
        }));
        let has_member_object = |user: &ObjectKey| {
            controller.bindings.list_by_template(user).iter().any(|binding| binding.spec.is_recorded_cluster(cluster))
                && controller
                    .works
                    .get(user)
                    .is_none_or(|work| self.member.work_status.get_sync_status(&work) != Some(SyncStatus::Removed))
        };
        if let Some(user) = users.into_iter().find(has_member_object) {
            return Some(user);
        }
        // After a start, a workload's references are unknown until its first work is published.
        let is_loading = controller.templates.is_loading();
        if !is_loading && controller.works.are_all_current() {
            return None;
        }
        let lacks_work = |key: &ObjectKey, binding: &Binding| {
            dependencies::has_built_in_references(&key.kind)
                && binding.spec.is_recorded_cluster(cluster)
                && controller.works.get(key).is_none()
        };
        let workloads = controller.bindings.list_template_keys(Some(&self.key.namespace), lacks_work);
        workloads.into_iter().find(|workload| is_loading || controller.works.is_outdated(workload))
    }

    fn get_deletion_cause(&self, work: Option<&VersionedWork>) -> DeletionCause {
        match work.filter(|work| work.get_template().is_some()) {
            Some(work) => {
                DeletionCause::Placement { may_delete_data: work.binding.spec.may_delete_data(&self.member.name) }
            }
            None => DeletionCause::TemplateDeleted,
        }
    }

    /// Deletes a retained member object if `regatta prune` has requested that. Otherwise checks that it still exists.
    pub async fn sync_retained(
        &mut self,
        work: &VersionedWork,
        entry: &RetainedCopy,
    ) -> Result<SyncResult, ExecutionError> {
        let retained = Ok(SyncResult::Done(SyncStatus::Retained(entry.reason)));
        if entry.prune == Some(true) {
            return match self.find_user() {
                Some(_) => retained,
                None => self.remove_member_object(RemovalTrigger::Work(work), RemovalAction::Delete, None).await,
            };
        }
        let api = self.member.find_api(self.key, Some(&work.binding.spec.resource.api_version));
        let Some(api) = api else { return retained };
        let object_cache = self.member.get_or_start_cache(&api);
        if object_cache.state() != State::Synced || object_cache.get(&to_object_name(self.key)).is_some() {
            return retained;
        }
        self.fetch_live_object(&api).await?;
        let exists = self
            .existing
            .as_ref()
            .is_some_and(|member_object| member_object.is_managed(work.binding.spec.resource.uid.as_deref()));
        if exists { retained } else { Ok(SyncResult::Done(SyncStatus::Removed)) }
    }

    /// A retained workload keeps running, so it blocks an eviction with `purgeMode: Directly`.
    fn retain_member_object(&self, work: Option<&VersionedWork>, reason: RetentionReason) -> SyncResult {
        let eviction = work.and_then(|work| work.binding.spec.get_eviction_task(&self.member.name));
        if eviction.is_some_and(|task| task.is_direct()) {
            let message = format!(
                "purgeMode is Directly, but {}; delete the copy there to let the move continue",
                reason.get_description()
            );
            return SyncResult::PollWithBackoff(SyncStatus::new_waiting(AppliedReason::Waiting, message));
        }
        SyncResult::Done(SyncStatus::Retained(reason))
    }

    /// Deletes or releases the member object. While `blocker` names a cluster, an object that is serving or in its
    /// eviction's grace period is kept.
    pub async fn remove_member_object(
        &mut self,
        trigger: RemovalTrigger<'_>,
        action: RemovalAction,
        blocker: Option<&str>,
    ) -> Result<SyncResult, ExecutionError> {
        let (work, template_uid) = match trigger {
            RemovalTrigger::Work(work) => (Some(work), work.binding.spec.resource.uid.as_deref()),
            RemovalTrigger::Tombstone(tombstone) => (None, Some(tombstone.template_uid.as_str())),
        };
        let removed = Ok(SyncResult::Done(SyncStatus::Removed));
        if self.state.status == Some(SyncStatus::Removed) {
            return removed;
        }
        let Some(api) = self.member.find_api(self.key, None) else {
            let discovery = self.member.get_discovery();
            let kind = &self.key.kind;
            let is_served_in_other_scope = discovery.versions(&kind.group, &kind.kind).next().is_some();
            let unknown = Ok(SyncResult::PollFast(SyncStatus::Failed(SyncError::transient(format!(
                "cannot determine whether the cluster serves {}",
                kind.kind
            )))));
            return if is_served_in_other_scope || discovery.is_known_absent(&kind.group, &kind.kind) {
                removed
            } else {
                unknown
            };
        };
        // A cache hit saves a read. A cache miss is no evidence that the object is absent.
        let cached = work.and_then(|work| self.member.get_started_cache(work)?.get(&to_object_name(self.key)));
        self.existing =
            cached.filter(|member_object| member_object.is_managed(template_uid) && !member_object.terminating);
        if self.existing.is_none() {
            self.fetch_live_object(&api).await?;
        }
        let client = self.client;
        let path = self.get_object_path(&api);
        let mut round_count = 0;
        loop {
            let Some(member_object) =
                self.existing.clone().filter(|member_object| member_object.is_managed(template_uid))
            else {
                return if std::mem::take(&mut self.state.has_unconfirmed_write) {
                    Ok(SyncResult::Requeue(Next::After(UNCONFIRMED_WRITE_DELAY)))
                } else {
                    removed
                };
            };
            let is_cluster_terminating =
                matches!(self.controller.clusters.get_cluster_phase(&self.member.name), ClusterPhase::Terminating(_));
            if action == RemovalAction::Delete
                && !is_cluster_terminating
                && self.is_newer(&member_object, work, template_uid)
            {
                // Without a template, it belongs to one that the hub has lost, and the orphan detector reports it.
                self.member.orphan_scan_requested.notify_one();
                let blocked =
                    Ok(SyncResult::Done(SyncStatus::new_waiting(AppliedReason::Waiting, NEWER_THAN_HUB_MESSAGE)));
                return if work.is_some_and(|work| work.get_template().is_some()) { blocked } else { removed };
            }
            // The member object is the only evidence that the run has finished, until the binding has recorded that.
            let is_unrecorded_finish = |work: &VersionedWork| {
                work.is_run_of_template(&member_object)
                    && is_finished(&member_object.get_status())
                    && !work.binding.has_recorded_finish()
            };
            if !is_cluster_terminating && work.is_some_and(is_unrecorded_finish) {
                self.member.work_status.record_run(self.key, member_object.clone());
                return Ok(SyncResult::PollFast(SyncStatus::new_waiting(
                    AppliedReason::Waiting,
                    "it has finished, which is not recorded yet",
                )));
            }
            let is_in_grace_period =
                |work: &VersionedWork| work.binding.spec.get_eviction_task(&self.member.name).is_some();
            let is_serving = |work| {
                is_in_grace_period(work) || self.member.get_interpreted_object(work, member_object.clone()).is_serving()
            };
            let rule = self.get_deletion_rule(&member_object, work, self.get_deletion_cause(work));
            let is_retained = matches!(rule, DeletionRule::Retain(_));
            if let Some(blocker) = blocker
                && !is_retained
                && !member_object.terminating
                && work.is_some_and(is_serving)
            {
                return Ok(SyncResult::Done(SyncStatus::new_waiting(
                    AppliedReason::Waiting,
                    format!("it stays until the copy in {blocker} is healthy"),
                )));
            }
            if member_object.terminating && action == RemovalAction::Delete {
                return Ok(SyncResult::PollFast(SyncStatus::new_waiting(
                    AppliedReason::Waiting,
                    "the cluster is still deleting it",
                )));
            }
            if let Some(backoff_result) = self.check_backoff() {
                return Ok(backoff_result);
            }
            let decision = match action {
                RemovalAction::Delete => match self.check_deletion(&member_object, rule).await? {
                    // No binding can record a cluster after its Cluster is deleted.
                    DeletionDecision::Retain(reason) if is_cluster_terminating => {
                        DeletionDecision::Release(Some(reason.get_description().into()))
                    }
                    decision => decision,
                },
                RemovalAction::Release => DeletionDecision::Release(None),
            };
            let response = match &decision {
                DeletionDecision::Wait(reason) => {
                    return Ok(SyncResult::PollFast(SyncStatus::new_waiting(AppliedReason::Waiting, reason.clone())));
                }
                DeletionDecision::Retain(reason) => return Ok(self.retain_member_object(work, *reason)),
                DeletionDecision::Delete(permit)
                    if work.is_some_and(|work| is_unfinished_run(work, &member_object)) =>
                {
                    // A start that is still recorded after the deletion would read as someone else's deletion.
                    if !is_cluster_terminating
                        && work.is_some_and(|work| work.get_recorded_run(&self.member.name).is_some())
                    {
                        let message = "the binding's status still records its start there";
                        return Ok(SyncResult::PollFast(SyncStatus::new_waiting(AppliedReason::Waiting, message)));
                    }
                    self.abort_run(&api, &member_object, permit).await
                }
                DeletionDecision::Delete(permit) => self.delete_member_object(&api, &member_object, permit).await,
                DeletionDecision::Release(_) => {
                    let patch = build_release_patch(&member_object.uid, &member_object.resource_version);
                    self.execute_write("release", client.patch(&path, &patch)).await
                }
            };
            if let Some(response) = ignore_status_codes(response, &[404, 409])? {
                if let DeletionDecision::Release(Some(reason)) = &decision {
                    self.record_release(work, reason);
                }
                // A deletion that must wait for finalizers or a grace period returns the terminating object.
                if matches!(decision, DeletionDecision::Release(_))
                    || parse_response::<Value>(&response)?["metadata"]["deletionTimestamp"].is_null()
                {
                    return removed;
                }
            }
            count_round(&mut round_count)?;
            self.fetch_live_object(&api).await?;
        }
    }

    /// Deletes an unfinished Job, such that it starts again if this member becomes a target again.
    async fn abort_run(
        &mut self,
        api: &ApiType,
        member_object: &Arc<MemberObject>,
        permit: &DeletionPermit,
    ) -> kube::Result<String> {
        let work_status = &self.member.work_status;
        // Recorded first, since the deletion may take effect without a response.
        let was_aborted = work_status.set_run_aborted(self.key, member_object, true);
        let response = self.delete_member_object(api, member_object, permit).await;
        if response.as_ref().is_err_and(|error| get_status_code(error).is_some_and(|code| code < 500)) {
            work_status.set_run_aborted(self.key, member_object, was_aborted);
        }
        response
    }

    fn record_release(&self, work: Option<&VersionedWork>, reason: &str) {
        let message = format!("{} stays in {}, no longer managed: {reason}", self.key, self.member.name);
        tracing::info!(message);
        let subject = work.map_or_else(
            || self.member.object_reference.clone(),
            |work| ObjectReference::from(work.binding.spec.resource.clone()),
        );
        self.controller.events.warning(subject, "DeletionRefused", &message);
    }
}
