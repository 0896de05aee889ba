//! The result of scheduling a binding, and its `Scheduled` condition.

use crate::{Request, cluster_snapshot::ClusterSnapshot, cycle::Assignment};
use jiff::Timestamp;
use regatta_crds::{
    add_seconds,
    binding::{Binding, TargetCluster, TemplateReference},
    condition::{ConditionUpdate, join_truncated},
    failover::EvictionTask,
    placement::AffinityMismatch,
    taint::Taint,
    well_known,
};
use std::fmt;

/// The retry interval of a decision that waits for capacity, whose changes produce no event.
const RETRY_SECONDS: i64 = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct Decision<'a> {
    /// The target clusters, sorted by name.
    pub targets: Vec<TargetCluster>,
    pub outcome: Outcome,
    /// For each cluster, the first filter that excluded it or the inputs of its replica count; then the unknown cluster
    /// names in the placement. An unchanged division has entries for its targets only.
    pub reasons: Vec<(&'a str, Reason<'a>)>,
    /// The evictions in progress, new ones last.
    pub tasks: Vec<EvictionTask>,
    /// The binding's `failedClusters`, including those of the new evictions.
    pub failed_clusters: Vec<String>,
    /// True if the workload is unhealthy, and has already failed in every possible replacement cluster.
    pub is_failover_exhausted: bool,
    /// One message for each move that is due but deferred, with the reason.
    pub deferred_moves: Vec<String>,
    /// The time at which the decision may change without any change on the hub.
    pub requeue_at: Option<Timestamp>,
    pub(crate) affinity_name: Option<&'a str>,
}

/// Unless the outcome is `Scheduled`, the targets are the previous ones, or none under `whenNoClusterFits: Remove`.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Scheduled,
    NoClusterFits,
    Unschedulable(String),
    SpreadUnsatisfiable(String),
    /// The placement would divide a Job in an unsupported way. Contains the message.
    JobNotDivisible(&'static str),
    /// A placement edit that removes a cluster also adds an unknown cluster name. Contains the message.
    UnknownCluster(String),
    /// It is not yet known whether the Job or Pod has finished. Contains the names of the clusters concerned.
    RunStateUnknown(String),
    /// `spec.suspension.scheduling` is set.
    Suspended,
    /// Another scheduler is responsible for the binding. Contains its name.
    OtherScheduler(String),
}

/// The scheduling result for one cluster. `Display` writes a predicate to follow the cluster's name.
#[derive(Clone, Debug, PartialEq)]
pub enum Reason<'a> {
    Excluded(Exclusion<'a>),
    /// The cluster receives the template with its full replica count.
    Duplicated,
    /// Nothing triggered a new division, so the cluster's replica count is unchanged.
    Unchanged,
    ByWeight {
        replicas: i64,
        weight: i64,
    },
    ByCapacity {
        replicas: i64,
        previous: i64,
        available: i64,
    },
}

/// The rule that excludes a cluster from the targets.
#[derive(Clone, Debug, PartialEq)]
pub enum Exclusion<'a> {
    /// The placement names a cluster that is not registered.
    Unknown,
    Affinity(AffinityMismatch),
    Terminating,
    Evicted,
    Taint(Taint),
    MissingApi(&'a TemplateReference),
    /// The cluster lacks this field or label, by which a spread constraint groups clusters.
    MissingTopologyKey(&'a str),
    WorkloadAffinity,
    WorkloadAntiAffinity,
    NoWeight,
    NoCapacity,
    NotSelected,
}

impl fmt::Display for Reason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exclusion = match self {
            Self::Excluded(exclusion) => exclusion,
            Self::Duplicated => return write!(f, "gets a whole copy"),
            Self::Unchanged => return write!(f, "keeps its share"),
            Self::ByWeight { replicas, weight } => return write!(f, "gets {replicas} by weight {weight}"),
            Self::ByCapacity { replicas, previous, available } => {
                return write!(f, "gets {replicas}, having had {previous} and capacity for {available} more");
            }
        };
        match exclusion {
            Exclusion::Unknown => write!(f, "is in clusterNames, but no cluster of that name has joined"),
            Exclusion::Affinity(AffinityMismatch::Excluded) => write!(f, "is in exclude"),
            Exclusion::Affinity(AffinityMismatch::NotNamed) => write!(f, "is not in clusterNames"),
            Exclusion::Affinity(AffinityMismatch::Labels) => write!(f, "does not match the labelSelector"),
            Exclusion::Affinity(AffinityMismatch::Field(field)) => {
                write!(f, "does not match the fieldSelector on {field}")
            }
            Exclusion::Terminating => write!(f, "is being unjoined"),
            Exclusion::Evicted => write!(f, "is where the workload has failed"),
            Exclusion::Taint(taint) => write!(f, "has the untolerated taint {taint}"),
            Exclusion::MissingApi(template) => write!(f, "does not serve {} {}", template.api_version, template.kind),
            Exclusion::MissingTopologyKey(topology_key) => write!(f, "has no {topology_key} to spread by"),
            Exclusion::WorkloadAffinity => write!(f, "lacks a workload of its affinity group"),
            Exclusion::WorkloadAntiAffinity => write!(f, "has a workload of its anti-affinity group"),
            Exclusion::NoWeight => write!(f, "has no weight"),
            Exclusion::NoCapacity => write!(f, "has no free capacity"),
            Exclusion::NotSelected => write!(f, "is not needed for the spread"),
        }
    }
}

