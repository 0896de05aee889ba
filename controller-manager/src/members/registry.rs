//! Forwards each change on the hub to the members that it concerns, and answers queries that span members.

use super::member_cluster::{MemberChange, MemberCluster, MemberEnvironment, MemberEvent};
use crate::{
    options::{ControllerOptions, Options},
    state::works::{VersionedWork, WorkChange, WorkStore},
};
use kube::ResourceExt;
use multicluster::{cache::ObjectChange, connection::Connection, queue::Priority, subscribers::Subscribers};
use parking_lot::Mutex;
use regatta_crds::{cluster::Cluster, condition, well_known};
use regatta_informers::HubInformers;
use regatta_members::{ClusterRegistry, clusters::ClusterInformer};
use regatta_propagation::{
    hub_identity::HubIdentity,
    kinds::{replicas, retain::RetainRule},
    status::observed::{CacheState, ObservedStatus},
};
use regatta_scheduler::eviction;
use std::{collections::BTreeSet, sync::Arc};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub struct MemberRegistry {
    pub cluster_registry: Arc<ClusterRegistry<MemberCluster>>,
    environment: Arc<MemberEnvironment>,
    options: ControllerOptions,
    /// The time at which a mass outage was last detected.
    last_outage_at: Mutex<Option<Instant>>,
}

impl MemberRegistry {
    pub fn new(
        hub: &Connection,
        informers: &HubInformers,
        works: &WorkStore,
        hub_identity: &Arc<HubIdentity>,
        options: &Options,
        cancellation: &CancellationToken,
    ) -> Arc<Self> {
        let clusters = Arc::<ClusterInformer>::default();
        let environment = Arc::new(MemberEnvironment {
            hub_identity: hub_identity.clone(),
            clusters: clusters.clone(),
            bindings: informers.bindings.clone(),
            tombstones: informers.tombstones.clone(),
            interpreters: informers.interpreters.clone(),
            subscribers: Subscribers::default(),
        });
        let member_environment = environment.clone();
        let cluster_registry = ClusterRegistry::new(
            hub,
            clusters.clone(),
            options.credential_commands.clone().unwrap_or_default(),
            cancellation.clone(),
            move |cluster, cancellation| MemberCluster::new(cluster, member_environment.clone(), cancellation),
        );
        let registry = Arc::new(Self {
            cluster_registry,
            environment,
            options: options.controllers,
            last_outage_at: Mutex::default(),
        });
        registry
            .cluster_registry
            .settings_changes
            .subscribe(&registry, |_, member| member.settings_changed.notify_one());
        clusters.subscribe(&registry, Self::handle_cluster_change);
        works.changes.subscribe(&registry, Self::handle_work_change);
        informers.tombstones.subscribe(&registry, |registry, cluster, key| {
            registry.notify_member(cluster, MemberChange::SyncRequested(key.clone(), Priority::Low));
        });
        informers.interpreters.changes.subscribe(&registry, |registry, change| {
            // A member that connects later resyncs all its keys.
            for member in registry.list_members().iter().filter(|member| member.is_probed()) {
                member.request_resync(|key| change.affects(key));
            }
        });
        informers.policies.subscribe(&registry, |registry, change| {
            if change.new.as_ref().is_some_and(|new| new.policy.spec.placement.depends_on_capacity()) {
                for member in registry.list_members() {
                    member.watch_usage(true);
                }
            }
        });
        registry
    }

