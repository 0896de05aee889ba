//! Reads the objects that the test observes.

use crate::harness::*;
use std::collections::BTreeSet;

/// Pods whose image starts with this never become ready.
pub const BROKEN_IMAGE_PREFIX: &str = "registry.invalid/";

pub fn get_name(object: &Value) -> &str {
    get_str(&object["metadata"]["name"])
}

pub fn get_resource_version(object: &Value) -> u64 {
    get_str(&object["metadata"]["resourceVersion"]).parse().unwrap()
}

/// Returns the incarnation of the template that `object` is, or is a copy of. `None` for any other object.
pub fn get_incarnation(object: &Value) -> Option<u32> {
    object["metadata"]["labels"]["incarnation"].as_str().map(|label| label.parse().unwrap())
}

/// Reads a count, which Kubernetes omits when it is zero.
pub fn get_count(value: &Value) -> i64 {
    value.as_i64().unwrap_or(0)
}

/// Returns the names in a list such as a binding's `spec.clusters`.
pub fn get_entry_names(list: &Value) -> BTreeSet<String> {
    get_items(list).iter().map(|entry| get_str(&entry["name"]).to_owned()).collect()
}

/// Returns the names of the ConfigMaps and claims in the pod template of `workload`.
pub fn get_dependency_names(workload: &Value) -> BTreeSet<String> {
    get_items(&workload["spec"]["template"]["spec"]["volumes"])
        .iter()
        .flat_map(|volume| [&volume["configMap"]["name"], &volume["persistentVolumeClaim"]["claimName"]])
        .filter_map(|name| name.as_str().map(str::to_owned))
        .collect()
}

/// Returns the `Complete` condition in the status of a Job.
pub fn find_complete_condition(job_status: &Value) -> Option<&Value> {
    get_items(&job_status["conditions"]).iter().find(|condition| condition["type"] == "Complete")
}

pub fn is_finished_job(object: &Value) -> bool {
    find_complete_condition(&object["status"]).is_some()
}

/// Returns true if the Deployment has no pod of an earlier pod template.
pub fn is_rolled_out(deployment: &Value) -> bool {
    let status = &deployment["status"];
    status["observedGeneration"] == deployment["metadata"]["generation"]
        && get_count(&status["replicas"]) == get_count(&status["updatedReplicas"])
}

pub fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Returns true for an object that the test created directly in a member.
pub fn is_foreign(object: &Value) -> bool {
    object["metadata"]["labels"]["owner"] == "member"
}
