//! The predicates that a cluster must pass to be a candidate, other than the cluster affinity.

use crate::{
    ClusterState, Exclusion, Request,
    cluster_snapshot::{ClusterInfo, ClusterSnapshot},
    eviction, spread,
};
use regatta_crds::{
    binding::BindingSpec,
    taint::{Taint, TaintEffect},
};
use std::collections::BTreeSet;

pub struct Filter<'a, 'r> {
    request: &'r Request<'a>,
    cluster_state: &'r dyn ClusterState,
    /// The targets of each affinity peer, without the clusters that are terminating or past their eviction deadline.
    affinity_cluster_sets: Vec<BTreeSet<&'r str>>,
}

/// Returns true if every feasible cluster is a target, so that a pending removal from one can simply be cancelled.
fn targets_all_feasible_clusters(spec: &BindingSpec, request: &Request) -> bool {
    spec.get_divided_replicas().is_none() && request.placement.spread_constraints.is_empty()
}

impl<'a, 'r> Filter<'a, 'r> {
    pub fn new(request: &'r Request<'a>, snapshot: &ClusterSnapshot<'a>, cluster_state: &'r dyn ClusterState) -> Self {
        let is_staying = |name: &&str| {
            let cluster = snapshot.find_index(name).map(|index| snapshot.0[index].cluster);
            cluster.is_some_and(|cluster| {
                !cluster.is_terminating()
                    && eviction::find_eviction_deadline(cluster, request).is_none_or(|(time, _)| time > request.now)
            })
        };
        let collect_staying = |clusters: &'r BTreeSet<String>| {
            clusters.iter().map(String::as_str).filter(is_staying).collect::<BTreeSet<_>>()
        };
        let affinity_cluster_sets = request
            .peers
            .iter()
            .flat_map(|peers| &peers.affinity_clusters)
            .map(collect_staying)
            .filter(|clusters| !clusters.is_empty())
            .collect();
        Self { request, cluster_state, affinity_cluster_sets }
    }

    /// Checks that the cluster can be a target. A current target skips [`Self::check_schedulable`], so that an outage
    /// or failed API discovery does not remove its member object.
    pub fn check_feasible(&self, info: &ClusterInfo<'a>) -> Result<(), Exclusion<'a>> {
        let request = self.request;
        let cluster = info.cluster;
        if cluster.is_terminating() {
            return Err(Exclusion::Terminating);
        }
        for constraint in &request.placement.spread_constraints {
            if spread::get_topology_groups(constraint, cluster).is_empty() {
                return Err(Exclusion::MissingTopologyKey(spread::get_topology_key(constraint)));
            }
        }
        if info.target.is_some() {
            return Ok(());
        }
        if let Some((deadline, taint)) = eviction::find_eviction_deadline(cluster, request)
            && deadline <= request.now
        {
            return Err(Exclusion::Taint(taint.clone()));
        }
        if info.has_pending_removal && targets_all_feasible_clusters(request.spec, request) {
            Ok(())
        } else {
            self.check_schedulable(info)
        }
    }

    /// Checks that the cluster can receive a new member object or additional replicas.
    pub fn check_schedulable(&self, info: &ClusterInfo<'a>) -> Result<(), Exclusion<'a>> {
        let request = self.request;
        let cluster = info.cluster;
        let name = cluster.get_name();
        // The not-ready taint and the Ready condition are separate writes, and a new cluster has neither.
        let implied_taint = (!cluster.is_ready()).then(Taint::new_not_ready);
        let is_untolerated = |taint: &&Taint| {
            taint.effect != TaintEffect::PreferNoSchedule
                && !request.placement.cluster_tolerations.iter().any(|toleration| toleration.tolerates(taint))
        };
        if let Some(taint) = cluster.spec.taints.iter().chain(&implied_taint).find(is_untolerated) {
            return Err(Exclusion::Taint(taint.clone()));
        }
        let template = &request.spec.resource;
        if !cluster.serves_kind(&template.api_version, &template.kind) && !self.cluster_state.is_crd_pending(cluster) {
            return Err(Exclusion::MissingApi(template));
        }
        if self.affinity_cluster_sets.iter().any(|clusters| !clusters.contains(name)) {
            return Err(Exclusion::WorkloadAffinity);
        }
        if request.peers.as_ref().is_some_and(|peers| peers.anti_affinity_clusters.contains(name)) {
            Err(Exclusion::WorkloadAntiAffinity)
        } else {
            Ok(())
        }
    }
}
