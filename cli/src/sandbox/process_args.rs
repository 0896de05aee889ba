//! The command line of each process in a sandbox.

use super::{
    directory::{ControlPlane, HUB, SandboxConfig, SandboxDirectory},
    egress, pki,
};
use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

pub struct ProcessSpec {
    /// The name of the process's files in `pids/` and `logs/`.
    pub name: String,
    pub binary: PathBuf,
    pub arguments: Vec<String>,
}

pub struct ProcessSpecBuilder<'a> {
    pub directory: &'a SandboxDirectory,
    pub config: &'a SandboxConfig,
    /// The directory of the Kubernetes and etcd binaries.
    pub bin_directory: &'a Path,
    /// The binary directory for each non-default Kubernetes version that a member runs.
    pub bin_directories_by_version: HashMap<String, PathBuf>,
    pub regatta_binary: PathBuf,
    /// Whether the hub needs flags in order to serve MutatingAdmissionPolicy.
    pub has_beta_mutating_policies: bool,
}

impl ProcessSpec {
    fn with_flags(mut self, flags: &[(&str, &str)]) -> Self {
        self.arguments.extend(flags.iter().map(|(flag, value)| format!("--{flag}={value}")));
        self
    }
}

impl ProcessSpecBuilder<'_> {
    fn build_upstream_process(&self, control_plane: &ControlPlane, binary: &str) -> ProcessSpec {
        ProcessSpec {
            name: format!("{}-{binary}", control_plane.name),
            binary: control_plane
                .version
                .as_ref()
                .and_then(|version| self.bin_directories_by_version.get(version))
                .map_or(self.bin_directory, PathBuf::as_path)
                .join(binary),
            arguments: Vec::new(),
        }
    }

    fn build_regatta_process(&self, name: String, subcommand: &str) -> ProcessSpec {
        ProcessSpec { name, binary: self.regatta_binary.clone(), arguments: vec![subcommand.into()] }
    }

    /// Returns an absolute path. Such a path among its arguments identifies a process as this sandbox's.
    fn get_pki_path(&self, control_plane: &ControlPlane, name: &str) -> String {
        self.directory.path(pki::get_file_path(&control_plane.name, name)).display().to_string()
    }

    fn get_data_path(&self, name: &str) -> String {
        self.directory.path("data").join(name).display().to_string()
    }

    pub fn build_etcd(&self, control_plane: &ControlPlane) -> ProcessSpec {
        let client_url = format!("unix://{}", control_plane.etcd_socket());
        let peer_url = format!("unix://{}-etcd:2380", control_plane.name);
        self.build_upstream_process(control_plane, "etcd").with_flags(&[
            ("data-dir", &self.get_data_path(&control_plane.name)),
            ("logger", "zap"),
            ("enable-grpc-gateway", "false"),
            ("listen-client-urls", &client_url),
            ("advertise-client-urls", &client_url),
            ("listen-peer-urls", &peer_url),
            ("initial-advertise-peer-urls", &peer_url),
            ("initial-cluster", &format!("default={peer_url}")),
        ])
    }

    pub fn build_egress_proxy(&self) -> ProcessSpec {
        self.build_regatta_process(egress::PROCESS_NAME.into(), "egress-proxy")
            .with_flags(&[("data-directory", &self.get_data_path(""))])
    }

    pub fn build_kube_apiserver(&self, control_plane: &ControlPlane) -> ProcessSpec {
        let pki_path = |name| self.get_pki_path(control_plane, name);
        let process = self.build_upstream_process(control_plane, "kube-apiserver").with_flags(&[
            ("bind-address", "127.0.0.1"),
            ("advertise-address", "127.0.0.1"),
            ("secure-port", &control_plane.port.to_string()),
            // A loopback address is no valid endpoint for the `kubernetes` Service.
            ("endpoint-reconciler-type", "none"),
            ("service-cluster-ip-range", "10.96.0.0/16"),
            ("egress-selector-config-file", &self.directory.path(egress::SELECTOR_FILE).display().to_string()),
            // The `nodes/proxy` subresource resolves a node's host name before it uses the egress selector.
            ("kubelet-preferred-address-types", "InternalIP,ExternalIP"),
            ("allow-privileged", "true"),
            ("authorization-mode", "Node,RBAC"),
            ("client-ca-file", &pki_path("ca.crt")),
            ("tls-cert-file", &pki_path("server.crt")),
            ("tls-private-key-file", &pki_path("server.key")),
            ("etcd-servers", &format!("unix://{}", control_plane.etcd_socket())),
            // With WatchList, a watch without a resourceVersion waits for a progress notification, which conda-forge's
            // etcd does not support.
            ("feature-gates", "WatchList=false"),
            ("service-account-issuer", "https://kubernetes.default.svc"),
            ("service-account-key-file", &pki_path("service-account.pub")),
            ("service-account-signing-key-file", &pki_path("service-account.key")),
            ("proxy-client-cert-file", &pki_path("front-proxy.crt")),
            ("proxy-client-key-file", &pki_path("front-proxy.key")),
            ("requestheader-client-ca-file", &pki_path("front-proxy-ca.crt")),
            ("requestheader-allowed-names", crate::pki::FRONT_PROXY_USER),
            ("requestheader-username-headers", "X-Remote-User"),
            ("requestheader-group-headers", "X-Remote-Group"),
            ("requestheader-extra-headers-prefix", "X-Remote-Extra-"),
        ]);
        if control_plane.name != HUB {
            return process;
        }
        // No controller on a hub removes the PVC protection finalizer or creates the default ServiceAccount.
        let process =
            process.with_flags(&[("disable-admission-plugins", "StorageObjectInUseProtection,ServiceAccount")]);
        if !self.has_beta_mutating_policies {
            return process;
        }
        process.with_flags(&[
            ("feature-gates", "MutatingAdmissionPolicy=true"),
            ("runtime-config", "admissionregistration.k8s.io/v1beta1=true"),
        ])
    }

    fn build_controller_process(&self, control_plane: &ControlPlane, binary: &str) -> ProcessSpec {
        self.build_upstream_process(control_plane, binary).with_flags(&[
            ("kubeconfig", &self.get_pki_path(control_plane, "admin.kubeconfig")),
            ("secure-port", "0"),
            ("leader-elect", "false"),
            ("kube-api-qps", "2000"),
            ("kube-api-burst", "4000"),
        ])
    }

    pub fn build_kube_controller_manager(&self, control_plane: &ControlPlane) -> ProcessSpec {
        let controllers = match control_plane.name.as_str() {
            HUB => "namespace,garbagecollector,serviceaccount-token,ttl-after-finished,clusterrole-aggregation",
            // Simulated nodes send no heartbeats.
            _ if self.config.pods => "*,-nodelifecycle",
            _ => "namespace,serviceaccount-token",
        };
        self.build_controller_process(control_plane, "kube-controller-manager").with_flags(&[
            ("controllers", controllers),
            ("root-ca-file", &self.get_pki_path(control_plane, "ca.crt")),
            ("service-account-private-key-file", &self.get_pki_path(control_plane, "service-account.key")),
            ("flex-volume-plugin-dir", &self.get_data_path("flex-volume-plugins")),
        ])
    }

    /// Returns the scheduler and the node simulator of a member, or nothing if the sandbox runs no pods.
    pub fn build_pod_processes(&self, control_plane: &ControlPlane) -> Vec<ProcessSpec> {
        let node_simulator = self
            .build_regatta_process(format!("{}-nodes", control_plane.name), "simulate-nodes")
            .with_flags(&[("kubeconfig", &self.get_pki_path(control_plane, "admin.kubeconfig"))]);
        if self.config.pods {
            vec![self.build_controller_process(control_plane, "kube-scheduler"), node_simulator]
        } else {
            Vec::new()
        }
    }

    fn build_regatta_server(&self, subcommand: &str, port: u16) -> ProcessSpec {
        let kubeconfig = self.get_pki_path(&self.config.hub, &format!("regatta-{subcommand}.kubeconfig"));
        self.build_regatta_process(format!("regatta-{subcommand}"), subcommand)
            .with_flags(&[("kubeconfig", &kubeconfig), ("listen", &format!("127.0.0.1:{port}"))])
    }

    pub fn build_regatta_apiserver(&self) -> ProcessSpec {
        let [certificate, key] =
            ["regatta-server.crt", "regatta-server.key"].map(|name| self.get_pki_path(&self.config.hub, name));
        self.build_regatta_server("apiserver", self.config.apiserver_port)
            .with_flags(&[("tls-cert-file", &certificate), ("tls-private-key-file", &key)])
    }

    pub fn build_regatta_controller_manager(&self) -> ProcessSpec {
        // Only one instance runs at a time. With a fixed identity, its successor need not wait for the Lease to expire.
        let process = self
            .build_regatta_server("controller-manager", self.config.controller_manager_port)
            .with_flags(&[("leader-identity", "sandbox")]);
        match std::env::var_os("REGATTA_CLUSTER_SUCCESS_THRESHOLD") {
            Some(_) => process,
            // A member that `regatta up` has just restarted is not flapping.
            None => process.with_flags(&[("cluster-success-threshold", "0s")]),
        }
    }
}
