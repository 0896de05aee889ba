//! `regatta wait`.

use crate::harness::*;

#[test]
fn a_wait_right_after_a_change_returns_only_when_it_is_applied() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("waiting");
    let map = build_config_map(ns, "map");
    let secret = build_secret(ns, "secret");
    let policy = build_policy_by_kind(ns, "p", &[&map, &secret], &["member1"]);
    let run_wait = |arguments: &str| sandbox.run_regatta(&format!("wait -n waiting --timeout 90s {arguments}"));
    hub.create(&[&policy, &map, &secret]);
    assert_contains(run_wait("pp/p").unwrap(), "3 of 3 objects are ready");
    assert!(!member1.get(&map).is_null() && !member1.get(&secret).is_null());

    hub.patch(&policy, build_clusters_patch(&["member1", "member2"]));
    run_wait("cm/map").unwrap();
    assert!(!member2.get(&map).is_null());
    hub.create(&[&build_override_policy(
        ns,
        "o",
        json!({"overriders": {"labelsOverrider": [{"operator": "add", "value": {"a": "b"}}]}}),
    )]);
    run_wait("configmaps/map").unwrap();
    assert_eq!(member2.get(&map)["metadata"]["labels"]["a"], "b");

    hub.patch(&policy, json!({"spec": {"suspension": {"dispatching": true}}}));
    run_wait("pp/p").unwrap();
    hub.patch(&secret, json!({"stringData": {"a": "b"}}));
    hub.patch(&map, build_value_patch("2"));
    for object in ["secret/secret", "cm/map"] {
        assert_contains(
            sandbox.run_regatta(&format!("wait -n waiting --timeout 0s {object}")).unwrap_err(),
            "timed out",
        );
    }
    hub.patch(&policy, json!({"spec": {"suspension": null}}));
    std::fs::write(sandbox.directory.join("waiting.yaml"), format!("{map}\n---\n{secret}\n")).unwrap();
    run_wait("-f waiting.yaml").unwrap();
    assert_eq!(member2.get(&secret)["data"]["a"], "Yg==");

    for object in [&map, &secret] {
        hub.delete(object);
    }
    run_wait("--for delete -f waiting.yaml").unwrap();
    assert!(member2.get(&map).is_null() && member1.get(&secret).is_null());
    assert_contains(run_wait("cm/map").unwrap_err(), "ConfigMap waiting/map does not exist on the hub");
    assert_contains(run_wait("nonsense/map").unwrap_err(), r#"the hub has no resource type "nonsense""#);
}

#[test]
fn a_new_policy_is_not_current_for_kstatus() {
    let sandbox = get_shared_fleet();
    let created = sandbox
        .hub
        .try_create(&build_policy_by_kind("default", "kstatus", &[&build_kite("none.test.example", "", "")], &[]))
        .unwrap();
    assert_eq!(created["status"]["observedGeneration"], -1);
}
