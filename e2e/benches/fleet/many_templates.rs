//! Thousands of templates in two members.

use crate::{
    fleet::{Fleet, create_objects, run_command, run_concurrently},
    objects::{
        build_application, build_config_map, build_image_patch, build_kind_selector, build_propagation_policy,
        build_registry_override, build_workload, get_api_resource, get_object_path, select_bindings,
        select_config_maps, select_deployments,
    },
    resource_usage::{Processes, measure_seconds, round_to_thousandths, summarize_latencies, with_floor},
    watches::{ObjectCounter, wait_until},
};
use anyhow::{Context, Result};
use multicluster::{Source, k8s_openapi::api::coordination::v1::Lease, rest::ApiType};
use regatta_crds::names::SYSTEM_NAMESPACE;
use regatta_e2e::writes::{self, WriteCounts};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use std::time::{Duration, Instant};

const CONTROLLER_MANAGER: &str = "regatta-controller-manager";

impl Fleet {
    pub fn find_controller_manager(&self) -> Processes {
        Processes::from_kubeconfig(&self.kubeconfig, &[CONTROLLER_MANAGER])
    }

    /// Restarts a sandbox's controller manager, and times `operation` from when the new process holds the Lease.
    pub async fn time_after_restart(&self, operation: impl Future<Output = Result<()>>) -> Result<f64> {
        let extract_holder =
            |json: &str| json.contains(r#""holderIdentity":"sandbox""#).then(String::new).into_iter().collect();
        let lease_counter = ObjectCounter::watch_source(
            [&self.hub],
            Source::single_object(ApiType::of::<Lease>(), SYSTEM_NAMESPACE, CONTROLLER_MANAGER),
            extract_holder,
        )
        .await;
        let old_pid = self
            .find_controller_manager()
            .read_pids()
            .next()
            .and_then(Pid::from_raw)
            .context("no controller manager PID file was found")?;
        kill_process(old_pid, Signal::TERM)?;
        lease_counter.wait_for_count("", 0).await?;
        wait_until(async || self.find_controller_manager().read_memory()["mib"] == 0.0).await?;
        let mut up_command = self.build_command("regatta up --dir")?;
        up_command.arg(self.kubeconfig.with_file_name(""));
        let timed = async {
            lease_counter.wait_for_count("", 1).await?;
            measure_seconds(operation).await
        };
        let (_, seconds) = tokio::try_join!(run_command(&mut up_command), timed)?;
        Ok(seconds)
    }

    /// Sets the image registry of Deployment `number`, and waits until both members have the change.
    async fn edit_deployment(
        &self,
        namespace: &str,
        number: usize,
        counter: &ObjectCounter,
        registry: &str,
    ) -> Result<()> {
        self.hub
            .json_patch(&get_object_path(namespace, &build_workload(number, "")), &build_image_patch(registry))
            .await?;
        counter.wait_for_count(registry, 2).await
    }

    async fn count_all_writes(&self) -> Result<Vec<WriteCounts>> {
        Ok(futures::future::try_join_all(self.get_servers(2).into_iter().map(writes::fetch_counts)).await?)
    }

    async fn measure_restarts(&self, namespace: &str, counter: &ObjectCounter) -> Result<Value> {
        let before = self.count_all_writes().await?;
        self.time_after_restart(async { Ok(()) }).await?;
        self.wait_for_idle_period(Duration::from_secs(20)).await?;
        let new_writes: Vec<_> = before
            .iter()
            .zip(self.count_all_writes().await?)
            .map(|(old, new)| writes::subtract_counts(old, new))
            .collect();
        let memory = self.control_plane.read_memory();
        let cpu_seconds = self.find_controller_manager().read_cpu_seconds();
        let mut times = Vec::new();
        for number in [0, self.object_count / 2, self.object_count - 1] {
            let registry = format!("restart-{number}.example");
            let edit = self.edit_deployment(namespace, number, counter, &registry);
            times.push(self.time_after_restart(edit).await?);
            self.wait_for_idle().await?;
        }
        // The floor of a restart: the lists that a controller needs before it can reconcile.
        let kinds = [
            select_bindings(),
            build_kind_selector("policy.karmada.io/v1alpha1", "PropagationPolicy"),
            select_deployments(),
            select_config_maps(),
        ];
        let list = async |kind: &Value| self.hub.list(&get_api_resource(kind).collection_path(""), |_| Ok(())).await;
        let floor = measure_seconds(run_concurrently(&kinds, list)).await?;
        Ok(json!({
            "listingSeconds": floor,
            "writesOfHubAndMembers": new_writes,
            "memory": memory,
            "ownCpuSeconds": cpu_seconds,
            "edit": summarize_latencies(times),
        }))
    }

    /// Times repeated edits of a Deployment in another namespace, while one override changes every copy in `namespace`.
    async fn measure_edits_during_burst(&self, namespace: &str, counter: &ObjectCounter) -> Result<Value> {
        let other_namespace = &self.create_namespace().await?;
        create_objects(
            &[&self.hub],
            other_namespace,
            [build_propagation_policy("all", select_deployments(), 1..=2), build_workload(0, "v0.example")],
        )
        .await?;
        let urgent_counter =
            ObjectCounter::watch_kind(&self.members[..2], other_namespace, &select_deployments()).await;
        let mut times = Vec::new();
        urgent_counter.wait_for_count("", 2).await?;
        create_objects(
            &[&self.hub],
            namespace,
            [build_registry_override("burst", select_deployments(), "burst.example")],
        )
        .await?;
        let edits = async {
            loop {
                let started = Instant::now();
                self.edit_deployment(other_namespace, 0, &urgent_counter, &format!("urgent-{}.example", times.len()))
                    .await?;
                times.push(started.elapsed().as_secs_f64());
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        };
        let burst = tokio::select! {
            burst = measure_seconds(counter.wait_for_count("burst.example", 2 * self.object_count)) => burst?,
            failed = edits => return failed,
        };
        Ok(json!({"burstSeconds": burst, "edit": summarize_latencies(times)}))
    }

    pub async fn bench_policies(&self) -> Result<Value> {
        let count = self.object_count;
        let namespace = &self.create_namespace().await?;
        let build_applications = || (0..count).flat_map(|number| build_application(number, "v0.example"));
        let with_policy = |number| {
            let [config_map, workload] = build_application(number, "v0.example");
            let mut selector = select_deployments();
            selector["name"] = workload["metadata"]["name"].clone();
            [build_propagation_policy(&format!("app-{number}"), selector, 1..=2), config_map, workload]
        };
        let counter = ObjectCounter::watch_kind(&self.members[..2], namespace, &select_deployments()).await;
        let config_map_counter = ObjectCounter::watch_kind(&self.members[..2], namespace, &select_config_maps()).await;
        let deliver = async {
            create_objects(&[&self.hub], namespace, (0..count).flat_map(with_policy)).await?;
            tokio::try_join!(counter.wait_for_count("", 2 * count), config_map_counter.wait_for_count("", 2 * count))
                .map(drop)
        };
        let cost = self.measure_cost(count, deliver).await?;
        let restart = self.measure_restarts(namespace, &counter).await?;
        eprintln!("{restart}");
        let urgent = self.measure_edits_during_burst(namespace, &counter).await?;
        self.wait_for_idle().await?;
        // The floor is measured last, because the controller manager would otherwise cache its objects too.
        let floor = self.measure_floor(2, build_applications()).await?;
        Ok(json!({"create": with_floor(cost, floor), "restart": restart, "urgent": urgent}))
    }

    pub async fn bench_templates(&self) -> Result<Value> {
        let namespace = &self.create_namespace().await?;
        create_objects(&[&self.hub], namespace, [build_propagation_policy("all", select_config_maps(), 1..=2)]).await?;
        let counter = ObjectCounter::watch_kind(&self.members[..2], namespace, &select_config_maps()).await;
        let mut steps = Vec::new();
        self.wait_for_idle().await?;
        let read_heap_mib = || self.control_plane.read_memory()["heapMib"].as_f64().unwrap_or_default();
        let idle_heap_mib = read_heap_mib();
        for numbers in [0..self.object_count / 10, self.object_count / 10..self.object_count] {
            let deliver = async {
                create_objects(&[&self.hub], namespace, numbers.clone().map(|number| build_config_map(number, 200)))
                    .await?;
                counter.wait_for_count("", 2 * numbers.end).await
            };
            let mut cost = self.measure_cost(numbers.len(), deliver).await?;
            let get_per_template =
                |key: &str| cost[key].as_f64().map(|total| round_to_thousandths(1000.0 * total / numbers.len() as f64));
            cost["each"] = json!({
                "ms": get_per_template("seconds"),
                "quietAfterMs": get_per_template("quietAfterSeconds"),
                "ownCpuMs": get_per_template("ownCpuSeconds"),
                "kib": round_to_thousandths(1024.0 * (read_heap_mib() - idle_heap_mib) / numbers.end as f64),
            });
            steps.push(cost);
        }
        Ok(steps.into())
    }
}
