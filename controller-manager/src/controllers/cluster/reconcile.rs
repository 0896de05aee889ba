//! One reconcile of a Cluster: its finalizer, taints and status, or the next step of its unjoin.

use super::ClusterController;
use crate::members::{CapacityState, MemberCluster, ProbeStatus, ScanResult};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use multicluster::{
    error::{ignore_status_codes, is_race_error},
    queue::Next,
    rest::build_path,
};
use regatta_crds::{
    cluster::{Cluster, ClusterStatus},
    condition::{self, Condition, ConditionStatus, ConditionUpdate, EVICTION_PAUSED, UNKNOWN_COPIES, join_truncated},
    names,
    taint::Taint,
    taint_policy::apply_taint_policies,
    well_known,
};
use regatta_informers::metadata::{build_finalizer_removal_patch, get_terminating_duration, has_finalizer};
use regatta_members::probe;
use regatta_scheduler::eviction::MASS_OUTAGE_MESSAGE;
use serde_json::{Value, json};
use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};
use tokio::time::timeout;

/// How long an unjoin waits for a Ready member to delete its impersonation role and the objects in its tombstones.
const UNJOIN_CLEANUP_TIMEOUT: Duration = Duration::from_secs(30);

/// The type of the condition that a Cluster has while its nodes, pods or quotas cannot be listed.
const CAPACITY_UNKNOWN: &str = "CapacityUnknown";

/// The time between checks while an unjoin waits for the member's objects to be removed.
const UNJOIN_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// One reconcile of a Cluster. Its taints and its status derive from the same `probe_status`.
pub struct ClusterReconcile<'a> {
    pub controller: &'a ClusterController,
    pub member: &'a MemberCluster,
    pub probe_status: ProbeStatus,
}

