//! Measures a library controller's cost per cluster, and the hub's memory for a member's pods.

use crate::{
    fleet::{Fleet, create_objects, run_concurrently},
    objects::{CLUSTERS_PATH, build_config_map, build_policy, select_deployments},
    resource_usage::{measure_median_ms, read_memory_mib, round_to_thousandths},
    watches::wait_until,
};
use anyhow::{Context, Result};

use multicluster::{
    Controller, Manager, Next, Request, Source, k8s_openapi::api::core::v1::ConfigMap, kubeconfig, provider::Secrets,
};
use serde_json::{Value, json};
use std::{
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};
use tokio::sync::watch;

impl Fleet {
    /// Every cluster is member1 under a different name, with its own connection.
    pub async fn bench_library(&self) -> Result<Value> {
        let file = &self.kubeconfig;
        let namespace = self.create_namespace().await?;
        let hub = kubeconfig::from_files(Some(file), Some("hub")).await?.config;
        create_objects(&[&self.members[0]], &namespace, [build_config_map(0, 200)]).await?;
        let kubeconfig_bytes =
            kubeconfig::ConnectionConfig::from_context(&kubeconfig::read_merged(Some(file), None)?, "member1")?
                .kubeconfig
                .unwrap_or_default();
        let manager = Manager::builder().local(hub).provider(Secrets::new(&namespace)).build()?;
        let reconcile_count = watch::Sender::new(0);
        let counter = reconcile_count.clone();
        Controller::for_source(Source::single_object(Source::of::<ConfigMap>().api, &namespace, "app-0")).start(
            &manager,
            move |_: Request<ConfigMap>| {
                counter.send_modify(|count| *count += 1);
                std::future::ready(anyhow::Ok(Next::Done))
            },
        );
        let added_count = AtomicUsize::new(0);
        let kubeconfig_json = String::from_utf8(kubeconfig_bytes)?;
        let add_cluster = async || {
            let number = added_count.fetch_add(1, Relaxed);
            let secret = json!({
                "metadata": {"name": format!("c{number}"), "labels": {Secrets::LABEL: "true"}},
                "stringData": {"kubeconfig": kubeconfig_json},
            });
            self.hub.create(&format!("/api/v1/namespaces/{namespace}/secrets"), &secret).await?;
            reconcile_count.subscribe().wait_for(|count| *count > number).await?;
            Ok(())
        };
        let measure = async {
            let first_reconcile_ms = measure_median_ms(21, &add_cluster).await?;
            let read_rss_mib =
                || read_memory_mib(Path::new("/proc/self"), "VmRSS:").context("cannot read VmRSS from /proc/self");
            let before = read_rss_mib()?;
            measure_median_ms(self.object_count, &add_cluster).await?;
            self.wait_for_idle().await?;
            let kib_per_cluster = round_to_thousandths((read_rss_mib()? - before) * 1024.0 / self.object_count as f64);
            Ok(json!({
                "firstReconcileMs": first_reconcile_ms,
                "firstReconcileInFullFleetMs": measure_median_ms(21, &add_cluster).await?,
                "kibPerCluster": kib_per_cluster,
            }))
        };
        tokio::select! {
            result = measure => result,
            () = manager.run(std::future::pending()) => anyhow::bail!("the manager has stopped"),
        }
    }

    pub async fn bench_pods(&self) -> Result<Value> {
        let namespace = self.create_namespace().await?;
        let member = &self.members[0];
        member
            .create(
                &format!("/api/v1/namespaces/{namespace}/serviceaccounts"),
                &json!({"metadata": {"name": "default"}}),
            )
            .await?;
        let create_pod = async |number: usize| {
            let container = json!({
                "name": "app",
                "image": "web",
                "resources": {"requests": {"cpu": format!("{}m", 1 + number % 50)}},
            });
            let spec = json!({
                "nodeName": format!("node{}", number / 100),
                "automountServiceAccountToken": false,
                "containers": [container],
            });
            member
                .create(
                    &format!("/api/v1/namespaces/{namespace}/pods"),
                    &json!({"metadata": {"name": format!("pod-{number}")}, "spec": spec}),
                )
                .await
        };
        run_concurrently(0..self.object_count, create_pod).await?;
        let read_memory = || self.control_plane.read_memory();
        let before = read_memory();
        let dynamic_scheduling = json!({
            "replicaSchedulingType": "Divided",
            "weightPreference": {"dynamicWeight": "AvailableReplicas"},
        });
        let placement = json!({"placement": {"replicaScheduling": dynamic_scheduling}});
        create_objects(
            &[&self.hub],
            &namespace,
            [build_policy("PropagationPolicy", "all", select_deployments(), placement)],
        )
        .await?;
        let get_allocated_pods = async || {
            let cluster = self.hub.get_opt::<Value>(&format!("{CLUSTERS_PATH}/member1")).await.ok().flatten()?;
            Some(cluster["status"]["resourceSummary"]["allocated"]["pods"].clone())
        };
        wait_until(async || get_allocated_pods().await.is_some_and(|count| !count.is_null())).await?;
        self.wait_for_idle().await?;
        Ok(json!({"before": before, "after": read_memory()}))
    }
}
