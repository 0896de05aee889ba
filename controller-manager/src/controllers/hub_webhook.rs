//! Decides which webhooks and admission policies are active on the hub. If the hub serves MutatingAdmissionPolicy, a
//! new webhook is stored as pending, and is inactive until this controller activates it. Otherwise it is active until
//! this controller deactivates it, so the controller has its own work queue, which no burst of templates delays.

use crate::resources::SharedResources;
use k8s_openapi::api::core::v1::Service;
use multicluster::{
    events::Recorder,
    queue::{Next, Priority, Queue},
    reconciler::Reconciler,
    rest::{RestClient, build_path, parse_response},
};
use regatta_crds::policy::ANY;
use regatta_informers::{
    metadata::to_object_name,
    policies::{PolicyInformer, affects_claims},
    templates::{Lookup, TemplateChange, TemplateInformers},
};
use regatta_propagation::{
    object_key::{GroupKind, ObjectKey},
    policy::{claim, selector_index::HasResourceSelectors},
    template::{eligibility, hub_deactivation},
};
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// The requeue while a webhook's Service does not exist.
const REQUEUE: Next = Next::After(Duration::from_secs(2));

struct HubWebhookController {
    hub: RestClient,
    events: Arc<Recorder>,
    templates: Arc<TemplateInformers>,
    policies: Arc<PolicyInformer>,
    queue: Queue<ObjectKey>,
}

pub fn start_controller(resources: &SharedResources) {
    let controller = Arc::new(HubWebhookController {
        hub: resources.hub.clone(),
        events: resources.events.clone(),
        templates: resources.informers.templates.clone(),
        policies: resources.informers.policies.clone(),
        queue: Queue::default(),
    });
    controller.templates.changes.subscribe(&controller, |controller, change| match change {
        TemplateChange::Object { new: Some(template), .. } if template.has_active_hooks => {
            controller.queue.add(template.key.clone(), Priority::High);
        }
        TemplateChange::Kind(kind) if kind.group == hub_deactivation::ADMISSION_GROUP => {
            controller.enqueue_active_hooks()
        }
        _ => {}
    });
    controller.policies.subscribe(&controller, |controller, change| {
        let mut scopes = change.iter_versions().flat_map(|cached_policy| cached_policy.iter_scopes());
        if affects_claims(change)
            && scopes.any(|scope| [ANY, hub_deactivation::ADMISSION_GROUP].contains(&scope.kind.group.as_str()))
        {
            controller.enqueue_active_hooks();
        }
    });
    resources.metrics.register_queue("disarming", &controller, |controller| controller.queue.depth());
    resources.runner.start_controller(controller);
}

impl Reconciler for HubWebhookController {
    type Key = ObjectKey;
    type Error = kube::Error;

    fn get_name(&self) -> &str {
        "hub_webhook"
    }

    fn get_queue(&self) -> &Queue<ObjectKey> {
        &self.queue
    }

    fn get_worker_count(&self) -> usize {
        4
    }

    async fn reconcile(self: Arc<Self>, key: ObjectKey, _: Instant) -> kube::Result<Next> {
        self.reconcile_hub_webhook(&key).await
    }
}

impl HubWebhookController {
    fn enqueue_active_hooks(&self) {
        let scope = ObjectKey::new(GroupKind::new(hub_deactivation::ADMISSION_GROUP, ANY), "", "");
        for template in self.templates.list_in_scope(&scope) {
            if template.has_active_hooks {
                self.queue.add(template.key.clone(), Priority::High);
            }
        }
    }

    /// Deactivates a webhook if a policy propagates it, or if it calls a Service that can have no pods. Any other webhook
    /// is meant for the hub, and is activated. A pending webhook stays pending while its Service does not exist.
    async fn reconcile_hub_webhook(&self, key: &ObjectKey) -> kube::Result<Next> {
        let Lookup::Found(informer, template) = self.templates.lookup_template(key) else { return Ok(Next::Done) };
        if !template.has_active_hooks || template.origin == eligibility::Origin::ControlPlane {
            return Ok(Next::Done);
        }
        let is_propagated = claim::select_policy(
            &self.policies.list_matching(&template),
            eligibility::get_eligibility(&template, false),
            None,
        )
        .is_some();
        let path = informer.api.object_path(&to_object_name(key));
        let mut object: Value = parse_response(&self.hub.get(&path).await?)?;
        let mut next = Next::Done;
        let mut is_changed = false;
        let mut has_deactivated = false;
        for webhook in hub_deactivation::list_active_hooks(&key.kind, &mut object) {
            let service = &webhook["clientConfig"]["service"];
            let is_hub_webhook = match service["namespace"].as_str().zip(service["name"].as_str()) {
                _ if is_propagated => false,
                Some((namespace, name)) => {
                    match self.hub.get_opt::<Value>(&build_path::<Service>(namespace, name)).await? {
                        Some(service) => hub_deactivation::is_service_routable(&service),
                        None => {
                            next = REQUEUE;
                            continue;
                        }
                    }
                }
                None => true,
            };
            if !is_hub_webhook {
                hub_deactivation::deactivate_hook(webhook);
                is_changed = true;
                has_deactivated = true;
            } else if hub_deactivation::is_pending(webhook) {
                hub_deactivation::activate_hook(webhook);
                is_changed = true;
            }
        }
        if is_changed {
            let field = if object["webhooks"].is_array() { "webhooks" } else { "spec" };
            let patch =
                json!({"metadata": {"resourceVersion": object["metadata"]["resourceVersion"]}, field: object[field]});
            informer.cache.insert_write_response(&self.hub.patch(&path, &patch).await?);
        }
        if has_deactivated {
            let message = format!("{key} no longer acts on the hub; members get it as it was written");
            tracing::info!(message);
            self.events.normal_unthrottled(template.to_reference().into(), "MadeInert", &message);
        }
        Ok(next)
    }
}
