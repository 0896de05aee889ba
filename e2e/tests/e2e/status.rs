//! Status aggregation for built-in kinds, and the fields that a member retains.

use crate::harness::*;

#[test]
fn kubectl_waits_for_every_member_and_reports_a_missed_deadline() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("conditions");
    let web = with_spec(build_deployment(ns, "web"), json!({"progressDeadlineSeconds": 5}));
    let broken =
        json!({"imageOverrider": [{"component": "Registry", "operator": "replace", "value": "registry.invalid"}]});
    let broken = build_override_policy(
        ns,
        "broken",
        json!({"targetCluster": {"clusterNames": ["member2"]}, "overriders": broken}),
    );
    let policy = build_policy_by_kind(ns, "p", &[&web], &["member1", "member2"]);
    hub.create(&[&broken, &policy, &web]);
    member1.wait_for_condition(&web, "Available", "True");
    hub.wait_for_condition(&web, "Available", "False MinimumReplicasUnavailable: not available in member2");
    assert_contains(
        hub.try_kubectl("rollout status deployment/web -n conditions --timeout 90s", "").unwrap_err(),
        "exceeded its progress deadline",
    );
    hub.wait_for_condition(&policy, "Stalled", "fails in member2: ProgressDeadlineExceeded");

    hub.delete(&broken);
    hub.run_kubectl("wait deployment/web -n conditions --for=condition=Available --timeout 90s");
    assert_contains(format_condition(&sandbox.members[1].get(&web), "Available"), "True");
}

#[test]
fn each_kind_of_rollout_ends_after_its_members() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("rollouts");
    let [stateful_set, daemon_set] =
        [("StatefulSet", "set"), ("DaemonSet", "daemons")].map(|(kind, name)| build_workload(kind, ns, name));
    let policy = build_policy_by_kind(ns, "p", &[&stateful_set, &daemon_set], &["member1", "member2"]);
    hub.create(&[&policy, &stateful_set, &daemon_set]);
    for (object, name, updated_field) in [
        (&stateful_set, "statefulset/set", "updatedReplicas"),
        (&daemon_set, "daemonset/daemons", "updatedNumberScheduled"),
    ] {
        for image in ["web:1", "web:2"] {
            hub.patch(object, build_image_patch(image));
            hub.run_kubectl(&format!("rollout status {name} -n rollouts --timeout 90s"));
            for copy in [member1.get(object), member2.get(object)] {
                assert_eq!(
                    (copy.pointer(IMAGE_POINTER).unwrap(), &copy["status"][updated_field]),
                    (&json!(image), &json!(2))
                );
            }
        }
    }
    assert_eq!(
        hub.get(&stateful_set)["status"]["currentRevision"],
        member1.get(&stateful_set)["status"]["updateRevision"]
    );
    hub.patch(&policy, json!({"spec": {"replicaStatus": "Scaled"}}));
    hub.wait_for_field(&stateful_set, "/status/readyReplicas", 2);
    hub.wait_for_field(&build_binding_ref(&stateful_set), "/status/totals/readyReplicas", 4);
}

#[test]
fn a_job_with_other_times_in_each_member_completes_on_the_hub() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("job-times");
    let task = with_spec(build_job(ns, "task"), json!({"managedBy": "test.example/by-hand"}));
    hub.create(&[&build_policy_by_kind(ns, "p", &[&task], &["member1", "member2"]), &task]);
    let format_time = |minute: u8| format!("2020-01-01T00:{minute:02}:00Z");
    let build_completion_patch = |minute| {
        let conditions = ["SuccessCriteriaMet", "Complete"].map(|type_| json!({"type": type_, "status": "True"}));
        json!({
            "status": {"active": 0, "succeeded": 1, "completionTime": format_time(minute), "conditions": conditions},
        })
    };
    for (member, start, end, succeeded) in [(member1, 20, 30, 1), (member2, 10, 15, 2)] {
        member.wait_for_present(&task);
        assert_eq!(format_condition(&hub.get(&task), "Complete"), "");
        member.patch(&task, json!({"status": {"active": 1, "startTime": format_time(start)}}));
        hub.wait_for_field(&task, "/status/active", 1);
        member.patch(&task, build_completion_patch(end));
        hub.wait_for_field(&task, "/status/succeeded", succeeded);
    }
    hub.wait_for_condition(&task, "Complete", "True");
    assert_eq!(
        json!([hub.get(&task)["status"]["startTime"], hub.get(&task)["status"]["completionTime"]]),
        json!([format_time(10), format_time(30)])
    );
}

