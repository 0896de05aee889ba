//! Loads the fixtures into a sandbox that was started from the fixture's directory, and runs this build on them.

use super::{
    FIXTURE_DIRECTORY, assert_subset, build_lease_reference, decode_secret, describe_object, get_annotation,
    get_copy_cluster, read_fixture,
};
use crate::harness::*;
use base64::{Engine, prelude::BASE64_STANDARD};
use multicluster::lease_history::LeaseHistory;
use std::{
    collections::BTreeMap,
    fs,
    net::{Ipv4Addr, TcpListener},
    path::Path,
};

/// The kinds of template that can be created again from their stored form, with the same content.
const REPLAYED_KINDS: [&str; 4] = ["ConfigMap", "Secret", "PersistentVolumeClaim", "Deployment"];

/// Maps the addresses and server-assigned IDs in the fixtures to those of the running sandbox.
#[derive(Default)]
struct Substitutions(BTreeMap<String, String>);

impl Substitutions {
    fn add(&mut self, stored: &Value, current: &Value) {
        if let (Some(stored), Some(current)) = (stored.as_str(), current.as_str()) {
            self.0.insert(stored.into(), current.into());
        }
    }

    fn apply(&self, content: &str) -> String {
        self.0.iter().fold(content.into(), |content: String, (stored, current)| content.replace(stored, current))
    }

    /// Creates `stored` on `server` without its status, and records its new IDs. Returns the request and response
    /// bodies.
    fn restore_object(&mut self, server: &Server, stored: &Value) -> (Value, Value) {
        let mut object: Value = serde_json::from_str(&self.apply(&stored.to_string())).unwrap();
        let metadata = object["metadata"].as_object_mut().unwrap();
        for field in ["uid", "resourceVersion", "creationTimestamp", "generation", "managedFields"] {
            metadata.remove(field);
        }
        // The garbage collector would delete an object whose owner is not restored.
        if get_items(&stored["metadata"]["ownerReferences"])
            .iter()
            .any(|owner| !self.0.contains_key(get_str(&owner["uid"])))
        {
            metadata.remove("ownerReferences");
        }
        let created = server.try_create(&object).unwrap_or_else(|error| panic!("{}: {error}", describe_object(stored)));
        self.add(&stored["metadata"]["uid"], &created["metadata"]["uid"]);
        if get_str(&stored["kind"]).ends_with("PropagationPolicy") {
            let id_label = well_known::get_scope_keys(get_str(&stored["metadata"]["namespace"])).policy_id;
            self.add(&stored["metadata"]["labels"][id_label], &created["metadata"]["labels"][id_label]);
        }
        (object, created)
    }
}

