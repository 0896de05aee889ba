//! Starts the controllers, and coordinates their workers.

pub mod runner;
pub mod startup;
pub mod write_priority;

use multicluster::queue::Queue;
use regatta_propagation::object_key::ObjectKey;

/// Creates a queue of template keys that serves namespaces round-robin.
pub fn new_namespace_fair_queue() -> Queue<ObjectKey> {
    Queue::with_groups(|key| &key.namespace)
}
