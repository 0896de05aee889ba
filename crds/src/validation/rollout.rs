//! Validation of rollout strategies and drift policies.

use super::FieldErrors;
use crate::{
    drift::DriftPolicy,
    names,
    placement::ClusterAffinity,
    rollout::{RolloutStrategy, RolloutType, parse_duration, resolve_count},
    well_known,
};

/// Returns true if the selectors alone prove an overlap: both name the same cluster, or `earlier` matches every cluster
/// that `later` matches.
fn is_certain_overlap(earlier: &ClusterAffinity, later: &ClusterAffinity) -> bool {
    let is_name_only =
        |affinity: &ClusterAffinity| affinity.label_selector.is_none() && affinity.field_selector.is_none();
    let includes_name = |affinity: &ClusterAffinity, name: &String| {
        affinity.cluster_names.contains(name) && !affinity.exclude.contains(name)
    };
    let is_named_twice = is_name_only(earlier)
        && is_name_only(later)
        && later.cluster_names.iter().any(|name| includes_name(earlier, name) && includes_name(later, name));
    let labels = earlier.label_selector.as_ref().filter(|labels| {
        labels.match_expressions.is_empty()
            && earlier.field_selector.is_none()
            && earlier.cluster_names.is_empty()
            && earlier.exclude.is_empty()
    });
    let is_narrower =
        labels.zip(later.label_selector.as_ref()).is_some_and(|(wide, narrow)| wide.matches(&narrow.match_labels));
    is_named_twice || is_narrower || earlier == later || *earlier == ClusterAffinity::default()
}

impl FieldErrors {
    fn validate_duration(&mut self, field: String, value: Option<&String>, allow_zero: bool) {
        let is_invalid =
            value.is_some_and(|value| parse_duration(value).is_none_or(|duration| duration.is_zero() && !allow_zero));
        self.reject_if(is_invalid, field, "write a time of up to a year, such as 90s, 10m or 1h30m");
    }

    pub(super) fn validate_rollout_strategy(&mut self, strategy: &RolloutStrategy) {
        let Some(staged) = &strategy.staged else { return };
        let path = "spec.rolloutStrategy.staged";
        self.reject_if(
            strategy.type_ == Some(RolloutType::AllAtOnce),
            path,
            "has no effect with type AllAtOnce; remove one of them",
        );
        self.validate_duration(format!("{path}.timeout"), staged.timeout.as_ref(), false);
        self.validate_duration(format!("{path}.gate.minSuccessTime"), staged.gate.min_success_time.as_ref(), true);
        for (index, stage) in staged.stages.iter().enumerate() {
            let path = format!("{path}.stages[{index}]");
            let previous_stages = &staged.stages[..index];
            let is_invalid =
                !names::is_dns_label(&stage.name) || previous_stages.iter().any(|other| other.name == stage.name);
            self.reject_if(
                is_invalid,
                format_args!("{path}.name"),
                "give each stage its own name, of lower-case letters, digits or inner '-'",
            );
            self.validate_affinity(&format!("{path}.clusterSelector"), &stage.cluster_selector);
            if let Some(other) = previous_stages
                .iter()
                .find(|other| is_certain_overlap(&other.cluster_selector, &stage.cluster_selector))
            {
                self.reject_if(
                    true,
                    format_args!("{path}.clusterSelector"),
                    format_args!("overlaps stage {}; put each cluster in one stage", other.name),
                );
            }
            for (field, value, minimum) in
                [("maxConcurrency", &stage.max_concurrency, 1), ("maxFailures", &stage.max_failures, 0)]
            {
                let is_invalid =
                    value.as_ref().is_some_and(|value| resolve_count(value, 100).is_none_or(|count| count < minimum));
                self.reject_if(
                    is_invalid,
                    format_args!("{path}.{field}"),
                    format_args!("use a number or a percentage from {minimum} up, such as 2 or \"25%\""),
                );
            }
            self.validate_duration(format!("{path}.timeout"), stage.timeout.as_ref(), false);
            self.validate_duration(format!("{path}.minSuccessTime"), stage.min_success_time.as_ref(), true);
        }
    }

