//! `propagateDeps`, and the order in which dependencies are applied.

use crate::harness::*;

/// Builds a merge patch that sets a Deployment's `image` and references the Secret `secret_name`.
fn build_secret_ref_patch(secret_name: &str, image: &str) -> Value {
    let container = json!({"name": "app", "image": image, "envFrom": [{"secretRef": {"name": secret_name}}]});
    json!({"spec": {"template": {"spec": {"containers": [container]}}}})
}

fn build_dependent_workload(ns: &str, name: &str, clusters: &[&str], policy_spec: Value) -> (Value, Value) {
    let web = merge_json(build_deployment(ns, name), build_secret_ref_patch("shared", "web:1"));
    (
        with_spec(
            build_policy_by_name(ns, name, &web, clusters),
            merge_json(json!({"propagateDeps": true}), policy_spec),
        ),
        web,
    )
}

/// Returns the `resourceVersion` of `object`, which is the etcd revision of its last write.
fn get_resource_version(object: &Value) -> u64 {
    get_str(&object["metadata"]["resourceVersion"]).parse().unwrap()
}

#[test]
fn a_shared_dependency_exists_only_in_the_clusters_that_require_it() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let ns = sandbox.create_namespace("shared-dependency");
    let (first_policy, first) = build_dependent_workload(ns, "first", &["member1"], json!({}));
    let (second_policy, second) = build_dependent_workload(ns, "second", &["member1", "member2"], json!({}));
    let shared = build_secret(ns, "shared");
    hub.create(&[&first_policy, &second_policy, &first, &second]);
    member2.wait_for_present(&second);
    hub.create(&[&shared]);
    let original_copy = member1.wait_for_present(&shared);
    let _ = member2.wait_for_present(&shared);
    hub.wait_for_field(&build_binding_ref(&shared), "/spec/requiredBy/1/name", "second-deployment");
    hub.patch(&shared, json!({"stringData": {"a": "b"}}));
    member2.wait_for_field(&shared, "/data/a", "Yg==");

    let secret_policy = build_policy_by_name(ns, "own", &shared, &["member3"]);
    hub.create(&[&secret_policy]);
    member3.wait_for_present(&shared);
    hub.delete(&second);
    member2.wait_for_absent(&shared);
    hub.wait_for_field(&build_binding_ref(&shared), "/spec/retiring", Value::Null);
    assert_eq!(get_uid(&member1.get(&shared)), get_uid(&original_copy));
    hub.delete(&first);
    member1.wait_for_absent(&shared);
    assert!(!member3.get(&shared).is_null());
}

#[test]
fn a_preserved_workload_keeps_its_dependency_in_any_deletion_order() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    for (ns, is_preserved_deleted_first) in [("preserved-first", true), ("preserved-last", false)] {
        let shared = build_secret(sandbox.create_namespace(ns), "shared");
        let (preserving_policy, preserved) =
            build_dependent_workload(ns, "kept", &["member1"], json!({"preserveResourcesOnDeletion": true}));
        let (other_policy, other) = build_dependent_workload(ns, "other", &["member1", "member2"], json!({}));
        hub.create(&[&preserving_policy, &other_policy, &shared, &preserved, &other]);
        for web in [&preserved, &other] {
            sandbox.wait_for_applied(web);
        }
        for web in if is_preserved_deleted_first { [&preserved, &other] } else { [&other, &preserved] } {
            hub.delete(web);
            hub.wait_for_absent(&build_binding_ref(web));
        }
        hub.wait_for_absent(&build_binding_ref(&shared));
        assert!(is_released(&member1.get(&shared)) && member2.get(&shared).is_null(), "{ns}");
    }
}

#[test]
fn conflicting_policies_for_a_dependency_are_reported() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("differing");
    let (overwrite_policy, overwriting) =
        build_dependent_workload(ns, "bold", &["member1"], json!({"conflictResolution": "Overwrite"}));
    let (abort_policy, aborting) = build_dependent_workload(ns, "shy", &["member1"], json!({}));
    hub.create(&[&build_secret(ns, "shared"), &overwrite_policy, &abort_policy, &overwriting, &aborting]);
    hub.wait_for_event(ns, "DependencyPolicyConflict", "ConflictResolution conflicted");
    hub.patch(&abort_policy, json!({"spec": {"preserveResourcesOnDeletion": true}}));
    hub.wait_for_event(ns, "DependencyPolicyConflict", "PreserveResourcesOnDeletion conflicted");
}

