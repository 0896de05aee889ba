//! Assigns clusters to stages, starts their steps, and evaluates their gates.

use super::{finish_rollout, roll_back, set_phase, truncate_to_micro_time};
use crate::{json, kinds::health, status::observed::ObservedStatus};
use jiff::{SignedDuration, Timestamp};
use regatta_crds::{
    cluster::Cluster,
    condition::{join_truncated, truncate_message},
    rollout::{
        ClusterStep, FailureAction, Gate, RevisionPhase, Rollout, Stage, StagedStrategy, StepState, parse_duration,
        resolve_count,
    },
};

const OTHERS_STAGE: &str = "(others)";
const LATE_STAGE: &str = "(late)";

/// The result of evaluating the gate in one cluster, for the latest revision.
#[derive(Clone, Debug, PartialEq)]
pub enum GateResult {
    /// The gate cannot be evaluated now, so the step does not time out.
    Unknown,
    /// The gate is not satisfied yet, for the given reason.
    Pending(String),
    Passed,
    /// The gate is satisfied, but only by pods of earlier revisions.
    NoUpdatedPods,
    Failed(String),
}

pub struct RolloutInputs<'a> {
    pub strategy: &'a StagedStrategy,
    /// The template's target clusters, sorted by name.
    pub targets: &'a [&'a Cluster],
    /// Called only for clusters that are assigned the latest revision.
    pub get_gate_result: &'a dyn Fn(&str) -> GateResult,
    /// Returns false for a cluster in which the workload has no replicas, and so runs no pod of any revision.
    pub has_replicas: &'a dyn Fn(&str) -> bool,
    /// Returns true if the latest revision is approved for the stage with the given name.
    pub is_approved: &'a dyn Fn(&str) -> bool,
    /// Timeouts start no earlier than this time, because no object was being applied before it.
    pub watching_since: Timestamp,
    pub now: Timestamp,
}

/// Evaluates `gate` against `observed`, which must be the status for the revision being rolled out.
pub fn evaluate_gate(observed: &ObservedStatus, gate: &Gate) -> GateResult {
    let has_condition = |type_: &str, status, generation| {
        json::find_condition(&observed.status, type_).is_some_and(|condition| {
            condition["status"] == status
                && health::is_current_generation(condition, generation)
                && health::is_current_generation(&observed.status, generation)
        })
    };
    if observed.skip_reason.is_some() {
        return GateResult::Unknown;
    }
    let needs_health = gate.require_healthy != Some(false);
    let current_object = observed.get_current_object();
    if (needs_health || current_object.is_none())
        && let Some(reason) = observed.get_stall_reason()
    {
        return GateResult::Failed(reason.into());
    }
    let Some(member_object) = current_object else {
        return GateResult::Pending(match &observed.error {
            _ if !observed.cluster_ready => "the cluster is not Ready".into(),
            Some(error) => error.to_string(),
            None => "it is not applied".into(),
        });
    };
    if needs_health && !member_object.is_healthy() {
        return GateResult::Pending("it is not healthy".into());
    }
    for required in &gate.required_conditions {
        if !has_condition(&required.type_, serde_json::json!(required.status), member_object.generation) {
            return GateResult::Pending(format!("it lacks the condition {}={:?}", required.type_, required.status));
        }
    }
    if needs_health && member_object.has_only_outdated_pods { GateResult::NoUpdatedPods } else { GateResult::Passed }
}

/// Returns the stages of `strategy`, followed by [`OTHERS_STAGE`] and [`LATE_STAGE`].
fn list_all_stages(strategy: &StagedStrategy) -> Vec<Stage> {
    strategy
        .stages
        .iter()
        .cloned()
        .chain([OTHERS_STAGE, LATE_STAGE].map(|name| Stage { name: name.into(), ..Stage::default() }))
        .collect()
}

