//! `regatta taint`, `cordon` and `uncordon`.

use crate::hub_options::HubOptions;
use anyhow::{Context, bail, ensure};
use clap::Args;
use multicluster::{
    error::ignore_status_codes,
    rest::{RestClient, build_path, parse_response},
};
use regatta_crds::{
    cluster::Cluster,
    taint::{Taint, TaintEffect},
    well_known,
};
use serde_json::json;

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct ClusterOptions {
    /// The cluster's name on the hub
    pub name: String,
    /// Validate the change on the hub without persisting it
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub hub: HubOptions,
}

#[derive(Args)]
pub struct TaintOptions {
    #[command(flatten)]
    cluster: ClusterOptions,
    /// KEY=VALUE:EFFECT or KEY:EFFECT to add one; KEY:EFFECT- or KEY- to remove. EFFECT is NoSchedule or NoExecute
    #[arg(value_name = "TAINT", required = true)]
    changes: Vec<String>,
    /// Allow changing the value of an existing taint
    #[arg(long)]
    overwrite: bool,
}

pub fn build_taint(key: &str, effect: TaintEffect) -> Taint {
    Taint { key: key.into(), value: None, effect, time_added: None }
}

impl ClusterOptions {
    /// Applies `edit` to the cluster's taints, retrying on a conflict. Returns the cluster, and whether it changed.
    pub async fn edit_taints(
        &self,
        hub: &RestClient,
        name: &str,
        edit: impl Fn(&mut Vec<Taint>) -> anyhow::Result<()>,
    ) -> anyhow::Result<(Cluster, bool)> {
        let path = build_path::<Cluster>("", name);
        for _ in 0..10 {
            let cluster: Cluster = hub.get_opt(&path).await?.with_context(|| format!("there is no cluster {name}"))?;
            let mut taints = cluster.spec.taints.clone();
            edit(&mut taints)?;
            if taints == cluster.spec.taints {
                return Ok((cluster, false));
            }
            let taints = (!taints.is_empty()).then_some(taints);
            let patch =
                json!({"metadata": {"resourceVersion": cluster.metadata.resource_version}, "spec": {"taints": taints}});
            let query = if self.dry_run { "?dryRun=All" } else { "" };
            let result = hub.patch(&format!("{path}{query}"), &patch).await;
            if let Some(response) = ignore_status_codes(result, &[409])? {
                return Ok((parse_response(&response)?, true));
            }
        }
        bail!("cluster {name} is being modified concurrently; retry")
    }

    async fn edit_and_report(
        &self,
        name: &str,
        outcome: &str,
        edit: impl Fn(&mut Vec<Taint>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (_, has_changed) = self.edit_taints(&self.hub.connect().await?, name, edit).await?;
        println!(
            "cluster/{name} {}{outcome}{}",
            if has_changed { "" } else { "already " },
            if self.dry_run { " (dry run)" } else { "" }
        );
        Ok(())
    }
}

pub fn ensure_taint(taints: &mut Vec<Taint>, taint: Taint) {
    if !taints.iter().any(|other| other.has_same_key_and_effect(&taint)) {
        taints.push(taint);
    }
}

pub async fn run_cordon(options: &ClusterOptions) -> anyhow::Result<()> {
    let edit = |taints: &mut Vec<Taint>| {
        ensure_taint(taints, build_taint(well_known::CORDON_TAINT, TaintEffect::NoSchedule));
        Ok(())
    };
    options.edit_and_report(&options.name, "cordoned", edit).await
}

pub async fn run_uncordon(options: &ClusterOptions) -> anyhow::Result<()> {
    let edit = |taints: &mut Vec<Taint>| {
        taints.retain(|taint| ![well_known::CORDON_TAINT, well_known::DRAIN_TAINT].contains(&taint.key.as_str()));
        Ok(())
    };
    options.edit_and_report(&options.name, "uncordoned", edit).await
}

fn apply_taint_change(change: &str, overwrite: bool, taints: &mut Vec<Taint>) -> anyhow::Result<()> {
    let (taint_spec, is_removal) = match change.strip_suffix('-') {
        Some(taint_spec) => (taint_spec, true),
        None => (change, false),
    };
    let (key_value, effect) = match taint_spec.split_once(':') {
        Some((key_value, effect)) => (key_value, Some(effect)),
        None => (taint_spec, None),
    };
    let (key, value) = match key_value.split_once('=') {
        Some((key, "")) => (key, None),
        Some((key, value)) => (key, Some(value.to_owned())),
        None => (key_value, None),
    };
    let parse_effect = |name: &str| {
        [TaintEffect::NoSchedule, TaintEffect::NoExecute].into_iter().find(|effect| effect.as_str() == name)
    };
    let effect = effect
        .map(|name| parse_effect(name).with_context(|| format!("{change}: the effect must be NoSchedule or NoExecute")))
        .transpose()?;
    if is_removal {
        let removed_count = taints
            .extract_if(.., |taint| taint.key == key && effect.is_none_or(|effect| effect == taint.effect))
            .count();
        ensure!(removed_count > 0, "the cluster has no taint {taint_spec}");
        return Ok(());
    }
    let new = Taint {
        value,
        ..build_taint(key, effect.with_context(|| format!("{change}: write KEY=VALUE:EFFECT, or KEY- to remove"))?)
    };
    match taints.iter_mut().find(|existing| existing.has_same_key_and_effect(&new)) {
        Some(existing) if existing.value != new.value && !overwrite => {
            bail!("the cluster already has the taint {existing}; --overwrite changes it")
        }
        Some(existing) => existing.value = new.value,
        None => taints.push(new),
    }
    Ok(())
}

pub async fn run_taint(options: &TaintOptions) -> anyhow::Result<()> {
    // As with karmadactl, the name may follow the resource type.
    let (name, changes) = match (options.cluster.name.as_str(), &options.changes[..]) {
        ("cluster" | "clusters", [name, changes @ ..])
            if !changes.is_empty() && !name.contains(':') && !name.ends_with('-') =>
        {
            (name.as_str(), changes)
        }
        (name, changes) => (
            name.split_once('/').filter(|(kind, _)| kind.starts_with("cluster")).map_or(name, |(_, name)| name),
            changes,
        ),
    };
    let outcome = if changes.iter().all(|change| change.ends_with('-')) { "untainted" } else { "tainted" };
    options
        .cluster
        .edit_and_report(name, outcome, |taints| {
            changes.iter().try_for_each(|change| apply_taint_change(change, options.overwrite, taints))
        })
        .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn apply_taint_change_follows_kubectl_syntax() {
        for (change, overwrite, expected) in [
            ("b:NoExecute", false, Some("a=1:NoSchedule b:NoExecute")),
            ("a=1:NoSchedule", false, Some("a=1:NoSchedule")),
            ("a=2:NoSchedule", false, None),
            ("a=2:NoSchedule", true, Some("a=2:NoSchedule")),
            ("a-", false, Some("")),
            ("a=1:NoSchedule-", false, Some("")),
            ("a:NoExecute-", false, None),
            ("b=1", false, None),
            ("b:noexecute", false, None),
        ] {
            let mut taints = vec![Taint { value: Some("1".into()), ..build_taint("a", TaintEffect::NoSchedule) }];
            let result = apply_taint_change(change, overwrite, &mut taints)
                .ok()
                .map(|()| taints.iter().map(Taint::to_string).collect::<Vec<_>>().join(" "));
            assert_eq!(result.as_deref(), expected, "{change}");
        }
    }
}
