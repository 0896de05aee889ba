//! Keeps a panic in a tokio task from going unnoticed.
//!
//! tokio ends a task that panics and lets the process continue without that watch or controller. Here a panic has one
//! of two outcomes:
//!
//! - Inside [`catch`] or [`catch_sync`] it is *recovered*: only that unit of work fails. Work on one key, one request
//!   or one object belongs there, so that no input can stop the process.
//! - In any other task it is *fatal* for its runtime: a [`Manager`](crate::Manager)'s probes fail, and
//!   [`shutdown_signal`](crate::process::shutdown_signal) fires.
//!
//! A panic hook distinguishes the two cases, so tasks can be spawned normally.

use futures::FutureExt;
use std::{
    collections::HashMap,
    panic::{self, AssertUnwindSafe, PanicHookInfo},
    sync::{
        LazyLock, Once,
        atomic::{AtomicU64, Ordering},
    },
};
use tokio::{runtime, sync::watch};

tokio::task_local! {
    /// Set while a caller is prepared to recover from a panic.
    static RECOVERY_SCOPE: ();
}

static RECOVERED_COUNT: AtomicU64 = AtomicU64::new(0);
/// The first fatal panic of each runtime.
static FATAL_PANICS: LazyLock<watch::Sender<HashMap<runtime::Id, FatalPanic>>> = LazyLock::new(Default::default);

/// A panic that [`catch`] or [`catch_sync`] recovered from. It omits the panic's message, which may quote a Secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("internal error: a panic was recovered; the server's log has its location")]
pub struct RecoveredPanic;

/// A panic that ended a task.
#[derive(Clone, Debug, thiserror::Error)]
#[error("a background task panicked at {location}")]
pub struct FatalPanic {
    location: String,
}

/// Runs `work`, and turns a panic in it into an error.
pub fn catch<F: Future>(work: F) -> impl Future<Output = Result<F::Output, RecoveredPanic>> {
    // An async block would double the size of the future.
    RECOVERY_SCOPE.scope((), AssertUnwindSafe(work).catch_unwind()).map(|result| result.map_err(|_| count_recovery()))
}

/// Calls `work`, and turns a panic in it into an error.
pub fn catch_sync<T>(work: impl FnOnce() -> T) -> Result<T, RecoveredPanic> {
    RECOVERY_SCOPE.sync_scope((), || panic::catch_unwind(AssertUnwindSafe(work))).map_err(|_| count_recovery())
}

fn count_recovery() -> RecoveredPanic {
    RECOVERED_COUNT.fetch_add(1, Ordering::Relaxed);
    RecoveredPanic
}

/// Returns the number of panics that this process has recovered from.
pub fn get_recovered_count() -> u64 {
    RECOVERED_COUNT.load(Ordering::Relaxed)
}

/// Fails if a task of the current runtime has had a fatal panic. It must be called inside a tokio runtime.
pub fn check_tasks() -> Result<(), FatalPanic> {
    match FATAL_PANICS.borrow().get(&runtime::Handle::current().id()) {
        Some(panic) => Err(panic.clone()),
        None => Ok(()),
    }
}

/// Returns once [`check_tasks`] fails.
pub(crate) async fn wait_for_fatal_panic() {
    let runtime_id = runtime::Handle::current().id();
    // The sender is static, so the channel never closes.
    let _ = FATAL_PANICS.subscribe().wait_for(|panics| panics.contains_key(&runtime_id)).await;
}

/// Starts recording fatal panics, ahead of the existing panic hook. Further calls do nothing.
pub(crate) fn install_hook() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            previous_hook(info);
            record_if_fatal(info);
        }));
    });
}

/// Replaces the panic hook with one that logs. It logs only literal messages, since a formatted one may quote a Secret.
pub(crate) fn install_logging_hook() {
    // Otherwise a later call would record each panic twice.
    install_hook();
    panic::set_hook(Box::new(|info| {
        let cause = info.payload().downcast_ref::<&'static str>().copied();
        tracing::error!(location = format_location(info), cause, is_fatal = is_fatal(), "panic");
        record_if_fatal(info);
    }));
}

