//! Reads, writes and deletes the impersonation role and its binding in a member.

use super::Subjects;
use crate::service_account::IMPERSONATOR;
use k8s_openapi::api::{
    authentication::v1::UserInfo,
    rbac::v1::{ClusterRole, ClusterRoleBinding},
};
use multicluster::{
    error::{get_status_code, ignore_status_codes},
    rest::{ApiType, ObjectName, RestClient},
};
use regatta_crds::{names, well_known};
use serde_json::{Value, json};

const MAX_CONFLICT_RETRIES: usize = 4;

pub struct SyncedRole {
    pub subjects: Subjects,
    /// False if the member already had this role and its binding.
    pub is_written: bool,
}

/// Returns the name that this hub uses for the role and its binding, and those objects if they exist. The name has a
/// suffix derived from `hub_id` if the default name belongs to another hub or to Karmada, or if suffixed objects exist.
async fn find_rbac_objects(
    member: &RestClient,
    hub_id: &str,
) -> kube::Result<(ObjectName, [(ApiType, Option<Value>); 2])> {
    let read_objects = async |name: String| {
        let name = ObjectName::new("", name);
        let role_api = ApiType::of::<ClusterRole>();
        let binding_api = ApiType::of::<ClusterRoleBinding>();
        let role = member.get_opt::<Value>(&role_api.object_path(&name)).await?;
        let binding = member.get_opt::<Value>(&binding_api.object_path(&name)).await?;
        Ok::<_, kube::Error>((name, [(role_api, role), (binding_api, binding)]))
    };
    let (suffixed, unsuffixed) = tokio::try_join!(
        read_objects(format!("{IMPERSONATOR}-{:08x}", names::hash_fnv1a(hub_id.as_bytes()))),
        read_objects(IMPERSONATOR.into())
    )?;
    let is_foreign = unsuffixed
        .1
        .iter()
        .flat_map(|(_, existing)| existing)
        .any(|existing| existing["metadata"]["annotations"][well_known::HUB_ID] != hub_id);
    Ok(if is_foreign || suffixed.1.iter().any(|(_, existing)| existing.is_some()) { suffixed } else { unsuffixed })
}

/// Deletes the role and its binding from `member`.
pub async fn delete_role(member: &RestClient, hub_id: &str) -> kube::Result<()> {
    let (name, objects) = find_rbac_objects(member, hub_id).await?;
    for (api, existing) in objects {
        if let Some(uid) = existing.as_ref().and_then(|existing| existing["metadata"]["uid"].as_str()) {
            ignore_status_codes(member.delete(&api.object_path(&name), uid, None).await, &[404])?;
        }
    }
    Ok(())
}

/// Lets the impersonator ServiceAccount in `namespace` impersonate the `authorized` subjects, the recorded members of
/// their groups, and `caller` if it belongs to one of those groups.
pub async fn sync_role(
    member: &RestClient,
    hub_id: &str,
    namespace: &str,
    authorized: &Subjects,
    caller: Option<&UserInfo>,
) -> kube::Result<SyncedRole> {
    let mut retry_count = 0;
    loop {
        match try_sync_role(member, hub_id, namespace, authorized, caller).await {
            Err(error) if get_status_code(&error) == Some(409) && retry_count < MAX_CONFLICT_RETRIES => {
                retry_count += 1
            }
            result => return result,
        }
    }
}

async fn try_sync_role(
    member: &RestClient,
    hub_id: &str,
    namespace: &str,
    authorized: &Subjects,
    caller: Option<&UserInfo>,
) -> kube::Result<SyncedRole> {
    let (name, objects) = find_rbac_objects(member, hub_id).await?;
    let previous_members =
        objects[0].1.as_ref().and_then(|role| role["metadata"]["annotations"][well_known::GROUP_MEMBERS].as_str());
    let previous_members = previous_members.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
    let subjects = authorized.clone().with_group_members(previous_members, caller);
    let service_account = json!({"kind": "ServiceAccount", "namespace": namespace, "name": IMPERSONATOR});
    let role_ref = json!({"apiGroup": well_known::RBAC_GROUP, "kind": "ClusterRole", "name": name.name});
    let role_annotations = json!({well_known::GROUP_MEMBERS: json!(subjects.group_members).to_string()});
    let desired_objects = [
        ("rules", json!({"rules": subjects.to_policy_rules(), "metadata": {"annotations": role_annotations}})),
        ("subjects", json!({"subjects": [service_account], "roleRef": role_ref})),
    ];
    let mut is_written = false;
    for ((api, existing), (field, mut object)) in objects.into_iter().zip(desired_objects) {
        let resource_version = existing.as_ref().map(|existing| &existing["metadata"]["resourceVersion"]);
        let metadata = json!({
            "name": name.name,
            "resourceVersion": resource_version,
            "labels": {well_known::SYSTEM: "true"},
            "annotations": {well_known::HUB_ID: hub_id},
        });
        json_patch::merge(
            &mut object,
            &json!({"apiVersion": api.api_version(), "kind": api.kind, "metadata": metadata}),
        );
        match existing {
            Some(existing) if existing[field] == object[field] => continue,
            Some(_) => member.replace(&api.object_path(&name), &object).await?,
            None => member.create(&api.collection_path(""), &object).await?,
        };
        is_written = true;
    }
    Ok(SyncedRole { subjects, is_written })
}
