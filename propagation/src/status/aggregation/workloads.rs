//! Aggregates the status of Deployments, StatefulSets, ReplicaSets and DaemonSets.
//!
//! Each member may run the full replica count, so the sums can appear complete after one member has finished. Clients
//! check `observedGeneration` first, so it is not advanced while the counts appear complete prematurely.

use super::{AggregationInputs, conditions::merge_conditions, is_observed};
use crate::{
    json::{self, get_count},
    kinds::health::DEADLINE_EXCEEDED,
    status::observed::ObservedStatus,
};
use regatta_crds::{condition::join_truncated, policy::ReplicaStatus};
use serde_json::Value;

fn get_expected_replicas(observed: &ObservedStatus) -> i64 {
    observed.replicas.unwrap_or(0).into()
}

impl AggregationInputs<'_> {
    fn get_desired_replicas(&self) -> i64 {
        self.template.replicas.unwrap_or(0).into()
    }

    fn is_done(&self) -> bool {
        self.all_clusters_satisfy(ObservedStatus::is_healthy)
            || (self.observed_statuses.is_empty() && self.template.replicas == Some(0))
    }

    /// Sums `field` over the member objects with the desired content. An outdated object has no updated pods,
    /// regardless of its status.
    fn sum_current_field(&self, field: &str) -> i64 {
        self.sum_by(|observed| observed.get_current_object().map_or(0, |_| get_count(&observed.status, field)))
    }

    /// Returns the total number of replicas that the member objects are expected to have.
    fn sum_expected_replicas(&self) -> i64 {
        self.sum_by(get_expected_replicas)
    }

    /// Sets `replicas` and each of `fields` in `status`.
    fn set_counts(&self, status: &mut Value, fields: &[&str]) {
        let desired = self.get_desired_replicas();
        let expected_total = self.sum_expected_replicas();
        let is_done = self.is_done();
        let is_scaled = match self.replica_status {
            _ if self.has_unscheduled_replicas || expected_total == 0 => false,
            Some(mode) => mode == ReplicaStatus::Scaled,
            // Scaling the counts up would report replicas that do not exist, so it requires an explicit policy setting.
            None => self.template.is_managed_by_helm_or_flux() && expected_total >= desired,
        };
        for field in ["replicas"].iter().chain(fields) {
            let is_upper_bound = matches!(*field, "replicas" | "unavailableReplicas");
            let sum = match *field {
                "updatedReplicas" => self.sum_current_field(field),
                _ => self.sum_by(|observed| {
                    if is_upper_bound && !observed.cluster_ready {
                        get_expected_replicas(observed)
                    } else {
                        get_count(&observed.status, field)
                    }
                }),
            };
            let reported_count = match expected_total {
                _ if !is_scaled => sum,
                // The rounding makes the counts appear complete only when all members are done.
                _ if is_done => ((sum * desired + expected_total - 1) / expected_total).min(desired),
                _ if is_upper_bound => (sum * desired + expected_total - 1) / expected_total,
                _ => sum * desired / expected_total,
            };
            status[field] = reported_count.min(i32::MAX.into()).into();
        }
    }

    fn update_observed_generation(&self, status: &mut Value, appears_done: bool) {
        let old_generation = get_count(status, "observedGeneration");
        let generation = self.template.generation;
        status["observedGeneration"] = Value::from(if appears_done && !self.is_done() {
            old_generation.min(generation - 1).max(0)
        } else if self.observed_statuses.iter().all(is_observed) {
            generation
        } else {
            old_generation
        });
    }

    fn format_matching_clusters(&self, predicate: impl Fn(&ObservedStatus) -> bool) -> Option<String> {
        let names = self
            .observed_statuses
            .iter()
            .filter(|observed| predicate(observed))
            .map(|observed| observed.cluster.clone());
        Some(join_truncated(names, ", ")).filter(|names| !names.is_empty())
    }
}

