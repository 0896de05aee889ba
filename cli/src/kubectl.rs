//! Runs kubectl as a subprocess, and redacts Secret data from its diagnostics.

use crate::{hub_options::HubOptions, manifests::Manifest, sandbox};
use anyhow::Context;
use multicluster::error::{redaction::redact_message, server_messages::mentions_object};
use std::process::{Output, Stdio};
use tokio::{io::AsyncWriteExt, process::Command};

/// The destination of kubectl's standard output.
#[derive(Clone, Copy, PartialEq)]
pub enum Stdout {
    Inherit,
    Capture,
}

pub struct ApplyResult {
    pub is_success: bool,
    /// Empty unless [`Stdout::Capture`] was requested.
    pub stdout: Vec<u8>,
    /// kubectl's errors and warnings, without Secret data.
    pub diagnostics: String,
}

/// Returns a command for the kubectl on the PATH, or else for the sandbox's kubectl.
pub fn build_command() -> anyhow::Result<Command> {
    let binary = which::which("kubectl").ok().or_else(sandbox::find_installed_kubectl);
    Ok(Command::new(binary.context("this command needs kubectl on the PATH")?))
}

/// Runs `kubectl apply` on the hub with `manifests` as its input.
pub async fn apply(
    hub: &HubOptions,
    flags: &[String],
    manifests: &[&Manifest],
    stdout: Stdout,
) -> anyhow::Result<ApplyResult> {
    let output = run_apply(hub, flags, manifests, stdout).await?;
    let is_success = output.status.success();
    let mut diagnostics = String::from_utf8_lossy(&output.stderr).into_owned();
    if !diagnostics.is_empty() && manifests.iter().any(|manifest| manifest.kind().is_secret()) {
        diagnostics = redact_diagnostics(hub, flags, manifests, &diagnostics, is_success).await?;
    }
    Ok(ApplyResult { is_success, stdout: output.stdout, diagnostics })
}

/// Returns a replacement for `stderr`, in which messages about Secrets cannot be separated from the others. Dry runs
/// reproduce the messages about the other objects, and find the first Secret that fails.
async fn redact_diagnostics(
    hub: &HubOptions,
    flags: &[String],
    manifests: &[&Manifest],
    stderr: &str,
    is_success: bool,
) -> anyhow::Result<String> {
    let mut dry_run_flags = flags.to_vec();
    if !flags.iter().any(|flag| flag == "--dry-run=client") {
        dry_run_flags.push("--dry-run=server".into());
    }
    let (mut secrets, others): (Vec<&Manifest>, Vec<&Manifest>) =
        manifests.iter().copied().partition(|manifest| manifest.kind().is_secret());
    let mut diagnostics = String::new();
    if !others.is_empty() {
        let output = run_apply(hub, &dry_run_flags, &others, Stdout::Capture).await?;
        diagnostics = String::from_utf8_lossy(&output.stderr).into_owned();
    }
    if diagnostics == stderr {
        return Ok(diagnostics);
    }
    if is_success {
        return Ok(diagnostics + "Warning: further warnings are withheld, as they may quote a Secret\n");
    }
    // Most errors name their object, so those Secrets are tried first.
    secrets.sort_by_key(|secret| !mentions_object(stderr, &secret.key().name));
    for secret in secrets {
        let output = run_apply(hub, &dry_run_flags, &[secret], Stdout::Capture).await?;
        if !output.status.success() {
            let key = secret.key();
            let message = redact_message(&String::from_utf8_lossy(&output.stderr));
            return Ok(format!("{diagnostics}Error: Secret {:?} ({}): {message}\n", key.name, secret.location));
        }
    }
    Ok(format!("{diagnostics}Error: kubectl apply failed: {}\n", redact_message(stderr)))
}

async fn run_apply(
    hub: &HubOptions,
    flags: &[String],
    manifests: &[&Manifest],
    stdout: Stdout,
) -> anyhow::Result<Output> {
    let mut command = build_command()?;
    command.args(["apply", "--filename=-", "--request-timeout=60s"]).args(flags);
    command.stdin(Stdio::piped()).stderr(Stdio::piped());
    let hub_flags = [("context", &hub.context), ("as", &hub.as_user), ("as-uid", &hub.as_uid)];
    for (flag, value) in hub_flags {
        if let Some(value) = value {
            command.arg(format!("--{flag}={value}"));
        }
    }
    command.args(hub.as_group.iter().map(|group| format!("--as-group={group}")));
    if let Some(file) = &hub.kubeconfig {
        command.arg("--kubeconfig").arg(file);
    }
    if stdout == Stdout::Capture {
        command.stdout(Stdio::piped());
    }
    let mut child = command.kill_on_drop(true).spawn().context("cannot run kubectl")?;
    let stdin = child.stdin.take();
    let input: String = manifests.iter().map(|manifest| format!("{}\n", manifest.object)).collect();
    // A write error is ignored: if kubectl stops reading, its standard error has the cause.
    let write_input = async move { stdin?.write_all(input.as_bytes()).await.ok() };
    let (_, output) = tokio::join!(write_input, child.wait_with_output());
    Ok(output?)
}
