//! Scenarios in which one change reschedules every template: a policy edit, a join and a failover.

use crate::{
    fleet::{Fleet, create_objects, delete_object, run_command, run_concurrently},
    objects::{
        CLUSTERS_PATH, build_application, build_policy, build_propagation_policy, build_workload, get_object_path,
        select_config_maps, select_deployments,
    },
    resource_usage::{measure_seconds, with_floor},
    watches::ObjectCounter,
};
use anyhow::Result;
use serde_json::{Value, json};

impl Fleet {
    pub fn build_workloads(&self) -> impl Iterator<Item = Value> {
        (0..self.object_count).map(|number| build_workload(number, "v0.example"))
    }

    /// Creates `policy` and `objects` on the hub, and waits until member1 has the Deployments and the hub is idle.
    pub async fn deploy_objects(
        &self,
        namespace: &str,
        policy: Value,
        objects: impl Iterator<Item = Value>,
    ) -> Result<ObjectCounter> {
        let counter = ObjectCounter::watch_kind(&self.members[..1], namespace, &select_deployments()).await;
        create_objects(&[&self.hub], namespace, [policy].into_iter().chain(objects)).await?;
        counter.wait_for_count("", self.object_count).await?;
        self.wait_for_idle().await?;
        Ok(counter)
    }

    /// No copy is healthy, so no deletion waits for a healthy replacement.
    pub async fn bench_move(&self) -> Result<Value> {
        let namespace = &self.create_namespace().await?;
        let build_objects = || (0..self.object_count).flat_map(|n| build_application(n, "v0.example"));
        let old_counter = self
            .deploy_objects(namespace, build_propagation_policy("all", select_deployments(), [1]), build_objects())
            .await?;
        let old_config_map_counter =
            ObjectCounter::watch_kind(&self.members[..1], namespace, &select_config_maps()).await;
        let new_counter = ObjectCounter::watch_kind(&self.members[1..2], namespace, &select_deployments()).await;
        let move_all = async {
            let policy = build_propagation_policy("all", select_deployments(), [2]);
            self.hub.patch(&get_object_path(namespace, &policy), &policy).await?;
            tokio::try_join!(
                new_counter.wait_for_count("", self.object_count),
                old_counter.wait_for_count("", 0),
                old_config_map_counter.wait_for_count("", 0)
            )
            .map(drop)
        };
        let cost = self.measure_cost(self.object_count, move_all).await?;
        let unused_member = &self.members[2];
        let floor = async {
            create_objects(&[unused_member], namespace, build_objects()).await?;
            run_concurrently(build_objects(), async |object| delete_object(unused_member, namespace, &object).await)
                .await
        };
        Ok(with_floor(cost, measure_seconds(floor).await?))
    }

    pub async fn bench_join(&self) -> Result<Value> {
        let namespace = &self.create_namespace().await?;
        let floor_namespace = &self.create_namespace().await?;
        run_command(&mut self.build_command("regatta unjoin member3")?).await?;
        self.deploy_objects(
            namespace,
            build_propagation_policy("all", select_deployments(), 1..=3),
            self.build_workloads(),
        )
        .await?;
        let counter = ObjectCounter::watch_kind(&self.members[2..], namespace, &select_deployments()).await;
        let join = async {
            run_command(&mut self.build_command("regatta join member3")?).await?;
            counter.wait_for_count("", self.object_count).await
        };
        let cost = self.measure_cost(self.object_count, join).await?;
        let floor =
            measure_seconds(create_objects(&[&self.members[2]], floor_namespace, self.build_workloads())).await?;
        Ok(with_floor(cost, floor))
    }

    pub async fn bench_failover(&self) -> Result<Value> {
        let namespace = &self.create_namespace().await?;
        let cluster_path = format!("{CLUSTERS_PATH}/member1");
        let build_group = |name: &str| json!({"affinityName": name, "clusterNames": [name]});
        let dynamic = json!({
            "replicaSchedulingType": "Divided",
            "replicaDivisionPreference": "Weighted",
            "weightPreference": {"dynamicWeight": "AvailableReplicas"},
        });
        let placement = json!({
            "clusterAffinities": [build_group("member1"), build_group("member2")],
            "replicaScheduling": dynamic,
        });
        let policy = build_policy("PropagationPolicy", "all", select_deployments(), json!({"placement": placement}));
        self.deploy_objects(namespace, policy, self.build_workloads()).await?;
        let new_counter = ObjectCounter::watch_kind(&self.members[1..2], namespace, &select_deployments()).await;
        let move_all = async {
            self.hub
                .patch(&cluster_path, &json!({"spec": {"taints": [{"key": "bench", "effect": "NoExecute"}]}}))
                .await?;
            new_counter.wait_for_count("", self.object_count).await
        };
        let cost = self.measure_cost(self.object_count, move_all).await?;
        self.hub.patch(&cluster_path, &json!({"spec": {"taints": null}})).await?;
        let floor = measure_seconds(create_objects(&[&self.members[2]], namespace, self.build_workloads())).await?;
        Ok(with_floor(cost, floor))
    }
}
