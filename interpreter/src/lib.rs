//! Resource interpreters: user-defined Lua scripts and webhooks that customize how a kind is handled. A faulty
//! interpreter fails only the objects that it applies to.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `registry` | finds the script or webhook for a kind and an operation |
//! | `operations` | the interpreter operations, and validation of their results |
//! | `concurrency_limiter` | keeps a slow script or webhook from blocking its callers |
//! | `lua` | the Lua sandbox, which runs in worker processes |
//! | `webhook` | the webhook client |

mod concurrency_limiter;
mod lua;
mod operations;
mod registry;
mod webhook;

pub use lua::{check_syntax, is_worker, serve_as_worker};
pub use operations::{Interpreter, Replicas};
pub use registry::Registry;
pub use webhook::get_webhook_configuration_api;
