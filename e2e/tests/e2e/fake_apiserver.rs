//! Compares the fake API servers with a real one, and tests a hub with many fake members.

use crate::harness::*;
use futures::{StreamExt, TryStreamExt};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, WatchParams};
use multicluster::{
    discovery::DiscoveryCache,
    error::get_status_code,
    rest::{RestClient, parse_response},
};
use regatta_e2e::fake_apiserver::{self, FakeApiServers};

const NS: &str = "contract";

/// Extracts the fields of `object` that a client may rely on, which excludes server defaults.
fn summarize_object(object: &Value) -> Value {
    let metadata = &object["metadata"];
    let container = &object["spec"]["template"]["spec"]["containers"][0];
    let applied = get_items(&metadata["managedFields"]).iter().find(|entry| entry["operation"] == "Apply");
    json!([
        metadata["name"],
        metadata["generation"],
        metadata["labels"],
        metadata["annotations"],
        metadata["uid"].is_string(),
        container["image"],
        object["spec"]["replicas"],
        object["status"]["replicas"],
        object["data"],
        applied.map(|entry| [&entry["manager"], &entry["fieldsV1"]]),
    ])
}

/// Sends `server` each type of request that Regatta sends to a member, and returns a summary of each response.
async fn record_responses(server: &RestClient) -> Vec<Value> {
    let mut log = Vec::new();
    let mut record = |step: &str, result: kube::Result<String>| {
        let object = result.map(|body| parse_response::<Value>(&body).unwrap());
        log.push(json!([step, object.as_ref().map_or_else(|error| json!(get_status_code(error)), summarize_object)]));
        object.unwrap_or_default()
    };
    let with_metadata = |object: &Value, metadata: Value| merge_json(object.clone(), json!({"metadata": metadata}));
    let container = json!({
        "name": "app",
        "image": "web:1",
        "args": ["a"],
        "ports": [{"containerPort": 80, "protocol": "TCP"}],
        "env": [{"name": "A", "value": "b"}],
        "resources": {"requests": {"cpu": "1"}},
    });
    let web = with_spec(build_deployment(NS, "web"), json!({"template": {"spec": {"containers": [container]}}}));
    let web = with_metadata(&web, json!({"labels": {"ours": "true"}, "annotations": {"extra": "1"}}));
    let collection_path = format!("/apis/apps/v1/namespaces/{NS}/deployments");
    let path = format!("{collection_path}/web");
    let map_path = format!("/api/v1/namespaces/{NS}/configmaps/map");
    let apply = async |object: &Value| server.apply(&path, "regatta", object).await;

    record("no namespace", apply(&web).await);
    let labelled = with_metadata(&build_namespace(NS), json!({"labels": {"kubernetes.io/metadata.name": NS}}));
    record("namespace", server.apply(&format!("/api/v1/namespaces/{NS}"), "regatta", &labelled).await);
    record("config map", server.apply(&map_path, "regatta", &build_config_map(NS, "map")).await);
    for step in ["post", "post again"] {
        record(
            step,
            server.create(&format!("/api/v1/namespaces/{NS}/configmaps"), &build_config_map(NS, "posted")).await,
        );
    }
    let listed: Value = parse_response(&server.get(&collection_path).await.unwrap()).unwrap();
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("apps", "v1", "Deployment"));
    let api = Api::<DynamicObject>::namespaced_with(server.client().clone(), NS, &resource);
    let watch_params = WatchParams::default().labels("ours=true").disable_bookmarks();
    let events = api.watch(&watch_params, get_str(&listed["metadata"]["resourceVersion"])).await.unwrap();

    record("missing", server.get(&path).await);
    record("update of a missing one", apply(&with_metadata(&web, json!({"uid": "other"}))).await);
    let first = record("create", apply(&with_metadata(&web, json!({"resourceVersion": "1"}))).await);
    let object_uid = get_uid(&first);
    let version = get_str(&first["metadata"]["resourceVersion"]);
    record("create again", apply(&with_metadata(&web, json!({"resourceVersion": "1"}))).await);
    record("update of another", apply(&with_metadata(&web, json!({"uid": "other"}))).await);
    assert_eq!(record("no change", apply(&web).await)["metadata"]["resourceVersion"], version);
    record("status", server.patch(&format!("{path}/status"), &json!({"status": {"replicas": 1}})).await);
    let edited = with_metadata(
        &with_spec(web.clone(), json!({"replicas": 7})),
        json!({"uid": object_uid, "annotations": {"extra": null, "new": "1"}}),
    );
    record("update", apply(&edited).await);
    record("stale update", apply(&with_metadata(&web, json!({"resourceVersion": version}))).await);
    record("read", server.get(&path).await);
    record("unlabel", apply(&with_metadata(&edited, json!({"labels": {"ours": null, "other": "1"}}))).await);
    record("label", apply(&edited).await);
    let count_matching = async |selector: &str| {
        server.list_metadata(&format!("{collection_path}?labelSelector={selector}")).await.unwrap().len()
    };
    let counts = json!([count_matching("ours").await, count_matching("other").await]);
    record("delete another", server.delete(&path, "other", None).await);
    record("stale delete", server.delete(&path, object_uid, Some(version)).await);
    server.delete(&path, object_uid, None).await.unwrap();
    record("delete again", server.delete(&path, object_uid, None).await);

    let event_summaries = events
        .take(6)
        .map_ok(|event| json!(event))
        .map_ok(|event| json!([event["type"], event["object"]["metadata"]["name"]]));
    let discovery = DiscoveryCache::default().fetch_updated(server).await.unwrap();
    assert!(discovery.fetch_updated(server).await.unwrap() == discovery && discovery.resolve_name("deploy").is_some());
    assert!(!multicluster::identity::cluster_id(server, Some(&discovery)).await.unwrap().is_empty());
    log.extend([
        counts,
        event_summaries.try_collect::<Vec<_>>().await.unwrap().into(),
        server.get("/readyz").await.unwrap().into(),
    ]);
    log
}

