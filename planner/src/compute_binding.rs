//! Computes a template's binding. The binding controller calls this with the live state of the members, and `plan` with
//! an estimate from a snapshot.

use crate::{
    claim::{self, HubView},
    workload_info::{self, WorkloadInfo},
};
use regatta_crds::{
    binding::{Binding, TargetCluster},
    policy::ResourceSelector,
};
use regatta_interpreter::Registry;
use regatta_propagation::{
    binding::{
        dependencies::{self, BindingDependencies, MAX_DEPENDENCIES},
        mode::BindingMode,
        spec::{self, ClusterPhase},
    },
    kinds::crd::Subresources,
    member_object::data_retention,
    policy::claim::{CachedPolicy, ClaimMetadata},
    status::observed::SyncError,
    template::Template,
};
use std::sync::Arc;

/// A binding that depends on the template, and whether its member objects are to be released.
pub type Dependent = (Arc<BindingDependencies>, bool);

pub struct BindingInputs<'a> {
    pub template: &'a Template,
    pub cached_policy: Option<&'a CachedPolicy>,
    /// For a custom kind, the UID of its CRD.
    pub crd_uid: Option<&'a str>,
    pub subresources: Option<&'a Subresources>,
    pub registry: &'a Registry,
    /// The previous result of the interpreter, which is reused if it is still valid.
    pub workload_info: Option<&'a Arc<WorkloadInfo>>,
    /// `None` leaves `spec.requiredBy` unchanged.
    pub dependents: Option<&'a [Dependent]>,
}

/// The state of the members, for the computation of one binding.
pub trait FleetView {
    /// Why the computation must be repeated later.
    type Postponement;

    fn get_cluster_phase(&self, cluster: &str) -> ClusterPhase;

    /// Returns true if no cluster may still run a pod of a previous version of the template.
    fn has_rolled_out(&self) -> bool;

    /// Called before the interpreter for a `binding` in a workload affinity group, which must see the placement of the
    /// workload that was scheduled before it.
    fn lock_affinity_groups(&mut self) -> Result<(), Self::Postponement> {
        Ok(())
    }

    /// Runs the scheduler, writes its decision to `binding` except for `spec.clusters`, and returns the targets.
    fn schedule_binding(&mut self, binding: &mut Binding) -> Result<Vec<TargetCluster>, Self::Postponement>;
}

/// An error that blocks all writes to, and moves of, a template's member objects.
pub struct Blocker {
    /// The reason of the Scheduled condition.
    pub reason: &'static str,
    pub error: SyncError,
}

#[derive(Default)]
pub struct ComputedBinding {
    pub binding: Binding,
    pub workload_info: Option<Arc<WorkloadInfo>>,
    pub blocker: Option<Blocker>,
    /// The template's current dependencies. `Some` only if it was scheduled.
    pub dependencies: Option<Vec<ResourceSelector>>,
    /// The dependencies outside the template's namespace, which are not propagated.
    pub foreign_dependencies: Vec<ResourceSelector>,
    /// True if the binding still lists a dependency that only an earlier version of the template has.
    pub has_stale_dependencies: bool,
    pub has_new_dependents: bool,
}

/// Continues from the binding in `mode`. Returns `None` if the template is to have no binding.
pub async fn compute_binding<F: FleetView>(
    mode: BindingMode,
    inputs: &BindingInputs<'_>,
    hub: &impl HubView,
    fleet: &mut F,
) -> Result<Option<ComputedBinding>, F::Postponement> {
    let template = inputs.template;
    let mut computed = ComputedBinding::default();
    let targets = match mode {
        BindingMode::Unbound => return Ok(None),
        BindingMode::Independent(binding) => {
            computed.binding = binding;
            compute_independent(&mut computed, inputs, hub, fleet).await?
        }
        // The member objects are left unchanged, except where a dependent needs them or their cluster is unjoined.
        BindingMode::Unclaimed(binding) => {
            computed.binding = binding;
            ClaimMetadata::default().write_to(&mut computed.binding.metadata);
            spec::sync_api_version(&mut computed.binding, template);
            list_active_targets(&computed.binding, fleet)
        }
        // The binding exists while it has a dependent or records a cluster.
        BindingMode::Attached(binding) => {
            if inputs.dependents.is_some_and(<[_]>::is_empty) && binding.spec.iter_recorded_clusters().next().is_none()
            {
                return Ok(None);
            }
            computed.binding = binding;
            spec::sync_from_template(&mut computed.binding, template, inputs.crd_uid);
            dependencies::write_dependencies(&mut computed.binding, &[]);
            Vec::new()
        }
    };
    let get_cluster_phase = |cluster: &str| fleet.get_cluster_phase(cluster);
    computed.has_new_dependents = record_targets(&mut computed.binding, targets, inputs.dependents, get_cluster_phase);
    data_retention::mark_retained_replicas(&mut computed.binding.spec, template);
    Ok(Some(computed))
}

