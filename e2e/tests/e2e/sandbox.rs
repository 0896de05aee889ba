//! `regatta up` and `regatta down`.

use crate::harness::*;
use std::{
    env, fs,
    io::ErrorKind,
    net::{TcpListener, TcpStream, UdpSocket},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Child, Command, Stdio},
};

/// The port of every backend beyond loopback.
const BACKEND_PORT: u16 = 9443;
const EGRESS_ERROR: &str = "is not a loopback address and is not in REGATTA_ALLOWED_HOSTS";

fn assert_private(path: &Path) {
    let metadata = path.symlink_metadata().unwrap();
    assert!(metadata.is_symlink() || metadata.permissions().mode() & 0o077 == 0, "{} is not private", path.display());
    if metadata.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            assert_private(&entry.unwrap().path());
        }
    }
}

#[test]
fn a_claim_binds_and_a_listed_image_fails_to_pull() {
    let sandbox = get_shared_sandbox();
    let [hub, member1] = sandbox.get_servers();
    let namespace = sandbox.create_namespace("simulated-volume");
    let claim_spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "2Gi"}}});
    let claim = build_object("v1", "PersistentVolumeClaim", namespace, "data", json!({"spec": claim_spec}));
    let web = merge_json(build_deployment(namespace, "web"), build_image_patch("fake/web:1"));
    hub.create(&[&build_policy_by_kind(namespace, "all", &[&claim, &web], &["member1"]), &claim, &web]);
    let list_reasons = "get pods -n simulated-volume -o jsonpath={..waiting.reason}";
    wait_until(|| member1.run_kubectl(list_reasons), |reasons| reasons.contains("ImagePullBackOff"));

    hub.wait_for_field(&claim, "/status/phase", "Bound");
    let bound = member1.get(&claim);
    assert_eq!(bound["status"]["capacity"]["storage"], "2Gi");
    let volume = build_object("v1", "PersistentVolume", "", get_str(&bound["spec"]["volumeName"]), json!({}));
    assert_eq!(member1.get(&volume)["spec"]["storageClassName"], "standard");
    hub.delete(&claim);
    member1.wait_for_absent(&volume);
}

