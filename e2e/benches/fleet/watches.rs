//! Waits for server state, by polling or through informers.

use crate::objects::get_api_resource;
use anyhow::{Context, Result};
use multicluster::{
    cache::{Cache, Change, Informer, Source},
    connection::Connection,
    rest::RestClient,
};
use serde_json::Value;
use std::{collections::HashMap, sync::Arc, time::Duration};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

const WAIT_TIMEOUT: Duration = Duration::from_mins(30);

pub async fn wait_until(predicate: impl AsyncFn() -> bool) -> Result<()> {
    let wait = async {
        while !predicate().await {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(WAIT_TIMEOUT, wait).await.with_context(|| format!("timed out after {WAIT_TIMEOUT:?}"))
}

/// Counts the objects of one kind across servers, grouped by tags that are extracted from their JSON.
pub struct ObjectCounter {
    counts: watch::Sender<HashMap<String, usize>>,
    _informers: Vec<Informer<Vec<String>>>,
}

/// Returns the empty tag and, for a Deployment, its image registry (`v1.example`) and ready replicas (`ready 6`).
fn extract_tags(json: &str) -> Vec<String> {
    let get_value_after = |prefix: &str| json.split_once(prefix)?.1.split(['/', ',', '}']).next();
    let ready = get_value_after(r#""readyReplicas":"#).map(|count| format!("ready {count}"));
    let registry = get_value_after(r#""image":""#);
    let mut tags = vec![String::new()];
    tags.extend(registry.map(str::to_owned));
    tags.extend(ready);
    tags
}

impl ObjectCounter {
    /// Watches the kind of `object` in `namespace`, and counts the tags of [`extract_tags`].
    pub async fn watch_kind<'a>(
        servers: impl IntoIterator<Item = &'a RestClient>,
        namespace: &str,
        object: &Value,
    ) -> Self {
        Self::watch_source(servers, Source::from(get_api_resource(object)).in_namespace(namespace), extract_tags).await
    }

    pub async fn watch_source<'a>(
        servers: impl IntoIterator<Item = &'a RestClient>,
        source: Source,
        extract: fn(&str) -> Vec<String>,
    ) -> Self {
        let counts = watch::Sender::<HashMap<String, usize>>::default();
        let mut informers = Vec::new();
        for server in servers {
            let counts = counts.clone();
            let update_counts = move |change: Change<'_, Vec<String>>| {
                let Change::Object { old, new, .. } = change else { return };
                counts.send_modify(|counts| {
                    let [old, new] = [old, new].map(|tags| tags.into_iter().flat_map(Arc::as_ref));
                    for tag in new {
                        *counts.entry(tag.clone()).or_default() += 1;
                    }
                    for tag in old {
                        *counts.entry(tag.clone()).or_default() -= 1;
                    }
                });
            };
            let cache = Cache::new(move |json, _| Ok(extract(json)), update_counts);
            let cache = cache.spawn(&Connection::new(server.clone()), source.clone());
            cache.wait_until_synced().await;
            informers.push(cache);
        }
        Self { counts, _informers: informers }
    }

    /// Waits until exactly `expected` objects across all servers have `tag`.
    pub async fn wait_for_count(&self, tag: &str, expected: usize) -> Result<()> {
        let mut counts = self.counts.subscribe();
        let reached = counts.wait_for(|counts| counts.get(tag).copied().unwrap_or(0) == expected);
        let reached = timeout(WAIT_TIMEOUT, async { reached.await.map(drop) }).await;
        Ok(reached.with_context(|| format!("timed out waiting for {expected} objects with tag {tag:?}"))??)
    }
}
