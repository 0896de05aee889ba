//! Locates the pod spec of a workload, and extracts its object references and scheduling requirements.

use crate::{json, object_key::GroupKind};
use regatta_crds::{
    binding::{NodeClaim, PodRequirements},
    quantity::{Quantity, ResourceList},
};
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeSet;

/// Returns the JSON pointer to the pod spec in an object of a built-in `kind`.
pub fn get_pod_spec_pointer(kind: &GroupKind) -> Option<&'static str> {
    match kind.as_pair() {
        ("", "Pod") => Some("/spec"),
        ("batch", "CronJob") => Some("/spec/jobTemplate/spec/template/spec"),
        ("apps", "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet")
        | ("batch", "Job")
        | ("", "ReplicationController") => Some("/spec/template/spec"),
        _ => None,
    }
}

/// Returns the kind and name of each core object that the pod `spec` refers to, except the default ServiceAccount.
pub fn list_pod_references<'a>(spec: &'a Value) -> BTreeSet<(&'static str, &'a str)> {
    const VOLUME_REFERENCES: [(&str, &str); 3] = [
        ("ConfigMap", "/configMap/name"),
        ("Secret", "/secret/secretName"),
        ("PersistentVolumeClaim", "/persistentVolumeClaim/claimName"),
    ];
    const DRIVER_REFERENCES: [(&str, &str); 3] =
        [("Secret", "/secretRef/name"), ("Secret", "/nodePublishSecretRef/name"), ("Secret", "/secretName")];
    const PROJECTION_REFERENCES: [(&str, &str); 2] = [("ConfigMap", "/configMap/name"), ("Secret", "/secret/name")];
    const ENV_REFERENCES: [(&str, &str); 4] = [
        ("ConfigMap", "/valueFrom/configMapKeyRef/name"),
        ("Secret", "/valueFrom/secretKeyRef/name"),
        ("ConfigMap", "/configMapRef/name"),
        ("Secret", "/secretRef/name"),
    ];
    let mut references = BTreeSet::new();
    let mut add_references = |parent: &'a Value, pointers: &[(&'static str, &str)]| {
        for &(kind, pointer) in pointers {
            if let Some(name) = parent.pointer(pointer).and_then(Value::as_str)
                && !name.is_empty()
                && (kind, name) != ("ServiceAccount", "default")
            {
                references.insert((kind, name));
            }
        }
    };
    for volume in json::get_items(&spec["volumes"]) {
        add_references(volume, &VOLUME_REFERENCES);
        for (_, driver) in volume.as_object().into_iter().flatten() {
            add_references(driver, &DRIVER_REFERENCES);
        }
        for source in json::get_items(&volume["projected"]["sources"]) {
            add_references(source, &PROJECTION_REFERENCES);
        }
    }
    for container in ["containers", "initContainers"].into_iter().flat_map(|list| json::get_items(&spec[list])) {
        for variable in ["env", "envFrom"].into_iter().flat_map(|list| json::get_items(&container[list])) {
            add_references(variable, &ENV_REFERENCES);
        }
    }
    for secret in json::get_items(&spec["imagePullSecrets"]) {
        add_references(secret, &[("Secret", "/name")]);
    }
    add_references(spec, &[("ServiceAccount", "/serviceAccountName")]);
    references
}

/// The fields of a pod spec that determine its resource requests.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodResources {
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    overhead: ResourceList,
    resources: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    resources: Resources,
    restart_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    requests: ResourceList,
    limits: ResourceList,
}

impl Resources {
    /// Yields the request of each resource, or its limit if it has no request.
    fn iter_effective_requests(&self) -> impl Iterator<Item = (&String, &Quantity)> {
        self.requests.iter().chain(self.limits.iter().filter(|(name, _)| !self.requests.contains_key(*name)))
    }
}

/// Applies `operation` to each quantity in `additional` and that of the same resource in `total`, updating `total`.
fn combine_resources<'a>(
    total: &mut ResourceList,
    additional: impl IntoIterator<Item = (&'a String, &'a Quantity)>,
    operation: fn(Quantity, Quantity) -> Quantity,
) {
    for (name, amount) in additional {
        match total.get_mut(name) {
            Some(accumulated) => *accumulated = operation(*accumulated, *amount),
            None => {
                total.insert(name.clone(), operation(Quantity::ZERO, *amount));
            }
        }
    }
}

fn add_resources<'a>(total: &mut ResourceList, additional: impl IntoIterator<Item = (&'a String, &'a Quantity)>) {
    combine_resources(total, additional, std::ops::Add::add);
}

