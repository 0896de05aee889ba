//! The observed state of the fleet at one instant, compared with the desired state.

use super::{
    invariants::Checker,
    manifests::render_template,
    model::{DesiredState, Kind, MEMBERS, Placement, PolicyState, Template},
    objects::{
        get_count, get_dependency_names, get_entry_names, get_name, is_finished_job, is_foreign, is_terminating,
    },
    observer::Objects,
    simulator::has_autoscaler,
};
use crate::harness::*;
use std::collections::{BTreeMap, BTreeSet};

pub struct Snapshot {
    /// Bindings, policies and the templates of Deployments.
    pub hub: Objects,
    pub members: Vec<Objects>,
}

impl Snapshot {
    /// Returns the bindings by the name of their template.
    pub fn get_bindings(&self) -> BTreeMap<String, &Value> {
        self.list_hub_objects("ResourceBinding")
            .map(|binding| (get_str(&binding["spec"]["resource"]["name"]).to_owned(), binding))
            .collect()
    }

    /// Returns true if a missing copy is held because the hub may have been restored from backup.
    pub fn has_unconfirmed_copy(&self) -> bool {
        self.list_hub_objects("ResourceBinding")
            .flat_map(|binding| get_items(&binding["status"]["aggregatedStatus"]))
            .any(|entry| !entry["unconfirmedSince"].is_null())
    }

    /// Describes each status on the hub that has more ready replicas than the members' copies have together.
    pub fn list_excess_ready_replicas(&self) -> Vec<String> {
        let mut reports = Vec::new();
        for template in self.list_hub_objects("Deployment") {
            for field in ["readyReplicas", "availableReplicas"] {
                reports.push((get_name(template), format!("status.{field}"), &template["status"][field]));
            }
        }
        for binding in self.list_hub_objects("ResourceBinding") {
            let resource = &binding["spec"]["resource"];
            if resource["kind"] == "Deployment" {
                let field = "the binding's status.totals.readyReplicas".to_owned();
                reports.push((get_str(&resource["name"]), field, &binding["status"]["totals"]["readyReplicas"]));
            }
        }
        let mut messages = Vec::new();
        for (name, field, reported_count) in reports {
            let copies = self.members.iter().filter_map(|objects| objects.get(name));
            let ready_count: i64 = copies.map(|copy| get_count(&copy["status"]["readyReplicas"])).sum();
            if get_count(reported_count) > ready_count {
                messages.push(format!("{name} has {ready_count} ready replicas, but {field} is {reported_count}"));
            }
        }
        messages
    }

    /// Describes each difference from `state`, which must have no blockers.
    pub fn list_differences(&self, state: &DesiredState, checker: &Checker) -> Vec<String> {
        let mut differences = Vec::new();
        for object in self.hub.values() {
            for list in ["retiring", "yielding"].into_iter().filter(|list| !object["spec"][list].is_null()) {
                let reason = format_condition(object, "FullyApplied");
                differences.push(format!("{} has spec.{list} {}: {reason}", get_name(object), object["spec"][list]));
            }
            if is_terminating(object) {
                differences.push(format!("{} is terminating on the hub", get_name(object)));
            }
        }
        let policy_count = self.list_hub_objects("PropagationPolicy").count();
        let expected_count = state.policies.iter().filter(|policy| policy.state == PolicyState::Valid).count();
        if policy_count != expected_count {
            differences.push(format!("the hub has {policy_count} policies, expected {expected_count}"));
        }
        let bindings = self.get_bindings();
        if bindings.len() != self.list_hub_objects("ResourceBinding").count() {
            differences.push("a template has several bindings".into());
        }
        for (name, template) in &state.templates {
            let binding = bindings.get(name).copied().unwrap_or(&Value::Null);
            let comparison =
                Comparison { snapshot: self, state, checker, bindings: &bindings, name, template, binding };
            if let Err(difference) = comparison.compare_template() {
                let reasons =
                    ["Scheduled", "FullyApplied"].map(|condition_type| format_condition(binding, condition_type));
                differences.push(format!("{name} {difference}; the binding says {reasons:?}"));
            }
        }
        differences
    }

    fn list_hub_objects(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.hub.values().map(AsRef::as_ref).filter(move |object: &&Value| object["kind"] == kind)
    }
}

/// Compares the binding and copies of one template with the desired state. An error describes the first difference.
struct Comparison<'a> {
    snapshot: &'a Snapshot,
    state: &'a DesiredState,
    checker: &'a Checker,
    bindings: &'a BTreeMap<String, &'a Value>,
    name: &'a str,
    template: &'a Template,
    /// Null if there is none.
    binding: &'a Value,
}

