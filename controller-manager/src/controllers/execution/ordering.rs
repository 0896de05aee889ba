//! Applies a Namespace, a CRD or a dependency to a member before the objects that need it. A prerequisite that fails
//! there, or does not target that member, blocks nothing.

use super::reconcile::{ObjectReconcile, SyncResult};
use crate::state::works::VersionedWork;
use multicluster::queue::{Next, Priority, compute_backoff};
use regatta_informers::{metadata::to_object_name, templates::Lookup};
use regatta_propagation::object_key::ObjectKey;
use std::time::Duration;
use tokio::time::Instant;

/// How long the hub's Namespace watch may lag behind the watch of a template in that Namespace.
const MAX_WATCH_LAG: Duration = Duration::from_secs(2);
/// Only templates in a dependency cycle wait this long.
const PREREQUISITE_TIMEOUT: Duration = Duration::from_secs(30);

impl ObjectReconcile<'_> {
    fn is_prerequisite_pending(&self, work: &VersionedWork, prerequisite: &ObjectKey) -> bool {
        let controller = self.controller;
        let cluster = &self.member.name;
        let template = match controller.templates.lookup_template(prerequisite) {
            Lookup::Found(_, template) => template,
            Lookup::Pending => {
                return controller.templates.is_watched(&prerequisite.kind)
                    || (work.binding.spec.propagate_deps == Some(true) && !prerequisite.namespace.is_empty());
            }
            Lookup::Missing(_) => return prerequisite.kind.is_namespace() && work.created_at.elapsed() < MAX_WATCH_LAG,
            Lookup::Unwatched => return false,
        };
        // The prerequisite's work may be about to move to the same rollout revision as this work.
        if work.is_pinned(cluster) && controller.works.is_outdated(prerequisite) {
            return true;
        }
        let is_current_for_cluster = |prerequisite_work: &std::sync::Arc<VersionedWork>| {
            prerequisite_work.binding.spec.has_target(cluster)
                && prerequisite_work.get_template().is_some_and(|work_template| {
                    work_template.uid == template.uid && work_template.hash == template.hash
                })
        };
        let Some(prerequisite_work) = controller.works.get(prerequisite).filter(is_current_for_cluster) else {
            return controller.works.is_outdated(prerequisite);
        };
        // The dependency's binding has yet to record that this template's suspension has ended.
        if work.binding.spec.propagate_deps == Some(true)
            && prerequisite_work.binding.spec.has_only_inactive_dependents(cluster)
        {
            return true;
        }
        let get_member_object =
            || self.member.get_started_cache(&prerequisite_work)?.get(&to_object_name(prerequisite));
        self.member.work_status.get_sync_status(&prerequisite_work).is_none()
            && !get_member_object()
                .is_some_and(|member_object| prerequisite_work.is_satisfied_by(cluster, &member_object))
            && !prerequisite_work.details.prerequisites.contains(self.key)
    }

    pub fn list_prerequisites(&self, work: &VersionedWork) -> impl Iterator<Item = ObjectKey> {
        let namespace = (!self.key.namespace.is_empty() && self.existing.is_none())
            .then(|| ObjectKey::from_namespace_name(&self.key.namespace));
        namespace.into_iter().chain(work.details.prerequisites.iter().cloned())
    }

    /// Returns a requeue while a prerequisite is pending. Its completion also enqueues this template.
    pub fn check_prerequisites(&mut self, work: &VersionedWork) -> Option<SyncResult> {
        let prerequisite =
            self.list_prerequisites(work).find(|prerequisite| self.is_prerequisite_pending(work, prerequisite))?;
        let (since, check_count) =
            &mut **self.state.prerequisite_wait.get_or_insert_with(|| Box::new((Instant::now(), 0)));
        *check_count += 1;
        let is_first_check = *check_count == 1;
        let is_within_timeout = since.elapsed() < PREREQUISITE_TIMEOUT;
        let delay = compute_backoff(*check_count + 3).min(Duration::from_secs(2));
        self.controller.add_waiter(self.key, &prerequisite);
        if is_first_check && !work.is_resync {
            // After a start, the prerequisite may be queued behind many low-priority resyncs.
            if self.controller.works.get(&prerequisite).is_none() {
                self.controller.works.invalidate(prerequisite.clone(), Priority::High);
            }
            self.controller.queue.add(prerequisite.clone(), Priority::High);
        }
        // The prerequisite may have completed just before `add_waiter`.
        let delay = if self.is_prerequisite_pending(work, &prerequisite) { delay } else { Duration::ZERO };
        is_within_timeout.then_some(SyncResult::Requeue(Next::After(delay)))
    }
}
