//! Times `regatta` commands, kubectl on Regatta's kinds, and the dashboard's requests.

use crate::{
    fleet::{Fleet, create_objects, run_command, run_concurrently},
    objects::{
        build_object, build_policy, build_ready_status, build_workload, get_api_resource, get_object_path,
        select_deployments,
    },
    resource_usage::{measure_median_ms, measure_seconds},
    watches::ObjectCounter,
};
use anyhow::{Context, Result, ensure};
use multicluster::rest::{RestClient, parse_response};
use serde_json::{Value, json};
use std::{fs, path::Path, process::Stdio};
use tokio::io::{AsyncBufReadExt, BufReader};

pub fn write_manifests(directory: &Path, name: &str, objects: impl IntoIterator<Item = Value>) -> Result<String> {
    let documents = objects.into_iter().map(|object| Ok(format!("---\n{}", serde_saphyr::to_string(&object)?)));
    fs::write(directory.join(name), documents.collect::<Result<String>>()?)?;
    Ok(directory.join(name).display().to_string())
}

fn build_exclusion_policy(clusters: &[&str]) -> Value {
    build_policy(
        "PropagationPolicy",
        "all",
        select_deployments(),
        json!({"placement": {"clusterAffinity": {"exclude": clusters}}}),
    )
}

impl Fleet {
    /// Returns the duration in milliseconds of each of `command_lines`, which pairs a command with a substring that its
    /// output must contain. For a command that takes at most 0.5 s, it is the median of 5 runs.
    pub async fn time_commands(&self, command_lines: &[(&str, &str)]) -> Result<Value> {
        let mut times = json!({});
        for (line, expected) in command_lines {
            let run_once = async || {
                let output = run_command(&mut self.build_command(line)?).await?;
                ensure!(output.contains(expected), "`{line}` printed no {expected:?}");
                Ok(())
            };
            let first_seconds = measure_seconds(run_once()).await?;
            times[line] = if first_seconds > 0.5 {
                (1000.0 * first_seconds).round().into()
            } else {
                measure_median_ms(5, run_once).await?
            };
        }
        Ok(times)
    }

    async fn time_dashboard(&self, namespace: &str) -> Result<Value> {
        let mut server = self.build_command("regatta ui")?.stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(server.stdout.take().context("`regatta ui` has no stdout")?).lines();
        let line = lines.next_line().await?.unwrap_or_default();
        let (address, token) =
            line.trim_start_matches("Open ").split_once("/#").context("`regatta ui` printed no URL")?;
        let connect_with_token = |token: &str| {
            let mut config = kube::Config::new(address.parse()?);
            config.auth_info.token = Some(token.into());
            anyhow::Ok(RestClient::connect(&config, Default::default())?)
        };
        let session_key: String = parse_response(&connect_with_token(token)?.create("/open", &()).await?)?;
        let client = connect_with_token(&session_key)?;
        let fetch_fleet = async || Ok(client.create("/api/fleet", &()).await?);
        let is_loaded = async || fetch_fleet().await.is_ok_and(|body| !body.contains("Loading..."));
        let load_seconds = measure_seconds(crate::watches::wait_until(is_loaded)).await?;
        let template_ref = json!({"group": "apps", "kind": "Deployment", "namespace": namespace, "name": "app-0"});
        let row_ms = measure_median_ms(5, async || Ok(client.create("/api/template", &template_ref).await?)).await?;
        Ok(json!({"start": 1000.0 * load_seconds, "fleet": measure_median_ms(5, fetch_fleet).await?, "row": row_ms}))
    }

    pub async fn bench_commands(&self) -> Result<Value> {
        let directory = tempfile::tempdir()?;
        let namespace = &self.create_namespace().await?;
        let count = self.object_count;
        let build_workloads = |registry| (0..count).map(move |number| build_workload(number, registry));
        let build_cluster = |number| {
            build_object("cluster.karmada.io/v1alpha1", "Cluster", &format!("member{number}"), "spec", json!({}))
        };
        let base = write_manifests(
            directory.path(),
            "base.yaml",
            (1..=100).map(build_cluster).chain([build_exclusion_policy(&[])]).chain(build_workloads("old.example")),
        )?;
        let images = write_manifests(directory.path(), "images.yaml", build_workloads("new.example"))?;
        let edit = write_manifests(directory.path(), "policy.yaml", [build_exclusion_policy(&["member1"])])?;
        let deletion_summary = &format!("{count} to DELETE");
        let last_name = &format!("app-{}", count - 1);

        let counter = ObjectCounter::watch_kind(&self.members, namespace, &select_deployments()).await;
        create_objects(&[&self.hub], namespace, [build_exclusion_policy(&[])]).await?;
        let spec = json!({"targetCluster": {}, "resourceSelectors": [select_deployments()]});
        create_objects(
            &[&self.hub],
            "",
            [build_object("search.karmada.io/v1alpha1", "ResourceRegistry", "all", "spec", spec)],
        )
        .await?;
        let collection = format!(
            "{}?fieldManager=kubectl-client-side-apply",
            get_api_resource(&select_deployments()).collection_path(namespace)
        );
        let apply = async |mut object: Value| {
            object["metadata"]["namespace"] = namespace.as_str().into();
            object["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"] =
                object.to_string().into();
            self.hub.create(&collection, &object).await
        };
        run_concurrently(build_workloads("old.example"), apply).await?;
        counter.wait_for_count("", 3 * count).await?;
        drop(counter);
        for member in &self.members {
            let path = format!("{}/status", get_object_path(namespace, &build_workload(0, "")));
            member.patch(&path, &build_ready_status(1, 2)).await?;
        }
        self.wait_for_idle().await?;

        let with_namespace = |line: &str| format!("{line} -n {namespace}");
        let mut times = self
            .time_commands(&[
                ("regatta --help", "Usage"),
                (&format!("regatta plan --offline -f {base}"), &format!("{} to create", 100 * count)),
                (&format!("regatta plan --offline --base {base} -f {images}"), &format!("{} to change", 100 * count)),
                (&format!("regatta plan --offline --base {base} -f {edit}"), deletion_summary),
                (&with_namespace(&format!("regatta plan -f {edit}")), deletion_summary),
                (&with_namespace(&format!("regatta plan -f {images}")), &format!("{} to change", 3 * count)),
                ("regatta status", last_name),
                (&with_namespace("regatta explain deploy/app-0"), "claims it"),
                (&with_namespace("regatta wait deploy/app-0"), ""),
                (&with_namespace("regatta diff deploy/app-0"), ""),
                (&with_namespace("regatta diff"), ""),
                (&with_namespace("regatta get deploy"), last_name),
                (&with_namespace("regatta describe deploy app-0 -C member1"), "app-0"),
                ("regatta doctor", ""),
                ("regatta schema", ""),
                ("regatta cordon member1 --dry-run", ""),
                ("regatta kubeconfig member1", "proxy"),
                (&with_namespace("kubectl get deploy"), last_name),
                (&with_namespace("kubectl get resourcebindings"), last_name),
                ("kubectl get works -A", last_name),
                ("kubectl get works -n karmada-es-member1", last_name),
                ("kubectl get --raw /apis/search.karmada.io/v1alpha1/search/cache/apis/apps/v1/deployments", last_name),
            ])
            .await?;
        times["the page"] = self.time_dashboard(namespace).await?;
        times["memory"] = self.control_plane.read_memory();
        Ok(times)
    }
}
