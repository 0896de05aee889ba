//! Removes a cluster from a binding once its member object is confirmed deleted or released, or a tombstone records the
//! pending removal.
//!
//! Spec and finalizer writes are conditional on the resourceVersion that the work was computed from, so they conflict
//! with any newer decision.

use super::BindingStatusController;
use crate::{
    members::{MemberChange, MemberCluster, PENDING_STATUS_REQUEUE},
    state::{work_status::SyncStatus, works::VersionedWork},
};
use jiff::Timestamp;
use multicluster::queue::{Next, Priority};
use regatta_crds::{
    binding::{self, AppliedReason, Binding},
    condition::{self, ConditionUpdate, join_truncated},
    retention::{DataReclaimPolicy, RetainedCopy, RetentionReason},
};
use regatta_informers::metadata::get_object_name;
use regatta_propagation::{
    binding::spec::{self, ClusterPhase},
    work::{ClusterAction, TemplateState},
};
use serde_json::json;
use std::{sync::Arc, time::Duration};

/// How long a Ready member may fail to remove an object before the hub stops waiting for it.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a removal may be blocked before the binding's status gives the reason.
const STUCK_REPORT_DELAY: Duration = Duration::from_secs(5);

/// How long to wait for the garbage collector to delete a binding. It is slow to discover a new kind.
const GARBAGE_COLLECTOR_TIMEOUT: Duration = Duration::from_secs(2);

enum RemovalStatus {
    Confirmed,
    Retained(RetentionReason),
    /// The execution controller has started the removal, or will.
    InProgress,
    Blocked {
        reason: String,
        /// True if a workload in the member still uses the object.
        is_still_used: bool,
        is_overdue: bool,
    },
}

fn get_removal_status(member: &MemberCluster, work: &VersionedWork) -> RemovalStatus {
    let is_overdue = work.created_at.elapsed() >= REMOVAL_TIMEOUT;
    match member.work_status.get_sync_status(work) {
        Some(SyncStatus::Removed) => RemovalStatus::Confirmed,
        Some(SyncStatus::Retained(reason)) => RemovalStatus::Retained(reason),
        _ if member.is_probed() && !member.is_ready() => {
            RemovalStatus::Blocked { reason: "the cluster is not Ready".into(), is_still_used: false, is_overdue: true }
        }
        Some(SyncStatus::Failed(error) | SyncStatus::Waiting(error)) => RemovalStatus::Blocked {
            is_still_used: error.reason == AppliedReason::StillUsed,
            reason: error.message,
            is_overdue,
        },
        _ if is_overdue && !member.work_status.is_making_progress() => {
            RemovalStatus::Blocked { reason: "the cluster does not respond".into(), is_still_used: false, is_overdue }
        }
        _ => RemovalStatus::InProgress,
    }
}

/// The removals that a live template still waits for.
pub struct PendingRemovals {
    pub messages: Vec<String>,
    /// The clusters in which a workload still uses the member object.
    pub still_used_in: Vec<String>,
    pub next: Next,
}

impl BindingStatusController {
    fn record_abandoned_object(&self, member: &MemberCluster, work: &VersionedWork, reason: &str) {
        let message = format!("{} is left as it is in {}: {reason}", work.key, member.name);
        tracing::warn!(message);
        self.events.warning(member.object_reference.clone(), "CopyLeftBehind", &message);
    }

    /// Returns `spec.retained` without the member objects that are deleted, and without rejected prune requests.
    fn update_retained(&self, work: &VersionedWork, messages: &mut Vec<String>) -> Vec<RetainedCopy> {
        let mut retained = Vec::new();
        for entry in &work.binding.spec.retained {
            let mut entry = entry.clone();
            match self.members.get_member(&entry.name).map(|member| get_removal_status(&member, work)) {
                Some(RemovalStatus::Confirmed) => continue,
                Some(RemovalStatus::Retained(reason)) => {
                    entry.reason = reason;
                    entry.prune = None;
                }
                Some(RemovalStatus::Blocked { reason, .. }) if entry.prune == Some(true) => {
                    messages.push(format!("the copy in {} is not pruned yet: {reason}", entry.name));
                }
                _ => {}
            }
            retained.push(entry);
        }
        retained
    }

