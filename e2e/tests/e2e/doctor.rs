//! `regatta init` and `regatta doctor`.

use crate::harness::*;
use rustix::process::Signal;

#[test]
fn init_rejects_a_cluster_that_runs_pods() {
    let sandbox = get_shared_sandbox();
    let result = sandbox
        .run_regatta("init --context member1 --apiserver-url https://localhost:1 --apiserver-ca-file pki/hub/ca.crt");
    assert_contains(result.unwrap_err(), "would run the templates itself: it has nodes");
    assert!(sandbox.members[0].get(&build_namespace("karmada-system")).is_null());
}

#[test]
fn doctor_reports_each_fault_and_its_fix_resolves_it() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, member1] = sandbox.get_servers();
    let list_problems = || {
        let report = sandbox.run_regatta("doctor -o json").unwrap_or_else(|report| report);
        let findings = serde_json::from_str::<Value>(&report).unwrap()["findings"].take();
        let format_finding = |finding: &Value| {
            ["level", "check", "message", "fix"].map(|field| get_str(&finding[field])).join(" | ") + "\n"
        };
        get_items(&findings).iter().filter(|finding| finding["level"] != "ok").map(format_finding).collect::<String>()
    };
    hub.run_kubectl("create role peek -n karmada-cluster --verb get --resource secrets --resource-name member1");
    hub.run_kubectl("create rolebinding peek -n karmada-cluster --role peek --group auditors");
    hub.run_kubectl("create rolebinding elsewhere -n default --clusterrole admin --group tenants");
    let output = sandbox.run_regatta("doctor").unwrap();
    assert!(
        output.contains("Group auditors") && output.contains("Group system:masters") && !output.contains("tenants"),
        "{output}"
    );
    assert!(!output.contains("warning"), "{output}");
    assert_contains(sandbox.run_regatta("init").unwrap(), "the hub works; 0 objects were written");

    let token = member1.run_kubectl("create token karmada-member1 -n karmada-cluster --duration 1h");
    hub.patch(&build_secret("karmada-cluster", "member1"), json!({"stringData": {"token": token}}));
    wait_until(
        || sandbox.sum_metric(r#"regatta_cluster_credential_expiry_seconds{cluster="member1",part="token""#),
        |expiry| *expiry > 0,
    );
    hub.run_kubectl("delete validatingwebhookconfiguration regatta");
    hub.run_kubectl(
        r#"patch clusterrole system:regatta-apiserver --type json -p '[{"op": "remove", "path": "/rules/2"}]'"#,
    );
    let problems = wait_until(list_problems, |problems| problems.contains("an invalid policy was accepted"));
    assert_contains(
        &problems,
        "ClusterRole system:regatta-apiserver, ValidatingWebhookConfiguration regatta | run `regatta init`",
    );
    assert_contains(&problems, "warning | cluster member1 | its token expires on");
    assert_contains(sandbox.run_regatta("init").unwrap(), "2 objects were written");
    sandbox.run_regatta("rotate member1").unwrap();
    assert_eq!(list_problems(), "");

    hub.run_kubectl(&format!("annotate namespace karmada-system --overwrite {}=99.0.0", well_known::VERSION));
    assert_contains(sandbox.run_regatta("init").unwrap_err(), "Regatta 99.0.0 is installed");
    sandbox.run_regatta("init --allow-downgrade").unwrap();

    // Even without nodes, a workload cluster is detected by its enabled admission plugins.
    sandbox.kill_process("member1-kube-controller-manager");
    member1.run_kubectl("delete nodes --all");
    assert_contains(
        sandbox.run_regatta("init --context member1").unwrap_err(),
        "StorageObjectInUseProtection and ServiceAccount on",
    );

    sandbox.kill_process("member1-kube-apiserver");
    hub.wait_for_condition(&build_cluster("member1"), "Ready", "False");
    for process in ["regatta-apiserver", "regatta-controller-manager"] {
        sandbox.stop_process(process, Signal::TERM);
    }
    let problems = list_problems();
    for check in ["aggregation", "webhooks", "regatta-controller-manager", "cluster member1"] {
        assert_contains(&problems, &format!("failure | {check} | "));
    }
    sandbox.kill_process("hub-kube-apiserver");
    assert_contains(sandbox.run_regatta("doctor").unwrap_err(), "connection refused");
}
