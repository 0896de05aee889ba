//! Cluster: the registration and status of a member cluster.

use crate::{
    Labels,
    condition::{self, Condition},
    quantity::{Quantity, ResourceList},
    taint::Taint,
    well_known,
};
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The member cluster's endpoint, its credentials, and the attributes by which placements select it.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "cluster.karmada.io",
    version = "v1beta1",
    kind = "Cluster",
    // `karmadactl taint` requests "cluster" and can decode only v1alpha1, so that name must resolve to v1alpha1 while
    // that version is served.
    singular = "storedcluster",
    shortname = "cluster",
    plural = "clusters",
    status = "ClusterStatus",
    derive = "Default",
    derive = "PartialEq",
    doc = "A member cluster. `regatta join` creates one.",
    printcolumn(name = "Version", type_ = "string", json_path = ".status.kubernetesVersion"),
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.syncMode"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Zones", type_ = "string", json_path = ".spec.zones", priority = "1"),
    printcolumn(name = "Region", type_ = "string", json_path = ".spec.region", priority = "1"),
    printcolumn(name = "Provider", type_ = "string", json_path = ".spec.provider", priority = "1"),
    printcolumn(name = "API-Endpoint", type_ = "string", json_path = ".spec.apiEndpoint", priority = "1"),
    printcolumn(name = "Proxy-URL", type_ = "string", json_path = ".spec.proxyURL", priority = "1")
)]
pub struct ClusterSpec {
    /// The UID of the member's `kube-system` namespace. Nothing is written to an API server with a different UID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// `Push`: the hub connects to the member. `Pull` is not supported yet.
    pub sync_mode: String,
    /// The URL of the member's API server. It takes precedence over the server in the stored kubeconfig.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_endpoint: Option<String>,
    /// The hub Secret with the credentials: the key `kubeconfig`, or the keys `token` and `caBundle`, which take
    /// precedence.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretReference>,
    /// The hub Secret whose `token` is authorized only to impersonate users in the member cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub impersonator_secret_ref: Option<SecretReference>,
    /// If true, the member's certificate is not verified. An on-path attacker can then read the credentials.
    #[serde(rename = "insecureSkipTLSVerification")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub insecure_skip_tls_verification: Option<bool>,
    /// The URL of an `http`, `https` or `socks5` proxy for connections to the member cluster.
    #[serde(rename = "proxyURL")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy_url: Option<String>,
    /// Headers sent with CONNECT to an `http` or `https` proxy. Multiple values of a header are comma-separated.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub proxy_header: Labels,
    /// The member's infrastructure provider, for field selectors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    /// The member's region, for field selectors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// A single zone. Admission moves it into `zones`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// The zones that the member spans, for field selectors.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub zones: Vec<String>,
    /// Taints that prevent scheduling new templates to the cluster, unless their policy tolerates them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<Taint>,
    /// The size grades by which the status counts nodes. Defaults to nine grades.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resource_models: Vec<ResourceModel>,
}

/// A reference to a Secret on the hub.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretReference {
    /// The Secret's namespace.
    pub namespace: String,
    /// The Secret's name.
    pub name: String,
}

/// One size grade of nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceModel {
    /// The grade's rank. A higher grade has more free resources.
    #[schemars(range(min = 0))]
    pub grade: i64,
    /// The range of each free resource on a node of this grade.
    pub ranges: Vec<ResourceRange>,
}

/// A range of free amounts of one resource.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceRange {
    /// `cpu`, `memory`, `storage` or `ephemeral-storage`.
    pub name: String,
    /// The inclusive lower bound.
    pub min: Quantity,
    /// The exclusive upper bound.
    pub max: Quantity,
}

