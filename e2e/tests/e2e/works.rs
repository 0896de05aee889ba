//! Works, as read-only views of what each member gets.

use crate::harness::*;

const WORK_API_PATH: &str = "/apis/work.karmada.io/v1alpha1";

#[test]
fn a_templates_progress_is_recorded_in_events() {
    let sandbox = start_sandbox("--members 1");
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("events");
    let web = build_deployment(ns, "web");
    let policy = build_policy_by_kind(ns, "p", &[&web], &[]);
    hub.create(&[&policy, &web]);
    for reason in ["ApplyPolicy", "GetReplicas", "ScheduleBinding", "SyncWork", "AggregateStatus"] {
        hub.wait_for_event(ns, &format!("{reason}Succeed"), "");
    }
    hub.patch(&policy, json!({"spec": {"suspension": {"dispatching": true}}}));
    hub.wait_for_event("karmada-es-member1", "WorkDispatching", "suspended");
    let described = hub.run_kubectl("describe works -n karmada-es-member1");
    for reason in ["SyncSucceed", "ReflectStatusSucceed", "InterpretHealthSucceed"] {
        assert_contains(&described, reason);
    }
}

#[test]
fn a_work_shows_the_members_copy_and_follows_it() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("work-view");
    let web = build_deployment(ns, "viewed");
    let rule = json!({
        "targetCluster": {"clusterNames": ["member2"]},
        "overriders": {"imageOverrider": [{"component": "Registry", "operator": "replace", "value": "mirror.example"}]},
    });
    let policy = with_placement(
        build_policy_by_kind(ns, "web", &[&web], &["member1", "member2"]),
        build_weighted_placement(&[3, 1]),
    );
    hub.create(&[
        &build_override_policy(ns, "mirror", rule),
        &policy,
        &merge_json(web.clone(), build_replicas_patch(4)),
    ]);
    sandbox.wait_for_running(&web, "a3 b1");
    let selector = format!(
        "{}={}",
        well_known::BINDING_ID,
        get_str(&hub.get(&build_binding_ref(&web))["metadata"]["labels"][well_known::BINDING_ID])
    );
    let list_path = format!("{WORK_API_PATH}/works?labelSelector={selector}");
    let is_healthy = |work: &Value| {
        work["status"]["manifestStatuses"][0]["health"] == "Healthy"
            && format_condition(work, "Applied").starts_with("True")
    };
    let list = wait_until(
        || hub.send_get(&list_path).body,
        |list| get_items(&list["items"]).iter().filter(|work| is_healthy(work)).count() == 2,
    );
    let summarize_work = |work: &Value| {
        json!([
            work["metadata"]["namespace"],
            work["spec"]["workload"]["manifests"][0]["spec"]["replicas"],
            work["spec"]["workload"]["manifests"][0].pointer(IMAGE_POINTER)
        ])
    };
    assert_eq!(
        get_items(&list["items"]).iter().map(summarize_work).collect::<Value>(),
        json!([["karmada-es-member1", 3, "web:1"], ["karmada-es-member2", 1, "mirror.example/web:1"]])
    );
    assert_contains(get_str(&list["items"][1]["metadata"]["annotations"][well_known::APPLIED_OVERRIDES]), "mirror");

    let name = get_str(&member1.get(&web)["metadata"]["annotations"][well_known::WORK_NAME]).to_owned();
    let work_path = format!("{WORK_API_PATH}/namespaces/karmada-es-member1/works/{name}");
    assert_eq!(
        hub.send_get(&work_path).body["metadata"]["uid"],
        member1.get(&web)["metadata"]["labels"][well_known::WORK_ID]
    );
    let table = hub.run_kubectl(&format!("get works -n karmada-es-member1 --field-selector metadata.name={name}"));
    assert_contains(
        table.split_whitespace().collect::<Vec<_>>().join(" "),
        &format!("NAME WORKLOAD-KIND APPLIED AGE {name} Deployment True"),
    );
    assert_eq!(hub.run_kubectl(&format!("get works -A -l {selector} --chunk-size 1 -o name")).lines().count(), 2);
    assert_eq!(hub.send_get(&format!("{WORK_API_PATH}/works?labelSelector=a%20b")).code, 400);
    assert_contains(
        hub.start_watch(&format!("{list_path}&watch=true&resourceVersion=1")).wait_for_line(&["ERROR"]),
        "410",
    );

    for method in ["PUT", "PATCH", "DELETE"] {
        assert_eq!(hub.send_request(&format!("{method} {work_path}"), &[], &json!({})).code, 405);
    }
    let get_as_viewer =
        || hub.send_request(&format!("GET {work_path}"), &[("impersonate-user", "work-viewer")], &Value::Null).code;
    hub.grant_permission(
        "binding-viewer",
        "work-viewer",
        json!({"apiGroups": ["work.karmada.io"], "resources": ["resourcebindings"], "verbs": ["*"]}),
    );
    assert_eq!(get_as_viewer(), 403);
    hub.grant_permission(
        "work-viewer",
        "work-viewer",
        json!({"apiGroups": ["work.karmada.io"], "resources": ["works"], "verbs": ["get"]}),
    );
    wait_until(get_as_viewer, |code| *code == 200);

    let watch = hub.start_watch(&format!(
        "{list_path}&watch=true&resourceVersion={}",
        get_str(&list["metadata"]["resourceVersion"])
    ));
    hub.patch(&web, build_image_patch("web:2"));
    watch.wait_for_line(&["MODIFIED", "mirror.example/web:2"]);
    hub.patch(&policy, build_clusters_patch(&["member2"]));
    watch.wait_for_line(&["DELETED", "karmada-es-member1"]);
    hub.delete(&web);
    watch.wait_for_line(&["DELETED", "karmada-es-member2"]);
}
