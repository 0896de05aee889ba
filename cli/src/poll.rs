//! Polling with a timeout.

use anyhow::Context;
use std::{fmt::Display, io, time::Duration};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

/// Polls `check` until it returns a value or an error. Returns `None` after `timeout`.
pub async fn wait_until<T>(
    timeout: Duration,
    mut check: impl AsyncFnMut() -> anyhow::Result<Option<T>>,
) -> anyhow::Result<Option<T>> {
    let start_time = Instant::now();
    loop {
        // A slow check may return stale state, so the last check must start after `timeout`.
        let is_last_check = start_time.elapsed() >= timeout;
        let value = check().await?;
        if value.is_some() || is_last_check {
            return Ok(value);
        }
        sleep((start_time.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_millis(200))).await;
    }
}

/// Polls `check` until it succeeds. After `timeout`, returns the message of its last error, without its causes.
pub async fn wait_until_ok<E: Display>(
    timeout: Duration,
    mut check: impl AsyncFnMut() -> Result<(), E>,
) -> anyhow::Result<()> {
    let mut last_error = String::new();
    let success =
        wait_until(timeout, async || Ok(check().await.map_err(|error| last_error = error.to_string()).ok())).await?;
    success.ok_or_else(|| anyhow::Error::msg(last_error))
}

/// Waits until `address` (`host:port`) accepts connections, so that a dependent container does not crash at startup.
pub async fn wait_for_port(address: &str) -> anyhow::Result<()> {
    let try_connect = async || match timeout(Duration::from_secs(1), TcpStream::connect(address)).await {
        Ok(connected) => connected.map(drop),
        Err(_) => Err(io::Error::from(io::ErrorKind::TimedOut)),
    };
    wait_until_ok(Duration::from_mins(5), try_connect).await.with_context(|| format!("nothing listens at {address}"))
}
