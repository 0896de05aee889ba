//! Detects an `apiVersion` and `kind` that a hub does not serve, and suggests the intended one.

use crate::manifests::Manifest;
use multicluster::discovery::DiscoveryCache;
use regatta_crds::{policy::ANY, split_api_version};
use regatta_planner::{selector_diagnostics::compute_similarity, snapshot::ServedVersions};
use regatta_propagation::object_key::GroupKind;
use serde_json::Value;

/// The kinds that Kubernetes 1.34 stores or can be configured to store, and Regatta's own.
const BUILT_IN_KINDS: &[(&str, &str)] = &[
    (
        "v1",
        "ConfigMap Endpoints Event LimitRange Namespace Node PersistentVolume PersistentVolumeClaim Pod PodTemplate \
         ReplicationController ResourceQuota Secret Service ServiceAccount",
    ),
    (
        "admissionregistration.k8s.io/v1",
        "MutatingAdmissionPolicy MutatingAdmissionPolicyBinding MutatingWebhookConfiguration ValidatingAdmissionPolicy \
         ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration",
    ),
    ("admissionregistration.k8s.io/v1beta1", "MutatingAdmissionPolicy MutatingAdmissionPolicyBinding"),
    ("admissionregistration.k8s.io/v1alpha1", "MutatingAdmissionPolicy MutatingAdmissionPolicyBinding"),
    ("apiextensions.k8s.io/v1", "CustomResourceDefinition"),
    ("apiregistration.k8s.io/v1", "APIService"),
    ("apps/v1", "ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet"),
    ("autoscaling/v2", "HorizontalPodAutoscaler"),
    ("autoscaling/v1", "HorizontalPodAutoscaler"),
    ("batch/v1", "CronJob Job"),
    ("certificates.k8s.io/v1", "CertificateSigningRequest"),
    ("certificates.k8s.io/v1beta1", "ClusterTrustBundle"),
    ("certificates.k8s.io/v1alpha1", "ClusterTrustBundle PodCertificateRequest"),
    ("coordination.k8s.io/v1", "Lease"),
    ("coordination.k8s.io/v1beta1", "LeaseCandidate"),
    ("discovery.k8s.io/v1", "EndpointSlice"),
    ("events.k8s.io/v1", "Event"),
    ("flowcontrol.apiserver.k8s.io/v1", "FlowSchema PriorityLevelConfiguration"),
    ("networking.k8s.io/v1", "IPAddress Ingress IngressClass NetworkPolicy ServiceCIDR"),
    ("networking.k8s.io/v1beta1", "IPAddress ServiceCIDR"),
    ("node.k8s.io/v1", "RuntimeClass"),
    ("policy/v1", "PodDisruptionBudget"),
    ("rbac.authorization.k8s.io/v1", "ClusterRole ClusterRoleBinding Role RoleBinding"),
    ("resource.k8s.io/v1", "DeviceClass ResourceClaim ResourceClaimTemplate ResourceSlice"),
    ("resource.k8s.io/v1beta2", "DeviceClass ResourceClaim ResourceClaimTemplate ResourceSlice"),
    ("resource.k8s.io/v1beta1", "DeviceClass ResourceClaim ResourceClaimTemplate ResourceSlice"),
    ("resource.k8s.io/v1alpha3", "DeviceTaintRule"),
    ("scheduling.k8s.io/v1", "PriorityClass"),
    ("storage.k8s.io/v1", "CSIDriver CSINode CSIStorageCapacity StorageClass VolumeAttachment VolumeAttributesClass"),
    ("storage.k8s.io/v1beta1", "VolumeAttributesClass"),
    ("storagemigration.k8s.io/v1alpha1", "StorageVersionMigration"),
    ("internal.apiserver.k8s.io/v1alpha1", "StorageVersion"),
    ("coordination.k8s.io/v1alpha2", "LeaseCandidate"),
    ("storage.k8s.io/v1alpha1", "VolumeAttributesClass"),
    ("apps.karmada.io/v1alpha1", "WorkloadRebalancer"),
    ("cluster.karmada.io/v1beta1", "Cluster"),
    ("cluster.karmada.io/v1alpha1", "Cluster"),
    ("config.karmada.io/v1alpha1", "ResourceInterpreterCustomization ResourceInterpreterWebhookConfiguration"),
    (
        "policy.karmada.io/v1alpha1",
        "ClusterOverridePolicy ClusterPropagationPolicy ClusterTaintPolicy OverridePolicy PropagationPolicy",
    ),
    ("rollout.regatta.io/v1alpha1", "ClusterRolloutApproval RolloutApproval"),
    ("search.karmada.io/v1beta1", "ResourceRegistry"),
    ("search.karmada.io/v1alpha1", "ResourceRegistry"),
    ("work.karmada.io/v1alpha2", "ClusterResourceBinding ResourceBinding"),
    ("work.karmada.io/v1alpha1", "Work"),
];

/// The minimum similarity at which a kind or group is considered a misspelling of another.
const MIN_SIMILARITY: f32 = 0.85;

