//! `regatta kubeconfig`: prints a kubeconfig for a member, through the hub's proxy, or for the hub's admin.

use super::kubectl_proxy::redirect_kubeconfig;
use crate::{
    hub_options::{HubOptions, build_proxy_path},
    install::admin_kubeconfig,
    output,
};
use anyhow::Context;
use clap::Args;
use multicluster::kubeconfig;

#[derive(Args)]
pub struct KubeconfigOptions {
    /// The member's name on the hub
    #[arg(required_unless_present = "for_hub")]
    name: Option<String>,
    #[command(flatten)]
    admin: admin_kubeconfig::AdminOptions,
    #[command(flatten)]
    hub: HubOptions,
}

/// Prints the kubeconfig. That of a member contains the user's hub credentials, and no member credentials.
pub async fn run(KubeconfigOptions { name, admin, hub }: &KubeconfigOptions) -> anyhow::Result<()> {
    let name = match name {
        Some(name) if !admin.for_hub => name,
        _ => return admin_kubeconfig::print_kubeconfig(admin, hub).await,
    };
    let path = build_proxy_path(name);
    hub.connect()
        .await?
        .get(&format!("{path}/version"))
        .await
        .with_context(|| format!("cannot reach {name} through the hub"))?;
    let mut config =
        redirect_kubeconfig(kubeconfig::read_merged(hub.kubeconfig.as_deref(), hub.context.as_deref())?, &path)?;
    config.current_context = Some(name.clone());
    for entry in &mut config.clusters {
        entry.name.clone_from(name);
    }
    for entry in &mut config.contexts {
        entry.name.clone_from(name);
        if let Some(context) = &mut entry.context {
            context.cluster.clone_from(name);
        }
    }
    for entry in &mut config.auth_infos {
        if let Some(user) = &mut entry.auth_info {
            hub.apply_impersonation(user);
        }
    }
    output::Format::Yaml.print(&config)
}
