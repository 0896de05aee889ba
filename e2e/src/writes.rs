//! Counts an API server's write requests from its `apiserver_request_total` metric.

use multicluster::rest::RestClient;
use std::collections::BTreeMap;

/// Counts of write requests by `resource` or `resource/subresource`.
pub type WriteCounts = BTreeMap<String, u64>;

fn parse_metric_line(line: &str) -> Option<(String, u64)> {
    let (labels, count) = line.strip_prefix("apiserver_request_total{")?.rsplit_once(' ')?;
    let get_label = |name: &str| labels.split_once(&format!(",{name}=\""))?.1.split('"').next();
    let resource = format!("{}/{}", get_label("resource")?, get_label("subresource")?).trim_end_matches('/').to_owned();
    let is_write = ["POST", "PUT", "PATCH", "APPLY", "DELETE"].contains(&get_label("verb")?);
    if !is_write || resource == "leases" || resource.ends_with("reviews") {
        return None;
    }
    Some((resource, count.parse::<f64>().ok()? as u64))
}

/// Returns the write counts since `server` started, excluding Leases and reviews.
pub async fn fetch_counts(server: &RestClient) -> kube::Result<WriteCounts> {
    let mut writes = WriteCounts::new();
    for (resource, count) in server.get("/metrics").await?.lines().filter_map(parse_metric_line) {
        *writes.entry(resource).or_default() += count;
    }
    Ok(writes)
}

/// Returns `after` minus `before`, omitting resources whose count is unchanged.
pub fn subtract_counts(before: &WriteCounts, mut after: WriteCounts) -> WriteCounts {
    for (resource, count) in &mut after {
        *count -= before.get(resource).unwrap_or(&0);
    }
    after.retain(|_, count| *count > 0);
    after
}
