//! Reconciles the Cluster and the Secrets of one discovered cluster with its source.

use super::ClusterRegistrationController;
use crate::metrics::to_gauge_value;
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, ObjectReference, Secret};
use kube::ResourceExt;
use multicluster::{
    client,
    error::format_error,
    identity::cluster_id,
    kubeconfig::ConnectionConfig,
    provider::DiscoveredCluster,
    queue::Next,
    rest::{ApiType, RestClient, build_path, parse_response},
};
use regatta_crds::{
    cluster::Cluster,
    condition::{self, ConditionUpdate},
    defaults,
    names::{CLUSTER_NAMESPACE, SYSTEM_NAMESPACE},
    validation::{validate_cluster, validate_cluster_name},
    well_known,
};
use regatta_members::service_account::{self, IMPERSONATOR};
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

const DISCOVERED: &str = "Discovered";
/// How long a source may be missing before that is reported. A provider's list can be incomplete after a start.
const MISSING_SOURCE_GRACE_PERIOD: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const RESYNC_INTERVAL: Duration = Duration::from_secs(60);

enum RegistrationError {
    /// An Event's reason and message.
    Source(&'static str, String),
    Hub(kube::Error),
}

impl From<kube::Error> for RegistrationError {
    fn from(error: kube::Error) -> Self {
        Self::Hub(error)
    }
}

fn build_unusable_error(message: impl ToString) -> RegistrationError {
    RegistrationError::Source("SourceUnusable", message.to_string())
}

fn build_name_taken_error(cluster: &Cluster) -> RegistrationError {
    let owner = cluster
        .annotations()
        .get(well_known::DISCOVERED_FROM)
        .map_or_else(|| "was joined manually".into(), |origin| format!("comes from {origin}"));
    RegistrationError::Source("NameTaken", format!("the cluster of that name {owner}"))
}

/// Builds the merge patch that updates `existing` from `discovered`. Labels that others have set are preserved.
fn build_cluster_patch(discovered: &DiscoveredCluster, endpoint: &str, existing: Option<&Cluster>) -> Value {
    let previous_keys = existing
        .and_then(|existing| existing.annotations().get(well_known::DISCOVERED_LABELS))
        .into_iter()
        .flat_map(|keys| keys.split(','));
    let mut labels: serde_json::Map<_, _> =
        previous_keys.filter(|key| !key.is_empty()).map(|key| (key.to_owned(), Value::Null)).collect();
    let source_labels = || discovered.labels.iter().filter(|(key, _)| !key.contains("karmada.io/"));
    labels.extend(source_labels().map(|(key, value)| (key.clone(), json!(value))));
    let label_keys: Vec<_> = source_labels().map(|(key, _)| key.as_str()).collect();
    let annotations = json!({
        well_known::DISCOVERED_FROM: discovered.origin,
        well_known::DISCOVERED_LABELS: label_keys.join(","),
    });
    json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": {"apiEndpoint": endpoint}})
}

struct ClusterRegistration<'a> {
    controller: &'a ClusterRegistrationController,
    discovered: &'a DiscoveredCluster,
    connection_config: &'a ConnectionConfig,
    endpoint: String,
}