    /// Drops the confirmed entries of `retiring` and `retained`, and moves retained objects from the first to the second.
    /// Returns `None` if it patched the binding or requeued the key; either causes another reconcile.
    pub async fn confirm_removals(&self, work: &VersionedWork) -> kube::Result<Option<PendingRemovals>> {
        let mut remaining = Vec::new();
        let mut pending = PendingRemovals { messages: Vec::new(), still_used_in: Vec::new(), next: Next::Done };
        let mut retained = self.update_retained(work, &mut pending.messages);
        for entry in &work.binding.spec.retiring {
            let Some(member) = self.members.get_member(&entry.name) else {
                // The binding controller drops a cluster whose Cluster object is deleted.
                remaining.push(entry);
                continue;
            };
            let cluster_phase = self.clusters.get_cluster_phase(&entry.name);
            let reason = match (get_removal_status(&member, work), work.get_cluster_action(&entry.name, cluster_phase))
            {
                (RemovalStatus::Confirmed, _) => continue,
                (RemovalStatus::Retained(reason), _) => {
                    retained.push(RetainedCopy { name: entry.name.clone(), reason, prune: None });
                    continue;
                }
                (RemovalStatus::Blocked { reason, is_overdue: true, .. }, _)
                    if matches!(cluster_phase, ClusterPhase::Terminating(_)) =>
                {
                    self.record_abandoned_object(&member, work, &reason);
                    continue;
                }
                (_, Some(ClusterAction::Skip(reason))) => reason.get_message().to_owned(),
                (RemovalStatus::Blocked { reason, is_still_used, .. }, _) => {
                    // The removal may be waiting for the member object whose change triggered this reconcile.
                    member.notify(MemberChange::SyncRequested(work.key.clone(), Priority::Low));
                    if is_still_used {
                        pending.still_used_in.push(entry.name.clone());
                    }
                    reason
                }
                (RemovalStatus::InProgress, _) if member.is_sync_pending(work) => {
                    self.queue.add_after(work.key.clone(), Priority::Low, Duration::from_millis(500));
                    return Ok(None);
                }
                (RemovalStatus::InProgress, _) => "its removal is in progress".to_owned(),
            };
            if cluster_phase != ClusterPhase::Active {
                pending.next = PENDING_STATUS_REQUEUE;
            }
            pending.messages.push(format!("the copy in {} is not removed yet: {reason}", entry.name));
            remaining.push(entry);
        }
        let spec = &work.binding.spec;
        if remaining.len() == spec.retiring.len() && retained == spec.retained {
            return Ok(Some(pending));
        }
        retained.sort_by(|left, right| left.name.cmp(&right.name));
        let patch = json!({
            "retiring": (!remaining.is_empty()).then_some(remaining),
            "retained": (!retained.is_empty()).then_some(&retained),
        });
        self.bindings.patch_spec(&work.binding, patch).await?;
        for entry in retained.iter().filter(|entry| spec.get_retained(&entry.name).is_none()) {
            let message = format!("{} is retained in {}: {}", work.key, entry.name, entry.reason.get_description());
            self.events.normal_unthrottled(spec.resource.clone().into(), "CopyRetained", &message);
        }
        Ok(None)
    }

    /// Returns true if the bindings of a released workload's dependencies record that they must outlive its binding.
    /// Enqueues those that do not.
    fn are_dependencies_preserved(&self, work: &VersionedWork) -> bool {
        let lacks_preservation = |dependency_work: &Arc<VersionedWork>| {
            let spec = &dependency_work.binding.spec;
            dependency_work.get_template().is_some()
                && work
                    .binding
                    .spec
                    .iter_recorded_clusters()
                    .any(|cluster| spec.is_required_in(cluster) && !spec.is_preserved_in(cluster))
        };
        let mut unpreserved = self.templates.resolve_dependencies(&work.binding);
        unpreserved.retain(|key| {
            self.works.get(key).map_or(
                !self.bindings.list_by_template(key).is_empty() && work.created_at.elapsed() < REMOVAL_TIMEOUT,
                |dependency_work| lacks_preservation(&dependency_work),
            )
        });
        self.works.invalidate_all(unpreserved.iter().cloned(), Priority::High);
        unpreserved.is_empty()
    }

    /// Returns true if a dependency's binding still records an opt-in to data deletion that this template no longer has.
    fn is_withdrawn_opt_in_recorded(&self, work: &VersionedWork) -> bool {
        if work.binding.spec.data_reclaim_policy == Some(DataReclaimPolicy::Delete) {
            return false;
        }
        let records_opt_in = |dependency: &Arc<Binding>| {
            let mut dependents = dependency.spec.required_by.iter();
            dependents.any(|entry| {
                Some(&entry.name) == work.binding.metadata.name.as_ref() && entry.delete_data == Some(true)
            })
        };
        self.templates
            .resolve_dependencies(&work.binding)
            .iter()
            .any(|key| self.bindings.list_by_template(key).iter().any(records_opt_in))
    }

