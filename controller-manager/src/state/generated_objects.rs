//! Member objects that a controller generates from an owner on the hub, and that have no template.
//!
//! The generating controller writes this store. The binding controller records each object in a binding and publishes
//! its work, so it is applied, repaired and deleted exactly as a template's member objects are.

use multicluster::{rest::ApiType, subscribers::Subscribers};
use parking_lot::RwLock;
use regatta_propagation::{object_key::ObjectKey, work::generated::GeneratedContent};
use std::{collections::HashMap, sync::Arc};

pub struct GeneratedObject {
    /// The name of the controller. It is recorded in the binding, where a new leader finds what to withdraw.
    pub generator: &'static str,
    /// The type and the key of the owner, which is cluster-scoped or in the object's namespace.
    pub owner: (ApiType, ObjectKey),
    pub content: GeneratedContent,
}

#[derive(Clone)]
pub enum GeneratedState {
    Desired(Arc<GeneratedObject>),
    /// The member objects are to be deleted. A missing entry, as after a restart, leaves them unchanged instead.
    Withdrawn,
}

#[derive(Default)]
pub struct GeneratedObjectStore {
    by_key: RwLock<HashMap<ObjectKey, GeneratedState>>,
    pub changes: Subscribers<ObjectKey>,
}

impl GeneratedObjectStore {
    pub fn get_state(&self, key: &ObjectKey) -> Option<GeneratedState> {
        self.by_key.read().get(key).cloned()
    }

    #[cfg_attr(not(test), expect(dead_code, reason = "no built-in controller generates objects"))]
    pub fn publish_object(&self, object: GeneratedObject) {
        let key = object.content.template.key.clone();
        self.by_key.write().insert(key.clone(), GeneratedState::Desired(Arc::new(object)));
        self.changes.notify(&key);
    }

    /// Deletes the member objects of `key`. The caller needs the hub's evidence that the owner no longer requires them.
    #[cfg_attr(not(test), expect(dead_code, reason = "no built-in controller generates objects"))]
    pub fn withdraw_object(&self, key: &ObjectKey) {
        self.by_key.write().insert(key.clone(), GeneratedState::Withdrawn);
        self.changes.notify(key);
    }

    /// Drops the entry of `key` once its binding is closed, unless the object has been published again.
    pub fn complete_withdrawal(&self, key: &ObjectKey) {
        let mut by_key = self.by_key.write();
        if matches!(by_key.get(key), Some(GeneratedState::Withdrawn)) {
            by_key.remove(key);
        }
    }
}
