//! Stored revisions of a template, and their rendering for each cluster.

use crate::render::{ReplicaVariants, revise_replicas};
use regatta_crds::{
    binding::BindingSpec, cluster::Cluster, interpreter::Operation, overrides::Override, policy::ResourceSelector,
};
use regatta_interpreter::Registry;
use regatta_propagation::{
    hub_identity::HubIdentity,
    json,
    kinds::{crd::Subresources, replicas},
    object_key::{GroupKind, ObjectKey},
    overrides::OverrideIndex,
    policy::selector_index::HasResourceSelectors,
    status::observed::SyncError,
    template::Template,
    work::cluster_patch::ClusterPatch,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{collections::BTreeMap, sync::Arc};

/// A template with the override policies that apply to it. Does not implement `Debug`, since it may contain a Secret.
/// The field names are part of the stored format; see [`RevisionData`].
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ObjectWithOverrides {
    object: Value,
    overrides: Vec<Value>,
}

/// The content of a revision. It is stored and hashed into the revision's name, so its serialized keys must not change.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RevisionData {
    /// The template, with its replica count normalized to 1.
    pub template: ObjectWithOverrides,
    /// The ConfigMaps and Secrets that it uses, by `Kind/name`. `None` for one not yet observed to propagate.
    pub used: BTreeMap<String, Option<ObjectWithOverrides>>,
    /// The selectors of the objects that must be propagated with it.
    pub dependencies: Vec<ResourceSelector>,
}

pub fn format_used_name(key: &ObjectKey) -> String {
    format!("{}/{}", key.kind.kind, key.name)
}

impl RevisionData {
    pub fn get_template_key(&self) -> ObjectKey {
        let get_string = |pointer| self.template.object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        ObjectKey::new(
            GroupKind::from_api_version(get_string("/apiVersion"), get_string("/kind")),
            get_string("/metadata/namespace"),
            get_string("/metadata/name"),
        )
    }

    pub fn list_used_keys(&self) -> Vec<ObjectKey> {
        let template_key = self.get_template_key();
        self.used
            .keys()
            .filter_map(|name| name.split_once('/'))
            .map(|(kind, name)| ObjectKey::new(GroupKind::new("", kind), &template_key.namespace, name))
            .collect()
    }

    pub fn get_used_object(&self, key: &ObjectKey) -> Option<&ObjectWithOverrides> {
        self.used.get(&format_used_name(key))?.as_ref()
    }

    /// Returns true if `self` and `other` differ at most in used objects that one of them has not observed yet. Such a
    /// difference changes no member object.
    pub fn is_equivalent_to(&self, other: &Self) -> bool {
        let is_compatible = |(name, entry): (&String, &Option<ObjectWithOverrides>)| {
            entry
                .as_ref()
                .zip(other.used.get(name).and_then(Option::as_ref))
                .is_none_or(|(entry, other_entry)| entry == other_entry)
        };
        self.template.equals_in_any_version(&other.template) && self.used.iter().all(is_compatible)
    }
}

/// The inputs for rendering an [`ObjectWithOverrides`] for each cluster.
pub struct RevisionRenderer<'a> {
    pub registry: &'a Registry,
    /// The current template.
    pub template: &'a Template,
    pub subresources: Option<&'a Subresources>,
    pub spec: &'a BindingSpec,
    pub hub: &'a HubIdentity,
}

impl ObjectWithOverrides {
    /// Compares with `other`, ignoring the object's `apiVersion`, so that a CRD's new version starts no rollout.
    fn equals_in_any_version(&self, other: &Self) -> bool {
        let get_fields = |stored: &'_ Self| {
            let mut fields = stored.object.clone();
            json::remove_fields(&mut fields, "", &["apiVersion"]);
            fields
        };
        self.overrides == other.overrides && get_fields(self) == get_fields(other)
    }

    /// `object` is the object of `template`, or the result of [`RevisionRenderer::normalize_replicas`] for it.
    pub fn capture(template: &Template, object: Value, index: &OverrideIndex, clusters: &[Arc<Cluster>]) -> Self {
        let selection = index.select_policies(template);
        // A label that one override adds may make another override policy match.
        let uncacheable_clusters = clusters
            .iter()
            .filter(|cluster| selection.may_select_more_policies() && selection.compute_rule_mask(cluster).is_none());
        let applied = uncacheable_clusters
            .filter_map(|cluster| index.apply_policies(&selection, template, cluster, &mut template.to_object()).ok())
            .flatten();
        let serialize_policy = |policy: Arc<Override>| {
            let (namespace, name) = policy.get_namespaced_name();
            (
                (namespace.to_owned(), name.to_owned()),
                json!({"metadata": {"namespace": policy.metadata.namespace, "name": name}, "spec": policy.spec}),
            )
        };
        let overrides: BTreeMap<_, _> =
            selection.iter_policies().cloned().chain(applied).map(serialize_policy).collect();
        Self { object, overrides: overrides.into_values().collect() }
    }
}