    /// Clears `blockOwnerDeletion`, so that a foreground deletion of the template finishes while a removal is suspended.
    /// A rollback may suspend it indefinitely.
    async fn unblock_template_deletion(&self, work: &VersionedWork) -> kube::Result<()> {
        for binding in &work.details.source_bindings {
            let mut owners = binding.metadata.owner_references.clone().unwrap_or_default();
            if owners.iter().all(|owner| owner.block_owner_deletion != Some(true)) {
                continue;
            }
            for owner in &mut owners {
                owner.block_owner_deletion = Some(false);
            }
            let name = get_object_name(&binding.metadata);
            let patch =
                json!({"metadata": {"resourceVersion": binding.metadata.resource_version, "ownerReferences": owners}});
            let response = self.hub.patch(&self.bindings.get_path(&name), &patch).await?;
            self.bindings.insert_write_response(&name, &response);
        }
        Ok(())
    }

    /// Closes the bindings of a deleted template, once the removal from every cluster is confirmed or overdue.
    pub async fn finalize_bindings(&self, work: &VersionedWork) -> kube::Result<Next> {
        let mut is_in_progress = false;
        let mut reasons = Vec::new();
        let mut overdue = Vec::new();
        let mut is_suspended = false;
        for member in work.binding.spec.iter_recorded_clusters().filter_map(|cluster| self.members.get_member(cluster))
        {
            if let Some(ClusterAction::Skip(reason)) =
                work.get_cluster_action(&member.name, self.clusters.get_cluster_phase(&member.name))
            {
                reasons.push(format!("{}: {}", member.name, reason.get_message()));
                is_suspended = true;
                continue;
            }
            match get_removal_status(&member, work) {
                RemovalStatus::Confirmed => {}
                RemovalStatus::InProgress | RemovalStatus::Retained(_) => is_in_progress = true,
                RemovalStatus::Blocked { reason, is_overdue: true, .. } => overdue.push((member, reason)),
                RemovalStatus::Blocked { reason, is_overdue: false, .. } => {
                    reasons.push(format!("{}: {reason}", member.name))
                }
            }
        }
        if is_suspended {
            self.unblock_template_deletion(work).await?;
        }
        if is_in_progress || !reasons.is_empty() {
            let mut status = work.binding.status.clone();
            status.still_used_in.clear();
            let condition_update = ConditionUpdate::new_false(
                "RemovalPending",
                format!("{} is deleted, but not its copies; {}", work.key, join_truncated(reasons, "; ")),
            );
            let should_report = !is_in_progress && work.created_at.elapsed() >= STUCK_REPORT_DELAY;
            if should_report
                && condition::apply_update(
                    &mut status.conditions,
                    condition::FULLY_APPLIED,
                    &condition_update,
                    Timestamp::now(),
                )
            {
                self.bindings.patch_status(&work.binding, &status).await?;
            }
            return Ok(PENDING_STATUS_REQUEUE);
        }
        // Closing while the garbage collector is deleting the binding would cost a third write.
        let awaits_garbage_collector =
            |binding: &Arc<Binding>| binding.metadata.deletion_timestamp.is_none() && !spec::is_orphaned(binding);
        if work.created_at.elapsed() < GARBAGE_COLLECTOR_TIMEOUT
            && work.details.source_bindings.iter().any(awaits_garbage_collector)
        {
            return Ok(PENDING_STATUS_REQUEUE);
        }
        if matches!(work.template_state, TemplateState::Deleted(binding::RemovalAction::Release))
            && !self.are_dependencies_preserved(work)
        {
            return Ok(PENDING_STATUS_REQUEUE);
        }
        if self.is_withdrawn_opt_in_recorded(work) && work.created_at.elapsed() < REMOVAL_TIMEOUT {
            return Ok(PENDING_STATUS_REQUEUE);
        }
        for (member, reason) in overdue {
            let cluster_phase = self.clusters.get_cluster_phase(&member.name);
            match work.get_cluster_action(&member.name, cluster_phase) {
                Some(ClusterAction::Remove(action)) if cluster_phase == ClusterPhase::Active => {
                    let uid = work.binding.spec.resource.uid.as_deref().unwrap_or_default();
                    self.tombstones.apply_tombstone(&member.name, &work.key, uid, action).await?;
                }
                _ => self.record_abandoned_object(&member, work, &reason),
            }
        }
        for binding in &work.details.source_bindings {
            // If the binding has changed or is deleted, the binding controller is about to reconcile it.
            if self
                .bindings
                .get(&get_object_name(&binding.metadata))
                .is_some_and(|cached| Arc::ptr_eq(&cached, binding))
            {
                self.bindings.close_binding(binding).await?;
            }
        }
        Ok(Next::Done)
    }
}
