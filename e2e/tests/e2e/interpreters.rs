//! Users' Lua scripts and interpreter webhooks.

use crate::harness::*;

const CONFIG_API: &str = "config.karmada.io/v1alpha1";

/// Checks that a Kite has `spec.strings` replicas, depends on the ConfigMap `plan`, is healthy when `status.height`
/// exceeds 10, and retains the member's `spec.angle`.
fn check_kite_rules(sandbox: &Sandbox, ns: &str, group: &str) {
    let [hub, member1, member2] = sandbox.get_servers();
    let kite = with_spec(build_kite(group, ns, "kite"), json!({"strings": 3, "angle": 1, "tail": {}}));
    let policy =
        with_spec(build_policy_by_kind(ns, "p", &[&kite], &["member1", "member2"]), json!({"propagateDeps": true}));
    hub.create(&[&build_config_map(ns, "plan"), &policy, &kite]);
    hub.wait_for_field(&build_binding_ref(&kite), "/spec/replicas", 3);
    hub.wait_for_field(&build_binding_ref(&kite), "/spec/replicaRequirements/resourceRequest/cpu", "1500m");
    member2.wait_for_present(&build_config_map(ns, "plan"));
    for (member, height) in [(member1, 20), (member2, 5)] {
        member.wait_for_present(&kite);
        member.patch(&kite, json!({"status": {"height": height, "noise": "loud"}}));
    }
    hub.wait_for_field(&kite, "/status/total", 25);
    hub.wait_for_condition(&policy, "Ready", "is not healthy in member2");
    hub.wait_for_field(&build_binding_ref(&kite), "/status/aggregatedStatus/0/status", json!({"height": 20, "for": 1}));

    member1.patch(&kite, json!({"spec": {"angle": 45}}));
    hub.patch(&kite, json!({"spec": {"colour": "red"}}));
    assert_eq!(
        member1.wait_for_field(&kite, "/spec/colour", "red")["spec"],
        merge_json(hub.get(&kite)["spec"].take(), json!({"angle": 45}))
    );
    hub.wait_for_field(&build_binding_ref(&kite), "/status/aggregatedStatus/0/status/for", 2);
}

#[test]
fn scripts_implement_every_operation() {
    let sandbox = get_shared_fleet();
    let ns = sandbox.create_namespace("scripts");
    let group = "scripts.test.example";
    sandbox.install_crd(&build_scalable_crd(group));
    let scripts = [
        (
            "replicaResource",
            "local kube = require('kube') function GetReplicas(o) return o.spec.strings, {resourceRequest = {cpu = \
             kube.resourceAdd('1', '500m')}} end",
        ),
        (
            "dependencyInterpretation",
            "function GetDependencies(o) return {{apiVersion = 'v1', kind = 'ConfigMap', name = 'plan'}} end",
        ),
        ("healthInterpretation", "function InterpretHealth(o) return o.status ~= nil and o.status.height > 10 end"),
        ("retention", "function Retain(desired, observed) desired.spec.angle = observed.spec.angle return desired end"),
        (
            "statusReflection",
            "function ReflectStatus(o) return {height = (o.status or {}).height, ['for'] = \
             tonumber(o.metadata.annotations['resourcetemplate.karmada.io/generation'])} end",
        ),
        (
            "statusAggregation",
            "function AggregateStatus(o, items) o.status = {total = 0, at = os.time()} for _, i in ipairs(items or \
             {}) do o.status.total = o.status.total + ((i.status or {}).height or 0) end return o end",
        ),
    ];
    sandbox.hub.create(&[&build_customization(group, &scripts)]);
    check_kite_rules(&sandbox, ns, group);
}

fn sum_heights(aggregated_status: &Value) -> i64 {
    get_items(aggregated_status).iter().filter_map(|item| item["status"]["height"].as_i64()).sum()
}

fn build_webhook_response(request: &Value) -> Value {
    let object = &request["object"];
    let build_add_response =
        |path: &str, value: Value| build_patch_response(&json!([{"op": "add", "path": path, "value": value}]));
    let generation = get_str(&object["metadata"]["annotations"][well_known::TEMPLATE_GENERATION]).parse::<i64>().ok();
    let response = match get_str(&request["operation"]) {
        _ if request["name"] == "torn" => return json!({"successful": false, "status": {"message": "it is torn"}}),
        "InterpretReplica" => {
            json!({"replicas": object["spec"]["strings"], "replicaRequirements": {"resourceRequest": {"cpu": "1.5"}}})
        }
        "InterpretDependency" => {
            json!({
                "dependencies": [{
                    "apiVersion": "v1",
                    "kind": "ConfigMap",
                    "namespace": request["namespace"],
                    "name": "plan",
                }],
            })
        }
        "InterpretHealth" => json!({"healthy": object["status"]["height"].as_i64() > Some(10)}),
        "InterpretStatus" => json!({"rawStatus": {"height": object["status"]["height"], "for": generation}}),
        "Retain" => build_add_response("/spec/angle", request["observedObject"]["spec"]["angle"].clone()),
        "AggregateStatus" => build_add_response(
            "/status",
            json!({
                "total": sum_heights(&request["aggregatedStatus"]),
            }),
        ),
        _ => json!({}),
    };
    merge_json(response, json!({"successful": true}))
}

