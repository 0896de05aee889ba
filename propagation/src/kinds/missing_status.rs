//! Decides whether a custom resource needs a status to be healthy. A status subresource alone is no evidence, because
//! many configuration kinds declare one that no controller writes.

use crate::{kinds::crd::Subresources, member_object::MemberObject};
use regatta_crds::binding::Health;
use std::sync::Arc;

/// Returns `member_object` with Unknown health if a controller is expected to write its status and has not done so.
/// Unlike an Unhealthy object, it is still kept until its replacement is healthy.
///
/// `subresources` is `Some` for a custom kind, and `replicas` is the count in the binding.
/// Call it before a health interpreter, whose result takes precedence.
pub fn require_status(
    mut member_object: Arc<MemberObject>,
    subresources: Option<&Subresources>,
    replicas: Option<i32>,
) -> Arc<MemberObject> {
    let Some(subresources) = subresources.filter(|subresources| subresources.has_status) else { return member_object };
    let is_status_missing = match replicas {
        // A controller may omit zero counts, and then has nothing to write.
        Some(0) => false,
        None if subresources.scale_pointers.is_none() => {
            // An empty status suffices, since Flux writes one for an OCI HelmRepository.
            subresources.expects_status && member_object.status.is_none()
        }
        _ => !member_object.has_status_fields(),
    };
    if is_status_missing && member_object.is_healthy() {
        Arc::make_mut(&mut member_object).health = Health::Unknown;
    }
    member_object
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{build_member_object, build_template, build_work, merge_json},
        kinds::crd::CrdInfo,
    };
    use Health::{Healthy, Unhealthy, Unknown};
    use serde_json::{Value, json};

    #[test]
    fn status_is_required_for_workloads_and_for_kinds_that_print_it() {
        let status_only = json!({"subresources": {"status": {}}});
        let scale_only =
            json!({"subresources": {"scale": {"specReplicasPath": ".spec.n", "statusReplicasPath": ".status.n"}}});
        let scalable = merge_json(status_only.clone(), scale_only.clone());
        let with_column = |path: &str, priority: i32| {
            merge_json(
                status_only.clone(),
                json!({"additionalPrinterColumns": [{"jsonPath": path, "priority": priority}]}),
            )
        };
        let schema = json!({"properties": {"spec": {"properties": {"replicas": {"type": "integer"}}}}});
        let with_replicas_field = merge_json(status_only.clone(), json!({"schema": {"openAPIV3Schema": schema}}));
        let work = build_work(build_template("toys/v1", "Kite", json!({})), json!({}));
        for (version, replicas, status, expected) in [
            (&scalable, Some(2), Value::Null, Unknown),
            (&scalable, None, Value::Null, Unknown),
            (&scalable, Some(2), json!({}), Unknown),
            (&scalable, Some(2), json!({"n": 2}), Healthy),
            (&scalable, Some(2), json!({"observedGeneration": 0}), Unhealthy),
            (&scalable, Some(0), Value::Null, Healthy),
            (&scale_only, Some(2), Value::Null, Healthy),
            (&status_only, Some(2), Value::Null, Unknown),
            (&status_only, None, Value::Null, Healthy),
            (&with_replicas_field, None, Value::Null, Unknown),
            (&with_column(".status.phase", 0), None, Value::Null, Unknown),
            (&with_column(".status.phase", 0), None, json!({}), Healthy),
            (&with_column(".status.phase", 1), None, Value::Null, Healthy),
            (&with_column(".spec.hosts", 0), None, Value::Null, Healthy),
        ] {
            let versions = [merge_json(json!({"name": "v1", "served": true, "storage": true}), version.clone())];
            let spec = json!({"group": "toys", "names": {"kind": "Kite"}, "versions": versions});
            let crd = json!({"metadata": {"name": "kites.toys", "uid": "1"}, "spec": spec});
            let crd = CrdInfo::parse(&crd.to_string()).unwrap();
            let member_object = Arc::new(build_member_object(&work, json!({"status": status})));
            let actual = require_status(member_object, crd.get_subresources("toys/v1"), replicas).health;
            assert_eq!(actual, expected, "{version} {replicas:?} {status}");
        }
    }
}
