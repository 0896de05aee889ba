//! Selects clusters so that the group count of each spread constraint is between `minGroups` and `maxGroups`.
//!
//! Among the sets with sufficient capacity, a backtracking search finds the one with the best-ranked clusters. The
//! problem is hard in general, so the search is exact only up to [`MAX_SEARCH_STEPS`], which small fleets and typical
//! constraints stay far below.

use crate::cycle::Candidate;
use regatta_crds::{
    cluster::Cluster,
    placement::{SpreadConstraint, SpreadField},
};
use std::{cmp::Reverse, collections::HashMap, slice};

const MAX_SEARCH_STEPS: usize = 2_000_000;

/// Returns the groups of `cluster` under `constraint`: at most one, except for zones.
pub fn get_topology_groups<'a>(constraint: &SpreadConstraint, cluster: &'a Cluster) -> &'a [String] {
    let to_slice = |value: Option<&'a String>| value.filter(|value| !value.is_empty()).map_or(&[][..], slice::from_ref);
    match (constraint.spread_by_field, &constraint.spread_by_label) {
        (Some(SpreadField::Region), _) => to_slice(cluster.spec.region.as_ref()),
        (Some(SpreadField::Provider), _) => to_slice(cluster.spec.provider.as_ref()),
        (Some(SpreadField::Zone), _) => &cluster.spec.zones,
        (None, Some(key)) => {
            cluster.metadata.labels.as_ref().and_then(|labels| labels.get(key)).map_or(&[], slice::from_ref)
        }
        _ => to_slice(cluster.metadata.name.as_ref()),
    }
}

/// Returns the name of the field or label by which `constraint` groups clusters.
pub fn get_topology_key(constraint: &SpreadConstraint) -> &str {
    match (constraint.spread_by_field, &constraint.spread_by_label) {
        (Some(SpreadField::Region), _) => "region",
        (Some(SpreadField::Provider), _) => "provider",
        (Some(SpreadField::Zone), _) => "zone",
        (None, Some(key)) => key,
        _ => "cluster",
    }
}

#[derive(Clone, Copy)]
struct Bounds {
    min: usize,
    max: usize,
}

/// The spread constraints, with an integer ID for each group. A candidate is identified by its index in the `clusters`
/// passed to [`Self::new`].
pub struct SpreadSolver {
    cluster_bounds: Bounds,
    /// The bounds of each constraint other than `spreadByField: cluster`.
    group_bounds: Vec<Bounds>,
    /// The index in `group_bounds` of the region constraint, if it has an upper bound.
    bounded_region: Option<usize>,
    /// Candidates with the same groups form an equivalence class.
    class_by_candidate: Vec<usize>,
    /// The group IDs of each class.
    classes: Vec<Vec<usize>>,
    /// For each group ID, the index of its constraint in `group_bounds`.
    constraint_by_group: Vec<usize>,
}

pub enum SpreadError {
    /// Contains the message for the `Scheduled` condition.
    Unsatisfiable(String),
    /// The constraints are satisfiable, but no solution has sufficient capacity.
    InsufficientCapacity,
}

impl SpreadSolver {
    /// `replicas` is the total if replicas are divided. It caps the cluster count, since each target needs a replica.
    pub fn new(
        constraints: &[SpreadConstraint],
        clusters: &[&Cluster],
        replicas: Option<i64>,
    ) -> Result<Self, SpreadError> {
        let max_clusters = replicas
            .and_then(|replicas| usize::try_from(replicas).ok())
            .filter(|replicas| *replicas > 0)
            .unwrap_or(usize::MAX);
        let mut solver = Self {
            cluster_bounds: Bounds { min: 1, max: max_clusters },
            group_bounds: vec![],
            bounded_region: None,
            class_by_candidate: vec![],
            classes: vec![],
            constraint_by_group: vec![],
        };
        let mut signatures = vec![Vec::new(); clusters.len()];
        let mut is_grouped = false;
        for constraint in constraints {
            let parse_bound =
                |value: Option<i64>| value.and_then(|value| usize::try_from(value).ok()).filter(|value| *value > 0);
            let min = parse_bound(constraint.min_groups).unwrap_or(1);
            let max = parse_bound(constraint.max_groups).unwrap_or(usize::MAX);
            let mut available = clusters.len();
            if constraint.spread_by_field == Some(SpreadField::Cluster) {
                solver.cluster_bounds = Bounds { min: min.min(max_clusters), max: max.min(max_clusters) };
            } else {
                let first_group_id = solver.constraint_by_group.len();
                let mut ids = HashMap::new();
                for (signature, cluster) in signatures.iter_mut().zip(clusters) {
                    for group in get_topology_groups(constraint, cluster) {
                        let next = first_group_id + ids.len();
                        let id = *ids.entry(group).or_insert(next);
                        if !signature.contains(&id) {
                            signature.push(id);
                        }
                    }
                }
                available = ids.len();
                is_grouped = true;
                if constraint.spread_by_field == Some(SpreadField::Region) && max < usize::MAX {
                    solver.bounded_region = Some(solver.group_bounds.len());
                }
                solver.constraint_by_group.resize(first_group_id + available, solver.group_bounds.len());
                solver.group_bounds.push(Bounds { min: min.min(max_clusters), max });
            }
            if available < min {
                return Err(SpreadError::Unsatisfiable(format!(
                    "the spread by {} needs {min}, and the eligible clusters have {available}",
                    get_topology_key(constraint)
                )));
            }
        }
        let mut ids = HashMap::new();
        for signature in signatures {
            let next = solver.classes.len();
            let class = if is_grouped { *ids.entry(signature.clone()).or_insert(next) } else { 0 };
            solver.class_by_candidate.push(class);
            if class == next {
                solver.classes.push(signature);
            }
        }
        Ok(solver)
    }

