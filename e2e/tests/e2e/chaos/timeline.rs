//! A log of the edits, faults and observed events of a run, for diagnosing a violation.

use super::{
    objects::{get_dependency_names, get_entry_names, get_name, is_finished_job},
    observer::Event,
};
use crate::harness::*;
use std::{
    fs,
    path::{Path, PathBuf},
    time::{Instant, SystemTime},
};

pub struct Timeline {
    started_at: Instant,
    start_time: SystemTime,
    entries: Vec<(Instant, String)>,
}

impl Timeline {
    pub fn new() -> Self {
        Self { started_at: Instant::now(), start_time: SystemTime::now(), entries: Vec::new() }
    }

    pub fn add_entry(&mut self, time: Instant, entry: String) {
        self.entries.push((time, entry));
    }

    pub fn add_events(&mut self, cluster: &str, events: &[Event]) {
        for Event { resource_version, observed_at, is_deletion, object } in events {
            let summary = if *is_deletion { "deleted".into() } else { summarize_object(object) };
            self.add_entry(*observed_at, format!("{cluster} {} @{resource_version} {summary}", get_name(object)));
        }
    }

    /// Writes the timeline, the controller manager's log and the hub's objects, and returns their directory.
    pub fn save_diagnostics(&mut self, sandbox: &Sandbox, seed: u64, hub_objects: &Value) -> PathBuf {
        let output_directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("chaos-{seed}"));
        fs::create_dir_all(&output_directory).unwrap();
        self.entries.sort();
        let mut lines = Vec::new();
        for (time, entry) in &self.entries {
            let system_time = self.start_time + time.duration_since(self.started_at);
            let timestamp = multicluster::k8s_openapi::jiff::Timestamp::try_from(system_time).unwrap();
            lines.push(format!("{timestamp:.3} {entry}\n"));
        }
        fs::write(output_directory.join("timeline.log"), lines.concat()).unwrap();
        fs::write(output_directory.join("controller-manager.log"), sandbox.read_controller_log()).unwrap();
        fs::write(output_directory.join("hub.json"), format!("{hub_objects:#}")).unwrap();
        output_directory
    }
}

fn summarize_object(object: &Value) -> String {
    let (metadata, spec, status) = (&object["metadata"], &object["spec"], &object["status"]);
    let fields = json!({
        "terminating": metadata["deletionTimestamp"],
        "incarnation": metadata["labels"]["incarnation"],
        "version": metadata["labels"]["version"],
        "replicas": spec["replicas"],
        "ready": status["readyReplicas"],
        "finished": is_finished_job(object).then_some(true),
        "totalReady": status["totals"]["readyReplicas"],
        "clusters": (!spec["clusters"].is_null()).then(|| format_assignments(object)),
    });
    // A merge drops the null fields.
    let mut summary = merge_json(json!({}), fields);
    let dependency_names = get_dependency_names(object);
    if !dependency_names.is_empty() {
        summary["uses"] = json!(dependency_names);
    }
    for list in ["retiring", "retained"].into_iter().filter(|list| !spec[list].is_null()) {
        summary[list] = json!(get_entry_names(&spec[list]));
    }
    for dependent in get_items(&spec["requiredBy"]) {
        summary["requiredBy"][get_str(&dependent["name"])] = format_assignments(&json!({"spec": dependent})).into();
    }
    summary.to_string()
}
