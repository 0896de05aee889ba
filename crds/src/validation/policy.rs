//! Validation of PropagationPolicies and ClusterPropagationPolicies.

use super::{FieldError, FieldErrors};
use crate::{
    failover::Failover,
    policy::{Policy, Preemption},
    well_known,
};

/// Validates a defaulted `policy`. `old` is the existing object on an update.
pub fn validate_policy(policy: &Policy, old: Option<&Policy>, is_valid_json_path: fn(&str) -> bool) -> Vec<FieldError> {
    let mut errors = FieldErrors::default();
    let spec = &policy.spec;
    let namespace = policy.metadata.namespace.as_deref().unwrap_or_default();
    if let Some(old) = old {
        let key = well_known::get_scope_keys(namespace).policy_id;
        let get_id = |policy: &Policy| policy.metadata.labels.as_ref()?.get(key).cloned();
        errors.reject_if(
            get_id(old).is_some() && get_id(old) != get_id(policy),
            format_args!("metadata.labels[{key}]"),
            "cannot be changed; leave it out of the manifest",
        );
        errors.reject_if(
            old.spec.scheduler_name != spec.scheduler_name,
            "spec.schedulerName",
            "cannot be changed; create a new policy for the other scheduler",
        );
        // A policy that was admitted under other validation rules must still allow the removal of its finalizer.
        if old.spec == *spec {
            return errors.0;
        }
    }
    errors.reject_if(spec.resource_selectors.is_empty(), "spec.resourceSelectors", "give at least one selector");
    errors.validate_selectors(&spec.resource_selectors, namespace, "PropagationPolicy");
    for (index, selector) in spec.resource_selectors.iter().enumerate() {
        errors.reject_if(
            spec.preemption == Preemption::Always && selector.get_name().is_none(),
            format_args!("spec.resourceSelectors[{index}].name"),
            "is required with preemption: Always; name the object, or set preemption: Never",
        );
    }
    errors.validate_placement(&spec.placement);
    if let Some(strategy) = &spec.rollout_strategy {
        errors.validate_rollout_strategy(strategy);
    }
    if let Some(drift_policy) = &spec.drift_policy {
        errors.validate_drift_policy(drift_policy);
    }
    if let Some(suspension) = &spec.suspension {
        let lists_clusters =
            suspension.dispatching_on_clusters.as_ref().is_some_and(|clusters| !clusters.cluster_names.is_empty());
        errors.reject_if(
            suspension.dispatching == Some(true) && lists_clusters,
            "spec.suspension",
            "set either dispatching (all clusters) or dispatchingOnClusters (some), not both",
        );
    }
    if let Some(failover) = &spec.failover {
        errors.validate_failover(failover, spec.propagate_deps == Some(true), is_valid_json_path);
    }
    errors.reject_if(
        spec.association == Some(true) && spec.propagate_deps != Some(true),
        "spec.association",
        "has no effect, in Karmada either; set propagateDeps instead",
    );

    errors.0
}

impl FieldErrors {
    fn validate_failover(&mut self, failover: &Failover, propagates_deps: bool, is_valid_json_path: fn(&str) -> bool) {
        if let Some(application) = &failover.application {
            let path = "spec.failover.application";
            self.reject_if(!propagates_deps, "spec.propagateDeps", "must be true for application failover");
            self.reject_if(
                application.decision_conditions.toleration_seconds < 0,
                format_args!("{path}.decisionConditions.tolerationSeconds"),
                "use 0 or more",
            );
            if let Some(seconds) = application.grace_period_seconds {
                let field = format!("{path}.gracePeriodSeconds");
                self.reject_if(seconds <= 0, &field, "use 1 or more");
                self.reject_if(
                    !application.purge_mode.is_graceful(),
                    &field,
                    "remove it, or set purgeMode: Gracefully",
                );
            }
        }
        for (scope, preservation) in [
            ("application", failover.application.as_ref().and_then(|settings| settings.state_preservation.as_ref())),
            ("cluster", failover.cluster.as_ref().and_then(|settings| settings.state_preservation.as_ref())),
        ] {
            for (index, rule) in preservation.into_iter().flat_map(|settings| &settings.rules).enumerate() {
                let path = format!("spec.failover.{scope}.statePreservation.rules[{index}]");
                self.validate_label_key(format_args!("{path}.aliasLabelName"), &rule.alias_label_name);
                self.reject_if(
                    !is_valid_json_path(&rule.json_path),
                    format_args!("{path}.jsonPath"),
                    "write one path into the status, such as {.checkpoint.id}",
                );
            }
        }
    }
}