impl Comparison<'_> {
    fn compare_template(&self) -> Result<(), String> {
        let has_copy = self.snapshot.members.iter().any(|objects| objects.contains_key(self.name));
        let is_dependency = self.state.templates.values().any(|workload| workload.depends_on(self.name));
        let expects_binding = self.template.exists && (self.template.group.is_some() || is_dependency || has_copy);
        if self.binding.is_null() == expects_binding {
            return Err(if expects_binding { "has no binding" } else { "has an unexpected binding" }.into());
        }
        let mut targets = BTreeSet::new();
        if self.template.exists {
            self.compare_placement()?;
            targets = get_entry_names(&self.binding["spec"]["clusters"]);
            for (workload, binding) in self.bindings {
                if self.state.templates[workload].depends_on(self.name) {
                    targets.extend(get_entry_names(&binding["spec"]["clusters"]));
                }
            }
        }
        for (member_index, member) in MEMBERS.into_iter().enumerate() {
            self.compare_copy(member_index, targets.contains(member))
                .map_err(|difference| format!("in {member} {difference}"))?;
        }
        Ok(())
    }

    fn get_placement(&self) -> Option<Placement> {
        self.state.get_policy(self.name).map(|policy| policy.placement)
    }

    /// Reads the count from the hub, where Regatta may have replaced it with the autoscalers' total.
    fn get_template_replicas(&self) -> i64 {
        self.snapshot.hub.get(self.name).map_or(0, |template| get_count(&template["spec"]["replicas"]))
    }

    fn has_finished_in(&self, member_index: usize) -> bool {
        self.checker.has_job_finished(self.name, self.template.incarnation, member_index)
            || self.snapshot.members[member_index].get(self.name).is_some_and(|copy| is_finished_job(copy))
    }

    fn has_finished_anywhere(&self) -> bool {
        (0..MEMBERS.len()).any(|member_index| self.has_finished_in(member_index))
    }

    fn compare_placement(&self) -> Result<(), String> {
        // The placement of a finished Job depends on when it finished. The checker verifies that it gains no cluster.
        let Some(placement) = self.get_placement().filter(|_| !self.has_finished_anywhere()) else { return Ok(()) };
        let clusters = &self.binding["spec"]["clusters"];
        let targets = get_entry_names(clusters);
        let selected_members: BTreeSet<_> = (0..MEMBERS.len())
            .filter(|index| placement.selects_member(*index, self.state.tiers[*index]))
            .map(|index| MEMBERS[index].to_owned())
            .collect();
        // A Job has one replica, and scaling up from zero gives none to a member that is down.
        let may_omit_members =
            placement.is_divided() && (self.template.kind == Kind::Job || self.template.can_scale_to_zero);
        let is_valid_subset = may_omit_members && !targets.is_empty() && targets.is_subset(&selected_members);
        if targets != selected_members && !is_valid_subset {
            return Err(format!("is placed on {targets:?}, expected {selected_members:?}"));
        }
        let total: i64 = get_items(clusters).iter().map(|target| get_count(&target["replicas"])).sum();
        if placement.is_divided() && self.template.kind == Kind::Deployment && total != self.get_template_replicas() {
            return Err(format!("has shares that sum to {total}, expected {}", self.get_template_replicas()));
        }
        Ok(())
    }

    fn compare_copy(&self, member_index: usize, is_target: bool) -> Result<(), String> {
        let Some(copy) = self.snapshot.members[member_index].get(self.name) else {
            return if is_target && !self.has_finished_in(member_index) { Err("is missing".into()) } else { Ok(()) };
        };
        if is_foreign(copy) {
            return Ok(());
        }
        if is_terminating(copy) {
            return Err("is terminating".into());
        }
        if copy["metadata"]["labels"][well_known::MANAGED] != "true" {
            return Err("is not managed".into());
        }
        let is_listed_as_retained = get_entry_names(&self.binding["spec"]["retained"]).contains(MEMBERS[member_index]);
        match (is_target, is_listed_as_retained) {
            (true, false) => self.compare_content(copy)?,
            (true, true) => return Err("is in use, but listed in spec.retained".into()),
            (false, true) if self.template.kind == Kind::Claim => return Ok(()),
            (false, _) => return Err("has an unexpected copy".into()),
        }
        if self.template.kind == Kind::Deployment {
            self.compare_replicas(member_index, get_count(&copy["spec"]["replicas"]))?;
        }
        Ok(())
    }

    fn compare_content(&self, copy: &Value) -> Result<(), String> {
        let expected = render_template(self.name, self.template);
        for pointer in ["/metadata/labels/incarnation", "/metadata/labels/version", "/data/value", IMAGE_POINTER] {
            let (actual_value, expected_value) = (copy.pointer(pointer), expected.pointer(pointer));
            if actual_value != expected_value {
                return Err(format!("has {} at {pointer}, expected {}", json!(actual_value), json!(expected_value)));
            }
        }
        let (actual_names, expected_names) = (get_dependency_names(copy), get_dependency_names(&expected));
        if actual_names != expected_names {
            return Err(format!("uses {actual_names:?}, expected {expected_names:?}"));
        }
        Ok(())
    }

    fn compare_replicas(&self, member_index: usize, replica_count: i64) -> Result<(), String> {
        // An autoscaler decides the count, except at zero replicas, where it is inactive.
        if replica_count > 0 && has_autoscaler(&self.snapshot.members[member_index], self.name) {
            return Ok(());
        }
        let mut expected_count = self.get_template_replicas();
        if self.get_placement().is_some_and(Placement::is_divided) {
            let targets = get_items(&self.binding["spec"]["clusters"]);
            let target = targets.iter().find(|target| target["name"] == MEMBERS[member_index]);
            expected_count = get_count(&target.unwrap()["replicas"]);
        }
        if replica_count != expected_count {
            return Err(format!("has {replica_count} replicas, expected {expected_count}"));
        }
        Ok(())
    }
}
