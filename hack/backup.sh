#!/usr/bin/env bash
# Saves a release's keys and a snapshot of its etcd in a new directory. Together they give full control of the fleet.
# Requires etcdctl. kubectl's current context must be the hosting cluster.
# Usage: backup.sh NAMESPACE RELEASE DIRECTORY
set -euo pipefail
[ $# = 3 ] || { echo "usage: $0 NAMESPACE RELEASE DIRECTORY" >&2; exit 2; }
namespace=$1 release=$2 backup_directory=$3
umask 077
[ ! -e "$backup_directory" ] || { echo "error: $backup_directory exists; specify a new directory" >&2; exit 1; }

# The backup is written to a temporary directory, and renamed only when it is complete.
temp_directory=$(mktemp -d "$backup_directory.XXXXXX")
port_forward_pid=
trap '[ -z "$port_forward_pid" ] || kill "$port_forward_pid" 2>/dev/null; rm -rf "$temp_directory"' EXIT

# Writes each key of the Secret RELEASE-COMPONENT to a file in DIRECTORY.
# Usage: extract_secret COMPONENT DIRECTORY
extract_secret() {
  mkdir "$2"
  # shellcheck disable=SC2016 # The variables belong to the Go template.
  kubectl get secret "$release-$1" --namespace "$namespace" --output 'go-template={{range $name, $data := .data}}{{$name}} {{$data}}{{"\n"}}{{end}}' |
    while read -r name data; do echo "$data" | base64 --decode >"$2/$name"; done
}
mkdir "$temp_directory/backup"
extract_secret keys "$temp_directory/backup/keys"
extract_secret etcd "$temp_directory/etcd"

kubectl port-forward --namespace "$namespace" "service/$release-etcd" :2379 >"$temp_directory/forward" &
port_forward_pid=$!
until address=$(grep -o -m 1 '127\.0\.0\.1:[0-9]*' "$temp_directory/forward" 2>/dev/null); do
  kill -0 "$port_forward_pid"
  sleep 0.1
done
etcdctl --endpoints "https://$address" --cacert "$temp_directory/etcd/etcd-ca.crt" --cert "$temp_directory/etcd/tls.crt" --key "$temp_directory/etcd/tls.key" \
  --command-timeout 30m snapshot save "$temp_directory/backup/snapshot.db"
mv "$temp_directory/backup" "$backup_directory"
echo "The backup is in $backup_directory."
