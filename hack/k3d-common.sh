# shellcheck shell=bash disable=SC2034 # The scripts that source this use its variables.
# Variables and functions that the k3d scripts share.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# The name of the Docker network, and the prefix of each cluster's name.
prefix=${REGATTA_K3D_NAME:-regatta}
dir=${REGATTA_K3D_DIR:-$HOME/.regatta/k3d-$prefix}
# k3d-up.sh sets this label on everything that it creates. Resources without it are never changed or deleted.
label=io.regatta.fleet=$prefix

fail() {
  echo "error: $1" >&2
  exit 1
}

require_commands() {
  for command_name in "$@"; do
    command -v "$command_name" >/dev/null || fail "$command_name is not on the PATH"
  done
}

# Colima's socket is in the home directory, and its Docker context may not be the current one.
find_docker() {
  docker info >/dev/null 2>&1 && return
  for colima_directory in "${COLIMA_HOME:-$HOME/.colima}" "${XDG_CONFIG_HOME:-$HOME/.config}/colima"; do
    if [ -z "${DOCKER_HOST:-}" ] && [ -S "$colima_directory/default/docker.sock" ]; then
      export DOCKER_HOST=unix://$colima_directory/default/docker.sock
    fi
  done
  docker info >/dev/null 2>&1 || fail "cannot connect to a Docker engine; start Docker Desktop, or run: colima start --cpu 4 --memory 8"
}

cluster_exists() { k3d cluster list "$1" >/dev/null 2>&1; }

list_managed_clusters() { docker ps --all --filter "label=$label" --format '{{.Label "k3d.cluster"}}'; }

is_managed_cluster() { grep -qxF "$1" <<<"$(list_managed_clusters)"; }
