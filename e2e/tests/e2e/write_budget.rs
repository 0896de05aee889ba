//! The write budget, counted from the API servers' own request metrics.

use crate::harness::*;

const TEMPLATE_COUNT: u64 = 20;

/// Runs `action` and then `wait_for_completion` for each template, and checks the members' writes. Returns the hub's
/// writes, excluding Events and the policy's status.
#[track_caller]
fn run_phase(
    sandbox: &Sandbox,
    writes_per_copy: u64,
    action: impl Fn(&Value),
    wait_for_completion: impl Fn(&Value),
) -> WriteCounts {
    let templates: Vec<_> =
        (0..TEMPLATE_COUNT).map(|number| build_deployment("budget", &format!("web-{number}"))).collect();
    let before: Vec<_> = sandbox.members.iter().map(Server::count_writes).collect();
    let started = std::time::Instant::now();
    let hub_before = sandbox.hub.count_writes();
    for template in &templates {
        action(template);
    }
    for template in &templates {
        wait_for_completion(template);
    }
    sandbox.wait_for_idle();
    for (member, before) in sandbox.members.iter().zip(before) {
        let mut writes = member.count_writes_since(&before);
        writes.remove("deployments/status");
        let expected = (writes_per_copy > 0).then(|| ("deployments".into(), writes_per_copy * TEMPLATE_COUNT));
        assert_eq!(writes, expected.into_iter().collect(), "{}", member.name);
    }
    let mut writes = sandbox.hub.count_writes_since(&hub_before);
    assert!(
        // Events are rate-limited, so most of a burst is dropped. Otherwise there would be about 20 per template.
        writes.remove("events") < Some(100 + started.elapsed().as_millis() as u64 / 50)
            && writes.remove("propagationpolicies/status") < Some(TEMPLATE_COUNT)
    );
    writes
}

fn multiply_by_template_count<const N: usize>(counts: [(&str, u64); N]) -> WriteCounts {
    counts.into_iter().map(|(resource, count)| (resource.into(), count * TEMPLATE_COUNT)).collect()
}

#[test]
fn each_action_stays_within_its_write_budget() {
    let sandbox = start_sandbox("--no-pods");
    let [hub] = sandbox.get_servers();
    let ns = sandbox.create_namespace("budget");
    let policy = build_policy_by_kind(ns, "p", &[&build_deployment(ns, "any")], &[]);
    hub.create(&[&policy]);
    hub.wait_for_field(&policy, "/status/matched", 0);
    sandbox.wait_for_idle();

    // Of the two writes to each Deployment, one is the user's create and one adds the claim metadata.
    let create_writes = run_phase(&sandbox, 1, |web| hub.create(&[web]), |web| sandbox.wait_for_applied(web));
    assert_eq!(
        create_writes,
        multiply_by_template_count([("deployments", 2), ("resourcebindings", 1), ("resourcebindings/status", 1)])
    );

    let wait_for_edit = |web: &Value| {
        for member in &sandbox.members {
            member.wait_for_field(web, IMAGE_POINTER, "web:2");
        }
    };
    let edit_writes = run_phase(&sandbox, 1, |web| hub.patch(web, build_image_patch("web:2")), wait_for_edit);
    assert_eq!(edit_writes, multiply_by_template_count([("deployments", 1), ("resourcebindings/status", 1)]));

    let ready_status = json!({
        "status": {
            "observedGeneration": 2,
            "replicas": 2,
            "updatedReplicas": 2,
            "readyReplicas": 2,
            "availableReplicas": 2,
        },
    });
    let report_ready = |web: &Value| {
        for member in &sandbox.members {
            member.patch(web, ready_status.clone());
        }
    };
    let wait_for_status = |web: &Value| {
        hub.wait_for_field(web, "/status/readyReplicas", 6);
    };
    let status_writes = run_phase(&sandbox, 0, report_ready, wait_for_status);
    assert_eq!(status_writes, multiply_by_template_count([("deployments/status", 1), ("resourcebindings/status", 1)]));
    hub.wait_for_field(&policy, "/status/healthy", TEMPLATE_COUNT);

    let before: Vec<_> = sandbox.get_servers::<4>().iter().map(|server| server.count_writes()).collect();
    sandbox.kill_process("regatta-controller-manager");
    sandbox.restart_stopped_processes();
    wait_until(|| sandbox.sum_metric("regatta_bindings"), |count| *count == TEMPLATE_COUNT + 1);
    sandbox.wait_for_idle();
    for (server, before) in sandbox.get_servers::<4>().iter().zip(before) {
        assert_eq!(server.count_writes_since(&before), WriteCounts::new(), "{}", server.name);
    }
    assert_eq!(sandbox.sum_metric("regatta_member_writes"), 0);

    // The garbage collector deletes the binding, and Regatta removes its finalizer. Regatta waits for the garbage
    // collector only until a timeout; if both then delete the binding, one write is redundant.
    let run_delete_phase =
        || run_phase(&sandbox, 1, |web| hub.delete(web), |web| hub.wait_for_absent(&build_binding_ref(web)));
    let mut delete_writes = run_delete_phase();
    let binding_writes = delete_writes.remove("resourcebindings").unwrap_or_default();
    assert!((2 * TEMPLATE_COUNT..=3 * TEMPLATE_COUNT).contains(&binding_writes), "{binding_writes}");
    assert_eq!(delete_writes, multiply_by_template_count([("deployments", 1)]));

    // Without the garbage collector, every write is Regatta's.
    sandbox.kill_process("hub-kube-controller-manager");
    run_phase(&sandbox, 1, |web| hub.create(&[web]), |web| sandbox.wait_for_applied(web));
    assert_eq!(run_delete_phase(), multiply_by_template_count([("deployments", 1), ("resourcebindings", 2)]));
}
