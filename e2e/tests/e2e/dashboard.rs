//! `regatta ui` in headless Chromium. Set `REGATTA_SCREENSHOTS` to a directory to save screenshots there.

use crate::harness::*;
use base64::{Engine, prelude::BASE64_STANDARD};
use multicluster::{client, error::get_status_code, rest::RestClient};
use std::{env, fs, path::Path, process::Command};

const MARKUP: &str = "<img src=x onerror=alert(1)>";
const BACKSPACE: &str = "\u{e003}";
const ENTER: &str = "\u{e007}";
const ESCAPE: &str = "\u{e00c}";
const DOWN: &str = "\u{e015}";

fn connect(url: &str, headers: &[(&str, &str)]) -> RestClient {
    let mut config = kube::Config::new(url.parse().unwrap());
    config.accept_invalid_certs = true;
    config.headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    RUNTIME.block_on(async {
        RestClient::connect(&config, client::Options { timeout: std::time::Duration::from_secs(90), fence: None })
            .unwrap()
    })
}

/// A WebDriver client.
struct Browser {
    driver: RestClient,
    path: String,
    _process: RunningCommand,
}

impl Browser {
    fn start() -> Self {
        let mut command = Command::new("chromedriver");
        command.arg("--port=0");
        let process = RunningCommand::start(command);
        let port = process
            .wait_for_line(&["started successfully"])
            .trim_end_matches('.')
            .rsplit(' ')
            .next()
            .unwrap()
            .to_owned();
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
            --disable-component-update --disable-sync --window-size=1440,900";
        let arguments: Vec<_> =
            flags.split(' ').chain(rustix::process::geteuid().is_root().then_some("--no-sandbox")).collect();
        let mut browser = Self {
            driver: connect(&format!("http://127.0.0.1:{port}"), &[]),
            path: "/session".into(),
            _process: process,
        };
        let capabilities =
            json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        browser.path = format!(
            "/session/{}",
            get_str(&browser.post("", json!({"capabilities": {"alwaysMatch": capabilities}}))["sessionId"])
        );
        browser
    }

    fn post(&self, command: &str, body: Value) -> Value {
        serde_json::from_str::<Value>(
            &RUNTIME.block_on(self.driver.create(&format!("{}{command}", self.path), &body)).unwrap(),
        )
        .unwrap()["value"]
            .take()
    }

    fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    fn press_keys(&self, keys: &str) {
        let actions: Vec<_> = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|type_| json!({"type": type_, "value": key})))
            .collect();
        self.post("/actions", json!({"actions": [{"type": "key", "id": "keys", "actions": actions}]}));
    }

    /// Waits until the text of element `id`, with whitespace collapsed, contains all `substrings`.
    #[track_caller]
    fn wait_for_text(&self, id: &str, substrings: &[&str]) -> String {
        let get_text = || {
            get_str(&self.evaluate(&format!("document.getElementById('{id}').innerText")))
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ")
        };
        wait_until(get_text, |actual| substrings.iter().all(|substring| actual.contains(substring)))
    }

    fn save_screenshot(&self, name: &str) {
        let Some(directory) = env::var_os("REGATTA_SCREENSHOTS") else { return };
        let response: Value =
            serde_json::from_str(&RUNTIME.block_on(self.driver.get(&format!("{}/screenshot", self.path))).unwrap())
                .unwrap();
        fs::write(Path::new(&directory).join(name), BASE64_STANDARD.decode(get_str(&response["value"])).unwrap())
            .unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        RUNTIME.block_on(self.driver.delete(&self.path, "", None)).ok();
    }
}

