//! One reconcile of a live template: computes its binding, stores it, and publishes its work.

use super::{
    BindingController, ClaimedTemplate, Interruption,
    live_fleet::LiveFleet,
    persistence::{BindingOwner, BindingSet},
    rollout::{RevisionManifests, RolloutReconcile},
};
use crate::state::works::{ReconcileDetails, VersionedWork};
use jiff::Timestamp;
use multicluster::queue::{Next, Priority};
use regatta_crds::{
    binding::Binding, cluster::Cluster, condition::ConditionUpdate, failover::EvictionTask, well_known,
};
use regatta_planner::compute_binding::{BindingInputs, ComputedBinding, compute_binding};
use regatta_propagation::{
    binding::{dependencies, mode::BindingMode, replica_migration},
    object_key::ObjectKey,
    work::{DesiredWork, TemplateState},
};
use std::sync::Arc;

pub struct BindingReconcile<'a> {
    controller: &'a BindingController,
    bindings: &'a BindingSet,
    claimed: &'a ClaimedTemplate,
    previous: Option<Arc<VersionedWork>>,
    /// One snapshot for all decisions of the reconcile, or an unjoin could be mistaken for a migration.
    clusters: Vec<Arc<Cluster>>,
}

impl<'a> BindingReconcile<'a> {
    pub fn new(controller: &'a BindingController, bindings: &'a BindingSet, claimed: &'a ClaimedTemplate) -> Self {
        let previous = controller.works.get(&claimed.template.key);
        Self { controller, bindings, claimed, previous, clusters: controller.clusters.list() }
    }

    pub async fn reconcile_binding(&self, mode: BindingMode) -> Result<Next, Interruption> {
        let Self { controller, claimed, .. } = *self;
        let template = &claimed.template;
        let crd = controller.templates.get_crd(&claimed.informer.api);
        let mut details = ReconcileDetails { crd: crd.clone(), ..ReconcileDetails::default() };
        let template_state = match mode {
            BindingMode::Unclaimed(_) => TemplateState::Unclaimed(template.clone()),
            _ => TemplateState::Active(template.clone()),
        };
        if matches!(mode, BindingMode::Attached(_)) {
            details.scheduled = Some(ConditionUpdate::new_true(
                "Success",
                "it is propagated to the clusters of the templates in spec.requiredBy",
            ));
            details.policy_conflicts = dependencies::list_conflicting_settings(&claimed.dependents);
        }
        let registry = controller.interpreters.get_registry();
        let inputs = BindingInputs {
            template,
            cached_policy: claimed.cached_policy.as_deref(),
            crd_uid: crd.as_ref().map(|crd| crd.uid.as_str()),
            subresources: crd.as_ref().and_then(|crd| crd.get_subresources(&template.api_version)),
            registry: &registry,
            workload_info: self.previous.as_ref().and_then(|work| work.details.workload_info.as_ref()),
            dependents: Some(&claimed.dependents),
        };
        let crd_name = crd.as_ref().map(|crd| crd.name.as_str());
        let mut fleet = LiveFleet::new(controller, claimed, &self.clusters, self.previous.as_deref(), crd_name);
        let Some(computed) = compute_binding(mode, &inputs, controller, &mut fleet).await? else {
            controller.works.remove_work(&template.key);
            self.bindings.close_all(controller).await?;
            return Ok(Next::Done);
        };
        let mut requeue_after = None;
        if let Some(result) = fleet.scheduling_result.take() {
            details.scheduled = result.condition_update;
            details.is_failover_exhausted = result.is_failover_exhausted;
            requeue_after = result.requeue_after;
        }
        if let Some(blocker) = &computed.blocker {
            details.scheduled = Some(ConditionUpdate::new_false(blocker.reason, &blocker.error.message));
        }
        if claimed.is_new_version {
            self.record_dependency_events(&computed);
        }
        let next = self.persist_and_publish(computed, details, template_state).await?;
        Ok(match (next, requeue_after) {
            (Next::Done, Some(delay)) => Next::After(delay),
            (Next::After(existing_delay), Some(delay)) => Next::After(existing_delay.min(delay)),
            _ => next,
        })
    }

