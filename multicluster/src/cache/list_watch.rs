//! The list and watch loop that feeds a cache.
//!
//! kube's watcher is not used: its page size is a fixed object count regardless of object size, each idle watch retains
//! 15 kB, and it relists only after a 410 in the watch stream.

use super::{ObjectVersion, State};
use crate::{
    connection::Connection,
    error::RequestFailure,
    queue::compute_backoff,
    rest::{ApiType, JSON, METADATA, METADATA_LIST, RestClient, percent_encode},
};
use http::{Request, header};
use http_body_util::BodyExt;
use kube::{Error, client::Body};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::{pin::pin, time::Duration};
use tokio::{
    sync::Semaphore,
    task::coop::consume_budget,
    time::{Instant, sleep, timeout},
};

/// Limits concurrent lists across all clusters, because each buffers a whole page in memory.
static LIST_PERMITS: Semaphore = Semaphore::const_new(32);
/// A list releases its permit after this long, so that unresponsive servers do not block the others.
const MAX_PERMIT_DURATION: Duration = Duration::from_millis(500);

/// The set of objects that a cache watches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// The resource type.
    pub api: ApiType,
    /// The namespace; empty for all namespaces.
    pub namespace: String,
    /// A label selector.
    pub labels: Option<String>,
    /// A field selector.
    pub fields: Option<String>,
    /// Requests `PartialObjectMetadata` instead of whole objects.
    pub metadata_only: bool,
}

impl From<ApiType> for Source {
    fn from(api: ApiType) -> Self {
        Self { api, namespace: String::new(), labels: None, fields: None, metadata_only: false }
    }
}

impl Source {
    /// Selects all objects of kind `K`.
    ///
    /// ```
    /// # use multicluster::{Source, k8s_openapi::api::core::v1::Secret};
    /// let source = Source::of::<Secret>().in_namespace("shop").with_labels("tier=web");
    /// assert_eq!(source.api.plural, "secrets");
    /// ```
    pub fn of<K: crate::Kind>() -> Self {
        ApiType::of::<K>().into()
    }

    /// Restricts the source to `namespace`.
    pub fn in_namespace(self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// Restricts the source to the label `selector`, in kubectl's syntax.
    pub fn with_labels(self, selector: &str) -> Self {
        Self { labels: Some(selector.into()), ..self }
    }

    fn build_path(&self) -> String {
        let selectors = [("labelSelector", &self.labels), ("fieldSelector", &self.fields)].into_iter();
        let query =
            selectors.filter_map(|(name, selector)| Some(format!("{name}={}", percent_encode(selector.as_ref()?))));
        format!("{}?{}", self.api.collection_path(&self.namespace), query.collect::<Vec<_>>().join("&"))
    }

    /// Selects the single object `namespace/name`.
    pub fn single_object(api: ApiType, namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), fields: Some(format!("metadata.name={name}")), ..api.into() }
    }
}

/// Receives list results and watch events.
pub(super) trait WatchSink {
    /// Returns true if `state` differs from the previous state.
    fn set_state(&self, state: State) -> bool;
    fn begin_list(&self);
    fn observe(&self, object_version: &ObjectVersion, json: &str, is_from_list: bool);
    fn observe_deletion(&self, object_version: &ObjectVersion);
    fn end_list(&self);
}

/// Relists after any error, because the server may have been restored or replaced.
pub(super) async fn run_watch(sink: &impl WatchSink, connection: &Connection, source: &Source) {
    loop {
        let server = connection.wait_for_server().await;
        tokio::select! {
            () = connection.wait_for_replacement(&server) => {}
            () = watch_server(sink, &server, source) => {}
        }
        sink.set_state(State::Loading);
    }
}

async fn watch_server(sink: &impl WatchSink, server: &RestClient, source: &Source) {
    let mut failure_count = 0;
    loop {
        let started = Instant::now();
        match Box::pin(list_objects(sink, server, source)).await {
            Ok(mut version) => while watch_objects(sink, server, source, &mut version).await.is_ok() {},
            Err(error) => {
                let failure = RequestFailure::from(error);
                if sink.set_state(State::Failing(failure.clone())) {
                    tracing::warn!(kind = source.api.kind, cause = failure.message, "cannot list");
                }
            }
        }
        failure_count = if started.elapsed() > Duration::from_secs(10) { 0 } else { failure_count + 1 };
        sleep(compute_backoff(failure_count + 3).min(Duration::from_secs(3))).await;
    }
}

/// Lists `source` into `sink`, and returns the list's `resourceVersion`.
async fn list_objects(sink: &impl WatchSink, server: &RestClient, source: &Source) -> kube::Result<String> {
    let permit = LIST_PERMITS.acquire().await;
    sink.begin_list();
    let observe_item =
        |json: &str| ObjectVersion::from_json(json).map(|object_version| sink.observe(&object_version, json, true));
    let path = source.build_path();
    let accept = if source.metadata_only { METADATA_LIST } else { JSON };
    let mut list_future = pin!(server.list_pages(&path, accept, |json| observe_item(json).map_err(Error::SerdeError)));
    let result_within_permit = timeout(MAX_PERMIT_DURATION, &mut list_future).await;
    drop(permit);
    let version = match result_within_permit {
        Ok(result) => result?,
        Err(_) => list_future.await?,
    };
    sink.end_list();
    Ok(version)
}

