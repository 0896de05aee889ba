//! The manager, controllers, views and the federator, on fake clusters.
#![cfg(test)]

use multicluster::{
    ClusterEvent, Clusters, Controller, Fake, Manager, Next, ObjectName, Request, Source,
    error::format_error,
    federator::{Error, Federator, FleetFederator, NoopFederator, ORIGIN_LABEL},
    k8s_openapi::api::core::v1::{ConfigMap, Secret, Service},
    rest::ApiType,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{future, sync::Arc};

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn build_reconciler(&self) -> impl Fn(Request<Value>) -> future::Ready<Result<Next, String>> + use<> {
        let log = self.clone();
        move |request| {
            log.0.lock().push(format!(
                "{}@{}{}",
                request.name.name,
                request.cluster.name(),
                if request.object.is_some() { "" } else { "?" }
            ));
            future::ready(Ok(Next::Done))
        }
    }

    /// Time is paused, so the sleep ends when all other tasks are idle.
    async fn take_entries(&self) -> String {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        let mut entries = std::mem::take(&mut *self.0.lock());
        entries.sort();
        entries.join(" ")
    }
}

fn build_object(name: &str) -> Value {
    json!({"metadata": {"namespace": "n", "name": name}})
}

fn build_config_map_controller() -> Controller<Value> {
    Controller::for_source(Source::of::<ConfigMap>())
}

#[tokio::test(start_paused = true)]
async fn a_late_controller_reconciles_existing_objects_and_a_stopped_one_reconciles_nothing() {
    let fake = Fake::new();
    let [first, late, local] = [(); 3].map(|()| Log::default());
    for cluster in ["", "a"] {
        fake.seed::<ConfigMap>(cluster, build_object("x"));
    }
    let handle = build_config_map_controller().start(fake.manager(), first.build_reconciler());
    assert_eq!(first.take_entries().await, "x@a");
    build_config_map_controller().clusters(Clusters::All).start(fake.manager(), late.build_reconciler());
    build_config_map_controller().clusters(Clusters::Local).start(fake.manager(), local.build_reconciler());
    assert_eq!([late.take_entries().await, local.take_entries().await], ["x@ x@a", "x@"]);
    handle.stop();
    fake.seed::<ConfigMap>("b", build_object("y"));
    assert_eq!([late.take_entries().await, first.take_entries().await], ["y@b", ""]);
}

#[tokio::test(start_paused = true)]
async fn owned_and_watched_objects_enqueue_their_primary_objects() {
    let fake = Fake::new();
    let log = Log::default();
    let by_name = |object: Value| vec![ObjectName::new("n", object["metadata"]["name"].as_str().unwrap())];
    let controller = build_config_map_controller()
        .owns(Source::of::<Service>())
        .watches(Source::of::<Secret>().with_labels("seen"), move |_, object| by_name(object));
    controller
        .watches_local(Source::of::<ConfigMap>(), move |_, object| by_name(object))
        .start(fake.manager(), log.build_reconciler());
    let build_owned = |kind, owner, is_controller| {
        let reference =
            json!({"apiVersion": "v1", "kind": kind, "name": owner, "uid": "1", "controller": is_controller});
        json!({"metadata": {"namespace": "n", "name": "s", "ownerReferences": [reference]}})
    };
    fake.seed::<Service>("a", build_owned("ConfigMap", "one", true));
    assert_eq!(log.take_entries().await, "one@a?");
    fake.seed::<Service>("a", build_owned("ConfigMap", "two", true));
    assert_eq!(log.take_entries().await, "one@a? two@a?");
    fake.seed::<Service>("b", build_owned("ConfigMap", "one", false));
    fake.seed::<Service>("c", build_owned("Secret", "one", true));
    fake.seed::<Secret>("b", build_object("unseen"));
    fake.seed::<Secret>("b", json!({"metadata": {"namespace": "n", "name": "key", "labels": {"seen": ""}}}));
    assert_eq!(log.take_entries().await, "key@b?");
    fake.seed::<ConfigMap>("", build_object("shared"));
    assert_eq!(log.take_entries().await, "shared@a? shared@b? shared@c?");
}

