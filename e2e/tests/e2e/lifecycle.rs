//! Dependencies, revisions and finished Jobs across changes of placement and API version.

use crate::harness::*;
use axum::{Json, Router, routing::post};
use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::sync::watch;

const BAD_IMAGE: &str = "registry.invalid/web:2";

/// Builds a merge patch that sets a Deployment's `image` and references the ConfigMap `name`.
fn use_config_map(name: &str, image: &str) -> Value {
    let container = json!({"name": "app", "image": image, "envFrom": [{"configMapRef": {"name": name}}]});
    json!({"spec": {"template": {"spec": {"containers": [container]}}}})
}

/// Stages a policy: member1 is the canary, and the other clusters follow all at once.
fn add_stages(policy: Value, second_stage: Value) -> Value {
    let stages = json!([
        {"name": "canary", "clusterSelector": {"clusterNames": ["member1"]}},
        merge_json(json!({"name": "rest", "maxConcurrency": "100%"}), second_stage),
    ]);
    with_spec(
        policy,
        json!({"propagateDeps": true, "rolloutStrategy": {"type": "Staged", "staged": {"stages": stages}}}),
    )
}

#[test]
fn an_edit_that_drops_a_cluster_and_adds_a_misspelt_name_removes_nothing() {
    let sandbox = get_shared_fleet();
    let [hub, _, member2] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("misspelt");
    let web = build_deployment(namespace, "web");
    let policy = build_policy_by_kind(namespace, "web", &[&web], &["member1", "member2"]);
    hub.create(&[&policy, &web]);
    let copy = member2.wait_for_present(&web);
    hub.patch(&policy, build_clusters_patch(&["member1", "membre3"]));
    let scheduled = hub.wait_for_condition(&build_binding_ref(&web), "Scheduled", "False UnknownCluster");
    assert_contains(scheduled, "the removal from member2 waits, because the same edit adds membre3");
    hub.patch(&web, build_image_patch("web:2"));
    assert_eq!(get_uid(&member2.wait_for_field(&web, IMAGE_POINTER, "web:2")), get_uid(&copy));

    hub.patch(&policy, build_clusters_patch(&["member1", "member3"]));
    sandbox.wait_for_running(&web, "a2 c2");
}

#[test]
fn a_pruned_config_map_stays_while_a_revision_in_use_needs_it() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("pruned-revision");
    let [old, new] = ["v1", "v2"].map(|name| build_config_map(namespace, name));
    let web = merge_json(build_deployment(namespace, "web"), use_config_map("v1", "web:1"));
    let policy =
        add_stages(build_policy_by_kind(namespace, "web", &[&web], &["member1", "member2"]), json!({"approval": true}));
    hub.create(&[&policy, &old, &new, &web]);
    hub.wait_for_condition(&build_binding_ref(&web), "Ready", "True");
    let old_uids = sandbox.get_member_uids(&old);

    hub.patch(&web, use_config_map("v2", "web:1"));
    hub.run_kubectl("delete configmap/v1 -n pruned-revision --cascade=foreground --timeout 90s");
    hub.wait_for_condition(&build_binding_ref(&web), "RolledOut", "waits for approval");
    sandbox.run_regatta("rollout undo deploy/web -n pruned-revision").unwrap();
    member1.wait_for_field(&web, "/spec/template/spec/containers/0/envFrom/0/configMapRef/name", "v1");
    hub.wait_for_condition(&build_binding_ref(&old), "FullyApplied", "an earlier version of a workload");
    assert_eq!(sandbox.get_member_uids(&old), old_uids);

    hub.patch(&web, use_config_map("v2", "web:2"));
    hub.wait_for_condition(&build_binding_ref(&web), "RolledOut", "revision 3 waits for approval");
    sandbox.run_regatta("rollout approve deploy/web -n pruned-revision").unwrap();
    hub.wait_for_absent(&build_binding_ref(&old));
    assert!(member1.get(&old).is_null() && member2.get(&old).is_null());

    // A rollback to a revision whose ConfigMap is deleted is blocked, and the running copies are kept.
    sandbox.run_regatta("rollout undo deploy/web -n pruned-revision --to-revision 1").ok();
    hub.wait_for_condition(&build_binding_ref(&web), "FullyApplied", "revision 1 uses ConfigMap pruned-revision/v1");
    assert_eq!(member2.get(&web).pointer(IMAGE_POINTER).unwrap(), "web:2");
}

