//! `regatta promote`: creates a template from a member's live object, and adopts that object without changing it.

use super::{
    apply::{build_policy, build_selector},
    plan::{simulate_admission, simulate_writes},
    wait::{self, WaitCondition},
};
use crate::{
    hub_options::{HubOptions, build_proxy_path},
    manifests::Manifest,
    output::{self, Format},
    poll,
    resource_args::{build_key, find_api, get_preferred_api, parse_object_argument},
    snapshot_loader::SnapshotLoader,
};
use anyhow::{Context, bail, ensure};
use clap::{ArgAction, Args};
use multicluster::rest::{ApiType, ObjectName, parse_response, percent_encode};
use regatta_crds::{
    policy::{Policy, ResourceSelector},
    well_known,
};
use regatta_planner::{diff, dry_run::DryRunResult, indexed_snapshot::IndexedSnapshot};
use regatta_propagation::{
    binding::dependencies,
    object_key::{GroupKind, ObjectKey},
    template::Template,
    template::eligibility::{self, Eligibility, Origin},
};
use serde_json::{Value, json};
use std::{collections::BTreeSet, sync::Arc, time::Duration};

#[derive(Args)]
pub struct PromoteOptions {
    /// An object in the member, as deployment/web or deployment web
    #[arg(value_name = "TYPE/NAME", required = true, num_args = 1..=2)]
    object: Vec<String>,
    /// The member that contains the object
    #[arg(short = 'C', long, value_name = "NAME")]
    cluster: String,
    /// The namespace of the object [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Also promote the ConfigMaps, Secrets, PersistentVolumeClaims and ServiceAccount that it references
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true", action = ArgAction::Set)]
    dependencies: bool,
    /// The name of the policy to create [default: derived from the object's name]
    #[arg(long, value_name = "NAME")]
    policy_name: Option<String>,
    /// Only validate, and list the objects that would be created on the hub
    #[arg(long)]
    dry_run: bool,
    /// Print the objects, including Secret data, instead of creating them
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    /// Timeout for the adoption of the member's objects
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    hub: HubOptions,
}

/// A member's live object, and the template derived from it.
struct PromotedObject {
    manifest: Manifest,
    template: Template,
    /// Whether a hub already manages the object.
    is_managed: bool,
    controller: Option<String>,
    /// An equal template on the hub, which only needs the annotation that permits the adoption.
    hub_template: Option<Arc<Template>>,
}

/// One write to the hub.
struct HubWrite {
    manifest: Manifest,
    /// Whether the object already exists, so that only its annotation is patched.
    is_patch: bool,
}

impl PromotedObject {
    /// Returns the write whose template adopts the member's object, and no other object of that name. The permission is
    /// part of the template, so an interrupted promotion leaves nothing to revoke.
    fn into_write(mut self) -> HubWrite {
        let mut uids: BTreeSet<&str> =
            self.hub_template.iter().flat_map(|template| template.list_promoted_uids()).collect();
        uids.insert(&self.template.uid);
        self.manifest.object["metadata"]["annotations"][well_known::PROMOTED_UIDS] =
            Vec::from_iter(uids).join(",").into();
        HubWrite { manifest: self.manifest, is_patch: self.hub_template.is_some() }
    }

    fn new(loader: &SnapshotLoader, api: &ApiType, json: &str, cluster: &str) -> anyhow::Result<Self> {
        let live_object = parse_response::<Value>(json)?;
        let parse_template =
            |json: &str| Template::parse(json, &api.api_version(), &api.kind, &loader.snapshot.hub, None);
        let template = parse_template(json)?;
        let metadata = &live_object["metadata"];
        if let Some(failure) = template.get_read_error() {
            anyhow::bail!("cannot promote {}: {failure}", template.key);
        }
        let mut object = template.to_object();
        let list_entries = |field: &str| metadata[field].as_array().into_iter().flatten();
        if template.key.kind.as_pair() == ("", "PersistentVolumeClaim") {
            // The volume exists only in this member, where the claim stays bound to it.
            json_patch::merge(&mut object, &json!({"spec": {"volumeName": null}}));
            let is_binding_annotation = |key: &str| {
                ["pv.kubernetes.io/", "volume.kubernetes.io/", "volume.beta.kubernetes.io/storage-provisioner"]
                    .iter()
                    .any(|prefix| key.starts_with(prefix))
            };
            if let Some(annotations) = object["metadata"]["annotations"].as_object_mut() {
                annotations.retain(|key, _| !is_binding_annotation(key));
            }
        }
        if list_entries("managedFields")
            .any(|entry| entry["subresource"] == "scale" && entry["manager"] == "kube-controller-manager")
        {
            // The member's autoscaler keeps control of the replica count.
            object["metadata"]["labels"][well_known::RETAIN_REPLICAS] = "true".into();
        }
        let owner = list_entries("ownerReferences").find(|owner| owner["controller"] == true);
        Ok(Self {
            controller: owner
                .and_then(|owner| Some(format!("{} {}", owner["kind"].as_str()?, owner["name"].as_str()?))),
            is_managed: metadata["annotations"][well_known::HUB_ID].is_string(),
            manifest: Manifest { object, location: format!("cluster {cluster}") },
            template,
            hub_template: None,
        })
    }
}

