//! The proxy through which the hub reaches a member.
//!
//! The Cluster's spec holds the proxy's address, which is public. The Cluster's Secret holds the URL with its user and
//! password, and the headers. They are sent only to the address that they were stored for.

use base64::{Engine, prelude::BASE64_STANDARD};
use regatta_crds::{Labels, cluster::ClusterSpec};
use serde_json::{Value, json};

/// The Secret's key for the proxy's complete URL.
pub(crate) const URL_KEY: &str = "proxyURL";
/// The Secret's key for the proxy's headers, with one `Name: value` on each line.
pub(crate) const HEADERS_KEY: &str = "proxyHeader";

/// Has no `Debug`, since it may hold credentials. The default is no proxy.
#[derive(Clone, Default, PartialEq)]
pub struct Proxy {
    /// May include a user and a password. Empty for no proxy.
    pub url: String,
    /// Sent with CONNECT.
    pub headers: Labels,
}

impl Proxy {
    pub fn from_spec(spec: &ClusterSpec) -> Self {
        Self { url: spec.proxy_url.clone().unwrap_or_default(), headers: spec.proxy_header.clone() }
    }

    pub(crate) fn from_secret_values(url: &[u8], headers: &[u8]) -> Self {
        let mut proxy = Self { url: String::from_utf8_lossy(url).trim().into(), headers: Labels::new() };
        for line in String::from_utf8_lossy(headers).lines().filter(|line| !line.trim().is_empty()) {
            // A malformed line gets an empty name, which makes the connection fail with "a proxy header is not valid".
            let (name, value) = line.split_once(':').unwrap_or_default();
            proxy.headers.insert(name.trim().into(), value.trim().into());
        }
        proxy
    }

    /// Returns the URL without its user and password.
    pub fn get_address(&self) -> String {
        match (self.url.split_once("://"), self.url.rsplit_once('@')) {
            (Some((scheme, _)), Some((_, host))) => format!("{scheme}://{host}"),
            _ => self.url.clone(),
        }
    }

    /// Every header counts as a credential, since a proxy can use any name for one.
    pub fn has_credentials(&self) -> bool {
        self.url.contains('@') || !self.headers.is_empty()
    }

    /// Adds the credentials of `stored` if they are for this address. This proxy's own values take precedence.
    pub fn with_credentials_of(self, stored: &Self) -> Self {
        if self.url.is_empty() || self.get_address() != stored.get_address() {
            return self;
        }
        let mut headers = stored.headers.clone();
        headers.extend(self.headers);
        Self { url: if self.url.contains('@') { self.url } else { stored.url.clone() }, headers }
    }

    /// Returns a merge patch for a Cluster's spec that sets the address and removes any credentials.
    pub fn build_spec_patch(&self) -> Value {
        json!({"proxyURL": (!self.url.is_empty()).then(|| self.get_address()), "proxyHeader": null})
    }

    /// Returns a merge patch for the `data` of a Cluster's Secret that replaces the proxy's credentials.
    pub fn build_secret_patch(&self) -> Value {
        let lines: String = self.headers.iter().map(|(name, value)| format!("{name}: {value}\n")).collect();
        json!({
            URL_KEY: self.has_credentials().then(|| BASE64_STANDARD.encode(&self.url)),
            HEADERS_KEY: (!lines.is_empty()).then(|| BASE64_STANDARD.encode(lines)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_credentials_are_sent_only_to_their_own_proxy() {
        let stored = Proxy::from_secret_values(b"http://user:p%40ss@a:3128\n", b"X-Token: one:two\r\n");
        for (spec_url, expected_url, expected_header) in [
            ("http://a:3128", "http://user:p%40ss@a:3128", Some("one:two")),
            ("http://own:login@a:3128", "http://own:login@a:3128", Some("one:two")),
            ("http://b:3128", "http://b:3128", None),
            ("https://a:3128", "https://a:3128", None),
            ("", "", None),
        ] {
            let proxy = Proxy { url: spec_url.into(), headers: Labels::new() }.with_credentials_of(&stored);
            assert_eq!(
                (&*proxy.url, proxy.headers.get("X-Token").map(String::as_str)),
                (expected_url, expected_header)
            );
        }
        assert_eq!(stored.build_spec_patch(), json!({"proxyURL": "http://a:3128", "proxyHeader": null}));
    }
}
