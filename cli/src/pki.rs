//! Generates certificates and kubeconfigs for the sandbox and the Helm chart.

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde_json::{Value, json};
use std::time::Duration;

pub const FRONT_PROXY_USER: &str = "front-proxy-client";
pub const ADMIN_GROUP: &str = "system:masters";
pub const LOOPBACK_HOSTS: [&str; 2] = ["127.0.0.1", "localhost"];
/// Certificates are backdated by this much, in case another machine's clock is behind.
const MAX_CLOCK_SKEW: Duration = Duration::from_hours(1);

/// A certificate and its private key, both PEM-encoded.
pub struct CertificateKeyPair {
    pub certificate: String,
    pub key: String,
}

/// The subject of a client certificate. If `hosts` is not empty, it is also a serving certificate.
#[derive(Clone, Default, serde::Serialize)]
pub struct Subject {
    pub user: String,
    pub group: Option<&'static str>,
    pub hosts: Vec<String>,
}

impl Subject {
    pub fn client(user: &str) -> Self {
        Self { user: user.into(), ..Self::default() }
    }

    pub fn admin(user: &str) -> Self {
        Self { group: Some(ADMIN_GROUP), ..Self::client(user) }
    }

    /// A subject for `hosts` and [`LOOPBACK_HOSTS`].
    pub fn server(user: &str, hosts: impl IntoIterator<Item = impl ToString>) -> Self {
        let hosts = LOOPBACK_HOSTS.map(str::to_owned).into_iter().chain(hosts.into_iter().map(|host| host.to_string()));
        Self { hosts: hosts.collect(), ..Self::client(user) }
    }

    fn build_params(&self) -> anyhow::Result<CertificateParams> {
        let mut params = CertificateParams::new(self.hosts.clone())?;
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, &self.user);
        if let Some(group) = self.group {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        Ok(params)
    }
}

/// Generates a P-256 key. kube-apiserver verifies the client certificate of every request, which takes several times
/// as long with rcgen's default, P-384.
pub fn generate_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

impl CertificateKeyPair {
    /// Generates a CA that does not expire, because etcd and users' kubeconfigs would not pick up a renewed one.
    pub fn generate_ca(name: &str) -> anyhow::Result<Self> {
        let key = generate_key()?;
        let mut params = Subject::client(name).build_params()?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// Issues a certificate from this CA. `validity_period` is its start and duration; with `None` it does not expire.
    pub fn issue(&self, subject: &Subject, validity_period: Option<(Timestamp, Duration)>) -> anyhow::Result<Self> {
        let mut params = subject.build_params()?;
        let key = generate_key()?;
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if !subject.hosts.is_empty() {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        if let Some((start, validity)) = validity_period {
            let start = rcgen::date_time_ymd(1970, 1, 1) + start.as_duration().unsigned_abs();
            params.not_before = start - MAX_CLOCK_SKEW;
            params.not_after = start + validity;
        }
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)?;
        Ok(Self { certificate: params.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
    }
}

pub fn encode_pem(der: &[u8]) -> String {
    pem::encode_config(
        &pem::Pem::new("CERTIFICATE", der),
        pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
    )
}

/// Returns the certificates in the PEM `text`. Private keys are dropped, so that they are never stored.
pub fn extract_certificates(text: &str) -> anyhow::Result<String> {
    let mut blocks = pem::parse_many(text).context("it is not valid PEM")?;
    blocks.retain(|block| block.tag() == "CERTIFICATE");
    ensure!(!blocks.is_empty(), "it contains no PEM certificate");
    let is_valid = |block: &pem::Pem| regatta_members::expiry::get_certificate_expiry(block.contents()).is_some();
    ensure!(blocks.iter().all(is_valid), "a certificate in it is malformed");
    Ok(blocks.iter().map(|block| encode_pem(block.contents())).collect())
}

/// Returns a kubeconfig's `cluster` and `user` entries, with the certificates and the key embedded.
pub fn build_kubeconfig_entries(server: &str, ca_certificate: &str, client: &CertificateKeyPair) -> (Value, Value) {
    let [ca_certificate, certificate, key] =
        [ca_certificate, &client.certificate, &client.key].map(|pem| BASE64_STANDARD.encode(pem));
    (
        json!({"server": server, "certificate-authority-data": ca_certificate}),
        json!({"client-certificate-data": certificate, "client-key-data": key}),
    )
}

/// Builds a kubeconfig with a context for each `(name, cluster, user)`. The first is the current context.
pub fn build_kubeconfig(contexts: &[(&str, Value, Value)]) -> anyhow::Result<String> {
    let map_contexts =
        |build_entry: fn(&(&str, Value, Value)) -> Value| contexts.iter().map(build_entry).collect::<Value>();
    crate::format_yaml(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": map_contexts(|(name, cluster, _)| json!({"name": name, "cluster": cluster})),
        "users": map_contexts(|(name, _, user)| json!({"name": name, "user": user})),
        "contexts": map_contexts(|(name, ..)| json!({"name": name, "context": {"cluster": name, "user": name}})),
        "current-context": contexts.first().map(|(name, ..)| name),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extract_certificates_drops_keys_and_normalizes_line_endings() {
        let CertificateKeyPair { certificate, key } = CertificateKeyPair::generate_ca("ca").unwrap();
        assert_eq!(
            extract_certificates(&format!("subject=ca\n{key}{certificate}").replace('\n', "\r\n")).unwrap(),
            certificate
        );
        for (text, expected_error) in
            [(key, "no PEM certificate"), (String::new(), "no PEM certificate"), (encode_pem(b"junk"), "malformed")]
        {
            assert!(extract_certificates(&text).unwrap_err().to_string().contains(expected_error));
        }
    }
}
