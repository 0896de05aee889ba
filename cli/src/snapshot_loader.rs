//! Loads the hub objects that a command needs into a [`Snapshot`].

use crate::{
    binding_watch::MAX_INDIVIDUAL_READS,
    hub_options::HubOptions,
    manifests::{DefaultNamespace, Manifest},
    resource_args::{self, find_api, get_preferred_api},
};
use anyhow::{Context, bail};
use futures::{StreamExt, stream};
use multicluster::{
    discovery::DiscoveryCache,
    error::{RequestFailure, format_error, get_status_code, ignore_status_codes},
    rest::{ApiType, ObjectName, RestClient, percent_encode},
};
use regatta_planner::snapshot::Snapshot;
use regatta_propagation::{
    object_key::{GroupKind, ObjectKey},
    template::eligibility,
};
use std::collections::{BTreeSet, HashSet};

/// Why the objects of a kind in `group` are missing from the snapshot.
#[derive(Debug, thiserror::Error)]
pub enum ListError {
    #[error("{cause}")]
    Forbidden { group: String, cause: RequestFailure },
    #[error("discovery of {group}/{version} fails on the hub")]
    DiscoveryFailed { group: String, version: String },
}

/// Maximum number of namespaces to list separately. Above it, one cluster-wide list is faster.
pub const MAX_NAMESPACED_LISTS: usize = 8;

pub struct SnapshotLoader {
    pub hub: RestClient,
    pub discovery: DiscoveryCache,
    pub snapshot: Snapshot,
    pub list_errors: Vec<ListError>,
    listed_scopes: HashSet<(GroupKind, String)>,
}

impl SnapshotLoader {
    pub async fn open(options: &HubOptions) -> anyhow::Result<Self> {
        let hub = options.connect().await?;
        let discovery = DiscoveryCache::default().fetch_updated(&hub).await.context("cannot reach the hub")?;
        get_preferred_api(&discovery, &GroupKind::new("cluster.karmada.io", "Cluster"))
            .context("this context is not a Regatta hub")?;
        Ok(Self {
            hub,
            discovery,
            snapshot: Snapshot::default(),
            list_errors: Vec::new(),
            listed_scopes: HashSet::new(),
        })
    }

    /// Returns a loader for the same hub, with updated discovery and an empty snapshot.
    pub async fn reopen(&self) -> anyhow::Result<Self> {
        let discovery = self.discovery.fetch_updated(&self.hub).await.context("cannot reach the hub")?;
        Ok(Self {
            hub: self.hub.clone(),
            discovery,
            snapshot: Snapshot::default(),
            list_errors: Vec::new(),
            listed_scopes: HashSet::new(),
        })
    }

    pub fn get_default_namespace(&self, flag: Option<&String>) -> DefaultNamespace {
        DefaultNamespace::new(flag, self.hub.client().default_namespace())
    }

    /// Sets the namespace of each of `manifests`, using the hub's discovery. `flag` is the value of `--namespace`.
    pub fn resolve_namespaces(&self, manifests: &mut [Manifest], flag: Option<&String>) -> anyhow::Result<()> {
        resource_args::resolve_namespaces(manifests, Some(&self.discovery), &self.get_default_namespace(flag))
    }

    /// Returns true if every list succeeded, except possibly that of the Clusters.
    pub fn is_complete_except_clusters(&self) -> bool {
        self.list_errors
            .iter()
            .all(|error| matches!(error, ListError::Forbidden { group, .. } if group == "cluster.karmada.io"))
    }

    /// Fails with the first of `list_errors`, if there is one.
    pub fn ensure_complete(&self) -> anyhow::Result<()> {
        if let Some(error) = self.list_errors.first() {
            bail!("{error}");
        }
        Ok(())
    }

