//! The desired states since the fleet last converged, and what they permit.
//!
//! The controller manager follows each kind with a watch of its own, so it may act on any combination of the templates,
//! policies and clusters in these states. It cannot act on an edit that has not been made yet.

use super::model::{DesiredState, Kind, PREEMPTIBLE_TEMPLATES, PREEMPTING_POLICY, Policy, PolicyState, Taint};
use std::{collections::BTreeSet, time::Instant};

pub struct History {
    /// Never empty. Each state is recorded before it is sent to the hub.
    states: Vec<(Instant, DesiredState)>,
}

impl History {
    pub fn new(initial_state: DesiredState) -> Self {
        Self { states: vec![(Instant::now(), initial_state)] }
    }

    pub fn get_current_state(&self) -> &DesiredState {
        &self.states.last().unwrap().1
    }

    /// Records the state that `edit` makes of the current one.
    pub fn apply_edit<T>(&mut self, edit: impl FnOnce(&mut DesiredState) -> T) -> T {
        let mut state = self.get_current_state().clone();
        let result = edit(&mut state);
        self.states.push((Instant::now(), state));
        result
    }

    /// Keeps only the current state. Call it once the fleet has converged on that state.
    pub fn discard_past_states(&mut self) {
        self.states.drain(..self.states.len() - 1);
    }

    pub fn get_prefix(&self, end: Instant) -> HistoryPrefix<'_> {
        let state_count = self.states.partition_point(|(time, _)| *time <= end).max(1);
        HistoryPrefix { states: self.states[..state_count].iter().map(|(_, state)| state).collect() }
    }
}

/// The states that had been requested at some instant.
pub struct HistoryPrefix<'a> {
    states: Vec<&'a DesiredState>,
}

impl HistoryPrefix<'_> {
    /// Returns true if the template `name` was deleted at `copy_incarnation` or at a later incarnation.
    pub fn has_template_deletion(&self, name: &str, copy_incarnation: u32) -> bool {
        let first_incarnation = self.states[0].templates[name].incarnation;
        self.states.iter().map(|state| &state.templates[name]).any(|template| {
            let is_deleted = !template.exists && template.incarnation >= copy_incarnation;
            is_deleted || template.incarnation > copy_incarnation.max(first_incarnation)
        })
    }

    /// Returns true if a placement or a drain may have excluded the member for the template `name`.
    pub fn may_exclude_member(&self, name: &str, member_index: usize) -> bool {
        let was_drained = self.states.iter().any(|state| state.taints[member_index] == Some(Taint::Drain));
        // A divided placement tolerates every taint.
        let is_evictable = |policy: &Policy| policy.state != PolicyState::Valid || !policy.placement.is_divided();
        if was_drained && self.list_candidate_policies(name).any(is_evictable) {
            return true;
        }
        // A Job has one replica, and scaling up from zero gives none to a member that is down.
        let may_have_no_share = self
            .states
            .iter()
            .map(|state| &state.templates[name])
            .any(|template| template.kind == Kind::Job || template.replicas == 0);
        self.list_candidate_policies(name).filter(|policy| policy.state == PolicyState::Valid).any(|policy| {
            let is_always_selected = self
                .states
                .iter()
                .all(|state| policy.placement.selects_member(member_index, state.tiers[member_index]));
            !is_always_selected || (policy.placement.is_divided() && may_have_no_share)
        })
    }

    /// Returns true if every policy that may have claimed the template `name` has `propagateDeps`.
    pub fn always_propagates_dependencies(&self, name: &str) -> bool {
        self.list_candidate_policies(name).all(|policy| policy.propagates_dependencies)
    }

    /// Lists each version of each policy that may have claimed the template `name`.
    fn list_candidate_policies(&self, name: &str) -> impl Iterator<Item = &Policy> {
        let mut indexes: BTreeSet<_> = self.states.iter().filter_map(|state| state.templates[name].group).collect();
        if PREEMPTIBLE_TEMPLATES.contains(&name) {
            if self.states.iter().all(|state| state.policies[PREEMPTING_POLICY].state != PolicyState::Deleted) {
                indexes.clear();
            }
            indexes.insert(PREEMPTING_POLICY);
        }
        indexes
            .into_iter()
            .flat_map(|index| self.states.iter().map(move |state| &state.policies[index]))
            .filter(|policy| policy.state != PolicyState::Deleted)
    }
}
