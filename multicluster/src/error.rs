//! Classifies and formats the errors of API requests.

pub mod redaction;
pub mod server_messages;

use crate::client::RequestAborted;
use rustls::CertificateError;
use std::{error::Error, io, iter};

/// A failure that this crate detects, in a function that returns [`kube::Error`]. Downcast the payload of
/// [`kube::Error::Service`] to match on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClientError {
    /// The bearer token is not a valid header value.
    #[error("the token contains a line break or another control character")]
    InvalidToken,
    /// The response to a request for Secrets cannot be decoded.
    #[error("the response is not valid UTF-8")]
    InvalidUtf8,
    /// A cache's initial list did not finish in time.
    #[error("the objects are not listed yet")]
    CacheSyncTimeout,
    /// A federator would overwrite an object that it does not manage.
    #[error("the cluster has another object of that name")]
    UnmanagedObject,
    /// Leader election is enabled without a cluster to store the Lease in.
    #[error("leader election needs a local cluster")]
    NoLocalCluster,
}

impl From<ClientError> for kube::Error {
    fn from(error: ClientError) -> Self {
        Self::Service(error.into())
    }
}

/// The status code and message of a [`kube::Error`]. It can be cloned and compared, and holds no response body.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct RequestFailure {
    /// `None` if the server did not answer.
    pub code: Option<u16>,
    /// The result of [`format_error`].
    pub message: String,
}

impl From<&kube::Error> for RequestFailure {
    fn from(error: &kube::Error) -> Self {
        Self { code: get_status_code(error), message: format_error(error) }
    }
}

impl From<kube::Error> for RequestFailure {
    fn from(error: kube::Error) -> Self {
        Self::from(&error)
    }
}

/// Returns the HTTP status code if `error` is a response from the server.
pub fn get_status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// Converts an error with one of the HTTP status `codes` to `Ok(None)`.
pub fn ignore_status_codes<T>(result: kube::Result<T>, codes: &[u16]) -> kube::Result<Option<T>> {
    match result {
        Err(error) if get_status_code(&error).is_some_and(|code| codes.contains(&code)) => Ok(None),
        other => other.map(Some),
    }
}

/// Returns true if a write lost a race with another write, or with the deletion of its namespace.
pub fn is_race_error(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    matches!(status.code, 404 | 409)
        || status.details.iter().flat_map(|details| &details.causes).any(|cause| cause.reason == "NamespaceTerminating")
}

/// Formats the root cause of `error`. The message is stable across retries, so it is suitable for a condition.
pub fn format_error(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return match status.code {
            401 => "credentials rejected (401 Unauthorized)".into(),
            code if status.message.is_empty() => format!("the server returned {code}"),
            _ => status.message.clone(),
        };
    }
    if let Some(message) = iter_causes(error).find_map(format_known_cause) {
        return message;
    }
    iter_causes(error).last().map(ToString::to_string).unwrap_or_default()
}

/// A cause for which the client rejected the server's TLS certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CertificateFailure {
    /// The certificate is not valid for the server name.
    NameMismatch,
    /// No trusted CA signed the certificate.
    UnknownAuthority,
    /// The certificate's validity period has ended.
    Expired,
}

/// Returns the certificate failure that caused `error`, if there is one.
pub fn find_certificate_failure(error: &kube::Error) -> Option<CertificateFailure> {
    iter_causes(error).find_map(|cause| match cause.downcast_ref()? {
        rustls::Error::InvalidCertificate(certificate_error) => classify_certificate_error(certificate_error),
        _ => None,
    })
}

fn classify_certificate_error(error: &CertificateError) -> Option<CertificateFailure> {
    match error {
        CertificateError::NotValidForNameContext { .. } => Some(CertificateFailure::NameMismatch),
        CertificateError::UnknownIssuer | CertificateError::BadSignature => Some(CertificateFailure::UnknownAuthority),
        CertificateError::Expired | CertificateError::ExpiredContext { .. } => Some(CertificateFailure::Expired),
        _ => None,
    }
}

fn iter_causes(error: &kube::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(Some(error as &(dyn Error + 'static)), |cause| get_source(*cause))
}

fn get_source<'a>(cause: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    // `io::Error::source` skips the error that it wraps.
    match cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        Some(wrapped) => Some(wrapped),
        None => cause.source(),
    }
}

fn format_known_cause(cause: &(dyn Error + 'static)) -> Option<String> {
    if let Some(aborted) = cause.downcast_ref::<RequestAborted>() {
        return Some(aborted.to_string());
    }
    if let Some(rustls::Error::InvalidCertificate(certificate_error)) = cause.downcast_ref() {
        return Some(match (certificate_error, classify_certificate_error(certificate_error)) {
            (CertificateError::NotValidForNameContext { expected, presented }, _) => {
                // Each is printed like `DnsName("api")` or `IpAddress(10.0.0.1)`.
                let extract_name =
                    |name: &'_ String| name.split(['(', ')']).nth(1).unwrap_or(name).trim_matches('"').to_owned();
                let names: Vec<_> = presented.iter().map(extract_name).collect();
                format!("the server's certificate is valid for {}, not for {}", names.join(", "), expected.to_str())
            }
            (_, Some(CertificateFailure::UnknownAuthority)) => {
                "the server's certificate is not signed by the expected CA".into()
            }
            (_, Some(CertificateFailure::Expired)) => "the server's certificate has expired".into(),
            (other, _) => format!("the server's certificate is not accepted: {other}"),
        });
    }
    match cause.downcast_ref::<io::Error>()?.kind() {
        io::ErrorKind::ConnectionRefused => Some("connection refused".into()),
        io::ErrorKind::TimedOut => Some("timed out while connecting".into()),
        _ => None,
    }
}
