//! Validation of a policy's placement.

use super::FieldErrors;
use crate::{
    placement::{ClusterAffinity, NamedAffinity, Placement, SpreadConstraint, SpreadField, WorkloadAffinity},
    taint::{Toleration, as_str_or_empty},
};
use std::collections::HashSet;

impl FieldErrors {
    pub(super) fn validate_placement(&mut self, placement: &Placement) {
        if let Some(affinity) = &placement.cluster_affinity {
            self.validate_affinity("spec.placement.clusterAffinity", affinity);
            self.reject_if(
                !placement.cluster_affinities.is_empty(),
                "spec.placement.clusterAffinities",
                "cannot be used together with clusterAffinity; keep one of them",
            );
        }
        self.validate_affinity_terms(placement);
        self.validate_spread_constraints(&placement.spread_constraints);
        for (index, toleration) in placement.cluster_tolerations.iter().enumerate() {
            self.validate_toleration(&format!("spec.placement.clusterTolerations[{index}]"), toleration);
        }
        if let Some(scheduling) = &placement.replica_scheduling {
            let weights = scheduling.weight_preference.iter().flat_map(|weights| &weights.static_weight_list);
            for (index, entry) in weights.enumerate() {
                let path = format!("spec.placement.replicaScheduling.weightPreference.staticWeightList[{index}]");
                self.reject_if(entry.weight < 1, format_args!("{path}.weight"), "use 1 or more");
                self.validate_affinity(&format!("{path}.targetCluster"), &entry.target_cluster);
            }
        }
        if let Some(workload_affinity) = &placement.workload_affinity {
            self.validate_workload_affinity(workload_affinity);
        }
    }

    pub(super) fn validate_affinity(&mut self, path: &str, validate_affinity: &ClusterAffinity) {
        if let Some(selector) = &validate_affinity.label_selector {
            self.validate_label_selector(&format!("{path}.labelSelector"), selector);
        }
        for (index, requirement) in
            validate_affinity.field_selector.iter().flat_map(|fields| &fields.match_expressions).enumerate()
        {
            let path = format!("{path}.fieldSelector.matchExpressions[{index}]");
            let is_known_key = matches!(requirement.key.as_str(), "provider" | "region" | "zone");
            self.reject_if(!is_known_key, format_args!("{path}.key"), "use provider, region or zone");
            let is_known_operator = matches!(requirement.operator.as_str(), "In" | "NotIn");
            self.reject_if(!is_known_operator, format_args!("{path}.operator"), "use In or NotIn");
            self.reject_if(
                is_known_operator && requirement.values.is_empty(),
                format_args!("{path}.values"),
                "give at least one value",
            );
        }
    }

