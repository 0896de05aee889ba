//! The hub's Clusters with their credentials, and one value per Cluster for the state that a process keeps about it.

use crate::{
    clusters::ClusterInformer,
    credentials::{Credential, CredentialError, Credentials},
};
use multicluster::{
    cache::{Change, ObjectChange},
    connection::Connection,
    exec_credentials::AllowList,
    kubeconfig::ConnectionConfig,
    rest::ObjectName,
    subscribers::Subscribers,
};
use parking_lot::RwLock;
use regatta_crds::cluster::{Cluster, SecretReference};
use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};
use tokio_util::sync::CancellationToken;

type CreateMemberFn<M> = dyn Fn(&Cluster, CancellationToken) -> Arc<M> + Send + Sync;

/// Keeps one `M` per Cluster. A Cluster that is recreated under the same name gets a new one.
pub struct ClusterRegistry<M> {
    /// The owner of the registry runs its watch.
    pub clusters: Arc<ClusterInformer>,
    hub: Connection,
    credentials: Credentials,
    members: RwLock<BTreeMap<String, (Arc<M>, CancellationToken)>>,
    create_member: Box<CreateMemberFn<M>>,
    cancellation: CancellationToken,
    /// Receives each new member.
    pub additions: Subscribers<Arc<M>>,
    /// Receives a member whose Cluster's spec, deletion timestamp or credential Secrets have changed.
    pub settings_changes: Subscribers<Arc<M>>,
}

impl<M: Send + Sync + 'static> ClusterRegistry<M> {
    /// `create_member` receives a child of `cancellation`, which is cancelled when the Cluster is deleted. Subscribers
    /// to `clusters` that are added after this call see the registry already updated.
    pub fn new(
        hub: &Connection,
        clusters: Arc<ClusterInformer>,
        allowed_commands: AllowList,
        cancellation: CancellationToken,
        create_member: impl Fn(&Cluster, CancellationToken) -> Arc<M> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let registry = Arc::new_cyclic(|weak_registry: &Weak<Self>| {
            let weak_registry = weak_registry.clone();
            let on_secret_change = move |change: Change<'_, Credential>| {
                if let (Change::Object { name, .. }, Some(registry)) = (change, weak_registry.upgrade()) {
                    registry.handle_secret_change(name);
                }
            };
            Self {
                clusters,
                hub: hub.clone(),
                credentials: Credentials::new(allowed_commands, on_secret_change),
                members: RwLock::default(),
                create_member: Box::new(create_member),
                cancellation,
                additions: Subscribers::default(),
                settings_changes: Subscribers::default(),
            }
        });
        registry.clusters.subscribe(&registry, Self::handle_cluster_change);
        registry
    }

    pub fn get_member(&self, name: &str) -> Option<Arc<M>> {
        self.members.read().get(name).map(|(member, _)| member.clone())
    }

    /// Returns the members, sorted by name.
    pub fn list_members(&self) -> Vec<Arc<M>> {
        self.members.read().values().map(|(member, _)| member.clone()).collect()
    }

    /// Returns the configuration with which to connect to `cluster`, and the `resourceVersion` of its Secret. Waits,
    /// without a timeout, until the Secrets of that namespace are listed.
    pub async fn load_config(&self, cluster: &Cluster) -> Result<(ConnectionConfig, String), CredentialError> {
        let secret = cluster.spec.secret_ref.as_ref().ok_or(CredentialError::NoSecretRef)?;
        let credential = self.load_credential(secret).await?;
        Ok((credential.build_config(&cluster.spec, self.get_allowed_commands()), credential.version.clone()))
    }

    /// Returns the credential in `secret`, and waits as [`Self::load_config`] does.
    pub async fn load_credential(&self, secret: &SecretReference) -> Result<Arc<Credential>, CredentialError> {
        self.credentials.get_credential(&self.hub, secret).await
    }

    pub fn get_allowed_commands(&self) -> &AllowList {
        &self.credentials.allowed_commands
    }

    fn handle_cluster_change(&self, change: &ObjectChange<Cluster>) {
        let name = &change.name.name;
        if change.affects(|cluster| cluster.metadata.uid.clone()) {
            self.replace_member(name, change.new.as_deref());
        // Setting the deletion timestamp also increments the generation.
        } else if change.affects(|cluster| cluster.metadata.generation) {
            self.notify_settings_change(name);
        }
    }

    fn handle_secret_change(&self, name: &ObjectName) {
        for cluster in self.clusters.list_secret_users(&name.namespace, &name.name) {
            self.notify_settings_change(cluster.get_name());
        }
    }

    fn notify_settings_change(&self, name: &str) {
        if let Some(member) = self.get_member(name) {
            self.settings_changes.notify(&member);
        }
    }

    fn replace_member(&self, name: &str, cluster: Option<&Cluster>) {
        let cancellation = self.cancellation.child_token();
        let new_member = cluster.map(|cluster| (self.create_member)(cluster, cancellation.clone()));
        let old_entry = match &new_member {
            Some(member) => self.members.write().insert(name.into(), (member.clone(), cancellation)),
            None => self.members.write().remove(name),
        };
        if let Some((_, old_cancellation)) = old_entry {
            old_cancellation.cancel();
        }
        if let Some(member) = new_member {
            self.additions.notify(&member);
        }
    }
}
