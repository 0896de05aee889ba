//! Prevents a hub that was restored from a backup from reverting the member writes that it made after that backup.

use crate::template::Template;

pub const NEWER_THAN_HUB_MESSAGE: &str = "held: the copy is newer than this hub, which seems to be restored from a backup; \
    edit the template, or apply the hub's version with `regatta resume`";

pub const MISSING_AFTER_RESTORE_MESSAGE: &str = "held: the copy is missing, and this hub may be restored from a backup that predates its \
    deletion; delete or edit the template, or create the copy again with `regatta resume`";

/// Returns true if the content of `template` was changed after `unix_seconds`, or while this process was watching it.
pub fn is_edited_after(template: &Template, unix_seconds: i64) -> bool {
    template.last_modified.is_revision_exact || template.last_modified.unix_seconds > unix_seconds
}

/// The time of the last write to a member object, and the template version that was written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Provenance {
    /// The time of the leader's last lease renewal before the write, in milliseconds.
    pub written_at_ms: i64,
    /// The template's last content change, as a hub timestamp and as an etcd revision.
    modified_seconds: i64,
    revision: u64,
}

/// The position of [`Provenance::written_at_ms`] in the hub's history of lease renewals.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HistoryPosition {
    Recorded,
    /// The last renewal before a gap. The backup may have been taken during that renewal period.
    AtGapStart,
    InGap,
}

impl std::fmt::Display for Provenance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}.{}", self.written_at_ms, self.modified_seconds, self.revision)
    }
}

impl Provenance {
    pub fn new(template: &Template, written_at_ms: i64) -> Self {
        Self {
            written_at_ms,
            modified_seconds: template.last_modified.unix_seconds,
            revision: template.last_modified.revision,
        }
    }

    pub fn parse(annotation: &str) -> Option<Self> {
        let mut parts = annotation.split('.');
        Some(Self {
            written_at_ms: parts.next()?.parse().ok()?,
            modified_seconds: parts.next()?.parse().ok()?,
            revision: parts.next()?.parse().ok()?,
        })
    }

    /// Returns true if updating or deleting the member object for `template` could revert a change that the hub lost in
    /// a restore.
    pub fn is_newer_than(self, template: &Template, position: HistoryPosition) -> bool {
        let last_modified = template.last_modified;
        if last_modified.unix_seconds > self.modified_seconds {
            return false;
        }
        // A `resourceVersion` decreases only in a restore.
        if template.resource_version.parse().is_ok_and(|version: u64| version < self.revision) {
            return true;
        }
        if last_modified.is_revision_exact {
            return false;
        }
        match position {
            HistoryPosition::Recorded => false,
            HistoryPosition::AtGapStart => last_modified.unix_seconds < self.modified_seconds,
            HistoryPosition::InGap => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{fixtures::*, template::last_modified::LastModified};

    #[test]
    fn member_object_is_newer_only_after_a_restore_and_until_an_edit() {
        let provenance = Provenance::parse("7000.50.500").unwrap();
        assert_eq!(provenance.to_string(), "7000.50.500");
        for (case, modified_seconds, version, is_revision_exact, position, expected) in [
            ("an override is edited", 50, 500, false, HistoryPosition::Recorded, false),
            ("an edit takes a manager's last field", 40, 600, false, HistoryPosition::Recorded, false),
            ("a crash, and then an edit that only removes", 50, 600, false, HistoryPosition::AtGapStart, false),
            ("the template was edited after the backup", 40, 400, false, HistoryPosition::InGap, true),
            ("the same, and its status has been written since", 40, 900, false, HistoryPosition::InGap, true),
            ("the same, straight after the backup", 40, 900, false, HistoryPosition::AtGapStart, true),
            (
                "the same, and the restore was too quick for the lease to notice",
                40,
                400,
                true,
                HistoryPosition::Recorded,
                true,
            ),
            ("an override was edited after the backup", 50, 500, false, HistoryPosition::InGap, true),
            ("the template is edited after the restore", 60, 410, false, HistoryPosition::InGap, false),
            ("the same, by removing a field", 40, 900, true, HistoryPosition::InGap, false),
        ] {
            let mut template = build_deployment(serde_json::json!({}));
            template.resource_version = version.to_string().into();
            template.last_modified =
                LastModified { unix_seconds: modified_seconds, revision: version, is_revision_exact };
            assert_eq!(provenance.is_newer_than(&template, position), expected, "{case}");
        }
    }
}
