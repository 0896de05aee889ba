//! Reads and writes the replica count of a workload.

use crate::{json, kinds::crd::Subresources, member_object::MemberObject, object_key::GroupKind};
use serde_json::Value;

/// Whether an autoscaler in a member sets an object's replica count.
#[derive(Clone, Debug, PartialEq)]
pub enum Autoscaling {
    /// The initial list of autoscalers is in progress. All keys are enqueued when it completes.
    Loading,
    /// Listing autoscalers failed with this error message.
    Unknown(String),
    Absent,
    /// An autoscaler sets the count, but is inactive at 0 replicas.
    AboveZero,
    /// An autoscaler sets the count, and also scales to and from 0 replicas.
    Always,
}

/// Returns the JSON pointer to the count that the scale subresource, and thus an autoscaler, sets. `subresources` is
/// `Some` for a custom kind.
pub fn get_scale_pointer<'a>(kind: &GroupKind, subresources: Option<&'a Subresources>) -> Option<&'a str> {
    match kind.as_pair() {
        ("apps", "Deployment" | "ReplicaSet" | "StatefulSet") | ("", "ReplicationController") => Some("/spec/replicas"),
        _ => Some(&subresources?.scale_pointers.as_ref()?.0),
    }
}

/// Returns the desired replica count of `object`, or `None` if `kind` has none.
pub fn get_replica_count(kind: &GroupKind, subresources: Option<&Subresources>, object: &Value) -> Option<i32> {
    let read_count = |pointer: &str| i32::try_from(object.pointer(pointer)?.as_i64()?).ok().filter(|count| *count >= 0);
    match kind.as_pair() {
        ("batch", "Job") => read_count("/spec/parallelism").into_iter().chain(read_count("/spec/completions")).min(),
        ("", "Pod") => Some(1),
        _ => read_count(get_scale_pointer(kind, subresources)?),
    }
}

/// Returns the number of `assigned` replicas for which the member has not created a pod yet. The flag in
/// `member_object` is true if it has the desired content.
pub fn count_replicas_without_pods(
    kind: &GroupKind,
    assigned: i64,
    member_object: Option<(&MemberObject, bool)>,
) -> i64 {
    let Some((member_object, is_current)) = member_object else { return assigned };
    if member_object.status.is_none() {
        return assigned;
    }
    if (is_current && member_object.is_healthy() && !kind.is_job()) || kind.as_pair() == ("", "Pod") {
        return 0;
    }
    let status = member_object.get_status();
    let pod_count = json::get_count(&status, "replicas");
    if kind.is_job() && !status["startTime"].is_null() { 0 } else { (assigned - pod_count).max(0) }
}

/// Sets the replica count of `object` to `assigned_replicas`. Returns false if `kind` has no replica field.
pub fn revise_replicas(
    kind: &GroupKind,
    subresources: Option<&Subresources>,
    object: &mut Value,
    assigned_replicas: i32,
) -> bool {
    let pointer = if kind.is_job() { Some("/spec/parallelism") } else { get_scale_pointer(kind, subresources) };
    let Some(pointer) = pointer else { return false };
    json::set_field(object, pointer, assigned_replicas.into());
    true
}
