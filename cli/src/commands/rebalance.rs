//! `regatta rebalance`: reschedules workloads, and prints the changes to their placement.

use crate::{
    binding_watch::BindingWatch, hub_options::HubOptions, poll, resource_args::parse_object_argument,
    volume_claims::list_volume_claims,
};
use anyhow::{Context, bail};
use clap::Args;
use multicluster::{discovery::DiscoveryCache, rest::ApiType};
use regatta_crds::{
    binding::{Binding, TargetCluster},
    condition::{self, ConditionStatus, join_truncated},
    rebalancer::{Workload, WorkloadRebalancer},
};
use regatta_propagation::{member_object::data_retention::describe_data_left_behind, object_key::ObjectKey};
use serde_json::json;
use std::{collections::BTreeMap, sync::Arc, time::Duration};

/// Keeps the status of a WorkloadRebalancer far below the hub's object size limit.
const MAX_WORKLOADS_PER_REBALANCER: usize = 1000;

#[derive(Args)]
pub struct RebalanceOptions {
    /// Templates such as deployment/web
    #[arg(value_name = "TYPE/NAME", required_unless_present_any = ["all", "all_namespaces"], conflicts_with_all = ["all", "all_namespaces"])]
    objects: Vec<String>,
    /// Rebalance every template in the namespace with divided replicas, spread constraints or cluster affinity groups
    #[arg(long)]
    all: bool,
    /// Like --all, in all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// The namespace of the templates [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Timeout for rescheduling. Moving the replicas takes longer; use `regatta wait` for that
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    hub: HubOptions,
}

fn is_rebalanceable(binding: &Binding) -> bool {
    let selects_subset =
        binding.spec.placement.as_ref().is_some_and(|placement| {
            !placement.spread_constraints.is_empty() || !placement.cluster_affinities.is_empty()
        });
    selects_subset || binding.spec.get_divided_replicas().is_some()
}

fn format_targets(binding: &Binding) -> String {
    let format_target = |target: &TargetCluster| {
        target.replicas.map_or_else(|| target.name.clone(), |count| format!("{}={count}", target.name))
    };
    join_truncated(binding.spec.clusters.iter().map(format_target), " ")
}

/// Returns the clusters that lose their member object or some of their replicas.
fn list_reduced_clusters<'a>(old: &'a Binding, new: &Binding) -> Vec<&'a str> {
    let retains_replicas = |previous: &TargetCluster| {
        new.spec.clusters.iter().any(|target| target.name == previous.name && target.replicas >= previous.replicas)
    };
    old.spec
        .clusters
        .iter()
        .filter(|previous| !retains_replicas(previous))
        .map(|previous| previous.name.as_str())
        .collect()
}

pub async fn run(options: &RebalanceOptions) -> anyhow::Result<()> {
    let hub = options.hub.connect().await?;
    let discovery = DiscoveryCache::default().fetch_updated(&hub).await.context("cannot reach the hub")?;
    let namespace = options.namespace.clone().unwrap_or_else(|| hub.client().default_namespace().to_owned());
    let named_templates = options
        .objects
        .iter()
        .map(|argument| parse_object_argument(&discovery, argument, &namespace))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let namespaces: std::collections::BTreeSet<_> =
        named_templates.iter().map(|key| &key.namespace).chain(options.all.then_some(&namespace)).collect();
    let bindings = BindingWatch::watch_namespaces(&hub, (!options.all_namespaces).then_some(namespaces));
    let list_bindings_by_template = async || {
        let mut bindings_by_template = BTreeMap::new();
        for binding in bindings.list().await? {
            bindings_by_template.insert(ObjectKey::from_binding(&binding), binding);
        }
        anyhow::Ok(bindings_by_template)
    };
    let mut before = list_bindings_by_template().await?;
    if let Some(unbound) =
        named_templates.iter().find(|key| before.get(key).is_none_or(|binding| binding.spec.placement.is_none()))
    {
        bail!("{unbound} is not placed by any policy");
    }
    before.retain(
        |key, binding| {
            if named_templates.is_empty() { is_rebalanceable(binding) } else { named_templates.contains(key) }
        },
    );

    let build_workload = |(key, binding): (&ObjectKey, &Arc<Binding>)| Workload {
        api_version: binding.spec.resource.api_version.clone(),
        kind: key.kind.kind.clone(),
        namespace: key.namespace.clone(),
        name: key.name.clone(),
    };
    let api = ApiType::of::<WorkloadRebalancer>();
    let mut requested_at = None;
    for workloads in before.iter().map(build_workload).collect::<Vec<_>>().chunks(MAX_WORKLOADS_PER_REBALANCER) {
        let spec = json!({"workloads": workloads, "ttlSecondsAfterFinished": 600});
        let rebalancer = json!({"apiVersion": api.api_version(), "kind": api.kind, "metadata": {"generateName": "rebalance-"}, "spec": spec});
        let created: WorkloadRebalancer =
            multicluster::rest::parse_response(&hub.create(&api.collection_path(""), &rebalancer).await?)?;
        requested_at = requested_at.or(created.metadata.creation_timestamp);
    }
    let is_rescheduled = |binding: &Arc<Binding>| {
        binding.spec.reschedule_triggered_at >= requested_at
            && binding.status.scheduler_observed_generation == binding.metadata.generation
    };
    let check_rescheduled = async || {
        let current = list_bindings_by_template().await?;
        let is_done = before.keys().all(|key| current.get(key).is_none_or(is_rescheduled));
        Ok(is_done.then_some(current))
    };
    let after = poll::wait_until(options.timeout, check_rescheduled)
        .await?
        .context("the scheduler has not processed all of them yet; `kubectl get resourcebindings` shows its results")?;
    let has_moved = |(key, old): &(&ObjectKey, &Arc<Binding>)| {
        after.get(key).is_some_and(|new| new.spec.clusters != old.spec.clusters)
    };
    let moved: Vec<_> = before.iter().filter(has_moved).map(|(_, binding)| binding).collect();
    let volume_claims = list_volume_claims(&options.hub, &moved).await?;
    let mut failures = Vec::new();
    for (key, old, new) in before.iter().filter_map(|(key, old)| Some((key, old, after.get(key)?))) {
        match condition::find_by_type(&new.status.conditions, condition::SCHEDULED)
            .filter(|scheduled| scheduled.status != ConditionStatus::True)
        {
            Some(unscheduled) => failures.push(format!("{key}: {}", unscheduled.message)),
            None if old.spec.clusters == new.spec.clusters => println!("{key}: {} (unchanged)", format_targets(old)),
            None => {
                println!("{key}: {} -> {}", format_targets(old), format_targets(new));
                let source_clusters = list_reduced_clusters(old, new);
                if let Some(warning) =
                    volume_claims.get(key).and_then(|claims| describe_data_left_behind(claims, &source_clusters))
                {
                    println!("  where it moves, {warning}");
                }
            }
        }
    }
    if before.is_empty() {
        println!("nothing there is divided, spread or has groups of clusters");
    }
    if failures.is_empty() { Ok(()) } else { bail!("not rebalanced:\n  {}", join_truncated(failures, "\n  ")) }
}
