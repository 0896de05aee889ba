//! Suggests remediations for the problems that a binding's status reports.

use regatta_crds::binding::AppliedReason;
use regatta_propagation::object_key::ObjectKey;

#[derive(Clone, Copy)]
pub enum ProblemReason<'a> {
    /// The `Scheduled` condition is false with this reason.
    Unscheduled(&'a str),
    OtherScheduler,
    NoStatus,
    AwaitsApproval,
    RolloutStopped,
    /// The `Ready` condition is stalled by something other than a member object.
    Stalled,
    Drift,
    NotApplied(AppliedReason),
    NotHealthy,
    PendingRemoval,
}

pub fn suggest_remediation(key: &ObjectKey, cluster: Option<&str>, reason: ProblemReason) -> String {
    let namespace = if key.namespace.is_empty() { String::new() } else { format!(" -n {}", key.namespace) };
    let cluster = cluster.unwrap_or_default();
    let object = format!("{}/{}{namespace}", key.kind.kind.to_lowercase(), key.name);
    let describe_command = format!("`regatta describe {object} -C {cluster}`");
    match reason {
        ProblemReason::Unscheduled(condition_reason) => suggest_scheduling_remediation(condition_reason),
        ProblemReason::OtherScheduler => {
            "Run regatta-scheduler under that name, or remove the policy's schedulerName".into()
        }
        ProblemReason::NoStatus => "If this persists, check that regatta-controller-manager is running".into(),
        ProblemReason::AwaitsApproval => format!("`regatta rollout approve {object}` continues the rollout"),
        ProblemReason::RolloutStopped => {
            format!("Correct the template, or use `regatta rollout resume` or `undo` on {object}")
        }
        ProblemReason::Stalled => "Correct the failure that the message names".into(),
        ProblemReason::Drift => format!(
            "`regatta diff {object} -C {cluster}` shows it; change the template to match, or set driftPolicy.mode: Revert"
        ),
        ProblemReason::NotApplied(reason) => suggest_apply_remediation(reason, cluster, &describe_command),
        ProblemReason::NotHealthy => format!("{describe_command} shows its state and Events there"),
        ProblemReason::PendingRemoval => {
            "It is deleted automatically once its replacement is healthy and the cluster responds".into()
        }
    }
}

fn suggest_scheduling_remediation(condition_reason: &str) -> String {
    match condition_reason {
        "NoClusterFit" => "Correct the policy's placement, or the clusters' labels and taints".into(),
        "Unschedulable" => "Add capacity or quota in the members, allow more clusters, or request less".into(),
        "SchedulerError" => "Relax the policy's spreadConstraints, or join more clusters".into(),
        "UnknownCluster" => {
            "Correct the name or join that cluster; or remove the name now, and add it in a later edit".into()
        }
        "RunStateUnknown" => "If this persists, check that the hub's account may list the kind in that cluster".into(),
        "JobNotDivisible" => "Place the Job undivided, or create a new one".into(),
        "SchedulingSuspended" => "Remove spec.suspension.scheduling from the binding".into(),
        "OverrideMissing" => "Create the override policy, or remove it from dependentOverrides".into(),
        "PolicyUnreadable" => "Correct the policy's spec".into(),
        "TemplateUnreadable" => "Bring the template within the limits in docs/limits.md".into(),
        "InterpretFailed" => "Correct the script or webhook; `regatta interpret` tries a script".into(),
        _ => "Correct the template or its policy; Regatta retries".into(),
    }
}

fn suggest_apply_remediation(reason: AppliedReason, cluster: &str, describe_command: &str) -> String {
    match reason {
        AppliedReason::ClusterNotReady => {
            format!("`kubectl describe cluster {cluster}` shows the reason; propagation resumes when it is Ready")
        }
        AppliedReason::Pending => "If this persists, read the controller manager's log".into(),
        AppliedReason::Waiting | AppliedReason::StillUsed | AppliedReason::RevisionPinned => {
            "Propagation continues automatically once that changes".into()
        }
        AppliedReason::Unclaimed => "Create a policy that selects it, or delete the template".into(),
        AppliedReason::Suspended => "Remove the policy's spec.suspension".into(),
        AppliedReason::ReportOnly => "Change the policy's driftPolicy.mode to have it written".into(),
        AppliedReason::Conflict => format!(
            "Inspect it with {describe_command}; then delete it there, or set conflictResolution: Overwrite on the policy"
        ),
        AppliedReason::OverrideFailed => "Correct that rule; the last good copy stays until then".into(),
        AppliedReason::ImmutableField => {
            format!("Undo the change, or delete the copy in {cluster} to have it recreated")
        }
        AppliedReason::Failed => format!("Correct the template, or what rejects it in {cluster}; Regatta retries"),
    }
}
