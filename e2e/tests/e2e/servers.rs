//! The servers' process settings, and discovery of servers without its aggregated form.

use crate::harness::*;
use multicluster::{discovery::DiscoveryCache, rest::RestClient};
use std::{fs, net::TcpListener, process::Command};

#[test]
fn unaggregated_discovery_finds_the_same_kinds_as_aggregated_discovery() {
    let sandbox = get_shared_sandbox();
    let server = sandbox.members[0].rest.clone();
    let client = server.client().clone();
    let request_plain_json = tower::service_fn(move |mut request: http::Request<kube::client::Body>| {
        request.headers_mut().insert("accept", http::HeaderValue::from_static("application/json"));
        let client = client.clone();
        async move { client.send(request).await }
    });
    let unaggregated = RUNTIME.block_on(async { RestClient::from_client(kube::Client::new(request_plain_json, "")) });
    let list_kinds = |server: &RestClient| {
        let discovery = RUNTIME.block_on(DiscoveryCache::default().fetch_updated(server)).unwrap();
        let mut kinds: Vec<_> = discovery.kinds().map(|resource| format!("{resource:?}")).collect();
        kinds.extend(discovery.stored_kinds().map(|api| format!("preferred {api:?}")));
        kinds.sort();
        kinds
    };
    // Other tests add CRDs between the two requests.
    let [kinds, _] = wait_until(|| [&unaggregated, &server].map(list_kinds), |[actual, expected]| actual == expected);
    assert_contains(kinds.concat(), "HorizontalPodAutoscaler");
}

#[test]
#[cfg(target_os = "linux")]
fn servers_raise_their_open_file_limit() {
    let sandbox = get_shared_sandbox();
    let certificate = "--tls-cert-file pki/hub/regatta-server.crt --tls-private-key-file pki/hub/regatta-server.key";
    // The hub is unreachable, so that neither server changes the shared sandbox.
    let closed_port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut kubeconfig = sandbox.get_kubeconfig("hub");
    kubeconfig["clusters"][0]["cluster"]["server"] = json!(format!("https://127.0.0.1:{closed_port}"));
    fs::write(sandbox.directory.join("unreachable-hub"), kubeconfig.to_string()).unwrap();
    for subcommand in ["controller-manager".to_owned(), format!("apiserver {certificate}")] {
        let mut command = Command::new("sh");
        let script = format!(
            r#"ulimit -Sn 256; echo "pid $$"; exec "$0" {subcommand} --kubeconfig unreachable-hub --listen 127.0.0.1:0"#
        );
        command.args(["-c", &script]).arg(get_regatta_executable()).current_dir(&sandbox.directory);
        let running = RunningCommand::start(command);
        let pid = running.wait_for_line(&["pid "]).replace("pid ", "");
        let read_soft_and_hard_limit = || {
            let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap();
            let line = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
            line.split_whitespace().take(2).map(str::to_owned).collect::<Vec<_>>()
        };
        wait_until(read_soft_and_hard_limit, |limits| limits[0] == limits[1]);
    }
}
