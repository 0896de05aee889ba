//! Measures whether memory, tasks and sockets stay constant while objects with new names are created and deleted.

use crate::{
    fleet::{Fleet, create_objects, delete_object},
    objects::{
        CLUSTERS_PATH, build_application, build_image_patch, build_propagation_policy, build_ready_status,
        build_registry_override, get_object_path, select_deployments,
    },
    watches::ObjectCounter,
};
use anyhow::{Context, Result};
use multicluster::{error::ignore_status_codes, rest::RestClient};
use regatta_e2e::fake_apiserver::FakeApiServers;
use serde_json::{Value, json};
use std::{
    collections::VecDeque,
    fs,
    time::{Duration, Instant},
};
use tokio::time::{MissedTickBehavior, interval};

/// Each step creates an application, edits one, reports one as ready and deletes one.
const STEPS_PER_MINUTE: usize = 60;
/// The number of applications that exist at the same time.
const LIVE_APPLICATION_COUNT: usize = 100;

impl Fleet {
    async fn read_task_count(&self) -> Result<Option<u64>> {
        let proc_directory = self
            .find_controller_manager()
            .list_proc_directories()
            .next()
            .context("no controller manager PID file was found")?;
        let arguments = fs::read_to_string(proc_directory.join("cmdline"))?;
        let address = arguments.split('\0').find_map(|argument| argument.strip_prefix("--listen="));
        let config = kube::Config::new(
            format!("http://{}", address.context("the controller manager has no --listen argument")?).parse()?,
        );
        let metrics = RestClient::connect(&config, Default::default())?.get("/metrics").await?;
        Ok(metrics.lines().find_map(|line| line.strip_prefix("regatta_tasks ")?.parse().ok()))
    }

    async fn run_churn_step(
        &self,
        applications: &mut VecDeque<(String, [Value; 2])>,
        namespace: &str,
        number: usize,
    ) -> Result<()> {
        let mut random = fastrand::Rng::with_seed(number as u64);
        let objects = build_application(number, "v0.example");
        create_objects(&[&self.hub], namespace, objects.clone()).await?;
        applications.push_back((namespace.into(), objects));
        let (namespace, [_, deployment]) = &applications[random.usize(..applications.len())];
        let path = get_object_path(namespace, deployment);
        self.hub.json_patch(&path, &build_image_patch(&format!("v{number}.example"))).await?;
        for member in &self.members {
            let Some(copy) = member.get_opt::<Value>(&path).await? else { continue };
            let status = build_ready_status(copy["metadata"]["generation"].clone(), 2);
            ignore_status_codes(member.patch(&format!("{path}/status"), &status).await, &[404])?;
        }
        for (namespace, objects) in applications.drain(..applications.len().saturating_sub(LIVE_APPLICATION_COUNT)) {
            for object in objects.iter().rev() {
                delete_object(&self.hub, &namespace, object).await?;
            }
        }
        Ok(())
    }

    /// Runs for `minutes`. Each minute creates a namespace with policies, moves the previous namespace's applications,
    /// joins a cluster and lists Works.
    pub async fn bench_churn(&self, minutes: u64) -> Result<Value> {
        let fake_servers = FakeApiServers::start(&self.members[0], minutes as usize).await?;
        let mut applications = VecDeque::new();
        let mut namespaces = VecDeque::<String>::new();
        let mut samples = Vec::new();
        let mut ticks = interval(Duration::from_secs(60) / STEPS_PER_MINUTE as u32);
        let started = Instant::now();
        ticks.set_missed_tick_behavior(MissedTickBehavior::Burst);
        for (minute, new_member) in fake_servers.members.iter().enumerate() {
            let namespace = self.create_namespace().await?;
            let policies = [
                build_propagation_policy("all", select_deployments(), 1..=2),
                build_registry_override("mirror", select_deployments(), "mirror.example"),
            ];
            create_objects(&[&self.hub], &namespace, policies).await?;
            if let Some(previous_namespace) = namespaces.back() {
                let moved_policy = build_propagation_policy("all", select_deployments(), 2..=3);
                self.hub.patch(&get_object_path(previous_namespace, &moved_policy), &moved_policy).await?;
            }
            fake_servers.join(&self.hub, new_member).await?;
            for step in 0..STEPS_PER_MINUTE {
                ticks.tick().await;
                self.run_churn_step(&mut applications, &namespace, minute * STEPS_PER_MINUTE + step).await?;
            }
            self.hub.get("/apis/work.karmada.io/v1alpha1/works").await?;
            namespaces.push_back(namespace);
            let expired_paths =
                namespaces.drain(..namespaces.len().saturating_sub(3)).map(|name| format!("/api/v1/namespaces/{name}"));
            let secret = format!("/api/v1/namespaces/karmada-cluster/secrets/{}", new_member.name);
            let cluster = format!("{CLUSTERS_PATH}/{}", new_member.name);
            let sample = json!({
                "minute": started.elapsed().as_secs() / 60,
                "memory": self.control_plane.read_memory(),
                "sockets": self.control_plane.count_sockets(),
                "tasks": self.read_task_count().await?,
            });
            eprintln!("{sample}");
            samples.push(sample);
            for path in expired_paths.chain([cluster, secret]) {
                let existing: Value = self.hub.get_opt(&path).await?.unwrap_or_default();
                self.hub.delete(&path, existing["metadata"]["uid"].as_str().unwrap_or_default(), None).await?;
            }
        }
        // No copy of a deleted application may remain.
        let counter = ObjectCounter::watch_kind(&self.members[1..2], "", &select_deployments()).await;
        counter.wait_for_count("", applications.len()).await?;
        Ok(samples.into())
    }
}
