//! The cache that all controllers of a cluster share for one source.

use crate::{
    Object,
    cache::{Cache, Change, Informer, Source},
    connection::Connection,
    rest::ObjectName,
};
use parking_lot::Mutex;
use serde_json::Value;
use std::{
    marker::PhantomData,
    sync::{Arc, Weak},
};

/// Weak references to listeners. A listener is unregistered when its last `Arc` is dropped.
pub struct Listeners<T: ?Sized>(Mutex<Vec<Weak<T>>>);

impl<T: ?Sized> Default for Listeners<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: ?Sized> Listeners<T> {
    pub fn add(&self, listener: &Arc<T>) {
        let mut listeners = self.0.lock();
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(Arc::downgrade(listener));
    }

    pub fn list(&self) -> Vec<Arc<T>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

/// An object as compact JSON, without `managedFields`.
#[derive(PartialEq)]
pub struct RawObject(Box<str>);

impl RawObject {
    pub fn parse<K: Object>(&self) -> Option<K> {
        // The error message is not logged, because it could quote the object.
        serde_json::from_str(&self.0)
            .inspect_err(|_| tracing::warn!(kind = std::any::type_name::<K>(), "cannot deserialize an object"))
            .ok()
    }
}

/// Called for each changed object: first with its old version, then with its new version.
pub type Listener = dyn Fn(&ObjectName, &RawObject) + Send + Sync;

pub struct Store {
    pub cache: Informer<RawObject>,
    listeners: Arc<Listeners<Listener>>,
}

impl Store {
    pub fn start(connection: &Connection, source: &Source) -> Self {
        let listeners = Arc::<Listeners<Listener>>::default();
        let api = source.api.clone();
        let parse = move |json: &str, _: Option<&RawObject>| {
            let mut object = Value::Object(serde_json::from_str(json)?);
            // List items have no `apiVersion` or `kind`.
            let patch = serde_json::json!({
                "apiVersion": api.api_version(),
                "kind": api.kind,
                "metadata": {"managedFields": null},
            });
            json_patch::merge(&mut object, &patch);
            Ok(RawObject(object.to_string().into()))
        };
        let cache_listeners = listeners.clone();
        let notify = move |change: Change<'_, RawObject>| match change {
            // A credential change causes a relist, in which unchanged objects must not trigger a reconcile.
            Change::Object { name, old, new, .. } if old != new => {
                for listener in &cache_listeners.list() {
                    for raw_object in old.into_iter().chain(new) {
                        listener(name, raw_object);
                    }
                }
            }
            _ => {}
        };
        Self { cache: Cache::new(parse, notify).spawn(connection, source.clone()), listeners }
    }

    /// Registers `listener`, and calls it for each object that is already cached.
    pub fn add_listener(&self, listener: &Arc<Listener>) {
        self.listeners.add(listener);
        let objects = self.cache.filter_map("", |name, raw_object| Some((name.clone(), raw_object.clone())));
        for (name, raw_object) in &objects {
            listener(name, raw_object);
        }
    }
}

/// A typed reader of a watch cache, which sends no requests. See [`Cluster::cache`](crate::Cluster::cache).
pub struct Cached<K>(pub(crate) Arc<Store>, pub(crate) PhantomData<fn() -> K>);

impl<K: Object> Cached<K> {
    /// Returns the cached object `name`.
    pub fn get(&self, name: impl Into<ObjectName>) -> Option<K> {
        self.0.cache.get(&name.into())?.parse()
    }

    /// Returns the objects in `namespace`, or all objects if it is empty, sorted by name.
    pub fn list(&self, namespace: &str) -> Vec<K> {
        let raw_objects = self.0.cache.filter_map(namespace, |_, raw_object| Some(raw_object.clone()));
        raw_objects.iter().filter_map(|raw_object| raw_object.parse()).collect()
    }
}
