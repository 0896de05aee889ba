//! Compares the objects that Regatta would apply to each member with the manifests in Karmada's Works.

use super::get_str;
use crate::snapshot_loader::SnapshotLoader;
use anyhow::Context;
use multicluster::rest::parse_response;
use regatta_crds::{binding::RemovalAction, names, well_known};
use regatta_planner::{diff, dry_run::DryRunResult, indexed_snapshot::IndexedSnapshot, snapshot::Snapshot};
use regatta_propagation::{
    hub_identity::HubIdentity,
    object_key::{GroupKind, ObjectKey},
    policy::selector_index::HasResourceSelectors,
    template::Template,
    work::ClusterAction,
};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

pub const WORKS_PATH: &str = "/apis/work.karmada.io/v1alpha1/works";

pub struct Change {
    pub summary: String,
    pub diff: String,
    /// Whether the change leaves all running objects unmodified.
    pub is_harmless: bool,
}

#[derive(Default)]
pub struct MigrationReport {
    pub work_count: usize,
    pub unchanged_count: usize,
    pub changes: Vec<Change>,
    pub blockers: Vec<String>,
}

/// Parses `object` without the metadata that Karmada or Regatta adds.
fn parse_content(object: &Value, hub: &HubIdentity) -> Option<Template> {
    Template::parse(&object.to_string(), get_str(&object["apiVersion"]), get_str(&object["kind"]), hub, None)
        .ok()
        .filter(|template| template.get_read_error().is_none())
}

impl MigrationReport {
    fn add_change(&mut self, is_harmless: bool, summary: String, diff: String) {
        self.changes.push(Change { summary, diff, is_harmless });
    }

    /// Returns the manifest of each Work, by template and cluster.
    async fn read_works(&mut self, loader: &SnapshotLoader) -> anyhow::Result<BTreeMap<(ObjectKey, String), Template>> {
        let mut work_manifests = BTreeMap::new();
        let visit_work = |work: &str| {
            let work: Value = parse_response(work)?;
            let metadata = &work["metadata"];
            let manifests = &work["spec"]["workload"]["manifests"];
            let name = get_str(&metadata["name"]);
            let cluster = names::parse_execution_namespace(get_str(&metadata["namespace"])).unwrap_or_default();
            let is_from_template = [well_known::BINDING_ID, well_known::CLUSTER_BINDING_ID]
                .iter()
                .any(|label| metadata["labels"][label].is_string())
                || metadata["ownerReferences"][0]["kind"] == "Namespace";
            self.work_count += 1;
            match parse_content(&manifests[0], &loader.snapshot.hub) {
                _ if !metadata["deletionTimestamp"].is_null() => self.add_change(
                    true,
                    format!("what Work {name} has not removed from {cluster} yet stays there, unmanaged"),
                    String::new(),
                ),
                // The cluster proxy's RBAC roles, which regatta-apiserver maintains.
                Some(manifest)
                    if manifest.key.name == regatta_members::service_account::IMPERSONATOR && !is_from_template => {}
                Some(manifest) if is_from_template && manifests[1].is_null() => {
                    work_manifests.insert((manifest.key.clone(), cluster.to_owned()), manifest);
                }
                _ => self.blockers.push(format!(
                    "Work {name} for {cluster} is not made from a template, and Regatta stores no Works"
                )),
            }
            Ok(())
        };
        loader.hub.list(WORKS_PATH, visit_work).await.context("cannot list the Works")?;
        Ok(work_manifests)
    }
}

async fn load_snapshot(loader: &mut SnapshotLoader) -> anyhow::Result<()> {
    loader.load_propagation_inputs(&[String::new()].into()).await?;
    let snapshot = &loader.snapshot;
    let selected_kinds =
        snapshot.policies.values().flat_map(|policy| policy.iter_scopes()).map(|scope| scope.kind.clone());
    let bound_kinds = snapshot.bindings.keys().map(|key| key.kind.clone());
    let kinds: BTreeSet<_> = selected_kinds.chain(bound_kinds).chain([GroupKind::new("", "Namespace")]).collect();
    loader.load_kinds(kinds.into_iter().map(|kind| (kind, String::new()))).await?;
    loader.ensure_complete()
}

pub async fn compute_report(loader: &mut SnapshotLoader) -> anyhow::Result<MigrationReport> {
    load_snapshot(loader).await?;
    let mut report = MigrationReport::default();
    let mut work_manifests = report.read_works(loader).await?;
    let indexed_snapshot = IndexedSnapshot::new(loader.snapshot.clone(), Some(&loader.hub));
    let mut bindings = indexed_snapshot.snapshot.bindings.clone();
    bindings
        .extend(DryRunResult::new(&IndexedSnapshot::new(Snapshot::default(), None), &indexed_snapshot).await.bindings);
    for (key, binding) in &bindings {
        let Some(template) = indexed_snapshot.snapshot.templates.get(key) else { continue };
        let work = indexed_snapshot.build_desired_work(template, binding).await;
        for cluster in binding.spec.iter_recorded_clusters() {
            let karmada_manifest = work_manifests.remove(&(key.clone(), cluster.into()));
            let subject = format!("{key} in {cluster}");
            let render_manifest = || parse_content(&work.render_content(cluster)?, &indexed_snapshot.snapshot.hub);
            match (karmada_manifest, work.get_cluster_action(cluster, indexed_snapshot.get_cluster_phase(cluster))) {
                (_, Some(ClusterAction::Fail(failure))) => {
                    report.add_change(false, format!("{subject} gets no more writes: {failure}"), String::new())
                }
                (None, Some(ClusterAction::Apply)) => {
                    report.add_change(true, format!("{subject} is created"), String::new())
                }
                (None, _) => {}
                (_, Some(ClusterAction::Remove(RemovalAction::Release))) => {
                    report.add_change(false, format!("{subject} is released"), String::new())
                }
                (_, Some(ClusterAction::DeleteGracefully(_) | ClusterAction::Remove(_))) => {
                    report.add_change(false, format!("{subject} is deleted"), String::new())
                }
                (Some(karmada_manifest), Some(ClusterAction::Apply)) => match render_manifest() {
                    Some(regatta_manifest) if regatta_manifest.hash == karmada_manifest.hash => {
                        report.unchanged_count += 1
                    }
                    Some(regatta_manifest) => report.add_change(
                        false,
                        format!("{subject} changes"),
                        diff::diff_objects(karmada_manifest.to_object(), regatta_manifest.to_object()),
                    ),
                    None => report.add_change(false, format!("{subject} cannot be rendered"), String::new()),
                },
                (Some(_), _) => report.unchanged_count += 1,
            }
        }
    }
    for (key, cluster) in work_manifests.into_keys() {
        report.add_change(true, format!("{key} in {cluster} stays there, unmanaged"), String::new());
    }
    Ok(report)
}