async fn read_member_objects(
    loader: &SnapshotLoader,
    cluster: &str,
    selector: &ResourceSelector,
) -> anyhow::Result<Vec<PromotedObject>> {
    let api =
        get_preferred_api(&loader.discovery, &GroupKind::from_api_version(&selector.api_version, &selector.kind))?;
    let mut json_objects = Vec::new();
    let namespace = selector.get_namespace().unwrap_or_default();
    let proxy_root = build_proxy_path(cluster);
    let read_result = match (selector.get_name(), &selector.label_selector) {
        (Some(name), _) => {
            let json = loader.hub.get(&(proxy_root + &api.object_path(&ObjectName::new(namespace, name)))).await;
            multicluster::error::ignore_status_codes(json, &[404]).map(|json| json_objects.extend(json))
        }
        (None, labels) => {
            let labels = labels.as_ref().map(ToString::to_string).unwrap_or_default();
            let path =
                format!("{proxy_root}{}?labelSelector={}", api.collection_path(namespace), percent_encode(&labels));
            loader.hub.list_json(&path).await.map(|items| json_objects = items)
        }
    };
    read_result.with_context(|| format!("cannot read {} in {cluster}", api.plural))?;
    json_objects.iter().map(|json| PromotedObject::new(loader, api, json, cluster)).collect()
}

/// Returns the hub's snapshot after `manifests` are created, and the bindings that the controllers would compute.
async fn simulate_promotion(
    loader: &SnapshotLoader,
    manifests: &[&Manifest],
) -> anyhow::Result<(IndexedSnapshot, DryRunResult)> {
    let mut snapshot = loader.snapshot.clone();
    let admitted = manifests.iter().map(|manifest| Ok((*manifest, simulate_admission(manifest, None)?)));
    simulate_writes(&mut snapshot, admitted.collect::<anyhow::Result<Vec<_>>>()?)?;
    let [before, after] =
        [loader.snapshot.clone(), snapshot].map(|snapshot| IndexedSnapshot::new(snapshot, Some(&loader.hub)));
    let dry_run = DryRunResult::new(&before, &after).await;
    Ok((after, dry_run))
}

/// Returns the member objects that `main_object` references and that still need to be adopted.
async fn list_dependencies(
    loader: &mut SnapshotLoader,
    cluster: &str,
    main_object: &PromotedObject,
    policy: &Manifest,
) -> anyhow::Result<Vec<PromotedObject>> {
    let (_, dry_run) = simulate_promotion(loader, &[policy, &main_object.manifest]).await?;
    let mut promoted_objects = Vec::new();
    let selectors = match dry_run.bindings.get(&main_object.template.key) {
        Some(binding) => dependencies::read_dependencies(binding),
        None => Default::default(),
    };
    for mut selector in selectors {
        selector.namespace = Some(main_object.template.key.namespace.clone());
        for mut dependency in read_member_objects(loader, cluster, &selector).await? {
            let key = &dependency.template.key.clone();
            match loader.read_object(key).await? {
                (api, Some(json)) => {
                    loader.snapshot.insert(&api.api_version(), &api.kind, &json)?;
                    let is_same = loader
                        .snapshot
                        .templates
                        .get(key)
                        .is_some_and(|template| template.to_object() == dependency.manifest.object);
                    ensure!(
                        is_same || dependency.is_managed,
                        "the hub has another {key}, which would replace the one in {cluster}; make them equal, or pass --dependencies=false"
                    );
                    if !dependency.is_managed {
                        dependency.hub_template = loader.snapshot.templates.get(key).cloned();
                        promoted_objects.push(dependency);
                    }
                }
                // An object that a controller generates in the member is not promoted.
                _ if dependency.is_managed || dependency.template.origin != Origin::User => {}
                _ => promoted_objects.push(dependency),
            }
        }
    }
    Ok(promoted_objects)
}

