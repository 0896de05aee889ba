//! Simulates a member's workload controllers by writing the status of Deployments, Jobs and claims.
//!
//! Real controllers and pods would need more CPU than Regatta, and back off for long after each API server restart.

use super::{
    model::NAMESPACE,
    objects::{BROKEN_IMAGE_PREFIX, get_count, get_incarnation, get_name, is_finished_job, is_foreign, is_terminating},
    observer::{ObjectReader, Objects},
};
use crate::harness::*;
use fastrand::Rng;
use multicluster::rest::{ApiType, ObjectName, RestClient};
use std::time::Duration;
use tokio::task::JoinSet;

const SYNC_INTERVAL: Duration = Duration::from_millis(100);
const JOB_TIMESTAMP: &str = "2025-01-01T00:00:00Z";
/// These finish as soon as they have started. Any other Job runs until [`Simulator::finish_job`] picks it.
const SHORT_JOBS: [&str; 2] = ["job-2", "job-3"];

pub fn list_member_api_types() -> Vec<ApiType> {
    vec![
        ApiType::namespaced("v1", "ConfigMap", "configmaps"),
        ApiType::namespaced("v1", "PersistentVolumeClaim", "persistentvolumeclaims"),
        ApiType::namespaced("apps/v1", "Deployment", "deployments"),
        ApiType::namespaced("batch/v1", "Job", "jobs"),
        ApiType::namespaced("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers"),
    ]
}

/// Returns true if the member with `objects` has an autoscaler for the Deployment `name`.
pub fn has_autoscaler(objects: &Objects, name: &str) -> bool {
    objects.values().any(|object| object["spec"]["scaleTargetRef"]["name"] == name)
}

/// Returns true if the simulator has nothing left to write for `objects`.
pub fn is_idle(objects: &Objects) -> bool {
    objects.values().all(|object| compute_patch(object).is_none())
}

/// The simulation ends when this is dropped.
pub struct Simulator {
    rest: RestClient,
    reader: ObjectReader,
    _task: JoinSet<()>,
}

impl Simulator {
    pub fn start(member: &Server, reader: &ObjectReader) -> Self {
        let mut task = JoinSet::new();
        task.spawn_on(run_controllers(member.rest.clone(), reader.clone()), RUNTIME.handle());
        Self { rest: member.rest.clone(), reader: reader.clone(), _task: task }
    }

    /// Scales one autoscaled Deployment, and describes that. An autoscaler is inactive at zero replicas.
    pub fn autoscale_deployment(&self, random: &mut Rng) -> Option<String> {
        let objects = self.reader.get_objects();
        let deployment = choose_object(&objects, random, |object| {
            has_autoscaler(&objects, get_name(object)) && get_count(&object["spec"]["replicas"]) > 0
        })?;
        let replica_count = random.i64(3..10);
        let patch = Patch { subresource: "/scale", body: build_replicas_patch(replica_count) };
        let result = RUNTIME.block_on(send_patch(&self.rest, deployment, patch));
        Some(format!("autoscale {} to {replica_count}: {result:?}", get_name(deployment)))
    }

    /// Finishes one running Job, and describes that.
    pub fn finish_job(&self, random: &mut Rng) -> Option<String> {
        let objects = self.reader.get_objects();
        let job = choose_object(&objects, random, |object| object["status"]["active"] == 1)?;
        let result = RUNTIME.block_on(send_patch(&self.rest, job, build_completion_patch(job)));
        Some(format!("finish {}: {result:?}", get_name(job)))
    }

    /// Deletes one finished Job, as the TTL controller would, and returns it.
    pub fn delete_finished_job(&self, random: &mut Rng) -> Option<Value> {
        let objects = self.reader.get_objects();
        let job = choose_object(&objects, random, is_finished_job)?;
        RUNTIME.block_on(self.rest.delete(&get_path(job), get_uid(job), None)).ok()?;
        Some(job.clone())
    }
}

