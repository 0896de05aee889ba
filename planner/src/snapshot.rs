//! A point-in-time set of a hub's objects, which may be limited to the relevant ones.

use multicluster::rest::ObjectName;
use regatta_crds::{
    binding::Binding,
    cluster::Cluster,
    interpreter::{ResourceInterpreterCustomization as Customization, WebhookConfiguration},
    overrides::Override,
};
use regatta_propagation::{
    binding::spec,
    hub_identity::HubIdentity,
    kinds::crd::CrdInfo,
    object_key::{GroupKind, ObjectKey},
    policy::claim::CachedPolicy,
    template::{Template, eligibility},
};
use serde::Deserialize;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

/// The `apiVersion`s in which a hub serves each kind. Nothing is known about a kind that is absent.
pub type ServedVersions = BTreeMap<GroupKind, BTreeSet<String>>;

/// A clone shares each object's `Arc` until the object is replaced, so changes are detected by pointer comparison.
#[derive(Clone)]
pub struct Snapshot {
    pub hub: Arc<HubIdentity>,
    pub clusters: BTreeMap<String, Arc<Cluster>>,
    pub policies: BTreeMap<ObjectName, Arc<CachedPolicy>>,
    pub overrides: BTreeMap<ObjectName, Arc<Override>>,
    pub customizations: BTreeMap<String, Arc<Customization>>,
    pub webhooks: BTreeMap<String, Arc<WebhookConfiguration>>,
    pub crds: BTreeMap<GroupKind, Arc<CrdInfo>>,
    /// A CRD in `crds` takes precedence.
    pub served_versions: Arc<ServedVersions>,
    pub templates: BTreeMap<ObjectKey, Arc<Template>>,
    /// Keyed by the template's key.
    pub bindings: BTreeMap<ObjectKey, Arc<Binding>>,
    simulated_write_count: u64,
}

/// Uses an empty hub identity, so its content hashes are not comparable with those of a real hub.
impl Default for Snapshot {
    fn default() -> Self {
        Self::new(Arc::new(HubIdentity::new(String::new(), b"")))
    }
}

impl Snapshot {
    pub fn new(hub: Arc<HubIdentity>) -> Self {
        Self {
            hub,
            clusters: BTreeMap::new(),
            policies: BTreeMap::new(),
            overrides: BTreeMap::new(),
            customizations: BTreeMap::new(),
            webhooks: BTreeMap::new(),
            crds: BTreeMap::new(),
            served_versions: Arc::default(),
            templates: BTreeMap::new(),
            bindings: BTreeMap::new(),
            simulated_write_count: 0,
        }
    }

    /// Returns a `resourceVersion` that is greater than any real hub's, and than every one returned before.
    pub fn allocate_resource_version(&mut self) -> String {
        self.simulated_write_count += 1;
        (u64::MAX / 2 + self.simulated_write_count).to_string()
    }

    /// Adds or replaces an object of any kind, given as JSON.
    pub fn insert(&mut self, api_version: &str, kind: &str, json: &str) -> serde_json::Result<()> {
        #[derive(Deserialize)]
        struct Named {
            metadata: ObjectName,
        }
        let parse_name = || serde_json::from_str(json).map(|named: Named| named.metadata);
        let group_kind = GroupKind::from_api_version(api_version, kind);
        match group_kind.as_pair() {
            ("cluster.karmada.io", "Cluster") => {
                self.clusters.insert(parse_name()?.name, serde_json::from_str(json)?);
            }
            _ if group_kind.is_policy() => {
                self.policies.insert(parse_name()?, Arc::new(CachedPolicy::parse(json, None)?));
            }
            ("policy.karmada.io", "OverridePolicy" | "ClusterOverridePolicy") => {
                self.overrides.insert(parse_name()?, Arc::new(regatta_propagation::overrides::parse_policy(json)?));
            }
            ("config.karmada.io", "ResourceInterpreterCustomization") => {
                self.customizations.insert(parse_name()?.name, serde_json::from_str(json)?);
            }
            ("config.karmada.io", WebhookConfiguration::KIND) => {
                self.webhooks.insert(parse_name()?.name, serde_json::from_str(json)?);
            }
            ("work.karmada.io", "ResourceBinding" | "ClusterResourceBinding") => {
                let binding: Arc<Binding> = serde_json::from_str(json)?;
                if binding.metadata.deletion_timestamp.is_none()
                    && spec::find_boundary_violation(&binding, None).is_none()
                {
                    self.bindings.insert(ObjectKey::from_binding(&binding), binding);
                }
            }
            _ if eligibility::is_hub_only(&group_kind) => {}
            _ => {
                if group_kind.is_crd() {
                    let crd = CrdInfo::parse(json)?;
                    self.crds.insert(crd.kind.clone(), Arc::new(crd));
                }
                let template = Template::parse(json, api_version, kind, &self.hub, None)?;
                self.templates.insert(template.key.clone(), Arc::new(template));
            }
        }
        Ok(())
    }

    /// Returns the binding of `template`, unless it belongs to an earlier template with the same name and another UID.
    pub fn get_binding(&self, template: &Template) -> Option<&Arc<Binding>> {
        self.bindings.get(&template.key).filter(|binding| binding.spec.resource.uid.as_ref() == Some(&template.uid))
    }
}

/// Returns the old and the new version of each object that differs between `before` and `after`.
pub fn list_differing<'a, K: Ord, T>(
    before: &'a BTreeMap<K, Arc<T>>,
    after: &'a BTreeMap<K, Arc<T>>,
) -> impl Iterator<Item = &'a Arc<T>> {
    let only_in = |first: &'a BTreeMap<K, Arc<T>>, second: &'a BTreeMap<K, Arc<T>>| {
        first
            .iter()
            .filter(move |(key, object)| second.get(key).is_none_or(|other_object| !Arc::ptr_eq(object, other_object)))
            .map(|(_, object)| object)
    };
    only_in(before, after).chain(only_in(after, before))
}