/// Makes `policy` take precedence over the other policies that match `promoted`, which would schedule it elsewhere.
fn raise_policy_priority(indexed_snapshot: &IndexedSnapshot, policy: &mut Manifest, promoted: &PromotedObject) {
    let competing_policies = indexed_snapshot.policies.find_matches(&promoted.template);
    let spec = &mut policy.object["spec"];
    let Some(max_priority) =
        competing_policies.iter().map(|competitor| i64::from(competitor.owner.policy.spec.priority)).max()
    else {
        return;
    };
    spec["priority"] = (max_priority + 1).min(i32::MAX.into()).max(spec["priority"].as_i64().unwrap_or(0)).into();
    let selector = build_selector(&promoted.manifest);
    if let Some(selectors) = spec["resourceSelectors"].as_array_mut()
        && !selectors.contains(&selector)
    {
        selectors.push(selector);
    }
}

/// Fails unless each of `promoted_objects` would be propagated unmodified, and only to `cluster`.
async fn validate_promotion(
    loader: &SnapshotLoader,
    cluster: &str,
    policy: &Manifest,
    promoted_objects: &[PromotedObject],
) -> anyhow::Result<()> {
    let (indexed_snapshot, dry_run) = simulate_promotion(
        loader,
        &promoted_objects.iter().map(|promoted| &promoted.manifest).chain([policy]).collect::<Vec<_>>(),
    )
    .await?;
    for key in promoted_objects.iter().map(|promoted| &promoted.template.key) {
        let (template, binding) = indexed_snapshot
            .snapshot
            .templates
            .get(key)
            .zip(dry_run.bindings.get(key))
            .with_context(|| format!("{key} cannot be propagated"))?;
        if !binding.spec.has_target(cluster)
            || (binding.spec.collect_target_names().len() > 1 && !key.kind.is_namespace())
        {
            let note = dry_run
                .notes
                .iter()
                .find(|(object_key, _)| object_key == key)
                .map_or("other templates on the hub need it", |(_, note)| note);
            bail!("{key} would not be propagated to {cluster} alone: {note}");
        }
        let rendered = indexed_snapshot
            .build_desired_work(template, binding)
            .await
            .render_content(cluster)
            .with_context(|| format!("an override policy on the hub fails on {key}"))?;
        ensure!(
            rendered == template.to_object(),
            "an override policy on the hub would change {key}:\n{}",
            diff::diff_objects(template.to_object(), rendered)
        );
    }
    Ok(())
}

