//! The invariants, and the checker that replays the observed events against them.

use super::{
    history::History,
    model::{Kind, MEMBERS},
    objects::{
        find_complete_condition, get_count, get_dependency_names, get_entry_names, get_incarnation, get_name,
        is_finished_job, is_foreign, is_rolled_out, is_terminating,
    },
    observer::{Event, Objects},
};
use crate::harness::*;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Invariant {
    ForeignObjectsAreUnchanged,
    ExpectedCopiesAreKept,
    ClaimsAreDeletedOnlyWithTheirTemplate,
    FinishedJobsNeverRunAgain,
    RunningCopiesKeepTheirDependencies,
    ReportedReadyReplicasExist,
    FleetConverges,
}

pub struct Violation {
    pub invariant: Invariant,
    pub observed_at: Instant,
    pub message: String,
}

/// One incarnation of a Job's template.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct JobRun {
    name: String,
    incarnation: u32,
}

/// The clusters in a Job's binding when the hub was first known to have seen the Job finish in one of them.
struct FinalPlacement {
    clusters: BTreeSet<String>,
    observed_at: Instant,
}

/// The dependencies of one copy of a Deployment or Job.
#[derive(Default)]
struct DependencyUsage {
    /// Those of its pod template. Empty if it runs no pods.
    current: BTreeSet<String>,
    /// Those of the pods that a rolling update has not replaced yet.
    of_ready_pods: BTreeSet<String>,
    /// Those that it may have started to use while `propagateDeps` was off, and that Regatta therefore does not manage for it.
    unmanaged: BTreeSet<String>,
}

/// The state of a member at the event that is being replayed.
#[derive(Default)]
struct MemberState {
    objects: Objects,
    usage_by_workload: BTreeMap<String, DependencyUsage>,
    finished_jobs: BTreeSet<JobRun>,
}

#[derive(Default)]
pub struct Checker {
    members: [MemberState; MEMBERS.len()],
    final_placements: BTreeMap<JobRun, FinalPlacement>,
    /// The UIDs of the copies that the test itself deleted.
    uids_deleted_by_test: BTreeSet<String>,
    violations: Vec<Violation>,
}

impl Checker {
    pub fn record_deletion_by_test(&mut self, copy: &Value) {
        self.uids_deleted_by_test.insert(get_uid(copy).to_owned());
    }

    /// Replays the events since the previous call, and returns the violations in them.
    pub fn check_events(
        &mut self,
        history: &History,
        hub_events: &[Event],
        member_events: &[Vec<Event>],
    ) -> Vec<Violation> {
        for event in hub_events {
            self.record_reported_completions(event);
        }
        for (member_index, events) in member_events.iter().enumerate() {
            for event in events {
                self.replay_member_event(history, member_index, event);
            }
        }
        std::mem::take(&mut self.violations)
    }

    /// Notes that the fleet has converged: `propagateDeps` is on, and the hub has had time to see every finished Job,
    /// whether or not a binding says so.
    pub fn record_convergence(&mut self, bindings: &BTreeMap<String, &Value>) {
        for member in &mut self.members {
            member.usage_by_workload.values_mut().for_each(|usage| usage.unmanaged.clear());
            for run in &member.finished_jobs {
                if let Some(binding) = bindings.get(&run.name) {
                    let clusters = get_entry_names(&binding["spec"]["clusters"]);
                    let placement = FinalPlacement { clusters, observed_at: Instant::now() };
                    self.final_placements.entry(run.clone()).or_insert(placement);
                }
            }
        }
    }

    /// Returns true if a replayed event showed this incarnation of the Job `name` as finished in the member.
    pub fn has_job_finished(&self, name: &str, incarnation: u32, member_index: usize) -> bool {
        self.members[member_index].finished_jobs.contains(&JobRun { name: name.into(), incarnation })
    }

    fn report_violation(&mut self, invariant: Invariant, event: &Event, message: String) {
        self.violations.push(Violation { invariant, observed_at: event.observed_at, message });
    }

    fn record_reported_completions(&mut self, hub_event: &Event) {
        let spec = &hub_event.object["spec"];
        for entry in get_items(&hub_event.object["status"]["aggregatedStatus"]) {
            let Some(condition) = find_complete_condition(&entry["status"]) else { continue };
            let name = get_str(&spec["resource"]["name"]).to_owned();
            let run = JobRun { name, incarnation: get_str(&condition["message"]).parse().unwrap() };
            let clusters = &get_entry_names(&spec["clusters"]) | &get_entry_names(&spec["retiring"]);
            self.final_placements.entry(run).or_insert(FinalPlacement { clusters, observed_at: hub_event.observed_at });
        }
    }

