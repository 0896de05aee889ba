//! Connects to the member clusters of a Regatta hub.
//!
//! | Item | Purpose |
//! |---|---|
//! | [`Members`] | a provider of the hub's Clusters, for custom controllers |
//! | [`ClusterRegistry`], [`clusters`] | the hub's Clusters, each with its connection configuration and its state in this process |
//! | [`impersonation`] | the role that lets the hub impersonate its users in a member |
//! | [`Proxy`] | a member's proxy, with its address in the Cluster and its credentials in the Secret |
//! | [`service_account`] | the hub's ServiceAccounts in a member |
//! | [`probe`] | checks a member's health and cluster ID |
//! | [`contents`] | what deleting a Namespace or CRD in a member would also delete |
//! | [`expiry`] | the expiry times of a credential |

pub mod clusters;
pub mod contents;
mod credentials;
pub mod expiry;
pub mod impersonation;
pub mod probe;
mod provider;
mod proxy;
mod registry;
pub mod service_account;

pub use credentials::{Credential, CredentialError};
pub use provider::Members;
pub use proxy::Proxy;
pub use registry::ClusterRegistry;
