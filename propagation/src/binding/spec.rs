//! Updates a binding's metadata and spec from its template, its policy and the scheduling result.
//!
//! The binding records every cluster that may contain a member object. A cluster is recorded before the first write to
//! it, and no function here removes it from the binding while its Cluster object exists.

use crate::{
    binding::replica_migration,
    member_object::data_retention,
    object_key::ObjectKey,
    policy::claim::{CachedPolicy, ClaimMetadata},
    template::Template,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use regatta_crds::{
    binding::{
        Binding, BindingSpec, BindingSuspension, DependentBinding, PendingRemoval, RemovalAction, TargetCluster,
        WorkloadAffinityGroups,
    },
    cluster::Cluster,
    names,
    placement::{Placement, WorkloadGroup},
    policy::{DEFAULT_SCHEDULER, PolicySpec},
    taint::Toleration,
    well_known,
};
use ring::digest;
use std::collections::BTreeSet;

/// The lifecycle phase of a Cluster object on the hub.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClusterPhase {
    Active,
    /// The cluster is being unjoined. The action applies to its member objects.
    Terminating(RemovalAction),
    Deleted,
}

impl ClusterPhase {
    pub fn from_cluster(cluster: Option<&Cluster>) -> Self {
        match cluster {
            None => Self::Deleted,
            Some(cluster) if !cluster.is_terminating() => Self::Active,
            Some(cluster) if cluster.is_purge_requested() => Self::Terminating(RemovalAction::Delete),
            Some(_) => Self::Terminating(RemovalAction::Release),
        }
    }
}

/// Returns a UUID that depends only on `seed`, so that recreating a binding changes no member object.
pub fn derive_uuid(seed: &str) -> String {
    let mut bytes = [0; 16];
    bytes.copy_from_slice(&digest::digest(&digest::SHA256, seed.as_bytes()).as_ref()[..16]);
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}

/// Returns the UID and permanent ID of the Work for `template_uid` in `cluster`.
pub fn derive_work_uid(template_uid: &str, cluster: &str) -> String {
    derive_uuid(&format!("{template_uid}/{cluster}"))
}

/// Yields the possible names of the binding for `key`, in order of preference.
pub fn iter_candidate_names(key: &ObjectKey) -> impl Iterator<Item = String> {
    let hashed = (0..).map(|attempt| names::format_hashed_name(&key.kind.group, &key.kind.kind, &key.name, attempt));
    names::format_plain_binding_name(&key.kind.kind, &key.name).into_iter().chain(hashed)
}

/// Returns the reason why `binding` must be ignored, if any. A user with write permission in a namespace can store
/// arbitrary bindings there.
pub fn find_boundary_violation(binding: &Binding, kind_is_namespaced: Option<bool>) -> Option<&'static str> {
    let binding_namespace = binding.metadata.namespace.as_deref().unwrap_or_default();
    let resource = &binding.spec.resource;
    if resource.namespace.as_deref().unwrap_or_default() != binding_namespace {
        Some("spec.resource.namespace must be the binding's own namespace")
    } else if kind_is_namespaced.is_some_and(|namespaced| namespaced == binding_namespace.is_empty()) {
        Some("a ResourceBinding is for a namespaced kind, and a ClusterResourceBinding for a cluster-scoped one")
    } else if matches!(resource.name.as_str(), "" | "." | "..") || resource.name.contains(['/', '%']) {
        Some("spec.resource.name must be the name of an object")
    } else {
        None
    }
}

/// Returns true if `binding` and `other` are equal except for their status and server-populated metadata.
pub fn is_equivalent_binding(binding: &Binding, other: &Binding) -> bool {
    let (a, b) = (&binding.metadata, &other.metadata);
    binding.spec == other.spec
        && a.labels.iter().flatten().eq(b.labels.iter().flatten())
        && a.annotations.iter().flatten().eq(b.annotations.iter().flatten())
        && (&a.finalizers, &a.owner_references) == (&b.finalizers, &b.owner_references)
}

