//! A keyed work queue with priorities, delays and backoff.
//!
//! Keys are deduplicated, so the queue is bounded by the number of distinct keys. A key is never handled concurrently;
//! if it is added while its handler runs, it is handled again afterwards.
//!
//! kube's `Controller` is not used: it skips deleted objects, and cannot add watches while it runs.

mod round_robin;

use crate::panics;
use parking_lot::Mutex;
use round_robin::RoundRobinQueue;
use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
    time::Duration,
};
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep_until},
};

/// The dequeue priority of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// For a key whose object has just changed.
    High,
    /// For a resync or a retry. While high-priority keys are ready, it gets every eighth dequeue.
    Low,
}

/// A handler's result, which determines whether its key is requeued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Do not requeue.
    Done,
    /// Requeue with exponential backoff; see [`compute_backoff`].
    Retry,
    /// Requeue after this delay.
    After(Duration),
}

/// Returns the delay after `failure_count` consecutive failures: 10 ms, doubling up to 30 s, minus up to 25% jitter.
pub fn compute_backoff(failure_count: u32) -> Duration {
    let max_delay = Duration::from_millis(5 << failure_count.clamp(1, 13)).min(Duration::from_secs(30));
    max_delay.mul_f64(1.0 - fastrand::f64() / 4.0)
}

/// A work queue of keys of type `K`.
///
/// ```
/// use multicluster::queue::{Priority, Queue};
///
/// let queue = Queue::default();
/// queue.add("web", Priority::Low);
/// queue.add("web", Priority::High);
/// assert_eq!(queue.depth(), 1);
/// ```
pub struct Queue<K> {
    state: Mutex<State<K>>,
    wake: Notify,
}

/// A key's due time, and a serial number that makes equal times unique.
type DueKey = (Instant, u64);

struct State<K> {
    entries: HashMap<K, KeyState>,
    /// The queued keys that are not running. `start_next` moves them to `ready` when they are due.
    delayed: BTreeMap<DueKey, K>,
    /// The due keys, indexed by priority.
    ready: [RoundRobinQueue<K>; 2],
    serial: u64,
    dequeue_count: u64,
}

#[derive(Default)]
struct KeyState {
    waiting: Option<(Priority, DueKey)>,
    /// The key's round-robin round, while it is in `State::ready`.
    round: Option<u64>,
    running: bool,
    failure_count: u32,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self::with_groups(|_| "")
    }
}

impl<K> Queue<K> {
    /// Creates a queue that serves the groups from `get_group` round-robin, so that a burst in one group does not delay
    /// another.
    pub fn with_groups(get_group: fn(&K) -> &str) -> Self {
        let ready = [RoundRobinQueue::new(get_group), RoundRobinQueue::new(get_group)];
        let state = State { entries: HashMap::new(), delayed: BTreeMap::new(), ready, serial: 0, dequeue_count: 0 };
        Self { state: Mutex::new(state), wake: Notify::new() }
    }
}

impl<K: Clone + Eq + Hash> State<K> {
    fn schedule(&mut self, key: K, mut priority: Priority, mut due: Instant) {
        let entry = self.entries.entry(key.clone()).or_default();
        if let Some((previous_priority, due_key)) = entry.waiting {
            if previous_priority <= priority && due_key.0 <= due {
                return;
            }
            match entry.round.take() {
                Some(round) => self.ready[previous_priority as usize].remove(round, due_key.1),
                None => {
                    self.delayed.remove(&due_key);
                }
            }
            priority = priority.min(previous_priority);
            due = due.min(due_key.0);
        }
        self.serial += 1;
        entry.waiting = Some((priority, (due, self.serial)));
        if !entry.running {
            self.delayed.insert((due, self.serial), key);
        }
    }

