//! Determines a template's replica count, resource requirements and dependencies.

use regatta_crds::{
    binding::{Binding, Component, ReplicaRequirements},
    placement::Placement,
    policy::ResourceSelector,
};
use regatta_interpreter::{Interpreter, Registry, Replicas};
use regatta_propagation::{
    binding::dependencies, kinds::crd::Subresources, status::observed::SyncError, template::Template,
};
use std::sync::Arc;

/// The interpreter results for one version of a template. A field is `None` if no script or webhook was called for it.
#[derive(Default, PartialEq)]
struct InterpreterResults {
    replicas: Option<Replicas>,
    components: Option<Vec<Component>>,
    dependencies: Option<Vec<ResourceSelector>>,
}

pub struct WorkloadInfo {
    /// The template's UID and hash, the registry's revision, and whether dependencies were requested.
    cache_key: (String, String, u64, bool),
    results: Result<InterpreterResults, SyncError>,
    is_template_unreadable: bool,
}

async fn call_interpreter(
    interpreter: &Interpreter<'_>,
    template: &Template,
    include_dependencies: bool,
) -> Result<InterpreterResults, SyncError> {
    let build_object = || template.to_hub_object();
    Ok(InterpreterResults {
        replicas: interpreter.interpret_replicas(build_object).await?,
        components: interpreter.interpret_components(build_object).await?,
        dependencies: if include_dependencies { interpreter.interpret_dependencies(build_object).await? } else { None },
    })
}

impl WorkloadInfo {
    /// Returns `None` for a readable template to which no script or webhook applies. `cached` is a previous result,
    /// which is returned if it is still valid.
    pub async fn interpret(
        registry: &Registry,
        template: &Template,
        binding: &Binding,
        cached: Option<&Arc<Self>>,
    ) -> Option<Arc<Self>> {
        let include_dependencies = binding.spec.propagate_deps == Some(true);
        let cache_key = (template.uid.clone(), template.hash.clone(), registry.revision, include_dependencies);
        if let Some(error) = template.get_read_error() {
            return Some(Arc::new(Self { cache_key, results: Err(error), is_template_unreadable: true }));
        }
        let is_reusable = |cached: &&Arc<Self>| {
            cached.cache_key == cache_key
                && !cached.is_template_unreadable
                && cached.get_error().is_none_or(|error| error.permanent)
        };
        if let Some(cached) = cached.filter(is_reusable) {
            return Some(cached.clone());
        }
        let interpreter = registry.get_interpreter(&template.api_version, &template.key.kind.kind);
        let results = call_interpreter(&interpreter, template, include_dependencies).await;
        if results == Ok(InterpreterResults::default()) {
            return None;
        }
        Some(Arc::new(Self { cache_key, results, is_template_unreadable: false }))
    }

    pub fn get_error(&self) -> Option<&SyncError> {
        self.results.as_ref().err()
    }

    /// Returns the reason of the condition that reports [`Self::get_error`].
    pub fn get_error_reason(&self) -> &'static str {
        if self.is_template_unreadable { "TemplateUnreadable" } else { "InterpretFailed" }
    }
}

/// Sets the replica count, requirements and components in `binding`. Returns the dependencies in two lists: those that
/// may be propagated, and those outside the template's namespace. `workload_info` must not have an error.
pub fn record_in_binding(
    template: &Template,
    subresources: Option<&Subresources>,
    workload_info: Option<&WorkloadInfo>,
    binding: &mut Binding,
) -> (Vec<ResourceSelector>, Vec<ResourceSelector>) {
    let default_results = InterpreterResults::default();
    let results =
        workload_info.and_then(|workload_info| workload_info.results.as_ref().ok()).unwrap_or(&default_results);
    let spec = &mut binding.spec;
    spec.components = results.components.clone().unwrap_or_default();
    (spec.replicas, spec.replica_requirements) = match &results.replicas {
        Some(Replicas { replicas, requirements }) => {
            let with_namespace = |requirements| {
                Box::new(ReplicaRequirements { namespace: Some(template.key.namespace.clone()), ..requirements })
            };
            (Some(*replicas), requirements.clone().map(with_namespace))
        }
        // The requirements are omitted if they do not affect placement, so that editing a pod's requests causes no
        // binding write before delivery.
        None if !spec.placement.as_deref().is_some_and(Placement::depends_on_capacity) => {
            (template.get_replica_count(subresources), None)
        }
        None => {
            let build_requirements =
                |pod| Box::new(ReplicaRequirements { pod, namespace: Some(template.key.namespace.clone()) });
            (
                template.get_replica_count(subresources),
                template.replicas.and_then(|_| template.get_pod_requirements()).map(build_requirements),
            )
        }
    };
    if spec.propagate_deps != Some(true) {
        return Default::default();
    }
    let selectors = results
        .dependencies
        .clone()
        .unwrap_or_else(|| dependencies::list_built_in_dependencies(&template.key, &template.references));
    selectors.into_iter().partition(|dependency| dependencies::is_within_namespace(&template.key.namespace, dependency))
}
