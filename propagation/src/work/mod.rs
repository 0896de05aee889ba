//! The desired state of a template in each member, and the action that a member's reconcile takes to reach it.
//!
//! [`cluster_patch`] stores the per-cluster differences, and [`render`] builds the object to apply.

pub mod cluster_patch;
pub mod generated;
pub mod render;
mod skip_reason;

pub use skip_reason::SkipReason;

use crate::{
    binding::spec::ClusterPhase,
    hub_identity::HubIdentity,
    member_object::{MemberObject, Owner},
    object_key::ObjectKey,
    status::observed::SyncError,
    template::Template,
    work::cluster_patch::ClusterPatch,
};
use regatta_crds::{
    binding::{Binding, PendingRemoval, RemovalAction},
    failover::EvictionTask,
    policy::ConflictResolution,
};
use std::{collections::BTreeMap, sync::Arc};

#[derive(Clone)]
pub enum TemplateState {
    Active(Arc<Template>),
    /// No policy claims the template any more. Its member objects are not updated, except where a dependent needs them.
    Unclaimed(Arc<Template>),
    /// The hub has confirmed the deletion of the template.
    Deleted(RemovalAction),
}

/// A template's state and its binding as stored on the hub. Every write to a member requires a `DesiredWork`.
pub struct DesiredWork {
    pub key: ObjectKey,
    pub binding: Arc<Binding>,
    pub template_state: TemplateState,
    /// The patch, or the rendering error, for each cluster whose object differs from the template.
    pub cluster_patches: BTreeMap<String, Result<ClusterPatch, SyncError>>,
    /// The clusters that a rollout pins to a previous revision, each with its status message. For a deleted template:
    /// the clusters in which a previous version of a workload still uses the member object.
    pub outdated_clusters: BTreeMap<String, String>,
    /// The second part of the stamp: index 0 for the template's content, and index 1 for a pinned revision.
    metadata_hashes: [String; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClusterAction<'a> {
    Apply,
    /// Leave the member object unchanged, for the given reason.
    Skip(SkipReason),
    /// Leave the member object unchanged, because rendering failed.
    Fail(&'a SyncError),
    /// Delete the member object once [`DesiredWork::find_blocking_cluster`] returns `None`.
    DeleteGracefully(&'a PendingRemoval),
    Remove(RemovalAction),
}

/// The next operation that brings a member object to the desired state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SyncAction {
    NoOp,
    Create,
    Update,
    /// The stamp is current, but another manager changed a field that Regatta sets.
    Repair,
    Adopt,
    /// Adopt the object only if the apply would not change it.
    AdoptIfIdentical,
    /// Delete the member object, which belongs to a previous template and cannot be updated.
    Replace,
    Reject(&'static str),
    Wait(&'static str),
}

impl DesiredWork {
    pub fn new(key: ObjectKey, binding: Arc<Binding>, template_state: TemplateState, hub: &HubIdentity) -> Self {
        let mut work = Self {
            key,
            binding,
            template_state,
            cluster_patches: BTreeMap::new(),
            outdated_clusters: BTreeMap::new(),
            metadata_hashes: Default::default(),
        };
        work.metadata_hashes = work
            .get_template()
            .map(|template| render::compute_metadata_hashes(template, &work.binding, hub))
            .unwrap_or_default();
        work
    }

    /// Returns the first part of the stamp for `cluster`, which depends only on the user's content.
    pub fn get_content_hash(&self, cluster: &str) -> Option<&str> {
        match self.cluster_patches.get(cluster) {
            Some(cluster_patch) => Some(&cluster_patch.as_ref().ok()?.hash),
            None => Some(&self.get_template()?.hash),
        }
    }

    /// Returns the value of the stamp annotation: `<content hash>.<metadata hash>`. It changes whenever the object
    /// rendered for `cluster` does.
    pub fn compute_stamp(&self, cluster: &str) -> String {
        format!(
            "{}.{}",
            self.get_content_hash(cluster).unwrap_or_default(),
            self.metadata_hashes[usize::from(self.is_pinned(cluster))]
        )
    }

    /// Returns true if the content for `cluster` comes from a rollout revision.
    pub fn is_pinned(&self, cluster: &str) -> bool {
        matches!(self.cluster_patches.get(cluster), Some(Ok(cluster_patch)) if cluster_patch.is_pinned)
    }

    /// Returns true if `member_object` is managed by this hub, is not terminating, and has the current template UID and
    /// the content hash for `cluster`.
    pub fn is_satisfied_by(&self, cluster: &str, member_object: &MemberObject) -> bool {
        member_object.owner == Owner::ThisHub
            && !member_object.terminating
            && member_object.template_uid.as_deref() == self.get_template().map(|template| template.uid.as_str())
            && member_object.stamp.split('.').next() == self.get_content_hash(cluster)
    }

    pub fn get_template(&self) -> Option<&Arc<Template>> {
        match &self.template_state {
            TemplateState::Active(template) | TemplateState::Unclaimed(template) => Some(template),
            TemplateState::Deleted(_) => None,
        }
    }

    /// Returns true if `self` and `other` require the same state in every member.
    pub fn is_equivalent_to(&self, other: &Self) -> bool {
        let has_same_state = match (&self.template_state, &other.template_state) {
            (TemplateState::Active(_), TemplateState::Active(_))
            | (TemplateState::Unclaimed(_), TemplateState::Unclaimed(_)) => true,
            (TemplateState::Deleted(removal), TemplateState::Deleted(other_removal)) => {
                removal == other_removal && self.outdated_clusters == other.outdated_clusters
            }
            _ => false,
        };
        has_same_state
            && (&self.metadata_hashes, &self.cluster_patches, &self.binding.spec)
                == (&other.metadata_hashes, &other.cluster_patches, &other.binding.spec)
    }

    /// Returns `None` if the binding does not record `cluster`, in which case nothing may be written to it.
    pub fn get_cluster_action(&self, cluster: &str, cluster_phase: ClusterPhase) -> Option<ClusterAction<'_>> {
        let spec = &self.binding.spec;
        let pending_removal = spec.get_pending_removal(cluster);
        let retained = spec.get_retained(cluster);
        if pending_removal.is_none() && retained.is_none() && !spec.has_target(cluster) {
            return None;
        }
        let is_released = spec.is_preserved_in(cluster)
            || pending_removal.is_some_and(|entry| entry.action == RemovalAction::Release);
        let build_removal = |action| ClusterAction::Remove(if is_released { RemovalAction::Release } else { action });
        let eviction = spec.get_eviction_task(cluster);
        let blocks_apply = |task: &EvictionTask| {
            task.is_direct()
                && spec.get_pending_removal(&task.from_cluster).is_some_and(|source_removal| {
                    spec.resolve_replacements(&source_removal.replaced_by).iter().any(|name| name == cluster)
                })
        };
        Some(match (&self.template_state, cluster_phase, pending_removal) {
            (TemplateState::Deleted(_), ClusterPhase::Active, _) if self.outdated_clusters.contains_key(cluster) => {
                ClusterAction::Skip(SkipReason::StillUsed)
            }
            (TemplateState::Deleted(action), ..) => build_removal(*action),
            (_, ClusterPhase::Terminating(action), Some(_)) => build_removal(action),
            (_, ClusterPhase::Terminating(_) | ClusterPhase::Deleted, _) => {
                ClusterAction::Skip(SkipReason::ClusterTerminating)
            }
            _ if retained.is_some_and(|entry| entry.prune == Some(true)) => {
                ClusterAction::Remove(RemovalAction::Delete)
            }
            _ if retained.is_some() => ClusterAction::Skip(SkipReason::Retained),
            (TemplateState::Unclaimed(_), ..) if !spec.has_active_dependent(cluster) => {
                ClusterAction::Skip(SkipReason::Unclaimed)
            }
            _ if spec.is_suspended_in(cluster) => ClusterAction::Skip(SkipReason::Suspended),
            _ if spec.has_only_inactive_dependents(cluster) => ClusterAction::Skip(SkipReason::InactiveDependents),
            (_, _, Some(_)) if spec.get_drift_mode() == regatta_crds::drift::DriftMode::ReportOnly => {
                ClusterAction::Skip(SkipReason::ReportOnly)
            }
            (_, _, Some(_)) if eviction.is_some_and(|task| task.suppress_deletion == Some(true)) => {
                ClusterAction::Skip(SkipReason::DeletionSuppressed)
            }
            (_, _, Some(_)) if is_released || eviction.is_some_and(|task| !task.is_graceful()) => {
                build_removal(RemovalAction::Delete)
            }
            (_, _, None) if spec.graceful_eviction_tasks.iter().any(blocks_apply) => {
                ClusterAction::Skip(SkipReason::EvictionPending)
            }
            (_, _, Some(entry)) => ClusterAction::DeleteGracefully(entry),
            (_, _, None) => match self.cluster_patches.get(cluster) {
                Some(Err(error)) => ClusterAction::Fail(error),
                _ => ClusterAction::Apply,
            },
        })
    }

    /// Make-before-break: returns a cluster that must become healthy before `pending_removal` may delete a healthy
    /// object. That is an unhealthy replacement or, if no target is healthy, the first target.
    pub fn find_blocking_cluster<'a>(
        &'a self,
        pending_removal: &'a PendingRemoval,
        is_healthy: impl Fn(&str) -> bool,
    ) -> Option<&'a str> {
        let mut targets = self.binding.spec.collect_target_names().into_iter().peekable();
        let first_target = targets.peek().copied();
        let replacements = self.binding.spec.resolve_replacements(&pending_removal.replaced_by);
        if let Some(unhealthy_replacement) = replacements.iter().find(|name| !is_healthy(name)) {
            return Some(unhealthy_replacement);
        }
        if targets.any(&is_healthy) { None } else { first_target }
    }

    /// Returns the action for `existing`, the object with the template's name in `cluster`. `has_drift` is called only
    /// if its stamp is current.
    pub fn get_sync_action(
        &self,
        cluster: &str,
        existing: Option<&MemberObject>,
        has_drift: impl FnOnce(&MemberObject) -> bool,
    ) -> SyncAction {
        let Some(template) = self.get_template() else { return SyncAction::NoOp };
        let Some(member_object) = existing else { return SyncAction::Create };
        let runs_once = self.key.kind.runs_to_completion();
        if member_object.terminating {
            SyncAction::Wait("an object of that name is being deleted there")
        } else if let Some(conflict) = member_object.get_conflict_message() {
            match render::get_conflict_resolution(template, &self.binding) {
                _ if member_object.is_managed(Some(&template.uid)) => SyncAction::Adopt,
                _ if member_object.owner != Owner::AnotherHub
                    && template.list_promoted_uids().any(|uid| *uid == *member_object.uid) =>
                {
                    SyncAction::Adopt
                }
                ConflictResolution::Overwrite => SyncAction::Adopt,
                ConflictResolution::AdoptIfIdentical if member_object.owner != Owner::AnotherHub => {
                    SyncAction::AdoptIfIdentical
                }
                _ => SyncAction::Reject(conflict),
            }
        } else if runs_once && member_object.template_uid.as_deref().is_some_and(|uid| uid != template.uid) {
            SyncAction::Replace
        } else if *member_object.stamp != self.compute_stamp(cluster) {
            SyncAction::Update
        } else if has_drift(member_object) {
            SyncAction::Repair
        } else {
            SyncAction::NoOp
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{build_deployment, build_member_object, build_template, build_work, merge_json};
    use ClusterPhase::{Active, Terminating};
    use RemovalAction::{Delete, Release};
    use regatta_crds::well_known;
    use serde_json::{Value, json};

    fn build_migrating_work(extra: Value) -> DesiredWork {
        let pending_removals = json!([{"name": "old", "action": "Delete", "replacedBy": ["new"]}]);
        build_work(
            build_deployment(json!({})),
            merge_json(json!({"clusters": [{"name": "a"}, {"name": "new"}], "retiring": pending_removals}), extra),
        )
    }

    #[test]
    fn removal_requires_template_deletion_or_a_recorded_decision() {
        let build_unclaimed = || TemplateState::Unclaimed(Arc::new(build_deployment(json!({}))));
        let build_suspended_spec = || json!({"suspension": {"dispatching": true}});
        let build_preserved_spec = || json!({"preserveResourcesOnDeletion": true});
        let build_evicted_spec = |task| json!({"gracefulEvictionTasks": [merge_json(json!({"fromCluster": "old", "reason": "r", "producer": "p"}), task)]});
        for (template_state, spec, cluster, cluster_phase, expected) in [
            (None, json!({}), "a", Active, "Apply"),
            (None, json!({}), "unrecorded", Active, "None"),
            (None, json!({}), "old", Active, "DeleteGracefully"),
            (None, build_preserved_spec(), "old", Active, "Remove(Release)"),
            (None, build_evicted_spec(json!({})), "old", Active, "DeleteGracefully"),
            (None, build_evicted_spec(json!({"suppressDeletion": true})), "old", Active, "Skip"),
            (None, build_evicted_spec(json!({"suppressDeletion": false})), "old", Active, "Remove(Delete)"),
            (None, build_evicted_spec(json!({"purgeMode": "Directly"})), "old", Active, "Remove(Delete)"),
            (None, build_evicted_spec(json!({"purgeMode": "Directly"})), "new", Active, "Skip"),
            (None, build_evicted_spec(json!({"purgeMode": "Directly"})), "a", Active, "Apply"),
            (None, build_suspended_spec(), "a", Active, "Skip"),
            (None, build_suspended_spec(), "old", Active, "Skip"),
            (None, json!({"suspension": {"dispatchingOnClusters": {"clusterNames": ["new"]}}}), "a", Active, "Apply"),
            (None, json!({}), "a", Terminating(Delete), "Skip"),
            (None, json!({}), "old", Terminating(Release), "Remove(Release)"),
            (None, build_preserved_spec(), "old", Terminating(Delete), "Remove(Release)"),
            (Some(build_unclaimed()), json!({}), "old", Active, "Skip"),
            (Some(build_unclaimed()), json!({}), "a", Active, "Skip"),
            (
                Some(build_unclaimed()),
                json!({"requiredBy": [{"name": "d", "clusters": [{"name": "b"}]}]}),
                "b",
                Active,
                "Apply",
            ),
            (Some(TemplateState::Deleted(Delete)), json!({"preservedIn": ["a"]}), "a", Active, "Remove(Release)"),
            (Some(build_unclaimed()), json!({}), "old", Terminating(Delete), "Remove(Delete)"),
            (Some(TemplateState::Deleted(Delete)), build_suspended_spec(), "a", Active, "Remove(Delete)"),
            (Some(TemplateState::Deleted(Delete)), build_preserved_spec(), "a", Active, "Remove(Release)"),
            (Some(TemplateState::Deleted(Release)), json!({}), "old", Active, "Remove(Release)"),
            (Some(TemplateState::Deleted(Delete)), json!({}), "unrecorded", Active, "None"),
        ] {
            let mut work = build_migrating_work(spec.clone());
            work.template_state = template_state.unwrap_or(work.template_state);
            let actual = format!("{:?}", work.get_cluster_action(cluster, cluster_phase));
            assert!(
                actual.trim_start_matches("Some(").starts_with(expected),
                "{spec} {cluster} {cluster_phase:?}: {actual}"
            );
        }
    }

    #[test]
    fn graceful_deletion_waits_for_a_healthy_replacement() {
        let work = build_migrating_work(json!({}));
        let (migration, mut scale_in) = (&work.binding.spec.retiring[0], work.binding.spec.retiring[0].clone());
        scale_in.replaced_by.clear();
        assert_eq!(work.find_blocking_cluster(migration, |name| name == "a"), Some("new"));
        assert_eq!(work.find_blocking_cluster(migration, |name| name == "new"), None);
        assert_eq!(work.find_blocking_cluster(&scale_in, |name| name == "a"), None);
        assert_eq!(work.find_blocking_cluster(&scale_in, |_| false), Some("a"));
        assert_eq!(build_migrating_work(json!({"clusters": []})).find_blocking_cluster(&scale_in, |_| false), None);
    }

    #[test]
    fn only_managed_objects_are_written() {
        let build_annotated = |key: &str, value: Value| json!({"metadata": {"annotations": {key: value}}});
        let aborting = build_migrating_work(json!({}));
        let overwriting = build_migrating_work(json!({"conflictResolution": "Overwrite"}));
        let abort_annotated = build_work(
            build_deployment(build_annotated(well_known::CONFLICT_RESOLUTION, "abort".into())),
            json!({"conflictResolution": "Overwrite"}),
        );
        let job = build_work(build_template("batch/v1", "Job", json!({})), json!({}));
        for (work, member_object, has_drift, expected) in [
            (&aborting, json!({}), false, "NoOp"),
            (&aborting, json!({}), true, "Repair"),
            (&aborting, build_annotated(well_known::STAMP, "old".into()), false, "Update"),
            (&aborting, build_annotated(well_known::HUB_ID, "other-hub".into()), true, "Reject"),
            (&aborting, build_annotated(well_known::HUB_ID, Value::Null), true, "Reject"),
            (&overwriting, build_annotated(well_known::HUB_ID, Value::Null), false, "Adopt"),
            (&abort_annotated, build_annotated(well_known::HUB_ID, Value::Null), false, "Reject"),
            (&aborting, json!({"metadata": {"deletionTimestamp": "2020-01-01T00:00:00Z"}}), true, "Wait"),
            (&job, build_annotated(well_known::TEMPLATE_UID, "t0".into()), false, "Replace"),
        ] {
            let action =
                work.get_sync_action("a", Some(&build_member_object(work, member_object.clone())), |_| has_drift);
            assert!(format!("{action:?}").starts_with(expected), "{member_object}: {action:?}");
        }
        assert_eq!(aborting.get_sync_action("a", None, |_| false), SyncAction::Create);
    }
}
