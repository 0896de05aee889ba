//! The caches of interpreter customizations and webhook configurations, and the registry that is built from them.

use multicluster::{
    cache::{ObjectChange, SharedCache},
    connection::Connection,
    rest::{ApiType, RestClient},
    subscribers::Subscribers,
};
use parking_lot::Mutex;
use regatta_crds::{
    interpreter::{ResourceInterpreterCustomization as Customization, Target, WebhookConfiguration, WebhookRule},
    split_api_version,
};
use regatta_interpreter::Registry;
use regatta_propagation::{
    json,
    object_key::{GroupKind, ObjectKey},
};
use serde::Deserialize;
use std::sync::Arc;

/// A stored interpreter that cannot be parsed, with the operations and kinds that it may be meant to handle.
struct UnparsableInterpreter {
    name: String,
    rules: Vec<WebhookRule>,
}

/// The kinds whose interpreters have changed.
pub enum InterpreterChange {
    Kinds(Vec<GroupKind>),
    AnyKind,
}

impl InterpreterChange {
    pub fn affects(&self, key: &ObjectKey) -> bool {
        match self {
            Self::Kinds(kinds) => kinds.contains(&key.kind),
            Self::AnyKind => true,
        }
    }
}

pub struct InterpreterInformer {
    /// Resolves the Services of webhooks.
    hub: RestClient,
    customizations: SharedCache<Result<Customization, UnparsableInterpreter>>,
    configurations: SharedCache<Result<WebhookConfiguration, UnparsableInterpreter>>,
    registry: Mutex<Arc<Registry>>,
    pub changes: Subscribers<InterpreterChange>,
}

/// Covers every operation on `target`, or on every kind if the target is unknown.
fn build_rule(target: Option<Target>) -> WebhookRule {
    let (group, version) = target.as_ref().map_or(("*", "*"), |target| split_api_version(&target.api_version));
    let kind = target.as_ref().map_or("*", |target| &target.kind);
    let [operations, api_groups, api_versions, kinds] = ["*", group, version, kind].map(|entry| vec![entry.to_owned()]);
    WebhookRule { operations, api_groups, api_versions, kinds }
}

fn parse_customization(object_json: &str) -> serde_json::Result<Result<Customization, UnparsableInterpreter>> {
    #[derive(Deserialize)]
    struct Scope {
        target: Target,
    }
    let metadata = json::parse_metadata(object_json)?;
    Ok(match json::parse_field(object_json, "spec") {
        Ok(spec) => Ok(Customization { metadata, spec }),
        Err(_) => Err(UnparsableInterpreter {
            name: format!("ResourceInterpreterCustomization {}", metadata.name.unwrap_or_default()),
            rules: vec![build_rule(json::parse_field(object_json, "spec").ok().map(|scope: Scope| scope.target))],
        }),
    })
}

fn parse_configuration(object_json: &str) -> serde_json::Result<Result<WebhookConfiguration, UnparsableInterpreter>> {
    #[derive(Deserialize)]
    struct Scope {
        #[serde(default)]
        rules: Vec<WebhookRule>,
    }
    let metadata = json::parse_metadata(object_json)?;
    Ok(match json::parse_field(object_json, "webhooks") {
        Ok(webhooks) => Ok(WebhookConfiguration { metadata, webhooks }),
        Err(_) => Err(UnparsableInterpreter {
            name: format!("{} {}", WebhookConfiguration::KIND, metadata.name.unwrap_or_default()),
            rules: match json::parse_field::<Vec<Scope>>(object_json, "webhooks") {
                Ok(scopes) => scopes.into_iter().flat_map(|scope| scope.rules).collect(),
                Err(_) => vec![build_rule(None)],
            },
        }),
    })
}

fn list_affected_kinds(change: &ObjectChange<Result<Customization, UnparsableInterpreter>>) -> InterpreterChange {
    let mut kinds = Vec::new();
    for parsed in change.iter_versions() {
        let Ok(Customization { spec, .. }) = parsed.as_ref() else { return InterpreterChange::AnyKind };
        kinds.push(GroupKind::from_api_version(&spec.target.api_version, &spec.target.kind));
    }
    InterpreterChange::Kinds(kinds)
}

impl InterpreterInformer {
    pub fn new(hub: RestClient) -> Arc<Self> {
        let configuration_api = regatta_interpreter::get_webhook_configuration_api();
        let informer = Arc::new(Self {
            hub,
            customizations: SharedCache::new(ApiType::of::<Customization>(), |json, _| parse_customization(json)),
            configurations: SharedCache::new(configuration_api, |json, _| parse_configuration(json)),
            registry: Mutex::default(),
            changes: Subscribers::default(),
        });
        informer.customizations.subscribe(&informer, |informer, change| {
            informer.rebuild_registry();
            informer.changes.notify(&list_affected_kinds(change));
        });
        informer.configurations.subscribe(&informer, |informer, _| {
            informer.rebuild_registry();
            informer.changes.notify(&InterpreterChange::AnyKind);
        });
        informer
    }

    pub async fn run_watch(&self, hub: &Connection) {
        tokio::join!(self.customizations.run_watch(hub), self.configurations.run_watch(hub));
    }

    pub async fn wait_until_synced(&self) {
        tokio::join!(self.customizations.wait_until_synced(), self.configurations.wait_until_synced());
    }

    pub fn get_registry(&self) -> Arc<Registry> {
        self.registry.lock().clone()
    }

    fn rebuild_registry(&self) {
        let mut registry = self.registry.lock();
        let customizations = self.customizations.list();
        let configurations = self.configurations.list();
        let mut rebuilt = Registry::new(
            registry.revision + 1,
            customizations.iter().flat_map(Arc::as_ref),
            configurations.iter().flat_map(Arc::as_ref),
            Some(&self.hub),
        );
        let unreadable_scripts = customizations.iter().filter_map(|parsed| parsed.as_ref().as_ref().err());
        let unreadable_webhooks = configurations.iter().filter_map(|parsed| parsed.as_ref().as_ref().err());
        for UnparsableInterpreter { name, rules } in unreadable_scripts.chain(unreadable_webhooks) {
            rebuilt.add_unreadable(name.clone(), rules.clone());
        }
        *registry = Arc::new(rebuilt);
    }
}
