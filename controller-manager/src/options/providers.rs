//! Parses the value of `--discover`.

use anyhow::{Context as _, Result, bail, ensure};
use multicluster::{
    Provider,
    kubeconfig::{self, ConnectionConfig},
    provider::{AnyProvider, ClusterApi, ClusterProfiles, Files, Kcp, Secrets, Tool},
};
use regatta_crds::{names, well_known};

pub fn parse_provider(argument: &str) -> Result<AnyProvider> {
    let (kind, value) = argument.split_once('=').context("expected KIND=VALUE, such as secrets=fleet")?;
    // Whoever can register a cluster receives the propagated Secrets, so there is no wildcard for all namespaces.
    let parse_namespace = || {
        ensure!(names::is_dns_label(value), "{kind} needs the name of one namespace");
        Ok(value)
    };
    Ok(match kind {
        "secrets" => AnyProvider::new(Secrets::new(parse_namespace()?)),
        "cluster-api" => AnyProvider::new(ClusterApi::new(parse_namespace()?)),
        "cluster-profiles" => AnyProvider::new(ClusterProfiles::new(parse_namespace()?, well_known::FIELD_MANAGER)),
        "files" if !value.is_empty() => AnyProvider::new(Files::new([value])),
        "kind" => AnyProvider::new(Tool::Kind.starting_with(value)),
        "k3d" => AnyProvider::new(Tool::K3d.starting_with(value)),
        "kcp" => {
            let (slice, file) = value.split_once('@').context("expected kcp=SLICE@KUBECONFIG")?;
            let config = kubeconfig::read_merged(Some(file.as_ref()), None)?;
            let connection_config =
                ConnectionConfig::from_context(&config, config.current_context.as_deref().unwrap_or_default());
            AnyProvider::new(Kcp::new(connection_config?, slice))
        }
        _ => {
            bail!("expected secrets, cluster-api, cluster-profiles, files, kind, k3d or kcp, each with a value")
        }
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_named_namespaces_are_read() {
        for (argument, is_valid) in [
            ("secrets=fleet", true),
            ("kind=", true),
            ("secrets=", false),
            ("cluster-api=*", false),
            ("secrets", false),
            ("files=", false),
            ("other=x", false),
        ] {
            assert_eq!(super::parse_provider(argument).is_ok(), is_valid, "{argument}");
        }
    }
}
