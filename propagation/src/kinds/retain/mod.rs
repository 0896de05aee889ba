//! Copies values from the live object into the rendered one, because a server-side apply deletes an omitted field.

mod node_ports;

pub use node_ports::withhold_hub_node_ports;

use crate::{json, member_object::managed_fields::unescape_pointer_segment, template::Template};
use regatta_crds::well_known;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RetainRule<'a> {
    /// The field at this pointer is set on creation. Afterwards the live value is retained.
    Field(&'a str),
    /// Like `Field`, for a user-specified pointer, which may contain list indexes.
    Ignored(&'a str),
    /// Like `Field`, for an autoscaled replica count, unless the rendered or the live count is 0: a
    /// HorizontalPodAutoscaler is inactive at 0 replicas.
    Autoscaled(&'a str),
    NodePorts,
    /// Admission on the hub defaulted the field at this pointer. The live value is retained unless an override sets it.
    AdmissionDefault(&'a str),
    PullSecrets,
    PodSpec,
}

impl RetainRule<'_> {
    pub fn from_template(template: &Template) -> Option<Self> {
        match template.key.kind.as_pair() {
            ("apps", "Deployment") if template.has_true_label(well_known::RETAIN_REPLICAS) => {
                Some(Self::Field("/spec/replicas"))
            }
            ("", "PersistentVolume") => Some(Self::Field("/spec/claimRef")),
            ("", "PersistentVolumeClaim") if template.has_admission_defaults => {
                Some(Self::AdmissionDefault("/spec/storageClassName"))
            }
            ("networking.k8s.io", "Ingress") if template.has_admission_defaults => {
                Some(Self::AdmissionDefault("/spec/ingressClassName"))
            }
            ("", "ServiceAccount") => Some(Self::PullSecrets),
            ("", "Service") if !template.node_ports.is_empty() => Some(Self::NodePorts),
            ("", "Pod") => Some(Self::PodSpec),
            _ => None,
        }
    }

    /// Removes the retained field from `rendered`, so that a change to it in the member does not count as drift.
    pub fn remove_retained_field(self, rendered: &mut Value) {
        if let Self::Field(pointer) | Self::Ignored(pointer) | Self::Autoscaled(pointer) = self
            && let Some((parent, field)) = pointer.rsplit_once('/')
        {
            json::remove_fields(rendered, parent, &[&unescape_pointer_segment(field)]);
        }
    }

    /// Copies the retained values from `live` to `rendered`. The apply must have the `resourceVersion` of `live` as a
    /// precondition.
    pub fn merge_live_values(self, rendered: &mut Value, live: &Value) {
        match self {
            Self::Field(pointer) => {
                if let Some(value) = live.pointer(pointer) {
                    json::set_field(rendered, pointer, value.clone());
                }
            }
            Self::Ignored(pointer) => {
                match find_live_value(rendered, live, pointer).cloned().zip(rendered.pointer_mut(pointer)) {
                    Some((live_value, rendered_value)) => *rendered_value = live_value,
                    None => self.remove_retained_field(rendered),
                }
            }
            Self::Autoscaled(pointer) => {
                if [&*rendered, live].iter().all(|object| object.pointer(pointer).is_none_or(|count| *count != 0)) {
                    Self::Field(pointer).merge_live_values(rendered, live);
                }
            }
            Self::NodePorts => node_ports::merge_node_ports(rendered, live),
            Self::AdmissionDefault(pointer) if rendered.pointer(pointer).is_none() => {
                Self::Field(pointer).merge_live_values(rendered, live)
            }
            Self::AdmissionDefault(_) => {}
            Self::PullSecrets => merge_pull_secrets(rendered, live),
            Self::PodSpec => merge_pod_spec(rendered, live),
        }
    }
}

/// Returns the value in `live` that corresponds to `pointer` in `rendered`. List items are matched by name, because the
/// member may have inserted items before them.
fn find_live_value<'a>(rendered: &Value, live: &'a Value, pointer: &str) -> Option<&'a Value> {
    let (mut rendered, mut live) = (rendered, live);
    for segment in pointer.split('/').skip(1) {
        (rendered, live) = match (rendered, segment.parse::<usize>()) {
            (Value::Array(items), Ok(index)) => {
                (items.get(index)?, crate::member_object::drift::find_matching_item(items.get(index)?, index, live)?)
            }
            _ => (rendered.get(unescape_pointer_segment(segment))?, live.get(unescape_pointer_segment(segment))?),
        };
    }
    Some(live)
}

