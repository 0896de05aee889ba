//! Detects that another cluster has taken over a member's address, before the next probe does.
//!
//! A member stays Ready through an outage shorter than the failure threshold. So after any sign of an outage, the
//! cluster ID is read again before the next write.

use super::MemberCluster;
use multicluster::{identity::cluster_id, rest::RestClient};
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
pub struct IdentityCheck {
    interruption_count: AtomicU64,
    /// The value of `interruption_count` before the last successful check.
    verified_count: AtomicU64,
}

impl MemberCluster {
    /// Records a failed probe or list, or an object that has disappeared without a watch event.
    pub fn record_interruption(&self) {
        self.identity_check.interruption_count.fetch_add(1, Ordering::SeqCst);
    }

    /// Returns false if `client` reaches another cluster than `spec.id`. Makes a request only after an interruption.
    pub async fn verify_identity(&self, client: &RestClient) -> kube::Result<bool> {
        let IdentityCheck { interruption_count, verified_count } = &self.identity_check;
        let observed_count = interruption_count.load(Ordering::SeqCst);
        if verified_count.load(Ordering::SeqCst) >= observed_count {
            return Ok(true);
        }
        let Some(cluster) = self.environment.clusters.get_cluster(&self.name) else { return Ok(false) };
        let Some(expected_id) = cluster.spec.id.as_ref().filter(|id| !id.is_empty()) else { return Ok(true) };
        if cluster_id(client, Some(&self.get_discovery())).await? != *expected_id {
            self.probe_requested.notify_one();
            return Ok(false);
        }
        verified_count.fetch_max(observed_count, Ordering::SeqCst);
        Ok(true)
    }
}
