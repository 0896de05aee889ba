//! Validation of Clusters, ResourceRegistries and ClusterTaintPolicies.

use super::{FieldError, FieldErrors};
use crate::{
    cluster::{Cluster, ClusterSpec, ResourceModel},
    names,
    quantity::Quantity,
    taint::{Taint, TaintEffect, as_str_or_empty},
    taint_policy::ClusterTaintPolicy,
};
use std::collections::HashSet;
use url::Url;

pub fn validate_cluster_name(name: &str) -> Result<(), FieldError> {
    if name.len() <= 48 && names::is_dns_label(name) {
        return Ok(());
    }
    let detail = format!("{name:?} is not a valid cluster name; use up to 48 lower-case letters, digits or inner '-'");
    Err(FieldError { field: "metadata.name".into(), detail })
}

/// Validates a defaulted `cluster`. `old` is the existing object on an update.
pub fn validate_cluster(cluster: &Cluster, old: Option<&Cluster>) -> Vec<FieldError> {
    let spec = &cluster.spec;
    if old.is_some_and(|old| old.spec == *spec) {
        return Vec::new();
    }
    let mut errors = FieldErrors::default();
    if let Err(error) = validate_cluster_name(as_str_or_empty(&cluster.metadata.name)) {
        errors.0.push(error);
    }
    errors.reject_unsupported_if(spec.sync_mode == "Pull", "spec.syncMode", "use Push");
    errors.reject_if(!matches!(spec.sync_mode.as_str(), "Push" | "Pull"), "spec.syncMode", "use Push");
    errors.validate_connection(spec);
    for (field, value) in [("spec.provider", &spec.provider), ("spec.region", &spec.region), ("spec.zone", &spec.zone)]
    {
        errors.validate_label_value(field, as_str_or_empty(value));
    }
    for zone in &spec.zones {
        errors.validate_label_value("spec.zones", zone);
    }
    errors.reject_if(!as_str_or_empty(&spec.zone).is_empty() && !spec.zones.is_empty(), "spec.zone", "set zones only");
    errors.validate_taints(&spec.taints);
    errors.validate_resource_models(&spec.resource_models);
    errors.0
}

pub fn validate_registry(registry: &crate::search::ResourceRegistry) -> Vec<FieldError> {
    let mut errors = FieldErrors::default();
    let spec = &registry.spec;
    errors.validate_affinity("spec.targetCluster", &spec.target_cluster);
    for (index, kind) in spec.resource_selectors.iter().enumerate() {
        let path = format!("spec.resourceSelectors[{index}]");
        let is_exact = [&kind.api_version, &kind.kind].iter().all(|value| !value.is_empty() && !value.contains('*'));
        errors.reject_if(!is_exact, &path, "name one apiVersion and one kind");
        let is_namespace = kind.namespace.is_empty() || crate::names::is_dns_label(&kind.namespace);
        errors.reject_if(!is_namespace, format_args!("{path}.namespace"), "name one namespace, or leave it out");
    }
    let has_store = spec.backend_store.as_ref().is_some_and(|store| store.open_search.is_some());
    errors.reject_if(has_store, "spec.backendStore.openSearch", "is not supported; remove it to cache in memory");
    errors.0
}

pub fn validate_taint_policy(policy: &ClusterTaintPolicy) -> Vec<FieldError> {
    let mut errors = FieldErrors::default();
    if let Some(clusters) = &policy.spec.target_clusters {
        errors.validate_affinity("spec.targetClusters", clusters);
    }
    let taints: Vec<_> = policy.spec.taints.iter().map(|taint| taint.to_taint(jiff::Timestamp::UNIX_EPOCH)).collect();
    errors.validate_taints(&taints);
    errors.0
}

impl FieldErrors {
    fn validate_taints(&mut self, taints: &[Taint]) {
        let mut seen = HashSet::new();
        for (index, taint) in taints.iter().enumerate() {
            let path = format!("spec.taints[{index}]");
            self.validate_label_key(format_args!("{path}.key"), &taint.key);
            self.validate_label_value(format_args!("{path}.value"), as_str_or_empty(&taint.value));
            let is_preference = taint.effect == TaintEffect::PreferNoSchedule;
            self.reject_if(is_preference, format_args!("{path}.effect"), "use NoSchedule or NoExecute");
            let is_duplicate = !seen.insert((&taint.key, taint.effect.as_str()));
            self.reject_if(is_duplicate, path, "repeats the key and effect of an earlier taint; keep one");
        }
    }

