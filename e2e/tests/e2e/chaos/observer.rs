//! Watches the test's namespace in one cluster, and records every change.
//!
//! It has its own watch loop because the checker needs the resourceVersion of each deletion. All kinds of a cluster share
//! one etcd revision counter, so that number orders the events of different watches.

use super::{
    model::NAMESPACE,
    objects::{get_name, get_resource_version},
};
use crate::harness::*;
use futures::StreamExt;
use kube::core::WatchEvent;
use multicluster::{
    error::get_status_code,
    rest::{ApiType, RestClient},
};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::task::JoinSet;

/// Short, so that after a restart of an API server the observer is watching before Regatta writes again.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const HTTP_GONE: u16 = 410;

/// By name, which is unique across the observed kinds.
pub type Objects = BTreeMap<String, Arc<Value>>;

pub struct Event {
    pub resource_version: u64,
    pub observed_at: Instant,
    pub is_deletion: bool,
    /// The object after the change, or its last state if it was deleted.
    pub object: Arc<Value>,
}

#[derive(Default)]
struct Store {
    objects: Objects,
    events: Vec<Event>,
}

impl Store {
    fn record_event(&mut self, resource_version: u64, object: Arc<Value>, is_deletion: bool) {
        if is_deletion {
            self.objects.remove(get_name(&object));
        } else {
            self.objects.insert(get_name(&object).to_owned(), object.clone());
        }
        self.events.push(Event { resource_version, observed_at: Instant::now(), is_deletion, object });
    }

    /// Records the changes that `list` shows since the watch of `kind` ended at `watched_version`.
    fn record_list(&mut self, kind: &str, list: &Value, watched_version: u64) {
        let listed: BTreeMap<_, _> =
            get_items(&list["items"]).iter().map(|object| (get_name(object), object)).collect();
        let known: Vec<_> = self.objects.values().filter(|object| object["kind"] == kind).cloned().collect();
        for object in known {
            let successor = listed.get(get_name(&object)).copied();
            if successor.is_some_and(|successor| get_uid(successor) == get_uid(&object)) {
                continue;
            }
            // A list only bounds the revision of a deletion. Using the lower bound for workloads and the upper bound
            // for other kinds reports a lost dependency only if the order is certain.
            let is_workload = matches!(kind, "Deployment" | "Job");
            let upper_bound = get_resource_version(successor.unwrap_or(list));
            self.record_event(if is_workload { watched_version } else { upper_bound }, object, true);
        }
        for (name, object) in listed {
            let resource_version = get_resource_version(object);
            if self.objects.get(name).is_none_or(|known| get_resource_version(known) != resource_version) {
                // The items of a list omit their kind.
                self.record_event(resource_version, Arc::new(merge_json(object.clone(), json!({"kind": kind}))), false);
            }
        }
    }
}

/// A cheap handle on the objects that an [`Observer`] currently sees.
#[derive(Clone, Default)]
pub struct ObjectReader(Arc<Mutex<Store>>);

impl ObjectReader {
    pub fn get_objects(&self) -> Objects {
        self.0.lock().objects.clone()
    }
}

/// The watches end when this is dropped.
pub struct Observer {
    pub reader: ObjectReader,
    rest: RestClient,
    api_types: Vec<ApiType>,
    _watches: JoinSet<()>,
}

impl Observer {
    pub fn start(server: &Server, api_types: Vec<ApiType>) -> Self {
        let reader = ObjectReader::default();
        let mut watches = JoinSet::new();
        for api_type in &api_types {
            watches.spawn_on(follow_kind(server.rest.clone(), api_type.clone(), reader.0.clone()), RUNTIME.handle());
        }
        Self { reader, rest: server.rest.clone(), api_types, _watches: watches }
    }

    /// Returns true if a consistent list of each kind equals what the watches have delivered.
    pub fn is_synchronized(&self) -> bool {
        let mut listed_versions = BTreeMap::new();
        for api_type in &self.api_types {
            let Ok(list) = RUNTIME.block_on(list_kind(&self.rest, api_type)) else { return false };
            for object in get_items(&list["items"]) {
                listed_versions.insert(get_name(object).to_owned(), get_resource_version(object));
            }
        }
        let objects = self.reader.get_objects();
        objects.into_iter().map(|(name, object)| (name, get_resource_version(&object))).eq(listed_versions)
    }

    pub fn count_events(&self) -> usize {
        self.reader.0.lock().events.len()
    }

    /// Removes and returns the recorded events, in the order in which the cluster stored them.
    pub fn take_events(&self) -> Vec<Event> {
        let mut events = std::mem::take(&mut self.reader.0.lock().events);
        events.sort_by_key(|event| event.resource_version);
        events
    }
}

async fn list_kind(rest: &RestClient, api_type: &ApiType) -> kube::Result<Value> {
    multicluster::rest::parse_response(&rest.get(&api_type.collection_path(NAMESPACE)).await?)
}

/// Lists again only when the server can no longer resume the watch, since a list hides intermediate states.
async fn follow_kind(rest: RestClient, api_type: ApiType, store: Arc<Mutex<Store>>) {
    let mut resource_version = 0;
    let mut needs_list = true;
    loop {
        if needs_list && let Ok(list) = list_kind(&rest, &api_type).await {
            store.lock().record_list(&api_type.kind, &list, resource_version);
            resource_version = get_resource_version(&list);
            needs_list = false;
        }
        if !needs_list {
            let result = watch_kind(&rest, &api_type, &store, &mut resource_version).await;
            needs_list = result.is_err_and(|error| get_status_code(&error) == Some(HTTP_GONE));
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

async fn watch_kind(
    rest: &RestClient,
    api_type: &ApiType,
    store: &Mutex<Store>,
    resource_version: &mut u64,
) -> kube::Result<()> {
    let path = format!("{}?watch=true&resourceVersion={resource_version}", api_type.collection_path(NAMESPACE));
    let request = http::Request::get(path).body(Vec::new()).unwrap();
    let mut events = pin!(rest.client().request_events::<Value>(request).await?);
    while let Some(event) = events.next().await {
        let (object, is_deletion) = match event? {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, false),
            WatchEvent::Deleted(object) => (object, true),
            WatchEvent::Bookmark(_) => continue,
            WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
        };
        *resource_version = get_resource_version(&object);
        store.lock().record_event(*resource_version, Arc::new(object), is_deletion);
    }
    Ok(())
}
