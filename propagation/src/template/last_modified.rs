//! Orders the content changes of two hub objects, for Lazy activation.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use regatta_crds::well_known;

/// The time of an object's last content change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LastModified {
    /// The latest timestamp in `managedFields`. An edit that only removes a field does not update it.
    pub(crate) unix_seconds: i64,
    /// The `resourceVersion` at which this content was first observed. It may include later status writes.
    pub(crate) revision: u64,
    /// The previous content was observed too, so `revision` is that of the change itself.
    pub(crate) is_revision_exact: bool,
}

impl LastModified {
    pub fn from_metadata(metadata: &ObjectMeta, is_revision_exact: bool) -> Self {
        let edits = metadata.managed_fields.iter().flatten().filter(|entry| {
            entry.subresource.as_deref() != Some("status")
                && entry.manager.as_deref() != Some(well_known::FIELD_MANAGER)
        });
        let timestamps = edits.filter_map(|entry| entry.time.as_ref()).chain(&metadata.creation_timestamp);
        Self {
            unix_seconds: timestamps.map(|time| time.0.as_second()).max().unwrap_or(0),
            revision: metadata.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0),
            is_revision_exact,
        }
    }

    pub fn is_before(self, other: Self) -> bool {
        let higher_revision = if self.revision < other.revision { other } else { self };
        if higher_revision.is_revision_exact {
            self.revision < other.revision
        } else {
            (self.unix_seconds, self.revision) < (other.unix_seconds, other.revision)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn revisions_are_compared_only_if_exact_or_timestamps_are_equal() {
        let build_last_modified =
            |unix_seconds, revision, is_revision_exact| LastModified { unix_seconds, revision, is_revision_exact };
        for (earlier, later) in [
            (build_last_modified(1, 10, false), build_last_modified(1, 11, false)),
            (build_last_modified(1, 99, false), build_last_modified(2, 11, false)),
            (build_last_modified(1, 99, false), build_last_modified(2, 11, true)),
            (build_last_modified(5, 10, false), build_last_modified(1, 11, true)),
        ] {
            assert!(earlier.is_before(later) && !later.is_before(earlier), "{earlier:?} {later:?}");
        }
    }
}
