//! `regatta migrate`, on a hub and members in the state in which Karmada leaves them.

use crate::harness::*;
use axum::{Json, Router, body::Body, routing::get};
use multicluster::{Manager, rest::ApiType};
use std::{
    io::{BufRead, BufReader},
    net::TcpListener,
    process::Stdio,
};

const NS: &str = "shop";
const KARMADA_CLUSTER_API: &str = "cluster.karmada.io/v1alpha1";

/// Serves Clusters from memory, behind the hub's aggregator.
pub fn serve_clusters(hub: &Server) -> RunningManager {
    let running = RunningManager::start(
        Manager::builder().view(ApiType::cluster_scoped(KARMADA_CLUSTER_API, "Cluster", "clusters")),
        |_| {},
    );
    let client = RUNTIME.block_on(async { running.manager.local().client() });
    let forward = async move |request: http::Request<Body>| {
        let (head, body) = request.into_parts();
        let body = axum::body::to_bytes(body, 1 << 20).await.unwrap().to_vec();
        client.send(http::Request::from_parts(head, body.into())).await.unwrap().map(Body::new)
    };
    let verbs = ["create", "delete", "get", "list", "patch", "watch"];
    let resources = json!([{
        "name": "clusters",
        "singularName": "cluster",
        "kind": "Cluster",
        "namespaced": false,
        "verbs": verbs,
    }]);
    let discovery = json!({
        "apiVersion": "v1",
        "kind": "APIResourceList",
        "groupVersion": KARMADA_CLUSTER_API,
        "resources": resources,
    });
    let routes = Router::new()
        .route(&format!("/apis/{KARMADA_CLUSTER_API}"), get(async move || Json(discovery)))
        .route("/apis", get(http::StatusCode::NOT_FOUND))
        .fallback(forward);
    let service =
        json!({"namespace": "karmada-system", "name": "karmada-aggregated-apiserver", "port": serve_https(routes).0});
    let spec = json!({
        "group": "cluster.karmada.io",
        "version": "v1alpha1",
        "groupPriorityMinimum": 2000,
        "versionPriority": 10,
        "insecureSkipTLSVerify": true,
        "service": service,
    });
    hub.create(&[
        &build_object(
            "v1",
            "Service",
            "karmada-system",
            "karmada-aggregated-apiserver",
            json!({"spec": {"type": "ExternalName", "externalName": "localhost"}}),
        ),
        &build_object(
            "apiregistration.k8s.io/v1",
            "APIService",
            "",
            "v1alpha1.cluster.karmada.io",
            json!({"spec": spec}),
        ),
    ]);
    running
}

pub fn install_karmada_crds(hub: &Server) {
    for (version, kind, plural, scope) in [
        ("policy.karmada.io/v1alpha1", "PropagationPolicy", "propagationpolicies", "Namespaced"),
        ("policy.karmada.io/v1alpha1", "OverridePolicy", "overridepolicies", "Namespaced"),
        ("work.karmada.io/v1alpha2", "ResourceBinding", "resourcebindings", "Namespaced"),
        ("work.karmada.io/v1alpha1", "Work", "works", "Namespaced"),
        ("apps.karmada.io/v1alpha1", "WorkloadRebalancer", "workloadrebalancers", "Cluster"),
        ("autoscaling.karmada.io/v1alpha1", "FederatedHPA", "federatedhpas", "Namespaced"),
    ] {
        let names = json!({
            "metadata": {"name": format!("{plural}.{}", version.split('/').next().unwrap())},
            "spec": {"names": {"plural": plural}},
        });
        let mut crd = merge_json(build_third_party_crd(version, kind, scope), names);
        if kind == "ResourceBinding" {
            let old_version =
                merge_json(crd["spec"]["versions"][0].clone(), json!({"name": "v1alpha1", "storage": false}));
            crd["spec"]["versions"].as_array_mut().unwrap().push(old_version);
            crd["spec"]["conversion"] = json!({
                "strategy": "Webhook",
                "webhook": {"clientConfig": {"url": "https://127.0.0.1:1/convert"}, "conversionReviewVersions": ["v1"]},
            });
        }
        hub.create(&[&crd]);
        hub.wait_for_condition(&crd, "Established", "True");
    }
}

fn with_owner(object: Value, owner: &Value) -> Value {
    let reference = json!({
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": get_uid(owner),
        "controller": true,
    });
    merge_json(object, json!({"metadata": {"ownerReferences": [reference]}}))
}

