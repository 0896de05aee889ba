use super::*;
use proptest::prelude::*;
use regatta_crds::{cluster::Cluster, rollout::StagedStrategy};
use serde_json::{Value, from_value, json};
use std::collections::HashMap;

/// A cluster's name is one letter, and a stage's name consists of the names of its clusters.
struct Simulation {
    rollout: Rollout,
    strategy: StagedStrategy,
    targets: String,
    gate_results: HashMap<char, GateResult>,
    approved: Vec<&'static str>,
    without_replicas: &'static str,
    now_seconds: i64,
}

impl Simulation {
    fn new(targets: &str, stages: &[(&str, Value)], mut strategy: Value) -> Self {
        let build_stage = |(name, extra): &(&str, Value)| {
            let mut stage = json!({"name": name, "clusterSelector": {"clusterNames": name.chars().map(String::from).collect::<Vec<_>>()}});
            json_patch::merge(&mut stage, extra);
            stage
        };
        strategy["stages"] = stages.iter().map(build_stage).collect();
        let mut simulation = Self {
            rollout: Rollout::default(),
            strategy: from_value(strategy).unwrap(),
            targets: targets.into(),
            gate_results: HashMap::new(),
            approved: Vec::new(),
            without_replicas: "",
            now_seconds: 0,
        };
        simulation.push_revision("good");
        simulation
    }

    fn push_revision(&mut self, content: &str) -> String {
        self.gate_results.clear();
        sync_from_content(&mut self.rollout, content, |revision| revision.content == content, Timestamp::UNIX_EPOCH);
        self.advance_by(0, "")
    }

    /// Advances the clock by `seconds` and returns the revision number of each target. A lowercase letter in
    /// `gate_updates` passes the gate of that cluster, and an uppercase letter fails it.
    fn advance_by(&mut self, seconds: i64, gate_updates: &str) -> String {
        self.now_seconds += seconds;
        for letter in gate_updates.chars() {
            let result = if letter.is_lowercase() { GateResult::Passed } else { GateResult::Failed("broken".into()) };
            self.gate_results.insert(letter.to_ascii_lowercase(), result);
        }
        let clusters: Vec<Cluster> = self
            .targets
            .chars()
            .map(|name| from_value(json!({"metadata": {"name": name}, "spec": {"syncMode": ""}})).unwrap())
            .collect();
        let inputs = RolloutInputs {
            strategy: &self.strategy,
            targets: &Vec::from_iter(&clusters),
            get_gate_result: &|name| {
                self.gate_results
                    .get(&name.chars().next().unwrap())
                    .cloned()
                    .unwrap_or(GateResult::Pending("it is not healthy".into()))
            },
            has_replicas: &|name| !self.without_replicas.contains(name),
            is_approved: &|stage| self.approved.contains(&stage),
            watching_since: Timestamp::UNIX_EPOCH,
            now: Timestamp::from_second(self.now_seconds).unwrap(),
        };
        advance_rollout(&mut self.rollout, &inputs);
        clusters.iter().map(|cluster| self.rollout.get_pinned_revision(cluster.get_name()).to_string()).collect()
    }

    fn submit_request(&mut self, action: RequestAction, revision: i64) -> String {
        self.rollout.request = Some(RolloutRequest { action, revision, to: None });
        self.advance_by(0, "")
    }

    fn get_message(&self) -> String {
        format_revision(self.rollout.get_latest_revision().unwrap())
    }
}

#[test]
fn stages_honor_order_concurrency_min_success_time_and_approval() {
    let stages = [("e", json!({"minSuccessTime": "10s"})), ("abc", json!({"maxConcurrency": "70%", "approval": true}))];
    let mut simulation = Simulation::new("abcde", &stages, json!({}));
    assert_eq!(
        [simulation.push_revision("new"), simulation.advance_by(1, "e"), simulation.advance_by(9, "")],
        ["11112"; 3]
    );
    simulation.gate_results.clear();
    assert_eq!(
        [simulation.advance_by(0, ""), simulation.advance_by(1, "e"), simulation.advance_by(10, "")],
        ["11112"; 3]
    );
    assert_eq!(simulation.get_message(), "revision 2 waits for approval of stage abc");
    simulation.approved.push("abc");
    assert_eq!(
        [
            simulation.advance_by(0, ""),
            simulation.advance_by(0, "b"),
            simulation.advance_by(0, "c"),
            simulation.advance_by(0, "a")
        ],
        ["22112", "22212", "22212", "22222"]
    );
    assert_eq!(
        (simulation.rollout.last_good, simulation.advance_by(0, "d").as_str(), simulation.rollout.last_good),
        (1, "22222", 2)
    );
}

