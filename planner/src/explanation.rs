//! Explains which policy claims a template, and why each cluster is or is not a target.

use crate::{
    claim,
    estimate::CapacityEstimate,
    indexed_snapshot::IndexedSnapshot,
    remediation::{self, ProblemReason},
    selector_diagnostics::diagnose_near_miss,
};
use regatta_crds::{
    binding::{AggregatedStatusItem, AppliedReason, Binding, Health},
    condition::{self, ConditionStatus},
    rollout::RevisionPhase,
    well_known,
};
use regatta_propagation::{
    binding::spec,
    object_key::ObjectKey,
    overrides,
    policy::{
        claim::{CachedPolicy, ClaimMetadata},
        selector_index::HasResourceSelectors,
    },
    rollout,
    template::{
        Template,
        eligibility::{self, Eligibility},
    },
};
use regatta_scheduler::Reason;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub template: ObjectKey,
    /// The policy that claims the template.
    pub policy: Option<String>,
    /// One sentence on why the template is or is not propagated.
    pub claim: String,
    /// The other policies that select the template.
    pub lost: Vec<RejectedPolicy>,
    /// The policies that would select the template except for one mismatch.
    pub near_misses: Vec<RejectedPolicy>,
    pub clusters: Vec<ClusterExplanation>,
    pub problems: Vec<Problem>,
}

#[derive(Serialize)]
pub struct RejectedPolicy {
    pub policy: String,
    pub reason: String,
}

#[derive(Serialize)]
pub struct ClusterExplanation {
    pub name: String,
    pub chosen: bool,
    pub reason: String,
    /// The override policies, in the order in which they are applied.
    pub overrides: Vec<String>,
    pub state: Option<&'static str>,
}

#[derive(Serialize)]
pub struct Problem {
    pub cluster: Option<String>,
    pub cause: String,
    pub advice: String,
}

/// Returns a one-word state of the member object in `cluster`. A cluster without a status item counts as healthy if the
/// status is truncated, since a binding with very many clusters omits the healthy ones.
pub fn get_cluster_state(binding: &Binding, cluster: &str) -> Option<&'static str> {
    let Binding { spec, status, .. } = binding;
    let is_truncated =
        status.totals.as_ref().is_some_and(|totals| totals.clusters > status.aggregated_status.len() as i64);
    Some(match status.get_cluster_status(cluster) {
        _ if spec.get_pending_removal(cluster).is_some() => "Leaving",
        _ if spec.get_retained(cluster).is_some() => "Retained",
        _ if !spec.has_target(cluster) => return None,
        Some(AggregatedStatusItem { drift: Some(drift), .. }) if !drift.reverted => "Drifted",
        Some(AggregatedStatusItem { health: Some(Health::Healthy), .. }) => "Healthy",
        None if is_truncated => "Healthy",
        Some(AggregatedStatusItem { health: Some(Health::Unhealthy), .. }) => "Unhealthy",
        Some(AggregatedStatusItem { applied: Some(true), .. }) => "Unknown",
        Some(AggregatedStatusItem { applied_reason: Some(AppliedReason::ClusterNotReady), .. }) => "Unknown",
        _ => "NotApplied",
    })
}

/// Returns the message of a stalled `Ready` condition whose cause the binding reports nowhere else, such as a failing
/// dependency.
fn find_unattributed_stall(binding: &Binding) -> Option<&str> {
    let status = &binding.status;
    let ready = condition::find_by_type(&status.conditions, condition::READY)?;
    let scheduled = condition::find_by_type(&status.conditions, condition::SCHEDULED);
    let is_reported = scheduled.is_some_and(|scheduled| scheduled.status != ConditionStatus::True)
        || binding.spec.rollout.as_deref().and_then(rollout::get_failure_message).is_some()
        || status.aggregated_status.iter().filter_map(|item| item.applied_reason).any(AppliedReason::is_failure);
    (ready.reason == condition::STALLED && !is_reported).then_some(&ready.message)
}

