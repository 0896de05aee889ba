//! Decides when the statuses of a template and its binding are due, so that one write covers many members.

use super::{
    member_cluster::{MemberChange, MemberEvent},
    registry::MemberRegistry,
};
use crate::state::{
    claims::ClaimStore,
    works::{VersionedWork, WorkStore},
};
use multicluster::{queue::Next, subscribers::Subscribers};
use regatta_informers::bindings::BindingInformer;
use regatta_propagation::{member_object::MemberObject, object_key::ObjectKey};
use std::{sync::Arc, time::Duration};
use tokio::sync::{Semaphore, SemaphorePermit};

/// The delay in which the status changes of one template are coalesced into one hub write.
pub const STATUS_COALESCE_DELAY: Duration = Duration::from_millis(100);
/// The coalescing delay when more status changes are likely, as during a rollout.
const INTERIM_STATUS_DELAY: Duration = Duration::from_secs(1);
/// The minimum coalescing delay per target cluster, since the cost of a status grows with their number.
const STATUS_DELAY_PER_CLUSTER: Duration = Duration::from_millis(5);
/// The maximum number of member object statuses that the status controllers keep decoded at a time.
const MAX_DECODED_STATUSES: usize = 2000;

/// The requeue for a member that has not reported yet. One that finishes triggers the update itself.
pub const PENDING_STATUS_REQUEUE: Next = Next::After(Duration::from_millis(500));

/// The statuses of `key` are to be updated after `delay`.
pub struct StatusTrigger {
    pub key: ObjectKey,
    pub delay: Duration,
}

pub struct StatusTriggers {
    members: Arc<MemberRegistry>,
    works: Arc<WorkStore>,
    bindings: Arc<BindingInformer>,
    permits: Semaphore,
    pub subscribers: Subscribers<StatusTrigger>,
}

fn get_coalesce_delay(work: &VersionedWork) -> Duration {
    STATUS_DELAY_PER_CLUSTER * u32::try_from(work.binding.spec.estimate_cluster_count()).unwrap_or(u32::MAX)
}

impl StatusTriggers {
    pub fn new(
        members: &Arc<MemberRegistry>,
        works: &Arc<WorkStore>,
        claims: &ClaimStore,
        bindings: &Arc<BindingInformer>,
    ) -> Arc<Self> {
        let triggers = Arc::new(Self {
            members: members.clone(),
            works: works.clone(),
            bindings: bindings.clone(),
            permits: Semaphore::new(MAX_DECODED_STATUSES),
            subscribers: Subscribers::default(),
        });
        members.subscribe(&triggers, Self::handle_member_event);
        claims.template_updates.subscribe(&triggers, Self::trigger_update);
        works.changes.subscribe(&triggers, |triggers, change| {
            if change.new.is_some() {
                triggers.trigger_update(&change.key);
            }
        });
        triggers
    }

    /// Acquires one permit per target cluster of `key`, to bound the decoded statuses in memory. The caller must hold
    /// the permits for as long as it holds the statuses.
    pub async fn acquire_permits(&self, key: &ObjectKey) -> Option<SemaphorePermit<'_>> {
        let cluster_count = self.works.get(key)?.binding.spec.estimate_cluster_count();
        self.permits.acquire_many(cluster_count.min(MAX_DECODED_STATUSES).try_into().ok()?).await.ok()
    }

    fn handle_member_event(&self, event: &MemberEvent) {
        match &event.change {
            MemberChange::Connection(keys) => {
                for key in keys {
                    self.trigger_update(key);
                }
            }
            MemberChange::Object(key, member_object) => self.handle_object_change(key, member_object.as_deref()),
            MemberChange::SyncStatus { key, is_or_was_failed } => {
                self.trigger_update(key);
                if *is_or_was_failed {
                    self.trigger_dependents(key);
                }
            }
            _ => {}
        }
    }

    /// The delay is short only if the change makes the work healthy in all its clusters, since more changes are likely
    /// otherwise.
    fn handle_object_change(&self, key: &ObjectKey, member_object: Option<&MemberObject>) {
        let Some(work) = self.works.get(key) else { return };
        let is_healthy_in =
            |cluster| self.members.get_observed_status(cluster, &work).is_some_and(|status| status.is_healthy());
        let is_final = get_coalesce_delay(&work) < INTERIM_STATUS_DELAY
            && member_object.is_some_and(MemberObject::is_healthy)
            && work.binding.spec.collect_target_names().into_iter().all(is_healthy_in);
        self.trigger_update_after(&work.key, if is_final { STATUS_COALESCE_DELAY } else { INTERIM_STATUS_DELAY });
    }

    /// A binding's status reports the failures of its dependencies.
    fn trigger_dependents(&self, key: &ObjectKey) {
        let Some(template) = self.works.get(key).and_then(|work| work.get_template().cloned()) else { return };
        for dependent in self.bindings.list_dependents(&template) {
            self.trigger_update(&ObjectKey::from_binding(&dependent.binding));
        }
    }

    fn trigger_update(&self, key: &ObjectKey) {
        self.trigger_update_after(key, STATUS_COALESCE_DELAY);
    }

    fn trigger_update_after(&self, key: &ObjectKey, min_delay: Duration) {
        let delay = self.works.get(key).map_or(min_delay, |work| min_delay.max(get_coalesce_delay(&work)));
        self.subscribers.notify(&StatusTrigger { key: key.clone(), delay });
    }
}
