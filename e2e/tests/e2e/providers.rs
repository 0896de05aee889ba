//! Each provider of the multicluster crate, with a controller that reaches real servers through it.

use crate::harness::*;
use axum::{Router, body::Body, extract::Request as HttpRequest};
use http_body_util::BodyExt;
use multicluster::{
    Builder, ClusterEvent, Controller, Manager, Next, Request, Source, client,
    k8s_openapi::api::core::v1::ConfigMap,
    kubeconfig::ConnectionConfig,
    provider::{ClusterApi, ClusterProfiles, Combined, Files, Kcp, Secrets},
};
use parking_lot::Mutex;
use std::{fs, sync::Arc};
use tower::ServiceExt;

/// Logs cluster events, and each reconcile of ConfigMap `default/marker` as `cluster=value`.
struct EventRecorder {
    running: RunningManager,
    log: Arc<Mutex<Vec<String>>>,
}

impl EventRecorder {
    fn start(builder: Builder) -> Self {
        let log = Arc::<Mutex<Vec<String>>>::default();
        let event_log = log.clone();
        let reconcile_log = log.clone();
        let running =
            RunningManager::start(builder, |manager| {
                manager.on_cluster(move |event| {
                    event_log.lock().push(match event {
                        ClusterEvent::Added(cluster) => format!("+{}", cluster.name()),
                        ClusterEvent::Updated(cluster) => format!("~{}", cluster.name()),
                        ClusterEvent::Removed(cluster) => format!("-{}", cluster.name()),
                    });
                });
                Controller::for_source(Source::single_object(Source::of::<ConfigMap>().api, "default", "marker"))
                    .start(manager, move |request: Request<Value>| {
                        reconcile_log.lock().push(format!(
                            "{}={}",
                            request.cluster.name(),
                            get_str(&request.object.unwrap_or_default()["data"]["value"])
                        ));
                        std::future::ready(anyhow::Ok(Next::Done))
                    });
            });
        Self { running, log }
    }

    /// Waits until the entries logged since the last call equal the space-separated `entries`, in any order.
    #[track_caller]
    fn expect_entries(&self, entries: &str) {
        let sort_entries = |mut lines: Vec<String>| {
            lines.sort();
            lines
        };
        wait_until(
            || sort_entries(self.log.lock().clone()),
            |actual| *actual == sort_entries(entries.split(' ').map(String::from).collect()),
        );
        self.log.lock().clear();
    }
}

fn configure_hub_manager(sandbox: &Sandbox) -> Builder {
    Manager::builder().local(sandbox.hub.config.clone())
}

fn build_marker(value: &str) -> Value {
    merge_json(build_config_map("default", "marker"), build_value_patch(value))
}

fn check_secrets_provider(sandbox: &Sandbox) {
    let [hub, member1] = sandbox.get_servers();
    let build_token_secret = |account| {
        build_kubeconfig_secret(
            "default",
            "one",
            &with_kubeconfig_user(
                sandbox.get_kubeconfig("member1"),
                json!({"token": sandbox.create_admin_token(1, account)}),
            ),
        )
    };
    // This listener accepts connections and never responds.
    let unresponsive_listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut unresponsive_kubeconfig = sandbox.get_kubeconfig("member1");
    unresponsive_kubeconfig["clusters"][0]["cluster"]["server"] =
        format!("https://{}", unresponsive_listener.local_addr().unwrap()).into();
    let token_secret = build_token_secret("first");
    let exec_kubeconfig = with_kubeconfig_user(
        sandbox.get_kubeconfig("member1"),
        json!({"exec": {"command": "touch", "args": [sandbox.directory.join("ran")]}}),
    );
    let other_namespace_secret =
        build_kubeconfig_secret("kube-public", "elsewhere", &sandbox.get_kubeconfig("member2"));
    hub.create(&[
        &build_kubeconfig_secret("default", "a-slow", &unresponsive_kubeconfig),
        &build_kubeconfig_secret("default", "runs", &exec_kubeconfig),
        &other_namespace_secret,
        &token_secret,
    ]);
    let recorder = EventRecorder::start(configure_hub_manager(sandbox).provider(Secrets::new("default")));
    recorder.expect_entries("+a-slow +one one=1");
    assert!(!sandbox.directory.join("ran").exists());
    assert_eq!(
        RUNTIME.block_on(recorder.running.manager.cluster("one").unwrap().id()).unwrap(),
        get_uid(&member1.get(&build_namespace("kube-system")))
    );

    // The cache is kept, so unchanged objects are not reconciled again.
    hub.patch(&token_secret, build_token_secret("second"));
    recorder.expect_entries("~one");
    member1.run_kubectl("delete serviceaccount first");
    member1.patch(&build_marker(""), build_value_patch("changed"));
    recorder.expect_entries("one=changed");
    member1.patch(&build_marker(""), build_value_patch("1"));
    recorder.expect_entries("one=1");
    hub.patch(&token_secret, json!({"data": {"kubeconfig": null}}));
    recorder.expect_entries("-one");
    hub.patch(&token_secret, build_kubeconfig_secret("default", "one", &sandbox.get_kubeconfig("member2")));
    recorder.expect_entries("+one one=2");
    hub.patch(&token_secret, json!({"metadata": {"labels": null}}));
    recorder.expect_entries("-one");
}

