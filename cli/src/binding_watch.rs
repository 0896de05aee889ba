//! Informers for the hub's ResourceBindings and ClusterResourceBindings.

use anyhow::{Context, anyhow};
use multicluster::{
    cache::{Cache, Informer, Source},
    connection::Connection,
    rest::{ApiType, ObjectName, RestClient},
};
use regatta_crds::binding::{Binding, ResourceBinding};
use regatta_propagation::{binding::spec, object_key::ObjectKey};
use std::{sync::Arc, time::Duration};

/// Maximum number of bindings to read by name. Above it, one list of the namespace is faster.
pub const MAX_INDIVIDUAL_READS: usize = 16;

pub struct BindingWatch(Vec<Informer<Binding>>);

pub fn get_binding_api(is_namespaced: bool) -> ApiType {
    let api = ApiType::of::<ResourceBinding>();
    if is_namespaced { api } else { api.to_cluster_scoped() }
}

impl BindingWatch {
    fn start(hub: &RestClient, sources: impl IntoIterator<Item = Source>) -> Self {
        let mut informers = Vec::new();
        for source in sources {
            informers.push(Cache::typed(|_| {}).spawn(&Connection::new(hub.clone()), source));
        }
        Self(informers)
    }

    /// Watches only the bindings of `templates`. Returns `None` if there are more than [`MAX_INDIVIDUAL_READS`], or if
    /// one has no binding under its first candidate name.
    pub async fn watch_templates(hub: &RestClient, templates: &[&ObjectKey]) -> Option<Self> {
        let find_source = async |key: &&ObjectKey| {
            let api = get_binding_api(!key.namespace.is_empty());
            let name = spec::iter_candidate_names(key).next()?;
            let binding: Binding =
                hub.get_opt(&api.object_path(&ObjectName::new(&key.namespace, &name))).await.ok()??;
            (ObjectKey::from_binding(&binding) == **key).then(|| Source::single_object(api, &key.namespace, &name))
        };
        if templates.len() > MAX_INDIVIDUAL_READS {
            return None;
        }
        let sources: Option<Vec<_>> =
            futures::future::join_all(templates.iter().map(find_source)).await.into_iter().collect();
        Some(Self::start(hub, sources?))
    }

    /// Watches the bindings in `namespaces`, or all bindings if it is `None`. An empty namespace selects the
    /// ClusterResourceBindings.
    pub fn watch_namespaces<'a>(hub: &RestClient, namespaces: Option<impl IntoIterator<Item = &'a String>>) -> Self {
        let scopes = namespaces.map_or(vec![(true, ""), (false, "")], |selected| {
            selected.into_iter().map(|namespace| (!namespace.is_empty(), namespace.as_str())).collect()
        });
        let build_source =
            |(is_namespaced, namespace)| Source::from(get_binding_api(is_namespaced)).in_namespace(namespace);
        Self::start(hub, scopes.into_iter().map(build_source))
    }

    pub async fn list(&self) -> anyhow::Result<Vec<Arc<Binding>>> {
        for cache in &self.0 {
            let sync_result = tokio::time::timeout(Duration::from_secs(60), cache.wait_until_loaded()).await;
            sync_result
                .context("the hub does not list the bindings")?
                .map_err(|failure| anyhow!("cannot list bindings: {failure}"))?;
        }
        Ok(self.0.iter().flat_map(|cache| cache.list()).collect())
    }
}
