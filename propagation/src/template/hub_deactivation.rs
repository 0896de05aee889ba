//! Deactivates templates that configure an API server on the hub, where their backend pods do not run.
//!
//! Webhooks and admission policies get a match condition that is always false. APIServices and CRDs have no such field,
//! so their fields are replaced on the hub and the original values are stored in an annotation. [`restore_original`]
//! reverts both changes for the members.

use crate::{json, object_key::GroupKind};
use regatta_crds::well_known;
use serde_json::{Value, json};

pub const ADMISSION_GROUP: &str = "admissionregistration.k8s.io";
pub const WEBHOOK_KINDS: [&str; 2] = ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"];
/// The expression of the match condition between the admission of a webhook and its check by the controller manager.
pub const PENDING_EXPRESSION: &str = "false // until the controller manager has examined this webhook";

/// Returns the elements of `object` that have `matchConditions`: its webhooks, or the spec of an admission policy.
fn list_hooks<'a>(kind: &GroupKind, object: &'a mut Value) -> Vec<&'a mut Value> {
    match kind.as_pair() {
        (ADMISSION_GROUP, kind) if WEBHOOK_KINDS.contains(&kind) => json::iter_items_mut(object, "webhooks").collect(),
        (ADMISSION_GROUP, "ValidatingAdmissionPolicy" | "MutatingAdmissionPolicy") => {
            object.get_mut("spec").filter(|spec| spec.is_object()).into_iter().collect()
        }
        _ => Vec::new(),
    }
}

fn is_deactivation_condition(condition: &Value) -> bool {
    condition["name"] == well_known::INERT_CONDITION
}

/// Returns true if admission on the hub has suspended `hook`, and it has not been activated or deactivated yet.
pub fn is_pending(hook: &Value) -> bool {
    json::get_items(&hook["matchConditions"])
        .iter()
        .any(|condition| is_deactivation_condition(condition) && condition["expression"] == PENDING_EXPRESSION)
}

/// Returns the hooks of `object` that are active on the hub or pending.
pub fn list_active_hooks<'a>(kind: &GroupKind, object: &'a mut Value) -> Vec<&'a mut Value> {
    let mut hooks = list_hooks(kind, object);
    hooks.retain(|hook| {
        is_pending(hook) || !json::get_items(&hook["matchConditions"]).iter().any(is_deactivation_condition)
    });
    hooks
}

pub fn deactivate_hook(hook: &mut Value) {
    activate_hook(hook);
    let false_condition = json!({"name": well_known::INERT_CONDITION, "expression": "false"});
    hook["matchConditions"] =
        json::get_items(&hook["matchConditions"]).iter().cloned().chain([false_condition]).collect();
}

/// Removes Regatta's match condition from `hook`.
pub fn activate_hook(hook: &mut Value) {
    let user_conditions: Vec<_> = json::get_items(&hook["matchConditions"])
        .iter()
        .filter(|condition| !is_deactivation_condition(condition))
        .cloned()
        .collect();
    if user_conditions.is_empty() {
        json::remove_fields(hook, "", &["matchConditions"]);
    } else {
        hook["matchConditions"] = user_conditions.into();
    }
}

/// Returns true if `service` can have a backend on the hub. A Service with a pod selector cannot, because no pods run
/// there.
pub fn is_service_routable(service: &Value) -> bool {
    service["spec"]["type"] == "ExternalName"
        || service["spec"]["selector"].as_object().is_none_or(serde_json::Map::is_empty)
}

/// Reverts the deactivation of `object`.
pub fn restore_original(kind: &GroupKind, object: &mut Value) {
    for hook in list_hooks(kind, object) {
        activate_hook(hook);
    }
    if let Some(original_fields) = read_original_fields(object) {
        for field in ReplacedField::list_for_kind(kind) {
            field.write_value(object, original_fields[field.get_key()].clone());
        }
    }
    json::remove_fields(object, "/metadata/annotations", &[well_known::INTACT]);
}

fn read_original_fields(object: &Value) -> Option<Value> {
    serde_json::from_str(object["metadata"]["annotations"][well_known::INTACT].as_str()?).ok()
}

/// A field whose value deactivation replaces on the hub.
#[derive(Clone, Copy)]
enum ReplacedField {
    Pointer(&'static str),
    /// The names of a CRD's served versions.
    ServedVersions,
}

impl ReplacedField {
    fn list_for_kind(kind: &GroupKind) -> &'static [Self] {
        match kind.as_pair() {
            ("apiregistration.k8s.io", "APIService") => &[
                Self::Pointer("/spec/service/namespace"),
                Self::Pointer("/spec/service/name"),
                Self::Pointer("/spec/service/port"),
                Self::Pointer("/spec/caBundle"),
            ],
            _ if kind.is_crd() => &[
                Self::Pointer("/spec/conversion/strategy"),
                Self::Pointer("/spec/conversion/webhook"),
                Self::ServedVersions,
            ],
            _ => &[],
        }
    }

