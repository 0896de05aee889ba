//! The migration steps. Each is idempotent, so a migration that is interrupted at any point can be run again.

use super::{aggregated_objects, delete_object, get_str, list_objects, unsupported, work_diff::WORKS_PATH};
use crate::{
    install::{
        init,
        manifests::{self, ApiserverEndpoint},
        preflight::{self, WORK_CRD_PATH},
    },
    poll,
};
use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{api::core::v1::Secret, kube_aggregator::pkg::apis::apiregistration::v1::APIService};
use multicluster::{
    error::ignore_status_codes,
    rest::{ApiType, ObjectName, RestClient, build_path, percent_encode},
};
use regatta_crds::{
    binding::ResourceBinding,
    names::{MIGRATION_SECRET, SYSTEM_NAMESPACE},
    well_known,
};
use serde_json::{Value, json};
use std::time::Duration;

pub const CRDS_PATH: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
/// A finalizer that only Karmada's controller manager removes.
const DEPENDENCY_FINALIZER: &str = "karmada.io/binding-dependencies-distributor";
const DELETION_TIMEOUT: Duration = Duration::from_mins(10);

async fn remove_webhooks(hub: &RestClient) -> anyhow::Result<()> {
    for kind in ["mutating", "validating"] {
        let collection = format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations");
        for configuration in list_objects(hub, &collection).await? {
            let webhooks = configuration["webhooks"].as_array().map_or(&[][..], Vec::as_slice);
            // A configuration that a policy has claimed is a user's template.
            let is_template =
                well_known::CLAIM_LABELS.iter().any(|label| configuration["metadata"]["labels"][label].is_string());
            if !is_template
                && !webhooks.is_empty()
                && webhooks.iter().all(|webhook| get_str(&webhook["name"]).ends_with(".karmada.io"))
            {
                delete_object(
                    hub,
                    &format!("{collection}/{}", percent_encode(get_str(&configuration["metadata"]["name"]))),
                )
                .await?;
            }
        }
    }
    Ok(())
}

/// Patches each object of `api` for which `build_patch` returns a patch.
async fn patch_all(
    hub: &RestClient,
    api: &ApiType,
    build_patch: impl Fn(&kube::core::ObjectMeta) -> Option<Value>,
) -> anyhow::Result<()> {
    let objects = ignore_status_codes(hub.list_metadata(&api.collection_path("")).await, &[404])?.unwrap_or_default();
    let patch_object = async |(metadata, patch): (&kube::core::ObjectMeta, Value)| {
        let path = api.object_path(&ObjectName::new(
            metadata.namespace.clone().unwrap_or_default(),
            metadata.name.clone().unwrap_or_default(),
        ));
        // Retried, because the hub calls a deleted webhook for a short time.
        let try_patch = async || {
            ignore_status_codes(hub.patch(&path, &patch).await, &[404])
                .map(drop)
                .map_err(multicluster::error::RequestFailure::from)
        };
        poll::wait_until_ok(Duration::from_secs(10), try_patch).await.with_context(|| format!("cannot write {path}"))
    };
    stream::iter(objects.iter().filter_map(|metadata| Some((metadata, build_patch(metadata)?))))
        .map(patch_object)
        .buffer_unordered(16)
        .try_collect()
        .await
}

async fn delete_works(hub: &RestClient) -> anyhow::Result<()> {
    // If a Karmada controller restarts meanwhile, these two spec fields prevent it from deleting or writing.
    let suspend_patch = json!({"metadata": {"finalizers": null}, "spec": {"preserveResourcesOnDeletion": true, "suspendDispatching": true}});
    if preflight::is_karmada_hub(hub).await? {
        patch_all(hub, &ApiType::namespaced("work.karmada.io/v1alpha1", "Work", "works"), |_| {
            Some(suspend_patch.clone())
        })
        .await?;
        delete_object(hub, WORK_CRD_PATH).await?;
    }
    let deletion =
        poll::wait_until(DELETION_TIMEOUT, async || Ok((!preflight::is_karmada_hub(hub).await?).then_some(())));
    deletion.await?.with_context(|| format!("some Works are not deleted; see `kubectl get --raw {WORKS_PATH}`"))
}

