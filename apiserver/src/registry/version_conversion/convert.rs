//! Rewrites `apiVersion` between the served and the storage version. A body that cannot be parsed is forwarded
//! unchanged, so that the hub or the client reports the error.

use bytes::Bytes;
use serde_json::Value;

/// Returns the content type and body of the request in `storage_version`.
pub fn convert_request<'a>(
    content_type: &'a str,
    body: Bytes,
    served_version: &str,
    storage_version: &str,
) -> (&'a str, Bytes) {
    let parsed = if content_type.contains("yaml") {
        regatta_propagation::yaml::parse_documents(&body).ok().and_then(|documents| documents.into_iter().next())
    } else {
        serde_json::from_slice(&body).ok()
    };
    let body = parsed.map_or(body, |object| convert_and_serialize(object, served_version, storage_version));
    // CRDs reject strategic merge patches. No list in these specs has a merge key, so a JSON merge patch is equivalent.
    let is_strategic = content_type.starts_with("application/strategic-merge-patch");
    (if is_strategic { "application/merge-patch+json" } else { content_type }, body)
}

/// Converts an object, a list, a table or one watch event.
pub fn convert_response(body: Bytes, storage_version: &str, served_version: &str) -> Bytes {
    serde_json::from_slice(&body).map_or(body, |object| convert_and_serialize(object, storage_version, served_version))
}

fn convert_and_serialize(mut value: Value, from: &str, to: &str) -> Bytes {
    fn rewrite_api_version(value: &mut Value, from: &str, to: &str) {
        match value {
            Value::Array(items) => {
                for item in items {
                    rewrite_api_version(item, from, to);
                }
            }
            Value::Object(fields) => {
                for (name, field) in fields {
                    match name.as_str() {
                        "apiVersion" if *field == from => *field = to.into(),
                        "items" | "rows" | "object" => rewrite_api_version(field, from, to),
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    rewrite_api_version(&mut value, from, to);
    format!("{value}\n").into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    const SERVED_VERSION: &str = "cluster.karmada.io/v1alpha1";
    const STORAGE_VERSION: &str = "cluster.karmada.io/v1beta1";

    #[test]
    fn only_object_api_version_is_rewritten() {
        let event = |version| {
            let cluster =
                json!({"apiVersion": version, "metadata": {"managedFields": [{"apiVersion": STORAGE_VERSION}]}});
            json!({"object": {"apiVersion": "meta.k8s.io/v1", "rows": [{"object": cluster}]}})
        };
        let converted = convert_response(event(STORAGE_VERSION).to_string().into(), STORAGE_VERSION, SERVED_VERSION);
        assert_eq!(serde_json::from_slice::<Value>(&converted).unwrap(), event(SERVED_VERSION));
        let (_, applied) = convert_request(
            "application/apply-patch+yaml",
            format!("apiVersion: {SERVED_VERSION}\n").into(),
            SERVED_VERSION,
            STORAGE_VERSION,
        );
        assert_eq!(serde_json::from_slice::<Value>(&applied).unwrap(), json!({"apiVersion": STORAGE_VERSION}));
    }
}
