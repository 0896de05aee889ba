//! Inputs that exceed a limit or cannot be parsed, and content that rendering must leave unchanged.

use crate::harness::*;

const CONTROLLER_MANAGER: &str = "regatta-controller-manager";
const TOO_DEEP: &str = "exceeds the limit of 120 nesting levels";

fn nest_objects(depth: usize) -> Value {
    (0..depth).fold(json!(1), |inner, _| json!({"a": inner}))
}

fn build_override(template: &Value, overriders: Value) -> Value {
    let metadata = &template["metadata"];
    let selector = json!({"apiVersion": template["apiVersion"], "kind": template["kind"], "name": metadata["name"]});
    let policy = build_override_policy(
        get_str(&metadata["namespace"]),
        get_str(&metadata["name"]),
        json!({"overriders": overriders}),
    );
    with_spec(policy, json!({"resourceSelectors": [selector]}))
}

/// Creates `object` through kubectl, since the harness cannot parse a response with more than 127 nesting levels.
#[track_caller]
fn create_deep_object(server: &Server, object: &Value) {
    wait_until(|| server.try_kubectl("create -f -", &object.to_string()), Result::is_ok).unwrap();
}

/// Limits the controller manager's memory and CPU time, so that a runaway rendering kills it and not the machine.
#[cfg(target_os = "linux")]
fn limit_controller_manager(sandbox: &Sandbox) {
    use rustix::process::{Resource, Rlimit, prlimit};
    for (resource, limit) in [(Resource::Data, 2 << 30), (Resource::Cpu, 60)] {
        let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
        prlimit(Some(sandbox.read_pid(CONTROLLER_MANAGER)), resource, limit).unwrap();
    }
}

#[cfg(target_os = "linux")]
fn read_peak_memory_mib(sandbox: &Sandbox) -> u64 {
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", sandbox.read_pid(CONTROLLER_MANAGER).as_raw_nonzero()))
            .unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() / 1024
}

#[cfg(target_os = "linux")]
#[test]
fn a_rendering_beyond_a_limit_fails_only_its_template_also_after_a_restart() {
    let sandbox = start_sandbox("--members 1 --no-pods");
    let [hub, member] = sandbox.get_servers();
    let ns = sandbox.create_namespace("oversized");
    let other_ns = sandbox.create_namespace("bystander");
    limit_controller_manager(&sandbox);
    let max_memory_mib = read_peak_memory_mib(&sandbox) + 200;

    let build_map =
        |name: &str, document: String| merge_json(build_config_map(ns, name), json!({"data": {"value": document}}));
    let edit_yaml = |patches: Value| json!({"fieldOverrider": [{"fieldPath": "/data/value", "yaml": patches}]});
    let add_key = edit_yaml(json!([{"subPath": "/z", "operator": "add", "value": 1}]));
    let add_nested =
        |index: usize| json!({"subPath": "/a".repeat(100 * index + 1), "operator": "add", "value": nest_objects(100)});
    let long_text = "x".repeat(100_000);
    let containers: Vec<_> = (0..500).map(|index| json!({"name": format!("c{index}"), "image": "web"})).collect();
    let cases = [
        (build_map("nested", "{}".into()), edit_yaml((0..50).map(add_nested).collect()), TOO_DEEP),
        (
            build_map("aliases", format!("a: &a {long_text}\nb: [{}]", ["*a"; 500].join(","))),
            add_key.clone(),
            "the document exceeds the limit of 4 MiB",
        ),
        (
            build_map("indented", format!("a: {}{}{}", "{a: ".repeat(100), json!(vec!["x"; 25_000]), "}".repeat(100))),
            add_key.clone(),
            "the result exceeds the limit of 4 MiB",
        ),
        (
            with_spec(build_deployment(ns, "containers"), json!({"template": {"spec": {"containers": containers}}})),
            json!({"envOverrider": [{"operator": "add", "name": "A", "value": long_text}]}),
            "envOverrider[0]: the result exceeds the limit of 4 MiB",
        ),
    ];
    for (template, overriders, _) in &cases {
        hub.create(&[&build_override(template, overriders.clone()), template]);
    }
    // Close to the size limit of a ConfigMap, and more work than an async worker thread may do.
    let large_document = format!("a:\n{}", format!("- {}\n", "x".repeat(30)).repeat(30_000));
    let large = build_map("large", large_document.clone());
    let unrelated = build_config_map(other_ns, "map");
    let propagation = build_policy_by_kind(ns, "p", &[&large, &cases[3].0], &["member1"]);
    hub.create(&[&build_override(&large, add_key), &large, &unrelated]);
    // The controller manager must know the last override policy before the first template is claimed.
    hub.create(&[&with_spec(propagation.clone(), json!({"dependentOverrides": ["large"]}))]);
    hub.create(&[&build_policy_by_kind(other_ns, "p", &[&unrelated], &["member1"])]);

    let verify = |unrelated_value: &str| {
        hub.patch(&unrelated, build_value_patch(unrelated_value));
        member.wait_for_field(&unrelated, "/data/value", unrelated_value);
        for (template, _, expected) in &cases {
            assert!(
                hub.wait_for_condition(&build_binding_ref(template), "FullyApplied", expected).starts_with("False")
            );
            assert!(member.get(template).is_null());
        }
        hub.wait_for_condition(&propagation, "Stalled", "exceeds the limit of");
        member.wait_for_field(&large, "/data/value", format!("{large_document}z: 1\n"));
        sandbox.wait_for_idle();
        let peak_memory_mib = read_peak_memory_mib(&sandbox);
        assert!(peak_memory_mib < max_memory_mib, "peak memory is {peak_memory_mib} MiB");
    };
    verify("before-restart");
    sandbox.kill_process(CONTROLLER_MANAGER);
    sandbox.restart_stopped_processes();
    limit_controller_manager(&sandbox);
    verify("after-restart");

    hub.delete(&build_override(&cases[0].0, json!({})));
    member.wait_for_field(&cases[0].0, "/data/value", "{}");
}

