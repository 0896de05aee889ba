#!/usr/bin/env bash
# Restores a backup's keys and etcd data for a release that is not installed yet. It overwrites nothing.
# Requires etcdutl. kubectl's current context must be the hosting cluster.
# Usage: restore.sh NAMESPACE RELEASE DIRECTORY [ETCD_MEMBERS]
# Variables: SIZE and STORAGE_CLASS of the volumes; IMAGE, which needs sh, sleep and tar; ETCDUTL, the binary to use.
set -euo pipefail
[ $# = 3 ] || [ $# = 4 ] || { echo "usage: $0 NAMESPACE RELEASE DIRECTORY [ETCD_MEMBERS]" >&2; exit 2; }
namespace=$1 release=$2 backup_directory=$3 members=${4:-1}
umask 077
case $members in 1 | 3 | 5) ;; *) echo "error: etcd has 1, 3 or 5 members" >&2; exit 2 ;; esac
for required_file in snapshot.db keys/encryption.key; do
  [ -s "$backup_directory/$required_file" ] || { echo "error: $backup_directory is not a backup: it lacks $required_file" >&2; exit 1; }
done
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT

run_kubectl() { kubectl --namespace "$namespace" "$@"; }
get_peer_url() { echo "https://$1.$release-etcd.$namespace.svc:2380"; }

member_names=$(seq -f "$release-etcd-%g" 0 $((members - 1)))
initial_cluster='' claims=''
for name in $member_names; do
  initial_cluster=${initial_cluster:+$initial_cluster,}$name=$(get_peer_url "$name")
  claims="$claims persistentvolumeclaim/data-$name"
done
# shellcheck disable=SC2086 # Word splitting gives one argument per PersistentVolumeClaim.
existing_objects=$(run_kubectl get "secret/$release-keys" $claims --ignore-not-found --output name)
[ -z "$existing_objects" ] || { echo "error: ${existing_objects//$'\n'/, } would be overwritten; restore under another name or namespace" >&2; exit 1; }
for name in $member_names; do
  "${ETCDUTL:-etcdutl}" snapshot restore "$backup_directory/snapshot.db" --data-dir "$temp_directory/$name/data" --name "$name" \
    --initial-cluster "$initial_cluster" --initial-advertise-peer-urls "$(get_peer_url "$name")"
done

kubectl get namespace "$namespace" >/dev/null 2>&1 || kubectl create namespace "$namespace"
for name in $member_names; do
  run_kubectl create --filename - <<END
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data-$name}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: ${SIZE:-10Gi}}}
  storageClassName: ${STORAGE_CLASS:-null}
---
apiVersion: v1
kind: Pod
metadata: {name: restore-$name, labels: {regatta.io/restoring: $release}}
spec:
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
  # A volume is bound to the node or zone of its first pod, so these pods are spread like the etcd members.
  topologySpreadConstraints:
    - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {regatta.io/restoring: $release}}}
    - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {regatta.io/restoring: $release}}}
  containers:
    - name: restore
      image: ${IMAGE:-docker.io/library/busybox:1.37}
      command: [sleep, "3600"]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: data, mountPath: /volume}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: data-$name}}]
END
done
for name in $member_names; do
  run_kubectl wait "pod/restore-$name" --for condition=Ready --timeout 10m
  tar -cf - -C "$temp_directory/$name" data | run_kubectl exec --stdin "restore-$name" -- tar -xof - -C /volume
done
run_kubectl delete pods --selector "regatta.io/restoring=$release"
run_kubectl create secret generic "$release-keys" --from-file "$backup_directory/keys"
run_kubectl patch secret "$release-keys" --patch '{"metadata": {"labels": {"regatta.io/part": "keys"}}, "immutable": true}'
echo "Now install the chart as $release in $namespace, with etcd.replicaCount=$members."
