//! Health checks of the members. They use only the hub's API, and never connect to a member directly.

use super::{Finding, Level};
use crate::{
    hub_options::build_proxy_path,
    membership::{has_last_applied_proxy_credentials, suggest_remediation},
};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use multicluster::{
    error::{format_error, get_status_code},
    rest::{ApiType, RestClient, build_path},
};
use regatta_crds::{
    cluster::{Cluster, SecretReference},
    condition::{self, COMPLETE_API_ENABLEMENTS, READY},
};
use regatta_members::{Credential, Proxy, expiry};

async fn check_reachability(hub: &RestClient, cluster: &Cluster, check: &str) -> Finding {
    let Some(ready) = condition::find_by_type(cluster.get_conditions(), READY) else {
        return Finding::new(check, Level::Failure, "the hub has not probed it", "start regatta-controller-manager");
    };
    if !cluster.is_ready() {
        return Finding::new(check, Level::Failure, &ready.message, &suggest_remediation(cluster, ready));
    }
    match hub.get(&format!("{}/version", build_proxy_path(cluster.get_name()))).await {
        Ok(_) => Finding::new(check, Level::Ok, "Ready, and responds through the hub's proxy", ""),
        Err(error) if get_status_code(&error) == Some(403) => Finding::not_checked(check, &error),
        Err(error) => {
            let message = format!("Ready, but the hub's proxy fails: {}", format_error(&error));
            Finding::new(
                check,
                Level::Failure,
                message,
                &format!("if aggregation works, run `regatta join {}` again", cluster.get_name()),
            )
        }
    }
}

async fn check_cluster(hub: &RestClient, cluster: &Cluster) -> Vec<Finding> {
    let name = cluster.get_name();
    let check = format!("cluster {}", cluster.get_name());
    let mut findings = vec![check_reachability(hub, cluster, &check).await];
    if let Some(partial) = condition::find_by_type(cluster.get_conditions(), COMPLETE_API_ENABLEMENTS)
        && !condition::is_true(cluster.get_conditions(), COMPLETE_API_ENABLEMENTS)
    {
        findings.push(Finding::new(
            &check,
            Level::Warning,
            &partial.message,
            "repair or delete that APIService in the member",
        ));
    }
    if let Some(capacity_unknown) = condition::find_by_type(cluster.get_conditions(), "CapacityUnknown") {
        let fix = "let the hub's account list nodes, pods and resourcequotas in the member";
        findings.push(Finding::new(&check, Level::Warning, &capacity_unknown.message, fix));
    }
    if let Some(unknown_copies) = condition::find_by_type(cluster.get_conditions(), condition::UNKNOWN_COPIES) {
        let fix = match unknown_copies.reason.as_str() {
            "Forgotten" => "apply their templates and policies again, or delete them in the member",
            "ScanFailed" => "let the hub's account list those kinds in the member",
            _ => "if this hub replaces that one, start the controller manager with that --hub-id",
        };
        findings.push(Finding::new(&check, Level::Warning, &unknown_copies.message, fix));
    }
    if Proxy::from_spec(&cluster.spec).has_credentials() || has_last_applied_proxy_credentials(cluster) {
        let message = "anyone who may read Clusters can see the proxy credentials in its proxyURL or proxyHeader";
        let fix =
            format!("run `regatta rotate {name}`, which moves them to its Secret, and remove them from your manifests");
        findings.push(Finding::new(&check, Level::Warning, message, &fix));
    }
    let Some(secret) = &cluster.spec.secret_ref else { return findings };
    let config = match hub.get_opt::<Secret>(&build_path::<Secret>(&secret.namespace, &secret.name)).await {
        // A missing or invalid Secret is already reported by the Ready condition.
        Ok(credential_secret) => credential_secret.and_then(|credential_secret| {
            Credential::from(credential_secret).build_config(&cluster.spec, &Default::default()).to_kube_config().ok()
        }),
        Err(error) => {
            findings.push(Finding::not_checked(&check, &error));
            None
        }
    };
    if config
        .as_ref()
        .is_some_and(|config| config.accept_invalid_certs || config.cluster_url.scheme_str() == Some("http"))
    {
        let fix = format!("run `regatta rotate {name} --ca-file FILE`, with an https endpoint");
        findings.push(Finding::new(
            &check,
            Level::Warning,
            "anyone on the path can read its token: its certificate is not checked",
            &fix,
        ));
    }
    for (credential, expires_at) in config.iter().flat_map(expiry::list_expiries) {
        let fix =
            format!("run `regatta rotate {name}{}`", if credential == "authority" { " --ca-file FILE" } else { "" });
        let finding = Finding::from_expiry(&check, &format!("its {}", credential.replace('-', " ")), expires_at, &fix);
        if finding.level != Level::Ok {
            findings.push(finding);
        }
    }
    findings
}

/// Returns the findings for all Clusters, and the Secrets that contain their credentials.
pub async fn check_clusters(hub: &RestClient) -> (Vec<Finding>, Vec<SecretReference>) {
    let clusters: Vec<Cluster> = match hub.list_all(&ApiType::of::<Cluster>().collection_path("")).await {
        Ok(clusters) => clusters,
        Err(error) => return (vec![Finding::not_checked("clusters", &error)], Vec::new()),
    };
    let mut findings: Vec<_> =
        stream::iter(&clusters).map(|cluster| check_cluster(hub, cluster)).buffered(32).concat().await;
    if clusters.is_empty() {
        findings.push(Finding::new("clusters", Level::Warning, "none has joined", "run `regatta join NAME`"));
    }
    (findings, clusters.iter().flat_map(|cluster| cluster.spec.iter_secret_refs()).cloned().collect())
}
