//! `regatta interpret`: runs a customization's scripts locally, in the same Lua sandbox that the hub uses.

use crate::manifests;
use anyhow::{Context, bail, ensure};
use clap::Args;
use regatta_crds::{
    binding::AggregatedStatusItem,
    interpreter::{Operation, ResourceInterpreterCustomization as Customization},
    validation::validate_customization,
};
use regatta_interpreter::{Registry, check_syntax};
use regatta_propagation::yaml;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

const KIND: &str = "ResourceInterpreterCustomization";

#[derive(Args)]
pub struct InterpretOptions {
    /// A file with ResourceInterpreterCustomizations, or - for standard input; may be repeated
    #[arg(short, long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Only validate them, as the hub's admission would. This is the default without --operation
    #[arg(long, conflicts_with = "operation")]
    check: bool,
    /// The script to run, such as InterpretHealth, GetReplicas or retention
    #[arg(long, value_name = "NAME")]
    operation: Option<Operation>,
    /// The observed object, as read from a member
    #[arg(long, value_name = "FILE")]
    observed_file: Option<PathBuf>,
    /// The desired object (the template). Only Retain needs both objects; other operations accept either
    #[arg(long, value_name = "FILE")]
    desired_file: Option<PathBuf>,
    /// For AggregateStatus: a binding, or the entries of its status.aggregatedStatus
    #[arg(long, value_name = "FILE")]
    status_file: Option<PathBuf>,
    /// For ReviseReplica: the replica count to set
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    desired_replica: Option<i32>,
}

fn load_customizations(files: &[PathBuf]) -> anyhow::Result<Vec<Customization>> {
    let mut customizations = Vec::<Customization>::new();
    for file in files {
        let previous_count = customizations.len();
        for document in manifests::read_documents(file)?.iter().filter(|document| document["kind"] == KIND) {
            let customization: Customization = manifests::deserialize_document(document, file)?;
            let name = customization.metadata.name.as_deref().unwrap_or_default();
            let is_known =
                |field: &&String| Operation::ALL.iter().any(|operation| operation.get_script_names().0 == *field);
            if let Some(field) = document["spec"]["customizations"]
                .as_object()
                .and_then(|scripts| scripts.keys().find(|field| !is_known(field)))
            {
                bail!("{KIND} {name} is invalid: spec.customizations.{field}: no such field");
            }
            let errors: Vec<_> = validate_customization(&customization, &customizations, check_syntax)
                .iter()
                .map(ToString::to_string)
                .collect();
            ensure!(errors.is_empty(), "{KIND} {name} is invalid: {}", errors.join("; "));
            customizations.push(customization);
        }
        ensure!(customizations.len() > previous_count, "{} contains no {KIND}", file.display());
    }
    Ok(customizations)
}

fn read_object(file: &Path) -> anyhow::Result<Value> {
    match &manifests::read_documents(file)?[..] {
        [object] if object["apiVersion"].is_string() && object["kind"].is_string() => Ok(object.clone()),
        _ => bail!("{} must contain one object, with its apiVersion and kind", file.display()),
    }
}

fn read_status_items(file: &Path) -> anyhow::Result<Vec<AggregatedStatusItem>> {
    let extract_entries = |document: Value| {
        if document["spec"]["resource"].is_object() {
            document["status"]["aggregatedStatus"].as_array().cloned().unwrap_or_default()
        } else {
            vec![document]
        }
    };
    manifests::read_documents(file)?
        .into_iter()
        .flat_map(extract_entries)
        .map(|entry| {
            let mut item = json!({"clusterName": ""});
            json_patch::merge(&mut item, &entry);
            manifests::deserialize_document(&item, file)
        })
        .collect()
}

pub async fn run(options: &InterpretOptions) -> anyhow::Result<()> {
    let customizations = load_customizations(&options.files)?;
    let Some(operation) = options.operation else {
        for Customization { metadata, spec } in &customizations {
            let functions: Vec<_> =
                spec.customizations.iter().map(|(operation, _)| operation.get_script_names().1).collect();
            let name = metadata.name.as_deref().unwrap_or_default();
            println!(
                "{name} is valid, with these for {} {}: {}",
                spec.target.api_version,
                spec.target.kind,
                functions.join(", ")
            );
        }
        return Ok(());
    };
    let [observed, desired] =
        [&options.observed_file, &options.desired_file].map(|file| file.as_deref().map(read_object).transpose());
    let observed = observed?;
    let desired = desired?;
    let template =
        desired.as_ref().or(observed.as_ref()).context("specify the object with --desired-file or --observed-file")?;
    let member_object = observed.as_ref().unwrap_or(template);
    let [api_version, kind] = ["apiVersion", "kind"].map(|field| template[field].as_str().unwrap_or_default());
    let registry = Registry::new(0, &customizations, [], None);
    let interpreter = registry.get_interpreter(api_version, kind);
    ensure!(
        interpreter.supports_operation(operation),
        "there is no {} script for {api_version} {kind}",
        operation.get_script_names().0
    );
    let result = match operation {
        Operation::InterpretReplica => {
            interpreter.interpret_replicas(|| template.clone()).await.map(|replicas| json!(replicas))
        }
        Operation::InterpretComponent => {
            interpreter.interpret_components(|| template.clone()).await.map(|list| json!({"components": list}))
        }
        Operation::InterpretDependency => {
            interpreter.interpret_dependencies(|| template.clone()).await.map(|list| json!({"dependencies": list}))
        }
        Operation::InterpretHealth => {
            interpreter.is_healthy(member_object).await.map(|healthy| json!({"healthy": healthy}))
        }
        Operation::InterpretStatus => {
            interpreter.reflect_status(member_object).await.map(|status| json!({"status": status}))
        }
        Operation::ReviseReplica => {
            let count = options.desired_replica.context("ReviseReplica needs --desired-replica")?;
            interpreter.revise_replicas(template, count).await.map(|revised| json!(revised))
        }
        Operation::Retain => {
            ensure!(desired.is_some() && observed.is_some(), "Retain needs both --desired-file and --observed-file");
            interpreter.retain_fields(template, member_object).await.map(|retained| json!(retained))
        }
        Operation::AggregateStatus => {
            let items = options.status_file.as_deref().map(read_status_items).transpose()?.unwrap_or_default();
            interpreter.aggregate_status(template, &items).await.map(|status| json!({"status": status}))
        }
    };
    print!("{}", yaml::serialize_value(&result?)?);
    Ok(())
}
