//! Deactivates, at admission, an APIService or a CRD conversion webhook whose backend does not run on the hub, and
//! lists the APIs for which this server serves an empty stub instead.

use crate::Server;
use k8s_openapi::api::core::v1::Service;
use multicluster::rest::{build_path, parse_response};
use regatta_crds::names::SYSTEM_NAMESPACE;
use regatta_propagation::{
    object_key::GroupKind,
    template::hub_deactivation::{self, DeactivationError},
};
use serde_json::Value;

const API_SERVICES_PATH: &str = "/apis/apiregistration.k8s.io/v1/apiservices";
const REGATTA_API_SERVICE: &str = "v1alpha1.cluster.karmada.io";

/// Returns the object that the hub should store, with a warning if it was deactivated. The inner `Err` is the reason
/// to deny the request.
///
/// Helm installs CRDs before their Services, so a missing Service is treated like one without pods.
pub async fn admit_object(
    server: &Server,
    kind: &GroupKind,
    submitted: &Value,
    existing: Option<&Value>,
) -> kube::Result<Result<(Value, Option<String>), DeactivationError>> {
    let intended = hub_deactivation::compute_intended_object(kind, submitted, existing);
    let Some((namespace, name)) =
        hub_deactivation::get_backend_service(&intended).filter(|(namespace, _)| *namespace != SYSTEM_NAMESPACE)
    else {
        return Ok(Ok((intended, None)));
    };
    let service = server.hub.get_opt(&build_path::<Service>(namespace, name)).await?;
    if service.is_some_and(|service| hub_deactivation::is_service_routable(&service)) {
        return Ok(Ok((intended, None)));
    }
    let regatta_api_service: Value =
        parse_response(&server.hub.get(&format!("{API_SERVICES_PATH}/{REGATTA_API_SERVICE}")).await?)?;
    Ok(hub_deactivation::deactivate_object(kind, &intended, existing, &regatta_api_service["spec"])
        .map(|(deactivated, warning)| (deactivated, Some(warning))))
}

/// Returns the group and version of each deactivated APIService, which this server serves as an empty API.
pub async fn list_stub_apis(server: &Server) -> kube::Result<Vec<(String, String)>> {
    let api_services: Value = parse_response(&server.hub.get(API_SERVICES_PATH).await?)?;
    let is_deactivated =
        |api_service: &&Value| api_service["metadata"]["annotations"][regatta_crds::well_known::INTACT].is_string();
    let get_group_version = |api_service: &Value| {
        Some((api_service["spec"]["group"].as_str()?.to_owned(), api_service["spec"]["version"].as_str()?.to_owned()))
    };
    Ok(api_services["items"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(is_deactivated)
        .filter_map(get_group_version)
        .collect())
}