#[test]
fn exceeded_failure_budget_pauses_continues_or_rolls_back() {
    for (action, expected_revisions, expected_message) in [
        ("Pause", "2211", "is stopped: it failed at stage abc in a: broken; in b: it is not healthy after 10m"),
        ("Continue", "2221", "is being tried in c, at stage abc"),
        ("Rollback", "1111", "is rolled back to revision 1: it failed at stage abc in a: broken"),
    ] {
        let mut simulation =
            Simulation::new("abcd", &[("abc", json!({"maxFailures": 1}))], json!({"onFailure": {"action": action}}));
        assert_eq!(
            [
                simulation.push_revision("bad"),
                simulation.advance_by(0, "A"),
                simulation.advance_by(599, ""),
                simulation.advance_by(1, "")
            ],
            ["2111", "2211", "2211", expected_revisions]
        );
        assert!(simulation.get_message().contains(expected_message), "{}", simulation.get_message());
        simulation.gate_results.clear();
        assert_eq!(
            simulation.submit_request(RequestAction::Resume, 2),
            if action == "Rollback" { "2111" } else { "2221" }
        );
    }
}

#[test]
fn new_revision_supersedes_and_revert_or_undo_skips_stages() {
    let mut simulation = Simulation::new("abc", &[], json!({"revisionHistoryLimit": 2}));
    assert_eq!(
        [
            simulation.push_revision("two"),
            simulation.advance_by(0, "a"),
            simulation.push_revision("three"),
            simulation.submit_request(RequestAction::Undo, 2)
        ],
        ["211", "221", "321", "321"]
    );
    assert_eq!(
        simulation.rollout.revisions.iter().map(|revision| revision.phase).collect::<Vec<_>>(),
        [RevisionPhase::Succeeded, RevisionPhase::Superseded, RevisionPhase::Progressing]
    );
    assert_eq!(simulation.push_revision("good"), "444");
    simulation.rollout.paused = Some(true);
    assert_eq!(simulation.push_revision("five"), "444");
    simulation.rollout.paused = None;
    assert_eq!(
        [
            simulation.advance_by(0, ""),
            simulation.advance_by(0, "a"),
            simulation.advance_by(0, "b"),
            simulation.advance_by(0, "c")
        ],
        ["544", "554", "555", "555"]
    );
    assert_eq!(
        (simulation.rollout.revisions.len(), simulation.submit_request(RequestAction::Undo, 5).as_str()),
        (2, "444")
    );
}

#[test]
fn late_cluster_keeps_the_last_good_revision_until_the_last_stage() {
    let mut simulation = Simulation::new("bd", &[("ab", json!({"maxConcurrency": 2})), ("cd", json!({}))], json!({}));
    assert_eq!(simulation.push_revision("new"), "21");
    simulation.targets = "abcd".into();
    assert_eq!(
        [
            simulation.advance_by(0, ""),
            simulation.advance_by(0, "b"),
            simulation.advance_by(0, "c"),
            simulation.advance_by(0, "d")
        ],
        ["1211", "1221", "1222", "2222"]
    );
}

#[test]
fn only_running_pods_verify_a_revision() {
    let stages = [("a", json!({})), ("bc", json!({"maxConcurrency": "100%"}))];
    let mut simulation = Simulation::new("abc", &stages, json!({"onFailure": {"action": "Rollback"}}));
    simulation.without_replicas = "abc";
    assert_eq!(
        [simulation.push_revision("bad"), simulation.advance_by(0, "a"), simulation.advance_by(0, "bc")],
        ["211", "222", "222"]
    );
    assert_eq!(simulation.rollout.last_good, 1);
    assert_eq!(simulation.get_message(), "revision 2 waits for replicas, since only running pods verify it");

    simulation.without_replicas = "";
    simulation.gate_results.clear();
    assert_eq!([simulation.advance_by(0, ""), simulation.advance_by(0, "A")], ["211", "111"]);
}

