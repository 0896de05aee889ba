//! Provides each test with a shared or an exclusive fleet.
//!
//! By default a fleet is a sandbox. To use an external fleet, set `REGATTA_E2E_KUBECONFIG` to a kubeconfig with the
//! contexts `hub` and `member1` to `member3`, and `REGATTA_E2E_DRIVER` to an executable for the operations that have no
//! Kubernetes API, such as stopping a member.

use super::{Sandbox, build_cluster, build_namespace, etcd_seed::EtcdSeed, get_regatta_executable, get_str};
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::{env, ops::Deref, path::PathBuf, sync::LazyLock};

/// Short failure detection thresholds, and autoscaled replica sync.
const EXCLUSIVE_SANDBOX_ENVIRONMENT: &[(&str, &str)] = &[
    ("REGATTA_CLUSTER_PROBE_INTERVAL", "500ms"),
    ("REGATTA_CLUSTER_FAILURE_THRESHOLD", "6s"),
    ("REGATTA_UNSCHEDULABLE_THRESHOLD", "2s"),
    ("REGATTA_SYNC_AUTOSCALED_REPLICAS", "true"),
    ("REGATTA_LOG_LEVEL", "debug"),
];

static ETCD_SEED: LazyLock<EtcdSeed> = LazyLock::new(EtcdSeed::create);
/// Write-locked by a test that needs exclusive use of the external fleet.
static EXTERNAL_FLEET_LOCK: RwLock<()> = RwLock::new(());
static SHARED_SANDBOX: LazyLock<Sandbox> =
    LazyLock::new(|| Sandbox::start("", &[("REGATTA_UNPULLABLE_IMAGES", "fake/,other/")]));
static EXTERNAL_FLEET: LazyLock<Option<Sandbox>> = LazyLock::new(|| {
    let kubeconfig = PathBuf::from(env::var_os("REGATTA_E2E_KUBECONFIG")?);
    let driver = env::var_os("REGATTA_E2E_DRIVER").expect("REGATTA_E2E_KUBECONFIG needs REGATTA_E2E_DRIVER");
    let kubectl = which::which("kubectl").expect("kubectl is not on the PATH");
    Some(Sandbox::attach(&[kubeconfig], &kubectl, Some(driver.into())))
});

pub struct SharedFleet(&'static Sandbox, #[expect(dead_code, reason = "lock guard")] RwLockReadGuard<'static, ()>);

impl Deref for SharedFleet {
    type Target = Sandbox;
    fn deref(&self) -> &Sandbox {
        self.0
    }
}

/// Returns the fleet for tests that only add objects. It has three joined members with simulated pods.
pub fn get_shared_fleet() -> SharedFleet {
    SharedFleet(EXTERNAL_FLEET.as_ref().unwrap_or_else(|| &SHARED_SANDBOX), EXTERNAL_FLEET_LOCK.read())
}

/// Like [`get_shared_fleet`], but never external: for tests that need the servers on this machine.
pub fn get_shared_sandbox() -> &'static Sandbox {
    &SHARED_SANDBOX
}

/// Runs `regatta up` with `arguments` and [`EXCLUSIVE_SANDBOX_ENVIRONMENT`], on a copy of the [`EtcdSeed`]. All such
/// sandboxes have the same hub ID and cluster IDs.
pub fn start_sandbox(arguments: &str) -> Sandbox {
    // Creating the seed takes the startup lock, which `start_with` holds while it prepares the directory.
    let seed = LazyLock::force(&ETCD_SEED);
    Sandbox::start_with(&get_regatta_executable(), arguments, EXCLUSIVE_SANDBOX_ENVIRONMENT, |directory| {
        seed.copy_to(directory, arguments);
    })
}

/// Like [`start_sandbox`], but in an empty directory: for tests of the first `regatta up`, and for a second hub.
pub fn start_unseeded_sandbox(arguments: &str) -> Sandbox {
    Sandbox::start(arguments, EXCLUSIVE_SANDBOX_ENVIRONMENT)
}

pub enum ExclusiveFleet {
    Local(Box<Sandbox>),
    /// The external fleet, and the names of its namespaces before the test.
    External(&'static Sandbox, Vec<String>, #[expect(dead_code, reason = "lock guard")] RwLockWriteGuard<'static, ()>),
}

/// Returns a fleet whose members the test may stop: the external fleet under the write lock if one is configured, and
/// otherwise a new sandbox started with `arguments`.
pub fn acquire_exclusive_fleet(arguments: &str) -> ExclusiveFleet {
    let Some(external_fleet) = EXTERNAL_FLEET.as_ref() else {
        return ExclusiveFleet::Local(Box::new(start_sandbox(arguments)));
    };
    let guard = EXTERNAL_FLEET_LOCK.write();
    ExclusiveFleet::External(external_fleet, list_namespace_names(external_fleet), guard)
}

fn list_namespace_names(fleet: &Sandbox) -> Vec<String> {
    let namespaces = fleet.hub.list(&build_namespace("any"));
    namespaces.iter().map(|namespace| get_str(&namespace["metadata"]["name"]).to_owned()).collect()
}

impl Deref for ExclusiveFleet {
    type Target = Sandbox;
    fn deref(&self) -> &Sandbox {
        match self {
            Self::Local(sandbox) => sandbox,
            Self::External(fleet, ..) => fleet,
        }
    }
}

impl Drop for ExclusiveFleet {
    fn drop(&mut self) {
        let Self::External(fleet, initial_namespaces, _) = self else { return };
        fleet.restart_stopped_processes();
        for member in &fleet.members {
            fleet.hub.wait_for_field(&build_cluster(&member.name), "/spec/taints", serde_json::Value::Null);
        }
        fleet.hub.run_kubectl("delete clustertaintpolicies --all");
        for name in list_namespace_names(fleet).iter().filter(|name| !initial_namespaces.contains(name)) {
            fleet.hub.delete(&build_namespace(name));
            fleet.hub.wait_for_absent(&build_namespace(name));
            for member in &fleet.members {
                member.wait_for_absent(&build_namespace(name));
            }
        }
    }
}