    /// Calls `handle` for the events of every member.
    pub fn subscribe<S: Send + Sync + 'static>(&self, subscriber: &Arc<S>, handle: fn(&S, &MemberEvent)) {
        self.environment.subscribers.subscribe(subscriber, handle);
    }

    pub fn notify_member(&self, cluster: &str, change: MemberChange) {
        if let Some(member) = self.get_member(cluster) {
            member.notify(change);
        }
    }

    fn handle_cluster_change(&self, change: &ObjectChange<Cluster>) {
        let (Some(old), Some(new)) = (&change.old, &change.new) else { return };
        let is_resumed = old.annotations().get(well_known::RESUMED_AT) != new.annotations().get(well_known::RESUMED_AT);
        if is_resumed && let Some(member) = self.get_member(&change.name.name) {
            member.request_resync(|_| true);
        }
    }

    fn handle_work_change(&self, WorkChange { key, old, new }: &WorkChange) {
        if old.as_ref().map(|work| work.revision) == new.as_ref().map(|work| work.revision) {
            return;
        }
        let priority = if new.as_ref().is_some_and(|work| !work.is_resync) { Priority::High } else { Priority::Low };
        let clusters: BTreeSet<_> =
            old.iter().chain(new).flat_map(|work| work.binding.spec.iter_recorded_clusters()).collect();
        for cluster in clusters {
            self.notify_member(cluster, MemberChange::SyncRequested(key.clone(), priority));
        }
    }

    pub fn get_member(&self, name: &str) -> Option<Arc<MemberCluster>> {
        self.cluster_registry.get_member(name)
    }

    pub fn list_members(&self) -> Vec<Arc<MemberCluster>> {
        self.cluster_registry.list_members()
    }

    /// Returns the observed status in each target cluster of `work`, or `None` while a sync is pending in one of them.
    pub fn list_observed_statuses(&self, work: &VersionedWork) -> Option<Vec<ObservedStatus>> {
        let members: Vec<_> =
            work.binding.spec.collect_target_names().into_iter().map(|name| (name, self.get_member(name))).collect();
        let observe = |(cluster, member): &(&str, Option<Arc<MemberCluster>>)| match member {
            Some(member) => member.get_observed_status(work),
            None => ObservedStatus::new(work, cluster, CacheState::NotReady, None, None),
        };
        let is_sync_pending = members.iter().flat_map(|(_, member)| member).any(|member| member.is_sync_pending(work));
        if is_sync_pending {
            return None;
        }
        Some(members.iter().map(observe).collect())
    }

    pub fn get_observed_status(&self, cluster: &str, work: &VersionedWork) -> Option<ObservedStatus> {
        self.get_member(cluster).map(|member| member.get_observed_status(work))
    }

    /// Returns true if no cluster may still run a pod of a previous version of the template.
    pub fn has_rolled_out(&self, work: &VersionedWork) -> bool {
        work.outdated_clusters.is_empty()
            && work.binding.spec.retiring.is_empty()
            && work.binding.spec.retained.is_empty()
            && self
                .list_observed_statuses(work)
                .is_some_and(|statuses| !statuses.iter().any(ObservedStatus::may_run_older_pods))
    }

    pub fn is_ready(&self, cluster: &str) -> bool {
        self.get_member(cluster).is_some_and(|member| member.is_ready())
    }

    /// Returns true if so many members became unreachable at once that the fault may be the hub's. Members recover one
    /// at a time, so it stays true for the failure threshold plus the success threshold after the outage.
    pub fn is_mass_outage_suspected(&self) -> bool {
        let probe_options = &self.options.probing;
        let clusters = self.environment.clusters.list();
        let get_unreachable_since = |cluster: &Arc<Cluster>| {
            let detected_at = (*self.get_member(cluster.get_name())?.unreachable_since.lock())?;
            let ready_condition =
                condition::find_by_type(cluster.get_conditions(), condition::READY).filter(|_| !cluster.is_ready());
            Some(ready_condition.map_or(detected_at, |ready| ready.last_transition_time.0.min(detected_at)))
        };
        let is_paused =
            |cluster: &Arc<Cluster>| condition::is_true(cluster.get_conditions(), condition::EVICTION_PAUSED);
        let is_outage =
            eviction::is_mass_outage(clusters.iter().filter_map(get_unreachable_since).collect(), clusters.len());
        let mut last_outage_at = self.last_outage_at.lock();
        if is_outage || (last_outage_at.is_none() && clusters.iter().any(is_paused)) {
            *last_outage_at = Some(Instant::now());
        }
        is_outage
            || last_outage_at.is_some_and(|last_outage_at| {
                last_outage_at.elapsed() < probe_options.failure_threshold + probe_options.success_threshold
            })
    }

    /// Returns the replica count in each cluster of a Divided workload, if autoscalers own all of those counts and
    /// `--sync-autoscaled-replicas` is set.
    pub fn get_autoscaled_replicas(&self, work: &VersionedWork) -> Option<Vec<i64>> {
        if !self.options.sync_autoscaled_replicas {
            return None;
        }
        let spec = &work.binding.spec;
        let template = work.get_template()?;
        spec.get_divided_replicas()?;
        replicas::get_scale_pointer(&work.key.kind, work.get_subresources())?;
        if !spec.retiring.is_empty() || spec.has_unassigned_replicas() {
            return None;
        }
        let status_pointer = work
            .get_subresources()
            .and_then(|subresources| subresources.scale_pointers.as_ref()?.1.strip_prefix("/status"));
        let get_replica_count = |cluster: &str| {
            let member = self.get_member(cluster).filter(|member| {
                RetainRule::from_template(template).is_some() || member.is_autoscaled(&work.key) == Some(true)
            })?;
            let observed_status = member.get_observed_status(work);
            observed_status
                .get_current_object()?
                .replicas
                .map(i64::from)
                .or_else(|| observed_status.status.pointer(status_pointer?)?.as_i64())
        };
        spec.clusters.iter().map(|target| get_replica_count(&target.name)).collect()
    }
}
