//! Recognizes the errors of kube-apiserver and kubectl that differ only in their message.
//!
//! No other module may branch on a server's message. [`super::redaction`] reads messages only to keep their safe parts.

fn get_message<'a>(error: &'a kube::Error, codes: &[u16]) -> Option<&'a str> {
    match error {
        kube::Error::Api(status) if codes.contains(&status.code) => Some(&status.message),
        _ => None,
    }
}

/// Returns the message's description of the field, if a server-side apply named a field that the schema lacks.
pub fn find_undeclared_field(error: &kube::Error) -> Option<&str> {
    let message = get_message(error, &[400, 500])?;
    if !message.ends_with("field not declared in schema") {
        return None;
    }
    Some(message.rsplit_once("): ").map_or(message, |(_, field)| field))
}

/// Returns the lines of a `/readyz` response that do not report a passed check.
pub fn iter_failed_checks(message: &str) -> impl Iterator<Item = &str> {
    message.lines().filter(|line| !line.contains("[+]"))
}

/// Returns the `stderr` of `kubectl apply` without its warnings and without the patch that an error quotes.
pub fn extract_kubectl_errors(stderr: &str) -> String {
    let is_patch_line = |line: &str| line.ends_with("when applying patch:") || line.starts_with('{') || line == "to:";
    let lines = stderr.lines().filter(|line| !line.starts_with("Warning: ") && !is_patch_line(line));
    lines.collect::<Vec<_>>().join("\n")
}

/// Returns true if kubectl's `stderr` quotes the object name `name`. kubectl has no structured error output.
pub fn mentions_object(stderr: &str, name: &str) -> bool {
    stderr.contains(&format!("{name:?}"))
}

/// Returns true if the authorizer denied the request. Admission rejects with the same code and reason.
pub fn is_authorization_error(error: &kube::Error) -> bool {
    get_message(error, &[403]).is_some_and(|message| message.contains("is forbidden: User"))
}

/// Returns true if an update was rejected because it changes an immutable field.
pub fn is_immutable_field_error(error: &kube::Error) -> bool {
    // The message starts with the object's name, which may contain the word.
    get_message(error, &[422]).is_some_and(|message| message.contains(" immutable"))
}

/// Returns true if the ServiceAccount admission plugin rejected a Pod because `service_account` does not exist. Other
/// plugins reject with the same codes, but do not name the ServiceAccount.
pub fn is_missing_service_account_error(error: &kube::Error, service_account: &str) -> bool {
    get_message(error, &[403, 422]).is_some_and(|message| message.contains(service_account))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_error(code: u16, message: &str) -> kube::Error {
        kube::Error::Api(kube::core::Status::failure(message, "").with_code(code).boxed())
    }

    #[test]
    fn object_name_does_not_make_an_immutable_field_error() {
        for (code, message, expected) in [
            (422, r#"Job.batch "a" is invalid: spec.template: Invalid value: {}: field is immutable"#, true),
            (422, r#"Service "immutable" is invalid: spec.ports: Required value"#, false),
            (500, "field is immutable", false),
        ] {
            assert_eq!(is_immutable_field_error(&build_error(code, message)), expected, "{message}");
        }
    }

    #[test]
    fn kubectl_errors_exclude_warnings_and_the_patch() {
        let stderr = "Warning: deprecated\nError from server: error when applying patch:\n{\"spec\":{}}\nto:\nName: \"a\"\ndenied\n";
        assert_eq!(extract_kubectl_errors(stderr), "Name: \"a\"\ndenied");
    }

    #[test]
    fn undeclared_field_is_extracted_without_the_object() {
        let message = "failed to create typed patch object (a/b; /v1, Kind=Pod): .spec.x: field not declared in schema";
        assert_eq!(find_undeclared_field(&build_error(500, message)), Some(".spec.x: field not declared in schema"));
        assert_eq!(find_undeclared_field(&build_error(500, "etcdserver: request timed out")), None);
    }
}
