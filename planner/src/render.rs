//! Renders a template for each cluster: sets the assigned replica count, and then applies the overrides.

use regatta_crds::binding::AppliedReason;
use regatta_crds::{binding::BindingSpec, cluster::Cluster, overrides::Override};
use regatta_interpreter::Registry;
use regatta_propagation::{
    hub_identity::HubIdentity,
    json,
    kinds::{crd::Subresources, replicas},
    limits::{Budget, LimitExceeded, Size, WORK_PER_VALUE},
    overrides::{OverrideError, OverrideIndex, SelectedOverrides},
    status::observed::SyncError,
    template::Template,
    work::cluster_patch::{self, ClusterPatch},
};
use serde_json::Value;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::Semaphore,
    task::block_in_place,
};

/// The work units that rendering may use on an async worker thread.
const MAX_INLINE_WORK: usize = 1_000_000;
/// Bounds the memory and the CPU that more expensive renderings use at one time.
static BLOCKING_RENDERS: Semaphore = Semaphore::const_new(2);

/// A template, revised for each distinct replica count that is assigned to its clusters.
pub struct ReplicaVariants<'a> {
    template: &'a Template,
    spec: &'a BindingSpec,
    /// By cluster name, only for the clusters whose replica count differs from the template's.
    replica_counts: BTreeMap<&'a str, i32>,
    revised: BTreeMap<i32, Result<Value, SyncError>>,
}

#[derive(Clone)]
pub struct RenderResult {
    /// `None` if the cluster gets the unmodified template.
    pub patch: Option<Result<ClusterPatch, SyncError>>,
    /// The override policies that were applied, or why one failed.
    pub overrides: Result<Vec<Arc<Override>>, OverrideError>,
}

pub(crate) async fn revise_replicas(
    registry: &Registry,
    template: &Template,
    subresources: Option<&Subresources>,
    replica_count: i32,
) -> Result<Value, SyncError> {
    if let Some(error) = template.get_read_error() {
        return Err(error);
    }
    let kind = &template.key.kind;
    let mut object = template.to_object();
    if let Some(mut revised) =
        registry.get_interpreter(&template.api_version, &kind.kind).revise_replicas(&object, replica_count).await?
    {
        return cluster_patch::validate_and_sanitize(template, &mut revised)
            .map(|()| revised)
            .map_err(|error| SyncError::permanent(format!("after ReviseReplica: {error}")));
    }
    if replicas::revise_replicas(kind, subresources, &mut object, replica_count) || kind.as_pair() == ("", "Pod") {
        return Ok(object);
    }
    let remediation = "give its CRD a scale subresource, or add a replicaRevision script";
    Err(SyncError::permanent(format!("there is no way to set the replicas of a {}; {remediation}", kind.kind)))
}

impl RenderResult {
    fn from_error(error: SyncError) -> Self {
        Self { patch: Some(Err(error)), overrides: Ok(Vec::new()) }
    }
}

fn to_sync_error(exceeded: LimitExceeded) -> SyncError {
    SyncError::permanent(format!("rendering {exceeded}"))
}

impl<'a> ReplicaVariants<'a> {
    pub async fn new(
        registry: &Registry,
        template: &'a Template,
        subresources: Option<&Subresources>,
        spec: &'a BindingSpec,
    ) -> Self {
        let mut replica_counts: BTreeMap<&str, i32> =
            spec.clusters.iter().filter_map(|target| Some((target.name.as_str(), target.replicas?))).collect();
        replica_counts.extend(spec.yielding.iter().map(|pending| (pending.name.as_str(), pending.replicas)));
        replica_counts.retain(|_, replica_count| Some(*replica_count) != spec.replicas);
        let mut revised = BTreeMap::<i32, Result<Value, SyncError>>::new();
        let mut budget = Budget::default();
        for replica_count in replica_counts.values().copied().collect::<BTreeSet<_>>() {
            // An earlier error is reused, since a script that has just timed out would time out again.
            let previous_error = revised.values().find(|previous| previous.is_err()).cloned();
            let object = if let Some(previous_error) = previous_error {
                previous_error
            } else {
                revise_replicas(registry, template, subresources, replica_count).await
            };
            let retain = |object: Value| {
                budget.retain_bytes(Size::from_value(&object).to_work()).map(|()| object).map_err(to_sync_error)
            };
            revised.insert(replica_count, object.and_then(retain));
        }
        Self { template, spec, replica_counts, revised }
    }