/// The kinds that a hub is known to serve.
pub struct KnownKinds {
    /// Pairs of `apiVersion` and `kind`, with the preferred version of a kind first.
    kinds: Vec<(String, String)>,
    /// Whether `kinds` comes from complete discovery, so that the hub serves no other kind.
    is_complete: bool,
}

/// Returns true if `group` cannot hold a CRD, whose group needs a dot, or is Karmada's.
fn is_closed_group(group: &str) -> bool {
    !group.contains('.') || group == "karmada.io" || group.ends_with(".karmada.io")
}

fn is_similar(name: &str, known: &str) -> bool {
    compute_similarity(name, known) >= MIN_SIMILARITY
}

impl KnownKinds {
    /// The kinds of a hub's discovery, and those that the CRDs in `manifests` define.
    pub fn from_discovery(discovery: &DiscoveryCache, manifests: &[Manifest]) -> Self {
        let kinds = discovery.kinds().map(|resource| (resource.api.api_version(), resource.api.kind.clone())).collect();
        let mut known = Self { kinds, is_complete: discovery.stale_versions().next().is_none() };
        known.add_crds(manifests);
        known
    }

    /// The kinds of every hub, and those that the CRDs in `manifests` define.
    pub fn from_built_in_kinds(manifests: &[Manifest]) -> Self {
        let mut known = Self { kinds: Vec::new(), is_complete: false };
        for &(api_version, kinds) in BUILT_IN_KINDS {
            known.kinds.extend(kinds.split_whitespace().map(|kind| (api_version.to_owned(), kind.to_owned())));
        }
        known.add_crds(manifests);
        known
    }

    fn add_crds(&mut self, manifests: &[Manifest]) {
        for manifest in manifests.iter().filter(|manifest| manifest.kind().is_crd()) {
            self.add_crd(&manifest.object["spec"]);
        }
    }

    fn add_crd(&mut self, spec: &Value) {
        let (Some(group), Some(kind)) = (spec["group"].as_str(), spec["names"]["kind"].as_str()) else { return };
        for version in spec["versions"].as_array().into_iter().flatten().filter(|version| version["served"] == true) {
            self.kinds.extend(version["name"].as_str().map(|name| (format!("{group}/{name}"), kind.to_owned())));
        }
    }

    pub fn list_served_versions(&self) -> ServedVersions {
        let mut versions = ServedVersions::new();
        for (api_version, kind) in &self.kinds {
            versions.entry(GroupKind::from_api_version(api_version, kind)).or_default().insert(api_version.clone());
        }
        versions
    }

    /// Returns the known pair that `api_version` and `kind` are most likely a misspelling of.
    fn find_intended_kind(&self, api_version: &str, kind: &str) -> Option<&(String, String)> {
        let group = split_api_version(api_version).0;
        let mut best: Option<(f32, &(String, String))> = None;
        for known in &self.kinds {
            let known_group = split_api_version(&known.0).0;
            let known_kind = known.1.as_str();
            let is_same_group = api_version == ANY || group == known_group;
            let is_candidate = if kind == ANY {
                is_same_group
            } else if is_same_group && !is_closed_group(group) && !self.is_complete {
                // The group may have CRDs that are not in the files, with names that are close to each other.
                [known_kind.to_owned(), format!("{known_kind}s")].iter().any(|name| name.eq_ignore_ascii_case(kind))
            } else if is_same_group {
                is_similar(kind, known_kind)
            } else {
                kind.eq_ignore_ascii_case(known_kind) && (is_closed_group(group) || is_similar(group, known_group))
            };
            if !is_candidate {
                continue;
            }
            let score = 2.0 * compute_similarity(kind, known_kind) + f32::from(u8::from(is_same_group));
            if best.is_none_or(|(best_score, _)| score > best_score) {
                best = Some((score, known));
            }
        }
        best.map(|(_, known)| known)
    }

    /// Returns a description of the error if the hub does not serve `api_version` and `kind`. Either may be `*`.
    pub fn check_kind(&self, api_version: &str, kind: &str) -> Option<String> {
        let is_match = |(known_version, known_kind): &(String, String)| {
            [ANY, known_version.as_str()].contains(&api_version) && [ANY, known_kind.as_str()].contains(&kind)
        };
        if self.kinds.iter().any(is_match) {
            return None;
        }
        let error = format!("the hub has no kind {kind} in {api_version}");
        let intended = self.find_intended_kind(api_version, kind);
        // With `*` as the apiVersion, a similar name may be a custom kind whose CRD is not in the files.
        let intended = intended
            .filter(|(_, known_kind)| self.is_complete || api_version != ANY || known_kind.eq_ignore_ascii_case(kind));
        if let Some((intended_version, intended_kind)) = intended {
            let intended_kind = if kind == ANY { ANY } else { intended_kind };
            return Some(format!("{error}; did you mean {intended_kind} in {intended_version}?"));
        }
        if let Some(initial) = kind.chars().next().filter(char::is_ascii_lowercase) {
            return Some(format!("{error}; did you mean {}{}?", initial.to_ascii_uppercase(), &kind[1..]));
        }
        let is_closed = api_version != ANY && is_closed_group(split_api_version(api_version).0);
        (self.is_complete || is_closed).then_some(error)
    }

