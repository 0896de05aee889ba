//! Property tests over random placements and small sets of clusters.

use super::*;
use proptest::{prelude::*, sample::select};
use std::collections::BTreeSet;

const FIELDS: [&str; 5] = ["cluster", "region", "zone", "provider", "label"];

#[derive(Clone, Debug)]
struct ClusterParams {
    available_replicas: i64,
    weight: i64,
    is_tainted: bool,
    /// For each of `FIELDS[1..]`, the cluster's groups as a bit set.
    groups: [u8; 4],
}

#[derive(Clone, Debug)]
struct Case {
    clusters: Vec<ClusterParams>,
    strategy: &'static str,
    /// For each of `FIELDS`, `minGroups` and `maxGroups`. A maximum of 0 means no limit.
    bounds: Vec<Option<(usize, usize)>>,
    replicas: i32,
    uid: u8,
}

fn generate_case() -> impl Strategy<Value = Case> {
    let generate_group = || prop_oneof![1 => Just(0_u8), 12 => select(vec![1_u8, 2, 4])];
    let cluster =
        (0..8_i64, 1..5_i64, prop::bool::weighted(0.1), generate_group(), 1..8_u8, generate_group(), generate_group());
    let cluster = cluster.prop_map(|(available_replicas, weight, is_tainted, region, zones, provider, label)| {
        ClusterParams { available_replicas, weight, is_tainted, groups: [region, zones, provider, label] }
    });
    let bounds = prop::option::weighted(
        0.35,
        (1..4_usize, 0..3_usize).prop_map(|(min, extra)| (min, if extra == 2 { 0 } else { min + extra })),
    );
    let strategies = select(vec!["duplicated", "static", "dynamic", "aggregated"]);
    (prop::collection::vec(cluster, 1..9), strategies, prop::collection::vec(bounds, 5), 1..14_i32, any::<u8>())
        .prop_map(|(clusters, strategy, bounds, replicas, uid)| Case { clusters, strategy, bounds, replicas, uid })
}

impl Case {
    fn build_fixture(&self) -> Fixture {
        let division = match self.strategy {
            "static" => build_weighted(&self.clusters.iter().map(|cluster| cluster.weight).collect::<Vec<_>>()),
            "dynamic" => build_dynamic(),
            "aggregated" => build_aggregated(),
            _ => json!({}),
        };
        let build_constraint = |(field, bounds): (&&str, &Option<(usize, usize)>)| {
            let key = if *field == "label" { "spreadByLabel" } else { "spreadByField" };
            bounds.map(|(min, max)| json!({key: field, "minGroups": min, "maxGroups": max}))
        };
        let constraints: Value = FIELDS.iter().zip(&self.bounds).filter_map(build_constraint).collect();
        let mut fixture = Fixture::new(
            &self.clusters.iter().map(|cluster| cluster.available_replicas).collect::<Vec<_>>(),
            merge_json(division, json!({"spreadConstraints": constraints})),
            self.replicas,
        );
        for (name, cluster) in ('a'..).zip(&self.clusters) {
            let names = cluster
                .groups
                .map(|bits| (0..3).filter(|bit| bits >> bit & 1 == 1).map(|bit| format!("g{bit}")).collect::<Vec<_>>());
            let spec = json!({"region": names[0].first(), "zones": names[1], "provider": names[2].first()});
            fixture.patch_cluster(
                &name.to_string(),
                json!({"spec": spec, "metadata": {"labels": {"label": names[3].first()}}}),
            );
            fixture.set_taint(&name.to_string(), cluster.is_tainted.then_some("NoSchedule"));
        }
        fixture.patch_spec(json!({"resource": {"uid": self.uid.to_string()}}));
        fixture
    }

    fn divides_by_capacity(&self) -> bool {
        matches!(self.strategy, "dynamic" | "aggregated")
    }

    fn is_eligible(&self, cluster: &ClusterParams) -> bool {
        !cluster.is_tainted
            && (cluster.available_replicas > 0 || !self.divides_by_capacity())
            && cluster.groups.iter().zip(&self.bounds[1..]).all(|(bits, bounds)| *bits != 0 || bounds.is_none())
    }

