//! Assesses the health of a member object. A kind without a specific rule is assessed by the usual operator conventions
//! for conditions and `observedGeneration`.

mod gateway;

pub use gateway::CONDITION_LISTS;

use crate::{
    json::{self, get_count},
    object_key::GroupKind,
};
use regatta_crds::condition::truncate_message;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

pub const DEADLINE_EXCEEDED: &str = "ProgressDeadlineExceeded";

#[derive(Debug, Default, PartialEq)]
pub struct HealthAssessment {
    pub healthy: bool,
    /// The reason why the object will not become healthy without intervention.
    pub stall_reason: Option<String>,
    pub replicas: Option<i32>,
    /// The object has pods, and none of them has its current pod template. It can be healthy nevertheless, with a
    /// `partition` or the `OnDelete` update strategy.
    pub has_only_outdated_pods: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    replicas: Option<i32>,
    r#type: String,
    update_strategy: Value,
}

/// Formats `condition` as `reason: message`, or as its type if both are empty.
fn format_condition(condition: &Value) -> String {
    let parts = ["reason", "message"].map(|field| json::get_str(&condition[field]));
    let non_empty_parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
    let message = if non_empty_parts.is_empty() {
        json::get_str(&condition["type"]).to_owned()
    } else {
        non_empty_parts.join(": ")
    };
    truncate_message(&message, 300)
}

/// Returns the `observedGeneration` of a status or a condition, if it is an integer or a string that holds one.
pub fn get_observed_generation(report: &Value) -> Option<i64> {
    let observed = &report["observedGeneration"];
    observed.as_i64().or_else(|| observed.as_str()?.parse().ok())
}

/// Returns true if `report`, a status or a condition, has observed `generation`. A missing `observedGeneration` counts
/// as current, and a non-numeric one as outdated.
pub fn is_current_generation(report: &Value, generation: i64) -> bool {
    report["observedGeneration"].is_null()
        || get_observed_generation(report).is_some_and(|observed| observed >= generation)
}

