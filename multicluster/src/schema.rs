//! Converts a CRD to a kcp APIResourceSchema with a content-addressed name.
//!
//! The name matches that of kcp's api-syncagent: a hash of Go's JSON encoding of the CRD's `spec`, without
//! `conversion`. Equal names therefore also show that two clusters have the same schema.

use ring::digest;
use serde_json::{Value, json};

/// The CRD lacks this field.
#[derive(Debug, thiserror::Error)]
#[error("the CRD has no {0}")]
pub struct MissingFieldError(&'static str);

/// How Go encodes a value.
#[derive(Clone, Copy)]
enum Encoding {
    /// A struct with these fields, in order. A field marked `!` is encoded even if it is false or empty.
    Struct(&'static str),
    SchemasByName,
    Data,
}

const SCHEMA: Encoding = Encoding::Struct(
    "id $schema $ref description type format title default! maximum! exclusiveMaximum minimum! exclusiveMinimum \
     maxLength! minLength! pattern maxItems! minItems! uniqueItems multipleOf! enum maxProperties! minProperties! \
     required items! allOf oneOf anyOf not! properties additionalProperties! patternProperties dependencies \
     additionalItems! definitions externalDocs! example! nullable x-kubernetes-preserve-unknown-fields! \
     x-kubernetes-embedded-resource x-kubernetes-int-or-string x-kubernetes-list-map-keys x-kubernetes-list-type! \
     x-kubernetes-map-type! x-kubernetes-validations",
);

fn get_field_encoding(field: &str) -> Encoding {
    Encoding::Struct(match field {
        "spec" => "group! names! scope! versions! preserveUnknownFields",
        "names" => "plural! singular shortNames kind! listKind categories",
        "versions" => {
            "name! served! storage! deprecated deprecationWarning! schema! subresources! \
             additionalPrinterColumns selectableFields"
        }
        "schema" => "openAPIV3Schema!",
        "subresources" => "status! scale!",
        "scale" => "specReplicasPath! statusReplicasPath! labelSelectorPath!",
        "additionalPrinterColumns" => "name! type! format description priority jsonPath!",
        "externalDocs" => "description url",
        "x-kubernetes-validations" => "rule! message messageExpression reason! fieldPath optionalOldSelf!",
        "openAPIV3Schema"
        | "items"
        | "allOf"
        | "oneOf"
        | "anyOf"
        | "not"
        | "additionalProperties"
        | "additionalItems" => return SCHEMA,
        "properties" | "patternProperties" | "dependencies" | "definitions" => return Encoding::SchemasByName,
        _ => return Encoding::Data,
    })
}

fn encode_like_go(value: &Value, encoding: Encoding) -> String {
    let is_empty = |value: &Value| [json!(false), json!(""), json!(0), json!([]), json!({})].contains(value);
    let encode_object = |fields: Vec<(&str, &Value, Encoding)>| {
        let fields: Vec<_> = fields
            .into_iter()
            .map(|(name, value, encoding)| format!("{}:{}", json!(name), encode_like_go(value, encoding)))
            .collect();
        format!("{{{}}}", fields.join(","))
    };
    match (value, encoding) {
        (Value::Array(items), _) => {
            format!("[{}]", items.iter().map(|item| encode_like_go(item, encoding)).collect::<Vec<_>>().join(","))
        }
        (Value::Object(map), Encoding::Struct(fields)) => {
            let select_field = |field_spec: &'static str| {
                let name = field_spec.trim_end_matches('!');
                map.get(name)
                    .filter(|value| !value.is_null() && (name != field_spec || !is_empty(value)))
                    .map(|value| (name, value, get_field_encoding(name)))
            };
            encode_object(fields.split_whitespace().filter_map(select_field).collect())
        }
        (Value::Object(map), _) => {
            let mut fields: Vec<_> = map
                .iter()
                .map(|(name, value)| {
                    (name.as_str(), value, if matches!(encoding, Encoding::Data) { encoding } else { SCHEMA })
                })
                .collect();
            fields.sort_by_key(|(name, ..)| *name);
            encode_object(fields)
        }
        (Value::Number(number), _)
            if let Some(float) = number
                .as_f64()
                .filter(|float| number.is_f64() && (*float == 0.0 || (1e-6..1e21).contains(&float.abs()))) =>
        {
            float.to_string()
        }
        _ => value.to_string(),
    }
}

/// Returns the `spec` of `crd` with the API server's default names, and without `conversion`.
pub fn normalize_spec(crd: &Value) -> Result<Value, MissingFieldError> {
    let mut spec = crd["spec"].clone();
    let kind = spec["names"]["kind"].as_str().ok_or(MissingFieldError("spec.names.kind"))?.to_owned();
    spec["names"]["plural"]
        .as_str()
        .and(spec["group"].as_str())
        .ok_or(MissingFieldError("spec.group or spec.names.plural"))?;
    spec["versions"]
        .as_array()
        .filter(|versions| versions.iter().all(Value::is_object))
        .ok_or(MissingFieldError("spec.versions"))?;
    for (field, default) in [("singular", kind.to_lowercase()), ("listKind", format!("{kind}List"))] {
        if spec["names"][field].as_str().is_none_or(str::is_empty) {
            spec["names"][field] = default.into();
        }
    }
    if let Some(fields) = spec.as_object_mut() {
        fields.remove("conversion");
    }
    Ok(spec)
}

/// Returns the schema name of `crd`: `v<hash>.<plural>.<group>`.
pub fn compute_name(crd: &Value) -> Result<String, MissingFieldError> {
    let spec = normalize_spec(crd)?;
    let mut json = encode_like_go(&spec, get_field_encoding("spec")) + "\n";
    for unsafe_in_html in ['<', '>', '&', '\u{2028}', '\u{2029}'] {
        json = json.replace(unsafe_in_html, &format!("\\u{:04x}", u32::from(unsafe_in_html)));
    }
    let hash = hex::encode(&digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, json.as_bytes()).as_ref()[..4]);
    let [plural, group] = [&spec["names"]["plural"], &spec["group"]].map(|value| value.as_str().unwrap_or_default());
    Ok(format!("v{hash}.{plural}.{group}"))
}

