//! Starts and stops the informers for the kinds of templates on the hub.

use super::{InformerState, LabelIndex, TemplateChange, TemplateInformer, TemplateInformers, Versions, Wildcards};
use crate::{
    bindings::BindingInformer,
    policies::{self, PolicyInformer},
    tasks::spawn_watch,
};
use multicluster::{
    cache::{Cache, Change},
    connection::Connection,
    discovery::DiscoveryCache,
    error::format_error,
    queue::compute_backoff,
    rest::{ApiType, RestClient},
};
use regatta_crds::{
    policy::{ANY, ResourceSelector},
    split_api_version,
};
use regatta_propagation::{
    binding::dependencies,
    hub_identity::HubIdentity,
    object_key::GroupKind,
    policy::selector_index::HasResourceSelectors,
    template::{Template, eligibility, hub_deactivation},
};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};

const RESYNC_INTERVAL: Duration = Duration::from_secs(30);

type KindVersion = (GroupKind, String);

pub struct TemplateInformerManager {
    hub: RestClient,
    hub_identity: Arc<HubIdentity>,
    templates: Arc<TemplateInformers>,
    policies: Arc<PolicyInformer>,
    bindings: Arc<BindingInformer>,
    resync_requested: Notify,
}

impl TemplateInformerManager {
    pub fn new(
        hub: &RestClient,
        hub_identity: Arc<HubIdentity>,
        templates: &Arc<TemplateInformers>,
        policies: &Arc<PolicyInformer>,
        bindings: &Arc<BindingInformer>,
    ) -> Arc<Self> {
        let manager = Arc::new(Self {
            hub: hub.clone(),
            hub_identity,
            templates: templates.clone(),
            policies: policies.clone(),
            bindings: bindings.clone(),
            resync_requested: Notify::new(),
        });
        templates.crds.subscribe(&manager, |manager, _| manager.resync_requested.notify_one());
        policies.subscribe(&manager, |manager, change| {
            if let Some(new) = &change.new
                && policies::affects_claims(change)
            {
                manager.request_informers(new.get_selectors());
            }
        });
        bindings.subscribe(&manager, |manager, change| {
            if let Some(new) = &change.new {
                manager.request_informer(&new.spec.resource.api_version, &new.spec.resource.kind);
            }
        });
        bindings
            .dependency_changes
            .subscribe(&manager, |manager, dependent| manager.request_informers(dependent.get_selectors()));
        manager
    }

    fn request_informers(&self, selectors: &[ResourceSelector]) {
        for selector in selectors {
            self.request_informer(&selector.api_version, &selector.kind);
        }
    }

    /// Requests a resync of the informers if the state of this kind and version is unknown.
    fn request_informer(&self, api_version: &str, kind: &str) {
        if matches!(self.templates.get_informer_state(api_version, kind), InformerState::Unknown) {
            self.resync_requested.notify_one();
        }
    }

    /// Resyncs the informers whenever policies, bindings or the hub's kinds change, and every `RESYNC_INTERVAL`.
    pub async fn run(self: Arc<Self>, connection: Connection, cancellation: CancellationToken) {
        let mut informers = RunningInformers {
            manager: &self,
            connection,
            cancellation,
            discovery: DiscoveryCache::default(),
            running: HashMap::new(),
        };
        let mut incomplete_count = 0;
        loop {
            let is_complete = match informers.discovery.fetch_updated(&self.hub).await {
                Ok(discovery) => {
                    informers.discovery = discovery;
                    informers.sync_informers()
                }
                Err(error) => {
                    tracing::warn!(cause = format_error(&error), "cannot discover the hub's kinds");
                    false
                }
            };
            // Discovery lists a new CRD shortly after the CRD watch reports it.
            incomplete_count = if is_complete { 0 } else { incomplete_count + 1 };
            let delay = if is_complete { RESYNC_INTERVAL } else { compute_backoff(incomplete_count + 1) };
            if timeout(delay, self.resync_requested.notified()).await.is_ok() {
                incomplete_count = 0;
            }
        }
    }