    /// Returns the API type and JSON of the hub object `key`. The version is that of its binding, if it has one.
    pub async fn read_object(&self, key: &ObjectKey) -> anyhow::Result<(ApiType, Option<String>)> {
        let bound_api = self
            .snapshot
            .bindings
            .get(key)
            .and_then(|binding| find_api(&self.discovery, &key.kind, &binding.spec.resource.api_version));
        let api = bound_api.map_or_else(|| get_preferred_api(&self.discovery, &key.kind), Ok)?;
        let response = ignore_status_codes(
            self.hub.get(&api.object_path(&ObjectName::new(&key.namespace, &key.name))).await,
            &[404],
        );
        Ok((api.clone(), response.with_context(|| format!("cannot read {key}"))?))
    }

    /// Loads Regatta's `kinds` in `namespaces`. Each kind is written as `group/Kind`, such as `policy/OverridePolicy`.
    pub async fn load_regatta_kinds(&mut self, kinds: &[&str], namespaces: &BTreeSet<String>) -> anyhow::Result<()> {
        let kinds = kinds
            .iter()
            .filter_map(|kind| kind.split_once('/'))
            .map(|(group, kind)| GroupKind::new(&format!("{group}.karmada.io"), kind));
        self.load_kinds(
            kinds.flat_map(|kind| namespaces.iter().map(move |namespace| (kind.clone(), namespace.clone()))),
        )
        .await
    }

    /// Loads the bindings of `keys` by name, so that their namespaces need not be listed. That list is skipped only if
    /// each binding has its first candidate name and no workload affinity, which depends on other bindings.
    pub async fn load_bindings_by_name(&mut self, keys: &[ObjectKey]) -> anyhow::Result<()> {
        if keys.len() > MAX_INDIVIDUAL_READS {
            return Ok(());
        }
        let mut skipped_scopes = Vec::new();
        for key in keys {
            let kind = GroupKind::new(
                "work.karmada.io",
                regatta_crds::well_known::get_scope_keys(&key.namespace).binding_kind,
            );
            let name = regatta_propagation::binding::spec::iter_candidate_names(key).next().unwrap_or_default();
            if let Ok((api, Some(json))) = self.read_object(&ObjectKey::new(kind.clone(), &key.namespace, &name)).await
            {
                self.snapshot.insert(&api.api_version(), &api.kind, &json)?;
            }
            if self.snapshot.bindings.get(key).is_none_or(|binding| binding.spec.workload_affinity_groups.is_some()) {
                return Ok(());
            }
            skipped_scopes.push((kind, key.namespace.clone()));
        }
        self.listed_scopes.extend(skipped_scopes);
        Ok(())
    }

    /// Loads all objects that affect the templates in `namespaces`. An empty name means all namespaces.
    pub async fn load_propagation_inputs(&mut self, namespaces: &BTreeSet<String>) -> anyhow::Result<()> {
        let kinds = [
            "cluster/Cluster",
            "policy/PropagationPolicy",
            "policy/ClusterPropagationPolicy",
            "policy/OverridePolicy",
            "policy/ClusterOverridePolicy",
            "work/ResourceBinding",
            "work/ClusterResourceBinding",
            "config/ResourceInterpreterCustomization",
            "config/ResourceInterpreterWebhookConfiguration",
        ];
        self.load_regatta_kinds(&kinds, namespaces).await
    }

    /// Returns the list requests for `scopes` that have not been made yet, and marks them as made. A kind may be a
    /// wildcard, and an empty namespace means all namespaces.
    fn plan_list_requests(&mut self, scopes: BTreeSet<(GroupKind, String)>) -> Vec<(ApiType, String)> {
        let mut requests = Vec::new();
        for api in self.discovery.stored_kinds() {
            let kind = GroupKind::new(&api.group, &api.kind);
            let matches_kind = |requested: &GroupKind| {
                *requested == kind
                    || (requested.matches_kind(&kind) && api.namespaced && !eligibility::is_hub_only(&kind))
            };
            let mut namespaces: BTreeSet<_> = scopes
                .iter()
                .filter(|(requested, _)| matches_kind(requested))
                .map(|(_, namespace)| namespace.as_str())
                .collect();
            if !namespaces.is_empty()
                && (!api.namespaced || namespaces.contains("") || namespaces.len() > MAX_NAMESPACED_LISTS)
            {
                namespaces = [""].into();
            }
            for namespace in namespaces {
                if !self.listed_scopes.contains(&(kind.clone(), String::new()))
                    && self.listed_scopes.insert((kind.clone(), namespace.into()))
                {
                    requests.push((api.clone(), namespace.into()));
                }
            }
        }
        requests
    }

