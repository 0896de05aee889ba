//! The Secrets of a Helm release. One contains the root keys, which never change and which no pod mounts. Each
//! component has its own Secret, derived from those keys, with only the files that it needs.

use super::manifests;
use crate::pki::{self, CertificateKeyPair, FRONT_PROXY_USER, Subject};
use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use clap::Args;
use k8s_openapi::jiff::Timestamp;
use rcgen::KeyPair;
use regatta_crds::names;
use ring::{
    digest,
    rand::{SecureRandom, SystemRandom},
};
use serde_json::json;
use std::{collections::BTreeMap, net::IpAddr, time::Duration};

/// Label on each of these Secrets. Its value is `keys`, `admin`, or the name of the component.
pub const COMPONENT_LABEL: &str = "regatta.io/part";
/// Key in etcd's Secret for the member count with which it was bootstrapped.
pub const ETCD_MEMBERS_KEY: &str = "members";
/// Key in the admin's Secret for a DNS name that the hub's certificate always includes.
pub const SERVER_NAME_KEY: &str = "server-name";
/// Key in each component's Secret for the hash of its certificates' subjects and validity.
const SPEC_HASH_KEY: &str = "recipe";
const CA_NAMES: [&str; 3] = ["ca", "front-proxy-ca", "etcd-ca"];

pub type SecretData = BTreeMap<String, String>;

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct ReleaseOptions {
    /// The name prefix of the release's objects
    #[arg(long)]
    pub prefix: String,
    #[arg(long)]
    pub namespace: String,
    #[arg(long)]
    pub cluster_domain: String,
    /// An additional DNS name or IP address for the hub's certificate; may be repeated
    #[arg(long = "extra-name", value_parser = parse_host)]
    pub extra_names: Vec<String>,
    /// The number of etcd members; 0 for an external etcd
    #[arg(long)]
    pub etcd_members: u8,
    #[arg(long, value_parser = parse_validity)]
    pub validity: Duration,
}

fn parse_host(value: &str) -> anyhow::Result<String> {
    let is_host =
        value.parse::<IpAddr>().is_ok() || names::is_dns_subdomain(value.to_lowercase().trim_start_matches("*."));
    anyhow::ensure!(is_host, "write a DNS name or an IP address, with no scheme or port");
    Ok(value.to_lowercase())
}

fn parse_validity(value: &str) -> anyhow::Result<Duration> {
    let validity = humantime::parse_duration(value)?;
    let valid_range = Duration::from_mins(20)..=Duration::from_hours(100 * 366 * 24);
    anyhow::ensure!(valid_range.contains(&validity), "it must be from 20 minutes to 100 years");
    Ok(validity)
}

pub fn generate_keys() -> anyhow::Result<SecretData> {
    let mut keys = SecretData::new();
    let mut encryption_key = [0; 32];
    for name in CA_NAMES {
        let CertificateKeyPair { certificate, key } = CertificateKeyPair::generate_ca(&format!("regatta-{name}"))?;
        keys.extend([(format!("{name}.crt"), certificate), (format!("{name}.key"), key)]);
    }
    SystemRandom::new().fill(&mut encryption_key).ok().context("the system's random number generator failed")?;
    keys.insert("encryption.key".into(), BASE64_STANDARD.encode(encryption_key));
    keys.insert("service-account.key".into(), crate::pki::generate_key()?.serialize_pem());
    Ok(keys)
}

fn get_entry<'a>(keys: &'a SecretData, name: &str) -> anyhow::Result<&'a String> {
    keys.get(name).with_context(|| format!("the keys lack {name}"))
}

/// The desired content of one component's Secret.
pub struct SecretSpec {
    pub component: &'static str,
    files: SecretData,
    /// The file stem, CA name and subject of each certificate.
    certificates: Vec<(&'static str, &'static str, Subject)>,
    validity: Duration,
}