#[test]
fn an_orphaned_workload_keeps_its_dependency() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("orphaned-dependent");
    let (policy, web) = build_dependent_workload(ns, "web", &["member1"], json!({}));
    let shared = build_secret(ns, "shared");
    hub.create(&[&policy, &shared, &web]);
    sandbox.wait_for_applied(&web);
    hub.run_kubectl("delete deployment/web -n orphaned-dependent --cascade=orphan --timeout 90s");
    hub.wait_for_absent(&build_binding_ref(&shared));
    assert!(is_released(&member1.get(&web)) && is_released(&member1.get(&shared)));
}

#[test]
fn deleting_an_unschedulable_workload_leaves_no_binding() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("fits-nowhere");
    let (policy, web) = build_dependent_workload(ns, "web", &["nowhere"], json!({}));
    let shared = build_secret(ns, "shared");
    hub.create(&[&policy, &shared, &web]);
    hub.wait_for_present(&build_binding_ref(&shared));
    hub.delete(&web);
    wait_until(|| hub.list(&build_binding_ref(&web)), Vec::is_empty);
}

#[test]
fn a_dependency_stays_while_old_pods_use_it() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("old-pods");
    let (policy, web) = build_dependent_workload(ns, "web", &["member1"], json!({}));
    let old = build_secret(ns, "shared");
    let new = build_secret(ns, "new");
    hub.create(&[&policy, &old, &new, &web]);
    hub.wait_for_condition(&build_binding_ref(&web), "Ready", "True");
    hub.patch(&web, build_secret_ref_patch("new", "registry.invalid/web:2"));
    member1.wait_for_present(&new);
    hub.wait_for_condition(&build_binding_ref(&web), "Ready", "is not healthy in member1");
    hub.patch(&policy, build_clusters_patch(&["member2"]));
    member2.wait_for_present(&web);
    hub.wait_for_condition(&build_binding_ref(&web), "FullyApplied", "it stays until the copy in member2 is healthy");
    assert!(!member1.get(&old).is_null() && !member1.get(&new).is_null());

    hub.patch(&web, build_secret_ref_patch("new", "web:2"));
    hub.wait_for_absent(&build_binding_ref(&old));
    member1.wait_for_absent(&new);
    assert!(member1.get(&web).is_null() && member1.get(&old).is_null() && !member2.get(&new).is_null());
}

#[test]
fn a_dependency_that_cannot_be_delivered_stalls_the_policy() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("conflicting-dependency");
    let (policy, web) = build_dependent_workload(ns, "web", &["member1"], json!({}));
    let shared = build_secret(ns, "shared");
    member1.create(&[&shared]);
    hub.create(&[&policy, &shared, &web]);
    member1.wait_for_present(&web);
    hub.wait_for_condition(
        &policy,
        "Stalled",
        "its dependency Secret conflicting-dependency/shared fails in member1: conflict",
    );
    hub.patch(&policy, json!({"spec": {"conflictResolution": "Overwrite"}}));
    hub.wait_for_condition(&policy, "Ready", "True");
}

#[test]
fn dependencies_are_applied_before_their_dependents() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = "arrival-order";
    // No controller updates an Ingress here, so its `resourceVersion` is that of its creation.
    let build_ingress = |name: &str| {
        let backend = json!({"service": {"name": "web", "port": {"number": 80}}});
        build_object(
            "networking.k8s.io/v1",
            "Ingress",
            ns,
            name,
            json!({"spec": {"defaultBackend": backend, "tls": [{"secretName": name}]}}),
        )
    };
    let names: Vec<_> = (0..20).map(|number| format!("site-{number}")).collect();
    hub.create(&[&build_namespace(ns)]);
    for name in &names {
        hub.create(&[&build_secret(ns, name), &build_ingress(name)]);
    }
    hub.create(&[&with_spec(
        build_policy_by_kind(ns, "p", &[&build_ingress("any")], &["member1"]),
        json!({"propagateDeps": true}),
    )]);
    for name in &names {
        assert!(
            get_resource_version(&member1.wait_for_present(&build_ingress(name)))
                > get_resource_version(&member1.get(&build_secret(ns, name))),
            "{name}"
        );
    }
}

#[test]
fn pending_copies_are_applied_once_the_member_creates_their_namespace() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = "made-later";
    let map = build_config_map(ns, "map");
    hub.create(&[&merge_json(
        build_namespace(ns),
        json!({"metadata": {"labels": {well_known::SKIP_AUTO_PROPAGATION: "true"}}}),
    )]);
    hub.create(&[&build_policy_by_kind(ns, "p", &[&map], &["member1"]), &map]);
    hub.wait_for_condition(&build_binding_ref(&map), "FullyApplied", "not found");
    member1.create(&[&build_namespace(ns)]);
    member1.wait_for_present(&map);
}
