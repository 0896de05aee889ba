//! A sandbox of the released version restarts on this build.
//!
//! These tests need the released executable, so they are ignored, and `hack/test.sh --all` skips the module.

mod fixtures;
mod scenario;

use crate::{harness::*, stored_formats::assert_subset};
use multicluster::discovery::DiscoveryCache;
use scenario::Scenario;
use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    path::PathBuf,
};

/// The objects of all members, by `CLUSTER KIND NAMESPACE/NAME`.
type Inventory = BTreeMap<String, Value>;

fn get_released_executable() -> PathBuf {
    let path = env::var_os("REGATTA_RELEASED_EXECUTABLE");
    path.expect("REGATTA_RELEASED_EXECUTABLE is not set; run `hack/test.sh --upgrade`").into()
}

/// Lists every stored object in every member, except for the kinds that Kubernetes expires by itself.
fn take_inventory(sandbox: &Sandbox) -> Inventory {
    let mut inventory = Inventory::new();
    for member in &sandbox.members {
        let discovery = RUNTIME.block_on(DiscoveryCache::default().fetch_updated(&member.rest)).unwrap();
        let mut visited_kinds = BTreeSet::from(["Event", "Lease"]);
        for resource in discovery.kinds().filter(|resource| resource.is_stored) {
            if !visited_kinds.insert(&resource.api.kind) {
                continue;
            }
            for object in RUNTIME.block_on(member.rest.list_all::<Value>(&resource.api.collection_path(""))).unwrap() {
                let namespace = get_str(&object["metadata"]["namespace"]);
                let name = get_str(&object["metadata"]["name"]);
                inventory.insert(format!("{} {} {namespace}/{name}", member.name, resource.api.kind), object);
            }
        }
    }
    inventory
}

/// Asserts that the objects outside `excluded_namespaces` have kept their UID and content, and that no pod is new.
#[track_caller]
fn assert_unchanged(before: &Inventory, after: &Inventory, excluded_namespaces: &[&str]) {
    let is_included = |object: &Value| !excluded_namespaces.contains(&get_str(&object["metadata"]["namespace"]));
    let mut changes = Vec::new();
    for (key, old) in before.iter().filter(|(_, object)| is_included(object)) {
        let Some(new) = after.get(key) else {
            changes.push(format!("{key} was deleted"));
            continue;
        };
        for pointer in ["/metadata/uid", "/metadata/deletionTimestamp", "/spec", "/data", "/status/containerStatuses"] {
            let old_value = json!(old.pointer(pointer));
            let new_value = json!(new.pointer(pointer));
            if old_value != new_value {
                changes.push(format!("{key}: {pointer} changed from {old_value} to {new_value}"));
            }
        }
    }
    for (key, new) in after {
        if key.contains(" Pod ") && is_included(new) && !before.contains_key(key) {
            changes.push(format!("{key} was created"));
        }
    }
    assert!(changes.is_empty(), "member objects changed:\n{}", changes.join("\n"));
}

fn assert_crds_are_current(hub: &Server) {
    for crd in regatta_crds::manifests::build_crds() {
        let expected = json!(crd);
        assert_subset(&expected["spec"], &hub.get(&expected)["spec"], get_str(&expected["metadata"]["name"]));
    }
}

fn finish_rollout(sandbox: &Sandbox, scenario: &Scenario) {
    let binding = build_binding_ref(&scenario.staged);
    sandbox.hub.wait_for_condition(&binding, "RolledOut", "revision 2 waits for approval of stage production");
    sandbox.run_regatta("rollout approve deployment/staged -n rollout").unwrap();
    sandbox.hub.wait_for_condition(&binding, "RolledOut", "True");
    for member in &sandbox.members {
        member.wait_for_field(&scenario.staged, IMAGE_POINTER, "web:2");
    }
}

fn finish_moves(sandbox: &Sandbox, scenario: &Scenario) {
    let [hub, member1, member2] = sandbox.get_servers();
    scenario::label_nodes(member2);
    sandbox.wait_for_running(&scenario.moving, "b2");
    sandbox.wait_for_running(&scenario.rebalancing, "a2 b2");
    member1.wait_for_absent(&build_config_map("moves", "settings"));
    hub.wait_for_field(&build_binding_ref(&scenario.moving), "/spec/retiring", Value::Null);
    hub.wait_for_field(&build_binding_ref(&scenario.rebalancing), "/spec/yielding", Value::Null);
}

#[test]
#[ignore = "needs the released executable; run `hack/test.sh --upgrade`"]
fn upgrade_preserves_member_objects_and_finishes_pending_operations() {
    let environment = &[("REGATTA_CLUSTER_PROBE_INTERVAL", "500ms"), ("REGATTA_CLUSTER_FAILURE_THRESHOLD", "6s")];
    let mut sandbox = Sandbox::start_with(&get_released_executable(), "--members 2", environment, |_| {});
    let scenario = Scenario::create(&sandbox);
    let before = take_inventory(&sandbox);
    let (obsolete_copy, tombstone) = scenario::create_tombstone(&sandbox);

    sandbox.run_regatta("down").unwrap();
    sandbox.executable = get_regatta_executable();
    sandbox.restart_stopped_processes();

    let [hub, member1, member2] = sandbox.get_servers();
    assert_crds_are_current(hub);
    member2.wait_for_absent(&obsolete_copy);
    hub.wait_for_absent(&tombstone);
    // The status says Ready for member2 only once this build has written it, since member2 was down before.
    sandbox.run_regatta("wait deployment/web deployment/autoscaled service/web -n steady").unwrap();
    sandbox.wait_for_idle();
    assert_unchanged(&before, &take_inventory(&sandbox), &[]);
    hub.wait_for_field(&build_binding_ref(&scenario.drifted), "/status/aggregatedStatus/0/drift/reverted", false);

    finish_rollout(&sandbox, &scenario);
    finish_moves(&sandbox, &scenario);
    sandbox.wait_for_idle();
    let after = take_inventory(&sandbox);
    assert_unchanged(&before, &after, &["rollout", "moves"]);
    assert_eq!(member1.get(&scenario.drifted).pointer(IMAGE_POINTER).unwrap(), "web:edited");
    // The released version scheduled this move, and would have deleted the claim at its end.
    let claim_key = "member1 PersistentVolumeClaim moves/data";
    let claim = after.get(claim_key).unwrap_or_else(|| panic!("{claim_key} was deleted"));
    assert_eq!((get_uid(claim), &claim["metadata"]["deletionTimestamp"]), (get_uid(&before[claim_key]), &Value::Null));
}
