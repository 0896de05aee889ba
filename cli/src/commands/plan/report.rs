//! The text, JSON and YAML output of a plan.

use crate::output::{FAILURE, HEADING, PLAIN, SUCCESS, StyledOutput, WARNING};
use regatta_crds::condition::join_truncated;
use regatta_planner::{
    changes::{Action, Change},
    dry_run::DryRunResult,
};
use regatta_propagation::object_key::ObjectKey;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry<'a> {
    template: &'a ObjectKey,
    action: Action,
    clusters: &'a [String],
    /// The assigned replicas of each cluster, if replicas are divided.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    replicas: BTreeMap<&'a str, i32>,
    /// The clusters that replace a removed member object.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    moves_to: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    diff: Option<&'a str>,
}

#[derive(Serialize)]
struct Note<'a> {
    object: &'a ObjectKey,
    message: &'a str,
}

#[derive(Serialize)]
pub struct Report<'a> {
    /// The number of member objects for each action.
    summary: BTreeMap<Action, usize>,
    changes: Vec<Entry<'a>>,
    notes: Vec<Note<'a>>,
}

fn get_action_label(action: Action) -> (&'static str, anstyle::Style) {
    match action {
        Action::Delete => ("DELETE", FAILURE.bold()),
        Action::Release => ("release", WARNING),
        Action::Retain => ("retain", WARNING),
        Action::Create => ("create", SUCCESS),
        Action::Adopt => ("adopt", WARNING),
        Action::Change => ("change", WARNING),
        Action::Hold => ("hold", PLAIN),
    }
}

impl<'a> Report<'a> {
    pub fn new(dry_run: &'a DryRunResult, changes: &'a [Change]) -> Self {
        let mut summary = BTreeMap::new();
        let build_entry = |Change { template, action, clusters, reason, diff }: &'a Change| {
            *summary.entry(*action).or_default() += clusters.len();
            let spec = dry_run.bindings.get(template).map(|binding| &binding.spec);
            let targets =
                spec.filter(|spec| spec.get_divided_replicas().is_some()).into_iter().flat_map(|spec| &spec.clusters);
            let targets = targets.filter(|target| clusters.binary_search(&target.name).is_ok());
            let moves_to = spec.filter(|_| *action != Action::Retain).and_then(|spec| {
                Some(spec.resolve_replacements(&spec.get_pending_removal(clusters.first()?)?.replaced_by))
            });
            let has_dependents = template.kind.is_namespace() || template.kind.is_crd();
            let precondition = (*action == Action::Delete && has_dependents)
                .then_some("only if Regatta created it and it contains no unmanaged objects");
            Entry {
                template,
                action: *action,
                clusters,
                replicas: targets.filter_map(|target| Some((target.name.as_str(), target.replicas?))).collect(),
                moves_to: moves_to.unwrap_or_default(),
                reason: reason.as_deref().or(precondition),
                diff: diff.as_deref(),
            }
        };
        let changes = changes.iter().map(build_entry).collect();
        Self {
            summary,
            changes,
            notes: dry_run.notes.iter().map(|(object, message)| Note { object, message }).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.notes.is_empty()
    }

    /// Formats the report. Deletions come last, next to the summary, so that they do not scroll off the screen.
    pub fn format(&self) -> StyledOutput {
        let mut output = StyledOutput::default();
        let mut templates: Vec<_> =
            self.changes.chunk_by(|previous, next| previous.template == next.template).collect();
        templates.sort_by_key(|entries| entries.iter().any(|entry| entry.action == Action::Delete));
        for Note { object, message } in &self.notes {
            output.write_line(WARNING, format!("Note: {object}: {message}"));
        }
        for entries in templates {
            output.write_separator();
            if let Some(first) = entries.first() {
                output.write_line(HEADING, first.template.to_string());
            }
            for entry in entries {
                entry.write_to(&mut output);
            }
        }
        let counts: Vec<_> =
            self.summary.iter().map(|(action, count)| format!("{count} to {}", get_action_label(*action).0)).collect();
        output.write_separator();
        match (counts.is_empty(), self.summary.contains_key(&Action::Delete)) {
            (true, _) => output.write_line(HEADING, "No copy would change."),
            (_, true) => output.write_line(FAILURE.bold(), format!("Copies: {}.", counts.join(", "))),
            (_, false) => output.write_line(HEADING, format!("Copies: {}. None is deleted.", counts.join(", "))),
        }
        output
    }
}

impl Entry<'_> {
    fn write_to(&self, output: &mut StyledOutput) {
        let format_cluster = |name: &String| {
            self.replicas.get(name.as_str()).map_or_else(|| name.clone(), |replicas| format!("{name} ({replicas})"))
        };
        let clusters = if self.action == Action::Delete {
            self.clusters.join(", ")
        } else {
            join_truncated(self.clusters.iter().map(format_cluster), ", ")
        };
        let (verb, style) = get_action_label(self.action);
        let mut line = format!("  {verb} in {clusters}");
        if !self.moves_to.is_empty() {
            line += &format!(": it moves to {}", join_truncated(self.moves_to, ", "));
        }
        if let Some(reason) = self.reason {
            line += &format!(": {reason}");
        }
        output.write_line(style, line);
        output.write_diff(self.diff.unwrap_or_default());
    }
}
