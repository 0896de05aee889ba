//! One module for each subcommand. `init` is in [`crate::install`], and `up` and `down` are in [`crate::sandbox`].

pub mod apply;
pub mod diff;
pub mod doctor;
pub mod drain;
pub mod explain;
pub mod interpret;
pub mod join;
pub mod kubeconfig;
pub mod kubectl_proxy;
pub mod migrate;
pub mod plan;
pub mod promote;
pub mod prune;
pub mod rebalance;
pub mod resume;
pub mod rollout;
pub mod rotate;
pub mod schema;
pub mod status;
pub mod taint;
pub mod ui;
pub mod unjoin;
pub mod wait;
