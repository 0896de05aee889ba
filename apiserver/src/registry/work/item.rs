//! The Works of one template, which are built from its [`DesiredWork`] when they are read.

use crate::view::{Id, Item};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::ObjectMeta, jiff::Timestamp};
use regatta_crds::{
    Labels,
    binding::{AggregatedStatusItem, Binding},
    compact_json::CompactJson,
    condition::{self, ConditionUpdate},
    names,
    overrides::Override,
    split_api_version, well_known,
    work::{Manifest, ManifestStatus, ResourceIdentifier, Work, WorkSpec, WorkStatus, Workload},
};
use regatta_planner::indexed_snapshot::IndexedSnapshot;
use regatta_propagation::{
    binding::spec::{ClusterPhase, derive_work_uid},
    hub_identity::HubIdentity,
    status::binding_status::compute_observed_inputs,
    template::Template,
    work::{ClusterAction, DesiredWork, TemplateState},
};
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

struct SharedWorkState {
    desired_work: DesiredWork,
    hub: Arc<HubIdentity>,
    plural: String,
    /// Whether the binding's status reflects the current template and overrides.
    is_observed: bool,
}

pub struct WorkItem {
    shared: Arc<SharedWorkState>,
    cluster: String,
    overrides: Vec<Arc<Override>>,
}

/// Returns one item for each cluster that `binding` records and that still exists.
pub async fn build_work_items(
    indexed: &IndexedSnapshot,
    template: &Arc<Template>,
    binding: &Arc<Binding>,
    plural: &str,
) -> Vec<WorkItem> {
    let rendered = indexed.render_clusters(template, binding).await;
    let mut applied: BTreeMap<_, _> =
        rendered.iter().map(|(name, rendered)| (*name, rendered.overrides.clone().unwrap_or_default())).collect();
    let is_observed = binding.status.observed_inputs
        == Some(compute_observed_inputs(template, &indexed.overrides.select_policies(template)));
    let desired_work = indexed.build_desired_work_from(template, binding, rendered);
    let hub = indexed.snapshot.hub.clone();
    let shared = Arc::new(SharedWorkState { desired_work, hub, plural: plural.into(), is_observed });
    let build_item = |cluster: &str| WorkItem {
        shared: shared.clone(),
        cluster: cluster.into(),
        overrides: applied.remove(cluster).unwrap_or_default(),
    };
    binding
        .spec
        .iter_recorded_clusters()
        .filter(|cluster| indexed.get_cluster_phase(cluster) != ClusterPhase::Deleted)
        .map(build_item)
        .collect()
}

impl WorkItem {
    pub fn build_id(&self) -> Id {
        let key = &self.shared.desired_work.key;
        // The group keeps the IDs distinct for kinds with the same name in different API groups.
        let cluster = format!("{} ({})", self.cluster, key.kind.group);
        Id {
            namespace: names::format_execution_namespace(&self.cluster),
            name: names::format_work_name(&key.kind.kind, &key.namespace, &key.name),
            cluster,
        }
    }

    /// Returns a hash that changes whenever the Work does.
    pub fn compute_fingerprint(&self) -> u64 {
        let stamp = self.shared.desired_work.compute_stamp(&self.cluster);
        let spec_and_status = json!([self.build_spec(None), self.build_status()]);
        let override_versions: Vec<_> =
            self.overrides.iter().map(|policy| (&policy.metadata.uid, policy.metadata.generation)).collect();
        let mut hasher = DefaultHasher::new();
        (stamp, spec_and_status, override_versions).hash(&mut hasher);
        hasher.finish()
    }

    fn binding(&self) -> &Binding {
        &self.shared.desired_work.binding
    }

    /// Returns the status message if a rollout pins the cluster to a revision. Only the controller manager reads
    /// revisions, so the manifest is then unknown here.
    fn get_rollout_suspension(&self) -> Option<&str> {
        self.binding().status.get_cluster_status(&self.cluster)?.get_pinned_message()
    }

    /// Returns the reason why nothing is applied to the member, if that is the case.
    fn get_suspension_reason(&self) -> Option<&str> {
        match self.shared.desired_work.get_cluster_action(&self.cluster, ClusterPhase::Active)? {
            ClusterAction::Apply => self.get_rollout_suspension(),
            ClusterAction::Skip(reason) => Some(reason.get_message()),
            ClusterAction::Fail(failure) => Some(&failure.message),
            ClusterAction::DeleteGracefully(_) | ClusterAction::Remove(_) => Some("the copy is pending deletion"),
        }
    }

    fn build_spec(&self, manifest: Option<Value>) -> WorkSpec {
        let spec = &self.binding().spec;
        WorkSpec {
            workload: Workload { manifests: Vec::from_iter(manifest.map(Manifest)) },
            suspend_dispatching: Some(
                spec.suspension.as_ref().is_some_and(|suspension| suspension.dispatch.includes_cluster(&self.cluster)),
            ),
            preserve_resources_on_deletion: Some(spec.is_preserved_in(&self.cluster)),
        }
    }

