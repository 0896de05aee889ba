//! Publishes a ClusterProfile for each member while the hub has that CRD. No profile contains credentials.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use multicluster::{
    Controller, Handle, Manager, Next, ObjectName, Request, Source,
    error::ignore_status_codes,
    rest::{ApiType, parse_response},
};
use parking_lot::Mutex;
use regatta_crds::{
    cluster::Cluster,
    condition,
    names::{SYSTEM_NAMESPACE, is_label_value},
    well_known,
};
use serde_json::{Value, json};

const CRD_NAME: &str = "clusterprofiles.multicluster.x-k8s.io";
const MANAGER_LABEL: &str = "x-k8s.io/cluster-manager";
/// Has the same value on all profiles of one cluster, whichever manager publishes them.
const MEMBER_ID_LABEL: &str = "multicluster.x-k8s.io/inventory-member-id";

/// Returns the ClusterProfile of `cluster` without its status, and the status.
fn build_profile(api: &ApiType, cluster: &Cluster) -> (Value, Value) {
    let spec = &cluster.spec;
    let mut labels = cluster.metadata.labels.clone().unwrap_or_default();
    labels.insert(MANAGER_LABEL.into(), well_known::FIELD_MANAGER.into());
    if let Some(id) = spec.id.as_ref().filter(|id| !id.is_empty() && is_label_value(id)) {
        labels.entry(MEMBER_ID_LABEL.into()).or_insert_with(|| id.clone());
    }
    let owner = json!({
        "apiVersion": "cluster.karmada.io/v1beta1",
        "kind": "Cluster",
        "name": cluster.get_name(),
        "uid": cluster.metadata.uid,
        "controller": true,
    });
    let profile = json!({
        "apiVersion": api.api_version(), "kind": api.kind,
        "metadata": {
            "name": cluster.get_name(),
            "namespace": SYSTEM_NAMESPACE,
            "labels": labels,
            "ownerReferences": [owner],
        },
        "spec": {"displayName": cluster.get_name(), "clusterManager": {"name": well_known::FIELD_MANAGER}},
    });
    let healthy = condition::find_by_type(cluster.get_conditions(), condition::READY)
        .map(|ready| condition::Condition { type_: "ControlPlaneHealthy".into(), ..ready.clone() });
    let property_values = [
        ("cluster.clusterset.k8s.io", &spec.id),
        ("regatta.io/provider", &spec.provider),
        ("topology.kubernetes.io/region", &spec.region),
    ];
    let properties = property_values.into_iter().filter_map(|(name, value)| {
        Some(json!({"name": name, "value": value.as_ref().filter(|value| !value.is_empty())?}))
    });
    let version = cluster.status.as_ref().and_then(|status| status.kubernetes_version.clone()).unwrap_or_default();
    let status = json!({
        "conditions": Vec::from_iter(healthy),
        "properties": Vec::from_iter(properties),
        "version": {"kubernetes": version},
    });
    (profile, status)
}

async fn reconcile_profile(
    api: ApiType,
    Request { cluster: hub, name, object }: Request<Cluster>,
) -> kube::Result<Next> {
    let hub = hub.rest();
    let path = api.object_path(&ObjectName::new(SYSTEM_NAMESPACE, &name.name));
    let mut existing: Value = hub.get_opt(&path).await?.unwrap_or_default();
    if !existing.is_null() && existing["spec"]["clusterManager"]["name"] != well_known::FIELD_MANAGER {
        tracing::warn!(cluster = name.name, "another cluster manager has a ClusterProfile of that name");
        return Ok(Next::Done);
    }
    let Some(cluster) = object else {
        let Some(uid) = existing["metadata"]["uid"].as_str() else { return Ok(Next::Done) };
        return ignore_status_codes(hub.delete(&path, uid, None).await, &[404]).map(|_| Next::Done);
    };
    let (desired, status) = build_profile(&api, &cluster);
    if ["/spec", "/metadata/labels", "/metadata/ownerReferences"]
        .iter()
        .any(|pointer| existing.pointer(pointer) != desired.pointer(pointer))
    {
        existing = parse_response(&hub.apply(&path, well_known::FIELD_MANAGER, &desired).await?)?;
    }
    if ["conditions", "properties", "version"].iter().any(|field| existing["status"][field] != status[field]) {
        hub.patch(&format!("{path}/status"), &json!({"status": status})).await?;
    }
    Ok(Next::Done)
}

pub fn start_profile_controller(manager: &Manager) {
    let manager_clone = manager.clone();
    let running = Mutex::new(None::<(ApiType, Handle)>);
    let reconcile_crd = move |Request { object, .. }: Request<CustomResourceDefinition>| {
        let installed = object.filter(|crd| crd.metadata.deletion_timestamp.is_none());
        let version = installed.and_then(|crd| crd.spec.versions.into_iter().find(|version| version.storage));
        let api = version.map(|version| {
            ApiType::namespaced(&format!("multicluster.x-k8s.io/{}", version.name), "ClusterProfile", "clusterprofiles")
        });
        let mut running = running.lock();
        if let Some((_, controller)) = running.take_if(|(running_api, _)| Some(&*running_api) != api.as_ref()) {
            controller.stop();
        }
        if running.is_none()
            && let Some(api) = api
        {
            let profiles = Source::from(api.clone()).in_namespace(SYSTEM_NAMESPACE);
            let controller = Controller::for_kind::<Cluster>().owns(profiles);
            let served_api = api.clone();
            *running = Some((
                api,
                controller.start(&manager_clone, move |request| reconcile_profile(served_api.clone(), request)),
            ));
        }
        std::future::ready(kube::Result::<_>::Ok(Next::Done))
    };
    Controller::for_source(Source::single_object(ApiType::of::<CustomResourceDefinition>(), "", CRD_NAME))
        .start(manager, reconcile_crd);
}
