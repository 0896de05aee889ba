//! Health checks of the hub's control plane.

use super::{Finding, Level};
use crate::install::{init, manifests, preflight, webhook_policy};
use futures::future::try_join_all;
use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use kube::{Config, client::ConfigExt};
use multicluster::{
    error::{
        format_error, get_status_code,
        server_messages::{is_authorization_error, iter_failed_checks},
    },
    rest::{RestClient, build_path},
};
use regatta_crds::{condition::join_truncated, names};
use regatta_members::expiry;
use serde_json::Value;
use std::{sync::Arc, time::Duration};
use tokio::{net::TcpStream, time::timeout};

/// Leaders renew their Leases every 2 s.
const LEASE_RENEWAL_TIMEOUT: Duration = Duration::from_secs(6);
const CERTIFICATE_RENEWAL_FIX: &str =
    "the chart's CronJob RELEASE-certificates renews it; read the log of its last Job";

/// Returns `Err` if the hub is unreachable or rejects the credentials, in which case no other API check can run.
pub async fn check_readiness(hub: &RestClient) -> Result<Finding, Finding> {
    match hub.get("/readyz").await {
        Err(error) if get_status_code(&error).is_none_or(|code| code == 401) => {
            let fix = "check --context and the server's address; `regatta kubeconfig --hub` writes a new kubeconfig";
            Err(Finding::new("hub", Level::Failure, format_error(&error), fix))
        }
        result => {
            let format_failed_checks = |error| iter_failed_checks(&format_error(&error)).collect::<Vec<_>>().join("; ");
            Ok(Finding::from_result(
                "hub",
                result.map(drop).map_err(format_failed_checks),
                "kube-apiserver and etcd are ready",
                "read the logs of those two",
            ))
        }
    }
}

async fn get_serving_certificate_expiry(config: &Config) -> Option<Timestamp> {
    if config.proxy_url.is_some() {
        return None;
    }
    let host = config.cluster_url.host()?.trim_matches(['[', ']']);
    // No credential is sent. Verification is disabled so that an expired certificate can be read too.
    let mut anonymous_config = Config::new(config.cluster_url.clone());
    anonymous_config.accept_invalid_certs = true;
    let connector = tokio_rustls::TlsConnector::from(Arc::new(anonymous_config.rustls_client_config().ok()?));
    let socket = TcpStream::connect((host, config.cluster_url.port_u16().unwrap_or(443))).await.ok()?;
    let server_name = config.tls_server_name.as_deref().unwrap_or(host).to_owned().try_into().ok()?;
    let tls_stream = connector.connect(server_name, socket).await.ok()?;
    let (_, connection) = tls_stream.get_ref();
    expiry::get_certificate_expiry(connection.peer_certificates()?.first()?)
}

pub async fn check_certificates(config: &Config) -> Vec<Finding> {
    let serving_expiry = timeout(Duration::from_secs(5), get_serving_certificate_expiry(config)).await.ok().flatten();
    let mut findings = Vec::new();
    if let Some(expires_at) = serving_expiry {
        findings.push(Finding::from_expiry(
            "certificates",
            "the hub's certificate",
            expires_at,
            CERTIFICATE_RENEWAL_FIX,
        ));
    }
    for (credential, expires_at) in expiry::list_expiries(config) {
        if credential != "token" {
            let subject = format!("your kubeconfig's {}", credential.replace('-', " "));
            let fix = "`regatta kubeconfig --hub` writes a new one";
            findings.push(Finding::from_expiry("certificates", &subject, expires_at, fix));
        }
    }
    findings
}

