//! Why one attempt to sync a member object has failed.

use multicluster::error::{format_error, get_status_code, is_race_error, server_messages};
use regatta_crds::binding::AppliedReason;
use regatta_propagation::status::observed::SyncError;

#[derive(Debug, thiserror::Error)]
pub enum ExecutionError {
    #[error("{}", format_request_error(.0))]
    Request(#[from] kube::Error),
    /// A failure that is already classified, such as an interpreter's.
    #[error(transparent)]
    Sync(#[from] SyncError),
    #[error("the template cannot be rendered")]
    Render,
    /// The member has stored the object without the managed label or annotations.
    #[error("the member's admission removes the managed labels and annotations from the copy")]
    MetadataRemoved,
    #[error("the object did not converge; it is being modified concurrently in the member")]
    ConcurrentWrites,
    #[error("the endpoint belongs to a different cluster than spec.id")]
    WrongCluster,
}

impl ExecutionError {
    /// Returns the HTTP status code if the member has rejected a request.
    pub fn get_status_code(&self) -> Option<u16> {
        match self {
            Self::Request(error) => get_status_code(error),
            _ => None,
        }
    }

    /// Returns true if the member does not store this content: it has answered 422, or removed the managed metadata.
    pub fn is_invalid_content(&self) -> bool {
        matches!(self, Self::MetadataRemoved) || self.get_status_code() == Some(422)
    }

    /// Returns true if a retry is useless until the work or the member object changes.
    pub fn needs_new_input(&self) -> bool {
        match self {
            Self::Sync(error) => error.permanent,
            Self::Render => true,
            _ => self.is_invalid_content(),
        }
    }

    pub fn to_sync_error(&self) -> SyncError {
        match self {
            Self::Request(error) => classify_request_error(error),
            Self::Sync(error) => error.clone(),
            Self::Render | Self::MetadataRemoved => SyncError::permanent(self.to_string()),
            Self::ConcurrentWrites | Self::WrongCluster => SyncError::transient(self.to_string()),
        }
    }
}

fn classify_request_error(error: &kube::Error) -> SyncError {
    if let Some(field) = server_messages::find_undeclared_field(error) {
        return SyncError::permanent(format!(
            "the cluster's API is older than the hub's ({field}); upgrade it, or remove the field there with an override"
        ));
    }
    let message = format_request_error(error);
    if server_messages::is_immutable_field_error(error) {
        return SyncError::permanent(message).with_reason(AppliedReason::ImmutableField);
    }
    match get_status_code(error) {
        Some(400 | 403 | 413 | 422) if !is_race_error(error) => SyncError::permanent(message),
        _ => SyncError::transient(message),
    }
}

fn format_request_error(error: &kube::Error) -> String {
    match error {
        kube::Error::SerdeError(_) => "the member's response is not a Kubernetes object".into(),
        _ => format_error(error),
    }
}
