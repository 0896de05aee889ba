//! The cache of the member objects that ResourceRegistries select, and the `search/cache` and `proxying` handlers.

mod cache_entry;
mod request_rewrite;

use crate::{
    Server,
    authorization::secrets::create_redactor,
    member_clients::{ConnectError, MemberClients, MemberRegistry, create_notifier},
    proxy::ProxyTarget,
    request::{ApiRequest, RequestInfo},
    response::StatusError,
    view::{self, Id, Item, View},
    warnings,
};
use axum::response::Response;
use cache_entry::{CacheEntry, InformerKey};
use http::header;
use multicluster::{
    cache::{Cache, Change, Informer, Source},
    connection::Connection,
    rest::{ApiType, ObjectName},
};
use parking_lot::Mutex;
use regatta_crds::{cluster::Cluster, search::ResourceRegistry, split_api_version, well_known};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};
use tokio::time::{Instant, timeout_at};

/// How long a read waits for the informers' initial lists.
const INITIAL_LIST_TIMEOUT: Duration = Duration::from_secs(5);

pub struct SearchCache {
    registries: Informer<ResourceRegistry>,
    /// Keyed by API version and plural. `None` until the ResourceRegistries and Clusters are synced.
    kinds: tokio::sync::watch::Sender<Option<BTreeMap<(String, String), CachedKind>>>,
}

#[derive(Clone, Default)]
struct CachedKind {
    name: String,
    view: Arc<View>,
    /// Each cluster name with its informer, or the reason why it has none.
    informers: Vec<(String, Result<SharedInformer, ConnectError>)>,
}

type SharedInformer = Arc<Informer<CacheEntry>>;

/// An informer that feeds a view. Dropping it removes its objects from the view.
struct SearchInformer {
    key: Arc<InformerKey>,
    cache: SharedInformer,
    connection: Connection,
    clients: Arc<MemberClients>,
    view: Arc<Mutex<Option<Arc<View>>>>,
}

impl InformerKey {
    fn build_id(&self, name: &ObjectName) -> Id {
        Id { namespace: name.namespace.clone(), name: name.name.clone(), cluster: self.cluster.clone() }
    }
}

impl SearchInformer {
    fn start(key: &InformerKey, cluster: &Cluster, clients: Arc<MemberClients>, view: &Arc<View>) -> Self {
        let key = Arc::new(key.clone());
        let view = Arc::new(Mutex::new(Some(view.clone())));
        let connection = Connection::new(clients.controller_client.clone());
        let parser_key = key.clone();
        let handler_key = key.clone();
        let handler_view = view.clone();
        let on_change = move |change: Change<'_, CacheEntry>| {
            if let (Change::Object { name, new, .. }, Some(view)) = (change, &*handler_view.lock()) {
                view.set(handler_key.build_id(name), new.map(|new| new.clone() as Arc<dyn Item>));
            }
        };
        let (group, version) = split_api_version(&key.api_version);
        let api = ApiType {
            group: group.into(),
            version: version.into(),
            kind: key.kind.clone(),
            plural: key.plural.clone(),
            namespaced: true,
        };
        // The member stores the hub's tokens in a namespace with the same name as that of the Cluster's Secrets.
        let excluded_namespaces: BTreeSet<_> =
            cluster.spec.iter_secret_refs().map(|secret| format!("metadata.namespace!={}", secret.namespace)).collect();
        let fields = (group.is_empty() && key.kind == "Secret").then(|| Vec::from_iter(excluded_namespaces).join(","));
        let source = Source { namespace: key.namespace.clone(), fields, ..api.into() };
        let cache = Arc::new(
            Cache::new(move |json, _| CacheEntry::parse(json, &parser_key), on_change).spawn(&connection, source),
        );
        Self { key, cache, connection, clients, view }
    }

    /// Stops the informer of a member that has become unavailable. Its objects may still exist.
    fn evict_objects(self) {
        let Some(view) = self.view.lock().take() else { return };
        view.evict_matching(|id| self.is_source_of(id));
    }

    fn is_source_of(&self, id: &Id) -> bool {
        id.cluster == self.key.cluster && [&*id.namespace, ""].contains(&&*self.key.namespace)
    }
}

impl Drop for SearchInformer {
    fn drop(&mut self) {
        let Some(view) = self.view.lock().take() else { return };
        view.remove_matching(|id| self.is_source_of(id));
    }
}

