//! Makes the released executable store every format, and exports the results as fixtures.

use super::{
    get_released_executable,
    scenario::{self, Scenario},
};
use crate::{harness::*, migration};
use std::{
    env, fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

const ADMISSION_API: &str = "admissionregistration.k8s.io/v1";
const CONFIG_API: &str = "config.karmada.io/v1alpha1";
const POLICY_API: &str = "policy.karmada.io/v1alpha1";
const RBAC_API: &str = "rbac.authorization.k8s.io/v1";

fn write_fixture(output_directory: &Path, file_name: &str, objects: &[Value]) {
    assert!(!objects.is_empty() && !objects.contains(&Value::Null), "{file_name} lacks objects: {objects:?}");
    fs::write(output_directory.join(file_name), format!("{:#}\n", json!(objects))).unwrap();
}

/// Lists the objects of a kind in all namespaces, each with its `apiVersion` and `kind`.
fn list_objects(server: &Server, api_version: &str, kind: &str) -> Vec<Value> {
    let object_type = json!({"apiVersion": api_version, "kind": kind});
    let listed = server.list(&build_object(api_version, kind, "", "any", json!({})));
    listed.into_iter().map(|item| merge_json(item, object_type.clone())).collect()
}

fn list_secrets(server: &Server, namespace: &str, name_prefix: &str) -> Vec<Value> {
    let mut secrets = list_objects(server, "v1", "Secret");
    secrets.retain(|object| {
        object["metadata"]["namespace"] == namespace && get_str(&object["metadata"]["name"]).starts_with(name_prefix)
    });
    secrets
}

/// Lists the templates or the copies of [`Scenario`].
fn list_scenario_objects(server: &Server) -> Vec<Value> {
    let mut objects = Vec::new();
    for (api_version, kind) in [
        ("v1", "Namespace"),
        ("v1", "ConfigMap"),
        ("v1", "Secret"),
        ("v1", "PersistentVolumeClaim"),
        ("v1", "Service"),
        ("apps/v1", "Deployment"),
        ("batch/v1", "Job"),
        ("autoscaling/v2", "HorizontalPodAutoscaler"),
    ] {
        for object in list_objects(server, api_version, kind) {
            let namespace = &object["metadata"][if kind == "Namespace" { "name" } else { "namespace" }];
            if ["steady", "rollout", "moves"].contains(&get_str(namespace))
                && object["metadata"]["name"] != "kube-root-ca.crt"
            {
                objects.push(object);
            }
        }
    }
    objects
}

fn list_regatta_objects(hub: &Server) -> Vec<Value> {
    let mut objects = Vec::new();
    for crd in list_objects(hub, "apiextensions.k8s.io/v1", "CustomResourceDefinition") {
        let spec = &crd["spec"];
        let api_version = format!("{}/{}", get_str(&spec["group"]), get_str(&spec["versions"][0]["name"]));
        let listed = list_objects(hub, &api_version, get_str(&spec["names"]["kind"]));
        assert!(!listed.is_empty(), "the hub has no object of kind {}", spec["names"]["kind"]);
        objects.extend(listed);
    }
    objects
}

fn discover_members(sandbox: &Sandbox) {
    sandbox.hub.create(&[&build_namespace("fleet")]);
    for member in &sandbox.members {
        let source = build_kubeconfig_secret("fleet", &member.name, &sandbox.get_kubeconfig(&member.name));
        sandbox.hub.create(&[&merge_json(source, json!({"metadata": {"labels": {"env": "prod", "tier": "1"}}}))]);
        sandbox.hub.wait_for_condition(&build_cluster(&member.name), "Ready", "True");
        sandbox.hub.wait_for_condition(&build_cluster(&member.name), "Discovered", "True");
    }
}

/// Leaves an eviction task in one binding, and a running failover timer in another.
fn start_failover(sandbox: &Sandbox) {
    let [hub, _, member2] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("failover");
    let evicted = build_deployment(namespace, "evicted");
    let tolerated = build_deployment(namespace, "tolerated");
    let build_policy = |template: &Value, toleration_seconds: i64| {
        let failover = json!({"application": {"decisionConditions": {"tolerationSeconds": toleration_seconds}}});
        let policy = build_policy_by_name(namespace, get_str(&template["metadata"]["name"]), template, &["member1"]);
        with_spec(
            with_placement(policy, build_single_cluster_placement()),
            json!({"propagateDeps": true, "failover": failover}),
        )
    };
    member2.set_quota(namespace, "count/replicasets.apps", "0");
    for template in [&evicted, &tolerated] {
        let policy = build_policy(template, 3600);
        hub.create(&[&policy, template]);
        sandbox.wait_for_running(template, "a2");
        hub.patch(&policy, build_clusters_patch(&["member1", "member2"]));
        hub.patch(template, build_image_patch("registry.invalid/web:1"));
        hub.wait_for_object(&build_binding_ref(template), |binding| {
            binding["status"]["aggregatedStatus"][0]["unhealthySince"].is_string()
        });
    }
    let policy = build_policy(&evicted, 1);
    hub.patch(&policy, json!({"spec": {"failover": policy["spec"]["failover"]}}));
    hub.wait_for_field(&build_binding_ref(&evicted), "/spec/gracefulEvictionTasks/0/fromCluster", "member1");
    hub.wait_for_condition(&build_binding_ref(&evicted), "FullyApplied", "member2");
}

fn approve_cluster_scoped_rollout(sandbox: &Sandbox) {
    let hub = &sandbox.hub;
    let role = build_object(RBAC_API, "ClusterRole", "", "auditor", json!({}));
    let stage = json!({"name": "all", "clusterSelector": {"clusterNames": ["member1"]}, "approval": true});
    let strategy = json!({"rolloutStrategy": {"type": "Staged", "staged": {"stages": [stage]}}});
    hub.create(&[&with_spec(build_policy_by_name("", "auditor", &role, &["member1"]), strategy), &role]);
    sandbox.wait_for_applied(&role);
    hub.patch(&role, json!({"rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]}));
    hub.wait_for_condition(&build_binding_ref(&role), "RolledOut", "waits for approval");
    sandbox.run_regatta("rollout approve clusterrole/auditor").unwrap();
    hub.wait_for_condition(&build_binding_ref(&role), "RolledOut", "True");
}

/// Creates one object of each kind that no workload needs. Only the rebalancer selects anything that exists.
fn create_remaining_kinds(hub: &Server) {
    let group = "unused.example";
    let rule = json!({"overriders": {"plaintext": [{"path": "/spec/size", "operator": "replace", "value": 3}]}});
    let selectors = json!({"resourceSelectors": [{"apiVersion": format!("{group}/v1"), "kind": "Kite"}]});
    let taint_spec = json!({
        "addOnConditions": [{"conditionType": "Maintenance", "operator": "In", "statusValues": ["True"]}],
        "removeOnConditions": [{"conditionType": "Maintenance", "operator": "In", "statusValues": ["False"]}],
        "taints": [{"key": "example.com/maintenance", "effect": "NoSchedule"}],
    });
    let webhook = json!({
        "name": group,
        "clientConfig": {"url": "https://interpreter.invalid/"},
        "rules": [{"operations": ["*"], "apiGroups": [group], "apiVersions": ["*"], "kinds": ["Kite"]}],
        "interpreterContextVersions": ["v1alpha1"],
    });
    let registry_spec = json!({
        "targetCluster": {"clusterNames": ["member1"]},
        "resourceSelectors": [{"apiVersion": "v1", "kind": "LimitRange"}],
    });
    let workloads = json!([{"apiVersion": "apps/v1", "kind": "Deployment", "namespace": "steady", "name": "web"}]);
    let rebalancer = build_object(
        "apps.karmada.io/v1alpha1",
        "WorkloadRebalancer",
        "",
        "web",
        json!({"spec": {"workloads": workloads}}),
    );
    hub.create(&[
        &with_spec(build_override_policy("", "size", rule), selectors),
        &build_object(POLICY_API, "ClusterTaintPolicy", "", "maintenance", json!({"spec": taint_spec})),
        &build_customization(group, &[("healthInterpretation", "function InterpretHealth(object) return true end")]),
        &build_object(
            CONFIG_API,
            "ResourceInterpreterWebhookConfiguration",
            "",
            "kites",
            json!({"webhooks": [webhook]}),
        ),
        &build_object("search.karmada.io/v1alpha1", "ResourceRegistry", "", "ranges", json!({"spec": registry_spec})),
        &rebalancer,
    ]);
    hub.wait_for_field(&rebalancer, "/status/observedWorkloads/0/result", "Successful");
}

/// Returns member1's impersonation role and its binding, after a user has called the proxy through a group.
fn create_impersonation_role(sandbox: &Sandbox) -> Vec<Value> {
    let [hub, member1] = sandbox.get_servers();
    let rule = json!({"apiGroups": ["cluster.karmada.io"], "resources": ["clusters/proxy"], "verbs": ["get"]});
    hub.grant_permission("team-proxy", "group:team", rule);
    let request = format!("GET {}/version", get_proxy_path("member1"));
    let headers = [("impersonate-user", "teammate"), ("impersonate-group", "team")];
    wait_until(|| hub.send_request(&request, &headers, &Value::Null), |response| response.code == 200);
    let get_object = |kind| member1.get(&build_object(RBAC_API, kind, "", "karmada-impersonator", json!({})));
    vec![get_object("ClusterRole"), get_object("ClusterRoleBinding")]
}

/// Returns the hub's inert form of a webhook configuration, an APIService and a CRD. No policy selects them.
fn create_inert_objects(hub: &Server) -> Vec<Value> {
    let service_spec = json!({"selector": {"app": "backend"}, "ports": [{"port": 443}]});
    let backend = json!({"namespace": "extensions", "name": "backend", "port": 443});
    let webhook = json!({
        "name": "check.example.com",
        "clientConfig": {"service": backend},
        "rules": [{
            "apiGroups": ["unused.example"],
            "apiVersions": ["v1"],
            "resources": ["*"],
            "operations": ["CREATE"],
        }],
        "matchConditions": [{"name": "own", "expression": "true"}],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    });
    let configuration =
        build_object(ADMISSION_API, "ValidatingWebhookConfiguration", "", "check", json!({"webhooks": [webhook]}));
    let api_spec = json!({
        "group": "metrics.example.com",
        "version": "v1",
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
        "insecureSkipTLSVerify": true,
        "service": backend,
    });
    let api_service = build_object(
        "apiregistration.k8s.io/v1",
        "APIService",
        "",
        "v1.metrics.example.com",
        json!({"spec": api_spec}),
    );
    let converter = json!({"conversionReviewVersions": ["v1"], "clientConfig": {"service": backend}});
    let conversion = json!({"conversion": {"strategy": "Webhook", "webhook": converter}});
    let crd = with_spec(build_crd("converted.example.com"), conversion);
    hub.create(&[
        &build_namespace("extensions"),
        &build_object("v1", "Service", "extensions", "backend", json!({"spec": service_spec})),
        &configuration,
        &api_service,
        &crd,
    ]);
    hub.wait_for_field(&configuration, "/webhooks/0/matchConditions/1/name", well_known::INERT_CONDITION);
    vec![hub.get(&configuration), hub.get(&api_service), hub.get(&crd)]
}

/// Runs the chart's certificate Job against member1, and returns the Secrets that a release must keep.
fn create_release_secrets(sandbox: &Sandbox) -> Vec<Value> {
    let host = &sandbox.members[0];
    // The command reads only a pod's service account files, so a private mount namespace provides them.
    let script = r#"
        account=/var/run/secrets/kubernetes.io/serviceaccount
        mount -t tmpfs tmpfs /var/run && mkdir -p $account && cp pki/member1/ca.crt $account &&
        printf %s "$TOKEN" >$account/token && printf default >$account/namespace && exec "$0" "$@"
    "#;
    let arguments = "renew-certificates --prefix regatta --namespace default --cluster-domain cluster.local \
        --etcd-members 3 --validity 365d";
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(&sandbox.executable);
    command.args(arguments.split_whitespace()).current_dir(&sandbox.directory);
    command.env("TOKEN", sandbox.create_admin_token(1, "certificates"));
    command.env("KUBERNETES_SERVICE_HOST", "127.0.0.1").env("KUBERNETES_SERVICE_PORT", host.get_port().to_string());
    collect_output(command.output().unwrap()).unwrap();
    vec![host.get(&build_secret("default", "regatta-keys")), host.get(&build_secret("default", "regatta-etcd"))]
}

fn export_running_hub(output_directory: &Path) {
    let environment = &[
        ("REGATTA_DISCOVER", "secrets=fleet"),
        ("REGATTA_CLUSTER_PROBE_INTERVAL", "500ms"),
        ("REGATTA_CLUSTER_FAILURE_THRESHOLD", "6s"),
    ];
    let sandbox = Sandbox::start_with(&get_released_executable(), "--members 2 --no-join", environment, |_| {});
    let [hub, member1, member2] = sandbox.get_servers();
    let export = |file_name: &str, objects: &[Value]| write_fixture(output_directory, file_name, objects);

    let sandbox_directory = output_directory.join("sandbox");
    fs::create_dir(&sandbox_directory).unwrap();
    let mut copy_command = Command::new("cp");
    copy_command.args(["-R", "sandbox.json", "pki"]).arg(&sandbox_directory).current_dir(&sandbox.directory);
    collect_output(copy_command.output().unwrap()).unwrap();

    discover_members(&sandbox);
    Scenario::create(&sandbox);
    approve_cluster_scoped_rollout(&sandbox);
    create_remaining_kinds(hub);
    sandbox.wait_for_idle();
    start_failover(&sandbox);
    export("kinds.json", &list_regatta_objects(hub));
    export("templates.json", &list_scenario_objects(hub));
    export("copies.json", &[list_scenario_objects(member1), list_scenario_objects(member2)].concat());
    export("revisions.json", &list_secrets(hub, "karmada-system", "revision-"));
    export("identity.json", &list_secrets(hub, "karmada-system", "regatta-hub-identity"));
    export("lease.json", &[hub.get(&crate::stored_formats::build_lease_reference())]);
    export("discovery.json", &list_secrets(hub, "karmada-cluster", "member"));
    export("impersonator.json", &create_impersonation_role(&sandbox));
    export("release-secrets.json", &create_release_secrets(&sandbox));
    export("inert.json", &create_inert_objects(hub));
    let (copy, tombstone) = scenario::create_tombstone(&sandbox);
    export("tombstone.json", &[tombstone, copy]);
}

/// Interrupts `regatta migrate` after it has saved the Clusters, and before it creates them again.
fn export_interrupted_migration(output_directory: &Path) {
    let arguments = "--members 1 --no-pods --no-control-plane";
    let sandbox = Sandbox::start_with(&get_released_executable(), arguments, &[], |_| {});
    let hub = &sandbox.hub;
    hub.create(&[&build_namespace("karmada-system"), &build_namespace("karmada-cluster")]);
    migration::install_karmada_crds(hub);
    let cluster_server = migration::serve_clusters(hub);
    migration::join_like_karmada(&sandbox, 1);

    let port = sandbox.read_port("apiserverPort");
    let arguments = format!("migrate --apiserver-url https://127.0.0.1:{port} --apiserver-ca-file pki/hub/ca.crt");
    let mut process = sandbox.build_regatta_command(&arguments).stderr(Stdio::piped()).spawn().unwrap();
    let steps: Vec<_> = BufReader::new(process.stderr.as_mut().unwrap()).lines().take(4).map(Result::unwrap).collect();
    process.kill().unwrap();
    process.wait().unwrap();
    let secrets = list_secrets(hub, "karmada-system", "regatta-migration");
    assert_eq!(secrets.len(), 2, "expected the marker and one saved Cluster after {steps:?}");
    write_fixture(output_directory, "migration.json", &secrets);
    // The hub's aggregator calls `cluster_server` for as long as it runs.
    drop(sandbox);
    drop(cluster_server);
}

#[test]
#[ignore = "writes fixtures; see e2e/fixtures/README.md"]
fn write_fixtures() {
    let output_directory = env::var_os("REGATTA_FIXTURE_DIRECTORY").expect("REGATTA_FIXTURE_DIRECTORY is not set");
    let output_directory = PathBuf::from(output_directory);
    assert!(output_directory.is_absolute(), "REGATTA_FIXTURE_DIRECTORY must be an absolute path");
    fs::create_dir(&output_directory).expect("REGATTA_FIXTURE_DIRECTORY must name a new directory");
    export_interrupted_migration(&output_directory);
    export_running_hub(&output_directory);
}