    /// Returns an error for each selector or target in `manifest` that names a kind which the hub does not serve.
    pub fn check_selectors(&self, manifest: &Manifest) -> Vec<String> {
        let kind = manifest.kind();
        let spec = &manifest.object["spec"];
        let is_override = matches!(kind.as_pair(), ("policy.karmada.io", "OverridePolicy" | "ClusterOverridePolicy"));
        let mut selectors = Vec::new();
        if kind.is_policy() || is_override {
            for (index, selector) in spec["resourceSelectors"].as_array().into_iter().flatten().enumerate() {
                selectors.push((format!("spec.resourceSelectors[{index}]"), selector));
            }
        } else if kind.as_pair() == ("config.karmada.io", "ResourceInterpreterCustomization") {
            selectors.push(("spec.target".to_owned(), &spec["target"]));
        }
        let mut errors = Vec::new();
        for (path, selector) in selectors {
            // Admission reports a selector that lacks either field.
            let (Some(api_version), Some(kind)) = (selector["apiVersion"].as_str(), selector["kind"].as_str()) else {
                continue;
            };
            // An override applies to every version of the kind that it selects.
            let is_same_kind = |known: &(String, String)| {
                GroupKind::from_api_version(api_version, kind)
                    .matches_kind(&GroupKind::from_api_version(&known.0, &known.1))
            };
            if is_override && self.kinds.iter().any(is_same_kind) {
                continue;
            }
            errors.extend(self.check_kind(api_version, kind).map(|error| format!("{path}: {error}")));
        }
        errors
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn every_kind_of_regatta_is_built_in() {
        let known = KnownKinds::from_built_in_kinds(&[]);
        for spec in regatta_crds::manifests::build_crds().into_iter().map(|crd| crd.spec) {
            for version in &spec.versions {
                assert!(known.kinds.contains(&(format!("{}/{}", spec.group, version.name), spec.names.kind.clone())));
            }
        }
    }

    #[test]
    fn a_misspelled_kind_is_reported_with_the_intended_one() {
        let versions = json!([{"name": "v1", "served": true}, {"name": "v1beta1", "served": false}]);
        let spec = json!({"group": "toys.example", "names": {"kind": "Kite"}, "versions": versions});
        let object = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec});
        let known = KnownKinds::from_built_in_kinds(&[Manifest { object, location: String::new() }]);
        for (api_version, kind, expected) in [
            ("apps/v1", "deployment", "did you mean Deployment in apps/v1?"),
            ("apps/v1", "Deploymnet", "did you mean Deployment in apps/v1?"),
            ("apps/v1", "Deployments", "did you mean Deployment in apps/v1?"),
            ("v1", "Deployment", "did you mean Deployment in apps/v1?"),
            ("app/v1", "Deployment", "did you mean Deployment in apps/v1?"),
            ("apps/v1beta1", "Deployment", "did you mean Deployment in apps/v1?"),
            ("extensions/v1beta1", "Ingress", "did you mean Ingress in networking.k8s.io/v1?"),
            ("networking.k8s.io/v1beta1", "Ingress", "did you mean Ingress in networking.k8s.io/v1?"),
            ("autoscaling/v2beta2", "HorizontalPodAutoscaler", "in autoscaling/v2?"),
            ("policy.karmada.io/v1", "PropagationPolicy", "PropagationPolicy in policy.karmada.io/v1alpha1?"),
            ("policy.karamda.io/v1alpha1", "PropagationPolicy", "PropagationPolicy in policy.karmada.io/v1alpha1?"),
            ("toys.example/v1beta1", "Kite", "did you mean Kite in toys.example/v1?"),
            ("toys.example/v1", "kites", "did you mean Kite in toys.example/v1?"),
            ("cert-manager.io/v1", "certificate", "did you mean Certificate?"),
            ("*", "deployment", "did you mean Deployment in apps/v1?"),
            ("apps/v2", "*", "did you mean * in apps/v1?"),
            ("apps/v1", "Widget", "the hub has no kind Widget in apps/v1"),
        ] {
            let error = known.check_kind(api_version, kind).unwrap_or_default();
            assert!(error.ends_with(expected), "{api_version} {kind}: {error}");
        }
        for (api_version, kind) in [
            ("apps/v1", "Deployment"),
            ("cluster.karmada.io/v1alpha1", "Cluster"),
            ("cluster.x-k8s.io/v1beta1", "Cluster"),
            ("serving.knative.dev/v1", "Service"),
            ("apps.kruise.io/v1beta1", "StatefulSet"),
            ("toys.example/v1", "Kite"),
            ("toys.example/v1", "KiteSet"),
            ("*", "*"),
            ("*", "SealedSecret"),
            ("other.example/v1", "*"),
        ] {
            assert_eq!(known.check_kind(api_version, kind), None);
        }
    }
}
