//! `regatta doctor`: runs read-only checks on a hub and its members, and suggests a fix for each problem.

mod credential_access;
mod hub;
mod members;

use crate::{
    hub_options::{HubOptions, connect},
    output::{self, Format, StyledOutput},
};
use anyhow::Context;
use clap::Args;
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;
use std::{process::ExitCode, time::Duration};

/// A credential that expires within this period causes a warning.
const EXPIRY_WARNING_PERIOD: Duration = Duration::from_hours(30 * 24);

#[derive(Args)]
pub struct DoctorOptions {
    #[command(flatten)]
    hub: HubOptions,
    /// Machine-readable output format
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Warning,
    Failure,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    level: Level,
    message: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    fix: String,
}

impl Finding {
    fn new(check: &str, level: Level, message: impl ToString, fix: &str) -> Self {
        let fix = if level == Level::Ok { "" } else { fix }.into();
        Self { check: check.into(), level, message: message.to_string(), fix }
    }

    fn from_result(check: &str, result: Result<(), impl ToString>, success_message: &str, fix: &str) -> Self {
        match result {
            Ok(()) => Self::new(check, Level::Ok, success_message, fix),
            Err(error) => Self::new(check, Level::Failure, error, fix),
        }
    }

    /// Returns a warning for a check that could not run, usually because of missing RBAC permissions.
    fn not_checked(check: &str, error: &kube::Error) -> Self {
        let message = format!("not checked: {}", multicluster::error::format_error(error));
        Self::new(check, Level::Warning, message, "run this as the hub's admin")
    }

    fn from_expiry(check: &str, subject: &str, expires_at: Timestamp, fix: &str) -> Self {
        let remaining = expires_at.duration_since(Timestamp::now());
        let date = expires_at.strftime("%Y-%m-%d %H:%M UTC");
        match Duration::try_from(remaining) {
            Err(_) => Self::new(check, Level::Failure, format!("{subject} expired on {date}"), fix),
            Ok(remaining) if remaining < EXPIRY_WARNING_PERIOD => {
                Self::new(check, Level::Warning, format!("{subject} expires on {date}"), fix)
            }
            Ok(_) => Self::new(check, Level::Ok, format!("{subject} is valid until {date}"), fix),
        }
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    findings: Vec<Finding>,
    credential_readers: Vec<credential_access::CredentialReader>,
}

async fn run_checks(options: &HubOptions) -> anyhow::Result<Report> {
    let config = options.load_config().await?;
    let client = connect(&config).context("the hub's kubeconfig")?;
    let mut report = Report::default();
    let (ready, certificates) = tokio::join!(hub::check_readiness(&client), hub::check_certificates(&config));
    let is_reachable = ready.is_ok();
    report.findings.push(ready.unwrap_or_else(|failure| failure));
    report.findings.extend(certificates);
    if is_reachable {
        let (hub_findings, (member_findings, secrets)) =
            tokio::join!(hub::check_control_plane(&client), members::check_clusters(&client));
        report.findings.extend(hub_findings.into_iter().chain(member_findings));
        match credential_access::list_readers(&client, &secrets).await {
            Ok(readers) => report.credential_readers = readers,
            Err(error) => report.findings.push(Finding::not_checked("credential readers", &error)),
        }
    }
    Ok(report)
}

fn format_report(report: &Report) -> StyledOutput {
    let mut output = StyledOutput::default();
    let mut rows = Vec::new();
    for Finding { check, level, message, fix } in &report.findings {
        let (style, label) = match level {
            Level::Ok => (output::SUCCESS, "ok"),
            Level::Warning => (output::WARNING, "warning"),
            Level::Failure => (output::FAILURE, "FAILED"),
        };
        rows.push(vec![output::plain_cell(check), (style, label.into()), output::plain_cell(message)]);
        if !fix.is_empty() {
            rows.push(["", "", &format!("Fix: {fix}")].map(output::plain_cell).to_vec());
        }
    }
    output.write_table(&["CHECK", "RESULT", "DETAIL"], rows);
    let format_row = |reader: &credential_access::CredentialReader| {
        [&reader.who, reader.how, &reader.through].map(output::plain_cell).to_vec()
    };
    output.write_table(
        &["CAN READ MEMBERS' CREDENTIALS", "HOW", "THROUGH"],
        report.credential_readers.iter().map(format_row).collect(),
    );
    output
}

/// Returns exit code 1 if a check has failed.
pub async fn run(options: &DoctorOptions) -> anyhow::Result<ExitCode> {
    let report = run_checks(&options.hub).await?;
    match options.output {
        Some(format) => format.print(&report)?,
        None => format_report(&report).print()?,
    }
    Ok(u8::from(report.findings.iter().any(|finding| finding.level == Level::Failure)).into())
}
