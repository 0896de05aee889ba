//! A sandbox's credentials. Each cluster has its own CAs, so no credential is valid in another cluster. The CA keys are
//! never stored: they are discarded once the certificates are issued.

use super::directory::{ControlPlane, HUB, SandboxConfig, SandboxDirectory};
use crate::{
    install::manifests,
    pki::{self, CertificateKeyPair, FRONT_PROXY_USER, Subject},
};
use std::fs;

/// Returns the path of the credential file `name` of `cluster_name`, relative to the sandbox's directory.
pub fn get_file_path(cluster_name: &str, name: &str) -> String {
    format!("pki/{cluster_name}/{name}")
}

/// Generates the credentials of `control_plane`, unless they exist.
pub fn ensure_credentials(directory: &SandboxDirectory, control_plane: &ControlPlane) -> anyhow::Result<()> {
    let name = control_plane.name.as_str();
    if directory.path(get_file_path(name, "admin.kubeconfig")).exists() {
        return Ok(());
    }
    fs::create_dir_all(directory.path(get_file_path(name, "")))?;
    let write = |file_name: &str, content: &str| directory.write_file(&get_file_path(name, file_name), content);
    let generate_ca = |file_stem: &str| {
        let ca = CertificateKeyPair::generate_ca(&format!("{name}-{file_stem}"))?;
        write(&format!("{file_stem}.crt"), &ca.certificate).map(|()| ca)
    };
    let issue = |ca: &CertificateKeyPair, file_stem: &str, subject: Subject| {
        let CertificateKeyPair { certificate, key } = ca.issue(&subject, None)?;
        write(&format!("{file_stem}.key"), &key)?;
        write(&format!("{file_stem}.crt"), &certificate)
    };
    issue(&generate_ca("front-proxy-ca")?, "front-proxy", Subject::client(FRONT_PROXY_USER))?;
    let signing_key = pki::generate_key()?;
    write("service-account.key", &signing_key.serialize_pem())?;
    write("service-account.pub", &signing_key.public_key_pem())?;

    let ca = generate_ca("ca")?;
    issue(&ca, "server", Subject::server("kube-apiserver", ["kubernetes", "kubernetes.default.svc", "10.96.0.1"]))?;
    let mut users = Vec::new();
    if name == HUB {
        issue(&ca, "regatta-server", Subject::server("regatta-apiserver", [manifests::get_service_host()]))?;
        users.push(("regatta-apiserver", Subject::client(regatta_apiserver::USER)));
        users.push(("regatta-controller-manager", Subject::client(regatta_controller_manager::USER)));
    }
    // The admin's kubeconfig is written last, because its existence marks the credentials as complete.
    for (user, subject) in users.into_iter().chain([("admin", Subject::admin("admin"))]) {
        issue(&ca, user, subject)?;
        write(&format!("{user}.kubeconfig"), &build_kubeconfig(directory, &[control_plane], user)?)?;
    }
    Ok(())
}

/// Builds a kubeconfig with a context named after each of `control_planes`. The first is the current context.
fn build_kubeconfig(
    directory: &SandboxDirectory,
    control_planes: &[&ControlPlane],
    user: &str,
) -> anyhow::Result<String> {
    let mut contexts = Vec::new();
    for control_plane in control_planes {
        let read = |file_name: &str| directory.read_file(&get_file_path(&control_plane.name, file_name));
        let client =
            CertificateKeyPair { certificate: read(&format!("{user}.crt"))?, key: read(&format!("{user}.key"))? };
        let (cluster, user) = pki::build_kubeconfig_entries(&control_plane.url(), &read("ca.crt")?, &client);
        contexts.push((control_plane.name.as_str(), cluster, user));
    }
    pki::build_kubeconfig(&contexts)
}

/// Writes the user's kubeconfig, with the hub as its current context.
pub fn write_user_kubeconfig(directory: &SandboxDirectory, config: &SandboxConfig) -> anyhow::Result<()> {
    directory
        .write_file("kubeconfig", &build_kubeconfig(directory, &config.control_planes().collect::<Vec<_>>(), "admin")?)
}