#[test]
fn canary_without_updated_pods_waits_without_a_timeout() {
    let mut simulation = Simulation::new("ab", &[("a", json!({})), ("b", json!({}))], json!({}));
    simulation.push_revision("new");
    simulation.gate_results.extend(['a', 'b'].map(|name| (name, GateResult::NoUpdatedPods)));
    assert_eq!([simulation.advance_by(1, ""), simulation.advance_by(3600, "")], ["21"; 2]);
    assert!(simulation.get_message().starts_with("revision 2 waits for an updated pod in a, at stage a"));

    // The timeout of 10 minutes starts when a pod is replaced.
    simulation.gate_results.remove(&'a');
    assert_eq!([simulation.advance_by(3600, ""), simulation.advance_by(599, "")], ["21"; 2]);
    assert_eq!(simulation.get_message(), "revision 2 is being tried in a, at stage a");
    simulation.advance_by(1, "");
    assert!(simulation.get_message().contains("it is not healthy after 10m"));
    assert_eq!(simulation.rollout.last_good, 1);
}

#[test]
fn cluster_without_updated_pods_passes_once_another_verifies_the_revision() {
    for (gate_update, expected_last_good) in [("b", 2), ("B", 1)] {
        let stages = [("ab", json!({"maxConcurrency": 2, "maxFailures": 1}))];
        let mut simulation = Simulation::new("ab", &stages, json!({}));
        simulation.push_revision("new");
        simulation.gate_results.insert('a', GateResult::NoUpdatedPods);
        simulation.advance_by(1, gate_update);
        assert_eq!(simulation.rollout.last_good, expected_last_good, "{gate_update}");
    }
}

#[test]
fn first_cluster_with_replicas_is_the_canary_and_requires_its_stage_approval() {
    for (targets, expected) in [("bcd", ["111", "211", "222"]), ("abcd", ["1111", "2211", "2222"])] {
        let stages =
            [("a", json!({"maxConcurrency": 2})), ("bcd", json!({"maxConcurrency": "100%", "approval": true}))];
        let mut simulation = Simulation::new(targets, &stages, json!({}));
        simulation.without_replicas = "a";
        assert_eq!(simulation.push_revision("new"), expected[0]);
        simulation.approved.push("bcd");
        assert_eq!(
            [simulation.advance_by(0, ""), simulation.advance_by(0, "a"), simulation.advance_by(0, "b")],
            [expected[1], expected[1], expected[2]]
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn unapproved_stage_never_starts_and_pinned_revisions_are_retained(steps in prop::collection::vec((0..4, "[a-dA-D]{0,2}", 0..700_i64, 1..16_u8), 1..40), action in "Pause|Continue|Rollback") {
        let mut simulation = Simulation::new("abcd", &[("ab", json!({})), ("c", json!({"approval": true}))], json!({"onFailure": {"action": action}, "revisionHistoryLimit": 1}));
        for (number, (kind, gate_updates, seconds, cluster_mask)) in steps.into_iter().enumerate() {
            match kind {
                0 => drop(simulation.push_revision(&number.to_string())),
                1 => simulation.targets = "abd".chars().enumerate().filter(|(bit, _)| cluster_mask >> bit & 1 == 1).map(|(_, name)| name).chain(['c']).collect::<std::collections::BTreeSet<_>>().into_iter().collect(),
                _ => {}
            }
            simulation.advance_by(seconds, &gate_updates);
            prop_assert_eq!(simulation.rollout.get_pinned_revision("c"), 1);
            prop_assert!(simulation.rollout.clusters.iter().all(|step| simulation.rollout.get_revision(step.revision).is_some()) && simulation.rollout.revisions.len() <= 5);
        }
    }
}
