//! Merges the responses of several members into one.

use super::list_reader::{JsonReader, ListReader, ReadError};
use crate::{
    response::StatusError,
    view::{decode_token, encode_token},
};
use axum::body::Body;
use futures::future::BoxFuture;
use regatta_crds::well_known;
use serde::Deserialize;
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};
use std::collections::{BTreeMap, VecDeque};

/// The response of `cluster` cannot be merged.
#[derive(Debug, thiserror::Error)]
#[error("cluster {cluster}: {cause}")]
pub struct MergeError {
    cluster: String,
    cause: ResponseError,
}

/// What is wrong with one member's response. serde's errors are dropped, because they may quote a Secret.
#[derive(Debug, thiserror::Error)]
enum ResponseError {
    #[error("{}", (.0).1)]
    Request(StatusError),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("an element of its response is not a Kubernetes object")]
    MalformedElement,
    #[error("only some members serve this kind as a Table; use -o json or -o yaml")]
    MixedFormats,
}

/// The size from which a chunk of the merged response is sent.
const CHUNK_BYTES: usize = 256 << 10;

pub fn annotate_object(object: &mut Value, cluster: &str) {
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        set_cluster_annotation(metadata.entry("annotations").or_insert(Value::Null), cluster);
    }
}

fn set_cluster_annotation(annotations: &mut Value, cluster: &str) {
    if annotations.is_null() || annotations.is_object() {
        annotations[well_known::CACHED_FROM] = cluster.into();
    }
}

/// Applies `transform` to the field at `path` if its parent object exists. All other fields are copied as raw JSON,
/// which is faster than parsing them.
fn rewrite_field(json: &RawValue, path: &[&str], transform: &dyn Fn(&mut Value)) -> serde_json::Result<Box<RawValue>> {
    let Some((name, remaining)) = path.split_first() else {
        let mut value = serde_json::from_str(json.get())?;
        transform(&mut value);
        return to_raw_value(&value);
    };
    let fields = serde_json::from_str::<Option<BTreeMap<String, &RawValue>>>(json.get())?;
    let Some(mut fields) = fields.filter(|fields| remaining.is_empty() || fields.contains_key(*name)) else {
        return Ok(json.to_owned());
    };
    let changed = rewrite_field(fields.get(*name).copied().unwrap_or(RawValue::NULL), remaining, transform)?;
    fields.insert((*name).into(), &changed);
    to_raw_value(&fields)
}

fn insert_cluster_column(columns: &mut Vec<Value>) {
    let column = json!({
        "name": "Cluster",
        "type": "string",
        "format": "",
        "description": "The member that it is in.",
        "priority": 0,
    });
    columns.insert(columns.len().min(1), column);
}

/// `cell_indexes` has, for each column of the merged Table, the index of the corresponding cell in `cells`.
fn insert_cluster_cell(cells: &mut Value, cluster: &str, cell_indexes: Option<&[Option<usize>]>) {
    if let Some(cells) = cells.as_array_mut() {
        if let Some(cell_indexes) = cell_indexes {
            *cells = cell_indexes
                .iter()
                .map(|index| index.and_then(|index| cells.get(index)).cloned().unwrap_or_default())
                .collect();
        }
        cells.insert(cells.len().min(1), cluster.into());
    }
}

/// Adds `cluster` to the object of a watch event: as an annotation and, for a Table, as a column.
pub fn annotate_event_object(object: &mut Value, cluster: &str) {
    if object["kind"] != "Table" {
        return annotate_object(object, cluster);
    }
    if let Some(columns) = object["columnDefinitions"].as_array_mut()
        && !columns.is_empty()
    {
        insert_cluster_column(columns);
    }
    for row in object["rows"].as_array_mut().into_iter().flatten() {
        if let Some(row_object) = row.get_mut("object") {
            annotate_object(row_object, cluster);
        }
        if let Some(cells) = row.get_mut("cells") {
            insert_cluster_cell(cells, cluster, None);
        }
    }
}

/// Decodes the `resourceVersion` of a merged list into each member's `resourceVersion`.
pub fn parse_resource_versions(token: &str) -> Option<BTreeMap<String, String>> {
    if matches!(token, "" | "0") { Some(BTreeMap::new()) } else { decode_token(token) }
}

