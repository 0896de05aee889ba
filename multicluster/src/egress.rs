//! Restricts the hosts that a process connects to.
//!
//! Addresses come from stored objects, so a test environment needs a way to keep them off the surrounding network.

use std::net::IpAddr;

/// The environment variable with the comma-separated hosts that are allowed besides loopback. If it is unset or
/// contains `*`, every host is allowed.
pub const ALLOWED_HOSTS_VARIABLE: &str = "REGATTA_ALLOWED_HOSTS";

/// A host that [`ALLOWED_HOSTS_VARIABLE`] excludes.
#[derive(Debug, thiserror::Error)]
#[error("host {0} is not a loopback address and is not in {ALLOWED_HOSTS_VARIABLE}")]
pub struct HostNotAllowed(String);

/// Checks the host of a URL. Names are compared and never resolved, because a DNS query would itself leave the machine.
pub fn check_host(host: &str) -> Result<(), HostNotAllowed> {
    match std::env::var_os(ALLOWED_HOSTS_VARIABLE) {
        Some(allowed_hosts) if !is_allowed(host, &allowed_hosts.to_string_lossy()) => Err(HostNotAllowed(host.into())),
        _ => Ok(()),
    }
}

fn is_allowed(host: &str, allowed_hosts: &str) -> bool {
    let host = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    if host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()) {
        return true;
    }
    let mut entries = allowed_hosts.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    entries.any(|entry| entry == "*" || entry.eq_ignore_ascii_case(host))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_and_listed_hosts_are_allowed() {
        for host in ["127.0.0.1", "127.8.9.1", "[::1]", "localhost", "LocalHost"] {
            assert!(is_allowed(host, ""), "{host}");
        }
        for host in ["192.0.2.1", "0.0.0.0", "[::]", "[2001:db8::1]", "localhost.invalid", "127.0.0.1.invalid", ""] {
            assert!(!is_allowed(host, "") && !is_allowed(host, "192.0.2.10,invalid"), "{host}");
            assert!(is_allowed(host, "*"), "{host}");
        }
        for host in ["192.0.2.1", "[2001:db8::1]", "Member.invalid"] {
            assert!(is_allowed(host, "192.0.2.1, 2001:db8::1,member.invalid"), "{host}");
        }
    }
}
