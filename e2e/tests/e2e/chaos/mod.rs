//! Random edits among random faults, checked against each [`Invariant`].
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `REGATTA_CHAOS_SEED` | fixes the edits and faults, but not how they interleave with the servers' work | 1 |
//! | `REGATTA_CHAOS_FAULTS` | the number of faults | 15 |
//! | `REGATTA_CHAOS_TIMEOUT_SECONDS` | how long the fleet may take to converge once the faults are repaired | 30 |
//! | `REGATTA_CHAOS_KEEP_GOING` | if `true`, the run continues after a round with a violation | `false` |

mod faults;
mod history;
mod invariants;
mod manifests;
mod model;
mod objects;
mod observer;
mod simulator;
mod snapshot;
mod timeline;

use crate::harness::*;
use fastrand::Rng;
use faults::{ALL_FAULTS, FaultInjector};
use history::History;
use invariants::{Checker, Invariant, Violation};
use manifests::Applier;
use model::{DesiredState, MEMBERS, NAMESPACE};
use multicluster::rest::ApiType;
use observer::Observer;
use simulator::Simulator;
use snapshot::Snapshot;
use std::{
    collections::BTreeMap,
    fmt::Debug,
    str::FromStr,
    thread::sleep,
    time::{Duration, Instant},
};
use timeline::Timeline;

/// Restarts and convergence take most of a round's time. A longer round would permit more deletions, however, since
/// every placement since the last convergence counts.
const FAULTS_PER_ROUND: usize = 10;
/// Made just before a fault, so that it interrupts their delivery.
const EDITS_BEFORE_FAULT: usize = 3;
const EDITS_DURING_FAULT: usize = 2;
/// Made while the controller manager reconnects and its caches are incomplete.
const EDITS_AFTER_REPAIR: usize = 8;
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// With blockers there is no single expected state, so the fleet counts as settled after this long without a change.
const BLOCKED_IDLE_TIME: Duration = Duration::from_secs(1);

struct ChaosRun<'a> {
    sandbox: &'a Sandbox,
    seed: u64,
    convergence_timeout: Duration,
    edit_random: Rng,
    /// Separate from `edit_random`, because the number of values drawn from it depends on timing.
    member_random: Rng,
    injector: FaultInjector<'a>,
    history: History,
    applier: Applier,
    hub_observer: Observer,
    member_observers: Vec<Observer>,
    simulators: Vec<Simulator>,
    checker: Checker,
    timeline: Timeline,
    violation_counts: BTreeMap<Invariant, usize>,
    has_unsaved_violation: bool,
}

impl<'a> ChaosRun<'a> {
    fn new(sandbox: &'a Sandbox, seed: u64, convergence_timeout: Duration) -> Self {
        let mut random = Rng::with_seed(seed);
        let injector = FaultInjector::new(sandbox, random.fork());
        sandbox.create_namespace(NAMESPACE);
        create_foreign_objects(sandbox);
        let timeline = Timeline::new();
        let hub_api_types = vec![
            ApiType::namespaced("work.karmada.io/v1alpha2", "ResourceBinding", "resourcebindings"),
            ApiType::namespaced("policy.karmada.io/v1alpha1", "PropagationPolicy", "propagationpolicies"),
            ApiType::namespaced("apps/v1", "Deployment", "deployments"),
        ];
        let (mut member_observers, mut simulators) = (Vec::new(), Vec::new());
        for member in &sandbox.members {
            let observer = Observer::start(member, simulator::list_member_api_types());
            simulators.push(Simulator::start(member, &observer.reader));
            member_observers.push(observer);
        }
        Self {
            sandbox,
            seed,
            convergence_timeout,
            history: History::new(DesiredState::generate(&mut random)),
            member_random: random.fork(),
            edit_random: random,
            injector,
            applier: Applier::default(),
            hub_observer: Observer::start(&sandbox.hub, hub_api_types),
            member_observers,
            simulators,
            checker: Checker::default(),
            timeline,
            violation_counts: BTreeMap::new(),
            has_unsaved_violation: false,
        }
    }

    fn log_action(&mut self, action: String) {
        self.timeline.add_entry(Instant::now(), action);
    }

    fn run_round(&mut self, fault_count: usize) {
        self.delete_finished_job();
        for _ in 0..fault_count {
            self.make_edits(EDITS_BEFORE_FAULT, 20);
            let fault = self.injector.inject_next_fault();
            self.log_action(format!("fault {fault}"));
            self.make_edits(EDITS_DURING_FAULT, 400);
            self.change_member_workload();
        }
        self.injector.repair_faults();
        self.log_action("faults repaired".into());
        self.make_edits(EDITS_AFTER_REPAIR, 200);
        self.check_blocked_fleet();
        self.history.apply_edit(DesiredState::remove_blockers);
        self.log_action("blockers removed".into());
        self.check_convergence();
    }

