//! Parses a stored override policy. An unreadable policy is not skipped: rendering fails for the objects in its scope.

use crate::{json, limits::Size};
use regatta_crds::{
    overrides::{Override, OverrideRule, OverrideSpec, Overriders},
    placement::ClusterAffinity,
    policy::ResourceSelector,
};
use serde::Deserialize;
use serde_json::value::RawValue;

/// The fields of an override spec that select templates and clusters.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Scope {
    resource_selectors: Vec<ResourceSelector>,
    override_rules: Vec<RuleScope>,
    target_cluster: Option<ClusterAffinity>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RuleScope {
    target_cluster: Option<ClusterAffinity>,
}

/// Fails only if the metadata cannot be read. An unreadable spec is reported in [`OverrideSpec::read_error`].
pub fn parse_policy(json: &str) -> serde_json::Result<Override> {
    let metadata = json::parse_metadata(json)?;
    let spec = json::parse_field::<&RawValue>(json, "spec")?.get();
    let read_error = match Size::from_json(spec).check_limits() {
        Err(exceeded) => exceeded.to_string(),
        Ok(()) => match serde_json::from_str(spec) {
            Ok(spec) => return Ok(Override { metadata, spec }),
            // The parser's message may quote a value that is meant for a Secret.
            Err(_) => "cannot be parsed".to_owned(),
        },
    };
    // If the scope is also unreadable, the default selects all templates and clusters that the policy could select.
    let mut scope: Scope = serde_json::from_str(spec).unwrap_or_default();
    if scope.override_rules.is_empty() {
        scope.override_rules.push(RuleScope { target_cluster: scope.target_cluster });
    }
    let to_rule = |RuleScope { target_cluster }| OverrideRule { target_cluster, overriders: Overriders::default() };
    let spec = OverrideSpec {
        resource_selectors: scope.resource_selectors,
        override_rules: scope.override_rules.into_iter().map(to_rule).collect(),
        read_error: Some(read_error),
        ..OverrideSpec::default()
    };
    Ok(Override { metadata, spec })
}
