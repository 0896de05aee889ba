//! Front-proxy authentication. A request's user headers are trusted only if its client certificate is signed by the CA
//! that the hub publishes for its aggregator, and has one of the allowed common names.

use crate::tls::{ClientChain, build_crypto_provider};
use http::HeaderMap;
use k8s_openapi::api::{authentication::v1::UserInfo, core::v1::ConfigMap};
use multicluster::{
    cache::{Cache, Source},
    connection::Connection,
    rest::{ApiType, ObjectName},
};
use percent_encoding::percent_decode_str;
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, UnixTime, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};
use std::{collections::BTreeMap, sync::Arc};

const SETTINGS_CONFIG_MAP: (&str, &str) = ("kube-system", "extension-apiserver-authentication");

pub struct FrontProxy(Cache<RequestHeaderConfig>);

struct RequestHeaderConfig {
    /// `None` if the hub publishes no usable CA, in which case no request is authenticated.
    verifier: Option<Arc<dyn ClientCertVerifier>>,
    /// The accepted common names. An empty list accepts any.
    allowed_names: Vec<String>,
    user_headers: Vec<String>,
    uid_headers: Vec<String>,
    group_headers: Vec<String>,
    extra_prefixes: Vec<String>,
}

impl Default for FrontProxy {
    fn default() -> Self {
        Self(Cache::new(
            |json, _| RequestHeaderConfig::parse(&serde_json::from_str::<ConfigMap>(json)?.data.unwrap_or_default()),
            |_| {},
        ))
    }
}

impl FrontProxy {
    pub async fn run_watch(&self, hub: &Connection) {
        let (namespace, name) = SETTINGS_CONFIG_MAP;
        self.0.run_watch(hub, &Source::single_object(ApiType::of::<ConfigMap>(), namespace, name)).await;
    }

    fn get_config(&self) -> Option<Arc<RequestHeaderConfig>> {
        self.0.get(&ObjectName::new(SETTINGS_CONFIG_MAP.0, SETTINGS_CONFIG_MAP.1))
    }

    pub fn has_client_ca(&self) -> bool {
        self.get_config().is_some_and(|config| config.verifier.is_some())
    }

    pub fn authenticate(&self, chain: &ClientChain, headers: &HeaderMap) -> Option<UserInfo> {
        self.get_config()?.authenticate(&chain.0, headers)
    }
}

impl RequestHeaderConfig {
    fn parse(data: &BTreeMap<String, String>) -> serde_json::Result<Self> {
        let parse_list = |key: &str| {
            data.get(&format!("requestheader-{key}")).map_or(Ok(Vec::new()), |json| serde_json::from_str(json))
        };
        let pem = data.get("requestheader-client-ca-file").map_or(&[][..], |pem| pem.as_bytes());
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
        Ok(Self {
            verifier: WebPkiClientVerifier::builder_with_provider(Arc::new(roots), build_crypto_provider())
                .build()
                .ok(),
            allowed_names: parse_list("allowed-names")?,
            user_headers: parse_list("username-headers")?,
            uid_headers: parse_list("uid-headers")?,
            group_headers: parse_list("group-headers")?,
            extra_prefixes: parse_list("extra-headers-prefix")?,
        })
    }

    fn authenticate(&self, chain: &[CertificateDer], headers: &HeaderMap) -> Option<UserInfo> {
        let (leaf, intermediates) = chain.split_first()?;
        self.verifier.as_ref()?.verify_client_cert(leaf, intermediates, UnixTime::now()).ok()?;
        let (_, certificate) = x509_parser::parse_x509_certificate(leaf).ok()?;
        let common_name =
            certificate.subject().iter_common_name().last().and_then(|common_name| common_name.as_str().ok());
        if !self.allowed_names.is_empty()
            && !self.allowed_names.iter().any(|allowed| Some(allowed.as_str()) == common_name)
        {
            return None;
        }
        let to_string = |value: &http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let get_values = |names: &[String]| -> Vec<_> {
            names
                .iter()
                .flat_map(|name| headers.get_all(name))
                .map(to_string)
                .filter(|value| !value.is_empty())
                .collect()
        };
        let mut extra = BTreeMap::<String, Vec<String>>::new();
        for (header, value) in headers {
            if let Some(key) =
                self.extra_prefixes.iter().find_map(|prefix| header.as_str().strip_prefix(&prefix.to_lowercase()))
            {
                let key = percent_decode_str(key).decode_utf8_lossy().into_owned();
                extra.entry(key).or_default().push(to_string(value));
            }
        }
        // The aggregator's own OpenAPI requests have no group header.
        let mut groups: Vec<String> = get_values(&self.group_headers);
        if !groups.iter().any(|group| group == "system:authenticated" || group == "system:unauthenticated") {
            groups.push("system:authenticated".into());
        }
        Some(UserInfo {
            username: Some(get_values(&self.user_headers).into_iter().next()?),
            uid: get_values(&self.uid_headers).into_iter().next(),
            groups: Some(groups),
            extra: Some(extra),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

    fn create_ca() -> CertifiedIssuer<'static, KeyPair> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    }

    fn issue_chain(name: &str, issuer: &CertifiedIssuer<'static, KeyPair>) -> Vec<CertificateDer<'static>> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        vec![params.signed_by(&KeyPair::generate().unwrap(), issuer).unwrap().der().clone()]
    }

    #[test]
    fn authenticates_only_published_ca_and_allowed_names() {
        let trusted = create_ca();
        let other = create_ca();
        let published = [
            ("client-ca-file", trusted.pem().as_str()),
            ("allowed-names", r#"["aggregator"]"#),
            ("username-headers", r#"["X-Remote-User"]"#),
            ("group-headers", r#"["X-Remote-Group"]"#),
            ("extra-headers-prefix", r#"["X-Remote-Extra-"]"#),
        ]
        .map(|(key, value)| (format!("requestheader-{key}"), value.to_owned()));
        let config = RequestHeaderConfig::parse(&published.into()).unwrap();
        let headers =
            [("x-remote-user", "ci"), ("x-remote-group", "a"), ("x-remote-group", "b"), ("x-remote-extra-c%2fd", "e")];
        let headers: HeaderMap =
            headers.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();

        let user = config.authenticate(&issue_chain("aggregator", &trusted), &headers).unwrap();
        assert_eq!(
            serde_json::json!(user),
            serde_json::json!({"username": "ci", "groups": ["a", "b", "system:authenticated"], "extra": {"c/d": ["e"]}})
        );
        for untrusted in [vec![], issue_chain("someone", &trusted), issue_chain("aggregator", &other)] {
            assert_eq!(config.authenticate(&untrusted, &headers), None);
        }
        assert_eq!(config.authenticate(&issue_chain("aggregator", &trusted), &HeaderMap::new()), None);
        assert_eq!(
            RequestHeaderConfig::parse(&BTreeMap::new())
                .unwrap()
                .authenticate(&issue_chain("aggregator", &trusted), &headers),
            None
        );
    }
}