    fn start_next(&mut self, now: Instant) -> Option<(K, Instant)> {
        while let Some(first) = self.delayed.first_entry().filter(|first| first.key().0 <= now) {
            let key = first.remove();
            if let Some(KeyState { waiting: Some((priority, due_key)), round, .. }) = self.entries.get_mut(&key) {
                *round = Some(self.ready[*priority as usize].push(key, due_key.1));
            }
        }
        let order = if self.dequeue_count % 8 == 7 { [1, 0] } else { [0, 1] };
        let key = order.into_iter().find_map(|index| self.ready[index].pop())?;
        self.dequeue_count += 1;
        let entry = self.entries.get_mut(&key)?;
        entry.round = None;
        entry.running = true;
        entry.waiting.take().map(|(_, (due, _))| (key, due))
    }

    fn finish(&mut self, key: K, next: Next) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.running = false;
        entry.failure_count = if next == Next::Retry { entry.failure_count.saturating_add(1) } else { 0 };
        let KeyState { waiting, failure_count, .. } = *entry;
        if let Some((_, due_key)) = waiting {
            self.delayed.insert(due_key, key.clone());
        }
        match next {
            Next::Done if waiting.is_none() => {
                self.entries.remove(&key);
            }
            Next::Done => {}
            Next::Retry => self.schedule(key, Priority::Low, Instant::now() + compute_backoff(failure_count)),
            Next::After(delay) => self.schedule(key, Priority::Low, Instant::now() + delay),
        }
        if self.entries.is_empty() {
            self.entries.shrink_to(16);
        }
    }

    fn next_due(&self) -> Option<Instant> {
        self.delayed.first_key_value().map(|(due_key, _)| due_key.0)
    }
}

