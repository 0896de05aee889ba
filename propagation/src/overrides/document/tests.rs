use super::*;
use crate::{json::nest_objects, limits::MAX_DEPTH};
use serde_json::json;

fn apply_patches(format: &str, text: &str, patches: Value) -> Result<String, String> {
    let overrider = serde_json::from_value(json!({"fieldPath": "", format: patches})).unwrap();
    rewrite_document(&overrider, text, &mut Budget::default()).map_err(|error| error.to_string())
}

fn add_key(format: &str, text: &str) -> Result<String, String> {
    apply_patches(format, text, json!([{"subPath": "/z", "operator": "add", "value": 1}]))
}

#[test]
fn json_numbers_keep_their_text() {
    for number in ["123456789012345678901234", "0.1234567890123456789012345", "1.0", "1.10", "1e3", "-0", "1E400"] {
        let expected = format!(r#"{{"a":[{number}],"z":1}}"#);
        assert_eq!(add_key("json", &format!("\u{feff}{{\r\n \"a\": [ {number} ]}}\r\n")).unwrap(), expected);
    }
}

#[test]
fn yaml_scalars_keep_their_text_as_values_and_as_keys() {
    let numbers =
        "123456789012345678901234 0.1234567890123456789012345 1.0 1.10 1e3 -0 +1 0644 0o17 0x1F 1_000 1:30 .inf .nan";
    let others = r#"yes No on OFF True 2024-01-31 2024-01-31T10:00:00Z "yes" "0644" "1e3""#;
    for scalar in numbers.split(' ').chain(others.split(' ')) {
        let text = format!("a:\n  {scalar}: {scalar}\nb:\n- {scalar}\n");
        assert_eq!(add_key("yaml", &text).unwrap(), text + "z: 1\n");
    }
}

#[test]
fn yaml_tags_are_kept_and_unquoted_keys_can_be_addressed() {
    let text = "404: old\npassword: !secret db\nport: !env 0644\nurl: !join\n- a\n";
    let patches = json!([
        {"subPath": "/404", "operator": "add", "value": "yes"},
        {"subPath": "/url/-", "operator": "add", "value": "b"},
    ]);
    let output = apply_patches("yaml", text, patches).unwrap();
    assert!(output.starts_with("404: \"yes\"\npassword: !secret db\nport: !env 0644\nurl: !join\n"), "{output}");
    assert!(output.ends_with("- b\n"), "{output}");
}

/// A format change would update every member object with a `fieldOverrider` when Regatta is upgraded.
#[test]
fn document_without_ambiguous_scalars_serializes_like_a_json_value() {
    for text in [
        "",
        "# comment only\n",
        "\u{feff}---\r\nb: 1\r\na: [1.5, -2, true, null, ~, '', x y, 'a: b', 10.0.0.1, 1.2.3, 30s, 8080:80]\r\nc:\r\n...\r\n",
        "text: |\n  one\n  two\nfolded: >-\n  one\n  two\nurl: http://host:80/a?b=c,d\nhost:port: é\nname: !!str 1\n",
        "list:\n- {name: a, ports: [[1, 2], []], empty: {}}\n- - nested\n- -x\n- --flag=1\n",
        "a: &a {k: 1, l: 2}\nb: &b {k: 3, m: 4}\nc: {l: 5, <<: [*a, *b]}\nd: *a\ne: {<<: *b, k: 6}\nf: 1\nf: 2\n'<<': g\n",
        "---\n---\na: 1\n---\n",
    ] {
        let mut value = crate::yaml::parse_documents(text.as_bytes()).unwrap().pop().unwrap_or(json!({}));
        value["z"] = 1.into();
        assert_eq!(add_key("yaml", text).unwrap(), crate::yaml::serialize_value(&value).unwrap(), "{text}");
        assert_eq!(add_key("json", &format!("{value:#}")).unwrap(), value.to_string());
    }
}

#[test]
fn documents_at_the_limits_are_accepted() {
    let deep = nest_objects(MAX_DEPTH).to_string();
    let large = json!({"a": vec!["x".repeat(100); 10_000]}).to_string();
    for format in ["json", "yaml"] {
        for text in [&deep, &large] {
            assert_eq!(add_key(format, text).err(), None);
        }
    }
}

#[test]
fn documents_beyond_a_limit_are_rejected() {
    let nest_lists =
        |depth: usize, inner: &str| format!("{{\"a\": {}{inner}{}}}", "[".repeat(depth), "]".repeat(depth));
    let repeat_alias = |name: &str, count: usize| vec![format!("*{name}"); count].join(",");
    let exponential: String = (1..30)
        .map(|level| format!("l{level}: &l{level} [{}]\n", repeat_alias(&format!("l{}", level - 1), 9)))
        .collect();
    let chained: String = (1..200).map(|level| format!("l{level}: &l{level} [*l{}]\n", level - 1)).collect();
    for (format, text, limit) in [
        ("json", nest_lists(100_000, ""), "120 nesting levels"),
        ("yaml", nest_lists(200, ""), "120 nesting levels"),
        ("yaml", format!("l0: &l0 x\n{chained}"), "120 nesting levels"),
        ("json", json!({"a": vec![0; 300_000]}).to_string(), "300000 values"),
        ("yaml", format!("l0: &l0 x\n{exponential}"), "300000 values"),
        ("yaml", format!("a: &a {}\nb: [{}]", "x".repeat(100_000), repeat_alias("a", 500)), "4 MiB"),
        // Each item gets 200 bytes of indentation.
        ("yaml", nest_lists(100, &["x"; 25_000].join(",")), "4 MiB"),
    ] {
        let error = add_key(format, &text).err().unwrap();
        assert!(error.ends_with(&format!("exceeds the limit of {limit}")), "{error}");
    }
    let add_nested =
        |index: usize| json!({"subPath": "/a".repeat(100 * index + 1), "operator": "add", "value": nest_objects(100)});
    for format in ["json", "yaml"] {
        let error = apply_patches(format, "{}", (0..50).map(add_nested).collect()).err().unwrap();
        assert_eq!(error, "the result exceeds the limit of 120 nesting levels");
    }
}

#[test]
fn errors_omit_document_content() {
    for (format, text) in [
        ("json", r#"{"hunter2": hunter2}"#),
        ("json", r#"{"a": "hunter2\ud800"}"#),
        ("yaml", "a: *hunter2"),
        ("yaml", "a: &hunter2 [*hunter2]"),
        ("yaml", "[hunter2]: 1"),
        ("yaml", "<<: hunter2"),
    ] {
        assert!(!add_key(format, text).unwrap_err().contains("hunter2"), "{text}");
    }
}
