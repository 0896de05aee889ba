//! A real kubelet node, in Linux network, mount and PID namespaces that last as long as the test.

use super::{Sandbox, assert_contains, assert_installed, assert_root, collect_output, wait_until};
use std::{
    env, fs,
    path::Path,
    process::{Child, Command, Stdio},
};

const IN_NAMESPACES_VARIABLE: &str = "REGATTA_TEST_IS_IN_NAMESPACES";
/// The node's name, which is also its IP address.
pub const NODE_NAME: &str = "10.99.0.1";

/// Runs the calling test again in new Linux namespaces, where it calls `body`. `executables` are the test's
/// requirements in addition to those of a node.
pub fn run_in_linux_namespaces(executables: &[&str], body: fn()) {
    assert_root();
    assert_installed(&[&["containerd", "runc", "busybox", "ip", "unshare"], executables].concat());
    if env::var_os(IN_NAMESPACES_VARIABLE).is_some() {
        collect_output(Command::new("ip").args(["link", "set", "lo", "up"]).output().unwrap()).unwrap();
        return body();
    }
    let mut command = Command::new("unshare");
    command
        .args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"])
        .arg(env::current_exe().unwrap());
    command
        .args(["--exact", std::thread::current().name().unwrap(), "--include-ignored", "--nocapture"])
        .env(IN_NAMESPACES_VARIABLE, "1")
        // The node and its pods have addresses beyond loopback.
        .env("REGATTA_ALLOWED_HOSTS", "*");
    let output = collect_output(command.output().unwrap()).unwrap_or_else(|output| panic!("{output}"));
    println!("{output}");
    assert_contains(output, "1 passed");
}

pub struct Node<'a>(Child, &'a Sandbox);

impl<'a> Node<'a> {
    /// Adds a node to member1. Given the path of the `regatta` executable, it can host the chart; see `node.sh`.
    pub fn start(sandbox: &'a Sandbox, regatta: Option<&Path>) -> Self {
        let binary_directory = sandbox.get_binary_path("");
        let log = fs::File::create(sandbox.directory.join("node.log")).unwrap();
        let mut node = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/node.sh"));
        node.arg(binary_directory)
            .arg(sandbox.directory.join("pki/member1/admin.kubeconfig"))
            .arg(NODE_NAME)
            .args(regatta);
        let mut node = Self(node.stdout(Stdio::null()).stderr(log).spawn().unwrap(), sandbox);
        // Copying the images is setup, and must not count against a test's timeout for the kubelet.
        for marker in ["node.sh: images are built", "node.sh: images are imported"] {
            let read_log = || {
                node.assert_running();
                sandbox.read_file("node.log")
            };
            wait_until(read_log, |log| log.contains(marker));
        }
        node
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        assert!(self.0.try_wait().unwrap().is_none(), "node.sh has exited: {}", self.1.read_file("node.log"));
    }
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
