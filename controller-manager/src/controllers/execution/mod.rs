//! The execution controller applies and removes objects in one member. Each member has its own work queue, connections
//! and concurrency limit, so that a slow member delays no other.

mod apply;
mod cascade_check;
mod data_owners;
mod delete;
mod deletion_guard;
mod drift;
mod error;
mod interpret_status;
mod ordering;
mod reconcile;
mod restore_guard;
mod retain_rules;

use crate::{
    members::{MemberChange, MemberCluster, MemberEvent, MemberRegistry},
    metrics::Metrics,
    resources::SharedResources,
    runtime::{new_namespace_fair_queue, write_priority::WritePriority},
    state::{restore::RestoreDetector, work_status::SyncStatus, works::WorkStore},
};
use data_owners::DataOwners;
use delete::RemovalTrigger;
use multicluster::{
    client::Fence,
    concurrency_limit::{AdaptiveLimit, SharedConcurrencyBudget},
    events::Recorder,
    queue::{Next, Priority, Queue},
    reconciler::Reconciler,
    rest::RestClient,
};
use parking_lot::Mutex;
use reconcile::{ObjectReconcile, SyncResult};
use regatta_informers::{
    bindings::BindingInformer, interpreters::InterpreterInformer, revisions::RevisionStore,
    templates::TemplateInformers, tombstones::TombstoneStore,
};
use regatta_members::clusters::ClusterInformer;
use regatta_propagation::{hub_identity::HubIdentity, object_key::ObjectKey, work::ClusterAction};
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};
use tokio::time::Instant;

struct ExecutionController {
    hub_identity: Arc<HubIdentity>,
    fence: Fence,
    metrics: Arc<Metrics>,
    events: Arc<Recorder>,
    templates: Arc<TemplateInformers>,
    interpreters: Arc<InterpreterInformer>,
    bindings: Arc<BindingInformer>,
    tombstones: Arc<TombstoneStore>,
    revisions: Arc<RevisionStore>,
    clusters: Arc<ClusterInformer>,
    members: Arc<MemberRegistry>,
    works: Arc<WorkStore>,
    restore: Arc<RestoreDetector>,
    write_priority: Arc<WritePriority>,
    member: Arc<MemberCluster>,
    queue: Queue<ObjectKey>,
    concurrency_limit: AdaptiveLimit,
    /// The limit on concurrent requests that the controllers of all members share.
    concurrency_budget: Arc<SharedConcurrencyBudget>,
    /// The templates that wait for each Namespace, CRD or dependency.
    waiters: Mutex<HashMap<ObjectKey, HashSet<ObjectKey>>>,
    data_owners: DataOwners,
}

pub fn start_controllers(resources: &Arc<SharedResources>) {
    let concurrency_budget = Arc::<SharedConcurrencyBudget>::default();
    resources.for_each_member(move |resources, member, runner| {
        let controller = Arc::new(ExecutionController {
            hub_identity: resources.hub_identity.clone(),
            fence: resources.fence.clone(),
            metrics: resources.metrics.clone(),
            events: resources.events.clone(),
            templates: resources.informers.templates.clone(),
            interpreters: resources.informers.interpreters.clone(),
            bindings: resources.informers.bindings.clone(),
            tombstones: resources.informers.tombstones.clone(),
            revisions: resources.informers.revisions.clone(),
            clusters: resources.clusters.clone(),
            members: resources.members.clone(),
            works: resources.works.clone(),
            restore: resources.restore.clone(),
            write_priority: resources.write_priority.clone(),
            member: member.clone(),
            queue: new_namespace_fair_queue(),
            concurrency_limit: AdaptiveLimit::default(),
            concurrency_budget: concurrency_budget.clone(),
            waiters: Mutex::default(),
            data_owners: DataOwners::default(),
        });
        member.subscribers.subscribe(&controller, ExecutionController::handle_member_event);
        // The first probe may have ended before the subscription.
        if member.is_probed() {
            member.request_resync(|_| true);
        }
        resources.metrics.register_member_queue(&member.name, &controller, |controller| controller.queue.depth());
        runner.start_controller(controller);
    });
}

impl Reconciler for ExecutionController {
    type Key = ObjectKey;
    type Error = kube::Error;

    fn get_name(&self) -> &str {
        "execution"
    }

    fn get_queue(&self) -> &Queue<ObjectKey> {
        &self.queue
    }

    fn get_worker_count(&self) -> usize {
        self.concurrency_limit.get_fair_share(&self.concurrency_budget)
    }

    fn reconcile(
        self: Arc<Self>,
        key: ObjectKey,
        _: Instant,
    ) -> impl Future<Output = kube::Result<Next>> + Send + 'static {
        // Taken before the task runs, so that the other members' limits already reflect it.
        let active_guard = self.concurrency_limit.mark_active(&self.concurrency_budget);
        async move {
            let _active_guard = active_guard;
            // A member that is not Ready is skipped. All its keys are enqueued when it becomes Ready.
            let Some(client) = self.member.connection.current_server() else { return Ok(Next::Done) };
            tokio::select! {
                result = self.reconcile_object(&client, &key) => result,
                () = self.member.connection.wait_for_replacement(&client) => {
                    self.member.work_status.mark_unconfirmed_write(key.clone());
                    Ok(Next::Retry)
                }
            }
        }
    }
}

