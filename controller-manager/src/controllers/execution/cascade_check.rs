//! Allows the deletion of a Namespace or CRD in a member only if Regatta created it and it has no unmanaged content.

use super::{deletion_guard::DeletionDecision, reconcile::ObjectReconcile};
use crate::state::work_status::SyncStatus;
use regatta_members::contents::{self, Contents};
use regatta_propagation::{member_object::MemberObject, object_key::ObjectKey};

impl ObjectReconcile<'_> {
    /// Returns `None` unless `member_object` is a Namespace or CRD that must not be deleted now. A failed list is an
    /// error, so it prevents the deletion.
    pub async fn check_cascade(&self, member_object: &MemberObject) -> kube::Result<Option<DeletionDecision>> {
        if !self.key.kind.is_namespace() && !self.key.kind.is_crd() {
            return Ok(None);
        }
        if member_object.adopted {
            return Ok(Some(DeletionDecision::Release(Some("it existed in the cluster before propagation".into()))));
        }
        if let Some(managed_key) = self.find_managed_content() {
            return Ok(Some(DeletionDecision::Wait(format!("it still holds {managed_key}"))));
        }
        let discovery = self.member.get_discovery().fetch_updated(self.client).await?;
        Ok(match contents::inspect_contents(self.client, &discovery, self.key).await? {
            Contents::Empty => None,
            Contents::Contains(object) => Some(DeletionDecision::Release(Some(format!("it holds {object}")))),
            Contents::Unknown(reason) => Some(DeletionDecision::Wait(format!("{reason}, so its content is unknown"))),
        })
    }

    /// Returns a managed object in this Namespace or CRD that is not removed yet. If that object is later released, it
    /// counts as unmanaged content.
    fn find_managed_content(&self) -> Option<ObjectKey> {
        let cluster = &self.member.name;
        let namespace = self.key.kind.is_namespace().then_some(self.key.name.as_str());
        let is_inside = |key: &ObjectKey| match namespace {
            Some(namespace) => key.namespace == namespace,
            None => self.member.find_api(key, None).is_some_and(|api| contents::can_contain(self.key, &api)),
        };
        let mut recorded = self
            .controller
            .bindings
            .list_templates_in_cluster(cluster, namespace)
            .into_iter()
            .chain(self.controller.tombstones.list_keys(cluster));
        recorded.find(|key| {
            is_inside(key) && self.member.work_status.get_last_sync_status(key) != Some(SyncStatus::Removed)
        })
    }
}
