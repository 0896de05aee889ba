//! What the released version stored is still read. The fixtures are in `e2e/fixtures/format-1/`.
//!
//! The tests here call the libraries' readers. `replay` covers the readers that are private to a program.

mod replay;

use crate::harness::*;
use base64::{Engine, prelude::BASE64_STANDARD};
use multicluster::lease_history::LeaseHistory;
use regatta_crds::{
    binding::{Binding, BindingSpec, BindingStatus},
    cluster::{ClusterSpec, ClusterStatus},
    interpreter::{ResourceInterpreterCustomization, WebhookConfiguration},
    overrides::OverrideSpec,
    policy::{PolicySpec, PolicyStatus},
    rebalancer::WorkloadRebalancer,
    rollout::ApprovalSpec,
    search::ResourceRegistry,
    taint_policy::ClusterTaintPolicy,
};
use regatta_planner::revision::RevisionData;
use regatta_propagation::{
    hub_identity::HubIdentity,
    member_object::provenance::Provenance,
    object_key::GroupKind,
    template::Template,
    template::hub_deactivation,
    work::render::build_release_patch,
    work::{DesiredWork, TemplateState},
};
use serde::{Serialize, de::DeserializeOwned};
use std::{collections::BTreeSet, fs, path::Path, sync::Arc};

const FIXTURE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/format-1");

fn read_fixture(file_name: &str) -> Vec<Value> {
    serde_json::from_slice(&fs::read(Path::new(FIXTURE_DIRECTORY).join(file_name)).unwrap()).unwrap()
}

fn decode_secret(secret: &Value, key: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(secret["data"][key].as_str().unwrap()).unwrap()
}

fn get_annotation<'a>(object: &'a Value, key: &str) -> &'a str {
    let value = object["metadata"]["annotations"][key].as_str();
    value.unwrap_or_else(|| panic!("{} has no annotation {key}", describe_object(object)))
}

fn describe_object(object: &Value) -> String {
    let metadata = &object["metadata"];
    format!("{} {}/{}", get_str(&object["kind"]), get_str(&metadata["namespace"]), get_str(&metadata["name"]))
}

fn get_copy_cluster(copy: &Value) -> &str {
    get_annotation(copy, well_known::WORK_NAMESPACE).strip_prefix("karmada-es-").unwrap()
}

fn read_hub_identity() -> HubIdentity {
    let secret = &read_fixture("identity.json")[0];
    HubIdentity::new(String::from_utf8(decode_secret(secret, "id")).unwrap(), &decode_secret(secret, "hashKey"))
}

pub fn build_lease_reference() -> Value {
    build_object("coordination.k8s.io/v1", "Lease", "karmada-system", "regatta-controller-manager", json!({}))
}

/// Asserts that `actual` has every value of `expected`. It may have more fields, and omit empty lists and maps.
#[track_caller]
pub fn assert_subset(expected: &Value, actual: &Value, path: &str) {
    match expected {
        Value::Object(fields) => {
            for (name, value) in fields {
                assert_subset(value, &actual[name], &format!("{path}.{name}"));
            }
        }
        Value::Array(elements) => {
            assert_eq!(get_items(actual).len(), elements.len(), "the length of {path} differs");
            for (index, element) in elements.iter().enumerate() {
                assert_subset(element, &actual[index], &format!("{path}[{index}]"));
            }
        }
        Value::Number(number) => assert_eq!(actual.as_f64(), number.as_f64(), "{path} differs"),
        _ => assert_eq!(actual, expected, "{path} differs"),
    }
}

/// Asserts that deserializing `stored` as `T` and serializing it again loses no value.
#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned>(stored: &Value, path: &str) {
    let parsed: T = serde_json::from_str(&stored.to_string()).unwrap_or_else(|error| panic!("{path}: {error}"));
    assert_subset(stored, &json!(parsed), path);
}

