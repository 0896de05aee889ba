//! Measures an operation's duration, CPU time, memory and hub writes.

use crate::fleet::Fleet;
use anyhow::Result;
use regatta_e2e::writes::{self, WriteCounts};
use serde_json::{Value, json};
use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};
use tokio::time::sleep;

/// The hub is idle once it has received no write for this long.
const IDLE_PERIOD: Duration = Duration::from_secs(3);

/// A set of processes, identified by the paths of their PID files.
pub struct Processes(Vec<PathBuf>);

/// Rounds `value` to three decimal places.
pub fn round_to_thousandths(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

/// Reads a memory `field` of a process, such as `VmRSS:`, in MiB.
pub fn read_memory_mib(proc_directory: &Path, field: &str) -> Option<f64> {
    let file_name = if field == "Pss:" { "smaps_rollup" } else { "status" };
    let content = fs::read_to_string(proc_directory.join(file_name)).ok()?;
    let (_, remainder) = content.split_once(field)?;
    let kib: f64 = remainder.split_whitespace().next()?.parse().ok()?;
    Some(kib / 1024.0)
}

impl Processes {
    /// Selects the PID files whose names start with one of `prefixes`, in the `pids/` directory next to `kubeconfig`.
    pub fn from_kubeconfig(kubeconfig: &Path, prefixes: &[&str]) -> Self {
        let files = fs::read_dir(kubeconfig.with_file_name("pids")).into_iter().flatten().flatten();
        let has_prefix =
            |file: &fs::DirEntry| prefixes.iter().any(|prefix| file.file_name().to_string_lossy().starts_with(prefix));
        Self(files.filter(has_prefix).map(|file| file.path()).collect())
    }

    /// Returns the first segment of the processes' names, such as `regatta`.
    pub fn get_product_name(&self) -> Option<&str> {
        self.0.first()?.file_name()?.to_str()?.split('-').next()
    }

    pub fn read_pids(&self) -> impl Iterator<Item = i32> {
        self.0.iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok())
    }

    /// Returns each process's directory in `/proc`.
    pub fn list_proc_directories(&self) -> impl Iterator<Item = PathBuf> {
        self.read_pids().map(|pid| format!("/proc/{pid}").into())
    }

    /// Returns the processes' CPU time, including that of reaped and running children such as Lua workers.
    pub fn read_cpu_seconds(&self) -> f64 {
        let read_ticks = |directory: PathBuf| {
            let stat = fs::read_to_string(directory.join("stat")).ok()?;
            let (_, fields) = stat.rsplit_once(") ")?;
            // utime, stime, cutime and cstime, in ticks of 10 ms.
            let times = fields.split(' ').skip(11).take(4);
            Some(times.filter_map(|ticks| ticks.parse::<f64>().ok()).sum::<f64>())
        };
        self.list_proc_directories_with_children().filter_map(read_ticks).sum::<f64>() / 100.0
    }

    fn list_proc_directories_with_children(&self) -> impl Iterator<Item = PathBuf> {
        let threads = self
            .list_proc_directories()
            .flat_map(|directory| fs::read_dir(directory.join("task")).into_iter().flatten().flatten());
        let children: String =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
        let children: Vec<_> = children.split_whitespace().map(|pid| Path::new("/proc").join(pid)).collect();
        self.list_proc_directories().chain(children)
    }

    /// Sums the current RSS, peak RSS, PSS and anonymous RSS of the processes and their children, in MiB.
    pub fn read_memory(&self) -> Value {
        let sum_field = |field| {
            self.list_proc_directories_with_children()
                .filter_map(|directory| read_memory_mib(&directory, field))
                .sum::<f64>()
                .round()
        };
        json!({
            "mib": sum_field("VmRSS:"),
            "peakMib": sum_field("VmHWM:"),
            "pssMib": sum_field("Pss:"),
            "heapMib": sum_field("RssAnon:"),
        })
    }

    pub fn count_sockets(&self) -> usize {
        let files = self
            .list_proc_directories()
            .flat_map(|directory| fs::read_dir(directory.join("fd")).into_iter().flatten().flatten());
        files
            .filter(|file| {
                fs::read_link(file.path()).is_ok_and(|target| target.to_string_lossy().starts_with("socket:"))
            })
            .count()
    }
}

