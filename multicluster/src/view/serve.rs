//! Serves get, list and watch requests from a [`View`].

use super::{Entry, Event, Id, View, decode_token, encode_token};
use crate::server::{
    request::{ApiRequest, RequestInfo},
    response::{self, StatusError},
};
use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use futures::{StreamExt, future::BoxFuture, stream};
use http::header;
use k8s_openapi::jiff::Timestamp;
use kube::core::{Selector, SelectorExt};
use serde_json::{Value, json};
use std::{convert::Infallible, ops::Bound, sync::Arc};

/// The response format of a view.
#[derive(Clone)]
pub struct ViewFormat {
    /// The objects' `apiVersion`.
    pub api_version: String,
    /// The objects' `kind`.
    pub kind: String,
    /// The Table columns between Name and Age, as `(title, JSON pointer)`.
    pub columns: &'static [(&'static str, &'static str)],
    /// Formats a view's version as a list's `resourceVersion`.
    pub format_version: fn(u64) -> String,
    /// The inverse of `format_version`.
    pub parse_version: fn(&str) -> Option<u64>,
    /// If true, a get request also returns a list.
    pub always_lists: bool,
}

impl ViewFormat {
    /// Creates a format with no custom columns and with decimal versions.
    pub fn new(api_version: String, kind: &str) -> Self {
        Self {
            api_version,
            kind: kind.into(),
            columns: &[],
            format_version: |version| version.to_string(),
            parse_version: |text| text.parse().ok(),
            always_lists: false,
        }
    }
}

/// Changes each object before it is sent to one caller. Selectors are matched against the unchanged object.
pub type Transform = Box<dyn Fn(Value) -> BoxFuture<'static, Value> + Send + Sync>;

/// The number of a list's objects that are transformed concurrently.
const TRANSFORM_CONCURRENCY: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Representation {
    FullObject,
    Metadata,
    Table { with_objects: bool },
}

struct ViewQuery {
    format: ViewFormat,
    representation: Representation,
    namespace: String,
    labels: Selector,
    /// The field selector's requirements, as `(JSON pointer, value, is_equal)`.
    fields: Vec<(String, String, bool)>,
    transform: Option<Transform>,
}

