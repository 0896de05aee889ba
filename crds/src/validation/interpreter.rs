//! Validation of interpreter customizations and webhooks. The caller supplies the Lua compiler.

use super::{FieldError, FieldErrors};
use crate::{
    interpreter::{Operation, ResourceInterpreterCustomization as Customization, WebhookConfiguration},
    names,
};
use std::collections::HashSet;
use std::fmt::Display;
use url::Url;

/// `others` are the existing customizations on the hub. `compile` returns a script's syntax error.
pub fn validate_customization<E: Display>(
    customization: &Customization,
    others: &[Customization],
    compile: impl Fn(&str) -> Result<(), E>,
) -> Vec<FieldError> {
    let mut errors = FieldErrors::default();
    let spec = &customization.spec;
    errors.validate_type_meta("spec.target", &spec.target.api_version, &spec.target.kind, false);
    for (operation, script) in spec.customizations.iter() {
        let path = format!("spec.customizations.{}", operation.get_script_names().0);
        if let Err(error) = compile(script) {
            errors.reject_if(true, format_args!("{path}.luaScript"), format_args!("does not compile: {error}"));
        }
        let is_conflicting = |other: &&Customization| {
            other.metadata.name != customization.metadata.name
                && other.spec.target == spec.target
                && other.spec.customizations.iter().any(|(other_operation, _)| other_operation == operation)
        };
        // Dependency scripts do not conflict, because their results are merged.
        if operation != Operation::InterpretDependency
            && let Some(conflicting) = others.iter().find(is_conflicting)
        {
            let conflicting = conflicting.metadata.name.as_deref().unwrap_or_default();
            errors.reject_if(true, path, format_args!("{conflicting} already has one for this kind; keep one of them"));
        }
    }
    errors.0
}

pub fn validate_webhooks(configuration: &WebhookConfiguration) -> Vec<FieldError> {
    let mut errors = FieldErrors::default();
    let mut used_names = HashSet::new();
    for (index, webhook) in configuration.webhooks.iter().enumerate() {
        let path = format!("webhooks[{index}]");
        let client = &webhook.client_config;
        let is_new_name = names::is_dns_subdomain(&webhook.name) && used_names.insert(&webhook.name);
        errors.reject_if(
            !is_new_name,
            format_args!("{path}.name"),
            "give each its own name, such as widgets.example.com",
        );
        let is_valid_timeout = webhook.timeout_seconds.is_none_or(|seconds| (1..=30).contains(&seconds));
        errors.reject_if(!is_valid_timeout, format_args!("{path}.timeoutSeconds"), "use 1 to 30");
        let has_supported_version = webhook.interpreter_context_versions.iter().any(|version| version == "v1alpha1");
        errors.reject_if(!has_supported_version, format_args!("{path}.interpreterContextVersions"), "include v1alpha1");
        let client_path = format!("{path}.clientConfig");
        errors.reject_if(client.url.is_some() == client.service.is_some(), &client_path, "give either url or service");
        let is_valid_url = |url: Url| url.scheme() == "https" && super::has_no_credentials_query_or_fragment(&url);
        errors.reject_if(
            client.url.as_ref().is_some_and(|url| !Url::parse(url).is_ok_and(is_valid_url)),
            format_args!("{client_path}.url"),
            "write a URL like https://host:8443/path, with no user, query or fragment",
        );
        if let Some(service) = &client.service {
            let is_named = names::is_dns_label(&service.namespace) && names::is_dns_label(&service.name);
            let path = format!("{client_path}.service");
            errors.reject_if(!is_named, &path, "give the namespace and name of a Service");
            let is_port = service.port.is_none_or(|port| (1..=65535).contains(&port));
            errors.reject_if(!is_port, format_args!("{path}.port"), "use 1 to 65535");
            let is_path = service.path.as_ref().is_none_or(|path| path.is_empty() || path.starts_with('/'));
            errors.reject_if(!is_path, format_args!("{path}.path"), "start it with '/'");
        }
        for (index, rule) in webhook.rules.iter().enumerate() {
            let path = format!("{path}.rules[{index}]");
            for (field, list) in [
                ("operations", &rule.operations),
                ("apiGroups", &rule.api_groups),
                ("apiVersions", &rule.api_versions),
                ("kinds", &rule.kinds),
            ] {
                errors.reject_if(list.is_empty(), format_args!("{path}.{field}"), "give at least one, or '*'");
            }
            // Karmada accepts the Prune operation too, and also never calls it.
            let is_known = |name: &String| {
                name == "*" || name == "Prune" || Operation::ALL.iter().any(|operation| operation.to_string() == *name)
            };
            errors.reject_if(
                !rule.operations.iter().all(is_known),
                format_args!("{path}.operations"),
                format_args!("use '*' or some of {:?}", Operation::ALL),
            );
        }
    }
    errors.0
}
