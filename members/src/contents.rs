//! Lists the objects that deleting a Namespace or CRD would also delete.

use futures::{StreamExt, TryStreamExt, stream};
use multicluster::{
    discovery::DiscoveryCache,
    rest::{ApiType, RestClient},
};
use regatta_propagation::{
    member_object::cascade::{self, ContainedObject},
    object_key::{GroupKind, ObjectKey},
};
use std::collections::HashSet;

pub enum Contents {
    /// No object blocks the deletion.
    Empty,
    Contains(Box<ContainedObject>),
    /// Some kinds cannot be listed, for the given reason.
    Unknown(String),
}

/// Returns true if objects of type `api` can be in `container`, which is the key of a Namespace or a CRD.
pub fn can_contain(container: &ObjectKey, api: &ApiType) -> bool {
    if container.kind.is_namespace() {
        api.namespaced
    } else {
        container.name == format!("{}.{}", api.plural, api.group)
    }
}

/// Finds an object that blocks the deletion of `container`. `discovery` must be up to date, or the objects of a new
/// kind are missed.
pub async fn inspect_contents(
    client: &RestClient,
    discovery: &DiscoveryCache,
    container: &ObjectKey,
) -> kube::Result<Contents> {
    let namespace = container.kind.is_namespace().then_some(container.name.as_str());
    let is_relevant_group = |group: &str| {
        namespace.is_some() || container.name.split_once('.').is_some_and(|(_, crd_group)| crd_group == group)
    };
    if let Some((group, version)) = discovery.stale_versions().find(|(group, _)| is_relevant_group(group)) {
        return Ok(Contents::Unknown(format!("the cluster cannot list {group}/{version}")));
    }
    let to_group_kind = |api: &ApiType| GroupKind::new(&api.group, &api.kind);
    let types: Vec<_> = discovery
        .stored_kinds()
        .filter(|api| can_contain(container, api) && cascade::can_block_namespace_deletion(&to_group_kind(api)))
        .collect();
    if types.is_empty() {
        return Ok(Contents::Unknown("the cluster serves no version of it".into()));
    }
    let list_objects = async |api: &ApiType| {
        let items = client.list_metadata(&api.collection_path(namespace.unwrap_or_default())).await?;
        Ok::<_, kube::Error>(
            items
                .into_iter()
                .map(|metadata| ContainedObject { kind: to_group_kind(api), metadata })
                .collect::<Vec<_>>(),
        )
    };
    let list_requests: Vec<_> = types.iter().map(|api| list_objects(api)).collect();
    let objects = stream::iter(list_requests).buffered(8).try_concat().await?;
    let object = match namespace {
        Some(_) => {
            cascade::find_blocking_object(&objects, &types.into_iter().map(to_group_kind).collect::<HashSet<_>>())
        }
        None => objects.iter().find(|object| object.metadata.deletion_timestamp.is_none()),
    };
    Ok(match object {
        Some(object) => Contents::Contains(Box::new(object.clone())),
        None => Contents::Empty,
    })
}