#[test]
fn a_template_that_nests_too_deep_is_reported_and_can_be_corrected_or_deleted() {
    let sandbox = get_shared_fleet();
    let [hub, member] = sandbox.get_servers();
    let ns = sandbox.create_namespace("deep-template");
    let group = "deep.test.example";
    sandbox.install_crd(&build_crd(group));
    let edited = build_kite(group, ns, "edited");
    let created = build_kite(group, ns, "created");
    let propagation = build_policy_by_kind(ns, "p", &[&edited], &["member1"]);
    hub.create(&[&propagation, &with_spec(edited.clone(), json!({"deep": nest_objects(118)}))]);
    sandbox.wait_for_applied(&edited);
    let original = member.get(&edited);

    hub.patch(&edited, json!({"spec": {"deep": nest_objects(200), "size": 3}}));
    create_deep_object(hub, &with_spec(created.clone(), json!({"deep": nest_objects(200)})));
    assert!(hub.wait_for_condition(&build_binding_ref(&edited), "FullyApplied", TOO_DEEP).starts_with("False"));
    hub.wait_for_condition(
        &build_binding_ref(&created),
        "Scheduled",
        &format!("False TemplateUnreadable: the template {TOO_DEEP}"),
    );
    assert!(hub.wait_for_condition(&propagation, "Ready", TOO_DEEP).starts_with("False"));
    assert_eq!(member.get(&edited)["metadata"]["resourceVersion"], original["metadata"]["resourceVersion"]);
    assert!(member.get(&created).is_null());

    hub.patch(&created, json!({"spec": {"deep": null}}));
    member.wait_for_present(&created);
    hub.run_kubectl(&format!("delete kite.{group} edited -n {ns}"));
    member.wait_for_absent(&edited);
    hub.wait_for_condition(&propagation, "Ready", "True");
}

/// Makes the hub store any spec for a kind, as it does for a field that only a newer release knows.
fn remove_spec_schema(hub: &Server, crd_name: &str) {
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let patch =
        json!([{"op": "replace", "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec", "value": schema}]);
    hub.run_kubectl(&format!("patch crd {crd_name} --type json -p '{patch}'"));
}

