//! Propagation to a large number of fake members.

use crate::{
    fleet::{Fleet, create_objects},
    objects::{
        CLUSTERS_PATH, build_image_patch, build_policy, build_workload, get_api_resource, get_object_path,
        select_bindings, select_deployments,
    },
    resource_usage::{measure_seconds, round_to_thousandths, summarize_latencies},
    watches::{ObjectCounter, wait_until},
};
use anyhow::{Result, ensure};
use multicluster::{Source, rest::ApiType};
use regatta_crds::cluster::Cluster;
use regatta_e2e::fake_apiserver::{self, FakeApiServers, FakeMember};
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};
use tokio::time::sleep;

/// Longer than the default, because status updates of a binding with many clusters are coalesced for seconds.
const IDLE_PERIOD: Duration = Duration::from_secs(8);

/// Waits until each of `members` has `count` Deployments whose JSON contains `substring`.
async fn wait_for_deployments(members: &[Arc<FakeMember>], substring: &str, count: usize) -> Result<()> {
    for member in members {
        wait_until(async || member.store.count_objects("deployments", substring) == count).await?;
    }
    Ok(())
}

impl Fleet {
    /// Times edits of one template each, until all `members` have the edit.
    async fn time_fan_out_edits(&self, namespace: &str, members: &[Arc<FakeMember>], label: &str) -> Result<Value> {
        let mut times = Vec::new();
        for number in 0..self.object_count.min(7) {
            let registry = format!("{label}-{number}.example");
            let edit = async {
                self.hub
                    .json_patch(&get_object_path(namespace, &build_workload(number, "")), &build_image_patch(&registry))
                    .await?;
                wait_for_deployments(members, &registry, 1).await
            };
            times.push(measure_seconds(edit).await?);
            sleep(Duration::from_secs(1)).await;
        }
        Ok(summarize_latencies(times))
    }

    async fn measure_cpu_percent(&self) -> f64 {
        let before = self.control_plane.read_cpu_seconds();
        sleep(Duration::from_secs(20)).await;
        round_to_thousandths(100.0 * (self.control_plane.read_cpu_seconds() - before) / 20.0)
    }

    pub async fn bench_many_members(&self, count: usize) -> Result<Value> {
        let fake_servers = FakeApiServers::start(&self.members[0], count).await?;
        let object_count = self.object_count;
        let members = &fake_servers.members[..];
        let is_ready = |json: &str| json.contains(r#""reason":"ClusterReady""#).then(String::new).into_iter().collect();
        let ready_counter = ObjectCounter::watch_source(
            [&self.hub],
            Source::from(ApiType::of::<Cluster>()).with_labels(fake_apiserver::SIMULATED_LABEL),
            is_ready,
        )
        .await;
        let join_all = async {
            fake_servers.join_all(&self.hub).await?;
            ready_counter.wait_for_count("", count).await
        };
        let join_cost = self.measure_cost(count, join_all).await?;

        let namespace = &self.create_namespace().await?;
        let placement =
            json!({"clusterAffinity": {"labelSelector": {"matchLabels": {fake_apiserver::SIMULATED_LABEL: "true"}}}});
        create_objects(
            &[&self.hub],
            namespace,
            [build_policy("PropagationPolicy", "all", select_deployments(), json!({"placement": placement}))],
        )
        .await?;
        let hub_counter = ObjectCounter::watch_kind([&self.hub], namespace, &select_deployments()).await;
        self.wait_for_idle_period(IDLE_PERIOD).await?;
        let create_all = async {
            create_objects(
                &[&self.hub],
                namespace,
                (0..object_count).map(|number| build_workload(number, "v0.example")),
            )
            .await?;
            wait_for_deployments(members, "", object_count).await
        };
        let create_cost = self.measure_cost_with_idle_period(IDLE_PERIOD, object_count, create_all).await?;
        let report_all = async {
            for member in members {
                member.store.mark_deployments_ready();
                tokio::task::yield_now().await;
            }
            hub_counter.wait_for_count(&format!("ready {}", 2 * count), object_count).await
        };
        let status_cost = self.measure_cost_with_idle_period(IDLE_PERIOD, object_count, report_all).await?;
        let bindings_path = get_api_resource(&select_bindings()).collection_path(namespace);
        let max_binding_bytes = self.hub.list_json(&bindings_path).await?.iter().map(String::len).max();
        let idle_usage = json!({
            "percentOfACore": self.measure_cpu_percent().await,
            "sockets": self.control_plane.count_sockets(),
            "largestBindingBytes": max_binding_bytes,
        });
        eprintln!("{idle_usage}");

        let command_times = self
            .time_commands(&[
                ("regatta status", "app-0"),
                (&format!("regatta explain deploy/app-0 -n {namespace}"), "claims it"),
                ("kubectl get clusters", "sim-0000"),
            ])
            .await?;
        eprintln!("{command_times}");

        let count_member_writes = || members.iter().map(|member| member.store.get_write_count()).sum::<usize>();
        let before = count_member_writes();
        let edit = async {
            self.hub
                .json_patch(&get_object_path(namespace, &build_workload(0, "")), &build_image_patch("restart.example"))
                .await?;
            wait_for_deployments(members, "restart.example", 1).await
        };
        let edit_seconds = self.time_after_restart(edit).await?;
        self.wait_for_idle_period(2 * IDLE_PERIOD).await?;
        let restart = json!({
            "editSeconds": edit_seconds,
            "otherMemberWrites": count_member_writes() - before - count,
            "memory": self.control_plane.read_memory(),
        });
        eprintln!("{restart}");

        let (blocked_members, responsive_members) = members.split_at(count / 10);
        let baseline_times = self.time_fan_out_edits(namespace, responsive_members, "healthy").await?;
        self.wait_for_idle_period(IDLE_PERIOD).await?;
        for member in blocked_members {
            member.block_requests.send_replace(true);
        }
        let ready_times = self.time_fan_out_edits(namespace, responsive_members, "first").await?;
        ready_counter.wait_for_count("", responsive_members.len()).await?;
        self.wait_for_idle_period(IDLE_PERIOD).await?;
        let not_ready_times = self.time_fan_out_edits(namespace, responsive_members, "later").await?;
        ensure!(
            self.hub.get(&format!("{CLUSTERS_PATH}/{}", responsive_members[0].name)).await?.contains("ClusterReady")
        );
        let blocked_results = json!({
            "noneHangs": baseline_times,
            "whileStillReady": ready_times,
            "onceNotReady": not_ready_times,
            "memory": self.control_plane.read_memory(),
        });
        Ok(json!({
            "join": join_cost,
            "create": create_cost,
            "status": status_cost,
            "rest": idle_usage,
            "readersMs": command_times,
            "restart": restart,
            "hang": blocked_results,
        }))
    }
}
