//! Removes Secret data from errors.
//!
//! An admission webhook can quote a Secret in any encoding, and also the stored version that the client never saw, so
//! searching a message for known values is not enough. A message that may contain Secret data is discarded instead, and
//! a new one is built from the status code and from fixed phrases of Kubernetes.

use super::ClientError;
use http::{Method, StatusCode};
use kube::core::{
    Status,
    response::{StatusCause, StatusDetails, reason},
};
use serde::de::Error as _;

/// Phrases of kube-apiserver and kubectl that name a cause and contain no data.
const SAFE_PHRASES: [&str; 24] = [
    r#"cannot create resource "secrets""#,
    r#"cannot update resource "secrets""#,
    r#"cannot patch resource "secrets""#,
    r#"cannot delete resource "secrets""#,
    r#"cannot get resource "secrets""#,
    "is forbidden",
    "already exists",
    "the object has been modified",
    "because it is being terminated",
    "field is immutable",
    "field not declared in schema",
    "cannot unmarshal number",
    "cannot unmarshal bool",
    "cannot unmarshal array",
    "cannot unmarshal object",
    "illegal base64 data",
    "a valid config key must consist of alphanumeric characters",
    "must consist of lower case alphanumeric characters",
    "Required value",
    "Too long",
    "Apply failed with",
    "This resource is protected",
    "connection refused",
    "context deadline exceeded",
];

