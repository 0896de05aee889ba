//! The names of the objects that Regatta creates, and Kubernetes name validation.

use ring::digest;

pub const SYSTEM_NAMESPACE: &str = "karmada-system";
pub const CLUSTER_NAMESPACE: &str = "karmada-cluster";
/// A Secret in the system namespace. While it exists, a migration from Karmada is incomplete and no controller acts.
pub const MIGRATION_SECRET: &str = "regatta-migration";
const EXECUTION_PREFIX: &str = "karmada-es-";

/// Returns the name of the hub namespace for the objects that belong to `cluster`.
pub fn format_execution_namespace(cluster: &str) -> String {
    format!("{EXECUTION_PREFIX}{cluster}")
}

/// Returns the cluster name in `namespace`, if it is an execution namespace.
pub fn parse_execution_namespace(namespace: &str) -> Option<&str> {
    namespace.strip_prefix(EXECUTION_PREFIX)
}

/// Returns true if `namespace` is reserved for the control plane.
pub fn is_reserved_namespace(namespace: &str) -> bool {
    [SYSTEM_NAMESPACE, CLUSTER_NAMESPACE].contains(&namespace) || namespace.starts_with(EXECUTION_PREFIX)
}

/// Returns the Karmada-compatible binding name, if it is a valid DNS subdomain.
pub fn format_plain_binding_name(kind: &str, name: &str) -> Option<String> {
    let plain = format!("{name}-{kind}").to_lowercase().replace(':', ".");
    is_dns_subdomain(&plain).then_some(plain)
}

/// Returns a valid object name for any template. Distinct inputs yield distinct names; `attempt` selects an
/// alternative.
pub fn format_hashed_name(group: &str, kind: &str, name: &str, attempt: usize) -> String {
    let readable: String = format!("{name}-{kind}")
        .chars()
        .map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' })
        .take(200)
        .collect();
    let hash = digest::digest(&digest::SHA256, format!("{group}/{kind}/{name}/{attempt}").as_bytes());
    format!("{readable}-{}", hex::encode(&hash.as_ref()[..8])).trim_start_matches('-').to_owned()
}

/// Returns the name of a template's Work, which is the same in every execution namespace.
pub fn format_work_name(kind: &str, namespace: &str, name: &str) -> String {
    let name = name.replace(':', ".").to_lowercase();
    let scope = if namespace.is_empty() { String::new() } else { format!("{namespace}-") };
    format!("{name}-{}", compute_short_hash(&format!("{scope}{name}-{kind}").to_lowercase()))
}

/// Returns the key of the label on a dependency's binding whose value is the ID of the dependent `binding`.
pub fn format_depended_by_label(namespace: &str, binding: &str) -> String {
    format!("{}{}", crate::well_known::DEPENDED_BY, compute_short_hash(&format!("{namespace}/{binding}")))
}

fn compute_short_hash(input: &str) -> String {
    let digits = hash_fnv1a(input.as_bytes()).to_string();
    digits.bytes().map(|digit| char::from(b"456789bcdf"[usize::from(digit - b'0')])).collect()
}

pub fn hash_fnv1a(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193))
}

fn is_token(input: &str, is_edge_byte: fn(u8) -> bool, inner_bytes: &[u8]) -> bool {
    let bytes = input.as_bytes();
    bytes.first().is_some_and(|b| is_edge_byte(*b))
        && bytes.last().is_some_and(|b| is_edge_byte(*b))
        && bytes.iter().all(|b| is_edge_byte(*b) || inner_bytes.contains(b))
}

fn is_dns_token(input: &str) -> bool {
    is_token(input, |b| b.is_ascii_lowercase() || b.is_ascii_digit(), b"-")
}

pub fn is_dns_label(input: &str) -> bool {
    input.len() <= 63 && is_dns_token(input)
}

pub fn is_dns_subdomain(input: &str) -> bool {
    input.len() <= 253 && input.split('.').all(is_dns_token)
}

pub fn is_label_value(input: &str) -> bool {
    input.is_empty() || (input.len() <= 63 && is_token(input, |b| b.is_ascii_alphanumeric(), b"-_."))
}

pub fn is_label_key(input: &str) -> bool {
    let (prefix, name) = input.split_once('/').map_or((None, input), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_dns_subdomain) && !name.is_empty() && is_label_value(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn work_names_match_karmada() {
        assert_eq!(format_work_name("Deployment", "default", "nginx"), "nginx-687f7fb96f");
    }

    #[test]
    fn plain_binding_name_is_used_only_if_valid() {
        let long = "a".repeat(253);
        for (kind, name, expected) in [
            ("Deployment", "nginx", Some("nginx-deployment")),
            ("Role", "system:Reader", Some("system.reader-role")),
            ("Role", "team::reader", None),
            ("Role", "two words", None),
            ("ConfigMap", long.as_str(), None),
        ] {
            assert_eq!(format_plain_binding_name(kind, name).as_deref(), expected, "{name}");
        }
    }

    #[test]
    fn label_key_rules_match_kubernetes() {
        for key in ["app", "a.b/C_d", "A"] {
            assert!(is_label_key(key), "{key}");
        }
        for key in ["", "/a", "a/", "A.b/c", "a/b/c", "-a", "a b"] {
            assert!(!is_label_key(key), "{key}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn hashed_names_are_valid_and_distinct(a in ".{1,300}", b in ".{1,300}") {
            prop_assert!(is_dns_subdomain(&format_hashed_name("g", "Kind", &a, 0)));
            prop_assert_eq!(format_hashed_name("g", "Kind", &a, 0) == format_hashed_name("g", "Kind", &b, 0), a == b);
            prop_assert_ne!(format_hashed_name("g", "Kind", &a, 0), format_hashed_name("h", "Kind", &a, 0));
        }
    }
}