#[test]
fn an_unreadable_policy_or_interpreter_blocks_its_templates_and_deletes_nothing() {
    let sandbox = start_sandbox("--members 1 --no-pods");
    let [hub, member] = sandbox.get_servers();
    let ns = sandbox.create_namespace("unreadable");
    let group = "unreadable.test.example";
    sandbox.install_crd(&build_crd(group));
    let overridden = build_config_map(ns, "overridden");
    let claimed = build_config_map(ns, "claimed");
    let interpreted = build_kite(group, ns, "kite");
    let templates = [&overridden, &claimed, &interpreted];
    for template in templates {
        hub.create(&[
            &build_policy_by_name(ns, get_str(&template["metadata"]["name"]), template, &["member1"]),
            template,
        ]);
        sandbox.wait_for_applied(template);
    }
    // It would take the template over, and delete its copy, if the unreadable policy counted as absent.
    hub.create(&[&build_policy_by_kind(ns, "fallback", &[&claimed], &["no-such-cluster"])]);
    let original_uids = templates.map(|template| sandbox.get_member_uids(template));

    hub.run_kubectl("delete mutatingwebhookconfiguration,validatingwebhookconfiguration regatta");
    remove_spec_schema(hub, "propagationpolicies.policy.karmada.io");
    remove_spec_schema(hub, "resourceinterpretercustomizations.config.karmada.io");
    let deep_override = build_override(
        &overridden,
        json!({"plaintext": [{"operator": "add", "path": "/a", "value": nest_objects(200)}]}),
    );
    create_deep_object(hub, &deep_override);
    let scripts =
        with_spec(build_customization(group, &[]), json!({"customizations": {"retention": {"luaScript": 1}}}));
    wait_until(|| hub.try_create(&scripts), Result::is_ok).unwrap();
    let set_resolution = |resolution: &str| {
        let patch = json!({"spec": {"conflictResolution": resolution}});
        wait_until(
            || hub.try_kubectl(&format!("patch pp claimed -n {ns} --type merge -p '{patch}'"), ""),
            Result::is_ok,
        )
        .unwrap();
    };
    set_resolution("Unknown");

    let verify_blocked = || {
        for (template, expected) in [
            (&overridden, format!("OverridePolicy overridden {TOO_DEEP}")),
            (&claimed, "the spec of PropagationPolicy claimed cannot be parsed".into()),
            (&interpreted, format!("ResourceInterpreterCustomization {group} cannot be parsed")),
        ] {
            assert!(
                hub.wait_for_condition(&build_binding_ref(template), "FullyApplied", &expected).starts_with("False")
            );
        }
        hub.wait_for_condition(&build_policy_by_kind(ns, "claimed", &[], &[]), "Ready", "False PolicyUnreadable");
    };
    verify_blocked();
    sandbox.kill_process(CONTROLLER_MANAGER);
    let edit = json!({"metadata": {"labels": {"edited": "yes"}}});
    for template in &templates {
        hub.patch(template, edit.clone());
    }
    sandbox.restart_stopped_processes();
    sandbox.wait_for_idle();
    verify_blocked();
    assert!(templates.iter().all(|template| member.get(template)["metadata"]["labels"]["edited"].is_null()));

    hub.run_kubectl(&format!("delete op overridden -n {ns}"));
    hub.delete(&scripts);
    set_resolution("Abort");
    for template in templates {
        member.wait_for_field(template, "/metadata/labels/edited", "yes");
    }
    assert_eq!(templates.map(|template| sandbox.get_member_uids(template)), original_uids);
}

