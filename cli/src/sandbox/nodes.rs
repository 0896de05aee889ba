//! Simulated nodes. They write the status of the pods that kube-scheduler binds to them, and run no containers.

use super::volumes;
use k8s_openapi::{
    api::core::v1::{Node, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use multicluster::{
    Manager,
    cache::{Cache, Change},
    client,
    connection::Connection,
    error::{format_error, ignore_status_codes},
    process,
    queue::{Next, Priority, Queue},
    rest::{ApiType, ObjectName, RestClient, build_path, parse_response},
};
use regatta_crds::names::is_dns_subdomain;
use serde_json::{Value, json};
use std::{
    hash::{DefaultHasher, Hash, Hasher},
    path::Path,
    sync::Arc,
};

const NODE_NAMES: [&str; 2] = ["node1", "node2"];

/// Creates the Node objects that are missing in `member`.
pub async fn register_nodes(member: &RestClient) -> kube::Result<()> {
    let capacity = json!({"cpu": "64", "memory": "256Gi", "ephemeral-storage": "1Ti", "pods": "5000"});
    for name in NODE_NAMES {
        let labels = json!({"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"});
        let ready = json!({"type": "Ready", "status": "True", "reason": "Simulated", "lastTransitionTime": Time(Timestamp::now())});
        let node = json!({"metadata": {"name": name, "labels": labels}, "status": {"capacity": capacity, "allocatable": capacity, "conditions": [ready]}});
        let existing: Node = match member.get_opt(&build_path::<Node>("", name)).await? {
            Some(existing) => existing,
            None => parse_response(&member.create(&ApiType::of::<Node>().collection_path(""), &node).await?)?,
        };
        // Admission taints a new node as not ready, and the node lifecycle controller that removes the taint is
        // disabled.
        let mut taints = existing.spec.and_then(|spec| spec.taints).unwrap_or_default();
        if taints.extract_if(.., |taint| taint.key == "node.kubernetes.io/not-ready").count() > 0 {
            member.patch(&build_path::<Node>("", name), &json!({"spec": {"taints": taints}})).await?;
        }
    }
    Ok(())
}

/// Runs the nodes and the volume provisioner until SIGTERM or SIGINT. An image that starts with one of
/// `unpullable_prefixes` fails to pull.
pub async fn simulate_nodes(kubeconfig: &Path, unpullable_prefixes: Vec<String>) -> anyhow::Result<()> {
    process::init_logs(tracing::Level::INFO);
    let shutdown = process::shutdown_signal()?;
    let config = process::load_local_config(Some(kubeconfig)).await?;
    let member = RestClient::connect(&config, client::Options::default())?;
    let manager = Manager::builder().local(config).build()?;
    volumes::start_provisioner(&manager);
    register_nodes(&member).await?;
    let queue = Arc::new(Queue::<ObjectName>::default());
    let event_queue = queue.clone();
    let notify = move |change: Change<'_, Option<KubeletAction>>| {
        if let Change::Object { name, new: Some(action), .. } = change
            && action.is_some()
        {
            event_queue.add(name.clone(), Priority::High);
        }
    };
    let pods =
        Cache::new(move |json, _| Ok(get_kubelet_action(&serde_json::from_str(json)?, &unpullable_prefixes)), notify);
    let reconcile = |name: ObjectName, _| {
        let member = member.clone();
        let action = pods.get(&name);
        async move {
            let path = ApiType::of::<Pod>().object_path(&name);
            let write_result = match action.as_deref() {
                Some(Some(KubeletAction::PatchStatus(patch))) => member.patch(&format!("{path}/status"), patch).await,
                Some(Some(KubeletAction::Delete { uid })) => member.delete_immediately(&path, uid).await,
                _ => return Next::Done,
            };
            match ignore_status_codes(write_result, &[404, 409]) {
                Ok(_) => Next::Done,
                Err(error) => {
                    tracing::warn!(pod = %name, cause = format_error(&error), "will retry");
                    Next::Retry
                }
            }
        }
    };
    let connection = Connection::new(member.clone());
    let source = ApiType::of::<Pod>().into();
    shutdown
        .run_until_cancelled(async {
            tokio::join!(
                pods.run_watch(&connection, &source),
                queue.run(|| 8, reconcile),
                manager.run(std::future::pending())
            )
        })
        .await;
    Ok(())
}

/// The write that a kubelet would make next for a pod.
enum KubeletAction {
    PatchStatus(Value),
    Delete { uid: String },
}

/// Returns false if `image` is malformed, has one of `unpullable_prefixes`, or is in the reserved `.invalid` domain.
fn is_pullable(image: &str, unpullable_prefixes: &[String]) -> bool {
    if unpullable_prefixes.iter().any(|prefix| !prefix.is_empty() && image.starts_with(prefix)) {
        return false;
    }
    let name = image.split('@').next().unwrap_or_default();
    let (registry, path) =
        name.split_once('/').filter(|(first, _)| first.contains(['.', ':'])).unwrap_or(("localhost", name));
    let (repository, tag) = path.split_once(':').unwrap_or((path, "latest"));
    let host = registry.split(':').next().unwrap_or_default().to_lowercase();
    !host.ends_with(".invalid")
        && repository.split('/').all(|segment| is_dns_subdomain(&segment.replace('_', "-")))
        && !tag.is_empty()
        && tag.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn get_kubelet_action(pod: &Value, unpullable_prefixes: &[String]) -> Option<KubeletAction> {
    let to_array = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let metadata = &pod["metadata"];
    let spec = &pod["spec"];
    let status = &pod["status"];
    if !NODE_NAMES.contains(&spec["nodeName"].as_str()?) {
        return None;
    }
    let uid = metadata["uid"].as_str()?;
    if !metadata["deletionTimestamp"].is_null() {
        return (metadata["deletionGracePeriodSeconds"] != 0).then(|| KubeletAction::Delete { uid: uid.into() });
    }
    let containers = to_array(&spec["containers"]);
    let list_images =
        |containers: &[Value]| containers.iter().map(|container| container["image"].clone()).collect::<Vec<_>>();
    // A status that lists the current images was already written, by the simulator or by a user.
    if matches!(status["phase"].as_str(), Some("Succeeded" | "Failed"))
        || list_images(&to_array(&status["containerStatuses"])) == list_images(&containers)
    {
        return None;
    }
    let are_images_pullable = containers
        .iter()
        .chain(&to_array(&spec["initContainers"]))
        .all(|container| container["image"].as_str().is_some_and(|image| is_pullable(image, unpullable_prefixes)));
    let is_job = to_array(&metadata["ownerReferences"]).iter().any(|owner| owner["kind"] == "Job")
        || metadata["annotations"]["helm.sh/hook"].is_string();
    let now = Time(Timestamp::now());
    let (phase, state) = match (are_images_pullable, is_job) {
        (false, _) => {
            ("Pending", json!({"waiting": {"reason": "ImagePullBackOff", "message": "the image cannot exist"}}))
        }
        (true, true) => (
            "Succeeded",
            json!({"terminated": {"exitCode": 0, "reason": "Completed", "startedAt": now, "finishedAt": now}}),
        ),
        (true, false) => ("Running", json!({"running": {"startedAt": now}})),
    };
    let ready = phase == "Running";
    let conditions = [("PodScheduled", true), ("Initialized", true), ("ContainersReady", ready), ("Ready", ready)]
        .map(|(condition, is_true)| json!({"type": condition, "status": if is_true { "True" } else { "False" }, "lastTransitionTime": now}));
    let build_container_status = |container: &Value| json!({"name": container["name"], "image": container["image"], "imageID": "", "ready": ready, "restartCount": 0, "state": state});
    let mut hasher = DefaultHasher::new();
    uid.hash(&mut hasher);
    let [a, b, ..] = hasher.finish().to_le_bytes();
    let address = format!("10.244.{a}.{b}");
    let container_statuses = containers.iter().map(build_container_status).collect::<Vec<_>>();
    let status = json!({"phase": phase, "startTime": now, "podIP": address, "podIPs": [{"ip": address}], "conditions": conditions, "containerStatuses": container_statuses});
    Some(KubeletAction::PatchStatus(json!({"metadata": {"uid": uid}, "status": status})))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_pullable_rejects_only_malformed_reserved_and_listed_images() {
        let prefixes = ["fake/".to_owned(), String::new()];
        for image in
            ["nginx", "fakeroot/web", "nginx:1.27-Alpine", "localhost:5000/a/b_c:v1", "registry.example/web@sha256:ab"]
        {
            assert!(is_pullable(image, &prefixes), "{image}");
        }
        for image in
            ["", "fake/web", "Nginx", "nginx:", "a b", "nginx:a:b", "registry.invalid/web", "my.INVALID:5000/web:1"]
        {
            assert!(!is_pullable(image, &prefixes), "{image}");
        }
    }
}