#[test]
fn a_sandbox_is_private_keeps_its_data_and_stops_only_its_own_processes() {
    let sandbox = start_unseeded_sandbox("--members 1 --no-pods");
    let [hub, member1] = sandbox.get_servers();
    for entry in fs::read_dir(&sandbox.directory).unwrap() {
        assert_private(&entry.unwrap().path());
    }
    let mut names: Vec<_> = fs::read_dir(sandbox.directory.join("pids"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    let control_plane_names = ["hub", "member1"].iter().flat_map(|cluster| {
        ["etcd", "kube-apiserver", "kube-controller-manager"].map(|component| format!("{cluster}-{component}"))
    });
    let mut expected: Vec<_> = control_plane_names.collect();
    expected.extend(["egress-proxy", "regatta-apiserver", "regatta-controller-manager"].map(String::from));
    expected.sort();
    assert_eq!(names, expected);
    assert_contains(member1.run_kubectl("get nodes"), "Ready");
    assert_contains(hub.try_kubectl("get secrets --as nobody", "").unwrap_err(), "Forbidden");
    let shell = Command::new("bash")
        .args(["-c", "source ./env && kubectl config current-context && kubectl regatta --version"])
        .current_dir(&sandbox.directory)
        .output();
    assert_contains(collect_output(shell.unwrap()).unwrap(), "hub\nregatta ");

    let ns = sandbox.create_namespace("kept");
    let uids = sandbox.get_member_uids(&build_namespace(ns));
    let pids: Vec<_> = names.iter().map(|name| sandbox.read_pid(name)).collect();
    sandbox.restart_stopped_processes();
    assert_eq!(names.iter().map(|name| sandbox.read_pid(name)).collect::<Vec<_>>(), pids);
    assert_contains(sandbox.run_regatta("up --members 0").unwrap_err(), "cannot shrink");

    // Simulates a PID that another process has reused.
    sandbox.kill_process("member1-kube-controller-manager");
    fs::write(sandbox.directory.join("pids/member1-kube-controller-manager"), std::process::id().to_string()).unwrap();
    assert_contains(sandbox.run_regatta("down").unwrap(), "stopped 8 processes");
    assert!(!pids.into_iter().any(Sandbox::is_running));

    sandbox.run_regatta("up --members 2").unwrap();
    assert_eq!(sandbox.get_member_uids(&build_namespace(ns)), uids);
    Server::new(&sandbox.directory, "member2").wait_for_present(&build_namespace(ns));
}

#[test]
fn up_reports_conflicting_files_missing_binaries_and_used_ports() {
    let sandbox = start_unseeded_sandbox("--members 0 --no-control-plane");
    assert!(!sandbox.hub.run_kubectl("api-versions").contains("karmada"));
    fs::create_dir(sandbox.directory.join("theirs"))
        .and_then(|()| fs::write(sandbox.directory.join("theirs/kubeconfig"), "precious"))
        .unwrap();
    assert_contains(sandbox.run_regatta("up --dir theirs").unwrap_err(), "its kubeconfig would be overwritten");
    assert_eq!(sandbox.read_file("theirs/kubeconfig"), "precious");
    assert_contains(sandbox.run_regatta("down --dir theirs").unwrap_err(), "there is no sandbox");
    assert_contains(
        collect_output(sandbox.build_regatta_command("up").env("KUBEBUILDER_ASSETS", "bin").output().unwrap())
            .unwrap_err(),
        "lacks kube-apiserver",
    );

    sandbox.run_regatta("down").unwrap();
    let _port_holder = TcpListener::bind(("127.0.0.1", sandbox.hub.get_port())).unwrap();
    assert_contains(sandbox.run_regatta("up").unwrap_err(), "address already in use");
    assert_eq!(fs::read_dir(sandbox.directory.join("pids")).unwrap().count(), 0);
}

/// Runs the calling test again in a new network namespace, where it calls `body`. Every IPv4 address is local there,
/// so a socket that is bound to 0.0.0.0 receives what would otherwise leave the machine.
fn run_in_network_namespace(body: fn()) {
    const INSIDE_VARIABLE: &str = "REGATTA_TEST_IS_IN_NETWORK_NAMESPACE";
    if env::var_os(INSIDE_VARIABLE).is_some() {
        for arguments in ["link set lo up", "route add local default dev lo"] {
            collect_output(Command::new("ip").args(arguments.split(' ')).output().unwrap()).unwrap();
        }
        return body();
    }
    assert_root();
    assert_installed(&["ip", "unshare"]);
    let mut command = Command::new("unshare");
    command.arg("--net").arg(env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--include-ignored", "--nocapture"]);
    command.env(INSIDE_VARIABLE, "1").env_remove("REGATTA_ALLOWED_HOSTS");
    let output = collect_output(command.output().unwrap()).unwrap_or_else(|output| panic!("{output}"));
    assert_contains(output, "1 passed");
}

/// Replaces member1's kube-apiserver with one that has no egress selector.
fn restart_without_egress_selector(sandbox: &Sandbox) -> Child {
    let name = "member1-kube-apiserver";
    let command_line =
        fs::read_to_string(format!("/proc/{}/cmdline", sandbox.read_pid(name).as_raw_nonzero())).unwrap();
    let mut arguments =
        command_line.split_terminator('\0').filter(|argument| !argument.starts_with("--egress-selector"));
    sandbox.kill_process(name);
    let mut command = Command::new(arguments.next().unwrap());
    command.args(arguments).current_dir(sandbox.directory.join("data")).stdout(Stdio::null()).stderr(Stdio::null());
    let child = command.spawn().unwrap();
    fs::write(sandbox.directory.join("pids").join(name), child.id().to_string()).unwrap();
    child
}

#[track_caller]
fn wait_for_egress_error(server: &Server, arguments: &str, input: &str) {
    wait_until(
        || server.try_kubectl(arguments, input),
        |result| result.as_ref().is_err_and(|error| error.contains(EGRESS_ERROR)),
    )
    .unwrap_err();
}

/// Registers a webhook with `client_config` for the Secrets labelled `name`, and expects its call to be blocked.
#[track_caller]
fn assert_webhook_is_blocked(server: &Server, name: &str, client_config: Value) {
    let webhook = json!({
        "name": format!("{name}.test.example"),
        "clientConfig": client_config,
        "objectSelector": {"matchLabels": {"webhook": name}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": ["CREATE"]}],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    });
    let api_version = "admissionregistration.k8s.io/v1";
    let kind = "ValidatingWebhookConfiguration";
    server.create(&[&build_object(api_version, kind, "", name, json!({"webhooks": [webhook]}))]);
    let selected = merge_json(build_secret("default", name), json!({"metadata": {"labels": {"webhook": name}}}));
    wait_for_egress_error(server, "create --dry-run=server -f -", &selected.to_string());
}

fn assert_kubelet_and_pod_are_blocked(member: &Server) {
    let status = json!({
        "addresses": [{"type": "Hostname", "address": "node.invalid"}, {"type": "InternalIP", "address": "192.0.2.2"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": BACKEND_PORT}},
    });
    member.patch(&build_object("v1", "Node", "", "node1", json!({})), json!({"status": status}));
    let spec = merge_json(build_pod_spec("web:1"), json!({"nodeName": "node1", "serviceAccountName": "web"}));
    let pod = build_object("v1", "Pod", "default", "web", json!({"spec": spec}));
    member.create(&[&build_object("v1", "ServiceAccount", "default", "web", json!({})), &pod]);
    member.patch(&pod, json!({"status": {"podIP": "192.0.2.3", "podIPs": [{"ip": "192.0.2.3"}]}}));
    let pod_proxy = format!("get --raw /api/v1/namespaces/default/pods/web:{BACKEND_PORT}/proxy/");
    for arguments in ["logs web", "exec web -- true", "get --raw /api/v1/nodes/node1/proxy/healthz", &pod_proxy] {
        wait_for_egress_error(member, arguments, "");
    }
}

fn assert_extension_servers_are_blocked(member: &Server) {
    let backend = json!({"namespace": "default", "name": "backend", "port": BACKEND_PORT});
    let ports = json!([{"name": "https", "port": BACKEND_PORT}]);
    let endpoints = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": "backend"}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": ["192.0.2.3"], "conditions": {"ready": true}}],
        "ports": ports,
    });
    member.create(&[
        &build_object("v1", "Service", "default", "backend", json!({"spec": {"ports": ports}})),
        &build_object("discovery.k8s.io/v1", "EndpointSlice", "default", "backend", endpoints),
    ]);
    assert_webhook_is_blocked(member, "service", json!({"service": backend}));

    let group = "converted.test.example";
    let client_config = json!({"service": backend});
    let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": client_config});
    member.create(&[&with_spec(build_crd(group), json!({"conversion": {"strategy": "Webhook", "webhook": webhook}}))]);
    let converted = merge_json(build_kite(group, "default", "kite"), json!({"apiVersion": format!("{group}/v1beta1")}));
    wait_for_egress_error(member, "create --validate=false -f -", &converted.to_string());

    let spec = json!({
        "group": "metrics.test.example",
        "version": "v1",
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
        "insecureSkipTLSVerify": true,
        "service": backend,
    });
    let api =
        build_object("apiregistration.k8s.io/v1", "APIService", "", "v1.metrics.test.example", json!({"spec": spec}));
    member.create(&[&api]);
    member.wait_for_condition(&api, "Available", EGRESS_ERROR);
}

fn assert_regatta_clients_are_blocked(sandbox: &Sandbox) {
    let hub = &sandbox.hub;
    let group = "interpreted.test.example";
    let rule = json!({"operations": ["InterpretReplica"], "apiGroups": [group], "apiVersions": ["*"], "kinds": ["*"]});
    let webhook = json!({
        "name": group,
        "clientConfig": {"service": {"namespace": "default", "name": "interpreter", "port": BACKEND_PORT}},
        "rules": [rule],
        "interpreterContextVersions": ["v1alpha1"],
    });
    let kind = "ResourceInterpreterWebhookConfiguration";
    hub.create(&[&build_object("config.karmada.io/v1alpha1", kind, "", "kites", json!({"webhooks": [webhook]}))]);
    sandbox.install_crd(&build_crd(group));
    let template = build_kite(group, "default", "kite");
    hub.create(&[&build_policy_by_kind("default", "kites", &[&template], &[]), &template]);
    hub.wait_for_condition(&build_binding_ref(&template), "Scheduled", EGRESS_ERROR);

    hub.patch(&build_cluster("member1"), json!({"spec": {"apiEndpoint": format!("https://192.0.2.4:{BACKEND_PORT}")}}));
    hub.wait_for_condition(&build_cluster("member1"), "Ready", EGRESS_ERROR);
}

#[test]
#[ignore = "needs root and iproute2; run `hack/test.sh --all`"]
fn no_sandbox_process_connects_beyond_loopback() {
    run_in_network_namespace(|| {
        let backend_listener = TcpListener::bind(("0.0.0.0", BACKEND_PORT)).unwrap();
        let dns_socket = UdpSocket::bind("0.0.0.0:53").unwrap();
        let sandbox = start_unseeded_sandbox("--members 1 --no-pods");
        let [hub, member] = sandbox.get_servers();

        let mut unrestricted = restart_without_egress_selector(&sandbox);
        sandbox.restart_stopped_processes();
        assert!(unrestricted.try_wait().unwrap().is_some(), "`up` kept a kube-apiserver with no egress selector");

        for server in [hub, member] {
            assert_webhook_is_blocked(server, "address", json!({"url": format!("https://192.0.2.1:{BACKEND_PORT}")}));
            assert_webhook_is_blocked(server, "name", json!({"url": format!("https://web.invalid:{BACKEND_PORT}")}));
        }
        assert_kubelet_and_pod_are_blocked(member);
        assert_regatta_clients_are_blocked(&sandbox);
        assert_extension_servers_are_blocked(member);

        backend_listener.set_nonblocking(true).unwrap();
        dns_socket.set_nonblocking(true).unwrap();
        assert_eq!(backend_listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
        assert_eq!(dns_socket.recv(&mut [0; 512]).unwrap_err().kind(), ErrorKind::WouldBlock);
        // The listener does receive connections to such addresses.
        TcpStream::connect(("192.0.2.1", BACKEND_PORT)).unwrap();
        wait_until(|| backend_listener.accept(), Result::is_ok).unwrap();
    });
}
