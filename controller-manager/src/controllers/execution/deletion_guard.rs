//! The only code that deletes an object in a member, and the check that comes before it.

use super::{error::ExecutionError, reconcile::ObjectReconcile};
use crate::state::works::VersionedWork;
use multicluster::rest::ApiType;
use regatta_crds::retention::RetentionReason;
use regatta_propagation::{
    member_object::{
        MemberObject,
        data_retention::{self, DeletionCause, DeletionRule},
    },
    status::observed::SyncError,
};

pub enum DeletionDecision {
    Delete(DeletionPermit),
    /// Stop managing the object. If a deletion was requested, the value is the reason why it is not deleted.
    Release(Option<String>),
    /// Leave the object unchanged and managed.
    Retain(RetentionReason),
    Wait(String),
}

/// Proves that [`ObjectReconcile::check_deletion`] has allowed a deletion.
pub struct DeletionPermit(());

impl ObjectReconcile<'_> {
    pub fn get_deletion_rule(
        &self,
        member_object: &MemberObject,
        work: Option<&VersionedWork>,
        cause: DeletionCause,
    ) -> DeletionRule {
        // The deletion-protection label may not have been applied to the member object yet.
        let is_template_protected =
            work.and_then(|work| work.get_template()).is_some_and(|template| data_retention::is_protected(template));
        data_retention::get_deletion_rule(
            &self.key.kind,
            member_object.deletion_protected || is_template_protected,
            cause,
        )
    }

    /// Checks what deleting `member_object` would also delete. A failed list is an error, so it prevents the deletion.
    pub async fn check_deletion(
        &self,
        member_object: &MemberObject,
        rule: DeletionRule,
    ) -> Result<DeletionDecision, ExecutionError> {
        if let DeletionRule::Retain(reason) = rule {
            return Ok(DeletionDecision::Retain(reason));
        }
        if let Some(decision) = self.check_cascade(member_object).await? {
            return Ok(decision);
        }
        if rule == DeletionRule::RetainIfOwnsData {
            let discovery = self.member.get_discovery();
            let owner_uids =
                self.controller.data_owners.list_owner_uids(self.client, &discovery, &self.key.namespace).await?;
            if owner_uids.contains(&*member_object.uid) {
                return Ok(DeletionDecision::Retain(RetentionReason::OwnsData));
            }
        }
        Ok(DeletionDecision::Delete(DeletionPermit(())))
    }

    /// Deletes exactly this version of `member_object`, and returns the member's response.
    pub async fn delete_member_object(
        &mut self,
        api: &ApiType,
        member_object: &MemberObject,
        _: &DeletionPermit,
    ) -> kube::Result<String> {
        let client = self.client;
        let path = self.get_object_path(api);
        self.execute_write("delete", client.delete(&path, &member_object.uid, Some(&member_object.resource_version)))
            .await
    }

    /// Deletes `member_object`, which belongs to a previous template of this name and cannot be updated, and then reads
    /// the live object again.
    pub async fn delete_for_replacement(
        &mut self,
        api: &ApiType,
        member_object: &MemberObject,
    ) -> Result<(), ExecutionError> {
        let rule = self.get_deletion_rule(member_object, None, DeletionCause::Replacement);
        let failure = match self.check_deletion(member_object, rule).await? {
            DeletionDecision::Delete(permit) => {
                self.delete_member_object(api, member_object, &permit).await?;
                return Ok(self.fetch_live_object(api).await?);
            }
            DeletionDecision::Retain(reason) => SyncError::permanent(format!(
                "the copy of the earlier template cannot be updated, and is not replaced because {}; delete it in the member",
                reason.get_description()
            )),
            DeletionDecision::Release(_) | DeletionDecision::Wait(_) => {
                SyncError::permanent("the copy of the earlier template cannot be replaced")
            }
        };
        Err(failure.into())
    }

    /// Handles an update that the member rejected as invalid. Deletes the member object and returns true if it belongs
    /// to a previous template and the member would accept the content as a new object.
    pub async fn replace_if_immutable(&mut self, work: &VersionedWork, api: &ApiType) -> Result<bool, ExecutionError> {
        let (Some(member_object), Some(template)) = (self.existing.clone(), work.get_template()) else {
            return Ok(false);
        };
        let is_of_previous_template = member_object.get_conflict_message().is_none()
            && member_object.template_uid.as_deref().is_some_and(|uid| uid != template.uid);
        let is_namespace_or_crd = self.key.kind.is_namespace() || self.key.kind.is_crd();
        let Some(content) =
            work.render_content(&self.member.name).filter(|_| is_of_previous_template && !is_namespace_or_crd)
        else {
            return Ok(false);
        };
        // A create is validated before its name is checked, so 409 means that the content is valid.
        let collection = format!("{}?dryRun=All", api.collection_path(&self.key.namespace));
        let dry_run_error = self.client.create(&collection, &content).await.err();
        match dry_run_error.as_ref().and_then(multicluster::error::get_status_code) {
            Some(409) => self.delete_for_replacement(api, &member_object).await.map(|()| true),
            Some(400 | 403 | 422) => Ok(false),
            _ => dry_run_error.map_or(Ok(false), |error| Err(error.into())),
        }
    }
}
