//! Probes a member's health, cluster ID, version and API resources.

use k8s_openapi::apimachinery::pkg::version::Info;
use multicluster::{
    discovery::DiscoveryCache,
    error::{CertificateFailure, find_certificate_failure, format_error, get_status_code, ignore_status_codes},
    rest::{RestClient, parse_response},
};
use regatta_crds::{
    cluster::{ApiEnablement, ApiResource, ConnectionFailure},
    condition::{ConditionUpdate, join_truncated},
};
use std::{collections::BTreeMap, time::Duration};
use tokio::time::timeout;

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
pub const UNREACHABLE: &str = "ClusterNotReachable";
pub const WRONG_CLUSTER: &str = "ClusterIDMismatch";

pub struct ClusterProbeResult {
    pub version: String,
    pub discovery: DiscoveryCache,
}

pub struct ProbeFailure {
    /// The Cluster's `Ready` condition.
    pub ready: ConditionUpdate,
    pub connection_failure: Option<ConnectionFailure>,
}

impl ProbeFailure {
    pub fn new(reason: &'static str, message: String) -> Self {
        Self { ready: ConditionUpdate::new_false(reason, message), connection_failure: None }
    }
}

fn classify_connection_error(error: &multicluster::kube::Error) -> Option<ConnectionFailure> {
    if get_status_code(error) == Some(401) {
        return Some(ConnectionFailure::CredentialsRejected);
    }
    Some(match find_certificate_failure(error)? {
        CertificateFailure::NameMismatch => ConnectionFailure::CertificateNameMismatch,
        CertificateFailure::UnknownAuthority => ConnectionFailure::UnknownCertificateAuthority,
        CertificateFailure::Expired => ConnectionFailure::CertificateExpired,
    })
}

/// Probes `server`, and returns a failure if it is unhealthy or its ID is not `expected_id`. `endpoint` is used
/// only in messages.
pub async fn probe_cluster(
    server: &RestClient,
    endpoint: &str,
    expected_id: Option<&str>,
    cached_discovery: &DiscoveryCache,
) -> Result<ClusterProbeResult, ProbeFailure> {
    let build_failure = |reason, cause: String| ProbeFailure::new(reason, format!("{endpoint}: {cause}"));
    let checks = async {
        let healthy = match ignore_status_codes(server.get("/readyz").await, &[404]) {
            Ok(None) => server.get("/healthz").await.map(drop),
            other => other.map(drop),
        };
        healthy.map_err(|error| match get_status_code(&error) {
            None | Some(401 | 403) => ProbeFailure {
                connection_failure: classify_connection_error(&error),
                ..build_failure(UNREACHABLE, format_error(&error))
            },
            Some(code) => build_failure("ClusterNotReady", format!("its health check returns {code}")),
        })?;
        let (actual_id, version, discovery) = tokio::try_join!(
            multicluster::identity::cluster_id(server, Some(cached_discovery)),
            async { parse_response::<Info>(&server.get("/version").await?) },
            cached_discovery.fetch_updated(server),
        )
        .map_err(|error| build_failure("StatusCollectionFailed", format_error(&error)))?;

        match expected_id.filter(|expected_id| !expected_id.is_empty() && *expected_id != actual_id) {
            Some(expected_id) => Err(build_failure(
                WRONG_CLUSTER,
                format!("another cluster responds: its ID is {actual_id}, but spec.id is {expected_id}"),
            )),
            None => Ok(ClusterProbeResult { version: version.git_version, discovery }),
        }
    };
    let on_timeout = |_| Err(build_failure(UNREACHABLE, format!("timed out after {} s", PROBE_TIMEOUT.as_secs())));
    timeout(PROBE_TIMEOUT, checks).await.unwrap_or_else(on_timeout)
}

/// Converts `discovery` to a Cluster's `status.apiEnablements`. A stale version without cached kinds keeps its entry
/// from `previous`.
pub fn build_api_enablements(
    discovery: &DiscoveryCache,
    previous: &[ApiEnablement],
) -> (Vec<ApiEnablement>, ConditionUpdate) {
    let stale: Vec<_> = discovery.stale_versions().map(|(group, version)| format!("{group}/{version}")).collect();
    let mut resources_by_version = BTreeMap::<_, Vec<_>>::new();
    for api in discovery.kinds().map(|resource| &resource.api) {
        resources_by_version
            .entry(api.api_version())
            .or_default()
            .push(ApiResource { name: api.plural.clone(), kind: api.kind.clone() });
    }
    for enablement in previous.iter().filter(|enablement| stale.contains(&enablement.group_version)) {
        resources_by_version.entry(enablement.group_version.clone()).or_insert_with(|| enablement.resources.clone());
    }
    let condition = if resources_by_version.is_empty() {
        ConditionUpdate::new_false("Empty", "the member lists no APIs")
    } else if stale.is_empty() {
        ConditionUpdate::new_true("Complete", "every API of the member is listed")
    } else {
        ConditionUpdate::new_false(
            "Partial",
            format!("the member cannot list {}; what was last known is kept", join_truncated(stale, ", ")),
        )
    };
    let to_enablement = |(group_version, mut resources): (String, Vec<ApiResource>)| {
        resources.sort_by(|a, b| a.name.cmp(&b.name));
        ApiEnablement { group_version, resources }
    };
    (resources_by_version.into_iter().map(to_enablement).collect(), condition)
}
