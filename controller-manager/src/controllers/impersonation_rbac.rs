//! Syncs the impersonation role in every Ready member with the hub's RBAC, and deletes it when the member is unjoined.

use crate::{
    members::{MemberChange, MemberCluster, MemberEvent, MemberRegistry},
    resources::SharedResources,
};
use multicluster::{
    error::format_error,
    events::Recorder,
    queue::{Next, Priority, Queue},
    reconciler::Reconciler,
    rest::RestClient,
};
use parking_lot::Mutex;
use regatta_crds::cluster::Cluster;
use regatta_informers::tasks::spawn_watch;
use regatta_members::{
    clusters::ClusterInformer,
    impersonation::{self, MAX_WATCH_LAG, ProxyAccessInformer, Subjects},
};
use regatta_propagation::hub_identity::HubIdentity;
use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
};
use tokio::time::Instant;

struct ImpersonationRbacController {
    hub_identity: Arc<HubIdentity>,
    events: Arc<Recorder>,
    clusters: Arc<ClusterInformer>,
    members: Arc<MemberRegistry>,
    proxy_access: Arc<ProxyAccessInformer>,
    /// By cluster name, the role as of the last sync.
    synced: Mutex<HashMap<String, SyncRecord>>,
    queue: Queue<String>,
}

#[derive(PartialEq)]
struct SyncRecord {
    cluster_uid: Option<String>,
    /// The namespace of the impersonator ServiceAccount.
    namespace: String,
    subjects: Subjects,
}

pub fn start_controller(resources: &SharedResources) {
    let controller = Arc::new(ImpersonationRbacController {
        hub_identity: resources.hub_identity.clone(),
        events: resources.events.clone(),
        clusters: resources.clusters.clone(),
        members: resources.members.clone(),
        proxy_access: ProxyAccessInformer::new(),
        synced: Mutex::default(),
        queue: Queue::default(),
    });
    controller.proxy_access.changes.subscribe(&controller, |controller, ()| {
        for member in controller.members.list_members() {
            controller.queue.add(member.name.clone(), Priority::Low);
        }
    });
    resources.clusters.subscribe(&controller, |controller, change| {
        if change.affects(|cluster| (cluster.is_terminating(), cluster.spec.impersonator_secret_ref.clone())) {
            controller.queue.add(change.name.name.clone(), Priority::High);
        }
    });
    resources.members.subscribe(&controller, |controller, MemberEvent { member, change }| {
        if matches!(change, MemberChange::Connection(_)) {
            controller.queue.add(member.name.clone(), Priority::Low);
        }
    });
    let cancellation = &resources.runner.cancellation;
    spawn_watch(cancellation, &controller.proxy_access, &resources.hub_connection, |informer, hub| async move {
        informer.run_watch(&hub).await
    });
    resources.runner.start_controller(controller);
}

impl Reconciler for ImpersonationRbacController {
    type Key = String;
    type Error = kube::Error;

    fn get_name(&self) -> &str {
        "impersonation_rbac"
    }

    fn get_queue(&self) -> &Queue<String> {
        &self.queue
    }

    fn get_worker_count(&self) -> usize {
        16
    }

    async fn reconcile(self: Arc<Self>, name: String, _: Instant) -> kube::Result<Next> {
        let (Some(cluster), Some(member)) = (self.clusters.get_cluster(&name), self.members.get_member(&name)) else {
            self.synced.lock().remove(&name);
            return Ok(Next::Done);
        };
        // A member that is not Ready is enqueued when it gets a connection.
        let Some(client) = member.connection.current_server() else { return Ok(Next::Done) };
        let result = self.reconcile_role(&cluster, &member, &client).await;
        if let Err(error) = &result {
            self.events.warning(member.object_reference.clone(), "SyncImpersonationConfigFailed", &format_error(error));
        }
        result
    }
}

impl ImpersonationRbacController {
    async fn reconcile_role(
        &self,
        cluster: &Cluster,
        member: &MemberCluster,
        client: &RestClient,
    ) -> kube::Result<Next> {
        let Some(secret) = &cluster.spec.impersonator_secret_ref else { return Ok(Next::Done) };
        if cluster.is_terminating() {
            let result = impersonation::delete_role(client, &self.hub_identity.id).await;
            member.is_role_deletion_attempted.store(true, Ordering::Release);
            return result.map(|()| Next::Done);
        }
        self.proxy_access.wait_until_synced().await;
        let desired = SyncRecord {
            cluster_uid: cluster.metadata.uid.clone(),
            namespace: secret.namespace.clone(),
            subjects: self.proxy_access.list_authorized_subjects(&member.name),
        };
        if self.synced.lock().get(&member.name) == Some(&desired) {
            return Ok(Next::Done);
        }
        let is_change = self.synced.lock().remove(&member.name).is_some();
        let role =
            impersonation::sync_role(client, &self.hub_identity.id, &secret.namespace, &desired.subjects, None).await?;
        if role.is_written {
            let message = "its proxy admits the same users as the hub";
            self.events.normal_unthrottled(member.object_reference.clone(), "SyncImpersonationConfigSucceed", message);
        }
        // An API server whose watch lags may restore the previous subjects, so a change is synced a second time.
        if is_change {
            return Ok(Next::After(MAX_WATCH_LAG));
        }
        self.synced.lock().insert(member.name.clone(), desired);
        Ok(Next::Done)
    }
}