    fn record_dependency_events(&self, computed: &ComputedBinding) {
        let events = &self.controller.events;
        let get_subject = || self.claimed.template.to_reference().into();
        if let Some(foreign) = computed.foreign_dependencies.first() {
            let kind = &foreign.kind;
            let name = foreign.get_name().unwrap_or("objects");
            let message = format!("{kind} {name} is not propagated: a dependency must be in its template's namespace");
            events.warning(get_subject(), "GetDependenciesFailed", &message);
        }
        if let Some(dependencies) = computed.dependencies.as_ref().filter(|dependencies| !dependencies.is_empty()) {
            events.normal(
                get_subject(),
                "GetDependenciesSucceed",
                &format!("it has {} dependencies", dependencies.len()),
            );
        }
    }

    /// Records in `binding` the finished runs and the completed migrations that the members show.
    fn record_observed_progress(&self, binding: &mut Binding) {
        let Self { controller, previous, .. } = self;
        let template = &self.claimed.template;
        if previous.as_deref().is_some_and(|work| controller.has_finished_in_dropped_cluster(work, binding)) {
            binding.set_annotation(well_known::FINISHED_UID, Some(template.uid.clone()));
        }
        if replica_migration::has_pending_migration(&binding.spec) {
            let observed_statuses = previous.as_ref().and_then(|work| controller.members.list_observed_statuses(work));
            let is_current = previous.as_ref().is_some_and(|work| {
                work.binding.spec.clusters == binding.spec.clusters
                    && work.get_template().is_some_and(|work_template| work_template.hash == template.hash)
            });

            replica_migration::complete_migrations(
                &mut binding.spec,
                observed_statuses.as_deref(),
                is_current,
                |cluster| controller.members.is_ready(cluster),
                Timestamp::now(),
            );
        }
    }

    /// Records the Events for what the `stored` binding has changed.
    fn record_binding_events(&self, stored: &Binding, details: &ReconcileDetails, has_new_dependents: bool) {
        let Self { controller, claimed, previous, .. } = self;
        let template = &claimed.template;
        if has_new_dependents && let Some((dependent, _)) = claimed.dependents.first() {
            let message = format!("{} follows it", template.key);
            controller.events.normal(
                controller.bindings.get_object_reference(&dependent.binding),
                "SyncScheduleResultToDependenciesSucceed",
                &message,
            );
        }

        let is_reported =
            previous.as_ref().is_some_and(|work| work.details.policy_conflicts == details.policy_conflicts);
        if !details.policy_conflicts.is_empty() && !is_reported {
            let message = format!(
                "the policies that need it differ, and the first value applies: {}",
                details.policy_conflicts.join("; ")
            );
            controller.events.warning(
                controller.bindings.get_object_reference(stored),
                "DependencyPolicyConflict",
                &message,
            );
        }

        let is_new = |task: &&EvictionTask| {
            previous.as_ref().is_some_and(|work| work.binding.spec.has_target(&task.from_cluster))
        };
        for EvictionTask { from_cluster, message, .. } in stored.spec.graceful_eviction_tasks.iter().filter(is_new) {
            let message = format!("{} leaves {from_cluster}: {}", template.key, message.as_deref().unwrap_or_default());
            tracing::info!(message);
            for subject in [template.to_reference().into(), controller.bindings.get_object_reference(stored)] {
                controller.events.normal(subject, "EvictWorkloadFromClusterSucceed", &message);
            }
        }
    }

