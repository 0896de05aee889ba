//! Lists the dependencies of a template, and derives a dependency's binding from the bindings of its dependents.
//!
//! A dependent's binding stores its dependencies in an annotation, so the dependency graph is restored after a restart
//! before the first reconcile. A dependency's binding lists its dependents in `spec.requiredBy`.

use crate::{
    binding::spec::{self, ClusterPhase},
    json,
    kinds::pod_spec,
    object_key::{GroupKind, ObjectKey},
    policy::{
        claim::ClaimMetadata,
        selector_index::{HasResourceSelectors, SelectorIndex},
    },
    template::Template,
};
use regatta_crds::{
    binding::{Binding, BindingSpec, DependentBinding, TargetCluster},
    drift::{DriftMode, DriftPolicy},
    names,
    policy::{ConflictResolution, ResourceSelector},
    retention::DataReclaimPolicy,
    well_known,
};
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

/// The maximum number of dependencies per template.
pub const MAX_DEPENDENCIES: usize = 500;
/// Dependents beyond this count are merged into shared `requiredBy` entries, so that the binding of a Secret with
/// thousands of dependents stays within the object size limit.
const MAX_LISTED_DEPENDENTS: usize = 100;
/// Dependents are also merged once the `requiredBy` entries list this many clusters in total.
const MAX_LISTED_CLUSTERS: usize = 3000;

/// Returns the keys of the core objects that `object` refers to, if it has a built-in kind.
pub(crate) fn list_references(key: &ObjectKey, object: &Value) -> Vec<ObjectKey> {
    let spec = &object["spec"];
    let mut references = match (key.kind.as_pair(), pod_spec::get_pod_spec_pointer(&key.kind)) {
        (("networking.k8s.io", "Ingress"), _) => json::get_items(&spec["tls"])
            .iter()
            .filter_map(|tls| Some(("Secret", tls["secretName"].as_str()?)))
            .collect(),
        (_, pointer) => {
            pointer.and_then(|pointer| object.pointer(pointer)).map(pod_spec::list_pod_references).unwrap_or_default()
        }
    };
    for claim in json::get_items(&spec["volumeClaimTemplates"]) {
        references.remove(&("PersistentVolumeClaim", json::get_str(&claim["metadata"]["name"])));
    }
    references
        .into_iter()
        .filter(|(_, name)| !name.is_empty())
        .map(|(kind, name)| ObjectKey::new(GroupKind::new("", kind), &key.namespace, name))
        .collect()
}

/// Returns the dependencies that need no interpreter. `references` is [`Template::references`].
pub fn list_built_in_dependencies(key: &ObjectKey, references: &[ObjectKey]) -> Vec<ResourceSelector> {
    let build_selector = |api_version: &str, kind: &str| ResourceSelector {
        api_version: api_version.into(),
        kind: kind.into(),
        namespace: Some(key.namespace.clone()),
        ..ResourceSelector::default()
    };
    if key.kind.as_pair() == ("multicluster.x-k8s.io", "ServiceImport") {
        let service = format!("derived-{}", key.name);
        let label_selector =
            serde_json::from_value(json!({"matchLabels": {"kubernetes.io/service-name": service}})).ok();
        return vec![
            ResourceSelector { name: Some(service), ..build_selector("v1", "Service") },
            ResourceSelector { label_selector, ..build_selector("discovery.k8s.io/v1", "EndpointSlice") },
        ];
    }
    references
        .iter()
        .map(|reference| ResourceSelector {
            name: Some(reference.name.clone()),
            ..build_selector("v1", &reference.kind.kind)
        })
        .collect()
}

/// Returns true if a template in `namespace` may declare `dependency`: it must select a specific kind, by name or by
/// label, in that namespace.
pub fn is_within_namespace(namespace: &str, dependency: &ResourceSelector) -> bool {
    !namespace.is_empty()
        && dependency.get_namespace().is_none_or(|selected_namespace| selected_namespace == namespace)
        && !dependency.is_wildcard()
        && dependency.get_specificity() > 0
}