/// A member's name and its response, which is not awaited before the members ahead of it have been merged.
pub type MemberResponse = (String, BoxFuture<'static, Result<JsonReader, StatusError>>);

/// The member whose elements are being copied.
struct CurrentMember {
    cluster: String,
    reader: ListReader,
    /// For each column of the merged Table, the index of this member's cell.
    cell_indexes: Option<Vec<Option<usize>>>,
}

/// Concatenates members' lists, Tables or single objects into one JSON document, a chunk at a time. The document's
/// `kind` and `metadata` come last, so a truncated response is never valid JSON.
pub struct Merger {
    pending: VecDeque<MemberResponse>,
    current: Option<CurrentMember>,
    /// The responses are single objects or their Tables. Several objects are merged into a `List`.
    is_named: bool,
    member_count: usize,
    api_version: String,
    kind: String,
    /// The columns of the first Table.
    columns: Option<Vec<Value>>,
    resource_versions: BTreeMap<String, String>,
    /// `items` or `rows`, once the first element has been written.
    open_field: Option<&'static str>,
    output: String,
    is_finished: bool,
}

fn annotate_element(element: &RawValue, path: &[&str], cluster: &str) -> Result<Box<RawValue>, ResponseError> {
    rewrite_field(element, path, &|annotations| set_cluster_annotation(annotations, cluster))
        .map_err(|_| ResponseError::MalformedElement)
}

impl Merger {
    pub fn new(responses: Vec<MemberResponse>, is_named: bool) -> Self {
        Self {
            member_count: responses.len(),
            pending: responses.into(),
            current: None,
            is_named,
            api_version: String::new(),
            kind: String::new(),
            columns: None,
            resource_versions: BTreeMap::new(),
            open_field: None,
            output: String::new(),
            is_finished: false,
        }
    }

    /// Returns the next chunk, or `None` after the last. An error names the member that failed.
    pub async fn read_chunk(&mut self) -> Result<Option<String>, MergeError> {
        while !self.is_finished && self.output.len() < CHUNK_BYTES {
            if let Some(mut member) = self.current.take() {
                let has_more = self.copy_element(&mut member).await;
                if has_more.map_err(|cause| MergeError { cluster: member.cluster.clone(), cause })? {
                    self.current = Some(member);
                }
            } else if let Some((cluster, response)) = self.pending.pop_front() {
                let opened = self.open_member(&cluster, response).await;
                opened.map_err(|cause| MergeError { cluster, cause })?;
            } else {
                self.write_trailer();
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok((!self.output.is_empty()).then(|| std::mem::take(&mut self.output)))
    }

    async fn open_member(
        &mut self,
        cluster: &str,
        response: BoxFuture<'static, Result<JsonReader, StatusError>>,
    ) -> Result<(), ResponseError> {
        #[derive(Deserialize)]
        struct Typed {
            kind: String,
        }
        let mut json = response.await.map_err(ResponseError::Request)?;
        if self.is_named {
            let object: Box<RawValue> = json.read_value().await?;
            if serde_json::from_str::<Typed>(object.get()).map_err(|_| ResponseError::MalformedElement)?.kind != "Table"
            {
                return self.write_object(&annotate_element(&object, &["metadata", "annotations"], cluster)?);
            }
            json = JsonReader::new(Body::from(object.get().to_owned()));
        }
        self.current =
            Some(CurrentMember { cluster: cluster.into(), reader: ListReader::new(json), cell_indexes: None });
        Ok(())
    }

    fn write_object(&mut self, object: &RawValue) -> Result<(), ResponseError> {
        if self.member_count == 1 {
            self.output.push_str(object.get());
            self.is_finished = true;
            return Ok(());
        }
        self.api_version = "v1".into();
        self.kind = "List".into();
        self.write_element("items", object)
    }

    /// Returns false at the end of the member's response.
    async fn copy_element(&mut self, member: &mut CurrentMember) -> Result<bool, ResponseError> {
        let element = member.reader.read_element().await?;
        let header = &member.reader.header;
        let cluster = &member.cluster;
        if member.cell_indexes.is_none()
            && let Some(member_columns) = &header.column_definitions
        {
            // Members of different versions may have different columns.
            let columns = self.columns.get_or_insert_with(|| member_columns.clone());
            let find_index = |column: &Value| {
                member_columns.iter().position(|member_column| member_column["name"] == column["name"])
            };
            member.cell_indexes = Some(columns.iter().map(find_index).collect());
        }
        let Some(element) = element else {
            self.resource_versions.insert(cluster.clone(), header.resource_version.clone());
            self.api_version = header.api_version.clone();
            self.kind = header.kind.clone();
            return Ok(false);
        };
        match &member.cell_indexes {
            Some(indexes) => {
                let row = annotate_element(&element, &["object", "metadata", "annotations"], cluster)?;
                let row = rewrite_field(&row, &["cells"], &|cells| insert_cluster_cell(cells, cluster, Some(indexes)));
                self.write_element("rows", &row.map_err(|_| ResponseError::MalformedElement)?)?;
            }
            None => self.write_element("items", &annotate_element(&element, &["metadata", "annotations"], cluster)?)?,
        }
        Ok(true)
    }

    fn write_element(&mut self, field: &'static str, element: &RawValue) -> Result<(), ResponseError> {
        match self.open_field.replace(field) {
            None => self.output.push_str(&format!("{{\"{field}\":[")),
            Some(open_field) if open_field == field => self.output.push(','),
            Some(_) => return Err(ResponseError::MixedFormats),
        }
        self.output.push_str(element.get());
        Ok(())
    }

    fn write_trailer(&mut self) {
        let field = self.open_field.unwrap_or(if self.columns.is_some() { "rows" } else { "items" });
        if self.open_field.is_none() {
            self.output.push_str(&format!("{{\"{field}\":["));
        }
        self.output.push(']');
        let mut api_version = self.api_version.as_str();
        let mut kind = self.kind.as_str();
        if field == "rows"
            && let Some(columns) = &mut self.columns
        {
            insert_cluster_column(columns);
            self.output.push_str(&format!(",\"columnDefinitions\":{}", json!(columns)));
            if kind != "Table" {
                api_version = "meta.k8s.io/v1";
                kind = "Table";
            }
        }
        let metadata = json!({"resourceVersion": encode_token(&self.resource_versions)});
        self.output.push_str(&format!(
            ",\"apiVersion\":{},\"kind\":{},\"metadata\":{metadata}}}\n",
            json!(api_version),
            json!(kind)
        ));
        self.is_finished = true;
    }
}

/// Adds to the aggregated discovery document `target` the groups, versions and resources that only `other` has.
pub fn merge_discovery(target: &mut Value, other: &Value) {
    fn merge_level(target: &mut Value, other: &Value, levels: &[(&str, &str)]) {
        let Some(((list, name), remaining)) = levels.split_first() else { return };
        for entry in other[list].as_array().into_iter().flatten() {
            if !entry.is_object() || entry["freshness"] == "Stale" {
                continue;
            }
            let Some(existing) =
                target.as_object_mut().and_then(|target| target.entry(*list).or_insert(json!([])).as_array_mut())
            else {
                return;
            };
            match existing.iter_mut().find(|existing| existing.pointer(name) == entry.pointer(name)) {
                Some(existing) => merge_level(existing, entry, remaining),
                None => existing.push(entry.clone()),
            }
        }
    }
    merge_level(target, other, &[("items", "/metadata/name"), ("versions", "/version"), ("resources", "/resource")]);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_response(cluster: &str, body: Body) -> MemberResponse {
        (cluster.into(), Box::pin(async move { Ok(JsonReader::new(body)) }))
    }

    async fn merge_bodies(bodies: [String; 2], is_named: bool) -> Result<String, String> {
        let responses = ["a", "b"].into_iter().zip(bodies).map(|(cluster, body)| create_response(cluster, body.into()));
        let mut merger = Merger::new(responses.collect(), is_named);
        let mut output = String::new();
        while let Some(chunk) = merger.read_chunk().await.map_err(|error| error.to_string())? {
            output.push_str(&chunk);
        }
        Ok(output)
    }

    async fn merge_values(responses: [Value; 2], is_named: bool) -> Value {
        serde_json::from_str(&merge_bodies(responses.map(|response| response.to_string()), is_named).await.unwrap())
            .unwrap()
    }

    #[tokio::test]
    async fn unbounded_list_is_read_with_backpressure() {
        use futures::{StreamExt, stream};
        use std::sync::{
            Arc,
            atomic::{AtomicUsize, Ordering::Relaxed},
        };
        let received_bytes = Arc::new(AtomicUsize::new(0));
        let counter = received_bytes.clone();
        let item = format!("{},", json!({"data": "x".repeat(100_000)}));
        let chunks = stream::iter([r#"{"items":["#.to_owned()]).chain(stream::repeat(item)).map(move |chunk| {
            counter.fetch_add(chunk.len(), Relaxed);
            Ok::<_, std::convert::Infallible>(chunk)
        });
        let mut merger = Merger::new(vec![create_response("a", Body::from_stream(chunks))], false);
        let mut sent_bytes = 0;
        for _ in 0..40 {
            sent_bytes += merger.read_chunk().await.unwrap().unwrap().len();
            assert!(received_bytes.load(Relaxed) < sent_bytes + (1 << 20));
        }
    }

    #[tokio::test]
    async fn a_truncated_or_malformed_response_fails_the_merge() {
        for body in
            [r#"{"items": [{"metadata": {}}"#, r#"{"items": [{"\ud800": 1, "metadata": {}}]}"#, r#"{"items": 1}"#]
        {
            let error = merge_bodies([r#"{"items": [{}]}"#.into(), body.into()], false).await.unwrap_err();
            assert!(error.starts_with("cluster b: "), "{error}");
        }
    }

    #[tokio::test]
    async fn tables_get_a_cluster_column_and_are_aligned_by_name() {
        let table = |version: &str, names: &[&str]| {
            let columns: Value = names.iter().map(|name| json!({"name": name})).collect();
            json!({
                "kind": "Table",
                "metadata": {"resourceVersion": version},
                "columnDefinitions": columns,
                "rows": [{"cells": names}],
            })
        };
        let merged = merge_values([table("1", &["Name", "New", "Age"]), table("2", &["Name", "Age"])], false).await;
        assert_eq!(
            merged["rows"],
            json!([{"cells": ["Name", "a", "New", "Age"]}, {"cells": ["Name", "b", null, "Age"]}])
        );
        assert_eq!(merged["columnDefinitions"][1]["name"], "Cluster");
        assert_eq!(
            json!(parse_resource_versions(merged["metadata"]["resourceVersion"].as_str().unwrap())),
            json!({"a": "1", "b": "2"})
        );
    }

    #[tokio::test]
    async fn items_and_rows_get_cluster_annotation_and_keep_other_fields() {
        let object = |annotations: Value| json!({"metadata": {"name": "x", "annotations": annotations}, "spec": [1]});
        let list = json!({"items": [object(json!({"own": "1"})), {"metadata": {}}, {"spec": 1}]});
        let annotated = object(json!({"own": "1", well_known::CACHED_FROM: "a"}));
        let expected = json!([annotated, {"metadata": {"annotations": {well_known::CACHED_FROM: "a"}}}, {"spec": 1}]);
        assert_eq!(merge_values([list, json!({})], false).await["items"], expected);

        let rows = |first: &Value, cells| json!([{"cells": cells, "object": first}, {"cells": cells, "object": null}]);
        let table =
            json!({"columnDefinitions": [{"name": "Name"}], "rows": rows(&object(json!({"own": "1"})), json!(["x"]))});
        assert_eq!(merge_values([table, json!({})], false).await["rows"], rows(&annotated, json!(["x", "a"])));
    }

    #[tokio::test]
    async fn cluster_annotation_from_member_is_overwritten() {
        let object = json!({"kind": "Pod", "items": 1, "metadata": {"annotations": {well_known::CACHED_FROM: "a"}}});
        assert_eq!(
            merge_values([object.clone(), object], true).await["items"][1]["metadata"]["annotations"]
                [well_known::CACHED_FROM],
            "b"
        );
    }
}