    fn make_edits(&mut self, edit_count: usize, max_interval_ms: u64) {
        for _ in 0..edit_count {
            let edit = self.history.apply_edit(|state| state.apply_random_edit(&mut self.edit_random));
            self.log_action(format!("edit {edit}"));
            if self.injector.is_available("hub") {
                // What fails now is sent with a later edit.
                self.send_desired_state();
            }
            sleep(Duration::from_millis(self.edit_random.u64(..max_interval_ms)));
        }
    }

    fn send_desired_state(&mut self) -> Vec<String> {
        self.applier.apply_state(&self.sandbox.hub, self.history.get_current_state())
    }

    fn change_member_workload(&mut self) {
        let random = &mut self.member_random;
        let member_index = random.usize(..MEMBERS.len());
        if !self.injector.is_available(MEMBERS[member_index]) {
            return;
        }
        let simulator = &self.simulators[member_index];
        let action =
            if random.u8(..4) == 0 { simulator.finish_job(random) } else { simulator.autoscale_deployment(random) };
        if let Some(action) = action {
            self.log_action(format!("in {}: {action}", MEMBERS[member_index]));
        }
    }

    /// Call it only between rounds: the hub cannot know of a Job that finished and was deleted during an outage.
    fn delete_finished_job(&mut self) {
        let simulator = &self.simulators[self.member_random.usize(..MEMBERS.len())];
        if let Some(job) = simulator.delete_finished_job(&mut self.member_random) {
            self.checker.record_deletion_by_test(&job);
            self.log_action(format!("the test deletes the finished {}", objects::get_name(&job)));
        }
    }

    fn list_observers(&self) -> impl Iterator<Item = &Observer> {
        self.member_observers.iter().chain([&self.hub_observer])
    }

    fn take_snapshot(&self) -> Snapshot {
        let members = self.member_observers.iter().map(|observer| observer.reader.get_objects()).collect();
        Snapshot { hub: self.hub_observer.reader.get_objects(), members }
    }

    fn count_events(&self) -> usize {
        self.list_observers().map(Observer::count_events).sum()
    }

    /// Polls until no object has changed for `idle_time`, no status reports too many ready replicas, and
    /// `list_differences` is empty. Reports what is left at the timeout. Returns false if that includes a difference.
    fn wait_until_settled(
        &mut self,
        idle_time: Duration,
        list_differences: impl Fn(&Self, &Snapshot) -> Vec<String>,
    ) -> bool {
        let mut send_errors = self.send_desired_state();
        let deadline = Instant::now() + self.convergence_timeout;
        let (mut event_count, mut last_change) = (self.count_events(), Instant::now());
        loop {
            if !send_errors.is_empty() {
                send_errors = self.send_desired_state();
                last_change = Instant::now();
            }
            sleep(POLL_INTERVAL);
            if self.count_events() != event_count {
                (event_count, last_change) = (self.count_events(), Instant::now());
            }
            let is_idle = last_change.elapsed() >= idle_time;
            if !is_idle && Instant::now() < deadline {
                continue;
            }
            let snapshot = self.take_snapshot();
            self.resume_unconfirmed_copies(&snapshot);
            let mut differences = list_differences(self, &snapshot);
            differences.extend(send_errors.iter().cloned());
            let excess_replicas = snapshot.list_excess_ready_replicas();
            let is_settled = is_idle
                && differences.is_empty()
                && excess_replicas.is_empty()
                && snapshot.members.iter().all(simulator::is_idle)
                && self.list_observers().all(Observer::is_synchronized)
                && self.count_events() == event_count;
            if is_settled {
                return true;
            }
            if Instant::now() >= deadline {
                if differences.is_empty() && excess_replicas.is_empty() {
                    differences.push("objects are still changing".into());
                }
                let has_converged = differences.is_empty();
                self.report_messages(Invariant::ReportedReadyReplicasExist, excess_replicas);
                self.report_messages(Invariant::FleetConverges, differences);
                return has_converged;
            }
        }
    }

    /// Ends the hold that a restart of the hub may cause, as an operator would. Any other hold prevents convergence.
    fn resume_unconfirmed_copies(&mut self, snapshot: &Snapshot) {
        if self.injector.has_killed_hub_api_server && snapshot.has_unconfirmed_copy() {
            self.sandbox.run_regatta("resume --all").unwrap();
            self.injector.has_killed_hub_api_server = false;
            self.log_action("resumed the unconfirmed copies".into());
            println!("resumed the copies that were held after a restart of the hub");
        }
    }