/// Sets the fields of `binding` that derive from `template`. `crd_uid` is the UID of the CRD of a custom kind.
pub fn sync_from_template(binding: &mut Binding, template: &Template, crd_uid: Option<&str>) {
    let key = &template.key;
    let metadata = &mut binding.metadata;
    let scope = well_known::get_scope_keys(&key.namespace);
    metadata.namespace = (!key.namespace.is_empty()).then(|| key.namespace.clone());
    metadata
        .labels
        .get_or_insert_default()
        .entry(scope.binding_id.into())
        .or_insert_with(|| derive_uuid(&template.uid));
    // The CRD UID is written once per template. A different UID later shows that the template was deleted with its CRD.
    let is_new_template = binding.spec.resource.uid.as_ref() != Some(&template.uid);
    let annotations = metadata.annotations.get_or_insert_default();
    if let Some(uid) = crd_uid
        && (is_new_template || !annotations.contains_key(well_known::DEFINITION_UID))
    {
        annotations.insert(well_known::DEFINITION_UID.into(), uid.into());
    }
    let finalizers = metadata.finalizers.get_or_insert_default();
    if !finalizers.iter().any(|name| name == scope.binding_finalizer) {
        finalizers.push(scope.binding_finalizer.into());
    }
    // The garbage collector removes the owner reference only for `--cascade=orphan`. A stale cached template must not
    // restore it, or the member objects would be deleted with the template.
    if is_new_template {
        binding.metadata.owner_references = Some(vec![build_owner_reference(template)]);
        for target in &mut binding.spec.clusters {
            target.completions = None;
        }
    }
    binding.spec.resource = template.to_reference();
    sync_api_version(binding, template);
    let rules =
        binding.spec.placement.as_ref().and_then(|placement| placement.workload_affinity.clone()).unwrap_or_default();
    let format_group = |rule: Option<WorkloadGroup>| {
        let label_key = rule?.group_by_label_key;
        let label_value = template.labels.get(&label_key)?;
        Some(format!("{label_key}={label_value}"))
    };
    let groups = WorkloadAffinityGroups {
        affinity_group: format_group(rules.affinity),
        anti_affinity_group: format_group(rules.anti_affinity),
    };
    binding.spec.workload_affinity_groups =
        if groups == WorkloadAffinityGroups::default() { None } else { Some(Box::new(groups)) };
}

/// Sets the API version in the references of `binding` to that of `template`. The garbage collector deletes an object
/// whose owner reference has a version that is no longer served.
pub fn sync_api_version(binding: &mut Binding, template: &Template) {
    binding.spec.resource.api_version.clone_from(&template.api_version);
    for owner in binding.metadata.owner_references.iter_mut().flatten().filter(|owner| owner.uid == template.uid) {
        owner.api_version.clone_from(&template.api_version);
    }
}

fn build_owner_reference(template: &Template) -> OwnerReference {
    OwnerReference {
        api_version: template.api_version.clone(),
        kind: template.key.kind.kind.clone(),
        name: template.key.name.clone(),
        uid: template.uid.clone(),
        controller: Some(true),
        block_owner_deletion: Some(true),
    }
}

/// Returns true if `binding` has no owner reference to its template, so its member objects must outlive the template.
pub fn is_orphaned(binding: &Binding) -> bool {
    !binding
        .metadata
        .owner_references
        .iter()
        .flatten()
        .any(|owner| Some(&owner.uid) == binding.spec.resource.uid.as_ref())
}

/// Writes the claim metadata and settings of `cached_policy` to `binding`. If `is_auto_propagated` is true, the
/// placement selects all clusters and tolerates all taints.
pub fn sync_from_policy(binding: &mut Binding, cached_policy: Option<&CachedPolicy>, is_auto_propagated: bool) {
    let defaults = PolicySpec { scheduler_name: DEFAULT_SCHEDULER.into(), ..PolicySpec::default() };
    let policy = cached_policy.map_or(&defaults, |cached_policy| &cached_policy.policy.spec);
    let spec = &mut binding.spec;
    let placement = if is_auto_propagated {
        let any_taint = Toleration { operator: Some("Exists".into()), ..Toleration::default() };
        Placement { cluster_tolerations: vec![any_taint], ..Placement::default() }
    } else {
        policy.placement.clone()
    };

    let suspension = BindingSuspension {
        dispatch: policy.suspension.clone().unwrap_or_default(),
        scheduling: spec.suspension.as_ref().and_then(|suspension| suspension.scheduling),
    };
    spec.placement = Some(Box::new(placement));
    spec.suspension = if suspension == BindingSuspension::default() { None } else { Some(Box::new(suspension)) };
    spec.conflict_resolution = policy.conflict_resolution;
    spec.rollout_strategy = policy.rollout_strategy.clone();
    spec.drift_policy = policy.drift_policy.clone();
    spec.failover = if is_auto_propagated { None } else { policy.failover.clone() };
    spec.preserve_resources_on_deletion = policy.preserve_resources_on_deletion;
    spec.data_reclaim_policy = policy.data_reclaim_policy;
    spec.scheduler_name = Some(policy.scheduler_name.clone());
    spec.propagate_deps = policy.propagate_deps.filter(|enabled| *enabled);
    spec.replica_status = policy.replica_status;
    ClaimMetadata::new(cached_policy.map(|cached_policy| &cached_policy.policy_ref), None)
        .write_to(&mut binding.metadata);
}

