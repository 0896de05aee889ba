//! Validation of the resource selectors in propagation and override policies.

use super::FieldErrors;
use crate::{
    names,
    policy::{ANY, ResourceSelector, SelectorExclusion},
    split_api_version,
};

impl FieldErrors {
    /// `policy_namespace` is empty for the cluster-scoped counterpart of `policy_kind`.
    pub(super) fn validate_selectors(
        &mut self,
        selectors: &[ResourceSelector],
        policy_namespace: &str,
        policy_kind: &str,
    ) {
        for (index, selector) in selectors.iter().enumerate() {
            let path = format!("spec.resourceSelectors[{index}]");
            self.validate_type_meta(&path, &selector.api_version, &selector.kind, true);
            self.reject_if(
                !policy_namespace.is_empty() && selector.get_namespace().is_some_and(|other| other != policy_namespace),
                format_args!("{path}.namespace"),
                format_args!(
                    "this policy selects only in its own namespace, {policy_namespace}; \
                     remove the field, or use a Cluster{policy_kind}"
                ),
            );
            if let Some(labels) = &selector.label_selector {
                self.validate_label_selector(&format!("{path}.labelSelector"), labels);
            }
            for (index, exclusion) in selector.exclude.iter().enumerate() {
                let path = format!("{path}.exclude[{index}]");
                let (api_version, kind) = (exclusion.api_version.as_deref(), exclusion.kind.as_deref());
                self.validate_type_meta(&path, api_version.unwrap_or(ANY), kind.unwrap_or(ANY), true);
                let detail = "would exclude everything; give an apiVersion, kind, namespace, name or labelSelector";
                self.reject_if(*exclusion == SelectorExclusion::default(), &path, detail);
                if let Some(labels) = &exclusion.label_selector {
                    self.validate_label_selector(&format!("{path}.labelSelector"), labels);
                }
            }
        }
    }

    pub(super) fn validate_type_meta(&mut self, path: &str, api_version: &str, kind: &str, allow_wildcard: bool) {
        let (group, version) = split_api_version(api_version);
        let is_version = names::is_dns_label(version) && (!api_version.contains('/') || names::is_dns_subdomain(group));
        for (field, value, is_valid, example) in [
            ("apiVersion", api_version, is_version, "v1 or apps/v1"),
            ("kind", kind, names::is_dns_label(&kind.to_lowercase()), "Deployment"),
        ] {
            let wildcard_hint = if allow_wildcard { ", or '*' for all" } else { "" };
            self.reject_if(
                !(is_valid || allow_wildcard && value == ANY),
                format_args!("{path}.{field}"),
                format_args!("write the {field} of the objects, such as {example}{wildcard_hint}"),
            );
        }
    }
}
