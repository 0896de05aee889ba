//! The paths and manifests of the objects that the tests use.

use super::api_server::ApiServer;
use serde_json::{Value, json};

pub const POLICY: &str = "/apis/policy.karmada.io/v1alpha1/namespaces/default/propagationpolicies/all";
pub const CONFIG_MAP: &str = "/api/v1/namespaces/default/configmaps/settings";
pub const CONFIG_MAP_BINDING: &str =
    "/apis/work.karmada.io/v1alpha2/namespaces/default/resourcebindings/settings-configmap";
pub const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/default/deployments/web";
pub const DEPLOYMENT_BINDING: &str =
    "/apis/work.karmada.io/v1alpha2/namespaces/default/resourcebindings/web-deployment";
pub const JOB: &str = "/apis/batch/v1/namespaces/default/jobs/report";
pub const JOB_BINDING: &str = "/apis/work.karmada.io/v1alpha2/namespaces/default/resourcebindings/report-job";
pub const PVC: &str = "/api/v1/namespaces/default/persistentvolumeclaims/data";
pub const PVC_BINDING: &str =
    "/apis/work.karmada.io/v1alpha2/namespaces/default/resourcebindings/data-persistentvolumeclaim";

pub fn build_config_map(value: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {}, "data": {"key": value}})
}

pub fn build_deployment(replica_count: i32) -> Value {
    let spec = json!({
        "replicas": replica_count, "selector": {"matchLabels": {"app": "web"}}, "template": build_pod_template(),
    });
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {}, "spec": spec})
}

pub fn build_job() -> Value {
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {}, "spec": {"template": build_pod_template()}})
}

pub fn build_pvc() -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {}, "spec": spec})
}

fn build_pod_template() -> Value {
    json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "main", "image": "web:1"}]}})
}

/// Sets the status that `member` reports for [`DEPLOYMENT`] once all its replicas are available.
pub async fn mark_deployment_available(member: &ApiServer) {
    let deployment = member.get(DEPLOYMENT).await;
    let replica_count = &deployment["spec"]["replicas"];
    let status = json!({
        "observedGeneration": deployment["metadata"]["generation"],
        "replicas": replica_count, "updatedReplicas": replica_count,
        "readyReplicas": replica_count, "availableReplicas": replica_count,
    });
    member.set_status(DEPLOYMENT, status).await;
}
