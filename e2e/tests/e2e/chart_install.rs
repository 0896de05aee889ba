//! Tests the image and the chart on a real kubelet. The sandbox's member1 hosts the hub and is also a member with real
//! pods; member2 is a member whose writes can be counted.

use crate::harness::*;
use std::{fs, process::Command, time::Instant};

const REPOSITORY_ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const COMPONENTS: [&str; 5] = ["etcd", "kube-apiserver", "kube-controller-manager", "apiserver", "controller-manager"];

#[test]
#[ignore = "it takes minutes; hack/test.sh --chart runs it"]
fn the_chart_survives_restarts_upgrades_and_a_move_to_a_new_hub() {
    run_in_linux_namespaces(&["buildah", "iptables", "coredns", "helm"], check_chart_lifecycle);
}

struct Release<'a> {
    sandbox: &'a Sandbox,
    namespace: &'static str,
    port: u16,
}

impl<'a> Release<'a> {
    fn new(sandbox: &'a Sandbox, namespace: &'static str, port: u16) -> Self {
        let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
        sandbox.members[0].create(&[&merge_json(crate::harness::build_namespace(namespace), restricted)]);
        Self { sandbox, namespace, port }
    }

    fn run_host_kubectl(&self, arguments: &str) -> String {
        self.sandbox.members[0].run_kubectl(&format!("--namespace {} {arguments}", self.namespace))
    }

    fn run_helm(&self, arguments: &str) -> Result<String, String> {
        let started = Instant::now();
        let result = self.sandbox.run_helm(&format!(
            "{arguments} --kube-context member1 --namespace {} --wait --timeout 150s",
            self.namespace
        ));
        println!("{:5.1} s: helm {}", started.elapsed().as_secs_f32(), arguments.split(' ').next().unwrap());
        result
    }

    fn install(&self, flags: &str) {
        let default_flags =
            format!("--set apiServer.serviceType=NodePort,apiServer.nodePort={} -f host-values.yaml", self.port);
        self.run_helm(&format!("install regatta '{REPOSITORY_ROOT}/charts/regatta' {default_flags} {flags}")).unwrap();
    }

    fn upgrade(&self, flags: &str) -> Result<String, String> {
        self.run_helm(&format!("upgrade regatta '{REPOSITORY_ROOT}/charts/regatta' --reuse-values {flags}"))
    }

    fn get_admin_kubeconfig(&self) -> String {
        let server = format!("https://{NODE_NAME}:{}", self.port);
        self.sandbox
            .run_regatta(&format!("kubeconfig --hub --context member1 -n {} --server {server}", self.namespace))
            .unwrap()
    }

    fn attach_fleet(&self) -> Sandbox {
        let [hub_kubeconfig, member_kubeconfig, kubectl] =
            ["hub.config", "kubeconfig", "bin/kubectl"].map(|file| self.sandbox.directory.join(file));
        fs::write(&hub_kubeconfig, self.get_admin_kubeconfig()).unwrap();
        Sandbox::attach(&[hub_kubeconfig, member_kubeconfig], &kubectl, None)
    }

    /// Runs the script `hack/{name}` on this release.
    fn run_script(&self, name: &str, arguments: &[&str]) -> Result<String, String> {
        let binary_directory = self.sandbox.get_binary_path("");
        let mut command = Command::new(format!("{REPOSITORY_ROOT}/hack/{name}"));
        command.args([self.namespace, "regatta"]).args(arguments).current_dir(&self.sandbox.directory);
        command.env("PATH", format!("{}:{}", binary_directory.display(), std::env::var("PATH").unwrap()));
        command.env("KUBECONFIG", self.sandbox.directory.join("pki/member1/admin.kubeconfig"));
        command
            .envs([("ETCDUTL", "etcdctl"), ("IMAGE", "test/busybox:1")])
            .env("KUBECACHEDIR", self.sandbox.directory.join("kubectl-cache"));
        collect_output(command.output().unwrap())
    }

    fn list_pods(&self, component: &str) -> Vec<Value> {
        let mut pods = self.sandbox.members[0].list(&build_object("v1", "Pod", self.namespace, "any", json!({})));
        pods.retain(|pod| pod["metadata"]["labels"]["app.kubernetes.io/component"] == component);
        pods
    }