#[test]
fn interpreter_results_are_limited_and_their_errors_quote_no_secret() {
    let sandbox = get_shared_sandbox();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("interpreter-limits");
    let group = "limited.test.example";
    sandbox.install_crd(&build_scalable_crd(group));
    let respond = |request: &Value| match get_str(&request["name"]) {
        "doubling" => {
            let copies = (0..64).map(|index| json!({"op": "copy", "from": "/spec", "path": format!("/spec/{index}")}));
            merge_json(build_patch_response(&copies.collect()), json!({"successful": true}))
        }
        "long-response" => json!({"successful": true, "padding": "x".repeat(9 << 20)}),
        _ => json!({"successful": false, "status": {"message": request["object"]["spec"].to_string()}}),
    };
    let rule = json!({"operations": ["ReviseReplica"], "apiGroups": [group], "apiVersions": ["*"], "kinds": ["Kite"]});
    let webhook = json!({
        "name": group,
        "clientConfig": serve_webhook(respond),
        "rules": [rule],
        "timeoutSeconds": 30,
        "interpreterContextVersions": ["v1alpha1"],
    });
    let script = "function GetReplicas(o)
        if o.metadata.name == 'script-secret' then error(o.spec.manifest.stringData.password) end
        return 2
    end";
    hub.create(&[
        &build_object(
            "config.karmada.io/v1alpha1",
            "ResourceInterpreterWebhookConfiguration",
            "",
            group,
            json!({"webhooks": [webhook]}),
        ),
        &build_customization(group, &[("replicaResource", script)]),
        &with_placement(
            build_policy_by_kind(ns, "p", &[&build_kite(group, ns, "any")], &["member1", "member2"]),
            build_weighted_placement(&[1, 1]),
        ),
    ]);
    let with_secret =
        json!({"manifest": merge_json(build_secret(ns, "embedded"), json!({"stringData": {"password": "hunter2"}}))});
    for (name, spec, condition_type, expected) in [
        ("script-secret", with_secret.clone(), "Scheduled", "the cause is withheld"),
        ("webhook-secret", with_secret, "FullyApplied", "the cause is withheld"),
        ("doubling", json!({"text": "x".repeat(1000)}), "FullyApplied", "the result exceeds the limit of 4 MiB"),
        ("long-response", json!({}), "FullyApplied", "the response exceeds the limit of 8388608 bytes"),
    ] {
        let template = with_spec(build_kite(group, ns, name), spec);
        hub.create(&[&template]);
        hub.wait_for_condition(&build_binding_ref(&template), condition_type, expected);
        assert!(!hub.run_kubectl(&format!("get rb,pp,events -n {ns} -o json")).contains("hunter2"));
        hub.delete(&template);
    }
    assert!(!sandbox.read_controller_log().contains("hunter2"));
}

