//! Fills a sandbox of two members with settled workloads and with operations that are in progress.

use crate::harness::*;

/// The templates that tests refer to after [`Scenario::create`].
pub struct Scenario {
    /// Its image was edited in member1, under `driftPolicy.mode: Hold`.
    pub drifted: Value,
    /// Revision 2 runs in member1, and waits for approval for member2.
    pub staged: Value,
    /// It moves from member1 to member2, where its pods are Pending until [`label_nodes`].
    pub moving: Value,
    /// The same for two of its four replicas.
    pub rebalancing: Value,
}

impl Scenario {
    /// Returns once no pod is being created or deleted.
    pub fn create(sandbox: &Sandbox) -> Self {
        for name in ["steady", "rollout", "moves"] {
            sandbox.create_namespace(name);
        }
        create_divided_workload(sandbox);
        create_stateful_workload(sandbox);
        create_autoscaled_workload(sandbox);
        create_job_and_pod(sandbox);
        let drifted = create_held_drift(sandbox);
        let staged = start_rollout(sandbox);
        let (moving, rebalancing) = start_moves(sandbox);
        for member in &sandbox.members {
            wait_for_stable_pods(member);
        }
        sandbox.wait_for_idle();
        Self { drifted, staged, moving, rebalancing }
    }
}

fn build_policy(template: &Value, clusters: &[&str]) -> Value {
    let namespace = get_str(&template["metadata"]["namespace"]);
    let name = get_str(&template["metadata"]["name"]);
    let policy_name = format!("{name}-{}", get_str(&template["kind"]).to_lowercase());
    with_spec(build_policy_by_name(namespace, &policy_name, template, clusters), json!({"propagateDeps": true}))
}

/// Builds a Deployment that reads the ConfigMap `settings`.
fn build_configured_deployment(namespace: &str, name: &str, replica_count: i64) -> Value {
    let mut template = merge_json(build_deployment(namespace, name), build_replicas_patch(replica_count));
    template["spec"]["template"]["spec"]["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "settings"}}]);
    template
}

fn with_pod_spec(template: Value, pod_spec: Value) -> Value {
    with_spec(template, json!({"template": {"spec": pod_spec}}))
}

/// Creates the claim `data` on the hub and a volume for it in each member. Returns the pod spec that mounts it.
fn create_claim(sandbox: &Sandbox, namespace: &str) -> Value {
    let volume_spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "hostPath": {"path": "/data"},
        "claimRef": {"namespace": namespace, "name": "data"},
    });
    for member in &sandbox.members {
        member.create(&[&build_object("v1", "PersistentVolume", "", namespace, json!({"spec": volume_spec}))]);
    }
    let claim_spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    sandbox.hub.create(&[&build_object("v1", "PersistentVolumeClaim", namespace, "data", json!({"spec": claim_spec}))]);
    json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]})
}

