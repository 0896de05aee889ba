//! One scheduling cycle: for each affinity term in order, filters the clusters, applies the spread constraints and
//! assigns the replicas.

use crate::{
    ClusterState, Exclusion, Outcome, Reason, Request,
    cluster_snapshot::ClusterSnapshot,
    eviction::find_eviction_deadline,
    filter::Filter,
    replica_assignment::{self, Strategy},
    spread::{SpreadError, SpreadSolver},
    webster,
};
use regatta_crds::{
    binding::TargetCluster,
    failover::EvictionTask,
    placement::{AffinityTerm, ClusterAffinity},
};
use std::cmp::Reverse;

/// A cluster that passed the filters.
#[derive(Clone, Copy)]
pub struct Candidate {
    /// The cluster's index in the [`ClusterSnapshot`].
    pub index: usize,
    /// 0 for the primary affinity, and 1 or more for the overflow affinities.
    pub tier: usize,
    /// True if the cluster is a current target and no rebalance is pending.
    pub is_preferred: bool,
    /// True if the cluster is a current target that is not Ready or has an eviction deadline.
    pub is_degraded: bool,
    /// The replicas that the cluster has and can retain.
    pub assigned_replicas: i64,
    /// The additional replicas that fit in the cluster. Computed only if the placement depends on capacity.
    pub available_replicas: i64,
    pub weight: i64,
}

impl Candidate {
    pub fn get_capacity(&self) -> i64 {
        self.assigned_replicas + self.available_replicas
    }
}

pub type Reasons<'a> = Vec<(&'a str, Reason<'a>)>;

pub struct Assignment<'a> {
    pub targets: Vec<TargetCluster>,
    pub reasons: Reasons<'a>,
    pub affinity_name: Option<&'a str>,
}

pub struct SchedulingFailure<'a> {
    pub outcome: Outcome,
    pub reasons: Reasons<'a>,
}

pub struct SchedulingCycle<'a, 'r> {
    request: &'r Request<'a>,
    snapshot: &'r ClusterSnapshot<'a>,
    cluster_state: &'r dyn ClusterState,
    filter: Filter<'a, 'r>,
    /// The clusters with an eviction in progress, and those in which the workload has failed before.
    excluded_indexes: Vec<usize>,
    /// The total replica count, if replicas are divided.
    divided_replicas: Option<i64>,
    strategy: Strategy,
}

impl<'a, 'r> SchedulingCycle<'a, 'r> {
    pub fn new(
        request: &'r Request<'a>,
        snapshot: &'r ClusterSnapshot<'a>,
        cluster_state: &'r dyn ClusterState,
        pending: &[EvictionTask],
        failed_clusters: &[String],
    ) -> Self {
        let filter = Filter::new(request, snapshot, cluster_state);
        let failed_clusters = failed_clusters.iter().filter(|cluster| !request.spec.has_target(cluster));
        let excluded_names = pending.iter().map(|task| &task.from_cluster).chain(failed_clusters);
        let excluded_indexes = excluded_names.filter_map(|cluster| snapshot.find_index(cluster)).collect();
        let divided_replicas = request.spec.get_divided_replicas().map(|total| total.max(0).into());
        Self {
            request,
            snapshot,
            cluster_state,
            filter,
            excluded_indexes,
            divided_replicas,
            strategy: Strategy::from_placement(request.placement),
        }
    }

