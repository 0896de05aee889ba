use super::*;
use crate::{
    fixtures::{build_deployment, build_member_object, build_template, build_work, merge_json},
    json::get_count,
    status::observed::CacheState,
};
use proptest::prelude::*;
use std::sync::Arc;

/// Returns the aggregated status, and asserts that a second aggregation produces no patch.
fn aggregate_idempotently(
    make_template: impl Fn(Value) -> Template,
    observed_statuses: &[ObservedStatus],
    subresources: Option<&Subresources>,
) -> Value {
    let compute_patch = |template: &Template, now_seconds| {
        aggregate_status(&AggregationInputs {
            template,
            observed_statuses,
            subresources,
            replica_status: None,
            has_unscheduled_replicas: false,
            now: Timestamp::from_second(now_seconds).unwrap(),
        })
    };
    let template = make_template(json!({}));
    let mut status = template.get_status();
    json_patch::merge(&mut status, &compute_patch(&template, 1).unwrap_or(json!({})));
    assert_eq!(compute_patch(&make_template(json!({"status": status})), 2), None);
    status
}

/// Builds an up-to-date member object for each of `statuses`, in the clusters a, b and so on.
fn build_observed_statuses(make_template: impl Fn(Value) -> Template, statuses: &[Value]) -> Vec<ObservedStatus> {
    let work = build_work(make_template(json!({})), json!({}));
    let observe = |(cluster, status): (char, &Value)| {
        ObservedStatus::new(
            &work,
            &cluster.to_string(),
            CacheState::Synced,
            Some(Arc::new(build_member_object(&work, json!({"status": status})))),
            None,
        )
    };
    ('a'..).zip(statuses).map(observe).collect()
}