fn create_divided_workload(sandbox: &Sandbox) {
    let volumes = json!({"volumes": [{"name": "credentials", "secret": {"secretName": "credentials"}}]});
    let web = with_pod_spec(build_configured_deployment("steady", "web", 4), volumes);
    let credentials = merge_json(build_secret("steady", "credentials"), json!({"stringData": {"password": "example"}}));
    let service_spec = json!({"type": "NodePort", "selector": {"app": "web"}, "ports": [{"port": 80}]});
    let service = build_object("v1", "Service", "steady", "web", json!({"spec": service_spec}));
    let overriders = json!({
        "imageOverrider": [{"component": "Registry", "operator": "replace", "value": "mirror.example"}],
        "labelsOverrider": [{"operator": "add", "value": {"region": "west"}}],
    });
    let rule = json!({"targetCluster": {"clusterNames": ["member2"]}, "overriders": overriders});
    let selectors = json!({"resourceSelectors": [{"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}]});
    sandbox.hub.create(&[
        &with_spec(build_override_policy("steady", "mirror", rule), selectors),
        &with_placement(build_policy(&web, &[]), build_weighted_placement(&[1, 3])),
        &build_policy(&service, &[]),
        &build_config_map("steady", "settings"),
        &credentials,
        &web,
        &service,
    ]);
    sandbox.wait_for_running(&web, "a1 b3");
    sandbox.members[1].wait_for_field(&web, IMAGE_POINTER, "mirror.example/web:1");
    sandbox.wait_for_applied(&service);
}

fn create_stateful_workload(sandbox: &Sandbox) {
    let database = with_pod_spec(build_configured_deployment("steady", "database", 1), create_claim(sandbox, "steady"));
    sandbox.hub.create(&[&build_policy(&database, &["member1"]), &database]);
    sandbox.wait_for_running(&database, "a1");
}

fn create_autoscaled_workload(sandbox: &Sandbox) {
    let [hub, member1] = sandbox.get_servers();
    let autoscaled = build_deployment("steady", "autoscaled");
    let scaler = build_autoscaler(&autoscaled);
    hub.create(&[&build_policy(&autoscaled, &[]), &build_policy(&scaler, &[]), &autoscaled, &scaler]);
    sandbox.wait_for_running(&autoscaled, "a2 b2");
    sandbox.wait_for_applied(&scaler);
    // The sandbox has no metrics, so the autoscaler scales only to enforce its bounds.
    hub.patch(&scaler, json!({"spec": {"minReplicas": 3}}));
    member1.wait_for_field(&scaler, "/spec/minReplicas", 3);
    for member in &sandbox.members {
        member.wait_for_field(&autoscaled, "/status/readyReplicas", 3);
    }
}

fn create_job_and_pod(sandbox: &Sandbox) {
    let [hub, member1] = sandbox.get_servers();
    let finished_job = build_job("steady", "finished");
    let pod = build_object("v1", "Pod", "steady", "standalone", json!({"spec": build_pod_spec("web:1")}));
    hub.create(&[&build_policy(&finished_job, &["member1"]), &build_policy(&pod, &["member1"]), &finished_job, &pod]);
    hub.wait_for_condition(&finished_job, "Complete", "True");
    member1.wait_for_field(&pod, "/status/phase", "Running");
}

fn create_held_drift(sandbox: &Sandbox) -> Value {
    let [hub, member1] = sandbox.get_servers();
    let drifted = build_deployment("steady", "drifted");
    hub.create(&[&with_spec(build_policy(&drifted, &["member1"]), json!({"driftPolicy": {"mode": "Hold"}})), &drifted]);
    sandbox.wait_for_running(&drifted, "a2");
    member1.run_kubectl("set image deployment/drifted app=web:edited -n steady");
    hub.wait_for_field(&build_binding_ref(&drifted), "/status/aggregatedStatus/0/drift/reverted", false);
    drifted
}

fn start_rollout(sandbox: &Sandbox) -> Value {
    let hub = &sandbox.hub;
    let staged = build_configured_deployment("rollout", "staged", 2);
    let stages = json!([
        {"name": "canary", "clusterSelector": {"clusterNames": ["member1"]}, "approval": true},
        {"name": "production", "clusterSelector": {"clusterNames": ["member2"]}, "approval": true},
    ]);
    let strategy = json!({"rolloutStrategy": {"type": "Staged", "staged": {"stages": stages}}});
    let rule = json!({"overriders": {"annotationsOverrider": [{"operator": "add", "value": {"team": "shop"}}]}});
    hub.create(&[
        &build_override_policy("rollout", "team", rule),
        &with_spec(build_policy(&staged, &[]), strategy),
        &build_config_map("rollout", "settings"),
        &staged,
    ]);
    sandbox.wait_for_running(&staged, "a2 b2");
    hub.run_kubectl("set image deployment/staged app=web:2 -n rollout");
    hub.wait_for_condition(&build_binding_ref(&staged), "RolledOut", "revision 2 waits for approval of stage canary");
    sandbox.run_regatta("rollout approve deployment/staged -n rollout").unwrap();
    hub.wait_for_condition(
        &build_binding_ref(&staged),
        "RolledOut",
        "revision 2 waits for approval of stage production",
    );
    staged
}

/// Lets the pods of [`Scenario::moving`] and [`Scenario::rebalancing`] run in `member`.
pub fn label_nodes(member: &Server) {
    member.run_kubectl("label nodes --all pool=moves");
}

fn start_moves(sandbox: &Sandbox) -> (Value, Value) {
    let [hub, member1, member2] = sandbox.get_servers();
    let node_selector = json!({"nodeSelector": {"pool": "moves"}});
    let moving_pod_spec = merge_json(create_claim(sandbox, "moves"), node_selector.clone());
    let moving = with_pod_spec(build_configured_deployment("moves", "moving", 2), moving_pod_spec);
    let rebalancing =
        with_pod_spec(merge_json(build_deployment("moves", "rebalancing"), build_replicas_patch(4)), node_selector);
    let moving_policy = build_policy(&moving, &["member1"]);
    let rebalancing_policy = with_placement(build_policy(&rebalancing, &[]), build_weighted_placement(&[1]));
    label_nodes(member1);
    hub.create(&[&moving_policy, &rebalancing_policy, &build_config_map("moves", "settings"), &moving, &rebalancing]);
    sandbox.wait_for_running(&moving, "a2");
    sandbox.wait_for_running(&rebalancing, "a4");

    hub.patch(&moving_policy, build_clusters_patch(&["member2"]));
    hub.patch(&rebalancing_policy, with_placement(json!({}), build_weighted_placement(&[1, 1])));
    hub.wait_for_field(&build_binding_ref(&moving), "/spec/retiring/0/name", "member1");
    hub.wait_for_field(&build_binding_ref(&rebalancing), "/spec/yielding/0/name", "member1");
    member2.wait_for_field(
        &build_object("v1", "PersistentVolumeClaim", "moves", "data", json!({})),
        "/status/phase",
        "Bound",
    );
    for template in [&moving, &rebalancing] {
        member2.wait_for_field(template, "/status/replicas", 2);
    }
    (moving, rebalancing)
}

/// Waits until each Deployment has only pods of its current generation, and no pod is terminating.
fn wait_for_stable_pods(member: &Server) {
    let is_updated = |copy: &Value| {
        let status = &copy["status"];
        let replica_count = &copy["spec"]["replicas"];
        status["observedGeneration"] == copy["metadata"]["generation"]
            && status["replicas"] == *replica_count
            && status["updatedReplicas"] == *replica_count
    };
    wait_until(|| member.list(&build_deployment("", "any")), |copies| copies.iter().all(is_updated));
    let is_stable = |pod: &Value| {
        let has_started = pod["status"]["containerStatuses"].is_array();
        let is_blocked = member.name == "member2" && pod["metadata"]["namespace"] == "moves";
        pod["metadata"]["deletionTimestamp"].is_null() && (has_started || is_blocked)
    };
    wait_until(|| member.list(&build_object("v1", "Pod", "", "any", json!({}))), |pods| pods.iter().all(is_stable));
}

/// Stops member2 and deletes a template that has a copy there. Returns that copy and its tombstone.
pub fn create_tombstone(sandbox: &Sandbox) -> (Value, Value) {
    let [hub, _, member2] = sandbox.get_servers();
    let obsolete = build_config_map("steady", "obsolete");
    hub.create(&[&build_policy(&obsolete, &["member2"]), &obsolete]);
    sandbox.wait_for_applied(&obsolete);
    let copy = member2.wait_for_present(&obsolete);

    sandbox.stop_member("member2");
    hub.wait_for_condition(&build_cluster("member2"), "Ready", "False");
    hub.delete(&obsolete);
    hub.wait_for_absent(&build_binding_ref(&obsolete));
    let config_maps = hub.list(&build_config_map("karmada-es-member2", "any"));
    let tombstone = config_maps.iter().find(|config_map| config_map["data"]["name"] == "obsolete").unwrap();
    (copy, hub.get(&build_config_map("karmada-es-member2", get_str(&tombstone["metadata"]["name"]))))
}
