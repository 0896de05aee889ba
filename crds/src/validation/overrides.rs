//! Validation of OverridePolicies and ClusterOverridePolicies.

use super::{FieldError, FieldErrors};
use crate::{
    overrides::{Operator, Override, Overriders},
    split_api_version, well_known,
};

/// Validates a defaulted `policy`. `old` is the existing object on an update.
pub fn validate_override(policy: &Override, old: Option<&Override>) -> Vec<FieldError> {
    let mut errors = FieldErrors::default();
    let spec = &policy.spec;
    if old.is_some_and(|old| old.spec == *spec) {
        return errors.0;
    }
    let namespace = policy.metadata.namespace.as_deref().unwrap_or_default();
    errors.validate_selectors(&spec.resource_selectors, namespace, "OverridePolicy");
    for (index, selector) in spec.resource_selectors.iter().enumerate() {
        errors.reject_if(
            !namespace.is_empty() && split_api_version(&selector.api_version).0 == well_known::RBAC_GROUP,
            format_args!("spec.resourceSelectors[{index}]"),
            "an OverridePolicy cannot change RBAC objects, as that could grant any permission; use a \
             ClusterOverridePolicy",
        );
    }
    // Karmada's typed clients always send `overriders: {}`.
    let has_single_rule =
        spec.target_cluster.is_some() || spec.overriders.iter().any(|overriders| *overriders != Overriders::default());
    errors.reject_if(
        has_single_rule && !spec.override_rules.is_empty(),
        "spec.overrideRules",
        "cannot be used together with spec.targetCluster or spec.overriders; move those into a rule",
    );
    for (path, clusters, overriders) in spec.iter_rules_with_paths() {
        if let Some(clusters) = clusters {
            errors.validate_affinity(&format!("{path}.targetCluster"), clusters);
        }
        let path = format!("{path}.overriders");
        match overriders.substitute_placeholders(|_| Some("x".into())) {
            Ok(sample) => errors.validate_overriders(&path, sample.as_ref().unwrap_or(overriders)),
            Err(error) => errors.reject_if(true, path, error),
        }
    }
    errors.0
}

impl FieldErrors {
    fn validate_overriders(&mut self, path: &str, overriders: &Overriders) {
        for (index, image) in overriders.image_overrider.iter().enumerate() {
            if let Some(predicate) = &image.predicate {
                self.validate_json_pointer(&format!("{path}.imageOverrider[{index}].predicate.path"), &predicate.path);
            }
        }
        for (index, variable) in overriders.env_overrider.iter().enumerate() {
            let path = format!("{path}.envOverrider[{index}]");
            let is_name = !variable.name.is_empty() && !variable.name.contains('=');
            self.reject_if(!is_name, format_args!("{path}.name"), "give the variable's name, without '='");
            let source_count = variable.value.iter().len() + variable.value_from.iter().len();
            let is_removal = variable.operator == Operator::Remove;
            self.reject_if(is_removal && source_count > 0, &path, "remove takes no value or valueFrom");
            self.reject_if(!is_removal && source_count != 1, &path, "give either value or valueFrom");
        }
        for (field, list, managed_keys) in [
            ("labelsOverrider", &overriders.labels_overrider, &well_known::MEMBER_OBJECT_LABELS[..]),
            ("annotationsOverrider", &overriders.annotations_overrider, &well_known::MEMBER_OBJECT_ANNOTATIONS[..]),
        ] {
            for (index, overrider) in list.iter().enumerate() {
                let path = format!("{path}.{field}[{index}].value");
                for (key, value) in &overrider.value {
                    self.reject_if(
                        managed_keys.contains(&key.as_str()),
                        &path,
                        format_args!("{key} is reserved for Regatta; remove it"),
                    );
                    if field == "labelsOverrider" {
                        self.validate_label_key(&path, key);
                        self.validate_label_value(format_args!("{path}[{key}]"), value);
                    } else {
                        self.validate_label_key(&path, &key.to_lowercase());
                    }
                }
            }
        }
        for (index, field) in overriders.field_overrider.iter().enumerate() {
            let path = format!("{path}.fieldOverrider[{index}]");
            self.validate_json_pointer(&format!("{path}.fieldPath"), &field.field_path);
            self.reject_if(field.json.is_empty() == field.yaml.is_empty(), &path, "give either json or yaml");
            for (format, patches) in [("json", &field.json), ("yaml", &field.yaml)] {
                for (index, patch) in patches.iter().enumerate() {
                    let path = format!("{path}.{format}[{index}]");
                    self.validate_json_pointer(&format!("{path}.subPath"), &patch.sub_path);
                    let is_removal = patch.operator == Operator::Remove;
                    let detail = if is_removal { "remove takes no value" } else { "add and replace need a value" };
                    self.reject_if(is_removal == patch.value.is_some(), format_args!("{path}.value"), detail);
                }
            }
        }
        for (index, patch) in overriders.plaintext.iter().enumerate() {
            let path = format!("{path}.plaintext[{index}].path");
            self.validate_json_pointer(&path, &patch.path);
            self.reject_if(
                ["/apiVersion", "/kind", "/metadata/name", "/metadata/namespace"].contains(&patch.path.as_str()),
                &path,
                "a copy keeps its template's apiVersion, kind, namespace and name; make another template instead",
            );
        }
    }

    fn validate_json_pointer(&mut self, field: &str, pointer: &str) {
        let has_valid_escapes = pointer.split('~').skip(1).all(|rest| rest.starts_with(['0', '1']));
        self.reject_if(
            !(pointer.is_empty() || pointer.starts_with('/')) || !has_valid_escapes,
            field,
            format_args!(
                "{pointer:?} is not a JSON pointer; start with '/', and write '~' in a key as ~0 and '/' as ~1"
            ),
        );
    }
}