    pub(super) fn validate_drift_policy(&mut self, policy: &DriftPolicy) {
        for (index, pointer) in policy.ignored_paths.iter().enumerate() {
            let is_managed_key = |key: &str| {
                well_known::MEMBER_OBJECT_LABELS
                    .iter()
                    .chain(&well_known::MEMBER_OBJECT_ANNOTATIONS)
                    .any(|managed_key| managed_key.replace('/', "~1") == key)
            };
            let is_allowed = match pointer.split('/').collect::<Vec<_>>()[..] {
                ["", "metadata", "labels" | "annotations", key] => !is_managed_key(key),
                ["", "metadata" | "apiVersion" | "kind" | "status", ..] => false,
                ["", .., last] => !last.is_empty() && last.parse::<usize>().is_err() && !pointer.contains('*'),
                _ => false,
            };
            let detail = "write a JSON pointer to one field, such as /spec/replicas; \
                          of the metadata, only your own labels and annotations";
            self.reject_if(!is_allowed, format_args!("spec.driftPolicy.ignoredPaths[{index}]"), detail);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{from_value, json};

    #[test]
    fn overlapping_stages_and_invalid_values_are_rejected() {
        let select_names = |names| json!({"clusterNames": names});
        let select_labels = |labels| json!({"labelSelector": {"matchLabels": labels}});
        for (first, second, extra_fields, field) in [
            (
                select_names(json!(["a"])),
                select_names(json!(["b"])),
                json!({"maxConcurrency": "25%", "maxFailures": 0, "timeout": "1h30m"}),
                "",
            ),
            (select_names(json!(["a"])), json!({}), json!({}), ""),
            (
                select_labels(json!({"env": "prod", "canary": "yes"})),
                select_labels(json!({"env": "prod"})),
                json!({}),
                "",
            ),
            (
                select_labels(json!({"env": "prod"})),
                select_labels(json!({"env": "prod", "canary": "yes"})),
                json!({}),
                "clusterSelector",
            ),
            (select_names(json!(["a", "b"])), select_names(json!(["b", "c"])), json!({}), "clusterSelector"),
            (json!({}), select_names(json!(["a"])), json!({}), "clusterSelector"),
            (select_names(json!(["a"])), json!({}), json!({"name": "one"}), "name"),
            (select_names(json!(["a"])), json!({}), json!({"maxConcurrency": 0}), "maxConcurrency"),
            (select_names(json!(["a"])), json!({}), json!({"maxFailures": "101%"}), "maxFailures"),
            (select_names(json!(["a"])), json!({}), json!({"timeout": "0s"}), "timeout"),
            (select_names(json!(["a"])), json!({}), json!({"minSuccessTime": "5"}), "minSuccessTime"),
        ] {
            let mut later = json!({"name": "two", "clusterSelector": second});
            for (name, value) in extra_fields.as_object().unwrap() {
                later[name] = value.clone();
            }
            let mut errors = FieldErrors::default();
            errors.validate_rollout_strategy(
                &from_value(json!({"staged": {"stages": [{"name": "one", "clusterSelector": first}, later]}})).unwrap(),
            );
            assert_eq!(
                errors.0.iter().filter_map(|error| error.field.rsplit('.').next()).collect::<String>(),
                field,
                "{later}"
            );
        }
    }

    #[test]
    fn only_user_fields_can_be_ignored() {
        for (pointer, is_allowed) in [
            ("/spec/replicas", true),
            ("/data", true),
            ("/metadata/labels/a~1b", true),
            ("/metadata/labels", false),
            ("/metadata/annotations/regatta.io~1stamp", false),
            ("spec.replicas", false),
            ("/spec/ports/0", false),
            ("/", false),
            ("", false),
        ] {
            let mut errors = FieldErrors::default();
            errors
                .validate_drift_policy(&DriftPolicy { ignored_paths: vec![pointer.into()], ..DriftPolicy::default() });
            assert_eq!(errors.0.is_empty(), is_allowed, "{pointer}");
        }
    }
}
