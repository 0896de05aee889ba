//! The MutatingAdmissionPolicy that keeps a new webhook from acting on the hub until the controller manager has
//! examined it. Kubernetes calls no admission webhook for webhook configurations, but does apply policies to them.

use super::manifests::InstallManifest;
use multicluster::rest::RestClient;
use regatta_crds::well_known;
use regatta_propagation::template::hub_deactivation::{ADMISSION_GROUP, PENDING_EXPRESSION};
use serde_json::{Value, json};

const POLICY_NAME: &str = "regatta-pending-webhooks";

/// Returns the policy and its binding in the version that `hub` serves, or nothing if it serves neither.
pub async fn get_manifests(hub: &RestClient) -> kube::Result<Vec<InstallManifest>> {
    for version in ["v1", "v1beta1"] {
        let api_version = format!("{ADMISSION_GROUP}/{version}");
        let Some(discovery) = hub.get_opt::<Value>(&format!("/apis/{api_version}")).await? else { continue };
        let mut resources = discovery["resources"].as_array().into_iter().flatten();
        if resources.any(|resource| resource["kind"] == "MutatingAdmissionPolicy") {
            return Ok(vec![
                InstallManifest::new(
                    &api_version,
                    "MutatingAdmissionPolicy",
                    POLICY_NAME,
                    json!({"spec": build_policy_spec()}),
                ),
                InstallManifest::new(
                    &api_version,
                    "MutatingAdmissionPolicyBinding",
                    POLICY_NAME,
                    json!({"spec": {"policyName": POLICY_NAME}}),
                ),
            ]);
        }
    }
    Ok(Vec::new())
}

fn build_policy_spec() -> Value {
    let rule = json!({
        "apiGroups": [ADMISSION_GROUP],
        "apiVersions": ["v1"],
        "resources": ["mutatingwebhookconfigurations", "validatingwebhookconfigurations"],
        "operations": ["CREATE", "UPDATE"],
    });
    let is_from_user = format!(
        "request.userInfo.username != '{}' && !object.metadata.?annotations[?'{}'].hasValue()",
        regatta_controller_manager::USER,
        well_known::INSTALLED
    );
    json!({
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [
            {"name": "not-from-regatta", "expression": is_from_user},
            {"name": "has-webhooks", "expression": "has(object.webhooks)"},
        ],
        "mutations": [{"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": build_mutation()}}],
        "reinvocationPolicy": "Never",
        // The controller manager deactivates any webhook that this policy misses.
        "failurePolicy": "Ignore",
    })
}

/// Returns the CEL expression that adds the pending match condition. A webhook that is already active on the hub is
/// left alone, so that an update never interrupts it.
fn build_mutation() -> String {
    let name = well_known::INERT_CONDITION;
    let has_condition = |hook: &str| format!("{hook}.?matchConditions.orValue([]).exists(c, c.name == '{name}')");
    let may_need_pods = "has(hook.clientConfig.service) || object.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'Helm'";
    let was_active = format!(
        "oldObject != null && oldObject.?webhooks.orValue([]).exists(old, \
         old.name == hook.name && old.clientConfig.?service == hook.clientConfig.?service && !{})",
        has_condition("old")
    );
    let selected =
        format!("object.webhooks.filter(hook, ({may_need_pods}) && !{} && !({was_active}))", has_condition("hook"));
    let condition = format!("Object.webhooks.matchConditions{{name: '{name}', expression: '{PENDING_EXPRESSION}'}}");
    format!(
        "Object{{webhooks: {selected}.map(hook, Object.webhooks{{name: hook.name, matchConditions: [{condition}]}})}}"
    )
}
