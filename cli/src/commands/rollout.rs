//! `regatta rollout`: watches and controls a staged rollout through the binding's `spec.rollout`.

use super::wait::parse_template;
use crate::{
    hub_options::HubOptions,
    output::{self, FAILURE, Format, PLAIN, SUCCESS, StyledOutput, WARNING, plain_cell},
    poll,
    resource_args::{get_preferred_api, parse_object_argument},
    snapshot_loader::SnapshotLoader,
};
use anyhow::{Context, ensure};
use clap::{ArgAction, Args, Subcommand};
use multicluster::{
    error::ignore_status_codes,
    rest::{ApiType, ObjectName, parse_response},
};
use regatta_crds::{
    binding::Binding,
    condition, names,
    rollout::{RequestAction, Revision, RevisionPhase, Rollout, RolloutApproval, RolloutRequest, StepState},
    well_known,
};
use regatta_propagation::{
    object_key::{GroupKind, ObjectKey},
    rollout::{format_revision, get_failure_message},
    status::binding_status::compute_observed_inputs,
};
use serde_json::{Value, json};
use std::time::Duration;

#[derive(Args)]
pub struct TemplateArgs {
    /// A template, as deployment/web or deployment web
    #[arg(value_name = "TYPE/NAME", required = true, num_args = 1..=2)]
    object: Vec<String>,
    /// The namespace of the template [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    #[command(flatten)]
    hub: HubOptions,
}

#[derive(Subcommand)]
pub enum RolloutCommand {
    /// Watch the rollout until it ends. Exits with an error if the rollout fails
    Status {
        #[command(flatten)]
        template_args: TemplateArgs,
        /// With false, print the current status and exit
        #[arg(short, long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true", action = ArgAction::Set)]
        watch: bool,
        /// Timeout for the watch [default: none]
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        timeout: Option<Duration>,
    },
    /// List the revisions and their outcomes
    History {
        #[command(flatten)]
        template_args: TemplateArgs,
        /// Print the full rollout state in a machine-readable format
        #[arg(short, long, value_name = "FORMAT")]
        output: Option<Format>,
    },
    /// Approve the latest revision for a stage
    Approve {
        #[command(flatten)]
        template_args: TemplateArgs,
        /// The stage to approve [default: the one that is waiting for approval]
        #[arg(long, value_name = "NAME")]
        stage: Option<String>,
        /// Fail unless the latest revision has this number
        #[arg(long, value_name = "N")]
        revision: Option<i64>,
    },
    /// Update no further clusters until the rollout is resumed
    Pause(TemplateArgs),
    /// Continue after a pause, continue despite the failures so far, or retry after a rollback
    Resume(TemplateArgs),
    /// Roll back all clusters at once to the last good revision. The template is not modified
    Undo {
        #[command(flatten)]
        template_args: TemplateArgs,
        /// Roll back to this revision instead
        #[arg(long, value_name = "N")]
        to_revision: Option<i64>,
    },
}

struct RolloutClient {
    loader: SnapshotLoader,
    key: ObjectKey,
    binding_path: String,
}

impl RolloutClient {
    async fn open(template_args: &TemplateArgs) -> anyhow::Result<Self> {
        let mut loader = SnapshotLoader::open(&template_args.hub).await?;
        let key = parse_object_argument(
            &loader.discovery,
            &template_args.object.join("/"),
            &loader.get_default_namespace(template_args.namespace.as_ref()).name,
        )?;
        let kind = GroupKind::new("work.karmada.io", well_known::get_scope_keys(&key.namespace).binding_kind);
        loader.load_bindings_by_name(std::slice::from_ref(&key)).await?;
        loader.load_kinds([(kind.clone(), key.namespace.clone())]).await?;
        loader.ensure_complete()?;
        let binding = loader
            .snapshot
            .bindings
            .get(&key)
            .with_context(|| format!("{key} has no binding; `regatta explain` shows the reason"))?;
        let binding_path = get_preferred_api(&loader.discovery, &kind)?
            .object_path(&ObjectName::new(&key.namespace, binding.metadata.name.as_deref().unwrap_or_default()));
        Ok(Self { loader, key, binding_path })
    }