/// Returns an informer key for each kind that `registries` select in each of `clusters` that serves it. A key for all
/// namespaces replaces the keys for single namespaces.
fn compute_desired_informers(
    registries: &[Arc<ResourceRegistry>],
    clusters: &[Arc<Cluster>],
) -> BTreeMap<InformerKey, Arc<Cluster>> {
    let mut desired = BTreeMap::new();
    for ResourceRegistry { spec, .. } in registries.iter().map(Arc::as_ref) {
        for cluster in
            clusters.iter().filter(|cluster| !cluster.is_terminating() && spec.target_cluster.matches_cluster(cluster))
        {
            for selector in &spec.resource_selectors {
                let apis = cluster.get_api_enablements().iter().filter(|api| api.group_version == selector.api_version);
                let Some(api_resource) =
                    apis.flat_map(|api| &api.resources).find(|resource| resource.kind == selector.kind)
                else {
                    continue;
                };
                let key = InformerKey {
                    api_version: selector.api_version.clone(),
                    plural: api_resource.name.clone(),
                    kind: api_resource.kind.clone(),
                    cluster: cluster.get_name().into(),
                    namespace: selector.namespace.clone(),
                };
                desired.insert(key, cluster.clone());
            }
        }
    }
    let cluster_wide: BTreeSet<_> = desired.keys().filter(|key| key.namespace.is_empty()).cloned().collect();
    desired.retain(|key, _| {
        key.namespace.is_empty() || !cluster_wide.contains(&InformerKey { namespace: String::new(), ..key.clone() })
    });
    desired
}

impl SearchCache {
    pub fn new(members: &MemberRegistry) -> Self {
        let registries =
            Cache::typed(create_notifier(&members.changed)).spawn(&members.hub, ApiType::of::<ResourceRegistry>());
        Self { registries, kinds: Default::default() }
    }

    /// Starts and stops informers as ResourceRegistries, Clusters and credentials change.
    pub async fn run(&self, members: &MemberRegistry) {
        let mut changes = members.changed.subscribe();
        let mut running_informers = BTreeMap::<InformerKey, SearchInformer>::new();
        tokio::join!(self.registries.wait_until_synced(), members.clusters.wait_until_synced());
        loop {
            let desired = compute_desired_informers(&self.registries.list(), &members.clusters.list());
            running_informers.retain(|key, _| desired.contains_key(key));
            let previous_kinds = self.kinds.borrow().clone().unwrap_or_default();
            let mut kinds = BTreeMap::<_, CachedKind>::new();
            let mut unavailable_informers = Vec::new();
            for (key, cluster) in desired {
                let resource_key = (key.api_version.clone(), key.plural.clone());
                let view = previous_kinds.get(&resource_key).map(|kind| kind.view.clone()).unwrap_or_default();
                let kind = kinds.entry(resource_key).or_insert(CachedKind {
                    name: key.kind.clone(),
                    view,
                    informers: Vec::new(),
                });
                let clients =
                    if cluster.is_ready() { members.get_clients(&cluster).await } else { Err(ConnectError::NotReady) };
                let mut existing = running_informers.remove(&key);
                if clients.is_err() {
                    unavailable_informers.extend(existing.take());
                }
                let cache = clients.map(|clients| {
                    let mut informer =
                        existing.unwrap_or_else(|| SearchInformer::start(&key, &cluster, clients.clone(), &kind.view));
                    if !Arc::ptr_eq(&informer.clients, &clients) {
                        informer.connection.set_server(Some(clients.controller_client.clone()));
                        informer.clients = clients;
                    }
                    running_informers.entry(key.clone()).or_insert(informer).cache.clone()
                });
                kind.informers.push((key.cluster, cache));
            }
            drop(previous_kinds);
            self.kinds.send_replace(Some(kinds));
            // Only now does a list that lacks these members fail.
            for informer in unavailable_informers {
                informer.evict_objects();
            }
            changes.changed().await.ok();
        }
    }

    /// Returns the kind of `target` if it is cached, with each cluster that is missing from the cache and the reason.
    async fn find_kind(
        &self,
        target: &RequestInfo,
    ) -> Result<Option<(CachedKind, Vec<(String, String)>)>, StatusError> {
        let deadline = Instant::now() + INITIAL_LIST_TIMEOUT;
        let mut kinds = self.kinds.subscribe();
        let resource_key = (target.api_version(), target.resource.clone());
        let cached_kind = async {
            kinds.wait_for(Option::is_some).await.ok().map(|kinds| kinds.as_ref()?.get(&resource_key).cloned())
        };
        let kind = timeout_at(deadline, cached_kind)
            .await
            .ok()
            .flatten()
            .ok_or_else(|| StatusError::unavailable("the registries are not listed yet"))?;
        let Some(kind) = kind else { return Ok(None) };
        let mut missing = Vec::new();
        for (cluster, cache) in &kind.informers {
            let message = match cache {
                Ok(cache) => match timeout_at(deadline, cache.wait_until_loaded()).await {
                    Ok(Ok(())) => continue,
                    Ok(Err(failure)) => failure.message,
                    Err(_) => "it is still being listed".into(),
                },
                Err(error) => error.to_string(),
            };
            missing.push((cluster.clone(), message));
        }
        Ok(Some((kind, missing)))
    }
}