    fn get_groups(&self, candidate: usize) -> &[usize] {
        &self.classes[self.class_by_candidate[candidate]]
    }

    /// Returns the indexes of the selected `candidates`, whose combined capacity is at least `required_replicas`.
    ///
    /// `ranking` lists the candidate indexes, best first. `score_region` scores the candidates of one region; a higher
    /// score is preferred.
    pub fn select_clusters(
        &self,
        candidates: &[Candidate],
        ranking: &[usize],
        required_replicas: i64,
        score_region: impl Fn(&[&Candidate]) -> i64,
    ) -> Result<Vec<usize>, SpreadError> {
        let run_search = |order: &[usize], bounds: &[Bounds], required_replicas| {
            Search::new(self, bounds, candidates, order, required_replicas).find_solution()
        };
        if let Some(region) = self.bounded_region {
            // As in Karmada: select the fewest regions that suffice, by score, and then the best clusters in them.
            let get_region = |candidate: usize| {
                self.get_groups(candidate)
                    .iter()
                    .copied()
                    .find(|group| self.constraint_by_group[*group] == region)
                    .unwrap_or(0)
            };
            let mut members = vec![Vec::new(); self.constraint_by_group.len()];
            for candidate in ranking {
                members[get_region(*candidate)].push(&candidates[*candidate]);
            }
            let region_scores: Vec<_> = members.iter().map(|members| score_region(members)).collect();
            let mut order = ranking.to_vec();
            order.sort_by_key(|candidate| {
                (
                    candidates[*candidate].tier,
                    !candidates[*candidate].is_preferred,
                    Reverse(region_scores[get_region(*candidate)]),
                )
            });
            let regions_in_use =
                members.iter().filter(|members| members.iter().any(|candidate| candidate.is_preferred)).count();
            let mut bounds = self.group_bounds.clone();
            let region_bounds = self.group_bounds[region];
            let region_count = self.constraint_by_group.iter().filter(|constraint| **constraint == region).count();
            let lowest_limit = region_bounds.min.max(regions_in_use).min(region_bounds.max);
            let highest_limit = region_bounds.max.min(region_count);
            for max in (lowest_limit..=highest_limit).take(8) {
                bounds[region].max = max;
                let Ok(Some(initial_selection)) = run_search(&order, &bounds, required_replicas) else { continue };
                let mut is_region_selected = vec![false; region_scores.len()];
                for candidate in &initial_selection {
                    is_region_selected[get_region(*candidate)] = true;
                }
                let regional_ranking: Vec<_> =
                    ranking.iter().copied().filter(|candidate| is_region_selected[get_region(*candidate)]).collect();
                return match run_search(&regional_ranking, &bounds, required_replicas) {
                    Ok(Some(selected)) => Ok(selected),
                    _ => Ok(initial_selection),
                };
            }
        }
        let search_by_capacity = || {
            let mut order = ranking.to_vec();
            order.sort_by_key(|candidate| Reverse(candidates[*candidate].get_capacity()));
            run_search(&order, &self.group_bounds, required_replicas)
        };
        match run_search(ranking, &self.group_bounds, required_replicas).or_else(|_| search_by_capacity()) {
            Ok(Some(selected)) => Ok(selected),
            Ok(None) if required_replicas > 0 && matches!(run_search(ranking, &self.group_bounds, 0), Ok(Some(_))) => {
                Err(SpreadError::InsufficientCapacity)
            }
            Ok(None) => {
                Err(SpreadError::Unsatisfiable("no set of eligible clusters meets all the spread constraints".into()))
            }
            Err(StepLimitExceeded) => Err(SpreadError::Unsatisfiable(
                "the spread constraints are too complex to be solved for this fleet; relax one".into(),
            )),
        }
    }