/// Returns the problems that `binding` reports, each with a suggested remediation.
pub fn list_problems(binding: &Binding) -> Vec<Problem> {
    let key = ObjectKey::from_binding(binding);
    let status = &binding.status;
    let mut problems = Vec::new();
    let mut add_problem = |cluster: Option<&str>, reason: ProblemReason, message: &str| {
        problems.push(Problem {
            cluster: cluster.map(Into::into),
            cause: message.into(),
            advice: remediation::suggest_remediation(&key, cluster, reason),
        });
    };
    let find_condition = |type_| condition::find_by_type(&status.conditions, type_);
    match (find_condition(condition::SCHEDULED), binding.spec.get_external_scheduler()) {
        (Some(scheduled), _) if scheduled.status != ConditionStatus::True => {
            add_problem(None, ProblemReason::Unscheduled(&scheduled.reason), &scheduled.message)
        }
        (None, Some(scheduler)) => {
            add_problem(None, ProblemReason::OtherScheduler, &format!("scheduler {scheduler} has not placed it"))
        }
        _ if status.conditions.is_empty() => {
            add_problem(None, ProblemReason::NoStatus, "its binding has no status yet")
        }
        _ => {}
    }
    if let Some(rollout_status) = &binding.spec.rollout
        && let Some(newest) = rollout_status.get_latest_revision()
    {
        match (&rollout_status.awaits_approval, newest.phase) {
            (Some(_), _) => add_problem(None, ProblemReason::AwaitsApproval, &rollout::format_revision(newest)),
            (_, RevisionPhase::Paused | RevisionPhase::Failed | RevisionPhase::RolledBack) => {
                add_problem(None, ProblemReason::RolloutStopped, &rollout::format_revision(newest))
            }
            _ => {}
        }
    }
    if let Some(message) = find_unattributed_stall(binding) {
        add_problem(None, ProblemReason::Stalled, message);
    }
    for item in &status.aggregated_status {
        let cluster = Some(item.cluster_name.as_str());
        if let Some(drift) = &item.drift
            && !drift.reverted
        {
            add_problem(cluster, ProblemReason::Drift, &drift.to_string());
        }
        let reason = item.applied_reason.unwrap_or(AppliedReason::Failed);
        match &item.applied_message {
            Some(message) if reason != AppliedReason::RevisionPinned => {
                add_problem(cluster, ProblemReason::NotApplied(reason), message);
            }
            _ if item.health == Some(Health::Healthy) => {}
            _ => add_problem(cluster, ProblemReason::NotHealthy, "the copy is applied, but not healthy"),
        }
    }
    for entry in &binding.spec.retiring {
        let message = match binding.spec.resolve_replacements(&entry.replaced_by) {
            [] => "the copy is pending deletion, which is not confirmed yet".into(),
            replacements => {
                format!(
                    "deletion is waiting for the replacement to become healthy in {}",
                    condition::join_truncated(replacements, ", ")
                )
            }
        };
        add_problem(Some(&entry.name), ProblemReason::PendingRemoval, &message);
    }
    problems
}

/// Formats the policy's name, with its namespace if that differs from the template's.
fn format_policy_name(cached_policy: &CachedPolicy, template: &Template) -> String {
    match cached_policy.policy_ref.namespace.as_str() {
        namespace if namespace.is_empty() || namespace == template.key.namespace => {
            cached_policy.policy_ref.to_string()
        }
        namespace => format!("{} in {namespace}", cached_policy.policy_ref),
    }
}

fn find_near_misses<'a, T: HasResourceSelectors + 'a>(
    owners: impl Iterator<Item = &'a T>,
    template: &Template,
    format_name: impl Fn(&T) -> String,
) -> Vec<RejectedPolicy> {
    let find_miss = |owner: &T| {
        let reason = owner
            .get_selectors()
            .iter()
            .find_map(|selector| diagnose_near_miss(selector, owner.get_namespaced_name().0, template))?;
        Some(RejectedPolicy { policy: format_name(owner), reason })
    };
    owners.filter_map(find_miss).collect()
}

fn explain_placement(indexed: &IndexedSnapshot, template: &Template, binding: &Binding) -> BTreeMap<String, String> {
    let spec = &binding.spec;
    let estimate = CapacityEstimate::from_clusters(&indexed.clusters);
    let no_updates = BTreeMap::new();
    let mut reasons = BTreeMap::new();
    if spec.placement.is_some() {
        // A decision that keeps the current assignment has no per-cluster details and no reasons for the other
        // clusters, so the binding is also scheduled from scratch.
        let mut unscheduled = binding.clone();
        unscheduled.spec.clusters.clear();
        unscheduled.set_annotation(well_known::APPLIED_PLACEMENT, None);
        let fresh_decision = estimate.schedule_binding(indexed, &no_updates, template, &unscheduled);
        let current_decision = estimate.schedule_binding(indexed, &no_updates, template, binding);
        let current_reasons = current_decision
            .reasons
            .iter()
            .filter(|(_, reason)| *reason != Reason::Unchanged || fresh_decision.targets != spec.clusters);
        for (cluster, reason) in fresh_decision.reasons.iter().chain(current_reasons) {
            let is_fresh_target = fresh_decision.targets.iter().any(|target| target.name == *cluster);
            let message = match (spec.clusters.iter().any(|target| target.name == *cluster), reason) {
                (true, Reason::Excluded(_)) => format!("keeps its copy, although it {reason}"),
                (false, reason) if is_fresh_target && !matches!(reason, Reason::Excluded(_)) => {
                    "would be chosen now, but nothing moves without a cause; see `regatta rebalance`".into()
                }
                _ => reason.to_string(),
            };
            reasons.insert((*cluster).to_owned(), message);
        }
    }
    for entry in &spec.retained {
        reasons.insert(
            entry.name.clone(),
            format!("is no longer a target, and retains its copy: {}", entry.reason.get_description()),
        );
    }
    for dependent in &spec.required_by {
        for target in
            dependent.clusters.iter().filter(|target| spec.clusters.iter().all(|existing| existing.name != target.name))
        {
            reasons.insert(target.name.clone(), format!("has {}, which needs it", dependent.name));
        }
    }
    reasons
}