fn check_files_provider(sandbox: &Sandbox) {
    let directory = sandbox.directory.join("clusters");
    let config = sandbox.get_kubeconfig("member2");
    let provider = Combined::default().with(Files::new([&directory])).with_prefix(
        "all#",
        multicluster::Provider::starting_with(Files::new([sandbox.directory.join("kubeconfig")]), "member"),
    );
    let recorder = EventRecorder::start(Manager::builder().provider(provider));
    recorder.expect_entries("+all#member1 +all#member2 all#member1=1 all#member2=2");
    fs::create_dir(&directory).unwrap();
    let mut with_paths = config.clone();
    with_paths["clusters"][0]["cluster"] = merge_json(
        config["clusters"][0]["cluster"].clone(),
        json!({"certificate-authority-data": null, "certificate-authority": "../pki/member2/ca.crt"}),
    );
    fs::write(
        directory.join("paris.kubeconfig.yaml"),
        format!("\u{feff}{}", serde_saphyr::to_string(&with_paths).unwrap().replace('\n', "\r\n")),
    )
    .unwrap();
    recorder.expect_entries("+paris paris=2");
    for (file, content) in [
        ("paris.kubeconfig.yaml", "half: [".into()),
        ("rome.yaml~", config.to_string()),
        ("README", "notes".into()),
        ("oslo", config.to_string()),
    ] {
        fs::write(directory.join(file), content).unwrap();
    }
    recorder.expect_entries("+oslo oslo=2");
    fs::remove_file(directory.join("paris.kubeconfig.yaml")).unwrap();
    recorder.expect_entries("-paris");
}

fn check_cluster_api_provider(sandbox: &Sandbox) {
    let hub = &sandbox.hub;
    let recorder = EventRecorder::start(configure_hub_manager(sandbox).provider(ClusterApi::new("")));
    let build_capi_cluster =
        |name: &str| build_object("cluster.x-k8s.io/v1beta2", "Cluster", "default", name, json!({}));
    hub.create(&[&build_third_party_crd("cluster.x-k8s.io/v1beta2", "Cluster", "Namespaced")]);
    for (name, member) in [("new", "member1"), ("old", "member2"), ("unready", "member1")] {
        let content = json!({
            "metadata": {"labels": {ClusterApi::LABEL: name}},
            "stringData": {"value": sandbox.get_kubeconfig(member).to_string()},
        });
        hub.create(&[
            &build_capi_cluster(name),
            &merge_json(build_secret("default", &format!("{name}-kubeconfig")), content),
        ]);
    }
    hub.patch(&build_capi_cluster("new"), json!({"status": {"initialization": {"controlPlaneInitialized": true}}}));
    hub.patch(
        &build_capi_cluster("old"),
        json!({"status": {"conditions": [{"type": "ControlPlaneInitialized", "status": "True"}]}}),
    );
    recorder.expect_entries("+default/new +default/old default/new=1 default/old=2");
    hub.delete(&build_capi_cluster("new"));
    recorder.expect_entries("-default/new");
}