#[test]
fn a_config_map_stays_while_a_copy_uses_it_whatever_its_own_policy_says() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("own-policy-in-use");
    let settings = build_config_map(namespace, "settings");
    let web = merge_json(build_deployment(namespace, "web"), use_config_map("settings", "web:1"));
    let settings_policy = build_policy_by_kind(namespace, "settings", &[&settings], &["member1"]);
    hub.create(&[&settings_policy, &build_policy_by_kind(namespace, "web", &[&web], &["member1"]), &settings, &web]);
    sandbox.wait_for_applied(&web);
    sandbox.wait_for_applied(&settings);
    hub.patch(&settings_policy, build_clusters_patch(&["member2"]));
    hub.wait_for_condition(
        &build_binding_ref(&settings),
        "FullyApplied",
        "Deployment own-policy-in-use/web still uses it",
    );
    hub.wait_for_field(&build_binding_ref(&settings), "/status/stillUsedIn", json!(["member1"]));
    hub.delete(&web);
    member1.wait_for_absent(&settings);
}

#[test]
fn suspension_covers_a_dependency_unless_an_active_workload_needs_the_edit() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("suspended-dependency");
    let settings = build_config_map(namespace, "settings");
    let create_workload = |name: &str, clusters: &[&str]| {
        let web = merge_json(build_deployment(namespace, name), use_config_map("settings", "web:1"));
        let policy = with_spec(build_policy_by_name(namespace, name, &web, clusters), json!({"propagateDeps": true}));
        hub.create(&[&policy, &web]);
        sandbox.wait_for_applied(&web);
        policy
    };
    hub.create(&[&settings]);
    let suspended_policy = create_workload("suspended", &["member1", "member2"]);
    create_workload("active", &["member2"]);
    member1.wait_for_present(&settings);

    hub.patch(&suspended_policy, json!({"spec": {"suspension": {"dispatching": true}}}));
    hub.patch(&settings, build_value_patch("2"));
    member2.wait_for_field(&settings, "/data/value", "2");
    hub.wait_for_condition(
        &build_binding_ref(&settings),
        "FullyApplied",
        "is applied in 1 of 2 clusters; member1: each workload",
    );
    assert_eq!(member1.get(&settings)["data"]["value"], "1");

    hub.patch(&suspended_policy, json!({"spec": {"suspension": null}}));
    member1.wait_for_field(&settings, "/data/value", "2");
}

#[test]
fn a_finished_job_or_pod_does_not_run_again() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("finished-work");
    let task = build_job(namespace, "task");
    // The simulated nodes let a Helm hook's Pod succeed.
    let pod_fields =
        json!({"metadata": {"annotations": {"helm.sh/hook": "test"}}, "spec": task["spec"]["template"]["spec"]});
    let pod = build_object("v1", "Pod", namespace, "once", pod_fields);
    let policy = build_policy_by_kind(namespace, "work", &[&task, &pod], &["member1"]);
    hub.create(&[&policy, &task, &pod]);
    hub.wait_for_condition(&task, "Complete", "True");
    hub.wait_for_field(&build_binding_ref(&pod), "/status/aggregatedStatus/0/status/phase", "Succeeded");

    member1.delete(&pod);
    member1.wait_for_absent(&pod);
    hub.patch(&policy, build_clusters_patch(&["member2"]));
    for template in [&task, &pod] {
        hub.wait_for_condition(&build_binding_ref(template), "Scheduled", "it has finished");
        assert_eq!(format_assignments(&hub.get(&build_binding_ref(template))), "a1");
        assert!(member2.get(template).is_null());
    }
    assert!(member1.get(&pod).is_null() && !member1.get(&task).is_null());

    hub.try_kubectl("replace --force -f -", &task.to_string()).unwrap();
    member2.wait_for_condition(&task, "Complete", "True");
}

#[test]
fn only_running_pods_prove_a_revision_and_the_first_cluster_with_replicas_is_the_canary() {
    let sandbox = get_shared_fleet();
    let [hub, _, member2, member3] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("unproven-revision");
    let web = build_deployment(namespace, "web");
    let weighted = with_placement(
        build_policy_by_kind(namespace, "web", &[&web], &["member2", "member3"]),
        build_weighted_placement(&[1, 1, 1]),
    );
    hub.create(&[&add_stages(weighted, json!({})), &web]);
    sandbox.wait_for_running(&web, "b1 c1");
    hub.patch(&web, build_replicas_patch(0));
    hub.wait_for_assignments(&web, "b0 c0");
    hub.patch(&web, build_image_patch(BAD_IMAGE));
    hub.wait_for_condition(&build_binding_ref(&web), "RolledOut", "waits for replicas");
    assert_eq!(hub.get(&build_binding_ref(&web))["spec"]["rollout"]["lastGood"], 1);

    hub.patch(&web, build_replicas_patch(2));
    hub.wait_for_condition(&build_binding_ref(&web), "RolledOut", "is being tried in member2, at stage canary");
    assert_eq!(member2.wait_for_field(&web, "/spec/replicas", 1).pointer(IMAGE_POINTER).unwrap(), BAD_IMAGE);
    assert_eq!(member3.wait_for_field(&web, "/spec/replicas", 1).pointer(IMAGE_POINTER).unwrap(), "web:1");
}