    fn get_key(self) -> &'static str {
        match self {
            Self::Pointer(pointer) => pointer,
            Self::ServedVersions => "served",
        }
    }

    fn read_value(self, object: &Value) -> Value {
        match self {
            Self::Pointer(pointer) => object.pointer(pointer).cloned().unwrap_or_default(),
            Self::ServedVersions => list_version_names(object, "served").cloned().collect(),
        }
    }

    fn write_value(self, object: &mut Value, value: Value) {
        match (self, self.get_key().rsplit_once('/')) {
            (Self::Pointer(_), Some((parent, field))) if value.is_null() => {
                json::remove_fields(object, parent, &[field])
            }
            (Self::Pointer(pointer), _) => json::set_field(object, pointer, value),
            (Self::ServedVersions, _) => {
                for version in
                    object.get_mut("spec").into_iter().flat_map(|spec| json::iter_items_mut(spec, "versions"))
                {
                    version["served"] = json::get_items(&value).contains(&version["name"]).into();
                }
            }
        }
    }
}

/// Yields the names of the versions of `crd` in which the field `flag` is true.
fn list_version_names<'a>(crd: &'a Value, flag: &'a str) -> impl Iterator<Item = &'a Value> {
    json::get_items(&crd["spec"]["versions"])
        .iter()
        .filter(move |version| version[flag] == true)
        .map(|version| &version["name"])
}

/// Returns the APIService or CRD that the user intends, given the `submitted` object and, for an update, the `existing`
/// one.
///
/// An update contains the hub's replacement values in all fields that the user did not change.
pub fn compute_intended_object(kind: &GroupKind, submitted: &Value, existing: Option<&Value>) -> Value {
    let mut intended = submitted.clone();
    // A new object that has the annotation was exported from a hub.
    let baseline = existing.unwrap_or(submitted);
    // A request with the annotation is based on the deactivated object. Without it, all values are the user's.
    if let Some(original) = read_original_fields(baseline)
        && read_original_fields(submitted).is_some()
        && (kind.is_crd() || submitted["spec"]["service"].is_object())
    {
        for field in ReplacedField::list_for_kind(kind) {
            if field.read_value(submitted) == field.read_value(baseline) {
                field.write_value(&mut intended, original[field.get_key()].clone());
            }
        }
    }
    json::remove_fields(&mut intended, "/metadata/annotations", &[well_known::INTACT]);
    if intended["spec"]["insecureSkipTLSVerify"] == true
        && existing.is_some_and(|existing| existing["spec"]["caBundle"] == submitted["spec"]["caBundle"])
    {
        json::remove_fields(&mut intended, "/spec", &["caBundle"]);
    }
    intended
}

/// Returns the namespace and name of the Service that the hub would call for `object`, an APIService or CRD.
pub fn get_backend_service(object: &Value) -> Option<(&str, &str)> {
    let service = object.pointer("/spec/service").or(object.pointer("/spec/conversion/webhook/clientConfig/service"))?;
    Some((service["namespace"].as_str()?, service["name"].as_str()?))
}

const CONVERSION_REMEDIATION: &str =
    "serve the webhook at a URL that the hub can reach, or apply this CRD to the members directly";

/// Why the conversion webhook of a CRD cannot be deactivated.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DeactivationError {
    #[error(
        "its conversion webhook cannot run on the hub, and its storage version {storage_version} is not served; \
         serve that version, or {CONVERSION_REMEDIATION}"
    )]
    StorageVersionNotServed { storage_version: Value },
    #[error(
        "its conversion webhook cannot run on the hub, so objects stored there as {previous_version} cannot become \
         {storage_version}. Delete the CRD on the hub, which leaves the members' objects running; then apply it and \
         its objects again, with conflictResolution: Overwrite. Or {CONVERSION_REMEDIATION}"
    )]
    StorageVersionChanged { previous_version: Value, storage_version: Value },
}

