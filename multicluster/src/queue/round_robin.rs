//! A queue that serves groups round-robin: each round has at most one key per group.

use std::{
    collections::{BTreeMap, HashMap},
    hash::BuildHasher,
};

pub struct RoundRobinQueue<K> {
    get_group: fn(&K) -> &str,
    /// Ordered by round, then by serial number.
    keys: BTreeMap<(u64, u64), K>,
    /// The round of each group's last key, keyed by a hash of the group.
    last_rounds: HashMap<u64, u64>,
    current_round: u64,
}

impl<K> RoundRobinQueue<K> {
    pub fn new(get_group: fn(&K) -> &str) -> Self {
        Self { get_group, keys: BTreeMap::new(), last_rounds: HashMap::new(), current_round: 0 }
    }

    fn hash_group(&self, key: &K) -> u64 {
        self.last_rounds.hasher().hash_one((self.get_group)(key))
    }

    /// Enqueues `key`, and returns its round.
    pub fn push(&mut self, key: K, serial: u64) -> u64 {
        let round = self.last_rounds.entry(self.hash_group(&key)).or_default();
        *round = self.current_round.max(*round) + 1;
        self.keys.insert((*round, serial), key);
        *round
    }

    pub fn remove(&mut self, round: u64, serial: u64) {
        let Some(key) = self.keys.remove(&(round, serial)) else { return };
        let group_hash = self.hash_group(&key);
        if self.last_rounds.get(&group_hash) == Some(&round) {
            self.last_rounds.remove(&group_hash);
        }
    }

    pub fn pop(&mut self) -> Option<K>
    where
        K: Clone,
    {
        let (&(round, serial), key) = self.keys.first_key_value()?;
        let key = key.clone();
        self.remove(round, serial);
        self.current_round = round;
        Some(key)
    }
}