#[test]
fn a_failed_replica_revision_blocks_the_write_of_a_staged_workload() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("failed-revision");
    let group = "revise.test.example";
    sandbox.install_crd(&build_scalable_crd(group));
    let script = "function ReviseReplica(kite, count) if count == 3 then error('unavailable') end kite.spec.size = \
        count return kite end";
    let template = build_kite(group, namespace, "web");
    let policy = add_stages(build_policy_by_kind(namespace, "web", &[&template], &["member1"]), json!({}));
    hub.create(&[&build_customization(group, &[("replicaRevision", script)]), &policy, &template]);
    member1.wait_for_field(&template, "/spec/size", 2);
    hub.patch(&template, json!({"spec": {"size": 3}}));
    hub.wait_for_condition(&build_binding_ref(&template), "FullyApplied", "unavailable");
    assert_eq!(member1.get(&template)["spec"]["size"], 2);
    hub.patch(&template, json!({"spec": {"size": 4}}));
    member1.wait_for_field(&template, "/spec/size", 4);
}

#[test]
fn bindings_and_revisions_follow_a_crd_to_its_new_version() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("new-crd-version");
    let group = "versions.test.example";
    let mut crd = build_crd(group);
    sandbox.install_crd(&crd);
    let template = build_kite(group, namespace, "web");
    let old_template = merge_json(template.clone(), json!({"apiVersion": format!("{group}/v1beta1")}));
    let both = ["member1", "member2"];
    let old_policy =
        add_stages(build_policy_by_kind(namespace, "web", &[&old_template], &both), json!({"approval": true}));
    hub.create(&[&old_policy, &old_template]);
    member2.wait_for_present(&template);
    hub.patch(&template, json!({"spec": {"size": 3}}));
    hub.wait_for_condition(&build_binding_ref(&template), "RolledOut", "revision 2 waits for approval");
    let binding_uid = get_uid(&hub.get(&build_binding_ref(&template))).to_owned();

    hub.patch(&old_policy, build_policy_by_kind(namespace, "web", &[&template], &both));
    hub.wait_for_field(&build_binding_ref(&template), "/metadata/ownerReferences/0/apiVersion", format!("{group}/v1"));
    crd["spec"]["versions"][1]["served"] = false.into();
    hub.patch(&crd, json!({"spec": crd["spec"]}));
    member2.wait_for_field(&crd, "/spec/versions/1/served", false);
    member2.delete(&template);
    member2.wait_for_field(&template, "/spec/size", 2);
    assert_eq!(member1.get(&template)["spec"]["size"], 3);
    let binding = hub.get(&build_binding_ref(&template));
    assert_eq!(get_uid(&binding), binding_uid);
    assert_eq!(get_items(&binding["spec"]["rollout"]["revisions"]).len(), 2);
}

#[test]
fn a_recreated_template_replaces_an_immutable_copy_but_not_a_claim() {
    let sandbox = start_sandbox("--members 1 --no-pods");
    let [hub, member1] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("immutable");
    let settings = merge_json(build_config_map(namespace, "settings"), json!({"immutable": true}));
    let web = build_deployment(namespace, "web");
    let claim_spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claim = build_object("v1", "PersistentVolumeClaim", namespace, "data", json!({"spec": claim_spec}));
    hub.create(&[&build_policy_by_kind(namespace, "all", &[&settings, &web, &claim], &[]), &settings, &web, &claim]);
    for template in [&settings, &web, &claim] {
        sandbox.wait_for_applied(template);
    }
    let claim_uids = sandbox.get_member_uids(&claim);

    // With the controller manager stopped, it is certain to find the new templates before it has deleted any copy.
    sandbox.stop_process("regatta-controller-manager", rustix::process::Signal::TERM);
    let labels = json!({"app": "other"});
    let new_selector =
        json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}});
    let new_mode = json!({"spec": {"accessModes": ["ReadWriteMany"]}});
    for (template, patch) in [(&settings, build_value_patch("2")), (&web, new_selector), (&claim, new_mode)] {
        hub.delete(template);
        hub.create(&[&merge_json(template.clone(), patch)]);
    }
    sandbox.restart_stopped_processes();
    member1.wait_for_field(&settings, "/data/value", "2");
    member1.wait_for_field(&web, "/spec/selector/matchLabels/app", "other");
    hub.wait_for_condition(&build_binding_ref(&claim), "FullyApplied", "is not replaced because it holds data");
    assert_eq!(sandbox.get_member_uids(&claim), claim_uids);
}

