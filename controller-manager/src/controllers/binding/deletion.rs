//! Decides whether member objects are deleted or released when a binding's template is missing or terminating.
//!
//! Deletion needs evidence from the hub that the template is deleted or terminating: a watch event, a deletion
//! timestamp, or a direct read. Member objects that are meant to outlive the template are released instead.

use super::{
    BindingController,
    persistence::{BindingOwner, BindingSet},
};
use crate::state::works::ReconcileDetails;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::{ObjectList, ObjectMeta, PartialObjectMeta};
use multicluster::{
    error::ignore_status_codes,
    queue::Next,
    rest::{ApiType, build_path, parse_response},
};
use regatta_crds::{
    binding::{Binding, RemovalAction},
    retention::DataReclaimPolicy,
    well_known,
};
use regatta_informers::{
    metadata::to_object_name,
    templates::{Lookup, ObservedDeletion},
};
use regatta_propagation::{
    binding::spec,
    object_key::ObjectKey,
    work::{DesiredWork, TemplateState},
};
use serde_json::json;
use std::{sync::Arc, time::Duration};

/// The requeue interval of a deleted template that is still in use. No event enqueues it when its last user is updated.
const IN_USE_POLL_INTERVAL: Duration = Duration::from_secs(1);

impl BindingController {
    /// Publishes the work that removes the member objects of `key`. `deletion` is the watch's latest delete event for it.
    pub async fn reconcile_missing_template(
        &self,
        key: &ObjectKey,
        bindings: &BindingSet,
        lookup: &Lookup,
        deletion: Option<&ObservedDeletion>,
    ) -> kube::Result<Next> {
        bindings.delete_all_except(self, None).await?;
        let Some(binding) = bindings.merge_open() else {
            self.works.remove_work(key);
            return Ok(Next::Done);
        };
        let previous = self.works.get(key).filter(|work| work.binding.spec.resource.uid == binding.spec.resource.uid);
        let removal = match previous.as_ref().map(|work| &work.template_state) {
            Some(TemplateState::Deleted(removal)) => Some(*removal),
            _ => self.evaluate_deletion(key, &binding, lookup, deletion).await?,
        };
        let Some(removal) = removal else { return Ok(Next::After(Duration::from_secs(5))) };
        // The policy may have withdrawn its opt-in just before the deletion, too late for the binding.
        let is_delete_policy = |policy| policy == Some(DataReclaimPolicy::Delete);
        if is_delete_policy(binding.spec.data_reclaim_policy)
            && self
                .find_claiming_policy(&binding)
                .is_some_and(|cached_policy| !is_delete_policy(cached_policy.policy.spec.data_reclaim_policy))
        {
            self.bindings.patch_spec(&binding, json!({"dataReclaimPolicy": null})).await?;
            return Ok(Next::Done);
        }
        Ok(self.publish_removal(key, bindings, binding, removal))
    }

    /// Publishes the work that carries out `removal` in the clusters of `binding`, which merges the open `bindings`.
    pub fn publish_removal(
        &self,
        key: &ObjectKey,
        bindings: &BindingSet,
        binding: Binding,
        removal: RemovalAction,
    ) -> Next {
        let mut work =
            DesiredWork::new(key.clone(), Arc::new(binding), TemplateState::Deleted(removal), &self.hub_identity);
        if removal == RemovalAction::Delete {
            work.outdated_clusters = self.find_clusters_in_use(key, &work.binding);
        }
        let next = if work.outdated_clusters.is_empty() { Next::Done } else { Next::After(IN_USE_POLL_INTERVAL) };
        self.works.publish_work(
            work,
            ReconcileDetails { source_bindings: bindings.list_open(), ..ReconcileDetails::default() },
        );
        next
    }