/// Creates a step for each of `targets` that has none, and assigns a stage to each waiting step.
fn assign_stages(rollout: &mut Rollout, stages: &[Stage], targets: &[&Cluster]) {
    let find_stage_index = |name: &str| stages.iter().position(|stage| stage.name == name);
    let last_started_index = rollout
        .clusters
        .iter()
        .filter(|step| step.state != StepState::Waiting)
        .filter_map(|step| find_stage_index(&step.stage))
        .max();
    let mut previous_steps = std::mem::take(&mut rollout.clusters);
    for cluster in targets {
        let stage_index =
            stages.iter().position(|stage| stage.cluster_selector.matches_cluster(cluster)).unwrap_or_default();
        let existing_step = previous_steps
            .binary_search_by(|step| step.name.as_str().cmp(cluster.get_name()))
            .ok()
            .map(|index| previous_steps.remove(index));
        let is_late = match &existing_step {
            Some(step) => step.stage == LATE_STAGE,
            None => last_started_index.is_some_and(|last_started_index| stage_index <= last_started_index),
        };
        let build_step = || ClusterStep {
            name: cluster.get_name().into(),
            stage: String::new(),
            revision: rollout.last_good,
            state: StepState::Waiting,
            started: None,
            healthy_since: None,
            unproven: None,
            message: None,
        };
        let mut step = existing_step.unwrap_or_else(build_step);
        if step.state == StepState::Waiting || find_stage_index(&step.stage).is_none() {
            step.stage = if is_late { LATE_STAGE.into() } else { stages[stage_index].name.clone() };
        }
        rollout.clusters.push(step);
    }
    // A failed step counts toward `maxFailures` even if its cluster is no longer a target.
    rollout.clusters.extend(
        previous_steps
            .into_iter()
            .filter(|step| step.state == StepState::Failed && find_stage_index(&step.stage).is_some()),
    );
    rollout.clusters.sort_by(|a, b| a.name.cmp(&b.name));
}

/// Evaluates the steps that have started and not failed. Returns their earliest deadline.
fn evaluate_steps(rollout: &mut Rollout, stages: &[Stage], inputs: &RolloutInputs) -> Option<Timestamp> {
    let was_verified = rollout.clusters.iter().any(is_verified_or_excused);
    let requeue_at = rollout
        .clusters
        .iter_mut()
        .filter(|step| is_in_progress(step) || step.state == StepState::Passed)
        .filter_map(|step| {
            evaluate_step(step, stages.iter().find(|stage| stage.name == step.stage)?, was_verified, inputs)
        })
        .min();
    // The first step that verifies the revision unblocks those that wait for an updated pod.
    if !was_verified
        && rollout.clusters.iter().any(is_verified_or_excused)
        && rollout.clusters.iter().any(is_waiting_for_pod)
    {
        return evaluate_steps(rollout, stages, inputs);
    }
    requeue_at
}

/// Updates the state of `step` from its gate result. Returns its next deadline, if any. A step without updated pods
/// passes only if `is_verified`, which means that another step has verified the revision.
fn evaluate_step(
    step: &mut ClusterStep,
    stage: &Stage,
    is_verified: bool,
    inputs: &RolloutInputs,
) -> Option<Timestamp> {
    let RolloutInputs { strategy, now, .. } = inputs;
    let resolve_duration = |stage_value: &Option<String>, default_value: &Option<String>| {
        stage_value.as_ref().or(default_value.as_ref()).and_then(|text| parse_duration(text))
    };
    let min_success_time =
        resolve_duration(&stage.min_success_time, &strategy.gate.min_success_time).unwrap_or_default();
    let timeout = resolve_duration(&stage.timeout, &strategy.timeout).unwrap_or(SignedDuration::from_mins(10));
    let add_saturating = |start: Timestamp, duration| start.checked_add(duration).unwrap_or(Timestamp::MAX);
    let reason = match (step.state, (inputs.get_gate_result)(&step.name)) {
        (_, GateResult::Failed(reason)) => reason,
        (StepState::Passed, _) | (_, GateResult::Unknown) => return None,
        (_, GateResult::NoUpdatedPods) if !is_verified => {
            // Only the user replaces a pod, so the timeout restarts when that happens.
            step.state = StepState::Updating;
            step.started = None;
            step.healthy_since = None;
            return None;
        }
        (_, result @ (GateResult::Passed | GateResult::NoUpdatedPods)) => {
            step.started.get_or_insert(truncate_to_micro_time(*now));
            let healthy_since = step.healthy_since.get_or_insert(truncate_to_micro_time(*now)).0;
            let deadline = add_saturating(healthy_since, min_success_time);
            step.state = if deadline <= *now { StepState::Passed } else { StepState::Soaking };
            step.unproven = (result == GateResult::NoUpdatedPods || !(inputs.has_replicas)(&step.name)).then_some(true);
            return if deadline > *now { Some(deadline) } else { None };
        }
        (state, GateResult::Pending(reason)) => {
            step.healthy_since = None;
            let start = step.started.get_or_insert(truncate_to_micro_time(*now)).0.max(inputs.watching_since);
            let deadline = add_saturating(
                start,
                timeout + if state == StepState::Soaking { min_success_time } else { SignedDuration::ZERO },
            );
            if deadline > *now {
                return Some(deadline);
            }
            format!("{reason} after {timeout:#}")
        }
    };
    step.state = StepState::Failed;
    step.message = Some(truncate_message(&reason, 500));
    None
}

