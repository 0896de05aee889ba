//! Names and finalizers in an object's metadata.

use kube::core::ObjectMeta;
use multicluster::rest::ObjectName;
use regatta_propagation::object_key::ObjectKey;

pub fn to_object_name(key: &ObjectKey) -> ObjectName {
    ObjectName::new(&key.namespace, &key.name)
}

pub fn get_object_name(metadata: &ObjectMeta) -> ObjectName {
    ObjectName::new(metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
}

/// Builds the merge patch that removes `finalizer`, conditional on the resourceVersion in `metadata`.
pub fn build_finalizer_removal_patch(metadata: &ObjectMeta, finalizer: &str) -> serde_json::Value {
    let others: Vec<_> = metadata.finalizers.iter().flatten().filter(|name| *name != finalizer).collect();
    serde_json::json!({"metadata": {"resourceVersion": metadata.resource_version, "finalizers": others}})
}

pub fn has_finalizer(metadata: &ObjectMeta, finalizer: &str) -> bool {
    metadata.finalizers.iter().flatten().any(|name| name == finalizer)
}

/// Returns the time since the object's `deletionTimestamp`, or `None` if it is not terminating.
pub fn get_terminating_duration(metadata: &ObjectMeta) -> Option<std::time::Duration> {
    Some(jiff::Timestamp::now().duration_since(metadata.deletion_timestamp.as_ref()?.0).try_into().unwrap_or_default())
}