    /// Returns true if the group counts of `clusters` are within all bounds, each minimum capped at `max_clusters`.
    fn satisfies_spread(&self, clusters: &[&ClusterParams], max_clusters: usize, has_upper_bounds: bool) -> bool {
        let count_groups = |field: usize| {
            if field == 0 {
                clusters.len()
            } else {
                clusters.iter().fold(0, |bits, cluster| bits | cluster.groups[field - 1]).count_ones() as usize
            }
        };
        let is_satisfied = |(field, bounds): (usize, &Option<(usize, usize)>)| {
            bounds.is_none_or(|(min, max)| {
                count_groups(field) >= min.min(max_clusters)
                    && (!has_upper_bounds || max == 0 || count_groups(field) <= max)
            })
        };
        !clusters.is_empty() && self.bounds.iter().enumerate().all(is_satisfied)
    }

    /// Divided replicas cannot occupy more clusters than there are replicas.
    fn get_max_clusters(&self) -> usize {
        if self.strategy == "duplicated" { usize::MAX } else { self.replicas as usize }
    }

    fn has_solution(&self) -> bool {
        let eligible: Vec<_> = self.clusters.iter().filter(|cluster| self.is_eligible(cluster)).collect();
        let is_solution = |bits: u32| {
            let selected: Vec<_> =
                (0..).zip(&eligible).filter(|(bit, _)| bits >> bit & 1 == 1).map(|(_, cluster)| *cluster).collect();
            let has_capacity = !self.divides_by_capacity()
                || selected.iter().map(|cluster| cluster.available_replicas).sum::<i64>() >= self.replicas.into();
            has_capacity
                && selected.len() <= self.get_max_clusters()
                && self.satisfies_spread(&selected, self.get_max_clusters(), true)
        };
        self.satisfies_spread(&eligible, usize::MAX, false) && (0..1 << eligible.len()).any(is_solution)
    }

    fn get_cluster(&self, name: &str) -> &ClusterParams {
        &self.clusters[usize::from(name.as_bytes()[0] - b'a')]
    }
}

/// Subtracts the assigned replicas from each cluster's available replicas.
fn consume_capacity(fixture: &mut Fixture, case: &Case) {
    let assignment = fixture.get_assignment();
    for (name, available_replicas) in &mut fixture.available_replicas {
        *available_replicas = (case.get_cluster(name).available_replicas - assignment.get(name).unwrap_or(&0)).max(0);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    })]
    #[test]
    fn scheduler_finds_a_valid_solution_whenever_one_exists(case in generate_case()) {
        let mut fixture = case.build_fixture();
        let first = fixture.run_scheduler();
        let is_scheduled = fixture.condition.as_ref().unwrap().status;
        prop_assert_eq!(is_scheduled, case.has_solution(), "{}", fixture.format_condition());
        let assignment = fixture.get_assignment();
        if !assignment.is_empty() {
            let clusters: Vec<_> = assignment.keys().map(|name| case.get_cluster(name)).collect();
            prop_assert!(clusters.iter().all(|cluster| case.is_eligible(cluster)), "{}", first);
            prop_assert!(case.satisfies_spread(&clusters, case.get_max_clusters(), true), "{}", first);
            let total = i64::from(case.replicas);
            let is_exact = if case.strategy == "duplicated" {
                assignment.values().all(|replicas| *replicas == total)
            } else {
                assignment.values().sum::<i64>() == total
            };
            prop_assert!(is_exact, "{}", first);
            for (name, replicas) in &assignment {
                let fits = !case.divides_by_capacity() || *replicas <= case.get_cluster(name).available_replicas;
                prop_assert!(*replicas > 0 && fits, "{}", first);
            }
        }
        consume_capacity(&mut fixture, &case);
        prop_assert_eq!(fixture.run_scheduler(), first);
    }

    #[test]
    fn scale_up_reduces_no_retained_target(case in generate_case(), added in 1..9_i32) {
        let mut fixture = case.build_fixture();
        fixture.run_scheduler();
        consume_capacity(&mut fixture, &case);
        let before = fixture.get_assignment();
        fixture.set_replicas(case.replicas + added).run_scheduler();
        let after = fixture.get_assignment();
        // With `maxGroups`, a workload that exceeds the capacity of its clusters may have to replace one of them.
        let has_upper_bounds = case.bounds.iter().flatten().any(|(_, max)| *max > 0);
        let has_moved = !before.keys().collect::<BTreeSet<_>>().is_subset(&after.keys().collect());
        let is_monotonic = before.iter().all(|(name, replicas)| after.get(name) >= Some(replicas));
        prop_assert!((has_moved && has_upper_bounds) || is_monotonic, "{:?} {:?}", before, after);
    }
}
