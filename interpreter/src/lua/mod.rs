//! Runs scripts in worker processes.
//!
//! Lua 5.1's pattern matching cannot be interrupted from within the process, and a C stack overflow in it is fatal. A
//! worker is this executable, started with the argument `lua-worker` and an empty environment. Each request and each
//! response is one line of JSON.

mod convert;
mod kube_module;
mod sandbox;
mod worker;

pub use sandbox::check_syntax;
pub use worker::serve_as_worker;

use parking_lot::Mutex;
use regatta_crds::interpreter::Operation;
use regatta_propagation::status::observed::SyncError;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::{io, path::PathBuf, process::Stdio, time::Duration};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout, Command},
    time::timeout,
};

const WORKER_COMMAND: &str = "lua-worker";
/// A worker enforces its own CPU time limit. This timeout covers a worker that gets no CPU time.
const WALL_CLOCK_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_IDLE_WORKERS: usize = 2;

static IDLE_WORKERS: Mutex<Vec<Worker>> = Mutex::new(Vec::new());

/// Returns true if this process was started as a worker. A binary that runs scripts must check this first, and if it is
/// true call only [`serve_as_worker`].
pub fn is_worker() -> bool {
    std::env::args_os().nth(1).is_some_and(|first| first == WORKER_COMMAND)
}

#[derive(Serialize, Deserialize)]
struct ScriptRequest {
    script: String,
    operation: Operation,
    arguments: Vec<Value>,
}

#[derive(Serialize, Deserialize)]
enum ScriptResponse {
    Results(Vec<Value>),
    Error(String),
    /// The script exceeded its CPU time limit. The worker exits after this response.
    OutOfTime,
}

struct Worker {
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    process: Child,
}

impl Worker {
    fn spawn() -> io::Result<Self> {
        // `/proc/self/exe` still refers to the running binary after an upgrade has replaced its file.
        let executable =
            if cfg!(target_os = "linux") { PathBuf::from("/proc/self/exe") } else { std::env::current_exe()? };
        let mut command = Command::new(executable);
        command
            .arg(WORKER_COMMAND)
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true);
        let mut process = command.spawn()?;
        let (input, output) = process.stdin.take().zip(process.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { input, output: BufReader::new(output), process })
    }

    fn take_idle_or_spawn() -> io::Result<Self> {
        let mut idle = IDLE_WORKERS.lock();
        idle.retain_mut(|worker| matches!(worker.process.try_wait(), Ok(None)));
        idle.pop().map_or_else(Self::spawn, Ok)
    }

    /// Returns `None` if the worker crashed while it handled `request`.
    async fn send_request(&mut self, request: &ScriptRequest) -> io::Result<Option<ScriptResponse>> {
        let mut line = serde_json::to_string(request)? + "\n";
        self.input.write_all(line.as_bytes()).await?;
        line.clear();
        self.output.read_line(&mut line).await?;
        Ok(serde_json::from_str(&line).ok())
    }
}

pub async fn call_script(script: &str, operation: Operation, arguments: Vec<Value>) -> Result<Vec<Value>, SyncError> {
    let to_transient_error = |error: io::Error| SyncError::transient(format!("cannot be run: {error}"));
    let mut worker = Worker::take_idle_or_spawn().map_err(to_transient_error)?;
    let request = ScriptRequest { script: script.into(), operation, arguments };
    let response = timeout(WALL_CLOCK_TIMEOUT, worker.send_request(&request))
        .await
        .map_err(io::Error::from)
        .flatten()
        .map_err(to_transient_error)?;
    let result = match response {
        Some(ScriptResponse::Results(results)) => Ok(results),
        Some(ScriptResponse::Error(message)) => Err(SyncError::permanent(message)),
        Some(ScriptResponse::OutOfTime) => {
            return Err(SyncError::permanent(format!("runs for more than {} s", worker::CPU_TIME_LIMIT.as_secs())));
        }
        None => return Err(SyncError::permanent("crashes Lua, as a pattern that nests too deeply does")),
    };
    let mut idle = IDLE_WORKERS.lock();
    if idle.len() < MAX_IDLE_WORKERS {
        idle.push(worker);
    }
    result
}