/// The prefix and suffix of phrases that enclose the name of an object or a field, with the suffix's replacement.
const SAFE_NAMED_PHRASES: [(&str, &str, &str); 7] = [
    (r#"admission webhook ""#, r#"" denied the request"#, r#"" denied the request"#),
    (r#"failed calling webhook ""#, r#"":"#, r#"""#),
    ("ValidatingAdmissionPolicy '", "' with binding", "' denied the request"),
    (r#"namespaces ""#, r#"" not found"#, r#"" not found"#),
    ("exceeded quota: ", ", requested", ""),
    (r#"unknown field ""#, r#"""#, r#"""#),
    ("Go struct field ", " of type", ""),
];

/// A cause's field is shortened to one of these, since a webhook can put any text there.
const SAFE_FIELDS: [&str; 8] = [
    "data",
    "stringData",
    "type",
    "immutable",
    "metadata.name",
    "metadata.uid",
    "metadata.labels",
    "metadata.annotations",
];

/// The reasons of causes that callers act on.
const SAFE_CAUSE_REASONS: [&str; 2] = ["NamespaceTerminating", "FieldManagerConflict"];

/// The maximum length of a Kubernetes object's name.
const MAX_NAME_LENGTH: usize = 253;

/// Returns true if `path` is that of a Secret or of a collection of Secrets, also behind a proxy's prefix.
fn is_secret_path(path: &str) -> bool {
    let path = path.split('?').next().unwrap_or_default();
    path.match_indices("/api/v1/").any(|(index, prefix)| {
        let segments: Vec<_> = path[index + prefix.len()..].split('/').collect();
        matches!(segments[..], ["secrets", ..] | ["namespaces", _, "secrets", ..])
    })
}

fn find_named_phrase(message: &str, (prefix, suffix, replacement): (&str, &str, &str)) -> Option<String> {
    let (name, _) = message.split_once(prefix)?.1.split_once(suffix)?;
    let is_name = name.len() <= MAX_NAME_LENGTH && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    is_name.then(|| format!("{prefix}{name}{replacement}"))
}

/// Returns the causes that `message` names, without any Secret data that it quotes.
///
/// ```
/// # use multicluster::error::redaction::redact_message;
/// assert_eq!(
///     redact_message(r#"admission webhook "vault.example" denied the request: hunter2 is too short"#),
///     "admission webhook \"vault.example\" denied the request; \
///      the full message is withheld, as it may quote the Secret",
/// );
/// ```
pub fn redact_message(message: &str) -> String {
    let mut parts: Vec<String> = Vec::new();
    parts.extend(SAFE_NAMED_PHRASES.into_iter().filter_map(|phrase| find_named_phrase(message, phrase)));
    parts.extend(SAFE_PHRASES.into_iter().filter(|phrase| message.contains(phrase)).map(str::to_owned));
    parts.push("the full message is withheld, as it may quote the Secret".into());
    parts.join("; ")
}

fn redact_cause(cause: &StatusCause) -> StatusCause {
    let field = SAFE_FIELDS.into_iter().find(|field| cause.field.starts_with(field));
    let reason = SAFE_CAUSE_REASONS.into_iter().find(|reason| cause.reason == *reason);
    StatusCause {
        field: field.unwrap_or_default().into(),
        reason: reason.unwrap_or_default().into(),
        message: String::new(),
    }
}

fn redact_details(details: &StatusDetails, path: &str) -> StatusDetails {
    let keep_if_in_path = |text: &String| {
        let is_in_path = path.split(['/', '?']).any(|segment| segment == text);
        if is_in_path { text.clone() } else { String::new() }
    };
    StatusDetails {
        name: keep_if_in_path(&details.name),
        kind: keep_if_in_path(&details.kind),
        group: String::new(),
        uid: String::new(),
        causes: details.causes.iter().map(redact_cause).collect(),
        retry_after_seconds: details.retry_after_seconds,
    }
}

fn redact_status(status: &Status, path: &str) -> Status {
    let details = status.details.as_ref().map(|details| redact_details(details, path));
    let causes = details.iter().flat_map(|details| &details.causes);
    let mut fields: Vec<_> = causes.map(|cause| cause.field.as_str()).filter(|field| !field.is_empty()).collect();
    fields.sort_unstable();
    fields.dedup();
    let subject = if fields.is_empty() { String::new() } else { format!(" for field {}", fields.join(", ")) };
    let code = StatusCode::from_u16(status.code).map_or_else(|_| status.code.to_string(), |code| code.to_string());
    let message = format!("the server returned {code}{subject}: {}", redact_message(&status.message));
    let reason = if reason::is_known(&status.reason) { status.reason.as_str() } else { reason::UNKNOWN };
    Status { details, ..Status::failure(&message, reason).with_code(status.code) }
}

/// Redacts the error of the request `method path` if the server may have quoted a Secret in it.
pub(crate) fn redact_request_error(error: kube::Error, method: &Method, path: &str) -> kube::Error {
    if !is_secret_path(path) {
        return error;
    }
    match error {
        // Admission does not see reads; only a failure to decode the stored object can quote it.
        kube::Error::Api(status) if method != Method::GET || status.code == 500 => {
            kube::Error::Api(redact_status(&status, path).boxed())
        }
        // It holds the response's bytes.
        kube::Error::FromUtf8(_) => ClientError::InvalidUtf8.into(),
        error => error,
    }
}

/// Redacts an error from deserializing `json` if that has a Secret's fields. serde quotes a value of the wrong type.
pub(crate) fn redact_json_error(error: serde_json::Error, json: &str) -> serde_json::Error {
    if !error.is_data() || !(json.contains(r#""data""#) || json.contains(r#""stringData""#)) {
        return error;
    }
    serde_json::Error::custom(format_args!(
        "a field is missing or has the wrong type at line {} column {}",
        error.line(),
        error.column()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{error::format_error, rest::parse_response};
    use k8s_openapi::api::core::v1::Secret;
    use serde_json::json;

    const SECRET_PATH: &str = "/api/v1/namespaces/shop/secrets/login";

    fn build_error(code: u16, message: &str) -> kube::Error {
        let causes = json!([
            {"reason": "hunter2", "message": "hunter2", "field": "data[hunter2]"},
            {"reason": "NamespaceTerminating", "field": "hunter2"},
        ]);
        let details =
            json!({"name": "hunter2", "kind": "hunter2", "group": "hunter2", "uid": "hunter2", "causes": causes});
        let status = json!({"code": code, "message": message, "reason": "hunter2", "details": details});
        kube::Error::Api(serde_json::from_value(status).unwrap())
    }

    #[test]
    fn errors_are_redacted_by_request_path_and_method() {
        for (method, path, code, is_redacted) in [
            (Method::PATCH, SECRET_PATH, 422, true),
            (Method::DELETE, SECRET_PATH, 403, true),
            (Method::POST, "/api/v1/namespaces/shop/secrets?dryRun=All", 400, true),
            (
                Method::PUT,
                "/apis/cluster.karmada.io/v1alpha1/clusters/a/proxy/api/v1/namespaces/b/secrets/c",
                409,
                true,
            ),
            (Method::GET, "/api/v1/secrets?limit=8", 500, true),
            (Method::GET, SECRET_PATH, 403, false),
            (Method::PATCH, "/api/v1/namespaces/secrets/configmaps/secrets", 422, false),
            (Method::PATCH, "/api/v1/namespaces/secrets", 422, false),
        ] {
            let error = redact_request_error(build_error(code, "hunter2"), &method, path);
            assert_eq!(!format!("{error:?}").contains("hunter2"), is_redacted, "{method} {path}: {error:?}");
        }
    }

    #[test]
    fn a_redacted_error_keeps_its_code_fields_and_known_causes() {
        let error = redact_request_error(build_error(422, "hunter2: field is immutable"), &Method::PUT, SECRET_PATH);
        let expected = "the server returned 422 Unprocessable Entity for field data: field is immutable; the full";
        assert!(format_error(&error).starts_with(expected), "{error}");
        assert!(format!("{error:?}").contains("NamespaceTerminating"));
    }

    #[test]
    fn a_redacted_message_names_the_cause() {
        for (message, expected) in [
            (r#"Internal error occurred: failed calling webhook "a.example": hunter2"#, r#"webhook "a.example";"#),
            ("ValidatingAdmissionPolicy 'p' with binding 'b' denied request: hunter2", "'p' denied the request"),
            ("exceeded quota: limit, requested: secrets=1, hunter2", "exceeded quota: limit;"),
            ("hunter2 cannot unmarshal number into Go struct field Secret.stringData of type", "Secret.stringData;"),
            (r#"unknown field "password:hunter2""#, "withheld"),
        ] {
            let redacted = redact_message(message);
            assert!(redacted.contains(expected) && !redacted.contains("hunter2"), "{redacted}");
        }
    }

    #[test]
    fn a_parse_error_does_not_quote_secret_data() {
        let error = parse_response::<Secret>(r#"{"stringData": {"pin": 735194}}"#).unwrap_err();
        assert!(format_error(&error).contains("wrong type at line 1") && !format!("{error:?}").contains("735194"));
    }
}
