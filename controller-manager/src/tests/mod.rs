//! Tests of the controllers on in-memory API servers and paused time. [`harness::Harness`] starts them.

mod api_server;
mod execution;
mod fixtures;
mod generated_objects;
mod harness;
mod impersonation;
mod scheduling;
mod status;