#[test]
fn a_field_overrider_leaves_other_values_unchanged() {
    let sandbox = get_shared_fleet();
    let [hub, member] = sandbox.get_servers();
    let ns = sandbox.create_namespace("embedded-values");
    let build_data = |level: &str| {
        json!({
            "a.json": format!(r#"{{"id":123456789012345678901234,"level":"{level}","ratio":1.10,"size":1e3}}"#),
            "a.yaml": format!("404: yes\nid: 123456789012345678901234\nlevel: {level}\nmode: 0644\nversion: 1.10\n"),
        })
    };
    let map = build_object("v1", "ConfigMap", ns, "map", json!({"data": build_data("info")}));
    let patches = json!([{"subPath": "/level", "operator": "replace", "value": "debug"}]);
    let overriders = json!({
        "fieldOverrider": [
            {"fieldPath": "/data/a.json", "json": patches},
            {"fieldPath": "/data/a.yaml", "yaml": patches},
        ],
    });
    hub.create(&[&build_override(&map, overriders), &build_policy_by_kind(ns, "p", &[&map], &["member1"]), &map]);
    member.wait_for_field(&map, "/data", build_data("debug"));
}

#[test]
fn a_key_that_an_override_added_through_string_data_is_removed_with_it() {
    let sandbox = get_shared_fleet();
    let [hub, member] = sandbox.get_servers();
    let ns = sandbox.create_namespace("string-data");
    let login = merge_json(build_secret(ns, "login"), json!({"stringData": {"user": "old"}}));
    let patch = json!({"operator": "add", "path": "/stringData", "value": {"user": "new", "token": "new"}});
    let addition = build_override(&login, json!({"plaintext": [patch]}));
    hub.create(&[&addition, &build_policy_by_kind(ns, "p", &[&login], &["member1"]), &login]);
    member.wait_for_field(&login, "/data", json!({"user": "bmV3", "token": "bmV3"}));
    hub.delete(&addition);
    member.wait_for_field(&login, "/data", json!({"user": "b2xk"}));
}

#[test]
fn each_member_applies_its_own_admission_defaults() {
    let sandbox = start_sandbox("--members 1 --no-pods");
    let [hub, member] = sandbox.get_servers();
    let ns = sandbox.create_namespace("admission-defaults");
    member.create(&[&build_object("v1", "ServiceAccount", ns, "default", json!({}))]);
    let pod = build_object("v1", "Pod", ns, "pod", json!({"spec": build_pod_spec("web:1")}));
    let claim_spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claim = build_object("v1", "PersistentVolumeClaim", ns, "claim", json!({"spec": claim_spec}));
    let backend = json!({"defaultBackend": {"service": {"name": "web", "port": {"number": 80}}}});
    let ingress = build_object("networking.k8s.io/v1", "Ingress", ns, "ingress", json!({"spec": backend}));
    let classes = [(&pod, "priorityClassName"), (&claim, "storageClassName"), (&ingress, "ingressClassName")];
    for (server, priority, cpu) in [(hub, 1, "1"), (member, 2, "2")] {
        let name = &server.name;
        let as_default = |annotation: &str, rest: Value| {
            merge_json(json!({"metadata": {"annotations": {annotation: "true"}}}), rest)
        };
        let storage =
            as_default("storageclass.kubernetes.io/is-default-class", json!({"provisioner": "example.com/none"}));
        let routing = as_default(
            "ingressclass.kubernetes.io/is-default-class",
            json!({"spec": {"controller": "example.com/none"}}),
        );
        server.create(&[
            &build_object(
                "v1",
                "LimitRange",
                ns,
                "range",
                json!({"spec": {"limits": [{"type": "Container", "default": {"cpu": cpu}}]}}),
            ),
            &build_object(
                "scheduling.k8s.io/v1",
                "PriorityClass",
                "",
                name,
                json!({"value": priority, "globalDefault": true}),
            ),
            &build_object("storage.k8s.io/v1", "StorageClass", "", name, storage),
            &build_object("networking.k8s.io/v1", "IngressClass", "", name, routing),
        ]);
        // Admission reads the defaults from caches.
        for (template, field) in classes {
            let command = format!("create --dry-run=server -o jsonpath={{.spec.{field}}} -f -");
            wait_until(|| server.try_kubectl(&command, &template.to_string()), |output| output.as_ref() == Ok(name))
                .unwrap();
        }
    }
    let pinned = with_spec(
        merge_json(claim.clone(), json!({"metadata": {"name": "pinned"}})),
        json!({"storageClassName": "hub"}),
    );
    hub.create(&[
        &build_policy_by_kind(ns, "p", &[&pod, &claim, &ingress], &["member1"]),
        &pod,
        &claim,
        &ingress,
        &pinned,
    ]);
    member.wait_for_field(&pinned, "/spec/storageClassName", "hub");
    let copy = member.wait_for_field(&pod, "/spec/priority", 2);
    assert_eq!(copy.pointer("/spec/containers/0/resources/limits/cpu").unwrap(), "2");
    assert_eq!(hub.get(&pod).pointer("/spec/containers/0/resources/limits/cpu").unwrap(), "1");

    for (template, field) in classes {
        let original = member.wait_for_field(template, &format!("/spec/{field}"), "member1");
        // An earlier release sent the class, so Regatta owns that field in the copies that it created.
        let owned = with_spec(template.clone(), original["spec"].clone());
        let managed = merge_json(
            owned,
            json!({
                "metadata": {
                    "labels": original["metadata"]["labels"],
                    "annotations": original["metadata"]["annotations"],
                },
            }),
        );
        member
            .try_kubectl("apply --server-side --force-conflicts --field-manager regatta -f -", &managed.to_string())
            .unwrap();
        hub.patch(template, json!({"metadata": {"labels": {"edited": "yes"}}}));
        let updated = member.wait_for_field(template, "/metadata/labels/edited", "yes");
        assert_eq!((get_uid(&updated), &updated["spec"]), (get_uid(&original), &original["spec"]));
    }
}
