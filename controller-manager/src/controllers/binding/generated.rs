//! Records a generated object in a binding, and publishes its work.
//!
//! A template may have the same key as a generated object. Whichever has the open binding keeps it.

use super::{
    BindingController,
    persistence::{BindingOwner, BindingSet},
};
use crate::state::{
    generated_objects::{GeneratedObject, GeneratedState},
    works::ReconcileDetails,
};
use multicluster::queue::Next;
use regatta_crds::{
    binding::{Binding, RemovalAction, TargetCluster},
    condition::ConditionUpdate,
    well_known,
};
use regatta_informers::templates::Lookup;
use regatta_planner::compute_binding::record_targets;
use regatta_propagation::{
    binding::spec::{self, ClusterPhase},
    object_key::ObjectKey,
    work::{DesiredWork, TemplateState},
};

/// Returns true if `binding` records a generated object. The annotation cannot disown a template's binding.
fn is_generated(binding: &Binding, lookup: &Lookup) -> bool {
    let is_bound_to_template =
        matches!(lookup, Lookup::Found(_, template) if binding.spec.resource.uid.as_ref() == Some(&template.uid));
    binding.get_annotation(well_known::GENERATED_BY).is_some() && !is_bound_to_template
}

impl BindingController {
    /// Reconciles `key` if it belongs to a generated object. Returns `None` if it is to be reconciled as a template.
    pub async fn reconcile_if_generated(
        &self,
        key: &ObjectKey,
        bindings: &BindingSet,
        lookup: &Lookup,
    ) -> kube::Result<Option<Next>> {
        let state = self.generated_objects.get_state(key);
        let has_generated_binding = bindings.list_open().first().map(|binding| is_generated(binding, lookup));
        match (state, has_generated_binding) {
            (None, None | Some(false)) => Ok(None),
            (Some(GeneratedState::Withdrawn), None | Some(false)) => {
                self.generated_objects.complete_withdrawal(key);
                Ok(None)
            }
            (Some(GeneratedState::Desired(object)), Some(false)) => {
                let message = format!("{key} is not generated for {}, since a template has that name", object.owner.1);
                self.events.warning(object.content.template.to_reference().into(), "GeneratedNameTaken", &message);
                Ok(None)
            }
            (Some(GeneratedState::Desired(object)), None | Some(true)) => {
                self.publish_generated(&object, bindings).await.map(Some)
            }
            // A template that has not been listed yet may own the binding.
            (Some(GeneratedState::Withdrawn), Some(true)) if matches!(lookup, Lookup::Pending) => Ok(Some(Next::Done)),
            (Some(GeneratedState::Withdrawn), Some(true)) => {
                let Some(binding) = bindings.merge_open() else { return Ok(None) };
                let removal = if spec::is_orphaned(&binding) { RemovalAction::Release } else { RemovalAction::Delete };
                Ok(Some(self.publish_removal(key, bindings, binding, removal)))
            }
            // The generator has not run yet in this leader term.
            (None, Some(true)) => Ok(Some(Next::Done)),
        }
    }

    async fn publish_generated(&self, object: &GeneratedObject, bindings: &BindingSet) -> kube::Result<Next> {
        let template = &object.content.template;
        let (owner_api, owner_key) = &object.owner;
        let mut binding = bindings.merge_with_work(self, &template.key).unwrap_or_default();
        spec::sync_from_template(&mut binding, template, None);
        binding.set_annotation(well_known::GENERATED_BY, Some(object.generator.into()));
        for reference in
            binding.metadata.owner_references.iter_mut().flatten().filter(|entry| entry.uid == template.uid)
        {
            reference.api_version = owner_api.api_version();
            reference.kind.clone_from(&owner_api.kind);
            reference.name.clone_from(&owner_key.name);
        }
        let get_cluster_phase = |cluster: &str| self.clusters.get_cluster_phase(cluster);
        let mut targets = Vec::new();
        let mut patches = Vec::new();
        for (cluster, patch) in &object.content.cluster_patches {
            if get_cluster_phase(cluster) == ClusterPhase::Active {
                targets.push(TargetCluster { name: cluster.clone(), ..TargetCluster::default() });
                patches.extend(patch.clone().map(|patch| (cluster.clone(), patch)));
            }
        }
        record_targets(&mut binding, targets, None, get_cluster_phase);

        let owner = BindingOwner { api: owner_api, key: owner_key, uid: &template.uid };
        let Some(stored) = bindings.persist_binding(self, &owner, binding).await? else { return Ok(Next::Retry) };
        let template_state = TemplateState::Active(template.clone());
        let mut work = DesiredWork::new(template.key.clone(), stored.clone(), template_state, &self.hub_identity);
        work.cluster_patches = patches.into_iter().collect();
        let scheduled = Some(ConditionUpdate::new_true("Success", format!("it is generated for {owner_key}")));
        self.works.publish_work(work, ReconcileDetails { scheduled, ..ReconcileDetails::default() });
        bindings.delete_all_except(self, Some(&stored)).await?;
        Ok(Next::Done)
    }
}
