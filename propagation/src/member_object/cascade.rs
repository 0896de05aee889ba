//! Checks whether a Namespace or CRD in a member may be deleted. The deletion cascades to all objects that it contains.

use crate::object_key::GroupKind;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use regatta_crds::well_known;
use std::{collections::HashSet, fmt};

/// An object in the Namespace, or an instance of the CRD.
#[derive(Clone)]
pub struct ContainedObject {
    pub kind: GroupKind,
    pub metadata: ObjectMeta,
}

impl fmt::Display for ContainedObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.kind, self.metadata.name.as_deref().unwrap_or_default())
    }
}

impl ContainedObject {
    fn is_created_by_kubernetes(&self) -> bool {
        let name = self.metadata.name.as_deref().unwrap_or_default();
        let has_managed_label =
            || self.metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(well_known::MANAGED));
        match self.kind.as_pair() {
            ("", "ServiceAccount") => name == "default",
            ("", "ConfigMap") => name == "kube-root-ca.crt",
            // The Endpoints of a Service have no owner reference, but inherit its labels.
            ("", "Endpoints") => {
                has_managed_label()
                    && self.metadata.annotations.iter().flatten().all(|(key, _)| key != well_known::HUB_ID)
            }
            _ => false,
        }
    }
}

/// Returns true if an object of `kind` can block the deletion of its Namespace.
pub fn can_block_namespace_deletion(kind: &GroupKind) -> bool {
    !matches!(kind.as_pair(), ("" | "events.k8s.io", "Event"))
}

/// Returns the first object that blocks the deletion of the Namespace after its managed objects have been deleted.
///
/// `objects` must contain all objects of `listed_kinds` in the Namespace. Objects whose owners are all deleted do not
/// block, because the member's garbage collector is about to delete them.
pub fn find_blocking_object<'a>(
    objects: &'a [ContainedObject],
    listed_kinds: &HashSet<GroupKind>,
) -> Option<&'a ContainedObject> {
    let mut remaining: Vec<_> = objects.iter().filter(|object| object.metadata.deletion_timestamp.is_none()).collect();
    loop {
        let remaining_uids: HashSet<_> = remaining.iter().filter_map(|object| object.metadata.uid.as_ref()).collect();
        let previous_count = remaining.len();
        remaining.retain(|object| {
            let owners = object.metadata.owner_references.as_deref().unwrap_or_default();
            let may_exist = |owner: &OwnerReference| {
                remaining_uids.contains(&owner.uid)
                    || !listed_kinds.contains(&GroupKind::from_api_version(&owner.api_version, &owner.kind))
            };
            owners.is_empty() || owners.iter().any(may_exist)
        });
        if remaining.len() == previous_count {
            return remaining.into_iter().find(|object| !object.is_created_by_kubernetes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn build_contained_object(kind: &str, name: &str, owner: Option<(&str, &str)>, labels: Value) -> ContainedObject {
        let owners: Vec<_> = owner
            .iter()
            .map(|(kind, uid)| json!({"apiVersion": "v1", "kind": kind, "name": uid, "uid": uid}))
            .collect();
        let metadata =
            serde_json::from_value(json!({"name": name, "uid": name, "ownerReferences": owners, "labels": labels}))
                .unwrap();
        ContainedObject { kind: GroupKind::new("", kind), metadata }
    }

    #[test]
    fn only_user_objects_block_namespace_deletion() {
        let listed_kinds = ["ConfigMap", "Endpoints", "Pod", "Secret", "ServiceAccount", "Set"]
            .map(|kind| GroupKind::new("", kind))
            .into();
        let build_nonblocking_objects = || {
            vec![
                build_contained_object("ServiceAccount", "default", None, json!({})),
                build_contained_object("ConfigMap", "kube-root-ca.crt", None, json!({})),
                build_contained_object("Endpoints", "web", None, json!({well_known::MANAGED: "true"})),
                build_contained_object("Pod", "pod", Some(("Set", "set")), json!({})),
                build_contained_object("Set", "set", Some(("Set", "deleted-copy")), json!({})),
            ]
        };
        assert!(find_blocking_object(&build_nonblocking_objects(), &listed_kinds).is_none());
        for (kind, owner) in [
            ("Secret", None),
            ("Endpoints", None),
            ("Secret", Some(("ServiceAccount", "default"))),
            ("Secret", Some(("Node", "outside"))),
            ("Secret", Some(("Secret", "theirs"))),
        ] {
            let mut objects = build_nonblocking_objects();
            objects.push(build_contained_object(kind, "theirs", owner, json!({})));
            let blocking_name =
                find_blocking_object(&objects, &listed_kinds).and_then(|object| object.metadata.name.as_deref());
            assert_eq!(blocking_name, Some("theirs"), "{kind} {owner:?}");
        }
    }
}
