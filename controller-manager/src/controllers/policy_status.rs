//! Aggregates a policy's status over its templates, and removes its finalizer.

use crate::{
    members::STATUS_COALESCE_DELAY,
    resources::SharedResources,
    runtime::{
        startup::Startup,
        write_priority::{WritePriority, wait_for_write_gap},
    },
    state::{claims::ClaimStore, works::WorkStore},
};
use jiff::Timestamp;
use multicluster::{
    cache::State,
    events::Recorder,
    queue::{Next, Priority, Queue},
    reconciler::Reconciler,
    rest::{ObjectName, RestClient},
};
use regatta_crds::{
    condition::{self, ConditionUpdate, TruncatedList},
    well_known,
};
use regatta_informers::{
    bindings::BindingInformer,
    metadata::{build_finalizer_removal_patch, get_object_name, get_terminating_duration, has_finalizer},
    overrides::{OverrideInformer, affects_rendering},
    policies::PolicyInformer,
    templates::{InformerState, TemplateChange, TemplateInformers},
};
use regatta_planner::claim::get_blocked_message;
use regatta_propagation::policy::{
    claim::{CachedPolicy, ClaimMetadata},
    selector_index::HasResourceSelectors,
};
use serde_json::json;
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};

/// How long a status update waits for the progress of every template. The remaining ones then count as not applied.
const COUNT_TIMEOUT: Duration = Duration::from_secs(15);
/// The timeout after a start, when all caches must sync first and the stored status is most likely correct.
const STARTUP_COUNT_TIMEOUT: Duration = Duration::from_mins(2);
/// How long a deleted policy waits for its claim metadata to be removed from templates and bindings.
const POLICY_FINALIZER_TIMEOUT: Duration = Duration::from_secs(30);

const SELECTABLE: &str = "Selectable";

struct PolicyStatusController {
    hub: RestClient,
    startup: Arc<Startup>,
    events: Arc<Recorder>,
    templates: Arc<TemplateInformers>,
    policies: Arc<PolicyInformer>,
    overrides: Arc<OverrideInformer>,
    bindings: Arc<BindingInformer>,
    works: Arc<WorkStore>,
    claims: Arc<ClaimStore>,
    write_priority: Arc<WritePriority>,
    queue: Queue<ObjectName>,
}

pub fn start_controller(resources: &SharedResources) {
    let controller = Arc::new(PolicyStatusController {
        hub: resources.hub.clone(),
        startup: resources.startup.clone(),
        events: resources.events.clone(),
        templates: resources.informers.templates.clone(),
        policies: resources.informers.policies.clone(),
        overrides: resources.informers.overrides.clone(),
        bindings: resources.informers.bindings.clone(),
        works: resources.works.clone(),
        claims: resources.claims.clone(),
        write_priority: resources.write_priority.clone(),
        queue: Queue::with_groups(|name| &name.namespace),
    });
    controller.policies.subscribe(&controller, |controller, change| controller.enqueue_policy(change.name.clone()));
    controller.claims.policy_changes.subscribe(&controller, |controller, name| controller.enqueue_policy(name.clone()));
    controller.overrides.subscribe(&controller, |controller, change| {
        if affects_rendering(change) && controller.startup.is_complete() {
            for cached_policy in controller.policies.list_by_dependent_override(&change.name) {
                controller.enqueue_policy(get_object_name(&cached_policy.policy.metadata));
            }
        }
    });
    controller.templates.changes.subscribe(&controller, |controller, change| {
        let TemplateChange::Kind(kind) = change else { return };
        for cached_policy in controller.policies.list_all() {
            if cached_policy.iter_scopes().any(|scope| scope.kind.matches_kind(kind)) {
                controller.enqueue_policy(get_object_name(&cached_policy.policy.metadata));
            }
        }
    });
    resources.metrics.register_queue("policy_status", &controller, |controller| controller.queue.depth());
    resources.runner.start_controller(controller);
}

impl Reconciler for PolicyStatusController {
    type Key = ObjectName;
    type Error = kube::Error;

    fn get_name(&self) -> &str {
        "policy_status"
    }