fn is_in_progress(step: &ClusterStep) -> bool {
    matches!(step.state, StepState::Updating | StepState::Soaking)
}

/// Returns true if `step` waits, without a timeout, for the first pod of the latest revision.
fn is_waiting_for_pod(step: &ClusterStep) -> bool {
    step.state == StepState::Updating && step.started.is_none()
}

/// Returns a message that lists the failed clusters of `stage`, if their number exceeds its `maxFailures`.
fn check_failure_budget(rollout: &Rollout, stage: &Stage) -> Option<String> {
    let iter_steps = || rollout.clusters.iter().filter(|step| step.stage == stage.name);
    let failed: Vec<_> = iter_steps()
        .filter(|step| step.state == StepState::Failed)
        .map(|step| format!("{}: {}", step.name, step.message.as_deref().unwrap_or_default()))
        .collect();
    let max_failures =
        stage.max_failures.as_ref().and_then(|limit| resolve_count(limit, iter_steps().count())).unwrap_or(0);
    if failed.len() <= max_failures {
        return None;
    }
    Some(format!("it failed{} in {}", format_stage_suffix(stage, " at stage "), join_truncated(failed, "; in ")))
}

fn format_stage_suffix(stage: &Stage, prefix: &str) -> String {
    if stage.name.starts_with('(') { String::new() } else { format!("{prefix}{}", stage.name) }
}

/// Starts waiting steps of `stage` with revision `number`, up to its `maxConcurrency`. Ready clusters start first.
fn start_steps(rollout: &mut Rollout, stage: &Stage, number: i64, inputs: &RolloutInputs) {
    let mut steps: Vec<_> = rollout.clusters.iter_mut().filter(|step| step.stage == stage.name).collect();
    let max_concurrency =
        stage.max_concurrency.as_ref().and_then(|limit| resolve_count(limit, steps.len())).unwrap_or(1).max(1);
    let available_slots = max_concurrency.saturating_sub(steps.iter().filter(|step| is_in_progress(step)).count());
    steps.retain(|step| step.state == StepState::Waiting);
    steps.sort_by_cached_key(|step| !is_ready(inputs, &step.name));
    for step in steps.into_iter().take(available_slots) {
        step.revision = number;
        step.state = StepState::Updating;
        step.started = Some(truncate_to_micro_time(inputs.now));
    }
}

/// Returns true if `step` passed with pods of the latest revision, or the user has accepted its failure.
fn is_verified_or_excused(step: &ClusterStep) -> bool {
    (step.state == StepState::Passed && step.unproven.is_none()) || step.state == StepState::Excused
}

/// Returns true once a cluster with replicas has passed with the latest revision, or its failure has been accepted.
fn is_revision_verified(rollout: &Rollout) -> bool {
    rollout.clusters.iter().any(|step| is_verified_or_excused(step) || step.state == StepState::Failed)
}

/// While the revision is unverified, resets to Waiting each step that passed without replicas and now has some.
fn restart_scaled_up_steps(rollout: &mut Rollout, inputs: &RolloutInputs) {
    if is_revision_verified(rollout) {
        return;
    }
    for step in &mut rollout.clusters {
        if step.unproven.is_some() && (inputs.has_replicas)(&step.name) {
            step.revision = rollout.last_good;
            step.state = StepState::Waiting;
            step.started = None;
            step.healthy_since = None;
            step.unproven = None;
        }
    }
}

/// If no cluster of the first stage has replicas, moves the first cluster with replicas into that stage.
fn select_canary(rollout: &mut Rollout, stages: &[Stage], inputs: &RolloutInputs) {
    if is_revision_verified(rollout) {
        return;
    }
    let Some(first_stage) = stages.first() else { return };
    let mut candidates: Vec<_> = rollout.clusters.iter_mut().filter(|step| (inputs.has_replicas)(&step.name)).collect();
    if candidates.iter().any(|step| step.stage == first_stage.name || step.state != StepState::Waiting) {
        return;
    }
    candidates.sort_by_cached_key(|step| {
        (stages.iter().position(|stage| stage.name == step.stage), !is_ready(inputs, &step.name))
    });
    if let Some(canary) = candidates.first_mut() {
        canary.stage.clone_from(&first_stage.name);
    }
}