    // Error messages never include a URL, since it can contain a password.
    fn validate_connection(&mut self, spec: &ClusterSpec) {
        let parse_url = |input: &str, schemes: &[&str]| {
            Url::parse(input).ok().filter(|url| url.has_host() && schemes.contains(&url.scheme()))
        };
        let endpoint = as_str_or_empty(&spec.api_endpoint);
        let proxy = as_str_or_empty(&spec.proxy_url);

        self.reject_if(
            !endpoint.is_empty()
                && !parse_url(endpoint, &["https", "http"])
                    .is_some_and(|url| super::has_no_credentials_query_or_fragment(&url)),
            "spec.apiEndpoint",
            "write a URL like https://host:6443, with no user, query or fragment",
        );
        self.reject_if(
            !proxy.is_empty() && parse_url(proxy, &["http", "https", "socks5"]).is_none(),
            "spec.proxyURL",
            "write a URL that starts with http://, https:// or socks5://",
        );
        self.reject_if(
            !spec.proxy_header.is_empty() && parse_url(proxy, &["http", "https"]).is_none(),
            "spec.proxyHeader",
            "it needs a proxyURL that starts with http:// or https://",
        );
        for (name, value) in &spec.proxy_header {
            let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte));
            self.reject_if(
                name.is_empty() || !is_name || value.chars().any(char::is_control),
                "spec.proxyHeader",
                format!("{name:?} is not an HTTP header's name, or its value contains a control character"),
            );
        }
        for (field, secret) in
            [("spec.secretRef", &spec.secret_ref), ("spec.impersonatorSecretRef", &spec.impersonator_secret_ref)]
        {
            let Some(secret) = secret else { continue };
            let is_valid_reference = names::is_dns_label(&secret.namespace) && names::is_dns_subdomain(&secret.name);
            self.reject_if(!is_valid_reference, field, "give the namespace and name of a Secret on the hub");
        }
    }

    fn validate_resource_models(&mut self, models: &[ResourceModel]) {
        let mut sorted_models: Vec<_> = models.iter().enumerate().collect();
        sorted_models.sort_by_key(|(_, model)| model.grade);
        let top_index = sorted_models.last().map(|(index, _)| *index);
        let mut previous: Option<&ResourceModel> = None;
        for (index, model) in sorted_models {
            let path = format!("spec.resourceModels[{index}]");
            self.reject_if(
                previous.is_some_and(|previous| previous.grade == model.grade),
                &path,
                "repeats a grade; keep one",
            );
            let collect_resource_names =
                |model: &ResourceModel| model.ranges.iter().map(|range| range.name.clone()).collect::<Vec<_>>();
            let differs =
                previous.is_some_and(|previous| collect_resource_names(previous) != collect_resource_names(model));
            self.reject_if(differs, &path, "list the same resources, in the same order, in every grade");
            for (position, range) in model.ranges.iter().enumerate() {
                let path = format!("{path}.ranges[{position}]");
                let is_known_resource =
                    matches!(range.name.as_str(), "cpu" | "memory" | "storage" | "ephemeral-storage");
                self.reject_if(
                    !is_known_resource,
                    format_args!("{path}.name"),
                    "use cpu, memory, storage or ephemeral-storage",
                );
                let start = previous
                    .and_then(|previous| previous.ranges.get(position))
                    .map_or(Quantity::ZERO, |previous| previous.max);
                self.reject_if(
                    range.min != start,
                    format_args!("{path}.min"),
                    format_args!("use {start}, to leave no gap"),
                );
                self.reject_if(range.max <= range.min, format_args!("{path}.max"), "use more than min");
                let has_valid_max = top_index != Some(index) || range.max == Quantity::MAX;
                self.reject_if(
                    !has_valid_max,
                    format_args!("{path}.max"),
                    format_args!("use {} in the top grade", Quantity::MAX),
                );
            }
            previous = Some(model);
        }
    }
}