fn is_fatal() -> bool {
    RECOVERY_SCOPE.try_with(|()| ()).is_err()
}

fn record_if_fatal(info: &PanicHookInfo) {
    // Outside a task, the panic unwinds into whoever runs the thread.
    if is_fatal()
        && tokio::task::try_id().is_some()
        && let Ok(runtime) = runtime::Handle::try_current()
    {
        FATAL_PANICS.send_modify(|panics| {
            panics.entry(runtime.id()).or_insert_with(|| FatalPanic { location: format_location(info) });
        });
    }
}

fn format_location(info: &PanicHookInfo) -> String {
    info.location().map_or_else(|| "an unknown location".into(), ToString::to_string)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Manager, Role, client, process,
        queue::{Next, Priority, Queue},
        rest::RestClient,
        server::tls,
    };
    use axum::{Router, routing::get};
    use std::sync::Arc;
    use tokio::{net::TcpListener, sync::Notify};
    use tokio_util::sync::CancellationToken;

    fn fail() -> &'static str {
        panic!("a bug")
    }

    /// Returns a listener on loopback, and a client for it.
    async fn bind_listener(scheme: &str) -> (TcpListener, RestClient) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut config = kube::Config::new(format!("{scheme}://{}", listener.local_addr().unwrap()).parse().unwrap());
        config.accept_invalid_certs = true;
        (listener, RestClient::connect(&config, client::Options::default()).unwrap())
    }

    #[tokio::test]
    async fn a_panicked_task_fails_both_probes_and_fires_the_shutdown_signal() {
        let (listener, probes) = bind_listener("http").await;
        let manager = Manager::builder().probes(listener).build().unwrap();
        let shutdown = process::shutdown_signal().unwrap();
        let assertions = async {
            manager.elected().await;
            assert_eq!(manager.role(), Role::Leader(1));
            for path in ["/healthz", "/readyz"] {
                probes.get(path).await.unwrap();
            }
            tokio::spawn(async { fail() }).await.unwrap_err();
            for path in ["/healthz", "/readyz"] {
                let error = probes.get(path).await.unwrap_err();
                assert_eq!(crate::error::get_status_code(&error), Some(503), "{path}");
            }
            shutdown.cancelled().await;
        };
        manager.run(assertions).await;
        assert!(check_tasks().unwrap_err().to_string().contains("panics.rs"));
    }

    #[tokio::test]
    async fn a_panic_for_one_key_or_object_is_recovered() {
        install_hook();
        let queue = Queue::default();
        let succeeded = Arc::new(Notify::new());
        let attempt_count = Arc::new(AtomicU64::new(0));
        queue.add("key", Priority::High);
        let handle = |_, _| {
            let attempt_count = attempt_count.clone();
            let succeeded = succeeded.clone();
            async move {
                assert!(attempt_count.fetch_add(1, Ordering::Relaxed) > 0, "the first attempt panics");
                succeeded.notify_one();
                Next::Done
            }
        };
        tokio::select! {
            () = queue.run(|| 1, handle) => unreachable!("a queue runs until it is dropped"),
            () = succeeded.notified() => {}
        }
        assert_eq!(tokio::task::spawn_blocking(|| catch_sync(fail)).await.unwrap(), Err(RecoveredPanic));
        check_tasks().unwrap();
        assert!(get_recovered_count() >= 2);
    }

    #[tokio::test]
    async fn a_panic_for_one_request_is_recovered() {
        install_hook();
        let directory = tempfile::tempdir().unwrap();
        let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let certificate = directory.path().join("tls.crt");
        let key = directory.path().join("tls.key");
        std::fs::write(&certificate, identity.cert.pem()).unwrap();
        std::fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
        let routes = Router::new().route("/panic", get(async || fail())).route("/ok", get(async || "ok"));
        let (listener, client) = bind_listener("https").await;
        tokio::spawn(tls::serve(
            listener,
            tls::load_acceptor(&certificate, &key).unwrap(),
            routes,
            CancellationToken::new(),
        ));
        client.get("/panic").await.unwrap_err();
        assert_eq!(client.get("/ok").await.unwrap(), "ok");
        check_tasks().unwrap();
    }
}
