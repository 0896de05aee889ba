//! `regatta plan` against a hub.

use crate::harness::*;
use std::collections::{BTreeMap, BTreeSet};

/// Returns the content of the members' objects of `kinds`, and whether each is managed, by `Kind/name@cluster`.
fn capture_member_objects(sandbox: &Sandbox, kinds: &[&Value]) -> BTreeMap<String, (Value, bool)> {
    let mut objects = BTreeMap::new();
    for (member, kind) in sandbox.members.iter().flat_map(|member| kinds.iter().map(move |kind| (member, kind))) {
        for object in member.list(kind) {
            let id = format!("{}/{}@{}", get_str(&kind["kind"]), get_str(&object["metadata"]["name"]), member.name);
            objects.insert(id, (json!([object["spec"], object["data"]]), !is_released(&object)));
        }
    }
    objects.retain(|id, _| !id.contains("kube-root-ca"));
    objects
}

fn diff_member_objects(
    before: &BTreeMap<String, (Value, bool)>,
    after: &BTreeMap<String, (Value, bool)>,
) -> BTreeSet<String> {
    let get_action = |id: &String| match (before.get(id), after.get(id)) {
        (None, _) => Some("Create"),
        (_, None) => Some("Delete"),
        (Some((_, false)), Some((_, true))) => Some("Adopt"),
        (Some((_, true)), Some((_, false))) => Some("Release"),
        (old, new) => (old != new).then_some("Change"),
    };
    before.keys().chain(after.keys()).filter_map(|id| Some(format!("{} {id}", get_action(id)?))).collect()
}

pub fn list_predicted_changes(plan: &Value) -> BTreeSet<String> {
    let format_change = |change: &Value| {
        let action = get_str(&change["action"]);
        let template = &change["template"];
        let format_entry = |cluster: &Value| {
            format!("{action} {}/{}@{}", get_str(&template["kind"]), get_str(&template["name"]), get_str(cluster))
        };
        get_items(&change["clusters"]).iter().map(format_entry).collect::<Vec<_>>()
    };
    get_items(&plan["changes"]).iter().flat_map(format_change).collect()
}

