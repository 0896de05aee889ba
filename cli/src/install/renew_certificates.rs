//! Creates and renews the Secrets of a Helm release in its host cluster. The chart runs this before each change to the
//! release, and daily.

pub use super::secrets::ReleaseOptions;
use super::secrets::{self, COMPONENT_LABEL, ETCD_MEMBERS_KEY, SecretData};
use anyhow::{Context, ensure};
use k8s_openapi::{ByteString, api::core::v1::Secret, jiff::Timestamp};
use kube::ResourceExt;
use multicluster::{
    process,
    rest::{ApiType, RestClient, build_path},
};

pub fn decode_secret_data(secret: &Secret) -> SecretData {
    secret
        .data
        .iter()
        .flatten()
        .map(|(name, content)| (name.clone(), String::from_utf8_lossy(&content.0).into_owned()))
        .collect()
}

struct SecretStore<'a> {
    host: RestClient,
    release: &'a ReleaseOptions,
}

impl SecretStore<'_> {
    fn get_secret_name(&self, component: &str) -> String {
        format!("{}-{component}", self.release.prefix)
    }

    async fn read_secret(&self, component: &str) -> anyhow::Result<Option<Secret>> {
        let name = self.get_secret_name(component);
        let existing: Option<Secret> = self.host.get_opt(&build_path::<Secret>(&self.release.namespace, &name)).await?;
        let is_managed = existing
            .as_ref()
            .is_none_or(|secret| secret.labels().get(COMPONENT_LABEL).is_some_and(|label| label == component));
        ensure!(is_managed, "there is an unrelated Secret {name}; choose another release name");
        Ok(existing)
    }

    /// Creates or replaces the Secret of `component`. Fails with a conflict if it was modified after `existing` was
    /// read.
    async fn write_secret(&self, component: &str, existing: Option<Secret>, data: &SecretData) -> anyhow::Result<()> {
        let name = self.get_secret_name(component);
        let namespace = &self.release.namespace;
        let is_new = existing.is_none();
        let mut secret = existing.unwrap_or_default();
        secret.metadata.name = Some(name.clone());
        secret.labels_mut().insert(COMPONENT_LABEL.into(), component.into());
        secret.immutable = (component == "keys").then_some(true);
        secret.data =
            Some(data.iter().map(|(name, content)| (name.clone(), ByteString(content.clone().into()))).collect());
        let write_result = if is_new {
            self.host.create(&ApiType::of::<Secret>().collection_path(namespace), &secret).await
        } else {
            self.host.replace(&build_path::<Secret>(namespace, &name), &secret).await
        };
        write_result.with_context(|| format!("cannot write Secret {name}"))?;
        println!("wrote Secret {name}");
        Ok(())
    }

    async fn get_or_create_keys(&self) -> anyhow::Result<SecretData> {
        if let Some(existing) = self.read_secret("keys").await? {
            return Ok(decode_secret_data(&existing));
        }
        ensure!(
            self.read_secret("kube-apiserver").await?.is_none(),
            "Secret {} is missing, and new keys would make the hub's Secrets unreadable; restore it from a backup",
            self.get_secret_name("keys")
        );
        let keys = secrets::generate_keys()?;
        self.write_secret("keys", None, &keys).await?;
        Ok(keys)
    }
}

pub async fn run(release: &ReleaseOptions) -> anyhow::Result<()> {
    let store = SecretStore { host: crate::hub_options::connect(&process::load_local_config(None).await?)?, release };
    // Additional etcd members would bootstrap a second, empty cluster, and fewer members would have no quorum.
    if let Some(member_count) =
        store.read_secret("etcd").await?.and_then(|existing| decode_secret_data(&existing).remove(ETCD_MEMBERS_KEY))
    {
        ensure!(
            member_count == release.etcd_members.to_string(),
            "etcd was installed with {member_count} members (0 is an external one), and that cannot change in place; back the hub up, and restore it as a new release"
        );
    }
    let keys = store.get_or_create_keys().await?;
    let now = Timestamp::now();
    for spec in release.build_secret_specs(&keys)? {
        let existing = store.read_secret(spec.component).await?;
        if !existing.as_ref().is_some_and(|existing| spec.is_satisfied_by(&decode_secret_data(existing), now)) {
            store.write_secret(spec.component, existing, &spec.generate_data(&keys, now)?).await?;
        }
    }
    Ok(())
}
