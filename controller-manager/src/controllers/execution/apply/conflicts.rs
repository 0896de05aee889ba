//! Retries a rejected apply without the member's fields that are mutually exclusive with the rendered ones. The
//! object's content is changed in one write, or not at all.

use crate::{
    controllers::execution::{error::ExecutionError, reconcile::ObjectReconcile, retain_rules::RetainRules},
    state::works::VersionedWork,
};
use multicluster::{
    cache::Cache,
    error::get_status_code,
    rest::{ApiType, parse_response},
};
use regatta_propagation::member_object::{MemberObject, managed_fields};
use serde_json::{Value, json};

/// Each round removes the next wider group of fields.
const MAX_ROUNDS: usize = 5;

/// The parameters of the rejected apply.
pub struct ApplyRequest<'a> {
    pub work: &'a VersionedWork,
    pub action: &'a str,
    pub retain_rules: RetainRules<'a>,
    pub api: &'a ApiType,
    pub object_cache: &'a Cache<MemberObject>,
    pub adopted: bool,
}

/// Returns the field paths that a 422 names, and none for any other error.
fn list_invalid_fields(error: &ExecutionError) -> Vec<&str> {
    let ExecutionError::Request(kube::Error::Api(status)) = error else { return Vec::new() };
    if status.code != 422 {
        return Vec::new();
    }
    let causes = status.details.iter().flat_map(|details| &details.causes);
    causes.map(|cause| cause.field.as_str()).collect()
}

impl ObjectReconcile<'_> {
    /// Returns the last rejection if no removal helps. The removed fields are then returned to their field managers.
    pub(super) async fn apply_over_conflicts(
        &mut self,
        request: ApplyRequest<'_>,
        mut rejection: ExecutionError,
    ) -> Result<(), ExecutionError> {
        let ApplyRequest { work, action, retain_rules, api, object_cache, adopted } = request;
        let client = self.client;
        let path = self.get_object_path(api);
        let rejected = self.existing.clone();
        self.fetch_live_object(api).await?;
        let is_same_object = self
            .existing
            .as_ref()
            .zip(rejected)
            .is_some_and(|(current, previous)| current.uid == previous.uid && current.owner == previous.owner);
        let live: Value = match &self.live_json {
            Some(json) if is_same_object => parse_response(json)?,
            _ => return Err(rejection),
        };
        let mut rendered = self.render_manifest(work, adopted, retain_rules, Some(&live)).await?;
        let uid = &live["metadata"]["uid"];
        let mut resource_version = live["metadata"]["resourceVersion"].clone();
        rendered["metadata"]["uid"] = uid.clone();
        let mut removed = Vec::new();
        for _ in 0..MAX_ROUNDS {
            let invalid_fields = list_invalid_fields(&rejection);
            let conflicting =
                managed_fields::find_conflicting_fields(&self.key.kind, &live, &rendered, &invalid_fields, &removed);
            if conflicting.is_empty() {
                break;
            }
            removed.extend(conflicting);
            let mut patch = managed_fields::build_takeover_patch(&live, &removed);
            patch["metadata"]["resourceVersion"] = resource_version;
            match self
                .execute_write(action, client.patch(&path, &patch))
                .await
                .and_then(|response| self.parse_member_object(&response))
            {
                Ok(patched) => resource_version = (*patched.resource_version).into(),
                Err(error) => {
                    rejection = error.into();
                    break;
                }
            }
            rendered["metadata"]["resourceVersion"] = resource_version.clone();
            match self.apply_manifest(work, action, retain_rules, &path, rendered.clone(), object_cache).await {
                Ok(()) => return Ok(()),
                Err(error) => rejection = error,
            }
        }
        if !removed.is_empty() {
            // No resourceVersion is sent: a concurrent status update must not leave Regatta owning the member's fields.
            let metadata = json!({"uid": uid, "managedFields": live["metadata"]["managedFields"]});
            if let Err(error) = self.execute_write(action, client.patch(&path, &json!({"metadata": metadata}))).await {
                tracing::warn!(
                    cluster = self.member.name,
                    template = %self.key,
                    code = get_status_code(&error),
                    "cannot restore managedFields"
                );
            }
        }
        Err(rejection)
    }
}
