#!/usr/bin/env bash
# Builds Regatta, starts a sandbox and propagates an example. Arguments go to `regatta up`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

dir=${REGATTA_DIR:-$HOME/.regatta/sandbox}
previous=
for argument in "$@"; do
  case $previous,$argument in
    --dir,*) dir=$argument ;;
    *,--dir=*) dir=${argument#--dir=} ;;
    *,-h | *,--help) dir= ;;
  esac
  previous=$argument
done

command -v cargo >/dev/null || { echo "error: cargo is not on the PATH; install Rust 1.100 or newer" >&2; exit 1; }
cargo run --release --locked --manifest-path "$root/Cargo.toml" --config "$root/.cargo/config.toml" \
  --package regatta -- up "$@"
[ -n "$dir" ] || exit 0

# shellcheck source=/dev/null
source "$dir/env"
if [ -z "$(kubectl get clusters --output name 2>/dev/null)" ]; then
  echo
  echo "No member has joined, so examples/hello.yaml is not applied."
  exit 0
fi

echo
kubectl apply --filename "$root/examples/hello.yaml"
kubectl wait --namespace hello propagationpolicy/web --for 'jsonpath={.status.applied}=2' --timeout 60s >/dev/null
if [ -e "$dir/pids/member1-nodes" ]; then
  kubectl rollout status --namespace hello deployment/web --timeout 120s >/dev/null
fi

echo
echo "The example runs in:"
for member in $(kubectl get --namespace hello resourcebinding/web-deployment --output 'jsonpath={.spec.clusters[*].name}'); do
  echo "  $member: $(kubectl --context "$member" get --namespace hello deployment/web --no-headers | awk '{ print $2 }') pods ready"
done
cat <<EOF

Try next:

  source $(printf %q "$REGATTA_DIR/env")
  kubectl get propagationpolicies,resourcebindings,deployments -n hello
  kubectl --context member1 get pods -n hello
  kubectl set image deployment/web web=nginx:1.29 -n hello
  kubectl rollout status deployment/web -n hello
  kubectl edit propagationpolicy web -n hello    # add member3 to clusterNames
  regatta down
EOF