    /// Renders the target clusters whose object may differ from the template. Clusters with the same inputs are
    /// rendered once.
    pub fn render_clusters<'c>(
        &self,
        index: &OverrideIndex,
        selection: &SelectedOverrides,
        clusters: &'c [Arc<Cluster>],
        hub: &HubIdentity,
    ) -> Vec<(&'c str, RenderResult)> {
        self.try_render_inline(index, selection, clusters, hub)
            .unwrap_or_else(|| self.render_blocking(index, selection, clusters, hub))
    }

    /// Like [`Self::render_clusters`], but returns `None` instead of exceeding `MAX_INLINE_WORK`.
    pub fn try_render_inline<'c>(
        &self,
        index: &OverrideIndex,
        selection: &SelectedOverrides,
        clusters: &'c [Arc<Cluster>],
        hub: &HubIdentity,
    ) -> Option<Vec<(&'c str, RenderResult)>> {
        let mut budget = Budget::with_max_work(MAX_INLINE_WORK);
        let rendered = self.render_with_budget(index, selection, clusters, hub, &mut budget);
        (!budget.is_exhausted()).then_some(rendered)
    }

    /// Like [`Self::render_clusters`], after moving the runtime's other tasks off this thread. May block for seconds.
    pub fn render_blocking<'c>(
        &self,
        index: &OverrideIndex,
        selection: &SelectedOverrides,
        clusters: &'c [Arc<Cluster>],
        hub: &HubIdentity,
    ) -> Vec<(&'c str, RenderResult)> {
        let render = || self.render_with_budget(index, selection, clusters, hub, &mut Budget::default());
        match Handle::try_current() {
            Ok(runtime) if runtime.runtime_flavor() == RuntimeFlavor::MultiThread => block_in_place(|| {
                let _permit = runtime.block_on(BLOCKING_RENDERS.acquire());
                render()
            }),
            _ => render(),
        }
    }

    /// Once `budget` is exhausted, the remaining clusters fail without being rendered.
    fn render_with_budget<'c>(
        &self,
        index: &OverrideIndex,
        selection: &SelectedOverrides,
        clusters: &'c [Arc<Cluster>],
        hub: &HubIdentity,
        budget: &mut Budget,
    ) -> Vec<(&'c str, RenderResult)> {
        let Self { template, spec, replica_counts, revised } = self;
        let read_error = template.get_read_error();
        if read_error.is_none() && selection.is_empty() && replica_counts.is_empty() && spec.inherited_labels.is_empty()
        {
            return Vec::new();
        }
        let completions: HashMap<_, _> =
            spec.clusters.iter().filter_map(|target| Some((target.name.as_str(), target.completions?))).collect();
        let targets = spec.collect_target_names();
        let mut cache = HashMap::new();
        // The template is parsed once for rendering, and again for the diff.
        let work_per_object = 2 * template.estimate_work();
        let rule_count: usize = selection.iter_policies().map(|policy| policy.spec.iter_rules().count()).sum();
        let mut render_cluster = |cluster: &'c Arc<Cluster>| -> Result<RenderResult, SyncError> {
            if let Some(error) = &read_error {
                return Err(error.clone());
            }
            budget.start_object();
            budget.charge_work(rule_count * WORK_PER_VALUE).map_err(to_sync_error)?;
            let name = cluster.get_name();
            let count = replica_counts.get(name);
            let completions = completions.get(name);
            let labels = spec.inherited_labels.get(name);
            let mut render = || -> Result<RenderResult, SyncError> {
                budget.charge_work(work_per_object).and_then(|()| budget.retain_bytes(0)).map_err(to_sync_error)?;
                let mut object = match count.and_then(|count| revised.get(count)) {
                    Some(revised) => revised.clone()?,
                    None => template.to_object(),
                };
                if let Some(count) = completions {
                    json::set_field(&mut object, "/spec/completions", (*count).into());
                }
                for (key, value) in labels.into_iter().flatten() {
                    object["metadata"]["labels"][key] = value.as_str().into();
                }
                let overrides = index.apply_policies_with_budget(selection, template, cluster, &mut object, budget);
                let patch =
                    overrides.as_ref().map(|_| ClusterPatch::from_diff(template, &object, hub)).map_err(|error| {
                        SyncError::permanent(error.to_string()).with_reason(AppliedReason::OverrideFailed)
                    });
                if let Ok(Some(cluster_patch)) = &patch {
                    budget.retain_bytes(cluster_patch.get_patch_length()).map_err(to_sync_error)?;
                }
                Ok(RenderResult { patch: patch.transpose(), overrides })
            };
            match selection.compute_rule_mask(cluster) {
                Some(rules) => cache.entry((count, completions, labels, rules)).or_insert_with(render).clone(),
                None => render(),
            }
        };
        let target_clusters = clusters.iter().filter(|cluster| targets.contains(cluster.get_name()));
        target_clusters
            .map(|cluster| (cluster.get_name(), render_cluster(cluster).unwrap_or_else(RenderResult::from_error)))
            .collect()
    }
}

