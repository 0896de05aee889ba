//! Finds the volume claims of workloads, so that a command can warn when one moves to a cluster without its data.

use crate::{hub_options::HubOptions, snapshot_loader::SnapshotLoader};
use regatta_crds::binding::Binding;
use regatta_propagation::{kinds::pod_spec, member_object::data_retention, object_key::ObjectKey};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

/// Returns the claim names of each of `bindings` that has any. Warns if a kind's templates cannot be listed.
pub async fn list_volume_claims(
    options: &HubOptions,
    bindings: &[&Arc<Binding>],
) -> anyhow::Result<BTreeMap<ObjectKey, BTreeSet<String>>> {
    let mut claims_by_template = BTreeMap::new();
    let has_pods = |binding: &Binding| {
        binding.spec.is_workload() || pod_spec::get_pod_spec_pointer(&ObjectKey::from_binding(binding).kind).is_some()
    };
    let workloads: Vec<_> = bindings
        .iter()
        .filter(|binding| has_pods(binding))
        .map(|binding| (ObjectKey::from_binding(binding), *binding))
        .collect();
    if workloads.is_empty() {
        return Ok(claims_by_template);
    }
    let mut loader = SnapshotLoader::open(options).await?;
    loader.load_kinds(workloads.iter().map(|(key, _)| (key.kind.clone(), key.namespace.clone()))).await?;
    for error in &loader.list_errors {
        eprintln!("warning: it is unknown which workloads leave data behind: {error}");
    }
    for (key, binding) in workloads {
        let Some(template) = loader.snapshot.templates.get(&key) else { continue };
        let claims = data_retention::list_claims(template, binding);
        if !claims.is_empty() {
            claims_by_template.insert(key, claims);
        }
    }
    Ok(claims_by_template)
}
