#!/usr/bin/env bash
# Checks formatting and lints, then runs the unit and end-to-end tests.
# Usage: test.sh [--chart | --all | --k3d | --upgrade] [ARGUMENT...]
#   --chart    only the image and the chart, on a real kubelet; it needs root
#   --all      that, the lints, the default tests, and the ignored tests that need root or a browser; it needs root
#   --k3d      only the end-to-end tests, on clusters that k3d makes for this run
#   --upgrade  only the upgrade from the released commit, which is built from Git history
# Arguments go to the test programs: `hack/test.sh deletion` runs the tests with that in their name.
set -euo pipefail
cd "$(dirname "$0")/.."
mode=
case ${1:-} in --chart | --all | --k3d | --upgrade) mode=$1 && shift ;; esac
if [[ $mode = --chart || $mode = --all ]] && [ "$(id -u)" != 0 ]; then
  echo "error: $mode needs root" >&2
  exit 1
fi
cache_directory=${XDG_CACHE_HOME:-$HOME/.cache}/regatta
released_commit=fb1709a323f64833d9bafcb8814dffb27621aae9
released_executable=$cache_directory/release-$released_commit/regatta

# Puts a conda-forge package on the PATH, from the cache that holds Kubernetes.
# Usage: fetch PROGRAM PACKAGE VERSION
fetch() {
  local prefix=$cache_directory/$1-$3 installer
  if [ ! -x "$prefix/bin/$1" ]; then
    if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
      echo "error: the tests need $1 $3 or later on the PATH, or micromamba to fetch it" >&2
      exit 1
    fi
    "$installer" create --quiet --yes --override-channels --channel conda-forge --prefix "$prefix" "$2=$3"
  fi
  PATH=$prefix/bin:$PATH
}

# Builds $released_commit in a temporary directory, and keeps only $released_executable. The subshell scopes the trap.
build_release() (
  if ! git cat-file -e "$released_commit^{commit}" 2>/dev/null; then
    echo "error: --upgrade builds commit $released_commit, which is not in this checkout's Git history;" \
      "in a shallow clone, run 'git fetch --unshallow'" >&2
    exit 1
  fi
  mkdir -p "$(dirname "$released_executable")"
  build_directory=$(mktemp -d "$released_executable-build.XXXXXX")
  trap 'rm -rf "$build_directory"' EXIT
  git archive "$released_commit" | tar -x -C "$build_directory"
  cd "$build_directory"
  cargo build --locked --package regatta --bin regatta --target-dir target
  mv target/debug/regatta "$released_executable"
)

# Usage: run_lints [COMMAND_PREFIX...]
run_lints() {
  "$@" cargo fmt --all --check
  "$@" cargo clippy --workspace --all-targets --locked -- -D warnings
  RUSTDOCFLAGS="-D warnings" "$@" cargo doc --workspace --no-deps --locked --quiet
  for values in charts/regatta/values*.yaml charts/regatta/examples/*.yaml; do
    "$@" helm lint charts/regatta --quiet --strict --kube-version 1.34.3 --values "$values"
  done
}

if [ "$mode" = --upgrade ] && [ ! -x "$released_executable" ]; then build_release; fi
[[ $(helm version --short 2>/dev/null) == v4.* ]] || fetch helm kubernetes-helm 4.2.0
case $mode in --chart | --all) command -v coredns >/dev/null || fetch coredns coredns 1.8.4 ;; esac

if [ "$mode" = "" ]; then run_lints; fi
# The end-to-end tests run this build of `regatta`, which fetches Kubernetes and etcd if they are missing.
# Building the tests with it keeps the libraries from being built twice, with two sets of features.
cargo build --workspace --locked --bins --tests --examples

# The tests mostly wait for servers. Three at once keep two cores busy, and bound the memory on a larger machine.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-3}
# Most of the CPU time goes to starting Kubernetes, which takes less with infrequent garbage collection and one thread
# per process.
export GOGC=${GOGC:-400} GOMAXPROCS=${GOMAXPROCS:-1}
case $mode in
  "") cargo test --workspace --locked --no-fail-fast -- "$@" ;;
  --all)
    # The chart's test runs whole hubs as pods, which at times needs both cores. The lints have no timeouts, so they
    # use the CPU time that it leaves.
    run_lints nice -n 19 &
    lints_pid=$!
    chart_status=0
    cargo test --workspace --locked --test e2e -- --ignored chart_install:: || chart_status=$?
    wait "$lints_pid"
    [ "$chart_status" = 0 ] || exit "$chart_status"
    cargo test --workspace --locked --no-fail-fast -- --include-ignored --skip upgrade:: --skip chart_install:: "$@"
    ;;
  --chart)
    cargo test --workspace --locked --test e2e -- --ignored --show-output chart_install "$@"
    ;;
  --upgrade)
    REGATTA_RELEASED_EXECUTABLE=$released_executable \
      cargo test --workspace --locked --test e2e -- --ignored upgrade::upgrade_ "$@"
    ;;
  --k3d)
    REGATTA_K3D_DIR=$(mktemp -d)
    export REGATTA=${CARGO_TARGET_DIR:-$PWD/target}/debug/regatta REGATTA_K3D_NAME=regatta-e2e REGATTA_K3D_PORT=6570 REGATTA_K3D_DIR
    nodes=()
    trap '[ ${#nodes[@]} = 0 ] || kill "${nodes[@]}"; hack/k3d-down.sh' EXIT
    REGATTA_K3D_FOR_TESTS=1 hack/k3d-up.sh 3
    for number in 1 2 3; do
      "$REGATTA" simulate-nodes --kubeconfig "$REGATTA_K3D_DIR/member$number.config" 2>/dev/null &
      nodes+=($!)
    done
    REGATTA_E2E_KUBECONFIG=$REGATTA_K3D_DIR/kubeconfig REGATTA_E2E_DRIVER=$PWD/e2e/k3d-driver.sh \
      cargo test --workspace --locked --test e2e -- "$@"
    ;;
esac
