//! The template caches. A kind is watched only while a policy or a binding needs it, in the versions that they name.

mod label_index;
mod manager;

pub(crate) use manager::TemplateInformerManager;

use crate::metadata::to_object_name;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use label_index::LabelIndex;
use multicluster::{
    cache::{Cache, Change, SharedCache, State},
    rest::{ApiType, ObjectName},
    subscribers::Subscribers,
};
use parking_lot::{Mutex, RwLock};
use regatta_crds::{
    binding::Binding,
    policy::{ANY, ResourceSelector},
    selector::LabelSelector,
    split_api_version,
};
use regatta_propagation::{
    binding::dependencies,
    kinds::crd::CrdInfo,
    object_key::{GroupKind, ObjectKey},
    policy::selector_index::HasResourceSelectors,
    template::Template,
};
use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

/// The cache of the templates of one kind in one API version.
pub struct TemplateInformer {
    pub api: ApiType,
    pub cache: Cache<Template>,
    label_index: Arc<LabelIndex>,
}

#[derive(Clone)]
pub enum InformerState {
    /// The kind has not been resolved in the hub's discovery yet.
    Unknown,
    /// No template of this kind and version can be propagated, for the given reason.
    Unsupported(&'static str),
    Running(Arc<TemplateInformer>),
}

pub enum Lookup {
    /// The cache has not synced, or cannot parse the object. The key is enqueued again when that changes.
    Pending,
    /// The kind is not watched, so the object's state is unknown.
    Unwatched,
    /// The object is not in the cache, which is no evidence of its deletion.
    Missing(Arc<TemplateInformer>),
    Found(Arc<TemplateInformer>, Arc<Template>),
}

/// A deletion event of a template that was not terminating.
#[derive(Clone)]
pub struct ObservedDeletion {
    pub uid: String,
    /// The hub's etcd revision of the deletion, and the type that was watched. `None` if that watch has been stopped.
    pub origin: Option<(u64, ApiType)>,
}

type Versions = BTreeMap<String, InformerState>;

/// Maps each `apiVersion` and `kind` that has a `*` to the kinds that it matches, each with the version to watch.
type Wildcards = HashMap<(String, String), BTreeMap<GroupKind, String>>;

pub enum TemplateChange {
    /// A template was added, updated or removed. At least one version is set.
    Object { old: Option<Arc<Template>>, new: Option<Arc<Template>> },
    /// The informers or the CRD of this kind have changed, which affects all its templates.
    Kind(GroupKind),
}

pub struct TemplateInformers {
    wildcards: RwLock<Wildcards>,
    by_kind: RwLock<HashMap<GroupKind, Versions>>,
    pub(crate) crds: SharedCache<CrdInfo>,
    /// The delete events of templates that were not terminating, until the binding controller takes them.
    deletions: Mutex<HashMap<ObjectKey, ObservedDeletion>>,
    pub changes: Subscribers<TemplateChange>,
}

impl TemplateInformer {
    fn select_templates(&self, scope: &ObjectKey, labels: Option<&LabelSelector>) -> Vec<Arc<Template>> {
        if !scope.name.is_empty() && self.api.namespaced != scope.namespace.is_empty() {
            return self.cache.get(&to_object_name(scope)).into_iter().collect();
        }
        let is_match = |template: &Arc<Template>| match scope.name.as_str() {
            "" => labels.is_none_or(|labels| labels.matches(&template.labels)),
            name => template.key.name == name,
        };
        let indexable_selector = labels.filter(|_| scope.name.is_empty());
        match indexable_selector.and_then(|labels| self.label_index.find_candidates(&scope.namespace, labels)) {
            Some(keys) => keys.iter().filter_map(|key| self.cache.get(&to_object_name(key))).filter(is_match).collect(),
            None => self.cache.filter_map(&scope.namespace, |_, template| is_match(template).then(|| template.clone())),
        }
    }