    fn start_informer(
        &self,
        api: &ApiType,
        connection: &Connection,
        parent_cancellation: &CancellationToken,
    ) -> (Arc<TemplateInformer>, DropGuard, Instant) {
        tracing::info!(kind = api.kind, api_version = api.api_version(), "watching templates");
        let hub_identity = self.hub_identity.clone();
        let api_version = api.api_version();
        let kind = GroupKind::new(&api.group, &api.kind);
        let kind_name = api.kind.clone();
        let parse = move |json: &str, previous: Option<&Template>| {
            Template::parse(json, &api_version, &kind_name, &hub_identity, previous)
        };
        let label_index = Arc::<LabelIndex>::default();
        let index = label_index.clone();
        // The reference is weak because `templates` owns the cache.
        let templates = Arc::downgrade(&self.templates);
        let notify = move |change: Change<'_, Template>| {
            if let Change::Object { old, new, .. } = change
                && let Some(template) = new.or(old)
            {
                index.update_labels(&template.key, old.map(|old| &old.labels), new.map(|new| &new.labels));
            }
            if let Some(templates) = templates.upgrade() {
                templates.handle_cache_change(&kind, change);
            }
        };
        let informer = Arc::new(TemplateInformer { api: api.clone(), cache: Cache::new(parse, notify), label_index });
        let cancellation = parent_cancellation.child_token();
        spawn_watch(&cancellation, &informer, connection, |informer, connection| async move {
            informer.cache.run_watch(&connection, &informer.api.clone().into()).await
        });
        (informer, cancellation.drop_guard(), Instant::now())
    }
}

struct RunningInformers<'a> {
    manager: &'a TemplateInformerManager,
    connection: Connection,
    cancellation: CancellationToken,
    discovery: DiscoveryCache,
    /// Each running informer, and when it was last needed. It keeps running for a while after that, so that the last
    /// claim metadata can be removed.
    running: HashMap<KindVersion, (Arc<TemplateInformer>, DropGuard, Instant)>,
}