    /// Waits until every pod is Ready and none is terminating. Returns each pod's UID and restart count.
    fn wait_for_restart_counts(&self) -> Vec<(String, Value)> {
        let is_ready = |pod: &Value| {
            pod["metadata"]["deletionTimestamp"].is_null() && format_condition(pod, "Ready").starts_with("True")
        };
        let get_restart_counts = || {
            let pods = COMPONENTS.map(|component| self.list_pods(component));
            let get_restart_count =
                |pod: &Value| (get_uid(pod).to_owned(), pod["status"]["containerStatuses"][0]["restartCount"].clone());
            pods.iter()
                .all(|pods| !pods.is_empty() && pods.iter().all(is_ready))
                .then(|| pods.iter().flatten().map(get_restart_count).collect())
        };
        wait_until(get_restart_counts, Option::is_some).unwrap()
    }
}

impl Drop for Release<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = "logs -l app.kubernetes.io/name=regatta --prefix --tail 8 --all-containers --ignore-errors \
                --max-log-requests 20";
            for arguments in ["get pods,pvc,jobs", "get events --field-selector type=Warning", logs] {
                let output = self.sandbox.members[0].try_kubectl(&format!("-n {} {arguments}", self.namespace), "");
                eprintln!("{}", output.unwrap_or_else(|output| output));
            }
        }
    }
}

fn wait_for_healthy(fleet: &Sandbox) -> String {
    wait_until(|| fleet.run_regatta("doctor"), Result::is_ok).unwrap()
}

/// Waits until the controller manager reconciles a new template, which causes no write to any member.
fn wait_for_reconcile(fleet: &Sandbox, name: &str) {
    wait_for_healthy(fleet);
    let unschedulable = build_config_map("shop", name);
    let policy = build_policy_by_name("shop", name, &unschedulable, &["no-such-cluster"]);
    for object in [&policy, &unschedulable] {
        wait_until(|| fleet.hub.try_create(object), Result::is_ok).unwrap();
    }
    fleet.hub.wait_for_condition(&build_binding_ref(&unschedulable), "Scheduled", "False");
}

