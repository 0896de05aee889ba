//! The test harness: fleets, API clients, manifest builders and polling.

mod etcd_seed;
mod fault_proxy;
mod fixtures;
mod fleet;
mod forward_proxy;
mod node;
mod provider_fixtures;
mod sandbox;
mod server;
mod streams;
mod webhook;

pub use fault_proxy::{FaultMode, FaultProxy};
pub use fixtures::*;
pub use fleet::{acquire_exclusive_fleet, get_shared_fleet, get_shared_sandbox, start_sandbox, start_unseeded_sandbox};
pub use forward_proxy::start_forward_proxy;
pub use node::{NODE_NAME, Node, run_in_linux_namespaces};
pub use provider_fixtures::*;
pub use regatta_crds::well_known;
pub use regatta_e2e::writes::WriteCounts;
pub use sandbox::{Sandbox, get_regatta_executable};
pub use serde_json::{Value, json};
pub use server::Server;
pub use streams::{RunningCommand, get_proxy_path, list_names_with_cluster};
pub use webhook::{build_patch_response, serve_https, serve_mutating_webhook, serve_webhook};

use std::{
    process::Output,
    sync::LazyLock,
    thread::sleep,
    time::{Duration, Instant},
};
use tokio::runtime::Runtime;

/// Far longer than any operation takes, so only a failing test reaches it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Calls `poll` until its result satisfies `predicate`, and returns that result. Panics after [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_until<T: std::fmt::Debug>(mut poll: impl FnMut() -> T, predicate: impl Fn(&T) -> bool) -> T {
    let started = Instant::now();
    loop {
        let observed = poll();
        if predicate(&observed) {
            return observed;
        }
        assert!(started.elapsed() < WAIT_TIMEOUT, "timed out after {WAIT_TIMEOUT:?}; last value: {observed:?}");
        sleep((started.elapsed() / 5).clamp(Duration::from_millis(10), Duration::from_millis(250)));
    }
}

/// Panics if one of `executables` is not on the PATH.
#[track_caller]
pub fn assert_installed(executables: &[&str]) {
    let missing: Vec<_> = executables.iter().filter(|executable| which::which(executable).is_err()).collect();
    assert!(missing.is_empty(), "this test needs {missing:?} on the PATH; see docs/development.md");
}

#[track_caller]
pub fn assert_root() {
    assert!(rustix::process::geteuid().is_root(), "this test needs root; see docs/development.md");
}

/// Returns stdout followed by stderr: as `Ok` if the command succeeded, and as `Err` if it failed.
pub fn collect_output(output: Output) -> Result<String, String> {
    let combined = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(combined) } else { Err(combined) }
}

#[track_caller]
pub fn assert_contains(actual: impl AsRef<str>, expected: &str) {
    assert!(actual.as_ref().contains(expected), "expected the substring {expected:?} in: {}", actual.as_ref());
}
