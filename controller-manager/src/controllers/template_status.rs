//! Aggregates the statuses of a template's member objects into the template's status.

use crate::{
    members::{MemberRegistry, PENDING_STATUS_REQUEUE, StatusTriggers},
    resources::SharedResources,
    runtime::{
        new_namespace_fair_queue,
        write_priority::{WritePriority, wait_for_write_gap},
    },
    state::{
        aggregations::{AggregationState, AggregationStore},
        works::{VersionedWork, WorkStore},
    },
};
use jiff::Timestamp;
use multicluster::{
    error::{format_error, get_status_code},
    queue::{Next, Priority, Queue},
    reconciler::Reconciler,
    rest::RestClient,
};
use regatta_crds::interpreter::Operation;
use regatta_informers::{
    interpreters::InterpreterInformer,
    metadata::to_object_name,
    templates::{Lookup, TemplateInformer, TemplateInformers},
};
use regatta_interpreter::Interpreter;
use regatta_propagation::{
    kinds::replicas,
    object_key::ObjectKey,
    status::{
        aggregation::{self, AggregationInputs, autoscaler_v1::get_status_version},
        observed::{ObservedStatus, SyncError},
    },
    template::Template,
};
use serde_json::{Value, json};
use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};
use tokio::time::Instant;

struct TemplateStatusController {
    hub: RestClient,
    templates: Arc<TemplateInformers>,
    interpreters: Arc<InterpreterInformer>,
    members: Arc<MemberRegistry>,
    status_triggers: Arc<StatusTriggers>,
    works: Arc<WorkStore>,
    aggregations: Arc<AggregationStore>,
    write_priority: Arc<WritePriority>,
    queue: Queue<ObjectKey>,
}

pub fn start_controller(resources: &SharedResources) {
    let controller = Arc::new(TemplateStatusController {
        hub: resources.hub.clone(),
        templates: resources.informers.templates.clone(),
        interpreters: resources.informers.interpreters.clone(),
        members: resources.members.clone(),
        status_triggers: resources.status_triggers.clone(),
        works: resources.works.clone(),
        aggregations: resources.aggregations.clone(),
        write_priority: resources.write_priority.clone(),
        queue: new_namespace_fair_queue(),
    });
    resources.status_triggers.subscribers.subscribe(&controller, |controller, trigger| {
        controller.queue.add_after(trigger.key.clone(), Priority::High, trigger.delay);
    });
    resources.works.changes.subscribe(&controller, |controller, change| {
        if change.new.is_none() {
            controller.aggregations.remove_state(&change.key);
        }
    });
    resources.metrics.register_queue("roll_up", &controller, |controller| controller.queue.depth());
    resources.runner.start_controller(controller);
}

impl Reconciler for TemplateStatusController {
    type Key = ObjectKey;
    type Error = kube::Error;

    fn get_name(&self) -> &str {
        "template_status"
    }

    fn get_queue(&self) -> &Queue<ObjectKey> {
        &self.queue
    }

    fn get_worker_count(&self) -> usize {
        self.write_priority.get_status_worker_count(16)
    }

    async fn reconcile(self: Arc<Self>, key: ObjectKey, due: Instant) -> kube::Result<Next> {
        self.reconcile_template_status(&key, due).await
    }
}

async fn build_status_patch(
    interpreter: &Interpreter<'_>,
    work: &VersionedWork,
    template: &Template,
    observed_statuses: &[ObservedStatus],
) -> Result<Option<Value>, SyncError> {
    if !interpreter.supports_operation(Operation::AggregateStatus) {
        let replica_status = work.binding.spec.replica_status;
        return Ok(aggregation::aggregate_status(&AggregationInputs {
            template,
            observed_statuses,
            subresources: work.get_subresources(),
            replica_status,
            has_unscheduled_replicas: work.binding.spec.has_unassigned_replicas(),
            now: Timestamp::now(),
        }));
    }
    let items: Vec<_> = observed_statuses.iter().map(|observed_status| observed_status.to_status_item(work)).collect();
    Ok(interpreter
        .aggregate_status(&template.to_hub_object(), &items)
        .await?
        .and_then(|status| aggregation::build_status_patch(template, &status)))
}

impl TemplateStatusController {
    /// Sets the template's replica count to the sum of the counts that the members' autoscalers have set.
    async fn sync_autoscaled_replicas(
        &self,
        work: &VersionedWork,
        informer: &TemplateInformer,
        template: &Template,
    ) -> kube::Result<()> {
        let total = self.members.get_autoscaled_replicas(work).map(|replica_counts| replica_counts.iter().sum::<i64>());
        let total = total.filter(|total| *total > 0 && Some(*total) != work.binding.spec.replicas.map(i64::from));
        if let Some((total, pointer)) = total.zip(replicas::get_scale_pointer(&work.key.kind, work.get_subresources()))
        {
            let mut patch = pointer
                .rsplit('/')
                .filter(|field| !field.is_empty())
                .fold(json!(total), |inner, field| json!({field: inner}));
            patch["metadata"] = json!({"resourceVersion": template.resource_version});
            let response = self.hub.patch(&informer.api.object_path(&to_object_name(&work.key)), &patch).await?;
            informer.cache.insert_write_response(&response);
        }
        Ok(())
    }