async fn check_api_objects(hub: &RestClient) -> kube::Result<Finding> {
    let check = "API objects";
    let cli_version = env!("CARGO_PKG_VERSION");
    let Some(version) = init::get_installed_version(hub).await? else {
        return Ok(Finding::new(
            check,
            Level::Failure,
            "Regatta is not installed here",
            "check --context, or run `regatta init`",
        ));
    };
    if version != cli_version {
        let message = format!("not checked: they are of Regatta {version}, and this is {cli_version}");
        return Ok(Finding::new(check, Level::Warning, message, "use the regatta of the hub's version"));
    }
    let apiserver = init::get_installed_apiserver(hub).await?;
    let mut expected: Vec<_> = manifests::build_crds().into_iter().chain(manifests::build_base_manifests()).collect();
    expected.extend(webhook_policy::get_manifests(hub).await?);
    if let Some(apiserver) = &apiserver {
        expected.extend(manifests::build_webhook_manifests(apiserver));
        expected.extend(manifests::build_aggregation_manifests(apiserver));
    }
    let existing = try_join_all(expected.iter().map(|manifest| hub.get_opt::<Value>(&manifest.path))).await?;
    let mut mismatches = Vec::new();
    for (manifest, existing) in expected.iter().zip(existing) {
        if !existing.is_some_and(|existing| manifest.matches(&existing)) {
            mismatches.push(manifest.to_string());
        }
    }
    if apiserver.is_none() {
        mismatches.push("regatta-apiserver's address".into());
    }
    let result = if mismatches.is_empty() {
        Ok(())
    } else {
        Err(format!("missing or changed: {}", join_truncated(mismatches, ", ")))
    };
    Ok(Finding::from_result(
        check,
        result,
        &format!("as Regatta {cli_version} installs them"),
        "run `regatta init`, or `helm upgrade`",
    ))
}

async fn check_no_workload_controllers(hub: &RestClient) -> kube::Result<Finding> {
    let (indicators, plugins) =
        tokio::try_join!(preflight::detect_workload_controllers(hub), preflight::detect_incompatible_plugins(hub))?;
    Ok(if !indicators.is_empty() {
        let message = format!("the hub may run them itself: {}", indicators.join(", and "));
        Finding::new("templates", Level::Failure, message, "run no node, scheduler or workload controller on a hub")
    } else {
        let result = if plugins.is_empty() { Ok(()) } else { Err(format!("the hub has {} on", plugins.join(" and "))) };
        Finding::from_result(
            "templates",
            result,
            "nothing on the hub acts on them",
            &format!("start its kube-apiserver with {}", preflight::DISABLE_PLUGINS_FLAG),
        )
    })
}

async fn check_leader(hub: &RestClient, namespace: &str, component: &str, is_optional: bool) -> Option<Finding> {
    match hub.get_opt::<Lease>(&build_path::<Lease>(namespace, component)).await {
        Err(error) => Some(Finding::not_checked(component, &error)),
        Ok(None) if is_optional => None,
        Ok(_) => {
            let renewal_result = crate::lease::wait_for_renewal(hub, namespace, component, LEASE_RENEWAL_TIMEOUT).await;
            Some(Finding::from_result(
                component,
                renewal_result,
                "a leader is elected",
                "start it, or read its log if it runs",
            ))
        }
    }
}

pub async fn check_control_plane(hub: &RestClient) -> Vec<Finding> {
    let (objects, workload_controllers, aggregation, admission, regatta_leader, kubernetes_leader) = tokio::join!(
        check_api_objects(hub),
        check_no_workload_controllers(hub),
        init::check_aggregation(hub),
        init::check_admission(hub),
        check_leader(hub, names::SYSTEM_NAMESPACE, regatta_controller_manager::LEASE, false),
        // A single replica may run without leader election, and so without a Lease.
        check_leader(hub, "kube-system", "kube-controller-manager", true),
    );
    let fix = "check that regatta-apiserver runs, that the hub reaches it, and that its certificate is current";
    let admission = match admission {
        Err(init::AdmissionCheckError::Request(error)) if is_authorization_error(&error) => {
            let message = format_error(&error);
            Finding::new("webhooks", Level::Warning, format!("not checked: {message}"), "run this as the hub's admin")
        }
        other => Finding::from_result("webhooks", other, "policies get their defaults, and are validated", fix),
    };
    let findings = [
        objects.unwrap_or_else(|error| Finding::not_checked("API objects", &error)),
        workload_controllers.unwrap_or_else(|error| Finding::not_checked("templates", &error)),
        Finding::from_result("aggregation", aggregation, "regatta-apiserver responds through the hub", fix),
        admission,
    ];
    findings.into_iter().chain(regatta_leader).chain(kubernetes_leader).collect()
}
