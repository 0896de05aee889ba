#!/usr/bin/env bash
# Runs a benchmark scenario with a release build: `hack/bench.sh headline`. `hack/bench.sh --help` lists the scenarios.
# It starts a fresh sandbox, unless REGATTA_BENCH_KUBECONFIG names a running hub. Set TMPDIR to a tmpfs to exclude disk I/O.
set -euo pipefail
cd "$(dirname "$0")/.."

cargo build --release --locked --workspace --bin regatta --bench fleet
if [ -z "${REGATTA_BENCH_KUBECONFIG:-}" ] && [ "${1:---help}" != --help ]; then
  regatta=${CARGO_TARGET_DIR:-target}/release/regatta
  sandbox_directory=$(mktemp -d)
  trap '"$regatta" down --dir "$sandbox_directory" >/dev/null; rm -rf "$sandbox_directory"' EXIT
  "$regatta" up --dir "$sandbox_directory" --no-pods >/dev/null
  export REGATTA_BENCH_KUBECONFIG=$sandbox_directory/kubeconfig
fi
benchmark_binary=$(cargo build --release --locked --workspace --bin regatta --bench fleet --message-format json --quiet |
  sed -n 's/.*"executable":"\([^"]*\/fleet-[0-9a-f]*\)".*/\1/p')
"$benchmark_binary" "$@"
