//! The cache of ResourceBindings and ClusterResourceBindings, indexed by template and by dependency.

use crate::{
    metadata::{build_finalizer_removal_patch, get_object_name, has_finalizer},
    scoped_caches::ScopedCachePair,
};
use k8s_openapi::api::core::v1::ObjectReference;
use multicluster::{
    cache::ObjectChange,
    error::ignore_status_codes,
    rest::{ApiType, RestClient, parse_response},
    subscribers::Subscribers,
};
use parking_lot::{Mutex, RwLock};
use regatta_crds::{
    binding::{Binding, BindingStatus, ResourceBinding, WorkloadAffinityGroups},
    well_known,
};
use regatta_propagation::{
    binding::dependencies::BindingDependencies,
    object_key::{GroupKind, ObjectKey},
    policy::selector_index::SelectorIndex,
    template::Template,
};
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, HashSet},
    ops::Deref,
    sync::Arc,
};

pub struct BindingInformer {
    hub: RestClient,
    caches: ScopedCachePair<Binding>,
    /// A template has more than one binding only while one is being rebuilt, or if another client has created one.
    by_template: RwLock<BTreeMap<ObjectKey, Vec<Arc<Binding>>>>,
    by_dependency: RwLock<SelectorIndex<BindingDependencies>>,
    /// The UIDs of the bindings that this process has deleted, until the watch reports the change.
    deleted_uids: Mutex<HashSet<String>>,
    /// Receives the old and the new version of a binding's dependencies when what it requires of them changes.
    pub dependency_changes: Subscribers<Arc<BindingDependencies>>,
}

impl Deref for BindingInformer {
    type Target = ScopedCachePair<Binding>;
    fn deref(&self) -> &Self::Target {
        &self.caches
    }
}

pub fn parse_binding(json: &str, _: Option<&Binding>) -> serde_json::Result<Binding> {
    let mut binding: Binding = serde_json::from_str(json)?;
    binding.metadata.managed_fields = None;
    // A clone has no spare capacity, unlike the parsed value.
    Ok(binding.clone())
}

pub fn get_finalizer_name(binding: &Binding) -> &'static str {
    well_known::get_scope_keys(binding.metadata.namespace.as_deref().unwrap_or_default()).binding_finalizer
}

impl BindingInformer {
    pub fn new(hub: RestClient) -> Arc<Self> {
        let informer = Arc::new(Self {
            hub,
            caches: ScopedCachePair::new(ApiType::of::<ResourceBinding>(), parse_binding),
            by_template: RwLock::default(),
            by_dependency: RwLock::default(),
            deleted_uids: Mutex::default(),
            dependency_changes: Subscribers::default(),
        });
        informer.subscribe(&informer, Self::update_template_index);
        informer.subscribe(&informer, Self::update_dependency_index);
        informer
    }

    fn update_template_index(&self, change: &ObjectChange<Binding>) {
        if let Some(uid) = change.old.as_ref().and_then(|old| old.metadata.uid.as_ref()) {
            self.deleted_uids.lock().remove(uid);
        }
        let old_key = change.old.as_deref().map(ObjectKey::from_binding);
        let new_key = change.new.as_deref().map(|new| ObjectKey::from_binding(new).into_interned());
        let mut index = self.by_template.write();
        if let (Some(key), Some(old)) = (old_key, &change.old)
            && let Some(bindings) = index.get_mut(&key)
        {
            bindings.retain(|binding| !Arc::ptr_eq(binding, old));
            if bindings.is_empty() {
                index.remove(&key);
            }
        }
        if let (Some(key), Some(new)) = (new_key, &change.new) {
            index.entry(key).or_insert_with(|| Vec::with_capacity(1)).push(new.clone());
        }
    }

    fn update_dependency_index(&self, change: &ObjectChange<Binding>) {
        let [old, new] = [&change.old, &change.new].map(|binding| {
            binding
                .as_ref()
                .filter(|binding| is_open(binding))
                .and_then(BindingDependencies::from_binding)
                .map(Arc::new)
        });
        if old.is_none() && new.is_none() {
            return;
        }
        {
            let mut index = self.by_dependency.write();
            if let Some(old) = &old {
                index.remove(old);
            }
            if let Some(new) = &new {
                index.insert(new);
            }
        }
        if old.as_ref().zip(new.as_ref()).is_none_or(|(old, new)| !old.has_same_requirements(new)) {
            for dependent in old.iter().chain(&new) {
                self.dependency_changes.notify(dependent);
            }
        }
    }

    pub fn list_by_template(&self, template: &ObjectKey) -> Vec<Arc<Binding>> {
        self.by_template.read().get(template).cloned().unwrap_or_default()
    }

    /// Returns the bindings that list `template` as a dependency.
    pub fn list_dependents(&self, template: &Template) -> Vec<Arc<BindingDependencies>> {
        self.by_dependency.read().find_dependents(template)
    }

