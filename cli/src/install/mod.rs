//! Installation of a hub on a kube-apiserver, and the commands that the Helm chart runs.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `manifests` | builds Regatta's API objects |
//! | `webhook_policy` | builds the admission policy that suspends new webhooks |
//! | `preflight` | checks whether a cluster can be a hub |
//! | `init` | `regatta init`: applies the API objects, and verifies that they work |
//! | `secrets`, `renew_certificates` | generate and renew the keys and certificates of a Helm release |
//! | `admin_kubeconfig` | builds the admin kubeconfig for a Helm release |

pub mod admin_kubeconfig;
pub mod init;
pub mod manifests;
pub mod preflight;
pub mod renew_certificates;
mod secrets;
pub mod webhook_policy;
