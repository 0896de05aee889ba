//! Checks whether a cluster can be a hub. An ordinary cluster cannot, since it would run the templates' pods itself.

use k8s_openapi::api::{
    apps::v1::ReplicaSet,
    coordination::v1::Lease,
    core::v1::{Node, PersistentVolumeClaim, Pod, Secret, ServiceAccount},
};
use multicluster::error::{get_status_code, server_messages::is_missing_service_account_error};
use multicluster::{
    error::ignore_status_codes,
    rest::{ApiType, RestClient, build_path, parse_response},
};
use regatta_crds::names::{MIGRATION_SECRET, SYSTEM_NAMESPACE};
use serde_json::{Value, json};

pub const DISABLE_PLUGINS_FLAG: &str = "--disable-admission-plugins=StorageObjectInUseProtection,ServiceAccount";
const MISSING_SERVICE_ACCOUNT: &str = "regatta-no-such-account";

/// Returns the indicators that workload controllers run in the cluster. It makes no writes.
pub async fn detect_workload_controllers(client: &RestClient) -> kube::Result<Vec<&'static str>> {
    let list_first_page = async |api: ApiType| {
        let page: Value = parse_response(&client.get(&format!("{}?limit=20", api.collection_path(""))).await?)?;
        kube::Result::<_>::Ok(page["items"].as_array().cloned().unwrap_or_default())
    };
    let exists = async |path: String| client.get_opt::<Value>(&path).await.map(|object| object.is_some());
    let is_generated = |replica_set: &Value| replica_set["metadata"]["ownerReferences"][0]["kind"] == "Deployment";
    let indicators = [
        ("it has nodes", !list_first_page(ApiType::of::<Node>()).await?.is_empty()),
        ("a scheduler has run there", exists(build_path::<Lease>("kube-system", "kube-scheduler")).await?),
        (
            "the Deployment controller has run there",
            exists(build_path::<ServiceAccount>("kube-system", "deployment-controller")).await?
                || list_first_page(ApiType::of::<ReplicaSet>()).await?.iter().any(is_generated),
        ),
    ];
    Ok(indicators.into_iter().filter(|(_, is_present)| *is_present).map(|(indicator, _)| indicator).collect())
}

/// Returns the enabled admission plugins that would reject Pods or block the deletion of PVCs. It uses only dry runs.
pub async fn detect_incompatible_plugins(client: &RestClient) -> kube::Result<Vec<&'static str>> {
    let dry_run_create = async |api: ApiType, spec: Value| {
        let object = json!({"metadata": {"generateName": "check-"}, "spec": spec});
        client.create(&format!("{}?dryRun=All", api.collection_path("kube-system")), &object).await
    };
    let pod =
        json!({"serviceAccountName": MISSING_SERVICE_ACCOUNT, "containers": [{"name": "check", "image": "check"}]});
    let rejects_pods = match dry_run_create(ApiType::of::<Pod>(), pod).await {
        Ok(_) => false,
        Err(error) if is_missing_service_account_error(&error, MISSING_SERVICE_ACCOUNT) => true,
        Err(error) if matches!(get_status_code(&error), Some(403 | 422)) => false,
        Err(error) => return Err(error),
    };
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}});
    let claim = ignore_status_codes(dry_run_create(ApiType::of::<PersistentVolumeClaim>(), claim).await, &[403, 422])?;
    let protects_claims = claim.is_some_and(|response| response.contains("kubernetes.io/pvc-protection"));
    let plugins = [("StorageObjectInUseProtection", protects_claims), ("ServiceAccount", rejects_pods)];
    Ok(plugins.into_iter().filter(|(_, is_enabled)| *is_enabled).map(|(plugin, _)| plugin).collect())
}

pub const WORK_CRD_PATH: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/works.work.karmada.io";

/// Returns true if the hub has a CRD for Works, which only Karmada installs.
pub async fn is_karmada_hub(client: &RestClient) -> kube::Result<bool> {
    client.get_opt::<Value>(WORK_CRD_PATH).await.map(|object| object.is_some())
}

pub async fn is_being_migrated(client: &RestClient) -> kube::Result<bool> {
    let marker = client.get_opt::<Value>(&build_path::<Secret>(SYSTEM_NAMESPACE, MIGRATION_SECRET)).await?;
    Ok(marker.is_some())
}

/// Returns the reason why a cluster that is not a hub yet cannot become one.
pub async fn find_incompatibility(client: &RestClient) -> kube::Result<Option<String>> {
    let indicators = detect_workload_controllers(client).await?.join(", and ");
    if !indicators.is_empty() {
        return Ok(Some(format!(
            "this cluster would run the templates itself: {indicators}. A hub is an API server of its own, which the Helm chart installs in a cluster like this one. Check --context"
        )));
    }
    let plugins = detect_incompatible_plugins(client).await?.join(" and ");
    if plugins.is_empty() {
        return Ok(None);
    }
    Ok(Some(format!(
        "this API server has {plugins} on, like a cluster that runs pods; a hub needs {DISABLE_PLUGINS_FLAG}"
    )))
}
