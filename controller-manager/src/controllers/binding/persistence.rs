//! Maintains exactly one binding per live template, such that its clusters are recorded in some binding at all times.
//!
//! A binding's deletion cannot be undone, and its name is unavailable until it is removed. So its spec first moves to a
//! temporary binding with another name, and from there back to the canonical name. Each old binding is closed only
//! after its successor is stored.

use super::BindingController;
use jiff::Timestamp;
use kube::core::ObjectMeta;
use multicluster::rest::{ApiType, ObjectName};
use regatta_crds::{
    binding::Binding,
    condition::{self, ConditionUpdate},
    well_known,
};
use regatta_informers::{
    bindings::{get_finalizer_name, is_open},
    templates::Lookup,
};
use regatta_propagation::{binding::spec, object_key::ObjectKey};
use std::sync::Arc;

/// A template's bindings. The first is the one to update.
pub struct BindingSet(Vec<Arc<Binding>>);

/// The hub object whose deletion makes the garbage collector delete a binding.
pub struct BindingOwner<'a> {
    pub api: &'a ApiType,
    pub key: &'a ObjectKey,
    pub uid: &'a str,
}

fn get_canonical_name(binding: &Binding) -> Option<&String> {
    binding.metadata.annotations.as_ref()?.get(well_known::STAND_IN)
}

fn is_terminating(binding: &Binding) -> bool {
    binding.metadata.deletion_timestamp.is_some()
}

impl BindingSet {
    /// Loads the bindings of `key`. One that refers beyond its namespace is excluded, with a condition that says why.
    pub async fn load(controller: &BindingController, key: &ObjectKey, lookup: &Lookup) -> kube::Result<Self> {
        let namespaced = match lookup {
            Lookup::Missing(informer) | Lookup::Found(informer, _) => Some(informer.api.namespaced),
            _ => None,
        };
        let mut valid = Vec::new();
        for binding in controller.bindings.list_by_template(key) {
            match spec::find_boundary_violation(&binding, namespaced) {
                None => valid.push(binding),
                Some(reason) => controller.reject_binding(&binding, reason).await?,
            }
        }
        valid.sort_by_key(|binding| {
            (
                is_terminating(binding),
                !is_open(binding),
                get_canonical_name(binding).is_some(),
                binding.metadata.name.clone(),
            )
        });
        Ok(Self(valid))
    }

    pub fn list_open(&self) -> Vec<Arc<Binding>> {
        self.0.iter().filter(|binding| is_open(binding)).cloned().collect()
    }

    /// Returns the first open binding, with the clusters of the other open bindings added.
    pub fn merge_open(&self) -> Option<Binding> {
        let open = self.list_open();
        let mut merged = Binding::clone(open.first()?);
        for other in open.iter().skip(1) {
            spec::merge_recorded_clusters(&mut merged.spec, &other.spec);
        }
        Some(merged)
    }

    /// Returns [`Self::merge_open`] plus the targets of the current work, which an edit or a forced deletion of the
    /// binding may have removed.
    pub fn merge_with_work(&self, controller: &BindingController, key: &ObjectKey) -> Option<Binding> {
        let Some(current_work) = controller.works.get(key).filter(|work| work.get_template().is_some()) else {
            return self.merge_open();
        };
        let mut merged = self.merge_open().unwrap_or_else(|| Binding::clone(&current_work.binding));
        spec::restore_removed_targets(&mut merged.spec, &current_work.binding.spec);
        Some(merged)
    }

    /// Stores `desired` unless an equivalent binding exists. Returns `None` if `owner` is being deleted too.
    pub async fn persist_binding(
        &self,
        controller: &BindingController,
        owner: &BindingOwner<'_>,
        mut desired: Binding,
    ) -> kube::Result<Option<Arc<Binding>>> {
        let key = &ObjectKey::from_binding(&desired);
        let is_free = |name: &String| controller.bindings.get(&ObjectName::new(&key.namespace, name)).is_none();
        let current = self.0.first().filter(|binding| !is_terminating(binding));
        let name = match current {
            Some(current) => get_canonical_name(current).filter(|name| is_free(name)).cloned(),
            None => spec::iter_candidate_names(key).find(is_free),
        };
        let metadata = &mut desired.metadata;
        match (name, current) {
            (None, Some(current)) => {
                let ObjectMeta { name, uid, resource_version, .. } = current.metadata.clone();
                metadata.name = name;
                metadata.uid = uid;
                metadata.resource_version = resource_version;
                metadata.deletion_timestamp = None;
                metadata.deletion_grace_period_seconds = None;
                if spec::is_equivalent_binding(current, &desired) {
                    return Ok(Some(current.clone()));
                }
            }
            (name, _) => {
                // The garbage collector may observe the template's deletion before the template cache does.
                if metadata.uid.is_some() && !controller.is_owner_live(owner).await? {
                    return Ok(None);
                }
                let ObjectMeta { namespace, labels, annotations, owner_references, .. } = std::mem::take(metadata);
                let mut annotations = annotations.unwrap_or_default();
                let canonical_name =
                    self.0.first().and_then(|old| get_canonical_name(old).or(old.metadata.name.as_ref()));
                match canonical_name.filter(|canonical_name| Some(*canonical_name) != name.as_ref()) {
                    Some(canonical_name) => annotations.insert(well_known::STAND_IN.into(), canonical_name.clone()),
                    None => annotations.remove(well_known::STAND_IN),
                };
                *metadata = ObjectMeta {
                    name,
                    namespace,
                    labels,
                    annotations: Some(annotations),
                    owner_references,
                    ..ObjectMeta::default()
                };
                desired.metadata.finalizers = Some(vec![get_finalizer_name(&desired).into()]);
            }
        }
        let stored = controller.bindings.create_or_replace(&desired).await?;
        controller.write_priority.delivery.record_write();
        Ok(Some(stored))
    }

    /// Closes the open bindings, which must record no cluster. The next reconcile deletes them.
    pub async fn close_all(&self, controller: &BindingController) -> kube::Result<()> {
        for binding in self.list_open() {
            controller.bindings.close_binding(&binding).await?;
        }
        Ok(())
    }

    /// Closes or deletes every binding but `retained`, which must record all of their clusters. If `retained` is
    /// `None`, open bindings are left unchanged.
    pub async fn delete_all_except(
        &self,
        controller: &BindingController,
        retained: Option<&Binding>,
    ) -> kube::Result<()> {
        for binding in self
            .0
            .iter()
            .filter(|binding| retained.is_none_or(|retained| retained.metadata.uid != binding.metadata.uid))
        {
            if is_open(binding) {
                if retained.is_some() {
                    controller.bindings.close_binding(binding).await?;
                }
            } else if !is_terminating(binding) {
                controller.bindings.delete_binding(binding).await?;
            }
        }
        Ok(())
    }
}

impl BindingController {
    async fn reject_binding(&self, binding: &Binding, reason: &str) -> kube::Result<()> {
        let mut status = binding.status.clone();
        if is_terminating(binding) && is_open(binding) {
            self.bindings.close_binding(binding).await?;
        } else if !is_terminating(binding)
            && condition::apply_update(
                &mut status.conditions,
                condition::SCHEDULED,
                &ConditionUpdate::new_false("InvalidBinding", reason),
                Timestamp::now(),
            )
        {
            self.bindings.patch_status(binding, &status).await?;
        }
        Ok(())
    }
}
