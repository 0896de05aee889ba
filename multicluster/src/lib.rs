//! Write one Kubernetes controller, and run it across a changing fleet of clusters.
//!
//! A [`Provider`] finds clusters, a [`Manager`] connects to them, and a [`Controller`] calls your reconciler for the
//! objects of each. Every cluster has its own client, caches and queue, so a slow one delays no other.
//!
//! ```
//! use multicluster::{Controller, Fake, Next, Request, k8s_openapi::api::core::v1::ConfigMap, kube};
//! use serde_json::json;
//!
//! async fn label(request: Request<ConfigMap>) -> kube::Result<Next> {
//!     if request.object.is_some() {
//!         let patch = json!({"metadata": {"labels": {"cluster": request.cluster.name()}}});
//!         request.api().patch(&request.name.name, &Default::default(), &kube::api::Patch::Merge(patch)).await?;
//!     }
//!     Ok(Next::Done)
//! }
//!
//! # #[tokio::main] async fn main() {
//! // A real program has `Manager::builder().provider(..).build()` here, and ends with `manager.run(..)`.
//! let fake = Fake::new();
//! Controller::for_kind::<ConfigMap>().start(fake.manager(), label);
//! fake.seed::<ConfigMap>("paris", json!({"metadata": {"namespace": "default", "name": "settings"}}));
//! let get_label = || fake.get::<ConfigMap>("paris", "default/settings")["metadata"]["labels"]["cluster"].clone();
//! fake.wait_until(|| get_label() == "paris").await;
//! # }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | discover clusters | [`provider`] |
//! | run tasks, probes, webhooks and leader election; handle added and removed clusters | [`Manager`] |
//! | read, write and record Events in one cluster | [`Cluster`] |
//! | distribute an object to every cluster | [`federator`] |
//! | store objects in memory only | [`Builder::view`] |
//! | test a reconciler | [`Fake`] |
//! | identify a cluster, or a CRD's schema | [`identity`], [`schema`] |
//!
//! These are built on modules that can also be used on their own:
//!
//! | Module | Purpose |
//! |---|---|
//! | [`kubeconfig`], [`exec_credentials`] | convert stored, untrusted credentials into a client configuration |
//! | [`client`] | a client with request timeouts and leader fencing |
//! | [`egress`] | restricts every client of a process to loopback and listed hosts |
//! | [`rest`], [`error`] | requests for objects of any kind; error classification and formatting |
//! | [`discovery`] | API discovery |
//! | [`connection`], [`cache`] | a replaceable connection, and compact informer caches over it |
//! | [`queue`], [`concurrency_limit`] | keyed work queues and adaptive concurrency |
//! | [`events`], [`leader_election`], [`lease_history`] | Events, leader election, and restore detection |
//! | [`server`], [`view`] | the server side of the Kubernetes API |
//! | [`process`] | logging and shutdown signals |
//! | [`panics`] | panic recovery, and detection of fatal panics |
#![warn(missing_docs)]

pub mod cache;
pub mod client;
mod cluster;
mod cluster_registry;
pub mod concurrency_limit;
pub mod connection;
mod connection_pool;
mod controller;
pub mod discovery;
pub mod egress;
pub mod error;
pub mod events;
pub mod exec_credentials;
mod fake;
pub mod federator;
pub mod identity;
pub mod kubeconfig;
pub mod leader_election;
pub mod lease_history;
mod manager;
pub mod panics;
pub mod process;
pub mod provider;
pub mod queue;
pub mod reconciler;
mod reload;
pub mod rest;
pub mod schema;
pub mod server;
mod store;
pub mod subscribers;
pub mod view;

pub use cache::Source;
pub use cluster::Cluster;
pub use cluster_registry::ClusterEvent;
pub use controller::{Clusters, Controller, Request};
pub use fake::Fake;
pub use k8s_openapi;
pub use kube;
pub use manager::{Builder, Handle, Manager, Probe, Role};
pub use provider::Provider;
pub use queue::Next;
pub use rest::ObjectName;
pub use store::Cached;

/// Labels or annotations.
pub type Labels = std::collections::BTreeMap<String, String>;

/// A kind that is known at compile time: one of k8s-openapi's, or one that derives `kube::CustomResource`.
pub trait Kind: kube::Resource<DynamicType = (), Scope: 'static> + Object {}
impl<K: kube::Resource<DynamicType = (), Scope: 'static> + Object> Kind for K {}

/// A type that a watched object can be deserialized into: a [`Kind`], a `kube::core::DynamicObject`, a JSON value, or a
/// struct with a subset of the fields.
pub trait Object: serde::de::DeserializeOwned + Send + Sync + 'static {}
impl<K: serde::de::DeserializeOwned + Send + Sync + 'static> Object for K {}
