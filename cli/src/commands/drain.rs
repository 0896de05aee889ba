//! `regatta drain`: cordons a cluster, taints it to evict its templates, and prints the progress.

use super::taint::{ClusterOptions, build_taint, ensure_taint};
use crate::{binding_watch::BindingWatch, volume_claims::list_volume_claims};
use anyhow::bail;
use clap::Args;
use regatta_crds::{
    binding::Binding,
    condition::{self, ConditionStatus, join_truncated},
    taint::{Taint, TaintEffect},
    well_known,
};
use regatta_propagation::{member_object::data_retention, object_key::ObjectKey, policy::claim::ClaimMetadata};
use regatta_scheduler::eviction::is_eviction_exempt;
use std::{collections::BTreeSet, time::Duration};
use tokio::time::{Instant, sleep};

/// The drain fails once every remaining template has been blocked for this long.
const BLOCKED_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct DrainOptions {
    #[command(flatten)]
    cluster: ClusterOptions,
    /// Timeout for the eviction. The cluster stays drained after a timeout too, until `regatta uncordon`
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

/// Returns the reason why `binding` is exempt from eviction from `cluster`, if it is.
fn find_exemption_reason(binding: &Binding, cluster: &str, taint: &Taint) -> Option<&'static str> {
    let spec = &binding.spec;
    let mut tolerations = spec
        .placement
        .iter()
        .flat_map(|placement| &placement.cluster_tolerations)
        .filter(|toleration| toleration.tolerates(taint))
        .peekable();
    let has_finished = |cluster: &str| {
        binding.status.get_cluster_status(cluster).is_some_and(|item| item.has_finished(&spec.resource))
    };
    // Once one partition of divided run-to-completion work has finished, no other may move to another cluster.
    let has_finished_partition =
        spec.get_divided_replicas().is_some() && spec.iter_recorded_clusters().any(has_finished);

    if let Some(entry) = spec.get_retained(cluster) {
        Some(entry.reason.get_description())
    } else if !spec.clusters.iter().any(|target| target.name == cluster) {
        None
    } else if is_eviction_exempt(&spec.resource.api_version, &spec.resource.kind) {
        Some("deleting it would destroy its contents")
    } else if tolerations.peek().is_some() && tolerations.all(|toleration| toleration.toleration_seconds.is_none()) {
        Some("its policy tolerates the taint")
    } else if has_finished(cluster) || has_finished_partition {
        Some("it has finished")
    } else {
        None
    }
}

/// Returns the reason why `binding` is still in `cluster`, and whether it is blocked until a user intervenes.
fn get_pending_reason(binding: &Binding, cluster: &str) -> (String, bool) {
    let find_condition = |type_| condition::find_by_type(&binding.status.conditions, type_);
    let unscheduled =
        find_condition(condition::SCHEDULED).filter(|scheduled| scheduled.status != ConditionStatus::True);
    let is_target = binding.spec.clusters.iter().any(|target| target.name == cluster);
    match unscheduled.filter(|_| is_target) {
        _ if is_target && ClaimMetadata::from_metadata(&binding.metadata).get_policy_ref().is_none() => {
            ("it is frozen, as no policy covers it".into(), true)
        }
        Some(unscheduled) => (unscheduled.message.clone(), true),
        None if is_target => ("it is not evicted yet".into(), false),
        None if binding.spec.is_required_in(cluster) => ("a workload there depends on it".into(), true),
        None => {
            let message = find_condition(condition::FULLY_APPLIED)
                .map_or("its removal is in progress", |applied| &applied.message);
            (message.into(), binding.status.still_used_in.iter().any(|name| name == cluster))
        }
    }
}

