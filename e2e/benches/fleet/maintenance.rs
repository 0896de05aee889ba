//! Times the commands that change the fleet. Each runs once, on the state that the previous one produced.

use crate::{
    commands::write_manifests,
    fleet::{Fleet, create_objects, run_command},
    objects::{build_application, build_policy, select_deployments},
    resource_usage::measure_seconds,
};
use anyhow::Result;
use serde_json::{Value, json};

impl Fleet {
    pub async fn bench_maintenance(&self) -> Result<Value> {
        let directory = tempfile::tempdir()?;
        let namespace = &self.create_namespace().await?;
        let kubectl_namespace = self.create_namespace().await?;
        let apply_namespace = self.create_namespace().await?;
        let promote_namespace = self.create_namespace().await?;
        let file = write_manifests(directory.path(), "all.yaml", self.build_workloads())?;
        let weighted = json!({"replicaSchedulingType": "Divided", "replicaDivisionPreference": "Weighted"});
        // No copy becomes healthy here, so a drain must not wait for healthy replacements.
        let policy_spec =
            json!({"placement": {"replicaScheduling": weighted}, "failover": {"cluster": {"purgeMode": "Directly"}}});
        let objects = [build_policy("PropagationPolicy", "all", select_deployments(), policy_spec)]
            .into_iter()
            .chain(self.build_workloads());
        create_objects(&[&self.hub], namespace, objects).await?;
        create_objects(&[&self.members[0]], &promote_namespace, build_application(0, "v0.example")).await?;
        let mut times = Vec::new();
        for line in [
            &format!("kubectl apply -f {file} -n {kubectl_namespace}"),
            &format!("regatta apply -f {file} -n {apply_namespace} -C member1,member2"),
            &format!("regatta wait -f {file} -n {apply_namespace} --for applied"),
            &format!("regatta promote deploy/app-0 -n {promote_namespace} -C member1"),
            &format!("regatta rebalance --all -n {namespace}"),
            "regatta rotate member1",
            "regatta taint member3 bench=1:NoSchedule",
            "regatta drain member3 --timeout 2m",
            "regatta uncordon member3",
            "regatta resume --all",
            "regatta unjoin member2",
            "regatta unjoin member1 --purge --wait 2m",
        ] {
            self.wait_for_idle().await?;
            let time = json!({line: measure_seconds(run_command(&mut self.build_command(line)?)).await?});
            eprintln!("{time}");
            times.push(time);
        }
        Ok(times.into())
    }
}
