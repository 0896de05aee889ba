//! Decides whether a member object may be deleted or must be retained for its data. Every deletion in a member is
//! checked here.

use crate::{
    binding::dependencies,
    json,
    object_key::{GroupKind, ObjectKey},
    template::Template,
};
use regatta_crds::{
    binding::{Binding, BindingSpec, DependentBinding},
    condition::join_truncated,
    retention::{DataReclaimPolicy, RetentionReason, is_data_kind},
    well_known,
};
use std::collections::BTreeSet;

/// The reason for deleting a member object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeletionCause {
    /// The hub has reported its template as deleted.
    TemplateDeleted,
    /// Its cluster is no longer a target. `may_delete_data` is the opt-in of a policy or of `regatta prune`.
    Placement { may_delete_data: bool },
    /// A newer template of the same name differs from it in an immutable field.
    Replacement,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeletionRule {
    Delete,
    /// Requires a query to the member: the object is retained if a claim, volume or snapshot would be garbage-collected
    /// with it.
    RetainIfOwnsData,
    Retain(RetentionReason),
}

pub fn holds_data(kind: &GroupKind) -> bool {
    is_data_kind(&kind.group, &kind.kind)
}

/// `is_protected` is true if the member object or its template has the deletion-protection label, which no opt-in
/// overrides.
pub fn get_deletion_rule(kind: &GroupKind, is_protected: bool, cause: DeletionCause) -> DeletionRule {
    match cause {
        DeletionCause::TemplateDeleted => DeletionRule::Delete,
        _ if is_protected => DeletionRule::Retain(RetentionReason::DeletionProtected),
        DeletionCause::Placement { may_delete_data: true } => DeletionRule::Delete,
        _ if holds_data(kind) => DeletionRule::Retain(RetentionReason::HoldsData),
        _ => DeletionRule::RetainIfOwnsData,
    }
}

pub fn is_protected(template: &Template) -> bool {
    template.labels.get(well_known::DELETION_PROTECTED).is_some_and(|value| value == "Always")
}

/// Predicts, from hub objects only, why the member object will be retained when `cluster` is no longer a target.
pub fn predict_retention(template: &Template, spec: &BindingSpec, cluster: &str) -> Option<RetentionReason> {
    let cause = DeletionCause::Placement { may_delete_data: spec.may_delete_data(cluster) };
    match get_deletion_rule(&template.key.kind, is_protected(template), cause) {
        DeletionRule::Delete => None,
        DeletionRule::Retain(reason) => Some(reason),
        DeletionRule::RetainIfOwnsData => deletes_claims(template, "whenDeleted").then_some(RetentionReason::OwnsData),
    }
}

/// Returns true for a StatefulSet whose `persistentVolumeClaimRetentionPolicy` has `Delete` in `field`.
fn deletes_claims(template: &Template, field: &str) -> bool {
    !list_claim_templates(template).is_empty()
        && template.to_object()["spec"]["persistentVolumeClaimRetentionPolicy"][field] == "Delete"
}

/// Sets `retainData` on the pending scale-downs in `spec` if scaling down would make the member delete volume claims.
pub fn mark_retained_replicas(spec: &mut BindingSpec, template: &Template) {
    let retains_data = !spec.yielding.is_empty() && !has_opted_in(spec) && deletes_claims(template, "whenScaled");
    for entry in &mut spec.yielding {
        entry.retain_data = retains_data.then_some(true);
    }
}

/// Returns true if data may be deleted by the pending removal from `cluster`. Every policy that applies to the member
/// object must have opted in.
///
/// `spec` has the new dependents, and `previous_dependents` the old. `recorded_opt_in` is `None` for a new entry.
pub(crate) fn is_data_deletion_allowed(
    spec: &BindingSpec,
    previous_dependents: &[DependentBinding],
    cluster: &str,
    recorded_opt_in: Option<bool>,
) -> bool {
    let iter_previous_dependents = || previous_dependents.iter().filter(|previous| previous.includes_cluster(cluster));
    // For a dependent that still exists, `has_opted_in` checks the current policy instead.
    let is_vetoed = iter_previous_dependents().any(|previous| {
        previous.delete_data != Some(true) && spec.required_by.iter().all(|current| current.name != previous.name)
    });
    let is_eligible = match recorded_opt_in {
        // An opt-in applies only to later removals, and to a removal that has an eviction task.
        Some(recorded_opt_in) => recorded_opt_in || spec.get_eviction_task(cluster).is_some(),
        None => spec.placement.is_some() || iter_previous_dependents().next().is_some(),
    };
    is_eligible && !is_vetoed && has_opted_in(spec)
}

/// Returns true if the template's policy, if it has one, and the policies of all its dependents allow deleting data.
pub fn has_opted_in(spec: &BindingSpec) -> bool {
    (spec.placement.is_none() || spec.data_reclaim_policy == Some(DataReclaimPolicy::Delete))
        && spec.required_by.iter().all(|dependent| dependent.delete_data == Some(true))
}

fn list_claim_templates(template: &Template) -> Vec<String> {
    if template.key.kind.as_pair() != ("apps", "StatefulSet") {
        return Vec::new();
    }
    let object = template.to_object();
    let claims = json::get_items(&object["spec"]["volumeClaimTemplates"]);
    claims
        .iter()
        .map(|claim| format!("{}-{}-*", json::get_str(&claim["metadata"]["name"]), template.key.name))
        .collect()
}

