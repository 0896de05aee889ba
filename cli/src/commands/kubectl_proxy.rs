//! `regatta get`, `describe`, `logs`, `exec`, `attach` and `port-forward`: run kubectl against the hub's cluster proxy.

use crate::{hub_options::build_proxy_path, kubectl, output};
use anyhow::{Context, bail, ensure};
use clap::Args;
use kube::config::Kubeconfig;
use multicluster::{kubeconfig, rest::percent_encode};
use std::{ffi::OsString, os::unix::process::CommandExt, path::Path};

#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct KubectlOptions {
    /// kubectl's arguments, and -C NAME to select a member
    #[arg(value_name = "ARGUMENTS", trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

/// The flags that Regatta consumes, and the arguments that it passes through to kubectl.
#[derive(Debug, Default, PartialEq)]
struct ParsedKubectlArgs {
    clusters: Vec<String>,
    kubeconfig: Option<String>,
    context: Option<String>,
    server: Option<String>,
    has_help_flag: bool,
    passthrough: Vec<OsString>,
}

fn parse_arguments(arguments: &[OsString]) -> anyhow::Result<ParsedKubectlArgs> {
    let mut parsed = ParsedKubectlArgs::default();
    let mut arguments = arguments.iter();
    while let Some(argument) = arguments.next() {
        let text = argument.to_str().unwrap_or_default();
        let (flag, inline_value) = match (text.strip_prefix("-C"), text.split_once('=')) {
            (_, Some((flag, value))) if flag == "-C" || flag.starts_with("--") => (flag, Some(value)),
            (Some(value), _) if !value.is_empty() => ("-C", Some(value)),
            _ => (text, None),
        };
        let mut take_value = || {
            inline_value
                .or_else(|| arguments.next()?.to_str())
                .map(str::to_owned)
                .with_context(|| format!("{flag} needs a value"))
        };
        match flag {
            "-C" | "--cluster" | "--clusters" => parsed.clusters.extend(take_value()?.split(',').map(str::to_owned)),
            "--kubeconfig" => parsed.kubeconfig = Some(take_value()?),
            "--context" | "--karmada-context" => parsed.context = Some(take_value()?),
            "-s" | "--server" => parsed.server = Some(take_value()?),
            _ => {
                parsed.has_help_flag |= matches!(flag, "-h" | "--help");
                parsed.passthrough.push(argument.clone());
                if flag == "--" {
                    parsed.passthrough.extend(arguments.by_ref().cloned());
                }
            }
        }
    }
    ensure!(parsed.clusters.iter().all(|name| !name.is_empty()), "-C needs a cluster's name");
    Ok(parsed)
}

/// Returns the proxy path for `verb`. A single cluster gets its own path, since its user may be authorized for no
/// other.
fn build_verb_path(verb: &str, clusters: &[String]) -> anyhow::Result<String> {
    let names = clusters.iter().map(|name| percent_encode(name).to_string()).collect::<Vec<_>>().join(",");
    Ok(match (verb, clusters) {
        ("get", []) => format!("{}/partial/each/*", build_proxy_path("*")),
        ("get", [cluster]) => format!("{}/each/{names}", build_proxy_path(cluster)),
        ("get", _) => format!("{}/partial/each/{names}", build_proxy_path("*")),
        (_, []) => build_proxy_path("*"),
        (_, [cluster]) => build_proxy_path(cluster),
        _ => bail!("{verb} takes one cluster"),
    })
}

/// Reduces `config` to its current context, and appends `path` to the server URL.
pub fn redirect_kubeconfig(mut config: Kubeconfig, path: &str) -> anyhow::Result<Kubeconfig> {
    config.contexts.retain(|entry| Some(&entry.name) == config.current_context.as_ref());
    let context = config.contexts.first().and_then(|entry| entry.context.clone()).unwrap_or_default();
    config.clusters.retain(|entry| entry.name == context.cluster);
    config.auth_infos.retain(|entry| Some(&entry.name) == context.user.as_ref());
    let server = config.clusters.first_mut().and_then(|entry| entry.cluster.as_mut()?.server.as_mut());
    let server = server.context("the hub's context names no server")?;
    *server = format!("{}{path}", server.trim_end_matches('/'));
    Ok(config)
}

/// Replaces this process with kubectl, which then receives the signals and the terminal, and sets the exit code.
pub fn run(verb: &str, options: &KubectlOptions) -> anyhow::Result<()> {
    let ParsedKubectlArgs { clusters, kubeconfig: file, context, server, has_help_flag, passthrough } =
        parse_arguments(&options.arguments)?;
    let mut command = kubectl::build_command()?.into_std();
    command.arg(verb);
    if has_help_flag {
        let cluster_hint = if verb == "get" {
            "-C NAME,... limits it to some"
        } else {
            "-C NAME says which, if several have the object"
        };
        output::print(&format!("`regatta {verb}` is `kubectl {verb}` on the hub's members. {cluster_hint}.\n\n"))?;
    } else {
        let path = build_verb_path(verb, &clusters)?;
        if verb == "get" {
            // A partial result has a warning for each missing member, so kubectl prints the rows and then exits with 1.
            command.arg("--warnings-as-errors");
        }
        let config = redirect_kubeconfig(
            kubeconfig::read_merged(file.as_deref().map(Path::new), context.as_deref()).context("the hub")?,
            &path,
        )?;
        let hub = config.clusters.into_iter().find_map(|entry| entry.cluster).unwrap_or_default();
        let server = server.map(|server| format!("{}{path}", server.trim_end_matches('/'))).or(hub.server);
        // kubectl ignores the kubeconfig's `tls-server-name` when `--server` is set.
        let flags =
            [("server", server), ("tls-server-name", hub.tls_server_name), ("kubeconfig", file), ("context", context)];
        for (flag, value) in flags {
            if let Some(value) = value {
                command.arg(format!("--{flag}={value}"));
            }
        }
    }
    Err(command.args(passthrough).exec()).context("cannot run kubectl")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_arguments_extracts_regatta_flags_before_the_double_dash() {
        for (line, clusters, passthrough) in [
            ("pods -C a,b -o wide --clusters=c", "a b c", "pods -o wide"),
            ("-Ca -C=b web --cluster c -l x=y", "a b c", "web -l x=y"),
            ("web -c app --context hub -- ls -C --context x", "", "web -c app -- ls -C --context x"),
        ] {
            let split_arguments = |text: &str| text.split(' ').map(OsString::from).collect::<Vec<_>>();
            let parsed = parse_arguments(&split_arguments(line)).unwrap();
            assert_eq!(
                (parsed.clusters.join(" ").as_str(), parsed.passthrough),
                (clusters, split_arguments(passthrough))
            );
        }
        assert!(parse_arguments(&["-C".into()]).is_err() && parse_arguments(&["-C=".into()]).is_err());
        assert!(build_verb_path("logs", &["../x".into()]).unwrap().ends_with("/clusters/..%2Fx/proxy"));
    }
}
