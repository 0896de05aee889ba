//! The binding controller. It finds the policy that claims a template, records the placement in the binding, and only
//! then publishes the work for the execution controllers.

mod capacity_reservations;
mod deletion;
mod dependencies;
mod detector;
mod generated;
mod group_locks;
mod live_fleet;
mod overrides;
mod persistence;
mod policy_lag;
mod priority;
mod reconcile;
mod rollout;
mod scheduling;
mod subscriptions;

use crate::{
    members::MemberRegistry,
    metrics::Metrics,
    options::ControllerOptions,
    resources::SharedResources,
    runtime::{new_namespace_fair_queue, startup::Startup, write_priority::WritePriority},
    state::{claims::ClaimStore, generated_objects::GeneratedObjectStore, works::WorkStore},
};
use capacity_reservations::CapacityReservations;
use detector::ClaimedTemplate;
use group_locks::GroupLocks;
use multicluster::{
    cache::SharedCache,
    error::{format_error, is_race_error},
    events::Recorder,
    queue::{Next, Priority, Queue},
    reconciler::Reconciler,
    rest::RestClient,
};
use persistence::BindingSet;
use policy_lag::GenerationReader;
use priority::PriorityAdmission;
use reconcile::BindingReconcile;
use regatta_crds::well_known;
use regatta_informers::{
    bindings::BindingInformer,
    interpreters::InterpreterInformer,
    overrides::OverrideInformer,
    policies::PolicyInformer,
    revisions::RevisionStore,
    templates::{Lookup, ObservedDeletion, TemplateInformers},
};
use regatta_members::clusters::ClusterInformer;
use regatta_propagation::{
    binding::mode::BindingMode, hub_identity::HubIdentity, object_key::ObjectKey, policy::claim::ClaimMetadata,
    template::eligibility,
};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// A change of a policy does not enqueue the dependencies of its templates.
const POLICY_POLL_INTERVAL: Duration = Duration::from_millis(100);

struct BindingController {
    hub: RestClient,
    hub_identity: Arc<HubIdentity>,
    options: ControllerOptions,
    metrics: Arc<Metrics>,
    startup: Arc<Startup>,
    events: Arc<Recorder>,
    templates: Arc<TemplateInformers>,
    policies: Arc<PolicyInformer>,
    overrides: Arc<OverrideInformer>,
    interpreters: Arc<InterpreterInformer>,
    bindings: Arc<BindingInformer>,
    revisions: Arc<RevisionStore>,
    clusters: Arc<ClusterInformer>,
    priority_classes: Arc<SharedCache<i32>>,
    members: Arc<MemberRegistry>,
    works: Arc<WorkStore>,
    generated_objects: Arc<GeneratedObjectStore>,
    claims: Arc<ClaimStore>,
    write_priority: Arc<WritePriority>,
    capacity_reservations: CapacityReservations,
    priority_admission: PriorityAdmission,
    group_locks: GroupLocks,
    generation_reader: GenerationReader,
    queue: Queue<ObjectKey>,
}

pub fn start_controller(resources: &SharedResources) {
    let controller = Arc::new(BindingController {
        hub: resources.hub.clone(),
        hub_identity: resources.hub_identity.clone(),
        options: resources.options,
        metrics: resources.metrics.clone(),
        startup: resources.startup.clone(),
        events: resources.events.clone(),
        templates: resources.informers.templates.clone(),
        policies: resources.informers.policies.clone(),
        overrides: resources.informers.overrides.clone(),
        interpreters: resources.informers.interpreters.clone(),
        bindings: resources.informers.bindings.clone(),
        revisions: resources.informers.revisions.clone(),
        clusters: resources.clusters.clone(),
        priority_classes: resources.informers.priority_classes.clone(),
        members: resources.members.clone(),
        works: resources.works.clone(),
        generated_objects: resources.generated_objects.clone(),
        claims: resources.claims.clone(),
        write_priority: resources.write_priority.clone(),
        capacity_reservations: CapacityReservations::default(),
        priority_admission: PriorityAdmission::default(),
        group_locks: GroupLocks::default(),
        generation_reader: GenerationReader::default(),
        queue: new_namespace_fair_queue(),
    });
    controller.subscribe_to_inputs();
    resources.metrics.register_queue("placement", &controller, |controller| controller.queue.depth());
    resources.runner.start_controller(controller);
}

impl Reconciler for BindingController {
    type Key = ObjectKey;
    type Error = kube::Error;

    fn get_name(&self) -> &str {
        "binding"
    }

    fn get_queue(&self) -> &Queue<ObjectKey> {
        &self.queue
    }

    fn get_worker_count(&self) -> usize {
        32
    }