/// Returns true if the binding exists only because other templates depend on its template.
pub fn is_attached(spec: &BindingSpec) -> bool {
    spec.placement.is_none() && spec.clusters.is_empty()
}

/// Removes all policy settings from the `binding` of a previous template, so that it can be reused as an attached
/// binding of the new template.
pub fn convert_to_attached(binding: &mut Binding) {
    let previous_spec = std::mem::take(&mut binding.spec);
    let preserved_in = previous_spec
        .iter_recorded_clusters()
        .filter(|cluster| previous_spec.is_preserved_in(cluster))
        .map(str::to_owned)
        .collect();
    let BindingSpec { resource, clusters, retiring, retained, replacements, required_by, .. } = previous_spec;
    binding.spec = BindingSpec {
        resource,
        clusters,
        retiring,
        retained,
        replacements,
        required_by,
        preserved_in,
        ..BindingSpec::default()
    };
    ClaimMetadata::default().write_to(&mut binding.metadata);
    binding.set_annotation(well_known::APPLIED_PLACEMENT, None);
}

/// Adds the clusters that only `other` records to `spec`. The next [`set_targets`] call turns those that are not
/// targets into pending removals.
pub fn merge_recorded_clusters(spec: &mut BindingSpec, other: &BindingSpec) {
    let recorded_clusters: BTreeSet<String> = spec.iter_recorded_clusters().map(str::to_owned).collect();
    spec.clusters.extend(other.clusters.iter().filter(|target| !recorded_clusters.contains(&target.name)).cloned());
    let adds_cluster = |dependent: &&DependentBinding| {
        dependent.clusters.iter().any(|target| !recorded_clusters.contains(&target.name))
    };
    spec.required_by.extend(other.required_by.iter().filter(adds_cluster).cloned());
    let expand_entry = |entry: &PendingRemoval| PendingRemoval {
        replaced_by: other.resolve_replacements(&entry.replaced_by).into(),
        ..entry.clone()
    };
    spec.retiring.extend(
        other
            .retiring
            .iter()
            .filter(|pending_removal| !recorded_clusters.contains(&pending_removal.name))
            .map(expand_entry),
    );
    spec.retained.extend(other.retained.iter().filter(|retained| !recorded_clusters.contains(&retained.name)).cloned());
}

/// Restores the targets of `applied_spec` that an external edit removed from `spec`. With an external scheduler or
/// suspended scheduling, the edit counts as a scheduling decision, and they are restored as pending removals.
pub fn restore_removed_targets(spec: &mut BindingSpec, applied_spec: &BindingSpec) {
    let edited_targets = spec.clusters.clone();
    merge_recorded_clusters(spec, &BindingSpec { clusters: applied_spec.clusters.clone(), ..BindingSpec::default() });
    if spec.get_external_scheduler().is_some() || spec.is_scheduling_suspended() {
        spec.clusters = applied_spec.clusters.iter().filter(|target| spec.has_target(&target.name)).cloned().collect();
        set_targets(spec, edited_targets, spec.required_by.clone(), |_| ClusterPhase::Active);
    }
}

