use clap::Parser;
use regatta_controller_manager::{Options, run};

/// `.cargo/config.toml` has the reason for this allocator, and its settings.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> anyhow::Result<()> {
    if regatta_interpreter::is_worker() {
        return Ok(regatta_interpreter::serve_as_worker()?);
    }
    tokio::runtime::Runtime::new()?.block_on(run(Options::parse()))
}
