//! Which fields of a copy the hub may change or remove, whoever has written to it before.

use crate::harness::*;

const CONTAINER: &str = "/spec/template/spec/containers/0";
const NODE_PORT: &str = "/spec/ports/0/nodePort";

fn build_service(namespace: &str, name: &str, spec: Value) -> Value {
    build_object("v1", "Service", namespace, name, json!({"spec": spec}))
}

/// Returns `deployment` with `fields` merged into its first container.
fn with_container_fields(mut deployment: Value, fields: Value) -> Value {
    json_patch::merge(deployment.pointer_mut(CONTAINER).unwrap(), &fields);
    deployment
}

#[track_caller]
fn send_json_patch(server: &Server, object: &Value, operations: Value) {
    let path = format!("{}?fieldManager=kubectl-edit", server.get_path(object));
    RUNTIME.block_on(server.rest.json_patch(&path, get_items(&operations))).unwrap();
}

fn build_replace(path: &str, value: Value) -> Value {
    json!({"op": "replace", "path": path, "value": value})
}

#[test]
fn an_adopted_object_is_edited_like_a_created_copy_whatever_deployed_it() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("deployers");
    let propagation = build_policy_by_kind(ns, "p", &[&build_deployment(ns, "any")], &["member1"]);
    hub.create(&[&with_spec(propagation, json!({"conflictResolution": "Overwrite"}))]);
    let build_variables =
        |names: &[&str]| names.iter().map(|name| json!({"name": name, "value": "1"})).collect::<Value>();
    for (name, command) in [
        ("helm", "create --field-manager helm"),
        ("argocd", "apply --server-side --field-manager argocd-controller"),
        ("unknown-client-side", "create --field-manager in-house"),
        ("unknown-server-side", "apply --server-side --field-manager in-house"),
    ] {
        let build_web = |variables: &[&str]| {
            let web = merge_json(
                build_deployment(ns, name),
                json!({"metadata": {"labels": {"version": "1"}}, "spec": {"replicas": 0}}),
            );
            with_container_fields(web, json!({"env": build_variables(variables)}))
        };
        let web = build_web(&["KEPT", "DROPPED"]);
        member1.try_kubectl(&format!("{command} -f -"), &build_web(&["KEPT", "DROPPED", "OLD"]).to_string()).unwrap();
        member1.patch(&web, json!({"spec": {"template": {"metadata": {"annotations": {"mesh": "injected"}}}}}));
        let original_uid = get_uid(&member1.get(&web)).to_owned();
        hub.create(&[&web]);
        member1.wait_for_field(&web, &format!("{CONTAINER}/env"), build_variables(&["KEPT", "DROPPED"]));

        hub.patch(&web, merge_json(build_web(&["KEPT"]), json!({"metadata": {"labels": {"version": "2"}}})));
        hub.patch(&web, json!({"metadata": {"labels": {"version": null}}}));
        let copy = member1.wait_for_field(&web, "/metadata/labels/version", Value::Null);
        assert_eq!(copy.pointer(CONTAINER).unwrap()["env"], build_variables(&["KEPT"]), "{name}");
        assert_eq!(copy["spec"]["template"]["metadata"]["annotations"]["mesh"], "injected", "{name}");
        assert_eq!(get_uid(&copy), original_uid);
    }
}

