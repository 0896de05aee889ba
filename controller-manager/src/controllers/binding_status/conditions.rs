//! Computes and writes a binding's conditions and per-cluster statuses.

use super::{BindingStatusController, finalizer::PendingRemovals};
use crate::state::{claims::TemplateProgress, work_status::SyncStatus, works::VersionedWork};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use regatta_crds::{
    binding::{AggregatedStatusItem, BindingStatus},
    condition::{self, ConditionUpdate, STALLED, join_truncated},
    rollout::RevisionPhase,
};
use regatta_informers::{metadata::get_object_name, templates::Lookup};
use regatta_propagation::{
    binding::replica_migration,
    object_key::ObjectKey,
    rollout,
    status::{
        binding_status::{BindingStatusSummary, build_binding_status, compute_observed_inputs},
        observed::{ObservedStatus, SyncError},
    },
};

impl BindingStatusController {
    /// Returns a failure outside the template's member objects that makes it not Ready: of scheduling, failover, the
    /// rollout, a dependency or status aggregation.
    fn find_other_failure(&self, work: &VersionedWork, observed_statuses: &[ObservedStatus]) -> Option<SyncError> {
        let scheduling_failure =
            work.details.scheduled.as_ref().filter(|condition_update| !condition_update.status).map(
                |condition_update| {
                    let is_transient = work
                        .details
                        .workload_info
                        .as_ref()
                        .and_then(|workload_info| workload_info.get_error())
                        .is_some_and(|failure| !failure.permanent);
                    SyncError { permanent: !is_transient, ..SyncError::transient(&condition_update.message) }
                },
            );
        let find_dependency_failure = |dependency: &ObjectKey| {
            let dependency_work = self
                .works
                .get(dependency)
                .filter(|dependency_work| !dependency_work.binding.spec.required_by.is_empty())?;
            observed_statuses.iter().find_map(|ObservedStatus { cluster, .. }| {
                match self.members.get_member(cluster)?.work_status.get_sync_status(&dependency_work)? {
                    SyncStatus::Failed(failure) => Some(SyncError {
                        message: format!("its dependency {dependency} fails in {cluster}: {failure}"),
                        ..failure
                    }),
                    _ => None,
                }
            })
        };
        let mut dependencies =
            work.details.prerequisites.iter().filter(|_| work.binding.spec.propagate_deps == Some(true));
        let exhausted_failover = work.details.is_failover_exhausted.then(|| {
        SyncError::permanent(format!(
            "application failover has stopped: it is unhealthy, has already failed in {}, and no other cluster can take over",
            join_truncated(&work.binding.spec.failed_clusters, ", ")
        ))
    });
        scheduling_failure
            .or(exhausted_failover)
            .or_else(|| {
                work.binding.spec.rollout.as_deref().and_then(rollout::get_failure_message).map(SyncError::permanent)
            })
            .or_else(|| dependencies.find_map(find_dependency_failure))
            .or_else(|| self.aggregations.get_state(&work.key).failure)
    }