/// The last observed state of the member cluster. While it is not Ready, only the conditions are updated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterStatus {
    /// The version of the member's API server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes_version: Option<String>,
    /// The `resourceVersion` of the Secret in `secretRef` that the hub authenticates with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_version: Option<String>,
    /// The cause of a `Ready` condition with the reason `ClusterNotReachable`, if it is a TLS or authentication failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connection_failure: Option<ConnectionFailure>,
    /// The kinds that the member serves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub api_enablements: Vec<ApiEnablement>,
    /// `Ready` and `CompleteAPIEnablements`, and any conditions that other controllers write.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The member's node counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_summary: Option<NodeSummary>,
    /// The allocatable resources of the nodes, and the resource requests of the pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource_summary: Option<ResourceSummary>,
    /// Reserved for other controllers. Regatta does not read it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub remedy_actions: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConnectionFailure {
    CertificateNameMismatch,
    UnknownCertificateAuthority,
    CertificateExpired,
    CredentialsRejected,
}

/// The kinds served in one API version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApiEnablement {
    /// The API version, such as `apps/v1`.
    pub group_version: String,
    /// The kinds served in this API version.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<ApiResource>,
}

/// One kind that a member serves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApiResource {
    /// The plural resource name, as used in URLs.
    pub name: String,
    /// The kind, as used in manifests.
    pub kind: String,
}

/// Node counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeSummary {
    /// The number of nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub total_num: Option<i32>,
    /// The number of nodes that are Ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready_num: Option<i32>,
}

/// Allocatable and requested resources, summed over the member cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceSummary {
    /// The allocatable resources of the nodes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub allocatable: ResourceList,
    /// The requests of unfinished pods that are bound to a node.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub allocated: ResourceList,
    /// The requests of pods that are not bound to a node.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub allocating: ResourceList,
    /// The number of nodes in each grade of `spec.resourceModels`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allocatable_modelings: Vec<GradeCount>,
}

/// The node count of one grade.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GradeCount {
    /// The grade.
    pub grade: i64,
    /// The number of nodes in the grade.
    pub count: i64,
}

impl Cluster {
    pub fn get_name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn get_conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    pub fn is_ready(&self) -> bool {
        condition::is_true(self.get_conditions(), condition::READY)
    }

    /// Returns the `Ready` condition's message if the endpoint serves a different cluster than the one that was joined.
    pub fn get_id_mismatch_message(&self) -> Option<&str> {
        condition::find_by_type(self.get_conditions(), condition::READY)
            .filter(|ready| ready.reason == "ClusterIDMismatch")
            .map(|ready| ready.message.as_str())
    }

    /// Returns true if the Cluster is being deleted from the hub.
    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Returns true if deleting the Cluster deletes its member objects instead of releasing them.
    pub fn is_purge_requested(&self) -> bool {
        self.annotations().get(well_known::PURGE).is_some_and(|value| value == "true")
    }

    pub fn get_api_enablements(&self) -> &[ApiEnablement] {
        self.status.as_ref().map_or(&[], |status| &status.api_enablements)
    }

    pub fn serves_kind(&self, api_version: &str, kind: &str) -> bool {
        let versions = self.get_api_enablements().iter().filter(|api| api.group_version == api_version);
        versions.flat_map(|api| &api.resources).any(|resource| resource.kind == kind)
    }
}

impl ClusterSpec {
    /// Iterates over the hub Secrets that contain the member's credentials.
    pub fn iter_secret_refs(&self) -> impl Iterator<Item = &SecretReference> {
        self.secret_ref.iter().chain(&self.impersonator_secret_ref)
    }

    /// Returns true if `self` and `other` have the same endpoint, Secrets, TLS verification and proxy settings.
    pub fn has_same_connection(&self, other: &Self) -> bool {
        self.api_endpoint == other.api_endpoint
            && self.secret_ref == other.secret_ref
            && self.impersonator_secret_ref == other.impersonator_secret_ref
            && self.insecure_skip_tls_verification.unwrap_or(false)
                == other.insecure_skip_tls_verification.unwrap_or(false)
            && self.proxy_url == other.proxy_url
            && self.proxy_header == other.proxy_header
    }
}