#[test]
fn a_plan_predicts_the_changes_that_an_apply_makes() {
    let sandbox = get_shared_fleet();
    let [hub, _, member2, member3] = sandbox.get_servers();
    let ns = sandbox.create_namespace("planned");
    let mut web = build_deployment(ns, "web");
    let map = build_config_map(ns, "settings");
    let secret = merge_json(build_secret(ns, "key"), json!({"stringData": {"key": "hush1"}}));
    web["spec"]["template"]["spec"]["containers"][0]["envFrom"] =
        json!([{"configMapRef": {"name": "settings"}}, {"secretRef": {"name": "key"}}]);
    let other = build_deployment(ns, "other");
    let conflicting = build_deployment(ns, "taken");
    let build_policy = |clusters: &[&str]| {
        with_spec(build_policy_by_kind(ns, "all", &[&web], clusters), json!({"propagateDeps": true}))
    };
    let tag_override = build_override_policy(
        ns,
        "tag",
        json!({
            "targetCluster": {"clusterNames": ["member2"]},
            "overriders": {"imageOverrider": [{"component": "Tag", "operator": "replace", "value": "9"}]},
        }),
    );
    member2.create(&[&conflicting]);
    member3.create(&[&conflicting]);
    let steps = [
        (
            vec![build_policy(&["member1", "member2"]), web.clone(), other.clone(), map.clone(), secret.clone()],
            "create in member1, member2",
        ),
        (
            vec![
                merge_json(secret.clone(), json!({"stringData": {"key": "hush2"}})),
                merge_json(map.clone(), build_value_patch("2")),
            ],
            "+   key: '*** (after)'",
        ),
        (vec![tag_override.clone()], "image: web:9"),
        (vec![build_policy(&["member2", "member3"])], "DELETE in member1: it moves to member3"),
        (
            vec![
                with_placement(build_policy(&["member2", "member3"]), build_weighted_placement(&[1, 3, 1])),
                merge_json(other.clone(), build_replicas_patch(8)),
            ],
            "replicas: 6",
        ),
        (vec![conflicting.clone()], "hold in member2 (1), member3 (1): conflict"),
        (
            vec![with_spec(build_policy(&["member2", "member3"]), json!({"conflictResolution": "Overwrite"}))],
            "adopt in member2, member3",
        ),
        (vec![merge_json(web.clone(), build_image_patch("web:3"))], "Secret planned/key\n  DELETE in member2, member3"),
        (vec![build_policy(&["memberr2"])], "it cannot be placed"),
        (
            vec![with_spec(build_policy(&["member2"]), json!({"preserveResourcesOnDeletion": true}))],
            "release in member3",
        ),
    ];
    let kinds = [&web, &map, &secret];
    for (objects, substring) in steps {
        sandbox.write_manifests("step.yaml", &objects.iter().collect::<Vec<_>>());
        let before = capture_member_objects(&sandbox, &kinds);
        let text_output = sandbox.build_regatta_command("plan -f step.yaml").output().unwrap();
        assert_eq!(text_output.status.code(), Some(1), "{text_output:?}");
        let output = collect_output(text_output).unwrap_err();
        assert!(
            output.replace('"', "'").contains(substring)
                && !output.contains("hush")
                && !output.contains("aHVzaD")
                && !output.contains('\u{1b}'),
            "{substring:?} is not in {output}"
        );
        let mut expected = list_predicted_changes(
            &serde_json::from_str(&sandbox.run_regatta("plan -f step.yaml -o json").unwrap_err()).unwrap(),
        );
        expected.retain(|change| !change.starts_with("Hold"));
        assert_eq!(capture_member_objects(&sandbox, &kinds), before);

        hub.try_kubectl("apply -f -", &sandbox.read_file("step.yaml")).unwrap();
        let check_converged = || {
            let is_reconciled = |binding: &Value| {
                binding["spec"]["retiring"].is_null()
                    && binding["spec"]["yielding"].is_null()
                    && binding["status"]["schedulerObservedGeneration"] == binding["metadata"]["generation"]
            };
            let policy = hub.get(&build_policy(&[]));
            let bindings = hub.list(&build_binding_ref(&web));
            let is_bound =
                |object: &Value| object["kind"] != "Deployment" || !hub.get(&build_binding_ref(object)).is_null();
            policy["status"]["observedGeneration"] == policy["metadata"]["generation"]
                && bindings.iter().all(is_reconciled)
                && objects.iter().all(is_bound)
                && (!substring.starts_with("hold")
                    || format_condition(&hub.get(&build_binding_ref(&conflicting)), "FullyApplied")
                        .matches("conflict:")
                        .count()
                        == 2)
        };
        wait_until(
            || (check_converged(), diff_member_objects(&before, &capture_member_objects(&sandbox, &kinds)), &expected),
            |(is_converged, seen, _)| *is_converged && *seen == expected,
        );
        assert_eq!(sandbox.run_regatta("plan -f step.yaml").unwrap(), "No copy would change.\n");
    }
}

#[test]
fn a_failed_plan_reports_the_location_and_exits_with_2() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("unplanned");
    let web = build_deployment(ns, "web");
    let secret = merge_json(build_secret(ns, "key"), json!({"immutable": true, "stringData": {"key": "hush1"}}));
    hub.kubectl_apply(&secret);
    for (object, flags, expected_error) in [
        (merge_json(web.clone(), json!({"spec": {"replicsa": 1}})), "", "unknown field \"spec.replicsa\""),
        (build_deployment("never-made", "web"), "", "namespaces \"never-made\" not found"),
        (build_kite("unknown.example.com", ns, "x"), "", "the hub has no kind Kite"),
        (merge_json(secret, json!({"stringData": {"key": "hush2"}})), "", "immutable"),
        (web.clone(), "-n other", "--namespace says other"),
        (web, "--as nobody", "forbidden"),
    ] {
        sandbox.write_manifests("bad.yaml", &[&object]);
        let output = sandbox.build_regatta_command(&format!("plan -f bad.yaml {flags}")).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        let message = collect_output(output).unwrap_err();
        assert!(
            message.contains(expected_error)
                && !message.contains("hush")
                && (message.contains("bad.yaml, line 2") || flags == "--as nobody"),
            "{message}"
        );
    }
}
