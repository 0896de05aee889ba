//! `regatta apply`: runs `kubectl apply`, adding a policy for each object that propagates it to the selected clusters.

use super::plan;
use crate::{
    hub_options::HubOptions,
    kubectl,
    manifests::{FileOptions, Manifest},
    snapshot_loader::SnapshotLoader,
};
use anyhow::{bail, ensure};
use clap::Args;
use regatta_crds::{names, well_known};
use regatta_planner::indexed_snapshot::IndexedSnapshot;
use regatta_propagation::template::eligibility::{self, Eligibility};
use serde_json::{Value, json};
use std::{collections::BTreeSet, process::ExitCode};

#[derive(Args)]
#[command(mut_arg("paths", |paths| paths.required(true)))]
pub struct ApplyOptions {
    #[command(flatten)]
    files: FileOptions,
    /// Propagate the objects to these clusters, and remove them from any other that a previous apply named
    #[arg(short = 'C', long = "cluster", visible_alias = "clusters", value_name = "NAMES", value_delimiter = ',')]
    clusters: Vec<String>,
    /// Propagate the objects to every cluster, including those that join later
    #[arg(long, conflicts_with = "clusters")]
    all_clusters: bool,
    /// The namespace for objects that do not specify one [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Validate and print the result without persisting it
    #[arg(long, value_name = "WHERE", num_args = 0..=1, require_equals = true, default_missing_value = "client", value_parser = ["none", "client", "server"])]
    dry_run: Option<String>,
    /// Use server-side apply instead of client-side apply
    #[arg(long)]
    server_side: bool,
    /// With --server-side: take ownership of fields that other field managers own
    #[arg(long, requires = "server_side")]
    force_conflicts: bool,
    /// Any kubectl output format, such as yaml or name
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<String>,
    #[command(flatten)]
    hub: HubOptions,
}

pub fn build_selector(manifest: &Manifest) -> Value {
    let key = manifest.key();
    let mut selector = json!({"apiVersion": manifest.api_version(), "kind": key.kind.kind, "name": key.name});
    if !key.namespace.is_empty() {
        selector["namespace"] = key.namespace.as_str().into();
    }
    selector
}

/// Builds a policy that selects only `manifest`. Its name is deterministic, and hashed to avoid user-chosen names.
pub fn build_policy(manifest: &Manifest, mut spec: Value) -> Manifest {
    let key = manifest.key();
    // Only a ClusterPropagationPolicy can select objects in a kube-* namespace.
    let namespace = if key.namespace.starts_with("kube-") { "" } else { &key.namespace };
    let name = if namespace == key.namespace { key.name.clone() } else { format!("{}/{}", key.namespace, key.name) };
    let mut metadata = json!({"name": names::format_hashed_name(&key.kind.group, &key.kind.kind, &name, 0)});
    if !namespace.is_empty() {
        metadata["namespace"] = namespace.into();
    }
    spec["resourceSelectors"] = json!([build_selector(manifest)]);
    let object = json!({"apiVersion": "policy.karmada.io/v1alpha1", "kind": well_known::get_scope_keys(namespace).policy_kind, "metadata": metadata, "spec": spec});
    Manifest { object, location: manifest.location.clone() }
}

