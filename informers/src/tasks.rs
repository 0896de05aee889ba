//! Background tasks that end with a cancellation token.

use multicluster::connection::Connection;
use std::sync::Arc;
use tokio_util::sync::CancellationToken;

/// Runs `task` in the background until `cancellation` is cancelled.
pub fn spawn_until(cancellation: &CancellationToken, task: impl Future<Output = ()> + Send + 'static) {
    // Without the box, the spawned task would allocate space for the future twice.
    tokio::spawn(cancellation.clone().run_until_cancelled_owned(Box::pin(task)));
}

/// Runs `watch` with clones of `informer` and `connection`, until `cancellation` is cancelled.
pub fn spawn_watch<T, F: Future<Output = ()> + Send + 'static>(
    cancellation: &CancellationToken,
    informer: &Arc<T>,
    connection: &Connection,
    watch: impl FnOnce(Arc<T>, Connection) -> F,
) {
    spawn_until(cancellation, watch(informer.clone(), connection.clone()));
}