    fn get_queue(&self) -> &Queue<ObjectName> {
        &self.queue
    }

    fn get_worker_count(&self) -> usize {
        self.write_priority.get_status_worker_count(8)
    }

    async fn reconcile(self: Arc<Self>, name: ObjectName, due: Instant) -> kube::Result<Next> {
        self.reconcile_policy_status(&name, due).await
    }
}

#[derive(Default)]
struct PolicyCounts {
    matched: i64,
    applied: i64,
    healthy: i64,
    not_ready_messages: TruncatedList,
    /// The messages of the failures that are permanent.
    stalled_messages: TruncatedList,
    skipped: TruncatedList,
    is_incomplete: bool,
}

impl PolicyStatusController {
    fn enqueue_policy(&self, name: ObjectName) {
        self.queue.add_after(name, Priority::High, 3 * STATUS_COALESCE_DELAY);
    }

    async fn reconcile_policy_status(&self, name: &ObjectName, due: Instant) -> kube::Result<Next> {
        wait_for_write_gap(&[&self.write_priority.delivery, &self.write_priority.aggregation], due).await;
        let deadline = (due + COUNT_TIMEOUT)
            .max(self.startup.get_start_time().map_or(due, |started_at| started_at + STARTUP_COUNT_TIMEOUT));
        let (cached_policy, counts) = loop {
            let Some(cached_policy) = self.policies.get(name) else { return Ok(Next::Done) };
            if cached_policy.is_terminating() {
                return self.finalize_policy(name, &cached_policy).await;
            }
            // The works are checked before the claims are read, or a template that is being reconciled could be missed.
            let started_at = Instant::now();
            let is_overdue = Instant::now() >= deadline;
            if is_overdue || self.works.are_all_current() {
                let counts = self.count_templates(name, &cached_policy);
                if is_overdue || !counts.is_incomplete {
                    break (cached_policy, counts);
                }
            }
            // Repeatedly counting many templates must not slow down the reconciles that this loop waits for.
            sleep(Duration::from_millis(100).max(30 * started_at.elapsed())).await;
        };

        let mut status = cached_policy.policy.status.clone();
        status.observed_generation = Some(cached_policy.generation);
        status.matched = Some(counts.matched);
        status.applied = Some(counts.applied);
        status.healthy = Some(counts.healthy);
        let stalled = if counts.stalled_messages.is_empty() {
            ConditionUpdate::new_false("NoLastingFailure", "no failure is known")
        } else {
            ConditionUpdate::new_true("Failed", counts.stalled_messages.join("; "))
        };
        let ready = match counts.matched {
            _ if let Some(blocked_message) =
                get_blocked_message(&cached_policy, |name| self.overrides.exists(name)) =>
            {
                ConditionUpdate::new_false(cached_policy.get_blocked_reason(), blocked_message)
            }
            0 => ConditionUpdate::new_true("NothingClaimed", "the policy has claimed no template"),
            matched if matched == counts.healthy => {
                ConditionUpdate::new_true("Healthy", "every claimed template is healthy in all its clusters")
            }
            matched if matched == counts.applied => {
                ConditionUpdate::new_false("NotHealthy", counts.not_ready_messages.join("; "))
            }
            _ => ConditionUpdate::new_false("NotApplied", counts.not_ready_messages.join("; ")),
        };
        let selectable = if counts.skipped.is_empty() {
            ConditionUpdate::new_true("NothingSkipped", "everything that the selectors match may be propagated")
        } else {
            ConditionUpdate::new_false("Skipped", counts.skipped.join("; "))
        };
        for (type_, condition_update) in
            [(condition::READY, &ready), (condition::STALLED, &stalled), (SELECTABLE, &selectable)]
        {
            if condition::apply_update(&mut status.conditions, type_, condition_update, Timestamp::now())
                && type_ == SELECTABLE
                && !condition_update.status
            {
                let subject = multicluster::events::build_object_reference(
                    self.policies.get_api(&name.namespace),
                    &cached_policy.policy.metadata,
                );
                self.events.warning(subject, "MatchSkipped", &condition_update.message);
            }
            condition::set_observed_generation(&mut status.conditions, type_, status.observed_generation);
        }
        if status != cached_policy.policy.status {
            let patch = json!({"metadata": {"uid": cached_policy.policy.metadata.uid}, "status": status});
            let response = self.hub.patch(&format!("{}/status", self.policies.get_path(name)), &patch).await?;
            self.policies.insert_write_response(name, &response);
        }
        Ok(Next::Done)
    }