/// Appends the entries of `imagePullSecrets` that the member added. The list is atomic, so the apply must include them.
fn merge_pull_secrets(rendered: &mut Value, live: &Value) {
    let previously_applied: Vec<_> =
        json::get_str(&live["metadata"]["annotations"][well_known::PULL_SECRETS]).split(',').collect();
    let mut secrets = json::get_items(&rendered["imagePullSecrets"]).to_vec();
    for secret in json::get_items(&live["imagePullSecrets"]) {
        if !secrets.contains(secret) && !previously_applied.contains(&json::get_str(&secret["name"])) {
            secrets.push(secret.clone());
        }
    }
    if !secrets.is_empty() {
        rendered["imagePullSecrets"] = secrets.into();
    }
}

/// Replaces the rendered spec by the live one, changing only the fields that are mutable in a Pod.
fn merge_pod_spec(rendered: &mut Value, live: &Value) {
    let desired_spec = rendered["spec"].take();
    let mut spec = json!(live["spec"].as_object().cloned().unwrap_or_default());
    json::remove_fields(&mut spec, "", &["ephemeralContainers"]);
    for list in ["containers", "initContainers"] {
        for container in json::iter_items_mut(&mut spec, list) {
            let desired_container =
                json::get_items(&desired_spec[list]).iter().find(|candidate| candidate["name"] == container["name"]);
            if let (Some(desired_container), Some(image)) = (desired_container, container.get_mut("image")) {
                *image = desired_container["image"].clone();
            }
        }
    }
    if let Some(seconds) = desired_spec.get("activeDeadlineSeconds") {
        spec["activeDeadlineSeconds"] = seconds.clone();
    }
    let mut tolerations = json::get_items(&spec["tolerations"]).to_vec();
    for toleration in json::get_items(&desired_spec["tolerations"]) {
        let differs = |other: &Value| {
            ["key", "operator", "value", "effect"].iter().any(|field| other[field] != toleration[field])
        };
        if tolerations.iter().all(differs) {
            tolerations.push(toleration.clone());
        }
    }
    spec["tolerations"] = tolerations.into();
    rendered["spec"] = spec;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_values_are_retained() {
        let build_secret_references =
            |names: &[&str]| names.iter().map(|name| json!({"name": name})).collect::<Value>();
        let build_containers =
            |image: &str, mounts: Value| json!([{"name": "c", "image": image, "volumeMounts": mounts}]);
        for (rule, mut rendered, live, expected) in [
            (
                RetainRule::Field("/spec/replicas"),
                json!({"spec": {"replicas": 2}}),
                json!({"spec": {"replicas": 7}}),
                json!({"spec": {"replicas": 7}}),
            ),
            (RetainRule::Autoscaled("/size"), json!({"size": 2}), json!({"size": 7}), json!({"size": 7})),
            (RetainRule::Autoscaled("/size"), json!({"size": 2}), json!({"size": 0}), json!({"size": 2})),
            (RetainRule::Autoscaled("/size"), json!({"size": 0}), json!({"size": 7}), json!({"size": 0})),
            (
                RetainRule::PullSecrets,
                json!({"imagePullSecrets": build_secret_references(&["kept", "new"])}),
                json!({"metadata": {"annotations": {well_known::PULL_SECRETS: "kept,dropped"}}, "imagePullSecrets": build_secret_references(&["kept", "dropped", "own"])}),
                json!({"imagePullSecrets": build_secret_references(&["kept", "new", "own"])}),
            ),
            (
                RetainRule::PodSpec,
                json!({"spec": {"containers": build_containers("new", json!([])), "tolerations": [{"key": "a", "tolerationSeconds": 1}, {"key": "b"}]}}),
                json!({"spec": {"containers": build_containers("old", json!([1])), "nodeName": "n", "tolerations": [{"key": "a"}]}}),
                json!({"spec": {"containers": build_containers("new", json!([1])), "nodeName": "n", "tolerations": [{"key": "a"}, {"key": "b"}]}}),
            ),
        ] {
            rule.merge_live_values(&mut rendered, &live);
            assert_eq!(rendered, expected);
        }
    }
}
