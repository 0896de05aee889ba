//! Code that the end-to-end tests and the benchmark share.

pub mod fake_apiserver;
pub mod writes;

use anyhow::Context;
use std::{env, path::PathBuf};

/// Finds the `regatta` executable of the current build, in an ancestor directory of this test or benchmark.
pub fn find_regatta_executable() -> anyhow::Result<PathBuf> {
    let executable =
        env::current_exe()?.ancestors().map(|directory| directory.join("regatta")).find(|path| path.is_file());
    executable.context("`regatta` is not built; hack/test.sh and hack/bench.sh build it")
}
