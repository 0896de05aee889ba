//! Detects existing member objects with the names that a plan would create.

use super::PlanResult;
use crate::{
    hub_options::build_proxy_path,
    resource_args::find_api,
    snapshot_loader::{MAX_NAMESPACED_LISTS, SnapshotLoader},
};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use multicluster::{
    error::{format_error, ignore_status_codes},
    rest::{ApiType, build_path},
};
use regatta_crds::{names::SYSTEM_NAMESPACE, well_known};
use regatta_informers::identity;
use regatta_planner::changes::{Action, Change};
use regatta_propagation::{
    hub_identity::HubIdentity, member_object::MemberObject, object_key::ObjectKey, work::SyncAction,
};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet, HashMap};

type MemberObjects = HashMap<(String, ObjectKey), MemberObject>;

/// Returns the existing member objects, and the error of each cluster that could not be listed.
async fn list_member_objects(
    loader: &SnapshotLoader,
    namespaces_by_target: HashMap<(&str, &ApiType), BTreeSet<&str>>,
) -> anyhow::Result<(MemberObjects, BTreeMap<String, String>)> {
    let mut member_objects = MemberObjects::new();
    let mut errors_by_cluster = BTreeMap::new();
    if namespaces_by_target.is_empty() {
        return Ok((member_objects, errors_by_cluster));
    }
    let hub_secret = ignore_status_codes(
        loader.hub.get(&build_path::<Secret>(SYSTEM_NAMESPACE, identity::SECRET_NAME)).await,
        &[403, 404],
    )?;
    let hub_id = hub_secret.map(|json| identity::parse_identity(&json)).transpose()?.flatten().map(|hub| hub.id);
    let requests = namespaces_by_target.into_iter().flat_map(|((cluster, api), namespaces)| {
        let namespaces = if namespaces.len() > MAX_NAMESPACED_LISTS { [""].into() } else { namespaces };
        namespaces.into_iter().map(move |namespace| (cluster, api, namespace))
    });
    let list_metadata = async |(cluster, api, namespace): (&str, &ApiType, &str)| {
        let list_result = if loader.snapshot.clusters.get(cluster).is_some_and(|cluster| cluster.is_ready()) {
            let path = build_proxy_path(cluster) + &api.collection_path(namespace);
            ignore_status_codes(loader.hub.list_metadata(&path).await, &[404]).map_err(|error| format_error(&error))
        } else {
            Err("it is not Ready".into())
        };
        (cluster.to_owned(), api.clone(), list_result)
    };
    let mut results = stream::iter(requests).map(list_metadata).buffer_unordered(32);
    while let Some((cluster, api, list_result)) = results.next().await {
        let items = match list_result {
            Ok(items) => items.unwrap_or_default(),
            Err(message) => {
                errors_by_cluster.insert(cluster, message);
                continue;
            }
        };
        for metadata in items {
            let key = crate::resource_args::build_key(
                &api,
                metadata.namespace.as_deref().unwrap_or_default(),
                metadata.name.as_deref().unwrap_or_default(),
            );
            // If the user may not read the hub's ID, an object that any hub manages is treated as this hub's.
            let id = hub_id
                .clone()
                .or_else(|| metadata.annotations.as_ref()?.get(well_known::HUB_ID).cloned())
                .unwrap_or_default();
            let member_object =
                MemberObject::parse(&json!({"metadata": metadata}).to_string(), &key.kind, &HubIdentity::new(id, b""))?;
            member_objects.insert((cluster.clone(), key), member_object);
        }
    }
    Ok((member_objects, errors_by_cluster))
}

/// Replaces each `Create` that conflicts with an existing member object by the action that would result.
pub async fn resolve_conflicts(
    loader: &SnapshotLoader,
    plan_result: &mut PlanResult,
    changes: Vec<Change>,
) -> anyhow::Result<Vec<Change>> {
    let PlanResult { after, dry_run, .. } = plan_result;
    let mut namespaces_by_target = HashMap::<_, BTreeSet<_>>::new();
    for Change { template: key, clusters, .. } in changes.iter().filter(|change| change.action == Action::Create) {
        let api = after
            .snapshot
            .templates
            .get(key)
            .and_then(|template| find_api(&loader.discovery, &key.kind, &template.api_version));
        for (cluster, api) in clusters.iter().filter_map(|cluster| Some((cluster.as_str(), api?))) {
            namespaces_by_target.entry((cluster, api)).or_default().insert(key.namespace.as_str());
        }
    }
    let (member_objects, errors_by_cluster) = list_member_objects(loader, namespaces_by_target).await?;
    for (cluster, message) in errors_by_cluster {
        let note = format!("it was not checked for objects of the same names: {message}");
        dry_run.notes.push((
            ObjectKey::new(
                regatta_propagation::object_key::GroupKind::new("cluster.karmada.io", "Cluster"),
                "",
                &cluster,
            ),
            note,
        ));
    }
    let mut resolved = Vec::new();
    for change in changes {
        let key = &change.template;
        let find_existing = |cluster: &String| member_objects.get(&(cluster.clone(), change.template.clone()));
        let has_conflict =
            change.action == Action::Create && change.clusters.iter().any(|cluster| find_existing(cluster).is_some());
        let (true, Some(template), Some(binding)) =
            (has_conflict, after.snapshot.templates.get(key), dry_run.bindings.get(key))
        else {
            resolved.push(change);
            continue;
        };
        let work = after.build_desired_work(template, binding).await;
        let mut groups = BTreeMap::<_, Vec<String>>::new();
        for cluster in &change.clusters {
            let outcome = match work.get_sync_action(cluster, find_existing(cluster), |_| false) {
                SyncAction::Create => (Action::Create, None),
                SyncAction::Reject(_) if key.kind.is_namespace() => continue,
                SyncAction::Reject(reason) | SyncAction::Wait(reason) => (Action::Hold, Some(reason)),
                SyncAction::Adopt => (Action::Adopt, Some("the cluster's own object is overwritten")),
                SyncAction::AdoptIfIdentical => {
                    (Action::Adopt, Some("only if that changes nothing in the cluster's own object"))
                }
                _ => (Action::Change, Some("an earlier copy is still there")),
            };
            groups.entry(outcome).or_default().push(cluster.clone());
        }
        let build_change = |((action, reason), clusters): ((_, Option<&str>), _)| Change {
            template: key.clone(),
            action,
            clusters,
            reason: reason.map(Into::into),
            diff: None,
        };
        resolved.extend(groups.into_iter().map(build_change));
    }
    Ok(resolved)
}
