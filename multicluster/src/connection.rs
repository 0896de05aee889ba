//! A shared handle to a cluster's client, which can be replaced or cleared while caches use it.

use crate::rest::RestClient;
use tokio::sync::watch;

/// Clones share the same state. When the server is replaced, caches relist and retain their entries until then.
#[derive(Clone, Default)]
pub struct Connection(watch::Sender<Option<RestClient>>);

impl Connection {
    /// Creates a connection to `server`. The default connection has no server.
    pub fn new(server: RestClient) -> Self {
        Self(watch::Sender::new(Some(server)))
    }

    /// Returns the current server, if one is set.
    pub fn current_server(&self) -> Option<RestClient> {
        self.0.borrow().clone()
    }

    /// Replaces the server, or clears it with `None`.
    pub fn set_server(&self, server: Option<RestClient>) {
        self.0.send_replace(server);
    }

    /// Waits until a server is set, and returns it.
    pub async fn wait_for_server(&self) -> RestClient {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(server) = changes.borrow_and_update().clone() {
                return server;
            }
            // The sender lives as long as `self`.
            let _ = changes.changed().await;
        }
    }

    /// Waits until `server` has been replaced or cleared.
    pub async fn wait_for_replacement(&self, server: &RestClient) {
        let _ = self
            .0
            .subscribe()
            .wait_for(|current| !current.as_ref().is_some_and(|current| current.ptr_eq(server)))
            .await;
    }
}