#[test]
fn every_documented_format_has_a_fixture() {
    let documentation = include_str!("../../../docs/development.md");
    let section = documentation.split("\n## ").find(|section| section.starts_with("Stored formats\n")).unwrap();
    let mut documented_files = BTreeSet::new();
    for row in section.lines().filter(|line| line.starts_with('|')).skip(2) {
        let fixture_cell = row.split('|').nth(4).unwrap_or_default();
        let file_names: Vec<_> = fixture_cell.split('`').skip(1).step_by(2).collect();
        assert!(!file_names.is_empty(), "this row of docs/development.md names no fixture: {row}");
        documented_files.extend(file_names.iter().map(|name| name.trim_end_matches('/').to_owned()));
    }
    let entries = fs::read_dir(FIXTURE_DIRECTORY).unwrap();
    let fixture_files: BTreeSet<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    assert_eq!(documented_files, fixture_files);
}

#[test]
fn objects_of_every_kind_round_trip_through_their_types() {
    let objects = read_fixture("kinds.json");
    for stored in &objects {
        let path = &describe_object(stored);
        match get_str(&stored["kind"]) {
            "Cluster" => {
                assert_round_trip::<ClusterSpec>(&stored["spec"], path);
                assert_round_trip::<ClusterStatus>(&stored["status"], path);
            }
            "PropagationPolicy" | "ClusterPropagationPolicy" => {
                assert_round_trip::<PolicySpec>(&stored["spec"], path);
                assert_round_trip::<PolicyStatus>(&stored["status"], path);
            }
            "ResourceBinding" | "ClusterResourceBinding" => {
                assert_round_trip::<BindingSpec>(&stored["spec"], path);
                assert_round_trip::<BindingStatus>(&stored["status"], path);
            }
            "OverridePolicy" | "ClusterOverridePolicy" => assert_round_trip::<OverrideSpec>(&stored["spec"], path),
            "RolloutApproval" | "ClusterRolloutApproval" => assert_round_trip::<ApprovalSpec>(&stored["spec"], path),
            "ClusterTaintPolicy" => assert_round_trip::<ClusterTaintPolicy>(stored, path),
            "WorkloadRebalancer" => assert_round_trip::<WorkloadRebalancer>(stored, path),
            "ResourceRegistry" => assert_round_trip::<ResourceRegistry>(stored, path),
            "ResourceInterpreterCustomization" => assert_round_trip::<ResourceInterpreterCustomization>(stored, path),
            "ResourceInterpreterWebhookConfiguration" => {
                assert_round_trip::<WebhookConfiguration>(&json!({"webhooks": stored["webhooks"]}), path);
            }
            kind => panic!("no type is listed for kind {kind}"),
        }
    }
    for pointer in [
        "/spec/retiring/0",
        "/spec/yielding/0",
        "/spec/gracefulEvictionTasks/0",
        "/spec/requiredBy/0",
        "/spec/rollout/awaitsApproval",
        "/status/aggregatedStatus/0/unhealthySince",
        "/status/aggregatedStatus/0/drift",
        "/status/aggregatedStatus/0/startedFor",
    ] {
        assert!(objects.iter().any(|stored| stored.pointer(pointer).is_some()), "no binding has {pointer}");
    }
}

#[test]
fn revisions_round_trip_and_keep_their_hash() {
    let hub = read_hub_identity();
    for secret in read_fixture("revisions.json") {
        let stored = decode_secret(&secret, "content");
        let content: RevisionData = serde_json::from_slice(&stored).unwrap();
        assert_eq!(json!(content), serde_json::from_slice::<Value>(&stored).unwrap());
        assert_eq!(secret["metadata"]["name"], format!("revision-{}", hub.compute_hash(&json!(content).to_string())));
    }
}

#[test]
fn finalizers_and_ids_keep_their_keys() {
    for stored in read_fixture("kinds.json") {
        let scope = well_known::get_scope_keys(get_str(&stored["metadata"]["namespace"]));
        let (finalizer, id_label) = match get_str(&stored["kind"]) {
            kind if kind == scope.policy_kind => (scope.policy_finalizer, scope.policy_id),
            kind if kind == scope.binding_kind => (scope.binding_finalizer, scope.binding_id),
            "Cluster" => {
                assert_eq!(stored["metadata"]["finalizers"], json!([well_known::CLUSTER_FINALIZER]));
                continue;
            }
            _ => continue,
        };
        assert_eq!(stored["metadata"]["finalizers"], json!([finalizer]), "{}", describe_object(&stored));
        assert!(stored["metadata"]["labels"][id_label].is_string(), "{} lacks {id_label}", describe_object(&stored));
    }
}

