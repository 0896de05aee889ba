//! Finds the managed objects in a member that no binding records: those that this hub has lost in a restore, and those
//! of other hubs. They are reported, and never written to.

use crate::{
    members::{MemberCluster, ScanResult},
    resources::SharedResources,
    runtime::{
        runner::IterationTimer,
        write_priority::{WritePriority, wait_for_write_gap},
    },
};
use kube::core::ObjectMeta;
use multicluster::{
    error::{format_error, ignore_status_codes},
    panics,
    queue::compute_backoff,
    rest::{ApiType, RestClient},
};
use regatta_crds::{
    condition::{ConditionUpdate, join_truncated},
    well_known,
};
use regatta_informers::{bindings::BindingInformer, metadata::to_object_name, tombstones::TombstoneStore};
use regatta_propagation::{
    hub_identity::HubIdentity,
    object_key::{GroupKind, ObjectKey},
};
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};

/// The delay between connecting and scanning, in which the hub may still be creating bindings for existing objects.
const INITIAL_SCAN_DELAY: Duration = Duration::from_secs(3);

struct OrphanDetector {
    hub_identity: Arc<HubIdentity>,
    bindings: Arc<BindingInformer>,
    tombstones: Arc<TombstoneStore>,
    write_priority: Arc<WritePriority>,
    member: Arc<MemberCluster>,
}

pub fn start_controllers(resources: &Arc<SharedResources>) {
    resources.for_each_member(|resources, member, runner| {
        let detector = OrphanDetector {
            hub_identity: resources.hub_identity.clone(),
            bindings: resources.informers.bindings.clone(),
            tombstones: resources.informers.tombstones.clone(),
            write_priority: resources.write_priority.clone(),
            member: member.clone(),
        };
        runner.start_loop("orphan_detector", &member.name, |timer| detector.run_scans(timer));
    });
}

/// `orphans` maps a hub ID to the unrecorded member objects that have it.
fn summarize_scan(
    mut orphans: BTreeMap<String, Vec<ObjectKey>>,
    failures: &[String],
    local_hub_id: &str,
) -> ScanResult {
    let local_message = orphans
        .remove(local_hub_id)
        .map(|keys| format!("this hub has no record of {} of its copies: {}", keys.len(), join_truncated(&keys, ", ")));
    let foreign_messages = orphans.iter().map(|(hub_id, keys)| {
        format!("hub {hub_id} has {} there, such as {}", keys.len(), join_truncated(keys.first(), ""))
    });
    let failure =
        (!failures.is_empty()).then(|| format!("cannot scan for unknown copies of {}", join_truncated(failures, "; ")));
    let message = join_truncated(local_message.iter().cloned().chain(foreign_messages).chain(failure), "; ");
    if local_message.is_some() {
        ScanResult::Found(ConditionUpdate::new_true("Forgotten", message))
    } else if !orphans.is_empty() {
        ScanResult::Found(ConditionUpdate::new_true("OfAnotherHub", message))
    } else if !failures.is_empty() {
        ScanResult::Incomplete(message)
    } else {
        ScanResult::Clean
    }
}

impl OrphanDetector {
    /// Returns the unrecorded member objects of type `api`, each with the ID of its hub.
    async fn scan_kind(&self, client: &RestClient, api: &ApiType) -> kube::Result<Vec<(String, ObjectKey)>> {
        let is_recorded = |key: &ObjectKey| {
            self.tombstones.get(&self.member.name, key).is_some()
                || self
                    .bindings
                    .list_by_template(key)
                    .iter()
                    .any(|binding| binding.spec.is_recorded_cluster(&self.member.name))
        };
        let to_candidate = |metadata: ObjectMeta| {
            // An object that a member object owns may have inherited its managed label and annotations.
            if metadata.owner_references.is_some() {
                return None;
            }
            let hub_id = metadata.annotations?.remove(well_known::HUB_ID)?;
            let namespace = metadata.namespace.unwrap_or_default();
            let name = metadata.name?;
            let key = ObjectKey::new(GroupKind::new(&api.group, &api.kind), &namespace, &name);
            (hub_id != self.hub_identity.id || !is_recorded(&key)).then_some((hub_id, key))
        };
        let path = format!("{}?labelSelector={}%3Dtrue", api.collection_path(""), well_known::MANAGED);
        // A kind that has been deleted since discovery has no objects.
        let candidates =
            ignore_status_codes(client.filter_map_metadata(&path, to_candidate).await, &[404])?.unwrap_or_default();
        let mut orphans = Vec::new();
        for (hub_id, key) in candidates {
            // An object may be deleted, and removed from its binding, while the list is in flight.
            let is_orphan = hub_id != self.hub_identity.id
                || (!is_recorded(&key)
                    && ignore_status_codes(client.get(&api.object_path(&to_object_name(&key))).await, &[404])?
                        .is_some());
            if is_orphan {
                orphans.push((hub_id, key));
            }
        }
        Ok(orphans)
    }

    async fn scan_member(&self, client: &RestClient) -> ScanResult {
        let mut orphans = BTreeMap::<_, Vec<_>>::new();
        let mut failures = Vec::new();
        let kinds: Vec<_> = self.member.get_discovery().stored_kinds().cloned().collect();
        for api in kinds {
            wait_for_write_gap(&[&self.write_priority.delivery], Instant::now()).await;
            match self.scan_kind(client, &api).await {
                Ok(kind_orphans) => {
                    for (hub_id, key) in kind_orphans {
                        orphans.entry(hub_id).or_default().push(key);
                    }
                }
                Err(error) => failures.push(format!("{}: {}", api.plural, format_error(&error))),
            }
        }
        summarize_scan(orphans, &failures, &self.hub_identity.id)
    }

    /// Scans after each new connection, and again with backoff until a scan is clean.
    async fn run_scans(self, timer: IterationTimer) {
        let mut unchanged_count = 0;
        loop {
            let client = self.member.connection.wait_for_server().await;
            sleep(INITIAL_SCAN_DELAY).await;
            let scan = Box::pin(async {
                let result = panics::catch(self.scan_member(&client)).await;
                result.unwrap_or_else(|panic| ScanResult::Incomplete(panic.to_string()))
            });
            let result = tokio::select! {
                result = timer.measure(scan, |result| !matches!(result, ScanResult::Incomplete(_))) => result,
                () = self.member.connection.wait_for_replacement(&client) => continue,
            };
            let is_clean = result == ScanResult::Clean;
            unchanged_count = if self.member.set_scan_result(result) { 0 } else { unchanged_count + 1 };
            tokio::select! {
                () = self.member.connection.wait_for_replacement(&client) => {}
                () = self.member.orphan_scan_requested.notified() => {}
                () = sleep(10 * compute_backoff(unchanged_count + 6)), if !is_clean => {}
            }
        }
    }
}
