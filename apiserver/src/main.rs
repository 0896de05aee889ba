use clap::Parser;
use regatta_apiserver::{Options, run};

/// `.cargo/config.toml` has the reason for this allocator, and its settings.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    run(Options::parse()).await
}