#[test]
fn drift_that_excludes_the_desired_value_is_reverted_in_place() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("exclusive");
    let container = json!({
        "env": [{"name": "A", "value": "1"}, {"name": "B", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "ports": [{"name": "http", "containerPort": 80}],
        "livenessProbe": {"httpGet": {"port": 80}},
        "resources": {"requests": {"cpu": "2"}},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    let volumes = json!({"spec": {"volumes": [{"name": "data", "configMap": {"name": "data"}}]}});
    let spec = json!({"replicas": 0, "strategy": {"type": "Recreate"}, "template": volumes});
    let build_web =
        |name| with_container_fields(with_spec(build_deployment(ns, name), spec.clone()), container.clone());
    let replace_in_container = |field: &str, value| build_replace(&format!("{CONTAINER}/{field}"), value);
    let field_reference = json!({"fieldRef": {"fieldPath": "metadata.name"}});
    let web_edits = [
        ("port", replace_in_container("ports/0/containerPort", 81.into())),
        ("value", replace_in_container("env/0", json!({"name": "A", "valueFrom": field_reference}))),
        ("value-from", replace_in_container("env/1", json!({"name": "B", "value": "2"}))),
        ("probe", replace_in_container("livenessProbe", json!({"exec": {"command": ["true"]}}))),
        ("limits", replace_in_container("resources", json!({"requests": {"cpu": "1"}, "limits": {"cpu": "1"}}))),
        ("volume", build_replace("/spec/template/spec/volumes/0", json!({"name": "data", "emptyDir": {}}))),
        ("strategy", build_replace("/spec/strategy", json!({"type": "RollingUpdate"}))),
    ];
    let renumber = || json!([build_replace("/spec/ports/0/port", 81.into())]);
    let budget = build_object("policy/v1", "PodDisruptionBudget", ns, "budget", json!({"spec": {"minAvailable": 1}}));
    let mut cases = vec![
        (build_web("all"), web_edits.iter().map(|(_, edit)| edit.clone()).collect()),
        (build_service(ns, "named", json!({"ports": [{"name": "http", "port": 80}]})), renumber()),
        (build_service(ns, "unnamed", json!({"ports": [{"port": 80}]})), renumber()),
        (budget, json!([build_replace("/spec", json!({"maxUnavailable": 1}))])),
    ];
    cases.extend(web_edits.map(|(name, edit)| (build_web(name), json!([edit]))));
    hub.create(&[&build_policy_by_kind(ns, "p", &[&cases[0].0, &cases[1].0, &cases[3].0], &["member1"])]);
    for (template, mut operations) in cases {
        hub.create(&[&template]);
        member1.wait_for_present(&template);
        if template["kind"] == "Deployment" {
            // Fields that the member adds must be kept if they exclude no desired field.
            let sidecar = json!({"name": "sidecar", "image": "proxy"});
            let add_sidecar = json!({"op": "add", "path": "/spec/template/spec/containers/-", "value": sidecar});
            let add_variable = json!({"op": "add", "path": format!("{CONTAINER}/env/-"), "value": {"name": "OWN"}});
            send_json_patch(member1, &template, json!([add_sidecar, add_variable]));
        }
        let expected = member1.get(&template);
        send_json_patch(member1, &template, operations.take());
        assert_eq!(get_uid(&member1.wait_for_field(&template, "/spec", expected["spec"].clone())), get_uid(&expected));
    }
}

#[test]
fn a_members_field_survives_an_edit_that_is_invalid_by_itself() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("invalid-edit");
    let web = merge_json(build_deployment(ns, "web"), build_replicas_patch(0));
    hub.create(&[&build_policy_by_kind(ns, "p", &[&web], &["member1"]), &web]);
    member1.wait_for_present(&web);
    member1.patch(&web, json!({"spec": {"minReadySeconds": 3}}));
    let negative_limit = json!({"operator": "replace", "path": "/spec/revisionHistoryLimit", "value": -1});
    let broken = build_override_policy(ns, "broken", json!({"overriders": {"plaintext": [negative_limit]}}));
    hub.create(&[&broken]);
    hub.wait_for_condition(&build_binding_ref(&web), "FullyApplied", "spec.revisionHistoryLimit");
    hub.delete(&broken);
    hub.patch(&web, build_image_patch("web:2"));
    assert_eq!(member1.wait_for_field(&web, IMAGE_POINTER, "web:2")["spec"]["minReadySeconds"], 3);
}

#[test]
fn a_service_keeps_its_node_port_when_the_port_changes() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("node-ports");
    let service = build_service(ns, "web", json!({"type": "NodePort", "ports": [{"name": "http", "port": 80}]}));
    hub.create(&[&build_policy_by_kind(ns, "p", &[&service], &["member1"]), &service]);
    let node_port = member1.wait_for_present(&service).pointer(NODE_PORT).unwrap().clone();
    let assert_kept = |port: u16| {
        assert_eq!(
            member1.wait_for_field(&service, "/spec/ports/0/port", port).pointer(NODE_PORT),
            Some(&node_port),
            "{port}"
        );
    };
    hub.patch(&service, json!({"spec": {"ports": [{"name": "web", "port": 81}]}}));
    assert_kept(81);
    // An edit in place makes the user the owner of the node port that the hub allocated.
    for port in [82, 81] {
        send_json_patch(hub, &service, json!([build_replace("/spec/ports/0/port", port.into())]));
        assert_kept(port);
    }

    // A node port that the user sets is propagated. Automatic allocation leaves the start of the range free.
    send_json_patch(
        hub,
        &service,
        json!([build_replace("/spec/ports/0/port", 83.into()), build_replace(NODE_PORT, 30017.into())]),
    );
    member1.wait_for_field(&service, NODE_PORT, 30017);
    hub.patch(&service, json!({"spec": {"type": "ClusterIP"}}));
    assert_eq!(member1.wait_for_field(&service, "/spec/type", "ClusterIP").pointer(NODE_PORT), None);
}

#[test]
fn held_drift_survives_changes_of_the_managed_metadata_alone() {
    const DRIFT_PATHS: &str = "/status/aggregatedStatus/0/drift/paths";
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("held-drift");
    let web = with_container_fields(build_deployment(ns, "web"), json!({"env": [{"name": "A", "value": "1"}]}));
    let build_policy =
        |name| with_spec(build_policy_by_name(ns, name, &web, &["member1"]), json!({"driftPolicy": {"mode": "Hold"}}));
    hub.create(&[&build_policy("first"), &web]);
    member1.wait_for_present(&web);
    let remove_variables = json!({"op": "remove", "path": format!("{CONTAINER}/env")});
    send_json_patch(member1, &web, json!([build_replace(IMAGE_POINTER, "edited".into()), remove_variables]));
    let drifted_spec = member1.get(&web)["spec"].take();
    let expected_paths = json!([format!("{CONTAINER}/env"), IMAGE_POINTER]);
    hub.wait_for_field(&build_binding_ref(&web), DRIFT_PATHS, expected_paths.clone());
    let assert_held = |annotation: &str, value: &str| {
        let copy = member1.wait_for_object(&web, |copy| copy["metadata"]["annotations"][annotation] == value);
        assert_eq!(copy["spec"], drifted_spec);
        sandbox.run_regatta(&format!("wait deployment/web -n {ns}")).unwrap();
        hub.wait_for_field(&build_binding_ref(&web), DRIFT_PATHS, expected_paths.clone());
    };

    let second = with_spec(build_policy("second"), json!({"priority": 1, "preemption": "Always"}));
    hub.create(&[&second]);
    assert_held(well_known::POLICY_NAME, "second");
    hub.patch(&second, json!({"spec": {"conflictResolution": "Overwrite"}}));
    assert_held(well_known::CONFLICT_RESOLUTION, "overwrite");

    hub.patch(&web, build_replicas_patch(1));
    assert_eq!(member1.wait_for_field(&web, IMAGE_POINTER, "web:1").pointer(CONTAINER).unwrap()["env"][0]["name"], "A");
}