    fn build_status(&self) -> WorkStatus {
        let Binding { metadata, spec, status } = self.binding();
        let status_item = status.get_cluster_status(&self.cluster);
        // A binding with very many clusters omits the status items of the healthy ones.
        let is_fully_applied = status.totals.as_ref().is_some_and(|totals| {
            totals.applied == totals.clusters && totals.clusters > status.aggregated_status.len() as i64
        });
        let applied = match status_item {
            _ if self.shared.is_observed
                && status_item.map_or(is_fully_applied, |status_item| status_item.applied == Some(true)) =>
            {
                ConditionUpdate::new_true("AppliedSuccessful", "the member has this copy")
            }
            Some(AggregatedStatusItem { applied_message: Some(message), .. }) => {
                ConditionUpdate::new_false("AppliedFailed", message)
            }
            _ => ConditionUpdate::new_false("AppliedFailed", "not propagated yet"),
        };
        let dispatching = match self.get_suspension_reason() {
            Some(reason) => ConditionUpdate::new_false("SuspendDispatching", reason),
            None => ConditionUpdate::new_true("Dispatching", "the copy is kept in sync"),
        };
        let transition_time = condition::find_by_type(&status.conditions, condition::FULLY_APPLIED)
            .map(|fully_applied| &fully_applied.last_transition_time);
        let timestamp =
            transition_time.or(metadata.creation_timestamp.as_ref()).map_or(Timestamp::UNIX_EPOCH, |time| time.0);
        let mut conditions = Vec::new();
        condition::apply_update(&mut conditions, "Applied", &applied, timestamp);
        condition::apply_update(&mut conditions, "Dispatching", &dispatching, timestamp);
        let key = &self.shared.desired_work.key;
        let (group, version) = split_api_version(&spec.resource.api_version);
        let identifier = ResourceIdentifier {
            ordinal: 0,
            group: group.into(),
            version: version.into(),
            kind: key.kind.kind.clone(),
            resource: self.shared.plural.clone(),
            namespace: key.namespace.clone(),
            name: key.name.clone(),
        };
        let observed =
            status_item.filter(|status_item| status_item.applied == Some(true) || status_item.status.is_some());
        let manifest_statuses = Vec::from_iter(observed.map(|status_item| ManifestStatus {
            identifier,
            health: status_item.health,
            status: status_item.status.as_ref().map(CompactJson::to_value),
        }));
        WorkStatus { conditions, manifest_statuses }
    }

    fn compute_uid(&self) -> String {
        derive_work_uid(self.binding().spec.resource.uid.as_deref().unwrap_or_default(), &self.cluster)
    }

    fn build_annotations(&self) -> Labels {
        let key = &self.shared.desired_work.key;
        let metadata = &self.binding().metadata;
        let mut annotations = Labels::from([(
            well_known::get_scope_keys(&key.namespace).binding_name.into(),
            metadata.name.clone().unwrap_or_default(),
        )]);
        if let Some(namespace) = &metadata.namespace {
            annotations.insert(well_known::BINDING_NAMESPACE.into(), namespace.clone());
        }
        annotations.insert(well_known::WORKLOAD_KIND.into(), key.kind.kind.clone());
        for (annotation, is_namespaced) in
            [(well_known::APPLIED_OVERRIDES, true), (well_known::APPLIED_CLUSTER_OVERRIDES, false)]
        {
            let policies = self.overrides.iter().filter(|policy| policy.metadata.namespace.is_some() == is_namespaced);
            let names: Vec<_> = policies.map(|policy| json!({"policyName": policy.metadata.name})).collect();
            if !names.is_empty() {
                annotations.insert(annotation.into(), json!(names).to_string());
            }
        }
        annotations
    }
}

impl Item for WorkItem {
    fn labels(&self) -> Labels {
        let id_label = well_known::get_scope_keys(&self.shared.desired_work.key.namespace).binding_id;
        let binding_id = self.binding().metadata.labels.as_ref().and_then(|labels| labels.get(id_label));
        let mut labels = Labels::from([(well_known::WORK_ID.into(), self.compute_uid())]);
        if let Some(binding_id) = binding_id {
            labels.insert(id_label.into(), binding_id.clone());
        }
        labels
    }

    fn build_object(&self, version: u64) -> Value {
        let SharedWorkState { desired_work, hub, .. } = &*self.shared;
        let Id { namespace, name, .. } = self.build_id();
        let spec = &desired_work.binding.spec;
        let is_renderable = self.get_rollout_suspension().is_none()
            && spec.has_target(&self.cluster)
            && (matches!(desired_work.template_state, TemplateState::Active(_)) || spec.is_required_in(&self.cluster));
        let metadata = ObjectMeta {
            name: Some(name),
            namespace: Some(namespace),
            uid: Some(self.compute_uid()),
            resource_version: Some(version.to_string()),
            creation_timestamp: desired_work.binding.metadata.creation_timestamp.clone(),
            labels: Some(self.labels()),
            annotations: Some(self.build_annotations()),
            ..ObjectMeta::default()
        };
        let manifest = if is_renderable { desired_work.render_object(&self.cluster, false, hub) } else { None };
        json!(Work { metadata, spec: self.build_spec(manifest), status: Some(self.build_status()) })
    }
}
