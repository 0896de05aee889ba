//! Decides which policies may claim a template, and which objects are never propagated.

use crate::{object_key::GroupKind, template::Template};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use regatta_crds::{names, policy::ResourceSelector, well_known};

pub const HUB_ONLY_KIND_MESSAGE: &str = "this kind is never propagated";
const RESERVED_NAMESPACE_MESSAGE: &str = "its namespace is the control plane's own";
pub(crate) const EXPLICIT_SELECTOR_MESSAGE: &str =
    "kube-* namespaces need a ClusterPropagationPolicy that selects by name or required label";

/// The creator of a hub object. Objects that no user created require a more specific selector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    User,
    /// A controller or Helm created it for internal use. Wildcard selectors without a name do not match it.
    Tool,
    /// Every API server creates it at startup. Only a selector by name matches it.
    Bootstrap,
    /// It is part of the hub's installation.
    ControlPlane,
}

impl Origin {
    pub(crate) fn from_metadata(kind: &GroupKind, metadata: &ObjectMeta) -> Self {
        let get_label = |key: &str| metadata.labels.as_ref()?.get(key).map(String::as_str);
        let has_annotation =
            |key: &str| metadata.annotations.as_ref().is_some_and(|annotations| annotations.contains_key(key));
        let name = metadata.name.as_deref().unwrap_or_default();
        let is_bootstrap = match kind.as_pair() {
            ("", "Service" | "Endpoints") | ("discovery.k8s.io", _) => {
                name == "kubernetes" && metadata.namespace.as_deref() == Some("default")
            }
            ("networking.k8s.io", "ServiceCIDR") => name == "kubernetes",
            ("networking.k8s.io", "IPAddress") => true,
            ("scheduling.k8s.io", _) => name.starts_with("system-"),
            ("apiregistration.k8s.io", _) => get_label("kube-aggregator.kubernetes.io/automanaged").is_some(),
            ("flowcontrol.apiserver.k8s.io", _) => has_annotation("apf.kubernetes.io/autoupdate-spec"),
            _ => get_label("kubernetes.io/bootstrapping").is_some(),
        };
        let is_tool_generated = match kind.as_pair() {
            ("", "ServiceAccount") => name == "default",
            ("", "ConfigMap") if name == "kube-root-ca.crt" => true,
            ("", "Secret" | "ConfigMap") => get_label("owner") == Some("helm"),
            ("", "Endpoints") => get_label("endpoints.kubernetes.io/managed-by").is_some(),
            ("discovery.k8s.io", _) => {
                get_label("endpointslice.kubernetes.io/managed-by").is_some_and(|manager| manager.ends_with(".k8s.io"))
            }
            parts => matches!(parts, ("apps", "ControllerRevision") | ("storage.k8s.io", "CSIStorageCapacity")),
        };
        if has_annotation(well_known::INSTALLED) {
            Self::ControlPlane
        } else if is_bootstrap {
            Self::Bootstrap
        } else if is_tool_generated
            || metadata.owner_references.iter().flatten().any(|owner| owner.controller == Some(true))
        {
            Self::Tool
        } else {
            Self::User
        }
    }
}

/// Which policies may claim a template.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Eligibility {
    AnyPolicy,
    /// Only a ClusterPropagationPolicy that selects the template by name or by a required label.
    ExplicitSelectorOnly,
    /// No policy, for the given reason.
    Never(&'static str),
}

/// Returns true if `kind` belongs to the control plane, or is meaningful only in the cluster that created it.
pub fn is_hub_only(kind: &GroupKind) -> bool {
    let karmada_groups =
        ["cluster", "policy", "work", "config", "networking", "autoscaling", "remedy", "apps", "search"];
    kind.group.strip_suffix(".karmada.io").is_some_and(|group| karmada_groups.contains(&group))
        || matches!(kind.as_pair(), ("events.k8s.io" | "coordination.k8s.io" | "rollout.regatta.io", _) | ("", "Event"))
}

/// Returns the reason why `selector` can match no template, if that follows from the selector and `policy_namespace`.
pub fn get_unselectable_reason(selector: &ResourceSelector, policy_namespace: &str) -> Option<&'static str> {
    let namespace = selector.get_namespace().unwrap_or(policy_namespace);
    if is_hub_only(&GroupKind::from_api_version(&selector.api_version, &selector.kind)) {
        Some(HUB_ONLY_KIND_MESSAGE)
    } else if names::is_reserved_namespace(namespace) {
        Some(RESERVED_NAMESPACE_MESSAGE)
    } else if namespace.starts_with("kube-") && !is_explicit_selector(selector, policy_namespace) {
        Some(EXPLICIT_SELECTOR_MESSAGE)
    } else {
        None
    }
}

pub(crate) fn is_explicit_selector(selector: &ResourceSelector, policy_namespace: &str) -> bool {
    policy_namespace.is_empty()
        && (selector.get_name().is_some()
            || selector.label_selector.as_ref().is_some_and(|labels| labels.requires_label()))
}

/// Returns true if `secret` has the labels of a kubeconfig Secret that cluster discovery reads.
fn is_cluster_discovery_secret(secret: &Template) -> bool {
    secret.has_true_label("sigs.k8s.io/multicluster-runtime-kubeconfig")
        || secret.labels.contains_key("x-k8s.io/cluster-inventory-consumer")
        || (secret.labels.contains_key("cluster.x-k8s.io/cluster-name") && secret.key.name.ends_with("-kubeconfig"))
}