fn aggregate_for_kind(api_version: &str, kind: &str, statuses: &[Value]) -> Value {
    let make_template = |extra| {
        build_template(api_version, kind, merge_json(json!({"spec": {"type": "LoadBalancer", "replicas": 2}}), extra))
    };
    let subresources = Subresources {
        has_status: true,
        expects_status: false,
        scale_pointers: Some(("/spec/replicas".into(), "/status/size".into())),
    };
    aggregate_idempotently(
        make_template,
        &build_observed_statuses(make_template, statuses),
        (api_version == "toys/v1").then_some(&subresources),
    )
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum MemberState {
    NotReady,
    NotApplied,
    OldContent,
    Unobserved,
    NoPodsYet,
    Rolling,
    Done,
    DoneAndScaledTo(i32),
}

fn build_observed_status(kind: &str, labels: &Value, member: MemberState) -> ObservedStatus {
    let build_status = |observed: i32, replicas: i32, updated: i32| {
        let counts = json!({"replicas": replicas, "updatedReplicas": updated, "currentReplicas": updated, "readyReplicas": replicas, "availableReplicas": replicas});
        let revisions = json!({"observedGeneration": observed, "updateRevision": "new", "currentRevision": if updated < replicas { "old" } else { "new" }});
        json!({"status": merge_json(counts, revisions)})
    };
    let (content, extra) = match member {
        MemberState::NotReady | MemberState::NotApplied => (json!({}), None),
        MemberState::OldContent => (json!({"spec": {"paused": true}}), Some(build_status(1, 2, 2))),
        MemberState::Unobserved => (json!({}), Some(build_status(0, 2, 2))),
        MemberState::NoPodsYet => (json!({}), Some(build_status(1, 0, 0))),
        MemberState::Rolling => (json!({}), Some(build_status(1, 3, 1))),
        MemberState::Done => (json!({}), Some(build_status(1, 2, 2))),
        MemberState::DoneAndScaledTo(n) => {
            (json!({}), Some(merge_json(build_status(1, n, n), json!({"spec": {"replicas": n}}))))
        }
    };
    let build_work_with_content = |content| {
        build_work(
            build_template(
                "apps/v1",
                kind,
                merge_json(json!({"metadata": {"labels": labels}, "spec": {"replicas": 2}}), content),
            ),
            json!({"replicas": 2}),
        )
    };
    let member_object = extra.map(|extra| Arc::new(build_member_object(&build_work_with_content(content), extra)));
    ObservedStatus::new(
        &build_work_with_content(json!({})),
        "a",
        if member == MemberState::NotReady { CacheState::NotReady } else { CacheState::Synced },
        member_object,
        None,
    )
}

#[test]
fn not_ready_member_has_no_ready_replicas() {
    let status = aggregate_idempotently(
        build_deployment,
        &[MemberState::Done, MemberState::NotReady]
            .map(|member| build_observed_status("Deployment", &json!({}), member)),
        None,
    );
    assert_eq!(["replicas", "readyReplicas", "unavailableReplicas"].map(|field| get_count(&status, field)), [4, 2, 2]);
    assert!(!json::is_condition_true(&status, "Available"));
}

#[test]
fn one_missed_deadline_fails_the_rollout() {
    let deadline_exceeded =
        json!({"observedGeneration": 1, "conditions": [{"type": "Progressing", "reason": "ProgressDeadlineExceeded"}]});
    let status = aggregate_for_kind(
        "apps/v1",
        "Deployment",
        &[crate::fixtures::build_running_status(2)["status"].clone(), deadline_exceeded],
    );
    let progressing = json::find_condition(&status, "Progressing").unwrap();
    assert_eq!(
        (&progressing["message"], get_count(&status, "observedGeneration")),
        (&json!("the progress deadline is missed in b"), 1)
    );
}

#[test]
fn job_finishes_with_last_completion_or_first_failure() {
    let build_finished_status = |start: &str, end: &str, type_: &str| json!({"startTime": start, "completionTime": end, "succeeded": 1, "conditions": [{"type": type_, "status": "True"}]});
    let early = build_finished_status("1", "2", "Complete");
    let late = build_finished_status("3", "4", "Complete");
    let running = json!({"startTime": "3", "active": 1});
    let status = aggregate_for_kind("batch/v1", "Job", &[late, early.clone()]);
    assert!(json::is_condition_true(&status, "Complete") && json::is_condition_true(&status, "SuccessCriteriaMet"));
    assert_eq!(json!([status["startTime"], status["completionTime"], status["succeeded"]]), json!(["1", "4", 2]));
    assert!(aggregate_for_kind("batch/v1", "Job", &[early.clone(), running.clone()])["conditions"].is_null());
    assert!(aggregate_for_kind("batch/v1", "Job", &[early, json!({})])["startTime"].is_null());
    let failed = aggregate_for_kind("batch/v1", "Job", &[running, build_finished_status("1", "2", "Failed")]);
    assert!(
        json::is_condition_true(&failed, "Failed")
            && json::is_condition_true(&failed, "FailureTarget")
            && get_count(&failed, "active") == 0
    );
}

#[test]
fn aggregation_rule_depends_on_kind() {
    let build_address_status = |names: &[&str]| json!({"loadBalancer": {"ingress": names.iter().map(|name| json!({"hostname": name})).collect::<Value>()}});
    let build_phase_status = |phase: &str| json!({"phase": phase});
    let build_condition_status = |type_: &str, status: &str, message: &str| json!({"conditions": [{"type": type_, "status": status, "message": message}]});
    let build_parent_status =
        |report: Value| json!({"parents": [merge_json(json!({"parentRef": {"name": "gateway"}}), report)]});
    for (api_version, kind, statuses, expected) in [
        (
            "v1",
            "Service",
            vec![build_address_status(&["z", "x"]), build_address_status(&["x"])],
            build_address_status(&["x", "z"]),
        ),
        (
            "networking.k8s.io/v1",
            "Ingress",
            vec![json!({}), build_address_status(&["x"])],
            build_address_status(&["x"]),
        ),
        ("v1", "PersistentVolumeClaim", vec![build_phase_status("Bound"), json!({})], build_phase_status("Pending")),
        (
            "v1",
            "PersistentVolumeClaim",
            vec![build_phase_status("Pending"), build_phase_status("Lost")],
            build_phase_status("Lost"),
        ),
        (
            "v1",
            "PersistentVolume",
            vec![build_phase_status("Bound"), build_phase_status("Available")],
            build_phase_status("Available"),
        ),
        (
            "v1",
            "Pod",
            vec![build_phase_status("Succeeded"), build_phase_status("Running")],
            build_phase_status("Running"),
        ),
        (
            "batch/v1",
            "CronJob",
            vec![
                json!({"active": [{"name": "a"}], "lastScheduleTime": "2"}),
                json!({"active": [{"name": "b"}], "lastScheduleTime": "1"}),
            ],
            json!({"active": [{"name": "a"}, {"name": "b"}], "lastScheduleTime": "2"}),
        ),
        (
            "policy/v1",
            "PodDisruptionBudget",
            vec![json!({"observedGeneration": 1, "currentHealthy": 1, "disruptedPods": {"p": "t"}}); 2],
            json!({"observedGeneration": 1, "currentHealthy": 2, "disruptedPods": {"a/p": "t", "b/p": "t"}}),
        ),
        (
            "autoscaling/v2",
            "HorizontalPodAutoscaler",
            vec![json!({"currentReplicas": 2}); 2],
            json!({"currentReplicas": 4}),
        ),
        (
            "apps/v1",
            "DaemonSet",
            vec![json!({"desiredNumberScheduled": 2, "numberReady": 1}); 2],
            json!({"desiredNumberScheduled": 4, "numberReady": 2}),
        ),
        (
            "autoscaling/v2",
            "HorizontalPodAutoscaler",
            vec![
                build_condition_status("AbleToScale", "True", ""),
                build_condition_status("AbleToScale", "False", "no target"),
            ],
            build_condition_status("AbleToScale", "False", "b: no target"),
        ),
        (
            "autoscaling/v2",
            "HorizontalPodAutoscaler",
            vec![build_condition_status("ScalingLimited", "True", ""), json!({})],
            Value::Null,
        ),
        (
            "policy/v1",
            "PodDisruptionBudget",
            vec![build_condition_status("DisruptionAllowed", "True", ""), json!({})],
            build_condition_status("DisruptionAllowed", "Unknown", "not reported yet by b"),
        ),
        (
            "apps/v1",
            "ReplicaSet",
            vec![json!({}), build_condition_status("ReplicaFailure", "True", "quota")],
            build_condition_status("ReplicaFailure", "True", "b: quota"),
        ),
        ("toys/v1", "Kite", vec![json!({"observedGeneration": "1"}); 2], json!({"observedGeneration": "1"})),
        ("toys/v1", "Kite", vec![json!({"observedGeneration": "7d9f"})], json!({"observedGeneration": "0"})),
        (
            "toys/v1",
            "Kite",
            vec![
                build_parent_status(build_condition_status("Accepted", "True", "")),
                build_parent_status(build_condition_status("Accepted", "False", "denied")),
            ],
            build_parent_status(build_condition_status("Accepted", "False", "b: denied")),
        ),
        ("toys/v1", "Kite", vec![Value::Null], Value::Null),
        (
            "toys/v1",
            "Kite",
            vec![json!({"size": 2, "observedGeneration": 1, "other": 1}); 2],
            json!({"size": 4, "observedGeneration": 1}),
        ),
        (
            "toys/v1",
            "Kite",
            vec![build_condition_status("Ready", "True", "up"); 2],
            build_condition_status("Ready", "True", "up"),
        ),
        (
            "toys/v1",
            "Kite",
            vec![build_condition_status("Ready", "True", ""), build_condition_status("Ready", "False", "torn")],
            build_condition_status("Ready", "False", "b: torn"),
        ),
        (
            "toys/v1",
            "Kite",
            vec![build_condition_status("Ready", "True", ""), Value::Null],
            build_condition_status("Ready", "Unknown", "not reported yet by b"),
        ),
        (
            "toys/v1",
            "Kite",
            vec![Value::Null, build_condition_status("Stalled", "True", "torn")],
            build_condition_status("Stalled", "True", "b: torn"),
        ),
    ] {
        assert_eq!(
            remove_zero_values(&aggregate_for_kind(api_version, kind, &statuses)),
            remove_zero_values(&expected),
            "{kind} {statuses:?}"
        );
    }
}

proptest! {
#![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn tools_report_completion_exactly_when_every_member_is_done(
        members in prop::collection::vec(prop::sample::select(vec![
            MemberState::NotReady, MemberState::NotApplied, MemberState::OldContent, MemberState::Unobserved, MemberState::NoPodsYet, MemberState::Rolling,
            MemberState::Done, MemberState::Done, MemberState::Done, MemberState::DoneAndScaledTo(0), MemberState::DoneAndScaledTo(1), MemberState::DoneAndScaledTo(7),
        ]), 1..4),
        observed_before in 0..=5_i64,
        kind in prop::sample::select(vec!["Deployment", "StatefulSet"]),
        is_managed_by_helm in any::<bool>(),
    ) {
        let labels = if is_managed_by_helm { json!({"app.kubernetes.io/managed-by": "Helm"}) } else { json!({}) };
        let manifest = json!({"metadata": {"generation": 5, "labels": labels}, "spec": {"replicas": 2}, "status": {"observedGeneration": observed_before}});
        let observed_statuses: Vec<_> = members.iter().map(|member| build_observed_status(kind, &labels, *member)).collect();
        let status = aggregate_idempotently(|extra| build_template("apps/v1", kind, merge_json(manifest.clone(), extra)), &observed_statuses, None);
        let [observed, replicas, updated, ready, available] =
            ["observedGeneration", "replicas", "updatedReplicas", "readyReplicas", "availableReplicas"].map(|field| get_count(&status, field));
        prop_assert!(available <= ready && ready <= replicas && updated <= replicas, "the hub would reject {}", status);

        let done = members.iter().all(|member| matches!(member, MemberState::Done | MemberState::DoneAndScaledTo(_)));
        let ready_in_members: i64 = observed_statuses.iter().map(|observed_status| get_count(&observed_status.status, "readyReplicas")).sum();
        prop_assert!(ready <= ready_in_members, "{}", status);
        let done = done && ready_in_members >= 2;
        let is_kubectl_done = observed >= 5 && updated >= 2 && if kind == "Deployment" { replicas <= updated && available >= updated } else { ready >= 2 };
        prop_assert_eq!(is_kubectl_done, done);
        let are_conditions_true = kind != "Deployment" || json::is_condition_true(&status, "Available");
        let is_kstatus_done = observed == 5 && [replicas, updated, ready, available] == [2; 4] && are_conditions_true;
        prop_assert!(if is_managed_by_helm { is_kstatus_done == done } else { done || !is_kstatus_done }, "{}", status);
    }
}