    async fn persist_and_publish(
        &self,
        computed: ComputedBinding,
        mut details: ReconcileDetails,
        template_state: TemplateState,
    ) -> kube::Result<Next> {
        let Self { controller, bindings, claimed, previous, clusters } = self;
        let template = &claimed.template;
        let ComputedBinding { mut binding, blocker, dependencies, has_new_dependents, .. } = computed;
        let blocking_error = blocker.map(|blocker| blocker.error);
        details.workload_info = computed.workload_info;
        details.has_stale_dependencies = computed.has_stale_dependencies;
        self.record_observed_progress(&mut binding);
        details.overrides = controller.overrides.read_index().select_policies(template);
        let previous_dependencies = controller.revisions.list_dependencies_in_use(&binding);
        let rollout_reconcile = RolloutReconcile {
            controller,
            template,
            subresources: details.get_subresources(&template.api_version),
            all_clusters: clusters,
            previous: previous.as_deref(),
            dependencies: dependencies.as_deref(),
        };
        let manifests =
            if blocking_error.is_none() { rollout_reconcile.reconcile_rollout(&mut binding).await? } else { None };
        let RevisionManifests { patches, outdated_clusters, requeue_after } = match (&blocking_error, manifests) {
            (Some(failure), _) => RevisionManifests::from_error(&binding, failure),
            (None, Some(manifests)) => manifests,
            (None, None) => RevisionManifests {
                patches: controller
                    .render_cluster_patches(claimed, &details, &binding, clusters, previous.as_deref())
                    .await,
                ..RevisionManifests::default()
            },
        };
        let owner = BindingOwner { api: &claimed.informer.api, key: &template.key, uid: &template.uid };
        let Some(stored) = bindings.persist_binding(controller, &owner, binding).await? else {
            return Ok(Next::Retry);
        };
        self.record_binding_events(&stored, &details, has_new_dependents);

        details.prerequisites = controller.templates.resolve_dependencies(&stored);
        details.prerequisites.extend(template.references.iter().cloned());
        details.prerequisites.extend(details.crd.as_ref().map(|crd| ObjectKey::from_crd_name(&crd.name)));
        // Enqueued before this work is published, so that no execution controller takes their old work as current.
        let revision_dependencies = controller.revisions.list_dependencies_in_use(&stored);
        if previous.as_ref().is_none_or(|work| work.binding.spec != stored.spec) {
            controller
                .works
                .invalidate_all(revision_dependencies.union(&previous_dependencies).cloned(), Priority::High);
        }
        details.prerequisites.extend(revision_dependencies);
        details.prerequisites.sort();
        details.prerequisites.dedup();
        let is_transient = patches
            .values()
            .filter_map(|result| result.as_ref().err())
            .chain(&blocking_error)
            .any(|failure| !failure.permanent);
        let mut work = DesiredWork::new(template.key.clone(), stored.clone(), template_state, &controller.hub_identity);
        work.cluster_patches = patches;
        work.outdated_clusters = outdated_clusters;
        // The gate is still to be evaluated for a cluster that has just been updated, or whose status was unknown.
        if stored.spec.rollout.is_some() && previous.as_ref().is_none_or(|work| work.binding.spec != stored.spec) {
            controller.works.invalidate(template.key.clone(), Priority::High);
        }
        controller.works.publish_work(work, details);
        bindings.delete_all_except(controller, Some(&stored)).await?;
        Ok(if is_transient { Next::Retry } else { requeue_after.map_or(Next::Done, Next::After) })
    }
}

impl BindingController {
    fn has_finished_in_dropped_cluster(&self, work: &VersionedWork, binding: &Binding) -> bool {
        work.key.kind.runs_to_completion()
            && work.binding.spec.resource.uid == binding.spec.resource.uid
            && binding.spec.iter_recorded_clusters().filter(|cluster| !binding.spec.has_target(cluster)).any(
                |cluster| {
                    self.members
                        .get_member(cluster)
                        .is_some_and(|member| member.work_status.has_finished(work, cluster))
                },
            )
    }
}