#[test]
fn a_hanging_interpreter_delays_no_affinity_group_in_another_namespace() {
    let sandbox = get_shared_sandbox();
    let [hub, member1] = sandbox.get_servers();
    let slow_namespace = sandbox.create_namespace("affinity-slow");
    let other_namespace = sandbox.create_namespace("affinity-other");
    let group = "hanging.test.example";
    sandbox.install_crd(&build_scalable_crd(group));

    let call_count = watch::Sender::new(0);
    let (release, is_released) = watch::channel(false);
    let counter = call_count.clone();
    let respond = async move |Json(review): Json<Value>| {
        counter.send_modify(|count| *count += 1);
        is_released.clone().wait_for(|is_released| *is_released).await.ok();
        let response = json!({"uid": review["request"]["uid"], "successful": true});
        Json(json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}))
    };
    let (port, certificate) = serve_https(Router::new().route("/", post(respond)));
    let webhook = json!({
        "name": group,
        "clientConfig": {"url": format!("https://127.0.0.1:{port}/"), "caBundle": BASE64_STANDARD.encode(certificate)},
        "rules": [{"operations": ["ReviseReplica"], "apiGroups": [group], "apiVersions": ["*"], "kinds": ["Kite"]}],
        "interpreterContextVersions": ["v1alpha1"],
        "timeoutSeconds": 30,
    });
    let kind = "ResourceInterpreterWebhookConfiguration";
    hub.create(&[&build_object("config.karmada.io/v1alpha1", kind, "", group, json!({"webhooks": [webhook]}))]);

    let placement = merge_json(
        build_weighted_placement(&[1, 1]),
        json!({"workloadAffinity": {"affinity": {"groupByLabelKey": "app"}}}),
    );
    let in_group = json!({"metadata": {"labels": {"app": "shop"}}});
    hub.create(&[&with_placement(
        build_policy_by_kind(slow_namespace, "all", &[&build_kite(group, slow_namespace, "any")], &[]),
        placement.clone(),
    )]);
    for index in 0..40 {
        hub.create(&[&merge_json(build_kite(group, slow_namespace, &format!("kite-{index}")), in_group.clone())]);
    }
    wait_until(|| *call_count.borrow(), |count| *count > 0);
    let web = merge_json(build_deployment(other_namespace, "web"), in_group);
    hub.create(&[&with_placement(build_policy_by_kind(other_namespace, "web", &[&web], &[]), placement), &web]);
    member1.wait_for_present(&web);

    release.send_replace(true);
    wait_until(|| hub.list(&build_binding_ref(&build_kite(group, slow_namespace, "any"))).len(), |count| *count == 40);
}

#[test]
fn the_order_of_two_deletions_decides_whether_a_custom_resource_is_deleted_with_its_crd() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("deleted-with-crd");
    for (index, is_resource_first) in [true, false, true, true].into_iter().enumerate() {
        let group = format!("together{index}.test.example");
        let crd = build_crd(&group);
        sandbox.install_crd(&crd);
        let templates: Vec<_> =
            (0..10).map(|number| build_kite(&group, namespace, &format!("kite-{index}-{number}"))).collect();
        hub.create(&[&build_policy_by_kind(namespace, &group, &[&templates[0]], &["member1"])]);
        hub.create(&Vec::from_iter(&templates));
        for template in &templates {
            sandbox.wait_for_applied(template);
        }

        let crd_uid = get_uid(&hub.get(&crd)).to_owned();
        let crd_path = hub.get_path(&crd);
        let collection = hub.get_path(&templates[0]).rsplit_once('/').unwrap().0.to_owned();
        let delete_resources = async || {
            let request = http::Request::delete(&collection).body(Vec::new()).unwrap();
            hub.rest.client().request_text(request).await
        };
        RUNTIME.block_on(async {
            if is_resource_first {
                delete_resources().await.unwrap();
            }
            hub.rest.delete(&crd_path, &crd_uid, None).await.unwrap();
            // The CRD may already be deleted.
            delete_resources().await.ok();
        });
        for template in &templates {
            hub.wait_for_absent(&build_binding_ref(template));
            let copy = member1.get(template);
            assert!(if is_resource_first { copy.is_null() } else { is_released(&copy) }, "{index}: {copy}");
        }
    }
}