    fn count_templates(&self, name: &ObjectName, cached_policy: &CachedPolicy) -> PolicyCounts {
        let mut counts = PolicyCounts::default();
        let selectors = cached_policy.get_selectors().iter();
        for (selector, informer_state) in selectors.flat_map(|selector| {
            self.templates.list_informer_states(selector, None).into_iter().map(move |state| (selector, state))
        }) {
            let skip_reason = match informer_state {
                InformerState::Unsupported(reason) => Some(reason.to_owned()),
                InformerState::Running(informer) if !informer.api.namespaced && !name.namespace.is_empty() => {
                    Some("this kind has no namespace, so it needs a ClusterPropagationPolicy".to_owned())
                }
                InformerState::Running(informer) => match informer.cache.state() {
                    State::Synced => continue,
                    State::Failing(failure) => Some(format!("the hub cannot list this kind: {failure}")),
                    State::Loading => None,
                },
                InformerState::Unknown => None,
            };
            counts.is_incomplete |= skip_reason.is_none();
            counts.skipped.extend(
                skip_reason.map(|skip_reason| format!("{} {}: {skip_reason}", selector.api_version, selector.kind)),
            );
        }
        self.claims.visit_claims(name, |key, claim_state, progress| {
            let skipped = claim_state.skipped_by.iter().find(|(policy, _)| policy == name);
            counts.skipped.extend(skipped.map(|(_, reason)| format!("{key}: {reason}")));
            if !claim_state.claim_metadata.refers_to(&cached_policy.policy_ref) {
                return;
            }
            counts.matched += 1;
            match progress {
                Some(progress) if claim_state.policy_generation == cached_policy.generation => {
                    counts.applied += i64::from(progress.applied);
                    counts.healthy += i64::from(progress.ready.status);
                    if !progress.ready.status {
                        counts.not_ready_messages.extend([&progress.ready.message]);
                        if progress.ready.reason == condition::STALLED {
                            counts.stalled_messages.extend([&progress.ready.message]);
                        }
                    }
                }
                _ => {
                    counts.is_incomplete = true;
                    counts.not_ready_messages.extend([format_args!("{key} is being propagated")]);
                }
            }
        });
        counts
    }

    /// Removes the finalizer once no template or binding carries the policy's claim.
    async fn finalize_policy(&self, name: &ObjectName, cached_policy: &CachedPolicy) -> kube::Result<Next> {
        let metadata = &cached_policy.policy.metadata;
        let finalizer = well_known::get_scope_keys(&name.namespace).policy_finalizer;
        if !has_finalizer(metadata, finalizer) {
            return Ok(Next::Done);
        }
        let is_claimed_by_policy = |claim_metadata: &ClaimMetadata| claim_metadata.refers_to(&cached_policy.policy_ref);
        let mut templates = self.templates.list_selected(cached_policy).filter(|template| !template.terminating);
        let has_claims = templates.any(|template| {
            is_claimed_by_policy(&template.claim_metadata)
                || self
                    .bindings
                    .list_by_template(&template.key)
                    .iter()
                    .any(|binding| is_claimed_by_policy(&ClaimMetadata::from_metadata(&binding.metadata)))
        });
        drop(templates);
        if (has_claims || self.count_templates(name, cached_policy).is_incomplete)
            && get_terminating_duration(metadata) < Some(POLICY_FINALIZER_TIMEOUT)
        {
            return Ok(Next::After(Duration::from_millis(100)));
        }
        self.hub.patch(&self.policies.get_path(name), &build_finalizer_removal_patch(metadata, finalizer)).await?;
        Ok(Next::Done)
    }
}
