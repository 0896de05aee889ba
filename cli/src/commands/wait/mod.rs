//! `regatta wait`: blocks until the current version of each object meets a condition in all its clusters.

mod progress;
mod targets;

pub use targets::parse_template;

use crate::{hub_options::HubOptions, manifests::FileOptions};
use anyhow::bail;
use clap::{Args, ValueEnum};
use futures::{StreamExt, TryStreamExt, stream};
use multicluster::{discovery::DiscoveryCache, rest::RestClient};
use progress::{ProgressChecker, TargetState};
use regatta_crds::condition::join_truncated;
use regatta_propagation::object_key::ObjectKey;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// A failure that persists this long fails the wait. A shorter one may be an intermediate state of a `kubectl apply`.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct WaitOptions {
    /// Objects such as deployment/web. A policy, as pp/NAME or cpp/NAME, includes all objects that it selects
    #[arg(value_name = "TYPE/NAME", required_unless_present = "paths")]
    objects: Vec<String>,
    #[command(flatten)]
    files: FileOptions,
    /// The namespace for objects that do not specify one [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The condition to wait for
    #[arg(long = "for", value_name = "STATE", default_value = "ready")]
    wait_condition: WaitCondition,
    /// Timeout for the condition to be met
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    hub: HubOptions,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum WaitCondition {
    /// Healthy in every cluster; for a Job, complete
    Ready,
    /// Applied to every cluster
    Applied,
    /// Deleted from, or released in, every reachable cluster
    Delete,
}

pub async fn run(options: &WaitOptions) -> anyhow::Result<()> {
    let hub = options.hub.connect().await?;
    let (discovery, targets) = targets::resolve_targets(&hub, options).await?;
    let target_count = targets.len();
    wait_for_targets(hub, discovery, targets, options.wait_condition, options.timeout).await?;
    let state_name = match options.wait_condition {
        WaitCondition::Ready => "ready",
        WaitCondition::Applied => "applied",
        WaitCondition::Delete => "gone",
    };
    println!("{target_count} of {target_count} objects are {state_name} in all their clusters");
    Ok(())
}

pub async fn wait_for_targets(
    hub: RestClient,
    discovery: DiscoveryCache,
    mut pending: Vec<ObjectKey>,
    wait_condition: WaitCondition,
    timeout: Duration,
) -> anyhow::Result<()> {
    let start_time = Instant::now();
    let mut checker = ProgressChecker::new(hub, discovery, wait_condition, &pending).await;
    let target_count = pending.len();
    let mut stalled_since = None;
    loop {
        checker.refresh().await?;
        let states: Vec<TargetState> =
            stream::iter(&pending).map(|target| checker.get_state(target)).buffered(16).try_collect().await?;
        let mut pending_reasons = Vec::new();
        let mut stalled_reasons = Vec::new();
        for (target, state) in std::mem::take(&mut pending).into_iter().zip(states) {
            match state {
                TargetState::Done => continue,
                TargetState::Pending(reason) => pending_reasons.push(reason),
                TargetState::Stalled(reason) => stalled_reasons.push(reason),
            }
            pending.push(target);
        }
        if pending.is_empty() {
            return Ok(());
        }
        if stalled_reasons.is_empty() {
            stalled_since = None;
        } else if stalled_since.is_none() {
            stalled_since = Some(Instant::now());
        }
        if stalled_since.is_some_and(|since| since.elapsed() >= STALL_TIMEOUT) {
            bail!("propagation has failed:\n  {}", join_truncated(stalled_reasons, "\n  "));
        }
        if start_time.elapsed() >= timeout {
            let formatted_timeout = humantime::format_duration(timeout);
            let reasons = join_truncated(stalled_reasons.into_iter().chain(pending_reasons), "\n  ");
            bail!(
                "timed out after {formatted_timeout}, with {} of {target_count} objects left:\n  {reasons}",
                pending.len()
            );
        }
        sleep((start_time.elapsed() / 20).clamp(Duration::from_millis(20), Duration::from_millis(500))).await;
    }
}
