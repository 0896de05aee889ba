//! A simulated volume provisioner. Its PersistentVolumes bind to claims, and store nothing.

use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use kube::ResourceExt;
use multicluster::{
    Controller, Manager, Next, Request,
    error::ignore_status_codes,
    rest::{ApiType, RestClient, build_path},
};
use serde_json::{Value, json};

const PROVISIONER: &str = "regatta.io/simulated";
const CLASS_NAME: &str = "standard";
const DEFAULT_CLASS_ANNOTATION: &str = "storageclass.kubernetes.io/is-default-class";
/// kube-controller-manager sets this on a claim that no existing volume satisfies.
const REQUESTED_PROVISIONER_ANNOTATION: &str = "volume.kubernetes.io/storage-provisioner";
const PROVISIONED_BY_ANNOTATION: &str = "pv.kubernetes.io/provisioned-by";

fn has_annotation(object: &impl ResourceExt, key: &str, value: &str) -> bool {
    object.annotations().get(key).is_some_and(|actual| actual == value)
}

/// Creates the provisioner's StorageClass as the default of `member`, unless that has a default or a class of that name.
pub async fn create_default_class(member: &RestClient) -> kube::Result<()> {
    let collection = ApiType::of::<StorageClass>().collection_path("");
    let classes: Vec<StorageClass> = member.list_all(&collection).await?;
    if classes.iter().any(|class| has_annotation(class, DEFAULT_CLASS_ANNOTATION, "true")) {
        return Ok(());
    }
    let metadata = json!({"name": CLASS_NAME, "annotations": {DEFAULT_CLASS_ANNOTATION: "true"}});
    let class = json!({"metadata": metadata, "provisioner": PROVISIONER});
    ignore_status_codes(member.create(&collection, &class).await, &[409]).map(drop)
}

/// Starts the provisioner in the local cluster of `manager`.
pub fn start_provisioner(manager: &Manager) {
    Controller::for_kind::<PersistentVolumeClaim>().start(manager, provision_volume);
    Controller::for_kind::<PersistentVolume>().start(manager, delete_released_volume);
}

async fn provision_volume(Request { cluster, object, .. }: Request<PersistentVolumeClaim>) -> kube::Result<Next> {
    let Some(claim) = object else { return Ok(Next::Done) };
    let Some(spec) = &claim.spec else { return Ok(Next::Done) };
    if !has_annotation(&claim, REQUESTED_PROVISIONER_ANNOTATION, PROVISIONER) || spec.volume_name.is_some() {
        return Ok(Next::Done);
    }
    let class_path = build_path::<StorageClass>("", spec.storage_class_name.as_deref().unwrap_or(CLASS_NAME));
    let Some(class) = cluster.rest().get_opt::<StorageClass>(&class_path).await? else { return Ok(Next::Retry) };
    let volume = build_volume(&claim, &class);
    let collection = ApiType::of::<PersistentVolume>().collection_path("");
    ignore_status_codes(cluster.rest().create(&collection, &volume).await, &[409])?;
    Ok(Next::Done)
}

fn build_volume(claim: &PersistentVolumeClaim, class: &StorageClass) -> Value {
    let claim_spec = json!(claim.spec);
    let name = format!("pvc-{}", claim.uid().unwrap_or_default());
    json!({
        "metadata": {"name": name, "annotations": {PROVISIONED_BY_ANNOTATION: PROVISIONER}},
        "spec": {
            "accessModes": claim_spec["accessModes"],
            "capacity": {"storage": claim_spec["resources"]["requests"]["storage"]},
            "claimRef": {"namespace": claim.namespace(), "name": claim.name_any(), "uid": claim.uid()},
            "hostPath": {"path": format!("/simulated/{name}")},
            "persistentVolumeReclaimPolicy": class.reclaim_policy,
            "storageClassName": class.name_any(),
            "volumeMode": claim_spec["volumeMode"],
        },
    })
}

async fn delete_released_volume(Request { cluster, name, object }: Request<PersistentVolume>) -> kube::Result<Next> {
    let Some(volume) = object else { return Ok(Next::Done) };
    let phase = volume.status.as_ref().and_then(|status| status.phase.as_deref());
    let reclaim_policy = volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref());
    if has_annotation(&volume, PROVISIONED_BY_ANNOTATION, PROVISIONER)
        && (phase, reclaim_policy) == (Some("Released"), Some("Delete"))
    {
        let path = build_path::<PersistentVolume>("", &name.name);
        let uid = volume.uid().unwrap_or_default();
        ignore_status_codes(
            cluster.rest().delete(&path, &uid, volume.resource_version().as_deref()).await,
            &[404, 409],
        )?;
    }
    Ok(Next::Done)
}