#[tokio::test(start_paused = true)]
async fn a_stuck_cluster_blocks_no_other_and_its_reconciles_are_cancelled_on_removal() {
    let fake = Fake::new();
    let events = Log::default();
    let attempts = Log::default();
    let guard = Arc::new(());
    let weak_guard = Arc::downgrade(&guard);
    let attempts_clone = attempts.clone();
    build_config_map_controller().concurrency(1).start(fake.manager(), move |request: Request<Value>| {
        let attempts = attempts_clone.clone();
        let guard = weak_guard.upgrade();
        async move {
            if request.cluster.name() == "stuck" {
                let _guard = guard;
                future::pending::<()>().await;
            }
            attempts.0.lock().push("try".into());
            let count = attempts.0.lock().len();
            assert!(count != 2, "a panic is tried again too");
            if count == 1 { Err("once") } else { Ok(Next::Done) }
        }
    });
    fake.seed::<ConfigMap>("stuck", build_object("x"));
    let log = events.clone();
    fake.manager().on_cluster(move |event: &ClusterEvent| log.0.lock().push(format!("{event:?}")));
    fake.seed::<ConfigMap>("well", build_object("x"));
    assert_eq!((attempts.take_entries().await.as_str(), Arc::strong_count(&guard)), ("try try try", 2));
    let stuck = fake.cluster("stuck");
    fake.remove("stuck");
    assert_eq!(
        events.take_entries().await,
        r#"Added(Cluster("stuck")) Added(Cluster("well")) Removed(Cluster("stuck"))"#
    );
    assert_eq!(Arc::strong_count(&guard), 1);
    assert!(format_error(&stuck.rest().get("/version").await.unwrap_err()).contains("no API server"));
}

#[tokio::test(start_paused = true)]
async fn every_cluster_shares_the_views_and_a_headless_manager_has_nothing_else() {
    let totals = ApiType::namespaced("views.example.com/v1", "Total", "totals");
    let fake = Fake::from_builder(Manager::builder().view(totals.clone()));
    let log = Log::default();
    Controller::for_source(totals.clone()).clusters(Clusters::Local).start(fake.manager(), log.build_reconciler());
    for cluster in ["a", "b"] {
        fake.cluster(cluster).rest().create(&totals.collection_path("n"), &build_object(cluster)).await.unwrap();
    }
    assert_eq!(log.take_entries().await, "a@ b@");
    assert_eq!(fake.cluster("a").cache::<Value>(totals.clone()).await.unwrap().list("n").len(), 2);

    let headless = Manager::builder().view(totals.clone()).build().unwrap();
    headless.local().rest().create(&totals.collection_path("n"), &build_object("x")).await.unwrap();
    assert!(format_error(&headless.local().rest().get("/api/v1/pods").await.unwrap_err()).contains("no API server"));
    assert!(Manager::builder().leader_election("n/lease", None).build().is_err());
}

#[tokio::test(start_paused = true)]
async fn objects_distributed_from_every_cluster_do_not_loop() {
    let fake = Fake::new();
    let api = ApiType::of::<ConfigMap>();
    let idle_log = Log::default();
    let federator = FleetFederator::start(fake.manager(), "test");
    let federator_clone = federator.clone();
    build_config_map_controller().start(fake.manager(), move |Request { cluster, name, object }: Request<Value>| {
        let federator = federator_clone.clone();
        let api = ApiType::of::<ConfigMap>();
        async move {
            let federator = federator.from_cluster(&cluster.id().await.unwrap());
            let result = match object {
                Some(object) => federator.distribute(&api, &object),
                None => federator.delete(&api, &name),
            };
            result.map(|()| Next::Done)
        }
    });
    let get_origins = async || {
        idle_log.take_entries().await;
        ["a", "b", "c"].map(|cluster| {
            let object = fake.get::<ConfigMap>(cluster, "n/x");
            let fallback = if object.is_null() { "none" } else { "own" };
            object["metadata"]["labels"][ORIGIN_LABEL].as_str().unwrap_or(fallback).to_owned()
        })
    };
    fake.seed::<ConfigMap>("a", build_object("x"));
    get_origins().await;
    assert_eq!(get_origins().await, ["own", "id-of-a", "id-of-a"]);
    assert_eq!(
        federator.from_cluster("other").distribute(&api, &build_object("x")),
        Err(Error::OriginConflict(Some("id-of-a".into())))
    );

    let delete = async |cluster: &str| {
        let uid = fake.get::<ConfigMap>(cluster, "n/x")["metadata"]["uid"].as_str().unwrap().to_owned();
        fake.cluster(cluster).rest().delete(&api.object_path(&"n/x".into()), &uid, None).await.unwrap();
    };
    delete("b").await;
    assert_eq!(get_origins().await, ["own", "none", "id-of-a"]);
    delete("a").await;
    assert_eq!(get_origins().await, ["none", "none", "none"]);
    assert_eq!(federator.distribute(&api, &json!({"metadata": {"name": "x"}})), Err(Error::Unnamed));
    assert_eq!(
        (NoopFederator.distribute(&api, &build_object("x")), get_origins().await),
        (Ok(()), ["none", "none", "none"].map(String::from))
    );
}
