//! The worker process: one thread runs the scripts, and the main thread exits if one exceeds [`CPU_TIME_LIMIT`].

use super::{ScriptRequest, ScriptResponse, sandbox};
use rustix::{
    process::{Resource, Rlimit, setrlimit},
    time::{ClockId, clock_gettime},
};
use std::{
    io::{self, Write},
    sync::mpsc::{RecvTimeoutError, sync_channel},
    thread,
    time::Duration,
};

/// Measured in CPU time rather than wall-clock time, so that scripts do not fail on a loaded machine.
pub const CPU_TIME_LIMIT: Duration = Duration::from_secs(1);

fn get_cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// Serves requests from stdin until EOF or a script timeout. The process must exit when this returns.
pub fn serve_as_worker() -> io::Result<()> {
    // A core dump could contain a Secret's data.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    let (request_sender, request_receiver) = sync_channel::<ScriptRequest>(1);
    let (response_sender, response_receiver) = sync_channel(1);
    thread::Builder::new().stack_size(16 << 20).spawn(move || {
        for request in request_receiver {
            let response = sandbox::run_script(&request)
                .map_or_else(|error| ScriptResponse::Error(error.to_string()), ScriptResponse::Results);
            if response_sender.send(response).is_err() {
                break;
            }
        }
    })?;
    for line in io::stdin().lines() {
        let Ok(request) = serde_json::from_str(&line?) else {
            write_response(&ScriptResponse::Error("is given an object that nests too deeply".into()))?;
            continue;
        };
        let cpu_deadline = get_cpu_time() + CPU_TIME_LIMIT;
        request_sender.send(request).map_err(|_| io::ErrorKind::BrokenPipe)?;
        loop {
            match response_receiver.recv_timeout(Duration::from_millis(20)) {
                Ok(response) => break write_response(&response)?,
                Err(RecvTimeoutError::Timeout) if get_cpu_time() < cpu_deadline => {}
                Err(RecvTimeoutError::Timeout) => return write_response(&ScriptResponse::OutOfTime),
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }
    Ok(())
}

fn write_response(response: &ScriptResponse) -> io::Result<()> {
    io::stdout().write_all((serde_json::to_string(response)? + "\n").as_bytes())
}