    /// Returns how the member objects are to be removed, or `None` while there is no evidence of the template's deletion.
    async fn evaluate_deletion(
        &self,
        key: &ObjectKey,
        binding: &Binding,
        lookup: &Lookup,
        deletion: Option<&ObservedDeletion>,
    ) -> kube::Result<Option<RemovalAction>> {
        let uid = binding.spec.resource.uid.as_deref().unwrap_or_default();
        let crd_uid =
            binding.metadata.annotations.as_ref().and_then(|annotations| annotations.get(well_known::DEFINITION_UID));
        let deletion = deletion.filter(|deletion| deletion.uid == uid);
        let has_delete_event = deletion.is_some();
        let origin = deletion.and_then(|deletion| deletion.origin.as_ref());
        let api = match (lookup, origin) {
            (Lookup::Missing(informer) | Lookup::Found(informer, _), _) => &informer.api,
            (_, Some((_, api))) => api,
            _ => {
                // Without the kind there can be no evidence of the template's deletion, so only a release is possible.
                let is_abandoned = binding.metadata.deletion_timestamp.is_some()
                    || crd_uid.is_some_and(|uid| !self.templates.has_crd(uid));
                return Ok(is_abandoned.then_some(RemovalAction::Release));
            }
        };
        let mut deletion_version = origin.map(|(version, _)| *version);
        let is_orphaning = match lookup {
            _ if has_delete_event => false,
            Lookup::Found(_, template) if template.uid == uid && template.terminating => {
                deletion_version = template.resource_version.parse().ok();
                template.orphaning
            }
            _ => match self.get_live_metadata(api, key).await? {
                Some(live) if live.uid.as_deref() == Some(uid) && live.deletion_timestamp.is_none() => return Ok(None),
                Some(live) => {
                    live.uid.as_deref() == Some(uid) && live.finalizers.iter().flatten().any(|name| name == "orphan")
                }
                None => false,
            },
        };
        // Both reads must follow the evidence: a CRD's deletion and an orphaning are stored before the template is deleted.
        let is_deleted_with_crd = match crd_uid {
            Some(uid) => !self.was_crd_live(api, uid, deletion_version).await?,
            None => false,
        };
        let is_orphaned = is_orphaning
            || spec::is_orphaned(binding)
            || (!has_delete_event && spec::is_orphaned(&self.bindings.get_live_binding(binding).await?));
        // The policy may have set preserveResourcesOnDeletion just before the deletion, too late for the binding.
        let is_preserved = self
            .find_claiming_policy(binding)
            .is_some_and(|cached_policy| cached_policy.policy.spec.preserve_resources_on_deletion == Some(true));
        Ok(Some(if is_deleted_with_crd || is_orphaned || is_preserved {
            RemovalAction::Release
        } else {
            RemovalAction::Delete
        }))
    }

    /// Reads a template's metadata from the hub. Returns `None` only for a 404 that names this object; a 404 for the whole
    /// kind is an error.
    async fn get_live_metadata(&self, api: &ApiType, key: &ObjectKey) -> kube::Result<Option<ObjectMeta>> {
        match self.hub.get(&api.object_path(&to_object_name(key))).await {
            Err(kube::Error::Api(status))
                if status.code == 404 && status.details.as_ref().is_some_and(|details| details.name == key.name) =>
            {
                Ok(None)
            }
            response => Ok(Some(parse_response::<PartialObjectMeta>(&response?)?.metadata)),
        }
    }

    pub async fn is_owner_live(&self, owner: &BindingOwner<'_>) -> kube::Result<bool> {
        Ok(self
            .get_live_metadata(owner.api, owner.key)
            .await?
            .is_some_and(|live| live.uid.as_deref() == Some(owner.uid) && live.deletion_timestamp.is_none()))
    }

    /// Returns true if the CRD with this `uid` exists and is not terminating, or was so at the etcd revision `version`.
    async fn was_crd_live(&self, api: &ApiType, uid: &str, version: Option<u64>) -> kube::Result<bool> {
        let name = format!("{}.{}", api.plural, api.group);
        let is_live = |crd: &PartialObjectMeta| {
            crd.metadata.uid.as_deref() == Some(uid) && crd.metadata.deletion_timestamp.is_none()
        };
        let current = self.hub.get_opt::<PartialObjectMeta>(&build_path::<CustomResourceDefinition>("", &name)).await?;
        let is_defined = current.as_ref().is_some_and(is_live);
        let Some(version) = version.filter(|version| !is_defined && *version > 0) else { return Ok(is_defined) };
        let collection = ApiType::of::<CustomResourceDefinition>().collection_path("");
        let query =
            format!("fieldSelector=metadata.name%3D{name}&resourceVersion={version}&resourceVersionMatch=Exact");
        // 410 means that the revision is compacted. The evidence is then lost, so the member objects are released.
        let Some(list) = ignore_status_codes(self.hub.get(&format!("{collection}?{query}")).await, &[410])? else {
            return Ok(false);
        };
        Ok(parse_response::<ObjectList<PartialObjectMeta>>(&list)?.items.iter().any(is_live))
    }
}
