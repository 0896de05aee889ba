//! Fixtures for cluster providers: kubeconfigs, their Secrets, third-party CRDs and an in-process manager.

use super::{RUNTIME, Sandbox, build_crd, build_object, build_secret, merge_json};
use multicluster::{Manager, kubeconfig, provider::Secrets};
use serde_json::{Value, json};
use std::{fs, os::unix::fs::PermissionsExt};

impl Sandbox {
    /// Returns the admin kubeconfig for `context`.
    pub fn get_kubeconfig(&self, context: &str) -> Value {
        let merged = kubeconfig::read_merged(Some(&self.directory.join("kubeconfig")), None).unwrap();
        let config = kubeconfig::ConnectionConfig::from_context(&merged, context).unwrap();
        serde_json::from_slice(&config.kubeconfig.unwrap()).unwrap()
    }

    /// Creates the ServiceAccount `account` with `cluster-admin` in a member, and returns a new token for it.
    /// `member_number` starts at 1.
    pub fn create_admin_token(&self, member_number: usize, account: &str) -> String {
        let member = &self.members[member_number - 1];
        member.run_kubectl(&format!("create serviceaccount {account}"));
        member.run_kubectl(&format!(
            "create clusterrolebinding {account} --clusterrole cluster-admin --serviceaccount default:{account}"
        ));
        member.run_kubectl(&format!("create token {account}")).trim().into()
    }

    /// Writes a shell script to the directory that is on the PATH of `regatta`, and returns its path.
    pub fn write_script(&self, name: &str, body: &str) -> String {
        // `cp` writes the file, because executing it fails while a fork of this process holds a writable descriptor.
        let temporary_file = self.directory.join("draft");
        let file = self.directory.join("bin").join(name);
        fs::write(&temporary_file, format!("#!/bin/sh\ncd \"$(dirname \"$0\")/..\"\n{body}\n")).unwrap();
        assert!(std::process::Command::new("cp").arg(temporary_file).arg(&file).status().unwrap().success());
        fs::set_permissions(&file, fs::Permissions::from_mode(0o700)).unwrap();
        file.display().to_string()
    }
}

pub fn with_kubeconfig_user(mut kubeconfig: Value, user: Value) -> Value {
    kubeconfig["users"][0]["user"] = user;
    kubeconfig
}

pub fn build_kubeconfig_secret(namespace: &str, name: &str, kubeconfig: &Value) -> Value {
    merge_json(
        build_secret(namespace, name),
        json!({"metadata": {"labels": {Secrets::LABEL: "true"}}, "stringData": {"kubeconfig": kubeconfig.to_string()}}),
    )
}

/// Builds a substitute for another project's CRD, with the same names and a schema that accepts any fields.
pub fn build_third_party_crd(api_version: &str, kind: &str, scope: &str) -> Value {
    let (group, version) = api_version.split_once('/').unwrap();
    let plural = format!("{}s", kind.to_lowercase());
    let served_version = merge_json(
        build_crd(group)["spec"]["versions"][0].clone(),
        json!({"name": version, "subresources": {"status": {}}}),
    );
    let spec = json!({
        "group": group,
        "scope": scope,
        "names": {"kind": kind, "plural": plural},
        "versions": [served_version],
    });
    let fields =
        json!({"metadata": {"annotations": {"api-approved.kubernetes.io": "unapproved, for tests"}}, "spec": spec});
    build_object("apiextensions.k8s.io/v1", "CustomResourceDefinition", "", &format!("{plural}.{group}"), fields)
}

/// A manager that runs in this process until it is dropped.
pub struct RunningManager {
    pub manager: Manager,
    _shutdown_guard: tokio_util::sync::DropGuard,
}

impl RunningManager {
    pub fn start(builder: multicluster::Builder, configure: impl FnOnce(&Manager)) -> Self {
        let _runtime_guard = RUNTIME.enter();
        let manager = builder.build().unwrap();
        let shutdown = tokio_util::sync::CancellationToken::new();
        configure(&manager);
        let manager_clone = manager.clone();
        let shutdown_clone = shutdown.clone();
        RUNTIME.spawn(async move { manager_clone.run(shutdown_clone.cancelled()).await });
        Self { manager, _shutdown_guard: shutdown.drop_guard() }
    }
}
