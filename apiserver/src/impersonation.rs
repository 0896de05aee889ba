//! Ensures that a member's impersonation role covers the caller, before a request is proxied to that member.

use crate::{
    member_clients::{CACHE_SYNC_TIMEOUT, MemberClients, MemberRegistry},
    response::StatusError,
};
use http::StatusCode;
use k8s_openapi::api::authentication::v1::UserInfo;
use multicluster::error::format_error;
use parking_lot::Mutex;
use regatta_crds::cluster::Cluster;
use regatta_members::impersonation::{MAX_WATCH_LAG, ProxyAccessInformer, Subjects, sync_role};
use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};

/// The age after which a cached role is read from the member again before a request relies on it.
const ROLE_CACHE_TTL: Duration = Duration::from_secs(60);

/// The last observed state of a member's impersonation role.
#[derive(Default)]
pub struct RoleCache {
    cached: Mutex<Option<RoleState>>,
    write_lock: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
pub struct RoleState {
    pub subjects: Arc<Subjects>,
    checked_at: Instant,
    /// The latest time at which this or another process may have changed the role.
    pub changed_at: Instant,
}

#[derive(Default)]
pub struct ProxyAuthorizer {
    /// Its watches start with the first proxied request, and run until the process ends.
    proxy_access: OnceLock<Arc<ProxyAccessInformer>>,
    changed: Arc<watch::Sender<()>>,
}

impl ProxyAuthorizer {
    fn get_or_start_informer(&self, members: &MemberRegistry) -> &ProxyAccessInformer {
        self.proxy_access.get_or_init(|| {
            let informer = ProxyAccessInformer::new();
            informer.changes.subscribe(&self.changed, |changed, ()| changed.send_replace(()));
            let watched = informer.clone();
            let hub = members.hub.clone();
            tokio::spawn(async move { watched.run_watch(&hub).await });
            informer
        })
    }

    /// Returns the subjects that may use the proxy of `cluster`. Fails unless `user` is one within `MAX_WATCH_LAG`.
    async fn authorize_user(
        &self,
        members: &MemberRegistry,
        cluster: &str,
        user: &UserInfo,
    ) -> Result<Subjects, StatusError> {
        let proxy_access = self.get_or_start_informer(members);
        timeout(CACHE_SYNC_TIMEOUT, proxy_access.wait_until_synced())
            .await
            .map_err(|_| StatusError::unavailable("the hub's RBAC is not listed yet"))?;
        let mut changes = self.changed.subscribe();
        let deadline = Instant::now() + MAX_WATCH_LAG;
        loop {
            let authorized = proxy_access.list_authorized_subjects(cluster);
            if authorized.is_authorized(user) {
                return Ok(authorized);
            }
            if timeout_at(deadline, changes.changed()).await.is_err() {
                let message =
                    format!("no ClusterRoleBinding on the hub admits this user to the proxy of cluster {cluster}");
                return Err(StatusError(StatusCode::FORBIDDEN, message));
            }
        }
    }

    /// Ensures that the role in `cluster` allows impersonating `user`.
    pub async fn ensure_impersonation(
        &self,
        members: &MemberRegistry,
        cluster: &Cluster,
        clients: &MemberClients,
        user: &UserInfo,
    ) -> Result<RoleState, StatusError> {
        let name = cluster.get_name();
        let authorized = self.authorize_user(members, name, user).await?;
        let role_cache = &clients.role_cache;
        let get_sufficient_state = || {
            role_cache.cached.lock().clone().filter(|state| {
                state.checked_at.elapsed() < ROLE_CACHE_TTL
                    && state.subjects.has_same_bindings(&authorized)
                    && state.subjects.contains_user(user)
            })
        };
        if let Some(state) = get_sufficient_state() {
            return Ok(state);
        }
        let to_unavailable = |cause: &str| StatusError::unavailable(format!("cannot reach cluster {name}: {cause}"));
        let guard = timeout(CACHE_SYNC_TIMEOUT, role_cache.write_lock.lock()).await;
        let _guard = guard.map_err(|_| to_unavailable("it is slow to respond"))?;
        if let Some(state) = get_sufficient_state() {
            return Ok(state);
        }
        let secret = cluster.spec.impersonator_secret_ref.as_ref();
        let namespace = &secret.ok_or_else(|| to_unavailable("spec.impersonatorSecretRef is not set"))?.namespace;
        let hub_id = &members.get_hub_identity()?.id;
        let role = sync_role(&clients.controller_client, hub_id, namespace, &authorized, Some(user))
            .await
            .map_err(|error| to_unavailable(&format_error(&error)))?;
        let now = Instant::now();
        let mut cached = role_cache.cached.lock();
        let changed_at = match &*cached {
            Some(previous) if !role.is_written && *previous.subjects == role.subjects => previous.changed_at,
            _ => now,
        };
        Ok(cached.insert(RoleState { subjects: Arc::new(role.subjects), checked_at: now, changed_at }).clone())
    }
}
