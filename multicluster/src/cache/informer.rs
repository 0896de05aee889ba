//! An informer: a cache together with the task that runs its watch.

use super::{Cache, Change, Source, State};
use crate::{connection::Connection, error::RequestFailure};
use serde::de::DeserializeOwned;
use std::{ops::Deref, sync::Arc};
use tokio::task::JoinHandle;

/// A [`Cache`] with a background watch, which stops when this is dropped.
pub struct Informer<T> {
    cache: Arc<Cache<T>>,
    task: JoinHandle<()>,
}

impl<T: Send + Sync + 'static> Cache<T> {
    /// Starts a task that lists and watches `source`.
    pub fn spawn(self, connection: &Connection, source: impl Into<Source>) -> Informer<T> {
        let cache = Arc::new(self);
        let connection = connection.clone();
        let source = source.into();
        let task_cache = cache.clone();
        Informer { cache, task: tokio::spawn(async move { task_cache.run_watch(&connection, &source).await }) }
    }
}

impl<T: DeserializeOwned> Cache<T> {
    /// Creates a cache that deserializes each object into `T`.
    pub fn typed(notify: impl Fn(Change<'_, T>) + Send + Sync + 'static) -> Self {
        Self::new(|json, _| serde_json::from_str(json), notify)
    }
}

impl<T> Cache<T> {
    /// Waits until a list has completed. Returns its error if it failed.
    pub async fn wait_until_loaded(&self) -> Result<(), RequestFailure> {
        match self.state.subscribe().wait_for(|state| *state != State::Loading).await.as_deref() {
            Ok(State::Failing(cause)) => Err(cause.clone()),
            _ => Ok(()),
        }
    }
}

impl<T> Deref for Informer<T> {
    type Target = Cache<T>;
    fn deref(&self) -> &Cache<T> {
        &self.cache
    }
}

impl<T> Drop for Informer<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}