#[test]
fn a_fake_apiserver_responds_as_a_real_member_does() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let real = &sandbox.members[0].rest;
    RUNTIME.block_on(async {
        let fake_servers = FakeApiServers::start(real, 1).await.unwrap();
        let simulated = record_responses(&fake_servers.connect(&fake_servers.members[0]).unwrap()).await;
        let differences: Vec<_> = record_responses(real)
            .await
            .into_iter()
            .zip(simulated)
            .filter(|(expected, actual)| expected != actual)
            .collect();
        assert!(differences.is_empty(), "real, and then simulated: {}", json!(differences));
    });
}

#[test]
fn many_members_add_no_hub_writes_and_unresponsive_ones_delay_no_other() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, real] = sandbox.get_servers();
    let count = 60;
    let fake_servers = RUNTIME.block_on(FakeApiServers::start(&real.rest, count)).unwrap();
    RUNTIME.block_on(fake_servers.join_all(&hub.rest)).unwrap();
    for member in &fake_servers.members {
        hub.wait_for_condition(&build_cluster(&member.name), "Ready", "True");
    }
    let ns = sandbox.create_namespace("many");
    let selector = json!({"labelSelector": {"matchLabels": {fake_apiserver::SIMULATED_LABEL: "true"}}});
    let web = build_deployment(ns, "web");
    let policy = with_placement(build_policy_by_kind(ns, "p", &[&web], &[]), json!({"clusterAffinity": selector}));
    hub.create(&[&policy]);
    hub.wait_for_field(&policy, "/status/matched", 0);
    sandbox.wait_for_idle();

    let count_copies =
        || fake_servers.members.iter().map(|member| member.store.count_objects("deployments", "")).sum::<usize>();
    let before = hub.count_writes();
    hub.create(&[&web]);
    hub.wait_for_field(&build_binding_ref(&web), "/status/totals/applied", count);
    sandbox.wait_for_idle();
    let writes = hub.count_writes_since(&before);
    assert_eq!((writes["deployments"], writes["resourcebindings"], count_copies()), (2, 1, count));
    for member in &fake_servers.members {
        member.store.mark_deployments_ready();
    }
    hub.wait_for_field(&web, "/status/readyReplicas", 2 * count);

    let (blocked_members, responsive_members) = fake_servers.members.split_at(40);
    for member in blocked_members {
        member.block_requests.send_replace(true);
    }
    hub.patch(&web, build_image_patch("web:2"));
    let count_updated = |members: &[std::sync::Arc<fake_apiserver::FakeMember>]| {
        members.iter().map(|member| member.store.count_objects("deployments", "web:2")).sum::<usize>()
    };
    wait_until(|| count_updated(responsive_members), |count| *count == responsive_members.len());
    assert_eq!(count_updated(blocked_members), 0);
    for member in blocked_members {
        member.block_requests.send_replace(false);
    }
    wait_until(|| count_updated(blocked_members), |count| *count == blocked_members.len());
}

#[test]
fn after_a_restart_an_edit_does_not_wait_for_the_members_listing() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [hub, real] = sandbox.get_servers();
    let fake_servers = RUNTIME.block_on(FakeApiServers::start(&real.rest, 1)).unwrap();
    RUNTIME.block_on(fake_servers.join_all(&hub.rest)).unwrap();
    let member = &fake_servers.members[0];
    let ns = sandbox.create_namespace("listing");
    let volumes = json!({"template": {"spec": {"volumes": [{"name": "map", "configMap": {"name": "map"}}]}}});
    let [edited, untouched] =
        ["edited", "untouched"].map(|name| with_spec(build_deployment(ns, name), volumes.clone()));
    let policy = with_spec(build_policy_by_kind(ns, "p", &[&edited], &[&member.name]), json!({"propagateDeps": true}));
    hub.create(&[&build_config_map(ns, "map"), &policy, &edited, &untouched]);
    hub.wait_for_field(&policy, "/status/applied", 2);
    sandbox.wait_for_idle();

    sandbox.kill_process("regatta-controller-manager");
    member.block_lists.send_replace(true);
    let before = member.store.get_write_count();
    let hub_before = hub.count_writes();
    hub.patch(&edited, build_image_patch("web:2"));
    sandbox.restart_stopped_processes();
    wait_until(|| member.store.count_objects("deployments", "web:2"), |count| *count == 1);
    member.block_lists.send_replace(false);
    sandbox.wait_for_idle();
    let statuses = hub.count_writes_since(&hub_before).remove("resourcebindings/status");
    assert_eq!((member.store.get_write_count() - before, statuses), (1, Some(1)));
}

#[test]
fn watches_beyond_the_stream_limit_of_a_connection_block_no_request() {
    let sandbox = get_shared_sandbox();
    let files = multicluster::kubeconfig::read_merged(Some(&sandbox.directory.join("kubeconfig")), None).unwrap();
    RUNTIME.block_on(async {
        let member = multicluster::kubeconfig::ConnectionConfig::from_context(&files, "member1").unwrap();
        let member = member.connect(Default::default()).unwrap();
        let mut watches = Vec::new();
        for _ in 0..300 {
            let request = http::Request::get("/api/v1/namespaces/kube-system/limitranges?watch=1");
            let response = member.client().send(request.body(kube::client::Body::empty()).unwrap()).await.unwrap();
            assert_eq!(response.version(), http::Version::HTTP_2);
            watches.push(response.into_body());
        }
        assert_eq!(member.get("/livez").await.unwrap(), "ok");
    });
}
