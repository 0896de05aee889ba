//! The API objects that turn a plain kube-apiserver into a Regatta hub.

use base64::{Engine, prelude::BASE64_STANDARD};
use multicluster::rest::{ApiType, ObjectName};
use regatta_crds::{manifests, names, well_known};
use ring::digest;
use serde_json::{Value, json};

pub const SERVICE_NAME: &str = "regatta-apiserver";
const RBAC: &str = well_known::RBAC_GROUP;
const ADMISSION_API_VERSION: &str = "admissionregistration.k8s.io/v1";
/// The groups whose `v1alpha1` regatta-apiserver serves, each with one of its kinds.
pub const AGGREGATED_GROUPS: [(&str, &str); 3] =
    [("cluster.karmada.io", "Cluster"), ("search.karmada.io", "ResourceRegistry"), ("work.karmada.io", "Work")];

/// The name that the aggregator expects in regatta-apiserver's certificate.
pub fn get_service_host() -> String {
    format!("{SERVICE_NAME}.{}.svc", names::SYSTEM_NAMESPACE)
}

/// The address at which the hub reaches regatta-apiserver, and the CA of its serving certificate.
pub struct ApiserverEndpoint {
    pub host: String,
    pub port: u16,
    /// PEM-encoded.
    pub ca_bundle: String,
}

pub struct InstallManifest {
    pub path: String,
    pub object: Value,
}

impl std::fmt::Display for InstallManifest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [kind, name] =
            [&self.object["kind"], &self.object["metadata"]["name"]].map(|value| value.as_str().unwrap_or_default());
        write!(f, "{kind} {name}")
    }
}

impl InstallManifest {
    /// `name` is `namespace/name` or `name`.
    pub(super) fn new(api_version: &str, kind: &str, name: &str, mut object: Value) -> Self {
        let name = ObjectName::from(name);
        let plural = format!("{}s", kind.to_lowercase()).replace("ys", "ies");
        object["apiVersion"] = json!(api_version);
        object["kind"] = json!(kind);
        object["metadata"]["name"] = json!(name.name);
        // The hash detects a field that was removed since the installed version, which `is_subset` would miss.
        let hash = hex::encode(digest::digest(&digest::SHA256, object.to_string().as_bytes()));
        object["metadata"]["annotations"][well_known::INSTALLED] = hash.into();
        Self { path: ApiType::namespaced(api_version, kind, &plural).object_path(&name), object }
    }

    /// Returns true if this version installed `existing`, and none of the fields that it set has been modified.
    pub fn matches(&self, existing: &Value) -> bool {
        is_subset(&self.object, existing)
    }
}

/// Returns true if `existing` has every value in `desired`. The API server adds defaults and omits empty values.
fn is_subset(desired: &Value, existing: &Value) -> bool {
    match (desired, existing) {
        (Value::Object(fields), _) => fields.iter().all(|(name, value)| is_subset(value, &existing[name])),
        (Value::Array(items), _) => {
            let existing_items = existing.as_array().map_or(&[][..], Vec::as_slice);
            items.len() == existing_items.len()
                && items.iter().zip(existing_items).all(|(item, existing_item)| is_subset(item, existing_item))
        }
        (Value::Number(_), _) => desired.as_f64() == existing.as_f64(),
        (Value::Bool(false), Value::Null) => true,
        _ => desired == existing,
    }
}

