//! Resolves the arguments and files of `regatta wait` to object keys.

use super::{WaitCondition, WaitOptions};
use crate::resource_args::{build_key, get_preferred_api, parse_object_argument};
use anyhow::{Context, ensure};
use multicluster::{
    discovery::DiscoveryCache,
    error::ignore_status_codes,
    rest::{ApiType, ObjectName, RestClient},
};
use regatta_propagation::{
    hub_identity::HubIdentity,
    object_key::{GroupKind, ObjectKey},
    policy::claim::{self, CachedPolicy, PolicyIndex},
    policy::selector_index::HasResourceSelectors,
    template::Template,
    template::eligibility,
};
use serde_json::json;
use std::{collections::BTreeSet, sync::Arc};

/// Parses a template with an empty hub identity, so its keyed hash must not be compared with the hub's hashes.
pub fn parse_template(json: &str, api: &ApiType) -> serde_json::Result<Template> {
    Template::parse(json, &api.api_version(), &api.kind, &HubIdentity::new(String::new(), b""), None)
}

/// Returns the templates that `policy` selects, regardless of which policy has claimed them.
async fn list_selected_templates(
    hub: &RestClient,
    discovery: &DiscoveryCache,
    policy: &ObjectKey,
    wait_condition: WaitCondition,
) -> anyhow::Result<Vec<ObjectKey>> {
    let path =
        get_preferred_api(discovery, &policy.kind)?.object_path(&ObjectName::new(&policy.namespace, &policy.name));
    let cached_policy =
        Arc::new(CachedPolicy::parse(&hub.get(&path).await.with_context(|| format!("cannot read {policy}"))?, None)?);
    let mut index = PolicyIndex::default();
    let mut selected = Vec::new();
    index.insert(&cached_policy);
    for api in discovery.stored_kinds() {
        let kind = GroupKind::new(&api.group, &api.kind);
        let scopes = cached_policy
            .iter_scopes()
            .filter(|scope| scope.kind.matches_kind(&kind) && !eligibility::is_hub_only(&kind));
        let namespaces: BTreeSet<_> = scopes
            .map(|scope| scope.namespace.clone())
            .filter(|namespace| api.namespaced || namespace.is_empty())
            .collect();
        for namespace in namespaces {
            // The policy's status covers the kinds that the user may not list, except for the completion of Jobs.
            let ignored_codes: &[u16] =
                if wait_condition == WaitCondition::Ready && kind.is_job() { &[] } else { &[403] };
            let list_result =
                ignore_status_codes(hub.list_metadata(&api.collection_path(&namespace)).await, ignored_codes);
            for metadata in
                list_result.with_context(|| format!("cannot list the {} of {policy}", api.plural))?.unwrap_or_default()
            {
                let template = parse_template(&json!({"metadata": metadata}).to_string(), api)?;
                let is_propagated = claim::select_policy(
                    &index.find_matches(&template),
                    eligibility::get_eligibility(&template, false),
                    None,
                )
                .is_some();
                if is_propagated && !template.terminating {
                    selected.push(template.key);
                }
            }
        }
    }
    Ok(selected)
}

pub async fn resolve_targets(
    hub: &RestClient,
    options: &WaitOptions,
) -> anyhow::Result<(DiscoveryCache, Vec<ObjectKey>)> {
    let manifests = options.files.read_manifests()?;
    let discovery = DiscoveryCache::default().fetch_updated(hub).await.context("cannot reach the hub")?;
    let default_namespace = options.namespace.as_deref().unwrap_or(hub.client().default_namespace());
    let mut keys = BTreeSet::new();
    for argument in &options.objects {
        let key = parse_object_argument(&discovery, argument, default_namespace)?;
        ensure!(
            key.kind.is_policy() || !eligibility::is_hub_only(&key.kind),
            "{key}: {}",
            eligibility::HUB_ONLY_KIND_MESSAGE
        );
        keys.insert(key);
    }
    for manifest in manifests {
        let key = manifest.key();
        let kind = &key.kind;
        let name = &key.name;
        let namespace = if key.namespace.is_empty() { default_namespace } else { &key.namespace };
        match get_preferred_api(&discovery, kind) {
            _ if eligibility::is_hub_only(kind) && !kind.is_policy() => {}
            Ok(api) => {
                keys.insert(build_key(api, namespace, name));
            }
            // The CRD has been deleted, so the kind's scope is unknown. Both scopes are checked.
            Err(_) if options.wait_condition == WaitCondition::Delete => {
                keys.extend(["", namespace].map(|namespace| ObjectKey::new(kind.clone(), namespace, name)))
            }
            Err(error) => return Err(error.context(manifest.location)),
        }
    }
    for policy in
        keys.clone().iter().filter(|key| key.kind.is_policy() && options.wait_condition != WaitCondition::Delete)
    {
        let selected = list_selected_templates(hub, &discovery, policy, options.wait_condition).await?;
        ensure!(!selected.is_empty() || options.objects.is_empty(), "{policy} selects nothing that is on the hub");
        keys.extend(selected);
    }
    Ok((discovery, keys.into_iter().collect()))
}
