//! Detects a running leader by the renewals of its Lease. No clocks are compared.

use crate::poll;
use k8s_openapi::api::coordination::v1::Lease;
use multicluster::{
    error::format_error,
    rest::{RestClient, build_path},
};
use serde_json::Value;
use std::time::Duration;

struct LeaseObserver<'a> {
    hub: &'a RestClient,
    path: String,
    /// The `renewTime` of the first successful read. It is null for a missing Lease.
    first_renew_time: Option<Value>,
}

impl<'a> LeaseObserver<'a> {
    fn new(hub: &'a RestClient, namespace: &str, name: &str) -> Self {
        Self { hub, path: build_path::<Lease>(namespace, name), first_renew_time: None }
    }

    /// Returns true if the Lease has a holder, and has been renewed since the first successful call.
    async fn check_renewed(&mut self) -> kube::Result<bool> {
        let lease = self.hub.get_opt::<Value>(&self.path).await?.unwrap_or_default();
        let renew_time = &lease["spec"]["renewTime"];
        let first_renew_time = self.first_renew_time.get_or_insert_with(|| renew_time.clone());
        Ok(first_renew_time != renew_time && lease["spec"]["holderIdentity"].is_string())
    }
}

/// Returns whether the Lease `namespace/name` is renewed within `timeout`. Any failed read is an error, since a renewal
/// could have been missed.
pub async fn is_lease_renewed(
    hub: &RestClient,
    namespace: &str,
    name: &str,
    timeout: Duration,
) -> anyhow::Result<bool> {
    let mut observer = LeaseObserver::new(hub, namespace, name);
    // `timeout` starts after the first read, however long that takes.
    observer.check_renewed().await?;
    let renewal = poll::wait_until(timeout, async || Ok(observer.check_renewed().await?.then_some(()))).await?;
    Ok(renewal.is_some())
}

/// Fails unless the Lease `namespace/name` is renewed within `timeout`. A failed read is retried.
pub async fn wait_for_renewal(hub: &RestClient, namespace: &str, name: &str, timeout: Duration) -> anyhow::Result<()> {
    let mut observer = LeaseObserver::new(hub, namespace, name);
    let mut check_renewed = async || match observer.check_renewed().await {
        Ok(true) => Ok(()),
        Ok(false) => anyhow::bail!("nobody renews Lease {namespace}/{name}"),
        Err(error) => anyhow::bail!(format_error(&error)),
    };
    // `timeout` starts after the first read, which cannot observe a renewal.
    let _ = check_renewed().await;
    poll::wait_until_ok(timeout, check_renewed).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    };

    /// Returns a client whose first `success_count` reads return an unchanged Lease, and whose later reads fail.
    fn build_client(success_count: usize) -> RestClient {
        let request_count = Arc::new(AtomicUsize::new(0));
        let respond = move |_: http::Request<kube::client::Body>| {
            let is_success = request_count.fetch_add(1, Ordering::Relaxed) < success_count;
            let body = r#"{"spec": {"holderIdentity": "a", "renewTime": "2027-01-01T00:00:00.000000Z"}}"#;
            let response = http::Response::builder().status(if is_success { 200 } else { 500 });
            std::future::ready(response.body(kube::client::Body::from(body.as_bytes().to_vec())))
        };
        RestClient::from_client(kube::Client::new(tower::service_fn(respond), "default"))
    }

    #[tokio::test]
    async fn failed_read_is_not_a_stopped_leader() {
        assert!(!is_lease_renewed(&build_client(2), "a", "b", Duration::ZERO).await.unwrap());
        assert!(is_lease_renewed(&build_client(1), "a", "b", Duration::ZERO).await.is_err());
    }
}