/// Parses the dependencies annotation of `binding`, omitting selectors that fail [`is_within_namespace`].
pub fn read_dependencies(binding: &Binding) -> Vec<ResourceSelector> {
    let mut dependencies: Vec<ResourceSelector> = binding
        .get_annotation(well_known::DEPENDENCIES)
        .and_then(|annotation| serde_json::from_str(annotation).ok())
        .unwrap_or_default();
    let namespace = binding.metadata.namespace.as_deref().unwrap_or_default();
    dependencies.retain(|dependency| is_within_namespace(namespace, dependency));
    dependencies
}

/// Stores `dependencies` in an annotation of `binding`, or removes the annotation if there are none.
pub fn write_dependencies(binding: &mut Binding, dependencies: &[ResourceSelector]) {
    let annotation = if dependencies.is_empty() { None } else { Some(json!(dependencies).to_string()) };
    binding.set_annotation(well_known::DEPENDENCIES, annotation);
}

/// Returns the recorded dependencies that must stay listed although `propagateDeps` is off, because the member objects
/// still use them. No interpreter is called in that case, so a custom kind keeps all of them.
pub fn list_still_used(binding: &Binding, template: &Template) -> Vec<ResourceSelector> {
    if binding.spec.propagate_deps == Some(true) {
        return Vec::new();
    }
    let mut dependencies = read_dependencies(binding);
    if has_built_in_references(&template.key.kind) {
        let referenced = list_built_in_dependencies(&template.key, &template.references);
        dependencies.retain(|dependency| referenced.contains(dependency));
    }
    dependencies
}

/// Returns true if [`Template::references`] lists the objects that an object of `kind` uses.
pub fn has_built_in_references(kind: &GroupKind) -> bool {
    pod_spec::get_pod_spec_pointer(kind).is_some() || kind.as_pair() == ("networking.k8s.io", "Ingress")
}

/// Returns true for the kinds that can appear in [`Template::references`] and in revisions.
pub fn may_be_referenced(kind: &GroupKind) -> bool {
    matches!(kind.as_pair(), ("", "ConfigMap" | "Secret" | "PersistentVolumeClaim" | "ServiceAccount"))
}

/// A binding with its parsed, non-empty list of dependencies.
pub struct BindingDependencies {
    pub binding: Arc<Binding>,
    dependencies: Box<[ResourceSelector]>,
}

impl BindingDependencies {
    pub fn from_binding(binding: &Arc<Binding>) -> Option<Self> {
        let dependencies: Box<[ResourceSelector]> = read_dependencies(binding).into();
        if dependencies.is_empty() {
            return None;
        }
        Some(Self { binding: binding.clone(), dependencies })
    }

    /// Returns true if `self` and `other` are equal in all fields that affect the bindings of their dependencies.
    pub fn has_same_requirements(&self, other: &Self) -> bool {
        let get_requirements = |dependent: &Self| {
            let spec = &dependent.binding.spec;
            (
                spec.clusters.clone(),
                spec.retiring.clone(),
                spec.retained.clone(),
                spec.suspension.clone(),
                spec.data_reclaim_policy,
                dependent.propagates_dependencies(),
                spec.conflict_resolution,
                spec.get_drift_mode(),
                dependent.is_preserved(),
            )
        };
        self.dependencies == other.dependencies && get_requirements(self) == get_requirements(other)
    }

    /// Returns false if the template is unclaimed or its policy no longer sets `propagateDeps`.
    fn propagates_dependencies(&self) -> bool {
        self.binding.spec.propagate_deps == Some(true)
            && ClaimMetadata::from_metadata(&self.binding.metadata).get_policy_ref().is_some()
    }

    pub fn is_preserved(&self) -> bool {
        self.binding.spec.preserve_resources_on_deletion == Some(true) || spec::is_orphaned(&self.binding)
    }
}

impl SelectorIndex<BindingDependencies> {
    /// Returns the other bindings that depend on `template`, sorted by namespace and name.
    pub fn find_dependents(&self, template: &Template) -> Vec<Arc<BindingDependencies>> {
        let mut dependents: Vec<_> =
            self.find_matches(&template.key, &template.labels).into_iter().map(|entry| entry.owner).collect();
        dependents.retain(|dependent| ObjectKey::from_binding(&dependent.binding) != template.key);
        dependents.sort_by(|a, b| a.get_namespaced_name().cmp(&b.get_namespaced_name()));
        dependents.dedup_by(|a, b| Arc::ptr_eq(a, b));
        dependents
    }
}

