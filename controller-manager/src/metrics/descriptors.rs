//! The name and description of each metric. A test generates the table in `docs/monitoring.md` from them.

use prometheus_client::registry::{Metric, Registry};

pub struct Descriptor {
    /// The series as it is exposed, without the `regatta_` prefix and with its label names.
    series: &'static str,
    help: &'static str,
}

impl Descriptor {
    pub fn register(&self, registry: &mut Registry, metric: impl Metric) {
        let name = self.series.split_once('{').map_or(self.series, |(name, _)| name);
        // The encoder appends this suffix to the name of a counter.
        registry.register(name.trim_end_matches("_total"), self.help, metric);
    }
}

/// Defines one constant per metric, and the list of all of them.
macro_rules! define_descriptors {
    ($($name:ident = $series:literal, $help:literal;)*) => {
        $(pub const $name: Descriptor = Descriptor { series: $series, help: $help };)*
        #[cfg(test)]
        const ALL_DESCRIPTORS: &[Descriptor] = &[$($name),*];
    };
}

define_descriptors! {
    LEADER = "leader", "1 while this process is the leader";
    CLUSTER_READY = "cluster_ready{cluster}", "1 while the member is Ready";
    CLUSTER_CREDENTIAL_EXPIRY = "cluster_credential_expiry_seconds{cluster,part}",
        "Unix time at which the member's token, client-certificate or authority (its CA certificate) expires";
    HUB_CREDENTIAL_EXPIRY = "hub_credential_expiry_seconds{part}",
        "Unix time at which this process's credential expires; the chart renews it with all the others";
    BINDINGS = "bindings", "Templates that have a binding";
    TOMBSTONES = "tombstones", "Pending deletions in members that were unreachable";
    QUEUE_DEPTH = "queue_depth{queue}", "Queued and in-progress keys of a controller, including retries";
    EXECUTION_QUEUE_DEPTH = "lane_depth{cluster}", "Queued and in-progress keys of a member, including retries";
    DUE_KEYS = "due_keys{controller}", "Keys that are due or in progress, summed over a controller's instances";
    QUEUE_LATENCY_SECONDS = "queue_latency_seconds{controller}", "Time that a due key waits for a worker";
    RECONCILE_SECONDS = "reconcile_seconds{controller}", "Duration of a reconcile";
    RECONCILE_ERRORS = "reconcile_errors_total{controller}",
        "Failed reconciles, probes and scans, including conflicts but not writes of copies";
    TASKS = "tasks", "Live async tasks, which grow with the number of members and watched kinds";
    RECOVERED_PANICS = "recovered_panics_total", "Panics that failed only one key, request or probe";
    DECISIONS = "decisions_total", "Evaluations of a binding's placement";
    EVICTION_PAUSED = "eviction_paused", "1 while a mass outage pauses eviction";
    MEMBER_WRITES = "member_writes_total{cluster,action,result}", "Writes to members";
    DISCOVERY_PROBLEMS = "discovery_problems", "Discovered clusters that cannot be registered or kept in sync";
    DELIVERY_SECONDS = "delivery_seconds", "Latency from a scheduling decision to the write of the member object";
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{fs, path::Path};

    const TABLE_HEADER: &str = "| Metric | Meaning |\n|---|---|\n";

    #[test]
    fn checked_in_metrics_table_is_current() {
        let mut table = String::from(TABLE_HEADER);
        for descriptor in ALL_DESCRIPTORS {
            table += &format!("| `regatta_{}` | {} |\n", descriptor.series, descriptor.help);
        }
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/monitoring.md");
        let page = fs::read_to_string(&path).unwrap();
        let (before_table, rest) = page.split_once(TABLE_HEADER).unwrap();
        let (_, after_table) = rest.split_once("\n\n").unwrap();
        let expected = format!("{before_table}{table}\n{after_table}");
        expect_test::expect_file![path].assert_eq(&expected);
    }
}
