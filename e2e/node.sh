#!/usr/bin/env bash
# Runs a real node with containerd and kubelet. Run it as root, in private network, mount and PID namespaces.
# The node is named ADDRESS, and has the image test/busybox:1. With REGATTA, the path of that binary, it can also host the chart.
# Usage: node.sh KUBERNETES_BINARY_DIRECTORY KUBECONFIG ADDRESS [REGATTA]
set -euo pipefail
binary_directory=$1 kubeconfig=$2 address=$3 regatta=${4:-}
repository_root=$(cd "$(dirname "$0")/.." && pwd)

ip address add "$address/32" dev lo
for directory in /run /var/lib /var/log; do mount -t tmpfs none "$directory"; done
mkdir -p /run/node/{busybox/bin,images,cni}
cd /run/node

# Masks the sysctls that kubelet would otherwise change for the whole machine.
for sysctl_path in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
  cat "/proc/sys/$sysctl_path" >"${sysctl_path##*/}"
  mount --bind "${sysctl_path##*/}" "/proc/sys/$sysctl_path"
done

# Builds the image test/NAME:1 from the directory NAME.
build_image() {
  tar -cf layer.tar -C "$1" .
  printf '{"architecture": "%s", "os": "linux", "config": {"Cmd": ["/bin/sleep", "100000"], "Env": ["PATH=/bin:/usr/local/bin"]}, "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' \
    "$(dpkg --print-architecture)" "$(sha256sum layer.tar | cut -d' ' -f1)" >config.json
  echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"test/$1:1\"], \"Layers\": [\"layer.tar\"]}]" >manifest.json
  tar -cf "images/$1.tar" manifest.json config.json layer.tar
}

build_chart_images() {
  for binary in etcd kube-apiserver kube-controller-manager; do
    "$repository_root/hack/rootfs.sh" "$binary_directory/$binary" "$binary"
    # conda-forge's binaries need the dynamic loader, which ldd does not list for them.
    "$repository_root/hack/rootfs.sh" /bin/true "$binary"
    build_image "$binary"
  done
  "$repository_root/hack/rootfs.sh" "$regatta" rootfs
  for tag in first next; do
    echo "$tag" >rootfs/tag
    buildah --storage-driver vfs bud --quiet --isolation chroot --pull-never --build-context rootfs=rootfs --tag "regatta:$tag" "$repository_root"
    buildah --storage-driver vfs push --quiet "regatta:$tag" "docker-archive:images/$tag.tar:localhost/regatta:$tag"
  done
}

start_pod_network() {
  cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
  echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet
  ip route add 10.96.0.0/16 dev lo
  # The sandbox's API servers listen on loopback.
  server=$("$binary_directory/kubectl" --kubeconfig "$kubeconfig" config view --output 'jsonpath={.clusters[0].cluster.server}')
  iptables -t nat -A PREROUTING -p tcp -d 10.96.0.1 --dport 443 -j DNAT --to-destination "${server#https://}"
  iptables -t nat -A PREROUTING -p tcp -d "$address" --dport 12000:29999 -j DNAT --to-destination 127.0.0.1
  # The zero values stop kube-proxy from changing machine-wide settings.
  "$binary_directory/kube-proxy" --kubeconfig "$kubeconfig" --hostname-override "$address" --bind-address "$address" --oom-score-adj 0 \
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 &
  cp "$kubeconfig" kubeconfig
  printf '. {\n bind %s\n kubernetes cluster.local in-addr.arpa {\n kubeconfig /run/node/kubeconfig member1\n }\n}\n' "$address" >Corefile
  coredns -conf Corefile >&2 &
}

create_persistent_volumes() {
  for number in 1 2 3 4; do
    mkdir -p "/var/lib/volumes/$number"
    cat <<END
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: volume-$number}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 10Gi}
  local: {path: /var/lib/volumes/$number}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/os, operator: Exists}]}]}}
END
  done | "$binary_directory/kubectl" --kubeconfig "$kubeconfig" --cache-dir kubectl-cache create --filename -
}

cp /bin/busybox busybox/bin/
for binary in sh cat sleep httpd tar; do ln -s busybox "busybox/bin/$binary"; done
build_image busybox
if [ -n "$regatta" ]; then
  build_chart_images
  start_pod_network
  create_persistent_volumes
fi

cat >containerd.toml <<END
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/run/node/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/test/busybox:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
cni.conf_dir = "/run/node/cni"
END
echo "node.sh: images are built" >&2
containerd --config containerd.toml &
for image in images/*; do
  until ctr --namespace k8s.io images import "$image"; do
    kill -0 $!
    sleep 0.2
  done
done
rm -r images
echo "node.sh: images are imported" >&2

cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupsPerQOS: false
clusterDNS: [$address]
clusterDomain: cluster.local
enforceNodeAllocatable: []
evictionHard: {memory.available: 1Mi}
failSwapOn: false
makeIPTablesUtilChains: false
resolvConf: ""
# Bounds the delay until a changed Secret is updated in its pods.
syncFrequency: 5s
volumePluginDir: /run/node/plugins
END
exec "$binary_directory/kubelet" --config kubelet.yaml --kubeconfig "$kubeconfig" --hostname-override "$address" --node-ip "$address"
