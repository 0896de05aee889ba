//! The fields of a CustomResourceDefinition that affect the propagation of its objects.

use crate::object_key::GroupKind;
use serde::{Deserialize, de::IgnoredAny};
use std::collections::BTreeMap;

#[derive(Debug, PartialEq)]
pub struct CrdInfo {
    pub name: String,
    pub uid: String,
    pub kind: GroupKind,
    /// The subresources of each served version.
    pub versions: BTreeMap<String, Subresources>,
    /// The storage version. Only this version is guaranteed to have all fields of an object.
    pub storage_version: Option<String>,
}

/// The subresources of a custom kind in one version.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subresources {
    pub has_status: bool,
    /// The CRD indicates that a controller writes the status: its schema has `spec.replicas`, or a printer column that
    /// `kubectl get` shows by default reads the status.
    pub expects_status: bool,
    /// JSON pointers to the desired replica count in `spec` and the observed count in `status`.
    pub scale_pointers: Option<(String, String)>,
}

#[derive(Deserialize)]
struct RawCrd {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
    uid: String,
}

#[derive(Deserialize)]
struct Spec {
    group: String,
    names: Names,
    versions: Vec<Version>,
}

#[derive(Deserialize)]
struct Names {
    kind: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    name: String,
    served: bool,
    storage: bool,
    #[serde(default)]
    subresources: RawSubresources,
    #[serde(default)]
    additional_printer_columns: Vec<PrinterColumn>,
    #[serde(default)]
    schema: Validation,
}

#[derive(Default, Deserialize)]
struct Validation {
    #[serde(default, rename = "openAPIV3Schema")]
    root: Schema<RootProperties>,
}

/// An OpenAPI schema, reduced to the properties in `T`.
#[derive(Default, Deserialize)]
struct Schema<T> {
    #[serde(default)]
    properties: T,
}

#[derive(Default, Deserialize)]
struct RootProperties {
    spec: Option<Schema<SpecProperties>>,
}

#[derive(Default, Deserialize)]
struct SpecProperties {
    replicas: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PrinterColumn {
    json_path: String,
    /// A column with a priority above 0 is shown only with `-o wide`.
    priority: i32,
}

#[derive(Default, Deserialize)]
struct RawSubresources {
    status: Option<IgnoredAny>,
    scale: Option<Scale>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Scale {
    spec_replicas_path: String,
    status_replicas_path: String,
}

impl CrdInfo {
    pub fn parse(json: &str) -> serde_json::Result<Self> {
        let RawCrd { metadata, spec } = serde_json::from_str(json)?;
        let parse_version = |Version { name, subresources, additional_printer_columns, schema, .. }| {
            let to_pointers = |scale: Scale| {
                (scale.spec_replicas_path.replace('.', "/"), scale.status_replicas_path.replace('.', "/"))
            };
            (
                name,
                Subresources {
                    has_status: subresources.status.is_some(),
                    expects_status: schema.root.properties.spec.is_some_and(|spec| spec.properties.replicas.is_some())
                        || additional_printer_columns
                            .iter()
                            .any(|column| column.priority == 0 && column.json_path.starts_with(".status.")),
                    scale_pointers: subresources.scale.map(to_pointers),
                },
            )
        };
        Ok(Self {
            name: metadata.name,
            uid: metadata.uid,
            kind: GroupKind { group: spec.group, kind: spec.names.kind },
            storage_version: spec.versions.iter().find(|version| version.storage).map(|version| version.name.clone()),
            versions: spec.versions.into_iter().filter(|version| version.served).map(parse_version).collect(),
        })
    }

    pub fn get_subresources(&self, api_version: &str) -> Option<&Subresources> {
        self.versions.get(regatta_crds::split_api_version(api_version).1)
    }
}