impl<K: Clone + Eq + Hash + Send + 'static> Queue<K> {
    /// Enqueues `key`. If it is already queued, it becomes due now and keeps the higher priority.
    pub fn add(&self, key: K, priority: Priority) {
        self.add_after(key, priority, Duration::ZERO);
    }

    /// Enqueues `key` after `delay`. The earliest due time wins, so repeated calls cannot postpone a key indefinitely.
    pub fn add_after(&self, key: K, priority: Priority, delay: Duration) {
        self.state.lock().schedule(key, priority, Instant::now() + delay);
        self.wake.notify_one();
    }

    /// Returns the number of queued or running keys.
    pub fn depth(&self) -> usize {
        self.state.lock().entries.len()
    }

    /// Returns true if `key` is due or its handler is running.
    pub fn is_due_or_running(&self, key: &K) -> bool {
        let is_due = |(_, (due, _)): (Priority, DueKey)| due <= Instant::now();
        self.state.lock().entries.get(key).is_some_and(|entry| entry.running || entry.waiting.is_some_and(is_due))
    }

    /// Returns the number of keys for which [`Self::is_due_or_running`] is true.
    pub fn count_due_or_running(&self) -> usize {
        let state = self.state.lock();
        state.entries.len() - state.delayed.range((Instant::now(), u64::MAX)..).count()
    }

    /// Runs `handle` for due keys, at most `limit()` concurrently. Dropping the future aborts the running handlers.
    /// `handle` receives the key and its due time. A panic counts as [`Next::Retry`].
    pub async fn run<F>(&self, limit: impl Fn() -> usize, handle: impl Fn(K, Instant) -> F)
    where
        F: Future<Output = Next> + Send + 'static,
    {
        let mut handlers = JoinSet::new();
        let mut keys = HashMap::new();
        loop {
            // Read once per iteration: if the limit rose between two reads, ready keys could be left without a wakeup.
            let limit = limit();
            while handlers.len() < limit {
                let Some((key, due)) = self.state.lock().start_next(Instant::now()) else { break };
                keys.insert(handlers.spawn(panics::catch(handle(key.clone(), due))).id(), key);
            }
            let next_due = self.state.lock().next_due().filter(|_| handlers.len() < limit);
            tokio::select! {
                Some(joined) = handlers.join_next_with_id() => {
                    let (task, next) = match joined {
                        Ok((task, result)) => (task, result.unwrap_or(Next::Retry)),
                        Err(error) => (error.id(), Next::Retry),
                    };
                    if let Some(key) = keys.remove(&task) {
                        self.state.lock().finish(key, next);
                    }
                }
                () = sleep_until(next_due.unwrap_or_else(Instant::now)), if next_due.is_some() => {}
                () = self.wake.notified() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Priority::*, *};
    use std::sync::Arc;
    use tokio::time::{sleep, timeout};

    /// Runs `queue` with concurrency 1 for a minute of paused time. Returns each key with its start time in
    /// milliseconds.
    async fn record_starts(queue: &Arc<Queue<u32>>, handler: fn(&Queue<u32>, usize) -> Next) -> Vec<(u32, u128)> {
        let log = Arc::new(Mutex::new(Vec::new()));
        let start_time = Instant::now();
        let handle = |key, _| {
            let queue = queue.clone();
            let log = log.clone();
            async move {
                log.lock().push((key, start_time.elapsed().as_millis()));
                let next = handler(&queue, log.lock().len());
                sleep(Duration::from_millis(100)).await;
                next
            }
        };
        timeout(Duration::from_secs(60), queue.run(|| 1, handle)).await.unwrap_err();
        log.lock().clone()
    }

    #[tokio::test(start_paused = true)]
    async fn high_priority_keys_run_first_and_keys_are_deduplicated() {
        let queue = Arc::new(Queue::default());
        for (key, priority) in [(1, Low), (2, Low), (3, High), (3, Low), (2, High)] {
            queue.add(key, priority);
        }
        assert_eq!(queue.count_due_or_running(), 3);
        assert_eq!(record_starts(&queue, |_, _| Next::Done).await, [(3, 0), (2, 100), (1, 200)]);
        queue.add_after(4, High, Duration::from_secs(1));
        assert_eq!((queue.count_due_or_running(), queue.depth()), (0, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_in_one_group_does_not_delay_another() {
        let queue = Arc::new(Queue::with_groups(|key| if *key < 100 { "busy" } else { "calm" }));
        for key in 0..50 {
            queue.add(key, High);
        }
        let add_two = |queue: &Queue<u32>, count| {
            if count == 3 {
                queue.add(100, High);
                queue.add(101, High);
            }
            Next::Done
        };
        let keys: Vec<_> = record_starts(&queue, add_two).await.into_iter().map(|(key, _)| key).collect();
        assert_eq!((&keys[..8], keys.len()), (&[0, 1, 2, 3, 100, 4, 101, 5][..], 52));
    }

    #[tokio::test(start_paused = true)]
    async fn low_priority_keys_are_not_starved() {
        let queue = Arc::new(Queue::default());
        queue.add(0, Low);
        for key in 1..50 {
            queue.add(key, High);
        }
        assert_eq!(record_starts(&queue, |_, _| Next::Done).await[7].0, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_added_while_handled_runs_again_afterwards() {
        let queue = Arc::new(Queue::default());
        queue.add(1, High);
        let add_once = |queue: &Queue<u32>, count| {
            if count == 1 {
                queue.add(1, High);
            }
            Next::Done
        };
        assert_eq!(record_starts(&queue, add_once).await, [(1, 0), (1, 100)]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_shortest_delay_takes_precedence() {
        let queue = Arc::new(Queue::default());
        for seconds in [5, 1, 9] {
            queue.add_after(1, High, Duration::from_secs(seconds));
        }
        assert_eq!(record_starts(&queue, |_, _| Next::Done).await, [(1, 1000)]);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_and_panics_back_off() {
        let queue = Arc::new(Queue::default());
        queue.add(1, High);
        let attempt_count =
            record_starts(&queue, |_, count| if count == 1 { panic!("a bug") } else { Next::Retry }).await.len();
        assert!((13..=14).contains(&attempt_count), "{attempt_count}");
    }
}