impl RunningInformers<'_> {
    /// Returns the kinds that a wildcard `selector` matches, each with its storage version or else its preferred one.
    fn expand_wildcard(&self, selector: &ResourceSelector) -> BTreeMap<GroupKind, String> {
        let mut covered = BTreeMap::new();
        for api in self
            .discovery
            .kinds()
            .filter(|resource| resource.is_watchable && resource.api.namespaced)
            .map(|resource| &resource.api)
        {
            let kind = GroupKind::new(&api.group, &api.kind);
            let is_selected = [ANY, &api.api_version()].contains(&selector.api_version.as_str())
                && [ANY, &api.kind].contains(&selector.kind.as_str());
            let is_storage_version = || {
                self.manager
                    .templates
                    .get_crd(api)
                    .is_some_and(|crd| crd.storage_version.as_ref() == Some(&api.version))
            };
            if is_selected && !eligibility::is_hub_only(&kind) && (!covered.contains_key(&kind) || is_storage_version())
            {
                covered.insert(kind, api.version.clone());
            }
        }
        covered
    }

    fn get_desired_kinds(&self) -> (BTreeSet<KindVersion>, Wildcards) {
        let to_kind_version = |api_version: &str, kind: &str| {
            (GroupKind::from_api_version(api_version, kind), split_api_version(api_version).1.to_owned())
        };
        let mut desired = BTreeSet::from([to_kind_version("v1", "Namespace")]);
        desired.extend(
            hub_deactivation::WEBHOOK_KINDS
                .map(|kind| (GroupKind::new(hub_deactivation::ADMISSION_GROUP, kind), "v1".to_owned())),
        );
        let mut wildcards = Wildcards::new();
        for cached_policy in self.manager.policies.list_all() {
            for selector in &cached_policy.policy.spec.resource_selectors {
                if selector.is_wildcard() {
                    wildcards
                        .entry((selector.api_version.clone(), selector.kind.clone()))
                        .or_insert_with(|| self.expand_wildcard(selector));
                } else {
                    desired.insert(to_kind_version(&selector.api_version, &selector.kind));
                }
            }
        }
        desired.extend(wildcards.values().flatten().map(|(kind, version)| (kind.clone(), version.clone())));
        let recorded_dependencies =
            self.manager.bindings.list_all().flat_map(|binding| dependencies::read_dependencies(&binding));
        desired
            .extend(recorded_dependencies.map(|dependency| to_kind_version(&dependency.api_version, &dependency.kind)));
        let bound: BTreeSet<_> = self
            .manager
            .bindings
            .list_all()
            .map(|binding| to_kind_version(&binding.spec.resource.api_version, &binding.spec.resource.kind))
            .collect();
        for (kind, version) in bound {
            // If the hub stops serving the version that a binding names, its template is watched in another version.
            let versions: Vec<_> =
                self.discovery.versions(&kind.group, &kind.kind).map(|resource| &resource.api.version).collect();
            if let Some(other_version) = versions.first()
                && !versions.contains(&&version)
            {
                desired.insert((kind.clone(), (*other_version).clone()));
            }
            desired.insert((kind, version));
        }
        (desired, wildcards)
    }

    /// Starts and stops informers. Returns true if the hub's discovery lists every desired kind.
    fn sync_informers(&mut self) -> bool {
        let (desired, wildcards) = self.get_desired_kinds();
        let now = Instant::now();
        self.running
            .retain(|id, (.., last_needed_at)| desired.contains(id) || now - *last_needed_at < 2 * RESYNC_INTERVAL);
        let mut kinds = HashMap::<GroupKind, Versions>::new();
        let mut is_complete = true;
        for id in desired.iter().chain(self.running.keys()).cloned().collect::<BTreeSet<_>>() {
            let (kind, version) = &id;
            let resource =
                self.discovery.versions(&kind.group, &kind.kind).find(|resource| resource.api.version == *version);
            let state = match resource {
                _ if eligibility::is_hub_only(kind) => InformerState::Unsupported(eligibility::HUB_ONLY_KIND_MESSAGE),
                Some(resource) if resource.is_watchable => {
                    if self.running.get(&id).is_some_and(|(informer, ..)| informer.api != resource.api) {
                        self.running.remove(&id);
                    }
                    let (informer, _, last_needed_at) = self.running.entry(id.clone()).or_insert_with(|| {
                        self.manager.start_informer(&resource.api, &self.connection, &self.cancellation)
                    });
                    if desired.contains(&id) {
                        *last_needed_at = now;
                    }
                    InformerState::Running(informer.clone())
                }
                Some(_) => InformerState::Unsupported("the hub does not store this kind"),
                None => {
                    self.running.remove(&id);
                    is_complete = false;
                    InformerState::Unsupported("the hub does not serve this apiVersion and kind")
                }
            };
            kinds.entry(id.0).or_default().insert(id.1, state);
        }
        let summarize_versions = |versions: &Versions| {
            versions
                .iter()
                .map(|(name, state)| (name.clone(), matches!(state, InformerState::Running(_))))
                .collect::<Vec<_>>()
        };
        let previous_kinds = std::mem::replace(&mut *self.manager.templates.by_kind.write(), kinds.clone());
        let previous_wildcards = std::mem::replace(&mut *self.manager.templates.wildcards.write(), wildcards.clone());
        let is_newly_covered = |kind: &GroupKind| {
            wildcards.iter().any(|(wildcard, current)| {
                previous_wildcards.get(wildcard).and_then(|previous| previous.get(kind)) != current.get(kind)
            })
        };
        for (kind, versions) in &kinds {
            let has_changed = previous_kinds.get(kind).map(summarize_versions) != Some(summarize_versions(versions));
            if has_changed || is_newly_covered(kind) {
                self.manager.templates.changes.notify(&TemplateChange::Kind(kind.clone()));
            }
        }
        let is_discovered = |kind: &GroupKind| self.discovery.versions(&kind.group, &kind.kind).next().is_some();
        let mut crds = self.manager.templates.crds.list().into_iter();
        is_complete && (wildcards.is_empty() || crds.all(|crd| crd.versions.is_empty() || is_discovered(&crd.kind)))
    }
}