    pub async fn write_status(
        &self,
        work: &VersionedWork,
        observed_statuses: &[ObservedStatus],
        pending_removals: PendingRemovals,
    ) -> kube::Result<TemplateProgress> {
        let mut messages = pending_removals.messages;
        if let Some(name) = work.binding.spec.get_external_scheduler() {
            messages.push(format!("its clusters are for scheduler {name} to choose"));
        }
        messages.extend(work.binding.spec.yielding.iter().map(|scale_down| {
            if scale_down.retain_data == Some(true) {
                return format!(
                    "{} keeps {} replicas, since whenScaled: Delete would delete their claims",
                    scale_down.name, scale_down.replicas
                );
            }
            format!(
                "{} keeps {} replicas until the copy in {} is healthy",
                scale_down.name,
                scale_down.replicas,
                join_truncated(work.binding.spec.resolve_replacements(&scale_down.replaced_by), ", ")
            )
        }));
        let BindingStatusSummary { mut clusters, totals, fully_applied, mut ready } =
            build_binding_status(work, observed_statuses, messages);
        let is_scheduled = work.details.scheduled.as_ref().is_none_or(|condition_update| condition_update.status);
        if let Some(failure) = self.find_other_failure(work, observed_statuses)
            && (ready.reason != STALLED || !is_scheduled || work.details.is_failover_exhausted)
        {
            ready = ConditionUpdate::new_false(
                if failure.permanent { STALLED } else { "NotApplied" },
                format!("{}: {failure}", work.key),
            );
        }
        let progress = TemplateProgress { applied: fully_applied.status && is_scheduled, ready: ready.clone() };
        let binding = self
            .bindings
            .get(&get_object_name(&work.binding.metadata))
            .filter(|binding| binding.metadata.uid == work.binding.metadata.uid);
        let Some(binding) = binding else { return Ok(progress) };

        let mut status = binding.status.clone();
        status.still_used_in = pending_removals.still_used_in;
        let now = Timestamp::now();
        let generation = work.binding.metadata.generation;
        let has_failure = observed_statuses.iter().any(|observed_status| observed_status.error.is_some());
        let needs_stalled_event = ready.reason == STALLED && is_scheduled && !has_failure;
        let mut condition_events: Vec<(&ConditionUpdate, [&'static str; 2])> = Vec::new();
        if let Some(scheduled) = &work.details.scheduled
            && status.record_scheduling(scheduled, &work.binding, now)
        {
            condition_events.push((scheduled, ["ScheduleBindingFailed", "ScheduleBindingSucceed"]));
        }
        for (type_, condition_update, reasons) in [
            (
                condition::FULLY_APPLIED,
                &fully_applied,
                (fully_applied.status || has_failure).then_some(["SyncWorkFailed", "SyncWorkSucceed"]),
            ),
            (condition::READY, &ready, needs_stalled_event.then_some([STALLED; 2])),
        ] {
            if condition::apply_update(&mut status.conditions, type_, condition_update, now) {
                condition_events.extend(reasons.map(|reasons| (condition_update, reasons)));
            }
            // This lets `kubectl wait` ignore a condition from before the last change of placement.
            condition::set_observed_generation(&mut status.conditions, type_, generation);
        }
        let latest_revision = work.binding.spec.rollout.as_ref().and_then(|rollout| rollout.get_latest_revision());
        let rolled_out = latest_revision.map(|latest_revision| ConditionUpdate {
            status: latest_revision.phase == RevisionPhase::Succeeded,
            reason: latest_revision.phase.as_str(),
            message: rollout::format_revision(latest_revision),
        });
        match &rolled_out {
            Some(condition_update) => {
                let has_ended = latest_revision.is_some_and(|latest_revision| {
                    latest_revision.number > 1
                        && !matches!(latest_revision.phase, RevisionPhase::Progressing | RevisionPhase::Paused)
                });
                if condition::apply_update(&mut status.conditions, condition::ROLLED_OUT, condition_update, now)
                    && has_ended
                {
                    condition_events.push((condition_update, ["RolloutFailed", "RolloutSucceeded"]));
                }
                condition::set_observed_generation(&mut status.conditions, condition::ROLLED_OUT, generation);
            }
            None => status.conditions.retain(|condition| condition.type_ != condition::ROLLED_OUT),
        }
        self.mark_unconfirmed_objects(work, &mut clusters, &status);
        replica_migration::carry_over_failover_state(&work.binding.spec, &mut clusters, &status.aggregated_status, now);
        status.aggregated_status = clusters;
        status.totals = Some(totals.into());
        status.observed_inputs =
            work.get_template().map(|work_template| match self.templates.lookup_template(&work.key) {
                Lookup::Found(_, claimed_template) if claimed_template.is_same_content(work_template) => {
                    compute_observed_inputs(&claimed_template, &work.details.overrides)
                }
                _ => compute_observed_inputs(work_template, &work.details.overrides),
            });
        if status != binding.status {
            self.bindings.patch_status(&binding, &status).await?;
            self.record_progress_events(work, &binding, &status);
        }
        for (condition_update, [failed, succeeded]) in condition_events {
            for subject in [binding.spec.resource.clone().into(), self.bindings.get_object_reference(&binding)] {
                if condition_update.status {
                    self.events.normal(subject, succeeded, &condition_update.message);
                } else {
                    self.events.warning(subject, failed, &condition_update.message);
                }
            }
        }
        Ok(progress)
    }

    /// Sets `unconfirmedSince` in the `reports` that replace those of `existing`, so that it survives a restart.
    fn mark_unconfirmed_objects(
        &self,
        work: &VersionedWork,
        reports: &mut [AggregatedStatusItem],
        existing: &BindingStatus,
    ) {
        for report in reports.iter_mut().filter(|report| report.applied != Some(true)) {
            let cluster = &report.cluster_name;
            let was_present =
                || self.members.get_member(cluster).is_some_and(|member| member.work_status.was_present(&work.key));
            let restore_time = existing
                .get_cluster_status(cluster)
                .and_then(|existing| self.restore.get_unresolved_restore(work, existing));
            report.unconfirmed_since =
                if restore_time.is_some() && was_present() { None } else { restore_time.map(Time) };
        }
    }
}
