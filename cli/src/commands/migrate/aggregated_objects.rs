//! Backs up and restores Clusters and ResourceRegistries. Karmada's aggregated API servers store them under the etcd
//! keys that Regatta's CRDs use, so they must be deleted before those CRDs are installed. Each backup is a Secret.

use super::{get_str, list_objects};
use crate::membership::build_owner_references;
use anyhow::Context;
use k8s_openapi::{api::core::v1::Secret, kube_aggregator::pkg::apis::apiregistration::v1::APIService};
use multicluster::{
    error::ignore_status_codes,
    rest::{ApiType, ObjectName, RestClient, build_path, parse_response},
};
use regatta_crds::{
    cluster::Cluster,
    names::{self, MIGRATION_SECRET, SYSTEM_NAMESPACE},
    search::ResourceRegistry,
};
use serde_json::{Value, json};

const BACKUP_LABEL: &str = "regatta.io/carried";

fn list_aggregated_kinds() -> [ApiType; 2] {
    [ApiType::of::<Cluster>(), ApiType::of::<ResourceRegistry>()]
}

async fn list_backups(hub: &RestClient, api: &ApiType) -> anyhow::Result<Vec<(Secret, Value)>> {
    let path = format!(
        "{}?labelSelector={BACKUP_LABEL}%3D{}",
        ApiType::of::<Secret>().collection_path(SYSTEM_NAMESPACE),
        api.kind
    );
    let parse_backup = |json: &String| {
        let secret: Secret = parse_response(json)?;
        let content = secret.data.as_ref().and_then(|data| data.get("object")).context("a saved object is empty")?;
        anyhow::Ok((secret.clone(), serde_json::from_slice(&content.0)?))
    };
    hub.list_json(&path).await?.iter().map(parse_backup).collect()
}

/// Replaces the owner references to `cluster` on its Secrets with `owner`, and preserves all other owners.
async fn set_owner(hub: &RestClient, cluster: &Cluster, owner: Option<&Cluster>) -> anyhow::Result<()> {
    for secret in cluster.spec.iter_secret_refs() {
        let path = build_path::<Secret>(&secret.namespace, &secret.name);
        let Some(existing) = hub.get_opt::<Value>(&path).await? else { continue };
        let mut owners = existing["metadata"]["ownerReferences"].as_array().cloned().unwrap_or_default();
        owners.retain(|owner| owner["kind"] != "Cluster" || owner["name"] != cluster.get_name());
        owners.extend(owner.map(|owner| build_owner_references(owner)[0].take()));
        hub.patch(
            &path,
            &json!({"metadata": {"resourceVersion": existing["metadata"]["resourceVersion"], "ownerReferences": owners}}),
        )
        .await?;
    }
    Ok(())
}

async fn back_up_and_delete(hub: &RestClient, karmada_api: &ApiType, mut object: Value) -> anyhow::Result<()> {
    let name = get_str(&object["metadata"]["name"]).to_owned();
    let uid = get_str(&object["metadata"]["uid"]).to_owned();
    let metadata = &object["metadata"];
    object["metadata"] = json!({"name": name, "labels": metadata["labels"], "annotations": metadata["annotations"], "finalizers": metadata["finalizers"]});
    let backup_name = format!("{MIGRATION_SECRET}-{}", names::format_hashed_name("", &karmada_api.kind, &name, 0));
    let secret = json!({"metadata": {"name": backup_name, "labels": {BACKUP_LABEL: karmada_api.kind}}, "stringData": {"object": object.to_string()}});
    // An existing backup is kept: a previous run made it before removing the finalizers.
    ignore_status_codes(hub.create(&ApiType::of::<Secret>().collection_path(SYSTEM_NAMESPACE), &secret).await, &[409])?;
    if karmada_api.kind == "Cluster" {
        set_owner(hub, &serde_json::from_value(object)?, None).await?;
    }
    let path = karmada_api.object_path(&ObjectName::new("", name));
    hub.patch(&path, &json!({"metadata": {"finalizers": null}})).await?;
    Ok(hub.delete(&path, &uid, None).await.map(drop)?)
}

/// Backs up the objects, deletes them through Karmada's API servers, and deletes the APIServices of those servers.
pub async fn back_up_and_delete_all(hub: &RestClient) -> anyhow::Result<()> {
    for regatta_api in list_aggregated_kinds() {
        let karmada_api = ApiType { version: "v1alpha1".into(), ..regatta_api.clone() };
        let path = build_path::<APIService>("", &format!("v1alpha1.{}", regatta_api.group));
        let api_service: Value = hub.get_opt(&path).await?.unwrap_or_default();
        if api_service.is_null() || api_service["spec"]["service"]["name"] == crate::install::manifests::SERVICE_NAME {
            continue;
        }
        // A 404 is an error here: while the APIService exists, it does not prove that there are no objects.
        let objects = hub
            .list_json(&karmada_api.collection_path(""))
            .await
            .with_context(|| format!("cannot list {}", karmada_api.plural))?;
        for object in objects {
            back_up_and_delete(hub, &karmada_api, parse_response(&object)?)
                .await
                .with_context(|| format!("cannot save a {}", karmada_api.kind))?;
        }
        anyhow::ensure!(
            list_objects(hub, &karmada_api.collection_path("")).await?.is_empty(),
            "new {} have appeared; run this again",
            karmada_api.plural
        );
        hub.delete(&path, get_str(&api_service["metadata"]["uid"]), None).await?;
    }
    Ok(())
}

pub async fn restore_all(hub: &RestClient) -> anyhow::Result<()> {
    for api in list_aggregated_kinds() {
        for (secret, mut object) in list_backups(hub, &api).await? {
            object["apiVersion"] = api.api_version().into();
            object["kind"] = api.kind.as_str().into();
            let path = api.object_path(&ObjectName::new("", get_str(&object["metadata"]["name"])));
            ignore_status_codes(hub.create(&api.collection_path(""), &object).await, &[409])
                .with_context(|| format!("cannot create {path}"))?;
            if api.kind == "Cluster" {
                let cluster =
                    parse_response(&hub.patch(&format!("{path}/status"), &json!({"status": object["status"]})).await?)?;
                set_owner(hub, &cluster, Some(&cluster)).await?;
            }
            let name = secret.metadata.name.unwrap_or_default();
            let uid = secret.metadata.uid.unwrap_or_default();
            hub.delete(&build_path::<Secret>(SYSTEM_NAMESPACE, &name), &uid, None).await?;
        }
    }
    Ok(())
}
