//! Computes a plan from files, without a hub.

use super::{PlanOptions, PlanResult, insert_object, simulate_admission, simulate_writes};
use crate::{
    manifests::{DefaultNamespace, FileOptions, Manifest, PARSER_STACK_BYTES},
    resource_args::{self, KnownKinds},
};
use anyhow::{bail, ensure};
use regatta_planner::{
    dry_run::DryRunResult, indexed_snapshot::IndexedSnapshot, selector_diagnostics::compute_similarity,
    snapshot::Snapshot,
};
use regatta_propagation::object_key::ObjectKey;
use serde_json::json;
use std::collections::HashMap;

/// Defaults a Cluster manifest to Push mode and Ready, so that it needs only a name.
fn apply_cluster_defaults(manifest: &mut Manifest) {
    if manifest.kind().as_pair() == ("cluster.karmada.io", "Cluster") {
        let ready = json!({"type": "Ready", "status": "True", "reason": "Assumed", "message": "", "lastTransitionTime": "1970-01-01T00:00:00Z"});
        let mut defaulted = json!({"spec": {"syncMode": "Push"}, "status": {"conditions": [ready]}});
        json_patch::merge(&mut defaulted, &manifest.object);
        manifest.object = defaulted;
    }
}

/// Fails if an object, or a selector in it, names a kind that no hub with these CRDs serves.
fn validate_kinds(known_kinds: &KnownKinds, manifest: &Manifest) -> anyhow::Result<()> {
    if let Some(error) = known_kinds.check_kind(manifest.api_version(), &manifest.kind().kind) {
        bail!("{}: {error}", manifest.location);
    }
    if let Some(error) = known_kinds.check_selectors(manifest).first() {
        bail!("{}: {}: {error}", manifest.location, manifest.key());
    }
    Ok(())
}

/// Validates `base` and `manifests`, and returns the objects of `base` that a hub can store. An error in a base object
/// is ignored if `manifests` has one of the same name. Otherwise the change that corrects it could not be planned.
fn validate_all_kinds<'a>(
    known_kinds: &KnownKinds,
    base: &'a [Manifest],
    manifests: &[Manifest],
) -> anyhow::Result<Vec<&'a Manifest>> {
    for manifest in manifests {
        validate_kinds(known_kinds, manifest)?;
    }
    let mut valid_objects = Vec::new();
    for manifest in base {
        if let Err(error) = validate_kinds(known_kinds, manifest) {
            let key = manifest.key();
            let is_correction = |other: ObjectKey| {
                other.name == key.name && compute_similarity(&other.kind.kind, &key.kind.kind) >= 0.8
            };
            if !manifests.iter().map(Manifest::key).any(is_correction) {
                return Err(error);
            }
        }
        if known_kinds.check_kind(manifest.api_version(), &manifest.kind().kind).is_none() {
            valid_objects.push(manifest);
        }
    }
    Ok(valid_objects)
}

pub async fn compute_plan(options: &PlanOptions) -> anyhow::Result<PlanResult> {
    let base = FileOptions { paths: options.base.clone(), recursive: options.files.recursive };
    let base = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn(move || base.read_manifests())?;
    let manifests = options.files.read_manifests()?;
    let mut all_manifests = base.join().map_err(|_| anyhow::anyhow!("cannot read --base"))??;
    let base_count = all_manifests.len();
    let namespace = DefaultNamespace::new(options.namespace.as_ref(), "default");
    all_manifests.extend(manifests);
    for manifest in &mut all_manifests {
        apply_cluster_defaults(manifest);
    }
    resource_args::resolve_namespaces(&mut all_manifests, None, &namespace)?;
    let (base, manifests) = all_manifests.split_at(base_count);
    let known_kinds = KnownKinds::from_built_in_kinds(&all_manifests);
    let base = validate_all_kinds(&known_kinds, base, manifests)?;

    let mut snapshot = Snapshot::default();
    let mut existing_objects = HashMap::new();
    snapshot.served_versions = known_kinds.list_served_versions().into();
    for manifest in base {
        // An object that was exported from a hub keeps its UID, which its bindings refer to.
        let has_uid = manifest.object["metadata"]["uid"].is_string();
        let object = simulate_admission(manifest, has_uid.then_some(&manifest.object))?;
        insert_object(&mut snapshot, manifest, &object)?;
        existing_objects.insert(manifest.key(), (manifest, object));
    }
    let mut before = IndexedSnapshot::new(snapshot, None);
    let mut bindings = DryRunResult::new(&IndexedSnapshot::new(Snapshot::default(), None), &before).await.bindings;
    bindings.append(&mut before.snapshot.bindings);
    before.snapshot.bindings = bindings;

    let mut snapshot = before.snapshot.clone();
    let mut written = Vec::new();
    for manifest in manifests {
        let previous = existing_objects.get(&manifest.key());
        if previous.is_none_or(|(previous, _)| previous.object != manifest.object) {
            written.push((manifest, simulate_admission(manifest, previous.map(|(_, object)| object))?));
        }
    }
    simulate_writes(&mut snapshot, written)?;
    ensure!(!snapshot.clusters.is_empty(), "--offline needs the fleet too: add Clusters to the files or to --base");
    let after = IndexedSnapshot::new(snapshot, None);
    Ok(PlanResult { dry_run: DryRunResult::new(&before, &after).await, before, after })
}