pub async fn measure_seconds<T>(operation: impl Future<Output = Result<T>>) -> Result<f64> {
    let started = Instant::now();
    operation.await?;
    Ok(round_to_thousandths(started.elapsed().as_secs_f64()))
}

/// Returns the median and the maximum of `times` in milliseconds. `times` is in seconds.
pub fn summarize_latencies(mut times: Vec<f64>) -> Value {
    times.sort_by(f64::total_cmp);
    let to_ms = |time: Option<&f64>| time.map(|time| round_to_thousandths(time * 1000.0));
    json!({"medianMs": to_ms(times.get(times.len() / 2)), "worstMs": to_ms(times.last()), "runs": times.len()})
}

pub async fn measure_median_ms<T>(run_count: usize, operation: impl AsyncFn() -> Result<T>) -> Result<Value> {
    let mut times = Vec::new();
    for _ in 0..run_count {
        let started = Instant::now();
        operation().await?;
        times.push(started.elapsed().as_secs_f64());
    }
    Ok(summarize_latencies(times)["medianMs"].take())
}

/// Adds `floor_seconds` to `cost`, with the ratio of the measured time to it.
pub fn with_floor(mut cost: Value, floor_seconds: f64) -> Value {
    cost["overFloor"] = json!(cost["seconds"].as_f64().map(|seconds| round_to_thousandths(seconds / floor_seconds)));
    cost["floorSeconds"] = floor_seconds.into();
    cost
}

impl Fleet {
    /// Waits until the hub has received no write for `idle_period`. Returns its write counts, and when they last
    /// changed.
    pub async fn wait_for_idle_period(&self, idle_period: Duration) -> Result<(WriteCounts, Instant)> {
        let mut last_counts = writes::fetch_counts(&self.hub).await?;
        let mut last_change = Instant::now();
        while last_change.elapsed() < idle_period {
            sleep(Duration::from_secs(1)).await;
            let counts = writes::fetch_counts(&self.hub).await?;
            if counts != last_counts {
                last_counts = counts;
                last_change = Instant::now();
            }
        }
        Ok((last_counts, last_change))
    }

    pub async fn wait_for_idle(&self) -> Result<()> {
        self.wait_for_idle_period(IDLE_PERIOD).await?;
        Ok(())
    }

    /// Times `operation`, which must start on an idle hub. Writes and CPU time are counted until the hub is idle again.
    pub async fn measure_cost(
        &self,
        template_count: usize,
        operation: impl Future<Output = Result<()>>,
    ) -> Result<Value> {
        self.measure_cost_with_idle_period(IDLE_PERIOD, template_count, operation).await
    }

    pub async fn measure_cost_with_idle_period(
        &self,
        idle_period: Duration,
        template_count: usize,
        operation: impl Future<Output = Result<()>>,
    ) -> Result<Value> {
        let before = writes::fetch_counts(&self.hub).await?;
        let cpu_before = self.control_plane.read_cpu_seconds();
        let started = Instant::now();
        let seconds = measure_seconds(operation).await?;
        let (after, last_write) = self.wait_for_idle_period(idle_period).await?;
        let writes = writes::subtract_counts(&before, after);
        let cost = json!({
            "seconds": seconds,
            "quietAfterSeconds": (last_write - started).as_secs_f64().round(),
            "ownCpuSeconds": round_to_thousandths(self.control_plane.read_cpu_seconds() - cpu_before),
            "hubWritesPerTemplate": round_to_thousandths(writes.values().sum::<u64>() as f64 / template_count as f64),
            "hubWrites": writes,
            "memory": self.control_plane.read_memory(),
        });
        eprintln!("{cost}");
        Ok(cost)
    }
}
