//! A snapshot with the policy indexes and the interpreter registry that are needed to evaluate its templates.

use crate::{
    claim::{self, HubView},
    render::{self, RenderResult, ReplicaVariants},
    snapshot::Snapshot,
};
use multicluster::rest::{ObjectName, RestClient};
use regatta_crds::{
    binding::Binding,
    cluster::Cluster,
    policy::{ANY, ResourceSelector},
};
use regatta_interpreter::Registry;
use regatta_propagation::{
    binding::spec::{self, ClusterPhase},
    kinds::crd::Subresources,
    object_key::{GroupKind, ObjectKey},
    overrides::OverrideIndex,
    policy::claim::{CachedPolicy, ClaimMetadata, PolicyIndex, PolicyMatch},
    status::observed::SyncError,
    template::{
        Template,
        eligibility::{self, Eligibility},
    },
    work::{DesiredWork, TemplateState},
};
use std::sync::Arc;

/// The PriorityClasses that every API server creates.
const SYSTEM_PRIORITY_CLASSES: [&str; 2] = ["system-cluster-critical", "system-node-critical"];

pub fn get_priority_class_kind() -> GroupKind {
    GroupKind::new("scheduling.k8s.io", "PriorityClass")
}

pub struct IndexedSnapshot {
    pub snapshot: Snapshot,
    /// Sorted by name.
    pub clusters: Vec<Arc<Cluster>>,
    pub policies: PolicyIndex,
    pub overrides: OverrideIndex,
    pub registry: Registry,
}

impl HubView for IndexedSnapshot {
    fn is_namespace_terminating(&self, namespace: &str) -> bool {
        self.snapshot
            .templates
            .get(&ObjectKey::from_namespace_name(namespace))
            .is_some_and(|template| template.terminating)
    }

    fn is_version_served(&self, template: &Template, selector: &ResourceSelector) -> bool {
        let kind = &template.key.kind;
        let api_version = &selector.api_version;
        match self.snapshot.crds.get(kind) {
            _ if api_version == ANY => true,
            Some(crd) => crd.get_subresources(api_version).is_some(),
            None => self.snapshot.served_versions.get(kind).is_none_or(|versions| versions.contains(api_version)),
        }
    }

    fn is_cluster_secret(&self, key: &ObjectKey) -> bool {
        let mut secrets = self.clusters.iter().flat_map(|cluster| cluster.spec.iter_secret_refs());
        secrets.any(|secret| secret.namespace == key.namespace && secret.name == key.name)
    }

    fn has_override(&self, name: &ObjectName) -> bool {
        self.snapshot.overrides.contains_key(name)
    }

    fn has_priority_class(&self, name: &str) -> bool {
        SYSTEM_PRIORITY_CLASSES.contains(&name)
            || self.snapshot.templates.contains_key(&ObjectKey::new(get_priority_class_kind(), "", name))
    }
}

impl IndexedSnapshot {
    /// `hub` is used to resolve an interpreter webhook's Service.
    pub fn new(snapshot: Snapshot, hub: Option<&RestClient>) -> Self {
        let mut policies = PolicyIndex::default();
        for cached_policy in snapshot.policies.values() {
            policies.insert(cached_policy);
        }
        let mut overrides = OverrideIndex::default();
        for policy in snapshot.overrides.values() {
            overrides.insert(policy);
        }
        let customizations = snapshot.customizations.values().map(Arc::as_ref);
        let webhooks = snapshot.webhooks.values().map(Arc::as_ref);
        let registry = Registry::new(0, customizations, webhooks, hub);
        Self { clusters: snapshot.clusters.values().cloned().collect(), snapshot, policies, overrides, registry }
    }

    pub fn get_cluster_phase(&self, cluster: &str) -> ClusterPhase {
        ClusterPhase::from_cluster(self.snapshot.clusters.get(cluster).map(Arc::as_ref))
    }

    pub fn get_subresources(&self, template: &Template) -> Option<&Subresources> {
        self.snapshot.crds.get(&template.key.kind)?.get_subresources(&template.api_version)
    }

    pub fn get_eligibility(&self, template: &Template) -> Eligibility {
        claim::get_eligibility(self, template)
    }

    pub(crate) fn find_missing_override<'a>(&self, cached_policy: &'a CachedPolicy) -> Option<&'a String> {
        claim::find_missing_override(cached_policy, |name| self.has_override(name))
    }

    /// Returns the element of `matches` whose policy claims `template`.
    pub fn find_winning_match<'m>(&self, template: &Template, matches: &'m [PolicyMatch]) -> Option<&'m PolicyMatch> {
        let binding = self.snapshot.get_binding(template);
        let bound_claim = binding.and_then(|binding| ClaimMetadata::from_metadata(&binding.metadata).get_policy_ref());
        let current_claim = bound_claim.clone().or_else(|| template.claim_metadata.get_policy_ref());
        let winner =
            claim::select_claim(self, template, matches.to_vec(), current_claim.as_ref(), bound_claim.as_ref())
                .winner?;
        matches.iter().find(|selector_match| {
            Arc::ptr_eq(&selector_match.owner, &winner.owner) && selector_match.selector_index == winner.selector_index
        })
    }

    /// Returns the error that blocks every cluster while one of the claiming policy's `dependentOverrides` is missing.
    fn find_override_blocker(&self, binding: &Binding) -> Option<SyncError> {
        let policy_ref = ClaimMetadata::from_metadata(&binding.metadata).get_policy_ref()?;
        let cached_policy = self.snapshot.policies.get(&ObjectName::new(&policy_ref.namespace, &policy_ref.name))?;
        claim::get_blocked_message(cached_policy, |name| self.has_override(name)).map(SyncError::permanent)
    }

    pub async fn render_clusters(&self, template: &Template, binding: &Binding) -> Vec<(&str, RenderResult)> {
        let variants =
            ReplicaVariants::new(&self.registry, template, self.get_subresources(template), &binding.spec).await;
        let selection = self.overrides.select_policies(template);
        variants.render_clusters(&self.overrides, &selection, &self.clusters, &self.snapshot.hub)
    }

    /// Returns the desired work that the controllers compute for a stored `binding`.
    pub async fn build_desired_work(&self, template: &Arc<Template>, binding: &Arc<Binding>) -> DesiredWork {
        self.build_desired_work_from(template, binding, self.render_clusters(template, binding).await)
    }

    pub fn build_desired_work_from(
        &self,
        template: &Arc<Template>,
        binding: &Arc<Binding>,
        rendered: Vec<(&str, RenderResult)>,
    ) -> DesiredWork {
        let is_active = ClaimMetadata::from_metadata(&binding.metadata).get_policy_ref().is_some()
            || eligibility::is_auto_propagated(template)
            || spec::is_attached(&binding.spec);
        let template_state = if is_active {
            TemplateState::Active(template.clone())
        } else {
            TemplateState::Unclaimed(template.clone())
        };
        let mut work = DesiredWork::new(template.key.clone(), binding.clone(), template_state, &self.snapshot.hub);
        work.cluster_patches = render::collect_patches(rendered);
        if let Some(error) = self.find_override_blocker(binding) {
            work.cluster_patches = binding
                .spec
                .collect_target_names()
                .into_iter()
                .map(|cluster| (cluster.to_owned(), Err(error.clone())))
                .collect();
        }
        work
    }
}
