//! The scheduler's inputs: the [`Request`], and the [`ClusterState`] that it queries.

use jiff::Timestamp;
use regatta_crds::{
    binding::{Binding, BindingSpec, BindingStatus, is_finished},
    cluster::Cluster,
    names,
    placement::Placement,
    policy::DEFAULT_SCHEDULER,
    well_known,
};
use serde_json::Value;
use std::{borrow::Cow, collections::BTreeSet, sync::LazyLock};

pub struct Request<'a> {
    /// The name under which this scheduler runs.
    pub scheduler: &'a str,
    /// Set if the template is a Job.
    pub job: Option<JobInfo>,
    /// Set if the template is in a workload affinity or anti-affinity group.
    pub peers: Option<AffinityPeers>,
    pub(crate) spec: &'a BindingSpec,
    pub(crate) status: &'a BindingStatus,
    pub(crate) placement: &'a Placement,
    /// The placement under which the current targets were selected.
    pub(crate) applied_placement: Option<Cow<'a, Placement>>,
    pub(crate) affinity_name: Option<&'a str>,
    /// True if `spec.rescheduleTriggeredAt` has a rebalance request that has not been handled.
    pub(crate) is_rebalancing: bool,
    /// See [`Binding::has_recorded_finish`].
    pub(crate) has_recorded_finish: bool,
    /// Derived from the template's UID, so that the remainders of many small workloads do not all go to one cluster.
    pub(crate) break_ties_to_last: bool,
    pub(crate) now: Timestamp,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct JobInfo {
    pub completions: Option<i32>,
    pub is_indexed: bool,
    pub is_finished: bool,
}

impl JobInfo {
    pub fn from_job(job: &Value) -> Self {
        Self {
            completions: job["spec"]["completions"].as_i64().and_then(|count| count.try_into().ok()),
            is_indexed: job["spec"]["completionMode"] == "Indexed",
            is_finished: is_finished(&job["status"]),
        }
    }
}

/// The target clusters of the other workloads in a template's affinity and anti-affinity groups.
#[derive(Default)]
pub struct AffinityPeers {
    /// One set for each workload in the same affinity group.
    pub affinity_clusters: Vec<BTreeSet<String>>,
    /// The union over all workloads in the same anti-affinity group.
    pub anti_affinity_clusters: BTreeSet<String>,
}

impl AffinityPeers {
    /// `other_specs` are the other bindings in the namespace of `spec`. Returns `None` if `spec` is in no group.
    pub fn from_bindings<'a>(
        spec: &BindingSpec,
        other_specs: impl IntoIterator<Item = &'a BindingSpec>,
    ) -> Option<Self> {
        let groups = spec.workload_affinity_groups.as_ref()?;
        let mut peers = Self::default();
        for other_spec in other_specs {
            let Some(other_groups) = &other_spec.workload_affinity_groups else { continue };
            let iter_cluster_names = || other_spec.clusters.iter().map(|target| target.name.clone());
            if groups.affinity_group.is_some() && groups.affinity_group == other_groups.affinity_group {
                peers.affinity_clusters.push(iter_cluster_names().collect());
            }
            if groups.anti_affinity_group.is_some() && groups.anti_affinity_group == other_groups.anti_affinity_group {
                peers.anti_affinity_clusters.extend(iter_cluster_names());
            }
        }
        Some(peers)
    }
}

/// The execution state of a Job or Pod in one cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunState {
    /// The cluster's member objects have not been listed yet.
    Unknown,
    NotStarted,
    /// It may have started, and is not known to have finished.
    Running,
    Finished,
}

/// Cluster state that the Cluster objects do not contain. A method is called only if its result is needed.
pub trait ClusterState {
    /// Returns the number of additional replicas, or complete sets of components, that fit in `cluster`.
    fn available_replicas(&self, cluster: &Cluster) -> i64;

    /// Returns true if the template's CRD is being propagated to the cluster.
    fn is_crd_pending(&self, _cluster: &Cluster) -> bool {
        false
    }

    /// Returns the number of replicas that the cluster can run, if the others have long been unschedulable there.
    fn get_schedulable_replicas(&self, _cluster: &str) -> Option<i32> {
        None
    }

    /// Returns true if the member object in the cluster is still unhealthy, as the binding's status reports.
    fn is_unhealthy(&self, _cluster: &str) -> bool {
        true
    }

    /// Returns the state of a Job or Pod in the cluster, which may be newer than the binding's status.
    fn get_run_state(&self, _cluster: &str) -> RunState {
        RunState::Running
    }

    /// Returns the reason why evictions from the cluster, which is not Ready, are paused.
    fn get_eviction_pause_reason(&self, _cluster: &str) -> Option<&'static str> {
        None
    }
}

impl<'a> Request<'a> {
    pub fn new(binding: &'a Binding, now: Timestamp) -> Self {
        static DEFAULT_PLACEMENT: LazyLock<Placement> = LazyLock::new(Placement::default);
        let spec = &binding.spec;
        let status = &binding.status;
        let placement = spec.placement.as_deref().unwrap_or(&DEFAULT_PLACEMENT);
        let applied_placement = binding.get_annotation(well_known::APPLIED_PLACEMENT).and_then(|annotation| {
            match serde_json::to_string(placement) {
                Ok(json) if json == annotation => Some(Cow::Borrowed(placement)),
                _ => serde_json::from_str(annotation).ok().map(Cow::Owned),
            }
        });
        let is_rebalancing = spec.reschedule_triggered_at.as_ref().is_some_and(|triggered_at| {
            match binding.get_annotation(well_known::REBALANCED_AT) {
                Some(rebalanced_at) => rebalanced_at != triggered_at.0.to_string(),
                None => status.last_scheduled_time.as_ref().is_none_or(|last| triggered_at >= last),
            }
        });
        let uid = spec.resource.uid.as_deref().unwrap_or_default();
        Self {
            scheduler: DEFAULT_SCHEDULER,
            job: None,
            peers: None,
            has_recorded_finish: binding.has_recorded_finish(),
            affinity_name: binding
                .get_annotation(well_known::AFFINITY_NAME)
                .or(status.scheduler_observing_affinity_name.as_deref()),
            break_ties_to_last: !uid.is_empty() && names::hash_fnv1a(uid.as_bytes()) % 2 == 1,
            spec,
            status,
            placement,
            applied_placement,
            is_rebalancing,
            now,
        }
    }

    /// Returns true if a rebalance is pending, or the placement differs from the applied one.
    pub(crate) fn needs_full_reschedule(&self) -> bool {
        if self.is_rebalancing {
            return true;
        }
        match &self.applied_placement {
            // `new` borrows the current placement if its JSON equals the annotation.
            Some(Cow::Borrowed(_)) => false,
            Some(Cow::Owned(applied)) => applied != self.placement,
            None => true,
        }
    }
}
