//! An immutable set of the configured scripts and webhooks.

use crate::{concurrency_limiter::ConcurrencyLimiter, lua, operations::Interpreter, webhook::Endpoint};
use multicluster::rest::RestClient;
use regatta_crds::interpreter::{
    Operation, ResourceInterpreterCustomization, Target, WebhookConfiguration, WebhookRule,
};
use regatta_propagation::status::observed::SyncError;
use serde_json::Value;
use std::collections::HashMap;

/// One script or webhook.
pub(crate) struct Source {
    /// The name that identifies this source in error messages.
    pub name: String,
    limiter: ConcurrencyLimiter,
    backend: Backend,
}

enum Backend {
    Script(String),
    Webhook(Box<Endpoint>),
    /// A stored configuration that cannot be parsed, with rules for the operations that it may implement.
    Unreadable(Vec<WebhookRule>),
}

impl Source {
    /// `arguments` and the result are those of the operation's Lua function.
    pub async fn call_backend(&self, operation: Operation, arguments: Vec<Value>) -> Result<Vec<Value>, SyncError> {
        let call = async {
            match &self.backend {
                Backend::Script(script) => lua::call_script(script, operation, arguments).await,
                Backend::Webhook(endpoint) => endpoint
                    .call_operation(operation, arguments)
                    .await
                    .map_err(|error| SyncError::transient(error.to_string())),
                Backend::Unreadable(_) => Err(SyncError::permanent("cannot be parsed")),
            }
        };
        self.limiter.run_call(call).await
    }
}

#[derive(Default)]
pub struct Registry {
    /// Differs from the revision of every earlier registry, so it can be part of a cache key.
    pub revision: u64,
    scripts: HashMap<Target, Vec<(Operation, Source)>>,
    webhooks: Vec<Source>,
    unreadable: Vec<Source>,
}

impl Registry {
    /// `customizations` and `configurations` must be sorted by name. `hub` is used to resolve a webhook's Service.
    pub fn new<'a>(
        revision: u64,
        customizations: impl IntoIterator<Item = &'a ResourceInterpreterCustomization>,
        configurations: impl IntoIterator<Item = &'a WebhookConfiguration>,
        hub: Option<&RestClient>,
    ) -> Self {
        let mut registry = Self { revision, ..Self::default() };
        for ResourceInterpreterCustomization { metadata, spec } in customizations {
            let owner = metadata.name.as_deref().unwrap_or_default();
            let scripts = registry.scripts.entry(spec.target.clone()).or_default();
            for (operation, script) in spec.customizations.iter() {
                let name = format!("{} of ResourceInterpreterCustomization {owner}", operation.get_script_names().1);
                let backend = Backend::Script(script.into());
                scripts.push((operation, Source { name, limiter: ConcurrencyLimiter::new(1), backend }));
            }
        }
        for WebhookConfiguration { metadata, webhooks } in configurations {
            let mut webhooks = webhooks.clone();
            webhooks.sort_by(|a, b| a.name.cmp(&b.name));
            registry.webhooks.extend(webhooks.into_iter().map(|webhook| Source {
                name: format!("interpreter webhook {}/{}", metadata.name.as_deref().unwrap_or_default(), webhook.name),
                limiter: ConcurrencyLimiter::new(8),
                backend: Backend::Webhook(Box::new(Endpoint::new(webhook, hub.cloned()))),
            }));
        }
        registry
    }

    /// Makes every operation that `rules` match fail, so that no built-in default replaces the unparsable `name`.
    pub fn add_unreadable(&mut self, name: String, rules: Vec<WebhookRule>) {
        self.unreadable.push(Source { name, limiter: ConcurrencyLimiter::new(1), backend: Backend::Unreadable(rules) });
    }

    pub fn get_interpreter(&self, api_version: &str, kind: &str) -> Interpreter<'_> {
        Interpreter { registry: self, target: Target { api_version: api_version.into(), kind: kind.into() } }
    }

    /// Returns the scripts for `operation` on `target`, or else the first matching webhook. Only `InterpretDependency`
    /// uses more than one script. An unparsable configuration that matches takes precedence.
    pub(crate) fn find_sources(&self, target: &Target, operation: Operation) -> Vec<&Source> {
        let is_blocking = |source: &&Source| match &source.backend {
            Backend::Unreadable(rules) => rules.iter().any(|rule| rule.matches_operation(target, operation)),
            _ => false,
        };
        if let Some(source) = self.unreadable.iter().find(is_blocking) {
            return vec![source];
        }
        let scripts = self
            .scripts
            .get(target)
            .into_iter()
            .flatten()
            .filter(|(script_operation, _)| *script_operation == operation);
        let max_scripts = if operation == Operation::InterpretDependency { usize::MAX } else { 1 };
        let scripts: Vec<_> = scripts.map(|(_, source)| source).take(max_scripts).collect();
        if !scripts.is_empty() {
            return scripts;
        }
        let is_match = |source: &&Source| match &source.backend {
            Backend::Webhook(endpoint) => endpoint.matches_operation(target, operation),
            _ => false,
        };
        self.webhooks.iter().find(is_match).into_iter().collect()
    }
}