/// `is_credential` is true if `template` is a Secret that a Cluster refers to.
pub fn get_eligibility(template: &Template, is_credential: bool) -> Eligibility {
    let key = &template.key;
    let namespace = if key.kind.is_namespace() { &key.name } else { &key.namespace };
    if names::is_reserved_namespace(namespace) {
        Eligibility::Never(RESERVED_NAMESPACE_MESSAGE)
    } else if template.origin == Origin::ControlPlane {
        Eligibility::Never("it is part of the hub itself")
    } else if key.kind.is_secret()
        && (is_credential || template.has_true_label(well_known::SYSTEM) || is_cluster_discovery_secret(template))
    {
        Eligibility::Never("it holds a member's credentials")
    } else if template.labels.contains_key(well_known::CLAIMED_BY) {
        Eligibility::Never("it has the label resourcetemplate.karmada.io/claimed-by")
    } else if !namespace.starts_with("kube-") {
        Eligibility::AnyPolicy
    } else if key.kind.is_namespace()
        || (namespace == "kube-system" && key.name == "extension-apiserver-authentication")
    {
        Eligibility::Never("each cluster has its own")
    } else {
        Eligibility::ExplicitSelectorOnly
    }
}

/// Returns true if `template` is a Namespace that is propagated to every member without a policy.
pub fn is_auto_propagated(template: &Template) -> bool {
    template.key.kind.is_namespace()
        && template.key.name != "default"
        && get_eligibility(template, false) == Eligibility::AnyPolicy
        && !template.has_true_label(well_known::SKIP_AUTO_PROPAGATION)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::build_template;
    use serde_json::json;

    #[test]
    fn origin_is_classified_from_metadata() {
        let owner =
            json!([{"apiVersion": "apps/v1", "kind": "Deployment", "name": "o", "uid": "u", "controller": true}]);
        for (api_version, kind, metadata, expected) in [
            ("v1", "Secret", json!({"labels": {"owner": "helm"}}), Origin::Tool),
            ("v1", "Secret", json!({"labels": {"app.kubernetes.io/managed-by": "Helm"}}), Origin::User),
            ("v1", "ServiceAccount", json!({"name": "default"}), Origin::Tool),
            ("v1", "ConfigMap", json!({"name": "kube-root-ca.crt"}), Origin::Tool),
            ("apps/v1", "ReplicaSet", json!({"ownerReferences": owner}), Origin::Tool),
            ("v1", "Endpoints", json!({}), Origin::User),
            ("v1", "Service", json!({"namespace": "default", "name": "kubernetes"}), Origin::Bootstrap),
            ("v1", "Service", json!({"name": "kubernetes"}), Origin::User),
            (
                "rbac.authorization.k8s.io/v1",
                "ClusterRole",
                json!({"labels": {"kubernetes.io/bootstrapping": "rbac-defaults"}}),
                Origin::Bootstrap,
            ),
            (
                "rbac.authorization.k8s.io/v1",
                "ClusterRole",
                json!({"annotations": {well_known::INSTALLED: "a"}}),
                Origin::ControlPlane,
            ),
        ] {
            assert_eq!(
                build_template(api_version, kind, json!({"metadata": metadata})).origin,
                expected,
                "{kind} {metadata}"
            );
        }
    }

    #[test]
    fn control_plane_objects_are_ineligible() {
        for (kind, namespace, name, labels, expected_eligibility, expected_auto_propagation) in [
            ("Secret", "shop", "a", json!({}), Some(Eligibility::AnyPolicy), false),
            ("Secret", "shop", "a", json!({well_known::SYSTEM: "true"}), None, false),
            ("Secret", "shop", "a", json!({well_known::CLAIMED_BY: ""}), None, false),
            ("Secret", "karmada-cluster", "a", json!({}), None, false),
            ("Secret", "karmada-es-a", "a", json!({}), None, false),
            ("ConfigMap", "kube-system", "a", json!({}), Some(Eligibility::ExplicitSelectorOnly), false),
            ("ConfigMap", "kube-system", "extension-apiserver-authentication", json!({}), None, false),
            ("Namespace", "", "kube-public", json!({}), None, false),
            ("Namespace", "", "karmada-system", json!({}), None, false),
            ("Namespace", "", "default", json!({}), Some(Eligibility::AnyPolicy), false),
            ("Namespace", "", "shop", json!({}), Some(Eligibility::AnyPolicy), true),
            (
                "Namespace",
                "",
                "shop",
                json!({well_known::SKIP_AUTO_PROPAGATION: "True"}),
                Some(Eligibility::AnyPolicy),
                false,
            ),
        ] {
            let template = build_template(
                "v1",
                kind,
                json!({"metadata": {"namespace": namespace, "name": name, "labels": labels}}),
            );
            let actual = Some(get_eligibility(&template, false))
                .filter(|eligibility| !matches!(eligibility, Eligibility::Never(_)));
            assert_eq!(
                (actual, is_auto_propagated(&template)),
                (expected_eligibility, expected_auto_propagation),
                "{}",
                template.key
            );
        }
        assert!(matches!(get_eligibility(&build_template("v1", "Secret", json!({})), true), Eligibility::Never(_)));
        assert!(
            is_hub_only(&GroupKind::new("policy.karmada.io", "PropagationPolicy"))
                && is_hub_only(&GroupKind::new("", "Event"))
        );
        assert!(!is_hub_only(&GroupKind::new("apps", "Deployment")));
    }
}
