//! The admission webhooks. Most rules are in `regatta_crds`; only those that read from the hub are defined here.

pub mod hub_deactivation;

use crate::{
    Server,
    authorization::{self, Action},
    response::StatusError,
};
use axum::{Json, extract::State};
use http::StatusCode;
use k8s_openapi::{api::authorization::v1::ResourceAttributes, jiff::Timestamp};
use kube::ResourceExt;
use kube::core::{
    DynamicObject, ObjectList, Status,
    admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use multicluster::{
    panics,
    rest::{ApiType, parse_response},
};
use regatta_crds::{
    cluster::Cluster,
    defaults,
    interpreter::{ResourceInterpreterCustomization as Customization, WebhookConfiguration},
    overrides::{ImageComponent, Operator, Override},
    policy::Policy,
    validation::{
        FieldError, validate_cluster, validate_customization, validate_override, validate_policy, validate_registry,
        validate_taint_policy, validate_webhooks,
    },
    well_known,
};
use regatta_propagation::{object_key::GroupKind, overrides::is_tag_or_digest, template::eligibility};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::sync::Arc;

type Review = Json<AdmissionReview<DynamicObject>>;
type Request = AdmissionRequest<DynamicObject>;

fn to_bad_request(error: impl ToString) -> StatusError {
    StatusError(StatusCode::BAD_REQUEST, error.to_string())
}

/// Returns the request, its object and, for an update, the old object.
fn parse_review(Json(review): Review) -> Result<(Request, Value, Option<Value>), StatusError> {
    let request: Request = review.try_into().map_err(to_bad_request)?;
    let object = json!(request.object.as_ref().ok_or_else(|| to_bad_request("the review has no object"))?);
    let old = request.old_object.as_ref().map(|old| json!(old));
    Ok((request, object, old))
}

pub async fn apply_defaults(review: Review) -> Result<Review, StatusError> {
    let (request, object, old) = parse_review(review)?;
    let mut defaulted = object.clone();
    fill_defaults(&request.kind.kind, request.namespace.as_deref().unwrap_or_default(), &mut defaulted, old.as_ref());
    Ok(Json(build_patch_response(&request, &object, &defaulted)?.into_review()))
}

fn fill_defaults(kind: &str, namespace: &str, object: &mut Value, old: Option<&Value>) {
    match kind {
        "Cluster" => defaults::default_cluster(object, old, Timestamp::now()),
        "OverridePolicy" | "ClusterOverridePolicy" => defaults::default_override(object, namespace, old),
        "PropagationPolicy" | "ClusterPropagationPolicy" => {
            defaults::default_policy(object, namespace, old, &uuid::Uuid::new_v4().to_string());
        }
        _ => {}
    }
}

/// Applies the webhooks' defaults to `object` and returns its validation errors, skipping checks that need the hub.
pub fn admit_without_hub(
    kind: &GroupKind,
    namespace: &str,
    object: &mut Value,
    old: Option<&Value>,
) -> Vec<FieldError> {
    if !eligibility::is_hub_only(kind) {
        return Vec::new();
    }
    if let Some(field) = regatta_crds::manifests::find_unknown_field(object) {
        return vec![FieldError { field, detail: "no such field".into() }];
    }
    fill_defaults(&kind.kind, namespace, object, old);
    validate_object(&kind.kind, object, old, &mut Vec::new()).unwrap_or_else(|error| vec![error])
}

fn build_patch_response(
    request: &Request,
    submitted: &Value,
    desired: &Value,
) -> Result<AdmissionResponse, StatusError> {
    AdmissionResponse::from(request).with_patch(json_patch::diff(submitted, desired)).map_err(to_bad_request)
}

pub async fn deactivate_on_hub(State(server): State<Arc<Server>>, review: Review) -> Result<Review, StatusError> {
    let (request, object, old) = parse_review(review)?;
    let kind = GroupKind::new(&request.kind.group, &request.kind.kind);
    let response = match hub_deactivation::admit_object(&server, &kind, &object, old.as_ref()).await? {
        Ok((desired, warning)) => {
            let mut response = build_patch_response(&request, &object, &desired)?;
            if let Some(warning) = warning
                && desired != object
            {
                response.warnings = Some(vec![warning]);
            }
            response
        }
        Err(error) => {
            build_response(&request, &[FieldError { field: "spec.conversion".into(), detail: error.to_string() }])
        }
    };
    Ok(Json(response.into_review()))
}

fn build_response(request: &Request, errors: &[FieldError]) -> AdmissionResponse {
    let mut response = AdmissionResponse::from(request);
    if !errors.is_empty() {
        response.allowed = false;
        response.result = build_invalid_status(request, errors);
    }
    response
}

pub async fn validate(State(server): State<Arc<Server>>, review: Review) -> Result<Review, StatusError> {
    let (request, object, old) = parse_review(review)?;
    let mut warnings = Vec::new();
    let errors = match request.kind.kind.as_str() {
        "Cluster" => match deserialize_pair(&object, old.as_ref()) {
            Ok((cluster, old)) => Ok(check_cluster(&server, &request, &cluster, old.as_ref()).await?),
            Err(error) => Err(error),
        },
        "ResourceInterpreterCustomization" => match deserialize_object(&object) {
            Ok(customization) => Ok(check_customization(&server, customization).await?),
            Err(error) => Err(error),
        },
        kind => validate_object(kind, &object, old.as_ref(), &mut warnings),
    };
    let mut response = build_response(&request, &errors.unwrap_or_else(|error| vec![error]));
    if !warnings.is_empty() {
        response.warnings = Some(warnings);
    }
    Ok(Json(response.into_review()))
}

fn deserialize_pair<T: DeserializeOwned>(object: &Value, old: Option<&Value>) -> Result<(T, Option<T>), FieldError> {
    Ok((deserialize_object(object)?, old.and_then(|old| deserialize_object(old).ok())))
}

/// Runs the checks that depend only on `object` and `old`. Returns `Err` if `object` cannot be deserialized.
fn validate_object(
    kind: &str,
    object: &Value,
    old: Option<&Value>,
    warnings: &mut Vec<String>,
) -> Result<Vec<FieldError>, FieldError> {
    match kind {
        "PropagationPolicy" | "ClusterPropagationPolicy" => deserialize_pair(object, old).map(|(policy, old)| {
            *warnings = collect_policy_warnings(&policy);
            validate_policy(&policy, old.as_ref(), regatta_scheduler::eviction::is_valid_json_path)
        }),
        "OverridePolicy" | "ClusterOverridePolicy" => deserialize_pair(object, old).map(|(policy, old)| {
            *warnings = collect_override_warnings(&policy);
            validate_override(&policy, old.as_ref())
        }),
        "ResourceInterpreterCustomization" => deserialize_object(object)
            .map(|customization| validate_customization(&customization, &[], regatta_interpreter::check_syntax)),
        "ClusterTaintPolicy" => deserialize_object(object).map(|policy| validate_taint_policy(&policy)),
        "ResourceRegistry" => deserialize_object(object).map(|registry| validate_registry(&registry)),
        WebhookConfiguration::KIND => deserialize_object(object).map(|configuration| validate_webhooks(&configuration)),
        _ => Ok(Vec::new()),
    }
}

fn collect_policy_warnings(policy: &Policy) -> Vec<String> {
    let namespace = policy.metadata.namespace.as_deref().unwrap_or_default();
    let mut warnings = Vec::new();
    for (index, selector) in policy.spec.resource_selectors.iter().enumerate() {
        if let Some(reason) = eligibility::get_unselectable_reason(selector, namespace) {
            warnings.push(format!("spec.resourceSelectors[{index}] propagates nothing: {reason}"));
        }
    }
    warnings
}

fn collect_override_warnings(policy: &Override) -> Vec<String> {
    let mut warnings = Vec::new();
    for (rule, _, overriders) in policy.spec.iter_rules_with_paths() {
        if overriders.substitute_cluster_values == Some(true) {
            continue;
        }
        for (index, image) in overriders.image_overrider.iter().enumerate() {
            if (image.component, image.operator) == (ImageComponent::Tag, Operator::Replace)
                && !image.value.as_deref().is_some_and(is_tag_or_digest)
            {
                warnings.push(format!(
                    "{rule}.overriders.imageOverrider[{index}] has no effect: its value is neither a tag nor a digest"
                ));
            }
        }
    }
    warnings
}

async fn check_customization(server: &Server, customization: Customization) -> Result<Vec<FieldError>, StatusError> {
    let existing: ObjectList<Customization> =
        parse_response(&server.hub.get(&ApiType::of::<Customization>().collection_path("")).await?)?;
    let check = move || validate_customization(&customization, &existing.items, regatta_interpreter::check_syntax);
    let internal_error = |message: String| StatusError(StatusCode::INTERNAL_SERVER_ERROR, message);
    let result = tokio::task::spawn_blocking(|| panics::catch_sync(check)).await;
    result.map_err(|error| internal_error(error.to_string()))?.map_err(|panic| internal_error(panic.to_string()))
}

fn deserialize_object<T: DeserializeOwned>(object: &Value) -> Result<T, FieldError> {
    serde_path_to_error::deserialize(object)
        .map_err(|error| FieldError { field: error.path().to_string(), detail: error.inner().to_string() })
}

fn build_invalid_status(request: &Request, errors: &[FieldError]) -> Status {
    let message = errors.iter().map(FieldError::to_string).collect::<Vec<_>>().join("; ");
    let causes: Vec<_> = errors
        .iter()
        .map(|error| json!({"reason": "FieldValueInvalid", "field": error.field, "message": error.detail}))
        .collect();
    let details =
        json!({"group": request.kind.group, "kind": request.kind.kind, "name": request.name, "causes": causes});
    Status { details: serde_json::from_value(details).ok(), ..Status::failure(&message, "Invalid").with_code(422) }
}

async fn check_cluster(
    server: &Server,
    request: &Request,
    cluster: &Cluster,
    old: Option<&Cluster>,
) -> kube::Result<Vec<FieldError>> {
    let spec = &cluster.spec;
    let mut errors = validate_cluster(cluster, old);
    if !errors.is_empty() {
        return Ok(errors);
    }
    let is_connection_test = request.dry_run && cluster.annotations().contains_key(well_known::TRY_CONNECTION);
    // A user who sets the endpoint can capture the credentials sent to it, so that requires `get` on their Secrets.
    if is_connection_test || old.is_none_or(|old| !old.spec.has_same_connection(spec)) {
        for secret in spec.iter_secret_refs() {
            let action = Action::OnResource(Box::new(ResourceAttributes {
                verb: Some("get".into()),
                resource: Some("secrets".into()),
                namespace: Some(secret.namespace.clone()),
                name: Some(secret.name.clone()),
                ..Default::default()
            }));
            if !authorization::is_allowed(&server.hub, &request.user_info, action).await? {
                let detail = format!(
                    "setting this cluster's connection needs permission to get Secret {}/{}",
                    secret.namespace, secret.name
                );
                errors.push(FieldError { field: "spec".into(), detail });
            }
        }
    }
    if is_connection_test
        && errors.is_empty()
        && let Err(error) = server.members.test_connection(&server.hub, spec).await?
    {
        errors.push(FieldError {
            field: "spec".into(),
            detail: format!("the hub cannot connect with these settings: {error}"),
        });
    }
    // If one member were joined under two names, removing an object from one name would delete it for the other too.
    if spec.id.as_ref().is_some_and(|id| !id.is_empty()) && old.is_none_or(|old| old.spec.id != spec.id) {
        let existing: ObjectList<Cluster> =
            parse_response(&server.hub.get(&ApiType::of::<Cluster>().collection_path("")).await?)?;
        let duplicate =
            existing.into_iter().find(|other| other.spec.id == spec.id && other.metadata.name != cluster.metadata.name);
        if let Some(name) = duplicate.and_then(|duplicate| duplicate.metadata.name) {
            errors.push(FieldError {
                field: "spec.id".into(),
                detail: format!("this cluster is already joined as {name}; unjoin that first"),
            });
        }
    }
    Ok(errors)
}