/// Returns the deactivated form of the APIService or CRD `intended`, and a warning for the user.
/// `regatta_api_service_spec` routes to Regatta's API server, which serves any other API as empty. An error explains
/// why the object cannot be deactivated.
pub fn deactivate_object(
    kind: &GroupKind,
    intended: &Value,
    existing: Option<&Value>,
    regatta_api_service_spec: &Value,
) -> Result<(Value, String), DeactivationError> {
    let mut deactivated = intended.clone();
    let fields = ReplacedField::list_for_kind(kind);
    let name = json::get_str(&intended["metadata"]["name"]);
    let warning = if kind.is_crd() {
        let storage_version = list_version_names(intended, "storage").next().cloned().unwrap_or_default();
        if !list_version_names(intended, "served").any(|served| *served == storage_version) {
            return Err(DeactivationError::StorageVersionNotServed { storage_version });
        }
        if let Some(previous_version) = existing
            .into_iter()
            .flat_map(|existing| list_version_names(existing, "storage"))
            .find(|previous_version| **previous_version != storage_version)
        {
            return Err(DeactivationError::StorageVersionChanged {
                previous_version: previous_version.clone(),
                storage_version,
            });
        }
        for (field, value) in fields.iter().zip([json!("None"), Value::Null, json!([storage_version])]) {
            field.write_value(&mut deactivated, value);
        }
        format!(
            "CRD {name}: no conversion webhook runs on the hub, so write its objects there as {storage_version}. Members get the CRD as it is written"
        )
    } else {
        for field in fields {
            field.write_value(&mut deactivated, field.read_value(&json!({"spec": regatta_api_service_spec})));
        }
        if deactivated["spec"]["insecureSkipTLSVerify"] == true {
            json::remove_fields(&mut deactivated, "/spec", &["caBundle"]);
        }
        format!(
            "APIService {name}: no pod backs it on the hub, which lists this API as empty. Members get it as it is written"
        )
    };
    let original: Value = fields.iter().map(|field| (field.get_key(), field.read_value(intended))).collect();
    json::set_field(
        &mut deactivated,
        "/metadata/annotations",
        json!(intended["metadata"]["annotations"].as_object().cloned().unwrap_or_default()),
    );
    deactivated["metadata"]["annotations"][well_known::INTACT] = original.to_string().into();
    Ok((deactivated, warning))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{fixtures::merge_json, object_key::ObjectKey};

    fn admit_on_hub(kind: &GroupKind, submitted: &Value, hub_object: Option<&Value>) -> Result<Value, String> {
        let regatta_api_service_spec =
            json!({"service": {"namespace": "karmada-system", "name": "regatta", "port": 1}, "caBundle": "ours"});
        deactivate_object(
            kind,
            &compute_intended_object(kind, submitted, hub_object),
            hub_object,
            &regatta_api_service_spec,
        )
        .map(|(deactivated, _)| deactivated)
        .map_err(|error| error.to_string())
    }

    fn restore_for_member(kind: &GroupKind, mut hub_object: Value) -> Value {
        restore_original(kind, &mut hub_object);
        hub_object
    }

    #[test]
    fn deactivated_webhook_is_restored_for_members() {
        let kind = GroupKind::new(ADMISSION_GROUP, WEBHOOK_KINDS[1]);
        let original = json!({"webhooks": [{"name": "a"}, {"name": "b", "matchConditions": [{"name": "own", "expression": "true"}]}]});
        let mut hub_object = original.clone();
        for hook in list_active_hooks(&kind, &mut hub_object) {
            deactivate_hook(hook);
        }
        assert!(list_active_hooks(&kind, &mut hub_object).is_empty());
        assert_eq!(restore_for_member(&kind, hub_object), original);
    }

    #[test]
    fn api_service_original_fields_survive_partial_updates() {
        let kind = GroupKind::new("apiregistration.k8s.io", "APIService");
        let service = json!({"namespace": "kube-system", "name": "metrics", "port": 443});
        let original = json!({"metadata": {"annotations": {}}, "spec": {"service": service, "caBundle": "theirs"}});
        let hub_object = admit_on_hub(&kind, &original, None).unwrap();
        assert_eq!(
            (get_backend_service(&hub_object), &hub_object["spec"]["caBundle"]),
            (Some(("karmada-system", "regatta")), &json!("ours"))
        );
        for change in
            [json!({}), json!({"spec": {"service": {"name": "renamed"}}}), json!({"spec": {"caBundle": "new"}})]
        {
            let updated =
                admit_on_hub(&kind, &merge_json(hub_object.clone(), change.clone()), Some(&hub_object)).unwrap();
            assert_eq!(updated["spec"], hub_object["spec"]);
            assert_eq!(restore_for_member(&kind, updated), merge_json(original.clone(), change));
        }
        assert_eq!(admit_on_hub(&kind, &hub_object, None).unwrap(), hub_object);
    }

    #[test]
    fn crd_with_conversion_webhook_serves_only_its_storage_version() {
        let kind = ObjectKey::from_crd_name("").kind.clone();
        let build_crd = |storage_version: &str, served: &[&str]| {
            let versions = ["v1", "v2"].map(
                |name| json!({"name": name, "storage": name == storage_version, "served": served.contains(&name)}),
            );
            let conversion = json!({"strategy": "Webhook", "webhook": {"clientConfig": {"service": {"namespace": "n", "name": "s"}}}});
            json!({"metadata": {"annotations": {}}, "spec": {"versions": versions, "conversion": conversion}})
        };
        let original = build_crd("v1", &["v1", "v2"]);
        let hub_object = admit_on_hub(&kind, &original, None).unwrap();
        assert_eq!(
            (ReplacedField::ServedVersions.read_value(&hub_object), &hub_object["spec"]["conversion"]),
            (json!(["v1"]), &json!({"strategy": "None"}))
        );
        assert_eq!(restore_for_member(&kind, admit_on_hub(&kind, &hub_object, Some(&hub_object)).unwrap()), original);
        assert!(admit_on_hub(&kind, &build_crd("v1", &["v2"]), None).unwrap_err().contains("serve that version"));
        assert!(
            admit_on_hub(&kind, &build_crd("v2", &["v1", "v2"]), Some(&hub_object))
                .unwrap_err()
                .contains("Delete the CRD on the hub")
        );
    }
}