fn check_cluster_profiles_provider(sandbox: &Sandbox) {
    let credential = json!({
        "status": {"token": sandbox.create_admin_token(1, "profiled"), "expirationTimestamp": "2999-01-01T00:00:00Z"},
    });
    let command = sandbox
        .write_script("sign-in", &format!("echo \"$* $EXTRA $KUBERNETES_EXEC_INFO\" >> asked\necho '{credential}'"));
    let allow_list = json!({
        "providers": [{
            "name": "cloud",
            "servers": ["https://127.0.0.1:*"],
            "profileSourcedCLIArgsPolicy": "Append",
            "execConfig": {"command": command, "args": ["token"], "provideClusterInfo": true},
        }],
    });
    let hub = &sandbox.hub;
    let provider = ClusterProfiles::new("default", "tester");
    let recorder = EventRecorder::start(
        configure_hub_manager(sandbox).allowed_commands(allow_list.to_string().parse().unwrap()).provider(provider),
    );
    let build_profile = |name: &str| {
        build_object(
            "multicluster.x-k8s.io/v1alpha1",
            "ClusterProfile",
            "default",
            name,
            json!({"spec": {"clusterManager": {"name": "other"}}}),
        )
    };
    let build_health_patch =
        |status| json!({"status": {"conditions": [{"type": "ControlPlaneHealthy", "status": status}]}});
    let extension_prefix = "clusterprofiles.multicluster.x-k8s.io/exec/additional";
    let extensions = json!([
        {"name": format!("{extension_prefix}-args"), "extension": ["--for", "one"]},
        {"name": format!("{extension_prefix}-envs"), "extension": {"EXTRA": "ignored"}},
        {"name": "client.authentication.k8s.io/exec", "extension": {"project": "p1"}},
    ]);
    let cluster_access = merge_json(
        sandbox.get_kubeconfig("member1")["clusters"][0]["cluster"].clone(),
        json!({"extensions": extensions}),
    );
    let labels = json!({ClusterProfiles::CONSUMER_LABEL: "tester", "x-k8s.io/cluster-profile": "by-secret"});
    let secret = merge_json(
        build_secret("default", "profile"),
        json!({
            "metadata": {"labels": labels},
            "stringData": {"Config": sandbox.get_kubeconfig("member2").to_string()},
        }),
    );
    hub.create(&[
        &build_third_party_crd("multicluster.x-k8s.io/v1alpha1", "ClusterProfile", "Namespaced"),
        &build_profile("by-command"),
        &build_profile("by-secret"),
        &secret,
    ]);
    hub.patch(
        &build_profile("by-command"),
        merge_json(
            build_health_patch("True"),
            json!({"status": {"accessProviders": [{"name": "unknown"}, {"name": "cloud", "cluster": cluster_access}]}}),
        ),
    );
    hub.patch(&build_profile("by-secret"), build_health_patch("True"));
    recorder.expect_entries("+by-command +by-secret by-command=1 by-secret=2");
    let invocations = sandbox.read_file("asked");
    assert!(
        invocations.lines().count() == 1
            && invocations.starts_with("token --for one  {")
            && invocations.contains(r#""config":{"project":"p1"}"#),
        "{invocations}"
    );
    hub.patch(&build_profile("by-command"), build_health_patch("False"));
    recorder.expect_entries("-by-command");
}

/// Serves kcp's URL paths from the sandbox, and returns the base URL. The hub is the provider's workspace and has all
/// APIBindings, and each member is a workspace.
fn start_fake_kcp(sandbox: &Sandbox) -> String {
    let _runtime_guard = RUNTIME.enter();
    let [hub, member1, member2] = sandbox.get_servers().map(|server| client::build_transport(&server.config).unwrap());
    let routes = [
        ("/clusters/root", hub.clone()),
        ("/services/apiexport/root/kites/clusters/*", hub),
        ("/services/apiexport/root/kites/clusters/ws1", member1),
        ("/services/apiexport/root/kites/clusters/ws2", member2),
    ];
    let forward = async move |mut request: HttpRequest| {
        let uri = request.uri().to_string();
        let (path, server) =
            routes.iter().find_map(|(prefix, server)| Some((uri.strip_prefix(prefix)?, server.clone()))).unwrap();
        assert_eq!(request.headers_mut().remove("authorization").unwrap(), "Bearer kcp-token");
        // A virtual workspace has no aggregated discovery.
        if ["/api", "/apis"].contains(&path) {
            request.headers_mut().remove("accept");
        }
        *request.uri_mut() = path.parse().unwrap();
        server
            .oneshot(request.map(|body| body.map_err(std::io::Error::other).boxed_unsync()))
            .await
            .unwrap()
            .map(Body::new)
    };
    let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    RUNTIME.spawn(axum::serve(listener, Router::new().fallback(forward)).into_future());
    url
}

fn check_kcp_provider(sandbox: &Sandbox) {
    let [hub, _, member2] = sandbox.get_servers();
    let url = start_fake_kcp(sandbox);
    let version = "apis.kcp.io/v1alpha1";
    let slice = build_object(version, "APIExportEndpointSlice", "", "kites", json!({}));
    // Real APIBindings are cluster-scoped. Here the namespace distinguishes those with the same name.
    let build_binding = |namespace, workspace| {
        build_object(
            version,
            "APIBinding",
            namespace,
            "kites",
            json!({"metadata": {"annotations": {"kcp.io/cluster": workspace}}}),
        )
    };
    let first_binding = build_binding("default", "ws1");
    let second_binding = build_binding("kube-public", "ws2");
    hub.create(&[
        &build_third_party_crd(version, "APIExportEndpointSlice", "Cluster"),
        &build_third_party_crd(version, "APIBinding", "Namespaced"),
        &slice,
        &first_binding,
        &second_binding,
    ]);
    hub.patch(&first_binding, json!({"status": {"phase": "Bound"}}));
    let config = ConnectionConfig {
        endpoint: Some(format!("{url}/clusters/root")),
        token: Some(b"kcp-token".into()),
        insecure: true,
        ..ConnectionConfig::default()
    };
    let recorder = EventRecorder::start(Manager::builder().provider(Kcp::new(config, "kites")));
    hub.patch(&slice, json!({"status": {"endpoints": [{"url": format!("{url}/services/apiexport/root/kites")}]}}));
    recorder.expect_entries("+ws1 ws1=1");
    hub.patch(&second_binding, json!({"status": {"phase": "Bound"}}));
    hub.delete(&first_binding);
    recorder.expect_entries("+ws2 -ws1 ws2=2");

    let workspace = recorder.running.manager.cluster("ws2").unwrap();
    let logical = build_object(
        "core.kcp.io/v1alpha1",
        "LogicalCluster",
        "",
        "cluster",
        json!({"metadata": {"annotations": {"kcp.io/cluster": "ws2"}}}),
    );
    member2.create(&[&build_third_party_crd("core.kcp.io/v1alpha1", "LogicalCluster", "Cluster"), &logical]);
    let ids = RUNTIME.block_on(async {
        [workspace.id().await.unwrap(), multicluster::identity::cluster_id(workspace.rest(), None).await.unwrap()]
    });
    assert_eq!(ids, ["ws2", "ws2"]);
    let discovery = multicluster::discovery::DiscoveryCache::default();
    let probe =
        RUNTIME.block_on(regatta_members::probe::probe_cluster(workspace.rest(), "ws2", Some("ws2"), &discovery));
    assert_eq!(probe.map(drop).map_err(|failure| failure.ready.message), Ok(()));
    hub.delete(&slice);
    recorder.expect_entries("-ws2");
}

/// kind and k3d are replaced by scripts that print those tools' documented output.
fn check_quickstart_example(sandbox: &Sandbox) {
    let [_, member1, member2] = sandbox.get_servers();
    let write_atomically = |file: &str, content: String| {
        fs::write(sandbox.directory.join("next"), content)
            .and_then(|()| fs::rename(sandbox.directory.join("next"), sandbox.directory.join(file)))
            .unwrap();
    };
    sandbox.write_script("kind", r#"case "$*" in "get clusters") cat kind.list;; "get kubeconfig --name fleet-hung") exec cat hung;; "get kubeconfig --name "*) cat "$4.config";; *) exit 1;; esac"#);
    sandbox.write_script("k3d", r#"case "$*" in "cluster list --output json") cat k3d.list;; "kubeconfig get -- "*) cat "$4.config";; *) exit 1;; esac"#);
    assert!(std::process::Command::new("mkfifo").arg(sandbox.directory.join("hung")).status().unwrap().success());
    for (name, server) in [("fleet-a", "member1"), ("fleet-b", "member2"), ("other", "hub")] {
        write_atomically(&format!("{name}.config"), sandbox.get_kubeconfig(server).to_string());
    }
    write_atomically("kind.list", "fleet-hung\nfleet-a\nother\n".into());
    write_atomically("k3d.list", "[]".into());
    let mut command =
        std::process::Command::new(get_regatta_executable().with_file_name("examples").join("quickstart"));
    command.envs(sandbox.build_regatta_command("").get_envs().filter_map(|(name, value)| Some((name, value?))));
    let running = RunningCommand::start(command);
    running.wait_for_line(&["ConfigMap default/marker is in cluster fleet-a"]);
    member1.wait_for_event("default", "ConfigMapFound", "fleet-a");

    write_atomically("k3d.list", json!([{"name": "fleet-b", "serversRunning": 1}, {"name": "other"}]).to_string());
    running.wait_for_line(&["ConfigMap default/marker is in cluster fleet-b"]);
    member2.wait_for_event("default", "ConfigMapFound", "fleet-b");
    write_atomically("kind.list", "other\n".into());
    running.wait_for_line(&["cluster fleet-a has left"]);
    for member in [member1, member2] {
        member.create(&[&build_config_map("default", "later")]);
    }
    assert_eq!(running.wait_for_line(&["later"]), "ConfigMap default/later is in cluster fleet-b");
    let get_events = |server: &Server| server.run_kubectl("get events -A --field-selector reason=ConfigMapFound");
    wait_until(|| get_events(member2), |events| events.contains("later"));
    assert!(!get_events(member1).contains("later") && get_events(&sandbox.hub).contains("No resources"));
}

/// All providers share one sandbox, since each check takes less time than starting a sandbox.
#[test]
fn every_provider_discovers_and_removes_real_clusters() {
    let sandbox = start_sandbox("--no-pods --no-control-plane --members 2");
    for (member, value) in sandbox.members.iter().zip(["1", "2"]) {
        member.create(&[&build_marker(value)]);
    }
    for check in [
        check_secrets_provider,
        check_files_provider,
        check_cluster_api_provider,
        check_cluster_profiles_provider,
        check_quickstart_example,
        check_kcp_provider,
    ] {
        check(&sandbox);
    }
}