/// Covers the copies that equal their template. `replay` covers those with overrides, divided replicas or revisions.
#[test]
fn copies_are_rendered_with_the_stored_stamp_and_metadata() {
    let hub = read_hub_identity();
    let templates = read_fixture("templates.json");
    let objects = read_fixture("kinds.json");
    let mut compared_kinds = BTreeSet::new();
    for copy in read_fixture("copies.json") {
        let name = describe_object(&copy);
        if name.contains(" rollout/") || ["Deployment steady/web", "Deployment moves/rebalancing"].contains(&&*name) {
            continue;
        }
        let stored = templates.iter().find(|template| describe_object(template) == name).unwrap();
        let api_version = get_str(&stored["apiVersion"]);
        let kind = get_str(&stored["kind"]);
        let template = Template::parse(&stored.to_string(), api_version, kind, &hub, None).unwrap();
        let binding = objects.iter().find(|binding| binding["spec"]["resource"]["uid"] == get_uid(stored)).unwrap();
        let binding: Binding = serde_json::from_str(&binding.to_string()).unwrap();
        let work =
            DesiredWork::new(template.key.clone(), Arc::new(binding), TemplateState::Active(Arc::new(template)), &hub);
        let rendered = work.render_object(get_copy_cluster(&copy), false, &hub).unwrap();
        assert_eq!(get_annotation(&rendered, well_known::STAMP), get_annotation(&copy, well_known::STAMP), "{name}");
        assert_subset(&rendered["metadata"], &copy["metadata"], &name);
        compared_kinds.insert(kind.to_owned());
    }
    let fixture_kinds: BTreeSet<_> = templates.iter().map(|template| get_str(&template["kind"]).to_owned()).collect();
    assert_eq!(compared_kinds, fixture_kinds);
}

#[test]
fn releasing_a_copy_removes_all_stored_managed_metadata() {
    for copy in read_fixture("copies.json") {
        let patch = build_release_patch(get_uid(&copy), get_str(&copy["metadata"]["resourceVersion"]));
        let released = merge_json(copy, patch);
        assert!(is_released(&released), "{}", released["metadata"]);
    }
}

#[test]
fn provenance_of_every_copy_is_within_the_lease_history() {
    let stored_history = get_annotation(&read_fixture("lease.json")[0], LeaseHistory::ANNOTATION).to_owned();
    assert_round_trip::<LeaseHistory>(&serde_json::from_str(&stored_history).unwrap(), "chronicle");
    let history: LeaseHistory = serde_json::from_str(&stored_history).unwrap();
    assert!(history.is_outside_history(1) && history.is_outside_history(history.last_renewal_ms() + 1));
    for copy in read_fixture("copies.json") {
        let stored = get_annotation(&copy, well_known::PROVENANCE);
        let provenance = Provenance::parse(stored).unwrap();
        assert_eq!(provenance.to_string(), stored);
        assert!(
            !history.is_outside_history(provenance.written_at_ms),
            "{} has provenance {stored}",
            describe_object(&copy)
        );
    }
}

#[test]
fn inert_objects_are_restored_to_their_original_form() {
    let [configuration, api_service, crd] =
        <[Value; 3]>::try_from(read_fixture("inert.json")).unwrap().map(|mut stored| {
            let kind = GroupKind::from_api_version(get_str(&stored["apiVersion"]), get_str(&stored["kind"]));
            assert!(hub_deactivation::list_active_hooks(&kind, &mut stored).is_empty());
            hub_deactivation::restore_original(&kind, &mut stored);
            assert!(stored["metadata"]["annotations"][well_known::INTACT].is_null());
            stored
        });
    let backend = json!({"namespace": "extensions", "name": "backend", "port": 443});
    assert_eq!(configuration["webhooks"][0]["matchConditions"], json!([{"name": "own", "expression": "true"}]));
    assert_eq!((&api_service["spec"]["service"], &api_service["spec"]["caBundle"]), (&backend, &Value::Null));
    let converter = json!({"conversionReviewVersions": ["v1"], "clientConfig": {"service": backend}});
    assert_eq!(crd["spec"]["conversion"], json!({"strategy": "Webhook", "webhook": converter}));
    assert_subset(&json!([{"served": true}, {"served": true}]), &crd["spec"]["versions"], "versions");
}