/// Sets `spec.clusters` to `targets` and `spec.requiredBy` to `required_by`, and records a pending removal for each
/// other cluster that may contain a member object.
pub fn set_targets(
    spec: &mut BindingSpec,
    targets: Vec<TargetCluster>,
    required_by: Vec<DependentBinding>,
    get_cluster_phase: impl Fn(&str) -> ClusterPhase,
) {
    let collect_target_names =
        |spec: &BindingSpec| spec.collect_target_names().into_iter().map(str::to_owned).collect::<BTreeSet<_>>();
    let previous_names = collect_target_names(spec);
    replica_migration::expand_replacements(spec);
    let previous_targets = std::mem::replace(&mut spec.clusters, targets);
    let previous_dependents = std::mem::replace(&mut spec.required_by, required_by);
    let current_names = collect_target_names(spec);
    let increases = replica_migration::compute_replica_increases(spec, &previous_targets);
    let new_removals = previous_names.difference(&current_names).map(|name| PendingRemoval {
        name: name.clone(),
        action: RemovalAction::Delete,
        delete_data: None,
        replaced_by: spec
            .yielding
            .iter()
            .filter(|scale_down| scale_down.name == *name)
            .flat_map(|scale_down| scale_down.replaced_by.clone())
            .collect(),
    });
    let mut pending_removals: Vec<_> =
        spec.retiring.drain(..).filter(|entry| !previous_names.contains(&entry.name)).chain(new_removals).collect();
    spec.retained.retain(|entry| !current_names.contains(&entry.name));
    for entry in spec.retained.extract_if(.., |entry| get_cluster_phase(&entry.name) != ClusterPhase::Active) {
        pending_removals.push(PendingRemoval {
            name: entry.name,
            action: RemovalAction::Delete,
            delete_data: None,
            replaced_by: Vec::new(),
        });
    }
    pending_removals.retain(|entry| {
        !current_names.contains(&entry.name) && get_cluster_phase(&entry.name) != ClusterPhase::Deleted
    });
    for entry in &mut pending_removals {
        let pending_replacements: BTreeSet<_> = std::mem::take(&mut entry.replaced_by).into_iter().collect();
        entry.replaced_by = current_names
            .iter()
            .filter(|name| {
                !previous_names.contains(*name) || increases.contains_key(*name) || pending_replacements.contains(*name)
            })
            .cloned()
            .collect();
        let recorded_opt_in = (!previous_names.contains(&entry.name)).then_some(entry.delete_data == Some(true));
        entry.delete_data =
            data_retention::is_data_deletion_allowed(spec, &previous_dependents, &entry.name, recorded_opt_in)
                .then_some(true);
        if let ClusterPhase::Terminating(action) = get_cluster_phase(&entry.name) {
            entry.action = action;
        }
        if spec.is_preserved_in(&entry.name) {
            entry.action = RemovalAction::Release;
        }
    }
    pending_removals.sort_by(|a, b| a.name.cmp(&b.name));
    spec.retiring = pending_removals;
    replica_migration::defer_scale_downs(spec, &previous_targets);
    replica_migration::compact_replacements(spec);
    spec.inherited_labels.retain(|name, _| current_names.contains(name));
    for task in &spec.graceful_eviction_tasks {
        if !previous_names.contains(&task.from_cluster) || task.preserved_label_state.is_empty() {
            continue;
        }
        for name in current_names.difference(&previous_names) {
            spec.inherited_labels.entry(name.clone()).or_default().extend(task.preserved_label_state.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{build_binding, build_cached_policy, build_deployment};
    use proptest::prelude::*;
    use serde_json::json;

    fn build_targets(names: &[&str]) -> Vec<TargetCluster> {
        names.iter().map(|name| TargetCluster { name: (*name).into(), ..TargetCluster::default() }).collect()
    }

    fn set_own_targets(
        spec: &mut BindingSpec,
        targets: Vec<TargetCluster>,
        get_cluster_phase: impl Fn(&str) -> ClusterPhase,
    ) {
        super::set_targets(spec, targets, vec![], get_cluster_phase);
    }

    #[test]
    fn migration_is_recorded_with_its_replacement() {
        let mut spec = BindingSpec { clusters: build_targets(&["a", "b"]), ..BindingSpec::default() };
        set_own_targets(&mut spec, build_targets(&["b", "c"]), |_| ClusterPhase::Active);
        assert_eq!(json!(spec.retiring), json!([{"name": "a", "action": "Delete", "replacedBy": ["c"]}]));
        set_own_targets(&mut spec, build_targets(&["b", "d"]), |_| ClusterPhase::Active);
        assert_eq!(spec.retiring[0].replaced_by, ["d"]);
        set_own_targets(&mut spec, build_targets(&["a", "b", "c", "d"]), |_| ClusterPhase::Active);
        assert_eq!(spec.retiring, []);
    }

    #[test]
    fn cluster_removed_by_another_scheduler_gets_a_pending_removal() {
        let applied_spec = BindingSpec { clusters: build_targets(&["a"]), ..BindingSpec::default() };
        let mut default_scheduled = BindingSpec { clusters: build_targets(&["b"]), ..BindingSpec::default() };
        let mut externally_scheduled =
            BindingSpec { scheduler_name: Some("other".into()), ..default_scheduled.clone() };
        restore_removed_targets(&mut default_scheduled, &applied_spec);
        assert_eq!((default_scheduled.clusters, default_scheduled.retiring), (build_targets(&["b", "a"]), vec![]));
        restore_removed_targets(&mut externally_scheduled, &applied_spec);
        assert_eq!(externally_scheduled.clusters, build_targets(&["b"]));
        assert_eq!(
            json!(externally_scheduled.retiring),
            json!([{"name": "a", "action": "Delete", "replacedBy": ["b"]}])
        );
    }

    #[test]
    fn unjoin_turns_a_pending_deletion_into_a_release() {
        let mut spec = BindingSpec { clusters: build_targets(&["a"]), ..BindingSpec::default() };
        set_own_targets(&mut spec, build_targets(&[]), |_| ClusterPhase::Active);
        set_own_targets(&mut spec, build_targets(&[]), |_| ClusterPhase::Terminating(RemovalAction::Release));
        assert_eq!(spec.retiring[0].action, RemovalAction::Release);
        set_own_targets(&mut spec, build_targets(&[]), |_| ClusterPhase::Deleted);
        assert_eq!(spec.retiring, []);
    }

    #[test]
    fn scheduling_suspension_survives_policy_edits() {
        let mut paused = build_binding(&build_deployment(json!({})), json!({"suspension": {"scheduling": true}}));
        sync_from_policy(
            &mut paused,
            Some(&build_cached_policy("shop", "p", json!({"suspension": {"dispatching": true}}))),
            false,
        );
        assert_eq!(json!(paused.spec.suspension), json!({"scheduling": true, "dispatching": true}));
    }

    #[test]
    fn orphaned_binding_is_owned_again_only_by_a_new_template() {
        let mut orphaned = build_binding(&build_deployment(json!({})), json!({}));
        orphaned.metadata.owner_references = None;
        sync_from_template(&mut orphaned, &build_deployment(json!({})), None);
        assert!(is_orphaned(&orphaned));
        sync_from_template(&mut orphaned, &build_deployment(json!({"metadata": {"uid": "t2"}})), None);
        assert!(!is_orphaned(&orphaned));
    }

    #[test]
    fn binding_cannot_refer_outside_its_namespace() {
        let build_forged_binding =
            |resource| build_binding(&build_deployment(json!({})), json!({"resource": resource}));
        assert_eq!(find_boundary_violation(&build_forged_binding(json!({})), Some(true)), None);
        assert!(find_boundary_violation(&build_forged_binding(json!({})), Some(false)).is_some());
        for resource in
            [json!({"namespace": "other"}), json!({"namespace": ""}), json!({"name": ""}), json!({"name": ".."})]
        {
            assert!(find_boundary_violation(&build_forged_binding(resource.clone()), None).is_some(), "{resource}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn every_past_target_stays_recorded(
            placements in prop::collection::vec(prop::sample::subsequence(vec!["a", "b", "c", "d"], 0..=4), 1..8),
        ) {
            let (mut spec, mut all_targets) = (BindingSpec::default(), BTreeSet::new());
            for placement in placements {
                all_targets.extend(placement.iter().copied());
                set_own_targets(&mut spec, build_targets(&placement), |_| ClusterPhase::Active);
                let mut recorded: Vec<_> = spec.iter_recorded_clusters().collect();
                recorded.sort_unstable();
                prop_assert_eq!(recorded, all_targets.iter().copied().collect::<Vec<_>>());

                let mut repeated = spec.clone();
                set_own_targets(&mut repeated, build_targets(&placement), |_| ClusterPhase::Active);
                prop_assert_eq!(&repeated, &spec);
            }
        }
    }
}