/// A lazily formatted segment of a condition message. With many clusters, most segments are counted but not displayed.
enum MessageSegment<'r> {
    Text(String),
    ClusterReason(&'r str, &'r Reason<'r>),
}

impl fmt::Display for MessageSegment<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(message) => f.write_str(message),
            Self::ClusterReason(cluster, reason) => write!(f, "{cluster} {reason}"),
        }
    }
}

/// Returns true if `reason` excludes a cluster that the affinity selects, other than as surplus to the spread.
fn is_unexpected_exclusion(reason: &Reason) -> bool {
    match reason {
        Reason::Excluded(exclusion) => !matches!(exclusion, Exclusion::Affinity(_) | Exclusion::NotSelected),
        _ => false,
    }
}

impl<'a> Decision<'a> {
    pub(crate) fn new_unchanged(request: &Request<'a>, snapshot: &ClusterSnapshot<'a>) -> Self {
        Self {
            targets: snapshot.iter_targets().map(|(_, target)| target.clone()).collect(),
            outcome: Outcome::Scheduled,
            reasons: Vec::new(),
            tasks: request.spec.graceful_eviction_tasks.clone(),
            failed_clusters: request.spec.failed_clusters.clone(),
            is_failover_exhausted: false,
            deferred_moves: Vec::new(),
            requeue_at: None,
            affinity_name: request.affinity_name,
        }
    }

    pub(crate) fn apply_assignment(
        &mut self,
        request: &Request,
        assignment: Assignment<'a>,
        new_tasks: Vec<EvictionTask>,
    ) {
        self.targets = assignment.targets;
        self.reasons = assignment.reasons;
        self.affinity_name = assignment.affinity_name;
        let failures = new_tasks.iter().filter(|task| task.reason == EvictionTask::REASON_APPLICATION_FAILURE);
        self.failed_clusters.extend(failures.map(|task| task.from_cluster.clone()));
        self.failed_clusters.sort();
        self.failed_clusters.dedup();
        self.tasks.extend(new_tasks);
        let deadlines = self.tasks.iter().map(EvictionTask::get_deadline).filter(|deadline| *deadline > request.now);
        self.requeue_at = self.requeue_at.into_iter().chain(deadlines).min();
    }

    pub(crate) fn requeue_for_retry(&mut self, request: &Request) {
        let retry_at = add_seconds(request.now, RETRY_SECONDS);
        self.requeue_at = Some(self.requeue_at.map_or(retry_at, |requeue_at| requeue_at.min(retry_at)));
    }

    /// Returns a closure that writes the decision to a binding, except for `spec.clusters`. If scheduling succeeded, it
    /// also annotates the binding with the placement and the rebalance request that were handled.
    pub fn to_binding_update(&self) -> impl FnOnce(&mut Binding) + use<> {
        let tasks = self.tasks.clone();
        let is_scheduled = self.outcome == Outcome::Scheduled;
        let affinity_name = self.affinity_name.map(str::to_owned);
        let failed_clusters = self.failed_clusters.clone();
        move |binding| {
            binding.spec.failed_clusters = failed_clusters;
            binding.spec.graceful_eviction_tasks = tasks;
            if is_scheduled {
                binding.set_annotation(
                    well_known::APPLIED_PLACEMENT,
                    binding.spec.placement.as_ref().and_then(|placement| serde_json::to_string(placement).ok()),
                );
                binding.set_annotation(well_known::AFFINITY_NAME, affinity_name);
                binding.set_annotation(
                    well_known::REBALANCED_AT,
                    binding.spec.reschedule_triggered_at.as_ref().map(|time| time.0.to_string()),
                );
            }
        }
    }

