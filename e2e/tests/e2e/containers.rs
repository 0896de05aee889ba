//! Logs, exec, attach and port-forward through the hub, against a real container.

use crate::harness::*;
use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    process::Stdio,
};

#[test]
#[ignore = "needs root, containerd and runc; run `hack/test.sh --all`"]
fn streams_reach_a_real_container() {
    run_in_linux_namespaces(&[], check_streaming_commands);
}

fn check_streaming_commands() {
    let sandbox = start_sandbox("--no-pods --members 1");
    let [_, member] = sandbox.get_servers();
    let mut node = Node::start(&sandbox, None);

    let script = "echo started; echo served > /index.html; httpd -p 8080 -h /; while read -r line; do echo \"heard \
        $line\"; done";
    let container = json!({
        "name": "app",
        "image": "test/busybox:1",
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", script],
        "stdin": true,
    });
    let spec = json!({
        "nodeName": NODE_NAME,
        "hostNetwork": true,
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "containers": [container],
    });
    let pod = build_object("v1", "Pod", "default", "real", json!({"spec": spec}));
    member.create(&[&build_object("v1", "ServiceAccount", "default", "default", json!({})), &pod]);
    let get_pod_status = || {
        node.assert_running();
        member.get(&pod)["status"].clone()
    };
    wait_until(get_pod_status, |status| status["phase"] == "Running");

    let logs = RunningCommand::start(sandbox.build_regatta_command("logs real --follow"));
    logs.wait_for_line(&["started"]);
    for (protocol, over_websocket) in [("websocket", "true"), ("spdy", "false")] {
        let build_command = |arguments: &str| {
            let mut command = sandbox.build_regatta_command(arguments);
            command
                .env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", over_websocket)
                .env("KUBECTL_PORT_FORWARD_WEBSOCKETS", over_websocket);
            command
        };
        // kubectl would silently fall back to the other protocol if the first failed.
        let output =
            collect_output(build_command("exec real -C member1 -v 7 -- cat /index.html").output().unwrap()).unwrap();
        assert!(output.starts_with("served") && !output.contains("fallback"), "{output}");
        assert_eq!(build_command("exec real -- sh -c 'exit 7'").output().unwrap().status.code(), Some(7));

        let large = "0123456789abcde\n".repeat(1 << 16);
        fs::write(sandbox.directory.join("input"), &large).unwrap();
        let echoed = build_command("exec -i real -- cat")
            .stdin(fs::File::open(sandbox.directory.join("input")).unwrap())
            .output()
            .unwrap();
        assert!(echoed.stdout == large.as_bytes(), "{protocol}: {} bytes came back", echoed.stdout.len());

        let mut attached =
            build_command("attach -i real -C member1").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        writeln!(attached.stdin.as_mut().unwrap(), "{protocol}").unwrap();
        logs.wait_for_line(&["heard", protocol]);
        attached.kill().and_then(|()| attached.wait()).unwrap();

        let forward = RunningCommand::start(build_command("port-forward real :8080 -C member1"));
        let line = forward.wait_for_line(&["Forwarding from 127.0.0.1"]);
        let mut connection = TcpStream::connect(line.split(' ').nth(2).unwrap()).unwrap();
        let mut response = String::new();
        connection
            .write_all(b"GET / HTTP/1.0\r\n\r\n")
            .and_then(|()| connection.read_to_string(&mut response))
            .unwrap();
        assert_contains(response, "served");
    }
    assert_contains(
        sandbox.run_regatta("exec real -C member1 --as nobody -- cat /index.html").unwrap_err(),
        "Forbidden",
    );
}
