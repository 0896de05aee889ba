//! Finds the objects in a member whose deletion would garbage-collect a volume claim, volume or snapshot.

use super::error::ExecutionError;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::core::PartialObjectMeta;
use multicluster::{
    discovery::DiscoveryCache,
    rest::{ObjectName, RestClient},
};
use parking_lot::Mutex;
use regatta_crds::{
    retention::{DATA_GROUPS, is_data_kind},
    split_api_version,
};
use regatta_propagation::status::observed::SyncError;
use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};
use tokio::time::Instant;

struct Scan {
    started_at: Instant,
    owner_uids: Arc<HashSet<String>>,
}

type LatestScan = tokio::sync::Mutex<Option<Scan>>;

/// Shares one scan among the concurrent deletions in a namespace.
#[derive(Default)]
pub struct DataOwners(Mutex<HashMap<String, Weak<LatestScan>>>);

impl DataOwners {
    /// Returns the UIDs of the direct and indirect owners of data in `namespace`, or in the whole cluster if that is
    /// empty. The result is of a scan that started after this call.
    pub async fn list_owner_uids(
        &self,
        client: &RestClient,
        discovery: &DiscoveryCache,
        namespace: &str,
    ) -> Result<Arc<HashSet<String>>, ExecutionError> {
        let requested_at = Instant::now();
        let shared = self.get_latest_scan(namespace);
        let mut latest = shared.lock().await;
        if let Some(scan) = latest.as_ref().filter(|scan| scan.started_at > requested_at) {
            return Ok(scan.owner_uids.clone());
        }
        let started_at = Instant::now();
        let owner_uids = Arc::new(scan_owners(client, discovery, namespace).await?);
        *latest = Some(Scan { started_at, owner_uids: owner_uids.clone() });
        Ok(owner_uids)
    }

    fn get_latest_scan(&self, namespace: &str) -> Arc<LatestScan> {
        let mut scans = self.0.lock();
        scans.retain(|_, scan| scan.strong_count() > 0);
        let scan = scans.get(namespace).and_then(Weak::upgrade).unwrap_or_default();
        scans.insert(namespace.into(), Arc::downgrade(&scan));
        scan
    }
}

/// Returns each owner of an object, with the object's namespace.
fn list_owners(metadata: ObjectMeta) -> Vec<(String, OwnerReference)> {
    let namespace = metadata.namespace.unwrap_or_default();
    metadata.owner_references.into_iter().flatten().map(|owner| (namespace.clone(), owner)).collect()
}

/// Returns true for the claim of a generic ephemeral volume, which is defined to end with its pod.
fn is_ephemeral_claim(metadata: &ObjectMeta) -> bool {
    let name = metadata.name.as_deref().unwrap_or_default();
    metadata.owner_references.iter().flatten().any(|owner| {
        (owner.api_version.as_str(), owner.kind.as_str()) == ("v1", "Pod")
            && name.starts_with(&format!("{}-", owner.name))
    })
}

fn check_discovery(discovery: &DiscoveryCache, group: &str) -> Result<(), ExecutionError> {
    match discovery.stale_versions().find(|(stale_group, _)| stale_group == group) {
        Some((_, version)) => {
            let message = format!(
                "discovery of {group}/{version} fails in the cluster, so it is unknown whether the copy owns data"
            );
            Err(SyncError::transient(message).into())
        }
        None => Ok(()),
    }
}

async fn scan_owners(
    client: &RestClient,
    discovery: &DiscoveryCache,
    namespace: &str,
) -> Result<HashSet<String>, ExecutionError> {
    for group in DATA_GROUPS {
        check_discovery(discovery, group)?;
    }
    // A namespaced object can own objects of its own namespace only.
    let data_apis: Vec<_> = discovery
        .stored_kinds()
        .filter(|api| is_data_kind(&api.group, &api.kind) && (api.namespaced || namespace.is_empty()))
        .collect();
    let mut unvisited = Vec::new();
    for api in data_apis {
        let get_owners = |metadata: ObjectMeta| (!is_ephemeral_claim(&metadata)).then(|| list_owners(metadata));
        unvisited.extend(
            client.filter_map_metadata(&api.collection_path(namespace), get_owners).await?.into_iter().flatten(),
        );
    }
    let mut owner_uids = HashSet::new();
    while let Some((namespace, owner)) = unvisited.pop() {
        if !owner_uids.insert(owner.uid.clone()) {
            continue;
        }
        let (group, _) = split_api_version(&owner.api_version);
        check_discovery(discovery, group)?;
        // The garbage collector does not follow a reference to a kind that is not served either.
        let Some(api) = discovery.versions(group, &owner.kind).next().map(|resource| &resource.api) else { continue };
        let path = api.object_path(&ObjectName::new(if api.namespaced { namespace.as_str() } else { "" }, &owner.name));
        let owner_object: Option<PartialObjectMeta> = client.get_opt(&path).await?;
        if let Some(owner_object) =
            owner_object.filter(|owner_object| owner_object.metadata.uid.as_ref() == Some(&owner.uid))
        {
            unvisited.extend(list_owners(owner_object.metadata));
        }
    }
    Ok(owner_uids)
}
