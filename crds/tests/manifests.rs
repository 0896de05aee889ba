//! Checks the generated CRD manifests: they match the types, and every field has a description.

use serde_json::Value;
use std::{fs, path::Path};

#[test]
fn checked_in_manifests_are_current() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("manifests");
    let crds = regatta_crds::manifests::build_crds();
    for crd in &crds {
        let file = directory.join(format!("{}.yaml", crd.metadata.name.as_deref().unwrap()));
        expect_test::expect_file![file].assert_eq(&serde_saphyr::to_string(crd).unwrap());
    }
    assert_eq!(fs::read_dir(directory).unwrap().count(), crds.len());
}

#[test]
fn every_field_has_a_description() {
    fn collect_undescribed_fields(path: &str, schema: &Value, paths: &mut Vec<String>) {
        let schema = schema.get("items").unwrap_or(schema);
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            if field["description"].as_str().is_none_or(str::is_empty) {
                paths.push(format!("{path}.{name}"));
            }
            collect_undescribed_fields(&format!("{path}.{name}"), field, paths);
        }
    }
    let mut paths = Vec::new();
    for crd in regatta_crds::manifests::build_crds() {
        let json = serde_json::to_value(&crd).unwrap();
        collect_undescribed_fields(
            &crd.spec.names.kind,
            &json["spec"]["versions"][0]["schema"]["openAPIV3Schema"],
            &mut paths,
        );
    }
    assert_eq!(paths, [""; 0]);
}
