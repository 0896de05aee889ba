//! Generates `docs/crd-reference.md` from the schemas, and checks that the checked-in page is current.

#![cfg(test)]

use serde_json::Value;
use std::collections::VecDeque;

const HEADER: &str = "# CRD reference

Every field of Regatta's kinds, generated from the schemas. `kubectl explain` shows the same descriptions. A structure
that occurs several times is listed once.
";

#[derive(Default)]
struct Page {
    markdown: String,
    /// The `properties` of each object schema that has a table, with the table's heading.
    headings: Vec<(Value, String)>,
    /// The object schemas that have a heading, but no table yet.
    pending_tables: VecDeque<(String, Value)>,
}

impl Page {
    /// Returns the type of `schema` as Markdown. A new object schema is queued for a table with the heading `path`.
    fn format_type(&mut self, path: &str, schema: &Value) -> String {
        if schema["items"].is_object() {
            return format!("list of {}", self.format_type(path, &schema["items"]));
        }
        if schema["additionalProperties"].is_object() {
            return format!("map of {}", self.format_type(path, &schema["additionalProperties"]));
        }
        if schema["properties"].is_object() {
            let heading = self.register_table(path, schema);
            return format!("[object](#{})", heading.to_lowercase().replace('.', ""));
        }
        if let Some(values) = schema["enum"].as_array() {
            let names: Vec<_> = values.iter().filter_map(Value::as_str).map(|name| format!("`{name}`")).collect();
            return names.join(", ");
        }
        if schema["x-kubernetes-int-or-string"] == true {
            return "integer or string".into();
        }
        schema["type"].as_str().unwrap_or("any").into()
    }

    fn register_table(&mut self, path: &str, schema: &Value) -> String {
        if let Some((_, heading)) = self.headings.iter().find(|(properties, _)| *properties == schema["properties"]) {
            return heading.clone();
        }
        self.headings.push((schema["properties"].clone(), path.into()));
        self.pending_tables.push_back((path.into(), schema.clone()));
        path.into()
    }

    fn write_table(&mut self, path: &str, schema: &Value) {
        self.markdown += "\n| Field | Type | Description |\n|---|---|---|\n";
        for (name, field) in schema["properties"].as_object().unwrap() {
            let field_type = self.format_type(&format!("{path}.{name}"), field);
            let is_required = schema["required"].as_array().is_some_and(|names| names.contains(&name.as_str().into()));
            let mut description = field["description"].as_str().unwrap().replace('\n', " ").replace('|', "\\|");
            if is_required {
                description += " Required.";
            }
            if let Some(default) = field.get("default") {
                description += &format!(" Default: `{default}`.");
            }
            self.markdown += &format!("| `{name}` | {field_type} | {description} |\n");
        }
    }
}

#[test]
fn checked_in_reference_is_current() {
    let mut page = Page { markdown: HEADER.into(), ..Page::default() };
    for crd in regatta_crds::manifests::build_crds() {
        let kind = &crd.spec.names.kind;
        let version = &crd.spec.versions[0];
        let schema = serde_json::to_value(&version.schema).unwrap()["openAPIV3Schema"].take();
        page.markdown += &format!("\n## {kind}\n\n`{}/{}`, scope {}.\n", crd.spec.group, version.name, crd.spec.scope);
        page.write_table(kind, &schema);
        while let Some((path, schema)) = page.pending_tables.pop_front() {
            page.markdown += &format!("\n### {path}\n");
            page.write_table(&path, &schema);
        }
    }
    expect_test::expect_file!["../../docs/crd-reference.md"].assert_eq(&page.markdown);
}