impl ClusterReconcile<'_> {
    /// Updates the finalizer, the taints and the status, or takes the next step of an unjoin.
    pub async fn update_cluster(&self, mut cluster: Arc<Cluster>) -> kube::Result<Next> {
        let is_ready = self.probe_status.ready.status;
        if cluster.is_terminating() {
            self.write_status(&cluster).await?;
            return self.finalize_cluster(&cluster).await;
        }
        let mut patch = json!({"metadata": {"resourceVersion": cluster.metadata.resource_version}});
        if !has_finalizer(&cluster.metadata, well_known::CLUSTER_FINALIZER) {
            let finalizers = cluster.metadata.finalizers.iter().flatten().map(String::as_str);
            patch["metadata"]["finalizers"] = finalizers.chain([well_known::CLUSTER_FINALIZER]).collect();
        }
        // A recovered cluster loses its taints before it is reported Ready, or its workloads would then be evicted.
        let mut conditions = cluster.get_conditions().to_vec();
        let now = Timestamp::now();
        condition::apply_update(&mut conditions, condition::READY, &self.probe_status.ready, now);
        let mut taints = apply_taint_policies(
            self.controller.taint_policies.list().iter().map(Arc::as_ref),
            &cluster,
            &conditions,
            now,
        );
        let policy_taint_message =
            (taints != cluster.spec.taints).then(|| format!("its taints are now: [{}]", join_truncated(&taints, ", ")));
        let is_not_ready_taint = |taint: &Taint| taint.has_same_key_and_effect(&Taint::new_not_ready());
        if taints.iter().any(is_not_ready_taint) == is_ready {
            taints.retain(|taint| !is_not_ready_taint(taint));
            if !is_ready {
                taints.push(Taint::new_not_ready());
            }
        }
        if taints != cluster.spec.taints {
            patch["spec"] = json!({"taints": (!taints.is_empty()).then_some(taints)});
        }
        if !patch["spec"].is_null() || !patch["metadata"]["finalizers"].is_null() {
            cluster = match self.patch_cluster(&patch).await {
                Ok(patched) => patched,
                // A denied taint must not leave an unreachable member Ready.
                Err(error) if !is_ready && !is_race_error(&error) => {
                    self.write_status(&cluster).await?;
                    return Err(error);
                }
                Err(error) => return Err(error),
            };
            if let Some(message) = &policy_taint_message {
                let subject = self.member.object_reference.clone();
                self.controller.events.normal_unthrottled(subject, "TaintClusterSucceed", message);
            }
        }
        let next = self.reconcile_execution_namespace().await;
        self.write_status(&cluster).await?;
        next
    }

    async fn reconcile_execution_namespace(&self) -> kube::Result<Next> {
        let namespaces = &self.controller.execution_namespaces;
        let cluster_uid = &self.member.object_reference.uid;
        let stored = namespaces.lock().remove(&self.member.name);
        // The tombstones of an unjoined Cluster must not be written for a later one of the same name.
        let mut namespace = stored.filter(|namespace| namespace.cluster_uid == *cluster_uid).unwrap_or_default();
        namespace.cluster_uid.clone_from(cluster_uid);
        let result = namespace.reconcile(self.controller, self.member).await;
        namespaces.lock().insert(self.member.name.clone(), namespace);
        result
    }

    fn get_cluster_path(&self) -> String {
        build_path::<Cluster>("", &self.member.name)
    }

    async fn patch_cluster(&self, patch: &Value) -> kube::Result<Arc<Cluster>> {
        let response = self.controller.hub.patch(&self.get_cluster_path(), patch).await?;
        self.controller.clusters.insert_write_response(&response);
        multicluster::rest::parse_response(&response)
    }

    async fn write_status(&self, cluster: &Cluster) -> kube::Result<()> {
        let ready = &self.probe_status.ready;
        let member = self.member;
        let mut status = cluster.status.clone().unwrap_or_default();
        let now = Timestamp::now();
        // Recorded only once the status is stored, or every retry of a denied write would add Events.
        let mut warnings = Vec::new();
        if condition::apply_update(&mut status.conditions, condition::READY, ready, now) && !ready.status {
            warnings.push((ready.reason, ready.message.clone()));
        }
        status.connection_failure = self.probe_status.connection_failure;
        if ready.status {
            let (apis, complete) = probe::build_api_enablements(&member.get_discovery(), &status.api_enablements);
            condition::apply_update(&mut status.conditions, condition::COMPLETE_API_ENABLEMENTS, &complete, now);
            status.kubernetes_version = self.probe_status.kubernetes_version.clone();
            status.api_enablements = apis;
            status.secret_version.clone_from(&self.probe_status.secret_version);
            self.update_capacity(cluster, &mut status, now).await;
        }
        if !ready.status && self.controller.members.is_mass_outage_suspected() {
            let message = format!("{MASS_OUTAGE_MESSAGE}; `regatta drain` still evicts");
            let eviction_pause = ConditionUpdate::new_true("MassOutage", message);
            if condition::apply_update(&mut status.conditions, EVICTION_PAUSED, &eviction_pause, now) {
                warnings.push((EVICTION_PAUSED, eviction_pause.message));
            }
        } else {
            status.conditions.retain(|condition| condition.type_ != EVICTION_PAUSED);
        }
        match member.get_scan_result() {
            Some(ScanResult::Clean) => status.conditions.retain(|condition| condition.type_ != UNKNOWN_COPIES),
            Some(ScanResult::Found(orphans_condition))
                if condition::apply_update(&mut status.conditions, UNKNOWN_COPIES, &orphans_condition, now) =>
            {
                warnings.push((UNKNOWN_COPIES, orphans_condition.message));
            }
            Some(ScanResult::Incomplete(message)) => set_scan_failed(&mut status.conditions, &message, now),
            Some(ScanResult::Found(_)) | None => {}
        }
        if cluster.status.as_ref() != Some(&status) {
            let updated = Cluster { status: Some(status), ..cluster.clone() };
            let response =
                self.controller.hub.replace(&format!("{}/status", self.get_cluster_path()), &updated).await?;
            self.controller.clusters.insert_write_response(&response);
        }
        for (reason, message) in warnings {
            self.controller.events.warning(member.object_reference.clone(), reason, &message);
        }
        Ok(())
    }

    async fn update_capacity(&self, cluster: &Cluster, status: &mut ClusterStatus, now: Timestamp) {
        let capacity = &self.member.capacity;
        // A new member's first status waits briefly for its capacity. A large member's capacity is in a later status.
        if status.node_summary.is_none() && matches!(self.member.get_capacity_state(), CapacityState::Loading) {
            timeout(Duration::from_millis(500), capacity.wait_until_synced()).await.ok();
        }
        let state = self.member.get_capacity_state();
        let summaries = capacity.get_summaries(&cluster.spec.resource_models);
        match state {
            CapacityState::Synced => status.conditions.retain(|condition| condition.type_ != CAPACITY_UNKNOWN),
            CapacityState::Loading => {}
            CapacityState::Unknown(cause) => {
                let message = format!("{cause}. The cluster gets no more replicas that are placed by capacity");
                condition::apply_update(
                    &mut status.conditions,
                    CAPACITY_UNKNOWN,
                    &ConditionUpdate::new_true("ListFailed", message),
                    now,
                );
                // Other schedulers would treat outdated summaries as free capacity.
                status.node_summary = None;
                status.resource_summary = None;
            }
        }
        if let Some((nodes, resources)) = summaries {
            status.node_summary = Some(nodes);
            status.resource_summary = Some(resources);
        }
    }

    /// Deletes the execution namespace and removes the Cluster's finalizer, once no binding records the cluster.
    async fn finalize_cluster(&self, cluster: &Cluster) -> kube::Result<Next> {
        let controller = self.controller;
        let member = self.member;
        if !has_finalizer(&cluster.metadata, well_known::CLUSTER_FINALIZER) {
            return Ok(Next::Done);
        }
        let tombstone_keys = controller.tombstones.list_keys(&member.name);
        let awaits_role_deletion = cluster.spec.impersonator_secret_ref.is_some()
            && !member.is_role_deletion_attempted.load(Ordering::Acquire);
        let awaits_cleanup = (awaits_role_deletion || !tombstone_keys.is_empty())
            && member.is_ready()
            && get_terminating_duration(&cluster.metadata) < Some(UNJOIN_CLEANUP_TIMEOUT);
        // Nothing removes the cluster from a binding that has no work, such as an invalid one, so those are ignored.
        let is_loading = !controller.works.are_all_current() || controller.templates.is_loading();
        let is_recorded = controller
            .bindings
            .list_templates_in_cluster(&member.name, None)
            .iter()
            .any(|key| is_loading || controller.works.get(key).is_some());
        if is_recorded || awaits_cleanup {
            return Ok(Next::After(UNJOIN_POLL_INTERVAL));
        }
        for key in tombstone_keys {
            controller.events.warning(
                member.object_reference.clone(),
                "CopyLeftBehind",
                &format!("{key} was never removed from {}", member.name),
            );
        }
        let path = build_path::<Namespace>("", &names::format_execution_namespace(&member.name));
        if let Some(Namespace { metadata, .. }) = controller.hub.get_opt(&path).await? {
            let uid = metadata.uid.unwrap_or_default();
            ignore_status_codes(controller.hub.delete(&path, &uid, None).await, &[404, 409])?;
        }
        self.patch_cluster(&build_finalizer_removal_patch(&cluster.metadata, well_known::CLUSTER_FINALIZER)).await?;
        Ok(Next::Done)
    }
}

/// Sets the UnknownCopies condition to Unknown, which a [`ConditionUpdate`] cannot express.
fn set_scan_failed(conditions: &mut Vec<Condition>, message: &str, now: Timestamp) {
    let previous =
        condition::find_by_type(conditions, UNKNOWN_COPIES).filter(|old| old.status == ConditionStatus::Unknown);
    let transition_time = previous.map_or(now, |old| old.last_transition_time.0);
    condition::apply_update(conditions, UNKNOWN_COPIES, &ConditionUpdate::new_false("ScanFailed", message), now);
    if let Some(condition) = conditions.iter_mut().find(|condition| condition.type_ == UNKNOWN_COPIES) {
        condition.status = ConditionStatus::Unknown;
        condition.last_transition_time.0 = transition_time;
    }
}
