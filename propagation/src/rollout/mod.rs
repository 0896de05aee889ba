//! The state machine of a staged rollout. The [`Rollout`] in the binding alone determines each cluster's revision.

mod stages;
#[cfg(test)]
mod tests;

pub use stages::{GateResult, RolloutInputs, evaluate_gate};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use regatta_crds::rollout::{RequestAction, Revision, RevisionPhase, Rollout, RolloutRequest, StepState};

/// Truncates `time` to microseconds, the precision that the hub stores.
fn truncate_to_micro_time(time: Timestamp) -> MicroTime {
    MicroTime(Timestamp::from_microsecond(time.as_microsecond()).unwrap_or(time))
}

/// Returns the message of the latest revision if it has failed or was rolled back.
pub fn get_failure_message(rollout: &Rollout) -> Option<String> {
    rollout
        .get_latest_revision()
        .filter(|latest| matches!(latest.phase, RevisionPhase::Failed | RevisionPhase::RolledBack))
        .map(format_revision)
}

pub fn format_revision(revision: &Revision) -> String {
    format!("revision {} {}", revision.number, revision.message)
}

fn set_phase(rollout: &mut Rollout, phase: RevisionPhase, message: String) {
    if let Some(latest) = rollout.revisions.last_mut() {
        latest.phase = phase;
        latest.message = message;
    }
}

/// Assigns revision `number` to all clusters immediately, and sets `phase` and `message` on the latest revision.
fn finish_rollout(rollout: &mut Rollout, number: i64, phase: RevisionPhase, message: String) {
    rollout.last_good = number;
    rollout.awaits_approval = None;
    rollout.clusters.clear();
    set_phase(rollout, phase, message);
}

fn roll_back(rollout: &mut Rollout, target_revision: i64, reason: &str) {
    finish_rollout(
        rollout,
        target_revision,
        RevisionPhase::RolledBack,
        format!("is rolled back to revision {target_revision}: {reason}"),
    );
}

/// Creates a revision for the template's current `content`, unless the latest revision matches it. `is_equivalent`
/// returns true if a revision differs from `content` in nothing that is applied to a cluster.
pub fn sync_from_content(
    rollout: &mut Rollout,
    content: &str,
    is_equivalent: impl Fn(&Revision) -> bool,
    now: Timestamp,
) {
    if let Some(latest) = rollout.revisions.last_mut() {
        if latest.content == content || is_equivalent(latest) {
            latest.content = content.into();
            return;
        }
        if matches!(latest.phase, RevisionPhase::Progressing | RevisionPhase::Paused) {
            latest.phase = RevisionPhase::Superseded;
            latest.message = "was superseded by a newer one".into();
        }
    }
    let number = rollout.get_latest_revision().map_or(1, |latest| latest.number.saturating_add(1));
    let matches_last_good = rollout.get_revision(rollout.last_good).map(is_equivalent);
    let name = format!("{number}-{}", content.get(..10).unwrap_or(content));
    rollout.revisions.push(Revision {
        number,
        name,
        content: content.into(),
        created: truncate_to_micro_time(now),
        phase: RevisionPhase::Progressing,
        message: String::new(),
    });
    match matches_last_good {
        None => finish_rollout(
            rollout,
            number,
            RevisionPhase::Succeeded,
            "was applied to all clusters at once, as the first revision".into(),
        ),
        Some(true) => finish_rollout(
            rollout,
            number,
            RevisionPhase::Succeeded,
            format!("was applied to all clusters at once, being identical to revision {}", rollout.last_good),
        ),
        // Each cluster keeps its current revision until its step starts.
        Some(false) => {
            for step in &mut rollout.clusters {
                step.state = StepState::Waiting;
                step.started = None;
                step.healthy_since = None;
                step.message = None;
                step.unproven = None;
                step.stage.clear();
            }
        }
    }
}

/// Executes an undo or resume request. A request for any revision but the latest is ignored.
fn execute_request(rollout: &mut Rollout, RolloutRequest { action, revision, to }: RolloutRequest) {
    let Some(&Revision { number, phase, .. }) = rollout.get_latest_revision() else { return };
    if number != revision {
        return;
    }
    match action {
        RequestAction::Undo => {
            let target = match to {
                Some(to) => rollout.get_revision(to),
                None => rollout.get_rollback_target(),
            };
            if let Some(target_number) = target.map(|target| target.number)
                && target_number != number
            {
                roll_back(rollout, target_number, "it was undone");
            }
        }
        RequestAction::Resume if phase != RevisionPhase::Succeeded => {
            for step in &mut rollout.clusters {
                if step.state == StepState::Failed {
                    step.state = StepState::Excused;
                }
            }
            set_phase(rollout, RevisionPhase::Progressing, String::new());
        }
        RequestAction::Resume => {}
    }
}

/// Evaluates the steps in progress, starts the next ones and prunes the revision history. Returns the next deadline, at
/// which the caller must call it again even if no input has changed.
pub fn advance_rollout(rollout: &mut Rollout, inputs: &RolloutInputs) -> Option<Timestamp> {
    if let Some(request) = rollout.request.take() {
        execute_request(rollout, request);
    }
    let is_running = rollout
        .get_latest_revision()
        .is_some_and(|latest| !matches!(latest.phase, RevisionPhase::Succeeded | RevisionPhase::RolledBack));
    let requeue_at = if is_running { stages::advance_stages(rollout, inputs) } else { None };

    let history_limit = inputs
        .strategy
        .revision_history_limit
        .and_then(|history_limit| usize::try_from(history_limit).ok())
        .unwrap_or(5);
    let retained_numbers: Vec<_> = rollout
        .iter_revisions_in_use()
        .chain(rollout.revisions.iter().rev().take(history_limit))
        .map(|revision| revision.number)
        .collect();
    rollout.revisions.retain(|revision| retained_numbers.contains(&revision.number));
    requeue_at
}