/// Returns the writes to the hub, in the order in which they must be made.
async fn plan_hub_writes(loader: &mut SnapshotLoader, options: &PromoteOptions) -> anyhow::Result<Vec<HubWrite>> {
    let cluster = &options.cluster;
    let namespace = loader.get_default_namespace(options.namespace.as_ref()).name;
    let key = parse_object_argument(&loader.discovery, &options.object.join("/"), &namespace)
        .context("a custom kind needs its CRD promoted first")?;
    loader.load_propagation_inputs(&[namespace].into()).await?;
    loader.ensure_complete()?;
    ensure!(loader.snapshot.clusters.contains_key(cluster), "there is no cluster {cluster:?}");
    ensure!(!eligibility::is_hub_only(&key.kind), "{key}: {}", eligibility::HUB_ONLY_KIND_MESSAGE);
    let (api, hub_object) = loader.read_object(&key).await?;
    ensure!(hub_object.is_none(), "{key} is on the hub already; `regatta explain` shows where it goes");
    loader.load_crd(&api).await?;
    let selector =
        json!({"apiVersion": api.api_version(), "kind": api.kind, "namespace": key.namespace, "name": key.name});
    let main_object = read_member_objects(loader, cluster, &serde_json::from_value(selector)?)
        .await?
        .pop()
        .with_context(|| format!("{key} does not exist in {cluster}"))?;
    ensure!(!main_object.is_managed, "{key} in {cluster} is a hub's copy already");
    ensure!(!main_object.template.terminating, "{key} is being deleted in {cluster}");
    if let Some(owner) = &main_object.controller {
        bail!("{key} belongs to {owner}; promote that instead");
    }
    if let Eligibility::Never(reason) = eligibility::get_eligibility(&main_object.template, false) {
        bail!("{key} cannot be propagated: {reason}");
    }

    // The object already runs in the cluster, so the policy must tolerate all of its taints.
    let taints = loader.snapshot.clusters.get(cluster).into_iter().flat_map(|cluster| &cluster.spec.taints);
    let tolerations: Vec<_> =
        taints.map(|taint| json!({"key": taint.key, "operator": "Exists", "effect": taint.effect})).collect();
    let mut spec = json!({"placement": {"clusterAffinity": {"clusterNames": [cluster]}}, "preserveResourcesOnDeletion": true, "propagateDeps": options.dependencies});
    if !tolerations.is_empty() {
        spec["placement"]["clusterTolerations"] = tolerations.into();
    }
    let mut policy = build_policy(&main_object.manifest, spec);
    let name = options.policy_name.clone().unwrap_or_else(|| format!("promoted-{}", policy.key().name));
    policy.object["metadata"]["name"] = name.into();
    ensure!(
        loader.read_object(&policy.key()).await?.1.is_none(),
        "{} exists; delete it, or pass --policy-name",
        policy.key()
    );
    let hub_snapshot = IndexedSnapshot::new(loader.snapshot.clone(), None);
    raise_policy_priority(&hub_snapshot, &mut policy, &main_object);
    let (existing, mut promoted_objects): (Vec<_>, Vec<_>) = list_dependencies(loader, cluster, &main_object, &policy)
        .await?
        .into_iter()
        .partition(|promoted| promoted.hub_template.is_some());
    for promoted in &promoted_objects {
        raise_policy_priority(&hub_snapshot, &mut policy, promoted);
    }
    promoted_objects.push(main_object);
    validate_promotion(loader, cluster, &policy, &promoted_objects).await?;

    let is_namespace_missing = !key.namespace.is_empty()
        && loader.read_object(&ObjectKey::from_namespace_name(&key.namespace)).await?.1.is_none();
    let mut writes = Vec::new();
    if is_namespace_missing {
        let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": key.namespace}});
        writes.push(HubWrite { manifest: Manifest { object, location: String::new() }, is_patch: false });
    }
    writes.push(HubWrite { manifest: policy, is_patch: false });
    writes.extend(existing.into_iter().chain(promoted_objects).map(PromotedObject::into_write));
    Ok(writes)
}

pub async fn run(options: &PromoteOptions) -> anyhow::Result<()> {
    let mut loader = SnapshotLoader::open(&options.hub).await?;
    let writes = plan_hub_writes(&mut loader, options).await?;
    if let Some(format) = options.output {
        let items: Vec<_> = writes.iter().map(|write| &write.manifest.object).collect();
        return format.print(&json!({"apiVersion": "v1", "kind": "List", "items": items}));
    }
    let mut adopted = Vec::new();
    for HubWrite { manifest, is_patch } in &writes {
        let key = manifest.key();
        let action = if *is_patch { "annotated" } else { "created" };
        if options.dry_run {
            output::print(&format!("{key} would be {action} on the hub\n"))?;
            continue;
        }
        let api =
            find_api(&loader.discovery, &key.kind, manifest.api_version()).context("the hub's kinds have changed")?;
        let path = api.object_path(&ObjectName::new(&key.namespace, &key.name));
        let write_result = if *is_patch {
            let uids = &manifest.object["metadata"]["annotations"][well_known::PROMOTED_UIDS];
            loader.hub.patch(&path, &json!({"metadata": {"annotations": {well_known::PROMOTED_UIDS: uids}}})).await
        } else {
            loader.hub.create(&api.collection_path(&key.namespace), &manifest.object).await
        };
        write_result.with_context(|| {
            format!("cannot write {key} on the hub; deleting what was created leaves {} as it is", options.cluster)
        })?;
        output::print(&format!("{key} {action} on the hub\n"))?;
        if key.kind.is_policy() {
            // Until the controller manager has observed the policy, another policy could claim the templates.
            let check_observed = async || {
                let policy = loader.hub.get_opt::<Policy>(&path).await?;
                Ok(policy.filter(|policy| policy.status.observed_generation == policy.metadata.generation))
            };
            poll::wait_until(options.timeout, check_observed)
                .await?
                .context("the controller manager has not seen the policy; is it running?")?;
        } else if !key.kind.is_namespace() {
            adopted.push(build_key(api, &key.namespace, &key.name));
        }
    }
    if !options.dry_run {
        wait::wait_for_targets(loader.hub, loader.discovery, adopted, WaitCondition::Applied, options.timeout).await?;
        output::print(&format!("The objects in {} are now their copies.\n", options.cluster))?;
    }
    Ok(())
}
