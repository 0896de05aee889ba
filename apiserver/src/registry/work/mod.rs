//! The computed Work view. Its informers start at the first read, and stop after [`IDLE_TIMEOUT`] without readers.

mod item;

use crate::{
    Server,
    authorization::secrets::create_redactor,
    request::{ApiRequest, RequestInfo},
    response::StatusError,
    view::{self, Id, Item, View, ViewFormat},
};
use axum::response::Response;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use multicluster::{
    cache::{Cache, Change, Informer, Source},
    discovery::DiscoveryCache,
    error::RequestFailure,
    rest::{ApiType, ObjectName},
};
use parking_lot::Mutex;
use regatta_crds::{
    binding::{Binding, ResourceBinding},
    interpreter::ResourceInterpreterCustomization,
    overrides::OverridePolicy,
    split_api_version,
};
use regatta_planner::{indexed_snapshot::IndexedSnapshot, snapshot::Snapshot};
use regatta_propagation::{
    binding::spec,
    hub_identity::HubIdentity,
    kinds::crd::CrdInfo,
    object_key::ObjectKey,
    template::{Template, eligibility::Eligibility},
};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

/// Why it is unknown whether a template exists.
#[derive(Debug, thiserror::Error)]
enum TemplateError {
    #[error(transparent)]
    Request(#[from] RequestFailure),
    #[error("discovery of API group {group} failed")]
    DiscoveryFailed { group: String },
    #[error("the list of {plural} timed out")]
    ListTimeout { plural: String },
}

/// How long the view is maintained after its last read.
const IDLE_TIMEOUT: Duration = Duration::from_mins(5);
const INITIAL_LIST_TIMEOUT: Duration = Duration::from_secs(50);
/// The retry interval for a template that could not be read.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The Works, with the reason why some are missing or out of date, if there is one.
type PublishedView = Option<(Arc<View>, Option<String>)>;

#[derive(Default)]
pub struct WorkRegistry(Mutex<Option<ActiveView>>);

struct ActiveView {
    /// `None` until every binding has been reconciled once.
    view: watch::Receiver<PublishedView>,
    last_read: Instant,
}

pub async fn serve(server: &Arc<Server>, request: &ApiRequest, target: &RequestInfo) -> Result<Response, StatusError> {
    if !matches!(request.get_verb(target), "get" | "list" | "watch") {
        return Err(StatusError::method_not_allowed(
            "a Work is a read-only view; change its template or policy instead",
        ));
    }
    server.members.wait_for_sync().await?;
    let hub = server.members.get_hub_identity()?;
    let start_controller = || {
        let (publisher, view) = watch::channel(None);
        tokio::spawn(WorkViewController::new(server.clone(), hub).run(publisher));
        view
    };
    let mut receiver = {
        let mut active = server.works.0.lock();
        let view = active
            .take()
            .map(|active| active.view)
            .filter(|view| view.has_changed().is_ok())
            .unwrap_or_else(start_controller);
        active.insert(ActiveView { view, last_read: Instant::now() }).view.clone()
    };
    let view = timeout(INITIAL_LIST_TIMEOUT, async { receiver.wait_for(Option::is_some).await.ok()?.clone() })
        .await
        .ok()
        .flatten();
    let format = ViewFormat {
        columns: &[
            ("Workload-Kind", "/metadata/annotations/regatta.io~1workload-kind"),
            ("Applied", "/status/conditions/0/status"),
        ],
        ..ViewFormat::new(target.api_version(), "Work")
    };
    let (view, failure) = view.ok_or_else(|| StatusError::unavailable("the Works are still being computed"))?;
    let redactor = create_redactor(&server.hub, request).await?;
    let response = view::serve_transformed(&view, request, target, format, redactor);
    let Some(reason) = failure else { return response };
    let message = format!("some Works are missing or out of date: {reason}");
    match response {
        Ok(response) => Ok(crate::warnings::add_warning(response, &message)),
        Err(StatusError(http::StatusCode::NOT_FOUND, _)) => Err(StatusError::unavailable(message)),
        Err(error) => Err(error),
    }
}

/// The state that the informers' event handlers share with [`WorkViewController`].
#[derive(Default)]
struct ChangeState {
    bindings: HashMap<ObjectKey, BTreeMap<String, Arc<Binding>>>,
    changed: BTreeSet<ObjectKey>,
    config_changed: bool,
}

#[derive(Default)]
struct PendingChanges {
    state: Mutex<ChangeState>,
    notify: Notify,
}

impl PendingChanges {
    fn create_handler<T, F: Fn(&mut ChangeState, Change<'_, T>) + Send + Sync>(
        self: &Arc<Self>,
        record_change: F,
    ) -> impl Fn(Change<'_, T>) + Send + Sync + use<T, F> {
        let pending = self.clone();
        move |change| {
            record_change(&mut pending.state.lock(), change);
            pending.notify.notify_one();
        }
    }
}

fn record_binding_change(state: &mut ChangeState, change: Change<'_, Binding>) {
    let Change::Object { name, old, new, .. } = change else { return };
    for (binding, is_present) in [(old, false), (new, true)] {
        let Some(binding) = binding else { continue };
        let key = ObjectKey::from_binding(binding);
        let bindings_by_name = state.bindings.entry(key.clone()).or_default();
        if is_present {
            bindings_by_name.insert(name.name.clone(), binding.clone());
        } else {
            bindings_by_name.remove(&name.name);
        }
        if bindings_by_name.is_empty() {
            state.bindings.remove(&key);
        }
        state.changed.insert(key);
    }
}

struct WorkViewController {
    server: Arc<Server>,
    hub: Arc<HubIdentity>,
    pending: Arc<PendingChanges>,
    bindings: [Informer<Binding>; 2],
    /// The override policies and interpreter configurations, as raw JSON.
    config_informers: Vec<(ApiType, Informer<String>)>,
    crds: Informer<CrdInfo>,
    discovery_cache: DiscoveryCache,
    templates: HashMap<ApiType, Informer<Template>>,
    view: Arc<View>,
    /// Each template's Works, with their fingerprints.
    fingerprints: HashMap<ObjectKey, BTreeMap<Id, u64>>,
}

impl WorkViewController {
    fn new(server: Arc<Server>, hub: Arc<HubIdentity>) -> Self {
        let pending = Arc::<PendingChanges>::default();
        let connection = &server.members.hub;
        let bindings = ApiType::of::<ResourceBinding>();
        let overrides = ApiType::of::<OverridePolicy>();
        let watch_config = |api: ApiType| {
            let cache = Cache::new(
                |json, _| Ok(json.to_owned()),
                pending.create_handler(|state, _| state.config_changed = true),
            );
            (api.clone(), cache.spawn(connection, api))
        };
        let config_apis = [
            overrides.to_cluster_scoped(),
            overrides,
            ApiType::of::<ResourceInterpreterCustomization>(),
            regatta_interpreter::get_webhook_configuration_api(),
        ];
        let crds =
            Cache::new(|json, _| CrdInfo::parse(json), pending.create_handler(|state, _| state.config_changed = true));
        let crd_api = ApiType::of::<CustomResourceDefinition>();
        let watch_bindings = |api| {
            Cache::new(regatta_informers::bindings::parse_binding, pending.create_handler(record_binding_change))
                .spawn(connection, api)
        };
        Self {
            bindings: [bindings.to_cluster_scoped(), bindings].map(watch_bindings),
            config_informers: config_apis.map(watch_config).into(),
            crds: crds.spawn(connection, Source::from(crd_api)),
            discovery_cache: DiscoveryCache::default(),
            templates: HashMap::new(),
            view: Arc::default(),
            fingerprints: HashMap::new(),
            server,
            hub,
            pending,
        }
    }