    /// Schedules the binding without the clusters of `evictions`. `replica_limits` has pairs of a cluster index and the
    /// maximum replica count of that cluster.
    pub fn assign_clusters<'t>(
        &self,
        evictions: impl IntoIterator<Item = &'t EvictionTask>,
        replica_limits: &[(usize, i64)],
    ) -> Result<Assignment<'a>, SchedulingFailure<'a>> {
        let request = self.request;
        let snapshot = self.snapshot;
        let evicted_indexes: Vec<_> = evictions
            .into_iter()
            .filter_map(|task| snapshot.find_index(&task.from_cluster))
            .chain(self.excluded_indexes.iter().copied())
            .collect();
        let is_complete = snapshot.iter_targets().next().is_some()
            && self.divided_replicas == Some(snapshot.0.iter().map(|info| info.get_assigned_replicas()).sum())
            && request.job.and_then(|job| job.completions).is_some()
                == snapshot.iter_targets().all(|(_, target)| target.completions.is_some());
        if is_complete
            && replica_limits.is_empty()
            && !request.needs_full_reschedule()
            && evicted_indexes.iter().all(|index| snapshot.0[*index].target.is_none())
        {
            let (targets, reasons) = snapshot
                .iter_targets()
                .map(|(index, target)| (target.clone(), (snapshot.get_name(index), Reason::Unchanged)))
                .unzip();
            return Ok(Assignment { targets, reasons, affinity_name: request.affinity_name });
        }
        let terms = &request.placement.cluster_affinities;
        let try_term = |term: &'a AffinityTerm| {
            // Overflow applies only to divided replicas.
            let overflow: &[_] = if self.divided_replicas.is_some() { &term.overflow_affinities } else { &[] };
            let overflow_tiers = overflow.iter().map(|tier| &tier.affinity);
            let tiers: Vec<_> = [&term.primary.affinity].into_iter().chain(overflow_tiers).collect();
            let assignment = self.assign_in_tiers(&tiers, &evicted_indexes, replica_limits)?;
            Ok(Assignment { affinity_name: Some(&term.primary.affinity_name), ..assignment })
        };
        let assignment = match terms.split_first() {
            None => {
                let tiers: Vec<_> = request.placement.cluster_affinity.iter().collect();
                self.assign_in_tiers(&tiers, &evicted_indexes, replica_limits)?
            }
            Some((first, rest)) => {
                // The current term has precedence. If every term fails, the first term's failure is reported.
                let current = rest.iter().find(|term| {
                    Some(term.primary.affinity_name.as_str()) == request.affinity_name && !request.is_rebalancing
                });
                match current.and_then(|term| try_term(term).ok()) {
                    Some(assignment) => assignment,
                    None => try_term(first).or_else(|failure: SchedulingFailure<'a>| {
                        rest.iter().find_map(|term| try_term(term).ok()).ok_or(failure)
                    })?,
                }
            }
        };
        self.assign_completions(assignment)
    }

    /// `tiers` has the primary affinity and then the overflow affinities. If it is empty, every cluster matches.
    fn assign_in_tiers(
        &self,
        tiers: &[&'a ClusterAffinity],
        evicted_indexes: &[usize],
        replica_limits: &[(usize, i64)],
    ) -> Result<Assignment<'a>, SchedulingFailure<'a>> {
        let request = self.request;
        let snapshot = self.snapshot;
        let mut reasons = Reasons::with_capacity(snapshot.0.len());
        let mut candidates = self.find_candidates(tiers, evicted_indexes, replica_limits, &mut reasons);
        let unknown =
            tiers.iter().flat_map(|tier| &tier.cluster_names).filter(|name| snapshot.find_index(name).is_none());
        reasons.extend(unknown.map(|name| (name.as_str(), Reason::Excluded(Exclusion::Unknown))));
        let replica_counts = match self.select_and_assign(&mut candidates, &mut reasons) {
            Ok(replica_counts) => replica_counts,
            Err(outcome) => return Err(SchedulingFailure { outcome, reasons }),
        };
        let mut targets = Vec::new();
        for (candidate, count) in candidates.iter().zip(replica_counts) {
            let is_target = self.divided_replicas.is_none_or(|total| total == 0) || count > 0;
            let replicas = if self.divided_replicas.is_some() { count.try_into().ok() } else { request.spec.replicas };
            if is_target {
                let name = snapshot.get_name(candidate.index).into();
                targets.push(TargetCluster { name, replicas, completions: None });
            }
            reasons[candidate.index].1 = match (self.divided_replicas, self.strategy) {
                (None | Some(0), _) => Reason::Duplicated,
                (_, Strategy::Static) => Reason::ByWeight { replicas: count, weight: candidate.weight },
                _ => Reason::ByCapacity {
                    replicas: count,
                    previous: candidate.assigned_replicas,
                    available: candidate.available_replicas,
                },
            };
        }
        Ok(Assignment { targets, reasons, affinity_name: None })
    }

    /// Returns the clusters that pass the filters, and appends one entry per cluster of the snapshot to `reasons`.
    fn find_candidates(
        &self,
        tiers: &[&ClusterAffinity],
        evicted_indexes: &[usize],
        replica_limits: &[(usize, i64)],
        reasons: &mut Reasons<'a>,
    ) -> Vec<Candidate> {
        let request = self.request;
        let snapshot = self.snapshot;
        let divides_by_capacity =
            self.divided_replicas.is_some_and(|total| total > 0) && self.strategy != Strategy::Static;
        let ranks_by_capacity = !request.placement.spread_constraints.is_empty() && request.spec.is_workload();
        let tier_results: Vec<_> = tiers.iter().map(|tier| snapshot.check_affinity(tier)).collect();
        let mut candidates = Vec::new();
        for (index, info) in snapshot.0.iter().enumerate() {
            let tier = match tier_results.first().map(|first| &first[index]) {
                None | Some(Ok(())) => Ok(0),
                Some(Err(mismatch)) => tier_results
                    .iter()
                    .position(|tier| tier[index].is_ok())
                    .ok_or_else(|| Exclusion::Affinity(mismatch.clone())),
            };
            let tier = tier.and_then(|tier| {
                if evicted_indexes.contains(&index) {
                    return Err(match find_eviction_deadline(info.cluster, request) {
                        Some((_, taint)) => Exclusion::Taint(taint.clone()),
                        None => Exclusion::Evicted,
                    });
                }
                self.filter.check_feasible(info)?;
                Ok(tier)
            });
            let exclusion = match &tier {
                Ok(_) => Exclusion::NotSelected,
                Err(exclusion) => exclusion.clone(),
            };
            reasons.push((info.cluster.get_name(), Reason::Excluded(exclusion)));
            let Ok(tier) = tier else { continue };
            let replica_limit =
                replica_limits.iter().find(|(limited_index, _)| *limited_index == index).map(|(_, limit)| *limit);
            let accepts_new_replicas =
                || replica_limit.is_none() && (info.target.is_none() || self.filter.check_schedulable(info).is_ok());
            let available_replicas = if (divides_by_capacity || ranks_by_capacity) && accepts_new_replicas() {
                self.cluster_state.available_replicas(info.cluster).clamp(0, i32::MAX.into())
            } else {
                0
            };
            let current_replicas = match replica_limit {
                Some(limit) => limit,
                None if request.spec.replicas.is_some() => info.get_assigned_replicas(),
                None => info.target.is_some().into(),
            };
            let (assigned_replicas, available_replicas) = if request.is_rebalancing {
                (0, available_replicas + current_replicas)
            } else {
                (current_replicas, available_replicas)
            };
            let is_degraded = info.target.is_some()
                && (!info.cluster.is_ready() || find_eviction_deadline(info.cluster, request).is_some());
            candidates.push(Candidate {
                index,
                tier,
                is_degraded,
                is_preferred: info.target.is_some() && !request.is_rebalancing,
                assigned_replicas,
                available_replicas,
                weight: 1,
            });
        }
        candidates
    }

    /// Sets each candidate's weight to the maximum of the static weights that match it. If no rule matches any
    /// candidate, the weights remain equal.
    fn apply_static_weights(&self, candidates: &mut [Candidate]) {
        let preference = self.request.placement.get_division().and_then(|division| division.weight_preference.as_ref());
        let rules = preference.map_or(&[][..], |preference| &preference.static_weight_list);
        let mut weights = vec![0; self.snapshot.0.len()];
        for rule in rules {
            self.snapshot
                .for_each_match(&rule.target_cluster, |index| weights[index] = rule.weight.max(weights[index]));
        }
        if candidates.iter().any(|candidate| weights[candidate.index] > 0) {
            for candidate in candidates {
                candidate.weight = weights[candidate.index];
            }
        }
    }

    /// Reduces `candidates` to the selected clusters, and returns their replica counts in the same order.
    fn select_and_assign(
        &self,
        candidates: &mut Vec<Candidate>,
        reasons: &mut Reasons<'a>,
    ) -> Result<Vec<i64>, Outcome> {
        let request = self.request;
        if candidates.is_empty() {
            return Err(Outcome::NoClusterFits);
        }
        let mut retain_candidates =
            |candidates: &mut Vec<Candidate>, predicate: &dyn Fn(&Candidate) -> bool, exclusion: Exclusion<'a>| {
                for excluded in candidates.extract_if(.., |candidate| !predicate(candidate)) {
                    reasons[excluded.index].1 = Reason::Excluded(exclusion.clone());
                }
            };
        let constraints = &request.placement.spread_constraints;
        let mut required_replicas = 0;
        match (self.divided_replicas, self.strategy) {
            // Scaling to zero retains the current targets.
            (Some(0), _) if candidates.iter().any(|candidate| self.snapshot.0[candidate.index].target.is_some()) => {
                retain_candidates(
                    candidates,
                    &|candidate| self.snapshot.0[candidate.index].target.is_some(),
                    Exclusion::NotSelected,
                );
                return Ok(vec![0; candidates.len()]);
            }
            (Some(_), Strategy::Static) => {
                self.apply_static_weights(candidates);
                retain_candidates(candidates, &|candidate| candidate.weight > 0, Exclusion::NoWeight);
            }
            (Some(total @ 1..), _) => {
                retain_candidates(candidates, &|candidate| candidate.get_capacity() > 0, Exclusion::NoCapacity);
                required_replicas = total;
            }
            _ if !request.spec.components.is_empty() && !constraints.is_empty() => {
                retain_candidates(candidates, &|candidate| candidate.get_capacity() > 0, Exclusion::NoCapacity);
                if candidates.is_empty() {
                    return Err(Outcome::Unschedulable("no cluster has free capacity for all its components".into()));
                }
            }
            _ => {}
        }
        let total_capacity: i64 = candidates.iter().map(Candidate::get_capacity).sum();
        if total_capacity < required_replicas {
            for candidate in candidates.iter() {
                reasons[candidate.index].1 = Reason::ByCapacity {
                    replicas: candidate.assigned_replicas,
                    previous: candidate.assigned_replicas,
                    available: candidate.available_replicas,
                };
            }
            return Err(Outcome::Unschedulable(format!(
                "the eligible clusters have free capacity for {total_capacity} of {required_replicas} replicas"
            )));
        }
        let assign_replicas = |selected: &[Candidate]| match self.divided_replicas {
            Some(total) => replica_assignment::assign_replicas(
                self.strategy,
                total,
                selected,
                request.needs_full_reschedule(),
                request.break_ties_to_last,
            ),
            None => vec![0; selected.len()],
        };
        if constraints.is_empty() {
            return Ok(assign_replicas(candidates));
        }
        let (solver, mut selected) =
            self.select_by_spread(candidates, required_replicas).map_err(|error| match error {
                SpreadError::Unsatisfiable(message) => Outcome::SpreadUnsatisfiable(message),
                SpreadError::InsufficientCapacity => Outcome::Unschedulable(format!(
                    "no set of clusters that meets the spread constraints has free capacity for \
                     {required_replicas} replicas"
                )),
            })?;
        selected.sort_unstable();
        let selected_candidates: Vec<_> = selected.iter().map(|position| candidates[*position]).collect();
        let mut replica_counts = assign_replicas(&selected_candidates);
        solver.enforce_min_groups(&selected, &mut replica_counts, candidates);
        *candidates = selected_candidates;
        Ok(replica_counts)
    }

    fn select_by_spread(
        &self,
        candidates: &[Candidate],
        required_replicas: i64,
    ) -> Result<(SpreadSolver, Vec<usize>), SpreadError> {
        let request = self.request;
        let clusters: Vec<_> = candidates.iter().map(|candidate| self.snapshot.0[candidate.index].cluster).collect();
        let solver = SpreadSolver::new(&request.placement.spread_constraints, &clusters, self.divided_replicas)?;
        let mut ranking: Vec<_> = (0..candidates.len()).collect();
        ranking.sort_by_key(|position| {
            let candidate = &candidates[*position];
            (candidate.tier, !candidate.is_preferred, Reverse((candidate.weight, candidate.get_capacity())))
        });
        let replicas = i64::from(request.spec.replicas.unwrap_or(0));
        let score_region = |region: &[&Candidate]| match self.divided_replicas {
            Some(total) => region.iter().map(|candidate| candidate.get_capacity()).sum::<i64>().min(total),
            None => region.iter().map(|candidate| i64::from(candidate.get_capacity() >= replicas)).sum(),
        };
        let selected = solver.select_clusters(candidates, &ranking, required_replicas, score_region)?;
        Ok((solver, selected))
    }

    /// Apportions the completions of a divided Job. They are immutable in Kubernetes, so they are apportioned once.
    fn assign_completions(&self, mut assignment: Assignment<'a>) -> Result<Assignment<'a>, SchedulingFailure<'a>> {
        let request = self.request;
        if self.divided_replicas.is_none() {
            return Ok(assignment);
        }
        let Some(job) = request.job else { return Ok(assignment) };
        let Some(completions) = job.completions else { return Ok(assignment) };
        let targets = &mut assignment.targets;
        let previous_targets = &request.spec.clusters;
        let message = if job.is_indexed && targets.len() > 1 {
            "an Indexed Job cannot be divided, as each cluster would run the same indexes; \
             spread it over at most one cluster"
        } else if previous_targets.iter().all(|target| target.completions.is_none())
            || (previous_targets.len() == 1 && targets.len() == 1)
        {
            let weights: Vec<i64> = targets.iter().map(|target| target.replicas.unwrap_or(0).into()).collect();
            let completion_counts =
                webster::apportion_replicas(completions.into(), &weights, request.break_ties_to_last);
            for (target, count) in targets.iter_mut().zip(completion_counts) {
                target.completions = count.try_into().ok();
            }
            return Ok(assignment);
        } else if targets.iter().map(|target| &target.name).eq(previous_targets.iter().map(|target| &target.name)) {
            for (target, previous) in targets.iter_mut().zip(previous_targets) {
                target.completions = previous.completions;
            }
            return Ok(assignment);
        } else {
            "the Job's completions are already divided, and a Job's completions cannot be changed; \
             delete the Job and create it again"
        };
        Err(SchedulingFailure { outcome: Outcome::JobNotDivisible(message), reasons: assignment.reasons })
    }
}
