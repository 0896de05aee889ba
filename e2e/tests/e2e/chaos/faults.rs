//! Injects faults into a sandbox, and repairs them.

use super::model::MEMBERS;
use crate::harness::*;
use fastrand::Rng;
use std::{collections::BTreeSet, process::Command};

const CONTROLLER_MANAGER: &str = "regatta-controller-manager";
const HUB_API_SERVER: &str = "hub-kube-apiserver";

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillProcess(&'static str),
    /// Kills the controller manager, and then repairs every fault at once.
    RestartControllerManager,
    KillMember,
    FreezeMember,
    CloseConnections,
    DegradeProxy(FaultMode),
    CompactEtcd,
    RotateCredential,
    RevokeCredential,
}

pub const ALL_FAULTS: [Fault; 15] = [
    Fault::KillProcess(CONTROLLER_MANAGER),
    Fault::KillProcess("regatta-apiserver"),
    Fault::KillProcess(HUB_API_SERVER),
    Fault::KillProcess("hub-etcd"),
    Fault::RestartControllerManager,
    Fault::KillMember,
    Fault::FreezeMember,
    Fault::CloseConnections,
    Fault::DegradeProxy(FaultMode::Delay),
    Fault::DegradeProxy(FaultMode::Throttle),
    Fault::DegradeProxy(FaultMode::ServerError),
    Fault::DegradeProxy(FaultMode::DropResponse),
    Fault::CompactEtcd,
    Fault::RotateCredential,
    Fault::RevokeCredential,
];

pub struct FaultInjector<'a> {
    sandbox: &'a Sandbox,
    /// Between the controller manager and each cluster, in the order of [`Sandbox::get_servers`].
    proxies: Vec<FaultProxy>,
    random: Rng,
    /// The faults that have not been injected since all were last shuffled.
    pending_faults: Vec<Fault>,
    killed_processes: BTreeSet<String>,
    frozen_members: BTreeSet<&'static str>,
    revoked_members: BTreeSet<&'static str>,
    /// Set when the hub's kube-apiserver is killed, after which Regatta cannot rule out a restore from backup.
    pub has_killed_hub_api_server: bool,
}

impl<'a> FaultInjector<'a> {
    /// Routes all of the controller manager's requests through proxies.
    pub fn new(sandbox: &'a Sandbox, mut random: Rng) -> Self {
        let kubeconfig_file = "pki/hub/regatta-controller-manager.kubeconfig";
        let kubeconfig = sandbox.read_file(kubeconfig_file);
        let hub_config =
            multicluster::kubeconfig::ConnectionConfig::from(kubeconfig.clone().into_bytes()).to_kube_config().unwrap();
        let mut proxies = vec![FaultProxy::start(&hub_config, random.u64(..))];
        for member in &sandbox.members {
            let mut anonymous_config = member.config.clone();
            anonymous_config.auth_info = Default::default();
            let proxy = FaultProxy::start(&anonymous_config, random.u64(..));
            sandbox.run_regatta(&format!("rotate {} --endpoint {}", member.name, proxy.url)).unwrap();
            proxies.push(proxy);
        }
        let hub_url = format!("https://127.0.0.1:{}", sandbox.hub.get_port());
        std::fs::write(sandbox.directory.join(kubeconfig_file), kubeconfig.replace(&hub_url, &proxies[0].url)).unwrap();
        sandbox.kill_process(CONTROLLER_MANAGER);
        sandbox.restart_stopped_processes();
        Self {
            sandbox,
            proxies,
            random,
            pending_faults: Vec::new(),
            killed_processes: BTreeSet::new(),
            frozen_members: BTreeSet::new(),
            revoked_members: BTreeSet::new(),
            has_killed_hub_api_server: false,
        }
    }

    /// Returns false if a request to the cluster `name` could hang.
    pub fn is_available(&self, name: &str) -> bool {
        !self.frozen_members.contains(name) && !self.killed_processes.iter().any(|process| process.starts_with(name))
    }