    /// Loads the objects in `scopes` and their CRDs. No list is requested twice.
    pub async fn load_kinds(&mut self, scopes: impl IntoIterator<Item = (GroupKind, String)>) -> anyhow::Result<()> {
        let scopes: BTreeSet<_> = scopes.into_iter().collect();
        for (group, version) in self.discovery.stale_versions() {
            if scopes.iter().any(|(kind, _)| kind.group == *group && get_preferred_api(&self.discovery, kind).is_err())
            {
                self.list_errors.push(ListError::DiscoveryFailed { group: group.clone(), version: version.clone() });
            }
        }
        let requests = self.plan_list_requests(scopes);
        let hub = self.hub.clone();
        let list_objects =
            async |(api, namespace): &(ApiType, String)| hub.list_json(&api.collection_path(namespace)).await;
        let mut results = stream::iter(&requests).map(list_objects).buffered(8).zip(stream::iter(&requests));
        while let Some((result, (api, _))) = results.next().await {
            let json_objects = match result {
                Err(error) if get_status_code(&error) == Some(403) => {
                    self.list_errors.push(ListError::Forbidden { group: api.group.clone(), cause: error.into() });
                    continue;
                }
                result => result.with_context(|| format!("cannot list {}", api.plural))?,
            };
            let mut unreadable_count = 0_usize;
            for json in &json_objects {
                if self.snapshot.insert(&api.api_version(), &api.kind, json).is_err() {
                    unreadable_count += 1;
                }
            }
            // Only a warning. Otherwise one tenant's object would fail the command for every user.
            if unreadable_count > 0 {
                eprintln!(
                    "warning: the result leaves out {unreadable_count} of the {} that cannot be parsed",
                    api.plural
                );
            }
            if !json_objects.is_empty() {
                self.load_crd(api).await?;
            }
        }
        Ok(())
    }

    /// Loads the template `key` and its CRD. Returns false if the template does not exist.
    pub async fn load_template(&mut self, key: &ObjectKey) -> anyhow::Result<bool> {
        let (api, Some(json)) = self.read_object(key).await? else { return Ok(false) };
        self.snapshot.insert(&api.api_version(), &api.kind, &json)?;
        self.load_crd(&api).await?;
        Ok(true)
    }

    pub async fn load_crd(&mut self, api: &ApiType) -> anyhow::Result<()> {
        let kind = GroupKind::new(&api.group, &api.kind);
        if api.group.contains('.') && !eligibility::is_hub_only(&kind) && !self.snapshot.crds.contains_key(&kind) {
            let path = format!(
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{}.{}",
                percent_encode(&api.plural),
                percent_encode(&api.group)
            );
            match ignore_status_codes(self.hub.get(&path).await, &[404]) {
                Ok(Some(json)) => self.snapshot.insert("apiextensions.k8s.io/v1", "CustomResourceDefinition", &json)?,
                Ok(None) => {}
                // Built-in groups have no CRD, or none with a scale subresource.
                Err(error) if get_status_code(&error) == Some(403) && api.group.ends_with(".k8s.io") => {}
                Err(error) if get_status_code(&error) == Some(403) => {
                    eprintln!("warning: the replica counts of {} are unknown: {}", api.plural, format_error(&error));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
