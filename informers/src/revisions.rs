//! The rollout revisions of templates, stored as Secrets in the system namespace, which tenants cannot access, and the
//! approvals of their rollouts.

use crate::{bindings::BindingInformer, metadata::get_object_name, scoped_caches::ScopedCachePair};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use multicluster::{
    cache::{ObjectChange, SharedCache, Source},
    connection::Connection,
    error::ignore_status_codes,
    rest::{ApiType, ObjectName, RestClient, build_path},
    subscribers::Subscribers,
};
use parking_lot::RwLock;
use regatta_crds::{
    binding::Binding,
    names::SYSTEM_NAMESPACE,
    rollout::{Approval, RolloutApproval},
    well_known,
};
use regatta_planner::revision::RevisionData;
use regatta_propagation::object_key::{GroupKind, ObjectKey};
use serde_json::json;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

/// The size limit of a Secret's data.
pub const MAX_REVISION_BYTES: usize = 1 << 20;

struct StoredRevision {
    uid: String,
    /// The key of the template, followed by the keys of its dependencies.
    keys: Vec<ObjectKey>,
    json: Vec<u8>,
}

pub enum RevisionChange {
    /// A revision that contains this template or dependency was stored or deleted.
    Content(ObjectKey),
    /// An approval for this staged template was created or edited.
    Approval(ObjectKey),
}

pub struct RevisionStore {
    hub: RestClient,
    secrets: SharedCache<StoredRevision>,
    /// For each template, the revision Secrets that contain it, each with the template that owns the revision.
    secrets_by_template: RwLock<HashMap<ObjectKey, BTreeMap<String, ObjectKey>>>,
    approvals: ScopedCachePair<Approval>,
    pub changes: Subscribers<RevisionChange>,
}

fn get_secret_name(hash: &str) -> ObjectName {
    ObjectName::new(SYSTEM_NAMESPACE, format!("revision-{hash}"))
}

fn parse_revision(secret_json: &str, _: Option<&StoredRevision>) -> serde_json::Result<StoredRevision> {
    let Secret { metadata, data, .. } = serde_json::from_str(secret_json)?;
    let json = data.and_then(|mut data| data.remove("content")).unwrap_or_default().0;
    let revision_data: RevisionData = serde_json::from_slice(&json)?;
    Ok(StoredRevision {
        uid: metadata.uid.unwrap_or_default(),
        keys: [vec![revision_data.get_template_key()], revision_data.list_used_keys()].concat(),
        json,
    })
}

fn get_template_key(Approval { metadata, spec }: &Approval) -> ObjectKey {
    ObjectKey::new(
        GroupKind::from_api_version(&spec.api_version, &spec.kind),
        metadata.namespace.as_deref().unwrap_or_default(),
        &spec.name,
    )
}

impl RevisionStore {
    pub fn new(hub: RestClient) -> Arc<Self> {
        let source = Source::of::<Secret>().in_namespace(SYSTEM_NAMESPACE).with_labels(well_known::REVISION);
        let store = Arc::new(Self {
            hub,
            secrets: SharedCache::new(source, parse_revision),
            secrets_by_template: RwLock::default(),
            approvals: ScopedCachePair::new(ApiType::of::<RolloutApproval>(), |json, _| serde_json::from_str(json)),
            changes: Subscribers::default(),
        });
        store.secrets.subscribe(&store, Self::handle_secret_change);
        store.approvals.subscribe(&store, Self::handle_approval_change);
        store
    }

    fn handle_secret_change(&self, change: &ObjectChange<StoredRevision>) {
        let name = &change.name.name;
        {
            let mut secrets_by_template = self.secrets_by_template.write();
            for key in change.old.iter().flat_map(|old| &old.keys) {
                let Some(secrets) = secrets_by_template.get_mut(key) else { continue };
                secrets.remove(name);
                if secrets.is_empty() {
                    secrets_by_template.remove(key);
                }
            }
            if let Some(new) = &change.new
                && let Some(owner) = new.keys.first()
            {
                for key in &new.keys {
                    secrets_by_template.entry(key.clone()).or_default().insert(name.clone(), owner.clone());
                }
            }
        }
        for key in change.iter_versions().flat_map(|revision| &revision.keys) {
            self.changes.notify(&RevisionChange::Content(key.clone()));
        }
    }

    fn handle_approval_change(&self, change: &ObjectChange<Approval>) {
        let Some(approval) = &change.new else { return };
        let key = get_template_key(approval);
        let has_revision = self.secrets_by_template.read().contains_key(&key);
        if has_revision {
            self.changes.notify(&RevisionChange::Approval(key));
        }
    }

    pub async fn run_watch(&self, hub: &Connection) {
        tokio::join!(self.secrets.run_watch(hub), self.approvals.run_watch(hub));
    }

