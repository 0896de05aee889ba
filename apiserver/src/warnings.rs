//! Reports the clusters that a result lacks: as an error, or as `Warning` headers in the format that Kubernetes clients
//! expect.

use crate::response::StatusError;
use axum::response::Response;
use http::{HeaderValue, header};
use regatta_crds::condition::{join_truncated, truncate_message};
use serde_json::json;

/// Returns 503 with each cluster and reason in `missing`, if there is any. `opt_in` describes how a client accepts a
/// partial result.
pub fn reject_partial_result(missing: &[(String, String)], opt_in: &str) -> Result<(), StatusError> {
    if missing.is_empty() {
        return Ok(());
    }
    let clusters =
        join_truncated(missing.iter().map(|(cluster, reason)| format_missing_cluster(cluster, reason)), "; ");
    Err(StatusError::unavailable(format!("{clusters}; to read only the other clusters, use {opt_in}")))
}

fn format_missing_cluster(cluster: &str, reason: &str) -> String {
    format!("cluster {cluster} is missing: {}", truncate_message(reason, 300))
}

/// Adds a warning for each cluster and reason in `missing`. The clusters after the tenth share one, without reasons.
pub fn add_missing_cluster_warnings(mut response: Response, missing: &[(String, String)]) -> Response {
    let (detailed, remaining) = missing.split_at(missing.len().min(10));
    for (cluster, reason) in detailed {
        response = add_warning(response, &format_missing_cluster(cluster, reason));
    }
    if !remaining.is_empty() {
        let names = remaining.iter().map(|(cluster, _)| cluster.as_str()).collect::<Vec<_>>().join(", ");
        let message = format!("{} more clusters are missing: {}", remaining.len(), truncate_message(&names, 3000));
        response = add_warning(response, &message);
    }
    response
}

/// Adds a `Warning` header, which kubectl prints.
pub fn add_warning(mut response: Response, message: &str) -> Response {
    let printable: String = message.chars().map(|c| if c.is_ascii_graphic() { c } else { ' ' }).collect();
    if let Ok(value) = HeaderValue::try_from(format!("299 - {}", json!(printable))) {
        response.headers_mut().append(header::WARNING, value);
    }
    response
}
