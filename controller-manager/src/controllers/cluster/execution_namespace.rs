//! Creates a member's execution namespace on the hub, and restores it and its tombstones if it is deleted.

use super::ClusterController;
use crate::members::MemberCluster;
use k8s_openapi::api::core::v1::Namespace;
use multicluster::{
    queue::Next,
    rest::{ApiType, build_path, parse_response},
};
use regatta_crds::{names, well_known};
use regatta_informers::{templates::Lookup, tombstones::Tombstone};
use regatta_propagation::object_key::{GroupKind, ObjectKey};
use serde_json::json;
use std::{collections::HashMap, sync::Arc, time::Duration};

/// The time between checks while the namespace is terminating.
const TERMINATION_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct ExecutionNamespace {
    pub cluster_uid: Option<String>,
    /// The UID of the namespace that holds `tombstones`.
    uid: Option<String>,
    /// The tombstones last seen there. They are deleted with the namespace, and are written again to its replacement.
    tombstones: HashMap<ObjectKey, Arc<Tombstone>>,
}

impl ExecutionNamespace {
    /// Creates the namespace if it is missing. While the Namespace cache shows it unchanged, this makes no request.
    pub async fn reconcile(&mut self, controller: &ClusterController, member: &MemberCluster) -> kube::Result<Next> {
        let name = names::format_execution_namespace(&member.name);
        // Listed first: if the namespace is intact afterwards, its deletion has removed none of them.
        let tombstones = controller.list_tombstones(member);
        let is_unchanged =
            match controller.templates.lookup_template(&ObjectKey::new(GroupKind::new("", "Namespace"), "", &name)) {
                Lookup::Found(_, cached) => !cached.terminating && self.uid.as_ref() == Some(&cached.uid),
                _ => false,
            };
        if is_unchanged {
            self.tombstones = tombstones;
            return Ok(Next::Done);
        }
        self.tombstones.extend(tombstones);
        let namespace = match controller.hub.get_opt::<Namespace>(&build_path::<Namespace>("", &name)).await? {
            Some(namespace) => namespace,
            None => controller.create_namespace(member, &name).await?,
        };
        if namespace.metadata.deletion_timestamp.is_some() {
            return Ok(Next::After(TERMINATION_POLL_INTERVAL));
        }
        if self.uid != namespace.metadata.uid {
            for (key, tombstone) in &self.tombstones {
                if controller.tombstones.get(&member.name, key).is_none() {
                    controller
                        .tombstones
                        .apply_tombstone(&member.name, key, &tombstone.template_uid, tombstone.action)
                        .await?;
                }
            }
            self.uid = namespace.metadata.uid;
        }
        Ok(Next::Done)
    }
}

impl ClusterController {
    fn list_tombstones(&self, member: &MemberCluster) -> HashMap<ObjectKey, Arc<Tombstone>> {
        let keys = self.tombstones.list_keys(&member.name).into_iter();
        keys.filter_map(|key| self.tombstones.get(&member.name, &key).map(|tombstone| (key, tombstone))).collect()
    }

    async fn create_namespace(&self, member: &MemberCluster, name: &str) -> kube::Result<Namespace> {
        let namespace = json!({"metadata": {"name": name, "labels": {well_known::SYSTEM: "true"}}});
        let response = self.hub.create(&ApiType::of::<Namespace>().collection_path(""), &namespace).await?;
        self.events.normal(
            member.object_reference.clone(),
            "CreateExecutionSpaceSucceed",
            &format!("created namespace {name}"),
        );
        parse_response(&response)
    }
}