    async fn reconcile_template_status(&self, key: &ObjectKey, due: Instant) -> kube::Result<Next> {
        let has_status = |work: &VersionedWork| {
            let is_scripted = || {
                self.interpreters
                    .get_registry()
                    .get_interpreter(&work.binding.spec.resource.api_version, &key.kind.kind)
                    .supports_operation(Operation::AggregateStatus)
            };
            work.get_template().is_some()
                && (aggregation::has_aggregator(&key.kind, work.get_subresources())
                    || (work.get_subresources().is_none() && is_scripted()))
        };
        if !self.works.get(key).is_some_and(|work| has_status(&work)) {
            return Ok(self.store_aggregation_state(key, AggregationState::default()));
        }
        wait_for_write_gap(&[&self.write_priority.delivery], due).await;
        let _permits = self.status_triggers.acquire_permits(key).await;
        let Some(work) = self.works.get(key) else { return Ok(Next::Done) };
        let resource = &work.binding.spec.resource;
        let Lookup::Found(informer, template) =
            self.templates.get_informer_state(&resource.api_version, &resource.kind).lookup_template(key)
        else {
            return Ok(Next::Done);
        };
        if !work
            .get_template()
            .is_some_and(|work_template| work_template.uid == template.uid && work_template.hash == template.hash)
        {
            // The binding controller has not reconciled this version yet. It enqueues this key when it has.
            return Ok(Next::Done);
        }
        let Some(mut observed_statuses) = self.members.list_observed_statuses(&work) else {
            return Ok(PENDING_STATUS_REQUEUE);
        };
        for observed_status in &mut observed_statuses {
            observed_status.mark_outdated_revision(&work);
        }
        self.sync_autoscaled_replicas(&work, &informer, &template).await?;
        let registry = self.interpreters.get_registry();
        let interpreter = registry.get_interpreter(&resource.api_version, &resource.kind);
        let hash_inputs = |template: &Template| {
            if !interpreter.supports_operation(Operation::AggregateStatus) {
                return None;
            }
            let items: Vec<_> =
                observed_statuses.iter().map(|observed_status| observed_status.to_status_item(&work)).collect();
            let mut hasher = DefaultHasher::new();
            (registry.revision, &template.hash, template.generation, template.get_status(), json!(items))
                .hash(&mut hasher);
            Some(hasher.finish())
        };
        let mut input_hash = hash_inputs(&template);
        if input_hash.is_some() && self.aggregations.get_state(key).input_hash == input_hash {
            return Ok(Next::Done);
        }
        let failure = match build_status_patch(&interpreter, &work, &template, &observed_statuses).await {
            Ok(Some(status)) => {
                let mut api = informer.api.clone();
                let other_version = get_status_version(&key.kind, &informer.api.version);
                if let Some(version) = other_version {
                    api.version = version.into();
                }
                let path = format!("{}/status", api.object_path(&to_object_name(key)));
                match self.hub.patch(&path, &json!({"metadata": {"uid": template.uid}, "status": status})).await {
                    Ok(response) => {
                        if other_version.is_none() {
                            informer.cache.insert_write_response(&response);
                        }
                        self.write_priority.aggregation.record_write();
                        let updated_template = informer.cache.get(&to_object_name(key));
                        input_hash = updated_template
                            .filter(|updated_template| updated_template.generation == template.generation)
                            .and_then(|updated_template| hash_inputs(&updated_template));
                        None
                    }
                    Err(error) if matches!(get_status_code(&error), Some(400 | 422)) => {
                        Some(SyncError::permanent(format!("the hub rejects its status: {}", format_error(&error))))
                    }
                    Err(error) => return Err(error),
                }
            }
            result => result.err(),
        };
        Ok(self.store_aggregation_state(key, AggregationState { input_hash, failure }))
    }

    /// Stores `state`, and returns a retry if its failure is transient.
    fn store_aggregation_state(&self, key: &ObjectKey, mut state: AggregationState) -> Next {
        let is_transient = state.failure.as_ref().is_some_and(|failure| !failure.permanent);
        if is_transient {
            state.input_hash = None;
        }
        self.aggregations.set_state(key, state);
        if is_transient { Next::Retry } else { Next::Done }
    }
}