    fn lookup_template(self: &Arc<Self>, key: &ObjectKey) -> Lookup {
        // The state is read first, so that a list which finishes between the two reads cannot yield `Missing`.
        let state = self.cache.state();
        let name = to_object_name(key);
        match self.cache.get(&name) {
            // Not even the object's metadata can be parsed.
            _ if self.cache.is_unreadable(&name) => Lookup::Pending,
            Some(template) => Lookup::Found(self.clone(), template),
            None if state == State::Synced => Lookup::Missing(self.clone()),
            None => Lookup::Pending,
        }
    }
}

impl InformerState {
    pub fn lookup_template(&self, key: &ObjectKey) -> Lookup {
        match self {
            Self::Unknown => Lookup::Pending,
            Self::Unsupported(_) => Lookup::Unwatched,
            Self::Running(informer) => informer.lookup_template(key),
        }
    }
}

impl TemplateInformers {
    pub(crate) fn new() -> Arc<Self> {
        let informers = Arc::new(Self {
            wildcards: RwLock::default(),
            by_kind: RwLock::default(),
            crds: SharedCache::new(ApiType::of::<CustomResourceDefinition>(), |json, _| CrdInfo::parse(json)),
            deletions: Mutex::default(),
            changes: Subscribers::default(),
        });
        informers.crds.subscribe(&informers, |informers, change| {
            if let (Some(old), Some(new)) = (&change.old, &change.new)
                && old != new
            {
                informers.changes.notify(&TemplateChange::Kind(new.kind.clone()));
            }
        });
        informers
    }

    fn handle_cache_change(&self, kind: &GroupKind, change: Change<'_, Template>) {
        let Change::Object { old, new, from_delete_event, .. } = change else {
            self.changes.notify(&TemplateChange::Kind(kind.clone()));
            return;
        };
        if let Some(template) = old
            && from_delete_event
            && !template.terminating
        {
            let origin = match self.get_informer_state(&template.api_version, &kind.kind) {
                InformerState::Running(informer) => {
                    Some((informer.cache.get_last_deletion_version(), informer.api.clone()))
                }
                InformerState::Unknown | InformerState::Unsupported(_) => None,
            };
            self.deletions.lock().insert(template.key.clone(), ObservedDeletion { uid: template.uid.clone(), origin });
        }
        self.changes.notify(&TemplateChange::Object { old: old.cloned(), new: new.cloned() });
    }

    /// Returns the CRD that defines `api`, if it is a custom kind.
    pub fn get_crd(&self, api: &ApiType) -> Option<Arc<CrdInfo>> {
        self.crds.get(&ObjectName::new("", format!("{}.{}", api.plural, api.group)))
    }

    pub fn has_crd(&self, uid: &str) -> bool {
        self.crds.list().iter().any(|crd| crd.uid == uid)
    }

    /// Returns true if some templates may not have been listed yet.
    pub fn is_loading(&self) -> bool {
        let by_kind = self.by_kind.read();
        let is_loading = |state: &InformerState| match state {
            InformerState::Running(informer) => informer.cache.state() == State::Loading,
            InformerState::Unknown | InformerState::Unsupported(_) => false,
        };
        by_kind.is_empty() || by_kind.values().flat_map(Versions::values).any(is_loading)
    }

    pub fn get_informer_state(&self, api_version: &str, kind: &str) -> InformerState {
        let (group, version) = split_api_version(api_version);
        self.get_version_state(&GroupKind::new(group, kind), version)
    }

    fn get_version_state(&self, kind: &GroupKind, version: &str) -> InformerState {
        self.by_kind
            .read()
            .get(kind)
            .and_then(|versions| versions.get(version))
            .cloned()
            .unwrap_or(InformerState::Unknown)
    }

    /// Returns the state of each kind that `selector` matches. `kind_filter` restricts a wildcard to one kind.
    pub fn list_informer_states(
        &self,
        selector: &ResourceSelector,
        kind_filter: Option<&GroupKind>,
    ) -> Vec<InformerState> {
        if !selector.is_wildcard() {
            return vec![self.get_informer_state(&selector.api_version, &selector.kind)];
        }
        let wildcards = self.wildcards.read();
        let Some(covered) = wildcards.get(&(selector.api_version.clone(), selector.kind.clone())) else {
            return vec![InformerState::Unknown];
        };
        let covered = covered.iter().filter(|(kind, _)| kind_filter.is_none_or(|kind_filter| kind_filter == *kind));
        let states: Vec<_> = covered.map(|(kind, version)| self.get_version_state(kind, version)).collect();
        if states.is_empty() {
            vec![InformerState::Unsupported("the hub has no such kind that is namespaced and may be propagated")]
        } else {
            states
        }
    }

