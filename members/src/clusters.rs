//! The cache of Clusters.

use multicluster::{
    cache::SharedCache,
    rest::{ApiType, ObjectName},
};
use regatta_crds::cluster::Cluster;
use regatta_propagation::binding::spec::ClusterPhase;
use std::{ops::Deref, sync::Arc};

pub struct ClusterInformer(SharedCache<Cluster>);

impl Deref for ClusterInformer {
    type Target = SharedCache<Cluster>;
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Default for ClusterInformer {
    fn default() -> Self {
        Self(SharedCache::new(ApiType::of::<Cluster>(), parse_cluster))
    }
}

impl ClusterInformer {
    pub fn get_cluster(&self, name: &str) -> Option<Arc<Cluster>> {
        self.get(&ObjectName::new("", name))
    }

    pub fn get_cluster_phase(&self, name: &str) -> ClusterPhase {
        ClusterPhase::from_cluster(self.get_cluster(name).as_deref())
    }

    /// Returns the Clusters that refer to the Secret `name` in `namespace`.
    pub fn list_secret_users(&self, namespace: &str, name: &str) -> Vec<Arc<Cluster>> {
        self.filter_map("", |_, cluster| {
            let mut secrets = cluster.spec.iter_secret_refs();
            secrets.any(|secret| secret.namespace == namespace && secret.name == name).then(|| cluster.clone())
        })
    }
}

fn parse_cluster(json: &str, _: Option<&Cluster>) -> serde_json::Result<Cluster> {
    let mut cluster: Cluster = serde_json::from_str(json)?;
    cluster.metadata.managed_fields = None;
    // A clone has no spare capacity, unlike the parsed value.
    Ok(cluster.clone())
}

/// Returns true if the change from `old` to `new` requires rescheduling. A change of capacity does not.
pub fn affects_placement(old: &Cluster, new: &Cluster) -> bool {
    old.metadata.uid != new.metadata.uid
        || old.metadata.labels != new.metadata.labels
        || old.spec != new.spec
        || old.is_ready() != new.is_ready()
        || old.get_api_enablements() != new.get_api_enablements()
        || ClusterPhase::from_cluster(Some(old)) != ClusterPhase::from_cluster(Some(new))
}
