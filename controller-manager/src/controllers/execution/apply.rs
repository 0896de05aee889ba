//! Creates or updates one member object. Every write has a precondition, so none can change an unrelated object.

mod conflicts;

use super::{
    drift::DriftDecision,
    error::ExecutionError,
    reconcile::{ObjectReconcile, SyncResult, count_round},
    retain_rules::{RetainRules, compute_fingerprint},
};
use crate::state::{work_status::SyncStatus, works::VersionedWork};
use multicluster::{
    cache::{Cache, State},
    queue::Next,
    rest::{ApiType, parse_response},
};
use regatta_crds::{binding::AppliedReason, drift::DriftMode, interpreter::Operation, well_known};
use regatta_informers::metadata::to_object_name;
use regatta_propagation::{
    kinds::{
        replicas::{self, Autoscaling},
        retain::{self, RetainRule},
    },
    member_object::{
        MemberObject, managed_fields,
        provenance::{MISSING_AFTER_RESTORE_MESSAGE, NEWER_THAN_HUB_MESSAGE, Provenance},
    },
    object_key::ObjectKey,
    status::observed::SyncError,
    work::{SyncAction, cluster_patch},
};
use serde_json::{Value, value::to_raw_value};
use std::time::Duration;

/// How long a member may take to receive a CRD and serve its kind.
const CRD_ESTABLISH_TIMEOUT: Duration = Duration::from_secs(30);