#[test]
fn a_webhook_implements_every_operation() {
    let sandbox = get_shared_sandbox();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("interpreter-webhook");
    let group = "hooked.test.example";
    sandbox.install_crd(&build_scalable_crd(group));
    let rule = json!({"operations": ["*"], "apiGroups": [group], "apiVersions": ["*"], "kinds": ["Kite"]});
    let webhook = json!({
        "name": group,
        "clientConfig": serve_webhook(build_webhook_response),
        "rules": [rule],
        "interpreterContextVersions": ["v1alpha1"],
    });
    hub.create(&[&build_object(
        CONFIG_API,
        "ResourceInterpreterWebhookConfiguration",
        "",
        "kites",
        json!({"webhooks": [webhook]}),
    )]);
    check_kite_rules(sandbox, ns, group);
    hub.create(&[&build_kite(group, ns, "torn")]);
    hub.wait_for_condition(
        &build_binding_ref(&build_kite(group, ns, "torn")),
        "Scheduled",
        "interpreter webhook kites/hooked.test.example refuses: it is torn",
    );
}

#[test]
fn a_bad_script_fails_only_its_own_objects() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("bad-scripts");
    let group = "bad.test.example";
    sandbox.install_crd(&build_crd(group));
    let error = hub.try_create(&build_customization(group, &[("retention", "function Retain(")])).unwrap_err();
    assert_contains(error, "spec.customizations.retention.luaScript: does not compile: script:1:");

    let script = "function GetReplicas(o)
        local name = o.metadata.name
        while name == 'loops' do pcall(function() while true do end end) end
        if name == 'matches' then string.find(string.rep('a', 200), string.rep('a-', 50) .. 'b') end
        if name == 'recurses' then string.find(string.rep('a', 3000000), string.rep('a?', 3000000)) end
        if name == 'grows' then local s = 'x' while true do s = s .. s end end
        return name == 'babbles' and 'many' or 1
    end";
    let customization = build_customization(group, &[("replicaResource", script)]);
    let failures = [
        ("loops", "runs for more than 1 s"),
        ("matches", "runs for more than 1 s"),
        ("recurses", "crashes Lua"),
        ("grows", "more than 64 MiB"),
        ("babbles", "must return a replica count"),
    ];
    let valid_kite = build_kite(group, ns, "fine");
    let map = build_config_map(ns, "map");
    hub.create(&[&customization, &build_policy_by_kind(ns, "p", &[&valid_kite, &map], &["member1"])]);
    for (name, _) in &failures {
        hub.create(&[&build_kite(group, ns, name)]);
    }
    hub.create(&[&valid_kite, &map]);
    for object in [&map, &valid_kite] {
        member1.wait_for_present(object);
    }
    for (name, expected_error) in failures {
        assert_contains(
            hub.wait_for_condition(&build_binding_ref(&build_kite(group, ns, name)), "Ready", expected_error),
            "GetReplicas of ResourceInterpreterCustomization",
        );
    }
    hub.delete(&customization);
    member1.wait_for_present(&build_kite(group, ns, "loops"));
}

#[test]
fn a_script_can_be_run_without_a_hub() {
    let sandbox = get_shared_fleet();
    let scripts = [
        ("replicaRevision", "function ReviseReplica(o, n) o.spec.size = n return o end"),
        ("healthInterpretation", "function InterpretHealth(o) return 1 end"),
    ];
    for (file, content) in [
        ("rules.json", build_customization("local.test.example", &scripts)),
        ("kite.json", build_kite("local.test.example", "a", "b")),
    ] {
        std::fs::write(sandbox.directory.join(file), content.to_string()).unwrap();
    }
    let interpret = |arguments: &str| sandbox.run_regatta(&format!("interpret -f rules.json {arguments}"));
    assert_contains(interpret("--check").unwrap(), "ReviseReplica, InterpretHealth");
    assert_contains(
        interpret("--operation ReviseReplica --desired-file kite.json --desired-replica 7").unwrap(),
        "size: 7",
    );
    assert_contains(
        interpret("--operation InterpretHealth --observed-file kite.json").unwrap_err(),
        "must return true or false",
    );
    assert_contains(
        interpret("--operation retain --observed-file kite.json").unwrap_err(),
        "there is no retention script",
    );
}