pub async fn run(DrainOptions { cluster: options, timeout }: &DrainOptions) -> anyhow::Result<()> {
    let name = &options.name;
    let hub = options.hub.connect().await?;
    let taint = build_taint(well_known::DRAIN_TAINT, TaintEffect::NoExecute);
    let bindings = BindingWatch::watch_namespaces(&hub, None::<[_; 0]>);
    let partition_bindings = async || {
        let mut cluster_bindings = bindings.list().await?;
        cluster_bindings.retain(|binding| binding.spec.is_recorded_cluster(name));
        let find_exemption = |binding: &Binding| find_exemption_reason(binding, name, &taint);
        let exempt_names: BTreeSet<_> = cluster_bindings
            .iter()
            .filter(|binding| find_exemption(binding).is_some())
            .map(|binding| (binding.metadata.namespace.clone(), binding.metadata.name.clone()))
            .collect();
        let find_reason = |binding: &Binding| {
            let mut dependents = binding
                .spec
                .required_by
                .iter()
                .filter(|dependent| dependent.clusters.iter().any(|target| target.name == *name));
            let has_exempt_dependent = dependents
                .any(|dependent| exempt_names.contains(&(dependent.namespace.clone(), Some(dependent.name.clone()))));
            find_exemption(binding).or(has_exempt_dependent.then_some("a workload that stays depends on it"))
        };
        let exempt: Vec<_> = cluster_bindings
            .iter()
            .filter_map(|binding| Some((ObjectKey::from_binding(binding), find_reason(binding)?)))
            .collect();
        cluster_bindings.retain(|binding| find_reason(binding).is_none());
        anyhow::Ok((cluster_bindings, exempt))
    };
    let (mut pending, exempt) = partition_bindings().await?;
    let volume_claims = list_volume_claims(&options.hub, &Vec::from_iter(&pending)).await?;
    let add_taints = |taints: &mut Vec<Taint>| {
        ensure_taint(taints, build_taint(well_known::CORDON_TAINT, TaintEffect::NoSchedule));
        ensure_taint(taints, taint.clone());
        Ok(())
    };
    let (cluster, _) = options.edit_taints(&hub, name, add_taints).await?;
    for (key, reason) in &exempt {
        if !key.kind.is_namespace() {
            println!("{key} stays: {reason}");
        }
    }
    for (key, claims) in &volume_claims {
        if let Some(warning) = data_retention::describe_data_left_behind(claims, &[name]) {
            println!("{key} leaves {name}; elsewhere {warning}");
        }
    }
    if options.dry_run {
        for binding in &pending {
            let key = ObjectKey::from_binding(binding);
            let is_retained = data_retention::holds_data(&key.kind) && !data_retention::has_opted_in(&binding.spec);
            println!("{key} would be {}", if is_retained { "retained" } else { "evicted" });
        }
        println!("cluster/{name} drained (dry run)");
        return Ok(());
    }
    let start_time = Instant::now();
    let total_count = pending.len();
    let mut last_unblocked_time = start_time;
    println!("cluster/{name} cordoned; evicting {total_count} objects");
    loop {
        let previous_keys: BTreeSet<_> = pending.iter().map(|binding| ObjectKey::from_binding(binding)).collect();
        let (remaining, exempt) = partition_bindings().await?;
        pending = remaining;
        // A cluster that is not Ready cannot confirm deletions, so it suffices that the workloads run elsewhere.
        pending.retain(|binding| {
            cluster.is_ready() || binding.spec.has_target(name) || binding.spec.get_eviction_task(name).is_some()
        });
        let current_keys: BTreeSet<_> = pending.iter().map(|binding| ObjectKey::from_binding(binding)).collect();
        for (count, key) in
            (total_count.saturating_sub(previous_keys.len()) + 1..).zip(previous_keys.difference(&current_keys))
        {
            match exempt.iter().find(|(exempt_key, _)| exempt_key == key) {
                Some((_, reason)) => println!("[{count}/{total_count}] {key} stays: {reason}"),
                None => println!("[{count}/{total_count}] {key} has left"),
            }
        }
        if pending.is_empty() {
            println!("cluster/{name} drained");
            return Ok(());
        }
        if !pending.iter().all(|binding| get_pending_reason(binding, name).1) {
            last_unblocked_time = Instant::now();
        }
        if last_unblocked_time.elapsed() >= BLOCKED_TIMEOUT || start_time.elapsed() >= *timeout {
            let reasons = pending.iter().map(|binding| {
                format!("{}: {}", ObjectKey::from_binding(binding), get_pending_reason(binding, name).0)
            });
            bail!(
                "{} objects are still in {name}, which stays tainted:\n  {}",
                pending.len(),
                join_truncated(reasons, "\n  ")
            );
        }
        sleep(Duration::from_millis(200)).await;
    }
}
