//! The `headline` scenario: create, edit, status and delete of Deployments in three members.

use crate::{
    fleet::{Fleet, create_objects, delete_object, run_concurrently},
    objects::{
        build_image_patch, build_policy, build_ready_status, build_workload, get_object_path, select_deployments,
    },
    resource_usage::{round_to_thousandths, summarize_latencies, with_floor},
    watches::ObjectCounter,
};
use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::{Value, json};
use std::time::{Duration, Instant};

pub const PHASES: [&str; 4] = ["create", "edit", "status", "delete"];

impl Fleet {
    /// Times sequential creates on an idle fleet, each until every member has the object. If `is_floor`, this client
    /// also writes to the members itself.
    pub async fn time_single_creates(&self, namespace: &str, is_floor: bool) -> Result<Value> {
        let member_counter = ObjectCounter::watch_kind(&self.members, namespace, &select_deployments()).await;
        let mut times = Vec::new();
        for number in 0..21 {
            let registry = format!("single-{number}.example");
            let started = Instant::now();
            let object = build_workload(self.object_count + number, &registry);
            create_objects(&[&self.hub], namespace, [object.clone()]).await?;
            if is_floor {
                let create_in_member = async |member| create_objects(&[member], namespace, [object.clone()]).await;
                try_join_all(self.members.iter().map(create_in_member)).await?;
            }
            member_counter.wait_for_count(&registry, 3).await?;
            times.push(started.elapsed().as_secs_f64());
            tokio::time::sleep(Duration::from_millis(400)).await;
        }
        Ok(summarize_latencies(times))
    }

    async fn measure_lifecycle(&self, is_floor: bool) -> Result<Value> {
        let namespace = &self.create_namespace().await?;
        let count = self.object_count;
        let policy = build_policy("PropagationPolicy", "all", select_deployments(), json!({"placement": {}}));
        if !is_floor {
            create_objects(&[&self.hub], namespace, [policy]).await?;
        }
        let member_counter = ObjectCounter::watch_kind(&self.members, namespace, &select_deployments()).await;
        let hub_counter = ObjectCounter::watch_kind([&self.hub], namespace, &select_deployments()).await;
        let objects: Vec<_> = (0..count).map(|number| build_workload(number, "v1.example")).collect();
        let servers = self.get_servers(3);
        let written_servers = self.get_servers(if is_floor { 3 } else { 0 });
        let list_pairs = |indexes: std::ops::Range<usize>| {
            objects.iter().flat_map(move |object| indexes.clone().map(move |index| (index, object)))
        };
        self.wait_for_idle().await?;

        let create = async {
            create_objects(&written_servers, namespace, objects.clone()).await?;
            member_counter.wait_for_count("", 3 * count).await
        };
        let create_cost = self.measure_cost(count, create).await?;
        let edit_all = async {
            let patch = build_image_patch("v2.example");
            let edit = async |(index, object): (usize, _)| {
                servers[index].json_patch(&get_object_path(namespace, object), &patch).await
            };
            run_concurrently(list_pairs(0..written_servers.len()), edit).await?;
            member_counter.wait_for_count("v2.example", 3 * count).await
        };
        let edit_cost = self.measure_cost(count, edit_all).await?;
        let report_all = async {
            let report = async |(index, object): (usize, _)| {
                let status = build_ready_status(2, if index == 0 { 6 } else { 2 });
                servers[index].patch(&format!("{}/status", get_object_path(namespace, object)), &status).await
            };
            run_concurrently(list_pairs(usize::from(!is_floor)..4), report).await?;
            hub_counter.wait_for_count("ready 6", count).await
        };
        let status_cost = self.measure_cost(count, report_all).await?;
        let delete_all = async {
            run_concurrently(list_pairs(0..written_servers.len()), async |(index, object)| {
                delete_object(servers[index], namespace, object).await
            })
            .await?;
            member_counter.wait_for_count("", 0).await
        };
        let delete_cost = self.measure_cost(count, delete_all).await?;
        drop(member_counter);
        let single = self.time_single_creates(namespace, is_floor).await?;
        Ok(json!({
            "create": create_cost,
            "edit": edit_cost,
            "status": status_cost,
            "delete": delete_cost,
            "single": single,
        }))
    }

    pub async fn bench_baseline(&self) -> Result<Value> {
        self.wait_for_idle().await?;
        let idle_memory = self.control_plane.read_memory();
        let floor = self.measure_lifecycle(true).await?;
        let mut result = self.measure_lifecycle(false).await?;
        let get_number = |value: &Value| value.as_f64().context("a result lacks a numeric value");
        for phase in PHASES {
            result[phase] = with_floor(result[phase].take(), get_number(&floor[phase]["seconds"])?);
        }
        let single_ms = get_number(&result["single"]["medianMs"])?;
        let floor_ms = get_number(&floor["single"]["medianMs"])?;
        result["single"]["floorMs"] = floor_ms.into();
        result["single"]["overFloor"] = round_to_thousandths(single_ms / floor_ms).into();
        result["idle"] = idle_memory;
        result["product"] = json!(self.control_plane.get_product_name());
        Ok(result)
    }
}