/// Starts this build on the fixture's `sandbox.json` and `pki/`, with free ports in place of the stored ones.
fn start_stored_sandbox(substitutions: &mut Substitutions) -> Sandbox {
    let source_directory = Path::new(FIXTURE_DIRECTORY).join("sandbox");
    let mut config: Value = serde_json::from_slice(&fs::read(source_directory.join("sandbox.json")).unwrap()).unwrap();
    // Sandboxes choose ports below 30000, and outgoing connections get ports from 32768.
    let mut free_ports =
        (fastrand::u16(30_000..32_000)..32_768).filter(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok());
    for pointer in ["/apiserverPort", "/controllerManagerPort", "/hub/port", "/members/0/port", "/members/1/port"] {
        let stored_port = config.pointer_mut(pointer).unwrap();
        let port = free_ports.next().unwrap();
        substitutions.0.insert(format!("127.0.0.1:{stored_port}"), format!("127.0.0.1:{port}"));
        *stored_port = port.into();
    }
    let mut credentials = BTreeMap::new();
    for cluster_name in ["hub", "member1", "member2"] {
        for entry in fs::read_dir(source_directory.join("pki").join(cluster_name)).unwrap().map(Result::unwrap) {
            let content = substitutions.apply(&fs::read_to_string(entry.path()).unwrap());
            credentials.insert(format!("pki/{cluster_name}/{}", entry.file_name().display()), content);
        }
    }
    let environment = &[("REGATTA_DISCOVER", "secrets=fleet")];
    let sandbox = Sandbox::start_with(&get_regatta_executable(), "", environment, |directory| {
        fs::write(directory.join("sandbox.json"), config.to_string()).unwrap();
        for (relative_path, content) in &credentials {
            let path = directory.join(relative_path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
    });
    assert_subset(&config, &serde_json::from_str(&sandbox.read_file("sandbox.json")).unwrap(), "sandbox.json");
    for (relative_path, content) in &credentials {
        assert!(sandbox.read_file(relative_path) == *content, "{relative_path} was rewritten");
    }
    sandbox
}

/// Finishes the interrupted takeover, and deletes its Cluster, whose member no longer exists.
fn check_migration(sandbox: &Sandbox) {
    let hub = &sandbox.hub;
    let secrets = read_fixture("migration.json");
    for secret in &secrets {
        Substitutions::default().restore_object(hub, secret);
    }
    let url = format!("https://127.0.0.1:{}", sandbox.read_port("apiserverPort"));
    sandbox
        .run_regatta(&format!("migrate --wait 0s --apiserver-url {url} --apiserver-ca-file pki/hub/ca.crt"))
        .unwrap();
    let saved: Value = serde_json::from_slice(&decode_secret(&secrets[1], "object")).unwrap();
    let restored = hub.get(&build_cluster("member1"));
    for field in ["metadata", "spec", "status"] {
        assert_subset(&saved[field], &restored[field], field);
    }
    assert!(secrets.iter().all(|secret| hub.get(secret).is_null()));
    hub.patch(&restored, json!({"metadata": {"finalizers": null}}));
    hub.delete(&restored);
}

/// Restores an object of one of Regatta's kinds, and asserts that admission and the CRD's schema keep all of it.
fn restore_regatta_object(hub: &Server, substitutions: &mut Substitutions, stored: &Value) {
    let (sent, created) = substitutions.restore_object(hub, stored);
    let name = describe_object(stored);
    for field in ["spec", "webhooks"] {
        assert_subset(&sent[field], &created[field], &format!("{name}: {field}"));
    }
    if !sent["status"].is_null() {
        let write_status = |status: &Value| {
            let response =
                hub.send_request(&format!("PATCH {}/status", hub.get_path(&sent)), &[], &json!({"status": status}));
            assert_eq!(response.code, 200, "{name}: {}", response.body);
            response.body
        };
        assert_subset(&sent["status"], &write_status(&sent["status"])["status"], &format!("{name}: status"));
        // The status describes copies that these members lack, and later checks must see only what this build writes.
        write_status(&Value::Null);
    }
}

fn restore_hub(sandbox: &Sandbox, substitutions: &mut Substitutions) {
    let hub = &sandbox.hub;
    let identity = &read_fixture("identity.json")[0];
    hub.patch(identity, json!({"data": identity["data"]}));
    let lease = &read_fixture("lease.json")[0];
    hub.patch(lease, json!({"metadata": {"annotations": lease["metadata"]["annotations"]}}));

    let templates = read_fixture("templates.json");
    hub.create(&[&build_namespace("failover"), &build_namespace("fleet"), &build_namespace("karmada-es-member2")]);
    for stored in templates.iter().filter(|template| template["kind"] == "Namespace") {
        substitutions.restore_object(hub, stored);
    }
    let (bindings, others): (Vec<_>, Vec<_>) =
        read_fixture("kinds.json").into_iter().partition(|stored| get_str(&stored["kind"]).ends_with("Binding"));
    for stored in &others {
        if stored["kind"] == "Cluster" {
            let member = sandbox.members.iter().find(|member| stored["metadata"]["name"] == member.name).unwrap();
            substitutions.add(&stored["spec"]["id"], &member.get(&build_namespace("kube-system"))["metadata"]["uid"]);
        }
        restore_regatta_object(hub, substitutions, stored);
    }
    for stored in templates.iter().filter(|template| REPLAYED_KINDS.contains(&get_str(&template["kind"]))) {
        substitutions.restore_object(hub, stored);
    }
    for stored in &bindings {
        restore_regatta_object(hub, substitutions, stored);
    }
    for stored in read_fixture("revisions.json") {
        substitutions.restore_object(hub, &stored);
    }
}

/// Restores the discovered Clusters' Secrets, and their sources without the label `tier`. Returns the Secrets.
fn restore_discovery(sandbox: &Sandbox, substitutions: &mut Substitutions) -> Vec<Value> {
    let mut secrets = Vec::new();
    for mut stored in read_fixture("discovery.json") {
        if let Some(cluster_name) = get_str(&stored["metadata"]["name"]).strip_suffix(".discovered") {
            let kubeconfig = substitutions.apply(&String::from_utf8(decode_secret(&stored, "kubeconfig")).unwrap());
            let source = build_kubeconfig_secret("fleet", cluster_name, &serde_json::from_str(&kubeconfig).unwrap());
            sandbox.hub.create(&[&merge_json(source, json!({"metadata": {"labels": {"env": "prod"}}}))]);
            stored["data"]["kubeconfig"] = BASE64_STANDARD.encode(kubeconfig).into();
        }
        secrets.push(substitutions.restore_object(&sandbox.hub, &stored).1);
    }
    secrets
}

fn check_discovery(sandbox: &Sandbox, secrets: &[Value]) {
    let hub = &sandbox.hub;
    for member in &sandbox.members {
        hub.wait_for_condition(&build_cluster(&member.name), "Discovered", "True");
        // Only the stored annotation says that the label came from the source.
        let updated = hub.wait_for_field(&build_cluster(&member.name), "/metadata/labels/tier", Value::Null);
        assert_eq!(updated["metadata"]["labels"]["env"], "prod");
    }
    for secret in secrets {
        let current = hub.get(secret);
        assert_eq!((get_uid(&current), &current["data"]), (get_uid(secret), &secret["data"]));
    }
}

/// Restores member1's role, and admits the stored group and one new user on the hub.
fn restore_impersonation(sandbox: &Sandbox, substitutions: &mut Substitutions) {
    for stored in read_fixture("impersonator.json") {
        substitutions.restore_object(&sandbox.members[0], &stored);
    }
    let rule = json!({"apiGroups": ["cluster.karmada.io"], "resources": ["clusters/proxy"], "verbs": ["get"]});
    sandbox.hub.grant_permission("team-proxy", "group:team", rule.clone());
    sandbox.hub.grant_permission("newcomer-proxy", "newcomer", rule);
}

/// The rewritten role must keep the user that only `regatta.io/group-members` records.
fn check_impersonation(member: &Server) {
    let stored = &read_fixture("impersonator.json")[0];
    let role = member.wait_for_object(stored, |role| role["rules"].to_string().contains("newcomer"));
    assert_contains(role["rules"].to_string(), "teammate");
    assert_eq!(get_annotation(&role, well_known::GROUP_MEMBERS), get_annotation(stored, well_known::GROUP_MEMBERS));
}

/// The stamp's second part covers UIDs, which differ here; its first part is the keyed hash of the content.
fn check_copies(sandbox: &Sandbox) {
    let get_content_hash = |copy: &Value| {
        get_str(&copy["metadata"]["annotations"][well_known::STAMP]).split_once('.').map(|(hash, _)| hash.to_owned())
    };
    for stored in read_fixture("copies.json") {
        // A retiring copy is not created again.
        let is_in_move = stored["metadata"]["namespace"] == "moves" && get_copy_cluster(&stored) == "member1";
        if is_in_move || !REPLAYED_KINDS.contains(&get_str(&stored["kind"])) {
            continue;
        }
        let member = sandbox.members.iter().find(|member| member.name == get_copy_cluster(&stored)).unwrap();
        let copy = member.wait_for_present(&stored);
        assert_eq!(
            get_content_hash(&copy),
            get_content_hash(&stored),
            "{} in {}",
            describe_object(&stored),
            member.name
        );
        assert_eq!(get_annotation(&copy, well_known::HUB_ID), get_annotation(&stored, well_known::HUB_ID));
    }
}

/// Only the stored revision has the image that member2 must get.
fn check_rollout(sandbox: &Sandbox) {
    let [hub, member1, member2] = sandbox.get_servers();
    let staged = build_deployment("rollout", "staged");
    hub.wait_for_condition(
        &build_binding_ref(&staged),
        "RolledOut",
        "revision 2 waits for approval of stage production",
    );
    member1.wait_for_field(&staged, IMAGE_POINTER, "web:2");
    member2.wait_for_field(&staged, IMAGE_POINTER, "web:1");
}

#[test]
fn stored_state_is_accepted_and_resumed_by_the_servers() {
    let mut substitutions = Substitutions::default();
    let sandbox = start_stored_sandbox(&mut substitutions);
    let [hub, member1, member2] = sandbox.get_servers();
    sandbox.kill_process("regatta-controller-manager");
    check_migration(&sandbox);

    restore_impersonation(&sandbox, &mut substitutions);
    restore_hub(&sandbox, &mut substitutions);
    // Until it restarts, regatta-apiserver may have the previous hub ID.
    sandbox.kill_process("regatta-apiserver");
    let discovery_secrets = restore_discovery(&sandbox, &mut substitutions);
    let [tombstone, obsolete_copy] = <[Value; 2]>::try_from(read_fixture("tombstone.json")).unwrap();
    let hub_id = get_annotation(&obsolete_copy, well_known::HUB_ID);
    member2.create(&[&merge_json(
        build_namespace("steady"),
        json!({"metadata": {"annotations": {well_known::HUB_ID: hub_id}}}),
    )]);
    substitutions.restore_object(member2, &obsolete_copy);
    substitutions.restore_object(hub, &tombstone);
    sandbox.restart_stopped_processes();

    check_discovery(&sandbox, &discovery_secrets);
    check_copies(&sandbox);
    check_rollout(&sandbox);
    check_impersonation(member1);
    member2.wait_for_absent(&obsolete_copy);
    hub.wait_for_absent(&tombstone);
    let parse_history =
        |lease: &Value| serde_json::from_str::<LeaseHistory>(get_annotation(lease, LeaseHistory::ANNOTATION)).unwrap();
    let stored_time = parse_history(&read_fixture("lease.json")[0]).last_renewal_ms();
    let history = parse_history(&hub.get(&build_lease_reference()));
    assert!(
        history.last_renewal_ms() > stored_time && !history.is_outside_history(stored_time),
        "{history:?} lacks {stored_time}"
    );
}