impl HasResourceSelectors for BindingDependencies {
    fn get_namespaced_name(&self) -> (&str, &str) {
        let metadata = &self.binding.metadata;
        (metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
    }

    fn get_selectors(&self) -> &[ResourceSelector] {
        &self.dependencies
    }
}

/// Returns one message per setting that differs between `dependents`. Karmada's users match these messages in Events.
pub fn list_conflicting_settings(dependents: &[(Arc<BindingDependencies>, bool)]) -> Vec<&'static str> {
    let has_conflict = |setting: fn(&BindingSpec) -> bool| {
        let enabled_count = dependents.iter().filter(|(dependent, _)| setting(&dependent.binding.spec)).count();
        0 < enabled_count && enabled_count < dependents.len()
    };
    let mut messages = Vec::new();
    if has_conflict(|spec| spec.conflict_resolution == ConflictResolution::Overwrite) {
        messages.push("ConflictResolution conflicted (Overwrite vs Abort)");
    }
    if has_conflict(|spec| spec.preserve_resources_on_deletion == Some(true)) {
        messages.push("PreserveResourcesOnDeletion conflicted (true vs false)");
    }
    messages
}

/// Updates the fields and labels that the dependency's `binding` inherits from `dependents`, and returns its new
/// `requiredBy` entries. The flag of a dependent is true if its member objects are to be released instead of deleted.
pub fn sync_from_dependents(
    binding: &mut Binding,
    dependents: &[(Arc<BindingDependencies>, bool)],
    get_cluster_phase: impl Fn(&str) -> ClusterPhase,
) -> Vec<DependentBinding> {
    let spec = &mut binding.spec;
    let recorded_clusters: BTreeSet<String> = spec.iter_recorded_clusters().map(str::to_owned).collect();
    let build_entry = |(dependent, preserved): &(Arc<BindingDependencies>, bool)| {
        let (namespace, name) = dependent.get_namespaced_name();
        let dependent_spec = &dependent.binding.spec;
        let propagates_dependencies = dependent.propagates_dependencies();
        let mut names: BTreeSet<&String> = dependent_spec.clusters.iter().map(|target| &target.name).collect();
        // A dependent that is pending removal, is retained or propagates no dependencies keeps the dependency in its
        // recorded clusters, but adds no cluster.
        names.retain(|name| propagates_dependencies || recorded_clusters.contains(*name));
        let retiring = dependent_spec.retiring.iter().map(|entry| &entry.name);
        let retained = dependent_spec.retained.iter().map(|entry| &entry.name);
        names.extend(retiring.chain(retained).filter(|name| recorded_clusters.contains(*name)));
        names.retain(|name| get_cluster_phase(name) == ClusterPhase::Active);
        let is_inactive = |name: &str| {
            !propagates_dependencies
                || dependent_spec.is_suspended_in(name)
                || dependent_spec.get_retained(name).is_some()
        };
        let inactive_in = names.iter().filter(|name| is_inactive(name)).map(|name| (*name).clone()).collect();
        let clusters =
            names.into_iter().map(|name| TargetCluster { name: name.clone(), ..TargetCluster::default() }).collect();
        DependentBinding {
            namespace: Some(namespace.into()),
            name: name.into(),
            clusters,
            preserved: preserved.then_some(true),
            inactive_in,
            delete_data: (dependent_spec.data_reclaim_policy == Some(DataReclaimPolicy::Delete)).then_some(true),
        }
    };
    let mut entries: Vec<_> = dependents.iter().map(build_entry).collect();
    entries.sort_by(|a, b| a.name.cmp(&b.name));

    // A released workload keeps running unmanaged, and still needs the dependency.
    let mut preserved_in: BTreeSet<_> =
        spec.preserved_in.drain(..).filter(|cluster| recorded_clusters.contains(cluster)).collect();
    for previous in spec.required_by.iter().filter(|previous| previous.preserved == Some(true)) {
        let current_clusters =
            entries.iter().find(|entry| entry.name == previous.name).map_or(&[][..], |entry| &entry.clusters);
        for target in &previous.clusters {
            if !current_clusters.contains(target) {
                preserved_in.insert(target.name.clone());
            }
        }
    }
    spec.preserved_in = preserved_in.into_iter().collect();
    if spec.placement.is_none() {
        spec.conflict_resolution = dependents
            .iter()
            .map(|(dependent, _)| dependent.binding.spec.conflict_resolution)
            .max()
            .unwrap_or_default();
        // The dependency gets the drift mode that allows the most writes among its dependents. Their ignored paths
        // refer to their own kinds, so they are not inherited.
        let list_drift_modes = || dependents.iter().map(|(dependent, _)| dependent.binding.spec.get_drift_mode());
        let mode = [DriftMode::ReportOnly, DriftMode::Hold].into_iter().find(|mode| {
            list_drift_modes().all(|dependent_mode| dependent_mode == *mode || dependent_mode == DriftMode::ReportOnly)
        });
        if !dependents.is_empty() {
            spec.drift_policy = mode.map(|mode| Box::new(DriftPolicy { mode, ignored_paths: Vec::new() }));
        }
        spec.preserve_resources_on_deletion = dependents.iter().map(|(_, preserved)| *preserved).max();
    }

    let listed_entries = entries.iter().take(MAX_LISTED_DEPENDENTS).scan(0, |sum, entry| {
        *sum += entry.clusters.len();
        (*sum <= MAX_LISTED_CLUSTERS).then_some(())
    });
    let overflow_entries = entries.split_off(listed_entries.count());
    let labels = binding.metadata.labels.get_or_insert_default();
    labels.retain(|key, _| !key.starts_with(well_known::DEPENDED_BY));
    for (dependent, _) in dependents {
        let (namespace, name) = dependent.get_namespaced_name();
        let id = dependent.binding.metadata.labels.as_ref().and_then(|labels| labels.get(well_known::BINDING_ID));
        let is_listed = entries.binary_search_by(|entry| entry.name.as_str().cmp(name)).is_ok();
        if is_listed && let Some(id) = id {
            labels.insert(names::format_depended_by_label(namespace, name), id.clone());
        }
    }
    for (name, preserved) in [("(others)", None), ("(others, preserved)", Some(true))] {
        let group: Vec<_> = overflow_entries.iter().filter(|entry| entry.preserved == preserved).collect();
        entries.extend(merge_dependents(name, preserved, &group));
    }
    entries
}