    fn build_snapshot(&self) -> IndexedSnapshot {
        let mut snapshot = Snapshot::new(self.hub.clone());
        let clusters = self.server.members.clusters.list();
        snapshot.clusters = clusters.into_iter().map(|cluster| (cluster.get_name().into(), cluster)).collect();
        snapshot.crds = self.crds.list().into_iter().map(|crd| (crd.kind.clone(), crd)).collect();
        for (api, cache) in &self.config_informers {
            for json in cache.list() {
                // Parse errors are ignored: the controller manager blocks the member objects that depend on an
                // unparsable policy or interpreter, and their Works take the Applied condition from the binding.
                let _ = snapshot.insert(&api.api_version(), &api.kind, &json);
            }
        }
        IndexedSnapshot::new(snapshot, Some(&self.server.hub))
    }

    async fn run(mut self, publisher: watch::Sender<PublishedView>) {
        let mut member_changes = self.server.members.changed.subscribe();
        futures::future::join_all(self.config_informers.iter().map(|(_, cache)| cache.wait_until_synced())).await;
        tokio::join!(
            self.bindings[0].wait_until_synced(),
            self.bindings[1].wait_until_synced(),
            self.crds.wait_until_synced()
        );
        let mut indexed = self.build_snapshot();
        while !self.deregister_if_idle() {
            let (changed, config_changed) = {
                let state = &mut *self.pending.state.lock();
                if state.config_changed {
                    state.changed.extend(state.bindings.keys().cloned());
                }
                (std::mem::take(&mut state.changed), std::mem::take(&mut state.config_changed))
            };
            if config_changed {
                indexed = self.build_snapshot();
            }
            let mut failure = None;
            for key in changed {
                if let Err(error) = self.reconcile(&indexed, &key).await {
                    failure = Some(format!("cannot read {key}: {error}"));
                    self.pending.state.lock().changed.insert(key);
                }
                tokio::task::coop::consume_budget().await;
            }
            let interval = if failure.is_some() { RETRY_INTERVAL } else { IDLE_TIMEOUT / 5 };
            publisher.send_replace(Some((self.view.clone(), failure)));
            tokio::select! {
                _ = timeout(interval, self.pending.notify.notified()) => {}
                _ = member_changes.changed() => self.pending.state.lock().config_changed = true,
            }
        }
    }