    /// Returns the binding's `Scheduled` condition, or `None` if another scheduler writes it.
    ///
    /// `previous_message` is the condition's last message, if it was true for the same targets. An unchanged division
    /// reuses it, because it contains the weights or capacities that produced the division. They are stored nowhere
    /// else, so the deferred moves are cut from that message. Only the new message depends on the result.
    pub fn to_condition(&self, previous_message: Option<&str>) -> Option<ConditionUpdate> {
        const DEFERRED_SEPARATOR: &str = ". Held back: ";
        let mut condition = self.build_base_condition()?;
        let is_unchanged = self.reasons.first().is_some_and(|(_, reason)| *reason == Reason::Unchanged);
        if is_unchanged
            && let Some(message) = previous_message
            && let Some(details) = message.split(DEFERRED_SEPARATOR).next()
        {
            condition.message = details.into();
        }
        if !self.deferred_moves.is_empty() {
            condition.message += &format!("{DEFERRED_SEPARATOR}{}", join_truncated(&self.deferred_moves, "; "));
        }
        Some(condition)
    }

    fn build_base_condition(&self) -> Option<ConditionUpdate> {
        let filter_reasons = |predicate: fn(&Reason) -> bool| {
            self.reasons
                .iter()
                .filter(move |(_, reason)| predicate(reason))
                .map(|(name, reason)| MessageSegment::ClusterReason(name, reason))
        };
        // These are listed first, because the user expects the clusters that the affinity selects to be targets.
        let iter_unexpected_exclusions = || filter_reasons(is_unexpected_exclusion);
        let iter_assignments = || {
            filter_reasons(|reason| {
                matches!(reason, Reason::ByWeight { replicas: 1.., .. } | Reason::ByCapacity { replicas: 1.., .. })
            })
        };
        let names = join_truncated(self.targets.iter().map(|target| &target.name), ", ");
        let join_segments = |first: String, rest: &mut dyn Iterator<Item = MessageSegment<'_>>| {
            join_truncated([MessageSegment::Text(first)].into_iter().chain(rest), "; ")
        };
        let (reason, message) = match &self.outcome {
            Outcome::OtherScheduler(_) => return None,
            Outcome::Suspended => {
                return Some(ConditionUpdate::new_false(
                    "SchedulingSuspended",
                    "spec.suspension.scheduling is set on the binding",
                ));
            }
            Outcome::Scheduled => {
                let group = self.affinity_name.map(|name| format!(", of group {name}")).unwrap_or_default();
                return Some(ConditionUpdate::new_true(
                    "Success",
                    join_segments(
                        format!("placed on {names}{group}"),
                        &mut iter_unexpected_exclusions().chain(iter_assignments()),
                    ),
                ));
            }
            Outcome::NoClusterFits => {
                let total =
                    self.reasons.iter().filter(|(_, reason)| *reason != Reason::Excluded(Exclusion::Unknown)).count();
                let mut exclusions = iter_unexpected_exclusions()
                    .chain(filter_reasons(|reason| matches!(reason, Reason::Excluded(Exclusion::Affinity(_)))));
                let first = exclusions.next().unwrap_or_else(|| MessageSegment::Text("none has joined".into()));
                ("NoClusterFit", join_segments(format!("0/{total} clusters are available: {first}"), &mut exclusions))
            }
            Outcome::Unschedulable(detail) => {
                let capacities = self.reasons.iter().filter_map(|(name, reason)| match reason {
                    Reason::ByCapacity { previous, available, .. } => {
                        Some(MessageSegment::Text(format!("{name} can run {}", previous + available)))
                    }
                    _ => None,
                });
                ("Unschedulable", join_segments(detail.clone(), &mut capacities.chain(iter_unexpected_exclusions())))
            }
            Outcome::UnknownCluster(detail) => ("UnknownCluster", detail.clone()),
            Outcome::RunStateUnknown(clusters) => {
                ("RunStateUnknown", format!("it is not known yet whether it has already finished in {clusters}"))
            }
            Outcome::SpreadUnsatisfiable(detail) => {
                ("SchedulerError", join_segments(detail.clone(), &mut iter_unexpected_exclusions()))
            }
            Outcome::JobNotDivisible(detail) => {
                ("JobNotDivisible", join_segments((*detail).into(), &mut iter_unexpected_exclusions()))
            }
        };
        let message =
            if self.targets.is_empty() { message } else { format!("{message}. The copies in {names} are kept") };
        Some(ConditionUpdate::new_false(reason, message))
    }
}
