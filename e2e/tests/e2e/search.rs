//! ResourceRegistry, `search/cache` and `proxying`.

use crate::harness::*;

const SEARCH_API_PATH: &str = "/apis/search.karmada.io/v1alpha1";

#[test]
fn a_registry_caches_members_objects_for_lists_pages_watches_and_writes() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2, member3] = sandbox.get_servers();
    let ns = sandbox.create_namespace("searched");
    let build_limit_range = |name: &str| {
        build_object(
            "v1",
            "LimitRange",
            ns,
            name,
            json!({"metadata": {"labels": {"name": name}}, "spec": {"limits": []}}),
        )
    };
    member1.create(&[&build_limit_range("both"), &build_limit_range("single")]);
    member2.create(&[&build_limit_range("both")]);
    member3.create(&[&build_limit_range("unseen")]);
    let [cache, proxying] = ["search/cache", "proxying/karmada/proxy"]
        .map(|root| format!("{SEARCH_API_PATH}/{root}/api/v1/namespaces/{ns}/limitranges"));
    assert_contains(hub.send_get(&cache).warnings.concat(), "no ResourceRegistry caches limitranges");
    let selectors =
        json!([{"apiVersion": "v1", "kind": "LimitRange", "namespace": ns}, {"apiVersion": "v1", "kind": "Secret"}]);
    let spec = json!({"targetCluster": {"clusterNames": ["member1", "member2"]}, "resourceSelectors": selectors});
    let registry = build_object("search.karmada.io/v1alpha1", "ResourceRegistry", "", "ranges", json!({"spec": spec}));
    assert_contains(
        hub.try_create(&with_spec(registry.clone(), json!({"backendStore": {"openSearch": {"addresses": ["x"]}}})))
            .unwrap_err(),
        "backendStore",
    );
    hub.kubectl_apply(&registry);

    let list = wait_until(
        || hub.send_get(&cache).body,
        |list| list_names_with_cluster(list) == ["both@member1", "both@member2", "single@member1"],
    );
    assert_eq!(list["kind"], "LimitRangeList");
    assert_eq!(list_names_with_cluster(&hub.send_get(&format!("{cache}/single")).body), ["single@member1"]);
    assert_eq!(list_names_with_cluster(&hub.send_get(&format!("{cache}?labelSelector=name%3Dboth")).body).len(), 2);
    let first = hub.send_get(&format!("{proxying}?limit=2")).body;
    let second = hub.send_get(&format!("{proxying}?limit=2&continue={}", get_str(&first["metadata"]["continue"]))).body;
    assert_eq!(
        ([list_names_with_cluster(&first), list_names_with_cluster(&second)].concat(), &second["metadata"]["continue"]),
        (list_names_with_cluster(&list), &Value::Null)
    );
    assert_eq!(hub.send_request(&format!("GET {cache}"), &[("impersonate-user", "nobody")], &Value::Null).code, 403);
    assert!(
        !hub.send_get(&format!("{SEARCH_API_PATH}/search/cache/api/v1/secrets"))
            .body
            .to_string()
            .contains("karmada-impersonator")
    );

    let watch = hub.start_watch(&format!(
        "{proxying}?watch=true&resourceVersion={}",
        get_str(&list["metadata"]["resourceVersion"])
    ));
    member2.create(&[&build_limit_range("later")]);
    assert_contains(watch.wait_for_line(&[]), "later");
    let single = merge_json(
        hub.send_get(&format!("{proxying}/single")).body,
        json!({"metadata": {"labels": {"edited": "yes"}}}),
    );
    let put = || hub.send_request(&format!("PUT {proxying}/single"), &[], &single).code;
    assert_eq!([put(), put()], [200, 409]);
    let edited = member1.get(&build_limit_range("single"));
    assert!(edited["metadata"]["labels"]["edited"] == "yes" && !edited.to_string().contains(well_known::CACHED_FROM));
    watch.wait_for_line(&["MODIFIED", "edited"]);
    for (request, code) in [
        (format!("GET {proxying}/both"), 409),
        (format!("DELETE {proxying}/both"), 409),
        (format!("POST {proxying}"), 405),
        (format!("DELETE {cache}/single"), 405),
        (format!("DELETE {proxying}/single"), 200),
    ] {
        assert_eq!(hub.send_request(&request, &[], &Value::Null).code, code, "{request}");
    }
    watch.wait_for_line(&["DELETED", "single"]);
    let namespace_path = format!("{SEARCH_API_PATH}/proxying/karmada/proxy/api/v1/namespaces/{ns}");
    assert_eq!(hub.send_get(&namespace_path).body["metadata"]["uid"], get_uid(&hub.get(&build_namespace(ns))));

    hub.patch(&registry, json!({"spec": {"targetCluster": {"clusterNames": ["member3"]}}}));
    wait_until(|| list_names_with_cluster(&hub.send_get(&cache).body), |actual| *actual == ["unseen@member3"]);
    hub.delete(&registry);
    wait_until(|| list_names_with_cluster(&hub.send_get(&cache).body), Vec::is_empty);
}

#[test]
fn a_list_that_lacks_a_member_fails_unless_the_client_accepts_a_partial_result() {
    let sandbox = start_sandbox("--no-pods --members 2");
    let [hub, member1, member2] = sandbox.get_servers();
    let map = build_config_map("default", "settings");
    member1.create(&[&map]);
    member2.create(&[&map]);
    let spec = json!({"targetCluster": {}, "resourceSelectors": [{"apiVersion": "v1", "kind": "ConfigMap", "namespace": "default"}]});
    hub.kubectl_apply(&build_object(
        "search.karmada.io/v1alpha1",
        "ResourceRegistry",
        "",
        "maps",
        json!({"spec": spec}),
    ));
    let paths = ["search/cache", "proxying/karmada/proxy"].map(|root| {
        format!("{SEARCH_API_PATH}/{root}/api/v1/namespaces/default/configmaps?fieldSelector=metadata.name%3Dsettings")
    });
    wait_until(|| list_names_with_cluster(&hub.send_get(&paths[0]).body), |names| names.len() == 2);

    let watch = hub.start_watch(&format!("{}&watch=true", paths[0]));
    for _ in ["member1", "member2"] {
        assert_contains(watch.wait_for_line(&[]), "ADDED");
    }

    sandbox.kill_process("member2-kube-apiserver");
    assert_contains(watch.wait_for_line(&[]), "\"code\":410");
    wait_until(|| hub.send_get(&paths[0]).body, |body| get_str(&body["message"]).contains("it is not Ready"));
    for path in paths {
        for query in ["", "&limit=500", "&watch=true&sendInitialEvents=true"] {
            let response = hub.send_get(&format!("{path}{query}"));
            assert_eq!(response.code, 503, "{path}{query}");
            assert_contains(get_str(&response.body["message"]), "cluster member2 is missing");
        }
        let partial = hub.send_get(&format!("{path}&partial=true"));
        assert_eq!(list_names_with_cluster(&partial.body), ["settings@member1"]);
        assert_contains(partial.warnings.concat(), "cluster member2 is missing");
    }
}