fn choose_object<'a>(objects: &'a Objects, random: &mut Rng, predicate: impl Fn(&Value) -> bool) -> Option<&'a Value> {
    let candidates: Vec<_> = objects.values().map(AsRef::as_ref).filter(|object| predicate(object)).collect();
    random.choice(candidates)
}

fn get_path(object: &Value) -> String {
    let api_type = list_member_api_types().into_iter().find(|api_type| object["kind"] == api_type.kind).unwrap();
    api_type.object_path(&ObjectName::new(NAMESPACE, get_name(object)))
}

struct Patch {
    subresource: &'static str,
    body: Value,
}

impl Patch {
    fn set_status(status: Value) -> Self {
        Self { subresource: "/status", body: json!({"status": status}) }
    }
}

/// Fails with a conflict if `object` has changed since it was observed.
async fn send_patch(rest: &RestClient, object: &Value, mut patch: Patch) -> Result<(), String> {
    patch.body["metadata"]["resourceVersion"] = object["metadata"]["resourceVersion"].clone();
    let path = format!("{}{}?fieldManager=kube-controller-manager", get_path(object), patch.subresource);
    rest.patch(&path, &patch.body).await.map(drop).map_err(|error| error.to_string())
}

async fn run_controllers(rest: RestClient, reader: ObjectReader) {
    loop {
        tokio::time::sleep(SYNC_INTERVAL).await;
        for object in reader.get_objects().values() {
            if let Some(patch) = compute_patch(object) {
                // The next pass repeats a patch that failed.
                send_patch(&rest, object, patch).await.ok();
            }
        }
    }
}

fn compute_patch(object: &Value) -> Option<Patch> {
    let status = &object["status"];
    match get_str(&object["kind"]) {
        _ if is_foreign(object) => None,
        "PersistentVolumeClaim" if is_terminating(object) => {
            Some(Patch { subresource: "", body: json!({"metadata": {"finalizers": null}}) })
        }
        "PersistentVolumeClaim" if status["phase"] != "Bound" => Some(Patch::set_status(json!({"phase": "Bound"}))),
        "Deployment" if status["observedGeneration"] != object["metadata"]["generation"] => {
            Some(Patch::set_status(compute_deployment_status(object)))
        }
        "Job" if status["startTime"].is_null() => {
            Some(Patch::set_status(json!({"startTime": JOB_TIMESTAMP, "active": 1, "ready": 1})))
        }
        "Job" if !is_finished_job(object) && SHORT_JOBS.contains(&get_name(object)) => {
            Some(build_completion_patch(object))
        }
        _ => None,
    }
}

/// With a broken image the old pods stay ready, and the progress deadline is exceeded at once.
fn compute_deployment_status(deployment: &Value) -> Value {
    let desired_count = get_count(&deployment["spec"]["replicas"]);
    let is_stalled =
        desired_count > 0 && get_str(deployment.pointer(IMAGE_POINTER).unwrap()).starts_with(BROKEN_IMAGE_PREFIX);
    let old_pod_count =
        if is_stalled { get_count(&deployment["status"]["readyReplicas"]).min(desired_count) } else { 0 };
    let ready_count = if is_stalled { old_pod_count } else { desired_count };
    let progressing = if is_stalled {
        json!({"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"})
    } else {
        json!({"type": "Progressing", "status": "True", "reason": "NewReplicaSetAvailable"})
    };
    json!({
        "observedGeneration": deployment["metadata"]["generation"],
        "replicas": desired_count + old_pod_count,
        "updatedReplicas": desired_count,
        "readyReplicas": ready_count,
        "availableReplicas": ready_count,
        "conditions": [progressing],
    })
}

/// The conditions' message is the Job's incarnation, which identifies the run when a binding reports this status.
fn build_completion_patch(job: &Value) -> Patch {
    let message = get_incarnation(job).unwrap().to_string();
    let conditions = ["SuccessCriteriaMet", "Complete"]
        .map(|condition_type| json!({"type": condition_type, "status": "True", "message": message}));
    Patch::set_status(
        json!({"completionTime": JOB_TIMESTAMP, "active": 0, "ready": 0, "succeeded": 1, "conditions": conditions}),
    )
}