pub fn join_like_karmada(sandbox: &Sandbox, number: usize) {
    let hub = &sandbox.hub;
    let member = &sandbox.members[number - 1];
    let name = &member.name;
    let endpoint = format!("https://127.0.0.1:{}", member.get_port());
    let spec = json!({
        "id": get_uid(&member.get(&build_namespace("kube-system"))),
        "syncMode": "Push",
        "apiEndpoint": endpoint,
        "secretRef": {"namespace": "karmada-cluster", "name": name},
    });
    let metadata = json!({"labels": {"env": "prod"}, "finalizers": [well_known::CLUSTER_FINALIZER]});
    let ready = json!({
        "type": "Ready",
        "status": "True",
        "reason": "ClusterReady",
        "message": "",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    });
    let cluster = build_object(
        KARMADA_CLUSTER_API,
        "Cluster",
        "",
        name,
        json!({"metadata": metadata, "spec": spec, "status": {"conditions": [ready]}}),
    );
    let data = json!({
        "token": sandbox.create_admin_token(number, "karmada"),
        "caBundle": sandbox.read_file(&format!("pki/{name}/ca.crt")),
    });
    let credential = merge_json(build_secret("karmada-cluster", name), json!({"stringData": data}));
    hub.create(&[
        &with_owner(credential, &hub.try_create(&cluster).unwrap()),
        &build_namespace(&format!("karmada-es-{name}")),
    ]);
}

/// Creates the Work, and creates the copy as Karmada does: as a full object, under Karmada's field manager.
fn deliver_like_karmada(hub: &Server, member: &Server, template: &Value, owner: &Value, changes: Value) {
    let metadata = &template["metadata"];
    let labels = merge_json(metadata["labels"].clone(), json!({well_known::MANAGED: "true"}));
    let label_keys = labels.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(",");
    let managed_metadata = json!({
        "name": metadata["name"],
        "namespace": metadata["namespace"],
        "labels": labels,
        "annotations": {well_known::TEMPLATE_UID: get_uid(template), well_known::MANAGED_LABELS: label_keys},
    });
    let copy = merge_json(
        merge_json(template.clone(), json!({"metadata": null, "status": null})),
        merge_json(json!({"metadata": managed_metadata}), changes),
    );
    let work = json!({
        "metadata": {
            "labels": {well_known::BINDING_ID: owner["metadata"]["labels"][well_known::BINDING_ID]},
            "finalizers": ["karmada.io/execution-controller"],
        },
        "spec": {"workload": {"manifests": [copy]}},
    });
    let work = build_object(
        "work.karmada.io/v1alpha1",
        "Work",
        &format!("karmada-es-{}", member.name),
        get_str(&metadata["name"]),
        work,
    );
    hub.create(&[&if template["kind"] == "Namespace" { with_owner(work, template) } else { work }]);
    let collection = format!("{}?fieldManager=controller-manager", member.get_path(&copy).rsplit_once('/').unwrap().0);
    RUNTIME.block_on(member.rest.create(&collection, &copy)).unwrap();
}

fn create_binding(hub: &Server, template: &Value, metadata: Value, spec: Value) -> Value {
    let resource = json!({
        "apiVersion": template["apiVersion"],
        "kind": template["kind"],
        "namespace": NS,
        "name": template["metadata"]["name"],
        "uid": get_uid(template),
        "resourceVersion": "1",
    });
    let default_metadata = json!({
        "labels": {well_known::BINDING_ID: get_uid(template)},
        "finalizers": ["karmada.io/binding-controller", "karmada.io/binding-dependencies-distributor"],
    });
    let fields = json!({
        "metadata": merge_json(default_metadata, metadata),
        "spec": merge_json(json!({"resource": resource}), spec),
    });
    hub.try_create(&with_owner(merge_json(build_binding_ref(template), fields), template)).unwrap()
}

