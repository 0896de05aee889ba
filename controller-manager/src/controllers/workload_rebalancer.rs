//! Reconciles WorkloadRebalancers. Each triggers one rescheduling of the bindings of its workloads.

use crate::resources::SharedResources;
use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use multicluster::{
    cache::SharedCache,
    error::ignore_status_codes,
    queue::{Next, Priority, Queue},
    reconciler::Reconciler,
    rest::{ApiType, ObjectName, RestClient},
};
use regatta_crds::{
    add_seconds,
    rebalancer::{ObservedWorkload, RebalancerStatus, Workload, WorkloadRebalancer},
};
use regatta_informers::{bindings::BindingInformer, metadata::get_object_name, tasks::spawn_watch};
use regatta_propagation::object_key::{GroupKind, ObjectKey};
use serde_json::json;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};
use tokio::time::Instant;

const SUCCESSFUL: &str = "Successful";
/// The maximum number of one rebalancer's workloads whose bindings are patched concurrently.
const MAX_CONCURRENT_PATCHES: usize = 16;

struct RebalancerController {
    hub: RestClient,
    bindings: Arc<BindingInformer>,
    rebalancers: SharedCache<WorkloadRebalancer>,
    queue: Queue<ObjectName>,
}

pub fn start_controller(resources: &SharedResources) {
    let controller = Arc::new(RebalancerController {
        hub: resources.hub.clone(),
        bindings: resources.informers.bindings.clone(),
        rebalancers: SharedCache::new(ApiType::of::<WorkloadRebalancer>(), |json, _| serde_json::from_str(json)),
        queue: Queue::default(),
    });
    controller
        .rebalancers
        .subscribe(&controller, |controller, change| controller.queue.add(change.name.clone(), Priority::High));
    spawn_watch(&resources.runner.cancellation, &controller, &resources.hub_connection, |controller, hub| async move {
        controller.rebalancers.run_watch(&hub).await
    });
    resources.runner.start_controller(controller);
}

impl Reconciler for RebalancerController {
    type Key = ObjectName;
    type Error = kube::Error;

    fn get_name(&self) -> &str {
        "workload_rebalancer"
    }

    fn get_queue(&self) -> &Queue<ObjectName> {
        &self.queue
    }

    fn get_worker_count(&self) -> usize {
        4
    }

    async fn reconcile(self: Arc<Self>, name: ObjectName, _: Instant) -> kube::Result<Next> {
        self.reconcile_rebalancer(&name).await
    }
}

impl RebalancerController {
    async fn trigger_reschedule(
        &self,
        workload: &Workload,
        triggered_at: &Option<Time>,
    ) -> kube::Result<ObservedWorkload> {
        let key = ObjectKey::new(
            GroupKind::from_api_version(&workload.api_version, &workload.kind),
            &workload.namespace,
            &workload.name,
        );
        let bindings = self.bindings.list_by_template(&key);
        for binding in bindings.iter().filter(|binding| binding.spec.reschedule_triggered_at < *triggered_at) {
            let name = get_object_name(&binding.metadata);
            let patch = json!({"spec": {"rescheduleTriggeredAt": triggered_at}});
            let response = self.hub.patch(&self.bindings.get_path(&name), &patch).await?;
            self.bindings.insert_write_response(&name, &response);
        }
        let (result, reason) =
            if bindings.is_empty() { ("Failed", Some("ReferencedBindingNotFound".into())) } else { (SUCCESSFUL, None) };
        Ok(ObservedWorkload { workload: workload.clone(), result: Some(result.into()), reason })
    }

    async fn reconcile_rebalancer(&self, name: &ObjectName) -> kube::Result<Next> {
        let Some(rebalancer) = self.rebalancers.get(name) else { return Ok(Next::Done) };
        let WorkloadRebalancer { metadata, spec, status } = &*rebalancer;
        let path = ApiType::of::<WorkloadRebalancer>().object_path(name);
        let old_status = status.clone().unwrap_or_default();
        let now = Timestamp::now();
        if old_status.observed_generation != metadata.generation {
            let is_retained = |entry: &&ObservedWorkload| {
                entry.result.as_deref() == Some(SUCCESSFUL) || spec.workloads.contains(&entry.workload)
            };
            let mut observed: BTreeMap<_, _> = old_status
                .observed_workloads
                .iter()
                .filter(is_retained)
                .map(|entry| (&entry.workload, entry.clone()))
                .collect();
            let new_workloads: BTreeSet<_> =
                spec.workloads.iter().filter(|workload| !observed.contains_key(workload)).collect();
            let finish_time = match &old_status.finish_time {
                Some(finish_time) if new_workloads.is_empty() => Some(finish_time.clone()),
                _ => Some(Time(now)),
            };
            for batch in Vec::from_iter(new_workloads).chunks(MAX_CONCURRENT_PATCHES) {
                let requests =
                    batch.iter().map(|workload| self.trigger_reschedule(workload, &metadata.creation_timestamp));
                observed.extend(batch.iter().copied().zip(try_join_all(requests).await?));
            }
            let status = RebalancerStatus {
                observed_workloads: observed.into_values().collect(),
                observed_generation: metadata.generation,
                finish_time,
            };
            let patch = json!({"metadata": {"uid": metadata.uid}, "status": status});
            let response = self.hub.patch(&format!("{path}/status"), &patch).await?;
            self.rebalancers.insert_write_response(&response);
            return Ok(Next::Done);
        }
        let Some((finish_time, seconds)) = old_status.finish_time.zip(spec.ttl_seconds_after_finished) else {
            return Ok(Next::Done);
        };
        match add_seconds(finish_time.0, seconds.into()).duration_since(now).try_into() {
            Ok(remaining) => Ok(Next::After(remaining)),
            Err(_) => {
                let uid = metadata.uid.as_deref().unwrap_or_default();
                ignore_status_codes(self.hub.delete(&path, uid, metadata.resource_version.as_deref()).await, &[404])?;
                Ok(Next::Done)
            }
        }
    }
}
