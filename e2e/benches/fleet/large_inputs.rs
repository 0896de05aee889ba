//! Scenarios with dependencies, large objects, many selectors, Lua scripts or many kinds.

use crate::{
    fleet::{Fleet, create_objects, run_concurrently},
    objects::{
        build_application, build_config_map, build_kind_selector, build_object, build_policy, build_propagation_policy,
        build_registry_override, build_workload, get_api_resource, get_object_path, select_by_label,
        select_config_maps, select_deployments,
    },
    resource_usage::{measure_seconds, with_floor},
    watches::{ObjectCounter, wait_until},
};
use anyhow::Result;
use multicluster::{Source, rest::RestClient};
use serde_json::{Value, json};

const SCRIPTS: [(&str, &str); 4] = [
    ("replicaResource", "function GetReplicas(kite) return kite.spec.strings, nil end"),
    ("healthInterpretation", "function InterpretHealth(kite) return kite.status ~= nil and kite.status.height > 0 end"),
    ("statusReflection", "function ReflectStatus(kite) return {height = kite.status and kite.status.height or 0} end"),
    (
        "statusAggregation",
        "function AggregateStatus(kite, items)
           local sum = 0
           for _, item in ipairs(items or {}) do sum = sum + (item.status and item.status.height or 0) end
           kite.status = {height = sum}
           return kite
         end",
    ),
];

fn build_crd(group: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version =
        json!({"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let spec = json!({
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": "Kite", "plural": "kites"},
        "versions": [version],
    });
    build_object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &format!("kites.{group}"), "spec", spec)
}

fn build_kite(group: &str, number: usize) -> Value {
    build_object(
        &format!("{group}/v1"),
        "Kite",
        &format!("kite-{number}"),
        "spec",
        json!({"strings": 2, "colour": "red"}),
    )
}

async fn wait_until_served(server: &RestClient, group: &str) -> Result<()> {
    wait_until(async || server.get(&format!("/apis/{group}/v1/kites")).await.is_ok()).await
}

impl Fleet {
    /// Returns the seconds that this client takes to create `objects` in the hub and in `member_count` members.
    pub async fn measure_floor(&self, member_count: usize, objects: impl IntoIterator<Item = Value>) -> Result<f64> {
        let namespace = &self.create_namespace().await?;
        let mut objects = objects.into_iter().peekable();
        // The members are watched here too, so that their load matches the measured run.
        let _watches = ObjectCounter::watch_kind(
            &self.members[..member_count],
            namespace,
            objects.peek().unwrap_or(&select_deployments()),
        )
        .await;
        let seconds = measure_seconds(create_objects(&self.get_servers(member_count), namespace, objects)).await?;
        self.wait_for_idle().await?;
        Ok(seconds)
    }

    /// Measures the cost of creating `objects` on the hub, until each member has `object_count` objects of `kind` with
    /// `tag`.
    async fn measure_delivery(
        &self,
        namespace: &str,
        objects: impl IntoIterator<Item = Value>,
        (kind, tag): (&Value, &str),
    ) -> Result<Value> {
        let counter = ObjectCounter::watch_kind(&self.members, namespace, kind).await;
        self.wait_for_idle().await?;
        let deliver = async {
            create_objects(&[&self.hub], namespace, objects).await?;
            counter.wait_for_count(tag, 3 * self.object_count).await
        };
        self.measure_cost(self.object_count, deliver).await
    }

    pub async fn bench_applications(&self, unmatched_override_count: usize) -> Result<Value> {
        let namespace = &self.create_namespace().await?;
        let build_objects = || (0..self.object_count).flat_map(|n| build_application(n, "v0.example"));
        let unmatched_overrides = (self.object_count..)
            .take(unmatched_override_count)
            .map(|n| build_registry_override(&format!("idle-{n}"), select_by_label(n), "idle.example"));
        let policies = [
            build_propagation_policy("all", select_deployments(), 1..=3),
            build_registry_override("mirror", select_deployments(), "mirror.example"),
        ];
        create_objects(&[&self.hub], namespace, unmatched_overrides.chain(policies)).await?;
        let cost = self.measure_delivery(namespace, build_objects(), (&select_deployments(), "mirror.example")).await?;
        Ok(with_floor(cost, self.measure_floor(3, build_objects()).await?))
    }

    pub async fn bench_large_objects(&self) -> Result<Value> {
        let namespace = &self.create_namespace().await?;
        let build_objects = || (0..self.object_count).map(|n| build_config_map(n, 1_000_000));
        create_objects(&[&self.hub], namespace, [build_propagation_policy("all", select_config_maps(), 1..=3)]).await?;
        let mut cost = self.measure_delivery(namespace, build_objects(), (&select_config_maps(), "")).await?;
        self.time_after_restart(async { Ok(()) }).await?;
        self.wait_for_idle_period(std::time::Duration::from_secs(8)).await?;
        cost["memoryAfterRestart"] = self.control_plane.read_memory();
        Ok(with_floor(cost, self.measure_floor(3, build_objects()).await?))
    }