async fn explain_clusters(
    indexed: &IndexedSnapshot,
    template: &Template,
    binding: &Binding,
) -> Vec<ClusterExplanation> {
    let mut reasons = explain_placement(indexed, template, binding);
    let rendered = BTreeMap::from_iter(indexed.render_clusters(template, binding).await);
    for name in indexed.clusters.iter().map(|cluster| cluster.get_name()).chain(binding.spec.iter_recorded_clusters()) {
        reasons.entry(name.into()).or_insert_with(|| {
            if binding.spec.placement.is_none() { "has nothing that needs it".into() } else { String::new() }
        });
    }
    let explain_cluster = |(name, reason): (String, String)| {
        let applied = rendered.get(name.as_str()).and_then(|rendered| rendered.overrides.as_ref().ok());
        let overrides = applied.into_iter().flatten().map(|policy| overrides::format_policy_name(policy)).collect();
        ClusterExplanation {
            chosen: binding.spec.has_target(&name),
            state: get_cluster_state(binding, &name),
            overrides,
            reason,
            name,
        }
    };
    reasons.into_iter().map(explain_cluster).collect()
}

impl Explanation {
    pub async fn new(indexed: &IndexedSnapshot, template: &Template) -> Self {
        let matches = indexed.policies.find_matches(template);
        let template_eligibility = indexed.get_eligibility(template);
        let binding = indexed.snapshot.get_binding(template);
        let winner = indexed.find_winning_match(template, &matches);
        let recorded_claim =
            binding.and_then(|binding| ClaimMetadata::from_metadata(&binding.metadata).get_policy_ref());
        let mut lost = BTreeMap::new();
        for selector_match in &matches {
            if winner.is_some_and(|winner| winner.owner.policy_ref == selector_match.owner.policy_ref) {
                continue;
            }
            let describe_missing_override = || {
                indexed
                    .find_missing_override(&selector_match.owner)
                    .map(|name| format!("it waits for the override policy {name}, one of its dependentOverrides"))
            };
            let reason =
                match (selector_match.get_ineligibility_reason(template_eligibility), winner) {
                    _ if let Some(reason) = claim::find_ignore_reason(indexed, template, selector_match) => reason,
                    (Some(blocker), _) => blocker.into(),
                    (None, Some(winner)) => selector_match
                        .explain_lower_rank(winner, recorded_claim.as_ref() == Some(&winner.owner.policy_ref)),
                    (None, None) => describe_missing_override()
                        .unwrap_or_else(|| "a policy with higher precedence is waiting".into()),
                };
            lost.entry(format_policy_name(&selector_match.owner, template)).or_insert(reason);
        }
        let policy = winner.map(|winner| format_policy_name(&winner.owner, template));
        let dependents = binding.map_or(&[][..], |binding| &binding.spec.required_by);
        let claim = match (&policy, template_eligibility) {
            (Some(policy), _) if template.claim_metadata.get_lazy_activation_token().is_some() => {
                format!("{policy} claims it, but is Lazy: its settings take effect when the template next changes")
            }
            (Some(policy), _) => format!("{policy} claims it"),
            (None, Eligibility::Never(reason)) => format!("It is never propagated: {reason}"),
            _ if eligibility::is_auto_propagated(template) => {
                "A Namespace is propagated to every member without a policy".into()
            }
            // The user may lack permission to list the claiming policy.
            _ if let Some(recorded_claim) = &recorded_claim => format!("{recorded_claim} has claimed it"),
            _ if !dependents.is_empty() => format!(
                "It is propagated with the templates that depend on it: {}",
                condition::join_truncated(dependents.iter().map(|dependent| &dependent.name), ", ")
            ),
            _ if binding
                .is_some_and(|binding| spec::is_attached(&binding.spec) && !binding.spec.retained.is_empty()) =>
            {
                "Nothing needs it any more; its copies are retained until it is deleted or `regatta prune` is run"
                    .into()
            }
            _ if binding.is_some() => "No policy claims it any more, so its copies are frozen".into(),
            _ => "No policy claims it, so it stays on the hub".into(),
        };

        let unmatched = indexed.snapshot.policies.values().filter(|candidate| {
            policy.is_none()
                && matches.iter().all(|selector_match| selector_match.owner.policy_ref != candidate.policy_ref)
        });
        let mut misses = find_near_misses(unmatched.map(AsRef::as_ref), template, |cached_policy| {
            format_policy_name(cached_policy, template)
        });
        let selection = indexed.overrides.select_policies(template);
        let is_unselected = |candidate: &&std::sync::Arc<_>| {
            binding.is_some() && selection.iter_policies().all(|selected| selected != *candidate)
        };
        let unselected_overrides = indexed
            .snapshot
            .overrides
            .values()
            .filter(is_unselected)
            .filter(|candidate| ["", &template.key.namespace].contains(&candidate.get_namespaced_name().0));
        misses.extend(find_near_misses(
            unselected_overrides.map(AsRef::as_ref),
            template,
            overrides::format_policy_name,
        ));

        let mut problems = binding.map(|binding| list_problems(binding)).unwrap_or_default();
        if binding.is_none() && policy.is_some() && template.claim_metadata.get_lazy_activation_token().is_none() {
            let class = winner
                .and_then(|winner| winner.owner.policy.spec.schedule_priority.as_ref())
                .map(|source| &source.priority_class_name);
            let message = &class.map_or("it has no binding yet".into(), |class| {
                format!("it has no binding yet, and gets none unless the hub has PriorityClass {class}")
            });
            problems.push(Problem {
                cluster: None,
                cause: message.into(),
                advice: remediation::suggest_remediation(&template.key, None, ProblemReason::NoStatus),
            });
        }
        let clusters =
            if let Some(binding) = binding { explain_clusters(indexed, template, binding).await } else { Vec::new() };
        let lost = lost.into_iter().map(|(policy, reason)| RejectedPolicy { policy, reason }).collect();
        Self { template: template.key.clone(), policy, claim, lost, near_misses: misses, clusters, problems }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn build_binding(item: Value, ready_message: &str) -> Binding {
        let ready = json!({
            "type": "Ready", "status": "False", "reason": "Stalled", "message": ready_message,
            "lastTransitionTime": "2027-01-01T00:00:00Z",
        });
        let spec = json!({"resource": {"apiVersion": "v1", "kind": "Pod", "name": "web"}, "clusters": [{"name": "a"}]});
        let status = json!({"conditions": [ready], "aggregatedStatus": [item]});
        serde_json::from_str(&json!({"metadata": {}, "spec": spec, "status": status}).to_string()).unwrap()
    }

    #[test]
    fn state_and_remediation_follow_the_reason_and_not_the_message() {
        let message = "conflict: a webhook says that it is not Ready";
        for (reason, expected_state, expected_advice) in [
            ("Failed", "NotApplied", "Correct the template"),
            ("AddedInALaterVersion", "NotApplied", "Correct the template"),
            ("Conflict", "NotApplied", "Inspect it"),
            ("ClusterNotReady", "Unknown", "`kubectl describe cluster a`"),
        ] {
            let binding =
                build_binding(json!({"clusterName": "a", "appliedReason": reason, "appliedMessage": message}), "");
            assert_eq!(get_cluster_state(&binding, "a"), Some(expected_state), "{reason}");
            assert!(list_problems(&binding).last().unwrap().advice.starts_with(expected_advice), "{reason}");
        }
    }

    #[test]
    fn failing_dependency_is_reported_once_for_the_binding() {
        let message = "Pod web: its dependency ConfigMap settings fails in a: quota";
        let binding = build_binding(json!({"clusterName": "a", "applied": true, "health": "Unhealthy"}), message);
        let problems = list_problems(&binding);
        let causes: Vec<_> = problems.iter().map(|problem| (problem.cluster.as_deref(), &*problem.cause)).collect();
        assert_eq!(causes, [(None, message), (Some("a"), "the copy is applied, but not healthy")]);
    }
}
