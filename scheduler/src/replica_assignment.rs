//! Divides replicas among the selected clusters. A scale-up reduces no cluster's count, and an unchanged total moves
//! no replica.

use crate::{cycle::Candidate, webster};
use regatta_crds::placement::{DivisionPreference, Placement};
use std::cmp::Reverse;

#[derive(Clone, Copy, PartialEq)]
pub enum Strategy {
    Static,
    Dynamic,
    Aggregated,
}

impl Strategy {
    pub fn from_placement(placement: &Placement) -> Self {
        match placement.get_division().and_then(|division| division.replica_division_preference) {
            Some(DivisionPreference::Aggregated) => Self::Aggregated,
            _ if placement.divides_by_capacity() => Self::Dynamic,
            _ => Self::Static,
        }
    }
}

/// Returns the replica count of each of `candidates`, which are sorted by name. Unless `strategy` is `Static`, their
/// combined capacity must be at least `total`.
///
/// `ignore_current` means that the current counts were computed under other weights; `Static` then discards them.
pub fn assign_replicas(
    strategy: Strategy,
    total: i64,
    candidates: &[Candidate],
    ignore_current: bool,
    break_ties_to_last: bool,
) -> Vec<i64> {
    let mut assigned: Vec<_> = candidates.iter().map(|candidate| candidate.assigned_replicas).collect();
    let current_total: i64 = assigned.iter().sum();
    if strategy == Strategy::Static {
        let is_incremental = !ignore_current && current_total <= total;
        let skips_degraded = is_incremental && candidates.iter().any(|candidate| !candidate.is_degraded);
        let weights: Vec<_> = candidates
            .iter()
            .map(|candidate| if skips_degraded && candidate.is_degraded { 0 } else { candidate.weight })
            .collect();
        return if is_incremental {
            webster::apportion_from(&assigned, total, &weights, break_ties_to_last)
        } else {
            webster::apportion_replicas(total, &weights, break_ties_to_last)
        };
    }
    // Tiers scale up in ascending order, and scale down in descending order.
    let is_scale_up = total > current_total;
    let mut remaining = (total - current_total).abs();
    let last_tier = candidates.iter().map(|candidate| candidate.tier).max().unwrap_or(0);
    let mut tiers: Vec<_> = (0..=last_tier).collect();
    if !is_scale_up {
        tiers.reverse();
    }
    for tier in tiers {
        let mut indexes: Vec<_> = (0..candidates.len()).filter(|index| candidates[*index].tier == tier).collect();
        let get_weight = |index: usize| {
            if is_scale_up { candidates[index].available_replicas } else { candidates[index].assigned_replicas }
        };
        let available: i64 = indexes.iter().map(|index| get_weight(*index)).sum();
        let delta = remaining.min(available);
        if delta == 0 {
            continue;
        }
        remaining -= delta;
        let amount = if is_scale_up { delta } else { available - delta };
        if !is_scale_up {
            for index in &indexes {
                assigned[*index] = 0;
            }
        }
        if strategy == Strategy::Aggregated {
            // Use the fewest clusters: for 12 replicas and capacities 10, 6 and 4, the first two, which get 7 and 5.
            indexes.sort_by_key(|index| (candidates[*index].assigned_replicas == 0, Reverse(get_weight(*index))));
            let mut missing = amount;
            indexes.retain(|index| {
                let is_needed = missing > 0;
                missing -= get_weight(*index);
                is_needed
            });
            indexes.sort_unstable();
        }
        let weights: Vec<_> = indexes.iter().map(|index| get_weight(*index)).collect();
        let added_counts = webster::apportion_replicas(amount, &weights, break_ties_to_last);
        for (index, added) in indexes.iter().zip(added_counts) {
            assigned[*index] += added;
        }
    }
    assigned
}