    /// Moves replicas within `replica_counts` until enough of `selected` have one to satisfy every lower bound.
    /// `selected` has no more entries than there are replicas.
    pub fn enforce_min_groups(&self, selected: &[usize], replica_counts: &mut [i64], candidates: &[Candidate]) {
        let mut order: Vec<_> = (0..selected.len()).collect();
        order.sort_by_key(|position| {
            (Reverse(replica_counts[*position]), Reverse(candidates[selected[*position]].get_capacity()))
        });
        let mut coverage = Coverage::new(self);
        let mut is_required = vec![false; selected.len()];
        // The first pass marks the clusters that add a missing group. The second marks any, up to the minimum count.
        for must_add_group in [true, false] {
            for position in order.iter().copied() {
                if is_required[position] {
                    continue;
                }
                let is_missing_group = |group: &usize| {
                    let constraint = self.constraint_by_group[*group];
                    coverage.group_sizes[*group] == 0
                        && coverage.group_counts[constraint] < self.group_bounds[constraint].min
                };
                let is_needed = if must_add_group {
                    self.get_groups(selected[position]).iter().any(is_missing_group)
                } else {
                    coverage.cluster_count < self.cluster_bounds.min
                };
                if is_needed {
                    is_required[position] = true;
                    coverage.update_counts(self, selected[position], true);
                }
            }
        }
        for recipient in 0..selected.len() {
            if !is_required[recipient] || replica_counts[recipient] != 0 {
                continue;
            }
            let can_donate = |position: &usize| replica_counts[*position] > i64::from(is_required[*position]);
            // A newly assigned replica is moved in preference to a running one.
            let donor = (0..selected.len()).filter(can_donate).max_by_key(|position| {
                let count = replica_counts[*position];
                (count > candidates[selected[*position]].assigned_replicas, count)
            });
            if let Some(donor) = donor {
                replica_counts[donor] -= 1;
                replica_counts[recipient] = 1;
            }
        }
    }
}

/// The cluster and group counts of a set of clusters.
struct Coverage {
    cluster_count: usize,
    /// The number of clusters in each group.
    group_sizes: Vec<usize>,
    /// The number of non-empty groups of each constraint.
    group_counts: Vec<usize>,
}

impl Coverage {
    fn new(solver: &SpreadSolver) -> Self {
        Self {
            cluster_count: 0,
            group_sizes: vec![0; solver.constraint_by_group.len()],
            group_counts: vec![0; solver.group_bounds.len()],
        }
    }

    fn update_counts(&mut self, solver: &SpreadSolver, candidate: usize, is_added: bool) {
        let update_count = |count: &mut usize| *count = if is_added { *count + 1 } else { *count - 1 };
        update_count(&mut self.cluster_count);
        for group in solver.get_groups(candidate) {
            update_count(&mut self.group_sizes[*group]);
            if self.group_sizes[*group] == usize::from(is_added) {
                update_count(&mut self.group_counts[solver.constraint_by_group[*group]]);
            }
        }
    }
}

struct StepLimitExceeded;

/// A depth-first search that first includes each candidate, and excludes it on backtracking.
struct Search<'a> {
    solver: &'a SpreadSolver,
    bounds: &'a [Bounds],
    candidates: &'a [Candidate],
    order: &'a [usize],
    required_replicas: i64,
    coverage: Coverage,
    capacity: i64,
    /// For each constraint, the maximum number of its groups that one cluster is in.
    max_groups_per_cluster: Vec<usize>,
    /// For each class, the capacity up to which its candidates are dominated by one that was tried and excluded.
    pruning_thresholds: Vec<i64>,
    steps: usize,
}

/// A visited candidate: its index in `order` and, once it has been excluded, its class's previous pruning threshold.
type Choice = (usize, Option<i64>);

impl<'a> Search<'a> {
    fn new(
        solver: &'a SpreadSolver,
        bounds: &'a [Bounds],
        candidates: &'a [Candidate],
        order: &'a [usize],
        required_replicas: i64,
    ) -> Self {
        let count_groups = |class: &Vec<usize>, constraint| {
            class.iter().filter(|group| solver.constraint_by_group[**group] == constraint).count()
        };
        let max_groups_per_cluster = (0..bounds.len())
            .map(|constraint| solver.classes.iter().map(|class| count_groups(class, constraint)).max().unwrap_or(0))
            .collect();
        Self {
            solver,
            bounds,
            candidates,
            order,
            required_replicas,
            coverage: Coverage::new(solver),
            capacity: 0,
            max_groups_per_cluster,
            pruning_thresholds: vec![-1; solver.classes.len()],
            steps: 0,
        }
    }

