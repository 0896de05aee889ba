//! Detects drift in a member object before it is written, and applies the policy's drift mode.

use super::{
    error::ExecutionError,
    reconcile::{ObjectReconcile, SyncResult},
    retain_rules::{RetainRules, compute_fingerprint},
};
use crate::state::{work_status::SyncStatus, works::VersionedWork};
use multicluster::rest::{ApiType, parse_response};
use regatta_crds::{
    binding::AppliedReason,
    condition::join_truncated,
    drift::{Drift, DriftMode},
    well_known,
};
use regatta_propagation::{
    member_object::drift,
    status::observed::SyncError,
    work::{SkipReason, SyncAction},
};
use serde_json::{Value, value::to_raw_value};

pub enum DriftDecision {
    Proceed(SyncAction),
    /// The live object was read, so the action must be computed again.
    Reevaluate,
    Stop(SyncResult),
}

impl ObjectReconcile<'_> {
    /// Clears the recorded drift, unless a repair has reverted it. Drift that ended in another way is not reported.
    pub fn clear_unreverted_drift(&mut self) {
        self.state.drift.take_if(|(drift, _)| !drift.reverted);
    }

    pub fn record_repair(&mut self, work: &VersionedWork) {
        if let Some((drift, _)) = self.state.drift.as_mut().filter(|(drift, _)| !drift.reverted) {
            drift.reverted = true;
            self.controller.events.warning(
                work.binding.spec.resource.clone().into(),
                "DriftReverted",
                &format!("in {}: reverted {drift}", self.member.name),
            );
        }
    }

    /// Returns what an apply would change in `live`, using a dry run.
    async fn dry_run_apply(
        &self,
        work: &VersionedWork,
        api: &ApiType,
        retain_rules: RetainRules<'_>,
        live: &Value,
    ) -> Result<Option<Drift>, ExecutionError> {
        let mut content = work.render_content(&self.member.name).ok_or(ExecutionError::Render)?;
        for rule in retain_rules.iter() {
            rule.merge_live_values(&mut content, live);
        }
        // The apply would otherwise remove the managed labels and annotations that `live` already has.
        for (field, managed_keys) in [
            ("labels", &well_known::MEMBER_OBJECT_LABELS[..]),
            ("annotations", &well_known::MEMBER_OBJECT_ANNOTATIONS[..]),
        ] {
            for key in managed_keys {
                if let Some(value) = live["metadata"][field].get(key) {
                    content["metadata"][field][*key] = value.clone();
                }
            }
        }
        content["metadata"]["uid"] = live["metadata"]["uid"].clone();
        let path = self.get_object_path(api);
        let body = to_raw_value(&content).map_err(kube::Error::SerdeError)?;
        match self.client.dry_run_apply(&path, well_known::FIELD_MANAGER, &body).await {
            Ok(response) => {
                Ok(drift::compute_adoption_drift(&self.key.kind, live, &content, &parse_response(&response)?))
            }
            Err(error) => Err(self.diagnose_apply_error(&path, &body, error).await.into()),
        }
    }

    pub async fn evaluate_drift(
        &mut self,
        work: &VersionedWork,
        action: SyncAction,
        retain_rules: RetainRules<'_>,
        api: &ApiType,
    ) -> Result<DriftDecision, ExecutionError> {
        let mode = work.binding.spec.get_drift_mode();
        let report_only_status =
            || SyncStatus::new_waiting(AppliedReason::ReportOnly, SkipReason::ReportOnly.get_message());
        let Some(member_object) = self.existing.clone().filter(|_| {
            mode == DriftMode::ReportOnly || matches!(action, SyncAction::Repair | SyncAction::AdoptIfIdentical)
        }) else {
            self.clear_unreverted_drift();
            return Ok(if mode == DriftMode::ReportOnly {
                DriftDecision::Stop(SyncResult::PollWithBackoff(report_only_status()))
            } else {
                DriftDecision::Proceed(action)
            });
        };
        // The watch selects only objects with the managed label, so others must be polled.
        let stop = |sync_status| {
            Ok(DriftDecision::Stop(
                if member_object.has_managed_label && member_object.get_conflict_message().is_none() {
                    SyncResult::Done(sync_status)
                } else {
                    SyncResult::PollWithBackoff(sync_status)
                },
            ))
        };
        let fingerprint =
            compute_fingerprint(&member_object, retain_rules).wrapping_add(member_object.generation.unsigned_abs());
        let is_recorded = self
            .state
            .drift
            .as_ref()
            .is_some_and(|(drift, recorded_fingerprint)| !drift.reverted && *recorded_fingerprint == fingerprint);
        if action == SyncAction::Repair && mode != DriftMode::Revert && is_recorded {
            return stop(SyncStatus::Synced);
        }
        let Some(live) = self.live_json.as_deref().map(parse_response::<Value>).transpose()? else {
            self.fetch_live_object(api).await?;
            return Ok(DriftDecision::Reevaluate);
        };
        let detected_drift = match work
            .render_object(&self.member.name, member_object.adopted, &self.controller.hub_identity)
            .filter(|_| action == SyncAction::Repair)
        {
            Some(mut rendered) => {
                retain_rules.remove_retained_fields(&mut rendered, |pointer| Some(*live.pointer(pointer)? == 0));
                drift::detect_drift(&live, rendered)
            }
            None => self.dry_run_apply(work, api, retain_rules, &live).await?,
        };
        self.clear_unreverted_drift();
        if let Some(drift) = &detected_drift {
            self.state.drift = Some((Box::new(drift.clone()), fingerprint));
        }
        match (action, mode, detected_drift) {
            (SyncAction::Repair, DriftMode::Revert, _) | (SyncAction::Repair, DriftMode::Hold, None) => {
                Ok(DriftDecision::Proceed(action))
            }
            (SyncAction::Repair, ..) => stop(SyncStatus::Synced),
            (_, DriftMode::ReportOnly, _) => stop(report_only_status()),
            (_, _, None) => Ok(DriftDecision::Proceed(SyncAction::Adopt)),
            (_, _, Some(drift)) => {
                let message = format!(
                    "conflict: the cluster's own object of that name differs at {}; it is adopted once \
                     they are identical",
                    join_truncated(&drift.paths, ", ")
                );
                stop(SyncStatus::Failed(SyncError::permanent(message).with_reason(AppliedReason::Conflict)))
            }
        }
    }
}