/// Serves a get, list or watch from the cache of `kind`.
async fn read_cache(
    server: &Server,
    request: &ApiRequest,
    target: &RequestInfo,
    kind: &CachedKind,
    always_lists: bool,
) -> Result<Response, StatusError> {
    let format = cache_entry::create_view_format(target.api_version(), kind.name.clone(), always_lists);
    if target.group.is_empty() && kind.name == "Secret" {
        let redactor = create_redactor(&server.hub, request).await?;
        return view::serve_transformed(&kind.view, request, target, format, redactor);
    }
    view::serve_view(&kind.view, request, target, format)
}

/// Fails if `missing` has a cluster, unless `request` accepts a partial result.
fn require_complete(request: &ApiRequest, missing: &[(String, String)]) -> Result<(), StatusError> {
    if request.has_flag("partial") {
        return Ok(());
    }
    warnings::reject_partial_result(missing, "the query parameter partial=true")
}

/// Serves `search/cache`, which returns only cached objects, and always as a list.
pub async fn serve_cache(server: &Server, request: &ApiRequest) -> Result<Response, StatusError> {
    let target = RequestInfo::from_path(&request.path)
        .filter(|target| target.subresource.is_empty())
        .ok_or_else(StatusError::not_found)?;
    let Some((kind, missing)) = server.search.find_kind(&target).await? else {
        // Karmada's clients expect an empty list for a kind that no registry selects.
        let response = read_cache(server, request, &target, &CachedKind::default(), true).await?;
        return Ok(warnings::add_warning(response, &format!("no ResourceRegistry caches {}", target.resource)));
    };
    require_complete(request, &missing)?;
    let response = read_cache(server, request, &target, &kind, true).await?;
    Ok(warnings::add_missing_cluster_warnings(response, &missing))
}

/// Serves `proxying/karmada/proxy`: members' objects for the cached kinds, and the hub's for all others.
pub async fn serve_proxying(server: &Server, mut request: ApiRequest) -> Result<Response, StatusError> {
    let target = RequestInfo::from_path(&request.path).unwrap_or_default();
    let Some((kind, missing)) = server.search.find_kind(&target).await? else {
        return ProxyTarget::for_hub(server, &request.user)?.forward(request).await;
    };
    // A member that is missing from the cache may have the object too, so it is not known to be absent or unique.
    if !target.name.is_empty()
        && let Some((cluster, message)) = missing.first()
    {
        let is_read = request.get_verb(&target) == "get" && !request.head.headers.contains_key(header::UPGRADE);
        if !is_read || kind.view.get_by_name(&target.namespace, &target.name).is_empty() {
            return Err(StatusError::unavailable(format!("name one cluster, since {cluster} may have it: {message}")));
        }
    }
    if matches!(request.get_verb(&target), "get" | "list" | "watch") && target.subresource.is_empty() {
        if target.name.is_empty() {
            require_complete(&request, &missing)?;
        }
        let response = read_cache(server, &request, &target, &kind, false).await?;
        return Ok(warnings::add_missing_cluster_warnings(response, &missing));
    }
    let owning_cluster = match &kind.view.get_by_name(&target.namespace, &target.name)[..] {
        _ if target.name.is_empty() => {
            return Err(StatusError::method_not_allowed(
                "a cached kind is created or deleted in bulk only in a named cluster",
            ));
        }
        [] => return Err(target.not_found_error()),
        [entry] => server.members.get_cluster(&entry.id.cluster).await?,
        duplicates => return Err(StatusError::ambiguous(&target, duplicates.iter().map(|entry| &entry.id.cluster))),
    };
    let content_type =
        request.head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let is_json = content_type.contains("json");
    let is_protobuf = content_type.contains("protobuf");
    if (is_json || is_protobuf) && target.subresource != "proxy" {
        let body = request.read_body().await?;
        if kind.name == "Secret"
            && body.windows(well_known::REDACTED.len()).any(|window| window == well_known::REDACTED.as_bytes())
        {
            let message = format!(
                "a Secret with the annotation {} has no data, and cannot be written back",
                well_known::REDACTED
            );
            return Err(StatusError::bad_request(message));
        }
        let rewritten = if is_json {
            request_rewrite::rewrite_json(&body, owning_cluster.get_name())
        } else {
            request_rewrite::rewrite_protobuf(
                &body,
                owning_cluster.get_name(),
                request.head.method == http::Method::DELETE,
            )
        };
        *request.body.get_mut() = rewritten.map_or(body, Into::into).into();
    } else if request.head.method == http::Method::PUT && target.subresource != "proxy" {
        return Err(StatusError(
            http::StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "send an update of a cached kind as JSON or protobuf".into(),
        ));
    }
    ProxyTarget::for_member(server, &owning_cluster, &request.user).await?.forward(request).await
}