/// Why a watch cannot be resumed, so that the objects must be listed again.
#[derive(Debug, thiserror::Error)]
enum WatchError {
    #[error(transparent)]
    Request(#[from] Error),
    #[error("the watch request failed")]
    Refused,
    #[error("the watch has failed")]
    ErrorEvent,
    #[error("the watch has outlasted its timeoutSeconds")]
    Timeout,
}

fn handle_event(sink: &impl WatchSink, line: &[u8], version: &mut String) -> Result<(), WatchError> {
    #[derive(Deserialize)]
    struct Event<'a> {
        #[serde(rename = "type")]
        type_: &'a str,
        object: &'a RawValue,
    }
    let Event { type_, object } = serde_json::from_slice(line).map_err(Error::SerdeError)?;
    let object_version = ObjectVersion::from_json(object.get()).map_err(Error::SerdeError)?;
    match type_ {
        "ADDED" | "MODIFIED" => sink.observe(&object_version, object.get(), false),
        "DELETED" => sink.observe_deletion(&object_version),
        "BOOKMARK" => {}
        _ => return Err(WatchError::ErrorEvent),
    }
    *version = object_version.resource_version;
    Ok(())
}

async fn read_events(sink: &impl WatchSink, mut body: Body, version: &mut String) -> Result<(), WatchError> {
    let mut line = Vec::new();
    while let Some(frame) = body.frame().await {
        for part in frame?.into_data().unwrap_or_default().split_inclusive(|byte| *byte == b'\n') {
            line.extend_from_slice(part);
            if line.ends_with(b"\n") {
                handle_event(sink, &std::mem::take(&mut line), version)?;
                consume_budget().await;
            }
        }
    }
    Ok(())
}

/// Runs one watch request from `version`, and advances `version` with each event. After `Ok`, the next watch can resume
/// from it.
async fn watch_objects(
    sink: &impl WatchSink,
    server: &RestClient,
    source: &Source,
    version: &mut String,
) -> Result<(), WatchError> {
    // Jitter, so that watches that started together do not all reconnect together.
    let seconds = fastrand::u64(240..=290);
    let started = Instant::now();
    let query = format!(
        "watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}",
        percent_encode(version)
    );
    let request = Request::get(format!("{}&{query}", source.build_path()))
        .header(header::ACCEPT, if source.metadata_only { METADATA } else { JSON });
    let response = Box::pin(server.client().send(request.body(Body::empty()).map_err(Error::HttpError)?)).await?;
    if !response.status().is_success() || version.is_empty() {
        return Err(WatchError::Refused);
    }
    // A watch that outlasts its `timeoutSeconds` has a dead connection.
    let result = timeout(Duration::from_secs(seconds + 10), read_events(sink, response.into_body(), version)).await;
    result.map_err(|_| WatchError::Timeout)??;
    tokio::time::sleep_until(started + Duration::from_millis(200)).await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::Cache;
    use futures::{StreamExt, stream};
    use parking_lot::Mutex;
    use std::{convert::Infallible, sync::Arc};

    fn build_object(name: &str, version: u32) -> String {
        format!(r#"{{"metadata": {{"name": "{name}", "resourceVersion": "{version}"}}}}"#)
    }

    #[tokio::test(start_paused = true)]
    async fn a_closed_watch_is_resumed_and_a_failed_watch_causes_a_relist() {
        let event = |type_: &str, object: String| format!("{{\"type\": \"{type_}\", \"object\": {object}}}\n");
        let page = |item: String, next: &str| {
            format!(r#"{{"metadata": {{"resourceVersion": "2", "continue": "{next}"}}, "items": [{item}]}}"#)
        };
        let responses = [
            page(build_object("a", 1), "more"),
            page(build_object("b", 2), ""),
            [
                event("ADDED", build_object("é", 3)),
                event("DELETED", build_object("a", 4)),
                event("BOOKMARK", build_object("", 9)),
            ]
            .concat(),
            event("ADDED", build_object("c", 10)) + r#"{"type": "ADDED", "obj"#,
            event("ERROR", r#"{"kind": "Status", "metadata": {}, "code": 410}"#.into()),
            page(build_object("z", 11), ""),
        ];
        let responses = Arc::new(Mutex::new(responses.into_iter()));
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        let server = tower::service_fn(move |request: Request<Body>| {
            log.lock().push(request.uri().to_string().rsplit('&').next().unwrap().to_owned());
            let response = responses.lock().next();
            // A frame can end at any byte, even inside a UTF-8 character.
            let frames: Vec<_> =
                response.iter().flat_map(|text| text.as_bytes().chunks(3)).map(<[u8]>::to_vec).collect();
            let frames = stream::iter(frames).chain(stream::pending().take(usize::from(response.is_none())));
            std::future::ready(Ok::<_, Infallible>(http::Response::new(axum::body::Body::from_stream(
                frames.map(Ok::<_, Infallible>),
            ))))
        });
        let changes = Arc::new(Mutex::new(Vec::new()));
        let log = changes.clone();
        let record_change = move |change: crate::cache::Change<'_, ()>| {
            if let crate::cache::Change::Object { name, new, .. } = change {
                log.lock().push(format!("{}{name}", if new.is_some() { "+" } else { "-" }));
            }
        };
        let connection = Connection::new(RestClient::from_client(kube::Client::new(server, "")));
        let _cache =
            Cache::new(|_, _| Ok(()), record_change).spawn(&connection, ApiType::cluster_scoped("v1", "A", "as"));
        sleep(Duration::from_secs(60)).await;
        assert_eq!(changes.lock().join(" "), "+a +b +é -a +c +z -b -c -é");
        let expected = "continue= continue=more resourceVersion=2 resourceVersion=9 resourceVersion=10 \
                        continue= resourceVersion=2";
        assert_eq!(requests.lock().join(" "), expected);
    }
}
