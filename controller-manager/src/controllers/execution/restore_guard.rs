//! Prevents a hub that was restored from a backup from overwriting or deleting newer member objects, and from creating
//! deleted ones again.

use super::reconcile::ObjectReconcile;
use crate::state::works::VersionedWork;
use regatta_crds::condition;
use regatta_propagation::member_object::{MemberObject, Owner, provenance::HistoryPosition};
use regatta_propagation::status::binding_status::compute_observed_inputs;

impl ObjectReconcile<'_> {
    /// Returns true if changing or deleting `member_object` could undo a write that the hub has lost in a restore.
    /// `template_uid` is from the binding or the tombstone.
    pub fn is_newer(
        &self,
        member_object: &MemberObject,
        work: Option<&VersionedWork>,
        template_uid: Option<&str>,
    ) -> bool {
        let Some(provenance) = member_object.provenance else { return false };
        if member_object.owner != Owner::ThisHub {
            return false;
        }
        let position = match self.controller.fence.lease_history() {
            // This process has verified that the object matches the hub's desired state.
            _ if self.state.verified_fingerprint != 0 => HistoryPosition::Recorded,
            lease_history if lease_history.is_outside_history(provenance.written_at_ms) => HistoryPosition::InGap,
            lease_history if lease_history.has_gap_after(provenance.written_at_ms) => {
                let is_after_backup = work.is_some_and(|work| self.contradicts_stored_status(work, member_object));
                if is_after_backup { HistoryPosition::InGap } else { HistoryPosition::AtGapStart }
            }
            _ => HistoryPosition::Recorded,
        };
        let is_newer = match work.and_then(|work| work.get_template()) {
            Some(template) => provenance.is_newer_than(template, position),
            // The template is also deleted in the lost history, but another template may have reused its name there.
            None => position == HistoryPosition::InGap && member_object.template_uid.as_deref() != template_uid,
        };
        is_newer
            && self
                .controller
                .restore
                .get_resume_time(&self.member.name)
                .is_none_or(|time| time.as_millisecond() < provenance.written_at_ms)
    }

    /// Returns true if a binding that may be from a backup reports the current inputs as applied, while `member_object`
    /// has other content. No undelivered change explains that, so the object was written after the backup.
    fn contradicts_stored_status(&self, work: &VersionedWork, member_object: &MemberObject) -> bool {
        let Some(template) = work.get_template() else { return false };
        let status = &work.binding.status;
        let fully_applied = condition::find_by_type(&status.conditions, condition::FULLY_APPLIED);
        self.has_unresolved_restore(work)
            && !work.is_satisfied_by(&self.member.name, member_object)
            && status.observed_inputs == Some(compute_observed_inputs(template, &work.details.overrides))
            && fully_applied.is_some_and(|condition| condition.observed_generation == work.binding.metadata.generation)
    }

    /// Returns true if the missing member object may have been deleted by this hub after its backup was taken.
    pub fn is_possibly_deleted(&self, work: &VersionedWork) -> bool {
        !self.state.was_present && self.has_unresolved_restore(work)
    }

    fn has_unresolved_restore(&self, work: &VersionedWork) -> bool {
        let existing = work.binding.status.get_cluster_status(&self.member.name);
        existing.is_some_and(|existing| self.controller.restore.get_unresolved_restore(work, existing).is_some())
    }
}
