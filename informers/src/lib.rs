//! The caches and indexes of a hub's objects. Controllers read them and subscribe to their changes.
//!
//! An informer updates its indexes before it calls its subscribers. Subscribe before the watches start, since existing
//! objects are not replayed.

pub mod bindings;
pub mod identity;
pub mod interpreters;
pub mod metadata;
pub mod overrides;
pub mod policies;
pub mod revisions;
pub mod scoped_caches;
pub mod tasks;
pub mod templates;
pub mod tombstones;

use bindings::BindingInformer;
use interpreters::InterpreterInformer;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use multicluster::{
    cache::SharedCache,
    connection::Connection,
    rest::{ApiType, RestClient},
};
use overrides::OverrideInformer;
use policies::PolicyInformer;
use regatta_crds::taint_policy::ClusterTaintPolicy;
use regatta_propagation::hub_identity::HubIdentity;
use revisions::RevisionStore;
use std::sync::Arc;
use tasks::spawn_watch;
use templates::{TemplateInformerManager, TemplateInformers};
use tokio_util::sync::CancellationToken;
use tombstones::TombstoneStore;

/// The informers that more than one controller needs, or that must have synced before any controller starts.
pub struct HubInformers {
    pub templates: Arc<TemplateInformers>,
    pub policies: Arc<PolicyInformer>,
    pub overrides: Arc<OverrideInformer>,
    pub interpreters: Arc<InterpreterInformer>,
    pub bindings: Arc<BindingInformer>,
    pub tombstones: Arc<TombstoneStore>,
    pub revisions: Arc<RevisionStore>,
    pub taint_policies: Arc<SharedCache<ClusterTaintPolicy>>,
    /// The value of each PriorityClass.
    pub priority_classes: Arc<SharedCache<i32>>,
    template_manager: Arc<TemplateInformerManager>,
}

impl HubInformers {
    pub fn new(hub: &RestClient, hub_identity: Arc<HubIdentity>) -> Self {
        let templates = TemplateInformers::new();
        let policies = PolicyInformer::new();
        let bindings = BindingInformer::new(hub.clone());
        let parse_priority = |json: &str, _: Option<&i32>| Ok(serde_json::from_str::<PriorityClass>(json)?.value);
        Self {
            template_manager: TemplateInformerManager::new(hub, hub_identity, &templates, &policies, &bindings),
            templates,
            policies,
            overrides: OverrideInformer::new(),
            interpreters: InterpreterInformer::new(hub.clone()),
            bindings,
            tombstones: Arc::new(TombstoneStore::new(hub.clone())),
            revisions: RevisionStore::new(hub.clone()),
            taint_policies: Arc::new(SharedCache::new(ApiType::of::<ClusterTaintPolicy>(), |json, _| {
                serde_json::from_str(json)
            })),
            priority_classes: Arc::new(SharedCache::new(ApiType::of::<PriorityClass>(), parse_priority)),
        }
    }

    /// Starts one task per informer, which runs until `cancellation` is cancelled.
    pub fn start_watches(&self, hub: &Connection, cancellation: &CancellationToken) {
        spawn_watch(cancellation, &self.policies, hub, |informer, hub| async move { informer.run_watch(&hub).await });
        spawn_watch(cancellation, &self.overrides, hub, |informer, hub| async move { informer.run_watch(&hub).await });
        spawn_watch(
            cancellation,
            &self.interpreters,
            hub,
            |informer, hub| async move { informer.run_watch(&hub).await },
        );
        spawn_watch(cancellation, &self.bindings, hub, |informer, hub| async move { informer.run_watch(&hub).await });
        spawn_watch(cancellation, &self.tombstones, hub, |informer, hub| async move { informer.run_watch(&hub).await });
        spawn_watch(cancellation, &self.revisions, hub, |informer, hub| async move { informer.run_watch(&hub).await });
        spawn_watch(cancellation, &self.taint_policies, hub, |cache, hub| async move { cache.run_watch(&hub).await });
        spawn_watch(cancellation, &self.priority_classes, hub, |cache, hub| async move { cache.run_watch(&hub).await });
        spawn_watch(cancellation, &self.templates, hub, |informers, hub| async move {
            informers.crds.run_watch(&hub).await
        });
        spawn_watch(cancellation, &self.template_manager, hub, |manager, hub| manager.run(hub, cancellation.clone()));
    }

    /// Waits for every cache but those of templates, whose kinds depend on the others.
    pub async fn wait_until_synced(&self) {
        tokio::join!(
            self.policies.wait_until_synced(),
            self.overrides.wait_until_synced(),
            self.interpreters.wait_until_synced(),
            self.bindings.wait_until_synced(),
            self.tombstones.wait_until_synced(),
            self.revisions.wait_until_synced(),
            self.taint_policies.wait_until_synced(),
            self.priority_classes.wait_until_synced(),
            self.templates.crds.wait_until_synced(),
        );
    }
}
