//! The members' free capacity, less the replicas that are assigned but have no pods yet. Scheduling decisions that use
//! it are serialized, and each reserves its replicas before the next starts, so a burst cannot overcommit a cluster.

use crate::{
    members::{CapacityState, MemberRegistry},
    state::works::WorkStore,
};
use parking_lot::{Mutex, MutexGuard};
use regatta_crds::binding::{BindingSpec, TargetCluster};
use regatta_informers::metadata::to_object_name;
use regatta_propagation::{kinds::replicas, object_key::ObjectKey};
use regatta_scheduler::capacity::{ClusterCapacity, ReplicaRequests};
use std::{collections::HashMap, sync::Arc, time::Duration};
use tokio::time::Instant;

/// How long a snapshot is used, unless it is slow to compute. Capacity that is freed meanwhile is not counted.
const SNAPSHOT_TTL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct CapacityReservations(Mutex<CapacitySnapshot>);

#[derive(Default)]
pub struct CapacitySnapshot {
    expires_at: Option<Instant>,
    /// For each cluster, the replicas without pods: their template, requests and count.
    reservations: HashMap<String, Vec<(ObjectKey, Arc<ReplicaRequests>, i64)>>,
    /// Each cluster's capacity, computed on first use, with the version of the member's nodes and quotas.
    capacities: HashMap<String, (u64, ClusterCapacity)>,
    /// The scheduling decisions that are not in a published work yet.
    in_flight: HashMap<ObjectKey, (Arc<ReplicaRequests>, Vec<TargetCluster>)>,
}

/// Returns the replica count of `target`. A whole set of components counts as one replica.
fn count_replicas(target: &TargetCluster) -> i64 {
    target.replicas.unwrap_or(1).into()
}

impl CapacityReservations {
    pub fn lock_snapshot(&self) -> MutexGuard<'_, CapacitySnapshot> {
        self.0.lock()
    }

    /// Must follow [`CapacitySnapshot::reserve_replicas`], once the decision is published or has been discarded.
    pub fn complete_reservation(&self, key: &ObjectKey) {
        self.0.lock().in_flight.remove(key);
    }
}

impl CapacitySnapshot {
    fn refresh_snapshot(&mut self, works: &WorkStore, members: &MemberRegistry) {
        let started_at = Instant::now();
        self.reservations = HashMap::new();
        self.capacities = HashMap::new();
        let mut in_flight = self.in_flight.clone();
        for work in works.list_all().iter().filter(|work| work.binding.spec.is_workload()) {
            let Some(template) = work.get_template() else { continue };
            let spec = &work.binding.spec;
            let (mut requests, targets) = match in_flight.remove(&work.key) {
                Some((requests, targets)) => (Some(requests), targets),
                None => (None, spec.clusters.clone()),
            };
            for target in targets {
                let Some(member) = members.get_member(&target.name) else { continue };
                let member_object = member
                    .get_started_cache(work)
                    .and_then(|object_cache| object_cache.get(&to_object_name(&work.key)))
                    .or_else(|| member.work_status.get_last_run(work, &target.name));
                let is_current = |member_object| {
                    spec.clusters.contains(&target) && work.is_satisfied_by(&target.name, member_object)
                };
                let count = replicas::count_replicas_without_pods(
                    &work.key.kind,
                    count_replicas(&target),
                    member_object.as_deref().map(|member_object| (member_object, is_current(member_object))),
                );
                if count > 0 {
                    let requests = requests
                        .get_or_insert_with(|| {
                            Arc::new(ReplicaRequests::from_binding(spec, || template.get_pod_requirements()))
                        })
                        .clone();
                    self.reservations.entry(target.name).or_default().push((work.key.clone(), requests, count));
                }
            }
        }
        for (key, (requests, targets)) in in_flight {
            for target in &targets {
                let reservation = (key.clone(), requests.clone(), count_replicas(target));
                self.reservations.entry(target.name.clone()).or_default().push(reservation);
            }
        }
        self.expires_at = Some(Instant::now() + SNAPSHOT_TTL.max(10 * started_at.elapsed()));
    }

    /// Returns how many more replicas with `requests` fit in `cluster`, or `None` while its capacity is loading. A
    /// member whose capacity is unknown has 0, like one that is not Ready, so that it does not block the others.
    pub fn get_available_replicas(
        &mut self,
        works: &WorkStore,
        members: &MemberRegistry,
        cluster: &str,
        namespace: &str,
        requests: &ReplicaRequests,
    ) -> Option<i64> {
        if self.expires_at.is_none_or(|expires_at| expires_at <= Instant::now()) {
            self.refresh_snapshot(works, members);
        }
        let Some(member) = members.get_member(cluster).filter(|member| member.is_ready() || !member.is_probed()) else {
            return Some(0);
        };
        let version = member.capacity.get_version();
        if self.capacities.get(cluster).is_none_or(|(cached_version, _)| *cached_version != version) {
            member.watch_usage(true);
            let Some(mut capacity) = member.capacity.get_cluster_capacity() else {
                return matches!(member.get_capacity_state(), CapacityState::Unknown(_)).then_some(0);
            };
            for (key, reserved_requests, count) in self.reservations.get(cluster).into_iter().flatten() {
                reserved_requests.reserve_in(&mut capacity, &key.namespace, *count);
            }
            self.capacities.insert(cluster.into(), (version, capacity));
        }
        self.capacities.get(cluster).map(|(_, capacity)| capacity.count_available_replicas(namespace, requests))
    }

    /// Reserves capacity for the replicas that `targets` have in addition to those in `spec.clusters`.
    pub fn reserve_replicas(
        &mut self,
        key: &ObjectKey,
        requests: Arc<ReplicaRequests>,
        spec: &BindingSpec,
        targets: &[TargetCluster],
    ) {
        let previous_counts: HashMap<_, _> =
            spec.clusters.iter().map(|target| (&target.name, count_replicas(target))).collect();
        for target in targets {
            let added = count_replicas(target) - previous_counts.get(&target.name).unwrap_or(&0);
            if added > 0 {
                if let Some((_, capacity)) = self.capacities.get_mut(&target.name) {
                    requests.reserve_in(capacity, &key.namespace, added);
                }
                self.reservations.entry(target.name.clone()).or_default().push((key.clone(), requests.clone(), added));
            }
        }
        self.in_flight.insert(key.clone(), (requests, targets.to_vec()));
    }
}
