//! The server side of the Kubernetes API, for webhooks, aggregated APIs and [views](crate::view).

pub mod request;
pub mod response;
pub mod tls;

/// The maximum size of a request body, which equals kube-apiserver's.
pub const MAX_OBJECT_BYTES: usize = 3 * 1024 * 1024;
