//! Keeps an edit of a template from overtaking an earlier change of its policy, such as a suspension.
//!
//! Policies and templates arrive on separate watches, which have no order relative to each other. So before an edit is
//! propagated, the cached policy is compared with a read from the hub that started after the edit was observed.

use super::{BindingController, detector::ClaimedTemplate};
use crate::state::claims::get_policy_name;
use kube::core::PartialObjectMeta;
use multicluster::rest::{ObjectName, RestClient};
use parking_lot::Mutex;
use regatta_planner::compute_binding::Dependent;
use regatta_propagation::{object_key::ObjectKey, policy::claim::CachedPolicy};
use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

#[derive(Default)]
struct LastRead {
    /// The value of `GenerationReader::sequence` when the request started.
    sequence: u64,
    /// `None` if the policy does not exist.
    generation: Option<i64>,
}

/// Reads the generations of policies from the hub. Concurrent callers for one policy share a request.
#[derive(Default)]
pub struct GenerationReader {
    sequence: AtomicU64,
    /// Has an entry only while a caller waits for that path.
    reads_by_path: Mutex<HashMap<String, Arc<tokio::sync::Mutex<LastRead>>>>,
}

impl GenerationReader {
    /// Returns the generation of the object at `path`, as of some time after this call has started.
    async fn read_generation(&self, hub: &RestClient, path: &str) -> kube::Result<Option<i64>> {
        let call_sequence = self.sequence.fetch_add(1, Ordering::SeqCst);
        let shared_read = self.reads_by_path.lock().entry(path.into()).or_default().clone();
        let read_if_older = async {
            let mut last_read = shared_read.lock().await;
            if last_read.sequence <= call_sequence {
                let sequence = self.sequence.fetch_add(1, Ordering::SeqCst);
                let policy = hub.get_opt::<PartialObjectMeta>(path).await?;
                let generation = policy.map(|policy| policy.metadata.generation.unwrap_or(0));
                *last_read = LastRead { sequence, generation };
            }
            Ok(last_read.generation)
        };
        let result = read_if_older.await;
        drop(shared_read);
        self.reads_by_path.lock().retain(|_, shared_read| Arc::strong_count(shared_read) > 1);
        result
    }
}

impl BindingController {
    /// Returns true if `claimed` must wait for a change of a policy that its inputs do not reflect yet.
    pub async fn awaits_policy_change(&self, claimed: &ClaimedTemplate) -> kube::Result<bool> {
        let is_edit = claimed.is_new_version && self.works.get(&claimed.template.key).is_some();
        if is_edit {
            for (name, cached_policy) in self.collect_governing_policies(claimed) {
                let path = self.policies.get_path(&name);
                if self.generation_reader.read_generation(&self.hub, &path).await? != Some(cached_policy.generation) {
                    return Ok(true);
                }
            }
        }
        Ok(claimed.cached_policy.is_none()
            && claimed.dependents.iter().any(|dependent| self.has_unrecorded_suspension(dependent)))
    }

    /// Returns the policy that claims the template, or else the policies that claim its dependents.
    fn collect_governing_policies(&self, claimed: &ClaimedTemplate) -> BTreeMap<ObjectName, Arc<CachedPolicy>> {
        let policies = match &claimed.cached_policy {
            Some(cached_policy) => vec![cached_policy.clone()],
            None => claimed
                .dependents
                .iter()
                .filter_map(|(dependent, _)| self.find_claiming_policy(&dependent.binding))
                .collect(),
        };
        policies.into_iter().map(|cached_policy| (get_policy_name(&cached_policy.policy_ref), cached_policy)).collect()
    }

    /// Returns true if the policy of `dependent` has a suspension that its binding is still to record.
    fn has_unrecorded_suspension(&self, (dependent, _): &Dependent) -> bool {
        let Some(cached_policy) = self.find_claiming_policy(&dependent.binding) else { return false };
        let policy_spec = &cached_policy.policy.spec;
        let Some(suspension) = &policy_spec.suspension else { return false };
        // The binding of a deleted template is not updated, and a Lazy policy waits for its template to change.
        let is_live = self.may_be_live(&ObjectKey::from_binding(&dependent.binding));
        if !is_live || policy_spec.activation_preference.is_some() {
            return false;
        }
        let spec = &dependent.binding.spec;
        spec.iter_recorded_clusters()
            .any(|cluster| suspension.includes_cluster(cluster) && !spec.is_suspended_in(cluster))
    }
}
