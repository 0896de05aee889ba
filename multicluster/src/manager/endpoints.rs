//! The manager's HTTP endpoints: probes, custom pages and admission webhooks.

use super::{Manager, Role};
use crate::{panics, server::MAX_OBJECT_BYTES};
use axum::{
    Json, Router,
    extract::DefaultBodyLimit,
    response::{IntoResponse, Response},
};
use futures::{FutureExt, future::BoxFuture};
use http::{StatusCode, Uri, header};
use kube::core::{
    DynamicObject,
    admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc};
use tokio::{net::TcpListener, sync::watch};

/// The probe that a check belongs to. Both probes fail after a [fatal panic](crate::panics).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// `/healthz`: on failure, the process should be restarted.
    Health,
    /// `/readyz`: on failure, the process should receive no requests.
    Readiness,
}

type Check = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;
type Page = Arc<dyn Fn() -> Response + Send + Sync>;
type Webhook = Arc<dyn Fn(AdmissionRequest<DynamicObject>) -> BoxFuture<'static, AdmissionResponse> + Send + Sync>;

pub struct Endpoints {
    role: watch::Receiver<Role>,
    checks: Mutex<Vec<(Probe, Check)>>,
    pages: Mutex<HashMap<String, Page>>,
    webhooks: Mutex<HashMap<String, Webhook>>,
}

impl Endpoints {
    pub fn new(role: watch::Receiver<Role>) -> Self {
        Self { role, checks: Mutex::default(), pages: Mutex::default(), webhooks: Mutex::default() }
    }

    fn run_probe(&self, probe: Probe) -> Response {
        if let Err(panic) = panics::check_tasks() {
            return (StatusCode::SERVICE_UNAVAILABLE, format!("{panic}\n")).into_response();
        }
        let checks = self.checks.lock().clone();
        let role = *self.role.borrow();
        let failures: Vec<_> = checks
            .iter()
            .filter(|(check_probe, _)| *check_probe == probe)
            .filter_map(|(_, check)| check().err())
            .collect();
        match (probe, role) {
            _ if !failures.is_empty() => (StatusCode::SERVICE_UNAVAILABLE, failures.join("\n") + "\n").into_response(),
            (Probe::Health, _) => "ok\n".into_response(),
            (_, Role::Starting) => (StatusCode::SERVICE_UNAVAILABLE, "waiting for the lease\n").into_response(),
            (_, Role::Standby) => "standing by\n".into_response(),
            (_, Role::Leader(_)) => "leading\n".into_response(),
        }
    }

    pub async fn serve_probes(self: Arc<Self>, listener: TcpListener) {
        let handler = async move |uri: Uri| {
            let page = self.pages.lock().get(uri.path()).cloned();
            match uri.path() {
                "/healthz" => self.run_probe(Probe::Health),
                "/readyz" => self.run_probe(Probe::Readiness),
                _ => page.map_or_else(|| StatusCode::NOT_FOUND.into_response(), |page| page()),
            }
        };
        if let Err(error) = axum::serve(listener, Router::new().fallback(handler)).await {
            tracing::error!(%error, "stopped serving probes");
        }
    }

    pub fn build_webhook_routes(self: Arc<Self>) -> Router {
        let handler = async move |uri: Uri, Json(review): Json<AdmissionReview<DynamicObject>>| {
            let webhook = self.webhooks.lock().get(uri.path()).cloned().ok_or(StatusCode::NOT_FOUND)?;
            let request = review.try_into().map_err(|_| StatusCode::BAD_REQUEST)?;
            let response = webhook(request).await;
            Ok::<_, StatusCode>(Json(response.into_review()))
        };
        // An AdmissionReview contains both the old and the new object.
        Router::new().fallback(handler).layer(DefaultBodyLimit::max(3 * MAX_OBJECT_BYTES))
    }
}

impl Manager {
    /// Adds `check` to `probe`, which fails with the check's error message. `check` must not block.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// # let manager = multicluster::Manager::builder().build().unwrap();
    /// let manager_clone = manager.clone();
    /// manager.check(multicluster::Probe::Readiness, move || {
    ///     if manager_clone.clusters().is_empty() { Err("no clusters".into()) } else { Ok(()) }
    /// });
    /// # }
    /// ```
    pub fn check(&self, probe: Probe, check: impl Fn() -> Result<(), String> + Send + Sync + 'static) {
        self.0.endpoints.checks.lock().push((probe, Arc::new(check)));
    }

    /// Serves the output of `render` at `path`, such as `/metrics`, on the probes' listener.
    pub fn page(&self, path: &str, content_type: &'static str, render: impl Fn() -> String + Send + Sync + 'static) {
        self.0
            .endpoints
            .pages
            .lock()
            .insert(path.into(), Arc::new(move || ([(header::CONTENT_TYPE, content_type)], render()).into_response()));
    }

    /// Serves an admission webhook at `path`, whether or not this process is the leader. The caller must register the
    /// webhook with the API server.
    ///
    /// ```
    /// use multicluster::kube::core::admission::AdmissionResponse;
    /// # #[tokio::main] async fn main() {
    /// # let manager = multicluster::Manager::builder().build().unwrap();
    /// manager.webhook("/validate", async |request| match request.name.as_str() {
    ///     "forbidden" => AdmissionResponse::from(&request).deny("choose another name"),
    ///     _ => AdmissionResponse::from(&request),
    /// });
    /// # }
    /// ```
    pub fn webhook<F>(&self, path: &str, review: impl Fn(AdmissionRequest<DynamicObject>) -> F + Send + Sync + 'static)
    where
        F: Future<Output = AdmissionResponse> + Send + 'static,
    {
        self.0.endpoints.webhooks.lock().insert(path.into(), Arc::new(move |request| review(request).boxed()));
    }
}
