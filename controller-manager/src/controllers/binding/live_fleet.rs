//! The live state of the members, for the computation of one binding.

use super::{
    BindingController, Interruption, detector::ClaimedTemplate, group_locks::GroupGuard, scheduling::SchedulingResult,
};
use crate::state::works::VersionedWork;
use regatta_crds::{
    binding::{Binding, TargetCluster},
    cluster::Cluster,
    placement::Placement,
};
use regatta_planner::compute_binding::FleetView;
use regatta_propagation::binding::spec::ClusterPhase;
use std::{sync::Arc, time::Duration};

const GROUP_LOCK_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Dropping it releases the affinity group lock and completes the capacity reservation, so it must outlive the
/// publication of the work.
pub struct LiveFleet<'a> {
    controller: &'a BindingController,
    claimed: &'a ClaimedTemplate,
    /// Sorted by name.
    clusters: &'a [Arc<Cluster>],
    previous: Option<&'a VersionedWork>,
    crd_name: Option<&'a str>,
    group_guard: Option<GroupGuard<'a>>,
    may_have_reservation: bool,
    /// `Some` once the scheduler has run.
    pub scheduling_result: Option<SchedulingResult>,
}

impl<'a> LiveFleet<'a> {
    pub fn new(
        controller: &'a BindingController,
        claimed: &'a ClaimedTemplate,
        clusters: &'a [Arc<Cluster>],
        previous: Option<&'a VersionedWork>,
        crd_name: Option<&'a str>,
    ) -> Self {
        Self {
            controller,
            claimed,
            clusters,
            previous,
            crd_name,
            group_guard: None,
            may_have_reservation: false,
            scheduling_result: None,
        }
    }
}

impl FleetView for LiveFleet<'_> {
    type Postponement = Interruption;

    fn get_cluster_phase(&self, name: &str) -> ClusterPhase {
        let index = self.clusters.binary_search_by(|cluster| cluster.get_name().cmp(name)).ok();
        ClusterPhase::from_cluster(index.map(|index| &*self.clusters[index]))
    }

    fn has_rolled_out(&self) -> bool {
        self.previous.is_some_and(|work| {
            work.get_template().is_some_and(|work_template| work_template.hash == self.claimed.template.hash)
                && self.controller.members.has_rolled_out(work)
        })
    }

    fn lock_affinity_groups(&mut self) -> Result<(), Interruption> {
        let guard = self.controller.group_locks.try_lock(&self.claimed.template.key, &self.controller.queue);
        self.group_guard = Some(guard.ok_or(Interruption::Postponed(GROUP_LOCK_RETRY_DELAY))?);
        Ok(())
    }

    fn schedule_binding(&mut self, binding: &mut Binding) -> Result<Vec<TargetCluster>, Interruption> {
        let (targets, result) = self
            .controller
            .schedule_binding(self.claimed, binding, self.clusters, self.previous, self.crd_name)
            .map_err(Interruption::Postponed)?;
        // The group lock is kept only for a decision that changes the clusters.
        if targets == binding.spec.clusters {
            self.group_guard = None;
        }
        self.may_have_reservation = binding.spec.placement.as_deref().is_some_and(Placement::depends_on_capacity);
        self.scheduling_result = Some(result);
        Ok(targets)
    }
}

impl Drop for LiveFleet<'_> {
    fn drop(&mut self) {
        if self.may_have_reservation {
            self.controller.capacity_reservations.complete_reservation(&self.claimed.template.key);
        }
    }
}
