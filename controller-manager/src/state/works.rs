//! The desired work of each template. The binding controller writes it; the execution and status controllers read it.

use multicluster::{queue::Priority, subscribers::Subscribers};
use parking_lot::{Mutex, RwLock};
use regatta_crds::{binding::Binding, condition::ConditionUpdate};
use regatta_planner::workload_info::WorkloadInfo;
use regatta_propagation::{
    kinds::{
        crd::{CrdInfo, Subresources},
        missing_status::require_status,
    },
    member_object::MemberObject,
    object_key::{GroupKind, ObjectKey},
    overrides::SelectedOverrides,
    status::binding_status::has_observed,
    work::DesiredWork,
};
use std::{
    collections::{BTreeSet, HashMap},
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};
use tokio::time::Instant;

pub struct VersionedWork {
    work: DesiredWork,
    /// Changes whenever the desired state in some member changes.
    pub revision: u64,
    /// The time at which this revision was first published.
    pub created_at: Instant,
    /// True if this is the template's first work since the start, and the binding's status has already observed it.
    pub is_resync: bool,
    pub details: ReconcileDetails,
}

/// The other results of the reconcile that produced a work.
#[derive(Default)]
pub struct ReconcileDetails {
    /// The override policies that the work was rendered with.
    pub overrides: SelectedOverrides,
    /// The CRD that defines the template's kind, if it is a custom kind.
    pub crd: Option<Arc<CrdInfo>>,
    /// The templates that must be applied to a member first, if they target it.
    pub prerequisites: Vec<ObjectKey>,
    /// The binding still lists a dependency that only an earlier version of the template has.
    pub has_stale_dependencies: bool,
    /// The settings on which the template's dependents conflict.
    pub policy_conflicts: Vec<&'static str>,
    /// The interpreter's results for the template, cached so that it is not called again.
    pub workload_info: Option<Arc<WorkloadInfo>>,
    /// The Scheduled condition, if there is one to report.
    pub scheduled: Option<ConditionUpdate>,
    /// The workload is unhealthy, and has already failed in each cluster that could take over.
    pub is_failover_exhausted: bool,
    /// For a deleted template, the versions of its bindings that the work was computed from.
    pub source_bindings: Vec<Arc<Binding>>,
}

impl ReconcileDetails {
    pub fn get_subresources(&self, api_version: &str) -> Option<&Subresources> {
        self.crd.as_ref()?.get_subresources(api_version)
    }
}

impl VersionedWork {
    /// Returns `member_object` with Unknown health if it is a custom resource whose status is still due.
    pub fn apply_default_health(&self, member_object: Arc<MemberObject>) -> Arc<MemberObject> {
        require_status(member_object, self.get_subresources(), self.binding.spec.replicas)
    }

    pub fn get_subresources(&self) -> Option<&Subresources> {
        self.details.get_subresources(&self.binding.spec.resource.api_version)
    }
}

impl Deref for VersionedWork {
    type Target = DesiredWork;
    fn deref(&self) -> &DesiredWork {
        &self.work
    }
}

/// A work was published or removed.
pub struct WorkChange {
    pub key: ObjectKey,
    pub old: Option<Arc<VersionedWork>>,
    pub new: Option<Arc<VersionedWork>>,
}

#[derive(Default)]
pub struct WorkStore {
    by_key: RwLock<HashMap<ObjectKey, Arc<VersionedWork>>>,
    /// Pairs of a core object and a template that refers to it.
    references: RwLock<BTreeSet<(ObjectKey, ObjectKey)>>,
    last_revision: AtomicU64,
    last_input_version: AtomicU64,
    /// For each template whose work is outdated, the version of the latest change of its inputs.
    unobserved_versions: Mutex<HashMap<ObjectKey, u64>>,
    /// Receives each template whose inputs have changed.
    pub invalidations: Subscribers<(ObjectKey, Priority)>,
    pub changes: Subscribers<WorkChange>,
}

/// A computation of one work. When it is dropped, the work is current unless its inputs have changed meanwhile.
pub struct InputObservation<'a> {
    store: &'a WorkStore,
    key: &'a ObjectKey,
    version: Option<u64>,
}

impl InputObservation<'_> {
    /// Leaves the work outdated.
    pub fn discard(&mut self) {
        self.version = None;
    }
}

impl Drop for InputObservation<'_> {
    fn drop(&mut self) {
        let mut versions = self.store.unobserved_versions.lock();
        if versions.get(self.key).copied() == self.version {
            versions.remove(self.key);
        }
        if versions.is_empty() {
            versions.shrink_to(16);
        }
    }
}

