//! The moment in a leader term at which the hub's caches have synced and the controllers may start.

use multicluster::subscribers::Subscribers;
use std::sync::OnceLock;
use tokio::{sync::SetOnce, time::Instant};

#[derive(Default)]
pub struct Startup {
    started_at: OnceLock<Instant>,
    /// Notified once, before any worker starts.
    pub hooks: Subscribers<()>,
    workers_released: SetOnce<()>,
}

impl Startup {
    pub fn complete(&self) {
        self.started_at.get_or_init(Instant::now);
        self.hooks.notify(&());
        self.workers_released.set(()).ok();
    }

    pub fn is_complete(&self) -> bool {
        self.started_at.get().is_some()
    }

    pub fn get_start_time(&self) -> Option<Instant> {
        self.started_at.get().copied()
    }

    pub async fn wait_until_complete(&self) {
        self.workers_released.wait().await;
    }
}
