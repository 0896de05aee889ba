//! The key of a template and its member objects. It is independent of the API version and the UID.

use crate::interner::Interner;
use regatta_crds::{binding::Binding, policy::ANY, split_api_version};
use std::{fmt, ops::Deref, sync::Arc};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GroupKind {
    pub group: String,
    pub kind: String,
}

impl GroupKind {
    pub fn new(group: &str, kind: &str) -> Self {
        Self { group: group.into(), kind: kind.into() }
    }

    pub fn from_api_version(api_version: &str, kind: &str) -> Self {
        Self::new(split_api_version(api_version).0, kind)
    }

    /// Returns `(group, kind)`, for patterns such as `("apps", "Deployment")`.
    pub fn as_pair(&self) -> (&str, &str) {
        (&self.group, &self.kind)
    }

    /// Returns true if `self` matches `other`. A `*` in the group or kind of `self` matches any value.
    pub fn matches_kind(&self, other: &Self) -> bool {
        [ANY, &other.group].contains(&self.group.as_str()) && [ANY, &other.kind].contains(&self.kind.as_str())
    }

    pub fn is_job(&self) -> bool {
        self.as_pair() == ("batch", "Job")
    }

    pub fn runs_to_completion(&self) -> bool {
        regatta_crds::binding::runs_to_completion(&self.group, &self.kind)
    }

    pub fn is_namespace(&self) -> bool {
        self.as_pair() == ("", "Namespace")
    }

    pub fn is_crd(&self) -> bool {
        self.as_pair() == ("apiextensions.k8s.io", "CustomResourceDefinition")
    }

    pub fn is_policy(&self) -> bool {
        matches!(self.as_pair(), ("policy.karmada.io", "PropagationPolicy" | "ClusterPropagationPolicy"))
    }

    pub fn is_secret(&self) -> bool {
        self.as_pair() == ("", "Secret")
    }
}

/// Cheap to clone. The namespace is empty for a cluster-scoped template.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectKey(Arc<ObjectKeyFields>);

#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectKeyFields {
    pub namespace: String,
    pub kind: GroupKind,
    pub name: String,
}

impl ObjectKey {
    pub fn new(kind: GroupKind, namespace: &str, name: &str) -> Self {
        Self(Arc::new(ObjectKeyFields { kind, namespace: namespace.into(), name: name.into() }))
    }

    /// Returns an equal key that shares its allocation with all other interned equal keys. Use it for long-lived keys.
    pub fn into_interned(self) -> Self {
        static KEYS: Interner<ObjectKeyFields> = Interner::new();
        Self(KEYS.intern(&self.0, || self.0.clone()))
    }

    pub fn from_namespace_name(name: &str) -> Self {
        Self::new(GroupKind::new("", "Namespace"), "", name)
    }

    /// Returns the key of the CRD `name`, which has the form `<plural>.<group>`.
    pub fn from_crd_name(name: &str) -> Self {
        Self::new(GroupKind::new("apiextensions.k8s.io", "CustomResourceDefinition"), "", name)
    }

    /// Returns the key of the template of `binding`. It uses the binding's namespace, never `spec.resource.namespace`.
    pub fn from_binding(binding: &Binding) -> Self {
        let resource = &binding.spec.resource;
        let namespace = binding.metadata.namespace.as_deref().unwrap_or_default();
        Self::new(GroupKind::from_api_version(&resource.api_version, &resource.kind), namespace, &resource.name)
    }
}

impl serde::Serialize for ObjectKey {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map([
            ("group", &self.kind.group),
            ("kind", &self.kind.kind),
            ("namespace", &self.namespace),
            ("name", &self.name),
        ])
    }
}

impl Deref for ObjectKey {
    type Target = ObjectKeyFields;
    fn deref(&self) -> &ObjectKeyFields {
        &self.0
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{separator}{}", self.kind.kind, self.namespace, self.name)
    }
}