/// Returns the patch or error of each cluster in `results` that has one, as `DesiredWork::cluster_patches` stores them.
pub fn collect_patches(results: Vec<(&str, RenderResult)>) -> BTreeMap<String, Result<ClusterPatch, SyncError>> {
    results.into_iter().filter_map(|(name, rendered)| Some((name.to_owned(), rendered.patch?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn clusters_beyond_the_memory_limit_of_a_template_fail() {
        let hub = HubIdentity::new(String::new(), b"");
        let json = json!({"metadata": {"namespace": "shop", "name": "map"}}).to_string();
        let template = Template::parse(&json, "v1", "ConfigMap", &hub, None).unwrap();
        let names: Vec<_> = (0..45).map(|index| format!("c{index:02}")).collect();
        let build_cluster = |name| {
            let cluster =
                json!({"metadata": {"name": name}, "spec": {"syncMode": "Push", "region": "r".repeat(1 << 20)}});
            serde_json::from_value(cluster).unwrap()
        };
        let clusters: Vec<Arc<Cluster>> = names.iter().map(build_cluster).collect();
        let targets: Value = names.iter().map(|name| json!({"name": name})).collect();
        let spec = BindingSpec { clusters: serde_json::from_value(targets).unwrap(), ..BindingSpec::default() };
        let patch = json!({"operator": "add", "path": "/a", "value": "${cluster.region}".repeat(3)});
        let overriders = json!({"substituteClusterValues": true, "plaintext": [patch]});
        let policy = json!({"metadata": {"namespace": "shop", "name": "p"}, "spec": {"overriders": overriders}});
        let mut index = OverrideIndex::default();
        index.insert(&serde_json::from_value(policy).unwrap());

        let variants = ReplicaVariants::new(&Registry::default(), &template, None, &spec).await;
        let results =
            collect_patches(variants.render_clusters(&index, &index.select_policies(&template), &clusters, &hub));
        assert!(results["c41"].is_ok());
        for name in ["c42", "c44"] {
            let message = &results[name].as_ref().err().unwrap().message;
            assert_eq!(message, "rendering exceeds the limit of 128 MiB for all copies of a template");
        }
    }
}