impl WorkStore {
    /// Marks the work of `key`, or its absence, as outdated.
    pub fn invalidate(&self, key: ObjectKey, priority: Priority) {
        let version = self.last_input_version.fetch_add(1, Ordering::Relaxed);
        self.unobserved_versions.lock().insert(key.clone(), version);
        self.invalidations.notify(&(key, priority));
    }

    pub fn invalidate_all(&self, keys: impl IntoIterator<Item = ObjectKey>, priority: Priority) {
        for key in keys {
            self.invalidate(key, priority);
        }
    }

    /// Returns true from an invalidation of `key` until its work has been computed again, or that attempt has failed.
    pub fn is_outdated(&self, key: &ObjectKey) -> bool {
        self.unobserved_versions.lock().contains_key(key)
    }

    /// Returns true if [`Self::is_outdated`] is false for every key.
    pub fn are_all_current(&self) -> bool {
        self.unobserved_versions.lock().is_empty()
    }

    /// Starts a computation of the work of `key`. The binding controller calls this before it reads any input.
    pub fn observe_inputs<'a>(&'a self, key: &'a ObjectKey) -> InputObservation<'a> {
        InputObservation { store: self, key, version: self.unobserved_versions.lock().get(key).copied() }
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<VersionedWork>> {
        self.by_key.read().get(key).cloned()
    }

    pub fn list_all(&self) -> Vec<Arc<VersionedWork>> {
        self.by_key.read().values().cloned().collect()
    }

    pub fn len(&self) -> usize {
        self.by_key.read().len()
    }

    /// Returns the templates that refer to `referenced`.
    pub fn list_users(&self, referenced: &ObjectKey) -> Vec<ObjectKey> {
        let references = self.references.read();
        let min_key = ObjectKey::new(GroupKind::new("", ""), "", "");
        let range = references.range((referenced.clone(), min_key)..);
        range.take_while(|(entry_key, _)| entry_key == referenced).map(|(_, user)| user.clone()).collect()
    }

    fn update_references(&self, key: &ObjectKey, old: Option<&VersionedWork>, new: Option<&VersionedWork>) {
        let [old, new] = [old, new]
            .map(|work| work.and_then(|work| work.get_template()).map_or(&[][..], |template| &template.references));
        if old != new {
            let mut references = self.references.write();
            for referenced in old {
                references.remove(&(referenced.clone(), key.clone()));
            }
            references.extend(new.iter().map(|referenced| (referenced.clone(), key.clone())));
        }
    }

    /// Stores `work` and notifies the subscribers. Only the binding controller calls this and [`Self::remove_work`], so the
    /// calls for one key never overlap.
    pub fn publish_work(&self, work: DesiredWork, details: ReconcileDetails) {
        let key = work.key.clone();
        let previous = self.get(&key);
        let unchanged = previous.as_ref().filter(|previous| previous.is_equivalent_to(&work));
        let is_observed = || match work.get_template() {
            Some(template) => has_observed(&work.binding, template),
            None => work.binding.status.totals.is_some(),
        };
        let (revision, created_at, is_resync) = match unchanged {
            Some(unchanged) => (unchanged.revision, unchanged.created_at, unchanged.is_resync),
            None => (
                self.last_revision.fetch_add(1, Ordering::Relaxed) + 1,
                Instant::now(),
                previous.is_none() && is_observed(),
            ),
        };
        let versioned = Arc::new(VersionedWork { work, revision, created_at, is_resync, details });
        self.update_references(&key, previous.as_deref(), Some(&versioned));
        self.by_key.write().insert(key.clone(), versioned.clone());
        self.changes.notify(&WorkChange { key, old: previous, new: Some(versioned) });
    }

    pub fn remove_work(&self, key: &ObjectKey) {
        let previous = self.by_key.write().remove(key);
        self.update_references(key, previous.as_deref(), None);
        self.changes.notify(&WorkChange { key: key.clone(), old: previous, new: None });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_outdated_until_a_computation_has_observed_its_latest_inputs() {
        let store = WorkStore::default();
        let key = ObjectKey::from_namespace_name("shop");
        store.invalidate(key.clone(), Priority::High);
        let overtaken = store.observe_inputs(&key);
        store.invalidate(key.clone(), Priority::Low);
        drop(overtaken);
        assert!(store.is_outdated(&key));

        store.observe_inputs(&key).discard();
        assert!(store.is_outdated(&key) && !store.are_all_current());

        drop(store.observe_inputs(&key));
        assert!(!store.is_outdated(&key) && store.are_all_current());
    }
}
