//! Serializes the scheduling of workload affinity groups, which lie within one namespace, without blocking a worker.

use multicluster::queue::{Priority, Queue};
use parking_lot::Mutex;
use regatta_propagation::object_key::ObjectKey;
use std::collections::{HashMap, VecDeque};

#[derive(Default)]
struct NamespaceLock {
    is_held: bool,
    /// In the order of their first attempt.
    waiting: VecDeque<ObjectKey>,
}

#[derive(Default)]
pub struct GroupLocks(Mutex<HashMap<String, NamespaceLock>>);

/// Dropping it releases the lock and requeues one waiting template.
pub struct GroupGuard<'a> {
    locks: &'a GroupLocks,
    queue: &'a Queue<ObjectKey>,
    namespace: &'a str,
}

impl GroupLocks {
    /// Returns `None` if another template in the namespace holds the lock; `key` is then added to `queue` when it is
    /// next in line. The caller must also retry after a delay, since a requeued template may no longer need the lock.
    pub fn try_lock<'a>(&'a self, key: &'a ObjectKey, queue: &'a Queue<ObjectKey>) -> Option<GroupGuard<'a>> {
        let mut locks = self.0.lock();
        let lock = locks.entry(key.namespace.clone()).or_default();
        if lock.is_held {
            if !lock.waiting.contains(key) {
                lock.waiting.push_back(key.clone());
            }
            return None;
        }
        lock.is_held = true;
        lock.waiting.retain(|waiting| waiting != key);
        Some(GroupGuard { locks: self, queue, namespace: &key.namespace })
    }
}

impl Drop for GroupGuard<'_> {
    fn drop(&mut self) {
        let mut locks = self.locks.0.lock();
        let Some(lock) = locks.get_mut(self.namespace) else { return };
        lock.is_held = false;
        if let Some(next) = lock.waiting.pop_front() {
            self.queue.add(next, Priority::High);
        }
        if lock.waiting.is_empty() {
            locks.remove(self.namespace);
        }
    }
}
