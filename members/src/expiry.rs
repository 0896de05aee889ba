//! The expiry times of tokens and certificates.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use k8s_openapi::jiff::Timestamp;
use kube::Config;
use secrecy::ExposeSecret;
use serde_json::Value;

/// Returns the `notAfter` time of the certificate `der`.
pub fn get_certificate_expiry(der: &[u8]) -> Option<Timestamp> {
    Timestamp::from_second(x509_parser::parse_x509_certificate(der).ok()?.1.validity().not_after.timestamp()).ok()
}

fn get_token_expiry(token: &str) -> Option<Timestamp> {
    let claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    Timestamp::from_second(claims["exp"].as_i64()?).ok()
}

/// Returns the expiry times of the components `token`, `client-certificate` and `authority`, omitting those that have
/// none. With several CA certificates, the latest expiry is used.
pub fn list_expiries(config: &Config) -> Vec<(&'static str, Timestamp)> {
    let auth = &config.auth_info;
    let embedded = auth.client_certificate_data.as_ref().map(|data| base64::prelude::BASE64_STANDARD.decode(data).ok());
    let chain = embedded.unwrap_or_else(|| std::fs::read(auth.client_certificate.as_ref()?).ok());
    let leaf_certificate =
        chain.and_then(|pem| x509_parser::pem::parse_x509_pem(&pem).ok().map(|(_, first)| first.contents));
    let components = [
        ("token", auth.token.as_ref().and_then(|token| get_token_expiry(token.expose_secret()))),
        ("client-certificate", leaf_certificate.and_then(|der| get_certificate_expiry(&der))),
        ("authority", config.root_cert.iter().flatten().filter_map(|der| get_certificate_expiry(der)).max()),
    ];
    components.into_iter().filter_map(|(component, expiry)| Some((component, expiry?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_token_with_a_valid_exp_claim_expires() {
        let token = |claims: &str| format!("head.{}.signature", BASE64_URL_SAFE_NO_PAD.encode(claims));
        assert_eq!(get_token_expiry(&token(r#"{"exp": 1800000000}"#)), Timestamp::from_second(1_800_000_000).ok());
        for token_without_expiry in
            [token(r#"{"sub": "a"}"#), token(r#"{"exp": 1e99}"#), token("["), "opaque".into(), "a.!.c".into()]
        {
            assert_eq!(get_token_expiry(&token_without_expiry), None, "{token_without_expiry}");
        }
    }
}