fn is_ready(inputs: &RolloutInputs, cluster: &str) -> bool {
    let index = inputs.targets.binary_search_by(|target| target.get_name().cmp(cluster));
    index.is_ok_and(|index| inputs.targets[index].is_ready())
}

pub fn advance_stages(rollout: &mut Rollout, inputs: &RolloutInputs) -> Option<Timestamp> {
    let stages = list_all_stages(inputs.strategy);
    let number = rollout.get_latest_revision()?.number;
    let action = inputs.strategy.on_failure.action;
    restart_scaled_up_steps(rollout, inputs);
    assign_stages(rollout, &stages, inputs.targets);
    select_canary(rollout, &stages, inputs);
    let requeue_at = evaluate_steps(rollout, &stages, inputs);
    rollout.awaits_approval = None;

    let failure = stages.iter().find_map(|stage| check_failure_budget(rollout, stage));
    let is_unfinished = |step: &ClusterStep| step.state == StepState::Waiting || is_in_progress(step);
    let current_stage =
        stages.iter().find(|stage| rollout.clusters.iter().any(|step| step.stage == stage.name && is_unfinished(step)));
    match (failure, action, current_stage) {
        (Some(reason), FailureAction::Rollback, _) => roll_back(rollout, rollout.last_good, &reason),
        (Some(reason), FailureAction::Pause, _) => {
            set_phase(rollout, RevisionPhase::Failed, format!("is stopped: {reason}"))
        }
        (Some(reason), _, None) => {
            set_phase(rollout, RevisionPhase::Failed, format!("is in all clusters, but {reason}"))
        }
        // Without a target cluster, the revision cannot be verified.
        (_, _, None) if inputs.targets.is_empty() => {
            set_phase(rollout, RevisionPhase::Progressing, "waits for a cluster".into())
        }
        (_, _, None) if !is_revision_verified(rollout) => set_phase(
            rollout,
            RevisionPhase::Progressing,
            "waits for replicas, since only running pods verify it".into(),
        ),
        (_, _, None) => finish_rollout(rollout, number, RevisionPhase::Succeeded, "is in all clusters".into()),
        _ if rollout.paused == Some(true) => set_phase(rollout, RevisionPhase::Paused, "is paused".into()),
        (_, _, Some(stage)) if let Some(unapproved_stage) = find_unapproved_stage(rollout, &stages, stage, inputs) => {
            rollout.awaits_approval = Some(unapproved_stage.clone());
            set_phase(rollout, RevisionPhase::Progressing, format!("waits for approval of stage {unapproved_stage}"));
        }
        (_, _, Some(stage)) => {
            start_steps(rollout, stage, number, inputs);
            let names = join_truncated(
                rollout.clusters.iter().filter(|step| is_in_progress(step)).map(|step| &step.name),
                ", ",
            );
            let suffix = format_stage_suffix(stage, ", at stage ");
            let message = if rollout.clusters.iter().any(is_waiting_for_pod) {
                format!("waits for an updated pod in {names}{suffix}; delete a pod there, or lower the partition")
            } else {
                format!("is being tried in {names}{suffix}")
            };
            set_phase(rollout, RevisionPhase::Progressing, message);
        }
    }
    requeue_at
}

/// Returns the name of a stage whose approval `current_stage` is waiting for. A late cluster, or one that was moved
/// into the first stage as the canary, also needs the approval of the stage that selects it.
fn find_unapproved_stage(
    rollout: &Rollout,
    stages: &[Stage],
    current_stage: &Stage,
    inputs: &RolloutInputs,
) -> Option<String> {
    let waiting =
        rollout.clusters.iter().filter(|step| step.stage == current_stage.name && step.state == StepState::Waiting);
    let selected_stages = waiting.filter_map(|step| {
        let index = inputs.targets.binary_search_by(|target| target.get_name().cmp(&step.name)).ok()?;
        stages.iter().find(|stage| stage.cluster_selector.matches_cluster(inputs.targets[index]))
    });
    let mut approval_stages: Vec<_> = selected_stages
        .flat_map(|selected_stage| [current_stage, selected_stage])
        .filter(|stage| stage.approval == Some(true))
        .map(|stage| &stage.name)
        .collect();
    approval_stages.dedup();
    approval_stages.into_iter().find(|name| !(inputs.is_approved)(name)).cloned()
}
