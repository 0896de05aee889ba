//! The result of the last aggregation of each template's status. The template status controller writes it.

use multicluster::subscribers::Subscribers;
use parking_lot::RwLock;
use regatta_propagation::{object_key::ObjectKey, status::observed::SyncError};
use std::collections::HashMap;

#[derive(Clone, Default, PartialEq)]
pub struct AggregationState {
    /// A hash of the interpreter's inputs, with the status as it was then written. The interpreter is not called again
    /// for the same inputs, or one that writes a timestamp would cause a write loop.
    pub input_hash: Option<u64>,
    /// Why the status could not be written.
    pub failure: Option<SyncError>,
}

#[derive(Default)]
pub struct AggregationStore {
    /// Has entries only for the templates whose state is not the default.
    states: RwLock<HashMap<ObjectKey, AggregationState>>,
    /// Receives each template whose `failure` has changed.
    pub failure_changes: Subscribers<ObjectKey>,
}

impl AggregationStore {
    pub fn get_state(&self, key: &ObjectKey) -> AggregationState {
        self.states.read().get(key).cloned().unwrap_or_default()
    }

    pub fn set_state(&self, key: &ObjectKey, state: AggregationState) {
        let has_new_failure = {
            let mut states = self.states.write();
            let has_new_failure = states.remove(key).unwrap_or_default().failure != state.failure;
            if state != AggregationState::default() {
                states.insert(key.clone(), state);
            }
            has_new_failure
        };
        if has_new_failure {
            self.failure_changes.notify(key);
        }
    }

    pub fn remove_state(&self, key: &ObjectKey) {
        self.states.write().remove(key);
    }
}