impl PodResources {
    /// Returns the resources that kube-scheduler reserves: the maximum over the init and running phases. Sidecar
    /// containers count in both.
    pub fn compute_requests(&self) -> ResourceList {
        let mut running = ResourceList::new();
        let mut peak = ResourceList::new();
        for init in &self.init_containers {
            let mut during_init = running.clone();
            add_resources(&mut during_init, init.resources.iter_effective_requests());
            combine_resources(&mut peak, &during_init, Ord::max);
            if init.restart_policy == "Always" {
                running = during_init;
            }
        }
        for container in &self.containers {
            add_resources(&mut running, container.resources.iter_effective_requests());
        }
        combine_resources(&mut peak, &running, Ord::max);
        peak.extend(self.resources.requests.clone());
        add_resources(&mut peak, &self.overhead);
        peak
    }
}

/// Returns the scheduling requirements of the pod `spec`, or `None` if it has no node constraint, resource request or
/// priority class.
pub fn parse_pod_requirements(spec: &Value) -> serde_json::Result<Option<PodRequirements>> {
    fn deserialize_or_default<T: Default + serde::de::DeserializeOwned>(value: &Value) -> serde_json::Result<T> {
        Option::deserialize(value).map(Option::unwrap_or_default)
    }
    let node_claim = NodeClaim {
        hard_node_affinity: spec
            .pointer("/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution")
            .cloned(),
        node_selector: deserialize_or_default(&spec["nodeSelector"])?,
        tolerations: deserialize_or_default(&spec["tolerations"])?,
    };
    let requirements = PodRequirements {
        node_claim: Some(node_claim).filter(|node_claim| *node_claim != NodeClaim::default()),
        resource_request: deserialize_or_default::<PodResources>(spec)?.compute_requests(),
        priority_class_name: deserialize_or_default(&spec["priorityClassName"])?,
    };
    Ok(Some(requirements).filter(|requirements| *requirements != PodRequirements::default()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn pod_requests_are_the_peak_over_init_and_run() {
        let build_container = |cpu: &str| json!({"resources": {"requests": {"cpu": cpu}, "limits": {"cpu": "99"}}});
        let sidecar = json!({"restartPolicy": "Always", "resources": {"limits": {"cpu": "1"}}});
        for (spec, cpu) in [
            (json!({"containers": [build_container("1"), build_container("500m")]}), "1500m"),
            (
                json!({"containers": [build_container("1")], "initContainers": [build_container("3"), build_container("2")]}),
                "3",
            ),
            (json!({"containers": [build_container("1")], "initContainers": [sidecar, build_container("3")]}), "4"),
            (json!({"containers": [build_container("5")], "initContainers": [build_container("3"), sidecar]}), "6"),
            (
                json!({"containers": [build_container("1")], "resources": {"requests": {"cpu": "2"}}, "overhead": {"cpu": "1"}}),
                "3",
            ),
        ] {
            assert_eq!(
                parse_pod_requirements(&spec).unwrap().unwrap().resource_request["cpu"].to_string(),
                cpu,
                "{spec}"
            );
        }
        assert_eq!(parse_pod_requirements(&json!({"containers": [{"name": "c"}]})).unwrap(), None);
    }

    #[test]
    fn all_reference_types_are_found() {
        let build_reference = |name: &str| json!({"name": name});
        let spec = json!({
            "serviceAccountName": "account",
            "imagePullSecrets": [build_reference("pull"), build_reference("")],
            "volumes": [
                {"name": "v", "configMap": build_reference("volume")},
                {"secret": {"secretName": "volume"}},
                {"persistentVolumeClaim": {"claimName": "claim"}},
                {"csi": {"nodePublishSecretRef": build_reference("csi")}},
                {"projected": {"sources": [{"configMap": build_reference("projected")}, {"secret": build_reference("projected")}]}},
            ],
            "containers": [{"env": [{"valueFrom": {"secretKeyRef": build_reference("env")}}], "envFrom": [{"configMapRef": build_reference("from")}]}],
            "initContainers": [{"env": [{"valueFrom": {"configMapKeyRef": build_reference("env")}}], "envFrom": [{"secretRef": build_reference("from")}]}],
        });
        let references: Vec<_> =
            list_pod_references(&spec).into_iter().map(|(kind, name)| format!("{}/{name}", &kind[..3])).collect();
        let expected = "Con/env Con/from Con/projected Con/volume Per/claim Sec/csi Sec/env Sec/from Sec/projected Sec/pull Sec/volume Ser/account";
        assert_eq!(references.join(" "), expected);
        assert!(list_pod_references(&json!({"serviceAccountName": "default"})).is_empty());
    }
}