    /// Removes the view from the registry and returns true if it has no open watch and no read within [`IDLE_TIMEOUT`].
    fn deregister_if_idle(&self) -> bool {
        let is_idle =
            |active: &mut ActiveView| active.last_read.elapsed() > IDLE_TIMEOUT && Arc::weak_count(&self.view) == 0;
        self.server.works.0.lock().take_if(is_idle).is_some()
    }

    /// Returns `None` if the binding's template does not exist, and an error if that is not known.
    async fn get_template(
        &mut self,
        key: &ObjectKey,
        binding: &Binding,
    ) -> Result<Option<(ApiType, Arc<Template>)>, TemplateError> {
        let version = split_api_version(&binding.spec.resource.api_version).1;
        let find_api = |discovery_cache: &DiscoveryCache| {
            let mut versions = discovery_cache.versions(&key.kind.group, &key.kind.kind);
            versions
                .find(|resource| resource.is_watchable && resource.api.version == version)
                .map(|resource| resource.api.clone())
        };
        if find_api(&self.discovery_cache).is_none() {
            self.discovery_cache =
                self.discovery_cache.fetch_updated(&self.server.hub).await.map_err(RequestFailure::from)?;
        }
        let Some(api) = find_api(&self.discovery_cache) else {
            let is_stale = self.discovery_cache.stale_versions().any(|(group, _)| *group == key.kind.group);
            return if is_stale {
                Err(TemplateError::DiscoveryFailed { group: key.kind.group.clone() })
            } else {
                Ok(None)
            };
        };
        if spec::find_boundary_violation(binding, Some(api.namespaced)).is_some() {
            return Ok(None);
        }
        let start_informer = || {
            let hub = self.hub.clone();
            let api_version = api.api_version();
            let kind = api.kind.clone();
            let on_change = self.pending.create_handler(|state, change: Change<'_, Template>| {
                if let Change::Object { old, new, .. } = change {
                    state.changed.extend(new.or(old).map(|template| template.key.clone()));
                }
            });
            Cache::new(move |json, _| Template::parse(json, &api_version, &kind, &hub, None), on_change)
                .spawn(&self.server.members.hub, api.clone())
        };
        let templates = self.templates.entry(api.clone()).or_insert_with(start_informer);
        timeout(INITIAL_LIST_TIMEOUT, templates.wait_until_loaded())
            .await
            .map_err(|_| TemplateError::ListTimeout { plural: api.plural.clone() })??;
        let template = templates.get(&ObjectName::new(&key.namespace, &key.name));
        let template = template.filter(|template| binding.spec.resource.uid.as_ref() == Some(&template.uid));
        Ok(template.map(|template| (api, template)))
    }

    /// Updates the Works of the template `key` in the view. On an error, they are left unchanged.
    async fn reconcile(&mut self, indexed: &IndexedSnapshot, key: &ObjectKey) -> Result<(), TemplateError> {
        let bindings = self.pending.state.lock().bindings.get(key).cloned().unwrap_or_default();
        let mut works = Vec::new();
        if let Some(binding) = bindings.values().min_by_key(|binding| binding.metadata.deletion_timestamp.is_some())
            && let Some((api, template)) = self.get_template(key, binding).await?
            && !matches!(indexed.get_eligibility(&template), Eligibility::Never(_))
        {
            works = item::build_work_items(indexed, &template, binding, &api.plural).await;
        }
        let mut previous = self.fingerprints.remove(key).unwrap_or_default();
        let mut current = BTreeMap::new();
        for work in works {
            let id = work.build_id();
            let fingerprint = work.compute_fingerprint();
            if previous.remove(&id) != Some(fingerprint) {
                self.view.set(id.clone(), Some(Arc::new(work) as Arc<dyn Item>));
            }
            current.insert(id, fingerprint);
        }
        for id in previous.into_keys() {
            self.view.set(id, None);
        }
        if !current.is_empty() {
            self.fingerprints.insert(key.clone(), current);
        }
        Ok(())
    }
}
