#!/usr/bin/env bash
# Creates a hosting cluster and members with k3d, installs the chart and joins the members. Run it again to upgrade.
# It must work in bash 3.2. ~/.kube/config is not modified.
# Usage: k3d-up.sh [MEMBERS]
# Variables: REGATTA_K3D_DIR; REGATTA_K3D_PORT, the first of the loopback ports; K3S_IMAGE; REGATTA, the binary to use.
set -euo pipefail
# shellcheck source=hack/k3d-common.sh
source "$(dirname "$0")/k3d-common.sh"
members=${1:-3} port=${REGATTA_K3D_PORT:-6550} k3s_image=${K3S_IMAGE:-docker.io/rancher/k3s:v1.34.3-k3s1}
case $members in [1-9]) ;; *) fail "usage: $0 [MEMBERS], with 1 to 9 members" ;; esac
require_commands docker k3d kubectl helm
[ -n "${REGATTA:-}" ] || require_commands cargo
find_docker

# Checks the limits of the machine that runs the containers, which on macOS is a virtual machine.
check_limits() {
  local clusters=$((members + 1)) root_command='sudo' memory_fix='add memory' problems='' memory instances watches files
  case $(docker info --format '{{.Name}} {{.OperatingSystem}}') in
    colima*) root_command='colima ssh -- sudo' memory_fix='colima stop && colima start --memory GIB' ;;
    *'Docker Desktop'*)
      root_command="docker run --rm --privileged --entrypoint '' $k3s_image" memory_fix='raise it in Docker Desktop, under Settings, Resources'
      ;;
  esac
  memory=$(($(docker info --format '{{.MemTotal}}') / 1048576))
  read -r instances watches files <<<"$(docker run --rm --entrypoint sh "$k3s_image" -c \
    'echo $(cat /proc/sys/fs/inotify/max_user_instances /proc/sys/fs/inotify/max_user_watches) $(ulimit -Hn)')"
  [ -n "$files" ] || fail "cannot run $k3s_image"
  [ "$memory" -ge $((1500 + 700 * clusters)) ] ||
    problems+="Docker has $memory MiB of memory, and $clusters clusters need $((1500 + 700 * clusters)). Fix: $memory_fix"$'\n'
  [ "$instances" -ge $((128 * clusters)) ] ||
    problems+="$instances inotify instances are too few. Fix: $root_command sysctl -w fs.inotify.max_user_instances=2048"$'\n'
  [ "$watches" -ge 65536 ] ||
    problems+="$watches inotify watches are too few. Fix: $root_command sysctl -w fs.inotify.max_user_watches=524288"$'\n'
  [ "$files" = unlimited ] || [ "$files" -ge 65536 ] ||
    problems+="A container may open only $files files. Fix: add "'"default-ulimits": {"nofile": {"Name": "nofile", "Soft": 1048576, "Hard": 1048576}}'" to Docker's daemon.json, and restart Docker"$'\n'
  [ -z "$problems" ] || fail "nothing was created, because:"$'\n'"${problems%$'\n'}"
}

# Usage: start_cluster NAME API_PORT [FLAG...]
start_cluster() {
  local name=$1 cluster=$prefix-$1 api_port=$2
  shift 2
  if cluster_exists "$cluster"; then
    is_managed_cluster "$cluster" || fail "k3d cluster $cluster already exists without the label $label"
    k3d cluster start "$cluster" --timeout 5m
  else
    k3d cluster create "$cluster" --image "$k3s_image" --network "$prefix" --api-port "127.0.0.1:$api_port" --timeout 5m \
      --runtime-label "$label@server:*" --kubeconfig-update-default=false --kubeconfig-switch-context=false \
      --k3s-arg "--tls-san=k3d-$cluster-server-0@server:*" --k3s-arg '--disable=traefik,metrics-server@server:*' "$@"
  fi
  k3d kubeconfig get "$cluster" >"$dir/$name.config"
  kubectl --kubeconfig "$dir/$name.config" config rename-context "k3d-$cluster" "$name" >/dev/null
  kubeconfig_paths+=":$dir/$name.config"
}

check_limits
if [ -z "${REGATTA:-}" ]; then
  cargo build --release --locked --manifest-path "$root/Cargo.toml" --package regatta
  REGATTA=${CARGO_TARGET_DIR:-$root/target}/release/regatta
fi
# The tag is derived from the image ID, so that a new build replaces the pods.
tag=$(docker build --quiet "$root" | cut -c 8-19)
docker tag "$tag" "localhost/regatta:$tag"

umask 077
mkdir -p "$dir"
docker network inspect "$prefix" >/dev/null 2>&1 || docker network create --label "$label" "$prefix" >/dev/null
# The end-to-end tests use the sandbox's simulated nodes, which send no heartbeats and are unknown to the cloud controller.
member_flags=(--wait)
if [ -n "${REGATTA_K3D_FOR_TESTS:-}" ]; then
  for flag in '--kube-controller-manager-arg=controllers=*,-nodelifecycle' --disable-cloud-controller --node-taint=real=true:NoSchedule; do
    member_flags+=(--k3s-arg "$flag@server:*")
  done
fi
kubeconfig_paths=$dir/hub.config
for number in $(seq "$members"); do
  start_cluster "member$number" $((port + 1 + number)) "${member_flags[@]}"
done
# The hosting cluster starts last, because k3d adds DNS records only for the containers that are already on the network.
start_cluster host $((port + 1)) --port "127.0.0.1:$port:32443@loadbalancer"

k3d image import "localhost/regatta:$tag" --cluster "$prefix-host"
helm upgrade --install regatta "$root/charts/regatta" --kubeconfig "$dir/host.config" --namespace regatta --create-namespace \
  --wait --timeout 10m --set image.repository=localhost/regatta --set-string "image.tag=$tag" \
  --set apiServer.serviceType=NodePort,apiServer.nodePort=32443 ${REGATTA_K3D_FOR_TESTS:+--values "$root/e2e/charts/k3d-values.yaml"} >/dev/null
"$REGATTA" kubeconfig --hub --kubeconfig "$dir/host.config" --server "https://127.0.0.1:$port" >"$dir/hub.config"
KUBECONFIG=$kubeconfig_paths kubectl config view --flatten >"$dir/kubeconfig"

export KUBECONFIG=$dir/kubeconfig
for number in $(seq "$members"); do
  "$REGATTA" join "member$number" --endpoint "https://k3d-$prefix-member$number-server-0:6443"
done
printf '\nThe contexts are hub, host and member1 to member%s. Next:\n\n  export KUBECONFIG=%q\n  kubectl apply -f %q\n  %q\n' \
  "$members" "$KUBECONFIG" "$root/examples/hello.yaml" "$root/hack/k3d-down.sh"