    /// Returns the templates in `namespace`, or in any if it is `None`, with a binding that satisfies `predicate`.
    pub fn list_template_keys(
        &self,
        namespace: Option<&str>,
        predicate: impl Fn(&ObjectKey, &Binding) -> bool,
    ) -> Vec<ObjectKey> {
        let index = self.by_template.read();
        let entries = index.range(ObjectKey::new(GroupKind::new("", ""), namespace.unwrap_or_default(), "")..);
        let entries = entries.take_while(|(key, _)| namespace.is_none_or(|namespace| key.namespace == namespace));
        entries
            .filter(|(key, bindings)| bindings.iter().any(|binding| predicate(key, binding)))
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// Returns the templates in `namespace` that belong to one of `groups`.
    pub fn list_group_peers(&self, namespace: &str, groups: &WorkloadAffinityGroups) -> Vec<ObjectKey> {
        self.list_template_keys(Some(namespace), |_, binding| {
            binding
                .spec
                .workload_affinity_groups
                .as_ref()
                .is_some_and(|other_groups| other_groups.shares_group_with(groups))
        })
    }

    /// Returns an open binding for each of [`Self::list_group_peers`] except `template_key`.
    pub fn list_peer_bindings(&self, template_key: &ObjectKey, groups: &WorkloadAffinityGroups) -> Vec<Arc<Binding>> {
        let mut keys = self.list_group_peers(&template_key.namespace, groups);
        keys.retain(|key| key != template_key);
        keys.iter().filter_map(|key| self.list_by_template(key).into_iter().find(|binding| is_open(binding))).collect()
    }

    /// Returns the templates that may have a member object in `cluster`, the cluster-scoped ones first.
    pub fn list_templates_in_cluster(&self, cluster: &str, namespace: Option<&str>) -> Vec<ObjectKey> {
        self.list_template_keys(namespace, |_, binding| binding.spec.is_recorded_cluster(cluster))
    }

    pub fn get_object_reference(&self, binding: &Binding) -> ObjectReference {
        multicluster::events::build_object_reference(
            self.get_api(&get_object_name(&binding.metadata).namespace),
            &binding.metadata,
        )
    }

    /// Creates `binding`, or replaces the stored one if `binding` has a resourceVersion.
    pub async fn create_or_replace(&self, binding: &Binding) -> kube::Result<Arc<Binding>> {
        let name = get_object_name(&binding.metadata);
        let api = self.get_api(&name.namespace);
        let mut object = json!({
            "apiVersion": api.api_version(),
            "kind": api.kind,
            "metadata": binding.metadata,
            "spec": binding.spec,
        });
        let response = match binding.metadata.resource_version {
            None => self.hub.create(&api.collection_path(&name.namespace), &object).await?,
            Some(_) => {
                // This disables managedFields, which are half of a binding's size. A create cannot disable them.
                object["metadata"]["managedFields"] = json!([{}]);
                self.hub.replace(&api.object_path(&name), &object).await?
            }
        };
        self.insert_write_response(&name, &response);
        parse_binding(&response, None).map(Arc::new).map_err(kube::Error::SerdeError)
    }

    pub async fn patch_status(&self, binding: &Binding, status: &BindingStatus) -> kube::Result<()> {
        let name = get_object_name(&binding.metadata);
        let mut fields = json!(status);
        add_removals(&mut fields, &json!(binding.status));
        let patch = json!({"metadata": {"uid": binding.metadata.uid}, "status": fields});
        self.insert_write_response(&name, &self.hub.patch(&format!("{}/status", self.get_path(&name)), &patch).await?);
        Ok(())
    }

    /// Merge-patches the spec, conditional on the resourceVersion of `binding`.
    pub async fn patch_spec(&self, binding: &Binding, spec: Value) -> kube::Result<()> {
        let name = get_object_name(&binding.metadata);
        let patch = json!({"metadata": {"resourceVersion": binding.metadata.resource_version}, "spec": spec});
        let response = self.hub.patch(&self.get_path(&name), &patch).await?;
        self.insert_write_response(&name, &response);
        Ok(())
    }

    /// Clears the clusters of `binding` and removes its finalizer, conditional on its resourceVersion. Its member
    /// objects must already be removed, or recorded in another binding or a tombstone.
    pub async fn close_binding(&self, binding: &Binding) -> kube::Result<()> {
        let name = get_object_name(&binding.metadata);
        let mut patch = build_finalizer_removal_patch(&binding.metadata, get_finalizer_name(binding));
        patch["spec"] = json!({"clusters": null, "retiring": null, "retained": null, "requiredBy": null});
        if let Some(response) = ignore_status_codes(self.hub.patch(&self.get_path(&name), &patch).await, &[404])? {
            self.insert_write_response(&name, &response);
        }
        Ok(())
    }

    /// Deletes exactly this version of a closed binding. Repeated calls make no request while the cache lags.
    pub async fn delete_binding(&self, binding: &Binding) -> kube::Result<()> {
        let metadata = &binding.metadata;
        let uid = metadata.uid.as_deref().unwrap_or_default();
        if !self.deleted_uids.lock().insert(uid.into()) {
            return Ok(());
        }
        let response = self
            .hub
            .delete(&self.get_path(&get_object_name(metadata)), uid, metadata.resource_version.as_deref())
            .await;
        if response.is_err() {
            self.deleted_uids.lock().remove(uid);
        }
        ignore_status_codes(response, &[404])?;
        Ok(())
    }

    /// Reads a binding from the hub, not from the cache.
    pub async fn get_live_binding(&self, binding: &Binding) -> kube::Result<Binding> {
        parse_response(&self.hub.get(&self.get_path(&get_object_name(&binding.metadata))).await?)
    }
}

/// Sets each field that `existing` has and `patch` lacks to null, since a merge patch keeps omitted fields.
fn add_removals(patch: &mut Value, existing: &Value) {
    let (Some(patch), Some(existing)) = (patch.as_object_mut(), existing.as_object()) else { return };
    for (name, value) in existing {
        add_removals(patch.entry(name).or_insert(Value::Null), value);
    }
}

/// Returns true if `binding` has its finalizer or records a cluster. See [`BindingInformer::close_binding`].
pub fn is_open(binding: &Binding) -> bool {
    has_finalizer(&binding.metadata, get_finalizer_name(binding))
        || binding.spec.iter_recorded_clusters().next().is_some()
}