/// Merges `group` into one entry named `name`. Returns `None` if `group` lists no cluster.
fn merge_dependents(name: &str, preserved: Option<bool>, group: &[&DependentBinding]) -> Option<DependentBinding> {
    let mut is_inactive_by_cluster = BTreeMap::<&String, bool>::new();
    for dependent in group {
        for target in &dependent.clusters {
            *is_inactive_by_cluster.entry(&target.name).or_insert(true) &= dependent.inactive_in.contains(&target.name);
        }
    }
    if is_inactive_by_cluster.is_empty() {
        return None;
    }
    let mut merged = DependentBinding {
        namespace: None,
        name: name.into(),
        clusters: Vec::new(),
        preserved,
        inactive_in: Vec::new(),
        delete_data: group.iter().all(|dependent| dependent.delete_data == Some(true)).then_some(true),
    };
    for (cluster, is_inactive) in is_inactive_by_cluster {
        merged.clusters.push(TargetCluster { name: cluster.clone(), ..TargetCluster::default() });
        if is_inactive {
            merged.inactive_in.push(cluster.clone());
        }
    }
    Some(merged)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{build_binding, build_deployment, build_template};
    use proptest::prelude::*;
    use regatta_crds::binding::RemovalAction;

    fn build_dependent(name: &str, clusters: &[&str], preserved: bool) -> (Arc<BindingDependencies>, bool) {
        let clusters: Vec<_> = clusters.iter().map(|name| json!({"name": name})).collect();
        let mut binding =
            build_binding(&build_deployment(json!({})), json!({"clusters": clusters, "propagateDeps": true}));
        binding.metadata.name = Some(name.into());
        (Arc::new(BindingDependencies { binding: Arc::new(binding), dependencies: Box::default() }), preserved)
    }

    fn sync_binding(secret: &mut Binding, dependents: &[(Arc<BindingDependencies>, bool)]) {
        let required_by = sync_from_dependents(secret, dependents, |_| ClusterPhase::Active);
        spec::set_targets(&mut secret.spec, vec![], required_by, |_| ClusterPhase::Active);
    }

    #[test]
    fn claim_templates_and_services_are_not_dependencies() {
        let volumes = json!([{"persistentVolumeClaim": {"claimName": "own"}}, {"persistentVolumeClaim": {"claimName": "shared"}}]);
        let stateful_set = json!({"spec": {"template": {"spec": {"volumes": volumes}}, "volumeClaimTemplates": [{"metadata": {"name": "own"}}]}});
        let ingress =
            json!({"spec": {"tls": [{"secretName": "cert"}, {}], "defaultBackend": {"service": {"name": "web"}}}});
        for (template, expected) in [
            (build_template("apps/v1", "StatefulSet", stateful_set), "PersistentVolumeClaim shop/shared"),
            (build_template("networking.k8s.io/v1", "Ingress", ingress), "Secret shop/cert"),
        ] {
            assert_eq!(template.references.iter().map(ObjectKey::to_string).collect::<Vec<_>>(), [expected]);
        }
    }

    #[test]
    fn forged_annotation_cannot_select_outside_its_namespace() {
        let mut forged = build_binding(&build_deployment(json!({})), json!({}));
        let dependencies = json!([
            {"apiVersion": "v1", "kind": "Secret", "namespace": "other", "name": "a"},
            {"apiVersion": "*", "kind": "*", "name": "b"},
            {"apiVersion": "v1", "kind": "Secret"},
            {"apiVersion": "v1", "kind": "Secret", "name": "own"},
        ]);
        write_dependencies(&mut forged, &serde_json::from_value::<Vec<_>>(dependencies).unwrap());
        assert_eq!(
            read_dependencies(&forged).iter().filter_map(ResourceSelector::get_name).collect::<Vec<_>>(),
            ["own"]
        );
    }

    #[test]
    fn merged_dependent_entries_keep_all_clusters() {
        let dependents: Vec<_> = (0..5000)
            .map(|n| build_dependent(&format!("d{n:04}"), &[if n == 4999 { "b" } else { "a" }], false))
            .collect();
        let mut secret = Binding::default();
        sync_binding(&mut secret, &dependents);
        assert_eq!(
            (secret.spec.required_by.len(), secret.spec.collect_target_names()),
            (MAX_LISTED_DEPENDENTS + 1, ["a", "b"].into())
        );
    }

    #[test]
    fn dependent_entries_are_merged_above_the_cluster_limit() {
        let names: Vec<_> = (0..1000).map(|n| format!("cluster-{n:04}")).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let dependents: Vec<_> =
            (0..100).map(|n| build_dependent(&format!("d{n:03}"), &names[..901 + n], false)).collect();
        let mut secret = Binding::default();
        sync_binding(&mut secret, &dependents);
        assert!(json!(secret.spec).to_string().len() < 100_000 && secret.spec.collect_target_names().len() == 1000);
    }

    #[test]
    fn dependency_is_deleted_after_dependent_stops_preserving() {
        let mut secret = Binding::default();
        sync_binding(&mut secret, &[build_dependent("one", &["a"], true)]);
        sync_binding(&mut secret, &[build_dependent("one", &["a"], false)]);
        sync_binding(&mut secret, &[]);
        assert_eq!(secret.spec.retiring[0].action, RemovalAction::Delete);
    }

    proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
            #[test]
            fn result_is_independent_of_dependent_removal_order(
                usages in prop::collection::vec((prop::sample::subsequence(vec!["a", "b", "c"], 0..=3), any::<bool>()), 1..5),
            ) {
                let mut dependents: Vec<_> = usages.iter().enumerate().map(|(n, (clusters, preserves))| build_dependent(&n.to_string(), clusters, *preserves)).collect();
                let mut secret = Binding::default();
                loop {
                    sync_binding(&mut secret, &dependents);
                    let expected_targets = dependents.iter().flat_map(|(dependent, _)| dependent.binding.spec.collect_target_names()).collect::<BTreeSet<_>>();
                    prop_assert_eq!(secret.spec.collect_target_names(), expected_targets);
                    if dependents.pop().is_none() {
                        break;
                    }
                }
                for entry in &secret.spec.retiring {
                    let is_preserved = usages.iter().any(|(clusters, preserves)| *preserves && clusters.contains(&entry.name.as_str()));
                    prop_assert_eq!(entry.action, if is_preserved { RemovalAction::Release } else { RemovalAction::Delete });
                }
            }
        }
}
