//! The informers of one member. Each starts on first use.

use super::{MemberChange, MemberCluster};
use crate::state::works::VersionedWork;
use k8s_openapi::{
    api::{autoscaling::v2::HorizontalPodAutoscaler, core::v1::Namespace},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use multicluster::{
    cache::{Cache, Change, Source, State},
    discovery::DiscoveryCache,
    rest::ApiType,
};
use parking_lot::Mutex;
use regatta_crds::well_known;
use regatta_informers::{metadata::to_object_name, tasks::spawn_watch};
use regatta_propagation::{
    json,
    kinds::replicas::Autoscaling,
    member_object::MemberObject,
    object_key::{GroupKind, ObjectKey},
};
use serde_json::Value;
use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::time::Instant;
use tokio_util::sync::DropGuard;

/// A cache, and the guard that stops its watch when dropped.
type InformerHandle<T> = (Arc<Cache<T>>, DropGuard);

#[derive(PartialEq)]
struct Autoscaler {
    target: ObjectKey,
    is_active_at_zero: bool,
}

#[derive(Default)]
pub struct MemberInformers {
    object_caches: Mutex<HashMap<ApiType, InformerHandle<MemberObject>>>,
    /// The member's HorizontalPodAutoscalers, including unmanaged ones.
    autoscalers: OnceLock<InformerHandle<Autoscaler>>,
    /// For each scaled object, the `is_active_at_zero` of each of its autoscalers.
    autoscalers_by_target: Mutex<HashMap<ObjectKey, Vec<bool>>>,
    /// For each kind, when a worker first found its member object cache to be failing.
    list_failures: Mutex<HashMap<GroupKind, Instant>>,
    namespaces: OnceLock<InformerHandle<()>>,
    crds: OnceLock<InformerHandle<()>>,
}

impl MemberInformers {
    fn update_autoscaler_index(&self, old: Option<&Arc<Autoscaler>>, new: Option<&Arc<Autoscaler>>) {
        let mut autoscalers_by_target = self.autoscalers_by_target.lock();
        if let Some(new) = new {
            autoscalers_by_target.entry(new.target.clone()).or_default().push(new.is_active_at_zero);
        }
        if let Some(old) = old
            && let Some(flags) = autoscalers_by_target.get_mut(&old.target)
            && let Some(index) = flags.iter().position(|flag| *flag == old.is_active_at_zero)
        {
            flags.swap_remove(index);
            if flags.is_empty() {
                autoscalers_by_target.remove(&old.target);
            }
        }
    }

    pub fn retain_served(&self, discovery: &DiscoveryCache) {
        self.object_caches.lock().retain(|api, _| discovery.kinds().any(|resource| resource.api == *api));
    }
}

fn build_metadata_source(api: ApiType) -> Source {
    Source { metadata_only: true, ..api.into() }
}

fn parse_autoscaler(json: &str, _: Option<&Autoscaler>) -> serde_json::Result<Autoscaler> {
    let autoscaler: Value = serde_json::from_str(json)?;
    let [api_version, kind, name] = ["apiVersion", "kind", "name"]
        .map(|field| autoscaler["spec"]["scaleTargetRef"][field].as_str().unwrap_or_default());
    let namespace = json::get_str(&autoscaler["metadata"]["namespace"]);
    // KEDA scales to and from 0 itself, and leaves the rest to a HorizontalPodAutoscaler that it owns.
    let is_from_keda = json::get_items(&autoscaler["metadata"]["ownerReferences"])
        .iter()
        .any(|owner| owner["kind"] == "ScaledObject" && json::get_str(&owner["apiVersion"]).starts_with("keda.sh/"));
    Ok(Autoscaler {
        target: ObjectKey::new(GroupKind::from_api_version(api_version, kind), namespace, name),
        is_active_at_zero: is_from_keda || autoscaler["spec"]["minReplicas"] == 0,
    })
}

impl MemberCluster {
    fn start_informer<T: Send + Sync + 'static>(
        &self,
        source: Source,
        parse: impl Fn(&str, Option<&T>) -> serde_json::Result<T> + Send + Sync + 'static,
        on_change: impl Fn(&MemberCluster, Change<'_, T>) + Send + Sync + 'static,
    ) -> InformerHandle<T> {
        let member = self.weak_self.clone();
        let notify = move |change: Change<'_, T>| {
            if let Some(member) = member.upgrade() {
                on_change(&member, change);
            }
        };
        let cache = Arc::new(Cache::new(parse, notify));
        let cancellation = self.cancellation.child_token();
        spawn_watch(&cancellation, &cache, &self.connection, |cache, connection| async move {
            cache.run_watch(&connection, &source).await
        });
        (cache, cancellation.drop_guard())
    }

    /// Returns the cache of the managed objects of type `api`, and starts its watch on the first call.
    pub fn get_or_start_cache(&self, api: &ApiType) -> Arc<Cache<MemberObject>> {
        let start_watch = || {
            let hub_identity = self.environment.hub_identity.clone();
            let kind = GroupKind::new(&api.group, &api.kind);
            let source = Source { labels: Some(format!("{}=true", well_known::MANAGED)), ..api.clone().into() };
            let parsed_kind = kind.clone();
            self.start_informer(
                source,
                move |json, _| MemberObject::parse(json, &parsed_kind, &hub_identity),
                move |member, change| member.handle_object_change(&kind, change),
            )
        };
        self.informers.object_caches.lock().entry(api.clone()).or_insert_with(start_watch).0.clone()
    }

    /// Returns the cache for the kind and version of `work`, if its watch has been started.
    pub fn get_started_cache(&self, work: &VersionedWork) -> Option<Arc<Cache<MemberObject>>> {
        let api = self.find_api(&work.key, Some(&work.binding.spec.resource.api_version))?;
        self.informers.object_caches.lock().get(&api).map(|(cache, _)| cache.clone())
    }

    /// Returns true if the object `key` is in a cache whose watch has been started.
    pub fn is_cached(&self, key: &ObjectKey) -> bool {
        let Some(api) = self.find_api(key, None) else { return false };
        let caches = self.informers.object_caches.lock();
        caches.get(&api).is_some_and(|(cache, _)| cache.get(&to_object_name(key)).is_some())
    }

    /// Returns how long the list of the managed objects of `kind` has been failing. Call it only while it is.
    pub fn measure_list_failure(&self, kind: &GroupKind) -> Duration {
        self.informers.list_failures.lock().entry(kind.clone()).or_insert_with(Instant::now).elapsed()
    }

    /// Returns whether an autoscaler in the member scales `key`, or `None` while that is unknown.
    pub fn is_autoscaled(&self, key: &ObjectKey) -> Option<bool> {
        match self.get_autoscaling(key) {
            Autoscaling::Loading | Autoscaling::Unknown(_) => None,
            Autoscaling::Absent => Some(false),
            Autoscaling::AboveZero | Autoscaling::Always => Some(true),
        }
    }

    /// Looks up the autoscalers of `key`, and starts their watch on the first call.
    pub fn get_autoscaling(&self, key: &ObjectKey) -> Autoscaling {
        let on_change = |member: &MemberCluster, change: Change<'_, Autoscaler>| match change {
            Change::State => {
                member.request_resync(|_| true);
            }
            Change::Object { old, new, .. } if old != new => {
                member.informers.update_autoscaler_index(old, new);
                for autoscaler in old.into_iter().chain(new) {
                    member.notify(MemberChange::Autoscaler(autoscaler.target.clone()));
                }
            }
            Change::Object { .. } => {}
        };
        let (cache, _) = self.informers.autoscalers.get_or_init(|| {
            self.start_informer(ApiType::of::<HorizontalPodAutoscaler>().into(), parse_autoscaler, on_change)
        });
        let state = cache.state();
        let is_active_at_zero = self.informers.autoscalers_by_target.lock().get(key).map(|flags| flags.contains(&true));
        match (state, is_active_at_zero) {
            (State::Loading, _) => Autoscaling::Loading,
            (_, Some(true)) => Autoscaling::Always,
            (_, Some(false)) => Autoscaling::AboveZero,
            (State::Failing(failure), None)
                if !self.get_discovery().is_known_absent("autoscaling", "HorizontalPodAutoscaler") =>
            {
                Autoscaling::Unknown(failure.message)
            }
            (_, None) => Autoscaling::Absent,
        }
    }

    /// Starts the Namespace watch, which reports each Namespace that is created.
    pub fn watch_namespaces(&self) {
        let on_change = |member: &MemberCluster, change: Change<'_, ()>| {
            if let Change::Object { name, old: None, .. } = change {
                member.notify(MemberChange::NamespaceCreated(ObjectKey::from_namespace_name(&name.name)));
            }
        };
        self.informers.namespaces.get_or_init(|| {
            self.start_informer(build_metadata_source(ApiType::of::<Namespace>()), |_, _| Ok(()), on_change)
        });
    }

    /// Starts the CRD watch, which requests a probe, and so a discovery refresh, whenever a CRD changes.
    pub fn watch_crds(&self) {
        let on_change = |member: &MemberCluster, _: Change<'_, ()>| member.probe_requested.notify_one();
        self.informers.crds.get_or_init(|| {
            self.start_informer(
                build_metadata_source(ApiType::of::<CustomResourceDefinition>()),
                |_, _| Ok(()),
                on_change,
            )
        });
    }

    fn handle_object_change(&self, kind: &GroupKind, change: Change<'_, MemberObject>) {
        let Change::Object { name, new, from_delete_event, .. } = change else {
            let is_failing = |(cache, _): &InformerHandle<MemberObject>| matches!(cache.state(), State::Failing(_));
            if self.informers.object_caches.lock().values().any(is_failing) {
                self.record_interruption();
            }
            self.informers.list_failures.lock().remove(kind);
            self.request_resync(|key| key.kind == *kind);
            return;
        };
        if new.is_none() && !from_delete_event {
            self.record_interruption();
        }
        if kind.is_crd() {
            self.probe_requested.notify_one();
        }
        self.notify(MemberChange::Object(ObjectKey::new(kind.clone(), &name.namespace, &name.name), new.cloned()));
    }
}