pub fn build_crds() -> Vec<InstallManifest> {
    let build_manifest = |crd: Value| {
        let name = crd["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        InstallManifest::new("apiextensions.k8s.io/v1", "CustomResourceDefinition", &name, crd)
    };
    manifests::build_crds().into_iter().map(|crd| build_manifest(json!(crd))).collect()
}

/// Returns the control plane's namespaces, RBAC objects and FlowSchema, and the deletion protection policy.
pub fn build_base_manifests() -> Vec<InstallManifest> {
    let metadata = json!({"labels": {well_known::SYSTEM: "true"}, "annotations": {well_known::VERSION: env!("CARGO_PKG_VERSION")}});
    let namespaces = [names::SYSTEM_NAMESPACE, names::CLUSTER_NAMESPACE]
        .map(|name| InstallManifest::new("v1", "Namespace", name, json!({"metadata": metadata})));
    let flow_schema =
        InstallManifest::new("flowcontrol.apiserver.k8s.io/v1", "FlowSchema", "regatta", build_flow_schema());
    namespaces
        .into_iter()
        .chain(build_rbac_manifests())
        .chain([flow_schema])
        .chain(build_deletion_protection())
        .collect()
}

fn build_rbac_manifests() -> Vec<InstallManifest> {
    let rule = |groups: &[&str], resources: &[&str], verbs: &[&str]| json!({"apiGroups": groups, "resources": resources, "verbs": verbs});
    let controller_rules = json!([
        // Any kind can be a template. Patching the metadata of a Role or its binding requires `escalate` or `bind`.
        rule(&["*"], &["*"], &["get", "list", "watch", "patch"]),
        rule(&[RBAC], &["roles", "clusterroles"], &["bind", "escalate"]),
        rule(&["work.karmada.io", "cluster.karmada.io"], &["*"], &["create", "update", "delete"]),
        rule(&["", "coordination.k8s.io"], &["events", "leases", "secrets"], &["create", "update"]),
        rule(&[""], &["configmaps", "namespaces"], &["create", "delete"]),
        rule(&["apps.karmada.io"], &["workloadrebalancers"], &["delete"]),
        rule(&["rollout.regatta.io"], &["*"], &["delete"]),
        rule(&["multicluster.x-k8s.io"], &["clusterprofiles"], &["create", "delete"]),
        // The API server's start time distinguishes a restart of the controller manager from a possible hub restore.
        {"nonResourceURLs": ["/metrics/slis"], "verbs": ["get"]},
    ]);
    let apiserver_rules = json!([
        rule(&["authorization.k8s.io"], &["subjectaccessreviews"], &["create"]),
        // A Work embeds a template, which may be of any kind.
        rule(&["*"], &["*"], &["get", "list", "watch"]),
        rule(&["", "authentication.k8s.io"], &["*"], &["impersonate"]),
    ]);
    let build_role_and_binding = |(kind, namespace, user, rules): (&str, &str, &str, Value)| {
        let binding = json!({
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": user},
            "subjects": [{"apiGroup": RBAC, "kind": "User", "name": user}],
        });
        let version = format!("{RBAC}/v1");
        let name = ObjectName::new(namespace, user).to_string();
        [
            InstallManifest::new(&version, kind, &name, json!({"rules": rules})),
            InstallManifest::new(&version, &format!("{kind}Binding"), &name, binding),
        ]
    };
    let roles = [
        ("ClusterRole", "", regatta_controller_manager::USER, controller_rules),
        ("ClusterRole", "", regatta_apiserver::USER, apiserver_rules),
        // The controller manager may delete Secrets only in the system namespace.
        (
            "Role",
            names::SYSTEM_NAMESPACE,
            regatta_controller_manager::USER,
            json!([rule(&[""], &["secrets"], &["delete"])]),
        ),
    ];
    roles.into_iter().flat_map(build_role_and_binding).collect()
}

/// This is an admission policy rather than a webhook, so that it is enforced while regatta-apiserver is down.
fn build_deletion_protection() -> [InstallManifest; 2] {
    let name = "regatta-deletion-protection";
    let label = well_known::DELETION_PROTECTED;
    let delete_rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"], "operations": ["DELETE"]});
    let message = format!("This resource is protected by its label {label}; remove the label to delete it");
    let policy = json!({
        "matchConstraints": {"resourceRules": [delete_rule], "objectSelector": {"matchLabels": {label: "Always"}}},
        "validations": [{"expression": "false", "reason": "Forbidden", "message": message}],
    });
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)]
        .map(|(kind, spec)| InstallManifest::new(ADMISSION_API_VERSION, kind, name, json!({"spec": spec})))
}

/// Keeps Regatta's servers out of the low-capacity priority level that ordinary users share.
fn build_flow_schema() -> Value {
    let subjects = [regatta_controller_manager::USER, regatta_apiserver::USER]
        .map(|user| json!({"kind": "User", "user": {"name": user}}));
    let all_resources_rule =
        json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"], "namespaces": ["*"], "clusterScope": true});
    json!({"spec": {
        "priorityLevelConfiguration": {"name": "workload-low"},
        "matchingPrecedence": 850,
        "distinguisherMethod": {"type": "ByUser"},
        "rules": [{"subjects": subjects, "resourceRules": [all_resources_rule]}],
    }})
}

