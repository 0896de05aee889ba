//! The cache of OverridePolicies and ClusterOverridePolicies, indexed by their resource selectors.

use crate::scoped_caches::ScopedCachePair;
use multicluster::{
    cache::ObjectChange,
    rest::{ApiType, ObjectName},
};
use parking_lot::{RwLock, RwLockReadGuard};
use regatta_crds::overrides::{Override, OverridePolicy};
use regatta_propagation::overrides::{OverrideIndex, parse_policy};
use std::{ops::Deref, sync::Arc};

pub struct OverrideInformer {
    caches: ScopedCachePair<Override>,
    index: RwLock<OverrideIndex>,
}

impl Deref for OverrideInformer {
    type Target = ScopedCachePair<Override>;
    fn deref(&self) -> &Self::Target {
        &self.caches
    }
}

fn parse_override(json: &str, _: Option<&Override>) -> serde_json::Result<Override> {
    let mut policy = parse_policy(json)?;
    policy.metadata.managed_fields = None;
    policy.metadata.annotations = None;
    Ok(policy)
}

impl OverrideInformer {
    pub fn new() -> Arc<Self> {
        let caches = ScopedCachePair::new(ApiType::of::<OverridePolicy>(), parse_override);
        let informer = Arc::new(Self { caches, index: RwLock::default() });
        informer.subscribe(&informer, Self::update_index);
        informer
    }

    fn update_index(&self, change: &ObjectChange<Override>) {
        let mut index = self.index.write();
        if let Some(old) = &change.old {
            index.remove(old);
        }
        if let Some(new) = &change.new {
            index.insert(new);
        }
    }

    pub fn read_index(&self) -> RwLockReadGuard<'_, OverrideIndex> {
        self.index.read()
    }

    pub fn exists(&self, name: &ObjectName) -> bool {
        self.get(name).is_some()
    }
}

/// Returns false if `change` affects only metadata that rendering ignores.
pub fn affects_rendering(change: &ObjectChange<Override>) -> bool {
    change.affects(|policy| (policy.metadata.uid.clone(), policy.metadata.generation, policy.spec.read_error.is_some()))
}