    /// Creates the Deployments first, so that each new policy has to be matched against all of them.
    pub async fn bench_selectors(&self) -> Result<Value> {
        let namespace = &self.create_namespace().await?;
        let build_objects = || (0..self.object_count).map(|n| build_workload(n, "v0.example"));
        let build_policies = |n| {
            [
                build_registry_override(&format!("app-{n}"), select_by_label(n), "mirror.example"),
                build_propagation_policy(&format!("app-{n}"), select_by_label(n), 1..=3),
            ]
        };
        let objects = build_objects().chain((0..self.object_count).flat_map(build_policies));
        let cost = self.measure_delivery(namespace, objects, (&select_deployments(), "mirror.example")).await?;
        Ok(with_floor(cost, self.measure_floor(3, build_objects()).await?))
    }

    pub async fn bench_scripts(&self) -> Result<Value> {
        let namespace = &self.create_namespace().await?;
        let group = "scripted.example";
        let kind = build_kind_selector(&format!("{group}/v1"), "Kite");
        let build_kites = || (0..self.object_count).map(|n| build_kite(group, n));
        create_objects(&self.get_servers(3), "", [build_crd(group)]).await?;
        let scripts: Value = SCRIPTS.into_iter().map(|(field, script)| (field, json!({"luaScript": script}))).collect();
        let spec = json!({"target": kind, "customizations": scripts});
        create_objects(
            &[&self.hub],
            "",
            [build_object("config.karmada.io/v1alpha1", "ResourceInterpreterCustomization", group, "spec", spec)],
        )
        .await?;
        let warm_up = async {
            let counter = ObjectCounter::watch_kind(&self.members, namespace, &kind).await;
            create_objects(
                &[&self.hub],
                namespace,
                [build_propagation_policy("all", kind.clone(), 1..=3), build_kite(group, self.object_count)],
            )
            .await?;
            counter.wait_for_count("", 3).await?;
            crate::fleet::delete_object(&self.hub, namespace, &build_kite(group, self.object_count)).await?;
            counter.wait_for_count("", 0).await
        };
        // Before the warm-up, the hub may not have discovered that the members serve the kind.
        wait_until_served(&self.hub, group).await?;
        warm_up.await?;
        let create_cost = self.measure_delivery(namespace, build_kites(), (&kind, "")).await?;

        let extract_aggregated = |json: &str| json.contains(r#""height":3"#).then(String::new).into_iter().collect();
        let aggregated_counter = ObjectCounter::watch_source(
            [&self.hub],
            Source::from(get_api_resource(&kind)).in_namespace(namespace),
            extract_aggregated,
        )
        .await;
        let report = async |servers: &[RestClient], namespace: &str| {
            let pairs = build_kites()
                .flat_map(|kite| servers.iter().map(move |server| (server, get_object_path(namespace, &kite))));
            let status = json!({"status": {"height": 1}});
            run_concurrently(pairs, async |(server, path)| server.patch(&format!("{path}/status"), &status).await).await
        };
        let report_all = async {
            report(&self.members, namespace).await?;
            aggregated_counter.wait_for_count("", self.object_count).await
        };
        let status_cost = self.measure_cost(self.object_count, report_all).await?;
        let floor_namespace = &self.create_namespace().await?;
        let servers = self.get_servers(3);
        let floor = measure_seconds(create_objects(&servers, floor_namespace, build_kites())).await?;
        let status_floor =
            measure_seconds(report(&servers.into_iter().cloned().collect::<Vec<_>>(), floor_namespace)).await?;
        Ok(json!({"create": with_floor(create_cost, floor), "status": with_floor(status_cost, status_floor)}))
    }

    /// Installs the CRDs in every server first, then propagates their objects with one wildcard policy.
    pub async fn bench_kinds(&self) -> Result<Value> {
        let groups: Vec<_> = (0..self.object_count).map(|number| format!("group{number}.example")).collect();
        create_objects(&self.get_servers(3), "", groups.iter().map(|group| build_crd(group))).await?;
        for server in self.get_servers(3) {
            for group in &groups {
                wait_until_served(server, group).await?;
            }
        }
        let namespace = &self.create_namespace().await?;
        let build_kites = || groups.iter().map(|group| build_kite(group, 0));
        // This exceeds the members' probe interval.
        self.wait_for_idle_period(std::time::Duration::from_secs(12)).await?;
        let idle_memory = self.control_plane.read_memory();
        let deliver = async {
            create_objects(
                &[&self.hub],
                namespace,
                [build_policy("PropagationPolicy", "all", build_kind_selector("*", "*"), json!({"placement": {}}))],
            )
            .await?;
            create_objects(&[&self.hub], namespace, build_kites()).await?;
            for member in &self.members {
                for kite in build_kites() {
                    wait_until(async || member.get(&get_object_path(namespace, &kite)).await.is_ok()).await?;
                }
            }
            Ok(())
        };
        let mut cost = self.measure_cost(self.object_count, deliver).await?;
        cost["memoryWhileUnused"] = idle_memory;
        cost["sockets"] = self.control_plane.count_sockets().into();
        cost["single"] = self.time_single_creates(namespace, false).await?;
        cost["commandsMs"] =
            self.time_commands(&[("regatta status", "app-"), ("regatta schema", ""), ("regatta doctor", "")]).await?;
        Ok(with_floor(cost, self.measure_floor(3, build_kites()).await?))
    }
}
