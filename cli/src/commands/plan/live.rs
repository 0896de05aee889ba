//! Computes a plan against a live hub, using server-side dry runs to obtain each resulting object.

use super::{
    PlanOptions, PlanResult,
    client_side_apply::{self, LAST_APPLIED_ANNOTATION},
    insert_object, simulate_admission, simulate_writes,
};
use crate::{
    kubectl,
    manifests::Manifest,
    resource_args::{self, KnownKinds, find_api},
    snapshot_loader::SnapshotLoader,
};
use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use multicluster::{
    error::{get_status_code, server_messages},
    rest::{ObjectName, parse_response},
};
use regatta_crds::well_known;
use regatta_planner::{
    dry_run::DryRunResult,
    indexed_snapshot::{IndexedSnapshot, get_priority_class_kind},
    snapshot::Snapshot,
};
use regatta_propagation::{object_key::ObjectKey, template::eligibility};
use serde_json::{Value, json};
use std::collections::{BTreeSet, HashMap};

/// Returns `object` without its status and the metadata that changes on every write.
fn strip_volatile_fields(object: &Value) -> Value {
    let mut object = object.clone();
    let volatile_metadata = json!({"managedFields": null, "resourceVersion": null, "generation": null, "annotations": {LAST_APPLIED_ANNOTATION: null}});
    json_patch::merge(&mut object, &json!({"metadata": volatile_metadata, "status": null}));
    object
}

/// Reads the current hub object of each of `manifests`.
async fn read_existing_objects(
    loader: &SnapshotLoader,
    manifests: &[Manifest],
) -> anyhow::Result<HashMap<ObjectKey, Value>> {
    let mut groups = HashMap::<_, BTreeSet<ObjectKey>>::new();
    for (key, manifest) in manifests.iter().map(|manifest| (manifest.key(), manifest)) {
        if let Some(api) = find_api(&loader.discovery, &key.kind, manifest.api_version()) {
            groups.entry((api, key.namespace.clone())).or_default().insert(key);
        }
    }
    let read_group = async |((api, namespace), keys): ((&multicluster::rest::ApiType, String), BTreeSet<ObjectKey>)| {
        let mut live_objects = Vec::<Value>::new();
        match keys.first().filter(|_| keys.len() == 1) {
            Some(single_key) => live_objects.extend(
                loader.hub.get_opt::<Value>(&api.object_path(&ObjectName::new(&namespace, &single_key.name))).await?,
            ),
            None => live_objects = loader.hub.list_all(&api.collection_path(&namespace)).await?,
        }
        let keyed_objects = live_objects.into_iter().map(|mut object| {
            object["apiVersion"] = api.api_version().into();
            object["kind"] = api.kind.as_str().into();
            (resource_args::build_key(api, &namespace, object["metadata"]["name"].as_str().unwrap_or_default()), object)
        });
        anyhow::Ok(keyed_objects.filter(|(key, _)| keys.contains(key)).collect::<Vec<_>>())
    };
    Ok(stream::iter(groups).map(read_group).buffer_unordered(16).try_concat().await?.into_iter().collect())
}

/// Dry-runs the creation of `manifest`. Admission is simulated if the same files create its namespace or CRD.
async fn dry_run_create(
    loader: &SnapshotLoader,
    manifest: &Manifest,
    new_keys: &BTreeSet<ObjectKey>,
) -> anyhow::Result<Value> {
    let key = manifest.key();
    let api = find_api(&loader.discovery, &key.kind, manifest.api_version())
        .filter(|_| !new_keys.contains(&ObjectKey::from_namespace_name(&key.namespace)));
    let Some(api) = api else { return simulate_admission(manifest, None) };
    let mut object = manifest.object.clone();
    object["metadata"]["resourceVersion"] = Value::Null;
    let path = format!("{}?dryRun=All&fieldValidation=Strict", api.collection_path(&key.namespace));
    match loader.hub.create(&path, &object).await {
        // For a user without all permissions, the dry run of a binding to a role that does not exist yet fails too.
        Err(error)
            if get_status_code(&error) == Some(404)
                && key.kind.group == well_known::RBAC_GROUP
                && new_keys.len() > 1 =>
        {
            simulate_admission(manifest, None)
        }
        response => Ok(parse_response(
            &response.with_context(|| format!("{}: the hub would reject {key}", manifest.location))?,
        )?),
    }
}

/// Dry-runs `manifests` with kubectl, since only kubectl can compute its exact three-way merge.
async fn dry_run_with_kubectl(options: &PlanOptions, manifests: &[&Manifest]) -> anyhow::Result<Vec<Value>> {
    let flags = [
        "--dry-run=server".into(),
        "--output=json".into(),
        "--show-managed-fields".into(),
        format!("--server-side={}", options.server_side),
    ];
    let output = kubectl::apply(&options.hub, &flags, manifests, kubectl::Stdout::Capture).await?;
    if !output.is_success {
        let diagnostics = &output.diagnostics;
        let locations: Vec<_> = manifests
            .iter()
            .filter(|manifest| server_messages::mentions_object(diagnostics, &manifest.key().name))
            .map(|manifest| manifest.location.as_str())
            .collect();
        let message = server_messages::extract_kubectl_errors(diagnostics);
        anyhow::bail!("{}: the hub would reject the change: {message}", locations.first().unwrap_or(&"the files"));
    }
    let mut printed: Value = serde_json::from_slice(&output.stdout).context("kubectl printed no JSON")?;
    let results = if manifests.len() == 1 { vec![printed] } else { serde_json::from_value(printed["items"].take())? };
    ensure!(results.len() == manifests.len(), "kubectl printed {} of {} objects", results.len(), manifests.len());
    Ok(results)
}

