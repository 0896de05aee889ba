//! Records the Normal Events for a template's progress in each cluster, with Karmada's reasons.

use super::BindingStatusController;
use crate::state::works::VersionedWork;
use k8s_openapi::api::core::v1::ObjectReference;
use regatta_crds::{
    binding::{AggregatedStatusItem, Binding, BindingStatus},
    names,
    work::{DISPATCH_SUSPENDED, DISPATCHING},
};
use regatta_propagation::binding::spec::derive_work_uid;

/// Events for more clusters would only evict one another from the recorder's backlog.
const MAX_EVENT_CLUSTERS: usize = 10;

fn build_work_reference(work: &VersionedWork, cluster: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some("work.karmada.io/v1alpha1".into()),
        kind: Some("Work".into()),
        namespace: Some(names::format_execution_namespace(cluster)),
        name: Some(names::format_work_name(&work.key.kind.kind, &work.key.namespace, &work.key.name)),
        uid: Some(derive_work_uid(work.binding.spec.resource.uid.as_deref().unwrap_or_default(), cluster)),
        ..ObjectReference::default()
    }
}

impl BindingStatusController {
    /// Records an Event for each difference between the status of `existing` and the new `status`.
    pub fn record_progress_events(&self, work: &VersionedWork, existing: &Binding, status: &BindingStatus) {
        let spec = &work.binding.spec;
        let get_template_reference = || ObjectReference::from(spec.resource.clone());
        if existing.status.totals.is_none()
            && let Some(count) = spec.replicas
        {
            self.events.normal(get_template_reference(), "GetReplicasSucceed", &format!("it has {count} replicas"));
        }
        for current in status.aggregated_status.iter().take(MAX_EVENT_CLUSTERS) {
            let previous = existing.status.get_cluster_status(&current.cluster_name);
            let has_changed = |differs: fn(&AggregatedStatusItem, &AggregatedStatusItem) -> bool| {
                previous.is_none_or(|previous| differs(previous, current))
            };
            let record_event = |reason, message: &str| {
                self.events.normal(build_work_reference(work, &current.cluster_name), reason, message)
            };
            let is_suspended = spec
                .suspension
                .as_ref()
                .is_some_and(|suspension| suspension.dispatch.includes_cluster(&current.cluster_name));
            if has_changed(|left, right| left.applied_message != right.applied_message)
                && (is_suspended || current.applied_message.is_none())
            {
                record_event("WorkDispatching", if is_suspended { DISPATCH_SUSPENDED } else { DISPATCHING });
            }
            if current.applied != Some(true) {
                continue;
            }
            if has_changed(|left, right| left.applied != right.applied) {
                record_event("SyncSucceed", &format!("{} is applied", work.key));
            }
            if current.status.is_some()
                && has_changed(|left, right| {
                    left.applied != right.applied || left.status.is_some() != right.status.is_some()
                })
            {
                record_event("ReflectStatusSucceed", "the copy's status is on the hub");
            }
            if let Some(health) = current.health
                && has_changed(|left, right| left.health != right.health)
            {
                record_event("InterpretHealthSucceed", &format!("the copy is {health:?}"));
            }
        }
        let get_counts =
            |status: &BindingStatus| status.totals.as_ref().map(|totals| (totals.healthy, totals.clusters));
        if let Some((healthy, clusters)) = get_counts(status)
            && clusters > 0
            && get_counts(&existing.status) != Some((healthy, clusters))
        {
            let message = format!("it is healthy in {healthy} of {clusters} clusters");
            for subject in [get_template_reference(), self.bindings.get_object_reference(existing)] {
                self.events.normal(subject, "AggregateStatusSucceed", &message);
            }
        }
    }
}