    /// Injects one fault, and describes it. Each fault is used once before any is repeated, unless the active faults
    /// prevent it.
    pub fn inject_next_fault(&mut self) -> String {
        let mut postponed_faults = Vec::new();
        loop {
            if self.pending_faults.is_empty() {
                self.pending_faults = ALL_FAULTS.to_vec();
                self.random.shuffle(&mut self.pending_faults);
            }
            let fault = self.pending_faults.pop().unwrap();
            if let Some(target) = self.try_inject_fault(fault) {
                self.pending_faults.extend(postponed_faults);
                return format!("{fault:?} on {target}");
            }
            postponed_faults.push(fault);
        }
    }

    pub fn repair_faults(&mut self) {
        self.proxies.iter().for_each(|proxy| proxy.set_mode(FaultMode::None));
        for member in std::mem::take(&mut self.frozen_members) {
            if !self.killed_processes.contains(&format!("{member}-kube-apiserver")) {
                self.sandbox.set_member_frozen(member, false);
            }
        }
        self.killed_processes.clear();
        let sandbox = self.sandbox;
        // Concurrently, because `up` waits until each member is Ready, which a member without a credential is not.
        std::thread::scope(|scope| {
            for member in std::mem::take(&mut self.revoked_members) {
                let arguments = format!("rotate {member} --cluster-context {member}");
                scope.spawn(move || wait_until(|| sandbox.run_regatta(&arguments), Result::is_ok));
            }
            sandbox.restart_stopped_processes();
        });
    }

    /// Returns the fault's target, or `None` if an active fault prevents this one.
    fn try_inject_fault(&mut self, fault: Fault) -> Option<&'a str> {
        let member_index = self.random.usize(..MEMBERS.len());
        let member = MEMBERS[member_index];
        let server_index = self.random.usize(..self.proxies.len());
        let server = self.sandbox.get_servers::<4>()[server_index];
        match fault {
            Fault::KillProcess(process) => self.kill_process(process).then_some("the control plane"),
            Fault::RestartControllerManager => {
                self.kill_process(CONTROLLER_MANAGER);
                self.repair_faults();
                Some("the control plane")
            }
            Fault::KillMember => self.kill_process(&format!("{member}-kube-apiserver")).then_some(member),
            Fault::FreezeMember if self.is_available(member) => {
                self.sandbox.set_member_frozen(member, true);
                self.frozen_members.insert(member);
                Some(member)
            }
            Fault::CloseConnections => {
                self.proxies.iter().for_each(FaultProxy::close_connections);
                Some("every proxy")
            }
            Fault::DegradeProxy(fault_mode) => {
                self.proxies[server_index].set_mode(fault_mode);
                Some(&server.name)
            }
            Fault::CompactEtcd if self.is_available(&server.name) => self.compact_etcd(server).then_some(&server.name),
            // The rotation may fail because of other faults.
            Fault::RotateCredential if self.is_available(member) && self.is_available("hub") => {
                self.sandbox.run_regatta(&format!("rotate {member} --cluster-context {member} --wait 2s")).ok();
                Some(member)
            }
            Fault::RevokeCredential if self.is_available(member) => {
                self.sandbox.members[member_index].run_kubectl("delete secrets --all -n karmada-cluster");
                self.revoked_members.insert(member);
                Some(member)
            }
            _ => None,
        }
    }

    /// Returns false if the process was killed before.
    fn kill_process(&mut self, process: &str) -> bool {
        // It may have exited because of another fault.
        if Sandbox::is_running(self.sandbox.read_pid(process)) {
            self.sandbox.kill_process(process);
        }
        self.has_killed_hub_api_server |= process == HUB_API_SERVER;
        self.killed_processes.insert(process.into())
    }

    /// Returns false if etcd is already compacted to its current revision.
    fn compact_etcd(&self, server: &Server) -> bool {
        let list: Value = serde_json::from_str(&server.get_raw("/api/v1/namespaces")).unwrap();
        let endpoint = format!("unix://{}-etcd:2379", server.name);
        let mut command = Command::new(self.sandbox.get_binary_path("etcdctl"));
        command.args(["--endpoints", &endpoint, "compact", get_str(&list["metadata"]["resourceVersion"])]);
        command.current_dir(self.sandbox.directory.join("data")).output().unwrap().status.success()
    }
}