    pub fn is_watched(&self, kind: &GroupKind) -> bool {
        self.by_kind.read().contains_key(kind)
    }

    fn list_version_states(&self, kind: &GroupKind) -> Vec<InformerState> {
        self.by_kind.read().get(kind).into_iter().flat_map(Versions::values).cloned().collect()
    }

    /// Looks up `key` in every watched version of its kind, and returns the most conclusive result.
    pub fn lookup_template(&self, key: &ObjectKey) -> Lookup {
        let rank = |lookup: &Lookup| match lookup {
            Lookup::Found(..) => 0,
            Lookup::Missing(_) => 1,
            Lookup::Pending => 2,
            Lookup::Unwatched => 3,
        };
        self.list_version_states(&key.kind)
            .iter()
            .map(|version| version.lookup_template(key))
            .min_by_key(rank)
            .unwrap_or(Lookup::Pending)
    }

    /// Returns the cached templates in `scope`, which is as [`HasResourceSelectors::iter_scopes`] yields it.
    pub fn list_in_scope(&self, scope: &ObjectKey) -> Vec<Arc<Template>> {
        self.select_templates(scope, None)
    }

    /// Returns the cached templates in `scope` that match the label selector of `selector`.
    pub fn list_matching(&self, scope: &ObjectKey, selector: &ResourceSelector) -> Vec<Arc<Template>> {
        self.select_templates(scope, selector.label_selector.as_ref())
    }

    /// Returns [`Self::list_matching`] for each selector of `selector_owner`. Exclusions are not applied.
    pub fn list_selected<'a>(
        &'a self,
        selector_owner: &'a impl HasResourceSelectors,
    ) -> impl Iterator<Item = Arc<Template>> {
        selector_owner
            .iter_scopes()
            .zip(selector_owner.get_selectors())
            .flat_map(|(scope, selector)| self.list_matching(&scope, selector))
    }

    /// Returns the keys of the templates that the dependencies of `binding` select.
    pub fn resolve_dependencies(&self, binding: &Binding) -> Vec<ObjectKey> {
        let namespace = binding.metadata.namespace.as_deref().unwrap_or_default();
        let resolve_keys = |dependency: ResourceSelector| {
            let scope = ObjectKey::new(
                GroupKind::from_api_version(&dependency.api_version, &dependency.kind),
                namespace,
                dependency.get_name().unwrap_or_default(),
            );
            if dependency.label_selector.is_none() || !scope.name.is_empty() {
                return vec![scope.into_interned()];
            }
            self.list_matching(&scope, &dependency).iter().map(|template| template.key.clone()).collect()
        };
        dependencies::read_dependencies(binding).into_iter().flat_map(resolve_keys).collect()
    }

    fn select_templates(&self, scope: &ObjectKey, labels: Option<&LabelSelector>) -> Vec<Arc<Template>> {
        let select_in_version = |version: InformerState| match version {
            InformerState::Running(informer) => informer.select_templates(scope, labels),
            _ => Vec::new(),
        };
        let versions = if scope.kind.group == ANY || scope.kind.kind == ANY {
            let by_kind = self.by_kind.read();
            by_kind
                .iter()
                .filter(|(kind, _)| scope.kind.matches_kind(kind))
                .flat_map(|(_, versions)| versions.values().cloned())
                .collect()
        } else {
            self.list_version_states(&scope.kind)
        };
        versions.into_iter().flat_map(select_in_version).collect()
    }

    /// Removes and returns the deletion that the hub last reported for `key`.
    pub fn take_observed_deletion(&self, key: &ObjectKey) -> Option<ObservedDeletion> {
        self.deletions.lock().remove(key)
    }

    /// Puts back a deletion that could not be processed, unless a later one has been reported.
    pub fn restore_observed_deletion(&self, key: &ObjectKey, deletion: ObservedDeletion) {
        self.deletions.lock().entry(key.clone()).or_insert(deletion);
    }
}