    fn get_useful_capacity(&self, candidate: usize) -> i64 {
        self.candidates[candidate].get_capacity().min(self.required_replicas)
    }

    fn set_selected(&mut self, candidate: usize, is_added: bool) {
        self.coverage.update_counts(self.solver, candidate, is_added);
        self.capacity +=
            if is_added { self.get_useful_capacity(candidate) } else { -self.get_useful_capacity(candidate) };
    }

    /// Returns true if selecting `candidate` exceeds no upper bound, and leaves enough slots to reach the lower bounds.
    fn can_select(&self, candidate: usize) -> bool {
        let solver = self.solver;
        let slots = solver.cluster_bounds.max - self.coverage.cluster_count;
        let is_within_bounds = |(constraint, bounds): (usize, &Bounds)| {
            let is_new = |group: &&usize| {
                solver.constraint_by_group[**group] == constraint && self.coverage.group_sizes[**group] == 0
            };
            let group_count =
                self.coverage.group_counts[constraint] + solver.get_groups(candidate).iter().filter(is_new).count();
            group_count <= bounds.max
                && group_count.saturating_add((slots - 1).saturating_mul(self.max_groups_per_cluster[constraint]))
                    >= bounds.min
        };
        slots > 0
            && self.get_useful_capacity(candidate) > self.pruning_thresholds[solver.class_by_candidate[candidate]]
            && self.bounds.iter().enumerate().all(is_within_bounds)
    }

    fn is_satisfied(&self, coverage: &Coverage, capacity: i64) -> bool {
        capacity >= self.required_replicas
            && coverage.cluster_count >= self.solver.cluster_bounds.min
            && self.bounds.iter().zip(&coverage.group_counts).all(|(bounds, group_count)| *group_count >= bounds.min)
    }

    /// Returns false if the candidates in `order[next..]` certainly cannot complete the selection to a solution.
    fn can_be_satisfied(&mut self, next: usize) -> bool {
        self.steps += self.order.len() - next;
        let mut upper_bound = Coverage {
            cluster_count: self.coverage.cluster_count,
            group_sizes: self.coverage.group_sizes.clone(),
            group_counts: self.coverage.group_counts.clone(),
        };
        let mut capacities = Vec::new();
        for candidate in self.order[next..].iter().copied().filter(|candidate| self.can_select(*candidate)) {
            upper_bound.update_counts(self.solver, candidate, true);
            capacities.push(self.get_useful_capacity(candidate));
        }
        let slots = self.solver.cluster_bounds.max - self.coverage.cluster_count;
        if capacities.len() > slots {
            capacities.select_nth_unstable_by_key(slots, |capacity| Reverse(*capacity));
            capacities.truncate(slots);
        }
        self.is_satisfied(&upper_bound, self.capacity + capacities.iter().sum::<i64>())
    }

    fn find_solution(mut self) -> Result<Option<Vec<usize>>, StepLimitExceeded> {
        let mut choices = Vec::<Choice>::new();
        let mut next = 0;
        loop {
            self.steps += self.order.len() - next;
            for position in next..self.order.len() {
                if self.can_select(self.order[position]) {
                    self.set_selected(self.order[position], true);
                    choices.push((position, None));
                }
            }
            if self.is_satisfied(&self.coverage, self.capacity) {
                let included = choices.iter().filter(|(_, saved_threshold)| saved_threshold.is_none());
                return Ok(Some(included.map(|(position, _)| self.order[*position]).collect()));
            }
            // Backtrack to the most recent candidate whose exclusion can lead to a solution.
            next = loop {
                if self.steps > MAX_SEARCH_STEPS {
                    return Err(StepLimitExceeded);
                }
                let Some((position, saved_threshold)) = choices.pop() else { return Ok(None) };
                let candidate = self.order[position];
                let class = self.solver.class_by_candidate[candidate];
                if let Some(threshold) = saved_threshold {
                    self.pruning_thresholds[class] = threshold;
                    continue;
                }
                self.set_selected(candidate, false);
                let has_slots_for_all =
                    self.solver.cluster_bounds.max - self.coverage.cluster_count >= self.order.len() - position;
                if has_slots_for_all
                    && self.solver.get_groups(candidate).iter().all(|group| self.coverage.group_sizes[*group] > 0)
                {
                    // The candidate uses no scarce slot and adds no group, so excluding it cannot help.
                    continue;
                }
                let threshold = if has_slots_for_all { i64::MAX } else { self.get_useful_capacity(candidate) };
                choices.push((position, Some(std::mem::replace(&mut self.pruning_thresholds[class], threshold))));
                if self.can_be_satisfied(position + 1) {
                    break position + 1;
                }
            };
        }
    }
}
