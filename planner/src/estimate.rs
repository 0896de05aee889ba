//! Schedules against the capacity that the Clusters report, in place of the live state of the members.

use crate::{compute_binding::FleetView, indexed_snapshot::IndexedSnapshot};
use jiff::Timestamp;
use regatta_crds::{
    binding::{Binding, TargetCluster},
    cluster::Cluster,
    placement::Placement,
};
use regatta_propagation::{binding::spec::ClusterPhase, object_key::ObjectKey, template::Template};
use regatta_scheduler::{
    AffinityPeers, ClusterState, Decision, JobInfo, Outcome, Request,
    capacity::{ClusterCapacity, ReplicaRequests},
};
use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
};

/// Each member's capacity according to its Cluster's status. A member that reports none is assumed to have enough.
pub struct CapacityEstimate(HashMap<String, ClusterCapacity>);

struct EstimatedClusterState<'a> {
    estimate: &'a CapacityEstimate,
    requests: &'a ReplicaRequests,
    /// The binding of the CRD that defines the template's kind.
    crd_binding: Option<&'a Binding>,
}

impl ClusterState for EstimatedClusterState<'_> {
    fn available_replicas(&self, cluster: &Cluster) -> i64 {
        self.estimate
            .0
            .get(cluster.get_name())
            .map_or(1_000_000, |capacity| capacity.count_available_replicas("", self.requests))
    }

    fn is_crd_pending(&self, cluster: &Cluster) -> bool {
        cluster.get_api_enablements().is_empty()
            || self.crd_binding.is_some_and(|binding| binding.spec.has_target(cluster.get_name()))
    }
}

impl CapacityEstimate {
    pub fn from_clusters(clusters: &[Arc<Cluster>]) -> Self {
        let capacities =
            clusters.iter().map(|cluster| (cluster.get_name().to_owned(), ClusterCapacity::from_summary(cluster)));
        Self(capacities.filter(|(_, capacity)| !capacity.nodes.is_empty()).collect())
    }

    /// Runs the scheduler on `binding`. `updated_bindings` take precedence over the bindings in `indexed`.
    pub fn schedule_binding<'a>(
        &self,
        indexed: &'a IndexedSnapshot,
        updated_bindings: &BTreeMap<ObjectKey, Arc<Binding>>,
        template: &Template,
        binding: &'a Binding,
    ) -> Decision<'a> {
        let key = &template.key;
        let stored_bindings = &indexed.snapshot.bindings;
        let mut request = Request::new(binding, Timestamp::now());
        let all_bindings = updated_bindings
            .iter()
            .chain(stored_bindings.iter().filter(|(other, _)| !updated_bindings.contains_key(other)));
        let peers = all_bindings.filter(|(other, _)| other.namespace == key.namespace && *other != key);
        request.peers = AffinityPeers::from_bindings(&binding.spec, peers.map(|(_, peer)| &peer.spec));
        request.job = key.kind.is_job().then(|| JobInfo::from_job(&template.to_hub_object()));
        let crd_key = indexed.snapshot.crds.get(&key.kind).map(|crd| ObjectKey::from_crd_name(&crd.name));
        let crd_binding =
            crd_key.and_then(|key| updated_bindings.get(&key).or(stored_bindings.get(&key))).map(Arc::as_ref);
        let cluster_state = EstimatedClusterState {
            estimate: self,
            requests: &ReplicaRequests::from_binding(&binding.spec, || None),
            crd_binding,
        };
        regatta_scheduler::schedule_binding(&request, indexed.clusters.iter().map(Arc::as_ref), &cluster_state)
    }

    fn reserve_capacity(&mut self, binding: &Binding, targets: &[TargetCluster]) {
        let requests = ReplicaRequests::from_binding(&binding.spec, || None);
        for target in targets {
            let added_replicas = target.replicas.unwrap_or(0) - binding.spec.get_replicas_in(&target.name).unwrap_or(0);
            if added_replicas > 0
                && let Some(capacity) = self.0.get_mut(&target.name)
            {
                requests.reserve_in(capacity, "", added_replicas.into());
            }
        }
    }
}

/// The members as one template's dry run sees them. It shows the final state, so every rollout has completed.
pub(crate) struct EstimatedFleet<'a> {
    pub indexed: &'a IndexedSnapshot,
    pub estimate: &'a mut CapacityEstimate,
    pub updated_bindings: &'a BTreeMap<ObjectKey, Arc<Binding>>,
    pub template: &'a Template,
    /// True if the template is not on the hub yet, so that its UID is unknown.
    pub is_new: bool,
    /// Receives the messages about the scheduling decision.
    pub notes: &'a mut Vec<String>,
}

impl FleetView for EstimatedFleet<'_> {
    type Postponement = Infallible;

    fn get_cluster_phase(&self, cluster: &str) -> ClusterPhase {
        self.indexed.get_cluster_phase(cluster)
    }

    fn has_rolled_out(&self) -> bool {
        true
    }

    fn schedule_binding(&mut self, binding: &mut Binding) -> Result<Vec<TargetCluster>, Infallible> {
        let Self { indexed, estimate, updated_bindings, template, is_new, .. } = self;
        let decision = estimate.schedule_binding(indexed, updated_bindings, template, binding);
        let uses_capacity =
            binding.spec.is_workload() && binding.spec.placement.as_deref().is_some_and(Placement::depends_on_capacity);
        let has_target_change = decision.targets != binding.spec.clusters;
        let mut notes = match &decision.outcome {
            Outcome::Scheduled => decision.deferred_moves.clone(),
            Outcome::OtherScheduler(scheduler) => vec![format!("its clusters are for scheduler {scheduler} to choose")],
            _ => Vec::from_iter(
                decision.to_condition(None).map(|condition| format!("it cannot be placed: {}", condition.message)),
            ),
        };
        if uses_capacity && has_target_change {
            notes.push(
                "its placement depends on the members' capacity, which is estimated from the Clusters' status".into(),
            );
        } else if *is_new && binding.spec.get_divided_replicas().is_some() {
            // Appending this byte to the UID flips the parity of the hash that breaks ties.
            let mut alternate = binding.clone();
            alternate.spec.resource.uid.get_or_insert_default().push('1');
            let is_tied =
                estimate.schedule_binding(indexed, updated_bindings, template, &alternate).targets != decision.targets;
            if is_tied {
                notes.push("some clusters tie for a replica, and the template's new UID will decide".into());
            }
        }
        let record_decision = decision.to_binding_update();
        let targets = decision.targets;
        if uses_capacity {
            estimate.reserve_capacity(binding, &targets);
        }
        record_decision(binding);
        self.notes.append(&mut notes);
        Ok(targets)
    }
}
