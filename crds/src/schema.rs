//! Schemas for fields that contain arbitrary JSON.

use schemars::{Schema, SchemaGenerator, json_schema};

pub fn build_any_object_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub fn build_any_value_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}