impl ExecutionController {
    fn handle_member_event(&self, event: &MemberEvent) {
        match &event.change {
            MemberChange::SyncRequested(key, priority) => self.queue.add(key.clone(), *priority),
            MemberChange::Connection(keys) | MemberChange::ResyncRequested(keys) => {
                for key in keys {
                    self.enqueue_without_backoff(key, Priority::Low);
                }
            }
            MemberChange::Object(key, None) => self.queue.add(key.clone(), Priority::High),
            MemberChange::Object(key, Some(member_object)) => {
                if member_object.is_run_once(&key.kind) {
                    self.member.work_status.record_run(key, member_object.clone());
                }
                // Most changes are status updates or this process's writes.
                self.queue.add(key.clone(), Priority::Low);
            }
            MemberChange::Autoscaler(key) => self.enqueue_without_backoff(key, Priority::High),
            MemberChange::NamespaceCreated(key) => self.enqueue_waiters(key),
            _ => {}
        }
    }

    fn enqueue_without_backoff(&self, key: &ObjectKey, priority: Priority) {
        self.member.work_status.clear_backoff(key);
        self.queue.add(key.clone(), priority);
    }

    fn add_waiter(&self, key: &ObjectKey, prerequisite: &ObjectKey) {
        self.waiters.lock().entry(prerequisite.clone()).or_default().insert(key.clone());
    }

    fn has_waiters(&self, key: &ObjectKey) -> bool {
        self.waiters.lock().contains_key(key)
    }

    /// Enqueues the templates that wait for `prerequisite`.
    fn enqueue_waiters(&self, prerequisite: &ObjectKey) {
        let waiters = self.waiters.lock().remove(prerequisite);
        for key in waiters.iter().flatten() {
            self.enqueue_without_backoff(key, Priority::High);
        }
    }

    fn remove_state(&self, key: &ObjectKey) {
        self.member.work_status.remove_run(key, || self.member.is_cached(key));
        if self.member.work_status.remove_state(key) {
            self.waiters.lock().retain(|_, keys| !(keys.remove(key) && keys.is_empty()));
        }
    }

    /// Reconciles `key` in the member. Only hub errors are returned; an error in the member becomes a [`SyncStatus`].
    async fn reconcile_object(&self, client: &RestClient, key: &ObjectKey) -> kube::Result<Next> {
        let member = &*self.member;
        let work = self.works.get(key);
        let work_action = work.as_ref().and_then(|work| {
            Some((work, work.get_cluster_action(&member.name, self.clusters.get_cluster_phase(&member.name))?))
        });
        let tombstone = self.tombstones.get(&member.name, key);
        let mut reconcile = ObjectReconcile::new(self, client, key, work_action.map_or(0, |(work, _)| work.revision));
        let result = match (work_action, &tombstone) {
            (Some((work, _)), _)
                if work.get_template().is_some()
                    && let Some(entry) = work.binding.spec.get_retained(&member.name) =>
            {
                reconcile.sync_retained(work, entry).await
            }
            (Some((work, ClusterAction::Apply)), _) => reconcile.sync_object(work).await,
            (Some((work, ClusterAction::Skip(_))), _) => reconcile.watch_without_writing(work),
            (Some((work, ClusterAction::Fail(failure))), _) => {
                reconcile.watch_without_writing(work).map(|_| SyncResult::Done(SyncStatus::Failed(failure.clone())))
            }
            (Some((work, ClusterAction::DeleteGracefully(entry))), _) => reconcile.delete_gracefully(work, entry).await,
            (Some((work, ClusterAction::Remove(action))), _) => {
                reconcile.remove_member_object(RemovalTrigger::Work(work), action, None).await
            }
            // After a start, the binding of a newer template may target this member before its work is published.
            (None, Some(_))
                if self.bindings.list_by_template(key).iter().any(|binding| binding.spec.has_target(&member.name)) =>
            {
                return Ok(Next::After(Duration::from_secs(1)));
            }
            (None, Some(tombstone)) => {
                reconcile.remove_member_object(RemovalTrigger::Tombstone(tombstone), tombstone.action, None).await
            }
            (None, None) => {
                self.remove_state(key);
                return Ok(Next::Done);
            }
        };
        let is_interpreted = match work_action {
            Some((work, _)) => reconcile.interpret_status(work).await,
            None => true,
        };
        let had_failed = matches!(member.work_status.get_last_sync_status(key), Some(SyncStatus::Failed(_)));
        let (state, next) = reconcile.finish_reconcile(result);
        let next = if next == Next::Done && !is_interpreted { Next::Retry } else { next };
        let is_or_was_failed = had_failed || matches!(state.status, Some(SyncStatus::Failed(_)));
        // A tombstone is complete when the member object is removed, or a newer template has taken it over.
        let completed_tombstone =
            tombstone.filter(|_| matches!(state.status, Some(SyncStatus::Removed | SyncStatus::Synced)));
        let has_status = state.status.is_some();
        if member.work_status.store_state(key, state) {
            if has_status {
                self.enqueue_waiters(key);
            }
            member.notify(MemberChange::SyncStatus { key: key.clone(), is_or_was_failed });
        }
        if let Some(tombstone) = completed_tombstone {
            self.tombstones.delete_tombstone(&member.name, &tombstone).await?;
        }
        Ok(next)
    }
}