/// Returns one policy for each template in `manifests`. Fails if another policy would claim one of the templates.
async fn build_policies(
    loader: &mut SnapshotLoader,
    options: &ApplyOptions,
    manifests: &[Manifest],
) -> anyhow::Result<Vec<Manifest>> {
    let mut namespaces: BTreeSet<_> =
        manifests.iter().map(|manifest| manifest.key().namespace.clone()).filter(|name| !name.is_empty()).collect();
    if namespaces.is_empty() {
        namespaces.insert(loader.get_default_namespace(None).name);
    }
    loader.load_propagation_inputs(&namespaces).await?;
    let clusters = &loader.snapshot.clusters;
    for name in options.clusters.iter().filter(|name| !clusters.contains_key(*name)) {
        ensure!(clusters.is_empty() && !loader.list_errors.is_empty(), "there is no cluster {name:?}");
    }
    let placement =
        if options.all_clusters { json!({}) } else { json!({"clusterAffinity": {"clusterNames": options.clusters}}) };
    let templates: Vec<_> = manifests
        .iter()
        .filter(|manifest| !eligibility::is_hub_only(&manifest.kind()) && !manifest.kind().is_namespace())
        .collect();
    let policies: Vec<_> = templates
        .iter()
        .map(|manifest| build_policy(manifest, json!({"placement": placement, "propagateDeps": true})))
        .collect();

    let mut snapshot = loader.snapshot.clone();
    for manifest in manifests
        .iter()
        .filter(|manifest| manifest.kind().is_policy() || !eligibility::is_hub_only(&manifest.kind()))
        .chain(&policies)
    {
        // Existing objects keep their identities, which claims refer to.
        let key = manifest.key();
        let cached_policy = snapshot.policies.get(&multicluster::rest::ObjectName::new(&key.namespace, &key.name));
        let binding = snapshot.bindings.get(&key);
        let previous = match cached_policy {
            Some(cached) if key.kind.is_policy() => Some(json!({"metadata": cached.policy.metadata})),
            _ => binding.map(|binding| json!({"metadata": {"uid": binding.spec.resource.uid}})),
        };
        plan::simulate_writes(&mut snapshot, [(manifest, plan::simulate_admission(manifest, previous.as_ref())?)])?;
    }
    let indexed_snapshot = IndexedSnapshot::new(snapshot, None);
    for (manifest, policy) in templates.iter().zip(&policies) {
        let key = manifest.key();
        let policy_key = policy.key();
        let Some(template) = indexed_snapshot.snapshot.templates.get(&key) else { continue };
        let eligibility = indexed_snapshot.get_eligibility(template);
        let matches = indexed_snapshot.policies.find_matches(template);
        let winning_policy =
            indexed_snapshot.find_winning_match(template, &matches).map(|winner| &winner.owner.policy_ref);
        match (eligibility, winning_policy) {
            (Eligibility::Never(reason), _) => bail!("{}: {key} cannot be propagated: {reason}", manifest.location),
            (_, Some(claim)) if (&claim.namespace, &claim.name) != (&policy_key.namespace, &policy_key.name) => {
                bail!(
                    "{}: {claim} decides where {key} goes; edit that, and apply without choosing clusters",
                    manifest.location
                )
            }
            _ => {}
        }
    }
    Ok(policies)
}

pub async fn run(options: &ApplyOptions) -> anyhow::Result<ExitCode> {
    let mut manifests = options.files.read_manifests()?;
    let mut loader = SnapshotLoader::open(&options.hub).await?;
    loader.resolve_namespaces(&mut manifests, options.namespace.as_ref())?;
    let has_target_clusters = options.all_clusters || !options.clusters.is_empty();
    let policies =
        if has_target_clusters { build_policies(&mut loader, options, &manifests).await? } else { Vec::new() };
    // Policies are applied before their objects. Otherwise a broader policy could claim an object first.
    let (namespaces, others): (Vec<_>, Vec<_>) = manifests.iter().partition(|manifest| manifest.kind().is_namespace());
    let objects: Vec<_> = namespaces.into_iter().chain(&policies).chain(others).collect();
    let mut flags = vec![
        format!("--server-side={}", options.server_side),
        format!("--force-conflicts={}", options.force_conflicts),
    ];
    for (flag, value) in [("dry-run", &options.dry_run), ("output", &options.output)] {
        if let Some(value) = value {
            flags.push(format!("--{flag}={value}"));
        }
    }
    let result = kubectl::apply(&options.hub, &flags, &objects, kubectl::Stdout::Inherit).await?;
    eprint!("{}", result.diagnostics);
    Ok(ExitCode::from(u8::from(!result.is_success)))
}