    async fn reconcile(self: Arc<Self>, key: ObjectKey, _: Instant) -> kube::Result<Next> {
        let mut observation = self.works.observe_inputs(&key);
        match self.reconcile_binding(&key).await {
            Ok(next) => Ok(next),
            Err(Interruption::Request(error)) => Err(error),
            Err(Interruption::Postponed(delay)) => {
                observation.discard();
                Ok(Next::After(delay))
            }
        }
    }
}

/// Why a reconcile has ended without a result.
pub enum Interruption {
    Request(kube::Error),
    /// The work stays outdated, and is computed after this delay.
    Postponed(Duration),
}

impl From<kube::Error> for Interruption {
    fn from(error: kube::Error) -> Self {
        Self::Request(error)
    }
}

impl BindingController {
    async fn reconcile_binding(&self, key: &ObjectKey) -> Result<Next, Interruption> {
        let deletion = self.templates.take_observed_deletion(key);
        let lookup = self.templates.lookup_template(key);
        let result = self.reconcile_template(key, &lookup, deletion.as_ref()).await;
        if let Some(deletion) = deletion
            && (result.is_err() || matches!(lookup, Lookup::Pending))
        {
            self.templates.restore_observed_deletion(key, deletion);
        }
        let next = result?;
        // A change of this template also changes the staged templates that use it.
        self.works.invalidate_all(self.revisions.list_users(key), Priority::High);
        self.revisions.prune_revisions(key, &self.bindings).await?;
        Ok(next)
    }

    async fn reconcile_template(
        &self,
        key: &ObjectKey,
        lookup: &Lookup,
        deletion: Option<&ObservedDeletion>,
    ) -> Result<Next, Interruption> {
        let bindings = BindingSet::load(self, key, lookup).await?;
        if let Some(next) = self.reconcile_if_generated(key, &bindings, lookup).await? {
            return Ok(next);
        }
        let (informer, template) = match lookup {
            Lookup::Pending => return Ok(Next::Done),
            Lookup::Found(informer, template) if !template.terminating => (informer.clone(), template.clone()),
            _ => {
                self.claims.remove_claim_state(key);
                self.priority_admission.remove_pending(key);
                return Ok(self.reconcile_missing_template(key, &bindings, lookup, deletion).await?);
            }
        };
        let mut existing = bindings.merge_with_work(self, key);
        if let Some(binding) = &mut existing {
            binding.set_annotation(well_known::GENERATED_BY, None);
        }
        let current_binding =
            existing.as_ref().filter(|binding| binding.spec.resource.uid.as_ref() == Some(&template.uid));
        let Some(mut claimed) = self.resolve_claim(informer, template, current_binding) else { return Ok(Next::Done) };

        if self.awaits_policy_change(&claimed).await? {
            return Err(Interruption::Postponed(POLICY_POLL_INTERVAL));
        }
        let missing_priority_class = self.check_priority_class(&claimed).filter(|_| {
            existing.is_none() && claimed.dependents.is_empty() && !eligibility::is_auto_propagated(&claimed.template)
        });
        let (mode, claim_metadata) = BindingMode::from_claim(
            &claimed.template,
            claimed.cached_policy.as_deref(),
            existing,
            !claimed.dependents.is_empty(),
        );
        claimed.claim_state.claim_metadata = claim_metadata;
        let next = match mode {
            BindingMode::Independent(_) if missing_priority_class.is_some() => Ok(Next::Done),
            BindingMode::Unbound => {
                self.reconcile_missing_template(key, &bindings, lookup, deletion).await.map_err(Interruption::Request)
            }
            mode => BindingReconcile::new(self, &bindings, &claimed).reconcile_binding(mode).await,
        };

        let ClaimedTemplate { mut claim_state, template, .. } = claimed;
        claim_state.unrecorded_reason = match &next {
            Ok(_) => match missing_priority_class {
                Some(reason) => {
                    let message = format!("{key} waits: {reason}");
                    self.events.warning(template.to_reference().into(), "ApplyPolicyFailed", &message);
                    Some(message)
                }
                None => None,
            },
            Err(Interruption::Request(error)) if !is_race_error(error) => {
                let message = format!("the binding of {key} cannot be written: {}", format_error(error));
                self.events.warning(template.to_reference().into(), "ApplyPolicyFailed", &message);
                Some(message)
            }
            Err(_) => Some(format!("{key} is being propagated")),
        };
        let has_policy_state = claim_state.claim_metadata != ClaimMetadata::default()
            || template.claim_metadata != ClaimMetadata::default()
            || !claim_state.skipped_by.is_empty();
        if has_policy_state {
            self.claims.set_claim_state(key, claim_state);
        } else {
            self.claims.remove_claim_state(key);
        }
        next
    }
}