    pub async fn wait_until_synced(&self) {
        tokio::join!(self.secrets.wait_until_synced(), self.approvals.wait_until_synced());
    }

    /// Returns the revision `hash` only if it belongs to `template`, since a tenant can write any hash to a binding.
    fn get_revision(&self, template: &ObjectKey, hash: &str) -> Option<Arc<StoredRevision>> {
        self.secrets.get(&get_secret_name(hash)).filter(|revision| revision.keys.first() == Some(template))
    }

    pub fn get_revision_data(&self, template: &ObjectKey, hash: &str) -> Option<RevisionData> {
        serde_json::from_slice(&self.get_revision(template, hash)?.json).ok()
    }

    /// Returns the templates with a revision that contains `dependency`.
    pub fn list_users(&self, dependency: &ObjectKey) -> BTreeSet<ObjectKey> {
        self.secrets_by_template
            .read()
            .get(dependency)
            .into_iter()
            .flat_map(BTreeMap::values)
            .filter(|owner| *owner != dependency)
            .cloned()
            .collect()
    }

    /// Returns the dependencies in the revision `hash` of `template`.
    pub fn list_dependencies(&self, template: &ObjectKey, hash: &str) -> Vec<ObjectKey> {
        self.get_revision(template, hash)
            .map(|revision| revision.keys.iter().skip(1).cloned().collect())
            .unwrap_or_default()
    }

    /// Returns the ConfigMaps and Secrets that the revisions in use by `binding` refer to.
    pub fn list_dependencies_in_use(&self, binding: &Binding) -> BTreeSet<ObjectKey> {
        let revisions = binding.spec.rollout.iter().flat_map(|rollout| rollout.iter_revisions_in_use());
        revisions
            .flat_map(|revision| self.list_dependencies(&ObjectKey::from_binding(binding), &revision.content))
            .collect()
    }

    fn list_approvals(&self, key: &ObjectKey) -> Vec<Arc<Approval>> {
        self.approvals
            .list_in_namespace(&key.namespace)
            .into_iter()
            .filter(|approval| get_template_key(approval) == *key)
            .collect()
    }

    pub fn is_approved(&self, key: &ObjectKey, revision: &str, stage: &str) -> bool {
        self.list_approvals(key)
            .iter()
            .any(|approval| approval.spec.revision == revision && approval.spec.stage == stage)
    }

    /// Stores a revision unless it exists. It must be stored before any binding refers to it.
    pub async fn create_revision(&self, hash: &str, json: String) -> kube::Result<()> {
        let name = get_secret_name(hash);
        if self.secrets.get(&name).is_none() {
            let metadata =
                json!({"name": name.name, "labels": {well_known::REVISION: "true", well_known::SYSTEM: "true"}});
            let secret = json!({"metadata": metadata, "immutable": true, "data": {"content": ByteString(json.into())}});
            let created = ignore_status_codes(
                self.hub.create(&ApiType::of::<Secret>().collection_path(SYSTEM_NAMESPACE), &secret).await,
                &[409],
            )?;
            let response = match created {
                Some(response) => response,
                None => self.hub.get(&build_path::<Secret>(SYSTEM_NAMESPACE, &name.name)).await?,
            };
            self.secrets.insert_write_response(&response);
        }
        Ok(())
    }

    /// Deletes the revisions of `key` that no binding refers to. If there are any, also deletes the approvals whose
    /// revision no binding refers to.
    pub async fn prune_revisions(&self, key: &ObjectKey, bindings: &BindingInformer) -> kube::Result<()> {
        let Some(mut secrets) = self.secrets_by_template.read().get(key).cloned() else { return Ok(()) };
        let bindings = bindings.list_by_template(key);
        let retained: Vec<_> =
            bindings.iter().flat_map(|binding| &binding.spec.rollout).flat_map(|rollout| &rollout.revisions).collect();
        secrets.retain(|name, owner| {
            owner == key && retained.iter().all(|revision| get_secret_name(&revision.content).name != *name)
        });
        for approval in self.list_approvals(key).iter().filter(|approval| {
            !secrets.is_empty() && retained.iter().all(|revision| revision.name != approval.spec.revision)
        }) {
            let path = self.approvals.get_path(&get_object_name(&approval.metadata));
            ignore_status_codes(
                self.hub.delete(&path, approval.metadata.uid.as_deref().unwrap_or_default(), None).await,
                &[404, 409],
            )?;
        }
        for name in secrets.into_keys() {
            let Some(revision) = self.secrets.get(&ObjectName::new(SYSTEM_NAMESPACE, &name)) else { continue };
            ignore_status_codes(
                self.hub.delete(&build_path::<Secret>(SYSTEM_NAMESPACE, &name), &revision.uid, None).await,
                &[404, 409],
            )?;
        }
        Ok(())
    }
}