fn check_chart_lifecycle() {
    let sandbox = start_unseeded_sandbox("--members 2 --no-control-plane");
    let [_, host, member] = sandbox.get_servers();
    for process in ["hub-kube-controller-manager", "hub-kube-apiserver", "hub-etcd", "member1-nodes"] {
        sandbox.kill_process(process);
    }
    // The real node has volumes of its own, which have no class.
    host.run_kubectl("delete nodes,storageclasses --all");
    let mut node = Node::start(&sandbox, Some(&get_regatta_executable()));
    let get_node_condition = || {
        node.assert_running();
        format_condition(&host.get(&build_object("v1", "Node", "", NODE_NAME, json!({}))), "Ready")
    };
    wait_until(get_node_condition, |ready| ready.starts_with("True"));
    wait_until(
        || host.try_kubectl(&format!("taint node {NODE_NAME} node.kubernetes.io/not-ready-"), ""),
        Result::is_ok,
    )
    .unwrap();

    let first = Release::new(&sandbox, "first", 32443);
    first.install(&format!(
        "-f '{REPOSITORY_ROOT}/charts/regatta/examples/audit.yaml' -f \
         '{REPOSITORY_ROOT}/charts/regatta/examples/oidc.yaml'"
    ));
    let fleet = first.attach_fleet();
    // No retry is needed here, because `helm --wait` has reported the release as ready.
    let web = merge_json(build_deployment("shop", "web"), build_replicas_patch(1));
    let password = "plain-enough-to-search-for";
    let container =
        json!({"name": "app", "image": "test/busybox:1", "command": ["sh", "-c", "echo started; sleep 9999"]});
    let web = merge_json(web, json!({"spec": {"template": {"spec": {"containers": [container]}}}}));
    let login = merge_json(build_secret("shop", "login"), json!({"stringData": {"password": password}}));
    fleet.hub.create(&[
        &build_namespace("shop"),
        &build_policy_by_kind("shop", "p", &[&web, &login], &[]),
        &web,
        &login,
    ]);
    // The members listen only on loopback; `node.sh` forwards the node's address to it.
    for server in [host, member] {
        fleet
            .run_regatta(&format!(
                "join {} --endpoint https://{NODE_NAME}:{} --tls-server-name localhost",
                server.name,
                server.get_port()
            ))
            .unwrap();
    }
    fleet.hub.wait_for_field(&web, "/status/readyReplicas", 2);
    assert_contains(fleet.run_regatta("logs deploy/web -n shop -C member1").unwrap(), "started");
    assert_contains(fleet.run_regatta("exec deploy/web -n shop -C member1 -- cat /etc/hostname").unwrap(), "web-");
    assert_contains(
        first.run_host_kubectl("logs deploy/regatta-kube-apiserver -c kube-apiserver"),
        r#""requestURI":"/api/v1/namespaces/shop/secrets"#,
    );
    assert!(first.wait_for_restart_counts().iter().all(|(_, restarts)| *restarts == 0));

    let etcd_ip = get_str(&first.list_pods("etcd")[0]["status"]["podIP"]).to_owned();
    let anonymous = Server::get_anonymously(&format!("https://{etcd_ip}:2379"), "/version");
    assert!(
        anonymous.is_err() && Server::get_anonymously(&format!("http://{etcd_ip}:2381"), "/health").is_ok(),
        "{anonymous:?}"
    );

    let capture_state = |fleet: &Sandbox| {
        let copies =
            [host, member].map(|server| [&web, &login].map(|template| server.get(template)["metadata"].take()));
        json!([
            copies,
            get_uid(&fleet.hub.get(&web)),
            fleet.hub.get(&login)["data"],
            get_uid(&fleet.hub.get(&build_binding_ref(&web)))
        ])
    };
    wait_for_reconcile(&fleet, "at-first");
    let before = capture_state(&fleet);
    let writes = member.count_writes();
    for component in COMPONENTS {
        first.run_host_kubectl(&format!("delete pods -l app.kubernetes.io/component={component}"));
        first.wait_for_restart_counts();
        wait_for_reconcile(&fleet, &format!("without-{component}"));
    }

    let restart_counts = first.wait_for_restart_counts();
    let get_hub_expiry = |fleet: &Sandbox| {
        wait_for_healthy(fleet).lines().filter(|line| line.contains("the hub's certificate")).collect::<String>()
    };
    let get_client_expiry = || {
        let address = get_str(&first.list_pods("controller-manager")[0]["status"]["podIP"]).to_owned();
        let metrics = Server::get_anonymously(&format!("http://{address}:10357"), "/metrics").unwrap();
        metrics.lines().find(|line| line.contains(r#"part="client-certificate""#)).unwrap().to_owned()
    };
    let previous_expiries = (get_hub_expiry(&fleet), get_client_expiry());
    first
        .upgrade(&format!("--set certificates.validity=100d --set 'certificates.extraNames={{{NODE_NAME}}}'"))
        .unwrap();
    wait_until(
        || (get_hub_expiry(&fleet), get_client_expiry()),
        |expiries| expiries.0 != previous_expiries.0 && expiries.1 != previous_expiries.1,
    );
    assert!(!first.get_admin_kubeconfig().contains("tls-server-name"));
    first.run_host_kubectl("create job by-hand --from cronjob/regatta-certificates");
    first.run_host_kubectl("wait job/by-hand --for condition=Complete --timeout 90s");
    assert_eq!(
        (first.run_host_kubectl("logs job/by-hand").as_str(), first.wait_for_restart_counts()),
        ("", restart_counts)
    );

    let get_image = || first.list_pods("controller-manager")[0]["spec"]["containers"][0]["image"].clone();
    first.upgrade("--set image.tag=next").unwrap();
    first.wait_for_restart_counts();
    assert_eq!(get_image(), "localhost/regatta:next");
    wait_for_reconcile(&fleet, "upgraded");
    first.run_helm("rollback regatta").unwrap();
    first.wait_for_restart_counts();
    assert_eq!(get_image(), "localhost/regatta:first");
    wait_for_reconcile(&fleet, "rolled-back");
    assert_contains(first.upgrade("--set etcd.replicaCount=3").unwrap_err(), "cannot change in place");
    assert_eq!((capture_state(&fleet), member.count_writes_since(&writes)), (before.clone(), WriteCounts::new()));

    first.run_script("backup.sh", &["backup"]).unwrap();
    let snapshot =
        String::from_utf8_lossy(&fs::read(sandbox.directory.join("backup/snapshot.db")).unwrap()).into_owned();
    assert!(snapshot.contains("/registry/secrets/shop/login") && !snapshot.contains(password));
    first.run_helm("uninstall regatta").unwrap();
    assert_contains(
        first.run_script("restore.sh", &["backup"]).unwrap_err(),
        "secret/regatta-keys, persistentvolumeclaim/data-regatta-etcd-0 would be overwritten",
    );

    let second = Release::new(&sandbox, "second", 32444);
    // This old etcdctl resolves the etcd members' host names, although it does not use the addresses.
    let names = [0, 1, 2].map(|number| format!("regatta-etcd-{number}.regatta-etcd.second.svc"));
    fs::write("/run/hosts", format!("127.0.0.1 localhost {}\n", names.join(" "))).unwrap();
    collect_output(Command::new("mount").args(["--bind", "/run/hosts", "/etc/hosts"]).output().unwrap()).unwrap();
    second.run_script("restore.sh", &["backup", "3"]).unwrap();
    second.install(&format!("-f '{REPOSITORY_ROOT}/charts/regatta/values-ha.yaml'"));
    let fleet = second.attach_fleet();
    assert_eq!(second.wait_for_restart_counts().len(), 11);
    let lease =
        build_object("coordination.k8s.io/v1", "Lease", "karmada-system", "regatta-controller-manager", json!({}));
    let leader = fleet.hub.get(&lease)["spec"]["holderIdentity"].take();
    second.run_host_kubectl(&format!("delete pod regatta-etcd-0 {}", get_str(&leader)));
    wait_for_reconcile(&fleet, "restored");
    assert_eq!((capture_state(&fleet), member.count_writes_since(&writes)), (before, WriteCounts::new()));
    fleet.hub.patch(&login, json!({"data": {"password": "bmV3"}}));
    member.wait_for_field(&login, "/data/password", "bmV3");
    check_external_etcd_and_hub(&sandbox, &second);
}

fn check_external_etcd_and_hub(sandbox: &Sandbox, etcd_release: &Release) {
    let host = &sandbox.members[0];
    etcd_release.run_host_kubectl("scale deployments --all --replicas 0");
    let keys = host.get(&build_secret(etcd_release.namespace, "regatta-kube-apiserver"))["data"].take();
    let keys =
        json!({"ca.crt": keys["etcd-ca.crt"], "tls.crt": keys["etcd-client.crt"], "tls.key": keys["etcd-client.key"]});
    let hub_release = Release::new(sandbox, "third", 32445);
    host.create(&[&merge_json(build_secret(hub_release.namespace, "etcd"), json!({"data": keys}))]);
    let endpoint = format!("https://regatta-etcd-1.regatta-etcd.{}.svc:2379", etcd_release.namespace);
    hub_release.install(&format!(
        "--set 'etcd.external.endpoints={{{endpoint}}},etcd.external.secretName=etcd,etcd.external.keyPrefix=/third'"
    ));
    let fleet = hub_release.attach_fleet();
    assert!(hub_release.list_pods("etcd").is_empty() && fleet.hub.get(&build_namespace("shop")).is_null());

    hub_release.run_host_kubectl("delete deployments regatta-apiserver regatta-controller-manager");
    let server_release = Release::new(sandbox, "fourth", 32446);
    host.create(&[&merge_json(
        build_secret(server_release.namespace, "hub"),
        json!({"stringData": {"kubeconfig": hub_release.get_admin_kubeconfig()}}),
    )]);
    server_release.install("--set externalHub.secretName=hub");
    assert!(server_release.list_pods("kube-apiserver").is_empty());
    fleet.hub.create(&[&build_namespace("shop")]);
    wait_for_reconcile(&fleet, "on-a-borrowed-hub");
}
