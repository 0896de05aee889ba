#!/usr/bin/env bash
# The end-to-end tests' driver for the fleet of hack/k3d-up.sh; docs/development.md lists its verbs.
set -euo pipefail
# shellcheck source=hack/k3d-common.sh
source "$(dirname "$0")/../hack/k3d-common.sh"
find_docker

run_kubectl() { kubectl --kubeconfig "$dir/host.config" --namespace regatta --request-timeout 2m "$@"; }
server=k3d-$prefix-${2:-}-server-0

case $1 in
  stop) docker kill "$server" ;;
  freeze) docker pause "$server" ;;
  thaw) docker unpause "$server" ;;
  start)
    docker ps --quiet --filter "label=$label" --filter status=paused | while read -r id; do docker unpause "$id"; done
    for cluster in $(list_managed_clusters); do k3d cluster start "$cluster" --timeout 5m; done
    ;;
  replace-controller-manager)
    run_kubectl delete pods --selector app.kubernetes.io/component=controller-manager
    run_kubectl rollout status deployment/regatta-controller-manager
    ;;
  metrics) run_kubectl get --raw /api/v1/namespaces/regatta/services/regatta-controller-manager:metrics/proxy/metrics ;;
  log) run_kubectl logs deployment/regatta-controller-manager --container controller-manager ;;
  *) fail "unknown verb $1" ;;
esac