/// Converts the group, names, scope and versions of `crd` to an APIResourceSchema. With several versions, the
/// conversion strategy is `None`.
///
/// ```
/// let crd = serde_json::json!({"spec": {
///     "group": "example.com",
///     "names": {"kind": "Kite", "plural": "kites"},
///     "scope": "Namespaced",
///     "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}]
/// }});
///
/// let schema = multicluster::schema::to_api_resource_schema(&crd).unwrap();
/// assert!(schema["metadata"]["name"].as_str().unwrap().ends_with(".kites.example.com"));
/// assert_eq!(schema["spec"]["versions"][0]["schema"]["type"], "object");
/// ```
pub fn to_api_resource_schema(crd: &Value) -> Result<Value, MissingFieldError> {
    let spec = normalize_spec(crd)?;
    let convert = |version: &Value| {
        let mut version = version.clone();
        version["schema"] = version["schema"]["openAPIV3Schema"].clone();
        if version["subresources"].is_null() {
            version["subresources"] = json!({});
        }
        version
    };
    let versions: Vec<_> = spec["versions"].as_array().into_iter().flatten().map(convert).collect();
    let mut converted =
        json!({"group": spec["group"], "names": spec["names"], "scope": spec["scope"], "versions": versions});
    if versions.len() > 1 {
        converted["conversion"] = json!({"strategy": "None"});
    }
    Ok(json!({
        "apiVersion": "apis.kcp.io/v1alpha1",
        "kind": "APIResourceSchema",
        "metadata": {"name": compute_name(crd)?},
        "spec": converted,
    }))
}
