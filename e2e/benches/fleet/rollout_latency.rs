//! Measures the latency from a passed rollout gate to the next cluster's write, and from drift to its report.

use crate::{
    fleet::{Fleet, create_objects},
    objects::{
        build_image_patch, build_object, build_policy, build_ready_status, get_api_resource, select_deployments,
    },
    resource_usage::summarize_latencies,
    watches::wait_until,
};
use anyhow::Result;
use multicluster::{
    cache::{Cache, Source},
    connection::Connection,
};
use serde_json::{Value, json};
use std::time::Instant;
use tokio::sync::watch;

fn get_binding_path(namespace: &str, number: usize) -> String {
    format!("/apis/work.karmada.io/v1alpha2/namespaces/{namespace}/resourcebindings/app-{number}-deployment")
}

impl Fleet {
    /// The members run no controllers, so this client writes the status that makes a copy healthy.
    pub async fn bench_rollout_gates(&self) -> Result<Value> {
        let namespace = self.create_namespace().await?;
        let build_stage = |name: &str, approval| {
            json!({
                "name": name,
                "clusterSelector": {"clusterNames": [name]},
                "approval": approval,
            })
        };
        let strategy = json!({
            "staged": {
                "stages": [build_stage("member1", false), build_stage("member2", false), build_stage("member3", true)],
            },
        });
        let staged_policy = build_policy(
            "PropagationPolicy",
            "all",
            select_deployments(),
            json!({"placement": {}, "rolloutStrategy": strategy}),
        );
        self.deploy_objects(&namespace, staged_policy, self.build_workloads()).await?;
        let path = format!("/apis/apps/v1/namespaces/{namespace}/deployments/app-0");
        let changed = watch::Sender::new(());
        let start_informer = |member| {
            let changed = changed.clone();
            let cache = Cache::new(|json, _| Ok(json.to_owned()), move |_| changed.send_replace(()));
            cache.spawn(
                &Connection::new(Clone::clone(member)),
                Source::single_object(get_api_resource(&select_deployments()), &namespace, "app-0"),
            )
        };
        let informers: Vec<_> = self.members.iter().map(start_informer).collect();
        let wait_for_substring = async |index: usize, substring: &str| {
            changed
                .subscribe()
                .wait_for(|()| informers[index].list().iter().any(|json| json.contains(substring)))
                .await
                .map(drop)
        };
        let report_healthy = async |index: usize| {
            let mut copy = self.members[index].get_opt::<Value>(&path).await?.unwrap_or_default();
            let generation = copy["metadata"]["generation"].take();

            let started = Instant::now();
            self.members[index]
                .patch(&format!("{path}/status"), &build_ready_status(generation, 2))
                .await
                .map(|_| started)
        };
        let binding = get_binding_path(&namespace, 0);
        let get_rollout = async || {
            self.hub.get_opt::<Value>(&binding).await.ok().flatten().unwrap_or_default()["spec"]["rollout"].take()
        };
        wait_for_substring(2, "v0.example").await?;
        let mut health_latencies = Vec::new();
        let mut approval_latencies = Vec::new();
        for round in 1..=21 {
            let registry = format!("v{round}.example");
            self.hub.json_patch(&path, &build_image_patch(&registry)).await?;
            wait_for_substring(0, &registry).await?;
            let started = report_healthy(0).await?;
            wait_for_substring(1, &registry).await?;
            health_latencies.push(started.elapsed().as_secs_f64());
            report_healthy(1).await?;
            wait_until(async || get_rollout().await["awaitsApproval"].is_string()).await?;
            let revision = get_rollout().await["revisions"]
                .as_array()
                .and_then(|revisions| revisions.last())
                .map(|latest| latest["name"].clone());
            let spec = json!({
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "name": "app-0",
                "revision": revision,
                "stage": "member3",
            });
            let started = Instant::now();
            let approval =
                build_object("rollout.regatta.io/v1alpha1", "RolloutApproval", &format!("round-{round}"), "spec", spec);
            create_objects(&[&self.hub], &namespace, [approval]).await?;
            wait_for_substring(2, &registry).await?;
            approval_latencies.push(started.elapsed().as_secs_f64());
            report_healthy(2).await?;
            wait_until(async || get_rollout().await["clusters"].is_null()).await?;
        }
        Ok(json!({
            "afterHealth": summarize_latencies(health_latencies),
            "afterApproval": summarize_latencies(approval_latencies),
        }))
    }

    /// Each round uses a different Deployment, because repeated repairs of one object are rate-limited.
    pub async fn bench_drift(&self) -> Result<Value> {
        let namespace = self.create_namespace().await?;
        let policy = build_policy("PropagationPolicy", "all", select_deployments(), json!({"placement": {}}));
        self.deploy_objects(&namespace, policy, self.build_workloads()).await?;
        let mut times = Vec::new();
        for number in 0..self.object_count.min(21) {
            let path = format!("/apis/apps/v1/namespaces/{namespace}/deployments/app-{number}");
            let binding = get_binding_path(&namespace, number);
            let started = Instant::now();
            self.members[0].json_patch(&path, &build_image_patch("hotfix.example")).await?;
            wait_until(async || self.hub.get(&binding).await.is_ok_and(|json| json.contains(r#""reverted":true"#)))
                .await?;
            times.push(started.elapsed().as_secs_f64());
        }
        Ok(summarize_latencies(times))
    }
}
