//! Synchronous event delivery, so that a store need not know the controllers that depend on it.

use parking_lot::RwLock;
use std::{
    any::Any,
    sync::{Arc, Weak},
};

struct Subscription<E> {
    subscriber: Weak<dyn Any + Send + Sync>,
    handle: Box<dyn Fn(&E) + Send + Sync>,
}

/// The handlers for events of type `E`. They run on the publisher's thread, in the order of subscription.
pub struct Subscribers<E>(RwLock<Arc<Vec<Arc<Subscription<E>>>>>);

impl<E> Default for Subscribers<E> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

impl<E> Subscribers<E> {
    /// Calls `handle` for each later event, until `subscriber` is dropped. `handle` must not block.
    pub fn subscribe<S: Send + Sync + 'static>(
        &self,
        subscriber: &Arc<S>,
        handle: impl Fn(&S, &E) + Send + Sync + 'static,
    ) {
        let weak_subscriber = Arc::downgrade(subscriber);
        let subscription = Subscription {
            subscriber: weak_subscriber.clone(),
            handle: Box::new(move |event| {
                if let Some(subscriber) = weak_subscriber.upgrade() {
                    handle(&subscriber, event);
                }
            }),
        };
        let mut guard = self.0.write();
        let subscriptions = Arc::make_mut(&mut guard);
        // Pruning only before the list grows keeps the amortized cost constant.
        if subscriptions.len() == subscriptions.capacity() {
            subscriptions.retain(|subscription| subscription.subscriber.strong_count() > 0);
        }
        subscriptions.push(Arc::new(subscription));
    }

    /// Calls the handler of each live subscriber with `event`.
    pub fn notify(&self, event: &E) {
        // The lock is released first, since a handler may subscribe or cause another event.
        let subscriptions = self.0.read().clone();
        for subscription in subscriptions.iter() {
            (subscription.handle)(event);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use parking_lot::Mutex;

    #[test]
    fn handlers_run_in_order_and_dropped_subscribers_are_pruned() {
        let subscribers = Subscribers::<u32>::default();
        let received = Arc::new(Mutex::new(Vec::new()));
        subscribers.subscribe(&received, |received, event| received.lock().push(*event));
        for _ in 0..100 {
            let received = received.clone();
            subscribers.subscribe(&Arc::new(()), move |(), _| received.lock().push(0));
        }
        subscribers.subscribe(&received, |received, event| received.lock().push(event * 10));
        subscribers.notify(&1);
        assert_eq!(*received.lock(), [1, 10]);
        assert!(subscribers.0.read().len() <= 4);
    }
}