    fn replay_member_event(&mut self, history: &History, member_index: usize, event: &Event) {
        let (object, name) = (&event.object, get_name(&event.object));
        // The deletion of an object with a finalizer counts from the event that marks it as terminating.
        let is_removed = event.is_deletion || is_terminating(object);
        let objects = &mut self.members[member_index].objects;
        let previous = if is_removed { objects.remove(name) } else { objects.insert(name.into(), object.clone()) };
        match previous {
            Some(previous) if is_foreign(&previous) => {
                let message = format!("the foreign object {name} was modified or deleted in {}", MEMBERS[member_index]);
                self.report_violation(Invariant::ForeignObjectsAreUnchanged, event, message);
            }
            _ if is_foreign(object) => {}
            Some(_) if is_removed => {
                self.members[member_index].usage_by_workload.remove(name);
                self.check_deletion(history, member_index, event);
            }
            None if is_removed => {}
            _ => {
                if object["kind"] == "Job" {
                    self.check_job(member_index, event, previous.is_none());
                }
                self.update_dependency_usage(history, member_index, event);
            }
        }
    }

    fn check_deletion(&mut self, history: &History, member_index: usize, event: &Event) {
        let (name, member) = (get_name(&event.object), MEMBERS[member_index]);
        let edits = history.get_prefix(event.observed_at);
        if self.uids_deleted_by_test.contains(get_uid(&event.object))
            || edits.has_template_deletion(name, get_incarnation(&event.object).unwrap())
        {
            return;
        }
        let template = &history.get_current_state().templates[name];
        if template.kind == Kind::Claim {
            let message = format!("the claim {name} was deleted in {member}, but its template was not");
            self.report_violation(Invariant::ClaimsAreDeletedOnlyWithTheirTemplate, event, message);
        } else if template.group.is_some() && !edits.may_exclude_member(name, member_index) {
            let message = format!("{name} was deleted in {member}, which no placement excluded");
            self.report_violation(Invariant::ExpectedCopiesAreKept, event, message);
        }

        let mut workloads = Vec::new();
        for (workload, usage) in &self.members[member_index].usage_by_workload {
            if (usage.current.contains(name) || usage.of_ready_pods.contains(name)) && !usage.unmanaged.contains(name) {
                workloads.push(workload.as_str());
            }
        }
        if !workloads.is_empty() {
            let message = format!("{name} was deleted in {member} while running copies used it: {workloads:?}");
            self.report_violation(Invariant::RunningCopiesKeepTheirDependencies, event, message);
        }
    }

    fn check_job(&mut self, member_index: usize, event: &Event, is_creation: bool) {
        let (name, member) = (get_name(&event.object), MEMBERS[member_index]);
        let incarnation = get_incarnation(&event.object).unwrap();
        let run = JobRun { name: name.into(), incarnation };
        if is_creation && self.members[member_index].finished_jobs.contains(&run) {
            let message =
                format!("{name} (incarnation {incarnation}) finished in {member}, and was created there again");
            self.report_violation(Invariant::FinishedJobsNeverRunAgain, event, message);
        } else if is_creation
            && let Some(FinalPlacement { clusters, observed_at }) = self.final_placements.get(&run)
            && *observed_at < event.observed_at
            && !clusters.contains(member)
        {
            let message = format!(
                "{name} (incarnation {incarnation}) finished while placed on {clusters:?}, and was then created in {member}"
            );
            self.report_violation(Invariant::FinishedJobsNeverRunAgain, event, message);
        }
        if is_finished_job(&event.object) {
            self.members[member_index].finished_jobs.insert(run);
        }
    }

    fn update_dependency_usage(&mut self, history: &History, member_index: usize, event: &Event) {
        let (workload, name) = (&event.object, get_name(&event.object));
        let is_running = match get_str(&workload["kind"]) {
            "Deployment" => get_count(&workload["spec"]["replicas"]) > 0,
            "Job" => !is_finished_job(workload),
            _ => return,
        };
        let dependencies = if is_running { get_dependency_names(workload) } else { BTreeSet::new() };
        let usage = self.members[member_index].usage_by_workload.entry(name.into()).or_default();
        if !history.get_prefix(event.observed_at).always_propagates_dependencies(name) {
            usage.unmanaged.extend(&(&dependencies - &usage.current) - &usage.of_ready_pods);
        }
        if workload["kind"] == "Deployment" && is_rolled_out(workload) {
            let has_ready_pods = get_count(&workload["status"]["readyReplicas"]) > 0;
            usage.of_ready_pods = if has_ready_pods { dependencies.clone() } else { BTreeSet::new() };
        }
        usage.current = dependencies;
    }
}
