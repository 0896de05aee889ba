//! A cluster's ID, which is independent of its name and address.

use crate::{
    discovery::DiscoveryCache,
    error::ignore_status_codes,
    rest::{RestClient, parse_response},
};
use kube::{ResourceExt, core::PartialObjectMeta};

/// The annotation in which kcp records an object's workspace.
pub(crate) const WORKSPACE_ANNOTATION: &str = "kcp.io/cluster";

/// Returns the UID of the `kube-system` namespace or, in a kcp workspace, the logical cluster's name. With `discovery`,
/// a non-kcp cluster needs one request instead of two.
///
/// ```
/// # #[tokio::main] async fn main() {
/// # let fake = multicluster::Fake::new();
/// # let cluster = fake.cluster("paris");
/// let id = multicluster::identity::cluster_id(cluster.rest(), None).await.unwrap();
/// assert_eq!(id, "id-of-paris");
/// # }
/// ```
pub async fn cluster_id(server: &RestClient, discovery: Option<&DiscoveryCache>) -> kube::Result<String> {
    if !discovery.is_some_and(|discovery| discovery.is_known_absent("core.kcp.io", "LogicalCluster"))
        && let Some(json) =
            ignore_status_codes(server.get("/apis/core.kcp.io/v1alpha1/logicalclusters/cluster").await, &[403, 404])?
        && let Some(name) = parse_response::<PartialObjectMeta>(&json)?.annotations().get(WORKSPACE_ANNOTATION)
    {
        return Ok(name.clone());
    }
    let json = server.get("/api/v1/namespaces/kube-system").await?;
    Ok(parse_response::<PartialObjectMeta>(&json)?.uid().unwrap_or_default())
}