impl ReleaseOptions {
    pub fn build_secret_specs(&self, keys: &SecretData) -> anyhow::Result<Vec<SecretSpec>> {
        let Self { prefix, namespace, cluster_domain, .. } = self;
        let service_host = |name: &str| format!("{prefix}-{name}.{namespace}.svc");
        let list_dns_names = |name: &str| {
            [
                format!("{prefix}-{name}"),
                format!("{prefix}-{name}.{namespace}"),
                service_host(name),
                format!("{}.{cluster_domain}", service_host(name)),
            ]
        };
        let client = json!({"client-certificate": "client.crt", "client-key": "client.key"});
        let hub = json!({"server": format!("https://{}:5443", service_host("kube-apiserver")), "certificate-authority": "ca.crt"});
        let secretbox =
            json!({"secretbox": {"keys": [{"name": "first", "secret": get_entry(keys, "encryption.key")?}]}});
        let encryption = json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": [{"resources": ["secrets"], "providers": [secretbox, {"identity": {}}]}],
        });
        let mut files = keys.clone();
        files.extend([
            ("kubeconfig".into(), pki::build_kubeconfig(&[("hub", hub, client)])?),
            ("encryption.json".into(), encryption.to_string()),
            (
                "service-account.pub".into(),
                KeyPair::from_pem(get_entry(keys, "service-account.key")?)?.public_key_pem(),
            ),
            (ETCD_MEMBERS_KEY.into(), self.etcd_members.to_string()),
            (SERVER_NAME_KEY.into(), service_host("kube-apiserver")),
        ]);
        let build_spec = |component, names: &[&str], certificates| {
            let files = names
                .iter()
                .map(|name| Ok(((*name).to_owned(), get_entry(&files, name)?.clone())))
                .collect::<anyhow::Result<_>>()?;
            anyhow::Ok(SecretSpec { component, files, certificates, validity: self.validity })
        };
        let etcd_names =
            (0..self.etcd_members).map(|ordinal| format!("{prefix}-etcd-{ordinal}.{}", service_host("etcd")));
        let hub_names = list_dns_names("kube-apiserver").into_iter().chain(self.extra_names.clone());
        let apiserver_names = [service_host("apiserver"), manifests::get_service_host()];
        let client_certificate = |subject| ("client", "ca", subject);
        [
            build_spec(
                "etcd",
                &["etcd-ca.crt", ETCD_MEMBERS_KEY],
                vec![("tls", "etcd-ca", Subject::server("etcd", etcd_names))],
            ),
            build_spec(
                "kube-apiserver",
                &[
                    "ca.crt",
                    "front-proxy-ca.crt",
                    "etcd-ca.crt",
                    "service-account.key",
                    "service-account.pub",
                    "encryption.json",
                ],
                vec![
                    ("tls", "ca", Subject::server("kube-apiserver", hub_names)),
                    ("front-proxy", "front-proxy-ca", Subject::client(FRONT_PROXY_USER)),
                    ("etcd-client", "etcd-ca", Subject::client("kube-apiserver")),
                ],
            ),
            build_spec(
                "kube-controller-manager",
                &["ca.crt", "kubeconfig", "service-account.key"],
                vec![client_certificate(Subject::admin("system:kube-controller-manager"))],
            ),
            build_spec(
                "apiserver",
                &["ca.crt", "kubeconfig"],
                vec![
                    ("tls", "ca", Subject::server("regatta-apiserver-server", apiserver_names)),
                    client_certificate(Subject::client(regatta_apiserver::USER)),
                ],
            ),
            build_spec(
                "controller-manager",
                &["ca.crt", "kubeconfig"],
                vec![client_certificate(Subject::client(regatta_controller_manager::USER))],
            ),
            build_spec(
                "admin",
                &["ca.crt", "kubeconfig", SERVER_NAME_KEY],
                vec![client_certificate(Subject::admin("admin"))],
            ),
        ]
        .into_iter()
        .collect()
    }
}

impl SecretSpec {
    fn compute_hash(&self) -> String {
        hex::encode(digest::digest(&digest::SHA256, json!([self.certificates, self.validity]).to_string().as_bytes()))
    }

    /// Returns true if `existing` was generated from this spec, and its certificates have over half their validity
    /// left.
    pub fn is_satisfied_by(&self, existing: &SecretData, now: Timestamp) -> bool {
        let has_enough_validity = |name: &str| {
            let certificate = pem::parse(existing.get(&format!("{name}.crt"))?).ok()?;
            let expires_at = regatta_members::expiry::get_certificate_expiry(certificate.contents())?;
            Some(
                existing.contains_key(&format!("{name}.key"))
                    && expires_at > now.checked_add(self.validity / 2).ok()?,
            )
        };
        existing.get(SPEC_HASH_KEY) == Some(&self.compute_hash())
            && self.files.iter().all(|(name, content)| existing.get(name) == Some(content))
            && self.certificates.iter().all(|(name, ..)| has_enough_validity(name) == Some(true))
    }

