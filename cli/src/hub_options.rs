//! The flags that select the hub and the user to impersonate.

use anyhow::Context;
use clap::Args;
use kube::{Config, config::AuthInfo};
use multicluster::{
    client, kubeconfig,
    rest::{RestClient, percent_encode},
};
use std::{path::PathBuf, time::Duration};

#[derive(Args, Default)]
#[command(about = None, long_about = None)]
pub struct HubOptions {
    /// The hub's kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The hub's context in the kubeconfig [default: the current context]
    #[arg(long, visible_alias = "karmada-context", value_name = "NAME")]
    pub context: Option<String>,
    /// The user to impersonate on the hub
    #[arg(long = "as", visible_alias = "karmada-as", value_name = "USER")]
    pub as_user: Option<String>,
    /// With --as: a group to impersonate; may be repeated
    #[arg(long, visible_alias = "karmada-as-group", value_name = "GROUP", requires = "as_user")]
    pub as_group: Vec<String>,
    /// With --as: the UID to impersonate
    #[arg(long, visible_alias = "karmada-as-uid", value_name = "UID", requires = "as_user")]
    pub as_uid: Option<String>,
}

pub fn connect(config: &Config) -> kube::Result<RestClient> {
    RestClient::connect(config, client::Options { timeout: Duration::from_secs(15), fence: None })
}

impl HubOptions {
    pub async fn connect(&self) -> anyhow::Result<RestClient> {
        connect(&self.load_config().await?).context("the hub's kubeconfig")
    }

    pub async fn load_config(&self) -> anyhow::Result<Config> {
        let mut config = kubeconfig::from_files(self.kubeconfig.as_deref(), self.context.as_deref())
            .await
            .context("the hub")?
            .config;
        self.apply_impersonation(&mut config.auth_info);
        Ok(config)
    }

    pub fn apply_impersonation(&self, auth: &mut AuthInfo) {
        if let Some(user) = &self.as_user {
            auth.impersonate = Some(user.clone());
            auth.impersonate_uid = self.as_uid.clone();
            auth.impersonate_groups = Some(self.as_group.clone());
        }
    }
}

/// Returns the path under which the hub proxies the API of `cluster`, or of all members for `*`.
pub fn build_proxy_path(cluster: &str) -> String {
    let name = if cluster == "*" { cluster.into() } else { percent_encode(cluster).to_string() };
    format!("/apis/cluster.karmada.io/v1alpha1/clusters/{name}/proxy")
}
