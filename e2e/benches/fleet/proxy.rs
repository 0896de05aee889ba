//! Compares reads through the hub's proxy with the same reads sent directly to the members.

use crate::{
    fleet::{Fleet, create_objects},
    objects::{build_config_map, build_workload},
    resource_usage::measure_median_ms,
};
use anyhow::Result;
use futures::future::try_join_all;
use serde_json::{Value, json};

const GROUP_PATH: &str = "/apis/cluster.karmada.io/v1alpha1";

impl Fleet {
    pub async fn bench_proxy(&self) -> Result<Value> {
        let namespace = self.create_namespace().await?;
        let member = &self.members[0];
        let config_maps_path = format!("/api/v1/namespaces/{namespace}/configmaps");
        let get_via_proxy = async |cluster: &str, path: &str| {
            Ok(self.hub.get(&format!("{GROUP_PATH}/clusters/{cluster}/proxy{path}")).await?)
        };
        create_objects(&[member], &namespace, [build_config_map(0, 200)]).await?;
        self.wait_for_idle().await?;
        let object_path = format!("{config_maps_path}/app-0");
        let small = json!({
            "direct": measure_median_ms(2000, async || Ok(member.get(&object_path).await?)).await?,
            // The aggregated API server handles this path without calling a member.
            "aggregatorHop": measure_median_ms(2000, async || Ok(self.hub.get(GROUP_PATH).await?)).await?,
            "proxy": measure_median_ms(2000, async || get_via_proxy("member1", &object_path).await).await?,
        });

        create_objects(&[member], &namespace, (1..=100).map(|number| build_config_map(number, 1_000_000))).await?;
        self.wait_for_idle().await?;
        let large = json!({
            "memoryBefore": self.control_plane.read_memory(),
            "direct": measure_median_ms(5, async || Ok(member.get(&config_maps_path).await?)).await?,
            "proxy": measure_median_ms(5, async || get_via_proxy("member1", &config_maps_path).await).await?,
            "memoryAfter": self.control_plane.read_memory(),
        });

        create_objects(
            &self.get_servers(3)[1..],
            &namespace,
            (0..self.object_count).map(|number| build_workload(number, "v0.example")),
        )
        .await?;
        self.wait_for_idle().await?;
        let deployments_path = format!("/apis/apps/v1/namespaces/{namespace}/deployments");
        let list_all_members =
            async || Ok(try_join_all(self.members.iter().map(|member| member.get(&deployments_path))).await?);
        let fan_out = json!({
            "oneDirect": measure_median_ms(21, async || Ok(member.get(&deployments_path).await?)).await?,
            "allDirect": measure_median_ms(21, list_all_members).await?,
            "proxy": measure_median_ms(21, async || get_via_proxy("*", &deployments_path).await).await?,
        });
        Ok(json!({"smallMs": small, "largeMs": large, "fleetMs": fan_out}))
    }
}
