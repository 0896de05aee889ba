#!/usr/bin/env bash
# Deletes the clusters, the network and the kubeconfigs that k3d-up.sh created.
set -euo pipefail
# shellcheck source=hack/k3d-common.sh
source "$(dirname "$0")/k3d-common.sh"
require_commands docker k3d
find_docker

for cluster in $(list_managed_clusters); do
  k3d cluster delete "$cluster"
done
for network in $(docker network ls --quiet --filter "label=$label"); do
  docker network rm "$network" >/dev/null
done
rm -f "$dir/kubeconfig" "$dir/hub.config" "$dir/host.config" "$dir"/member[1-9].config
rmdir "$dir" 2>/dev/null || true
