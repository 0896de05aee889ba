//! Rewrites a request body before it is forwarded to a member: restores the member's `resourceVersion`, and removes the
//! annotation that the search cache added.

use crate::view::decode_token;
use protobuf::{Message, UnknownValueRef, well_known_types::empty::Empty};
use regatta_crds::well_known;
use serde_json::Value;
use std::collections::BTreeMap;

const MAGIC: &[u8] = b"k8s\0";

// Field numbers of Kubernetes' messages: Unknown, any object, ObjectMeta, DeleteOptions, Preconditions, a map's entry.
const RAW: u32 = 2;
const METADATA: u32 = 1;
const RESOURCE_VERSION: u32 = 6;
const ANNOTATIONS: u32 = 12;
const PRECONDITIONS: u32 = 2;
const PRECONDITION_RESOURCE_VERSION: u32 = 2;
const MAP_KEY: u32 = 1;

fn decode_member_version(token: &str, cluster: &str) -> Option<String> {
    decode_token::<BTreeMap<String, String>>(token)?.remove(cluster)
}

/// Rewrites an object, a merge patch or DeleteOptions. Returns `None` for a malformed `body`, which the member rejects.
pub fn rewrite_json(body: &[u8], cluster: &str) -> Option<Vec<u8>> {
    let mut object: Value = serde_json::from_slice(body).ok()?;
    for pointer in ["/metadata/resourceVersion", "/preconditions/resourceVersion"] {
        let member_version = object.pointer(pointer).and_then(|token| decode_member_version(token.as_str()?, cluster));
        if let Some(member_version) = member_version
            && let Some(version) = object.pointer_mut(pointer)
        {
            *version = member_version.into();
        }
    }
    if let Some(annotations) = object.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut) {
        annotations.remove(well_known::CACHED_FROM);
    }
    Some(object.to_string().into())
}

/// Like [`rewrite_json`], for a protobuf object or, if `is_delete`, DeleteOptions.
pub fn rewrite_protobuf(body: &[u8], cluster: &str, is_delete: bool) -> Option<Vec<u8>> {
    let rewrite_version = |token: &[u8]| {
        let member_version = str::from_utf8(token).ok().and_then(|token| decode_member_version(token, cluster));
        Some(member_version.map_or_else(|| token.to_vec(), String::into_bytes))
    };
    let filter_annotation = |entry: &[u8]| {
        let is_cache_annotation = Empty::parse_from_bytes(entry).is_ok_and(|entry| {
            entry.unknown_fields().get(MAP_KEY)
                == Some(UnknownValueRef::LengthDelimited(well_known::CACHED_FROM.as_bytes()))
        });
        (!is_cache_annotation).then(|| entry.to_vec())
    };
    let envelope = body.strip_prefix(MAGIC)?;
    let rewritten = if is_delete {
        rewrite_field(envelope, &[RAW, PRECONDITIONS, PRECONDITION_RESOURCE_VERSION], &rewrite_version)?
    } else {
        let with_member_version = rewrite_field(envelope, &[RAW, METADATA, RESOURCE_VERSION], &rewrite_version)?;
        rewrite_field(&with_member_version, &[RAW, METADATA, ANNOTATIONS], &filter_annotation)?
    };
    Some([MAGIC, &rewritten].concat())
}

/// Replaces each value at `path` with the result of `transform`, or removes it if that is `None`. Needs no schema.
fn rewrite_field(message: &[u8], path: &[u32], transform: &dyn Fn(&[u8]) -> Option<Vec<u8>>) -> Option<Vec<u8>> {
    let (field_number, remaining) = path.split_first()?;
    let original = Empty::parse_from_bytes(message).ok()?;
    let mut rewritten = original.clone();
    rewritten.mut_unknown_fields().remove(*field_number);
    for (_, value) in original.unknown_fields().iter().filter(|(number, _)| number == field_number) {
        let UnknownValueRef::LengthDelimited(value) = value else { return None };
        let changed =
            if remaining.is_empty() { transform(value) } else { Some(rewrite_field(value, remaining, transform)?) };
        if let Some(value) = changed {
            rewritten.mut_unknown_fields().add_length_delimited(*field_number, value);
        }
    }
    rewritten.write_to_bytes().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::view::encode_token;
    use serde_json::json;

    fn encode_message(fields: &[(u32, &[u8])]) -> Vec<u8> {
        let mut message = Empty::new();
        for (number, value) in fields {
            message.mut_unknown_fields().add_length_delimited(*number, value.to_vec());
        }
        message.write_to_bytes().unwrap()
    }

    fn read_values(message: &[u8], path: &[u32]) -> Vec<Vec<u8>> {
        let values = std::cell::RefCell::new(Vec::new());
        let collect_value = |value: &[u8]| {
            values.borrow_mut().push(value.to_vec());
            None
        };
        rewrite_field(&message[MAGIC.len()..], path, &collect_value).unwrap();
        values.into_inner()
    }

    fn encode_envelope(fields: &[(u32, &[u8])]) -> Vec<u8> {
        [MAGIC, &encode_message(&[(RAW, &encode_message(fields))])].concat()
    }

    #[test]
    fn protobuf_rewrite_restores_member_version_and_removes_cache_annotation() {
        let token = encode_token(&json!({"a": "17"}));
        let cache_annotation = encode_message(&[(MAP_KEY, well_known::CACHED_FROM.as_bytes()), (2, b"a")]);
        let other_annotation = encode_message(&[(MAP_KEY, b"note")]);
        let metadata = encode_message(&[
            (1, b"name"),
            (RESOURCE_VERSION, token.as_bytes()),
            (ANNOTATIONS, &cache_annotation),
            (ANNOTATIONS, &other_annotation),
        ]);
        let object = rewrite_protobuf(&encode_envelope(&[(METADATA, &metadata), (2, b"spec")]), "a", false).unwrap();
        assert_eq!(read_values(&object, &[RAW, METADATA, RESOURCE_VERSION]), [b"17"]);
        assert_eq!(read_values(&object, &[RAW, METADATA, ANNOTATIONS]), [other_annotation]);
        assert_eq!(read_values(&object, &[RAW, METADATA, 1]), [b"name"]);
        assert_eq!(read_values(&object, &[RAW, 2]), [b"spec"]);

        let options =
            encode_envelope(&[(PRECONDITIONS, &encode_message(&[(PRECONDITION_RESOURCE_VERSION, token.as_bytes())]))]);
        assert_eq!(
            read_values(
                &rewrite_protobuf(&options, "a", true).unwrap(),
                &[RAW, PRECONDITIONS, PRECONDITION_RESOURCE_VERSION]
            ),
            [b"17"]
        );
    }

    #[test]
    fn malformed_protobuf_is_not_rewritten() {
        for body in
            [&b""[..], b"{}", b"k8s\0\x12\xff\xff\xff\xff\x0f", b"k8s\0\x10\x01", &[MAGIC, &[0x0b; 100_000]].concat()]
        {
            assert!(rewrite_protobuf(body, "a", false).is_none());
        }
    }
}