    fn validate_named_affinity<'a>(&mut self, path: &str, named: &'a NamedAffinity, used_names: &mut HashSet<&'a str>) {
        let (field, name) = (format!("{path}.affinityName"), named.affinity_name.as_str());
        self.validate_label_key(&field, name);
        self.reject_if(name.len() > 32, &field, "use at most 32 characters");
        self.reject_if(
            !used_names.insert(name),
            &field,
            format_args!("{name:?} is used twice; give each its own name"),
        );
        self.validate_affinity(path, &named.affinity);
    }

    fn validate_affinity_terms(&mut self, placement: &Placement) {
        let divides_by_capacity = placement.divides_by_capacity();
        let mut term_names = HashSet::new();
        for (index, term) in placement.cluster_affinities.iter().enumerate() {
            let path = format!("spec.placement.clusterAffinities[{index}]");
            self.validate_named_affinity(&path, &term.primary, &mut term_names);
            if term.overflow_affinities.is_empty() {
                continue;
            }
            let path = format!("{path}.overflowAffinities");
            self.reject_if(!divides_by_capacity, &path, "needs replicas Divided by dynamicWeight or as Aggregated");
            let matches_all = term.primary.affinity == ClusterAffinity::default();
            self.reject_if(
                matches_all,
                &path,
                "the term already covers every cluster; narrow it, or remove the overflow",
            );
            let mut tier_names = HashSet::from([term.primary.affinity_name.as_str()]);
            for (index, tier) in term.overflow_affinities.iter().enumerate() {
                self.validate_named_affinity(&format!("{path}[{index}]"), tier, &mut tier_names);
            }
        }
    }

    fn validate_spread_constraints(&mut self, constraints: &[SpreadConstraint]) {
        let mut fields = Vec::new();
        for (index, constraint) in constraints.iter().enumerate() {
            let path = format!("spec.placement.spreadConstraints[{index}]");
            let min = constraint.min_groups.unwrap_or(0);
            let max = constraint.max_groups.unwrap_or(0);
            self.reject_if(min < 0, format_args!("{path}.minGroups"), "use 1 or more");
            self.reject_if(
                max < 0 || (0 < max && max < min),
                format_args!("{path}.maxGroups"),
                "use minGroups or more",
            );
            if let Some(key) = constraint.spread_by_label.as_ref().filter(|key| !key.is_empty()) {
                self.validate_label_key(format_args!("{path}.spreadByLabel"), key);
            }
            if let Some(field) = constraint.spread_by_field {
                let by_label = !as_str_or_empty(&constraint.spread_by_label).is_empty();
                self.reject_if(by_label, &path, "set either spreadByField or spreadByLabel, not both");
                self.reject_if(
                    fields.contains(&field),
                    format_args!("{path}.spreadByField"),
                    "is used twice; keep one",
                );
                fields.push(field);
            }
        }
        self.reject_if(
            !fields.is_empty() && !fields.contains(&SpreadField::Cluster),
            "spec.placement.spreadConstraints",
            "add a constraint with spreadByField: cluster beside the other fields",
        );
    }

    fn validate_toleration(&mut self, path: &str, toleration: &Toleration) {
        let key = as_str_or_empty(&toleration.key);
        let value = as_str_or_empty(&toleration.value);
        if !key.is_empty() {
            self.validate_label_key(format_args!("{path}.key"), key);
        }
        let (is_invalid, field, detail) = match as_str_or_empty(&toleration.operator) {
            "Exists" => (!value.is_empty(), "value", "remove it, or use operator Equal"),
            "" | "Equal" => (key.is_empty(), "key", "name the taint, or use operator Exists to tolerate all"),
            _ => (true, "operator", "use Equal or Exists"),
        };
        self.reject_if(is_invalid, format_args!("{path}.{field}"), detail);
        let is_known_effect =
            matches!(as_str_or_empty(&toleration.effect), "" | "NoSchedule" | "NoExecute" | "PreferNoSchedule");
        self.reject_if(!is_known_effect, format_args!("{path}.effect"), "use NoSchedule or NoExecute, or leave it out");
        let never_evicts = matches!(as_str_or_empty(&toleration.effect), "NoSchedule" | "PreferNoSchedule");
        self.reject_if(
            never_evicts && toleration.toleration_seconds.is_some(),
            format_args!("{path}.tolerationSeconds"),
            "applies only to NoExecute; remove it, or change the effect",
        );
    }

    fn validate_workload_affinity(&mut self, workload_affinity: &WorkloadAffinity) {
        let path = "spec.placement.workloadAffinity";
        for (field, group) in
            [("affinity", &workload_affinity.affinity), ("antiAffinity", &workload_affinity.anti_affinity)]
        {
            if let Some(group) = group {
                self.validate_label_key(format_args!("{path}.{field}.groupByLabelKey"), &group.group_by_label_key);
            }
        }
        let has_same_key =
            workload_affinity.affinity.is_some() && workload_affinity.affinity == workload_affinity.anti_affinity;
        self.reject_if(has_same_key, path, "affinity and antiAffinity need different label keys");
    }
}
