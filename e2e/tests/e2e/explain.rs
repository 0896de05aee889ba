//! `regatta explain` and `regatta status`.

use crate::harness::*;

/// Waits until the output of `command`, with spaces collapsed, contains all `substrings`.
#[track_caller]
fn wait_for_output(sandbox: &Sandbox, command: &str, substrings: &[&str]) -> String {
    let run_command = || {
        sandbox.run_regatta(command).unwrap().split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    };
    wait_until(run_command, |output| substrings.iter().all(|substring| output.contains(substring)))
}

#[test]
fn a_claim_its_clusters_its_overrides_and_its_problems_are_explained() {
    let sandbox = get_shared_fleet();
    let [hub, _, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("explained");
    let web = merge_json(build_deployment(ns, "web"), build_replicas_patch(4));
    let healthy = build_deployment(ns, "fine");
    let claiming_policy = with_placement(
        with_spec(build_policy_by_name(ns, "exact", &web, &["member1", "member2"]), json!({"priority": 5})),
        build_weighted_placement(&[3, 1]),
    );
    let rule = json!({
        "targetCluster": {"clusterNames": ["member1"]},
        "overriders": {"labelsOverrider": [{"operator": "add", "value": {"a": "b"}}]},
    });
    member2.create(&[&web]);
    hub.create(&[
        &claiming_policy,
        &build_policy_by_kind(ns, "broad", &[&web], &["member3"]),
        &build_override_policy(ns, "label", rule),
        &web,
        &healthy,
    ]);
    let explain = format!("explain deploy/web -n {ns}");
    let substrings = [
        "PropagationPolicy exact claims it",
        "PropagationPolicy broad its priority is 0, against 5",
        "member1 yes Healthy OverridePolicy label gets 3 by weight 3",
        "member3 no - - is not in clusterNames",
        "Stuck in member2: conflict",
        "set conflictResolution: Overwrite",
    ];
    wait_for_output(&sandbox, &explain, &substrings);
    let explanation: Value =
        serde_json::from_str(&sandbox.run_regatta(&format!("{explain} -o json")).unwrap()).unwrap();
    assert_eq!(
        json!([explanation["policy"], explanation["problems"][0]["cluster"]]),
        json!(["PropagationPolicy exact", "member2"])
    );

    let matrix = "NAMESPACE NAME HEALTHY member1 member2 member3\nexplained deployment/web 1/2 3/3 NotApplied \
        -\nexplained deployment/fine 1/1 - - 2/2\n";
    let status = wait_for_output(&sandbox, &format!("status -n {ns}"), &[matrix, "member3 True v1."]);
    assert!(
        status.lines().nth(1).unwrap().starts_with(" Deployment explained/web in member2: conflict")
            && !status.contains('\u{1b}'),
        "{status}"
    );
    wait_for_output(&sandbox, &format!("status -n {ns} -C member3"), &["Nothing is wrong."]);
    wait_for_output(&sandbox, &format!("status -n {ns} -o yaml"), &["state: NotApplied"]);
    assert_contains(sandbox.run_regatta("status -C nowhere").unwrap_err(), "there is no cluster");

    hub.patch(&healthy, build_image_patch("registry.invalid/web:1"));
    wait_for_output(
        &sandbox,
        &format!("explain deploy fine -n {ns}"),
        &["Stuck in member3", "`regatta describe deployment/fine -n explained -C member3`"],
    );
    hub.patch(&claiming_policy, build_clusters_patch(&["membre1"]));
    wait_for_output(
        &sandbox,
        &explain,
        &[
            "Stuck: 0/3 clusters",
            "no cluster of that name has joined",
            "keeps its copy, although it is not in clusterNames",
        ],
    );
}

#[test]
fn an_unclaimed_object_is_explained_with_its_near_misses() {
    let sandbox = get_shared_fleet();
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("unmatched");
    let other_ns = sandbox.create_namespace("unmatched-too");
    let web = merge_json(build_deployment(ns, "checkout"), json!({"metadata": {"labels": {"tier": "front"}}}));
    let mut labelled = build_policy_by_kind(ns, "labelled", &[&web], &[]);
    labelled["spec"]["resourceSelectors"][0]["labelSelector"] = json!({"matchLabels": {"tier": "frontend"}});
    let typo = build_policy_by_name(ns, "typo", &build_deployment(ns, "chekout"), &[]);
    let unrelated = build_policy_by_name(ns, "far", &build_deployment(ns, "db"), &[]);
    hub.create(&[
        &web,
        &labelled,
        &typo,
        &unrelated,
        &build_policy_by_name(other_ns, "misplaced", &build_deployment(other_ns, "checkout"), &[]),
    ]);
    let substrings = [
        "No policy claims it",
        "typo it selects the name chekout",
        "it requires tier=frontend, and the object has tier=front",
        "misplaced in unmatched-too it sees only namespace unmatched-too",
    ];
    let output = wait_for_output(&sandbox, &format!("explain deployment/checkout -n {ns}"), &substrings);
    assert!(!output.contains("Policy far") && output.matches("it sees only").count() == 1, "{output}");
    wait_for_output(&sandbox, &format!("explain namespace/{ns}"), &["is propagated to every member"]);
    wait_for_output(&sandbox, "explain secret/member1 -n karmada-cluster", &["It is never propagated"]);
    assert_contains(sandbox.run_regatta("explain deploy/absent").unwrap_err(), "does not exist on the hub");
}
