//! The provider for kcp workspaces.

use super::{DiscoveredCluster, Provider, ProviderContext};
use crate::{
    cache::{Cache, Source},
    client,
    connection::Connection,
    identity::WORKSPACE_ANNOTATION,
    kubeconfig::ConnectionConfig,
    rest::{ApiType, percent_encode},
};
use futures::{StreamExt, stream};
use kube::{
    Api, ResourceExt,
    core::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::Value;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};
use tokio::sync::Notify;

/// Discovers the workspaces that have bound an APIExport, and connects to each through the export's virtual workspace
/// on its shard. A workspace is included while it has an APIBinding in phase `Bound`. Its name and ID are the name of
/// its logical cluster.
#[derive(Clone)]
pub struct Kcp {
    config: ConnectionConfig,
    slice: String,
}

/// One shard's bound APIBindings, as `(workspace, name)`.
#[derive(Default)]
struct Shard {
    bound: BTreeSet<(String, String)>,
    /// The bindings seen so far by the relist in progress.
    relisted: BTreeSet<(String, String)>,
}

impl Shard {
    fn apply_event(&mut self, event: watcher::Event<DynamicObject>) {
        let get_key = |binding: &DynamicObject| {
            (binding.annotations().get(WORKSPACE_ANNOTATION).cloned().unwrap_or_default(), binding.name_any())
        };
        let is_bound = |binding: &DynamicObject| binding.data["status"]["phase"] == "Bound";
        match event {
            watcher::Event::Init => self.relisted.clear(),
            watcher::Event::InitApply(binding) => self.relisted.extend(is_bound(&binding).then(|| get_key(&binding))),
            watcher::Event::InitDone => self.bound = std::mem::take(&mut self.relisted),
            watcher::Event::Apply(binding) if is_bound(&binding) => {
                self.bound.insert(get_key(&binding));
            }
            watcher::Event::Apply(binding) | watcher::Event::Delete(binding) => {
                self.bound.remove(&get_key(&binding));
            }
        }
    }
}

impl Kcp {
    /// `config` addresses the workspace that contains the APIExportEndpointSlice `slice`. Its credentials are also used
    /// for the virtual workspaces.
    pub fn new(config: ConnectionConfig, slice: &str) -> Self {
        Self { config, slice: slice.into() }
    }

    fn build_config(&self, context: &ProviderContext, endpoint: Option<String>) -> ConnectionConfig {
        ConnectionConfig {
            endpoint: endpoint.or(self.config.endpoint.clone()),
            allowed_commands: context.allowed_commands.clone(),
            ..self.config.clone()
        }
    }

    /// Uses kube's watcher, because [`Cache`] is keyed by name and bindings in different workspaces can share a name.
    fn watch_bindings(
        &self,
        context: &ProviderContext,
        url: &str,
    ) -> Option<stream::BoxStream<'static, (String, watcher::Event<DynamicObject>)>> {
        let server = self.build_config(context, Some(format!("{url}/clusters/*"))).connect(client::Options::default());
        let server =
            server.inspect_err(|error| tracing::warn!(url, cause = error.to_string(), "cannot reach a shard")).ok()?;
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("apis.kcp.io", "v1alpha1", "APIBinding"));
        let api = Api::all_with(server.client().clone(), &kind);
        let events = watcher(api, watcher::Config::default()).default_backoff();
        let url = url.to_owned();
        let tag_with_url = move |event: watcher::Result<_>| {
            std::future::ready(
                event
                    .inspect_err(|error| tracing::warn!(url, %error, "cannot watch a shard"))
                    .ok()
                    .map(|event| (url.clone(), event)),
            )
        };
        Some(events.filter_map(tag_with_url).boxed())
    }
}

impl Provider for Kcp {
    async fn run(&self, context: ProviderContext) {
        let server = match self.build_config(&context, None).connect(client::Options::default()) {
            Ok(server) => Connection::new(server),
            Err(error) => return tracing::error!(cause = error.to_string(), "cannot reach kcp"),
        };
        let changed = Arc::new(Notify::new());
        let api = ApiType::cluster_scoped("apis.kcp.io/v1alpha1", "APIExportEndpointSlice", "apiexportendpointslices");
        let notifier = changed.clone();
        let slices = Cache::<Value>::typed(move |_| notifier.notify_one())
            .spawn(&server, Source::single_object(api, "", &self.slice));
        slices.wait_until_synced().await;
        let mut shards = BTreeMap::<String, Shard>::new();
        let mut events = stream::select_all(Vec::new());
        loop {
            tokio::select! {
                () = changed.notified() => {
                    let urls: BTreeSet<_> = slices
                        .list()
                        .into_iter()
                        .flat_map(|slice| slice["status"]["endpoints"].as_array().cloned().unwrap_or_default())
                        .filter_map(|endpoint| Some(endpoint["url"].as_str()?.trim_end_matches('/').to_owned()))
                        .collect();
                    if !urls.iter().eq(shards.keys()) {
                        shards = urls.iter().map(|url| (url.clone(), shards.remove(url).unwrap_or_default())).collect();
                        events = stream::select_all(urls.iter().filter_map(|url| self.watch_bindings(&context, url)));
                    }
                    if !urls.is_empty() && shards.values().all(|shard| shard.bound.is_empty()) {
                        continue;
                    }
                }
                Some((url, event)) = events.next() => {
                    let is_listing = matches!(event, watcher::Event::Init | watcher::Event::InitApply(_));
                    shards.entry(url).or_default().apply_event(event);
                    if is_listing {
                        continue;
                    }
                }
            }
            let workspaces: BTreeMap<_, _> =
                shards.iter().flat_map(|(url, shard)| shard.bound.iter().map(move |(name, _)| (name, url))).collect();
            let to_cluster = |(name, url): (&String, &String)| {
                let config = self.build_config(&context, Some(format!("{url}/clusters/{}", percent_encode(name))));
                DiscoveredCluster {
                    id: Some(name.clone()),
                    ..DiscoveredCluster::new(name, format!("APIExportEndpointSlice {}", self.slice), Ok(config))
                }
            };
            context.set_clusters(workspaces.into_iter().map(to_cluster).collect());
        }
    }
}