impl ClusterRegistration<'_> {
    /// Returns a client for the member, and its cluster ID.
    async fn connect_member(&self) -> Result<(RestClient, String), RegistrationError> {
        let member_client = self
            .connection_config
            .connect(client::Options { timeout: Duration::from_secs(10), fence: Some(self.controller.fence.clone()) })
            .map_err(build_unusable_error)?;
        let id = match &self.discovered.id {
            Some(id) => id.clone(),
            None => cluster_id(&member_client, None)
                .await
                .map_err(|error| RegistrationError::Source("ClusterNotReachable", format_error(&error)))?,
        };
        Ok((member_client, id))
    }

    /// Applies the Secret `CLUSTER.PURPOSE` and returns a reference to it. A cluster's name has no dot, so this cannot
    /// be another cluster's Secret.
    async fn apply_secret(&self, purpose: &str, data: Value, owner: Option<&Cluster>) -> kube::Result<Value> {
        let name = format!("{}.{purpose}", self.discovered.name);
        let owners = owner.map(|cluster| {
            json!([{
                "apiVersion": "cluster.karmada.io/v1beta1",
                "kind": "Cluster",
                "name": cluster.get_name(),
                "uid": cluster.metadata.uid,
            }])
        });
        let metadata = json!({"name": name, "labels": {well_known::SYSTEM: "true"}, "ownerReferences": owners});
        let path = build_path::<Secret>(CLUSTER_NAMESPACE, &name);
        let needs_apply = self.controller.hub.get_opt::<Value>(&path).await?.is_none_or(|existing| {
            existing["data"] != data || existing["metadata"]["ownerReferences"] != metadata["ownerReferences"]
        });
        if needs_apply {
            let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data});
            self.controller.hub.apply(&path, well_known::FIELD_MANAGER, &secret).await?;
        }
        Ok(json!({"namespace": CLUSTER_NAMESPACE, "name": name}))
    }

    async fn store_credentials(&self, owner: Option<&Cluster>) -> kube::Result<Value> {
        let kubeconfig = self.connection_config.kubeconfig.as_deref().unwrap_or_default();
        self.apply_secret("discovered", json!({"kubeconfig": BASE64_STANDARD.encode(kubeconfig)}), owner).await
    }

    /// Runs admission's validation, since admission does not validate the controller manager's writes.
    fn validate_manifest(&self, cluster: &Value) -> Result<(), RegistrationError> {
        validate_cluster(&serde_json::from_value(cluster.clone()).map_err(build_unusable_error)?, None)
            .first()
            .map_or(Ok(()), |error| Err(build_unusable_error(error)))
    }

    async fn create_cluster(&self) -> Result<Arc<Cluster>, RegistrationError> {
        let controller = self.controller;
        let (_, id) = self.connect_member().await?;
        let mut cluster = json!({
            "apiVersion": "cluster.karmada.io/v1beta1",
            "kind": "Cluster",
            "metadata": {"name": self.discovered.name},
            "spec": {"id": id, "syncMode": "Push"},
        });
        json_patch::merge(&mut cluster, &build_cluster_patch(self.discovered, &self.endpoint, None));
        defaults::default_cluster(&mut cluster, None, Timestamp::now());
        self.validate_manifest(&cluster)?;
        if id == cluster_id(&controller.hub, None).await? {
            return Err(build_unusable_error("that is the hub itself"));
        }
        let _guard = controller.admission_lock.lock().await;
        // If a cluster were registered under two names, a removal from one would delete the other's member object.
        if let Some(duplicate) = controller.clusters.list().iter().find(|other| other.spec.id.as_ref() == Some(&id)) {
            return Err(RegistrationError::Source(
                "AlreadyJoined",
                format!("this cluster is already joined as {}", duplicate.get_name()),
            ));
        }
        cluster["spec"]["secretRef"] = self.store_credentials(None).await?;
        let response = controller.hub.create(&ApiType::of::<Cluster>().collection_path(""), &cluster).await?;
        controller.clusters.insert_write_response(&response);
        tracing::info!(cluster = self.discovered.name, source = self.discovered.origin, "registered a cluster");
        Ok(parse_response(&response)?)
    }

    async fn patch_cluster(&self, cluster: &Cluster, mut patch: Value) -> kube::Result<()> {
        patch["metadata"]["uid"] = json!(cluster.metadata.uid);
        let response = self.controller.hub.patch(&build_path::<Cluster>("", cluster.get_name()), &patch).await?;
        self.controller.clusters.insert_write_response(&response);
        Ok(())
    }

    async fn connect_if_same_cluster(&self, cluster: &Cluster) -> Result<Option<RestClient>, RegistrationError> {
        self.connect_member().await.map(|(member_client, id)| (cluster.spec.id == Some(id)).then_some(member_client))
    }

    async fn sync_from_source(&self, cluster: &Cluster) -> Result<(), RegistrationError> {
        let patch = build_cluster_patch(self.discovered, &self.endpoint, Some(cluster));
        let mut desired = json!(cluster);
        json_patch::merge(&mut desired, &patch);
        self.validate_manifest(&desired)?;
        let has_new_origin = cluster.annotations().get(well_known::DISCOVERED_FROM) != Some(&self.discovered.origin);
        if (has_new_origin || cluster.spec.api_endpoint.as_ref() != Some(&self.endpoint))
            && self.connect_if_same_cluster(cluster).await?.is_none()
        {
            return Err(if has_new_origin {
                build_name_taken_error(cluster)
            } else {
                build_unusable_error("it points to another cluster now; unjoin the old one first")
            });
        }
        self.store_credentials(Some(cluster)).await?;
        let desired: Cluster = serde_json::from_value(desired).map_err(build_unusable_error)?;
        if (desired.labels(), desired.annotations(), &desired.spec)
            != (cluster.labels(), cluster.annotations(), &cluster.spec)
        {
            self.patch_cluster(cluster, patch).await?;
        }
        if cluster.spec.impersonator_secret_ref.is_none()
            && let Some(member_client) = self.connect_if_same_cluster(cluster).await?
        {
            let issue_token = async {
                service_account::create_or_merge::<Namespace>(&member_client, "", CLUSTER_NAMESPACE, json!({})).await?;
                let hub_id = multicluster::identity::cluster_id(&self.controller.hub, None).await?;
                service_account::MemberServiceAccount {
                    member: &member_client,
                    namespace: CLUSTER_NAMESPACE,
                    name: IMPERSONATOR.into(),
                    hub_id: Some(&hub_id),
                }
                .ensure_token()
                .await
            };
            let issued = issue_token.await.map_err(|error| {
                RegistrationError::Source(
                    "NoProxy",
                    format!("it has joined, but the hub's proxy cannot reach it: {error}"),
                )
            })?;
            let secret = self
                .apply_secret("impersonator", json!({"token": BASE64_STANDARD.encode(issued.token)}), Some(cluster))
                .await?;
            self.patch_cluster(cluster, json!({"spec": {"impersonatorSecretRef": secret}})).await?;
        }
        Ok(())
    }
}