/// Creates Karmada's state for a Deployment with an override and a dependency. Its replica assignment differs from the
/// one that rescheduling would produce.
fn propagate_like_karmada(sandbox: &Sandbox) -> (Value, Value) {
    let [hub, member1, member2] = sandbox.get_servers();
    let shop = hub.try_create(&build_namespace(NS)).unwrap();
    let claim_metadata = json!({
        "labels": {well_known::POLICY_ID: "id"},
        "annotations": {well_known::POLICY_NAME: "web", well_known::POLICY_NAMESPACE: NS},
    });
    let mut web = merge_json(
        build_deployment(NS, "web"),
        json!({
            "metadata": merge_json(claim_metadata.clone(), json!({"labels": {"old": "yes"}})),
            "spec": {"replicas": 4, "minReadySeconds": 1},
        }),
    );
    web["spec"]["template"]["spec"]["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "settings"}}]);
    let settings = merge_json(build_config_map(NS, "settings"), json!({"data": {"old": "yes"}}));
    let [web, settings] = [web, settings].map(|template| hub.try_create(&template).unwrap());
    let placement = json!({
        "replicaScheduling": {
            "replicaSchedulingType": "Divided",
            "replicaDivisionPreference": "Weighted",
            "weightPreference": {"dynamicWeight": "AvailableReplicas"},
        },
    });
    let spec = json!({
        "resourceSelectors": [{"apiVersion": "apps/v1", "kind": "Deployment", "namespace": NS}],
        "propagateDeps": true,
        "placement": placement,
        "schedulerName": "default-scheduler",
    });
    let metadata =
        json!({"labels": {well_known::POLICY_ID: "id"}, "finalizers": ["karmada.io/propagation-policy-controller"]});
    let image = json!({"imageOverrider": [{"component": "Registry", "operator": "replace", "value": "b.example"}]});
    hub.create(&[
        &build_object(
            "policy.karmada.io/v1alpha1",
            "PropagationPolicy",
            NS,
            "web",
            json!({"metadata": metadata, "spec": spec}),
        ),
        &build_override_policy(
            NS,
            "registry",
            json!({"targetCluster": {"clusterNames": ["member2"]}, "overriders": image}),
        ),
    ]);
    let clusters = json!([{"name": "member1", "replicas": 1}, {"name": "member2", "replicas": 3}]);
    let binding_metadata =
        merge_json(claim_metadata, json!({"annotations": {well_known::APPLIED_PLACEMENT: placement.to_string()}}));
    let independent = create_binding(
        hub,
        &web,
        binding_metadata,
        json!({"clusters": clusters, "replicas": 4, "placement": placement, "propagateDeps": true}),
    );
    let attached = create_binding(
        hub,
        &settings,
        json!({}),
        json!({"requiredBy": [{"namespace": NS, "name": "web-deployment", "clusters": clusters}]}),
    );
    for (member, count, image) in [(member1, 1, "web:1"), (member2, 3, "b.example/web:1")] {
        let mut overridden = merge_json(json!({"spec": web["spec"]}), build_replicas_patch(count));
        *overridden.pointer_mut(IMAGE_POINTER).unwrap() = image.into();
        deliver_like_karmada(hub, member, &shop, &shop, json!({}));
        deliver_like_karmada(hub, member, &settings, &attached, json!({}));
        deliver_like_karmada(hub, member, &web, &independent, overridden);
        member.wait_for_field(&web, "/status/availableReplicas", count);
    }
    (web, settings)
}

#[test]
fn a_karmada_hub_is_migrated_in_place_despite_repeated_interruptions() {
    let sandbox = start_sandbox("--members 2 --no-control-plane");
    let [hub, member1, member2] = sandbox.get_servers();
    assert_contains(sandbox.run_regatta("migrate").unwrap_err(), "not a Karmada hub");
    hub.create(&[&build_namespace("karmada-system"), &build_namespace("karmada-cluster")]);
    install_karmada_crds(hub);
    let _clusters = serve_clusters(hub);
    for number in [1, 2] {
        join_like_karmada(&sandbox, number);
    }
    let (web, settings) = propagate_like_karmada(&sandbox);
    let capture_state = || {
        let pods = [member1, member2].map(|member| {
            member
                .list(&build_object("v1", "Pod", NS, "any", json!({})))
                .iter()
                .map(|pod| get_uid(pod).to_owned())
                .collect::<Vec<_>>()
        });
        let hub_uids =
            [&build_binding_ref(&web), &build_binding_ref(&settings), &build_secret("karmada-cluster", "member1")]
                .map(|object| get_uid(&hub.get(object)).to_owned());
        json!([
            pods,
            hub_uids,
            ([&web, &settings, &build_namespace(NS)].map(|object| sandbox.get_member_uids(object))),
            format_assignments(&hub.get(&build_binding_ref(&web)))
        ])
    };
    let before = capture_state();

    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let flags = format!("--apiserver-url https://127.0.0.1:{port} --apiserver-ca-file pki/hub/ca.crt");
    let migrate = format!("migrate {flags}");
    assert_contains(sandbox.run_regatta(&format!("init {flags}")).unwrap_err(), "regatta migrate");
    let autoscaler = build_object("autoscaling.karmada.io/v1alpha1", "FederatedHPA", NS, "web", json!({}));
    let second_cluster = build_object(KARMADA_CLUSTER_API, "Cluster", "", "member2", json!({}));
    hub.create(&[&autoscaler]);
    hub.patch(&second_cluster, json!({"spec": {"syncMode": "Pull"}}));
    hub.patch(&settings, build_value_patch("undelivered"));
    let error = sandbox.run_regatta(&migrate).unwrap_err();
    for substring in [
        "Regatta has no FederatedHPA: shop/web",
        "Cluster member2: spec.syncMode",
        "ConfigMap shop/settings in member1 changes",
    ] {
        assert_contains(&error, substring);
    }
    hub.delete(&autoscaler);
    hub.patch(&second_cluster, json!({"spec": {"syncMode": "Push"}}));
    assert_contains(sandbox.run_regatta(&migrate).unwrap_err(), "--accept-changes");
    hub.patch(&settings, build_value_patch("1"));
    assert_contains(sandbox.run_regatta("migrate --dry-run").unwrap(), "6 copies are adopted as they are");

    let canary =
        build_object("apps.karmada.io/v1alpha1", "WorkloadRebalancer", "", "regatta-migration-check", json!({}));
    std::thread::scope(|scope| {
        scope.spawn(|| hub.patch(&hub.wait_for_present(&canary), json!({"status": {"observedGeneration": 1}})));
        assert_contains(sandbox.run_regatta(&migrate).unwrap_err(), "karmada-controller-manager still runs");
    });
    let rule =
        json!({"apiGroups": ["work.karmada.io"], "apiVersions": ["*"], "resources": ["*"], "operations": ["UPDATE"]});
    let unreachable_webhook = json!({
        "name": "work.karmada.io",
        "clientConfig": {"url": "https://127.0.0.1:1/"},
        "rules": [rule],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    });
    hub.create(&[&build_object(
        "admissionregistration.k8s.io/v1",
        "MutatingWebhookConfiguration",
        "",
        "mutating-config",
        json!({"webhooks": [unreachable_webhook]}),
    )]);

    // Both of Regatta's servers run from the start, as under the chart.
    let [certificate, key] = ["crt", "key"]
        .map(|extension| sandbox.directory.join(format!("pki/hub/regatta-server.{extension}")).display().to_string());
    let _apiserver = sandbox.spawn_server(
        "regatta-apiserver",
        &["--listen", &format!("127.0.0.1:{port}"), "--tls-cert-file", &certificate, "--tls-private-key-file", &key],
    );
    let _controller = sandbox.spawn_server("regatta-controller-manager", &["--listen", "127.0.0.1:0"]);
    let writes = member1.count_writes();
    for step_count in 3..=7 {
        let mut process =
            sandbox.build_regatta_command(&migrate).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let lines: Vec<_> =
            BufReader::new(process.stderr.as_mut().unwrap()).lines().take(step_count).map(Result::unwrap).collect();
        process.kill().and_then(|()| process.wait()).unwrap();
        assert!(lines.len() == step_count && lines.iter().all(|line| line.starts_with("- ")), "{lines:?}");
        assert!(!member1.count_writes_since(&writes).contains_key("deployments"));
    }
    assert_contains(sandbox.run_regatta("init").unwrap_err(), "unfinished");
    assert_contains(sandbox.run_regatta(&migrate).unwrap(), "the hub is Regatta's now");
    assert_contains(sandbox.run_regatta(&migrate).unwrap(), "Regatta's already");

    for member in [member1, member2] {
        for copy in [&web, &settings, &build_namespace(NS)] {
            member.wait_for_object(copy, |copy| copy["metadata"]["annotations"][well_known::HUB_ID].is_string());
        }
        member.wait_for_object(&web, |copy| copy["status"]["observedGeneration"] == copy["metadata"]["generation"]);
    }
    hub.wait_for_field(&web, "/status/readyReplicas", 4);
    let joined = hub.wait_for_field(&build_cluster("member1"), "/metadata/labels/env", "prod");
    assert_eq!(
        hub.get(&build_secret("karmada-cluster", "member1"))["metadata"]["ownerReferences"][0]["uid"],
        get_uid(&joined)
    );
    assert_eq!(capture_state(), before);
    assert!(
        hub.try_kubectl("get federatedhpas", "").is_err()
            && hub.run_kubectl("get works -A").contains("karmada-es-member2")
    );

    hub.patch(&web, json!({"metadata": {"labels": {"old": null}}, "spec": {"minReadySeconds": null}}));
    hub.patch(&settings, json!({"data": {"old": null, "value": "2"}}));
    member2.wait_for_field(&settings, "/data", json!({"value": "2"}));
    member2.wait_for_object(&web, |copy| {
        copy["metadata"]["labels"]["old"].is_null() && copy["spec"]["minReadySeconds"].is_null()
    });
    hub.delete(&web);
    for template in [&web, &settings] {
        member1.wait_for_absent(template);
    }
    for template in [&web, &settings] {
        hub.wait_for_absent(&build_binding_ref(template));
    }
}