pub fn assess_health(
    kind: &GroupKind,
    generation: i64,
    raw_spec: Option<&RawValue>,
    status: &Value,
) -> HealthAssessment {
    let spec: Spec = match kind.as_pair() {
        ("apps", _) | ("", "Service" | "ReplicationController") => {
            raw_spec.and_then(|spec| serde_json::from_str(spec.get()).ok()).unwrap_or_default()
        }
        _ => Spec::default(),
    };
    let count = |field| get_count(status, field);
    let desired = i64::from(spec.replicas.unwrap_or(1));
    let is_observed = count("observedGeneration") >= generation;
    let updates_automatically = spec.update_strategy["type"] != "OnDelete";
    let find_true_condition = |type_| {
        json::find_condition(status, type_)
            .filter(|condition| condition["status"] == "True" && is_current_generation(condition, generation))
    };
    let has_address = || {
        let has_ip_or_hostname =
            |ingress: &Value| ["ip", "hostname"].iter().any(|field| !json::get_str(&ingress[field]).is_empty());
        json::get_items(&status["loadBalancer"]["ingress"]).iter().any(has_ip_or_hostname)
    };
    let (healthy, stall_reason) = match kind.as_pair() {
        // `availableReplicas` includes old pods, so the rollout is complete only when they are deleted.
        ("apps", "Deployment") => {
            let updated = count("updatedReplicas");
            let deadline_condition = json::find_condition(status, "Progressing")
                .filter(|condition| is_observed && condition["reason"] == DEADLINE_EXCEEDED);
            let healthy = is_observed
                && updated >= desired
                && count("availableReplicas") >= updated
                && count("replicas") <= updated;
            (healthy, deadline_condition.map(format_condition))
        }
        ("apps", "StatefulSet") => {
            let partition = json::get_count(&spec.update_strategy["rollingUpdate"], "partition");
            let is_updated = count("updatedReplicas") >= desired - partition
                && (partition > 0 || status["currentRevision"] == status["updateRevision"]);
            let healthy = is_observed
                && (is_updated || !updates_automatically)
                && count("availableReplicas") >= desired
                && count("replicas") <= desired;
            (healthy, None)
        }
        ("apps", "DaemonSet") => {
            let desired_count = count("desiredNumberScheduled");
            let healthy = is_observed
                && (count("updatedNumberScheduled") >= desired_count || !updates_automatically)
                && count("numberAvailable") >= desired_count;
            (healthy, None)
        }
        ("apps", "ReplicaSet") | ("", "ReplicationController") => {
            (is_observed && count("availableReplicas") >= desired, None)
        }
        ("batch", "Job") => match find_true_condition("Failed") {
            Some(failed) => (false, Some(format!("the Job failed: {}", format_condition(failed)))),
            None => (true, None),
        },
        ("", "Service") => (spec.r#type != "LoadBalancer" || has_address(), None),
        ("networking.k8s.io", "Ingress") => (has_address(), None),
        ("", "Pod") => match json::get_str(&status["phase"]) {
            "Failed" => (false, Some("the Pod failed".into())),
            phase => (phase == "Succeeded" || (phase == "Running" && json::is_condition_true(status, "Ready")), None),
        },
        ("", "PersistentVolumeClaim") => {
            (status["phase"] == "Bound", (status["phase"] == "Lost").then(|| "its volume is lost".into()))
        }
        ("policy", "PodDisruptionBudget") => (is_observed && count("currentHealthy") >= count("desiredHealthy"), None),
        ("apiextensions.k8s.io", _) => (json::is_condition_true(status, "Established"), None),
        // The Ready or Available conditions of these kinds depend on other objects, which are assessed separately.
        ("" | "autoscaling" | "apiregistration.k8s.io" | "admissionregistration.k8s.io", _) => (true, None),
        _ => {
            let is_status_current = is_current_generation(status, generation);
            let stall_reason = if is_status_current {
                find_true_condition("Stalled").or(find_true_condition("Failed")).map(format_condition)
            } else {
                None
            };
            let ready_condition = json::find_condition(status, "Ready").or(json::find_condition(status, "Available"));
            let is_ready = ready_condition
                .is_none_or(|condition| condition["status"] == "True" && is_current_generation(condition, generation));
            let is_reconciled =
                is_status_current && stall_reason.is_none() && !json::is_condition_true(status, "Reconciling");
            (is_ready && is_reconciled && gateway::is_accepted(kind, generation, raw_spec, status), stall_reason)
        }
    };
    let stall_reason = if healthy { None } else { stall_reason };
    let has_only_outdated_pods = match kind.as_pair() {
        ("apps", "StatefulSet") => count("replicas") > 0 && count("updatedReplicas") == 0,
        ("apps", "DaemonSet") => count("desiredNumberScheduled") > 0 && count("updatedNumberScheduled") == 0,
        _ => false,
    };
    HealthAssessment { healthy, stall_reason, replicas: spec.replicas, has_only_outdated_pods }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::merge_json;
    use serde_json::{json, value::to_raw_value};

    /// Assesses an object at generation 2. Returns `+` if it is healthy, `-` if unhealthy, and `!` if stalled.
    fn get_health_symbol(api_version: &str, kind: &str, spec: Value, status: &Value) -> char {
        let spec = to_raw_value(&merge_json(json!({"replicas": 2, "type": "LoadBalancer"}), spec)).unwrap();
        match assess_health(&GroupKind::from_api_version(api_version, kind), 2, Some(&spec), status) {
            HealthAssessment { healthy: true, .. } => '+',
            HealthAssessment { stall_reason: None, .. } => '-',
            _ => '!',
        }
    }

    fn build_replica_status(observed: i32, replicas: i32, updated: i32, available: i32) -> Value {
        json!({"observedGeneration": observed, "replicas": replicas, "updatedReplicas": updated, "availableReplicas": available})
    }

    fn build_condition_status(type_: &str, status: &str) -> Value {
        json!({"conditions": [{"type": type_, "status": status}]})
    }

    #[test]
    fn health_rule_depends_on_kind() {
        let address = json!({"loadBalancer": {"ingress": [{"hostname": "lb"}]}});
        let build_daemon_set_status = |available: i32| json!({"observedGeneration": 2, "desiredNumberScheduled": 2, "updatedNumberScheduled": 2, "numberAvailable": available});
        let build_deadline_condition =
            || json!({"conditions": [{"type": "Progressing", "status": "False", "reason": DEADLINE_EXCEEDED}]});
        for (api_version, kind, status, expected) in [
            ("apps/v1", "Deployment", build_replica_status(2, 2, 2, 2), '+'),
            ("apps/v1", "Deployment", build_replica_status(1, 2, 2, 2), '-'),
            ("apps/v1", "Deployment", build_replica_status(2, 2, 1, 2), '-'),
            ("apps/v1", "Deployment", build_replica_status(2, 2, 2, 1), '-'),
            ("apps/v1", "Deployment", build_replica_status(2, 4, 2, 2), '-'),
            ("apps/v1", "Deployment", merge_json(build_replica_status(2, 3, 1, 2), build_deadline_condition()), '!'),
            ("apps/v1", "Deployment", merge_json(build_replica_status(1, 3, 1, 2), build_deadline_condition()), '-'),
            ("apps/v1", "StatefulSet", build_replica_status(2, 2, 2, 2), '+'),
            (
                "apps/v1",
                "StatefulSet",
                merge_json(build_replica_status(2, 2, 2, 2), json!({"currentRevision": "a", "updateRevision": "b"})),
                '-',
            ),
            ("apps/v1", "ReplicaSet", build_replica_status(2, 2, 0, 1), '-'),
            ("apps/v1", "DaemonSet", build_daemon_set_status(2), '+'),
            ("apps/v1", "DaemonSet", build_daemon_set_status(1), '-'),
            ("batch/v1", "Job", json!({"active": 1}), '+'),
            ("batch/v1", "Job", build_condition_status("Failed", "True"), '!'),
            ("v1", "Service", json!({}), '-'),
            ("v1", "Service", address.clone(), '+'),
            ("networking.k8s.io/v1", "Ingress", address, '+'),
            ("v1", "Pod", json!({"phase": "Running"}), '-'),
            ("v1", "Pod", merge_json(json!({"phase": "Running"}), build_condition_status("Ready", "True")), '+'),
            ("v1", "PersistentVolumeClaim", json!({"phase": "Pending"}), '-'),
            ("policy/v1", "PodDisruptionBudget", json!({"observedGeneration": 2, "desiredHealthy": 2}), '-'),
            ("policy/v1", "PodDisruptionBudget", json!({"observedGeneration": 2}), '+'),
            ("policy/v1", "PodDisruptionBudget", json!({}), '-'),
            ("toys/v1", "Kite", json!({"observedGeneration": "2"}), '+'),
            ("toys/v1", "Kite", json!({"observedGeneration": "1"}), '-'),
            ("toys/v1", "Kite", json!({"observedGeneration": "7d9f8c"}), '-'),
            ("toys/v1", "Kite", json!({"observedGeneration": true}), '-'),
            ("toys/v1", "Deployment", json!("anything"), '+'),
            ("toys/v1", "Kite", Value::Null, '+'),
            ("toys/v1", "Kite", json!({"observedGeneration": 1}), '-'),
            ("toys/v1", "Kite", build_condition_status("Ready", "True"), '+'),
            ("toys/v1", "Kite", build_condition_status("Ready", "Unknown"), '-'),
            ("toys/v1", "Kite", build_condition_status("Available", "False"), '-'),
            (
                "toys/v1",
                "Kite",
                json!({"conditions": [{"type": "Ready", "status": "True", "observedGeneration": 1}]}),
                '-',
            ),
            ("toys/v1", "Kite", build_condition_status("Reconciling", "True"), '-'),
            ("toys/v1", "Kite", build_condition_status("Stalled", "True"), '!'),
            ("toys/v1", "Kite", build_condition_status("Stalled", "False"), '+'),
        ] {
            assert_eq!(get_health_symbol(api_version, kind, json!({}), &status), expected, "{kind} {status}");
        }
    }

    #[test]
    fn gateway_api_conditions_decide_health() {
        let build_conditions = |accepted: &str, programmed: &str, generation: i64| {
            let conditions = [("Accepted", accepted), ("Programmed", programmed)]
                .map(|(type_, status)| json!({"type": type_, "status": status, "observedGeneration": generation}));
            json!({"conditions": conditions})
        };
        let (passing, failing) = (build_conditions("True", "True", 2), build_conditions("False", "False", 2));
        let build_parent =
            |name: &str, report: &Value| merge_json(json!({"parentRef": {"name": name}}), report.clone());
        let build_route_status = |second: Value| json!({"parents": [build_parent("a", &passing), second]});
        let unresolved = json!({"conditions": [{"type": "Accepted", "status": "True"}, {"type": "ResolvedRefs", "status": "False"}]});
        let spec = json!({"parentRefs": [{"name": "a"}, {"name": "b"}]});
        for (kind, status, expected) in [
            ("Gateway", passing.clone(), '+'),
            ("Gateway", failing.clone(), '-'),
            ("Gateway", build_conditions("True", "False", 2), '-'),
            ("Gateway", build_conditions("True", "True", 1), '-'),
            ("Gateway", Value::Null, '-'),
            ("Gateway", merge_json(passing.clone(), json!({"listeners": [unresolved]})), '-'),
            ("GatewayClass", build_condition_status("Accepted", "Unknown"), '-'),
            ("GatewayClass", build_condition_status("Accepted", "True"), '+'),
            ("HTTPRoute", build_route_status(build_parent("b", &passing)), '+'),
            ("HTTPRoute", build_route_status(build_parent("b", &failing)), '-'),
            ("HTTPRoute", build_route_status(build_parent("b", &unresolved)), '-'),
            ("HTTPRoute", build_route_status(build_parent("former", &passing)), '-'),
            ("GRPCRoute", Value::Null, '-'),
            ("BackendTLSPolicy", json!({"ancestors": [failing]}), '-'),
            ("ReferenceGrant", Value::Null, '+'),
        ] {
            assert_eq!(
                get_health_symbol("gateway.networking.k8s.io/v1", kind, spec.clone(), &status),
                expected,
                "{kind} {status}"
            );
        }
    }

    #[test]
    fn stateful_set_health_honors_partition_and_on_delete() {
        let partially_updated =
            merge_json(build_replica_status(2, 2, 1, 2), json!({"currentRevision": "a", "updateRevision": "b"}));
        for (strategy, expected) in
            [(json!({}), '-'), (json!({"rollingUpdate": {"partition": 1}}), '+'), (json!({"type": "OnDelete"}), '+')]
        {
            assert_eq!(
                get_health_symbol("apps/v1", "StatefulSet", json!({"updateStrategy": strategy}), &partially_updated),
                expected
            );
        }
    }

    #[test]
    fn workload_without_an_updated_pod_has_only_outdated_pods() {
        for (kind, status, expected) in [
            ("StatefulSet", json!({"replicas": 2}), true),
            ("StatefulSet", json!({"replicas": 2, "updatedReplicas": 1}), false),
            ("StatefulSet", json!({"replicas": 0}), false),
            ("DaemonSet", json!({"desiredNumberScheduled": 2}), true),
            ("DaemonSet", json!({"desiredNumberScheduled": 2, "updatedNumberScheduled": 1}), false),
            ("DaemonSet", json!({"desiredNumberScheduled": 0}), false),
            ("ReplicaSet", json!({"replicas": 2}), false),
        ] {
            let assessment = assess_health(&GroupKind::new("apps", kind), 1, None, &status);
            assert_eq!(assessment.has_only_outdated_pods, expected, "{kind} {status}");
        }
    }
}