pub fn aggregate_deployment_status(inputs: &AggregationInputs, status: &mut Value) {
    inputs.set_counts(status, &["updatedReplicas", "readyReplicas", "availableReplicas", "unavailableReplicas"]);
    let updated = get_count(status, "updatedReplicas");
    let appears_done = updated >= inputs.get_desired_replicas()
        && get_count(status, "replicas") <= updated
        && get_count(status, "availableReplicas") >= updated;
    inputs.update_observed_generation(status, appears_done);
    if status["conditions"].is_null() && inputs.iter_statuses().all(|reported| reported["observedGeneration"].is_null())
    {
        return;
    }
    let is_available = |observed: &ObservedStatus| {
        json::find_condition(&observed.status, "Available")
            .map_or(observed.is_healthy(), |condition| condition["status"] == "True")
    };
    let describe_unscheduled = || {
        ((inputs.observed_statuses.is_empty() || inputs.has_unscheduled_replicas) && !inputs.is_done())
            .then(|| "enough clusters".to_owned())
    };
    match inputs.format_matching_clusters(|observed| !is_available(observed)).or_else(describe_unscheduled) {
        Some(clusters) => inputs.set_condition(
            status,
            "Available",
            false,
            "MinimumReplicasUnavailable",
            &format!("not available in {clusters}"),
        ),
        None => {
            inputs.set_condition(status, "Available", true, "MinimumReplicasAvailable", "available in every cluster")
        }
    }
    if let Some(clusters) = inputs.format_matching_clusters(ObservedStatus::has_terminal_failure) {
        // kubectl checks the condition only after the generation is observed, and before any count.
        status["observedGeneration"] = inputs.template.generation.into();
        inputs.set_condition(
            status,
            "Progressing",
            false,
            DEADLINE_EXCEEDED,
            &format!("the progress deadline is missed in {clusters}"),
        );
    } else if let Some(clusters) =
        inputs.format_matching_clusters(|observed| !observed.is_healthy()).or_else(describe_unscheduled)
    {
        inputs.set_condition(
            status,
            "Progressing",
            true,
            "ReplicaSetUpdated",
            &format!("not rolled out yet in {clusters}"),
        );
    } else {
        let mut message = "rolled out in every cluster".to_owned();
        let expected_total = inputs.sum_expected_replicas();
        let desired = inputs.get_desired_replicas();
        if expected_total < desired {
            message +=
                &format!("; overrides or autoscalers leave {expected_total} of the template's {desired} replicas");
        }
        inputs.set_condition(status, "Progressing", true, "NewReplicaSetAvailable", &message);
    }
    merge_conditions(inputs, status, &["ReplicaFailure"]);
}

pub fn aggregate_stateful_set_status(inputs: &AggregationInputs, status: &mut Value) {
    inputs.set_counts(status, &["updatedReplicas", "readyReplicas", "availableReplicas", "currentReplicas"]);
    inputs.update_observed_generation(status, get_count(status, "readyReplicas") >= inputs.get_desired_replicas());
    // With overrides, the revisions differ between members. Clients only compare the two fields for equality.
    let iter_statuses_with_revisions =
        || inputs.iter_statuses().filter(|reported| reported["updateRevision"].is_string());
    let reported_status = iter_statuses_with_revisions()
        .find(|reported| reported["currentRevision"] != reported["updateRevision"])
        .or(iter_statuses_with_revisions().next());
    for field in ["currentRevision", "updateRevision"] {
        status[field] = reported_status.map(|reported| reported[field].clone()).unwrap_or_default();
    }
}

pub fn aggregate_replica_set_status(inputs: &AggregationInputs, status: &mut Value) {
    inputs.set_counts(status, &["fullyLabeledReplicas", "readyReplicas", "availableReplicas"]);
    inputs.update_observed_generation(status, get_count(status, "availableReplicas") >= inputs.get_desired_replicas());
    merge_conditions(inputs, status, &["ReplicaFailure"]);
}

pub fn aggregate_daemon_set_status(inputs: &AggregationInputs, status: &mut Value) {
    let fields = [
        "currentNumberScheduled",
        "numberMisscheduled",
        "desiredNumberScheduled",
        "numberReady",
        "numberAvailable",
        "numberUnavailable",
    ];
    inputs.set_sums(status, &fields);
    status["updatedNumberScheduled"] = inputs.sum_current_field("updatedNumberScheduled").into();
    let desired_count = get_count(status, "desiredNumberScheduled");
    let appears_done = get_count(status, "updatedNumberScheduled") >= desired_count
        && get_count(status, "numberAvailable") >= desired_count;
    inputs.update_observed_generation(status, appears_done);
}