/// Returns the names of the volume claims that a workload mounts or creates.
pub fn list_claims(template: &Template, binding: &Binding) -> BTreeSet<String> {
    let is_claim = |key: &&ObjectKey| key.kind.as_pair() == ("", "PersistentVolumeClaim");
    let mut claims: BTreeSet<_> = template.references.iter().filter(is_claim).map(|key| key.name.clone()).collect();
    claims.extend(list_claim_templates(template));
    for dependency in dependencies::read_dependencies(binding) {
        if dependency.kind == "PersistentVolumeClaim" {
            claims.insert(dependency.get_name().unwrap_or("(selected by label)").to_owned());
        }
    }
    claims
}

/// Returns the warning that a workload starts without the data of `claims` in `source_clusters`, or `None` if either is
/// empty.
pub fn describe_data_left_behind(claims: &BTreeSet<String>, source_clusters: &[&str]) -> Option<String> {
    if claims.is_empty() || source_clusters.is_empty() {
        return None;
    }
    Some(format!(
        "it starts without its data: the content of PersistentVolumeClaim {} in {} does not follow",
        join_truncated(claims, ", "),
        join_truncated(source_clusters, ", ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        binding::spec::{self, ClusterPhase},
        fixtures::{build_binding, build_template},
    };
    use regatta_crds::binding::RemovalAction;
    use serde_json::{Value, from_value, json};

    #[test]
    fn data_is_deleted_only_with_its_template_or_an_opt_in() {
        use {DeletionCause::*, DeletionRule::*, RetentionReason::*};
        let claim = GroupKind::new("", "PersistentVolumeClaim");
        let snapshot = GroupKind::new("snapshot.storage.k8s.io", "VolumeSnapshot");
        let database = GroupKind::new("example.com", "Database");
        for (kind, is_protected, cause, expected) in [
            (&claim, true, TemplateDeleted, Delete),
            (&claim, false, Placement { may_delete_data: false }, Retain(HoldsData)),
            (&claim, false, Placement { may_delete_data: true }, Delete),
            (&claim, true, Placement { may_delete_data: true }, Retain(DeletionProtected)),
            (&claim, false, Replacement, Retain(HoldsData)),
            (&snapshot, false, Placement { may_delete_data: false }, Retain(HoldsData)),
            (&database, false, Placement { may_delete_data: false }, RetainIfOwnsData),
            (&database, false, Placement { may_delete_data: true }, Delete),
            (&database, true, Replacement, Retain(DeletionProtected)),
        ] {
            assert_eq!(get_deletion_rule(kind, is_protected, cause), expected, "{kind:?} {is_protected} {cause:?}");
        }
    }

    #[test]
    fn data_deletion_requires_opt_in_from_every_policy() {
        let build_dependent = |name: &str, cluster: &str, delete_data: bool| json!({"name": name, "clusters": [{"name": cluster}], "deleteData": delete_data});
        let build_attached_spec = |dependents: Value| json!({"placement": null, "requiredBy": dependents});
        let build_independent_spec = |policy: &str, dependents: Value| json!({"clusters": [{"name": "a"}], "dataReclaimPolicy": policy, "requiredBy": dependents});
        let pending = json!({"placement": null, "retiring": [{"name": "a", "action": "Delete", "deleteData": true}]});
        for (spec, new_dependents, expected) in [
            (build_independent_spec("Delete", json!([])), json!([]), true),
            (build_independent_spec("Retain", json!([build_dependent("x", "a", true)])), json!([]), false),
            (build_independent_spec("Delete", json!([build_dependent("x", "a", false)])), json!([]), false),
            (build_attached_spec(json!([build_dependent("x", "a", true)])), json!([]), true),
            (
                build_attached_spec(json!([build_dependent("x", "a", false)])),
                json!([build_dependent("x", "b", true)]),
                true,
            ),
            (
                build_attached_spec(json!([build_dependent("x", "a", true)])),
                json!([build_dependent("x", "b", false)]),
                false,
            ),
            (
                build_attached_spec(json!([build_dependent("x", "a", false), build_dependent("y", "b", true)])),
                json!([build_dependent("y", "b", true)]),
                false,
            ),
            (json!({"placement": null, "clusters": [{"name": "a"}]}), json!([]), false),
            (pending.clone(), json!([]), true),
            (pending, json!([build_dependent("x", "b", false)]), false),
        ] {
            let mut binding = build_binding(&build_template("v1", "PersistentVolumeClaim", json!({})), spec.clone());
            spec::set_targets(&mut binding.spec, Vec::new(), from_value(new_dependents).unwrap(), |_| {
                ClusterPhase::Active
            });
            assert_eq!(binding.spec.may_delete_data("a"), expected, "{spec}");
        }
    }

    #[test]
    fn retained_object_stays_recorded_until_targeted_or_unjoined() {
        for (targets, cluster_phase, expected) in [
            (json!([]), ClusterPhase::Active, json!([[{"name": "a", "reason": "HoldsData"}], []])),
            (json!([{"name": "a"}]), ClusterPhase::Active, json!([[], []])),
            (
                json!([]),
                ClusterPhase::Terminating(RemovalAction::Release),
                json!([[], [{"name": "a", "action": "Release"}]]),
            ),
            (json!([]), ClusterPhase::Deleted, json!([[], []])),
        ] {
            let claim = build_template("v1", "PersistentVolumeClaim", json!({}));
            let mut spec = build_binding(&claim, json!({"retained": [{"name": "a", "reason": "HoldsData"}]})).spec;
            spec::set_targets(&mut spec, from_value(targets).unwrap(), Vec::new(), |_| cluster_phase);
            assert_eq!(json!([spec.retained, spec.retiring]), expected);
        }
    }
}
