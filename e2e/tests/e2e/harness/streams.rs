//! Commands with streaming output, and raw HTTP requests.

use super::{RUNTIME, Server, WAIT_TIMEOUT};
use http_body_util::BodyExt;
use multicluster::client;
use serde_json::Value;
use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
};
use tower::ServiceExt;

/// A child process whose stdout is read by line. It is killed on drop.
pub struct RunningCommand {
    child: Child,
    lines: mpsc::Receiver<String>,
}

impl RunningCommand {
    pub fn start(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::inherit()).spawn().unwrap();
        let output = child.stdout.take().unwrap();
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { child, lines }
    }

    /// Returns the next line that contains all `substrings`.
    #[track_caller]
    pub fn wait_for_line(&self, substrings: &[&str]) -> String {
        let mut skipped_lines = Vec::new();
        while let Ok(line) = self.lines.recv_timeout(WAIT_TIMEOUT) {
            if substrings.iter().all(|substring| line.contains(substring)) {
                return line;
            }
            skipped_lines.push(line);
        }
        panic!("no line contains {substrings:?}; skipped lines: {skipped_lines:#?}");
    }
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

#[derive(Debug)]
pub struct HttpResponse {
    pub code: u16,
    pub warnings: Vec<String>,
    /// Null if the body is not JSON.
    pub body: Value,
}

impl Server {
    /// Sends a raw request. `request` has the form `METHOD PATH`.
    pub fn send_request(&self, request: &str, headers: &[(&str, &str)], body: &Value) -> HttpResponse {
        let (method, path) = request.split_once(' ').unwrap();
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let mut request = http::Request::builder().method(method).uri(path).header("content-type", content_type);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let body = if body.is_null() { String::new() } else { body.to_string() };
        RUNTIME.block_on(async {
            let request = request.body(body.map_err(std::io::Error::other).boxed_unsync()).unwrap();
            let transport = client::build_transport(&self.config).unwrap();
            let (head, body) = transport.oneshot(request).await.unwrap().into_parts();
            HttpResponse {
                code: head.status.as_u16(),
                warnings: head.headers.get_all("warning").iter().map(|value| value.to_str().unwrap().into()).collect(),
                body: serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default(),
            }
        })
    }

    pub fn send_get(&self, path: &str) -> HttpResponse {
        self.send_request(&format!("GET {path}"), &[], &Value::Null)
    }

    pub fn start_watch(&self, path: &str) -> RunningCommand {
        RunningCommand::start(self.build_kubectl_command(&format!("get --raw '{path}'")))
    }

    /// Binds `subject` to a new ClusterRole `name` with one `rule`. `subject` is a user name or `group:NAME`.
    pub fn grant_permission(&self, name: &str, subject: &str, rule: Value) {
        let (kind, subject) = match subject.strip_prefix("group:") {
            Some(group) => ("Group", group),
            None => ("User", subject),
        };
        let build_rbac_object =
            |kind, fields| super::build_object("rbac.authorization.k8s.io/v1", kind, "", name, fields);
        let binding_fields = serde_json::json!({
            "roleRef": {"kind": "ClusterRole", "name": name},
            "subjects": [{"kind": kind, "name": subject}],
        });
        self.create(&[
            &build_rbac_object("ClusterRole", serde_json::json!({"rules": [rule]})),
            &build_rbac_object("ClusterRoleBinding", binding_fields),
        ]);
    }
}

pub fn get_proxy_path(cluster: &str) -> String {
    format!("/apis/cluster.karmada.io/v1alpha1/clusters/{cluster}/proxy")
}

/// Formats each item of `list` as `name@cluster`, with the cluster from its `CACHED_FROM` annotation.
pub fn list_names_with_cluster(list: &Value) -> Vec<String> {
    let format_item = |item: &Value| {
        format!(
            "{}@{}",
            super::get_str(&item["metadata"]["name"]),
            super::get_str(&item["metadata"]["annotations"][super::well_known::CACHED_FROM])
        )
    };
    super::get_items(&list["items"]).iter().map(format_item).collect()
}
