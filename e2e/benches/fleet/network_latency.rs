//! Propagation to members behind a TCP relay that delays every byte by [`ONE_WAY_DELAY`].

use crate::{
    fleet::{Fleet, create_objects},
    objects::{CLUSTERS_PATH, build_propagation_policy, build_workload, select_deployments},
    resource_usage::{measure_seconds, round_to_thousandths},
    watches::ObjectCounter,
};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::time::Duration;
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};

const ONE_WAY_DELAY: Duration = Duration::from_millis(50);

async fn copy_with_delay(mut reader: OwnedReadHalf, mut writer: OwnedWriteHalf) -> io::Result<()> {
    let (sender, mut receiver) = mpsc::channel(4096);
    let read_loop = async move {
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = reader.read(&mut buffer).await? {
            sender.send((Instant::now() + ONE_WAY_DELAY, buffer[..length].to_vec())).await.map_err(io::Error::other)?;
        }
        Ok(())
    };
    let write_loop = async move {
        while let Some((deadline, bytes)) = receiver.recv().await {
            sleep_until(deadline).await;
            writer.write_all(&bytes).await?;
        }
        io::Result::Ok(())
    };
    tokio::try_join!(read_loop, write_loop)?;
    Ok(())
}

async fn relay_connection(client: TcpStream, address: String) -> io::Result<()> {
    // Simulates the round trip of the TCP handshake.
    sleep(2 * ONE_WAY_DELAY).await;
    let upstream = TcpStream::connect(address).await?;
    client.set_nodelay(true)?;
    upstream.set_nodelay(true)?;
    let (client_reader, client_writer) = client.into_split();
    let (upstream_reader, upstream_writer) = upstream.into_split();
    tokio::try_join!(copy_with_delay(client_reader, upstream_writer), copy_with_delay(upstream_reader, client_writer))?;
    Ok(())
}

impl Fleet {
    async fn time_delivery(&self) -> Result<f64> {
        let namespace = &self.create_namespace().await?;
        create_objects(&[&self.hub], namespace, [build_propagation_policy("all", select_deployments(), 1..=3)]).await?;
        let counter = ObjectCounter::watch_kind(&self.members, namespace, &select_deployments()).await;
        self.wait_for_idle().await?;
        let deliver = async {
            create_objects(
                &[&self.hub],
                namespace,
                (0..self.object_count).map(|number| build_workload(number, "v0.example")),
            )
            .await?;
            counter.wait_for_count("", 3 * self.object_count).await
        };
        let seconds = measure_seconds(deliver).await?;
        self.wait_for_idle().await?;
        Ok(seconds)
    }

    pub async fn bench_network_latency(&self) -> Result<Value> {
        // A warm-up run, whose result is discarded.
        self.time_delivery().await?;
        let loopback_seconds = self.time_delivery().await?;
        for number in 1..=3 {
            let path = format!("{CLUSTERS_PATH}/member{number}");
            let listener = TcpListener::bind("127.0.0.1:0").await?;
            let cluster: Value = self.hub.get_opt(&path).await?.unwrap_or_default();
            let address = cluster["spec"]["apiEndpoint"].as_str().and_then(|url| url.strip_prefix("https://"));
            let address = address.context("a Cluster has no endpoint")?.to_owned();
            let endpoint = listener.local_addr()?;
            tokio::spawn(async move {
                while let Ok((socket, _)) = listener.accept().await {
                    tokio::spawn(relay_connection(socket, address.clone()));
                }
            });
            self.hub.patch(&path, &json!({"spec": {"apiEndpoint": format!("https://{endpoint}")}})).await?;
        }
        self.wait_for_idle_period(Duration::from_secs(12)).await?;
        let delayed_seconds = self.time_delivery().await?;
        let namespace = self.create_namespace().await?;
        create_objects(&[&self.hub], &namespace, [build_propagation_policy("all", select_deployments(), 1..=3)])
            .await?;
        let single = self.time_single_creates(&namespace, false).await?;
        Ok(json!({
            "loopbackSeconds": loopback_seconds,
            "seconds": delayed_seconds,
            "overLoopback": round_to_thousandths(delayed_seconds / loopback_seconds),
            "single": single,
        }))
    }
}