impl ObjectReconcile<'_> {
    pub async fn sync_object(&mut self, work: &VersionedWork) -> Result<SyncResult, ExecutionError> {
        let resource = &work.binding.spec.resource;
        let Some(api) = self.member.find_api(self.key, Some(&resource.api_version)) else {
            return Ok(self.handle_missing_kind(work));
        };
        let object_cache = self.member.get_or_start_cache(&api);
        // The cache enqueues all its keys when its state changes.
        let state = object_cache.state();
        match &state {
            State::Synced => {}
            // A changed template, or one that others wait for, is not delayed by a long list.
            State::Loading
                if self.state.status.is_none() && (!work.is_resync || self.controller.has_waiters(self.key)) => {}
            State::Failing(failure) => return Ok(self.report_list_failure(&api, &failure.message)),
            State::Loading => return Ok(SyncResult::Requeue(Next::Done)),
        }
        self.existing = object_cache.get(&to_object_name(self.key));
        // The name is likely to be unused only on the first attempt, so later attempts read before they write.
        let was_attempted =
            || work.binding.status.get_cluster_status(&self.member.name).is_some() || self.state.status.is_some();
        let work_status = &self.member.work_status;
        // The cache may still hold a run that Regatta has deleted.
        let is_aborted = self.existing.as_ref().is_some_and(|run| work_status.is_run_aborted(self.key, run));
        if state != State::Synced || is_aborted || (self.existing.is_none() && was_attempted()) {
            self.fetch_live_object(&api).await?;
        }
        if is_aborted && let Some(run) = self.existing.as_ref().filter(|run| !run.terminating) {
            // The deletion has not taken effect, so the run continues.
            work_status.set_run_aborted(self.key, run, false);
        }
        let was_present = self.state.was_present;
        let mut round_count = 0;
        loop {
            self.state.was_present |= self.existing.is_some();
            let has_run = self.member.work_status.get_last_run(work, &self.member.name).is_some();
            if has_run && self.existing.as_ref().is_none_or(|job| job.terminating) {
                return Ok(SyncResult::Done(SyncStatus::Synced));
            }
            let autoscaling = match replicas::get_scale_pointer(&self.key.kind, work.get_subresources()) {
                Some(_) => self.member.get_autoscaling(self.key),
                None => Autoscaling::Absent,
            };
            let Some(retain_rules) = self.get_retain_rules(work, &autoscaling) else {
                return Ok(SyncResult::Requeue(Next::Done));
            };
            let action = work.get_sync_action(&self.member.name, self.existing.as_deref(), |member_object| {
                self.has_lost_field(work, member_object, retain_rules)
            });
            match action {
                SyncAction::NoOp => {
                    self.clear_unreverted_drift();
                    self.state.verified_fingerprint = self
                        .existing
                        .as_deref()
                        .map_or(0, |member_object| compute_fingerprint(member_object, retain_rules));
                    return Ok(SyncResult::Done(self.check_replica_count(work, &autoscaling)));
                }
                SyncAction::Create if self.is_possibly_deleted(work) => {
                    return Ok(SyncResult::Done(SyncStatus::Failed(SyncError::permanent(
                        MISSING_AFTER_RESTORE_MESSAGE,
                    ))));
                }
                SyncAction::Reject(reason) if work.binding.spec.get_drift_mode() != DriftMode::ReportOnly => {
                    self.clear_unreverted_drift();
                    let error = SyncError::permanent(reason).with_reason(AppliedReason::Conflict);
                    return Ok(SyncResult::PollFast(SyncStatus::Failed(error)));
                }
                SyncAction::Wait(reason) => {
                    return Ok(SyncResult::PollFast(SyncStatus::new_waiting(AppliedReason::Waiting, reason)));
                }
                SyncAction::Update | SyncAction::Replace
                    if self
                        .existing
                        .as_ref()
                        .is_some_and(|member_object| self.is_newer(member_object, Some(work), None)) =>
                {
                    // A held object stays unconfirmed, so that the hold survives a restart.
                    self.state.was_present = was_present;
                    return Ok(SyncResult::Done(SyncStatus::Failed(SyncError::permanent(NEWER_THAN_HUB_MESSAGE))));
                }
                _ => {}
            }
            let action = match self.evaluate_drift(work, action, retain_rules, &api).await? {
                DriftDecision::Proceed(action) => action,
                DriftDecision::Reevaluate => continue,
                DriftDecision::Stop(result) => return Ok(result),
            };
            if let Some(result) = self.check_backoff().or_else(|| self.check_prerequisites(work)) {
                return Ok(result);
            }
            if !self.member.verify_identity(self.client).await? {
                return Err(ExecutionError::WrongCluster);
            }
            let previous_uid = self.existing.as_ref().map(|member_object| member_object.uid.clone());
            count_round(&mut round_count)?;
            let Err(error) = self.execute_action(work, action, retain_rules, &api, &object_cache).await else {
                continue;
            };
            if action == SyncAction::Create && matches!(error.get_status_code(), Some(403 | 404)) {
                for prerequisite in self.list_prerequisites(work) {
                    self.controller.add_waiter(self.key, &prerequisite);
                }
                self.member.watch_namespaces();
            }
            // 409 means that a precondition failed. So does 422, if the live object has another UID.
            if error.get_status_code() != Some(409) && !error.is_invalid_content() {
                return Err(error);
            }
            self.fetch_live_object(&api).await?;
            if error.is_invalid_content()
                && previous_uid == self.existing.as_ref().map(|member_object| member_object.uid.clone())
                && !Box::pin(self.replace_if_immutable(work, &api)).await?
            {
                return Err(error);
            }
        }
    }

    fn handle_missing_kind(&mut self, work: &VersionedWork) -> SyncResult {
        let resource = &work.binding.spec.resource;
        let work_status = &self.member.work_status;
        let message = format!("the cluster does not serve {} {}", resource.api_version, resource.kind);
        self.member.watch_crds();
        let crd_work =
            work.details.crd.as_ref().and_then(|crd| self.controller.works.get(&ObjectKey::from_crd_name(&crd.name)));
        let is_crd_pending = crd_work.is_some_and(|crd_work| {
            crd_work.binding.spec.has_target(&self.member.name)
                && matches!(work_status.get_sync_status(&crd_work), None | Some(SyncStatus::Synced))
        });
        if is_crd_pending && work.created_at.elapsed() < CRD_ESTABLISH_TIMEOUT {
            self.member.probe_requested.notify_one();
            return SyncResult::Requeue(Next::After(self.next_backoff().max(Duration::from_millis(250))));
        }
        if self.member.get_discovery().stale_versions().any(|(group, _)| *group == self.key.kind.group) {
            let message = format!("the cluster's API for {} does not respond", resource.api_version);
            return SyncResult::Done(SyncStatus::Failed(SyncError::transient(message)));
        }
        SyncResult::Done(SyncStatus::Failed(SyncError::permanent(message)))
    }

    /// Returns the status of a member object that needs no write. While the autoscalers are unknown its replica count
    /// is left unchanged, so it is synced only if that count equals the rendered one.
    fn check_replica_count(&self, work: &VersionedWork, autoscaling: &Autoscaling) -> SyncStatus {
        let Autoscaling::Unknown(message) = autoscaling else { return SyncStatus::Synced };
        let content = work.render_content(&self.member.name);
        let expected =
            content.and_then(|content| replicas::get_replica_count(&self.key.kind, work.get_subresources(), &content));
        if expected == self.existing.as_ref().and_then(|member_object| member_object.replicas) {
            return SyncStatus::Synced;
        }
        SyncStatus::Failed(SyncError::transient(format!(
            "cannot list horizontalpodautoscalers, so the replica count is left unchanged: {message}"
        )))
    }

    /// Returns `None` if the member object exists and the autoscalers, which may scale it, are still being listed.
    fn get_retain_rules<'a>(&self, work: &'a VersionedWork, autoscaling: &Autoscaling) -> Option<RetainRules<'a>> {
        let resource = &work.binding.spec.resource;
        let is_scripted = self
            .controller
            .interpreters
            .get_registry()
            .get_interpreter(&resource.api_version, &resource.kind)
            .supports_operation(Operation::Retain);
        let scale_pointer = replicas::get_scale_pointer(&self.key.kind, work.get_subresources());
        let by_autoscaler = match autoscaling {
            Autoscaling::Loading if self.existing.is_some() => return None,
            Autoscaling::Loading | Autoscaling::Absent => None,
            Autoscaling::AboveZero => scale_pointer.map(RetainRule::Autoscaled),
            Autoscaling::Always | Autoscaling::Unknown(_) => scale_pointer.map(RetainRule::Field),
        };
        Some(RetainRules {
            ignored_paths: work.binding.spec.get_ignored_paths(),
            is_scripted,
            by_kind: work
                .get_template()
                .and_then(|template| RetainRule::from_template(template))
                .filter(|_| !is_scripted),
            by_autoscaler,
            status_replicas_pointer: work
                .get_subresources()
                .and_then(|subresources| subresources.scale_pointers.as_ref()?.1.strip_prefix("/status")),
        })
    }

    fn has_lost_field(&self, work: &VersionedWork, member_object: &MemberObject, retain_rules: RetainRules) -> bool {
        // The fields that were owned directly after the last apply are all that another apply would get.
        if self.state.verified_fingerprint == compute_fingerprint(member_object, retain_rules) {
            return false;
        }
        let rendered = work.render_object(&self.member.name, member_object.adopted, &self.controller.hub_identity);
        let Some(mut rendered) = rendered else { return true };
        let Some(owned_fields) = &member_object.managed_fields else { return true };
        let has_wrong_count =
            retain_rules.remove_retained_fields(&mut rendered, |_| retain_rules.is_scaled_to_zero(member_object));
        has_wrong_count
            || (member_object.has_retained_fields && !retain_rules.can_expire())
            || !managed_fields::owns_all_fields(owned_fields, rendered)
    }

    /// Renders the manifest to apply. It repeats the retained values of `live`, since an apply deletes omitted fields.
    async fn render_manifest(
        &self,
        work: &VersionedWork,
        adopted: bool,
        retain_rules: RetainRules<'_>,
        live: Option<&Value>,
    ) -> Result<Value, ExecutionError> {
        let cluster = &self.member.name;
        let resource = &work.binding.spec.resource;
        let (template, mut content) =
            work.get_template().zip(work.render_content(cluster)).ok_or(ExecutionError::Render)?;
        if retain_rules.is_scripted
            && let Some(live) = live
        {
            let registry = self.controller.interpreters.get_registry();
            content = registry
                .get_interpreter(&resource.api_version, &resource.kind)
                .retain_fields(&content, live)
                .await?
                .unwrap_or(content);
            cluster_patch::validate_and_sanitize(template, &mut content)
                .map_err(|error| SyncError::permanent(format!("after Retain: {error}")))?;
        }
        if live.is_some() && retain_rules.can_expire() {
            content["metadata"]["annotations"][well_known::RETAINED] = "true".into();
        }
        let mut rendered = work
            .add_managed_metadata(content, cluster, adopted, &self.controller.hub_identity)
            .ok_or(ExecutionError::Render)?;
        let provenance = Provenance::new(template, self.controller.fence.lease_history().last_renewal_ms());
        rendered["metadata"]["annotations"][well_known::PROVENANCE] = provenance.to_string().into();
        if retain_rules.by_kind == Some(RetainRule::NodePorts) {
            retain::withhold_hub_node_ports(template, &mut rendered, live);
        }
        if let Some(live) = live {
            for rule in retain_rules.iter() {
                rule.merge_live_values(&mut rendered, live);
            }
        }
        Ok(rendered)
    }

    /// Makes the write for `sync_action`, or the read that must precede it. Either one updates `self.existing`.
    async fn execute_action(
        &mut self,
        work: &VersionedWork,
        sync_action: SyncAction,
        retain_rules: RetainRules<'_>,
        api: &ApiType,
        object_cache: &Cache<MemberObject>,
    ) -> Result<(), ExecutionError> {
        let client = self.client;
        let path = self.get_object_path(api);
        let Some(member_object) = self.existing.clone() else {
            let mut rendered = self.render_manifest(work, false, retain_rules, None).await?;
            // With this resourceVersion, an apply creates a missing object and gets 409 for an existing one.
            rendered["metadata"]["resourceVersion"] = "1".into();
            return self.apply_manifest(work, "create", retain_rules, &path, rendered, object_cache).await;
        };
        if sync_action == SyncAction::Replace {
            return Box::pin(self.delete_for_replacement(api, &member_object)).await;
        }
        let needs_live =
            retain_rules.is_scripted || retain_rules.iter().next().is_some() || sync_action == SyncAction::Adopt;
        let live = match &self.live_json {
            Some(json) if needs_live => Some(parse_response::<Value>(json)?),
            _ => None,
        };
        if needs_live && live.is_none() {
            return Ok(self.fetch_live_object(api).await?);
        }
        let adopted = member_object.adopted || sync_action == SyncAction::Adopt;
        let mut rendered = self.render_manifest(work, adopted, retain_rules, live.as_ref()).await?;
        let action = if sync_action == SyncAction::Repair { "repair" } else { "update" };
        // With drift mode Hold, an update of only Regatta's managed metadata must not revert the drift.
        let preserves_drift = sync_action == SyncAction::Update
            && work.binding.spec.get_drift_mode() == DriftMode::Hold
            && work.is_satisfied_by(&self.member.name, &member_object);
        let has_drift = preserves_drift
            && managed_fields::remove_unowned_fields(member_object.managed_fields.as_deref(), &mut rendered);
        rendered["metadata"]["uid"] = (*member_object.uid).into();
        if live.is_some() || preserves_drift {
            rendered["metadata"]["resourceVersion"] = (*member_object.resource_version).into();
        }
        if let Some(live) = live
            && sync_action == SyncAction::Adopt
            && let Some(patch) = managed_fields::build_adoption_patch(
                &self.key.kind,
                &live,
                &work.render_content(&self.member.name).ok_or(ExecutionError::Render)?,
            )
        {
            let response = self.execute_write("adopt", client.patch(&path, &patch)).await?;
            rendered["metadata"]["resourceVersion"] = (*self.parse_member_object(&response)?.resource_version).into();
        }
        match self.apply_manifest(work, action, retain_rules, &path, rendered, object_cache).await {
            Ok(()) if has_drift => {
                // The member object still differs from the work, so the next round must detect the drift again.
                self.state.verified_fingerprint = 0;
                Ok(())
            }
            Err(rejection) if rejection.get_status_code() == Some(422) && !preserves_drift => {
                let request = conflicts::ApplyRequest { work, action, retain_rules, api, object_cache, adopted };
                Box::pin(self.apply_over_conflicts(request, rejection)).await
            }
            result => result,
        }
    }

    async fn apply_manifest(
        &mut self,
        work: &VersionedWork,
        action: &str,
        retain_rules: RetainRules<'_>,
        path: &str,
        rendered: Value,
        object_cache: &Cache<MemberObject>,
    ) -> Result<(), ExecutionError> {
        // Serialized, the manifest takes a tenth of the memory, and thousands of requests may be in flight.
        let body = to_raw_value(&{ rendered }).map_err(kube::Error::SerdeError)?;
        let response = match self.execute_write(action, self.client.apply(path, well_known::FIELD_MANAGER, &body)).await
        {
            Ok(response) => response,
            Err(error) => return Err(Box::pin(self.diagnose_apply_error(path, &body, error)).await.into()),
        };
        let member_object = self.parse_member_object(&response)?;
        if *member_object.stamp != work.compute_stamp(&self.member.name)
            || member_object.get_conflict_message().is_some()
            || !member_object.has_managed_label
        {
            return Err(ExecutionError::MetadataRemoved);
        }
        object_cache.insert_write_response(&response);
        if action == "repair" {
            self.record_repair(work);
        }
        self.state.verified_fingerprint = compute_fingerprint(&member_object, retain_rules);
        self.state.has_unconfirmed_write = false;
        if self.key.kind.is_job() && self.member.work_status.get_last_run(work, &self.member.name).is_none() {
            self.member.work_status.record_run(self.key, member_object.clone());
        }
        self.existing = Some(member_object);
        self.live_json = None;
        if self.state.status == Some(SyncStatus::Synced) {
            // The backoff bounds the write rate if a controller in the member keeps reverting this write.
            let delay = self.next_backoff();
            self.set_backoff(delay);
        } else {
            self.state.retry_count = 0;
            self.state.backoff = None;
            self.controller.metrics.delivery_seconds.observe(work.created_at.elapsed().as_secs_f64());
        }
        Ok(())
    }
}