    pub fn generate_data(&self, keys: &SecretData, now: Timestamp) -> anyhow::Result<SecretData> {
        let mut data = self.files.clone();
        data.insert(SPEC_HASH_KEY.into(), self.compute_hash());
        for (name, ca_name, subject) in &self.certificates {
            let certificate = get_entry(keys, &format!("{ca_name}.crt"))?.clone();
            let key = get_entry(keys, &format!("{ca_name}.key"))?.clone();
            let issued = CertificateKeyPair { certificate, key }.issue(subject, Some((now, self.validity)))?;
            data.extend([(format!("{name}.crt"), issued.certificate), (format!("{name}.key"), issued.key)]);
        }
        Ok(data)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_hours(24);

    fn build_release() -> ReleaseOptions {
        let [prefix, namespace, cluster_domain] = ["regatta", "fleet", "cluster.local"].map(String::from);
        ReleaseOptions { prefix, namespace, cluster_domain, extra_names: vec![], etcd_members: 3, validity: 100 * DAY }
    }

    #[test]
    fn only_expiring_or_changed_secrets_are_regenerated() {
        let keys = generate_keys().unwrap();
        let start = Timestamp::from_second(1_800_000_000).unwrap();
        let generated: Vec<_> = build_release()
            .build_secret_specs(&keys)
            .unwrap()
            .iter()
            .map(|spec| spec.generate_data(&keys, start).unwrap())
            .collect();
        let list_outdated = |release: ReleaseOptions, keys: &SecretData, days: u32| {
            let specs = release.build_secret_specs(keys).unwrap().into_iter().zip(&generated);
            specs
                .filter(|(spec, existing)| !spec.is_satisfied_by(existing, start + days * DAY))
                .map(|(spec, _)| spec.component)
                .collect::<Vec<_>>()
        };
        assert_eq!(list_outdated(build_release(), &keys, 49), [""; 0]);
        assert_eq!(list_outdated(build_release(), &keys, 50).len(), 6);
        assert_eq!(
            list_outdated(ReleaseOptions { extra_names: vec!["hub.example".into()], ..build_release() }, &keys, 0),
            ["kube-apiserver"]
        );
        assert_eq!(list_outdated(ReleaseOptions { validity: 10 * DAY, ..build_release() }, &keys, 0).len(), 6);
        assert_eq!(list_outdated(build_release(), &generate_keys().unwrap(), 0).len(), 6);
        for ca_name in CA_NAMES {
            assert!(
                generated
                    .iter()
                    .flat_map(SecretData::values)
                    .all(|content| *content != keys[&format!("{ca_name}.key")])
            );
        }
    }

    #[test]
    fn stored_formats_of_a_release_are_read() {
        let fixture = include_str!("../../../e2e/fixtures/format-1/release-secrets.json");
        let secrets: [k8s_openapi::api::core::v1::Secret; 2] = serde_json::from_str(fixture).unwrap();
        let [keys, etcd] = secrets.each_ref().map(crate::install::renew_certificates::decode_secret_data);
        let written_at = secrets[1].metadata.creation_timestamp.as_ref().unwrap().0;
        let release = ReleaseOptions { namespace: "default".into(), validity: 365 * DAY, ..build_release() };
        let specs = release.build_secret_specs(&keys).unwrap();
        for spec in &specs {
            spec.generate_data(&keys, written_at).unwrap();
        }
        assert_eq!(secrets[0].metadata.labels.as_ref().unwrap()[COMPONENT_LABEL], "keys");
        assert_eq!(etcd[ETCD_MEMBERS_KEY], "3");
        assert!(specs.iter().any(|spec| spec.component == "etcd" && spec.is_satisfied_by(&etcd, written_at)));
    }

    #[test]
    fn parse_host_accepts_only_dns_names_and_ip_addresses() {
        assert!(["Hub.example", "*.example", "10.0.0.1", "::1"].iter().all(|name| parse_host(name).is_ok()));
        assert!(["https://hub", "hub:443", "", "a b"].iter().all(|name| parse_host(name).is_err()));
    }
}