#[test]
#[ignore = "needs Chromium and chromedriver; run `hack/test.sh --all`"]
fn the_page_updates_live_supports_the_keyboard_escapes_markup_and_has_a_single_use_token() {
    assert_installed(&["chromedriver"]);
    let sandbox = get_shared_fleet();
    let [hub, _, member2] = sandbox.get_servers();
    let ns = sandbox.create_namespace("storefront");
    let [web, cart, search, mailer] = ["web", "cart", "search", "mailer"].map(|name| build_deployment(ns, name));
    let map = build_config_map(ns, "settings");
    let build_stage = |name, member, approval| {
        json!({
            "name": name,
            "clusterSelector": {"clusterNames": [member]},
            "approval": approval,
        })
    };
    let stages = [
        build_stage("canary", "member1", false),
        build_stage("europe", "member2", false),
        build_stage("america", "member3", true),
    ];
    let staged = with_spec(
        build_policy_by_name(ns, "web", &web, &[]),
        json!({"rolloutStrategy": {"staged": {"stages": stages}}}),
    );
    let default_policy = with_spec(
        build_policy_by_kind(ns, "rest", &[&web, &map], &["member1", "member2"]),
        json!({"driftPolicy": {"mode": "Hold"}}),
    );
    let divided =
        with_placement(build_policy_by_name(ns, "search", &search, &[]), build_weighted_placement(&[3, 2, 1]));
    hub.create(&[&staged, &divided, &default_policy]);
    hub.wait_for_field(&default_policy, "/status/observedGeneration", 1);
    hub.create(&[&web, &cart, &merge_json(search, build_replicas_patch(12)), &mailer, &map]);
    sandbox.wait_for_running(&web, "a2 b2 c2");

    let server = RunningCommand::start(sandbox.build_regatta_command(&format!("ui -n {ns}")));
    let browser = Browser::start();
    let link = server.wait_for_line(&["http://127.0.0.1:"])["Open ".len()..].to_owned();
    browser.post("/url", json!({"url": link}));
    browser.wait_for_text("clusters", &["member3 Ready v1.", "128 cores"]);
    assert!(
        !browser
            .wait_for_text("matrix", &["deployment/search 6/6 4/4 2/2", "deployment/cart 2/2 2/2 -"])
            .contains("configmap")
    );

    hub.patch(&web, build_image_patch("web:2"));
    member2.run_kubectl(&format!("set image deploy/cart app=web:hotfix -n {ns}"));
    browser.wait_for_text("matrix", &["revision 2 waits for approval of stage america", "Drifted"]);
    browser.press_keys(&format!("/web{DOWN}{ENTER}"));
    browser.wait_for_text("count", &["1 shown"]);
    browser.wait_for_text(
        "detail",
        &["PropagationPolicy web claims it", "europe member2 2 Passed america member3 1 Waiting"],
    );
    browser.press_keys(&format!("/{}", BACKSPACE.repeat(3)));
    browser.wait_for_text("count", &["4 shown"]);
    browser.save_screenshot("light.png");
    let get_background = || browser.evaluate("getComputedStyle(document.body).backgroundColor");
    let light = get_background();
    browser.evaluate("document.getElementById('theme').click()");
    assert_ne!(get_background(), light);

    member2.patch(&map, build_value_patch(MARKUP));
    browser.press_keys(&format!("{ESCAPE}/configmap"));
    browser.wait_for_text("matrix", &["configmap/settings Healthy Drifted"]);
    browser.press_keys(&format!("{DOWN}{ENTER}"));
    browser.wait_for_text("detail", &["Difference in member2, by user", MARKUP]);
    browser.save_screenshot("dark.png");
    browser.press_keys(ESCAPE);
    assert_eq!(
        browser.evaluate("[document.activeElement.innerText, document.images.length, location.hash]"),
        json!(["configmap/settings", 0, ""])
    );
    assert_eq!(browser.post("/se/log", json!({"type": "browser"})), json!([]));
    browser.post("/refresh", json!({}));
    browser.wait_for_text("matrix", &["deployment/cart"]);

    let (origin, token) = link.split_once("/#").unwrap();
    let key = format!("Bearer {}", get_str(&browser.evaluate("sessionStorage.getItem('key')")));
    let get_error_code = |path, headers: &[(&str, &str)]| {
        let client = connect(origin, headers);
        RUNTIME.block_on(client.create(path, &Value::Null)).err().and_then(|error| get_status_code(&error))
    };
    assert_eq!(get_error_code("/api/fleet", &[("authorization", &key)]), None);
    assert_eq!(get_error_code("/api/fleet", &[("authorization", &key), ("host", "other.example")]), Some(421));
    for path in ["/open", "/api/fleet", "/api/template"] {
        assert_eq!(
            [get_error_code(path, &[]), get_error_code(path, &[("authorization", &format!("Bearer {token}"))])],
            [Some(401); 2]
        );
    }
    drop(server);
    browser.wait_for_text("notice", &["out of date"]);
}