/// Dry-runs a simple change. Returns `None` if kubectl is needed to obtain the result or the rejection message.
async fn dry_run_with_json_patch(loader: &SnapshotLoader, manifest: &Manifest, existing: &Value) -> Option<Value> {
    let operations = client_side_apply::build_json_patch(&manifest.object, existing)?;
    let key = manifest.key();
    if operations.is_empty() {
        return Some(existing.clone());
    }
    let path = find_api(&loader.discovery, &key.kind, manifest.api_version())?
        .object_path(&ObjectName::new(&key.namespace, &key.name));
    parse_response(&loader.hub.json_patch(&format!("{path}?dryRun=All"), &operations).await.ok()?).ok()
}

/// Returns the objects that `manifests` would create or change, as they would be stored, in the order of `manifests`.
async fn dry_run_all<'m>(
    options: &PlanOptions,
    loader: &SnapshotLoader,
    manifests: &'m [Manifest],
    existing_objects: &HashMap<ObjectKey, Value>,
) -> anyhow::Result<Vec<(&'m Manifest, Value)>> {
    let (existing, new): (Vec<_>, Vec<_>) =
        manifests.iter().partition(|manifest| existing_objects.contains_key(&manifest.key()));
    let try_json_patch = async |manifest: &&Manifest| {
        if options.server_side {
            return None;
        }
        let result = dry_run_with_json_patch(loader, manifest, existing_objects.get(&manifest.key())?).await?;
        Some((manifest.key(), result))
    };
    let mut results: HashMap<_, _> =
        stream::iter(&existing).map(try_json_patch).buffer_unordered(16).filter_map(std::future::ready).collect().await;
    let changed: Vec<_> = existing.into_iter().filter(|manifest| !results.contains_key(&manifest.key())).collect();
    let new_keys = new.iter().map(|manifest| manifest.key()).collect();
    let created = stream::iter(&new)
        .map(|manifest| dry_run_create(loader, manifest, &new_keys))
        .buffered(16)
        .try_collect::<Vec<_>>();
    let merged = try_join_all(
        changed.chunks(changed.len().div_ceil(8).max(25)).map(|chunk| dry_run_with_kubectl(options, chunk)),
    );
    let (created, merged) = tokio::try_join!(created, merged)?;
    results.extend(
        new.iter().chain(&changed).map(|manifest| manifest.key()).zip(created.into_iter().chain(merged.concat())),
    );
    results.retain(|key, result| {
        existing_objects
            .get(key)
            .is_none_or(|previous| strip_volatile_fields(previous) != strip_volatile_fields(result))
    });
    Ok(manifests.iter().filter_map(|manifest| Some((manifest, results.remove(&manifest.key())?))).collect())
}

pub async fn compute_plan(
    options: &PlanOptions,
    mut manifests: Vec<Manifest>,
) -> anyhow::Result<(PlanResult, SnapshotLoader)> {
    let mut loader = SnapshotLoader::open(&options.hub).await?;
    loader.resolve_namespaces(&mut manifests, options.namespace.as_ref())?;
    let known_kinds = KnownKinds::from_discovery(&loader.discovery, &manifests);
    loader.snapshot.served_versions = known_kinds.list_served_versions().into();
    let existing_objects = read_existing_objects(&loader, &manifests).await?;
    let written = dry_run_all(options, &loader, &manifests, &existing_objects).await?;

    // A cluster-scoped object other than an ordinary template may affect every namespace.
    let keys = written.iter().map(|(manifest, _)| manifest.key());
    let is_cluster_scoped_template = |key: &ObjectKey| {
        key.namespace.is_empty()
            && !eligibility::is_hub_only(&key.kind)
            && !key.kind.is_crd()
            && key.kind != get_priority_class_kind()
    };
    let default_namespace = loader.hub.client().default_namespace().to_owned();
    let namespaces = keys
        .map(|key| if is_cluster_scoped_template(&key) { default_namespace.clone() } else { key.namespace.clone() })
        .collect();
    loader.load_propagation_inputs(&namespaces).await?;
    let apis: std::collections::HashSet<_> = written
        .iter()
        .filter_map(|(manifest, _)| find_api(&loader.discovery, &manifest.kind(), manifest.api_version()).cloned())
        .collect();
    for api in apis {
        loader.load_crd(&api).await?;
    }
    let build_snapshots = |loader: &SnapshotLoader| {
        let mut before: Snapshot = loader.snapshot.clone();
        for (manifest, _) in &written {
            if let Some(existing) = existing_objects.get(&manifest.key()) {
                insert_object(&mut before, manifest, existing)?;
            }
        }
        let mut after = before.clone();
        simulate_writes(&mut after, written.iter().map(|(manifest, object)| (*manifest, object.clone())))?;
        anyhow::Ok([before, after].map(|snapshot| IndexedSnapshot::new(snapshot, Some(&loader.hub))))
    };
    let [before, after] = build_snapshots(&loader)?;
    loader.load_kinds(regatta_planner::dry_run::list_required_scopes(&before, &after)).await?;
    loop {
        loader.ensure_complete()?;
        let [before, after] = build_snapshots(&loader)?;
        let template_count = loader.snapshot.templates.len();
        let mut dry_run = DryRunResult::new(&before, &after).await;
        loader.load_kinds(dry_run.dependency_kinds.iter().cloned()).await?;
        if loader.snapshot.templates.len() == template_count {
            loader.ensure_complete()?;
            // A selector for an unknown kind is only a note: the hub accepts it, and it selects nothing.
            for (manifest, _) in &written {
                dry_run
                    .notes
                    .extend(known_kinds.check_selectors(manifest).into_iter().map(|error| (manifest.key(), error)));
            }
            return Ok((PlanResult { before, after, dry_run }, loader));
        }
    }
}
