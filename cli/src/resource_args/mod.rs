//! Resolves resource arguments and manifests to API types and object keys.

mod kinds;

pub use kinds::KnownKinds;

use crate::manifests::{DefaultNamespace, Manifest};
use anyhow::{Context, bail};
use multicluster::{discovery::DiscoveryCache, rest::ApiType};
use regatta_propagation::object_key::{GroupKind, ObjectKey};
use std::collections::HashMap;

/// The cluster-scoped kinds of Kubernetes and Regatta, except those whose names start with `Cluster`.
const CLUSTER_SCOPED_KINDS: &str = "APIService CertificateSigningRequest CSIDriver CSINode CustomResourceDefinition DeviceClass \
    FlowSchema IngressClass IPAddress MutatingAdmissionPolicy MutatingAdmissionPolicyBinding MutatingWebhookConfiguration \
    Namespace Node PersistentVolume PriorityClass PriorityLevelConfiguration ResourceInterpreterCustomization \
    ResourceInterpreterWebhookConfiguration ResourceRegistry ResourceSlice RuntimeClass ServiceCIDR StorageClass \
    ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration VolumeAttachment \
    VolumeAttributesClass WorkloadRebalancer";

pub fn get_preferred_api<'a>(discovery: &'a DiscoveryCache, kind: &GroupKind) -> anyhow::Result<&'a ApiType> {
    let resource = discovery.versions(&kind.group, &kind.kind).next();
    resource.map(|resource| &resource.api).with_context(|| format!("the hub has no kind {}", kind.kind))
}

/// Returns the API type of `kind` in exactly `api_version`.
pub fn find_api<'a>(discovery: &'a DiscoveryCache, kind: &GroupKind, api_version: &str) -> Option<&'a ApiType> {
    discovery
        .versions(&kind.group, &kind.kind)
        .map(|resource| &resource.api)
        .find(|api| api.api_version() == api_version)
}

pub fn build_key(api: &ApiType, namespace: &str, name: &str) -> ObjectKey {
    ObjectKey::new(GroupKind::new(&api.group, &api.kind), if api.namespaced { namespace } else { "" }, name)
}

/// Parses a `TYPE/NAME` argument.
pub fn parse_object_argument(discovery: &DiscoveryCache, argument: &str, namespace: &str) -> anyhow::Result<ObjectKey> {
    let (kind, name) = argument
        .split_once('/')
        .filter(|(_, name)| !name.is_empty())
        .with_context(|| format!("write {argument:?} as TYPE/NAME, like deployment/web"))?;
    let api = discovery.resolve_name(kind).with_context(|| format!("the hub has no resource type {kind:?}"))?;
    Ok(build_key(api, namespace, name))
}

/// Sets the namespace of each of `manifests`. A kind's scope comes from a CRD in `manifests`, or else from `discovery`.
/// Without `discovery`, an unknown kind is namespaced unless its name starts with `Cluster`.
pub fn resolve_namespaces(
    manifests: &mut [Manifest],
    discovery: Option<&DiscoveryCache>,
    namespace: &DefaultNamespace,
) -> anyhow::Result<()> {
    let mut is_namespaced_by_kind = HashMap::new();
    for spec in manifests.iter().filter(|manifest| manifest.kind().is_crd()).map(|manifest| &manifest.object["spec"]) {
        let [group, kind] = [&spec["group"], &spec["names"]["kind"]].map(|value| value.as_str().unwrap_or_default());
        is_namespaced_by_kind.insert(GroupKind::new(group, kind), spec["scope"] != "Cluster");
    }
    for manifest in manifests {
        manifest.validate_secret_values()?;
        let kind = manifest.kind();
        let is_namespaced = if let Some(is_namespaced) = is_namespaced_by_kind.get(&kind) {
            *is_namespaced
        } else if let Some(discovery) = discovery {
            let Some(api) = find_api(discovery, &kind, manifest.api_version()) else {
                let error = KnownKinds::from_discovery(discovery, &[]).check_kind(manifest.api_version(), &kind.kind);
                let format_unknown_kind = || format!("the hub has no kind {} in {}", kind.kind, manifest.api_version());
                bail!("{}: {}", manifest.location, error.unwrap_or_else(format_unknown_kind))
            };
            api.namespaced
        } else {
            !kind.kind.starts_with("Cluster") && CLUSTER_SCOPED_KINDS.split_whitespace().all(|known| known != kind.kind)
        };
        manifest.resolve_namespace(is_namespaced, namespace)?;
    }
    Ok(())
}