/// Formats the time since `since` like kubectl, but with a single unit.
fn format_age(since: Timestamp) -> String {
    match Timestamp::now().duration_since(since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..10_800 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

impl ViewQuery {
    fn new(
        api_request: &ApiRequest,
        info: &RequestInfo,
        format: ViewFormat,
        transform: Option<Transform>,
    ) -> Result<Self, StatusError> {
        let parse_requirement = |text: &str| {
            let (field, value) = text
                .split_once('=')
                .ok_or_else(|| StatusError::bad_request(format!("{text:?} is not a valid field requirement")))?;
            let pointer = format!("/{}", field.trim_end_matches('!').trim().replace('.', "/"));
            Ok((pointer, value.trim_start_matches('=').to_owned(), !field.ends_with('!')))
        };
        let name_requirement = (!info.name.is_empty()).then(|| Ok(("/metadata/name".into(), info.name.clone(), true)));
        let fields = api_request
            .get_parameter("fieldSelector")
            .split(',')
            .filter(|text| !text.is_empty())
            .map(parse_requirement)
            .chain(name_requirement);
        let representation = match api_request.get_accepted_json_types().split(',').next().unwrap_or_default() {
            media_type if media_type.contains("as=Table") => {
                Representation::Table { with_objects: api_request.get_parameter("includeObject") == "Object" }
            }
            media_type if media_type.contains("as=PartialObjectMetadata") => Representation::Metadata,
            _ => Representation::FullObject,
        };
        let labels = super::selector::parse_selector(api_request.get_parameter("labelSelector"))
            .map_err(StatusError::bad_request)?;
        Ok(Self {
            format,
            representation,
            namespace: info.namespace.clone(),
            labels,
            fields: fields.collect::<Result<_, StatusError>>()?,
            transform,
        })
    }

    fn matches_entry(&self, entry: &Entry) -> bool {
        let object = std::cell::LazyCell::new(|| entry.item.build_object(entry.version));
        let matches_field = |(pointer, expected, is_equal): &(String, String, bool)| {
            let has_expected_value = match pointer.as_str() {
                "/metadata/name" => entry.id.name == *expected,
                "/metadata/namespace" => entry.id.namespace == *expected,
                _ => match object.pointer(pointer) {
                    Some(actual) => actual.as_str().map_or_else(|| actual.to_string(), str::to_owned) == *expected,
                    None => expected.is_empty(),
                },
            };
            has_expected_value == *is_equal
        };
        (self.namespace.is_empty() || entry.id.namespace == self.namespace)
            && (self.labels.selects_all() || self.labels.matches(&entry.item.labels()))
            && self.fields.iter().all(matches_field)
    }

    /// Renders `entry` as a list item or a Table row.
    async fn render_item(&self, entry: &Entry, version: u64) -> Value {
        let mut object = entry.item.build_object(version);
        if let Some(transform) = &self.transform {
            object = transform(object).await;
        }
        let metadata =
            || json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": object["metadata"]});
        match self.representation {
            Representation::FullObject => object,
            Representation::Metadata => metadata(),
            Representation::Table { with_objects } => {
                let created = object["metadata"]["creationTimestamp"].as_str().and_then(|time| time.parse().ok());
                let age = created.map(format_age);
                let custom_cells =
                    self.format.columns.iter().map(|(_, pointer)| object.pointer(pointer).cloned().unwrap_or_default());
                let cells: Value = [json!(entry.id.name)].into_iter().chain(custom_cells).chain([json!(age)]).collect();
                json!({"cells": cells, "object": if with_objects { object } else { metadata() }})
            }
        }
    }

    /// Returns an empty list or Table, and the name of the field for its items.
    fn build_envelope(&self, version: u64) -> (Value, &'static str) {
        let metadata = json!({"resourceVersion": (self.format.format_version)(version)});
        let build_column = |name| {
            json!({
                "name": name,
                "type": "string",
                "format": if name == "Name" { "name" } else { "" },
                "description": "",
                "priority": 0,
            })
        };
        match self.representation {
            Representation::FullObject => {
                let kind = format!("{}List", self.format.kind);
                (json!({"apiVersion": self.format.api_version, "kind": kind, "metadata": metadata}), "items")
            }
            Representation::Metadata => (
                json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadataList", "metadata": metadata}),
                "items",
            ),
            Representation::Table { .. } => {
                let custom_names = self.format.columns.iter().map(|(name, _)| *name);
                let columns = ["Name"].into_iter().chain(custom_names).chain(["Age"]).map(build_column);
                let table = json!({
                    "apiVersion": "meta.k8s.io/v1",
                    "kind": "Table",
                    "metadata": metadata,
                    "columnDefinitions": columns.collect::<Value>(),
                });
                (table, "rows")
            }
        }
    }

    async fn render_object(&self, entry: &Entry, version: u64) -> Value {
        let item = self.render_item(entry, version).await;
        let (mut envelope, field) = self.build_envelope(version);
        if field != "rows" {
            return item;
        }
        envelope[field] = json!([item]);
        envelope
    }

    /// An object that starts to match the selectors is `ADDED`, and one that stops matching is `DELETED`.
    async fn render_event(&self, Event { version, old, new }: Event) -> Option<Value> {
        let (type_, entry) =
            match (old.filter(|old| self.matches_entry(old)), new.filter(|new| self.matches_entry(new))) {
                (None, new) => ("ADDED", new?),
                (Some(_), Some(new)) => ("MODIFIED", new),
                (Some(old), None) => ("DELETED", old),
            };
        Some(json!({"type": type_, "object": self.render_object(&entry, version).await}))
    }

    fn list_in_scope(&self, view: &View, after: Option<&Id>) -> (u64, Vec<Entry>) {
        let first = Id { namespace: self.namespace.clone(), ..Id::default() };
        view.list_range(after.map_or(Bound::Included(&first), Bound::Excluded), |id| {
            self.namespace.is_empty() || id.namespace == self.namespace
        })
    }

    /// Later pages read the view's current state but report the first page's version, so a watch from that version
    /// misses no event.
    fn serve_list(self, view: &View, api_request: &ApiRequest) -> Result<Response, StatusError> {
        let continuation: Option<(u64, Id)> = match api_request.get_parameter("continue") {
            "" => None,
            token => Some(
                decode_token(token)
                    .ok_or_else(|| StatusError::bad_request("continue is not a token of this server's"))?,
            ),
        };
        let (current_version, entries) = self.list_in_scope(view, continuation.as_ref().map(|(_, last)| last));
        let limit = api_request.get_parameter("limit").parse().ok().filter(|limit| *limit > 0).unwrap_or(usize::MAX);
        let version = continuation.map_or(current_version, |(version, _)| version);
        let mut selected = entries.into_iter().filter(|entry| self.matches_entry(entry));
        let page: Vec<_> = selected.by_ref().take(limit).collect();
        let (mut envelope, field) = self.build_envelope(version);
        if let Some(last) = page.last()
            && selected.next().is_some()
        {
            envelope["metadata"]["continue"] = encode_token(&(version, &last.id)).into();
        }
        let mut head = envelope.to_string();
        // Remove the closing brace, so that the items can be streamed after the envelope's fields.
        head.pop();
        let query = Arc::new(self);
        let items =
            stream::iter(page).enumerate().map(move |(index, entry)| {
                let query = query.clone();
                async move {
                    format!("{}{}", if index == 0 { "" } else { "," }, query.render_item(&entry, entry.version).await)
                }
            });
        let parts = stream::iter([format!("{head},\"{field}\":[")])
            .chain(items.buffered(TRANSFORM_CONCURRENCY))
            .chain(stream::iter(["]}\n".to_owned()]));
        let chunks = parts.chunks(32).map(|chunk| Ok::<_, Infallible>(chunk.concat()));
        Ok(([(header::CONTENT_TYPE, "application/json")], Body::from_stream(chunks)).into_response())
    }

    /// The watch ends when its view is dropped.
    fn serve_watch(self, view: &Arc<View>, api_request: &ApiRequest) -> Result<Response, StatusError> {
        let sends_initial = api_request.has_flag("sendInitialEvents");
        let (version, initial) = match api_request.get_parameter("resourceVersion") {
            requested_version if sends_initial || matches!(requested_version, "" | "0") => {
                self.list_in_scope(view, None)
            }
            requested_version => {
                ((self.format.parse_version)(requested_version).ok_or_else(StatusError::expired)?, Vec::new())
            }
        };
        let metadata = json!({
            "resourceVersion": (self.format.format_version)(version),
            "annotations": {"k8s.io/initial-events-end": "true"},
        });
        let bookmark = json!({
            "type": "BOOKMARK",
            "object": {"apiVersion": self.format.api_version, "kind": self.format.kind, "metadata": metadata},
        });
        let query = Arc::new(self);
        let changes = view.version.subscribe();
        let view = Arc::downgrade(view);
        let to_watch_events = move |events: Vec<Event>| {
            let query = query.clone();
            stream::iter(events).filter_map(move |event| {
                let query = query.clone();
                async move { query.render_event(event).await }
            })
        };
        let initial = to_watch_events(
            initial.into_iter().map(|entry| Event { version: entry.version, old: None, new: Some(entry) }).collect(),
        );
        let batches = stream::unfold(Some((version, changes)), move |state| {
            let view = view.clone();
            async move {
                let (last_version, mut changes) = state?;
                changes.wait_for(|version| *version != last_version).await.ok()?;
                let events = view.upgrade()?.get_events_after(last_version);
                let next = events.as_ref().and_then(|events| Some((events.last()?.version, changes)));
                Some((events, next))
            }
        });
        let updates = batches.flat_map(move |events| match events {
            Some(events) => to_watch_events(events).left_stream(),
            None => {
                stream::iter([json!({"type": "ERROR", "object": StatusError::expired().to_status()})]).right_stream()
            }
        });
        Ok(response::build_watch_response(
            initial.chain(stream::iter(sends_initial.then_some(bookmark))).chain(updates),
            api_request.get_watch_timeout(),
        ))
    }
}

/// Serves a get, list or watch request with whole objects, metadata or a Table, according to the `Accept` header.
pub fn serve_view(
    view: &Arc<View>,
    api_request: &ApiRequest,
    info: &RequestInfo,
    format: ViewFormat,
) -> Result<Response, StatusError> {
    serve_request(view, api_request, info, ViewQuery::new(api_request, info, format, None)?)
}

/// As [`serve_view`], with `transform` applied to every object in the response.
pub fn serve_transformed(
    view: &Arc<View>,
    api_request: &ApiRequest,
    info: &RequestInfo,
    format: ViewFormat,
    transform: Transform,
) -> Result<Response, StatusError> {
    serve_request(view, api_request, info, ViewQuery::new(api_request, info, format, Some(transform))?)
}

fn serve_request(
    view: &Arc<View>,
    api_request: &ApiRequest,
    info: &RequestInfo,
    query: ViewQuery,
) -> Result<Response, StatusError> {
    match api_request.get_verb(info) {
        "watch" => query.serve_watch(view, api_request),
        "get" if !query.format.always_lists => match &view.get_by_name(&info.namespace, &info.name)[..] {
            [] => Err(info.not_found_error()),
            [entry] => {
                let entry = entry.clone();
                let body =
                    async move { Ok::<_, Infallible>(query.render_object(&entry, entry.version).await.to_string()) };
                Ok(([(header::CONTENT_TYPE, "application/json")], Body::from_stream(stream::once(body)))
                    .into_response())
            }
            entries => Err(StatusError::ambiguous(info, entries.iter().map(|entry| &entry.id.cluster))),
        },
        "get" | "list" => query.serve_list(view, api_request),
        _ => Err(StatusError::method_not_allowed("this is a read-only view")),
    }
}
