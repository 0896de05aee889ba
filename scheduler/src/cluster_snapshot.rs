//! The clusters sorted by name, each with its state in one binding. Other modules refer to a cluster by its index here.

use regatta_crds::{
    binding::{BindingSpec, TargetCluster},
    cluster::Cluster,
    placement::{AffinityMismatch, ClusterAffinity},
};

pub struct ClusterInfo<'a> {
    pub cluster: &'a Cluster,
    /// The cluster's entry in the binding's `spec.clusters`. `None` for a terminating cluster.
    pub target: Option<&'a TargetCluster>,
    pub has_pending_removal: bool,
}

impl ClusterInfo<'_> {
    pub fn get_assigned_replicas(&self) -> i64 {
        self.target.and_then(|target| target.replicas).unwrap_or(0).max(0).into()
    }
}

pub struct ClusterSnapshot<'a>(pub Vec<ClusterInfo<'a>>);

impl<'a> ClusterSnapshot<'a> {
    pub fn new(clusters: impl IntoIterator<Item = &'a Cluster>, spec: &'a BindingSpec) -> Self {
        let infos =
            clusters.into_iter().map(|cluster| ClusterInfo { cluster, target: None, has_pending_removal: false });
        let mut snapshot = Self(infos.collect());
        snapshot.0.sort_by_key(|info| info.cluster.get_name());
        for target in &spec.clusters {
            if let Some(index) = snapshot.find_index(&target.name)
                && !snapshot.0[index].cluster.is_terminating()
            {
                snapshot.0[index].target = Some(target);
            }
        }
        for entry in &spec.retiring {
            if let Some(index) = snapshot.find_index(&entry.name) {
                snapshot.0[index].has_pending_removal = true;
            }
        }
        snapshot
    }

    pub fn find_index(&self, name: &str) -> Option<usize> {
        self.0.binary_search_by(|info| info.cluster.get_name().cmp(name)).ok()
    }

    pub fn get_name(&self, index: usize) -> &'a str {
        self.0[index].cluster.get_name()
    }

    /// Iterates over the current targets, with their indexes.
    pub fn iter_targets(&self) -> impl Iterator<Item = (usize, &'a TargetCluster)> {
        self.0.iter().enumerate().filter_map(|(index, info)| Some((index, info.target?)))
    }

    /// Evaluates `affinity` for every cluster, by index. Each of its name lists is traversed once, not per cluster.
    pub fn check_affinity(&self, affinity: &ClusterAffinity) -> Vec<Result<(), AffinityMismatch>> {
        let default_result = if affinity.cluster_names.is_empty() { Ok(()) } else { Err(AffinityMismatch::NotNamed) };
        let mut results = vec![default_result; self.0.len()];
        for index in affinity.cluster_names.iter().filter_map(|name| self.find_index(name)) {
            results[index] = Ok(());
        }
        for index in affinity.exclude.iter().filter_map(|name| self.find_index(name)) {
            results[index] = Err(AffinityMismatch::Excluded);
        }
        for (result, info) in results.iter_mut().zip(&self.0) {
            if result.is_ok() {
                *result = affinity.check_attributes(info.cluster);
            }
        }
        results
    }

    /// Calls `visit` with the index of each cluster that `affinity` matches. If it has `clusterNames` and no `exclude`,
    /// only the named clusters are evaluated.
    pub fn for_each_match(&self, affinity: &ClusterAffinity, mut visit: impl FnMut(usize)) {
        if affinity.cluster_names.is_empty() || !affinity.exclude.is_empty() {
            for (index, result) in self.check_affinity(affinity).iter().enumerate() {
                if result.is_ok() {
                    visit(index);
                }
            }
        } else {
            for index in affinity.cluster_names.iter().filter_map(|name| self.find_index(name)) {
                if affinity.check_attributes(self.0[index].cluster).is_ok() {
                    visit(index);
                }
            }
        }
    }
}