    async fn read_rollout(&self) -> anyhow::Result<(Binding, Rollout, Revision)> {
        let response = self.loader.hub.get(&self.binding_path).await;
        let binding: Binding =
            parse_response(&response.with_context(|| format!("cannot read the binding of {}", self.key))?)?;
        let format_no_rollout =
            || format!("{} has no rollout of its own; that needs a policy with a staged rolloutStrategy", self.key);
        let rollout = binding.spec.rollout.clone().with_context(format_no_rollout)?;
        let latest = rollout.get_latest_revision().with_context(format_no_rollout)?.clone();
        Ok((binding, *rollout, latest))
    }

    /// Returns true if the status of `binding` reflects the current template. If the template cannot be read, only the
    /// binding's generation is compared.
    async fn is_current(&self, binding: &Binding) -> bool {
        let is_observed = condition::find_by_type(&binding.status.conditions, condition::ROLLED_OUT)
            .is_some_and(|rolled_out| rolled_out.observed_generation == binding.metadata.generation);
        let Ok((api, Some(json))) = self.loader.read_object(&self.key).await else { return is_observed };
        let current_inputs = parse_template(&json, &api)
            .map(|template| compute_observed_inputs(&template, &Default::default()))
            .unwrap_or_default();
        is_observed
            && current_inputs.split('.').next()
                == binding.status.observed_inputs.as_ref().and_then(|observed| observed.split('.').next())
    }

    /// Merges `patch` into `spec.rollout`, and waits until the controller manager has processed it.
    async fn patch_rollout(&self, patch: Value) -> anyhow::Result<()> {
        self.loader
            .hub
            .patch(&self.binding_path, &json!({"spec": {"rollout": patch}}))
            .await
            .context("cannot change the binding")?;
        let check_processed = async || {
            let (binding, rollout, latest) = self.read_rollout().await?;
            Ok((rollout.request.is_none() && self.is_current(&binding).await).then_some(latest))
        };
        let latest = poll::wait_until(Duration::from_secs(30), check_processed)
            .await?
            .context("it is recorded, but not executed yet; is the controller manager running?")?;
        let mut text = StyledOutput::default();
        text.write_line(PLAIN, format!("{}: {}", self.key, format_revision(&latest)));
        text.print()
    }
}

fn get_phase_style(phase: RevisionPhase) -> anstyle::Style {
    match phase {
        RevisionPhase::Succeeded => SUCCESS,
        RevisionPhase::Failed | RevisionPhase::RolledBack => FAILURE,
        _ => WARNING,
    }
}

async fn print_status(client: &RolloutClient, watch: bool, timeout: Option<Duration>) -> anyhow::Result<()> {
    let mut last_printed = None;
    let print_if_changed = async || {
        let (binding, mut rollout, latest) = client.read_rollout().await?;
        let has_ended =
            matches!(latest.phase, RevisionPhase::Succeeded | RevisionPhase::Failed | RevisionPhase::RolledBack);
        if watch && has_ended && !client.is_current(&binding).await {
            return Ok(None);
        }
        for step in &mut rollout.clusters {
            step.healthy_since = None;
        }
        if last_printed.replace(rollout.clone()).as_ref() != Some(&rollout) {
            let mut text = StyledOutput::default();
            let stages = binding.spec.rollout_strategy.and_then(|strategy| strategy.staged).unwrap_or_default().stages;
            text.write_line(get_phase_style(latest.phase), format!("{}: {}", client.key, format_revision(&latest)));
            let mut steps = rollout.clusters.clone();
            steps.sort_by_key(|step| stages.iter().position(|stage| stage.name == step.stage).unwrap_or(usize::MAX));
            let format_row = |step: regatta_crds::rollout::ClusterStep| {
                let style = match step.state {
                    StepState::Passed => SUCCESS,
                    StepState::Failed => FAILURE,
                    StepState::Waiting => PLAIN,
                    _ => WARNING,
                };
                vec![
                    plain_cell(step.stage),
                    plain_cell(step.name),
                    plain_cell(step.revision),
                    (style, format!("{:?}", step.state)),
                    plain_cell(step.message.unwrap_or_default()),
                ]
            };
            text.write_table(
                &["STAGE", "CLUSTER", "REVISION", "STATE", ""],
                steps.into_iter().map(format_row).collect(),
            );
            if watch && !has_ended {
                text.write_separator();
            }
            text.print()?;
        }
        Ok((has_ended || !watch).then(|| get_failure_message(&rollout)))
    };
    let failure_message =
        poll::wait_until(timeout.unwrap_or(Duration::MAX), print_if_changed).await?.context("timed out")?;
    ensure!(failure_message.is_none(), "the rollout has failed");
    Ok(())
}