impl RevisionRenderer<'_> {
    async fn render_with_replicas(&self, template: &Template, replica_count: Option<i32>) -> Result<Value, SyncError> {
        let kind = &template.key.kind;
        let is_scripted = self
            .registry
            .get_interpreter(&template.api_version, &kind.kind)
            .supports_operation(Operation::ReviseReplica);
        match replica_count {
            Some(replica_count) if is_scripted || replicas::get_scale_pointer(kind, self.subresources).is_some() => {
                revise_replicas(self.registry, template, self.subresources, replica_count).await
            }
            // If the kind's replica count cannot be set, it remains part of the revision.
            _ => Ok(template.to_object()),
        }
    }

    pub async fn normalize_replicas(&self, template: &Template) -> Result<Value, SyncError> {
        self.render_with_replicas(template, self.spec.replicas.map(|_| 1)).await
    }

    /// Returns the template in `stored`, with the current replica count and API version, and an index of its overrides.
    async fn restore_template(&self, stored: &ObjectWithOverrides) -> Result<(Template, OverrideIndex), SyncError> {
        let mut object = stored.object.clone();
        // The version that the revision was stored in may no longer be served.
        json::set_field(&mut object, "/apiVersion", self.template.api_version.as_str().into());
        let object = self.render_with_replicas(&self.template.with_content(&object), self.spec.replicas).await?;
        let mut index = OverrideIndex::default();
        for policy in &stored.overrides {
            let policy = Override::deserialize(policy)
                .map_err(|_| SyncError::permanent("an override policy in the stored revision cannot be read"))?;
            index.insert(&Arc::new(policy));
        }
        Ok((self.template.with_content(&object), index))
    }

    /// Renders `stored` for each of `clusters`, with that cluster's current replica count.
    pub async fn render_clusters(
        &self,
        stored: &ObjectWithOverrides,
        clusters: &[Arc<Cluster>],
    ) -> BTreeMap<String, Result<ClusterPatch, SyncError>> {
        let (restored_template, index) = match self.restore_template(stored).await {
            Ok(restored) => restored,
            Err(error) => {
                return clusters.iter().map(|cluster| (cluster.get_name().to_owned(), Err(error.clone()))).collect();
            }
        };
        let variants = ReplicaVariants::new(self.registry, &restored_template, self.subresources, self.spec).await;
        let selection = index.select_policies(&restored_template);
        let mut rendered = BTreeMap::from_iter(variants.render_clusters(&index, &selection, clusters, self.hub));
        let base_patch = ClusterPatch::from_pinned_content(self.template, &restored_template.to_object(), self.hub);
        let pin = |patch: &ClusterPatch| {
            let mut object = restored_template.to_object();
            patch
                .apply_to(&mut object)
                .map(|()| ClusterPatch::from_pinned_content(self.template, &object, self.hub))
                .ok_or_else(|| SyncError::permanent("the revision cannot be rendered"))
        };
        // Clusters with identical content share one patch, which the per-template memory limit assumes.
        let mut pinned = BTreeMap::new();
        let mut pin_once =
            |patch: ClusterPatch| pinned.entry(patch.get_hash().to_owned()).or_insert_with(|| pin(&patch)).clone();
        let render_cluster = |cluster: &Arc<Cluster>| {
            let patch = match rendered.remove(cluster.get_name()).and_then(|rendered| rendered.patch) {
                Some(result) => result.and_then(&mut pin_once),
                None => Ok(base_patch.clone()),
            };
            (cluster.get_name().to_owned(), patch)
        };
        clusters.iter().map(render_cluster).collect()
    }
}
