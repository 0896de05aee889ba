//! The multicluster crate's manager and federator, on a hub's own Clusters.

use crate::harness::*;
use base64::{Engine, prelude::BASE64_STANDARD};
use multicluster::{
    Controller, Manager, Next, Probe, Request, Role, Source,
    error::format_error,
    federator::{Federator, FleetFederator, ORIGIN_LABEL},
    k8s_openapi::api::core::v1::ConfigMap,
    kube::core::admission::AdmissionResponse,
    provider::Secrets,
    rest::ApiType,
};
use regatta_members::Members;
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

fn bind_listener() -> (tokio::net::TcpListener, u64) {
    let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let port = listener.local_addr().unwrap().port().into();
    (listener, port)
}

#[test]
fn only_the_leader_reconciles_and_writes_while_all_serve_probes_and_webhooks() {
    let sandbox = get_shared_sandbox();
    let [hub, member1, _, member3] = sandbox.get_servers();
    let ns = sandbox.create_namespace("own-controller");
    let is_healthy = Arc::new(AtomicBool::new(true));
    let start_manager = |identity: &'static str| {
        let (probes, probe_port) = bind_listener();
        let (webhooks, webhook_port) = bind_listener();
        let pki = sandbox.directory.join("pki/hub");
        let builder = Manager::builder().local(hub.config.clone()).provider(Members).probes(probes);
        let builder = builder
            .webhooks(webhooks, pki.join("server.crt"), pki.join("server.key"))
            .leader_election(&*format!("{ns}/lease"), Some(identity.into()));
        let is_healthy = is_healthy.clone();
        let running = RunningManager::start(builder, |manager| {
            manager.check(Probe::Health, move || if is_healthy.load(Relaxed) { Ok(()) } else { Err("unwell".into()) });
            manager.webhook("/refuse", async |request| AdmissionResponse::from(&request).deny("not today"));
            let source = Source::of::<ConfigMap>().in_namespace(ns).with_labels("mine");
            Controller::for_source(source).start(manager, move |request: Request<ConfigMap>| async move {
                let patch = build_value_patch(&format!("{identity} in {}", request.cluster.name()));
                request
                    .api()
                    .patch(&request.name.name, &Default::default(), &kube::api::Patch::Merge(patch))
                    .await
                    .map(|_| Next::Done)
            });
        });
        (running, probe_port, webhook_port)
    };
    let (first, ..) = start_manager("first");
    RUNTIME.block_on(first.manager.elected());
    let (second, probe_port, webhook_port) = start_manager("second");
    wait_until(|| Sandbox::fetch_probe(probe_port, "/readyz"), |output| output == "standing by\n");
    let map = merge_json(build_config_map(ns, "seen"), json!({"metadata": {"labels": {"mine": ""}}}));
    for member in [member1, member3] {
        member.create(&[&map]);
    }
    member1.wait_for_field(&map, "/data/value", "first in member1");
    member3.wait_for_field(&map, "/data/value", "first in member3");

    let standby = wait_until(|| second.manager.cluster("member1"), Option::is_some).unwrap();
    let result = RUNTIME.block_on(async {
        standby.rest().create(&ApiType::of::<ConfigMap>().collection_path(ns), &build_config_map(ns, "other")).await
    });
    assert_contains(format_error(&result.unwrap_err()), "no longer the leader");
    assert_eq!(Sandbox::fetch_probe(probe_port, "/healthz"), "ok\n");
    is_healthy.store(false, Relaxed);
    assert_eq!(Sandbox::fetch_probe(probe_port, "/healthz"), "");

    let mut registration = serve_mutating_webhook(ns, json!([]));
    let webhook = &mut registration["webhooks"][0];
    webhook["clientConfig"] = json!({
        "url": format!("https://127.0.0.1:{webhook_port}/refuse"),
        "caBundle": BASE64_STANDARD.encode(sandbox.read_file("pki/hub/ca.crt")),
    });
    webhook["objectSelector"] = json!({"matchLabels": {"judged": "yes"}});
    member1.create(&[&registration]);
    let selected =
        merge_json(build_config_map(ns, "judged"), json!({"metadata": {"labels": {"judged": "yes"}}})).to_string();
    assert_contains(
        wait_until(|| member1.try_kubectl("create --dry-run=server -f -", &selected), Result::is_err).unwrap_err(),
        "not today",
    );
    member1.delete(&registration);

    drop(first);
    member1.wait_for_field(&map, "/data/value", "second in member1");
    assert_eq!(second.manager.role(), Role::Leader(1));
}

#[test]
fn the_federator_writes_to_late_clusters_and_skips_the_origin_and_unmanaged_objects() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let ns = sandbox.create_namespace("federated");
    let add_cluster = |name: &str| hub.create(&[&build_kubeconfig_secret(ns, name, &sandbox.get_kubeconfig(name))]);
    let running =
        RunningManager::start(Manager::builder().local(hub.config.clone()).provider(Secrets::new(ns)), |_| {});
    let origin = get_uid(&member1.get(&build_namespace("kube-system"))).to_owned();
    let federator = RUNTIME.block_on(async { FleetFederator::start(&running.manager, "test") }).from_cluster(&origin);
    let api = ApiType::of::<ConfigMap>();
    let map = build_config_map(ns, "shared");
    let name = format!("{ns}/shared").as_str().into();
    add_cluster("member1");
    add_cluster("member2");
    member3.create(&[&merge_json(map.clone(), build_value_patch("its own"))]);
    federator
        .distribute(&api, &member1.try_create(&merge_json(map.clone(), json!({"data": {"extra": "x"}}))).unwrap())
        .unwrap();
    member2.wait_for_field(&map, &format!("/metadata/labels/{}", ORIGIN_LABEL.replace('/', "~1")), origin);
    federator.distribute(&api, &merge_json(map.clone(), build_value_patch("2"))).unwrap();
    member2.wait_for_field(&map, "/data", json!({"value": "2"}));

    add_cluster("member3");
    let conflict = [("member3".to_owned(), Some("the cluster has another object of that name".to_owned()))].into();
    wait_until(|| federator.pending(&api, &name), |pending| *pending == conflict);
    member3.delete(&map);
    member3.wait_for_field(&map, "/data/value", "2");
    member2.patch(&map, json!({"metadata": {"annotations": null}}));
    federator.delete(&api, &name).unwrap();
    member3.wait_for_absent(&map);
    wait_until(|| federator.pending(&api, &name), |pending| pending.is_empty());
    assert!(member1.get(&map)["data"]["value"] == "1" && !member2.get(&map).is_null());
}
