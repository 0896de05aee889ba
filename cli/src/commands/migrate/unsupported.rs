//! Finds the features in use on a Karmada hub that Regatta does not support.

use super::{get_str, list_objects};
use crate::install::preflight;
use multicluster::{
    discovery::DiscoveryCache,
    rest::{ApiType, ObjectName, RestClient},
};
use regatta_crds::{
    binding::Binding, cluster::Cluster, condition::join_truncated, manifests, validation::validate_cluster,
};
use regatta_planner::snapshot::Snapshot;
use regatta_propagation::object_key::GroupKind;
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeSet;
use std::sync::LazyLock;

/// The kinds for which Karmada bundles interpreter scripts, by API version.
const BUNDLED_INTERPRETERS: [(&str, &str); 14] = [
    ("apps.kruise.io/v1alpha1", "AdvancedCronJob BroadcastJob CloneSet DaemonSet SidecarSet UnitedDeployment"),
    ("apps.kruise.io/v1beta1", "StatefulSet"),
    ("argoproj.io/v1alpha1", "Workflow"),
    ("batch.volcano.sh/v1alpha1", "Job"),
    ("flink.apache.org/v1beta1", "FlinkDeployment"),
    ("helm.toolkit.fluxcd.io/v2beta1", "HelmRelease"),
    ("kubeflow.org/v1", "Notebook PyTorchJob TFJob"),
    ("kubeflow.org/v2beta1", "MPIJob"),
    ("kustomize.toolkit.fluxcd.io/v1", "Kustomization"),
    ("kyverno.io/v1", "ClusterPolicy Policy"),
    ("ray.io/v1", "RayCluster RayJob RayService"),
    ("source.toolkit.fluxcd.io/v1", "GitRepository"),
    ("source.toolkit.fluxcd.io/v1beta2", "Bucket HelmChart HelmRepository OCIRepository"),
    ("sparkoperator.k8s.io/v1beta2", "SparkApplication"),
];

/// Returns true if `group` and `kind` name a Karmada kind that Regatta does not implement.
pub fn is_unsupported_kind(group: &str, kind: &str) -> bool {
    static REGATTA_KINDS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
        manifests::build_crds().into_iter().map(|crd| (crd.spec.group, crd.spec.names.kind)).collect()
    });
    group.ends_with(".karmada.io")
        && kind != "Work"
        && !REGATTA_KINDS.iter().any(|supported| supported.0 == group && supported.1 == kind)
}

fn get_object_name(object: &Value) -> String {
    ObjectName::deserialize(&object["metadata"]).unwrap_or_default().to_string()
}

/// Returns the reason why Regatta would reject `object` or fail to parse it.
fn find_rejection_reason(api: &ApiType, mut object: Value) -> Option<String> {
    object["apiVersion"] = api.api_version().into();
    object["kind"] = api.kind.as_str().into();
    let errors = match api.kind.as_str() {
        _ if !object["metadata"]["deletionTimestamp"].is_null() && api.kind == "Cluster" => {
            return Some("it is still being unjoined".into());
        }
        "ResourceBinding" | "ClusterResourceBinding" => {
            return match Binding::deserialize(&object) {
                Err(error) => Some(error.to_string()),
                Ok(binding) if binding.spec.graceful_eviction_tasks.is_empty() => None,
                Ok(_) => Some("an eviction is in progress; wait for it to finish".into()),
            };
        }
        "Cluster" => match Cluster::deserialize(&object) {
            Ok(cluster) => validate_cluster(&cluster, None),
            Err(error) => return Some(error.to_string()),
        },
        kind => {
            let namespace = get_str(&object["metadata"]["namespace"]).to_owned();
            object.as_object_mut()?.remove("status");
            regatta_apiserver::admit_without_hub(&GroupKind::new(&api.group, kind), &namespace, &mut object, None)
        }
    };
    (!errors.is_empty()).then(|| join_truncated(errors, "; "))
}

pub async fn list_blockers(hub: &RestClient, discovery: &DiscoveryCache) -> anyhow::Result<Vec<String>> {
    let mut blockers = Vec::from_iter(preflight::find_incompatibility(hub).await?);
    let unavailable_groups = discovery.stale_versions().filter(|(group, _)| group.ends_with(".karmada.io"));
    blockers.extend(unavailable_groups.map(|(group, version)| {
        format!("Karmada's server for {group}/{version} does not respond; it must run until the takeover ends")
    }));
    for api in discovery.stored_kinds().filter(|api| api.kind != "Work") {
        if is_unsupported_kind(&api.group, &api.kind)
            || (api.group == "multicluster.x-k8s.io" && api.kind.starts_with("Service"))
        {
            let names: Vec<_> =
                list_objects(hub, &api.collection_path("")).await?.iter().map(get_object_name).collect();
            if !names.is_empty() {
                blockers.push(format!("Regatta has no {}: {}", api.kind, join_truncated(names, ", ")));
            }
        } else if api.group.ends_with(".karmada.io") {
            for object in list_objects(hub, &api.collection_path("")).await? {
                let name = get_object_name(&object);
                if let Some(reason) = find_rejection_reason(api, object) {
                    blockers.push(format!("{} {name}: {reason}", api.kind));
                }
            }
        }
    }
    for crd in list_objects(hub, super::steps::CRDS_PATH).await? {
        let name = get_str(&crd["metadata"]["name"]);
        let stored_versions = &crd["status"]["storedVersions"];
        if name.ends_with("resourcebindings.work.karmada.io") && *stored_versions != serde_json::json!(["v1alpha2"]) {
            blockers.push(format!("CRD {name} may still store v1alpha1; write each binding once, and drop that from its status.storedVersions"));
        }
    }
    Ok(blockers)
}

/// Returns a message for each propagated kind that depends on one of Karmada's bundled interpreter scripts.
pub fn list_missing_interpreters(snapshot: &Snapshot) -> BTreeSet<String> {
    let needs_bundled_interpreter = |api_version: &str, kind: &str| {
        BUNDLED_INTERPRETERS.iter().any(|(version, kinds)| {
            *version == api_version && kinds.split(' ').any(|bundled_kind| bundled_kind == kind)
        }) && !snapshot.customizations.values().any(|customization| {
            customization.spec.target.api_version == api_version && customization.spec.target.kind == kind
        })
    };
    let resources = snapshot.bindings.values().map(|binding| &binding.spec.resource);
    resources
        .filter(|resource| needs_bundled_interpreter(&resource.api_version, &resource.kind))
        .map(|resource| {
            format!(
                "{} of {} uses a script that is built into Karmada; apply that as a ResourceInterpreterCustomization",
                resource.kind, resource.api_version
            )
        })
        .collect()
}
