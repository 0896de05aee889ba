//! Seeds a new sandbox with copies of etcd data directories that are already bootstrapped.
//!
//! Kubernetes' default roles and Regatta's CRDs are then not written again, which halves the time of `regatta up`. The
//! seed has no Cluster, Lease or hub identity, and each sandbox gets its own credentials and ports.

use super::{Sandbox, build_object, collect_output, json};
use clap::Parser;
use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::Path,
    process::Command,
};

const SEED_MEMBER_COUNT: usize = 3;

/// The arguments of `regatta up` that a seeded sandbox supports.
#[derive(Parser)]
#[command(no_binary_name = true)]
struct UpArguments {
    #[arg(long = "members", default_value_t = 3)]
    member_count: usize,
    #[arg(long)]
    no_pods: bool,
    #[arg(long)]
    no_join: bool,
    #[arg(long)]
    no_control_plane: bool,
}

/// A stopped sandbox, whose etcd data is copied.
pub struct EtcdSeed(Sandbox);

impl EtcdSeed {
    pub fn create() -> Self {
        let sandbox = Sandbox::start(&format!("--members {SEED_MEMBER_COUNT} --no-pods --no-control-plane"), &[]);
        let url = format!("https://127.0.0.1:{}", sandbox.read_port("apiserverPort"));
        sandbox
            .run_regatta(&format!("init --wait 0s --apiserver-url {url} --apiserver-ca-file pki/hub/ca.crt"))
            .unwrap();
        // The webhooks and APIServices contain this sandbox's port and CA.
        let hub = &sandbox.hub;
        hub.run_kubectl("delete mutatingwebhookconfigurations,validatingwebhookconfigurations --all");
        let api_service_type = build_object("apiregistration.k8s.io/v1", "APIService", "", "any", json!({}));
        for api_service in hub.list(&api_service_type) {
            if !api_service["spec"]["service"].is_null() {
                hub.run_kubectl(&format!("delete apiservice {}", api_service["metadata"]["name"]));
            }
        }
        sandbox.run_regatta("down").unwrap();
        Self(sandbox)
    }

    /// Prepares the empty `directory` for `regatta up` with `arguments`.
    pub fn copy_to(&self, directory: &Path, arguments: &str) {
        let arguments = UpArguments::try_parse_from(arguments.split_whitespace()).unwrap();
        let member_names: Vec<_> = (1..=arguments.member_count).map(|number| format!("member{number}")).collect();
        write_config(directory, &arguments, &member_names);

        let mut seeded_names: Vec<_> = member_names.iter().take(SEED_MEMBER_COUNT).map(String::as_str).collect();
        // The seed's hub has Regatta's CRDs.
        if !arguments.no_control_plane {
            seeded_names.push("hub");
        }
        let data_directory = directory.join("data");
        fs::create_dir(&data_directory).unwrap();
        for name in seeded_names {
            let source_directory = self.0.directory.join("data").join(name);
            let output = Command::new("cp").arg("-Rp").arg(source_directory).arg(&data_directory).output().unwrap();
            collect_output(output).unwrap();
        }
    }
}

/// Writes `sandbox.json`, without which `regatta up` rejects a directory that has `data/`.
fn write_config(directory: &Path, arguments: &UpArguments, member_names: &[String]) {
    // The range is below the ephemeral ports. The listeners stay open until all ports are chosen, so these differ.
    let mut listeners = Vec::new();
    let mut allocate_port = || loop {
        let port = fastrand::u16(12_000..30_000);
        if let Ok(listener) = TcpListener::bind((Ipv4Addr::LOCALHOST, port)) {
            listeners.push(listener);
            return port;
        }
    };
    let members: Vec<_> =
        member_names.iter().map(|name| json!({"name": name, "port": allocate_port(), "joined": false})).collect();
    let config = json!({
        "format": 1,
        "pods": !arguments.no_pods,
        "join": !arguments.no_join,
        "controlPlane": !arguments.no_control_plane,
        "apiserverPort": allocate_port(),
        "controllerManagerPort": allocate_port(),
        "hub": {"name": "hub", "port": allocate_port(), "joined": false},
        "members": members,
    });
    fs::write(directory.join("sandbox.json"), config.to_string()).unwrap();
}
