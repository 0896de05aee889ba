//! Records Kubernetes Events in the background. Events with the same object, reason and message are deduplicated into
//! one, whose timestamps are updated.

use crate::{
    error::{format_error, ignore_status_codes},
    queue::{Next, Priority, Queue},
    rest::{ApiType, RestClient, build_path},
};
use k8s_openapi::{
    api::core::v1::{Event as StoredEvent, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use parking_lot::Mutex;
use ring::digest;
use serde_json::json;
use std::{collections::VecDeque, time::Duration};
use tokio::{sync::Notify, time::sleep};

/// The maximum number of Normal Events that a rate-limited recorder buffers.
const MAX_BACKLOG: usize = 60;
/// The interval between two Normal Events of a rate-limited recorder.
const SEND_INTERVAL: Duration = Duration::from_millis(50);
/// New Events are dropped at this depth, which is reached only if the server rejects Events for a long time.
const MAX_QUEUE_DEPTH: usize = 50_000;

/// Builds an Event's `involvedObject`. For a typed object, kube's `object_ref` is equivalent.
pub fn build_object_reference(api: &ApiType, metadata: &ObjectMeta) -> ObjectReference {
    let ObjectMeta { namespace, name, uid, .. } = metadata;
    ObjectReference {
        api_version: Some(api.api_version()),
        kind: Some(api.kind.clone()),
        namespace: namespace.clone(),
        name: name.clone(),
        uid: uid.clone(),
        ..Default::default()
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Event {
    /// The API version, kind, namespace, name and UID.
    involved_object: [String; 5],
    is_warning: bool,
    reason: &'static str,
    message: String,
}

impl Event {
    fn new(reference: ObjectReference, is_warning: bool, reason: &'static str, message: &str) -> Self {
        let involved_object =
            [reference.api_version, reference.kind, reference.namespace, reference.name, reference.uid]
                .map(Option::unwrap_or_default);
        Self { involved_object, is_warning, reason, message: message[..message.floor_char_boundary(1000)].into() }
    }
}

/// Enqueues Events without blocking. A Warning Event is retried until it is stored; a Normal Event is sent once.
///
/// ```
/// # use multicluster::{Fake, k8s_openapi::api::core::v1::{Event, Pod}, kube::Resource};
/// # #[tokio::main] async fn main() {
/// # let fake = Fake::new();
/// # let cluster = fake.cluster("a");
/// # let pod = serde_json::from_str::<Pod>(r#"{"metadata": {"name": "web"}}"#).unwrap();
/// cluster.events().warning(pod.object_ref(&()), "TooLarge", "it fits no node");
/// # fake.wait_until(|| fake.list_event_reasons("a") == ["TooLarge"]).await;
/// # }
/// ```
#[derive(Default)]
pub struct Recorder {
    queue: Queue<Event>,
    is_rate_limited: bool,
    backlog: Mutex<VecDeque<Event>>,
    backlog_notify: Notify,
}

impl Recorder {
    /// Creates a recorder that sends at most 20 Normal Events per second and buffers only the newest 60, so most of a
    /// burst is dropped.
    pub fn rate_limited() -> Self {
        Self { is_rate_limited: true, ..Self::default() }
    }

    /// Records a Warning Event. `reason` is in UpperCamelCase.
    pub fn warning(&self, involved_object: ObjectReference, reason: &'static str, message: &str) {
        self.enqueue_event(Event::new(involved_object, true, reason, message));
    }

    /// Records a Normal Event. `reason` is in UpperCamelCase.
    pub fn normal(&self, involved_object: ObjectReference, reason: &'static str, message: &str) {
        if !self.is_rate_limited {
            return self.normal_unthrottled(involved_object, reason, message);
        }
        let mut backlog = self.backlog.lock();
        backlog.push_back(Event::new(involved_object, false, reason, message));
        if backlog.len() > MAX_BACKLOG {
            backlog.pop_front();
        }
        self.backlog_notify.notify_one();
    }

    /// Like [`Self::normal`], but bypasses the rate limit. Use it for rare Events.
    pub fn normal_unthrottled(&self, involved_object: ObjectReference, reason: &'static str, message: &str) {
        self.enqueue_event(Event::new(involved_object, false, reason, message));
    }

    fn enqueue_event(&self, event: Event) {
        if self.queue.depth() < MAX_QUEUE_DEPTH {
            let priority = if event.is_warning { Priority::High } else { Priority::Low };
            self.queue.add(event, priority);
        }
    }

    /// Returns the number of unsent Events.
    pub fn depth(&self) -> usize {
        self.backlog.lock().len() + self.queue.depth()
    }

    async fn drain_backlog(&self) {
        loop {
            let next = self.backlog.lock().pop_front();
            match next {
                Some(event) => {
                    self.enqueue_event(event);
                    sleep(SEND_INTERVAL).await;
                }
                None => self.backlog_notify.notified().await,
            }
        }
    }

    /// Sends Events to `server` with `component` as their source, until the future is dropped.
    pub async fn run(&self, server: &RestClient, component: &str) {
        let handle = |event: Event, _| {
            let server = server.clone();
            let component = component.to_owned();
            async move {
                let result = send_event(&server, &component, &event)
                    .await
                    .inspect_err(|error| tracing::warn!(cause = format_error(error), "cannot record an Event"));
                if result.is_err() && event.is_warning { Next::Retry } else { Next::Done }
            }
        };
        tokio::join!(self.queue.run(|| 2, handle), self.drain_backlog());
    }
}

async fn send_event(
    server: &RestClient,
    component: &str,
    Event { involved_object, is_warning, reason, message }: &Event,
) -> kube::Result<()> {
    let [api_version, kind, namespace, name, uid] = involved_object;
    // The name is derived from the content, so a repeated Event updates the stored one.
    let hash = digest::digest(&digest::SHA256, json!([involved_object, reason, message]).to_string().as_bytes());
    let name_prefix: String =
        name.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' }).take(200).collect();
    let event_name = format!("{name_prefix}-{}", hex::encode(&hash.as_ref()[..8])).trim_start_matches('-').to_owned();
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"name": event_name},
        "involvedObject": {"apiVersion": api_version, "kind": kind, "namespace": namespace, "name": name, "uid": uid},
        "type": if *is_warning { "Warning" } else { "Normal" }, "reason": reason, "message": message,
        "source": {"component": component},
        "count": 1, "firstTimestamp": Time(Timestamp::now()), "lastTimestamp": Time(Timestamp::now()),
    });
    let path = build_path::<StoredEvent>(if namespace.is_empty() { "default" } else { namespace }, &event_name);
    // A deleted or terminating namespace rejects Events.
    ignore_status_codes(server.apply(&path, component, &event).await, &[403, 404, 422]).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_rate_limited_recorder_drops_normal_events_in_a_burst_but_no_warnings() {
        let recorder = Recorder::rate_limited();
        for number in 0..1000 {
            recorder.normal(ObjectReference::default(), "Done", &number.to_string());
            recorder.warning(ObjectReference::default(), "Failed", &(number % 100).to_string());
        }
        assert_eq!((recorder.depth(), recorder.backlog.lock()[0].message.as_str()), (160, "940"));
        tokio::time::timeout(Duration::from_millis(990), recorder.drain_backlog()).await.unwrap_err();
        recorder.normal_unthrottled(ObjectReference::default(), "Rare", "");
        assert_eq!(recorder.queue.depth(), 121);
    }
}