#[test]
fn a_job_that_was_cleaned_up_never_runs_again() {
    let sandbox = start_sandbox("--members 1");
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("job-once");
    let task = build_job(ns, "task");
    hub.create(&[&build_policy_by_kind(ns, "p", &[&task], &[]), &task]);
    member1.wait_for_condition(&task, "Complete", "True");
    member1.delete(&task);
    hub.wait_for_condition(&task, "Complete", "True");
    let final_status_pointer = "/status/aggregatedStatus/0/status/succeeded";
    let binding = hub.wait_for_field(&build_binding_ref(&task), final_status_pointer, 1);

    sandbox.kill_process("regatta-controller-manager");
    sandbox.restart_stopped_processes();
    hub.patch(&task, json!({"metadata": {"labels": {"edited": "later"}}}));
    sandbox.run_regatta("wait -n job-once job/task").unwrap();
    hub.delete(&build_binding_ref(&task));
    hub.wait_for_object(&build_binding_ref(&task), |rebuilt| {
        rebuilt.pointer(final_status_pointer).is_some() && get_uid(rebuilt) != get_uid(&binding)
    });
    sandbox.wait_for_idle();
    assert!(member1.get(&task).is_null());

    hub.delete(&task);
    hub.create(&[&task]);
    member1.wait_for_condition(&task, "Complete", "True");
}

#[test]
fn an_autoscaler_owns_the_count_of_what_it_targets_for_as_long_as_it_exists() {
    let sandbox = get_shared_fleet();
    let [hub, member1] = sandbox.get_servers();
    let ns = sandbox.create_namespace("autoscaled");
    sandbox.install_crd(&build_scalable_crd("autoscaled.test.example"));
    let kite = build_kite("autoscaled.test.example", ns, "kite");
    let cases = [
        (build_deployment(ns, "web"), "deployment/web", "/spec/replicas"),
        (build_workload("StatefulSet", ns, "set"), "statefulset/set", "/spec/replicas"),
        (kite, "kite.autoscaled.test.example/kite", "/spec/size"),
    ];
    hub.create(&[&build_policy_by_kind(ns, "p", &cases.each_ref().map(|(object, ..)| object), &["member1"])]);
    for (object, name, count_pointer) in &cases {
        member1.create(&[&build_autoscaler(object)]);
        hub.create(&[object]);
        sandbox.wait_for_applied(object);
        member1.run_kubectl(&format!("scale {name} -n autoscaled --replicas 3"));
        for edit in ["1", "2"] {
            hub.patch(object, json!({"metadata": {"labels": {"edit": edit}}}));
            assert_eq!(
                member1.wait_for_field(object, "/metadata/labels/edit", edit).pointer(count_pointer).unwrap(),
                3,
                "{name}"
            );
        }
        member1.delete(&build_autoscaler(object));
        member1.wait_for_field(object, count_pointer, 2);
    }
}

#[test]
fn a_sidecar_and_a_bound_volume_survive_edits_on_the_hub() {
    let sandbox = get_shared_fleet();
    let [hub, _, _, member3] = sandbox.get_servers();
    let ns = sandbox.create_namespace("members-own");
    let claim_spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let web = build_deployment(ns, "web");
    let claim = build_object("v1", "PersistentVolumeClaim", ns, "data", json!({"spec": claim_spec}));
    let class_fields = json!({
        "provisioner": "test.example/none",
        "metadata": {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
    });
    let volume = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "storageClassName": ns,
        "hostPath": {"path": "/data"},
    });
    member3.create(&[
        &build_object("storage.k8s.io/v1", "StorageClass", "", ns, class_fields),
        &build_object("v1", "PersistentVolume", "", ns, json!({"spec": volume})),
    ]);
    // Of several default classes, admission uses the newest that it has observed.
    wait_until(
        || member3.try_kubectl("create -f - --dry-run=server -o jsonpath={.spec.storageClassName}", &claim.to_string()),
        |class| class.as_deref() == Ok(ns),
    )
    .unwrap();
    hub.create(&[&build_policy_by_kind(ns, "p", &[&web, &claim], &["member3"]), &web, &claim]);
    hub.wait_for_field(&claim, "/status/phase", "Bound");
    member3.wait_for_present(&web);
    let sidecar = json!({"spec": {"template": {"spec": {"containers": [{"name": "sidecar", "image": "proxy"}]}}}});
    member3.run_kubectl(&format!("patch deployment/web -n members-own --field-manager injector -p '{sidecar}'"));

    hub.patch(&claim, json!({"metadata": {"labels": {"new": "label"}}}));
    let spec = member3.wait_for_field(&claim, "/metadata/labels/new", "label")["spec"].take();
    assert_eq!(json!([spec["volumeName"], spec["storageClassName"]]), json!([ns, ns]));
    hub.patch(&web, build_image_patch("web:2"));
    assert_contains(
        member3.wait_for_object(&web, |copy| copy["spec"].to_string().contains("web:2"))["spec"].to_string(),
        "sidecar",
    );
}

#[test]
fn members_addresses_are_merged() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("addresses");
    let service =
        build_object("v1", "Service", ns, "web", json!({"spec": {"type": "LoadBalancer", "ports": [{"port": 80}]}}));
    let policy = build_policy_by_kind(ns, "p", &[&service], &["member1", "member2"]);
    hub.create(&[&policy, &service]);
    for (member, address) in [(member1, "192.0.2.2"), (member2, "192.0.2.1")] {
        hub.wait_for_condition(&policy, "Ready", "False NotHealthy");
        member.patch(&service, json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}}));
        hub.wait_for_field(&service, "/status/loadBalancer/ingress/0/ip", address);
    }
    hub.wait_for_condition(&policy, "Ready", "True");
}
