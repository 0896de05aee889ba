//! Writes a binding's status, its confirmed removals and its template's claim metadata, in one reconcile so that they
//! share one read of the members' statuses. Member writes have priority, and only changes are written.

mod conditions;
mod events;
mod finalizer;

use crate::{
    members::{MemberRegistry, PENDING_STATUS_REQUEUE, StatusTriggers},
    resources::SharedResources,
    runtime::{
        new_namespace_fair_queue,
        write_priority::{WritePriority, wait_for_write_gap},
    },
    state::{
        aggregations::AggregationStore,
        claims::{ClaimState, ClaimStore, TemplateProgress},
        restore::RestoreDetector,
        works::{VersionedWork, WorkStore},
    },
};
use jiff::Timestamp;
use multicluster::{
    events::Recorder,
    queue::{Next, Priority, Queue},
    reconciler::Reconciler,
    rest::RestClient,
};
use regatta_informers::{
    bindings::BindingInformer,
    metadata::to_object_name,
    templates::{Lookup, TemplateInformers},
    tombstones::TombstoneStore,
};
use regatta_members::clusters::ClusterInformer;
use regatta_propagation::{binding::replica_migration, object_key::ObjectKey, status::observed::ObservedStatus};
use std::sync::Arc;
use tokio::time::Instant;

struct BindingStatusController {
    hub: RestClient,
    events: Arc<Recorder>,
    templates: Arc<TemplateInformers>,
    bindings: Arc<BindingInformer>,
    tombstones: Arc<TombstoneStore>,
    clusters: Arc<ClusterInformer>,
    members: Arc<MemberRegistry>,
    status_triggers: Arc<StatusTriggers>,
    works: Arc<WorkStore>,
    claims: Arc<ClaimStore>,
    aggregations: Arc<AggregationStore>,
    restore: Arc<RestoreDetector>,
    write_priority: Arc<WritePriority>,
    queue: Queue<ObjectKey>,
}

pub fn start_controller(resources: &SharedResources) {
    let controller = Arc::new(BindingStatusController {
        hub: resources.hub.clone(),
        events: resources.events.clone(),
        templates: resources.informers.templates.clone(),
        bindings: resources.informers.bindings.clone(),
        tombstones: resources.informers.tombstones.clone(),
        clusters: resources.clusters.clone(),
        members: resources.members.clone(),
        status_triggers: resources.status_triggers.clone(),
        works: resources.works.clone(),
        claims: resources.claims.clone(),
        aggregations: resources.aggregations.clone(),
        restore: resources.restore.clone(),
        write_priority: resources.write_priority.clone(),
        queue: new_namespace_fair_queue(),
    });
    resources.status_triggers.subscribers.subscribe(&controller, |controller, trigger| {
        controller.queue.add_after(trigger.key.clone(), Priority::High, trigger.delay);
    });
    resources
        .aggregations
        .failure_changes
        .subscribe(&controller, |controller, key| controller.queue.add(key.clone(), Priority::High));
    resources.metrics.register_queue("bookkeeping", &controller, |controller| controller.queue.depth());
    resources.runner.start_controller(controller);
}

impl Reconciler for BindingStatusController {
    type Key = ObjectKey;
    type Error = kube::Error;

    fn get_name(&self) -> &str {
        "binding_status"
    }

    fn get_queue(&self) -> &Queue<ObjectKey> {
        &self.queue
    }

    fn get_worker_count(&self) -> usize {
        self.write_priority.get_status_worker_count(8)
    }

    async fn reconcile(self: Arc<Self>, key: ObjectKey, due: Instant) -> kube::Result<Next> {
        self.reconcile_binding_status(&key, due).await
    }
}

impl BindingStatusController {
    async fn reconcile_binding_status(&self, key: &ObjectKey, due: Instant) -> kube::Result<Next> {
        wait_for_write_gap(&[&self.write_priority.delivery, &self.write_priority.aggregation], due).await;
        let _permits = self.status_triggers.acquire_permits(key).await;
        // The binding controller publishes the work before it sets the claim state, so the work read below is no older.
        let claim_state = self.claims.get_claim_state(key);
        // Written first, since a Secret's binding status names the resourceVersion that this write produces.
        let claim_result = match &claim_state {
            Some(claim_state) => self.write_claim_metadata(key, claim_state).await,
            None => Ok(()),
        };
        let mut next = Next::Done;
        let mut progress = TemplateProgress::not_applied(format!("{key} has no binding yet"));
        if let Some(work) = self.works.get(key) {
            if work.get_template().is_none() {
                next = self.finalize_bindings(&work).await?;
            } else {
                let Some(observed_statuses) = self.members.list_observed_statuses(&work) else {
                    return Ok(PENDING_STATUS_REQUEUE);
                };
                let Some(pending_removals) = self.confirm_removals(&work).await? else {
                    return Ok(Next::Done);
                };
                next = pending_removals.next;
                progress = self.write_status(&work, &observed_statuses, pending_removals).await?;
                if (work.details.has_stale_dependencies && self.members.has_rolled_out(&work))
                    || self.is_migration_complete(&work, &observed_statuses)
                {
                    self.works.invalidate(key.clone(), Priority::Low);
                }
            }
        }
        if let Some(claim_state) = claim_state {
            if claim_state.claim_metadata.get_lazy_activation_token().is_some() {
                progress =
                    TemplateProgress::not_applied(format!("{key} waits for its next change, as the policy is Lazy"));
            }
            if let Some(reason) = &claim_state.unrecorded_reason {
                progress = TemplateProgress::not_applied(reason.clone());
            }
            self.claims.set_progress(key, &claim_state, progress);
        }
        claim_result.map(|()| next)
    }

    /// Returns true if a pending scale-down or an eviction can complete. The binding controller records the completion.
    fn is_migration_complete(&self, work: &VersionedWork, observed_statuses: &[ObservedStatus]) -> bool {
        let spec = &work.binding.spec;
        if !replica_migration::has_pending_migration(spec) {
            return false;
        }
        let mut updated = spec.clone();
        replica_migration::complete_migrations(
            &mut updated,
            Some(observed_statuses),
            true,
            |cluster| self.members.is_ready(cluster),
            Timestamp::now(),
        );
        updated != *spec
    }

    async fn write_claim_metadata(&self, key: &ObjectKey, claim_state: &ClaimState) -> kube::Result<()> {
        let Lookup::Found(informer, template) = self.templates.lookup_template(key) else { return Ok(()) };
        if template.claim_metadata == claim_state.claim_metadata
            || template.uid != claim_state.template_uid
            || template.terminating
        {
            return Ok(());
        }
        let path = informer.api.object_path(&to_object_name(key));
        let response = self.hub.patch(&path, &claim_state.claim_metadata.build_patch(&template.uid)).await?;
        informer.cache.insert_write_response(&response);
        if let Some(claim) = claim_state.claim_metadata.get_policy_ref()
            && template.claim_metadata.get_policy_ref().as_ref() != Some(&claim)
        {
            self.events.normal(template.to_reference().into(), "ApplyPolicySucceed", &format!("claimed by {claim}"));
        }
        Ok(())
    }
}