    /// Lets the controller manager act on suspensions, drains, broken images and other blockers before they are removed.
    fn check_blocked_fleet(&mut self) {
        self.wait_until_settled(BLOCKED_IDLE_TIME, |run, _| {
            let is_leader = run.sandbox.sum_metric("regatta_leader") == 1;
            if is_leader { Vec::new() } else { vec!["the controller manager is not the leader".into()] }
        });
        // The convergence check has to know of Jobs that finished and were deleted.
        self.check_events();
    }

    fn check_convergence(&mut self) {
        let has_converged = self.wait_until_settled(POLL_INTERVAL, |run, snapshot| {
            let mut differences = snapshot.list_differences(run.history.get_current_state(), &run.checker);
            if differences.is_empty() && run.sandbox.sum_metric("regatta_tombstones") > 0 {
                differences.push("a tombstone is left".into());
            }
            differences
        });
        self.check_events();
        if has_converged {
            self.checker.record_convergence(&self.take_snapshot().get_bindings());
            self.history.discard_past_states();
            self.log_action("converged".into());
        }
        // Saved now rather than at the end, so that a long run can be diagnosed while it continues.
        if std::mem::take(&mut self.has_unsaved_violation) {
            let hub_objects = self.take_snapshot().hub.values().map(|object| object.as_ref().clone()).collect();
            let output_directory = self.timeline.save_diagnostics(self.sandbox, self.seed, &hub_objects);
            println!("the diagnostics are in {}", output_directory.display());
        }
    }

    fn check_events(&mut self) {
        let hub_events = self.hub_observer.take_events();
        let member_events: Vec<_> = self.member_observers.iter().map(Observer::take_events).collect();
        self.timeline.add_events("hub", &hub_events);
        for (member, events) in MEMBERS.iter().zip(&member_events) {
            self.timeline.add_events(member, events);
        }
        for violation in self.checker.check_events(&self.history, &hub_events, &member_events) {
            self.report_violation(violation);
        }
    }

    fn report_messages(&mut self, invariant: Invariant, messages: Vec<String>) {
        for message in messages {
            let message = format!("after {:?}, {message}", self.convergence_timeout);
            self.report_violation(Violation { invariant, observed_at: Instant::now(), message });
        }
    }

    fn report_violation(&mut self, Violation { invariant, observed_at, message }: Violation) {
        let entry = format!("VIOLATED {invariant:?}: {message}");
        println!("{entry}");
        self.timeline.add_entry(observed_at, entry);
        *self.violation_counts.entry(invariant).or_default() += 1;
        self.has_unsaved_violation = true;
    }
}

/// Gives each member two objects that are not this hub's. One of them has the name of a template.
fn create_foreign_objects(sandbox: &Sandbox) {
    let marks_of_another_hub =
        json!({"metadata": {"labels": {well_known::MANAGED: "true"}, "annotations": {well_known::HUB_ID: "another"}}});
    let conflicting_objects = [
        build_config_map(NAMESPACE, "map-0"),
        build_deployment(NAMESPACE, "web-0"),
        merge_json(build_config_map(NAMESPACE, "map-1"), marks_of_another_hub),
    ];
    for (member, conflicting_object) in sandbox.members.iter().zip(conflicting_objects) {
        for object in [conflicting_object, build_config_map(NAMESPACE, "unrelated")] {
            member.create(&[&merge_json(object, json!({"metadata": {"labels": {"owner": "member"}}}))]);
        }
    }
}

fn read_setting<T: FromStr<Err: Debug>>(variable: &str, default: T) -> T {
    std::env::var(variable).map_or(default, |value| value.parse().expect(variable))
}

#[test]
fn invariants_hold_under_random_edits_and_faults() {
    let seed = read_setting("REGATTA_CHAOS_SEED", 1);
    let requested_fault_count = read_setting("REGATTA_CHAOS_FAULTS", ALL_FAULTS.len());
    let convergence_timeout = Duration::from_secs(read_setting("REGATTA_CHAOS_TIMEOUT_SECONDS", 30));
    let keeps_going = read_setting("REGATTA_CHAOS_KEEP_GOING", false);

    let started_at = Instant::now();
    let sandbox = start_sandbox("--no-pods");
    let mut run = ChaosRun::new(&sandbox, seed, convergence_timeout);
    run.check_convergence();
    let mut fault_count = 0;
    while fault_count < requested_fault_count && (keeps_going || run.violation_counts.is_empty()) {
        println!("seed {seed}: {fault_count} faults after {} s", started_at.elapsed().as_secs());
        let round_fault_count = FAULTS_PER_ROUND.min(requested_fault_count - fault_count);
        run.run_round(round_fault_count);
        fault_count += round_fault_count;
    }

    let violation_count: usize = run.violation_counts.values().sum();
    let elapsed_seconds = started_at.elapsed().as_secs();
    println!("chaos summary: seed {seed}, {fault_count} faults, {violation_count} violations, {elapsed_seconds} s");
    assert!(violation_count == 0, "violations by invariant: {:?}", run.violation_counts);
}