pub fn build_aggregation_manifests(
    ApiserverEndpoint { host, port, ca_bundle }: &ApiserverEndpoint,
) -> Vec<InstallManifest> {
    let namespace = names::SYSTEM_NAMESPACE;
    let build_api_service = |(group, _): (&str, &str)| {
        // A CRD's versions have priority 100, so discovery prefers those.
        let spec = json!({
            "group": group,
            "version": "v1alpha1",
            "groupPriorityMinimum": 2000,
            "versionPriority": 10,
            "caBundle": BASE64_STANDARD.encode(ca_bundle),
            "service": {"namespace": namespace, "name": SERVICE_NAME, "port": port},
        });
        InstallManifest::new(
            "apiregistration.k8s.io/v1",
            "APIService",
            &format!("v1alpha1.{group}"),
            json!({"spec": spec}),
        )
    };
    let service = json!({"spec": {"type": "ExternalName", "externalName": host}});
    [InstallManifest::new("v1", "Service", &format!("{namespace}/{SERVICE_NAME}"), service)]
        .into_iter()
        .chain(AGGREGATED_GROUPS.map(build_api_service))
        .collect()
}

pub fn build_webhook_manifests(
    ApiserverEndpoint { host, port, ca_bundle }: &ApiserverEndpoint,
) -> Vec<InstallManifest> {
    let namespace = names::SYSTEM_NAMESPACE;
    let ca_bundle = BASE64_STANDARD.encode(ca_bundle);
    let rule = |group: &str, version: &str, resources: &[&str]| json!({"apiGroups": [group], "apiVersions": [version], "resources": resources, "operations": ["CREATE", "UPDATE"]});
    let webhook = |webhook_name: &str, rules: &[Value], match_expression: &str| {
        // The controller manager is exempt, so that propagation continues while the webhook is down.
        let user_expression = format!("request.userInfo.username != '{}'", regatta_controller_manager::USER);
        json!({
            "name": format!("{webhook_name}.regatta.io"),
            "clientConfig": {"url": format!("https://{host}:{port}/admission/{webhook_name}"), "caBundle": ca_bundle},
            "rules": rules,
            "matchConditions": [{"name": "not-the-controller-manager", "expression": user_expression}, {"name": "of-concern", "expression": match_expression}],
            "failurePolicy": "Fail",
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
            "timeoutSeconds": 10,
        })
    };
    let regatta_rules = [
        rule("cluster.karmada.io", "v1beta1", &["clusters"]),
        rule(
            "policy.karmada.io",
            "v1alpha1",
            &["propagationpolicies", "clusterpropagationpolicies", "overridepolicies", "clusteroverridepolicies"],
        ),
        rule("policy.karmada.io", "v1alpha1", &["clustertaintpolicies"]),
        rule("config.karmada.io", "v1alpha1", &["*"]),
        rule("search.karmada.io", "v1beta1", &["resourceregistries"]),
    ];
    let extension_rules = [
        rule("apiregistration.k8s.io", "v1", &["apiservices"]),
        rule("apiextensions.k8s.io", "v1", &["customresourcedefinitions"]),
    ];
    let service_expression = format!(
        "object.metadata.?annotations[?'{}'].hasValue() || object.spec.?conversion.?webhook.?clientConfig.?service.hasValue() \
         || object.spec.?service.?namespace.orValue('{namespace}') != '{namespace}'",
        well_known::INTACT
    );
    let mutating =
        [webhook("default", &regatta_rules[..2], "true"), webhook("inert", &extension_rules, &service_expression)];
    vec![
        InstallManifest::new(
            ADMISSION_API_VERSION,
            "MutatingWebhookConfiguration",
            "regatta",
            json!({"webhooks": mutating}),
        ),
        InstallManifest::new(
            ADMISSION_API_VERSION,
            "ValidatingWebhookConfiguration",
            "regatta",
            json!({"webhooks": [webhook("validate", &regatta_rules, "true")]}),
        ),
    ]
}
