//! Tombstones record the removals that are still pending in a member after the template's binding is deleted. So an
//! unreachable member blocks no deletion on the hub, and is cleaned up if it returns. Each tombstone is a ConfigMap in
//! the member's execution namespace.

use k8s_openapi::api::core::v1::ConfigMap;
use multicluster::{
    cache::{ObjectChange, SharedCache, Source},
    connection::Connection,
    error::ignore_status_codes,
    rest::{ApiType, ObjectName, RestClient},
};
use regatta_crds::{binding::RemovalAction, names, well_known};
use regatta_propagation::object_key::{GroupKind, ObjectKey};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::sync::Arc;

/// The ConfigMap's `data`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Data {
    group: String,
    kind: String,
    namespace: String,
    name: String,
    template_uid: String,
    action: RemovalAction,
}

pub struct Tombstone {
    pub key: ObjectKey,
    pub action: RemovalAction,
    pub template_uid: String,
    uid: String,
}

pub struct TombstoneStore {
    hub: RestClient,
    cache: SharedCache<Tombstone>,
}

fn parse_tombstone(json: &str, _: Option<&Tombstone>) -> serde_json::Result<Tombstone> {
    #[derive(Deserialize)]
    struct StoredConfigMap {
        metadata: kube::core::ObjectMeta,
        data: Data,
    }
    let StoredConfigMap { metadata, data } = serde_json::from_str(json)?;
    let key = ObjectKey::new(GroupKind::new(&data.group, &data.kind), &data.namespace, &data.name);
    Ok(Tombstone { key, action: data.action, template_uid: data.template_uid, uid: metadata.uid.unwrap_or_default() })
}

fn get_config_map_name(cluster: &str, key: &ObjectKey) -> ObjectName {
    let name =
        names::format_hashed_name(&key.kind.group, &key.kind.kind, &format!("{}/{}", key.namespace, key.name), 0);
    ObjectName::new(names::format_execution_namespace(cluster), name)
}

impl TombstoneStore {
    pub fn new(hub: RestClient) -> Self {
        Self {
            hub,
            cache: SharedCache::new(Source::of::<ConfigMap>().with_labels(well_known::TOMBSTONE), parse_tombstone),
        }
    }

    /// Calls `handle` with the cluster and the template key of each tombstone that is stored or deleted.
    pub fn subscribe<S: Send + Sync + 'static>(&self, subscriber: &Arc<S>, handle: fn(&S, &str, &ObjectKey)) {
        self.cache.subscribe(subscriber, move |subscriber, change: &ObjectChange<Tombstone>| {
            if let Some(tombstone) = change.iter_versions().last()
                && let Some(cluster) = names::parse_execution_namespace(&change.name.namespace)
            {
                handle(subscriber, cluster, &tombstone.key);
            }
        });
    }

    pub async fn run_watch(&self, hub: &Connection) {
        self.cache.run_watch(hub).await;
    }

    pub async fn wait_until_synced(&self) {
        self.cache.wait_until_synced().await;
    }

    pub fn list_all(&self) -> Vec<Arc<Tombstone>> {
        self.cache.list()
    }

    pub fn get(&self, cluster: &str, key: &ObjectKey) -> Option<Arc<Tombstone>> {
        self.cache.get(&get_config_map_name(cluster, key)).filter(|tombstone| tombstone.key == *key)
    }

    pub fn list_keys(&self, cluster: &str) -> Vec<ObjectKey> {
        self.cache.filter_map(&names::format_execution_namespace(cluster), |_, tombstone| Some(tombstone.key.clone()))
    }

    pub async fn apply_tombstone(
        &self,
        cluster: &str,
        key: &ObjectKey,
        template_uid: &str,
        action: RemovalAction,
    ) -> kube::Result<()> {
        if self.get(cluster, key).is_some_and(|tombstone| tombstone.action == action) {
            return Ok(());
        }
        let config_map_name = get_config_map_name(cluster, key);
        let GroupKind { group, kind } = key.kind.clone();
        let data = Data {
            group,
            kind,
            namespace: key.namespace.clone(),
            name: key.name.clone(),
            template_uid: template_uid.into(),
            action,
        };
        let metadata = json!({"name": config_map_name.name, "labels": {well_known::TOMBSTONE: "true"}});
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
        let path = ApiType::of::<ConfigMap>().object_path(&config_map_name);
        let response = self.hub.apply(&path, well_known::FIELD_MANAGER, &object).await?;
        self.cache.insert_write_response(&response);
        Ok(())
    }

    pub async fn delete_tombstone(&self, cluster: &str, tombstone: &Tombstone) -> kube::Result<()> {
        let path = ApiType::of::<ConfigMap>().object_path(&get_config_map_name(cluster, &tombstone.key));
        ignore_status_codes(self.hub.delete(&path, &tombstone.uid, None).await, &[404, 409])?;
        Ok(())
    }
}