async fn replace_crds(hub: &RestClient) -> anyhow::Result<()> {
    let bindings = ApiType::of::<ResourceBinding>();
    let build_finalizer_patch = |metadata: &kube::core::ObjectMeta| {
        let (removed, retained): (Vec<_>, Vec<_>) =
            metadata.finalizers.iter().flatten().partition(|name| *name == DEPENDENCY_FINALIZER);
        (!removed.is_empty()).then(|| json!({"metadata": {"finalizers": retained}}))
    };
    patch_all(hub, &bindings, build_finalizer_patch).await?;
    // The spec is replaced, because server-side apply would keep Karmada's conversion webhook and printer columns.
    for manifest in manifests::build_crds() {
        if hub.get_opt::<Value>(&manifest.path).await?.is_some_and(|existing| !manifest.matches(&existing)) {
            let replacement = json!({"op": "replace", "path": "/spec", "value": manifest.object["spec"]});
            hub.json_patch(&manifest.path, &[replacement])
                .await
                .with_context(|| format!("cannot replace {manifest}"))?;
        }
    }
    for crd in list_objects(hub, CRDS_PATH).await? {
        let spec = &crd["spec"];
        let name = get_str(&crd["metadata"]["name"]);
        let collection = format!(
            "/apis/{}/{}/{}",
            get_str(&spec["group"]),
            get_str(&spec["versions"][0]["name"]),
            get_str(&spec["names"]["plural"])
        );
        let is_template = crd["metadata"]["labels"][well_known::CLUSTER_POLICY_ID].is_string();
        // Otherwise the hub would keep accepting objects that no controller reconciles.
        if unsupported::is_unsupported_kind(get_str(&spec["group"]), get_str(&spec["names"]["kind"]))
            && !is_template
            && list_objects(hub, &collection).await?.is_empty()
        {
            delete_object(hub, &format!("{CRDS_PATH}/{}", percent_encode(name))).await?;
        }
    }
    // The hub auto-registered this APIService for the CRDs of that version, and would delete Regatta's of that name.
    let local_api_service = build_path::<APIService>("", "v1alpha1.work.karmada.io");
    let check_released = async || {
        let api_service = hub.get_opt::<APIService>(&local_api_service).await?;
        let is_released = api_service.is_none_or(|api| api.spec.is_some_and(|spec| spec.service.is_some()));
        Ok(is_released.then_some(()))
    };
    poll::wait_until(DELETION_TIMEOUT, check_released)
        .await?
        .context("the hub still serves work.karmada.io/v1alpha1 itself")
}

pub async fn run_steps(hub: &RestClient, apiserver: &ApiserverEndpoint, timeout: Duration) -> anyhow::Result<()> {
    let print_step = |description: &str| eprintln!("- {description}");
    let marker = json!({"metadata": {"name": MIGRATION_SECRET}});
    ignore_status_codes(hub.create(&ApiType::of::<Secret>().collection_path(SYSTEM_NAMESPACE), &marker).await, &[409])?;
    print_step("removing Karmada's webhooks");
    remove_webhooks(hub).await?;
    print_step("deleting the Works");
    delete_works(hub).await?;
    print_step("saving the Clusters");
    aggregated_objects::back_up_and_delete_all(hub).await?;
    print_step("replacing the CRDs");
    replace_crds(hub).await?;
    print_step("installing Regatta's objects");
    init::install_prerequisites(hub, false).await?;
    print_step("restoring the Clusters");
    aggregated_objects::restore_all(hub).await?;
    print_step("connecting Regatta's servers");
    init::register_apiserver(hub, apiserver, timeout).await?;
    delete_object(hub, &build_path::<Secret>(SYSTEM_NAMESPACE, MIGRATION_SECRET)).await?;
    init::wait_for_servers(hub, timeout).await
}
