//! Logs each ConfigMap of the clusters named `fleet-*`, and records an Event beside it.
//!
//! Start it with `cargo run --example quickstart`. Then `kind create cluster --name fleet-a`, the same with k3d, or a
//! context of such a name in your kubeconfig adds a cluster while it runs.

use multicluster::{
    ClusterEvent, Controller, Manager, Next, Provider, Request,
    k8s_openapi::api::core::v1::ConfigMap,
    kube::{self, Resource},
    process,
    provider::{Combined, Files, Tool},
};

async fn reconcile(Request { cluster, name, object }: Request<ConfigMap>) -> kube::Result<Next> {
    if let Some(config_map) = object {
        println!("ConfigMap {name} is in cluster {}", cluster.name());
        let message = format!("found in cluster {}", cluster.name());
        cluster.events().normal(config_map.object_ref(&()), "ConfigMapFound", &message);
    }
    Ok(Next::Done)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    process::init_logs(tracing::Level::WARN);
    let everywhere = Combined::default().with(Tool::Kind).with(Tool::K3d).with(Files::default());
    let manager = Manager::builder().name("quickstart").provider(everywhere.starting_with("fleet-")).build()?;

    manager.on_cluster(|event| match event {
        ClusterEvent::Added(cluster) => println!("cluster {} was found", cluster.name()),
        ClusterEvent::Updated(cluster) => println!("cluster {} has new settings", cluster.name()),
        ClusterEvent::Removed(cluster) => println!("cluster {} has left", cluster.name()),
    });
    Controller::for_kind::<ConfigMap>().start(&manager, reconcile);

    manager.run(process::terminated()?).await;
    Ok(())
}