fn format_history(rollout: &Rollout) -> StyledOutput {
    let format_row = |revision: &Revision| {
        let created = revision.created.0.strftime("%F %T UTC");
        let suffix = if revision.number == rollout.last_good { " (last good)" } else { "" };
        vec![
            plain_cell(format!("{}{suffix}", revision.number)),
            plain_cell(created),
            (get_phase_style(revision.phase), revision.phase.as_str().into()),
            plain_cell(format!("it {}", revision.message)),
        ]
    };
    let mut text = StyledOutput::default();
    text.write_table(&["REVISION", "CREATED", "PHASE", "MESSAGE"], rollout.revisions.iter().map(format_row).collect());
    text
}

async fn approve_stage(client: &RolloutClient, stage: Option<&String>, revision: Option<i64>) -> anyhow::Result<()> {
    let (binding, rollout, latest) = client.read_rollout().await?;
    let key = &client.key;
    ensure!(
        revision.is_none_or(|expected| expected == latest.number),
        "the newest revision of {key} is {}",
        latest.number
    );
    let stage = stage
        .or(rollout.awaits_approval.as_ref())
        .with_context(|| format!("no stage is waiting: {}; --stage approves one ahead", format_revision(&latest)))?;
    let resource = &binding.spec.resource;
    let stages = binding.spec.rollout_strategy.clone().and_then(|strategy| strategy.staged).unwrap_or_default().stages;
    ensure!(
        stages.iter().any(|candidate| candidate.name == *stage && candidate.approval == Some(true)),
        "there is no stage {stage:?} that needs approval"
    );
    let api = ApiType::of::<RolloutApproval>();
    let api = if key.namespace.is_empty() { api.to_cluster_scoped() } else { api };
    let name = names::format_hashed_name(
        &format!("{}/{}", key.kind.group, latest.name),
        &format!("{}-{}-{stage}", key.kind.kind, latest.number),
        &key.name,
        0,
    );
    let owner =
        json!({"apiVersion": resource.api_version, "kind": resource.kind, "name": key.name, "uid": resource.uid});
    let spec = json!({"apiVersion": resource.api_version, "kind": resource.kind, "name": key.name, "revision": latest.name, "stage": stage});
    let approval = json!({"apiVersion": api.api_version(), "kind": api.kind, "metadata": {"name": name, "ownerReferences": [owner]}, "spec": spec});
    ignore_status_codes(client.loader.hub.create(&api.collection_path(&key.namespace), &approval).await, &[409])
        .context("cannot approve")?;
    output::print(&format!("{key}: revision {} is approved for stage {stage}\n", latest.number))
}

pub async fn run(command: &RolloutCommand) -> anyhow::Result<()> {
    use RolloutCommand::*;
    let (Status { template_args, .. }
    | History { template_args, .. }
    | Approve { template_args, .. }
    | Pause(template_args)
    | Resume(template_args)
    | Undo { template_args, .. }) = command;
    let client = RolloutClient::open(template_args).await?;
    let (_, rollout, latest) = client.read_rollout().await?;
    let build_request = |action, to| json!(RolloutRequest { action, revision: latest.number, to });
    match command {
        Status { watch, timeout, .. } => print_status(&client, *watch, *timeout).await,
        History { output: Some(format), .. } => format.print(&rollout),
        History { output: None, .. } => format_history(&rollout).print(),
        Approve { stage, revision, .. } => approve_stage(&client, stage.as_ref(), *revision).await,
        Pause(_) => client.patch_rollout(json!({"paused": true})).await,
        // Unpausing must not also accept a failure, or retry a rolled-back revision, that the user has not seen.
        Resume(_) if rollout.paused == Some(true) => client.patch_rollout(json!({"paused": null})).await,
        Resume(_) => client.patch_rollout(json!({"request": build_request(RequestAction::Resume, None)})).await,
        Undo { to_revision, .. } => {
            let target = to_revision
                .map_or(rollout.get_rollback_target(), |number| rollout.get_revision(number))
                .filter(|target| target.number != latest.number);
            let target = target.context("there is no such earlier revision; `regatta rollout history` lists them")?;
            client.patch_rollout(json!({"request": build_request(RequestAction::Undo, Some(target.number))})).await
        }
    }
}
