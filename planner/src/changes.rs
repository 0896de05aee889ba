//! Computes the changes to member objects that result from a dry run.

use crate::{diff, dry_run::DryRunResult, indexed_snapshot::IndexedSnapshot};
use regatta_crds::binding::AppliedReason;
use regatta_crds::{binding::RemovalAction, drift::DriftMode};
use regatta_propagation::work::SkipReason;
use regatta_propagation::{
    member_object::data_retention::{describe_data_left_behind, list_claims, predict_retention},
    object_key::ObjectKey,
    work::{ClusterAction, DesiredWork},
};
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Action {
    Delete,
    /// The member object remains, and Regatta's labels and annotations are removed from it.
    Release,
    /// The member object remains to preserve its data, and is still managed.
    Retain,
    Create,
    /// An existing unmanaged object in the member becomes managed.
    Adopt,
    Change,
    /// A write or removal of the member object is due, but is suspended or blocked.
    Hold,
}

/// One action on a template's member objects in a group of clusters.
pub struct Change {
    pub template: ObjectKey,
    pub action: Action,
    pub clusters: Vec<String>,
    pub reason: Option<String>,
    pub diff: Option<String>,
}

/// The key by which clusters are grouped: the action, its reason, and the old and new content hashes.
type ChangeKey<'a> = (Action, Option<&'a str>, Option<(&'a str, &'a str)>);

fn classify_change<'a>(
    cluster: &str,
    old: Option<(&'a DesiredWork, ClusterAction)>,
    new: &'a DesiredWork,
    cluster_action: ClusterAction<'a>,
) -> Option<ChangeKey<'a>> {
    let was_target = old.is_some_and(|(old, _)| old.binding.spec.has_target(cluster));
    let hashes = old.and_then(|(old, _)| old.get_content_hash(cluster)).zip(new.get_content_hash(cluster));
    let is_unchanged =
        was_target && new.binding.spec.has_target(cluster) && hashes.is_some_and(|(old, new)| old == new);
    match (old.map(|(_, cluster_action)| cluster_action), cluster_action) {
        (
            Some(ClusterAction::DeleteGracefully(_) | ClusterAction::Remove(_)),
            ClusterAction::DeleteGracefully(_) | ClusterAction::Remove(_),
        ) => None,
        (_, ClusterAction::Remove(RemovalAction::Release)) => Some((Action::Release, None, None)),
        (_, ClusterAction::Remove(_) | ClusterAction::DeleteGracefully(_)) => {
            match new.get_template().and_then(|template| predict_retention(template, &new.binding.spec, cluster)) {
                Some(reason) => Some((Action::Retain, Some(reason.get_description()), None)),
                None => Some((Action::Delete, None, None)),
            }
        }
        (Some(ClusterAction::Fail(old)), ClusterAction::Fail(new)) if old == new => None,
        (_, ClusterAction::Fail(failure)) => Some((Action::Hold, Some(&failure.message), None)),
        (Some(ClusterAction::Skip(_)), ClusterAction::Skip(_)) if !was_target => None,
        (_, ClusterAction::Skip(reason)) => (!is_unchanged).then_some((Action::Hold, Some(reason.get_message()), None)),
        (None, ClusterAction::Apply) => Some((Action::Create, None, None)),
        (Some(ClusterAction::Apply), ClusterAction::Apply) => (!is_unchanged).then_some((Action::Change, None, hashes)),
        (Some(ClusterAction::Skip(_)), ClusterAction::Apply)
            if old.is_some_and(|(old, _)| old.binding.spec.get_retained(cluster).is_some()) =>
        {
            Some((Action::Change, Some("the retained copy is used again"), None))
        }
        (_, ClusterAction::Apply) => {
            Some((Action::Change, Some("it is served again, and gets the template as it is now"), None))
        }
    }
}

/// Returns the changes from `before` to `after`, sorted by template key.
pub async fn compute_changes(before: &IndexedSnapshot, after: &IndexedSnapshot, dry_run: &DryRunResult) -> Vec<Change> {
    let mut changes = Vec::new();
    for (key, binding) in &dry_run.bindings {
        let Some(template) = after.snapshot.templates.get(key) else { continue };
        let new = after.build_desired_work(template, binding).await;
        let old =
            match before.snapshot.templates.get(key).and_then(|old| Some((old, before.snapshot.get_binding(old)?))) {
                Some((template, binding)) => Some(before.build_desired_work(template, binding).await),
                None => None,
            };
        let mut groups = BTreeMap::<_, Vec<&str>>::new();
        for cluster in binding.spec.iter_recorded_clusters() {
            let previous = old
                .as_ref()
                .and_then(|old| Some((old, old.get_cluster_action(cluster, before.get_cluster_phase(cluster))?)));
            let cluster_action = new.get_cluster_action(cluster, after.get_cluster_phase(cluster));
            // If an unmanaged object conflicts, there is no managed object to change or delete.
            let is_blocked = old.as_ref().is_some_and(|old| {
                old.binding.status.aggregated_status.iter().any(|status_item| {
                    status_item.applied_reason == Some(AppliedReason::Conflict) && status_item.cluster_name == cluster
                })
            });
            let previous = if is_blocked { None } else { previous };
            let cluster_action = cluster_action.filter(|action| !is_blocked || *action == ClusterAction::Apply);
            if let Some(change_key) =
                cluster_action.and_then(|cluster_action| classify_change(cluster, previous, &new, cluster_action))
            {
                groups.entry(change_key).or_default().push(cluster);
            }
        }
        for ((action, reason, hashes), clusters) in groups {
            let render_both =
                || old.as_ref()?.render_content(clusters.first()?).zip(new.render_content(clusters.first()?));
            let contents = if hashes.is_some() { render_both() } else { None };
            let diff = contents.map(|(old, new)| diff::diff_objects(old, new));
            // If the total replica count changes but this cluster's does not, only the stamp annotation changes.
            if diff.as_ref().is_some_and(String::is_empty) {
                continue;
            }
            let is_staged =
                binding.spec.rollout_strategy.as_ref().is_some_and(|strategy| strategy.get_staged_strategy().is_some());
            let (action, reason) = match action {
                Action::Create | Action::Change if binding.spec.get_drift_mode() == DriftMode::ReportOnly => {
                    (Action::Hold, Some(SkipReason::ReportOnly.get_message()))
                }
                Action::Change if is_staged => {
                    (action, reason.or(Some("in stages, unless only the replica count changes")))
                }
                _ => (action, reason),
            };
            let reason = match (action, &old) {
                (Action::Create, Some(old)) => {
                    let source_clusters = Vec::from_iter(old.binding.spec.collect_target_names());
                    describe_data_left_behind(&list_claims(template, binding), &source_clusters)
                }
                (Action::Delete, _) if after.snapshot.crds.contains_key(&key.kind) => {
                    let is_opted_in = clusters.iter().all(|cluster| binding.spec.may_delete_data(cluster));
                    (!is_opted_in).then(|| "unless it owns a volume claim there".to_owned())
                }
                _ => reason.map(str::to_owned),
            };
            let clusters = clusters.into_iter().map(str::to_owned).collect();
            changes.push(Change { template: key.clone(), action, clusters, reason, diff });
        }
    }
    changes
}