impl ClusterRegistrationController {
    async fn register_cluster(&self, discovered: &DiscoveredCluster) -> Result<(), RegistrationError> {
        validate_cluster_name(&discovered.name)
            .map_err(|error| RegistrationError::Source("InvalidName", error.detail))?;
        let connection_config = discovered.config.as_ref().map_err(build_unusable_error)?;
        let endpoint = connection_config
            .to_kube_config()
            .map_err(build_unusable_error)?
            .cluster_url
            .to_string()
            .trim_end_matches('/')
            .to_owned();
        let registration = ClusterRegistration { controller: self, discovered, connection_config, endpoint };
        let cluster = match self.clusters.get_cluster(&discovered.name) {
            Some(cluster) if !cluster.annotations().contains_key(well_known::DISCOVERED_FROM) => {
                return Err(build_name_taken_error(&cluster));
            }
            Some(cluster) => cluster,
            None => registration.create_cluster().await?,
        };
        registration.sync_from_source(&cluster).await
    }

    async fn set_condition(&self, name: &str, condition_update: &ConditionUpdate) -> kube::Result<()> {
        let Some(cluster) = self
            .clusters
            .get_cluster(name)
            .filter(|cluster| cluster.annotations().contains_key(well_known::DISCOVERED_FROM))
        else {
            return Ok(());
        };
        let mut conditions = cluster.get_conditions().to_vec();
        if condition::apply_update(&mut conditions, DISCOVERED, condition_update, Timestamp::now()) {
            let patch = json!({
                "metadata": {"resourceVersion": cluster.metadata.resource_version},
                "status": {"conditions": conditions},
            });
            let response = self.hub.patch(&format!("{}/status", build_path::<Cluster>("", name)), &patch).await?;
            self.clusters.insert_write_response(&response);
            if !condition_update.status {
                self.events.warning(
                    multicluster::events::build_object_reference(&ApiType::of::<Cluster>(), &cluster.metadata),
                    condition_update.reason,
                    &condition_update.message,
                );
            }
        }
        Ok(())
    }

