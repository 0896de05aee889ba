//! The manager, which owns a process's clusters, tasks and leader election.

mod builder;
mod endpoints;

pub use builder::Builder;
pub use endpoints::Probe;

use crate::{
    Cluster, ClusterEvent,
    client::Fence,
    cluster::SharedConfig,
    cluster_registry::{ClusterRegistry, Handler},
    leader_election::LeaderElector,
};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// A process's role in leader election. Without leader election, a running manager is always the leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The manager is not running, or has not been able to read the Lease.
    Starting,
    /// Another process is the leader.
    Standby,
    /// This process is the leader. The value counts its terms, starting at 1.
    Leader(u64),
}

/// A handle to a task, controller or handler of a manager. Dropping the handle does not stop it.
#[derive(Clone)]
pub struct Handle(CancellationToken);

impl Handle {
    /// Cancels the task at its next `await`.
    pub fn stop(&self) {
        self.0.cancel();
    }
}

/// Connects to the clusters that a provider discovers, and runs controllers and tasks on them. Clones share their
/// state.
///
/// Controllers, tasks and handlers may be added before or during [`run`](Self::run).
///
/// ```
/// use multicluster::{ClusterEvent, Manager, provider::Files};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let manager = Manager::builder().name("inventory").provider(Files::new(["clusters/"])).build()?;
/// manager.on_cluster(|event| {
///     if let ClusterEvent::Added(cluster) = event {
///         println!("{} is here", cluster.name());
///     }
/// });
/// // A program would run until `multicluster::process::terminated()?`.
/// manager.run(manager.elected()).await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Manager(Arc<Inner>);

/// The elector, and the provider and server tasks, which `run` starts.
type PendingTasks = (Option<LeaderElector>, Vec<BoxFuture<'static, ()>>);

struct Inner {
    shared: Arc<SharedConfig>,
    local: Cluster,
    has_provider: bool,
    registry: Arc<ClusterRegistry>,
    role: watch::Sender<Role>,
    endpoints: Arc<endpoints::Endpoints>,
    pending_tasks: Mutex<Option<PendingTasks>>,
}

impl Manager {
    /// Returns a builder for a manager that is headless by default: no local cluster, provider or leader election.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Returns the local cluster. In a headless manager it serves only the views.
    pub fn local(&self) -> &Cluster {
        &self.0.local
    }

    /// Returns the cluster `name`, if it currently exists. The empty name selects the local cluster.
    pub fn cluster(&self, name: &str) -> Option<Cluster> {
        if name.is_empty() { Some(self.0.local.clone()) } else { self.0.registry.get(name) }
    }

    /// Returns the provider's clusters, sorted by name.
    pub fn clusters(&self) -> Vec<Cluster> {
        self.0.registry.list()
    }

    /// Calls `handler` with `Added` for each existing cluster, and then with every later event. Calls are serialized,
    /// so `handler` must not block.
    pub fn on_cluster(&self, handler: impl Fn(&ClusterEvent) + Send + Sync + 'static) -> Handle {
        let stop = self.0.shared.stop.child_token();
        let handler_stop = stop.clone();
        let task_stop = stop.clone();
        let handler: Arc<Handler> = Arc::new(move |event| {
            if !handler_stop.is_cancelled() {
                handler(event);
            }
        });
        self.0.registry.add_handler(&handler);
        // The registry's reference is weak, so this task keeps the handler alive until it is stopped.
        tokio::spawn(async move {
            task_stop.cancelled().await;
            drop(handler);
        });
        Handle(stop)
    }

    /// Runs `work` for each current and future cluster, until that cluster is removed. Dropping the future cancels all
    /// of these tasks.
    pub async fn for_each_cluster<F: Future<Output = ()> + Send + 'static>(
        &self,
        work: impl Fn(Cluster) -> F + Send + Sync + 'static,
    ) {
        let stop = CancellationToken::new();
        let _cancel_guard = stop.clone().drop_guard();
        let handler: Arc<Handler> = Arc::new(move |event| {
            if let ClusterEvent::Added(cluster) = event {
                let work = work(cluster.clone());
                let cluster = cluster.clone();
                tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
                    tokio::select! {
                        biased;
                        () = cluster.wait_for_removal() => {}
                        () = work => {}
                    }
                }));
            }
        });
        self.0.registry.add_handler(&handler);
        std::future::pending().await
    }

    /// Runs `task` until the manager stops, whether or not this process is the leader.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Handle {
        let stop = self.0.shared.stop.child_token();
        tokio::spawn(stop.clone().run_until_cancelled_owned(task));
        Handle(stop)
    }

    /// Calls `task` at the start of each leadership term, and drops its future when the term ends.
    pub fn while_leading<F: Future<Output = ()> + Send>(&self, task: impl Fn() -> F + Send + Sync + 'static) -> Handle {
        let mut roles = self.0.role.subscribe();
        self.spawn(async move {
            loop {
                let Ok(term) = roles.wait_for(|role| matches!(role, Role::Leader(_))).await.map(|role| *role) else {
                    return;
                };
                let work = async {
                    task().await;
                    std::future::pending().await
                };
                tokio::select! {
                    biased;
                    _ = async { roles.wait_for(|role| *role != term).await.is_ok() } => {}
                    () = work => {}
                }
            }
        })
    }

    /// Returns this process's current role.
    pub fn role(&self) -> Role {
        *self.0.role.borrow()
    }

    /// Waits until this process is the leader.
    pub async fn elected(&self) {
        // The sender lives as long as `self`.
        let _ = self.0.role.subscribe().wait_for(|role| matches!(role, Role::Leader(_))).await;
    }

    /// Returns the fence that blocks a former leader's writes, or `None` without leader election. [`Cluster::client`]
    /// already applies it.
    pub fn fence(&self) -> Option<Fence> {
        self.0.shared.fence.clone()
    }

    /// Runs the provider, the endpoints and leader election until `shutdown` completes. Then cancels all tasks and
    /// releases the Lease. A second call returns immediately.
    pub async fn run(&self, shutdown: impl Future<Output = ()>) {
        let Some((mut elector, tasks)) = self.0.pending_tasks.lock().take() else { return };
        let role = &self.0.role;
        let cancel_guard = self.0.shared.stop.clone().drop_guard();
        for task in tasks {
            self.spawn(task);
        }
        let election_loop = async {
            let Some(elector) = &mut elector else { return role.send_modify(|role| *role = Role::Leader(1)) };
            for term in 1..=u64::MAX {
                elector
                    .acquire_lease(|has_other_leader| {
                        role.send_modify(|role| *role = if has_other_leader { Role::Standby } else { Role::Starting })
                    })
                    .await;
                tracing::info!("leading");
                role.send_replace(Role::Leader(term));
                elector.renew_until_lost().await;
                tracing::warn!("lost the lease; all work has stopped");
                role.send_replace(Role::Starting);
            }
        };
        let run_forever = async {
            election_loop.await;
            std::future::pending::<()>().await;
        };
        tokio::select! {
            () = shutdown => {}
            () = run_forever => {}
        }
        role.send_replace(Role::Starting);
        drop(cancel_guard);
        for cluster in &self.clusters() {
            cluster.shut_down();
        }
        self.local().shut_down();
        if let Some(elector) = &mut elector {
            elector.release_lease().await;
        }
    }

    pub(crate) fn has_provider(&self) -> bool {
        self.0.has_provider
    }

    pub(crate) fn registry(&self) -> &ClusterRegistry {
        &self.0.registry
    }
}
