//! Webster (Sainte-Laguë) apportionment: each replica in turn goes to the entry with the largest quotient
//! `weight / (2 × share + 1)`. Ties are broken by the smaller share, and then by index. Shares are monotonic in the
//! total.
//!
//! Most replicas are assigned in one rounding step, so the cost does not depend on the total.

use std::{cmp::Reverse, collections::BinaryHeap};

/// Divides `total` in proportion to `weights`. If all weights are zero, they count as equal.
///
/// A `total` of 7 with three equal weights yields `[3, 2, 2]`, or `[2, 2, 3]` with `break_ties_to_last`.
pub fn apportion_replicas(total: i64, weights: &[i64], break_ties_to_last: bool) -> Vec<i64> {
    apportion_from(&vec![0; weights.len()], total, weights, break_ties_to_last)
}

/// Like [`apportion_replicas`], but starts from the shares in `initial`, whose sum must not exceed `total`.
pub fn apportion_from(initial: &[i64], total: i64, weights: &[i64], break_ties_to_last: bool) -> Vec<i64> {
    if weights.iter().all(|weight| *weight <= 0) {
        return if weights.is_empty() {
            Vec::new()
        } else {
            apportion_from(initial, total, &vec![1; weights.len()], break_ties_to_last)
        };
    }
    let count = weights.len() as i64;
    let sum: i128 = weights.iter().map(|weight| i128::from(*weight)).sum();
    // Rounding each exact share of `target` yields an intermediate state of the sequential algorithm.
    let round_shares = |target: i64| {
        let round_share = move |(weight, initial): (&i64, &i64)| {
            i64::try_from((2 * i128::from(*weight) * i128::from(target) + sum) / (2 * sum)).unwrap_or(0).max(*initial)
        };
        weights.iter().zip(initial).map(round_share)
    };
    // Rounding adds at most 0.5 per entry, so the sum stays within `total` unless `initial` is disproportionate.
    let mut low = (total - count / 2 - 1).max(0);
    let mut shares: Vec<_> = round_shares(low).collect();
    if shares.iter().sum::<i64>() > total {
        let mut high = low;
        low = 0;
        while high - low > 1 {
            let middle = low.midpoint(high);
            if round_shares(middle).sum::<i64>() > total {
                high = middle;
            } else {
                low = middle;
            }
        }
        shares = round_shares(low).collect();
    }
    // The bit patterns of non-negative floats have the same order as their values.
    let compute_priority = |index: usize, share: i64| {
        let quotient = weights[index] as f64 / (2 * share + 1) as f64;
        (quotient.to_bits(), Reverse(share), if break_ties_to_last { index } else { usize::MAX - index }, index)
    };
    let mut priorities: BinaryHeap<_> =
        shares.iter().enumerate().map(|(index, share)| compute_priority(index, *share)).collect();
    for _ in shares.iter().sum::<i64>()..total {
        if let Some(mut best) = priorities.peek_mut() {
            let index = best.3;
            shares[index] += 1;
            *best = compute_priority(index, shares[index]);
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn apportion_naively(mut shares: Vec<i64>, total: i64, weights: &[i64], to_last: bool) -> Vec<i64> {
        while shares.iter().sum::<i64>() < total {
            let has_priority = |a: usize, b: usize| {
                (weights[a] * (2 * shares[b] + 1), shares[b], (a > b) == to_last)
                    > (weights[b] * (2 * shares[a] + 1), shares[a], false)
            };
            let best = (1..weights.len()).fold(0, |best, next| if has_priority(next, best) { next } else { best });
            shares[best] += 1;
        }
        shares
    }

    #[test]
    fn extreme_inputs_do_not_overflow() {
        assert_eq!(apportion_replicas(i32::MAX.into(), &[i64::MAX, i64::MAX, 1], false), [1 << 30, (1 << 30) - 1, 0]);
        assert_eq!(apportion_replicas(3, &[0, 0], true), [1, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn result_matches_the_sequential_algorithm(
            entries in prop::collection::vec((1..30_i64, 0..40_i64), 1..9),
            added in 0..300_i64,
            to_last: bool,
            starts_from_zero: bool
        ) {
            let (weights, initial): (Vec<_>, Vec<_>) = entries
                .into_iter()
                .map(|(weight, initial)| (weight, if starts_from_zero { 0 } else { initial }))
                .unzip();
            let total = initial.iter().sum::<i64>() + added;
            let actual = apportion_from(&initial, total, &weights, to_last);
            prop_assert_eq!(actual, apportion_naively(initial, total, &weights, to_last));
        }
    }
}