    /// Records one Warning Event per new problem, on its source object or else on the control plane's namespace.
    fn report_problems(&self, name: &str, problems: &[(&DiscoveredCluster, &'static str, String)]) {
        let messages: Vec<_> = problems
            .iter()
            .map(|(discovered, _, message)| format!("cluster {name:?} of {}: {message}", discovered.origin))
            .collect();
        let mut problems_by_name = self.problems.lock();
        let reported = problems_by_name.remove(name).unwrap_or_default();
        for ((discovered, reason, _), message) in
            problems.iter().zip(&messages).filter(|(_, message)| !reported.contains(message))
        {
            tracing::warn!(reason, message);
            let fallback = ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Namespace".into()),
                name: Some(SYSTEM_NAMESPACE.into()),
                ..Default::default()
            };
            self.events.warning(discovered.source.clone().unwrap_or(fallback), reason, message);
        }
        if !messages.is_empty() {
            problems_by_name.insert(name.to_owned(), messages);
        }
        self.metrics.discovery_problems.set(to_gauge_value(problems_by_name.values().map(Vec::len).sum()));
    }

    async fn handle_missing_source(&self, name: &str, origin: &str, are_providers_synced: bool) -> kube::Result<Next> {
        if !are_providers_synced
            || self.missing_since.lock().entry(name.into()).or_insert_with(Instant::now).elapsed()
                < MISSING_SOURCE_GRACE_PERIOD
        {
            return Ok(Next::After(MISSING_SOURCE_GRACE_PERIOD / 4));
        }
        let message =
            format!("it is no longer found at {origin}; it stays a member, with its workloads, until it is unjoined");
        self.set_condition(name, &ConditionUpdate::new_false("SourceGone", message)).await.map(|()| Next::Done)
    }

    pub async fn reconcile_registration(&self, name: &str) -> kube::Result<Next> {
        let (mut sources, are_providers_synced) = self.get_sources(name);
        let cluster = self.clusters.get_cluster(name);
        if cluster.as_ref().is_some_and(|cluster| cluster.is_terminating()) {
            return Ok(Next::Done);
        }
        let origin = cluster.as_ref().and_then(|cluster| cluster.annotations().get(well_known::DISCOVERED_FROM));
        let has_source = sources.iter().any(|discovered| Some(&discovered.origin) == origin);
        if has_source || origin.is_none() {
            self.missing_since.lock().remove(name);
        }
        // The current source goes first. Another replaces it only if it is missing and both refer to the same cluster.
        sources.sort_by_key(|discovered| Some(&discovered.origin) != origin);
        let mut problems = Vec::new();
        let mut condition_update = None;
        for discovered in &sources {
            let owner = self.clusters.get_cluster(name).filter(|_| condition_update.is_some());
            let result = if let Some(owner) = owner {
                Err(build_name_taken_error(&owner))
            } else {
                self.register_cluster(discovered).await
            };
            let is_current_source = self.clusters.get_cluster(name).is_some_and(|cluster| {
                cluster.annotations().get(well_known::DISCOVERED_FROM) == Some(&discovered.origin)
            });
            let source_condition = match result {
                Ok(()) => ConditionUpdate::new_true("Found", &discovered.origin),
                Err(RegistrationError::Hub(error)) => return Err(error),
                Err(RegistrationError::Source(reason, message)) => {
                    problems.push((discovered, reason, message.clone()));
                    ConditionUpdate::new_false(reason, format!("{}: {message}", discovered.origin))
                }
            };
            condition_update = condition_update.or(is_current_source.then_some(source_condition));
        }
        self.report_problems(name, &problems);
        let next = match (condition_update, origin) {
            (Some(condition_update), _) => {
                self.set_condition(name, &condition_update).await.map(|()| Next::After(RESYNC_INTERVAL))?
            }
            (None, Some(origin)) => self.handle_missing_source(name, origin, are_providers_synced).await?,
            (None, None) => Next::Done,
        };
        Ok(if problems.iter().any(|(_, reason, _)| !["InvalidName", "NoProxy"].contains(reason)) {
            Next::After(RETRY_INTERVAL)
        } else {
            next
        })
    }
}
