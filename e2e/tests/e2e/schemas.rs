//! `regatta schema`.

use crate::harness::*;
use std::collections::HashMap;

#[test]
fn members_with_another_schema_are_shown_and_the_name_is_a_hash_of_gos_encoding() {
    let sandbox = get_shared_fleet();
    let [hub, member1, member2] = sandbox.get_servers();
    let name = "kites.schemas.example.com";
    let size = json!({
        "type": "number",
        "minimum": 0,
        "maximum": 2.5,
        "exclusiveMaximum": true,
        "default": 1,
        "description": "a <b> & \u{2028}é",
        "nullable": false,
    });
    let tags = json!({
        "type": "array",
        "items": {"type": "string", "enum": ["z", "a"], "maxLength": 9},
        "maxItems": 3,
        "x-kubernetes-list-type": "set",
    });
    let rules = json!([{"message": "no", "rule": "self.size > 0.0", "reason": "FieldValueInvalid"}]);
    let fields = json!({
        "size": size,
        "tags": tags,
        "type": {"x-kubernetes-int-or-string": true},
        "any": {"type": "object", "additionalProperties": {"type": "string"}, "default": {"b": "", "a": "1"}},
    });
    let mut crd = build_scalable_crd("schemas.example.com");
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] = json!({
        "spec": {"type": "object", "required": ["size"], "properties": fields, "x-kubernetes-validations": rules},
    });
    crd["spec"]["versions"][0]["additionalPrinterColumns"] =
        json!([{"jsonPath": ".spec.size", "name": "Size", "type": "number", "priority": 0}]);
    let mut older_crd = crd.clone();
    let older_schema = &mut older_crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    older_schema["properties"]["spec"]["properties"]["size"]["maximum"] = 2.into();
    for (server, crd) in [(hub, &crd), (member1, &crd), (member2, &older_crd)] {
        server.create(&[crd]);
    }

    let output = sandbox.build_regatta_command(&format!("schema {name}")).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let output = collect_output(output).unwrap_err().split_whitespace().collect::<Vec<_>>().join(" ");
    for substring in ["member1 Same", "member2 Differs", "member3 Missing", "- maximum: 2.5 + maximum: 2"] {
        assert_contains(&output, substring);
    }
    assert_contains(sandbox.run_regatta("schema").unwrap_err(), name);
    assert_contains(sandbox.run_regatta(&format!("schema {name} -C member1")).unwrap(), "No member's schema differs");
    assert_contains(sandbox.run_regatta("schema kites").unwrap_err(), "the hub has no CRD");

    // The API server is written in Go, so its own bytes are what api-syncagent would hash.
    let stored = hub.get_raw(&format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}"));
    let spec = serde_json::from_str::<HashMap<String, &serde_json::value::RawValue>>(&stored).unwrap()["spec"]
        .get()
        .replace(r#","conversion":{"strategy":"None"}"#, "");
    let hash = ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, format!("{spec}\n").as_bytes());
    let expected = format!("v{:08x}.{name}", u32::from_be_bytes(hash.as_ref()[..4].try_into().unwrap()));
    sandbox.write_manifests("kites.yaml", &[&crd]);
    for source in [name, "-f kites.yaml"] {
        let exported: Value =
            serde_json::from_str(&sandbox.run_regatta(&format!("schema --export -o json {source}")).unwrap()).unwrap();
        let spec = &exported["spec"];
        assert_eq!(
            json!([
                exported["kind"],
                exported["metadata"]["name"],
                spec["conversion"]["strategy"],
                spec["versions"][0]["schema"]["type"]
            ]),
            json!(["APIResourceSchema", expected, "None", "object"])
        );
    }
}