/// Writes `targets` and the clusters of `dependents` to `binding`, with a pending removal for each cluster that is
/// dropped. `None` keeps the recorded dependents. Returns true if there are dependents, and they have changed.
pub fn record_targets(
    binding: &mut Binding,
    targets: Vec<TargetCluster>,
    dependents: Option<&[Dependent]>,
    get_cluster_phase: impl Fn(&str) -> ClusterPhase + Copy,
) -> bool {
    let required_by = match dependents {
        Some(dependents) => dependencies::sync_from_dependents(binding, dependents, get_cluster_phase),
        None => binding.spec.required_by.clone(),
    };
    let has_new_dependents = required_by != binding.spec.required_by && !required_by.is_empty();
    spec::set_targets(&mut binding.spec, targets, required_by, get_cluster_phase);
    has_new_dependents
}

/// Interprets and schedules a template that a policy has claimed, and returns its targets.
async fn compute_independent<F: FleetView>(
    computed: &mut ComputedBinding,
    inputs: &BindingInputs<'_>,
    hub: &impl HubView,
    fleet: &mut F,
) -> Result<Vec<TargetCluster>, F::Postponement> {
    let template = inputs.template;
    let binding = &mut computed.binding;
    spec::sync_from_template(binding, template, inputs.crd_uid);
    if binding.spec.workload_affinity_groups.is_some() {
        fleet.lock_affinity_groups()?;
    }
    computed.workload_info = WorkloadInfo::interpret(inputs.registry, template, binding, inputs.workload_info).await;
    let workload_info = computed.workload_info.as_deref();
    computed.blocker = find_blocker(workload_info, inputs.cached_policy, hub);
    if computed.blocker.is_some() {
        return Ok(list_active_targets(binding, fleet));
    }
    let (dependencies, foreign_dependencies) =
        workload_info::record_in_binding(template, inputs.subresources, workload_info, binding);
    computed.has_stale_dependencies = record_dependencies(binding, template, dependencies.clone(), fleet);
    computed.dependencies = Some(dependencies);
    computed.foreign_dependencies = foreign_dependencies;
    fleet.schedule_binding(binding)
}

fn find_blocker(
    workload_info: Option<&WorkloadInfo>,
    cached_policy: Option<&CachedPolicy>,
    hub: &impl HubView,
) -> Option<Blocker> {
    if let Some(workload_info) = workload_info
        && let Some(error) = workload_info.get_error()
    {
        return Some(Blocker { reason: workload_info.get_error_reason(), error: error.clone() });
    }
    let cached_policy = cached_policy?;
    let message = claim::get_blocked_message(cached_policy, |name| hub.has_override(name))?;
    Some(Blocker { reason: cached_policy.get_blocked_reason(), error: SyncError::permanent(message) })
}

fn list_active_targets(binding: &Binding, fleet: &impl FleetView) -> Vec<TargetCluster> {
    let is_active = |target: &&TargetCluster| fleet.get_cluster_phase(&target.name) == ClusterPhase::Active;
    binding.spec.clusters.iter().filter(is_active).cloned().collect()
}

/// Writes the `current` dependencies to `binding`. A dependency that the template has dropped stays listed while pods
/// that use it may be running. Returns true if any such stale dependency remains.
fn record_dependencies(
    binding: &mut Binding,
    template: &Template,
    mut current: Vec<ResourceSelector>,
    fleet: &impl FleetView,
) -> bool {
    current.extend(dependencies::list_still_used(binding, template));
    let mut dropped = dependencies::read_dependencies(binding);
    dropped.retain(|dependency| !current.contains(dependency));
    let has_stale_dependencies = !dropped.is_empty() && !fleet.has_rolled_out();
    if has_stale_dependencies {
        // The last entries are the oldest, and the most likely to be used by the pods that are serving.
        current.extend(dropped.split_off(dropped.len().saturating_sub(MAX_DEPENDENCIES)));
    }
    dependencies::write_dependencies(binding, &current);
    has_stale_dependencies
}
